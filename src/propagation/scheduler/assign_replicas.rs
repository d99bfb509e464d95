//! Assigns replicas to the selected clusters, like Karmada's `AssignReplicas`.

use std::cmp::Reverse;

use super::spread::SpreadState;
use super::webster::{self, TieBreaker};
use crate::api::cluster::Cluster;
use crate::api::propagation::{ReplicaStrategy, SpreadConstraint};

/// A cluster that passed the filters.
#[derive(Clone, Copy)]
pub(super) struct CandidateCluster<'a> {
    pub(crate) cluster: &'a Cluster,
    /// The cluster's index in name order.
    pub(crate) index: usize,
    /// The index of the overflow tier that matched; 0 for the primary affinity.
    pub(crate) tier: usize,
    /// Whether the cluster is a current target that should be retained if possible.
    pub(crate) is_preferred: bool,
    /// The current replica count before assignment, and the new one after it.
    pub(crate) replicas: i64,
    /// The static weight, or the number of replicas that fit in addition to `replicas`.
    pub(crate) weight: i64,
}

impl CandidateCluster<'_> {
    /// The maximum replica count on the cluster, under a capacity-based strategy.
    pub(super) fn get_replica_capacity(&self) -> i64 {
        self.replicas + self.weight
    }
}

/// Divides `total` replicas in proportion to the static weights.
pub(super) fn assign_replicas_by_weight(
    candidates: &mut [CandidateCluster],
    total: i64,
    tie_breaker: TieBreaker,
) {
    let weights: Vec<i64> = candidates
        .iter()
        .map(|candidate| candidate.weight)
        .collect();
    for (candidate, replica_count) in candidates
        .iter_mut()
        .zip(webster::apportion_count_by_weight(
            total,
            &weights,
            tie_breaker,
        ))
    {
        candidate.replicas = replica_count;
    }
}

/// Scales the replica sum to `total`, which must be within the candidates' capacity, without moving
/// existing replicas. A scale-up starts at the first tier, and a scale-down at the last.
pub(super) fn assign_replicas_by_capacity(
    candidates: &mut [CandidateCluster],
    total: i64,
    strategy: ReplicaStrategy,
    tie_breaker: TieBreaker,
) {
    let mut remaining_delta = total
        - candidates
            .iter()
            .map(|candidate| candidate.replicas)
            .sum::<i64>();
    let mut tiers: Vec<usize> = (0..=candidates
        .iter()
        .map(|candidate| candidate.tier)
        .max()
        .unwrap_or(0))
        .collect();
    let is_scale_up = remaining_delta > 0;
    if !is_scale_up {
        tiers.reverse();
    }
    for tier in tiers {
        if remaining_delta == 0 {
            break;
        }
        let mut tier_candidates: Vec<&mut CandidateCluster> = candidates
            .iter_mut()
            .filter(|tier_candidate| tier_candidate.tier == tier)
            .collect();
        let mut weights: Vec<i64> = tier_candidates
            .iter()
            .map(|tier_candidate| {
                if is_scale_up {
                    tier_candidate.weight
                } else {
                    tier_candidate.replicas
                }
            })
            .collect();
        let weight_sum: i64 = weights.iter().sum();
        let tier_delta = remaining_delta.clamp(-weight_sum, weight_sum);
        let divided_count = if is_scale_up {
            tier_delta
        } else {
            weight_sum + tier_delta
        };
        if strategy == ReplicaStrategy::Aggregated {
            retain_fewest_weights(&mut weights, divided_count, |index| {
                tier_candidates[index].replicas > 0
            });
        }
        for (tier_candidate, replica_count) in
            tier_candidates
                .iter_mut()
                .zip(webster::apportion_count_by_weight(
                    divided_count,
                    &weights,
                    tie_breaker,
                ))
        {
            tier_candidate.replicas = if is_scale_up {
                tier_candidate.replicas + replica_count
            } else {
                replica_count
            };
        }
        remaining_delta -= tier_delta;
    }
}

/// Sets all weights to 0 except the fewest that sum to at least `replica_count`. Clusters that have
/// replicas are retained first, and then those with the largest weights.
fn retain_fewest_weights(
    weights: &mut [i64],
    mut replica_count: i64,
    has_replicas: impl Fn(usize) -> bool,
) {
    let mut heap: std::collections::BinaryHeap<_> = weights
        .iter_mut()
        .enumerate()
        .map(|(index, weight)| (has_replicas(index), std::mem::take(weight), Reverse(index)))
        .collect();
    while replica_count > 0
        && let Some((_, weight, Reverse(index))) = heap.pop()
    {
        weights[index] = weight;
        replica_count -= weight;
    }
}

/// Moves single replicas to empty candidates until the clusters with replicas satisfy each
/// `minGroups`, or until no move reduces the deficit.
pub(super) fn satisfy_min_groups(
    candidates: &mut [CandidateCluster],
    constraints: &[SpreadConstraint],
) {
    let mut spread = SpreadState::new(constraints);
    for candidate in candidates.iter().filter(|candidate| candidate.replicas > 0) {
        spread.add_cluster(candidate.cluster);
    }
    while spread.compute_deficit() > 0 {
        let deficit = spread.compute_deficit();
        let is_empty =
            |index: &usize| candidates[*index].replicas == 0 && candidates[*index].weight > 0;
        let destination = (0..candidates.len()).filter(is_empty).min_by_key(|index| {
            let CandidateCluster {
                cluster,
                tier,
                weight,
                ..
            } = candidates[*index];
            (spread.compute_deficit_with(cluster), tier, Reverse(weight))
        });
        let Some(destination) = destination else {
            return;
        };
        spread.add_cluster(candidates[destination].cluster);
        let mut sources: Vec<usize> = (0..candidates.len())
            .filter(|index| candidates[*index].replicas > 0)
            .collect();
        sources.sort_by_key(|index| Reverse(candidates[*index].replicas));
        // A cluster's last replica is moved only if that still reduces the deficit.
        let source = sources.into_iter().find(|index| match candidates[*index] {
            CandidateCluster {
                replicas: 1,
                cluster,
                ..
            } => {
                spread.remove_cluster(cluster);
                let is_deficit_reduced = spread.compute_deficit() < deficit;
                if !is_deficit_reduced {
                    spread.add_cluster(cluster);
                }
                is_deficit_reduced
            }
            _ => spread.compute_deficit() < deficit,
        });
        let Some(source) = source else { return };
        candidates[source].replicas -= 1;
        candidates[destination].replicas = 1;
    }
}
