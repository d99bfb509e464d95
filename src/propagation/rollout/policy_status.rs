//! The status of a RolloutPolicy or ClusterRolloutPolicy.

use foldhash::HashSet;

use super::store::RolloutStore;
use crate::api::condition::{Condition, ConditionStatus, VALID};
use crate::api::policy_status::{FindingCode, LintFinding, PolicyStatus};
use crate::api::rollout::Rollout;
use crate::propagation::plan::PlanContext;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;

const MAX_FINDING_COUNT: usize = 10;

/// Computes the status of `policy` from its stored Rollouts and the current clusters.
pub(crate) fn compute_policy_status(
    policy: &CompiledRolloutPolicy,
    context: &PlanContext,
    store: &RolloutStore,
) -> PolicyStatus {
    let rollouts: Vec<&Rollout> = store
        .iter_rollouts_in_scope(policy.key.namespace())
        .filter(|rollout| rollout.status.policy.name == policy.key.name())
        .filter(|rollout| !rollout.metadata.resource_version.is_empty())
        .filter(|rollout| rollout.get_policy_key().as_ref() == Some(&policy.key))
        .collect();
    let cluster_names: HashSet<_> = rollouts
        .iter()
        .flat_map(|rollout| rollout.status.iter_cluster_statuses())
        .map(|(name, _)| name)
        .collect();
    let valid_condition = match &policy.validation_errors {
        Some(errors) => Condition::new(
            VALID,
            ConditionStatus::False,
            "Invalid",
            &errors.to_string(),
        ),
        None => Condition::new(VALID, ConditionStatus::True, "Valid", ""),
    };
    PolicyStatus {
        observed_generation: policy.generation,
        conditions: vec![valid_condition],
        matched_objects: rollouts
            .iter()
            .map(|rollout| rollout.status.objects.len())
            .sum(),
        matched_clusters: cluster_names.len(),
        findings: list_findings(policy, context),
        ..PolicyStatus::default()
    }
}

/// The validation errors of `policy`, then its waves that match no cluster.
fn list_findings(policy: &CompiledRolloutPolicy, context: &PlanContext) -> Vec<LintFinding> {
    let field_errors = policy.validation_errors.iter().flat_map(|errors| &errors.0);
    let mut findings: Vec<_> = field_errors
        .map(|error| LintFinding::new(FindingCode::Invalid, &error.field, &error.message))
        .collect();
    let waves = policy.assign_waves(context.clusters.iter().map(AsRef::as_ref));
    for (index, (wave, cluster_names)) in waves.into_iter().enumerate() {
        if cluster_names.is_empty() {
            findings.push(LintFinding::new(
                FindingCode::UnusedRule,
                format!("spec.waves[{index}].clusters"),
                format!(
                    "wave {} matches no cluster, so it verifies no revision",
                    wave.name
                ),
            ));
        }
    }
    findings.truncate(MAX_FINDING_COUNT);
    findings
}
