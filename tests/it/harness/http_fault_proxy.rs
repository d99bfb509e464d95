//! An HTTPS proxy on loopback that delays, rejects or blocks individual requests.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt};
use http::{Method, Request, Response, StatusCode, Version, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Empty, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;

use super::{RUNTIME, TestServer, block_on};

const INJECTED_DELAY: Duration = Duration::from_millis(400);

type ProxyError = Box<dyn std::error::Error + Send + Sync>;

/// The fault that an [`HttpFaultProxy`] injects.
#[derive(Clone, Copy, PartialEq)]
pub enum FaultMode {
    PassThrough,
    /// Delays each write request and its response.
    DelayWrites,
    /// Rejects each write request with status 429.
    ThrottleWrites,
    /// Closes open watches and blocks new watch requests until the mode changes.
    BlockWatches,
    /// Closes open watches, and each new one after a short time, as a load balancer does.
    CloseWatches,
    /// Blocks the response to each ConfigMap list request until the mode changes.
    BlockLists,
    /// Forwards each write of a Cluster by POST or PATCH, and then drops its response.
    DropClusterWriteResponses,
}

/// A reverse proxy for one API server, which presents that server's certificate.
pub struct HttpFaultProxy {
    address: SocketAddr,
    handler: Arc<ProxyHandler>,
    task: JoinHandle<()>,
}

struct ProxyHandler {
    upstream: kube::Client,
    fault_mode: watch::Sender<FaultMode>,
    fault_count: AtomicUsize,
    expired_watch_count: AtomicUsize,
}

impl HttpFaultProxy {
    /// Starts a proxy that serves HTTP/2 and HTTP/1.1.
    pub fn from_server(server: &TestServer) -> Self {
        Self::start_with_protocols(server, &["h2", "http/1.1"])
    }

    /// Starts a proxy that negotiates only the ALPN identifiers in `protocols`.
    pub fn start_with_protocols(server: &TestServer, protocols: &[&str]) -> Self {
        let directory = &server.cluster.directory;
        let certificate = CertificateDer::from_pem_file(directory.join("serving.crt")).unwrap();
        let key = PrivateKeyDer::from_pem_file(directory.join("serving.key")).unwrap();
        #[allow(deprecated, reason = "kube brings ring, and one provider is enough")]
        let builder = rustls::ServerConfig::builder().with_no_client_auth();
        let mut tls_config = builder.with_single_cert(vec![certificate], key).unwrap();
        tls_config.alpn_protocols = protocols.iter().map(|&name| name.into()).collect();
        let acceptor = TlsAcceptor::from(Arc::new(tls_config));

        // The upstream client has no credentials, so each request keeps those of its sender.
        let mut config = block_on(server.cluster.load_config()).unwrap();
        config.auth_info = Default::default();
        config.default_retry = false;
        let handler = Arc::new(ProxyHandler {
            upstream: block_on(async { kube::Client::try_from(config) }).unwrap(),
            fault_mode: watch::Sender::new(FaultMode::PassThrough),
            fault_count: AtomicUsize::default(),
            expired_watch_count: AtomicUsize::default(),
        });
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let task_handler = handler.clone();
        let address = listener.local_addr().unwrap();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(
                    task_handler
                        .clone()
                        .serve_connection(client, acceptor.clone()),
                );
            }
        });
        Self {
            address,
            handler,
            task,
        }
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    pub fn format_url(&self) -> String {
        format!("https://{}", self.address)
    }

    pub fn set_fault_mode(&self, fault_mode: FaultMode) {
        self.handler.fault_mode.send_replace(fault_mode);
    }

    /// Returns the number of requests that were delayed, rejected, blocked or closed.
    pub fn get_fault_count(&self) -> usize {
        self.handler.fault_count.load(Ordering::Relaxed)
    }

    /// Returns the number of watches that the server closed with status 410.
    pub fn get_expired_watch_count(&self) -> usize {
        self.handler.expired_watch_count.load(Ordering::Relaxed)
    }
}

impl Drop for HttpFaultProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl ProxyHandler {
    /// Serves one client connection. An upstream connection error aborts the response.
    async fn serve_connection(
        self: Arc<Self>,
        client: TcpStream,
        acceptor: TlsAcceptor,
    ) -> Result<(), ProxyError> {
        client.set_nodelay(true)?;
        let client = TokioIo::new(acceptor.accept(client).await?);
        let service = service_fn(move |request| self.clone().handle_request(request).boxed());
        let mut builder = auto::Builder::new(TokioExecutor::new());
        // The limit of kube-apiserver.
        builder.http2().max_concurrent_streams(100);
        builder.serve_connection(client, service).boxed().await
    }

    async fn handle_request(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, ProxyError>>, ProxyError> {
        let (mut head, body) = request.into_parts();
        head.version = Version::HTTP_11;
        let body = body.collect().await?.to_bytes();
        let send_upstream = || {
            self.upstream
                .send(Request::from_parts(head.clone(), body.clone().into()))
        };
        let is_write = head.method != Method::GET;
        let is_watch = head.uri.to_string().contains("watch=1");
        let count_fault = || self.fault_count.fetch_add(1, Ordering::Relaxed);
        let mut mode_receiver = self.fault_mode.subscribe();
        let fault_mode = *mode_receiver.borrow();
        let response = match fault_mode {
            FaultMode::DelayWrites if is_write => {
                count_fault();
                sleep(INJECTED_DELAY).await;
                let response = send_upstream().await?;
                sleep(INJECTED_DELAY).await;
                response
            }
            FaultMode::ThrottleWrites if is_write => {
                count_fault();
                let rejection = Response::builder()
                    .status(StatusCode::TOO_MANY_REQUESTS)
                    .header(header::RETRY_AFTER, 1);
                return Ok(rejection.body(Empty::new().map_err(ProxyError::from).boxed_unsync())?);
            }
            FaultMode::BlockWatches if is_watch => {
                count_fault();
                mode_receiver
                    .wait_for(|mode| *mode != FaultMode::BlockWatches)
                    .await?;
                // After a restart, the server rejects watches until its watch cache is filled.
                loop {
                    match send_upstream().await? {
                        rejection if rejection.status() == StatusCode::TOO_MANY_REQUESTS => {
                            sleep(INJECTED_DELAY).await
                        }
                        response => break response,
                    }
                }
            }
            FaultMode::BlockLists if !is_watch && head.uri.path().ends_with("/configmaps") => {
                let response = send_upstream().await?;
                count_fault();
                mode_receiver
                    .wait_for(|mode| *mode != FaultMode::BlockLists)
                    .await?;
                response
            }
            FaultMode::DropClusterWriteResponses
                if matches!(head.method, Method::POST | Method::PATCH)
                    && head.uri.path().contains("/clusters")
                    && !head.uri.to_string().contains("dryRun") =>
            {
                let status = send_upstream().await?.status();
                if status.is_success() {
                    count_fault();
                }
                return Err("the response was dropped".into());
            }
            _ => send_upstream().await?,
        };
        let handler = self.clone();
        let watch_closed = async move {
            let closes_watch = |mode: &FaultMode| {
                is_watch && matches!(mode, FaultMode::BlockWatches | FaultMode::CloseWatches)
            };
            let mode = mode_receiver.wait_for(closes_watch).await.map(|mode| *mode);
            if let Ok(FaultMode::CloseWatches) = mode {
                sleep(INJECTED_DELAY).await;
                handler.fault_count.fetch_add(1, Ordering::Relaxed);
            }
        };
        let handler = self.clone();
        let count_expired_watch = move |data: &Bytes| {
            if data.starts_with(br#"{"type":"ERROR""#)
                && String::from_utf8_lossy(data).contains(r#""code":410"#)
            {
                handler.expired_watch_count.fetch_add(1, Ordering::Relaxed);
            }
        };
        Ok(response.map(|body| {
            let data = body
                .into_data_stream()
                .take_until(watch_closed)
                .inspect_ok(count_expired_watch);
            StreamBody::new(data.map_ok(Frame::data).map_err(ProxyError::from)).boxed_unsync()
        }))
    }
}
