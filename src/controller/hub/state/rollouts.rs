//! The rollout controller: feeds the [`RolloutStore`] and the [`RemovalGuard`], and stores their
//! decisions.

mod clock;
mod health;

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use ring::hmac;
use serde_json::Value;
use tokio::time::Instant;

use self::clock::ObservedClock;
use self::health::{HubHealthSource, ObservationTracker};
use super::cache::HubCache;
use super::clusters::ClusterController;
use super::effect::{EffectQueue, HubEffect};
use super::event::HubTime;
use super::policy_tracker::PolicyTracker;
use super::snapshot_assembler::SnapshotAssembler;
use super::template_store::{ChangeScope, TemplateStore};
use crate::api::binding::BindingSpec;
use crate::api::object::{ObjectExt, ObjectKey, escape_control_chars};
use crate::api::rollout::Rollout;
use crate::propagation::plan::{PropagationPlan, RenderGroup};
use crate::propagation::rollout::{
    self, GateInputs, GateOutput, ListPage, RemovalGuard, RenderSnapshot, RevisionGate,
    RolloutStore, RolloutWrite,
};
use crate::propagation::status::WarningEvent;
use crate::runtime::client::{Error, WatcherEvent};
use crate::runtime::queue::QueuePriority;

const WRITE_RETRY_DELAY: SignedDuration = SignedDuration::from_secs(2);
/// How long after a reconcile the unreferenced snapshots are deleted.
const SNAPSHOT_CLEANUP_DELAY: SignedDuration = SignedDuration::from_secs(2);
/// How long the evaluation of removals waits for the hub to become idle.
const IDLE_WAIT_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);
/// The number of templates that receive an Event when removals exceed the limit.
const MAX_REMOVAL_WARNINGS: usize = 10;

pub(crate) enum RolloutApiRequest {
    WriteRollout(RolloutWrite),
    DeleteRollout(Rollout),
    DeleteSnapshot { id: String },
}

/// The result of a [`RolloutApiRequest`].
pub(crate) enum RolloutResponse {
    RolloutWritten {
        /// In its stored form.
        rollout: Box<Rollout>,
        snapshots: Vec<Arc<RenderSnapshot>>,
        pages: Vec<Arc<ListPage>>,
    },
    RolloutDeleted {
        root_key: ObjectKey,
    },
    /// A write or deletion of the Rollout at `resource_version` failed.
    RolloutFailed {
        root_key: ObjectKey,
        resource_version: String,
        error: Error,
    },
    SnapshotDeleted {
        id: String,
        result: Result<(), Error>,
    },
}

/// Whether templates wait to be listed or reconciled, in which case a change's removals may not all
/// be recorded yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HubActivity {
    Idle,
    Busy,
}

pub(crate) struct RolloutController {
    store: RolloutStore,
    snapshot_assembler: SnapshotAssembler,
    observations: ObservationTracker,
    has_new_decode_error: bool,
    /// The clock of every time below, and of those in `store` and `removal_guard`.
    clock: ObservedClock,
    snapshot_cleanup_at: Option<Timestamp>,
    removal_guard: RemovalGuard,
    removal_limit: usize,
    removal_evaluation_at: Option<Timestamp>,
}

/// The interface to template reconciliation.
impl RolloutController {
    pub(crate) fn new(hash_key: hmac::Key, removal_limit: usize) -> Self {
        Self {
            store: RolloutStore::new(hash_key),
            snapshot_assembler: SnapshotAssembler::default(),
            observations: ObservationTracker::default(),
            has_new_decode_error: false,
            clock: ObservedClock::default(),
            snapshot_cleanup_at: None,
            removal_guard: RemovalGuard::default(),
            removal_limit,
            removal_evaluation_at: None,
        }
    }

    pub(crate) fn store(&self) -> &RolloutStore {
        &self.store
    }

    pub(crate) fn build_gate<'a>(
        &'a self,
        key: &'a ObjectKey,
        get_dispatched_groups: &'a dyn Fn() -> Option<Vec<RenderGroup>>,
    ) -> RevisionGate<'a> {
        RevisionGate::new(&self.store, &self.removal_guard, key, get_dispatched_groups)
    }

    /// An owned copy of the inputs of [`Self::build_gate`], for a plan on another thread.
    pub(crate) fn capture_gate_inputs(&self, key: &ObjectKey) -> GateInputs {
        GateInputs::new(&self.store, &self.removal_guard, key)
    }

    /// Must be called before each event is handled.
    pub(crate) fn advance_clock(&mut self, now: HubTime) {
        self.clock.record_event(now);
    }

    pub(crate) fn get_next_instant(&self, now: HubTime) -> Option<Instant> {
        let deadlines = [
            self.store.get_next_deadline(),
            self.snapshot_cleanup_at,
            self.removal_evaluation_at,
        ];
        let deadline = deadlines.into_iter().flatten().min()?;
        Some(self.clock.compute_wakeup(deadline, now.instant))
    }

    pub(crate) fn record_member_status(&mut self, key: &ObjectKey, cluster: &str) {
        self.store.invalidate_health(key, Some(cluster));
    }

    pub(crate) fn record_probe_success(&mut self) {
        self.store.enqueue_soaking_rollouts();
    }

    /// `spec` is `None` if the binding of `key` was deleted.
    pub(crate) fn record_binding(&mut self, key: &ObjectKey, spec: Option<&BindingSpec>) {
        self.removal_guard
            .record_binding(key, spec, || self.clock.read_time());
    }

    /// Records the gate's `output` for a plan that is about to be stored or dispatched.
    pub(crate) fn record_plan(
        &mut self,
        key: &ObjectKey,
        plan: &PropagationPlan,
        mut output: Option<GateOutput>,
        templates: &mut TemplateStore,
    ) {
        // A canary revision suppresses the failover of an unhealthy object.
        if let Some(GateOutput::Gated { has_removals, .. }) = &mut output {
            let failover = plan
                .policy
                .as_ref()
                .and_then(|policy| policy.spec.failover.as_ref());
            *has_removals |= failover.is_some_and(|failover| failover.application.is_some());
        }
        if plan
            .policy
            .as_ref()
            .is_some_and(|policy| !policy.spec.propagate_deps)
            && let Some(prior_binding) = templates.get_binding(key)
        {
            self.removal_guard
                .detach_dependencies(key, &prior_binding.spec);
        }
        self.removal_guard.record_plan(key);
        self.store
            .record_gate_output(key, output, || self.clock.read_time());
        self.enqueue_dirty_templates(templates);
    }

    pub(crate) fn record_dispatch(&mut self, key: &ObjectKey) {
        self.store.record_dispatch(key);
    }

    pub(crate) fn untrack_template(&mut self, key: &ObjectKey) {
        self.store
            .record_gate_output(key, None, || self.clock.read_time());
    }

    fn enqueue_dirty_templates(&mut self, templates: &mut TemplateStore) {
        for key in std::mem::take(&mut self.store.dirty_templates) {
            templates.enqueue_template(&key, ChangeScope::Content, QueuePriority::High);
        }
    }
}

/// Reconciliation.
impl RolloutController {
    /// Must run before templates are reconciled, since plans read what the stored revisions
    /// reference.
    pub(crate) fn reconcile_rollouts(
        &mut self,
        cache: &mut HubCache,
        clusters: &ClusterController,
        instant: Instant,
        effects: &mut EffectQueue,
    ) {
        self.store.set_wall_offset(self.clock.start_pass());
        let now = self.clock.read_time();
        let mut requests = Vec::new();
        if self
            .snapshot_cleanup_at
            .take_if(|time| *time <= now)
            .is_some()
        {
            let ids = self
                .snapshot_assembler
                .evict_unreferenced_secrets(&mut self.store);
            requests.extend(
                ids.into_iter()
                    .map(|id| RolloutApiRequest::DeleteSnapshot { id }),
            );
        }
        // These are not logged at once, since a Rollout can be listed before its pages.
        if std::mem::take(&mut self.has_new_decode_error) {
            for error in self.store.iter_decode_errors() {
                tracing::warn!(
                    error,
                    "cannot decode a Rollout; its templates are suspended"
                );
            }
        }
        let changed_clusters = self
            .observations
            .scan_clusters(&cache.context, clusters, now);
        if !changed_clusters.is_empty() {
            self.store.invalidate_cluster_health(&changed_clusters);
        }
        if self
            .store
            .get_next_deadline()
            .is_some_and(|time| time <= now)
        {
            let changes = self.store.reconcile_due_rollouts(
                &cache.context,
                &HubHealthSource {
                    cache,
                    clusters,
                    now: instant,
                },
                now,
            );
            for cluster in changes.clusters_to_probe {
                effects.push(HubEffect::ProbeMember(cluster));
            }
            if changes.has_regrouped {
                self.schedule_snapshot_cleanup();
            }
            requests.extend(
                changes
                    .writes
                    .into_iter()
                    .map(RolloutApiRequest::WriteRollout),
            );
            requests.extend(
                changes
                    .deletions
                    .into_iter()
                    .map(RolloutApiRequest::DeleteRollout),
            );
        }
        for request in requests {
            effects.push(HubEffect::SendRolloutRequest(Box::new(request)));
        }
        self.enqueue_dirty_templates(&mut cache.templates);
    }

    fn schedule_snapshot_cleanup(&mut self) {
        self.snapshot_cleanup_at
            .get_or_insert(self.clock.read_time() + SNAPSHOT_CLEANUP_DELAY);
    }

    /// Approves or suspends the removals that one change caused, once all of them are recorded.
    pub(crate) fn evaluate_removals(
        &mut self,
        activity: HubActivity,
        cache: &mut HubCache,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        self.removal_guard.complete_initial_sync();
        self.removal_evaluation_at = self.removal_guard.get_next_deadline();
        let time = self.clock.read_time();
        let Some(due_at) = self.removal_evaluation_at.filter(|due_at| *due_at <= time) else {
            return;
        };
        let is_busy = activity == HubActivity::Busy
            || self
                .removal_guard
                .iter_unevaluated_namespaces()
                .any(|namespace| cache.templates.has_deferred_plans(namespace));
        if is_busy && time < due_at + IDLE_WAIT_TIMEOUT {
            self.removal_evaluation_at = Some(due_at + IDLE_WAIT_TIMEOUT);
            return;
        }
        let limit = self.removal_limit;
        let (keys, suspended_count) = self.removal_guard.evaluate_removals(limit);
        for key in &keys {
            cache
                .templates
                .enqueue_template(key, ChangeScope::Content, QueuePriority::Normal);
        }
        let Some(count) = suspended_count else { return };
        let message = format!(
            "one change would remove {count} member objects, and --removal-limit is {limit}: \
             approve the removals with `pennant rollout approve --removals`"
        );
        tracing::warn!("{message}");
        for key in keys.iter().take(MAX_REMOVAL_WARNINGS) {
            let warning = WarningEvent {
                reason: "RemovalsHeld".into(),
                message: message.clone(),
            };
            effects.push_warning(cache.get_template(key), warning, now.instant);
        }
    }
}

/// Event handlers.
impl RolloutController {
    pub(crate) fn handle_response(
        &mut self,
        response: RolloutResponse,
        cache: &mut HubCache,
        policies: &mut PolicyTracker,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        match response {
            RolloutResponse::RolloutWritten {
                rollout,
                snapshots,
                pages,
            } => {
                for snapshot in snapshots {
                    self.store.insert_stored_snapshot(snapshot);
                }
                for page in pages {
                    self.store.insert_stored_page(page);
                }
                let root_key = rollout.get_root_key();
                if !self.is_outdated(&rollout)
                    && let Ok(rollout) = self.store.resolve_pages(*rollout)
                {
                    self.load_rollout(rollout, cache, policies, now, effects);
                }
                self.store.record_request_success(&root_key);
            }
            RolloutResponse::RolloutDeleted { root_key } => {
                self.unload_rollout(&root_key, policies);
                self.store.record_request_success(&root_key);
            }
            RolloutResponse::RolloutFailed {
                root_key,
                resource_version,
                error,
            } => {
                // After a conflict, the newer version from the watch triggers a reconcile, unless
                // it is cached already.
                let cached = self.store.get_rollout(&root_key);
                let has_newer_version = cached
                    .is_some_and(|cached| cached.metadata.resource_version != resource_version);
                let delay = if has_newer_version {
                    SignedDuration::ZERO
                } else {
                    WRITE_RETRY_DELAY
                };
                if !error.is_conflict() {
                    self.report_write_error(&root_key, &error, cache, now, effects);
                }
                self.store
                    .record_request_failure(&root_key, self.clock.read_time() + delay);
            }
            RolloutResponse::SnapshotDeleted { id, result } => {
                self.store.finish_secret_deletion(&id);
                if let Err(error) = result {
                    tracing::warn!(
                        %error,
                        "cannot delete an unreferenced snapshot; the next hub restart retries"
                    );
                }
            }
        }
        self.enqueue_dirty_templates(&mut cache.templates);
    }

    fn report_write_error(
        &mut self,
        root_key: &ObjectKey,
        error: &Error,
        cache: &HubCache,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        let template = escape_control_chars(&root_key.to_string());
        tracing::warn!(template, %error, "cannot write the Rollout");
        if self
            .store
            .set_write_error(root_key, Some(&error.to_string()))
        {
            let warning = WarningEvent {
                reason: "RolloutNotStored".into(),
                message: format!("cannot store the Rollout: {error}"),
            };
            effects.push_warning(cache.get_template(root_key), warning, now.instant);
        }
    }

    pub(crate) fn handle_rollout_event(
        &mut self,
        event: WatcherEvent<Value>,
        cache: &mut HubCache,
        policies: &mut PolicyTracker,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        let objects = match event {
            WatcherEvent::Listed(objects) => {
                self.store.clear_undecodable_rollouts();
                let cached_keys: Vec<ObjectKey> = self
                    .store
                    .iter_rollouts()
                    .map(Rollout::get_root_key)
                    .collect();
                for root_key in &cached_keys {
                    self.unload_rollout(root_key, policies);
                }
                self.schedule_snapshot_cleanup();
                objects
            }
            WatcherEvent::Applied(object) => vec![object],
            WatcherEvent::Deleted(object) => {
                self.store.remove_undecodable_rollout(&object);
                // The last version may be undecodable although the cached one is not.
                let scope = Rollout::get_scope(object.namespace());
                let uid = object.get_metadata_field("uid");
                let root_key = match Rollout::from_object(&object) {
                    Ok(deleted) => Some(deleted.get_root_key()),
                    Err(_) => self
                        .store
                        .iter_rollouts_in_scope(scope)
                        .find(|cached| cached.metadata.uid == uid)
                        .map(Rollout::get_root_key),
                };
                if let Some(root_key) = root_key
                    && self
                        .store
                        .get_rollout(&root_key)
                        .is_some_and(|cached| cached.metadata.uid == uid)
                {
                    self.unload_rollout(&root_key, policies);
                }
                Vec::new()
            }
            WatcherEvent::Failed(_) => return,
        };
        self.load_objects(&objects, cache, policies, now, effects);
    }

    pub(crate) fn handle_snapshot_event(
        &mut self,
        event: WatcherEvent<Value>,
        templates: &mut TemplateStore,
    ) {
        self.snapshot_assembler
            .handle_secret_event(event, &mut self.store);
        self.enqueue_dirty_templates(templates);
    }

    /// Loads the Rollouts that arrived before their pages. Call it after
    /// [`Self::handle_snapshot_event`].
    pub(crate) fn load_completed_rollouts(
        &mut self,
        cache: &mut HubCache,
        policies: &mut PolicyTracker,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        let objects = self.store.take_completed_rollouts();
        self.load_objects(&objects, cache, policies, now, effects);
    }

    fn load_objects(
        &mut self,
        objects: &[Value],
        cache: &mut HubCache,
        policies: &mut PolicyTracker,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        for object in objects {
            // The pages of an outdated version may have been deleted.
            if Rollout::from_object(object).is_ok_and(|rollout| self.is_outdated(&rollout)) {
                continue;
            }
            match self.store.decode_rollout(object) {
                Ok(rollout) => self.load_rollout(rollout, cache, policies, now, effects),
                Err(_) => self.has_new_decode_error = true,
            }
        }
        self.enqueue_dirty_templates(&mut cache.templates);
    }

    /// Whether the cached Rollout of the same template takes precedence over `rollout`.
    fn is_outdated(&self, rollout: &Rollout) -> bool {
        let parse_version =
            |rollout: &Rollout| rollout.metadata.resource_version.parse::<u64>().ok();
        let cached = self
            .store
            .get_rollout(&rollout.get_root_key())
            .filter(|cached| parse_version(cached).is_some());
        // The hub never creates a second Rollout for one template.
        cached.is_some_and(|cached| {
            parse_version(cached) >= parse_version(rollout)
                || cached.metadata.name != rollout.metadata.name
        })
    }

    fn load_rollout(
        &mut self,
        rollout: Rollout,
        cache: &mut HubCache,
        policies: &mut PolicyTracker,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        let cached = self.store.get_rollout(&rollout.get_root_key());
        if cached.is_some_and(|cached| {
            !cached.metadata.resource_version.is_empty()
                && cached.status.phase != rollout.status.phase
        }) {
            report_phase_change(&rollout, cache, now, effects);
        }
        let objects = rollout.status.objects.iter();
        let kinds: BTreeSet<_> = objects
            .map(|object| (&object.api_version, &object.kind))
            .collect();
        for (api_version, kind) in kinds {
            cache.watches.ensure_template_watch(api_version, kind);
        }
        policies.invalidate_statuses(rollout.get_policy_key());
        self.store.load_rollout(rollout);
    }

    fn unload_rollout(&mut self, root_key: &ObjectKey, policies: &mut PolicyTracker) {
        policies.invalidate_statuses(
            self.store
                .get_rollout(root_key)
                .and_then(Rollout::get_policy_key),
        );
        self.store.handle_rollout_deleted(root_key);
    }
}

fn report_phase_change(
    rollout: &Rollout,
    cache: &HubCache,
    now: HubTime,
    effects: &mut EffectQueue,
) {
    let root_key = rollout.get_root_key();
    let status = &rollout.status;
    tracing::info!(
        template = escape_control_chars(&root_key.to_string()),
        revision = status.revision,
        phase = %status.phase,
        cause = escape_control_chars(&status.message),
        "rollout phase changed"
    );
    if !status.phase.has_stopped() {
        return;
    }
    // The root can be a policy or a deleted template, and neither receives Events.
    let recipient = rollout
        .iter_template_keys()
        .filter(|key| cache.templates.get_first_view(key).is_some())
        .min_by_key(|key| !rollout::can_be_replacement(key))
        .unwrap_or(root_key);
    let warning = WarningEvent {
        reason: format!("Rollout{}", status.phase),
        message: format!("revision {}: {}", status.revision, status.message),
    };
    effects.push_warning(cache.get_template(&recipient), warning, now.instant);
}
