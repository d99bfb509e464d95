//! The members serve the metrics APIs as custom resources, so their values are simulated.

use pennant::api::object::ObjectExt;
use serde_json::json;

use super::{build_crd, get_fleet};
use crate::harness::{assert_stays_true, wait_until};

const AUTOSCALER: &str = "autoscaling.karmada.io/v1alpha1/FederatedHPA";
const TARGET: &str = "scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}";
const RUNNING: &str = "phase: Running, startTime: '2020-01-01T00:00:00Z', \
                       conditions: [{type: Ready, status: 'True', lastTransitionTime: '2020-01-01T00:00:09Z'}]";

#[test]
fn autoscaler_follows_members_metrics_without_a_rollout() {
    let (fixture, members) = get_fleet();
    let set_usage = |index: usize, cpu: &str| {
        let fields = format!(
            "containers: [{{name: app, usage: {{cpu: {cpu}}}}}], timestamp: '2026-01-01T00:00:00Z', window: 15.2s"
        );
        members[index].apply_objects(fixture.build_object(
            "metrics.k8s.io/v1beta1/PodMetrics",
            "web-0",
            &fields,
        ));
    };
    for (index, member) in members.iter().enumerate() {
        fixture.create_pod(member, ("web", "web-0"), "nodeName: none", RUNNING);
        member.apply_objects(build_crd("metrics.k8s.io/v1beta1", "PodMetrics", "pods"));
        member.apply_objects(build_crd(
            "external.metrics.k8s.io/v1beta1",
            "QueueLength",
            "queue-length",
        ));
        set_usage(index, "500m");
    }
    fixture.apply_object(
        "pennant.dev/v1alpha1/RolloutPolicy",
        "web",
        "spec: {resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}], waves: [{name: all}]}",
    );
    let web = fixture.apply_deployment("web", "spec: {replicas: 2}");
    fixture.apply_propagation_policy("web", &[&web], "placement: {replicaScheduling: {}}");
    fixture.wait_for_replicas(members, &web, [1, 1]);

    let apply_autoscaler = |metric: &str| {
        let behavior = "behavior: {scaleDown: {stabilizationWindowSeconds: 0}, scaleUp: {policies: [{type: Pods, value: 9, periodSeconds: 1}]}}";
        fixture.apply_object(
            AUTOSCALER,
            "web",
            &format!("spec: {{{TARGET}, maxReplicas: 10, {behavior}, metrics: [{metric}]}}"),
        )
    };
    let autoscaler = apply_autoscaler(
        "{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}",
    );
    fixture.wait_for_field(
        fixture.hub,
        &autoscaler,
        "/status/currentMetrics/0/resource/current/averageUtilization",
        50,
    );
    let explained = fixture.run_pennant("explain fhpa/web").stdout;
    assert!(
        explained.starts_with("Deployment") && explained.contains("from 1 to 10"),
        "{explained}"
    );
    assert_eq!(
        fixture
            .run_pennant("lint")
            .stdout
            .matches("broken-reference")
            .count(),
        1
    );
    set_usage(0, "2500m");
    fixture.wait_for_replicas(members, &web, [3, 3]);

    members[1].delete_object("PodMetrics", &fixture.namespace, "web-0");
    fixture.wait_for_condition(
        ("FederatedHPA", "web"),
        "scaling down is suspended: metric cpu on cluster west",
    );
    let get_replicas = || {
        fixture
            .hub
            .get_object("Deployment", &fixture.namespace, "web")
            .unwrap()["spec"]["replicas"]
            .as_i64()
    };
    set_usage(0, "0");
    assert_stays_true("the template is not scaled down", || {
        get_replicas() >= Some(6)
    });
    set_usage(1, "800m");
    wait_until("the template is scaled down", || get_replicas() == Some(2));

    for member in members {
        member.apply_objects(fixture.build_object(
            "external.metrics.k8s.io/v1beta1/QueueLength",
            "orders",
            "value: '80'",
        ));
    }
    apply_autoscaler(
        "{type: External, external: {metric: {name: queue-length}, target: {type: AverageValue, averageValue: 10}}}",
    );
    fixture.wait_for_replicas(members, &web, [4, 4]);
    let rollouts = fixture.hub.list_objects("Rollout", &fixture.namespace);
    assert_eq!(rollouts[0]["status"]["revision"], 1, "{rollouts:#?}");
}

#[test]
fn cron_autoscaler_runs_an_overdue_rule() {
    let (fixture, _) = get_fleet();
    let web = fixture.apply_deployment("web", "spec: {replicas: 0}");
    let rules = "rules: [{name: yearly, schedule: '0 0 1 1 *', targetReplicas: 3}]";
    let cron = fixture.apply_object(
        "autoscaling.karmada.io/v1alpha1/CronFederatedHPA",
        "web",
        &format!("spec: {{{TARGET}, {rules}}}"),
    );
    fixture.wait_for_condition((cron.kind(), "web"), "Valid");
    // As a hub that has been down for years finds it. The edit makes the hub read it again.
    let history = json!({"ruleName": "yearly", "nextExecutionTime": "2020-01-01T00:00:00Z"});
    fixture.hub.patch_status(
        cron.kind(),
        &fixture.namespace,
        "web",
        json!({"executionHistories": [history]}),
    );
    fixture.apply_object(
        "autoscaling.karmada.io/v1alpha1/CronFederatedHPA",
        "web",
        &format!("spec: {{{TARGET}, {}}}", rules.replace('3', "4")),
    );
    fixture.wait_for_field(fixture.hub, &web, "/spec/replicas", 4);
    fixture.wait_for_field(
        fixture.hub,
        &cron,
        "/status/executionHistories/0/successfulExecutions/0/appliedReplicas",
        4,
    );
}
