//! Adds variants to earlier revisions for clusters that were selected after those were stored.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use serde_json::Value;

use super::membership::{CachedRollout, RevisionPin};
use super::snapshot::{RenderSnapshot, RenderVariant, sum_replicas};
use super::store::RolloutStore;
use crate::api::binding::TargetCluster;
use crate::api::labels;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::propagation::plan::{GateInput, PlanContext, RenderGroup, RenderedManifest};

/// An earlier revision's snapshot, extended with variants for new clusters.
#[derive(Clone)]
pub(crate) struct SnapshotBackfill {
    pub(crate) revision: u64,
    /// The id of the snapshot before the backfill.
    pub(crate) replaced_snapshot_id: String,
    pub(crate) snapshot: Arc<RenderSnapshot>,
}

/// Backfills each earlier revision that is pinned, a fallback or the undo target. `groups` has the
/// template's latest manifests.
pub(crate) fn compute_backfills(
    store: &RolloutStore,
    cached_rollout: &CachedRollout,
    context: &PlanContext,
    (template, gate_input): (&ObjectKey, GateInput<'_>),
    groups: &[RenderGroup],
) -> Vec<SnapshotBackfill> {
    let status = &cached_rollout.rollout.status;
    let has_stopped = status.phase.has_stopped();
    let mut backfills = Vec::new();
    for revision in &status.history {
        let number = revision.number;
        let is_needed = number != status.revision
            && (cached_rollout.active_revisions.contains(&number)
                || cached_rollout.get_undo_target() == Some(number));
        let Some(snapshot) = store
            .snapshot_cache
            .get_by_revision(is_needed.then_some(revision), template)
        else {
            continue;
        };
        let needs_backfill = |cluster: &str| {
            let RevisionPin {
                revision: pinned,
                fallback,
            } = cached_rollout.get_pin(cluster);
            // A cluster that was selected but suspended has an unknown state, so it waits for its
            // wave unless the rollout has stopped.
            let is_wave_pending = number == pinned
                && !has_stopped
                && snapshot.variants_by_cluster.contains_key(cluster);
            let is_reachable_revision = [
                Some(pinned),
                Some(fallback),
                cached_rollout.get_undo_target(),
            ]
            .contains(&Some(number));
            snapshot.get_variant(cluster).is_none() && is_reachable_revision && !is_wave_pending
        };
        let mut new_variants = BTreeMap::new();
        let mut unmatched_clusters = Vec::new();
        for group in groups.iter().filter(|group| !group.is_suspended()) {
            let equivalent_variant = LazyCell::new(|| find_equivalent_variant(snapshot, group));
            for cluster in group
                .iter_cluster_names()
                .filter(|cluster| needs_backfill(cluster))
            {
                match *equivalent_variant {
                    Some(variant) => _ = new_variants.insert(cluster.to_owned(), variant.clone()),
                    None => unmatched_clusters.push(cluster),
                }
            }
        }
        new_variants.extend(
            render_snapshot_source(context, snapshot, gate_input, &unmatched_clusters)
                .unwrap_or_default(),
        );
        if !new_variants.is_empty() {
            let mut clusters = snapshot.variants_by_cluster.clone();
            clusters.extend(
                new_variants
                    .into_iter()
                    .map(|(name, variant)| (name, Some(variant))),
            );
            let backfilled = RenderSnapshot::new(&store.hash_key, template.clone(), clusters);
            let backfilled =
                Arc::new(backfilled.with_source(&store.hash_key, snapshot.source.clone()));
            backfills.push(SnapshotBackfill {
                revision: number,
                replaced_snapshot_id: snapshot.id.clone(),
                snapshot: backfilled,
            });
        }
    }
    backfills
}

/// The variant of `snapshot` that a new cluster in `group` can reuse: that of another cluster in
/// `group`, provided that the same override rules were applied to it.
pub(crate) fn find_equivalent_variant<'a>(
    snapshot: &'a RenderSnapshot,
    group: &RenderGroup,
) -> Option<&'a Arc<RenderVariant>> {
    let expected_annotations = list_override_annotations(group.manifests());
    let has_same_overrides = |variant: &&Arc<RenderVariant>| {
        list_override_annotations(&variant.manifests) == expected_annotations
    };
    // With no override and no expansion, the manifest is the same on every cluster.
    let is_uniform = group.applied_rules.is_empty()
        && matches!(group.manifests(), [manifest] if manifest.key == snapshot.template);
    match group
        .iter_cluster_names()
        .find_map(|peer| snapshot.get_variant(peer))
    {
        Some(variant) => Some(variant).filter(has_same_overrides),
        None if is_uniform => snapshot.iter_variants().find(has_same_overrides),
        None => None,
    }
}

fn list_override_annotations(manifests: &[Arc<RenderedManifest>]) -> Vec<[Option<String>; 2]> {
    let get_annotations = |object: Value| {
        labels::OVERRIDE_RECORDS
            .map(|annotation| object.get_annotation(annotation).map(str::to_owned))
    };
    manifests
        .iter()
        .map(|object| get_annotations(object.parse_object()))
        .collect()
}

/// Renders `snapshot.source` for `new_clusters`, with the current overrides and definitions. `None`
/// unless that reproduces every stored variant: changed inputs may be the cause of the failure.
fn render_snapshot_source(
    context: &PlanContext,
    snapshot: &RenderSnapshot,
    gate_input: GateInput<'_>,
    new_clusters: &[&str],
) -> Option<BTreeMap<String, Arc<RenderVariant>>> {
    let source = snapshot
        .source
        .as_ref()
        .filter(|_| !new_clusters.is_empty())?;
    // A variant has the total of divided replicas, so each cluster is rendered with the total.
    let replicas = snapshot
        .iter_variants()
        .find_map(|variant| variant.total_replicas)
        .or_else(|| sum_replicas(gate_input.targets));
    let build_target = |name: &str| TargetCluster {
        name: name.to_owned(),
        replicas,
    };
    let iter_reference_clusters = || {
        snapshot
            .iter_cluster_names()
            .filter(|name| snapshot.get_variant(name).is_some())
    };
    let groups = (gate_input.render_source)(
        source,
        iter_reference_clusters()
            .chain(new_clusters.iter().copied())
            .map(build_target)
            .collect(),
    );

    let new_clusters: HashSet<&str> = new_clusters.iter().copied().collect();
    let mut new_variants = BTreeMap::new();
    let mut match_count = 0;
    for group in groups.iter().filter(|group| !group.is_suspended()) {
        let variant = RenderVariant::from_render_group(
            context,
            group,
            (&[build_target(&group.clusters.first()?.name)], replicas),
            &HashMap::new(),
        );
        for name in group.iter_cluster_names() {
            match snapshot.get_variant(name) {
                Some(stored_variant) if stored_variant.hash == variant.hash => match_count += 1,
                Some(_) => return None,
                None if new_clusters.contains(&name) => {
                    _ = new_variants.insert(name.to_owned(), variant.clone())
                }
                None => {}
            }
        }
    }
    // An unjoined or suspended cluster may be the only one whose variant would differ.
    (match_count > 0 && match_count == iter_reference_clusters().count()).then_some(new_variants)
}
