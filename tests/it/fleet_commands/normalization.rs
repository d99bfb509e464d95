//! `apply` stores every valid manifest, and removes fields that the server derived from removed
//! ones.

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use crate::harness::{CommandRunner, TestHub, get_eu_member};

fn build_workload(kind: &str, name: &str, spec_patch: Value) -> Value {
    let template = json!({
        "metadata": {"labels": {"app": "a"}},
        "spec": {"containers": [{"name": "a", "image": "a:1"}]},
    });
    let mut spec = json!({"selector": {"matchLabels": {"app": "a"}}, "template": template});
    json_patch::merge(&mut spec, &spec_patch);
    json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

#[test]
fn apply_removes_derived_fields_and_normalizes_manifests() {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    let namespace = hub.create_namespace("normalize");
    let run_command = |verb, manifest: &Value| {
        hub.build_pennant_command()
            .args([verb, "-n", &namespace, "-f", "-"])
            .run_with_input(manifest.to_string())
    };
    let apply_manifest = |manifest: &Value| {
        let diff = run_command("diff", manifest);
        assert!(diff.exit_code < 2, "{diff:?}");
        run_command("apply", manifest).expect_success();
        let stored = hub
            .get_object(manifest.kind(), &namespace, manifest.name())
            .unwrap();
        let repeated = run_command("apply", manifest).expect_success();
        assert!(repeated.ends_with(" unchanged\n"), "{repeated}");
        stored
    };

    // The second Secret is stored by an apply that owns `stringData` but not the derived `data`.
    let build_secret = |name, entries| {
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": name, "namespace": namespace},
            "stringData": entries,
        })
    };
    apply_manifest(&build_secret(
        "folded",
        json!({"kept": "1", "dropped": "2"}),
    ));
    hub.apply_objects_as(
        "pennant",
        build_secret("unfolded", json!({"kept": "1", "dropped": "2"})),
    );
    for name in ["folded", "unfolded"] {
        hub.patch_object(
            "Secret",
            &namespace,
            name,
            json!({"data": {"foreign": "NA=="}}),
        );
        let stored = apply_manifest(&build_secret(name, json!({"kept": "1", "new": "3"})));
        assert_eq!(
            stored["data"],
            json!({"kept": "MQ==", "new": "Mw==", "foreign": "NA=="}),
            "{name}"
        );
    }

    for (pod, expected) in [
        (json!({"serviceAccountName": "first"}), json!("first")),
        (json!({}), Value::Null),
        (json!({"serviceAccount": "second"}), json!("second")),
        (json!({"serviceAccount": "third"}), json!("third")),
        (json!({}), Value::Null),
    ] {
        let stored = apply_manifest(&build_workload(
            "Deployment",
            "account",
            json!({"template": {"spec": pod}}),
        ));
        assert_eq!(
            stored["spec"]["template"]["spec"]["serviceAccountName"], expected,
            "{pod}"
        );
    }
    let foreign_account =
        json!({"spec": {"template": {"spec": {"serviceAccountName": "foreign"}}}});
    hub.patch_object("Deployment", &namespace, "account", foreign_account);
    let stored = apply_manifest(&build_workload(
        "Deployment",
        "account",
        json!({"replicas": 2}),
    ));
    assert_eq!(
        stored["spec"]["template"]["spec"]["serviceAccountName"],
        "foreign"
    );

    for (kind, field, strategy) in [
        ("Deployment", "strategy", "Recreate"),
        ("StatefulSet", "updateStrategy", "OnDelete"),
    ] {
        apply_manifest(&build_workload(kind, "strategy", json!({})));
        let stored = apply_manifest(&build_workload(
            kind,
            "strategy",
            json!({field: {"type": strategy}}),
        ));
        assert_eq!(stored["spec"][field], json!({"type": strategy}), "{kind}");
    }

    for last_value in ["$(PATH):/second", "$(PATH):/third"] {
        let variables =
            json!([{"name": "PATH", "value": "/first"}, {"name": "PATH", "value": last_value}]);
        let pod = json!({"containers": [{"name": "a", "image": "a:1", "env": variables}]});
        let stored = apply_manifest(&build_workload(
            "Deployment",
            "duplicates",
            json!({"template": {"spec": pod}}),
        ));
        assert_eq!(
            stored["spec"]["template"]["spec"]["containers"][0]["env"],
            variables
        );
    }

    // A server-side apply turns a map that loses its last field into null. A typed schema rejects
    // that, and a free-form schema stores it.
    let selectors = json!([{"apiVersion": "v1", "kind": "Service"}]);
    let affinity = json!({"clusterAffinity": {"clusterNames": ["eu"]}});
    for (api_version, kind, spec, field) in [
        (
            "policy.karmada.io/v1alpha1",
            "PropagationPolicy",
            json!({"resourceSelectors": selectors, "placement": affinity}),
            "placement",
        ),
        (
            "apps.kubeblocks.io/v1alpha1",
            "ServiceDescriptor",
            json!({"serviceKind": "a", "serviceVersion": "1", "port": {"value": "1"}}),
            "port",
        ),
    ] {
        let metadata = json!({"name": "emptied"});
        let mut manifest =
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec});
        apply_manifest(&manifest);
        manifest["spec"][field] = json!({});
        assert_eq!(apply_manifest(&manifest)["spec"][field], json!({}));
    }

    // A policy is validated in the namespace that it will be stored in.
    for (kind, spec) in [
        (
            "OverridePolicy",
            json!({"overrideRules": [{"overriders": {"merge": {"data": {"a": "b"}}}}]}),
        ),
        ("PropagationPolicy", json!({"placement": {}})),
    ] {
        let mut policy = json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": kind,
            "metadata": {"name": "a"},
            "spec": spec,
        });
        policy["spec"]["resourceSelectors"] =
            json!([{"apiVersion": "v1", "kind": "ConfigMap", "namespace": namespace}]);
        assert_eq!(apply_manifest(&policy).namespace(), namespace);
    }
}
