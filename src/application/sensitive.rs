//! Annotates the rendered fields that depend on a value from a Secret, so that previews mask them.

use serde_json::Value;

use super::field_path::{get_field, get_field_mut, list_differences};
use super::output::pair_objects;
use crate::api::object::{ObjectExt, set_metadata_entry};

/// Annotation on a rendered object: `true` redacts its data in previews and errors.
pub(crate) const SENSITIVE: &str = "pennant.dev/sensitive";
/// Annotation on a rendered object: a JSON list of the paths of other fields to redact.
pub(crate) const SENSITIVE_FIELDS: &str = "pennant.dev/sensitive-fields";
/// With more paths, every field is redacted.
const MAX_PATH_COUNT: usize = 64;
const DATA_FIELDS: [&str; 3] = ["data", "stringData", "binaryData"];

/// Annotates each of `objects` that differs from its counterpart in `redacted_objects`, which were
/// rendered with placeholders for the values from Secrets. That also finds encoded and hashed
/// values. An object without a counterpart is redacted entirely.
pub(crate) fn annotate_sensitive_fields(objects: &mut [Value], redacted_objects: &[Value]) {
    let counterparts = pair_objects(objects, redacted_objects);
    for (object, counterpart) in objects.iter_mut().zip(counterparts) {
        let differences = counterpart.map(|counterpart| list_differences(object, counterpart));
        let mut paths: Vec<String> = match differences {
            Some(differences) if differences.is_empty() => continue,
            Some(differences) if differences.len() <= MAX_PATH_COUNT => {
                differences.into_iter().map(|field| field.path).collect()
            }
            _ => list_content_paths(object),
        };
        if paths.iter().any(|path| path == "/metadata") {
            paths.extend(["/metadata/labels", "/metadata/annotations"].map(String::from));
        }
        paths.retain(|path| {
            let is_data = DATA_FIELDS.contains(&path.split('/').nth(1).unwrap_or_default());
            let is_identity = ["/metadata", "/metadata/name", "/metadata/namespace"];
            !is_data && !is_identity.contains(&path.as_str())
        });
        if paths.is_empty() && object.is_group_kind("", "Secret") {
            continue;
        }
        set_metadata_entry(object, "annotations", SENSITIVE, "true");
        if !paths.is_empty() {
            let paths = Value::from(paths).to_string();
            set_metadata_entry(object, "annotations", SENSITIVE_FIELDS, paths);
        }
    }
}

/// Gives `overridden` the annotations of `original`, which an override may have removed. A list in
/// which a sensitive field has changed is redacted entirely, since its items may have moved.
pub(crate) fn retain_sensitive_fields(original: &Value, overridden: &mut Value) {
    if let Some(value) = original.get_annotation(SENSITIVE) {
        set_metadata_entry(overridden, "annotations", SENSITIVE, value);
    }
    let mut paths = list_sensitive_paths(original);
    for path in &mut paths {
        if get_field(original, path) != get_field(overridden, path) {
            let mut ancestor_ends = path.match_indices('/').map(|(index, _)| index);
            let list_end = ancestor_ends
                .find(|end| get_field(original, &path[..*end]).is_some_and(Value::is_array));
            path.truncate(list_end.unwrap_or(path.len()));
        }
    }
    paths.dedup();
    if !paths.is_empty() {
        let paths = Value::from(paths).to_string();
        set_metadata_entry(overridden, "annotations", SENSITIVE_FIELDS, paths);
    }
}

fn list_sensitive_paths(object: &Value) -> Vec<String> {
    let list = object.get_annotation(SENSITIVE_FIELDS).unwrap_or_default();
    serde_json::from_str(list).unwrap_or_default()
}

fn list_content_paths(object: &Value) -> Vec<String> {
    let keys = object
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.keys());
    keys.filter(|key| !matches!(key.as_str(), "apiVersion" | "kind"))
        .map(|key| format!("/{key}"))
        .collect()
}

/// Masks the fields that either object lists in [`SENSITIVE_FIELDS`], with distinct masks for those
/// that differ. One of the objects may be null.
pub(crate) fn mask_sensitive_fields(old: &mut Value, new: &mut Value) {
    let mut paths: Vec<String> = [&*old, &*new]
        .into_iter()
        .flat_map(list_sensitive_paths)
        .collect();
    paths.sort_unstable();
    paths.dedup();
    for path in paths {
        let values = get_field(old, &path).zip(get_field(new, &path));
        let masks = match values {
            Some((before, after)) if before != after => ["*** (before)", "*** (after)"],
            _ => ["***"; 2],
        };
        for (object, mask) in [&mut *old, &mut *new].into_iter().zip(masks) {
            if let Some(field) = get_field_mut(object, &path) {
                *field = mask.into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_pod(password: &str) -> Value {
        let env = json!([{"name": "MODE", "value": "fast"}, {"name": "KEY", "value": password}]);
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "web"},
            "spec": {"containers": [{"name": "web", "env": env}]},
        })
    }

    #[test]
    fn only_dependent_fields_are_masked_after_list_changes() {
        let mut objects = ["HUNTER2", "HUNTER3"].map(|password| {
            let mut objects = [build_pod(password)];
            annotate_sensitive_fields(&mut objects, &[build_pod("REDACTED")]);
            objects[0].take()
        });
        let [old, new] = &mut objects;
        let env = new.pointer_mut("/spec/containers/0/env").unwrap();
        env.as_array_mut().unwrap().reverse();
        mask_sensitive_fields(old, new);
        assert_eq!(
            new["spec"]["containers"][0]["env"],
            json!([{"name": "KEY", "value": "*** (after)"}, {"name": "MODE", "value": "fast"}])
        );
        assert!(!old.to_string().contains("HUNTER"));
    }

    #[test]
    fn field_stays_masked_after_override_moves_it_or_removes_annotations() {
        let mut objects = [build_pod("hunter2")];
        annotate_sensitive_fields(&mut objects, &[build_pod("REDACTED")]);
        for (pointer, value, is_list_masked) in [
            ("/metadata/annotations", json!({}), false),
            ("/spec/containers/0/env/0/value", json!("slow"), false),
            ("/spec/containers/0/env/1/name", json!("TOKEN"), true),
            ("/spec/containers/0/name", json!("main"), true),
        ] {
            let mut overridden = objects[0].clone();
            *overridden.pointer_mut(pointer).unwrap() = value;
            retain_sensitive_fields(&objects[0], &mut overridden);
            mask_sensitive_fields(&mut Value::Null, &mut overridden);
            assert!(!overridden.to_string().contains("hunter2"), "{pointer}");
            assert_eq!(overridden["spec"]["containers"] == "***", is_list_masked);
        }
    }

    #[test]
    fn object_without_counterpart_is_masked_entirely() {
        let mut objects = [build_pod("hunter2")];
        annotate_sensitive_fields(&mut objects, &[]);
        mask_sensitive_fields(&mut Value::Null, &mut objects[0]);
        assert_eq!(objects[0]["spec"], "***");
        assert_eq!(objects[0].name(), "web");
    }
}
