//! Limits how many members of a large fleet do the same work at once. That bounds its memory.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// Work that takes longer continues without its permit, which bounds the delay for other members.
pub(super) const PERMIT_TIMEOUT: Duration = Duration::from_secs(1);

/// Released when it is dropped, or after [`PERMIT_TIMEOUT`].
pub(crate) type FleetPermit = AbortOnDropHandle<()>;

/// Grants permits in the order of their requests. Clones share the permits.
#[derive(Clone)]
pub(crate) struct FleetLimiter(Arc<Semaphore>);

impl FleetLimiter {
    pub(crate) fn new(permit_count: usize) -> Self {
        Self(Arc::new(Semaphore::new(permit_count)))
    }

    pub(crate) async fn acquire_permit(self) -> FleetPermit {
        let permit = self.0.acquire_owned().await;
        spawn_task(async move {
            tokio::time::sleep(PERMIT_TIMEOUT).await;
            drop(permit);
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn permit_is_released_on_drop_or_timeout() {
        let limiter = FleetLimiter::new(1);
        let started_at = Instant::now();
        drop(limiter.clone().acquire_permit().await);
        let _permit = limiter.clone().acquire_permit().await;
        assert_eq!(started_at.elapsed(), Duration::ZERO);
        drop(limiter.acquire_permit().await);
        assert_eq!(started_at.elapsed(), PERMIT_TIMEOUT);
    }
}
