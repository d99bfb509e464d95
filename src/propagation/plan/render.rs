//! The render phase of a plan: replica shares, then overrides, then defaults and sanitization.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use super::disruption_budget::{BudgetShare, divide_disruption_budget};
use super::expander::{Expander, ExpansionInput, ExpansionPlan, build_expander};
use super::gate::EarlierRevisionGate;
use super::schedule::SchedulingOutcome;
use super::{
    PlanContext, PlanGate, PlanInput, PropagationPlan, RenderGroup, RenderOutcome,
    RenderedManifest, SuspendReason,
};
use crate::api;
use crate::api::binding::{BindingDependency, ObjectRef, SyncState, TargetCluster};
use crate::api::budget;
use crate::api::cluster::Cluster;
use crate::api::object::{
    ObjectExt, ObjectKey, SelectorTarget, compute_digest, format_truncated_list,
};
use crate::api::propagation::ConflictResolution;
use crate::application::secret_reference::resolve_data_references;
use crate::propagation::overrides::{AppliedRule, OverriddenObject, OverrideOutcome};
use crate::propagation::plan::TemplateUsage;
use crate::propagation::scheduler::ScheduleResult;
use crate::propagation::{interpreter, scheduler};

/// The counts that one cluster is assigned of a divided workload.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct ReplicaShare {
    replicas: Option<i64>,
    completions: Option<i64>,
    disruption_budget: Option<BudgetShare>,
}

impl ReplicaShare {
    /// Returns `object` with this share's counts. `None` if the replicas are not divided.
    fn revise_replicas(
        self,
        context: &PlanContext,
        object: &Value,
    ) -> Result<Option<Value>, interpreter::InterpreterError> {
        if let Some((field, count)) = self.disruption_budget {
            let mut revised = object.clone();
            revised["spec"][field] = count.into();
            return Ok(Some(revised));
        }
        let Some(replicas) = self.replicas else {
            return Ok(None);
        };
        let mut revised = context
            .interpreters
            .revise_replicas(object.clone(), replicas)?;
        if let (Some(share), Some(field)) =
            (self.completions, revised.pointer_mut("/spec/completions"))
        {
            *field = share.into();
        }
        Ok(Some(revised))
    }
}

/// How to treat the defaults that the hub's API server added to a template.
#[derive(Clone, Copy, PartialEq)]
enum DefaultsMode {
    Resolve,
    /// Also omits a Service's overridden `clusterIP`, since the member's allocation is immutable.
    Keep,
}

struct TemplateRenderer<'a> {
    context: &'a PlanContext,
    input: &'a PlanInput<'a>,
    template: &'a Value,
    scheduling: &'a SchedulingOutcome,
    defaults_mode: DefaultsMode,
    has_changed_defaults: bool,
    gate: &'a dyn PlanGate,
    /// The Secrets that overrides take values from.
    input_keys: BTreeSet<ObjectKey>,
}

pub(super) fn render_template(
    gate: &dyn PlanGate,
    context: &PlanContext,
    input: &PlanInput<'_>,
    object: &Value,
    scheduling: &SchedulingOutcome,
) -> (Vec<RenderGroup>, TemplateUsage, ExpansionPlan) {
    let _budget = budget::enter_plan();
    let mut tagged_object = interpreter::tag_allocated_values(object);
    for (key, value) in &scheduling.preserved_labels {
        let labelled = tagged_object.get_or_insert_with(|| object.clone());
        api::object::set_metadata_entry(labelled, "labels", key, value);
    }
    let object = tagged_object.as_ref().unwrap_or(object);
    let defaults_mode = DefaultsMode::Resolve;
    let mut renderer = TemplateRenderer {
        context,
        input,
        template: object,
        scheduling,
        defaults_mode,
        has_changed_defaults: false,
        gate,
        input_keys: BTreeSet::new(),
    };
    let resolved_render = renderer.render_groups();
    // Manifests that members accepted with the hub's defaults are retained until the next change,
    // so that neither a hub upgrade nor a CRD change restarts a pod or starts a rollout.
    let is_accepted =
        |groups: &[RenderGroup]| is_render_accepted(gate, context, input, scheduling, groups);
    if renderer.has_changed_defaults
        && input.prior_binding.is_some()
        && !is_accepted(&resolved_render.0)
    {
        renderer.defaults_mode = DefaultsMode::Keep;
        let retained_render = renderer.render_groups();
        if is_accepted(&retained_render.0) {
            return retained_render;
        }
    }
    resolved_render
}

/// Whether a member has applied `groups` or a rollout stores them, and no cluster is `Failed`.
pub(super) fn is_render_accepted(
    gate: &dyn PlanGate,
    context: &PlanContext,
    input: &PlanInput<'_>,
    scheduling: &SchedulingOutcome,
    groups: &[RenderGroup],
) -> bool {
    let Some(status) = input.prior_binding.map(|binding| &binding.status) else {
        return false;
    };
    // During a rollout and after a rollback, `status.revision` also covers earlier revisions.
    status
        .clusters
        .iter()
        .all(|group| group.state != SyncState::Failed)
        && gate
            .is_newest_revision(context, groups, &scheduling.result.clusters)
            .unwrap_or_else(|| {
                status.clusters.iter().any(|group| group.state.is_applied())
                    && super::is_stored_revision(groups, status)
            })
}

impl TemplateRenderer<'_> {
    fn render_groups(&mut self) -> (Vec<RenderGroup>, TemplateUsage, ExpansionPlan) {
        let Self {
            context,
            input,
            template: object,
            scheduling,
            ..
        } = *self;
        let mut suspended_clusters: BTreeMap<SuspendReason, Vec<Arc<Cluster>>> = BTreeMap::new();
        let mut shares: BTreeMap<(ReplicaShare, Option<u32>), Vec<Arc<Cluster>>> = BTreeMap::new();
        for (name, assignment) in compute_cluster_assignments(context, input, object, scheduling) {
            let Some(cluster) = context.get_cluster(name).cloned() else {
                continue;
            };
            let outdated_version = interpreter::find_outdated_version(
                input.template.key.group_kind(),
                &cluster.status.kubernetes_version,
            )
            .filter(|_| self.defaults_mode == DefaultsMode::Resolve);
            self.has_changed_defaults |= outdated_version.is_some();
            match assignment {
                Ok(share) => shares
                    .entry((share, outdated_version))
                    .or_default()
                    .push(cluster),
                Err(reason) => suspended_clusters.entry(reason).or_default().push(cluster),
            }
        }

        let mut groups: Vec<RenderGroup> = suspended_clusters
            .into_iter()
            .map(|(reason, clusters)| RenderGroup::from_suspension(clusters, reason))
            .collect();
        let claim = scheduling
            .policy
            .as_ref()
            .map(|policy| (&policy.key, policy.spec.resource_selectors.as_slice()));
        let mut usage = TemplateUsage::new(
            input.template.as_selector_target(),
            claim,
            &scheduling.result,
            &scheduling.scheduled,
        );
        usage.record_skips(context, input.template, claim.map(|(policy, _)| policy));
        if let Some((policy, _)) = claim {
            for field in interpreter::list_stripped_fields(object, &input.template.provenance) {
                usage.record_ignored_field(policy, &field);
            }
        }
        if !scheduling.omissions.is_empty() {
            let omitted_clusters: Vec<&Cluster> = scheduling
                .omissions
                .iter()
                .map(|omission| &*omission.cluster)
                .collect();
            let policies = &context.override_policies;
            policies.visit_outcomes(object, &omitted_clusters, |outcome| {
                let target = input.template.as_selector_target();
                record_outcome(&mut usage, context, target, &omitted_clusters, &outcome);
            });
        }
        let mut expander = build_expander(ExpansionInput {
            context,
            input,
            template: object,
            scheduling,
            gate: self.gate,
        });
        let suspended_count = groups.len();
        for (variant, clusters) in shares {
            groups.extend(self.render_share(
                variant,
                clusters,
                expander.as_deref_mut(),
                &mut usage,
            ));
        }
        let mut expansion = expander
            .map(|expander| expander.finish_expansion(&mut groups[suspended_count..]))
            .unwrap_or_default();
        expansion.input_keys.append(&mut self.input_keys);
        // The clusters that were rendered before the limit depend on timing, so all of them fail.
        if let Some(error) = budget::get_plan_error()
            && groups.len() > suspended_count
        {
            let failed_groups = groups.drain(suspended_count..);
            let mut clusters: Vec<_> = failed_groups.flat_map(|group| group.clusters).collect();
            clusters.sort_by(|a, b| a.name.cmp(&b.name));
            let target = input.template.as_selector_target();
            let policies = context.override_policies.list_candidates(target);
            let message = append_policy_names(error, policies.iter().map(|policy| &policy.key));
            groups.push(RenderGroup::from_error(clusters, &message));
            expansion.clear_tasks();
        }
        (groups, usage, expansion)
    }

    /// Renders the groups of `clusters`, which are sorted by name and have the same share and
    /// outdated version.
    fn render_share(
        &mut self,
        (share, outdated_version): (ReplicaShare, Option<u32>),
        clusters: Vec<Arc<Cluster>>,
        mut expander: Option<&mut (dyn Expander + '_)>,
        usage: &mut TemplateUsage,
    ) -> Vec<RenderGroup> {
        let Self {
            context,
            input,
            template,
            scheduling,
            ..
        } = *self;
        let _budget = budget::fork_render();
        if let Err(error) = budget::check_cpu_time() {
            return vec![RenderGroup::from_error(clusters, &error)];
        }
        let revised = match share.revise_replicas(context, template) {
            Ok(revised) => revised,
            Err(error) => return vec![RenderGroup::from_error(clusters, &error)],
        };
        let object = revised.as_ref().unwrap_or(template);
        let targets: Vec<&Cluster> = clusters.iter().map(Arc::as_ref).collect();
        let mut indexed_groups = Vec::new();
        let render_outcome = |outcome: OverrideOutcome| {
            let target = input.template.as_selector_target();
            record_outcome(usage, context, target, &targets, &outcome);
            if share.replicas > Some(0) && !scheduling.is_pinned {
                usage.record_dropped_replicas(std::slice::from_ref(&outcome));
            }
            let first_index = outcome.cluster_indices.first().copied();
            let indices = outcome.cluster_indices.iter();
            let clusters: Vec<_> = indices.map(|index| clusters[*index].clone()).collect();
            let group = match (outcome.result, &mut expander) {
                (Ok(overridden), Some(expander)) if !overridden.is_omitted => {
                    let groups = expander.render_groups(overridden, clusters, usage);
                    return indexed_groups
                        .extend(groups.into_iter().map(|group| (first_index, group)));
                }
                (Ok(overridden), _)
                    if overridden.is_omitted
                        && scheduling.is_pinned
                        && !input.template.is_finished_job =>
                {
                    let message = "an omit rule would drop the Job's completions on this cluster: \
                        remove the rule, or recreate the Job";
                    RenderGroup::from_suspension(clusters, SuspendReason::new(message))
                }
                (Ok(overridden), _) => {
                    self.finalize_group(overridden, clusters, outdated_version, usage)
                }
                (Err(error), _) => RenderGroup::from_suspension(clusters, error.into()),
            };
            group.charge_plan_memory();
            indexed_groups.push((first_index, group));
        };
        let policies = &context.override_policies;
        policies.visit_outcomes(object, &targets, render_outcome);
        // The order of the groups is part of a plan's revision.
        indexed_groups.sort_by_key(|(first_index, _)| *first_index);
        indexed_groups.into_iter().map(|(_, group)| group).collect()
    }

    /// Builds the group of `clusters`, whose overrides produced `overridden`.
    fn finalize_group(
        &mut self,
        overridden: OverriddenObject,
        clusters: Vec<Arc<Cluster>>,
        outdated_version: Option<u32>,
        usage: &mut TemplateUsage,
    ) -> RenderGroup {
        let Self {
            context,
            input,
            template,
            scheduling,
            ..
        } = *self;
        let OverriddenObject {
            mut object,
            is_omitted,
            applied_rules,
            ..
        } = overridden;
        if is_omitted {
            return RenderGroup {
                applied_rules,
                ..RenderGroup::new(clusters, RenderOutcome::Omitted)
            };
        }
        let reference_result = resolve_data_references(&mut object, &mut |key| {
            self.input_keys.insert(key.clone());
            context.get_object(key)
        });
        let has_references = match reference_result {
            Ok(has_references) => has_references,
            Err(error) => {
                let policies = applied_rules.iter().map(|rule| &rule.policy.key);
                return RenderGroup::from_error(clusters, &append_policy_names(error, policies));
            }
        };
        if self.defaults_mode == DefaultsMode::Resolve {
            let provenance = &input.template.provenance;
            let inputs = interpreter::RenderInputs {
                template,
                provenance,
                applied_rules: &applied_rules,
                outdated_version,
            };
            self.has_changed_defaults |=
                interpreter::resolve_defaults(&mut object, inputs, &context.interpreters);
        }
        sanitize_and_record_paths(
            &mut object,
            template,
            &applied_rules,
            self.defaults_mode,
            usage,
        );
        self.has_changed_defaults |= interpreter::has_overridden_cluster_ip(&object, template);
        crate::api::secret::merge_string_data(&mut object);
        let spec = scheduling.policy.as_ref().map(|policy| &policy.spec);
        let dependency_result = if scheduling.has_propagate_deps() {
            list_dependencies(context, &object)
        } else {
            Ok(Vec::new())
        };
        let dependencies = match dependency_result {
            Ok(dependencies) => dependencies,
            Err(error) => return RenderGroup::from_error(clusters, &error),
        };

        let conflict_resolution = match spec {
            Some(spec) => spec.conflict_resolution,
            None if input.dependent_demand.overwrite => ConflictResolution::Overwrite,
            None => ConflictResolution::Abort,
        };
        let source = Some(input.template.json());
        let mut manifest = match RenderedManifest::from_render(&object, conflict_resolution, source)
        {
            Ok(manifest) => manifest,
            Err(error) => {
                let policies = applied_rules.iter().map(|rule| &rule.policy.key);
                return RenderGroup::from_error(clusters, &append_policy_names(error, policies));
            }
        };
        // Shares one allocation of the key among all manifests of the template.
        if manifest.key == input.template.key {
            manifest.key = input.template.key.clone();
        }
        let is_divided = scheduling
            .result
            .clusters
            .iter()
            .any(|target| target.replicas.is_some());
        let has_default_replicas = input.template.has_default_replicas
            && object["spec"]["replicas"] == template["spec"]["replicas"];
        manifest.retains_replicas |= has_default_replicas && !is_divided;
        // A hash of a Secret's data could be brute-forced, so the fingerprint hashes versions.
        if api::SECRET.matches_key(&manifest.key) {
            let rules = applied_rules.iter().map(|rule| {
                format!(
                    "{}/{}/{}",
                    rule.policy.uid, rule.policy.generation, rule.rule_index
                )
            });
            let data_digest = has_references.then(|| {
                let data = object["data"].to_string();
                context.applications.compute_keyed_digest(data.as_bytes())
            });
            manifest.fingerprint = compute_digest(
                rules
                    .chain([input.template.compute_content_hash()])
                    .chain(data_digest)
                    .collect::<Vec<_>>()
                    .join(" "),
            );
        }
        RenderGroup {
            applied_rules,
            dependencies,
            ..RenderGroup::new(clusters, RenderOutcome::Manifests(vec![Arc::new(manifest)]))
        }
    }
}

/// Records the override `outcome` of the object `target` for some of `clusters`.
pub(super) fn record_outcome(
    usage: &mut TemplateUsage,
    context: &PlanContext,
    target: SelectorTarget,
    clusters: &[&Cluster],
    outcome: &OverrideOutcome,
) {
    // Past the plan's limit, the rule that fails next is not the cause.
    if budget::get_plan_error().is_none() && !budget::is_interrupted() {
        let outcomes = std::slice::from_ref(outcome);
        usage.record_overrides(&context.override_policies, target, clusters, outcomes);
    }
}

/// Formats an `error` that no single rule caused, with the override `policies` that contributed.
fn append_policy_names<'a>(
    error: impl std::fmt::Display,
    policies: impl Iterator<Item = &'a ObjectKey>,
) -> String {
    let policies: BTreeSet<_> = policies.collect();
    if policies.is_empty() {
        return error.to_string();
    }
    let names = format_truncated_list(policies.into_iter(), 3);
    format!("{error}, with the overrides of {names}")
}

/// Sanitizes `object`, and records in `usage` each removed path that an override rule wrote.
fn sanitize_and_record_paths(
    object: &mut Value,
    template: &Value,
    applied_rules: &[AppliedRule],
    mode: DefaultsMode,
    usage: &mut TemplateUsage,
) {
    let paths = applied_rules
        .iter()
        .flat_map(|rule| rule.paths.iter().map(move |path| (rule, path)));
    // Removing a shadowed `env` entry shifts the indices of later entries.
    let written_paths: Vec<_> = paths
        .filter(|(_, path)| !path.contains("/env/") && object.pointer(path).is_some())
        .collect();
    interpreter::sanitize_manifest(object, template);
    if mode == DefaultsMode::Keep && interpreter::has_overridden_cluster_ip(object, template) {
        interpreter::remove_cluster_ip(object);
    }
    for (rule, path) in written_paths
        .into_iter()
        .filter(|(_, path)| object.pointer(path).is_none())
    {
        usage.record_sanitized_path(rule, path);
    }
}

/// Renders `source`, the JSON of an earlier version of the template, for `targets`.
pub(super) fn render_stored_source(
    context: &PlanContext,
    input: &PlanInput<'_>,
    scheduling: &SchedulingOutcome,
    source: &str,
    targets: Vec<TargetCluster>,
) -> (Vec<RenderGroup>, ExpansionPlan) {
    let template = &input.template.with_stored_json(source);
    let scheduling = SchedulingOutcome {
        result: ScheduleResult {
            clusters: targets,
            ..ScheduleResult::default()
        },
        suspend_reason: None,
        ..scheduling.clone()
    };
    let (groups, _, expansion) = render_template(
        &EarlierRevisionGate,
        context,
        &PlanInput { template, ..*input },
        &template.parse_object(),
        &scheduling,
    );
    (groups, expansion)
}

/// Maps each target cluster to its replica share, or to the reason for its suspension.
fn compute_cluster_assignments<'a>(
    context: &PlanContext,
    input: &PlanInput<'a>,
    object: &Value,
    scheduling: &'a SchedulingOutcome,
) -> BTreeMap<&'a str, Result<ReplicaShare, SuspendReason>> {
    let suspend = |message: String| Err(SuspendReason::new(message));
    let mut assignments = BTreeMap::new();
    for name in &input.dependent_demand.retained_clusters {
        assignments.insert(
            name.as_str(),
            suspend("a dependent object on this cluster is suspended or orphaned".into()),
        );
    }
    for name in &input.dependent_demand.clusters {
        assignments.insert(name.as_str(), Ok(ReplicaShare::default()));
    }
    let targets = &scheduling.result.clusters;
    for (target, share) in targets
        .iter()
        .zip(compute_replica_shares(context, object, targets))
    {
        let name = target.name.as_str();
        let assignment = match &scheduling.suspend_reason {
            None => Ok(share),
            Some(_) if input.dependent_demand.clusters.contains(name) => continue,
            Some(reason) => Err(reason.clone()),
        };
        assignments.insert(name, assignment);
    }
    // The template's overrides may have been deleted with it. A database follows its termination
    // policy instead.
    if input.template.is_deleting && !api::DATABASE.matches_key(&input.template.key) {
        let finalizers = [
            &object["metadata"]["finalizers"],
            &object["spec"]["finalizers"],
        ]
        .into_iter()
        .find(|list| list.is_array());
        let message = format!(
            "deletion of the template is blocked by the finalizers {}",
            finalizers.unwrap_or(&Value::Array(Vec::new()))
        );
        for assignment in assignments.values_mut() {
            *assignment = suspend(message.clone());
        }
    }
    if let Some(policy) = &scheduling.policy {
        for (_, assignment) in assignments
            .iter_mut()
            .filter(|(name, _)| policy.spec.is_cluster_suspended(name))
        {
            *assignment = suspend(format!("suspended by {}", policy.key));
        }
    }
    assignments
}

fn compute_replica_shares(
    context: &PlanContext,
    object: &Value,
    targets: &[TargetCluster],
) -> Vec<ReplicaShare> {
    let mut shares: Vec<_> = targets
        .iter()
        .map(|target| ReplicaShare {
            replicas: target.replicas,
            ..ReplicaShare::default()
        })
        .collect();
    let budgets = divide_disruption_budget(context, object, targets);
    for (share, budget) in shares.iter_mut().zip(budgets.into_iter().flatten()) {
        share.disruption_budget = Some(budget);
    }
    let assigned_replicas = targets
        .iter()
        .filter_map(|target| target.replicas)
        .reduce(i64::saturating_add);
    if assigned_replicas.is_none() || !object.is_group_kind("batch", "Job") {
        return shares;
    }
    if let Some(total) = object["spec"]["completions"].as_i64() {
        for (share, completions) in shares
            .iter_mut()
            .zip(scheduler::split_completions(total, targets))
        {
            share.completions = Some(completions);
        }
    }
    // A Job's targets are pinned, so an edited `parallelism` is divided here. Each cluster gets at
    // least 1, because a Job with `parallelism: 0` never finishes.
    let parallelism = context
        .interpreters
        .get_workload(object)
        .ok()
        .flatten()
        .map(|workload| workload.replicas);
    if let Some(total) = parallelism.filter(|_| parallelism != assigned_replicas) {
        for (share, replicas) in shares
            .iter_mut()
            .zip(scheduler::split_completions(total, targets))
        {
            share.replicas = Some(replicas.max(total.min(1)));
        }
    }
    shares
}

/// Returns `object` with the replica share of `cluster`, if `plan` divides the replicas.
pub(crate) fn apply_replica_share(
    context: &PlanContext,
    plan: &PropagationPlan,
    object: &Value,
    cluster: &str,
) -> Option<Value> {
    let targets = &plan.binding.as_ref()?.clusters;
    let (_, share) = targets
        .iter()
        .zip(compute_replica_shares(context, object, targets))
        .find(|(target, _)| target.name == cluster)?;
    share.revise_replicas(context, object).ok()?
}

/// The dependencies of `object` in its own namespace. A policy never propagates from another.
pub(crate) fn list_dependencies(
    context: &PlanContext,
    object: &Value,
) -> Result<Vec<BindingDependency>, interpreter::InterpreterError> {
    let dependencies = context.interpreters.get_dependencies(object)?.into_iter();
    let local_dependencies =
        dependencies.filter(|dependency| dependency.namespace == object.namespace());
    Ok(local_dependencies
        .map(
            |interpreter::DependentObjectRef {
                 api_version,
                 kind,
                 name,
                 label_selector,
                 ..
             }| BindingDependency {
                object: ObjectRef {
                    api_version,
                    kind,
                    name,
                    namespace: String::new(),
                },
                label_selector,
                clusters: Vec::new(),
            },
        )
        .collect())
}

#[cfg(test)]
mod tests;
