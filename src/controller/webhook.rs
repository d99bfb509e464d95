//! The optional admission webhook, for checks that a CRD cannot express: compiling Lua, and reading
//! other objects.
//!
//! The hub validates every object again, so the webhook's `failurePolicy` is `Ignore`.

mod certificate;
mod register;
mod review;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode, Uri, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;

use crate::runtime::client;
use crate::runtime::client::Client;

/// A review contains the old and the new object, and an API server accepts 3 MiB for each.
const MAX_BODY_BYTES: usize = 8 << 20;
const MAX_CONNECTIONS: usize = 256;
/// Each review can run a Lua script for a second.
const MAX_CONCURRENT_REVIEWS: usize = 8;
/// The webhook's `timeoutSeconds`, and the timeout of a TLS handshake and of a request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_FAILURE_DELAY: Duration = Duration::from_secs(1);

/// The webhook's flags. If they are not set, the hub serves no webhook.
#[derive(Clone, Debug, clap::Args)]
#[group(id = "webhook")]
pub(crate) struct WebhookConfig {
    /// Serve the admission webhook on this address, such as 0.0.0.0:9443
    #[arg(long, value_name = "ADDRESS", requires = "webhook_url")]
    pub(crate) webhook_listen: Option<SocketAddr>,
    /// The https URL at which the hub's API server reaches the --webhook-listen address
    #[arg(long, value_name = "URL", requires = "webhook_listen", value_parser = parse_webhook_url)]
    pub(crate) webhook_url: Option<Uri>,
}

fn parse_webhook_url(text: &str) -> Result<Uri, &'static str> {
    let url = text
        .parse::<Uri>()
        .ok()
        .filter(|url| url.scheme_str() == Some("https") && !text.contains(['@', '?', '#']));
    url.ok_or("must be an https URL with no user, query or fragment")
}

/// An error in starting or registering the webhook.
#[derive(Debug, thiserror::Error)]
pub(crate) enum WebhookError {
    /// The listen address cannot be bound.
    #[error("the webhook cannot listen on {0}: {1}")]
    Listen(SocketAddr, std::io::Error),
    /// A request to the hub's API server failed.
    #[error(transparent)]
    Request(#[from] client::Error),
    /// Certificate generation failed.
    #[error("cannot issue a certificate: {0}")]
    CertificateIssuance(#[from] rcgen::Error),
}

/// Serves and registers the webhook, also on a standby. If `config` has no address, deletes any
/// registration.
pub(crate) async fn run_webhook(
    client: Client,
    config: WebhookConfig,
) -> Result<Infallible, WebhookError> {
    let (Some(address), Some(url)) = (config.webhook_listen, config.webhook_url) else {
        register::delete_registration(&client).await;
        return std::future::pending().await;
    };
    let listener = TcpListener::bind(address)
        .await
        .map_err(|error| WebhookError::Listen(address, error))?;
    let (acceptor_sender, acceptor) = watch::channel(None);
    tokio::select! {
        never = register::maintain_registration(&client, &url, acceptor_sender) => Ok(never),
        never = accept_connections(listener, acceptor, client.clone()) => Ok(never),
    }
}

async fn accept_connections(
    listener: TcpListener,
    acceptor: watch::Receiver<Option<TlsAcceptor>>,
    client: Client,
) -> Infallible {
    let mut connections = JoinSet::new();
    let review_permits = Arc::new(Semaphore::new(MAX_CONCURRENT_REVIEWS));
    loop {
        let result = tokio::select! {
            Some(_) = connections.join_next() => continue,
            result = listener.accept(), if connections.len() < MAX_CONNECTIONS => result,
        };
        match result {
            Ok((stream, _)) => {
                let acceptor = acceptor.borrow().clone();
                connections.spawn(serve_connection(
                    stream,
                    acceptor,
                    client.clone(),
                    review_permits.clone(),
                ));
            }
            Err(error) => {
                tracing::warn!(%error, "the webhook cannot accept a connection");
                tokio::time::sleep(ACCEPT_FAILURE_DELAY).await;
            }
        }
    }
}

async fn serve_connection(
    stream: TcpStream,
    acceptor: Option<TlsAcceptor>,
    client: Client,
    review_permits: Arc<Semaphore>,
) -> Option<()> {
    let stream = tokio::time::timeout(REQUEST_TIMEOUT, acceptor?.accept(stream))
        .await
        .ok()?
        .ok()?;
    let service = hyper::service::service_fn(|request| async {
        let result = tokio::time::timeout(
            REQUEST_TIMEOUT,
            handle_review_request(request, &client, &review_permits),
        )
        .await;
        let (status, body) = match result.unwrap_or(Err(StatusCode::REQUEST_TIMEOUT)) {
            Ok(body) => (StatusCode::OK, body),
            Err(status) => (status, String::new()),
        };
        Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, "application/json")
            .body(Full::<Bytes>::from(body))
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .serve_connection(TokioIo::new(stream), service)
        .await
        .ok()
}

async fn handle_review_request(
    request: Request<Incoming>,
    client: &Client,
    review_permits: &Semaphore,
) -> Result<String, StatusCode> {
    let _permit = review_permits.acquire().await;
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES)
        .collect()
        .await
        .map_err(|_| StatusCode::PAYLOAD_TOO_LARGE)?;
    let review: review::AdmissionReview =
        serde_json::from_slice(&body.to_bytes()).map_err(|_| StatusCode::BAD_REQUEST)?;
    let mut related_objects = Vec::new();
    for query in review.list_required_queries() {
        related_objects.extend(
            client
                .list_objects(&query)
                .await
                .map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?,
        );
    }
    let response =
        tokio::task::spawn_blocking(move || review.build_response(&related_objects).to_string())
            .await;
    response.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
