//! DatabaseOperation: one switchover, restart, backup or restore of a database, on some or all of
//! its members.

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::object::ObjectExt;
use super::{DecodeError, FieldError, ValidationErrors, decode_field_strictly, is_default};

/// The operation to run. The spec is immutable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OperationSpec {
    /// The name of the database, in the operation's namespace.
    pub(crate) database: String,
    /// The operation type.
    #[serde(rename = "type")]
    pub(crate) type_: OperationType,
    /// The member clusters to run on. Empty means all target clusters of the database.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) clusters: Vec<String>,
    /// The component to operate on. Empty means all components that support the operation.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) component: String,
    /// For Switchover: the pod that becomes the leader. Empty means any healthy follower.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) candidate: String,
    /// For Backup and Restore: the backup's name, which is unique within a namespace of a member
    /// cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) backup: String,
    /// For Backup: the backup method. The default is Job if the ClusterDefinition has a backup
    /// command, and otherwise Snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) method: Option<BackupMethod>,
    /// For Restore: allows existing data to be replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) overwrite: bool,
    /// The timeout, measured from the operation's creation. The default is 600 for Switchover, and
    /// otherwise 3600.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1, max = 604800))]
    pub(crate) timeout_seconds: Option<i32>,
}

/// The type of a database operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum OperationType {
    /// Transfers leadership to another pod.
    #[default]
    Switchover,
    /// Replaces every pod, in the order of an update.
    Restart,
    /// Backs up the data.
    Backup,
    /// Replaces the data with a backup.
    Restore,
}

/// The method of a backup.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
pub(crate) enum BackupMethod {
    /// Run the ClusterDefinition's backup command, which writes to a PVC
    Job,
    /// Create a VolumeSnapshot of each PVC
    Snapshot,
}

impl OperationSpec {
    /// Decodes and validates the spec of a DatabaseOperation.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        use OperationType::{Backup, Restore, Switchover};
        let spec: Self = decode_field_strictly(object, "spec")?;
        let fields = [
            ("candidate", !spec.candidate.is_empty(), &[Switchover][..]),
            ("backup", !spec.backup.is_empty(), &[Backup, Restore]),
            ("method", spec.method.is_some(), &[Backup]),
            ("overwrite", spec.overwrite, &[Restore]),
        ];
        let inapplicable_fields = fields
            .iter()
            .filter(|(_, is_set, types)| *is_set && !types.contains(&spec.type_));
        let mut errors: Vec<_> = inapplicable_fields
            .map(|(field, ..)| {
                FieldError::new(
                    format!("spec.{field}"),
                    format!("does not apply to a {}", spec.type_),
                )
            })
            .collect();
        if matches!(spec.type_, Backup | Restore) && spec.backup.is_empty() {
            errors.push(FieldError::new(
                "spec.backup",
                "is required for Backup and Restore",
            ));
        }
        ValidationErrors::ensure_empty(errors).map(|()| spec)
    }

    /// Returns `timeoutSeconds`, or the default for the operation type.
    pub(crate) fn get_timeout(&self) -> SignedDuration {
        let default = if self.type_ == OperationType::Switchover {
            600
        } else {
            3600
        };
        SignedDuration::from_secs(self.timeout_seconds.unwrap_or(default).into())
    }
}

/// The progress of a database operation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct OperationStatus {
    /// The overall phase. Succeeded only if the operation succeeded on every member cluster.
    pub(crate) phase: OperationPhase,
    /// The cause of a failure.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) message: String,
    /// The time at which the operation finished on the last member cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) finished_at: Option<Timestamp>,
    /// The status on each member cluster. The list of clusters is fixed when the operation starts.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) members: Vec<MemberOperationStatus>,
}

impl OperationStatus {
    /// Decodes the status of a DatabaseOperation. An operation without a status is Pending.
    pub(crate) fn from_object(object: &Value) -> Result<Self, DecodeError> {
        Option::<Self>::deserialize(&object["status"])
            .map(Option::unwrap_or_default)
            .map_err(|error| DecodeError::new(object.to_key(), "status", &error))
    }

    /// Whether the operation is Pending, or has not finished on `cluster`.
    pub(crate) fn is_unfinished_on_cluster(&self, cluster: &str) -> bool {
        let is_unfinished = |member: &MemberOperationStatus| {
            member.cluster == cluster && !member.phase.is_terminal()
        };
        self.phase == OperationPhase::Pending || self.members.iter().any(is_unfinished)
    }
}

/// The progress of an operation on one member cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct MemberOperationStatus {
    /// The name of the member cluster.
    pub(crate) cluster: String,
    /// The phase on this cluster.
    pub(crate) phase: OperationPhase,
    /// The observed result, or the cause of a failure.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) message: String,
}

/// The phase of a database operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum OperationPhase {
    /// The hub has not processed the operation yet.
    #[default]
    Pending,
    /// The operation is running, or is queued behind another operation.
    Running,
    /// The expected result was observed.
    Succeeded,
    /// The operation was rejected, failed or timed out.
    Failed,
}

impl OperationPhase {
    /// Whether the phase is Succeeded or Failed.
    pub(crate) fn is_terminal(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

crate::api::impl_display_as_serialized!(OperationType, OperationPhase);

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn operation_spec_rejects_fields_of_other_operation_types() {
        let spec = json!({"spec": {"database": "a", "type": "Backup", "overwrite": true}});
        assert_eq!(
            OperationSpec::from_object(&spec).unwrap_err().to_string(),
            "spec.overwrite: does not apply to a Backup; spec.backup: is required for Backup and \
             Restore"
        );
    }
}
