//! Ends the deletion delay of override policies, and restores it after a restart.
//!
//! A new process cannot read a deleted policy. Instead it leaves the member objects of each binding
//! that names the policy unchanged, for as long as the policy would have stayed in effect.

use crate::api::object::ObjectKey;
use crate::controller::hub::state::cache::iter_override_keys;
use crate::controller::hub::state::event::HubTime;
use crate::controller::hub::state::template_store::ChangeScope;
use crate::controller::hub::state::{HubState, context_updates};

impl HubState {
    pub(super) fn update_deleted_overrides(&mut self, now: HubTime) {
        if self.policies.try_begin_restore() {
            self.restore_deletion_delays(now);
        }
        // Deletions of a kind that is still being listed are not visible yet.
        if self.cache.watches.is_any_starting() {
            self.policies.extend_deletion_delay(now.instant);
        }
        for key in self.policies.take_expired_overrides(now.instant) {
            context_updates::update_override_policy(&mut self.cache, &key, None);
            self.release_missing_override(&key);
        }
    }

    fn restore_deletion_delays(&mut self, now: HubTime) {
        let cache = &mut self.cache;
        cache.missing_overrides = (cache.templates.iter_bindings())
            .flat_map(iter_override_keys)
            .filter(|key| cache.context.override_policies.get(key).is_none())
            .collect();
        for key in &cache.missing_overrides {
            self.policies.defer_override_deletion(key, now.instant);
        }
    }

    /// Enqueues the templates that wait for the policy `key`, once it has expired or is recreated.
    pub(super) fn release_missing_override(&mut self, key: &ObjectKey) {
        if self.cache.missing_overrides.remove(key) {
            self.cache.templates.enqueue_template_ranges(
                [context_updates::get_scope_range(key)],
                ChangeScope::Content,
                |_, state| {
                    let mut keys = state.binding().into_iter().flat_map(iter_override_keys);
                    keys.any(|recorded| recorded == *key)
                },
            );
        }
    }
}
