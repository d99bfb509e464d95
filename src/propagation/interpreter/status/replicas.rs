//! Status rules for Deployments, StatefulSets, ReplicaSets, ReplicationControllers and DaemonSets.
//!
//! The counters are summed. Clients compare them with the template's `spec.replicas`, which can
//! differ from the total over the targets, so there are two corrections. Counters that could never
//! satisfy a client are scaled to `spec.replicas`, and `observedGeneration` lags while the counters
//! would satisfy it too early.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    AggregationInput, format_condition_status, get_counter, is_generation_observed, select_fields,
    sum_counter,
};
use crate::api::condition::find_status_condition;
use crate::api::health::{AggregatedStatusItem, ObservedStatus};
use crate::api::object::ObjectExt;
use crate::propagation::interpreter::get_group_and_kind;

const DEADLINE_EXCEEDED: &str = "ProgressDeadlineExceeded";
/// The keys, in the reflected status, of the member's `spec.replicas` and of the flag for an
/// exceeded progress deadline.
const DESIRED_REPLICAS_FIELD: &str = "desiredReplicas";
const STALLED_FIELD: &str = "stalled";

#[derive(Clone, Copy, PartialEq)]
enum WorkloadKind {
    Deployment,
    StatefulSet,
    ReplicaSet,
    DaemonSet,
}

impl WorkloadKind {
    fn from_object(object: &Value) -> Option<Self> {
        match get_group_and_kind(object) {
            ("apps", "Deployment") => Some(Self::Deployment),
            ("apps", "StatefulSet") => Some(Self::StatefulSet),
            ("apps", "ReplicaSet") | ("", "ReplicationController") => Some(Self::ReplicaSet),
            ("apps", "DaemonSet") => Some(Self::DaemonSet),
            _ => None,
        }
    }

    fn get_counter_fields(self) -> &'static [&'static str] {
        match self {
            Self::Deployment => &[
                "replicas",
                "readyReplicas",
                "availableReplicas",
                "updatedReplicas",
                "unavailableReplicas",
            ],
            Self::StatefulSet => &[
                "replicas",
                "readyReplicas",
                "availableReplicas",
                "updatedReplicas",
                "currentReplicas",
            ],
            Self::ReplicaSet => &[
                "replicas",
                "readyReplicas",
                "availableReplicas",
                "fullyLabeledReplicas",
            ],
            Self::DaemonSet => &[
                "desiredNumberScheduled",
                "currentNumberScheduled",
                "updatedNumberScheduled",
                "numberReady",
                "numberAvailable",
                "numberUnavailable",
                "numberMisscheduled",
            ],
        }
    }

    /// Whether `status` reports all pods of `spec` as updated and available, with no old pods.
    fn is_rolled_out(self, spec: &Value, status: &Value) -> bool {
        let get_count = |field| get_counter(status, field);
        let is_on_delete = spec["updateStrategy"]["type"] == "OnDelete";
        let desired = get_desired_replicas(spec);
        match self {
            Self::Deployment => {
                let updated = get_count("updatedReplicas");
                updated >= desired
                    && get_count("replicas") <= updated
                    && get_count("availableReplicas") >= updated
            }
            Self::StatefulSet => {
                let update_count = desired.saturating_sub(get_counter(
                    &spec["updateStrategy"]["rollingUpdate"],
                    "partition",
                ));
                get_count("availableReplicas") >= desired.max(get_count("replicas"))
                    && (is_on_delete || get_count("updatedReplicas") >= update_count)
            }
            Self::ReplicaSet => get_count("availableReplicas") >= desired,
            Self::DaemonSet => {
                let desired = get_count("desiredNumberScheduled");
                get_count("numberAvailable") >= desired
                    && (is_on_delete || get_count("updatedNumberScheduled") >= desired)
            }
        }
    }

    /// Whether `kubectl rollout status` could interpret `status` as a finished rollout.
    fn can_pass_rollout_status(self, spec: &Value, status: &Value) -> bool {
        match self {
            Self::StatefulSet => get_counter(status, "readyReplicas") >= get_desired_replicas(spec),
            _ => self.is_rolled_out(spec, status),
        }
    }
}

fn get_desired_replicas(spec: &Value) -> i64 {
    spec["replicas"].as_i64().unwrap_or(1)
}

pub(super) fn observe_workload_status(live: &Value) -> Option<ObservedStatus> {
    let kind = WorkloadKind::from_object(live)?;
    let status = &live["status"];
    let is_observed = is_generation_observed(live);
    let reflected = status.get("observedGeneration").map(|_| {
        let mut reflected = select_fields(status, kind.get_counter_fields());
        reflected[DESIRED_REPLICAS_FIELD] = get_desired_replicas(&live["spec"]).into();
        if find_status_condition(status, "Progressing")
            .is_some_and(|progressing| progressing["reason"] == DEADLINE_EXCEEDED)
        {
            reflected[STALLED_FIELD] = true.into();
        }
        reflected
    });
    let is_healthy = is_observed && kind.is_rolled_out(&live["spec"], status);
    Some(ObservedStatus {
        is_generation_observed: is_observed,
        ..ObservedStatus::new(is_healthy.into(), reflected)
    })
}

/// Whether Helm, Flux or kpt manages `template`. They use kstatus, which interprets pods in excess
/// of `spec.replicas` as still terminating.
fn is_evaluated_by_kstatus(template: &Value) -> bool {
    template
        .get_annotation("meta.helm.sh/release-name")
        .is_some()
        || template
            .get_annotation("config.k8s.io/owning-inventory")
            .is_some()
        || template
            .get_label("kustomize.toolkit.fluxcd.io/name")
            .is_some()
}

pub(super) fn aggregate_workload_status(input: &AggregationInput) -> Option<Value> {
    let kind = WorkloadKind::from_object(input.template)?;
    let spec = &input.template["spec"];
    if input.items.iter().all(|item| item.get_status().is_null())
        && input.get_previous_status().get("conditions").is_none()
    {
        return None;
    }
    let mut status = aggregate_counters(kind, input);
    let would_pass_early =
        !is_ready_on_all_targets(input) && kind.can_pass_rollout_status(spec, &status);
    status["observedGeneration"] = input
        .compute_observed_generation(|item| item.is_generation_observed() && !would_pass_early)
        .into();
    status["conditions"] = build_conditions(kind, input);
    Some(input.merge_status(status))
}

fn is_ready_on_all_targets(input: &AggregationInput) -> bool {
    input.is_true_for_all_targets(|item| item.is_ready())
}

fn aggregate_counters(kind: WorkloadKind, input: &AggregationInput) -> Value {
    let sum_field = |field: &str| match field {
        // These counters refer to an old revision until the controller observes the latest
        // manifest.
        "updatedReplicas" | "updatedNumberScheduled" => sum_counter(
            input
                .items
                .iter()
                .filter(|item| item.is_generation_observed()),
            field,
        ),
        _ => input.sum_counter(field),
    };
    let mut counters: BTreeMap<&str, i64> = kind
        .get_counter_fields()
        .iter()
        .map(|field| (*field, sum_field(field)))
        .collect();
    if kind == WorkloadKind::DaemonSet {
        return json!(counters);
    }
    let spec = &input.template["spec"];
    let template_replicas = get_desired_replicas(spec).clamp(0, i32::MAX.into());
    let member_replicas = input.sum_counter(DESIRED_REPLICAS_FIELD);
    let has_excess_replicas =
        member_replicas > template_replicas && is_evaluated_by_kstatus(input.template);
    if is_ready_on_all_targets(input)
        && (has_excess_replicas || !kind.is_rolled_out(spec, &json!(counters)))
    {
        for (field, count) in &mut counters {
            *count = if *field == "unavailableReplicas" {
                0
            } else {
                template_replicas
            };
        }
    } else if has_excess_replicas
        && input.is_true_for_all_targets(|item| !item.get_status().is_null())
    {
        for count in counters.values_mut() {
            *count = *count * template_replicas / member_replicas;
        }
    }
    json!(counters)
}

fn build_conditions(kind: WorkloadKind, input: &AggregationInput) -> Value {
    let is_ready = is_ready_on_all_targets(input);
    let message = match (is_ready, kind) {
        (false, _) => input.format_pending_clusters(|item| item.is_ready()),
        (true, WorkloadKind::DaemonSet) => format!(
            "pods available on members: {}",
            input.sum_counter("numberAvailable")
        ),
        (true, _) => format!(
            "pods available on members: {}",
            input.sum_counter("availableReplicas")
        ),
    };
    let reason = if is_ready {
        "AllClustersReady"
    } else {
        "ClustersNotReady"
    };
    let available = input.build_condition(
        "Available",
        format_condition_status(is_ready),
        reason,
        &message,
    );
    let is_stalled = |item: &&AggregatedStatusItem| {
        item.is_generation_observed() && item.get_status()[STALLED_FIELD] == true
    };
    // kubectl and kstatus match on these condition types and reasons.
    let progressing = match (kind, input.items.iter().find(is_stalled)) {
        (WorkloadKind::Deployment, Some(item)) => {
            let message = format!(
                "the rollout on {} has exceeded its progress deadline",
                item.cluster
            );
            input.build_condition("Progressing", "False", DEADLINE_EXCEEDED, &message)
        }
        (WorkloadKind::Deployment, None) => {
            let reason = if is_ready {
                "NewReplicaSetAvailable"
            } else {
                "ReplicaSetUpdated"
            };
            input.build_condition("Progressing", "True", reason, &message)
        }
        _ => input.build_condition(
            "Reconciling",
            format_condition_status(!is_ready),
            reason,
            &message,
        ),
    };
    json!([available, progressing])
}
