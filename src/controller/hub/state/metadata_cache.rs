//! Metadata of the objects that configure the hub: Clusters, policies, interpreters and CRDs.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::api::KnownResource;
use crate::api::object::{ObjectExt, ObjectKey, compute_digest};

pub(crate) struct CachedMetadata {
    pub(crate) uid: String,
    pub(crate) resource_version: u64,
    pub(crate) generation: i64,
    pub(crate) is_deleting: bool,
    /// The size of everything that users edit.
    pub(crate) content_bytes: usize,
    /// A digest of the same.
    content_hash: String,
}

/// What differs between an object and its cached version.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum UpdateKind {
    /// The object is new, its spec, labels or annotations changed, or its deletion began.
    Edit,
    StatusOnly,
}

#[derive(Default)]
pub(crate) struct MetadataCache(BTreeMap<ObjectKey, CachedMetadata>);

impl MetadataCache {
    pub(crate) fn get(&self, key: &ObjectKey) -> Option<&CachedMetadata> {
        self.0.get(key)
    }

    pub(crate) fn iter_kind(
        &self,
        resource: KnownResource,
    ) -> impl Iterator<Item = (&ObjectKey, &CachedMetadata)> {
        self.0
            .range(resource.build_key("", "")..)
            .take_while(move |(key, _)| resource.matches_key(key))
    }

    pub(crate) fn iter_namespace_keys(
        &self,
        resource: KnownResource,
        namespace: &str,
    ) -> impl Iterator<Item = &ObjectKey> {
        let entries = self.0.range(resource.build_key(namespace, "")..);
        entries
            .map(|(key, _)| key)
            .take_while(move |key| resource.matches_key(key) && key.namespace() == namespace)
    }

    pub(crate) fn insert(&mut self, key: ObjectKey, object: &Value) -> UpdateKind {
        let metadata = &object["metadata"];
        let is_deleting = !metadata["deletionTimestamp"].is_null();
        let content = json!([
            metadata["uid"],
            metadata["generation"],
            metadata["labels"],
            metadata["annotations"],
            object["spec"],
            is_deleting
        ]);
        let content = content.to_string();
        let content_hash = compute_digest(&content);
        let is_edited = self
            .get(&key)
            .is_none_or(|cached| cached.content_hash != content_hash);
        let cached = CachedMetadata {
            uid: object.get_metadata_field("uid").to_owned(),
            resource_version: object.resource_version(),
            generation: object.generation(),
            is_deleting,
            content_bytes: content.len(),
            content_hash,
        };
        self.0.insert(key, cached);
        if is_edited {
            UpdateKind::Edit
        } else {
            UpdateKind::StatusOnly
        }
    }

    pub(crate) fn remove(&mut self, key: &ObjectKey) {
        self.0.remove(key);
    }
}
