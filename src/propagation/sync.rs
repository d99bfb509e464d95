//! Decides the requests that bring one member object to its desired state.
//!
//! [`decide_sync_action`] uses only the watch cache, which is sufficient in nearly every case.
//! Otherwise the member controller reads the full object and calls [`inspect_object`].

mod action;
mod build_work;
mod deletion_log;
mod inspect;
mod live_object;
mod managed_fields;
mod recreation;
mod release;
mod retain;
mod uid;
mod work;
mod write_stamp;

pub(crate) use action::{
    NEWER_WRITE_MESSAGE, RetainHook, SyncAction, SyncHistory, decide_sync_action,
};
pub(crate) use build_work::{WorkSpec, build_work_specs};
pub(crate) use deletion_log::DeletionLog;
pub(crate) use inspect::{InspectContext, InspectResult, inspect_object, needs_autoscalers};
pub(crate) use live_object::{DecodeCache, LiveObject, OwnershipMetadata, SharedMetadata};
pub(crate) use managed_fields::remove_shared_ownership;
pub(crate) use recreation::{
    DryRunResult, RecreationAction, RecreationPolicy, RejectedUpdate, decide_recreation,
};
pub(crate) use release::{
    CachedObject, Release, ReleaseStep, compute_release_revision, find_record_item, is_hook_failure,
};
pub(crate) use retain::{copy_admitted_values, iter_hub_annotation_keys};
pub(crate) use uid::ObjectUid;
pub use work::HashedManifest;
pub(crate) use work::{
    BindingVersion, DesiredState, DriftCorrection, ObjectSyncStatus, Work, WorkItem, WorkStatus,
};
pub(crate) use write_stamp::{
    CheckpointLog, HubHistory, HubOrigin, ManifestSource, WriteGuard, WriteStamp,
};
