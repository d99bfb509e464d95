//! Status conditions, and the types and reasons that control flow depends on.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::de::value::{Error as ValueError, StrDeserializer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::impl_display_as_serialized;
use super::object::{as_items, truncate_text};
use super::removal::RemovalReason;

/// The maximum length of a status message.
pub(crate) const MAX_MESSAGE_BYTES: usize = 1024;

/// Cluster condition: the last health probe succeeded.
pub(crate) const READY: &str = "Ready";
/// Cluster condition: all of the hub's watches on the member are running.
pub(crate) const WATCHING: &str = "Watching";
/// Binding condition: target clusters were selected.
pub(crate) const SCHEDULED: &str = "Scheduled";
/// Binding condition: every target cluster has the rendered manifest.
pub(crate) const FULLY_APPLIED: &str = "FullyApplied";
/// Binding condition: every member object is applied and healthy.
pub(crate) const HEALTHY: &str = "Healthy";
/// Policy condition: the spec passed validation.
pub(crate) const VALID: &str = "Valid";
/// The reason of [`FULLY_APPLIED`] and [`HEALTHY`] while the hub cannot reconcile a template.
pub(crate) const NOT_RECONCILED: &str = "NotReconciled";

/// One aspect of an object's state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The condition type, such as Ready.
    #[serde(rename = "type")]
    pub(crate) type_: String,
    /// True, False or Unknown.
    pub(crate) status: String,
    /// A machine-readable CamelCase identifier of the cause.
    #[serde(default)]
    pub reason: String,
    /// A human-readable description of the cause.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The time at which `status` last changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_transition_time: Option<Timestamp>,
}

impl Condition {
    /// Creates a condition without a transition time; see [`set_transition_times`].
    pub(crate) fn new(
        type_: &str,
        status: impl Into<ConditionStatus>,
        reason: &str,
        message: &str,
    ) -> Self {
        Self {
            type_: type_.to_owned(),
            status: status.into().to_string(),
            reason: reason.to_owned(),
            message: truncate_text(message, MAX_MESSAGE_BYTES),
            last_transition_time: None,
        }
    }

    /// Creates a [`SCHEDULED`] condition with the status that `reason` implies.
    pub(crate) fn from_scheduled_reason(reason: ScheduledReason, message: &str) -> Self {
        let is_scheduled = matches!(
            reason,
            ScheduledReason::Success
                | ScheduledReason::Namespace
                | ScheduledReason::Required
                | ScheduledReason::JobStarted
                | ScheduledReason::NotDivided
                | ScheduledReason::PrimaryRetained
        );
        Self::new(SCHEDULED, is_scheduled, &reason.to_string(), message)
    }

    /// Creates a [`READY`] condition with the status that `reason` implies.
    pub(crate) fn from_ready_reason(reason: ReadyReason, message: &str) -> Self {
        let is_ready = reason == ReadyReason::ClusterReady;
        Self::new(READY, is_ready, &reason.to_string(), message)
    }

    /// Whether `status` is True.
    pub fn is_true(&self) -> bool {
        self.status == "True"
    }

    /// Returns `None` if `reason` is not a variant of `T`, as when a later release wrote it.
    pub(crate) fn parse_reason<T: DeserializeOwned>(&self) -> Option<T> {
        T::deserialize(StrDeserializer::<ValueError>::new(&self.reason)).ok()
    }

    /// Whether the stored reason is the serialized name of `reason`.
    pub(crate) fn has_reason(&self, reason: impl fmt::Display) -> bool {
        self.reason == reason.to_string()
    }
}

/// The status of a condition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ConditionStatus {
    True,
    False,
    Unknown,
}

impl From<bool> for ConditionStatus {
    fn from(is_true: bool) -> Self {
        if is_true { Self::True } else { Self::False }
    }
}

/// The reason of a binding's [`SCHEDULED`] condition. The serialized names are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ScheduledReason {
    /// True: the policy's placement selected the target clusters.
    Success,
    /// True: the template is a Namespace, which propagates to every member.
    Namespace,
    /// True: the template propagates to the clusters of its dependents.
    Required,
    /// True: the template is a started Job, whose replica distribution is fixed.
    JobStarted,
    /// True: the policy divides replicas, but this template's replicas are not divided.
    NotDivided,
    /// True: the placement excludes a replicated database's primary, which the message starts with.
    PrimaryRetained,
    /// No propagation policy matches the template.
    Unclaimed,
    /// The matched policy failed validation.
    InvalidPolicy,
    /// The template cannot be decoded.
    InvalidTemplate,
    /// An override policy in `dependentOverrides` does not exist.
    WaitingForOverrides,
    /// The policy is Lazy, and takes effect at the template's next update.
    Lazy,
    /// The resource interpreter returned an error.
    InterpreterFailed,
    /// The replicas cannot be assigned to the feasible clusters.
    Unschedulable,
    /// The template would exceed a FederatedResourceQuota.
    QuotaExceeded,
    /// A member does not serve the template's kind yet.
    WaitingForKind,
    /// No cluster passes the placement's filters.
    NoClusterFit,
    /// A cluster that ran part of a started Job was removed.
    ClusterRemoved,
    /// An Indexed Job was divided among clusters.
    IndexesDivided,
    /// The template is a database that is being deleted.
    Terminating,
    /// The hub does not serve the template's kind.
    NotServed,
    /// The template is deleted, and the binding only tracks its member objects.
    #[serde(untagged)]
    Removed(RemovalReason),
}

/// The reason of a Cluster's [`READY`] condition. The serialized names are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ReadyReason {
    /// True: the health probe succeeded.
    ClusterReady,
    /// The member's API server did not respond.
    ClusterNotReachable,
    /// The member's API server responded with an error.
    ClusterNotReady,
    /// The member responded with HTTP 401 or 403.
    #[serde(rename = "CredentialRefused")]
    CredentialRejected,
    /// No client can be built from the Cluster and its Secret.
    CredentialUnusable,
    /// The UID of the member's `kube-system` namespace differs from `spec.id`.
    WrongCluster,
    /// The Cluster failed validation.
    InvalidCluster,
    /// The hub's controller of this member panicked, and has not probed it since.
    ControllerRestarting,
}

impl_display_as_serialized!(ConditionStatus, ScheduledReason, ReadyReason);

/// Finds the condition whose type is `type_`.
pub(crate) fn find_condition<'a>(
    conditions: &'a [Condition],
    type_: &str,
) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.type_ == type_)
}

/// Finds the condition whose type is `type_` in an untyped `status`.
pub(crate) fn find_status_condition<'a>(status: &'a Value, type_: &str) -> Option<&'a Value> {
    as_items(&status["conditions"])
        .iter()
        .find(|condition| condition["type"] == type_)
}

/// Sets each `last_transition_time` to `now`, or to the time in `previous_conditions` if the status
/// is unchanged, so that an unchanged condition causes no write.
pub(crate) fn set_transition_times(
    conditions: &mut [Condition],
    previous_conditions: &[Condition],
    now: Timestamp,
) {
    for condition in conditions {
        condition.last_transition_time = find_condition(previous_conditions, &condition.type_)
            .filter(|previous| previous.status == condition.status)
            .and_then(|previous| previous.last_transition_time)
            .or(Some(truncate_timestamp_to_second(now)));
    }
}

/// Kubernetes stores timestamps with a precision of one second.
pub(crate) fn truncate_timestamp_to_second(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}
