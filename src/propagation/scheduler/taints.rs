//! Evaluates tolerations and ClusterTaintPolicies.

use jiff::Timestamp;

use crate::api::cluster::{Cluster, Taint, TaintEffect};
use crate::api::condition::ConditionStatus;
use crate::api::propagation::{Toleration, TolerationOperator};
use crate::api::taint_policy::{ConditionMatch, ConditionOperator, TaintPolicy};
use crate::api::{condition, selector};

/// The number of seconds for which `tolerations` tolerate `taint`; `None` means indefinitely. As in
/// Kubernetes, the first matching toleration is used.
pub(crate) fn get_toleration_seconds(tolerations: &[Toleration], taint: &Taint) -> Option<i64> {
    let matches_taint = |toleration: &&Toleration| {
        (toleration.key.is_empty() || toleration.key == taint.key)
            && toleration
                .effect
                .is_none_or(|effect| effect == taint.effect)
            && (toleration.operator == TolerationOperator::Exists
                || toleration.value == taint.value)
    };
    match tolerations.iter().find(matches_taint) {
        Some(toleration) => toleration
            .toleration_seconds
            .filter(|_| taint.effect == TaintEffect::NoExecute),
        None => Some(0),
    }
}

/// Formats `taint` in the syntax of `kubectl taint`.
pub(crate) fn format_taint(taint: &Taint) -> String {
    let separator = if taint.value.is_empty() { "" } else { "=" };
    format!("{}{separator}{}:{}", taint.key, taint.value, taint.effect)
}

/// The desired `spec.taints` of `cluster` under `policies`. Each NoExecute taint has a `timeAdded`.
pub(crate) fn compute_desired_taints(
    cluster: &Cluster,
    policies: &[&TaintPolicy],
    now: Timestamp,
) -> Vec<Taint> {
    let mut policies = policies.to_vec();
    policies.retain(|policy| selector::matches_affinity(&policy.spec.target_clusters, cluster));
    policies.sort_by_key(|&policy| (&policy.creation_timestamp, &policy.name));
    let current_taints = &cluster.spec.taints;
    let mut taints = current_taints.clone();
    for TaintPolicy { spec, .. } in policies {
        for desired in &spec.taints {
            let is_same_taint =
                |taint: &Taint| taint.key == desired.key && taint.effect == desired.effect;
            if matches_all_conditions(&spec.remove_on_conditions, cluster) {
                taints.retain(|taint| !is_same_taint(taint));
            } else if matches_all_conditions(&spec.add_on_conditions, cluster)
                && !taints.iter().any(is_same_taint)
            {
                // If an older policy just removed this taint, the existing one is restored, or its
                // `timeAdded` would change on every reconcile.
                let new_taint = Taint {
                    key: desired.key.clone(),
                    value: desired.value.clone(),
                    effect: desired.effect,
                    time_added: None,
                };
                taints.push(
                    current_taints
                        .iter()
                        .find(|taint| is_same_taint(taint))
                        .cloned()
                        .unwrap_or(new_taint),
                );
            }
        }
    }
    taints.sort_by_key(|taint| {
        current_taints
            .iter()
            .position(|old| old == taint)
            .unwrap_or(usize::MAX)
    });
    for taint in taints
        .iter_mut()
        .filter(|taint| taint.effect == TaintEffect::NoExecute)
    {
        taint
            .time_added
            .get_or_insert(condition::truncate_timestamp_to_second(now));
    }
    taints
}

fn matches_all_conditions(requirements: &[ConditionMatch], cluster: &Cluster) -> bool {
    let is_satisfied = |desired: &ConditionMatch| {
        condition::find_condition(&cluster.status.conditions, &desired.condition_type).is_some_and(
            |actual| {
                let status = match actual.status.as_str() {
                    "True" => ConditionStatus::True,
                    "False" => ConditionStatus::False,
                    _ => ConditionStatus::Unknown,
                };
                desired.status_values.contains(&status)
                    == (desired.operator == ConditionOperator::In)
            },
        )
    };
    !requirements.is_empty() && requirements.iter().all(is_satisfied)
}
