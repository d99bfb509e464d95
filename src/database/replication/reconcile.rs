//! The top-level decision for a replica group.

use super::backup::ReplicaGroupContext;
use super::group::ObservedReplicaGroup;
use super::result::ReconcileResult;
use super::state::StopReason;
use super::{
    action_job, configuration, operation, recovery, repeated_keys, restore, scale, update,
};

/// Returns the next change. Call [`super::assign_roles`] on `group` first.
pub(crate) fn reconcile_replica_group(
    group: &ObservedReplicaGroup,
    context: &ReplicaGroupContext,
) -> ReconcileResult {
    if let Some(result) = restore::revert_volumes(group, context)
        .or_else(|| recovery::stop_single_instance_for_inspection(group))
        .or_else(|| repeated_keys::reconcile_repeated_keys(group))
    {
        return result;
    }
    let action = action_job::reconcile_action_job(group);
    if let Some(result) = action.as_ref().filter(|result| result.has_changes(group)) {
        return result.clone();
    }
    let operation = operation::reconcile_operation(group, context);
    if let Some(result) = operation
        .as_ref()
        .filter(|result| result.has_changes(group))
    {
        return result.clone();
    }
    // Operations and scaling may be waiting for a pod that cannot start on its old revision.
    if let Some(result) = update::replace_stopped_instances(group) {
        return result;
    }
    if let Some(result) = operation.or(action) {
        return result;
    }
    match group.state.stop_reason {
        Some(StopReason::PartiallyRestored) => {
            return ReconcileResult::new_blocked(
                group,
                "a restore changed only some volumes; the pods remain stopped until a restore \
                 succeeds",
            );
        }
        Some(StopReason::Inspecting) => return recovery::inspect_volumes(group, context),
        _ => {}
    }
    // Scaling waits for healthy pods, which may require the update first.
    let result = match (
        scale::reconcile_scaling(group),
        update::reconcile_update(group),
    ) {
        (Some(scaling), Some(update))
            if !scaling.has_changes(group) && update.has_changes(group) =>
        {
            update
        }
        (scaling, update) => scaling
            .or(update)
            .or_else(|| configuration::report_rejection(group))
            .unwrap_or_else(|| ReconcileResult::new_idle(group)),
    };
    if result.has_changes(group) {
        return result;
    }
    match recovery::wait_for_leader(group).or_else(|| restore::delete_rollback_data(group, context))
    {
        Some(cleanup) => ReconcileResult {
            activity: cleanup.activity.or(result.activity),
            ..cleanup
        },
        None => result,
    }
}
