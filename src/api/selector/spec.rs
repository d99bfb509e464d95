//! The resource and cluster selectors of policies. [`crate::api::selector`] evaluates them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Selects resource templates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ResourceSelector {
    /// The template's `apiVersion`, or `*` for any.
    pub(crate) api_version: String,
    /// The template's `kind`, or `*` for any.
    pub(crate) kind: String,
    /// The template's namespace. Empty means the policy's namespace, or any namespace for a
    /// cluster-scoped policy.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) namespace: String,
    /// The template's name. If set, `labelSelector` is ignored.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub(crate) name: String,
    /// Selects templates by label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) label_selector: Option<LabelSelector>,
}

/// Selects objects by label. All requirements must be satisfied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct LabelSelector {
    /// Labels that must have these values.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) match_labels: BTreeMap<String, String>,
    /// Requirements on labels.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) match_expressions: Vec<SelectorRequirement>,
}

/// A requirement on one label or field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SelectorRequirement {
    /// The label key or field name.
    pub(crate) key: String,
    /// The relation between the key's value and `values`.
    pub(crate) operator: SelectorOperator,
    /// Required for In and NotIn, and not allowed otherwise.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) values: Vec<String>,
}

/// The relation between a key's value and a list of values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum SelectorOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

/// Selects clusters. `exclude` takes precedence; every other field that is set must match.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClusterAffinity {
    /// Selects clusters by label.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) label_selector: Option<LabelSelector>,
    /// Selects clusters by provider, region or zone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) field_selector: Option<FieldSelector>,
    /// Selects clusters by name. Empty means every cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) cluster_names: Vec<String>,
    /// The names of clusters that are never selected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) exclude: Vec<String>,
}

/// Selects clusters by fields of their spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FieldSelector {
    /// Requirements on `provider`, `region` or `zone`, with In or NotIn.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) match_expressions: Vec<SelectorRequirement>,
}
