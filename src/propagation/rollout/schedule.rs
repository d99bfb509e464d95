//! When the Rollouts of one partition are regrouped and reconciled. Times are on the observed clock.

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};

use super::deadline_queue::DeadlineQueue;
use super::health::HealthCache;
use super::timers::ProgressTimers;
use super::waves::add_duration;
use crate::api::object::ObjectKey;
use crate::api::rollout::RolloutStatus;

/// The pause after a computation, for each unit of its cost. A unit is about the work for one
/// template, so a large group takes a fraction of the event loop however often it changes.
const PAUSE_PER_COST_UNIT: SignedDuration = SignedDuration::from_micros(20);
/// A computation of at most this cost is followed by no pause.
const MAX_UNPACED_COST: usize = 100;

/// The earliest time at which a computation of `cost` that runs at `now` may be repeated.
pub(super) fn compute_pause_end(cost: usize, now: Timestamp) -> Option<Timestamp> {
    let units = i32::try_from(cost).unwrap_or(i32::MAX);
    (cost > MAX_UNPACED_COST).then(|| add_duration(now, PAUSE_PER_COST_UNIT * units))
}

/// The state of one Rollout that is not stored.
#[derive(Default)]
pub(super) struct RolloutRuntime {
    pub(super) timers: ProgressTimers,
    pub(super) health: HealthCache,
    /// The end of the pause after the last reconcile.
    pub(super) pause_end: Option<Timestamp>,
    /// When to repeat a failed write.
    pub(super) retry_at: Option<Timestamp>,
    /// The newest stored revision, and since when a change has waited to supersede it.
    pub(super) debounce_start: Option<(u64, Timestamp)>,
    /// The status of a write that is in flight, or that returned an error and may have succeeded.
    pub(super) unconfirmed_status: Option<RolloutStatus>,
    pub(super) has_write_error: bool,
    /// The store's count of deleted Secrets when all snapshots of the history were last found stored.
    pub(super) verified_deletion_count: Option<u64>,
}

#[derive(Default)]
pub(super) struct PartitionSchedule {
    pub(super) regroup_at: Option<Timestamp>,
    /// The end of the pause after the last regroup.
    pub(super) regroup_pause_end: Option<Timestamp>,
    /// By root key.
    pub(super) reconcile_queue: DeadlineQueue<ObjectKey>,
    /// By root key.
    pub(super) runtimes: HashMap<ObjectKey, RolloutRuntime>,
    /// A reconcile waits for all requests of the previous one, so that none reverts another.
    pub(super) in_flight_count: usize,
}

impl PartitionSchedule {
    pub(super) fn request_regroup(&mut self, time: Timestamp) {
        self.regroup_at = Some(
            self.regroup_at
                .map_or(time, |requested| requested.min(time)),
        );
    }

    /// When the partition next has work. A regroup that is due precedes every reconcile.
    pub(super) fn get_next_deadline(&self, now: Timestamp) -> Option<Timestamp> {
        match self.regroup_at {
            _ if self.in_flight_count > 0 => None,
            Some(time) if time <= now => Some(time).max(self.regroup_pause_end),
            time => time
                .into_iter()
                .chain(self.reconcile_queue.get_next_deadline())
                .min(),
        }
    }

    pub(super) fn merge_schedule(&mut self, other: Self) {
        if let Some(time) = other.regroup_at {
            self.request_regroup(time);
        }
        self.reconcile_queue.merge_queue(other.reconcile_queue);
        self.runtimes.extend(other.runtimes);
        self.in_flight_count += other.in_flight_count;
    }
}
