//! Tracks which policy statuses and Events are due, and defers the deletion of override policies.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::effect::TemplateWarning;
use super::template_store::TemplateStore;
use crate::api;
use crate::api::object::ObjectKey;
use crate::api::policy_status::PolicyStatus;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::propagation::plan::{PlanContext, TemplateUsage};
use crate::propagation::status::{PolicyView, UsageAggregator};

/// A deleted override policy stays in effect until no object has been deleted for this long, so
/// that `kubectl delete -f DIR` propagates no template without its overrides.
const OVERRIDE_DELETION_DELAY: Duration = Duration::from_secs(5);
const MAX_OVERRIDE_DELETION_DELAY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct PolicyTracker {
    usage: UsageAggregator,
    stored_statuses: HashMap<ObjectKey, PolicyStatus>,
    outdated_statuses: BTreeSet<ObjectKey>,
    /// Deleted override policies that are still in effect, with their deletion times.
    deleted_overrides: HashMap<ObjectKey, Instant>,
    last_deletion_at: Option<Instant>,
    /// Whether the delays that a previous leader began have been restored.
    is_restored: bool,
    /// The Events of undecodable objects, until this process is the leader.
    pending_warnings: HashMap<ObjectKey, TemplateWarning>,
}

impl PolicyTracker {
    /// Ignores an object whose kind has no [`PolicyStatus`].
    pub(crate) fn record_applied_object(&mut self, key: &ObjectKey, object: &Value) {
        let has_policy_status = api::INTERPRETER.matches_key(key)
            || api::CLUSTER_TAINT_POLICY.matches_key(key)
            || PlanContext::is_override_policy(key)
            || PlanContext::is_propagation_policy(key)
            || CompiledRolloutPolicy::is_policy_key(key);
        if has_policy_status {
            self.deleted_overrides.remove(key);
            // The status is derived from other state, so an undecodable one is overwritten.
            self.stored_statuses.insert(
                key.clone(),
                PolicyStatus::deserialize(&object["status"]).unwrap_or_default(),
            );
            self.outdated_statuses.insert(key.clone());
        }
    }

    /// `key` can name a policy, a template or any other watched object.
    pub(crate) fn record_deleted_object(&mut self, key: &ObjectKey, now: Instant) {
        self.stored_statuses.remove(key);
        self.pending_warnings.remove(key);
        self.extend_deletion_delay(now);
    }

    /// Records that an object was deleted, or that a deletion may have gone unobserved.
    pub(crate) fn extend_deletion_delay(&mut self, now: Instant) {
        self.last_deletion_at = Some(now);
    }

    /// Returns true on the first call.
    pub(crate) fn try_begin_restore(&mut self) -> bool {
        !std::mem::replace(&mut self.is_restored, true)
    }

    /// Replaces the unsent Event of `key`.
    pub(crate) fn set_pending_warning(
        &mut self,
        key: &ObjectKey,
        warning: Option<TemplateWarning>,
    ) {
        match warning {
            Some(warning) => self.pending_warnings.insert(key.clone(), warning),
            None => self.pending_warnings.remove(key),
        };
    }

    pub(crate) fn take_pending_warnings(
        &mut self,
    ) -> impl Iterator<Item = TemplateWarning> + use<> {
        std::mem::take(&mut self.pending_warnings).into_values()
    }

    pub(crate) fn defer_override_deletion(&mut self, key: &ObjectKey, now: Instant) {
        self.deleted_overrides.insert(key.clone(), now);
        self.extend_deletion_delay(now);
    }

    /// Returns the deleted override policies that must no longer be in effect at `now`.
    pub(crate) fn take_expired_overrides(&mut self, now: Instant) -> Vec<ObjectKey> {
        let last_deletion_at = self.last_deletion_at;
        let expired = self
            .deleted_overrides
            .extract_if(|_, time| compute_expiry(*time, last_deletion_at) <= now);
        expired.map(|(key, _)| key).collect()
    }

    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.deleted_overrides
            .values()
            .min()
            .map(|time| compute_expiry(*time, self.last_deletion_at))
    }

    /// Replaces what the template `key` contributes to policy statuses.
    pub(crate) fn update_usage(
        &mut self,
        key: &ObjectKey,
        usage: TemplateUsage,
        templates: &mut TemplateStore,
    ) {
        let Some(state) = templates
            .get_mut(key)
            .filter(|state| *state.usage() != usage)
        else {
            return;
        };
        self.usage.remove_usage(key, state.usage());
        self.usage.add_usage(key, &usage);
        self.outdated_statuses.extend(
            state
                .usage()
                .iter_policies()
                .chain(usage.iter_policies())
                .cloned(),
        );
        state.set_usage(usage);
    }

    pub(crate) fn invalidate_statuses(&mut self, policies: impl IntoIterator<Item = ObjectKey>) {
        self.outdated_statuses.extend(policies);
    }

    pub(crate) fn has_outdated_statuses(&self) -> bool {
        !self.outdated_statuses.is_empty()
    }

    pub(crate) fn pop_outdated_status(&mut self) -> Option<ObjectKey> {
        self.outdated_statuses.pop_first()
    }

    pub(crate) fn get_stored_status(&self, key: &ObjectKey) -> Option<&PolicyStatus> {
        self.stored_statuses.get(key)
    }

    /// The status of an override or propagation policy; `None` if `context` has no such policy
    /// under `key`.
    pub(crate) fn compute_usage_status(
        &self,
        key: &ObjectKey,
        context: &PlanContext,
    ) -> Option<PolicyStatus> {
        if let Some(policy) = context.override_policies.get(key) {
            return Some(self.usage.compute_status(PolicyView::from(&**policy)));
        }
        let policy = context.propagation_policies.get(key)?;
        Some(PolicyStatus {
            spec_version: context.get_spec_resource_version(key).to_string(),
            ..self.usage.compute_status(PolicyView::from(&**policy))
        })
    }
}

fn compute_expiry(deleted_at: Instant, last_deletion_at: Option<Instant>) -> Instant {
    (last_deletion_at.unwrap_or(deleted_at) + OVERRIDE_DELETION_DELAY)
        .min(deleted_at + MAX_OVERRIDE_DELETION_DELAY)
}
