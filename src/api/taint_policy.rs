//! ClusterTaintPolicy: taints member clusters according to their conditions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cluster::TaintEffect;
pub(crate) use super::condition::ConditionStatus;
use super::selector::ClusterAffinity;
use super::{FieldError, ValidationErrors, decode_field_strictly, is_default};
use crate::api::object::ObjectExt;
use crate::api::selector;

/// A valid ClusterTaintPolicy.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TaintPolicy {
    /// The policy's name.
    pub(crate) name: String,
    /// If policies conflict, the one with the newest `creationTimestamp` takes precedence.
    pub(crate) creation_timestamp: String,
    /// The validated spec.
    pub(crate) spec: TaintPolicySpec,
}

impl TaintPolicy {
    /// Decodes and validates a ClusterTaintPolicy.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let spec: TaintPolicySpec = decode_field_strictly(object, "spec")?;
        let mut errors = selector::validate_affinity(&spec.target_clusters, "spec.targetClusters");
        for (prefix, matches) in [
            ("add", &spec.add_on_conditions),
            ("remove", &spec.remove_on_conditions),
        ] {
            for (index, _) in matches
                .iter()
                .enumerate()
                .filter(|(_, condition_match)| condition_match.status_values.is_empty())
            {
                errors.push(FieldError::new(
                    format!("spec.{prefix}OnConditions[{index}].statusValues"),
                    "requires a value",
                ));
            }
        }
        if spec.taints.is_empty() {
            errors.push(FieldError::new(
                "spec.taints",
                "requires at least one taint",
            ));
        }
        for (index, _) in spec
            .taints
            .iter()
            .enumerate()
            .filter(|(_, taint)| !selector::is_valid_label_key(&taint.key))
        {
            errors.push(FieldError::new(
                format!("spec.taints[{index}].key"),
                "must be a label key",
            ));
        }
        ValidationErrors::ensure_empty(errors)?;
        Ok(Self {
            name: object.name().to_owned(),
            creation_timestamp: object.get_metadata_field("creationTimestamp").to_owned(),
            spec,
        })
    }
}

/// The taints to add to or remove from member clusters, and the conditions for doing so.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TaintPolicySpec {
    /// The clusters that the policy applies to. The default is all clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) target_clusters: ClusterAffinity,
    /// The taints are added when all of these match. An empty list never matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) add_on_conditions: Vec<ConditionMatch>,
    /// The taints are removed when all of these match. An empty list never matches.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) remove_on_conditions: Vec<ConditionMatch>,
    /// The taints to add or remove.
    #[schemars(length(min = 1))]
    pub(crate) taints: Vec<PolicyTaint>,
}

/// Matches one of a Cluster's conditions. It does not match if the Cluster has no condition of this
/// type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ConditionMatch {
    /// The condition type, such as Ready.
    pub(crate) condition_type: String,
    /// The relation between the condition's status and `statusValues`.
    pub(crate) operator: ConditionOperator,
    /// Any of "True", "False" and "Unknown".
    #[schemars(length(min = 1))]
    pub(crate) status_values: Vec<ConditionStatus>,
}

/// The relation between a condition's status and a list of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ConditionOperator {
    In,
    NotIn,
}

/// A taint to add or remove.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct PolicyTaint {
    /// The key that tolerations match.
    pub(crate) key: String,
    /// The value that tolerations with the Equal operator match.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value: String,
    /// The effect on templates without a matching toleration.
    pub(crate) effect: TaintEffect,
}
