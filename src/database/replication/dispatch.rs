//! Selects the members and replica groups of a DatabaseOperation, and orders concurrent operations.

use serde_json::Value;

use super::group::parse_ordinal;
use crate::api::DecodeError;
use crate::api::object::ObjectExt;
use crate::api::operation::{BackupMethod, OperationSpec, OperationStatus, OperationType};
use crate::database::render::{ActionKind, ReplicaGroupSpec};

/// The fields that determine when a DatabaseOperation may start.
#[derive(Clone, Debug)]
pub(crate) struct QueuedOperation {
    pub(crate) uid: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) status: OperationStatus,
    database: String,
    /// RFC 3339 in UTC, so text order is time order.
    created_at: String,
}

impl QueuedOperation {
    pub(crate) fn from_object(object: &Value) -> Result<Self, DecodeError> {
        Ok(Self {
            uid: object.get_metadata_field("uid").to_owned(),
            namespace: object.namespace().to_owned(),
            name: object.name().to_owned(),
            status: OperationStatus::from_object(object)?,
            database: object["spec"]["database"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
            created_at: object.get_metadata_field("creationTimestamp").to_owned(),
        })
    }

    fn get_sort_key(&self) -> (&str, &str) {
        (&self.created_at, &self.name)
    }

    /// Returns the oldest of `operations` that must finish on `cluster` before this one starts.
    /// That is an older operation, or the one with `running_uid`, whose request the group has.
    pub(crate) fn find_predecessor<'a>(
        &self,
        operations: impl IntoIterator<Item = &'a Self>,
        cluster: &str,
        running_uid: Option<&str>,
    ) -> Option<&'a Self> {
        let is_predecessor = |other: &&Self| {
            other.namespace == self.namespace
                && other.database == self.database
                && (other.get_sort_key() < self.get_sort_key() || running_uid == Some(&other.uid))
                && other.status.is_unfinished_on_cluster(cluster)
        };
        operations
            .into_iter()
            .filter(is_predecessor)
            .min_by_key(|other| other.get_sort_key())
    }
}

/// Returns those of the database's `target_clusters` that `operation` selects.
pub(crate) fn select_operation_members(
    operation: &OperationSpec,
    target_clusters: &[&str],
) -> Result<Vec<String>, String> {
    let database = &operation.database;
    if target_clusters.is_empty() {
        return Err(format!(
            "database {database} is not scheduled to any member"
        ));
    }
    let is_target = |cluster: &&String| target_clusters.contains(&cluster.as_str());
    if let Some(cluster) = operation
        .clusters
        .iter()
        .find(|cluster| !is_target(cluster))
    {
        return Err(format!(
            "database {database} is not on member {cluster:?}, but on {}",
            target_clusters.join(", ")
        ));
    }
    let clusters = target_clusters.iter().map(|cluster| (*cluster).to_owned());
    Ok(clusters
        .filter(|cluster| operation.clusters.is_empty() || operation.clusters.contains(cluster))
        .collect())
}

/// Returns the indices of the `groups` that `operation` selects.
pub(crate) fn select_operation_groups(
    operation: &OperationSpec,
    groups: &[ReplicaGroupSpec],
) -> Result<Vec<usize>, String> {
    let is_selected = |index: &usize| match operation.component.as_str() {
        // A single group is always selected, since it reports a more specific error.
        "" => groups.len() == 1 || is_operation_applicable(operation, &groups[*index]),
        component => component == groups[*index].component,
    };
    let indices: Vec<_> = (0..groups.len()).filter(is_selected).collect();
    if !indices.is_empty() {
        return Ok(indices);
    }
    let database = &operation.database;
    Err(match operation.component.as_str() {
        "" => format!(
            "no component of database {database} supports this {}",
            operation.type_
        ),
        component => format!("component {component:?} not found in database {database}"),
    })
}

/// Whether an `operation` that names no component applies to `group`.
fn is_operation_applicable(operation: &OperationSpec, group: &ReplicaGroupSpec) -> bool {
    match operation.type_ {
        OperationType::Switchover if operation.candidate.is_empty() => group.can_switch_over(),
        OperationType::Switchover => {
            let prefix = format!("{}-{}", group.database, group.component);
            parse_ordinal(&prefix, &operation.candidate).is_some()
        }
        OperationType::Restart => true,
        OperationType::Backup if operation.method == Some(BackupMethod::Job) => {
            group.has_action(ActionKind::Backup)
        }
        OperationType::Backup | OperationType::Restore => !group.volumes.is_empty(),
    }
}
