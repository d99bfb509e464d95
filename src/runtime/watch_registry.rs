//! A dynamic set of watches, for the hub and for each member.
//!
//! [`WatchRegistry`] is synchronous state that emits [`WatchCommand`]s, and [`WatchRunner`]
//! executes them. Each start of a watch gets a new epoch, so that the registry can discard the
//! messages that a replaced watch has left in the channel.

#[cfg(test)]
pub(super) mod mock_server;
mod shared_discovery;

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::shared_discovery::{MAX_POLL_INTERVAL, SharedDiscovery};
use super::client::{Client, Error, ListQuery, ServedResource, WatcherEvent, compute_backoff};
use super::task::{AbortOnDropHandle, spawn_task};

/// The delay before a kind is resolved again after a 404, since discovery lags behind CRD changes.
pub(crate) const REDISCOVERY_DELAY: Duration = Duration::from_secs(1);

/// An event of the watch with `key` and `epoch`.
#[derive(Debug)]
pub(crate) struct WatchMessage<K, E> {
    /// Identifies the watch.
    pub(crate) key: K,
    /// Identifies the start of the watch that produced `event`.
    pub(crate) epoch: u64,
    /// The payload.
    pub(crate) event: E,
}

/// A change to the running watch tasks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum WatchCommand<K> {
    /// Replaces the task of `key`.
    Start {
        /// Identifies the watch.
        key: K,
        /// The epoch of its messages.
        epoch: u64,
        /// The delay before its first request.
        delay: Duration,
    },
    /// Aborts the task of `key`.
    Stop {
        /// Identifies the watch.
        key: K,
    },
}

struct RegisteredWatch<S> {
    epoch: u64,
    state: S,
}

/// The state `S` of each watch, by key.
pub(crate) struct WatchRegistry<K, S> {
    watches: HashMap<K, RegisteredWatch<S>>,
    last_epoch: u64,
    commands: Vec<WatchCommand<K>>,
}

impl<K, S> Default for WatchRegistry<K, S> {
    fn default() -> Self {
        Self {
            watches: HashMap::default(),
            last_epoch: 0,
            commands: Vec::new(),
        }
    }
}

impl<K: Clone + Eq + Hash, S> WatchRegistry<K, S> {
    /// Starts the watch of `key` with `state`, replacing any current one.
    pub(crate) fn start_watch(&mut self, key: K, state: S) {
        self.start_watch_with_delay(key, state, Duration::ZERO);
    }

    /// Restarts the watch of `key` after [`REDISCOVERY_DELAY`], once its resource returns 404.
    pub(crate) fn rediscover_watch(&mut self, key: K, state: S) {
        self.start_watch_with_delay(key, state, REDISCOVERY_DELAY);
    }

    fn start_watch_with_delay(&mut self, key: K, state: S, delay: Duration) {
        self.last_epoch += 1;
        let epoch = self.last_epoch;
        self.watches
            .insert(key.clone(), RegisteredWatch { epoch, state });
        self.commands
            .push(WatchCommand::Start { key, epoch, delay });
    }

    /// Stops the watch of `key`, if there is one.
    pub(crate) fn stop_watch(&mut self, key: &K) {
        if let Some((key, _)) = self.watches.remove_entry(key) {
            self.commands.push(WatchCommand::Stop { key });
        }
    }

    /// Stops the watches whose key satisfies `predicate`, and returns their keys.
    pub(crate) fn stop_watches_where(&mut self, mut predicate: impl FnMut(&K) -> bool) -> Vec<K> {
        let keys: Vec<K> = self
            .watches
            .keys()
            .filter(|key| predicate(key))
            .cloned()
            .collect();
        for key in &keys {
            self.stop_watch(key);
        }
        keys
    }

    /// The state of the watch of `key`.
    pub(crate) fn get<Q: Eq + Hash>(&self, key: &Q) -> Option<&S>
    where
        K: Borrow<Q>,
    {
        self.watches.get(key).map(|watch| &watch.state)
    }

    /// The state of the watch of `key`.
    pub(crate) fn get_mut<Q: Eq + Hash>(&mut self, key: &Q) -> Option<&mut S>
    where
        K: Borrow<Q>,
    {
        self.watches.get_mut(key).map(|watch| &mut watch.state)
    }

    /// The state of the watch that sent `message`; `None` if it has been replaced or stopped.
    pub(crate) fn get_current_mut<E>(&mut self, message: &WatchMessage<K, E>) -> Option<&mut S> {
        let watch = self.watches.get_mut(&message.key)?;
        (watch.epoch == message.epoch).then_some(&mut watch.state)
    }

    /// All watches, in arbitrary order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&K, &S)> {
        self.watches.iter().map(|(key, watch)| (key, &watch.state))
    }

    /// Removes and returns the commands since the last call, in order.
    pub(crate) fn take_commands(&mut self) -> Vec<WatchCommand<K>> {
        std::mem::take(&mut self.commands)
    }
}

/// Owns the watch tasks of one server. Dropping it aborts them.
pub(crate) struct WatchRunner<K, E> {
    sender: mpsc::Sender<WatchMessage<K, E>>,
    tasks: HashMap<K, AbortOnDropHandle<()>>,
    discovery: Arc<SharedDiscovery>,
}

impl<K: Clone + Eq + Hash, E> WatchRunner<K, E> {
    /// Every watch sends its messages to `sender`.
    pub(crate) fn new(sender: mpsc::Sender<WatchMessage<K, E>>) -> Self {
        Self {
            sender,
            tasks: HashMap::default(),
            discovery: Arc::default(),
        }
    }

    /// Executes `command`. For a start, `run_watch` returns the body of the task.
    pub(crate) fn execute_command<F>(
        &mut self,
        command: WatchCommand<K>,
        run_watch: impl FnOnce(WatchSender<K, E>) -> F,
    ) where
        F: Future<Output = ()> + Send + 'static,
    {
        match command {
            WatchCommand::Start { key, epoch, delay } => {
                let watch = run_watch(WatchSender {
                    key: key.clone(),
                    epoch,
                    sender: self.sender.clone(),
                    discovery: self.discovery.clone(),
                    started_at: Instant::now() + delay,
                });
                // An async block would store the large `watch` future twice.
                let delayed_watch = futures::FutureExt::then(tokio::time::sleep(delay), |()| watch);
                self.tasks.insert(key, spawn_task(delayed_watch));
            }
            WatchCommand::Stop { key } => self.abort_task(&key),
        }
    }

    /// Makes the watches of unserved kinds poll discovery sooner, after a CRD has changed.
    pub(crate) fn refresh_discovery(&self) {
        self.discovery.refresh();
    }

    /// Aborts the task of `key`, if there is one.
    pub(crate) fn abort_task(&mut self, key: &K) {
        self.tasks.remove(key);
    }
}

/// The sending side of one start of one watch.
pub(crate) struct WatchSender<K, E> {
    key: K,
    epoch: u64,
    sender: mpsc::Sender<WatchMessage<K, E>>,
    discovery: Arc<SharedDiscovery>,
    started_at: Instant,
}

impl<K: Clone + Send + Sync, E: Send> WatchSender<K, E> {
    /// The key of the watch.
    pub(crate) fn key(&self) -> &K {
        &self.key
    }

    /// Whether the receiver has been dropped.
    pub(crate) fn is_closed(&self) -> bool {
        self.sender.is_closed()
    }

    /// Sends `event`, or discards it if the receiver has been dropped.
    pub(crate) async fn send_event(&self, event: E) {
        let _ = self.sender.send(self.build_message(event)).await;
    }

    /// Polls discovery until `kind` is served at `api_version`, and sends the results as events.
    /// All watches of the runner share their requests.
    pub(crate) async fn wait_until_served(
        &self,
        client: &Client,
        api_version: &str,
        kind: &str,
        to_event: impl Fn(Result<Option<ServedResource>, Error>) -> E,
    ) -> ServedResource {
        let resolver = self.discovery.create_resolver(api_version);
        let mut not_before = self.started_at;
        let mut failure_count = 0;
        self.discovery.refresh();
        loop {
            // Boxed, so that a running watch does not reserve the memory of these requests.
            let result = Box::pin(resolver.resolve_kind(client, kind, not_before)).await;
            self.send_event(to_event(result.clone())).await;
            match result {
                Ok(Some(resource)) => {
                    resolver.retain_response();
                    return resource;
                }
                Ok(None) => not_before = Box::pin(resolver.wait_for_kind(client, kind)).await,
                Err(_) => {
                    not_before = Instant::now();
                    failure_count += 1;
                    tokio::time::sleep(compute_backoff(failure_count, MAX_POLL_INTERVAL)).await;
                }
            }
        }
    }

    /// Runs [`Client::list_and_watch_all`] until the receiver is dropped.
    pub(crate) async fn list_and_watch<T>(
        &self,
        client: &Client,
        queries: &[ListQuery],
        decode: impl Fn(&str) -> Result<T, Error>,
        to_event: impl Fn(WatcherEvent<T>) -> E + Sync,
    ) {
        let acquire_no_permit = || std::future::ready(());
        self.list_and_watch_with_permit(client, queries, decode, to_event, acquire_no_permit)
            .await;
    }

    /// Like [`Self::list_and_watch`]. Each list holds the result of `acquire_list_permit`.
    pub(crate) async fn list_and_watch_with_permit<T, P: Future>(
        &self,
        client: &Client,
        queries: &[ListQuery],
        decode: impl Fn(&str) -> Result<T, Error>,
        to_event: impl Fn(WatcherEvent<T>) -> E + Sync,
        acquire_list_permit: impl Fn() -> P,
    ) {
        let to_message = |event| self.build_message(to_event(event));
        let sender = self.sender.clone();
        client
            .run_watch_loop(
                queries,
                decode,
                sender,
                to_message,
                None,
                acquire_list_permit,
            )
            .await;
    }

    /// Like [`Self::list_and_watch`], but sends each list page by page, with its revision; see
    /// [`Client::run_watch_loop`].
    pub(crate) async fn list_and_watch_by_page<T>(
        &self,
        client: &Client,
        query: &ListQuery,
        decode: impl Fn(&str) -> Result<T, Error>,
        to_event: impl Fn(WatcherEvent<T>) -> E + Sync,
        to_page_event: impl Fn(Vec<T>, u64) -> E + Sync,
    ) {
        let to_page_message =
            |objects, revision| self.build_message(to_page_event(objects, revision));
        client
            .run_watch_loop(
                std::slice::from_ref(query),
                decode,
                self.sender.clone(),
                |event| self.build_message(to_event(event)),
                Some(&to_page_message),
                || std::future::ready(()),
            )
            .await;
    }

    fn build_message(&self, event: E) -> WatchMessage<K, E> {
        WatchMessage {
            key: self.key.clone(),
            epoch: self.epoch,
            event,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use serde_json::json;
    use tokio::time::sleep;

    use super::mock_server::{MockResponse, MockServer};
    use super::*;

    #[test]
    fn registry_discards_messages_of_replaced_and_stopped_watches() {
        let mut registry = WatchRegistry::default();
        registry.start_watch("pods", "first");
        registry.rediscover_watch("pods", "second");
        let [stale, current] = [1, 2].map(|epoch| WatchMessage {
            key: "pods",
            epoch,
            event: (),
        });
        assert_eq!(registry.get_current_mut(&stale), None);
        assert_eq!(registry.get_current_mut(&current), Some(&mut "second"));

        assert_eq!(registry.stop_watches_where(|_| true), ["pods"]);
        assert_eq!(registry.get_current_mut(&current), None);
        assert_eq!(
            registry.take_commands().last(),
            Some(&WatchCommand::Stop { key: "pods" })
        );
    }

    #[tokio::test(start_paused = true)]
    async fn runner_aborts_replaced_task_and_delays_rediscovery() {
        let (sender, mut receiver) = mpsc::channel(8);
        let mut runner = WatchRunner::new(sender);
        let mut registry = WatchRegistry::default();
        registry.start_watch("pods", ());
        registry.rediscover_watch("pods", ());
        let started_at = Instant::now();
        for command in registry.take_commands() {
            runner.execute_command(command, |sender| async move {
                sender.send_event(started_at.elapsed()).await;
            });
        }
        sleep(REDISCOVERY_DELAY * 2).await;
        let message = receiver.try_recv().unwrap();
        assert_eq!((message.epoch, message.event), (2, REDISCOVERY_DELAY));
        assert!(receiver.is_empty());
    }

    /// Serves the kind Widget in `example.com/v1` once `is_served` is set.
    async fn start_discovery_server(is_served: Arc<AtomicBool>) -> MockServer {
        MockServer::start_server(move |target| {
            let kind = if is_served.load(Ordering::Relaxed) {
                "Widget"
            } else {
                "Gadget"
            };
            let resource = json!({
                "name": "items",
                "resource": "items",
                "kind": kind,
                "responseKind": {"kind": kind},
                "verbs": ["watch"],
            });
            let version = json!({"version": "v1", "resources": [resource]});
            let body = match target {
                "/api" => json!({}),
                "/apis" => {
                    json!({"items": [{"metadata": {"name": "example.com"}, "versions": [version]}]})
                }
                "/apis/example.com/v1" => version,
                _ => return MockResponse::new(404, ""),
            };
            MockResponse::new(200, body.to_string())
        })
        .await
    }

    #[tokio::test]
    async fn unserved_kinds_share_discovery_requests() {
        let is_served = Arc::new(AtomicBool::new(false));
        let server = start_discovery_server(is_served.clone()).await;
        let (sender, mut receiver) = mpsc::channel(1000);
        let mut runner = WatchRunner::new(sender);
        let mut registry = WatchRegistry::default();
        registry.start_watch(("example.com/v1".to_owned(), "Widget".to_owned()), ());
        for index in 0..200 {
            registry.start_watch(("example.com/v1".into(), format!("Missing{index}")), ());
            registry.start_watch((format!("missing{index}.com/v1"), "Missing".into()), ());
        }
        for command in registry.take_commands() {
            let client = server.client.clone();
            runner.execute_command(command, |sender| async move {
                let (api_version, kind) = sender.key();
                let is_resolved = |result: Result<Option<_>, _>| result.unwrap().is_some();
                sender
                    .wait_until_served(&client, api_version, kind, is_resolved)
                    .await;
            });
        }
        for _ in 0..401 {
            assert!(!receiver.recv().await.unwrap().event);
        }
        let count_requests = |prefix: &str| {
            let targets = server.list_targets();
            targets
                .iter()
                .filter(|target| target.starts_with(prefix))
                .count()
        };
        assert_eq!(count_requests("/apis/example.com"), 1);
        let initial_count = count_requests("/apis/");
        sleep(Duration::from_millis(500)).await;
        assert_eq!(count_requests("/apis/"), initial_count);

        is_served.store(true, Ordering::Relaxed);
        let message = receiver.recv().await.unwrap();
        assert!(message.event && message.key.1 == "Widget");
        assert_eq!(count_requests("/apis/"), initial_count + 1);
    }
}
