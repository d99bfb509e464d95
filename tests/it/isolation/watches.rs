//! Undecodable objects, interrupted watches and the cache-sync barrier.

use serde_json::{Value, json};

use crate::harness::{TestHub, get_eu_member, wait_until};

fn build_config_map(namespace: &str, name: &str, value: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"namespace": namespace, "name": name},
        "data": {"value": value},
    })
}

fn build_policy(kind: &str, namespace: &str, name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": kind,
        "metadata": {"namespace": namespace, "name": name},
        "spec": spec,
    })
}

/// Replaces the value of the ConfigMap `name`.
fn build_override_policy(namespace: &str, name: &str, value: Value) -> Value {
    let patch = json!({"operator": "replace", "path": "/data/value", "value": value});
    let spec = json!({
        "resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap", "name": name}],
        "overrideRules": [{"overriders": {"plaintext": [patch]}}],
    });
    build_policy("OverridePolicy", namespace, name, spec)
}

/// Starts a hub with the member eu, and returns a namespace whose ConfigMaps are propagated.
fn start_hub() -> (TestHub, String) {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    let namespace = hub.create_namespace("watches");
    let selectors = json!([{"apiVersion": "v1", "kind": "ConfigMap"}]);
    let spec = json!({"resourceSelectors": selectors, "placement": {}});
    hub.apply_objects(build_policy("PropagationPolicy", &namespace, "all", spec));
    (hub, namespace)
}

fn has_member_value(namespace: &str, name: &str, expected: &str) -> bool {
    let object = get_eu_member().get_object("ConfigMap", namespace, name);
    object.is_some_and(|object| object["data"]["value"] == expected)
}

fn wait_for_member_value(namespace: &str, name: &str, expected: &str) {
    wait_until(&format!("{name} has the value {expected}"), || {
        has_member_value(namespace, name, expected)
    });
}

fn has_false_condition(object: &Value, type_: &str) -> bool {
    let conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .filter(|condition| condition["type"] == type_)
        .any(|condition| condition["status"] == "False")
}

#[test]
fn undecodable_override_suspends_only_selected_template() {
    let (hub, namespace) = start_hub();
    for name in ["selected", "other"] {
        hub.apply_objects(build_config_map(&namespace, name, "1"));
        wait_for_member_value(&namespace, name, "1");
    }
    let deep_value = (0..130).fold(json!("x"), |value, _| json!([value]));
    hub.apply_objects(build_override_policy(&namespace, "selected", deep_value));
    wait_until("the policy is reported as invalid", || {
        let events = hub.list_objects("Event", &namespace);
        has_false_condition(&hub.list_objects("OverridePolicy", &namespace)[0], "Valid")
            && (events.iter()).any(|event| event["involvedObject"]["kind"] == "OverridePolicy")
    });
    assert!(
        hub.read_log()
            .contains(&format!("OverridePolicy {namespace}/selected"))
    );

    for value in ["2", "3"] {
        for name in ["selected", "other"] {
            hub.apply_objects(build_config_map(&namespace, name, value));
        }
        wait_for_member_value(&namespace, "other", value);
        hub.wait_for_object(
            "ResourceBinding",
            &namespace,
            "selected-configmap",
            |binding| has_false_condition(binding, "FullyApplied"),
        );
        assert!(has_member_value(&namespace, "selected", "1"));
        hub.restart_controller();
    }
    hub.delete_object("OverridePolicy", &namespace, "selected");
    wait_for_member_value(&namespace, "selected", "3");
}

#[test]
fn override_deleted_while_hub_is_down_outlasts_its_template() {
    let (hub, namespace) = start_hub();
    hub.apply_objects(build_override_policy(
        &namespace,
        "settings",
        json!("patched"),
    ));
    hub.apply_objects(build_config_map(&namespace, "settings", "bare"));
    wait_for_member_value(&namespace, "settings", "patched");
    let recorder = get_eu_member().record_watch_events("ConfigMap", &namespace);

    hub.kill_controller();
    hub.delete_object("OverridePolicy", &namespace, "settings");
    hub.apply_objects(build_config_map(&namespace, "other", "1"));
    hub.restart_controller();
    wait_for_member_value(&namespace, "other", "1");
    hub.delete_object("ConfigMap", &namespace, "settings");
    get_eu_member().wait_for_deletion("ConfigMap", &namespace, "settings");
    let applied_objects = recorder.get_applied_objects();
    assert!((applied_objects.iter()).all(|object| object["data"]["value"] != "bare"));
}

#[test]
fn barrier_uses_marker_beside_many_policies() {
    let (hub, namespace) = start_hub();
    for index in 0..20 {
        let name = format!("settings-{index}");
        hub.apply_objects(build_override_policy(&namespace, &name, json!("patched")));
    }
    let list_policies = || hub.list_objects("OverridePolicy", &namespace);
    wait_until("every policy has a status", || {
        (list_policies().iter()).all(|policy| has_false_condition(policy, "Matched"))
    });
    let policy_recorder = hub.record_watch_events("OverridePolicy", &namespace);
    let member_recorder = get_eu_member().record_watch_events("ConfigMap", &namespace);
    hub.apply_objects(build_config_map(&namespace, "settings-7", "bare"));
    wait_until("the marker and the member object are written", || {
        let policies = policy_recorder.get_applied_objects();
        (policies.iter()).any(|policy| policy["status"]["syncMarker"].is_string())
            && !member_recorder.get_applied_objects().is_empty()
    });
    assert_eq!(
        member_recorder.get_applied_objects()[0]["data"]["value"],
        "patched"
    );
}
