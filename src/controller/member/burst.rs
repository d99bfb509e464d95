//! In a large fleet, members send their bulk requests in bursts, a few members at a time.
//!
//! An equal share of the fleet's limit would be a few requests, each with its own system calls and
//! cache misses. A burst is several batches for one member, and fewer are in flight in total.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::Instant;

use super::fleet_limiter::{FleetLimiter, FleetPermit, PERMIT_TIMEOUT};

/// An HTTP/2 connection keeps about 3 KB for each request of its largest batch.
pub(crate) const BATCH_REQUEST_COUNT: usize = 10;
/// A burst starts no batch after this time, so that its permit expires only on a slow member.
const BURST_DURATION: Duration = Duration::from_millis(250);
const SLOW_MEMBER_INTERVAL: Duration = Duration::from_secs(10);

/// Which queued requests may start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum BurstAdmission {
    /// Those with high priority, within the member's share of the fleet's limit.
    HighPriority,
    /// All, within that share.
    Share,
    /// All, up to [`BATCH_REQUEST_COUNT`].
    Batch,
}

#[derive(Default)]
pub(crate) enum BurstState {
    #[default]
    Idle,
    Waiting(BoxFuture<'static, FleetPermit>),
    Active {
        _permit: FleetPermit,
        /// Set by the first batch.
        started_at: Option<Instant>,
    },
    /// A burst outlasted its permit, so the member takes no other before `ends_at`.
    Slow {
        ends_at: Instant,
    },
}

impl BurstState {
    /// Completes when a requested permit is granted. Cancel-safe.
    pub(crate) async fn wait_for_permit(&mut self) {
        let Self::Waiting(permit) = self else {
            return std::future::pending().await;
        };
        *self = Self::Active {
            _permit: permit.await,
            started_at: None,
        };
    }

    /// Admits a batch once the previous one has completed.
    pub(crate) fn begin_dispatch(
        &mut self,
        in_flight_count: usize,
        now: Instant,
    ) -> BurstAdmission {
        if self.get_deadline().is_some_and(|deadline| deadline <= now) {
            let ends_at = now + SLOW_MEMBER_INTERVAL;
            *self = Self::Slow { ends_at };
        }
        match self {
            Self::Active { started_at, .. }
                if started_at
                    .is_none_or(|time| in_flight_count == 0 && now < time + BURST_DURATION) =>
            {
                started_at.get_or_insert(now);
                BurstAdmission::Batch
            }
            Self::Slow { ends_at } if now < *ends_at => BurstAdmission::Share,
            Self::Slow { .. } => {
                *self = Self::Idle;
                BurstAdmission::HighPriority
            }
            _ => BurstAdmission::HighPriority,
        }
    }

    /// When an incomplete burst stops blocking the member's other requests.
    pub(crate) fn get_deadline(&self) -> Option<Instant> {
        match self {
            Self::Active { started_at, .. } => started_at.map(|time| time + PERMIT_TIMEOUT),
            _ => None,
        }
    }

    /// Releases the permit of a completed burst, and requests one if `waiting_count` is not zero.
    pub(crate) fn finish_dispatch(
        &mut self,
        in_flight_count: usize,
        waiting_count: usize,
        limiter: &FleetLimiter,
    ) {
        let is_finished = match self {
            Self::Active { .. } | Self::Slow { .. } => in_flight_count == 0,
            Self::Waiting(_) => waiting_count == 0,
            Self::Idle => true,
        };
        if is_finished {
            *self = match waiting_count {
                0 => Self::Idle,
                _ => Self::Waiting(limiter.clone().acquire_permit().boxed()),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn start_burst(state: &mut BurstState, limiter: &FleetLimiter) {
        state.finish_dispatch(0, 100, limiter);
        let admission = state.begin_dispatch(0, Instant::now());
        assert_eq!(admission, BurstAdmission::HighPriority);
        state.wait_for_permit().await;
        let admissions = [0, 1].map(|count| state.begin_dispatch(count, Instant::now()));
        assert_eq!(
            admissions,
            [BurstAdmission::Batch, BurstAdmission::HighPriority]
        );
        state.finish_dispatch(1, 60, limiter);
    }

    #[tokio::test(start_paused = true)]
    async fn completed_burst_releases_its_permit() {
        let limiter = FleetLimiter::new(1);
        let now = Instant::now();
        let mut state = BurstState::default();
        start_burst(&mut state, &limiter).await;
        let admissions = [now, now + BURST_DURATION].map(|time| state.begin_dispatch(0, time));
        assert_eq!(
            admissions,
            [BurstAdmission::Batch, BurstAdmission::HighPriority]
        );
        start_burst(&mut state, &limiter).await;
        state.finish_dispatch(0, 0, &limiter);
        start_burst(&mut BurstState::default(), &limiter).await;
        assert_eq!(now.elapsed(), Duration::ZERO);
    }

    #[tokio::test(start_paused = true)]
    async fn slow_member_uses_its_share_without_permit() {
        let limiter = FleetLimiter::new(1);
        let started_at = Instant::now();
        let mut slow_state = BurstState::default();
        start_burst(&mut slow_state, &limiter).await;
        start_burst(&mut BurstState::default(), &limiter).await;
        assert_eq!(started_at.elapsed(), PERMIT_TIMEOUT);
        let now = Instant::now();
        assert_eq!(slow_state.get_deadline(), Some(now));
        let admissions =
            [now, now, now + SLOW_MEMBER_INTERVAL].map(|time| slow_state.begin_dispatch(0, time));
        assert_eq!(
            admissions,
            [
                BurstAdmission::Share,
                BurstAdmission::Share,
                BurstAdmission::HighPriority
            ]
        );
        // A request that never completes must not prevent the next burst.
        slow_state.finish_dispatch(1, 60, &limiter);
        assert!(matches!(slow_state, BurstState::Waiting(_)));
    }
}
