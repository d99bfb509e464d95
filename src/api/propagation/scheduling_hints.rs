//! The fields of a propagation policy that relate a template to other templates, or to its own past.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::{KnownResource, is_default};

/// Kubernetes' PriorityClass.
pub(crate) const PRIORITY_CLASS: KnownResource =
    KnownResource::new_cluster_scoped("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses");

/// The order in which waiting templates get capacity or quota that becomes free.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SchedulePriority {
    /// The kind of the class.
    pub(crate) priority_class_source: PriorityClassSource,
    /// A PriorityClass on the hub. One that does not exist has the value 0.
    #[schemars(length(min = 1))]
    pub(crate) priority_class_name: String,
}

/// The kind of a priority class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum PriorityClassSource {
    /// Kubernetes' PriorityClass.
    KubePriorityClass,
}

/// Places a template with, or apart from, the others of its group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WorkloadAffinity {
    /// Selects only clusters that the group already uses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) affinity: Option<WorkloadGroup>,
    /// Selects only clusters that the group does not use.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) anti_affinity: Option<WorkloadGroup>,
}

/// The templates of one namespace that have the same value of a label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WorkloadGroup {
    /// The label's key.
    pub(crate) group_by_label_key: String,
}

/// Status fields that a failover copies to labels of the new member object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct StatePreservation {
    /// One rule for each label.
    #[schemars(length(max = 32))]
    pub(crate) rules: Vec<PreservationRule>,
}

/// One status field and its label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PreservationRule {
    /// The label's key.
    pub(crate) alias_label_name: String,
    /// A path of fields and indices below `status`, such as `{.jobStatus.jobId}`.
    pub(crate) json_path: String,
}

impl PreservationRule {
    /// `json_path` as a JSON Pointer. `None` if it has anything but fields and indices.
    pub(crate) fn to_pointer(&self) -> Option<String> {
        let path = self
            .json_path
            .trim()
            .strip_prefix('{')?
            .strip_suffix('}')?
            .trim();
        let pointer = path
            .trim_start_matches('$')
            .replace(['.', '['], "/")
            .replace(']', "");
        let is_name = |name: &str| {
            !name.is_empty()
                && name
                    .chars()
                    .all(|c| c.is_alphanumeric() || "_-".contains(c))
        };
        pointer
            .strip_prefix('/')?
            .split('/')
            .all(is_name)
            .then_some(pointer)
    }
}
