//! The object store of one simulated member.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use bytes::Bytes;
use futures::channel::mpsc;
use pennant::api::object::ObjectExt;
use serde_json::Value;

/// The form of an object that a request's `Accept` header selects.
#[derive(Clone, Copy)]
pub enum ObjectFormat {
    Full,
    MetadataOnly,
}

pub struct SimulatedStore {
    collections: HashMap<String, ResourceCollection>,
    resource_version: u64,
}

impl Default for SimulatedStore {
    fn default() -> Self {
        Self {
            collections: HashMap::new(),
            // As on a real server, no object has resource version 1.
            resource_version: 1,
        }
    }
}

#[derive(Default)]
struct ResourceCollection {
    /// Objects keyed by `namespace/name`.
    objects: BTreeMap<String, SerializedObject>,
    watchers: Vec<(mpsc::UnboundedSender<Bytes>, ObjectFormat)>,
}

struct SerializedObject {
    uid: uuid::Uuid,
    resource_version: u64,
    json: Box<str>,
    /// The value of `metadata` in `json`.
    metadata_range: Range<usize>,
}

impl SerializedObject {
    fn get_fragments(&self, format: ObjectFormat) -> [&str; 3] {
        match format {
            ObjectFormat::Full => ["", &self.json, ""],
            ObjectFormat::MetadataOnly => [
                r#"{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/v1","metadata":"#,
                &self.json[self.metadata_range.clone()],
                "}",
            ],
        }
    }

    fn to_watch_event(&self, format: ObjectFormat) -> Bytes {
        let [prefix, body, suffix] = self.get_fragments(format);
        [
            r#"{"type":"MODIFIED","object":"#,
            prefix,
            body,
            suffix,
            "}\n",
        ]
        .concat()
        .into()
    }
}

/// Serializes `metadata` with `managedFields` last, as an API server does for built-in kinds.
fn format_metadata(mut metadata: Value) -> String {
    #[derive(serde::Serialize)]
    #[serde(rename_all = "camelCase")]
    struct OrderedMetadata {
        #[serde(flatten)]
        other_fields: Value,
        #[serde(skip_serializing_if = "Option::is_none")]
        managed_fields: Option<Value>,
    }
    let managed_fields = metadata.as_object_mut().unwrap().remove("managedFields");
    let ordered = OrderedMetadata {
        other_fields: metadata,
        managed_fields,
    };
    serde_json::to_string(&ordered).unwrap()
}

impl SimulatedStore {
    pub fn resource_version(&self) -> u64 {
        self.resource_version
    }

    fn find_object(&self, plural: &str, namespace: &str, name: &str) -> Option<&SerializedObject> {
        self.collections
            .get(plural)?
            .objects
            .get(&format!("{namespace}/{name}"))
    }

    /// Whether `object` exists with another resource version than the one that it specifies.
    pub fn has_version_conflict(&self, plural: &str, object: &Value) -> bool {
        object
            .get_metadata_field("resourceVersion")
            .parse()
            .is_ok_and(|version: u64| {
                self.find_object(plural, object.namespace(), object.name())
                    .is_some_and(|stored| stored.resource_version != version)
            })
    }

    pub fn format_object(
        &self,
        plural: &str,
        namespace: &str,
        name: &str,
        format: ObjectFormat,
    ) -> Option<Bytes> {
        Some(
            self.find_object(plural, namespace, name)?
                .get_fragments(format)
                .concat()
                .into(),
        )
    }

    pub fn get_object(&self, plural: &str, namespace: &str, name: &str) -> Option<Value> {
        serde_json::from_str(&self.find_object(plural, namespace, name)?.json).ok()
    }

    /// Stores `object` with its UID and a new resource version.
    pub fn put_object(&mut self, plural: &str, mut object: Value) {
        self.resource_version += 1;
        let collection = self.collections.entry(plural.to_owned()).or_default();
        let name = format!("{}/{}", object.namespace(), object.name());
        let uid = collection
            .objects
            .get(&name)
            .map_or(uuid::Uuid::from_u128(fastrand::u128(..)), |existing| {
                existing.uid
            });
        let metadata = &mut object["metadata"];
        metadata["uid"] = uid.to_string().into();
        metadata["resourceVersion"] = self.resource_version.to_string().into();
        const METADATA_KEY: &str = r#""metadata":"#;
        let metadata_json = format_metadata(metadata.take());
        let json = serde_json::to_string(&object).unwrap();
        let (prefix, suffix) = json.split_once(&format!("{METADATA_KEY}null")).unwrap();
        let start = prefix.len() + METADATA_KEY.len();
        let stored = SerializedObject {
            uid,
            resource_version: self.resource_version,
            json: [prefix, METADATA_KEY, &metadata_json, suffix]
                .concat()
                .into(),
            metadata_range: start..start + metadata_json.len(),
        };
        collection.watchers.retain(|(watcher, format)| {
            watcher
                .unbounded_send(stored.to_watch_event(*format))
                .is_ok()
        });
        collection.objects.insert(name, stored);
    }

    /// Returns one page of a list. `labels` is matched as a substring of each object's metadata.
    pub fn list_objects(
        &self,
        plural: &str,
        namespace: &str,
        labels: &str,
        (continue_token, limit): (&str, &str),
        format: ObjectFormat,
    ) -> Bytes {
        let terms: Vec<_> = labels
            .split_terminator(',')
            .map(|term| format!("\"{}\"", term.replace('=', "\":\"")))
            .collect();
        let objects = self
            .collections
            .get(plural)
            .into_iter()
            .flat_map(|collection| collection.objects.range(continue_token.to_owned()..));
        let mut matching_objects = objects.filter(|(name, stored)| {
            (namespace.is_empty() || name.split('/').next() == Some(namespace))
                && terms
                    .iter()
                    .all(|term| stored.json[stored.metadata_range.clone()].contains(term))
        });
        let items: Vec<_> = matching_objects
            .by_ref()
            .take(limit.parse().unwrap_or(usize::MAX))
            .collect();
        let version = self.resource_version;
        let next_token = matching_objects.next().map_or("", |(name, _)| name);
        let metadata = format!(r#"{{"resourceVersion":"{version}","continue":"{next_token}"}}"#);
        let mut fragments = vec![r#"{"metadata":"#, &metadata, r#","items":["#];
        for (index, (_, stored)) in items.iter().enumerate() {
            fragments.extend((index > 0).then_some(","));
            fragments.extend(stored.get_fragments(format));
        }
        fragments.push("]}");
        fragments.concat().into()
    }

    /// Returns a stream of the changes to `plural` after `version`.
    pub fn watch_objects(
        &mut self,
        plural: &str,
        version: u64,
        format: ObjectFormat,
    ) -> mpsc::UnboundedReceiver<Bytes> {
        let collection = self.collections.entry(plural.to_owned()).or_default();
        let (watcher, events) = mpsc::unbounded();
        let mut missed: Vec<_> = collection
            .objects
            .values()
            .filter(|stored| stored.resource_version > version)
            .collect();
        missed.sort_by_key(|stored| stored.resource_version);
        for stored in missed {
            watcher
                .unbounded_send(stored.to_watch_event(format))
                .unwrap();
        }
        collection.watchers.push((watcher, format));
        events
    }
}
