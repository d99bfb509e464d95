//! Status rules for custom kinds without hooks, based on the conventional conditions and
//! `observedGeneration`.

use serde_json::{Value, json};

use super::{AggregationInput, is_condition_true, select_fields};
use crate::api::condition::find_status_condition;
use crate::api::health::{AggregatedStatusItem, ObservedStatus, ResourceHealth};
use crate::api::object::{ObjectExt, as_items};
use crate::propagation::interpreter::definition::{
    CrdVersion, STATUS_OPTIONAL_ANNOTATION, StatusSubresource, get_field_schema, is_defaulted_from,
};
use crate::propagation::interpreter::workload::set_replica_count;

/// The condition types that are True on a healthy object.
const POSITIVE_CONDITIONS: [&str; 6] = [
    "Ready",
    "Available",
    "Healthy",
    "Accepted",
    "Programmed",
    "ResolvedRefs",
];
/// The condition types that are True on an unhealthy object.
const NEGATIVE_CONDITIONS: [&str; 4] = ["Stalled", "Reconciling", "Degraded", "Failed"];
const UNHEALTHY_PHASES: [&str; 3] = ["Failed", "Error", "Pending"];
/// The status lists whose items have `conditions`, as in the Gateway API.
const NESTED_CONDITION_LISTS: [&str; 3] = ["parents", "ancestors", "listeners"];
/// The conventional counters of a kind that has a scale subresource.
const COUNTERS: [&str; 3] = ["readyReplicas", "availableReplicas", "updatedReplicas"];
/// The key, in the reflected status, of the count at the scale subresource's `statusReplicasPath`.
const REPLICAS_FIELD: &str = "replicas";

fn has_type_in(condition: &Value, types: &[&str]) -> bool {
    types
        .iter()
        .any(|condition_type| condition["type"] == *condition_type)
}

fn is_standard_condition(condition: &Value) -> bool {
    has_type_in(condition, &POSITIVE_CONDITIONS) || has_type_in(condition, &NEGATIVE_CONDITIONS)
}

/// Reads `observedGeneration`, which some controllers, such as Argo Rollouts, write as a string.
fn get_observed_generation(status: &Value) -> Option<i64> {
    let generation = &status["observedGeneration"];
    generation
        .as_i64()
        .or_else(|| generation.as_str()?.parse().ok())
}

/// Whether `live` requires a status to be healthy, and has none other than its schema defaults.
fn is_required_status_missing(live: &Value, crd_version: &CrdVersion) -> bool {
    fn is_empty_value(value: &Value) -> bool {
        match value {
            Value::Object(fields) => fields.values().all(is_empty_value),
            Value::Array(list) => list.is_empty(),
            _ => value.is_null(),
        }
    }
    let schema = get_field_schema(&crd_version.schema, "status");
    let status = &live["status"];
    crd_version.status == StatusSubresource::Required
        && live.get_annotation(STATUS_OPTIONAL_ANNOTATION) != Some("true")
        && (is_empty_value(status) || is_defaulted_from(status, &schema["default"], schema))
}

pub(super) fn observe_custom_status(
    live: &Value,
    crd_version: Option<&CrdVersion>,
) -> ObservedStatus {
    let status = &live["status"];
    let conditions: Vec<&Value> = as_items(&status["conditions"])
        .iter()
        .filter(|condition| is_standard_condition(condition))
        .collect();
    let iter_condition_parents = || {
        NESTED_CONDITION_LISTS
            .iter()
            .flat_map(|list| as_items(&status[list]))
            .chain([status])
    };
    let iter_positive_conditions = || {
        iter_condition_parents()
            .flat_map(|parent| as_items(&parent["conditions"]))
            .filter(|condition| has_type_in(condition, &POSITIVE_CONDITIONS))
    };
    let is_observed = iter_positive_conditions()
        .chain([status])
        .filter_map(get_observed_generation)
        .all(|generation| generation >= live.generation());
    let is_failing = iter_positive_conditions().any(|condition| condition["status"] == "False")
        || NEGATIVE_CONDITIONS
            .iter()
            .any(|condition_type| is_condition_true(status, condition_type))
        || UNHEALTHY_PHASES
            .iter()
            .any(|phase| status["phase"] == *phase);
    let health = match is_observed && !is_failing {
        true if iter_positive_conditions().any(|condition| condition["status"] != "True") => {
            ResourceHealth::Unknown
        }
        is_healthy => is_healthy.into(),
    };
    let mut reflected = select_fields(status, &["observedGeneration"]);
    reflected["conditions"] = json!(conditions);
    if let Some(scale) = crd_version.and_then(|crd_version| crd_version.scale.as_ref()) {
        let counters = COUNTERS.map(|name| (name, status.get(name)));
        for (name, count) in counters
            .into_iter()
            .chain([(REPLICAS_FIELD, live.pointer(&scale.status_pointer))])
        {
            if let Some(count) = count.filter(|count| count.is_i64()) {
                reflected[name] = count.clone();
            }
        }
    }
    let mut observed_status = ObservedStatus {
        is_generation_observed: is_observed,
        ..ObservedStatus::new(health, Some(reflected))
    };
    if crd_version.is_some_and(|crd_version| is_required_status_missing(live, crd_version)) {
        observed_status.health = ResourceHealth::Unknown;
        observed_status.health_error = Some(format!(
            "no controller has written the status; if the kind has no controller that writes one, \
             annotate the object or its CustomResourceDefinition with \
             {STATUS_OPTIONAL_ANNOTATION}=true"
        ));
    }
    observed_status
}

/// Aggregates only the fields that members report, since the kind's schema may allow no others.
pub(super) fn aggregate_custom_status(
    input: &AggregationInput,
    crd_version: Option<&CrdVersion>,
) -> Option<Value> {
    if crd_version.is_some_and(|crd_version| crd_version.status == StatusSubresource::Absent) {
        return None;
    }
    let statuses = || {
        input
            .items
            .iter()
            .map(AggregatedStatusItem::get_status)
            .chain([input.get_previous_status()])
    };
    let has_generation = |status: &Value| status["observedGeneration"].is_i64();
    // Some controllers initially write no status. Such an object has not observed its generation.
    let is_generation_reported = statuses().any(has_generation);
    let generation = input.compute_observed_generation(|item| {
        item.is_generation_observed()
            && (!is_generation_reported || has_generation(item.get_status()))
    });
    let mut conditions: Vec<Value> = as_items(&input.get_previous_status()["conditions"])
        .iter()
        .filter(|condition| !is_standard_condition(condition))
        .cloned()
        .collect();
    for condition_type in POSITIVE_CONDITIONS.iter().chain(&NEGATIVE_CONDITIONS) {
        let Some(prototype) =
            statuses().find_map(|status| find_status_condition(status, condition_type))
        else {
            continue;
        };
        conditions.extend(merge_conditions(input, condition_type).map(|merged| {
            let mut aggregated = prototype.clone();
            for (field, value) in aggregated.as_object_mut().into_iter().flatten() {
                match merged.get(field) {
                    Some(merged_value) => *value = merged_value.clone(),
                    None if field == "observedGeneration" => *value = generation.into(),
                    None => {}
                }
            }
            aggregated
        }));
    }
    let mut fields = json!({});
    if is_generation_reported {
        fields["observedGeneration"] = generation.into();
    }
    if statuses().any(|status| !as_items(&status["conditions"]).is_empty()) {
        fields["conditions"] = conditions.into();
    }
    let mut status = input.merge_status(fields);
    if let Some(scale) = crd_version.and_then(|crd_version| crd_version.scale.as_ref()) {
        let counters = COUNTERS.map(|name| (name, format!("/{name}")));
        let replicas = (
            REPLICAS_FIELD,
            scale
                .status_pointer
                .trim_start_matches("/status")
                .to_owned(),
        );
        for (name, pointer) in counters.into_iter().chain([replicas]) {
            let is_reported = input
                .items
                .iter()
                .any(|item| item.get_status()[name].is_i64());
            if is_reported
                || input
                    .get_previous_status()
                    .pointer(&pointer)
                    .is_some_and(Value::is_i64)
            {
                set_replica_count(&mut status, &pointer, input.sum_counter(name)).ok()?;
            }
        }
    }
    Some(status)
}

/// Merges the `condition_type` conditions of all targets. The first unhealthy condition takes
/// precedence. Otherwise a positive condition is Unknown until every target reports it.
fn merge_conditions(input: &AggregationInput, condition_type: &str) -> Option<Value> {
    let healthy_status = if POSITIVE_CONDITIONS.contains(&condition_type) {
        "True"
    } else {
        "False"
    };
    let get_text =
        |condition: &Value, field: &str| condition[field].as_str().unwrap_or_default().to_owned();
    let mut conditions = (input
        .items
        .iter()
        .filter(|item| item.is_generation_observed()))
    .filter_map(|item| {
        Some((
            item.cluster,
            find_status_condition(item.get_status(), condition_type)?,
        ))
    });
    if let Some((cluster, unhealthy)) = conditions
        .clone()
        .find(|(_, condition)| condition["status"] != healthy_status)
    {
        let message = format!("{cluster}: {}", get_text(unhealthy, "message"));
        return Some(input.build_condition(
            condition_type,
            &get_text(unhealthy, "status"),
            &get_text(unhealthy, "reason"),
            &message,
        ));
    }
    let has_reported = |item: &AggregatedStatusItem| {
        item.is_generation_observed()
            && find_status_condition(item.get_status(), condition_type).is_some()
    };
    if healthy_status == "True" && !input.is_true_for_all_targets(has_reported) {
        return Some(input.build_condition(
            condition_type,
            "Unknown",
            "ClustersNotReady",
            &input.format_pending_clusters(has_reported),
        ));
    }
    conditions.next().map(|(_, first)| {
        input.build_condition(
            condition_type,
            healthy_status,
            &get_text(first, "reason"),
            &get_text(first, "message"),
        )
    })
}
