//! Keeps the plan context's knowledge of other templates current, and enqueues the plans that read it.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::cache::HubCache;
use super::context_updates::update_context;
use super::effect::{EffectQueue, HubEffect};
use super::template_store::{ChangeScope, TemplateRange};
use crate::api::SERVICE;
use crate::api::binding::BindingSpec;
use crate::api::object::{GroupKind, ObjectKey};
use crate::api::quota::FEDERATED_QUOTA;
use crate::propagation::plan::{
    DISRUPTION_BUDGET_KIND, PeerChange, PropagationPlan, resolve_schedule_priority,
};

impl HubCache {
    /// Applies a change of a FederatedResourceQuota or a MultiClusterService. `object` is `None` if
    /// it was deleted.
    pub(super) fn update_peer_object(&mut self, key: &ObjectKey, object: Option<&Value>) {
        update_context(&mut self.context, key, object);
        if FEDERATED_QUOTA.matches_key(key) {
            // Its static assignments are propagated as a template.
            self.watches
                .ensure_template_watch(FEDERATED_QUOTA.api_version, FEDERATED_QUOTA.kind);
            self.templates
                .enqueue_namespace_by_priority(key.namespace());
        } else {
            self.watches
                .ensure_template_watch(SERVICE.api_version, SERVICE.kind);
            let range = TemplateRange::Key(SERVICE.build_key(key.namespace(), key.name()));
            self.templates
                .enqueue_template_ranges([range], ChangeScope::Placement, |_, _| true);
        }
    }

    /// Updates the indexes that are built from the stored binding of `key`.
    pub(super) fn index_binding(&mut self, key: &ObjectKey) {
        self.templates.update_dependencies(key, &self.context);
        // During a write, the index has the newer spec.
        if !self
            .templates
            .get(key)
            .is_some_and(|state| state.phase().is_writing_binding())
        {
            self.index_stored_peer(key);
        }
    }

    pub(super) fn index_stored_peer(&mut self, key: &ObjectKey) {
        let spec = self.templates.get_binding(key).map(|binding| &binding.spec);
        let change = self.context.peers.record_binding(key, spec);
        self.enqueue_affected_peers(key, change);
    }

    /// Counts `plan` from before its binding is stored, so that the next plan cannot use the same
    /// quota or capacity.
    pub(super) fn reserve_for_plan(&mut self, key: &ObjectKey, plan: &PropagationPlan) {
        if let Some(reservation) = &plan.reservation {
            Arc::make_mut(&mut self.context.reservations).add_reservation(reservation.clone());
        }
        let change = self
            .context
            .peers
            .record_binding(key, plan.binding.as_ref());
        self.enqueue_affected_peers(key, change);
    }

    /// Reverts [`Self::reserve_for_plan`], after the write has failed.
    pub(super) fn release_for_plan(&mut self, key: &ObjectKey, plan: &PropagationPlan) {
        if let Some(reservation) = &plan.reservation {
            Arc::make_mut(&mut self.context.reservations).cancel_reservation(reservation);
        }
        self.index_stored_peer(key);
    }

    pub(super) fn expire_reservations(&mut self, now: Timestamp) {
        if self
            .context
            .reservations
            .get_next_expiry()
            .is_some_and(|expiry| expiry <= now)
        {
            Arc::make_mut(&mut self.context.reservations).remove_expired(now);
        }
    }

    /// Whether other templates have used the quota that `plan` was admitted to while a job computed it.
    pub(super) fn has_lost_quota(&self, key: &ObjectKey, plan: &PropagationPlan) -> bool {
        let empty_spec = BindingSpec::default();
        let prior = self
            .templates
            .get_binding(key)
            .map_or(&empty_spec, |binding| &binding.spec);
        let mut specs = plan
            .binding
            .iter()
            .filter(|_| plan.is_checked_against_quota);
        specs.any(|spec| {
            self.context
                .find_quota_excess(key, &prior.quota_usage, &spec.quota_usage)
                .is_some()
        })
    }

    pub(super) fn set_node_count_reader(
        &mut self,
        key: &ObjectKey,
        is_reader: bool,
        effects: &mut EffectQueue,
    ) {
        let is_changed = match is_reader {
            true => self.node_count_readers.insert(key.clone()),
            false => self.node_count_readers.remove(key),
        };
        if is_changed {
            self.update_capacity_demand(effects);
        }
    }

    /// Starts or stops the watches of the members' nodes and pods.
    pub(super) fn update_capacity_demand(&self, effects: &mut EffectQueue) {
        let mut policies = self.context.propagation_policies.iter();
        effects.push(HubEffect::SetNeedsCapacity(
            !self.node_count_readers.is_empty()
                || policies.any(|policy| policy.spec.placement.requires_capacity()),
        ));
    }

    pub(super) fn resolve_priority(&self, plan: &PropagationPlan) -> i64 {
        resolve_schedule_priority(plan.policy.as_deref(), |class| {
            self.templates.get_first_view(class)
        })
    }

    fn enqueue_affected_peers(&mut self, key: &ObjectKey, change: PeerChange) {
        if change.may_unblock_templates {
            self.templates.enqueue_unscheduled_in(Some(key.namespace()));
        }
        if change.has_moved_replicas {
            let kind = GroupKind::new(DISRUPTION_BUDGET_KIND.0, DISRUPTION_BUDGET_KIND.1);
            self.templates
                .enqueue_bound_templates([TemplateRange::Kind(kind, Some(key.namespace()))]);
        }
    }
}
