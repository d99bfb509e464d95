//! Karmada's kinds that no plan reads, and those that a hub does not serve.

use serde_json::Value;

use super::autoscaling::cron::CronAutoscalerSpec;
use super::autoscaling::{AutoscalerSpec, CRON_FEDERATED_HPA, FEDERATED_HPA};
use super::object::{GroupKind, ObjectExt};
use super::rebalancer::{REBALANCER, RebalancerSpec};
use super::taint_policy::TaintPolicy;
use super::{
    CLUSTER_DEFINITION, CLUSTER_TAINT_POLICY, CONFIG_CONSTRAINT, DATABASE, KnownResource,
    SERVICE_DESCRIPTOR, ValidationErrors,
};

/// The kinds that [`validate_standalone_object`] checks.
pub(crate) const STANDALONE_KINDS: [KnownResource; 4] = [
    CLUSTER_TAINT_POLICY,
    FEDERATED_HPA,
    CRON_FEDERATED_HPA,
    REBALANCER,
];

/// Validates `object` if it has one of [`STANDALONE_KINDS`].
pub(crate) fn validate_standalone_object(object: &Value) -> Result<(), ValidationErrors> {
    let key = object.to_key();
    match STANDALONE_KINDS
        .into_iter()
        .find(|kind| kind.matches_key(&key))
    {
        Some(CLUSTER_TAINT_POLICY) => TaintPolicy::from_object(object).map(drop),
        Some(FEDERATED_HPA) => AutoscalerSpec::from_object(object).map(drop),
        Some(CRON_FEDERATED_HPA) => CronAutoscalerSpec::from_object(object).map(drop),
        Some(REBALANCER) => RebalancerSpec::from_object(object).map(drop),
        _ => Ok(()),
    }
}

/// For a kind of Karmada or a version of KubeBlocks that a hub does not serve: a message that names
/// it and its alternative.
pub(crate) fn describe_unsupported_type(object: &Value) -> Option<String> {
    let key = object.to_key();
    let database_kinds = [
        DATABASE,
        CLUSTER_DEFINITION,
        CONFIG_CONSTRAINT,
        SERVICE_DESCRIPTOR,
    ];
    if object.api_version() == DATABASE.api_version
        || !database_kinds.iter().any(|kind| kind.matches_key(&key))
    {
        return describe_unsupported_kind(key.group_kind());
    }
    Some(format!(
        "a hub serves {} only in {}: to send {} to members that run KubeBlocks, put the manifest \
         in an Application, with `pennant app apply NAME -f PATH`",
        key.kind(),
        DATABASE.api_version,
        object.api_version()
    ))
}

/// For a kind of Karmada that a hub does not serve: a message that names it and its alternative.
pub(crate) fn describe_unsupported_kind(kind: &GroupKind) -> Option<String> {
    let alternative = match (kind.group.strip_suffix(".karmada.io")?, kind.kind.as_str()) {
        ("networking", "MultiClusterIngress") => {
            "propagate an Ingress or a Gateway, with a MultiClusterService behind it"
        }
        ("remedy", "Remedy") => {
            "use a ClusterTaintPolicy, and have the traffic controller read the Cluster's taints"
        }
        ("search", "ResourceRegistry") => {
            "use `pennant get --operation-scope members`, or `pennant kubeconfig --cluster NAME`"
        }
        ("config", "ResourceInterpreterWebhookConfiguration") => {
            "use the Lua hooks of a ResourceInterpreterCustomization"
        }
        ("work", "Work") => "use `pennant render`, since rendered manifests are not stored",
        _ => return None,
    };
    Some(format!("{} is not supported: {alternative}", kind.kind))
}
