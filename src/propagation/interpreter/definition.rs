//! The subresources and schema defaults that a CustomResourceDefinition declares.

use serde_json::{Map, Value};

use crate::api::object::{ObjectExt, as_items};

/// Annotation on a CustomResourceDefinition or an object: with `"true"`, a member object without a
/// status is healthy.
pub(crate) const STATUS_OPTIONAL_ANNOTATION: &str = "pennant.dev/status-optional";

/// The schema keyword that names the fields which identify an item of a list.
pub(super) const LIST_MAP_KEYS: &str = "x-kubernetes-list-map-keys";

/// One version of a custom kind.
#[derive(Debug, PartialEq)]
pub(super) struct CrdVersion {
    pub(crate) plural: String,
    pub(crate) status: StatusSubresource,
    pub(crate) scale: Option<ScaleSubresource>,
    /// The OpenAPI schema, reduced to the subtrees that contain a `default`.
    pub(crate) schema: Value,
}

/// Whether a controller is expected to write a status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum StatusSubresource {
    Absent,
    Optional,
    Required,
}

/// The JSON Pointers of a kind's replica counts.
#[derive(Debug, PartialEq)]
pub(super) struct ScaleSubresource {
    pub(crate) spec_pointer: String,
    pub(crate) status_pointer: String,
}

/// Parses each version of `crd`, and pairs it with its `apiVersion`.
pub(super) fn parse_crd_versions(crd: &Value) -> Vec<(String, CrdVersion)> {
    let group = crd["spec"]["group"].as_str().unwrap_or_default();
    let kind = crd["spec"]["names"]["kind"].as_str().unwrap_or_default();
    let plural = crd["spec"]["names"]["plural"].as_str().unwrap_or_default();
    let is_optional = crd.get_annotation(STATUS_OPTIONAL_ANNOTATION) == Some("true")
        || has_opt_in_status(group, kind);
    let parse_version = |version: &Value| {
        let subresources = &version["subresources"];
        let status = match subresources["status"] {
            Value::Null => StatusSubresource::Absent,
            _ if is_optional => StatusSubresource::Optional,
            _ => StatusSubresource::Required,
        };
        let get_pointer =
            |field: &str| Some(subresources["scale"][field].as_str()?.replace('.', "/"));
        let scale = get_pointer("specReplicasPath")
            .zip(get_pointer("statusReplicasPath"))
            .map(|(spec_pointer, status_pointer)| ScaleSubresource {
                spec_pointer,
                status_pointer,
            });
        let schema = extract_defaults(&version["schema"]["openAPIV3Schema"]).unwrap_or_default();
        (
            format!("{group}/{}", version["name"].as_str().unwrap_or_default()),
            CrdVersion {
                plural: plural.to_owned(),
                status,
                scale,
                schema,
            },
        )
    };
    as_items(&crd["spec"]["versions"])
        .iter()
        .map(parse_version)
        .collect()
}

/// Whether the kind has a status only behind a feature gate, as the Prometheus operator's
/// configuration kinds do.
fn has_opt_in_status(group: &str, kind: &str) -> bool {
    group == "monitoring.coreos.com"
        && matches!(
            kind,
            "ServiceMonitor"
                | "PodMonitor"
                | "Probe"
                | "PrometheusRule"
                | "ScrapeConfig"
                | "AlertmanagerConfig"
        )
}

/// Reduces `crd` to the fields that [`insert_crd`](super::InterpreterRegistry::insert_crd) reads,
/// since a parsed schema can take megabytes.
pub(crate) fn reduce_crd(mut crd: Value) -> Value {
    if let Some(Value::Object(metadata)) = crd.get_mut("metadata") {
        metadata.remove("managedFields");
    }
    if let Some(Value::Object(annotations)) = crd.pointer_mut("/metadata/annotations") {
        annotations.remove(crate::api::labels::LAST_APPLIED);
    }
    let versions = crd
        .pointer_mut("/spec/versions")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    for schema in versions.filter_map(|version| version.pointer_mut("/schema/openAPIV3Schema")) {
        *schema = extract_defaults(schema).unwrap_or_default();
    }
    crd
}

/// The subtrees of `schema` that contain a `default`, or `None` if there are none.
fn extract_defaults(schema: &Value) -> Option<Value> {
    let schema = schema.as_object()?;
    let mut reduced = Map::new();
    let properties = schema
        .get("properties")
        .and_then(Value::as_object)
        .into_iter()
        .flatten();
    let properties: Map<_, _> = properties
        .filter_map(|(name, property)| Some((name.clone(), extract_defaults(property)?)))
        .collect();
    if !properties.is_empty() {
        reduced.insert("properties".into(), properties.into());
    }
    for keyword in ["items", "additionalProperties"] {
        reduced.extend(
            schema
                .get(keyword)
                .and_then(extract_defaults)
                .map(|child| (keyword.into(), child)),
        );
    }
    let copy_keyword = |keyword: &str| Some((keyword.to_owned(), schema.get(keyword)?.clone()));
    reduced.extend(copy_keyword("default"));
    if reduced.is_empty() {
        return None;
    }
    reduced.extend(copy_keyword(LIST_MAP_KEYS));
    Some(reduced.into())
}

/// The schema of the field `name` of an object.
pub(super) fn get_field_schema<'a>(schema: &'a Value, name: &str) -> &'a Value {
    schema["properties"]
        .get(name)
        .unwrap_or(&schema["additionalProperties"])
}

/// Whether `value` equals `source` with the defaults of `schema` applied.
pub(super) fn is_defaulted_from(value: &Value, source: &Value, schema: &Value) -> bool {
    match (value, source) {
        (Value::Object(fields), Value::Object(source)) => {
            source.keys().all(|name| fields.contains_key(name))
                && fields.iter().all(|(name, field)| {
                    let schema = get_field_schema(schema, name);
                    let source = source.get(name).or_else(|| schema.get("default"));
                    source.is_some_and(|source| is_defaulted_from(field, source, schema))
                })
        }
        (Value::Array(list), Value::Array(source)) => {
            list.len() == source.len()
                && list
                    .iter()
                    .zip(source)
                    .all(|(item, source)| is_defaulted_from(item, source, &schema["items"]))
        }
        _ => value == source,
    }
}
