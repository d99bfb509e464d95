//! The clock of rollouts and the removal guard, which counts only the time that the hub observes.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use crate::controller::hub::state::event::HubTime;

/// While a deadline is pending, a pass runs at least this often.
const TICK_INTERVAL: Duration = Duration::from_secs(1);
/// Of a longer interval between two passes only this much counts, since the hub was suspended or
/// inactive, or had nothing to measure.
const MAX_PASS_INTERVAL: Duration = Duration::from_secs(3);
/// A smaller change of the wall clock's offset is ignored, since it would rewrite Rollouts.
const MAX_WALL_CLOCK_DRIFT: SignedDuration = SignedDuration::from_millis(250);

/// Follows the monotonic clock while passes run. Its first reading is the wall-clock time.
#[derive(Default)]
pub(super) struct ObservedClock {
    /// The start of the last pass, on the monotonic clock and on this one.
    last_pass: Option<(Instant, Timestamp)>,
    last_event: Option<HubTime>,
    /// The wall clock minus this clock.
    wall_offset: SignedDuration,
}

impl ObservedClock {
    pub(super) fn record_event(&mut self, now: HubTime) {
        self.last_pass.get_or_insert((now.instant, now.timestamp));
        self.last_event = Some(now);
    }

    /// The time of the last event.
    pub(super) fn read_time(&self) -> Timestamp {
        self.last_event.map_or(Timestamp::UNIX_EPOCH, |now| {
            self.convert_instant(now.instant)
        })
    }

    /// Records that the last event starts a pass. Returns the wall clock minus this clock.
    pub(super) fn start_pass(&mut self) -> SignedDuration {
        if let Some(now) = self.last_event {
            let time = self.read_time();
            self.last_pass = Some((now.instant, time));
            let wall_offset = now.timestamp.duration_since(time);
            if (wall_offset - self.wall_offset).abs() > MAX_WALL_CLOCK_DRIFT {
                self.wall_offset = wall_offset;
            }
        }
        self.wall_offset
    }

    /// When to run a pass for `deadline`, which is on this clock.
    pub(super) fn compute_wakeup(&self, deadline: Timestamp, now: Instant) -> Instant {
        let remaining = self.convert_instant(now).duration_until(deadline);
        now + Duration::try_from(remaining)
            .unwrap_or_default()
            .min(TICK_INTERVAL)
    }

    fn convert_instant(&self, instant: Instant) -> Timestamp {
        self.last_pass
            .map_or(Timestamp::UNIX_EPOCH, |(pass_instant, pass_time)| {
                pass_time + instant.duration_since(pass_instant).min(MAX_PASS_INTERVAL)
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clock_counts_neither_suspensions_nor_wall_clock_steps() {
        let start = Timestamp::from_second(1_000_000).unwrap();
        let mut now = HubTime {
            instant: Instant::now(),
            timestamp: start,
        };
        let mut clock = ObservedClock::default();
        for (monotonic_seconds, wall_seconds, expected_time, expected_offset) in [
            (0, 0, 0, 0),
            (1, 1, 1, 0),
            (1, 3601, 2, 3600),
            (1, -7199, 3, -3600),
            (603, 603, 6, -3000),
        ] {
            now.instant += Duration::from_secs(monotonic_seconds);
            now.timestamp += SignedDuration::from_secs(wall_seconds);
            clock.record_event(now);
            assert_eq!(clock.start_pass().as_secs(), expected_offset);
            assert_eq!(
                clock.read_time().duration_since(start).as_secs(),
                expected_time
            );
        }
        assert_eq!(
            clock.compute_wakeup(Timestamp::MAX, now.instant),
            now.instant + TICK_INTERVAL
        );
        assert_eq!(
            clock.compute_wakeup(Timestamp::MIN, now.instant),
            now.instant
        );
    }
}
