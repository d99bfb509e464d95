//! Computes the target clusters of a [`ScheduleRequest`].

use std::cmp::Reverse;
use std::sync::Arc;

use super::assign_replicas::CandidateCluster;
use super::capacity::CapacityEstimator;
use super::filter::{FilterRejection, ResolvedAffinityTerm};
use super::webster::TieBreaker;
use super::{ScheduleError, ScheduleRequest, ScheduleResult, assign_replicas, spread};
use crate::api::binding::TargetCluster;
use crate::api::cluster::Cluster;
use crate::api::propagation::{ReplicaStrategy, StaticWeight};
use crate::api::selector;
use crate::propagation::interpreter::WorkloadRequirements;

/// The maximum number of per-cluster reasons in a scheduling error.
const MAX_LISTED_REJECTIONS: usize = 3;

/// Schedules a template to `clusters`, which must be sorted by name. It is idempotent: with its own
/// result as `request.previous`, it returns that result.
pub fn schedule_template(
    request: &ScheduleRequest,
    clusters: &[Arc<Cluster>],
) -> Result<ScheduleResult, ScheduleError> {
    schedule_request_with_observer(request, clusters, &mut |_, _| {})
}

/// The reason that a feasible cluster was not selected.
#[derive(Clone, Copy)]
pub(super) enum SkipReason {
    NoStaticWeight,
    SpreadConstraints,
    NoCapacity,
    ZeroReplicas,
}

type SkipObserver<'a> = &'a mut dyn FnMut(&Cluster, SkipReason);

enum AffinityTermError {
    /// The term cannot be satisfied, so the next term is tried.
    Infeasible(ScheduleError),
    /// The term may be satisfiable once capacity is reported, so the next term is not tried.
    CapacityUnknown(String),
}

/// Like [`schedule_template`], but calls `on_skip` for each feasible cluster that is not selected.
pub(super) fn schedule_request_with_observer(
    request: &ScheduleRequest,
    clusters: &[Arc<Cluster>],
    on_skip: SkipObserver,
) -> Result<ScheduleResult, ScheduleError> {
    let mut messages = Vec::new();
    let mut is_capacity_insufficient = false;
    for term in request.list_affinity_terms() {
        match request.schedule_term(&term, clusters, on_skip) {
            Ok(clusters) => {
                return Ok(ScheduleResult {
                    clusters,
                    affinity_name: term.name.to_owned(),
                });
            }
            Err(AffinityTermError::CapacityUnknown(message)) => {
                return Err(ScheduleError::InsufficientCapacity(message));
            }
            Err(AffinityTermError::Infeasible(cause)) => {
                is_capacity_insufficient |= matches!(cause, ScheduleError::InsufficientCapacity(_));
                messages.push(if term.name.is_empty() {
                    cause.to_string()
                } else {
                    format!("{}: {cause}", term.name)
                });
            }
        }
    }
    let message = messages.join("; ");
    Err(if is_capacity_insufficient {
        ScheduleError::InsufficientCapacity(message)
    } else {
        ScheduleError::NoFeasibleCluster(message)
    })
}

impl ScheduleRequest<'_> {
    /// The entry of `cluster` in the previous result.
    pub(super) fn find_previous_target(&self, cluster: &Cluster) -> Option<&TargetCluster> {
        let targets = &self.previous.clusters;
        targets
            .binary_search_by(|target| target.name.cmp(&cluster.name))
            .ok()
            .map(|index| &targets[index])
    }

    fn schedule_term(
        &self,
        term: &ResolvedAffinityTerm,
        clusters: &[Arc<Cluster>],
        on_skip: SkipObserver,
    ) -> Result<Vec<TargetCluster>, AffinityTermError> {
        if let Some(targets) = self.reuse_previous_assignment(term, clusters) {
            return Ok(targets);
        }
        let mut candidates = self.list_candidates(term, clusters)?;
        let Some(workload) = self.get_divided_workload() else {
            let selected = self.apply_spread_constraints(candidates, None, on_skip)?;
            return Ok(selected
                .iter()
                .map(|candidate| TargetCluster {
                    name: candidate.cluster.name.clone(),
                    replicas: None,
                })
                .collect());
        };
        let replica_count = workload.replicas;
        let tie_breaker = TieBreaker::from_target(self.target);
        let strategy = self.placement.resolve_replica_strategy();
        let mut selected;
        if let ReplicaStrategy::Static(weights) = strategy {
            assign_static_weights(&mut candidates, weights, on_skip);
            selected = self.apply_spread_constraints(candidates, None, on_skip)?;
            assign_replicas::assign_replicas_by_weight(&mut selected, replica_count, tie_breaker);
        } else {
            let unknown_capacity_message = self.assign_capacity_weights(&mut candidates, workload);
            let feasible_capacity = sum_replica_capacity(&candidates);
            selected = self.apply_spread_constraints(candidates, Some(replica_count), on_skip)?;
            if selected
                .iter()
                .map(|candidate| candidate.replicas)
                .sum::<i64>()
                < replica_count
            {
                if let Some(message) = unknown_capacity_message {
                    return Err(AffinityTermError::CapacityUnknown(message));
                }
                check_capacity(
                    sum_replica_capacity(&selected),
                    feasible_capacity,
                    replica_count,
                )?;
            }
            assign_replicas::assign_replicas_by_capacity(
                &mut selected,
                replica_count,
                strategy,
                tie_breaker,
            );
        }
        if !self.placement.spread_constraints.is_empty() {
            assign_replicas::satisfy_min_groups(&mut selected, &self.placement.spread_constraints);
        }
        let first_tier = selected.iter().map(|candidate| candidate.tier).min();
        selected.retain(|candidate| {
            let is_retained = candidate.replicas > 0
                || (replica_count == 0 && Some(candidate.tier) == first_tier);
            if !is_retained {
                on_skip(
                    candidate.cluster,
                    if candidate.weight == 0 {
                        SkipReason::NoCapacity
                    } else {
                        SkipReason::ZeroReplicas
                    },
                );
            }
            is_retained
        });
        let build_target = |candidate: &CandidateCluster| TargetCluster {
            name: candidate.cluster.name.clone(),
            replicas: Some(candidate.replicas),
        };
        Ok(selected.iter().map(build_target).collect())
    }

    /// The previous replica assignment, if it is still valid. A new or recovered cluster, or a
    /// change in capacity, does not invalidate it: only a rebalance does. Scaling to zero retains
    /// the clusters.
    fn reuse_previous_assignment(
        &self,
        term: &ResolvedAffinityTerm,
        clusters: &[Arc<Cluster>],
    ) -> Option<Vec<TargetCluster>> {
        let replica_count = self.get_divided_workload()?.replicas;
        let previous = &self.previous.clusters;
        let sum = previous
            .iter()
            .try_fold(0_i64, |sum, target| sum.checked_add(target.replicas?))?;
        let is_feasible = |target: &TargetCluster| {
            let position = clusters.binary_search_by(|cluster| cluster.name.cmp(&target.name));
            position.is_ok_and(|index| {
                self.filter_cluster(term, &clusters[index], Some(target))
                    .is_ok()
            })
        };
        let is_valid = !self.is_placement_changed
            && !self.is_rebalance
            && term.name == self.previous.affinity_name
            && (sum == replica_count || replica_count == 0)
            && !previous.is_empty()
            && previous.iter().all(is_feasible);
        let build_target = |target: &TargetCluster| TargetCluster {
            name: target.name.clone(),
            replicas: target.replicas.min(Some(replica_count)),
        };
        is_valid.then(|| previous.iter().map(build_target).collect())
    }

    fn list_candidates<'c>(
        &self,
        term: &ResolvedAffinityTerm,
        clusters: &'c [Arc<Cluster>],
    ) -> Result<Vec<CandidateCluster<'c>>, AffinityTermError> {
        let total_replicas = self.workload.map_or(0, |workload| workload.replicas);
        let mut candidates = Vec::with_capacity(clusters.len());
        for (cluster_index, cluster) in clusters.iter().enumerate() {
            let previous_target = self.find_previous_target(cluster);
            if let Ok(tier) = self.filter_cluster(term, cluster, previous_target) {
                let replicas = previous_target.map_or(0, |target| {
                    target
                        .replicas
                        .unwrap_or(total_replicas)
                        .clamp(0, i32::MAX.into())
                });
                let is_preferred = previous_target.is_some() && !self.is_rebalance;
                candidates.push(CandidateCluster {
                    cluster,
                    index: cluster_index,
                    tier,
                    is_preferred,
                    replicas,
                    weight: 0,
                });
            }
        }
        if candidates.is_empty() {
            return Err(AffinityTermError::Infeasible(
                ScheduleError::NoFeasibleCluster(self.describe_rejections(term, clusters)),
            ));
        }
        Ok(candidates)
    }

    fn describe_rejections(
        &self,
        term: &ResolvedAffinityTerm,
        clusters: &[Arc<Cluster>],
    ) -> String {
        if clusters.is_empty() {
            return "no clusters are registered".to_owned();
        }
        let mut rejected: Vec<_> = (clusters.iter())
            .filter_map(|cluster| {
                Some((
                    cluster,
                    self.filter_cluster(term, cluster, self.find_previous_target(cluster))
                        .err()?,
                ))
            })
            .collect();
        // Clusters that match the affinity are listed first, since their rejection is unexpected.
        rejected
            .sort_by_key(|(_, rejection)| matches!(rejection, FilterRejection::AffinityMismatch));
        let mut reasons: Vec<String> = (rejected.iter().take(MAX_LISTED_REJECTIONS))
            .map(|(cluster, rejection)| {
                format!(
                    "{}: {}",
                    cluster.name,
                    self.describe_rejection(*rejection, term, cluster)
                )
            })
            .collect();
        if rejected.len() > MAX_LISTED_REJECTIONS {
            reasons.push(format!(
                "and {} more",
                rejected.len() - MAX_LISTED_REJECTIONS
            ));
        }
        format!("no feasible cluster ({})", reasons.join("; "))
    }

    /// Sets each candidate's weight to the number of additional replicas that fit on it. Returns an
    /// error message if a capacity that the assignment needs is unknown.
    fn assign_capacity_weights(
        &self,
        candidates: &mut [CandidateCluster],
        workload: &WorkloadRequirements,
    ) -> Option<String> {
        let was_duplicated = self
            .previous
            .clusters
            .iter()
            .any(|target| target.replicas.is_none());
        let mut is_any_capacity_known = false;
        let mut unprobed_cluster = None;
        let mut unreported_cluster = None;
        let estimator = CapacityEstimator::new(workload);
        for candidate in candidates {
            let cluster = candidate.cluster;
            match estimator.estimate_replicas(cluster, candidate.replicas, &self.peers.reservations)
            {
                _ if cluster.is_not_ready() => {}
                Some(replica_count) => {
                    is_any_capacity_known = true;
                    if !self.peers.saturated_clusters.contains(&cluster.name) {
                        candidate.weight = replica_count;
                    }
                }
                None if cluster.is_ready() => {
                    unreported_cluster = unreported_cluster.or(Some(&cluster.name))
                }
                None => unprobed_cluster = unprobed_cluster.or(Some(&cluster.name)),
            }
            if self.is_rebalance || was_duplicated {
                candidate.weight += std::mem::take(&mut candidate.replicas);
            }
        }
        // Otherwise the first member to report its capacity would permanently get all replicas.
        let name = unreported_cluster.or(unprobed_cluster.filter(|_| !is_any_capacity_known))?;
        Some(format!(
            "the available capacity of cluster {name} is not known yet: the hub reads it from the \
             member, and a preview reads status.resourceSummary of the Cluster"
        ))
    }

    /// Selects the `candidates` that satisfy the spread constraints, sorted by name. It prefers a
    /// selection with capacity for `required_replicas`, if that is set.
    fn apply_spread_constraints<'c>(
        &self,
        mut candidates: Vec<CandidateCluster<'c>>,
        required_replicas: Option<i64>,
        on_skip: SkipObserver,
    ) -> Result<Vec<CandidateCluster<'c>>, AffinityTermError> {
        let constraints = &self.placement.spread_constraints;
        if constraints.is_empty() {
            return Ok(candidates);
        }
        let get_capacity = |candidate: &CandidateCluster| {
            if required_replicas.is_some() {
                candidate.get_replica_capacity()
            } else {
                candidate.weight
            }
        };
        let select_from = |ranked: &[CandidateCluster<'c>]| {
            let clusters: Vec<_> = ranked.iter().map(|candidate| candidate.cluster).collect();
            spread::select_clusters(constraints, &clusters)
                .map(|indices| {
                    indices
                        .into_iter()
                        .map(|index| ranked[index])
                        .collect::<Vec<_>>()
                })
                .map_err(ScheduleError::NoFeasibleCluster)
                .map_err(AffinityTermError::Infeasible)
        };
        let has_capacity = |selected: &[CandidateCluster]| {
            required_replicas
                .is_none_or(|required_replicas| sum_replica_capacity(selected) >= required_replicas)
        };
        candidates.sort_by_key(|candidate| {
            (
                !candidate.is_preferred,
                candidate.tier,
                Reverse(get_capacity(candidate)),
            )
        });
        let mut selected = select_from(&candidates)?;
        if !has_capacity(&selected) && has_capacity(&candidates) {
            // Replace more and more of the lowest-ranked clusters by those with the most capacity.
            let initial_selection = std::mem::take(&mut selected);
            candidates.sort_by_key(|candidate| Reverse(get_capacity(candidate)));
            for retained_count in (0..initial_selection.len()).rev() {
                let mut retained_indices: Vec<usize> = initial_selection[..retained_count]
                    .iter()
                    .map(|candidate| candidate.index)
                    .collect();
                retained_indices.sort_unstable();
                let others = candidates
                    .iter()
                    .filter(|candidate| retained_indices.binary_search(&candidate.index).is_err());
                selected = select_from(
                    &initial_selection[..retained_count]
                        .iter()
                        .chain(others)
                        .copied()
                        .collect::<Vec<_>>(),
                )?;
                if has_capacity(&selected) {
                    break;
                }
            }
        }
        selected.sort_unstable_by_key(|candidate| candidate.index);
        for candidate in &candidates {
            if selected
                .binary_search_by_key(&candidate.index, |other| other.index)
                .is_err()
            {
                on_skip(candidate.cluster, SkipReason::SpreadConstraints);
            }
        }
        Ok(selected)
    }
}

fn sum_replica_capacity(candidates: &[CandidateCluster]) -> i64 {
    candidates
        .iter()
        .map(CandidateCluster::get_replica_capacity)
        .sum()
}

fn check_capacity(
    selected: i64,
    feasible_capacity: i64,
    replica_count: i64,
) -> Result<(), AffinityTermError> {
    if selected >= replica_count {
        return Ok(());
    }
    let (clusters, capacity) = if feasible_capacity < replica_count {
        ("the feasible clusters", feasible_capacity)
    } else {
        ("the clusters that spreadConstraints allow", selected)
    };
    let message = format!("{clusters} have capacity for {capacity} of {replica_count} replicas");
    Err(AffinityTermError::Infeasible(
        ScheduleError::InsufficientCapacity(message),
    ))
}

/// Sets each candidate's weight to the largest matching entry of `weights`, and removes candidates
/// without one. If no candidate has one, all get weight 1.
fn assign_static_weights(
    candidates: &mut Vec<CandidateCluster>,
    weights: &[StaticWeight],
    on_skip: SkipObserver,
) {
    for candidate in candidates.iter_mut() {
        let matching = weights
            .iter()
            .filter(|entry| selector::matches_affinity(&entry.target_cluster, candidate.cluster));
        candidate.weight = matching.map(|entry| entry.weight).max().unwrap_or(0);
    }
    if candidates.iter().all(|candidate| candidate.weight == 0) {
        for candidate in candidates.iter_mut() {
            candidate.weight = 1;
        }
    }
    candidates.retain(|candidate| {
        if candidate.weight == 0 {
            on_skip(candidate.cluster, SkipReason::NoStaticWeight);
        }
        candidate.weight > 0
    });
}
