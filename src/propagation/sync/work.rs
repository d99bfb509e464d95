//! The desired state of one template on one member, and its status. Neither is stored.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use ring::hmac;
use serde_json::Value;

use super::retain::record_pull_secrets;
use super::write_stamp::{WriteGuard, WriteStamp};
use crate::api::application::is_application_key;
use crate::api::binding::{ResourceBinding, SyncState};
use crate::api::health::ObservedStatus;
use crate::api::object::{ObjectKey, set_metadata_entry};
use crate::api::{self, labels};
use crate::propagation::plan::RenderedManifest;

const MANIFEST_HASH_BYTES: usize = 12;

/// The desired state of one template on one member. It replaces that template's previous `Work`.
#[derive(Debug)]
pub(crate) struct Work {
    /// The key of the resource template.
    pub(crate) template: ObjectKey,
    /// Identifies this `Work` in a [`WorkStatus`].
    pub(crate) serial: u64,
    /// When the hub dispatched it.
    pub(crate) created_at: Instant,
    /// The stored binding that authorizes the writes.
    pub(crate) binding_version: BindingVersion,
    /// The binding's generation when the template was last deleted and recreated.
    pub(crate) replaced_at_generation: i64,
    /// Decides which member objects may be overwritten.
    pub(crate) write_guard: WriteGuard,
    /// Whether its requests precede those of bulk changes.
    pub(crate) is_high_priority: bool,
    /// One per object.
    pub(crate) items: Vec<WorkItem>,
}

impl Work {
    /// A copy of this work that has `items`.
    pub(super) fn replace_items(&self, items: Vec<WorkItem>) -> Self {
        Self {
            template: self.template.clone(),
            binding_version: self.binding_version.clone(),
            write_guard: self.write_guard.clone(),
            items,
            ..*self
        }
    }

    /// Whether an error about `key` can quote a secret value, although `key` is not a Secret.
    pub(crate) fn is_sensitive_object(&self, key: &ObjectKey) -> bool {
        if is_application_key(&self.template) {
            let mut manifests = self.items.iter().filter_map(WorkItem::get_manifest);
            return !api::SECRET.matches_key(key)
                && manifests.any(|manifest| {
                    manifest.rendered.has_sensitive_annotation && manifest.rendered.key == *key
                });
        }
        // A database's manifest is not examined: a deletion has none, and an error can quote the
        // previous version.
        api::CONFIG_MAP.matches_key(key) && api::DATABASE.matches_key(&self.template)
    }
}

/// One object of a [`Work`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WorkItem {
    /// The key of the member object.
    pub(crate) key: ObjectKey,
    /// Group and version.
    pub(crate) api_version: String,
    /// The state to converge to.
    pub(crate) desired_state: DesiredState,
}

impl WorkItem {
    /// Whether the desired state is [`DesiredState::Apply`].
    pub(crate) fn is_apply(&self) -> bool {
        self.get_manifest().is_some()
    }

    /// Whether the object is deleted, at once or after the deletion hooks.
    pub(crate) fn is_deletion(&self) -> bool {
        matches!(
            self.desired_state,
            DesiredState::Delete | DesiredState::DeleteAfterHooks(_)
        )
    }

    /// The manifest to apply, if any.
    pub(crate) fn get_manifest(&self) -> Option<&Arc<HashedManifest>> {
        match &self.desired_state {
            DesiredState::Apply { manifest, .. } => Some(manifest),
            _ => None,
        }
    }
}

/// The desired state of a member object.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum DesiredState {
    /// The object matches a manifest.
    Apply {
        /// The rendered manifest.
        manifest: Arc<HashedManifest>,
        /// Objects that must be applied first.
        prerequisites: Vec<ObjectKey>,
        /// If set, a missing object is not created, and has this state and message.
        creation_blocker: Option<(SyncState, &'static str)>,
    },
    /// The object is watched but not written.
    Suspend,
    /// The object is not written, and is reported as orphaned.
    Orphan,
    /// The object is deleted.
    Delete,
    /// The object is a deletion hook or the release record of an application. Its release applies
    /// this manifest when that is due, and finally deletes the object.
    DeleteAfterHooks(Arc<HashedManifest>),
    /// The object's ownership metadata is removed.
    Release,
}

/// One generation of one binding. A member object's annotation has the version of its last write.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct BindingVersion {
    /// The binding's UID.
    pub(crate) uid: Arc<str>,
    /// The binding's generation.
    pub(crate) generation: i64,
}

impl BindingVersion {
    /// The version of a stored `binding`.
    pub(crate) fn from_binding(binding: &ResourceBinding) -> Self {
        Self {
            uid: binding.metadata.uid.as_str().into(),
            generation: binding.metadata.generation,
        }
    }

    /// Parses `UID/GENERATION`.
    pub(crate) fn from_annotation(annotation: &str) -> Option<Self> {
        let (uid, generation) = annotation.split_once('/')?;
        Some(Self {
            uid: uid.into(),
            generation: generation.parse().ok()?,
        })
    }

    /// Whether `other` is this or an earlier generation of the same binding. After an etcd restore,
    /// the binding's pending removals must not apply to objects written by later generations.
    pub(crate) fn includes_version(&self, other: &Self) -> bool {
        self.uid == other.uid && self.generation >= other.generation
    }
}

impl fmt::Display for BindingVersion {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.uid, self.generation)
    }
}

/// A rendered manifest, with the hash by which an up-to-date member object is skipped.
#[derive(Debug, PartialEq)]
pub struct HashedManifest {
    /// The manifest.
    pub(crate) rendered: Arc<RenderedManifest>,
    /// An HMAC, so that it discloses nothing about a Secret, followed by `/REPLICAS` if set.
    pub hash: Arc<str>,
}

impl HashedManifest {
    /// Hashes `rendered` with the hub's `key`.
    pub fn new(rendered: Arc<RenderedManifest>, key: &hmac::Key) -> Self {
        let signature = hmac::sign(key, rendered.json().as_bytes());
        let mut hash = hex::encode(&signature.as_ref()[..MANIFEST_HASH_BYTES]);
        if let Some(replicas) = rendered.replicas {
            hash += &format!("/{replicas}");
        }
        Self {
            rendered,
            hash: hash.into(),
        }
    }

    /// Whether the replica count differs from that in `other_hash`, unless that is empty.
    pub(crate) fn has_different_replicas(&self, other_hash: &str) -> bool {
        !other_hash.is_empty() && other_hash.split('/').nth(1) != self.hash.split('/').nth(1)
    }

    /// Adds the hub's label and annotations to `object`, which is derived from this manifest.
    pub(crate) fn add_ownership_metadata(
        &self,
        mut object: Value,
        hub_id: &str,
        work: &Work,
    ) -> Value {
        record_pull_secrets(&mut object, || self.rendered.parse_object());
        set_metadata_entry(&mut object, "labels", labels::HUB, hub_id);
        set_metadata_entry(&mut object, "annotations", labels::HASH, &*self.hash);
        let version = work.binding_version.to_string();
        set_metadata_entry(&mut object, "annotations", labels::BINDING, version);
        let stamp = work.write_guard.stamp.to_string();
        set_metadata_entry(&mut object, "annotations", labels::WRITE, stamp);
        object
    }
}

/// The status of a [`Work`] on one member.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WorkStatus {
    /// The serial number of the `Work`.
    pub(crate) serial: u64,
    /// One per work item, in the same order.
    pub(crate) objects: Box<[(ObjectKey, ObjectSyncStatus)]>,
    /// The most recent drift correction.
    pub(crate) drift: Option<Arc<DriftCorrection>>,
}

/// A change on a member that the hub reverted.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct DriftCorrection {
    /// The time of the correction.
    pub(crate) time: Timestamp,
    /// Names the object, the fields and their field managers.
    pub(crate) message: String,
}

/// The status of one [`WorkItem`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ObjectSyncStatus {
    /// The sync state.
    pub(crate) state: SyncState,
    /// The cause of `state`.
    pub(crate) message: String,
    /// Whether an object to be removed does not exist, or was not written under this binding.
    pub(crate) is_absent: bool,
    /// Set if the object is not overwritten because of its [`WriteStamp`], which has this time.
    pub(crate) newer_write_at: Option<Timestamp>,
    /// The object's health and status, while the member is reachable.
    pub(crate) observed_status: Option<Arc<ObservedStatus>>,
}

impl ObjectSyncStatus {
    /// A status without an observed status.
    pub(crate) fn new(state: SyncState, message: impl Into<String>) -> Self {
        Self {
            state,
            message: message.into(),
            is_absent: false,
            newer_write_at: None,
            observed_status: None,
        }
    }

    /// Records that the object is not overwritten because of its `stamp`.
    pub(crate) fn with_newer_write(self, stamp: &WriteStamp) -> Self {
        Self {
            newer_write_at: Some(stamp.get_applied_time()),
            ..self
        }
    }

    /// The status of a completed removal.
    pub(crate) fn new_absent() -> Self {
        Self {
            is_absent: true,
            ..Self::new(SyncState::Deleting, "")
        }
    }
}
