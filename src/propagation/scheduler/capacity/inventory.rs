//! What the hub keeps of a member's nodes and pods, and the summaries that it stores of them.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::HashMap;
use serde::Deserialize;

use super::PODS_RESOURCE;
use super::node_pools::build_node_pools;
use crate::api::cluster::{NodeSummary, ResourceSummary};
use crate::api::node_pool::NodeTaint;
use crate::api::quantity::Quantity;
use crate::propagation::interpreter::{PodResources, ResourceList, add_resources};

#[derive(Default, Deserialize)]
#[serde(default)]
struct ObjectView<Spec: Default, Status: Default, Labels: Default> {
    metadata: MetadataView<Labels>,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct MetadataView<Labels: Default> {
    namespace: String,
    name: String,
    labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeSpec {
    unschedulable: bool,
    taints: Vec<NodeTaint>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    allocatable: ResourceList,
    conditions: Vec<NodeCondition>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeCondition {
    r#type: String,
    status: String,
}

/// The fields of a Node that capacity depends on.
#[derive(Debug, PartialEq)]
pub(crate) struct NodeRecord {
    name: String,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) taints: Vec<NodeTaint>,
    allocatable: ResourceList,
    is_ready: bool,
    is_cordoned: bool,
}

impl NodeRecord {
    pub(crate) fn from_json(json: &str) -> serde_json::Result<Self> {
        let ObjectView::<NodeSpec, NodeStatus, _> {
            metadata,
            mut spec,
            status,
        } = serde_json::from_str(json)?;
        spec.taints
            .retain(|taint| taint.effect != "PreferNoSchedule");
        spec.taints.sort();
        Ok(Self {
            name: metadata.name,
            labels: metadata.labels,
            taints: spec.taints,
            allocatable: status.allocatable,
            is_ready: status
                .conditions
                .iter()
                .any(|condition| condition.r#type == "Ready" && condition.status == "True"),
            is_cordoned: spec.unschedulable,
        })
    }
}

/// A pod, in 24 bytes. Pods with equal requests share them.
#[derive(Debug, PartialEq)]
pub(crate) struct PodRecord {
    id: u64,
    node_id: u64,
    requests: Arc<ResourceList>,
}

/// The distinct requests of a member's pods.
#[derive(Default)]
pub(crate) struct RequestInterner(BTreeSet<Arc<ResourceList>>);

fn compute_id(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl RequestInterner {
    pub(crate) fn decode_pod(&mut self, json: &str) -> serde_json::Result<PodRecord> {
        use serde::de::IgnoredAny;
        let pod: ObjectView<PodResources, IgnoredAny, IgnoredAny> = serde_json::from_str(json)?;
        let mut requests = pod.spec.compute_requests();
        requests.insert(PODS_RESOURCE.to_owned(), Quantity::from(1));
        let requests = self
            .0
            .get(&requests)
            .cloned()
            .unwrap_or_else(|| Arc::new(requests));
        self.0.insert(requests.clone());
        Ok(PodRecord {
            id: compute_id((&pod.metadata.namespace, &pod.metadata.name)),
            node_id: compute_id(&pod.spec.node_name),
            requests,
        })
    }

    pub(crate) fn remove_unused(&mut self) {
        self.0.retain(|requests| Arc::strong_count(requests) > 1);
    }
}

/// A member's nodes and unfinished pods.
#[derive(Debug, Default)]
pub(crate) struct CapacityInventory {
    nodes: BTreeMap<String, NodeRecord>,
    /// By pod id: the node's id, and the requests.
    pods: HashMap<u64, (u64, Arc<ResourceList>)>,
}

impl CapacityInventory {
    pub(crate) fn replace_nodes(&mut self, nodes: Vec<NodeRecord>) {
        self.nodes = nodes
            .into_iter()
            .map(|node| (node.name.clone(), node))
            .collect();
    }

    pub(crate) fn insert_node(&mut self, node: NodeRecord) {
        self.nodes.insert(node.name.clone(), node);
    }

    pub(crate) fn remove_node(&mut self, node: &NodeRecord) {
        self.nodes.remove(&node.name);
    }

    pub(crate) fn replace_pods(&mut self, pods: Vec<PodRecord>) {
        self.pods = pods
            .into_iter()
            .map(|pod| (pod.id, (pod.node_id, pod.requests)))
            .collect();
    }

    pub(crate) fn insert_pod(&mut self, pod: PodRecord) {
        self.pods.insert(pod.id, (pod.node_id, pod.requests));
    }

    pub(crate) fn remove_pod(&mut self, pod: &PodRecord) {
        self.pods.remove(&pod.id);
    }

    /// The summaries for the Cluster's status. Only ready, uncordoned nodes count as allocatable.
    pub(crate) fn compute_summaries(&self) -> (NodeSummary, ResourceSummary) {
        let mut requested_by_node: HashMap<u64, ResourceList> = HashMap::default();
        for (node_id, requests) in self.pods.values() {
            add_resources(requested_by_node.entry(*node_id).or_default(), requests);
        }
        let mut take_requested = |node: &str| {
            requested_by_node
                .remove(&compute_id(node))
                .unwrap_or_default()
        };
        let mut summary = ResourceSummary {
            allocating: take_requested(""),
            ..ResourceSummary::default()
        };
        let mut free_by_node = Vec::new();
        for node in self
            .nodes
            .values()
            .filter(|node| node.is_ready && !node.is_cordoned)
        {
            let requested = take_requested(&node.name);
            add_resources(&mut summary.allocatable, &node.allocatable);
            add_resources(&mut summary.allocated, &requested);
            let free = (node.allocatable.iter())
                .filter(|(_, amount)| **amount > Quantity::default())
                .map(|(name, amount)| {
                    (
                        name.clone(),
                        *amount - requested.get(name).copied().unwrap_or_default(),
                    )
                });
            free_by_node.push((node, free.collect()));
        }
        summary.node_pools = build_node_pools(&free_by_node).map(Arc::new);
        let ready_count = self.nodes.values().filter(|node| node.is_ready).count();
        (
            NodeSummary {
                total_num: self.nodes.len() as i32,
                ready_num: ready_count as i32,
            },
            summary,
        )
    }

    /// The bytes that the pods' table has allocated.
    #[cfg(test)]
    pub(super) fn count_pod_bytes(&self) -> usize {
        self.pods.capacity() * 8 / 7 * (size_of::<(u64, (u64, Arc<ResourceList>))>() + 1)
    }
}
