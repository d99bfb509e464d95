//! ResourceBinding and ClusterResourceBinding: a template's target clusters and pending removals.
//!
//! A binding never contains object content. It is stored before the first member write and has no
//! owner reference, so it outlives its template until all member objects are removed.

mod cluster_mask;
mod shared_list;

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::shared_list::{ListInterner, SharedList, SharedListItem};
use super::condition::Condition;
use super::health::ResourceHealth;
use super::object::{ObjectExt, ObjectKey, compute_digest};
use super::quantity::Quantity;
pub(crate) use super::removal::RemovalDecision;
pub use super::removal::{RemovalAction, RemovalReason};
use super::selector::LabelSelector;
use super::{
    APPLICATION, CLUSTER_APPLICATION, CLUSTER_OVERRIDE_POLICY, CLUSTER_PROPAGATION_POLICY,
    CLUSTER_RESOURCE_BINDING, DATABASE, DecodeError, KnownResource, OVERRIDE_POLICY,
    PROPAGATION_POLICY, RESOURCE_BINDING, is_default,
};

/// A decoded ResourceBinding or ClusterResourceBinding.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct ResourceBinding {
    /// The binding's own metadata.
    pub metadata: ObjectMetadata,
    /// The matched policy and the scheduling result.
    #[serde(deserialize_with = "BindingSpec::deserialize_packed")]
    pub spec: BindingSpec,
    /// The sync status of the member objects.
    #[serde(default)]
    pub status: BindingStatus,
}

/// The subset of ObjectMeta that the hub reads from bindings and Rollouts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[allow(missing_docs, reason = "Kubernetes' own fields")]
pub struct ObjectMetadata {
    pub name: String,
    pub(crate) namespace: String,
    pub(crate) uid: String,
    pub(crate) resource_version: String,
    pub(crate) generation: i64,
}

impl ResourceBinding {
    /// Decodes a binding. Fails if it is malformed, or if its name is not derived from
    /// `spec.resource`.
    pub fn from_object(object: &Value) -> Result<Self, DecodeError> {
        let binding = Self::decode_object(object)?;
        if !binding.has_valid_name() {
            let cause = "metadata.name is not derived from this template";
            return Err(DecodeError::from_cause(
                object.to_key(),
                "spec.resource",
                cause,
            ));
        }
        Ok(binding)
    }

    /// Like [`Self::from_object`], without building a `Value`. `None` if `json` is invalid.
    pub(crate) fn from_json(json: &str) -> Option<Self> {
        serde_json::from_str(json).ok().filter(Self::has_valid_name)
    }

    /// The key of the binding itself.
    pub(crate) fn to_key(&self) -> ObjectKey {
        let namespace = &self.metadata.namespace;
        get_binding_resource(namespace).build_key(namespace, &self.metadata.name)
    }

    /// Like [`Self::from_object`], but accepts any `metadata.name`.
    pub(crate) fn decode_object(object: &Value) -> Result<Self, DecodeError> {
        Self::deserialize(object)
            .map_err(|error| DecodeError::new(object.to_key(), "spec or status", &error))
    }

    /// Whether `metadata.name` is one of the template's [`compute_binding_names`].
    pub(crate) fn has_valid_name(&self) -> bool {
        compute_binding_names(&self.get_template_key()).contains(&self.metadata.name)
    }

    /// `metadata.resourceVersion` as a number, or 0.
    pub(crate) fn resource_version(&self) -> u64 {
        self.metadata.resource_version.parse().unwrap_or_default()
    }

    /// Returns the template's key, which always has the binding's namespace.
    pub fn get_template_key(&self) -> ObjectKey {
        self.spec.resource.object.to_key(&self.metadata.namespace)
    }

    /// Returns the key of the matched policy.
    pub(crate) fn get_policy_key(&self) -> Option<ObjectKey> {
        self.spec
            .policy
            .as_ref()
            .map(|policy| policy.to_key(&self.metadata.namespace))
    }

    /// The merge patch that allows the hub to undo the lost changes until `now`. `None` unless
    /// `status` reports one. A release reaches its later lost deletions only after the approval.
    pub(crate) fn build_revert_approval(&self, now: Timestamp) -> Option<Value> {
        let time = self.status.newer_write_at?.max(now);
        Some(serde_json::json!({"spec": {"revertApprovedUntil": time}}))
    }

    /// Lists the objects on `cluster` that are desired or pending removal. Orphaned objects are
    /// excluded.
    pub(crate) fn list_managed_objects(&self, cluster: &str) -> Vec<ObjectKey> {
        let desired_objects = self
            .spec
            .is_target_cluster(cluster)
            .then(|| self.spec.list_objects_on_cluster(cluster));
        let removed_objects = self
            .spec
            .iter_active_removals()
            .filter(|removal| removal.clusters.iter().any(|name| name == cluster))
            .flat_map(|removal| &removal.objects);
        desired_objects
            .into_iter()
            .flatten()
            .chain(removed_objects)
            .map(|object| object.to_key(&self.metadata.namespace))
            .collect()
    }
}

/// Returns the binding resource for a template in `namespace`, which is empty for cluster scope.
pub fn get_binding_resource(namespace: &str) -> KnownResource {
    if namespace.is_empty() {
        CLUSTER_RESOURCE_BINDING
    } else {
        RESOURCE_BINDING
    }
}

/// Whether `key` is that of a ResourceBinding or a ClusterResourceBinding.
pub(crate) fn is_binding_key(key: &ObjectKey) -> bool {
    get_binding_resource(key.namespace()).matches_key(key)
}

/// Builds the binding of `template` with its preferred name.
pub fn build_binding_manifest(template: &ObjectKey, spec: &BindingSpec) -> Value {
    let resource = get_binding_resource(template.namespace());
    let [name, _] = compute_binding_names(template);
    serde_json::json!({
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "metadata": {"name": name, "namespace": template.namespace()},
        "spec": spec.pack_cluster_lists(),
    })
}

/// Returns the preferred name of the binding of `template`, and the hashed name that is used when
/// the preferred name collides with another template's binding.
pub fn compute_binding_names(template: &ObjectKey) -> [String; 2] {
    let group = &template.group_kind().group;
    let is_built_in = !group.contains('.') || group.ends_with(".k8s.io");
    let suffix = if is_built_in {
        String::new()
    } else {
        format!(".{group}")
    };
    let preferred_name = format!("{}-{}{suffix}", template.name(), template.kind())
        .to_lowercase()
        .replace(':', ".");

    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let prefix: String = preferred_name
        .chars()
        .map(|c| if is_alphanumeric(c) { c } else { '-' })
        .skip_while(|c| *c == '-')
        .take(200)
        .collect();
    let hashed_name = format!(
        "{prefix}-{}",
        compute_digest(format!("{group}/{}/{}", template.kind(), template.name()))
    );
    let is_dns_label = |label: &str| {
        label.starts_with(is_alphanumeric)
            && label.ends_with(is_alphanumeric)
            && label.chars().all(|c| is_alphanumeric(c) || c == '-')
    };
    if preferred_name.len() <= 253 && preferred_name.split('.').all(is_dns_label) {
        [preferred_name, hashed_name]
    } else {
        [hashed_name.clone(), hashed_name]
    }
}

/// The matched policy and the scheduling result. Only the hub writes it, except for
/// `rescheduleTriggeredAt` and `revertApprovedUntil`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BindingSpec {
    /// The resource template, which is in the binding's namespace.
    pub(crate) resource: TemplateRef,
    /// The UID of the hub's `kube-system` namespace. A binding with a different UID causes no
    /// deletions.
    #[serde(default)]
    #[serde(rename = "hubDatabase")]
    pub(crate) hub_cluster_uid: String,
    /// Whether the binding was copied from another hub's etcd, as a backup tool does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) restored: bool,
    /// Set this to `status.newerWriteAt`, or a later time that has passed, to let the hub overwrite the newer member objects.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) revert_approved_until: Option<Timestamp>,
    /// The propagation policy that claims the template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) policy: Option<PolicyRef>,
    /// The first 1,024 override policies that match the template. After a restart, the hub delays the
    /// removal of a listed policy that no longer exists.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) override_policies: SharedList<PolicyRef>,
    /// The target clusters that the policy's placement selected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub clusters: SharedList<TargetCluster>,
    /// The name of the term in the policy's `clusterAffinities` that selected `clusters`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) affinity_name: String,
    /// A hash of the placement that selected `clusters`.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "placement")]
    pub(crate) placement_hash: String,
    /// Set this to a new value to reschedule the template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) reschedule_triggered_at: String,
    /// The last `rescheduleTriggeredAt` value that was processed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) rescheduled_for: String,
    /// Whether the replicas are divided by free capacity, so that unschedulable ones can move.
    #[serde(
        default,
        rename = "placedByCapacity",
        skip_serializing_if = "is_default"
    )]
    pub(crate) is_placed_by_capacity: bool,
    /// By cluster: the most replicas that it could schedule. The next plan moves the others.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replica_limits: BTreeMap<String, i64>,
    /// What the member objects use of the resources that a FederatedResourceQuota limits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) quota_usage: BTreeMap<String, Quantity>,
    /// The template's groups under `workloadAffinity`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) workload_groups: WorkloadGroups,
    /// The labels of divided pods, by which a PodDisruptionBudget follows them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) pod_labels: BTreeMap<String, String>,
    /// The labels that `statePreservation` took from the status of an evicted member object.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) preserved_labels: BTreeMap<String, String>,
    /// The versions at which a Lazy policy was last activated.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) activation: Option<LazyActivation>,
    /// The first 200 of the templates that depend on this template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) required_by: Vec<ObjectRef>,
    /// The clusters on which those dependents require this template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) required_on: SharedList<String>,
    /// The selected clusters that an `omit` override rule excludes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) omitted_on: SharedList<String>,
    /// The objects that the template references, if the policy sets `propagateDeps`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) dependencies: Vec<BindingDependency>,
    /// Whether `dependencies` is retained from a deleted policy because the current policy does not
    /// set `propagateDeps`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) inherits_dependencies: bool,
    /// The objects that the template renders to, if it is not propagated as a single object.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "parts")]
    pub(crate) rendered_objects: Vec<RenderedObjectRef>,
    /// Whether dependencies may adopt objects that already exist on member clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) overwrite: bool,
    /// Whether member objects are retained, without the hub's ownership metadata, when the template
    /// is deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) preserve_resources_on_deletion: bool,
    /// Whether the template allowed the deletion of member objects that store data.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) delete_data: bool,
    /// Whether the template was protected from deletion, or was deleted with `--cascade=orphan`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) protected: bool,
    /// The member objects that are no longer desired, with the action and reason for each.
    #[serde(default, skip_serializing_if = "is_default")]
    #[serde(rename = "leaving")]
    pub pending_removals: Vec<PendingRemoval>,
}

/// Groups of templates, each as `KEY=VALUE` of a label.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct WorkloadGroups {
    /// The group whose clusters the template shares.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) affinity: Option<String>,
    /// The group whose clusters the template avoids.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) anti_affinity: Option<String>,
}

impl BindingSpec {
    /// Lists the clusters on which the template is desired, sorted by name.
    pub fn list_target_clusters(&self) -> Vec<&str> {
        let omitted: HashSet<&str> = self.omitted_on.iter().map(String::as_str).collect();
        let mut names: Vec<&str> = self
            .iter_selected_clusters()
            .filter(|name| omitted.is_empty() || !omitted.contains(name))
            .collect();
        // The stable sort is linear on the two sorted runs.
        names.sort();
        names.dedup();
        names
    }

    /// Lists the target clusters, followed by the clusters with a removal that has not completed.
    pub(crate) fn list_clusters_with_objects(&self) -> Vec<&str> {
        let removal_clusters = self
            .iter_active_removals()
            .flat_map(|removal| &removal.clusters)
            .map(String::as_str);
        self.list_target_clusters()
            .into_iter()
            .chain(removal_clusters)
            .collect()
    }

    /// Whether [`Self::list_target_clusters`] contains `cluster`. Does not allocate.
    pub(crate) fn is_target_cluster(&self, cluster: &str) -> bool {
        self.iter_selected_clusters().any(|name| name == cluster)
            && self.omitted_on.iter().all(|name| name != cluster)
    }

    /// Excludes `Keep`, whose objects are orphaned instead of removed.
    fn iter_active_removals(&self) -> impl Iterator<Item = &PendingRemoval> {
        self.pending_removals
            .iter()
            .filter(|removal| removal.decision.action != RemovalAction::Keep)
    }
    fn iter_selected_clusters(&self) -> impl Iterator<Item = &str> {
        self.clusters
            .iter()
            .map(|target| &target.name)
            .chain(&self.required_on)
            .map(String::as_str)
    }

    /// Iterates over the template, its dependents and its dependencies.
    pub(crate) fn iter_referenced_templates(&self) -> impl Iterator<Item = &ObjectRef> {
        let dependencies = self
            .dependencies
            .iter()
            .map(|dependency| &dependency.object);
        [&self.resource.object]
            .into_iter()
            .chain(&self.required_by)
            .chain(dependencies)
    }

    /// Whether the template is a database, which is rendered into other objects.
    pub(crate) fn is_database(&self) -> bool {
        let template = &self.resource.object;
        template.kind == DATABASE.kind && template.api_version == DATABASE.api_version
    }

    /// Whether the template is an Application or a ClusterApplication.
    pub(crate) fn is_application(&self) -> bool {
        let template = &self.resource.object;
        template.api_version == APPLICATION.api_version
            && [APPLICATION.kind, CLUSTER_APPLICATION.kind].contains(&template.kind.as_str())
    }

    /// Lists the desired objects on `cluster`, which must be a target cluster.
    pub(crate) fn list_objects_on_cluster(&self, cluster: &str) -> Vec<&ObjectRef> {
        if self.rendered_objects.is_empty() && !self.is_database() && !self.is_application() {
            return vec![&self.resource.object];
        }
        self.rendered_objects
            .iter()
            .filter(|rendered| includes_cluster(&rendered.clusters, cluster))
            .map(|rendered| &rendered.object)
            .collect()
    }
}

/// Whether the sorted `clusters` contains `cluster`. An empty list means all clusters.
pub(crate) fn includes_cluster(clusters: &[String], cluster: &str) -> bool {
    clusters.is_empty()
        || clusters
            .binary_search_by(|name| name.as_str().cmp(cluster))
            .is_ok()
}

/// A reference to an object in the binding's namespace, or to any object in a
/// ClusterResourceBinding.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ObjectRef {
    /// The object's API group and version.
    pub(crate) api_version: String,
    /// The object's kind.
    pub(crate) kind: String,
    /// The object's name.
    pub(crate) name: String,
    /// The namespace of an object that a ClusterApplication renders to.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) namespace: String,
}

impl ObjectRef {
    /// Creates a reference to the object `key` at `api_version`.
    pub(crate) fn new(api_version: &str, key: &ObjectKey) -> Self {
        Self {
            api_version: api_version.to_owned(),
            kind: key.kind().to_owned(),
            name: key.name().to_owned(),
            namespace: String::new(),
        }
    }

    /// Like [`Self::new`], for an object that `template` renders to.
    pub(crate) fn from_rendered(template: &ObjectKey, api_version: &str, key: &ObjectKey) -> Self {
        let mut object = Self::new(api_version, key);
        if template.namespace().is_empty() {
            key.namespace().clone_into(&mut object.namespace);
        }
        object
    }

    /// Creates a reference to `object`.
    pub(crate) fn from_object(object: &Value) -> Self {
        Self::new(object.api_version(), &object.to_key())
    }

    /// Returns the object's key. `namespace` is the binding's namespace, which takes precedence so
    /// that a namespaced binding cannot refer to an object outside it.
    pub(crate) fn to_key(&self, namespace: &str) -> ObjectKey {
        let namespace = if namespace.is_empty() {
            &self.namespace
        } else {
            namespace
        };
        ObjectKey::new(&self.api_version, &self.kind, namespace, &self.name)
    }
}

/// A reference to the resource template of a binding.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TemplateRef {
    /// The template's API version, kind and name.
    #[serde(flatten)]
    pub(crate) object: ObjectRef,
    /// The template's UID.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) uid: String,
    /// The UID of the template's CustomResourceDefinition, which distinguishes a deleted CRD from a
    /// deleted template.
    #[serde(default, rename = "definitionUID", skip_serializing_if = "is_default")]
    pub(crate) crd_uid: String,
    /// The binding's generation at the time the template was last deleted and recreated.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replaced_at: i64,
    /// The hash of the template as it was recreated, unless the deletion preserved member objects.
    /// While the template has this hash, a member object that cannot be updated is replaced.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replacement_hash: String,
}

/// A reference to a policy in the same namespace, or to a cluster-scoped policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub(crate) struct PolicyRef {
    /// The policy's kind.
    pub(crate) kind: String,
    /// The policy's name.
    pub(crate) name: String,
}

impl PolicyRef {
    /// Creates a reference to the policy `key`.
    pub(crate) fn from_key(key: &ObjectKey) -> Self {
        Self {
            kind: key.kind().to_owned(),
            name: key.name().to_owned(),
        }
    }

    /// Returns the key of a propagation policy. `namespace` is the binding's namespace.
    pub(crate) fn to_key(&self, namespace: &str) -> ObjectKey {
        if self.kind == PROPAGATION_POLICY.kind {
            PROPAGATION_POLICY.build_key(namespace, &self.name)
        } else {
            CLUSTER_PROPAGATION_POLICY.build_key("", &self.name)
        }
    }

    /// Returns the key of an override policy. `namespace` is the binding's namespace.
    pub(crate) fn to_override_key(&self, namespace: &str) -> ObjectKey {
        if self.kind == OVERRIDE_POLICY.kind {
            OVERRIDE_POLICY.build_key(namespace, &self.name)
        } else {
            CLUSTER_OVERRIDE_POLICY.build_key("", &self.name)
        }
    }
}

/// The versions of a Lazy policy and of the template when the policy was last activated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct LazyActivation {
    /// The version of the active policy.
    #[serde(default)]
    pub(crate) policy: String,
    /// The version of the template. A newer policy is activated only when this changes.
    #[serde(default)]
    pub(crate) template: String,
}

/// An object in the same namespace that the template references.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BindingDependency {
    /// The dependency's API version, kind and name. The name is empty if `labelSelector` is set.
    #[serde(flatten)]
    pub(crate) object: ObjectRef,
    /// Selects dependencies by label.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) label_selector: Option<LabelSelector>,
    /// The clusters that require the dependency. Empty means all target clusters. A large binding
    /// has one `mask:` entry instead, with a bit for each of its clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) clusters: Vec<String>,
}

impl BindingDependency {
    /// Whether both dependencies select the same objects. Ignores `clusters`.
    pub(crate) fn has_same_selector(&self, other: &Self) -> bool {
        self.object == other.object && self.label_selector == other.label_selector
    }
}

/// A reference to one of the objects that a template renders to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct RenderedObjectRef {
    /// The object's API version, kind and name.
    #[serde(flatten)]
    pub(crate) object: ObjectRef,
    /// The clusters on which the object is desired. Empty means all target clusters. A large
    /// binding has one `mask:` entry instead, with a bit for each of its clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) clusters: Vec<String>,
    /// Whether the object has `helm.sh/resource-policy: keep`, and is orphaned instead of deleted.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) keep: bool,
}

/// Objects that are no longer desired on some clusters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PendingRemoval {
    /// The removal action and its reason.
    #[serde(flatten)]
    pub(crate) decision: RemovalDecision,
    /// The names of the clusters that have the objects.
    pub(crate) clusters: Vec<String>,
    /// The objects to remove.
    pub(crate) objects: Vec<ObjectRef>,
}

/// The sync status of a template's member objects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BindingStatus {
    /// The binding generation that this status describes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) observed_generation: i64,
    /// A hash of the rendered manifests that this status describes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) revision: String,
    /// The number of clusters in each state.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) summary: String,
    /// The Scheduled, FullyApplied and Healthy conditions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
    /// The clusters, grouped by state, health and message.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) clusters: Vec<ClusterStatusGroup>,
    /// The last drift on a member cluster that the hub corrected.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) last_drift: Option<DriftRecord>,
    /// The template's last edit, which its resourceVersion does not identify once the hub has
    /// written its status.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) last_edit: Option<TemplateEdit>,
    /// Set while a member object is not overwritten because it is newer than the hub's state: the
    /// time at which the template of the newest such object was applied.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) newer_write_at: Option<Timestamp>,
    /// For a database, an application or a Secret with `valueFrom`: the inputs of `revision`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) observed_inputs: Option<Box<ObservedInputs>>,
}

/// The versions of a plan's inputs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ObservedInputs {
    /// A hash of the template, its override policies and its target clusters.
    pub(crate) hash: String,
    /// The first 2,048 of the other objects that the plan read.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) objects: Vec<InputVersion>,
}

/// One version of an object that a plan read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct InputVersion {
    /// The object's kind.
    pub(crate) kind: String,
    /// The object's namespace.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) namespace: String,
    /// The object's name.
    pub(crate) name: String,
    /// The resourceVersion of a Secret, or a hash of another object. Empty if it did not exist.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) version: String,
}

/// One version of a template's content.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TemplateEdit {
    /// A keyed hash of the template's UID and propagated fields.
    pub(crate) hash: String,
    /// A keyed hash of the whole template, without its status.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) object_hash: String,
    /// The resourceVersion that the hub last read, if the template has no status.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) observed_version: u64,
    /// The template's generation, if its kind has one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) generation: i64,
    /// The template's resourceVersion when the hub first read that content.
    pub(crate) resource_version: u64,
    /// The time of the edit.
    pub(crate) time: Timestamp,
}

impl BindingStatus {
    /// Returns the status group that contains `cluster`.
    pub fn get_by_cluster(&self, cluster: &str) -> Option<&ClusterStatusGroup> {
        self.clusters.iter().find(|group| {
            let search = group
                .names
                .binary_search_by(|name| name.as_str().cmp(cluster));
            search.is_ok()
        })
    }
}

/// Clusters whose member objects have the same state, health and message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatusGroup {
    /// The cluster names, sorted.
    pub(crate) names: SharedList<String>,
    /// The sync state of the member objects.
    pub state: SyncState,
    /// The health of the member objects.
    #[serde(default)]
    pub health: ResourceHealth,
    /// The cause of any state other than Applied.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}

/// The sync state of a member object. For several objects on one cluster, the greatest state is
/// reported.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub enum SyncState {
    /// The object is no longer desired, and was orphaned on the member.
    #[serde(rename = "LeftBehind")]
    Orphaned,
    /// The member already has an unmanaged Namespace with this name, which is used unchanged.
    Existing,
    /// The object matches its rendered manifest.
    Applied,
    /// The object ran to completion, and is never recreated.
    Finished,
    /// The object is no longer desired, and is being removed.
    #[serde(rename = "Leaving")]
    Deleting,
    /// The object has not been applied yet.
    Pending,
    /// Updates are suspended, and the object keeps its last applied version.
    #[serde(rename = "Held")]
    Suspended,
    /// Another field manager repeatedly reverts the hub's changes.
    #[serde(rename = "Contested")]
    DriftLoop,
    /// An object with this name exists and is not owned by this hub.
    Conflict,
    /// Rendering or applying failed, and the object keeps its last applied version.
    Failed,
}

impl SyncState {
    /// Whether the member has the desired object.
    pub(crate) fn is_applied(self) -> bool {
        matches!(self, Self::Existing | Self::Applied | Self::Finished)
    }

    /// Whether the state is an error that requires user action.
    pub(crate) fn is_error(self) -> bool {
        self >= Self::DriftLoop
    }
}

/// A change to a member object that the hub reverted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct DriftRecord {
    /// The name of the member cluster.
    pub(crate) cluster: String,
    /// The changed fields and their field managers.
    pub(crate) message: String,
    /// The time at which the change was reverted.
    pub(crate) time: Timestamp,
}

crate::api::impl_display_as_serialized!(SyncState);

/// A cluster that the template is scheduled to.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct TargetCluster {
    /// The Cluster's name.
    pub(crate) name: String,
    /// The number of replicas assigned to the cluster, if replicas are divided.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i64>,
}

/// Formats as `eu=3`, or as the name alone if replicas are not divided.
impl std::fmt::Display for TargetCluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.name)?;
        self.replicas
            .map_or(Ok(()), |replicas| write!(f, "={replicas}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn target_clusters_include_scheduled_and_required_clusters_unless_omitted() {
        let spec = BindingSpec {
            clusters: ["b", "c", "d"]
                .map(|name| TargetCluster {
                    name: name.into(),
                    replicas: None,
                })
                .into(),
            required_on: ["a", "b", "e"].map(String::from).into(),
            omitted_on: ["c", "e"].map(String::from).into(),
            ..BindingSpec::default()
        };
        assert_eq!(spec.list_target_clusters(), ["a", "b", "d"]);
        let target_clusters: Vec<_> = ["a", "b", "c", "d", "e", "f"]
            .into_iter()
            .filter(|name| spec.is_target_cluster(name))
            .collect();
        assert_eq!(target_clusters, spec.list_target_clusters());
    }

    #[test]
    fn binding_names_derive_from_template_key_and_are_valid_dns_names() {
        let name = |api_version, kind, name| {
            compute_binding_names(&ObjectKey::new(api_version, kind, "shop", name))[0].clone()
        };
        assert_eq!(name("apps/v1", "Deployment", "web"), "web-deployment");
        assert_eq!(
            name("rbac.authorization.k8s.io/v1", "Role", "team:view"),
            "team.view-role"
        );
        assert_eq!(
            name("example.com/v1", "Cluster", "pg"),
            "pg-cluster.example.com"
        );
        for invalid_name in ["a".repeat(253).as_str(), "_a b", "a::b"] {
            let name =
                compute_binding_names(&ObjectKey::new("v1", "Thing", "", invalid_name))[0].clone();
            assert!(name.len() <= 253 && !name.starts_with('-'), "{name}");
            assert!(
                name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'),
                "{name}"
            );
        }
    }
}
