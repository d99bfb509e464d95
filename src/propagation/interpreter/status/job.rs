//! Status rules for Jobs. The API server requires that counters never decrease, that timestamps are
//! set once, and that a finished Job has no active pods and an immutable status.

use serde_json::{Value, json};

use super::{
    AggregationInput, get_counter, is_condition_true, is_finished_job, select_fields, sum_counter,
};
use crate::api::condition::find_status_condition;
use crate::api::health::{AggregatedStatusItem, ObservedStatus, ResourceHealth};

/// The keys, in the reflected status, of the completion flag and of the failure reason.
const COMPLETE_FIELD: &str = "complete";
const FAILURE_FIELD: &str = "failure";

pub(super) fn observe_job_status(live: &Value) -> ObservedStatus {
    let status = &live["status"];
    let mut reflected = select_fields(
        status,
        &[
            "active",
            "ready",
            "succeeded",
            "failed",
            "startTime",
            "completionTime",
        ],
    );
    let health = if is_condition_true(status, "Failed") {
        reflected[FAILURE_FIELD] = select_fields(
            find_status_condition(status, "Failed").unwrap_or(&Value::Null),
            &["reason", "message"],
        );
        ResourceHealth::Unhealthy
    } else if is_condition_true(status, "Complete") {
        reflected[COMPLETE_FIELD] = true.into();
        ResourceHealth::Healthy
    } else if get_counter(status, "ready") > 0
        || get_counter(status, "succeeded") > 0
        || is_condition_true(status, "Suspended")
    {
        ResourceHealth::Healthy
    } else {
        ResourceHealth::Unknown
    };
    ObservedStatus {
        is_finished: is_finished_job(live),
        ..ObservedStatus::new(health, Some(reflected))
    }
}

impl ObservedStatus {
    /// The status of a finished Job that was deleted from its member, from its final `health`.
    pub(crate) fn from_finished_job(job: &Value, health: ResourceHealth) -> Option<Self> {
        let reflected = match health {
            ResourceHealth::Healthy => {
                let completions = job["spec"]["completions"].as_i64().unwrap_or(1);
                json!({COMPLETE_FIELD: true, "succeeded": completions})
            }
            ResourceHealth::Unhealthy => {
                json!({FAILURE_FIELD: {"message": "the failed Job was deleted from the member"}})
            }
            ResourceHealth::Unknown => return None,
        };
        Some(Self {
            is_finished: true,
            ..Self::new(health, Some(reflected))
        })
    }
}

pub(super) fn aggregate_job_status(input: &AggregationInput) -> Option<Value> {
    if is_finished_job(input.template) {
        return None;
    }
    // An item that is not current may belong to an earlier Job with this name, and a status that
    // was written cannot be reverted.
    let iter_current_items = || input.items.iter().filter(|item| item.is_current);
    let sum_monotonic = |field| {
        sum_counter(iter_current_items(), field)
            .max(get_counter(input.get_previous_status(), field))
    };
    let iter_timestamps = |field: &'static str| {
        iter_current_items().filter_map(move |item| item.get_status()[field].as_str())
    };
    let failed_item =
        iter_current_items().find(|item| item.get_status()[FAILURE_FIELD].is_object());
    let is_complete = input.is_true_for_all_targets(|item| {
        item.is_current && item.get_status()[COMPLETE_FIELD] == true
    });
    let is_finished = is_complete || failed_item.is_some();

    let now = crate::api::condition::truncate_timestamp_to_second(input.now).to_string();
    let is_started = input.is_true_for_all_targets(|item| {
        item.is_current && item.get_status()["startTime"].is_string()
    });
    let start_time = (input.get_previous_status()["startTime"].as_str()).or_else(|| {
        (is_started || is_finished).then(|| iter_timestamps("startTime").min().unwrap_or(&now))
    });
    let active = if is_finished {
        0
    } else {
        sum_counter(iter_current_items(), "active")
    };
    let mut status = json!({
        "active": active,
        "ready": sum_counter(iter_current_items(), "ready").min(active),
        "succeeded": sum_monotonic("succeeded"),
        "failed": sum_monotonic("failed"),
        "startTime": start_time,
    });
    let build_conditions = |types: [&str; 2], reason: &str, message: &str| {
        json!(types.map(|condition_type| input.build_condition(
            condition_type,
            "True",
            reason,
            message
        )))
    };
    if let Some(item) = failed_item {
        let (reason, message) = describe_failure(item);
        status["conditions"] = build_conditions(["FailureTarget", "Failed"], reason, &message);
    } else if is_complete {
        status["conditions"] = build_conditions(
            ["SuccessCriteriaMet", "Complete"],
            "CompletionsReached",
            "completed on every cluster",
        );
        status["completionTime"] = json!(iter_timestamps("completionTime").chain(start_time).max());
    }
    Some(input.merge_status(status))
}

fn describe_failure<'a>(item: &AggregatedStatusItem<'a>) -> (&'a str, String) {
    let failure = &item.get_status()[FAILURE_FIELD];
    let message = format!(
        "failed on {}: {}",
        item.cluster,
        failure["message"].as_str().unwrap_or_default()
    );
    (failure["reason"].as_str().unwrap_or("Failed"), message)
}
