//! API requests as values.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use serde::Serialize;
use serde_json::{Value, json};

use super::REQUEST_TIMEOUT;
use super::body::RequestBody;
use super::timeout::RequestTimeout;
use crate::api::labels::FIELD_MANAGER;

pub(super) const JSON_MEDIA_TYPE: &str = "application/json";
/// The `Accept` header that requests only an object's metadata.
pub(crate) const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";

/// An HTTP request to an API server. Constructors are named after Kubernetes verbs.
#[derive(Clone, Debug)]
pub struct ApiRequest {
    method: Method,
    path: String,
    content_type: &'static str,
    accept: &'static str,
    body: RequestBody,
    timeout: RequestTimeout,
    if_none_match: Option<HeaderValue>,
    /// Set for every request that writes fields.
    field_manager: Option<Cow<'static, str>>,
}

impl ApiRequest {
    fn new(method: Method, path: impl Into<String>) -> Self {
        Self {
            method,
            path: path.into(),
            content_type: JSON_MEDIA_TYPE,
            accept: JSON_MEDIA_TYPE,
            body: RequestBody::default(),
            timeout: RequestTimeout::Idle(REQUEST_TIMEOUT),
            if_none_match: None,
            field_manager: None,
        }
    }

    fn new_write(
        method: Method,
        path: impl Into<String>,
        content_type: &'static str,
        body: String,
    ) -> Self {
        Self {
            content_type,
            body: RequestBody::from_chunks([Bytes::from(body)]),
            field_manager: Some(FIELD_MANAGER.into()),
            ..Self::new(method, path)
        }
    }

    /// Reads `path`.
    pub fn get(path: impl Into<String>) -> Self {
        Self::new(Method::GET, path)
    }

    /// Creates `object` in the collection at `collection_path`.
    pub fn create(collection_path: impl Into<String>, object: &Value) -> Self {
        Self::new_write(
            Method::POST,
            collection_path,
            JSON_MEDIA_TYPE,
            object.to_string(),
        )
    }

    /// Replaces the object at `path`, if the resourceVersion of `object` is current.
    pub(crate) fn replace(path: impl Into<String>, object: &Value) -> Self {
        Self::new_write(Method::PUT, path, JSON_MEDIA_TYPE, object.to_string())
    }

    /// A JSON merge patch (RFC 7386).
    pub fn merge_patch(path: impl Into<String>, patch: &Value) -> Self {
        Self::new_write(
            Method::PATCH,
            path,
            "application/merge-patch+json",
            patch.to_string(),
        )
    }

    /// A JSON patch (RFC 6902).
    pub fn json_patch(path: impl Into<String>, operations: &Value) -> Self {
        Self::new_write(
            Method::PATCH,
            path,
            "application/json-patch+json",
            operations.to_string(),
        )
    }

    /// Sets the status of the object at `path`, if `resource_version` is current. It is a patch
    /// because a PUT would remove the labels and annotations that it omits from their managers.
    pub(crate) fn set_status(path: String, resource_version: u64, status: impl Serialize) -> Self {
        let version = resource_version.to_string();
        let operations = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        Self::json_patch(path + "/status", &operations)
    }

    /// A server-side apply of the manifest in `json`.
    pub fn apply(path: impl Into<String>, json: String) -> Self {
        Self::apply_chunks(path, [Bytes::from(escape_json_for_yaml(json))])
    }

    /// A server-side apply of the concatenation of `chunks`, which are not copied. The caller
    /// escapes them with [`escape_json_for_yaml`].
    pub(crate) fn apply_chunks(path: impl Into<String>, chunks: impl Into<Arc<[Bytes]>>) -> Self {
        Self {
            content_type: "application/apply-patch+yaml",
            body: RequestBody::from_chunks(chunks),
            field_manager: Some(FIELD_MANAGER.into()),
            ..Self::new(Method::PATCH, path)
        }
    }

    /// Deletes the object at `path` with background propagation. `uid` is a precondition.
    pub fn delete(path: impl Into<String>, uid: Option<&str>) -> Self {
        let options = json!({"propagationPolicy": "Background", "preconditions": {"uid": uid}});
        Self {
            body: RequestBody::from_chunks([Bytes::from(options.to_string())]),
            ..Self::new(Method::DELETE, path)
        }
    }

    /// Appends a query parameter.
    pub fn with_param(mut self, name: &str, value: &str) -> Self {
        append_param(&mut self.path, name, value);
        self
    }

    /// Replaces the default field manager of a write.
    pub fn with_field_manager(self, name: &str) -> Self {
        Self {
            field_manager: Some(name.to_owned().into()),
            ..self
        }
    }

    /// Makes an apply acquire conflicting fields from other managers.
    pub fn with_force(self) -> Self {
        self.with_param("force", "true")
    }

    /// Sets the `Accept` header, for example to [`METADATA_ONLY`].
    pub fn with_accept(self, accept: &'static str) -> Self {
        Self { accept, ..self }
    }

    /// Sets a timeout for the whole request. The default is 30 s without progress.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: RequestTimeout::Total(timeout),
            ..self
        }
    }

    /// Sets the time without progress after which the request fails.
    pub(crate) fn with_idle_timeout(self, timeout: Duration) -> Self {
        Self {
            timeout: RequestTimeout::Idle(timeout),
            ..self
        }
    }

    pub(super) fn with_if_none_match(self, etag: Option<HeaderValue>) -> Self {
        Self {
            if_none_match: etag,
            ..self
        }
    }

    pub(super) fn timeout(&self) -> RequestTimeout {
        self.timeout
    }

    pub(super) fn body(&self) -> &RequestBody {
        &self.body
    }

    pub(super) fn count_body_bytes(&self) -> usize {
        self.body.remaining()
    }

    /// Whether the request creates, updates or deletes a Secret. Admission then receives the
    /// Secret's values, and can quote them in its message.
    pub(super) fn is_secret_write(&self) -> bool {
        let namespaced_path = self.path.strip_prefix("/api/v1/namespaces/");
        self.method != Method::GET
            && namespaced_path.is_some_and(|path| path.split(['/', '?']).nth(1) == Some("secrets"))
    }

    /// The path and query, under `base_path`.
    pub(super) fn format_target(&self, base_path: &str) -> String {
        let mut target = String::with_capacity(base_path.len() + self.path.len() + 32);
        target.push_str(base_path);
        target.push_str(&self.path);
        if let Some(name) = &self.field_manager {
            append_param(&mut target, "fieldManager", name);
        }
        target
    }

    /// Builds the request without its body, and adds its own headers to `headers`.
    pub(super) fn build_head(&self, uri: Uri, mut headers: HeaderMap) -> Request<()> {
        headers.insert(header::ACCEPT, HeaderValue::from_static(self.accept));
        if self.body.has_remaining() {
            headers.insert(
                header::CONTENT_TYPE,
                HeaderValue::from_static(self.content_type),
            );
            headers.insert(header::CONTENT_LENGTH, self.count_body_bytes().into());
        }
        if let Some(etag) = &self.if_none_match {
            headers.insert(header::IF_NONE_MATCH, etag.clone());
        }
        let mut head = Request::new(());
        *head.method_mut() = self.method.clone();
        *head.uri_mut() = uri;
        *head.headers_mut() = headers;
        head
    }
}

fn append_param(path: &mut String, name: &str, value: &str) {
    path.push(if path.contains('?') { '&' } else { '?' });
    path.push_str(name);
    path.push('=');
    path.extend(form_urlencoded::byte_serialize(value.as_bytes()));
}

/// The server parses an apply body as YAML, which rejects or alters some characters that JSON
/// allows unescaped.
pub(crate) fn escape_json_for_yaml(json: String) -> String {
    if json.is_ascii() && memchr::memchr(0x7f, json.as_bytes()).is_none() {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}'
            | '\u{2028}'
            | '\u{2029}'
            | '\u{feff}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
            }
            _ => escaped.push(character),
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apply_body_escapes_yaml_special_characters() {
        assert_eq!(
            escape_json_for_yaml("\"é\u{7f}\u{85}\u{2028}\"".into()),
            r#""é\u007f\u0085\u2028""#
        );
    }
}
