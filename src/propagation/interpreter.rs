//! The resource interpreter: per-kind rules for sanitizing manifests, reading replicas,
//! dependencies and health, and aggregating statuses.
//!
//! A Lua hook from a ResourceInterpreterCustomization replaces the built-in rule.

mod defaults;
mod definition;
mod dependencies;
mod hooks;
pub(super) mod image;
pub mod inert;
mod lua;
mod node_claim;
mod operators;
mod ownership;
mod provenance;
mod sanitize;
mod service;
mod status;
mod workload;

pub(crate) use self::defaults::{
    AppliedOverrides, RenderInputs, find_outdated_version, resolve_defaults,
};
pub(crate) use self::definition::reduce_crd;
pub(crate) use self::dependencies::DependentObjectRef;
pub(crate) use self::hooks::TEMPLATE_GENERATION_FIELD;
pub use self::hooks::{InterpreterHook, InterpreterRegistry};
pub(crate) use self::image::parse_image_tag;
pub(crate) use self::node_claim::{HOSTNAME_LABEL, NodeClaim};
pub(crate) use self::operators::list_operator_pod_sets;
pub(crate) use self::ownership::{has_assigned_fields, is_replica_count_defaulted};
pub(crate) use self::provenance::FieldProvenance;
pub(crate) use self::sanitize::list_stripped_fields;
pub use self::sanitize::{sanitize_manifest, strip_server_fields};
pub(crate) use self::service::{
    has_overridden_cluster_ip, remove_cluster_ip, tag_allocated_values,
};
pub(crate) use self::status::is_finished_job;
pub use self::workload::WorkloadRequirements;
pub(crate) use self::workload::{
    PodResources, ResourceList, add_resources, compute_pod_resources, get_pod_spec_path,
    is_indexed_job,
};
use crate::api::FieldError;
use crate::api::object::{GroupKind, ObjectExt, get_api_group};

/// A failure to interpret an object. The message never contains a Secret value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InterpreterError {
    /// A field of the object has an invalid value.
    #[error(transparent)]
    InvalidField(#[from] FieldError),
    /// A Lua hook failed.
    #[error("{} of ResourceInterpreterCustomization {customization}: {message}", hook.get_function_name())]
    Hook {
        /// The name of the ResourceInterpreterCustomization that defines `hook`.
        customization: String,
        /// The hook that failed.
        hook: InterpreterHook,
        /// The Lua error, or the reason that the result is invalid.
        message: String,
    },
    /// The policy divides replicas, but this kind has no rule or hook that sets a replica count.
    #[error(
        "cannot divide the replicas of kind {0}: its ResourceInterpreterCustomization has no \
         replicaRevision hook"
    )]
    MissingReviseHook(String),
}

/// Whether objects of `kind` can be resource templates. The hub's API kinds, Events and Leases
/// cannot.
pub(crate) fn is_propagatable_kind(kind: &GroupKind) -> bool {
    const KARMADA_GROUP_PREFIXES: [&str; 8] = [
        "cluster",
        "policy",
        "work",
        "config",
        "networking",
        "autoscaling",
        "remedy",
        "apps",
    ];
    match kind.group.as_str() {
        "" => kind.kind != "Event",
        "events.k8s.io" | "coordination.k8s.io" => false,
        "pennant.dev" => matches!(kind.kind.as_str(), "Application" | "ClusterApplication"),
        // Its static assignments become ResourceQuotas.
        "policy.karmada.io" => kind.kind == "FederatedResourceQuota",
        // The hub renders databases from these.
        "apps.kubeblocks.io" => !matches!(
            kind.kind.as_str(),
            "ClusterDefinition" | "ClusterVersion" | "ConfigConstraint" | "ServiceDescriptor"
        ),
        group => !group
            .strip_suffix(".karmada.io")
            .is_some_and(|name| KARMADA_GROUP_PREFIXES.contains(&name)),
    }
}

/// Whether deleting an object of `kind` can destroy data. Such member objects are orphaned by
/// default.
pub(crate) fn is_data_bearing_kind(kind: &GroupKind) -> bool {
    matches!(
        (kind.group.as_str(), kind.kind.as_str()),
        (
            "",
            "Namespace" | "PersistentVolume" | "PersistentVolumeClaim"
        ) | ("apiextensions.k8s.io", "CustomResourceDefinition")
            // Their operators delete the volumes with them.
            | ("postgresql.cnpg.io" | "apps.kubeblocks.io", "Cluster")
    )
}

/// Whether a member object of `kind` can be deleted and recreated safely. A Job would run again.
pub(crate) fn can_be_recreated(kind: &GroupKind) -> bool {
    !is_data_bearing_kind(kind) && !kind.is_group_kind("batch", "Job")
}

/// The API group and kind of `object`. Matching on both keeps a custom kind from being treated as
/// the built-in kind of the same name.
fn get_group_and_kind(object: &serde_json::Value) -> (&str, &str) {
    (get_api_group(object.api_version()), object.kind())
}

#[cfg(test)]
mod tests;
