//! A client-side equivalent of a forced apply, for manifests that the API server cannot apply.

use serde_json::{Map, Value, json};

use crate::api::field_set::{
    collect_foreign_fields, collect_owned_fields, contains_list_item, has_children, has_identity,
    is_leaf, parse_item_entries,
};
use crate::api::object::{ObjectExt, as_items};
use crate::api::pointer::escape_segment;

/// Maps to which the server or admission adds unowned entries. If one was applied empty, its field
/// set is indistinguishable from that of an atomic map.
const GRANULAR_FIELDS: [&str; 3] = ["metadata", "resources", "securityContext"];

/// Field names and list indexes, from the root of an object.
pub(super) type FieldPath = Vec<String>;

/// A manifest merged into a live object.
pub(crate) struct ManifestMergeResult {
    /// The merged object.
    pub(crate) object: Value,
    /// The subtrees of `object` that are not in the manifest: other managers' fields, and defaults.
    pub(super) foreign_paths: Vec<FieldPath>,
}

/// The field sets at one path.
#[derive(Clone, Copy)]
struct FieldSets<'a> {
    owned: &'a Value,
    foreign: &'a Value,
}

impl FieldSets<'_> {
    fn get_child(self, key: &str) -> Self {
        Self {
            owned: &self.owned[key],
            foreign: &self.foreign[key],
        }
    }

    fn is_atomic(self) -> bool {
        let sets = [self.owned, self.foreign];
        sets.into_iter().any(is_leaf) && !sets.into_iter().any(has_children)
    }
}

/// Sets the fields of `manifest` in `live`, and removes those that only `manager` owns and
/// `manifest` omits. Unlike an apply, it keeps list items that share a key.
pub(crate) fn merge_manifest(live: &Value, manifest: &Value, manager: &str) -> ManifestMergeResult {
    let owned = collect_owned_fields(live, manager);
    let foreign = collect_foreign_fields(live, manager);
    let mut merger = ManifestMerger {
        path: Vec::new(),
        foreign_paths: Vec::new(),
    };
    let object = match (live, manifest) {
        (Value::Object(live), Value::Object(manifest)) => merger
            .merge_map(
                live,
                manifest,
                FieldSets {
                    owned: &owned,
                    foreign: &foreign,
                },
            )
            .into(),
        _ => manifest.clone(),
    };
    ManifestMergeResult {
        object,
        foreign_paths: merger.foreign_paths,
    }
}

struct ManifestMerger {
    path: FieldPath,
    foreign_paths: Vec<FieldPath>,
}

impl ManifestMerger {
    fn merge_value(&mut self, live: &Value, manifest: &Value, sets: FieldSets<'_>) -> Value {
        let is_granular = self
            .path
            .last()
            .is_some_and(|name| GRANULAR_FIELDS.contains(&name.as_str()));
        match (live, manifest) {
            _ if sets.is_atomic() && !is_granular => manifest.clone(),
            (Value::Object(live), Value::Object(manifest)) => {
                self.merge_map(live, manifest, sets).into()
            }
            (Value::Array(live), Value::Array(manifest)) => {
                self.merge_list(live, manifest, sets).into()
            }
            _ => manifest.clone(),
        }
    }

    fn merge_map(
        &mut self,
        live: &Map<String, Value>,
        manifest: &Map<String, Value>,
        sets: FieldSets<'_>,
    ) -> Map<String, Value> {
        let mut merged = manifest.clone();
        for (name, live_field) in live {
            let child = sets.get_child(&format!("f:{name}"));
            self.path.push(name.clone());
            let field = match (manifest.get(name), live_field) {
                (Some(field), _) => Some(self.merge_value(live_field, field, child)),
                (None, _) if !child.owned.is_null() && child.foreign.is_null() => None,
                (None, Value::Object(_)) if has_children(child.owned) => {
                    Some(self.merge_value(live_field, &json!({}), child))
                }
                (None, Value::Array(_)) if has_children(child.owned) => {
                    Some(self.merge_value(live_field, &json!([]), child))
                }
                (None, _) => {
                    self.foreign_paths.push(self.path.clone());
                    Some(live_field.clone())
                }
            };
            self.path.pop();
            merged.extend(field.map(|field| (name.clone(), field)));
        }
        merged
    }

    fn merge_list(
        &mut self,
        live: &[Value],
        manifest: &[Value],
        sets: FieldSets<'_>,
    ) -> Vec<Value> {
        let entries: Vec<_> = [sets.owned, sets.foreign]
            .into_iter()
            .flat_map(parse_item_entries)
            .collect();
        let Some(first_entry) = entries.first() else {
            return manifest.to_vec();
        };
        let get_identity = |item: &Value| match first_entry.identity.as_object() {
            Some(key_fields) => key_fields
                .keys()
                .map(|name| (name.clone(), item[name].clone()))
                .collect(),
            None => item.clone(),
        };
        let identities: Vec<Value> = live.iter().map(get_identity).collect();
        let get_sets = |index: usize| {
            let entry = entries
                .iter()
                .find(|entry| entry.identity == identities[index]);
            sets.get_child(entry.map_or("", |entry| entry.key))
        };

        let mut is_paired = vec![false; live.len()];
        let mut live_indexes = Vec::new();
        for item in manifest {
            let index = (0..live.len())
                .find(|index| !is_paired[*index] && has_identity(item, &identities[*index]));
            if let Some(index) = index {
                is_paired[index] = true;
            }
            live_indexes.push(index);
        }
        let is_foreign = |index: &usize| {
            let item_sets = get_sets(*index);
            (item_sets.owned.is_null() || contains_list_item(item_sets.foreign))
                && !manifest
                    .iter()
                    .any(|item| has_identity(item, &identities[*index]))
        };
        // A foreign item stays after the item that precedes it in `live`.
        let get_foreign_run = |start: usize| {
            (start..live.len())
                .take_while(|index| !is_paired[*index])
                .filter(is_foreign)
        };

        let mut merged = Vec::new();
        self.append_foreign_items(&mut merged, get_foreign_run(0).map(|index| &live[index]));
        for (item, live_index) in manifest.iter().zip(live_indexes) {
            let Some(index) = live_index else {
                merged.push(item.clone());
                continue;
            };
            self.path.push(merged.len().to_string());
            merged.push(self.merge_value(&live[index], item, get_sets(index)));
            self.path.pop();
            self.append_foreign_items(
                &mut merged,
                get_foreign_run(index + 1).map(|index| &live[index]),
            );
        }
        merged
    }

    fn append_foreign_items<'a>(
        &mut self,
        merged: &mut Vec<Value>,
        items: impl Iterator<Item = &'a Value>,
    ) {
        for item in items {
            self.foreign_paths
                .push([self.path.as_slice(), &[merged.len().to_string()]].concat());
            merged.push(item.clone());
        }
    }
}

/// The JSON patch from `live` to `merged`. Each operation sets or removes a whole field of the root
/// or of `metadata`, so a concurrent update fails the caller's precondition, never an operation.
pub(crate) fn build_patch(live: &Value, merged: &Value) -> Vec<Value> {
    let mut operations = Vec::new();
    for parent in ["", "/metadata"] {
        let get_fields = |object| Value::pointer(object, parent).and_then(Value::as_object);
        let (Some(live_fields), Some(merged_fields)) = (get_fields(live), get_fields(merged))
        else {
            continue;
        };
        let format_path = |name: &str| format!("{parent}/{}", escape_segment(name));
        for name in live_fields
            .keys()
            .filter(|name| !merged_fields.contains_key(*name))
        {
            operations.push(json!({"op": "remove", "path": format_path(name)}));
        }
        for (name, value) in merged_fields
            .iter()
            .filter(|(name, value)| *name != "metadata" && live_fields.get(*name) != Some(value))
        {
            operations.push(json!({"op": "add", "path": format_path(name), "value": value}));
        }
    }
    operations
}

/// `manifest` as the body of a create request, which takes no preconditions.
pub(crate) fn build_create_body(manifest: &Value) -> Value {
    let mut body = manifest.clone();
    json_patch::merge(
        &mut body,
        &json!({"metadata": {"resourceVersion": null, "uid": null}}),
    );
    body
}

/// The body of a dry run that tests whether `manifest` could be created after deleting `live`. It
/// omits the IP addresses and node ports of a live Service, which are still allocated.
pub(crate) fn build_replacement_body(manifest: &Value, live: &Value) -> Value {
    let mut body = build_create_body(manifest);
    let Some(spec) = body
        .get_mut("spec")
        .and_then(Value::as_object_mut)
        .filter(|_| live.is_group_kind("", "Service"))
    else {
        return body;
    };
    let live_spec = &live["spec"];
    spec.retain(|name, value| {
        let is_allocated = match name.as_str() {
            "clusterIP" | "clusterIPs" => live_spec["clusterIP"] != "None",
            other => other == "healthCheckNodePort",
        };
        !is_allocated || *value != live_spec[name]
    });
    let ports = spec
        .get_mut("ports")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten();
    for (port, original) in ports
        .filter_map(Value::as_object_mut)
        .zip(as_items(&manifest["spec"]["ports"]))
    {
        let has_same_node_port = |other: &&Value| other["nodePort"] == original["nodePort"];
        let is_allocated_port = as_items(&live_spec["ports"])
            .iter()
            .any(|other| has_same_node_port(&other));
        // One node port for two port numbers is invalid, which the dry run must still show.
        let mut sharing_ports = as_items(&manifest["spec"]["ports"])
            .iter()
            .filter(has_same_node_port);
        if is_allocated_port && sharing_ports.all(|other| other["port"] == original["port"]) {
            port.remove("nodePort");
        }
    }
    body
}
