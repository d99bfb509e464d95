//! Deployments, ConfigMaps and Services in ten namespaces, with 62 override policies, of which 50
//! match no object.

use pennant::sandbox::fleet::get_region;
use serde_json::{Map, Value, json};

/// The label that every template has.
pub const BENCHMARK_LABEL: &str = "benchmark";
pub const KINDS: [(&str, &str); 3] = [
    ("apps/v1", "Deployment"),
    ("v1", "ConfigMap"),
    ("v1", "Service"),
];
const NAMESPACE_COUNT: usize = 10;
const UNMATCHED_POLICY_COUNT: usize = 50;
const IMAGE: &str = "registry.example/team/app:1.0";

fn format_namespace(index: usize) -> String {
    format!("team-{}", index % NAMESPACE_COUNT)
}

pub fn build_namespaces() -> Vec<Value> {
    (0..NAMESPACE_COUNT)
        .map(format_namespace)
        .map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
        .collect()
}

/// Builds template `index`. Half of the templates are Deployments; template 0 is a ConfigMap.
pub fn build_template(index: usize) -> Value {
    let name = format!("app-{index}");
    let (api_version, kind) = KINDS[[1, 0, 2, 0][index % 4]];
    let app = json!({"app": name});
    let labels = json!({BENCHMARK_LABEL: "yes", "app": name});
    let (field, body) = match kind {
        "ConfigMap" => (
            "data",
            (0..12)
                .map(|key| (format!("key-{key}"), json!("x".repeat(80))))
                .collect::<Map<_, _>>()
                .into(),
        ),
        "Service" => (
            "spec",
            json!({"selector": app, "ports": [{"name": "http", "port": 80, "targetPort": 8080}]}),
        ),
        _ => {
            let env: Vec<_> = (0..8)
                .map(|key| json!({"name": format!("OPTION_{key}"), "value": "enabled"}))
                .collect();
            let container = json!({
                "name": "app",
                "image": IMAGE,
                "ports": [{"containerPort": 8080}],
                "env": env,
                "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}},
                "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
            });
            let pod = json!({"metadata": {"labels": app}, "spec": {"containers": [container]}});
            (
                "spec",
                json!({"replicas": 2, "selector": {"matchLabels": app}, "template": pod}),
            )
        }
    };
    let metadata = json!({"name": name, "namespace": format_namespace(index), "labels": labels});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, field: body})
}

/// Builds template 0 with `edit_id` as its `edit` label.
pub fn build_edited_template(edit_id: &str) -> Value {
    let mut object = build_template(0);
    object["metadata"]["labels"]["edit"] = edit_id.into();
    object
}

/// Builds the expected member object without using Pennant's rendering.
pub fn build_expected_object(index: usize, member: usize, round: &str) -> Value {
    let mut object = build_template(index);
    let region = get_region(member);
    object["metadata"]["labels"]["region"] = region.into();
    object["metadata"]["labels"]["round"] = round.into();
    if object["kind"] == "Deployment" {
        object["spec"]["template"]["spec"]["containers"][0]["image"] =
            format!("{region}.{IMAGE}").into();
        object["spec"]["replicas"] = if region == "eu" { 5 } else { 2 }.into();
    }
    object
}

pub fn build_policy(kind: &str, metadata: Value, spec: Value) -> Value {
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": kind,
        "metadata": metadata,
        "spec": spec,
    })
}

fn build_resource_selectors() -> [Value; 3] {
    KINDS.map(|(api_version, kind)| {
        json!({
            "apiVersion": api_version,
            "kind": kind,
            "labelSelector": {"matchLabels": {BENCHMARK_LABEL: "yes"}},
        })
    })
}

fn build_override_rule(region: &str, overriders: Value) -> Value {
    json!({
        "targetCluster": {"labelSelector": {"matchLabels": {"region": region}}},
        "overriders": overriders,
    })
}

pub fn build_propagation_policy() -> Value {
    let spec = json!({
        "resourceSelectors": build_resource_selectors(),
        "placement": {"clusterAffinity": {}},
    });
    build_policy(
        "ClusterPropagationPolicy",
        json!({"name": "everywhere"}),
        spec,
    )
}

/// Builds the policy that labels every member object with its region and with `round`.
pub fn build_label_override_policy(round: &str) -> Value {
    let rules = [0, 1, 2].map(get_region).map(|region| {
        let overrider = json!({"operator": "add", "value": {"region": region, "round": round}});
        build_override_rule(region, json!({"labelsOverrider": [overrider]}))
    });
    let spec = json!({"resourceSelectors": build_resource_selectors(), "overrideRules": rules});
    build_policy("ClusterOverridePolicy", json!({"name": "labels"}), spec)
}

pub fn build_override_policies() -> Vec<Value> {
    let build_selectors =
        |name: &str| json!([{"apiVersion": "apps/v1", "kind": "Deployment", "name": name}]);
    let mirror_rules = [0, 1, 2].map(get_region).map(|region| {
        let registry = format!("{region}.registry.example");
        let overrider = json!({"component": "Registry", "operator": "replace", "value": registry});
        build_override_rule(region, json!({"imageOverrider": [overrider]}))
    });
    let mirror_spec =
        json!({"resourceSelectors": build_selectors(""), "overrideRules": mirror_rules});
    let build_scale_policy = |index, name: &str, deployment_name: &str| {
        let rule = build_override_rule(
            "eu",
            json!({"plaintext": [{"operator": "replace", "path": "/spec/replicas", "value": 5}]}),
        );
        let spec =
            json!({"resourceSelectors": build_selectors(deployment_name), "overrideRules": [rule]});
        build_policy(
            "OverridePolicy",
            json!({"name": name, "namespace": format_namespace(index)}),
            spec,
        )
    };
    let mut policies = vec![
        build_label_override_policy("1"),
        build_policy(
            "ClusterOverridePolicy",
            json!({"name": "mirrors"}),
            mirror_spec,
        ),
    ];
    policies.extend((0..NAMESPACE_COUNT).map(|index| build_scale_policy(index, "scale", "")));
    policies.extend((0..UNMATCHED_POLICY_COUNT).map(|index| {
        build_scale_policy(index, &format!("idle-{index}"), &format!("absent-{index}"))
    }));
    policies
}
