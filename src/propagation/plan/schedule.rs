//! The scheduling phase of a plan: selects the claiming policy and the target clusters.

mod division;
mod peer_inputs;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use self::division::OmittedCluster;
use super::context::format_policy_version;
use super::{PlanContext, PlanInput, SuspendReason, is_job};
use crate::api::binding::{
    BindingSpec, LazyActivation, RemovalReason, TargetCluster, WorkloadGroups,
};
use crate::api::cluster::{Cluster, TaintEffect};
use crate::api::condition::{Condition, ScheduledReason};
use crate::api::object::format_truncated_list;
use crate::api::quota::FEDERATED_QUOTA;
use crate::api::{CLUSTER_OVERRIDE_POLICY, OVERRIDE_POLICY};
use crate::propagation::interpreter::WorkloadRequirements;
use crate::propagation::scheduler::capacity::CapacityReservation;
use crate::propagation::scheduler::{
    ClusterDecision, ClusterEviction, CompiledPropagationPolicy, EvictionCandidate, ScheduleError,
    ScheduleRequest, ScheduleResult,
};
use crate::propagation::{interpreter, scheduler};

/// How long to wait for every member's API discovery to report the kind of a new CRD.
const DISCOVERY_TIMEOUT: SignedDuration = SignedDuration::from_secs(60);

/// The claiming policy, target clusters and `Scheduled` condition of a template.
#[derive(Clone)]
pub(crate) struct SchedulingOutcome {
    pub(crate) policy: Option<Arc<CompiledPropagationPolicy>>,
    pub(crate) result: ScheduleResult,
    pub(crate) scheduled: Condition,
    /// Set if updates on the target clusters are suspended.
    pub(crate) suspend_reason: Option<SuspendReason>,
    /// Whether the template is a Job whose target clusters can no longer change.
    pub(crate) is_pinned: bool,
    /// The clusters whose replicas were reassigned because of an `omit` rule.
    pub(crate) omissions: Vec<OmittedCluster>,
    pub(crate) evictions: Vec<ClusterEviction>,
    pub(crate) requeue_at: Option<Timestamp>,
    pub(crate) reservation: Option<Arc<CapacityReservation>>,
    // The remaining fields are copied to the binding.
    pub(crate) is_placed_by_capacity: bool,
    pub(crate) workload_groups: WorkloadGroups,
    pub(crate) pod_labels: BTreeMap<String, String>,
    pub(crate) preserved_labels: BTreeMap<String, String>,
    pub(crate) placement_fingerprint: String,
    pub(crate) rescheduled_for: String,
    pub(crate) activation: Option<LazyActivation>,
}

impl SchedulingOutcome {
    /// Whether the claiming policy has `propagateDeps`.
    pub(crate) fn has_propagate_deps(&self) -> bool {
        self.policy
            .as_ref()
            .is_some_and(|policy| policy.spec.propagate_deps)
    }

    fn with_schedule_failure(mut self, reason: ScheduledReason, message: &str) -> Self {
        self.scheduled = Condition::from_scheduled_reason(reason, message);
        self
    }

    fn with_suspension(mut self, reason: ScheduledReason, message: String) -> Self {
        self.suspend_reason = Some(SuspendReason::new(&message));
        self.with_schedule_failure(reason, &message)
    }
}

/// Schedules the template. On any failure the previous targets are retained, so a deleted, invalid
/// or unsatisfiable policy deletes no member object.
pub(crate) fn schedule_template(
    context: &PlanContext,
    input: &PlanInput<'_>,
    object: &Value,
) -> SchedulingOutcome {
    schedule_template_with_observer(context, input, object, DivisionMode::Divide, &mut |_, _| {})
}

/// Schedules without division a template that was scheduled before its scale subresource was known.
/// `None` for any other template, and after a placement edit or a `rebalance`.
pub(crate) fn schedule_undivided(
    context: &PlanContext,
    input: &PlanInput<'_>,
    object: &Value,
) -> Option<SchedulingOutcome> {
    let binding = input
        .prior_binding
        .filter(|_| context.interpreters.is_scaled_by_subresource(object))?;
    let prior = &binding.spec;
    let policy = context
        .find_claiming_policy(input.template, binding.get_policy_key().as_ref())
        .ok()?;
    let is_undivided = division::is_divided_placement(policy)
        && prior
            .clusters
            .iter()
            .all(|target| target.replicas.is_none())
        && prior.placement_hash == policy.spec.placement.compute_hash()
        && prior.reschedule_triggered_at == prior.rescheduled_for
        && matches!(context.interpreters.get_workload(object), Ok(Some(_)));
    if !is_undivided {
        return None;
    }
    let mut scheduling =
        schedule_template_with_observer(context, input, object, DivisionMode::Skip, &mut |_, _| {});
    if scheduling.scheduled.is_true() {
        scheduling.scheduled = division::describe_deferred_division();
    }
    Some(scheduling)
}

/// Whether the scheduler receives the replica count of a template with a divided placement.
#[derive(Clone, Copy, PartialEq)]
enum DivisionMode {
    Divide,
    Skip,
}

/// Explains why each cluster is selected or not. Empty if the plan does not run the scheduler.
pub(crate) fn explain_cluster_decisions(
    context: &PlanContext,
    input: &PlanInput<'_>,
) -> Vec<ClusterDecision> {
    let mut context = context.clone();
    Arc::make_mut(&mut context.reservations).rewind_to_template(&input.template.key);
    let context = &context;
    let mut decisions = Vec::new();
    let mut explain = |request: &ScheduleRequest, clusters: &[Arc<Cluster>]| {
        decisions = scheduler::explain_schedule(request, clusters)
    };
    let object = input.template.parse_object();
    let undivided = schedule_undivided(context, input, &object).filter(|_| {
        super::plan_template(context, input)
            .scheduled
            .has_reason(ScheduledReason::NotDivided)
    });
    let mode = if undivided.is_some() {
        DivisionMode::Skip
    } else {
        DivisionMode::Divide
    };
    let scheduling = schedule_template_with_observer(context, input, &object, mode, &mut explain);
    let SchedulingOutcome {
        scheduled,
        omissions,
        ..
    } = undivided.unwrap_or(scheduling);
    if scheduled.has_reason(ScheduledReason::NotDivided) {
        for decision in decisions.iter_mut().filter(|decision| decision.is_selected) {
            decision.replicas = None;
            decision.reason = format!("matches the placement; {}", scheduled.message);
        }
    }
    decisions.extend(
        omissions
            .into_iter()
            .map(|OmittedCluster { cluster, policy }| ClusterDecision {
                cluster: cluster.name.clone(),
                is_selected: false,
                replicas: None,
                reason: format!("omitted by {policy}, so no replicas are assigned"),
            }),
    );
    decisions.sort_by(|a, b| a.cluster.cmp(&b.cluster));
    decisions
}

/// Called with each scheduler request and its candidate clusters.
type ScheduleObserver<'a> = &'a mut dyn FnMut(&ScheduleRequest, &[Arc<Cluster>]);

fn schedule_template_with_observer(
    context: &PlanContext,
    input: &PlanInput<'_>,
    object: &Value,
    mode: DivisionMode,
    observer: ScheduleObserver,
) -> SchedulingOutcome {
    let template = input.template;
    let empty_spec = BindingSpec::default();
    let prior = input
        .prior_binding
        .map_or(&empty_spec, |binding| &binding.spec);
    let current_policy = input
        .prior_binding
        .and_then(|binding| binding.get_policy_key());
    let claim = context.find_claiming_policy(template, current_policy.as_ref());
    let is_pinned = division::is_job_pinned(
        context,
        template,
        prior,
        claim.as_ref().ok().map(|policy| policy.as_ref()),
    );
    let mut clusters = prior.clusters.to_vec();
    clusters.retain(|target| is_pinned || context.get_cluster(&target.name).is_some());
    clusters.sort_by(|a, b| a.name.cmp(&b.name));
    let mut scheduling = SchedulingOutcome {
        policy: claim.as_ref().ok().copied().cloned(),
        result: ScheduleResult {
            clusters,
            affinity_name: prior.affinity_name.clone(),
        },
        scheduled: Condition::from_scheduled_reason(ScheduledReason::Success, ""),
        suspend_reason: None,
        is_pinned,
        omissions: Vec::new(),
        evictions: Vec::new(),
        requeue_at: None,
        reservation: None,
        is_placed_by_capacity: false,
        workload_groups: prior.workload_groups.clone(),
        pod_labels: prior.pod_labels.clone(),
        preserved_labels: prior.preserved_labels.clone(),
        placement_fingerprint: prior.placement_hash.clone(),
        rescheduled_for: prior.rescheduled_for.clone(),
        activation: prior.activation.clone(),
    };

    // The targets are those of the deleted Job. An empty fingerprint records that the recreated Job
    // is not scheduled yet.
    if is_job(&template.key) && division::is_template_recreated(context, template, prior) {
        scheduling.placement_fingerprint.clear();
    }

    if template.is_auto_propagated() && FEDERATED_QUOTA.matches_key(&template.key) {
        scheduling.policy = None;
        return match super::quota::list_assigned_clusters(context, object) {
            Ok(clusters) => {
                scheduling.result.clusters = clusters;
                scheduling
            }
            Err(message) => scheduling.with_suspension(ScheduledReason::InvalidTemplate, message),
        };
    }
    if template.is_auto_propagated() {
        let accessible_clusters = context.clusters.iter().filter(|cluster| {
            cluster
                .spec
                .access_scope
                .includes_namespace(template.key.name())
        });
        scheduling.result.clusters = accessible_clusters
            .map(|cluster| TargetCluster {
                name: cluster.name.clone(),
                replicas: None,
            })
            .collect();
        scheduling.scheduled = Condition::from_scheduled_reason(
            ScheduledReason::Namespace,
            "Namespaces are propagated to every member",
        );
        return scheduling;
    }
    let policy = match claim {
        Ok(policy) => policy,
        Err(_)
            if scheduling.result.clusters.is_empty()
                && !input.dependent_demand.dependents.is_empty() =>
        {
            scheduling.scheduled = Condition::from_scheduled_reason(
                ScheduledReason::Required,
                "propagated to the clusters of its dependents",
            );
            return scheduling;
        }
        Err(unclaimed) => {
            scheduling.result.clusters =
                unclaimed.compute_suspended_targets(prior, scheduling.result.clusters);
            return scheduling.with_suspension(ScheduledReason::Unclaimed, unclaimed.to_string());
        }
    };
    if let Some(validation_errors) = policy.validation_errors() {
        return scheduling.with_suspension(
            ScheduledReason::InvalidPolicy,
            format!("{} is invalid: {validation_errors}", policy.key),
        );
    }
    let namespace = policy.key.namespace();
    let kind = if namespace.is_empty() {
        CLUSTER_OVERRIDE_POLICY
    } else {
        OVERRIDE_POLICY
    };
    let mut required_overrides = policy
        .spec
        .dependent_overrides
        .iter()
        .map(|name| kind.build_key(namespace, name));
    if let Some(missing_override) =
        required_overrides.find(|key| context.override_policies.get(key).is_none())
    {
        return scheduling.with_suspension(
            ScheduledReason::WaitingForOverrides,
            format!("{} waits for {missing_override}", policy.key),
        );
    }
    scheduling.activation = policy
        .spec
        .is_lazy()
        .then(|| compute_activation(context, input, policy, prior));
    if scheduling
        .activation
        .as_ref()
        .is_some_and(|activation| activation.policy != format_policy_version(policy))
    {
        return scheduling.with_suspension(
            ScheduledReason::Lazy,
            format!(
                "{} has activationPreference: Lazy, so the change is deferred until the template \
                 is updated",
                policy.key
            ),
        );
    }
    if template.is_finished_job && !scheduling.result.clusters.is_empty() {
        return scheduling;
    }
    if is_pinned {
        let scheduled = division::describe_pinned_job(context, object, prior);
        return SchedulingOutcome {
            scheduled,
            rescheduled_for: prior.reschedule_triggered_at.clone(),
            ..scheduling
        };
    }
    let mut scheduling = run_scheduler(
        context,
        input,
        (object, mode),
        policy,
        prior,
        scheduling,
        observer,
    );
    super::database::replication::retain_primary(context, &template.key, prior, &mut scheduling);
    if is_job(&template.key)
        && scheduling.placement_fingerprint.is_empty()
        && !scheduling.scheduled.is_true()
    {
        scheduling.suspend_reason = Some(SuspendReason::new(&scheduling.scheduled.message));
    }
    scheduling
}

/// The active version of a Lazy policy, which is the version at the template's last edit.
fn compute_activation(
    context: &PlanContext,
    input: &PlanInput<'_>,
    policy: &CompiledPropagationPolicy,
    prior: &BindingSpec,
) -> LazyActivation {
    let template = input.template.compute_content_hash();
    let is_edited = match &prior.activation {
        Some(prior_activation) => prior_activation.template != template,
        None => {
            input.template.resource_version == 0
                || input.template.resource_version > context.get_spec_resource_version(&policy.key)
        }
    };
    let active_version = prior
        .activation
        .as_ref()
        .map(|prior_activation| prior_activation.policy.clone())
        .unwrap_or_default();
    LazyActivation {
        policy: if is_edited {
            format_policy_version(policy)
        } else {
            active_version
        },
        template,
    }
}

fn run_scheduler(
    context: &PlanContext,
    input: &PlanInput<'_>,
    (object, mode): (&Value, DivisionMode),
    policy: &CompiledPropagationPolicy,
    prior: &BindingSpec,
    mut scheduling: SchedulingOutcome,
    observer: ScheduleObserver,
) -> SchedulingOutcome {
    let placement = &policy.spec.placement;
    let is_divided = division::is_divided_placement(policy);
    let workload = match is_divided {
        true if mode == DivisionMode::Skip => Ok(None),
        true => division::get_divided_workload(context, input.template, object, prior),
        false => context.interpreters.get_workload(object),
    };
    // Components are never split, so their capacity is counted only for a single cluster.
    let is_single_set = placement.requires_capacity() && placement.selects_one_cluster();
    let workload = workload.and_then(|workload| {
        let components = is_single_set
            .then(|| context.interpreters.get_components(object))
            .transpose()?;
        Ok(components
            .filter(|components| !components.is_empty())
            .map(WorkloadRequirements::from_components)
            .or(workload))
    });
    let mut workload = match workload {
        Ok(workload) => workload,
        Err(error) => {
            return scheduling
                .with_suspension(ScheduledReason::InterpreterFailed, error.to_string());
        }
    };
    // A division that is computed from partial capacity data would persist.
    let is_capacity_unknown =
        |cluster: &Cluster| !cluster.is_not_ready() && cluster.status.resource_summary.is_none();
    if !context.is_preview()
        && workload.is_some()
        && placement.requires_capacity()
        && scheduling.result.clusters.is_empty()
        && let Some(cluster) = context
            .clusters
            .iter()
            .find(|cluster| is_capacity_unknown(cluster))
    {
        return scheduling.with_schedule_failure(
            ScheduledReason::Unschedulable,
            &format!("waiting for the capacity of cluster {}", cluster.name),
        );
    }

    // An Indexed Job is scheduled as one replica, so that one cluster gets all its indexes.
    let mut previous = Cow::Borrowed(&scheduling.result);
    let has_components = workload
        .as_ref()
        .is_some_and(|workload| !workload.components.is_empty());
    let is_indivisible =
        has_components || (is_divided && workload.is_some() && interpreter::is_indexed_job(object));
    scheduling.workload_groups = super::peers::resolve_workload_groups(input.template, policy);
    let peers =
        peer_inputs::build_constraints(context, &input.template.key, &scheduling.workload_groups);
    if is_indivisible {
        if let Some(workload) = &mut workload {
            workload.replicas = 1;
        }
        for target in &mut previous.to_mut().clusters {
            target.replicas = Some(1);
        }
    }
    let placement_fingerprint = placement.compute_hash();
    let request = ScheduleRequest {
        placement,
        target: input.template.as_selector_target(),
        workload: workload.as_ref(),
        previous: &previous,
        is_placement_changed: placement_fingerprint != prior.placement_hash,
        is_rebalance: prior.reschedule_triggered_at != prior.rescheduled_for,
        evicted_clusters: &[],
        peers: &peers,
    };
    // A selection among only the members that already serve a new CRD would persist too.
    let discovery_deadline = context
        .crd_created_at
        .get(&input.template.key.group_kind().group)
        .map(|time| *time + DISCOVERY_TIMEOUT);
    if discovery_deadline.is_some_and(|time| input.now < time)
        && scheduling.result.clusters.is_empty()
        && let Some(cluster) = request.find_cluster_without_kind(&context.clusters)
    {
        let message = format!("waiting for API discovery of the new kind on cluster {cluster}");
        return SchedulingOutcome {
            requeue_at: discovery_deadline,
            ..scheduling
        }
        .with_schedule_failure(ScheduledReason::WaitingForKind, &message);
    }
    let mut omissions = if is_divided && workload.is_some() {
        division::find_omitted_clusters(context, object)
    } else {
        Vec::new()
    };
    let mut candidates = Cow::Borrowed(&*context.clusters);
    if !omissions.is_empty() {
        candidates
            .to_mut()
            .retain(|cluster| !division::is_cluster_omitted(&omissions, &cluster.name));
    }
    let mut try_schedule = |evicted_clusters: &[String], clusters: &[Arc<Cluster>]| {
        let request = ScheduleRequest {
            evicted_clusters,
            ..request
        };
        peer_inputs::schedule_with_fallbacks(&request, &prior.replica_limits, |request| {
            observer(request, clusters);
            scheduler::schedule_template(request, clusters)
        })
    };
    let (mut evictions, requeue_at) = compute_evictions(context, input, policy, &scheduling.result);
    let unhealthy_removals = prior
        .pending_removals
        .iter()
        .filter(|removal| removal.decision.reason == RemovalReason::Unhealthy);
    let mut evicted_clusters: Vec<String> = unhealthy_removals
        .flat_map(|removal| removal.clusters.clone())
        .collect();
    evicted_clusters.extend(evictions.iter().map(|eviction| eviction.cluster.clone()));
    let mut result = try_schedule(&evicted_clusters, &candidates);
    let is_target = |name: &String| {
        let targets = &scheduling.result.clusters;
        targets
            .binary_search_by(|target| target.name.cmp(name))
            .is_ok()
    };
    // Evictions are cancelled if no replacement cluster is feasible.
    if result.is_err() && evicted_clusters.iter().any(is_target) {
        evicted_clusters.retain(|name| !is_target(name));
        evictions.clear();
        result = try_schedule(&evicted_clusters, &candidates);
    }
    // If only `omit` rules make the placement infeasible, their removals must not be suspended.
    if let Err(ScheduleError::NoFeasibleCluster(cause)) = &result
        && !omissions.is_empty()
        && let Ok(schedule_result) = scheduler::schedule_template(
            &ScheduleRequest {
                evicted_clusters: &evicted_clusters,
                ..request
            },
            &context.clusters,
        )
    {
        if schedule_result
            .clusters
            .iter()
            .all(|target| division::is_cluster_omitted(&omissions, &target.name))
        {
            omissions.clear();
            result = try_schedule(&evicted_clusters, &context.clusters);
        } else {
            let names =
                format_truncated_list(omissions.iter().map(|omission| &omission.cluster.name), 5);
            result = Err(ScheduleError::InsufficientCapacity(format!(
                "an omit rule excludes {names}, and as a result {cause}"
            )));
        }
    }
    scheduling.requeue_at = requeue_at;
    scheduling.omissions = omissions;
    match result {
        Ok(mut schedule_result) => {
            scheduling.reservation = workload.as_ref().and_then(|workload| {
                peer_inputs::reserve_added_replicas(
                    context,
                    input,
                    workload,
                    [&previous.clusters, &schedule_result.clusters],
                )
            });
            let has_shares =
                !is_indivisible && !is_job(&input.template.key) && is_divided && workload.is_some();
            scheduling.is_placed_by_capacity = has_shares && placement.requires_capacity();
            scheduling.pod_labels = if has_shares {
                peer_inputs::read_pod_labels(object)
            } else {
                BTreeMap::new()
            };
            let failover = (evictions.as_slice(), scheduling.result.clusters.as_slice());
            let missing_paths = super::preserved_state::preserve_state(
                &mut scheduling.preserved_labels,
                input,
                &policy.spec,
                failover,
            );
            if !missing_paths.is_empty() {
                let paths = format_truncated_list(missing_paths.iter(), 3);
                let message = format!(
                    "statePreservation found no label value in the evicted object's status at {paths}"
                );
                scheduling.scheduled =
                    Condition::from_scheduled_reason(ScheduledReason::Success, &message);
            }
            if is_indivisible {
                for target in &mut schedule_result.clusters {
                    target.replicas = None;
                }
                if !has_components {
                    scheduling.scheduled = division::describe_indexed_job();
                }
            } else if is_divided && workload.is_none() {
                scheduling.scheduled =
                    division::describe_undivided_replicas(object).unwrap_or(scheduling.scheduled);
            }
            let rescheduled_for = prior.reschedule_triggered_at.clone();
            SchedulingOutcome {
                result: schedule_result,
                evictions,
                placement_fingerprint,
                rescheduled_for,
                ..scheduling
            }
        }
        Err(error @ ScheduleError::NoFeasibleCluster(_)) => {
            scheduling.with_suspension(ScheduledReason::NoClusterFit, error.to_string())
        }
        Err(error) => {
            scheduling.requeue_at = requeue_at
                .into_iter()
                .chain(context.reservations.get_next_expiry())
                .min();
            scheduling.with_schedule_failure(ScheduledReason::Unschedulable, &error.to_string())
        }
    }
}

/// Returns the due evictions and the next deadline. A tainted cluster is a candidate even if it is
/// not a target, because it would otherwise be selected again after its toleration expires.
fn compute_evictions(
    context: &PlanContext,
    input: &PlanInput<'_>,
    policy: &CompiledPropagationPolicy,
    schedule_result: &ScheduleResult,
) -> (Vec<ClusterEviction>, Option<Timestamp>) {
    let mut monitored_clusters = HashSet::new();
    if policy.spec.has_application_failover() {
        monitored_clusters.extend(schedule_result.clusters.iter().map(|target| &target.name));
    }
    let candidates: Vec<EvictionCandidate<'_>> = context
        .clusters
        .iter()
        .filter_map(|cluster| {
            let unhealthy_since = monitored_clusters
                .contains(&cluster.name)
                .then(|| (input.get_observed_state)(&cluster.name).unhealthy_since)
                .flatten();
            let is_tainted = cluster
                .spec
                .taints
                .iter()
                .any(|taint| taint.effect == TaintEffect::NoExecute);
            (is_tainted || unhealthy_since.is_some()).then_some(EvictionCandidate {
                cluster,
                unhealthy_since,
            })
        })
        .collect();
    if candidates.is_empty() || !scheduler::is_majority_ready(&context.clusters) {
        return (Vec::new(), None);
    }
    let evictions = scheduler::compute_evictions(&policy.spec, &candidates, input.now);
    (evictions.due, evictions.next_deadline)
}
