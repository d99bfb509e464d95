//! The MutatingAdmissionPolicies that the hub installs, and the resources that they rewrite.

use serde_json::{Value, json};

use super::HUB_ONLY_LABEL;
use crate::api::{self, KnownResource};
use crate::manifest::parse_yaml;

const ADMISSION_V1: &str = "admissionregistration.k8s.io/v1";

/// The warning for a hub without the policies, in its log and in `pennant doctor`.
pub(crate) const POLICIES_UNAVAILABLE_MESSAGE: &str = "the MutatingAdmissionPolicies that disable \
    templates are not installed, so webhooks, APIServices, conversion webhooks and FlowSchemas \
    that are stored for the members also affect the hub, node ports must be free on the hub, and \
    spec.clusterIP of Services is not propagated to the members";

const fn build_mutating_policy_kinds(api_version: &'static str) -> [KnownResource; 2] {
    [
        KnownResource::new_cluster_scoped(
            api_version,
            "MutatingAdmissionPolicy",
            "mutatingadmissionpolicies",
        ),
        KnownResource::new_cluster_scoped(
            api_version,
            "MutatingAdmissionPolicyBinding",
            "mutatingadmissionpolicybindings",
        ),
    ]
}

/// The kinds of a MutatingAdmissionPolicy and its binding at each version, newest first.
pub(crate) const MUTATING_POLICY_VERSIONS: [[KnownResource; 2]; 3] = [
    build_mutating_policy_kinds(ADMISSION_V1),
    build_mutating_policy_kinds("admissionregistration.k8s.io/v1beta1"),
    build_mutating_policy_kinds("admissionregistration.k8s.io/v1alpha1"),
];
/// ValidatingAdmissionPolicy.
pub(crate) const VALIDATING_POLICY: KnownResource = api::crd::ADMISSION_KINDS[0];
/// ValidatingAdmissionPolicyBinding.
pub(crate) const VALIDATING_BINDING: KnownResource = api::crd::ADMISSION_KINDS[1];
/// ValidatingWebhookConfiguration.
pub(crate) const VALIDATING_WEBHOOKS: KnownResource = KnownResource::new_cluster_scoped(
    ADMISSION_V1,
    "ValidatingWebhookConfiguration",
    "validatingwebhookconfigurations",
);
/// APIService.
pub(crate) const API_SERVICE: KnownResource =
    KnownResource::new_cluster_scoped("apiregistration.k8s.io/v1", "APIService", "apiservices");
/// The cluster-scoped kinds that the policies disable. Webhooks are first, since they can block
/// writes to the other kinds.
pub(crate) const REWRITTEN_KINDS: [KnownResource; 5] = [
    VALIDATING_WEBHOOKS,
    KnownResource::new_cluster_scoped(
        ADMISSION_V1,
        "MutatingWebhookConfiguration",
        "mutatingwebhookconfigurations",
    ),
    API_SERVICE,
    api::CRD,
    KnownResource::new_cluster_scoped(
        "flowcontrol.apiserver.k8s.io/v1",
        "FlowSchema",
        "flowschemas",
    ),
];

/// The metadata of an object that the hub installs for itself.
pub(crate) fn build_hub_only_metadata(name: &str) -> Value {
    json!({
        "name": name,
        "labels": {"app.kubernetes.io/managed-by": "pennant", HUB_ONLY_LABEL: "true"},
    })
}

/// Builds the policies, sorted by name, each followed by its binding. `kinds` is an element of
/// [`MUTATING_POLICY_VERSIONS`].
pub(crate) fn build_mutating_policies(kinds: [KnownResource; 2]) -> Vec<(KnownResource, Value)> {
    let file = parse_yaml(include_str!("policies.yaml")).unwrap_or_default();
    let mut policies: Vec<_> = file["policies"].as_object().into_iter().flatten().collect();
    policies.sort_by_key(|(name, _)| *name);
    let mut objects = Vec::new();
    for (name, spec) in policies {
        let mut spec = spec.clone();
        spec["reinvocationPolicy"] = "Never".into();
        for (kind, spec) in kinds.into_iter().zip([spec, json!({"policyName": name})]) {
            let object = json!({
                "apiVersion": kind.api_version,
                "kind": kind.kind,
                "metadata": build_hub_only_metadata(name),
                "spec": spec,
            });
            objects.push((kind, object));
        }
    }
    objects
}
