//! The digest of a plan that a binding stores in `status.revision`.
//!
//! A restarted hub compares the stored revision with that of its own plan. A mismatch has three
//! effects, so no message text may cause one:
//!
//! - Manifests that were accepted with the hub's defaults or with undivided replicas are rendered
//!   again without them, which writes to the members.
//! - A template that comes under a rollout policy has no baseline, and starts a first rollout.
//! - An unreachable cluster is reset to `Pending`, so a Job that finished there can run again.

use std::collections::BTreeMap;

use super::{RenderGroup, RenderOutcome};
use crate::api::binding::BindingStatus;
use crate::api::object::compute_digest;

/// Bounds the search in [`is_legacy_revision`], which is exponential in the number of messages.
const MAX_MESSAGE_COMBINATIONS: usize = 256;
/// Release 0.1.0 sorted up to this many leading suspended groups by their messages.
const MAX_MESSAGE_SORTED_GROUPS: usize = 3;
/// Separates a suspension's message from the member's own message in a cluster's status.
const DETAIL_SEPARATOR: &str = "; ";

/// The digest of `groups`. It depends neither on a Secret's data nor on any message, including
/// the partition and order of the suspended groups, which follow from their messages.
pub(crate) fn compute_revision(groups: &[RenderGroup]) -> String {
    let mut parts = Vec::new();
    let mut suspended_clusters = Vec::new();
    for group in groups {
        if let RenderOutcome::Suspended(reason) = &group.outcome {
            let state = if reason.is_error {
                "failed"
            } else {
                "suspended"
            };
            suspended_clusters.extend(group.iter_cluster_names().map(|name| [name, state]));
        } else {
            append_group_parts(&mut parts, group);
        }
    }
    suspended_clusters.sort_unstable();
    parts.extend(suspended_clusters.into_flattened());
    compute_digest(parts.join("\n"))
}

/// Whether `status.revision` is the revision of `groups`, in the current or the legacy format.
pub(crate) fn is_stored_revision(groups: &[RenderGroup], status: &BindingStatus) -> bool {
    status.revision == compute_revision(groups) || is_legacy_revision(groups, status)
}

/// Whether `status.revision` is the revision that release 0.1.0 computed for `groups`.
///
/// That format hashed the message of each suspended group. The messages have since been reworded,
/// so they are recovered from `status.clusters`, which was stored in the same write.
pub(super) fn is_legacy_revision(groups: &[RenderGroup], status: &BindingStatus) -> bool {
    let candidates_by_message = collect_message_candidates(groups, status);
    if candidates_by_message.is_empty() || status.revision.is_empty() {
        return false;
    }
    let combination_count = candidates_by_message
        .values()
        .map(Vec::len)
        .fold(1, usize::saturating_mul);
    (0..combination_count.min(MAX_MESSAGE_COMBINATIONS)).any(|combination_index| {
        // The index is a mixed-radix number with one digit for each message.
        let mut digits = combination_index;
        let mut legacy_messages = BTreeMap::new();
        for (message, candidates) in &candidates_by_message {
            legacy_messages.insert(*message, candidates[digits % candidates.len()]);
            digits /= candidates.len();
        }
        has_legacy_digest(groups, &legacy_messages, &status.revision)
    })
}

/// Maps the message of each suspended group to the texts that it can have had in `status`.
fn collect_message_candidates<'a>(
    groups: &'a [RenderGroup],
    status: &'a BindingStatus,
) -> BTreeMap<&'a str, Vec<&'a str>> {
    let mut stored_messages: BTreeMap<&str, Option<&str>> = BTreeMap::new();
    for group in groups {
        if let Some(message) = get_suspend_message(group) {
            let stored_message = stored_messages.entry(message).or_default();
            *stored_message = stored_message.or_else(|| {
                let mut names = group.iter_cluster_names();
                names.find_map(|name| Some(status.get_by_cluster(name)?.message.as_str()))
            });
        }
    }
    let list_candidates = |(message, stored_message): (&'a str, Option<&'a str>)| {
        // An omitted cluster has no status, and a long message is truncated.
        let stored_message = stored_message.unwrap_or(message);
        let is_truncated = stored_message.ends_with("...");
        let prefixes = stored_message
            .match_indices(DETAIL_SEPARATOR)
            .map(|(index, _)| &stored_message[..index]);
        let candidates = prefixes
            .chain([stored_message])
            .chain(is_truncated.then_some(message));
        (message, candidates.collect())
    };
    stored_messages.into_iter().map(list_candidates).collect()
}

/// Whether `groups` hash to `revision` in the legacy format, with `legacy_messages` substituted.
fn has_legacy_digest(
    groups: &[RenderGroup],
    legacy_messages: &BTreeMap<&str, &str>,
    revision: &str,
) -> bool {
    let get_legacy_message = |group| legacy_messages.get(get_suspend_message(group)?).copied();
    let leading_groups = groups.iter().take_while(|group| group.is_suspended());
    let leading_count = leading_groups.count().clamp(1, MAX_MESSAGE_SORTED_GROUPS);
    (1..=leading_count).any(|sorted_count| {
        let mut ordered_groups: Vec<_> = groups.iter().collect();
        ordered_groups[..sorted_count].sort_by_key(|group| get_legacy_message(group));
        let mut parts = Vec::new();
        for group in ordered_groups {
            append_group_parts(&mut parts, group);
            parts.extend(get_legacy_message(group));
        }
        compute_digest(parts.join("\n")) == revision
    })
}

fn get_suspend_message(group: &RenderGroup) -> Option<&str> {
    match &group.outcome {
        RenderOutcome::Suspended(reason) => Some(&reason.message),
        RenderOutcome::Manifests(_) | RenderOutcome::Omitted => None,
    }
}

/// Appends the cluster names of `group`, then its manifest fingerprints.
fn append_group_parts<'a>(parts: &mut Vec<&'a str>, group: &'a RenderGroup) {
    parts.extend(group.iter_cluster_names());
    match &group.outcome {
        RenderOutcome::Manifests(manifests) => {
            parts.extend(manifests.iter().map(|manifest| &*manifest.fingerprint));
        }
        RenderOutcome::Omitted => parts.push("omitted"),
        RenderOutcome::Suspended(_) => {}
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;
    use crate::api::cluster::Cluster;
    use crate::api::propagation::ConflictResolution;
    use crate::propagation::plan::{RenderedManifest, SuspendReason};

    fn build_group(cluster_names: &[&str], outcome: RenderOutcome) -> RenderGroup {
        let build_cluster =
            |name| Arc::new(Cluster::from_object(&json!({"metadata": {"name": name}})).unwrap());
        RenderGroup::new(cluster_names.iter().map(build_cluster).collect(), outcome)
    }

    fn build_suspended_group(cluster_names: &[&str], message: &str) -> RenderGroup {
        build_group(
            cluster_names,
            RenderOutcome::Suspended(SuspendReason::new(message)),
        )
    }

    fn build_rendered_group(fingerprint: &str) -> RenderGroup {
        let mut manifest =
            RenderedManifest::new(&json!({"kind": "ConfigMap"}), ConflictResolution::Abort);
        manifest.fingerprint = fingerprint.to_owned();
        build_group(&["eu"], RenderOutcome::Manifests(vec![Arc::new(manifest)]))
    }

    fn build_status(hashed_text: &str, clusters: Value) -> BindingStatus {
        let status = json!({"revision": compute_digest(hashed_text), "clusters": clusters});
        BindingStatus::deserialize(status).unwrap()
    }

    #[test]
    fn revision_ignores_text_order_and_partition_of_suspended_groups() {
        let revision = compute_revision(&[
            build_suspended_group(&["us"], "first"),
            build_suspended_group(&["ap"], "second"),
            build_rendered_group("v1"),
        ]);
        let build_groups = |suspended_clusters, fingerprint| {
            [
                build_suspended_group(suspended_clusters, "reworded"),
                build_rendered_group(fingerprint),
            ]
        };
        assert_eq!(
            compute_revision(&build_groups(&["ap", "us"], "v1")),
            revision
        );
        assert_ne!(
            compute_revision(&build_groups(&["ap", "us"], "v2")),
            revision
        );
        assert_ne!(compute_revision(&build_groups(&["us"], "v1")), revision);
    }

    #[test]
    fn revision_keeps_legacy_format_without_suspended_groups() {
        let groups = [
            build_rendered_group("v1"),
            build_group(&["us"], RenderOutcome::Omitted),
        ];
        assert_eq!(
            compute_revision(&groups),
            compute_digest("eu\nv1\nus\nomitted")
        );
    }

    #[test]
    fn legacy_revision_matches_after_messages_are_reworded_and_reordered() {
        let status = build_status(
            "us\na: x; y\nap\nb\neu\nv1",
            json!([
                {"names": ["ap"], "state": "Held", "message": "b; member detail"},
                {"names": ["eu"], "state": "Applied"},
                {"names": ["us"], "state": "Held", "message": "a: x; y"},
            ]),
        );
        let build_groups = |fingerprint| {
            [
                build_suspended_group(&["ap"], "first"),
                build_suspended_group(&["us"], "second"),
                build_rendered_group(fingerprint),
            ]
        };
        assert!(is_stored_revision(&build_groups("v1"), &status));
        assert!(!is_stored_revision(&build_groups("v2"), &status));
    }

    #[test]
    fn legacy_revision_matches_reworded_render_error() {
        let status = build_status(
            "eu\nv1\nus\nold error",
            json!([{"names": ["us"], "state": "Failed", "message": "old error"}]),
        );
        let outcome = RenderOutcome::Suspended(SuspendReason::from_error("new error"));
        let groups = [build_rendered_group("v1"), build_group(&["us"], outcome)];
        assert!(is_stored_revision(&groups, &status));
    }
}
