//! Requests that record Kubernetes Events.

use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::{ApiRequest, METADATA_ONLY, ServedResource};
use crate::api::condition::{MAX_MESSAGE_BYTES, truncate_timestamp_to_second};
use crate::api::object::{ObjectKey, truncate_text};
use crate::api::{EVENT, labels};

/// The `type` of an Event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) enum EventType {
    /// An expected transition.
    Normal,
    /// A failure.
    Warning,
}

impl ApiRequest {
    /// Creates an Event for the object with this apiVersion, key and UID.
    pub(crate) fn create_event(
        (api_version, key, uid): (&str, &ObjectKey, &str),
        event_type: EventType,
        reason: &str,
        message: &str,
    ) -> Self {
        let now = truncate_timestamp_to_second(Timestamp::now());
        let event = json!({
            "apiVersion": EVENT.api_version,
            "kind": EVENT.kind,
            "metadata": {"generateName": "pennant-"},
            "involvedObject": {
                "apiVersion": api_version,
                "kind": key.kind(),
                "namespace": key.namespace(),
                "name": key.name(),
                "uid": uid,
            },
            "type": event_type,
            "reason": reason,
            "message": truncate_text(message, MAX_MESSAGE_BYTES),
            "source": {"component": labels::FIELD_MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        });
        let namespace = match key.namespace() {
            "" => "default",
            namespace => namespace,
        };
        let path = ServedResource::from(EVENT).build_collection_path(namespace);
        Self::create(path, &event).with_accept(METADATA_ONLY)
    }
}
