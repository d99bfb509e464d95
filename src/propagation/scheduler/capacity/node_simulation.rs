//! Predicts the nodes that reserved replicas take, so that they fragment a member as its pods do.

use super::{CapacityEstimator, round_count_down};
use crate::api::node_pool::NodePool;
use crate::propagation::interpreter::WorkloadRequirements;

/// Nodes with equal free resources, on each of which `fit_count` replicas fit.
struct NodeClass {
    pool_index: usize,
    class_index: usize,
    node_count: i64,
    fit_count: i64,
}

/// Subtracts `replicas` of `workload` from the free resources of `pools`. Like kube-scheduler's
/// default, it gives each replica the node with the most free capacity. Those that fit on no node
/// are dropped.
pub(super) fn place_replicas(
    pools: &mut [NodePool],
    workload: &WorkloadRequirements,
    replicas: i64,
) {
    if !workload.components.is_empty() {
        for component in &workload.components {
            place_replicas(
                pools,
                component,
                replicas.saturating_mul(component.replicas),
            );
        }
        return;
    }
    let estimator = CapacityEstimator::new(workload);
    let classes = list_feasible_classes(pools, &estimator);
    let max_per_node = if workload.node_claim.is_one_per_node {
        1
    } else {
        i64::MAX
    };
    // Each node takes replicas until only `level` more fit on it.
    let count_per_node =
        |class: &NodeClass, level: i64| (class.fit_count - level).clamp(0, max_per_node);
    let count_placed = |level: i64| {
        (classes.iter())
            .map(|class| count_per_node(class, level) * class.node_count)
            .fold(0, i64::saturating_add)
    };
    let mut level = (classes.iter().map(|class| class.fit_count).max()).unwrap_or_default();
    let mut lowest_level = match max_per_node {
        1 => 0,
        _ => (level - replicas).max(0),
    };
    while lowest_level < level {
        let middle = lowest_level.midpoint(level);
        if count_placed(middle) <= replicas {
            level = middle;
        } else {
            lowest_level = middle + 1;
        }
    }
    let mut remainder = replicas - count_placed(level);
    for class in &classes {
        let pool = &mut pools[class.pool_index];
        let per_node = count_per_node(class, level);
        subtract_replicas(pool, class.class_index, &estimator, per_node);
        if level > 0 && remainder > 0 && count_per_node(class, level - 1) > per_node {
            let node_count = remainder.min(class.node_count);
            remainder -= node_count;
            let class_index = split_class(pool, class.class_index, node_count as i32);
            subtract_replicas(pool, class_index, &estimator, 1);
        }
    }
}

fn list_feasible_classes(pools: &[NodePool], estimator: &CapacityEstimator) -> Vec<NodeClass> {
    let mut classes = Vec::new();
    for (pool_index, pool) in pools.iter().enumerate() {
        let mut fit_counts = vec![f64::INFINITY; pool.node_counts.len()];
        if !estimator.workload.node_claim.matches_pool(pool)
            || !estimator.limit_fit_counts(pool, 0, &mut fit_counts)
        {
            continue;
        }
        let counts = std::iter::zip(fit_counts, &pool.node_counts).enumerate();
        classes.extend(
            counts.map(|(class_index, (fit_count, node_count))| NodeClass {
                pool_index,
                class_index,
                node_count: (*node_count).into(),
                fit_count: round_count_down(fit_count),
            }),
        );
    }
    classes.retain(|class| class.fit_count > 0 && class.node_count > 0);
    classes
}

/// Returns the index of a class that has `node_count` of the nodes at `class_index`.
fn split_class(pool: &mut NodePool, class_index: usize, node_count: i32) -> usize {
    if node_count == pool.node_counts[class_index] {
        return class_index;
    }
    let class_count = pool.node_counts.len();
    pool.node_counts[class_index] -= node_count;
    pool.node_counts.push(node_count);
    for amounts in pool.free.values_mut() {
        amounts.resize(class_count, 0.0);
        amounts.push(amounts[class_index]);
    }
    class_count
}

fn subtract_replicas(
    pool: &mut NodePool,
    class_index: usize,
    estimator: &CapacityEstimator,
    replicas_per_node: i64,
) {
    if replicas_per_node == 0 {
        return;
    }
    for (name, replicas_per_unit) in &estimator.replicas_per_unit {
        let amounts = pool.free.get_mut(*name);
        if let Some(free) = amounts.and_then(|amounts| amounts.get_mut(class_index)) {
            *free -= replicas_per_node as f64 / replicas_per_unit;
        }
    }
}
