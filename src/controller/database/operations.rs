//! Writes each DatabaseOperation to its replica groups as a request, and their outcomes to its status.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::{Mutex, mpsc, watch};

use super::OperatorContext;
use super::client::list_stateful_sets;
use crate::api::condition::{MAX_MESSAGE_BYTES, truncate_timestamp_to_second};
use crate::api::labels::HUB;
use crate::api::object::{ObjectExt, truncate_text};
use crate::api::operation::{
    MemberOperationStatus, OperationPhase, OperationSpec, OperationStatus,
};
use crate::api::{self, DecodeError};
use crate::database::replication::{
    OperationRequest, QueuedOperation, StoredAnnotations, compute_probe_interval, labels,
    select_operation_groups, select_operation_members,
};
use crate::runtime::client::{
    ApiRequest, Client, Error, ListQuery, WatcherEvent, build_object_path, compute_backoff,
};
use crate::runtime::poll::{PollStatus, poll_until};
use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// How long after an operation's deadline to wait for a group to report its own outcome.
const OUTCOME_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The operations that are not in a terminal phase, by UID.
type ActiveOperations = HashMap<String, Arc<ActiveOperation>>;

struct ActiveOperation {
    queued: QueuedOperation,
    object: Value,
}

/// Returns `None` if `object` is in a terminal phase, or if its status cannot be decoded. Running
/// the latter could repeat a completed restore.
fn decode_active_operation(object: Value) -> Option<(String, Arc<ActiveOperation>)> {
    let queued = QueuedOperation::from_object(&object)
        .inspect_err(|error| tracing::warn!(%error, "skipping the DatabaseOperation"))
        .ok()
        .filter(|queued| !queued.status.phase.is_terminal())?;
    Some((
        queued.uid.clone(),
        Arc::new(ActiveOperation { queued, object }),
    ))
}

fn handle_watch_event(operations: &mut ActiveOperations, event: WatcherEvent<Value>) {
    match event {
        WatcherEvent::Listed(objects) => {
            *operations = objects
                .into_iter()
                .filter_map(decode_active_operation)
                .collect();
        }
        WatcherEvent::Applied(object) => {
            operations.remove(object.get_metadata_field("uid"));
            operations.extend(decode_active_operation(object));
        }
        WatcherEvent::Deleted(object) => {
            operations.remove(object.get_metadata_field("uid"));
        }
        WatcherEvent::Failed(_) => {}
    }
}

/// Runs one task for each active DatabaseOperation on `hub`.
pub(crate) async fn dispatch_operations(hub: Client, context: Arc<OperatorContext>) {
    let (sender, mut events) = mpsc::channel(64);
    let query = ListQuery::new(api::DATABASE_OPERATION);
    let active_operations = watch::Sender::new(ActiveOperations::new());
    let mut tasks = HashMap::<String, AbortOnDropHandle<()>>::new();
    let event_loop = async {
        while let Some(event) = events.recv().await {
            active_operations.send_modify(|operations| handle_watch_event(operations, event));
            let operations = active_operations.borrow();
            tasks.retain(|uid, _| operations.contains_key(uid));
            for (uid, operation) in operations.iter() {
                tasks.entry(uid.clone()).or_insert_with(|| {
                    let runner = OperationRunner {
                        hub: hub.clone(),
                        context: context.clone(),
                        operation: operation.clone(),
                        active_operations: active_operations.subscribe(),
                    };
                    spawn_task(Arc::new(runner).run_operation())
                });
            }
        }
    };
    let watcher = hub.list_and_watch(
        &query,
        |json| query.decode_object(json),
        sender,
        |event| event,
    );
    tokio::join!(watcher, event_loop);
}

/// Why one poll has no result.
enum OperationPollError {
    /// Poll again. The reason can be empty.
    Pending(String),
    /// The operation fails with this message.
    Failed(String),
}

impl From<Error> for OperationPollError {
    fn from(error: Error) -> Self {
        Self::Pending(error.to_string())
    }
}

/// Not a failure: once the annotation is corrected, the group resumes a request until its deadline.
impl From<DecodeError> for OperationPollError {
    fn from(error: DecodeError) -> Self {
        Self::Pending(error.to_string())
    }
}

struct OperationRunner {
    hub: Client,
    context: Arc<OperatorContext>,
    operation: Arc<ActiveOperation>,
    active_operations: watch::Receiver<ActiveOperations>,
}

impl OperationRunner {
    async fn run_operation(self: Arc<Self>) {
        let mut status = self.operation.queued.status.clone();
        match self.execute_on_members(&mut status).await {
            Ok(()) => status.phase = OperationPhase::Succeeded,
            Err(message) => {
                status.phase = OperationPhase::Failed;
                status.message = truncate_text(&message, MAX_MESSAGE_BYTES);
            }
        }
        status.finished_at = Some(truncate_timestamp_to_second(Timestamp::now()));
        self.write_status(&status).await;
    }

    fn build_request(&self) -> Result<OperationRequest, String> {
        let object = &self.operation.object;
        let spec = OperationSpec::from_object(object).map_err(|errors| errors.to_string())?;
        let created_at = object
            .get_metadata_field("creationTimestamp")
            .parse()
            .unwrap_or_else(|_| Timestamp::now());
        Ok(OperationRequest {
            id: self.operation.queued.uid.clone(),
            deadline: created_at
                .saturating_add(spec.get_timeout())
                .unwrap_or(created_at),
            spec,
        })
    }

    /// Updates and writes `status.members` as the members complete.
    async fn execute_on_members(
        self: &Arc<Self>,
        status: &mut OperationStatus,
    ) -> Result<(), String> {
        let request = Arc::new(self.build_request()?);
        let deadline = request.deadline;
        if status.members.is_empty() {
            let runner = self.clone();
            let request = request.clone();
            let resolve_members = move || runner.clone().resolve_members(request.clone());
            let clusters = poll_operation(deadline, resolve_members).await?;
            status
                .members
                .extend(clusters.into_iter().map(|cluster| MemberOperationStatus {
                    cluster,
                    phase: OperationPhase::Running,
                    message: String::new(),
                }));
            status.phase = OperationPhase::Running;
            self.write_status(status).await;
        }
        let polls = FuturesUnordered::new();
        for (index, member) in status.members.iter().enumerate() {
            if member.phase.is_terminal() {
                continue;
            }
            let cluster = member.cluster.clone();
            let runner = self.clone();
            let request = request.clone();
            let poll_member = move || runner.clone().poll_member(cluster.clone(), request.clone());
            polls.push(async move { (index, poll_operation(deadline, poll_member).await) });
        }
        let mut batches = polls.ready_chunks(usize::from(u16::MAX));
        while let Some(batch) = batches.next().await {
            for (index, outcome) in batch {
                let (phase, message) = match outcome {
                    Ok(message) => (OperationPhase::Succeeded, message),
                    Err(message) => (OperationPhase::Failed, message),
                };
                status.members[index].phase = phase;
                status.members[index].message = truncate_text(&message, MAX_MESSAGE_BYTES / 2);
            }
            self.write_status(status).await;
        }
        let failures: Vec<_> = status
            .members
            .iter()
            .filter(|member| member.phase == OperationPhase::Failed)
            .map(|member| format!("{}: {}", member.cluster, member.message))
            .collect();
        if failures.is_empty() {
            Ok(())
        } else {
            Err(failures.join("; "))
        }
    }

    /// Retries until it succeeds. Deleting the operation aborts the task.
    async fn write_status(&self, status: &OperationStatus) {
        let QueuedOperation {
            namespace,
            name,
            uid,
            ..
        } = &self.operation.queued;
        let path = build_object_path(api::DATABASE_OPERATION, namespace, name) + "/status";
        let patch = json!({"metadata": {"uid": uid}, "status": status});
        for failure_count in 1.. {
            let Err(error) = self
                .hub
                .send_request(ApiRequest::merge_patch(&path, &patch))
                .await
            else {
                return;
            };
            let operation = self.operation.object.to_key();
            tracing::debug!(%error, %operation, "cannot write the operation's status; retrying");
            tokio::time::sleep(compute_backoff(failure_count, MAX_POLL_INTERVAL)).await;
        }
    }

    async fn resolve_members(
        self: Arc<Self>,
        request: Arc<OperationRequest>,
    ) -> Result<Vec<String>, OperationPollError> {
        let spec = &request.spec;
        let namespace = &self.operation.queued.namespace;
        let name = &spec.database;
        let path = build_object_path(api::DATABASE, namespace, name);
        if self.hub.get_object(path).await?.is_none() {
            let message = format!("database {name:?} not found in namespace {namespace}");
            return Err(OperationPollError::Failed(message));
        }
        let binding = self
            .hub
            .get_binding(&api::DATABASE.build_key(namespace, name))
            .await?;
        let target_clusters = binding
            .as_ref()
            .map(|binding| binding.spec.list_target_clusters())
            .unwrap_or_default();
        select_operation_members(spec, &target_clusters).map_err(OperationPollError::Failed)
    }

    /// Runs `request` on the selected groups of `cluster`, one after another. It is idempotent,
    /// because each group stores the outcome of its last request.
    async fn poll_member(
        self: Arc<Self>,
        cluster: String,
        request: Arc<OperationRequest>,
    ) -> Result<String, OperationPollError> {
        let client = self
            .context
            .member_clients
            .get(&cluster)
            .and_then(|receiver| receiver.borrow().clone())
            .ok_or_else(|| OperationPollError::Pending("the member is not ready".into()))?;
        let database = &request.spec.database;
        let mut groups = Vec::new();
        for stateful_set in
            list_stateful_sets(&client, &self.operation.queued.namespace, database).await?
        {
            if stateful_set.get_label(HUB) == Some(&self.context.hub_id)
                && let Some(annotations) = StoredAnnotations::from_stateful_set(&stateful_set)?
            {
                groups.push((stateful_set, annotations));
            }
        }
        if groups.is_empty() {
            let reason = format!("database {database} has no StatefulSet on the member");
            return Err(OperationPollError::Pending(reason));
        }
        let specs: Vec<_> = groups
            .iter()
            .map(|(_, annotations)| annotations.spec.clone())
            .collect();
        let mut messages = Vec::new();
        for index in
            select_operation_groups(&request.spec, &specs).map_err(OperationPollError::Failed)?
        {
            let (stateful_set, annotations) = &groups[index];
            let Some(outcome) = annotations.state.get_outcome(&request.id) else {
                self.submit_request(&client, &cluster, stateful_set, annotations, &request)
                    .await?;
                let message = annotations
                    .status
                    .as_ref()
                    .map(|status| status.message.clone());
                return Err(OperationPollError::Pending(message.unwrap_or_default()));
            };
            messages.push(outcome.clone().map_err(OperationPollError::Failed)?);
        }
        Ok(messages.join("; "))
    }

    /// Writes `request` to `stateful_set`, unless it is there already or its deadline has passed.
    async fn submit_request(
        &self,
        client: &Client,
        cluster: &str,
        stateful_set: &Value,
        annotations: &StoredAnnotations,
        request: &OperationRequest,
    ) -> Result<(), OperationPollError> {
        let running_uid = annotations
            .request
            .as_ref()
            .map(|stored| stored.id.as_str());
        if running_uid == Some(&request.id) || Timestamp::now() >= request.deadline {
            return Ok(());
        }
        if let Some(name) = self.find_predecessor_name(cluster, running_uid) {
            return Err(OperationPollError::Pending(format!(
                "waiting for DatabaseOperation {name}"
            )));
        }
        let patch = json!({"metadata": {
            "resourceVersion": stateful_set.get_metadata_field("resourceVersion"),
            "annotations": {labels::REQUEST: json!(request).to_string()},
        }});
        let path = build_object_path(
            api::STATEFUL_SET,
            stateful_set.namespace(),
            stateful_set.name(),
        );
        client
            .send_request(ApiRequest::merge_patch(path, &patch))
            .await?;
        Ok(())
    }

    fn find_predecessor_name(&self, cluster: &str, running_uid: Option<&str>) -> Option<String> {
        let operations = self.active_operations.borrow();
        let queue = operations.values().map(|operation| &operation.queued);
        let predecessor = self
            .operation
            .queued
            .find_predecessor(queue, cluster, running_uid)?;
        Some(predecessor.name.clone())
    }
}

/// Calls `poll` until it succeeds or fails, or until [`OUTCOME_TIMEOUT`] after `deadline`.
///
/// `poll` must own its data: rustc cannot prove `Send` for an `AsyncFnMut` future that borrows.
async fn poll_operation<T, F: Future<Output = Result<T, OperationPollError>>>(
    deadline: Timestamp,
    poll: impl Fn() -> F,
) -> Result<T, String> {
    // A hub that starts after the deadline still polls, since the group may have completed in time.
    let remaining_time =
        Duration::try_from(Timestamp::now().duration_until(deadline)).unwrap_or_default();
    let compute_interval = |elapsed| compute_probe_interval(elapsed, MAX_POLL_INTERVAL);
    let last_reason = Arc::new(Mutex::new(String::new()));
    let check = move || {
        let attempt = poll();
        let last_reason = last_reason.clone();
        async move {
            match attempt.await {
                Ok(value) => Ok(PollStatus::Ready(value)),
                Err(OperationPollError::Failed(message)) => Err(message),
                Err(OperationPollError::Pending(reason)) => {
                    let mut last_reason = last_reason.lock().await;
                    if !reason.is_empty() {
                        *last_reason = reason;
                    }
                    Ok(PollStatus::Pending(last_reason.clone()))
                }
            }
        }
    };
    match poll_until(remaining_time + OUTCOME_TIMEOUT, compute_interval, check).await? {
        PollStatus::Ready(value) => Ok(value),
        PollStatus::Pending(reason) => Err(format!("timed out: {reason}")),
    }
}
