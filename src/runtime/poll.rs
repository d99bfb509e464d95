//! Polling with a timeout.

use std::time::Duration;

use tokio::time::Instant;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The result of one poll.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum PollStatus<T, P> {
    /// The condition is met.
    Ready(T),
    /// The condition is not met. The value describes what is missing.
    Pending(P),
}

/// Calls `check` until it is ready, fails, or is still pending after `timeout`, and returns its
/// last result. `compute_interval` maps the elapsed time to the delay before the next call.
pub(crate) async fn poll_until<T, P, E>(
    timeout: Duration,
    compute_interval: impl Fn(Duration) -> Duration,
    mut check: impl AsyncFnMut() -> Result<PollStatus<T, P>, E>,
) -> Result<PollStatus<T, P>, E> {
    let started_at = Instant::now();
    loop {
        match check().await? {
            PollStatus::Pending(_) if started_at.elapsed() < timeout => {}
            status => return Ok(status),
        }
        tokio::time::sleep(compute_interval(started_at.elapsed())).await;
    }
}

/// Calls `find_pending` until it returns `None`. After `timeout`, returns its last value.
pub(crate) async fn poll_until_none<P, E>(
    timeout: Duration,
    mut find_pending: impl AsyncFnMut() -> Result<Option<P>, E>,
) -> Result<Option<P>, E> {
    let compute_interval =
        |elapsed: Duration| (elapsed / 4).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
    let check = async || {
        Ok(find_pending()
            .await?
            .map_or(PollStatus::Ready(()), PollStatus::Pending))
    };
    poll_until(timeout, compute_interval, check)
        .await
        .map(|status| match status {
            PollStatus::Ready(()) => None,
            PollStatus::Pending(pending) => Some(pending),
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn poll_returns_last_pending_value_after_timeout() {
        let started_at = Instant::now();
        let check =
            async || Ok::<_, ()>(PollStatus::<(), _>::Pending(started_at.elapsed().as_secs()));
        let status = poll_until(Duration::from_secs(10), |_| Duration::from_secs(4), check).await;
        assert_eq!(status, Ok(PollStatus::Pending(12)));
    }

    #[tokio::test(start_paused = true)]
    async fn poll_stops_at_first_success_or_error() {
        for last_result in [Ok(None), Err("failed")] {
            let mut results = vec![last_result, Ok(Some(1)), Ok(Some(2))];
            let result =
                poll_until_none(Duration::from_mins(1), async || results.pop().unwrap()).await;
            assert_eq!(result, last_result);
            assert!(results.is_empty());
        }
    }
}
