//! MultiClusterService: makes the pods of a Service on some members reachable from others.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::condition::Condition;
use super::{FieldError, KnownResource, ValidationErrors, decode_field_strictly, is_default};

/// Shares the endpoints of the Service with the same name.
pub(crate) const MULTI_CLUSTER_SERVICE: KnownResource = KnownResource::new_namespaced(
    "networking.karmada.io/v1alpha1",
    "MultiClusterService",
    "multiclusterservices",
);
/// The Multi-Cluster Services API's ServiceExport.
pub(crate) const SERVICE_EXPORT: KnownResource = KnownResource::new_namespaced(
    "multicluster.x-k8s.io/v1alpha1",
    "ServiceExport",
    "serviceexports",
);
/// The Multi-Cluster Services API's ServiceImport.
pub(crate) const SERVICE_IMPORT: KnownResource = KnownResource::new_namespaced(
    "multicluster.x-k8s.io/v1alpha1",
    "ServiceImport",
    "serviceimports",
);
/// Kubernetes' EndpointSlice.
pub(crate) const ENDPOINT_SLICE: KnownResource =
    KnownResource::new_namespaced("discovery.k8s.io/v1", "EndpointSlice", "endpointslices");

/// The members that provide and consume the Service with this object's name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MultiClusterServiceSpec {
    /// Must be CrossCluster.
    types: Vec<String>,
    /// Accepted and unused, as in Karmada: every port of the Service is shared.
    #[serde(default, skip_serializing_if = "is_default")]
    ports: Vec<ExposedPort>,
    /// The members whose endpoints are published. Empty means all.
    #[serde(default, skip_serializing_if = "is_default")]
    provider_clusters: Vec<ClusterName>,
    /// The members that receive the endpoints. Empty means all.
    #[serde(default, skip_serializing_if = "is_default")]
    consumer_clusters: Vec<ClusterName>,
    /// The older form of `providerClusters`.
    #[serde(default, skip_serializing_if = "is_default")]
    service_provision_clusters: Vec<String>,
    /// The older form of `consumerClusters`.
    #[serde(default, skip_serializing_if = "is_default")]
    service_consumption_clusters: Vec<String>,
    /// Not supported: use `consumerClusters`.
    #[serde(default, skip_serializing_if = "is_default")]
    range: ExposureRange,
}

/// A port of the Service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
struct ExposedPort {
    /// The port's name.
    #[serde(default, skip_serializing_if = "is_default")]
    name: String,
    /// The port's number.
    port: i32,
}

/// A member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
struct ClusterName {
    /// The Cluster's name.
    name: String,
}

/// A list of members.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct ExposureRange {
    /// The Clusters' names.
    #[serde(default, skip_serializing_if = "is_default")]
    cluster_names: Vec<String>,
}

/// The members that share a Service. `None` means all.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ServiceScope {
    pub(crate) providers: Option<Vec<String>>,
    pub(crate) consumers: Option<Vec<String>>,
}

impl ServiceScope {
    /// Decodes and validates the spec of a MultiClusterService.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let spec: MultiClusterServiceSpec = decode_field_strictly(object, "spec")?;
        if spec.types != ["CrossCluster"] {
            let message = "must be [CrossCluster]; for LoadBalancer, set that type on the Service";
            return Err(FieldError::new("spec.types", message).into());
        }
        if !spec.range.cluster_names.is_empty() {
            return Err(
                FieldError::new("spec.range", "is not supported: use consumerClusters").into(),
            );
        }
        let list_names = |clusters: Vec<ClusterName>, mut names: Vec<String>| {
            names.extend(clusters.into_iter().map(|cluster| cluster.name));
            (!names.is_empty()).then_some(names)
        };
        Ok(Self {
            providers: list_names(spec.provider_clusters, spec.service_provision_clusters),
            consumers: list_names(spec.consumer_clusters, spec.service_consumption_clusters),
        })
    }

    pub(crate) fn is_provider(&self, cluster: &str) -> bool {
        (self.providers.as_ref()).is_none_or(|names| names.iter().any(|name| name == cluster))
    }

    pub(crate) fn is_consumer(&self, cluster: &str) -> bool {
        (self.consumers.as_ref()).is_none_or(|names| names.iter().any(|name| name == cluster))
    }
}

/// Whether the Service is shared.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub(crate) struct MultiClusterServiceStatus {
    /// ServiceApplied and EndpointSliceDispatched.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
}
