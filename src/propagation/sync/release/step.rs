//! The part of an application's work that is due, and the statuses to report for all of it.

use std::sync::Arc;

use crate::api::application::is_application_key;
use crate::api::binding::SyncState;
use crate::api::health::ObservedStatus;
use crate::api::object::ObjectKey;
use crate::propagation::sync::{DesiredState, HashedManifest, ObjectSyncStatus, Work, WorkItem};

/// The desired state of one object during a step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum ItemAction {
    /// The desired state that the hub dispatched.
    Original,
    Suspend,
    Delete,
    /// Applies the manifest with this value as its hash annotation.
    ApplyWithHash(String),
}

/// Replaces the status that the [`ItemAction`] gives, unless that is an error.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum ItemReport {
    Observed,
    /// The object needs no further request in this revision, whether or not it exists.
    Complete,
    /// The object has the step's state and message.
    Blocked,
}

/// One entry for each item of a work, in the same order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ReleaseStep {
    pub(super) items: Vec<(ItemAction, ItemReport)>,
    /// What the blocked items wait for, or the failure that blocks them.
    pub(super) blocker: (SyncState, String),
}

impl ReleaseStep {
    /// Whether [`Self::build_work`] gives the same result for `other`.
    pub(crate) fn has_same_actions(&self, other: &Self) -> bool {
        let [actions, other_actions] =
            [self, other].map(|step| step.items.iter().map(|(action, _)| action));
        actions.eq(other_actions)
    }

    /// The work that the member controller executes in place of `work`.
    pub(crate) fn build_work(&self, work: &Work) -> Work {
        let build_item = |(item, (action, _)): (&WorkItem, &(ItemAction, ItemReport))| {
            let mut item = item.clone();
            match (action, &mut item.desired_state) {
                (ItemAction::Suspend, state) => *state = DesiredState::Suspend,
                (ItemAction::Delete, state) => *state = DesiredState::Delete,
                (
                    ItemAction::ApplyWithHash(hash),
                    DesiredState::Apply {
                        manifest,
                        prerequisites,
                        ..
                    },
                ) => {
                    prerequisites.retain(|key| !is_application_key(key));
                    *manifest = Arc::new(HashedManifest {
                        rendered: manifest.rendered.clone(),
                        hash: hash.as_str().into(),
                    });
                }
                _ => {}
            }
            item
        };
        work.replace_items(work.items.iter().zip(&self.items).map(build_item).collect())
    }

    /// Converts the `statuses` of [`Self::build_work`] into those of the dispatched work.
    pub(crate) fn convert_statuses(&self, statuses: &mut [(ObjectKey, ObjectSyncStatus)]) {
        for ((_, status), (_, report)) in statuses.iter_mut().zip(&self.items) {
            if status.state.is_error() || status.newer_write_at.is_some() {
                continue;
            }
            match report {
                // The application as a whole never finishes.
                ItemReport::Observed if status.state == SyncState::Finished => {
                    status.state = SyncState::Applied;
                    (status.observed_status).get_or_insert_with(build_complete_status);
                }
                ItemReport::Observed => {}
                ItemReport::Complete => {
                    *status = ObjectSyncStatus {
                        observed_status: Some(build_complete_status()),
                        ..ObjectSyncStatus::new(SyncState::Applied, "")
                    };
                }
                ItemReport::Blocked => {
                    (status.state, status.message) = self.blocker.clone();
                    status.is_absent = false;
                }
            }
        }
    }
}

fn build_complete_status() -> Arc<ObservedStatus> {
    Arc::new(ObservedStatus {
        is_finished: true,
        ..ObservedStatus::new_without_status()
    })
}
