//! Withdraws the `FullyApplied` and `Healthy` conditions of templates that cannot be reconciled.
//!
//! The status writer reports only on dispatched work, and does not run while a shared cache is not
//! synced. Its last status would therefore claim that an edit is applied which was never sent.

use std::time::Duration;

use jiff::Timestamp;

use crate::api::binding::ResourceBinding;
use crate::api::condition::{
    self, Condition, ConditionStatus, FULLY_APPLIED, HEALTHY, NOT_RECONCILED,
};
use crate::api::object::{GroupKind, ObjectKey};
use crate::controller::hub::state::effect::HubEffect;
use crate::controller::hub::state::event::HubTime;
use crate::controller::hub::state::template_state::{ReconcilePhase, TemplateState};
use crate::controller::hub::state::watches::{HubWatchKey, HubWatchState};
use crate::controller::hub::state::{BindingStatusWrite, HubState};
use crate::propagation::plan::EXPANDED_KINDS;

/// A shorter failure, such as the expiry of a watch, changes no status.
const FAILURE_TIMEOUT: Duration = Duration::from_secs(3);
const SCAN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_WRITES_PER_SCAN: usize = 250;

/// A write that is not retried. The next scan repeats it if the binding is unchanged.
pub(crate) struct StaleStatusWrite {
    pub(crate) template: ObjectKey,
    pub(crate) write: BindingStatusWrite,
}

impl HubState {
    /// Must be called whenever a watch fails, and in each pass.
    pub(super) fn withdraw_stale_statuses(&mut self, now: HubTime) {
        let is_persistent = |since| now.instant >= since + FAILURE_TIMEOUT;
        let failed_watches: Vec<HubWatchKey> = (self.cache.watches.iter_failures())
            .filter(|(_, failed_at)| is_persistent(*failed_at))
            .map(|(key, _)| key.clone())
            .collect();
        let is_barrier_stalled = self.barrier.failed_at().is_some_and(is_persistent);
        let has_cause = !failed_watches.is_empty()
            || is_barrier_stalled
            || !self.cache.missing_overrides.is_empty();
        let is_due = (self.cache.stale_scan_at).is_none_or(|at| at + SCAN_INTERVAL <= now.instant);
        if !(self.is_leader && has_cause && is_due) {
            return;
        }
        self.cache.stale_scan_at = Some(now.instant);

        let mut writes = Vec::new();
        for key in &failed_watches {
            self.withdraw_statuses_of_kind(key, now.timestamp, &mut writes);
        }
        let cache = &self.cache;
        let shared_failure = failed_watches.iter().find(|key| key.is_shared_input());
        let find_catalog_failure = |kind: &GroupKind| {
            failed_watches
                .iter()
                .find(|key| key.is_expander_input(kind))
        };
        let describe_cause = |key: &ObjectKey, binding: &ResourceBinding| {
            let catalog_failure = find_catalog_failure(key.group_kind());
            if let Some(watch) = shared_failure.or(catalog_failure) {
                Some(describe_watch_failure(watch))
            } else if let Some(policy) = cache.find_missing_override(binding) {
                Some(format!(
                    "{policy} was deleted; waiting for deletions to end"
                ))
            } else {
                (is_barrier_stalled && self.barrier.is_blocking(key))
                    .then(|| "the hub cannot verify that its caches are current".to_owned())
            }
        };
        let needs_full_scan = shared_failure.is_some()
            || (EXPANDED_KINDS.iter())
                .any(|kind| find_catalog_failure(&kind.to_group_kind()).is_some())
            || is_barrier_stalled
            || !cache.missing_overrides.is_empty();
        if needs_full_scan {
            let stale = cache.templates.iter().filter_map(|(key, state)| {
                let binding = get_applied_binding(state)?;
                let is_pending = state.phase() == ReconcilePhase::Pending;
                let cause = is_pending.then(|| describe_cause(key, binding))??;
                Some(build_write(key, binding, &cause, now.timestamp))
            });
            writes.extend(stale.take(MAX_WRITES_PER_SCAN - writes.len()));
        }
        if !writes.is_empty() {
            self.effects.push(HubEffect::MarkBindingsStale(writes));
        }
    }

    /// The edits of a kind whose watch has failed are unknown, so all its templates are affected.
    fn withdraw_statuses_of_kind(
        &mut self,
        watch: &HubWatchKey,
        now: Timestamp,
        writes: &mut Vec<StaleStatusWrite>,
    ) {
        // If the shared watches have failed too, the API server is down and stores no edit.
        let Some(kind) = watch.as_template_kind().filter(|_| self.is_synced()) else {
            return;
        };
        let cache = &mut self.cache;
        let kind = GroupKind::new(&kind.api_version, &kind.kind);
        let is_watch_failed = |state: &TemplateState| {
            state.select_view(&cache.context).is_none_or(|template| {
                let watch = cache.watches.get_template_watch(template);
                watch.is_some_and(|watch| watch.state() == HubWatchState::Failed)
            })
        };
        let cause = describe_watch_failure(watch);
        let first_index = writes.len();
        let stale = (cache.templates.iter_kind(&kind, None)).filter_map(|(key, state)| {
            let binding = get_applied_binding(state).filter(|_| is_watch_failed(state))?;
            Some(build_write(key, binding, &cause, now))
        });
        writes.extend(stale.take(MAX_WRITES_PER_SCAN - first_index));
        // The status writer skips an outdated template, and the next list enqueues it.
        for write in &writes[first_index..] {
            if let Some(state) = cache.templates.get_mut(&write.template) {
                state.invalidate_plan();
            }
        }
    }
}

fn describe_watch_failure(watch: &HubWatchKey) -> String {
    format!("the hub's watch of {watch} is failing, so edits are not propagated")
}

/// The binding of `state`, if its stored status claims that the template is applied.
fn get_applied_binding(state: &TemplateState) -> Option<&ResourceBinding> {
    state.binding().filter(|binding| {
        condition::find_condition(&binding.status.conditions, FULLY_APPLIED)
            .is_some_and(Condition::is_true)
    })
}

fn build_write(
    template: &ObjectKey,
    binding: &ResourceBinding,
    cause: &str,
    now: Timestamp,
) -> StaleStatusWrite {
    let mut status = binding.status.clone();
    for condition in &mut status.conditions {
        if [FULLY_APPLIED, HEALTHY].contains(&condition.type_.as_str()) {
            let type_ = &condition.type_;
            *condition = Condition::new(type_, ConditionStatus::Unknown, NOT_RECONCILED, cause);
        }
    }
    condition::set_transition_times(&mut status.conditions, &binding.status.conditions, now);
    StaleStatusWrite {
        template: template.clone(),
        write: BindingStatusWrite {
            name: binding.metadata.name.clone(),
            resource_version: binding.metadata.resource_version.clone(),
            status,
        },
    }
}
