//! The free resources of a member's nodes, in a form whose size does not grow with the member.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::is_default;

/// Schedulable nodes with the same labels and taints.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodePool {
    /// The labels of every node.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) labels: BTreeMap<String, String>,
    /// The label keys that have too many values to list. A requirement on one counts as satisfied.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) unlisted_labels: Vec<String>,
    /// The NoSchedule and NoExecute taints of every node.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) taints: Vec<NodeTaint>,
    /// The number of nodes that each index of the lists in `free` stands for.
    pub(crate) node_counts: Vec<i32>,
    /// For each resource, the unrequested amount on one node, in cores, bytes or units.
    pub(crate) free: BTreeMap<String, Vec<f64>>,
}

/// A taint of a node.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(default)]
pub(crate) struct NodeTaint {
    /// The taint's key.
    pub(crate) key: String,
    /// The taint's value.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) value: String,
    /// NoSchedule or NoExecute.
    pub(crate) effect: String,
}
