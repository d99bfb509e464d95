//! Explains why each cluster was selected or not, by observing a scheduler run.

use std::collections::HashMap;
use std::sync::Arc;

use super::ScheduleRequest;
use super::schedule::{SkipReason, schedule_request_with_observer};
use crate::api::cluster::Cluster;
use crate::api::propagation::ReplicaStrategy;

/// The scheduler's decision for one cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ClusterDecision {
    /// The Cluster's name.
    pub(crate) cluster: String,
    /// Whether the cluster is a target.
    pub(crate) is_selected: bool,
    /// The assigned replica count, if replicas are divided.
    pub(crate) replicas: Option<i64>,
    /// The human-readable reason for the decision.
    pub(crate) reason: String,
}

/// The decision for each of `clusters`, in the same order.
pub(crate) fn explain_schedule(
    request: &ScheduleRequest,
    clusters: &[Arc<Cluster>],
) -> Vec<ClusterDecision> {
    let mut skip_reasons = HashMap::new();
    let outcome = schedule_request_with_observer(request, clusters, &mut |cluster, skip_reason| {
        _ = skip_reasons.insert(cluster.name.clone(), skip_reason)
    });
    let terms = request.list_affinity_terms();
    let selected_term = outcome
        .as_ref()
        .ok()
        .and_then(|result| terms.iter().find(|term| term.name == result.affinity_name));
    let Some(term) = selected_term.or(terms.first()) else {
        return Vec::new();
    };
    let term_suffix = if term.name.is_empty() {
        String::new()
    } else {
        format!(" (affinity {})", term.name)
    };
    let build_decision = |cluster: &Arc<Cluster>| {
        let targets = outcome.as_ref().map_or(&[][..], |result| &result.clusters);
        let target = targets
            .binary_search_by(|target| target.name.cmp(&cluster.name))
            .ok()
            .map(|index| &targets[index]);
        let reason = match (
            request.filter_cluster(term, cluster, request.find_previous_target(cluster)),
            &outcome,
        ) {
            (Err(rejection), _) => request.describe_rejection(rejection, term, cluster),
            (Ok(_), Err(error)) => format!("the cluster is feasible, but {error}"),
            (Ok(tier), Ok(_)) if target.is_some() => describe_selection(request, tier),
            (Ok(_), Ok(_)) => {
                describe_skip_reason(skip_reasons.get(&cluster.name).copied()).to_owned()
            }
        };
        ClusterDecision {
            cluster: cluster.name.clone(),
            is_selected: target.is_some(),
            replicas: target.and_then(|target| target.replicas),
            reason: reason + &term_suffix,
        }
    };
    clusters.iter().map(build_decision).collect()
}

fn describe_selection(request: &ScheduleRequest, tier: usize) -> String {
    let description = if tier == 0 {
        "the cluster matches the placement".to_owned()
    } else {
        format!("the cluster matches overflow tier {tier}")
    };
    match request
        .get_divided_workload()
        .map(|_| request.placement.resolve_replica_strategy())
    {
        None | Some(ReplicaStrategy::Duplicated) => description,
        Some(ReplicaStrategy::Static([])) => {
            format!("{description}, and replicas are divided evenly")
        }
        Some(ReplicaStrategy::Static(_)) => {
            format!("{description}, and replicas are divided by weight")
        }
        Some(ReplicaStrategy::Dynamic) => {
            format!("{description}, and replicas are divided by available capacity")
        }
        Some(ReplicaStrategy::Aggregated) => {
            format!("{description}, and replicas are aggregated on the fewest clusters")
        }
    }
}

fn describe_skip_reason(skip_reason: Option<SkipReason>) -> &'static str {
    match skip_reason {
        Some(SkipReason::NoStaticWeight) => "no entry of staticWeightList matches the cluster",
        Some(SkipReason::SpreadConstraints) => {
            "spreadConstraints are satisfied without the cluster"
        }
        Some(SkipReason::NoCapacity) => "the cluster has insufficient capacity for one replica",
        Some(SkipReason::ZeroReplicas) => "the cluster is assigned 0 replicas",
        None => "the replicas are already assigned, and are reassigned only by a rebalance",
    }
}
