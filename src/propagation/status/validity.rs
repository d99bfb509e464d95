//! Converts validation errors to lint findings and policy statuses.

use crate::api::condition::Condition;
use crate::api::policy_status::{FindingCode, LintFinding, PolicyStatus};
use crate::api::{FieldError, ValidationErrors};

pub(crate) fn build_validation_finding(error: &FieldError) -> LintFinding {
    let code = if error.is_unknown_field() {
        FindingCode::UnknownField
    } else {
        FindingCode::Invalid
    };
    LintFinding::new(code, &error.field, &error.message)
}

/// Builds a status that has only the `Valid` condition.
pub(crate) fn build_validation_status(
    generation: i64,
    errors: Option<&ValidationErrors>,
) -> PolicyStatus {
    let message = errors.map(ValidationErrors::to_string).unwrap_or_default();
    let reason = if errors.is_some() { "Invalid" } else { "Valid" };
    let conditions = vec![Condition::new("Valid", errors.is_none(), reason, &message)];
    PolicyStatus {
        observed_generation: generation,
        conditions,
        ..PolicyStatus::default()
    }
}
