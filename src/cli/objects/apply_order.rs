//! The order in which objects are stored on the hub. `delete` and `prune` reverse it.

use serde_json::Value;

use crate::api;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{binding, labels};
use crate::propagation::interpreter::is_propagatable_kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ApplyOrder {
    Namespace,
    Crd,
    /// Requires its namespace, and must list the kinds of its members before they are stored.
    ApplySetParent,
    Cluster,
    /// Overrides, interpreters and other inputs that must exist before the first render.
    RenderInput,
    /// Precedes templates, since a template keeps the first policy that claims it.
    PropagationPolicy,
    Template,
    /// Follows templates, since a database or an application can reference ConfigMaps and Secrets
    /// in the same input.
    Expanded,
}

impl ApplyOrder {
    /// Returns whether the stage contains propagated objects, as opposed to their prerequisites.
    pub(crate) fn is_workload(self) -> bool {
        matches!(self, Self::Template | Self::Expanded)
    }

    pub(crate) fn from_object(object: &Value) -> Self {
        if object.get_label(labels::APPLY_SET_ID).is_some() {
            Self::ApplySetParent
        } else {
            Self::from_key(&object.to_key())
        }
    }

    pub(crate) fn from_key(key: &ObjectKey) -> Self {
        let orders_by_kind = [
            (api::NAMESPACE, Self::Namespace),
            (api::CRD, Self::Crd),
            (api::CLUSTER, Self::Cluster),
            (api::ROLLOUT_POLICY, Self::RenderInput),
            (api::CLUSTER_ROLLOUT_POLICY, Self::RenderInput),
            (api::DATABASE, Self::Expanded),
            (api::APPLICATION, Self::Expanded),
            (api::CLUSTER_APPLICATION, Self::Expanded),
            (api::PROPAGATION_POLICY, Self::PropagationPolicy),
            (api::CLUSTER_PROPAGATION_POLICY, Self::PropagationPolicy),
        ];
        let render_input_groups = [
            "policy.karmada.io",
            "config.karmada.io",
            "apps.kubeblocks.io",
            "pennant.dev",
        ];
        match orders_by_kind
            .into_iter()
            .find(|(kind, _)| kind.matches_key(key))
        {
            Some((_, order)) => order,
            None if render_input_groups.contains(&key.group_kind().group.as_str()) => {
                Self::RenderInput
            }
            None => Self::Template,
        }
    }
}

/// [`ApplyOrder`] adjusted for a migration, where the first plan of every template must match
/// Karmada's. Namespaces and CRDs are templates too, so each follows the policies and bindings that
/// determine its plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum MigrationOrder {
    ClusterPolicy,
    Cluster,
    ClusterBinding,
    Namespace,
    NamespacedPolicy,
    NamespacedBinding,
    Crd,
    Template,
}

impl MigrationOrder {
    pub(crate) fn from_key(key: &ObjectKey) -> Self {
        let is_cluster_scoped = key.namespace().is_empty();
        let is_binding = binding::is_binding_key(key);
        match ApplyOrder::from_key(key) {
            ApplyOrder::Cluster => Self::Cluster,
            ApplyOrder::Namespace => Self::Namespace,
            ApplyOrder::Crd => Self::Crd,
            _ if is_binding && is_cluster_scoped => Self::ClusterBinding,
            _ if is_binding => Self::NamespacedBinding,
            _ if is_propagatable_kind(key.group_kind()) => Self::Template,
            _ if is_cluster_scoped => Self::ClusterPolicy,
            _ => Self::NamespacedPolicy,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn migration_order_stores_templates_after_their_policies_and_bindings() {
        let keys = [
            api::CLUSTER_PROPAGATION_POLICY.build_key("", "a"),
            api::CLUSTER.build_key("", "a"),
            api::CLUSTER_RESOURCE_BINDING.build_key("", "a"),
            api::NAMESPACE.build_key("", "a"),
            api::OVERRIDE_POLICY.build_key("a", "a"),
            api::RESOURCE_BINDING.build_key("a", "a"),
            api::CRD.build_key("", "a"),
            api::CONFIG_MAP.build_key("a", "a"),
        ];
        let orders = keys.each_ref().map(MigrationOrder::from_key);
        assert!(orders.is_sorted_by(|a, b| a < b), "{orders:?}");
    }
}
