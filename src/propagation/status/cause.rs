//! Messages that explain why a member object is unhealthy, or why its eviction is pending.

use std::collections::BTreeSet;

use super::{ClusterSyncStatus, PropagationStatus};
use crate::api::binding::{RemovalAction, ResourceBinding, SyncState};
use crate::api::health::{ObservedStatus, ResourceHealth};
use crate::api::object::{as_items, format_truncated_list};
use crate::propagation::plan::{DrainBlocker, PlanContext};

const MAX_CLUSTER_NAMES: usize = 5;

/// The cause of bad health in `observed_status`, to store in a binding. It has no replica counts,
/// since each change of a count would cause a status write.
pub(crate) fn find_stable_cause(observed_status: &ObservedStatus) -> Option<&str> {
    let has_load_balancer = observed_status
        .status
        .as_ref()
        .is_some_and(|status| status.get("loadBalancer").is_some());
    let addresses = observed_status
        .status
        .iter()
        .flat_map(|status| as_items(&status["loadBalancer"]["ingress"]));
    let lacks_address = observed_status.health == ResourceHealth::Unhealthy
        && has_load_balancer
        && addresses.count() == 0;
    observed_status
        .health_error
        .as_deref()
        .or(lacks_address.then_some("the load balancer has no address"))
}

/// Explains why a wave does not count `observed_status` as healthy.
pub(crate) fn describe_unhealthy_status(observed_status: &ObservedStatus) -> String {
    let status = observed_status
        .status
        .as_ref()
        .unwrap_or(&serde_json::Value::Null);
    if let Some(cause) = find_stable_cause(observed_status).or_else(|| status["message"].as_str()) {
        return cause.to_owned();
    }
    if !observed_status.is_generation_observed {
        return "the object's controller has not observed the current generation".to_owned();
    }
    let get_count = |fields: [&str; 2]| fields.into_iter().find_map(|field| status[field].as_i64());
    let Some(total) = get_count(["replicas", "desiredNumberScheduled"]) else {
        return status["phase"].as_str().map_or_else(
            || "not healthy".to_owned(),
            |phase| format!("phase is {phase}"),
        );
    };
    let available = get_count(["availableReplicas", "numberAvailable"]).unwrap_or(0);
    let updated = get_count(["updatedReplicas", "updatedNumberScheduled"]);
    let updated = updated
        .map(|count| format!(", {count} updated"))
        .unwrap_or_default();
    format!("{available}/{total} replicas available{updated}")
}

impl PropagationStatus {
    /// Sets the message of each of `cluster_statuses` whose cluster has a pending graceful
    /// eviction.
    pub(super) fn describe_evictions(
        &self,
        context: &PlanContext,
        binding: &ResourceBinding,
        cluster_statuses: &mut [(&str, ClusterSyncStatus)],
    ) {
        let drains = binding
            .spec
            .pending_removals
            .iter()
            .filter(|removal| removal.decision.action == RemovalAction::Drain);
        let drains = drains.filter(|removal| removal.decision.reason.is_eviction());
        let evicted_clusters: BTreeSet<&str> = drains
            .flat_map(|removal| &removal.clusters)
            .map(String::as_str)
            .collect();
        if evicted_clusters.is_empty() {
            return;
        }
        let is_healthy = |target_cluster: &&str| {
            let index =
                cluster_statuses.binary_search_by_key(target_cluster, |(cluster, _)| cluster);
            index.is_ok_and(|index| {
                let (_, sync_status) = &cluster_statuses[index];
                sync_status.health == ResourceHealth::Healthy && !sync_status.state.is_error()
            })
        };
        let unhealthy_clusters: Vec<&str> = binding
            .spec
            .list_target_clusters()
            .into_iter()
            .filter(|target_cluster| !is_healthy(target_cluster))
            .collect();
        let cause = match self.drain.as_ref().and_then(|drain| drain.blocker.as_ref()) {
            _ if !unhealthy_clusters.is_empty() => {
                format!(
                    "the replacement on {} is not healthy",
                    format_truncated_list(unhealthy_clusters.iter(), MAX_CLUSTER_NAMES)
                )
            }
            Some(DrainBlocker::Unreplaced(workload)) => {
                format!("{workload} has no healthy replacement")
            }
            Some(DrainBlocker::Present(workload)) => {
                format!("{workload} has not been evicted from the cluster")
            }
            None => return,
        };
        let policy = binding
            .get_policy_key()
            .and_then(|key| context.propagation_policies.get(&key));
        for (cluster, sync_status) in cluster_statuses
            .iter_mut()
            .filter(|(cluster, _)| evicted_clusters.contains(cluster))
        {
            if sync_status.state == SyncState::Suspended
                && policy.is_none_or(|policy| !policy.spec.is_cluster_suspended(cluster))
            {
                sync_status.message = format!("eviction pending: {cause}");
            }
        }
    }
}
