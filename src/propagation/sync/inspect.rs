//! Compares a manifest with the full live object, when the cached metadata is not sufficient.

use serde_json::Value;

use super::action::{check_newer_write, is_superseded, is_up_to_date};
use super::release::is_runnable;
use super::retain::{RETAINED_REPLICAS_ANNOTATION, retain_member_values};
use super::{HashedManifest, LiveObject, ObjectSyncStatus, SyncHistory, Work, managed_fields};
use crate::api::application::is_application_key;
use crate::api::binding::SyncState;
use crate::api::labels;
use crate::api::object::{ObjectExt, set_metadata_entry};
use crate::database::replication;
use crate::propagation::interpreter;
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::plan::is_job;
use crate::{api, database};

/// The inputs of [`inspect_object`], other than the manifest.
pub(crate) struct InspectContext<'a> {
    /// This hub's id.
    pub(crate) hub_id: &'a str,
    /// The work that contains the manifest.
    pub(crate) work: &'a Work,
    /// The results of earlier syncs of the object.
    pub(crate) history: &'a SyncHistory,
    /// The full object on the member.
    pub(crate) object: &'a Value,
    /// The cached metadata of `object`.
    pub(crate) live: &'a LiveObject,
    /// The HorizontalPodAutoscalers in the object's namespace; see [`needs_autoscalers`].
    pub(crate) autoscalers: &'a [Value],
    /// Provides the Retain hooks.
    pub(crate) interpreters: &'a InterpreterRegistry,
}

/// The action for an existing member object.
#[derive(Debug, PartialEq)]
pub(crate) enum InspectResult {
    /// The hub does not own the object, or a Retain hook failed.
    Skip(ObjectSyncStatus),
    /// The object matches the manifest.
    InSync,
    /// The object must be deleted and recreated.
    Replace,
    /// The manifest changes an immutable field, whose old value the server would silently keep.
    Immutable {
        /// The field's path.
        field: &'static str,
        /// Describes the change that is not possible.
        message: &'static str,
    },
    /// Apply `body` with `force`.
    Apply {
        /// The request body.
        body: Value,
        /// Whether this apply adopts the object.
        is_adoption: bool,
        /// The description of the drift, if that is the only reason for the write.
        drift: Option<String>,
    },
}

/// Whether the result of [`inspect_object`] depends on `autoscalers`.
pub(crate) fn needs_autoscalers(
    manifest: &HashedManifest,
    object: &Value,
    live: &LiveObject,
) -> bool {
    let replicas = &object["spec"]["replicas"];
    !replicas.is_null()
        && !is_replica_count_autoscaled(manifest, live)
        && replicas.as_i64() != manifest.rendered.replicas
}

/// Whether an autoscaler owns the replica count and `manifest` does not change it. A changed count
/// is overridden only by an existing HorizontalPodAutoscaler, since the owner may have been
/// deleted.
fn is_replica_count_autoscaled(manifest: &HashedManifest, live: &LiveObject) -> bool {
    live.ownership.is_autoscaled && !manifest.has_different_replicas(&live.ownership.manifest_hash)
}

/// Chooses the action for the existing member object in `context`.
pub(crate) fn inspect_object(
    manifest: &HashedManifest,
    context: &InspectContext<'_>,
) -> InspectResult {
    let InspectContext {
        hub_id,
        work,
        history,
        object,
        live,
        interpreters,
        ..
    } = *context;
    let owner = object.get_label(labels::HUB);
    // The hub label may have been removed from an object whose UID is in the history.
    let is_owned = owner.map_or(history.uid == Some(live.uid.compute_digest()), |owner| {
        owner == hub_id
    });
    // Adopting a finished Job or Pod would report its old result as that of the hook.
    if !is_owned
        && manifest.rendered.hook.is_some()
        && is_application_key(&work.template)
        && is_runnable(&live.key)
    {
        let message = format!(
            "the hook {} already exists; delete it on the member",
            live.key
        );
        return InspectResult::Skip(ObjectSyncStatus::new(SyncState::Conflict, message));
    }
    if !is_owned && !manifest.rendered.overwrite {
        return InspectResult::Skip(match owner {
            _ if api::NAMESPACE.matches_key(&live.key) => {
                ObjectSyncStatus::new(SyncState::Existing, "")
            }
            Some(other_hub_id) => ObjectSyncStatus::new(
                SyncState::Conflict,
                format!("{} belongs to the hub {other_hub_id:?}", live.key),
            ),
            None => ObjectSyncStatus::new(
                SyncState::Conflict,
                format!(
                    "{} already exists; set conflictResolution: Overwrite to adopt it",
                    live.key
                ),
            ),
        });
    }
    if is_owned && let Some(status) = check_newer_write(manifest, work, live) {
        return InspectResult::Skip(status);
    }
    if !is_owned
        && let Some((other_hub_id, stamp)) = owner.zip(live.ownership.write_stamp.as_ref())
        && !work.write_guard.has_precedence_over(stamp)
    {
        let message = format!(
            "{} belongs to the hub {other_hub_id:?}, where its template was edited later; edit \
             the template on this hub to adopt it",
            live.key
        );
        return InspectResult::Skip(ObjectSyncStatus::new(SyncState::Conflict, message));
    }
    let is_immutable_change = object["immutable"] == true
        && !live
            .ownership
            .is_applied_from(&manifest.hash, &work.binding_version);
    if is_owned && is_superseded(work, live) && (is_immutable_change || is_job(&live.key)) {
        return InspectResult::Replace;
    }

    let mut desired = manifest.rendered.parse_object();
    let has_retain_hook = interpreters.has_retain_hook(desired.api_version(), desired.kind());
    if has_retain_hook {
        let original_manifest = desired.clone();
        desired = match interpreters.retain_fields(desired, object) {
            Ok(retained) if retained.to_key() == live.key => retained,
            Ok(_) => {
                return InspectResult::Skip(ObjectSyncStatus::new(
                    SyncState::Failed,
                    "the Retain hook returned a different object",
                ));
            }
            Err(_) if work.is_sensitive_object(&live.key) => {
                let message = "the Retain hook failed; the error is redacted because it can \
                               contain secret values";
                return InspectResult::Skip(ObjectSyncStatus::new(SyncState::Failed, message));
            }
            Err(error) => {
                return InspectResult::Skip(ObjectSyncStatus::new(
                    SyncState::Failed,
                    error.to_string(),
                ));
            }
        };
        interpreter::sanitize_manifest(&mut desired, &original_manifest);
    }
    if is_headless_setting_removed(&desired, object) {
        return InspectResult::Immutable {
            field: "spec.clusterIP",
            message: "a headless Service cannot be assigned a cluster IP",
        };
    }
    let is_targeted = context
        .autoscalers
        .iter()
        .any(|autoscaler| is_scaled_by(object, live, autoscaler));
    if manifest.rendered.retains_replicas
        || replication::ReplicaGroupState::is_stopped(object)
        || is_replica_count_autoscaled(manifest, live)
        || is_targeted
    {
        retain_replicas(&mut desired, object);
    }
    retain_member_values(&mut desired, object);
    database::render::retain_pvc_templates(&mut desired, object);

    let is_current = is_up_to_date(manifest, work, live);
    let drifted_fields = managed_fields::find_drifted_fields(&desired, object);
    // A field with the desired value but another owner is reclaimed, or its drift would be
    // undetected.
    let has_reclaimable_fields =
        || !has_retain_hook && managed_fields::has_reclaimable_fields(&desired, object);
    if is_current
        && owner == Some(hub_id)
        && drifted_fields.is_empty()
        && (history.field_set_digest == Some(live.ownership.field_set_digest)
            || !has_reclaimable_fields())
    {
        return InspectResult::InSync;
    }
    let drift = match owner {
        Some(other_hub_id) if other_hub_id != hub_id => history
            .uid
            .is_some()
            .then(|| format!("adopted by the hub {other_hub_id:?}")),
        None => is_owned.then(|| "the hub's label was removed".to_owned()),
        Some(_) => (is_current && !drifted_fields.is_empty())
            .then(|| managed_fields::describe_drift(&drifted_fields, object)),
    };
    let mut body = manifest.add_ownership_metadata(desired, hub_id, work);
    if is_targeted && !body["spec"]["replicas"].is_null() {
        set_metadata_entry(
            &mut body,
            "annotations",
            RETAINED_REPLICAS_ANNOTATION,
            "true",
        );
    }
    // A forced apply is safe only with the inspected version as its precondition.
    body["metadata"]["resourceVersion"] = object.get_metadata_field("resourceVersion").into();
    body["metadata"]["uid"] = object.get_metadata_field("uid").into();
    InspectResult::Apply {
        body,
        is_adoption: owner != Some(hub_id) || live.ownership.manifest_hash.is_empty(),
        drift,
    }
}

/// Whether `autoscaler` scales `object`. It does not scale from 0 replicas unless its minimum is 0.
fn is_scaled_by(object: &Value, live: &LiveObject, autoscaler: &Value) -> bool {
    let target = &autoscaler["spec"]["scaleTargetRef"];
    let is_disabled = object["spec"]["replicas"] == 0 && autoscaler["spec"]["minReplicas"] != 0;
    target["kind"] == object.kind()
        && target["name"] == object.name()
        && (live.ownership.is_autoscaled || !is_disabled)
}

/// Whether `manifest` drops `clusterIP: None`, which the server keeps if an update omits the field.
fn is_headless_setting_removed(manifest: &Value, live: &Value) -> bool {
    live.is_group_kind("", "Service")
        && live["spec"]["clusterIP"] == "None"
        && managed_fields::get_hub_fields(live)["f:spec"]
            .get("f:clusterIP")
            .is_some()
        && manifest["spec"]["clusterIP"]
            .as_str()
            .is_none_or(str::is_empty)
        && manifest["spec"]["type"] != "ExternalName"
}

/// Retains the member's `spec.replicas` in `desired`. While the hub owns the field, the member's
/// value is applied, because omitting the field would reset it to 1.
fn retain_replicas(desired: &mut Value, object: &Value) {
    let Some(spec) = desired.get_mut("spec").and_then(Value::as_object_mut) else {
        return;
    };
    let replicas = &object["spec"]["replicas"];
    if managed_fields::get_hub_fields(object)["f:spec"]
        .get("f:replicas")
        .is_some()
        && !replicas.is_null()
    {
        spec.insert("replicas".into(), replicas.clone());
    } else if !replicas.is_null() {
        spec.remove("replicas");
    }
}
