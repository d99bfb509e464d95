//! The decision of a FederatedHPA, by the algorithm that Kubernetes documents for autoscaling/v2.
//!
//! ```text
//! members' pods and samples -> replicas for each metric -> largest -> stabilize -> rate limit
//! ```

mod behavior;
mod metrics;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

pub(crate) use self::behavior::ScalingHistory;
use crate::api::autoscaling::AutoscalerSpec;
use crate::api::condition::{Condition, READY, find_status_condition};
use crate::api::object::{ObjectExt, as_items, format_truncated_list};
use crate::propagation::interpreter::ResourceList;

pub(crate) const ABLE_TO_SCALE: &str = "AbleToScale";
pub(crate) const SCALING_ACTIVE: &str = "ScalingActive";
const SCALING_LIMITED: &str = "ScalingLimited";

/// The fields of a member's pod that the algorithm reads.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PodState {
    pub(crate) name: String,
    pub(crate) labels: serde_json::Map<String, Value>,
    /// Whether the pod is being deleted or has finished.
    is_ignored: bool,
    is_pending: bool,
    is_ready: bool,
    started_at: Option<Timestamp>,
    readiness_changed_at: Option<Timestamp>,
    /// By container name, with sidecars.
    container_requests: Vec<(String, ResourceList)>,
    pod_requests: ResourceList,
}

impl PodState {
    pub(crate) fn from_pod(pod: &Value) -> Self {
        let (spec, status) = (&pod["spec"], &pod["status"]);
        let ready = find_status_condition(status, READY).unwrap_or(&Value::Null);
        let read_requests = |parent: &Value| {
            ResourceList::deserialize(&parent["resources"]["requests"]).unwrap_or_default()
        };
        let sidecars = (as_items(&spec["initContainers"]).iter())
            .filter(|container| container["restartPolicy"] == "Always");
        let read_container = |container: &Value| {
            (
                container["name"].as_str().unwrap_or_default().to_owned(),
                read_requests(container),
            )
        };
        Self {
            name: pod.name().to_owned(),
            labels: pod.labels().clone(),
            is_ignored: pod.is_deleting()
                || status["phase"] == "Failed"
                || status["phase"] == "Succeeded",
            is_pending: status["phase"] == "Pending",
            is_ready: ready["status"] == "True",
            started_at: Timestamp::deserialize(&status["startTime"]).ok(),
            readiness_changed_at: Timestamp::deserialize(&ready["lastTransitionTime"]).ok(),
            container_requests: (as_items(&spec["containers"]).iter().chain(sidecars))
                .map(read_container)
                .collect(),
            pod_requests: read_requests(spec),
        }
    }
}

/// One value from a metrics API.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct MetricSample {
    pub(crate) value: f64,
    /// The start of the interval that the value covers, if the API reports it.
    pub(crate) window_start: Option<Timestamp>,
}

/// The samples of one metric on one member, by pod name or series. The error is the cause.
pub(crate) type MemberSamples = Result<BTreeMap<String, MetricSample>, String>;

/// What was read from one target cluster.
pub(crate) struct MemberObservation<'a> {
    pub(crate) cluster: &'a str,
    /// The cluster's share, if replicas are divided.
    pub(crate) assigned_replicas: Option<i64>,
    /// The template's pods.
    pub(crate) pods: Vec<&'a PodState>,
    /// One item for each metric of the spec.
    pub(crate) samples: Vec<MemberSamples>,
}

/// The replica count to set, and the status that explains it.
#[derive(Debug)]
pub(crate) struct ScalingDecision {
    pub(crate) desired_replicas: i64,
    pub(crate) current_metrics: Vec<Value>,
    pub(crate) conditions: Vec<Condition>,
}

/// Decides the replica count of a template that has `current_replicas`, and records the
/// recommendation in `history`. It never scales down for a metric while any value is missing.
pub(crate) fn decide_replicas(
    spec: &AutoscalerSpec,
    current_replicas: i64,
    members: &[MemberObservation<'_>],
    history: &mut ScalingHistory,
    now: Timestamp,
) -> ScalingDecision {
    if current_replicas == 0 {
        let message = "scaling is disabled, since the template's replica count is 0";
        return ScalingDecision {
            desired_replicas: 0,
            current_metrics: Vec::new(),
            conditions: vec![Condition::new(
                SCALING_ACTIVE,
                false,
                "ScalingDisabled",
                message,
            )],
        };
    }
    let mut recommendation = None;
    let mut current_metrics = Vec::new();
    let mut errors = Vec::new();
    for index in 0..spec.metrics.len() {
        let input = metrics::MetricInput {
            spec,
            index,
            current_replicas,
            members,
            now,
        };
        if let Some((replicas, status)) = input.evaluate_metric(&mut errors) {
            recommendation = recommendation.max(Some(replicas));
            current_metrics.push(status);
        }
    }
    let causes = format_truncated_list(errors.iter(), 3);
    let active = match recommendation {
        None => Condition::new(SCALING_ACTIVE, false, "FailedGetMetric", &causes),
        Some(_) if errors.is_empty() => {
            Condition::new(SCALING_ACTIVE, true, "ValidMetricFound", "")
        }
        Some(_) => {
            let message = format!("scaling down is suspended: {causes}");
            Condition::new(SCALING_ACTIVE, true, "MetricsMissing", &message)
        }
    };
    let lower_bound = if errors.is_empty() {
        0
    } else {
        current_replicas
    };
    let recommendation = recommendation.unwrap_or(current_replicas).max(lower_bound);
    let (desired_replicas, [able, limited]) =
        history.apply_behavior(spec, current_replicas, recommendation, now);
    ScalingDecision {
        desired_replicas,
        current_metrics,
        conditions: vec![able, active, limited],
    }
}
