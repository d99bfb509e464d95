//! PropagationPolicy and ClusterPropagationPolicy: select resource templates and their target
//! clusters.

mod placement;
mod scheduling_hints;
mod validation;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::placement::*;
pub(crate) use self::scheduling_hints::*;
use super::is_default;
use super::selector::ResourceSelector;

/// The only supported `schedulerName`.
pub(crate) const DEFAULT_SCHEDULER: &str = "default-scheduler";

/// Selects resource templates, and defines their target clusters and propagation options.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PropagationSpec {
    /// The templates to propagate. A template must match at least one selector.
    #[schemars(length(min = 1))]
    pub(crate) resource_selectors: Vec<ResourceSelector>,
    /// The target clusters and their replica assignment. Empty means every cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub placement: Placement,
    /// If several policies match a template, the one with the highest priority claims it.
    #[serde(default)]
    pub(crate) priority: i32,
    /// Whether this policy preempts templates that a lower-priority policy has claimed.
    #[serde(default)]
    pub(crate) preemption: PreemptionBehavior,
    /// Also propagates the objects that a template references, such as a pod's ConfigMaps and
    /// Secrets.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) propagate_deps: bool,
    /// Accepted and ignored, as in Karmada: use `propagateDeps`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) association: bool,
    /// The names of override policies that must exist before any template is claimed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) dependent_overrides: Vec<String>,
    /// Only `default-scheduler` is supported.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) scheduler_name: String,
    /// The conditions and purge mode for failover to another cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) failover: Option<FailoverBehavior>,
    /// The behavior when a member cluster already has an unmanaged object with the same name.
    #[serde(default)]
    pub(crate) conflict_resolution: ConflictResolution,
    /// Lazy defers changes to this policy until each template is next updated.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) activation_preference: Option<ActivationPreference>,
    /// Suspends writes and deletions on member clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) suspension: Option<DispatchSuspension>,
    /// Retains the member objects when a template is deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) preserve_resources_on_deletion: bool,
    /// The order in which waiting templates are scheduled. Nothing is preempted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) schedule_priority: Option<SchedulePriority>,
}

impl PropagationSpec {
    /// Whether the policy adopts objects that already exist on a member.
    pub(crate) fn overwrites_existing_objects(&self) -> bool {
        self.conflict_resolution == ConflictResolution::Overwrite
    }

    /// Whether a policy change is deferred until each template's next update.
    pub(crate) fn is_lazy(&self) -> bool {
        self.activation_preference.is_some()
    }

    /// Whether a member object that stays unhealthy fails over to another cluster.
    pub(crate) fn has_application_failover(&self) -> bool {
        self.failover
            .as_ref()
            .is_some_and(|failover| failover.application.is_some())
    }

    /// Whether writes and deletions are suspended on `cluster`.
    pub(crate) fn is_cluster_suspended(&self, cluster: &str) -> bool {
        self.suspension.as_ref().is_some_and(|suspension| {
            suspension.dispatching
                || suspension
                    .dispatching_on_clusters
                    .cluster_names
                    .iter()
                    .any(|name| name == cluster)
        })
    }
}

/// Whether a policy preempts templates from lower-priority policies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum PreemptionBehavior {
    /// The policy preempts. Every resource selector requires a name.
    Always,
    /// The policy claims only unclaimed templates.
    #[default]
    Never,
}

/// The behavior when a member cluster already has an unmanaged object with the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConflictResolution {
    /// Report a conflict, and do not modify the object.
    #[default]
    Abort,
    /// Adopt the object.
    Overwrite,
}

/// Defers the time at which a policy change takes effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ActivationPreference {
    /// The change takes effect at each template's next update.
    Lazy,
}

/// The clusters on which writes and deletions are suspended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DispatchSuspension {
    /// Suspends dispatching to every cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) dispatching: bool,
    /// Suspends dispatching to the listed clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) dispatching_on_clusters: SuspendedClusters,
}

/// The clusters to which dispatching is suspended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SuspendedClusters {
    /// The cluster names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cluster_names: Vec<String>,
}

/// The conditions and purge mode for failover to another cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct FailoverBehavior {
    /// Failover of a member object that stays unhealthy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) application: Option<ApplicationFailover>,
    /// Eviction from a cluster with a NoExecute taint.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cluster: Option<ClusterFailover>,
}

/// Failover of a member object that stays unhealthy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ApplicationFailover {
    /// The conditions that trigger failover.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) decision_conditions: DecisionConditions,
    /// When the evicted object is deleted.
    #[serde(default)]
    pub(crate) purge_mode: PurgeMode,
    /// Accepted with graceful purging and ignored: the evicted object is deleted only after its
    /// replacement is healthy.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1))]
    pub(crate) grace_period_seconds: Option<i32>,
    /// Status fields that become labels of the new member object.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) state_preservation: Option<StatePreservation>,
}

/// The conditions that trigger failover of an unhealthy member object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DecisionConditions {
    /// The number of seconds that the object may stay unhealthy. The default is 300.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 0))]
    pub(crate) toleration_seconds: Option<i32>,
}

/// Eviction from a cluster with a NoExecute taint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClusterFailover {
    /// When the evicted object is deleted: Directly or Gracefully.
    #[serde(default)]
    #[schemars(extend("enum" = ["Directly", "Gracefully"]))]
    pub(crate) purge_mode: PurgeMode,
    /// Status fields that become labels of the new member object.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) state_preservation: Option<StatePreservation>,
}

/// When an evicted member object is deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum PurgeMode {
    /// Immediately.
    #[serde(alias = "Immediately")]
    Directly,
    /// After its replacement is healthy.
    #[default]
    #[serde(alias = "Graciously")]
    Gracefully,
    /// The hub never deletes it.
    Never,
}

// Implemented manually, because a derived schema omits the legacy aliases.
impl JsonSchema for PurgeMode {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "PurgeMode".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({
            "type": "string",
            "enum": ["Directly", "Gracefully", "Never", "Immediately", "Graciously"],
        })
    }
}
