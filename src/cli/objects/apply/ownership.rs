//! Reads `managedFields` to determine which fields `pennant apply` owns.

use serde_json::{Value, json};

use crate::api::decode::get_decode_error;
use crate::api::labels::FIELD_MANAGER;
use crate::api::object::ObjectExt;

fn is_apply_entry_of(manager: &str, entry: &Value) -> bool {
    entry["manager"] == manager && entry["operation"] == "Apply" && entry["subresource"].is_null()
}

fn is_kubectl_apply(entry: &Value) -> bool {
    entry["manager"] == "kubectl-client-side-apply" || is_apply_entry_of("kubectl", entry)
}

/// Returns whether the field at `pointer` has a manager other than `pennant apply` or
/// `kubectl apply`. `pointer` must not traverse a list.
pub(crate) fn has_foreign_manager(object: &Value, pointer: &str) -> bool {
    let pointer = pointer.replace('/', "/f:");
    let mut foreign = object
        .iter_managed_fields()
        .filter(|entry| !is_apply_entry_of(FIELD_MANAGER, entry) && !is_kubectl_apply(entry));
    foreign.any(|entry| entry["fieldsV1"].pointer(&pointer).is_some())
}

/// Returns the `fieldsV1` set that `pennant apply` owns.
pub(crate) fn find_owned_fields(object: &Value) -> Option<&Value> {
    object
        .iter_managed_fields()
        .find(|entry| is_apply_entry_of(FIELD_MANAGER, entry))
        .map(|entry| &entry["fieldsV1"])
}

/// Builds a patch that transfers to `pennant apply` the fields of `kubectl apply`, and the `data`
/// derived from an applied `stringData`. Without it, fields removed from the manifest would
/// persist.
pub(crate) fn build_ownership_migration_patch(object: &Value) -> Option<Value> {
    let is_kubectl_entry =
        |entry: &&Value| entry["apiVersion"] == object.api_version() && is_kubectl_apply(entry);
    let is_secret = object.is_group_kind("", "Secret");
    let owns_string_data = |entry: &&Value| {
        is_secret
            && is_apply_entry_of(FIELD_MANAGER, entry)
            && entry["fieldsV1"]["f:stringData"].is_object()
    };
    let mut merged_entry = object
        .iter_managed_fields()
        .find(|entry| is_kubectl_entry(entry) || owns_string_data(entry))?
        .clone();
    let (source_entries, mut retained_entries): (Vec<_>, Vec<_>) = object
        .iter_managed_fields()
        .partition(|entry| is_kubectl_entry(entry) || is_apply_entry_of(FIELD_MANAGER, entry));
    for entry in source_entries {
        json_patch::merge(&mut merged_entry["fieldsV1"], &entry["fieldsV1"]);
    }
    if is_secret
        && let Some(keys) = merged_entry["fieldsV1"]
            .as_object_mut()
            .and_then(|fields| fields.remove("f:stringData"))
    {
        json_patch::merge(&mut merged_entry["fieldsV1"], &json!({"f:data": keys}));
    }
    merged_entry["manager"] = FIELD_MANAGER.into();
    merged_entry["operation"] = "Apply".into();
    retained_entries.push(&merged_entry);
    let resource_version = object.get_metadata_field("resourceVersion");
    Some(json!({
        "metadata": {"resourceVersion": resource_version, "managedFields": retained_entries},
    }))
}

/// Returns whether applying `manifest` is a no-op: the last apply owns exactly its fields, and
/// `live` has its values. `false` is inconclusive, since the server defaults and normalizes values.
pub(crate) fn is_manifest_applied(manifest: &Value, live: &Value) -> bool {
    let is_own_entry = |entry: &&Value| {
        is_apply_entry_of(FIELD_MANAGER, entry) && entry["apiVersion"] == manifest.api_version()
    };
    let Some(own_entry) = live.iter_managed_fields().find(is_own_entry) else {
        return false;
    };
    let all_sets: Vec<_> = live
        .iter_managed_fields()
        .map(|entry| &entry["fieldsV1"])
        .collect();
    // Identity fields have no manager.
    let mut fields = manifest.clone();
    json_patch::merge(
        &mut fields,
        &json!({"apiVersion": null, "kind": null, "metadata": {"name": null, "namespace": null}}),
    );
    if let Some(fields) = fields
        .as_object_mut()
        .filter(|fields| fields.get("metadata") == Some(&json!({})))
    {
        fields.remove("metadata");
    }
    live.api_version() == manifest.api_version()
        && get_decode_error(live).is_none()
        && matches_owned_fields(&fields, live, &own_entry["fieldsV1"], &all_sets)
}

/// Compares one subtree. `owned` is the `fieldsV1` set of `pennant apply` for it, and `all_sets`
/// are those of every manager.
fn matches_owned_fields(desired: &Value, live: &Value, owned: &Value, all_sets: &[&Value]) -> bool {
    let matches_child = |key: &str, desired, live| {
        let all_sets: Vec<_> = all_sets.iter().filter_map(|set| set.get(key)).collect();
        owned
            .get(key)
            .is_some_and(|owned| matches_owned_fields(desired, live, owned, &all_sets))
    };
    match (iter_child_keys(owned).count(), desired, live) {
        // An atomic value, unless it was applied empty and another manager has added children.
        (0, ..) => {
            desired == live
                && all_sets
                    .iter()
                    .all(|set| iter_child_keys(set).next().is_none())
        }
        (count, Value::Object(fields), Value::Object(live)) => {
            let is_same = |(name, field)| {
                live.get(name)
                    .is_some_and(|live| matches_child(&format!("f:{name}"), field, live))
            };
            fields.len() == count && fields.iter().all(is_same)
        }
        (count, Value::Array(items), Value::Array(live)) => {
            let parse_list_key = |key: &'_ String| {
                Some((
                    serde_json::from_str::<Value>(key.get(2..)?).ok()?,
                    key.clone(),
                ))
            };
            let keys: Vec<_> = iter_child_keys(owned).filter_map(parse_list_key).collect();
            let is_same = |(item, live): (_, _)| {
                keys.iter()
                    .find(|(list_key, _)| matches_list_key(list_key, live))
                    .is_some_and(|(_, key)| matches_child(key, item, live))
            };
            [items.len(), live.len()] == [count; 2] && items.iter().zip(live).all(is_same)
        }
        _ => false,
    }
}

fn iter_child_keys(set: &Value) -> impl Iterator<Item = &String> {
    set.as_object()
        .into_iter()
        .flat_map(|set| set.keys())
        .filter(|key| *key != ".")
}

fn matches_list_key(list_key: &Value, item: &Value) -> bool {
    list_key.as_object().map_or(list_key == item, |keys| {
        keys.iter().all(|(name, value)| item[name] == *value)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_manifest_applied_accepts_only_identical_manifest() {
        let ports = json!([{"port": 80}, {"port": 81}]);
        let spec = json!({"ports": ports, "selector": {"app": "a"}, "extra": {}});
        let manifest =
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "a"}, "spec": spec});
        let port = json!({".": {}, "f:port": {}});
        let ports = json!({
            r#"k:{"port":80,"protocol":"TCP"}"#: port,
            r#"k:{"port":81,"protocol":"TCP"}"#: port,
        });
        let entry = |manager, spec| {
            json!({
                "manager": manager,
                "operation": "Apply",
                "apiVersion": "v1",
                "fieldsV1": {"f:spec": spec},
            })
        };
        let own_entry = entry(
            FIELD_MANAGER,
            json!({"f:ports": ports, "f:selector": {}, "f:extra": {}}),
        );
        let apply_patch = |object: &Value, patch| {
            let mut object = object.clone();
            json_patch::merge(&mut object, &patch);
            object
        };
        let ports = json!([{"port": 80, "protocol": "TCP"}, {"port": 81, "protocol": "TCP"}]);
        let live = apply_patch(
            &manifest,
            json!({
                "metadata": {"managedFields": [own_entry]},
                "spec": {"ports": ports, "type": "A"},
            }),
        );
        assert!(is_manifest_applied(&manifest, &live));

        for patch in [
            json!({"spec": {"selector": {"app": "b"}}}),
            json!({"spec": {"selector": null}}),
            json!({"spec": {"type": "A"}}),
            json!({"spec": {"ports": [{"port": 81}, {"port": 80}]}}),
            json!({"spec": {"ports": [{"port": 80}]}}),
            json!({"spec": {"ports": [{"port": 80, "protocol": "TCP"}, {"port": 81}]}}),
            json!({"metadata": {"resourceVersion": "1"}}),
            json!({"apiVersion": "v2"}),
        ] {
            assert!(
                !is_manifest_applied(&apply_patch(&manifest, patch.clone()), &live),
                "{patch}"
            );
        }
        let filled = json!({"spec": {"extra": {"a": 1}}});
        let foreign_entry = entry("other", json!({"f:extra": {"f:a": {}}}));
        let managers = json!({"metadata": {"managedFields": [own_entry, foreign_entry]}});
        assert!(!is_manifest_applied(
            &apply_patch(&manifest, filled.clone()),
            &apply_patch(&apply_patch(&live, filled), managers)
        ));
        assert!(!is_manifest_applied(&manifest, &manifest));
    }
}
