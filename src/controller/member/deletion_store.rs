//! Reads and writes a member's [`DeletionLog`], and defers the requests that need it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::decide::{Requeue, SyncDecision};
use super::object_state::ObjectState;
use super::object_store::ObjectIndex;
use crate::api;
use crate::api::labels::{DELETION_LOG, DELETION_LOG_NAMESPACE, FIELD_MANAGER};
use crate::api::object::{ObjectKey, escape_control_chars};
use crate::propagation::sync::{DeletionLog, SyncAction, Work};
use crate::runtime::client::{
    ApiRequest, Client, Error, METADATA_ONLY, build_object_path, compute_backoff,
};

const MAX_RETRY_BACKOFF: Duration = Duration::from_secs(5);
/// Each write stores the whole log, so a stream of deletions is recorded in batches.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(250);

/// The log of one connection to a member. It is read when an object is first created or deleted.
#[derive(Default)]
pub(super) struct DeletionStore {
    /// `None` until it is read. It has no deletion whose write is in flight.
    log: Option<DeletionLog>,
    /// A read, a write, or the wait until `next_write_at`.
    request: Option<BoxFuture<'static, DeletionLog>>,
    /// The deletions of the next write.
    unrecorded_deletions: Vec<(ObjectKey, Arc<Work>)>,
    waiting_objects: Vec<ObjectIndex>,
    next_write_at: Option<Instant>,
}

impl DeletionStore {
    /// Replaces the `decision` for `state.desired_objects[desired_index]` if it is a deletion that is
    /// not recorded yet, or a creation that the log may forbid.
    pub(super) fn filter_decision(
        &mut self,
        index: ObjectIndex,
        state: &ObjectState,
        desired_index: usize,
        decision: SyncDecision,
    ) -> SyncDecision {
        let is_deletion = match &decision {
            SyncDecision::Request(SyncAction::Delete(_), _) => true,
            SyncDecision::Request(SyncAction::Create | SyncAction::Inspect, _)
                if state.live.is_none() =>
            {
                false
            }
            _ => return decision,
        };
        let desired = &state.desired_objects[desired_index];
        let (item, work) = (desired.get_item(), &desired.work);
        match &self.log {
            None => {}
            Some(log) if !is_deletion => {
                let status = log.check_creation(item, work);
                return status.map_or(decision, |status| SyncDecision::Requeue(status.into()));
            }
            Some(log) if log.contains_deletion(&item.key, work) => return decision,
            Some(_) => (self.unrecorded_deletions).push((item.key.clone(), work.clone())),
        }
        self.waiting_objects.push(index);
        SyncDecision::Requeue(Requeue::default())
    }

    /// Starts the read or the write that objects wait for. One write covers all their deletions.
    pub(super) fn start_request(&mut self, client: &Client, hub_id: &str, queued_count: usize) {
        if self.request.is_some() || self.waiting_objects.is_empty() {
            return;
        }
        let (client, hub_id) = (client.clone(), hub_id.to_owned());
        let Some(log) = &self.log else {
            self.request = Some(read_log(client, hub_id).boxed());
            return;
        };
        if let Some(deadline) = self.next_write_at.filter(|time| *time > Instant::now()) {
            let log = log.clone();
            self.request = Some(tokio::time::sleep_until(deadline).map(|()| log).boxed());
            return;
        }
        self.next_write_at = Some(Instant::now() + MIN_WRITE_INTERVAL);
        // Drops the entries beyond the size limit, which only a queued deletion still needs.
        let mut log = match queued_count {
            0 => DeletionLog::from_text(&log.to_text()),
            _ => log.clone(),
        };
        let now = Timestamp::now();
        for (key, work) in std::mem::take(&mut self.unrecorded_deletions) {
            log.record_deletion(&key, &work, now);
        }
        self.request = Some(write_log(client, hub_id, log).boxed());
    }

    /// Waits for the request in flight, and returns the objects to decide again. Cancel-safe.
    pub(super) async fn wait_for_log(&mut self) -> Option<Vec<ObjectIndex>> {
        self.log = Some(self.request.as_mut()?.await);
        self.request = None;
        self.unrecorded_deletions = Vec::new();
        Some(std::mem::take(&mut self.waiting_objects))
    }

    /// Forgets the log, since the next connection may reach a rebuilt member. Returns the objects
    /// to decide again.
    pub(super) fn reset_log(&mut self) -> Vec<ObjectIndex> {
        std::mem::take(self).waiting_objects
    }

    /// A store that has read an empty log.
    #[cfg(test)]
    pub(super) fn new_empty() -> Self {
        Self {
            log: Some(DeletionLog::default()),
            ..Self::default()
        }
    }
}

fn build_log_path() -> String {
    build_object_path(api::CONFIG_MAP, DELETION_LOG_NAMESPACE, DELETION_LOG)
}

/// Repeats a request while `is_transient` accepts its error.
async fn send_with_retries(
    client: &Client,
    request: ApiRequest,
    is_transient: fn(&Error) -> bool,
) -> Result<Bytes, Error> {
    let mut failure_count = 0;
    loop {
        match client.send_request(request.clone()).await {
            Err(error) if is_transient(&error) => {
                let backoff = compute_backoff(failure_count, MAX_RETRY_BACKOFF);
                tokio::time::sleep(backoff.max(error.retry_after())).await;
                failure_count += 1;
            }
            result => return result,
        }
    }
}

/// A member that forbids the read has never stored a log.
async fn read_log(client: Client, hub_id: String) -> DeletionLog {
    let is_transient = |error: &Error| error.is_server_unavailable() || !error.is_client_error();
    let response =
        send_with_retries(&client, ApiRequest::get(build_log_path()), is_transient).await;
    let object: Value = serde_json::from_slice(&response.unwrap_or_default()).unwrap_or_default();
    DeletionLog::from_text(object["data"][&hub_id].as_str().unwrap_or_default())
}

/// Neither RBAC nor an admission webhook, which may also time out, must block the deletions.
async fn write_log(client: Client, hub_id: String, log: DeletionLog) -> DeletionLog {
    let object = json!({
        "apiVersion": api::CONFIG_MAP.api_version,
        "kind": api::CONFIG_MAP.kind,
        "metadata": {"namespace": DELETION_LOG_NAMESPACE, "name": DELETION_LOG},
        "data": {&hub_id: log.to_text()},
    });
    // Each hub that shares the member owns its own key.
    let request = ApiRequest::apply(build_log_path(), object.to_string())
        .with_field_manager(&format!("{FIELD_MANAGER}-{hub_id}"))
        .with_force()
        .with_accept(METADATA_ONLY);
    let is_transient = |error: &Error| error.is_server_unavailable() && !error.is_timeout();
    if let Err(error) = send_with_retries(&client, request, is_transient).await {
        tracing::warn!(
            error = %escape_control_chars(&error.to_string()),
            "cannot record deletions on the member; a restored hub would create the objects again"
        );
    }
    log
}
