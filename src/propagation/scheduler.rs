//! The scheduler: matches a propagation policy to a template, selects its target clusters, and
//! assigns replicas to them.
//!
//! ```text
//! for each affinity term: reuse a valid assignment, or filter -> spread -> assign replicas
//! ```

mod assign_replicas;
pub(crate) mod capacity;
mod explain;
mod failover;
mod filter;
mod policy_match;
mod schedule;
mod spread;
mod taints;
mod webster;

use std::collections::BTreeSet;
use std::sync::Arc;

use self::capacity::ReservationLedger;
pub(crate) use self::explain::{ClusterDecision, explain_schedule};
pub(crate) use self::failover::{
    ClusterEviction, EvictionCandidate, compute_evictions, is_majority_ready,
};
pub use self::policy_match::{CompiledPropagationPolicy, PropagationPolicyIndex};
pub use self::schedule::schedule_template;
pub(crate) use self::taints::{compute_desired_taints, format_taint, get_toleration_seconds};
pub(crate) use self::webster::split_completions;
use crate::api::binding::TargetCluster;
use crate::api::object::SelectorTarget;
use crate::api::propagation::Placement;
use crate::propagation::interpreter::WorkloadRequirements;

/// The target clusters of a template.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScheduleResult {
    /// Sorted by name.
    pub clusters: Vec<TargetCluster>,
    /// The selected term of `clusterAffinities`; empty if the placement has none.
    pub(crate) affinity_name: String,
}

/// The inputs for scheduling one template.
#[derive(Clone, Copy, Debug)]
pub struct ScheduleRequest<'a> {
    /// The placement of the matched policy.
    pub placement: &'a Placement,
    /// The template's type, namespace, name and labels.
    pub target: SelectorTarget<'a>,
    /// The template's replicas and requests; `None` for a kind without replicas.
    pub workload: Option<&'a WorkloadRequirements>,
    /// The current target clusters.
    pub previous: &'a ScheduleResult,
    /// Whether `placement` differs from the one that produced `previous`.
    pub is_placement_changed: bool,
    /// Whether a rebalance was requested, so that the clusters in `previous` are not preferred.
    pub is_rebalance: bool,
    /// The clusters that the template is being evicted from, which are never selected.
    pub evicted_clusters: &'a [String],
    /// What other templates imply for this one.
    pub peers: &'a PeerConstraints,
}

/// The constraints on a placement that do not come from its policy or the clusters.
#[derive(Clone, Debug, Default)]
pub struct PeerConstraints {
    /// If not empty, a new target must be one of these clusters of its affinity group.
    pub(crate) required_clusters: BTreeSet<String>,
    /// The clusters of its anti-affinity group.
    pub(crate) avoided_clusters: BTreeSet<String>,
    /// The clusters that could not schedule their replicas, and so get no more.
    pub(crate) saturated_clusters: Vec<String>,
    pub(crate) reservations: Arc<ReservationLedger>,
}

/// A scheduling failure. The caller should keep the previous targets.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScheduleError {
    /// Too few clusters satisfy the affinity, tolerations and spread constraints.
    #[error("{0}")]
    NoFeasibleCluster(String),
    /// The feasible clusters have too little capacity, or have not reported it yet.
    #[error("{0}")]
    InsufficientCapacity(String),
}

#[cfg(test)]
mod tests;
