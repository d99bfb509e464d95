//! Selects the next request for one object from the watch cache alone.

use std::num::NonZeroU64;

use super::live_object::{LiveObject, OwnershipMetadata};
use super::uid::{ObjectUid, UidDigest};
use super::work::{DesiredState, HashedManifest, ObjectSyncStatus, Work, WorkItem};
use super::write_stamp::WriteStamp;
use crate::api::application::is_application_key;
use crate::api::binding::SyncState;
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::plan::is_job;

pub(super) const JOB_REMOVED_MESSAGE: &str =
    "the Job was deleted on the member and is not recreated";
/// A binding's status is recognized by this text after a restart, so it must not change.
pub(super) const JOB_MISSING_MESSAGE: &str = "the Job is missing on the member and no completion was \
    observed; to run it again, delete the template and create it";

/// The cause and the remedy of a suspension after a restore.
pub(crate) const NEWER_WRITE_MESSAGE: &str = "the member has a newer version than the hub, which \
    was restored from a backup; apply the template again, or run `pennant revert` to overwrite it";

/// In-memory results of previous syncs of one object.
#[derive(Clone, Debug, Default)]
pub(crate) struct SyncHistory {
    /// The UID that the object had when it was last observed with this hub's label.
    pub(crate) uid: Option<UidDigest>,
    /// The digest of a field set that is known to cover the manifest.
    pub(crate) field_set_digest: Option<NonZeroU64>,
    /// Whether the name is in use by an object that this hub does not manage.
    pub(crate) is_foreign: bool,
    /// Whether the object was observed to complete or fail.
    pub(crate) is_finished: bool,
    /// Whether a request has confirmed that an object to be removed does not exist.
    pub(crate) is_absent: bool,
}

/// The next request for one object, or none.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum SyncAction {
    /// Send no request, and report this status.
    Report(ObjectSyncStatus),
    /// Create the object, unless it exists.
    Create,
    /// Apply the manifest to the object with this UID.
    Update(ObjectUid),
    /// Read the full object, and decide with [`inspect_object`](super::inspect_object).
    Inspect,
    /// Delete the object with this UID.
    Delete(ObjectUid),
    /// Remove the ownership metadata from the object with this UID.
    Release(ObjectUid),
    /// Only read the object, because the cache may lack it, as after an interrupted write.
    Get,
}

impl SyncAction {
    fn from_state(state: SyncState, message: &str) -> Self {
        Self::Report(ObjectSyncStatus::new(state, message))
    }
}

/// Whether a Lua Retain hook must receive the live object before each update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetainHook {
    /// The kind has a Retain hook.
    Present,
    /// It has none.
    Absent,
}

impl RetainHook {
    /// Looks up the hook for the kind of `item`.
    pub(crate) fn from_item(item: &WorkItem, interpreters: &InterpreterRegistry) -> Self {
        if interpreters.has_retain_hook(&item.api_version, item.key.kind()) {
            Self::Present
        } else {
            Self::Absent
        }
    }
}

/// Decides for `item` of `work`, and records the cached `live` object in `history`.
pub(crate) fn decide_sync_action(
    item: &WorkItem,
    work: &Work,
    live: Option<&LiveObject>,
    history: &mut SyncHistory,
    retain_hook: RetainHook,
) -> SyncAction {
    let Some(live) = live else {
        // A release applies a hook only while its result is not recorded, so a missing one runs.
        let is_hook =
            (item.get_manifest()).is_some_and(|manifest| manifest.rendered.hook.is_some());
        if is_hook && is_application_key(&work.template) {
            history.uid = None;
            history.is_finished = false;
        }
        return decide_action_for_missing_object(item, history);
    };
    history.uid = Some(live.uid.compute_digest());
    history.is_foreign = false;
    match (&item.desired_state, &live.ownership.pending_finalizers) {
        (DesiredState::Orphan, _) => SyncAction::from_state(SyncState::Orphaned, ""),
        (DesiredState::Suspend | DesiredState::DeleteAfterHooks(_), _) => {
            let digest = live.ownership.field_set_digest;
            let message = if *history.field_set_digest.get_or_insert(digest) == digest {
                ""
            } else {
                "modified on the member; the drift is not corrected"
            };
            SyncAction::from_state(SyncState::Suspended, message)
        }
        (DesiredState::Delete | DesiredState::Release, _)
            if !live.ownership.is_covered_by(&work.binding_version) =>
        {
            SyncAction::Report(ObjectSyncStatus::new_absent())
        }
        (DesiredState::Release, _) => SyncAction::Release(live.uid.clone()),
        (DesiredState::Delete, None) => SyncAction::Delete(live.uid.clone()),
        (desired_state, Some(finalizers)) => {
            let state = match desired_state {
                DesiredState::Delete => SyncState::Deleting,
                _ => SyncState::Pending,
            };
            let message =
                format!("deletion on the member is blocked by the finalizers {finalizers:?}");
            SyncAction::from_state(state, &message)
        }
        (DesiredState::Apply { manifest, .. }, None) => {
            decide_apply_action(manifest, work, live, history, retain_hook)
        }
    }
}

fn decide_action_for_missing_object(item: &WorkItem, history: &SyncHistory) -> SyncAction {
    let was_observed = history.uid.is_some();
    match &item.desired_state {
        DesiredState::Apply {
            creation_blocker: Some((state, message)),
            ..
        } if *state == SyncState::Finished || !history.is_finished => {
            SyncAction::from_state(*state, message)
        }
        DesiredState::Apply { .. } if history.is_finished => {
            SyncAction::from_state(SyncState::Finished, "")
        }
        DesiredState::Apply { .. } if was_observed && is_job(&item.key) => {
            SyncAction::from_state(SyncState::Suspended, JOB_MISSING_MESSAGE)
        }
        DesiredState::Apply { .. } if history.is_foreign || was_observed => SyncAction::Inspect,
        DesiredState::Apply { .. } => SyncAction::Create,
        DesiredState::Suspend if was_observed => {
            SyncAction::from_state(SyncState::Suspended, "deleted on the member")
        }
        DesiredState::Suspend | DesiredState::DeleteAfterHooks(_) => {
            SyncAction::from_state(SyncState::Suspended, "")
        }
        DesiredState::Delete | DesiredState::Release if !history.is_absent => SyncAction::Get,
        DesiredState::Delete | DesiredState::Release | DesiredState::Orphan => {
            SyncAction::Report(ObjectSyncStatus::new_absent())
        }
    }
}

fn decide_apply_action(
    manifest: &HashedManifest,
    work: &Work,
    live: &LiveObject,
    history: &mut SyncHistory,
    retain_hook: RetainHook,
) -> SyncAction {
    let ownership = &live.ownership;
    if let Some(status) = check_newer_write(manifest, work, live) {
        return SyncAction::Report(status);
    }
    if is_superseded(work, live)
        && (is_job(&live.key) || *ownership.manifest_hash != *manifest.hash)
    {
        return SyncAction::Inspect;
    }
    history.is_finished = live.is_finished();
    if !is_up_to_date(manifest, work, live) {
        if retain_hook == RetainHook::Present || needs_live_object(manifest, ownership) {
            return SyncAction::Inspect;
        }
        return SyncAction::Update(live.uid.clone());
    }
    if history.field_set_digest != Some(ownership.field_set_digest) {
        if !ownership.covers_manifest(manifest) {
            return SyncAction::Inspect;
        }
        history.field_set_digest = Some(ownership.field_set_digest);
    }
    let state = if history.is_finished {
        SyncState::Finished
    } else {
        SyncState::Applied
    };
    SyncAction::from_state(state, "")
}

fn find_newer_stamp<'a>(work: &Work, live: &'a LiveObject) -> Option<&'a WriteStamp> {
    let stamp = live.ownership.write_stamp.as_ref();
    stamp.filter(|stamp| work.write_guard.is_newer_write(stamp))
}

/// The status to report if applying `manifest` would revert a write that a restore of the hub lost.
pub(super) fn check_newer_write(
    manifest: &HashedManifest,
    work: &Work,
    live: &LiveObject,
) -> Option<ObjectSyncStatus> {
    if *live.ownership.manifest_hash == *manifest.hash {
        return None;
    }
    let stamp = find_newer_stamp(work, live)?;
    Some(ObjectSyncStatus::new(SyncState::Suspended, NEWER_WRITE_MESSAGE).with_newer_write(stamp))
}

/// Whether `live` was applied from `manifest` by a write that the hub knows of. A lost write of the
/// same manifest is repeated, or its stamp would suspend the next change.
pub(super) fn is_up_to_date(manifest: &HashedManifest, work: &Work, live: &LiveObject) -> bool {
    live.ownership
        .is_applied_from(&manifest.hash, &work.binding_version)
        && find_newer_stamp(work, live).is_none()
}

/// Whether an update must be computed from the full live object, instead of applying `manifest`.
fn needs_live_object(manifest: &HashedManifest, ownership: &OwnershipMetadata) -> bool {
    let rendered = &manifest.rendered;
    // An autoscaler can target an object before it has written to it.
    let may_retain_replicas = rendered.retains_replicas
        || ownership.is_autoscaled
        || manifest.has_different_replicas(&ownership.manifest_hash);
    let removes_cluster_ip =
        ownership.owns_cluster_ip && !rendered.json().contains(r#""clusterIP":"#);
    may_retain_replicas
        || removes_cluster_ip
        || rendered.is_replica_group()
        || ownership.has_retained_values
        || ownership.manifest_hash.is_empty()
}

/// Whether the template was deleted and recreated after `live` was written. Users do that to rerun
/// a Job or to change an immutable field.
pub(super) fn is_superseded(work: &Work, live: &LiveObject) -> bool {
    live.ownership
        .binding_version
        .as_ref()
        .is_some_and(|version| {
            version.uid == work.binding_version.uid
                && version.generation < work.replaced_at_generation
        })
}
