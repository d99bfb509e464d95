//! Detects drift from `managedFields`.
//!
//! A manager that changes or removes a field that the hub applied also removes it from the hub's
//! entry. Drift is therefore a manifest field that the entry lacks. A comparison of values would
//! report every normalized quantity and every webhook mutation as drift.

use serde_json::{Map, Value};

use super::live_object::is_hub_apply;
use crate::api::field_set::{
    ListItemEntry, collect_foreign_fields, contains_list_item, has_children, has_identity, is_leaf,
    parse_item_entries,
};
use crate::api::labels::FIELD_MANAGER;
use crate::api::object::{ObjectExt, as_items};

/// The path of a manifest field, as `fieldsV1` keys.
pub(crate) type OwnedFieldPath = Vec<String>;

/// Whether the field set `owned` covers every field of `manifest`. If not, inspect the full object.
pub(crate) fn has_all_fields(owned: &Value, manifest: &Value) -> bool {
    find_unowned_fields(OwnershipCheck::Unproven, owned, manifest, &Value::Null).is_empty()
}

/// The fields of `manifest` that the hub does not own in `live`, and whose values differ there.
pub(crate) fn find_drifted_fields(manifest: &Value, live: &Value) -> Vec<OwnedFieldPath> {
    find_unowned_fields(
        OwnershipCheck::Drifted,
        get_hub_fields(live),
        manifest,
        live,
    )
}

/// Whether applying `manifest` would give the hub a field of `live` that it does not own.
pub(crate) fn has_reclaimable_fields(manifest: &Value, live: &Value) -> bool {
    !find_unowned_fields(
        OwnershipCheck::Reclaimable,
        get_hub_fields(live),
        manifest,
        live,
    )
    .is_empty()
}

/// Selects which unowned fields are reported.
#[derive(Clone, Copy, PartialEq)]
enum OwnershipCheck {
    Unproven,
    Drifted,
    Reclaimable,
}

fn find_unowned_fields(
    check: OwnershipCheck,
    owned: &Value,
    manifest: &Value,
    live: &Value,
) -> Vec<OwnedFieldPath> {
    let is_builtin_kind =
        crate::manifest::is_namespaced(manifest.api_version(), manifest.kind()).is_some();
    let foreign_fields = collect_foreign_fields(live, FIELD_MANAGER);
    let mut visitor = OwnershipVisitor {
        check,
        is_builtin_kind,
        foreign_fields,
        path: Vec::new(),
        unowned_paths: Vec::new(),
    };
    visitor.visit_fields(
        owned,
        manifest,
        (check == OwnershipCheck::Drifted).then_some(live),
    );
    visitor.unowned_paths
}

struct OwnershipVisitor {
    check: OwnershipCheck,
    is_builtin_kind: bool,
    /// The fields of every other manager.
    foreign_fields: Value,
    path: OwnedFieldPath,
    unowned_paths: Vec<OwnedFieldPath>,
}

impl OwnershipVisitor {
    fn visit_fields(&mut self, owned: &Value, desired: &Value, live: Option<&Value>) {
        for (name, value) in desired.as_object().into_iter().flatten() {
            let is_identity_field = match self.path.as_slice() {
                [] => matches!(name.as_str(), "apiVersion" | "kind"),
                [parent] => parent == "f:metadata" && matches!(name.as_str(), "name" | "namespace"),
                _ => false,
            };
            if !is_identity_field {
                let key = format!("f:{name}");
                self.visit_value(
                    owned.get(&key),
                    key,
                    value,
                    live.and_then(|live| live.get(name)),
                );
            }
        }
    }

    fn visit_value(
        &mut self,
        owned: Option<&Value>,
        key: String,
        desired: &Value,
        live: Option<&Value>,
    ) {
        if desired.is_null() || live == Some(desired) {
            return;
        }
        self.path.push(key);
        let is_unowned = match (owned, desired) {
            (_, _) if is_empty_value(desired) => {
                owned.is_none() && self.is_empty_value_unowned(desired, live)
            }
            (None, Value::Object(_)) if self.path == ["f:metadata"] => {
                self.visit_fields(&Value::Null, desired, live);
                false
            }
            (None, _) => true,
            (Some(owned), Value::Object(_)) if has_children(owned) => {
                self.visit_fields(owned, desired, live);
                false
            }
            // Without a schema, an owned atomic map is indistinguishable from one that lost every
            // key.
            (Some(_), Value::Object(_)) if !self.is_builtin_kind => match self.check {
                OwnershipCheck::Reclaimable => has_children(self.get_foreign_set()),
                OwnershipCheck::Unproven | OwnershipCheck::Drifted => {
                    !live.is_some_and(|live| contains_fields(live, desired))
                }
            },
            (Some(owned), Value::Array(items)) if has_children(owned) => {
                !self.visit_items(owned, items, live)
            }
            _ => false,
        };
        if is_unowned {
            self.unowned_paths.push(self.path.clone());
        }
        self.path.pop();
    }

    fn get_foreign_set(&self) -> &Value {
        self.path
            .iter()
            .fold(&self.foreign_fields, |set, key| &set[key])
    }

    /// Whether to report `empty`, an unowned `{}` or `[]`. An apply owns such a value even if the
    /// server does not store it, except for an empty associative list, which no manager can own.
    fn is_empty_value_unowned(&self, empty: &Value, live: Option<&Value>) -> bool {
        let is_atomic_and_foreign = is_leaf(self.get_foreign_set());
        match (self.check, live) {
            (OwnershipCheck::Unproven, _) => true,
            (OwnershipCheck::Reclaimable, _) => empty.is_object() || is_atomic_and_foreign,
            // For a built-in kind, an absent list equals an empty list.
            (OwnershipCheck::Drifted, None) => empty.is_object() || !self.is_builtin_kind,
            (OwnershipCheck::Drifted, Some(_)) => is_atomic_and_foreign,
        }
    }

    /// Visits each item of `desired`. Returns whether the hub owns all of them.
    fn visit_items(&mut self, owned: &Value, desired: &[Value], live: Option<&Value>) -> bool {
        let mut entries = parse_item_entries(owned);
        let mut visited: Vec<ListItemEntry<'_>> = Vec::new();
        for item in desired {
            let is_entry_of_item = |entry: &ListItemEntry<'_>| has_identity(item, &entry.identity);
            let Some(index) = entries.iter().position(is_entry_of_item) else {
                // Items that share a key are owned as one value.
                if self.is_builtin_kind
                    && visited
                        .iter()
                        .any(|entry| is_entry_of_item(entry) && contains_list_item(entry.fields))
                {
                    continue;
                }
                return false;
            };
            let entry = entries.swap_remove(index);
            let live_item = live.and_then(|live| {
                as_items(live)
                    .iter()
                    .find(|item| has_identity(item, &entry.identity))
            });
            self.visit_value(Some(entry.fields), entry.key.to_owned(), item, live_item);
            visited.push(entry);
        }
        true
    }
}

fn is_empty_value(value: &Value) -> bool {
    value.is_null()
        || value.as_object().is_some_and(Map::is_empty)
        || value.as_array().is_some_and(Vec::is_empty)
}

/// Whether `live` equals `desired`, apart from additional map fields such as defaults.
fn contains_fields(live: &Value, desired: &Value) -> bool {
    match (live, desired) {
        (_, Value::Object(fields)) => {
            live.is_object()
                && fields
                    .iter()
                    .all(|(name, value)| contains_fields(&live[name], value))
        }
        (Value::Array(live), Value::Array(items)) => {
            live.len() == items.len()
                && live
                    .iter()
                    .zip(items)
                    .all(|(live, item)| contains_fields(live, item))
        }
        _ => live == desired || is_empty_value(desired),
    }
}

fn is_hub_entry(entry: &Value) -> bool {
    let get_string = |field: &str| entry[field].as_str().unwrap_or_default();
    is_hub_apply(
        get_string("manager"),
        get_string("operation"),
        get_string("subresource"),
    )
}

/// The `fieldsV1` of the hub's entry in `object`.
pub(crate) fn get_hub_fields(object: &Value) -> &Value {
    object
        .iter_managed_fields()
        .find(|entry| is_hub_entry(entry))
        .map_or(&Value::Null, |entry| &entry["fieldsV1"])
}

/// Names the `drifted_fields` and their current managers. It includes no field value.
pub(crate) fn describe_drift(drifted_fields: &[OwnedFieldPath], live: &Value) -> String {
    let owns_drifted_field = |entry: &&Value| {
        drifted_fields.iter().any(|path| {
            path.iter()
                .try_fold(&entry["fieldsV1"], |set, key| set.get(key))
                .is_some()
        })
    };
    let foreign_entries = live
        .iter_managed_fields()
        .filter(|entry| !is_hub_entry(entry))
        .filter(owns_drifted_field);
    let mut managers: Vec<&str> = foreign_entries
        .filter_map(|entry| entry["manager"].as_str())
        .collect();
    managers.dedup();
    let format_segment = |key: &String| {
        key.strip_prefix("f:").map_or_else(
            || format!("[{}]", key.get(2..).unwrap_or_default()),
            |name| format!(".{name}"),
        )
    };
    let mut paths: Vec<String> = drifted_fields
        .iter()
        .take(5)
        .map(|path| path.iter().map(format_segment).collect())
        .collect();
    paths.extend((drifted_fields.len() > 5).then(|| format!("{} more", drifted_fields.len() - 5)));
    match managers.as_slice() {
        [] => format!("{} removed", paths.join(", ")),
        _ => format!("{} changed by {}", paths.join(", "), managers.join(", ")),
    }
}

/// Returns `managedFields` with the hub as sole owner of its fields, or `None` if it already is.
/// After an adoption the previous manager shares every unchanged field, and an apply cannot remove
/// a shared field by omitting it.
pub(crate) fn remove_shared_ownership(object: &Value) -> Option<Vec<Value>> {
    let hub_fields = get_hub_fields(object);
    let mut entries: Vec<Value> = object.iter_managed_fields().cloned().collect();
    entries.retain_mut(|entry| {
        is_hub_entry(entry)
            || entry
                .get_mut("fieldsV1")
                .is_none_or(|foreign_fields| subtract_field_set(foreign_fields, hub_fields))
    });
    (!entries.iter().eq(object.iter_managed_fields())).then_some(entries)
}

/// Removes `hub_fields` from `foreign_fields`. Returns whether any field remains.
fn subtract_field_set(foreign_fields: &mut Value, hub_fields: &Value) -> bool {
    let Some(keys) = foreign_fields.as_object_mut() else {
        return true;
    };
    keys.retain(|key, child| {
        key != "."
            && hub_fields
                .get(key)
                .is_none_or(|shared_fields| subtract_field_set(child, shared_fields))
    });
    !keys.is_empty()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_service_with_field_set() -> (Value, Value) {
        let desired = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "web", "labels": {"a": "1"}},
            "spec": {"selector": {"app": "web"}, "ports": [{"port": 80, "name": "http"}]},
        });
        let port = json!({".": {}, "f:name": {}, "f:port": {}});
        let owned = json!({
            "f:metadata": {"f:labels": {"f:a": {}}},
            "f:spec": {"f:selector": {}, "f:ports": {r#"k:{"port":80,"protocol":"TCP"}"#: port}},
        });
        (desired, owned)
    }

    #[test]
    fn ownership_check_passes_for_unmodified_object() {
        let (desired, owned) = build_service_with_field_set();
        assert!(has_all_fields(&owned, &desired));
    }

    #[test]
    fn drift_description_names_field_and_manager() {
        let (desired, mut owned) = build_service_with_field_set();
        owned["f:spec"]
            .as_object_mut()
            .unwrap()
            .remove("f:selector");
        let entry = json!({"manager": "vim", "fieldsV1": {"f:spec": {"f:selector": {}}}});
        let live = json!({
            "metadata": {"labels": {"a": "1"}, "managedFields": [entry]},
            "spec": {"selector": {"app": "web", "extra": "x"}},
        });
        assert_eq!(
            describe_drift(
                &find_unowned_fields(OwnershipCheck::Drifted, &owned, &desired, &live),
                &live
            ),
            ".spec.selector changed by vim"
        );
    }

    #[test]
    fn drift_detection_compares_values_for_schemaless_map() {
        let desired =
            json!({"apiVersion": "example.com/v1", "kind": "Widget", "spec": {"size": 1}});
        let owned = json!({"f:spec": {}});
        assert_eq!(
            find_unowned_fields(
                OwnershipCheck::Drifted,
                &owned,
                &desired,
                &json!({"spec": {"size": 2}})
            ),
            [["f:spec"]]
        );
        assert!(
            find_unowned_fields(
                OwnershipCheck::Drifted,
                &owned,
                &desired,
                &json!({"spec": {"size": 1, "colour": "red"}})
            )
            .is_empty()
        );
    }

    #[test]
    fn adoption_removes_hub_fields_from_other_managers() {
        let object = json!({"metadata": {"managedFields": [
            {"manager": "pennant", "operation": "Apply", "fieldsV1": {"f:data": {"f:a": {}}}},
            {"manager": "kubectl", "operation": "Update", "fieldsV1": {"f:data": {".": {}, "f:a": {}, "f:b": {}}}},
            {"manager": "helm", "operation": "Apply", "fieldsV1": {"f:data": {"f:a": {}}}}]}});
        let entries = remove_shared_ownership(&object).unwrap();
        assert_eq!(entries.len(), 2);
        assert_eq!(entries[1]["fieldsV1"], json!({"f:data": {"f:b": {}}}));
    }
}
