//! Rollout: the revision of a workload that each cluster runs. The hub creates one for each
//! workload that a rollout policy selects, or one for a policy with `grouping: Policy`, and stores
//! its status before it updates any member.

mod list;
mod summary;

use std::sync::Arc;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::list::{ListEntry, PageLayout, TemplateList};
pub(crate) use self::summary::{ANY_NAMESPACE, KindSummary};
use super::binding::{ObjectMetadata, ObjectRef, PolicyRef};
use super::decode::get_decode_error;
use super::{CLUSTER_ROLLOUT_POLICY, DecodeError, ROLLOUT, ROLLOUT_POLICY, is_default, labels};
use crate::api::binding::TargetCluster;
use crate::api::object::{ObjectExt, ObjectKey};

/// A decoded Rollout.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub(crate) struct Rollout {
    /// The Rollout's own metadata.
    pub(crate) metadata: ObjectMetadata,
    /// The user's pause, approval, retry and undo requests.
    pub(crate) spec: RolloutSpec,
    /// The progress of the rollout.
    #[serde(default)]
    pub(crate) status: RolloutStatus,
}

impl Rollout {
    /// Decodes a stored Rollout, without resolving its pages.
    pub(crate) fn from_object(object: &Value) -> Result<Self, DecodeError> {
        if let Some(error) = get_decode_error(object) {
            return Err(DecodeError::from_cause(
                object.to_key(),
                error.field,
                error.message,
            ));
        }
        Self::deserialize(object)
            .map_err(|cause| DecodeError::new(object.to_key(), "spec or status", &cause))
    }

    /// Returns the namespace that stores the Rollouts of templates in `namespace`: the system
    /// namespace for cluster-scoped templates.
    pub(crate) fn get_storage_namespace(namespace: &str) -> &str {
        if namespace.is_empty() {
            labels::SYSTEM_NAMESPACE
        } else {
            namespace
        }
    }

    /// Returns the only namespace whose templates this Rollout may reference. Empty for a
    /// cluster-scoped Rollout.
    pub(crate) fn get_template_namespace(&self) -> &str {
        Self::get_scope(&self.metadata.namespace)
    }

    /// The inverse of [`Self::get_storage_namespace`].
    pub(crate) fn get_scope(storage_namespace: &str) -> &str {
        if storage_namespace == labels::SYSTEM_NAMESPACE {
            ""
        } else {
            storage_namespace
        }
    }

    /// Returns the key of the template or policy that the Rollout is named after.
    pub(crate) fn get_root_key(&self) -> ObjectKey {
        self.spec.resource.to_key(self.get_template_namespace())
    }

    /// Iterates over the keys of the templates that roll out together.
    pub(crate) fn iter_template_keys(&self) -> impl Iterator<Item = ObjectKey> {
        self.status
            .objects
            .iter()
            .map(|object| resolve_template_key(object, self.get_template_namespace()))
    }

    /// Returns the key of the rollout policy, or `None` if the Rollout has no status yet.
    pub(crate) fn get_policy_key(&self) -> Option<ObjectKey> {
        let PolicyRef { kind, name } = &self.status.policy;
        [
            (ROLLOUT_POLICY, self.get_template_namespace()),
            (CLUSTER_ROLLOUT_POLICY, ""),
        ]
        .into_iter()
        .find(|(resource, _)| resource.kind == kind)
        .map(|(resource, namespace)| resource.build_key(namespace, name))
    }

    /// Builds the request body for a create or update.
    pub(crate) fn to_manifest(&self) -> Value {
        let ObjectMetadata {
            name,
            namespace,
            resource_version,
            ..
        } = &self.metadata;
        json!({
            "apiVersion": ROLLOUT.api_version,
            "kind": ROLLOUT.kind,
            "metadata": {"name": name, "namespace": namespace, "resourceVersion": resource_version},
            "spec": self.spec,
            "status": self.status,
        })
    }
}

/// Returns the key of the template that `object` references. `scope` is the Rollout's
/// [`Rollout::get_template_namespace`].
///
/// A cluster-scoped Rollout references a namespaced template as `NAMESPACE/NAME`. No other Rollout
/// can reference a template outside `scope`.
pub(crate) fn resolve_template_key(object: &ObjectRef, scope: &str) -> ObjectKey {
    match object.name.split_once('/').filter(|_| scope.is_empty()) {
        Some((namespace, name)) => {
            ObjectKey::new(&object.api_version, &object.kind, namespace, name)
        }
        None => object.to_key(scope),
    }
}

/// Whether [`resolve_template_key`] returns `template` for `object` and `scope`.
pub(crate) fn references_template(object: &ObjectRef, scope: &str, template: &ObjectKey) -> bool {
    let name = if scope.is_empty() {
        list::split_name(&object.name)
    } else {
        (scope, object.name.as_str())
    };
    name == (template.namespace(), template.name()) && list::has_kind(object, template)
}

/// The user's requests for a rollout, which `pennant rollout` sets.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RolloutSpec {
    /// The workload, or the policy under `grouping: Policy`.
    pub(crate) resource: ObjectRef,
    /// Whether the rollout is paused, so that every cluster keeps its current revision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) paused: bool,
    /// The waves that are approved to start.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) approved: WaveApprovals,
    /// The last retry or undo request.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) request: Option<RolloutRequest>,
}

/// The approved waves of one revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct WaveApprovals {
    /// The revision that the approvals apply to.
    pub(crate) revision: u64,
    /// The names of the approved waves.
    pub(crate) waves: Vec<String>,
}

/// A retry or undo request, which is processed once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct RolloutRequest {
    /// The request is processed if this is greater than `status.lastRequest`.
    pub(crate) id: u64,
    /// The requested action: Retry or Undo.
    #[serde(rename = "verb")]
    pub(crate) action: RolloutAction,
    /// The revision to retry, or to roll back to.
    pub(crate) revision: u64,
}

/// The action of a rollout request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum RolloutAction {
    /// Restarts a stopped revision from the first wave.
    Retry,
    /// Rolls back every cluster immediately.
    Undo,
}

/// The progress of a rollout. Revisions are numbered from 1, and 0 means none.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutStatus {
    /// The Rollout generation that this status describes.
    pub(crate) observed_generation: i64,
    /// The RolloutPolicy or ClusterRolloutPolicy.
    pub(crate) policy: PolicyRef,
    /// Whether that policy no longer selects the templates, so that only the failed revision is
    /// being withheld.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) policy_removed: bool,
    /// The templates that roll out together. In a ClusterRolloutPolicy's group, a name can be
    /// `NAMESPACE/NAME`.
    pub(crate) objects: TemplateList<ObjectRef>,
    /// The templates that were created since the stable revision. A rollback deletes their member
    /// objects.
    #[serde(skip_serializing_if = "TemplateList::is_empty")]
    pub(crate) created: TemplateList<ObjectRef>,
    /// The phase of the newest revision.
    pub(crate) phase: RolloutPhase,
    /// The condition that the rollout is waiting for, or the reason that it stopped.
    pub(crate) message: String,
    /// Whether the templates have changed again, and a new revision is pending.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) superseded: bool,
    /// The number of the newest revision.
    pub(crate) revision: u64,
    /// The number of the last revision that every cluster ran.
    pub(crate) stable: u64,
    /// The status of each wave, in order.
    pub(crate) waves: Vec<WaveStatus>,
    /// The stored revisions, oldest first.
    pub(crate) history: Vec<RolloutRevision>,
    /// The last replica assignment of each divided workload, for each replica total in a cluster's
    /// revision.
    #[serde(skip_serializing_if = "TemplateList::is_empty")]
    #[serde(rename = "divisions")]
    pub(crate) replica_distributions: TemplateList<ReplicaDistribution>,
    /// The lists that are stored in Secrets, because they are long.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) pages: StatusPages,
    /// The time up to which the deadlines and soaks were measured. The hub moves each deadline by
    /// any later time that it did not observe.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) observed_at: Option<Timestamp>,
    /// The reason that the hub cannot store a newer status.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) write_error: String,
    /// The id of the last processed request.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) last_request: u64,
    /// The reason that the last request was rejected.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "refusal")]
    pub(crate) request_error: String,
}

/// The ids of the lists that are stored in Secrets in the hub's namespace. Such a list is empty in
/// the status.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct StatusPages {
    /// The id of `objects`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) objects: String,
    /// The id of `created`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) created: String,
    /// The id of `divisions`.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "divisions")]
    pub(crate) replica_distributions: String,
    /// A summary of `objects`, with which a command finds the Rollout of a template.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) kinds: Vec<KindSummary>,
}

impl RolloutStatus {
    /// Finds the revision `number` in the history.
    pub(crate) fn find_revision(&self, number: u64) -> Option<&RolloutRevision> {
        self.history
            .iter()
            .find(|revision| revision.number == number)
    }

    /// Finds the last revision before `number` that completed every wave and was not undone.
    pub(crate) fn find_completed_revision_before(&self, number: u64) -> Option<u64> {
        let completed = self
            .history
            .iter()
            .filter(|revision| revision.outcome == RolloutPhase::Complete);
        completed
            .map(|revision| revision.number)
            .rfind(|candidate| *candidate < number)
    }

    /// Iterates over each cluster's name and status, in wave order.
    pub(crate) fn iter_cluster_statuses(
        &self,
    ) -> impl Iterator<Item = (&String, &ClusterRolloutStatus)> {
        let groups = self.waves.iter().flat_map(|wave| &wave.clusters);
        groups.flat_map(|group| group.names.iter().map(|name| (name, &group.status)))
    }

    /// Whether the revision `number` is the newest, the stable, or any cluster's current or
    /// fallback revision.
    pub(crate) fn references_revision(&self, number: u64) -> bool {
        let mut groups = self.waves.iter().flat_map(|wave| &wave.clusters);
        [self.revision, self.stable].contains(&number)
            || groups.any(|group| [group.status.revision, group.status.fallback].contains(&number))
    }
}

/// The phase or final outcome of a revision.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum RolloutPhase {
    /// The revision is rolling out through the waves.
    #[default]
    Progressing,
    /// The rollout is in progress but paused.
    Paused,
    /// The revision completed every wave.
    Complete,
    /// The revision failed or was undone, and the clusters were rolled back.
    RolledBack,
    /// The revision failed, and the clusters were not rolled back.
    Halted,
    /// A newer revision was created before this one completed every wave.
    Superseded,
}

impl RolloutPhase {
    /// Whether the phase is Progressing or Paused.
    pub(crate) fn is_in_progress(self) -> bool {
        matches!(self, Self::Progressing | Self::Paused)
    }

    /// Whether the revision failed or was undone.
    pub(crate) fn has_stopped(self) -> bool {
        matches!(self, Self::RolledBack | Self::Halted)
    }
}

/// The status of one wave for the newest revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WaveStatus {
    /// The wave's name in the policy.
    pub(crate) name: String,
    /// The wave's state.
    pub(crate) state: WaveState,
    /// The time since which all of the wave's clusters have been healthy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) healthy_since: Option<Timestamp>,
    /// The part of the soak that the hub had observed at `status.observedAt`, in seconds.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) soaked_seconds: u64,
    /// The wave's clusters, grouped by status.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) clusters: Vec<ClusterRolloutGroup>,
}

/// The state of a wave.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum WaveState {
    /// An earlier wave has not completed.
    #[default]
    Waiting,
    /// The wave is waiting for `pennant rollout approve`.
    AwaitingApproval,
    /// The wave is waiting for a maintenance window.
    AwaitingWindow,
    /// The wave's clusters are updating to the revision.
    Updating,
    /// The wave is healthy, and must remain healthy for its soak duration.
    Soaking,
    /// The wave completed.
    Done,
    /// More clusters failed than `maxFailures` allows.
    Failed,
    /// The wave's clusters were rolled back.
    RolledBack,
}

/// Clusters with the same rollout status.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ClusterRolloutGroup {
    /// The cluster names.
    pub(crate) names: Vec<String>,
    /// The status of each of these clusters.
    #[serde(flatten)]
    pub(crate) status: ClusterRolloutStatus,
}

/// The rollout status of a cluster.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub(crate) struct ClusterRolloutStatus {
    /// The cluster's rollout state.
    pub(crate) state: ClusterRolloutState,
    /// The cluster's desired revision.
    pub(crate) revision: u64,
    /// The revision that a rollback would restore on the cluster.
    pub(crate) fallback: u64,
    /// The time at which the cluster is marked Failed unless it is healthy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) deadline: Option<Timestamp>,
    /// The number of times that `deadline` was extended because the cluster became unhealthy again
    /// before its wave completed.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "reprieves")]
    pub(crate) deadline_extensions: u64,
    /// The reason that the cluster is not healthy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) message: String,
}

/// The rollout state of a cluster.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub(crate) enum ClusterRolloutState {
    /// The cluster is pinned to an earlier revision.
    #[default]
    Waiting,
    /// The revision changes nothing on the cluster, and no wave waits for it.
    Unchanged,
    /// The revision was dispatched to the cluster, which is not healthy yet.
    Updating,
    /// The cluster is healthy on the revision.
    Healthy,
    /// The cluster is not healthy, and its deadline has passed.
    Failed,
    /// An earlier revision was dispatched to the cluster, which is not healthy yet.
    RollingBack,
    /// The cluster was rolled back and is healthy.
    RolledBack,
    /// A member object is newer than the restored hub, and is not written. No deadline runs.
    Suspended,
}

/// One version of the rendered manifests of a rollout's templates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct RolloutRevision {
    /// The revision number, starting at 1.
    pub(crate) number: u64,
    /// The time at which the hub created the revision.
    pub(crate) created: Timestamp,
    /// A summary of the changes from the previous revision.
    pub(crate) change: String,
    /// The paths of the first few fields that differ from the previous revision.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) fields: Vec<String>,
    /// The field managers that last wrote the changed templates. Empty if only an override or a
    /// cluster changed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) managers: Vec<String>,
    /// The revision's phase or final outcome.
    pub(crate) outcome: RolloutPhase,
    /// The reason that the revision stopped.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) message: String,
    /// The snapshot of each template.
    pub(crate) objects: TemplateList<SnapshotRef>,
    /// The id of `objects`, if that list is stored in Secrets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) page: String,
}

/// A reference to the rendered manifests of one template, which are stored in Secrets in the hub's
/// namespace.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SnapshotRef {
    /// The template.
    #[serde(flatten)]
    pub(crate) object: ObjectRef,
    /// The snapshot id: a keyed hash of the rendered manifests.
    pub(crate) snapshot: String,
}

/// The replica assignment of a divided workload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ReplicaDistribution {
    /// The workload.
    #[serde(flatten)]
    pub(crate) object: ObjectRef,
    /// The number of replicas assigned to each cluster.
    pub(crate) shares: Arc<Vec<TargetCluster>>,
}

impl ListEntry for ObjectRef {
    fn object(&self) -> &ObjectRef {
        self
    }
}

impl ListEntry for SnapshotRef {
    fn object(&self) -> &ObjectRef {
        &self.object
    }
}

impl ListEntry for ReplicaDistribution {
    fn object(&self) -> &ObjectRef {
        &self.object
    }

    fn get_weight(&self) -> usize {
        1 + self.shares.len() / 2
    }
}

crate::api::impl_display_as_serialized!(RolloutPhase, WaveState, ClusterRolloutState);
