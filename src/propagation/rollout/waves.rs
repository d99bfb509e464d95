//! The wave state machine: advances clusters to the newest revision, one wave at a time.

mod cluster_groups;
mod revision_diff;
mod rollback;

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};

use self::revision_diff::RevisionDiff;
use super::health::RevisionHealth;
use super::history::{restart_waves, set_phase};
use super::snapshot::SnapshotCache;
use super::timers::{ProgressTimers, RolloutTime, StoredSoak, WaveObservation};
use crate::api::cluster::Cluster;
use crate::api::condition::{MAX_MESSAGE_BYTES, truncate_timestamp_to_second};
use crate::api::object::{ObjectKey, format_truncated_list, truncate_text};
use crate::api::rollout::{
    ClusterRolloutState, ClusterRolloutStatus, Rollout, RolloutAction, RolloutPhase,
    RolloutRequest, RolloutSpec, RolloutStatus, WaveState, resolve_template_key,
};
use crate::api::rollout_policy::{WaveSpec, find_next_window_start};
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;

/// The minimum time that a cluster has to recover after it turns from healthy to unhealthy.
const RECOVERY_TIMEOUT: SignedDuration = SignedDuration::from_mins(1);
/// Without a limit, a cluster that flaps during its soak would neither pass nor fail.
const MAX_DEADLINE_EXTENSIONS: u64 = 3;
/// Unknown health is polled, since a member that reconnects with no change sends no status.
const UNKNOWN_HEALTH_POLL_INTERVAL: SignedDuration = SignedDuration::from_secs(1);
/// In bytes. A status can have a distinct message for each cluster.
const MAX_CLUSTER_MESSAGE_LENGTH: usize = 240;

/// The inputs of [`advance_rollout`], other than the Rollout.
pub(crate) struct RolloutContext<'a> {
    pub(crate) policy: &'a CompiledRolloutPolicy,
    /// The target clusters of the templates that the policy selects, sorted by name.
    pub(crate) clusters: Vec<&'a Cluster>,
    /// The primary clusters of the replicated databases among the templates.
    pub(crate) primary_clusters: Vec<String>,
    pub(crate) snapshot_cache: &'a SnapshotCache,
    /// Returns the health of the named cluster on the given revision.
    pub(crate) get_health: &'a dyn Fn(&str, u64) -> RevisionHealth,
    /// Returns the time since the start of a probe that the named cluster answered.
    pub(crate) get_probe_age: &'a dyn Fn(&str) -> Option<SignedDuration>,
    /// Returns whether the given template was deleted.
    pub(crate) is_template_deleted: &'a dyn Fn(&ObjectKey) -> bool,
    /// No cluster fails before this time, since a restarted hub has incomplete health data.
    pub(crate) grace_period_end: Timestamp,
    /// The wall-clock time, which is that of all deadlines here.
    pub(crate) now: Timestamp,
    pub(super) time: RolloutTime,
}

/// What a Rollout waits for after [`advance_rollout`].
pub(super) struct RolloutWait {
    pub(super) deadline: Option<Timestamp>,
    /// The clusters that must answer a probe before a soak ends.
    pub(super) clusters_to_probe: Vec<String>,
}

/// Processes a pending request and advances `rollout`.
pub(super) fn advance_rollout(
    rollout: &mut Rollout,
    timers: &mut ProgressTimers,
    context: &RolloutContext<'_>,
) -> RolloutWait {
    let namespace = rollout.get_template_namespace().to_owned();
    let root_key = rollout.get_root_key();
    let Rollout { spec, status, .. } = rollout;
    let request = spec
        .request
        .filter(|request| request.id > status.last_request);
    if let Some(RolloutRequest {
        id,
        action,
        revision,
    }) = request
    {
        status.last_request = id;
        status.request_error.clear();
        match (action, status.phase) {
            (RolloutAction::Retry, RolloutPhase::RolledBack | RolloutPhase::Halted)
                if revision == status.revision =>
            {
                restart_waves(status)
            }
            (RolloutAction::Retry, _) => {
                status.request_error = format!(
                    "revision {revision} is not the latest revision, or is neither RolledBack nor \
                     Halted"
                )
            }
            (RolloutAction::Undo, _) => {}
        }
    }
    let expanded_waves = expand_waves(status, context);
    let created_templates = status
        .created
        .iter()
        .map(|object| resolve_template_key(object, &namespace))
        .collect();
    let mut transition = RolloutTransition {
        context,
        spec,
        status,
        namespace,
        root_key,
        created_templates,
        waves: expanded_waves,
        timers,
        diffs: RefCell::default(),
        requeue_at: None,
        clusters_to_probe: Vec::new(),
    };
    if let Some(RolloutRequest {
        action: RolloutAction::Undo,
        revision,
        ..
    }) = request
    {
        transition.status.request_error = transition
            .undo_to_revision(revision)
            .err()
            .unwrap_or_default();
    } else if transition.status.phase.is_in_progress() {
        transition.advance_waves();
    } else {
        transition.update_recovery_status();
    }
    let RolloutTransition {
        waves: expanded_waves,
        requeue_at,
        clusters_to_probe,
        ..
    } = transition;
    status.waves = cluster_groups::build_wave_statuses(
        expanded_waves,
        context.policy.spec.get_progress_deadline(),
        context.now,
    );
    RolloutWait {
        deadline: requeue_at,
        clusters_to_probe,
    }
}

/// A wave with one status for each cluster, instead of groups of equal statuses.
struct ExpandedWave<'a> {
    wave: &'a WaveSpec,
    state: WaveState,
    healthy_since: Option<Timestamp>,
    soaked_seconds: u64,
    clusters: Vec<(&'a str, ClusterRolloutStatus)>,
}

/// Assigns the clusters to the policy's current waves. A new cluster starts on the stable revision.
fn expand_waves<'a>(status: &RolloutStatus, context: &RolloutContext<'a>) -> Vec<ExpandedWave<'a>> {
    let statuses_by_cluster: HashMap<&str, &ClusterRolloutStatus> = status
        .iter_cluster_statuses()
        .map(|(name, cluster_status)| (name.as_str(), cluster_status))
        .collect();
    let is_complete = status.phase == RolloutPhase::Complete;
    let state = if is_complete {
        ClusterRolloutState::Unchanged
    } else {
        ClusterRolloutState::Waiting
    };
    let new_cluster_status = ClusterRolloutStatus {
        state,
        revision: status.stable,
        fallback: status.stable,
        ..ClusterRolloutStatus::default()
    };
    let build_wave = |(wave, names): (&'a WaveSpec, Vec<&'a str>)| {
        let previous_wave = status
            .waves
            .iter()
            .find(|previous_wave| previous_wave.name == wave.name);
        let cluster_status = |name| {
            (
                name,
                statuses_by_cluster
                    .get(name)
                    .copied()
                    .unwrap_or(&new_cluster_status)
                    .clone(),
            )
        };
        ExpandedWave {
            wave,
            state: if is_complete {
                WaveState::Done
            } else {
                previous_wave
                    .map(|previous_wave| previous_wave.state)
                    .unwrap_or_default()
            },
            healthy_since: previous_wave.and_then(|previous_wave| previous_wave.healthy_since),
            soaked_seconds: previous_wave.map_or(0, |previous_wave| previous_wave.soaked_seconds),
            clusters: names.into_iter().map(cluster_status).collect(),
        }
    };
    let mut waves = (context.policy).assign_waves(context.clusters.iter().copied());
    CompiledRolloutPolicy::defer_clusters(&mut waves, &context.primary_clusters);
    waves.into_iter().map(build_wave).collect()
}

impl<'a> ExpandedWave<'a> {
    fn iter_clusters_in_state(
        &self,
        state: ClusterRolloutState,
    ) -> impl Iterator<Item = &(&'a str, ClusterRolloutStatus)> {
        self.clusters
            .iter()
            .filter(move |(_, cluster_status)| cluster_status.state == state)
    }

    /// The clusters that have started and that the wave waits for, the suspended ones first.
    fn iter_pending_clusters(&self) -> impl Iterator<Item = &(&'a str, ClusterRolloutStatus)> {
        self.iter_clusters_in_state(ClusterRolloutState::Suspended)
            .chain(self.iter_clusters_in_state(ClusterRolloutState::Updating))
    }

    /// Lists the clusters in `state`, with the first non-empty message.
    fn describe_clusters(&self, state: ClusterRolloutState) -> String {
        let names = format_truncated_list(
            self.iter_clusters_in_state(state)
                .map(|(name, _)| name)
                .collect::<Vec<_>>()
                .into_iter(),
            5,
        );
        let cause = self
            .iter_clusters_in_state(state)
            .find(|(_, cluster_status)| !cluster_status.message.is_empty());
        cause.map_or(names.clone(), |(_, cluster_status)| {
            format!("{names} ({})", cluster_status.message)
        })
    }

    fn find_failure(&self, policy: &CompiledRolloutPolicy, now: Timestamp) -> Option<String> {
        // Otherwise an eviction would let the revision that caused it pass the wave.
        if self.clusters.is_empty()
            && matches!(self.state, WaveState::Updating | WaveState::Soaking)
        {
            return Some("all clusters of the wave were descheduled before it completed".into());
        }
        (self
            .iter_clusters_in_state(ClusterRolloutState::Failed)
            .count()
            > self.wave.resolve_max_failures(self.clusters.len()))
        .then(|| {
            let clusters = self.describe_clusters(ClusterRolloutState::Failed);
            let has_failed_early = (self.iter_clusters_in_state(ClusterRolloutState::Failed))
                .any(|(_, cluster_status)| cluster_status.deadline > Some(now));
            if has_failed_early {
                return clusters;
            }
            let deadline = policy.spec.get_progress_deadline();
            format!("not healthy within {deadline:#}: {clusters}")
        })
    }

    fn clear_soak(&mut self) {
        self.healthy_since = None;
        self.soaked_seconds = 0;
    }
}

/// Whether a wave may start updates, which requires that all earlier waves have completed.
#[derive(Clone, Copy, PartialEq)]
enum WaveAdmission {
    Open,
    Blocked,
}

/// Which clusters of a wave must be healthy.
#[derive(Clone, Copy, PartialEq)]
enum HealthScope {
    /// Only those that the newest revision changes.
    AffectedClusters,
    /// Unchanged clusters too, because the revision changes a later wave.
    AllClusters,
}

/// The mutable state of one call of [`advance_rollout`].
struct RolloutTransition<'a, 's> {
    context: &'s RolloutContext<'a>,
    spec: &'s RolloutSpec,
    status: &'s mut RolloutStatus,
    namespace: String,
    root_key: ObjectKey,
    /// The templates that were created after the stable revision.
    created_templates: HashSet<ObjectKey>,
    waves: Vec<ExpandedWave<'a>>,
    timers: &'s mut ProgressTimers,
    /// By the numbers of the two revisions.
    diffs: RefCell<HashMap<(u64, u64), Rc<RevisionDiff<'a>>>>,
    requeue_at: Option<Timestamp>,
    clusters_to_probe: Vec<String>,
}

impl<'a> RolloutTransition<'a, '_> {
    fn advance_waves(&mut self) {
        let RolloutContext { policy, .. } = self.context;
        let suspension = match &policy.validation_errors {
            _ if self.spec.paused => Some((RolloutPhase::Paused, "paused".to_owned())),
            Some(validation_errors) => Some((
                RolloutPhase::Progressing,
                format!("{} is invalid: {validation_errors}", policy.key),
            )),
            None if policy.is_placeholder => Some((
                RolloutPhase::Progressing,
                format!("{} was removed", policy.key),
            )),
            None => None,
        };
        let mut expanded_waves = std::mem::take(&mut self.waves);
        let is_wave_affected = |expanded_wave: &ExpandedWave<'_>| {
            expanded_wave
                .clusters
                .iter()
                .any(|(name, cluster_status)| self.is_cluster_affected(name, cluster_status))
        };
        let last_affected_index = expanded_waves
            .iter()
            .rposition(is_wave_affected)
            .unwrap_or_default();
        let mut blocker = suspension.as_ref().map(|(_, message)| message.clone());
        let mut failure = None;
        for (index, expanded_wave) in expanded_waves.iter_mut().enumerate() {
            let health_scope = if index < last_affected_index {
                HealthScope::AllClusters
            } else {
                HealthScope::AffectedClusters
            };
            let admission = if blocker.is_none() && !self.status.superseded {
                WaveAdmission::Open
            } else {
                WaveAdmission::Blocked
            };
            let observation = self.update_cluster_health(expanded_wave, health_scope, admission);
            // A soak continues while the rollout is paused or an earlier wave recovers.
            if expanded_wave.state == WaveState::Soaking {
                self.update_soak_timer(expanded_wave, observation);
            } else {
                self.timers.reset_soak(&expanded_wave.wave.name);
            }
            if let Some(message) = expanded_wave
                .find_failure(policy, self.context.now)
                .filter(|_| suspension.is_none())
            {
                expanded_wave.state = WaveState::Failed;
                failure = Some(format!(
                    "wave {} failed: {message}",
                    expanded_wave.wave.name
                ));
                break;
            }
            if admission == WaveAdmission::Open {
                blocker = self
                    .admit_clusters(expanded_wave)
                    .or_else(|| self.check_soak(expanded_wave, observation));
                if blocker.is_none() {
                    if observation == WaveObservation::Healthy {
                        expanded_wave.state = WaveState::Done;
                    } else {
                        // The message is retained, so that briefly unknown health causes no status
                        // write.
                        blocker = Some(self.status.message.clone());
                    }
                }
            }
        }
        self.waves = expanded_waves;
        match (failure, suspension, blocker) {
            (Some(message), ..) => self.handle_wave_failure(&message),
            (_, Some((phase, message)), _) => self.set_phase(phase, &message),
            _ if self.status.superseded => {}
            (.., Some(message)) => self.set_phase(RolloutPhase::Progressing, &message),
            _ => self.complete_revision(),
        }
    }

    /// Updates the cluster states of `expanded_wave`. Returns what is known about its `Healthy`
    /// clusters.
    fn update_cluster_health(
        &mut self,
        expanded_wave: &mut ExpandedWave<'a>,
        health_scope: HealthScope,
        admission: WaveAdmission,
    ) -> WaveObservation<'a> {
        let RolloutContext {
            now,
            grace_period_end,
            ..
        } = self.context;
        let newest = self.status.revision;
        let mut observation = WaveObservation::Healthy;
        for (name, cluster_status) in &mut expanded_wave.clusters {
            let needs_no_write = admission == WaveAdmission::Open
                && cluster_status.state == ClusterRolloutState::Waiting
                && !self.is_different_from_newest(name, cluster_status.revision);
            let is_unchanged =
                needs_no_write || cluster_status.state == ClusterRolloutState::Unchanged;
            if is_unchanged {
                self.start_update(cluster_status);
            }
            if cluster_status.state == ClusterRolloutState::Waiting {
                continue;
            }
            if is_unchanged
                && health_scope == HealthScope::AffectedClusters
                && !self.is_cluster_affected(name, cluster_status)
            {
                cluster_status.state = ClusterRolloutState::Unchanged;
                cluster_status.deadline = None;
                cluster_status.message.clear();
                continue;
            }
            match (
                (self.context.get_health)(name, newest),
                cluster_status.state,
            ) {
                (RevisionHealth::Healthy, _) => {
                    cluster_status.state = ClusterRolloutState::Healthy;
                    cluster_status.message.clear();
                }
                (health @ (RevisionHealth::Unknown | RevisionHealth::Unobserved), state) => {
                    if state == ClusterRolloutState::Healthy {
                        observation = observation.max(match health {
                            RevisionHealth::Unobserved => WaveObservation::Interrupted(name),
                            _ => WaveObservation::Unknown,
                        });
                    }
                    self.poll_deadline(add_duration(*now, UNKNOWN_HEALTH_POLL_INTERVAL));
                }
                (RevisionHealth::Suspended(message), _) => {
                    suspend_cluster(cluster_status, &message)
                }
                (RevisionHealth::Failed(message), _) => {
                    cluster_status.state = ClusterRolloutState::Failed;
                    cluster_status.message = truncate_text(&message, MAX_CLUSTER_MESSAGE_LENGTH);
                }
                (RevisionHealth::Unhealthy(message), state) => {
                    if state == ClusterRolloutState::Suspended {
                        self.start_update(cluster_status);
                    }
                    if state == ClusterRolloutState::Healthy {
                        self.extend_deadline(cluster_status, expanded_wave.state);
                    }
                    cluster_status.message = truncate_text(&message, MAX_CLUSTER_MESSAGE_LENGTH);
                }
            }
            let deadline = cluster_status.deadline.unwrap_or(*now);
            if cluster_status.state == ClusterRolloutState::Updating
                && self.poll_deadline(deadline.max(*grace_period_end))
            {
                cluster_status.state = ClusterRolloutState::Failed;
            }
        }
        if expanded_wave.state == WaveState::Soaking
            && expanded_wave.iter_pending_clusters().next().is_some()
        {
            expanded_wave.state = WaveState::Updating;
            expanded_wave.clear_soak();
        }
        observation
    }

    /// Extends the deadline of a cluster that turned unhealthy, in a wave that is in `wave_state`.
    fn extend_deadline(&self, cluster_status: &mut ClusterRolloutStatus, wave_state: WaveState) {
        let is_wave_done = wave_state == WaveState::Done;
        let RolloutContext { now, policy, .. } = self.context;
        let recovery_deadline = add_duration(
            *now,
            policy.spec.get_progress_deadline().min(RECOVERY_TIMEOUT),
        );
        let deadline = cluster_status.deadline.get_or_insert(*now);
        // The wall clock may have stepped back while no timer was running.
        *deadline = add_duration(*now, policy.spec.get_progress_deadline()).min(*deadline);
        if recovery_deadline > *deadline
            && (is_wave_done || cluster_status.deadline_extensions < MAX_DEADLINE_EXTENSIONS)
        {
            *deadline = recovery_deadline;
            cluster_status.deadline_extensions += u64::from(!is_wave_done);
        }
        cluster_status.state = ClusterRolloutState::Updating;
    }

    /// Starts updates up to `maxConcurrent`. Returns the message for what still blocks the wave.
    fn admit_clusters(&mut self, expanded_wave: &mut ExpandedWave<'a>) -> Option<String> {
        let wave = expanded_wave.wave;
        let approved = &self.spec.approved;
        let now = self.context.now;
        if expanded_wave
            .iter_clusters_in_state(ClusterRolloutState::Waiting)
            .next()
            .is_some()
        {
            expanded_wave.clear_soak();
            if wave.approval
                && !(approved.revision == self.status.revision
                    && approved.waves.contains(&wave.name))
            {
                expanded_wave.state = WaveState::AwaitingApproval;
                return Some(format!("wave {} waits for approval", wave.name));
            }
            let window_start = find_next_window_start(&wave.windows, now);
            if !self.poll_deadline(window_start) {
                expanded_wave.state = WaveState::AwaitingWindow;
                return Some(format!(
                    "wave {} waits for its window, which opens at {window_start}",
                    wave.name
                ));
            }
            expanded_wave.state = WaveState::Updating;
            let available_slots = wave
                .resolve_max_concurrent(expanded_wave.clusters.len())
                .saturating_sub(expanded_wave.iter_pending_clusters().count());
            let waiting_clusters = expanded_wave
                .clusters
                .iter_mut()
                .filter(|(_, cluster_status)| cluster_status.state == ClusterRolloutState::Waiting);
            for (_, cluster_status) in waiting_clusters.take(available_slots) {
                self.start_update(cluster_status);
                self.poll_deadline(add_duration(
                    now,
                    self.context.policy.spec.get_progress_deadline(),
                ));
            }
        }
        let pending_state = expanded_wave.iter_pending_clusters().next()?.1.state;
        if expanded_wave.state != WaveState::Done {
            expanded_wave.state = WaveState::Updating;
        }
        Some(format!(
            "wave {} waits for {}",
            wave.name,
            expanded_wave.describe_clusters(pending_state)
        ))
    }

    fn start_update(&self, cluster_status: &mut ClusterRolloutStatus) {
        let deadline = Some(add_duration(
            self.context.now,
            self.context.policy.spec.get_progress_deadline(),
        ));
        *cluster_status = ClusterRolloutStatus {
            state: ClusterRolloutState::Updating,
            revision: self.status.revision,
            fallback: cluster_status.fallback,
            deadline,
            ..ClusterRolloutStatus::default()
        };
    }

    /// Starts or continues the soak of a wave with no pending update. Returns a message until it
    /// ends.
    fn check_soak(
        &mut self,
        expanded_wave: &mut ExpandedWave<'a>,
        observation: WaveObservation<'_>,
    ) -> Option<String> {
        let is_affected = expanded_wave
            .clusters
            .iter()
            .any(|(name, cluster_status)| self.is_cluster_affected(name, cluster_status));
        if !is_affected || expanded_wave.state == WaveState::Done {
            return None;
        }
        let remaining = self.update_soak_timer(expanded_wave, observation)?;
        let was_soaking =
            std::mem::replace(&mut expanded_wave.state, WaveState::Soaking) == WaveState::Soaking;
        let end = add_duration(self.context.now, remaining);
        let name = &expanded_wave.wave.name;
        match observation {
            WaveObservation::Interrupted(cluster) => Some(format!(
                "the soak of wave {name} is suspended, because the hub cannot observe cluster {cluster}"
            )),
            WaveObservation::Unknown
                if was_soaking && self.status.phase == RolloutPhase::Progressing =>
            {
                Some(self.status.message.clone())
            }
            _ if self.poll_deadline(end) && self.poll_probes(expanded_wave, -remaining) => None,
            _ => Some(format!(
                "wave {name} soaks until {}",
                truncate_timestamp_to_second(end)
            )),
        }
    }

    /// Whether every healthy cluster has answered a probe of at most `max_age`. If not, requests
    /// those probes. A member that hangs sends no event, so its last report proves nothing.
    fn poll_probes(&mut self, expanded_wave: &ExpandedWave<'a>, max_age: SignedDuration) -> bool {
        let RolloutContext {
            get_probe_age, now, ..
        } = self.context;
        let unconfirmed_clusters = expanded_wave.clusters.iter().filter(|(name, status)| {
            status.state == ClusterRolloutState::Healthy
                && get_probe_age(name).is_none_or(|age| age > max_age)
        });
        self.clusters_to_probe = unconfirmed_clusters
            .map(|(name, _)| (*name).to_owned())
            .collect();
        self.clusters_to_probe.is_empty()
            || self.poll_deadline(add_duration(*now, UNKNOWN_HEALTH_POLL_INTERVAL))
    }

    /// Returns the remaining duration of the wave's soak, or `None` if it has no soak.
    fn update_soak_timer(
        &mut self,
        expanded_wave: &mut ExpandedWave<'a>,
        observation: WaveObservation<'_>,
    ) -> Option<SignedDuration> {
        let wave = expanded_wave.wave;
        let soak = wave.soak?;
        let stored = StoredSoak {
            healthy_since: *expanded_wave.healthy_since.get_or_insert(self.context.now),
            soaked_seconds: expanded_wave.soaked_seconds,
            observed_at: self.status.observed_at,
        };
        Some(
            self.timers
                .update_soak((&wave.name, soak), stored, observation, self.context.time),
        )
    }

    fn complete_revision(&mut self) {
        self.status.stable = self.status.revision;
        for (_, cluster_status) in self
            .waves
            .iter_mut()
            .flat_map(|expanded_wave| &mut expanded_wave.clusters)
        {
            cluster_status.fallback = cluster_status.revision;
            cluster_status.deadline = None;
        }
        self.set_phase(RolloutPhase::Complete, "");
    }

    fn set_phase(&mut self, phase: RolloutPhase, message: &str) {
        set_phase(
            self.status,
            phase,
            truncate_text(message, MAX_MESSAGE_BYTES),
        );
    }

    /// Whether `deadline` has passed. If not, schedules a reconcile for it.
    fn poll_deadline(&mut self, deadline: Timestamp) -> bool {
        if deadline > self.context.now {
            self.requeue_at = Some(
                self.requeue_at
                    .map_or(deadline, |requeue_at| requeue_at.min(deadline)),
            );
        }
        deadline <= self.context.now
    }

    /// The difference of revision `number` from revision `other_number`.
    fn get_diff(&self, number: u64, other_number: u64) -> Rc<RevisionDiff<'a>> {
        let build_diff = || {
            Rc::new(RevisionDiff::new(
                (
                    self.status.find_revision(number),
                    self.status.find_revision(other_number),
                ),
                self.context
                    .clusters
                    .iter()
                    .map(|cluster| cluster.name.as_str())
                    .collect(),
                (self.context.snapshot_cache, &self.namespace),
                &self.created_templates,
            ))
        };
        self.diffs
            .borrow_mut()
            .entry((number, other_number))
            .or_insert_with(build_diff)
            .clone()
    }

    /// Whether the manifests of `cluster` differ between revision `number` and the newest revision.
    fn is_different_from_newest(&self, cluster: &str, number: u64) -> bool {
        self.get_diff(self.status.revision, number)
            .is_cluster_changed(cluster)
    }

    /// Whether the newest revision differs from the fallback or the pinned revision of `cluster`.
    fn is_cluster_affected(&self, cluster: &str, cluster_status: &ClusterRolloutStatus) -> bool {
        self.is_different_from_newest(cluster, cluster_status.fallback)
            || self.is_different_from_newest(cluster, cluster_status.revision)
    }
}

fn suspend_cluster(cluster_status: &mut ClusterRolloutStatus, message: &str) {
    cluster_status.state = ClusterRolloutState::Suspended;
    cluster_status.deadline = None;
    cluster_status.message = truncate_text(message, MAX_MESSAGE_BYTES / 2);
}

/// Adds `duration` to `time`, saturating at [`Timestamp::MAX`].
pub(crate) fn add_duration(time: Timestamp, duration: SignedDuration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}
