//! The metadata that the hub caches for a member object.

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use super::managed_fields::has_all_fields;
use super::uid::compute_local_digest;
use super::{BindingVersion, HashedManifest, ObjectUid, WriteStamp};
use crate::api::health::ObservedStatus;
use crate::api::labels;
use crate::api::object::{ObjectExt, ObjectKey, get_api_group};
use crate::propagation::interpreter::{InterpreterHook, InterpreterRegistry};

/// The cached metadata and status of a member object.
#[derive(Clone, Debug)]
pub(crate) struct LiveObject {
    /// The object's kind, namespace and name.
    pub(crate) key: ObjectKey,
    /// `metadata.uid`.
    pub(crate) uid: ObjectUid,
    /// `metadata.resourceVersion`.
    pub(crate) resource_version: u64,
    /// The hub's annotations and field ownership.
    pub(crate) ownership: Arc<OwnershipMetadata>,
    /// The health and status, for kinds that have a status.
    pub(crate) observed_status: Option<Arc<ObservedStatus>>,
}

/// The ownership state of a member object. Objects with the same manifest usually share one value.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct OwnershipMetadata {
    /// The hash of the last applied manifest. Empty if the hub never applied the object.
    pub(crate) manifest_hash: Box<str>,
    /// The version of the binding under which the object was last applied.
    pub(crate) binding_version: Option<BindingVersion>,
    /// The stamp of the last apply.
    pub(crate) write_stamp: Option<WriteStamp>,
    /// A digest of the hub's `fieldsV1`.
    pub(crate) field_set_digest: NonZeroU64,
    /// Whether an autoscaler owns `spec.replicas`.
    pub(crate) is_autoscaled: bool,
    /// Whether the hub owns a field with a retained member value, which a plain apply would
    /// overwrite.
    pub(crate) has_retained_values: bool,
    /// Whether the object is a Service whose `spec.clusterIP` the hub owns.
    pub(crate) owns_cluster_ip: bool,
    /// The finalizers, if the object is being deleted.
    pub(crate) pending_finalizers: Option<Box<[String]>>,
    /// Whether the metadata could not be decoded, so that the other fields are unknown.
    pub(crate) is_undecodable: bool,
    field_set: OwnedFieldSet,
}

/// The hub's `fieldsV1`, retained only until it has been compared with the manifest. Equality and
/// hashing ignore it, since [`OwnershipMetadata::field_set_digest`] identifies it.
#[derive(Debug)]
struct OwnedFieldSet {
    json: Mutex<Box<str>>,
    covers_manifest: OnceLock<bool>,
}

impl PartialEq for OwnedFieldSet {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for OwnedFieldSet {}

impl Hash for OwnedFieldSet {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

/// The parts of a [`LiveObject`] that are equal on all members with the same manifest.
pub(crate) type SharedMetadata = (ObjectKey, Arc<OwnershipMetadata>);

/// Memoizes decoded values by a digest of their input, so that most events allocate nothing.
pub(crate) trait DecodeCache {
    /// Returns the value for `digest`, or else that of `build`.
    fn get_or_build_metadata(
        &self,
        digest: NonZeroU64,
        build: impl FnOnce() -> SharedMetadata,
    ) -> SharedMetadata;

    /// Returns the value for `digest`, or else that of `build`. `None` always calls `build`.
    fn get_or_build_status(
        &self,
        digest: Option<NonZeroU64>,
        build: impl FnOnce() -> ObservedStatus,
    ) -> Arc<ObservedStatus>;
}

struct NoCache;

impl DecodeCache for NoCache {
    fn get_or_build_metadata(
        &self,
        _: NonZeroU64,
        build: impl FnOnce() -> SharedMetadata,
    ) -> SharedMetadata {
        build()
    }

    fn get_or_build_status(
        &self,
        _: Option<NonZeroU64>,
        build: impl FnOnce() -> ObservedStatus,
    ) -> Arc<ObservedStatus> {
        Arc::new(build())
    }
}

#[derive(Deserialize)]
struct RawLiveObject<'a> {
    #[serde(borrow)]
    metadata: RawLiveMetadata<'a>,
}

/// The fields that the built-in status rules read, for a kind with [`has_summary_status`].
#[derive(Deserialize)]
struct RawObjectSummary<'a> {
    #[serde(borrow)]
    metadata: RawLiveMetadata<'a>,
    #[serde(default, borrow)]
    spec: SpecSummary<'a>,
    #[serde(borrow)]
    status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SpecSummary<'a> {
    #[serde(borrow)]
    replicas: Option<&'a RawValue>,
    #[serde(borrow)]
    update_strategy: Option<&'a RawValue>,
    #[serde(borrow)]
    r#type: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RawLiveMetadata<'a> {
    #[serde(borrow)]
    name: Cow<'a, str>,
    #[serde(borrow)]
    namespace: Cow<'a, str>,
    generation: i64,
    uid: &'a str,
    resource_version: &'a str,
    deletion_timestamp: Option<&'a str>,
    finalizers: Vec<String>,
    #[serde(borrow)]
    annotations: HubAnnotations<'a>,
    #[serde(borrow)]
    managed_fields: Option<Vec<RawManagedFieldsEntry<'a>>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HubAnnotations<'a> {
    #[serde(borrow, rename = "pennant.dev/hash")]
    hash: Cow<'a, str>,
    #[serde(borrow, rename = "pennant.dev/binding")]
    binding: Cow<'a, str>,
    #[serde(borrow, rename = "pennant.dev/write")]
    write: Cow<'a, str>,
    #[serde(rename = "pennant.dev/pull-secrets")]
    pull_secrets: Option<IgnoredAny>,
    #[serde(rename = "pennant.dev/retained-replicas")]
    retained_replicas: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawManagedFieldsEntry<'a> {
    #[serde(borrow)]
    manager: Cow<'a, str>,
    operation: &'a str,
    subresource: &'a str,
    #[serde(rename = "fieldsV1")]
    fields: Option<&'a RawValue>,
}

impl LiveObject {
    /// Decodes `json` as an object of `kind`. With no `interpreters`, `observed_status` is `None`.
    /// Fails only for invalid metadata: any other undecodable field makes the health unknown.
    pub(crate) fn from_json(
        json: &str,
        api_version: &str,
        kind: &str,
        interpreters: Option<&InterpreterRegistry>,
    ) -> serde_json::Result<Self> {
        Self::from_json_with_cache(json, api_version, kind, interpreters, &NoCache)
    }

    /// Like [`Self::from_json`], and shares values with other objects through `cache`.
    pub(crate) fn from_json_with_cache(
        json: &str,
        api_version: &str,
        kind: &str,
        interpreters: Option<&InterpreterRegistry>,
        cache: &impl DecodeCache,
    ) -> serde_json::Result<Self> {
        let Some(interpreters) =
            interpreters.filter(|registry| registry.has_status(api_version, kind))
        else {
            let RawLiveObject { metadata } = serde_json::from_str(json)?;
            return Ok(Self::from_metadata(metadata, api_version, kind, cache));
        };
        let observe_status = |fields: serde_json::Result<Map<String, Value>>| match fields {
            Ok(mut fields) => {
                fields.insert("apiVersion".into(), api_version.into());
                fields.insert("kind".into(), kind.into());
                interpreters.observe_status(&fields.into())
            }
            Err(_) => ObservedStatus {
                health_error: Some(
                    "cannot decode the member object: it is nested more than 127 levels deep, or \
                     has an invalid string or number"
                        .into(),
                ),
                ..ObservedStatus::default()
            },
        };
        let (observed_status, metadata) = if has_summary_status(api_version, kind, interpreters)
            && let Ok(summary) = serde_json::from_str::<RawObjectSummary<'_>>(json)
        {
            let digest = Some(summary.compute_status_digest(kind));
            let build_status = || observe_status(summary.parse_fields());
            (
                cache.get_or_build_status(digest, build_status),
                summary.metadata,
            )
        } else {
            let RawLiveObject { metadata } = serde_json::from_str(json)?;
            let build_status = || observe_status(parse_without_managed_fields(json, &metadata));
            (cache.get_or_build_status(None, build_status), metadata)
        };
        Ok(Self {
            observed_status: Some(observed_status),
            ..Self::from_metadata(metadata, api_version, kind, cache)
        })
    }

    /// Represents an object that [`Self::from_json`] rejects. `object` has its readable fields.
    pub(crate) fn new_undecodable(object: &Value, api_version: &str, kind: &str) -> Self {
        let metadata = RawLiveMetadata {
            name: object.name().into(),
            namespace: object.namespace().into(),
            uid: object.get_metadata_field("uid"),
            resource_version: object.get_metadata_field("resourceVersion"),
            ..RawLiveMetadata::default()
        };
        let mut live = Self::from_metadata(metadata, api_version, kind, &NoCache);
        if let Some(ownership) = Arc::get_mut(&mut live.ownership) {
            ownership.is_undecodable = true;
        }
        live
    }

    fn from_metadata(
        metadata: RawLiveMetadata<'_>,
        api_version: &str,
        kind: &str,
        cache: &impl DecodeCache,
    ) -> Self {
        let entries = metadata.managed_fields.unwrap_or_default();
        let fields = entries
            .iter()
            .find(|entry| is_hub_apply(&entry.manager, entry.operation, entry.subresource))
            .and_then(|entry| entry.fields)
            .map_or("{}", RawValue::get);
        let annotations = metadata.annotations;
        // The digest covers these, which are all inputs of `build_metadata`.
        let inputs = (
            [api_version, kind, &metadata.namespace, &metadata.name],
            [&*annotations.hash, &annotations.binding, &annotations.write],
            compute_local_digest(fields),
            entries
                .iter()
                .any(|entry| is_autoscaler(&entry.manager, entry.subresource)),
            (annotations.pull_secrets.or(annotations.retained_replicas)).is_some(),
            metadata.deletion_timestamp.map(|_| &metadata.finalizers),
        );
        let build_metadata = || {
            let (
                [api_version, kind, namespace, name],
                [hash, binding, write],
                field_set_digest,
                is_autoscaled,
                has_retained_values,
                finalizers,
            ) = inputs;
            let ownership = OwnershipMetadata {
                manifest_hash: hash.into(),
                binding_version: BindingVersion::from_annotation(binding),
                write_stamp: WriteStamp::from_annotation(write),
                field_set_digest,
                is_autoscaled,
                has_retained_values,
                owns_cluster_ip: kind == "Service" && fields.contains(r#""f:clusterIP""#),
                pending_finalizers: finalizers.map(|finalizers| finalizers.as_slice().into()),
                is_undecodable: false,
                field_set: OwnedFieldSet {
                    json: Mutex::new(fields.into()),
                    covers_manifest: OnceLock::new(),
                },
            };
            (
                ObjectKey::new(api_version, kind, namespace, name),
                Arc::new(ownership),
            )
        };
        let (key, ownership) =
            cache.get_or_build_metadata(compute_local_digest(inputs), build_metadata);
        Self {
            key,
            uid: metadata.uid.into(),
            resource_version: metadata.resource_version.parse().unwrap_or_default(),
            ownership,
            observed_status: None,
        }
    }

    /// Whether the object is a Job that has completed or failed.
    pub(crate) fn is_finished(&self) -> bool {
        (self.observed_status.as_ref()).is_some_and(|status| status.is_finished)
    }

    /// Whether `other` is the same object, and was applied from the same manifest.
    pub(crate) fn is_same_revision(&self, other: &Self) -> bool {
        self.uid == other.uid && self.ownership.manifest_hash == other.ownership.manifest_hash
    }
}

impl RawObjectSummary<'_> {
    fn list_spec_fields(&self) -> [(&'static str, Option<&str>); 3] {
        [
            ("replicas", self.spec.replicas),
            ("type", self.spec.r#type),
            ("updateStrategy", self.spec.update_strategy),
        ]
        .map(|(name, value)| (name, value.map(RawValue::get)))
    }

    /// A digest of `kind` and of the result of [`Self::parse_fields`].
    fn compute_status_digest(&self, kind: &str) -> NonZeroU64 {
        let spec = self.list_spec_fields().map(|(_, json)| json);
        let status = self.status.map(RawValue::get);
        compute_local_digest((kind, self.metadata.generation, spec, status))
    }

    fn parse_fields(&self) -> serde_json::Result<Map<String, Value>> {
        let mut spec = Map::new();
        for (name, json) in self.list_spec_fields() {
            if let Some(json) = json {
                spec.insert(name.into(), serde_json::from_str(json)?);
            }
        }
        let status = serde_json::from_str(self.status.map_or("null", RawValue::get))?;
        Ok(Map::from_iter([
            (
                "metadata".into(),
                json!({"generation": self.metadata.generation}),
            ),
            ("spec".into(), spec.into()),
            ("status".into(), status),
        ]))
    }
}

/// Whether the status of `kind` depends only on the fields of [`RawObjectSummary`].
fn has_summary_status(api_version: &str, kind: &str, interpreters: &InterpreterRegistry) -> bool {
    let has_hook = |hook| {
        let customization = interpreters.find_customization_name(api_version, kind, hook);
        customization.is_some()
    };
    matches!(
        (get_api_group(api_version), kind),
        ("apps", "Deployment" | "DaemonSet" | "ReplicaSet") | ("", "Service")
    ) && !has_hook(InterpreterHook::InterpretHealth)
        && !has_hook(InterpreterHook::AggregateStatus)
}

/// The field sets dominate the parse time, and no status rule reads them.
fn parse_without_managed_fields(
    json: &str,
    metadata: &RawLiveMetadata<'_>,
) -> serde_json::Result<Map<String, Value>> {
    let mut trimmed_json = String::with_capacity(json.len());
    let mut offset = 0;
    let entries = metadata.managed_fields.iter().flatten();
    for field_set in entries.filter_map(|entry| entry.fields).map(RawValue::get) {
        let start = field_set.as_ptr().addr() - json.as_ptr().addr();
        trimmed_json.push_str(&json[offset..start]);
        trimmed_json.push('0');
        offset = start + field_set.len();
    }
    trimmed_json.push_str(&json[offset..]);
    let mut fields: Map<String, Value> = serde_json::from_str(&trimmed_json)?;
    if let Some(entries) = fields
        .get_mut("metadata")
        .and_then(|metadata| metadata.get_mut("managedFields"))
    {
        *entries = Value::Array(Vec::new());
    }
    Ok(fields)
}

impl OwnershipMetadata {
    /// Whether the object was last applied from `manifest`, and the hub still owns all its fields.
    /// The members that share this value compare the field set once, which also frees it.
    pub(crate) fn covers_manifest(&self, manifest: &HashedManifest) -> bool {
        let compare_fields = || {
            let json = self.field_set.json.lock();
            let json = std::mem::take(&mut *json.unwrap_or_else(PoisonError::into_inner));
            serde_json::from_str(&json)
                .is_ok_and(|fields| has_all_fields(&fields, &manifest.rendered.parse_object()))
        };
        *self.manifest_hash == *manifest.hash
            && *self.field_set.covers_manifest.get_or_init(compare_fields)
    }

    /// Whether the last apply had the manifest `hash`, and [`Self::is_covered_by`] holds.
    pub(crate) fn is_applied_from(&self, hash: &str, binding_version: &BindingVersion) -> bool {
        *self.manifest_hash == *hash && self.is_covered_by(binding_version)
    }

    /// Whether `binding_version` includes the version under which the object was last applied.
    pub(crate) fn is_covered_by(&self, binding_version: &BindingVersion) -> bool {
        self.binding_version
            .as_ref()
            .is_some_and(|applied_version| binding_version.includes_version(applied_version))
    }
}

/// Whether an entry of `managedFields` records the hub's applies.
pub(super) fn is_hub_apply(manager: &str, operation: &str, subresource: &str) -> bool {
    manager == labels::FIELD_MANAGER && operation == "Apply" && subresource.is_empty()
}

/// Whether the `managedFields` entry is an autoscaler's. `kubectl scale` also writes the scale
/// subresource, but counts as drift.
fn is_autoscaler(manager: &str, subresource: &str) -> bool {
    subresource == "scale" && !manager.starts_with("kubectl")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::health::ResourceHealth;

    fn decode_object(object: &Value) -> LiveObject {
        let [api_version, kind] = ["apiVersion", "kind"].map(|name| object[name].as_str().unwrap());
        let interpreters = InterpreterRegistry::default();
        LiveObject::from_json(&object.to_string(), api_version, kind, Some(&interpreters)).unwrap()
    }

    #[test]
    fn observed_status_equals_status_of_fully_parsed_object() {
        let specs = [
            json!({}),
            json!({"replicas": 2, "template": {"spec": {}}}),
            json!({"replicas": 3, "paused": true, "minReadySeconds": 5}),
            json!({"updateStrategy": {"type": "OnDelete"}}),
            json!({"type": "LoadBalancer"}),
        ];
        let stalled = json!([{"type": "Progressing", "reason": "ProgressDeadlineExceeded"}]);
        let statuses = [
            json!({}),
            json!({"observedGeneration": 1, "availableReplicas": 2, "conditions": stalled}),
            json!({"observedGeneration": 2, "updatedReplicas": 2, "availableReplicas": 2}),
            json!({"observedGeneration": 2, "desiredNumberScheduled": 1, "numberAvailable": 1}),
            json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}),
        ];
        let entry = json!({"manager": "pennant", "operation": "Apply", "fieldsV1": {"f:spec": {}}});
        for (api_version, kind) in [
            ("apps/v1", "Deployment"),
            ("apps/v1", "DaemonSet"),
            ("apps/v1", "ReplicaSet"),
            ("apps/v1", "StatefulSet"),
            ("v1", "Service"),
            ("example.com/v1", "Widget"),
        ] {
            for spec in &specs {
                for status in &statuses {
                    let object = json!({
                        "apiVersion": api_version,
                        "kind": kind,
                        "metadata": {"name": "a", "generation": 2, "managedFields": [entry, entry]},
                        "spec": spec,
                        "status": status,
                    });
                    assert_eq!(
                        decode_object(&object).observed_status.as_deref(),
                        Some(&InterpreterRegistry::default().observe_status(&object)),
                        "{object}"
                    );
                }
            }
        }
    }

    #[test]
    fn deeply_nested_object_is_decoded_with_unknown_health() {
        let nested = (0..200).fold(json!(1), |value, _| json!([value]));
        for (api_version, kind) in [("example.com/v1", "Widget"), ("apps/v1", "Deployment")] {
            let live = decode_object(&json!({
                "apiVersion": api_version,
                "kind": kind,
                "metadata": {"name": "deep", "resourceVersion": "7"},
                "status": {"value": nested},
            }));
            assert_eq!((live.key.name(), live.resource_version), ("deep", 7));
            let status = live.observed_status.unwrap();
            assert_eq!(status.health, ResourceHealth::Unknown);
            assert!(status.health_error.as_ref().unwrap().contains("nested"));
        }
    }
}
