//! Watches a member's nodes and pods, while a placement or a quota depends on its capacity.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use crate::api::cluster::{NodeSummary, ResourceSummary};
use crate::api::{NODE, POD};
use crate::propagation::scheduler::capacity::{
    CapacityInventory, NodeRecord, PodRecord, RequestInterner,
};
use crate::runtime::client::{Client, Error, ListQuery, WatcherEvent};
use crate::runtime::queue::sleep_until_deadline;
use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// Each summary is a write to the hub.
const MIN_SUMMARY_INTERVAL: Duration = Duration::from_secs(5);
/// How long a probe waits for the first summary.
const FIRST_SUMMARY_TIMEOUT: Duration = Duration::from_secs(1);

/// The node summary is `None` if the member's nodes or pods cannot be listed.
type CapacitySummary = (Option<NodeSummary>, ResourceSummary);

/// Watches until it is dropped.
pub(super) struct CapacityWatch {
    summary: watch::Receiver<Option<CapacitySummary>>,
    _task: AbortOnDropHandle<()>,
}

enum CapacityEvent {
    Node(WatcherEvent<Box<NodeRecord>>),
    Pod(WatcherEvent<PodRecord>),
}

impl CapacityWatch {
    pub(super) fn new(client: Client) -> Self {
        let (sender, summary) = watch::channel(None);
        Self {
            summary,
            _task: spawn_task(watch_capacity(client, sender)),
        }
    }

    /// `None` until the first lists have completed or failed.
    pub(super) async fn read_summary(&mut self) -> Option<CapacitySummary> {
        _ = tokio::time::timeout(
            FIRST_SUMMARY_TIMEOUT,
            self.summary.wait_for(Option::is_some),
        )
        .await;
        self.summary.borrow().clone()
    }
}

async fn watch_capacity(client: Client, summary: watch::Sender<Option<CapacitySummary>>) {
    let (sender, mut events) = mpsc::channel(64);
    let interner = Mutex::new(RequestInterner::default());
    let lock_interner = || interner.lock().unwrap_or_else(PoisonError::into_inner);
    let convert_error = |error: serde_json::Error| Error::Decode(error.column());
    let node_query = ListQuery::new(NODE);
    let pod_query = ListQuery {
        field_selector: "status.phase!=Succeeded,status.phase!=Failed".into(),
        ..ListQuery::new(POD)
    };
    let decode_node = |json: &str| {
        NodeRecord::from_json(json)
            .map(Box::new)
            .map_err(convert_error)
    };
    let decode_pod = |json: &str| lock_interner().decode_pod(json).map_err(convert_error);
    let summarize = async {
        let mut inventory = CapacityInventory::default();
        let (mut has_nodes, mut has_pods) = (false, false);
        let mut next_summary_at = Instant::now();
        let mut is_changed = false;
        loop {
            let deadline = (is_changed && has_nodes && has_pods).then_some(next_summary_at);
            let event = tokio::select! {
                Some(event) = events.recv() => event,
                () = sleep_until_deadline(deadline) => {
                    let (nodes, resources) = inventory.compute_summaries();
                    summary.send_replace(Some((Some(nodes), resources)));
                    lock_interner().remove_unused();
                    next_summary_at = Instant::now() + MIN_SUMMARY_INTERVAL;
                    is_changed = false;
                    continue;
                }
            };
            is_changed = true;
            match event {
                CapacityEvent::Node(WatcherEvent::Listed(nodes)) => {
                    has_nodes = true;
                    inventory.replace_nodes(nodes.into_iter().map(|node| *node).collect());
                }
                CapacityEvent::Node(WatcherEvent::Applied(node)) => inventory.insert_node(*node),
                CapacityEvent::Node(WatcherEvent::Deleted(node)) => inventory.remove_node(&node),
                CapacityEvent::Pod(WatcherEvent::Listed(pods)) => {
                    has_pods = true;
                    inventory.replace_pods(pods);
                }
                CapacityEvent::Pod(WatcherEvent::Applied(pod)) => inventory.insert_pod(pod),
                CapacityEvent::Pod(WatcherEvent::Deleted(pod)) => inventory.remove_pod(&pod),
                // A member that forbids the lists has no capacity, so that placements do not wait for it.
                CapacityEvent::Node(WatcherEvent::Failed(error))
                | CapacityEvent::Pod(WatcherEvent::Failed(error)) => {
                    if error.is_client_error()
                        && !error.is_throttled()
                        && !error.is_expired()
                        && summary.borrow().is_none()
                    {
                        tracing::warn!(%error, "cannot list nodes and pods to compute capacity");
                        summary.send_replace(Some(CapacitySummary::default()));
                    }
                }
            }
        }
    };
    tokio::select! {
        () = client.list_and_watch(&node_query, decode_node, sender.clone(), CapacityEvent::Node) => {}
        () = client.list_and_watch(&pod_query, decode_pod, sender.clone(), CapacityEvent::Pod) => {}
        () = summarize => {}
    }
}
