//! The reconcile cycle of one template: plan, pass the cache-sync barrier, store the binding, and
//! dispatch work.

use std::time::Duration;

use jiff::Timestamp;

use super::binding_writer::BindingWrite;
use super::cache_sync::SyncScope;
use super::effect::HubEffect;
use super::event::{HubEvent, HubTime};
use super::jobs::{CostClass, Job, JobError, JobResult, run_isolated};
use super::template_state::{ReconcilePhase, TemplateState};
use super::template_store::{CapacityView, ChangeScope};
use super::{HubState, work_dispatcher};
use crate::api::binding::{RemovalReason, ResourceBinding};
use crate::api::object::{ObjectKey, escape_control_chars};
use crate::propagation::plan::{
    self, DependentDemand, PlanContext, PlanInput, PropagationPlan, ReconcileAction, RenderGroup,
    RenderOutcome, TemplateUsage,
};
use crate::propagation::rollout::{GateOutput, RevisionGate, RolloutStore};
use crate::propagation::status::WarningEvent;
use crate::runtime::client::Error;
use crate::runtime::queue::QueuePriority;

/// How long a template waits for a watch event before it is reconciled again.
const WATCH_EVENT_TIMEOUT: Duration = Duration::from_secs(10);

const PANIC_MESSAGE: &str =
    "planning this template panicked, which is a bug in Pennant: see the hub's log";

pub(crate) struct GatedPlan {
    pub(super) plan: PropagationPlan,
    pub(super) gate_output: Option<GateOutput>,
}

/// The [`ReconcileAction`]s that need a plan.
#[derive(Clone, Copy, PartialEq)]
enum PlanKind {
    Template,
    Removal(RemovalReason),
    Suspension,
}

/// The inputs of a plan that are derived from other objects than the template and its binding.
pub(super) struct PlanRequest {
    key: ObjectKey,
    kind: PlanKind,
    demand: DependentDemand,
    crd_uid: String,
    now: Timestamp,
}

impl HubState {
    pub(super) fn reconcile_next_template(&mut self, cpu_quota: Duration, now: HubTime) {
        let Some((key, priority)) = self.cache.templates.dequeue_template() else {
            return;
        };
        let Some(state) = self.cache.templates.get_mut(&key) else {
            return;
        };
        match state.begin_reconcile(priority, now.instant) {
            ReconcilePhase::Pending => {}
            ReconcilePhase::Backoff { deadline } => {
                return self.cache.templates.requeue_template_at(key, deadline);
            }
            // The completion of the write or job requeues the template.
            _ => return,
        }
        let cost = state.plan_cost();
        let is_first_dispatch = state.binding().is_some() && state.propagation().is_none();
        let Some(request) = self.prepare_plan(&key, now) else {
            return;
        };
        if priority == QueuePriority::High {
            self.resync_delay.record_edit(&key);
        }
        // A plan that then waits for the barrier is computed twice.
        let is_barrier_likely =
            cost != CostClass::Inline || (is_first_dispatch && request.kind == PlanKind::Template);
        if is_barrier_likely && !self.try_pass_barrier(&key, SyncScope::Policies) {
            return;
        }
        if cost != CostClass::Inline {
            return self.cache.templates.defer_plan(&key, cost);
        }
        let result = self.compute_inline_plan(&request, cpu_quota);
        self.handle_plan_result(&key, result, CostClass::Short, now);
    }

    pub(super) fn compute_inline_plan(
        &self,
        request: &PlanRequest,
        cpu_quota: Duration,
    ) -> Result<Option<GatedPlan>, JobError> {
        run_isolated(cpu_quota, || {
            let state = self.cache.templates.get(&request.key)?;
            let context = &self.cache.context;
            let get_dispatched_groups = || list_dispatched_groups(state, context);
            let gate = self
                .rollouts
                .build_gate(&request.key, &get_dispatched_groups);
            request.compute_plan(state, context, self.rollouts.store(), gate)
        })
    }

    /// Decides the action for `key`. One that needs no plan is executed, and gives `None`.
    pub(super) fn prepare_plan(&mut self, key: &ObjectKey, now: HubTime) -> Option<PlanRequest> {
        self.cache.expire_reservations(now.timestamp);
        let cache = &self.cache;
        let state = cache.templates.get(key)?;
        let template = state.select_view(&cache.context);
        let eligible_template = template.filter(|template| template.is_eligible());
        let mut demand = eligible_template
            .map(|template| cache.templates.compute_demand(template))
            .unwrap_or_default();
        if eligible_template.is_some() {
            cache
                .context
                .add_service_demand(key, state.binding(), &mut demand);
        }
        let crd = cache
            .watches
            .resolve_crd_key(key)
            .and_then(|crd_key| cache.metadata.get(&crd_key));
        let kind = match cache
            .build_reconcile_context(key, state, template, &demand, crd)
            .decide_action()
        {
            ReconcileAction::Plan => PlanKind::Template,
            ReconcileAction::Remove(reason) => PlanKind::Removal(reason),
            ReconcileAction::Suspend => PlanKind::Suspension,
            ReconcileAction::Orphan => {
                self.databases
                    .remove_finalizer(key, &self.cache.templates, &mut self.effects);
                self.stop_propagation(key);
                return None;
            }
            ReconcileAction::DeleteBinding => {
                self.stop_propagation(key);
                self.bindings
                    .delete_binding(key, &mut self.cache.templates, &mut self.effects);
                return None;
            }
            ReconcileAction::Requeue => {
                let deadline = now.instant + WATCH_EVENT_TIMEOUT;
                self.cache
                    .templates
                    .requeue_template_at(key.clone(), deadline);
                return None;
            }
        };
        let stored_crd_uid = (state.binding()).map_or("", |binding| &binding.spec.resource.crd_uid);
        Some(PlanRequest {
            key: key.clone(),
            kind,
            demand,
            crd_uid: crd.map_or(stored_crd_uid, |crd| &crd.uid).to_owned(),
            now: now.timestamp,
        })
    }

    /// If this returns false, the barrier requeues `key` when it can pass.
    pub(super) fn try_pass_barrier(&mut self, key: &ObjectKey, scope: SyncScope) -> bool {
        let templates = &self.cache.templates;
        templates.get(key).is_some_and(|state| {
            let changed_at = templates.get_placement_changed_at(state);
            self.barrier
                .try_admit_template(key, changed_at, scope, state.priority())
        })
    }

    /// Starts deferred plans, each on a copy of its current inputs.
    pub(super) fn start_plan_jobs(&mut self, core_count: usize, now: HubTime) {
        while self.bindings.has_capacity(&self.cache.templates)
            && let Some((key, class)) = self.cache.templates.dequeue_plan_job(core_count)
        {
            let Some(request) = self.prepare_plan(&key, now) else {
                continue;
            };
            let Some(state) = self.cache.templates.get(&key) else {
                continue;
            };
            let state = state.clone_job_inputs();
            let context = self.cache.context.clone();
            let gate_inputs = self.rollouts.capture_gate_inputs(&key);
            let compute = move || {
                let get_dispatched_groups = || list_dispatched_groups(&state, &context);
                let gate = gate_inputs.build_gate(&request.key, &get_dispatched_groups);
                request.compute_plan(&state, &context, gate_inputs.store(), gate)
            };
            self.cache.templates.record_plan_job_start(&key, class);
            let job = Job::new(key, class, compute, HubEvent::PlanComputed);
            self.effects.push(HubEffect::RunJob(job));
        }
    }

    pub(super) fn handle_plan_computed(
        &mut self,
        result: JobResult<Option<GatedPlan>>,
        now: HubTime,
    ) {
        let templates = &mut self.cache.templates;
        let capacity_view = templates.record_plan_job_result(&result);
        let next_class = result.compute_next_class();
        let JobResult { key, output, .. } = result;
        let Some(state) = templates.get_mut(&key) else {
            return;
        };
        state.set_plan_cost(next_class);
        let priority = state.priority();
        let ReconcilePhase::Planning {
            is_outdated: false,
            needs_requeue,
        } = state.finish_plan_job()
        else {
            return templates.requeue_template(key, priority);
        };
        // A change of an untracked input during the job has not invalidated the plan.
        if let Ok(Some(GatedPlan { plan, .. })) = &output
            && !self
                .inputs
                .is_tracking_inputs(&key, &plan.expansion.input_keys)
        {
            let inputs = plan.expansion.input_keys.clone();
            self.update_inputs(&key, inputs);
            return self.cache.templates.requeue_template(key, priority);
        }
        let may_fit_now = capacity_view == CapacityView::Outdated
            && matches!(&output, Ok(Some(gated)) if is_unscheduled(&gated.plan));
        if needs_requeue || may_fit_now {
            templates.requeue_template(key.clone(), priority);
        }
        self.handle_plan_result(&key, output, next_class, now);
    }

    /// A plan that exceeded its quota is computed again in `next_class`.
    fn handle_plan_result(
        &mut self,
        key: &ObjectKey,
        result: Result<Option<GatedPlan>, JobError>,
        next_class: CostClass,
        now: HubTime,
    ) {
        match result {
            Ok(Some(GatedPlan { plan, gate_output })) => {
                self.execute_plan(key, plan, gate_output, now)
            }
            Ok(None) => {}
            Err(JobError::QuotaExceeded) => {
                if self.try_pass_barrier(key, SyncScope::Policies) {
                    self.cache.templates.defer_plan(key, next_class);
                } else if let Some(state) = self.cache.templates.get_mut(key) {
                    state.set_plan_cost(next_class);
                }
            }
            Err(JobError::Panicked) => self.fail_template(key, now),
        }
    }

    /// Suspends `key` on its clusters after a panic, until an input of its plan changes.
    fn fail_template(&mut self, key: &ObjectKey, now: HubTime) {
        let template = escape_control_chars(&key.to_string());
        tracing::error!(template, "cannot plan the template; it is suspended");
        let warning = WarningEvent {
            reason: "PlanFailed".into(),
            message: PANIC_MESSAGE.into(),
        };
        self.effects
            .push_warning(self.cache.get_template(key), warning, now.instant);
        match self.cache.templates.get_binding(key) {
            Some(binding) => {
                let plan = plan::plan_failure(&self.cache.context, binding, PANIC_MESSAGE);
                self.dispatch_plan(key, plan, now);
            }
            None => self.stop_propagation(key),
        }
    }

    fn execute_plan(
        &mut self,
        key: &ObjectKey,
        mut plan: PropagationPlan,
        gate_output: Option<GateOutput>,
        now: HubTime,
    ) {
        self.update_inputs(key, std::mem::take(&mut plan.expansion.input_keys));
        (self.cache).set_node_count_reader(key, plan.reads_node_counts, &mut self.effects);
        if self.cache.has_lost_quota(key, &plan) {
            return self
                .cache
                .templates
                .requeue_template(key.clone(), QueuePriority::Normal);
        }
        let schedule_priority = is_unscheduled(&plan).then(|| self.cache.resolve_priority(&plan));
        self.cache.templates.set_unscheduled(key, schedule_priority);
        let Some(state) = self.cache.templates.get(key) else {
            return;
        };
        let is_terminating = plan.expansion.database.termination_policy.is_some();
        let is_binding_changed =
            plan.binding.as_ref() != state.binding().map(|binding| &binding.spec);
        if is_binding_changed || is_terminating || has_new_target(state, &plan) {
            let scope = if is_terminating || !state.has_template() {
                SyncScope::Removal
            } else {
                SyncScope::Policies
            };
            if !self.try_pass_barrier(key, scope) {
                return;
            }
        }
        self.rollouts
            .record_plan(key, &plan, gate_output, &mut self.cache.templates);
        if is_binding_changed {
            self.cache.reserve_for_plan(key, &plan);
            self.bindings
                .write_binding(key, plan, &mut self.cache.templates, &mut self.effects);
        } else {
            self.dispatch_plan(key, plan, now);
        }
    }

    pub(super) fn handle_binding_written(
        &mut self,
        write: BindingWrite,
        result: Result<Box<ResourceBinding>, Error>,
        now: HubTime,
    ) {
        let BindingWrite {
            template: key,
            plan,
            ..
        } = write;
        match result {
            Ok(binding) => self.cache_written_binding(binding, now),
            Err(error) => {
                self.cache.release_for_plan(&key, &plan);
                return self.bindings.record_failure(
                    &key,
                    &error,
                    &mut self.cache,
                    now.instant,
                    &mut self.effects,
                );
            }
        }
        self.bindings
            .record_success(&key, &mut self.cache.templates);
        let Some(state) = self.cache.templates.get(&key) else {
            return;
        };
        let priority = state.priority();
        if state.phase().is_outdated()
            || state.binding().map(|binding| &binding.spec) != plan.binding.as_ref()
        {
            return self
                .cache
                .templates
                .enqueue_template(&key, ChangeScope::Content, priority);
        }
        // A removal can advance as soon as it is stored.
        let has_pending_removals = state.has_pending_removals();
        self.dispatch_plan(&key, plan, now);
        if has_pending_removals {
            self.cache.templates.requeue_template(key, priority);
        }
    }

    pub(super) fn handle_binding_deleted(
        &mut self,
        key: &ObjectKey,
        result: Result<(), Error>,
        now: HubTime,
    ) {
        if let Err(error) = result {
            return self.bindings.record_failure(
                key,
                &error,
                &mut self.cache,
                now.instant,
                &mut self.effects,
            );
        }
        self.bindings.record_success(key, &mut self.cache.templates);
        self.stop_propagation(key);
        let templates = &mut self.cache.templates;
        if let Some(state) = templates
            .get_mut(key)
            .filter(|state| state.binding().is_some())
        {
            // The watch event of the deletion ends this backoff.
            state.begin_backoff(now.instant + WATCH_EVENT_TIMEOUT);
        }
        templates.enqueue_template(key, ChangeScope::Content, QueuePriority::Normal);
        self.cache.index_binding(key);
    }

    /// `plan.binding` must be the stored binding of `key`.
    pub(super) fn dispatch_plan(
        &mut self,
        key: &ObjectKey,
        mut plan: PropagationPlan,
        now: HubTime,
    ) {
        self.databases
            .start_plan_tasks(key, &plan, &self.cache, &self.clusters, &mut self.effects);
        self.applications.start_plan_tasks(
            key,
            &mut plan,
            &self.inputs,
            &mut self.cache,
            &mut self.effects,
        );
        let Some(state) = self.cache.templates.get_mut(key) else {
            return;
        };
        // The write that failed is no longer needed.
        state.binding_failures_mut().reset_count();
        let priority = state.priority();
        let Some(spec) = &plan.binding else {
            self.stop_propagation(key);
            self.policies
                .update_usage(key, plan.usage, &mut self.cache.templates);
            return self.cache.index_binding(key);
        };
        self.drains.track_template(key, spec, now.instant);
        let prerequisites = self.dispatcher.dispatch_work(
            key,
            &mut plan,
            &mut self.cache,
            &self.clusters,
            now.instant,
            &mut self.effects,
        );
        self.record_observed_inputs(key);
        if priority == QueuePriority::High {
            self.prioritize_prerequisites(prerequisites);
        }
        self.rollouts.record_dispatch(key);
        let templates = &mut self.cache.templates;
        if let Some(state) = templates.get(key) {
            self.statuses.schedule_write(key, state, now.instant);
        }
        if let Some(time) = plan.requeue_at {
            templates.requeue_template_at(key.clone(), now.convert_deadline(time));
        }
        self.policies.update_usage(key, plan.usage, templates);
    }

    /// High-priority work would otherwise wait on the member for templates that are queued here
    /// with normal priority.
    fn prioritize_prerequisites(&mut self, prerequisites: Vec<ObjectKey>) {
        for key in prerequisites {
            if self.cache.templates.queue().contains(&key) || self.barrier.is_blocking(&key) {
                self.cache
                    .templates
                    .requeue_template(key, QueuePriority::High);
            }
        }
    }

    /// Stops managing the member objects of `key`, and leaves them unchanged.
    fn stop_propagation(&mut self, key: &ObjectKey) {
        self.policies
            .update_usage(key, TemplateUsage::default(), &mut self.cache.templates);
        self.rollouts.untrack_template(key);
        self.applications
            .delete_secrets_if_absent(key, &self.cache, &mut self.effects);
        self.cache.templates.set_unscheduled(key, None);
        (self.cache).set_node_count_reader(key, false, &mut self.effects);
        work_dispatcher::remove_work(key, &mut self.cache.templates, &mut self.effects);
    }
}

impl PlanRequest {
    /// `None` if `state` lacks the template or binding that `self.kind` was decided from.
    fn compute_plan(
        &self,
        state: &TemplateState,
        context: &PlanContext,
        rollouts: &RolloutStore,
        mut gate: RevisionGate<'_>,
    ) -> Option<GatedPlan> {
        let prior_binding = state.binding();
        let get_observed_state = |cluster: &str| {
            let Some(propagation) = state.propagation() else {
                return Default::default();
            };
            let mut observed = propagation.compute_observed_state(context, prior_binding, cluster);
            // An unhealthy canary revision is rolled back, not failed over.
            observed
                .unhealthy_since
                .take_if(|_| rollouts.is_on_canary_revision(&self.key, cluster));
            observed
        };
        let plan = match self.kind {
            PlanKind::Template => {
                let input = PlanInput {
                    template: state.select_view(context)?,
                    prior_binding,
                    dependent_demand: &self.demand,
                    crd_uid: &self.crd_uid,
                    get_observed_state: &get_observed_state,
                    now: self.now,
                };
                plan::plan_template_with_gate(&mut gate, context, &input)
            }
            PlanKind::Removal(RemovalReason::TemplateDeleted) => plan::plan_deletion(
                &mut gate,
                context,
                prior_binding?,
                state.deleted_template(),
                &get_observed_state,
            ),
            PlanKind::Removal(reason) => plan::plan_removal(
                &gate,
                context,
                prior_binding?,
                reason,
                state.deleted_template(),
                &get_observed_state,
            ),
            PlanKind::Suspension => plan::plan_unserved_template(context, prior_binding?),
        };
        Some(GatedPlan {
            plan,
            gate_output: gate.output,
        })
    }
}

fn is_unscheduled(plan: &PropagationPlan) -> bool {
    plan.binding.is_some() && !plan.scheduled.is_true()
}

/// The manifests that each member was last sent, as one group per cluster.
fn list_dispatched_groups(
    state: &TemplateState,
    context: &PlanContext,
) -> Option<Vec<RenderGroup>> {
    let applied = (state.propagation()?.member_works.iter())
        .filter(|member_work| member_work.has_apply_items())
        .map(|member_work| {
            (
                member_work.cluster.as_str(),
                RenderOutcome::Manifests(member_work.iter_manifests().cloned().collect()),
            )
        });
    let omitted = state
        .binding()?
        .spec
        .omitted_on
        .iter()
        .map(|name| (name.as_str(), RenderOutcome::Omitted));
    let build_group = |(name, outcome)| {
        Some(RenderGroup::new(
            vec![context.get_cluster(name)?.clone()],
            outcome,
        ))
    };
    Some(applied.chain(omitted).filter_map(build_group).collect())
}

/// Whether `plan` has manifests for a cluster whose dispatched work applies none.
fn has_new_target(state: &TemplateState, plan: &PropagationPlan) -> bool {
    let is_applying = |cluster: &str| {
        let member_work = state
            .propagation()
            .and_then(|propagation| propagation.get_by_cluster(cluster));
        member_work.is_some_and(|member_work| member_work.has_apply_items())
    };
    let rendered_groups = plan
        .groups
        .iter()
        .filter(|group| matches!(group.outcome, RenderOutcome::Manifests(_)));
    rendered_groups
        .flat_map(|group| &group.clusters)
        .any(|cluster| !is_applying(&cluster.name))
}
