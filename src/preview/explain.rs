//! Explains the scheduling of one template, and which override rule set each field.

mod application;
mod expansion;
mod fields;
mod history;
mod report;

use std::cmp::Ordering;

use jiff::Timestamp;
use serde::Serialize;

pub(crate) use self::expansion::ExplainedObject;
pub(crate) use self::fields::format_dotted_path;
pub(crate) use self::history::FieldHistory;
use self::history::RenderTrace;
pub(crate) use self::report::format_explanation;
use super::{SecretVisibility, SourceLocations, list_cluster_names, matches_cluster_filter};
use crate::api::binding::ResourceBinding;
use crate::api::cluster::Cluster;
use crate::api::object::{ObjectKey, SelectorTarget, format_truncated_list};
use crate::api::quota::FEDERATED_QUOTA;
use crate::api::selector;
use crate::api::selector::MatchPriority;
use crate::application::ApplicationRenderer;
use crate::propagation::overrides::AppliedRule;
use crate::propagation::plan;
use crate::propagation::plan::{
    ObservedState, PlanContext, PlanInput, PlannedTemplate, RenderGroup, RenderOutcome,
};
use crate::propagation::scheduler::{ClusterDecision, CompiledPropagationPolicy};

/// The options of [`explain_template`].
#[derive(Clone, Copy)]
pub(crate) struct ExplainOptions<'a> {
    /// Restricts the explanation to this cluster.
    pub(crate) cluster_filter: Option<&'a str>,
    /// Restricts the explanation to this field and its children: a JSON Pointer or a dotted path.
    pub(crate) field: Option<&'a str>,
    pub(crate) secret_visibility: SecretVisibility,
    pub(crate) locations: &'a SourceLocations,
    pub(crate) renderer: ApplicationRenderer,
}

/// The requested field exists neither in the template nor after any override.
#[derive(Debug, thiserror::Error)]
#[error("{0} has no field {1}, before or after its overrides")]
pub(crate) struct FieldNotFoundError(ObjectKey, String);

/// The result of `pennant explain`. Its serialized names are the JSON output.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TemplateExplanation {
    pub(crate) template: SourceRef,
    /// The propagation policy that claims the template.
    pub(crate) claimed_by: Option<SourceRef>,
    /// Set if no policy claims the template and no other template depends on it.
    #[serde(rename = "notPropagated", skip_serializing_if = "Option::is_none")]
    pub(crate) not_propagated_reason: Option<String>,
    /// The other propagation policies that select the template, each with a reason.
    #[serde(rename = "passedOver")]
    pub(crate) skipped_policies: Vec<SourceRef>,
    /// The autoscalers, quotas and shared Services that act on the template, each with its effect.
    #[serde(rename = "related", skip_serializing_if = "Vec::is_empty")]
    pub(crate) related_objects: Vec<SourceRef>,
    pub(crate) clusters: Vec<ClusterExplanation>,
    /// One entry per set of clusters on which the overrides have the same effect.
    pub(crate) overrides: Vec<OverrideExplanation>,
}

/// A reference to an object or an override rule.
#[derive(Clone, PartialEq, Serialize)]
pub(crate) struct SourceRef {
    /// Such as `OverridePolicy shop/eu, rule 0`.
    pub(crate) name: String,
    /// `file:line`, if the object was read from a file.
    #[serde(rename = "at", skip_serializing_if = "Option::is_none")]
    pub(crate) location: Option<String>,
    /// Why the policy or rule does not apply. Empty if it applies.
    #[serde(rename = "why", skip_serializing_if = "String::is_empty")]
    pub(crate) reason: String,
    /// The object, and the index of its rule. `None` for a stage such as `placement`.
    #[serde(skip)]
    pub(crate) target: Option<(ObjectKey, Option<usize>)>,
}

/// Whether a template is propagated to a cluster.
#[derive(Clone, Copy, Serialize)]
pub(crate) enum PlacementState {
    #[serde(rename = "in")]
    Included,
    #[serde(rename = "out")]
    Excluded,
    #[serde(rename = "held")]
    Suspended,
    #[serde(rename = "failed")]
    Failed,
}

crate::api::impl_display_as_serialized!(PlacementState);

/// The scheduling result for one cluster.
#[derive(Serialize)]
pub(crate) struct ClusterExplanation {
    pub(crate) name: String,
    pub(crate) state: PlacementState,
    /// The assigned replica count, if replicas are divided.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) replicas: Option<i64>,
    #[serde(rename = "why")]
    pub(crate) reason: String,
}

/// The effect of the overrides on a set of clusters.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OverrideExplanation {
    /// Sorted cluster names.
    pub(crate) clusters: Vec<String>,
    /// The fields that differ from the template.
    pub(crate) fields: Vec<FieldHistory>,
    /// The rendered objects of a database or an application.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) objects: Vec<ExplainedObject>,
    /// The rules that select the template but not the cluster. Empty without a cluster filter.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) not_applied: Vec<SourceRef>,
}

/// Explains the plan in `planned`, which was computed at `now`.
pub(crate) fn explain_template(
    context: &PlanContext,
    planned: &PlannedTemplate,
    now: Timestamp,
    options: ExplainOptions,
) -> Result<TemplateExplanation, FieldNotFoundError> {
    let PlannedTemplate {
        template,
        prior_binding,
        dependent_demand,
        plan,
    } = planned;
    let get_observed_state = |_: &str| ObservedState::default();
    let input = PlanInput {
        template,
        prior_binding: prior_binding.as_ref(),
        dependent_demand,
        crd_uid: "",
        get_observed_state: &get_observed_state,
        now,
    };
    let decisions = plan::explain_cluster_decisions(context, &input);
    let clusters = context
        .clusters
        .iter()
        .filter(|cluster| matches_cluster_filter(&cluster.name, options.cluster_filter));
    let build_ref = |key: &ObjectKey| options.locations.build_source_ref(key, None);
    let is_claiming_policy = |policy: &CompiledPropagationPolicy| {
        plan.policy
            .as_ref()
            .is_some_and(|claiming| claiming.key == policy.key)
    };
    let matching_policies = context
        .propagation_policies
        .list_matching_policies(template.as_selector_target());
    let claiming = matching_policies
        .iter()
        .position(|policy| is_claiming_policy(policy));
    let skipped_policies = matching_policies
        .iter()
        .enumerate()
        .filter(|(index, _)| Some(*index) != claiming)
        .map(|(index, policy)| SourceRef {
            reason: explain_skipped_policy(context, policy, planned, Some(index).cmp(&claiming)),
            ..build_ref(&policy.key)
        });
    Ok(TemplateExplanation {
        template: build_ref(&template.key),
        claimed_by: plan.policy.as_ref().map(|policy| build_ref(&policy.key)),
        not_propagated_reason: (plan.policy.is_none() && !plan.scheduled.is_true())
            .then(|| plan.scheduled.message.clone()),
        skipped_policies: skipped_policies.collect(),
        related_objects: Vec::new(),
        clusters: clusters
            .map(|cluster| {
                explain_cluster(context, cluster, planned, &decisions, options.locations)
            })
            .collect(),
        overrides: explain_overrides(context, planned, options)?,
    })
}

impl SourceLocations {
    /// Refers to the object `key`, which has `effect` on a template.
    pub(crate) fn build_effect_ref(&self, key: &ObjectKey, effect: String) -> SourceRef {
        SourceRef {
            reason: effect,
            ..self.build_source_ref(key, None)
        }
    }

    /// Refers to the object `key`, or with `rule` to the rule at that index and field path.
    fn build_source_ref(&self, key: &ObjectKey, rule: Option<(usize, &str)>) -> SourceRef {
        let location = self.get(key).map(|object_location| {
            object_location
                .locate_field(rule.map_or("", |(_, field)| field))
                .to_string()
        });
        let name = rule.map_or_else(
            || key.to_string(),
            |(index, _)| format!("{key}, rule {index}"),
        );
        SourceRef {
            name,
            location,
            reason: String::new(),
            target: Some((key.clone(), rule.map(|(index, _)| index))),
        }
    }

    fn build_rule_ref(&self, applied: &AppliedRule) -> SourceRef {
        let rule_path = applied.policy.format_rule_path(applied.rule_index);
        self.build_source_ref(&applied.policy.key, Some((applied.rule_index, &rule_path)))
    }
}

/// Explains why `skipped` does not claim the template. `precedence` is `Less` if `skipped` sorts
/// before the claiming policy.
fn explain_skipped_policy(
    context: &PlanContext,
    skipped: &CompiledPropagationPolicy,
    planned: &PlannedTemplate,
    precedence: Ordering,
) -> String {
    if let Some(errors) = skipped.validation_errors() {
        return format!("the policy is invalid: {errors}");
    }
    let exclusion = context.find_exclusion(&planned.template);
    let Some(claiming_policy) = &planned.plan.policy else {
        return exclusion.map_or_else(
            || planned.plan.scheduled.message.clone(),
            |exclusion| exclusion.to_string(),
        );
    };
    let compute_priority = |policy: &CompiledPropagationPolicy| {
        selector::compute_match_priority(
            &policy.spec.resource_selectors,
            planned.template.as_selector_target(),
        )
    };
    let was_claimed = planned
        .prior_binding
        .as_ref()
        .and_then(ResourceBinding::get_policy_key)
        .is_some();
    if exclusion.is_some() && compute_priority(skipped) < Some(MatchPriority::MIN_BY_NAME) {
        "the object is propagated only by a selector that specifies its name"
    } else if precedence.is_lt() && was_claimed {
        "the template is already claimed; preemption requires a higher priority and \
         preemption: Always"
    } else if skipped.key.kind() != claiming_policy.key.kind() {
        "a PropagationPolicy takes precedence over a ClusterPropagationPolicy"
    } else if skipped.spec.priority != claiming_policy.spec.priority {
        "the policy has a lower spec.priority"
    } else if compute_priority(skipped) != compute_priority(claiming_policy) {
        "the policy has a less specific resource selector"
    } else {
        "the policy's name sorts later"
    }
    .into()
}

fn explain_cluster(
    context: &PlanContext,
    cluster: &Cluster,
    planned: &PlannedTemplate,
    decisions: &[ClusterDecision],
    locations: &SourceLocations,
) -> ClusterExplanation {
    let name = cluster.name.as_str();
    let PlannedTemplate {
        template,
        dependent_demand,
        plan,
        ..
    } = planned;
    let decision = decisions.iter().find(|decision| decision.cluster == name);
    let placement_reason = match decision {
        Some(decision) => decision.reason.clone(),
        None if FEDERATED_QUOTA.matches_key(&template.key) => match plan.find_group(name) {
            Some(_) => "the quota has a static assignment for the cluster".into(),
            None => "the quota has no static assignment for the cluster".into(),
        },
        None if template.is_finished_job && plan.scheduled.is_true() => {
            "the Job has finished and is not rescheduled".into()
        }
        None => plan.scheduled.message.clone(),
    };
    let is_selected = decision.is_some_and(|decision| decision.is_selected);
    let describe_omission = |applied: &[AppliedRule]| {
        let rules = applied
            .iter()
            .filter(|rule| rule.is_omit_rule())
            .map(|rule| locations.build_rule_ref(rule).to_string());
        format!("omitted by {}", rules.collect::<Vec<_>>().join(" and "))
    };
    let is_divided = plan
        .binding
        .iter()
        .flat_map(|spec| &spec.clusters)
        .any(|target| target.replicas.is_some());
    let (state, reason) = match plan
        .find_group(name)
        .map(|group| (&group.outcome, &group.applied_rules))
    {
        // An omitted cluster is assigned no divided replicas, so it has no render group.
        None if is_divided
            && let Some(overridden) = context
                .override_policies
                .apply_to_cluster(&template.parse_object(), cluster)
            && overridden.is_omitted =>
        {
            (
                PlacementState::Excluded,
                describe_omission(&overridden.applied_rules),
            )
        }
        None => (PlacementState::Excluded, placement_reason),
        Some((RenderOutcome::Suspended(suspension), _)) => (
            if suspension.is_error {
                PlacementState::Failed
            } else {
                PlacementState::Suspended
            },
            suspension.message.clone(),
        ),
        Some((RenderOutcome::Omitted, applied)) => {
            (PlacementState::Excluded, describe_omission(applied))
        }
        Some(_) if dependent_demand.clusters.contains(name) && !is_selected => {
            let dependents = dependent_demand
                .dependents
                .iter()
                .map(|dependent| dependent.to_key(template.key.namespace()));
            (
                PlacementState::Included,
                format!(
                    "required as a dependency of {}",
                    format_truncated_list(dependents, 3)
                ),
            )
        }
        Some(_) if decision.is_some() && !is_selected => (
            PlacementState::Included,
            format!("the previous placement is retained: {placement_reason}"),
        ),
        Some(_) => (PlacementState::Included, placement_reason),
    };
    ClusterExplanation {
        name: name.to_owned(),
        state,
        replicas: get_assigned_replicas(planned, name),
        reason,
    }
}

fn get_assigned_replicas(planned: &PlannedTemplate, cluster: &str) -> Option<i64> {
    planned
        .plan
        .binding
        .as_ref()?
        .clusters
        .iter()
        .find(|target| target.name == cluster)?
        .replicas
}

fn explain_overrides(
    context: &PlanContext,
    planned: &PlannedTemplate,
    options: ExplainOptions,
) -> Result<Vec<OverrideExplanation>, FieldNotFoundError> {
    let filtered_cluster = options
        .cluster_filter
        .and_then(|name| context.get_cluster(name));
    let is_rendered = |group: &&RenderGroup| {
        !group.manifests().is_empty()
            && !list_cluster_names(group, options.cluster_filter).is_empty()
    };
    let mut traces = Vec::new();
    for group in planned.plan.groups.iter().filter(is_rendered) {
        let Some(cluster) = filtered_cluster.or(group.clusters.first()) else {
            continue;
        };
        let mut trace =
            RenderTrace::from_template(context, planned, group, cluster, options.locations);
        let rendered_objects = expansion::trace_rendered_objects(
            context,
            trace.get_final_object(),
            group,
            cluster,
            options,
        );
        application::trace_values_sources(context, &mut trace, cluster, options.secret_visibility);
        traces.push((group, trace, rendered_objects));
    }
    // A field that the template lacks may exist in one of its rendered objects.
    let field = options.field.and_then(|requested_path| {
        traces
            .iter()
            .find_map(|(_, trace, _)| trace.resolve_path(requested_path))
    });
    let is_rendered_object_field = |requested_path: &str| {
        traces
            .iter()
            .flat_map(|(.., rendered_objects)| rendered_objects)
            .any(|object| object.has_field(requested_path))
    };
    if let Some(requested_path) = options.field.filter(|requested_path| {
        field.is_none() && !traces.is_empty() && !is_rendered_object_field(requested_path)
    }) {
        return Err(FieldNotFoundError(
            planned.template.key.clone(),
            requested_path.to_owned(),
        ));
    }

    let mut explanations: Vec<OverrideExplanation> = Vec::new();
    for (group, trace, rendered_objects) in traces {
        let is_requested = options.field.is_none() || field.is_some();
        let fields = if is_requested {
            trace.list_field_histories(field.as_deref(), options.secret_visibility)
        } else {
            Vec::new()
        };
        let objects: Vec<_> = rendered_objects
            .into_iter()
            .filter_map(|object| object.explain_fields(options))
            .collect();
        let clusters = list_cluster_names(group, options.cluster_filter)
            .into_iter()
            .map(str::to_owned);
        match explanations
            .iter_mut()
            .find(|explanation| explanation.fields == fields && explanation.objects == objects)
        {
            Some(explanation) => explanation.clusters.extend(clusters),
            None => {
                let not_applied =
                    list_unapplied_rules(context, planned.template.as_selector_target(), options);
                explanations.push(OverrideExplanation {
                    clusters: clusters.collect(),
                    fields,
                    objects,
                    not_applied,
                });
            }
        }
    }
    for explanation in &mut explanations {
        explanation.clusters.sort();
    }
    explanations.sort_by(|a, b| a.clusters.cmp(&b.clusters));
    Ok(explanations)
}

/// Lists the rules that select `object` but not the cluster in `cluster_filter`.
fn list_unapplied_rules(
    context: &PlanContext,
    object: SelectorTarget,
    ExplainOptions {
        cluster_filter,
        locations,
        ..
    }: ExplainOptions,
) -> Vec<SourceRef> {
    let mut rules = Vec::new();
    let Some(cluster) = cluster_filter.and_then(|name| context.get_cluster(name)) else {
        return rules;
    };
    for policy in context
        .override_policies
        .list_candidates(object)
        .into_iter()
        .filter(|policy| policy.compute_match_priority(object).is_some())
    {
        for (index, rule) in policy.rules().iter().enumerate() {
            if let Some(reason) = rule
                .target_cluster
                .as_ref()
                .and_then(|target| selector::describe_affinity_mismatch(target, cluster))
            {
                rules.push(SourceRef {
                    reason,
                    ..locations.build_source_ref(
                        &policy.key,
                        Some((index, &policy.format_rule_path(index))),
                    )
                });
            }
        }
    }
    rules
}
