//! The state that /healthz and /readyz report.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without a heartbeat, the event loop's thread counts as stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(20);

/// Why a health check fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum HealthError {
    #[error("the event loop has not run for {} s", STALL_TIMEOUT.as_secs())]
    Stalled,
    #[error("the controller is restarting after a panic")]
    ControllerRestarting,
    #[error("the controllers of {0} member cluster(s) are restarting after a panic")]
    MembersRestarting(usize),
    #[error("the hub's caches are not synced")]
    NotSynced,
}

/// Written by the event loop, and read on the control thread.
pub(crate) struct HubHealth {
    last_heartbeat_at: watch::Sender<Instant>,
    is_synced: AtomicBool,
    is_restarting_after_panic: AtomicBool,
    restarting_member_count: AtomicUsize,
}

impl HubHealth {
    pub(crate) fn new() -> Self {
        Self {
            last_heartbeat_at: watch::Sender::new(Instant::now()),
            is_synced: AtomicBool::default(),
            is_restarting_after_panic: AtomicBool::default(),
            restarting_member_count: AtomicUsize::default(),
        }
    }

    /// `is_synced` is whether the hub's caches are. A standby's are too.
    pub(crate) fn record_state(&self, is_synced: bool, restarting_member_count: usize) {
        self.is_synced.store(is_synced, Ordering::Relaxed);
        self.restarting_member_count
            .store(restarting_member_count, Ordering::Relaxed);
    }

    /// True from a panic of the controller until the next one starts.
    pub(crate) fn set_restarting_after_panic(&self, is_restarting: bool) {
        self.is_restarting_after_panic
            .store(is_restarting, Ordering::Relaxed);
    }

    /// Must run on the event loop's thread.
    pub(crate) async fn send_heartbeats(&self) {
        loop {
            self.last_heartbeat_at.send_replace(Instant::now());
            tokio::time::sleep(HEARTBEAT_INTERVAL).await;
        }
    }

    pub(crate) async fn wait_for_stall(&self) {
        while Instant::now() < self.get_stall_deadline() {
            tokio::time::sleep_until(self.get_stall_deadline()).await;
        }
    }

    fn get_stall_deadline(&self) -> Instant {
        *self.last_heartbeat_at.borrow() + STALL_TIMEOUT
    }

    /// A restarting member does not fail this check, since a restart of the process would interrupt
    /// all other members.
    pub(crate) fn check_liveness(&self) -> Result<(), HealthError> {
        if self.get_stall_deadline() <= Instant::now() {
            Err(HealthError::Stalled)
        } else if self.is_restarting_after_panic.load(Ordering::Relaxed) {
            Err(HealthError::ControllerRestarting)
        } else {
            Ok(())
        }
    }

    pub(crate) fn check_readiness(&self) -> Result<(), HealthError> {
        self.check_liveness()?;
        match self.restarting_member_count.load(Ordering::Relaxed) {
            _ if !self.is_synced.load(Ordering::Relaxed) => Err(HealthError::NotSynced),
            0 => Ok(()),
            count => Err(HealthError::MembersRestarting(count)),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn liveness_fails_only_after_heartbeats_stop() {
        let health = HubHealth::new();
        let running = futures::future::join(health.send_heartbeats(), async {
            health.wait_for_stall().await;
            panic!("a stall was reported between heartbeats");
        });
        assert!(timeout(STALL_TIMEOUT * 3, running).await.is_err());
        assert_eq!(health.check_liveness(), Ok(()));
        health.wait_for_stall().await;
        assert_eq!(health.check_liveness(), Err(HealthError::Stalled));
    }

    #[test]
    fn restarting_member_fails_readiness_and_restarting_controller_fails_both() {
        let health = HubHealth::new();
        let check = || {
            (
                health.check_liveness().err(),
                health.check_readiness().err(),
            )
        };
        assert_eq!(check(), (None, Some(HealthError::NotSynced)));
        health.record_state(true, 0);
        assert_eq!(check(), (None, None));
        health.record_state(true, 2);
        assert_eq!(check(), (None, Some(HealthError::MembersRestarting(2))));
        health.set_restarting_after_panic(true);
        let expected = Some(HealthError::ControllerRestarting);
        assert_eq!(check(), (expected, expected));
    }
}
