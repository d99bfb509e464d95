//! Caches stored Rollouts, and finds the templates whose plans a new version affects.

use super::RolloutStore;
use super::undecodable::build_rollout_key;
use crate::api::object::ObjectKey;
use crate::api::rollout::{Rollout, RolloutStatus, SnapshotRef, TemplateList};
use crate::propagation::rollout::membership::{CachedRollout, TrackedTemplate};
use crate::propagation::rollout::pages::UnavailablePage;

impl RolloutStore {
    /// Replaces the page ids in the stored `rollout` by their lists.
    pub(crate) fn resolve_pages(&self, rollout: Rollout) -> Result<Rollout, UnavailablePage> {
        let root_key = rollout.get_root_key();
        let runtime = self
            .get_partition(&root_key)
            .and_then(|partition| partition.schedule.runtimes.get(&root_key));
        let unconfirmed = runtime.and_then(|runtime| runtime.unconfirmed_status.as_ref());
        let cached = self.get_rollout(&root_key).map(|cached| &cached.status);
        self.page_cache.decode_rollout(
            rollout,
            &Vec::from_iter(unconfirmed.into_iter().chain(cached)),
        )
    }

    /// Caches the stored `rollout`, whose pages are resolved. If its status is empty, the cached
    /// status is retained.
    pub(crate) fn load_rollout(&mut self, mut rollout: Rollout) {
        // The response to a write can arrive after a later version that cannot be decoded.
        let rollout_key = build_rollout_key(&rollout.metadata.namespace, &rollout.metadata.name);
        if self.undecodable_rollouts.contains_key(&rollout_key) {
            return;
        }
        let root_key = rollout.get_root_key();
        if root_key.namespace().is_empty() {
            for (namespace, _) in rollout
                .status
                .objects
                .iter()
                .filter_map(|object| object.name.split_once('/'))
            {
                self.merge_namespace(namespace);
            }
        }
        let partition_name = self.get_partition_name(root_key.namespace());
        let partition = self
            .partitions
            .entry(partition_name.to_owned())
            .or_default();
        let previous = partition.rollouts.remove(&root_key).unwrap_or_default();
        let is_status_unsaved =
            rollout.status.objects.is_empty() || rollout.metadata.resource_version.is_empty();
        if rollout.status.objects.is_empty() {
            rollout.status = RolloutStatus {
                write_error: rollout.status.write_error,
                ..previous.rollout.status.clone()
            };
        }
        let cached_rollout = CachedRollout {
            is_status_unsaved,
            ..CachedRollout::new(rollout, &previous)
        };
        let is_plan_affected = is_plan_affected(&previous, &cached_rollout);
        let has_state_change = previous.states != cached_rollout.states;
        let active_lists = list_active_revisions([&previous, &cached_rollout]);
        for template in &*cached_rollout.template_keys {
            let is_in_group = partition.is_in_group(&root_key, template);
            let owner = partition.roots_by_template.get(template);
            let is_owner_changed = owner != Some(&root_key);
            // A Rollout that is being deleted must not reclaim a template that moved to another
            // group.
            if !is_in_group && owner.is_some_and(|owner| partition.is_in_group(owner, template)) {
                continue;
            }
            let mut needs_plan = is_plan_affected;
            if let Some(tracked) = partition.templates.get_mut(template) {
                needs_plan = is_plan_affected
                    && (is_owner_changed || !is_independent_of_pins(tracked, &active_lists));
                tracked.is_dispatch_pending |= needs_plan;
                needs_plan |= has_state_change && tracked.has_removals;
                if is_in_group {
                    tracked.template.baseline = None;
                    tracked.template.is_created =
                        tracked.template.is_created && cached_rollout.is_newly_created(template);
                }
            }
            self.dirty_templates
                .extend(needs_plan.then(|| template.clone()));
            if is_owner_changed {
                partition
                    .roots_by_template
                    .insert(template.clone(), root_key.clone());
            }
        }
        let objects = &cached_rollout.rollout.status.objects;
        if previous.rollout.status.objects != *objects {
            for template in previous
                .template_keys
                .iter()
                .filter(|template| objects.find_index(template).is_none())
            {
                if partition.roots_by_template.get(template) == Some(&root_key) {
                    partition.roots_by_template.remove(template);
                }
                self.dirty_templates.push(template.clone());
            }
        }
        if let Some(runtime) = partition.schedule.runtimes.get_mut(&root_key) {
            runtime.retry_at = None;
        }
        partition.rollouts.insert(root_key.clone(), cached_rollout);
        if is_plan_affected {
            self.enqueue_regroup(root_key.namespace());
        }
        self.enqueue_root(root_key);
    }

    /// Records the deletion of a Rollout. If it is still needed, it stays active and is recreated.
    pub(crate) fn handle_rollout_deleted(&mut self, root_key: &ObjectKey) {
        if let Some(mut rollout) = self.get_rollout(root_key).cloned() {
            rollout.metadata.resource_version.clear();
            rollout.status.write_error.clear();
            self.load_rollout(rollout);
            self.enqueue_regroup(root_key.namespace());
        }
    }
}

/// Whether the gate can decide differently under `current` than under `previous`.
fn is_plan_affected(previous: &CachedRollout, current: &CachedRollout) -> bool {
    let [old, new] = [previous, current].map(|cached_rollout| &cached_rollout.rollout.status);
    let [old_lists, new_lists] =
        [old, new].map(|status| status.history.iter().map(|revision| &revision.objects));
    previous.pins != current.pins
        || previous.get_undo_target() != current.get_undo_target()
        || old.stable != new.stable
        || old.phase.has_stopped() != new.phase.has_stopped()
        || old.objects != new.objects
        || old.replica_distributions != new.replica_distributions
        || !old_lists.eq(new_lists)
}

/// The distinct lists of the revisions that a cluster can receive under either of `versions`. A
/// revision that is not stored is `None`.
fn list_active_revisions(versions: [&CachedRollout; 2]) -> Vec<Option<&TemplateList<SnapshotRef>>> {
    let mut lists = Vec::new();
    for version in versions {
        for number in version
            .active_revisions
            .iter()
            .copied()
            .chain(version.get_undo_target())
        {
            let list = version
                .rollout
                .status
                .find_revision(number)
                .map(|revision| &revision.objects);
            if !lists.contains(&list) {
                lists.push(list);
            }
        }
    }
    lists
}

/// Whether `tracked` has the same plan on each of the revisions in `active_lists`, as the templates
/// that an edit leaves unchanged do.
fn is_independent_of_pins(
    tracked: &TrackedTemplate,
    active_lists: &[Option<&TemplateList<SnapshotRef>>],
) -> bool {
    let latest = &tracked.template.latest;
    !tracked.has_removals
        && !tracked.template.is_deleted
        && active_lists.iter().all(|list| {
            list.and_then(|list| list.find_entry(&latest.template))
                .is_some_and(|entry| entry.snapshot == latest.id)
        })
}
