//! Finds the orphaned objects that a Cluster's status lists.

use std::collections::{BTreeMap, BTreeSet};

use super::object_state::ObjectState;
use super::object_store::ObjectStore;
use super::watches::{MemberWatchState, MemberWatches};
use crate::api::cluster::OrphanedResources;
use crate::api::object::{GroupKind, ObjectKey};
use crate::propagation::sync::DesiredState;

const MAX_NAMES_PER_KIND: usize = 20;
/// Further kinds have only a count, which bounds the size of the Cluster's status.
const MAX_KINDS_WITH_NAMES: usize = 50;

/// Summarizes by kind the objects that this hub wrote and no template manages. A kind whose watch
/// is not synced keeps its entry from `previous`.
pub(crate) fn find_orphaned_resources(
    objects: &ObjectStore,
    watches: &MemberWatches,
    previous: &[OrphanedResources],
) -> Vec<OrphanedResources> {
    let get_synced_watch = |kind: &GroupKind| {
        watches.get(kind).filter(|watch| {
            matches!(
                watch.state,
                MemberWatchState::Synced(_) | MemberWatchState::NotServed
            )
        })
    };
    let mut keys_by_kind: BTreeMap<&GroupKind, BTreeSet<&ObjectKey>> = BTreeMap::new();
    for ObjectState { key, .. } in objects.iter().filter(|state| is_orphaned(state)) {
        keys_by_kind
            .entry(key.group_kind())
            .or_default()
            .insert(key);
    }
    let format_name = |key: &&ObjectKey| match key.namespace() {
        "" => key.name().to_owned(),
        namespace => format!("{namespace}/{}", key.name()),
    };
    let current_entries = keys_by_kind.into_iter().filter_map(|(kind, keys)| {
        Some(OrphanedResources {
            api_version: get_synced_watch(kind)?.api_version.clone(),
            kind: kind.kind.clone(),
            count: keys.len(),
            names: keys
                .iter()
                .take(MAX_NAMES_PER_KIND)
                .map(format_name)
                .collect(),
        })
    });
    let retained_entries = previous.iter().filter(|entry| {
        get_synced_watch(&GroupKind::new(&entry.api_version, &entry.kind)).is_none()
    });
    let mut entries: Vec<_> = current_entries.chain(retained_entries.cloned()).collect();
    entries.sort_by(|left, right| {
        (&left.kind, &left.api_version).cmp(&(&right.kind, &right.api_version))
    });
    for entry in entries.iter_mut().skip(MAX_KINDS_WITH_NAMES) {
        entry.names.clear();
    }
    entries
}

fn is_orphaned(state: &ObjectState) -> bool {
    let Some(live) = &state.live else {
        return false;
    };
    // A member's controllers copy labels, as from a Service to its Endpoints, but not the hash.
    !live.ownership.manifest_hash.is_empty()
        && live.ownership.pending_finalizers.is_none()
        && state
            .desired_objects
            .iter()
            .all(|desired| desired.get_item().desired_state == DesiredState::Orphan)
}
