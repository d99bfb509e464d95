//! The result of reconciling one operation.

use super::result::ReconcileResult;
use super::state::OperationOutcome;

#[expect(clippy::large_enum_variant, reason = "short-lived, and never stored")]
pub(crate) enum OperationProgress {
    /// Applies this result. Updates and scaling are suspended meanwhile.
    Execute(ReconcileResult),
    /// Waits for the reason given. Updates and scaling continue, since they may resolve it.
    Wait(String),
    Complete(OperationOutcome),
}

impl OperationProgress {
    pub(crate) fn from_error(message: impl Into<String>) -> Self {
        Self::Complete(Err(message.into()))
    }
}
