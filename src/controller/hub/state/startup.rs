//! Gives the edits that were made while no hub ran priority over the resync of a large fleet.

use std::time::Duration;

use tokio::time::Instant;

use super::cache::HubCache;
use super::template_state::ReconcilePhase;
use crate::api::object::ObjectKey;

/// The resync of a smaller fleet does not delay an edit noticeably.
pub(super) const MIN_MEMBER_COUNT: u32 = 50;
/// Bounds the delay that an unresponsive member causes.
const TIMEOUT_PER_MEMBER: Duration = Duration::from_millis(3);

/// Pauses the normal-priority reconciles after a start, until the members have reported on the
/// first high-priority work. A resync makes every member list and compare all its objects.
#[derive(Default)]
pub(crate) enum ResyncDelay {
    #[default]
    NotStarted,
    Waiting {
        templates: Vec<ObjectKey>,
        deadline: Instant,
    },
    Finished,
}

impl ResyncDelay {
    /// Records that `key` is reconciled with high priority.
    pub(crate) fn record_edit(&mut self, key: &ObjectKey) {
        if let Self::Waiting { templates, .. } = self {
            templates.push(key.clone());
        }
    }

    /// The first call starts the delay. It ends when all templates are listed and every reachable
    /// member has reported on the edits, or at the deadline.
    pub(crate) fn advance_state(&mut self, cache: &HubCache, now: Instant) {
        if let Self::NotStarted = self {
            let member_count = u32::try_from(cache.context.clusters.len()).unwrap_or(u32::MAX);
            *self = if member_count < MIN_MEMBER_COUNT {
                Self::Finished
            } else {
                Self::Waiting {
                    templates: Vec::new(),
                    deadline: now + TIMEOUT_PER_MEMBER * member_count,
                }
            };
        }
        let Self::Waiting {
            templates,
            deadline,
        } = self
        else {
            return;
        };
        let is_reported = |key: &mut ObjectKey| {
            cache.templates.get(key).is_none_or(|state| {
                state.phase() == ReconcilePhase::UpToDate
                    && (state.propagation())
                        .is_none_or(|propagation| !propagation.is_status_pending(&cache.context))
            })
        };
        while templates.pop_if(is_reported).is_some() {}
        let is_complete = templates.is_empty()
            && !cache.templates.queue().has_high_priority_key()
            && !cache.watches.is_any_starting();
        if is_complete || *deadline <= now {
            *self = Self::Finished;
        }
    }

    /// `Some` while normal-priority reconciles are paused.
    pub(crate) fn get_deadline(&self) -> Option<Instant> {
        match self {
            Self::Waiting { deadline, .. } => Some(*deadline),
            Self::NotStarted | Self::Finished => None,
        }
    }
}
