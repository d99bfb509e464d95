//! Selects the stored variant and the replicas that each cluster of one template receives.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::RevisionGate;
use crate::api::binding::TargetCluster;
use crate::api::cluster::Cluster;
use crate::propagation::plan::{PlanContext, RenderGroup, RenderOutcome, SuspendReason};
use crate::propagation::rollout::backfill::find_equivalent_variant;
use crate::propagation::rollout::history::RolloutTemplate;
use crate::propagation::rollout::membership::{CachedRollout, RevisionPin};
use crate::propagation::rollout::snapshot::{
    RenderSnapshot, RenderVariant, get_cluster_replicas, revise_manifest_replicas, sum_replicas,
};

/// The revision, variant and replicas that one cluster receives.
pub(super) struct RevisionSelection<'a> {
    /// `None` if the pinned and fallback variants are the latest. The cluster's work is then the
    /// same on every revision, so the template needs no new plan when a wave advances.
    revision: Option<u64>,
    pub(super) variant: Option<&'a Arc<RenderVariant>>,
    /// The variant that a rollback would dispatch.
    fallback_variant: Option<&'a Arc<RenderVariant>>,
    /// Whether the cluster is on a canary revision, and its fallback revision has no variant for
    /// it.
    pub(super) is_fallback_missing: bool,
    pub(super) replicas: Option<i64>,
    /// The cluster's wave, if `variant` is `None` and the rollout is in progress.
    pending_wave: Option<&'a str>,
    /// Whether a rollback removes the member object.
    pub(super) is_reverted: bool,
}

impl<'a> RevisionSelection<'a> {
    /// Equal for selections that can share a [`RenderGroup`].
    fn compute_grouping_key(&self) -> impl Ord + use<'a> {
        let hashes =
            [self.variant, self.fallback_variant].map(|variant| Some(variant?.hash.as_str()));
        (
            self.revision.unwrap_or(u64::MAX),
            hashes,
            self.is_fallback_missing,
            self.replicas,
            self.pending_wave,
            self.is_reverted,
        )
    }

    /// Adds the dependencies of the pinned and fallback variants to `group`.
    pub(super) fn add_stored_dependencies(&self, group: &mut RenderGroup) {
        let variants = self.variant.into_iter().chain(self.fallback_variant);
        for dependency in variants.flat_map(|variant| &variant.dependencies) {
            if !group.dependencies.contains(dependency) {
                group.dependencies.push(dependency.clone());
            }
        }
    }
}

/// What the selections of all clusters of one template have in common.
pub(super) struct RevisionSelector<'a> {
    gate: &'a RevisionGate<'a>,
    rollout_template: &'a RolloutTemplate,
    cached_rollout: Option<&'a CachedRollout>,
    /// The template's snapshot in each active revision that has one.
    snapshots: BTreeMap<u64, &'a RenderSnapshot>,
    /// The same, without the earlier Jobs that must not run again.
    dispatchable_snapshots: BTreeMap<u64, &'a RenderSnapshot>,
    /// The current replica distribution and then the stored ones, each with its total.
    distributions: Vec<(Option<i64>, &'a [TargetCluster])>,
}

impl<'a> RevisionSelector<'a> {
    pub(super) fn new(gate: &'a RevisionGate<'a>, rollout_template: &'a RolloutTemplate) -> Self {
        let cached_rollout = gate.get_rollout();
        let numbers = cached_rollout
            .iter()
            .flat_map(|cached_rollout| &cached_rollout.active_revisions);
        let snapshots: BTreeMap<u64, &RenderSnapshot> = numbers
            .filter_map(|number| Some((*number, &**gate.get_stored_snapshot(*number)?)))
            .collect();
        let mut dispatchable_snapshots = snapshots.clone();
        // Without a Rollout, every cluster is pinned to revision 0.
        let baseline = rollout_template
            .baseline
            .as_deref()
            .filter(|_| cached_rollout.is_none());
        dispatchable_snapshots.extend(baseline.map(|baseline| (0, baseline)));
        dispatchable_snapshots
            .retain(|_, snapshot| !snapshot.is_replaced_job(&rollout_template.latest));
        let stored_distributions = cached_rollout.into_iter().flat_map(|cached_rollout| {
            cached_rollout
                .rollout
                .status
                .replica_distributions
                .iter_by_template(gate.template)
        });
        let distributions = [&rollout_template.replica_distribution]
            .into_iter()
            .chain(stored_distributions.map(|distribution| &distribution.shares))
            .map(|shares| (sum_replicas(shares), shares.as_slice()))
            .collect();
        Self {
            gate,
            rollout_template,
            cached_rollout,
            snapshots,
            dispatchable_snapshots,
            distributions,
        }
    }

    /// Partitions the clusters of `group` by their selection.
    pub(super) fn partition_clusters(
        &self,
        group: &RenderGroup,
    ) -> Vec<(RevisionSelection<'a>, Vec<Arc<Cluster>>)> {
        let mut selections: BTreeMap<_, (_, Vec<Arc<Cluster>>)> = BTreeMap::new();
        let mut equivalent_variants = BTreeMap::new();
        for cluster in &group.clusters {
            let selection = self.select_revision(group, &cluster.name, &mut equivalent_variants);
            selections
                .entry(selection.compute_grouping_key())
                .or_insert((selection, Vec::new()))
                .1
                .push(cluster.clone());
        }
        selections.into_values().collect()
    }

    /// `equivalent_variants` caches [`find_equivalent_variant`] for `group`, by revision.
    fn select_revision(
        &self,
        group: &RenderGroup,
        cluster: &str,
        equivalent_variants: &mut BTreeMap<u64, Option<&'a Arc<RenderVariant>>>,
    ) -> RevisionSelection<'a> {
        let RevisionPin { revision, fallback } = self
            .cached_rollout
            .map(|cached_rollout| cached_rollout.get_pin(cluster))
            .unwrap_or_default();
        let snapshot = self.dispatchable_snapshots.get(&revision).copied();
        let variant = snapshot.and_then(|snapshot| {
            snapshot.get_variant(cluster).or_else(|| {
                *equivalent_variants
                    .entry(revision)
                    .or_insert_with(|| find_equivalent_variant(snapshot, group))
            })
        });
        let replicas =
            variant
                .and_then(|variant| variant.total_replicas)
                .and_then(|total_replicas| {
                    self.distributions
                        .iter()
                        .filter(|(total, _)| *total == Some(total_replicas))
                        .find_map(|(_, shares)| get_cluster_replicas(shares, cluster))
                        .or_else(|| {
                            get_cluster_replicas(
                                &self.rollout_template.replica_distribution,
                                cluster,
                            )
                        })
                });
        let fallback_variant = self
            .snapshots
            .get(&fallback)
            .map(|snapshot| snapshot.get_variant(cluster));
        let is_fallback_missing = fallback != revision && matches!(fallback_variant, Some(None));
        let fallback_variant = fallback_variant.flatten();
        let active_rollout = self.cached_rollout.filter(|cached_rollout| {
            variant.is_none() && cached_rollout.rollout.status.phase.is_in_progress()
        });
        let is_latest = self
            .rollout_template
            .latest
            .get_variant(cluster)
            .is_some_and(|latest| {
                [variant, fallback_variant]
                    .iter()
                    .all(|variant| variant.is_some_and(|variant| variant.hash == latest.hash))
            });
        RevisionSelection {
            revision: (!is_latest).then_some(revision),
            variant,
            fallback_variant,
            is_fallback_missing,
            replicas,
            pending_wave: active_rollout
                .and_then(|cached_rollout| cached_rollout.get_wave_name(cluster)),
            is_reverted: snapshot.is_none() && self.gate.is_removed_by_rollback(group, cluster),
        }
    }

    /// Builds the group to dispatch to `clusters`, whose latest manifests are those of `latest`.
    pub(super) fn build_render_group(
        &self,
        context: &PlanContext,
        selection: &RevisionSelection<'_>,
        latest: &RenderGroup,
        clusters: Vec<Arc<Cluster>>,
    ) -> RenderGroup {
        let rollout_template = self.rollout_template;
        // The latest dependencies are required on every cluster. Otherwise an edit that fixes one
        // of them would change no snapshot.
        let mut group = RenderGroup {
            clusters,
            ..latest.clone()
        };
        let newest = group
            .clusters
            .first()
            .and_then(|cluster| rollout_template.latest.get_variant(&cluster.name));
        match selection.variant {
            Some(variant) if newest.is_some_and(|newest| newest.hash == variant.hash) => {}
            Some(variant) => {
                let revise_replicas = |manifest: &Arc<_>| {
                    revise_manifest_replicas(context, manifest, selection.replicas?)
                };
                let manifests = variant
                    .manifests
                    .iter()
                    .map(|manifest| revise_replicas(manifest).unwrap_or_else(|| manifest.clone()));
                let manifests: Vec<_> = manifests.collect();
                group.outcome = if manifests.is_empty() {
                    RenderOutcome::Omitted
                } else {
                    RenderOutcome::Manifests(manifests)
                };
                group.outdated_reason = Some(Arc::new(self.build_reason(
                    match selection.revision.unwrap_or_default() {
                        0 => "the rollout has not started".to_owned(),
                        number if rollout_template.is_deleted => {
                            format!("deletion pending: the rollout pins revision {number}")
                        }
                        number => format!("the rollout pins revision {number}"),
                    },
                )));
            }
            None if selection.is_reverted => group.outcome = RenderOutcome::Omitted,
            None => {
                let effect = if rollout_template.is_created {
                    "not created"
                } else {
                    "not updated"
                };
                group.outcome =
                    RenderOutcome::Suspended(self.build_reason(match selection.pending_wave {
                        Some(wave) => {
                            format!("{effect}: wave \"{wave}\" has not started on this cluster")
                        }
                        None => {
                            format!("{effect}: no active revision has a manifest for this cluster")
                        }
                    }));
            }
        }
        group
    }

    fn build_reason(&self, message: String) -> SuspendReason {
        let write_error = self
            .gate
            .get_partition()
            .and_then(|partition| partition.write_errors.get(self.gate.template));
        SuspendReason::new(match write_error {
            Some(error) => format!("{message}, and the hub cannot store the Rollout: {error}"),
            None => message,
        })
    }
}
