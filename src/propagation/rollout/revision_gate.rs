//! The [`PlanGate`] of the hub: gives each cluster the revision that the stored Rollout pins.

mod deletion;
mod selection;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use self::selection::RevisionSelector;
use super::backfill::compute_backfills;
use super::history::RolloutTemplate;
use super::membership::{CachedRollout, RolloutPartition};
use super::removal_guard::RemovalGuard;
use super::snapshot::{
    RenderSnapshot, RenderVariant, UnrenderedClusters, is_config_map_or_secret, sum_replicas,
};
use super::store::RolloutStore;
use crate::api::binding::{
    ObjectRef, RemovalAction, RemovalReason, ResourceBinding, TargetCluster,
};
use crate::api::cluster::Cluster;
use crate::api::object::ObjectKey;
use crate::propagation::interpreter::is_data_bearing_kind;
use crate::propagation::plan;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::propagation::plan::{
    GateInput, PlanContext, PlanGate, PlanInput, RenderGroup, RenderOutcome, ResourceTemplate,
    RetainedTargets, RevisionState, SuspendReason,
};

/// The gate for one plan of one template.
pub struct RevisionGate<'a> {
    store: &'a RolloutStore,
    removal_guard: &'a RemovalGuard,
    template: &'a ObjectKey,
    /// Returns the groups that this hub process last dispatched, if any.
    get_dispatched_groups: &'a dyn Fn() -> Option<Vec<RenderGroup>>,
    /// Whether a cluster lacks its assigned replicas, which defers removals from other clusters.
    is_under_replicated: bool,
    /// Whether no target cluster receives a manifest, so an evicted object may be the last one.
    has_no_active_cluster: bool,
    /// The clusters where a rollback removes the object that the failed revision created.
    reverted_clusters: BTreeSet<String>,
    /// For [`RolloutStore::record_gate_output`]. `None` if the template is not gated.
    pub(crate) output: Option<GateOutput>,
}

/// The rollout state that a [`RevisionGate`] computed for its template.
pub(crate) enum GateOutput {
    /// The template belongs to a rollout.
    Gated {
        /// The policy that selects the template.
        policy: Option<Arc<CompiledRolloutPolicy>>,
        /// The template's latest snapshot.
        rollout_template: RolloutTemplate,
        /// Whether a removal or a failover of the template can depend on a cluster's rollout status.
        has_removals: bool,
    },
    /// The template was deleted, and a gated workload references it.
    DeletedDependency,
}

impl<'a> RevisionGate<'a> {
    /// The gate for one plan of `template`.
    pub fn new(
        store: &'a RolloutStore,
        removal_guard: &'a RemovalGuard,
        template: &'a ObjectKey,
        get_dispatched_groups: &'a dyn Fn() -> Option<Vec<RenderGroup>>,
    ) -> Self {
        Self {
            store,
            removal_guard,
            template,
            get_dispatched_groups,
            is_under_replicated: false,
            has_no_active_cluster: false,
            reverted_clusters: BTreeSet::new(),
            output: None,
        }
    }

    fn get_partition(&self) -> Option<&'a RolloutPartition> {
        self.store.get_partition(self.template)
    }

    fn get_rollout(&self) -> Option<&'a CachedRollout> {
        self.get_partition()?.get_rollout_by_template(self.template)
    }

    /// The template's snapshot in revision `number`.
    fn get_stored_snapshot(&self, number: u64) -> Option<&'a Arc<RenderSnapshot>> {
        self.store.snapshot_cache.get_by_revision(
            self.get_rollout()?.rollout.status.find_revision(number),
            self.template,
        )
    }

    /// Whether the pinned revision of `cluster` has the ConfigMaps and Secrets that `variant`
    /// references. `snapshots_by_revision` caches their snapshots for `variant`.
    fn has_configuration(
        &self,
        variant: &RenderVariant,
        cluster: &str,
        snapshots_by_revision: &mut BTreeMap<u64, Vec<&'a Arc<RenderSnapshot>>>,
    ) -> bool {
        let (Some(partition), Some(cached_rollout)) = (self.get_partition(), self.get_rollout())
        else {
            return true;
        };
        let number = cached_rollout.get_pin(cluster).revision;
        let snapshots = snapshots_by_revision.entry(number).or_insert_with(|| {
            let revision = cached_rollout.rollout.status.find_revision(number);
            variant
                .dependencies
                .iter()
                .map(|dependency| dependency.object.to_key(self.template.namespace()))
                .filter(|key| partition.templates.contains_key(key))
                .filter_map(|key| self.store.snapshot_cache.get_by_revision(revision, &key))
                .collect()
        });
        snapshots
            .iter()
            .all(|snapshot| snapshot.get_variant(cluster).is_some())
    }

    /// The snapshot that the clusters have of a newly gated template, if it is known.
    fn compute_baseline(
        &self,
        context: &PlanContext,
        input: &PlanInput<'_>,
        groups: &[RenderGroup],
    ) -> Option<Arc<RenderSnapshot>> {
        let prior = input.prior_binding?;
        let get_unchanged_groups =
            || plan::is_stored_revision(groups, &prior.status).then(|| groups.to_vec());
        let dispatched_groups = (self.get_dispatched_groups)().or_else(get_unchanged_groups)?;
        let snapshot = RenderSnapshot::from_render_groups(
            &self.store.hash_key,
            context,
            self.template,
            (&dispatched_groups, &prior.spec.clusters),
            None,
        );
        snapshot.has_variants().then(|| Arc::new(snapshot))
    }

    /// Whether the template is known to have had no member object before its rollout. `previous` is
    /// its state from the last plan.
    fn is_newly_created(
        &self,
        previous: Option<&RolloutTemplate>,
        prior: Option<&ResourceBinding>,
    ) -> bool {
        match (previous, self.get_rollout()) {
            (Some(previous), _) => previous.is_created,
            (None, Some(cached_rollout)) => cached_rollout.is_newly_created(self.template),
            (None, None) => prior.is_none(),
        }
    }

    /// Whether a rollback of `cluster` deletes the object of `group`, which the failed revision
    /// created. Jobs, configuration, data-bearing kinds and possibly adopted objects are retained.
    fn is_removed_by_rollback(&self, group: &RenderGroup, cluster: &str) -> bool {
        let template = self.template;
        let is_disposable = !(plan::is_job(template)
            || is_config_map_or_secret(template)
            || is_data_bearing_kind(template.group_kind()));
        self.get_rollout().is_some_and(|cached_rollout| {
            cached_rollout.is_cluster_rolled_back(cluster)
                && cached_rollout.is_newly_created(template)
        }) && is_disposable
            && group
                .manifests()
                .iter()
                .all(|manifest| manifest.key == *template && !manifest.overwrite)
    }

    /// Whether the pinned revision of `cluster` removes the template, and is not healthy there yet.
    fn is_replacement_pending(&self, cluster: &str) -> bool {
        self.get_rollout().is_some_and(|cached_rollout| {
            let pinned = self.get_stored_snapshot(cached_rollout.get_pin(cluster).revision);
            !cached_rollout.is_cluster_healthy(cluster)
                && pinned.is_none_or(|snapshot| snapshot.get_manifests(cluster).is_empty())
        })
    }

    /// Whether a gated workload can still require the deleted template.
    fn is_required_dependency(&self) -> bool {
        self.get_partition().is_some_and(|partition| {
            match partition.dependencies.get(self.template) {
                // The workload may be deleted next, and its deletion must then complete first.
                Some(true) => {
                    matches!(self.output, Some(GateOutput::DeletedDependency))
                        && partition
                            .deleted_dependencies
                            .get(self.template)
                            .is_none_or(Option::is_some)
                }
                Some(false) => true,
                None => false,
            }
        })
    }

    /// Builds the template's rollout state from `groups`, its latest manifests.
    fn build_rollout_template(
        &self,
        context: &PlanContext,
        input: &PlanInput<'_>,
        gate_input: GateInput<'_>,
        groups: &[RenderGroup],
    ) -> RolloutTemplate {
        let template = self.template;
        let hash_key = &self.store.hash_key;
        let cached_rollout = self.get_rollout();
        let previous = self
            .get_partition()
            .and_then(|partition| partition.templates.get(template))
            .map(|tracked| &tracked.template);
        let baseline = match previous {
            Some(previous) => previous.baseline.clone(),
            None if cached_rollout.is_some() => None,
            None => self.compute_baseline(context, input, groups),
        };
        let earlier = previous
            .map(|previous| &previous.latest)
            .or_else(|| self.get_stored_snapshot(cached_rollout?.rollout.status.revision));
        let earlier = earlier.or(baseline.as_ref()).map(Arc::as_ref);
        let mut latest = RenderSnapshot::from_render_groups(
            hash_key,
            context,
            template,
            (groups, gate_input.targets),
            earlier,
        );
        if let Some(earlier) = earlier.filter(|_| input.template.is_autoscaled) {
            latest = latest.reuse_scaled_variants(hash_key, context, earlier);
        }
        // A cluster whose render is pending or has failed keeps its earlier variant. A backfill
        // can reproduce that only from the earlier source.
        let is_carried_over = |earlier: &&RenderSnapshot| {
            let is_earlier_variant = |cluster: &str| {
                latest.get_variant(cluster).is_none_or(|variant| {
                    (earlier.get_variant(cluster)).is_some_and(|other| other.hash == variant.hash)
                })
            };
            // A Job that is created again is a change, even with an equal manifest.
            let is_suspended = if plan::is_job(template) {
                groups.iter().all(RenderGroup::is_suspended)
            } else {
                groups.iter().any(RenderGroup::is_suspended)
            };
            is_suspended
                && earlier.has_variants()
                && !earlier.is_tombstone()
                && latest.iter_cluster_names().all(is_earlier_variant)
        };
        let source = (earlier.filter(is_carried_over))
            .and_then(|earlier| earlier.source.as_ref())
            .unwrap_or(input.template.json());
        let with_source =
            |snapshot: RenderSnapshot| snapshot.with_source(hash_key, Some(source.clone()));
        let mut latest = with_source(latest);
        // In a new revision a suspended cluster keeps its pinned variant, since a later one may
        // have failed on another cluster.
        if let Some(cached_rollout) = cached_rollout.filter(|_| {
            earlier.is_some_and(|earlier| {
                !latest.is_placement_only_change(earlier, UnrenderedClusters::Compare)
            })
        }) {
            for suspended_cluster in groups
                .iter()
                .filter(|group| group.is_suspended())
                .flat_map(RenderGroup::iter_cluster_names)
            {
                let pinned_variant = self
                    .get_stored_snapshot(cached_rollout.get_pin(suspended_cluster).revision)
                    .and_then(|snapshot| snapshot.get_variant(suspended_cluster));
                latest
                    .variants_by_cluster
                    .insert(suspended_cluster.to_owned(), pinned_variant.cloned());
            }
            latest = with_source(RenderSnapshot::new(
                hash_key,
                latest.template,
                latest.variants_by_cluster,
            ));
        }
        let backfills = cached_rollout.map(|cached_rollout| {
            compute_backfills(
                self.store,
                cached_rollout,
                context,
                (template, gate_input),
                groups,
            )
        });
        RolloutTemplate {
            object: ObjectRef::new(&input.template.api_version, template),
            latest: Arc::new(latest),
            baseline,
            backfills: backfills.unwrap_or_default(),
            replica_distribution: if sum_replicas(gate_input.targets).is_some() {
                Arc::new(gate_input.targets.to_vec())
            } else {
                Arc::default()
            },
            last_edit: input.template.get_last_edit(),
            is_deleted: false,
            is_created: self.is_newly_created(previous, input.prior_binding),
        }
    }
}

impl PlanGate for RevisionGate<'_> {
    fn get_revision_state(&self) -> RevisionState {
        match self.get_rollout() {
            Some(cached) if cached.rollout.status.phase.has_stopped() => RevisionState::Stopped,
            _ => RevisionState::Current,
        }
    }

    fn admit_groups(
        &mut self,
        context: &PlanContext,
        input: &PlanInput<'_>,
        gate_input: GateInput<'_>,
        groups: Vec<RenderGroup>,
    ) -> Vec<RenderGroup> {
        if let Some(message) = self.store.find_decode_error(self.template) {
            let suspend = |group: RenderGroup| build_suspended_group(group.clusters, message);
            return groups.into_iter().map(suspend).collect();
        }
        let policy = context
            .rollout_policies
            .find_gating_policy(input.template.as_selector_target())
            .filter(|_| input.template.is_eligible());
        self.has_no_active_cluster = groups.iter().any(RenderGroup::is_suspended)
            && groups.iter().all(|group| group.manifests().is_empty());
        if policy.is_none()
            && !self
                .get_partition()
                .is_some_and(|partition| partition.is_template_gated(self.template))
        {
            return groups;
        }
        let rollout_template = self.build_rollout_template(context, input, gate_input, &groups);
        let replicas = sum_replicas(gate_input.targets);

        let mut admitted_groups = Vec::new();
        let mut has_active_cluster = false;
        let mut is_under_replicated = false;
        let mut reverted_clusters = BTreeSet::new();
        let selector = RevisionSelector::new(self, &rollout_template);
        for group in groups {
            if group.is_suspended() {
                admitted_groups.push(group);
                continue;
            }
            // Every revision runs the count that the autoscaler has set.
            let autoscaled_replicas = (group
                .manifests()
                .first()
                .filter(|_| input.template.is_autoscaled))
            .and_then(|manifest| {
                context
                    .interpreters
                    .get_workload(&manifest.parse_object())
                    .ok()?
            })
            .map(|workload| workload.replicas);
            for (mut selection, clusters) in selector.partition_clusters(&group) {
                selection.replicas = autoscaled_replicas.or(selection.replicas);
                if selection.is_reverted {
                    reverted_clusters.extend(clusters.iter().map(|cluster| cluster.name.clone()));
                }
                let mut configuration_snapshots = BTreeMap::new();
                for cluster in &clusters {
                    let variant = selection.variant.filter(|variant| {
                        !gate_input.propagates_dependencies
                            || self.has_configuration(
                                variant,
                                &cluster.name,
                                &mut configuration_snapshots,
                            )
                    });
                    has_active_cluster |=
                        variant.is_some_and(|variant| !variant.manifests.is_empty());
                    let is_scaling = |variant: &Arc<RenderVariant>| {
                        autoscaled_replicas.is_none()
                            && variant
                                .total_replicas
                                .is_some_and(|total_replicas| Some(total_replicas) != replicas)
                    };
                    is_under_replicated |=
                        variant.is_none_or(is_scaling) || selection.is_fallback_missing;
                }
                let mut admitted_group =
                    selector.build_render_group(context, &selection, &group, clusters);
                if gate_input.propagates_dependencies {
                    selection.add_stored_dependencies(&mut admitted_group);
                }
                admitted_groups.push(admitted_group);
            }
        }
        self.is_under_replicated = is_under_replicated;
        self.reverted_clusters = reverted_clusters;
        self.has_no_active_cluster |= self.is_under_replicated && !has_active_cluster;
        let has_removals = !self.reverted_clusters.is_empty()
            || input
                .prior_binding
                .is_some_and(|prior| !prior.spec.pending_removals.is_empty());
        self.output = Some(GateOutput::Gated {
            policy: policy.cloned(),
            rollout_template,
            has_removals,
        });
        admitted_groups
    }

    fn is_newest_revision(
        &self,
        context: &PlanContext,
        groups: &[RenderGroup],
        targets: &[TargetCluster],
    ) -> Option<bool> {
        let newest = self.get_stored_snapshot(self.get_rollout()?.rollout.status.revision)?;
        let snapshot = RenderSnapshot::from_render_groups(
            &self.store.hash_key,
            context,
            self.template,
            (groups, targets),
            Some(newest),
        );
        Some(snapshot.is_placement_only_change(newest, UnrenderedClusters::Ignore))
    }

    fn admit_deletion(
        &mut self,
        context: &PlanContext,
        prior: &ResourceBinding,
        deleted_template: Option<&ResourceTemplate>,
    ) -> Option<RetainedTargets> {
        self.compute_retained_targets(context, prior, deleted_template)
    }

    fn is_creation_reverted(&self, cluster: &str) -> bool {
        self.reverted_clusters.contains(cluster)
    }

    fn decide_removal_action(
        &self,
        cluster: &str,
        reason: RemovalReason,
        recorded: Option<RemovalAction>,
    ) -> RemovalAction {
        let is_gated = matches!(self.output, Some(GateOutput::Gated { .. }));
        let is_deferred = match reason {
            _ if self.store.find_decode_error(self.template).is_some() => true,
            RemovalReason::Descheduled => self.is_under_replicated,
            _ if reason.is_eviction() => self.has_no_active_cluster,
            RemovalReason::TemplateDeleted => {
                (is_gated && self.is_replacement_pending(cluster)) || self.is_required_dependency()
            }
            RemovalReason::NoLongerRendered if plan::retains_replaced_objects(self.template) => {
                is_gated
                    && self
                        .get_rollout()
                        .is_some_and(|rollout| !rollout.is_cluster_healthy(cluster))
            }
            RemovalReason::RolledBack => is_gated && self.is_replacement_pending(cluster),
            _ => false,
        };
        // The guard decides first. Otherwise removals whose waits end separately would be counted
        // separately.
        match self
            .removal_guard
            .decide_removal_action(self.template, cluster, reason, recorded)
        {
            RemovalAction::Delete if is_deferred => RemovalAction::Wait,
            action => action,
        }
    }
}

/// A group that suspends `clusters` because the template's Rollout cannot be decoded. It is not a
/// render error, because a `Failed` cluster would invalidate the accepted manifests.
fn build_suspended_group(clusters: Vec<Arc<Cluster>>, decode_error: &str) -> RenderGroup {
    RenderGroup::new(
        clusters,
        RenderOutcome::Suspended(SuspendReason::new(decode_error)),
    )
}
