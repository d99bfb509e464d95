//! Orders the evictions of one propagation policy's objects from a tainted cluster.
//!
//! The workloads are evicted together, once every replacement is healthy, and the other objects
//! after them. A workload never waits for another deletion, so the order has no cycle.

use std::collections::HashMap;

use crate::api::binding::{BindingSpec, RemovalAction, RemovalDecision, RemovalReason};
use crate::api::cluster::{Cluster, TaintEffect};
use crate::api::object::ObjectKey;

/// A workload that blocks another object's eviction.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DrainBlocker {
    /// The workload has no healthy replacement, which blocks every object of its policy.
    Unreplaced(ObjectKey),
    /// The workload's deletion is not recorded yet, which blocks the non-workload objects.
    Present(ObjectKey),
}

/// The blocking workloads on one cluster.
pub(crate) struct DrainBlockerIndex<'a> {
    cluster: &'a Cluster,
    /// By policy and namespace. The empty namespace covers all of the policy's workloads.
    by_scope: HashMap<(ObjectKey, String), DrainBlocker>,
}

impl<'a> DrainBlockerIndex<'a> {
    /// An empty index for `cluster`.
    pub(crate) fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            by_scope: HashMap::new(),
        }
    }

    /// Adds `template` if it is a workload on the cluster. `is_replaced` returns whether its member
    /// objects on all other clusters are healthy.
    pub(crate) fn add_workload(
        &mut self,
        template: &ObjectKey,
        spec: &BindingSpec,
        is_replaced: impl FnOnce() -> bool,
    ) {
        let Some(policy) = spec.policy.as_ref().filter(|_| can_run_pods(template)) else {
            return;
        };
        let is_tainted = self
            .cluster
            .spec
            .taints
            .iter()
            .any(|taint| taint.effect == TaintEffect::NoExecute);
        let name = &self.cluster.name;
        let is_scheduled =
            spec.clusters.iter().any(|target| target.name == *name) && spec.is_target_cluster(name);
        let removal = spec
            .pending_removals
            .iter()
            .find(|removal| removal.clusters.contains(name));
        let is_unreplaced = match removal.map(|removal| removal.decision.action) {
            _ if is_scheduled => is_tainted,
            Some(RemovalAction::Drain) => !is_replaced(),
            Some(
                RemovalAction::Wait | RemovalAction::Evaluating | RemovalAction::AwaitingApproval,
            ) => false,
            Some(RemovalAction::Delete | RemovalAction::Release | RemovalAction::Keep) | None => {
                return;
            }
        };
        let build_blocker = if is_unreplaced {
            DrainBlocker::Unreplaced
        } else {
            DrainBlocker::Present
        };
        let blocker = build_blocker(template.clone());
        for namespace in [template.namespace(), ""] {
            let scope = (policy.to_key(template.namespace()), namespace.to_owned());
            let existing = self
                .by_scope
                .entry(scope)
                .or_insert_with(|| blocker.clone());
            *existing = blocker.clone().min(existing.clone());
        }
    }

    /// The workload that blocks the eviction of `template` from the cluster.
    pub(crate) fn find_blocker(
        &self,
        template: &ObjectKey,
        spec: &BindingSpec,
    ) -> Option<&DrainBlocker> {
        let scope = (
            spec.policy.as_ref()?.to_key(template.namespace()),
            template.namespace().to_owned(),
        );
        let blocker = self.by_scope.get(&scope)?;
        (matches!(blocker, DrainBlocker::Unreplaced(_)) || !can_run_pods(template))
            .then_some(blocker)
    }
}

/// The clusters with a graceful taint eviction in `spec` whose deletion is not recorded yet.
pub(crate) fn list_draining_clusters(spec: &BindingSpec) -> impl Iterator<Item = &String> {
    let graceful_eviction = RemovalDecision {
        action: RemovalAction::Drain,
        reason: RemovalReason::Tainted,
    };
    let removals = spec
        .pending_removals
        .iter()
        .filter(move |removal| removal.decision == graceful_eviction);
    removals.flat_map(|removal| &removal.clusters)
}

/// Any custom kind counts, since its controller can create pods.
fn can_run_pods(template: &ObjectKey) -> bool {
    match (template.group_kind().group.as_str(), template.kind()) {
        ("", "Pod" | "ReplicationController") | ("batch", _) => true,
        ("apps", kind) => kind != "ControllerRevision",
        (group, _) => group.contains('.') && !group.ends_with(".k8s.io"),
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::{Value, json};

    use super::*;

    fn build_spec(policy: &str, mut spec: Value) -> BindingSpec {
        spec["resource"] = json!({"apiVersion": "v1", "kind": "Unused", "name": "unused"});
        spec["policy"] = json!({"kind": "ClusterPropagationPolicy", "name": policy});
        BindingSpec::deserialize(spec).unwrap()
    }

    fn build_evicted_spec(policy: &str, action: &str) -> BindingSpec {
        let removal =
            json!({"action": action, "reason": "Tainted", "clusters": ["old"], "objects": []});
        build_spec(
            policy,
            json!({"clusters": [{"name": "new"}], "leaving": [removal]}),
        )
    }

    #[test]
    fn drain_blocks_workloads_on_replacements_and_other_objects_on_workloads() {
        let taints = json!([{"key": "drained", "effect": "NoExecute"}]);
        let cluster =
            Cluster::from_object(&json!({"metadata": {"name": "old"}, "spec": {"taints": taints}}))
                .unwrap();
        let workload = ObjectKey::new("apps/v1", "Deployment", "shop", "web");
        let waiters = [
            (
                "shop",
                ObjectKey::new("apps/v1", "Deployment", "shop", "api"),
            ),
            ("shop", ObjectKey::new("v1", "Service", "shop", "web")),
            (
                "shop",
                ObjectKey::new("rbac.authorization.k8s.io/v1", "ClusterRole", "", "web"),
            ),
            (
                "shop",
                ObjectKey::new("v1", "Service", "other-namespace", "web"),
            ),
            (
                "other-policy",
                ObjectKey::new("v1", "Service", "shop", "api"),
            ),
        ];
        for (spec, is_replaced, expected) in [
            (
                build_spec("shop", json!({"clusters": [{"name": "old"}]})),
                true,
                [true, true, true, false, false],
            ),
            (
                build_evicted_spec("shop", "Drain"),
                false,
                [true, true, true, false, false],
            ),
            (
                build_evicted_spec("shop", "Drain"),
                true,
                [false, true, true, false, false],
            ),
            (build_evicted_spec("shop", "Delete"), false, [false; 5]),
            (build_evicted_spec("shop", "Keep"), false, [false; 5]),
        ] {
            let mut blockers = DrainBlockerIndex::new(&cluster);
            blockers.add_workload(&workload, &spec, || is_replaced);
            let is_blocked = |(policy, waiter): &(&str, ObjectKey)| {
                blockers
                    .find_blocker(waiter, &build_evicted_spec(policy, "Drain"))
                    .is_some()
            };
            assert_eq!(waiters.each_ref().map(is_blocked), expected, "{spec:?}");
        }
    }
}
