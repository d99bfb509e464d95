//! The hub's state, as a synchronous state machine from [`HubEvent`]s to [`HubEffect`]s.
//!
//! It contains no client, channel, task or clock. [`HubState`] routes each event to its
//! controllers, which share a [`HubCache`] and keep the rest of their state private. `watch_events`
//! and `reconcile` continue that routing.

mod application_tasks;
mod binding_writer;
mod cache;
mod cache_sync;
mod clusters;
mod context_updates;
mod database_tasks;
mod drain;
mod early_edits;
mod effect;
mod event;
mod gauges;
mod input_tracker;
mod jobs;
mod metadata_cache;
mod pass;
mod peer_updates;
mod policy_tracker;
mod reconcile;
mod rollouts;
mod snapshot_assembler;
mod startup;
mod status_jobs;
mod status_writer;
mod template_state;
mod template_store;
#[cfg(test)]
mod tests;
mod watch_events;
mod watches;
mod work_dispatcher;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use ring::hmac;
use tokio::time::Instant;

use self::application_tasks::ApplicationTaskTracker;
pub(crate) use self::application_tasks::{
    ApplicationRequest, ApplicationTaskError, ApplicationTaskId,
};
use self::binding_writer::BindingWriter;
pub(crate) use self::binding_writer::{BindingDeletion, BindingWrite};
use self::cache::HubCache;
use self::cache_sync::CacheSyncBarrier;
pub(crate) use self::cache_sync::{MetadataList, SyncRequest};
use self::clusters::ClusterController;
pub(crate) use self::clusters::{ClusterChange, ClusterPatch};
use self::database_tasks::DatabaseTaskTracker;
pub(crate) use self::database_tasks::{
    DatabaseRequest, DatabaseTaskError, DatabaseTaskId, DatabaseTaskResult, FinalizerPatch,
    MemberTask,
};
use self::drain::DrainScanner;
use self::early_edits::EarlyEdits;
use self::effect::EffectQueue;
pub(crate) use self::effect::{HubEffect, RestartReason, TemplateWarning};
pub(crate) use self::event::{HubEvent, HubTime};
pub(crate) use self::gauges::HubGauges;
use self::input_tracker::InputTracker;
pub(crate) use self::jobs::{CostClass, INLINE_CPU_QUOTA, Job};
pub(crate) use self::pass::{HubEnvironment, run_pass};
use self::policy_tracker::PolicyTracker;
use self::rollouts::{HubActivity, RolloutController};
pub(crate) use self::rollouts::{RolloutApiRequest, RolloutResponse};
use self::startup::ResyncDelay;
use self::status_jobs::StatusJobs;
use self::status_writer::StatusWriter;
pub(crate) use self::status_writer::{
    BindingStatusWrite, PolicyStatusWrite, StatusResponse, StatusWrite,
};
pub(crate) use self::watch_events::StaleStatusWrite;
use self::watch_events::TemplateSource;
pub(crate) use self::watches::{BINDING_RESOURCES, HubWatchEvent, HubWatchKey};
use self::work_dispatcher::WorkDispatcher;
pub(crate) use self::work_dispatcher::{CheckpointWrite, StoredCheckpoints};
use super::install::HubIdentity;
use crate::api;
use crate::api::object::ObjectKey;
use crate::api::policy_status::PolicyStatus;
use crate::controller::member::ProbeOutcome;
use crate::propagation::plan::ApplicationCatalog;
use crate::propagation::sync::WorkStatus;
use crate::propagation::{rollout, status};

pub(crate) struct HubState {
    cache: HubCache,
    applications: ApplicationTaskTracker,
    inputs: InputTracker,
    barrier: CacheSyncBarrier,
    bindings: BindingWriter,
    clusters: ClusterController,
    databases: DatabaseTaskTracker,
    dispatcher: WorkDispatcher,
    drains: DrainScanner,
    policies: PolicyTracker,
    rollouts: RolloutController,
    statuses: StatusWriter,
    status_jobs: StatusJobs,
    early_edits: EarlyEdits,
    resync_delay: ResyncDelay,
    /// By namespace, the policies whose status would count templates that are not planned yet.
    postponed_policies: BTreeMap<String, BTreeSet<ObjectKey>>,
    effects: EffectQueue,
    is_leader: bool,
    /// The value of the last [`HubEffect::SetIdle`].
    is_reported_idle: bool,
}

impl HubState {
    /// Also returns the effects that start the first watches.
    pub(crate) fn new(
        identity: &HubIdentity,
        removal_limit: usize,
        failure_threshold: Duration,
    ) -> (Self, Vec<HubEffect>) {
        let hash_key = hmac::Key::new(hmac::HMAC_SHA256, identity.hash_key.as_bytes());
        let mut cache = HubCache::new(identity.cluster_uid.clone());
        cache.context.applications = ApplicationCatalog::from_hash_key(hash_key.clone());
        let mut state = Self {
            cache,
            applications: ApplicationTaskTracker::default(),
            inputs: InputTracker::default(),
            barrier: CacheSyncBarrier::default(),
            bindings: BindingWriter::default(),
            clusters: ClusterController::new(failure_threshold),
            databases: DatabaseTaskTracker::default(),
            dispatcher: WorkDispatcher::new(hash_key.clone()),
            drains: DrainScanner::default(),
            policies: PolicyTracker::default(),
            rollouts: RolloutController::new(hash_key, removal_limit),
            statuses: StatusWriter::default(),
            status_jobs: StatusJobs::default(),
            early_edits: EarlyEdits::default(),
            resync_delay: ResyncDelay::default(),
            postponed_policies: BTreeMap::new(),
            effects: EffectQueue::default(),
            is_leader: false,
            is_reported_idle: false,
        };
        let effects = state.take_effects();
        (state, effects)
    }

    pub(crate) fn handle_event(&mut self, event: HubEvent, now: HubTime) -> Vec<HubEffect> {
        self.rollouts.advance_clock(now);
        self.dispatcher.observe_event(&event);
        match event {
            HubEvent::CheckpointsLoaded(stored) => {
                self.dispatcher
                    .begin_term(stored, &self.cache, now.timestamp)
            }
            HubEvent::CheckpointsStored(Some(stored)) => {
                self.dispatcher.checkpoints.finish_write(stored)
            }
            HubEvent::CheckpointsStored(None) => self
                .effects
                .push(HubEffect::Restart(RestartReason::CheckpointsChanged)),
            HubEvent::LeadershipAcquired => self.is_leader = true,
            HubEvent::WatchMessageReceived(message) => self.handle_watch_message(message, now),
            HubEvent::WatchCleanupDue => self.stop_unused_watches(),
            HubEvent::WorkStatusesReceived(statuses) => {
                for ((cluster, key), status) in statuses {
                    self.handle_work_status(&cluster, key, status, now);
                }
            }
            HubEvent::ClusterStatusesReceived(statuses) => {
                for (cluster, status) in statuses {
                    self.clusters.handle_cluster_status(&cluster, status);
                }
            }
            HubEvent::ProbeOutcomesReceived(outcomes) => {
                if (outcomes.iter()).any(|(_, outcome)| *outcome != ProbeOutcome::Failed) {
                    self.rollouts.record_probe_success();
                }
                for (cluster, outcome) in outcomes {
                    self.clusters.handle_probe_outcome(&cluster, outcome);
                }
            }
            HubEvent::MemberPanicked(cluster) => self.clusters.handle_member_panic(
                cluster,
                &self.cache.context,
                now.instant,
                &mut self.effects,
            ),
            HubEvent::PlanComputed(result) => self.handle_plan_computed(*result, now),
            HubEvent::StatusComputed(result) => self.handle_status_computed(*result, now),
            HubEvent::JobLost => self
                .effects
                .push(HubEffect::Restart(RestartReason::JobLost)),
            HubEvent::MetadataListed(result) => {
                self.barrier
                    .handle_sync_response(result, &self.cache, now.instant);
            }
            HubEvent::BindingWritten { write, result } => {
                self.handle_binding_written(*write, result, now)
            }
            HubEvent::BindingDeleted { template, result } => {
                self.handle_binding_deleted(&template, result, now)
            }
            HubEvent::StatusesWritten(response) => self.handle_statuses_written(*response, now),
            HubEvent::PolicyStatusWritten { policy, result } => {
                self.statuses
                    .record_policy_result(policy, result, now.instant);
            }
            HubEvent::ClusterPatched { cluster, result } => {
                self.clusters.handle_cluster_patched(cluster, result)
            }
            HubEvent::RolloutRequestCompleted(response) => {
                self.rollouts.handle_response(
                    *response,
                    &mut self.cache,
                    &mut self.policies,
                    now,
                    &mut self.effects,
                );
            }
            HubEvent::DatabaseTaskCompleted { id, result } => {
                self.databases.handle_task_completed(
                    id,
                    result,
                    &self.inputs,
                    &mut self.cache,
                    now.instant,
                );
            }
            HubEvent::ApplicationTaskCompleted { id, result } => {
                self.applications.handle_task_completed(
                    id,
                    result,
                    &self.inputs,
                    &mut self.cache,
                    now.instant,
                );
            }
            HubEvent::BindingsRead(bindings) => self.handle_bindings_read(bindings, now),
            HubEvent::EarlyEditsDue { cpu_quota } => self.dispatch_early_edits(cpu_quota, now),
            HubEvent::PassStarted => self.start_pass(now),
            HubEvent::DrainScanDue => self.drains.scan_templates(&mut self.cache),
            HubEvent::DrainScanFinished { duration } => {
                self.drains.schedule_next_scan(duration, now.instant)
            }
            HubEvent::ReconcileDue { cpu_quota } => self.reconcile_next_template(cpu_quota, now),
            HubEvent::JobsDue { core_count } => {
                self.start_plan_jobs(core_count, now);
                self.start_status_jobs(core_count, now);
            }
            HubEvent::ReconcilesFinished {
                member_request_count,
            } => self.finish_reconciles(member_request_count, now),
            HubEvent::StatusWriteDue { cpu_quota } => {
                self.write_next_template_status(cpu_quota, now)
            }
        }
        self.take_effects()
    }

    fn take_effects(&mut self) -> Vec<HubEffect> {
        for command in self.cache.watches.take_commands() {
            self.effects.push(HubEffect::ControlWatch(command));
        }
        let checkpoints = &mut self.dispatcher.checkpoints;
        if let Some(write) = checkpoints.take_write() {
            self.effects.push(HubEffect::StoreCheckpoints(write));
        }
        checkpoints.filter_effects(self.effects.take_effects())
    }

    fn report_idle(&mut self, is_idle: bool) {
        if std::mem::replace(&mut self.is_reported_idle, is_idle) != is_idle {
            self.effects.push(HubEffect::SetIdle(is_idle));
        }
    }

    fn start_pass(&mut self, now: HubTime) {
        // Members run in parallel with the pass. One that it starts has no work at first, and would
        // report all its objects as orphans.
        if self.clusters.is_member_start_due(now.instant) {
            self.report_idle(false);
        }
        self.clusters
            .restart_due_members(&mut self.cache, now.instant, &mut self.effects);
        self.resync_delay.advance_state(&self.cache, now.instant);
        self.clusters
            .reconcile_clusters(&self.cache, now, &mut self.effects);
        self.run_cache_timers(now);
        self.rollouts.reconcile_rollouts(
            &mut self.cache,
            &self.clusters,
            now.instant,
            &mut self.effects,
        );
        self.databases
            .retry_due_tasks(&mut self.cache.templates, now.instant);
        self.applications
            .retry_due_tasks(&self.inputs, &mut self.cache, now.instant);
        self.cache.templates.requeue_due_templates(now.instant);
        self.barrier
            .advance_state(&mut self.cache, now.instant, &mut self.effects);
    }

    fn finish_reconciles(&mut self, member_request_count: usize, now: HubTime) {
        self.barrier
            .advance_state(&mut self.cache, now.instant, &mut self.effects);
        let is_drained = self.cache.templates.queue().is_empty()
            && !self.barrier.has_blocked_templates()
            && self.bindings.is_idle();
        let is_idle = is_drained
            && !self.cache.templates.has_deferred_plans("")
            && self.cache.has_all_bound_templates();
        self.report_idle(is_idle);
        // Deferred plans do not count, since one namespace must not delay the others.
        let activity = if is_drained && !self.cache.watches.is_any_starting() {
            HubActivity::Idle
        } else {
            HubActivity::Busy
        };
        let planned_namespaces = (self.postponed_policies).extract_if(.., |namespace, _| {
            !self.cache.templates.has_deferred_plans(namespace)
        });
        self.policies
            .invalidate_statuses(planned_namespaces.flat_map(|(_, keys)| keys));
        self.rollouts
            .evaluate_removals(activity, &mut self.cache, now, &mut self.effects);
        self.statuses.update_queues(
            member_request_count,
            &self.cache.templates,
            &mut self.policies,
            now.instant,
        );
        if activity == HubActivity::Idle {
            self.write_policy_statuses(now);
        }
    }

    fn handle_work_status(
        &mut self,
        cluster: &str,
        key: ObjectKey,
        status: Arc<WorkStatus>,
        now: HubTime,
    ) {
        let Some(state) = self.cache.templates.get_mut(&key) else {
            return;
        };
        if !state.record_work_status(cluster, status, &self.cache.context, now.timestamp) {
            return;
        }
        self.statuses.schedule_write(&key, state, now.instant);
        self.rollouts.record_member_status(&key, cluster);
        if state.is_plan_affected_by_work_status() {
            let priority = state.priority();
            self.cache.templates.requeue_template(key, priority);
        }
    }

    fn handle_statuses_written(&mut self, response: StatusResponse, now: HubTime) {
        let StatusResponse {
            key,
            binding,
            template,
            warnings,
        } = response;
        let mut write_error = None;
        match template {
            Some(Ok(template)) => {
                let state = self.cache.templates.get(&key);
                if state
                    .is_some_and(|state| state.views().iter().any(|view| view.uid == template.uid))
                {
                    self.cache_template(template, TemplateSource::Update);
                }
            }
            // A 404 means that the template was deleted, or that its kind has no status
            // subresource.
            Some(Err(error)) if !error.is_not_found() => write_error = Some(error),
            _ => {}
        }
        if let Some(result) = binding {
            match result {
                Ok(binding) => {
                    self.cache_written_binding(binding, now);
                    for warning in warnings {
                        self.effects.push_warning(
                            self.cache.get_template(&key),
                            warning,
                            now.instant,
                        );
                    }
                }
                Err(error) => write_error = Some(error),
            }
            if let Some(state) = self.cache.templates.get_mut(&key) {
                state.finish_write();
            }
        }
        self.statuses.record_template_result(
            &key,
            write_error,
            &mut self.cache.templates,
            now.instant,
            &mut self.effects,
        );
    }

    fn write_policy_statuses(&mut self, now: HubTime) {
        while self.statuses.can_write_policy_status(now.instant)
            && let Some(key) = self.policies.pop_outdated_status()
        {
            if self.cache.templates.has_deferred_plans(key.namespace()) {
                let keys = self.postponed_policies.entry(key.namespace().to_owned());
                keys.or_default().insert(key);
            } else if let Some(stored) = self.policies.get_stored_status(&key)
                && let Some(metadata) = self.cache.metadata.get(&key)
                && let Some(status) = self.compute_policy_status(&key, metadata.generation)
            {
                let version = metadata.resource_version;
                self.statuses.write_policy_status(
                    key,
                    version,
                    status,
                    stored,
                    now.timestamp,
                    &mut self.effects,
                );
            }
        }
    }

    fn compute_policy_status(&self, key: &ObjectKey, generation: i64) -> Option<PolicyStatus> {
        let context = &self.cache.context;
        if api::INTERPRETER.matches_key(key) {
            let errors = context
                .interpreters
                .validate_customization(key.name())
                .err();
            Some(status::build_validation_status(generation, errors.as_ref()))
        } else if let Some(policy) = self.clusters.get_taint_policy(key) {
            Some(status::build_validation_status(
                generation,
                policy.as_ref().err(),
            ))
        } else if let Some(policy) = context.rollout_policies.get(key) {
            Some(rollout::compute_policy_status(
                policy,
                context,
                self.rollouts.store(),
            ))
        } else {
            self.policies.compute_usage_status(key, context)
        }
    }
}

/// Queries for the event loop.
impl HubState {
    pub(crate) fn is_leader(&self) -> bool {
        self.is_leader
    }

    /// Whether the caches that all plans read are synced. A standby's are too.
    pub(crate) fn is_synced(&self) -> bool {
        self.cache.watches.is_context_synced()
    }

    pub(crate) fn count_restarting_members(&self) -> usize {
        self.clusters.count_restarting_members()
    }

    /// Whether the controllers may run.
    pub(crate) fn is_active(&self) -> bool {
        self.is_leader && self.is_synced()
    }

    /// A binding that is being written may reference a kind that nothing else does.
    pub(crate) fn can_stop_unused_watches(&self) -> bool {
        self.bindings.is_idle() && self.is_synced()
    }

    /// When the next pass is due if no event occurs; `now` if the last one used up its time slice.
    pub(crate) fn get_next_deadline(&self, now: HubTime) -> Option<Instant> {
        if !self.is_active() {
            return None;
        }
        if self.can_reconcile_template() || self.can_write_status() {
            return Some(now.instant);
        }
        let deadlines = [
            self.cache.templates.get_next_deadline(),
            self.barrier.get_next_deadline(),
            self.applications.get_next_deadline(),
            self.databases.get_next_deadline(),
            self.drains.get_next_deadline(),
            self.policies.get_next_deadline(),
            self.rollouts.get_next_instant(now),
            self.clusters.get_next_deadline(),
            self.resync_delay.get_deadline(),
            self.statuses.get_next_deadline(&self.policies),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Returns `None` while the caches are not synced.
    pub(crate) fn compute_gauges(&self) -> Option<HubGauges> {
        let mut gauges = self
            .is_synced()
            .then(|| HubGauges::from_cache(&self.cache))?;
        gauges.count_rollouts(self.rollouts.store().iter_rollouts());
        if !self.is_leader {
            gauges.queued_template_count = 0;
        }
        Some(gauges)
    }

    fn can_reconcile_template(&self) -> bool {
        let queue = self.cache.templates.queue();
        !queue.is_empty()
            && self.dispatcher.checkpoints.has_capacity()
            && (self.resync_delay.get_deadline().is_none() || queue.has_high_priority_key())
            && self.bindings.has_capacity(&self.cache.templates)
    }

    fn can_write_status(&self) -> bool {
        self.statuses.can_write_template_status()
    }

    fn is_drain_scan_due(&self, now: Instant) -> bool {
        self.drains
            .get_next_deadline()
            .is_some_and(|deadline| deadline <= now)
    }
}
