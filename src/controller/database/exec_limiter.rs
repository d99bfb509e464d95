//! Limits the execs on one member, so that unresponsive pods cannot delay the probes of others.
//!
//! After a node failure, every exec on that node hangs until its timeout. A permit is therefore
//! held only for the start of an exec, and pods that have timed out share a separate queue.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;

/// How long an exec holds its permit. One that fails after this time marks its pod unresponsive.
pub(crate) const SLOW_EXEC_THRESHOLD: Duration = Duration::from_millis(500);
const RESPONSIVE_PERMIT_COUNT: usize = 32;
const UNRESPONSIVE_PERMIT_COUNT: usize = 8;

/// Selects the queue of an exec, by the pod's last role probe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PodResponsiveness {
    Responsive,
    Unresponsive,
}

pub(crate) struct ExecLimiter {
    responsive_permits: Semaphore,
    unresponsive_permits: Semaphore,
}

impl Default for ExecLimiter {
    fn default() -> Self {
        Self {
            responsive_permits: Semaphore::new(RESPONSIVE_PERMIT_COUNT),
            unresponsive_permits: Semaphore::new(UNRESPONSIVE_PERMIT_COUNT),
        }
    }
}

impl ExecLimiter {
    /// Runs `exec` once the queue of `responsiveness` has a permit.
    pub(crate) async fn run_exec<T>(
        &self,
        responsiveness: PodResponsiveness,
        exec: impl Future<Output = T>,
    ) -> T {
        let permits = match responsiveness {
            PodResponsiveness::Responsive => &self.responsive_permits,
            PodResponsiveness::Unresponsive => &self.unresponsive_permits,
        };
        let permit = permits.acquire().await;
        let mut exec = pin!(exec);
        let result = tokio::time::timeout(SLOW_EXEC_THRESHOLD, &mut exec).await;
        drop(permit);
        match result {
            Ok(output) => output,
            Err(_) => exec.await,
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::time::{Instant, sleep};

    use super::PodResponsiveness::{Responsive, Unresponsive};
    use super::*;

    const EXEC_TIMEOUT: Duration = Duration::from_secs(10);

    /// Returns how long an exec on a responsive pod waits behind `hung_count` hung execs.
    async fn measure_queue_delay(responsiveness: PodResponsiveness, hung_count: usize) -> Duration {
        let limiter = ExecLimiter::default();
        let started_at = Instant::now();
        let run_hung_exec =
            |_| limiter.run_exec(responsiveness, async { sleep(EXEC_TIMEOUT).await });
        let probe = async {
            sleep(Duration::from_millis(1)).await;
            let measure_delay = async { started_at.elapsed() };
            limiter.run_exec(Responsive, measure_delay).await
        };
        tokio::join!(join_all((0..hung_count).map(run_hung_exec)), probe).1
    }

    #[tokio::test(start_paused = true)]
    async fn newly_hung_execs_release_their_permits_before_their_timeout() {
        let delay = measure_queue_delay(Responsive, RESPONSIVE_PERMIT_COUNT * 2).await;
        assert_eq!(delay, SLOW_EXEC_THRESHOLD * 2);
    }

    #[tokio::test(start_paused = true)]
    async fn unresponsive_pods_do_not_delay_responsive_pods() {
        let delay = measure_queue_delay(Unresponsive, 1000).await;
        assert_eq!(delay, Duration::from_millis(1));
    }
}
