//! Distinguishes user-set fields from server-assigned fields by a template's `managedFields`.

use serde_json::Value;

use super::get_group_and_kind;
use super::workload::get_replica_field;
use crate::api::labels::LAST_APPLIED;
use crate::api::object::ObjectExt;

/// The `fieldsV1` of each field manager.
pub(super) fn iter_field_sets(template: &Value) -> impl Iterator<Item = &Value> {
    template
        .iter_managed_fields()
        .map(|entry| &entry["fieldsV1"])
}

/// The field managers of the built-in Kubernetes controllers.
const CONTROLLER_FIELD_MANAGERS: [&str; 3] = [
    "kube-controller-manager",
    "kube-scheduler",
    "clusterrole-aggregation-controller",
];

fn is_controller_entry(entry: &Value) -> bool {
    CONTROLLER_FIELD_MANAGERS
        .iter()
        .any(|controller| entry["manager"] == *controller)
}

/// The `fieldsV1` of each field manager that is not in `CONTROLLER_FIELD_MANAGERS`.
pub(super) fn iter_user_field_sets(template: &Value) -> impl Iterator<Item = &Value> {
    template
        .iter_managed_fields()
        .filter(|entry| !is_controller_entry(entry))
        .map(|entry| &entry["fieldsV1"])
}

/// Whether sanitizing `template` needs its `managedFields` to identify server-assigned fields.
pub(crate) fn has_assigned_fields(template: &Value) -> bool {
    match get_group_and_kind(template) {
        ("", "Service" | "PersistentVolumeClaim") => true,
        ("", "ServiceAccount") => template.iter_managed_fields().any(is_controller_entry),
        _ => false,
    }
}

/// Whether `template` came from an API server. In a file, every field is set by the user.
pub(super) fn has_managed_fields(template: &Value) -> bool {
    iter_field_sets(template).next().is_some()
}

/// Whether the hub's API server assigned `spec.<field>`: no field manager owns it.
pub(super) fn is_server_assigned(template: &Value, field: &str) -> bool {
    let key = format!("f:{field}");
    has_managed_fields(template)
        && iter_field_sets(template).all(|fields| fields["f:spec"][&key].is_null())
}

/// Whether `spec.replicas` of the stored `template` is the server's default for an omitted field.
pub(crate) fn is_replica_count_defaulted(template: &Value) -> bool {
    let has_replicas_field = get_replica_field(template) == Some("replicas");
    if !has_replicas_field || template["spec"]["replicas"] != 1 || !has_managed_fields(template) {
        return false;
    }
    // A client-side apply also owns defaults, so only the last-applied annotation is conclusive.
    let is_omitted_in_last_applied = || {
        let manifest = template
            .get_annotation(LAST_APPLIED)
            .and_then(|text| serde_json::from_str::<Value>(text).ok());
        manifest.is_some_and(|manifest| manifest["spec"]["replicas"].is_null())
    };
    let last_applied_key = format!("f:{LAST_APPLIED}");
    iter_field_sets(template)
        .filter(|fields| !fields["f:spec"]["f:replicas"].is_null())
        .all(|fields| {
            !fields["f:metadata"]["f:annotations"][&last_applied_key].is_null()
                && is_omitted_in_last_applied()
        })
}
