//! Plans a migration from Karmada: the objects to create on the hub, and the changes on members.

mod compare;
pub(crate) mod karmada_labels;

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use serde_json::{Value, json};

pub(crate) use self::compare::{MigratedObject, ObjectOwnership};
use crate::api;
use crate::api::binding::{self, BindingSpec, ObjectRef, PolicyRef, TargetCluster, TemplateRef};
use crate::api::decode::get_decode_error;
use crate::api::federation_kinds::validate_standalone_object;
use crate::api::labels::CLUSTER_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey, as_items, get_api_group};
use crate::api::propagation::ReplicaStrategy;
use crate::manifest::get_defined_kind;
use crate::propagation::interpreter;
use crate::propagation::plan::{ExclusionReason, PlanContext, PlanSet, plan_all_objects};
use crate::propagation::scheduler::CompiledPropagationPolicy;

/// The hub UID in a translated binding. A hub keeps the policy and placement of a binding with
/// another UID than its own, and deletes no member object for it.
pub(crate) const FOREIGN_HUB_UID: &str = "karmada";

/// The objects read from a Karmada API server.
pub(crate) struct KarmadaExport {
    /// Clusters, policies, hooks, bindings, CustomResourceDefinitions and templates.
    pub(crate) objects: Vec<Value>,
    /// Karmada's Works, which contain the desired manifests of each member.
    pub(crate) works: Vec<Value>,
}

/// The precomputed result of a migration.
pub(crate) struct MigrationPlan {
    /// The objects to create on the hub, excluding member credentials.
    pub(crate) objects: Vec<Value>,
    /// The plans that the hub will compute for `objects`.
    pub(crate) plan_set: PlanSet,
    /// The objects that Karmada or the hub manages, by cluster name.
    pub(crate) members: BTreeMap<String, Vec<MigratedObject>>,
    /// One message per object that blocks the migration.
    pub(crate) unsupported: Vec<String>,
}

impl MigrationPlan {
    /// Translates the exported objects and plans them.
    pub(crate) fn new(KarmadaExport { mut objects, works }: KarmadaExport, now: Timestamp) -> Self {
        let is_binding = |object: &Value| binding::is_binding_key(&object.to_key());
        objects
            .iter_mut()
            .for_each(karmada_labels::remove_service_claim);
        let objects: Vec<_> = objects.into_iter().filter(is_migrated_object).collect();
        let decode_errors: BTreeMap<_, _> = objects
            .iter()
            .chain(&works)
            .filter_map(|object| Some((object.to_key(), get_decode_error(object)?)))
            .collect();
        let (bindings, objects): (Vec<_>, Vec<_>) = objects.into_iter().partition(is_binding);
        let mut objects: Vec<_> = objects.into_iter().map(translate_object).collect();
        let policies = objects
            .iter()
            .filter(|object| PlanContext::is_propagation_policy(&object.to_key()))
            .map(CompiledPropagationPolicy::from_object);
        let policies: BTreeMap<_, _> = policies
            .map(|policy| (policy.key.clone(), policy))
            .collect();
        let object_keys: HashSet<_> = objects.iter().map(Value::to_key).collect();
        objects.extend(
            bindings
                .iter()
                .filter_map(|binding| translate_binding(binding, &policies, &object_keys)),
        );

        let plan_set = plan_all_objects(objects.clone(), now);
        let mut unsupported: Vec<_> = plan_set
            .validation_errors
            .iter()
            .filter(|(key, _)| !decode_errors.contains_key(key))
            .map(|(key, errors)| format!("{key}: {errors}"))
            .chain(
                decode_errors
                    .iter()
                    .map(|(key, error)| format!("{key}: {error}")),
            )
            .collect();
        unsupported.extend(objects.iter().filter_map(|object| {
            Some(format!(
                "{}: {}",
                object.to_key(),
                find_migration_blocker(object)?
            ))
        }));
        Self {
            members: compare::group_objects_by_member(&plan_set, works),
            objects,
            plan_set,
            unsupported,
        }
    }
}

fn is_migrated_object(object: &Value) -> bool {
    let is_karmada_group = |group: &str| group.ends_with(".karmada.io");
    let is_template = interpreter::is_propagatable_kind(object.to_key().group_kind());
    !object.is_deleting()
        && get_defined_kind(object).is_none_or(|kind| !is_karmada_group(&kind.group))
        && (!is_template || is_migrated_template(object))
}

fn is_migrated_template(object: &Value) -> bool {
    let namespace = if api::NAMESPACE.matches_key(&object.to_key()) {
        object.name()
    } else {
        object.namespace()
    };
    // Karmada does not propagate from these namespaces, and a migration must not change that.
    !namespace.starts_with("kube-")
        && ExclusionReason::from_object(object).is_none_or(|exclusion| {
            exclusion.is_selectable_by_name() || exclusion == ExclusionReason::ApplySetParent
        })
}

/// Returns the reason why `object` cannot be migrated, if any.
fn find_migration_blocker(object: &Value) -> Option<String> {
    let group = get_defined_kind(object).map_or_else(
        || get_api_group(object.api_version()).to_owned(),
        |kind| kind.group,
    );
    if group == get_api_group(api::DATABASE.api_version) {
        return Some("databases managed by a KubeBlocks operator cannot be migrated".into());
    }
    validate_standalone_object(object)
        .err()
        .map(|errors| errors.to_string())
}

/// Removes the metadata and fields that Karmada wrote. Keeps the status and the `managedFields`
/// entries of other managers.
fn translate_object(mut object: Value) -> Value {
    karmada_labels::strip_karmada_metadata(&mut object);
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.remove("resourceVersion");
        if let Some(Value::Array(entries)) = metadata.get_mut("managedFields") {
            entries.retain(|entry| {
                !entry["manager"]
                    .as_str()
                    .is_some_and(|name| name.starts_with("karmada-"))
            });
        }
    }
    if api::CLUSTER.matches_key(&object.to_key()) {
        let secret = json!({"namespace": CLUSTER_NAMESPACE, "name": object.name()});
        let Some(Value::Object(spec)) = object.get_mut("spec") else {
            return object;
        };
        spec.retain(|field, _| {
            !["impersonatorSecretRef", "resourceModels"].contains(&field.as_str())
        });
        spec.insert("secretRef".into(), secret);
        // Only Karmada's controller removes these taints, so they would be permanent on the hub.
        if let Some(Value::Array(taints)) = spec.get_mut("taints") {
            taints.retain(|taint| {
                !karmada_labels::HEALTH_TAINTS
                    .iter()
                    .any(|key| taint["key"] == *key)
            });
        }
    }
    object
}

/// Translates a Karmada binding, preserving its policy and its target clusters.
fn translate_binding(
    karmada_binding: &Value,
    policies: &BTreeMap<ObjectKey, CompiledPropagationPolicy>,
    object_keys: &HashSet<ObjectKey>,
) -> Option<Value> {
    // A shared Service is a dependency of its MultiClusterService, and has no placement to keep.
    if karmada_binding
        .get_annotation("multiclusterservice.karmada.io/name")
        .is_some()
    {
        return None;
    }
    let spec = &karmada_binding["spec"];
    let object: ObjectRef = serde_json::from_value(spec["resource"].clone()).ok()?;
    let template = object.to_key(karmada_binding.namespace());
    let policy = karmada_labels::get_policy_key(karmada_binding).and_then(|key| policies.get(&key));
    let is_workload =
        spec["replicas"].as_i64() > Some(0) || spec["replicaRequirements"].is_object();
    let is_divided = is_workload
        && policy.is_some_and(|policy| {
            policy.spec.placement.resolve_replica_strategy() != ReplicaStrategy::Duplicated
        });
    let translate_target = |cluster: &Value| {
        let replicas = is_divided.then(|| cluster["replicas"].as_i64().unwrap_or_default());
        Some(TargetCluster {
            name: cluster["name"].as_str()?.to_owned(),
            replicas,
        })
    };
    let hub_spec = BindingSpec {
        resource: TemplateRef {
            object,
            ..TemplateRef::default()
        },
        hub_cluster_uid: FOREIGN_HUB_UID.into(),
        policy: policy.map(|policy| PolicyRef::from_key(&policy.key)),
        clusters: as_items(&spec["clusters"])
            .iter()
            .filter_map(translate_target)
            .collect(),
        affinity_name: karmada_binding["status"]["schedulerObservingAffinityName"]
            .as_str()
            .unwrap_or_default()
            .to_owned(),
        placement_hash: policy
            .map(|policy| policy.spec.placement.compute_hash())
            .unwrap_or_default(),
        preserve_resources_on_deletion: spec["preserveResourcesOnDeletion"] == true,
        ..BindingSpec::default()
    };
    let has_policy_or_clusters = hub_spec.policy.is_some() || !hub_spec.clusters.is_empty();
    (has_policy_or_clusters && object_keys.contains(&template))
        .then(|| binding::build_binding_manifest(&template, &hub_spec))
}

/// Builds the manifest to create on the hub for an item of [`MigrationPlan::objects`]. Ports and
/// classes that Karmada's API server assigned are kept, since the member objects have them too.
pub(crate) fn prepare_object_for_creation(object: &Value) -> Value {
    let mut without_managed_fields = object.clone();
    if let Some(Value::Object(metadata)) = without_managed_fields.get_mut("metadata") {
        metadata.remove("managedFields");
    }
    let mut sanitized = without_managed_fields.clone();
    interpreter::sanitize_manifest(&mut sanitized, &without_managed_fields);
    // The next `kubectl apply` needs this annotation to remove fields.
    if let Some(last_applied) = object.get_annotation(crate::api::labels::LAST_APPLIED) {
        crate::api::object::set_metadata_entry(
            &mut sanitized,
            "annotations",
            crate::api::labels::LAST_APPLIED,
            last_applied,
        );
    }
    sanitized
}

/// Builds the `managedFields` that preserve the field ownership of `object` on the hub.
pub(crate) fn build_managed_fields(object: &Value) -> Vec<Value> {
    let mut managed_fields: Vec<_> = object
        .iter_managed_fields()
        .filter(|entry| entry["subresource"] != "status")
        .cloned()
        .collect();
    // An unowned storageClassName would be sanitized, and the field is immutable on the members.
    if object.is_group_kind("", "PersistentVolumeClaim") {
        managed_fields.push(json!({
            "manager": FOREIGN_HUB_UID,
            "operation": "Update",
            "apiVersion": "v1",
            "fieldsType": "FieldsV1",
            "fieldsV1": {"f:spec": {"f:storageClassName": {}}},
        }));
    }
    managed_fields
}
