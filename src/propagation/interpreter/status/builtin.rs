//! Status rules for the built-in kinds other than Jobs and replicated workloads.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{
    AggregationInput, format_condition_status, get_counter, is_condition_true,
    is_generation_observed, select_fields,
};
use crate::api::health::{AggregatedStatusItem, ObservedStatus};
use crate::api::object::as_items;
use crate::propagation::interpreter::get_group_and_kind;

const PDB_COUNTERS: [&str; 4] = [
    "currentHealthy",
    "desiredHealthy",
    "disruptionsAllowed",
    "expectedPods",
];

pub(super) fn observe_other_status(live: &Value) -> Option<ObservedStatus> {
    let status = &live["status"];
    let phase = status["phase"].as_str().unwrap_or_default();
    let (is_healthy, fields): (bool, &[&str]) = match get_group_and_kind(live) {
        ("", "Service") if live["spec"]["type"] != "LoadBalancer" => {
            return Some(ObservedStatus::new_without_status());
        }
        ("", "Service") | ("networking.k8s.io", "Ingress") => (
            !as_items(&status["loadBalancer"]["ingress"]).is_empty(),
            &["loadBalancer"],
        ),
        ("", "Pod") => (
            phase == "Succeeded" || (phase == "Running" && is_condition_true(status, "Ready")),
            &["phase"],
        ),
        ("", "PersistentVolumeClaim") => (phase == "Bound", &["phase"]),
        ("", "PersistentVolume") => (matches!(phase, "Available" | "Bound"), &["phase"]),
        ("batch", "CronJob") => (true, &["active", "lastScheduleTime", "lastSuccessfulTime"]),
        ("autoscaling", "HorizontalPodAutoscaler") => {
            (true, &["currentReplicas", "desiredReplicas"])
        }
        ("apiextensions.k8s.io", "CustomResourceDefinition") => {
            let is_established = is_condition_true(status, "Established");
            return Some(ObservedStatus::new(is_established.into(), None));
        }
        ("policy", "PodDisruptionBudget") => {
            let is_observed = is_generation_observed(live);
            let is_healthy = is_observed
                && get_counter(status, "currentHealthy") >= get_counter(status, "desiredHealthy");
            let reflected =
                select_fields(status, &[&PDB_COUNTERS[..], &["disruptedPods"]].concat());
            return Some(ObservedStatus {
                is_generation_observed: is_observed,
                ..ObservedStatus::new(is_healthy.into(), Some(reflected))
            });
        }
        _ => return None,
    };
    Some(ObservedStatus::new(
        is_healthy.into(),
        Some(select_fields(status, fields)),
    ))
}

pub(super) fn aggregate_other_status(input: &AggregationInput) -> Option<Value> {
    let statuses = || input.items.iter().map(AggregatedStatusItem::get_status);
    let fields = match get_group_and_kind(input.template) {
        // The API server rejects load balancer addresses on other Service types.
        ("", "Service") if input.template["spec"]["type"] != "LoadBalancer" => json!({}),
        ("", "Service") | ("networking.k8s.io", "Ingress") => merge_load_balancer_addresses(input),
        ("", "Pod") => aggregate_pod_status(input),
        ("", "PersistentVolumeClaim") => {
            json!({"phase": aggregate_phase(input, &["Lost", "Pending", "Bound"])})
        }
        ("", "PersistentVolume") => {
            let precedence = ["Failed", "Pending", "Available", "Bound", "Released"];
            json!({"phase": aggregate_phase(input, &precedence)})
        }
        ("batch", "CronJob") => {
            let find_latest_time = |field: &str| {
                statuses()
                    .chain([input.get_previous_status()])
                    .filter_map(|status| status[field].as_str())
                    .max()
            };
            let active_jobs: Vec<_> = statuses()
                .flat_map(|status| as_items(&status["active"]))
                .collect();
            json!({
                "active": active_jobs,
                "lastScheduleTime": find_latest_time("lastScheduleTime"),
                "lastSuccessfulTime": find_latest_time("lastSuccessfulTime"),
            })
        }
        ("autoscaling", "HorizontalPodAutoscaler") => json!({
            "currentReplicas": input.sum_counter("currentReplicas"),
            "desiredReplicas": input.sum_counter("desiredReplicas"),
        }),
        ("policy", "PodDisruptionBudget") => aggregate_pdb_status(input),
        _ => return None,
    };
    Some(input.merge_status(fields))
}

fn merge_load_balancer_addresses(input: &AggregationInput) -> Value {
    let has_ip_mode = get_group_and_kind(input.template) == ("", "Service");
    let mut addresses = BTreeMap::new();
    for address in input
        .items
        .iter()
        .flat_map(|item| as_items(&item.get_status()["loadBalancer"]["ingress"]))
    {
        let mut entry = address.clone();
        // An old member omits `ipMode`. The hub's API server would default it, so the stored status
        // would never equal the aggregated one.
        if has_ip_mode && address["ip"].is_string() && address["ipMode"].is_null() {
            entry["ipMode"] = "VIP".into();
        }
        addresses
            .entry((address["hostname"].as_str(), address["ip"].as_str()))
            .or_insert(entry);
    }
    json!({"loadBalancer": {"ingress": addresses.into_values().collect::<Vec<_>>()}})
}

/// The first phase in `precedence` that any target has. A target that is not known to have the
/// latest manifest counts as `Pending`.
fn aggregate_phase(input: &AggregationInput, precedence: &[&'static str]) -> &'static str {
    let has_phase = |item: &AggregatedStatusItem, phase: &str| {
        let reported_phase = item.get_status()["phase"]
            .as_str()
            .filter(|reported| item.is_current && precedence.contains(reported));
        reported_phase.unwrap_or("Pending") == phase
    };
    precedence
        .iter()
        .find(|phase| input.items.iter().any(|item| has_phase(item, phase)))
        .unwrap_or(&"Pending")
}

fn aggregate_pod_status(input: &AggregationInput) -> Value {
    let phase = aggregate_phase(input, &["Failed", "Pending", "Running", "Succeeded"]);
    if phase == "Pending" && input.get_previous_status().get("conditions").is_none() {
        return json!({});
    }
    let is_ready = input.is_true_for_all_targets(|item| item.is_ready());
    let (reason, message) = match is_ready {
        true if phase == "Succeeded" => ("PodCompleted", String::new()),
        true => ("AllClustersReady", String::new()),
        false => (
            "ClustersNotReady",
            input.format_pending_clusters(|item| item.is_ready()),
        ),
    };
    let status = format_condition_status(is_ready && phase == "Running");
    let condition = input.build_condition("Ready", status, reason, &message);
    json!({"phase": phase, "conditions": [condition]})
}

fn aggregate_pdb_status(input: &AggregationInput) -> Value {
    let mut disrupted = Map::new();
    for item in input.items {
        let pods = item.get_status()["disruptedPods"]
            .as_object()
            .into_iter()
            .flatten();
        disrupted.extend(pods.map(|(pod, eviction_time)| {
            (format!("{}/{pod}", item.cluster), eviction_time.clone())
        }));
    }
    let mut status: Value = PDB_COUNTERS
        .iter()
        .map(|field| (*field, input.sum_counter(field)))
        .collect();
    status["disruptedPods"] = disrupted.into();
    status["observedGeneration"] = input
        .compute_observed_generation(|item| item.is_generation_observed())
        .into();
    status
}
