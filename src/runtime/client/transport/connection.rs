//! One HTTP/2 connection, its streams, and the task that drives it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::client::{ResponseFuture, SendRequest};
use h2::{Ping, PingPong, Reason, RecvStream};
use http::Request;
use tokio::time::{Instant, Sleep};
use tower::BoxError;

use super::MAX_HEADER_BYTES;
use super::connector::BoxStream;
use super::io::BatchedStream;
use super::liveness::{LivenessAction, LivenessMonitor};
use crate::runtime::client::body::RequestBody;
use crate::runtime::task::AbortOnDropHandle;

/// The most that one unread response buffers. It allows 20 MB/s at a round-trip time of 100 ms.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// Exceeds the windows of a thousand streams, so that unread responses block no other.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;

/// Determines the connection that a request uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::runtime::client) enum StreamClass {
    /// Occupies its stream for minutes.
    Watch,
    Request,
    /// A request with a large body, which delays all that follows it on its connection.
    Upload,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum ConnectionHealth {
    #[default]
    Open,
    /// Has not replied to a ping.
    Unresponsive,
    /// Accepts no new streams, after a GOAWAY frame.
    Draining,
    Closed,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ConnectionState {
    pub(super) health: ConnectionHealth,
    /// The server's `SETTINGS_MAX_CONCURRENT_STREAMS`.
    pub(super) max_streams: usize,
    /// By [`StreamClass`].
    pub(super) stream_counts: [usize; 3],
}

impl ConnectionState {
    pub(super) fn count_streams(&self, class: StreamClass) -> usize {
        self.stream_counts[class as usize]
    }

    pub(super) fn count_all_streams(&self) -> usize {
        self.stream_counts.iter().sum()
    }
}

#[derive(Clone, Default)]
struct SharedState(Arc<Mutex<ConnectionState>>);

impl SharedState {
    fn lock(&self) -> MutexGuard<'_, ConnectionState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Dropping it closes the socket.
pub(super) struct Http2Connection {
    sender: SendRequest<RequestBody>,
    state: SharedState,
    driver: AbortOnDropHandle<()>,
}

impl Http2Connection {
    /// Returns once the server's stream limit is known. Adds all that it reads to `received_bytes`.
    pub(super) async fn perform_handshake(
        stream: BoxStream,
        received_bytes: Arc<AtomicU64>,
    ) -> Result<Self, BoxError> {
        let stream = BatchedStream::new(stream);
        let (sender, mut connection) = h2::client::Builder::new()
            .enable_push(false)
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_header_list_size(MAX_HEADER_BYTES)
            .handshake(stream.clone())
            .await?;
        let state = SharedState::default();
        let mut driver = Box::new(ConnectionDriver {
            pings: connection.ping_pong(),
            connection,
            stream,
            state: state.clone(),
            received_bytes,
            monitor: LivenessMonitor::new(Instant::now()),
            timer: Box::pin(tokio::time::sleep_until(Instant::now())),
        });
        poll_fn(|context| match driver.poll_connection(context) {
            Poll::Ready(error) => Poll::Ready(Err(error)),
            Poll::Pending if state.lock().max_streams > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        let driver = tokio::spawn(async move {
            let cause = poll_fn(|context| driver.poll_connection(context)).await;
            tracing::debug!(%cause, "HTTP/2 connection closed");
        });
        Ok(Self {
            sender,
            state,
            driver: AbortOnDropHandle::new(driver),
        })
    }

    pub(super) fn get_state(&self) -> ConnectionState {
        *self.state.lock()
    }

    /// Closes the socket, which fails all open streams.
    pub(super) fn abort_streams(&self) {
        self.driver.abort();
    }

    pub(super) fn reserve_stream(self: Arc<Self>, class: StreamClass) -> StreamSlot {
        self.state.lock().stream_counts[class as usize] += 1;
        StreamSlot {
            connection: self,
            class,
        }
    }
}

/// Counts one stream against its connection's limit, and keeps the connection open.
pub(super) struct StreamSlot {
    connection: Arc<Http2Connection>,
    class: StreamClass,
}

impl StreamSlot {
    /// Queues a request. An error means that nothing was sent, and that the connection is unusable.
    pub(super) fn start_request(
        &self,
        head: Request<()>,
        body: &RequestBody,
    ) -> Result<ResponseFuture, h2::Error> {
        let mut sender = self.connection.sender.clone();
        let (response, mut stream) = sender
            .send_request(head, !body.has_remaining())
            .inspect_err(|_| {
                let mut state = self.connection.state.lock();
                if state.health != ConnectionHealth::Closed {
                    state.health = ConnectionHealth::Draining;
                }
            })?;
        if body.has_remaining() {
            // The server can respond before it has read the body. `response` reports any failure.
            let _ = stream.send_data(body.clone(), true);
        }
        Ok(response)
    }

    pub(super) fn into_body(self, stream: RecvStream) -> Http2Body {
        Http2Body {
            stream,
            _slot: self,
        }
    }
}

impl Drop for StreamSlot {
    fn drop(&mut self) {
        self.connection.state.lock().stream_counts[self.class as usize] -= 1;
    }
}

/// Whether the server guarantees that it has not processed the request (RFC 9113, section 8.7).
pub(super) fn is_unprocessed(error: &h2::Error) -> bool {
    error.is_remote()
        && match error.reason() {
            Some(Reason::REFUSED_STREAM) => true,
            Some(Reason::NO_ERROR) => error.is_go_away(),
            _ => false,
        }
}

pub(in crate::runtime::client) struct Http2Body {
    stream: RecvStream,
    _slot: StreamSlot,
}

impl Http2Body {
    pub(super) fn poll_chunk(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Bytes, h2::Error>>> {
        Poll::Ready(match ready!(self.stream.poll_data(context)) {
            Some(Ok(chunk)) => {
                let _ = self.stream.flow_control().release_capacity(chunk.len());
                Some(Ok(chunk))
            }
            // A server that responds before the request is complete then resets the stream.
            Some(Err(error)) if error.is_reset() && error.reason() == Some(Reason::NO_ERROR) => {
                None
            }
            other => other,
        })
    }
}

struct ConnectionDriver {
    connection: h2::client::Connection<BatchedStream, RequestBody>,
    stream: BatchedStream,
    pings: Option<PingPong>,
    state: SharedState,
    received_bytes: Arc<AtomicU64>,
    monitor: LivenessMonitor,
    /// Can fire before the monitor's deadline, which moves with every read.
    timer: Pin<Box<Sleep>>,
}

impl ConnectionDriver {
    /// Resolves to the cause of the connection's end.
    fn poll_connection(&mut self, context: &mut Context<'_>) -> Poll<BoxError> {
        loop {
            if let Poll::Ready(result) = Pin::new(&mut self.connection).poll(context) {
                return Poll::Ready(match result {
                    Ok(()) => "the server closed the connection".into(),
                    Err(error) => error.into(),
                });
            }
            let traffic = match self.stream.send_batch(context) {
                Ok(traffic) => traffic,
                Err(error) => return Poll::Ready(error.into()),
            };
            let now = Instant::now();
            self.monitor.record_traffic(traffic, now);
            let mut state = self.state.lock();
            if traffic.received_bytes > 0 {
                self.received_bytes
                    .fetch_add(traffic.received_bytes as u64, Ordering::Relaxed);
                state.max_streams = self.connection.max_concurrent_send_streams();
                if state.health == ConnectionHealth::Unresponsive {
                    state.health = ConnectionHealth::Open;
                }
            }
            let upload_count = state.count_streams(StreamClass::Upload);
            match self.monitor.take_action(upload_count, now) {
                Some(LivenessAction::PingOrCloseIdle) if state.count_all_streams() == 0 => {
                    state.health = ConnectionHealth::Closed;
                    return Poll::Ready("the connection is unused".into());
                }
                Some(LivenessAction::PingOrCloseIdle | LivenessAction::Ping) => {
                    if let Some(pings) = &mut self.pings {
                        // h2 sends no ping while the previous one, or its reply, is outstanding.
                        let _ = pings.poll_pong(context);
                        let _ = pings.send_ping(Ping::opaque());
                    }
                }
                Some(LivenessAction::MarkUnresponsive) => {
                    if state.health == ConnectionHealth::Open {
                        state.health = ConnectionHealth::Unresponsive;
                    }
                }
                Some(LivenessAction::Close) => {
                    return Poll::Ready("the server did not reply to a ping".into());
                }
                None => {
                    let deadline = self.monitor.compute_deadline(upload_count);
                    if self.timer.is_elapsed() || deadline < self.timer.deadline() {
                        self.timer.as_mut().reset(deadline);
                    }
                    ready!(self.timer.as_mut().poll(context));
                }
            }
        }
    }
}

impl Drop for ConnectionDriver {
    fn drop(&mut self) {
        self.state.lock().health = ConnectionHealth::Closed;
    }
}
