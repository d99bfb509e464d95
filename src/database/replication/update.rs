//! Replaces outdated pods in role order: followers, then a switchover, then the old leader.

use super::group::{DatabaseInstance, ObservedReplicaGroup};
use super::objects::ObservedObject;
use super::result::{Mutation, ReconcileResult};
use super::state::ActionTrigger;
use super::{action_job, configuration};
use crate::api;
use crate::database::render::cross_cluster::APPROVED_REVISION;
use crate::database::render::{ActionKind, UpdateStrategy};

/// Returns the instances that the operator must replace, in update order.
fn list_outdated_instances(group: &ObservedReplicaGroup) -> Vec<&DatabaseInstance> {
    let is_managed = group.spec.update_strategy.is_some() && group.is_generation_observed();
    let is_outdated = |instance: &&DatabaseInstance| {
        is_managed
            && !instance.is_updated
            && !instance.is_terminating
            && instance.ordinal < group.get_replicas()
    };
    let mut instances: Vec<_> = group.instances.iter().filter(is_outdated).collect();
    instances.sort_by_key(|instance| instance.get_update_priority());
    instances
}

fn replace_instances(
    group: &ObservedReplicaGroup,
    instances: &[&DatabaseInstance],
) -> ReconcileResult {
    let names: Vec<_> = instances.iter().map(|instance| instance.name()).collect();
    let mutations = instances
        .iter()
        .map(|instance| Mutation::delete_object(api::POD, &instance.pod))
        .collect();
    ReconcileResult {
        mutations,
        is_disruptive: true,
        ..ReconcileResult::new_in_progress(group, format!("replacing {}", names.join(", ")))
    }
}

/// Replaces outdated pods whose server is not running, which does not affect availability.
pub(crate) fn replace_stopped_instances(group: &ObservedReplicaGroup) -> Option<ReconcileResult> {
    let action_job = group.state.action_job.as_ref();
    let is_switching_over = action_job.is_some_and(|action_job| {
        action_job.action == ActionKind::Switchover && action_job.failure.is_none()
    });
    let stopped_instances: Vec<_> = list_outdated_instances(group)
        .into_iter()
        .filter(|instance| instance.started_at.is_none() && !instance.is_ready)
        .collect();
    (!stopped_instances.is_empty() && !is_switching_over)
        .then(|| replace_instances(group, &stopped_instances))
}

/// Returns `None` if no pod is outdated.
pub(crate) fn reconcile_update(group: &ObservedReplicaGroup) -> Option<ReconcileResult> {
    let outdated = list_outdated_instances(group);
    let first = *outdated.first()?;
    let excess_pod = group
        .instances
        .iter()
        .find(|instance| instance.ordinal >= group.get_replicas());
    let excess_pod =
        excess_pod.map(|instance| format!("waiting for {} to terminate", instance.name()));
    if let Some(reason) = group
        .find_unhealthy_reason(group.get_replicas())
        .or(excess_pod)
    {
        return Some(
            replace_unhealthy_instances(group, &outdated)
                .unwrap_or_else(|| ReconcileResult::new_in_progress(group, reason)),
        );
    }
    if let Some(result) = configuration::wait_for_reloads(group) {
        return Some(result);
    }
    if (group.stateful_set.get_annotation(APPROVED_REVISION)).is_some_and(|approved| {
        Some(approved) != group.stateful_set.status.update_revision.as_deref()
    }) {
        let reason = "waiting for the update of the standby clusters".to_owned();
        return Some(ReconcileResult::new_in_progress(group, reason));
    }
    if first.is_leader() {
        return Some(
            action_job::start_switchover(group, ActionTrigger::Update)
                .unwrap_or_else(|| replace_instances(group, &[first])),
        );
    }
    Some(replace_instances(
        group,
        &select_update_batch(group, &outdated),
    ))
}

/// Replaces running pods that do not serve, since the update may fix them. A failed probe is not enough.
fn replace_unhealthy_instances(
    group: &ObservedReplicaGroup,
    outdated: &[&DatabaseInstance],
) -> Option<ReconcileResult> {
    let is_serving = |instance: &DatabaseInstance| instance.is_ready || instance.is_role_confirmed;
    if !group.instances.iter().any(is_serving) {
        return Some(replace_instances(group, outdated));
    }
    let is_recovering = (0..group.get_replicas()).any(|ordinal| {
        group.find_instance(ordinal).is_none_or(|instance| {
            instance.is_terminating || (instance.is_updated && !group.is_instance_healthy(instance))
        })
    });
    // If another pod is the healthy leader, a pod without a role is not the leader.
    let has_no_role = |instance: &DatabaseInstance| {
        instance.role.is_none() && group.find_healthy_leader().is_some()
    };
    let is_unhealthy = |instance: &&DatabaseInstance| {
        if instance.is_leader() {
            !is_serving(instance)
        } else {
            !instance.is_ready || has_no_role(instance)
        }
    };
    // The quorum may need the vote of a pod that still responds to probes.
    let are_others_confirmed = |instance: &DatabaseInstance| {
        group
            .instances
            .iter()
            .all(|other| other.ordinal == instance.ordinal || other.is_role_confirmed)
    };
    let instance = outdated
        .iter()
        .copied()
        .filter(is_unhealthy)
        .find(|instance| !instance.is_role_confirmed || are_others_confirmed(instance))?;
    (!is_recovering).then(|| replace_instances(group, &[instance]))
}

/// Returns the followers to replace together. Every pod must be healthy.
fn select_update_batch<'a>(
    group: &ObservedReplicaGroup,
    outdated: &[&'a DatabaseInstance],
) -> Vec<&'a DatabaseInstance> {
    let voter_count = group
        .instances
        .iter()
        .filter(|instance| instance.is_voter())
        .count();
    // Two voters tolerate no failure, but must still be updated.
    let max_unavailable_voters = (voter_count.saturating_sub(1) / 2).max(1);
    let (voting_followers, non_voters): (Vec<&DatabaseInstance>, Vec<&DatabaseInstance>) = outdated
        .iter()
        .filter(|instance| !instance.is_leader())
        .partition(|instance| instance.is_voter());
    match group.spec.update_strategy.unwrap_or_default() {
        UpdateStrategy::Serial => outdated[..1].to_vec(),
        UpdateStrategy::BestEffortParallel if !non_voters.is_empty() => non_voters,
        UpdateStrategy::BestEffortParallel => voting_followers
            .into_iter()
            .take(max_unavailable_voters)
            .collect(),
        UpdateStrategy::Parallel => non_voters
            .into_iter()
            .chain(voting_followers.into_iter().take(max_unavailable_voters))
            .collect(),
    }
}
