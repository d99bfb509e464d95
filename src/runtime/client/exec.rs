//! Runs commands in containers through `pods/exec`.

use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use kube::api::{Api, AttachParams, AttachedProcess};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};

use super::{Client, Error, ServedResource, parse_response};
use crate::api::POD;
use crate::api::exec::ExecCommand;
use crate::runtime::task::suspend_if_stopped;

/// Exceeds the maximum size of a ConfigMap.
const MAX_OUTPUT_BYTES: usize = 2 << 20;
/// kube allocates 128 KiB per command, and a fleet runs thousands of role probes.
const READ_BUFFER_BYTES: usize = 1 << 10;
/// The first byte of a WebSocket message is its channel.
const STDOUT_CHANNEL: u8 = 1;
const STATUS_CHANNEL: u8 = 3;

impl Client {
    /// Starts a command, with the streams that `params` enables.
    pub(crate) async fn attach_command(
        &self,
        namespace: &str,
        pod: &str,
        exec: &ExecCommand,
        params: AttachParams,
    ) -> Result<AttachedProcess, Error> {
        let pods = Api::<Pod>::namespaced(self.transport.clone().build_upgrade_client(), namespace);
        let attachment = tokio::time::timeout(super::REQUEST_TIMEOUT, async {
            pods.exec(pod, &exec.command, &params.container(&exec.container))
                .await
        });
        attachment
            .await
            .map_err(|_| Error::TimedOut(super::REQUEST_TIMEOUT))?
            .map_err(convert_kube_error)
    }

    /// Runs `exec`, and returns its standard output, or `None` for a nonzero exit code. Standard
    /// error is not requested, because it can contain a password.
    pub(crate) async fn exec_command(
        &self,
        namespace: &str,
        pod: &str,
        exec: &ExecCommand,
        timeout: Duration,
    ) -> Result<Option<String>, Error> {
        let params = AttachParams::default()
            .stderr(false)
            .container(&exec.container);
        let pods =
            kube::core::Request::new(ServedResource::from(POD).build_collection_path(namespace));
        let request = pods
            .exec(pod, &exec.command, &params)
            .map_err(|error| Error::from_transport_error(&error))?;
        let execution = async {
            suspend_if_stopped().await;
            let stream = self
                .transport
                .clone()
                .build_upgrade_client()
                .connect(request)
                .await
                .map_err(convert_kube_error)?
                .into_stream()
                .into_inner();
            let config = WebSocketConfig::default().read_buffer_size(READ_BUFFER_BYTES);
            let mut socket =
                WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await;
            let mut output = Vec::new();
            while let Some(message) = socket.next().await {
                let Message::Binary(bytes) =
                    message.map_err(|error| Error::from_transport_error(&error))?
                else {
                    continue;
                };
                match &*bytes {
                    [STDOUT_CHANNEL, text @ ..] => {
                        output.extend(text.iter().take(MAX_OUTPUT_BYTES - output.len()))
                    }
                    [STATUS_CHANNEL, status @ ..] if !status.is_empty() => {
                        let is_success = parse_exit_code(parse_response(status)?)? == 0;
                        return Ok(
                            is_success.then(|| String::from_utf8_lossy(&output).into_owned())
                        );
                    }
                    _ => {}
                }
            }
            Err(build_disconnect_error())
        };
        tokio::time::timeout(timeout, execution)
            .await
            .map_err(|_| Error::TimedOut(timeout))?
    }
}

/// Waits for `process` to exit.
pub(crate) async fn wait_for_exit_code(process: &mut AttachedProcess) -> Result<u8, Error> {
    parse_exit_code(
        process
            .take_status()
            .ok_or_else(build_disconnect_error)?
            .await
            .ok_or_else(build_disconnect_error)?,
    )
}

fn parse_exit_code(status: Status) -> Result<u8, Error> {
    if status.status.as_deref() == Some("Success") {
        return Ok(0);
    }
    let mut causes = status
        .details
        .iter()
        .flat_map(|details| details.causes.iter().flatten());
    let code = causes.find_map(|cause| cause.message.as_ref()?.parse().ok());
    code.ok_or_else(|| Error::Unreachable(status.message.unwrap_or_default()))
}

fn convert_kube_error(error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => Error::from(*status),
        other => Error::from_transport_error(&other),
    }
}

fn build_disconnect_error() -> Error {
    Error::Unreachable("the exec stream closed before the command exited".into())
}
