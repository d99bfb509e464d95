//! The hub's API types with their defaults and validation, and primitives for Kubernetes objects.

pub(crate) mod application;
pub(crate) mod autoscaling;
pub mod binding;
pub(crate) mod budget;
pub mod cluster;
pub mod condition;
pub mod crd;
pub(crate) mod decode;
mod error;
pub(crate) mod exec;
pub(crate) mod federation_kinds;
pub(crate) mod field_set;
#[cfg(test)]
pub(crate) mod fuzzer;
pub mod gateway;
pub mod health;
pub(crate) mod interpreter;
pub mod labels;
pub(crate) mod multi_cluster_service;
pub(crate) mod node_pool;
pub mod object;
pub(crate) mod operation;
pub(crate) mod overrides;
pub(crate) mod pointer;
pub(crate) mod policy_status;
pub mod propagation;
pub(crate) mod quantity;
pub(crate) mod quota;
pub(crate) mod rebalancer;
mod removal;
pub(crate) mod replication;
pub mod rollout;
pub(crate) mod rollout_policy;
pub mod secret;
pub mod selector;
pub(crate) mod taint_policy;
#[cfg(test)]
mod tests;
pub(crate) mod variables;

pub(crate) use self::decode::{decode_field, decode_field_strictly};
pub use self::error::{DecodeError, FieldError, ValidationErrors};
use self::object::{GroupKind, ObjectKey, get_api_group};

/// Implements `Display` for unit-variant enums as the serialized name, which does not change when a
/// variant is renamed.
macro_rules! impl_display_as_serialized {
    ($($name:ty),+) => {$(
        impl std::fmt::Display for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, formatter)
            }
        }
    )+};
}
pub(crate) use impl_display_as_serialized;

/// A resource whose plural name and scope are known without discovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KnownResource {
    /// The `apiVersion` of the resource's objects.
    pub(crate) api_version: &'static str,
    /// The `kind` of the resource's objects.
    pub(crate) kind: &'static str,
    /// The resource name in URL paths.
    pub(crate) plural: &'static str,
    /// Whether the resource is namespace-scoped.
    pub(crate) namespaced: bool,
}

impl KnownResource {
    pub(crate) const fn new_namespaced(
        api_version: &'static str,
        kind: &'static str,
        plural: &'static str,
    ) -> Self {
        Self {
            api_version,
            kind,
            plural,
            namespaced: true,
        }
    }

    pub(crate) const fn new_cluster_scoped(
        api_version: &'static str,
        kind: &'static str,
        plural: &'static str,
    ) -> Self {
        Self {
            api_version,
            kind,
            plural,
            namespaced: false,
        }
    }

    /// Returns the API group and kind, without the version.
    pub(crate) fn to_group_kind(self) -> GroupKind {
        GroupKind::new(self.api_version, self.kind)
    }

    /// Builds the key of the object `namespace`/`name` of this kind.
    pub fn build_key(self, namespace: &str, name: &str) -> ObjectKey {
        ObjectKey::new(self.api_version, self.kind, namespace, name)
    }

    /// Whether `key` has this API group and kind.
    pub fn matches_key(self, key: &ObjectKey) -> bool {
        key.group_kind()
            .is_group_kind(get_api_group(self.api_version), self.kind)
    }
}

const POLICY_API_VERSION: &str = "policy.karmada.io/v1alpha1";
const WORK_API_VERSION: &str = "work.karmada.io/v1alpha2";
const PENNANT_API_VERSION: &str = "pennant.dev/v1alpha1";
const KUBEBLOCKS_API_VERSION: &str = "apps.kubeblocks.io/v1alpha1";

/// A member cluster.
pub(crate) const CLUSTER: KnownResource =
    KnownResource::new_cluster_scoped("cluster.karmada.io/v1alpha1", "Cluster", "clusters");
/// Schedules the resource templates in the policy's namespace.
pub(crate) const PROPAGATION_POLICY: KnownResource = KnownResource::new_namespaced(
    POLICY_API_VERSION,
    "PropagationPolicy",
    "propagationpolicies",
);
/// Schedules resource templates of any scope.
pub(crate) const CLUSTER_PROPAGATION_POLICY: KnownResource = KnownResource::new_cluster_scoped(
    POLICY_API_VERSION,
    "ClusterPropagationPolicy",
    "clusterpropagationpolicies",
);
/// Patches the resource templates in the policy's namespace.
pub(crate) const OVERRIDE_POLICY: KnownResource =
    KnownResource::new_namespaced(POLICY_API_VERSION, "OverridePolicy", "overridepolicies");
/// Patches resource templates of any scope.
pub(crate) const CLUSTER_OVERRIDE_POLICY: KnownResource = KnownResource::new_cluster_scoped(
    POLICY_API_VERSION,
    "ClusterOverridePolicy",
    "clusteroverridepolicies",
);
/// Taints member clusters according to their conditions.
pub(crate) const CLUSTER_TAINT_POLICY: KnownResource = KnownResource::new_cluster_scoped(
    POLICY_API_VERSION,
    "ClusterTaintPolicy",
    "clustertaintpolicies",
);
/// Stores the matched policy and target clusters of a namespaced template.
pub(crate) const RESOURCE_BINDING: KnownResource =
    KnownResource::new_namespaced(WORK_API_VERSION, "ResourceBinding", "resourcebindings");
/// Stores the matched policy and target clusters of a cluster-scoped template.
pub(crate) const CLUSTER_RESOURCE_BINDING: KnownResource = KnownResource::new_cluster_scoped(
    WORK_API_VERSION,
    "ClusterResourceBinding",
    "clusterresourcebindings",
);
/// Lua hooks for one kind.
pub(crate) const INTERPRETER: KnownResource = KnownResource::new_cluster_scoped(
    "config.karmada.io/v1alpha1",
    "ResourceInterpreterCustomization",
    "resourceinterpretercustomizations",
);
/// Defines rollout waves for the resource templates in the policy's namespace.
pub(crate) const ROLLOUT_POLICY: KnownResource =
    KnownResource::new_namespaced(PENNANT_API_VERSION, "RolloutPolicy", "rolloutpolicies");
/// Defines rollout waves for resource templates of any scope.
pub(crate) const CLUSTER_ROLLOUT_POLICY: KnownResource = KnownResource::new_cluster_scoped(
    PENNANT_API_VERSION,
    "ClusterRolloutPolicy",
    "clusterrolloutpolicies",
);
/// Stores the revision of a workload that each cluster runs.
pub const ROLLOUT: KnownResource =
    KnownResource::new_namespaced(PENNANT_API_VERSION, "Rollout", "rollouts");
/// A chart or a bundle that renders into its own namespace.
pub(crate) const APPLICATION: KnownResource =
    KnownResource::new_namespaced(PENNANT_API_VERSION, "Application", "applications");
/// A chart or a bundle that may render any object.
pub(crate) const CLUSTER_APPLICATION: KnownResource = KnownResource::new_cluster_scoped(
    PENNANT_API_VERSION,
    "ClusterApplication",
    "clusterapplications",
);
/// A database: KubeBlocks' Cluster.
pub(crate) const DATABASE: KnownResource =
    KnownResource::new_namespaced(KUBEBLOCKS_API_VERSION, "Cluster", "clusters");
/// The components of a database engine.
pub(crate) const CLUSTER_DEFINITION: KnownResource = KnownResource::new_cluster_scoped(
    KUBEBLOCKS_API_VERSION,
    "ClusterDefinition",
    "clusterdefinitions",
);
/// The images of one version of a database engine.
pub(crate) const CLUSTER_VERSION: KnownResource =
    KnownResource::new_cluster_scoped(KUBEBLOCKS_API_VERSION, "ClusterVersion", "clusterversions");
/// The format and the reloadable parameters of a configuration file.
pub(crate) const CONFIG_CONSTRAINT: KnownResource = KnownResource::new_cluster_scoped(
    KUBEBLOCKS_API_VERSION,
    "ConfigConstraint",
    "configconstraints",
);
/// An external service that a database references.
pub(crate) const SERVICE_DESCRIPTOR: KnownResource = KnownResource::new_namespaced(
    KUBEBLOCKS_API_VERSION,
    "ServiceDescriptor",
    "servicedescriptors",
);
/// A switchover, restart, backup or restore.
pub(crate) const DATABASE_OPERATION: KnownResource = KnownResource::new_namespaced(
    PENNANT_API_VERSION,
    "DatabaseOperation",
    "databaseoperations",
);

/// Kubernetes' Namespace.
pub const NAMESPACE: KnownResource =
    KnownResource::new_cluster_scoped("v1", "Namespace", "namespaces");
/// Kubernetes' Secret.
pub const SECRET: KnownResource = KnownResource::new_namespaced("v1", "Secret", "secrets");
/// Kubernetes' ConfigMap.
pub(crate) const CONFIG_MAP: KnownResource =
    KnownResource::new_namespaced("v1", "ConfigMap", "configmaps");
/// Kubernetes' ServiceAccount.
pub(crate) const SERVICE_ACCOUNT: KnownResource =
    KnownResource::new_namespaced("v1", "ServiceAccount", "serviceaccounts");
/// Kubernetes' Service.
pub(crate) const SERVICE: KnownResource =
    KnownResource::new_namespaced("v1", "Service", "services");
/// Kubernetes' Node.
pub(crate) const NODE: KnownResource = KnownResource::new_cluster_scoped("v1", "Node", "nodes");
/// Kubernetes' Pod.
pub(crate) const POD: KnownResource = KnownResource::new_namespaced("v1", "Pod", "pods");
/// Kubernetes' PersistentVolumeClaim.
pub(crate) const PVC: KnownResource =
    KnownResource::new_namespaced("v1", "PersistentVolumeClaim", "persistentvolumeclaims");
/// Kubernetes' PersistentVolume.
pub(crate) const PERSISTENT_VOLUME: KnownResource =
    KnownResource::new_cluster_scoped("v1", "PersistentVolume", "persistentvolumes");
/// Kubernetes' Deployment.
pub(crate) const DEPLOYMENT: KnownResource =
    KnownResource::new_namespaced("apps/v1", "Deployment", "deployments");
/// Kubernetes' ClusterRole.
pub(crate) const CLUSTER_ROLE: KnownResource = KnownResource::new_cluster_scoped(
    "rbac.authorization.k8s.io/v1",
    "ClusterRole",
    "clusterroles",
);
/// Kubernetes' StatefulSet.
pub(crate) const STATEFUL_SET: KnownResource =
    KnownResource::new_namespaced("apps/v1", "StatefulSet", "statefulsets");
/// Kubernetes' Job.
pub(crate) const JOB: KnownResource = KnownResource::new_namespaced("batch/v1", "Job", "jobs");
/// Kubernetes' Event.
pub(crate) const EVENT: KnownResource = KnownResource::new_namespaced("v1", "Event", "events");
/// Kubernetes' Lease.
pub(crate) const LEASE: KnownResource =
    KnownResource::new_namespaced("coordination.k8s.io/v1", "Lease", "leases");
/// Kubernetes' CustomResourceDefinition.
pub(crate) const CRD: KnownResource = KnownResource::new_cluster_scoped(
    "apiextensions.k8s.io/v1",
    "CustomResourceDefinition",
    "customresourcedefinitions",
);

/// For `skip_serializing_if`.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
