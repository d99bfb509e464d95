//! Client-side defaulting of custom resources whose CRD is not installed yet.

use serde_json::Value;

use crate::api::object::{ObjectExt, as_items};

/// Applies the schema defaults of `crd` to `object`, as an API server would. Returns false if
/// `crd` does not serve the object's version.
pub(crate) fn apply_crd_defaults(object: &mut Value, crd: &Value) -> bool {
    let version = object.api_version().rsplit('/').next().unwrap_or_default();
    let mut versions = as_items(&crd["spec"]["versions"]).iter();
    let Some(served) = versions.find(|entry| entry["name"] == version && entry["served"] == true)
    else {
        return false;
    };
    apply_schema_defaults(object, &served["schema"]["openAPIV3Schema"]);
    true
}

fn apply_schema_defaults(value: &mut Value, schema: &Value) {
    match value {
        _ if !schema.is_object() => {}
        Value::Array(items) => {
            for item in items {
                apply_schema_defaults(item, &schema["items"]);
            }
        }
        Value::Object(map) => {
            for (key, property) in schema["properties"].as_object().into_iter().flatten() {
                if map.get(key).is_some_and(Value::is_null) && property["nullable"] != true {
                    map.remove(key);
                }
                if let Some(default) = property.get("default") {
                    map.entry(key).or_insert_with(|| default.clone());
                }
            }
            for (key, child) in map {
                apply_schema_defaults(
                    child,
                    schema["properties"]
                        .get(key)
                        .unwrap_or(&schema["additionalProperties"]),
                );
            }
        }
        _ => {}
    }
}
