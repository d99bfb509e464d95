//! Decides whether to delete and recreate an object after its update was rejected.
//!
//! Validation rules and webhooks have no common wording for an immutable field. So the cause is
//! inferred from dry runs: the member accepts other updates, and would create the manifest.

use super::action::is_superseded;
use super::{DesiredState, LiveObject, Work};
use crate::propagation::interpreter::can_be_recreated;
use crate::propagation::plan::RenderedManifest;

/// Whether an object may be recreated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecreationPolicy {
    /// Objects of its kind are never recreated.
    Unsupported,
    /// Neither an annotation nor a recreated template allows it, or its creation is blocked.
    Disabled,
    /// It may be deleted, to be created again by the next reconcile.
    Enabled,
}

impl RecreationPolicy {
    /// The policy for updating `live` to `manifest`, which is an item of `work`.
    pub(crate) fn from_live_object(
        manifest: &RenderedManifest,
        work: &Work,
        live: &LiveObject,
    ) -> Self {
        // The template's deletion would have deleted `live`, had the hub seen it in time.
        let is_replaced = work.write_guard.allows_replacement && is_superseded(work, live);
        let is_creation_blocked = work.items.iter().any(|item| {
            matches!(
                item.desired_state,
                DesiredState::Apply {
                    creation_blocker: Some(_),
                    ..
                }
            )
        });
        if !can_be_recreated(manifest.key.group_kind()) {
            Self::Unsupported
        } else if (manifest.recreate || is_replaced) && !is_creation_blocked {
            Self::Enabled
        } else {
            Self::Disabled
        }
    }
}

/// The result of a dry run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DryRunResult {
    /// The server would accept the request.
    Succeeded,
    /// The request failed for any reason.
    Failed,
}

impl DryRunResult {
    /// Discards the response and the error.
    pub(crate) fn from_result<T, E>(result: &Result<T, E>) -> Self {
        if result.is_ok() {
            Self::Succeeded
        } else {
            Self::Failed
        }
    }
}

/// The input of [`decide_recreation`]. A dry run is `None` until it has been requested.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RejectedUpdate {
    /// Whether the object may be recreated.
    pub(crate) policy: RecreationPolicy,
    /// Whether field validation rejected the update, as opposed to RBAC or admission.
    pub(crate) has_invalid_fields: bool,
    /// The result of [`RecreationAction::DryRunMetadataUpdate`].
    pub(crate) metadata_dry_run: Option<DryRunResult>,
    /// The result of [`RecreationAction::DryRunCreation`].
    pub(crate) creation_dry_run: Option<DryRunResult>,
}

/// The next step for a [`RejectedUpdate`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecreationAction {
    /// Test an update of one annotation, then decide again.
    DryRunMetadataUpdate,
    /// Test the creation of the manifest, then decide again.
    DryRunCreation,
    /// Delete the object.
    Recreate,
    /// Fail with the error of the update.
    ReportUpdateError,
    /// Fail with the error of the update, and suggest the `pennant.dev/recreate` annotation.
    ReportImmutableField,
    /// Fail with the error of the creation's dry run.
    ReportCreationError,
}

/// Requests each dry run at most once, and only if its result can change the final action.
pub(crate) fn decide_recreation(update: &RejectedUpdate) -> RecreationAction {
    let is_enabled = match update.policy {
        RecreationPolicy::Unsupported => return RecreationAction::ReportUpdateError,
        RecreationPolicy::Disabled => false,
        RecreationPolicy::Enabled => true,
    };
    if !update.has_invalid_fields {
        // A recreation must not bypass a change freeze or a missing permission to patch.
        match update.metadata_dry_run {
            None if is_enabled => return RecreationAction::DryRunMetadataUpdate,
            Some(DryRunResult::Succeeded) if is_enabled => {}
            _ => return RecreationAction::ReportUpdateError,
        }
    }
    match update.creation_dry_run {
        None => RecreationAction::DryRunCreation,
        Some(DryRunResult::Succeeded) if is_enabled => RecreationAction::Recreate,
        Some(DryRunResult::Succeeded) => RecreationAction::ReportImmutableField,
        Some(DryRunResult::Failed) if is_enabled => RecreationAction::ReportCreationError,
        Some(DryRunResult::Failed) => RecreationAction::ReportUpdateError,
    }
}

#[cfg(test)]
mod tests {
    use super::RecreationAction::*;
    use super::RecreationPolicy::{Disabled, Enabled, Unsupported};
    use super::*;

    #[test]
    fn recreation_requires_opt_in_and_successful_dry_runs() {
        let succeeded = Some(DryRunResult::Succeeded);
        let failed = Some(DryRunResult::Failed);
        for (policy, has_invalid_fields, metadata_dry_run, creation_dry_run, expected) in [
            (Unsupported, true, succeeded, succeeded, ReportUpdateError),
            (Disabled, false, None, None, ReportUpdateError),
            (Disabled, true, None, None, DryRunCreation),
            (Disabled, true, None, succeeded, ReportImmutableField),
            (Disabled, true, None, failed, ReportUpdateError),
            (Enabled, true, None, None, DryRunCreation),
            (Enabled, true, None, succeeded, Recreate),
            (Enabled, true, None, failed, ReportCreationError),
            (Enabled, false, None, None, DryRunMetadataUpdate),
            (Enabled, false, failed, None, ReportUpdateError),
            (Enabled, false, succeeded, None, DryRunCreation),
            (Enabled, false, succeeded, succeeded, Recreate),
            (Enabled, false, succeeded, failed, ReportCreationError),
        ] {
            let update = RejectedUpdate {
                policy,
                has_invalid_fields,
                metadata_dry_run,
                creation_dry_run,
            };
            assert_eq!(decide_recreation(&update), expected, "{update:?}");
        }
    }
}
