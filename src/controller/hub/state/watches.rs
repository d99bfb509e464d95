//! Which watches the hub needs, and the sync state of each.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use serde_json::Value;
use tokio::time::Instant;

use crate::api::binding::ResourceBinding;
use crate::api::labels::CLUSTER_NAMESPACE;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::api::selector::TypePattern;
use crate::api::{self, KnownResource};
use crate::propagation::interpreter;
use crate::propagation::plan::{
    EXPANDED_KINDS, ListCompleteness, PlanContext, ResourceTemplate, get_input_kinds,
};
use crate::propagation::scheduler::CompiledPropagationPolicy;
use crate::runtime::client::{Error, ServedResource, WatcherEvent};
use crate::runtime::watch_registry::{WatchCommand, WatchMessage, WatchRegistry};

pub(crate) const BINDING_RESOURCES: [KnownResource; 2] =
    [api::RESOURCE_BINDING, api::CLUSTER_RESOURCE_BINDING];

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct TemplateKind {
    pub(crate) api_version: String,
    pub(crate) kind: String,
}

impl TemplateKind {
    fn is_resource(&self, resource: KnownResource) -> bool {
        self.kind == resource.kind && self.api_version == resource.api_version
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum HubWatchKey {
    /// A kind that the hub itself interprets.
    Resource(KnownResource),
    /// The Secrets of a namespace that contains member credentials.
    Credentials(Arc<str>),
    /// The Secrets that store rollout snapshots.
    Snapshots,
    Templates(Arc<TemplateKind>),
    /// The served kinds. It runs only while a propagation policy has a wildcard.
    Discovery,
}

impl HubWatchKey {
    pub(crate) fn from_template_kind(api_version: &str, kind: &str) -> Self {
        Self::Templates(Arc::new(TemplateKind {
            api_version: api_version.to_owned(),
            kind: kind.to_owned(),
        }))
    }

    /// Namespaces are watched as templates.
    pub(crate) fn from_resource(resource: KnownResource) -> Self {
        if resource == api::NAMESPACE {
            Self::from_template_kind(resource.api_version, resource.kind)
        } else {
            Self::Resource(resource)
        }
    }

    /// Whether no template can be planned while this watch has failed.
    pub(crate) fn is_shared_input(&self) -> bool {
        match self {
            Self::Resource(_) | Self::Snapshots => true,
            Self::Templates(kind) => kind.is_resource(api::NAMESPACE),
            Self::Credentials(_) | Self::Discovery => false,
        }
    }

    /// Whether the expander of `template` cannot run while this watch has failed.
    pub(crate) fn is_expander_input(&self, template: &GroupKind) -> bool {
        self.as_template_kind().is_some_and(|kind| {
            (get_input_kinds(template).iter()).any(|resource| kind.is_resource(*resource))
        })
    }

    pub(crate) fn as_template_kind(&self) -> Option<&Arc<TemplateKind>> {
        match self {
            Self::Templates(kind) => Some(kind),
            _ => None,
        }
    }
}

impl fmt::Display for HubWatchKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snapshots => formatter.write_str("rollout snapshots"),
            Self::Discovery => formatter.write_str("discovery"),
            Self::Resource(resource) => formatter.write_str(resource.kind),
            Self::Credentials(namespace) => write!(formatter, "Secret in {namespace:?}"),
            Self::Templates(kind) => write!(formatter, "{:?} in {:?}", kind.kind, kind.api_version),
        }
    }
}

pub(crate) enum HubWatchEvent {
    Objects(WatcherEvent<Value>),
    /// A binding that is malformed or has an invalid name is `None`.
    Bindings(WatcherEvent<Option<Box<ResourceBinding>>>),
    Templates(WatcherEvent<ResourceTemplate>),
    /// One page of a list, with the list's revision. The next `Listed` completes the list.
    ObjectPage(Vec<Value>, u64),
    /// The same for a template kind.
    TemplatePage(Vec<ResourceTemplate>, u64),
    /// The discovery entry of a template kind; `None` if the hub does not serve it.
    ResourceResolved(Result<Option<ServedResource>, Error>),
    /// Every served kind whose objects can be templates.
    ResourcesDiscovered(Result<Vec<ServedResource>, Error>),
}

impl HubWatchEvent {
    pub(crate) fn get_error(&self) -> Option<&Error> {
        match self {
            Self::Objects(WatcherEvent::Failed(error))
            | Self::Bindings(WatcherEvent::Failed(error))
            | Self::Templates(WatcherEvent::Failed(error))
            | Self::ResourceResolved(Err(error))
            | Self::ResourcesDiscovered(Err(error)) => Some(error),
            _ => None,
        }
    }
}

pub(crate) type HubWatchMessage = WatchMessage<HubWatchKey, HubWatchEvent>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HubWatchState {
    Starting,
    Synced,
    NotServed,
    Failed,
}

pub(crate) struct HubWatch {
    state: HubWatchState,
    /// Set for template kinds, once discovery has resolved them.
    resource: Option<ServedResource>,
    /// The highest resource version that the watch has delivered.
    resource_version: u64,
    /// The revision of the last list, if it had pages.
    list_revision: u64,
    /// The highest resource version in the current or last list.
    newest_listed_version: u64,
    /// The keys in the pages of an incomplete list.
    listed_keys: Option<HashSet<ObjectKey>>,
    /// When the consecutive failures began.
    failed_at: Option<Instant>,
}

impl HubWatch {
    fn new(state: HubWatchState) -> Self {
        Self {
            state,
            resource: None,
            resource_version: 0,
            list_revision: 0,
            newest_listed_version: 0,
            listed_keys: None,
            failed_at: None,
        }
    }

    pub(crate) fn state(&self) -> HubWatchState {
        self.state
    }

    pub(crate) fn resource(&self) -> Option<&ServedResource> {
        self.resource.as_ref()
    }

    pub(crate) fn resource_version(&self) -> u64 {
        self.resource_version
    }

    fn record_listed_versions(&mut self, versions: impl Iterator<Item = u64>) {
        // The version can decrease, after etcd is restored from a backup.
        if self.listed_keys.is_none() {
            self.resource_version = 0;
        }
        self.resource_version = versions.fold(self.resource_version, u64::max);
        self.newest_listed_version = self.resource_version;
    }

    fn record_page<T>(
        &mut self,
        objects: &[T],
        revision: u64,
        get_version: impl Fn(&T) -> u64,
        get_key: impl Fn(&T) -> ObjectKey,
    ) {
        self.record_listed_versions(objects.iter().map(get_version));
        self.list_revision = revision;
        let keys = self.listed_keys.get_or_insert_default();
        keys.extend(objects.iter().map(get_key));
    }

    fn record_event<T>(&mut self, event: &WatcherEvent<T>, get_version: impl Fn(&T) -> u64) {
        match event {
            WatcherEvent::Listed(objects) => {
                self.state = HubWatchState::Synced;
                self.record_listed_versions(objects.iter().map(get_version));
            }
            WatcherEvent::Applied(object) | WatcherEvent::Deleted(object) => {
                self.resource_version = self.resource_version.max(get_version(object));
            }
            WatcherEvent::Failed(_) => self.listed_keys = None,
        }
    }
}

pub(crate) struct HubWatches {
    registry: WatchRegistry<HubWatchKey, HubWatch>,
    /// The watched versions of each template kind.
    keys_by_kind: HashMap<GroupKind, Vec<HubWatchKey>>,
    /// The watches that are starting or have failed, so that a pass need not scan the others.
    unsynced_keys: HashSet<HubWatchKey>,
    /// Whether an object has been edited or deleted since the initial lists.
    has_observed_change: bool,
    /// The wildcard selectors of the propagation policies.
    wildcards: BTreeSet<TypePattern>,
    /// The last response of [`HubWatchKey::Discovery`].
    discovered_resources: Vec<ServedResource>,
}

/// Starting and stopping.
impl HubWatches {
    /// Starts the watches that every hub needs.
    pub(crate) fn new() -> Self {
        let mut watches = Self {
            registry: WatchRegistry::default(),
            keys_by_kind: HashMap::default(),
            unsynced_keys: HashSet::new(),
            has_observed_change: false,
            wildcards: BTreeSet::new(),
            discovered_resources: Vec::new(),
        };
        let other_resources = [
            api::CLUSTER_TAINT_POLICY,
            api::CRD,
            api::NAMESPACE,
            api::ROLLOUT,
        ];
        for resource in PlanContext::KINDS
            .into_iter()
            .chain(BINDING_RESOURCES)
            .chain(other_resources)
        {
            watches.ensure_watch(HubWatchKey::from_resource(resource));
        }
        watches.ensure_watch(HubWatchKey::Credentials(CLUSTER_NAMESPACE.into()));
        watches.ensure_watch(HubWatchKey::Snapshots);
        for resource in EXPANDED_KINDS {
            watches.ensure_template_watch(resource.api_version, resource.kind);
        }
        watches
    }

    pub(crate) fn take_commands(&mut self) -> Vec<WatchCommand<HubWatchKey>> {
        self.registry.take_commands()
    }

    pub(crate) fn ensure_watch(&mut self, key: HubWatchKey) {
        if self.registry.get(&key).is_none() {
            if let Some(kind) = key.as_template_kind() {
                let kind = GroupKind::new(&kind.api_version, &kind.kind);
                self.keys_by_kind.entry(kind).or_default().push(key.clone());
            }
            self.unsynced_keys.insert(key.clone());
            self.registry
                .start_watch(key, HubWatch::new(HubWatchState::Starting));
        }
    }

    /// Does nothing if objects of `kind` cannot be templates.
    pub(crate) fn ensure_template_watch(&mut self, api_version: &str, kind: &str) {
        if !api_version.is_empty()
            && interpreter::is_propagatable_kind(&GroupKind::new(api_version, kind))
        {
            self.ensure_watch(HubWatchKey::from_template_kind(api_version, kind));
        }
    }

    /// Watches the kinds that `policy` selects, including those that its wildcards match later.
    pub(crate) fn ensure_policy_watches(&mut self, policy: &CompiledPropagationPolicy) {
        if policy.spec.schedule_priority.is_some() {
            let class = api::propagation::PRIORITY_CLASS;
            self.ensure_template_watch(class.api_version, class.kind);
        }
        for selector in &policy.spec.resource_selectors {
            let Some(wildcard) = TypePattern::from_selector(selector, policy.key.namespace())
            else {
                self.ensure_template_watch(&selector.api_version, &selector.kind);
                continue;
            };
            if self.wildcards.insert(wildcard) {
                self.ensure_watch(HubWatchKey::Discovery);
                self.ensure_wildcard_watches();
            }
        }
    }

    fn ensure_wildcard_watches(&mut self) {
        for key in self.list_wildcard_watch_keys() {
            self.ensure_watch(key);
        }
    }

    fn list_wildcard_watch_keys(&self) -> Vec<HubWatchKey> {
        self.discovered_resources
            .iter()
            .filter(|resource| {
                self.wildcards
                    .iter()
                    .any(|wildcard| resource.is_covered_by(wildcard))
            })
            .map(|resource| HubWatchKey::from_template_kind(&resource.api_version, &resource.kind))
            .collect()
    }

    /// Stops and returns the template kinds that `policies` do not select and `used_kinds` does not
    /// contain.
    pub(crate) fn stop_unused_watches<'a>(
        &mut self,
        policies: impl Iterator<Item = &'a CompiledPropagationPolicy>,
        mut used_kinds: HashSet<(&'a str, &'a str)>,
    ) -> Vec<Arc<TemplateKind>> {
        self.wildcards.clear();
        for policy in policies {
            for selector in &policy.spec.resource_selectors {
                self.wildcards
                    .extend(TypePattern::from_selector(selector, policy.key.namespace()));
                used_kinds.insert((&selector.api_version, &selector.kind));
            }
        }
        if self.wildcards.is_empty() {
            self.registry.stop_watch(&HubWatchKey::Discovery);
            self.discovered_resources = Vec::new();
        }
        let wildcard_keys = self.list_wildcard_watch_keys();
        let stopped_keys = self.registry.stop_watches_where(|key| {
            key.as_template_kind()
                .is_some_and(|kind| !used_kinds.contains(&(&kind.api_version, &kind.kind)))
                && !wildcard_keys.contains(key)
        });
        let is_running = |key: &HubWatchKey| self.registry.get(key).is_some();
        self.unsynced_keys.retain(is_running);
        self.keys_by_kind.retain(|_, keys| {
            keys.retain(is_running);
            !keys.is_empty()
        });
        stopped_keys
            .iter()
            .filter_map(HubWatchKey::as_template_kind)
            .cloned()
            .collect()
    }

    /// Updates the state of the sending watch. Returns false if `message` is stale, or needs no
    /// further handling.
    pub(crate) fn record_message(&mut self, message: &HubWatchMessage, now: Instant) -> bool {
        let Some(watch) = self.registry.get_current_mut(message) else {
            return false;
        };
        let previous_state = watch.state;
        let get_template_version = |template: &ResourceTemplate| template.resource_version;
        let mut needs_handling = true;
        match &message.event {
            HubWatchEvent::Objects(event) => watch.record_event(event, Value::resource_version),
            HubWatchEvent::Bindings(event) => watch.record_event(event, |binding| {
                binding
                    .as_deref()
                    .map_or(0, ResourceBinding::resource_version)
            }),
            HubWatchEvent::Templates(event) => watch.record_event(event, get_template_version),
            HubWatchEvent::ObjectPage(objects, revision) => {
                watch.record_page(objects, *revision, Value::resource_version, Value::to_key);
            }
            HubWatchEvent::TemplatePage(templates, revision) => {
                watch.record_page(templates, *revision, get_template_version, |template| {
                    template.key.clone()
                });
            }
            HubWatchEvent::ResourceResolved(Ok(Some(resource))) => {
                watch.resource = Some(resource.clone());
                needs_handling = false;
            }
            HubWatchEvent::ResourceResolved(Ok(None)) => {
                watch.state = HubWatchState::NotServed;
                needs_handling = previous_state != HubWatchState::NotServed;
            }
            HubWatchEvent::ResourcesDiscovered(Ok(_)) => watch.state = HubWatchState::Synced,
            HubWatchEvent::ResourceResolved(Err(_))
            | HubWatchEvent::ResourcesDiscovered(Err(_)) => {}
        }
        if let Some(error) = message.event.get_error() {
            self.record_failure(&message.key, error, now);
        } else if watch.state != previous_state {
            watch.failed_at = None;
            if watch.state == HubWatchState::Synced || !message.key.is_shared_input() {
                self.unsynced_keys.remove(&message.key);
            }
        }
        if let HubWatchEvent::ResourcesDiscovered(Ok(resources)) = &message.event {
            self.discovered_resources.clone_from(resources);
            self.ensure_wildcard_watches();
        }
        needs_handling
    }

    fn record_failure(&mut self, key: &HubWatchKey, error: &Error, now: Instant) {
        // An outage of the API server does not count as the failure of one template kind.
        let is_outage = !key.is_shared_input() && !self.is_context_synced();
        let Some(watch) = self.registry.get_mut(key) else {
            return;
        };
        let previous_state = std::mem::replace(&mut watch.state, HubWatchState::Failed);
        if previous_state != HubWatchState::Failed && !error.is_expired() && !error.is_throttled() {
            tracing::warn!(source = %key, %error, "hub watch failed; retrying");
        }
        watch.failed_at = (!is_outage).then(|| watch.failed_at.unwrap_or(now));
        self.has_observed_change |= previous_state == HubWatchState::Synced;
        self.unsynced_keys.insert(key.clone());
        if error.is_not_found() && watch.resource.is_some() {
            self.registry
                .rediscover_watch(key.clone(), HubWatch::new(HubWatchState::Failed));
        }
    }

    /// Returns the keys in the pages of the list that `key` has just completed.
    pub(crate) fn take_listed_keys(&mut self, key: &HubWatchKey) -> HashSet<ObjectKey> {
        let watch = self.registry.get_mut(key);
        let keys = watch.and_then(|watch| watch.listed_keys.take());
        keys.unwrap_or_default()
    }

    /// Records that a watch event edited or deleted an object.
    pub(crate) fn record_change(&mut self) {
        self.has_observed_change = true;
    }
}

/// Sync state.
impl HubWatches {
    pub(crate) fn get(&self, key: &HubWatchKey) -> Option<&HubWatch> {
        self.registry.get(key)
    }

    pub(crate) fn get_template_watch(&self, template: &ResourceTemplate) -> Option<&HubWatch> {
        self.iter_versions(template.key.group_kind())
            .find(|(api_version, _)| *api_version == template.api_version)
            .map(|(_, watch)| watch)
    }

    fn iter_unsynced(&self) -> impl Iterator<Item = (&HubWatchKey, &HubWatch)> {
        (self.unsynced_keys.iter()).filter_map(|key| Some((key, self.get(key)?)))
    }

    /// Whether every input that all plans share is synced.
    pub(crate) fn is_context_synced(&self) -> bool {
        self.iter_unsynced().all(|(key, watch)| match key {
            HubWatchKey::Credentials(_) => watch.state != HubWatchState::Starting,
            _ => !key.is_shared_input(),
        })
    }

    /// Whether the first list of ResourceBindings is in progress, and no other watch is unsynced.
    pub(crate) fn is_only_binding_list_pending(&self) -> bool {
        let key = HubWatchKey::Resource(api::RESOURCE_BINDING);
        self.unsynced_keys.len() == 1
            && (self.get(&key)).is_some_and(|watch| watch.state == HubWatchState::Starting)
    }

    /// Whether `resource` was listed after the last write of every object that the hub has read.
    /// That holds only from a start until the first change.
    pub(crate) fn is_list_current(&self, resource: KnownResource) -> bool {
        let is_newest = |listed: &HubWatch| {
            (self.registry.iter())
                .all(|(_, watch)| watch.newest_listed_version <= listed.list_revision)
        };
        !self.has_observed_change
            && (self.get(&HubWatchKey::from_resource(resource))).is_some_and(is_newest)
    }

    pub(crate) fn is_any_starting(&self) -> bool {
        self.iter_unsynced()
            .any(|(_, watch)| watch.state == HubWatchState::Starting)
    }

    /// Each failed watch, with the time of its first consecutive failure.
    pub(crate) fn iter_failures(&self) -> impl Iterator<Item = (&HubWatchKey, Instant)> {
        self.iter_unsynced()
            .filter_map(|(key, watch)| Some((key, watch.failed_at?)))
    }

    pub(crate) fn iter_failed_kinds(&self) -> impl Iterator<Item = GroupKind> {
        self.iter_unsynced()
            .filter(|(_, watch)| watch.state == HubWatchState::Failed)
            .filter_map(|(key, _)| key.as_template_kind())
            .map(|kind| GroupKind::new(&kind.api_version, &kind.kind))
    }

    /// Each `apiVersion` at which `kind` is watched, with its watch.
    pub(crate) fn iter_versions(
        &self,
        kind: &GroupKind,
    ) -> impl Iterator<Item = (&str, &HubWatch)> + use<'_> {
        let keys = self.keys_by_kind.get(kind).into_iter().flatten();
        keys.filter_map(|key| Some((key.as_template_kind()?.api_version.as_str(), self.get(key)?)))
    }

    pub(crate) fn has_unsynced_version(&self, kind: &GroupKind) -> bool {
        self.iter_versions(kind).any(|(_, watch)| {
            matches!(watch.state, HubWatchState::Starting | HubWatchState::Failed)
        })
    }

    /// Whether every template of `kind` is cached.
    pub(crate) fn is_kind_synced(&self, kind: &GroupKind) -> bool {
        self.iter_versions(kind)
            .any(|(_, watch)| watch.state == HubWatchState::Synced)
            && !self.has_unsynced_version(kind)
    }

    pub(crate) fn compute_list_completeness(&self, kind: &GroupKind) -> ListCompleteness {
        if self.has_unsynced_version(kind) {
            ListCompleteness::Partial
        } else if self.is_kind_synced(kind) {
            ListCompleteness::Complete
        } else {
            ListCompleteness::NotServed
        }
    }

    pub(crate) fn get_newest_binding_version(&self) -> u64 {
        let watches = BINDING_RESOURCES
            .into_iter()
            .filter_map(|resource| self.get(&HubWatchKey::Resource(resource)));
        watches
            .map(HubWatch::resource_version)
            .max()
            .unwrap_or_default()
    }

    /// The key that the CRD of the kind of `template` has, if the kind is custom.
    pub(crate) fn resolve_crd_key(&self, template: &ObjectKey) -> Option<ObjectKey> {
        let kind = template.group_kind();
        if !kind.group.contains('.') {
            return None;
        }
        let mut served = self
            .iter_versions(kind)
            .filter(|(_, watch)| watch.state != HubWatchState::NotServed);
        let resource = served.find_map(|(_, watch)| watch.resource())?;
        Some(api::CRD.build_key("", &format!("{}.{}", resource.plural, kind.group)))
    }
}
