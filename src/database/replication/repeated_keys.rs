//! Restarts a group after an edit to an earlier occurrence of a repeated configuration key.
//!
//! The pod template's hash covers only the last occurrence. Extending it would restart every
//! database with such a key when the hub is upgraded.

use super::group::ObservedReplicaGroup;
use super::result::ReconcileResult;
use super::state::ConfigBaseline;
use crate::api::object::compute_digest;

/// Returns `None` if the state has the current configuration's hashes.
pub(super) fn reconcile_repeated_keys(group: &ObservedReplicaGroup) -> Option<ReconcileResult> {
    let current = ConfigBaseline {
        files: group.compute_config_hash(),
        repeated_keys: group.spec.repeated_keys_hash.clone(),
    };
    let stored = &group.state.config_baseline;
    // A restart operation uses the same annotation of the pod template.
    if *stored == current || group.get_active_request().is_some() {
        return None;
    }
    // A newer hub can add the hash to the spec of unchanged files.
    let is_edited =
        stored.repeated_keys.is_some() || (stored.files.is_some() && stored.files != current.files);
    let mut result = ReconcileResult::new_in_progress(group, "applying the configuration");
    if is_edited && stored.repeated_keys != current.repeated_keys {
        // An edit that is reverted must also differ from the template's current value.
        let resource_version = &group.stateful_set.metadata.resource_version;
        result.restart_operation_id = Some(compute_digest(format!(
            "{resource_version}/{}",
            current.repeated_keys.as_deref().unwrap_or_default()
        )));
    } else {
        result.activity = None;
    }
    Some(result.with_state_change(|state| state.config_baseline = current))
}
