//! Tests `pennant render` offline.

use std::fs;

use pennant::api::labels::{APPLIED_CLUSTER_OVERRIDES, APPLIED_OVERRIDES};
use pennant::api::object::ObjectExt;
use pennant::manifest::{parse_manifests, parse_yaml};
use serde_json::{Value, json};

use super::{
    CLUSTERS, SECRET, TARGET_EU, TestDirectory, WEB_DEPLOYMENT, assert_contains_all,
    format_override_policy, format_propagation_policy, format_replicas_overrider, parse_list_items,
};
use crate::harness::{CommandRunner, build_pennant_command};

#[test]
fn render_matches_recorded_karmada_output() {
    let Ok(cases) = fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../shared/cases/overrides.jsonl"
    )) else {
        return eprintln!("skipped: ../shared/cases/overrides.jsonl does not exist");
    };
    // Ignores the formatting of embedded documents, and separates the applied-overrides records.
    let normalize_object = |mut object: Value| {
        let metadata = object["metadata"].as_object_mut().unwrap();
        let annotations = metadata
            .entry("annotations")
            .or_insert(json!({}))
            .as_object_mut()
            .unwrap();
        let records =
            [APPLIED_CLUSTER_OVERRIDES, APPLIED_OVERRIDES].map(|key| annotations.remove(key));
        let mut applied = Vec::new();
        for record in records.iter().flatten() {
            let mut rules: Vec<Value> = serde_json::from_str(record.as_str().unwrap()).unwrap();
            rules.dedup_by_key(|rule| rule["policyName"].clone());
            applied.extend(rules.iter().map(|rule| rule["policyName"].clone()));
        }
        for key in ["/data/a.json", "/data/b.yaml"] {
            if let Some(text) = object.pointer_mut(key) {
                *text = parse_yaml(text.as_str().unwrap()).unwrap();
            }
        }
        (object, json!(applied))
    };
    for case in cases
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap())
    {
        let name = &case["name"];
        let template = &case["template"];
        let selector = json!({"apiVersion": template["apiVersion"], "kind": template["kind"]});
        let propagation_policy = json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "ClusterPropagationPolicy",
            "metadata": {"name": "all"},
            "spec": {"resourceSelectors": [selector], "placement": {}},
        });
        let objects = [&case["cluster"], template, &propagation_policy]
            .into_iter()
            .chain(case["policies"].as_array().unwrap());
        let arguments = [
            "render",
            "-f",
            "-",
            "--cluster",
            case["cluster"].name(),
            "-o",
            "json",
        ];
        let output = build_pennant_command()
            .args(arguments)
            .run_with_input(objects.map(Value::to_string).collect::<String>());
        if case["error"] == true {
            assert_eq!(output.stdout, "", "{name}");
            assert_contains_all(
                &output.expect_failure(),
                &["OverridePolicy", ", rule ", case["cluster"].name()],
            );
        } else {
            let rendered: Vec<_> = parse_list_items(&output.expect_success())
                .into_iter()
                .map(normalize_object)
                .collect();
            assert_eq!(
                rendered,
                [(
                    normalize_object(case["expected"].clone()).0,
                    case["applied"].clone()
                )],
                "{name}"
            );
        }
    }
}

#[test]
fn render_applies_overrides_and_emits_only_input_namespaces() {
    let directory = TestDirectory::with_sample_application();
    directory.write_file(
        "eu.yaml",
        format_override_policy(
            "eu",
            &[&format!("{TARGET_EU}, {}", format_replicas_overrider(5))],
        ),
    );
    let mut web = parse_yaml(WEB_DEPLOYMENT).unwrap();
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "keys", "namespace": "shop"},
        "data": {"token": "aHVudGVyMg==", "user": "YW5u"},
    });
    assert_eq!(
        directory.render_cluster("us-1"),
        [secret.clone(), web.clone()]
    );

    directory.write_file(
        "shop.yaml",
        "{apiVersion: v1, kind: Namespace, metadata: {name: shop}}",
    );
    web["spec"]["replicas"] = 5.into();
    web["metadata"]["annotations"][APPLIED_OVERRIDES] =
        r#"[{"policyName":"eu","rule":0,"paths":["/spec/replicas"]}]"#.into();
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}});
    assert_eq!(directory.render_cluster("eu-1"), [namespace, secret, web]);
}

#[test]
fn render_emits_same_objects_in_all_formats() {
    let directory = TestDirectory::with_sample_application();
    directory.write_file(
        "eu.yaml",
        format_override_policy(
            "eu",
            &[&format!("{TARGET_EU}, {}", format_replicas_overrider(5))],
        ),
    );
    let parse_objects = |text: &str| {
        parse_manifests("", text)
            .unwrap()
            .into_iter()
            .map(|document| document.object)
            .collect::<Vec<_>>()
    };
    let by_cluster: Value = serde_json::from_str(
        &directory
            .run_pennant("render -f . -o json")
            .expect_success(),
    )
    .unwrap();
    let stream = directory.run_pennant("render -f .").expect_success();
    assert_eq!(
        directory
            .run_pennant("render -f . --output-dir out")
            .expect_success(),
        ""
    );
    let mut all_objects = Vec::new();
    for cluster in ["eu-1", "eu-2", "us-1"] {
        let expected = directory.render_cluster(cluster);
        assert_eq!(by_cluster[cluster]["items"], json!(expected));
        assert_eq!(
            parse_objects(
                &directory
                    .run_pennant(&format!("render -f . --cluster {cluster}"))
                    .expect_success()
            ),
            expected
        );
        assert_eq!(
            parse_objects(
                &fs::read_to_string(directory.0.join("out").join(cluster).join("manifests.yaml"))
                    .unwrap()
            ),
            expected
        );
        assert_eq!(
            stream.matches(&format!("# cluster: {cluster}\n")).count(),
            2
        );
        all_objects.extend(expected);
    }
    assert_eq!(parse_objects(&stream), all_objects);
}

#[test]
fn render_output_is_independent_of_input_order() {
    let policies = [
        format_override_policy("a", &[&format_replicas_overrider(3)]),
        format_override_policy("b", &[&format_replicas_overrider(4)]),
        format_propagation_policy(""),
    ];
    let mut documents: Vec<&str> = policies
        .iter()
        .map(String::as_str)
        .chain([CLUSTERS, WEB_DEPLOYMENT, SECRET])
        .collect();
    let render = |documents: &[&str]| {
        build_pennant_command()
            .args(["render", "-f", "-"])
            .run_with_input(documents.join("\n---\n"))
            .expect_success()
    };
    let first_output = render(&documents);
    let record = r#"[{"policyName":"a","rule":0,"paths":["/spec/replicas"]},{"policyName":"b","rule":0,"paths":["/spec/replicas"]}]"#;
    assert_contains_all(&first_output, &["replicas: 4", record]);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..10 {
        rng.shuffle(&mut documents);
        assert_eq!(render(&documents), first_output);
    }
}

#[test]
fn render_reports_patch_error_only_for_affected_clusters() {
    let directory = TestDirectory::with_sample_application();
    let patch = "overriders: {plaintext: [{path: /spec/strategy/type, operator: replace, value: Recreate}]}";
    directory.write_file(
        "eu.yaml",
        format_override_policy(
            "eu",
            &[
                &format_replicas_overrider(3),
                &format!("{TARGET_EU}, {patch}"),
            ],
        ),
    );
    let output = directory.run_pennant("render -f .");
    assert_eq!(output.stdout, "");
    assert_eq!(
        output.expect_failure(),
        "error: ./eu.yaml:8: Deployment shop/web for clusters eu-1, eu-2: OverridePolicy shop/eu, rule 1: \
         replace /spec/strategy/type: /spec/strategy does not exist (an API server would default this field, so the \
         patch may succeed on a hub; `add` succeeds with or without the field)\n"
    );
    assert_eq!(directory.render_cluster("us-1")[1]["spec"]["replicas"], 3);
}

#[test]
fn render_explains_empty_or_partial_output() {
    let directory = TestDirectory::with_sample_application();
    let unknown = directory
        .run_pennant("render -f . --cluster eu")
        .expect_failure();
    assert_eq!(
        unknown,
        "error: cluster eu not found; the clusters are eu-1, eu-2, us-1\n"
    );
    assert_contains_all(
        &directory
            .run_pennant("render -f web.yaml policy.yaml")
            .expect_failure(),
        &["no clusters found"],
    );
    let unclaimed = directory
        .run_pennant("render -f web.yaml clusters.yaml")
        .stderr;
    assert_eq!(
        unclaimed,
        "note: web.yaml:1: Deployment shop/web is not scheduled to any cluster: no propagation policy selects the object\n"
    );
    let render_with_typo = |from: &str, to: &str| {
        directory.write_file(
            "typo.yaml",
            format_override_policy("typo", &[&format_replicas_overrider(3)]).replace(from, to),
        );
        directory.run_pennant("render -f clusters.yaml policy.yaml web.yaml typo.yaml")
    };
    let suggestion = "but has policy.karmada.io/v1alpha1 OverridePolicy";
    assert_contains_all(
        &render_with_typo("OverridePolicy", "OveridePolicy").expect_failure(),
        &["typo.yaml:1: a hub serves no kind", suggestion],
    );
    assert_contains_all(
        &render_with_typo("v1alpha1", "v1").expect_failure(),
        &["no kind policy.karmada.io/v1 OverridePolicy", suggestion],
    );
    assert_contains_all(
        &render_with_typo("Deployment", "deployment").stderr,
        &["note: typo.yaml:5:", "selects apps/v1 deployment"],
    );
    assert_contains_all(
        &render_with_typo("kind: O", "kind:\u{a0}O").expect_failure(),
        &["typo.yaml:2:", "no-break space"],
    );
    directory.write_file("typo.yaml", "");
    assert_contains_all(
        &directory
            .run_pennant("render -f clusters.yaml typo.yaml")
            .stderr,
        &["note: no objects in typo.yaml"],
    );
    directory.write_file(
        "web.yaml",
        WEB_DEPLOYMENT.replace("replicas: 2", "replicas: '2'"),
    );
    assert_contains_all(
        &directory.run_pennant("render -f .").expect_failure(),
        &["./web.yaml:1: Deployment shop/web", "spec.replicas"],
    );
    assert_contains_all(
        &directory.run_pennant("lint -f .").stdout,
        &["./web.yaml:4: error[render-fails]"],
    );
    directory.write_file(
        "typo.yaml",
        format_override_policy("typo", &["overiders: {}"]),
    );
    let invalid = directory.run_pennant("render -f .").expect_failure();
    assert_contains_all(
        &invalid,
        &[
            "./typo.yaml:7: OverridePolicy shop/typo: spec.overrideRules[0].overiders: unknown field",
        ],
    );
    assert_eq!(directory.run_pennant("render -f . -o table").exit_code, 2);
}

#[test]
fn render_fails_for_invalid_policy_of_any_kind() {
    let directory = TestDirectory::with_sample_application();
    for (api_version, kind) in [
        ("policy.karmada.io/v1alpha1", "ClusterTaintPolicy"),
        ("policy.karmada.io/v1alpha1", "ClusterPropagationPolicy"),
        ("policy.karmada.io/v1alpha1", "ClusterOverridePolicy"),
        ("pennant.dev/v1alpha1", "ClusterRolloutPolicy"),
        (
            "config.karmada.io/v1alpha1",
            "ResourceInterpreterCustomization",
        ),
    ] {
        directory.write_file(
            "x.yaml",
            format!(
                "{{apiVersion: {api_version}, kind: {kind}, metadata: {{name: a}}, spec: {{b: 1}}}}"
            ),
        );
        let output = directory.run_pennant("render -f .");
        assert_eq!((output.exit_code, &*output.stdout), (1, ""), "{kind}");
        assert_contains_all(&output.stderr, &[&format!("x.yaml:1: {kind} a: spec")]);
    }
}
