//! The status of a policy: its match counts and its `pennant lint` findings.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::condition::Condition;
use super::is_default;

/// The match counts and lint findings of a policy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PolicyStatus {
    /// The policy generation that this status describes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) observed_generation: i64,
    /// The resourceVersion at which the hub first observed that generation.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) spec_version: String,
    /// An arbitrary value that the hub writes to confirm that its watch of this kind is current.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) sync_marker: String,
    /// The Valid and Matched conditions, and Applied for an override policy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
    /// The number of templates that a propagation policy claims, or of propagated templates that an
    /// override policy selects.
    #[serde(default)]
    pub(crate) matched_objects: usize,
    /// The number of clusters that the policy schedules a template to, or that one of its rules
    /// matches.
    #[serde(default)]
    pub(crate) matched_clusters: usize,
    /// A truncated list of findings, errors first. `pennant lint` lists all findings.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) findings: Vec<LintFinding>,
}

/// A lint error or warning.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub(crate) struct LintFinding {
    /// An error prevents an object from being propagated; a warning does not.
    pub(crate) severity: FindingSeverity,
    /// The field path, such as `spec.overrideRules[0].targetCluster`.
    pub(crate) field: String,
    /// The lint rule's identifier.
    pub(crate) code: FindingCode,
    /// A description of the finding. It never contains a patched value.
    pub(crate) message: String,
}

impl LintFinding {
    /// Creates a finding with the default severity of `code`.
    pub(crate) fn new(
        code: FindingCode,
        field: impl Into<String>,
        message: impl Into<String>,
    ) -> Self {
        let is_error = matches!(
            code,
            FindingCode::Invalid
                | FindingCode::UnknownField
                | FindingCode::PatchFails
                | FindingCode::RenderFails
        );
        let severity = if is_error {
            FindingSeverity::Error
        } else {
            FindingSeverity::Warning
        };
        Self {
            severity,
            field: field.into(),
            code,
            message: message.into(),
        }
    }

    /// Downgrades the finding to a warning, as for an unknown field of a built-in kind, which a
    /// newer Kubernetes may define.
    pub(crate) fn into_warning(self) -> Self {
        Self {
            severity: FindingSeverity::Warning,
            ..self
        }
    }
}

/// The severity of a lint finding.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub(crate) enum FindingSeverity {
    Error,
    Warning,
}

/// The identifier of a lint rule.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    JsonSchema,
    clap::ValueEnum,
)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum FindingCode {
    /// A field has an invalid value.
    Invalid,
    /// The kind has no such field.
    UnknownField,
    /// A patch cannot be applied to an object.
    PatchFails,
    /// A template cannot be rendered, for a reason other than a patch.
    RenderFails,
    /// A resource selector matches nothing, or only objects that its policy does not claim.
    UnusedSelector,
    /// A rule matches none of its objects' target clusters.
    UnusedRule,
    /// A selected object cannot be scheduled.
    NotPlaced,
    /// A patch overwrites a value that an earlier rule wrote, or two autoscalers have one target.
    Conflict,
    /// A patch changes nothing on any object.
    NoChange,
    /// An `add` discards existing keys or items.
    DiscardsKeys,
    /// A path addresses a named list item by index.
    IndexPath,
    /// A database definition has a field or feature that is accepted and has no effect.
    Ignored,
    /// A field names an object that does not exist, or that it cannot act on.
    BrokenReference,
}

crate::api::impl_display_as_serialized!(FindingSeverity, FindingCode);
