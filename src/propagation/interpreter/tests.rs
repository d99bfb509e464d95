//! Table tests of the built-in rules for each kind.

mod lua;
mod status;

use serde_json::{Value, json};

use super::*;
use crate::manifest::parse_yaml;

/// Builds the object `shop/web`. `kind` includes the API version, as in `apps/v1/Deployment`, and
/// `fields` is merged in as flow-style YAML.
fn build_object(kind: &str, fields: &str) -> Value {
    let (api_version, kind) = kind.rsplit_once('/').unwrap();
    let metadata = json!({"namespace": "shop", "name": "web"});
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    json_patch::merge(&mut object, &parse_flow_map(fields));
    object
}

fn parse_flow_map(fields: &str) -> Value {
    parse_yaml(&format!("{{{fields}}}")).unwrap()
}

#[test]
fn sanitize_removes_server_assigned_fields() {
    let ports = r#"'f:ports': {'k:{"port":80,"protocol":"TCP"}': {'f:nodePort': {}}}"#;
    let stored = format!("metadata: {{managedFields: [{{fieldsV1: {{'f:spec': {{{ports}}}}}}}]}}");
    let service = format!(
        "{stored}, spec: {{clusterIP: 10.0.0.1, clusterIPs: [10.0.0.1], ipFamilies: [IPv4], \
         healthCheckNodePort: 30009, ports: [{{port: 80, protocol: TCP, nodePort: 30080}}, \
         {{port: 81, protocol: TCP, nodePort: 31234}}]}}"
    );
    let job = "spec: {ttlSecondsAfterFinished: 5, selector: {matchLabels: \
               {batch.kubernetes.io/controller-uid: u}}, template: {metadata: {labels: {app: a, \
               job-name: web, controller-uid: u}}}}";
    let manual_selector_job =
        "spec: {manualSelector: true, selector: {matchLabels: {controller-uid: u}}}";
    let headless = "spec: {clusterIP: None, clusterIPs: [None]}";
    let token = "type: kubernetes.io/service-account-token";
    for (kind, input, expected) in [
        (
            "v1/ConfigMap",
            "metadata: {uid: u, generation: 2, finalizers: [f], ownerReferences: []}, status: {}",
            "",
        ),
        (
            "v1/Secret",
            "metadata: {annotations: {kubectl.kubernetes.io/last-applied-configuration: x}}",
            "",
        ),
        (
            "v1/Secret",
            &format!("{token}, data: {{token: eA==}}"),
            token,
        ),
        (
            "apps/v1/Deployment",
            "metadata: {annotations: {deployment.kubernetes.io/revision: '3'}}",
            "",
        ),
        (
            "v1/Service",
            &service,
            "spec: {ports: [{port: 80, protocol: TCP, nodePort: 30080}, {port: 81, protocol: \
             TCP}]}",
        ),
        ("v1/Service", headless, headless),
        (
            "example.com/v1/Service",
            "spec: {clusterIP: 10.0.0.1}",
            "spec: {clusterIP: 10.0.0.1}",
        ),
        (
            "batch/v1/Job",
            job,
            "spec: {template: {metadata: {labels: {app: a}}}}",
        ),
        ("batch/v1/Job", manual_selector_job, manual_selector_job),
        (
            "v1/ServiceAccount",
            "secrets: [{name: web-token-a}]",
            "secrets: [{name: web-token-a}]",
        ),
        (
            "v1/ConfigMap",
            "metadata: {labels: {applyset.kubernetes.io/part-of: a}}",
            "",
        ),
        (
            "v1/PersistentVolumeClaim",
            "metadata: {annotations: {pv.kubernetes.io/bound-by-controller: 'yes'}}, spec: \
             {volumeName: v}",
            "spec: {}",
        ),
        (
            "v1/PersistentVolumeClaim",
            "spec: {volumeName: v}",
            "spec: {volumeName: v}",
        ),
        (
            "rbac.authorization.k8s.io/v1/ClusterRole",
            "aggregationRule: {}, rules: []",
            "aggregationRule: {}",
        ),
    ] {
        let template = build_object(kind, input);
        let mut rendered = template.clone();
        sanitize_manifest(&mut rendered, &template);
        assert_eq!(rendered, build_object(kind, expected), "{kind}: {input}");
    }
}

#[test]
fn interpreter_reads_and_revises_replicas_of_workload_kinds() {
    let registry = InterpreterRegistry::default();
    for (kind, spec, replicas, replica_field) in [
        ("apps/v1/Deployment", "", Some(1), "replicas"),
        ("apps/v1/StatefulSet", "replicas: 0", Some(0), "replicas"),
        (
            "batch/v1/Job",
            "parallelism: 8, completions: 3",
            Some(3),
            "parallelism",
        ),
        (
            "v1/ReplicationController",
            "replicas: 4",
            Some(4),
            "replicas",
        ),
        ("apps/v1/DaemonSet", "", None, ""),
        ("example.com/v1/Deployment", "replicas: 3", None, ""),
    ] {
        let template = build_object(kind, &format!("spec: {{{spec}}}"));
        assert_eq!(
            registry
                .get_workload(&template)
                .unwrap()
                .map(|workload| workload.replicas),
            replicas,
            "{kind}"
        );
        let revised_count = registry
            .revise_replicas(template, 2)
            .ok()
            .map(|object| object["spec"][replica_field].clone());
        assert_eq!(revised_count, replicas.map(|_| json!(2)), "{kind}");
    }
    let error = registry
        .get_workload(&build_object("apps/v1/Deployment", "spec: {replicas: '3'}"))
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "spec.replicas: must be a non-negative integer"
    );
}

#[test]
fn pod_requests_include_init_containers_sidecars_and_overhead() {
    let format_requests = |cpu: &str| format!("resources: {{requests: {{cpu: {cpu}}}}}");
    let small = format_requests("250m");
    let large = format_requests("2");
    for (spec, expected) in [
        (
            format!("containers: [{{{small}}}, {{resources: {{limits: {{cpu: 1}}}}}}]"),
            "1250m",
        ),
        (
            format!("containers: [{{{small}}}], initContainers: [{{{large}}}]"),
            "2",
        ),
        (
            format!(
                "containers: [{{{small}}}], initContainers: [{{{small}, restartPolicy: Always}}, \
                 {{{large}}}]"
            ),
            "2250m",
        ),
        (
            format!("containers: [{{{small}}}], overhead: {{cpu: 50m}}"),
            "300m",
        ),
    ] {
        let workload = InterpreterRegistry::default()
            .get_workload(&build_object("v1/Pod", &format!("spec: {{{spec}}}")));
        assert_eq!(
            workload.unwrap().unwrap().requests["cpu"].to_string(),
            expected,
            "{spec}"
        );
    }
}

#[test]
fn get_dependencies_lists_pod_and_ingress_references() {
    let pod = "spec: {serviceAccountName: robot, imagePullSecrets: [{name: pull}], \
               initContainers: [{envFrom: [{configMapRef: {name: init}}]}], containers: [{env: \
               [{valueFrom: {secretKeyRef: {name: key}}}]}], volumes: [{secret: {secretName: \
               tls}}, {persistentVolumeClaim: {claimName: data}}, {projected: {sources: \
               [{configMap: {name: kube-root-ca.crt}}, {secret: {name: key}}]}}]}";
    let all_references = "ConfigMap/init PersistentVolumeClaim/data Secret/key Secret/pull \
                          Secret/tls ServiceAccount/robot";
    let pvc_template = "volumeClaimTemplates: [{metadata: {name: data}}]";
    for (kind, fields, expected) in [
        ("v1/Pod", pod.to_owned(), all_references),
        ("v1/Pod", "spec: {serviceAccountName: default}".into(), ""),
        (
            "batch/v1/CronJob",
            format!("spec: {{jobTemplate: {{spec: {{template: {{{pod}}}}}}}}}"),
            all_references,
        ),
        (
            "apps/v1/StatefulSet",
            format!("spec: {{template: {{{pod}}}, {pvc_template}}}"),
            &all_references.replace("PersistentVolumeClaim/data ", ""),
        ),
        (
            "networking.k8s.io/v1/Ingress",
            "spec: {tls: [{secretName: tls}, {hosts: [a]}]}".into(),
            "Secret/tls",
        ),
    ] {
        let dependencies = InterpreterRegistry::default()
            .get_dependencies(&build_object(kind, &fields))
            .unwrap();
        assert!(
            dependencies
                .iter()
                .all(|dependency| dependency.namespace == "shop")
        );
        let names: Vec<_> = dependencies
            .iter()
            .map(|dependency| format!("{}/{}", dependency.kind, dependency.name))
            .collect();
        assert_eq!(names.join(" "), expected, "{kind}");
    }
}

#[test]
fn managed_fields_distinguish_default_from_explicit_replicas() {
    let format_managed_fields =
        |fields: &str| format!("managedFields: [{{fieldsV1: {{{fields}}}}}]");
    let last_applied_key = "kubectl.kubernetes.io/last-applied-configuration";
    let format_client_side_metadata = |manifest: &str| {
        let fields = format!(
            "'f:spec': {{'f:replicas': {{}}}}, 'f:metadata': {{'f:annotations': \
             {{'f:{last_applied_key}': {{}}}}}}"
        );
        format!(
            "annotations: {{{last_applied_key}: '{manifest}'}}, {}",
            format_managed_fields(&fields)
        )
    };
    for (metadata, expected) in [
        (String::new(), false),
        (format_managed_fields("'f:spec': {'f:template': {}}"), true),
        (format_managed_fields("'f:spec': {'f:replicas': {}}"), false),
        (format_client_side_metadata(r#"{"spec": {}}"#), true),
        (
            format_client_side_metadata(r#"{"spec": {"replicas": 1}}"#),
            false,
        ),
    ] {
        let stored = build_object(
            "apps/v1/Deployment",
            &format!("metadata: {{{metadata}}}, spec: {{replicas: 1}}"),
        );
        assert_eq!(is_replica_count_defaulted(&stored), expected, "{metadata}");
    }
}
