//! What the watches have delivered, shared by the controllers of [`HubState`](super::HubState).

use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::metadata_cache::{CachedMetadata, MetadataCache};
use super::template_state::TemplateState;
use super::template_store::TemplateStore;
use super::watches::{HubWatchKey, HubWatchState, HubWatches, TemplateKind};
use crate::api;
use crate::api::binding::{self, ObjectRef, ResourceBinding};
use crate::api::object::ObjectKey;
use crate::propagation::plan::{
    DependentDemand, EXPANDED_KINDS, PlanContext, ReconcileContext, ResourceTemplate,
    TemplatePresence, get_input_kinds,
};

pub(crate) struct HubCache {
    pub(crate) context: PlanContext,
    pub(crate) metadata: MetadataCache,
    pub(crate) templates: TemplateStore,
    pub(crate) watches: HubWatches,
    /// Deleted override policies that would still be in effect, had this process read them.
    pub(crate) missing_overrides: HashSet<ObjectKey>,
    /// The templates whose last plan read the members' node counts.
    pub(crate) node_count_readers: HashSet<ObjectKey>,
    /// When the templates were last scanned for statuses to withdraw.
    pub(crate) stale_scan_at: Option<Instant>,
}

impl HubCache {
    pub(crate) fn new(hub_cluster_uid: String) -> Self {
        Self {
            context: PlanContext::from_hub_cluster_uid(hub_cluster_uid),
            metadata: MetadataCache::default(),
            templates: TemplateStore::default(),
            watches: HubWatches::new(),
            missing_overrides: HashSet::new(),
            node_count_readers: HashSet::new(),
            stale_scan_at: None,
        }
    }

    /// The view of `key` that is propagated.
    pub(crate) fn get_template(&self, key: &ObjectKey) -> Option<&ResourceTemplate> {
        self.templates.get(key)?.select_view(&self.context)
    }

    /// Whether the response to a write is newer than the watch. If not, the binding may have been
    /// deleted since.
    pub(crate) fn is_ahead_of_watch(&self, binding: &ResourceBinding) -> bool {
        let key = HubWatchKey::Resource(binding::get_binding_resource(&binding.metadata.namespace));
        self.watches
            .get(&key)
            .is_some_and(|watch| watch.resource_version() < binding.resource_version())
    }

    /// A policy in `missing_overrides` that the member objects of `binding` were rendered with.
    pub(crate) fn find_missing_override(&self, binding: &ResourceBinding) -> Option<ObjectKey> {
        if self.missing_overrides.is_empty() {
            return None;
        }
        iter_override_keys(binding).find(|key| self.missing_overrides.contains(key))
    }

    /// Whether every watch has responded, no kind with a binding has a failed watch, and no binding
    /// waits for a missing override policy.
    pub(crate) fn has_all_bound_templates(&self) -> bool {
        let is_unbound = |kind| {
            self.templates
                .iter_kind(&kind, None)
                .all(|(_, state)| state.binding().is_none())
        };
        self.missing_overrides.is_empty()
            && !self.watches.is_any_starting()
            && self.watches.iter_failed_kinds().all(is_unbound)
    }

    /// Stops the watches of template kinds that no policy, binding, expander or object in
    /// `rollout_objects` references.
    pub(crate) fn stop_unused_watches<'a>(
        &'a mut self,
        rollout_objects: impl Iterator<Item = &'a ObjectRef>,
    ) -> Vec<Arc<TemplateKind>> {
        let mut resources = vec![api::NAMESPACE];
        for resource in EXPANDED_KINDS {
            let kind = resource.to_group_kind();
            resources.push(resource);
            if self.templates.iter_kind(&kind, None).next().is_some() {
                resources.extend(get_input_kinds(&kind));
            }
        }
        resources.extend([
            api::propagation::PRIORITY_CLASS,
            api::quota::FEDERATED_QUOTA,
        ]);
        resources.extend(
            self.context
                .peers
                .has_shared_services()
                .then_some(api::SERVICE),
        );
        let bound_objects = self
            .templates
            .iter_bindings()
            .flat_map(|binding| binding.spec.iter_referenced_templates());
        let objects = bound_objects.chain(rollout_objects);
        let mut used_kinds: HashSet<_> = objects
            .map(|object| (object.api_version.as_str(), object.kind.as_str()))
            .collect();
        used_kinds.extend(
            resources
                .into_iter()
                .map(|resource| (resource.api_version, resource.kind)),
        );
        let policies = self.context.propagation_policies.iter().map(Arc::as_ref);
        self.watches.stop_unused_watches(policies, used_kinds)
    }

    /// Collects what [`ReconcileContext::decide_action`] needs. `template` is the selected view of
    /// `state`.
    pub(crate) fn build_reconcile_context<'a>(
        &self,
        key: &ObjectKey,
        state: &TemplateState,
        template: Option<&'a ResourceTemplate>,
        demand: &DependentDemand,
        crd: Option<&CachedMetadata>,
    ) -> ReconcileContext<'a> {
        let namespace = self
            .templates
            .get_first_view(&api::NAMESPACE.build_key("", key.namespace()));
        let presence = match (template, state.binding()) {
            (Some(template), binding) => {
                let watch = self.watches.get_template_watch(template);
                TemplatePresence::Present {
                    template,
                    is_watch_synced: watch
                        .is_some_and(|watch| watch.state() == HubWatchState::Synced),
                    has_unsynced_inputs: self.is_catalog_unsynced(key)
                        || self.has_missing_view(state, template)
                        || binding.is_some_and(|binding| {
                            self.has_unbound_dependent(binding, demand)
                                || self.find_missing_override(binding).is_some()
                        }),
                }
            }
            (None, Some(binding)) => TemplatePresence::Absent {
                is_trusted: self.context.is_binding_trusted(&binding.spec),
                is_crd_deleted: self.is_crd_deleted(&binding.spec.resource.crd_uid),
                list_completeness: self.watches.compute_list_completeness(key.group_kind()),
            },
            (None, None) => TemplatePresence::NotFound,
        };
        ReconcileContext {
            presence,
            is_namespace_deleting: namespace.is_some_and(|namespace| namespace.is_deleting),
            is_crd_deleting: crd.is_some_and(|crd| crd.is_deleting),
        }
    }

    /// An empty `uid` stands for a built-in kind.
    fn is_crd_deleted(&self, uid: &str) -> bool {
        !uid.is_empty()
            && !self
                .metadata
                .iter_kind(api::CRD)
                .any(|(_, crd)| crd.uid == uid && !crd.is_deleting)
    }

    /// Whether an object that the expander of `key` reads may exist without being cached.
    fn is_catalog_unsynced(&self, key: &ObjectKey) -> bool {
        !get_input_kinds(key.group_kind())
            .iter()
            .all(|resource| self.watches.is_kind_synced(&resource.to_group_kind()))
    }

    /// Whether the watch of another `apiVersion` has not delivered `template` yet. That view may be
    /// the one to propagate.
    fn has_missing_view(&self, state: &TemplateState, template: &ResourceTemplate) -> bool {
        let bound_version = state
            .binding()
            .map(|binding| binding.spec.resource.object.api_version.as_str());
        self.watches
            .iter_versions(template.key.group_kind())
            .any(|(api_version, watch)| {
                let is_expected = match watch.state() {
                    HubWatchState::Starting | HubWatchState::Synced => true,
                    HubWatchState::Failed => [bound_version, template.source_version.as_deref()]
                        .contains(&Some(api_version)),
                    HubWatchState::NotServed => false,
                };
                is_expected && state.find_view(api_version).is_none()
            })
    }

    /// Whether a recorded dependent of `binding` may still exist, with no binding that lists its
    /// dependencies.
    fn has_unbound_dependent(&self, binding: &ResourceBinding, demand: &DependentDemand) -> bool {
        let mut former_dependents = binding
            .spec
            .required_by
            .iter()
            .filter(|dependent| !demand.dependents.contains(dependent));
        former_dependents.any(|dependent| {
            let key = dependent.to_key(&binding.metadata.namespace);
            match self.templates.get(&key) {
                Some(state) => state.binding().is_none() && state.has_template(),
                None => self.watches.has_unsynced_version(key.group_kind()),
            }
        })
    }
}

/// The override policies that matched the template of `binding` when it was last planned.
pub(super) fn iter_override_keys(binding: &ResourceBinding) -> impl Iterator<Item = ObjectKey> {
    (binding.spec.override_policies.iter())
        .map(|policy| policy.to_override_key(&binding.metadata.namespace))
}
