//! The `fieldsV1` sets of `managedFields`. A set also reveals the schema: which lists are
//! associative, and which maps are atomic.

use serde_json::{Map, Value, json};

use crate::api::object::ObjectExt;

/// The fields of `metadata` that a manager can own.
const OWNABLE_METADATA: [&str; 5] = [
    "annotations",
    "finalizers",
    "generateName",
    "labels",
    "ownerReferences",
];

/// The field manager of the write that substitutes for an apply by `manager`. Its entry exists
/// only until [`record_as_applied`] replaces it.
pub(crate) fn get_fallback_manager(manager: &str) -> String {
    format!("{manager}-fallback")
}

/// Whether a fallback write by `manager` was interrupted before it was recorded as an apply.
pub(crate) fn has_fallback_entry(object: &Value, manager: &str) -> bool {
    object
        .iter_managed_fields()
        .any(|entry| entry["manager"] == get_fallback_manager(manager))
}

fn is_manager_entry(manager: &str, entry: &Value) -> bool {
    let is_apply = entry["manager"] == manager
        && entry["operation"] == "Apply"
        && entry["subresource"].is_null();
    is_apply || entry["manager"] == get_fallback_manager(manager)
}

/// The union of the field sets of `entries`.
pub(crate) fn merge_field_sets<'a>(entries: impl Iterator<Item = &'a Value>) -> Value {
    let mut union = json!({});
    for fields in entries.filter_map(|entry| entry.get("fieldsV1")) {
        json_patch::merge(&mut union, fields);
    }
    union
}

/// The fields of `object` that `manager` has applied.
pub(crate) fn collect_owned_fields(object: &Value, manager: &str) -> Value {
    merge_field_sets(
        object
            .iter_managed_fields()
            .filter(|entry| is_manager_entry(manager, entry)),
    )
}

/// The fields of `object` that any manager other than `manager` owns.
pub(crate) fn collect_foreign_fields(object: &Value, manager: &str) -> Value {
    merge_field_sets(
        object
            .iter_managed_fields()
            .filter(|entry| !is_manager_entry(manager, entry)),
    )
}

/// Whether `set` has a key other than `.`.
pub(crate) fn has_children(set: &Value) -> bool {
    set.as_object()
        .is_some_and(|keys| keys.keys().any(|key| key != "."))
}

/// Whether `set` owns one value: a scalar, an atomic map or list, or list items that share a key.
pub(crate) fn is_leaf(set: &Value) -> bool {
    set.as_object().is_some_and(Map::is_empty)
}

/// Whether `set` owns the list item itself, and not only fields within it.
pub(crate) fn contains_list_item(set: &Value) -> bool {
    is_leaf(set) || set.get(".").is_some()
}

/// One item of an associative list in a field set.
pub(crate) struct ListItemEntry<'a> {
    /// As in `k:{"name":"app"}`, or `v:"text"` in a list of scalars.
    pub(crate) key: &'a str,
    /// The key fields, or the scalar.
    pub(crate) identity: Value,
    /// The field set of the item.
    pub(crate) fields: &'a Value,
}

/// Empty unless `set` is that of an associative list.
pub(crate) fn parse_item_entries(set: &Value) -> Vec<ListItemEntry<'_>> {
    let children = set.as_object().into_iter().flatten();
    children
        .filter_map(|(key, fields)| {
            let identity = key.strip_prefix("k:").or_else(|| key.strip_prefix("v:"))?;
            Some(ListItemEntry {
                key,
                identity: serde_json::from_str(identity).ok()?,
                fields,
            })
        })
        .collect()
}

/// Whether `item` has `identity`. An omitted key field matches its default: TCP for `protocol`.
pub(crate) fn has_identity(item: &Value, identity: &Value) -> bool {
    let Some(key_fields) = identity.as_object() else {
        return identity == item;
    };
    key_fields.iter().all(|(name, value)| match item.get(name) {
        Some(actual) => actual == value,
        None => name != "protocol" || (value != "UDP" && value != "SCTP"),
    })
}

/// The `managedFields` that `stored` would have if `manager` had applied `manifest`. `stored` is
/// the response to the fallback manager's write of `manifest`.
pub(crate) fn build_applied_managed_fields(
    stored: &Value,
    manifest: &Value,
    manager: &str,
) -> Vec<Value> {
    let mut ownable = manifest.as_object().cloned().unwrap_or_default();
    let owns_status = collect_owned_fields(stored, manager)
        .get("f:status")
        .is_some();
    if let Some(Value::Object(metadata)) = ownable.get_mut("metadata") {
        metadata.retain(|name, _| OWNABLE_METADATA.contains(&name.as_str()));
    }
    ownable.retain(|name, value| match name.as_str() {
        "apiVersion" | "kind" => false,
        "metadata" => *value != json!({}),
        "status" => owns_status,
        _ => true,
    });
    let (own_entries, mut entries): (Vec<Value>, Vec<Value>) = stored
        .iter_managed_fields()
        .cloned()
        .partition(|entry| is_manager_entry(manager, entry));
    let schema = merge_field_sets(stored.iter_managed_fields());
    entries.push(json!({
        "manager": manager,
        "operation": "Apply",
        "apiVersion": manifest.api_version(),
        "time": own_entries.iter().filter_map(|entry| entry["time"].as_str()).max(),
        "fieldsType": "FieldsV1",
        "fieldsV1": build_field_set(&ownable.into(), &schema),
    }));
    entries
}

/// The field set of `value`. `schema` is the union of all managers' sets at the same path.
fn build_field_set(value: &Value, schema: &Value) -> Value {
    let mut set = Map::new();
    match value {
        Value::Object(fields) if !is_leaf(schema) => {
            for (name, field) in fields {
                let key = format!("f:{name}");
                let child = build_field_set(field, &schema[&key]);
                // An apply does not own an empty associative list.
                if !field.is_array() || has_children(&child) || !has_children(&schema[&key]) {
                    set.insert(key, child);
                }
            }
        }
        Value::Array(list) => {
            let entries = parse_item_entries(schema);
            for item in list {
                let Some(entry) = entries
                    .iter()
                    .find(|entry| has_identity(item, &entry.identity))
                else {
                    continue;
                };
                let mut fields = build_field_set(item, entry.fields);
                if set.contains_key(entry.key) {
                    // The API server tracks items that share a key as one atomic value.
                    fields = json!({});
                } else if has_children(&fields) {
                    fields["."] = json!({});
                }
                set.insert(entry.key.to_owned(), fields);
            }
        }
        _ => {}
    }
    set.into()
}
