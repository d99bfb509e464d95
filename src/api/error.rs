//! Validation errors, and errors in decoding stored state.

use std::fmt;

use serde_json::error::Category;

use super::object::ObjectKey;

/// A validation error or warning for one field, like apimachinery's `field.Error`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct FieldError {
    /// A path such as `spec.placement.spreadConstraints[0].minGroups`.
    pub(crate) field: String,
    /// The cause, in lower case.
    pub(crate) message: String,
    kind: FieldErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum FieldErrorKind {
    InvalidValue,
    UnknownField,
}

impl FieldError {
    /// Creates an error for an invalid value at the path `field`.
    pub(crate) fn new(field: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            field: field.into(),
            message: message.into(),
            kind: FieldErrorKind::InvalidValue,
        }
    }

    pub(super) fn new_unknown_field(field: String) -> Self {
        Self {
            kind: FieldErrorKind::UnknownField,
            ..Self::new(field, "unknown field")
        }
    }

    /// Whether strict decoding rejected `field` because the type does not declare it.
    pub(crate) fn is_unknown_field(&self) -> bool {
        self.kind == FieldErrorKind::UnknownField
    }
}

/// All validation errors of one object, like apimachinery's `field.ErrorList`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValidationErrors(pub Vec<FieldError>);

impl ValidationErrors {
    /// Returns `Ok` if `errors` is empty.
    pub(crate) fn ensure_empty(errors: Vec<FieldError>) -> Result<(), Self> {
        if errors.is_empty() {
            Ok(())
        } else {
            Err(Self(errors))
        }
    }
}

impl From<FieldError> for ValidationErrors {
    fn from(error: FieldError) -> Self {
        Self(vec![error])
    }
}

impl fmt::Display for ValidationErrors {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages: Vec<_> = self.0.iter().map(FieldError::to_string).collect();
        formatter.write_str(&messages.join("; "))
    }
}

impl std::error::Error for ValidationErrors {}

/// Stored state that cannot be decoded. The message never quotes the content, which may be secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot decode {field} of {object}: {cause}")]
pub struct DecodeError {
    object: ObjectKey,
    field: String,
    cause: String,
}

impl DecodeError {
    /// `field` names the part of `object` that was read, such as `status` or `annotation KEY`.
    pub(crate) fn new(
        object: ObjectKey,
        field: impl Into<String>,
        error: &serde_json::Error,
    ) -> Self {
        let category = match error.classify() {
            Category::Data => "a field is missing or has an unexpected type or value",
            Category::Eof => "truncated JSON",
            Category::Io | Category::Syntax => "invalid JSON",
        };
        // An error from a `Value` has no position.
        let cause = match error.line() {
            0 => category.to_owned(),
            line => format!("{category} (line {line}, column {})", error.column()),
        };
        Self::from_cause(object, field, cause)
    }

    /// Like [`Self::new`], for a `cause` other than a JSON error. It must not quote the content.
    pub(crate) fn from_cause(
        object: ObjectKey,
        field: impl Into<String>,
        cause: impl Into<String>,
    ) -> Self {
        Self {
            object,
            field: field.into(),
            cause: cause.into(),
        }
    }
}
