//! Commands name an undecodable object, go on with the others, and never treat it as absent.

use serde_json::{Value, json};

use super::{assert_contains_all, assert_row};
use crate::harness::{CommandOutput, CommandRunner, TestHub, get_eu_member};

/// A namespace whose ConfigMaps and Widgets are propagated.
struct PropagatedNamespace<'a> {
    hub: &'a TestHub,
    name: String,
}

impl<'a> PropagatedNamespace<'a> {
    fn create(hub: &'a TestHub, config_maps: &[&str]) -> Self {
        let namespace = Self {
            hub,
            name: hub.create_namespace("decoding"),
        };
        hub.apply_objects(namespace.build_policy());
        for name in config_maps {
            hub.apply_objects(namespace.build_config_map(name));
        }
        namespace.run_command("wait --for applied").expect_success();
        namespace
    }

    fn build_policy(&self) -> Value {
        let selectors = json!([
            {"apiVersion": "v1", "kind": "ConfigMap"},
            {"apiVersion": "decoding.example.com/v1", "kind": "Widget"},
        ]);
        json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "PropagationPolicy",
            "metadata": {"name": "all", "namespace": self.name},
            "spec": {"resourceSelectors": selectors, "placement": {}},
        })
    }

    fn build_config_map(&self, name: &str) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "namespace": self.name},
            "data": {"text": "\u{9b}"},
        })
    }

    fn build_widget(&self, name: &str, spec: Value) -> Value {
        json!({
            "apiVersion": "decoding.example.com/v1",
            "kind": "Widget",
            "metadata": {"name": name, "namespace": self.name},
            "spec": spec,
        })
    }

    fn run_command(&self, line: &str) -> CommandOutput {
        self.run_with_manifests(line, &[])
    }

    fn run_with_manifests(&self, line: &str, objects: &[Value]) -> CommandOutput {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        self.hub
            .build_pennant_command()
            .args(["-n", &self.name])
            .args(line.split(' '))
            .run_with_input(list.to_string())
    }

    #[track_caller]
    fn assert_failure_names(&self, line: &str, expected_substrings: &[&str]) {
        let output = self.run_command(line);
        assert_ne!(output.exit_code, 0, "{line}: {output:?}");
        assert_contains_all(&(output.stdout + &output.stderr), expected_substrings);
    }
}

fn build_nested_maps(depth: usize) -> Value {
    (0..depth).fold(json!(1), |inner, _| json!({"a": inner}))
}

fn install_widget_crd(hub: &TestHub) {
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});
    hub.apply_objects(json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "widgets.decoding.example.com"},
        "spec": {
            "group": "decoding.example.com",
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": [version],
        },
    }));
}

#[test]
fn commands_name_undecodable_objects_and_process_the_others() {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    install_widget_crd(&hub);
    let templates = PropagatedNamespace::create(&hub, &["settings"]);
    let bindings = PropagatedNamespace::create(&hub, &["settings", "other"]);
    hub.kill_controller();
    check_undecodable_template(&templates);
    check_undecodable_binding(&bindings);
    check_revert_approval(&templates);
}

fn check_undecodable_template(namespace: &PropagatedNamespace<'_>) {
    let hub = namespace.hub;
    let build_deep_widget = |name| namespace.build_widget(name, build_nested_maps(130));
    let build_plain_widget = |name| namespace.build_widget(name, json!({"size": 1}));
    let output = namespace.run_with_manifests("apply -f -", &[build_deep_widget("deep")]);
    assert_contains_all(&output.expect_failure(), &["depth limit"]);
    hub.apply_objects(vec![build_deep_widget("deep"), build_plain_widget("plain")]);

    let expected = ["deep", "nested more than"];
    for line in [
        "get widget -o json",
        "get widget deep -o yaml",
        "lint",
        "render",
        "explain widget/deep",
        "status widget/deep",
        "wait widget/deep --timeout 500ms",
    ] {
        namespace.assert_failure_names(line, &expected);
    }
    let list: Value =
        serde_json::from_str(&namespace.run_command("get widget -o json").stdout).unwrap();
    assert_eq!(list["items"].as_array().unwrap().len(), 1);
    assert_row(
        &namespace.run_command("get widget").expect_success(),
        "deep",
    );
    let json = namespace.run_command("get configmap settings -o json");
    assert_contains_all(&json.expect_success(), &[r"\u009b"]);

    // A command for one object does not read the other objects of its kind.
    let edited = namespace.build_widget("plain", json!({"size": 2}));
    for (output, expected_exit_code) in [
        (namespace.run_command("explain widget/plain"), 0),
        (namespace.run_command("wait cm/settings --for applied"), 0),
        (namespace.run_with_manifests("diff -f -", &[edited]), 1),
    ] {
        assert_eq!(output.exit_code, expected_exit_code, "{output:?}");
        assert!(!output.stderr.contains("deep"), "{output:?}");
    }

    // An apply removes only its own fields.
    let output = namespace.run_with_manifests("apply -f -", &[build_plain_widget("deep")]);
    assert_contains_all(&output.expect_failure(), &expected);
    hub.apply_objects_as("pennant", build_deep_widget("own"));
    let output = namespace.run_with_manifests("apply -f -", &[build_plain_widget("own")]);
    assert_contains_all(&output.expect_success(), &["configured"]);
    namespace.run_command("delete widget deep").expect_success();
    namespace.run_command("get widget -o json").expect_success();
}

fn check_undecodable_binding(namespace: &PropagatedNamespace<'_>) {
    let hub = namespace.hub;
    let name = "settings-configmap";
    // The API server accepts this time, which is past the range of `jiff::Timestamp`.
    let drift = json!({"cluster": "eu", "time": "9999-12-31T23:59:59Z", "message": ""});
    hub.patch_status(
        "ResourceBinding",
        &namespace.name,
        name,
        json!({"lastDrift": drift}),
    );
    for line in [
        "status",
        "status cm/settings",
        "doctor",
        "lint",
        "render",
        "explain cm/settings",
        "wait --for applied --timeout 500ms",
        "rebalance cm/settings",
        "revert --all",
        "drain eu",
        "prune --yes",
    ] {
        namespace.assert_failure_names(line, &[name, "decode"]);
    }
    assert_row(
        &namespace.run_command("status").stdout,
        "configmap/other 1/1",
    );
    for line in [
        "status cm/other",
        "wait cm/other --for applied",
        "rebalance cm/other",
    ] {
        namespace.run_command(line).expect_success();
    }

    let objects = [
        namespace.build_config_map("settings"),
        namespace.build_policy(),
    ];
    let output = namespace.run_with_manifests("delete -f -", &objects);
    assert_contains_all(&output.expect_failure(), &[name, "were not deleted"]);
    assert!(
        hub.get_object("PropagationPolicy", &namespace.name, "all")
            .is_some()
    );
    namespace.assert_failure_names("wait cm/settings --for deleted --timeout 500ms", &[name]);
    namespace.assert_failure_names("prune --yes", &[name]);
    assert!(
        get_eu_member()
            .get_object("ConfigMap", &namespace.name, "settings")
            .is_some()
    );
    hub.delete_object("ResourceBinding", &namespace.name, name);
}

/// Sets the status that a restored hub writes, and checks both ways to approve the revert.
fn check_revert_approval(namespace: &PropagatedNamespace<'_>) {
    let hub = namespace.hub;
    let name = "settings-configmap";
    let manifests = [namespace.build_config_map("settings")];
    namespace
        .run_with_manifests("apply -f -", &manifests)
        .expect_success();
    let get_approval = || {
        hub.get_object("ResourceBinding", &namespace.name, name)
            .unwrap()["spec"]["revertApprovedUntil"]
            .take()
    };
    for (line, time) in [
        ("revert cm/settings", "2030-01-01T00:00:00Z"),
        ("apply -f -", "2030-01-02T00:00:00Z"),
    ] {
        hub.patch_status(
            "ResourceBinding",
            &namespace.name,
            name,
            json!({"newerWriteAt": time}),
        );
        assert_contains_all(
            &namespace.run_command("status").expect_success(),
            &["pennant revert"],
        );
        namespace.assert_failure_names("doctor", &["settings", "pennant revert"]);
        let dry_run = format!("{line} --dry-run");
        namespace
            .run_with_manifests(&dry_run, &manifests)
            .expect_success();
        assert_ne!(get_approval(), time);
        namespace
            .run_with_manifests(line, &manifests)
            .expect_success();
        assert_eq!(get_approval(), time);
    }
}
