//! A reverse proxy to an API server, for the gateway and the agent.

use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Extensions, Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Body;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::body::RequestBody;
use super::transport::StreamClass;
use super::{Client, Error, LARGE_BODY_BYTES};

/// An API server accepts 3 MiB.
const MAX_REQUEST_BYTES: usize = 4 << 20;
const BODY_TIMEOUT: Duration = Duration::from_mins(5);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
/// Marks the response of a proxy that got none from the API server.
pub(super) const UNREACHABLE_HEADER: HeaderName = HeaderName::from_static("pennant-unreachable");
const HOP_BY_HOP_HEADERS: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// The body of a proxy's response.
pub(crate) type ProxyBody = UnsyncBoxBody<Bytes, BoxError>;

/// A request extension: the `Authorization` header to send instead of the client's own.
#[derive(Clone)]
pub(crate) struct CallerAuthorization(pub(crate) HeaderValue);

impl Client {
    /// Sends the method, path, query and body of `request` with this client's credential, and
    /// returns the response, whatever its status, with its body unread.
    ///
    /// After a protocol upgrade, a task copies between the two connections until either closes, or
    /// until a [`CancellationToken`] in the request's extensions is cancelled. That task
    /// drops the extensions.
    pub(crate) async fn forward_request<B>(
        &self,
        request: Request<B>,
    ) -> Result<Response<ProxyBody>, Error>
    where
        B: Body<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        let (mut parts, body) = request.into_parts();
        let body = match read_request_body(body.map_err(Into::into).boxed_unsync()).await {
            Ok(body) => body,
            Err((code, message)) => return Ok(build_status_response(code, &message)),
        };
        let protocol = parts.headers.get(header::UPGRADE).cloned();
        let upgrade = protocol.zip(parts.extensions.remove::<OnUpgrade>());
        remove_caller_headers(&mut parts.headers);
        if !body.is_empty() {
            (parts.headers).insert(header::CONTENT_LENGTH, body.len().into());
        }
        let class = select_stream_class(parts.uri.query(), body.len());
        let body = RequestBody::from_chunks([body]);
        let build_head = |credentials| self.build_forwarded_head(&parts, credentials);
        let transport = &self.transport;
        let mut response = match upgrade {
            None => {
                transport
                    .send_head_and_body(build_head, &body, class)
                    .await?
            }
            Some((protocol, caller)) => {
                let build_upgrade_head = |credentials| {
                    let mut head = build_head(credentials)?;
                    insert_upgrade_headers(head.headers_mut(), protocol.clone());
                    Ok(head)
                };
                let mut response = transport.send_over_http1(build_upgrade_head, &body).await?;
                if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                    let server = hyper::upgrade::on(&mut response);
                    tokio::spawn(splice_connections(caller, server, parts.extensions));
                    return Ok(response.map(|_| build_full_body(Bytes::new())));
                }
                response
            }
        };
        for name in HOP_BY_HOP_HEADERS {
            response.headers_mut().remove(name);
        }
        *response.version_mut() = parts.version;
        Ok(response.map(|body| body.map_err(BoxError::from).boxed_unsync()))
    }

    fn build_forwarded_head(
        &self,
        parts: &Parts,
        mut credentials: HeaderMap,
    ) -> Result<Request<()>, Error> {
        let mut headers = parts.headers.clone();
        if headers.contains_key(header::USER_AGENT) {
            credentials.remove(header::USER_AGENT);
        }
        headers.extend(credentials);
        if let Some(CallerAuthorization(value)) = parts.extensions.get() {
            headers.insert(header::AUTHORIZATION, value.clone());
        }
        let target = parts.uri.path_and_query().map_or("/", |path| path.as_str());
        let mut head = Request::new(());
        *head.method_mut() = parts.method.clone();
        *head.uri_mut() = self.transport.resolve_target(target)?;
        *head.headers_mut() = headers;
        Ok(head)
    }

    /// Upgrades a new HTTP/1.1 connection to `protocol`. The caller enforces the timeout.
    pub(crate) async fn upgrade_connection(
        &self,
        path: &str,
        protocol: &'static str,
    ) -> Result<TokioIo<Upgraded>, Error> {
        let build_head = |headers| {
            let mut head = Request::new(());
            *head.uri_mut() = self.transport.resolve_target(path)?;
            *head.headers_mut() = headers;
            insert_upgrade_headers(head.headers_mut(), HeaderValue::from_static(protocol));
            Ok(head)
        };
        let body = RequestBody::default();
        let response = self.transport.send_over_http1(build_head, &body).await?;
        let code = response.status();
        if code != StatusCode::SWITCHING_PROTOCOLS {
            let body = super::read_body(response.into_body(), &Default::default()).await?;
            return Err(Error::from_response(code, &body));
        }
        let upgraded = hyper::upgrade::on(response).await;
        upgraded
            .map(TokioIo::new)
            .map_err(|error| Error::from_transport_error(&error))
    }
}

async fn read_request_body(body: ProxyBody) -> Result<Bytes, (StatusCode, String)> {
    if body.is_end_stream() {
        return Ok(Bytes::new());
    }
    let collection: futures::future::BoxFuture<'static, Result<_, BoxError>> =
        Box::pin(Limited::new(body, MAX_REQUEST_BYTES).collect());
    match timeout(BODY_TIMEOUT, collection).await {
        Ok(Ok(collected)) => Ok(collected.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err((
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request body exceeds {} MiB", MAX_REQUEST_BYTES >> 20),
        )),
        Ok(Err(_)) | Err(_) => Err((
            StatusCode::REQUEST_TIMEOUT,
            "the request body is incomplete".to_owned(),
        )),
    }
}

/// Adds the headers of a request or a response that switches to `protocol`.
pub(crate) fn insert_upgrade_headers(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// Removes the headers that identify the caller or describe its connection.
fn remove_caller_headers(headers: &mut HeaderMap) {
    let is_removed = |name: &str| {
        HOP_BY_HOP_HEADERS.contains(&name)
            || [
                "authorization",
                "content-length",
                "cookie",
                "expect",
                "host",
            ]
            .contains(&name)
            || name.starts_with("impersonate-")
            || name.starts_with("x-remote-")
    };
    let names = headers.keys().filter(|name| is_removed(name.as_str()));
    for name in names.cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

fn select_stream_class(query: Option<&str>, body_bytes: usize) -> StreamClass {
    let is_long_running = (query.unwrap_or_default().split('&'))
        .any(|param| matches!(param, "watch=true" | "watch=1" | "follow=true"));
    if is_long_running {
        StreamClass::Watch
    } else if body_bytes >= LARGE_BODY_BYTES {
        StreamClass::Upload
    } else {
        StreamClass::Request
    }
}

async fn splice_connections(caller: OnUpgrade, server: OnUpgrade, mut extensions: Extensions) {
    let cancellation: CancellationToken = extensions.remove().unwrap_or_default();
    let splice = async {
        let Ok((caller, server)) = tokio::try_join!(caller, server) else {
            return;
        };
        let (mut caller, mut server) = (TokioIo::new(caller), TokioIo::new(server));
        // A peer that closes without a TLS alert causes an error, and its last bytes are buffered.
        if tokio::io::copy_bidirectional(&mut caller, &mut server)
            .await
            .is_err()
        {
            let shutdown = futures::future::join(caller.shutdown(), server.shutdown());
            let _ = timeout(SHUTDOWN_TIMEOUT, shutdown).await;
        }
    };
    cancellation.run_until_cancelled(splice).await;
}

fn build_full_body(bytes: Bytes) -> ProxyBody {
    Full::new(bytes)
        .map_err(|never| match never {})
        .boxed_unsync()
}

/// Builds a response with `body` as JSON.
pub(crate) fn build_json_response(code: StatusCode, body: &Value) -> Response<ProxyBody> {
    let mut response = Response::new(build_full_body(body.to_string().into()));
    *response.status_mut() = code;
    let content_type = HeaderValue::from_static("application/json");
    (response.headers_mut()).insert(header::CONTENT_TYPE, content_type);
    response
}

/// Builds a failure response with a Kubernetes Status.
pub(crate) fn build_status_response(code: StatusCode, message: &str) -> Response<ProxyBody> {
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "metadata": {},
        "status": "Failure",
        "message": message,
        "reason": code.canonical_reason().unwrap_or_default().replace(' ', ""),
        "code": code.as_u16(),
    });
    build_json_response(code, &status)
}

/// Builds a 502 that a [`Client`] reports as [`Error::Unreachable`], as it would without a proxy.
pub(crate) fn build_unreachable_response(message: &str) -> Response<ProxyBody> {
    let mut response = build_status_response(StatusCode::BAD_GATEWAY, message);
    (response.headers_mut()).insert(UNREACHABLE_HEADER, HeaderValue::from_static("true"));
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn forwarded_head_has_only_the_clients_identity() {
        let mut config = kube::Config::new("http://member.example/prefix".parse().unwrap());
        config.root_cert = Some(Vec::new());
        let mut request = Request::get("https://gateway.example/api?watch=true");
        for name in [
            "authorization",
            "impersonate-user",
            "Impersonate-Extra-scopes",
            "x-remote-user",
            "cookie",
            "host",
            "connection",
            "accept",
            "user-agent",
        ] {
            request = request.header(name, "caller");
        }
        let (mut parts, ()) = request.body(()).unwrap().into_parts();
        remove_caller_headers(&mut parts.headers);
        let credentials = [header::AUTHORIZATION, header::USER_AGENT]
            .map(|name| (name, HeaderValue::from_static("client")));
        let client = Client::new(config).unwrap();
        let head =
            (client.build_forwarded_head(&parts, HeaderMap::from_iter(credentials))).unwrap();
        assert_eq!(head.uri(), "http://member.example/prefix/api?watch=true");
        let mut headers: Vec<_> = (head.headers().iter())
            .map(|(name, value)| format!("{name}={}", value.to_str().unwrap()))
            .collect();
        headers.sort();
        assert_eq!(
            headers,
            ["accept=caller", "authorization=client", "user-agent=caller"]
        );
    }
}
