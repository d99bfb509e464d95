//! `spec.placement`: cluster selection and replica assignment.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::WorkloadAffinity;
use crate::api::cluster::TaintEffect;
use crate::api::is_default;
use crate::api::selector::{ClusterAffinity, FieldSelector, LabelSelector};

/// Selects the target clusters, and assigns replicas to them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Placement {
    /// The candidate clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cluster_affinity: Option<ClusterAffinity>,
    /// Named groups of candidate clusters, tried in order until scheduling succeeds. Mutually
    /// exclusive with `clusterAffinity`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cluster_affinities: Vec<AffinityTerm>,
    /// The cluster taints that the template tolerates.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cluster_tolerations: Vec<Toleration>,
    /// Bounds on the number of clusters, regions, zones or providers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) spread_constraints: Vec<SpreadConstraint>,
    /// The replica assignment strategy. By default, every cluster runs all replicas.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replica_scheduling: Option<ReplicaScheduling>,
    /// Places the template with, or apart from, others that have the same label.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) workload_affinity: Option<WorkloadAffinity>,
}

/// The replica assignment strategy, with defaults resolved.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ReplicaStrategy<'a> {
    /// Every cluster runs all replicas.
    Duplicated,
    /// Divides in proportion to these weights, or evenly if none matches.
    Static(&'a [StaticWeight]),
    /// Divides in proportion to available capacity.
    Dynamic,
    /// Uses the fewest clusters that have enough capacity.
    Aggregated,
}

impl Placement {
    /// Resolves `replica_scheduling` and its defaults to a strategy.
    pub(crate) fn resolve_replica_strategy(&self) -> ReplicaStrategy<'_> {
        let Some(scheduling) = &self.replica_scheduling else {
            return ReplicaStrategy::Duplicated;
        };
        match (
            scheduling.replica_scheduling_type,
            scheduling.replica_division_preference,
        ) {
            (SchedulingType::Duplicated, _) => ReplicaStrategy::Duplicated,
            (_, DivisionPreference::Aggregated) => ReplicaStrategy::Aggregated,
            _ if scheduling.weight_preference.dynamic_weight.is_some() => ReplicaStrategy::Dynamic,
            _ => ReplicaStrategy::Static(&scheduling.weight_preference.static_weight_list),
        }
    }

    /// Whether the spread constraints select exactly one cluster.
    pub(crate) fn selects_one_cluster(&self) -> bool {
        (self.spread_constraints.iter())
            .any(|constraint| constraint.counts_clusters() && constraint.max_groups == 1)
    }

    /// Computes the digest of the serialized placement, which bindings store.
    pub(crate) fn compute_hash(&self) -> String {
        crate::api::object::compute_digest(serde_json::to_vec(self).unwrap_or_default())
    }

    /// Whether replica assignment depends on available capacity, which the hub otherwise does not
    /// collect.
    pub(crate) fn requires_capacity(&self) -> bool {
        matches!(
            self.resolve_replica_strategy(),
            ReplicaStrategy::Dynamic | ReplicaStrategy::Aggregated
        )
    }
}

// The next two types repeat ClusterAffinity's fields, because serde's `flatten` would hide an
// unknown field.

/// A named group of candidate clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct AffinityTerm {
    /// The term's name, which is unique within the policy.
    #[schemars(length(min = 1, max = 32))]
    pub(crate) affinity_name: String,
    /// Selects clusters by label.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) label_selector: Option<LabelSelector>,
    /// Selects clusters by provider, region or zone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) field_selector: Option<FieldSelector>,
    /// Selects clusters by name. Empty means every cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cluster_names: Vec<String>,
    /// The names of clusters that are never selected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) exclude: Vec<String>,
    /// Additional groups, used in order for the replicas that exceed the capacity of earlier
    /// groups.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) overflow_affinities: Vec<OverflowTier>,
}

/// A group of clusters for the replicas that exceed the capacity of earlier groups.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OverflowTier {
    /// The tier's name, which is unique within its affinity term.
    #[schemars(length(min = 1, max = 32))]
    pub(crate) affinity_name: String,
    /// Selects clusters by label.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) label_selector: Option<LabelSelector>,
    /// Selects clusters by provider, region or zone.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) field_selector: Option<FieldSelector>,
    /// Selects clusters by name. Empty means every cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cluster_names: Vec<String>,
    /// The names of clusters that are never selected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) exclude: Vec<String>,
}

macro_rules! impl_to_cluster_affinity {
    ($($group:ty),+) => {$(
        impl $group {
            /// Returns the group's own cluster selectors, excluding overflow tiers.
            pub(crate) fn to_cluster_affinity(&self) -> ClusterAffinity {
                ClusterAffinity {
                    label_selector: self.label_selector.clone(),
                    field_selector: self.field_selector.clone(),
                    cluster_names: self.cluster_names.clone(),
                    exclude: self.exclude.clone(),
                }
            }
        }
    )+};
}

impl_to_cluster_affinity!(AffinityTerm, OverflowTier);

/// Allows a template to be scheduled to, or remain on, a cluster with a matching taint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Toleration {
    /// The taint's key. Empty, with Exists, means every taint.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) key: String,
    /// Equal, the default, compares values; Exists does not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) operator: TolerationOperator,
    /// The taint's value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value: String,
    /// The taint's effect. Unset means every effect.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) effect: Option<TaintEffect>,
    /// The number of seconds for which a NoExecute taint is tolerated. Unset means indefinitely.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) toleration_seconds: Option<i64>,
}

/// How a toleration compares a taint's value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum TolerationOperator {
    /// The values must be equal.
    #[default]
    Equal,
    /// Any value matches.
    Exists,
}

/// Bounds the number of clusters, regions, zones or providers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SpreadConstraint {
    /// The topology field whose distinct values are counted. The default is cluster.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) spread_by_field: SpreadField,
    /// A label of clusters whose distinct values are counted, in place of a field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) spread_by_label: String,
    /// The minimum number of groups. The default is 1.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 0))]
    pub(crate) min_groups: i64,
    /// The maximum number of groups. The default is unlimited.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 0))]
    pub(crate) max_groups: i64,
}

impl SpreadConstraint {
    /// Whether it bounds the number of clusters.
    pub(crate) fn counts_clusters(&self) -> bool {
        self.spread_by_field == SpreadField::Cluster && self.spread_by_label.is_empty()
    }
}

/// The topology field that a spread constraint counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum SpreadField {
    /// Clusters.
    #[default]
    Cluster,
    /// Values of `spec.region`.
    Region,
    /// Values in `spec.zones`.
    Zone,
    /// Values of `spec.provider`.
    Provider,
}

impl SpreadField {
    /// Returns the serialized name.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Cluster => "cluster",
            Self::Region => "region",
            Self::Zone => "zone",
            Self::Provider => "provider",
        }
    }
}

/// The replica assignment strategy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReplicaScheduling {
    /// Duplicated or Divided.
    #[serde(default)]
    pub(crate) replica_scheduling_type: SchedulingType,
    /// Weighted, the default, or Aggregated.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replica_division_preference: DivisionPreference,
    /// The cluster weights. By default, replicas are divided evenly.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) weight_preference: WeightPreference,
}

/// Whether replicas are duplicated or divided.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum SchedulingType {
    /// Every cluster runs all replicas.
    Duplicated,
    /// Each cluster runs a subset of the replicas.
    #[default]
    Divided,
}

/// The algorithm that divides replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum DivisionPreference {
    /// Uses the fewest clusters that have enough capacity.
    Aggregated,
    /// Divides in proportion to weights.
    #[default]
    Weighted,
}

/// The source of cluster weights.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WeightPreference {
    /// Static weights. A cluster gets the largest weight that matches it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) static_weight_list: Vec<StaticWeight>,
    /// Weights computed from capacity. Takes precedence over `staticWeightList`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) dynamic_weight: Option<DynamicWeight>,
}

/// The weight of the selected clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StaticWeight {
    /// The clusters that the weight applies to.
    pub(crate) target_cluster: ClusterAffinity,
    /// The weight of each selected cluster.
    #[schemars(range(min = 1))]
    pub(crate) weight: i64,
}

/// The metric that is used as a cluster's weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum DynamicWeight {
    /// The number of additional replicas that the cluster has capacity for.
    AvailableReplicas,
}
