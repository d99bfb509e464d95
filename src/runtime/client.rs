//! The client of one API server, hub or member. Every request has a timeout.

mod apply;
mod binding;
mod body;
mod discovery;
mod error;
mod event;
mod exec;
mod proxy;
mod request;
mod resource;
mod timeout;
mod transport;
mod watch;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

pub(crate) use apply::build_create_body;
pub use apply::{ApplyOptions, WriteMode};
use bytes::Bytes;
pub use discovery::{DiscoveredResource, DiscoveryResult};
pub use error::{ApiError, Error};
pub(crate) use event::EventType;
pub(crate) use exec::wait_for_exit_code;
use http::{HeaderValue, Response, header};
use http_body_util::BodyExt;
pub(crate) use proxy::{
    CallerAuthorization, ProxyBody, build_json_response, build_status_response,
    build_unreachable_response, insert_upgrade_headers,
};
pub use request::ApiRequest;
pub(crate) use request::{METADATA_ONLY, escape_json_for_yaml};
pub use resource::ServedResource;
pub(crate) use resource::{build_object_path, build_path_from_metadata};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use timeout::Progress;
pub(crate) use transport::{
    MAX_TUNNELS, TunnelEvent, TunnelKind, TunnelReservation, TunnelSet, TunnelStream,
    accept_tunnel_streams, build_crypto_provider,
};
use transport::{ResponseBody, StreamClass, Transport};
pub use watch::{ListQuery, WatcherEvent};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// A request body of this size or more can delay other requests on a slow link.
pub(crate) const LARGE_BODY_BYTES: usize = 32 << 10;
/// Exceeds a page of the largest objects that etcd stores.
const MAX_RESPONSE_BYTES: usize = 1 << 30;

/// A connection pool to one API server. Cheap to clone.
#[derive(Clone)]
pub struct Client {
    transport: Arc<Transport>,
}

impl Client {
    /// Connects lazily.
    pub fn new(config: kube::Config) -> Result<Self, kube::Error> {
        Self::with_proxy_headers(config, http::HeaderMap::new())
    }

    /// Sends `proxy_headers` with each CONNECT request to the proxy of `config`.
    pub(crate) fn with_proxy_headers(
        config: kube::Config,
        proxy_headers: http::HeaderMap,
    ) -> Result<Self, kube::Error> {
        Ok(Self {
            transport: Arc::new(Transport::new(config, proxy_headers, None)?),
        })
    }

    /// Connects through the agent of the member `name`, which adds the credential.
    pub(crate) fn from_tunnels(name: &str, tunnels: TunnelSet) -> Result<Self, kube::Error> {
        let url = format!("http://{name}").parse::<http::Uri>();
        let mut config =
            kube::Config::new(url.map_err(|error| kube::Error::HttpError(error.into()))?);
        // Avoids loading the system's root certificates.
        config.root_cert = Some(Vec::new());
        Ok(Self {
            transport: Arc::new(Transport::new(
                config,
                http::HeaderMap::new(),
                Some(tunnels),
            )?),
        })
    }

    /// The configuration that this client was built from.
    pub(crate) fn get_config(&self) -> &kube::Config {
        self.transport.get_config()
    }

    /// The server's host and port.
    pub(crate) fn address(&self) -> &str {
        self.transport.address()
    }

    /// The namespace of the kubeconfig's context.
    pub(crate) fn default_namespace(&self) -> &str {
        self.transport.default_namespace()
    }

    /// Sends `request` once, and returns the body of a successful response.
    pub async fn send_request(&self, request: ApiRequest) -> Result<Bytes, Error> {
        Ok(self.send_request_with_etag(request).await?.1)
    }

    /// Sends `request`, and decodes the response as JSON.
    pub(crate) async fn request_json<T: DeserializeOwned>(
        &self,
        request: ApiRequest,
    ) -> Result<T, Error> {
        parse_response(&self.send_request(request).await?)
    }

    /// Reads the object at `path`; `None` if it does not exist.
    pub(crate) async fn get_object(&self, path: impl Into<String>) -> Result<Option<Value>, Error> {
        ignore_not_found(self.request_json(ApiRequest::get(path)).await)
    }

    async fn send_request_with_etag(
        &self,
        request: ApiRequest,
    ) -> Result<(Option<HeaderValue>, Bytes), Error> {
        let transport = &self.transport;
        let body_bytes = request.count_body_bytes();
        let class = if body_bytes < LARGE_BODY_BYTES {
            StreamClass::Request
        } else {
            StreamClass::Upload
        };
        let response_bytes = AtomicU64::new(0);
        let exchange = pin!(async {
            let (etag, body) = {
                let response = self.open_stream(&request, class).await?;
                // Copies the bytes: a clone would keep the connection's read buffer allocated.
                let etag = response
                    .headers()
                    .get(header::ETAG)
                    .and_then(|etag| etag.as_bytes().try_into().ok());
                (etag, response.into_body())
            };
            Ok((etag, read_body(body, &response_bytes).await?))
        });
        let get_progress = || Progress {
            response_bytes: response_bytes.load(Ordering::Relaxed),
            link_bytes: transport.get_received_bytes(),
        };
        request
            .timeout()
            .run_exchange(body_bytes, get_progress, exchange)
            .await
    }

    /// Returns a successful response with its body unread.
    async fn open_stream(
        &self,
        request: &ApiRequest,
        class: StreamClass,
    ) -> Result<Response<ResponseBody>, Error> {
        let (code, retry_after, is_unreachable, body) = {
            let response = self.transport.send_request(request, class).await?;
            if response.status().is_success() {
                return Ok(response);
            }
            let retry_after = response
                .headers()
                .get(header::RETRY_AFTER)
                .and_then(|value| value.to_str().ok()?.parse().ok())
                .map_or(Duration::ZERO, Duration::from_secs);
            let is_unreachable = response.headers().contains_key(proxy::UNREACHABLE_HEADER);
            (
                response.status(),
                retry_after,
                is_unreachable,
                response.into_body(),
            )
        };
        let body = read_body(body, &AtomicU64::default()).await?;
        let error = Error::from_response(code, &body).with_retry_after(retry_after);
        Err(if is_unreachable {
            Error::Unreachable(error.to_string())
        } else if request.is_secret_write() {
            error.redact_message()
        } else {
            error
        })
    }
}

/// Reads `body` to its end, and adds its length to `received_bytes` as it arrives.
async fn read_body(mut body: ResponseBody, received_bytes: &AtomicU64) -> Result<Bytes, Error> {
    // Most bodies have one chunk, which is not copied.
    let mut last_chunk = Bytes::new();
    let mut buffer = Vec::new();
    while let Some(frame) = body.frame().await {
        let Some(chunk) = frame?.into_data().ok().filter(|chunk| !chunk.is_empty()) else {
            continue;
        };
        received_bytes.fetch_add(chunk.len() as u64, Ordering::Relaxed);
        buffer.extend_from_slice(&std::mem::replace(&mut last_chunk, chunk));
        if buffer.len() > MAX_RESPONSE_BYTES {
            let message = format!("the response exceeds {} MiB", MAX_RESPONSE_BYTES >> 20);
            return Err(Error::Unreachable(message));
        }
    }
    if buffer.is_empty() {
        return Ok(last_chunk);
    }
    buffer.extend_from_slice(&last_chunk);
    Ok(buffer.into())
}

/// Converts HTTP 404 to `Ok(None)`.
pub fn ignore_not_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(error) if error.is_not_found() => Ok(None),
        other => other.map(Some),
    }
}

/// Decodes a JSON response body. The error does not quote `body`.
pub fn parse_response<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, Error> {
    serde_json::from_slice(body).map_err(|error| Error::Decode(error.column()))
}

/// Builds a kubeconfig with one context. `cluster` is its cluster entry, with `server` and so on.
pub(crate) fn build_kubeconfig(name: &str, cluster: Value, token: &str, namespace: &str) -> Value {
    let context = json!({"cluster": name, "user": name, "namespace": namespace});
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": name, "context": context}],
    })
}

/// The delay after `failure_count` consecutive failures. It doubles from 100 ms up to
/// `max_backoff`, and jitter shortens it by up to a quarter.
pub(crate) fn compute_backoff(failure_count: u32, max_backoff: Duration) -> Duration {
    let backoff = Duration::from_millis(50)
        .saturating_mul(1 << failure_count.min(20))
        .min(max_backoff);
    backoff.mul_f64(0.75 + fastrand::f64() / 4.0)
}
