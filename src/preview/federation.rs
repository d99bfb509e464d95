//! The effects of autoscalers, ServiceExports and rebalancers, whose controllers act outside of plans.

pub(super) mod changes;
pub(crate) mod references;
pub(crate) mod relations;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::application::plan_with_renderer;
use crate::api::autoscaling::{AutoscalerSpec, FEDERATED_HPA};
use crate::api::multi_cluster_service::{SERVICE_EXPORT, SERVICE_IMPORT};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::propagation::ConflictResolution;
use crate::api::rebalancer::{REBALANCER, RebalancerSpec};
use crate::api::{KnownResource, SERVICE};
use crate::application::ApplicationRenderer;
use crate::federation::endpoints::build_derived_service;
use crate::propagation::plan::{
    PlanObjects, PlanSet, PlannedTemplate, RenderGroup, RenderOutcome, RenderedManifest,
};

pub(crate) fn find_template<'a>(
    plan_set: &'a PlanSet,
    key: &ObjectKey,
) -> Option<&'a PlannedTemplate> {
    let templates = &plan_set.templates;
    let index = templates.binary_search_by(|planned| planned.template.key.cmp(key));
    Some(&templates[index.ok()?])
}

pub(super) fn iter_templates_of_kind(
    plan_set: &PlanSet,
    kind: KnownResource,
) -> impl Iterator<Item = &PlannedTemplate> {
    (plan_set.templates.iter()).filter(move |planned| kind.matches_key(&planned.template.key))
}

/// The valid FederatedHPAs, each with its key, by the key of their target.
pub(super) fn group_autoscalers(
    plan_set: &PlanSet,
) -> BTreeMap<ObjectKey, Vec<(&ObjectKey, AutoscalerSpec)>> {
    let mut by_target: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for PlannedTemplate { template, .. } in iter_templates_of_kind(plan_set, FEDERATED_HPA) {
        if let Ok(spec) = AutoscalerSpec::from_object(&template.parse_object()) {
            let target = spec.scale_target_ref.to_key(template.key.namespace());
            let autoscalers = by_target.entry(target).or_default();
            autoscalers.push((&template.key, spec));
        }
    }
    by_target
}

/// Like [`plan_with_renderer`], after each FederatedHPA has moved its target's replica count between
/// `minReplicas` and `maxReplicas`, which it does whatever the metrics are.
pub(crate) fn plan_with_autoscalers(
    inputs: impl Into<PlanObjects>,
    now: Timestamp,
    renderer: Option<ApplicationRenderer>,
) -> PlanSet {
    let mut inputs = inputs.into();
    if inputs
        .objects
        .iter()
        .all(|object| object.kind() != FEDERATED_HPA.kind)
    {
        return plan_with_renderer(inputs, now, renderer);
    }
    let unscaled = plan_with_renderer(inputs.clone(), now, None);
    let autoscalers = group_autoscalers(&unscaled);
    let interpreters = &unscaled.context.interpreters;
    let scale_object = |object: &Value| {
        let key = object.to_key();
        let [(_, spec)] = &autoscalers.get(&key)?[..] else {
            return None;
        };
        let binding = find_template(&unscaled, &key)?.plan.binding.as_ref()?;
        interpreters.get_pod_selector(object).ok()??;
        let replicas = interpreters.get_workload(object).ok()??.replicas;
        let range = spec.get_replica_range();
        if binding.clusters.is_empty() || replicas == 0 || range.contains(&replicas) {
            return None;
        }
        let replicas = replicas.clamp(*range.start(), *range.end());
        interpreters.revise_replicas(object.clone(), replicas).ok()
    };
    let mut scaled_keys = HashSet::new();
    for object in &mut inputs.objects {
        if let Some(scaled) = scale_object(object) {
            scaled_keys.insert(object.to_key());
            *object = scaled;
        }
    }
    let mut plan_set = plan_with_renderer(inputs, now, renderer);
    for planned in &mut plan_set.templates {
        planned.template.is_autoscaled |= scaled_keys.contains(&planned.template.key);
    }
    plan_set
}

/// Requests the rescheduling of each decoded binding whose template a WorkloadRebalancer in
/// `inputs` lists, and did not list in `previous`.
pub(super) fn apply_rebalancers(previous: &PlanSet, inputs: &mut PlanObjects, now: Timestamp) {
    let list_workloads = |rebalancer: &Value| {
        RebalancerSpec::from_object(rebalancer).map_or_else(|_| Vec::new(), |spec| spec.workloads)
    };
    let mut requested_keys = HashSet::new();
    for rebalancer in (inputs.objects.iter()).filter(|object| object.kind() == REBALANCER.kind) {
        let completed = find_template(previous, &rebalancer.to_key())
            .map(|planned| list_workloads(&planned.template.parse_object()))
            .unwrap_or_default();
        let added = (list_workloads(rebalancer).into_iter())
            .filter(|workload| !completed.contains(workload));
        requested_keys.extend(added.map(|workload| workload.to_key()));
    }
    for binding in &mut inputs.bindings {
        if requested_keys.contains(&binding.get_template_key()) {
            binding.spec.reschedule_triggered_at = now.to_string();
        }
    }
}

/// The Service that the ServiceExport `export` gives its consumers. `None` if the exported Service
/// does not exist.
pub(super) fn render_derived_service(
    plan_set: &PlanSet,
    export: &ObjectKey,
) -> Option<RenderGroup> {
    let (namespace, name) = (export.namespace(), export.name());
    let service = &find_template(plan_set, &SERVICE.build_key(namespace, name))?.template;
    let import_binding = find_template(plan_set, &SERVICE_IMPORT.build_key(namespace, name))
        .and_then(|import| import.plan.binding.as_ref());
    let consumers = (plan_set.context.clusters.iter()).filter(|cluster| {
        cluster.spec.access_scope.includes_namespace(namespace)
            && import_binding.is_none_or(|binding| binding.is_target_cluster(&cluster.name))
    });
    let derived = build_derived_service(&service.key, &service.parse_object()["spec"]);
    let manifest = RenderedManifest::new(&derived, ConflictResolution::Abort);
    Some(RenderGroup::new(
        consumers.cloned().collect(),
        RenderOutcome::Manifests(vec![Arc::new(manifest)]),
    ))
}

/// One group, with one manifest, for each ServiceExport.
pub(super) fn render_derived_services(plan_set: &PlanSet) -> Vec<RenderGroup> {
    iter_templates_of_kind(plan_set, SERVICE_EXPORT)
        .filter_map(|export| render_derived_service(plan_set, &export.template.key))
        .collect()
}
