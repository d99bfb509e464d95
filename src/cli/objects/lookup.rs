//! Reads many named objects with few requests.

use std::collections::{BTreeMap, HashMap, HashSet};

use futures::{StreamExt, stream};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::api::decode::parse_object_leniently;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::cli::MAX_CONCURRENT_REQUESTS;
use crate::runtime::client::{
    ApiRequest, Client, Error, ListQuery, METADATA_ONLY, ServedResource, ignore_not_found,
    parse_response,
};

/// Below this number of objects per kind and namespace, each is read by name.
const MIN_OBJECTS_PER_LIST: usize = 8;
/// The list limit per requested object, which bounds the cost in a large namespace.
const LIST_LIMIT_FACTOR: usize = 4;

/// The part of each object that a caller needs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ObjectDetail {
    /// An undecodable object has only its readable fields, and a decode error.
    Full,
    /// The metadata, without `managedFields`.
    MetadataOnly,
}

impl ObjectDetail {
    pub(super) fn decode_object(
        self,
        resource: &ServedResource,
        json: &[u8],
    ) -> Result<Value, Error> {
        let mut object = match self {
            Self::Full => decode_response(json)?,
            Self::MetadataOnly => decode_metadata(json)?,
        };
        object["apiVersion"] = resource.api_version.as_str().into();
        object["kind"] = resource.kind.as_str().into();
        Ok(object)
    }
}

/// Decodes a response with one object. An undecodable object keeps its readable fields.
fn decode_response(body: &[u8]) -> Result<Value, Error> {
    parse_object_leniently(&String::from_utf8_lossy(body))
        .map_err(|error| Error::Decode(error.column()))
}

/// Skips `managedFields`, which is most of the metadata and is as deeply nested as the object.
fn decode_metadata(json: &[u8]) -> Result<Value, Error> {
    #[derive(Deserialize)]
    struct PartialObject<'a> {
        #[serde(borrow)]
        metadata: BTreeMap<String, &'a RawValue>,
    }
    let PartialObject { metadata } = parse_response(json)?;
    let fields = metadata
        .into_iter()
        .filter(|(name, _)| name != "managedFields")
        .map(|(name, value)| Ok((name, parse_response(value.get().as_bytes())?)));
    Ok(json!({"metadata": fields.collect::<Result<Map<_, _>, Error>>()?}))
}

/// Reads the object `key` in the API version of `resource`; `None` if it does not exist.
pub(crate) async fn read_object(
    client: &Client,
    resource: &ServedResource,
    key: &ObjectKey,
    detail: ObjectDetail,
) -> Result<Option<Value>, Error> {
    let request = ApiRequest::get(resource.build_object_path(key.namespace(), key.name()));
    let request = match detail {
        ObjectDetail::Full => request,
        ObjectDetail::MetadataOnly => request.with_accept(METADATA_ONLY),
    };
    ignore_not_found(client.send_request(request).await)?
        .map(|body| detail.decode_object(resource, &body))
        .transpose()
}

/// Builds the field selector for the objects named `name`.
pub(crate) fn build_name_selector(name: &str) -> String {
    format!(
        "metadata.name={}",
        name.replace('\\', r"\\")
            .replace(',', r"\,")
            .replace('=', r"\=")
    )
}

/// Serves reads from prefetched lists. An object that no list covers, as when `list` is forbidden,
/// is read by name.
pub(crate) struct BatchReader<'a> {
    pub(crate) client: &'a Client,
    detail: ObjectDetail,
    objects: HashMap<ObjectKey, Value>,
    /// The kinds and namespaces whose list was not truncated.
    complete_lists: HashSet<(GroupKind, String)>,
}

impl<'a> BatchReader<'a> {
    /// Prefetches lists. `list_keys` has the resource and namespace of each object to be read.
    pub(crate) async fn new<'w>(
        client: &'a Client,
        list_keys: impl IntoIterator<Item = (ServedResource, &'w str)>,
        detail: ObjectDetail,
    ) -> Self {
        let mut counts = HashMap::<_, usize>::new();
        for list_key in list_keys {
            *counts.entry(list_key).or_default() += 1;
        }
        counts.retain(|_, count| *count >= MIN_OBJECTS_PER_LIST);
        let list = async |((resource, namespace), count): ((ServedResource, &str), usize)| {
            let max_count = count * LIST_LIMIT_FACTOR;
            let query = ListQuery {
                namespace: namespace.to_owned(),
                metadata_only: detail == ObjectDetail::MetadataOnly,
                page_size: max_count,
                ..ListQuery::new(resource)
            };
            let decode = |json: &str| detail.decode_object(&query.resource, json.as_bytes());
            let result = client.list_objects_up_to(&query, max_count, decode).await;
            (result.unwrap_or_default(), query)
        };
        let mut reader = Self {
            client,
            detail,
            objects: HashMap::new(),
            complete_lists: HashSet::new(),
        };
        let mut lists = stream::iter(counts)
            .map(list)
            .buffer_unordered(MAX_CONCURRENT_REQUESTS);
        while let Some(((objects, is_complete), query)) = lists.next().await {
            reader
                .objects
                .extend(objects.into_iter().map(|object| (object.to_key(), object)));
            reader
                .complete_lists
                .extend(is_complete.then(|| (query.resource.group_kind(), query.namespace)));
        }
        reader
    }

    /// Whether every object of `kind` in `namespace` was prefetched.
    pub(crate) fn has_complete_list(&self, kind: &GroupKind, namespace: &str) -> bool {
        self.complete_lists
            .contains(&(kind.clone(), namespace.to_owned()))
    }

    /// The prefetched objects, in arbitrary order.
    pub(crate) fn iter_objects(&self) -> impl Iterator<Item = (&ObjectKey, &Value)> {
        self.objects.iter()
    }

    /// Returns the object in the API version of `resource`, or `None` if it does not exist.
    pub(crate) async fn get_object(
        &self,
        resource: &ServedResource,
        key: &ObjectKey,
    ) -> Result<Option<Value>, Error> {
        match self.objects.get(key) {
            Some(object) if object.api_version() == resource.api_version => {
                Ok(Some(object.clone()))
            }
            None if self.has_complete_list(key.group_kind(), key.namespace()) => Ok(None),
            _ => read_object(self.client, resource, key, self.detail).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_of_deeply_nested_object_is_decodable() {
        let nested = r#"{"f:a":"#.repeat(200) + "{}" + &"}".repeat(200);
        let json =
            format!(r#"{{"metadata":{{"name":"a","managedFields":[{nested}]}},"spec":{nested}}}"#);
        assert_eq!(
            decode_metadata(json.as_bytes()).unwrap(),
            json!({"metadata": {"name": "a"}})
        );
    }
}
