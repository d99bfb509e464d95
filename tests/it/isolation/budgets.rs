//! Renders that exceed their limits.

use serde_json::{Value, json};

use crate::harness::{TestHub, get_eu_member, wait_until};

#[test]
fn member_keeps_last_version_while_render_exceeds_limit() {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    let namespace = hub.create_namespace("budgets");
    let apply_policy = |kind: &str, mut spec: Value| {
        spec["resourceSelectors"] = json!([{"apiVersion": "v1", "kind": "ConfigMap"}]);
        hub.apply_objects(json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": kind,
            "metadata": {"namespace": namespace, "name": "patch"},
            "spec": spec,
        }));
    };
    let apply_document = |document: &str| {
        hub.apply_objects(json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"namespace": namespace, "name": "settings"},
            "data": {"file": document},
        }));
    };
    let has_member_document = |expected: &str| {
        let object = get_eu_member().get_object("ConfigMap", &namespace, "settings");
        object.is_some_and(|object| object["data"]["file"] == expected)
    };
    let operation = json!({"operator": "add", "subPath": "/z", "value": 1});
    let overriders = json!({"fieldOverrider": [{"fieldPath": "/data/file", "yaml": [operation]}]});
    apply_policy(
        "OverridePolicy",
        json!({"overrideRules": [{"overriders": overriders}]}),
    );
    apply_policy("PropagationPolicy", json!({"placement": {}}));
    apply_document("a: 1");
    wait_until("the first version arrives", || {
        has_member_document("a: 1\nz: 1\n")
    });

    // The aliases expand to 4 MB.
    let aliases = vec!["*a"; 400].join(",");
    apply_document(&format!("a: &a {}\nb: [{aliases}]", "x".repeat(10_000)));
    wait_until("the binding names the rule and the limit", || {
        let bindings = hub.list_objects("ResourceBinding", &namespace);
        bindings.iter().any(|binding| {
            let status = binding["status"].to_string();
            status.contains("patch, rule 0: write /data/file")
                && status.contains("output size limit of 3 MiB")
        })
    });
    assert!(has_member_document("a: 1\nz: 1\n"));

    apply_document("a: 2");
    wait_until("the corrected version arrives", || {
        has_member_document("a: 2\nz: 1\n")
    });
}
