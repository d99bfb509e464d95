//! The clusters, policies and hooks that every plan reads.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::database::replication::ReplicationPolicyIndex;
use super::rollout_policy::{CompiledRolloutPolicy, RolloutPolicyIndex};
use super::{ApplicationCatalog, CleanupResult, PeerIndex};
use crate::api::cluster::Cluster;
use crate::api::condition::{Condition, ReadyReason};
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::api::replication::REPLICATION_POLICY;
use crate::api::{self, FieldError, ValidationErrors, decode};
use crate::database::render::DatabaseCatalog;
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::scheduler::capacity::ReservationLedger;
use crate::propagation::{overrides, scheduler};

/// The clusters, policies and hooks that every plan reads. A clone shares the large parts.
#[derive(Clone, Default)]
pub struct PlanContext {
    /// The member clusters, sorted by name.
    pub(crate) clusters: Vec<Arc<Cluster>>,
    /// The index of each name in `clusters`, which is looked up for every work status.
    cluster_indices: Arc<foldhash::HashMap<String, usize>>,
    /// PropagationPolicies and ClusterPropagationPolicies.
    pub(crate) propagation_policies: scheduler::PropagationPolicyIndex,
    /// OverridePolicies and ClusterOverridePolicies.
    pub(crate) override_policies: overrides::OverridePolicyIndex,
    /// RolloutPolicies and ClusterRolloutPolicies.
    pub(crate) rollout_policies: RolloutPolicyIndex,
    /// ReplicationPolicies.
    pub(crate) replication_policies: ReplicationPolicyIndex,
    /// The per-kind rules and Lua hooks.
    pub(crate) interpreters: Arc<InterpreterRegistry>,
    /// The UID of the hub's `kube-system`; `None` in a preview, which trusts every binding.
    pub hub_cluster_uid: Option<String>,
    /// The creation time of the newest CRD in each API group. Empty in a preview.
    pub(crate) crd_created_at: HashMap<String, Timestamp>,
    /// The definitions and records that databases are rendered from.
    pub catalog: DatabaseCatalog,
    /// The render outputs and generated values of applications.
    pub(crate) applications: ApplicationCatalog,
    /// The last error of a database task, by the key of the member's secret record.
    pub(crate) database_errors: HashMap<ObjectKey, String>,
    /// The results of database cleanup tasks, by the same key.
    pub(crate) cleanup_results: HashMap<ObjectKey, CleanupResult>,
    /// Quotas, shared Services, and what other templates' bindings record.
    pub(crate) peers: PeerIndex,
    /// The capacity that recent plans have taken.
    pub(crate) reservations: Arc<ReservationLedger>,
    spec_resource_versions: Arc<HashMap<ObjectKey, (String, u64)>>,
    /// The decode error of each kind's CRD, with the CRD's key.
    undecodable_crds: HashMap<GroupKind, (ObjectKey, FieldError)>,
}

impl PlanContext {
    /// The kinds that [`Self::insert_object`] accepts.
    pub(crate) const KINDS: [api::KnownResource; 11] = [
        api::CLUSTER,
        api::PROPAGATION_POLICY,
        api::CLUSTER_PROPAGATION_POLICY,
        api::OVERRIDE_POLICY,
        api::CLUSTER_OVERRIDE_POLICY,
        api::INTERPRETER,
        api::ROLLOUT_POLICY,
        api::CLUSTER_ROLLOUT_POLICY,
        api::quota::FEDERATED_QUOTA,
        api::multi_cluster_service::MULTI_CLUSTER_SERVICE,
        REPLICATION_POLICY,
    ];

    /// An empty context that trusts only the bindings that record `cluster_uid`.
    pub(crate) fn from_hub_cluster_uid(cluster_uid: String) -> Self {
        Self {
            hub_cluster_uid: Some(cluster_uid),
            ..Self::default()
        }
    }

    /// Whether the kind of `key` is one of [`Self::KINDS`].
    pub(crate) fn is_context_kind(key: &ObjectKey) -> bool {
        Self::KINDS.iter().any(|kind| kind.matches_key(key))
    }

    /// Adds or replaces `object`. An invalid policy is stored, so that its templates are suspended
    /// instead of applied without it. For an invalid Cluster, the last valid version is retained,
    /// or else a hub stores a placeholder.
    pub fn insert_object(&mut self, object: &Value) -> Result<(), ValidationErrors> {
        let key = object.to_key();
        let mut validation_errors = None;
        if api::CLUSTER.matches_key(&key) {
            match (
                Cluster::from_object(object),
                self.find_cluster_index(key.name()),
            ) {
                (Ok(cluster), Ok(index)) => self.clusters[index] = Arc::new(cluster),
                (Ok(cluster), Err(index)) => self.insert_cluster(index, cluster),
                (Err(errors), Ok(_)) => return Err(errors),
                (Err(errors), Err(index)) => {
                    if !self.is_preview()
                        && let Some(placeholder) = build_placeholder_cluster(object)
                    {
                        self.insert_cluster(index, placeholder);
                    }
                    return Err(errors);
                }
            }
        } else if api::INTERPRETER.matches_key(&key) {
            Arc::make_mut(&mut self.interpreters).insert_customization(object)?;
        } else if PeerIndex::is_peer_kind(&key) {
            self.peers.insert_object(object)?;
        } else if REPLICATION_POLICY.matches_key(&key) {
            self.replication_policies.insert_policy(object)?;
        } else if CompiledRolloutPolicy::is_policy_key(&key) {
            let policy = CompiledRolloutPolicy::from_object(object);
            validation_errors = policy.validation_errors.clone();
            self.rollout_policies.insert(Arc::new(policy));
        } else if Self::is_override_policy(&key) {
            let policy = overrides::CompiledOverridePolicy::from_object(object);
            validation_errors = policy.validation_errors().cloned();
            self.override_policies.insert(Arc::new(policy));
        } else if Self::is_propagation_policy(&key) {
            let policy = scheduler::CompiledPropagationPolicy::from_object(object);
            validation_errors = policy.validation_errors().cloned();
            self.record_spec_resource_version(object, &policy);
            self.propagation_policies.insert(Arc::new(policy));
        }
        validation_errors.map_or(Ok(()), Err)
    }

    /// Removes the cluster, policy or interpreter customization named by `key`.
    pub(crate) fn remove_object(&mut self, key: &ObjectKey) {
        if api::CLUSTER.matches_key(key) {
            if let Ok(index) = self.find_cluster_index(key.name()) {
                self.clusters.remove(index);
                Arc::make_mut(&mut self.cluster_indices).remove(key.name());
                self.update_cluster_indices(index);
            }
        } else if api::INTERPRETER.matches_key(key) {
            Arc::make_mut(&mut self.interpreters).remove_customization(key.name());
        } else if PeerIndex::is_peer_kind(key) {
            self.peers.remove_object(key);
        } else {
            self.override_policies.remove(key);
            self.propagation_policies.remove(key);
            self.rollout_policies.remove(key);
            self.replication_policies.remove_policy(key);
            if self.spec_resource_versions.contains_key(key) {
                Arc::make_mut(&mut self.spec_resource_versions).remove(key);
            }
        }
    }

    /// Records whether the CRD named by `key` is undecodable. `crd` is `None` if it was deleted.
    pub(crate) fn record_crd_validity(&mut self, key: &ObjectKey, crd: Option<&Value>) {
        self.undecodable_crds
            .retain(|_, (crd_key, _)| crd_key != key);
        let Some((crd, error)) = crd.zip(crd.and_then(decode::get_decode_error)) else {
            return;
        };
        let spec = &crd["spec"];
        let kind = GroupKind {
            group: spec["group"].as_str().unwrap_or_default().to_owned(),
            kind: spec["names"].kind().to_owned(),
        };
        self.undecodable_crds.insert(kind, (key.clone(), error));
    }

    /// Why the template `object` must not be rendered: it or its CRD is undecodable.
    pub(crate) fn find_decode_error(&self, key: &ObjectKey, object: &Value) -> Option<String> {
        if let Some(error) = decode::get_decode_error(object) {
            return Some(format!("{key} is invalid: {error}"));
        }
        let (crd_key, error) = self.undecodable_crds.get(key.group_kind())?;
        Some(format!("{crd_key} is invalid: {error}"))
    }

    /// Whether `key` names an OverridePolicy or a ClusterOverridePolicy.
    pub(crate) fn is_override_policy(key: &ObjectKey) -> bool {
        api::OVERRIDE_POLICY.matches_key(key) || api::CLUSTER_OVERRIDE_POLICY.matches_key(key)
    }

    /// Whether `key` names a PropagationPolicy or a ClusterPropagationPolicy.
    pub(crate) fn is_propagation_policy(key: &ObjectKey) -> bool {
        api::PROPAGATION_POLICY.matches_key(key) || api::CLUSTER_PROPAGATION_POLICY.matches_key(key)
    }

    /// The hub's Secret or ConfigMap `key`. A plan that calls this must add `key` to its inputs.
    pub(crate) fn get_object(&self, key: &ObjectKey) -> Option<Value> {
        serde_json::from_str(self.catalog.get_json(key)?).ok()
    }

    pub(super) fn clone_without_clusters(&self) -> Self {
        Self {
            clusters: Vec::new(),
            cluster_indices: Arc::default(),
            ..self.clone()
        }
    }

    /// The member cluster named `name`.
    pub(crate) fn get_cluster(&self, name: &str) -> Option<&Arc<Cluster>> {
        self.clusters.get(*self.cluster_indices.get(name)?)
    }

    /// Whether this is the context of a preview, which has no member state and stores nothing.
    pub(crate) fn is_preview(&self) -> bool {
        self.hub_cluster_uid.is_none()
    }

    /// Whether `binding` was written under this hub's cluster UID, and not restored from another.
    pub(crate) fn is_binding_trusted(&self, binding: &api::binding::BindingSpec) -> bool {
        self.hub_cluster_uid
            .as_ref()
            .is_none_or(|uid| *uid == binding.hub_cluster_uid)
    }

    /// The resource version at which a propagation policy's spec last changed; 0 offline.
    pub(crate) fn get_spec_resource_version(&self, policy: &ObjectKey) -> u64 {
        self.spec_resource_versions
            .get(policy)
            .map_or(0, |(_, version)| *version)
    }

    fn insert_cluster(&mut self, index: usize, cluster: Cluster) {
        self.clusters.insert(index, Arc::new(cluster));
        self.update_cluster_indices(index);
    }

    fn update_cluster_indices(&mut self, first_index: usize) {
        let indices = Arc::make_mut(&mut self.cluster_indices);
        for (index, cluster) in self.clusters.iter().enumerate().skip(first_index) {
            indices.insert(cluster.name.clone(), index);
        }
    }

    fn find_cluster_index(&self, name: &str) -> Result<usize, usize> {
        self.clusters
            .binary_search_by(|cluster| cluster.name.as_str().cmp(name))
    }

    /// Records the first resourceVersion of each policy generation, since status writes change the
    /// resourceVersion too. `status.specVersion` preserves the value across restarts.
    fn record_spec_resource_version(
        &mut self,
        object: &Value,
        policy: &scheduler::CompiledPropagationPolicy,
    ) {
        let policy_version = format_policy_version(policy);
        if self
            .spec_resource_versions
            .get(&policy.key)
            .is_some_and(|(recorded_version, _)| *recorded_version == policy_version)
        {
            return;
        }
        let status = &object["status"];
        let stored_version = status["specVersion"]
            .as_str()
            .filter(|_| status["observedGeneration"] == policy.generation);
        let version = stored_version
            .unwrap_or(object.get_metadata_field("resourceVersion"))
            .parse()
            .unwrap_or_default();
        Arc::make_mut(&mut self.spec_resource_versions)
            .insert(policy.key.clone(), (policy_version, version));
    }
}

/// Represents an invalid Cluster as a member that is not ready and has no endpoint, so that a
/// restarted hub does not read it as unjoined. `None` if the hub has never reached it.
fn build_placeholder_cluster(object: &Value) -> Option<Cluster> {
    let spec = &object["spec"];
    let version = object["status"]["kubernetesVersion"].as_str()?;
    let ready = Condition::from_ready_reason(ReadyReason::InvalidCluster, "");
    let mut placeholder = json!({
        "metadata": {"name": object.name(), "labels": object.labels()},
        "spec": {},
        "status": {"kubernetesVersion": version, "conditions": [ready]},
    });
    for field in ["provider", "region", "zone", "zones", "taints"] {
        placeholder["spec"][field] = spec[field].clone();
        if Cluster::from_object(&placeholder).is_err() {
            placeholder["spec"][field] = Value::Null;
        }
    }
    Cluster::from_object(&placeholder).ok()
}

/// Formats the UID and generation of `policy`, which change with its spec.
pub(super) fn format_policy_version(policy: &scheduler::CompiledPropagationPolicy) -> String {
    format!("{}/{}", policy.uid, policy.generation)
}
