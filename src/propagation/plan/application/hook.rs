//! Helm's hook annotations.

use serde_json::Value;

use crate::api::object::{ObjectExt, set_metadata_entry};
use crate::application::upgrade_hooks::HOOK_ANNOTATION;

const WEIGHT_ANNOTATION: &str = "helm.sh/hook-weight";
const DELETE_POLICY_ANNOTATION: &str = "helm.sh/hook-delete-policy";
const DELETE_ON_SUCCESS: &str = "hook-succeeded";
const DELETE_ON_FAILURE: &str = "hook-failed";

/// The events whose hooks run. The index of each is its bit in [`HookSettings`].
const SUPPORTED_EVENTS: [&str; 8] = [
    "pre-install",
    "post-install",
    "pre-upgrade",
    "post-upgrade",
    "pre-rollback",
    "post-rollback",
    "pre-delete",
    "post-delete",
];

/// When a hook runs, and when it is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HookSettings {
    event_mask: u8,
    /// Hooks of one event run in ascending order of weight, then of name.
    pub(crate) weight: i32,
    /// Whether the hook has the deletion policy `hook-succeeded`.
    pub(crate) is_deleted_on_success: bool,
    /// Whether the hook has the deletion policy `hook-failed`.
    pub(crate) is_deleted_on_failure: bool,
}

fn iter_annotation_entries(object: &Value, key: &str) -> impl Iterator<Item = String> {
    let entries = object.get_annotation(key).unwrap_or_default().split(',');
    entries.map(|entry| entry.trim().to_lowercase())
}

impl HookSettings {
    /// `None` if `object` is not a hook.
    pub(crate) fn from_object(object: &Value) -> Option<Self> {
        object.get_annotation(HOOK_ANNOTATION)?;
        let has_policy = |policy: &str| {
            iter_annotation_entries(object, DELETE_POLICY_ANNOTATION).any(|entry| entry == policy)
        };
        let weight = object.get_annotation(WEIGHT_ANNOTATION);
        Some(Self {
            event_mask: iter_annotation_entries(object, HOOK_ANNOTATION)
                .fold(0, |mask, event| mask | get_event_bit(&event)),
            // Helm reads an invalid weight as 0.
            weight: weight.and_then(|text| text.parse().ok()).unwrap_or(0),
            is_deleted_on_success: has_policy(DELETE_ON_SUCCESS),
            is_deleted_on_failure: has_policy(DELETE_ON_FAILURE),
        })
    }

    /// Whether the hook runs on `event`, such as `pre-upgrade`.
    pub(crate) fn has_event(self, event: &str) -> bool {
        self.event_mask & get_event_bit(event) != 0
    }

    /// Whether the hook runs when its application is deleted from a member.
    pub(super) fn has_deletion_event(self) -> bool {
        self.has_event("pre-delete") || self.has_event("post-delete")
    }

    /// Whether the hook has an event that a release can reach.
    pub(crate) fn can_run(self) -> bool {
        self.event_mask != 0
    }
}

fn get_event_bit(event: &str) -> u8 {
    let index = SUPPORTED_EVENTS.iter().position(|name| *name == event);
    index.map_or(0, |index| 1 << index)
}

/// Replaces the TTL of a hook Job by the deletion policy `hook-succeeded`. A Job that expired before
/// its result was recorded would run again.
pub(super) fn replace_job_ttl(hook: &mut Value) {
    let is_job = hook.is_group_kind("batch", "Job");
    let spec = hook.get_mut("spec").and_then(Value::as_object_mut);
    let ttl = (spec.filter(|_| is_job)).and_then(|spec| spec.remove("ttlSecondsAfterFinished"));
    let settings = HookSettings::from_object(hook);
    if ttl.is_some() && settings.is_some_and(|settings| !settings.is_deleted_on_success) {
        let policy = match hook.get_annotation(DELETE_POLICY_ANNOTATION) {
            Some(policy) => format!("{policy},{DELETE_ON_SUCCESS}"),
            None => DELETE_ON_SUCCESS.to_owned(),
        };
        set_metadata_entry(hook, "annotations", DELETE_POLICY_ANNOTATION, policy);
    }
}
