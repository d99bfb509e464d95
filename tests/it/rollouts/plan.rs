use crate::harness::{create_temp_directory, run_pennant};

const MANIFESTS: &str = "
{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: eu}}
---
{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: us}}
---
{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: ap}}
---
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata: {name: web}
spec: {propagateDeps: true, placement: {}, resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}]}
---
apiVersion: pennant.dev/v1alpha1
kind: ClusterRolloutPolicy
metadata: {name: careful}
spec:
  resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}]
  waves:
  - {name: canary, clusters: {clusterNames: [eu]}, soak: 10m}
  - {name: typo, clusters: {clusterNames: [ue]}}
  - {name: fleet, approval: true, maxConcurrent: 25%}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {colour: red}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec: {template: {spec: {containers: [{name: web, image: web, envFrom: [{configMapRef: {name: settings}}]}]}}}
";

#[test]
fn example_rollout_policy_passes_lint() {
    let policy = concat!(env!("CARGO_MANIFEST_DIR"), "/policies/rollouts/orders.yaml");
    assert_eq!(run_pennant(&["lint", "-f", policy]).exit_code, 0);
}

#[test]
fn diff_shows_waves_for_config_map_change() {
    let directory = create_temp_directory("wave-plan");
    let write_file = |name: &str, text: &str| {
        std::fs::write(directory.join(name), text).unwrap();
        directory.join(name).to_str().unwrap().to_owned()
    };
    let run_diff = |text: &str| {
        run_pennant(&[
            "diff",
            "--base",
            &write_file("old.yaml", MANIFESTS),
            "-f",
            &write_file("new.yaml", text),
        ])
    };
    let output = run_diff(&MANIFESTS.replace("colour: red", "colour: blue")).stdout;
    let expected =
        "roll out Deployment default/web in waves, according to ClusterRolloutPolicy careful
  1. canary: eu; then a soak of 10m
  2. typo: no clusters
  3. fleet: ap, us; after approval; 1 at a time
";
    assert!(output.contains(expected), "{output}");
    assert_eq!(run_diff(MANIFESTS).expect_success(), "");
    let invalid_output = run_diff(&MANIFESTS.replace("soak: 10m", "soak: 10 minuets"));
    assert!(
        invalid_output.exit_code == 2 && invalid_output.stderr.contains("spec.waves[0].soak"),
        "{invalid_output:?}"
    );
}

#[test]
fn diff_shows_waves_for_rename_and_policy_grouping() {
    let directory = create_temp_directory("rename-plan");
    let run_diff = |before: &str, after: &str| {
        let [base, input] = [("old.yaml", before), ("new.yaml", after)].map(|(name, text)| {
            std::fs::write(directory.join(name), text).unwrap();
            directory.join(name).to_str().unwrap().to_owned()
        });
        run_pennant(&["diff", "--base", &base, "-f", &input]).stdout
    };
    let renamed = MANIFESTS.replace(
        "Deployment\nmetadata: {name: web}",
        "Deployment\nmetadata: {name: web-2}",
    );
    let output = run_diff(MANIFESTS, &renamed);
    for expected in [
        "the template is deleted; in waves, after Deployment default/web-2 is healthy on the cluster",
        "roll out Deployment default/web-2, the deletion of Deployment default/web in waves, \
         according to",
    ] {
        assert!(output.contains(expected), "{output}");
    }
    let grouped = renamed.replace("  waves:", "  grouping: Policy\n  waves:");
    assert!(run_diff(MANIFESTS, &grouped).contains("default/web together in waves"));
    let ungated = renamed.replace(
        "[{apiVersion: apps/v1, kind: Deployment}]\n  waves",
        "[{apiVersion: v1, kind: Pod}]\n  waves",
    );
    let output = run_diff(MANIFESTS, &ungated);
    assert!(
        output.contains("the template is deleted\n") && !output.contains("in waves"),
        "{output}"
    );
}
