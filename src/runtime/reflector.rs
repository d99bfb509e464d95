//! An in-memory copy of a watched collection, for controllers that need no ordering between kinds.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use tokio::sync::{mpsc, watch};

use super::client::{Client, Error, ListQuery, WatcherEvent};
use super::task::{AbortOnDropHandle, spawn_task};
use crate::api::object::{ObjectExt, ObjectKey};

const EVENT_CHANNEL_CAPACITY: usize = 64;

/// The content of a [`Reflector`].
pub(crate) struct ReflectorStore<T> {
    /// The last known objects, also while the watch fails.
    pub(crate) objects: BTreeMap<ObjectKey, T>,
    /// The objects of a list that is not complete yet.
    pub(crate) partial_list: BTreeMap<ObjectKey, T>,
    /// Whether any list has completed.
    pub(crate) was_listed: bool,
    /// False before the first list, and from an error until the next list.
    pub(crate) is_current: bool,
    /// The cause, while the watch fails.
    pub(crate) error: Option<String>,
    /// The HTTP status of `error`, if the server responded.
    pub(crate) error_code: Option<u16>,
}

enum StoreUpdate<T> {
    Page(Vec<(ObjectKey, T)>),
    Event(WatcherEvent<(ObjectKey, T)>),
}

/// Watches until its last clone is dropped.
pub(crate) struct Reflector<T> {
    store: watch::Receiver<ReflectorStore<T>>,
    task: Arc<AbortOnDropHandle<()>>,
}

impl<T> Clone for Reflector<T> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            task: self.task.clone(),
        }
    }
}

impl Reflector<Value> {
    /// Stores whole objects.
    pub(crate) fn watch_objects(client: &Client, query: ListQuery) -> Self {
        Self::watch_projections(client, vec![query], |object| object)
    }
}

impl<T: PartialEq + Send + Sync + 'static> Reflector<T> {
    /// Stores `project(object)` for each object of `queries`, which must not be empty and must have
    /// one resource. An event that leaves the projection equal is not a change.
    pub(crate) fn watch_projections(
        client: &Client,
        queries: Vec<ListQuery>,
        project: impl Fn(Value) -> T + Send + Sync + 'static,
    ) -> Self {
        Self::watch_with_decoder(client, queries, move |query, json| {
            let object = query.decode_object(json)?;
            Ok((object.to_key(), project(object)))
        })
    }

    /// Like [`Self::watch_projections`], but `decode` receives the unparsed JSON of each object.
    pub(crate) fn watch_with_decoder(
        client: &Client,
        queries: Vec<ListQuery>,
        decode: impl Fn(&ListQuery, &str) -> Result<(ObjectKey, T), Error> + Send + Sync + 'static,
    ) -> Self {
        let (store_sender, store) = watch::channel(ReflectorStore {
            objects: BTreeMap::new(),
            partial_list: BTreeMap::new(),
            was_listed: false,
            is_current: false,
            error: None,
            error_code: None,
        });
        let client = client.clone();
        let task = spawn_task(async move {
            let (sender, mut events) = mpsc::channel(EVENT_CHANNEL_CAPACITY);
            let decode = |json: &str| decode(&queries[0], json);
            let store_events = async {
                while let Some(update) = events.recv().await {
                    store_sender.send_if_modified(|store| match update {
                        StoreUpdate::Page(objects) => {
                            store.partial_list.extend(objects);
                            false
                        }
                        StoreUpdate::Event(event) => store.apply_event(event),
                    });
                }
            };
            let watch = client.run_watch_loop(
                &queries,
                decode,
                sender,
                StoreUpdate::Event,
                Some(&|objects, _| StoreUpdate::Page(objects)),
                || std::future::ready(()),
            );
            tokio::join!(watch, store_events);
        });
        Self {
            store,
            task: Arc::new(task),
        }
    }

    /// The result blocks the watch, so it must not be held across an `await`.
    pub(crate) fn read_store(&self) -> watch::Ref<'_, ReflectorStore<T>> {
        self.store.borrow()
    }

    /// Returns a receiver that is notified of the changes after this call.
    pub(crate) fn subscribe_to_changes(&self) -> watch::Receiver<ReflectorStore<T>> {
        let mut receiver = self.store.clone();
        receiver.mark_unchanged();
        receiver
    }

    /// Copies the stored values, in key order.
    pub(crate) fn list_values(&self) -> Vec<T>
    where
        T: Clone,
    {
        self.read_store().objects.values().cloned().collect()
    }

    /// Waits until the store is current.
    pub(crate) async fn wait_until_listed(&mut self) {
        while !self.store.borrow_and_update().is_current {
            self.wait_for_change().await;
        }
    }

    /// Waits until the store has changed since the previous call. Cancel-safe.
    pub(crate) async fn wait_for_change(&mut self) {
        if self.store.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl<T: PartialEq> ReflectorStore<T> {
    /// Returns whether the store changed.
    fn apply_event(&mut self, event: WatcherEvent<(ObjectKey, T)>) -> bool {
        match event {
            WatcherEvent::Listed(_) => {
                self.objects = std::mem::take(&mut self.partial_list);
                self.was_listed = true;
                self.is_current = true;
                self.error = None;
                self.error_code = None;
                true
            }
            WatcherEvent::Applied((key, value)) => {
                let is_changed = self.objects.get(&key) != Some(&value);
                self.objects.insert(key, value);
                is_changed
            }
            WatcherEvent::Deleted((key, _)) => self.objects.remove(&key).is_some(),
            WatcherEvent::Failed(error) => {
                self.partial_list.clear();
                self.is_current = false;
                let previous_code = std::mem::replace(&mut self.error_code, error.code());
                self.error.replace(error.to_string()).is_none() || previous_code != self.error_code
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::CONFIG_MAP;
    use crate::runtime::watch_registry::mock_server::{MockResponse, MockServer, ResponseEnd};

    #[tokio::test]
    async fn incomplete_list_is_separate_from_the_objects() {
        let server = MockServer::start_server(|target| match target.contains("continue=next") {
            true => MockResponse {
                end: ResponseEnd::Pending,
                ..MockResponse::new(200, "{")
            },
            false => MockResponse::new(
                200,
                r#"{"metadata": {"continue": "next"}, "items": [{"metadata": {"name": "a"}}]}"#,
            ),
        })
        .await;
        let reflector = Reflector::watch_objects(&server.client, ListQuery::new(CONFIG_MAP));
        while server.list_targets().len() < 2 {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        let store = reflector.read_store();
        assert_eq!((store.partial_list.len(), store.objects.len()), (1, 0));
        assert!(!store.was_listed && !store.is_current);
    }
}
