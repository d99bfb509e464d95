//! Turns a plan whose binding is stored into work for each member.

mod checkpoint_gate;

use std::collections::HashSet;
use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use ring::hmac;
use tokio::time::Instant;

use self::checkpoint_gate::CheckpointGate;
pub(crate) use self::checkpoint_gate::{CheckpointWrite, StoredCheckpoints};
use super::cache::HubCache;
use super::clusters::ClusterController;
use super::effect::{EffectQueue, HubEffect};
use super::event::HubEvent;
use super::template_store::TemplateStore;
use super::watches::HubWatchEvent;
use crate::api::binding::{BindingDependency, ResourceBinding, TemplateEdit};
use crate::api::object::{GroupKind, ObjectKey};
use crate::api::{self, selector};
use crate::propagation::plan::{EditSource, PropagationPlan, RenderGroup, ResourceTemplate};
use crate::propagation::status::{
    ClusterName, FleetIndex, MemberWork, PropagationStatus, WarningEvent,
};
use crate::propagation::sync::{
    self, BindingVersion, HubHistory, HubOrigin, ManifestSource, Work, WorkItem, WorkSpec,
    WriteGuard, WriteStamp,
};
use crate::runtime::queue::QueuePriority;

pub(crate) struct WorkDispatcher {
    hash_key: hmac::Key,
    /// The serial number of the latest work.
    serial: u64,
    /// The kinds for which a `RunByHub` warning was recorded.
    reported_kinds: HashSet<GroupKind>,
    fleet_index: Arc<FleetIndex>,
    /// Until this is set, the members have no deletion of this term that a restore could lose.
    has_dispatched_deletion: bool,
    pub(super) checkpoints: CheckpointGate,
}

impl WorkDispatcher {
    pub(crate) fn new(hash_key: hmac::Key) -> Self {
        Self {
            hash_key,
            serial: 0,
            reported_kinds: HashSet::new(),
            fleet_index: Arc::default(),
            has_dispatched_deletion: false,
            checkpoints: CheckpointGate::default(),
        }
    }

    /// Begins a leader term after the `stored` checkpoints. Must precede the first dispatch.
    pub(crate) fn begin_term(
        &mut self,
        stored: StoredCheckpoints,
        cache: &HubCache,
        now: Timestamp,
    ) {
        let cluster_uid = cache.context.hub_cluster_uid.as_deref();
        let origin = HubOrigin::new(&self.hash_key, cluster_uid.unwrap_or_default());
        let history = HubHistory::new(origin, stored.log.clone(), now);
        self.checkpoints.begin_term(history, stored);
    }

    /// Records whether `event` delivers a stored object that plans depend on. Bindings are derived
    /// from those.
    pub(crate) fn observe_event(&mut self, event: &HubEvent) {
        let is_stored_change = match event {
            HubEvent::WatchMessageReceived(message) => {
                !matches!(message.event, HubWatchEvent::Bindings(_))
            }
            HubEvent::RolloutRequestCompleted(_) | HubEvent::DatabaseTaskCompleted { .. } => true,
            _ => false,
        };
        if is_stored_change {
            self.checkpoints.record_stored_change();
        }
    }

    /// Sends each member its work if that changed, and returns the templates that the work depends
    /// on.
    ///
    /// `plan.binding` must be the stored binding of `key`. Takes `plan.scheduled` and
    /// `plan.expansion.warnings`.
    pub(crate) fn dispatch_work(
        &mut self,
        key: &ObjectKey,
        plan: &mut PropagationPlan,
        cache: &mut HubCache,
        clusters: &ClusterController,
        now: Instant,
        effects: &mut EffectQueue,
    ) -> Vec<ObjectKey> {
        let mut all_prerequisites = Vec::new();
        let Some(binding) = cache.templates.get_binding(key) else {
            return all_prerequisites;
        };
        let work_specs = sync::build_work_specs(plan, binding, &self.hash_key, |group| {
            let prerequisites = list_prerequisites(key, group, cache);
            all_prerequisites.extend_from_slice(&prerequisites);
            prerequisites
        });
        let previous = cache
            .templates
            .get(key)
            .and_then(|state| state.propagation());
        let template = cache.get_template(key);
        let last_edit = identify_last_edit(template, previous, binding, &self.hash_key);
        let revision = plan.compute_revision();
        let legacy_revision = plan.find_legacy_revision(&binding.status);
        let mut changes = MemberChanges::compute(work_specs, previous, clusters);
        // A write that a template edit causes is identified by that edit.
        let needs_checkpoint = match previous {
            Some(previous) => get_edit_hash(&previous.last_edit) == get_edit_hash(&last_edit),
            None => {
                !self.checkpoints.has_checkpoint_in_term()
                    && revision != binding.status.revision
                    && legacy_revision.is_none()
            }
        };
        let is_edit_revertible = (template.zip(last_edit.as_ref()))
            .zip(binding.status.last_edit.as_ref())
            .is_some_and(|((template, edit), stored)| template.is_edit_revertible(edit, stored));
        // The write of a checkpoint detects an etcd restore under this process.
        let get_version = |edit: &Option<TemplateEdit>| Some(edit.as_ref()?.resource_version);
        let is_version_regressed = previous
            .is_some_and(|previous| get_version(&last_edit) < get_version(&previous.last_edit));
        // A restore also brings back a binding that was deleted, with its status.
        let may_be_restored = previous.is_none()
            && self.has_dispatched_deletion
            && binding.status.last_edit.is_some();
        self.has_dispatched_deletion |= changes.has_new_deletions;
        if is_edit_revertible
            || is_version_regressed
            || may_be_restored
            || changes.has_new_deletions
            || (needs_checkpoint && changes.has_new_manifests)
        {
            self.checkpoints.require_checkpoint();
        }
        let mut write_guard = self.build_write_guard(template, last_edit.as_ref(), binding);
        write_guard.stamp.is_edit_checkpointed = is_edit_revertible;
        let binding_version = BindingVersion::from_binding(binding);
        let replaced_at_generation = binding.spec.resource.replaced_at;

        let Some(state) = cache.templates.get_mut(key) else {
            return all_prerequisites;
        };
        let previous = state.finish_reconcile_without_work().unwrap_or_default();
        self.serial += 1;
        let is_high_priority = state.priority() == QueuePriority::High;
        // Clusters with the same items share one `Work`.
        let mut new_works: HashMap<_, Arc<Work>> = HashMap::default();
        let mut member_works = Vec::with_capacity(changes.targets.len());
        for target in &mut changes.targets {
            let WorkSpec { items, suspension } = &mut target.spec;
            let previous_work = (target.previous_index).map(|index| &previous.member_works[index]);
            let unchanged = previous_work.filter(|_| target.has_same_items);
            let source = match write_guard.source {
                ManifestSource::DeletedTemplate => ManifestSource::DeletedTemplate,
                _ if suspension.is_some() => ManifestSource::PinnedRevision,
                source => source,
            };
            let reusable = unchanged.filter(|previous| {
                previous.work.binding_version == binding_version
                    && (previous
                        .work
                        .write_guard
                        .is_equivalent_to(&write_guard, source)
                        || !previous.may_have_newer_write())
            });
            let work = reusable
                .map(|previous| previous.work.clone())
                .unwrap_or_else(|| {
                    let work = new_works
                        .entry((Arc::as_ptr(items), source))
                        .or_insert_with(|| {
                            Arc::new(Work {
                                template: key.clone(),
                                serial: self.serial,
                                created_at: now.into(),
                                binding_version: binding_version.clone(),
                                replaced_at_generation,
                                write_guard: WriteGuard {
                                    source,
                                    ..write_guard.clone()
                                },
                                is_high_priority,
                                items: items.to_vec(),
                            })
                        });
                    effects.push(HubEffect::SetWork {
                        cluster: target.cluster.clone(),
                        template: key.clone(),
                        work: Some(work.clone()),
                    });
                    state.record_work_sent(now);
                    work.clone()
                });
            member_works.push(MemberWork {
                cluster: target.cluster.clone(),
                work,
                suspension: suspension.take(),
                unhealthy_since: unchanged.and_then(|previous| previous.unhealthy_since.clone()),
                status: previous_work.and_then(|previous| previous.status.clone()),
            });
        }
        for cluster in changes.removed_clusters {
            effects.push(HubEffect::SetWork {
                cluster,
                template: key.clone(),
                work: None,
            });
        }
        let fleet_index = (member_works.len() == cache.context.clusters.len()).then(|| {
            FleetIndex::update_shared(&mut self.fleet_index, &member_works);
            self.fleet_index.clone()
        });
        let propagation = PropagationStatus {
            binding_version,
            revision,
            legacy_revision,
            scheduled: std::mem::take(&mut plan.scheduled),
            last_edit,
            observed_inputs: None,
            member_works,
            fleet_index,
            warnings: std::mem::take(&mut plan.expansion.warnings),
            drain: previous.drain,
        };
        state.finish_dispatch(propagation, plan);
        if state.views().iter().any(|view| view.is_run_by_hub) {
            self.report_hub_workload(key, cache, now, effects);
        }
        all_prerequisites
    }

    /// `template` is `None` if it was deleted.
    fn build_write_guard(
        &self,
        template: Option<&ResourceTemplate>,
        last_edit: Option<&TemplateEdit>,
        binding: &ResourceBinding,
    ) -> WriteGuard {
        let spec = &binding.spec;
        let history = self.checkpoints.history().clone();
        let edit_time = last_edit.map(|edit| edit.time).unwrap_or_default();
        let approved_until_ms = spec.revert_approved_until.map(Timestamp::as_millisecond);
        let approval_time_ms = approved_until_ms.map_or(0, |time| time + 1);
        let replacement_hash = &spec.resource.replacement_hash;
        WriteGuard {
            stamp: WriteStamp {
                applied_at_ms: edit_time.as_millisecond().max(approval_time_ms),
                template_digest: WriteStamp::compute_template_digest(&binding.get_template_key()),
                template_version: last_edit.map_or(0, |edit| edit.resource_version),
                checkpoint: self.checkpoints.log().get_latest(),
                is_edit_checkpointed: false,
                origin: history.origin,
            },
            history,
            approved_until_ms,
            source: match template.map(ResourceTemplate::get_creation_time) {
                None => ManifestSource::DeletedTemplate,
                Some(created_at) if edit_time > created_at => ManifestSource::EditedTemplate,
                Some(_) => ManifestSource::CreatedTemplate,
            },
            is_binding_restored: spec.restored,
            allows_replacement: !replacement_hash.is_empty()
                && template
                    .is_some_and(|template| template.compute_content_hash() == *replacement_hash),
        }
    }

    /// Warns once per kind.
    fn report_hub_workload(
        &mut self,
        key: &ObjectKey,
        cache: &HubCache,
        now: Instant,
        effects: &mut EffectQueue,
    ) {
        if self.reported_kinds.insert(key.group_kind().clone()) {
            let message = "the hub's own controllers run this template and overwrite its status: \
                           use a dedicated API server for Pennant";
            tracing::warn!(template = %key, "{message}");
            let warning = WarningEvent {
                reason: "RunByHub".into(),
                message: message.into(),
            };
            effects.push_warning(cache.get_template(key), warning, now);
        }
    }
}

/// The difference between a template's dispatched work and its new work specs.
struct MemberChanges {
    /// Sorted by cluster.
    targets: Vec<MemberTarget>,
    /// The clusters that have work and no spec.
    removed_clusters: Vec<ClusterName>,
    /// Whether some cluster gets changed items, of which one applies a manifest.
    has_new_manifests: bool,
    /// The same for a deletion, which the member's deletion log identifies by its checkpoint.
    has_new_deletions: bool,
}

struct MemberTarget {
    cluster: ClusterName,
    spec: WorkSpec,
    /// The index of the cluster in the previous `member_works`.
    previous_index: Option<usize>,
    has_same_items: bool,
}

impl MemberChanges {
    /// Merges `specs` with the previous work. Both are sorted by cluster.
    fn compute(
        specs: Vec<(&str, WorkSpec)>,
        previous: Option<&PropagationStatus>,
        clusters: &ClusterController,
    ) -> Self {
        let member_works = previous.map_or(&[][..], |previous| &previous.member_works);
        let mut previous_works = member_works.iter().enumerate().peekable();
        let mut changes = Self {
            targets: Vec::with_capacity(specs.len()),
            removed_clusters: Vec::new(),
            has_new_manifests: false,
            has_new_deletions: false,
        };
        // Manifests can be large, so each pair of item lists is compared once.
        let mut comparisons = HashMap::default();
        for (name, spec) in specs {
            while let Some((_, removed)) =
                previous_works.next_if(|(_, work)| work.cluster.as_str() < name)
            {
                changes.removed_clusters.push(removed.cluster.clone());
            }
            let previous_work = previous_works.next_if(|(_, work)| *work.cluster == *name);
            let Some(cluster) = previous_work
                .map(|(_, member_work)| member_work.cluster.clone())
                .or_else(|| clusters.get_member_name(name))
            else {
                continue;
            };
            let has_same_items = previous_work.is_some_and(|(_, MemberWork { work, .. })| {
                *comparisons
                    .entry((Arc::as_ptr(work), Arc::as_ptr(&spec.items)))
                    .or_insert_with(|| work.items == *spec.items)
            });
            changes.has_new_manifests |=
                !has_same_items && spec.items.iter().any(WorkItem::is_apply);
            changes.has_new_deletions |=
                !has_same_items && spec.items.iter().any(WorkItem::is_deletion);
            changes.targets.push(MemberTarget {
                cluster,
                spec,
                previous_index: previous_work.map(|(index, _)| index),
                has_same_items,
            });
        }
        let remaining_clusters = previous_works.map(|(_, removed)| removed.cluster.clone());
        changes.removed_clusters.extend(remaining_clusters);
        changes
    }
}

/// The last edit of `template`, or the last recorded one if the template was deleted.
fn identify_last_edit(
    template: Option<&ResourceTemplate>,
    previous: Option<&PropagationStatus>,
    binding: &ResourceBinding,
    hash_key: &hmac::Key,
) -> Option<TemplateEdit> {
    let dispatched_edit = previous.and_then(|previous| previous.last_edit.as_ref());
    let previous_edit = (dispatched_edit.map(|edit| (edit, EditSource::Dispatch)))
        .or_else(|| Some((binding.status.last_edit.as_ref()?, EditSource::Binding)));
    let Some(template) = template else {
        return previous_edit.map(|(edit, _)| edit.clone());
    };
    let reported_time = previous.and_then(|previous| previous.find_newer_write_time(binding));
    let newer_write_at = reported_time.max(binding.status.newer_write_at);
    Some(template.identify_edit(previous_edit, newer_write_at, hash_key))
}

fn get_edit_hash(edit: &Option<TemplateEdit>) -> Option<&str> {
    edit.as_ref().map(|edit| edit.hash.as_str())
}

/// Removes the work of `key` from every member, which leaves the member objects unchanged.
pub(crate) fn remove_work(
    key: &ObjectKey,
    templates: &mut TemplateStore,
    effects: &mut EffectQueue,
) {
    let Some(state) = templates.get_mut(key) else {
        return;
    };
    for member_work in state
        .finish_reconcile_without_work()
        .into_iter()
        .flat_map(|propagation| propagation.member_works)
    {
        effects.push(HubEffect::SetWork {
            cluster: member_work.cluster,
            template: key.clone(),
            work: None,
        });
    }
    templates.remove_state_if_empty(key);
}

/// The templates that a member must have before the objects of `group`: their Namespace, CRD and
/// dependencies.
fn list_prerequisites(
    template: &ObjectKey,
    group: &RenderGroup,
    cache: &HubCache,
) -> Vec<ObjectKey> {
    let templates = &cache.templates;
    let mut keys = Vec::new();
    if let Some((key, state)) =
        templates.get_key_value(&api::NAMESPACE.build_key("", template.namespace()))
        && (state.binding().is_some() || state.views().iter().any(|view| view.is_auto_propagated()))
    {
        keys.push(key.clone());
    }
    keys.extend(
        cache
            .watches
            .resolve_crd_key(template)
            .filter(|crd| templates.get_binding(crd).is_some()),
    );
    for BindingDependency {
        object,
        label_selector,
        ..
    } in &group.dependencies
    {
        let key = object.to_key(template.namespace());
        if let Some(label_selector) = label_selector.as_ref().filter(|_| object.name.is_empty()) {
            let selected = templates
                .iter_kind(key.group_kind(), Some(key.namespace()))
                .filter_map(|(_, state)| state.views().first())
                .filter(|view| {
                    selector::matches_labels(label_selector, view.as_selector_target().labels)
                });
            keys.extend(selected.map(|view| view.key.clone()));
        } else if templates.get(&key).is_some() || !cache.watches.is_kind_synced(key.group_kind()) {
            keys.push(key);
        }
    }
    keys.retain(|key| key != template);
    keys
}
