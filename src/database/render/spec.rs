//! The `spec` of a database. Missing required fields decode as empty, so that admission can report
//! all of them at once.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{
    ConfigMapVolumeSource, ResourceRequirements, SecretVolumeSource, Toleration,
    VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::termination::TerminationPolicy;
use crate::api::quantity;

pub(crate) type StringMap = BTreeMap<String, String>;
pub(crate) type QuantityMap = BTreeMap<String, Quantity>;

pub(crate) fn build_string_map<const N: usize>(pairs: [(&str, &str); N]) -> StringMap {
    pairs
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect()
}

/// Returns `None` if `quantity` is malformed, which admission reports.
pub(crate) fn parse_quantity(quantity: &Quantity) -> Option<quantity::Quantity> {
    quantity.0.parse().ok()
}

/// Rewrites quantities in the API server's canonical form, so that `0.5` and `500m` render the same
/// pod template.
pub(crate) fn canonicalize_quantities(quantities: &mut Option<QuantityMap>) {
    for quantity in quantities.iter_mut().flat_map(BTreeMap::values_mut) {
        if let Some(amount) = parse_quantity(quantity) {
            quantity.0 = amount.to_string();
        }
    }
    quantities.take_if(|quantities| quantities.is_empty());
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DatabaseSpec {
    pub(crate) cluster_definition_ref: String,
    pub(crate) cluster_version_ref: String,
    pub(crate) termination_policy: Option<TerminationPolicy>,
    pub(crate) component_specs: Vec<ComponentSpec>,
    pub(crate) affinity: Option<DatabaseAffinity>,
    pub(crate) tolerations: Vec<Toleration>,
    /// This and the next four fields are decoded by [`super::agent`].
    pub(crate) backup: Option<Value>,
    pub(crate) restore_from: Option<Value>,
    pub(crate) roles: Option<Value>,
    pub(crate) databases: Option<Value>,
    pub(crate) pooler: Option<Value>,
    pub(crate) replicas: Option<i32>,
    pub(crate) resources: Option<ShorthandResources>,
    pub(crate) storage: Option<ShorthandStorage>,
    pub(crate) monitor: Option<ShorthandMonitor>,
    pub(crate) network: Option<ShorthandNetwork>,
    pub(crate) tenancy: Option<TenancyType>,
    pub(crate) availability_policy: Option<AvailabilityPolicy>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ShorthandResources {
    pub(crate) cpu: Option<Quantity>,
    pub(crate) memory: Option<Quantity>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ShorthandStorage {
    pub(crate) size: Option<Quantity>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ShorthandMonitor {
    pub(crate) monitoring_interval: Option<Value>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ShorthandNetwork {
    pub(crate) host_network_accessible: bool,
    pub(crate) publicly_accessible: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum AvailabilityPolicy {
    Zone,
    Node,
    None,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct DatabaseAffinity {
    pub(crate) pod_anti_affinity: AntiAffinity,
    pub(crate) topology_keys: Vec<String>,
    pub(crate) node_labels: StringMap,
    pub(crate) tenancy: TenancyType,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) enum AntiAffinity {
    #[default]
    Preferred,
    Required,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) enum TenancyType {
    #[default]
    SharedNode,
    DedicatedNode,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ComponentSpec {
    pub(crate) name: String,
    pub(crate) component_def_ref: String,
    #[serde(default = "get_default_replicas")]
    pub(crate) replicas: i32,
    pub(crate) resources: ResourceRequirements,
    pub(crate) affinity: Option<DatabaseAffinity>,
    pub(crate) tolerations: Vec<Toleration>,
    pub(crate) monitor: bool,
    pub(crate) enabled_logs: Vec<String>,
    pub(crate) service_account_name: String,
    #[serde(rename = "noCreatePDB")]
    pub(crate) no_create_pdb: bool,
    pub(crate) switch_policy: Option<SwitchPolicy>,
    pub(crate) class_def_ref: Option<Value>,
    pub(crate) volume_claim_templates: Vec<VolumeClaimTemplate>,
    pub(crate) services: Vec<ExtraService>,
    pub(crate) tls: bool,
    pub(crate) issuer: Option<TlsIssuer>,
    pub(crate) service_refs: Vec<ServiceRef>,
    pub(crate) user_resource_refs: Option<UserResourceRefs>,
}

fn get_default_replicas() -> i32 {
    1
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct SwitchPolicy {
    pub(crate) r#type: SwitchPolicyType,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) enum SwitchPolicyType {
    #[default]
    Noop,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct VolumeClaimTemplate {
    pub(crate) name: String,
    pub(crate) spec: VolumeClaimSpec,
}

impl VolumeClaimTemplate {
    pub(crate) fn get_requested_size(&self) -> Option<quantity::Quantity> {
        parse_quantity(self.spec.resources.requests.as_ref()?.get("storage")?)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VolumeClaimSpec {
    pub(crate) access_modes: Vec<String>,
    pub(crate) resources: VolumeResourceRequirements,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) storage_class_name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) volume_mode: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ExtraService {
    pub(crate) name: String,
    pub(crate) service_type: ServiceType,
    pub(crate) annotations: StringMap,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) enum ServiceType {
    #[default]
    ClusterIP,
    NodePort,
    LoadBalancer,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct TlsIssuer {
    pub(crate) name: IssuerName,
    pub(crate) secret_ref: Option<TlsSecretRef>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) enum IssuerName {
    #[default]
    KubeBlocks,
    UserProvided,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct TlsSecretRef {
    pub(crate) name: String,
    pub(crate) ca: String,
    pub(crate) cert: String,
    pub(crate) key: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ServiceRef {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) cluster: String,
    pub(crate) service_descriptor: String,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct UserResourceRefs {
    pub(crate) config_map_refs: Vec<UserResource>,
    pub(crate) secret_refs: Vec<UserResource>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct UserResource {
    pub(crate) name: String,
    pub(crate) mount_point: String,
    pub(crate) sub_path: Option<String>,
    pub(crate) as_volume_from: Vec<String>,
    pub(crate) config_map: Option<ConfigMapVolumeSource>,
    pub(crate) secret: Option<SecretVolumeSource>,
}

impl ComponentSpec {
    /// Returns the user-provided TLS Secret, if TLS is enabled and the issuer is UserProvided.
    pub(crate) fn get_user_tls_secret(&self) -> Option<&TlsSecretRef> {
        self.issuer
            .as_ref()
            .filter(|issuer| self.tls && issuer.name == IssuerName::UserProvided)?
            .secret_ref
            .as_ref()
    }

    pub(crate) fn iter_user_resources(&self) -> impl Iterator<Item = &UserResource> {
        self.user_resource_refs
            .iter()
            .flat_map(|refs| refs.config_map_refs.iter().chain(&refs.secret_refs))
    }
}
