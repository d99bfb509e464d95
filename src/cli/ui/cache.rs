//! The watches and the memoized reads that all pages share. Each starts on its first use.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};

use super::error::PageError;
use super::pages::VersionCache;
use crate::api;
use crate::api::binding::{ResourceBinding, is_binding_key};
use crate::api::object::ObjectKey;
use crate::api::rollout::Rollout;
use crate::runtime::client::{
    Client, DiscoveryResult, Error, ListQuery, ServedResource, parse_response,
};
use crate::runtime::reflector::Reflector;

/// An open page renders more often than this, so its entries stay.
const IDLE_TIMEOUT: Duration = Duration::from_mins(2);
const DISCOVERY_MAX_AGE: Duration = Duration::from_secs(10);
const DISCOVERY_TIMEOUT: Duration = Duration::from_millis(500);
const ERROR_MAX_AGE: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_LOADS: usize = 32;

/// A watched object. Its JSON takes a tenth of the memory of a parsed `Value`.
pub(super) struct CachedObject {
    pub(super) key: ObjectKey,
    pub(super) resource_version: String,
    json: Box<str>,
    resource: Arc<ServedResource>,
    decoded: Option<Box<DecodedObject>>,
}

/// The kinds of which a page can read thousands.
enum DecodedObject {
    /// With the key of its template.
    Binding(ObjectKey, Box<ResourceBinding>),
    Rollout(Box<Rollout>),
}

impl PartialEq for CachedObject {
    fn eq(&self, other: &Self) -> bool {
        self.json == other.json
    }
}

impl CachedObject {
    fn from_json(resource: &Arc<ServedResource>, json: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct PartialObject {
            metadata: PartialMetadata,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct PartialMetadata {
            name: String,
            namespace: String,
            resource_version: String,
        }

        let PartialObject { metadata } = parse_response(json.as_bytes())?;
        let key =
            ObjectKey::from_group_kind(resource.group_kind(), &metadata.namespace, &metadata.name);
        let decoded = if is_binding_key(&key) {
            ResourceBinding::from_json(json)
                .map(|binding| DecodedObject::Binding(binding.get_template_key(), binding.into()))
        } else if api::ROLLOUT.matches_key(&key) {
            serde_json::from_str(json).ok().map(DecodedObject::Rollout)
        } else {
            None
        };
        Ok(Self {
            key,
            resource_version: metadata.resource_version,
            json: json.into(),
            resource: resource.clone(),
            decoded: decoded.map(Box::new),
        })
    }

    pub(super) fn parse_object(&self) -> Value {
        ListQuery::new((*self.resource).clone())
            .decode_object(&self.json)
            .unwrap_or_default()
    }

    /// Whether this is a policy with lint findings. Most objects are not parsed.
    pub(super) fn has_findings(&self) -> bool {
        self.json.contains(r#""findings":"#)
            && self.parse_object()["status"]["findings"][0].is_object()
    }

    /// The key of the template, and the binding. `None` unless this is a valid binding.
    pub(super) fn as_binding(&self) -> Option<(&ObjectKey, &ResourceBinding)> {
        match self.decoded.as_deref()? {
            DecodedObject::Binding(template, binding) => Some((template, binding)),
            DecodedObject::Rollout(_) => None,
        }
    }

    /// `None` unless this is a valid Rollout.
    pub(super) fn as_rollout(&self) -> Option<&Rollout> {
        match self.decoded.as_deref()? {
            DecodedObject::Rollout(rollout) => Some(rollout),
            DecodedObject::Binding(..) => None,
        }
    }
}

/// The hub or a member.
pub(super) struct ApiServer {
    /// Empty for the hub. A member's changes with its connection settings.
    pub(super) id: String,
    /// The member's name, or `the hub`.
    pub(super) display_name: String,
    pub(super) client: Client,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct WatchKey {
    server_id: String,
    resource: ServedResource,
    namespace: String,
    label_selector: String,
    field_selector: String,
}

impl WatchKey {
    fn new(server: &ApiServer, query: &ListQuery) -> Self {
        let query = query.clone();
        Self {
            server_id: server.id.clone(),
            namespace: if query.resource.namespaced {
                query.namespace
            } else {
                String::new()
            },
            resource: query.resource,
            label_selector: query.label_selector,
            field_selector: query.field_selector,
        }
    }

    /// Whether the watch covers a kind on the whole hub, which is slow to list again.
    fn is_hub_wide(&self) -> bool {
        [
            &self.server_id,
            &self.namespace,
            &self.label_selector,
            &self.field_selector,
        ]
        .iter()
        .all(|part| part.is_empty())
    }
}

type CollectionWatch = Reflector<Arc<CachedObject>>;

/// The last result of a memoized read.
#[derive(Default)]
pub(super) struct LoadState {
    pub(super) result: Option<Result<Arc<dyn Any + Send + Sync>, PageError>>,
    /// `None` while the read runs.
    expires_at: Option<Instant>,
}

pub(super) struct FleetCache {
    pub(super) hub: ApiServer,
    /// The value of `--namespace`.
    pub(super) default_namespace: Option<String>,
    pub(super) versions: Mutex<VersionCache>,
    discovery: Mutex<(DiscoveryResult, Instant)>,
    /// With the time of the last use.
    watches: Mutex<HashMap<WatchKey, (CollectionWatch, Instant)>>,
    loads: Mutex<HashMap<String, (watch::Sender<LoadState>, Instant)>>,
    load_permits: Arc<Semaphore>,
}

pub(super) fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the future of `create_future` on the blocking pool. The commands' loaders plan for seconds,
/// and their futures are not `Send`.
pub(super) async fn run_on_blocking_pool<
    T: Send + 'static,
    F: Future<Output = anyhow::Result<T>>,
>(
    create_future: impl FnOnce() -> F + Send + 'static,
) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Handle::current();
    tokio::task::spawn_blocking(move || runtime.block_on(create_future())).await?
}

impl FleetCache {
    pub(super) fn new(
        client: Client,
        discovery: DiscoveryResult,
        default_namespace: Option<String>,
    ) -> Self {
        Self {
            hub: ApiServer {
                id: String::new(),
                display_name: "the hub".to_owned(),
                client,
            },
            default_namespace,
            versions: Mutex::default(),
            discovery: Mutex::new((discovery, Instant::now())),
            watches: Mutex::default(),
            loads: Mutex::default(),
            load_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_LOADS)),
        }
    }

    /// Returns the previous result while the hub is unavailable.
    pub(super) async fn discover_resources(&self) -> DiscoveryResult {
        let is_expired = lock_mutex(&self.discovery).1.elapsed() > DISCOVERY_MAX_AGE;
        if is_expired {
            let result =
                tokio::time::timeout(DISCOVERY_TIMEOUT, self.hub.client.discover_resources()).await;
            let mut cached = lock_mutex(&self.discovery);
            cached.1 = Instant::now();
            if let Ok(Ok(discovery)) = result {
                cached.0 = discovery;
            }
        }
        lock_mutex(&self.discovery).0.clone()
    }

    /// Returns a watch that covers `query`. It can have other namespaces and names too.
    pub(super) fn get_or_start_watch(
        &self,
        server: &ApiServer,
        query: &ListQuery,
        selected_name: Option<&str>,
    ) -> CollectionWatch {
        let key = WatchKey::new(server, query);
        let mut wider_key = WatchKey {
            namespace: String::new(),
            ..key.clone()
        };
        if selected_name.is_some() {
            wider_key.field_selector.clear();
        }
        let mut watches = lock_mutex(&self.watches);
        let is_usable = |(watch, _): &(CollectionWatch, Instant)| {
            let store = watch.read_store();
            store.was_listed && store.error_code != Some(403)
        };
        let key = if watches.get(&wider_key).is_some_and(is_usable) {
            wider_key
        } else {
            key
        };
        let (watch, used_at) = watches.entry(key).or_insert_with(|| {
            let resource = Arc::new(query.resource.clone());
            let reflector = Reflector::watch_with_decoder(
                &server.client,
                vec![query.clone()],
                move |_, json| {
                    let object = CachedObject::from_json(&resource, json)?;
                    Ok((object.key.clone(), Arc::new(object)))
                },
            );
            (reflector, Instant::now())
        });
        *used_at = Instant::now();
        watch.clone()
    }

    /// Starts `load` unless the result for `key` is pending or newer than `max_age`.
    pub(super) fn get_or_start_load<
        T: Send + Sync + 'static,
        F: Future<Output = anyhow::Result<T>> + 'static,
    >(
        &self,
        key: String,
        max_age: Duration,
        load: impl FnOnce() -> F + Send + 'static,
    ) -> watch::Receiver<LoadState> {
        let now = Instant::now();
        let mut loads = lock_mutex(&self.loads);
        let (sender, used_at) = loads.entry(key).or_insert_with(|| {
            (
                watch::Sender::new(LoadState {
                    result: None,
                    expires_at: Some(now),
                }),
                now,
            )
        });
        *used_at = now;
        let mut is_expired = false;
        sender.send_if_modified(|state| {
            is_expired = state.expires_at.take_if(|time| *time <= now).is_some();
            false
        });
        if is_expired {
            let (sender, permits) = (sender.clone(), self.load_permits.clone());
            tokio::spawn(async move {
                let _permit = permits.acquire().await;
                let result = run_on_blocking_pool(load).await;
                let max_age = if result.is_ok() {
                    max_age
                } else {
                    max_age.min(ERROR_MAX_AGE)
                };
                sender.send_replace(LoadState {
                    result: Some(match result {
                        Ok(value) => Ok(Arc::new(value)),
                        Err(error) => Err(PageError::from_error(&error)),
                    }),
                    expires_at: Some(Instant::now() + max_age),
                });
            });
        }
        sender.subscribe()
    }

    /// Never returns.
    pub(super) async fn evict_idle_entries(self: Arc<Self>) {
        loop {
            tokio::time::sleep(IDLE_TIMEOUT / 4).await;
            lock_mutex(&self.watches).retain(|key, (watch, used_at)| {
                used_at.elapsed() < IDLE_TIMEOUT
                    || (key.is_hub_wide() && watch.read_store().is_current)
            });
            lock_mutex(&self.loads).retain(|_, (_, used_at)| used_at.elapsed() < IDLE_TIMEOUT);
        }
    }
}
