//! The `pre-delete` and `post-delete` hooks of an application. They run when it is no longer
//! rendered, so the hub stores the ones that it last sent to each member.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ReleaseRecord;
use crate::api::binding::{BindingSpec, RemovalAction};
use crate::api::object::ObjectKey;
use crate::api::propagation::ConflictResolution;
use crate::propagation::plan::{RenderGroup, RenderOutcome, RenderedManifest};

type Manifests = Vec<Arc<RenderedManifest>>;

/// By cluster, the deletion hooks followed by the release record. No entry is empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct DeletionHooks(BTreeMap<String, Manifests>);

/// Stored data: the clusters that have equal manifests.
#[derive(Serialize, Deserialize)]
pub(super) struct StoredGroup {
    clusters: Vec<String>,
    objects: Vec<Value>,
    /// Whether the application's policy adopts existing objects.
    overwrite: bool,
}

fn has_same_content(a: &[Arc<RenderedManifest>], b: &[Arc<RenderedManifest>]) -> bool {
    let is_equal = |(a, b): (&Arc<RenderedManifest>, &Arc<RenderedManifest>)| a.json == b.json;
    a.len() == b.len() && a.iter().zip(b).all(is_equal)
}

impl DeletionHooks {
    /// Empty unless `cluster` has a deletion hook.
    pub(crate) fn get_manifests(&self, cluster: &str) -> &[Arc<RenderedManifest>] {
        self.0.get(cluster).map_or(&[], Vec::as_slice)
    }

    /// The hooks to store once `groups` are dispatched under `binding`. `None` if these are current.
    pub(crate) fn compute_update(
        &self,
        application: &ObjectKey,
        groups: &[RenderGroup],
        binding: &BindingSpec,
    ) -> Option<Self> {
        let mut changes = Vec::new();
        for group in groups {
            let RenderOutcome::Manifests(manifests) = &group.outcome else {
                continue;
            };
            let mut hooks: Manifests = (manifests.iter())
                .filter(|manifest| manifest.hook.is_some_and(|hook| hook.has_deletion_event()))
                .cloned()
                .collect();
            let record = (manifests.iter())
                .rfind(|manifest| ReleaseRecord::is_record_key(application, &manifest.key));
            hooks.extend(record.filter(|_| !hooks.is_empty()).cloned());
            changes.extend(
                (group.iter_cluster_names())
                    .filter(|cluster| !has_same_content(self.get_manifests(cluster), &hooks))
                    .map(|cluster| (cluster.to_owned(), hooks.clone())),
            );
        }
        if changes.is_empty() {
            return None;
        }
        let mut clusters = binding.list_target_clusters();
        clusters.extend(iter_deleting_clusters(binding));
        let mut updated = self.0.clone();
        updated.extend(changes);
        updated.retain(|cluster, hooks| !hooks.is_empty() && clusters.contains(&cluster.as_str()));
        Some(Self(updated))
    }

    pub(super) fn to_stored_groups(&self) -> Vec<StoredGroup> {
        let mut groups: Vec<(&Manifests, Vec<String>)> = Vec::new();
        for (cluster, manifests) in &self.0 {
            match (groups.iter_mut()).find(|(other, _)| has_same_content(other, manifests)) {
                Some((_, clusters)) => clusters.push(cluster.clone()),
                None => groups.push((manifests, vec![cluster.clone()])),
            }
        }
        let build_group = |(manifests, clusters): (&Manifests, Vec<String>)| StoredGroup {
            clusters,
            objects: (manifests.iter().map(|manifest| manifest.parse_object())).collect(),
            overwrite: manifests.last().is_some_and(|record| record.overwrite),
        };
        groups.into_iter().map(build_group).collect()
    }

    pub(super) fn from_stored_groups(groups: Vec<StoredGroup>) -> Self {
        let mut hooks = BTreeMap::new();
        for group in groups {
            let resolution = if group.overwrite {
                ConflictResolution::Overwrite
            } else {
                ConflictResolution::Abort
            };
            let manifests: Manifests = (group.objects.iter())
                .map(|object| Arc::new(RenderedManifest::new(object, resolution)))
                .collect();
            hooks.extend((group.clusters.into_iter()).map(|name| (name, manifests.clone())));
        }
        Self(hooks)
    }
}

/// The clusters from which `binding` deletes objects, now or after a wait. May have duplicates.
pub(super) fn iter_deleting_clusters(binding: &BindingSpec) -> impl Iterator<Item = &str> {
    (binding.pending_removals.iter())
        .filter(|removal| {
            !matches!(
                removal.decision.action,
                RemovalAction::Keep | RemovalAction::Release
            )
        })
        .flat_map(|removal| removal.clusters.iter().map(String::as_str))
}
