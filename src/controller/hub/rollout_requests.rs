//! Writes and deletes Rollouts, and the Secrets that store their snapshots.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::state::{HubEvent, RolloutApiRequest, RolloutResponse};
use crate::api::condition::MAX_MESSAGE_BYTES;
use crate::api::labels::{SNAPSHOT, SYSTEM_NAMESPACE};
use crate::api::object::{ObjectExt, truncate_text};
use crate::api::rollout::{Rollout, RolloutStatus};
use crate::api::{ROLLOUT, SECRET};
use crate::propagation::rollout::{RolloutWrite, encode_page, encode_snapshot, format_chunk_name};
use crate::runtime::client::{
    self, ApiRequest, Client, Error, ListQuery, METADATA_ONLY, ServedResource, ignore_not_found,
};

const MAX_CONCURRENT_ROLLOUT_REQUESTS: usize = 16;
/// Leaves other Rollouts a share of the requests while a large one is stored.
const MAX_CONCURRENT_SECRET_WRITES: usize = 8;
const MAX_CONCURRENT_SECRET_DELETIONS: usize = 4;

/// Selects the Secrets of every snapshot.
pub(crate) fn build_snapshot_query() -> ListQuery {
    ListQuery {
        namespace: SYSTEM_NAMESPACE.into(),
        label_selector: SNAPSHOT.into(),
        ..ListQuery::new(SECRET)
    }
}

/// Clones share the concurrency limits.
#[derive(Clone)]
pub(crate) struct RolloutWriter {
    client: Client,
    permits: Arc<Semaphore>,
    /// Separate, so that no write waits for the cleanup of a large Rollout.
    deletion_permits: Arc<Semaphore>,
}

impl RolloutWriter {
    pub(crate) fn new(client: Client) -> Self {
        Self {
            client,
            permits: Arc::new(Semaphore::new(MAX_CONCURRENT_ROLLOUT_REQUESTS)),
            deletion_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_SECRET_DELETIONS)),
        }
    }

    pub(crate) async fn send_request(self, request: Box<RolloutApiRequest>) -> HubEvent {
        let response = match *request {
            RolloutApiRequest::WriteRollout(write) => self.execute_write(write).await,
            RolloutApiRequest::DeleteRollout(rollout) => {
                let root_key = rollout.get_root_key();
                match self.delete_rollout(&rollout).await {
                    Ok(()) => RolloutResponse::RolloutDeleted { root_key },
                    Err(error) => {
                        let resource_version = rollout.metadata.resource_version;
                        RolloutResponse::RolloutFailed {
                            root_key,
                            resource_version,
                            error,
                        }
                    }
                }
            }
            RolloutApiRequest::DeleteSnapshot { id } => {
                let result = self.delete_snapshot(&id).await;
                RolloutResponse::SnapshotDeleted { id, result }
            }
        };
        HubEvent::RolloutRequestCompleted(Box::new(response))
    }

    async fn execute_write(&self, write: RolloutWrite) -> RolloutResponse {
        let RolloutWrite {
            mut rollout,
            snapshots,
            pages,
            has_stored_error,
        } = write;
        let resource_version = rollout.metadata.resource_version.clone();
        let secret_count = snapshots.len() + pages.len();
        let encode_secrets = |index: usize| match snapshots.get(index) {
            Some(snapshot) => encode_snapshot(snapshot),
            None => encode_page(&pages[index - snapshots.len()]),
        };
        let stored_secrets = stream::iter(0..secret_count)
            .map(|index| self.write_secrets(encode_secrets(index)))
            .buffer_unordered(MAX_CONCURRENT_SECRET_WRITES)
            .try_collect::<()>()
            .await;
        let result = match stored_secrets {
            Ok(()) => self.write_rollout(&mut rollout).await,
            Err(error) => Err(error),
        };
        let error = match result {
            Ok(rollout) => {
                return RolloutResponse::RolloutWritten {
                    rollout,
                    snapshots,
                    pages,
                };
            }
            Err(error) => error,
        };
        if !has_stored_error && error.has_response() && !error.is_conflict() {
            // The bindings and the log report `error` even if this fails too.
            _ = self.store_write_error(&mut rollout, &error).await;
        }
        RolloutResponse::RolloutFailed {
            root_key: rollout.get_root_key(),
            resource_version,
            error,
        }
    }

    async fn write_secrets(&self, secrets: Vec<Value>) -> Result<(), Error> {
        for secret in secrets {
            let path = client::build_object_path(SECRET, secret.namespace(), secret.name());
            let request = ApiRequest::apply(path, secret.to_string())
                .with_force()
                .with_accept(METADATA_ONLY);
            let _permit = self.permits.acquire().await;
            self.client.send_request(request).await.map_err(|error| {
                error.with_message_prefix(&format!("cannot write a Secret in {SYSTEM_NAMESPACE}"))
            })?;
        }
        Ok(())
    }

    /// The resource version of `rollout` is a precondition, so the write never overrides a
    /// concurrent pause.
    async fn write_rollout(&self, rollout: &mut Rollout) -> Result<Box<Rollout>, Error> {
        let _permit = self.permits.acquire().await;
        let path = self.ensure_rollout_exists(rollout).await?;
        self.client
            .request_json(ApiRequest::replace(
                path + "/status",
                &rollout.to_manifest(),
            ))
            .await
    }

    /// Sets only `status.writeError`, which can succeed where the whole status is rejected.
    async fn store_write_error(&self, rollout: &mut Rollout, error: &Error) -> Result<(), Error> {
        let _permit = self.permits.acquire().await;
        let path = self.ensure_rollout_exists(rollout).await?;
        let patch =
            json!({"status": {"writeError": truncate_text(&error.to_string(), MAX_MESSAGE_BYTES)}});
        let request = ApiRequest::merge_patch(path + "/status", &patch).with_accept(METADATA_ONLY);
        self.client.send_request(request).await.map(drop)
    }

    /// Creates `rollout`, with no status, unless it has a resource version. Returns its path.
    async fn ensure_rollout_exists(&self, rollout: &mut Rollout) -> Result<String, Error> {
        if rollout.metadata.resource_version.is_empty() {
            let collection =
                ServedResource::from(ROLLOUT).build_collection_path(&rollout.metadata.namespace);
            let manifest = Rollout {
                status: RolloutStatus::default(),
                ..rollout.clone()
            }
            .to_manifest();
            let created: Rollout = self
                .client
                .request_json(ApiRequest::create(collection, &manifest))
                .await?;
            rollout.metadata = created.metadata;
        }
        Ok(client::build_path_from_metadata(ROLLOUT, &rollout.metadata))
    }

    async fn delete_rollout(&self, rollout: &Rollout) -> Result<(), Error> {
        let _permit = self.permits.acquire().await;
        let path = client::build_path_from_metadata(ROLLOUT, &rollout.metadata);
        ignore_not_found(
            self.client
                .send_request(ApiRequest::delete(path, Some(&rollout.metadata.uid)))
                .await,
        )
        .map(drop)
    }

    /// Deletes the chunks by name, since a label selector makes the server read every Secret.
    async fn delete_snapshot(&self, id: &str) -> Result<(), Error> {
        let _permit = self.deletion_permits.acquire().await;
        for index in 0.. {
            let path =
                client::build_object_path(SECRET, SYSTEM_NAMESPACE, &format_chunk_name(id, index));
            match self
                .client
                .send_request(ApiRequest::delete(path, None))
                .await
            {
                Ok(_) => {}
                Err(error) if !error.is_not_found() => return Err(error),
                Err(_) if index > 0 => return Ok(()),
                Err(_) => break,
            }
        }
        // An interrupted deletion has left only later chunks.
        let collection = ServedResource::from(SECRET).build_collection_path(SYSTEM_NAMESPACE);
        let request = ApiRequest::delete(collection, None)
            .with_param("labelSelector", &format!("{SNAPSHOT}={id}"));
        self.client.send_request(request).await.map(drop)
    }
}
