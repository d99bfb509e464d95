//! Divides a PodDisruptionBudget as the replicas that it selects are divided.

use serde::Deserialize;
use serde_json::Value;

use super::PlanContext;
use crate::api::binding::TargetCluster;
use crate::api::object::ObjectExt;
use crate::api::selector::LabelSelector;
use crate::propagation::scheduler::split_completions;

pub(crate) const DISRUPTION_BUDGET_KIND: (&str, &str) = ("policy/v1", "PodDisruptionBudget");

/// A field of `spec`, and its value on one cluster.
pub(super) type BudgetShare = (&'static str, i64);

/// One share for each of `targets`. `None` unless `object` is a budget with an absolute number, that
/// selects divided replicas. A budget that allows any eviction allows one on each cluster, since a
/// node there could otherwise never be drained.
pub(super) fn divide_disruption_budget(
    context: &PlanContext,
    object: &Value,
    targets: &[TargetCluster],
) -> Option<Vec<BudgetShare>> {
    let spec = &object["spec"];
    if !object.is_group_kind("policy", DISRUPTION_BUDGET_KIND.1) {
        return None;
    }
    let (field, count) = ["minAvailable", "maxUnavailable"]
        .into_iter()
        .find_map(|field| Some((field, spec[field].as_i64()?)))?;
    let selector = LabelSelector::deserialize(&spec["selector"]).ok()?;
    let replicas = context
        .peers
        .sum_selected_replicas(object.namespace(), &selector);
    let total: i64 = replicas.values().sum();
    if total == 0 || count < 0 {
        return None;
    }
    let weights: Vec<_> = replicas
        .iter()
        .map(|(name, replicas)| TargetCluster {
            name: (*name).to_owned(),
            replicas: Some(*replicas),
        })
        .collect();
    let shares = split_completions(count, &weights);
    let compute_share = |target: &TargetCluster| {
        let index = weights.iter().position(|weight| weight.name == target.name);
        let (share, replicas) = index.map_or((0, 0), |index| {
            (shares[index], replicas[target.name.as_str()])
        });
        let value = match field {
            "minAvailable" if count < total => share.min(replicas - 1).max(0),
            "minAvailable" => share,
            _ => share.max(count.min(1)),
        };
        (field, value)
    };
    Some(targets.iter().map(compute_share).collect())
}
