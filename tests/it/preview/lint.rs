//! Tests `pennant lint` offline.

use serde_json::{Value, json};

use super::{
    TARGET_EU, TestDirectory, WEB_DEPLOYMENT, assert_contains_all, format_override_policy,
    format_propagation_policy, format_replicas_overrider,
};

fn format_plaintext_overrider(operator: &str, path: &str, value: &str) -> String {
    format!("overriders: {{plaintext: [{{operator: {operator}, path: {path}, value: {value}}}]}}")
}

/// Lints the sample application plus a file with `content`. Returns the exit code and findings.
fn run_lint(content: &str) -> (i32, Vec<Value>) {
    let directory = TestDirectory::with_sample_application();
    directory.write_file("x.yaml", content);
    let output = directory.run_pennant("lint -f . -o json");
    (
        output.exit_code,
        serde_json::from_str(&output.stdout).unwrap(),
    )
}

#[test]
fn lint_reports_each_finding_once_with_line_number() {
    let format_policy = |second_rule: &str| {
        format_override_policy(
            "x",
            &[
                "overriders: {labelsOverrider: [{operator: add, value: {a: b}}]}",
                second_rule,
            ],
        )
    };
    let unmatched_rule = format!(
        "targetCluster: {{clusterNames: [eu]}}, {}",
        format_replicas_overrider(3)
    );
    let format_pod_merge_policy = |spec: &str| {
        format_policy(&format!(
            "overriders: {{merge: {{spec: {{template: {{spec: {{{spec}}}}}}}}}}}"
        ))
    };
    let format_object = |type_fields: &str, spec: &str| {
        format!("apiVersion: {type_fields}\nmetadata: {{name: x}}\nspec:\n  {spec}\n")
    };
    for (content, line, expected_finding, expected_message) in [
        (
            format_policy(&format_replicas_overrider(3)).replace("apps/v1", "apps/v2"),
            5,
            "warning unused-selector",
            "no apps/v2 Deployment in shop",
        ),
        (
            format_policy(&unmatched_rule),
            8,
            "warning unused-rule",
            "matches none of the target clusters",
        ),
        (
            format_override_policy(
                "x",
                &[
                    &format_replicas_overrider(3),
                    &format!("{TARGET_EU}, {}", format_replicas_overrider(4)),
                ],
            ),
            8,
            "warning conflict",
            "overwrites /spec/replicas in Deployment shop/web, which rule 0 of OverridePolicy shop/x also writes",
        ),
        (
            format_policy(&format_plaintext_overrider(
                "replace",
                "/spec/paused",
                "true",
            )),
            8,
            "error patch-fails",
            "on eu-1, eu-2, us-1: replace /spec/paused",
        ),
        (
            format_policy(&format_plaintext_overrider(
                "add",
                "/metadata/labels/example.com/tier",
                "a",
            )),
            8,
            "error patch-fails",
            "write / as ~1",
        ),
        (
            format_policy(&format_plaintext_overrider(
                "remove",
                "/spec/template/spec/containers/3",
                "null",
            )),
            8,
            "error patch-fails",
            "index 3 is invalid for the list",
        ),
        (
            format_policy(&format_replicas_overrider(2)),
            8,
            "warning no-change",
            "changes nothing in Deployment shop/web",
        ),
        (
            format_policy(
                "overriders: {argsOverrider: [{containerName: ap, operator: add, value: [-v]}]}",
            ),
            8,
            "warning no-change",
            "",
        ),
        (
            format_policy(&format_plaintext_overrider(
                "add",
                "/spec/template/metadata/annotations",
                "{zone: a}",
            )),
            8,
            "warning discards-keys",
            "discards team",
        ),
        (
            format_policy(&format_plaintext_overrider(
                "add",
                "/spec/template/spec/containers/0/tty",
                "true",
            )),
            8,
            "warning index-path",
            "selects \"app\"",
        ),
        (
            format_policy("overriders: {plaintxt: []}"),
            8,
            "error unknown-field",
            "unknown field",
        ),
        (
            format_policy(&format_plaintext_overrider("add", "/spec/replica", "1")),
            8,
            "warning unknown-field",
            "did you mean replicas?",
        ),
        (
            format_pod_merge_policy("containers: [{name: app, resources: {limit: {cpu: 1}}}]"),
            8,
            "warning unknown-field",
            "writes the unknown Deployment field spec.template.spec.containers[0].resources.limit",
        ),
        (
            WEB_DEPLOYMENT
                .replace("name: web", "name: x")
                .replace("env:", "envs:"),
            11,
            "warning unknown-field",
            "did you mean env?",
        ),
        (
            WEB_DEPLOYMENT
                .replace("name: web", "name: x")
                .replace("value: plain", "value: 1"),
            11,
            "error invalid",
            "must be a string, but is a number",
        ),
        (
            WEB_DEPLOYMENT
                .replace("name: web", "name: x")
                .replace("name: MODE, ", ""),
            11,
            "error invalid",
            "required field is missing",
        ),
        (
            format_policy(
                "variables: true, overriders: {merge: {spec: {replicas: '${cluster.labels.tier}'}}}",
            ),
            8,
            "error patch-fails",
            "/spec/replicas must be a 32-bit integer, but the value of cluster.labels.tier cannot be parsed as that type",
        ),
        (
            format_policy(&format_replicas_overrider(3)) + "  overriders: {merge: {a: 1}}",
            9,
            "error invalid",
            "together with overrideRules",
        ),
        (
            format_object("cluster.karmada.io/v1alpha1\nkind: Cluster", "regoin: eu"),
            5,
            "error unknown-field",
            "",
        ),
        (
            format_object(
                "policy.karmada.io/v1alpha1\nkind: ClusterTaintPolicy",
                "taints: []",
            ),
            5,
            "error invalid",
            "one taint",
        ),
        (
            "kind: A\nkind: B\n".into(),
            2,
            "error invalid",
            "duplicate key",
        ),
    ] {
        let (exit_code, findings) = run_lint(&content);
        let [finding] = &findings[..] else {
            panic!("{content}\n{findings:#?}")
        };
        let get_text = |field: &str| finding[field].as_str().unwrap();
        let actual = (
            get_text("file"),
            &finding["line"],
            format!("{} {}", get_text("severity"), get_text("code")),
        );
        assert_eq!(
            actual,
            ("./x.yaml", &json!(line), expected_finding.to_owned()),
            "{finding:#}"
        );
        assert_contains_all(get_text("message"), &[expected_message]);
        assert_eq!(
            exit_code,
            i32::from(expected_finding.starts_with("error")),
            "{finding:#}"
        );
    }
}

#[test]
fn lint_fails_on_warnings_only_in_strict_mode() {
    let directory = TestDirectory::with_sample_application();
    let clean = directory.run_pennant("lint -f . --strict");
    assert_eq!(
        (clean.exit_code, &*clean.stdout, &*clean.stderr),
        (0, "", "0 errors, 0 warnings\n")
    );
    directory.write_file(
        "x.yaml",
        format_override_policy("x", &[&format_replicas_overrider(2)]),
    );
    assert_eq!(
        directory.run_pennant("lint -f .").expect_success(),
        "./x.yaml:7: warning[no-change]: OverridePolicy shop/x: spec.overrideRules[0].overriders.plaintext[0]: \
         changes nothing in Deployment shop/web\n"
    );
    assert_eq!(
        directory.run_pennant("lint -f . --strict").expect_failure(),
        "0 errors, 1 warning\n"
    );
    assert_eq!(
        directory
            .run_pennant("lint -f . --strict --allow conflict,no-change")
            .expect_success(),
        ""
    );
    directory.write_file(
        "x.yaml",
        format_override_policy(
            "x",
            &[&format_plaintext_overrider(
                "remove",
                "/spec/absent",
                "null",
            )],
        ),
    );
    assert_eq!(
        directory
            .run_pennant("lint -f . --allow patch-fails")
            .exit_code,
        1
    );
    assert_eq!(
        directory.run_pennant("lint -f . --allow nothing").exit_code,
        2
    );
}

#[test]
fn lint_reports_unscheduled_templates_and_replicas() {
    let directory = TestDirectory::with_sample_application();
    directory.write_file(
        "policy.yaml",
        format_propagation_policy("clusterAffinity: {clusterNames: [eu]}"),
    );
    let findings = directory.run_pennant("lint -f .").expect_success();
    assert_contains_all(
        &findings,
        &[
            "./policy.yaml:8: warning[not-placed]: PropagationPolicy shop/shop",
            "no feasible cluster",
        ],
    );

    directory.write_file(
        "policy.yaml",
        format_propagation_policy("replicaScheduling: {replicaSchedulingType: Divided}"),
    );
    directory.write_file("x.yaml", format_override_policy("x", &["omit: true"]));
    assert_contains_all(
        &directory.run_pennant("lint -f .").expect_success(),
        &[
            "./x.yaml:7: warning[not-placed]",
            "those replicas do not run",
        ],
    );
}

#[test]
fn lint_reports_cluster_independent_findings_without_clusters() {
    let directory = TestDirectory::with_sample_application();
    directory.write_file(
        "x.yaml",
        format_override_policy("x", &[&format_replicas_overrider(3)]),
    );
    let output = directory.run_pennant("lint -f web.yaml policy.yaml x.yaml");
    assert_contains_all(
        &output.stderr,
        &["no clusters found", "0 errors, 1 warning"],
    );
    assert_contains_all(
        &output.expect_success(),
        &[
            "policy.yaml:7: warning[unused-selector]",
            "no v1 Secret in shop",
        ],
    );
}

#[test]
fn lint_attributes_schema_violation_to_rule_and_clusters() {
    let directory = TestDirectory::with_sample_application();
    let format_pod_merge =
        |spec: &str| format!("overriders: {{merge: {{spec: {{template: {{spec: {{{spec}}}}}}}}}}}");
    let rules = [
        format!(
            "{TARGET_EU}, {}",
            format_plaintext_overrider("replace", "/spec/replicas", "'3'")
        ),
        format_pod_merge("containers: [{name: app, ports: [{containerPort: 80, name: 1}]}]"),
        // Changes the index of the container that the previous rule patched.
        format!(
            "targetCluster: {{clusterNames: [eu-1]}}, {}",
            format_pod_merge("containers: [{name: new, image: a}]")
        ),
        format_plaintext_overrider("remove", "/spec/selector", "null"),
        format_plaintext_overrider(
            "add",
            "/spec/template/spec/securityContext/seccompProfile/localhostProfile",
            "a",
        ),
    ];
    directory.write_file(
        "x.yaml",
        format_override_policy("x", &rules.each_ref().map(String::as_str)),
    );
    let output = directory.run_pennant("lint -f .");
    let all_clusters = "clusters eu-1, eu-2, us-1";
    let expected = [
        (
            0,
            "clusters eu-1, eu-2",
            "sets spec.replicas to a string, expected a 32-bit integer",
        ),
        (
            1,
            all_clusters,
            "sets spec.template.spec.containers[1].ports[0].name to a number, expected a string",
        ),
        (
            3,
            all_clusters,
            "leaves the required field spec.selector unset",
        ),
        (
            4,
            all_clusters,
            "leaves the required field spec.template.spec.securityContext.seccompProfile.type unset",
        ),
    ];
    let format_line = |(rule, clusters, cause): (usize, &str, &str)| {
        format!(
            "./x.yaml:{}: error[invalid]: OverridePolicy shop/x: spec.overrideRules[{rule}].overriders: \
             for Deployment shop/web on {clusters}: {cause}\n",
            7 + rule
        )
    };
    assert_eq!(
        (output.exit_code, output.stdout),
        (1, expected.map(format_line).concat())
    );
}

#[test]
fn lint_checks_final_manifest_without_printing_secrets() {
    let directory = TestDirectory::with_sample_application();
    let incomplete = format_plaintext_overrider(
        "add",
        "/spec/template/spec/hostAliases",
        "[{hostnames: [a]}]",
    );
    let completion =
        format_plaintext_overrider("add", "/spec/template/spec/hostAliases/0/ip", "192.0.2.1");
    directory.write_file(
        "x.yaml",
        format_override_policy("x", &[&incomplete, &completion]),
    );
    assert_eq!(
        directory.run_pennant("lint -f . --strict").expect_success(),
        ""
    );

    let rule = "overriders: {merge: {data: {token: hunter2!}, immutable: hunter3}}";
    directory.write_file(
        "x.yaml",
        format_override_policy("x", &[rule])
            .replace("apps/v1, kind: Deployment", "v1, kind: Secret"),
    );
    directory.write_file(
        "y.yaml",
        "{apiVersion: v1, kind: Secret, metadata: {name: y1}, stringData: {pin: 271828}}",
    );
    let output = directory.run_pennant("lint -f .");
    assert_contains_all(
        &output.stdout,
        &[
            "sets data.token to",
            "sets immutable to",
            "stringData.pin: must be a string",
        ],
    );
    let printed = output.stdout + &output.stderr;
    assert!(
        !printed.contains("hunter") && !printed.contains("271828"),
        "{printed}"
    );
}

#[test]
fn lint_rejects_objects_of_unserved_kinds() {
    let kinds = [
        ("networking", "MultiClusterIngress"),
        ("remedy", "Remedy"),
        ("search", "ResourceRegistry"),
    ];
    let objects = kinds.map(|(group, kind)| {
        format!("{{apiVersion: {group}.karmada.io/v1alpha1, kind: {kind}, metadata: {{name: a}}}}")
    });
    let (exit_code, findings) = run_lint(&objects.join("\n---\n"));
    let messages: Vec<_> = findings
        .iter()
        .map(|finding| finding["message"].as_str().unwrap())
        .collect();
    assert_eq!(exit_code, 1);
    assert_eq!(messages.len(), kinds.len());
    for (message, (_, kind)) in std::iter::zip(messages, kinds) {
        assert!(
            message.starts_with(&format!("{kind} is not supported: ")),
            "{message}"
        );
    }
}
