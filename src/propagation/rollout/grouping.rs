//! Groups templates into Rollouts, as the connected components of a graph.
//!
//! An edge joins a workload to its ConfigMaps and Secrets, a template to its policy under
//! `grouping: Policy`, and a deleted template to its replacements.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use jiff::{SignedDuration, Timestamp};

use super::membership::{RolloutPartition, TrackedTemplate};
use super::snapshot::{SnapshotCache, is_config_map_or_secret};
use super::waves::add_duration;
use crate::api::object::ObjectKey;
use crate::propagation::plan::is_job;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;

/// How long after its first revision began a template with a failed rollout counts as a
/// replacement.
const FAILED_REPLACEMENT_TIMEOUT: SignedDuration = SignedDuration::from_mins(30);

/// Whether a new `template` can replace a deleted template, whose removal then waits for it.
pub(crate) fn can_be_replacement(template: &ObjectKey) -> bool {
    !is_config_map_or_secret(template) && !is_job(template)
}

#[derive(Default)]
struct TemplateGraph(HashMap<ObjectKey, Vec<ObjectKey>>);

impl TemplateGraph {
    fn add_edge(&mut self, from: &ObjectKey, to: &ObjectKey) {
        self.0.entry(from.clone()).or_default().push(to.clone());
        self.0.entry(to.clone()).or_default().push(from.clone());
    }
}

impl RolloutPartition {
    /// Recomputes `dependencies` and `groups`. Returns the keys whose entry in `dependencies`
    /// changed. `now` is the wall-clock time.
    pub(crate) fn regroup_templates(
        &mut self,
        snapshot_cache: &SnapshotCache,
        now: Timestamp,
    ) -> Vec<ObjectKey> {
        let selected = self
            .templates
            .iter()
            .filter(|(_, tracked)| tracked.policy.is_some())
            .map(|(key, _)| key);
        let selected: HashSet<&ObjectKey> = selected.collect();
        // A template that is not planned yet retains the dependencies of its revisions.
        let unplanned = self
            .roots_by_template
            .keys()
            .filter(|key| !self.templates.contains_key(key));
        let mut graph = TemplateGraph::default();
        let mut dependencies: HashMap<ObjectKey, bool> = HashMap::default();
        for workload in selected.iter().copied().chain(unplanned) {
            let rollout_template = self
                .templates
                .get(workload)
                .map(|tracked| &tracked.template);
            let stored_snapshots =
                self.get_rollout_by_template(workload)
                    .into_iter()
                    .flat_map(|cached_rollout| {
                        let status = &cached_rollout.rollout.status;
                        // A deleted template's member object outlives its revision until the
                        // replacement is healthy.
                        let is_deleted = rollout_template
                            .is_some_and(|rollout_template| rollout_template.is_deleted)
                            || snapshot_cache
                                .get_by_revision(status.find_revision(status.revision), workload)
                                .is_some_and(|candidate| candidate.is_tombstone());
                        let revisions = status.history.iter().filter(move |candidate| {
                            is_deleted
                                || cached_rollout.active_revisions.contains(&candidate.number)
                        });
                        revisions.filter_map(|revision| {
                            snapshot_cache.get_by_revision(Some(revision), workload)
                        })
                    });
            let latest = rollout_template.map(|rollout_template| (&rollout_template.latest, true));
            for (snapshot, is_latest) in stored_snapshots
                .map(|snapshot| (snapshot, false))
                .chain(latest)
            {
                for dependency in snapshot.list_dependencies() {
                    if latest.is_some()
                        && is_config_map_or_secret(&dependency)
                        && self.templates.contains_key(&dependency)
                    {
                        graph.add_edge(workload, &dependency);
                    }
                    *dependencies.entry(dependency).or_default() |= is_latest;
                }
            }
        }
        self.add_policy_edges(&mut graph, snapshot_cache, now);
        self.groups = self.find_rollout_groups(&selected, &graph);
        self.ungated_templates
            .retain(|key| self.roots_by_template.contains_key(key));
        let previous_dependencies = std::mem::replace(&mut self.dependencies, dependencies);
        let keys = previous_dependencies.keys().chain(self.dependencies.keys());
        keys.filter(|key| previous_dependencies.get(key) != self.dependencies.get(key))
            .cloned()
            .collect()
    }

    fn add_policy_edges(
        &self,
        graph: &mut TemplateGraph,
        snapshot_cache: &SnapshotCache,
        now: Timestamp,
    ) {
        // By policy and namespace.
        let mut deleted: BTreeMap<(&ObjectKey, &str), Vec<&ObjectKey>> = BTreeMap::new();
        // One deleted template of each Rollout, policy and namespace has the edges to all its peers.
        let mut first_deleted = HashMap::default();
        for (key, tracked) in &self.templates {
            let Some(policy) = &tracked.policy else {
                continue;
            };
            if policy.is_grouped_by_policy() {
                graph.add_edge(key, &policy.key);
            } else if tracked.template.is_deleted {
                if let Some(root_key) = self.roots_by_template.get(key) {
                    first_deleted
                        .entry((root_key, &policy.key, key.namespace()))
                        .or_insert(key);
                }
                if self.is_deletion_pending(key, snapshot_cache) {
                    deleted
                        .entry((&policy.key, key.namespace()))
                        .or_default()
                        .push(key);
                }
            }
        }
        if first_deleted.is_empty() && deleted.is_empty() {
            return;
        }
        for (key, tracked) in &self.templates {
            let Some(policy) = &tracked.policy else {
                continue;
            };
            // The stored Rollout lists the replacements, so they stay grouped after a failure or
            // restart.
            if let Some(root_key) = self.roots_by_template.get(key)
                && let Some(deleted_template) =
                    first_deleted.get(&(root_key, &policy.key, key.namespace()))
            {
                graph.add_edge(key, deleted_template);
            }
            if let Some(replaced) = deleted.get_mut(&(&policy.key, key.namespace()))
                && self.is_replacement(key, tracked, snapshot_cache, now)
            {
                for deleted_template in &*replaced {
                    graph.add_edge(key, deleted_template);
                }
                // They are connected now, so further replacements need an edge to only one.
                replaced.truncate(1);
            }
        }
    }

    /// Whether the deletion of `template` is not in a revision yet, or is in one that is in
    /// progress.
    fn is_deletion_pending(&self, template: &ObjectKey, snapshot_cache: &SnapshotCache) -> bool {
        self.get_rollout_by_template(template)
            .map(|cached_rollout| &cached_rollout.rollout.status)
            .is_none_or(|status| {
                let newest =
                    snapshot_cache.get_by_revision(status.find_revision(status.revision), template);
                status.phase.is_in_progress() || newest.is_none_or(|newest| !newest.is_tombstone())
            })
    }

    /// Whether `template` is new, and has not completed its first rollout.
    fn is_replacement(
        &self,
        template: &ObjectKey,
        tracked: &TrackedTemplate,
        snapshot_cache: &SnapshotCache,
        now: Timestamp,
    ) -> bool {
        let rollout_template = &tracked.template;
        let is_unverified = self
            .get_rollout_by_template(template)
            .map(|cached_rollout| &cached_rollout.rollout.status)
            .is_none_or(|status| {
                let newest = status.find_revision(status.revision);
                let is_recent = newest.is_some_and(|newest| {
                    now < add_duration(newest.created, FAILED_REPLACEMENT_TIMEOUT)
                });
                snapshot_cache
                    .get_by_revision(status.find_revision(status.stable), template)
                    .is_none()
                    && (!status.phase.has_stopped() || status.superseded || is_recent)
            });
        can_be_replacement(template)
            && !rollout_template.is_deleted
            && rollout_template.baseline.is_none()
            && is_unverified
    }

    /// The components of `graph` that have a `selected` template, by root key. A root template is
    /// first.
    fn find_rollout_groups(
        &self,
        selected: &HashSet<&ObjectKey>,
        graph: &TemplateGraph,
    ) -> BTreeMap<ObjectKey, Vec<ObjectKey>> {
        let mut groups = BTreeMap::new();
        let mut visited: HashSet<&ObjectKey> = HashSet::default();
        for start in selected {
            let mut component = Vec::new();
            let mut frontier = vec![*start];
            while let Some(key) = frontier.pop() {
                if visited.insert(key) {
                    component.push(key);
                    frontier.extend(graph.0.get(key).into_iter().flatten());
                }
            }
            component.sort_unstable();
            let (policies, mut templates): (Vec<&ObjectKey>, Vec<&ObjectKey>) = component
                .into_iter()
                .partition(|key| CompiledRolloutPolicy::is_policy_key(key));
            // Only a cluster-scoped root can reference templates in several namespaces.
            let policy = policies.into_iter().min_by_key(|policy| policy.namespace());
            let candidates = templates
                .iter()
                .copied()
                .filter(|key| selected.contains(key));
            if let Some(root_key) =
                policy.or_else(|| candidates.min_by_key(|key| self.rank_root_candidate(key)))
            {
                templates.sort_by_key(|key| *key != root_key);
                groups.insert(root_key.clone(), templates.into_iter().cloned().collect());
            }
        }
        groups
    }

    /// The lowest rank becomes the root. If two Rollouts merge, the one with more state continues.
    fn rank_root_candidate(&self, template: &ObjectKey) -> impl Ord + use<> {
        let state = self.rollouts.get(template).map(|cached_rollout| {
            let status = &cached_rollout.rollout.status;
            (
                cached_rollout.rollout.spec.paused,
                status.stable > 0,
                status.stable != status.revision,
            )
        });
        (
            Reverse(state),
            is_config_map_or_secret(template),
            !self.roots_by_template.contains_key(template),
        )
    }
}
