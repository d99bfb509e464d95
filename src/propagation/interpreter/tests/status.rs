//! Tests of health interpretation and status aggregation.

use jiff::Timestamp;

use super::*;
use crate::api::health::{AggregatedStatusItem, ResourceHealth};

const DEPLOYMENT: &str = "apps/v1/Deployment";
const WIDGET: &str = "example.com/v1/Widget";

/// Builds an object at generation 2.
fn build_live_object(kind: &str, spec: &str, status: &str) -> Value {
    build_object(
        kind,
        &format!("metadata: {{generation: 2}}, spec: {{{spec}}}, status: {{{status}}}"),
    )
}

fn format_replica_status(replicas: i64, updated: i64, available: i64) -> String {
    format!(
        "observedGeneration: 2, replicas: {replicas}, updatedReplicas: {updated}, \
         readyReplicas: {available}, \
         availableReplicas: {available}"
    )
}

fn format_condition(condition_type: &str, status: &str) -> String {
    format!("conditions: [{{type: {condition_type}, status: '{status}', reason: R, message: m}}]")
}

#[test]
fn observe_status_computes_health_per_kind() {
    use ResourceHealth::{Healthy, Unhealthy, Unknown};
    let partitioned = "replicas: 3, updateStrategy: {rollingUpdate: {partition: 2}}";
    let accepted = format_condition("Accepted", "True");
    let daemon_set_status = "observedGeneration: 2, desiredNumberScheduled: 2, \
        updatedNumberScheduled: 2, numberAvailable";
    for (kind, spec, status, expected) in [
        (
            DEPLOYMENT,
            "replicas: 2",
            format_replica_status(2, 2, 2),
            Healthy,
        ),
        (
            DEPLOYMENT,
            "replicas: 2",
            format_replica_status(2, 2, 1),
            Unhealthy,
        ),
        (
            DEPLOYMENT,
            "replicas: 2",
            format_replica_status(3, 2, 2),
            Unhealthy,
        ),
        (
            DEPLOYMENT,
            "replicas: 0",
            "observedGeneration: 1".into(),
            Unhealthy,
        ),
        (
            DEPLOYMENT,
            "replicas: 0",
            "observedGeneration: 2".into(),
            Healthy,
        ),
        (
            "apps/v1/StatefulSet",
            "replicas: 3",
            format_replica_status(3, 1, 3),
            Unhealthy,
        ),
        (
            "apps/v1/StatefulSet",
            partitioned,
            format_replica_status(3, 1, 3),
            Healthy,
        ),
        (
            "apps/v1/DaemonSet",
            "",
            format!("{daemon_set_status}: 1"),
            Unhealthy,
        ),
        (
            "apps/v1/DaemonSet",
            "",
            format!("{daemon_set_status}: 2"),
            Healthy,
        ),
        ("batch/v1/Job", "", String::new(), Unknown),
        (
            "batch/v1/Job",
            "",
            format_condition("Failed", "True"),
            Unhealthy,
        ),
        (
            "batch/v1/Job",
            "",
            format_condition("Complete", "True"),
            Healthy,
        ),
        ("v1/Service", "", String::new(), Healthy),
        ("v1/Service", "type: LoadBalancer", String::new(), Unhealthy),
        (
            "v1/PersistentVolumeClaim",
            "",
            "phase: Pending".into(),
            Unhealthy,
        ),
        (
            "v1/Pod",
            "",
            format!("phase: Running, {}", format_condition("Ready", "True")),
            Healthy,
        ),
        ("v1/Pod", "", "phase: Running".into(), Unhealthy),
        ("v1/ConfigMap", "", String::new(), Healthy),
        (WIDGET, "", String::new(), Healthy),
        (WIDGET, "", format_condition("Ready", "True"), Healthy),
        (WIDGET, "", format_condition("Ready", "False"), Unhealthy),
        (WIDGET, "", format_condition("Ready", "Unknown"), Unknown),
        (WIDGET, "", format_condition("Stalled", "True"), Unhealthy),
        (
            WIDGET,
            "",
            format!(
                "observedGeneration: 1, {}",
                format_condition("Ready", "True")
            ),
            Unhealthy,
        ),
        (WIDGET, "", "observedGeneration: '1'".into(), Unhealthy),
        (WIDGET, "", "observedGeneration: '2'".into(), Healthy),
        (WIDGET, "", "observedGeneration: 5c6f7d8".into(), Healthy),
        (WIDGET, "", "phase: Failed".into(), Unhealthy),
        (
            WIDGET,
            "",
            format_condition("Programmed", "False"),
            Unhealthy,
        ),
        (WIDGET, "", format_condition("Accepted", "Unknown"), Unknown),
        (
            WIDGET,
            "",
            format!("parents: [{{{accepted}}}, {{{accepted}}}]"),
            Healthy,
        ),
        (
            WIDGET,
            "",
            format!(
                "parents: [{{{accepted}}}, {{{}}}]",
                format_condition("ResolvedRefs", "False")
            ),
            Unhealthy,
        ),
        (
            WIDGET,
            "",
            format!("ancestors: [{{{}}}]", format_condition("Accepted", "False")),
            Unhealthy,
        ),
        (
            WIDGET,
            "",
            format!(
                "{accepted}, listeners: [{{{}}}]",
                format_condition("Programmed", "False")
            ),
            Unhealthy,
        ),
        (
            WIDGET,
            "",
            "parents: [{conditions: [{type: Accepted, status: 'True', observedGeneration: 1}]}]"
                .into(),
            Unhealthy,
        ),
        (
            "v1/ReplicationController",
            "replicas: 2",
            format_replica_status(2, 0, 0),
            Unhealthy,
        ),
        (
            "v1/ReplicationController",
            "replicas: 2",
            format_replica_status(2, 0, 2),
            Healthy,
        ),
    ] {
        assert_eq!(
            InterpreterRegistry::default()
                .observe_status(&build_live_object(kind, spec, &status))
                .health,
            expected,
            "{kind} {status}"
        );
    }
}

#[test]
fn custom_resource_health_is_unknown_until_status_is_written() {
    use ResourceHealth::{Healthy, Unknown};
    let schema =
        "{properties: {status: {default: {phase: New}, properties: {count: {default: 0}}}}}";
    let monitor = "monitoring.coreos.com/v1/ServiceMonitor";
    for (kind, subresources, fields, expected) in [
        (WIDGET, "", "", Healthy),
        (WIDGET, "status: {}", "", Unknown),
        (WIDGET, "status: {}", "status: {parents: []}", Unknown),
        (
            WIDGET,
            "status: {}",
            "status: {phase: New, count: 0}",
            Unknown,
        ),
        (
            WIDGET,
            "status: {}",
            "status: {phase: Running, count: 0}",
            Healthy,
        ),
        (
            WIDGET,
            "status: {}",
            "metadata: {annotations: {pennant.dev/status-optional: 'true'}}",
            Healthy,
        ),
        (monitor, "status: {}", "", Healthy),
    ] {
        let live = build_object(kind, fields);
        let version = format!(
            "name: v1, subresources: {{{subresources}}}, schema: {{openAPIV3Schema: {schema}}}"
        );
        let spec = format!(
            "spec: {{group: {}, names: {{kind: {}}}, versions: [{{{version}}}]}}",
            get_api_group(live.api_version()),
            live.kind()
        );
        let crd = build_object("apiextensions.k8s.io/v1/CustomResourceDefinition", &spec);
        let mut interpreters = InterpreterRegistry::default();
        assert!(interpreters.insert_crd(&crd).is_some());
        assert_eq!(interpreters.insert_crd(&reduce_crd(crd)), None);
        assert_eq!(
            interpreters.observe_status(&live).health,
            expected,
            "{kind} {subresources} {fields}"
        );
    }
}

/// The next status of `template`. Each of `members` is an `is_current` flag and a live object,
/// which is null for an unreachable member.
pub(super) fn aggregate_members(
    registry: &InterpreterRegistry,
    template: &Value,
    members: &[(bool, Value)],
) -> Value {
    let observed: Vec<_> = members
        .iter()
        .map(|(_, live)| (!live.is_null()).then(|| registry.observe_status(live)))
        .collect();
    let items: Vec<_> = (["a", "b", "c"].into_iter().zip(members).zip(&observed))
        .map(
            |((cluster, (is_current, _)), observed)| AggregatedStatusItem {
                cluster,
                is_current: *is_current,
                observed_status: observed.as_ref(),
            },
        )
        .collect();
    let Some(status) = registry
        .aggregate_status(template, &items, Timestamp::UNIX_EPOCH)
        .unwrap()
    else {
        return template["status"].clone();
    };
    let mut updated_template = template.clone();
    updated_template["status"] = status.clone();
    assert_eq!(
        registry.aggregate_status(&updated_template, &items, Timestamp::MAX),
        Ok(None),
        "aggregating unchanged member statuses must not produce a status write"
    );
    status
}

fn aggregate_status_without_hooks(template: &Value, members: &[(bool, Value)]) -> Value {
    aggregate_members(&InterpreterRegistry::default(), template, members)
}

/// The completion check of `kubectl rollout status` for a Deployment.
fn is_rollout_complete(template: &Value, status: &Value) -> bool {
    let get_count = |field: &str| status[field].as_i64().unwrap_or(0);
    status["observedGeneration"] == template["metadata"]["generation"]
        && get_count("updatedReplicas") >= template["spec"]["replicas"].as_i64().unwrap()
        && get_count("replicas") <= get_count("updatedReplicas")
        && get_count("availableReplicas") >= get_count("updatedReplicas")
}

#[test]
fn rollout_status_succeeds_only_if_all_members_are_current_and_ready() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut success_count = 0;
    for _ in 0..600 {
        let fields = format!(
            "metadata: {{generation: 7}}, spec: {{replicas: {}}}",
            random.i64(0..5)
        );
        let mut template = build_object(DEPLOYMENT, &fields);
        template["status"] = json!({"observedGeneration": random.i64(5..8), "conditions": []});
        if random.bool() {
            template["metadata"]["annotations"] = json!({"meta.helm.sh/release-name": "shop"});
        }
        let mut members = Vec::new();
        let mut is_all_ready = true;
        for _ in 0..random.usize(1..4) {
            let desired = random.i64(1..4);
            let fault = random.u8(..12);
            let status = format_replica_status(
                desired + i64::from(fault == 0),
                desired - i64::from(fault == 1),
                desired - i64::from(fault == 2),
            );
            let live = if fault == 3 {
                Value::Null
            } else {
                build_live_object(DEPLOYMENT, &format!("replicas: {desired}"), &status)
            };
            members.push((fault != 3 && fault != 4, live));
            is_all_ready &= fault > 4;
        }
        let status = aggregate_status_without_hooks(&template, &members);
        assert_eq!(
            is_rollout_complete(&template, &status),
            is_all_ready,
            "{template}\n{members:?}\n{status}"
        );
        assert_eq!(
            status["conditions"][0]["status"] == "True",
            is_all_ready,
            "{status}"
        );
        success_count += u32::from(is_all_ready);
    }
    assert!(success_count > 100, "{success_count}");
}

#[test]
fn aggregation_sums_counters_of_reachable_members() {
    let template = build_object(DEPLOYMENT, "metadata: {generation: 7}, spec: {replicas: 5}");
    let live = |replicas| {
        (
            true,
            build_live_object(
                DEPLOYMENT,
                &format!("replicas: {replicas}"),
                &format_replica_status(replicas, replicas, replicas),
            ),
        )
    };
    let status = aggregate_status_without_hooks(&template, &[live(2), live(3)]);
    assert_eq!(
        [&status["readyReplicas"], &status["observedGeneration"]],
        [5, 7]
    );
    let status = aggregate_status_without_hooks(&template, &[live(2), (false, Value::Null)]);
    assert_eq!(
        [&status["readyReplicas"], &status["observedGeneration"]],
        [2, 0]
    );
    assert_eq!(status["conditions"][0]["message"], "waiting for b");
}

#[test]
fn job_status_completes_on_all_members_and_fails_on_any() {
    let build_job = |status: &str| {
        (
            true,
            build_live_object(
                "batch/v1/Job",
                "",
                &format!("startTime: '2020-01-01T00:00:00Z', {status}"),
            ),
        )
    };
    let completed = build_job(&format!(
        "succeeded: 2, completionTime: '2020-01-02T00:00:00Z', {}",
        format_condition("Complete", "True")
    ));
    let mut template = build_object("batch/v1/Job", "");
    let status =
        aggregate_status_without_hooks(&template, &[completed.clone(), build_job("active: 1")]);
    assert_eq!(
        (
            &status["active"],
            &status["succeeded"],
            &status["conditions"]
        ),
        (&json!(1), &json!(2), &Value::Null)
    );
    let status = aggregate_status_without_hooks(
        &template,
        &[
            build_job("active: 1"),
            build_job(&format_condition("Failed", "True")),
        ],
    );
    assert_eq!(
        (&status["active"], &status["conditions"][1]["message"]),
        (&json!(0), &json!("failed on b: m"))
    );
    template["status"] = aggregate_status_without_hooks(&template, &[completed.clone(), completed]);
    assert!(
        is_finished_job(&template)
            && template["status"]["completionTime"] == "2020-01-02T00:00:00Z"
    );
    assert_eq!(
        aggregate_status_without_hooks(&template, &[build_job("active: 1")]),
        template["status"]
    );
}

#[test]
fn aggregation_applies_per_kind_rules() {
    let format_address = |ip: &str| format!("loadBalancer: {{ingress: [{{ip: {ip}}}]}}");
    let both_addresses = "loadBalancer: {ingress: [{ip: 10.0.0.1}, {ip: 10.0.0.2}]}";
    let format_ready_status = |status: &str| {
        format!(
            "observedGeneration: 2, {}",
            format_condition("Ready", status)
        )
    };
    let not_ready = "observedGeneration: 7, conditions: [{type: Ready, status: 'False', \
        reason: R, message: 'b: m'}]";
    for (kind, statuses, expected) in [
        (
            "networking.k8s.io/v1/Ingress",
            [format_address("10.0.0.2"), format_address("10.0.0.1")],
            both_addresses,
        ),
        (
            "v1/PersistentVolumeClaim",
            ["phase: Bound".into(), "phase: Lost".into()],
            "phase: Lost",
        ),
        (
            "autoscaling/v2/HorizontalPodAutoscaler",
            [
                "currentReplicas: 2, desiredReplicas: 3".into(),
                "currentReplicas: 1, desiredReplicas: 1".into(),
            ],
            "currentReplicas: 3, desiredReplicas: 4",
        ),
        (
            WIDGET,
            [format_ready_status("True"), format_ready_status("False")],
            not_ready,
        ),
    ] {
        let members = statuses.map(|status| (true, build_live_object(kind, "", &status)));
        assert_eq!(
            aggregate_status_without_hooks(
                &build_object(kind, "metadata: {generation: 7}"),
                &members
            ),
            parse_flow_map(expected),
            "{kind}"
        );
    }
    let members_with_missing_status = [
        (
            true,
            build_live_object(WIDGET, "", &format_ready_status("True")),
        ),
        (true, build_live_object(WIDGET, "", "")),
    ];
    let status = aggregate_status_without_hooks(
        &build_object(WIDGET, "metadata: {generation: 7}"),
        &members_with_missing_status,
    );
    assert_eq!(
        (
            &status["observedGeneration"],
            &status["conditions"][0]["status"]
        ),
        (&json!(0), &json!("Unknown"))
    );
}
