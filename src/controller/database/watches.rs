//! Starts one reconciler per replica group on a member, and triggers it on watch events.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;
use tokio::sync::{Notify, mpsc, watch};
use tracing::Instrument;

use super::ReconcilerContext;
use super::client::NamespacedClient;
use super::exec_limiter::{ExecLimiter, PodResponsiveness};
use super::reconciler::ReplicaGroupReconciler;
use crate::api::cluster::AccessScope;
use crate::api::object::ObjectExt;
use crate::api::{self, KnownResource};
use crate::database::render::labels::{COMPONENT, INSTANCE, MANAGED_BY};
use crate::runtime::client::{Client, ListQuery, ServedResource, WatcherEvent, parse_response};
use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// A StatefulSet's namespace and name.
type StatefulSetKey = (String, String);

enum GroupWatchEvent {
    StatefulSet(WatcherEvent<StatefulSetKey>),
    /// An event for a pod, Job or PVC, with the key of its StatefulSet.
    Dependent(WatcherEvent<StatefulSetKey>),
}

struct ReconcilerHandle {
    trigger: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

fn spawn_watch(
    client: &Client,
    queries: Vec<ListQuery>,
    sender: &mpsc::Sender<GroupWatchEvent>,
    wrap_event: fn(WatcherEvent<StatefulSetKey>) -> GroupWatchEvent,
) -> AbortOnDropHandle<()> {
    let client = client.clone();
    let sender = sender.clone();
    let is_stateful_set = queries
        .iter()
        .all(|query| query.resource.kind == api::STATEFUL_SET.kind);
    let decode_key = move |json: &str| {
        let object: Value = parse_response(json.as_bytes())?;
        let get_label = |key| object.get_label(key).unwrap_or_default();
        let name = if is_stateful_set {
            object.name().into()
        } else {
            format!("{}-{}", get_label(INSTANCE), get_label(COMPONENT))
        };
        Ok((object.namespace().to_owned(), name))
    };
    spawn_task(async move {
        client
            .list_and_watch_all(&queries, decode_key, sender, wrap_event)
            .await
    })
}

/// Whether every one of `queries` succeeds and returns no object.
async fn are_lists_empty(client: &Client, queries: &[ListQuery]) -> bool {
    futures::future::try_join_all(queries.iter().map(|query| client.list_objects(query)))
        .await
        .is_ok_and(|lists| lists.iter().all(Vec::is_empty))
}

pub(crate) async fn run_member_operator(
    client: Client,
    access_scope: AccessScope,
    mut has_databases: watch::Receiver<bool>,
    context: Arc<ReconcilerContext>,
) {
    if !ServedResource::from(api::STATEFUL_SET).is_in_access_scope(&access_scope) {
        return;
    }
    let build_queries = |kind: KnownResource, label_selector| {
        ListQuery {
            label_selector,
            metadata_only: true,
            ..ListQuery::new(kind)
        }
        .split_by_namespace(&access_scope.namespaces)
    };
    let selector = format!("{MANAGED_BY}=kubeblocks,{COMPONENT}");
    let stateful_set_queries = build_queries(
        api::STATEFUL_SET,
        format!("{selector},{}", context.scope.build_label_selector()),
    );
    // A member without databases needs no watch. The list finds orphaned databases, which have no
    // Work but are still reconciled.
    if !*has_databases.borrow() && are_lists_empty(&client, &stateful_set_queries).await {
        _ = has_databases.wait_for(|has_databases| *has_databases).await;
    }
    let (sender, mut events) = mpsc::channel(256);
    let _stateful_set_watch = spawn_watch(
        &client,
        stateful_set_queries,
        &sender,
        GroupWatchEvent::StatefulSet,
    );
    let spawn_dependent_watches = || {
        [api::POD, api::JOB, api::PVC].map(|kind| {
            let queries = build_queries(kind, selector.clone());
            spawn_watch(&client, queries, &sender, GroupWatchEvent::Dependent)
        })
    };
    let exec_limiter = Arc::new(ExecLimiter::default());
    let spawn_reconciler = |(namespace, name): &StatefulSetKey| {
        let namespaced_client = NamespacedClient {
            member: client.clone(),
            namespace: namespace.clone(),
            exec_limiter: exec_limiter.clone(),
            responsiveness: PodResponsiveness::Responsive,
        };
        let reconciler =
            ReplicaGroupReconciler::new(namespaced_client, name.clone(), context.clone());
        let trigger = Arc::<Notify>::default();
        let span = tracing::info_span!("group", namespace, name);
        ReconcilerHandle {
            _task: spawn_task(reconciler.run_loop(trigger.clone()).instrument(span)),
            trigger,
        }
    };
    let mut reconcilers = HashMap::<StatefulSetKey, ReconcilerHandle>::new();
    let mut dependent_watches = None;
    while let Some(event) = events.recv().await {
        match event {
            GroupWatchEvent::StatefulSet(WatcherEvent::Listed(keys)) => {
                let mut previous_reconcilers = std::mem::take(&mut reconcilers);
                for key in keys {
                    let reconciler = previous_reconcilers
                        .remove(&key)
                        .unwrap_or_else(|| spawn_reconciler(&key));
                    reconciler.trigger.notify_one();
                    reconcilers.insert(key, reconciler);
                }
            }
            GroupWatchEvent::StatefulSet(WatcherEvent::Applied(key)) => {
                let reconciler = reconcilers.entry(key).or_insert_with_key(spawn_reconciler);
                reconciler.trigger.notify_one();
            }
            GroupWatchEvent::StatefulSet(WatcherEvent::Deleted(key)) => {
                reconcilers.remove(&key);
            }
            GroupWatchEvent::Dependent(WatcherEvent::Listed(_)) => {
                for reconciler in reconcilers.values() {
                    reconciler.trigger.notify_one();
                }
            }
            GroupWatchEvent::Dependent(WatcherEvent::Applied(key) | WatcherEvent::Deleted(key)) => {
                if let Some(reconciler) = reconcilers.get(&key) {
                    reconciler.trigger.notify_one();
                }
            }
            GroupWatchEvent::StatefulSet(WatcherEvent::Failed(error))
            | GroupWatchEvent::Dependent(WatcherEvent::Failed(error)) => {
                tracing::debug!(%error, "a watch of the database operator failed; retrying");
            }
        }
        dependent_watches = (!reconcilers.is_empty())
            .then(|| dependent_watches.unwrap_or_else(spawn_dependent_watches));
    }
}
