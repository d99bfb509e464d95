//! End-to-end tests of the hub on real API servers.

mod availability;
mod convergence;
mod deletion;
mod lifecycle;
mod member_writes;
mod members;
mod ownership;
mod rendering;

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use crate::harness::{TestHub, TestServer, get_shared_members};

const POLICY_API_VERSION: &str = "policy.karmada.io/v1alpha1";

fn build_config_map(namespace: &str, name: &str, value: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"namespace": namespace, "name": name},
        "data": {"value": value},
    })
}

fn build_deployment(namespace: &str, name: &str, image: &str) -> Value {
    let pod = json!({
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [{"name": "app", "image": image}]},
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": pod},
    })
}

fn get_image(deployment: &Value) -> &str {
    deployment["spec"]["template"]["spec"]["containers"][0]["image"]
        .as_str()
        .unwrap()
}

/// Builds a resource selector that matches `object` by kind and name.
fn build_name_selector(object: &Value) -> Value {
    json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "name": object.name()})
}

fn build_kind_selector(kind: &str) -> Value {
    json!({"apiVersion": if kind == "Deployment" { "apps/v1" } else { "v1" }, "kind": kind})
}

/// Builds a policy of `kind`, or of its cluster-scoped variant if `namespace` is empty.
fn build_policy(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    let kind = if namespace.is_empty() {
        format!("Cluster{kind}")
    } else {
        kind.to_owned()
    };
    let mut policy = json!({
        "apiVersion": POLICY_API_VERSION,
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    });
    if !namespace.is_empty() {
        policy["metadata"]["namespace"] = namespace.into();
    }
    policy
}

/// Builds a propagation policy. An empty `clusters` selects all clusters.
fn build_propagation_policy(
    namespace: &str,
    name: &str,
    selectors: &[Value],
    clusters: &[&str],
) -> Value {
    let spec = json!({
        "resourceSelectors": selectors,
        "placement": {"clusterAffinity": {"clusterNames": clusters}},
    });
    build_policy("PropagationPolicy", namespace, name, spec)
}

fn build_region_affinity(region: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"region": region}}})
}

/// Builds an override policy that replaces `path` on the clusters that `target` matches.
fn build_replace_override(
    namespace: &str,
    name: &str,
    selector: Value,
    target: Value,
    path: &str,
    value: Value,
) -> Value {
    let rule = json!({
        "targetCluster": target,
        "overriders": {"plaintext": [{"operator": "replace", "path": path, "value": value}]},
    });
    build_policy(
        "OverridePolicy",
        namespace,
        name,
        json!({"resourceSelectors": [selector], "overrideRules": [rule]}),
    )
}

/// Waits until a binding shows `state` for `cluster`, and returns its message.
#[track_caller]
fn wait_for_sync_state(
    hub: &TestHub,
    namespace: &str,
    binding: &str,
    cluster: &str,
    state: &str,
) -> String {
    let find_message = |binding: &Value| {
        let groups = binding["status"]["clusters"].as_array()?;
        let group = groups
            .iter()
            .find(|group| group["names"].as_array().unwrap().contains(&cluster.into()))?;
        (group["state"] == state).then(|| group["message"].as_str().unwrap_or_default().to_owned())
    };
    let kind = if namespace.is_empty() {
        "ClusterResourceBinding"
    } else {
        "ResourceBinding"
    };
    find_message(&hub.wait_for_object(kind, namespace, binding, |binding| {
        find_message(binding).is_some()
    }))
    .unwrap()
}

fn find_condition<'a>(object: &'a Value, condition_type: &str) -> &'a Value {
    pennant::api::object::as_items(&object["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == condition_type)
        .unwrap_or(&Value::Null)
}

#[track_caller]
fn wait_for_value(member: &TestServer, namespace: &str, name: &str, value: &str) -> Value {
    member.wait_for_object("ConfigMap", namespace, name, |object| {
        object["data"]["value"] == value
    })
}

#[track_caller]
fn wait_for_all_members(kind: &str, namespace: &str, name: &str) -> Vec<Value> {
    get_shared_members()
        .iter()
        .map(|member| member.wait_for_object(kind, namespace, name, |_| true))
        .collect()
}

fn build_widget_crd(group: &str, description: &str) -> Value {
    let schema = json!({
        "type": "object",
        "description": description,
        "x-kubernetes-preserve-unknown-fields": true,
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("widgets.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [{
                "name": "v1",
                "served": true,
                "storage": true,
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

fn build_widget(group: &str, namespace: &str) -> Value {
    json!({
        "apiVersion": format!("{group}/v1"),
        "kind": "Widget",
        "metadata": {"namespace": namespace, "name": "w"},
        "spec": {"size": 3},
    })
}
