//! Accepts the gateway's connections, and routes their requests.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use super::PeerInfo;
use super::access::AccessHandler;
use super::agents::AgentHandler;
use crate::api::gateway::AGENT_PATH_PREFIX;
use crate::runtime::client::ProxyBody;

/// The leader's tunnels and upgraded connections do not count.
const MAX_CONNECTIONS: usize = 16_384;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Below a load balancer's idle timeout of 30 s.
const PING_INTERVAL: Duration = Duration::from_secs(20);
const ACCEPT_FAILURE_DELAY: Duration = Duration::from_millis(100);
const MAX_HEADER_BYTES: u32 = 64 << 10;

pub(super) struct RequestRouter {
    pub(super) access: AccessHandler,
    pub(super) agents: AgentHandler,
}

impl RequestRouter {
    async fn route_request(
        &self,
        request: Request<Incoming>,
        peer: &PeerInfo,
    ) -> Response<ProxyBody> {
        if request.uri().path().starts_with(AGENT_PATH_PREFIX) {
            self.agents.handle_request(request, peer).await
        } else {
            self.access.handle_request(request, peer).await
        }
    }
}

/// Runs `handle_connection` in a task for each connection. Dropping the future aborts the tasks.
pub(super) async fn accept_connections<F: Future<Output = Option<()>> + Send + 'static>(
    listener: &TcpListener,
    handle_connection: impl Fn(TcpStream, SocketAddr) -> F,
) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        let result = tokio::select! {
            Some(_) = connections.join_next() => continue,
            result = listener.accept(), if connections.len() < MAX_CONNECTIONS => result,
        };
        match result {
            Ok((stream, address)) => {
                let _ = stream.set_nodelay(true);
                connections.spawn(handle_connection(stream, address));
            }
            Err(error) => {
                tracing::warn!(%error, "the gateway cannot accept a connection");
                tokio::time::sleep(ACCEPT_FAILURE_DELAY).await;
            }
        }
    }
}

pub(super) async fn serve_requests(
    listener: &TcpListener,
    acceptor: TlsAcceptor,
    router: Arc<RequestRouter>,
) -> Infallible {
    accept_connections(listener, |stream, address| {
        serve_connection(stream, address, acceptor.clone(), router.clone())
    })
    .await
}

async fn serve_connection(
    stream: TcpStream,
    address: SocketAddr,
    acceptor: TlsAcceptor,
    router: Arc<RequestRouter>,
) -> Option<()> {
    let handshake = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream));
    let stream = handshake.await.ok()?.ok()?;
    let session = stream.get_ref().1;
    let is_http2 = session.alpn_protocol() == Some(b"h2");
    let peer = Arc::new(PeerInfo {
        address,
        certificates: session.peer_certificates().unwrap_or_default().to_vec(),
    });
    let service = service_fn(move |request| {
        let (router, peer) = (router.clone(), peer.clone());
        async move { Ok::<_, Infallible>(router.route_request(request, &peer).await) }
    });
    let stream = TokioIo::new(stream);
    if is_http2 {
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .max_header_list_size(MAX_HEADER_BYTES);
        builder.serve_connection(stream, service).await.ok()
    } else {
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .max_buf_size(MAX_HEADER_BYTES as usize);
        let connection = builder.serve_connection(stream, service);
        connection.with_upgrades().await.ok()
    }
}
