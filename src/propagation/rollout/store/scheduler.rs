//! Runs the regroups and reconciles that are due, so that no partition delays another.

use std::sync::Arc;

use foldhash::HashSet;
use jiff::{SignedDuration, Timestamp};

use super::reconcile::{ReconcileInput, ReconcileReport};
use super::{
    RolloutChanges, RolloutHealthSource, RolloutStore, RolloutWrite, UNPLANNED_POLL_INTERVAL,
};
use crate::api::binding;
use crate::api::condition::MAX_MESSAGE_BYTES;
use crate::api::object::{ObjectKey, truncate_text};
use crate::api::rollout::{RolloutStatus, WaveState};
use crate::propagation::plan::PlanContext;
use crate::propagation::rollout::membership::RolloutPartition;
use crate::propagation::rollout::schedule::compute_pause_end;
use crate::propagation::rollout::timers::RolloutTime;
use crate::propagation::rollout::waves::add_duration;

/// Once a call has spent this many units, each about the work for one template, it starts no
/// further regroup or reconcile.
const MAX_PASS_COST: usize = 5000;
/// The number of requests of one partition that can be ahead of another partition's request.
const MAX_PARTITION_REQUEST_COUNT: usize = 256;

/// The queues.
impl RolloutStore {
    /// When [`Self::reconcile_due_rollouts`] next has work, on the observed clock.
    pub(crate) fn get_next_deadline(&self) -> Option<Timestamp> {
        self.partition_queue.get_next_deadline()
    }

    /// Sets the wall clock minus the observed clock, which changes with a clock step and with any
    /// time that the hub does not observe.
    pub(crate) fn set_wall_offset(&mut self, offset: SignedDuration) {
        if std::mem::replace(&mut self.wall_offset, offset) != offset {
            self.enqueue_matching_rollouts(|status| {
                status.observed_at.is_some()
                    || status
                        .waves
                        .iter()
                        .any(|wave| wave.state == WaveState::AwaitingWindow)
            });
        }
    }

    /// Enqueues the Rollout of `template`, whose health may have changed on any cluster.
    pub(crate) fn enqueue_rollout(&mut self, template: &ObjectKey) {
        self.invalidate_health(template, None);
    }

    /// Enqueues the Rollout of `template`, after a status change on `cluster` or on all clusters.
    pub(crate) fn invalidate_health(&mut self, template: &ObjectKey, cluster: Option<&str>) {
        let Some(partition) = self.get_partition_mut(template) else {
            return;
        };
        let Some(root_key) = partition.roots_by_template.get(template).cloned() else {
            return;
        };
        if let Some(runtime) = partition.schedule.runtimes.get_mut(&root_key) {
            runtime.health.invalidate_template(template, cluster);
        }
        self.enqueue_root(root_key);
    }

    /// Records that the hub has started or stopped to observe `clusters`.
    pub(crate) fn invalidate_cluster_health(&mut self, clusters: &[String]) {
        for runtime in self
            .partitions
            .values_mut()
            .flat_map(|partition| partition.schedule.runtimes.values_mut())
        {
            for cluster in clusters {
                runtime.health.invalidate_cluster(cluster);
            }
        }
        self.enqueue_matching_rollouts(|status| status.observed_at.is_some());
    }

    /// Enqueues the Rollouts that may wait for a probe at the end of a soak.
    pub(crate) fn enqueue_soaking_rollouts(&mut self) {
        self.enqueue_matching_rollouts(|status| {
            (status.waves.iter()).any(|wave| wave.state == WaveState::Soaking)
        });
    }

    /// Returns the number of Rollouts for which `is_match` is true.
    pub(super) fn enqueue_matching_rollouts(
        &mut self,
        is_match: impl Fn(&RolloutStatus) -> bool,
    ) -> usize {
        let rollouts = self
            .partitions
            .values()
            .flat_map(|partition| &partition.rollouts);
        let root_keys: Vec<ObjectKey> = rollouts
            .filter(|(_, cached_rollout)| is_match(&cached_rollout.rollout.status))
            .map(|(root_key, _)| root_key.clone())
            .collect();
        for root_key in &root_keys {
            self.enqueue_root(root_key.clone());
        }
        root_keys.len()
    }

    pub(super) fn enqueue_root(&mut self, root_key: ObjectKey) {
        let now = self.last_pass_at;
        if let Some(partition) = self.get_partition_mut(&root_key) {
            let runtime = partition.schedule.runtimes.get(&root_key);
            let pause_end = runtime.and_then(|runtime| runtime.pause_end.max(runtime.retry_at));
            partition.schedule.reconcile_queue.insert(
                root_key.clone(),
                pause_end.map_or(now, |time| time.max(now)),
            );
            self.enqueue_partition(root_key.namespace());
        }
    }

    pub(super) fn enqueue_regroup(&mut self, namespace: &str) {
        if let Some(partition) = self.partitions.get_mut(self.get_partition_name(namespace)) {
            partition.schedule.request_regroup(self.last_pass_at);
            self.enqueue_partition(namespace);
        }
    }

    fn enqueue_partition(&mut self, namespace: &str) {
        let name = self.get_partition_name(namespace);
        let now = self.last_pass_at;
        if let Some(deadline) = self
            .partitions
            .get(name)
            .and_then(|partition| partition.schedule.get_next_deadline(now))
        {
            // A partition with a backlog goes behind the others that are due.
            self.partition_queue
                .insert(name.to_owned(), deadline.max(now));
        }
    }
}

/// The results of requests.
impl RolloutStore {
    /// Records that the write or deletion of the Rollout `root_key` succeeded. Load its result first.
    pub(crate) fn record_request_success(&mut self, root_key: &ObjectKey) {
        if let Some(runtime) = self
            .get_partition_mut(root_key)
            .and_then(|partition| partition.schedule.runtimes.get_mut(root_key))
        {
            runtime.unconfirmed_status = None;
        }
        self.set_write_error(root_key, None);
        self.finish_request(root_key);
    }

    /// Records that a write or deletion of the Rollout `root_key` failed, and when to repeat it.
    pub(crate) fn record_request_failure(&mut self, root_key: &ObjectKey, retry_at: Timestamp) {
        if let Some(partition) = self.get_partition_mut(root_key) {
            let schedule = &mut partition.schedule;
            schedule.request_regroup(retry_at);
            schedule.reconcile_queue.insert(root_key.clone(), retry_at);
            schedule
                .runtimes
                .entry(root_key.clone())
                .or_default()
                .retry_at = Some(retry_at);
        }
        self.finish_request(root_key);
    }

    /// Sets or clears the reason that the Rollout `root_key` cannot be stored, for the bindings of
    /// its templates. Returns whether that changed anything: the first of consecutive errors stays.
    pub(crate) fn set_write_error(&mut self, root_key: &ObjectKey, error: Option<&str>) -> bool {
        let Some(partition) = self
            .partitions
            .get_mut(self.get_partition_name(root_key.namespace()))
        else {
            return false;
        };
        let Some(runtime) = partition.schedule.runtimes.get_mut(root_key) else {
            return false;
        };
        if std::mem::replace(&mut runtime.has_write_error, error.is_some()) == error.is_some() {
            return false;
        }
        let error: Option<Arc<str>> =
            error.map(|error| truncate_text(error, MAX_MESSAGE_BYTES / 2).into());
        for template in partition.groups.get(root_key).into_iter().flatten() {
            match &error {
                Some(error) => partition
                    .write_errors
                    .insert(template.clone(), Arc::clone(error)),
                None => partition.write_errors.remove(template),
            };
            self.dirty_templates.push(template.clone());
        }
        true
    }

    fn finish_request(&mut self, root_key: &ObjectKey) {
        if let Some(partition) = self.get_partition_mut(root_key) {
            partition.schedule.in_flight_count =
                partition.schedule.in_flight_count.saturating_sub(1);
            self.enqueue_partition(root_key.namespace());
        }
    }
}

/// Regroups and reconciles.
impl RolloutStore {
    /// Reconciles the partitions and Rollouts that are due at `now`, on the observed clock. Returns
    /// the requests to make.
    pub(crate) fn reconcile_due_rollouts(
        &mut self,
        context: &PlanContext,
        health_source: &dyn RolloutHealthSource,
        now: Timestamp,
    ) -> RolloutChanges {
        self.last_pass_at = now;
        let time = RolloutTime {
            observed: now,
            wall_offset: self.wall_offset,
        };
        let input = ReconcileInput {
            context,
            health_source,
            time,
        };
        let mut changes = RolloutChanges::default();
        let mut cost = 0;
        let mut names = Vec::new();
        while cost < MAX_PASS_COST
            && let Some(name) = self.partition_queue.pop_due(now)
        {
            self.reconcile_partition(&name, input, &mut cost, &mut changes);
            names.push(name);
        }
        for name in names {
            self.enqueue_partition(&name);
        }
        changes
    }

    fn reconcile_partition(
        &mut self,
        name: &str,
        input: ReconcileInput<'_>,
        cost: &mut usize,
        changes: &mut RolloutChanges,
    ) {
        let now = input.time.observed;
        let Some(partition) = self.partitions.get_mut(name) else {
            return;
        };
        if partition
            .schedule
            .get_next_deadline(now)
            .is_none_or(|deadline| deadline > now)
        {
            return;
        }
        let first_write_index = changes.writes.len();
        let mut request_count = 0;
        if partition
            .schedule
            .regroup_at
            .take_if(|time| *time <= now)
            .is_some()
        {
            let regroup_cost = partition.templates.len() + partition.rollouts.len();
            partition.schedule.regroup_pause_end = compute_pause_end(regroup_cost, now);
            *cost += regroup_cost;
            changes.has_regrouped = true;
            request_count += self.regroup_partition(name, input, changes);
        }
        // Continuous regroups must not starve the reconciles, which therefore have their own limit.
        let mut reconcile_cost = 0;
        let mut requeues = Vec::new();
        while reconcile_cost < MAX_PASS_COST
            && changes.writes.len() - first_write_index < MAX_PARTITION_REQUEST_COUNT
            && let Some(root_key) = self
                .partitions
                .get_mut(name)
                .and_then(|partition| partition.schedule.reconcile_queue.pop_due(now))
        {
            let mut report = ReconcileReport::default();
            changes
                .writes
                .extend(self.reconcile_rollout(&root_key, input, &mut report));
            reconcile_cost += report.cost;
            changes.clusters_to_probe.extend(report.clusters_to_probe);
            requeues.extend(report.requeue_at.map(|time| (root_key, time)));
        }
        *cost += reconcile_cost;
        let Some(partition) = self.partitions.get_mut(name) else {
            return;
        };
        for (root_key, time) in requeues {
            partition.schedule.reconcile_queue.insert(root_key, time);
        }
        let writes = &mut changes.writes[first_write_index..];
        assign_rollout_names(partition, writes);
        partition.schedule.in_flight_count += request_count + writes.len();
    }

    fn reconcile_rollout(
        &mut self,
        root_key: &ObjectKey,
        input: ReconcileInput<'_>,
        report: &mut ReconcileReport,
    ) -> Option<RolloutWrite> {
        let now = input.time.observed;
        let runtimes = &mut self.get_partition_mut(root_key)?.schedule.runtimes;
        let pause_end = runtimes
            .get(root_key)
            .and_then(|runtime| runtime.pause_end.max(runtime.retry_at));
        if pause_end > Some(now) {
            report.requeue_at = pause_end;
            return None;
        }
        let mut runtime = runtimes.remove(root_key).unwrap_or_default();
        let rollout = self.compute_next_rollout(root_key, &mut runtime, input, report);
        let is_computed = rollout.is_some();
        let write =
            rollout.and_then(|rollout| self.build_write(rollout, &mut runtime, now, report));
        runtime.pause_end = compute_pause_end(report.cost, now);
        self.get_partition_mut(root_key)?
            .schedule
            .runtimes
            .insert(root_key.clone(), runtime);
        if is_computed && write.is_none() {
            self.set_write_error(root_key, None);
        }
        write
    }

    /// Regroups the templates of partition `name`, and adds its obsolete Rollouts to `changes`.
    /// Returns their number.
    fn regroup_partition(
        &mut self,
        name: &str,
        input: ReconcileInput<'_>,
        changes: &mut RolloutChanges,
    ) -> usize {
        let health_source = input.health_source;
        let now = input.time.observed;
        let Some(partition) = self.partitions.get_mut(name) else {
            return 0;
        };
        let is_unplanned = |partition: &RolloutPartition, key: &ObjectKey| {
            !partition.templates.contains_key(key)
                && !partition.ungated_templates.contains(key)
                && (!health_source.is_template_deleted(key) || health_source.has_binding(key))
        };
        let mut deadlines = vec![
            partition.release_expired_policies(&self.snapshot_cache, is_unplanned, now),
            partition.expire_deleted_dependencies(now, &mut self.dirty_templates),
        ];
        let previous = std::mem::take(&mut partition.groups);
        self.dirty_templates
            .extend(partition.regroup_templates(&self.snapshot_cache, input.time.to_wall_clock()));
        let deferred_roots = partition.defer_unplanned_rollouts(is_unplanned);
        self.dirty_templates
            .extend(partition.resolve_duplicate_roots());
        deadlines
            .push((!deferred_roots.is_empty()).then(|| add_duration(now, UNPLANNED_POLL_INTERVAL)));
        for (root_key, group) in &partition.groups {
            let mut has_changed = previous.get(root_key) != Some(group);
            for key in group {
                has_changed |= partition
                    .templates
                    .get_mut(key)
                    .is_some_and(|tracked| std::mem::take(&mut tracked.has_changed));
            }
            if has_changed {
                partition
                    .schedule
                    .reconcile_queue
                    .insert(root_key.clone(), now);
            }
        }
        let source_roots = partition.transfer_baselines(&self.hash_key, &self.snapshot_cache);

        let is_obsolete = |root_key: &&ObjectKey| {
            !(partition.groups.contains_key(root_key)
                || deferred_roots.contains(*root_key)
                || source_roots.contains(*root_key))
        };
        let obsolete_roots: Vec<ObjectKey> = partition
            .rollouts
            .keys()
            .filter(is_obsolete)
            .cloned()
            .collect();
        let mut deletion_count = 0;
        for root_key in obsolete_roots {
            match partition
                .rollouts
                .get(&root_key)
                .map(|cached_rollout| &cached_rollout.rollout)
            {
                Some(rollout) if !rollout.metadata.resource_version.is_empty() => {
                    // The regroup that follows these deletions finds the rest.
                    if deletion_count < MAX_PARTITION_REQUEST_COUNT {
                        changes.deletions.push(rollout.clone());
                        deletion_count += 1;
                    }
                }
                _ => {
                    let removed = partition.remove_rollout(&root_key);
                    self.dirty_templates.extend(
                        removed
                            .iter()
                            .flat_map(|removed| removed.template_keys.iter().cloned()),
                    );
                    deadlines.push(Some(now));
                }
            }
        }
        self.dirty_templates.extend(
            partition
                .templates
                .keys()
                .filter(|key| !partition.is_template_gated(key))
                .cloned(),
        );
        partition.discard_unused_runtimes();
        if let Some(deadline) = deadlines.into_iter().flatten().min() {
            partition.schedule.request_regroup(deadline);
        }
        if partition.templates.is_empty() && partition.rollouts.is_empty() {
            let removed = self.partitions.remove(name);
            self.dirty_templates.extend(
                removed
                    .into_iter()
                    .flat_map(|partition| partition.dependencies.into_keys()),
            );
        }
        deletion_count
    }
}

/// Names each Rollout that one of `writes` creates.
fn assign_rollout_names(partition: &RolloutPartition, writes: &mut [RolloutWrite]) {
    let mut used_names = None;
    for write in writes
        .iter_mut()
        .filter(|write| write.rollout.metadata.name.is_empty())
    {
        let used_names: &mut HashSet<_> = used_names.get_or_insert_with(|| {
            let stored = partition
                .rollouts
                .values()
                .map(|cached_rollout| &cached_rollout.rollout.metadata);
            stored
                .map(|metadata| (metadata.namespace.clone(), metadata.name.clone()))
                .collect()
        });
        let [default_name, unique_name] =
            binding::compute_binding_names(&write.rollout.get_root_key());
        let metadata = &mut write.rollout.metadata;
        let is_available = used_names.insert((metadata.namespace.clone(), default_name.clone()));
        metadata.name = if is_available {
            default_name
        } else {
            unique_name
        };
    }
}
