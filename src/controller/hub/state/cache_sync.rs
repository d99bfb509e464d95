//! The cache-sync barrier.
//!
//! Separate watches can lag behind each other. Before a first write to a cluster or a removal, the
//! barrier proves that the caches contain everything that was stored before the event that caused
//! it.
//!
//! If a kind has few objects, in all or in the template's namespace, the proof is a consistent list.
//! An API server has no cheaper read that reveals an update, so otherwise the hub writes a marker
//! into one object's status. A watch is ordered, so once it delivers the marker it has delivered
//! every earlier write.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use super::cache::HubCache;
use super::effect::{EffectQueue, HubEffect};
use super::template_state::LogicalTime;
use super::watches::HubWatchKey;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::ObjectKey;
use crate::api::{self, KnownResource};
use crate::propagation::plan::PlanContext;
use crate::runtime::client::Error;
use crate::runtime::queue::QueuePriority;

/// How long the watches may take to reach a list before it is repeated.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(1);
const LIST_FAILURE_BACKOFF: Duration = Duration::from_secs(1);
/// A list of more objects costs the API server more than one write or a few single reads.
const MAX_LISTED_OBJECTS: usize = 16;
/// How many objects of a list cost about as much as one single read.
const OBJECTS_PER_READ: usize = 8;
const MAX_CONCURRENT_READS: usize = 64;
/// The lists of more namespaces cost more than one write.
const MAX_LISTED_NAMESPACES: usize = 3;
/// A namespace or removal group whose sync time is dropped needs another round.
const MAX_RETAINED_SYNC_TIMES: usize = 4096;

/// The caches that a change depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SyncScope {
    /// Clusters, policies and interpreters.
    Policies,
    /// Also the template's Namespace and CRD, which distinguish a deleted template from one that was deleted
    /// with either.
    Removal,
}

/// A request whose response shows how far one watch must advance.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SyncRequest {
    List(KnownResource),
    ListNamespace(KnownResource, Box<str>),
    /// Reads one cluster-scoped object.
    Get(KnownResource, ObjectKey),
    /// Changes the status of one object. If that fails, the kind is listed.
    WriteMarker(KnownResource, ObjectKey),
}

impl SyncRequest {
    pub(crate) fn get_resource(&self) -> KnownResource {
        match self {
            Self::List(resource)
            | Self::ListNamespace(resource, _)
            | Self::Get(resource, _)
            | Self::WriteMarker(resource, _) => *resource,
        }
    }
}

/// The result of one [`SyncRequest`].
pub(crate) struct MetadataList {
    pub(crate) request: SyncRequest,
    /// Each object's key and resource version.
    pub(crate) objects: Vec<(ObjectKey, u64)>,
    pub(crate) resource_version: u64,
}

/// What one watch must deliver to have reached a [`MetadataList`].
struct WatchWatermark {
    watch_key: HubWatchKey,
    resource_version: u64,
    /// Cached objects that the list lacks, with their cached resource versions.
    deleted_objects: Vec<(ObjectKey, u64)>,
}

impl WatchWatermark {
    fn from_list(list: &MetadataList, cache: &HubCache) -> Self {
        let listed_keys: HashSet<&ObjectKey> = list.objects.iter().map(|(key, _)| key).collect();
        let resource = list.request.get_resource();
        let covered_keys = match &list.request {
            SyncRequest::List(_) => list_cached_keys(resource, cache, usize::MAX),
            SyncRequest::ListNamespace(_, namespace) => {
                let keys = cache.metadata.iter_namespace_keys(resource, namespace);
                keys.cloned().collect()
            }
            SyncRequest::Get(_, key) | SyncRequest::WriteMarker(_, key) => vec![key.clone()],
        };
        let deleted_objects = covered_keys
            .into_iter()
            .filter(|key| !listed_keys.contains(key))
            .filter_map(|key| get_cached_version(&key, cache).map(|version| (key, version)))
            .filter(|(_, version)| *version <= list.resource_version)
            .collect();
        Self {
            watch_key: HubWatchKey::from_resource(resource),
            resource_version: list
                .objects
                .iter()
                .map(|(_, version)| *version)
                .max()
                .unwrap_or_default(),
            deleted_objects,
        }
    }

    fn is_reached(&self, cache: &HubCache) -> bool {
        let is_deletion_cached = |(key, version): &(ObjectKey, u64)| {
            get_cached_version(key, cache).is_none_or(|cached| cached > *version)
        };
        cache
            .watches
            .get(&self.watch_key)
            .is_some_and(|watch| watch.resource_version() >= self.resource_version)
            && self.deleted_objects.iter().all(is_deletion_cached)
    }
}

/// What one round of requests confirms once the watches have reached the responses.
struct SyncAttempt {
    started_at: LogicalTime,
    /// Set if the requests cover only the templates of these namespaces.
    namespaces: Option<BTreeSet<Box<str>>>,
    /// The [removal groups](build_removal_group) whose Namespace and CRD are read.
    removal_groups: Vec<ObjectKey>,
}

#[derive(Default)]
enum BarrierState {
    #[default]
    Idle,
    Listing(SyncAttempt),
    CatchingUp {
        attempt: SyncAttempt,
        watermarks: Vec<WatchWatermark>,
        deadline: Instant,
    },
    Backoff {
        deadline: Instant,
    },
}

#[derive(Default)]
pub(crate) struct CacheSyncBarrier {
    state: BarrierState,
    /// The caches of [`SyncScope::Policies`] contain everything that was stored before this time.
    policies_synced_at: LogicalTime,
    /// The same for the templates of one namespace.
    namespace_synced_at: HashMap<Box<str>, LogicalTime>,
    /// The same for [`SyncScope::Removal`], by [removal group](build_removal_group).
    removal_synced_at: HashMap<ObjectKey, LogicalTime>,
    blocked_templates: HashMap<ObjectKey, QueuePriority>,
    /// One blocked template of each removal group.
    blocked_removals: HashMap<ObjectKey, ObjectKey>,
    /// When the consecutive failed rounds began.
    failed_at: Option<Instant>,
}

impl CacheSyncBarrier {
    /// Returns whether the caches of `scope` were confirmed after `changed_at`. If not, `template`
    /// is requeued when they are.
    pub(crate) fn try_admit_template(
        &mut self,
        template: &ObjectKey,
        changed_at: LogicalTime,
        scope: SyncScope,
        priority: QueuePriority,
    ) -> bool {
        let synced_at = match scope {
            SyncScope::Policies if changed_at <= self.policies_synced_at => return true,
            SyncScope::Policies => (self.namespace_synced_at.get(template.namespace()))
                .copied()
                .unwrap_or_default(),
            SyncScope::Removal => (self.removal_synced_at.get(&build_removal_group(template)))
                .copied()
                .unwrap_or_default(),
        };
        if changed_at <= synced_at {
            return true;
        }
        let blocked_priority = self
            .blocked_templates
            .entry(template.clone())
            .or_insert(priority);
        if priority == QueuePriority::High {
            *blocked_priority = priority;
        }
        if scope == SyncScope::Removal {
            self.blocked_removals
                .insert(build_removal_group(template), template.clone());
        }
        false
    }

    pub(crate) fn is_blocking(&self, template: &ObjectKey) -> bool {
        self.blocked_templates.contains_key(template)
    }

    pub(crate) fn has_blocked_templates(&self) -> bool {
        !self.blocked_templates.is_empty()
    }

    pub(crate) fn failed_at(&self) -> Option<Instant> {
        self.failed_at
    }

    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        match self.state {
            BarrierState::Backoff { deadline } | BarrierState::CatchingUp { deadline, .. } => {
                Some(deadline)
            }
            BarrierState::Idle | BarrierState::Listing(_) => None,
        }
    }

    /// Requeues the blocked templates if the watches have caught up, and starts a round if one is
    /// needed.
    pub(crate) fn advance_state(
        &mut self,
        cache: &mut HubCache,
        now: Instant,
        effects: &mut EffectQueue,
    ) {
        if let BarrierState::CatchingUp {
            attempt,
            watermarks,
            ..
        } = &self.state
            && watermarks
                .iter()
                .all(|watermark| watermark.is_reached(cache))
        {
            if attempt.namespaces.is_none() {
                self.policies_synced_at = attempt.started_at;
            }
            if self.namespace_synced_at.len() > MAX_RETAINED_SYNC_TIMES {
                self.namespace_synced_at = HashMap::new();
            }
            for namespace in attempt.namespaces.iter().flatten() {
                self.namespace_synced_at
                    .insert(namespace.clone(), attempt.started_at);
            }
            if self.removal_synced_at.len() > MAX_RETAINED_SYNC_TIMES {
                self.removal_synced_at = HashMap::new();
            }
            for group in &attempt.removal_groups {
                self.removal_synced_at
                    .insert(group.clone(), attempt.started_at);
            }
            self.state = BarrierState::Idle;
            self.failed_at = None;
            self.blocked_removals = HashMap::new();
            for (key, priority) in std::mem::take(&mut self.blocked_templates) {
                cache.templates.requeue_template(key, priority);
            }
        }
        if self
            .get_next_deadline()
            .is_some_and(|deadline| deadline <= now)
        {
            self.state = BarrierState::Idle;
            self.failed_at.get_or_insert(now);
        }
        if matches!(self.state, BarrierState::Idle) && self.has_blocked_templates() {
            let namespaces = self.list_blocked_namespaces();
            let removals: Vec<&ObjectKey> = self.blocked_removals.values().collect();
            let requests = build_requests(namespaces.as_ref(), &removals, cache);
            let is_scoped =
                (requests.iter()).any(|request| matches!(request, SyncRequest::ListNamespace(..)));
            self.state = BarrierState::Listing(SyncAttempt {
                started_at: cache.templates.logical_time(),
                namespaces: namespaces.filter(|_| is_scoped),
                removal_groups: self.blocked_removals.keys().cloned().collect(),
            });
            effects.push(HubEffect::ListMetadata(requests));
        }
    }

    /// `None` if there are too many to list each.
    fn list_blocked_namespaces(&self) -> Option<BTreeSet<Box<str>>> {
        let mut namespaces = BTreeSet::new();
        for key in self.blocked_templates.keys() {
            namespaces.insert(key.namespace());
            if namespaces.len() > MAX_LISTED_NAMESPACES {
                return None;
            }
        }
        Some(namespaces.into_iter().map(Box::from).collect())
    }

    pub(crate) fn handle_sync_response(
        &mut self,
        result: Result<Vec<MetadataList>, Error>,
        cache: &HubCache,
        now: Instant,
    ) {
        let BarrierState::Listing(attempt) = std::mem::take(&mut self.state) else {
            return;
        };
        self.state = match result {
            Ok(lists) => BarrierState::CatchingUp {
                attempt,
                watermarks: lists
                    .iter()
                    .map(|list| WatchWatermark::from_list(list, cache))
                    .collect(),
                deadline: now + CATCH_UP_TIMEOUT,
            },
            Err(error) => {
                tracing::warn!(
                    %error,
                    "cannot list policies to verify the caches; placements and removals are delayed"
                );
                BarrierState::Backoff {
                    deadline: now + LIST_FAILURE_BACKOFF,
                }
            }
        };
    }
}

/// Identifies the templates that have the same Namespace and CRD as `template`.
fn build_removal_group(template: &ObjectKey) -> ObjectKey {
    ObjectKey::from_group_kind(template.group_kind().clone(), template.namespace(), "")
}

/// Namespaces are cached as templates.
fn get_cached_version(key: &ObjectKey, cache: &HubCache) -> Option<u64> {
    if api::NAMESPACE.matches_key(key) {
        Some(cache.templates.get_first_view(key)?.resource_version)
    } else {
        Some(cache.metadata.get(key)?.resource_version)
    }
}

fn list_cached_keys(resource: KnownResource, cache: &HubCache, max_count: usize) -> Vec<ObjectKey> {
    if resource == api::NAMESPACE {
        let kind = resource.to_group_kind();
        let states = cache.templates.iter_kind(&kind, None);
        states.take(max_count).map(|(key, _)| key.clone()).collect()
    } else {
        let entries = cache.metadata.iter_kind(resource);
        entries
            .take(max_count)
            .map(|(key, _)| key.clone())
            .collect()
    }
}

/// The lists of `resource` in each of `namespaces`, if all are short. There is at least one.
fn build_namespace_lists(
    resource: KnownResource,
    namespaces: &BTreeSet<Box<str>>,
    cache: &HubCache,
) -> Option<Vec<SyncRequest>> {
    // No namespaced policy selects a cluster-scoped template, so any namespace will do.
    let namespaces = (namespaces.iter()).map(|namespace| {
        if namespace.is_empty() {
            SYSTEM_NAMESPACE
        } else {
            namespace
        }
    });
    let mut keys = (namespaces.clone())
        .flat_map(|namespace| cache.metadata.iter_namespace_keys(resource, namespace));
    (resource.namespaced && keys.nth(MAX_LISTED_OBJECTS).is_none()).then(|| {
        namespaces
            .map(|namespace| SyncRequest::ListNamespace(resource, namespace.into()))
            .collect()
    })
}

/// `namespaces` are those of the blocked templates, if they are few. `removals` has one template of
/// each removal group.
fn build_requests(
    namespaces: Option<&BTreeSet<Box<str>>>,
    removals: &[&ObjectKey],
    cache: &HubCache,
) -> Vec<SyncRequest> {
    let mut requests = Vec::new();
    for resource in PlanContext::KINDS {
        let objects = cache.metadata.iter_kind(resource);
        let sample: Vec<_> = objects.take(MAX_LISTED_OBJECTS + 1).collect();
        match sample.iter().min_by_key(|(_, cached)| cached.content_bytes) {
            // A hub without rollout policies sends no request for them.
            None if [api::ROLLOUT_POLICY, api::CLUSTER_ROLLOUT_POLICY].contains(&resource) => {}
            _ if sample.len() <= MAX_LISTED_OBJECTS => requests.push(SyncRequest::List(resource)),
            // A restart must cost no write.
            _ if removals.is_empty() && cache.watches.is_list_current(resource) => {}
            _ if let Some(namespaces) = namespaces
                && let Some(lists) = build_namespace_lists(resource, namespaces, cache) =>
            {
                requests.extend(lists)
            }
            smallest => requests
                .extend(smallest.map(|&(key, _)| SyncRequest::WriteMarker(resource, key.clone()))),
        }
    }
    if !removals.is_empty() {
        let namespaces = (removals.iter())
            .filter(|key| !key.namespace().is_empty())
            .map(|key| api::NAMESPACE.build_key("", key.namespace()));
        requests.extend(build_reads(api::NAMESPACE, namespaces.collect(), cache));
        match resolve_crd_keys(removals, cache) {
            Some(keys) => requests.extend(build_reads(api::CRD, keys, cache)),
            None => requests.push(SyncRequest::List(api::CRD)),
        }
    }
    requests
}

/// `None` if the name of some CRD is unknown, because its kind is no longer served.
fn resolve_crd_keys(templates: &[&ObjectKey], cache: &HubCache) -> Option<BTreeSet<ObjectKey>> {
    let mut keys = BTreeSet::new();
    for template in templates {
        let binding = cache.templates.get_binding(template);
        let had_crd = binding.is_some_and(|binding| !binding.spec.resource.crd_uid.is_empty());
        match cache.watches.resolve_crd_key(template) {
            None if had_crd => return None,
            key => keys.extend(key),
        }
    }
    Some(keys)
}

/// Reads each of `keys`, or lists `resource` if that costs less.
fn build_reads(
    resource: KnownResource,
    keys: BTreeSet<ObjectKey>,
    cache: &HubCache,
) -> Vec<SyncRequest> {
    let break_even_count = MAX_LISTED_OBJECTS.max(keys.len() * OBJECTS_PER_READ);
    let cached_count = list_cached_keys(resource, cache, break_even_count + 1).len();
    if cached_count <= break_even_count || keys.len() > MAX_CONCURRENT_READS {
        return vec![SyncRequest::List(resource)];
    }
    let build_request = |key| SyncRequest::Get(resource, key);
    keys.into_iter().map(build_request).collect()
}
