//! The deletion of an application that has deletion hooks: pre-delete hooks, then the objects, then
//! post-delete hooks, and last the hooks and the release record.

use std::sync::Arc;

use super::progress::{ReleaseOperation, ReleasePhase, ReleaseProgress};
use super::step::{ItemAction, ItemReport};
use super::{ItemRole, StepBuilder};
use crate::propagation::sync::{DesiredState, Work, WorkItem};

/// The revision of a release that is being deleted. Its items change as their deletions complete.
pub(super) const DELETED_REVISION: &str = "deleted";

/// A copy of `work` that applies its deletion hooks and its record. `None` if it has none.
pub(super) fn build_deletion_work(work: &Work) -> Option<Work> {
    let has_hooks = (work.items.iter())
        .any(|item| matches!(item.desired_state, DesiredState::DeleteAfterHooks(_)));
    let build_item = |item: &WorkItem| {
        let mut item = item.clone();
        if let DesiredState::DeleteAfterHooks(manifest) = &item.desired_state {
            item.desired_state = DesiredState::Apply {
                manifest: Arc::clone(manifest),
                prerequisites: Vec::new(),
                creation_blocker: None,
            };
        }
        item
    };
    has_hooks.then(|| work.replace_items(work.items.iter().map(build_item).collect()))
}

impl StepBuilder<'_> {
    /// Admits the deletions that `stored` allows, and returns the progress to store next, if any.
    pub(super) fn advance_deletion(
        &mut self,
        stored: Option<&ReleaseProgress>,
        record_index: usize,
    ) -> Option<ReleaseProgress> {
        if !self.objects[record_index].is_listed {
            return None;
        }
        // A member that has no record of this binding, or never had the objects, runs no hook.
        let stored = stored.filter(|_| self.is_owned(record_index));
        let stored = match stored {
            Some(stored) if stored.operation == ReleaseOperation::Delete => stored,
            Some(stored) if !stored.get_applied_revision().is_empty() => {
                return Some(ReleaseProgress {
                    revision: DELETED_REVISION.to_owned(),
                    operation: ReleaseOperation::Delete,
                    phase: ReleasePhase::PreHooks,
                    hook_count: 0,
                    has_failed: false,
                    previous_revision: stored.get_applied_revision().to_owned(),
                    serial: stored.serial + 1,
                });
            }
            _ => return self.delete_all_items(),
        };
        match stored.phase {
            ReleasePhase::PreHooks => Some(self.run_hooks(stored)),
            ReleasePhase::PostHooks => {
                let event = stored.format_event(ReleasePhase::PreHooks);
                self.delete_succeeded_hooks(&self.release.list_hooks(&event), &event);
                self.admit_items(ItemRole::Removal);
                let items = &self.release.work.items;
                let remaining_index = self.release.iter_indices(ItemRole::Removal).find(|index| {
                    items[*index].desired_state == DesiredState::Delete
                        && (self.is_owned(*index) || !self.objects[*index].is_listed)
                });
                let Some(index) = remaining_index else {
                    return Some(self.run_hooks(stored));
                };
                let key = self.get_key(index);
                self.set_waiting(format_args!("the deletion of {key}"));
                Some(stored.clone())
            }
            ReleasePhase::Complete => self.delete_all_items(),
        }
    }

    /// Whether the object exists, and was written under this binding.
    fn is_owned(&self, index: usize) -> bool {
        let binding_version = &self.release.work.binding_version;
        (self.objects[index].live).is_some_and(|live| live.ownership.is_covered_by(binding_version))
    }

    fn delete_all_items(&mut self) -> Option<ReleaseProgress> {
        for (item, role) in self.step.items.iter_mut().zip(&self.release.roles) {
            let action = match role {
                ItemRole::Removal => ItemAction::Original,
                _ => ItemAction::Delete,
            };
            *item = (action, ItemReport::Observed);
        }
        None
    }
}
