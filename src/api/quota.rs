//! FederatedResourceQuota: limits what a namespace uses on all members together.

use std::collections::{BTreeMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::condition::Condition;
use super::quantity::Quantity;
use super::{
    FieldError, KnownResource, POLICY_API_VERSION, ValidationErrors, decode_field_strictly,
    is_default,
};

/// Limits a namespace across members.
pub(crate) const FEDERATED_QUOTA: KnownResource = KnownResource::new_namespaced(
    POLICY_API_VERSION,
    "FederatedResourceQuota",
    "federatedresourcequotas",
);
/// Kubernetes' ResourceQuota.
pub(crate) const RESOURCE_QUOTA: KnownResource =
    KnownResource::new_namespaced("v1", "ResourceQuota", "resourcequotas");

/// The keys of a ResourceQuota that count objects of a core kind.
const CORE_COUNT_KEYS: [&str; 7] = [
    "pods",
    "services",
    "configmaps",
    "secrets",
    "persistentvolumeclaims",
    "replicationcontrollers",
    "resourcequotas",
];

type Quantities = BTreeMap<String, Quantity>;

/// The limits of the namespace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct QuotaSpec {
    /// The limits on the sum over all members, with the keys of a ResourceQuota.
    pub(crate) overall: Quantities,
    /// Each becomes a ResourceQuota on its member.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) static_assignments: Vec<StaticAssignment>,
}

/// The limits on one member.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StaticAssignment {
    /// The member.
    pub(crate) cluster_name: String,
    /// The limits. Each key must be in `overall`, and the members' sum must not exceed it.
    pub(crate) hard: Quantities,
}

/// The key under which bindings record the usage that the quota key `key` limits. `None` if the key
/// is not valid.
pub(crate) fn normalize_quota_key(key: &str) -> Option<String> {
    let is_compute_resource = |name: &str| {
        ["cpu", "memory", "ephemeral-storage"].contains(&name) || name.starts_with("hugepages-")
    };
    let is_pod_resource = |name: &str| is_compute_resource(name) || name.contains('/');
    let storage_class_key = key
        .split_once(".storageclass.storage.k8s.io/")
        .map(|(_, name)| name);
    match key.split_once('.') {
        _ if CORE_COUNT_KEYS.contains(&key) => Some(format!("count/{key}")),
        _ if key.ends_with('/') => None,
        _ if key.starts_with("count/") => {
            (!key.contains(char::is_uppercase)).then(|| key.to_owned())
        }
        _ if let Some(name) = storage_class_key => ["requests.storage", "persistentvolumeclaims"]
            .contains(&name)
            .then(|| key.to_owned()),
        Some(("requests", "storage") | ("services", "loadbalancers" | "nodeports")) => {
            Some(key.to_owned())
        }
        Some(("requests" | "limits", name)) if is_pod_resource(name) => Some(key.to_owned()),
        _ if key == "storage" || is_pod_resource(key) => Some(format!("requests.{key}")),
        _ => None,
    }
}

/// Whether `amount` is an integer, if `key` counts objects.
fn is_valid_amount(key: &str, amount: Quantity) -> bool {
    let is_count = normalize_quota_key(key).is_some_and(|key| {
        key.starts_with("count/")
            || key.starts_with("services.")
            || key.ends_with("/persistentvolumeclaims")
    });
    !is_count || amount.to_millis() % 1000 == 0
}

impl QuotaSpec {
    /// Decodes and validates the spec of a FederatedResourceQuota.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let spec: Self = decode_field_strictly(object, "spec")?;
        let mut errors = Vec::new();
        let mut usage_keys = HashSet::new();
        for (key, limit) in &spec.overall {
            let field = format!("spec.overall.{key}");
            let usage_key = normalize_quota_key(key);
            if usage_key.is_none() {
                errors.push(FieldError::new(
                    field,
                    "is not a key of a ResourceQuota, such as requests.cpu or count/services",
                ));
            } else if *limit < Quantity::default() {
                errors.push(FieldError::new(field, "must not be negative"));
            } else if !is_valid_amount(key, *limit) {
                errors.push(FieldError::new(field, "must be an integer"));
            } else if !usage_keys.insert(usage_key) {
                errors.push(FieldError::new(
                    field,
                    "limits the same resource as another key",
                ));
            }
        }
        let mut clusters = HashSet::new();
        let mut remaining = spec.overall.clone();
        for (index, assignment) in spec.static_assignments.iter().enumerate() {
            let field = format!("spec.staticAssignments[{index}]");
            if !clusters.insert(&assignment.cluster_name) {
                errors.push(FieldError::new(
                    format!("{field}.clusterName"),
                    "is already used",
                ));
            }
            for (key, limit) in &assignment.hard {
                let message = match remaining.get_mut(key) {
                    None => "is not in spec.overall",
                    Some(_) if *limit < Quantity::default() => "must not be negative",
                    Some(_) if !is_valid_amount(key, *limit) => "must be an integer",
                    Some(_) if key == "storage" => "is named requests.storage in a ResourceQuota",
                    Some(remainder) if *limit > *remainder => {
                        "makes the assignments exceed spec.overall"
                    }
                    Some(remainder) => {
                        *remainder = *remainder - *limit;
                        continue;
                    }
                };
                errors.push(FieldError::new(format!("{field}.hard.{key}"), message));
            }
        }
        ValidationErrors::ensure_empty(errors).map(|()| spec)
    }
}

/// The usage of the namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct QuotaStatus {
    /// The enforced limits.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) overall: Quantities,
    /// What the hub has admitted, on all members.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) overall_used: Quantities,
    /// The status of the ResourceQuota on each reachable member that has a static assignment.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) aggregated_status: Vec<MemberQuotaStatus>,
    /// Valid.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
}

/// The status of one member's ResourceQuota.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct MemberQuotaStatus {
    /// The member.
    pub(crate) cluster_name: String,
    /// The limits that the member enforces.
    pub(crate) hard: Quantities,
    /// The usage that the member reports.
    pub(crate) used: Quantities,
}
