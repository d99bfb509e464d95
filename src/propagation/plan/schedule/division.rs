//! Constraints on replica division: started Jobs, `omit` rules and indivisible counts.

use std::sync::Arc;

use serde_json::Value;

use crate::api::binding::BindingSpec;
use crate::api::cluster::Cluster;
use crate::api::condition::{Condition, ScheduledReason};
use crate::api::object::{ObjectExt, ObjectKey, format_truncated_list};
use crate::api::propagation::ReplicaStrategy;
use crate::propagation::interpreter;
use crate::propagation::interpreter::WorkloadRequirements;
use crate::propagation::plan::{PlanContext, ResourceTemplate, is_job};
use crate::propagation::scheduler::CompiledPropagationPolicy;

pub(crate) fn is_divided_placement(policy: &CompiledPropagationPolicy) -> bool {
    policy.spec.placement.resolve_replica_strategy() != ReplicaStrategy::Duplicated
}

/// Whether `prior` is the binding of a deleted template with the same name. A migrated or restored
/// binding can have a different or empty UID for the same template.
pub(crate) fn is_template_recreated(
    context: &PlanContext,
    template: &ResourceTemplate,
    prior: &BindingSpec,
) -> bool {
    let uids = [&template.uid, &prior.resource.uid];
    context.is_binding_trusted(prior)
        && uids[0] != uids[1]
        && uids.iter().all(|uid| !uid.is_empty())
}

/// Whether `template` is a Job whose assignment in `prior` is final. `completions` is immutable and
/// an unreachable member may still run its Job, so a reassignment would lose or repeat work.
pub(crate) fn is_job_pinned(
    context: &PlanContext,
    template: &ResourceTemplate,
    prior: &BindingSpec,
    policy: Option<&CompiledPropagationPolicy>,
) -> bool {
    is_job(&template.key)
        && !is_template_recreated(context, template, prior)
        && !prior.placement_hash.is_empty()
        && prior
            .clusters
            .iter()
            .any(|target| prior.is_target_cluster(&target.name))
        && (policy.is_some_and(is_divided_placement)
            || prior
                .clusters
                .iter()
                .any(|target| target.replicas.is_some()))
}

/// The `Scheduled` condition of an unfinished pinned Job. False if the Job can never complete.
pub(crate) fn describe_pinned_job(
    context: &PlanContext,
    object: &Value,
    prior: &BindingSpec,
) -> Condition {
    const REMEDY: &str = "recreate the Job to reschedule it";
    let unjoined_targets: Vec<_> = prior
        .clusters
        .iter()
        .filter(|target| context.get_cluster(&target.name).is_none())
        .collect();
    let is_divided = prior
        .clusters
        .iter()
        .filter(|target| target.replicas.is_some())
        .count()
        > 1;
    if !unjoined_targets.is_empty() {
        let names = format_truncated_list(unjoined_targets.iter().map(|target| &target.name), 5);
        let message =
            format!("the Job has completions assigned to the unjoined clusters {names}: {REMEDY}");
        Condition::from_scheduled_reason(ScheduledReason::ClusterRemoved, &message)
    } else if !interpreter::is_indexed_job(object) {
        let message = format!(
            "a started Job with a divided placement keeps its target clusters, so that no \
             completion is lost or repeated: {REMEDY}"
        );
        Condition::from_scheduled_reason(ScheduledReason::JobStarted, &message)
    } else if is_divided {
        let message =
            format!("this Indexed Job was divided, so some of its indexes never run: {REMEDY}");
        Condition::from_scheduled_reason(ScheduledReason::IndexesDivided, &message)
    } else {
        describe_indexed_job()
    }
}

pub(crate) fn describe_indexed_job() -> Condition {
    let message = "an Indexed Job cannot be divided, since its indexes start at 0 on every \
                   cluster: all indexes run on the first target cluster";
    Condition::from_scheduled_reason(ScheduledReason::NotDivided, message)
}

/// The `Scheduled` condition of a non-workload with a divided placement and `spec.replicas`.
pub(crate) fn describe_undivided_replicas(object: &Value) -> Option<Condition> {
    let replicas = object["spec"]["replicas"].as_i64()?;
    let message = format!(
        "spec.replicas is not divided, so each cluster gets all {replicas}: dividing a {} requires \
         a CustomResourceDefinition with a scale subresource (offline, in the input files) or a \
         replicaResource hook",
        object.kind()
    );
    Some(Condition::from_scheduled_reason(
        ScheduledReason::NotDivided,
        &message,
    ))
}

/// The `Scheduled` condition of a template that was scheduled before its scale subresource was
/// known.
pub(crate) fn describe_deferred_division() -> Condition {
    let message = "replicas are not divided yet, since the template was scheduled before its \
                   scale subresource was known: each cluster keeps all replicas until the next \
                   change or `pennant rebalance`";
    Condition::from_scheduled_reason(ScheduledReason::NotDivided, message)
}

/// The workload to divide. A template that omits its replica count keeps the total of `prior`: an
/// autoscaler owns the count, and the API server's default would delete member objects.
pub(crate) fn get_divided_workload(
    context: &PlanContext,
    template: &ResourceTemplate,
    object: &Value,
    prior: &BindingSpec,
) -> Result<Option<WorkloadRequirements>, interpreter::InterpreterError> {
    let mut workload = context.interpreters.get_workload(object)?;
    let total_replicas = prior
        .clusters
        .iter()
        .filter_map(|target| target.replicas)
        .fold(0, i64::saturating_add);
    if total_replicas > 0
        && !is_template_recreated(context, template, prior)
        && (template.has_default_replicas
            || context
                .interpreters
                .is_replica_count_omitted(object, &template.provenance))
    {
        workload.get_or_insert_default().replicas = total_replicas.min(i32::MAX.into());
    }
    Ok(workload)
}

/// A cluster that is assigned no replicas because an `omit` rule matches it.
#[derive(Clone)]
pub(crate) struct OmittedCluster {
    pub(crate) cluster: Arc<Cluster>,
    /// The override policy that has the rule.
    pub(crate) policy: ObjectKey,
}

/// The clusters on which an `omit` rule matches `object`, sorted by name.
pub(crate) fn find_omitted_clusters(context: &PlanContext, object: &Value) -> Vec<OmittedCluster> {
    let candidates = context
        .override_policies
        .list_candidates(object.as_selector_target());
    if !candidates
        .iter()
        .any(|policy| policy.rules().iter().any(|rule| rule.omit))
    {
        return Vec::new();
    }
    let clusters: Vec<&Cluster> = context.clusters.iter().map(Arc::as_ref).collect();
    let omissions = context.override_policies.find_omissions(object, &clusters);
    let build_omission = |(index, policy): (usize, _)| OmittedCluster {
        cluster: context.clusters[index].clone(),
        policy,
    };
    let mut omissions: Vec<_> = omissions.into_iter().map(build_omission).collect();
    omissions.sort_by(|a, b| a.cluster.name.cmp(&b.cluster.name));
    omissions
}

pub(crate) fn is_cluster_omitted(omissions: &[OmittedCluster], cluster: &str) -> bool {
    omissions
        .binary_search_by(|omission| omission.cluster.name.as_str().cmp(cluster))
        .is_ok()
}
