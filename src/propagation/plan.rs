//! Computes the desired state of one template on every member. The hub and all previews use it.

mod application;
mod binding;
pub(crate) mod cluster_set;
mod context;
mod database;
#[cfg(test)]
mod database_tests;
mod deletion;
mod dependency_index;
mod disruption_budget;
mod drain;
mod eligibility;
mod expander;
mod gate;
mod observed_inputs;
mod peers;
mod plan_set;
mod preserved_state;
mod quota;
mod reconcile_action;
mod removal;
mod render;
mod render_group;
mod revision;
pub(crate) mod rollout_policy;
mod schedule;
#[cfg(test)]
mod size_tests;
mod template;
mod termination;
pub(crate) mod usage;

use std::cell::RefCell;
use std::sync::Arc;

pub(crate) use application::{
    ADOPTED_CLUSTERS_ANNOTATION, ApplicationCatalog, ApplicationTask, HookSettings,
    MemberValuesTask, ReleaseRecord, build_role_key, get_bound_role,
    storage as application_storage,
};
pub use context::PlanContext;
pub use database::{DatabasePlan, DatabaseTask};
pub(crate) use deletion::{is_deletion_reversible, is_job, plan_deletion};
pub use dependency_index::DependentDemand;
pub(crate) use dependency_index::{BindingTrust, DependencyIndex};
pub(crate) use disruption_budget::DISRUPTION_BUDGET_KIND;
pub(crate) use drain::{DrainBlocker, DrainBlockerIndex, list_draining_clusters};
pub(crate) use eligibility::{ExclusionReason, PolicySkipReason, UnclaimedReason};
pub use expander::ExpansionPlan;
pub(crate) use expander::{EXPANDED_KINDS, get_input_kinds, retains_replaced_objects};
pub use gate::{GateInput, NoopGate, PlanGate, RetainedTargets, RevisionState};
use jiff::Timestamp;
pub(crate) use observed_inputs::{compute_input_hash, has_keyed_revision, record_observed_inputs};
pub(crate) use peers::{PeerChange, PeerIndex, resolve_schedule_priority};
pub(crate) use plan_set::{PlanObjects, plan_with_render_outputs};
pub use plan_set::{PlanSet, PlannedTemplate, plan_all_objects};
pub(crate) use reconcile_action::{
    ListCompleteness, ReconcileAction, ReconcileContext, TemplatePresence,
};
pub(crate) use render::{apply_replica_share, list_dependencies};
pub use render_group::{RenderGroup, RenderOutcome, RenderedManifest, SuspendReason};
pub(crate) use revision::{compute_revision, is_stored_revision};
pub(crate) use schedule::explain_cluster_decisions;
pub(crate) use template::EditSource;
pub use template::ResourceTemplate;
pub(crate) use termination::CleanupResult;
pub(crate) use usage::TemplateUsage;

use crate::api::binding::{
    BindingDependency, BindingSpec, BindingStatus, ObjectRef, RemovalAction, RemovalReason,
    ResourceBinding, includes_cluster,
};
use crate::api::budget;
use crate::api::condition::{Condition, ScheduledReason};
use crate::api::health::ObservedStatus;
use crate::api::object::ObjectKey;
use crate::propagation::scheduler;
use crate::propagation::scheduler::capacity::CapacityReservation;

/// The per-template inputs of a plan. [`PlanContext`] has the shared inputs.
#[derive(Clone, Copy)]
pub struct PlanInput<'a> {
    /// The template to plan.
    pub template: &'a ResourceTemplate,
    /// The template's stored binding.
    pub prior_binding: Option<&'a ResourceBinding>,
    /// The requirements of the templates that depend on this template.
    pub dependent_demand: &'a DependentDemand,
    /// The UID of the CustomResourceDefinition of the template's kind. Empty for a built-in kind.
    pub crd_uid: &'a str,
    /// Returns the template's observed state on the named cluster.
    pub get_observed_state: &'a dyn Fn(&str) -> ObservedState,
    /// The current time, for eviction and renewal deadlines.
    pub now: Timestamp,
}

/// The observed state of a template on one cluster. The default means unknown.
#[derive(Clone, Debug, Default)]
pub struct ObservedState {
    /// Whether the member object is applied under the stored binding and is healthy.
    pub(crate) is_healthy: bool,
    /// The applied [revision](PropagationPlan::compute_revision).
    pub(crate) revision: Option<String>,
    /// When the member object became unhealthy.
    pub(crate) unhealthy_since: Option<Timestamp>,
    /// The objects whose removal the member has confirmed.
    pub(crate) deleted_objects: Vec<ObjectKey>,
    /// Whether no workload of the same policy blocks the eviction from this cluster.
    pub(crate) is_drain_released: bool,
    /// The last status of the member object, even if the cluster is now unreachable.
    pub(crate) last_status: Option<Arc<ObservedStatus>>,
}

/// Why a missing member object must not be created.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CreationBlocker {
    /// The template is a finished Job.
    JobFinished,
    /// The evicted object still exists on a reachable cluster.
    EvictionPending,
}

impl CreationBlocker {
    /// The message for the cluster's status.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::JobFinished => "the Job has finished",
            Self::EvictionPending => "waiting for the deletion of the evicted member object",
        }
    }
}
/// The desired state of one template.
#[derive(Clone)]
pub struct PropagationPlan {
    /// The binding to store before any member write. `None` if the template needs no binding.
    pub binding: Option<BindingSpec>,
    /// The claiming policy.
    pub policy: Option<Arc<scheduler::CompiledPropagationPolicy>>,
    /// The `Scheduled` condition.
    pub scheduled: Condition,
    /// The render outcomes. Each target cluster is in exactly one group.
    pub groups: Vec<RenderGroup>,
    /// Set if missing member objects must not be created.
    pub(crate) creation_blocker: Option<CreationBlocker>,
    /// The next deadline at which the plan changes without an event.
    pub(crate) requeue_at: Option<Timestamp>,
    /// The template's contribution to policy statuses.
    pub(crate) usage: TemplateUsage,
    /// The additional results for a template that renders to many objects.
    pub expansion: ExpansionPlan,
    /// The replicas that the plan adds to clusters whose capacity is tracked.
    pub(crate) reservation: Option<Arc<CapacityReservation>>,
    /// False if the manifests are those that the members have, which no quota removes.
    pub(crate) is_checked_against_quota: bool,
    /// Whether a quota counts a DaemonSet of the plan, by the members' nodes.
    pub(crate) reads_node_counts: bool,
}

impl PropagationPlan {
    fn from_condition(scheduled: Condition) -> Self {
        Self {
            binding: None,
            policy: None,
            scheduled,
            groups: Vec::new(),
            creation_blocker: None,
            requeue_at: None,
            usage: TemplateUsage::default(),
            expansion: ExpansionPlan::default(),
            reservation: None,
            is_checked_against_quota: false,
            reads_node_counts: false,
        }
    }

    fn from_prior_binding(
        context: &PlanContext,
        prior: &ResourceBinding,
        binding: Option<BindingSpec>,
        scheduled: Condition,
    ) -> Self {
        let policy = prior
            .get_policy_key()
            .and_then(|key| context.propagation_policies.get(&key).cloned());
        Self {
            binding,
            policy,
            ..Self::from_condition(scheduled)
        }
    }

    /// Whether a work status can change the plan, by a failover or by releasing an old dependency.
    pub(crate) fn depends_on_work_status(&self) -> bool {
        let is_obsolete_in = |recorded: &BindingDependency, group: &RenderGroup| {
            !group
                .dependencies
                .iter()
                .any(|current| current.has_same_selector(recorded))
                && group
                    .iter_cluster_names()
                    .any(|cluster| includes_cluster(&recorded.clusters, cluster))
        };
        let mut dependencies = self.binding.iter().flat_map(|spec| &spec.dependencies);
        self.policy
            .as_ref()
            .is_some_and(|policy| policy.spec.has_application_failover())
            || dependencies.any(|recorded| {
                self.groups
                    .iter()
                    .any(|group| is_obsolete_in(recorded, group))
            })
    }

    /// The group that contains `cluster`.
    pub fn find_group(&self, cluster: &str) -> Option<&RenderGroup> {
        self.groups
            .iter()
            .find(|group| group.contains_cluster(cluster))
    }

    /// Whether scheduling failed because the template's replicas or resources cannot be
    /// interpreted.
    pub(crate) fn has_interpreter_error(&self) -> bool {
        self.scheduled
            .has_reason(ScheduledReason::InterpreterFailed)
    }

    /// Whether the claiming policy suspends writes and deletions on `cluster`.
    pub(crate) fn is_suspended_on(&self, cluster: &str) -> bool {
        self.policy
            .as_ref()
            .is_some_and(|policy| policy.spec.is_cluster_suspended(cluster))
    }

    /// The digest of `groups` for `status.revision`. It does not depend on a Secret's data.
    pub fn compute_revision(&self) -> String {
        compute_revision(&self.groups)
    }

    /// Whether `status.revision` identifies this plan, in the current or the legacy format.
    pub(crate) fn matches_stored_revision(&self, status: &BindingStatus) -> bool {
        is_stored_revision(&self.groups, status)
    }

    /// Returns `status.revision` if it identifies this plan in the legacy format.
    pub(crate) fn find_legacy_revision(&self, status: &BindingStatus) -> Option<Box<str>> {
        revision::is_legacy_revision(&self.groups, status).then(|| status.revision.as_str().into())
    }
}

/// Plans an existing template without a gate, which gives the final state of any rollout.
pub fn plan_template(context: &PlanContext, input: &PlanInput<'_>) -> PropagationPlan {
    plan_template_with_gate(&mut NoopGate, context, input)
}

/// Plans an existing template, with the revisions and removals that `gate` admits.
pub fn plan_template_with_gate(
    gate: &mut dyn PlanGate,
    context: &PlanContext,
    input: &PlanInput<'_>,
) -> PropagationPlan {
    let _budget = budget::enter_plan();
    let object = input.template.parse_object();
    if let Some(message) = context.find_decode_error(&input.template.key, &object) {
        return plan_invalid_template(context, input, &message);
    }
    if let Some(plan) = termination::plan_termination(gate, context, input, &object) {
        return plan;
    }
    let render_scheduled = |scheduling| {
        let rendered = render::render_template(&*gate, context, input, &object, &scheduling);
        (scheduling, rendered)
    };
    // Dividing accepted replicas would scale down or delete member objects, so the division is
    // deferred until the next change.
    let undivided_result =
        schedule::schedule_undivided(context, input, &object).map(render_scheduled);
    let (scheduling, (groups, usage, expansion)) = undivided_result
        .filter(|(scheduling, (groups, ..))| {
            render::is_render_accepted(&*gate, context, input, scheduling, groups)
        })
        .unwrap_or_else(|| render_scheduled(schedule::schedule_template(context, input, &object)));
    let reads_node_counts = quota::reads_node_counts(context, &input.template.key, &groups);
    let (quota_usage, is_checked_against_quota) =
        match quota::admit_usage(&*gate, context, input, &scheduling, &groups) {
            Ok(admission) => admission,
            Err((reason, message)) => {
                let plan =
                    plan_rejection(context, input, scheduling.policy.as_ref(), reason, &message);
                let expansion = ExpansionPlan {
                    input_keys: expansion.input_keys,
                    ..ExpansionPlan::default()
                };
                let mut usage = usage;
                if let Some(policy) = &scheduling.policy {
                    usage.record_unschedulable(&policy.key, &message);
                }
                return PropagationPlan {
                    usage,
                    expansion,
                    reads_node_counts,
                    ..plan
                };
            }
        };
    let propagates_dependencies = scheduling.has_propagate_deps();
    let expansion = RefCell::new(expansion);
    let render = |source: &str, targets| {
        let (groups, earlier_expansion) =
            render::render_stored_source(context, input, &scheduling, source, targets);
        expansion
            .borrow_mut()
            .merge_earlier_revision(earlier_expansion);
        groups
    };
    let gate_input = GateInput {
        targets: &scheduling.result.clusters,
        propagates_dependencies,
        render_source: &render,
    };
    let groups = gate.admit_groups(context, input, gate_input, groups);
    let expansion = expansion.into_inner();
    let binding = binding::build_binding_spec(gate, context, input, &scheduling, &groups, &usage)
        .map(|spec| BindingSpec {
            quota_usage,
            ..spec
        });
    let creation_blocker = if input.template.is_finished_job {
        Some(CreationBlocker::JobFinished)
    } else {
        binding
            .as_ref()
            .is_some_and(|spec| is_purging_evicted_object(context, spec))
            .then_some(CreationBlocker::EvictionPending)
    };
    PropagationPlan {
        binding,
        policy: scheduling.policy,
        scheduled: scheduling.scheduled,
        groups,
        creation_blocker,
        requeue_at: scheduling
            .requeue_at
            .into_iter()
            .chain(expansion.requeue_at)
            .min(),
        usage,
        expansion,
        reservation: scheduling.reservation,
        is_checked_against_quota,
        reads_node_counts,
    }
}

/// Plans a template whose manifests are not admitted. Its member objects stay as they are.
fn plan_rejection(
    context: &PlanContext,
    input: &PlanInput<'_>,
    policy: Option<&Arc<scheduler::CompiledPropagationPolicy>>,
    reason: ScheduledReason,
    message: &str,
) -> PropagationPlan {
    match input.prior_binding {
        Some(prior) => plan_suspension(context, prior, reason, message),
        None => PropagationPlan {
            binding: Some(binding::build_unscheduled_spec(context, input, policy)),
            policy: policy.cloned(),
            ..PropagationPlan::from_condition(Condition::from_scheduled_reason(reason, message))
        },
    }
}

/// Plans a template that cannot be decoded. It renders and removes nothing, and has a binding only
/// to report `message`.
fn plan_invalid_template(
    context: &PlanContext,
    input: &PlanInput<'_>,
    message: &str,
) -> PropagationPlan {
    let template = input.template;
    let reason = ScheduledReason::InvalidTemplate;
    let current_policy = input
        .prior_binding
        .and_then(ResourceBinding::get_policy_key);
    let policy = context
        .find_claiming_policy(template, current_policy.as_ref())
        .ok();
    let mut plan = plan_rejection(context, input, policy, reason, message);
    let needs_binding = input.prior_binding.is_some()
        || policy.is_some()
        || template.is_auto_propagated()
        || !input.dependent_demand.dependents.is_empty();
    plan.binding.take_if(|_| !needs_binding);
    plan.usage = TemplateUsage::new(
        template.as_selector_target(),
        policy.map(|policy| (&policy.key, policy.spec.resource_selectors.as_slice())),
        &scheduler::ScheduleResult::default(),
        &plan.scheduled,
    );
    plan
}

/// Whether `spec` deletes an evicted object from a reachable cluster.
fn is_purging_evicted_object(context: &PlanContext, spec: &BindingSpec) -> bool {
    let is_reachable = |name: &String| {
        context
            .get_cluster(name)
            .is_some_and(|cluster| !cluster.is_not_ready())
    };
    spec.pending_removals.iter().any(|removal| {
        removal.decision.reason.is_eviction()
            && matches!(
                removal.decision.action,
                RemovalAction::Delete | RemovalAction::Wait
            )
            && removal.clusters.iter().any(is_reachable)
    })
}

/// Plans the removal, for `reason`, of the member objects of `prior`. `deleted_template` is the
/// template's final state, if the hub observed the deletion.
pub(crate) fn plan_removal(
    gate: &dyn PlanGate,
    context: &PlanContext,
    prior: &ResourceBinding,
    reason: RemovalReason,
    deleted_template: Option<&ResourceTemplate>,
    get_observed_state: &dyn Fn(&str) -> ObservedState,
) -> PropagationPlan {
    let scheduled = Condition::from_scheduled_reason(
        ScheduledReason::Removed(reason),
        "the template no longer exists",
    );
    let spec = binding::add_pending_removals(
        gate,
        context,
        prior,
        binding::build_removal_spec(prior, deleted_template),
        reason,
        deleted_template,
        get_observed_state,
    );
    PropagationPlan::from_prior_binding(
        context,
        prior,
        (!spec.pending_removals.is_empty()).then_some(spec),
        scheduled,
    )
}

/// Plans a binding whose template cannot be read, because the hub no longer serves its API version.
pub(crate) fn plan_unserved_template(
    context: &PlanContext,
    prior: &ResourceBinding,
) -> PropagationPlan {
    let ObjectRef {
        api_version, kind, ..
    } = &prior.spec.resource.object;
    let message =
        format!("the hub no longer serves {kind} in {api_version}: select a served apiVersion");
    plan_suspension(context, prior, ScheduledReason::NotServed, &message)
}

/// Plans a binding whose template cannot be planned. Its member objects fail with `message`.
pub(crate) fn plan_failure(
    context: &PlanContext,
    prior: &ResourceBinding,
    message: &str,
) -> PropagationPlan {
    plan_suspension(context, prior, ScheduledReason::InterpreterFailed, message)
}

/// Leaves `prior` and its member objects unchanged, and reports `reason` and `message` as an error.
pub(crate) fn plan_suspension(
    context: &PlanContext,
    prior: &ResourceBinding,
    reason: ScheduledReason,
    message: &str,
) -> PropagationPlan {
    let clusters = prior
        .spec
        .list_target_clusters()
        .into_iter()
        .filter_map(|name| context.get_cluster(name).cloned())
        .collect();
    let scheduled = Condition::from_scheduled_reason(reason, message);
    PropagationPlan {
        groups: vec![RenderGroup::from_error(clusters, &message)],
        ..PropagationPlan::from_prior_binding(context, prior, Some(prior.spec.clone()), scheduled)
    }
}
