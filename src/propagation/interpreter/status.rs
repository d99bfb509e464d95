//! Computes the status of member objects, and aggregates it into the template's status.
//!
//! The aggregated status must pass the validation of the hub's API server, and must make
//! `kubectl rollout status`, `kubectl wait` and Helm succeed only when every target is ready.

mod builtin;
mod custom;
mod job;
mod replicas;

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::definition::CrdVersion;
use super::get_group_and_kind;
use crate::api::condition::{
    MAX_MESSAGE_BYTES, find_status_condition, truncate_timestamp_to_second,
};
use crate::api::health::{AggregatedStatusItem, ObservedStatus};
use crate::api::object::{ObjectExt, format_truncated_list, get_api_group, truncate_text};

/// The maximum number of cluster names in a condition message.
const MAX_LISTED_CLUSTERS: usize = 5;

/// Whether `object` is a Job with a `Complete` or `Failed` condition.
pub(crate) fn is_finished_job(object: &Value) -> bool {
    object.is_group_kind("batch", "Job")
        && ["Complete", "Failed"]
            .iter()
            .any(|condition_type| is_condition_true(&object["status"], condition_type))
}

/// False for the built-in kinds whose status has no health information.
pub(super) fn has_status(api_version: &str, kind: &str) -> bool {
    match get_api_group(api_version) {
        "" => {
            matches!(
                kind,
                "Pod"
                    | "Service"
                    | "PersistentVolume"
                    | "PersistentVolumeClaim"
                    | "ReplicationController"
            )
        }
        "networking.k8s.io" => kind == "Ingress",
        "rbac.authorization.k8s.io"
        | "admissionregistration.k8s.io"
        | "flowcontrol.apiserver.k8s.io"
        | "scheduling.k8s.io"
        | "storage.k8s.io"
        | "discovery.k8s.io"
        | "policy.karmada.io"
        | "node.k8s.io" => false,
        _ => true,
    }
}

/// Computes the health and reflected status of `live` by the built-in rules.
pub(super) fn observe_builtin_status(
    live: &Value,
    crd_version: Option<&CrdVersion>,
) -> ObservedStatus {
    if !has_status(live.api_version(), live.kind()) {
        return ObservedStatus::new_without_status();
    }
    if live.is_group_kind("batch", "Job") {
        return job::observe_job_status(live);
    }
    let built_in = crate::database::replication::observe_replica_group(live)
        .or_else(|| replicas::observe_workload_status(live));
    built_in
        .or_else(|| builtin::observe_other_status(live))
        .unwrap_or_else(|| {
            let mut observed = custom::observe_custom_status(live, crd_version);
            super::operators::refine_operator_status(live, &mut observed);
            observed
        })
}

/// The complete new status of `template` by the built-in rules, or `None` if it needs no update.
pub(super) fn aggregate_builtin_status(
    template: &Value,
    crd_version: Option<&CrdVersion>,
    items: &[AggregatedStatusItem],
    now: Timestamp,
) -> Option<Value> {
    let input = AggregationInput {
        template,
        items,
        now,
    };
    match get_group_and_kind(template) {
        _ if !has_status(template.api_version(), template.kind()) => None,
        // The hub's API server manages the status of these kinds.
        ("apiextensions.k8s.io" | "apiregistration.k8s.io", _) => None,
        ("batch", "Job") => job::aggregate_job_status(&input),
        ("apps", _) | ("", "ReplicationController") => replicas::aggregate_workload_status(&input),
        _ => builtin::aggregate_other_status(&input)
            .or_else(|| custom::aggregate_custom_status(&input, crd_version)),
    }
}

/// A template and the statuses of its target clusters.
struct AggregationInput<'a> {
    template: &'a Value,
    items: &'a [AggregatedStatusItem<'a>],
    now: Timestamp,
}

impl AggregationInput<'_> {
    fn get_previous_status(&self) -> &Value {
        &self.template["status"]
    }

    /// The template's status with `fields` merged in. A null value removes its field.
    fn merge_status(&self, fields: Value) -> Value {
        let mut status = self
            .get_previous_status()
            .as_object()
            .cloned()
            .unwrap_or_default();
        status.extend(if let Value::Object(fields) = fields {
            fields
        } else {
            Map::new()
        });
        status.retain(|_, value| !value.is_null());
        Value::Object(status)
    }

    fn sum_counter(&self, field: &str) -> i64 {
        sum_counter(self.items.iter(), field)
    }

    /// Whether there is at least one target, and `predicate` is true for each.
    fn is_true_for_all_targets(&self, predicate: impl Fn(&AggregatedStatusItem) -> bool) -> bool {
        !self.items.is_empty() && self.items.iter().all(predicate)
    }

    /// The template's generation if `is_observed` is true for all targets, or else an earlier one.
    fn compute_observed_generation(
        &self,
        is_observed: impl Fn(&AggregatedStatusItem) -> bool,
    ) -> i64 {
        if self.is_true_for_all_targets(is_observed) {
            self.template.generation()
        } else {
            compute_lagging_generation(self.template)
        }
    }

    /// Builds a condition. It keeps the previous `lastTransitionTime` if `status` is unchanged.
    fn build_condition(
        &self,
        condition_type: &str,
        status: &str,
        reason: &str,
        message: &str,
    ) -> Value {
        let transition_time = find_status_condition(self.get_previous_status(), condition_type)
            .filter(|previous| previous["status"] == status)
            .and_then(|previous| previous.get("lastTransitionTime"))
            .filter(|time| !time.is_null())
            .cloned()
            .unwrap_or_else(|| json!(truncate_timestamp_to_second(self.now)));
        json!({
            "type": condition_type,
            "status": status,
            "reason": reason,
            "message": truncate_text(message, MAX_MESSAGE_BYTES),
            "lastTransitionTime": transition_time,
        })
    }

    /// A condition message that lists the targets for which `is_complete` is false.
    fn format_pending_clusters(
        &self,
        is_complete: impl Fn(&AggregatedStatusItem) -> bool,
    ) -> String {
        let names: Vec<&str> = self
            .items
            .iter()
            .filter(|item| !is_complete(item))
            .map(|item| item.cluster)
            .collect();
        if names.is_empty() {
            return "not scheduled to any cluster".to_owned();
        }
        format!(
            "waiting for {}",
            format_truncated_list(names.iter(), MAX_LISTED_CLUSTERS)
        )
    }
}

/// The `observedGeneration` of `template` while a target is out of date: always below its
/// generation, even if all targets had observed that generation before an override changed.
pub(super) fn compute_lagging_generation(template: &Value) -> i64 {
    get_counter(&template["status"], "observedGeneration")
        .min(template.generation() - 1)
        .max(0)
}

/// Whether two statuses are equal, ignoring condition timestamps and the zero values that the API
/// server omits.
pub(super) fn is_status_equivalent(first: &Value, second: &Value) -> bool {
    const TIMESTAMP_FIELDS: [&str; 4] = [
        "lastTransitionTime",
        "lastUpdateTime",
        "lastProbeTime",
        "lastHeartbeatTime",
    ];
    fn is_zero_value(value: &Value) -> bool {
        match value {
            Value::Object(map) => map.values().all(is_zero_value),
            Value::Array(list) => list.is_empty(),
            _ => value.is_null() || value == 0 || value == "",
        }
    }
    match (first, second) {
        (Value::Object(left), Value::Object(right)) => {
            let mut keys = left
                .keys()
                .chain(right.keys().filter(|key| !left.contains_key(*key)));
            keys.all(|key| {
                TIMESTAMP_FIELDS.contains(&key.as_str())
                    || is_status_equivalent(&first[key], &second[key])
            })
        }
        (Value::Array(left), Value::Array(right)) => {
            left.len() == right.len()
                && left
                    .iter()
                    .zip(right)
                    .all(|(left, right)| is_status_equivalent(left, right))
        }
        _ => first == second || (is_zero_value(first) && is_zero_value(second)),
    }
}

/// The integer `status[field]`, or 0 if it is absent.
fn get_counter(status: &Value, field: &str) -> i64 {
    status[field].as_i64().unwrap_or(0)
}

/// The sum of the counter `field` over `items`, saturating at `i32::MAX`.
fn sum_counter<'a>(items: impl Iterator<Item = &'a AggregatedStatusItem<'a>>, field: &str) -> i64 {
    items.fold(0, |sum, item| {
        get_counter(item.get_status(), field)
            .max(0)
            .saturating_add(sum)
            .min(i32::MAX.into())
    })
}

fn is_condition_true(status: &Value, condition_type: &str) -> bool {
    find_status_condition(status, condition_type)
        .is_some_and(|condition| condition["status"] == "True")
}

fn format_condition_status(is_true: bool) -> &'static str {
    if is_true { "True" } else { "False" }
}

/// A map of those `fields` that are present in `status`.
fn select_fields(status: &Value, fields: &[&str]) -> Value {
    fields
        .iter()
        .filter_map(|field| Some(((*field).to_owned(), status.get(field)?.clone())))
        .collect()
}

/// Whether `status.observedGeneration` of `live` is current. Built-in controllers always set it.
fn is_generation_observed(live: &Value) -> bool {
    live["status"]["observedGeneration"]
        .as_i64()
        .is_some_and(|generation| generation >= live.generation())
}
