//! The status of an Application or a ClusterApplication.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::api::binding::SyncState;
use crate::api::condition::Condition;
use crate::api::health::ResourceHealth;
use crate::api::is_default;

/// The state of an application on its target clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ApplicationStatus {
    /// The generation that this status describes.
    pub(crate) observed_generation: i64,
    /// The application's conditions.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
    /// The number of clusters in each state.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) summary: String,
    /// The parts of the chart or the policy that have no effect.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) warnings: Vec<String>,
    /// The clusters, grouped by equal status.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) clusters: Vec<ApplicationClusterStatus>,
}

/// The release on some clusters. The versions are those of the last revision that was applied in
/// full, with its hooks, and are empty before the first.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ApplicationClusterStatus {
    /// The cluster names, sorted.
    pub(crate) names: Vec<String>,
    /// The chart's version.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) chart_version: String,
    /// The chart's `appVersion`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) app_version: String,
    /// A keyed hash of the rendered objects, including the values generated for the cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) revision: String,
    /// The worst sync state among the objects and hooks.
    pub(crate) state: SyncState,
    /// The worst health among the objects.
    pub(crate) health: ResourceHealth,
    /// The cause of any state other than Applied.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) message: String,
}

impl Default for ApplicationClusterStatus {
    fn default() -> Self {
        Self {
            names: Vec::new(),
            chart_version: String::new(),
            app_version: String::new(),
            revision: String::new(),
            state: SyncState::Pending,
            health: ResourceHealth::Unknown,
            message: String::new(),
        }
    }
}
