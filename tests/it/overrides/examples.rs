//! Runs each example in policies/overrides on the manifests in its `demo` directory.

use pennant::api::object::ObjectExt;
use pennant::manifest::parse_yaml;
use serde_json::{Value, json};

use crate::harness::{CommandRunner, build_pennant_command, run_pennant};
use crate::preview::parse_list_items;

const EXAMPLES_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/policies/overrides");

/// The object of `kind` that the example `policy` renders for `cluster`, or null.
fn render_example(policy: &str, cluster: &str, kind: &str) -> Value {
    let policy = format!("{EXAMPLES_DIRECTORY}/{policy}.yaml");
    let demo = format!("{EXAMPLES_DIRECTORY}/demo");
    let objects = parse_list_items(
        &run_pennant(&[
            "render",
            "-f",
            &policy,
            &demo,
            "--cluster",
            cluster,
            "-o",
            "json",
        ])
        .expect_success(),
    );
    objects
        .into_iter()
        .find(|object| object.kind() == kind)
        .unwrap_or_default()
}

#[test]
fn registry_mirror_example_rewrites_registry_per_region() {
    for (cluster, host) in [
        ("berlin", "mirror.eu.example.com"),
        ("oregon", "mirror.us.example.com"),
        ("sydney", "docker.io"),
    ] {
        let pod =
            &render_example("registry-mirror", cluster, "Deployment")["spec"]["template"]["spec"];
        assert_eq!(
            pod["initContainers"][0]["image"],
            format!("{host}/library/busybox:1.37")
        );
        assert_eq!(
            pod["containers"][1]["image"],
            format!("{host}/library/nginx:1.27")
        );
    }
}

#[test]
fn regional_settings_example_sets_env_and_config_per_region() {
    let pod =
        &render_example("regional-settings", "oregon", "Deployment")["spec"]["template"]["spec"];
    assert_eq!(
        pod["containers"][1]["env"],
        json!([{"name": "CLUSTER", "value": "oregon"}, {"name": "REGION", "value": "us"}])
    );
    let parse_settings = |cluster| {
        parse_yaml(
            render_example("regional-settings", cluster, "ConfigMap")["data"]["settings.yaml"]
                .as_str()
                .unwrap(),
        )
    };
    assert_eq!(
        parse_settings("berlin"),
        Ok(json!({"locale": {"currency": "EUR", "timeZone": "Europe/Berlin"}, "pageSize": 20}))
    );
    assert_eq!(
        parse_settings("oregon"),
        Ok(json!({"locale": {"currency": "USD"}, "pageSize": 20}))
    );
}

#[test]
fn sizes_by_tier_example_sets_replicas_and_memory() {
    for (cluster, replicas, memory) in [
        ("berlin", 6, json!("2Gi")),
        ("oregon", 1, json!("256Mi")),
        ("sydney", 2, json!(null)),
    ] {
        let spec = &render_example("sizes-by-tier", cluster, "Deployment")["spec"];
        let get_memory_limit = |index: usize| {
            &spec["template"]["spec"]["containers"][index]["resources"]["limits"]["memory"]
        };
        assert_eq!(
            (&spec["replicas"], get_memory_limit(0), get_memory_limit(1)),
            (&json!(replicas), &json!(null), &memory)
        );
    }
}

#[test]
fn residency_example_omits_secret_outside_region() {
    assert_eq!(
        render_example("residency", "berlin", "Secret").name(),
        "customer-records"
    );
    assert_eq!(render_example("residency", "oregon", "Secret"), json!(null));
    assert_eq!(
        render_example("residency", "oregon", "ConfigMap").name(),
        "settings"
    );

    let cluster_without_region =
        "{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: unknown}}";
    let arguments = [
        "render",
        "-f",
        "-",
        "residency.yaml",
        "demo",
        "--cluster",
        "unknown",
        "-o",
        "json",
    ];
    let objects = parse_list_items(
        &build_pennant_command()
            .current_dir(EXAMPLES_DIRECTORY)
            .args(arguments)
            .run_with_input(cluster_without_region)
            .expect_success(),
    );
    assert_eq!(
        objects.iter().map(Value::kind).collect::<Vec<_>>(),
        ["Namespace", "ConfigMap", "Deployment"]
    );
}

#[test]
fn examples_pass_strict_lint_except_unused_selectors() {
    assert_eq!(
        run_pennant(&[
            "lint",
            "-R",
            "-f",
            EXAMPLES_DIRECTORY,
            "--strict",
            "--allow",
            "unused-selector"
        ])
        .expect_success(),
        ""
    );
}
