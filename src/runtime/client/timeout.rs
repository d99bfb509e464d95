//! Request timeouts. By default a request fails only if it makes no progress.

use std::pin::Pin;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::Error;

/// The lowest upload rate, in bytes per second, at which an API server receives an object of 1 MiB
/// within its own timeout.
const MIN_UPLOAD_RATE: f64 = 32_768.0;
/// Bytes per second below which a response has stalled.
const MIN_RESPONSE_RATE: f64 = 512.0;
/// Bytes per second above which a response may be queued behind others on a slow link.
const BUSY_LINK_RATE: f64 = 1024.0;
/// A timer that fires this late shows that this process is overloaded, and may not have read the
/// response yet.
const OVERLOAD_TIMER_DELAY: Duration = Duration::from_secs(1);
/// Bounds the wait for a request that hangs while the link or this process is busy.
const MAX_TIMEOUT_EXTENSIONS: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub(super) enum RequestTimeout {
    /// For the whole request and response.
    Total(Duration),
    /// For a period without progress.
    Idle(Duration),
}

/// Byte counts that only increase.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    /// Of this request's response.
    pub(super) response_bytes: u64,
    /// Of all responses from the server.
    pub(super) link_bytes: u64,
}

impl RequestTimeout {
    /// Runs `exchange`, whose request body has `body_bytes`, until it completes or times out.
    pub(super) async fn run_exchange<T>(
        self,
        body_bytes: usize,
        get_progress: impl Fn() -> Progress,
        mut exchange: Pin<&mut impl Future<Output = Result<T, Error>>>,
    ) -> Result<T, Error> {
        let (Self::Total(timeout) | Self::Idle(timeout)) = self;
        let mut interval = match self {
            Self::Total(_) => timeout,
            // The socket's buffers hide an upload's progress.
            Self::Idle(_) => timeout + Duration::from_secs_f64(body_bytes as f64 / MIN_UPLOAD_RATE),
        };
        let mut extension_count = 0;
        loop {
            let previous = get_progress();
            let deadline = Instant::now() + interval;
            if let Ok(result) = timeout_at(deadline, &mut exchange).await {
                return result;
            }
            let current = get_progress();
            let compute_rate = |byte_count: u64| byte_count as f64 / interval.as_secs_f64();
            let is_receiving =
                compute_rate(current.response_bytes - previous.response_bytes) >= MIN_RESPONSE_RATE;
            let is_busy = compute_rate(current.link_bytes - previous.link_bytes) >= BUSY_LINK_RATE
                || deadline.elapsed() >= OVERLOAD_TIMER_DELAY;
            let is_queued = is_busy && extension_count < MAX_TIMEOUT_EXTENSIONS;
            if matches!(self, Self::Total(_)) || !(is_receiving || is_queued) {
                return Err(Error::TimedOut(timeout));
            }
            extension_count += u32::from(!is_receiving);
            interval = timeout;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use tokio::time::{advance, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn idle_timeout_is_extended_when_its_timer_fires_late() {
        let timeout = RequestTimeout::Idle(Duration::from_secs(5));
        let get_progress = || Progress {
            response_bytes: 0,
            link_bytes: 0,
        };
        let exchange = pin!(async {
            sleep(Duration::from_secs(8)).await;
            Ok(())
        });
        let (result, ()) = tokio::join!(
            timeout.run_exchange(0, get_progress, exchange),
            advance(Duration::from_secs(7))
        );
        assert!(result.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn request_times_out_only_without_progress() {
        let idle = RequestTimeout::Idle(Duration::from_secs(30));
        let total = RequestTimeout::Total(Duration::from_secs(30));
        // The exchange completes after 1,000 s.
        for (timeout, body_bytes, response_rate, link_rate, expected_seconds) in [
            (idle, 0, 0, 0, 30),
            (idle, 0, 10, 10, 30),
            (idle, 1 << 20, 0, 0, 62),
            (idle, 0, 0, 100_000, 120),
            (idle, 0, 3_000, 100_000, 1000),
            (total, 1 << 20, 100_000, 100_000, 30),
        ] {
            let started_at = Instant::now();
            let get_progress = || Progress {
                response_bytes: started_at.elapsed().as_secs() * response_rate,
                link_bytes: started_at.elapsed().as_secs() * link_rate,
            };
            let exchange = pin!(async {
                sleep(Duration::from_secs(1000)).await;
                Ok(())
            });
            let result = timeout
                .run_exchange(body_bytes, get_progress, exchange)
                .await;
            assert_eq!(started_at.elapsed().as_secs(), expected_seconds);
            assert_eq!(result.is_ok(), expected_seconds == 1000);
        }
    }
}
