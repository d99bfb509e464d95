//! The action and reason of a removal that a binding records.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The action for a member object that is no longer desired, and the reason.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub(crate) struct RemovalDecision {
    /// The action that the hub takes on the objects.
    pub(crate) action: RemovalAction,
    /// The reason that the objects are no longer desired.
    pub(crate) reason: RemovalReason,
}

/// The action for a member object that is no longer desired.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum RemovalAction {
    /// The object is deleted.
    Delete,
    /// The object is deleted after its replacement is available.
    Drain,
    /// Deletion is deferred until a rollout, a replacement or a database's data cleanup completes.
    Wait,
    /// The removal guard is counting the removals of the same change.
    #[serde(rename = "Count")]
    Evaluating,
    /// The change exceeds the removal limit, and the object is deleted after approval.
    #[serde(rename = "Braked")]
    AwaitingApproval,
    /// The object is retained, and the hub's ownership metadata is removed.
    Release,
    /// The object is retained unchanged, and listed as orphaned.
    Keep,
}

/// The reason that a member object is no longer desired.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum RemovalReason {
    /// The template was deleted.
    TemplateDeleted,
    /// The template's CustomResourceDefinition was deleted.
    #[serde(rename = "DefinitionDeleted")]
    CrdDeleted,
    /// The placement no longer selects the cluster.
    Descheduled,
    /// The matched policy was deleted, and the next matching policy does not select the cluster.
    PolicyDeleted,
    /// The binding was written under a different hub cluster UID.
    ForeignBinding,
    /// No template on the cluster depends on the object any longer.
    NoLongerRequired,
    /// An `omit` rule matches the cluster.
    Omitted,
    /// The template no longer renders the object.
    NoLongerRendered,
    /// A NoExecute taint evicted the object.
    Tainted,
    /// The object was unhealthy for longer than the policy's `tolerationSeconds`.
    Unhealthy,
    /// The database was deleted, and its termination policy applies.
    Terminated,
    /// The revision that created the object was rolled back.
    RolledBack,
}

impl RemovalReason {
    /// Whether the object fails over to another cluster.
    pub(crate) fn is_eviction(self) -> bool {
        matches!(self, Self::Tainted | Self::Unhealthy)
    }
}

super::impl_display_as_serialized!(RemovalAction, RemovalReason);
