use jiff::SignedDuration;
use serde_json::json;

use super::*;
use crate::manifest::parse_yaml;

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const CPU: &str =
    "{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}";
const UNLIMITED: &str = "{scaleUp: {policies: [{type: Pods, value: 99, periodSeconds: 1}]}, scaleDown: {stabilizationWindowSeconds: 0}}";

fn parse_spec(
    metrics: &str,
    behavior: &str,
) -> Result<AutoscalerSpec, crate::api::ValidationErrors> {
    AutoscalerSpec::from_object(&parse_yaml(&format!(
        "spec: {{scaleTargetRef: {{apiVersion: apps/v1, kind: Deployment, name: web}}, maxReplicas: 50, \
         metrics: [{metrics}], behavior: {behavior}}}")).unwrap())
}

/// Each member is a list of pods that request one CPU: a usage, `?` for no sample, `pending`, `done`, or
/// `new` for a usage of 9 that predates readiness. `down` is a member with two unreadable pods.
fn decide_for_members(
    spec: &AutoscalerSpec,
    (current_replicas, is_divided): (i64, bool),
    members: &[&str],
    history: &mut ScalingHistory,
    now: Timestamp,
) -> ScalingDecision {
    let build_pod = |(index, usage): (usize, &str)| {
        let started_at = now - SignedDuration::from_secs(if usage == "new" { 10 } else { 600 });
        PodState::from_pod(&json!({
            "metadata": {"name": index.to_string()},
            "spec": {"containers": [{"name": "main", "resources": {"requests": {"cpu": 1}}}]},
            "status": {
                "phase": if usage == "pending" { "Pending" } else if usage == "done" { "Failed" } else { "Running" },
                "startTime": started_at,
                "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": started_at}],
            },
        }))
    };
    let pods: Vec<Vec<_>> = (members.iter())
        .map(|member| member.split(' ').enumerate().map(build_pod).collect())
        .collect();
    let build_sample = |(index, usage): (usize, &str)| {
        let value = usage.replace("new", "9").parse().ok()?;
        let window_start = Some(now - SignedDuration::from_secs(30));
        Some((
            index.to_string(),
            MetricSample {
                value,
                window_start,
            },
        ))
    };
    let observations: Vec<_> = std::iter::zip(members, &pods)
        .map(|(member, pods)| {
            let (samples, replicas) = match *member {
                "down" => (Err("unreachable".to_owned()), 2),
                _ => (
                    Ok(member
                        .split(' ')
                        .enumerate()
                        .filter_map(build_sample)
                        .collect()),
                    pods.len(),
                ),
            };
            MemberObservation {
                cluster: "eu",
                assigned_replicas: is_divided.then_some(replicas as i64),
                pods: pods.iter().collect(),
                samples: vec![samples; spec.metrics.len()],
            }
        })
        .collect();
    decide_replicas(spec, current_replicas, &observations, history, now)
}

#[test]
fn metrics_recommend_replicas_as_kubernetes_does() {
    let pods =
        "{type: Pods, pods: {metric: {name: rps}, target: {type: AverageValue, averageValue: 10}}}";
    let queue = "{type: External, external: {metric: {name: q}, target: {type: AverageValue, averageValue: 10}}}";
    let ingress = "{type: Object, object: {describedObject: {apiVersion: v1, kind: Service, name: a}, \
                   metric: {name: rps}, target: {type: Value, value: 100}}}";
    let both = format!("{pods}, {CPU}");
    for (metric, template, members, expected) in [
        (CPU, (4, true), &["1 1", "1 1"][..], 8),
        (CPU, (2, false), &["1 1", "1 1"], 4),
        (CPU, (4, true), &["0.55 0.55", "0.55 0.55"], 4),
        (CPU, (4, true), &["0.1 0.1", "0.1 0.1"], 1),
        // The members have not applied the last scale-up yet.
        (CPU, (8, true), &["1 1", "1 1"], 8),
        (CPU, (4, true), &["0.1 ?", "0.1 0.1"], 3),
        (CPU, (4, true), &["0.6 ?", "0.6 0.6"], 4),
        (CPU, (4, true), &["0.9 pending", "0.9 pending"], 4),
        (CPU, (4, true), &["0.5 new", "0.5 0.5"], 4),
        (CPU, (0, true), &["1"], 0),
        (CPU, (4, true), &["1 1", "down"], 6),
        (CPU, (2, false), &["1 1", "down"], 4),
        (CPU, (2, false), &["0.75 0.75", "done"], 3),
        // Pods are missing, and those that run are above the target.
        (CPU, (5, false), &["0.75 0.75", "0.75"], 5),
        (pods, (2, true), &["30", "20"], 5),
        // The field that is set decides, and a core kind needs no `apiVersion`.
        (
            &pods.replace("type: AverageValue", "type: Value"),
            (2, true),
            &["30", "20"],
            5,
        ),
        (
            &ingress.replace("apiVersion: v1, ", ""),
            (2, true),
            &["100", "200"],
            6,
        ),
        (&both, (2, true), &["2", "2"], 8),
        (queue, (2, true), &["70", "70"], 7),
        (queue, (1, false), &["70", "70"], 4),
        (ingress, (2, true), &["100", "200"], 6),
    ] {
        let spec = parse_spec(metric, UNLIMITED).unwrap();
        let decision = decide_for_members(
            &spec,
            template,
            members,
            &mut ScalingHistory::default(),
            NOW,
        );
        assert_eq!(
            decision.desired_replicas, expected,
            "{metric} {template:?} {members:?}"
        );
    }
}

#[test]
fn missing_member_prevents_scale_down() {
    let spec = parse_spec(CPU, UNLIMITED).unwrap();
    for members in [["0 0", "down"], ["0 0", "? ?"], ["down", "down"]] {
        let decision = decide_for_members(
            &spec,
            (4, true),
            &members,
            &mut ScalingHistory::default(),
            NOW,
        );
        assert_eq!(decision.desired_replicas, 4, "{members:?}");
        assert!(
            decision.conditions[1]
                .message
                .contains("metric cpu on cluster eu"),
            "{decision:?}"
        );
    }
}

#[test]
fn behavior_limits_rate_and_stabilizes() {
    let slow_up = "{scaleUp: {policies: [{type: Pods, value: 2, periodSeconds: 60}]}}";
    let slow_down = "{scaleDown: {stabilizationWindowSeconds: 0, selectPolicy: Min, policies: \
                     [{type: Pods, value: 3, periodSeconds: 60}, {type: Percent, value: 10, periodSeconds: 60}]}}";
    for (behavior, usage, steps) in [
        ("null", "20", [(0, 20), (15, 40), (30, 40)]),
        ("null", "0.5 0", [(0, 10), (299, 10), (300, 1)]),
        (slow_up, "20", [(0, 12), (59, 12), (60, 14)]),
        (slow_down, "0", [(0, 9), (30, 9), (60, 8)]),
        (
            "{scaleDown: {selectPolicy: Disabled}}",
            "0",
            [(0, 10), (600, 10), (900, 10)],
        ),
    ] {
        let spec = parse_spec(CPU, behavior).unwrap();
        let mut history = ScalingHistory::default();
        let mut replicas = 10;
        for (seconds, expected) in steps {
            let now = NOW + SignedDuration::from_secs(seconds);
            let decision = decide_for_members(&spec, (replicas, true), &[usage], &mut history, now);
            assert_eq!(
                decision.desired_replicas, expected,
                "{behavior} at {seconds} s"
            );
            history.record_change(expected - replicas, now);
            replicas = expected;
        }
    }
}

#[test]
fn invalid_metric_is_rejected_by_field() {
    for (metric, expected) in [
        ("{type: Pods}", "spec.metrics[0]: must set pods"),
        (
            "{type: Resource, resource: {name: cpu, target: {type: Value, value: 1}}}",
            "resource.target.type",
        ),
        (&CPU.replace("50", "0"), "target.averageUtilization"),
        (
            &CPU.replace("cpu", "cpu, container: a"),
            "resource.container",
        ),
        (
            "{type: External, external: {metric: {name: ../x}, target: {type: Value, value: 1}}}",
            "external.metric.name",
        ),
    ] {
        let message = parse_spec(metric, "null").unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
