//! Detects a group that has no leader, or that would not survive the loss of its leader.

use super::group::{DatabaseInstance, ObservedReplicaGroup, RoleProbeError};
use super::result::ReconcileResult;
use super::state::ComponentPhase;
use crate::database::render::{ActionKind, WorkloadType};

/// The termination message with which a start script refuses to replace lost data.
const DATA_LOST_MESSAGE: &str = "DataLost";

/// Returns the reason if a healthy follower reports that it receives nothing from the leader.
pub(super) fn find_replication_failure(group: &ObservedReplicaGroup) -> Option<String> {
    let mut instances = group.instances.iter();
    instances
        .find(|instance| group.is_instance_healthy(instance) && instance.report.is_disconnected)
        .map(|instance| format!("{} is not replicating from the leader", instance.name()))
}

/// Returns the remedy if the start script of `instance` found its only volume empty.
pub(super) fn find_data_loss(instance: &DatabaseInstance) -> Option<String> {
    let statuses = instance.pod.status.container_statuses.iter();
    let has_lost_data = statuses
        .flat_map(|status| [&status.state, &status.last_state])
        .filter_map(|state| state.terminated.message.as_deref())
        .any(|message| message.trim() == DATA_LOST_MESSAGE);
    (has_lost_data && !instance.is_ready && !instance.is_role_confirmed).then(|| {
        format!(
            "the data of {} is lost, and no other pod has a copy; restore a backup, or delete \
             the database and create it again",
            instance.name()
        )
    })
}

/// Returns `NoLeader` or `NoRedundancy`, unless the operator itself has caused that condition.
pub(super) fn find_degraded_phase(
    group: &ObservedReplicaGroup,
    result: &ReconcileResult,
) -> Option<ComponentPhase> {
    let state = &group.state;
    let is_switching_over = state.action_job.as_ref().is_some_and(|action_job| {
        action_job.action == ActionKind::Switchover && action_job.failure.is_none()
    });
    if !group.has_leader_role()
        || !state.has_been_ready
        || group.spec.replicas == 0
        || state.stop_reason.is_some()
        || is_switching_over
    {
        return None;
    }
    // A failed exec request does not prove that the server has failed.
    let is_serving = |instance: &DatabaseInstance| {
        instance.is_ready
            && instance.role.is_some()
            && instance.probe_error != Some(RoleProbeError::NoResponse)
    };
    let serving_instances = || group.instances.iter().filter(|pod| is_serving(pod));
    if !serving_instances().any(DatabaseInstance::is_leader) {
        return Some(ComponentPhase::NoLeader);
    }
    let voter_count = serving_instances()
        .filter(|instance| instance.is_voter() && !instance.report.is_disconnected)
        .count();
    let member_count = usize::try_from(state.member_count).unwrap_or_default();
    let required_count = match group.spec.workload_type {
        WorkloadType::Consensus => member_count / 2 + 1,
        _ => 1,
    };
    // A group that is too small for redundancy has not lost any.
    let is_at_minimum = voter_count <= required_count && voter_count < member_count;
    (is_at_minimum && result.activity.is_none()).then_some(ComponentPhase::NoRedundancy)
}
