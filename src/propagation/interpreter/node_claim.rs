//! The nodes on which a pod may run.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use crate::api::node_pool::{NodePool, NodeTaint};
use crate::api::object::{ObjectExt, as_items};
use crate::api::selector::{LabelSelector, matches_labels};

pub(crate) const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

/// A pod's hard constraints on nodes, in the form of a Lua hook's `nodeClaim`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct NodeClaim {
    node_selector: Option<BTreeMap<String, String>>,
    hard_node_affinity: Option<NodeSelector>,
    tolerations: Option<Vec<NodeToleration>>,
    /// Whether the pod has a required anti-affinity to its own labels, by host name.
    #[serde(skip)]
    pub(crate) is_one_per_node: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<NodeSelectorTerm>,
}

/// `matchFields` names single nodes, which pools do not list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorTerm {
    match_expressions: Vec<NodeRequirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
struct NodeRequirement {
    key: String,
    operator: String,
    values: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
struct NodeToleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

impl NodeRequirement {
    fn matches_value(&self, value: Option<&String>) -> bool {
        let compare = || {
            Some(
                value?
                    .parse::<i64>()
                    .ok()?
                    .cmp(&self.values.first()?.parse().ok()?),
            )
        };
        match self.operator.as_str() {
            "In" => value.is_some_and(|value| self.values.contains(value)),
            "NotIn" => value.is_none_or(|value| !self.values.contains(value)),
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => compare().is_some_and(std::cmp::Ordering::is_gt),
            "Lt" => compare().is_some_and(std::cmp::Ordering::is_lt),
            _ => false,
        }
    }
}

impl NodeToleration {
    fn matches_taint(&self, taint: &NodeTaint) -> bool {
        (self.effect.is_empty() || self.effect == taint.effect)
            && (self.key.is_empty() || self.key == taint.key)
            && (self.operator == "Exists" || self.value == taint.value)
    }
}

impl NodeClaim {
    /// Reads a pod or a pod template. The member validates it, so a malformed field is ignored.
    pub(super) fn from_pod(pod: &Value) -> Self {
        const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
        let spec = &pod["spec"];
        let excludes_itself = |term: &Value| {
            term["topologyKey"] == HOSTNAME_LABEL
                && LabelSelector::deserialize(&term["labelSelector"])
                    .is_ok_and(|selector| matches_labels(&selector, pod.labels()))
        };
        Self {
            node_selector: Option::deserialize(&spec["nodeSelector"]).unwrap_or_default(),
            hard_node_affinity: Option::deserialize(&spec["affinity"]["nodeAffinity"][REQUIRED])
                .unwrap_or_default(),
            tolerations: Option::deserialize(&spec["tolerations"]).unwrap_or_default(),
            is_one_per_node: as_items(&spec["affinity"]["podAntiAffinity"][REQUIRED])
                .iter()
                .any(excludes_itself),
        }
    }

    /// Like [`Self::from_pod`], with the tolerations that the DaemonSet controller adds.
    pub(crate) fn from_daemon_pod(pod: &Value) -> Self {
        let conditions = [
            "not-ready",
            "unreachable",
            "disk-pressure",
            "memory-pressure",
            "pid-pressure",
            "unschedulable",
        ];
        let network = (pod["spec"]["hostNetwork"] == true).then_some("network-unavailable");
        let build_toleration = |condition| NodeToleration {
            key: format!("node.kubernetes.io/{condition}"),
            operator: "Exists".into(),
            ..NodeToleration::default()
        };
        let mut claim = Self::from_pod(pod);
        (claim.tolerations.get_or_insert_default())
            .extend(conditions.into_iter().chain(network).map(build_toleration));
        claim
    }

    /// Whether the pod may run on the nodes of `pool`.
    pub(crate) fn matches_pool(&self, pool: &NodePool) -> bool {
        let is_unlisted =
            |key: &String| key == HOSTNAME_LABEL || pool.unlisted_labels.contains(key);
        let matches_term = |term: &NodeSelectorTerm| {
            (term.match_expressions.iter()).all(|requirement| {
                is_unlisted(&requirement.key)
                    || requirement.matches_value(pool.labels.get(&requirement.key))
            })
        };
        let is_tolerated = |taint| {
            self.tolerations
                .iter()
                .flatten()
                .any(|toleration| toleration.matches_taint(taint))
        };
        (self.node_selector.iter().flatten())
            .all(|(key, value)| is_unlisted(key) || pool.labels.get(key) == Some(value))
            && (self.hard_node_affinity.as_ref())
                .is_none_or(|selector| selector.node_selector_terms.iter().any(matches_term))
            && pool.taints.iter().all(is_tolerated)
    }
}
