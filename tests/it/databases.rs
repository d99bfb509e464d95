//! Database rendering from files, and database propagation by a running hub.

mod addons;
mod deletion;
mod member_controller;
mod members;
mod previews;
mod rollouts;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use crate::harness::{TestHub, TestServer};

const LEDGER_DEFINITION: &str = include_str!("databases/ledger.yaml");
const DATABASE_KIND: &str = "Cluster.apps.kubeblocks.io";

/// Builds the database `books`, which has one component named `main`.
fn build_database(namespace: &str, termination_policy: &str) -> Value {
    let claim =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    json!({
        "apiVersion": "apps.kubeblocks.io/v1alpha1",
        "kind": "Cluster",
        "metadata": {"name": "books", "namespace": namespace},
        "spec": {
            "clusterDefinitionRef": "ledger",
            "clusterVersionRef": "ledger-1",
            "terminationPolicy": termination_policy,
            "componentSpecs": [{
                "name": "main",
                "componentDefRef": "server",
                "replicas": 2,
                "resources": {"limits": {"memory": "1Gi"}},
                "volumeClaimTemplates": [{"name": "data", "spec": claim}],
            }],
        },
    })
}

/// Propagates every database in `namespace` to `clusters`, or to all clusters if it is empty.
fn build_propagation_policy(namespace: &str, clusters: &[&str]) -> Value {
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "PropagationPolicy",
        "metadata": {"name": "databases", "namespace": namespace},
        "spec": {
            "resourceSelectors": [{"apiVersion": "apps.kubeblocks.io/v1alpha1", "kind": "Cluster"}],
            "placement": {"clusterAffinity": {"clusterNames": clusters}},
        },
    })
}

/// Builds an override policy that sets `path` in every object of `kind` on `cluster`.
fn build_override_policy(
    namespace: &str,
    name: &str,
    kind: [&str; 2],
    cluster: &str,
    path: &str,
    value: Value,
) -> Value {
    let overriders = json!({"plaintext": [{"operator": "add", "path": path, "value": value}]});
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "OverridePolicy",
        "metadata": {"name": name, "namespace": namespace},
        "spec": {
            "resourceSelectors": [{"apiVersion": kind[0], "kind": kind[1]}],
            "overrideRules": [{"targetCluster": {"clusterNames": [cluster]}, "overriders": overriders}],
        },
    })
}

/// Like [`build_override_policy`], with `path` relative to the database's first component.
fn build_component_override(
    namespace: &str,
    name: &str,
    cluster: &str,
    path: &str,
    value: Value,
) -> Value {
    let kind = ["apps.kubeblocks.io/v1alpha1", "Cluster"];
    build_override_policy(
        namespace,
        name,
        kind,
        cluster,
        &format!("/spec/componentSpecs/0/{path}"),
        value,
    )
}

fn list_secret_records(hub: &TestHub) -> Vec<Value> {
    let mut secrets = hub.list_objects("Secret", "pennant-system");
    secrets.retain(|secret| secret.get_label("pennant.dev/generated-for").is_some());
    secrets
}

fn decode_secret_value(secret: &Value, key: &str) -> String {
    String::from_utf8(
        BASE64_STANDARD
            .decode(secret["data"][key].as_str().unwrap())
            .unwrap(),
    )
    .unwrap()
}

fn read_password(member: &TestServer, namespace: &str) -> String {
    decode_secret_value(
        &member.wait_for_object("Secret", namespace, "books-conn-credential", |_| true),
        "password",
    )
}

fn find_condition<'a>(database: &'a Value, name: &str) -> &'a Value {
    pennant::api::object::as_items(&database["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == name)
        .unwrap_or(&Value::Null)
}

/// Waits until the current generation of the database is applied to every member.
#[track_caller]
fn wait_until_applied(hub: &TestHub, namespace: &str) -> Value {
    hub.wait_for_object(DATABASE_KIND, namespace, "books", |database| {
        database["status"]["observedGeneration"] == database["metadata"]["generation"]
            && find_condition(database, "FullyApplied")["status"] == "True"
    })
}

/// Waits until the message of the database's FullyApplied condition contains `cause`.
#[track_caller]
fn wait_for_apply_error(hub: &TestHub, namespace: &str, cause: &str) -> Value {
    let reports_cause = |database: &Value| {
        find_condition(database, "FullyApplied")["message"]
            .as_str()
            .is_some_and(|message| message.contains(cause))
    };
    hub.wait_for_object(DATABASE_KIND, namespace, "books", reports_cause)
}
