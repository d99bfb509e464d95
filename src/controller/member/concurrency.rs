//! The adaptive limits on the requests and bytes in flight to one member.

use std::time::Duration;

use tokio::time::Instant;

use super::burst::BATCH_REQUEST_COUNT;
use crate::runtime::client::{Error, LARGE_BODY_BYTES, compute_backoff};

const MAX_PAUSE_BACKOFF: Duration = Duration::from_secs(3);
/// Each 429 causes a pause of at least a second, so the window must grow much less often.
const WINDOW_INCREASE_INTERVAL: Duration = Duration::from_secs(5);
/// The fleet's limits bound the hub's memory. They are divided equally among the members, so that
/// an unresponsive one cannot starve the others.
const MAX_FLEET_CONCURRENCY: usize = 4096;
const MAX_FLEET_BYTES: usize = 8 << 20;
const MIN_MEMBER_CONCURRENCY: usize = 2;
const MIN_BYTE_WINDOW: usize = 128 << 10;
const INITIAL_BYTE_WINDOW: usize = 512 << 10;
const MAX_WINDOW_GROWTH: f64 = 4.0;
/// The time for which the bytes in flight may queue on the link.
const TARGET_QUEUE_DELAY: Duration = Duration::from_secs(2);
/// A higher minimum latency is attributed to the link's bandwidth, not to distance or admission.
const MAX_BASE_LATENCY: Duration = Duration::from_secs(5);
/// After this time without a response, the bandwidth is measured again.
const BANDWIDTH_SAMPLE_TTL: Duration = Duration::from_secs(10);

/// Each size class has its own byte budget, so that a small request never waits for large ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestSize {
    Small,
    Large,
}

impl RequestSize {
    pub(crate) fn from_byte_count(byte_count: usize) -> Self {
        if byte_count < LARGE_BODY_BYTES {
            Self::Small
        } else {
            Self::Large
        }
    }
}

/// A request in flight. Pass it to [`ConcurrencyLimiter::finish_request`].
pub(crate) struct RequestPermit {
    started_at: Instant,
    byte_count: usize,
    /// The bytes in flight at `started_at`, including this request's.
    queued_bytes: usize,
    /// [`ConcurrencyLimiter::delivered_bytes`] at `started_at`.
    delivered_bytes: u64,
}

#[derive(Clone, Copy, Default)]
struct InFlightTotals {
    request_count: usize,
    byte_count: usize,
}

/// Pauses all requests while the server is unavailable, shrinks the request window on a 429 or a
/// timeout, and sizes the byte window to the measured bandwidth.
pub(crate) struct ConcurrencyLimiter {
    paused_until: Option<Instant>,
    max_window: usize,
    window: usize,
    next_increase_at: Option<Instant>,
    failure_count: u32,
    last_timeout_at: Option<Instant>,
    byte_window: usize,
    delivered_bytes: u64,
    last_delivery_at: Option<Instant>,
    base_latency: Duration,
    /// By [`RequestSize`].
    in_flight: [InFlightTotals; 2],
    /// The results of [`Self::compute_limit`].
    request_limit: usize,
    byte_limit: usize,
}

impl ConcurrencyLimiter {
    pub(crate) fn new(max_window: usize) -> Self {
        Self {
            paused_until: None,
            max_window,
            window: max_window,
            next_increase_at: None,
            failure_count: 0,
            last_timeout_at: None,
            byte_window: INITIAL_BYTE_WINDOW,
            delivered_bytes: 0,
            last_delivery_at: None,
            base_latency: MAX_BASE_LATENCY,
            in_flight: Default::default(),
            request_limit: 0,
            byte_limit: 0,
        }
    }

    pub(crate) fn paused_until(&self) -> Option<Instant> {
        self.paused_until
    }

    /// Updates the limits that [`Self::has_capacity`] applies, and returns the number of requests
    /// that may be in flight at `now`.
    pub(crate) fn compute_limit(&mut self, member_count: usize, now: Instant) -> usize {
        self.paused_until = self.paused_until.filter(|deadline| *deadline > now);
        while let Some(increase_at) = self.next_increase_at
            && increase_at <= now
        {
            self.window = (self.window + self.window.div_ceil(4)).min(self.max_window);
            self.next_increase_at =
                (self.window < self.max_window).then_some(increase_at + WINDOW_INCREASE_INTERVAL);
        }
        if self
            .last_delivery_at
            .take_if(|delivered_at| *delivered_at + BANDWIDTH_SAMPLE_TTL < now)
            .is_some()
        {
            self.byte_window = self.byte_window.min(INITIAL_BYTE_WINDOW);
        }
        let member_count = member_count.max(1);
        self.byte_limit = self
            .byte_window
            .min(MAX_FLEET_BYTES / member_count)
            .max(MIN_BYTE_WINDOW);
        self.request_limit = if self.paused_until.is_some() {
            0
        } else {
            let member_limit = MAX_FLEET_CONCURRENCY / member_count;
            self.window.min(member_limit.max(MIN_MEMBER_CONCURRENCY))
        };
        self.request_limit
    }

    fn get_batch_limit(&self) -> usize {
        self.window.min(BATCH_REQUEST_COUNT)
    }

    /// Whether the member's share of the fleet's limit is less than one batch of a burst.
    pub(crate) fn is_limited_by_fleet(&self) -> bool {
        self.paused_until.is_none() && self.request_limit < self.get_batch_limit()
    }

    /// Ignores the member's share of the fleet's limit until the next [`Self::compute_limit`].
    pub(crate) fn raise_limit_to_batch(&mut self) -> usize {
        self.request_limit = self.get_batch_limit();
        self.request_limit
    }

    /// Whether a request of `size` may start. The last one may exceed the byte limit, so an object
    /// of any size is sent. Large requests leave one request slot to small ones.
    pub(crate) fn has_capacity(&self, size: RequestSize) -> bool {
        let [small, large] = self.in_flight;
        let has_class_capacity = match size {
            RequestSize::Small => small.byte_count < self.byte_limit,
            RequestSize::Large => {
                large.request_count == 0
                    || (large.request_count + 1 < self.request_limit
                        && small.byte_count + large.byte_count < self.byte_limit)
            }
        };
        has_class_capacity && small.request_count + large.request_count < self.request_limit
    }

    /// Counts a request for an object of `byte_count` bytes as in flight.
    pub(crate) fn start_request(&mut self, byte_count: usize, now: Instant) -> RequestPermit {
        let totals = &mut self.in_flight[RequestSize::from_byte_count(byte_count) as usize];
        totals.request_count += 1;
        totals.byte_count += byte_count;
        RequestPermit {
            started_at: now,
            byte_count,
            queued_bytes: self.in_flight.iter().map(|totals| totals.byte_count).sum(),
            delivered_bytes: self.delivered_bytes,
        }
    }

    /// Records a completed request. An `error` that concerns only one object counts as a success.
    pub(crate) fn finish_request(
        &mut self,
        permit: RequestPermit,
        error: Option<&Error>,
        now: Instant,
    ) {
        let totals = &mut self.in_flight[RequestSize::from_byte_count(permit.byte_count) as usize];
        totals.request_count = totals.request_count.saturating_sub(1);
        totals.byte_count = totals.byte_count.saturating_sub(permit.byte_count);
        self.record_result(error, now);
        match error.filter(|error| error.is_server_unavailable()) {
            None => self.record_delivery(&permit, now),
            Some(error) if error.is_timeout() => self.record_timeout(&permit, now),
            Some(_) => self.byte_window = self.byte_window.min(INITIAL_BYTE_WINDOW),
        }
    }

    /// Pauses requests if `error` means that the server is unavailable.
    fn record_result(&mut self, error: Option<&Error>, now: Instant) {
        let Some(error) = error.filter(|error| error.is_server_unavailable()) else {
            self.failure_count = 0;
            return;
        };
        self.failure_count += u32::from(self.paused_until.is_none());
        let delay = error.retry_after() + compute_backoff(self.failure_count, MAX_PAUSE_BACKOFF);
        self.paused_until = self.paused_until.max(Some(now + delay));
        if error.is_throttled() {
            // After a burst, the window equals the number of requests that the member accepted.
            self.shrink_window(self.window - 1);
        }
    }

    fn shrink_window(&mut self, window: usize) {
        self.window = window.max(1);
        self.next_increase_at = self
            .paused_until
            .map(|deadline| deadline + WINDOW_INCREASE_INTERVAL);
    }

    fn record_timeout(&mut self, permit: &RequestPermit, now: Instant) {
        self.byte_window = MIN_BYTE_WINDOW;
        // Requests that were in flight together time out together, and count once.
        if self.last_timeout_at < Some(permit.started_at) {
            self.last_timeout_at = Some(now);
            self.shrink_window(self.window / 2);
        }
    }

    /// Sets the byte window to the bytes that the link delivers within the target latency.
    fn record_delivery(&mut self, permit: &RequestPermit, now: Instant) {
        self.delivered_bytes += permit.byte_count as u64;
        self.last_delivery_at = Some(now);
        let latency = (now - permit.started_at).max(Duration::from_millis(1));
        self.base_latency = self.base_latency.min(latency);
        let target_latency = self.base_latency + TARGET_QUEUE_DELAY;
        let sample_bytes =
            (self.delivered_bytes - permit.delivered_bytes).max(permit.queued_bytes as u64);
        // A short burst can pass at a higher rate than the link sustains, so growth is bounded.
        let scale = target_latency
            .div_duration_f64(latency)
            .min(MAX_WINDOW_GROWTH);
        let window = (sample_bytes as f64 * scale) as usize;
        // A fast response may not have filled the link, so it cannot shrink the window.
        self.byte_window = if latency > target_latency {
            window
        } else {
            window.max(self.byte_window)
        };
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use tokio::time::{advance, sleep_until};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn limiter_pauses_and_shrinks_window_after_throttling() {
        let mut limiter = ConcurrencyLimiter::new(32);
        let error = Error::from_status(StatusCode::TOO_MANY_REQUESTS, "")
            .with_retry_after(Duration::from_secs(2));
        let started_at = Instant::now();
        for _ in 0..28 {
            limiter.record_result(Some(&error), started_at);
        }
        for (seconds, expected_limit) in [(1, 0), (3, 4), (8, 5), (600, 32)] {
            sleep_until(started_at + Duration::from_secs(seconds)).await;
            assert_eq!(limiter.compute_limit(3, Instant::now()), expected_limit);
        }
        assert_eq!(
            limiter.compute_limit(MAX_FLEET_CONCURRENCY / 4, Instant::now()),
            4
        );
        assert_eq!(
            limiter.compute_limit(MAX_FLEET_CONCURRENCY * 2, Instant::now()),
            MIN_MEMBER_CONCURRENCY
        );
    }

    #[tokio::test(start_paused = true)]
    async fn limiter_doubles_pause_once_per_burst_until_success() {
        let mut limiter = ConcurrencyLimiter::new(8);
        let error = Error::Unreachable(String::new());
        for max_pause_ms in [100, 200, 400, 800, 1600, 3000, 3000] {
            for _ in 0..8 {
                limiter.record_result(Some(&error), Instant::now());
            }
            assert_eq!(limiter.compute_limit(1, Instant::now()), 0);
            let pause = limiter.paused_until().unwrap() - Instant::now();
            let max_pause = Duration::from_millis(max_pause_ms);
            assert!(
                (max_pause * 3 / 4..=max_pause).contains(&pause),
                "{pause:?}"
            );
            advance(pause).await;
            assert_eq!(limiter.compute_limit(1, Instant::now()), 8);
        }
        limiter.record_result(None, Instant::now());
        limiter.record_result(Some(&error), Instant::now());
        advance(Duration::from_millis(100)).await;
        assert_eq!(limiter.compute_limit(1, Instant::now()), 8);
    }

    #[test]
    fn limiter_ignores_object_level_errors() {
        let mut limiter = ConcurrencyLimiter::new(8);
        for code in [403, 409, 422, 500] {
            let error = Error::from_status(code.try_into().unwrap(), "");
            limiter.record_result(Some(&error), Instant::now());
        }
        assert_eq!(limiter.compute_limit(1, Instant::now()), 8);
    }

    /// Sends `object_count` objects over a link whose bandwidth the requests in flight share
    /// equally. Returns the total duration and the highest latency.
    fn simulate_transfer(
        object_count: usize,
        object_bytes: usize,
        bytes_per_second: usize,
        round_trip_time: Duration,
    ) -> (Duration, Duration) {
        const STEP: Duration = Duration::from_millis(10);
        let mut limiter = ConcurrencyLimiter::new(40);
        let size = RequestSize::from_byte_count(object_bytes);
        let started_at = Instant::now();
        let mut now = started_at;
        let mut unsent_count = object_count;
        let mut uploads = Vec::new();
        let mut responses = Vec::new();
        let mut max_latency = Duration::ZERO;
        while unsent_count + uploads.len() + responses.len() > 0 {
            limiter.compute_limit(1, now);
            while unsent_count > 0 && limiter.has_capacity(size) {
                unsent_count -= 1;
                uploads.push((limiter.start_request(object_bytes, now), object_bytes));
            }
            now += STEP;
            let share_bytes = bytes_per_second / 100 / uploads.len().max(1);
            let completed_uploads = uploads.extract_if(.., |(_, remaining_bytes)| {
                *remaining_bytes = remaining_bytes.saturating_sub(share_bytes);
                *remaining_bytes == 0
            });
            responses.extend(completed_uploads.map(|(permit, _)| (permit, now + round_trip_time)));
            for (permit, _) in responses.extract_if(.., |(_, arrival)| *arrival <= now) {
                max_latency = max_latency.max(now - permit.started_at);
                limiter.finish_request(permit, None, now);
            }
        }
        (now - started_at, max_latency)
    }

    #[test]
    fn limiter_fills_slow_link_without_reaching_request_timeout() {
        for bytes_per_second in [50_000, 125_000, 250_000, 1_000_000, 10_000_000] {
            for object_bytes in [20_000, 100_000, 1_000_000] {
                let object_count = 40_000_000 / object_bytes;
                let round_trip_time = Duration::from_millis(20);
                let (duration, max_latency) = simulate_transfer(
                    object_count,
                    object_bytes,
                    bytes_per_second,
                    round_trip_time,
                );
                let case = format!("{object_bytes} bytes at {bytes_per_second} B/s");
                let transfer_seconds = 40e6 / bytes_per_second as f64;
                assert!(
                    duration.as_secs_f64() < transfer_seconds * 1.1 + 1.0,
                    "{case}: {duration:?}"
                );
                assert!(
                    max_latency < Duration::from_secs(25),
                    "{case}: {max_latency:?}"
                );
            }
        }
    }

    #[test]
    fn limiter_keeps_full_concurrency_on_fast_link_with_high_latency() {
        for round_trip_time in [Duration::from_millis(100), Duration::from_secs(4)] {
            for (object_bytes, max_round_count) in [(3_000, 10), (100_000, 14)] {
                let (duration, _) =
                    simulate_transfer(400, object_bytes, 1_000_000_000, round_trip_time);
                let round_duration = round_trip_time + Duration::from_millis(10);
                assert!(
                    duration <= round_duration * max_round_count,
                    "{object_bytes}: {duration:?}"
                );
            }
        }
    }

    #[test]
    fn limiter_admits_small_request_beside_large_ones() {
        let mut limiter = ConcurrencyLimiter::new(4);
        let now = Instant::now();
        for object_bytes in [LARGE_BODY_BYTES, 1 << 20] {
            limiter.compute_limit(1, now);
            let mut permits = Vec::new();
            while limiter.has_capacity(RequestSize::Large) {
                permits.push(limiter.start_request(object_bytes, now));
            }
            assert!(limiter.has_capacity(RequestSize::Small));
            for permit in permits {
                limiter.finish_request(permit, None, now);
            }
        }
    }

    #[test]
    fn limiter_halves_window_once_per_burst_of_timeouts() {
        let mut limiter = ConcurrencyLimiter::new(40);
        let timeout = Duration::from_secs(30);
        let mut now = Instant::now();
        for expected_limit in [20, 10] {
            let permits = [(); 8].map(|()| limiter.start_request(1000, now));
            now += timeout;
            for permit in permits {
                limiter.finish_request(permit, Some(&Error::TimedOut(timeout)), now);
            }
            now += MAX_PAUSE_BACKOFF;
            assert_eq!(limiter.compute_limit(1, now), expected_limit);
            assert_eq!(limiter.byte_limit, MIN_BYTE_WINDOW);
        }
    }
}
