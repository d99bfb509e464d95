//! Which rules of a CronFederatedHPA are due, and their histories.

use jiff::{SignedDuration, Timestamp};

use crate::api::autoscaling::cron::{
    CronAutoscalerSpec, CronExecution, CronRule, DEFAULT_HISTORY_LIMIT, ExecutionHistory,
};
use crate::api::condition::{MAX_MESSAGE_BYTES, truncate_timestamp_to_second};
use crate::api::object::truncate_text;

/// What to execute now, and the histories to store afterwards.
pub(crate) struct CronPlan {
    /// Rule indices with their schedule times, the oldest first, so that the newest rule wins.
    pub(crate) due_rules: Vec<(usize, Timestamp)>,
    /// One item for each rule.
    pub(crate) histories: Vec<ExecutionHistory>,
}

/// A rule is due once its stored `nextExecutionTime` has passed. Of the occurrences that the hub
/// missed, only the last runs.
pub(crate) fn plan_executions(
    spec: &CronAutoscalerSpec,
    stored: &[ExecutionHistory],
    now: Timestamp,
) -> CronPlan {
    let now = truncate_timestamp_to_second(now);
    let mut plan = CronPlan {
        due_rules: Vec::new(),
        histories: Vec::new(),
    };
    for (index, rule) in spec.rules.iter().enumerate() {
        let stored = stored.iter().find(|history| history.rule_name == rule.name);
        let mut history = stored.cloned().unwrap_or_default();
        history.rule_name = rule.name.clone();
        let schedule = rule.parse_schedule().ok().filter(|_| !rule.suspend);
        if let (Some(schedule), Some(due_at)) = (&schedule, history.next_execution_time)
            && due_at <= now
            // Otherwise the schedule was edited after `due_at` was computed.
            && schedule.find_next(due_at - SignedDuration::from_secs(1)) == Some(due_at)
        {
            plan.due_rules.push((
                index,
                schedule
                    .find_previous(now)
                    .map_or(due_at, |time| time.max(due_at)),
            ));
        }
        history.next_execution_time = schedule.and_then(|schedule| schedule.find_next(now));
        plan.histories.push(history);
    }
    plan.due_rules.sort_by_key(|(_, time)| *time);
    plan
}

/// Adds an execution of `rule` to `history`. The error of `result` is its cause.
pub(crate) fn record_execution(
    history: &mut ExecutionHistory,
    rule: &CronRule,
    (schedule_time, now): (Timestamp, Timestamp),
    result: Result<(), String>,
) {
    let (executions, limit) = match result {
        Ok(()) => (
            &mut history.successful_executions,
            rule.successful_history_limit,
        ),
        Err(_) => (&mut history.failed_executions, rule.failed_history_limit),
    };
    let execution = CronExecution {
        schedule_time,
        execution_time: truncate_timestamp_to_second(now),
        applied_replicas: rule.target_replicas.filter(|_| result.is_ok()),
        applied_min_replicas: rule.target_min_replicas.filter(|_| result.is_ok()),
        applied_max_replicas: rule.target_max_replicas.filter(|_| result.is_ok()),
        message: truncate_text(&result.err().unwrap_or_default(), MAX_MESSAGE_BYTES / 4),
    };
    executions.insert(0, execution);
    executions.truncate(limit.unwrap_or(DEFAULT_HISTORY_LIMIT).unsigned_abs() as usize);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::parse_yaml;

    fn parse_spec(rules: &str) -> Result<CronAutoscalerSpec, crate::api::ValidationErrors> {
        CronAutoscalerSpec::from_object(&parse_yaml(&format!(
            "spec: {{scaleTargetRef: {{apiVersion: apps/v1, kind: Deployment, name: web}}, rules: [{rules}]}}")).unwrap())
    }

    fn parse_time(text: &str) -> Timestamp {
        format!("2027-03-{text}Z").parse().unwrap()
    }

    #[test]
    fn missed_rules_run_once_in_schedule_order() {
        let spec = parse_spec(
            "{name: day, schedule: '0 8 * * *', timeZone: Europe/Paris, targetReplicas: 9}, \
             {name: night, schedule: '0 20 * * *', targetReplicas: 0}, \
             {name: paused, schedule: '@hourly', suspend: true, targetReplicas: 1}",
        )
        .unwrap();
        let first = plan_executions(&spec, &[], parse_time("26T12:00:00.5"));
        assert_eq!(first.due_rules, []);
        let next_times: Vec<_> = first
            .histories
            .iter()
            .map(|history| history.next_execution_time)
            .collect();
        assert_eq!(
            next_times,
            [
                Some(parse_time("27T07:00:00")),
                Some(parse_time("26T20:00:00")),
                None
            ]
        );

        // Summer time starts on the 28th.
        let now = parse_time("29T12:00:00");
        let late = plan_executions(&spec, &first.histories, now);
        assert_eq!(
            late.due_rules,
            [
                (1, parse_time("28T20:00:00")),
                (0, parse_time("29T06:00:00"))
            ]
        );
        assert_eq!(plan_executions(&spec, &late.histories, now).due_rules, []);

        let edited = parse_spec("{name: day, schedule: '0 9 * * *', targetReplicas: 9}").unwrap();
        assert_eq!(
            plan_executions(&edited, &first.histories, now).due_rules,
            []
        );
    }

    #[test]
    fn invalid_rule_is_rejected_by_field() {
        for (fields, expected) in [
            (
                "schedule: '* * * * * *', targetReplicas: 1",
                "spec.rules[0].schedule",
            ),
            (
                "schedule: '0 0 31 2 *', targetReplicas: 1",
                "matches no date",
            ),
            (
                "schedule: '@daily', timeZone: Mars, targetReplicas: 1",
                "spec.rules[0].timeZone",
            ),
            (
                "schedule: '@daily', targetMinReplicas: 1",
                "spec.rules[0].targetReplicas",
            ),
        ] {
            let message = parse_spec(&format!("{{name: a, {fields}}}"))
                .unwrap_err()
                .to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
