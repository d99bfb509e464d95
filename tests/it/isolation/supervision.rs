//! Fair planning, Lease renewal and health checks under load.

use pennant::api::labels::SYSTEM_NAMESPACE;
use serde_json::{Value, json};

use crate::harness::{LeaderCandidate, TestHub, get_eu_member, wait_until};

fn build_config_map(namespace: &str, name: &str, value: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"namespace": namespace, "name": name},
        "data": {"value": value},
    })
}

/// A policy of `kind` that selects every ConfigMap of `namespace`.
fn build_policy(kind: &str, namespace: &str, mut spec: Value) -> Value {
    spec["resourceSelectors"] = json!([{"apiVersion": "v1", "kind": "ConfigMap"}]);
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": kind,
        "metadata": {"namespace": namespace, "name": "all"},
        "spec": spec,
    })
}

fn read_queued_template_count(candidate: &LeaderCandidate) -> usize {
    let metrics = candidate.fetch_endpoint("/metrics");
    let mut lines = metrics.lines();
    let count = lines.find_map(|line| line.strip_prefix("pennant_queued_templates "));
    count.unwrap().parse().unwrap()
}

#[test]
fn edit_and_lease_renewal_overtake_expensive_plans_of_another_namespace() {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    hub.kill_controller();
    let candidate = LeaderCandidate::start_process(&hub.get_kubeconfig_path());
    let [shop, tenant] = ["shop", "tenant"].map(|prefix| hub.create_namespace(prefix));
    let propagate_value = |value: &str| {
        hub.apply_objects(build_config_map(&shop, "settings", value));
        wait_until("the edit is applied on the member", || {
            let object = get_eu_member().get_object("ConfigMap", &shop, "settings");
            object.is_some_and(|object| object["data"]["value"] == value)
        });
    };
    let build_propagation_policy =
        |namespace| build_policy("PropagationPolicy", namespace, json!({"placement": {}}));
    hub.apply_objects(build_propagation_policy(&shop));
    propagate_value("1");

    let document: String = (0..30_000)
        .map(|index| format!("key{index}: {{a: 1, b: [x, y]}}\n"))
        .collect();
    for index in 0..20 {
        hub.apply_objects(build_config_map(
            &tenant,
            &format!("large-{index}"),
            &document,
        ));
    }
    let patch = json!({"operator": "replace", "subPath": "/key0/a", "value": 2});
    let rule = json!({
        "overriders": {"fieldOverrider": [{"fieldPath": "/data/value", "yaml": [patch]}]},
    });
    let override_spec = json!({"overrideRules": vec![rule; 20]});
    hub.apply_objects(build_policy("OverridePolicy", &tenant, override_spec));
    hub.apply_objects(build_propagation_policy(&tenant));
    wait_until("the tenant's templates are queued", || {
        read_queued_template_count(&candidate) >= 10
    });

    let read_lease = || hub.get_object("Lease", SYSTEM_NAMESPACE, "pennant");
    let initial_lease = read_lease();
    propagate_value("2");
    wait_until("the Lease is renewed", || read_lease() != initial_lease);
    assert!(candidate.fetch_endpoint("/healthz").contains(" 200 "));
    assert!(read_queued_template_count(&candidate) > 0);
    assert!(!candidate.process.read_log().contains("restarting"));

    let has_member_series = || (candidate.fetch_endpoint("/metrics")).contains(r#"cluster="eu""#);
    assert!(has_member_series());
    hub.delete_object("Cluster", "", "eu");
    wait_until("the series of the deleted Cluster are removed", || {
        !has_member_series()
    });
}
