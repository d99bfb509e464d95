//! The changes of derived Services, which no binding lists.

use std::collections::BTreeMap;

use super::render_derived_services;
use crate::api::object::ObjectKey;
use crate::preview::diff::{
    ChangeAction, ChangeGroup, DiffOptions, ObjectChange, format_object_diff,
};
use crate::preview::list_cluster_names;
use crate::propagation::plan::{PlanSet, RenderedManifest};

/// Compares the Services that the ServiceExports of `old` and `new` create.
pub(in crate::preview) fn diff_derived_services(
    [old, new]: [&PlanSet; 2],
    options: DiffOptions<'_>,
) -> Vec<ChangeGroup> {
    let groups = [old, new].map(render_derived_services);
    let mut versions: BTreeMap<(&ObjectKey, &str), [Option<&RenderedManifest>; 2]> =
        BTreeMap::new();
    for (side, groups) in groups.iter().enumerate() {
        for group in groups {
            for manifest in group.manifests() {
                for cluster in list_cluster_names(group, options.cluster_filter) {
                    versions.entry((&manifest.key, cluster)).or_default()[side] = Some(manifest);
                }
            }
        }
    }
    // Each side has one manifest for a key, so its clusters with the same action have the same diff.
    let mut changes: BTreeMap<(&ObjectKey, ChangeAction), ChangeGroup> = BTreeMap::new();
    for ((key, cluster), [before, after]) in versions {
        let (action, reason) = match (before, after) {
            _ if before == after => continue,
            (None, _) => (ChangeAction::Create, ""),
            (_, Some(_)) => (ChangeAction::Update, ""),
            _ if new.context.get_cluster(cluster).is_none() => {
                (ChangeAction::Orphan, "the cluster is unjoined")
            }
            _ => (
                ChangeAction::Delete,
                "the Service is no longer exported to the cluster",
            ),
        };
        let build_group = || {
            let mut change = ObjectChange::new(action, reason);
            if let Some(after) = after {
                let before = before.map(RenderedManifest::parse_object);
                change.lines =
                    format_object_diff(before, after.parse_object(), options.secret_visibility);
            }
            ChangeGroup {
                key: key.clone(),
                change,
                clusters: Vec::new(),
            }
        };
        let group = changes.entry((key, action)).or_insert_with(build_group);
        group.clusters.push(cluster.to_owned());
    }
    changes.into_values().collect()
}
