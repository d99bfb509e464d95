//! The lifecycle of action Jobs: switchovers and membership changes.

use jiff::SignedDuration;

use super::group::{DatabaseInstance, ObservedReplicaGroup, parse_ordinal};
use super::job;
use super::objects::{JobOutcome, ObservedJob};
use super::result::{GroupEvent, Mutation, ReconcileResult};
use super::state::{ActionJob, ActionTrigger};
use crate::api::operation::OperationType;
use crate::api::{self};
use crate::database::render::ActionKind;
use crate::database::render::ActionKind::{LogSync, MemberJoin, MemberLeave, Promote, Switchover};

/// The actions that add an instance, in order. Those that the definition lacks are skipped.
pub(crate) const JOIN_ACTIONS: [ActionKind; 3] = [MemberJoin, LogSync, Promote];
/// The time in which the leader must change after a switchover Job has succeeded.
const LEADER_CHANGE_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

fn format_desired_state(group: &ObservedReplicaGroup) -> String {
    let revision = group.stateful_set.status.update_revision.as_deref();
    format!("{}/{}", revision.unwrap_or_default(), group.spec.replicas)
}

/// Stores an [`ActionJob`] in the state. The next reconcile creates its Job.
pub(crate) fn start_action(
    group: &ObservedReplicaGroup,
    action: ActionKind,
    target_ordinal: Option<i32>,
    trigger: ActionTrigger,
) -> ReconcileResult {
    let leader = group.get_last_leader();
    let name_ordinal = if action == Switchover {
        parse_ordinal(group.name(), &leader)
    } else {
        target_ordinal
    };
    let action_count = group.state.action_count + 1;
    let job_name = job::format_job_name(
        group,
        &format!("{action_count}-{}", name_ordinal.unwrap_or(0)),
        &job::format_job_type(action),
    );
    let action_job = ActionJob {
        action,
        job_name,
        leader,
        target_ordinal,
        trigger,
        desired_state: format_desired_state(group),
        failure: None,
    };
    let mut result = ReconcileResult::new_in_progress(group, describe_action(group, &action_job));
    result.is_disruptive = true;
    result.state.action_count = action_count;
    result.state.action_job = Some(action_job);
    result
}

impl ObservedReplicaGroup {
    /// Returns a healthy voting follower that scaling keeps, preferring the update revision.
    pub(super) fn select_switchover_candidate(&self) -> Option<&DatabaseInstance> {
        let is_eligible = |instance: &&DatabaseInstance| {
            self.is_instance_healthy(instance)
                && instance.is_voter()
                && !instance.is_leader()
                && instance.ordinal < self.spec.replicas
        };
        self.instances
            .iter()
            .filter(is_eligible)
            .min_by_key(|instance| (!instance.is_updated, instance.ordinal))
    }
}

/// Returns `None` if there is no candidate, or if the definition has no switchover.
pub(crate) fn start_switchover(
    group: &ObservedReplicaGroup,
    trigger: ActionTrigger,
) -> Option<ReconcileResult> {
    let candidate = group
        .select_switchover_candidate()
        .filter(|_| group.spec.can_switch_over())?;
    Some(start_action(
        group,
        Switchover,
        group
            .spec
            .can_switch_over_to_candidate()
            .then_some(candidate.ordinal),
        trigger,
    ))
}

fn describe_action(group: &ObservedReplicaGroup, action_job: &ActionJob) -> String {
    let target = action_job
        .target_ordinal
        .map_or("another pod".into(), |target| group.format_pod_name(target));
    match action_job.action {
        Switchover => format!("switchover from {} to {target}", action_job.leader),
        action => format!("{} of {target}", job::format_job_type(action)),
    }
}

fn build_action_event(action_job: &ActionJob, message: String) -> GroupEvent {
    GroupEvent {
        reason: job::format_job_type(action_job.action).to_uppercase(),
        message,
        is_warning: action_job.failure.is_some(),
    }
}

/// Returns `None` if the state has no action Job.
pub(crate) fn reconcile_action_job(group: &ObservedReplicaGroup) -> Option<ReconcileResult> {
    let action_job = group.state.action_job.as_ref()?;
    let job = group.find_job(&action_job.job_name);
    let target = action_job.target_ordinal.unwrap_or_default();
    let outcome = job.and_then(ObservedJob::get_outcome);
    let is_running = job.is_some() && outcome.is_none();
    let in_progress = ReconcileResult::new_in_progress(group, describe_action(group, action_job));
    let discard_action = || {
        in_progress
            .clone()
            .with_state_change(|state| state.action_job = None)
    };

    if action_job.action == Switchover
        && !is_running
        && group
            .find_healthy_leader()
            .is_some_and(|leader| leader.name() != action_job.leader)
    {
        return Some(complete_action(group, action_job));
    }
    // If scaling no longer includes the target, remove it regardless of its progress.
    if JOIN_ACTIONS.contains(&action_job.action) && !is_running && target >= group.spec.replicas {
        return Some(if group.spec.has_action(MemberLeave) {
            start_action(
                group,
                MemberLeave,
                action_job.target_ordinal,
                action_job.trigger,
            )
        } else {
            discard_action()
        });
    }
    if let Some(failure) = &action_job.failure {
        return Some(match action_job.action {
            // The operation reports this failure, so it does not block the group afterwards.
            Switchover if action_job.trigger == ActionTrigger::Request => {
                match group.get_active_request() {
                    Some(request) if request.spec.type_ == OperationType::Switchover => in_progress,
                    _ => discard_action(),
                }
            }
            Switchover
                if job.is_none() || action_job.desired_state != format_desired_state(group) =>
            {
                discard_action()
            }
            MemberLeave if target < group.spec.replicas.min(group.state.member_count) => {
                discard_action()
            }
            action if job.is_none() => {
                start_action(group, action, action_job.target_ordinal, action_job.trigger)
            }
            _ => ReconcileResult::new_blocked(group, format!("{failure}; delete the Job to retry")),
        });
    }
    let record_failure = |cause: &str| {
        let message = format!(
            "{}: Job {} {cause}",
            describe_action(group, action_job),
            action_job.job_name
        );
        let failed_job = ActionJob {
            failure: Some(message.clone()),
            ..action_job.clone()
        };
        let mut result = ReconcileResult::new_blocked(group, &message);
        result.event = Some(build_action_event(&failed_job, message));
        result.state.action_job = Some(failed_job);
        result
    };
    Some(match (job, outcome) {
        (None, _) => match job::build_action_job(group, action_job) {
            Some(job) => in_progress.with_mutation(Mutation::create_object(api::JOB, job)),
            // The action was removed from the definition.
            None => discard_action(),
        },
        (_, None) => in_progress,
        (_, Some(JobOutcome::Failed(reason))) => record_failure(&format!("failed ({reason})")),
        (_, Some(JobOutcome::Succeeded(completed_at))) => match action_job.action {
            Switchover if group.now.duration_since(completed_at) > LEADER_CHANGE_TIMEOUT => {
                record_failure("succeeded, but the leader did not change")
            }
            Switchover => in_progress,
            MemberJoin
                if !group
                    .find_instance(target)
                    .is_some_and(|instance| group.is_instance_healthy(instance)) =>
            {
                in_progress
            }
            _ => complete_action(group, action_job),
        },
    })
}

fn complete_action(group: &ObservedReplicaGroup, action_job: &ActionJob) -> ReconcileResult {
    let target = action_job.target_ordinal.unwrap_or_default();
    let mut remaining_actions = JOIN_ACTIONS
        .into_iter()
        .skip_while(|action| *action != action_job.action)
        .skip(1);
    let mut result = ReconcileResult::new_in_progress(group, describe_action(group, action_job))
        .with_state_change(|state| state.action_job = None);
    match (
        action_job.action,
        remaining_actions.find(|action| group.spec.has_action(*action)),
    ) {
        (Switchover, _) => {}
        (MemberLeave, _) => {
            result.state.member_count = target;
            result.replicas = Some(target);
        }
        (_, Some(action)) => {
            result = ReconcileResult {
                is_disruptive: false,
                ..start_action(group, action, action_job.target_ordinal, action_job.trigger)
            }
        }
        (_, None) => result.state.member_count = target + 1,
    }
    let description = describe_action(group, action_job);
    let message = format!("{description}: Job {} succeeded", action_job.job_name);
    result.event = Some(GroupEvent {
        is_warning: false,
        ..build_action_event(action_job, message)
    });
    result
}
