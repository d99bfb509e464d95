//! Sends requests over HTTP/2, or over HTTP/1.1 if the server does not negotiate it.

mod connection;
mod connector;
mod headers;
mod io;
mod liveness;
mod pool;
#[cfg(test)]
mod tests;
mod tunnel;

use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, Request, Response, Uri};
use hyper::body::{Frame, Incoming};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tower::BoxError;

pub(super) use self::connection::StreamClass;
use self::connection::{Http2Body, is_unprocessed};
pub(crate) use self::connector::build_crypto_provider;
use self::connector::{Connector, Http1Connector};
use self::headers::CommonHeaders;
use self::pool::ConnectionPool;
pub(crate) use self::tunnel::{
    MAX_TUNNELS, TunnelEvent, TunnelKind, TunnelReservation, TunnelSet, TunnelStream,
    accept_tunnel_streams,
};
use super::body::RequestBody;
use super::{ApiRequest, Error};
use crate::runtime::task::suspend_if_stopped;

/// An API server sends up to 4,096 characters of admission warnings, each in a header of its own.
const MAX_HEADER_BYTES: u32 = 256 << 10;
const MAX_HEADER_COUNT: usize = 4096;
/// Closes the HTTP/1.1 connections that a burst of requests has opened.
const HTTP1_IDLE_TIMEOUT: Duration = Duration::from_secs(40);
/// Retries of a request that the server has declared unprocessed.
const MAX_UNPROCESSED_RETRIES: usize = 3;

type Http1Pool = legacy::Client<Http1Connector, kube::client::Body>;

/// The connections to one API server. Dropping it closes those that have no open response.
pub(super) struct Transport {
    scheme: Scheme,
    authority: Authority,
    /// The path of the server's URL, with no trailing slash.
    base_path: String,
    config: kube::Config,
    headers: CommonHeaders,
    connector: Arc<Connector>,
    http2_pool: Arc<ConnectionPool>,
    http1_pool: OnceLock<Box<Http1Pool>>,
}

impl Transport {
    /// With `tunnels`, each connection is a stream in a tunnel.
    pub(super) fn new(
        config: kube::Config,
        proxy_headers: http::HeaderMap,
        tunnels: Option<TunnelSet>,
    ) -> Result<Self, kube::Error> {
        let url = &config.cluster_url;
        let host_and_port = url
            .authority()
            .and_then(|authority| authority.as_str().rsplit('@').next())
            .unwrap_or_default();
        let connector = Arc::new(Connector::new(&config, proxy_headers, tunnels)?);
        Ok(Self {
            scheme: url.scheme().cloned().unwrap_or(Scheme::HTTPS),
            authority: Authority::try_from(host_and_port)
                .map_err(|error| kube::Error::HttpError(error.into()))?,
            base_path: url.path().trim_end_matches('/').to_owned(),
            headers: CommonHeaders::new(&config)?,
            http2_pool: Arc::new(ConnectionPool::new(connector.clone())),
            connector,
            http1_pool: OnceLock::new(),
            config,
        })
    }

    pub(super) fn get_config(&self) -> &kube::Config {
        &self.config
    }

    /// The server's host and port.
    pub(super) fn address(&self) -> &str {
        self.authority.as_str()
    }

    pub(super) fn default_namespace(&self) -> &str {
        &self.config.default_namespace
    }

    /// The total that all HTTP/2 connections have received.
    pub(super) fn get_received_bytes(&self) -> u64 {
        self.http2_pool.get_received_bytes()
    }

    /// Returns the response with its body unread. The caller enforces the timeout.
    pub(super) fn send_request(
        &self,
        request: &ApiRequest,
        class: StreamClass,
    ) -> impl Future<Output = Result<Response<ResponseBody>, Error>> {
        let build_head = move |headers| self.build_head(request, headers);
        self.send_head_and_body(build_head, request.body(), class)
    }

    /// `build_head` receives the headers with the credential.
    pub(super) async fn send_head_and_body(
        &self,
        build_head: impl Fn(HeaderMap) -> Result<Request<()>, Error>,
        body: &RequestBody,
        class: StreamClass,
    ) -> Result<Response<ResponseBody>, Error> {
        let mut retry_count = 0;
        loop {
            let Some(slot) = self.http2_pool.acquire_stream(class).await? else {
                return Box::pin(self.send_over_http1(build_head, body)).await;
            };
            let headers = self.headers.build_headers().await?;
            suspend_if_stopped().await;
            let response = slot.start_request(build_head(headers)?, body);
            let result = match response {
                Ok(response) => response.await,
                Err(_) if retry_count < MAX_UNPROCESSED_RETRIES => {
                    retry_count += 1;
                    continue;
                }
                Err(error) => Err(error),
            };
            match result {
                Ok(response) => {
                    return Ok(response.map(|stream| ResponseBody::Http2(slot.into_body(stream))));
                }
                Err(error) if is_unprocessed(&error) && retry_count < MAX_UNPROCESSED_RETRIES => {
                    retry_count += 1;
                }
                Err(error) => return Err(Error::from_transport_error(&error)),
            }
        }
    }

    pub(super) async fn send_over_http1(
        &self,
        build_head: impl Fn(HeaderMap) -> Result<Request<()>, Error>,
        body: &RequestBody,
    ) -> Result<Response<ResponseBody>, Error> {
        let head = build_head(self.headers.build_headers().await?)?;
        let body = body.to_bytes();
        suspend_if_stopped().await;
        let response = self.get_http1_pool().request(head.map(|()| body.into()));
        match response.await {
            Ok(response) => Ok(response.map(ResponseBody::Http1)),
            Err(error) => Err(Error::from_transport_error(&error)),
        }
    }

    /// Builds a client for WebSocket upgrades, which API servers support only over HTTP/1.1.
    pub(super) fn build_upgrade_client(self: Arc<Self>) -> kube::Client {
        let send_request = move |mut request: Request<kube::client::Body>| {
            let transport = self.clone();
            async move {
                let target = format!("{}{}", transport.base_path, request.uri());
                *request.uri_mut() = transport.build_uri(target)?;
                let headers = transport.headers.build_headers().await?;
                request.headers_mut().extend(headers);
                Ok::<_, BoxError>(transport.get_http1_pool().request(request).await?)
            }
        };
        kube::Client::new(tower::service_fn(send_request), "")
    }

    fn get_http1_pool(&self) -> &Http1Pool {
        self.http1_pool.get_or_init(|| {
            let pool = legacy::Builder::new(TokioExecutor::new())
                .http1_max_buf_size(MAX_HEADER_BYTES as usize)
                .http1_max_headers(MAX_HEADER_COUNT)
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(HTTP1_IDLE_TIMEOUT)
                .build(Http1Connector::new(self.connector.clone()));
            Box::new(pool)
        })
    }

    fn build_head(&self, request: &ApiRequest, headers: HeaderMap) -> Result<Request<()>, Error> {
        let uri = self.build_uri(request.format_target(&self.base_path))?;
        Ok(request.build_head(uri, headers))
    }

    /// The URL of `target`, a path and query.
    pub(super) fn resolve_target(&self, target: &str) -> Result<Uri, Error> {
        self.build_uri(format!("{}{target}", self.base_path))
    }

    fn build_uri(&self, target: String) -> Result<Uri, Error> {
        let path = PathAndQuery::from_maybe_shared(Bytes::from(target))
            .map_err(|error| Error::from_transport_error(&error))?;
        let mut parts = http::uri::Parts::default();
        parts.scheme = Some(self.scheme.clone());
        parts.authority = Some(self.authority.clone());
        parts.path_and_query = Some(path);
        Uri::from_parts(parts).map_err(|error| Error::from_transport_error(&error))
    }
}

/// The body of a response. Its chunks keep the connection's read buffer allocated.
pub(super) enum ResponseBody {
    Http1(Incoming),
    Http2(Http2Body),
}

impl hyper::body::Body for ResponseBody {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        Poll::Ready(match self.get_mut() {
            Self::Http1(body) => ready!(Pin::new(body).poll_frame(context))
                .map(|result| result.map_err(|error| Error::from_transport_error(&error))),
            Self::Http2(body) => ready!(body.poll_chunk(context)).map(|result| {
                result
                    .map(Frame::data)
                    .map_err(|error| Error::from_transport_error(&error))
            }),
        })
    }
}
