//! Decides when a silent HTTP/2 connection is pinged, avoided and closed. Any received byte counts
//! as a reply, so a ping that queues behind other data on a slow link does not close it.

use std::time::Duration;

use tokio::time::Instant;

use super::io::Traffic;

/// With nothing sent or received for this long, a connection is pinged, or closed if it is unused.
const IDLE_INTERVAL: Duration = Duration::from_secs(30);
/// These three are measured from the first write after the last read.
const PING_DELAY: Duration = Duration::from_secs(2);
/// Shorter than the Lease's renewal deadline and the default `--cluster-failure-threshold`.
const UNRESPONSIVE_TIMEOUT: Duration = Duration::from_secs(5);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(25);
/// A proxy can receive a whole request body before it sends anything.
const UPLOAD_GRACE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum LivenessAction {
    PingOrCloseIdle,
    Ping,
    /// New requests use another connection, and those in flight can still complete.
    MarkUnresponsive,
    Close,
}

pub(super) struct LivenessMonitor {
    next_action: LivenessAction,
    /// The time of the last read, or of the first write after it.
    silent_since: Instant,
}

impl LivenessMonitor {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            next_action: LivenessAction::PingOrCloseIdle,
            silent_since: now,
        }
    }

    pub(super) fn record_traffic(&mut self, traffic: Traffic, now: Instant) {
        if traffic.received_bytes > 0 {
            *self = Self::new(now);
        }
        if traffic.has_written && self.next_action == LivenessAction::PingOrCloseIdle {
            self.next_action = LivenessAction::Ping;
            self.silent_since = now;
        }
    }

    /// The time of the next action, with `upload_count` large request bodies in flight.
    pub(super) fn compute_deadline(&self, upload_count: usize) -> Instant {
        let grace_period = UPLOAD_GRACE_PERIOD * u32::from(upload_count > 0);
        self.silent_since
            + match self.next_action {
                LivenessAction::PingOrCloseIdle => IDLE_INTERVAL,
                LivenessAction::Ping => PING_DELAY,
                LivenessAction::MarkUnresponsive => UNRESPONSIVE_TIMEOUT + grace_period,
                LivenessAction::Close => CLOSE_TIMEOUT + grace_period,
            }
    }

    /// Returns the action that is due at `now`, if any.
    pub(super) fn take_action(
        &mut self,
        upload_count: usize,
        now: Instant,
    ) -> Option<LivenessAction> {
        if now < self.compute_deadline(upload_count) {
            return None;
        }
        let action = self.next_action;
        self.next_action = match action {
            LivenessAction::PingOrCloseIdle | LivenessAction::Ping => {
                // After a pause of this process, the server still gets the full time to reply.
                self.silent_since = now - PING_DELAY;
                LivenessAction::MarkUnresponsive
            }
            LivenessAction::MarkUnresponsive | LivenessAction::Close => LivenessAction::Close,
        };
        Some(action)
    }
}

#[cfg(test)]
mod tests {
    use super::LivenessAction::*;
    use super::*;

    /// The actions until `Close` or 100 s, by second. `get_traffic` maps a second to its traffic.
    fn collect_actions(
        upload_count: usize,
        get_traffic: impl Fn(u64) -> Traffic,
    ) -> Vec<(u64, LivenessAction)> {
        let started_at = Instant::now();
        let mut monitor = LivenessMonitor::new(started_at);
        let mut actions = Vec::new();
        for second in 0..100 {
            let now = started_at + Duration::from_secs(second);
            monitor.record_traffic(get_traffic(second), now);
            if let Some(action) = monitor.take_action(upload_count, now) {
                actions.push((second, action));
                if action == Close {
                    break;
                }
            }
        }
        actions
    }

    #[test]
    fn monitor_closes_silent_connection() {
        let write = |_| Traffic {
            received_bytes: 0,
            has_written: true,
        };
        assert_eq!(
            collect_actions(0, write),
            [(2, Ping), (5, MarkUnresponsive), (25, Close)]
        );
        assert_eq!(
            collect_actions(1, write),
            [(2, Ping), (35, MarkUnresponsive), (55, Close)]
        );
        assert_eq!(
            collect_actions(0, |_| Traffic::default()),
            [(30, PingOrCloseIdle), (33, MarkUnresponsive), (53, Close)]
        );
    }

    #[test]
    fn monitor_keeps_connection_that_receives_slowly() {
        let actions = collect_actions(0, |second| Traffic {
            received_bytes: usize::from(second % 4 == 0),
            has_written: true,
        });
        assert!(
            actions.iter().all(|(_, action)| *action == Ping),
            "{actions:?}"
        );
    }
}
