//! Request errors, their classification, and the redaction of Secret values from them.

use std::time::Duration;

use http::StatusCode;
use kube::core::Status;
use kube::core::response::{StatusDetails, reason};
use serde::Deserialize;
use serde_json::Value;

use crate::api::DecodeError;
use crate::api::object::truncate_text;

/// How much of a response body that is not a Status is quoted.
const MAX_QUOTED_BODY_BYTES: usize = 200;

/// The field paths that a redacted error keeps. A webhook can put any text in a cause's `field`.
const SAFE_FIELD_PATHS: [&str; 10] = [
    "data[tls.crt]",
    "data[tls.key]",
    "data[.dockerconfigjson]",
    "data",
    "type",
    "immutable",
    "metadata.annotations",
    "metadata.labels",
    "metadata.name",
    "metadata.uid",
];

/// Substrings of the API server's messages, each with the fixed text that a redacted error shows.
const KNOWN_CAUSES: [(&str, &str); 7] = [
    (
        "failed calling webhook",
        "an admission webhook could not be called",
    ),
    (
        "ValidatingAdmissionPolicy",
        "a ValidatingAdmissionPolicy denied the request",
    ),
    (
        "is forbidden: User ",
        "RBAC has forbidden the request for this user",
    ),
    ("exceeded quota", "a ResourceQuota is exceeded"),
    (
        "because it is being terminated",
        "the namespace is being terminated",
    ),
    ("field is immutable", "a field is immutable"),
    (
        "field not declared in schema",
        "a field is not declared in the schema",
    ),
];

/// A failed request.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The server responded with a failure status.
    #[error("{}", .0.status.message)]
    Api(Box<ApiError>),
    /// The connection could not be established, or was interrupted.
    #[error("{0}")]
    Unreachable(String),
    /// No response arrived within this timeout.
    #[error("request timed out after {} s", .0.as_secs())]
    TimedOut(Duration),
    /// The response is invalid at this byte offset. It is not quoted, as it may contain a Secret.
    #[error("cannot decode the response at byte {0}")]
    Decode(usize),
    /// An object that the request depends on has stored state that cannot be decoded.
    #[error(transparent)]
    StoredState(#[from] Box<DecodeError>),
}

/// A failure response of an API server.
#[derive(Clone, Debug)]
pub struct ApiError {
    /// `code` is the HTTP status. `message` can quote values from the request.
    status: Status,
    /// The `Retry-After` header, or zero.
    retry_after: Duration,
    /// The field paths of a 422 from field validation, such as `spec.ports[1].name`. `None` for
    /// any other response, including a denial by an admission policy.
    invalid_fields: Option<Box<[String]>>,
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let causes = status.details.iter().flat_map(|details| &details.causes);
        let fields: Box<[String]> = causes
            .filter(|cause| cause.reason.starts_with("FieldValue"))
            .map(|cause| cause.field.clone())
            .collect();
        let has_invalid_fields = status.code == 422 && !fields.is_empty();
        Self::Api(Box::new(ApiError {
            status,
            retry_after: Duration::ZERO,
            invalid_fields: has_invalid_fields.then_some(fields),
        }))
    }
}

impl Error {
    /// An API error with only a status code and a message.
    pub(crate) fn from_status(code: StatusCode, message: impl Into<String>) -> Self {
        Self::from(Status {
            code: code.as_u16(),
            message: message.into(),
            ..Status::default()
        })
    }

    /// The 422 that field validation would return for `field`.
    pub(crate) fn from_invalid_field(field: &str, message: impl Into<String>) -> Self {
        Self::Api(Box::new(ApiError {
            status: Status::failure(&message.into(), reason::INVALID).with_code(422),
            retry_after: Duration::ZERO,
            invalid_fields: Some([field.to_owned()].into()),
        }))
    }

    /// Parses a failure response, whose `body` is normally a Status.
    pub(super) fn from_response(code: StatusCode, body: &[u8]) -> Self {
        let response: Value = serde_json::from_slice(body).unwrap_or_default();
        let message = match response["message"].as_str() {
            Some(message) => message.to_owned(),
            None => {
                let text = String::from_utf8_lossy(body);
                format!(
                    "{code}: {}",
                    truncate_text(text.trim(), MAX_QUOTED_BODY_BYTES)
                )
            }
        };
        // The Service port allocator runs before validation, and reports this as a 500.
        if code == StatusCode::INTERNAL_SERVER_ERROR && message.contains("duplicate nodePort") {
            return Self::from_invalid_field("spec.ports", message);
        }
        Self::from(Status {
            code: code.as_u16(),
            message,
            ..Status::deserialize(&response).unwrap_or_default()
        })
    }

    /// Keeps only the root cause of `error`, as the outer layers of the HTTP stack add no detail.
    pub(super) fn from_transport_error(error: &dyn std::error::Error) -> Self {
        let causes = std::iter::successors(Some(error), |error| error.source());
        Self::Unreachable(causes.last().unwrap_or(error).to_string())
    }

    /// Sets the `Retry-After` delay of an API error.
    pub(crate) fn with_retry_after(mut self, delay: Duration) -> Self {
        if let Self::Api(error) = &mut self {
            error.retry_after = delay;
        }
        self
    }

    /// Prepends `prefix` and a colon to the message of an API error.
    pub(crate) fn with_message_prefix(mut self, prefix: &str) -> Self {
        if let Self::Api(error) = &mut self {
            error.status.message.insert_str(0, &format!("{prefix}: "));
        }
        self
    }

    fn as_api_error(&self) -> Option<&ApiError> {
        if let Self::Api(error) = self {
            Some(error)
        } else {
            None
        }
    }

    /// The Status of an API error.
    pub(crate) fn status(&self) -> Option<&Status> {
        self.as_api_error().map(|error| &error.status)
    }

    /// The HTTP status code of an API error. Control flow uses the predicates instead.
    pub fn code(&self) -> Option<u16> {
        self.status().map(|status| status.code)
    }

    /// The delay that the server requested with `Retry-After`, or zero.
    pub(crate) fn retry_after(&self) -> Duration {
        self.as_api_error()
            .map_or(Duration::ZERO, |error| error.retry_after)
    }

    /// The field paths that failed validation; empty for any other error.
    pub(crate) fn get_invalid_fields(&self) -> &[String] {
        self.as_api_error()
            .and_then(|error| error.invalid_fields.as_deref())
            .unwrap_or_default()
    }

    /// Whether the server responded with a failure status.
    pub(crate) fn has_response(&self) -> bool {
        matches!(self, Self::Api(_))
    }

    pub(super) fn is_not_modified(&self) -> bool {
        self.code() == Some(304)
    }

    /// HTTP 400.
    pub(crate) fn is_bad_request(&self) -> bool {
        self.code() == Some(400)
    }

    /// HTTP 401.
    pub fn is_unauthorized(&self) -> bool {
        self.code() == Some(401)
    }

    /// HTTP 403.
    pub(crate) fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    /// HTTP 404.
    pub(crate) fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    /// HTTP 409: a failed precondition, a field manager conflict, or an object that already exists.
    pub(crate) fn is_conflict(&self) -> bool {
        self.code() == Some(409)
    }

    /// HTTP 410: the resourceVersion or continue token has been compacted.
    pub(crate) fn is_expired(&self) -> bool {
        self.code() == Some(410)
    }

    /// HTTP 422, from field validation or from admission.
    pub(crate) fn is_invalid(&self) -> bool {
        self.code() == Some(422)
    }

    /// HTTP 429.
    pub(crate) fn is_throttled(&self) -> bool {
        self.code() == Some(429)
    }

    /// Whether the client, a proxy or the server timed out.
    pub(crate) fn is_timeout(&self) -> bool {
        matches!(self, Self::TimedOut(_)) || self.code() == Some(504)
    }

    /// HTTP 400 to 428: the request itself is the cause.
    pub(crate) fn is_client_error(&self) -> bool {
        matches!(self.code(), Some(400..=428))
    }

    /// Whether the server would currently fail a request for any object.
    pub(crate) fn is_server_unavailable(&self) -> bool {
        self.is_transport_failure() || matches!(self.code(), Some(401 | 429 | 502..=504))
    }

    fn is_transport_failure(&self) -> bool {
        matches!(
            self,
            Self::Unreachable(_) | Self::TimedOut(_) | Self::Decode(_)
        )
    }

    /// Whether the error is likely to recur until the object, RBAC or admission changes. A webhook
    /// that cannot be called yields a 500.
    pub(crate) fn is_persistent(&self) -> bool {
        matches!(self, Self::StoredState(_))
            || matches!(self.code(), Some(400 | 403 | 413 | 422 | 500))
    }

    /// Whether the API server's field validation rejected the object.
    pub(crate) fn is_validation_failure(&self) -> bool {
        self.as_api_error()
            .is_some_and(|error| error.invalid_fields.is_some())
    }

    /// Whether the write was meant for another resourceVersion or UID of the object.
    pub(crate) fn is_precondition_failure(&self) -> bool {
        self.is_conflict()
            || self
                .get_invalid_fields()
                .iter()
                .any(|field| field == "metadata.uid")
    }

    /// Whether validation or admission rejected the request. Webhooks use 400, 403 and 422.
    pub(crate) fn is_rejection(&self) -> bool {
        matches!(self.code(), Some(400 | 403 | 422)) && !self.is_precondition_failure()
    }

    /// Whether an apply failed because items of one list share a key. The server reports this only
    /// in the message: the Status has no causes.
    pub(crate) fn has_duplicate_list_keys(&self) -> bool {
        !self.is_validation_failure()
            && self
                .status()
                .is_some_and(|status| status.message.contains("duplicate entries for key"))
    }

    /// Whether [`Client::recover_apply`](super::Client::recover_apply) handles this apply error.
    pub(crate) fn has_apply_fallback(&self) -> bool {
        self.has_duplicate_list_keys()
            || (self.is_validation_failure() && !self.is_precondition_failure())
    }

    /// Rebuilds the Status from values that cannot contain object data. The client does this for
    /// every write to a Secret. Searching for the Secret's values would be unsafe: a webhook can
    /// quote them in any encoding, and can quote previous values.
    pub(crate) fn redact_message(self) -> Self {
        let Self::Api(error) = self else { return self };
        let invalid_fields = error.invalid_fields.as_deref().map(filter_safe_fields);
        let original = &error.status;
        let mut status = Status {
            code: original.code,
            ..Status::default()
        };
        if reason::is_known(&original.reason) {
            status.reason.clone_from(&original.reason);
        }
        match parse_leading_name(&original.message, "namespaces") {
            Some(namespace) if original.code == 404 => {
                status.message = format!("namespaces \"{namespace}\" not found");
                status.details = Some(StatusDetails {
                    kind: "namespaces".to_owned(),
                    name: namespace.to_owned(),
                    group: String::new(),
                    uid: String::new(),
                    causes: Vec::new(),
                    retry_after_seconds: 0,
                });
            }
            _ => {
                status.message =
                    summarize_status(original, invalid_fields.as_deref().unwrap_or_default())
            }
        }
        Self::Api(Box::new(ApiError {
            status,
            retry_after: error.retry_after,
            invalid_fields,
        }))
    }
}

fn filter_safe_fields(fields: &[String]) -> Box<[String]> {
    let mut safe_fields: Vec<String> = fields
        .iter()
        .filter_map(|field| {
            SAFE_FIELD_PATHS
                .into_iter()
                .find(|path| field.starts_with(path))
        })
        .map(str::to_owned)
        .collect();
    safe_fields.dedup();
    safe_fields.into()
}

/// Parses the name in a `message` that starts with `PREFIX "NAME"`. The API server prefixes the
/// text of every webhook and policy, so they cannot control a name at the start.
fn parse_leading_name<'a>(message: &'a str, prefix: &str) -> Option<&'a str> {
    let (name, _) = message
        .strip_prefix(prefix)?
        .strip_prefix(" \"")?
        .split_once('"')?;
    name.bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
        .then_some(name)
}

fn summarize_status(status: &Status, invalid_fields: &[String]) -> String {
    let Status { code, message, .. } = status;
    let reason = StatusCode::from_u16(*code)
        .ok()
        .and_then(|code| code.canonical_reason())
        .unwrap_or("unknown");
    let mut summary = format!("status {code} ({reason})");
    if let Some(webhook) = parse_leading_name(message, "admission webhook") {
        summary += &format!(": admission webhook \"{webhook}\" denied the request");
    } else if let Some((_, cause)) = KNOWN_CAUSES
        .iter()
        .find(|(substring, _)| message.contains(substring))
    {
        summary += &format!(": {cause}");
    }
    if !invalid_fields.is_empty() {
        summary += &format!("; invalid fields: {}", invalid_fields.join(", "));
    }
    summary + "; the server's message is redacted because it can contain secret values"
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_error(code: u16, body: &Value) -> Error {
        Error::from_response(
            StatusCode::from_u16(code).unwrap(),
            body.to_string().as_bytes(),
        )
    }

    #[test]
    fn api_error_keeps_status_reason_and_details() {
        let details = json!({"kind": "namespaces", "name": "shop"});
        let error = build_error(
            404,
            &json!({"message": "m", "reason": "NotFound", "details": details}),
        );
        assert_eq!(error.to_string(), "m");
        assert_eq!(error.status().unwrap().reason, "NotFound");
        assert_eq!(
            error.status().unwrap().details.as_ref().unwrap().name,
            "shop"
        );
    }

    #[test]
    fn api_error_uses_http_status_when_body_is_not_status() {
        let error = build_error(502, &json!("upstream failed"));
        assert_eq!(error.to_string(), "502 Bad Gateway: \"upstream failed\"");
        assert!(error.is_server_unavailable());
    }

    #[test]
    fn validation_failure_requires_field_causes() {
        let causes = json!([{"reason": "FieldValueInvalid", "field": "spec.type"}]);
        let invalid = build_error(422, &json!({"message": "", "details": {"causes": causes}}));
        assert_eq!(invalid.get_invalid_fields(), ["spec.type"]);
        assert!(invalid.has_apply_fallback());

        let denied = build_error(
            422,
            &json!({"details": {"causes": [{"message": "denied"}]}}),
        );
        assert!(denied.is_invalid() && denied.is_rejection());
        assert!(!denied.is_validation_failure() && !denied.has_apply_fallback());

        let node_port = build_error(500, &json!({"message": "duplicate nodePort: 30080"}));
        assert!(node_port.is_validation_failure());
    }

    #[test]
    fn redaction_removes_webhook_controlled_text() {
        let causes = json!([
            {"reason": "FieldValueInvalid", "field": "data[MARKER]", "message": "MARKER"},
            {"reason": "FieldValueMARKER", "field": "MARKER"},
        ]);
        let details = json!({"kind": "namespaces", "name": "MARKER", "causes": causes});
        let message = "admission webhook \"urls.example.com\" denied the request: \"MARKER\"";
        let status = json!({"message": message, "reason": "MARKER", "details": details});
        for (code, body) in [
            (422, &status),
            (403, &status),
            (404, &status),
            (502, &json!("MARKER")),
        ] {
            let error = build_error(code, body).redact_message();
            assert_eq!(error.code(), Some(code));
            assert!(!format!("{error:?}").contains("MARKER"), "{error:?}");
        }
        let summary = build_error(422, &status).redact_message().to_string();
        assert!(
            summary.contains("\"urls.example.com\" denied the request; invalid fields: data;"),
            "{summary}"
        );
    }

    #[test]
    fn redaction_preserves_error_classification() {
        let message = "namespaces \"shop\" not found";
        let not_found = build_error(404, &json!({"message": message})).redact_message();
        assert_eq!(not_found.to_string(), message);
        assert_eq!(
            not_found.status().unwrap().details.as_ref().unwrap().name,
            "shop"
        );

        let causes = json!([{"reason": "FieldValueInvalid", "field": "metadata.uid"}]);
        let invalid = build_error(422, &json!({"message": "", "details": {"causes": causes}}));
        assert!(invalid.redact_message().is_precondition_failure());
    }
}
