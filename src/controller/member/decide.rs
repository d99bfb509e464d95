//! Decides whether an object needs a request now. [`sync::decide_sync_action`] selects the request;
//! an unsynced watch, a conflicting template, a backoff or a prerequisite defers it. No I/O.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::object_state::{DependencyState, DesiredObject, ObjectState};
use super::watches::{MemberWatch, MemberWatchState};
use crate::api;
use crate::api::application::is_application_key;
use crate::api::binding::SyncState;
use crate::api::object::ObjectKey;
use crate::propagation::plan::is_job;
use crate::propagation::sync::{self, DesiredState, ObjectSyncStatus, RetainHook, SyncAction};
use crate::runtime::client::ServedResource;

/// How long an object waits for a prerequisite in the state [`DependencyState::Unknown`].
const PREREQUISITE_TIMEOUT: Duration = Duration::from_secs(10);
const PREREQUISITE_POLL_INTERVAL: Duration = Duration::from_secs(3);
/// A member usually serves a new kind within this time, so a shorter wait is not reported.
const UNREPORTED_CRD_DELAY: Duration = Duration::from_secs(2);

/// The inputs of [`decide_sync`] other than the object's state.
pub(crate) struct SyncContext<'a> {
    /// The watch of the object's kind.
    pub(crate) watch: &'a MemberWatch,
    pub(crate) retain_hook: RetainHook,
    pub(crate) get_dependency_state: &'a dyn Fn(&ObjectKey) -> DependencyState,
    /// Whether a high-priority object waits for this one.
    pub(crate) has_high_priority_dependent: bool,
    /// When a CustomResourceDefinition last changed on the member.
    pub(crate) crd_changed_at: Option<Instant>,
    pub(crate) now: Instant,
}

pub(crate) enum SyncDecision {
    Request(SyncAction, Arc<ServedResource>),
    Requeue(Requeue),
}

/// No request is due.
#[derive(Default)]
pub(crate) struct Requeue {
    /// The status to report; `None` keeps the previous one.
    pub(crate) status: Option<ObjectSyncStatus>,
    /// When to decide again if no event arrives earlier.
    pub(crate) requeue_at: Option<Instant>,
    /// The prerequisite whose progress triggers the next decision.
    pub(crate) prerequisite: Option<ObjectKey>,
}

impl Requeue {
    fn from_state(state: SyncState, message: impl Into<String>) -> Self {
        ObjectSyncStatus::new(state, message).into()
    }

    fn with_deadline(self, deadline: Instant) -> Self {
        Self {
            requeue_at: Some(deadline),
            ..self
        }
    }
}

impl From<ObjectSyncStatus> for Requeue {
    fn from(status: ObjectSyncStatus) -> Self {
        Self {
            status: Some(status),
            ..Self::default()
        }
    }
}

/// Decides for `state.desired_objects[index]`, and updates its history and backoff.
pub(crate) fn decide_sync(
    state: &mut ObjectState,
    index: usize,
    context: &SyncContext<'_>,
) -> SyncDecision {
    let resource = match resolve_synced_resource(state, index, context) {
        Ok(resource) => resource,
        Err(decision) => return decision,
    };
    if (state.live.as_ref()).is_some_and(|live| live.ownership.is_undecodable) {
        let message = format!("cannot decode the metadata of {} on the member", state.key);
        return SyncDecision::Requeue(Requeue::from_state(SyncState::Failed, message));
    }
    let work = state.desired_objects[index].work.clone();
    let item = &work.items[state.desired_objects[index].item_index()];
    if item.is_apply()
        && let Some(other_template) = state.find_conflicting_template(index)
    {
        if api::NAMESPACE.matches_key(&item.key) && is_application_key(&work.template) {
            // An unmanaged Namespace is not cached, so only a request can have found it.
            let is_present = state.live.is_some()
                || (state.desired_objects.iter()).any(|desired| desired.history.is_foreign);
            return SyncDecision::Requeue(if is_present {
                Requeue::from_state(SyncState::Existing, "")
            } else {
                Requeue::from_state(SyncState::Pending, format!("waiting for {}", item.key))
            });
        }
        let message = format!(
            "{} is already managed by the template {other_template}",
            item.key
        );
        return SyncDecision::Requeue(Requeue::from_state(SyncState::Conflict, message));
    }

    let desired = &mut state.desired_objects[index];
    let action = sync::decide_sync_action(
        item,
        &work,
        state.live.as_ref(),
        &mut desired.history,
        context.retain_hook,
    );
    if let SyncAction::Report(status) = action {
        desired.reset_backoff();
        if status.state.is_applied()
            && let Some(live) = &state.live
            && let Some(manifest) = item.get_manifest()
        {
            // Frees the field set, which the decision does not read after this hub's own apply.
            live.ownership.covers_manifest(manifest);
        }
        return SyncDecision::Requeue(status.into());
    }
    if let Some((deadline, status)) = desired.check_drift_backoff(context.now) {
        return SyncDecision::Requeue(Requeue::from(status).with_deadline(deadline));
    }
    let requeue = check_error_backoff(desired, context.now)
        .or_else(|| find_missing_prerequisite(state, index, context));
    match requeue {
        Some(requeue) => SyncDecision::Requeue(requeue),
        None => SyncDecision::Request(action, resource.clone()),
    }
}

/// Updates the history as [`decide_sync`] would, if `state.live` is a finished Job.
pub(crate) fn record_finished_job(state: &mut ObjectState) {
    for index in 0..state.desired_objects.len() {
        if let Some(live) = state.live.as_ref().filter(|live| live.is_finished())
            && state.find_conflicting_template(index).is_none()
        {
            let desired = &mut state.desired_objects[index];
            let work = desired.work.clone();
            let item = &work.items[desired.item_index()];
            let history = &mut desired.history;
            sync::decide_sync_action(item, &work, Some(live), history, RetainHook::Absent);
        }
    }
}

fn check_error_backoff(desired: &DesiredObject, now: Instant) -> Option<Requeue> {
    let retry_at = desired.retry_at().filter(|retry_at| *retry_at > now)?;
    Some(Requeue::default().with_deadline(retry_at))
}

/// Returns the object's resource if `state.live` is reliable, or else the final decision.
fn resolve_synced_resource<'a>(
    state: &ObjectState,
    index: usize,
    context: &SyncContext<'a>,
) -> Result<&'a Arc<ServedResource>, SyncDecision> {
    let watch = context.watch;
    let desired = &state.desired_objects[index];
    let item = desired.get_item();
    let has_matching_scope =
        |resource: &Arc<ServedResource>| resource.namespaced != item.key.namespace().is_empty();
    let requeue = match &watch.state {
        MemberWatchState::Synced(resource) if has_matching_scope(resource) => {
            return Ok(resource);
        }
        MemberWatchState::Synced(_) | MemberWatchState::NotServed => {
            decide_sync_for_unserved_kind(desired, context)
        }
        MemberWatchState::Failed(error) => {
            let message = format!("cannot watch {}: {error}", item.key.kind());
            Requeue::from_state(SyncState::Failed, message)
        }
        // The initial list can take seconds, so a high-priority apply reads its object directly.
        MemberWatchState::Starting
            if item.is_apply()
                && let Some(resource) = &watch.resource
                && has_matching_scope(resource) =>
        {
            let is_high_priority =
                desired.work.is_high_priority || context.has_high_priority_dependent;
            if watch.prefetched_keys.contains(&item.key) {
                // A Job that is created now can be missing from the list, and would count as run.
                if state.live.is_some() || !is_job(&item.key) {
                    return Ok(resource);
                }
                Requeue::default()
            } else if is_high_priority && (desired.status.is_none() || state.live.is_none()) {
                check_error_backoff(desired, context.now)
                    .ok_or_else(|| SyncDecision::Request(SyncAction::Get, resource.clone()))?
            } else {
                Requeue::default()
            }
        }
        MemberWatchState::Starting | MemberWatchState::Retrying(..) => Requeue::default(),
    };
    Err(SyncDecision::Requeue(requeue))
}

fn decide_sync_for_unserved_kind(desired: &DesiredObject, context: &SyncContext<'_>) -> Requeue {
    let item = desired.get_item();
    let kind = item.key.kind();
    let has_failed =
        (desired.status.as_ref()).is_some_and(|status| status.state == SyncState::Failed);
    // The CRD can be queued behind others, so each CRD change restarts the timeout.
    let waiting_since = (context.crd_changed_at.filter(|_| !has_failed))
        .map_or(desired.get_request_time(), |changed_at| {
            changed_at.max(desired.get_request_time())
        });
    let crd_deadline = waiting_since + PREREQUISITE_TIMEOUT;
    match &item.desired_state {
        DesiredState::Apply { prerequisites, .. }
            if context.now < crd_deadline
                && prerequisites.iter().any(|key| api::CRD.matches_key(key)) =>
        {
            let report_at = waiting_since + UNREPORTED_CRD_DELAY;
            if context.now < report_at && desired.status.is_none() {
                return Requeue::default().with_deadline(report_at);
            }
            let message = format!("waiting for the CustomResourceDefinition of {kind}");
            Requeue::from_state(SyncState::Pending, message).with_deadline(crd_deadline)
        }
        DesiredState::Apply { .. } => {
            let message = format!("the member does not serve {kind} in {}", item.api_version);
            Requeue::from_state(SyncState::Failed, message)
        }
        DesiredState::Suspend => Requeue::from_state(SyncState::Suspended, ""),
        _ => ObjectSyncStatus::new_absent().into(),
    }
}

fn find_missing_prerequisite(
    state: &ObjectState,
    index: usize,
    context: &SyncContext<'_>,
) -> Option<Requeue> {
    let desired = &state.desired_objects[index];
    let DesiredState::Apply { prerequisites, .. } = &desired.get_item().desired_state else {
        return None;
    };
    let deadline = desired.get_request_time() + PREREQUISITE_TIMEOUT;
    // An existing object proves that its Namespace exists.
    let is_implied = |key: &ObjectKey| state.live.is_some() && api::NAMESPACE.matches_key(key);
    prerequisites.iter().find_map(|prerequisite| {
        let requeue = match (context.get_dependency_state)(prerequisite) {
            DependencyState::Applied => return None,
            DependencyState::Unknown if deadline <= context.now || is_implied(prerequisite) => {
                return None;
            }
            DependencyState::Failed => {
                let message = format!("waiting for the dependency {prerequisite}, which failed");
                Requeue::from_state(SyncState::Pending, message)
            }
            DependencyState::InProgress | DependencyState::Unknown => Requeue::default()
                .with_deadline(deadline.max(context.now + PREREQUISITE_POLL_INTERVAL)),
        };
        Some(Requeue {
            prerequisite: Some(prerequisite.clone()),
            ..requeue
        })
    })
}
