//! Tests of the plans that depend on other templates, through the preview's entry point.

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api::binding::build_binding_manifest;
use crate::api::quota::QuotaSpec;
use crate::manifest::parse_yaml;
use crate::propagation::plan::{PlanSet, PlannedTemplate, plan_all_objects};

const ONE_CLUSTER: &str = "spreadConstraints: [{spreadByField: cluster, maxGroups: 1}]";
const DIVIDED: &str = "replicaScheduling: {replicaSchedulingType: Divided}";

fn build_object(api_version: &str, kind: &str, name: &str, spec: &str) -> Value {
    let metadata = format!("{{name: {name}, namespace: shop, labels: {{group: g}}}}");
    parse_yaml(&format!(
        "{{apiVersion: {api_version}, kind: {kind}, metadata: {metadata}, spec: {{{spec}}}}}"
    ))
    .unwrap()
}

fn build_deployment(name: &str, replicas: i64) -> Value {
    let pod = "{metadata: {labels: {app: a}}, spec: {containers: [{name: a, resources: {requests: {cpu: 1}, limits: {cpu: 2}}}]}}";
    build_object(
        "apps/v1",
        "Deployment",
        name,
        &format!("replicas: {replicas}, template: {pod}"),
    )
}

fn build_policy(name: &str, kind: &str, spec: &str) -> Value {
    let spec = format!("resourceSelectors: [{{apiVersion: '*', kind: {kind}}}], {spec}");
    build_object(
        "policy.karmada.io/v1alpha1",
        "PropagationPolicy",
        name,
        &spec,
    )
}

fn build_quota(spec: &str) -> Value {
    build_object(
        "policy.karmada.io/v1alpha1",
        "FederatedResourceQuota",
        "limits",
        spec,
    )
}

/// Plans `objects` on three clusters with four CPUs each, after `previous`.
fn plan_objects(objects: &[Value], previous: Option<&PlanSet>) -> PlanSet {
    let clusters = [("ap", "x"), ("eu", "x"), ("us", "y")].map(|(name, rack)| {
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": name, "labels": {"rack": rack}},
            "status": {"resourceSummary": {"allocatable": {"cpu": 4, "pods": 110}}},
        })
    });
    let bindings = previous
        .into_iter()
        .flat_map(|previous| &previous.templates)
        .filter_map(|entry| {
            let mut binding =
                build_binding_manifest(&entry.template.key, entry.plan.binding.as_ref()?);
            binding["status"] = json!({"revision": entry.plan.compute_revision()});
            Some(binding)
        });
    plan_all_objects(
        clusters
            .into_iter()
            .chain(bindings)
            .chain(objects.iter().cloned()),
        Timestamp::UNIX_EPOCH,
    )
}

fn find_entry<'a>(plan_set: &'a PlanSet, name: &str) -> &'a PlannedTemplate {
    plan_set
        .templates
        .iter()
        .find(|entry| entry.template.key.name() == name)
        .unwrap()
}

/// Each cluster that gets a manifest, with the value at `pointer`.
fn format_rendered(plan_set: &PlanSet, name: &str, pointer: &str) -> String {
    let plan = &find_entry(plan_set, name).plan;
    let values = ["ap", "eu", "us"].into_iter().filter_map(|cluster| {
        let object = plan
            .find_group(cluster)?
            .manifests()
            .first()?
            .parse_object();
        Some(format!("{cluster}={}", object.pointer(pointer)?))
    });
    values.collect::<Vec<_>>().join(" ")
}

#[test]
fn quota_limits_every_strategy_and_key_form() {
    let raise_replicas = "overrideRules: [{overriders: {plaintext: [{operator: replace, path: /spec/replicas, value: 3}]}}]";
    let override_policy = build_object(
        "policy.karmada.io/v1alpha1",
        "OverridePolicy",
        "more",
        raise_replicas,
    );
    for (overall, placement, has_override, expected_reason) in [
        ("cpu: 6", "", false, "Success"),
        ("cpu: 5", "", false, "QuotaExceeded"),
        ("requests.cpu: 5", "", false, "QuotaExceeded"),
        ("limits.cpu: 11", "", false, "QuotaExceeded"),
        ("memory: 1Ti", "", false, "QuotaExceeded"),
        ("limits.memory: 1Ti", "", false, "QuotaExceeded"),
        ("ephemeral-storage: 1", "", false, "Success"),
        ("pods: 5", "", false, "QuotaExceeded"),
        ("count/deployments.apps: 2", "", false, "QuotaExceeded"),
        ("cpu: 2", DIVIDED, false, "Success"),
        ("cpu: 2", DIVIDED, true, "QuotaExceeded"),
    ] {
        let mut objects = vec![
            build_quota(&format!("overall: {{{overall}}}")),
            build_policy("all", "Deployment", &format!("placement: {{{placement}}}")),
            build_deployment("web", 2),
        ];
        objects.extend(has_override.then(|| override_policy.clone()));
        let plan_set = plan_objects(&objects, None);
        let scheduled = &find_entry(&plan_set, "web").plan.scheduled;
        assert_eq!(
            scheduled.reason, expected_reason,
            "{overall} {placement}: {}",
            scheduled.message
        );
    }
}

#[test]
fn duplicated_scale_up_cannot_bypass_a_quota() {
    let plan_replicas = |replicas, previous| {
        let objects = [
            build_quota("overall: {cpu: 8}"),
            build_policy("all", "Deployment", "placement: {}"),
            build_deployment("web", replicas),
        ];
        plan_objects(&objects, previous)
    };
    let admitted = plan_replicas(2, None);
    assert_eq!(
        format_rendered(&admitted, "web", "/spec/replicas"),
        "ap=2 eu=2 us=2"
    );
    let scaled_up = plan_replicas(3, Some(&admitted));
    assert_eq!(
        find_entry(&scaled_up, "web").plan.scheduled.reason,
        "QuotaExceeded"
    );
    assert_eq!(format_rendered(&scaled_up, "web", "/spec/replicas"), "");
}

#[test]
fn quota_counts_the_claims_of_ephemeral_volumes() {
    let claim = json!({"spec": {"resources": {"requests": {"storage": "1Gi"}}}});
    let mut deployment = build_deployment("web", 2);
    deployment["spec"]["template"]["spec"]["volumes"] =
        json!([{"name": "scratch", "ephemeral": {"volumeClaimTemplate": claim}}]);
    for (limit, expected_reason) in [("6Gi", "Success"), ("5Gi", "QuotaExceeded")] {
        let objects = [
            build_quota(&format!("overall: {{requests.storage: {limit}}}")),
            build_policy("all", "Deployment", "placement: {}"),
            deployment.clone(),
        ];
        let plan_set = plan_objects(&objects, None);
        let reason = &find_entry(&plan_set, "web").plan.scheduled.reason;
        assert_eq!(reason, expected_reason);
    }
}

#[test]
fn quota_counts_the_pods_and_claims_of_operators() {
    let resources = "resources: {requests: {cpu: 1}, limits: {cpu: 2}}";
    let claim = "{spec: {resources: {requests: {storage: 2Gi}}}}";
    for (api_version, kind, spec) in [
        (
            "postgresql.cnpg.io/v1",
            "Cluster",
            format!("instances: 2, {resources}, storage: {{size: 1Gi}}, walStorage: {{size: 1Gi}}"),
        ),
        (
            "monitoring.coreos.com/v1",
            "Prometheus",
            format!("shards: 2, {resources}, storage: {{volumeClaimTemplate: {claim}}}"),
        ),
    ] {
        let objects = [
            build_quota("overall: {pods: 6, cpu: 6, limits.cpu: 12, requests.storage: 12Gi}"),
            build_policy("all", kind, "placement: {}"),
            build_object(api_version, kind, "store", &spec),
        ];
        let plan_set = plan_objects(&objects, None);
        let binding = find_entry(&plan_set, "store").plan.binding.as_ref();
        assert_eq!(
            json!(binding.unwrap().quota_usage),
            json!({"count/pods": "6", "requests.cpu": "6", "limits.cpu": "12", "requests.storage": "12Gi"}),
            "{kind}"
        );
    }
}

#[test]
fn quota_counts_a_custom_kind_by_the_plural_of_its_crd() {
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "indices.example.com"},
        "spec": {"group": "example.com", "names": {"kind": "Index", "plural": "indices"}, "versions": [{"name": "v1"}]},
    });
    let objects = [
        crd,
        build_quota("overall: {count/indices.example.com: 2}"),
        build_policy("all", "Index", "placement: {}"),
        build_object("example.com/v1", "Index", "search", ""),
    ];
    let plan_set = plan_objects(&objects, None);
    let scheduled = &find_entry(&plan_set, "search").plan.scheduled;
    assert_eq!(scheduled.reason, "QuotaExceeded");
}

#[test]
fn quota_rejects_what_a_member_would_reject() {
    let assign = |hard: &str| format!("staticAssignments: [{{clusterName: eu, hard: {{{hard}}}}}]");
    for (overall, assignments, expected_error) in [
        ("pods: 1.5", String::new(), "must be an integer"),
        ("count/: 1", String::new(), "is not a key"),
        ("count/Pods: 1", String::new(), "is not a key"),
        ("cpu: 1, requests.cpu: 1", String::new(), "same resource"),
        ("pods: 2", assign("pods: 0.5"), "must be an integer"),
        ("storage: 2", assign("storage: 1"), "requests.storage"),
    ] {
        let quota = build_quota(&format!("overall: {{{overall}}}, {assignments}"));
        let error = QuotaSpec::from_object(&quota).unwrap_err().to_string();
        assert!(error.contains(expected_error), "{overall}: {error}");
    }
}

#[test]
fn quota_excess_keeps_running_objects_and_allows_a_decrease() {
    let policy = build_policy("all", "Deployment", "placement: {}");
    let quota =
        build_quota("overall: {cpu: 3}, staticAssignments: [{clusterName: eu, hard: {cpu: 2}}]");
    let unlimited = plan_objects(&[policy.clone(), build_deployment("web", 3)], None);
    let plan_limited = |replicas, previous| {
        plan_objects(
            &[
                policy.clone(),
                quota.clone(),
                build_deployment("web", replicas),
                build_deployment("new", 1),
            ],
            Some(previous),
        )
    };
    let limited = plan_limited(3, &unlimited);
    assert_eq!(
        format_rendered(&limited, "web", "/spec/replicas"),
        "ap=3 eu=3 us=3"
    );
    assert_eq!(format_rendered(&limited, "new", "/spec/replicas"), "");
    assert_eq!(
        format_rendered(&limited, "limits", "/spec/hard/cpu"),
        r#"eu="2""#
    );

    let grown = plan_limited(4, &limited);
    let plan = &find_entry(&grown, "web").plan;
    assert!(
        plan.scheduled
            .message
            .contains("FederatedResourceQuota shop/limits"),
        "{}",
        plan.scheduled.message
    );
    assert_eq!(plan.binding, find_entry(&limited, "web").plan.binding);
    assert_eq!(format_rendered(&grown, "web", "/spec/replicas"), "");
    assert_eq!(
        format_rendered(&plan_limited(2, &limited), "web", "/spec/replicas"),
        "ap=2 eu=2 us=2"
    );
}

#[test]
fn workload_groups_and_labels_constrain_placement() {
    let deployments = ["a", "b", "c", "d"].map(|name| build_deployment(name, 1));
    for (placement, expected) in [
        (
            format!(
                "{ONE_CLUSTER}, workloadAffinity: {{antiAffinity: {{groupByLabelKey: group}}}}"
            ),
            ["ap=1", "eu=1", "us=1", ""],
        ),
        (
            "spreadConstraints: [{spreadByLabel: rack, minGroups: 2}, {maxGroups: 2}]".to_owned(),
            ["ap=1 us=1"; 4],
        ),
    ] {
        let policy = build_policy("all", "Deployment", &format!("placement: {{{placement}}}"));
        let plan_set = plan_objects(&[&deployments[..], &[policy]].concat(), None);
        assert_eq!(
            ["a", "b", "c", "d"].map(|name| format_rendered(&plan_set, name, "/spec/replicas")),
            expected,
            "{placement}"
        );
    }
}

#[test]
fn affinity_group_follows_its_first_member_and_can_move() {
    let plan_group = |clusters: &str, previous| {
        let affinity =
            format!("{ONE_CLUSTER}, workloadAffinity: {{affinity: {{groupByLabelKey: group}}}}");
        let objects = [
            build_policy(
                "first",
                "Deployment, name: a",
                &format!(
                    "placement: {{{affinity}, clusterAffinity: {{clusterNames: [{clusters}]}}}}"
                ),
            ),
            build_policy("rest", "Deployment", &format!("placement: {{{affinity}}}")),
            build_deployment("a", 1),
            build_deployment("b", 1),
        ];
        plan_objects(&objects, previous)
    };
    let first = plan_group("us", None);
    assert_eq!(format_rendered(&first, "b", "/spec/replicas"), "us=1");
    assert_eq!(
        format_rendered(&plan_group("eu", Some(&first)), "a", "/spec/replicas"),
        "eu=1"
    );
}

#[test]
fn capacity_is_reserved_in_priority_order() {
    let placement = "placement: {replicaScheduling: {replicaDivisionPreference: Aggregated}}";
    let priority =
        "schedulePriority: {priorityClassSource: KubePriorityClass, priorityClassName: urgent}";
    let objects = [
        json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}),
        build_policy("all", "Deployment", placement),
        build_policy(
            "important",
            "Deployment, name: b",
            &format!("{placement}, {priority}"),
        ),
        build_deployment("a", 7),
        build_deployment("b", 7),
    ];
    let plan_set = plan_objects(&objects, None);
    assert!(find_entry(&plan_set, "b").plan.scheduled.is_true());
    assert_eq!(
        find_entry(&plan_set, "a").plan.scheduled.message,
        "the feasible clusters have capacity for 5 of 7 replicas"
    );
}

#[test]
fn disruption_budget_follows_divided_replicas() {
    for (placement, field, value, expected) in [
        (DIVIDED, "minAvailable", "6", "ap=2 eu=2 us=2"),
        (DIVIDED, "minAvailable", "8", "ap=2 eu=2 us=2"),
        (DIVIDED, "minAvailable", "9", "ap=3 eu=3 us=3"),
        (DIVIDED, "maxUnavailable", "1", "ap=1 eu=1 us=1"),
        (
            DIVIDED,
            "minAvailable",
            "50%",
            r#"ap="50%" eu="50%" us="50%""#,
        ),
        ("", "minAvailable", "6", "ap=6 eu=6 us=6"),
    ] {
        let objects = [
            build_policy("all", "'*'", &format!("placement: {{{placement}}}")),
            build_object(
                "policy/v1",
                "PodDisruptionBudget",
                "budget",
                &format!("{field}: {value}, selector: {{matchLabels: {{app: a}}}}"),
            ),
            build_deployment("web", 9),
        ];
        assert_eq!(
            format_rendered(
                &plan_objects(&objects, None),
                "budget",
                &format!("/spec/{field}")
            ),
            expected,
            "{field} {value}"
        );
    }
}

#[test]
fn shared_service_reaches_providers_and_consumers_and_survives_an_invalid_edit() {
    let plan_service = |types: &str, previous| {
        let spec = format!(
            "types: [{types}], providerClusters: [{{name: eu}}], consumerClusters: [{{name: us}}]"
        );
        let sharing = build_object(
            "networking.karmada.io/v1alpha1",
            "MultiClusterService",
            "db",
            &spec,
        );
        plan_objects(
            &[
                sharing,
                build_object("v1", "Service", "db", "ports: [{port: 1}]"),
            ],
            previous,
        )
    };
    let shared = plan_service("CrossCluster", None);
    assert_eq!(
        format_rendered(&shared, "db", "/spec/ports/0/port"),
        "eu=1 us=1"
    );
    let invalid = plan_service("LoadBalancer", Some(&shared));
    let binding = find_entry(&invalid, "db").plan.binding.as_ref().unwrap();
    assert_eq!(
        (
            binding.list_target_clusters(),
            binding.pending_removals.len()
        ),
        (vec!["eu", "us"], 0)
    );
}
