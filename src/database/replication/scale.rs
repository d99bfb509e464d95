//! Scaling. If the definition has membership actions, it adds or removes one pod at a time.

use super::action_job::JOIN_ACTIONS;
use super::group::{ObservedReplicaGroup, RoleProbeError};
use super::objects::ObservedObject;
use super::result::ReconcileResult;
use super::state::ActionTrigger;
use super::{action_job, configuration};
use crate::database::render::ActionKind::MemberLeave;
use crate::database::render::WorkloadType;

/// Returns `None` if the group has the desired number of replicas.
pub(crate) fn reconcile_scaling(group: &ObservedReplicaGroup) -> Option<ReconcileResult> {
    let desired_replicas = group.spec.replicas;
    let member_count = group.state.member_count;
    let replicas = group.get_replicas();
    if !group.has_role_probe() {
        return None;
    }
    if desired_replicas == 0 {
        return (replicas != 0).then(|| set_replicas(group, 0));
    }
    if desired_replicas != member_count && is_uninitialized(group) {
        return Some(set_member_count(group, desired_replicas));
    }
    if replicas != member_count && !has_joining_pod(group) {
        return Some(set_replicas(group, member_count));
    }
    (desired_replicas != member_count).then(|| {
        if desired_replicas > member_count {
            scale_out(group)
        } else {
            scale_in(group)
        }
    })
}

/// Whether the StatefulSet has one pod more than the group has members, which is about to join.
fn has_joining_pod(group: &ObservedReplicaGroup) -> bool {
    let member_count = group.state.member_count;
    group.spec.replicas > member_count && group.get_replicas() == member_count + 1
}
fn set_replicas(group: &ObservedReplicaGroup, replicas: i32) -> ReconcileResult {
    ReconcileResult {
        replicas: Some(replicas),
        ..ReconcileResult::new_in_progress(group, format!("scaling to {}", group.spec.replicas))
    }
}

fn set_member_count(group: &ObservedReplicaGroup, member_count: i32) -> ReconcileResult {
    set_replicas(group, member_count).with_state_change(|state| state.member_count = member_count)
}

/// Whether there has never been a leader, and no pod is known to be bootstrapping a fixed membership.
fn is_uninitialized(group: &ObservedReplicaGroup) -> bool {
    let has_membership_actions = JOIN_ACTIONS
        .into_iter()
        .chain([MemberLeave])
        .any(|action| group.spec.has_action(action));
    let mut running_instances = group
        .instances
        .iter()
        .filter(|instance| instance.started_at.is_some());
    group.state.leader.is_none()
        && !group.state.has_been_ready
        && (!has_membership_actions
            || running_instances.all(|instance| {
                matches!(instance.probe_error, Some(RoleProbeError::Unreachable(_)))
            }))
}

fn scale_out(group: &ObservedReplicaGroup) -> ReconcileResult {
    let desired_replicas = group.spec.replicas;
    let member_count = group.state.member_count;
    let is_joining = has_joining_pod(group);
    if !is_joining && group.spec.has_action(MemberLeave) && !group.spec.discards_stale_data {
        let mut stale_pvcs = group
            .list_instance_pvcs()
            .filter(|(_, ordinal, _)| (member_count..desired_replicas).contains(ordinal));
        if let Some((_, _, pvc)) = stale_pvcs.next() {
            return ReconcileResult::new_blocked(
                group,
                format!(
                    "cannot scale out: PVC {} contains the data of a removed instance; delete the \
                     PVC",
                    pvc.name()
                ),
            );
        }
    }
    let Some(action) = JOIN_ACTIONS
        .into_iter()
        .find(|action| group.spec.has_action(*action))
    else {
        return set_member_count(group, desired_replicas);
    };
    if let Some(reason) = group.find_unhealthy_reason(member_count) {
        return ReconcileResult::new_in_progress(group, reason);
    }
    match group.find_instance(member_count) {
        Some(instance) if is_joining && instance.is_ready => {
            action_job::start_action(group, action, Some(member_count), ActionTrigger::Scaling)
        }
        // A removed pod must terminate before its name is reused.
        None if !is_joining => set_replicas(group, member_count + 1),
        _ if is_joining => ReconcileResult::new_in_progress(
            group,
            format!(
                "waiting for {} to be ready",
                group.format_pod_name(member_count)
            ),
        ),
        _ => ReconcileResult::new_in_progress(
            group,
            format!(
                "waiting for {} to terminate",
                group.format_pod_name(member_count)
            ),
        ),
    }
}

fn scale_in(group: &ObservedReplicaGroup) -> ReconcileResult {
    let desired_replicas = group.spec.replicas;
    let member_count = group.state.member_count;
    if !group.spec.has_action(MemberLeave) && group.spec.workload_type == WorkloadType::Consensus {
        return ReconcileResult::new_blocked(
            group,
            "cannot scale in: without a memberLeaveAction, the removed pods would remain voters",
        );
    }
    // Only the remaining pods must be healthy, so that a failed pod can be removed.
    if let Some(reason) = group.find_unhealthy_reason(desired_replicas) {
        return ReconcileResult::new_in_progress(group, reason);
    }
    if let Some(result) = configuration::wait_for_reloads(group) {
        return result;
    }
    if let Some(leader) = group
        .find_healthy_leader()
        .filter(|leader| leader.ordinal >= desired_replicas)
    {
        return action_job::start_switchover(group, ActionTrigger::Scaling).unwrap_or_else(|| {
            ReconcileResult::new_blocked(
                group,
                format!(
                    "cannot scale in: {} is the leader, and no switchover is possible",
                    leader.name()
                ),
            )
        });
    }
    if !group.spec.has_action(MemberLeave) {
        return ReconcileResult {
            is_disruptive: true,
            ..set_member_count(group, desired_replicas)
        };
    }
    let voter_count = group
        .instances
        .iter()
        .filter(|instance| {
            instance.ordinal < member_count - 1 && group.is_instance_healthy(instance)
        })
        .count();
    if voter_count * 2 <= usize::try_from(member_count - 1).unwrap_or_default() {
        return ReconcileResult::new_in_progress(
            group,
            "waiting for enough healthy pods to keep a quorum",
        );
    }
    action_job::start_action(
        group,
        MemberLeave,
        Some(member_count - 1),
        ActionTrigger::Scaling,
    )
}
