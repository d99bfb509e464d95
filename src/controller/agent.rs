//! The agent of a pull member. It keeps a tunnel to the hub's gateway open, and forwards the hub's
//! requests to its own API server with its own credential. It caches no object.

use std::convert::Infallible;
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::upgrade::Upgraded;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::api;
use crate::api::gateway::{
    AGENT_NAME, AgentCredential, BULK_TUNNEL_PATH, TUNNEL_PATH, TUNNEL_PROTOCOL,
};
use crate::api::object::ObjectExt;
use crate::runtime::client::{
    self, ApiRequest, Client, TunnelEvent, TunnelStream, accept_tunnel_streams, build_object_path,
    build_unreachable_response, compute_backoff,
};
use crate::runtime::gateway_client::{GatewayError, build_agent_client, renew_credential};

/// Bounds the time from the start of a new leader to the next attempt.
const MAX_RECONNECT_BACKOFF: Duration = Duration::from_millis(1500);
/// After the gateway has rejected the certificate. A new registration can replace it.
const MAX_REJECTION_BACKOFF: Duration = Duration::from_secs(10);
/// An agent whose tunnel lasted this long reconnects after the shortest backoff.
const STABLE_TUNNEL_DURATION: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Short, since the previous credential is used if the Secret cannot be read.
const SECRET_REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
const SECRET_READ_TIMEOUT: Duration = Duration::from_secs(30);
const MIN_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_mins(5);
const MAX_STREAMS: u32 = 1000;
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 4 << 20;
/// Bounds the memory of a response that the hub reads slowly.
const SEND_BUFFER_BYTES: usize = 128 << 10;

#[derive(Debug, thiserror::Error)]
enum AgentError {
    #[error("cannot access the Secret {AGENT_NAME}, which `pennant register` creates: {0}")]
    Secret(client::Error),
    #[error("the Secret {AGENT_NAME} has no valid data key {0:?}")]
    SecretKey(&'static str),
    #[error(transparent)]
    Gateway(#[from] GatewayError),
}

struct Agent {
    member: Client,
    secret_path: String,
}

/// Runs the agent of the cluster that `member` connects to. Its Secret is in `namespace`.
pub async fn run_agent(member: Client, namespace: &str) -> Infallible {
    let agent = Agent {
        member,
        secret_path: build_object_path(api::SECRET, namespace, AGENT_NAME),
    };
    let mut credential = None;
    let (mut failure_count, mut rejection_count) = (0, 0);
    let mut last_message = String::new();
    loop {
        let started_at = Instant::now();
        let mut is_rejected = false;
        match agent.run_tunnel(&mut credential).await {
            Ok(()) => {
                last_message.clear();
                rejection_count = 0;
                if started_at.elapsed() >= STABLE_TUNNEL_DURATION {
                    failure_count = 0;
                }
            }
            Err(error) => {
                is_rejected = matches!(
                    &error,
                    AgentError::Gateway(GatewayError::Request(cause)) if cause.is_client_error()
                );
                let message = error.to_string();
                if message != last_message {
                    tracing::warn!(cause = message, "cannot connect to the gateway; retrying");
                    last_message = message;
                }
            }
        }
        let (count, max_backoff) = if is_rejected {
            (&mut rejection_count, MAX_REJECTION_BACKOFF)
        } else {
            (&mut failure_count, MAX_RECONNECT_BACKOFF)
        };
        *count = u32::saturating_add(*count, 1);
        sleep(compute_backoff(*count, max_backoff)).await;
    }
}

impl Agent {
    /// Returns the credential and the resource version of its Secret.
    async fn read_credential(
        &self,
        timeout: Duration,
    ) -> Result<(AgentCredential, String), AgentError> {
        let request = ApiRequest::get(&self.secret_path).with_timeout(timeout);
        let secret: Value =
            (self.member.request_json(request).await).map_err(AgentError::Secret)?;
        Ok((
            AgentCredential::from_secret(&secret).map_err(AgentError::SecretKey)?,
            secret.get_metadata_field("resourceVersion").to_owned(),
        ))
    }

    /// Connects, and serves the tunnel until it closes. `cached` is the last credential read.
    async fn run_tunnel(&self, cached: &mut Option<AgentCredential>) -> Result<(), AgentError> {
        let read_timeout = match cached {
            Some(_) => SECRET_REFRESH_TIMEOUT,
            None => SECRET_READ_TIMEOUT,
        };
        let credential = match (self.read_credential(read_timeout).await, cached.clone()) {
            (Ok((credential, _)), _) | (Err(_), Some(credential)) => cached.insert(credential),
            (Err(error), None) => return Err(error),
        };
        let socket = connect_tunnel(credential, TUNNEL_PATH).await?;
        tracing::info!(
            gateway = credential.gateway.url,
            cluster = credential.cluster_name,
            "connected to the gateway"
        );
        let bulk_request = Notify::new();
        let cause = tokio::select! {
            cause = accept_tunnel_streams(socket, |event| self.handle_event(event, &bulk_request)) => cause,
            never = self.run_bulk_tunnels(&bulk_request) => match never {},
            never = self.renew_certificates(credential) => match never {},
        };
        tracing::warn!(%cause, "disconnected from the gateway");
        Ok(())
    }

    fn handle_event(&self, event: TunnelEvent, bulk_request: &Notify) {
        match event {
            TunnelEvent::StreamOpened(stream) => {
                tokio::spawn(serve_stream(self.member.clone(), stream));
            }
            TunnelEvent::BulkTunnelRequested => bulk_request.notify_one(),
        }
    }

    /// Opens one bulk tunnel at a time, each after a notification of `bulk_request`.
    async fn run_bulk_tunnels(&self, bulk_request: &Notify) -> Infallible {
        loop {
            bulk_request.notified().await;
            let connect = async {
                let (credential, _) = self.read_credential(SECRET_READ_TIMEOUT).await?;
                Ok::<_, AgentError>(connect_tunnel(&credential, BULK_TUNNEL_PATH).await?)
            };
            match connect.await {
                Ok(socket) => {
                    let handle_event = |event| self.handle_event(event, bulk_request);
                    let cause = accept_tunnel_streams(socket, handle_event).await;
                    tracing::debug!(%cause, "the bulk tunnel closed");
                }
                Err(error) => tracing::warn!(%error, "cannot open the bulk tunnel"),
            }
        }
    }

    async fn renew_certificates(&self, credential: &mut AgentCredential) -> Infallible {
        let mut failure_count = 0;
        loop {
            let delay = match failure_count {
                0 => compute_renewal_delay(credential),
                _ => compute_backoff(failure_count, MAX_RENEWAL_INTERVAL),
            };
            sleep(delay.clamp(MIN_RENEWAL_INTERVAL, MAX_RENEWAL_INTERVAL)).await;
            match self.renew_certificate_if_due().await {
                Ok(current) => (*credential, failure_count) = (current, 0),
                Err(error) => {
                    tracing::warn!(%error, "cannot renew the certificate; retrying");
                    failure_count = failure_count.saturating_add(1);
                }
            }
        }
    }

    /// Reads the Secret first, since another replica or a new registration can have replaced it.
    async fn renew_certificate_if_due(&self) -> Result<AgentCredential, AgentError> {
        let (credential, resource_version) = self.read_credential(SECRET_READ_TIMEOUT).await?;
        if !compute_renewal_delay(&credential).is_zero() {
            return Ok(credential);
        }
        let renewed = renew_credential(&credential).await?;
        let patch = json!({
            "metadata": {"resourceVersion": resource_version},
            "data": renewed.to_secret_data(),
        });
        let request = ApiRequest::merge_patch(&self.secret_path, &patch);
        (self.member.send_request(request).await).map_err(AgentError::Secret)?;
        tracing::info!("renewed the certificate");
        Ok(renewed)
    }
}

async fn connect_tunnel(
    credential: &AgentCredential,
    path: &str,
) -> Result<TokioIo<Upgraded>, GatewayError> {
    let gateway = build_agent_client(credential)?;
    let upgrade = timeout(
        CONNECT_TIMEOUT,
        gateway.upgrade_connection(path, TUNNEL_PROTOCOL),
    )
    .await;
    Ok(upgrade.map_err(|_| client::Error::TimedOut(CONNECT_TIMEOUT))??)
}

fn compute_renewal_delay(credential: &AgentCredential) -> Duration {
    let renewal_time = credential.compute_renewal_time().unwrap_or_default();
    Duration::try_from(Timestamp::now().duration_until(renewal_time)).unwrap_or_default()
}

/// Serves one connection of the hub: HTTP/2, or HTTP/1.1 for a protocol upgrade.
async fn serve_stream(member: Client, stream: TunnelStream) {
    let service = service_fn(move |request: Request<Incoming>| {
        let member = member.clone();
        async move {
            Ok::<_, Infallible>(
                member
                    .forward_request(request)
                    .await
                    .unwrap_or_else(|error| {
                        build_unreachable_response(&format!(
                            "the agent cannot reach its API server: {error}"
                        ))
                    }),
            )
        }
    });
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_send_buf_size(SEND_BUFFER_BYTES);
    let connection = builder.serve_connection_with_upgrades(TokioIo::new(stream), service);
    if let Err(error) = connection.await {
        tracing::debug!(%error, "a connection of the hub failed");
    }
}

#[cfg(test)]
mod tests {
    use futures::SinkExt;
    use tokio::net::TcpListener;
    use tokio_tungstenite::tungstenite::Message;
    use tokio_tungstenite::tungstenite::handshake::server;

    use super::*;
    use crate::api::exec::ExecCommand;
    use crate::runtime::client::{TunnelKind, TunnelSet};

    /// Returns the hub's client of an agent whose API server is `listener`.
    fn connect_through_agent(listener: &TcpListener) -> Client {
        let url = format!("http://{}", listener.local_addr().unwrap());
        let mut config = kube::Config::new(url.parse().unwrap());
        config.auth_info.token = Some("agent-token".into());
        let agent = Agent {
            member: Client::new(config).unwrap(),
            secret_path: String::new(),
        };
        let tunnels = TunnelSet::default();
        let (hub_socket, agent_socket) = tokio::io::duplex(1 << 16);
        tokio::spawn(
            tunnels
                .reserve_tunnel(TunnelKind::Primary)
                .run_tunnel(hub_socket),
        );
        tokio::spawn(accept_tunnel_streams(agent_socket, move |event| {
            agent.handle_event(event, &Notify::new());
        }));
        Client::from_tunnels("edge", tunnels).unwrap()
    }

    #[tokio::test]
    #[allow(
        clippy::result_large_err,
        reason = "tungstenite defines the callback's result"
    )]
    async fn exec_output_arrives_although_the_server_closes_immediately() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = connect_through_agent(&listener);
        let expected = "x".repeat(300_000);
        let serve_exec = async {
            let check_request = |request: &server::Request, mut response: server::Response| {
                assert_eq!(
                    request.uri().path(),
                    "/api/v1/namespaces/shop/pods/db-0/exec"
                );
                assert_eq!(request.headers()["authorization"], "Bearer agent-token");
                let protocol = "v4.channel.k8s.io".parse().unwrap();
                response
                    .headers_mut()
                    .insert("sec-websocket-protocol", protocol);
                Ok(response)
            };
            let (stream, _) = listener.accept().await.unwrap();
            let mut socket = tokio_tungstenite::accept_hdr_async(stream, check_request)
                .await
                .unwrap();
            for frame in [
                format!("\u{1}{expected}"),
                "\u{3}{\"status\":\"Success\"}".to_owned(),
            ] {
                socket.send(Message::binary(frame)).await.unwrap();
            }
        };
        let exec = ExecCommand {
            container: "db".into(),
            command: vec!["true".into()],
        };
        let (output, ()) = tokio::join!(
            client.exec_command("shop", "db-0", &exec, Duration::from_mins(1)),
            serve_exec
        );
        assert!(output.unwrap() == Some(expected));
    }

    #[tokio::test]
    async fn api_server_failure_is_a_transport_error_as_in_push_mode() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let client = connect_through_agent(&listener);
        let close_connection = async { drop(listener.accept().await) };
        let (result, ()) = tokio::join!(
            client.send_request(ApiRequest::get("/readyz")),
            close_connection
        );
        let error = result.unwrap_err();
        assert!(!error.has_response(), "{error:?}");
        assert!(
            error
                .to_string()
                .starts_with("the agent cannot reach its API server")
        );
    }
}
