//! The commands that are forwarded to kubectl, and Pennant as a kubectl plugin.

use std::os::unix::fs::symlink;

use pennant::api::object::ObjectExt;
use pennant::sandbox::executables::{Executable, locate_executable};
use serde_json::json;

use super::{assert_contains_all, assert_row};
use crate::harness::{
    CommandRunner, TestHub, TestServer, build_pennant_command, build_tool_command,
    create_temp_directory, get_eu_member, wait_until,
};

/// A CRD and an object that emulate the metrics API.
pub const FAKE_METRICS_MANIFEST: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: pods.metrics.k8s.io, annotations: {api-approved.kubernetes.io: unapproved}}
spec:
  group: metrics.k8s.io
  scope: Namespaced
  names: {kind: PodMetrics, plural: pods}
  versions:
    - {name: v1beta1, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
---
apiVersion: metrics.k8s.io/v1beta1
kind: PodMetrics
metadata: {name: web, namespace: default}
containers: [{name: main, usage: {cpu: 250m, memory: 64Mi}}]
";

#[test]
fn kubectl_passthrough_targets_hub_or_member() {
    let hub = TestHub::start_without_members();
    let member = TestServer::start_member("lisbon");
    let directory = create_temp_directory("bin");
    hub.add_member(&member);
    hub.add_member(get_eu_member());
    symlink(
        locate_executable(Executable::Kubectl).unwrap(),
        directory.join("kubectl"),
    )
    .unwrap();
    symlink(
        env!("CARGO_BIN_EXE_pennant"),
        directory.join("kubectl-pennant"),
    )
    .unwrap();
    let path = format!("{}:{}", directory.display(), std::env::var("PATH").unwrap());
    let temp_directory = create_temp_directory("tmp");
    let build_command = |arguments: &str| {
        let mut command = build_pennant_command();
        command
            .env("PATH", &path)
            .env("TMPDIR", &temp_directory)
            .args(arguments.split(' '));
        command
    };
    let expand_hub_flags = |arguments: &str| {
        arguments.replacen(
            "HUB",
            &format!(
                "--kubeconfig={} --karmada-context=hub",
                hub.get_kubeconfig_path()
            ),
            1,
        )
    };
    let run_pennant =
        |arguments: &str| build_command(&expand_hub_flags(arguments)).run_to_completion();

    run_pennant("HUB create namespace shop").expect_success();
    run_pennant("-n shop create configmap note --from-literal=a=1 HUB").expect_success();
    run_pennant("label HUB -n shop cm note tier=web").expect_success();
    run_pennant("annotate cm note owner=me HUB -n shop").expect_success();
    run_pennant(r#"patch cm note HUB -n shop -p {"data":{"b":"2"}}"#).expect_success();
    build_command(&expand_hub_flags("edit cm note HUB -n shop"))
        .env("KUBE_EDITOR", "sed -i.old s/web/edited/")
        .run_to_completion()
        .expect_success();
    let config_map = hub.get_object("ConfigMap", "shop", "note").unwrap();
    assert_eq!(
        (
            config_map.get_label("tier"),
            config_map.get_annotation("owner")
        ),
        (Some("edited"), Some("me"))
    );
    assert_eq!(config_map["data"], json!({"a": "1", "b": "2"}));
    assert_contains_all(
        &run_pennant("describe cm note HUB -n shop").expect_success(),
        &["tier=edited"],
    );
    assert_contains_all(
        &run_pennant("api-resources HUB").expect_success(),
        &["propagationpolicies"],
    );
    assert_contains_all(
        &run_pennant("api-versions HUB").expect_success(),
        &["policy.karmada.io/v1alpha1"],
    );
    assert_contains_all(
        &run_pennant("label cm note HUB -n shop a=b -C lisbon").expect_failure(),
        &["supported only on the hub"],
    );

    let spec = json!({"containers": [{"name": "main", "image": "example/only-in-lisbon"}]});
    member.apply_objects(
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": spec}),
    );
    assert_contains_all(
        &run_pennant("describe pod web HUB --operation-scope=members --cluster=lisbon")
            .expect_success(),
        &["only-in-lisbon"],
    );
    assert!(
        !run_pennant("api-resources HUB -C lisbon")
            .expect_success()
            .contains("propagationpolicies")
    );
    let versions = run_pennant("api-versions HUB -C lisbon").expect_success();
    assert!(
        versions.contains("apps/v1") && !versions.contains("karmada"),
        "{versions}"
    );
    // The pod has no node, so these responses come from the member's API server.
    assert_eq!(
        run_pennant("logs web HUB -C lisbon --tail=1").expect_success(),
        ""
    );
    assert_contains_all(
        &run_pennant("exec web HUB -C lisbon -- ls -C").expect_failure(),
        &["does not have a host assigned"],
    );
    assert_contains_all(
        &run_pennant("attach web HUB -C lisbon").expect_failure(),
        &["does not have a host assigned"],
    );
    assert_contains_all(
        &run_pennant("attach web HUB").expect_failure(),
        &["select it with -C"],
    );
    assert_contains_all(
        &run_pennant("logs web HUB -C eu").expect_failure(),
        &["not found"],
    );
    assert_contains_all(
        &run_pennant("logs web HUB").expect_failure(),
        &["select it with -C"],
    );
    assert_contains_all(
        &run_pennant("logs web HUB -C mars").expect_failure(),
        &["no member \"mars\""],
    );

    for arguments in ["status", "rollout status", "db status", "wait", "doctor"] {
        assert_contains_all(
            &member
                .run_pennant(&Vec::from_iter(arguments.split(' ')))
                .expect_failure(),
            &["is not a hub"],
        );
    }
    // A closed standard error does not fail the command.
    let (_, closed_pipe) = std::io::pipe().unwrap();
    assert!(
        hub.build_pennant_command()
            .args(["get", "pods"])
            .stderr(closed_pipe)
            .status()
            .unwrap()
            .success()
    );

    member.apply_objects(FAKE_METRICS_MANIFEST);
    let top = wait_until("kubectl top prints the metrics", || {
        Some(run_pennant("top pod HUB")).filter(|top| !top.stdout.is_empty())
    });
    assert_row(&top.stdout, "CLUSTER NAME CPU(cores)");
    assert_row(&top.stdout, "lisbon web 250m 64Mi");
    assert_contains_all(
        &top.expect_failure(),
        &["eu: ", "Metrics API not available"],
    );
    assert_row(
        &run_pennant("top pod HUB --clusters lisbon -A").expect_success(),
        "lisbon default web 250m",
    );
    let token = member.cluster.read_token().unwrap();
    let mut temp_file_contents = std::fs::read_dir(&temp_directory)
        .unwrap()
        .map(|file| std::fs::read_to_string(file.unwrap().path()));
    assert!(temp_file_contents.all(|text| !text.unwrap_or_default().contains(&token)));

    let run_plugin = |arguments: &[&str]| {
        build_tool_command(Executable::Kubectl)
            .env("PATH", &path)
            .arg("pennant")
            .args(arguments)
            .run_to_completion()
    };
    assert_row(
        &run_plugin(&["get", "members", "--kubeconfig", &hub.get_kubeconfig_path()])
            .expect_success(),
        "lisbon True",
    );
    assert_contains_all(
        &run_plugin(&["join", "--help"]).expect_success(),
        &["Usage: kubectl pennant join"],
    );
}
