//! Tracks which snapshots and pages are stored in Secrets, and which are no longer referenced.

use std::sync::Arc;

use foldhash::HashSet;

use super::RolloutStore;
use crate::api::object::ObjectKey;
use crate::api::rollout::RolloutStatus;
use crate::propagation::rollout::pages::{ListPage, is_page_id, iter_page_ids};
use crate::propagation::rollout::snapshot::RenderSnapshot;

impl RolloutStore {
    /// Caches `snapshot`, whose Secrets exist.
    pub(crate) fn insert_stored_snapshot(&mut self, snapshot: Arc<RenderSnapshot>) {
        let template = snapshot.template.clone();
        self.stored_ids.insert(snapshot.id.clone());
        let was_undecodable = self.snapshot_errors.remove(&snapshot.id).is_some();
        let is_new = self
            .snapshot_cache
            .0
            .insert(snapshot.id.clone(), snapshot)
            .is_none();
        if (is_new || was_undecodable) && self.get_root_key(&template).is_some() {
            self.enqueue_regroup(template.namespace());
            self.dirty_templates.push(template);
        }
    }

    /// Caches `page`, whose Secrets exist.
    pub(crate) fn insert_stored_page(&mut self, page: Arc<ListPage>) {
        self.stored_ids.insert(page.id.clone());
        self.page_cache.0.insert(page.id.clone(), page);
    }

    /// Records that the Secrets of snapshot `id` exist, and cannot be decoded because of `cause`.
    pub(crate) fn record_snapshot_error(&mut self, id: &str, cause: impl std::fmt::Display) {
        let message = format!("cannot decode the Secrets of rollout snapshot {id}: {cause}");
        self.snapshot_errors.insert(id.to_owned(), message);
    }

    /// The decode error of a snapshot of `template` in an active revision.
    pub(in crate::propagation::rollout) fn find_snapshot_error(
        &self,
        template: &ObjectKey,
    ) -> Option<&str> {
        let cached_rollout = self
            .get_partition(template)?
            .get_rollout_by_template(template)?;
        let status = &cached_rollout.rollout.status;
        cached_rollout.active_revisions.iter().find_map(|number| {
            let id = &status
                .find_revision(*number)?
                .objects
                .find_entry(template)?
                .snapshot;
            self.snapshot_errors.get(id).map(String::as_str)
        })
    }

    /// The ids of the snapshots and pages that are stored in Secrets.
    pub(crate) fn stored_ids(&self) -> &HashSet<String> {
        &self.stored_ids
    }

    /// Records that a Secret of the snapshot or page `id` was deleted. If that is referenced, it is
    /// stored again.
    pub(crate) fn handle_secret_deleted(&mut self, id: &str) {
        if self.snapshot_errors.remove(id).is_some() {
            self.replan_untracked_templates();
        }
        if !self.stored_ids.remove(id) {
            return;
        }
        self.deletion_count += 1;
        // A standby never evicts, and its leader stores a referenced snapshot again.
        let is_standby = self.first_reconcile_at.is_none();
        if let Some(template) = self
            .snapshot_cache
            .0
            .get(id)
            .map(|snapshot| snapshot.template.clone())
        {
            self.enqueue_rollout(&template);
            if is_standby {
                self.snapshot_cache.0.remove(id);
            }
            return;
        }
        let enqueued_count = self
            .enqueue_matching_rollouts(|status| iter_page_ids(status).any(|page_id| page_id == id));
        if is_standby && enqueued_count == 0 {
            self.page_cache.0.remove(id);
        }
    }

    /// Ends the suspensions of [`Self::find_snapshot_error`].
    fn replan_untracked_templates(&mut self) {
        for partition in self.partitions.values() {
            let listed = partition.roots_by_template.keys();
            self.dirty_templates.extend(
                listed
                    .filter(|key| !partition.templates.contains_key(*key))
                    .cloned(),
            );
        }
    }

    /// Evicts the snapshots and pages that no Rollout references. Returns the ids whose Secrets must
    /// be deleted, which include the unreferenced ones of `incomplete_ids`. Report each of them to
    /// [`Self::finish_secret_deletion`].
    pub(crate) fn evict_unreferenced_secrets<'a>(
        &mut self,
        incomplete_ids: impl Iterator<Item = &'a String>,
    ) -> Vec<String> {
        let referenced_ids = self.collect_referenced_ids();
        let snapshot_ids = self.snapshot_cache.0.iter().filter(|(id, snapshot)| {
            !referenced_ids.contains(id.as_str())
                && self.find_decode_error(&snapshot.template).is_none()
        });
        // Without its index, any page can be one of an undecodable Rollout.
        let has_missing_index = self
            .iter_undecodable_ids()
            .any(|id| is_page_id(id) && !self.page_cache.0.contains_key(id));
        let page_ids = self
            .page_cache
            .0
            .keys()
            .filter(|id| !has_missing_index && !referenced_ids.contains(id.as_str()));
        let mut ids: Vec<String> = snapshot_ids
            .map(|(id, _)| id)
            .chain(page_ids)
            .cloned()
            .collect();
        let has_paged_undecodable = self.iter_undecodable_ids().any(is_page_id);
        let incomplete_ids: Vec<String> = incomplete_ids
            .filter(|id| {
                !has_paged_undecodable
                    && !referenced_ids.contains(id.as_str())
                    && !self.stored_ids.contains(*id)
            })
            .cloned()
            .collect();
        ids.retain(|id| {
            self.snapshot_cache.0.remove(id);
            self.page_cache.0.remove(id);
            self.stored_ids.remove(id)
        });
        ids.extend(incomplete_ids);
        ids.retain(|id| self.deleting_ids.insert(id.clone()));
        ids
    }

    /// Records that the request to delete the Secrets of `id` has ended.
    pub(crate) fn finish_secret_deletion(&mut self, id: &str) {
        self.deleting_ids.remove(id);
    }

    fn collect_referenced_ids(&self) -> HashSet<&str> {
        let mut ids = HashSet::default();
        for partition in self.partitions.values() {
            let stored = partition
                .rollouts
                .values()
                .map(|cached_rollout| &cached_rollout.rollout.status);
            let unconfirmed = partition
                .schedule
                .runtimes
                .values()
                .filter_map(|runtime| runtime.unconfirmed_status.as_ref());
            for status in stored.chain(unconfirmed) {
                ids.extend(iter_snapshot_ids(status).chain(iter_page_ids(status)));
            }
            let latest = partition
                .templates
                .values()
                .flat_map(|tracked| tracked.template.iter_snapshots());
            ids.extend(latest.map(|snapshot| snapshot.id.as_str()));
        }
        for id in self.iter_undecodable_ids() {
            ids.insert(id);
            ids.extend(
                self.page_cache
                    .0
                    .get(id)
                    .iter()
                    .flat_map(|page| &page.leaf_ids)
                    .map(String::as_str),
            );
        }
        ids
    }
}

/// The ids of the snapshots in `status.history`, except for most repetitions.
pub(super) fn iter_snapshot_ids(status: &RolloutStatus) -> impl Iterator<Item = &str> {
    let mut previous_entries: &[Arc<_>] = &[];
    status.history.iter().flat_map(move |revision| {
        let entries = revision.objects.entries();
        let previous = std::mem::replace(&mut previous_entries, entries);
        entries
            .iter()
            .enumerate()
            .filter(move |(index, entry)| {
                previous
                    .get(*index)
                    .is_none_or(|other| !Arc::ptr_eq(entry, other))
            })
            .map(|(_, entry)| entry.snapshot.as_str())
    })
}
