//! CronFederatedHPA: sets a replica count, or the bounds of a FederatedHPA, on a schedule.

use std::collections::HashSet;

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff1::ZonedDateTime;
use jiff1::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{FEDERATED_HPA, ScaleTargetRef, validate_range};
use crate::api::condition::Condition;
use crate::api::{FieldError, ValidationErrors, decode_field_strictly, is_default};

const MAX_RULE_COUNT: usize = 64;
const MAX_HISTORY_LIMIT: i32 = 32;
pub(crate) const DEFAULT_HISTORY_LIMIT: i32 = 3;

/// The object to scale, and when.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CronAutoscalerSpec {
    /// A FederatedHPA, or a template whose kind has a scale subresource, in the same namespace.
    pub(crate) scale_target_ref: ScaleTargetRef,
    /// The schedules.
    pub(crate) rules: Vec<CronRule>,
}

/// One schedule, and the values that it sets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CronRule {
    /// A unique name of 1 to 32 characters.
    pub(crate) name: String,
    /// A cron expression with five fields, or a name such as @daily.
    pub(crate) schedule: String,
    /// For a template: its replica count.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) target_replicas: Option<i32>,
    /// For a FederatedHPA: its minReplicas.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) target_min_replicas: Option<i32>,
    /// For a FederatedHPA: its maxReplicas.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) target_max_replicas: Option<i32>,
    /// Skips the rule's executions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) suspend: bool,
    /// An IANA time zone. The default is UTC.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) time_zone: Option<String>,
    /// The number of successful executions in status, from 1 to 32. The default is 3.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) successful_history_limit: Option<i32>,
    /// The number of failed executions in status, from 0 to 32. The default is 3.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) failed_history_limit: Option<i32>,
}

/// The parsed schedule of a rule. Validation and execution both use it.
pub(crate) struct CronSchedule {
    expression: Cron,
    time_zone: TimeZone,
}

impl CronSchedule {
    /// The first occurrence after `time`.
    pub(crate) fn find_next(&self, time: Timestamp) -> Option<Timestamp> {
        let next = self
            .expression
            .find_next_occurrence(&self.to_zoned(time)?, false);
        Timestamp::from_second(next.ok()?.timestamp().as_second()).ok()
    }

    /// The last occurrence at or before `time`.
    pub(crate) fn find_previous(&self, time: Timestamp) -> Option<Timestamp> {
        let previous = self
            .expression
            .find_previous_occurrence(&self.to_zoned(time)?, true);
        Timestamp::from_second(previous.ok()?.timestamp().as_second()).ok()
    }

    fn to_zoned(&self, time: Timestamp) -> Option<ZonedDateTime> {
        let time = jiff1::Timestamp::from_second(time.as_second()).ok()?;
        Some(time.to_zoned_datetime(self.time_zone.clone()))
    }
}

impl CronRule {
    /// The error's field is relative to the rule.
    pub(crate) fn parse_schedule(&self) -> Result<CronSchedule, FieldError> {
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed);
        let expression = (parser.sloppy_ranges(true).build().parse(&self.schedule))
            .map_err(|error| FieldError::new("schedule", error.to_string()))?;
        let time_zone = match self.time_zone.as_deref().filter(|name| !name.is_empty()) {
            None => TimeZone::UTC,
            Some(name) => TimeZone::get(name).map_err(|_| {
                FieldError::new(
                    "timeZone",
                    "must be an IANA time zone, such as Europe/Paris",
                )
            })?,
        };
        Ok(CronSchedule {
            expression,
            time_zone,
        })
    }

    fn validate_fields(&self, targets_autoscaler: bool) -> Vec<FieldError> {
        let mut errors = Vec::new();
        if !(1..=32).contains(&self.name.chars().count()) {
            errors.push(FieldError::new("name", "must have 1 to 32 characters"));
        }
        match self.parse_schedule() {
            Err(error) => errors.push(error),
            Ok(schedule) if schedule.find_next(Timestamp::UNIX_EPOCH).is_none() => {
                errors.push(FieldError::new("schedule", "matches no date"));
            }
            Ok(_) => {}
        }
        let has_bounds = self
            .target_min_replicas
            .or(self.target_max_replicas)
            .is_some();
        if has_bounds != targets_autoscaler || self.target_replicas.is_some() == targets_autoscaler
        {
            let message = "is required for a workload; a FederatedHPA requires targetMinReplicas or \
                           targetMaxReplicas instead";
            errors.push(FieldError::new("targetReplicas", message));
        }
        let min_replicas = self.target_min_replicas.unwrap_or(1);
        for (field, value, range) in [
            ("targetReplicas", self.target_replicas, 0..=i32::MAX),
            ("targetMinReplicas", self.target_min_replicas, 1..=i32::MAX),
            (
                "targetMaxReplicas",
                self.target_max_replicas,
                min_replicas..=i32::MAX,
            ),
            (
                "successfulHistoryLimit",
                self.successful_history_limit,
                1..=MAX_HISTORY_LIMIT,
            ),
            (
                "failedHistoryLimit",
                self.failed_history_limit,
                0..=MAX_HISTORY_LIMIT,
            ),
        ] {
            if let Some(value) = value {
                validate_range(field, value, range, &mut errors);
            }
        }
        errors
    }
}

impl CronAutoscalerSpec {
    /// Decodes and validates the spec of a CronFederatedHPA.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let spec: Self = decode_field_strictly(object, "spec")?;
        let mut errors = Vec::new();
        spec.scale_target_ref
            .validate_fields("spec.scaleTargetRef", &mut errors);
        if spec.rules.len() > MAX_RULE_COUNT {
            let message = format!("must have at most {MAX_RULE_COUNT} items");
            return Err(FieldError::new("spec.rules", message).into());
        }
        let mut names = HashSet::new();
        for (index, rule) in spec.rules.iter().enumerate() {
            let mut rule_errors = rule.validate_fields(spec.targets_autoscaler());
            if !names.insert(&rule.name) {
                rule_errors.push(FieldError::new("name", "is already used"));
            }
            errors.extend(rule_errors.into_iter().map(|error| {
                FieldError::new(
                    format!("spec.rules[{index}].{}", error.field),
                    error.message,
                )
            }));
        }
        ValidationErrors::ensure_empty(errors).map(|()| spec)
    }

    /// Whether the target is a FederatedHPA.
    pub(crate) fn targets_autoscaler(&self) -> bool {
        FEDERATED_HPA.matches_key(&self.scale_target_ref.to_key(""))
    }
}

/// The executions of each rule.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct CronAutoscalerStatus {
    /// One item for each rule.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) execution_histories: Vec<ExecutionHistory>,
    /// Valid.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
}

/// The executions of one rule.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ExecutionHistory {
    /// The rule's name.
    pub(crate) rule_name: String,
    /// Unset while the rule is suspended.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) next_execution_time: Option<Timestamp>,
    /// The newest first.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) successful_executions: Vec<CronExecution>,
    /// The newest first.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) failed_executions: Vec<CronExecution>,
}

/// One execution of a rule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CronExecution {
    /// When the execution was due.
    pub(crate) schedule_time: Timestamp,
    /// When it ran.
    pub(crate) execution_time: Timestamp,
    /// The replica count that it set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) applied_replicas: Option<i32>,
    /// The minReplicas that it set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) applied_min_replicas: Option<i32>,
    /// The maxReplicas that it set.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) applied_max_replicas: Option<i32>,
    /// The cause of a failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) message: String,
}
