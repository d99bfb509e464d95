//! Serializes the body of an apply once for all members that have the same `Work`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use dashmap::DashMap;
use foldhash::quality::RandomState;
use serde_json::{Map, Value};

use crate::api::object::ObjectExt;
use crate::database::render::labels::COMPONENT;
use crate::propagation::sync::{HashedManifest, ObjectUid, Work};
use crate::runtime::client::escape_json_for_yaml;

/// The server checks resourceVersion only if the object exists. A value that no object can have
/// therefore makes an apply create-only, atomically and without a preceding read.
pub(crate) const CREATE_ONLY_VERSION: &str = "1";
/// Members apply a change at about the same time, so only recent bodies are reused.
const MAX_CACHED_BYTES: usize = 4 << 20;
const METADATA_PREFIX: &str = r#"{"metadata":{"#;

pub(crate) enum Precondition<'a> {
    /// The object does not exist.
    Absent,
    Uid(&'a ObjectUid),
}

/// The part of an apply body that is equal on all members.
#[derive(Clone)]
pub(crate) struct ApplyBody {
    /// The JSON that follows [`METADATA_PREFIX`] and the precondition.
    suffix: Bytes,
    /// Whether its creation depends on other objects of the member.
    pub(crate) is_database_object: bool,
}

impl ApplyBody {
    fn from_object(object: Value) -> Self {
        #[derive(serde::Serialize)]
        struct MetadataFirst {
            metadata: Value,
            #[serde(flatten)]
            other_fields: Map<String, Value>,
        }
        let is_database_object = object.get_label(COMPONENT).is_some();
        let mut other_fields: Map<String, Value> = match object {
            Value::Object(fields) => fields,
            _ => Map::new(),
        };
        let mut metadata = other_fields.remove("metadata").unwrap_or_default();
        json_patch::merge(
            &mut metadata,
            &serde_json::json!({"uid": null, "resourceVersion": null}),
        );
        let object = MetadataFirst {
            metadata,
            other_fields,
        };
        let json = escape_json_for_yaml(serde_json::to_string(&object).unwrap_or_default());
        let suffix = json.strip_prefix(METADATA_PREFIX).unwrap_or_default();
        Self {
            suffix: Bytes::copy_from_slice(suffix.as_bytes()),
            is_database_object,
        }
    }

    /// The concatenation of the chunks is the body.
    pub(crate) fn into_chunks(self, precondition: Precondition<'_>) -> [Bytes; 3] {
        let field = match precondition {
            Precondition::Absent => format!(r#""resourceVersion":"{CREATE_ONLY_VERSION}","#),
            Precondition::Uid(uid) => {
                let uid = serde_json::to_string(&uid.to_string()).unwrap_or_default();
                [r#""uid":"#, &escape_json_for_yaml(uid), ","].concat()
            }
        };
        [METADATA_PREFIX.into(), field.into(), self.suffix]
    }
}

#[derive(Default)]
pub(crate) struct ApplyBodyCache {
    /// By the serial number of the `Work` and the hash of the manifest.
    bodies: DashMap<(u64, Arc<str>), ApplyBody, RandomState>,
    byte_count: AtomicUsize,
}

impl ApplyBodyCache {
    /// `build_object` returns `manifest` with the ownership metadata of `work`.
    pub(crate) fn get_or_build_body(
        &self,
        work: &Work,
        manifest: &HashedManifest,
        build_object: impl FnOnce() -> Value,
    ) -> ApplyBody {
        let key = (work.serial, manifest.hash.clone());
        if let Some(body) = self.bodies.get(&key) {
            return body.clone();
        }
        let body = ApplyBody::from_object(build_object());
        let size = body.suffix.len();
        if self.byte_count.load(Ordering::Relaxed) + size > MAX_CACHED_BYTES {
            self.byte_count.store(0, Ordering::Relaxed);
            self.bodies.clear();
        }
        self.byte_count.fetch_add(size, Ordering::Relaxed);
        self.bodies.insert(key, body.clone());
        body
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn chunks_concatenate_to_object_with_precondition() {
        let object = json!({
            "apiVersion": "v1",
            "data": {"metadata": "{\"metadata\":{\u{2028}"},
            "metadata": {"name": "a", "uid": "stale", "annotations": {"uid": "kept"}},
        });
        let uid = ObjectUid::from("quoted \"uid\"");
        for (precondition, expected_fields) in [
            (
                Precondition::Absent,
                json!({"resourceVersion": "1", "uid": null}),
            ),
            (Precondition::Uid(&uid), json!({"uid": "quoted \"uid\""})),
        ] {
            let chunks = ApplyBody::from_object(object.clone()).into_chunks(precondition);
            let body = chunks.concat();
            assert!(body.is_ascii());
            let mut expected = object.clone();
            json_patch::merge(&mut expected["metadata"], &expected_fields);
            assert_eq!(serde_json::from_slice::<Value>(&body).unwrap(), expected);
        }
    }
}
