//! The plan of a deleted template whose member objects a rollout removes in waves.

use super::binding::{add_pending_removals, build_removal_spec};
use super::{
    ObservedState, PlanContext, PlanGate, PropagationPlan, RenderGroup, RenderOutcome,
    ResourceTemplate, SuspendReason,
};
use crate::api::binding::{BindingDependency, BindingSpec, RemovalReason, ResourceBinding};
use crate::api::condition::{Condition, ScheduledReason};
use crate::api::object::ObjectKey;

/// Whether a rollout can delay and undo the deletion of `template`. A restored Job would run again,
/// a database follows its termination policy, and preserved or protected objects are not deleted.
pub(crate) fn is_deletion_reversible(template: &ObjectKey, spec: &BindingSpec) -> bool {
    !(is_job(template)
        || spec.is_database()
        || spec.preserve_resources_on_deletion
        || spec.protected)
}

/// Whether `key` names a Job.
pub(crate) fn is_job(key: &ObjectKey) -> bool {
    key.group_kind().is_group_kind("batch", "Job")
}

/// Plans the deletion of the template of `prior`, with the removals that `gate` admits.
/// `deleted_template` is the template's final state, if the hub observed the deletion.
pub(crate) fn plan_deletion(
    gate: &mut dyn PlanGate,
    context: &PlanContext,
    prior: &ResourceBinding,
    deleted_template: Option<&ResourceTemplate>,
    get_observed_state: &dyn Fn(&str) -> ObservedState,
) -> PropagationPlan {
    let mut spec = build_removal_spec(prior, deleted_template);
    let is_reversible = is_deletion_reversible(&prior.get_template_key(), &spec);
    let Some(retained) = is_reversible
        .then(|| gate.admit_deletion(context, prior, deleted_template))
        .flatten()
    else {
        return super::plan_removal(
            gate,
            context,
            prior,
            RemovalReason::TemplateDeleted,
            deleted_template,
            get_observed_state,
        );
    };
    spec.clusters = retained.targets.into();
    spec.overwrite = prior.spec.overwrite;
    spec.affinity_name.clone_from(&prior.spec.affinity_name);
    let mut spec = add_pending_removals(
        gate,
        context,
        prior,
        spec,
        RemovalReason::TemplateDeleted,
        deleted_template,
        get_observed_state,
    );
    // The binding and dependencies outlive the last member object, which a rollback can restore.
    spec.dependencies = merge_dependencies(&prior.spec, &retained.groups);
    let message = "the template was deleted, and its rollout removes the member objects in waves";
    let reason = ScheduledReason::Removed(RemovalReason::TemplateDeleted);
    let scheduled = Condition::from_scheduled_reason(reason, message);
    let mut plan = PropagationPlan::from_prior_binding(context, prior, Some(spec), scheduled);
    plan.groups = retained
        .groups
        .into_iter()
        .flat_map(|group| split_suspended(&plan, group))
        .collect();
    plan
}

/// The union of the dependencies of `prior` and `groups`, each scoped to all clusters.
fn merge_dependencies(prior: &BindingSpec, groups: &[RenderGroup]) -> Vec<BindingDependency> {
    let mut merged: Vec<BindingDependency> = Vec::new();
    for dependency in prior
        .dependencies
        .iter()
        .chain(groups.iter().flat_map(|group| &group.dependencies))
    {
        if !merged
            .iter()
            .any(|existing| existing.has_same_selector(dependency))
        {
            merged.push(BindingDependency {
                clusters: Vec::new(),
                ..dependency.clone()
            });
        }
    }
    merged
}

/// Splits `group` into the clusters that the claiming policy suspends and the others.
fn split_suspended(
    plan: &PropagationPlan,
    group: RenderGroup,
) -> impl Iterator<Item = RenderGroup> + use<> {
    let (suspended, active) = group
        .clusters
        .iter()
        .cloned()
        .partition(|cluster| plan.is_suspended_on(&cluster.name));
    let suspended_group = RenderGroup::new(
        suspended,
        RenderOutcome::Suspended(SuspendReason::new("suspended by its propagation policy")),
    );
    [
        suspended_group,
        RenderGroup {
            clusters: active,
            ..group
        },
    ]
    .into_iter()
    .filter(|group| !group.clusters.is_empty())
}
