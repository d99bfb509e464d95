//! Tests of CRD validation on a real API server. No controller runs, so only the server rejects.

use std::sync::LazyLock;

use pennant::api::crd;
use pennant::api::propagation::PropagationSpec;
use pennant::manifest::parse_yaml;
use pennant::propagation::overrides;
use serde_json::{Value, json};

use crate::harness::{TestServer, generate_unique_name, wait_until};

const POLICY_API_VERSION: &str = "policy.karmada.io/v1alpha1";
const SELECTORS: &str = "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}]";

static SERVER: LazyLock<TestServer> = LazyLock::new(|| {
    let server = TestServer::start_hub();
    server.apply_objects(crd::build_crds());
    server.apply_objects(crd::build_admission_policies());
    let cross_namespace_spec = "resourceSelectors: [{apiVersion: v1, kind: Pod, namespace: other}]";
    wait_until("the admission policy is enforced", || {
        server
            .try_apply_objects(build_object(
                POLICY_API_VERSION,
                "OverridePolicy",
                cross_namespace_spec,
            ))
            .is_err()
    });
    server
});

fn build_object(api_version: &str, kind: &str, spec: &str) -> Value {
    let mut metadata = json!({"name": generate_unique_name("p")});
    if kind.ends_with("Policy") && !kind.starts_with("Cluster") {
        metadata["namespace"] = json!("default");
    }
    let spec = parse_yaml(&format!("{{{spec}}}")).unwrap();
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

#[track_caller]
fn assert_rejected(object: &Value, reason: &str) {
    let error = SERVER
        .try_apply_objects(object)
        .expect_err(reason)
        .to_string();
    assert!(error.contains(reason), "expected {reason:?} in {error}");
}

#[test]
fn crd_and_controller_reject_same_override_policies() {
    let format_rule =
        |overriders: &str| format!("overrideRules: [{{overriders: {{{overriders}}}}}]");
    let format_target =
        |affinity: &str| format!("overrideRules: [{{targetCluster: {{{affinity}}}}}]");
    let format_field_overrider = |operations: &str| {
        format_rule(&format!(
            "fieldOverrider: [{{fieldPath: /data/a, {operations}}}]"
        ))
    };
    for (spec, reason) in [
        (
            "overrideRules: [{}], targetCluster: {}".into(),
            "targetCluster cannot be used together with overrideRules",
        ),
        (
            "overrideRules: [{}], overriders: {merge: {a: 1}}".into(),
            "overriders cannot be used together with overrideRules",
        ),
        (
            "resourceSelectors: [{apiVersion: v1, kind: Pod, namespace: other}]".into(),
            "only in its own namespace",
        ),
        (
            "resourceSelectors: [{apiVersion: v1}]".into(),
            "kind: Required value",
        ),
        (
            format_rule("plainText: []"),
            "plainText: field not declared",
        ),
        (
            format_rule("plaintext: [{operator: move, path: /a}]"),
            r#"Unsupported value: "move""#,
        ),
        (
            format_rule("plaintext: [{operator: add, path: spec/a}]"),
            "path must be a JSON Pointer",
        ),
        (
            format_rule("argsOverrider: [{containerName: a, operator: replace}]"),
            r#"Unsupported value: "replace""#,
        ),
        (
            format_rule("imageOverrider: [{component: Tag, operator: replace}]"),
            "replacing a Tag requires a value",
        ),
        (
            format_rule(
                "imageOverrider: [{component: Tag, operator: remove, predicate: {path: /a}, \
                 containerNames: [a]}]",
            ),
            "cannot be used together",
        ),
        (
            format_rule(
                "envOverrider: [{operator: add, value: [{name: A, value: a, valueFrom: {a: 1}}]}]",
            ),
            "value and valueFrom",
        ),
        (
            format_rule("labelsOverrider: [{operator: add, value: {a: 'b c'}}]"),
            "should match",
        ),
        (
            format_rule("labelsOverrider: [{operator: add, value: {'a b': c}}]"),
            "not a valid label key",
        ),
        (
            format_rule("annotationsOverrider: [{operator: add, value: {'a b': c}}]"),
            "not a valid annotation key",
        ),
        (
            format_field_overrider("json: []"),
            "requires exactly one of json and yaml",
        ),
        (
            format_field_overrider("yaml: [{operator: add, subPath: /a}]"),
            "value: Required value",
        ),
        (
            format_field_overrider("json: [{operator: remove, subPath: /a, value: 1}]"),
            "must validate at least one schema",
        ),
        (
            format_field_overrider("json: [{operator: remove, subPath: a}]"),
            "subPath must be a JSON Pointer",
        ),
        (
            format_target("labelSelector: {matchExpressions: [{key: a, operator: In}]}"),
            "In and NotIn require values",
        ),
        (
            format_target("labelSelector: {matchLabels: {'a b': c}}"),
            "not a valid label key",
        ),
        (
            format_target(
                "fieldSelector: {matchExpressions: [{key: rack, operator: In, values: [a]}]}",
            ),
            r#"Unsupported value: "rack""#,
        ),
    ] {
        let policy = build_object(POLICY_API_VERSION, "OverridePolicy", &spec);
        assert_rejected(&policy, reason);
        assert!(
            overrides::CompiledOverridePolicy::from_object(&policy)
                .validation_errors()
                .is_some(),
            "{spec}"
        );
    }
}

#[test]
fn crd_and_controller_reject_same_propagation_policies() {
    let format_placement = |text: &str| format!("placement: {{{text}}}");
    let format_spread =
        |constraints: &str| format_placement(&format!("spreadConstraints: [{constraints}]"));
    let tiered = "clusterAffinities: [{affinityName: a, clusterNames: [x], \
        overflowAffinities: [{affinityName: b}]}]";
    for (spec, reason) in [
        (
            "preemption: Always".into(),
            "requires a name when preemption is Always",
        ),
        (
            "schedulerName: mine".into(),
            "only default-scheduler is supported",
        ),
        (
            "schedulePriority: {priorityClassName: a}".into(),
            "schedulePriority.priorityClassSource: Required value",
        ),
        (
            "failover: {application: {purgeMode: Never}}".into(),
            "propagateDeps must be true",
        ),
        (
            "propagateDeps: true, \
             failover: {application: {purgeMode: Never, gracePeriodSeconds: 5}}"
                .into(),
            "requires purgeMode",
        ),
        (
            "failover: {cluster: {purgeMode: Never}}".into(),
            r#"Unsupported value: "Never""#,
        ),
        (
            "suspension: {dispatching: true, dispatchingOnClusters: {clusterNames: [a]}}".into(),
            "not both",
        ),
        (
            format_placement("clusterAffinity: {}, clusterAffinities: [{affinityName: a}]"),
            "not both",
        ),
        (
            format_placement("clusterAffinities: [{affinityName: a}, {affinityName: a}]"),
            "may be used once",
        ),
        (
            format_placement(tiered),
            "requires dynamicWeight or Aggregated",
        ),
        (
            format_placement("clusterTolerations: [{operator: Exists, value: a}]"),
            "would be ignored",
        ),
        (
            format_placement("workloadAffinity: {affinity: {}}"),
            "groupByLabelKey: Required value",
        ),
        (
            format_placement(
                "replicaScheduling: {weightPreference: \
                 {staticWeightList: [{targetCluster: {}, weight: 0}]}}",
            ),
            "greater than or equal to 1",
        ),
        (
            format_spread("{minGroups: 3, maxGroups: 2}"),
            "maxGroups is less than minGroups",
        ),
        (
            format_spread("{spreadByField: zone}"),
            "also requires a constraint with spreadByField: cluster",
        ),
        (
            format_spread("{minGroups: 1}, {spreadByField: cluster}"),
            "may be constrained once",
        ),
        (
            format_spread("{spreadByLabel: rack, spreadByField: zone}"),
            "spreadByLabel cannot be used together with spreadByField",
        ),
    ] {
        let policy = build_object(
            POLICY_API_VERSION,
            "ClusterPropagationPolicy",
            &format!("{SELECTORS}, {spec}"),
        );
        assert_rejected(&policy, reason);
        assert!(PropagationSpec::from_object(&policy).is_err(), "{spec}");
    }
    assert_rejected(
        &build_object(
            POLICY_API_VERSION,
            "PropagationPolicy",
            "resourceSelectors: []",
        ),
        "at least 1 items",
    );
}

#[test]
fn crd_rejects_invalid_clusters_and_customizations() {
    let build_cluster = |spec: &str| build_object("cluster.karmada.io/v1alpha1", "Cluster", spec);
    assert_rejected(&build_cluster("syncMode: Poll"), "Unsupported value");
    assert_rejected(
        &build_cluster("apiEndpoint: 'https://user@host.example'"),
        "spec.apiEndpoint in body should match",
    );
    let mut long_name_cluster = build_cluster("syncMode: Push");
    long_name_cluster["metadata"]["name"] = json!("a".repeat(49));
    assert_rejected(&long_name_cluster, "48");
    let hooks = "target: {apiVersion: v1, kind: Pod}, customizations: {componentResource: {}}";
    let hooks = build_object(
        "config.karmada.io/v1alpha1",
        "ResourceInterpreterCustomization",
        hooks,
    );
    assert_rejected(&hooks, "componentResource.luaScript: Required value");
}

#[test]
fn crd_stores_valid_policies_with_karmada_defaults() {
    let rule = "{variables: true, targetCluster: {clusterNames: [eu]}, overriders: {
        merge: {spec: {paused: null, containers: [{name: a, $patch: delete}]}},
        labelsOverrider: [{operator: add, value: {example.com/region: '${cluster.region}'}}],
        plaintext: [{operator: add, path: /a, value: [1, {b: null}]}, {operator: add, path: /b, value: false}]}}";
    let policy = build_object(
        POLICY_API_VERSION,
        "ClusterOverridePolicy",
        &format!("overrideRules: [{}]", [rule; 1200].join(", ")),
    );
    assert!(SERVER.apply_objects(&policy)["spec"] == policy["spec"]);

    let tiered = "clusterAffinities: [{affinityName: a, clusterNames: [x], \
        overflowAffinities: [{affinityName: b}]}]";
    let spec = format!(
        "{SELECTORS}, placement: {{{tiered}, replicaScheduling: {{replicaDivisionPreference: Aggregated}}}}"
    );
    let stored = SERVER.apply_objects(build_object(POLICY_API_VERSION, "PropagationPolicy", &spec));
    let defaults = [
        "priority",
        "preemption",
        "conflictResolution",
        "schedulerName",
    ]
    .map(|field| &stored["spec"][field]);
    assert_eq!(
        json!(defaults),
        json!([0, "Never", "Abort", "default-scheduler"])
    );
    assert_eq!(
        stored["spec"]["placement"]["replicaScheduling"]["replicaSchedulingType"],
        "Divided"
    );
    PropagationSpec::from_object(&stored).unwrap();

    let definition = build_object(
        "apps.kubeblocks.io/v1alpha1",
        "ClusterDefinition",
        "novel: {a: null}, type: null",
    );
    assert_eq!(
        SERVER.apply_objects(&definition)["spec"]["novel"],
        json!({"a": null})
    );
}

#[test]
fn kubectl_resolves_short_names_and_prints_columns() {
    let namespace = SERVER.create_namespace("columns");
    let apply_object = |api_version: &str, kind: &str, spec: &str| {
        let mut object = build_object(api_version, kind, spec);
        object["metadata"]["namespace"] = json!(namespace);
        SERVER.apply_objects(object);
    };
    apply_object(POLICY_API_VERSION, "PropagationPolicy", SELECTORS);
    apply_object(POLICY_API_VERSION, "OverridePolicy", SELECTORS);
    apply_object(
        "work.karmada.io/v1alpha2",
        "ResourceBinding",
        "resource: {apiVersion: v1, kind: Pod, name: a}",
    );
    apply_object(
        "apps.kubeblocks.io/v1alpha1",
        "Cluster",
        "clusterDefinitionRef: redis",
    );
    SERVER.apply_objects(build_object(
        "cluster.karmada.io/v1alpha1",
        "Cluster",
        "region: eu",
    ));
    let output = SERVER
        .run_kubectl(&[
            "get",
            "-n",
            &namespace,
            "member,pp,op,rb,db,cpp,cop,crb,ric,cd,cv,cc,sd",
        ])
        .expect_success();
    let headers: Vec<_> = output
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    for header in [
        "NAME VERSION MODE READY REGION AGE",
        "NAME OBJECTS CLUSTERS VALID PRIORITY FINDING AGE",
        "NAME OBJECTS CLUSTERS VALID APPLIED FINDING AGE",
        "NAME POLICY SCHEDULED FULLYAPPLIED STATUS AGE",
        "NAME DEFINITION VERSION TERMINATION PHASE AGE",
    ] {
        assert!(
            headers.iter().any(|line| line == header),
            "{header} is not in\n{output}"
        );
    }
    assert!(
        SERVER
            .run_kubectl(&["get", "karmada-io", "-n", &namespace, "-o", "name"])
            .expect_success()
            .contains("resourcebinding.")
    );
}
