//! Measures soaks and progress deadlines in observed time: the time for which a hub was running and
//! evaluating the rollout.
//!
//! A Rollout stores wall-clock deadlines and each soak's progress, as of `status.observedAt`. Any
//! later time that was not observed, such as a restart or a clock step, moves the deadlines.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use super::waves::add_duration;
use crate::api::rollout::{ClusterRolloutState, RolloutStatus, WaveState};
use crate::api::rollout_policy::RolloutPolicySpec;

/// Progress is stored this many times during a soak or a progress deadline.
const CHECKPOINT_COUNT: i32 = 10;
const MIN_CHECKPOINT_INTERVAL: SignedDuration = SignedDuration::from_secs(2);
const MAX_CHECKPOINT_INTERVAL: SignedDuration = SignedDuration::from_mins(1);
/// After a gap in observation, a soak lasts at least as long as the gap did, up to this duration.
const MAX_GAP_COMPENSATION: SignedDuration = SignedDuration::from_mins(1);
/// How long a member can have been unreachable when its probe fails: one interval and one timeout.
const OUTAGE_DETECTION_DELAY: SignedDuration = SignedDuration::from_secs(15);

/// One reading of the observed clock, which is monotonic and stops while the hub does.
#[derive(Clone, Copy)]
pub(super) struct RolloutTime {
    pub(super) observed: Timestamp,
    /// The wall clock minus the observed clock.
    pub(super) wall_offset: SignedDuration,
}

impl RolloutTime {
    pub(super) fn to_wall_clock(self) -> Timestamp {
        add_duration(self.observed, self.wall_offset)
    }

    /// Converts a wall-clock `deadline` to the observed clock.
    pub(super) fn convert_deadline(self, deadline: Timestamp) -> Timestamp {
        add_duration(deadline, -self.wall_offset)
    }
}

/// What the hub knows about the clusters of a wave that were last seen healthy, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum WaveObservation<'a> {
    Healthy,
    /// A status is pending.
    Unknown,
    /// The probe or a watch of the named cluster is failing.
    Interrupted(&'a str),
}

/// The progress of a soak that a Rollout stores.
#[derive(Clone, Copy)]
pub(super) struct StoredSoak {
    pub(super) healthy_since: Timestamp,
    pub(super) soaked_seconds: u64,
    pub(super) observed_at: Option<Timestamp>,
}

struct SoakTimer {
    /// Identifies the soak.
    healthy_since: Timestamp,
    elapsed: SignedDuration,
    /// The observed time of the last update, if the wave was healthy then.
    running_since: Option<Timestamp>,
    /// The wall-clock time up to which `elapsed` was counted.
    counted_until: Timestamp,
}

/// The timers of one Rollout.
#[derive(Default)]
pub(super) struct ProgressTimers {
    /// The `wall_offset` that was current at the stored `observedAt`, and at that of the last write.
    offsets: Vec<(Timestamp, SignedDuration)>,
    /// By wave name.
    soaks: HashMap<String, SoakTimer>,
}

impl ProgressTimers {
    /// Moves the deadlines of the stored `status` by the time that has not been observed.
    pub(super) fn shift_deadlines(
        &mut self,
        status: &mut RolloutStatus,
        policy: &RolloutPolicySpec,
        time: RolloutTime,
    ) {
        if !is_timed(status) {
            return;
        }
        let now = time.to_wall_clock();
        let shift = status
            .observed_at
            .map(|observed_at| self.compute_unobserved_duration(observed_at, time));
        let groups = status.waves.iter_mut().flat_map(|wave| &mut wave.clusters);
        for deadline in groups.filter_map(|group| group.status.deadline.as_mut()) {
            // Release 0.1.0 did not store how much of the deadline it had observed.
            *deadline = shift.map_or(add_duration(now, policy.get_progress_deadline()), |shift| {
                add_duration(*deadline, shift)
            });
        }
    }

    fn compute_unobserved_duration(
        &mut self,
        observed_at: Timestamp,
        time: RolloutTime,
    ) -> SignedDuration {
        if let Some((_, offset)) = self.offsets.iter().find(|(known, _)| *known == observed_at) {
            return time.wall_offset - *offset;
        }
        // Another process wrote the status, so no time since then was observed.
        let duration = time.to_wall_clock().duration_since(observed_at);
        self.offsets = vec![(observed_at, time.wall_offset - duration)];
        duration
    }

    /// Counts the time since the last call for `wave`, and returns what remains of `soak`.
    pub(super) fn update_soak(
        &mut self,
        (wave, soak): (&str, SignedDuration),
        stored: StoredSoak,
        observation: WaveObservation<'_>,
        time: RolloutTime,
    ) -> SignedDuration {
        let restore_timer = || SoakTimer {
            healthy_since: stored.healthy_since,
            elapsed: SignedDuration::from_secs(
                stored.soaked_seconds.try_into().unwrap_or_default(),
            )
            .min(soak),
            running_since: None,
            counted_until: stored.observed_at.unwrap_or(stored.healthy_since),
        };
        let timer = self
            .soaks
            .entry(wave.to_owned())
            .or_insert_with(restore_timer);
        if timer.healthy_since != stored.healthy_since {
            *timer = restore_timer();
        }
        if let Some(running_since) = timer.running_since.take() {
            let duration = time.observed.duration_since(running_since);
            timer.elapsed = timer.elapsed.saturating_add(duration);
            timer.counted_until = add_duration(timer.counted_until, duration);
            if let WaveObservation::Interrupted(_) = observation {
                timer.elapsed -= OUTAGE_DETECTION_DELAY;
            }
        }
        if observation == WaveObservation::Healthy {
            let now = time.to_wall_clock();
            let gap = now.duration_since(timer.counted_until).abs();
            if !gap.is_zero() {
                timer.elapsed = timer.elapsed.min(soak - gap.min(MAX_GAP_COMPENSATION));
            }
            timer.counted_until = now;
            timer.running_since = Some(time.observed);
        }
        timer.elapsed = timer.elapsed.max(SignedDuration::ZERO);
        soak - timer.elapsed
    }

    /// Discards the progress of `wave`, even if the write that ends its soak fails.
    pub(super) fn reset_soak(&mut self, wave: &str) {
        if let Some(timer) = self.soaks.get_mut(wave) {
            timer.elapsed = SignedDuration::ZERO;
            timer.running_since = None;
        }
    }

    /// Records the timers in `status` if it differs from `stored` anyway, or if a checkpoint is due.
    /// Returns the observed time of the next checkpoint.
    pub(super) fn record_checkpoint(
        &mut self,
        status: &mut RolloutStatus,
        stored: &RolloutStatus,
        policy: &RolloutPolicySpec,
        time: RolloutTime,
    ) -> Option<Timestamp> {
        self.soaks
            .retain(|name, _| status.waves.iter().any(|wave| wave.name == *name));
        if !is_timed(status) {
            status.observed_at = None;
            return None;
        }
        if let Some(observed_at) = stored.observed_at.filter(|_| status == stored) {
            let shifted = add_duration(
                observed_at,
                self.compute_unobserved_duration(observed_at, time),
            );
            let due_at = time.convert_deadline(add_duration(
                shifted,
                compute_checkpoint_interval(status, policy)?,
            ));
            if due_at > time.observed {
                return Some(due_at);
            }
        }
        let now = time.to_wall_clock();
        self.offsets
            .retain(|(known, _)| Some(*known) == stored.observed_at && *known != now);
        self.offsets.push((now, time.wall_offset));
        status.observed_at = Some(now);
        for wave in &mut status.waves {
            if let Some(timer) = self.soaks.get(&wave.name).filter(|timer| {
                wave.state == WaveState::Soaking && Some(timer.healthy_since) == wave.healthy_since
            }) {
                wave.soaked_seconds = timer.elapsed.as_secs().unsigned_abs();
            }
        }
        Some(add_duration(
            time.observed,
            compute_checkpoint_interval(status, policy)?,
        ))
    }
}

/// Whether a soak or a progress deadline of `status` is running.
fn is_timed(status: &RolloutStatus) -> bool {
    let is_soaking = status
        .waves
        .iter()
        .any(|wave| wave.state == WaveState::Soaking);
    status.phase.is_in_progress() && (is_soaking || has_updating_cluster(status))
}

fn has_updating_cluster(status: &RolloutStatus) -> bool {
    let mut groups = status.waves.iter().flat_map(|wave| &wave.clusters);
    groups.any(|group| group.status.state == ClusterRolloutState::Updating)
}

/// `None` if no progress remains to be stored, as in a paused rollout whose soak has elapsed.
fn compute_checkpoint_interval(
    status: &RolloutStatus,
    policy: &RolloutPolicySpec,
) -> Option<SignedDuration> {
    let soaking_waves = status
        .waves
        .iter()
        .filter(|wave| wave.state == WaveState::Soaking);
    let soaks = soaking_waves.filter_map(|wave| {
        let soak = policy
            .waves
            .iter()
            .find(|spec| spec.name == wave.name)?
            .soak?;
        (wave.soaked_seconds < soak.as_secs().unsigned_abs()).then_some(soak)
    });
    let progress_deadline = has_updating_cluster(status).then(|| policy.get_progress_deadline());
    let shortest = soaks.chain(progress_deadline).min()?;
    Some((shortest / CHECKPOINT_COUNT).clamp(MIN_CHECKPOINT_INTERVAL, MAX_CHECKPOINT_INTERVAL))
}
