//! The tunnel between the hub and an agent: HTTP/2 with reversed roles, on a connection that the
//! agent opened. Each HTTP/2 stream replaces one TCP connection to the member's API server.
//!
//! Large transfers would delay probes on a slow link, so they use a second, *bulk* tunnel, which the
//! agent opens when the hub first asks for it.

use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use h2::client::SendRequest;
use h2::{Reason, RecvStream, SendStream};
use http::{Method, Request, Response};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tower::BoxError;

use super::io::BatchedStream;

/// Each end sends a byte at this interval, on the first stream. Unlike the reply to a ping, it does
/// not wait for data in the other direction, which matters on a slow link.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(3);
/// Shorter than the Lease's timeout, so an agent leaves a hung leader before its successor starts.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new connection waits for an agent, as after a change of leader.
const AGENT_WAIT_TIMEOUT: Duration = Duration::from_secs(3);
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// An unread stream blocks no other.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const MAX_WRITE_BYTES: usize = 64 << 10;
const MAX_STREAMS: u32 = 1024;
/// The maximum number of a member's tunnels of each kind. Another replaces the oldest.
pub(crate) const MAX_TUNNELS: usize = 4;
const STREAM_PATH: &str = "/stream";
const BULK_TUNNEL_REQUEST_PATH: &str = "/bulk-tunnel";

/// What a tunnel carries.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum TunnelKind {
    #[default]
    Primary,
    /// Uploads, and the requests of the gateway's users.
    Bulk,
}

/// What the hub asks of an agent.
pub(crate) enum TunnelEvent {
    StreamOpened(TunnelStream),
    BulkTunnelRequested,
}

/// A byte stream in a tunnel.
pub(crate) struct TunnelStream {
    sender: SendStream<Bytes>,
    receiver: RecvStream,
    unread: Bytes,
    is_shut_down: bool,
}

impl TunnelStream {
    fn new(sender: SendStream<Bytes>, receiver: RecvStream) -> Self {
        Self {
            sender,
            receiver,
            unread: Bytes::new(),
            is_shut_down: false,
        }
    }

    fn finish_writes(&mut self) {
        if !std::mem::replace(&mut self.is_shut_down, true) {
            let _ = self.sender.send_data(Bytes::new(), true);
        }
    }
}

impl Drop for TunnelStream {
    /// h2 discards the queued data of a stream that has not ended.
    fn drop(&mut self) {
        self.finish_writes();
    }
}

fn build_closed_error() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, "the tunnel stream was closed")
}

impl AsyncRead for TunnelStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.receiver.poll_data(context)) {
                Some(Ok(chunk)) => {
                    let _ = self.receiver.flow_control().release_capacity(chunk.len());
                    self.unread = chunk;
                }
                Some(Err(error)) if error.reason() != Some(Reason::NO_ERROR) => {
                    return Poll::Ready(Err(build_closed_error()));
                }
                Some(Err(_)) | None => return Poll::Ready(Ok(())),
            }
        }
        let byte_count = self.unread.len().min(output.remaining());
        output.put_slice(&self.unread[..byte_count]);
        self.unread.advance(byte_count);
        if self.unread.is_empty() {
            // An empty chunk still refers to the connection's read buffer.
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TunnelStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let total_bytes: usize = slices.iter().map(|slice| slice.len()).sum();
        if total_bytes == 0 {
            return Poll::Ready(Ok(0));
        }
        let requested_bytes = total_bytes.min(MAX_WRITE_BYTES);
        self.sender.reserve_capacity(requested_bytes);
        while self.sender.capacity() == 0 {
            if !matches!(ready!(self.sender.poll_capacity(context)), Some(Ok(_))) {
                return Poll::Ready(Err(build_closed_error()));
            }
        }
        let byte_count = requested_bytes.min(self.sender.capacity());
        let mut chunk = Vec::with_capacity(byte_count);
        for slice in slices {
            chunk.extend_from_slice(&slice[..slice.len().min(byte_count - chunk.len())]);
        }
        let result = self.sender.send_data(chunk.into(), false);
        Poll::Ready(
            result
                .map(|()| byte_count)
                .map_err(|_| build_closed_error()),
        )
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.finish_writes();
        Poll::Ready(Ok(()))
    }
}

async fn open_stream(sender: SendRequest<Bytes>, path: &str) -> Result<TunnelStream, BoxError> {
    let mut request = Request::new(());
    *request.method_mut() = Method::POST;
    *request.uri_mut() = format!("http://agent{path}").parse()?;
    let (response, stream) = sender.ready().await?.send_request(request, false)?;
    Ok(TunnelStream::new(stream, response.await?.into_body()))
}

async fn exchange_heartbeats(mut stream: TunnelStream) -> Result<Infallible, BoxError> {
    let mut timer = tokio::time::interval(HEARTBEAT_INTERVAL);
    timer.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            _ = timer.tick() => stream.write_u8(0).await?,
            result = stream.read_u8() => result.map(drop)?,
        }
    }
}

/// Polls `connection`, which uses `stream`, until it fails or [`RECEIVE_TIMEOUT`] passes.
async fn drive_connection(
    stream: &BatchedStream,
    connection: impl Future<Output = Result<Infallible, BoxError>>,
) -> Result<Infallible, BoxError> {
    let mut connection = pin!(connection);
    let mut timer = pin!(sleep(RECEIVE_TIMEOUT));
    let mut received_at = Instant::now();
    poll_fn(|context| {
        if let Poll::Ready(result) = connection.as_mut().poll(context) {
            return Poll::Ready(result);
        }
        if stream.send_batch(context)?.received_bytes > 0 {
            received_at = Instant::now();
        }
        loop {
            ready!(timer.as_mut().poll(context));
            if received_at.elapsed() >= RECEIVE_TIMEOUT {
                let message = format!("nothing was received for {} s", RECEIVE_TIMEOUT.as_secs());
                return Poll::Ready(Err(message.into()));
            }
            timer.as_mut().reset(received_at + RECEIVE_TIMEOUT);
        }
    })
    .await
}

/// Runs the agent's end of a tunnel, and returns why it ended.
pub(crate) async fn accept_tunnel_streams(
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mut handle_event: impl FnMut(TunnelEvent),
) -> BoxError {
    let socket = BatchedStream::new(Box::new(socket));
    let (heartbeat_sender, heartbeat_stream) = oneshot::channel();
    let accept_streams = async {
        let mut connection = h2::server::Builder::new()
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .handshake::<_, Bytes>(socket.clone())
            .await?;
        let mut heartbeat_sender = Some(heartbeat_sender);
        while let Some(accepted) = connection.accept().await {
            let (request, mut responder) = accepted?;
            let Ok(sender) = responder.send_response(Response::new(()), false) else {
                continue;
            };
            let is_bulk_request = request.uri().path() == BULK_TUNNEL_REQUEST_PATH;
            let stream = TunnelStream::new(sender, request.into_body());
            match heartbeat_sender.take() {
                Some(heartbeat_sender) => drop(heartbeat_sender.send(stream)),
                None if is_bulk_request => handle_event(TunnelEvent::BulkTunnelRequested),
                None => handle_event(TunnelEvent::StreamOpened(stream)),
            }
        }
        Err("the gateway closed the connection".into())
    };
    let Err(cause) = tokio::select! {
        biased;
        result = drive_connection(&socket, accept_streams) => result,
        result = async { exchange_heartbeats(heartbeat_stream.await?).await } => result,
    };
    cause
}

struct TunnelEntry {
    kind: TunnelKind,
    /// `None` until the handshake is complete.
    sender: Option<SendRequest<Bytes>>,
    closure: CancellationToken,
    _close_on_drop: DropGuard,
}

/// The tunnels of one member's agents, oldest first. Clones refer to the same set.
#[derive(Clone, Default)]
pub(crate) struct TunnelSet {
    entries: Arc<watch::Sender<Vec<TunnelEntry>>>,
    /// Where this handle opens streams.
    preferred_kind: TunnelKind,
}

impl TunnelSet {
    /// Adds a tunnel, which [`Self::close_tunnels`] closes even if it has not started to run.
    pub(crate) fn reserve_tunnel(&self, kind: TunnelKind) -> TunnelReservation {
        let closure = CancellationToken::new();
        self.entries.send_modify(|entries| {
            let has_kind = |entry: &TunnelEntry| entry.kind == kind;
            if entries.iter().filter(|entry| has_kind(entry)).count() >= MAX_TUNNELS
                && let Some(oldest_index) = entries.iter().position(has_kind)
            {
                entries.remove(oldest_index);
            }
            entries.push(TunnelEntry {
                kind,
                sender: None,
                closure: closure.clone(),
                _close_on_drop: closure.clone().drop_guard(),
            });
        });
        TunnelReservation {
            tunnels: self.clone(),
            closure,
        }
    }

    pub(crate) fn close_tunnels(&self) {
        self.entries.send_replace(Vec::new());
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.find_sender(TunnelKind::Primary).is_some()
    }

    /// Returns a handle of the same set whose streams use a bulk tunnel.
    pub(crate) fn prefer_bulk_tunnel(self) -> Self {
        Self {
            preferred_kind: TunnelKind::Bulk,
            ..self
        }
    }

    /// Selects the newest tunnel, since an older one may have lost its peer.
    fn find_sender(&self, kind: TunnelKind) -> Option<SendRequest<Bytes>> {
        (self.entries.borrow().iter().rev())
            .filter(|entry| entry.kind == kind)
            .find_map(|entry| entry.sender.clone())
    }

    async fn wait_for_sender(&self, kind: TunnelKind) -> Option<SendRequest<Bytes>> {
        let mut changes = self.entries.subscribe();
        let wait = async {
            loop {
                let sender = self.find_sender(kind);
                if sender.is_some() || changes.changed().await.is_err() {
                    return sender;
                }
            }
        };
        timeout(AGENT_WAIT_TIMEOUT, wait).await.ok().flatten()
    }

    /// Falls back to the primary tunnel if the agent opens no bulk tunnel in time.
    pub(super) async fn open_stream(self) -> Result<TunnelStream, BoxError> {
        let mut sender = (self.wait_for_sender(TunnelKind::Primary).await)
            .ok_or("no agent is connected to the hub's gateway")?;
        if self.preferred_kind == TunnelKind::Bulk {
            if self.find_sender(TunnelKind::Bulk).is_none() {
                open_stream(sender.clone(), BULK_TUNNEL_REQUEST_PATH).await?;
            }
            sender = self
                .wait_for_sender(TunnelKind::Bulk)
                .await
                .unwrap_or(sender);
        }
        open_stream(sender, STREAM_PATH).await
    }
}

/// A tunnel's entry in a [`TunnelSet`]. Dropping it removes the entry.
pub(crate) struct TunnelReservation {
    tunnels: TunnelSet,
    closure: CancellationToken,
}

impl TunnelReservation {
    /// Runs the hub's end of a tunnel, and returns why it ended.
    pub(crate) async fn run_tunnel(
        self,
        socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> BoxError {
        let socket = BatchedStream::new(Box::new(socket));
        let (handshake_sender, handshake) = oneshot::channel();
        let run_connection = async {
            let (sender, connection) = h2::client::Builder::new()
                .enable_push(false)
                .initial_window_size(STREAM_WINDOW_BYTES)
                .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
                .handshake::<_, Bytes>(socket.clone())
                .await?;
            drop(handshake_sender.send(sender));
            connection.await?;
            Err("the agent closed the connection".into())
        };
        let publish_sender = async {
            let sender = handshake.await?;
            let heartbeat_stream = open_stream(sender.clone(), STREAM_PATH).await?;
            self.tunnels.entries.send_modify(|entries| {
                let entry = (entries.iter_mut()).find(|entry| entry.closure == self.closure);
                if let Some(entry) = entry {
                    entry.sender = Some(sender);
                }
            });
            exchange_heartbeats(heartbeat_stream).await
        };
        let Err(cause) = tokio::select! {
            biased;
            () = self.closure.cancelled() => Err("the agent was revoked or replaced".into()),
            result = drive_connection(&socket, run_connection) => result,
            result = publish_sender => result,
        };
        cause
    }
}

impl Drop for TunnelReservation {
    fn drop(&mut self) {
        (self.tunnels.entries)
            .send_modify(|entries| entries.retain(|entry| entry.closure != self.closure));
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{DuplexStream, duplex};
    use tokio::task::JoinHandle;

    use super::*;

    fn spawn_echo_agent(socket: DuplexStream) -> JoinHandle<BoxError> {
        tokio::spawn(accept_tunnel_streams(socket, |event| {
            let TunnelEvent::StreamOpened(stream) = event else {
                return;
            };
            tokio::spawn(async move {
                let (mut reader, mut writer) = tokio::io::split(stream);
                tokio::io::copy(&mut reader, &mut writer).await
            });
        }))
    }

    fn connect_echo_agent(tunnels: &TunnelSet) -> JoinHandle<BoxError> {
        let (hub_socket, agent_socket) = duplex(64 << 10);
        tokio::spawn(
            tunnels
                .reserve_tunnel(TunnelKind::Primary)
                .run_tunnel(hub_socket),
        );
        spawn_echo_agent(agent_socket)
    }

    async fn assert_echo(tunnels: &TunnelSet, byte_count: usize) {
        let expected: Vec<u8> = (0..byte_count).map(|index| (index % 251) as u8).collect();
        let stream = tunnels.clone().open_stream().await.unwrap();
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut received = Vec::new();
        let write = async {
            writer.write_all(&expected).await?;
            writer.shutdown().await
        };
        tokio::try_join!(write, reader.read_to_end(&mut received)).unwrap();
        assert!(received == expected);
    }

    #[tokio::test(start_paused = true)]
    async fn unread_stream_blocks_no_other_stream() {
        let tunnels = TunnelSet::default();
        let _agent = connect_echo_agent(&tunnels);
        let mut unread = tunnels.clone().open_stream().await.unwrap();
        let data = vec![0; 4 * STREAM_WINDOW_BYTES as usize];
        assert!(
            timeout(RECEIVE_TIMEOUT * 2, unread.write_all(&data))
                .await
                .is_err()
        );
        assert_echo(&tunnels, 5 << 20).await;
    }

    #[tokio::test(start_paused = true)]
    async fn unread_small_writes_do_not_close_the_tunnel() {
        let tunnels = TunnelSet::default();
        let agent = connect_echo_agent(&tunnels);
        let mut unread = tunnels.clone().open_stream().await.unwrap();
        for _ in 0..1000 {
            let Ok(result) = timeout(HEARTBEAT_INTERVAL, unread.write_u8(0)).await else {
                break;
            };
            result.unwrap();
            sleep(Duration::from_millis(1)).await;
        }
        assert_echo(&tunnels, 10).await;
        assert!(!agent.is_finished());
    }

    #[tokio::test(start_paused = true)]
    async fn bulk_stream_requests_a_second_tunnel_and_falls_back_without_one() {
        let tunnels = TunnelSet::default();
        let agent = connect_echo_agent(&tunnels);
        let started_at = Instant::now();
        assert_echo(&tunnels.clone().prefer_bulk_tunnel(), 10).await;
        assert_eq!(started_at.elapsed(), AGENT_WAIT_TIMEOUT);
        agent.abort();
        sleep(HEARTBEAT_INTERVAL).await;

        // This primary tunnel closes each stream, so only the bulk tunnel can echo.
        let (hub_socket, agent_socket) = duplex(1024);
        tokio::spawn(
            tunnels
                .reserve_tunnel(TunnelKind::Primary)
                .run_tunnel(hub_socket),
        );
        let agent_tunnels = tunnels.clone();
        tokio::spawn(accept_tunnel_streams(agent_socket, move |event| {
            if let TunnelEvent::BulkTunnelRequested = event {
                let (hub_socket, agent_socket) = duplex(1024);
                tokio::spawn(
                    agent_tunnels
                        .reserve_tunnel(TunnelKind::Bulk)
                        .run_tunnel(hub_socket),
                );
                spawn_echo_agent(agent_socket);
            }
        }));
        assert_echo(&tunnels.prefer_bulk_tunnel(), 10).await;
    }

    /// Copies `reader` to `writer`, until `reader` is idle for 30 s.
    async fn copy_until_idle(
        mut reader: impl AsyncRead + Unpin,
        mut writer: impl AsyncWrite + Unpin,
    ) {
        let mut buffer = [0; 1024];
        while let Ok(Ok(count @ 1..)) =
            timeout(Duration::from_secs(30), reader.read(&mut buffer)).await
        {
            writer.write_all(&buffer[..count]).await.unwrap();
        }
    }

    #[tokio::test(start_paused = true)]
    async fn idle_tunnel_outlives_load_balancer_timeout_of_30_seconds() {
        let (hub_socket, hub_side) = duplex(1024);
        let (agent_socket, agent_side) = duplex(1024);
        let load_balancer = tokio::spawn(async move {
            let (hub_reader, hub_writer) = tokio::io::split(hub_side);
            let (agent_reader, agent_writer) = tokio::io::split(agent_side);
            tokio::select! {
                () = copy_until_idle(hub_reader, agent_writer) => {}
                () = copy_until_idle(agent_reader, hub_writer) => {}
            }
        });
        let tunnels = TunnelSet::default();
        tokio::spawn(
            tunnels
                .reserve_tunnel(TunnelKind::Primary)
                .run_tunnel(hub_socket),
        );
        let _agent = spawn_echo_agent(agent_socket);
        sleep(Duration::from_mins(10)).await;
        assert!(!load_balancer.is_finished());
        assert_echo(&tunnels, 10).await;
    }

    #[tokio::test(start_paused = true)]
    async fn both_ends_close_after_receive_timeout() {
        let started_at = Instant::now();
        let (hub_socket, _silent_agent) = duplex(1024);
        let (agent_socket, _silent_hub) = duplex(1024);
        let causes = tokio::join!(
            TunnelSet::default()
                .reserve_tunnel(TunnelKind::Primary)
                .run_tunnel(hub_socket),
            accept_tunnel_streams(agent_socket, drop)
        );
        for cause in [causes.0, causes.1] {
            assert_eq!(cause.to_string(), "nothing was received for 10 s");
        }
        assert_eq!(started_at.elapsed(), RECEIVE_TIMEOUT);
    }

    #[tokio::test(start_paused = true)]
    async fn closing_tunnels_fails_open_streams_and_pending_reservations() {
        let tunnels = TunnelSet::default();
        let agent = connect_echo_agent(&tunnels);
        let mut stream = tunnels.clone().open_stream().await.unwrap();
        let pending = tunnels.reserve_tunnel(TunnelKind::Primary);
        let started_at = Instant::now();
        tunnels.close_tunnels();
        assert!(stream.read_u8().await.is_err());
        agent.await.unwrap();
        let cause = pending.run_tunnel(duplex(1024).0).await;
        assert_eq!(cause.to_string(), "the agent was revoked or replaced");
        assert_eq!(started_at.elapsed(), Duration::ZERO);
        assert!(tunnels.open_stream().await.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn tunnel_beyond_limit_replaces_the_oldest() {
        let tunnels = TunnelSet::default();
        let agents: Vec<_> = (0..=MAX_TUNNELS)
            .map(|_| connect_echo_agent(&tunnels))
            .collect();
        sleep(HEARTBEAT_INTERVAL).await;
        let finished: Vec<_> = agents.iter().map(JoinHandle::is_finished).collect();
        assert_eq!(finished, [true, false, false, false, false]);
        agents[MAX_TUNNELS].abort();
        sleep(HEARTBEAT_INTERVAL).await;
        assert_echo(&tunnels, 10).await;
    }
}
