//! The states of a page, or of one of its sections, that has no data.

use http::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};

use crate::runtime::client;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum PageErrorKind {
    Loading,
    Forbidden,
    NotFound,
    Disconnected,
    Failed,
}

#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("{message}")]
pub(super) struct PageError {
    pub(super) kind: PageErrorKind,
    pub(super) message: String,
}

impl PageError {
    pub(super) fn new(kind: PageErrorKind, message: impl ToString) -> Self {
        Self {
            kind,
            message: message.to_string(),
        }
    }

    pub(super) fn new_not_found(subject: impl std::fmt::Display) -> Self {
        Self::new(PageErrorKind::NotFound, format!("{subject} does not exist"))
    }

    pub(super) fn from_error(error: &anyhow::Error) -> Self {
        let kind = match (
            error.downcast_ref::<Self>(),
            error.downcast_ref::<client::Error>(),
        ) {
            (Some(cause), _) => cause.kind,
            (_, Some(cause)) if cause.is_forbidden() || cause.is_unauthorized() => {
                PageErrorKind::Forbidden
            }
            (_, Some(cause)) if cause.is_server_unavailable() => PageErrorKind::Disconnected,
            _ => PageErrorKind::Failed,
        };
        Self::new(kind, format!("{error:#}"))
    }

    pub(super) fn get_status_code(&self) -> StatusCode {
        match self.kind {
            PageErrorKind::Loading => StatusCode::ACCEPTED,
            PageErrorKind::Forbidden => StatusCode::FORBIDDEN,
            PageErrorKind::NotFound => StatusCode::NOT_FOUND,
            PageErrorKind::Disconnected => StatusCode::BAD_GATEWAY,
            PageErrorKind::Failed => StatusCode::UNPROCESSABLE_ENTITY,
        }
    }
}

/// Converts a failure to `{"error": ...}`, so that the rest of the page is still shown.
pub(super) fn to_section(result: anyhow::Result<Value>) -> Value {
    result.unwrap_or_else(|error| json!({"error": PageError::from_error(&error)}))
}
