//! A member's capacity, and how many replicas fit in it.

mod inventory;
mod node_pools;
mod node_simulation;
mod reservations;
#[cfg(test)]
mod tests;

pub(crate) use self::inventory::{CapacityInventory, NodeRecord, PodRecord, RequestInterner};
pub(crate) use self::reservations::{CapacityReservation, ReservationLedger};
use crate::api::cluster::Cluster;
use crate::api::node_pool::NodePool;
use crate::api::quantity::Quantity;
use crate::propagation::interpreter::WorkloadRequirements;

const PODS_RESOURCE: &str = "pods";
/// Keeps an exact fit from being lost to binary rounding.
const ROUNDING_MARGIN: f64 = 1e-6;
/// The node classes that are evaluated together, on the stack.
const CHUNK_LENGTH: usize = 128;

/// A workload's requests, prepared once for the estimates on all clusters.
pub(super) struct CapacityEstimator<'a> {
    workload: &'a WorkloadRequirements,
    /// Each requested resource, with the number of replicas that fit in one unit of it.
    replicas_per_unit: Vec<(&'a str, f64)>,
    components: Vec<Self>,
}

impl<'a> CapacityEstimator<'a> {
    pub(super) fn new(workload: &'a WorkloadRequirements) -> Self {
        let requests = (workload.requests.iter())
            .filter(|(_, request)| **request > Quantity::default())
            .map(|(name, request)| (name.as_str(), request.to_f64().recip()));
        Self {
            workload,
            replicas_per_unit: requests.chain([(PODS_RESOURCE, 1.0)]).collect(),
            components: workload
                .components
                .iter()
                .filter(|component| component.replicas > 0)
                .map(Self::new)
                .collect(),
        }
    }

    /// The number of additional replicas that fit on `cluster`, where `current_replicas` run.
    /// `None` if it has not reported its capacity.
    pub(super) fn estimate_replicas(
        &self,
        cluster: &Cluster,
        current_replicas: i64,
        ledger: &ReservationLedger,
    ) -> Option<i64> {
        let free_resources = cluster.free_resources.as_ref()?;
        let reserved = ledger.get_cluster_reservations(&cluster.name);
        let total_count = self.divide_resources(|name| {
            let free = free_resources.iter().find(|(resource, _)| resource == name);
            free.map_or(0.0, |(_, free)| *free)
                - reserved.map_or(0.0, |reserved| reserved.get_amount(name))
        });
        let summary = cluster.status.resource_summary.as_ref();
        let pools = summary.and_then(|summary| summary.node_pools.as_ref());
        let Some(pools) = pools.filter(|_| total_count > 0) else {
            return Some(total_count);
        };
        let count_on_nodes = |pools: &[NodePool]| {
            let component_counts = (self.components.iter())
                .map(|component| component.count_on_nodes(pools, 0) / component.workload.replicas);
            (component_counts.min()).unwrap_or_else(|| self.count_on_nodes(pools, current_replicas))
        };
        let node_count = match reserved {
            Some(reserved) => reserved.with_remaining_pools(pools, count_on_nodes),
            None => count_on_nodes(pools),
        };
        Some(total_count.min(node_count))
    }

    fn divide_resources(&self, get_free: impl Fn(&str) -> f64) -> i64 {
        let counts = self
            .replicas_per_unit
            .iter()
            .map(|(name, factor)| get_free(name) * factor);
        round_count_down(counts.fold(f64::INFINITY, f64::min))
    }

    fn count_on_nodes(&self, pools: &[NodePool], current_replicas: i64) -> i64 {
        let claim = &self.workload.node_claim;
        let iter_pools = || pools.iter().filter(|pool| claim.matches_pool(pool));
        let count: i64 = iter_pools().map(|pool| self.count_in_pool(pool)).sum();
        if !claim.is_one_per_node {
            return count;
        }
        let node_counts = iter_pools().flat_map(|pool| &pool.node_counts);
        let node_count: i64 = node_counts.copied().map(i64::from).sum();
        count.min(node_count - current_replicas).max(0)
    }

    fn count_in_pool(&self, pool: &NodePool) -> i64 {
        let max_per_node = if self.workload.node_claim.is_one_per_node {
            1.0
        } else {
            f64::from(i32::MAX)
        };
        let mut total = 0.0;
        for (index, node_counts) in pool.node_counts.chunks(CHUNK_LENGTH).enumerate() {
            let mut fit_counts = [max_per_node; CHUNK_LENGTH];
            let fit_counts = &mut fit_counts[..node_counts.len()];
            if !self.limit_fit_counts(pool, index * CHUNK_LENGTH, fit_counts) {
                return 0;
            }
            total += sum_whole_replicas(fit_counts, node_counts);
        }
        round_count_down(total)
    }

    /// Lowers `fit_counts` to the replicas that fit on one node of each class of `pool`, from the
    /// index `offset`. Returns false if the pool lacks a resource. It works on whole lists of one
    /// resource, which the compiler vectorizes.
    fn limit_fit_counts(&self, pool: &NodePool, offset: usize, fit_counts: &mut [f64]) -> bool {
        let mut found_count = 0;
        // One pass over the few resources is faster than a lookup for each, which orders strings.
        for (resource, amounts) in &pool.free {
            let requests = self.replicas_per_unit.iter();
            for (_, factor) in requests.filter(|(name, _)| name == resource) {
                let Some(amounts) = amounts.get(offset..) else {
                    return false;
                };
                found_count += 1;
                for (count, free) in fit_counts.iter_mut().zip(amounts) {
                    let fitting = free * factor;
                    *count = if fitting < *count { fitting } else { *count };
                }
            }
        }
        found_count == self.replicas_per_unit.len()
    }
}

/// The sum of each of `fit_counts`, rounded down, times its number of nodes.
fn sum_whole_replicas(fit_counts: &[f64], node_counts: &[i32]) -> f64 {
    // Adding 1.5 * 2^52 rounds to the nearest integer. Baseline x86-64 has no vector `floor`.
    const ROUNDING_OFFSET: f64 = 6_755_399_441_055_744.0;
    let multiply_whole = |(count, node_count): (&f64, &i32)| {
        let whole_count = count + (ROUNDING_MARGIN - 0.5) + ROUNDING_OFFSET - ROUNDING_OFFSET;
        (if whole_count > 0.0 { whole_count } else { 0.0 }) * f64::from(*node_count)
    };
    // The terms are integers, so the order of the additions does not change the sum.
    (fit_counts.iter().zip(node_counts).map(multiply_whole)).fold(0.0, f64::algebraic_add)
}

fn round_count_down(count: f64) -> i64 {
    i64::from((count + ROUNDING_MARGIN) as i32).max(0)
}
