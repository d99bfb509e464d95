//! Health and reflected status of member objects.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// The health of a member object.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
pub enum ResourceHealth {
    /// The object is ready.
    Healthy,
    /// The object has failed or is not ready yet.
    Unhealthy,
    /// The hub cannot determine the object's health.
    #[default]
    Unknown,
}

crate::api::impl_display_as_serialized!(ResourceHealth);

impl From<bool> for ResourceHealth {
    fn from(is_healthy: bool) -> Self {
        if is_healthy {
            Self::Healthy
        } else {
            Self::Unhealthy
        }
    }
}

/// The health and reflected status that the hub caches for a member object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct ObservedStatus {
    /// The object's health.
    pub(crate) health: ResourceHealth,
    /// Whether the object's controller, if it has one, has observed the current generation.
    pub(crate) is_generation_observed: bool,
    /// Whether the object is a Job that has completed or failed.
    pub(crate) is_finished: bool,
    /// The status fields that aggregation needs.
    pub(crate) status: Option<Value>,
    /// The reason for an unknown `health`: a Lua hook failed, or no controller wrote a status.
    pub(crate) health_error: Option<String>,
}

impl ObservedStatus {
    /// The status of an object whose kind has no status, which is healthy if it exists.
    pub(crate) fn new_without_status() -> Self {
        Self::new(ResourceHealth::Healthy, None)
    }

    /// The status of an unfinished object whose current generation is observed.
    pub(crate) fn new(health: ResourceHealth, status: Option<Value>) -> Self {
        Self {
            health,
            is_generation_observed: true,
            is_finished: false,
            status,
            health_error: None,
        }
    }
}

/// One target cluster's input to status aggregation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AggregatedStatusItem<'a> {
    /// The Cluster's name.
    pub(crate) cluster: &'a str,
    /// Whether scheduling succeeded, and the cluster is reachable and has the latest rendered
    /// manifest.
    pub(crate) is_current: bool,
    /// `None` if the cluster is unreachable or the object does not exist on it.
    pub(crate) observed_status: Option<&'a ObservedStatus>,
}

impl<'a> AggregatedStatusItem<'a> {
    /// Whether the member's controller has observed the latest rendered manifest.
    pub(crate) fn is_generation_observed(&self) -> bool {
        self.is_current
            && self
                .observed_status
                .is_some_and(|observed| observed.is_generation_observed)
    }

    /// Whether the object is healthy at the latest rendered manifest.
    pub(crate) fn is_ready(&self) -> bool {
        self.is_generation_observed()
            && self
                .observed_status
                .is_some_and(|observed| observed.health == ResourceHealth::Healthy)
    }

    /// The reflected status, or null if there is none.
    pub(crate) fn get_status(&self) -> &'a Value {
        self.observed_status
            .and_then(|observed| observed.status.as_ref())
            .unwrap_or(&Value::Null)
    }
}
