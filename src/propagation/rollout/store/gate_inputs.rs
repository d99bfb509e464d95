//! An owned copy of what the gate of one template reads, for a plan on another thread.

use super::RolloutStore;
use crate::api::object::ObjectKey;
use crate::propagation::plan::RenderGroup;
use crate::propagation::rollout::{RemovalGuard, RevisionGate};

/// The part of a [`RolloutStore`] and a [`RemovalGuard`] that concerns one template.
pub(crate) struct GateInputs {
    store: RolloutStore,
    removal_guard: RemovalGuard,
}

impl GateInputs {
    pub(crate) fn new(
        store: &RolloutStore,
        removal_guard: &RemovalGuard,
        template: &ObjectKey,
    ) -> Self {
        Self {
            store: store.copy_template_state(template),
            removal_guard: removal_guard.copy_template_state(template),
        }
    }

    pub(crate) fn store(&self) -> &RolloutStore {
        &self.store
    }

    /// `template` must be the one that was passed to [`Self::new`].
    pub(crate) fn build_gate<'a>(
        &'a self,
        template: &'a ObjectKey,
        get_dispatched_groups: &'a dyn Fn() -> Option<Vec<RenderGroup>>,
    ) -> RevisionGate<'a> {
        RevisionGate::new(
            &self.store,
            &self.removal_guard,
            template,
            get_dispatched_groups,
        )
    }
}

impl RolloutStore {
    /// A store with only `template`, its dependencies, its Rollout and their snapshots.
    fn copy_template_state(&self, template: &ObjectKey) -> Self {
        let mut store = Self::new(self.hash_key.clone());
        store.undecodable_rollouts = self.copy_undecodable_rollouts(template);
        store.snapshot_errors.clone_from(&self.snapshot_errors);
        let Some(source) = self.get_partition(template) else {
            return store;
        };
        let cached_rollout = source.get_rollout_by_template(template);
        let list_snapshots = |key: &ObjectKey| -> Vec<_> {
            let history = cached_rollout
                .iter()
                .flat_map(|cached| &cached.rollout.status.history);
            history
                .filter_map(|revision| self.snapshot_cache.get_by_revision(Some(revision), key))
                .collect()
        };
        let mut keys = vec![template.clone()];
        for snapshot in list_snapshots(template) {
            keys.extend(snapshot.list_dependencies());
        }
        keys.sort_unstable();
        keys.dedup();
        let partition = store
            .partitions
            .entry(template.namespace().to_owned())
            .or_default();
        for key in keys {
            for snapshot in list_snapshots(&key) {
                store
                    .snapshot_cache
                    .0
                    .insert(snapshot.id.clone(), snapshot.clone());
            }
            partition.templates.extend(
                source
                    .templates
                    .get(&key)
                    .map(|tracked| (key, tracked.clone())),
            );
        }
        let key = || template.clone();
        if let Some(root_key) = source.roots_by_template.get(template) {
            partition.roots_by_template.insert(key(), root_key.clone());
            partition
                .rollouts
                .extend(cached_rollout.map(|cached| (root_key.clone(), cached.clone())));
        }
        partition.dependencies.extend(
            source
                .dependencies
                .get(template)
                .map(|is_latest| (key(), *is_latest)),
        );
        partition.deleted_dependencies.extend(
            source
                .deleted_dependencies
                .get(template)
                .map(|time| (key(), *time)),
        );
        partition
            .ungated_templates
            .extend(source.ungated_templates.get(template).cloned());
        partition.write_errors.extend(
            source
                .write_errors
                .get(template)
                .map(|error| (key(), error.clone())),
        );
        store
    }
}
