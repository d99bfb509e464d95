//! Recovers the readable fields of a stored object that `serde_json` rejects.
//!
//! An API server stores objects that `serde_json` cannot parse, such as deeply nested ones. Such an
//! object must neither fail its list nor be skipped, which would read as a deletion.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::api::FieldError;
use crate::api::object::{ObjectExt, set_metadata_entry, truncate_text};

/// The annotation of a salvaged object, with the value `FIELD: CAUSE`. The key is invalid, so no
/// stored object has it, and an API server rejects a write of the incomplete object.
const DECODE_ERROR_ANNOTATION: &str = "undecodable field";

/// The recursion limit of `serde_json`.
const MAX_DEPTH: usize = 127;
/// The length of the longest reported path. Each segment costs one more scan of the value.
const MAX_PATH_SEGMENTS: usize = 8;
const MAX_PATH_BYTES: usize = 256;
const ROOT_PATH: &str = "(root)";

/// Parses the object in `json`. A field that cannot be parsed becomes null, and
/// [`get_decode_error`] then names the first. Fails only if `json` is not a JSON object.
pub(crate) fn parse_object_leniently(json: &str) -> serde_json::Result<Value> {
    serde_json::from_str(json)
        .map(Value::Object)
        .or_else(|_| salvage_object(json))
}

/// Why `object` is incomplete; `None` if it was decoded whole. The error quotes no value.
pub(crate) fn get_decode_error(object: &Value) -> Option<FieldError> {
    let annotation = object.get_annotation(DECODE_ERROR_ANNOTATION)?;
    let (field, cause) = annotation
        .rsplit_once(": ")
        .unwrap_or((ROOT_PATH, annotation));
    Some(FieldError::new(field, cause))
}

/// Recovers the object in `json`, which a decoder rejected. The result has a decode error. If every
/// field can be parsed, some field has an unexpected type, and only the identity is retained.
pub(crate) fn salvage_object(json: &str) -> serde_json::Result<Value> {
    let mut salvager = Salvager::default();
    let mut object = salvager.salvage_map(json, "", 1)?;
    let annotation = salvager.first_error.unwrap_or_else(|| {
        object = extract_identity(&object);
        format!("{ROOT_PATH}: cannot be decoded because a field has an unexpected type")
    });
    set_metadata_entry(
        &mut object,
        "annotations",
        DECODE_ERROR_ANNOTATION,
        annotation,
    );
    Ok(object)
}

fn extract_identity(object: &Value) -> Value {
    let metadata: Map<String, Value> = ["name", "namespace", "uid", "resourceVersion"]
        .into_iter()
        .map(|field| (field.to_owned(), object.get_metadata_field(field).into()))
        .collect();
    json!({"apiVersion": object.api_version(), "kind": object.kind(), "metadata": metadata})
}

#[derive(Default)]
struct Salvager {
    first_error: Option<String>,
}

impl Salvager {
    /// `depth` is the number of containers around each value of the map in `json`.
    fn salvage_map(&mut self, json: &str, path: &str, depth: usize) -> serde_json::Result<Value> {
        let RawEntries(entries) = serde_json::from_str(json)?;
        let mut map = Map::new();
        // `spec` must precede `metadata`, whose `managedFields` repeat its nesting.
        for (key, value) in entries.into_iter().rev() {
            let Ok(key) = serde_json::from_str::<String>(key) else {
                let path = if path.is_empty() { ROOT_PATH } else { path };
                self.record_error(path, "a key is not valid Unicode");
                continue;
            };
            let child_path = if path.is_empty() {
                key.clone()
            } else {
                format!("{path}.{key}")
            };
            map.insert(key, self.salvage_value(value, &child_path, depth));
        }
        Ok(map.into())
    }

    /// `depth` is the number of containers around `value`.
    fn salvage_value(&mut self, value: &RawValue, path: &str, depth: usize) -> Value {
        let json = value.get();
        let cause = match serde_json::from_str(json) {
            Ok(value) if depth + compute_depth(&value) <= MAX_DEPTH => return value,
            Err(error) if error.to_string().starts_with("number") => {
                "a number is out of range".to_owned()
            }
            Err(error) if !error.to_string().starts_with("recursion") => {
                "a string is not valid Unicode".to_owned()
            }
            _ => format!("the object is nested more than {MAX_DEPTH} levels deep"),
        };
        if depth < MAX_PATH_SEGMENTS {
            if let Ok(map) = self.salvage_map(json, path, depth + 1) {
                return map;
            }
            if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(json) {
                let salvage_item = |(index, item)| {
                    self.salvage_value(item, &format!("{path}[{index}]"), depth + 1)
                };
                return items.into_iter().enumerate().map(salvage_item).collect();
            }
        }
        self.record_error(path, &cause);
        Value::Null
    }

    fn record_error(&mut self, path: &str, cause: &str) {
        self.first_error.get_or_insert_with(|| {
            let path = truncate_text(path, MAX_PATH_BYTES);
            format!("{path}: cannot be decoded because {cause}")
        });
    }
}

/// The unparsed keys and values of a JSON object.
struct RawEntries<'a>(BTreeMap<&'a str, &'a RawValue>);

impl<'de> serde::Deserialize<'de> for RawEntries<'de> {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(BTreeMap::new()))
    }
}

impl<'de> serde::de::Visitor<'de> for RawEntries<'de> {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: serde::de::MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = map.next_entry::<&RawValue, &RawValue>()? {
            self.0.insert(key.get(), value);
        }
        Ok(self)
    }
}

fn compute_depth(value: &Value) -> usize {
    let child_depth = match value {
        Value::Array(items) => items.iter().map(compute_depth).max(),
        Value::Object(map) => map.values().map(compute_depth).max(),
        _ => return 0,
    };
    child_depth.unwrap_or_default() + 1
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_json(value: &str) -> String {
        format!(r#"{{"metadata":{{"name":"web"}},"spec":{{"a":{value},"b":1}}}}"#)
    }

    fn build_nested_list(depth: usize) -> String {
        "[".repeat(depth) + &"]".repeat(depth)
    }

    #[test]
    fn salvage_names_undecodable_field_and_retains_others() {
        let deep_path = "spec.a[0][0][0][0][0][0]";
        for (value, expected_field, expected_cause) in [
            (build_nested_list(126), deep_path, "127 levels deep"),
            (build_nested_list(10_000), deep_path, "127 levels deep"),
            ("[1,1e999]".into(), "spec.a[1]", "out of range"),
            (r#""SECRET\ud800""#.into(), "spec.a", "not valid Unicode"),
            (r#"{"\ud800":1}"#.into(), "spec.a", "not valid Unicode"),
        ] {
            let object = parse_object_leniently(&build_json(&value)).unwrap();
            let error = get_decode_error(&object).unwrap();
            assert_eq!(error.field, expected_field);
            assert!(error.message.ends_with(expected_cause), "{error}");
            assert_eq!((object.name(), &object["spec"]["b"]), ("web", &json!(1)));
            let reparsed: Value = serde_json::from_str(&object.to_string()).unwrap();
            assert_eq!(reparsed, object);
        }
    }

    #[test]
    fn object_at_depth_limit_has_no_decode_error() {
        let object = parse_object_leniently(&build_json(&build_nested_list(125))).unwrap();
        assert_eq!(get_decode_error(&object), None);
    }

    #[test]
    fn salvage_retains_identity_of_mistyped_object() {
        let object = salvage_object(&build_json("1")).unwrap();
        assert!(get_decode_error(&object).is_some());
        assert!(object.name() == "web" && object["spec"].is_null());
    }

    #[test]
    fn lenient_parse_rejects_malformed_json() {
        for json in ["[]", r#"{"a":"#, "null"] {
            assert!(parse_object_leniently(json).is_err(), "{json}");
        }
    }
}
