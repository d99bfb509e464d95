//! Routes the events of the hub's watches to the caches and controllers.

mod override_deletions;
mod stale_statuses;

use std::collections::HashSet;

use serde_json::Value;

pub(crate) use self::stale_statuses::StaleStatusWrite;
use super::effect::{HubEffect, RestartReason, TemplateWarning};
use super::event::HubTime;
use super::metadata_cache::UpdateKind;
use super::template_state::ReconcilePhase;
use super::template_store::{ChangeScope, TemplateRange};
use super::watches::{HubWatchEvent, HubWatchKey, HubWatchMessage, TemplateKind};
use super::{HubState, context_updates};
use crate::api::binding::{self, ResourceBinding};
use crate::api::decode::get_decode_error;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey, as_items, escape_control_chars};
use crate::api::{self, KnownResource};
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::propagation::plan::{PlanContext, ResourceTemplate};
use crate::propagation::status::WarningEvent;
use crate::runtime::client::WatcherEvent;
use crate::runtime::queue::QueuePriority;

/// How a version of a template was received.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum TemplateSource {
    /// It replaces any cached version, since resource versions decrease when etcd is restored from
    /// a backup.
    List,
    /// A watch event or the response to a write. It is ignored unless it is newer than the cached
    /// version.
    Update,
}

impl HubState {
    /// The part of a pass that depends on time or leadership, not on a watch event.
    pub(super) fn run_cache_timers(&mut self, now: HubTime) {
        self.update_deleted_overrides(now);
        self.withdraw_stale_statuses(now);
        for warning in self.policies.take_pending_warnings() {
            self.effects.push_object_warning(warning, now.instant);
        }
    }

    pub(super) fn handle_watch_message(&mut self, message: HubWatchMessage, now: HubTime) {
        if !self.cache.watches.record_message(&message, now.instant) {
            return;
        }
        // Deletions may continue unobserved until the watch has listed again.
        if (message.event.get_error()).is_some_and(|error| error.is_server_unavailable())
            && self.can_observe_deletions(&message.key)
        {
            self.policies.extend_deletion_delay(now.instant);
        }
        let needs_status_check = message.event.get_error().is_some() || !self.is_synced();
        self.route_watch_message(message, now);
        if needs_status_check {
            self.withdraw_stale_statuses(now);
        }
    }

    /// False for a kind without templates, such as one whose aggregated server is always down.
    fn can_observe_deletions(&self, watch: &HubWatchKey) -> bool {
        watch.is_shared_input()
            || watch.as_template_kind().is_some_and(|kind| {
                let kind = GroupKind::new(&kind.api_version, &kind.kind);
                self.cache.templates.iter_kind(&kind, None).next().is_some()
            })
    }

    fn route_watch_message(&mut self, message: HubWatchMessage, now: HubTime) {
        if message.key == HubWatchKey::Resource(api::CRD) {
            self.effects.push(HubEffect::RefreshDiscovery);
        }
        match (message.key, message.event) {
            (
                HubWatchKey::Resource(resource),
                HubWatchEvent::Objects(WatcherEvent::Failed(error))
                | HubWatchEvent::Bindings(WatcherEvent::Failed(error)),
            ) if error.is_not_found() => self
                .effects
                .push(HubEffect::Restart(RestartReason::CrdDeleted(resource))),
            (HubWatchKey::Resource(api::ROLLOUT), HubWatchEvent::Objects(event)) => {
                self.rollouts.handle_rollout_event(
                    event,
                    &mut self.cache,
                    &mut self.policies,
                    now,
                    &mut self.effects,
                );
            }
            (HubWatchKey::Resource(resource), HubWatchEvent::Objects(event)) => {
                self.handle_object_event(resource, event, now);
            }
            (_, HubWatchEvent::ObjectPage(objects, _)) => {
                for object in &objects {
                    self.handle_object_applied(object);
                }
            }
            (_, HubWatchEvent::TemplatePage(templates, _)) => {
                for template in templates {
                    self.cache_template(template, TemplateSource::List);
                }
            }
            (HubWatchKey::Resource(resource), HubWatchEvent::Bindings(event)) => {
                self.handle_binding_event(resource, event, now);
            }
            (HubWatchKey::Snapshots, HubWatchEvent::Objects(event)) => {
                self.rollouts
                    .handle_snapshot_event(event, &mut self.cache.templates);
                self.rollouts.load_completed_rollouts(
                    &mut self.cache,
                    &mut self.policies,
                    now,
                    &mut self.effects,
                );
            }
            (HubWatchKey::Credentials(namespace), HubWatchEvent::Objects(event)) => {
                self.clusters.handle_secret_event(
                    &namespace,
                    event,
                    &self.cache.context,
                    &mut self.effects,
                );
            }
            (HubWatchKey::Templates(kind), HubWatchEvent::Templates(event)) => {
                self.handle_template_event(&kind, event, now);
            }
            (HubWatchKey::Templates(kind), HubWatchEvent::ResourceResolved(Ok(None))) => {
                self.complete_template_list(&kind, &HashSet::new());
            }
            _ => {}
        }
    }

    pub(super) fn stop_unused_watches(&mut self) {
        let rollout_objects = self
            .rollouts
            .store()
            .iter_rollouts()
            .flat_map(|rollout| &rollout.status.objects);
        for kind in self.cache.stop_unused_watches(rollout_objects) {
            self.complete_template_list(&kind, &HashSet::new());
        }
    }
}

/// Clusters, policies, interpreters and CRDs.
impl HubState {
    fn handle_object_event(
        &mut self,
        resource: KnownResource,
        event: WatcherEvent<Value>,
        now: HubTime,
    ) {
        match event {
            WatcherEvent::Listed(objects) => {
                let watch_key = HubWatchKey::Resource(resource);
                let mut listed_keys = self.cache.watches.take_listed_keys(&watch_key);
                listed_keys.extend(objects.iter().map(ObjectExt::to_key));
                let cached_keys = self.cache.metadata.iter_kind(resource).map(|(key, _)| key);
                let deleted_keys: Vec<ObjectKey> = cached_keys
                    .filter(|key| !listed_keys.contains(key))
                    .cloned()
                    .collect();
                for key in &deleted_keys {
                    self.handle_object_deleted(key, now);
                }
                for object in &objects {
                    self.handle_object_applied(object);
                }
            }
            WatcherEvent::Applied(object) => {
                if self.handle_object_applied(&object) == UpdateKind::Edit {
                    self.cache.watches.record_change();
                }
            }
            WatcherEvent::Deleted(object) => self.handle_object_deleted(&object.to_key(), now),
            WatcherEvent::Failed(_) => {}
        }
    }

    fn handle_object_applied(&mut self, object: &Value) -> UpdateKind {
        let key = object.to_key();
        let update = self.cache.metadata.insert(key.clone(), object);
        self.policies.record_applied_object(&key, object);
        if update == UpdateKind::Edit {
            self.policies
                .set_pending_warning(&key, build_decode_warning(object));
            self.release_missing_override(&key);
        }
        if api::CLUSTER.matches_key(&key) {
            self.clusters
                .handle_cluster_applied(object, update, &mut self.cache);
        } else if update == UpdateKind::Edit {
            self.apply_object_change(&key, Some(object));
        }
        update
    }

    fn handle_object_deleted(&mut self, key: &ObjectKey, now: HubTime) {
        self.cache.metadata.remove(key);
        self.cache.watches.record_change();
        self.policies.record_deleted_object(key, now.instant);
        if PlanContext::is_override_policy(key) {
            self.policies.defer_override_deletion(key, now.instant);
        } else if api::CLUSTER.matches_key(key) {
            self.clusters
                .handle_cluster_deleted(key, &mut self.cache, &mut self.effects);
        } else {
            self.apply_object_change(key, None);
        }
    }

    /// `object` is `None` if it was deleted.
    fn apply_object_change(&mut self, key: &ObjectKey, object: Option<&Value>) {
        let cache = &mut self.cache;
        if api::CLUSTER_TAINT_POLICY.matches_key(key) {
            self.clusters
                .handle_taint_policy_change(key, object, &cache.context);
        } else if api::CRD.matches_key(key) {
            context_updates::update_crd(cache, key, object, &mut self.effects);
        } else if PlanContext::is_override_policy(key) {
            context_updates::update_override_policy(cache, key, object);
        } else if api::replication::REPLICATION_POLICY.matches_key(key) {
            context_updates::update_replication_policy(cache, key, object);
        } else if CompiledRolloutPolicy::is_policy_key(key) {
            context_updates::update_rollout_policy(cache, key, object);
        } else if crate::propagation::plan::PeerIndex::is_peer_kind(key) {
            cache.update_peer_object(key, object);
        } else if PlanContext::is_propagation_policy(key) {
            context_updates::update_propagation_policy(cache, key, object, &mut self.effects);
        } else {
            context_updates::update_interpreter(cache, key, object, &mut self.effects);
            // Two interpreters that define the same hook both report the conflict.
            self.policies.invalidate_statuses(
                cache
                    .metadata
                    .iter_kind(api::INTERPRETER)
                    .map(|(key, _)| key.clone()),
            );
        }
    }
}

/// Logs an undecodable `object`, and returns its Event unless its status already reports the error.
fn build_decode_warning(object: &Value) -> Option<TemplateWarning> {
    let message = get_decode_error(object)?.to_string();
    let key = object.to_key();
    let cause = escape_control_chars(&message);
    tracing::warn!(object = %key, cause, "the object is invalid; what depends on it is suspended");
    let is_reported = as_items(&object["status"]["conditions"])
        .iter()
        .any(|condition| condition["message"] == message.as_str());
    (!is_reported).then(|| TemplateWarning {
        template: key,
        api_version: object.api_version().to_owned(),
        uid: object.get_metadata_field("uid").to_owned(),
        event: WarningEvent {
            reason: "Invalid".into(),
            message,
        },
    })
}

/// Templates.
impl HubState {
    fn handle_template_event(
        &mut self,
        kind: &TemplateKind,
        event: WatcherEvent<ResourceTemplate>,
        now: HubTime,
    ) {
        match event {
            WatcherEvent::Listed(templates) => {
                let watch_key = HubWatchKey::from_template_kind(&kind.api_version, &kind.kind);
                let mut listed_keys = self.cache.watches.take_listed_keys(&watch_key);
                for template in templates {
                    listed_keys.insert(template.key.clone());
                    self.cache_template(template, TemplateSource::List);
                }
                self.complete_template_list(kind, &listed_keys);
                self.policies.extend_deletion_delay(now.instant);
            }
            WatcherEvent::Applied(template) => {
                self.cache_template(template, TemplateSource::Update)
            }
            WatcherEvent::Deleted(template) => {
                let key = template.key.clone();
                let Some(state) = self.cache.templates.get_mut(&key) else {
                    return;
                };
                state.record_deletion(template);
                self.cache.watches.record_change();
                self.policies.record_deleted_object(&key, now.instant);
                self.cache.templates.enqueue_template(
                    &key,
                    ChangeScope::Placement,
                    QueuePriority::High,
                );
                self.handle_input_change(&key);
            }
            WatcherEvent::Failed(_) => {}
        }
    }

    /// Removes the templates of `kind` that are not in `listed_keys`, and enqueues those that have
    /// waited for the list.
    fn complete_template_list(&mut self, kind: &TemplateKind, listed_keys: &HashSet<ObjectKey>) {
        let group_kind = GroupKind::new(&kind.api_version, &kind.kind);
        let affected_keys: Vec<ObjectKey> = (self.cache.templates.iter_kind(&group_kind, None))
            .filter(|(key, state)| state.phase().is_outdated() || !listed_keys.contains(key))
            .map(|(key, _)| key.clone())
            .collect();
        for key in &affected_keys {
            if !listed_keys.contains(key)
                && let Some(state) = self.cache.templates.get_mut(key)
            {
                state.remove_view(&kind.api_version);
            }
            self.cache.templates.enqueue_template(
                key,
                ChangeScope::Placement,
                QueuePriority::Normal,
            );
            self.handle_input_change(key);
        }
        self.enqueue_kind_readers(&group_kind);
        self.cache
            .templates
            .prioritize_recent_edits(self.cache.watches.get_newest_binding_version());
    }

    pub(super) fn cache_template(&mut self, template: ResourceTemplate, source: TemplateSource) {
        let key = template.key.clone();
        let is_namespace = api::NAMESPACE.matches_key(&key);
        if is_namespace
            && key.name() == "kube-system"
            && self.cache.context.hub_cluster_uid.as_ref() != Some(&template.uid)
        {
            self.effects
                .push(HubEffect::Restart(RestartReason::ClusterUidChanged));
        }
        let state = self.cache.templates.get_or_insert(&key);
        let cached = state.find_view(&template.api_version);
        if source == TemplateSource::Update
            && cached.is_some_and(|cached| cached.resource_version >= template.resource_version)
        {
            return;
        }
        let is_edited = cached.is_none_or(|cached| !cached.has_same_content(&template));
        let has_lifecycle_change =
            cached.is_none_or(|cached| cached.is_deleting != template.is_deleting);
        let can_change_placement = has_lifecycle_change
            || cached.is_some_and(|cached| {
                cached.uid != template.uid
                    || cached.as_selector_target().labels != template.as_selector_target().labels
            });
        state.insert_view(template);
        if is_edited && source == TemplateSource::List {
            // The end of the list enqueues it.
            state.invalidate_plan();
        } else if is_edited {
            let scope = if can_change_placement {
                ChangeScope::Placement
            } else {
                ChangeScope::Content
            };
            self.cache.watches.record_change();
            self.cache
                .templates
                .enqueue_template(&key, scope, QueuePriority::High);
            self.handle_input_change(&key);
        }
        if is_namespace && has_lifecycle_change {
            self.cache.templates.enqueue_template_ranges(
                [TemplateRange::Namespace(key.name())],
                ChangeScope::Content,
                |_, _| true,
            );
        }
    }
}

/// Bindings.
impl HubState {
    fn handle_binding_event(
        &mut self,
        resource: KnownResource,
        event: WatcherEvent<Option<Box<ResourceBinding>>>,
        now: HubTime,
    ) {
        match event {
            WatcherEvent::Listed(bindings) => {
                let listed_keys: HashSet<ObjectKey> = bindings
                    .iter()
                    .flatten()
                    .map(|binding| binding.get_template_key())
                    .collect();
                let deleted_keys: Vec<ObjectKey> = (self.cache.templates.iter())
                    .filter(|(key, state)| state.binding().is_some() && !listed_keys.contains(key))
                    .filter(|(key, _)| binding::get_binding_resource(key.namespace()) == resource)
                    .map(|(key, _)| key.clone())
                    .collect();
                for key in &deleted_keys {
                    self.replace_binding(key, None, now);
                }
                for binding in bindings.into_iter().flatten() {
                    self.replace_binding(&binding.get_template_key(), Some(binding), now);
                }
                self.cache
                    .templates
                    .prioritize_recent_edits(self.cache.watches.get_newest_binding_version());
            }
            WatcherEvent::Applied(Some(binding)) => {
                let cached = self
                    .cache
                    .templates
                    .get_binding(&binding.get_template_key());
                if cached
                    .is_none_or(|cached| cached.metadata.generation != binding.metadata.generation)
                {
                    self.cache.watches.record_change();
                }
                self.cache_binding_if_newer(binding, now);
            }
            WatcherEvent::Deleted(Some(deleted)) => {
                let key = deleted.get_template_key();
                if self
                    .cache
                    .templates
                    .get_binding(&key)
                    .is_some_and(|cached| cached.metadata.uid == deleted.metadata.uid)
                {
                    self.replace_binding(&key, None, now);
                }
            }
            WatcherEvent::Applied(None) | WatcherEvent::Deleted(None) | WatcherEvent::Failed(_) => {
            }
        }
    }

    /// Caches the response to a write of `binding`.
    pub(super) fn cache_written_binding(&mut self, binding: Box<ResourceBinding>, now: HubTime) {
        if self.cache.is_ahead_of_watch(&binding) {
            self.cache_binding_if_newer(binding, now);
        }
    }

    fn cache_binding_if_newer(&mut self, binding: Box<ResourceBinding>, now: HubTime) {
        let key = binding.get_template_key();
        if self
            .cache
            .templates
            .get_binding(&key)
            .is_none_or(|cached| cached.resource_version() < binding.resource_version())
        {
            self.replace_binding(&key, Some(binding), now);
        }
    }

    pub(super) fn replace_binding(
        &mut self,
        key: &ObjectKey,
        binding: Option<Box<ResourceBinding>>,
        now: HubTime,
    ) {
        let templates = &mut self.cache.templates;
        let state = templates.get_or_insert(key);
        let previous = state.replace_binding(binding);
        let current = state.binding();
        self.rollouts
            .record_binding(key, current.map(|binding| &binding.spec));
        if is_same_spec_version(previous.as_deref(), current) {
            self.statuses.schedule_write(key, state, now.instant);
            if state.phase() == ReconcilePhase::Pending {
                templates.requeue_template(key.clone(), QueuePriority::Normal);
            }
            return;
        }
        for object in current
            .into_iter()
            .flat_map(|binding| binding.spec.iter_referenced_templates())
        {
            self.cache
                .watches
                .ensure_template_watch(&object.api_version, &object.kind);
        }
        let is_own_write = state.phase().is_writing();
        // A binding that another client deleted is recreated, and its dependencies are required
        // meanwhile.
        if current.is_some() || !state.has_template() {
            self.cache.index_binding(key);
        }
        // The completion of the hub's own write continues the reconcile.
        if !is_own_write {
            let templates = &mut self.cache.templates;
            templates.enqueue_template(key, ChangeScope::Placement, QueuePriority::Normal);
        }
    }
}

fn is_same_spec_version(
    previous: Option<&ResourceBinding>,
    current: Option<&ResourceBinding>,
) -> bool {
    match (previous, current) {
        (Some(previous), Some(current)) => {
            previous.metadata.uid == current.metadata.uid
                && previous.metadata.generation == current.metadata.generation
                && previous.spec == current.spec
        }
        (previous, current) => previous.is_none() && current.is_none(),
    }
}
