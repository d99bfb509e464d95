//! The objects that autoscalers, shared Services and rebalancers act on.

use serde_json::{Value, json};

use super::find_template;
use crate::api::autoscaling::cron::CronAutoscalerSpec;
use crate::api::autoscaling::{AutoscalerSpec, CRON_FEDERATED_HPA, FEDERATED_HPA, ScaleTargetRef};
use crate::api::multi_cluster_service::{MULTI_CLUSTER_SERVICE, SERVICE_EXPORT, SERVICE_IMPORT};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::rebalancer::{REBALANCER, RebalancerSpec};
use crate::api::{KnownResource, SERVICE};
use crate::propagation::plan::PlanSet;

/// The kinds that have references.
pub(crate) const SOURCE_KINDS: [KnownResource; 6] = [
    FEDERATED_HPA,
    CRON_FEDERATED_HPA,
    MULTI_CLUSTER_SERVICE,
    SERVICE_EXPORT,
    SERVICE_IMPORT,
    REBALANCER,
];

/// `field` of the object `source` names the object `target`.
pub(crate) struct ObjectReference {
    pub(crate) source: ObjectKey,
    pub(crate) field: String,
    pub(crate) target: ObjectKey,
    pub(crate) target_api_version: String,
}

/// Empty if `object` has another kind, or an invalid spec.
pub(crate) fn list_object_references(object: &Value) -> Vec<ObjectReference> {
    let is_kind = |kind: &KnownResource| {
        object.kind() == kind.kind && object.api_version() == kind.api_version
    };
    let build_reference = |field: &str, api_version: &str, target| ObjectReference {
        source: object.to_key(),
        field: field.to_owned(),
        target,
        target_api_version: api_version.to_owned(),
    };
    let from_scale_target = |target: ScaleTargetRef| {
        let key = target.to_key(object.namespace());
        build_reference("spec.scaleTargetRef", &target.api_version, key)
    };
    let from_own_name = |kind: KnownResource| {
        let key = kind.build_key(object.namespace(), object.name());
        vec![build_reference("metadata.name", kind.api_version, key)]
    };
    match SOURCE_KINDS.into_iter().find(is_kind) {
        Some(FEDERATED_HPA) => (AutoscalerSpec::from_object(object).into_iter())
            .map(|spec| from_scale_target(spec.scale_target_ref))
            .collect(),
        Some(CRON_FEDERATED_HPA) => (CronAutoscalerSpec::from_object(object).into_iter())
            .map(|spec| from_scale_target(spec.scale_target_ref))
            .collect(),
        Some(MULTI_CLUSTER_SERVICE | SERVICE_EXPORT) => from_own_name(SERVICE),
        Some(SERVICE_IMPORT) => from_own_name(SERVICE_EXPORT),
        Some(REBALANCER) => (RebalancerSpec::from_object(object).into_iter())
            .flat_map(|spec| spec.workloads.into_iter().enumerate())
            .map(|(index, workload)| {
                let field = format!("spec.workloads[{index}]");
                build_reference(&field, &workload.api_version, workload.to_key())
            })
            .collect(),
        _ => Vec::new(),
    }
}

/// The references of all objects of `plan_set`, sorted by source.
pub(crate) fn list_references(plan_set: &PlanSet) -> Vec<ObjectReference> {
    let templates = (plan_set.templates.iter().map(|planned| &planned.template))
        .filter(|template| (SOURCE_KINDS.iter()).any(|kind| kind.matches_key(&template.key)))
        .map(|template| template.parse_object());
    let shared_services = (plan_set.context.peers.iter_shared_services()).map(|(key, _)| {
        json!({
            "apiVersion": MULTI_CLUSTER_SERVICE.api_version,
            "kind": MULTI_CLUSTER_SERVICE.kind,
            "metadata": {"namespace": key.namespace(), "name": key.name()},
        })
    });
    let mut references: Vec<_> = (templates.chain(shared_services))
        .flat_map(|object| list_object_references(&object))
        .collect();
    references.sort_by(|a, b| a.source.cmp(&b.source));
    references
}

/// The templates whose explanations cover the object `key`: what it acts on, if it is not itself
/// propagated. Empty if it acts on nothing.
pub(crate) fn resolve_explained_targets<'a>(
    plan_set: &PlanSet,
    references: &'a [ObjectReference],
    key: &ObjectKey,
) -> Vec<&'a ObjectKey> {
    let list_targets = |source: &ObjectKey| -> Vec<&'a ObjectKey> {
        let is_propagated =
            find_template(plan_set, source).is_some_and(|planned| planned.plan.binding.is_some());
        (references.iter())
            .filter(|reference| !is_propagated && reference.source == *source)
            .map(|reference| &reference.target)
            .collect()
    };
    // A CronFederatedHPA can lead to a FederatedHPA, and a ServiceImport to a ServiceExport.
    let resolve_target =
        |target: &'a ObjectKey| list_targets(target).first().map_or(target, |key| *key);
    list_targets(key).into_iter().map(resolve_target).collect()
}
