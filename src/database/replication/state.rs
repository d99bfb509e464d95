//! The JSON annotations on a member's StatefulSet. Add fields freely, but never change a wire name.

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::labels;
use crate::api::object::ObjectExt;
use crate::api::operation::{BackupMethod, OperationSpec};
use crate::api::{DecodeError, is_default};
use crate::database::render::{AccessMode, ActionKind, ReplicaGroupSpec};

/// All annotations of a replica group. They are decoded together, so that the operator and the
/// health check agree on whether the group has an error.
pub(crate) struct StoredAnnotations {
    pub(crate) spec: ReplicaGroupSpec,
    pub(crate) state: ReplicaGroupState,
    pub(crate) request: Option<OperationRequest>,
    pub(crate) status: Option<ReplicaGroupStatus>,
}

impl StoredAnnotations {
    /// Returns `None` if `stateful_set` is not a database's.
    pub(crate) fn from_stateful_set(stateful_set: &Value) -> Result<Option<Self>, DecodeError> {
        let Some(spec) = ReplicaGroupSpec::from_stateful_set(stateful_set)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            spec,
            state: ReplicaGroupState::from_stateful_set(stateful_set)?,
            request: decode_annotation(stateful_set, labels::REQUEST)?,
            status: decode_annotation(stateful_set, labels::STATUS)?,
        }))
    }
}

/// The progress of a group, stored in [`labels::STATE`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaGroupState {
    /// The pods with a lower ordinal are members. Stopping the group does not change this.
    #[serde(rename = "members")]
    pub(super) member_count: i32,
    /// The name of the last observed leader.
    #[serde(skip_serializing_if = "is_default")]
    pub(super) leader: Option<String>,
    #[serde(rename = "created")]
    pub(super) has_been_ready: bool,
    /// The number of action Jobs so far, which makes their names unique.
    #[serde(rename = "tasks")]
    pub(super) action_count: u32,
    #[serde(rename = "task", skip_serializing_if = "is_default")]
    pub(super) action_job: Option<ActionJob>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) operation: Option<OperationState>,
    #[serde(rename = "stop", skip_serializing_if = "is_default")]
    pub(super) stop_reason: Option<StopReason>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) inspection: Option<VolumeInspection>,
    #[serde(rename = "undo", skip_serializing_if = "is_default")]
    pub(super) rollback: Option<RestoreRollback>,
    #[serde(skip_serializing_if = "is_default")]
    pub(super) config_baseline: ConfigBaseline,
}

impl ReplicaGroupState {
    /// Returns the initial state if `stateful_set` has no state annotation.
    pub(crate) fn from_stateful_set(stateful_set: &Value) -> Result<Self, DecodeError> {
        Ok(decode_annotation(stateful_set, labels::STATE)?.unwrap_or_default())
    }

    /// Whether the operator has scaled `stateful_set` to zero, so that the hub must retain its
    /// `spec.replicas`. Also true if the state cannot be decoded, since a restore may be incomplete.
    pub(crate) fn is_stopped(stateful_set: &Value) -> bool {
        !Self::from_stateful_set(stateful_set).is_ok_and(|state| state.stop_reason.is_none())
    }

    /// Returns the outcome of the operation with the UID `id`, if it has completed.
    pub(crate) fn get_outcome(&self, id: &str) -> Option<&OperationOutcome> {
        self.operation
            .as_ref()
            .filter(|operation| operation.id == id)?
            .outcome
            .as_ref()
    }

    pub(super) fn get_active_operation(&self) -> Option<&OperationState> {
        self.operation
            .as_ref()
            .filter(|operation| operation.outcome.is_none())
    }

    pub(super) fn get_operation_mut(&mut self) -> &mut OperationState {
        self.operation.get_or_insert_default()
    }

    /// Records that the operation's preconditions are met.
    pub(super) fn begin_operation(&mut self) {
        self.get_operation_mut().leader = self.leader.clone();
        self.get_operation_mut().is_started = true;
    }
}

/// The configuration hashes of the last reconciled spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ConfigBaseline {
    /// The hash of all reloadable files.
    pub(crate) files: Option<String>,
    /// [`ReplicaGroupSpec::repeated_keys_hash`].
    pub(crate) repeated_keys: Option<String>,
}

/// A switchover or membership action. A group runs at most one at a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ActionJob {
    pub(crate) action: ActionKind,
    #[serde(rename = "job")]
    pub(crate) job_name: String,
    /// The leader when the action started.
    pub(crate) leader: String,
    /// `None` for a switchover in which the engine chooses the new leader.
    #[serde(rename = "target")]
    pub(crate) target_ordinal: Option<i32>,
    #[serde(rename = "cause")]
    pub(crate) trigger: ActionTrigger,
    /// `UPDATE_REVISION/REPLICAS` when the action started. A change retries a failed switchover.
    #[serde(rename = "goal")]
    pub(crate) desired_state: String,
    pub(crate) failure: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum ActionTrigger {
    Update,
    Scaling,
    Request,
}

/// Why a group is scaled to zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum StopReason {
    /// An offline restore is in progress.
    #[serde(rename = "Intact")]
    Restoring,
    /// An offline restore failed, and the volumes are being reverted.
    Reverting,
    /// A restore without a [`RestoreRollback`] changed only some volumes. Only a restore clears this.
    #[serde(rename = "Torn")]
    PartiallyRestored,
    /// Jobs are determining which volumes contain data.
    Inspecting,
}

/// The result of the volume inspection, retained until the group has a leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct VolumeInspection {
    /// The desired replicas with which the group was allowed to start.
    pub(crate) replicas: i32,
    /// The pods with empty volumes, if the other pods cannot elect a leader without them.
    pub(crate) empty_pods: Vec<String>,
}

/// The data needed to revert an offline restore, retained until the previous data is deleted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct RestoreRollback {
    /// The operation's UID.
    pub(crate) id: String,
    /// `Job` retains the previous data in a directory on each volume, `Snapshot` in snapshots.
    pub(crate) method: BackupMethod,
    /// The pods with a lower ordinal may have changed volumes. Reset once the group serves clients.
    pub(crate) changed_pod_count: i32,
    /// This and the following fields are those of [`ReplicaGroupState`] before the restore.
    #[serde(rename = "members")]
    pub(crate) member_count: i32,
    pub(crate) leader: Option<String>,
    #[serde(rename = "stop")]
    pub(crate) stop_reason: Option<StopReason>,
}

/// The progress of the current or last operation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct OperationState {
    pub(crate) id: String,
    /// Whether the preconditions were met.
    #[serde(rename = "begun")]
    pub(crate) is_started: bool,
    /// The leader when the operation started.
    pub(crate) leader: Option<String>,
    #[serde(rename = "done")]
    pub(crate) completed_job_count: i32,
    /// Whether a restore has installed all its data.
    #[serde(rename = "restored")]
    pub(crate) is_restored: bool,
    pub(crate) outcome: Option<OperationOutcome>,
}

/// The success or error message of a completed operation.
pub(crate) type OperationOutcome = Result<String, String>;

/// A DatabaseOperation for one group, stored in [`labels::REQUEST`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OperationRequest {
    /// The operation's UID.
    pub(crate) id: String,
    /// The time at which an incomplete operation fails.
    pub(crate) deadline: Timestamp,
    /// The DatabaseOperation's spec.
    pub(crate) spec: OperationSpec,
}

/// KubeBlocks' component phases, two for a degraded group, and `Unknown` for a member whose status
/// is not available.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ComponentPhase {
    Creating,
    Running,
    Updating,
    Stopping,
    Stopped,
    Failed,
    Abnormal,
    /// No pod accepts writes.
    NoLeader,
    /// The group has a leader, but the loss of one more pod would stop it.
    NoRedundancy,
    #[default]
    Unknown,
}

crate::api::impl_display_as_serialized!(ComponentPhase);

/// The status of one component on one member, stored in [`labels::STATUS`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaGroupStatus {
    /// The StatefulSet generation and spec digest that this status describes.
    #[serde(rename = "basis", skip_serializing_if = "is_default")]
    pub(super) observed_version: String,
    /// The component's name.
    pub(crate) name: String,
    /// The component's phase.
    pub(crate) phase: ComponentPhase,
    /// Whether every pod is updated, configured and healthy, and there is exactly one leader.
    pub(crate) ready: bool,
    /// The desired number of pods.
    pub(crate) replicas: i32,
    /// The number of ready pods.
    pub(crate) ready_replicas: i32,
    /// The ready pods that have a role, the leader first.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pods: Vec<InstanceStatus>,
    /// The unit of each pod's `lag`: `bytes` or `entries`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) lag_unit: String,
    /// What the leader's backup agent last reported.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) backup: Option<BackupReport>,
    /// The PVCs of pods that scaling removed.
    #[serde(rename = "keptClaims", skip_serializing_if = "is_default")]
    pub(crate) retained_pvcs: Vec<String>,
    /// The current activity or error.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) message: String,
}

/// A pod and its role.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct InstanceStatus {
    pub(crate) name: String,
    pub(crate) role: String,
    pub(crate) access_mode: AccessMode,
    /// How much of what the leader had one probe earlier this follower has not applied.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) lag: Option<u64>,
}

/// The content of the file in which a pod's backup agent reports its progress.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct BackupReport {
    /// The completion time of the last backup.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) last_backup_time: Option<Timestamp>,
    /// The time up to which the archive contains every write.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) archived_until: Option<Timestamp>,
    /// Why archiving or the last backup failed.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) error: String,
}

/// Returns `None` if `object` has no annotation `key`.
fn decode_annotation<T: DeserializeOwned>(
    object: &Value,
    key: &str,
) -> Result<Option<T>, DecodeError> {
    object
        .get_annotation(key)
        .map(serde_json::from_str)
        .transpose()
        .map_err(|error| DecodeError::new(object.to_key(), format!("annotation {key}"), &error))
}
