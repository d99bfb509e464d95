//! The cached objects and the reconcile state of one template.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::jobs::CostClass;
use crate::api::binding::{self, ResourceBinding};
use crate::api::object::ObjectKey;
use crate::propagation::plan::{PlanContext, PropagationPlan, ResourceTemplate, TemplateUsage};
use crate::propagation::status::PropagationStatus;
use crate::propagation::sync::WorkStatus;
use crate::runtime::client::compute_backoff;
use crate::runtime::queue::QueuePriority;

/// A sequence number that orders the events that can change a placement.
pub(crate) type LogicalTime = u64;

/// Where a template is in its reconcile cycle.
///
/// A binding has at most one write in flight, of its spec or of its status. `is_outdated` records
/// that an input changed during that write.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum ReconcilePhase {
    /// The dispatched work reflects the template, its binding and the policies.
    #[default]
    UpToDate,
    /// The template is queued, or waits for the cache-sync barrier or for a watch.
    Pending,
    /// Like `Pending`, but no reconcile starts before `deadline` unless the binding changes.
    Backoff {
        deadline: Instant,
    },
    /// A job computes the plan. `is_outdated` discards its result, and `needs_requeue` computes
    /// another plan after it.
    Planning {
        is_outdated: bool,
        needs_requeue: bool,
    },
    WritingBinding {
        is_outdated: bool,
    },
    WritingStatus {
        is_outdated: bool,
    },
}

impl ReconcilePhase {
    pub(crate) fn is_outdated(self) -> bool {
        match self {
            Self::UpToDate => false,
            Self::Pending | Self::Backoff { .. } | Self::Planning { .. } => true,
            Self::WritingBinding { is_outdated } | Self::WritingStatus { is_outdated } => {
                is_outdated
            }
        }
    }

    pub(crate) fn is_writing_binding(self) -> bool {
        matches!(self, Self::WritingBinding { .. })
    }

    pub(crate) fn is_writing(self) -> bool {
        matches!(
            self,
            Self::WritingBinding { .. } | Self::WritingStatus { .. }
        )
    }
}

/// Consecutive failures of one kind of write.
#[derive(Default)]
pub(crate) struct WriteFailures {
    count: u8,
    is_reported: bool,
}

impl WriteFailures {
    pub(crate) fn count(&self) -> u8 {
        self.count
    }

    /// Counts a failure, and returns the backoff before the next attempt.
    pub(crate) fn record_failure(&mut self, max_backoff: Duration) -> Duration {
        self.count = self.count.saturating_add(1);
        compute_backoff(self.count.into(), max_backoff)
    }

    /// Returns true on the first call since the last reset, so that a persistent error is reported
    /// once.
    pub(crate) fn try_begin_report(&mut self) -> bool {
        !std::mem::replace(&mut self.is_reported, true)
    }

    pub(crate) fn reset_count(&mut self) {
        *self = Self::default();
    }
}

/// The hub holds one per template, so optional parts are boxed.
#[derive(Default)]
pub(crate) struct TemplateState {
    /// The template at each watched `apiVersion`; nearly always one.
    views: Box<[ResourceTemplate]>,
    /// The final version of a deleted template, kept while its binding exists.
    deleted_template: Option<Box<ResourceTemplate>>,
    binding: Option<Box<ResourceBinding>>,
    /// The dispatched work and its status.
    propagation: Option<Box<PropagationStatus>>,
    usage: TemplateUsage,
    phase: ReconcilePhase,
    priority: QueuePriority,
    plan_cost: CostClass,
    status_cost: CostClass,
    /// The last event that could add or remove a target cluster.
    placement_changed_at: LogicalTime,
    /// Whether a work status can change the plan.
    depends_on_work_status: bool,
    /// Whether the default binding name is in use by another object.
    has_binding_name_conflict: bool,
    binding_failures: WriteFailures,
    status_failures: WriteFailures,
    dispatched_at: Option<Instant>,
    status_written_at: Option<Instant>,
}

/// The cached objects.
impl TemplateState {
    pub(crate) fn views(&self) -> &[ResourceTemplate] {
        &self.views
    }

    pub(crate) fn find_view(&self, api_version: &str) -> Option<&ResourceTemplate> {
        self.views
            .iter()
            .find(|view| view.api_version == api_version)
    }

    /// The view that a policy matches, or else the view that the binding names.
    pub(crate) fn select_view(&self, context: &PlanContext) -> Option<&ResourceTemplate> {
        context.select_template_version(&self.views, self.binding())
    }

    pub(crate) fn has_template(&self) -> bool {
        !self.views.is_empty()
    }

    pub(crate) fn deleted_template(&self) -> Option<&ResourceTemplate> {
        self.deleted_template.as_deref()
    }

    pub(crate) fn insert_view(&mut self, mut template: ResourceTemplate) {
        self.deleted_template = None;
        match self
            .views
            .iter_mut()
            .find(|view| view.api_version == template.api_version)
        {
            Some(view) => {
                template.share_json_with(view);
                *view = template;
            }
            None => self.update_views(|views| {
                views.reserve_exact(1);
                views.push(template);
            }),
        }
    }

    /// Removes the view that a list at `api_version` no longer contains.
    pub(crate) fn remove_view(&mut self, api_version: &str) {
        if let Some(index) = self
            .views
            .iter()
            .position(|view| view.api_version == api_version)
        {
            self.deleted_template = Some(Box::new(self.update_views(|views| views.remove(index))));
        }
    }

    /// Removes every view of `deleted`. The `orphan` finalizer is absent from the final version, so
    /// it is carried over.
    pub(crate) fn record_deletion(&mut self, mut deleted: ResourceTemplate) {
        let uid = deleted.uid.clone();
        self.update_views(|views| {
            for view in views.extract_if(.., |view| view.uid == uid) {
                deleted.has_orphan_finalizer |= view.has_orphan_finalizer;
            }
        });
        self.deleted_template = Some(Box::new(deleted));
    }

    fn update_views<T>(&mut self, update: impl FnOnce(&mut Vec<ResourceTemplate>) -> T) -> T {
        let mut views = std::mem::take(&mut self.views).into_vec();
        let output = update(&mut views);
        self.views = views.into();
        output
    }

    pub(crate) fn binding(&self) -> Option<&ResourceBinding> {
        self.binding.as_deref()
    }

    /// Returns the previous binding. Ends a backoff, since the next write has a new precondition.
    pub(crate) fn replace_binding(
        &mut self,
        binding: Option<Box<ResourceBinding>>,
    ) -> Option<Box<ResourceBinding>> {
        if let ReconcilePhase::Backoff { .. } = self.phase {
            self.phase = ReconcilePhase::Pending;
        }
        std::mem::replace(&mut self.binding, binding)
    }

    /// Whether a binding is stored, or is being planned or created.
    pub(crate) fn is_bound(&self) -> bool {
        self.binding.is_some()
            || self.phase.is_writing()
            || matches!(self.phase, ReconcilePhase::Planning { .. })
    }

    /// Whether the template renders to other objects, which override policies can select.
    pub(crate) fn has_rendered_objects(&self) -> bool {
        self.binding()
            .is_some_and(|binding| !binding.spec.rendered_objects.is_empty())
    }

    pub(crate) fn has_pending_removals(&self) -> bool {
        self.binding()
            .is_some_and(|binding| !binding.spec.pending_removals.is_empty())
    }
}

/// The transitions of [`ReconcilePhase`].
impl TemplateState {
    pub(crate) fn phase(&self) -> ReconcilePhase {
        self.phase
    }

    pub(crate) fn priority(&self) -> QueuePriority {
        self.priority
    }

    pub(crate) fn placement_changed_at(&self) -> LogicalTime {
        self.placement_changed_at
    }

    pub(crate) fn record_placement_change(&mut self, time: LogicalTime) {
        self.placement_changed_at = time;
    }

    /// Records that an input of the plan changed.
    pub(crate) fn invalidate_plan(&mut self) {
        match &mut self.phase {
            ReconcilePhase::UpToDate => self.phase = ReconcilePhase::Pending,
            ReconcilePhase::Pending | ReconcilePhase::Backoff { .. } => {}
            ReconcilePhase::Planning { is_outdated, .. }
            | ReconcilePhase::WritingBinding { is_outdated }
            | ReconcilePhase::WritingStatus { is_outdated } => {
                *is_outdated = true;
            }
        }
    }

    /// Returns the new phase. The template may be planned only if that is `Pending`.
    pub(crate) fn begin_reconcile(
        &mut self,
        priority: QueuePriority,
        now: Instant,
    ) -> ReconcilePhase {
        if let ReconcilePhase::Planning { needs_requeue, .. } = &mut self.phase {
            *needs_requeue = true;
            self.priority = self.priority.max(priority);
            return self.phase;
        }
        self.invalidate_plan();
        if priority == QueuePriority::High || !self.phase.is_writing() {
            self.priority = priority;
        }
        if matches!(self.phase, ReconcilePhase::Backoff { deadline } if deadline <= now) {
            self.phase = ReconcilePhase::Pending;
        }
        self.phase
    }

    pub(crate) fn plan_cost(&self) -> CostClass {
        (self.plan_cost).adjust_for_size(self.views.iter().chain(self.deleted_template()))
    }

    pub(crate) fn set_plan_cost(&mut self, class: CostClass) {
        self.plan_cost = class;
    }

    pub(crate) fn status_cost(&self) -> CostClass {
        self.status_cost.adjust_for_size(self.views.iter())
    }

    pub(crate) fn set_status_cost(&mut self, class: CostClass) {
        self.status_cost = class;
    }

    pub(crate) fn begin_plan_job(&mut self) {
        self.phase = ReconcilePhase::Planning {
            is_outdated: false,
            needs_requeue: false,
        };
    }

    /// Returns the phase in which the job ended.
    pub(crate) fn finish_plan_job(&mut self) -> ReconcilePhase {
        std::mem::replace(&mut self.phase, ReconcilePhase::Pending)
    }

    /// A copy of what a plan or a status is computed from.
    pub(crate) fn clone_job_inputs(&self) -> Self {
        Self {
            views: self.views.clone(),
            deleted_template: self.deleted_template.clone(),
            binding: self.binding.clone(),
            propagation: self.propagation.clone(),
            ..Self::default()
        }
    }

    pub(crate) fn begin_binding_write(&mut self) {
        self.phase = ReconcilePhase::WritingBinding { is_outdated: false };
    }

    pub(crate) fn begin_binding_status_write(&mut self) {
        self.phase = ReconcilePhase::WritingStatus { is_outdated: false };
    }

    /// Ends a write of the binding's spec or status.
    pub(crate) fn finish_write(&mut self) {
        self.phase = if self.phase.is_outdated() {
            ReconcilePhase::Pending
        } else {
            ReconcilePhase::UpToDate
        };
    }

    pub(crate) fn begin_backoff(&mut self, deadline: Instant) {
        self.phase = ReconcilePhase::Backoff { deadline };
    }

    /// Ends a reconcile by dispatching work.
    pub(crate) fn finish_dispatch(
        &mut self,
        propagation: PropagationStatus,
        plan: &PropagationPlan,
    ) {
        self.phase = ReconcilePhase::UpToDate;
        self.propagation = Some(Box::new(propagation));
        self.depends_on_work_status = plan.depends_on_work_status();
    }

    /// Ends a reconcile without work, and returns the work that was dispatched before.
    pub(crate) fn finish_reconcile_without_work(&mut self) -> Option<Box<PropagationStatus>> {
        self.phase = ReconcilePhase::UpToDate;
        self.propagation.take()
    }
}

/// The dispatched work, and the history of writes.
impl TemplateState {
    pub(crate) fn propagation(&self) -> Option<&PropagationStatus> {
        self.propagation.as_deref()
    }

    pub(crate) fn propagation_mut(&mut self) -> Option<&mut PropagationStatus> {
        self.propagation.as_deref_mut()
    }

    /// Returns false if the template has no work on `cluster`.
    pub(crate) fn record_work_status(
        &mut self,
        cluster: &str,
        status: Arc<WorkStatus>,
        context: &PlanContext,
        now: Timestamp,
    ) -> bool {
        let propagation = self.propagation.as_deref_mut();
        let Some(member_work) =
            propagation.and_then(|propagation| propagation.get_by_cluster_mut(cluster))
        else {
            return false;
        };
        member_work.record_status(status, context, self.binding.as_deref(), now);
        true
    }

    pub(crate) fn is_plan_affected_by_work_status(&self) -> bool {
        self.depends_on_work_status || self.has_pending_removals()
    }

    pub(crate) fn usage(&self) -> &TemplateUsage {
        &self.usage
    }

    pub(crate) fn set_usage(&mut self, usage: TemplateUsage) {
        self.usage = usage;
    }

    pub(crate) fn get_binding_name(&self, key: &ObjectKey) -> String {
        let [default_name, unique_name] = binding::compute_binding_names(key);
        if self.has_binding_name_conflict {
            unique_name
        } else {
            default_name
        }
    }

    pub(crate) fn record_binding_name_conflict(&mut self) {
        self.has_binding_name_conflict = true;
    }

    pub(crate) fn binding_failures_mut(&mut self) -> &mut WriteFailures {
        &mut self.binding_failures
    }

    pub(crate) fn status_failures_mut(&mut self) -> &mut WriteFailures {
        &mut self.status_failures
    }

    /// When a member last received new work.
    pub(crate) fn dispatched_at(&self) -> Option<Instant> {
        self.dispatched_at
    }

    pub(crate) fn record_work_sent(&mut self, now: Instant) {
        self.dispatched_at = Some(now);
    }

    pub(crate) fn status_written_at(&self) -> Option<Instant> {
        self.status_written_at
    }

    pub(crate) fn record_status_write(&mut self, now: Instant) {
        self.status_written_at = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn template_state_fits_memory_budget() {
        assert!(size_of::<TemplateState>() - size_of::<TemplateUsage>() <= 112);
    }
}
