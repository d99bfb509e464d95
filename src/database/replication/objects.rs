//! The fields that the operator reads from objects on a member.
//!
//! These types are never serialized, so they can omit all other fields.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;

use crate::api::object::ObjectExt;
use crate::api::{self, DecodeError, KnownResource};
use crate::database::render::backup::VOLUME_SNAPSHOT;

/// Decodes `object` as one of the types of this module.
pub(crate) fn decode_observed_object<T: DeserializeOwned>(
    object: &Value,
) -> Result<T, DecodeError> {
    T::deserialize(object).map_err(|error| DecodeError::new(object.to_key(), "the fields", &error))
}

/// Decodes each of `objects`, and fails at the first error.
pub(crate) fn decode_observed_objects<T: DeserializeOwned>(
    objects: &[Value],
) -> Result<Vec<T>, DecodeError> {
    objects.iter().map(decode_observed_object).collect()
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedMetadata {
    pub(crate) name: String,
    pub(crate) namespace: String,
    pub(crate) uid: String,
    pub(crate) resource_version: String,
    pub(crate) generation: i64,
    pub(crate) creation_timestamp: Option<Timestamp>,
    pub(crate) deletion_timestamp: Option<Timestamp>,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) annotations: BTreeMap<String, String>,
    pub(crate) owner_references: Vec<ObservedOwner>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedOwner {
    pub(crate) name: String,
    pub(crate) uid: String,
}

/// The typed counterpart of [`ObjectExt`].
pub(crate) trait ObservedObject {
    fn metadata(&self) -> &ObservedMetadata;

    fn name(&self) -> &str {
        &self.metadata().name
    }

    fn get_label(&self, key: &str) -> Option<&str> {
        self.metadata().labels.get(key).map(String::as_str)
    }

    fn get_annotation(&self, key: &str) -> Option<&str> {
        self.metadata().annotations.get(key).map(String::as_str)
    }

    fn is_deleting(&self) -> bool {
        self.metadata().deletion_timestamp.is_some()
    }
}

macro_rules! impl_observed_object {
    ($($type:ty),*) => {$(
        impl ObservedObject for $type {
            fn metadata(&self) -> &ObservedMetadata {
                &self.metadata
            }
        }
    )*};
}

impl_observed_object!(
    ObservedBackup,
    ObservedConfigMap,
    ObservedJob,
    ObservedPod,
    ObservedPodTemplate,
    ObservedPvc,
    ObservedStatefulSet
);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedCondition {
    #[serde(rename = "type")]
    type_: String,
    status: String,
    pub(crate) reason: String,
    pub(crate) message: String,
    pub(crate) last_transition_time: Option<Timestamp>,
}

impl ObservedCondition {
    /// Whether the last transition was more than `duration` before `now`.
    pub(crate) fn is_older_than(&self, duration: SignedDuration, now: Timestamp) -> bool {
        self.last_transition_time
            .is_some_and(|time| now.duration_since(time) > duration)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedStatefulSet {
    pub(crate) metadata: ObservedMetadata,
    pub(crate) spec: ObservedStatefulSetSpec,
    pub(crate) status: ObservedStatefulSetStatus,
}

impl ObservedStatefulSet {
    /// Returns the first container, which runs the database server.
    pub(crate) fn get_main_container(&self) -> Option<&ObservedContainer> {
        self.spec.template.spec.containers.first()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedStatefulSetSpec {
    pub(crate) replicas: i32,
    pub(crate) template: ObservedPodTemplate,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedStatefulSetStatus {
    pub(crate) observed_generation: Option<i64>,
    pub(crate) update_revision: Option<String>,
    pub(crate) available_replicas: i32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedPodTemplate {
    pub(crate) metadata: ObservedMetadata,
    pub(crate) spec: ObservedPodSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedPodSpec {
    pub(crate) containers: Vec<ObservedContainer>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedContainer {
    pub(crate) name: String,
    pub(crate) image: Option<String>,
    pub(crate) env: Vec<ObservedEnvVar>,
    pub(crate) ports: Vec<ObservedPort>,
    pub(crate) volume_mounts: Vec<ObservedVolumeMount>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedEnvVar {
    pub(crate) name: String,
    pub(crate) value_from: ObservedEnvSource,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedEnvSource {
    pub(crate) secret_key_ref: ObservedSecretKeyRef,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedSecretKeyRef {
    pub(crate) name: Option<String>,
    pub(crate) key: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedPort {
    pub(crate) container_port: i32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedVolumeMount {
    pub(crate) name: String,
    pub(crate) mount_path: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedPod {
    pub(crate) metadata: ObservedMetadata,
    pub(crate) status: ObservedPodStatus,
}

impl ObservedPod {
    pub(crate) fn find_ready_condition(&self) -> Option<&ObservedCondition> {
        let mut conditions = self.status.conditions.iter();
        conditions.find(|condition| condition.type_ == "Ready")
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.find_ready_condition()
            .is_some_and(|condition| condition.status == "True")
    }

    /// Returns the `PodScheduled` condition if its reason is `Unschedulable`.
    pub(crate) fn find_unschedulable_condition(&self) -> Option<&ObservedCondition> {
        let mut conditions = self.status.conditions.iter();
        conditions.find(|condition| {
            condition.type_ == "PodScheduled" && condition.reason == "Unschedulable"
        })
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedPodStatus {
    pub(crate) phase: PodPhase,
    #[serde(rename = "podIP")]
    pub(crate) pod_ip: String,
    conditions: Vec<ObservedCondition>,
    pub(crate) init_container_statuses: Vec<ObservedContainerStatus>,
    pub(crate) container_statuses: Vec<ObservedContainerStatus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
pub(crate) enum PodPhase {
    Succeeded,
    Failed,
    /// Any phase that is not terminal.
    #[default]
    #[serde(other)]
    Active,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ObservedContainerStatus {
    pub(crate) name: String,
    pub(crate) restart_count: i32,
    pub(crate) state: ObservedContainerState,
    pub(crate) last_state: ObservedContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedContainerState {
    pub(crate) waiting: ContainerStateDetails,
    pub(crate) running: ContainerStateDetails,
    pub(crate) terminated: ContainerStateDetails,
}

/// Every field is `None` for a state that the container is not in.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ContainerStateDetails {
    pub(crate) started_at: Option<Timestamp>,
    pub(crate) reason: Option<String>,
    pub(crate) message: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedJob {
    pub(crate) metadata: ObservedMetadata,
    status: ObservedJobStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ObservedJobStatus {
    conditions: Vec<ObservedCondition>,
}

pub(crate) enum JobOutcome {
    /// Contains the completion time.
    Succeeded(Timestamp),
    /// Contains the reason of the `Failed` condition.
    Failed(String),
}

impl ObservedJob {
    /// Returns `None` while the Job is running.
    pub(crate) fn get_outcome(&self) -> Option<JobOutcome> {
        let find_true_condition = |type_: &str| {
            let mut conditions = self.status.conditions.iter();
            conditions.find(|condition| condition.type_ == type_ && condition.status == "True")
        };
        if let Some(condition) = find_true_condition("Complete") {
            let completed_at = condition.last_transition_time.unwrap_or_default();
            return Some(JobOutcome::Succeeded(completed_at));
        }
        find_true_condition("Failed").map(|condition| JobOutcome::Failed(condition.reason.clone()))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedPvc {
    pub(crate) metadata: ObservedMetadata,
    spec: ObservedPvcSpec,
    status: ObservedPvcStatus,
}

impl ObservedPvc {
    pub(crate) fn is_bound(&self) -> bool {
        self.status.phase == "Bound"
    }

    /// Whether the scheduler admits only one pod that uses this PVC.
    pub(crate) fn is_exclusive_to_pod(&self) -> bool {
        let mut access_modes = self.spec.access_modes.iter();
        access_modes.any(|mode| mode == "ReadWriteOncePod")
    }

    pub(crate) fn is_block_device(&self) -> bool {
        self.spec.volume_mode == "Block"
    }

    /// A PVC that has never been bound is empty, unless it names a volume or a data source.
    pub(crate) fn may_contain_data(&self) -> bool {
        let has_source = self.spec.volume_name.is_some()
            || self.spec.data_source.is_some()
            || self.spec.data_source_ref.is_some();
        !self.is_deleting() && (self.status.phase != "Pending" || has_source)
    }

    pub(crate) fn get_requested_size(&self) -> Option<&str> {
        self.spec.resources.requests.storage.as_deref()
    }

    pub(crate) fn get_capacity(&self) -> Option<&str> {
        self.status.capacity.storage.as_deref()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ObservedPvcSpec {
    volume_name: Option<IgnoredAny>,
    data_source: Option<IgnoredAny>,
    data_source_ref: Option<IgnoredAny>,
    volume_mode: String,
    access_modes: Vec<String>,
    resources: ObservedPvcResources,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ObservedPvcResources {
    requests: StorageResourceList,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ObservedPvcStatus {
    phase: String,
    capacity: StorageResourceList,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct StorageResourceList {
    storage: Option<String>,
}

/// A PVC or a VolumeSnapshot that is part of a backup.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedBackup {
    kind: String,
    pub(crate) metadata: ObservedMetadata,
    status: ObservedSnapshotStatus,
}

impl ObservedBackup {
    pub(crate) fn is_snapshot(&self) -> bool {
        self.kind == VOLUME_SNAPSHOT.kind
    }

    pub(crate) fn get_resource(&self) -> KnownResource {
        if self.is_snapshot() {
            VOLUME_SNAPSHOT
        } else {
            api::PVC
        }
    }

    pub(crate) fn is_snapshot_ready(&self) -> bool {
        self.status.ready_to_use == Some(true)
    }

    pub(crate) fn get_snapshot_error(&self) -> Option<&str> {
        self.status.error.as_ref()?.message.as_deref()
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ObservedSnapshotStatus {
    ready_to_use: Option<bool>,
    error: Option<ObservedSnapshotError>,
}

#[derive(Clone, Debug, Deserialize)]
struct ObservedSnapshotError {
    message: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct ObservedConfigMap {
    pub(crate) metadata: ObservedMetadata,
    pub(crate) data: BTreeMap<String, String>,
}
