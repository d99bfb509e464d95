//! Stabilization windows, rate limits and bounds.

use jiff::{SignedDuration, Timestamp};

use super::{ABLE_TO_SCALE, SCALING_LIMITED};
use crate::api::autoscaling::{
    AutoscalerSpec, MAX_STABILIZATION_SECONDS, PolicySelection, ScalingPolicy, ScalingRules,
    ScalingUnit,
};
use crate::api::condition::Condition;

const DEFAULT_DOWN_WINDOW_SECONDS: i32 = 300;
const DOUBLING_POLICY: ScalingPolicy = ScalingPolicy {
    type_: ScalingUnit::Percent,
    value: 100,
    period_seconds: 15,
};
const DEFAULT_UP_POLICIES: [ScalingPolicy; 2] = [
    DOUBLING_POLICY,
    ScalingPolicy {
        type_: ScalingUnit::Pods,
        value: 4,
        period_seconds: 15,
    },
];

/// The recent recommendations and changes of one autoscaler.
#[derive(Debug, Default)]
pub(crate) struct ScalingHistory {
    recommendations: Vec<(Timestamp, i64)>,
    changes: Vec<(Timestamp, i64)>,
}

fn iter_recent(
    entries: &[(Timestamp, i64)],
    seconds: i32,
    now: Timestamp,
) -> impl Iterator<Item = i64> {
    let window = SignedDuration::from_secs(seconds.into());
    (entries.iter())
        .filter(move |(time, _)| now.duration_since(*time) < window)
        .map(|(_, value)| *value)
}

impl ScalingHistory {
    /// Records that the replica count was changed by `difference`.
    pub(crate) fn record_change(&mut self, difference: i64, now: Timestamp) {
        self.changes.push((now, difference));
    }

    /// Returns the replica count to set, with the conditions AbleToScale and ScalingLimited.
    pub(super) fn apply_behavior(
        &mut self,
        spec: &AutoscalerSpec,
        current: i64,
        recommendation: i64,
        now: Timestamp,
    ) -> (i64, [Condition; 2]) {
        let retention = SignedDuration::from_secs(MAX_STABILIZATION_SECONDS.into());
        for entries in [&mut self.recommendations, &mut self.changes] {
            entries.retain(|(time, _)| now.duration_since(*time) < retention);
        }
        // After a restart, a whole window is observed before the count changes.
        if self.recommendations.is_empty() {
            self.recommendations.push((now, current));
        }
        let behavior = spec.behavior.clone().unwrap_or_default();
        let iter_window = |rules: &ScalingRules, default| {
            let seconds = rules.stabilization_window_seconds.unwrap_or(default);
            iter_recent(&self.recommendations, seconds, now)
        };
        let lowest = iter_window(&behavior.scale_up, 0).fold(recommendation, i64::min);
        let highest = iter_window(&behavior.scale_down, DEFAULT_DOWN_WINDOW_SECONDS)
            .fold(recommendation, i64::max);
        let stabilized = current.clamp(lowest, highest);
        self.recommendations.push((now, recommendation));

        let upper_limit = match spec.behavior {
            None => (current * 2).max(4),
            Some(_) => self.compute_limit(&behavior.scale_up, 1, current, now),
        };
        let lower_limit = self.compute_limit(&behavior.scale_down, -1, current, now);
        let rate_limited = stabilized.clamp(lower_limit, upper_limit);
        let range = spec.get_replica_range();
        let desired = rate_limited.clamp(*range.start(), *range.end());

        let able_reason = match stabilized.cmp(&recommendation) {
            std::cmp::Ordering::Less => "ScaleUpStabilized",
            std::cmp::Ordering::Equal => "ReadyForNewScale",
            std::cmp::Ordering::Greater => "ScaleDownStabilized",
        };
        let limit_reason = match (desired - rate_limited, rate_limited - stabilized) {
            (1.., _) => "TooFewReplicas",
            (..0, _) => "TooManyReplicas",
            (0, 1..) => "ScaleDownLimit",
            (0, ..0) => "ScaleUpLimit",
            (0, 0) => "DesiredWithinRange",
        };
        let conditions = [
            Condition::new(ABLE_TO_SCALE, true, able_reason, ""),
            Condition::new(SCALING_LIMITED, desired != stabilized, limit_reason, ""),
        ];
        (desired, conditions)
    }

    /// The furthest count that `rules` allow. `direction` is 1 for up and -1 for down.
    fn compute_limit(
        &self,
        rules: &ScalingRules,
        direction: i64,
        current: i64,
        now: Timestamp,
    ) -> i64 {
        let policies: &[ScalingPolicy] = match (rules.policies.as_slice(), direction) {
            ([], 1) => &DEFAULT_UP_POLICIES,
            ([], _) => &[DOUBLING_POLICY],
            (policies, _) => policies,
        };
        let allowed_changes = policies.iter().map(|policy| {
            let recent_change: i64 = iter_recent(&self.changes, policy.period_seconds, now).sum();
            let period_start = (current - recent_change).clamp(0, i32::MAX.into());
            let value = i64::from(policy.value);
            let step = match policy.type_ {
                ScalingUnit::Pods => value,
                ScalingUnit::Percent => (period_start * value + 99) / 100,
            };
            step + direction * (period_start - current)
        });
        let allowed_change = match rules.select_policy {
            PolicySelection::Max => allowed_changes.max(),
            PolicySelection::Min => allowed_changes.min(),
            PolicySelection::Disabled => None,
        };
        current + direction * allowed_change.unwrap_or_default().max(0)
    }
}
