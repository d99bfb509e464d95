//! Groups a member's nodes into a bounded number of pools.

use std::collections::{BTreeMap, BTreeSet};

use super::NodeRecord;
use crate::api::node_pool::NodePool;
use crate::propagation::interpreter::{HOSTNAME_LABEL, ResourceList};

const MAX_POOL_COUNT: usize = 32;
/// The limit on distinct amounts of free resources, over all pools.
const MAX_NODE_CLASSES: usize = 256;
/// The significant bits of an amount: exact, and then ever coarser until the nodes fit the limit.
const PRECISIONS: [u32; 6] = [52, 6, 4, 3, 2, 0];

/// Groups `nodes`, each with its free resources. `None` if they are too diverse for the limits.
pub(super) fn build_node_pools(nodes: &[(&NodeRecord, ResourceList)]) -> Option<Vec<NodePool>> {
    let mut values_by_label: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for (key, value) in nodes.iter().flat_map(|(node, _)| &node.labels) {
        values_by_label.entry(key).or_default().insert(value);
    }
    values_by_label.remove(HOSTNAME_LABEL);
    let mut unlisted_labels = Vec::new();
    let groups = loop {
        let mut groups: BTreeMap<_, Vec<&ResourceList>> = BTreeMap::new();
        for (node, free) in nodes {
            let labels: Vec<_> = node
                .labels
                .iter()
                .filter(|(key, _)| values_by_label.contains_key(key.as_str()))
                .collect();
            groups.entry((labels, &node.taints)).or_default().push(free);
        }
        if groups.len() <= MAX_POOL_COUNT {
            break groups;
        }
        let (&key, _) = values_by_label
            .iter()
            .max_by_key(|(_, values)| values.len())?;
        values_by_label.remove(key);
        unlisted_labels.push(key.to_owned());
    };
    PRECISIONS.into_iter().find_map(|precision| {
        let pools: Vec<_> = (groups.iter())
            .map(|((labels, taints), free)| NodePool {
                labels: labels
                    .iter()
                    .map(|(key, value)| ((*key).clone(), (*value).clone()))
                    .collect(),
                unlisted_labels: unlisted_labels.clone(),
                taints: (*taints).clone(),
                ..count_node_classes(free, precision)
            })
            .collect();
        (pools
            .iter()
            .map(|pool| pool.node_counts.len())
            .sum::<usize>()
            <= MAX_NODE_CLASSES)
            .then_some(pools)
    })
}

/// Rounds each amount down to `precision` bits, and counts the nodes that are then equal.
fn count_node_classes(nodes: &[&ResourceList], precision: u32) -> NodePool {
    let names: BTreeSet<&String> = nodes.iter().flat_map(|free| free.keys()).collect();
    let mask = u64::MAX << (f64::MANTISSA_DIGITS - 1 - precision);
    let mut counts: BTreeMap<Vec<u64>, i32> = BTreeMap::new();
    for free in nodes {
        let round_amount = |name: &&String| {
            free.get(*name)
                .map_or(0.0, |amount| amount.to_f64().max(0.0))
                .to_bits()
                & mask
        };
        *counts
            .entry(names.iter().map(round_amount).collect())
            .or_default() += 1;
    }
    let build_list = |(index, name): (usize, &String)| {
        (
            name.clone(),
            counts
                .keys()
                .map(|amounts| f64::from_bits(amounts[index]))
                .collect(),
        )
    };
    NodePool {
        node_counts: counts.values().copied().collect(),
        free: names.into_iter().enumerate().map(build_list).collect(),
        ..NodePool::default()
    }
}
