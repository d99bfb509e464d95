//! Keeps deleted policies and deleted dependencies active until their deadlines expire.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::membership::{CachedRollout, RolloutPartition};
use super::snapshot::{SnapshotCache, is_config_map_or_secret};
use crate::api::object::ObjectKey;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;

impl RolloutPartition {
    /// Releases the policies whose delay has expired, or substitutes a placeholder if the revision
    /// failed. `is_unplanned` is true for a template with unknown state. Returns the next expiry.
    pub(crate) fn release_expired_policies(
        &mut self,
        snapshot_cache: &SnapshotCache,
        is_unplanned: impl Fn(&Self, &ObjectKey) -> bool,
        now: Timestamp,
    ) -> Option<Timestamp> {
        let mut placeholders_by_root = HashMap::new();
        let mut expired = Vec::new();
        for (key, _) in self
            .templates
            .iter()
            .filter(|(_, tracked)| tracked.released_at.is_some_and(|time| time <= now))
        {
            let placeholder = placeholders_by_root
                .entry(self.roots_by_template.get(key))
                .or_insert_with(|| {
                    let cached_rollout =
                        self.get_rollout_by_template(key).filter(|cached_rollout| {
                            cached_rollout.rollout.status.phase.has_stopped()
                        })?;
                    let is_blocked = |key: &ObjectKey| {
                        is_unplanned(self, key)
                            || self.has_changed_since_stable(cached_rollout, key, snapshot_cache)
                    };
                    cached_rollout
                        .template_keys
                        .iter()
                        .any(is_blocked)
                        .then(|| {
                            CompiledRolloutPolicy::build_placeholder(&cached_rollout.rollout)
                        })?
                });
            expired.push((key.clone(), placeholder.clone()));
        }
        for (key, placeholder) in expired {
            let Some(tracked) = self.templates.get_mut(&key) else {
                continue;
            };
            tracked.has_changed |= tracked.policy != placeholder;
            tracked.released_at.take_if(|_| placeholder.is_none());
            tracked.policy = placeholder;
        }
        self.templates
            .values()
            .filter_map(|tracked| tracked.released_at)
            .filter(|time| *time > now)
            .min()
    }

    /// The placeholder policy for `template`, if a Rollout lists it and this hub has not seen its
    /// policy. That policy may have been deleted just before the hub started.
    pub(crate) fn restore_placeholder_policy(
        &self,
        template: &ObjectKey,
    ) -> Option<Arc<CompiledRolloutPolicy>> {
        let rollout = &self.get_rollout_by_template(template)?.rollout;
        let root_key = rollout.get_root_key();
        let has_stopped = rollout.status.phase.has_stopped();
        // A ConfigMap or Secret that a workload references stays in its group without a policy.
        let was_selected = root_key == *template
            || !is_config_map_or_secret(template)
            || (CompiledRolloutPolicy::is_policy_key(&root_key)
                && (has_stopped || !self.dependencies.contains_key(template)));
        let was_released = !has_stopped && self.ungated_templates.contains(template);
        (was_selected && !was_released)
            .then(|| CompiledRolloutPolicy::build_placeholder(rollout))?
    }

    /// Whether `template` exists and differs from the stable revision of `cached_rollout`.
    fn has_changed_since_stable(
        &self,
        cached_rollout: &CachedRollout,
        template: &ObjectKey,
        snapshot_cache: &SnapshotCache,
    ) -> bool {
        let rollout_template = self
            .templates
            .get(template)
            .map(|tracked| &tracked.template);
        let Some(rollout_template) =
            rollout_template.filter(|rollout_template| !rollout_template.is_deleted)
        else {
            return false;
        };
        let status = &cached_rollout.rollout.status;
        rollout_template.has_changed_since(
            snapshot_cache.get_by_revision(status.find_revision(status.stable), template),
            status.phase,
        )
    }

    /// Clears the expired deadlines in `deleted_dependencies`, and appends their keys to
    /// `dirty_templates`. Returns the next deadline.
    pub(crate) fn expire_deleted_dependencies(
        &mut self,
        now: Timestamp,
        dirty_templates: &mut Vec<ObjectKey>,
    ) -> Option<Timestamp> {
        for (key, deadline) in &mut self.deleted_dependencies {
            dirty_templates.extend(deadline.take_if(|time| *time <= now).map(|_| key.clone()));
        }
        self.deleted_dependencies.values().flatten().min().copied()
    }
}
