//! The discovery requests that all watches of one server share.
//!
//! A kind is resolved with one request for its group and version. Kinds that are not served wait
//! for one poll of the aggregated discovery document, whatever their number and their groups.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use futures::FutureExt;
use http::HeaderValue;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, Notify, Semaphore};
use tokio::time::Instant;

use crate::runtime::client::{Client, Error, ServedResource};
use crate::runtime::task::spawn_task;

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long after a refresh a new kind is likely to appear, and the longest interval meanwhile.
const FAST_POLL_DURATION: Duration = Duration::from_secs(10);
const FAST_POLL_INTERVAL: Duration = Duration::from_millis(250);
pub(super) const MAX_POLL_INTERVAL: Duration = Duration::from_secs(3);
/// A server that is busy installing CRDs encodes the whole document for each poll. The interval is
/// at least this multiple of the last poll's duration, up to the maximum.
const POLL_DURATION_FACTOR: u32 = 8;
const MAX_BUSY_POLL_INTERVAL: Duration = Duration::from_millis(750);

/// How long a response resolves the further kinds that it contains.
const RESPONSE_TTL: Duration = super::REDISCOVERY_DELAY;
/// Further group versions are first looked up in the aggregated document.
const MAX_CONCURRENT_REQUESTS: usize = 32;

/// The last response for one group and version, with the time of its request.
type VersionResponse = Option<(Instant, Result<Vec<ServedResource>, Error>)>;

pub(super) struct SharedDiscovery {
    /// A response is retained only while a [`KindResolver`] exists for it.
    versions: Mutex<HashMap<String, Weak<AsyncMutex<VersionResponse>>>>,
    document: AsyncMutex<DocumentPoll>,
    refreshed_at: Mutex<Option<Instant>>,
    refresh_signal: Notify,
    request_permits: Semaphore,
}

impl Default for SharedDiscovery {
    fn default() -> Self {
        Self {
            versions: Mutex::default(),
            document: AsyncMutex::default(),
            refreshed_at: Mutex::default(),
            refresh_signal: Notify::new(),
            request_permits: Semaphore::new(MAX_CONCURRENT_REQUESTS),
        }
    }
}

/// The last poll of the aggregated discovery document.
#[derive(Default)]
struct DocumentPoll {
    requested_at: Option<Instant>,
    duration: Duration,
    etag: Option<HeaderValue>,
    hasher: RandomState,
    /// The sorted hashes of each served `apiVersion` and kind. An unavailable version has an empty
    /// kind. Empty if the document could not be read.
    kind_hashes: Box<[u64]>,
}

impl DocumentPoll {
    fn may_serve_kind(&self, api_version: &str, kind: &str) -> bool {
        let contains_kind = |kind: &str| {
            let hash = self.hasher.hash_one((api_version, kind));
            self.kind_hashes.binary_search(&hash).is_ok()
        };
        self.kind_hashes.is_empty() || contains_kind(kind) || contains_kind("")
    }
}

impl SharedDiscovery {
    /// Shortens the poll interval, because a kind is about to be served.
    pub(super) fn refresh(&self) {
        *self
            .refreshed_at
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Some(Instant::now());
        self.refresh_signal.notify_waiters();
    }

    pub(super) fn create_resolver(self: &Arc<Self>, api_version: &str) -> KindResolver {
        let mut versions = self.versions.lock().unwrap_or_else(PoisonError::into_inner);
        let shared_response = versions.get(api_version).and_then(Weak::upgrade);
        let response = shared_response.unwrap_or_else(|| {
            if versions.len() == versions.capacity() {
                versions.retain(|_, response| response.strong_count() > 0);
            }
            let response = Arc::default();
            versions.insert(api_version.to_owned(), Arc::downgrade(&response));
            response
        });
        KindResolver {
            discovery: self.clone(),
            api_version: api_version.to_owned(),
            response,
        }
    }

    fn compute_poll_interval(&self) -> Duration {
        let refreshed_at = *self
            .refreshed_at
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        match refreshed_at.map(|time| time.elapsed()) {
            Some(elapsed) if elapsed < FAST_POLL_DURATION => {
                (elapsed / 2).clamp(MIN_POLL_INTERVAL, FAST_POLL_INTERVAL)
            }
            _ => MAX_POLL_INTERVAL,
        }
    }

    /// Returns a poll that started after `checked_at`. The holder of the lock polls for all the
    /// kinds that are queued behind it.
    async fn get_document(
        &self,
        client: &Client,
        checked_at: Instant,
    ) -> MutexGuard<'_, DocumentPoll> {
        let mut poll = self.document.lock().await;
        if poll.requested_at.is_none_or(|time| time <= checked_at) {
            self.poll_document(client, &mut poll).await;
        }
        poll
    }

    async fn poll_document(&self, client: &Client, poll: &mut DocumentPoll) {
        let previous_at = poll.requested_at.unwrap_or_else(Instant::now);
        let min_interval = (poll.duration * POLL_DURATION_FACTOR).min(MAX_BUSY_POLL_INTERVAL);
        loop {
            let refreshed = self.refresh_signal.notified();
            let due_at = previous_at + self.compute_poll_interval().max(min_interval);
            if due_at <= Instant::now() || tokio::time::timeout_at(due_at, refreshed).await.is_err()
            {
                break;
            }
        }
        let requested_at = Instant::now();
        match client
            .discover_resources_if_changed(poll.etag.clone())
            .await
        {
            Ok(None) => {}
            Ok(Some(discovery)) => {
                let served_kinds = (discovery.resources.iter())
                    .filter(|entry| entry.verbs.iter().any(|verb| verb == "watch"))
                    .map(|entry| (&*entry.resource.api_version, &*entry.resource.kind));
                let stale_versions = discovery.stale_api_versions.iter();
                poll.kind_hashes = served_kinds
                    .chain(stale_versions.map(|api_version| (api_version.as_str(), "")))
                    .map(|entry| poll.hasher.hash_one(entry))
                    .collect();
                poll.kind_hashes.sort_unstable();
                poll.etag = discovery.etag;
            }
            Err(_) => *poll = DocumentPoll::default(),
        }
        poll.requested_at = Some(requested_at);
        poll.duration = requested_at.elapsed();
    }
}

/// Resolves the kinds of one group and version.
pub(super) struct KindResolver {
    discovery: Arc<SharedDiscovery>,
    api_version: String,
    response: Arc<AsyncMutex<VersionResponse>>,
}

impl KindResolver {
    /// Resolves `kind` from a request that was sent at `not_before` or later, or from a slightly
    /// earlier one that has it. `None` if it is not served.
    pub(super) async fn resolve_kind(
        &self,
        client: &Client,
        kind: &str,
        not_before: Instant,
    ) -> Result<Option<ServedResource>, Error> {
        let mut response = self.response.lock().await;
        let (_, result) = match &mut *response {
            Some(current) if current.0 >= not_before => current,
            Some(recent)
                if recent.0 + RESPONSE_TTL > not_before
                    && recent.1.iter().flatten().any(|served| served.kind == kind) =>
            {
                recent
            }
            outdated => {
                let permits = &self.discovery.request_permits;
                if permits.available_permits() == 0 {
                    let poll = self.discovery.get_document(client, not_before).await;
                    if !poll.may_serve_kind(&self.api_version, kind) {
                        return Ok(None);
                    }
                }
                let _permit = permits.acquire().await;
                let requested_at = Instant::now();
                let result = client.discover_version(&self.api_version).await;
                outdated.insert((requested_at, result))
            }
        };
        let resources = result.as_ref().map_err(Clone::clone)?;
        Ok(resources.iter().find(|served| served.kind == kind).cloned())
    }

    /// Retains the response for watches that start shortly after this one.
    pub(super) fn retain_response(self) {
        let expiry = tokio::time::sleep(RESPONSE_TTL).map(move |()| drop(self.response));
        spawn_task(expiry).detach();
    }

    /// Waits until a poll finds that `kind` may be served, and returns the time of that poll.
    pub(super) async fn wait_for_kind(&self, client: &Client, kind: &str) -> Instant {
        let mut checked_at = Instant::now();
        loop {
            let poll = self.discovery.get_document(client, checked_at).await;
            checked_at = poll.requested_at.unwrap_or(checked_at);
            if poll.may_serve_kind(&self.api_version, kind) {
                return checked_at;
            }
        }
    }
}
