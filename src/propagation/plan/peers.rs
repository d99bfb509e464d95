//! What a plan needs to know of other templates: their quota usage, their groups and their replicas.
//! Bindings record all of it, so a restarted hub has it before its first plan.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::quota::{QuotaLimit, parse_quota_limits};
use super::{DependentDemand, PlanContext, ResourceTemplate};
use crate::api::binding::{
    BindingSpec, ObjectRef, ResourceBinding, SharedList, TargetCluster, WorkloadGroups,
};
use crate::api::multi_cluster_service::{MULTI_CLUSTER_SERVICE, ServiceScope};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::propagation::{PRIORITY_CLASS, WorkloadGroup};
use crate::api::quota::{FEDERATED_QUOTA, QuotaSpec};
use crate::api::selector::{LabelSelector, matches_labels};
use crate::api::{SERVICE, ValidationErrors};
use crate::propagation::interpreter::{ResourceList, add_resources};
use crate::propagation::scheduler::CompiledPropagationPolicy;

/// By namespace. A clone shares the namespaces.
#[derive(Clone, Default)]
pub(crate) struct PeerIndex(Arc<foldhash::HashMap<String, Arc<NamespacePeers>>>);

#[derive(Clone, Default)]
pub(super) struct NamespacePeers {
    /// By the name of the FederatedResourceQuota.
    pub(super) quotas: BTreeMap<String, Vec<QuotaLimit>>,
    /// By name. `None` for an invalid MultiClusterService.
    services: BTreeMap<String, Option<ServiceScope>>,
    entries: BTreeMap<ObjectKey, PeerEntry>,
    /// The sum over `entries`.
    pub(super) total_usage: ResourceList,
}

#[derive(Clone, Default, PartialEq)]
struct PeerEntry {
    usage: ResourceList,
    groups: WorkloadGroups,
    pod_labels: Map<String, Value>,
    clusters: SharedList<TargetCluster>,
}

/// Which other plans a changed binding can affect.
#[derive(Clone, Copy, Default)]
pub(crate) struct PeerChange {
    /// Quota was released, or a group has moved.
    pub(crate) may_unblock_templates: bool,
    /// Divided replicas have moved, which disruption budgets follow.
    pub(crate) has_moved_replicas: bool,
}

impl PeerIndex {
    pub(crate) fn is_peer_kind(key: &ObjectKey) -> bool {
        FEDERATED_QUOTA.matches_key(key) || MULTI_CLUSTER_SERVICE.matches_key(key)
    }

    pub(super) fn get_namespace(&self, namespace: &str) -> Option<&NamespacePeers> {
        self.0.get(namespace).map(Arc::as_ref)
    }

    fn update_namespace<T>(
        &mut self,
        namespace: &str,
        update: impl FnOnce(&mut NamespacePeers) -> T,
    ) -> T {
        let namespaces = Arc::make_mut(&mut self.0);
        let peers = Arc::make_mut(namespaces.entry(namespace.to_owned()).or_default());
        let result = update(peers);
        if peers.quotas.is_empty() && peers.services.is_empty() && peers.entries.is_empty() {
            namespaces.remove(namespace);
        }
        result
    }

    /// Adds or replaces a FederatedResourceQuota or a MultiClusterService, even an invalid one.
    pub(super) fn insert_object(&mut self, object: &Value) -> Result<(), ValidationErrors> {
        let name = object.name().to_owned();
        self.update_namespace(object.namespace(), |peers| {
            if object.kind() == FEDERATED_QUOTA.kind {
                peers.quotas.insert(name, parse_quota_limits(object));
                return QuotaSpec::from_object(object).map(drop);
            }
            let scope = ServiceScope::from_object(object);
            peers.services.insert(name, scope.clone().ok());
            scope.map(drop)
        })
    }

    pub(super) fn remove_object(&mut self, key: &ObjectKey) {
        self.update_namespace(key.namespace(), |peers| {
            if FEDERATED_QUOTA.matches_key(key) {
                peers.quotas.remove(key.name());
            } else {
                peers.services.remove(key.name());
            }
        });
    }

    pub(crate) fn has_shared_services(&self) -> bool {
        self.0.values().any(|peers| !peers.services.is_empty())
    }

    /// Each MultiClusterService, with its scope unless it is invalid.
    pub(crate) fn iter_shared_services(
        &self,
    ) -> impl Iterator<Item = (ObjectKey, Option<&ServiceScope>)> {
        self.0.iter().flat_map(|(namespace, peers)| {
            peers.services.iter().map(move |(name, scope)| {
                (
                    MULTI_CLUSTER_SERVICE.build_key(namespace, name),
                    scope.as_ref(),
                )
            })
        })
    }

    /// Sets the binding `spec` of `template`.
    pub(crate) fn record_binding(
        &mut self,
        template: &ObjectKey,
        spec: Option<&BindingSpec>,
    ) -> PeerChange {
        let is_relevant = |spec: &&BindingSpec| {
            !spec.quota_usage.is_empty()
                || !spec.pod_labels.is_empty()
                || spec.workload_groups != WorkloadGroups::default()
        };
        let entry = spec.filter(is_relevant).map(|spec| PeerEntry {
            usage: spec.quota_usage.clone(),
            groups: spec.workload_groups.clone(),
            pod_labels: spec
                .pod_labels
                .iter()
                .map(|(key, value)| (key.clone(), value.as_str().into()))
                .collect(),
            clusters: spec.clusters.clone(),
        });
        if self
            .get_namespace(template.namespace())
            .and_then(|peers| peers.entries.get(template))
            == entry.as_ref()
        {
            return PeerChange::default();
        }
        self.update_namespace(template.namespace(), |peers| {
            let previous = peers.entries.remove(template).unwrap_or_default();
            peers
                .entries
                .extend(entry.clone().map(|entry| (template.clone(), entry)));
            let entry = entry.unwrap_or_default();
            add_resources(&mut peers.total_usage, &entry.usage);
            for (key, amount) in &previous.usage {
                peers
                    .total_usage
                    .entry(key.clone())
                    .and_modify(|total| *total = *total - *amount);
            }
            PeerChange {
                may_unblock_templates: previous.groups != WorkloadGroups::default()
                    || previous
                        .usage
                        .iter()
                        .any(|(key, amount)| entry.usage.get(key) < Some(amount)),
                has_moved_replicas: !previous.pod_labels.is_empty() || !entry.pod_labels.is_empty(),
            }
        })
    }

    fn iter_entries(&self, namespace: &str) -> impl Iterator<Item = (&ObjectKey, &PeerEntry)> {
        self.get_namespace(namespace)
            .into_iter()
            .flat_map(|peers| &peers.entries)
    }

    /// The clusters of the templates other than `template` for which `is_member` is true.
    pub(super) fn list_group_clusters(
        &self,
        template: &ObjectKey,
        is_member: impl Fn(&WorkloadGroups) -> bool,
    ) -> BTreeSet<String> {
        (self.iter_entries(template.namespace()))
            .filter(|(key, entry)| *key != template && is_member(&entry.groups))
            .flat_map(|(_, entry)| entry.clusters.iter().map(|target| target.name.clone()))
            .collect()
    }

    /// The divided replicas in `namespace` whose pods `selector` matches, by cluster.
    pub(super) fn sum_selected_replicas(
        &self,
        namespace: &str,
        selector: &LabelSelector,
    ) -> BTreeMap<&str, i64> {
        let mut sums = BTreeMap::new();
        for (_, entry) in self.iter_entries(namespace) {
            if !entry.pod_labels.is_empty() && matches_labels(selector, &entry.pod_labels) {
                for target in entry.clusters.iter() {
                    *sums.entry(target.name.as_str()).or_default() +=
                        target.replicas.unwrap_or_default();
                }
            }
        }
        sums
    }
}

impl NamespacePeers {
    /// The usage of `template` that [`Self::total_usage`] includes.
    pub(super) fn get_usage(&self, template: &ObjectKey) -> Option<&ResourceList> {
        self.entries.get(template).map(|entry| &entry.usage)
    }
}

/// The groups that `policy` puts `template` in.
pub(super) fn resolve_workload_groups(
    template: &ResourceTemplate,
    policy: &CompiledPropagationPolicy,
) -> WorkloadGroups {
    let Some(affinity) = &policy.spec.placement.workload_affinity else {
        return WorkloadGroups::default();
    };
    let format_group = |group: &Option<WorkloadGroup>| {
        let key = &group.as_ref()?.group_by_label_key;
        Some(format!(
            "{key}={}",
            template.as_selector_target().labels.get(key)?.as_str()?
        ))
    };
    WorkloadGroups {
        affinity: format_group(&affinity.affinity),
        anti_affinity: format_group(&affinity.anti_affinity),
    }
}

/// The value of the PriorityClass that `policy` names, which `find_template` looks up.
pub(crate) fn resolve_schedule_priority<'a>(
    policy: Option<&CompiledPropagationPolicy>,
    find_template: impl FnOnce(&ObjectKey) -> Option<&'a ResourceTemplate>,
) -> i64 {
    let priority = policy.and_then(|policy| policy.spec.schedule_priority.as_ref());
    let class = priority.and_then(|priority| {
        find_template(&PRIORITY_CLASS.build_key("", &priority.priority_class_name))
    });
    class
        .and_then(|class| class.parse_object()["value"].as_i64())
        .unwrap_or_default()
}

impl PlanContext {
    /// A MultiClusterService requires its Service on each provider and consumer, as a workload
    /// requires its ConfigMaps. An invalid one retains the Service where `binding` has it.
    pub(crate) fn add_service_demand(
        &self,
        template: &ObjectKey,
        binding: Option<&ResourceBinding>,
        demand: &mut DependentDemand,
    ) {
        let peers = self
            .peers
            .get_namespace(template.namespace())
            .filter(|_| SERVICE.matches_key(template));
        let Some(scope) = peers.and_then(|peers| peers.services.get(template.name())) else {
            return;
        };
        let key = MULTI_CLUSTER_SERVICE.build_key(template.namespace(), template.name());
        demand
            .dependents
            .push(ObjectRef::new(MULTI_CLUSTER_SERVICE.api_version, &key));
        match scope {
            Some(scope) => {
                let clusters = self.clusters.iter().filter(|cluster| {
                    (scope.is_provider(&cluster.name) || scope.is_consumer(&cluster.name))
                        && cluster
                            .spec
                            .access_scope
                            .includes_namespace(template.namespace())
                });
                demand
                    .clusters
                    .extend(clusters.map(|cluster| cluster.name.clone()));
            }
            None => demand.retained_clusters.extend(
                binding
                    .iter()
                    .flat_map(|binding| binding.spec.required_on.iter().cloned()),
            ),
        }
    }
}
