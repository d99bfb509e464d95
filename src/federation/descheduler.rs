//! Which replicas a member cannot run, so that the scheduler can move them.

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::Value;

use crate::api::condition::find_status_condition;
use crate::api::object::ObjectExt;
use crate::api::selector::{LabelSelector, matches_labels};

/// Whether the member's scheduler has rejected `pod` for at least `threshold`.
pub(crate) fn is_stuck_pod(pod: &Value, threshold: SignedDuration, now: Timestamp) -> bool {
    find_status_condition(&pod["status"], "PodScheduled").is_some_and(|condition| {
        let since = Timestamp::deserialize(&condition["lastTransitionTime"]);
        !pod.is_deleting()
            && condition["reason"] == "Unschedulable"
            && since.is_ok_and(|since| now.duration_since(since) >= threshold)
    })
}

/// The part of `share` that the member can run, if that is less. `pods` are all of the namespace's.
/// A pod that runs is never counted out, so the surge of a rolling update moves nothing.
pub(crate) fn compute_replica_limit(
    share: i64,
    selector: &LabelSelector,
    pods: &[Value],
    is_stuck: impl Fn(&Value) -> bool,
) -> Option<i64> {
    let (mut stuck_count, mut placed_count) = (0, 0);
    for pod in pods
        .iter()
        .filter(|pod| matches_labels(selector, pod.labels()))
    {
        let is_finished =
            pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed";
        if is_stuck(pod) {
            stuck_count += 1;
        } else if !is_finished && !pod.is_deleting() {
            placed_count += 1;
        }
    }
    // A StatefulSet creates no further pod while one is pending, so `stuck_count` can be too low.
    (stuck_count > 0 && placed_count < share).then_some(placed_count)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn limit_is_the_number_of_pods_that_are_not_stuck() {
        let now = Timestamp::constant(1_800_000_000, 0);
        let build_pod = |unschedulable_seconds: i64| {
            let since = now - SignedDuration::from_secs(unschedulable_seconds);
            let reason = (unschedulable_seconds > 0).then_some("Unschedulable");
            json!({"status": {"conditions": [{"type": "PodScheduled", "reason": reason, "lastTransitionTime": since}]}})
        };
        for (share, pod_ages, expected) in [
            (3, &[0, 300, 400][..], Some(1)),
            (3, &[0, 299, 400], Some(2)),
            (3, &[0, 0, 299], None),
            (2, &[0, 0, 400], None),
            (5, &[0, 400], Some(1)),
        ] {
            let pods: Vec<_> = pod_ages.iter().copied().map(build_pod).collect();
            let is_stuck = |pod: &Value| is_stuck_pod(pod, SignedDuration::from_mins(5), now);
            let limit = compute_replica_limit(share, &LabelSelector::default(), &pods, is_stuck);
            assert_eq!(limit, expected, "{share} {pod_ages:?}");
        }
    }
}
