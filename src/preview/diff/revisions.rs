//! Computes the changes on each cluster between two stored rollout revisions.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::{ChangeAction, ChangeGroup, FleetDiff, ObjectChange, PreviewDiagnostics, body};
use crate::api::object::ObjectKey;
use crate::preview::{SecretVisibility, matches_cluster_filter};
use crate::propagation::plan::RenderedManifest;
use crate::propagation::rollout::RenderSnapshot;

/// Computes the diff from `old` to `new` on the clusters that match `cluster_filter`.
pub(crate) fn diff_revisions(
    old: &[RenderSnapshot],
    new: &[RenderSnapshot],
    cluster_filter: Option<&str>,
    secret_visibility: SecretVisibility,
) -> FleetDiff {
    let clusters: BTreeSet<&str> = old
        .iter()
        .chain(new)
        .flat_map(RenderSnapshot::iter_cluster_names)
        .collect();
    let mut clusters_by_change: BTreeMap<(ObjectKey, ObjectChange), Vec<String>> = BTreeMap::new();
    // Each distinct pair of manifests is compared once, rather than once per cluster.
    let mut change_cache = HashMap::new();
    for cluster in clusters
        .iter()
        .filter(|name| matches_cluster_filter(name, cluster_filter))
    {
        let old_manifests = index_manifests(old, cluster);
        let new_manifests = index_manifests(new, cluster);
        for &key in old_manifests
            .keys()
            .chain(new_manifests.keys())
            .collect::<BTreeSet<_>>()
        {
            let before = old_manifests.get(key).copied();
            let after = new_manifests.get(key).copied();
            let cache_key = [before, after].map(|side| side.map(|manifest| &manifest.json));
            if let Some(change) = change_cache
                .entry(cache_key)
                .or_insert_with(|| compare_manifests(before, after, secret_visibility))
            {
                clusters_by_change
                    .entry((key.clone(), change.clone()))
                    .or_default()
                    .push((*cluster).to_owned());
            }
        }
    }
    FleetDiff {
        changes: clusters_by_change
            .into_iter()
            .map(|((key, change), clusters)| ChangeGroup {
                key,
                change,
                clusters,
            })
            .collect(),
        clusters: clusters.into_iter().map(str::to_owned).collect(),
        waves: Vec::new(),
        diagnostics: PreviewDiagnostics::default(),
    }
}

/// Returns `None` if the manifests are equal.
fn compare_manifests(
    before: Option<&RenderedManifest>,
    after: Option<&RenderedManifest>,
    secret_visibility: SecretVisibility,
) -> Option<ObjectChange> {
    let Some(after) = after else {
        return Some(ObjectChange::new(ChangeAction::Delete, ""));
    };
    let action = match before {
        Some(before) if before.json == after.json => return None,
        Some(_) => ChangeAction::Update,
        None => ChangeAction::Create,
    };
    let lines = body::format_object_diff(
        before.map(RenderedManifest::parse_object),
        after.parse_object(),
        secret_visibility,
    );
    Some(ObjectChange {
        lines,
        ..ObjectChange::new(action, "")
    })
}

fn index_manifests<'a>(
    snapshots: &'a [RenderSnapshot],
    cluster: &str,
) -> BTreeMap<&'a ObjectKey, &'a RenderedManifest> {
    snapshots
        .iter()
        .flat_map(|snapshot| snapshot.get_manifests(cluster))
        .map(|manifest| (&manifest.key, &**manifest))
        .collect()
}
