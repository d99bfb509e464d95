use serde_json::{Value, json};

use super::*;
use crate::manifest::parse_yaml;
use crate::propagation::interpreter::sanitize_manifest;

fn parse_test_yaml(text: &str) -> Value {
    parse_yaml(text).unwrap()
}

/// Renders a stored Service whose field manager owns no allocated field. `patch` is merged into its
/// spec, like an override.
fn render_service(annotations: Value, spec: &str, patch: Value) -> Value {
    let metadata = json!({"annotations": annotations, "managedFields": [{"fieldsV1": {}}]});
    let mut template = json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata,
        "spec": parse_test_yaml(spec),
    });
    restore_original_object(&mut template);
    let mut rendered = template.clone();
    json_patch::merge(&mut rendered["spec"], &patch);
    sanitize_manifest(&mut rendered, &template);
    rendered["spec"].take()
}

#[test]
fn policy_file_contains_marker_constants() {
    let objects = build_mutating_policies(MUTATING_POLICY_VERSIONS[0]);
    assert_eq!(
        objects.last().unwrap().1.name(),
        "webhooks.pennant.dev",
        "the hub probes the last policy"
    );
    let text: String = objects
        .iter()
        .map(|(_, object)| object["spec"].to_string())
        .collect();
    for name in [
        HUB_ONLY_LABEL,
        SAVED_ANNOTATION_PREFIX,
        DISABLED_MARKER,
        DISABLED_PRIORITY_LEVEL,
    ] {
        assert!(text.contains(name), "{name}");
    }
}

#[test]
fn sanitize_service_preserves_user_and_override_values() {
    let allocated = "{clusterIP: 10.96.0.9, clusterIPs: [10.96.0.9], ipFamilies: [IPv4]}";
    let load_balancer = "{type: LoadBalancer, allocateLoadBalancerNodePorts: true, \
        externalTrafficPolicy: Cluster, \
                         ports: [{port: 80, protocol: TCP, nodePort: 31000}]}";
    let saved_ip = json!({"original.pennant.dev/clusterIP": "172.20.0.10"});
    let saved_port = json!({"original.pennant.dev/ports.80.TCP.nodePort": "80"});
    for (annotations, spec, patch, expected) in [
        (json!({}), allocated, json!({}), "{}"),
        (
            json!({}),
            allocated,
            json!({"clusterIP": "10.96.0.77"}),
            "{clusterIP: 10.96.0.77}",
        ),
        (
            json!({}),
            allocated,
            json!({"clusterIPs": ["10.96.0.77"]}),
            "{clusterIPs: [10.96.0.77]}",
        ),
        (
            json!({}),
            allocated,
            json!({"clusterIP": "None"}),
            "{clusterIP: None}",
        ),
        (saved_ip, allocated, json!({}), "{clusterIP: 172.20.0.10}"),
        (
            json!({"original.pennant.dev/externalIPs": "192.0.2.1"}),
            allocated,
            json!({}),
            "{}",
        ),
        (
            json!({}),
            "{clusterIP: None, clusterIPs: [None]}",
            json!({"clusterIP": null}),
            "{}",
        ),
        (
            json!({}),
            load_balancer,
            json!({"type": "ClusterIP"}),
            "{type: ClusterIP, ports: [{port: 80, protocol: TCP}]}",
        ),
        (
            saved_port,
            load_balancer,
            json!({"type": "NodePort"}),
            "{type: NodePort, externalTrafficPolicy: Cluster, ports: [{port: 80, protocol: TCP, \
             nodePort: 80}]}",
        ),
    ] {
        assert_eq!(
            render_service(annotations, spec, patch.clone()),
            parse_test_yaml(expected),
            "{spec} with {patch}"
        );
    }
}

#[test]
fn policy_patch_disables_admission_policy_unless_hub_only() {
    let original = parse_test_yaml(
        "{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, \
         metadata: {resourceVersion: '7'}, \
          spec: {paramKind: {kind: Limit}, matchConstraints: {objectSelector: {}}}}",
    );
    let mut stored = original.clone();
    json_patch::merge(&mut stored, &build_policy_patch(&original, &[]).unwrap());
    assert!(is_disabled_admission(&stored));
    assert_eq!(
        stored["spec"]["matchConstraints"]["objectSelector"]["matchExpressions"][0]["key"],
        DISABLED_MARKER
    );
    assert_eq!(build_policy_patch(&stored, &[]), None);

    let mut restored = stored.clone();
    restore_original_object(&mut restored);
    assert_eq!(restored, original);

    stored["metadata"]["labels"] = json!({HUB_ONLY_LABEL: "true"});
    let patch = build_policy_patch(&stored, &[]).unwrap();
    json_patch::merge(&mut stored, &patch);
    assert_eq!(stored["spec"], original["spec"]);
    assert_eq!(build_policy_patch(&stored, &[]), None);
}

#[test]
fn restore_does_not_panic_on_malformed_objects() {
    let metadata = json!({"annotations": {
        "original.pennant.dev/clusterIP": "a",
        "original.pennant.dev/service.name": "b",
    }});
    for (api_version, kind) in [
        ("v1", "Service"),
        ("apiregistration.k8s.io/v1", "APIService"),
        ("apiextensions.k8s.io/v1", "CustomResourceDefinition"),
        ("admissionregistration.k8s.io/v1", "MutatingAdmissionPolicy"),
    ] {
        for spec in [
            json!(1),
            json!([1]),
            json!({"ports": [1], "versions": [1], "service": 1, "matchConstraints": 1}),
        ] {
            let mut object = json!({
                "apiVersion": api_version,
                "kind": kind,
                "metadata": metadata,
                "spec": spec,
            });
            restore_original_object(&mut object);
            assert_eq!(object["kind"], kind);
        }
    }
}

#[test]
fn policy_stays_active_only_if_no_binding_can_deny() {
    for (spec, bindings, expected_active) in [
        ("{}", "[[a, [Warn]], [a, [Audit, Warn]], [b, [Deny]]]", true),
        ("{}", "[[a, [Warn]], [a, [Audit, Deny]]]", false),
        ("{}", "[[b, [Warn]]]", false),
        ("{paramKind: {kind: Limit}}", "[[a, [Warn]]]", false),
    ] {
        let policy = parse_test_yaml(&format!("{{metadata: {{name: a}}, spec: {spec}}}"));
        let bindings: Vec<_> = as_items(&parse_test_yaml(bindings))
            .iter()
            .map(|pair| json!({"spec": {"policyName": pair[0], "validationActions": pair[1]}}))
            .collect();
        let is_active = build_policy_patch(&policy, &bindings).is_none();
        assert_eq!(is_active, expected_active, "{spec} {bindings:?}");
    }
}
