//! A resource template: a user's object on the hub, stored compactly between plans.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use ring::hmac;
use serde_json::{Map, Value};

use super::eligibility::{ExclusionReason, find_source_version};
use crate::api;
use crate::api::binding::TemplateEdit;
use crate::api::labels;
use crate::api::object::{ObjectExt, ObjectKey, SelectorTarget, as_items, compute_digest};
use crate::propagation::interpreter;

/// A user's object, without the fields that change without an edit.
#[derive(Clone, Debug)]
pub struct ResourceTemplate {
    /// The object's kind, namespace and name.
    pub key: ObjectKey,
    /// The `apiVersion` in which the object was read.
    pub(crate) api_version: String,
    /// `metadata.uid`; empty offline.
    pub(crate) uid: String,
    /// `metadata.resourceVersion`; 0 offline.
    pub(crate) resource_version: u64,
    generation: i64,
    /// `metadata.creationTimestamp` in Unix seconds; 0 offline.
    created_at_seconds: u32,
    /// The latest time in `managedFields` of a manager of propagated fields, in Unix seconds.
    modified_at_seconds: u32,
    /// The manager of that entry; `None` if several managers wrote in that second.
    last_manager: Option<Arc<str>>,
    /// Whether `metadata.deletionTimestamp` is set.
    pub(crate) is_deleting: bool,
    /// Whether the object is deleted with `--cascade=orphan`, which must not stop its pods.
    pub(crate) has_orphan_finalizer: bool,
    /// Whether the object is a completed or failed Job.
    pub(crate) is_finished_job: bool,
    /// Whether `spec.replicas` was set by the API server's defaulting.
    pub(crate) has_default_replicas: bool,
    /// Whether a FederatedHPA or a CronFederatedHPA has set the replica count.
    pub(crate) is_autoscaled: bool,
    /// The fields that are known not to be defaults.
    pub(crate) provenance: interpreter::FieldProvenance,
    /// Whether the hub's own kube-controller-manager runs the workload.
    pub(crate) is_run_by_hub: bool,
    /// Whether data-bearing member objects may be deleted.
    pub(crate) allows_data_deletion: bool,
    /// The exclusion that follows from the object alone.
    pub(crate) exclusion: Option<ExclusionReason>,
    /// The `apiVersion` in which the object was written, if it differs from `api_version`.
    pub(crate) source_version: Option<Box<str>>,
    labels: Map<String, Value>,
    // Serialized JSON takes a tenth of the memory of a parsed `Value`.
    json: Arc<str>,
    status_json: Box<str>,
}

/// Where the hub has a template's previous edit from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EditSource {
    /// This process's last dispatch, so no later edit has reached a member.
    Dispatch,
    /// The binding's status, which can lag behind the members.
    Binding,
}

impl ResourceTemplate {
    /// Builds a template from `object`, which is from a hub or a file.
    pub fn new(mut object: Value) -> Self {
        interpreter::inert::restore_original_object(&mut object);
        let is_finished_job = interpreter::is_finished_job(&object);
        let has_default_replicas = interpreter::is_replica_count_defaulted(&object);
        let resource_version = object.resource_version();
        let created_at_seconds = parse_unix_seconds(&object["metadata"]["creationTimestamp"]);
        let modified_at_seconds = (object.iter_managed_fields())
            .filter(|entry| owns_propagated_fields(entry))
            .map(|entry| parse_unix_seconds(&entry["time"]))
            .fold(created_at_seconds, u32::max);
        let last_manager = find_last_manager(&object);
        let exclusion = ExclusionReason::from_object(&object);
        let source_version = find_source_version(&object);
        let has_pod_template =
            !object["spec"]["template"].is_null() || !object["spec"]["jobTemplate"].is_null();
        let is_run_by_hub = has_pod_template
            && object.iter_managed_fields().any(|entry| {
                entry["subresource"] == "status" && entry["manager"] == "kube-controller-manager"
            });
        let is_autoscaled = object
            .iter_managed_fields()
            .any(|entry| entry["manager"] == api::autoscaling::AUTOSCALER_FIELD_MANAGER);
        let has_assigned_fields = interpreter::has_assigned_fields(&object);
        let provenance = interpreter::FieldProvenance::from_object(&object);

        let status = object
            .as_object_mut()
            .and_then(|object| object.remove("status"))
            .unwrap_or_default();
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("resourceVersion");
            match metadata
                .get_mut("managedFields")
                .and_then(Value::as_array_mut)
            {
                Some(entries) if has_assigned_fields => {
                    entries.retain(|entry| entry["subresource"].is_null())
                }
                _ => _ = metadata.remove("managedFields"),
            }
        }
        crate::api::secret::merge_string_data(&mut object);
        Self {
            key: object.to_key(),
            api_version: object.api_version().to_owned(),
            uid: object.get_metadata_field("uid").to_owned(),
            resource_version,
            generation: object.generation(),
            created_at_seconds,
            modified_at_seconds,
            last_manager,
            is_deleting: object.is_deleting(),
            has_orphan_finalizer: as_items(&object["metadata"]["finalizers"])
                .iter()
                .any(|finalizer| finalizer == "orphan"),
            is_finished_job,
            has_default_replicas,
            is_autoscaled,
            provenance,
            is_run_by_hub,
            allows_data_deletion: object.get_annotation(labels::DELETE) == Some("always"),
            exclusion,
            source_version,
            labels: object.labels().clone(),
            json: serde_json::to_string(&object).unwrap_or_default().into(),
            status_json: status.to_string().into(),
        }
    }

    /// Parses the object, which has no status.
    pub fn parse_object(&self) -> Value {
        serde_json::from_str(&self.json).unwrap_or_default()
    }

    /// The serialized object, which has no status.
    pub(crate) fn json(&self) -> &Arc<str> {
        &self.json
    }

    /// Shares the JSON of `cached` if it is equal. Manifests borrow from that allocation, so a
    /// second one would double the memory of a large template.
    pub(crate) fn share_json_with(&mut self, cached: &Self) {
        if self.json == cached.json {
            self.json = cached.json.clone();
        }
    }

    /// The earlier version of this template whose [`Self::json`] was `json`.
    pub(super) fn with_stored_json(&self, json: &str) -> Self {
        let earlier = Self::new(serde_json::from_str(json).unwrap_or_default());
        // These fields derive from `managedFields`, which `json` may lack.
        Self {
            has_default_replicas: self.has_default_replicas,
            provenance: self.provenance.clone(),
            ..earlier
        }
    }

    /// Parses the object's status. Null if it has none.
    pub(crate) fn parse_status(&self) -> Value {
        serde_json::from_str(&self.status_json).unwrap_or_default()
    }

    /// The fields that a resource selector matches.
    pub(crate) fn as_selector_target(&self) -> SelectorTarget<'_> {
        SelectorTarget {
            api_version: &self.api_version,
            kind: self.key.kind(),
            namespace: self.key.namespace(),
            name: self.key.name(),
            labels: &self.labels,
        }
    }

    /// Whether `other` has the same plan inputs.
    pub(crate) fn has_same_content(&self, other: &Self) -> bool {
        (&self.json, self.is_finished_job, self.has_default_replicas, self.is_run_by_hub)
            == (&other.json, other.is_finished_job, other.has_default_replicas, other.is_run_by_hub)
            && (self.exclusion, &self.source_version) == (other.exclusion, &other.source_version)
            && self.provenance == other.provenance
// A Secret's fingerprint hashes its resourceVersion instead of its data.
            && (self.resource_version == other.resource_version || !api::SECRET.matches_key(&self.key))
    }

    /// A value that changes with each edit. For a Secret it is the resourceVersion, not a data
    /// hash.
    pub(crate) fn compute_content_hash(&self) -> String {
        if api::SECRET.matches_key(&self.key) {
            self.resource_version.to_string()
        } else {
            compute_digest(&*self.json)
        }
    }

    /// Identifies the last edit of this version's propagated fields. A later edit than `previous` is
    /// dated after `newer_write_at`, which ends that suspension.
    pub(crate) fn identify_edit(
        &self,
        previous: Option<(&TemplateEdit, EditSource)>,
        newer_write_at: Option<Timestamp>,
        hash_key: &hmac::Key,
    ) -> TemplateEdit {
        let object_hash = compute_keyed_digest(hash_key, &self.json);
        let same_object = previous.filter(|(previous, _)| previous.object_hash == object_hash);
        let mut edit = TemplateEdit {
            hash: same_object.map_or_else(
                || self.compute_propagated_hash(hash_key),
                |(previous, _)| previous.hash.clone(),
            ),
            object_hash,
            observed_version: if self.has_status() {
                0
            } else {
                self.resource_version
            },
            generation: self.generation,
            resource_version: self.resource_version,
            time: convert_unix_seconds(self.modified_at_seconds),
        };
        let Some((previous, source)) = previous else {
            return edit;
        };
        let is_modified_later = edit.time > previous.time;
        edit.time = edit.time.max(previous.time);
        if self.resource_version <= previous.resource_version {
            return edit;
        }
        if edit.hash != previous.hash {
            let earlier_time = newer_write_at.unwrap_or_default().max(previous.time);
            let later_time = earlier_time.checked_add(SignedDuration::from_millis(1));
            edit.time = edit.time.max(later_time.unwrap_or(earlier_time));
            return edit;
        }
        // An edit may have reached a member and been undone before the binding recorded it. The
        // hub must then not appear older than that member.
        let has_unexplained_write = if same_object.is_some() {
            edit.observed_version != previous.observed_version
        } else {
            is_modified_later || edit.generation != previous.generation
        };
        if !(has_unexplained_write && source == EditSource::Binding && newer_write_at.is_none()) {
            edit.resource_version = previous.resource_version;
        }
        edit.time = previous.time;
        edit
    }

    fn compute_propagated_hash(&self, hash_key: &hmac::Key) -> String {
        let template = self.parse_object();
        let mut object = template.clone();
        interpreter::sanitize_manifest(&mut object, &template);
        compute_keyed_digest(hash_key, &format!("{}/{object}", self.uid))
    }

    /// Whether undoing `edit`, this version's, could restore the `stored` edit's hash. A restarted
    /// hub would take both edits for status writes.
    pub(crate) fn is_edit_revertible(&self, edit: &TemplateEdit, stored: &TemplateEdit) -> bool {
        self.has_status()
            && edit.generation == stored.generation
            && edit.resource_version != stored.resource_version
    }

    fn has_status(&self) -> bool {
        &*self.status_json != "null"
    }

    /// The field manager that last wrote propagated fields, and the time of that write.
    pub(crate) fn get_last_edit(&self) -> Option<(Arc<str>, Timestamp)> {
        Some((
            self.last_manager.clone()?,
            convert_unix_seconds(self.modified_at_seconds),
        ))
    }

    /// `metadata.creationTimestamp`.
    pub(crate) fn get_creation_time(&self) -> Timestamp {
        convert_unix_seconds(self.created_at_seconds)
    }

    /// Whether some policy can propagate the template.
    pub(crate) fn is_eligible(&self) -> bool {
        self.exclusion
            .is_none_or(ExclusionReason::is_selectable_by_name)
    }

    /// Whether the template needs no policy: a Namespace goes to every member, and a quota to those
    /// that it names.
    pub(crate) fn is_auto_propagated(&self) -> bool {
        (api::NAMESPACE.matches_key(&self.key)
            || api::quota::FEDERATED_QUOTA.matches_key(&self.key))
            && self
                .labels
                .get(labels::SKIP_AUTO_PROPAGATION)
                .is_none_or(|skip| skip != "true")
            && self.is_eligible()
    }
}

fn find_last_manager(object: &Value) -> Option<Arc<str>> {
    // The times are in UTC, so their text sorts chronologically.
    let iter_writes = || {
        let entries = object
            .iter_managed_fields()
            .filter(|entry| owns_propagated_fields(entry));
        entries.filter_map(|entry| entry["time"].as_str().zip(entry["manager"].as_str()))
    };
    let (last_time, last_manager) = iter_writes().max()?;
    let is_unique =
        iter_writes().all(|(time, manager)| time != last_time || manager == last_manager);
    is_unique.then(|| last_manager.into())
}

/// False for the `managedFields` entry of a status, or of finalizers and owner references alone.
fn owns_propagated_fields(entry: &Value) -> bool {
    let has_only_keys = |fields: &Value, keys: &[&str]| {
        (fields.as_object()).is_some_and(|fields| fields.keys().all(|key| keys.contains(&&**key)))
    };
    let fields = &entry["fieldsV1"];
    let is_metadata_only = has_only_keys(fields, &["f:metadata"])
        && has_only_keys(
            &fields["f:metadata"],
            &["f:finalizers", "f:ownerReferences"],
        );
    entry["subresource"] != "status" && !is_metadata_only
}

/// Discloses nothing about a Secret's data.
fn compute_keyed_digest(hash_key: &hmac::Key, text: &str) -> String {
    compute_digest(hmac::sign(hash_key, text.as_bytes()))
}

/// 0 if `time` is not a timestamp between 1970 and 2106.
fn parse_unix_seconds(time: &Value) -> u32 {
    let timestamp = time
        .as_str()
        .and_then(|text| text.parse::<Timestamp>().ok());
    timestamp.map_or(0, |timestamp| timestamp.as_second().try_into().unwrap_or(0))
}

fn convert_unix_seconds(seconds: u32) -> Timestamp {
    Timestamp::from_second(seconds.into()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::EditSource::{Binding, Dispatch};
    use super::*;

    fn build_service(port: u16, resource_version: u64, second: u8) -> ResourceTemplate {
        let time = format!("2027-01-01T00:00:{second:02}Z");
        let status_entry = json!({"subresource": "status", "time": "2028-01-01T00:00:00Z"});
        ResourceTemplate::new(json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {
                "name": "web",
                "resourceVersion": resource_version.to_string(),
                "managedFields": [{"time": time}, status_entry],
            },
            "spec": {"ports": [{"port": port}]},
            "status": {"loadBalancer": {}},
        }))
    }

    fn identify_edit(
        template: &ResourceTemplate,
        previous: Option<(&TemplateEdit, EditSource)>,
        newer_write_at: Option<Timestamp>,
    ) -> TemplateEdit {
        let hash_key = hmac::Key::new(hmac::HMAC_SHA256, b"key");
        template.identify_edit(previous, newer_write_at, &hash_key)
    }

    fn build_secret(resource_version: u64, mut metadata: Value) -> ResourceTemplate {
        metadata["name"] = "token".into();
        metadata["resourceVersion"] = resource_version.to_string().into();
        ResourceTemplate::new(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}))
    }

    #[test]
    fn status_write_is_not_identified_as_edit() {
        let edit = identify_edit(&build_service(80, 10, 5), None, None);
        assert_eq!(edit.time.to_string(), "2027-01-01T00:00:05Z");
        let previous = Some((&edit, Binding));
        assert_eq!(
            identify_edit(&build_service(80, 99, 5), previous, None),
            edit
        );
    }

    #[test]
    fn write_of_unpropagated_metadata_is_not_identified_as_edit() {
        let first = identify_edit(&build_secret(10, json!({})), None, None);
        let finalizer_entry = json!({
            "time": "2027-01-01T00:00:00Z",
            "fieldsV1": {"f:metadata": {"f:finalizers": {}}},
        });
        let suspension = Some(Timestamp::UNIX_EPOCH);
        for metadata in [
            json!({"finalizers": ["example.com/hold"], "managedFields": [finalizer_entry]}),
            json!({"ownerReferences": [{"kind": "Widget", "name": "owner"}]}),
            json!({"annotations": {labels::LAST_APPLIED: "{}"}}),
        ] {
            let template = build_secret(99, metadata);
            for (source, newer_write_at) in
                [(Dispatch, None), (Binding, None), (Binding, suspension)]
            {
                let edit = identify_edit(&template, Some((&first, source)), newer_write_at);
                assert_eq!((edit.time, edit.resource_version), (first.time, 10));
                assert_eq!(identify_edit(&template, Some((&edit, Binding)), None), edit);
            }
        }
    }

    #[test]
    fn unchanged_template_with_new_version_is_edit_only_if_one_may_have_been_undone() {
        let first = identify_edit(&build_secret(10, json!({})), None, None);
        for (source, newer_write_at, expected_version) in [
            (Binding, None, 99),
            (Binding, Some(Timestamp::UNIX_EPOCH), 10),
            (Dispatch, None, 10),
        ] {
            let previous = Some((&first, source));
            let edit = identify_edit(&build_secret(99, json!({})), previous, newer_write_at);
            assert_eq!(edit.resource_version, expected_version);
        }
    }

    #[test]
    fn edit_is_dated_after_previous_edit_and_newer_write_despite_clock_step() {
        let first = identify_edit(&build_service(80, 10, 5), None, None);
        let second = identify_edit(&build_service(81, 11, 0), Some((&first, Dispatch)), None);
        assert!(second.time > first.time && second.resource_version == 11);
        let newer_write_at = "2027-06-01T00:00:00Z".parse().ok();
        let previous = Some((&second, Dispatch));
        let third = identify_edit(&build_service(82, 12, 0), previous, newer_write_at);
        assert!(Some(third.time) > newer_write_at);
    }

    #[test]
    fn restored_version_is_not_dated_after_lost_edit() {
        let lost = identify_edit(&build_service(81, 20, 9), None, None);
        let restored = identify_edit(&build_service(80, 10, 5), Some((&lost, Dispatch)), None);
        assert_eq!((restored.time, restored.resource_version), (lost.time, 10));
    }
}
