//! Plans a set of objects offline, to the state that a hub converges to.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use rayon::prelude::*;
use serde_json::Value;

use super::{
    ApplicationCatalog, BindingTrust, DependencyIndex, DependentDemand, NoopGate, ObservedState,
    PlanContext, PlanInput, PropagationPlan, ResourceTemplate, plan_removal, plan_template,
};
use crate::api::application::is_application_key;
use crate::api::binding::{RemovalAction, RemovalReason, ResourceBinding, is_binding_key};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::quota::FEDERATED_QUOTA;
use crate::api::{CRD, FieldError, SECRET, ValidationErrors};
use crate::database;
use crate::propagation::scheduler::CompiledPropagationPolicy;

/// Transitive dependencies take one planning round for each level.
const MAX_DEPENDENCY_DEPTH: usize = 16;

/// The plans of a set of objects.
pub struct PlanSet {
    /// The clusters, policies and hooks among the input objects.
    pub context: PlanContext,
    /// All other objects, claimed or not, sorted by key.
    pub templates: Vec<PlannedTemplate>,
    /// The bindings whose template is not among the input objects, with their removal plans.
    pub(crate) removals: Vec<(ResourceBinding, PropagationPlan)>,
    /// The errors of invalid clusters, policies, hooks and bindings.
    pub validation_errors: Vec<(ObjectKey, ValidationErrors)>,
}

impl PlanSet {
    /// [`PlanContext::summarize_exclusions`] for the unscheduled templates that `is_included`
    /// accepts.
    pub(crate) fn list_exclusions(&self, is_included: impl Fn(&ObjectKey) -> bool) -> Vec<String> {
        let unscheduled = self
            .templates
            .iter()
            .filter(|entry| !entry.plan.scheduled.is_true());
        self.context.summarize_exclusions(
            unscheduled
                .map(|entry| &entry.template)
                .filter(|template| is_included(&template.key)),
        )
    }
}

/// One template and its plan.
pub struct PlannedTemplate {
    /// The planned template.
    pub template: ResourceTemplate,
    /// The template's binding, if it is among the input objects.
    pub prior_binding: Option<ResourceBinding>,
    /// The requirements of the templates that depend on this template.
    pub dependent_demand: DependentDemand,
    /// The template's plan.
    pub plan: PropagationPlan,
}

/// The objects to plan.
#[derive(Clone, Default)]
pub(crate) struct PlanObjects {
    /// They can include bindings.
    pub(crate) objects: Vec<Value>,
    /// As a `Value`, a binding takes 60 KB for 100 clusters. Decoded ones share their cluster lists.
    pub(crate) bindings: Vec<ResourceBinding>,
}

impl From<Vec<Value>> for PlanObjects {
    fn from(objects: Vec<Value>) -> Self {
        Self {
            objects,
            bindings: Vec::new(),
        }
    }
}

/// Plans `objects`, whose namespaces must be set. Bindings among them supply the prior state.
pub fn plan_all_objects(objects: impl IntoIterator<Item = Value>, now: Timestamp) -> PlanSet {
    let inputs = Vec::from_iter(objects).into();
    plan_with_render_outputs(inputs, ApplicationCatalog::default(), now)
}

/// Like [`plan_all_objects`], with the outputs in `applications`. Each plan lists the renders that
/// it lacks in `expansion.application.tasks`.
pub(crate) fn plan_with_render_outputs(
    PlanObjects { objects, bindings }: PlanObjects,
    applications: ApplicationCatalog,
    now: Timestamp,
) -> PlanSet {
    let mut context = PlanContext::default();
    context.applications = applications;
    let mut validation_errors = Vec::new();
    let mut bindings: BTreeMap<_, _> = (bindings.into_iter())
        .map(|binding| (binding.get_template_key(), binding))
        .collect();
    let mut template_objects = Vec::new();
    for object in objects {
        let key = object.to_key();
        if PlanContext::is_context_kind(&key) {
            // Its static assignments are propagated as a template.
            template_objects.extend(FEDERATED_QUOTA.matches_key(&key).then(|| object.clone()));
            validation_errors.extend(
                context
                    .insert_object(&object)
                    .err()
                    .map(|errors| (key, errors)),
            );
        } else if is_binding_key(&key) {
            match ResourceBinding::from_object(&object) {
                Ok(binding) => _ = bindings.insert(binding.get_template_key(), binding),
                Err(error) => {
                    let field_error = FieldError::new("spec", error.to_string());
                    validation_errors.push((key, ValidationErrors(vec![field_error])));
                }
            }
        } else {
            if CRD.matches_key(&key) {
                Arc::make_mut(&mut context.interpreters).insert_crd(&object);
            }
            template_objects.push(object);
        }
    }
    let mut templates: Vec<ResourceTemplate> = template_objects
        .into_par_iter()
        .map(ResourceTemplate::new)
        .collect();
    templates.sort_by(|a, b| a.key.cmp(&b.key));
    if templates.iter().any(|template| {
        database::render::has_admission_rules(&template.key)
            || is_application_key(&template.key)
            || SECRET.matches_key(&template.key)
    }) {
        for template in &templates {
            context.catalog.insert(&template.key, template.json());
            if is_application_key(&template.key) {
                context
                    .applications
                    .insert(&template.key, template.json(), 0);
            }
        }
    }
    for (key, binding) in &bindings {
        context.peers.record_binding(key, Some(&binding.spec));
    }
    let bound_templates: Vec<_> = templates
        .into_iter()
        .map(|template| (bindings.remove(&template.key), template))
        .collect();

    let get_unknown_state = |_: &str| ObservedState::default();
    let plan_with_demand = |context: &PlanContext,
                            template: &ResourceTemplate,
                            prior: Option<&ResourceBinding>,
                            dependent_demand: &DependentDemand| {
        let crd_uid = prior.map_or("", |binding| &binding.spec.resource.crd_uid);
        plan_template(
            context,
            &PlanInput {
                template,
                prior_binding: prior,
                dependent_demand,
                crd_uid,
                get_observed_state: &get_unknown_state,
                now,
            },
        )
    };
    let context_without_clusters = context.clone_without_clusters();
    let build_initial_plan = |(prior, template): (Option<ResourceBinding>, ResourceTemplate)| {
        let demand = DependentDemand::default();
        let plan_in = |context| plan_with_demand(context, &template, prior.as_ref(), &demand);
        let requires_capacity =
            |policy: &Arc<CompiledPropagationPolicy>| policy.spec.placement.requires_capacity();
        // `plan_peers_in_order` schedules such a template, and reads only its policy from this plan.
        let deferred_plan = (context.find_claiming_policy(&template, None).ok())
            .filter(|policy| prior.is_none() && requires_capacity(policy))
            .map(|_| plan_in(&context_without_clusters))
            .filter(|plan| plan.binding.is_some() && plan.policy.iter().any(requires_capacity));
        let plan = deferred_plan.unwrap_or_else(|| plan_in(&context));
        PlannedTemplate {
            template,
            prior_binding: prior,
            dependent_demand: DependentDemand::default(),
            plan,
        }
    };
    let mut planned_templates: Vec<PlannedTemplate> = bound_templates
        .into_par_iter()
        .with_min_len(16)
        .map(build_initial_plan)
        .collect();
    let replan = |context: &PlanContext, entry: &PlannedTemplate| {
        plan_with_demand(
            context,
            &entry.template,
            entry.prior_binding.as_ref(),
            &entry.dependent_demand,
        )
    };
    plan_peers_in_order(&mut context, &mut planned_templates, replan);
    let plan_binding_removal = |binding| {
        let reason = RemovalReason::TemplateDeleted;
        let plan = plan_removal(
            &NoopGate,
            &context,
            &binding,
            reason,
            None,
            &get_unknown_state,
        );
        (binding, plan)
    };
    let removals: Vec<_> = bindings.into_values().map(plan_binding_removal).collect();

    let mut dependency_index = DependencyIndex::default();
    for (binding, plan) in &removals {
        index_dependencies(&mut dependency_index, &binding.get_template_key(), plan);
    }
    for _ in 0..MAX_DEPENDENCY_DEPTH {
        let change_count = planned_templates
            .iter()
            .filter(|entry| {
                index_dependencies(&mut dependency_index, &entry.template.key, &entry.plan)
            })
            .count();
        planned_templates
            .par_iter_mut()
            .with_min_len(16)
            .for_each(|entry| {
                let mut dependent_demand =
                    dependency_index.compute_demand(entry.template.as_selector_target());
                context.add_service_demand(
                    &entry.template.key,
                    entry.prior_binding.as_ref(),
                    &mut dependent_demand,
                );
                if dependent_demand != entry.dependent_demand && entry.template.is_eligible() {
                    entry.plan = plan_with_demand(
                        &context,
                        &entry.template,
                        entry.prior_binding.as_ref(),
                        &dependent_demand,
                    );
                    entry.dependent_demand = dependent_demand;
                }
            });
        if change_count == 0 {
            break;
        }
    }
    PlanSet {
        context,
        templates: planned_templates,
        removals,
        validation_errors,
    }
}

/// Plans again, one after another, the templates that compete for quota, capacity or clusters. Those
/// that have a placement go first, then the highest priorities, and disruption budgets last.
fn plan_peers_in_order(
    context: &mut PlanContext,
    entries: &mut [PlannedTemplate],
    replan: impl Fn(&PlanContext, &PlannedTemplate) -> PropagationPlan,
) {
    let is_budget =
        |entry: &PlannedTemplate| entry.template.key.kind() == super::DISRUPTION_BUDGET_KIND.1;
    let find_template = |key: &ObjectKey| {
        let index = entries
            .binary_search_by(|entry| entry.template.key.cmp(key))
            .ok()?;
        Some(&entries[index].template)
    };
    let mut indices: Vec<usize> = (0..entries.len())
        .filter(|index| entries[*index].plan.binding.is_some())
        .collect();
    indices.sort_by_cached_key(|index| {
        let entry = &entries[*index];
        let is_new = entry
            .prior_binding
            .as_ref()
            .is_none_or(|binding| binding.spec.clusters.is_empty());
        (
            is_budget(entry),
            is_new,
            -super::resolve_schedule_priority(entry.plan.policy.as_deref(), find_template),
        )
    });
    for index in indices {
        let entry = &mut entries[index];
        let peers = context.peers.get_namespace(entry.template.key.namespace());
        let placement = entry
            .plan
            .policy
            .as_ref()
            .map(|policy| &policy.spec.placement);
        if peers.is_some_and(|peers| is_budget(entry) || !peers.quotas.is_empty())
            || placement.is_some_and(|placement| {
                placement.requires_capacity() || placement.workload_affinity.is_some()
            })
        {
            entry.plan = replan(context, entry);
        }
        context
            .peers
            .record_binding(&entry.template.key, entry.plan.binding.as_ref());
        if let Some(reservation) = &entry.plan.reservation {
            Arc::make_mut(&mut context.reservations).add_reservation(reservation.clone());
        }
    }
}

/// Indexes the dependencies that `plan` has after its deletions. Returns whether the index changed.
fn index_dependencies(
    dependency_index: &mut DependencyIndex,
    key: &ObjectKey,
    plan: &PropagationPlan,
) -> bool {
    let mut final_spec = plan
        .binding
        .as_ref()
        .filter(|spec| !spec.dependencies.is_empty())
        .cloned();
    if let Some(spec) = &mut final_spec {
        spec.pending_removals
            .retain(|removal| removal.decision.action == RemovalAction::Keep);
    }
    !dependency_index
        .update_dependent(key, final_spec.as_ref(), BindingTrust::Trusted)
        .is_empty()
}
