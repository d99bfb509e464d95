//! What one scheduling takes from other templates, and what it records for them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::api::binding::{TargetCluster, WorkloadGroups};
use crate::api::object::ObjectKey;
use crate::propagation::interpreter::WorkloadRequirements;
use crate::propagation::plan::{PlanContext, PlanInput};
use crate::propagation::scheduler::capacity::CapacityReservation;
use crate::propagation::scheduler::{
    PeerConstraints, ScheduleError, ScheduleRequest, ScheduleResult,
};

pub(super) fn build_constraints(
    context: &PlanContext,
    template: &ObjectKey,
    groups: &WorkloadGroups,
) -> PeerConstraints {
    let list_clusters = |get_group: fn(&WorkloadGroups) -> &Option<String>| match get_group(groups)
    {
        None => BTreeSet::new(),
        group => context
            .peers
            .list_group_clusters(template, |other| get_group(other) == group),
    };
    PeerConstraints {
        required_clusters: list_clusters(|groups| &groups.affinity),
        avoided_clusters: list_clusters(|groups| &groups.anti_affinity),
        saturated_clusters: Vec::new(),
        reservations: context.reservations.clone(),
    }
}

/// Calls `schedule` with the strictest variant of `request` that succeeds.
pub(super) fn schedule_with_fallbacks(
    request: &ScheduleRequest,
    replica_limits: &BTreeMap<String, i64>,
    mut schedule: impl FnMut(&ScheduleRequest) -> Result<ScheduleResult, ScheduleError>,
) -> Result<ScheduleResult, ScheduleError> {
    // Unschedulable replicas move only if another cluster has capacity for them.
    if !replica_limits.is_empty() && request.placement.requires_capacity() {
        let mut previous = request.previous.clone();
        for target in &mut previous.clusters {
            if let Some(limit) = replica_limits.get(&target.name) {
                target.replicas = target.replicas.min(Some((*limit).max(0)));
            }
        }
        let peers = PeerConstraints {
            saturated_clusters: replica_limits.keys().cloned().collect(),
            ..request.peers.clone()
        };
        if let Ok(result) = schedule(&ScheduleRequest {
            previous: &previous,
            peers: &peers,
            ..*request
        }) {
            return Ok(result);
        }
    }
    let result = schedule(request);
    // One template of a group must leave its clusters first, or none could fail over.
    let required_clusters = &request.peers.required_clusters;
    let is_with_group = request
        .previous
        .clusters
        .iter()
        .any(|target| required_clusters.contains(&target.name));
    if matches!(result, Err(ScheduleError::NoFeasibleCluster(_))) && is_with_group {
        let peers = PeerConstraints {
            required_clusters: BTreeSet::new(),
            ..request.peers.clone()
        };
        return schedule(&ScheduleRequest {
            peers: &peers,
            ..*request
        });
    }
    result
}

/// The replicas that `targets` add to `previous`, on the clusters whose capacity is tracked.
pub(super) fn reserve_added_replicas(
    context: &PlanContext,
    input: &PlanInput<'_>,
    workload: &WorkloadRequirements,
    [previous, targets]: [&[TargetCluster]; 2],
) -> Option<Arc<CapacityReservation>> {
    let get_replicas = |target: &TargetCluster| target.replicas.unwrap_or(workload.replicas);
    let compute_addition = |target: &TargetCluster| {
        context.get_cluster(&target.name)?.free_resources.as_ref()?;
        let index = previous.binary_search_by(|other| other.name.cmp(&target.name));
        let added = get_replicas(target) - index.map_or(0, |index| get_replicas(&previous[index]));
        (added > 0).then(|| (target.name.clone(), added))
    };
    let added_replicas: Vec<_> = targets.iter().filter_map(compute_addition).collect();
    (!added_replicas.is_empty()).then(|| {
        let template = input.template.key.clone();
        Arc::new(CapacityReservation {
            template,
            workload: workload.clone(),
            added_replicas,
            scheduled_at: input.now,
        })
    })
}

pub(super) fn read_pod_labels(object: &Value) -> BTreeMap<String, String> {
    BTreeMap::deserialize(&object["spec"]["template"]["metadata"]["labels"]).unwrap_or_default()
}
