//! A synthetic platform repository: charts with objects of ten kinds, and policies per chart.

use serde_json::{Map, Value, json};

pub const NAMESPACE: &str = "platform";
const OVERRIDES_PER_CHART: usize = 9;

fn build_object(api_version: &str, kind: &str, name: &str, mut body: Value) -> Value {
    let labels = json!({
        "app": name,
        "app.kubernetes.io/managed-by": "Helm",
        "helm.sh/chart": "service-1.2.3",
    });
    body["apiVersion"] = api_version.into();
    body["kind"] = kind.into();
    body["metadata"] = json!({"name": name, "namespace": NAMESPACE, "labels": labels});
    body
}

fn build_pod_template(name: &str, container_count: usize) -> Value {
    let build_container = |index: usize| {
        let probe =
            json!({"httpGet": {"path": "/healthz", "port": 8080 + index}, "periodSeconds": 5});
        let env: Vec<_> = (0..30)
            .map(|key| json!({"name": format!("SETTING_{key}"), "value": "a value"}))
            .collect();
        json!({
            "name": format!("part-{index}"),
            "image": format!("registry.example/platform/{name}-{index}:1.0"),
            "env": env,
            "envFrom": [{"configMapRef": {"name": name}}, {"secretRef": {"name": name}}],
            "resources": {
                "requests": {"cpu": "100m", "memory": "128Mi"},
                "limits": {"memory": "256Mi"},
            },
            "livenessProbe": probe,
            "readinessProbe": probe,
        })
    };
    let containers: Vec<_> = (0..container_count).map(build_container).collect();
    let spec = json!({"serviceAccountName": name, "containers": containers});
    json!({"metadata": {"labels": {"app": name}}, "spec": spec})
}

pub fn build_chart(name: &str) -> Vec<Value> {
    const RBAC_API_VERSION: &str = "rbac.authorization.k8s.io/v1";
    let app_labels = json!({"app": name});
    let selector = json!({"matchLabels": {"app": name}});
    let template = build_pod_template(name, 3);
    let mut job = build_pod_template(name, 1);
    job["spec"]["restartPolicy"] = "Never".into();
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name});
    let objects = [
        (
            "apps/v1",
            "Deployment",
            json!({"spec": {"replicas": 2, "selector": selector, "template": template}}),
        ),
        (
            "batch/v1",
            "CronJob",
            json!({"spec": {"schedule": "0 3 * * *", "jobTemplate": {"spec": {"template": job}}}}),
        ),
        (
            "v1",
            "Service",
            json!({"spec": {"selector": app_labels, "ports": [{"port": 80, "targetPort": 8080}]}}),
        ),
        (
            "v1",
            "ConfigMap",
            json!({"data": {"service.conf": "option = a value\n".repeat(500)}}),
        ),
        (
            "v1",
            "Secret",
            json!({"stringData": {"password": "not a real one"}}),
        ),
        ("v1", "ServiceAccount", json!({})),
        (
            RBAC_API_VERSION,
            "Role",
            json!({"rules": [{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get"]}]}),
        ),
        (
            RBAC_API_VERSION,
            "RoleBinding",
            json!({"roleRef": role, "subjects": [{"kind": "ServiceAccount", "name": name}]}),
        ),
        (
            "policy/v1",
            "PodDisruptionBudget",
            json!({"spec": {"maxUnavailable": 1, "selector": selector}}),
        ),
        (
            "networking.k8s.io/v1",
            "NetworkPolicy",
            json!({"spec": {"podSelector": selector, "ingress": [{}]}}),
        ),
    ];
    let selectors = objects
        .each_ref()
        .map(|(version, kind, _)| json!({"apiVersion": version, "kind": kind, "name": name}));
    let spec = json!({
        "resourceSelectors": selectors,
        "propagateDeps": true,
        "placement": {"clusterAffinity": {}},
    });
    let mut manifests = Vec::from_iter(
        objects.map(|(version, kind, body)| build_object(version, kind, name, body)),
    );
    manifests.push(build_object(
        "policy.karmada.io/v1alpha1",
        "PropagationPolicy",
        name,
        json!({"spec": spec}),
    ));
    manifests.extend(
        (0..OVERRIDES_PER_CHART).map(|index| build_override_policy(name, index, "another value")),
    );
    manifests
}

/// Builds a policy that sets one environment variable of `chart`'s Deployment on one member.
pub fn build_override_policy(chart: &str, index: usize, value: &str) -> Value {
    let path = format!("/spec/template/spec/containers/0/env/{index}/value");
    let rule = json!({
        "targetCluster": {"clusterNames": [(["eu", "us"][index % 2])]},
        "overriders": {"plaintext": [{"operator": "replace", "path": path, "value": value}]},
    });
    let selector = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": chart});
    let spec = json!({"resourceSelectors": [selector], "overrideRules": [rule]});
    build_object(
        "policy.karmada.io/v1alpha1",
        "OverridePolicy",
        &format!("{chart}-{index}"),
        json!({"spec": spec}),
    )
}

/// Builds a CRD of about 5 kB per chart, and a policy that propagates it to all clusters.
fn build_crd_with_policy(chart_count: usize) -> [Value; 2] {
    let description = "What this field means, at the usual length. ".repeat(10);
    let field = json!({"type": "string", "description": description});
    let fields: Map<_, _> = (0..chart_count * 10)
        .map(|index| (format!("field{index}"), field.clone()))
        .collect();
    let schema =
        json!({"type": "object", "properties": {"spec": {"type": "object", "properties": fields}}});
    let api_version = "apiextensions.k8s.io/v1";
    let kind = "CustomResourceDefinition";
    let name = "monitors.example.com";
    let spec = json!({
        "group": "example.com",
        "scope": "Namespaced",
        "names": {"kind": "Monitor", "plural": "monitors"},
        "versions": [{
            "name": "v1",
            "served": true,
            "storage": true,
            "schema": {"openAPIV3Schema": schema},
        }],
    });
    let selectors = json!([{"apiVersion": api_version, "kind": kind, "name": name}]);
    [
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}),
        json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "ClusterPropagationPolicy",
            "metadata": {"name": "monitors"},
            "spec": {"resourceSelectors": selectors, "placement": {"clusterAffinity": {}}},
        }),
    ]
}

pub fn build_bundle(chart_count: usize) -> Vec<Value> {
    let namespace =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}});
    let manifests = (0..chart_count).flat_map(|index| build_chart(&format!("chart-{index}")));
    [namespace]
        .into_iter()
        .chain(build_crd_with_policy(chart_count))
        .chain(manifests)
        .collect()
}
