//! The states of all objects on one member, with the `Work`s that refer to them.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::object_state::ObjectState;
use crate::api::object::{GroupKind, ObjectKey};
use crate::propagation::sync::{ObjectSyncStatus, Work, WorkItem};

/// A chunk fills one size class of the allocator. Unlike one `Vec`, chunks never move, and at most
/// one has unused capacity.
const CHUNK_SLOT_COUNT: usize = 4096 / size_of::<Option<ObjectState>>();

/// The index of an object's slot. It is reused once [`ObjectState::is_unused`], so a timer may
/// refer to another object than it did, which then gets a redundant reconcile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ObjectIndex(u32);

#[derive(Default)]
struct SlotArena {
    chunks: Vec<Box<[Option<ObjectState>]>>,
    free_indexes: Vec<ObjectIndex>,
    slot_count: u32,
}

impl SlotArena {
    fn get(&self, ObjectIndex(index): ObjectIndex) -> Option<&ObjectState> {
        self.chunks[index as usize / CHUNK_SLOT_COUNT][index as usize % CHUNK_SLOT_COUNT].as_ref()
    }

    fn get_slot_mut(&mut self, ObjectIndex(index): ObjectIndex) -> &mut Option<ObjectState> {
        &mut self.chunks[index as usize / CHUNK_SLOT_COUNT][index as usize % CHUNK_SLOT_COUNT]
    }

    fn insert_state(&mut self, state: ObjectState) -> ObjectIndex {
        let index = self.free_indexes.pop().unwrap_or_else(|| {
            if (self.slot_count as usize).is_multiple_of(CHUNK_SLOT_COUNT) {
                self.chunks
                    .push((0..CHUNK_SLOT_COUNT).map(|_| None).collect());
            }
            self.slot_count += 1;
            ObjectIndex(self.slot_count - 1)
        });
        *self.get_slot_mut(index) = Some(state);
        index
    }
}

#[derive(Default)]
pub(crate) struct ObjectStore {
    slots: SlotArena,
    /// By the hash of each state's key.
    indexes: HashTable<ObjectIndex>,
    hasher: RandomState,
    /// The objects to reconcile from the cache. Each has [`ObjectState::is_dirty`].
    dirty_indexes: Vec<ObjectIndex>,
    /// By template, each `Work` that has no item for the template itself, such as a database's.
    /// Any other `Work` is found through the state of the template's own key.
    expanded_works: HashMap<ObjectKey, Arc<Work>>,
}

impl ObjectStore {
    pub(crate) fn find_index(&self, key: &ObjectKey) -> Option<ObjectIndex> {
        let has_key = |index: &ObjectIndex| {
            self.slots
                .get(*index)
                .is_some_and(|state| state.key == *key)
        };
        self.indexes
            .find(self.hasher.hash_one(key), has_key)
            .copied()
    }

    /// Adds an empty state for `key`, which must have none.
    pub(crate) fn insert_state(&mut self, key: ObjectKey) -> ObjectIndex {
        let hash = self.hasher.hash_one(&key);
        let index = self.slots.insert_state(ObjectState::new(key));
        self.indexes.insert_unique(hash, index, |index| {
            let state = self.slots.get(*index);
            state.map_or(0, |state| self.hasher.hash_one(&state.key))
        });
        index
    }

    pub(crate) fn get(&self, key: &ObjectKey) -> Option<&ObjectState> {
        self.slots.get(self.find_index(key)?)
    }

    pub(crate) fn get_mut(&mut self, index: ObjectIndex) -> Option<&mut ObjectState> {
        self.slots.get_slot_mut(index).as_mut()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &ObjectState> {
        self.slots.chunks.iter().flatten().flatten()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut ObjectState> {
        self.slots.chunks.iter_mut().flatten().flatten()
    }

    pub(crate) fn iter_by_kind(&self, kind: &GroupKind) -> impl Iterator<Item = &ObjectState> {
        self.iter()
            .filter(move |state| state.key.group_kind() == kind)
    }

    /// Removes a state until [`Self::restore_state`], to mutate it while others are read. No state
    /// may be inserted meanwhile.
    pub(crate) fn take_state(&mut self, index: ObjectIndex) -> Option<ObjectState> {
        self.slots.get_slot_mut(index).take()
    }

    /// Reinserts `state`, or frees its slot if it is unused.
    pub(crate) fn restore_state(&mut self, index: ObjectIndex, state: ObjectState) {
        if !state.is_unused() {
            *self.slots.get_slot_mut(index) = Some(state);
            return;
        }
        let hash = self.hasher.hash_one(&state.key);
        if let Ok(entry) = self.indexes.find_entry(hash, |other| *other == index) {
            entry.remove();
        }
        self.slots.free_indexes.push(index);
    }

    pub(crate) fn mark_dirty(&mut self, index: ObjectIndex) {
        if let Some(state) = self.get_mut(index)
            && !std::mem::replace(&mut state.is_dirty, true)
        {
            self.dirty_indexes.push(index);
        }
    }

    /// Calls `update` for each object of `kind`, and marks it as dirty.
    pub(crate) fn update_kind(
        &mut self,
        kind: &GroupKind,
        mut update: impl FnMut(&mut ObjectState),
    ) {
        for index in (0..self.slots.slot_count).map(ObjectIndex) {
            if let Some(state) = self.get_mut(index)
                && state.key.group_kind() == kind
            {
                update(state);
                self.mark_dirty(index);
            }
        }
    }

    /// Removes the dirty objects, in the order in which they were marked.
    pub(crate) fn take_dirty_indexes(&mut self) -> Vec<ObjectIndex> {
        let indexes = std::mem::take(&mut self.dirty_indexes);
        for index in &indexes {
            if let Some(state) = self.get_mut(*index) {
                state.is_dirty = false;
            }
        }
        indexes
    }

    pub(crate) fn has_dirty_objects(&self) -> bool {
        !self.dirty_indexes.is_empty()
    }

    pub(crate) fn get_work(&self, template: &ObjectKey) -> Option<&Arc<Work>> {
        self.expanded_works
            .get(template)
            .or_else(|| Some(&self.get(template)?.find_desired_object(template)?.work))
    }

    /// The templates whose `Work` has any items, with duplicates.
    pub(crate) fn iter_templates(&self) -> impl Iterator<Item = &ObjectKey> {
        self.iter().flat_map(ObjectState::iter_templates)
    }

    /// Replaces or withdraws the `Work` of `template`, and marks its old and new items as dirty.
    pub(crate) fn replace_work(&mut self, template: &ObjectKey, work: Option<Arc<Work>>) {
        let previous_work = self.get_work(template).cloned();
        self.expanded_works.remove(template);
        let items = work.as_ref().map_or(&[][..], |work| &work.items);
        let has_item = |key: &ObjectKey| items.iter().any(|item| item.key == *key);
        for previous_item in previous_work.iter().flat_map(|work| &work.items) {
            if !has_item(&previous_item.key)
                && let Some(index) = self.find_index(&previous_item.key)
                && let Some(state) = self.get_mut(index)
            {
                state.remove_desired_object(template);
                self.mark_dirty(index);
            }
        }
        let Some(work) = &work else {
            return;
        };
        for (item_index, item) in items.iter().enumerate() {
            let index = self
                .find_index(&item.key)
                .unwrap_or_else(|| self.insert_state(item.key.clone()));
            if let Some(state) = self.get_mut(index) {
                state.set_desired_object(work.clone(), item_index);
            }
            self.mark_dirty(index);
        }
        if !has_item(template) {
            self.expanded_works.insert(template.clone(), work.clone());
        }
    }

    /// The status of each item of `work`; `None` until all have one.
    pub(crate) fn collect_statuses(
        &self,
        work: &Work,
    ) -> Option<Box<[(ObjectKey, ObjectSyncStatus)]>> {
        let get_status = |WorkItem { key, .. }: &WorkItem| {
            let state = self.get(key)?;
            let status = state
                .find_desired_object(&work.template)?
                .status
                .as_deref()?
                .clone();
            let observed_status = state
                .live
                .as_ref()
                .and_then(|live| live.observed_status.clone());
            Some((
                key.clone(),
                ObjectSyncStatus {
                    observed_status,
                    ..status
                },
            ))
        };
        work.items.iter().map(get_status).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;
    use crate::api::CONFIG_MAP;
    use crate::propagation::sync::{BindingVersion, DesiredState};

    fn build_key(name: &str) -> ObjectKey {
        CONFIG_MAP.build_key("shop", name)
    }

    fn build_work(serial: u64, objects: &[&str]) -> Option<Arc<Work>> {
        let build_item = |name: &&str| WorkItem {
            key: build_key(name),
            api_version: "v1".into(),
            desired_state: DesiredState::Suspend,
        };
        Some(Arc::new(Work {
            template: build_key("template"),
            serial,
            created_at: Instant::now(),
            binding_version: BindingVersion::default(),
            replaced_at_generation: 0,
            is_high_priority: false,
            write_guard: Default::default(),
            items: objects.iter().map(build_item).collect(),
        }))
    }

    #[test]
    fn replace_work_keeps_request_time_for_unchanged_item() {
        let mut store = ObjectStore::default();
        let started_at = Instant::now();
        let request_times = [
            (0, DesiredState::Suspend),
            (4, DesiredState::Suspend),
            (9, DesiredState::Suspend),
            (12, DesiredState::Delete),
        ]
        .map(|(seconds, desired_state)| {
            let mut work = Arc::into_inner(build_work(seconds, &["a"]).unwrap()).unwrap();
            work.created_at = started_at + Duration::from_secs(seconds);
            work.items[0].desired_state = desired_state;
            store.replace_work(&build_key("template"), Some(work.into()));
            (store.get(&build_key("a")).unwrap().desired_objects[0]
                .get_request_time()
                .into_std()
                - started_at)
                .as_secs()
        });
        assert_eq!(request_times, [0, 0, 0, 12]);
    }

    #[test]
    fn get_work_returns_latest_work_with_or_without_template_item() {
        let mut store = ObjectStore::default();
        let template = build_key("template");
        let history: [&[&str]; 5] = [&["template"], &["a", "b"], &["b", "template"], &[], &["a"]];
        for (serial, objects) in (1..).zip(history) {
            store.replace_work(&template, build_work(serial, objects));
            assert_eq!(store.get_work(&template).unwrap().serial, serial);
            let mut desired_names: Vec<_> = store
                .iter()
                .filter(|state| !state.desired_objects.is_empty())
                .map(|state| state.key.name())
                .collect();
            desired_names.sort_unstable();
            assert_eq!(desired_names, objects);
        }
        store.take_dirty_indexes();
        store.replace_work(&template, None);
        let expected_index = store.find_index(&build_key("a")).unwrap();
        assert_eq!(store.take_dirty_indexes(), [expected_index]);
        assert!(store.get_work(&template).is_none());
    }

    #[test]
    fn store_reuses_slots_of_unused_objects() {
        let mut store = ObjectStore::default();
        for round in 0..5 {
            let names: Vec<_> = (0..100).map(|index| format!("{round}-{index}")).collect();
            let names: Vec<_> = names.iter().map(String::as_str).collect();
            store.replace_work(&build_key("template"), build_work(round, &names));
            for index in store.take_dirty_indexes() {
                let state = store.take_state(index).unwrap();
                store.restore_state(index, state);
            }
            assert_eq!((store.iter().count(), store.indexes.len()), (100, 100));
            for name in names {
                assert_eq!(store.get(&build_key(name)).unwrap().key.name(), name);
            }
        }
        assert_eq!(store.slots.slot_count, 200);
    }
}
