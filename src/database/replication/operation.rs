//! Executes a DatabaseOperation on one replica group.

use super::backup::{self, ReplicaGroupContext};
use super::group::{ObservedReplicaGroup, parse_ordinal};
use super::objects::ObservedObject;
use super::progress::OperationProgress;
use super::result::{GroupActivity, GroupEvent, ReconcileResult};
use super::state::{
    ActionJob, ActionTrigger, OperationOutcome, OperationRequest, OperationState, ReplicaGroupState,
};
use super::{action_job, labels, restore};
use crate::api::operation::OperationType;
use crate::database::render::ActionKind;

/// Returns `None` if there is no operation, or if it is waiting for an update or for scaling.
pub(crate) fn reconcile_operation(
    group: &ObservedReplicaGroup,
    context: &ReplicaGroupContext,
) -> Option<ReconcileResult> {
    let (request, operation) = match (
        group.get_active_request(),
        group.state.get_active_operation(),
    ) {
        (Some(request), Some(operation)) if request.id == operation.id => (request, operation),
        (_, Some(_)) => {
            return Some(complete_operation(
                group,
                Err("the operation was cancelled".into()),
            ));
        }
        (Some(request), None) => {
            let operation = OperationState {
                id: request.id.clone(),
                ..OperationState::default()
            };
            return Some(
                ReconcileResult::new_in_progress(group, "starting an operation")
                    .with_state_change(|state| state.operation = Some(operation)),
            );
        }
        (None, None) => return None,
    };
    let next_action = match request.spec.type_ {
        OperationType::Switchover => reconcile_switchover(group, request, operation),
        OperationType::Restart => reconcile_restart(group, request),
        OperationType::Backup => backup::reconcile_backup(group, request, operation, context),
        OperationType::Restore => restore::reconcile_restore(group, request, operation, context),
    };
    let fail_with_timeout = |activity: &str| {
        Some(complete_operation(
            group,
            Err(format!("timed out: {activity}")),
        ))
    };
    match next_action {
        OperationProgress::Complete(outcome) => Some(complete_operation(group, outcome)),
        OperationProgress::Wait(reason) if group.now > request.deadline => {
            fail_with_timeout(&reason)
        }
        OperationProgress::Wait(_) => None,
        // After the deadline, completed work is still recorded, but no work is started.
        OperationProgress::Execute(result)
            if group.now > request.deadline
                && !backup::is_progress_record_only(&result, operation) =>
        {
            match &result.activity {
                Some(GroupActivity::InProgress(activity) | GroupActivity::Blocked(activity)) => {
                    fail_with_timeout(activity)
                }
                None => fail_with_timeout(""),
            }
        }
        OperationProgress::Execute(result) => Some(result),
    }
}

fn complete_operation(group: &ObservedReplicaGroup, outcome: OperationOutcome) -> ReconcileResult {
    let (Ok(message) | Err(message)) = outcome.clone();
    let event = Some(GroupEvent {
        reason: "OPERATION".into(),
        message,
        is_warning: outcome.is_err(),
    });
    let mut result = ReconcileResult {
        event,
        ..ReconcileResult::new_in_progress(group, "completing an operation")
    };
    result.state.get_operation_mut().outcome = Some(outcome);
    restore::complete_restore(group, result)
}

fn reconcile_switchover(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    operation: &OperationState,
) -> OperationProgress {
    let candidate = &request.spec.candidate;
    let current_job = group.state.action_job.as_ref();
    if operation.is_started {
        return match (
            current_job.filter(|current_job| current_job.trigger == ActionTrigger::Request),
            group.find_healthy_leader(),
        ) {
            (
                Some(ActionJob {
                    failure: Some(failure),
                    ..
                }),
                _,
            ) => OperationProgress::from_error(failure.clone()),
            (Some(current_job), _) => OperationProgress::Wait(format!(
                "waiting for Job {} to change the leader",
                current_job.job_name
            )),
            (None, Some(leader)) if operation.leader.as_deref() == Some(leader.name()) => {
                OperationProgress::from_error(format!(
                    "the leader did not change from {}",
                    leader.name()
                ))
            }
            (None, Some(leader)) if candidate.is_empty() || candidate == leader.name() => {
                OperationProgress::Complete(Ok(format!("{} is the leader", leader.name())))
            }
            (None, Some(leader)) => OperationProgress::from_error(format!(
                "the leader changed to {}, not to the candidate {candidate}",
                leader.name()
            )),
            (None, None) => OperationProgress::Wait("waiting for a leader".into()),
        };
    }
    if !group.has_leader_role() || !group.spec.can_switch_over() {
        return OperationProgress::from_error(format!(
            "the definition has no switchover for component {}",
            group.spec.component
        ));
    }
    let candidate_ordinal =
        parse_ordinal(group.name(), candidate).filter(|ordinal| *ordinal < group.spec.replicas);
    if !candidate.is_empty() && candidate_ordinal.is_none() {
        return OperationProgress::from_error(format!(
            "{candidate:?} is not one of the {} pods of {}",
            group.spec.replicas,
            group.name()
        ));
    }
    if let Some(current_job) = current_job {
        match &current_job.failure {
            None => {
                return OperationProgress::Wait(format!(
                    "waiting for Job {}",
                    current_job.job_name
                ));
            }
            Some(failure) if current_job.action != ActionKind::Switchover => {
                return OperationProgress::from_error(failure.clone());
            }
            Some(_) => {}
        }
    }
    // These outcomes depend on roles. `is_disruptive` defers them until all pods are probed again.
    let complete_after_probes = |outcome| {
        OperationProgress::Execute(ReconcileResult {
            is_disruptive: true,
            ..complete_operation(group, outcome)
        })
    };
    let Some(leader) = group.find_healthy_leader() else {
        return complete_after_probes(Err(format!(
            "StatefulSet {} has no healthy leader",
            group.name()
        )));
    };
    let result = match candidate_ordinal.map(|ordinal| {
        group
            .find_instance(ordinal)
            .filter(|instance| group.is_instance_healthy(instance))
    }) {
        Some(Some(instance)) if instance.is_leader() => {
            return complete_after_probes(Ok(format!("{} is already the leader", leader.name())));
        }
        Some(Some(instance)) if !instance.is_voter() => {
            return complete_after_probes(Err(format!("candidate {candidate} is not a voter")));
        }
        Some(Some(_)) if !group.spec.can_switch_over_to_candidate() => {
            return OperationProgress::from_error(
                "the definition's switchover does not support a candidate",
            );
        }
        Some(Some(_)) => Some(action_job::start_action(
            group,
            ActionKind::Switchover,
            candidate_ordinal,
            ActionTrigger::Request,
        )),
        Some(None) => {
            return complete_after_probes(Err(format!("candidate {candidate} is not healthy")));
        }
        // Let the engine choose, since it knows which follower has the least replication lag.
        None if !group.spec.has_action(ActionKind::Switchover)
            && group.spec.switchover_without_candidate.is_some() =>
        {
            group.select_switchover_candidate().map(|_| {
                action_job::start_action(
                    group,
                    ActionKind::Switchover,
                    None,
                    ActionTrigger::Request,
                )
            })
        }
        None => action_job::start_switchover(group, ActionTrigger::Request),
    };
    match result {
        Some(result) => {
            OperationProgress::Execute(result.with_state_change(ReplicaGroupState::begin_operation))
        }
        None => complete_after_probes(Err(format!(
            "no healthy follower can replace the leader {}",
            leader.name()
        ))),
    }
}

fn reconcile_restart(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
) -> OperationProgress {
    let template = &group.stateful_set.spec.template;
    if template.get_annotation(labels::OPERATION) != Some(&request.id) {
        return OperationProgress::Execute(ReconcileResult {
            restart_operation_id: Some(request.id.clone()),
            ..ReconcileResult::new_in_progress(group, "restarting the pods")
        });
    }
    let failure = group
        .state
        .action_job
        .as_ref()
        .and_then(|current_job| current_job.failure.clone())
        .filter(|_| group.is_generation_observed());
    match (failure, group.find_unconverged_reason()) {
        (Some(failure), _) => OperationProgress::from_error(failure),
        (None, Some(reason)) => OperationProgress::Wait(reason),
        (None, None) => OperationProgress::Complete(Ok(format!(
            "restarted {} pods of {}",
            group.instances.len(),
            group.name()
        ))),
    }
}
