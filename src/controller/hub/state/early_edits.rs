//! Dispatches the edits that were made while no hub ran, before the bindings are listed.
//!
//! The bindings of a large fleet name every member, and the API server takes seconds to list them.
//! An edit that changes nothing but manifests needs only its own binding. Every template is
//! reconciled again after the list.

use std::cmp::Reverse;
use std::time::Duration;

use super::HubState;
use super::cache_sync::SyncScope;
use super::effect::HubEffect;
use super::event::HubTime;
use super::jobs::CostClass;
use super::reconcile::GatedPlan;
use super::startup::MIN_MEMBER_COUNT;
use super::template_state::ReconcilePhase;
use super::template_store::ChangeScope;
use crate::api::binding::ResourceBinding;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::ObjectKey;
use crate::propagation::plan::{RenderGroup, get_input_kinds};
use crate::runtime::queue::QueuePriority;

/// The bindings of this many of the most recently written templates are read individually.
const MAX_EARLY_EDITS: usize = 8;

#[derive(Default)]
pub(crate) struct EarlyEdits {
    is_started: bool,
    /// The templates whose binding has been read, and that wait for the barrier.
    pending_templates: Vec<ObjectKey>,
}

impl HubState {
    pub(super) fn can_dispatch_early_edits(&self) -> bool {
        self.is_leader
            && self.cache.context.clusters.len() >= MIN_MEMBER_COUNT as usize
            && self.cache.watches.is_only_binding_list_pending()
    }

    pub(super) fn dispatch_early_edits(&mut self, cpu_quota: Duration, now: HubTime) {
        self.clusters
            .reconcile_clusters(&self.cache, now, &mut self.effects);
        if !std::mem::replace(&mut self.early_edits.is_started, true) {
            let keys = self.list_newest_templates();
            self.effects.push(HubEffect::ReadBindings(keys));
        }
        self.barrier
            .advance_state(&mut self.cache, now.instant, &mut self.effects);
        for key in std::mem::take(&mut self.early_edits.pending_templates) {
            if self.try_pass_barrier(&key, SyncScope::Policies) {
                self.dispatch_early_edit(&key, cpu_quota, now);
            } else {
                self.early_edits.pending_templates.push(key);
            }
        }
        // Starts a barrier round for the templates that were just blocked.
        self.barrier
            .advance_state(&mut self.cache, now.instant, &mut self.effects);
    }

    /// Ignores `bindings` once the list has arrived, since its watch may have newer versions.
    pub(super) fn handle_bindings_read(&mut self, bindings: Vec<ResourceBinding>, now: HubTime) {
        if !self.cache.watches.is_only_binding_list_pending() {
            return;
        }
        for binding in bindings {
            let key = binding.get_template_key();
            let spec = &binding.spec;
            // The work of a dependency or CRD is not dispatched yet.
            if spec.resource.crd_uid.is_empty()
                && spec.required_by.is_empty()
                && spec.dependencies.is_empty()
                && spec.pending_removals.is_empty()
            {
                self.replace_binding(&key, Some(binding.into()), now);
                self.early_edits.pending_templates.push(key);
            }
        }
    }

    fn list_newest_templates(&self) -> Vec<ObjectKey> {
        let mut templates: Vec<_> = (self.cache.templates.iter())
            .filter(|(key, _)| {
                !key.namespace().is_empty() && get_input_kinds(key.group_kind()).is_empty()
            })
            .filter_map(|(_, state)| state.views().first())
            .collect();
        templates.sort_by_key(|template| Reverse(template.resource_version));
        (templates.iter().take(MAX_EARLY_EDITS))
            .map(|template| template.key.clone())
            .collect()
    }

    /// Does nothing if the plan changes the binding, or a rollout could apply to it. Both depend on
    /// other templates.
    fn dispatch_early_edit(&mut self, key: &ObjectKey, cpu_quota: Duration, now: HubTime) {
        let has_rollouts = |namespace| {
            let mut rollouts = self.rollouts.store().iter_rollouts_in_scope(namespace);
            rollouts.next().is_some()
        };
        if has_rollouts(key.namespace()) || has_rollouts(SYSTEM_NAMESPACE) {
            return;
        }
        let is_pending = (self.cache.templates.get_mut(key)).is_some_and(|state| {
            state.has_template()
                && state.plan_cost() == CostClass::Inline
                && state.begin_reconcile(QueuePriority::High, now.instant)
                    == ReconcilePhase::Pending
        });
        if is_pending
            && let Some(request) = self.prepare_plan(key, now)
            && let Ok(Some(GatedPlan { plan, gate_output })) =
                self.compute_inline_plan(&request, cpu_quota)
            && let Some(binding) = self.cache.templates.get_binding(key)
            && gate_output.is_none()
            && plan.binding.as_ref() == Some(&binding.spec)
            && !plan.groups.iter().any(RenderGroup::is_suspended)
            && plan.compute_revision() != binding.status.revision
        {
            self.dispatch_plan(key, plan, now);
            self.cache
                .templates
                .enqueue_template(key, ChangeScope::Content, QueuePriority::Normal);
        }
    }
}
