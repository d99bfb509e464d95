//! The watch requests that follow one list, each resuming where the previous one ended.

use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use http::StatusCode;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};

use super::event::decode_event;
use super::{ListQuery, WatchOutput};
use crate::runtime::client::transport::{ResponseBody, StreamClass};
use crate::runtime::client::{Client, Error, METADATA_ONLY, compute_backoff};

/// The server ends each watch within 140 s, so a longer idle time means a dead connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(150);
/// The server sends a bookmark 2 s before `timeoutSeconds`, so a shorter watch would get none.
const MIN_LIFETIME: Duration = Duration::from_secs(3);
/// How many requests use a shortened lifetime before the default is tried again.
const SHORTENED_REQUEST_COUNT: u32 = 50;
/// How much later than `timeoutSeconds` a server may end a watch.
const EXPIRY_TOLERANCE: Duration = Duration::from_secs(2);
/// A watch that ends this early, with no event, made no progress.
const MIN_PRODUCTIVE_DURATION: Duration = Duration::from_millis(200);
const MAX_UNPRODUCTIVE_REQUESTS: u32 = 8;
/// The retries take under a second. A longer outage may be a restore, which needs a new list.
const MAX_RESUME_RETRIES: u32 = 3;
const MAX_RESUME_BACKOFF: Duration = Duration::from_millis(400);

/// Chooses `timeoutSeconds`. Behind a load balancer that closes watches, it ends them first, so that
/// each gets a bookmark and none needs a revision check.
#[derive(Default)]
struct LifetimePolicy {
    was_closed_early: bool,
    shortened_lifetime: Duration,
    remaining_request_count: u32,
}

impl LifetimePolicy {
    fn choose_lifetime(&mut self) -> Duration {
        if self.remaining_request_count == 0 {
            return Duration::from_secs(fastrand::u64(100..140));
        }
        self.remaining_request_count -= 1;
        self.shortened_lifetime
    }

    fn record_expiry(&mut self) {
        self.was_closed_early = false;
    }

    /// One early close is no evidence of a load balancer's timeout.
    fn record_early_close(&mut self, duration: Duration) {
        if std::mem::replace(&mut self.was_closed_early, true) {
            let seconds = duration.as_secs() * 3 / 4;
            self.shortened_lifetime = Duration::from_secs(seconds).max(MIN_LIFETIME);
            self.remaining_request_count = SHORTENED_REQUEST_COUNT;
        }
    }
}

/// How the previous watch request ended.
#[derive(Clone, Copy, PartialEq)]
enum StreamEnd {
    /// The server ended it on time, so the server has run without interruption.
    Expired,
    /// The next request may reach a server that was restored to an earlier revision.
    Interrupted,
    /// As `Interrupted`, within an event.
    Truncated,
}

impl Client {
    /// Sends the events after `resource_version`, until `output` closes or a new list is needed.
    pub(super) async fn stream_events<T, M>(
        &self,
        query: &ListQuery,
        mut resource_version: String,
        decode: &impl Fn(&str) -> Result<T, Error>,
        output: &WatchOutput<'_, T, M>,
    ) -> Result<(), Error> {
        let mut lifetimes = LifetimePolicy::default();
        let mut previous_end = StreamEnd::Expired;
        let mut unproductive_count = 0;
        while !output.sender.is_closed() {
            let lifetime = lifetimes.choose_lifetime();
            let initial_version = resource_version.clone();
            // Boxed, so that an idle watch does not reserve the memory of a request.
            let (body, requested_at) =
                Box::pin(self.open_watch(query, &initial_version, lifetime, previous_end)).await?;
            let end = read_events(body, &mut resource_version, decode, output).await?;
            let duration = requested_at.elapsed();
            let expiry_range = lifetime - MIN_PRODUCTIVE_DURATION..lifetime + EXPIRY_TOLERANCE;
            previous_end = if expiry_range.contains(&duration) {
                end
            } else {
                StreamEnd::Interrupted
            };
            if previous_end == StreamEnd::Expired {
                lifetimes.record_expiry();
            } else if duration < lifetime {
                lifetimes.record_early_close(duration);
            }
            // An event that outlasts every connection would block the watch forever.
            let was_idle = duration >= MIN_PRODUCTIVE_DURATION && end != StreamEnd::Truncated;
            if was_idle || resource_version != initial_version {
                unproductive_count = 0;
            } else if unproductive_count == MAX_UNPRODUCTIVE_REQUESTS {
                let cause = "each watch is closed before it delivers an event";
                return Err(Error::Unreachable(cause.into()));
            } else {
                sleep(compute_backoff(unproductive_count, MAX_RESUME_BACKOFF)).await;
                unproductive_count += 1;
            }
        }
        Ok(())
    }

    /// Returns the body of a watch from `resource_version`, and the time of its request.
    async fn open_watch(
        &self,
        query: &ListQuery,
        resource_version: &str,
        lifetime: Duration,
        mut previous_end: StreamEnd,
    ) -> Result<(ResponseBody, Instant), Error> {
        let request = query
            .build_request(METADATA_ONLY)
            .with_param("watch", "1")
            .with_param("allowWatchBookmarks", "true")
            .with_param("timeoutSeconds", &lifetime.as_secs().to_string())
            .with_param("resourceVersion", resource_version);
        let started_at = Instant::now();
        let mut failure_count = 0;
        loop {
            let attempt = async {
                if previous_end != StreamEnd::Expired {
                    self.ensure_revision_exists(query, resource_version).await?;
                }
                let requested_at = Instant::now();
                let response = self.open_collection(&request, StreamClass::Watch);
                let body = self
                    .run_until_stalled(&request, &AtomicU64::new(0), response)
                    .await?;
                Ok::<_, Error>((body, requested_at))
            };
            match attempt.await {
                // The request can race with the close of a shared connection.
                Err(error)
                    if error.is_server_unavailable()
                        && !error.is_throttled()
                        && failure_count < MAX_RESUME_RETRIES
                        && started_at.elapsed() < EXPIRY_TOLERANCE => {}
                result => return result,
            }
            previous_end = StreamEnd::Interrupted;
            sleep(compute_backoff(failure_count, MAX_RESUME_BACKOFF)).await;
            failure_count += 1;
        }
    }

    /// Fails with a 410 if the server is behind `resource_version`. It would accept a watch from
    /// that version, and send nothing until it reaches it again.
    async fn ensure_revision_exists(
        &self,
        query: &ListQuery,
        resource_version: &str,
    ) -> Result<(), Error> {
        let revision = self.fetch_revision(query).await?;
        match (revision.parse::<u64>(), resource_version.parse::<u64>()) {
            (Ok(current), Ok(delivered)) if current >= delivered => Ok(()),
            _ => Err(Error::from_status(
                StatusCode::GONE,
                format!(
                    "the server's revision {revision:?} precedes the watch's \
                     resourceVersion {resource_version:?}"
                ),
            )),
        }
    }
}

/// Sends the events of `body`. An incomplete last event is discarded.
async fn read_events<T, M>(
    mut body: ResponseBody,
    resource_version: &mut String,
    decode: &impl Fn(&str) -> Result<T, Error>,
    output: &WatchOutput<'_, T, M>,
) -> Result<StreamEnd, Error> {
    let mut partial_line = Vec::new();
    // One timer serves all frames, since resetting it for each would cost more than parsing them.
    let mut idle_timer = pin!(sleep(IDLE_TIMEOUT));
    let mut last_frame_at = Instant::now();
    loop {
        let data = tokio::select! {
            biased;
            frame = body.frame() => match frame {
                Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
                _ if !partial_line.is_empty() => return Ok(StreamEnd::Truncated),
                None => return Ok(StreamEnd::Expired),
                Some(Err(_)) => return Ok(StreamEnd::Interrupted),
            },
            () = &mut idle_timer => {
                if last_frame_at.elapsed() >= IDLE_TIMEOUT {
                    return Err(Error::TimedOut(IDLE_TIMEOUT));
                }
                idle_timer.as_mut().reset(last_frame_at + IDLE_TIMEOUT);
                continue;
            }
        };
        let mut line_start = 0;
        for line_end in memchr::memchr_iter(b'\n', &data) {
            let mut line = &data[line_start..line_end];
            line_start = line_end + 1;
            if !partial_line.is_empty() {
                partial_line.extend_from_slice(line);
                line = &partial_line;
            }
            let byte_count = line.len();
            let event = decode_event(line, resource_version, decode)?;
            partial_line = Vec::new();
            if let Some(event) = event {
                output.send_event(event, byte_count).await;
            }
        }
        partial_line.extend_from_slice(&data[line_start..]);
        last_frame_at = Instant::now();
    }
}
