//! The labels and annotations that Karmada uses to track objects.

use serde_json::{Map, Value, json};

use crate::api;
use crate::api::labels;
use crate::api::labels::LAST_APPLIED;
use crate::api::multi_cluster_service::MULTI_CLUSTER_SERVICE;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::propagation::interpreter::strip_server_fields;
use crate::propagation::sync::iter_hub_annotation_keys;

/// The label on every member object that Karmada writes.
pub(crate) const MANAGED_LABEL: &str = "karmada.io/managed";
/// The taints that Karmada derives from a Cluster's Ready condition.
pub(crate) const HEALTH_TAINTS: [&str; 2] =
    [labels::NOT_READY_TAINT, "cluster.karmada.io/unreachable"];

/// Whether adopting an object transfers Karmada's `managedFields` entry to the hub.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FieldOwnership {
    /// The hub's first apply removes the fields that only Karmada wrote.
    Transfer,
    /// Karmada's entry, and therefore its fields, stay on the object.
    Keep,
}

/// Whether Karmada sets `key`. Users set others, like
/// `resourcetemplate.karmada.io/retain-replicas`.
fn is_karmada_key(key: &str) -> bool {
    let Some((prefix, name)) = key.split_once(".karmada.io/") else {
        return key == MANAGED_LABEL;
    };
    match prefix {
        "work"
        | "multiclusterservice"
        | "resourcebinding"
        | "clusterresourcebinding"
        | "propagationpolicy"
        | "clusterpropagationpolicy" => ["name", "namespace", "permanent-id"].contains(&name),
        "resourcetemplate" => {
            ["uid", "generation", "managed-labels", "managed-annotations"].contains(&name)
        }
        _ => false,
    }
}

/// Whether `key` is a label or annotation that Karmada and the hub set differently.
fn is_controller_key(key: &str) -> bool {
    is_karmada_key(key)
        || labels::OVERRIDE_RECORDS.contains(&key)
        || [labels::CONFLICT_RESOLUTION, LAST_APPLIED].contains(&key)
}

/// Removes the label by which Karmada reserves a Service for its MultiClusterService. On a hub, it
/// would exclude the Service from propagation.
pub(crate) fn remove_service_claim(object: &mut Value) {
    if object.get_label(labels::CLAIMED_BY) == Some(MULTI_CLUSTER_SERVICE.kind) {
        remove_metadata_keys(object, |key| key == labels::CLAIMED_BY);
    }
}

/// Removes the labels and annotations that Karmada sets.
pub(crate) fn strip_karmada_metadata(object: &mut Value) {
    remove_metadata_keys(object, is_karmada_key);
}

/// Removes the server-set fields, and the labels and annotations of either control plane.
pub(crate) fn strip_controller_metadata(mut object: Value) -> Value {
    strip_server_fields(&mut object);
    remove_service_claim(&mut object);
    remove_metadata_keys(&mut object, is_controller_key);
    object
}

fn remove_metadata_keys(object: &mut Value, should_remove: fn(&str) -> bool) {
    let Some(Value::Object(metadata)) = object.get_mut("metadata") else {
        return;
    };
    metadata.retain(|field, entries| match (field.as_str(), entries) {
        ("labels" | "annotations", Value::Object(entries)) => {
            entries.retain(|key, _| !should_remove(key));
            !entries.is_empty()
        }
        _ => true,
    });
}

/// Returns the key of the propagation policy that a Karmada binding refers to.
pub(crate) fn get_policy_key(binding: &Value) -> Option<ObjectKey> {
    let get_policy_name = |owner: &str| binding.get_annotation(&format!("{owner}.karmada.io/name"));
    let namespaced = get_policy_name("propagationpolicy")
        .map(|name| api::PROPAGATION_POLICY.build_key(binding.namespace(), name));
    namespaced.or_else(|| {
        Some(
            api::CLUSTER_PROPAGATION_POLICY
                .build_key("", get_policy_name("clusterpropagationpolicy")?),
        )
    })
}

/// Whether the member object `live` has Karmada's ownership label.
pub(crate) fn is_managed_by_karmada(live: &Value) -> bool {
    live.get_label(MANAGED_LABEL) == Some("true")
}

/// Builds the merge patch that transfers the member object `live` from Karmada to the hub `hub_id`.
pub(crate) fn build_adoption_patch(
    live: &Value,
    hub_id: &str,
    field_ownership: FieldOwnership,
) -> Value {
    let build_removals = |map: &str| -> Map<String, Value> {
        let keys = live["metadata"][map]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| key);
        keys.filter(|key| is_controller_key(key))
            .map(|key| (key.clone(), Value::Null))
            .collect()
    };
    let mut metadata = json!({
        "uid": live.get_metadata_field("uid"),
        "labels": build_removals("labels"),
        "annotations": build_removals("annotations"),
    });
    metadata["labels"][labels::HUB] = hub_id.into();
    let mut entries: Vec<_> = live.iter_managed_fields().cloned().collect();
    let is_karmada_entry = |entry: &&mut Value| {
        entry["fieldsV1"]["f:metadata"]["f:labels"]
            .get(format!("f:{MANAGED_LABEL}"))
            .is_some()
    };
    if field_ownership == FieldOwnership::Transfer
        && let Some(entry) = entries.iter_mut().find(is_karmada_entry)
    {
        entry["manager"] = labels::FIELD_MANAGER.into();
        entry["operation"] = "Apply".into();
        metadata["managedFields"] = entries.into();
        metadata["resourceVersion"] = live.get_metadata_field("resourceVersion").into();
    }
    json!({"metadata": metadata})
}

/// Builds the merge patch that transfers `live` back to Karmada, which restores its other labels
/// and annotations itself.
pub(crate) fn build_revert_patch(live: &Value) -> Value {
    let keys = iter_hub_annotation_keys();
    let annotations: Value = keys.map(|key| (key, Value::Null)).collect();
    json!({"metadata": {
        "uid": live.get_metadata_field("uid"),
        "labels": {labels::HUB: null, MANAGED_LABEL: "true"},
        "annotations": annotations,
    }})
}
