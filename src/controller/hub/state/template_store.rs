//! All template states, the reconcile queue, and the index of dependencies between templates.

use std::collections::BTreeSet;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::jobs::{CostClass, JobResult, JobScheduler};
use super::template_state::{LogicalTime, ReconcilePhase, TemplateState};
use crate::api::binding::ResourceBinding;
use crate::api::object::{GroupKind, ObjectKey};
use crate::propagation::plan::{
    BindingTrust, DependencyIndex, DependentDemand, PlanContext, ResourceTemplate,
};
use crate::runtime::queue::{DelayingQueue, FairQueue, QueuePriority};

/// An event that affects at most this many templates enqueues them with high priority.
const MAX_HIGH_PRIORITY_BATCH_SIZE: usize = 16;

/// What the event that enqueues a template can change.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ChangeScope {
    /// It can add or remove a target cluster, so the cache-sync barrier must confirm the caches
    /// after the event.
    Placement,
    /// Any other input of the plan.
    Content,
}

/// A set of templates that the store finds without a scan of the others.
#[derive(Clone, Debug)]
pub(crate) enum TemplateRange<'a> {
    All,
    /// The empty namespace contains the cluster-scoped templates.
    Namespace(&'a str),
    /// All kinds of an API group.
    Group(&'a str),
    /// One kind in one namespace, or in all namespaces if that is `None`.
    Kind(GroupKind, Option<&'a str>),
    Key(ObjectKey),
}

const MAX_PRIORITIZED_COUNT: usize = 50;

#[derive(Default)]
pub(crate) struct TemplateStore {
    /// Hashed, since every work status needs a lookup. Boxed, so that free buckets are small.
    states: HashMap<ObjectKey, Box<TemplateState>>,
    sorted_keys: BTreeSet<ObjectKey>,
    keys_by_namespace: HashMap<Box<str>, BTreeSet<ObjectKey>>,
    dependencies: DependencyIndex,
    queue: FairQueue,
    delayed_keys: DelayingQueue<ObjectKey>,
    /// The key that was dequeued last.
    reconciled_key: Option<ObjectKey>,
    plan_jobs: JobScheduler,
    /// The templates that wait for a placement, which a change of free capacity can provide.
    /// Each has its `schedulePriority`.
    unscheduled_keys: HashMap<ObjectKey, i64>,
    /// Queued templates that are dequeued before all others, the last one first.
    prioritized_keys: Vec<ObjectKey>,
    running_plans: HashMap<ObjectKey, CapacityView>,
    logical_time: LogicalTime,
    /// The last [`ChangeScope::Placement`] event that affected every template.
    fleet_changed_at: LogicalTime,
    /// Set by an event that enqueues every template, until one is dequeued. A list of Clusters then
    /// costs one scan of the templates, not one per Cluster.
    is_every_template_queued: bool,
}

/// Whether a cluster's free capacity has changed since a plan job started.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CapacityView {
    Current,
    Outdated,
}

/// Lookups.
impl TemplateStore {
    pub(crate) fn get(&self, key: &ObjectKey) -> Option<&TemplateState> {
        self.states.get(key).map(Box::as_ref)
    }

    pub(crate) fn get_mut(&mut self, key: &ObjectKey) -> Option<&mut TemplateState> {
        self.states.get_mut(key).map(Box::as_mut)
    }

    /// Also returns the stored key, whose clones share its allocation.
    pub(crate) fn get_key_value(&self, key: &ObjectKey) -> Option<(&ObjectKey, &TemplateState)> {
        let (key, state) = self.states.get_key_value(key)?;
        Some((key, state))
    }

    pub(crate) fn get_or_insert(&mut self, key: &ObjectKey) -> &mut TemplateState {
        self.states.entry(key.clone()).or_insert_with(|| {
            self.is_every_template_queued = false;
            let keys = self.keys_by_namespace.entry(key.namespace().into());
            keys.or_default().insert(key.clone());
            self.sorted_keys.insert(key.clone());
            Box::default()
        })
    }

    pub(crate) fn get_binding(&self, key: &ObjectKey) -> Option<&ResourceBinding> {
        self.get(key)?.binding()
    }

    /// For callers to whom the `apiVersion` does not matter.
    pub(crate) fn get_first_view(&self, key: &ObjectKey) -> Option<&ResourceTemplate> {
        self.get(key)?.views().first()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&ObjectKey, &TemplateState)> {
        self.sorted_keys
            .iter()
            .filter_map(|key| self.get_key_value(key))
    }

    pub(crate) fn iter_bindings(&self) -> impl Iterator<Item = &ResourceBinding> {
        self.iter().filter_map(|(_, state)| state.binding())
    }

    /// The templates of `kind` in `namespace`, or in all namespaces if that is `None`.
    pub(crate) fn iter_kind<'a>(
        &'a self,
        kind: &'a GroupKind,
        namespace: Option<&'a str>,
    ) -> impl Iterator<Item = (&'a ObjectKey, &'a TemplateState)> {
        let first_key = ObjectKey::from_group_kind(kind.clone(), namespace.unwrap_or_default(), "");
        self.iter_from(first_key).take_while(move |(key, _)| {
            key.group_kind() == kind
                && namespace.is_none_or(|namespace| key.namespace() == namespace)
        })
    }

    /// The templates of `namespace`, of all kinds.
    pub(crate) fn iter_namespace<'a>(
        &'a self,
        namespace: &str,
    ) -> impl Iterator<Item = (&'a ObjectKey, &'a TemplateState)> + use<'a> {
        let keys = self.keys_by_namespace.get(namespace).into_iter().flatten();
        keys.filter_map(|key| self.get_key_value(key))
    }

    fn iter_from(
        &self,
        first_key: ObjectKey,
    ) -> impl Iterator<Item = (&ObjectKey, &TemplateState)> {
        let keys = self.sorted_keys.range(first_key..);
        keys.filter_map(|key| self.get_key_value(key))
    }

    fn iter_range<'a>(
        &'a self,
        range: &'a TemplateRange<'a>,
    ) -> Box<dyn Iterator<Item = (&'a ObjectKey, &'a TemplateState)> + 'a> {
        match range {
            TemplateRange::All => Box::new(self.iter()),
            TemplateRange::Namespace(namespace) => Box::new(self.iter_namespace(namespace)),
            TemplateRange::Group(group) => {
                let states = self.iter_from(ObjectKey::new(&format!("{group}/"), "", "", ""));
                Box::new(states.take_while(move |(key, _)| key.group_kind().group == *group))
            }
            TemplateRange::Kind(kind, namespace) => Box::new(self.iter_kind(kind, *namespace)),
            TemplateRange::Key(key) => Box::new(self.get_key_value(key).into_iter()),
        }
    }

    /// Removes the state of `key` if it has neither a template nor a binding.
    pub(crate) fn remove_state_if_empty(&mut self, key: &ObjectKey) {
        if self
            .get(key)
            .is_some_and(|state| !state.has_template() && state.binding().is_none())
        {
            self.states.remove(key);
            self.sorted_keys.remove(key);
            self.unscheduled_keys.remove(key);
            if let Some(keys) = self.keys_by_namespace.get_mut(key.namespace()) {
                keys.remove(key);
                if keys.is_empty() {
                    self.keys_by_namespace.remove(key.namespace());
                }
            }
        }
    }

    /// Drops the work of a removed cluster, since a member that joins under the same name starts
    /// without work.
    pub(crate) fn remove_cluster_work(&mut self, cluster: &str) {
        for propagation in self
            .states
            .values_mut()
            .filter_map(|state| state.propagation_mut())
        {
            propagation
                .member_works
                .retain(|member_work| *member_work.cluster != *cluster);
        }
    }
}

/// The reconcile queue.
impl TemplateStore {
    /// The time of the latest [`ChangeScope::Placement`] event.
    pub(crate) fn logical_time(&self) -> LogicalTime {
        self.logical_time
    }

    /// The last event that could add or remove a target cluster of `state`.
    pub(crate) fn get_placement_changed_at(&self, state: &TemplateState) -> LogicalTime {
        state.placement_changed_at().max(self.fleet_changed_at)
    }

    /// For a change of the set of clusters, or of a cluster's spec or labels.
    pub(crate) fn enqueue_all_templates(&mut self) {
        self.logical_time += 1;
        self.fleet_changed_at = self.logical_time;
        if !self.is_every_template_queued {
            self.enqueue_template_ranges([TemplateRange::All], ChangeScope::Content, |_, _| true);
            self.is_every_template_queued = true;
        }
    }

    /// For a change of a cluster's status that only the bound templates in `ranges` depend on.
    pub(crate) fn enqueue_bound_templates<'a>(
        &mut self,
        ranges: impl IntoIterator<Item = TemplateRange<'a>>,
    ) {
        if !self.is_every_template_queued {
            self.enqueue_template_ranges(ranges, ChangeScope::Content, |_, state| state.is_bound());
        }
    }

    /// `schedule_priority` is set if `key` has a policy and no placement, according to its latest plan.
    pub(crate) fn set_unscheduled(&mut self, key: &ObjectKey, schedule_priority: Option<i64>) {
        if let Some(priority) = schedule_priority {
            self.unscheduled_keys.insert(key.clone(), priority);
        } else {
            self.unscheduled_keys.remove(key);
        }
    }

    /// For a change of free capacity, which never moves a scheduled template. Such changes are
    /// frequent, so they do not discard a running plan.
    pub(crate) fn enqueue_unscheduled_templates(&mut self) {
        self.enqueue_unscheduled_in(None);
    }

    /// For a change of a quota in `namespace`.
    pub(crate) fn enqueue_namespace_by_priority(&mut self, namespace: &str) {
        self.enqueue_bound_templates([TemplateRange::Namespace(namespace)]);
        self.enqueue_unscheduled_in(Some(namespace));
    }

    /// Enqueues the unscheduled templates of `namespace`, or of all, the highest priority first.
    pub(crate) fn enqueue_unscheduled_in(&mut self, namespace: Option<&str>) {
        for view in self.running_plans.values_mut() {
            *view = CapacityView::Outdated;
        }
        let mut waiting: Vec<_> = (self.unscheduled_keys.iter())
            .filter(|(key, _)| !self.running_plans.contains_key(*key))
            .filter(|(key, _)| namespace.is_none_or(|namespace| key.namespace() == namespace))
            .map(|(key, priority)| (*priority, key.clone()))
            .collect();
        waiting.sort();
        if let Some((lowest, _)) = waiting.first() {
            // The limit keeps one namespace from delaying the others.
            let first_index = waiting
                .partition_point(|(priority, _)| priority == lowest)
                .max(waiting.len().saturating_sub(MAX_PRIORITIZED_COUNT));
            self.prioritized_keys = waiting[first_index..]
                .iter()
                .map(|(_, key)| key.clone())
                .collect();
        }
        self.enqueue_bound_templates(waiting.into_iter().map(|(_, key)| TemplateRange::Key(key)));
    }

    /// Invalidates the plan of `key`, and enqueues it.
    pub(crate) fn enqueue_template(
        &mut self,
        key: &ObjectKey,
        scope: ChangeScope,
        priority: QueuePriority,
    ) {
        let Some(state) = self.states.get_mut(key) else {
            return;
        };
        state.invalidate_plan();
        if scope == ChangeScope::Placement {
            self.logical_time += 1;
            state.record_placement_change(self.logical_time);
        }
        self.queue.push(key.clone(), priority);
    }

    /// Enqueues the templates in `ranges` for which `is_affected` is true. Ranges may overlap.
    pub(crate) fn enqueue_template_ranges<'a>(
        &mut self,
        ranges: impl IntoIterator<Item = TemplateRange<'a>>,
        scope: ChangeScope,
        is_affected: impl Fn(&ObjectKey, &TemplateState) -> bool,
    ) {
        let mut keys = Vec::new();
        for range in ranges {
            let affected = (self.iter_range(&range)).filter(|(key, state)| is_affected(key, state));
            keys.extend(affected.map(|(key, _)| key.clone()));
        }
        keys.sort();
        keys.dedup();
        let priority = if keys.len() <= MAX_HIGH_PRIORITY_BATCH_SIZE {
            QueuePriority::High
        } else {
            QueuePriority::Normal
        };
        for key in &keys {
            self.enqueue_template(key, scope, priority);
        }
    }

    /// Enqueues `key` without invalidating its plan, so that its status and rollout health stay
    /// available.
    pub(crate) fn requeue_template(&mut self, key: ObjectKey, priority: QueuePriority) {
        self.queue.push(key, priority);
    }

    pub(crate) fn requeue_template_at(&mut self, key: ObjectKey, deadline: Instant) {
        self.delayed_keys.insert(key, deadline);
    }

    pub(crate) fn requeue_due_templates(&mut self, now: Instant) {
        while let Some(key) = self.delayed_keys.pop(now) {
            self.queue.push(key, QueuePriority::Normal);
        }
    }

    /// A start reconciles every template. This prioritizes those edited after the newest binding
    /// was written.
    pub(crate) fn prioritize_recent_edits(&mut self, newest_binding_version: u64) {
        let recent_templates = self.states.iter().filter(|(_, state)| {
            let is_recent =
                |view: &ResourceTemplate| view.resource_version > newest_binding_version;
            state.phase().is_outdated() && state.views().iter().any(is_recent)
        });
        let (mut edited, mut created): (Vec<_>, Vec<_>) =
            recent_templates.partition(|(_, state)| state.binding().is_some());
        // Before the first binding exists every template is recent.
        if newest_binding_version == 0 || created.len() > MAX_HIGH_PRIORITY_BATCH_SIZE {
            created.clear();
        }
        edited.append(&mut created);
        edited.sort_by_key(|(key, _)| *key);
        for (key, _) in edited {
            self.queue.push(key.clone(), QueuePriority::High);
        }
    }

    pub(crate) fn dequeue_template(&mut self) -> Option<(ObjectKey, QueuePriority)> {
        let prioritized = self
            .prioritized_keys
            .pop()
            .map(|key| (key, QueuePriority::High));
        let (key, priority) = prioritized.or_else(|| self.queue.pop())?;
        self.is_every_template_queued = false;
        self.reconciled_key = Some(key.clone());
        Some((key, priority))
    }

    /// Charges `duration` to the namespace of the template that was dequeued last.
    pub(crate) fn charge_last_reconcile(&mut self, duration: Duration) {
        if let Some(key) = self.reconciled_key.take() {
            self.queue.charge_namespace(key.namespace(), duration);
        }
    }

    pub(crate) fn queue(&self) -> &FairQueue {
        &self.queue
    }

    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.delayed_keys.get_next_deadline()
    }
}

/// Plans that are too expensive for the event loop.
impl TemplateStore {
    /// Queues the plan of `key` for a thread of `class`.
    pub(crate) fn defer_plan(&mut self, key: &ObjectKey, class: CostClass) {
        if let Some(state) = self.states.get_mut(key) {
            state.set_plan_cost(class);
            self.plan_jobs
                .enqueue_job(key.clone(), class, state.priority());
        }
    }

    /// Whether a plan in `namespace` waits for a thread or runs on one. The empty namespace stands
    /// for all.
    pub(crate) fn has_deferred_plans(&self, namespace: &str) -> bool {
        self.plan_jobs.has_jobs(namespace)
    }

    /// Removes a deferred plan for which a thread is free.
    pub(crate) fn dequeue_plan_job(&mut self, core_count: usize) -> Option<(ObjectKey, CostClass)> {
        std::iter::from_fn(|| self.plan_jobs.dequeue_job(core_count)).find(|(key, _)| {
            // The reconcile of a queued template defers its plan again.
            !self.queue.contains(key)
                && (self.states.get(key))
                    .is_some_and(|state| state.phase() == ReconcilePhase::Pending)
        })
    }

    pub(crate) fn record_plan_job_start(&mut self, key: &ObjectKey, class: CostClass) {
        self.plan_jobs.record_start(key, class);
        self.running_plans
            .insert(key.clone(), CapacityView::Current);
        if let Some(state) = self.states.get_mut(key) {
            state.begin_plan_job();
        }
    }

    pub(crate) fn record_plan_job_result<T>(&mut self, result: &JobResult<T>) -> CapacityView {
        self.plan_jobs.record_result(result);
        (self.running_plans.remove(&result.key)).unwrap_or(CapacityView::Outdated)
    }
}

/// Dependencies.
impl TemplateStore {
    pub(crate) fn compute_demand(&self, template: &ResourceTemplate) -> DependentDemand {
        self.dependencies
            .compute_demand(template.as_selector_target())
    }

    /// Indexes the dependencies of the binding of `key`, and enqueues those that it added, changed
    /// or removed.
    pub(crate) fn update_dependencies(&mut self, key: &ObjectKey, context: &PlanContext) {
        let state = self.states.get(key).map(Box::as_ref);
        let spec = state
            .and_then(TemplateState::binding)
            .map(|binding| &binding.spec);
        let trust = spec.map_or(BindingTrust::Trusted, |spec| {
            context.get_binding_trust(spec)
        });
        // The work that follows a binding write waits on the member for these dependencies.
        let is_writing = state.is_some_and(|state| state.phase().is_writing());
        let priority = if is_writing {
            QueuePriority::High
        } else {
            QueuePriority::Normal
        };
        for dependency in self.dependencies.update_dependent(key, spec, trust) {
            let dependency_key = dependency.to_key(key.namespace());
            // A dependency with a label selector has no name.
            let affected_keys = if dependency.name.is_empty() {
                let candidates = self.iter_kind(dependency_key.group_kind(), Some(key.namespace()));
                candidates.map(|(key, _)| key.clone()).collect()
            } else {
                vec![dependency_key]
            };
            for affected_key in &affected_keys {
                self.enqueue_template(affected_key, ChangeScope::Content, priority);
            }
        }
    }
}
