//! Validation that a CRD schema cannot express: its CEL rules cannot read an object's namespace,
//! and exceed the cost budget when they iterate over map keys in unbounded lists. The API server
//! evaluates these policies itself, so no webhook is required.

use serde_json::{Value, json};

use super::build_metadata;
use super::constraints::LABEL_KEY_PATTERN;
use crate::api::object::get_api_group;
use crate::api::{
    CLUSTER_OVERRIDE_POLICY, CLUSTER_PROPAGATION_POLICY, KnownResource, OVERRIDE_POLICY,
    PROPAGATION_POLICY, labels,
};

const API_VERSION: &str = "admissionregistration.k8s.io/v1";

/// The kinds of the objects that [`build_admission_policies`] returns.
pub(crate) const ADMISSION_KINDS: [KnownResource; 2] = [
    KnownResource::new_cluster_scoped(
        API_VERSION,
        "ValidatingAdmissionPolicy",
        "validatingadmissionpolicies",
    ),
    KnownResource::new_cluster_scoped(
        API_VERSION,
        "ValidatingAdmissionPolicyBinding",
        "validatingadmissionpolicybindings",
    ),
];

/// Builds the hub's ValidatingAdmissionPolicies, each followed by its binding.
pub fn build_admission_policies() -> Vec<Value> {
    let build_policy_and_binding = |(name, policy): (&str, Value)| {
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        let build_object = |(kind, spec): (KnownResource, Value)| {
            json!({
                "apiVersion": API_VERSION,
                "kind": kind.kind,
                "metadata": build_metadata(name),
                "spec": spec,
            })
        };
        ADMISSION_KINDS
            .into_iter()
            .zip([policy, binding])
            .map(build_object)
            .collect::<Vec<_>>()
    };
    let policies = [
        ("policies.pennant.dev", build_policy_validation_spec()),
        (
            "deletion-protected.pennant.dev",
            build_deletion_protection_spec(),
        ),
    ];
    policies
        .into_iter()
        .flat_map(build_policy_and_binding)
        .collect()
}

/// Denies the deletion of any object with the [`labels::DELETION_PROTECTED`] label.
fn build_deletion_protection_spec() -> Value {
    let label = labels::DELETION_PROTECTED;
    json!({
        "matchConstraints": {
            "objectSelector": {"matchLabels": {label: "Always"}},
            "resourceRules": [{
                "apiGroups": ["*"],
                "apiVersions": ["*"],
                "operations": ["DELETE"],
                "resources": ["*"],
            }],
        },
        "validations": [{
            "expression": "false",
            "reason": "Forbidden",
            "message": format!("the object is protected from deletion; first remove its label {label}"),
        }],
    })
}

/// Validates label keys and selector namespaces in propagation and override policies.
fn build_policy_validation_spec() -> Value {
    let kinds = [
        PROPAGATION_POLICY,
        CLUSTER_PROPAGATION_POLICY,
        OVERRIDE_POLICY,
        CLUSTER_OVERRIDE_POLICY,
    ];
    let variables = [
        ("spec", "dyn(object.spec)"),
        ("selectors", "variables.spec.?resourceSelectors.orValue([])"),
        (
            "rules",
            "variables.spec.?overrideRules.orValue([]) + [variables.spec]",
        ),
    ];
    let format_key_check = |map: &str, key: &str| {
        format!("{map}.orValue({{}}).all(key, {key}.matches('{LABEL_KEY_PATTERN}'))")
    };
    let format_overrider_check = |list: &str, key: &str| {
        format!(
            "variables.rules.all(r, r.?overriders.?{list}.orValue([]).all(o, {}))",
            format_key_check("o.?value", key)
        )
    };
    let selector_check = format!(
        "variables.selectors.all(s, {}) && variables.rules.all(r, {}) && {}",
        format_key_check("s.?labelSelector.?matchLabels", "key"),
        format_key_check("r.?targetCluster.?labelSelector.?matchLabels", "key"),
        format_key_check(
            "variables.spec.?placement.?clusterAffinity.?labelSelector.?matchLabels",
            "key"
        ),
    );
    let namespace_check = "!has(object.metadata.namespace) || variables.selectors.all(s, \
                           s.?namespace.orValue('') in ['', string(object.metadata.namespace)])";
    let validations = [
        (
            namespace_check.to_owned(),
            "a namespaced policy can select only in its own namespace",
        ),
        (
            selector_check,
            "a key in matchLabels is not a valid label key",
        ),
        (
            format_overrider_check("labelsOverrider", "key"),
            "a key in labelsOverrider is not a valid label key",
        ),
        (
            format_overrider_check("annotationsOverrider", "key.lowerAscii()"),
            "a key in annotationsOverrider is not a valid annotation key",
        ),
    ];
    json!({
        // The hub repeats this validation, so a policy that exceeds the cost budget is admitted.
        "failurePolicy": "Ignore",
        "matchConstraints": {"resourceRules": [{
            "apiGroups": [get_api_group(OVERRIDE_POLICY.api_version)],
            "apiVersions": ["*"],
            "operations": ["CREATE", "UPDATE"],
            "resources": kinds.map(|kind| kind.plural),
        }]},
        "variables": variables
            .map(|(name, expression)| json!({"name": name, "expression": expression})),
        "validations": validations
            .map(|(expression, message)| json!({"expression": expression, "message": message})),
    })
}
