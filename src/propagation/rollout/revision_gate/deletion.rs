//! Gates a deleted template, which stays in its rollout as a tombstone: a snapshot with no
//! manifests.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::selection::RevisionSelector;
use super::{GateOutput, RevisionGate, build_suspended_group};
use crate::api::binding::{ResourceBinding, TargetCluster};
use crate::propagation::plan::{
    PlanContext, RenderGroup, RenderOutcome, ResourceTemplate, RetainedTargets,
};
use crate::propagation::rollout::history::RolloutTemplate;
use crate::propagation::rollout::snapshot::{RenderSnapshot, get_cluster_replicas};

impl RevisionGate<'_> {
    /// The targets that retain the deleted template. `None` if the deletion is ungated or complete.
    pub(super) fn compute_retained_targets(
        &mut self,
        context: &PlanContext,
        prior: &ResourceBinding,
        deleted_template: Option<&ResourceTemplate>,
    ) -> Option<RetainedTargets> {
        if let Some(message) = self.store.find_decode_error(self.template) {
            return Some(retain_all_targets(context, prior, message));
        }
        let partition = self.get_partition()?;
        if let Some(message) = self.store.find_snapshot_error(self.template) {
            return Some(retain_all_targets(context, prior, message));
        }
        if partition.dependencies.contains_key(self.template) {
            self.output = Some(GateOutput::DeletedDependency);
        }
        let tracked = partition.templates.get(self.template);
        let previous = tracked.map(|tracked| &tracked.template);
        let newest = self.get_rollout().and_then(|cached_rollout| {
            self.get_stored_snapshot(cached_rollout.rollout.status.revision)
        });
        // After a restart, the stored source is the only record of the template's labels.
        let source = previous
            .map(|previous| &previous.latest)
            .or(newest)?
            .source
            .clone();
        let stored_template = source
            .as_ref()
            .and_then(|json| serde_json::from_str(json).ok())
            .map(ResourceTemplate::new);
        let policy = deleted_template
            .or(stored_template.as_ref())
            .and_then(|template| {
                context
                    .rollout_policies
                    .find_gating_policy(template.as_selector_target())
            });

        let stored_tombstone = newest.filter(|newest| newest.is_tombstone());
        let has_stopped = self
            .get_rollout()
            .is_some_and(|cached_rollout| cached_rollout.rollout.status.phase.has_stopped());
        // Without a policy, a deletion stays gated only if it is part of the failed revision.
        let is_gated = if has_stopped {
            stored_tombstone.is_some()
        } else {
            tracked.map_or_else(
                || {
                    partition
                        .restore_placeholder_policy(self.template)
                        .is_some()
                },
                |previous| previous.policy.is_some(),
            )
        };
        if (policy.is_none() && !is_gated) || self.is_deletion_complete(prior) {
            return None;
        }

        let mut names: BTreeSet<&str> = prior.spec.list_target_clusters().into_iter().collect();
        names.extend(prior.spec.omitted_on.iter().map(String::as_str));
        names.extend(
            stored_tombstone
                .iter()
                .flat_map(|tombstone| tombstone.iter_cluster_names()),
        );
        let clusters: Vec<_> = names
            .into_iter()
            .filter_map(|name| context.get_cluster(name).cloned())
            .collect();
        if clusters.is_empty() {
            return None;
        }
        let latest = RenderGroup::new(clusters, RenderOutcome::Omitted);
        let tombstone = RenderSnapshot::from_render_groups(
            &self.store.hash_key,
            context,
            self.template,
            (std::slice::from_ref(&latest), &[]),
            None,
        );
        let rollout_template = RolloutTemplate {
            object: prior.spec.resource.object.clone(),
            latest: Arc::new(tombstone.with_source(&self.store.hash_key, source)),
            baseline: previous.and_then(|previous| previous.baseline.clone()),
            backfills: Vec::new(),
            replica_distribution: Arc::default(),
            last_edit: None,
            is_deleted: true,
            is_created: self.is_newly_created(previous, Some(prior)),
        };
        let retained = self.collect_retained_targets(context, prior, &rollout_template, &latest);
        self.output = Some(GateOutput::Gated {
            policy: policy.cloned(),
            rollout_template,
            has_removals: true,
        });
        Some(retained)
    }

    /// Whether no rollback can restore the template, and its replacement is healthy on every
    /// cluster.
    fn is_deletion_complete(&self, prior: &ResourceBinding) -> bool {
        self.get_rollout().is_some_and(|cached_rollout| {
            self.get_stored_snapshot(cached_rollout.rollout.status.stable)
                .is_some()
                && cached_rollout
                    .iter_active_snapshots(&self.store.snapshot_cache, self.template)
                    .all(|snapshot| snapshot.is_tombstone())
                && prior
                    .spec
                    .list_clusters_with_objects()
                    .into_iter()
                    .all(|cluster| cached_rollout.is_cluster_healthy(cluster))
        })
    }

    /// The clusters of `latest` whose pinned revision has the template, with that revision's
    /// manifests.
    fn collect_retained_targets(
        &self,
        context: &PlanContext,
        prior: &ResourceBinding,
        rollout_template: &RolloutTemplate,
        latest: &RenderGroup,
    ) -> RetainedTargets {
        let mut retained = RetainedTargets::default();
        let selector = RevisionSelector::new(self, rollout_template);
        for (selection, mut clusters) in selector.partition_clusters(latest) {
            match selection.variant {
                Some(variant) if variant.manifests.is_empty() => continue,
                Some(_) => {}
                None => clusters.retain(|cluster| prior.spec.is_target_cluster(&cluster.name)),
            }
            retained.targets.extend(clusters.iter().map(|cluster| {
                TargetCluster {
                    name: cluster.name.clone(),
                    replicas: selection
                        .replicas
                        .or_else(|| get_cluster_replicas(&prior.spec.clusters, &cluster.name)),
                }
            }));
            if !clusters.is_empty() {
                let mut group = selector.build_render_group(context, &selection, latest, clusters);
                if !prior.spec.dependencies.is_empty() {
                    selection.add_stored_dependencies(&mut group);
                }
                retained.groups.push(group);
            }
        }
        retained.targets.sort_by(|a, b| a.name.cmp(&b.name));
        retained
    }
}

/// Suspends every target cluster of `prior`, whose Rollout failed with `decode_error`.
fn retain_all_targets(
    context: &PlanContext,
    prior: &ResourceBinding,
    decode_error: &str,
) -> RetainedTargets {
    let clusters: Vec<_> = prior
        .spec
        .list_target_clusters()
        .into_iter()
        .filter_map(|name| context.get_cluster(name).cloned())
        .collect();
    let targets = clusters.iter().map(|cluster| TargetCluster {
        name: cluster.name.clone(),
        replicas: get_cluster_replicas(&prior.spec.clusters, &cluster.name),
    });
    RetainedTargets {
        targets: targets.collect(),
        groups: vec![build_suspended_group(clusters, decode_error)],
    }
}
