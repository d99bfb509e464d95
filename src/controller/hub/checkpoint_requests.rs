//! Reads and writes the checkpoint log in the hub's identity Secret. Member writes wait for these
//! requests, so they are retried until they succeed.

use std::time::Duration;

use serde_json::{Value, json};

use super::state::{CheckpointWrite, HubEvent, StoredCheckpoints};
use crate::api::object::ObjectExt;
use crate::api::{self, labels};
use crate::propagation::sync::CheckpointLog;
use crate::runtime::client::{
    ApiRequest, Client, Error, METADATA_ONLY, build_object_path, compute_backoff, ignore_not_found,
};

const MAX_RETRY_BACKOFF: Duration = Duration::from_secs(2);

fn build_secret_path() -> String {
    build_object_path(
        api::SECRET,
        labels::SYSTEM_NAMESPACE,
        labels::IDENTITY_SECRET,
    )
}

/// `None` if the Secret does not exist.
async fn send_request(
    client: &Client,
    request: ApiRequest,
) -> Result<Option<StoredCheckpoints>, Error> {
    let result = client.request_json(request.with_accept(METADATA_ONLY));
    Ok(ignore_not_found(result.await)?.map(|secret: Value| {
        let annotation = secret.get_annotation(labels::CHECKPOINTS);
        StoredCheckpoints {
            log: CheckpointLog::from_annotation(annotation.unwrap_or_default()),
            resource_version: secret.get_metadata_field("resourceVersion").to_owned(),
        }
    }))
}

async fn retry_request<T, F>(mut send: impl FnMut() -> F) -> T
where
    F: Future<Output = Result<T, Error>>,
{
    let mut failure_count = 0_u32;
    loop {
        match send().await {
            Ok(value) => return value,
            Err(error) if failure_count == 0 => {
                tracing::warn!(%error, "cannot access the checkpoint log; member writes are delayed");
            }
            Err(_) => {}
        }
        failure_count = failure_count.saturating_add(1);
        tokio::time::sleep(compute_backoff(failure_count, MAX_RETRY_BACKOFF)).await;
    }
}

pub(crate) async fn load_checkpoints(client: &Client) -> HubEvent {
    let stored = retry_request(|| send_request(client, ApiRequest::get(build_secret_path()))).await;
    HubEvent::CheckpointsLoaded(stored.unwrap_or_default())
}

pub(crate) async fn store_checkpoints(client: Client, write: Box<CheckpointWrite>) -> HubEvent {
    HubEvent::CheckpointsStored(retry_request(|| replace_log(&client, &write)).await)
}

/// `None` if the stored log is neither the previous nor the new one.
async fn replace_log(
    client: &Client,
    write: &CheckpointWrite,
) -> Result<Option<StoredCheckpoints>, Error> {
    let send_patch = |resource_version: &str| {
        let annotations = json!({labels::CHECKPOINTS: write.log.to_string()});
        let metadata = json!({"resourceVersion": resource_version, "annotations": annotations});
        let request = ApiRequest::merge_patch(build_secret_path(), &json!({"metadata": metadata}));
        send_request(client, request)
    };
    match send_patch(&write.previous.resource_version).await {
        Err(error) if error.is_conflict() => {}
        result => return result,
    }
    match send_request(client, ApiRequest::get(build_secret_path())).await? {
        // The response to an earlier attempt was lost.
        Some(stored) if stored.log == write.log => Ok(Some(stored)),
        Some(stored) if stored.log == write.previous.log => {
            send_patch(&stored.resource_version).await
        }
        _ => Ok(None),
    }
}
