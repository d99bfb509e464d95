//! `render`, `diff`, `explain` and `lint` on databases.

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::*;
use crate::harness::CommandOutput;
use crate::preview::{CLUSTERS, TestDirectory, assert_contains_all};

const STATEFUL_SET_KIND: [&str; 2] = ["apps/v1", "StatefulSet"];

fn create_directory(objects: &[Value]) -> TestDirectory {
    let directory = TestDirectory::from_files(&[
        ("clusters.yaml", CLUSTERS),
        ("ledger.yaml", LEDGER_DEFINITION),
    ]);
    directory.write_file(
        "placement.json",
        build_propagation_policy("shop", &[]).to_string(),
    );
    for object in objects {
        directory.write_file(
            &format!("{}.yaml", object.name()),
            pennant::manifest::to_yaml(object),
        );
    }
    directory
}

fn run_diff(before: &[Value], after: &[Value]) -> CommandOutput {
    create_directory(after).run_pennant(&format!(
        "diff -f . --base {}",
        create_directory(before).0.display()
    ))
}

fn find_object(objects: &[Value], kind: &str, name: &str) -> Value {
    objects
        .iter()
        .find(|object| object.kind() == kind && object.name() == name)
        .cloned()
        .unwrap_or_default()
}

#[test]
fn overrides_apply_before_and_after_database_render() {
    let memory_override = build_component_override(
        "shop",
        "large",
        "eu-1",
        "resources/limits/memory",
        "4Gi".into(),
    );
    let config_override = build_override_policy(
        "shop",
        "tuned",
        ["v1", "ConfigMap"],
        "eu-2",
        "/data",
        json!({"server.conf": "workers = 2"}),
    );
    let priority_override = build_override_policy(
        "shop",
        "urgent",
        STATEFUL_SET_KIND,
        "eu-1",
        "/spec/template/spec/priorityClassName",
        "high".into(),
    );
    let directory = create_directory(&[
        build_database("shop", "Halt"),
        memory_override,
        config_override,
        priority_override,
    ]);
    let [eu_1, eu_2, us] =
        ["eu-1", "eu-2", "us-1"].map(|cluster| directory.render_cluster(cluster));
    let get_config = |objects| {
        find_object(objects, "ConfigMap", "books-main-config")["data"]["server.conf"].clone()
    };
    assert_eq!(get_config(&eu_1), "timeout = 30\nshared_buffers = 1024MB\n");
    assert_eq!(get_config(&us), "timeout = 30\nshared_buffers = 256MB\n");
    let get_pod_template =
        |objects| find_object(objects, "StatefulSet", "books-main")["spec"]["template"].clone();
    assert_eq!(get_pod_template(&eu_1)["spec"]["priorityClassName"], "high");
    let get_config_hash = |objects| {
        get_pod_template(objects)
            .get_annotation("pennant.dev/config-hash")
            .unwrap()
            .to_owned()
    };
    assert_ne!(get_config_hash(&eu_2), get_config_hash(&us));
    assert_eq!(
        decode_secret_value(
            &find_object(&us, "Secret", "books-conn-credential"),
            "password"
        ),
        "<generated>"
    );

    let explained = directory
        .run_pennant("explain -f . -n shop db/books --cluster eu-1")
        .expect_success();
    assert_contains_all(&explained, &["resources.limits.memory", "\"4Gi\"  <- wins"]);
}

#[test]
fn explain_traces_overrides_of_rendered_objects() {
    let priority_path = "/spec/template/spec/priorityClassName";
    let mut omit_override = build_override_policy(
        "shop",
        "bare",
        ["policy/v1", "PodDisruptionBudget"],
        "eu-1",
        "",
        Value::Null,
    );
    omit_override["spec"]["overrideRules"] = json!([{"omit": true}]);
    let directory = create_directory(&[
        build_database("shop", "Halt"),
        build_override_policy(
            "shop",
            "a-usual",
            STATEFUL_SET_KIND,
            "eu-1",
            priority_path,
            "low".into(),
        ),
        build_override_policy(
            "shop",
            "b-urgent",
            STATEFUL_SET_KIND,
            "eu-1",
            priority_path,
            "high".into(),
        ),
        build_override_policy(
            "shop",
            "elsewhere",
            STATEFUL_SET_KIND,
            "us-1",
            priority_path,
            "none".into(),
        ),
        build_override_policy(
            "shop",
            "token",
            ["v1", "Secret"],
            "eu-1",
            "/data/token",
            "c2VzYW1l".into(),
        ),
        omit_override,
    ]);
    let run_explain = |flags: &str| {
        directory.run_pennant(&format!(
            "explain -f . -n shop db/books --cluster eu-1{flags}"
        ))
    };
    let history = "  Renders StatefulSet shop/books-main\n    spec.template.spec.priorityClassName\n      \
        rendered: (unset)\n      OverridePolicy shop/a-usual, rule 0 (./a-usual.yaml:";
    let full_output = run_explain("").expect_success();
    assert_contains_all(
        &full_output,
        &[
            "On eu-1:\n",
            history,
            "\"low\"\n",
            "\"high\"  <- wins",
            "data.token",
            "\"***\"  <- wins",
        ],
    );
    assert_contains_all(
        &full_output,
        &[
            "Omitted by OverridePolicy shop/bare, rule 0",
            "Not applied: OverridePolicy shop/elsewhere",
        ],
    );
    assert!(
        !full_output.contains("c2VzYW1l")
            && run_explain(" --show-secrets")
                .expect_success()
                .contains("c2VzYW1l"),
        "{full_output}"
    );

    let field_output =
        run_explain(" --field spec.template.spec.priorityClassName").expect_success();
    assert!(
        field_output.contains(history) && field_output.matches("Renders").count() == 1,
        "{field_output}"
    );
    assert_contains_all(
        &run_explain(" --field spec.nothing").expect_failure(),
        &["has no field spec.nothing"],
    );
}

#[test]
fn render_rejects_override_of_replicas_or_termination_policy() {
    let render_with_error = |policy| {
        create_directory(&[build_database("shop", "Halt"), policy])
            .run_pennant("render -f .")
            .expect_failure()
    };
    let replicas_error = render_with_error(build_override_policy(
        "shop",
        "scale",
        STATEFUL_SET_KIND,
        "us-1",
        "/spec/replicas",
        5.into(),
    ));
    assert_contains_all(
        &replicas_error,
        &[
            "for cluster us-1",
            "spec.componentSpecs[0].replicas",
            "override this field on the database instead",
        ],
    );
    let kind = ["apps.kubeblocks.io/v1alpha1", "Cluster"];
    let termination_error = render_with_error(build_override_policy(
        "shop",
        "wipe",
        kind,
        "us-1",
        "/spec/terminationPolicy",
        "WipeOut".into(),
    ));
    assert_contains_all(
        &termination_error,
        &["spec.terminationPolicy: cannot be overridden"],
    );
}

#[test]
fn registry_override_applies_to_action_images() {
    let directory = create_directory(&[build_database("shop", "Halt")]);
    directory.write_file(
        "ledger.yaml",
        LEDGER_DEFINITION.replace(
            "    pennant:\n",
            "    pennant:\n      backup: {command: [dump]}\n",
        ),
    );
    let mirror = "{apiVersion: policy.karmada.io/v1alpha1, kind: ClusterOverridePolicy, metadata: {name: mirror}, spec: \
        {overrideRules: [{overriders: {imageOverrider: [{component: Registry, operator: replace, value: mirror.example.com}]}}]}}";
    directory.write_file("mirror.yaml", mirror);
    let group = pennant::database::render::ReplicaGroupSpec::from_stateful_set(&find_object(
        &directory.render_cluster("us-1"),
        "StatefulSet",
        "books-main",
    ))
    .unwrap()
    .unwrap();
    assert_eq!(
        group.actions.values().next().unwrap().image,
        "mirror.example.com/ledger:1"
    );
}

#[test]
fn diff_reports_rendered_changes_rejected_edits_and_terminations() {
    let database = build_database("shop", "Halt");
    let memory_override = build_component_override(
        "shop",
        "large",
        "eu-1",
        "resources/limits/memory",
        "4Gi".into(),
    );
    let before = [database.clone()];
    let update_diff = run_diff(&before, &[database.clone(), memory_override]).stdout;
    assert_contains_all(
        &update_diff,
        &[
            "update ConfigMap shop/books-main-config on eu-1\n",
            "shared_buffers = 1024MB",
            "update StatefulSet",
        ],
    );
    assert_contains_all(
        &run_diff(&[], &before).stdout,
        &["create ConfigMap shop/books-main-keys", "***"],
    );
    assert!(!run_diff(&[], &before).stdout.contains("admin:<generated>"));

    let storage_class_override = build_component_override(
        "shop",
        "fast",
        "us-1",
        "volumeClaimTemplates/0/spec/storageClassName",
        "fast".into(),
    );
    let rejected_output = run_diff(&before, &[database, storage_class_override]);
    assert_contains_all(
        &rejected_output.stderr,
        &["for cluster us-1: spec.componentSpecs[0].volumeClaimTemplates: cannot change"],
    );
    assert_eq!(rejected_output.exit_code, 2);

    let deletion_diff = run_diff(&before, &[]).stdout;
    assert_contains_all(
        &deletion_diff,
        &[
            "delete StatefulSet shop/books-main on eu-1, eu-2, us-1",
            "the database is deleted",
        ],
    );
    assert!(!deletion_diff.contains("delete Secret"), "{deletion_diff}");
    assert_contains_all(
        &run_diff(&[build_database("shop", "Delete")], &[]).stdout,
        &["delete Secret shop/books-conn-credential"],
    );
    assert_eq!(
        run_diff(&[build_database("shop", "DoNotTerminate")], &[]).expect_success(),
        ""
    );
}

#[test]
fn lint_reports_line_of_each_database_finding() {
    assert!(
        !create_directory(&[build_database("shop", "Halt")])
            .run_pennant("lint -f .")
            .expect_success()
            .contains("warning:")
    );
    let mut database = build_database("shop", "Halt");
    database["spec"]["componentSpecs"][0]["tls"] = true.into();
    database["spec"]["componentSpecs"][0]["enabledLogs"] = json!(["all"]);
    let directory = create_directory(&[database]);
    directory.write_file(
        "ledger.yaml",
        LEDGER_DEFINITION.replace("    probes:", "    systemAccounts: {}\n    probes:"),
    );
    let output = directory.run_pennant("lint -f . -o json");
    let findings: Value = serde_json::from_str(&output.stdout).unwrap();
    let findings = findings
        .as_array()
        .or(findings["findings"].as_array())
        .unwrap();
    let actual: Vec<_> = findings
        .iter()
        .map(|finding| {
            format!(
                "{}:{} {} {}",
                finding["file"], finding["line"], finding["code"], finding["field"]
            )
            .replace('"', "")
        })
        .collect();
    let expected = [
        "./books.yaml:10 invalid spec.componentSpecs[0].issuer",
        "./books.yaml:12 invalid spec.componentSpecs[0].enabledLogs[0]",
        "./ledger.yaml:16 ignored spec.componentDefs[0].systemAccounts",
    ];
    assert_eq!(
        (actual, output.exit_code),
        (expected.map(String::from).to_vec(), 1)
    );
}
