//! WorkloadRebalancer: reschedules the listed templates once, as `pennant rebalance` does.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::object::ObjectKey;
use super::{FieldError, KnownResource, ValidationErrors, decode_field_strictly, is_default};

/// Reschedules templates.
pub(crate) const REBALANCER: KnownResource = KnownResource::new_cluster_scoped(
    "apps.karmada.io/v1alpha1",
    "WorkloadRebalancer",
    "workloadrebalancers",
);

/// The templates to reschedule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RebalancerSpec {
    /// Each is rescheduled once, when it is added.
    #[schemars(length(min = 1))]
    pub(crate) workloads: Vec<WorkloadRef>,
    /// Deletes this object that long after `status.finishTime`.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 0))]
    pub(crate) ttl_seconds_after_finished: Option<i32>,
}

/// A template.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WorkloadRef {
    /// The API group and version.
    pub(crate) api_version: String,
    /// The kind.
    pub(crate) kind: String,
    /// The name.
    pub(crate) name: String,
    /// Empty for a cluster-scoped template.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) namespace: String,
}

impl WorkloadRef {
    pub(crate) fn to_key(&self) -> ObjectKey {
        ObjectKey::new(&self.api_version, &self.kind, &self.namespace, &self.name)
    }
}

impl RebalancerSpec {
    /// Decodes and validates the spec of a WorkloadRebalancer.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let spec: Self = decode_field_strictly(object, "spec")?;
        if spec.workloads.is_empty() {
            return Err(FieldError::new("spec.workloads", "requires at least one workload").into());
        }
        if spec
            .ttl_seconds_after_finished
            .is_some_and(i32::is_negative)
        {
            return Err(
                FieldError::new("spec.ttlSecondsAfterFinished", "must not be negative").into(),
            );
        }
        Ok(spec)
    }
}

/// The result for each template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RebalancerStatus {
    /// One item for each workload that has a result.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) observed_workloads: Vec<ObservedWorkload>,
    /// The generation of the spec that the results are for.
    pub(crate) observed_generation: i64,
    /// The time at which every workload had a result.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) finish_time: Option<Timestamp>,
}

/// The result for one template.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ObservedWorkload {
    /// The template.
    pub(crate) workload: WorkloadRef,
    /// Successful means that the rescheduling was requested. The binding has its outcome.
    pub(crate) result: RebalanceResult,
    /// The cause of a failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) reason: String,
}

/// Whether a rescheduling was requested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum RebalanceResult {
    Successful,
    Failed,
}
