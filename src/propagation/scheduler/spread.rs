//! Selects clusters within the bounds on the number of clusters, regions, zones and providers.

use std::collections::HashMap;

use crate::api::cluster::Cluster;
use crate::api::propagation::{SpreadConstraint, SpreadField};
use crate::api::selector::get_spread_groups;

/// The step limit of the search. Satisfying several constraints is NP-hard, but typical policies
/// need one or two iterations over the clusters.
const MAX_SEARCH_STEPS: usize = 1_000_000;

/// The number of selected clusters in each group of one topology field. All zones of a cluster
/// count toward `min_groups`, but only its first zone counts toward `max_groups`.
struct TopologyCounts<'a> {
    constraint: SpreadConstraint,
    min_groups: usize,
    max_groups: usize,
    group_counts: HashMap<&'a str, usize>,
    primary_group_counts: HashMap<&'a str, usize>,
}

impl TopologyCounts<'_> {
    fn count_missing_groups(&self) -> usize {
        self.min_groups.saturating_sub(self.group_counts.len())
    }

    fn count_new_groups(&self, cluster: &Cluster) -> usize {
        match self.count_missing_groups() {
            0 => 0,
            _ => get_spread_groups(cluster, &self.constraint)
                .iter()
                .filter(|group| !self.group_counts.contains_key(group.as_str()))
                .count(),
        }
    }

    fn can_add_cluster(&self, cluster: &Cluster) -> bool {
        self.primary_group_counts.len() < self.max_groups
            || get_spread_groups(cluster, &self.constraint)
                .first()
                .is_some_and(|group| self.primary_group_counts.contains_key(group.as_str()))
    }
}

/// The counts of a cluster selection, with the bounds from the spread constraints.
pub(super) struct SpreadState<'a> {
    cluster_count: usize,
    min_clusters: usize,
    max_clusters: usize,
    topologies: Vec<TopologyCounts<'a>>,
}

impl<'a> SpreadState<'a> {
    pub(super) fn new(constraints: &[SpreadConstraint]) -> Self {
        let mut spread = Self {
            cluster_count: 0,
            min_clusters: 1,
            max_clusters: usize::MAX,
            topologies: Vec::new(),
        };
        for constraint in constraints {
            let min_groups = usize::try_from(constraint.min_groups).unwrap_or(0).max(1);
            let max_groups = usize::try_from(constraint.max_groups)
                .ok()
                .filter(|max_groups| *max_groups > 0)
                .unwrap_or(usize::MAX);
            if constraint.counts_clusters() {
                spread.min_clusters = min_groups;
                spread.max_clusters = max_groups;
            } else {
                spread.topologies.push(TopologyCounts {
                    constraint: constraint.clone(),
                    min_groups,
                    max_groups,
                    group_counts: HashMap::new(),
                    primary_group_counts: HashMap::new(),
                });
            }
        }
        spread
    }

    pub(super) fn add_cluster(&mut self, cluster: &'a Cluster) {
        self.cluster_count += 1;
        self.update_counts(cluster, |counts, group| {
            *counts.entry(group).or_default() += 1
        });
    }

    pub(super) fn remove_cluster(&mut self, cluster: &'a Cluster) {
        self.cluster_count -= 1;
        self.update_counts(cluster, |counts, group| {
            if let Some(count @ 2..) = counts.remove(group) {
                counts.insert(group, count - 1);
            }
        });
    }

    fn update_counts(
        &mut self,
        cluster: &'a Cluster,
        update: impl Fn(&mut HashMap<&'a str, usize>, &'a str),
    ) {
        for topology in &mut self.topologies {
            let groups = get_spread_groups(cluster, &topology.constraint);
            for group in groups {
                update(&mut topology.group_counts, group);
            }
            if let Some(group) = groups.first() {
                update(&mut topology.primary_group_counts, group);
            }
        }
    }

    /// The number of groups that are missing from `minGroups`, summed over all fields.
    pub(super) fn compute_deficit(&self) -> usize {
        self.topologies.iter().fold(
            self.min_clusters.saturating_sub(self.cluster_count),
            |sum, topology| sum.saturating_add(topology.count_missing_groups()),
        )
    }

    /// The deficit after adding `cluster`.
    pub(super) fn compute_deficit_with(&self, cluster: &Cluster) -> usize {
        let missing_counts = self.topologies.iter().map(|topology| {
            topology
                .count_missing_groups()
                .saturating_sub(topology.count_new_groups(cluster))
        });
        missing_counts.fold(
            self.min_clusters.saturating_sub(self.cluster_count + 1),
            usize::saturating_add,
        )
    }

    /// Whether adding `cluster` would reduce the deficit.
    fn can_reduce_deficit(&self, cluster: &Cluster) -> bool {
        self.cluster_count < self.min_clusters
            || self
                .topologies
                .iter()
                .any(|topology| topology.count_new_groups(cluster) > 0)
    }

    fn can_add_cluster(&self, cluster: &Cluster) -> bool {
        self.cluster_count < self.max_clusters
            && self
                .topologies
                .iter()
                .all(|topology| topology.can_add_cluster(cluster))
    }

    /// Whether, after adding `cluster`, every `minGroups` is still reachable within `max_clusters`.
    fn can_satisfy_min_groups_after(&self, cluster: &Cluster, max_zone_count: usize) -> bool {
        self.topologies.iter().all(|topology| {
            let max_groups_per_cluster = if topology.constraint.spread_by_field == SpreadField::Zone
            {
                max_zone_count
            } else {
                1
            };
            topology
                .count_missing_groups()
                .saturating_sub(topology.count_new_groups(cluster))
                <= (self.max_clusters - self.cluster_count - 1)
                    .saturating_mul(max_groups_per_cluster)
        })
    }

    fn has_same_topology(&self, first: &Cluster, second: &Cluster) -> bool {
        self.topologies.iter().all(|topology| {
            get_spread_groups(first, &topology.constraint)
                == get_spread_groups(second, &topology.constraint)
        })
    }

    /// The indices of the first clusters in `ranked` that satisfy every `minGroups`, by
    /// backtracking.
    fn find_minimal_selection(&mut self, ranked: &[&'a Cluster]) -> Option<Vec<usize>> {
        let has_zone_constraint = self
            .topologies
            .iter()
            .any(|topology| topology.constraint.spread_by_field == SpreadField::Zone);
        let max_zone_count = ranked
            .iter()
            .filter(|_| has_zone_constraint)
            .map(|cluster| cluster.spec.zones.len())
            .max()
            .unwrap_or(1);
        let mut selected = Vec::new();
        // The clusters that failed, each with its search depth. A cluster with the same topology
        // would fail too, so it is skipped.
        let mut failed_clusters: Vec<(usize, &Cluster)> = Vec::new();
        let mut index = 0;
        for _ in 0..MAX_SEARCH_STEPS {
            if self.compute_deficit() == 0 {
                return Some(selected);
            }
            match ranked.get(index) {
                Some(cluster) => {
                    if self.can_reduce_deficit(cluster)
                        && self.can_add_cluster(cluster)
                        && self.can_satisfy_min_groups_after(cluster, max_zone_count)
                        && !failed_clusters
                            .iter()
                            .any(|(_, failed)| self.has_same_topology(failed, cluster))
                    {
                        self.add_cluster(cluster);
                        selected.push(index);
                    }
                }
                None => {
                    index = selected.pop()?;
                    self.remove_cluster(ranked[index]);
                    failed_clusters.retain(|(depth, _)| *depth <= selected.len());
                    failed_clusters.push((selected.len(), ranked[index]));
                }
            }
            index += 1;
        }
        None
    }
}

/// Selects as many of `ranked` as `constraints` allow, preferring lower indices, and returns their
/// indices.
pub(super) fn select_clusters(
    constraints: &[SpreadConstraint],
    ranked: &[&Cluster],
) -> Result<Vec<usize>, String> {
    let mut spread = SpreadState::new(constraints);
    let has_enough_clusters = ranked.len() >= spread.min_clusters;
    let mut selected = has_enough_clusters
        .then(|| spread.find_minimal_selection(ranked))
        .flatten()
        .ok_or_else(|| describe_spread_failure(constraints, ranked))?;
    let minimal_count = selected.len();
    for (index, cluster) in ranked.iter().enumerate() {
        if spread.cluster_count == spread.max_clusters {
            break;
        }
        if selected[..minimal_count].binary_search(&index).is_err()
            && spread.can_add_cluster(cluster)
        {
            spread.add_cluster(cluster);
            selected.push(index);
        }
    }
    selected.sort_unstable();
    Ok(selected)
}

fn describe_spread_failure(constraints: &[SpreadConstraint], clusters: &[&Cluster]) -> String {
    let mut spread = SpreadState::new(constraints);
    for cluster in clusters {
        spread.add_cluster(cluster);
    }
    let mut counts = [(
        "clusters".to_owned(),
        spread.min_clusters,
        spread.cluster_count,
    )]
    .into_iter()
    .chain(spread.topologies.iter().map(|topology| {
        (
            match topology.constraint.spread_by_label.as_str() {
                "" => format!("{}s", topology.constraint.spread_by_field.as_str()),
                key => format!("values of the label {key}"),
            },
            topology.min_groups,
            topology.group_counts.len(),
        )
    }));
    match counts.find(|(_, min_groups, actual)| actual < min_groups) {
        Some((groups, min_groups, actual)) => format!(
            "spreadConstraints require {min_groups} {groups}, but only {actual} are feasible"
        ),
        None => "no set of clusters satisfies all spreadConstraints".to_owned(),
    }
}
