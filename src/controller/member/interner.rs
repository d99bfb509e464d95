//! Deduplicates the values that are equal across members.

use std::hash::Hash;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use dashmap::{DashMap, DashSet};
use foldhash::quality::RandomState;

use crate::api::health::ObservedStatus;
use crate::api::object::ObjectKey;
use crate::propagation::sync::{
    DecodeCache, LiveObject, ObjectSyncStatus, OwnershipMetadata, SharedMetadata, WorkStatus,
};

const MIN_SWEEP_THRESHOLD: usize = 64;
/// Members report a change at about the same time, so only recent values are reused.
const MAX_MEMOIZED_VALUES: usize = 7000;

#[derive(Default)]
pub(crate) struct Interners {
    pub(crate) work_statuses: Interner<Arc<WorkStatus>>,
    pub(crate) sync_statuses: Interner<Arc<ObjectSyncStatus>>,
    observed_statuses: Interner<Arc<ObservedStatus>>,
    keys: Interner<ObjectKey>,
    ownership_metadata: Interner<Arc<OwnershipMetadata>>,
    recent_metadata: MemoTable<SharedMetadata>,
    recent_statuses: MemoTable<Arc<ObservedStatus>>,
}

impl Interners {
    pub(crate) fn intern_live_object(&self, live: LiveObject) -> LiveObject {
        LiveObject {
            ownership: self.ownership_metadata.intern_value(live.ownership),
            observed_status: live
                .observed_status
                .map(|status| self.observed_statuses.intern_value(status)),
            ..live
        }
    }
}

impl DecodeCache for Interners {
    fn get_or_build_metadata(
        &self,
        digest: NonZeroU64,
        build: impl FnOnce() -> SharedMetadata,
    ) -> SharedMetadata {
        self.recent_metadata.get_or_build_value(digest, || {
            let (key, ownership) = build();
            (
                self.keys.intern_value(key),
                self.ownership_metadata.intern_value(ownership),
            )
        })
    }

    fn get_or_build_status(
        &self,
        digest: Option<NonZeroU64>,
        build: impl FnOnce() -> ObservedStatus,
    ) -> Arc<ObservedStatus> {
        let build_interned = || self.observed_statuses.intern_value(Arc::new(build()));
        match digest {
            Some(digest) => self
                .recent_statuses
                .get_or_build_value(digest, build_interned),
            None => build_interned(),
        }
    }
}

/// Values by a digest of their input. It is cleared when it has [`MAX_MEMOIZED_VALUES`].
struct MemoTable<T> {
    values: DashMap<NonZeroU64, T, RandomState>,
    insertion_count: AtomicUsize,
}

impl<T> Default for MemoTable<T> {
    fn default() -> Self {
        Self {
            values: DashMap::default(),
            insertion_count: AtomicUsize::default(),
        }
    }
}

impl<T: Clone> MemoTable<T> {
    fn get_or_build_value(&self, digest: NonZeroU64, build: impl FnOnce() -> T) -> T {
        if let Some(value) = self.values.get(&digest) {
            return value.clone();
        }
        let value = build();
        let insertion_count = self.insertion_count.fetch_add(1, Ordering::Relaxed);
        if insertion_count.is_multiple_of(MAX_MEMOIZED_VALUES) {
            self.values.clear();
        }
        self.values.insert(digest, value.clone());
        value
    }
}

/// A reference-counted pointer.
pub(crate) trait RefCounted: Clone + Eq + Hash {
    fn is_shared(&self) -> bool;
}

impl<T: ?Sized + Eq + Hash> RefCounted for Arc<T> {
    fn is_shared(&self) -> bool {
        Arc::strong_count(self) > 1
    }
}

impl RefCounted for ObjectKey {
    fn is_shared(&self) -> bool {
        ObjectKey::is_shared(self)
    }
}

pub(crate) struct Interner<T> {
    values: DashSet<T, RandomState>,
    /// The size at which values with no other reference are dropped.
    sweep_threshold: AtomicUsize,
}

impl<T: RefCounted> Default for Interner<T> {
    fn default() -> Self {
        Self {
            values: DashSet::default(),
            sweep_threshold: MIN_SWEEP_THRESHOLD.into(),
        }
    }
}

impl<T: RefCounted> Interner<T> {
    pub(crate) fn intern_value(&self, value: T) -> T {
        if let Some(interned) = self.values.get(&value) {
            return interned.clone();
        }
        if self.values.len() >= self.sweep_threshold.load(Ordering::Relaxed) {
            self.values.retain(T::is_shared);
            self.sweep_threshold.store(
                self.values.len() * 2 + MIN_SWEEP_THRESHOLD,
                Ordering::Relaxed,
            );
        }
        self.values.insert(value.clone());
        value
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::propagation::interpreter::InterpreterRegistry;

    #[test]
    fn cached_decode_equals_uncached_decode_after_any_change() {
        let interners = Interners::default();
        let interpreters = InterpreterRegistry::default();
        let annotate = |name: &str, value| json!({"metadata": {"annotations": {name: value}}});
        let add_entry = |entry| json!({"metadata": {"managedFields": [entry]}});
        let mut object = json!({});
        for patch in [
            json!({"metadata": {"name": "a"}}),
            json!({"metadata": {"name": "b"}}),
            json!({"metadata": {"namespace": "shop"}}),
            annotate("pennant.dev/hash", "1"),
            annotate("pennant.dev/binding", "uid/1"),
            annotate("pennant.dev/retained-replicas", "true"),
            add_entry(json!({"manager": "hpa", "subresource": "scale"})),
            add_entry(json!({"manager": "pennant", "operation": "Apply", "fieldsV1": {"f:a": {}}})),
            json!({"metadata": {"deletionTimestamp": "now"}}),
            json!({"metadata": {"finalizers": ["a"]}}),
            json!({"status": {"observedGeneration": 1}}),
            json!({"spec": {"replicas": 0}}),
            json!({"metadata": {"generation": 2}}),
        ] {
            json_patch::merge(&mut object, &patch);
            let json = object.to_string();
            let rules = Some(&interpreters);
            let expected = LiveObject::from_json(&json, "apps/v1", "Deployment", rules).unwrap();
            let actual =
                LiveObject::from_json_with_cache(&json, "apps/v1", "Deployment", rules, &interners)
                    .unwrap();
            assert_eq!(
                (actual.key, actual.ownership, actual.observed_status),
                (expected.key, expected.ownership, expected.observed_status)
            );
        }
    }

    #[test]
    fn interner_keeps_referenced_values_and_evicts_unreferenced_values() {
        let interner = Interner::default();
        let referenced = interner.intern_value(Arc::new(0));
        for value in 1..10_000 {
            interner.intern_value(Arc::new(value));
        }
        assert!(Arc::ptr_eq(
            &referenced,
            &interner.intern_value(Arc::new(0))
        ));
        assert!(interner.values.len() < MIN_SWEEP_THRESHOLD * 2);
    }
}
