//! Tests `pennant explain` offline.

use serde_json::{Value, json};

use super::{
    CLUSTERS, TARGET_EU, TestDirectory, WEB_DEPLOYMENT, assert_contains_all,
    format_override_policy, format_propagation_policy, format_replicas_overrider,
};

const TARGET_LARGE_TIER: &str = "targetCluster: {labelSelector: {matchLabels: {tier: large}}}";
const MODE_OVERRIDER: &str =
    "overriders: {envOverrider: [{operator: add, value: [{name: MODE, value: fast}]}]}";

fn create_directory_with_overrides() -> TestDirectory {
    let directory = TestDirectory::with_sample_application();
    directory.write_file(
        "policy.yaml",
        format_propagation_policy("clusterAffinity: {exclude: [us-1]}"),
    );
    directory.write_file(
        "other.yaml",
        format_propagation_policy("").replace("name: shop,", "name: spare,"),
    );
    directory.write_file(
        "a.yaml",
        format_override_policy(
            "a",
            &[
                &format!("{TARGET_EU}, {}", format_replicas_overrider(3)),
                MODE_OVERRIDER,
            ],
        ),
    );
    directory.write_file(
        "b.yaml",
        format_override_policy(
            "b",
            &[&format!(
                "{TARGET_LARGE_TIER}, {}",
                format_replicas_overrider(9)
            )],
        ),
    );
    directory
}

fn run_explain_json(directory: &TestDirectory, arguments: &str) -> Value {
    serde_json::from_str(
        &directory
            .run_pennant(&format!("explain {arguments} -f . -o json"))
            .expect_success(),
    )
    .unwrap()
}

#[test]
fn explain_reports_policy_clusters_and_fields() {
    assert_eq!(
        create_directory_with_overrides()
            .run_pennant("explain deploy/web -f .")
            .expect_success(),
        r#"Deployment shop/web (./web.yaml:1)
Claimed by PropagationPolicy shop/shop (./policy.yaml:1)
Not claimed by PropagationPolicy shop/spare (./other.yaml:1): the policy's name sorts later

CLUSTER   STATE   WHY
eu-1      in      the cluster matches the placement
eu-2      in      the cluster matches the placement
us-1      out     the cluster is listed in exclude

On eu-1:
  spec.replicas
    template: 2
    OverridePolicy shop/a, rule 0 (./a.yaml:7): 3
    OverridePolicy shop/b, rule 0 (./b.yaml:7): 9  <- wins
  spec.template.spec.containers[app].env[MODE].value
    template: "plain"
    OverridePolicy shop/a, rule 1 (./a.yaml:8): "fast"  <- wins

On eu-2:
  spec.replicas
    template: 2
    OverridePolicy shop/a, rule 0 (./a.yaml:7): 3  <- wins
  spec.template.spec.containers[app].env[MODE].value
    template: "plain"
    OverridePolicy shop/a, rule 1 (./a.yaml:8): "fast"  <- wins
"#
    );
}

#[test]
fn explain_filters_by_cluster_and_field() {
    let directory = create_directory_with_overrides();
    let filtered = directory
        .run_pennant("explain Deployment/web -f . --cluster eu-2 --field /spec/replicas")
        .expect_success();
    assert_contains_all(
        &filtered,
        &["Not applied: OverridePolicy shop/b, rule 0 (./b.yaml:7): label tier is \"small\""],
    );
    assert!(
        !filtered.contains("eu-1") && !filtered.contains("MODE"),
        "{filtered}"
    );
    let env_explanation = run_explain_json(
        &directory,
        "deployments.apps/web --field spec.template.spec.containers[0].env",
    );
    assert_eq!(
        env_explanation["overrides"][0]["clusters"],
        json!(["eu-1", "eu-2"])
    );
    assert_eq!(
        run_explain_json(
            &directory,
            "deploy/web --field spec.template.spec.containers[app].image"
        )["overrides"][0]["fields"],
        json!([{"field": "spec.template.spec.containers[app].image", "template": "nginx:1.27", "steps": []}])
    );
    // A rule that writes an unchanged value is still the effective write.
    directory.write_file(
        "c.yaml",
        format_override_policy("c", &[&format_replicas_overrider(3)]),
    );
    let steps = &run_explain_json(&directory, "deploy/web --cluster eu-2")["overrides"][0]["fields"]
        [0]["steps"];
    assert_eq!(
        steps[1],
        json!({"name": "OverridePolicy shop/c, rule 0", "at": "./c.yaml:7", "value": 3, "wins": true})
    );
}

#[test]
fn explain_reports_replicas_omissions_failures_and_dependencies() {
    let directory = TestDirectory::with_sample_application();
    let weights = "[{targetCluster: {clusterNames: [eu-1]}, weight: 3}, {targetCluster: {clusterNames: [eu-2]}, weight: 1}]";
    let divided = format!(
        "replicaScheduling: {{replicaSchedulingType: Divided, weightPreference: {{staticWeightList: {weights}}}}}"
    );
    let policy = format_propagation_policy(&divided).replace(
        "  - {apiVersion: v1, kind: Secret}\n",
        "  propagateDeps: true\n",
    );
    directory.write_file("policy.yaml", policy);
    directory.write_file(
        "web.yaml",
        WEB_DEPLOYMENT.replace("replicas: 2", "replicas: 8")
            + "      imagePullSecrets: [{name: keys}]\n",
    );
    let web = run_explain_json(&directory, "deploy/web");
    let weighted_reason = "the cluster matches the placement, and replicas are divided by weight";
    assert_eq!(
        web["clusters"],
        json!([
            {"name": "eu-1", "state": "in", "replicas": 6, "why": weighted_reason},
            {"name": "eu-2", "state": "in", "replicas": 2, "why": weighted_reason},
            {"name": "us-1", "state": "out", "why": "no entry of staticWeightList matches the cluster"},
        ])
    );
    let expected_fields = json!([{
        "field": "spec.replicas",
        "template": 8,
        "steps": [{"name": "placement", "value": 6, "wins": true}],
    }]);
    assert_eq!(web["overrides"][0]["fields"], expected_fields);
    assert_eq!(directory.render_cluster("eu-1")[1]["spec"]["replicas"], 6);
    assert_eq!(
        run_explain_json(&directory, "secret/keys")["clusters"][0]["why"],
        "required as a dependency of Deployment shop/web"
    );

    let failing_rule = "overriders: {plaintext: [{operator: remove, path: /spec/absent}]}";
    directory.write_file(
        "x.yaml",
        format_override_policy(
            "x",
            &[&format!("{TARGET_LARGE_TIER}, omit: true"), failing_rule],
        ),
    );
    let clusters = &run_explain_json(&directory, "deploy/web")["clusters"];
    assert_eq!(
        clusters[0]["why"],
        "omitted by OverridePolicy shop/x, rule 0 (./x.yaml:7)"
    );
    assert_eq!(clusters[1]["state"], "failed");
    assert_contains_all(
        clusters[1]["why"].as_str().unwrap(),
        &["OverridePolicy shop/x, rule 1: remove /spec/absent"],
    );
}

#[test]
fn explain_and_lint_cover_database_overrides() {
    let directory = TestDirectory::from_files(&[
        ("clusters.yaml", CLUSTERS),
        (
            "sentinel.yaml",
            include_str!("../../../policies/databases/sentinel.yaml"),
        ),
        (
            "redis.yaml",
            include_str!("../../../policies/databases/redis.yaml"),
        ),
    ]);
    let database = include_str!("../../../policies/databases/examples/redis.yaml");
    directory.write_file(
        "db.yaml",
        database.replace("  terminationPolicy:", "  madeUp: 1\n  terminationPolicy:"),
    );
    let policy = format_override_policy(
        "x",
        &["overriders: {merge: {spec: {componentSpecs: [{name: redis, replicas: 5}]}}}"],
    );
    directory.write_file(
        "x.yaml",
        policy.replace("shop", "default").replace(
            "apps/v1, kind: Deployment",
            "apps.kubeblocks.io/v1alpha1, kind: Cluster",
        ),
    );
    let field = &run_explain_json(&directory, "db/sessions")["overrides"][0]["fields"][0];
    assert_eq!(
        (&field["field"], &field["steps"][0]["value"]),
        (&json!("spec.componentSpecs[redis].replicas"), &json!(5))
    );
    assert_contains_all(
        &directory.run_pennant("lint -f .").expect_success(),
        &["./db.yaml:10: warning[ignored]: Cluster default/sessions: spec.madeUp"],
    );
}

#[test]
fn explain_masks_secret_values_by_default() {
    let directory = TestDirectory::with_sample_application();
    let rule =
        "overriders: {plaintext: [{operator: replace, path: /data/token, value: c3dvcmRmaXNo}]}";
    directory.write_file(
        "x.yaml",
        format_override_policy("x", &[rule])
            .replace("apps/v1, kind: Deployment", "v1, kind: Secret"),
    );
    for arguments in [
        "",
        "--field data",
        "--field data.user",
        "--field .",
        "-o json",
    ] {
        let text = directory
            .run_pennant(&format!("explain secret/keys -f . {arguments}"))
            .expect_success();
        assert!(
            text.contains("***")
                && ["aHVudGVyMg", "c3dvcmRmaXNo", "YW5u"]
                    .iter()
                    .all(|secret_value| !text.contains(secret_value)),
            "{text}"
        );
    }
    assert_contains_all(
        &directory
            .run_pennant("explain secret/keys -f . --show-secrets")
            .expect_success(),
        &["aHVudGVyMg", "c3dvcmRmaXNo"],
    );
}

#[test]
fn explain_lists_candidates_for_unknown_object() {
    let directory = TestDirectory::with_sample_application();
    directory.write_file(
        "bank.yaml",
        WEB_DEPLOYMENT.replace("namespace: shop", "namespace: bank"),
    );
    for (arguments, error) in [
        (
            "deploy/web",
            "select a namespace with -n: Deployment bank/web, Deployment shop/web",
        ),
        (
            "deploy/wbe -n shop",
            "Deployment shop/wbe not found; candidates: Deployment bank/web, Deployment shop/web",
        ),
        ("svc/web", "the files contain no object of kind svc"),
        (
            "deploy/web -n shop --field spec.replica",
            "Deployment shop/web has no field spec.replica",
        ),
        ("deploy/web -n shop --cluster eu", "cluster eu not found"),
        ("deploy", "require an object name, as in deploy/NAME"),
    ] {
        assert_contains_all(
            &directory
                .run_pennant(&format!("explain {arguments} -f ."))
                .expect_failure(),
            &[error],
        );
    }
    assert_contains_all(
        &directory
            .run_pennant("explain deploy/web -n bank -f .")
            .expect_success(),
        &["No propagation policy claims the template."],
    );
}
