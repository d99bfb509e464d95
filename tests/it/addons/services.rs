//! The hub stores any Service that is valid on some member, and renders the user's values.

use pennant::propagation::interpreter::sanitize_manifest;
use pennant::propagation::plan::ResourceTemplate;
use serde_json::{Value, json};

use super::inert::{get_upgraded_hub, run_kubectl};
use crate::harness::{IntoManifests, TestHub, get_eu_member, get_us_member};

/// Stored before the hub's admission policies. Its member objects have their own immutable
/// addresses.
pub(super) const STORED_SERVICE: &str = "{apiVersion: v1, kind: Service, metadata: {name: stored}, \
    spec: {type: NodePort, clusterIP: 10.96.0.50, ports: [{port: 80, nodePort: 30050}]}}";

/// The allocated fields in the manifest of the stored Service `name`, with its node ports as a
/// list.
fn render_allocations(hub: &TestHub, name: &str) -> Value {
    let template =
        ResourceTemplate::new(hub.get_object("Service", "default", name).unwrap()).parse_object();
    let mut rendered = template.clone();
    sanitize_manifest(&mut rendered, &template);
    let mut spec = rendered["spec"].as_object().cloned().unwrap();
    let node_ports: Vec<_> = spec["ports"]
        .as_array()
        .unwrap()
        .iter()
        .map(|port| port["nodePort"].clone())
        .collect();
    spec.retain(|field, _| {
        ["clusterIP", "ipFamil", "healthCheck"]
            .iter()
            .any(|prefix| field.starts_with(prefix))
    });
    spec.insert("nodePorts".into(), node_ports.into());
    spec.into()
}

fn build_service(name: &str, spec: &str) -> String {
    format!("{{apiVersion: v1, kind: Service, metadata: {{name: {name}}}, spec: {{{spec}}}}}")
        .into_objects()[0]
        .to_string()
}

#[test]
fn hub_stores_service_with_any_ip_family_and_node_port() {
    let hub = get_upgraded_hub();
    let steps = [
        (
            "type: LoadBalancer, externalTrafficPolicy: Local, healthCheckNodePort: 81, clusterIP: 172.20.0.10, \
             ports: [{name: a, port: 80, nodePort: 30050}, {name: b, port: 443, nodePort: 443}]",
            json!({"clusterIP": "172.20.0.10", "healthCheckNodePort": 81, "nodePorts": [30050, 443]}),
        ),
        (
            "type: NodePort, clusterIP: 172.20.0.10, ports: [{name: a, port: 80, nodePort: 8080}, {name: b, port: 443}]",
            json!({"clusterIP": "172.20.0.10", "nodePorts": [8080, null]}),
        ),
        (
            "type: NodePort, clusterIP: '', ports: [{name: a, port: 81, nodePort: null}]",
            json!({"nodePorts": [null]}),
        ),
        (
            "type: NodePort, ports: [{name: a, port: 81, nodePort: 30050}]",
            json!({"nodePorts": [30050]}),
        ),
        (
            "type: ClusterIP, ports: [{name: a, port: 81}]",
            json!({"nodePorts": [null]}),
        ),
    ];
    for (name, command) in [
        ("client", "apply"),
        ("server", "apply --server-side"),
        ("replaced", "replace"),
    ] {
        if command == "replace" {
            hub.apply_objects(build_service(name, "ports: [{name: a, port: 80}]"));
        }
        for (spec, expected) in &steps {
            for _ in 0..2 {
                run_kubectl(hub, &format!("{command} -f -"), &build_service(name, spec));
                assert_eq!(
                    render_allocations(hub, name),
                    *expected,
                    "{command}: {spec}"
                );
            }
        }
    }

    hub.apply_objects(build_service(
        "edited",
        "type: NodePort, ports: [{port: 80, nodePort: 30050}]",
    ));
    for (patch, expected) in [
        (
            json!({"op": "replace", "path": "/spec/ports/0/port", "value": 81}),
            json!(30050),
        ),
        (
            json!({"op": "add", "path": "/metadata/labels", "value": {"a": "b"}}),
            json!(30050),
        ),
        (
            json!({"op": "replace", "path": "/spec/ports/0/nodePort", "value": 8080}),
            json!(8080),
        ),
        (
            json!({"op": "remove", "path": "/spec/ports/0/nodePort"}),
            Value::Null,
        ),
    ] {
        run_kubectl(
            hub,
            &format!("patch service edited --type=json --patch=[{patch}]"),
            "",
        );
        assert_eq!(
            render_allocations(hub, "edited"),
            json!({"nodePorts": [expected]}),
            "{patch}"
        );
    }

    for (name, fields) in [
        ("ipv6", "ipFamilies: [IPv6]"),
        ("fixed-ipv6", "clusterIP: '2001:db8::10'"),
        (
            "dual",
            "ipFamilyPolicy: RequireDualStack, ipFamilies: [IPv6, IPv4], clusterIP: '2001:db8::10', clusterIPs: ['2001:db8::10', 172.20.0.10]",
        ),
        ("preferred", "ipFamilyPolicy: PreferDualStack"),
    ] {
        hub.apply_objects(build_service(
            name,
            &format!("{fields}, ports: [{{port: 80}}]"),
        ));
        let expected =
            pennant::manifest::parse_yaml(&format!("{{{fields}, nodePorts: [null]}}")).unwrap();
        assert_eq!(render_allocations(hub, name), expected);
    }
    for validation_errors in [
        "clusterIP: web, ports: [{port: 80}]",
        "ports: [{port: 80, nodePort: 30051}]",
    ] {
        assert_eq!(
            hub.try_apply_objects(build_service("invalid", validation_errors))
                .unwrap_err()
                .code(),
            Some(422),
            "{validation_errors}"
        );
    }

    // The cost of a CEL expression is limited.
    let ports: Vec<_> = (1..=600)
        .map(|port| format!("{{name: p{port}, port: {port}, nodePort: {port}}}"))
        .collect();
    for _ in 0..2 {
        hub.apply_objects(build_service(
            "large",
            &format!("type: NodePort, ports: [{}]", ports.join(", ")),
        ));
    }
    assert_eq!(
        render_allocations(hub, "large")["nodePorts"],
        json!((1..=600).collect::<Vec<_>>())
    );
    hub.delete_object("Service", "default", "large");

    hub.apply_objects(STORED_SERVICE);
    assert_eq!(
        render_allocations(hub, "stored"),
        json!({"nodePorts": [30050]})
    );
}

#[test]
fn override_sets_service_type_and_allocated_fields() {
    let hub = get_upgraded_hub();
    hub.add_member(get_eu_member());
    hub.add_member(get_us_member());
    let namespace = hub.create_namespace("services");
    let metadata = format!("metadata: {{name: web, namespace: {namespace}}}");
    let selectors = "resourceSelectors: [{apiVersion: v1, kind: Service}]";
    hub.apply_objects(format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: OverridePolicy, {metadata}, spec: {{{selectors}, overrideRules: [\
           {{targetCluster: {{clusterNames: [eu]}}, overriders: {{merge: {{spec: \
             {{type: ClusterIP, clusterIP: 10.96.0.77, ipFamilies: [IPv4]}}}}}}}}]}}}}\n---\n\
         {{apiVersion: policy.karmada.io/v1alpha1, kind: PropagationPolicy, {metadata}, spec: {{{selectors}, placement: {{}}}}}}\n---\n\
         {{apiVersion: v1, kind: Service, {metadata}, spec: {{type: LoadBalancer, ports: [{{port: 80}}]}}}}"
    ));
    let get_applied_fields =
        |service: &Value| service["metadata"]["managedFields"][0]["fieldsV1"]["f:spec"].clone();
    let overridden = get_eu_member().wait_for_object("Service", &namespace, "web", |_| true);
    assert_eq!(overridden["spec"]["type"], "ClusterIP");
    assert_eq!(overridden["spec"]["clusterIP"], "10.96.0.77");
    assert!(
        get_applied_fields(&overridden)["f:ipFamilies"].is_object(),
        "the hub chose IPv4 too"
    );
    let plain = get_us_member().wait_for_object("Service", &namespace, "web", |_| true);
    assert!(
        ["f:ipFamilies", "f:clusterIP"]
            .iter()
            .all(|field| get_applied_fields(&plain)[field].is_null())
    );
}
