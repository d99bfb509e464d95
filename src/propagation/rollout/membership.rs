//! Maps the gated templates of one partition to their Rollouts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;
use ring::hmac;

use super::history::RolloutTemplate;
use super::schedule::PartitionSchedule;
use super::snapshot::{RenderSnapshot, SnapshotCache, is_config_map_or_secret};
use crate::api::binding::ObjectRef;
use crate::api::object::ObjectKey;
use crate::api::rollout::{
    ClusterRolloutState, ClusterRolloutStatus, Rollout, RolloutAction, TemplateList,
};
use crate::api::{DATABASE, ROLLOUT_POLICY};
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;

/// A gated template.
#[derive(Clone)]
pub(crate) struct TrackedTemplate {
    pub(crate) template: RolloutTemplate,
    /// The policy that selects the template, or that did so and is not released yet.
    pub(crate) policy: Option<Arc<CompiledRolloutPolicy>>,
    /// When `policy` is released, if it no longer selects the template.
    pub(crate) released_at: Option<Timestamp>,
    pub(crate) changed_at: Timestamp,
    /// Whether the template has changed since the last regroup of its partition.
    pub(crate) has_changed: bool,
    /// Whether the dispatched work is older than the template's plan or Rollout.
    pub(crate) is_dispatch_pending: bool,
    /// Whether a removal or a failover of the template can depend on a cluster's rollout status.
    pub(crate) has_removals: bool,
}

/// A stored Rollout, with its status indexed by cluster.
#[derive(Clone, Default)]
pub(crate) struct CachedRollout {
    pub(crate) rollout: Rollout,
    /// Whether the stored object lacks `rollout.status`.
    pub(crate) is_status_unsaved: bool,
    /// The keys of `rollout.status.objects`.
    pub(crate) template_keys: Arc<[ObjectKey]>,
    /// The numbers of the newest, the stable, and each cluster's current and fallback revision.
    pub(crate) active_revisions: BTreeSet<u64>,
    /// By cluster.
    pub(crate) pins: HashMap<String, RevisionPin>,
    /// Each cluster's state, and the index of its wave.
    pub(crate) states: HashMap<String, (ClusterRolloutState, usize)>,
}

/// The revision that a cluster receives, and the target of its rollback.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct RevisionPin {
    pub(crate) revision: u64,
    pub(crate) fallback: u64,
}

impl CachedRollout {
    /// Indexes `rollout`, which replaces `previous`.
    pub(crate) fn new(rollout: Rollout, previous: &Self) -> Self {
        let template_keys = if rollout.status.objects == previous.rollout.status.objects {
            previous.template_keys.clone()
        } else {
            rollout.iter_template_keys().collect()
        };
        let build_pin = |&ClusterRolloutStatus {
                             revision, fallback, ..
                         }| RevisionPin { revision, fallback };
        let pins: HashMap<_, _> = rollout
            .status
            .iter_cluster_statuses()
            .map(|(name, cluster_status)| (name.clone(), build_pin(cluster_status)))
            .collect();
        let active_revisions = pins
            .values()
            .flat_map(|pin| [pin.revision, pin.fallback])
            .chain([rollout.status.revision, rollout.status.stable])
            .collect();
        let mut states = HashMap::default();
        for (index, wave) in rollout.status.waves.iter().enumerate() {
            for group in &wave.clusters {
                states.extend(
                    group
                        .names
                        .iter()
                        .map(|name| (name.clone(), (group.status.state, index))),
                );
            }
        }
        Self {
            rollout,
            is_status_unsaved: false,
            template_keys,
            active_revisions,
            pins,
            states,
        }
    }

    /// Whether `cluster` is healthy on its pinned revision, or is unaffected by that revision.
    pub(crate) fn is_cluster_healthy(&self, cluster: &str) -> bool {
        use ClusterRolloutState::{Healthy, RolledBack, Unchanged};
        self.states
            .get(cluster)
            .is_none_or(|(state, _)| matches!(state, Healthy | Unchanged | RolledBack))
    }

    /// Whether a rollback has pinned `cluster` to an earlier revision.
    pub(crate) fn is_cluster_rolled_back(&self, cluster: &str) -> bool {
        use ClusterRolloutState::{RolledBack, RollingBack};
        self.states
            .get(cluster)
            .is_some_and(|(state, _)| matches!(state, RollingBack | RolledBack))
    }

    pub(crate) fn get_wave_name(&self, cluster: &str) -> Option<&str> {
        Some(
            &self
                .rollout
                .status
                .waves
                .get(self.states.get(cluster)?.1)?
                .name,
        )
    }

    /// Whether `template` was created after the stable revision.
    pub(crate) fn is_newly_created(&self, template: &ObjectKey) -> bool {
        self.rollout.status.created.find_index(template).is_some()
    }

    /// A cluster that the status does not list is on the stable revision.
    pub(crate) fn get_pin(&self, cluster: &str) -> RevisionPin {
        let stable = self.rollout.status.stable;
        self.pins.get(cluster).copied().unwrap_or(RevisionPin {
            revision: stable,
            fallback: stable,
        })
    }

    /// The target revision of a pending undo request.
    pub(crate) fn get_undo_target(&self) -> Option<u64> {
        let request = self
            .rollout
            .spec
            .request
            .filter(|request| request.id > self.rollout.status.last_request)?;
        (request.action == RolloutAction::Undo).then_some(request.revision)
    }

    /// The snapshots of `template` in the revisions that the status references.
    pub(crate) fn iter_active_snapshots<'a>(
        &'a self,
        snapshot_cache: &'a SnapshotCache,
        template: &'a ObjectKey,
    ) -> impl Iterator<Item = &'a Arc<RenderSnapshot>> {
        let revisions = self
            .rollout
            .status
            .history
            .iter()
            .filter(|revision| self.active_revisions.contains(&revision.number));
        revisions
            .filter_map(move |revision| snapshot_cache.get_by_revision(Some(revision), template))
    }
}

/// One namespace, or the cluster scope together with the namespaces of its cluster-wide rollouts.
#[derive(Default)]
pub(crate) struct RolloutPartition {
    pub(crate) templates: HashMap<ObjectKey, TrackedTemplate>,
    /// By root key.
    pub(crate) rollouts: HashMap<ObjectKey, CachedRollout>,
    /// The root key of the stored Rollout that lists each template.
    pub(crate) roots_by_template: HashMap<ObjectKey, ObjectKey>,
    /// The dependencies of gated workloads in active revisions. True if a latest manifest has one.
    pub(crate) dependencies: HashMap<ObjectKey, bool>,
    /// Until when the member objects of each deleted dependency are retained. `None` once expired.
    pub(crate) deleted_dependencies: HashMap<ObjectKey, Option<Timestamp>>,
    /// The templates that a Rollout lists and that were last planned with no gate.
    pub(crate) ungated_templates: HashSet<ObjectKey>,
    /// The templates that should share a Rollout, by root key: a policy, or the first template.
    /// The other templates are sorted.
    pub(crate) groups: BTreeMap<ObjectKey, Vec<ObjectKey>>,
    /// For each template whose Rollout cannot be stored, the reason.
    pub(crate) write_errors: HashMap<ObjectKey, Arc<str>>,
    pub(super) schedule: PartitionSchedule,
}

impl RolloutPartition {
    /// Whether `template` is gated even if no policy currently selects it.
    pub(crate) fn is_template_gated(&self, template: &ObjectKey) -> bool {
        self.roots_by_template.contains_key(template)
            || (self.dependencies.contains_key(template) && is_config_map_or_secret(template))
            || self
                .templates
                .get(template)
                .is_some_and(|tracked| tracked.policy.is_some())
    }

    pub(crate) fn get_rollout_by_template(&self, template: &ObjectKey) -> Option<&CachedRollout> {
        self.rollouts.get(self.roots_by_template.get(template)?)
    }

    /// Moves every template and Rollout of `other` into this partition.
    pub(crate) fn merge_partition(&mut self, other: Self) {
        let Self {
            templates,
            rollouts,
            roots_by_template,
            dependencies,
            deleted_dependencies,
            ungated_templates,
            groups,
            write_errors,
            schedule,
        } = other;
        self.templates.extend(templates);
        self.rollouts.extend(rollouts);
        self.roots_by_template.extend(roots_by_template);
        self.dependencies.extend(dependencies);
        self.deleted_dependencies.extend(deleted_dependencies);
        self.ungated_templates.extend(ungated_templates);
        self.groups.extend(groups);
        self.write_errors.extend(write_errors);
        self.schedule.merge_schedule(schedule);
    }

    /// Whether `template` is in the group of `root_key`.
    pub(crate) fn is_in_group(&self, root_key: &ObjectKey, template: &ObjectKey) -> bool {
        let group = self
            .groups
            .get(root_key)
            .and_then(|group| group.split_first());
        group.is_some_and(|(first, others)| {
            first == template || others.binary_search(template).is_ok()
        })
    }

    /// Removes the Rollout `root_key`, and its entries in `roots_by_template`.
    pub(crate) fn remove_rollout(&mut self, root_key: &ObjectKey) -> Option<CachedRollout> {
        let cached_rollout = self.rollouts.remove(root_key)?;
        for template in &*cached_rollout.template_keys {
            if self.roots_by_template.get(template) == Some(root_key) {
                self.roots_by_template.remove(template);
            }
        }
        Some(cached_rollout)
    }

    /// Discards the in-memory state of the groups that no longer exist.
    pub(crate) fn discard_unused_runtimes(&mut self) {
        let runtimes = &mut self.schedule.runtimes;
        runtimes.retain(|root_key, _| {
            self.groups.contains_key(root_key) || self.rollouts.contains_key(root_key)
        });
        if self.write_errors.is_empty() {
            return;
        }
        let failing_groups = self.groups.iter().filter(|(root_key, _)| {
            runtimes
                .get(*root_key)
                .is_some_and(|runtime| runtime.has_write_error)
        });
        let failing_templates: HashSet<&ObjectKey> =
            failing_groups.flat_map(|(_, group)| group).collect();
        self.write_errors
            .retain(|template, _| failing_templates.contains(template));
    }

    /// Defers each Rollout that has a template that is neither planned nor confirmed deleted:
    /// removes the affected groups, and returns the root keys of those Rollouts.
    pub(crate) fn defer_unplanned_rollouts(
        &mut self,
        is_unplanned: impl Fn(&Self, &ObjectKey) -> bool,
    ) -> HashSet<ObjectKey> {
        let deferred_roots = self.rollouts.iter().filter(|(_, cached_rollout)| {
            cached_rollout
                .template_keys
                .iter()
                .any(|key| is_unplanned(self, key))
        });
        let deferred_roots: HashSet<ObjectKey> = deferred_roots
            .map(|(root_key, _)| root_key.clone())
            .collect();
        let is_deferred = |key: &ObjectKey| {
            self.roots_by_template
                .get(key)
                .is_some_and(|root_key| deferred_roots.contains(root_key))
        };
        self.groups.retain(|root_key, group| {
            !deferred_roots.contains(root_key) && !group.iter().any(is_deferred)
        });
        deferred_roots
    }

    /// Assigns a template that two Rollouts list to that of its group. Returns the reassigned
    /// templates.
    pub(crate) fn resolve_duplicate_roots(&mut self) -> Vec<ObjectKey> {
        let mut reassigned = Vec::new();
        for (root_key, group) in &self.groups {
            for key in group {
                let is_listed = || {
                    self.rollouts.get(root_key).is_some_and(|cached_rollout| {
                        cached_rollout
                            .rollout
                            .status
                            .objects
                            .find_index(key)
                            .is_some()
                    })
                };
                if self.roots_by_template.get(key) != Some(root_key) && is_listed() {
                    self.roots_by_template.insert(key.clone(), root_key.clone());
                    reassigned.push(key.clone());
                }
            }
        }
        reassigned
    }

    /// Sets the baseline of each template that changes Rollouts to each cluster's fallback
    /// revision, or for a database to the pinned revision. Returns the root keys of the source
    /// Rollouts.
    pub(crate) fn transfer_baselines(
        &mut self,
        hash_key: &hmac::Key,
        snapshot_cache: &SnapshotCache,
    ) -> HashSet<ObjectKey> {
        let mut sources = HashSet::default();
        for (root_key, key) in self
            .groups
            .iter()
            .flat_map(|(root_key, group)| group.iter().map(move |key| (root_key, key)))
        {
            let Some(source) = self
                .roots_by_template
                .get(key)
                .filter(|source| *source != root_key)
            else {
                continue;
            };
            let (Some(cached_rollout), Some(tracked)) =
                (self.rollouts.get(source), self.templates.get_mut(key))
            else {
                continue;
            };
            let get_baseline_variant = |cluster: &str| {
                let RevisionPin { revision, fallback } = cached_rollout.get_pin(cluster);
                let revision =
                    cached_rollout
                        .rollout
                        .status
                        .find_revision(if DATABASE.matches_key(key) {
                            revision
                        } else {
                            fallback
                        });
                let variant = snapshot_cache
                    .get_by_revision(revision, key)?
                    .get_variant(cluster)?;
                Some((cluster.to_owned(), Some(variant.clone())))
            };
            let clusters: BTreeMap<_, _> = tracked
                .template
                .latest
                .iter_cluster_names()
                .filter_map(get_baseline_variant)
                .collect();
            let baseline = (!clusters.is_empty())
                .then(|| RenderSnapshot::new(hash_key, key.clone(), clusters));
            tracked.template.baseline = baseline.map(Arc::new);
            sources.insert(source.clone());
        }
        sources
    }

    /// Builds the Rollout of a new group. It inherits the progress of the root's previous Rollout.
    pub(crate) fn build_rollout(
        &self,
        root_key: &ObjectKey,
        rollout_templates: &[&RolloutTemplate],
    ) -> Rollout {
        let mut rollout = Rollout::default();
        rollout.metadata.namespace =
            Rollout::get_storage_namespace(root_key.namespace()).to_owned();
        if CompiledRolloutPolicy::is_policy_key(root_key) {
            rollout.spec.resource = ObjectRef::new(ROLLOUT_POLICY.api_version, root_key);
            let mut sources = rollout_templates.iter().filter_map(|rollout_template| {
                self.get_rollout_by_template(&rollout_template.latest.template)
            });
            rollout.spec.paused = sources.any(|source| source.rollout.spec.paused);
            return rollout;
        }
        rollout.spec.resource = rollout_templates
            .first()
            .map(|root_template| root_template.object.clone())
            .unwrap_or_default();
        let source = self
            .get_rollout_by_template(root_key)
            .map(|source| &source.rollout);
        rollout.spec.paused = source.is_some_and(|source| source.spec.paused);
        // A Rollout of another scope names templates differently, so they start from their
        // baselines.
        if let Some(Rollout { spec, status, .. }) =
            source.filter(|source| source.get_template_namespace() == root_key.namespace())
        {
            rollout.spec.approved = spec.approved.clone();
            rollout.status = status.clone();
            for revision in &mut rollout.status.history {
                let entries = rollout_templates.iter().flat_map(|rollout_template| {
                    revision.objects.iter_by_object(&rollout_template.object)
                });
                revision.objects = TemplateList::new(entries.cloned().map(Arc::new).collect());
            }
        }
        rollout
    }
}
