//! `apply --prune` and `diff --prune`.

use pennant::api::labels::{APPLY_SET_ID, APPLY_SET_PART_OF, DELETION_PROTECTED};
use pennant::api::object::ObjectExt;
use pennant::sandbox::executables::Executable;
use serde_json::json;

use super::{assert_contains_all, write_file};
use crate::harness::{
    CommandRunner, TestHub, create_temp_directory, generate_unique_name, get_eu_member,
};

fn build_config_map(name: &str) -> String {
    format!(
        "---\n{{apiVersion: v1, kind: ConfigMap, metadata: {{name: {name}}}, data: {{a: b}}}}\n"
    )
}

fn build_namespace(name: &str) -> String {
    format!("---\n{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}}}}}\n")
}

fn build_policy(name: &str, kind: &str) -> String {
    let spec = json!({"resourceSelectors": [{"apiVersion": "v1", "kind": kind}], "placement": {}});
    let metadata = json!({"name": name});
    let policy = json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "PropagationPolicy",
        "metadata": metadata,
        "spec": spec,
    });
    format!("---\n{policy}\n")
}

fn find_pruned_lines(output: &str) -> Vec<&str> {
    output
        .lines()
        .filter(|line| line.contains(" pruned"))
        .collect()
}

#[test]
fn apply_prune_deletes_only_removed_members_of_same_apply_set() {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    let namespace = generate_unique_name("prune");
    let directory = create_temp_directory("manifests");
    let run_command = |verb: &str, manifests: &[&str], flags: &[&str]| {
        let file = write_file(&directory, "in.yaml", &manifests.concat());
        hub.run_pennant(&[&[verb, "-n", &namespace, "-f", &file], flags].concat())
    };
    let prune_flags = ["--prune", "--applyset", "shop"];
    let namespace_manifest = build_namespace(&namespace);
    let policies = build_policy("config-maps", "ConfigMap") + &build_policy("secrets", "Secret");
    let [kept, removed, moved, unrelated] =
        ["kept", "removed", "moved", "unrelated"].map(build_config_map);
    let other_namespace = generate_unique_name("prune");
    let metadata = json!({"name": "remote", "namespace": other_namespace});
    let remote = format!(
        "{}---\n{}\n",
        build_namespace(&other_namespace),
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
    );

    // The parent's namespace is created by the same command.
    run_command(
        "apply",
        &[
            &namespace_manifest,
            &policies,
            &kept,
            &removed,
            &moved,
            &remote,
        ],
        &prune_flags,
    )
    .expect_success();
    run_command("apply", &[&unrelated], &[]).expect_success();
    let member_object =
        get_eu_member().wait_for_object("ConfigMap", &namespace, "removed", |_| true);
    assert_eq!(member_object.get_label(APPLY_SET_PART_OF), None);

    // An apply without `--prune` keeps the membership, and another ApplySet adopts the object.
    assert_eq!(
        run_command("apply", &[&removed], &[]).expect_success(),
        "configmap/removed unchanged\n"
    );
    let adoption = run_command(
        "apply",
        &[&moved],
        &["--prune", "--applyset", "configmap/other"],
    );
    assert_contains_all(
        &adoption.stderr,
        &["moved is transferred from another ApplySet"],
    );
    assert!(find_pruned_lines(&adoption.expect_success()).is_empty());

    // The Namespace is also absent from the input, but the remaining objects depend on it.
    let remaining: [&str; 2] = [&policies, &kept];
    assert_eq!(run_command("diff", &remaining, &[]).expect_success(), "");
    let diff = run_command("diff", &remaining, &prune_flags);
    assert_eq!(diff.exit_code, 1, "{diff:?}");
    assert_contains_all(&diff.stdout, &[&format!("ConfigMap {namespace}/removed")]);
    assert!(
        !diff.stdout.contains("unrelated") && !diff.stdout.contains("/moved"),
        "{diff:?}"
    );
    let dry_run = run_command(
        "apply",
        &remaining,
        &[&prune_flags[..], &["--dry-run"]].concat(),
    )
    .expect_success();
    assert_contains_all(&dry_run, &["configmap/removed pruned (dry run)"]);

    let set_protection = |value| {
        hub.patch_object(
            "ConfigMap",
            &namespace,
            "removed",
            json!({"metadata": {"labels": {DELETION_PROTECTED: value}}}),
        );
    };
    set_protection(Some("Always"));
    assert_contains_all(
        &run_command("apply", &remaining, &prune_flags).expect_failure(),
        &["is protected", "nothing was applied"],
    );
    set_protection(None);
    hub.wait_for_object(
        "ResourceBinding",
        &namespace,
        "removed-configmap",
        |binding| binding["spec"]["protected"] != true,
    );
    let invalid = kept.replace("data", "dta");
    assert_contains_all(
        &run_command("apply", &[&policies, &invalid], &prune_flags).expect_failure(),
        &["nothing was applied"],
    );
    assert!(hub.get_object("ConfigMap", &namespace, "removed").is_some());

    // An object outside the ApplySet blocks pruning of its Namespace.
    hub.run_kubectl(&["create", "configmap", "foreign", "-n", &other_namespace])
        .expect_success();
    let blocked = run_command(
        "apply",
        &remaining,
        &[&prune_flags[..], &["--dry-run"]].concat(),
    );
    assert_contains_all(
        &blocked.stderr,
        &[&format!(
            "is not pruned, since ConfigMap {other_namespace}/foreign depends on it"
        )],
    );
    assert!(!blocked.expect_success().contains("namespace/"));
    hub.delete_object("ConfigMap", &other_namespace, "foreign");

    let output = run_command("apply", &remaining, &prune_flags);
    assert_contains_all(
        &output.stderr,
        &[&format!("Namespace {namespace} is not pruned")],
    );
    let namespace_line = format!("namespace/{other_namespace} pruned");
    let expected = [
        "configmap/removed pruned",
        "serviceaccount/remote pruned",
        &namespace_line,
    ];
    assert_eq!(find_pruned_lines(&output.expect_success()), expected);
    assert!(
        get_eu_member()
            .get_object("ConfigMap", &namespace, "removed")
            .is_none()
    );
    for name in ["kept", "moved", "unrelated"] {
        get_eu_member().wait_for_object("ConfigMap", &namespace, name, |_| true);
    }
    let parent = hub.get_object("Secret", &namespace, "shop").unwrap();
    let expected_kinds = "ConfigMap,Namespace,PropagationPolicy.policy.karmada.io";
    assert_eq!(
        parent.get_annotation("applyset.kubernetes.io/contains-group-kinds"),
        Some(expected_kinds)
    );
    assert!(
        get_eu_member()
            .get_object("Secret", &namespace, "shop")
            .is_none()
    );

    // While a member object remains, a second run keeps the policy although the template is
    // deleted.
    hub.kill_controller();
    let flags_with_timeout = [&prune_flags[..], &["--timeout=1s"]].concat();
    for _ in 0..2 {
        assert_contains_all(
            &run_command("apply", &[&namespace_manifest], &flags_with_timeout).expect_failure(),
            &["kept is still on eu"],
        );
        assert_eq!(hub.list_objects("PropagationPolicy", &namespace).len(), 2);
    }
    hub.restart_controller();
    assert_eq!(
        find_pruned_lines(
            &run_command("apply", &[&namespace_manifest], &prune_flags).expect_success()
        )
        .len(),
        2
    );
    assert!(
        get_eu_member()
            .get_object("ConfigMap", &namespace, "kept")
            .is_none()
    );

    // kubectl computes the same id, so its ApplySets can be adopted after changing the annotation.
    let file = write_file(
        &directory,
        "kubectl.yaml",
        &(build_config_map("first") + &build_config_map("second")),
    );
    let mut kubectl = hub.build_tool_command(Executable::Kubectl);
    kubectl.env("KUBECTL_APPLYSET", "true").args([
        "apply",
        "-n",
        &namespace,
        "--prune",
        "--applyset=old",
        "-f",
        &file,
    ]);
    kubectl.run_to_completion().expect_success();
    let first = build_config_map("first");
    let old_set_flags = ["--prune", "--applyset=old"];
    assert_contains_all(
        &run_command("apply", &[&first], &old_set_flags).expect_failure(),
        &["managed by \"kubectl/"],
    );
    let tooling =
        json!({"metadata": {"annotations": {"applyset.kubernetes.io/tooling": "pennant/v0.1.0"}}});
    assert!(
        hub.patch_object("Secret", &namespace, "old", tooling)
            .get_label(APPLY_SET_ID)
            .is_some()
    );
    assert_eq!(
        find_pruned_lines(&run_command("apply", &[&first], &old_set_flags).expect_success()),
        ["configmap/second pruned"]
    );
    let not_a_parent = run_command(
        "apply",
        &[&first],
        &["--prune", "--applyset=configmap/unrelated"],
    );
    assert_contains_all(
        &not_a_parent.expect_failure(),
        &["is not the parent of an ApplySet"],
    );
    assert_eq!(run_command("apply", &[&first], &["--prune"]).exit_code, 2);
}
