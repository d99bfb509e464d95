//! The render outcome for a set of clusters: manifests, omission or suspension.

mod manifest_json;

use std::borrow::Cow;
use std::sync::Arc;

use serde_json::Value;

pub(super) use self::manifest_json::ManifestJson;
use super::HookSettings;
use crate::api;
use crate::api::binding::BindingDependency;
use crate::api::budget::{self, BudgetError, MAX_OUTPUT_BYTES};
use crate::api::cluster::Cluster;
use crate::api::labels;
use crate::api::object::{ObjectExt, ObjectKey, compute_digest};
use crate::api::propagation::ConflictResolution;
use crate::database::render::{ReplicaGroupSpec, labels as database_labels};
use crate::manifest::{self, MAX_DEPTH, ValueSize};
use crate::propagation::interpreter;
use crate::propagation::overrides::{AppliedRule, OverrideError};

/// The desired state of one member object, without the hub's ownership metadata.
#[derive(Clone, Debug, PartialEq)]
pub struct RenderedManifest {
    /// The object's kind, namespace and name.
    pub key: ObjectKey,
    /// The object's `apiVersion`.
    pub(crate) api_version: String,
    /// The object as compact JSON.
    pub(crate) json: ManifestJson,
    /// A digest that changes with `json`. For a Secret it is not derived from the data.
    pub(crate) fingerprint: String,
    /// Whether an existing member object is adopted.
    pub(crate) overwrite: bool,
    /// The value of `spec.replicas`.
    pub(crate) replicas: Option<i64>,
    /// Whether `spec.replicas` only applies when the object is created.
    pub(crate) retains_replicas: bool,
    /// Whether the member object may be recreated to change an immutable field.
    pub(crate) recreate: bool,
    /// Whether the object has the annotation [`database_labels::SENSITIVE`].
    pub(crate) has_sensitive_annotation: bool,
    /// Whether the object has the annotation [`database_labels::GROUP`].
    pub(crate) has_group_annotation: bool,
    /// Whether the object has the annotation `helm.sh/resource-policy: keep`.
    pub(crate) has_keep_policy: bool,
    /// Set if the object has Helm's hook annotation. Only an application runs it as a hook.
    pub(crate) hook: Option<HookSettings>,
}

impl RenderedManifest {
    /// Serializes `object`. `policy_default` is the policy's setting, which the object's
    /// conflict-resolution annotation overrides.
    pub fn new(object: &Value, policy_default: ConflictResolution) -> Self {
        Self::from_serialized(object, serialize_object(object), policy_default, None)
    }

    /// Like [`Self::new`], within the limits of a render. Large content that `source` also has is
    /// not stored again.
    pub(super) fn from_render(
        object: &Value,
        policy_default: ConflictResolution,
        source: Option<&Arc<str>>,
    ) -> Result<Self, String> {
        budget::check_limits()?;
        let size = ValueSize::from_value(object);
        // A member returns the object up to 7 levels deeper, in the `managedFields` of a list item,
        // and the JSON parser accepts 127.
        if size.depth > MAX_DEPTH {
            return Err(manifest::describe_depth_limit());
        }
        let json = (size.text_bytes <= MAX_OUTPUT_BYTES)
            .then(|| serialize_object(object))
            .filter(|json| json.len() <= MAX_OUTPUT_BYTES)
            .ok_or(BudgetError::OutputSize)?;
        let manifest = Self::from_serialized(object, json, policy_default, source);
        budget::charge_plan_memory(manifest.json.get_own_bytes())?;
        Ok(manifest)
    }

    fn from_serialized(
        object: &Value,
        json: String,
        policy_default: ConflictResolution,
        source: Option<&Arc<str>>,
    ) -> Self {
        let key = object.to_key();
        Self {
            api_version: object.api_version().to_owned(),
            fingerprint: compute_digest(&json),
            overwrite: get_conflict_resolution(object, policy_default)
                == ConflictResolution::Overwrite,
            retains_replicas: object.get_label(labels::RETAIN_REPLICAS) == Some("true")
                || ReplicaGroupSpec::from_stateful_set(object)
                    .is_ok_and(|group| group.is_some_and(|group| group.is_scaled_by_operator())),
            recreate: object.get_annotation(labels::RECREATE) == Some("true")
                && interpreter::can_be_recreated(key.group_kind()),
            replicas: object["spec"]["replicas"].as_i64(),
            has_sensitive_annotation: object.get_annotation(database_labels::SENSITIVE).is_some(),
            has_group_annotation: object.get_annotation(database_labels::GROUP).is_some(),
            has_keep_policy: object.get_annotation("helm.sh/resource-policy") == Some("keep"),
            hook: HookSettings::from_object(object),
            json: match source {
                Some(source) => ManifestJson::from_shared_source(json, source),
                None => json.into(),
            },
            key,
        }
    }

    /// Whether the object is a Secret, or a database's ConfigMap that contains a password or key.
    pub(crate) fn is_secret(&self) -> bool {
        api::SECRET.matches_key(&self.key)
            || (api::CONFIG_MAP.matches_key(&self.key) && self.has_sensitive_annotation)
    }

    /// Whether the object is a database's StatefulSet.
    pub(crate) fn is_replica_group(&self) -> bool {
        self.key.kind() == "StatefulSet" && self.has_group_annotation
    }

    /// The object as compact JSON. A large object is copied, so call this only to send or hash it.
    pub(crate) fn json(&self) -> Cow<'_, str> {
        self.json.to_text()
    }

    /// The length of [`Self::json`] in bytes.
    pub(crate) fn json_len(&self) -> usize {
        self.json.len()
    }

    /// Parses `json`.
    pub fn parse_object(&self) -> Value {
        serde_json::from_str(&self.json()).unwrap_or_default()
    }
}

fn serialize_object(object: &Value) -> String {
    // Serializing a `Value` cannot fail.
    serde_json::to_string(object).unwrap_or_default()
}

/// Returns the value of the conflict-resolution annotation of `object`, or else `policy_default`.
pub(super) fn get_conflict_resolution(
    object: &Value,
    policy_default: ConflictResolution,
) -> ConflictResolution {
    match object.get_annotation(labels::CONFLICT_RESOLUTION) {
        Some("overwrite") => ConflictResolution::Overwrite,
        Some("abort") => ConflictResolution::Abort,
        _ => policy_default,
    }
}

/// Clusters with the same render outcome.
#[derive(Clone)]
pub struct RenderGroup {
    /// Sorted by name.
    pub clusters: Vec<Arc<Cluster>>,
    /// The outcome for each of `clusters`.
    pub outcome: RenderOutcome,
    /// The override rules that were applied, in order.
    pub(crate) applied_rules: Vec<AppliedRule>,
    /// The objects that the manifests reference, if the policy has `propagateDeps`.
    pub(crate) dependencies: Vec<BindingDependency>,
    /// Set if the manifests are those of an earlier revision.
    pub(crate) outdated_reason: Option<Arc<SuspendReason>>,
}

impl RenderGroup {
    /// A group with no applied rules and no dependencies.
    pub(crate) fn new(clusters: Vec<Arc<Cluster>>, outcome: RenderOutcome) -> Self {
        Self {
            clusters,
            outcome,
            applied_rules: Vec::new(),
            dependencies: Vec::new(),
            outdated_reason: None,
        }
    }

    /// The names of `clusters`, in sorted order.
    pub fn iter_cluster_names(&self) -> impl Iterator<Item = &str> {
        self.clusters.iter().map(|cluster| cluster.name.as_str())
    }

    /// Whether `clusters` has one named `cluster`.
    pub(crate) fn contains_cluster(&self, cluster: &str) -> bool {
        self.clusters
            .binary_search_by(|member| member.name.as_str().cmp(cluster))
            .is_ok()
    }

    /// Empty if the group is suspended or omitted.
    pub fn manifests(&self) -> &[Arc<RenderedManifest>] {
        if let RenderOutcome::Manifests(manifests) = &self.outcome {
            manifests
        } else {
            &[]
        }
    }

    /// Whether `outcome` is [`RenderOutcome::Suspended`].
    pub fn is_suspended(&self) -> bool {
        matches!(self.outcome, RenderOutcome::Suspended(_))
    }

    /// The render error's message, if rendering failed.
    pub(crate) fn get_error_message(&self) -> Option<&str> {
        if let RenderOutcome::Suspended(SuspendReason {
            is_error: true,
            message,
            ..
        }) = &self.outcome
        {
            Some(message)
        } else {
            None
        }
    }

    /// Charges the plan for all but the manifests, which are charged when they are rendered. The
    /// plan's next check reports an error.
    pub(super) fn charge_plan_memory(&self) {
        let rules = self.applied_rules.iter().map(AppliedRule::estimate_bytes);
        let dependencies = self.dependencies.iter();
        let dependencies =
            dependencies.map(|dependency| size_of_val(dependency) + dependency.object.name.len());
        let message_bytes = self.get_error_message().map_or(0, str::len);
        _ = budget::charge_plan_memory(rules.chain(dependencies).sum::<usize>() + message_bytes);
    }

    pub(super) fn from_suspension(clusters: Vec<Arc<Cluster>>, reason: SuspendReason) -> Self {
        Self::new(clusters, RenderOutcome::Suspended(reason))
    }

    pub(super) fn from_error(clusters: Vec<Arc<Cluster>>, error: &dyn std::fmt::Display) -> Self {
        Self::from_suspension(clusters, SuspendReason::from_error(error))
    }
}

/// The desired state of the clusters in a [`RenderGroup`].
#[derive(Clone, Debug)]
pub enum RenderOutcome {
    /// Apply these manifests.
    Manifests(Vec<Arc<RenderedManifest>>),
    /// No member object, because of an `omit` rule.
    Omitted,
    /// Do not change the member objects.
    Suspended(SuspendReason),
}

/// Why updates of a member object are suspended.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SuspendReason {
    /// Whether rendering failed, as opposed to a requested or expected suspension.
    pub(crate) is_error: bool,
    /// For display only: no decision or revision may depend on the text.
    pub(crate) message: String,
    /// Set if an override caused the error.
    pub(crate) override_error: Option<Box<OverrideError>>,
}

impl SuspendReason {
    /// A suspension that is not an error.
    pub(crate) fn new(message: impl ToString) -> Self {
        Self {
            is_error: false,
            message: message.to_string(),
            override_error: None,
        }
    }

    /// A suspension due to a render error.
    pub(super) fn from_error(cause: impl ToString) -> Self {
        Self {
            is_error: true,
            ..Self::new(cause)
        }
    }
}

impl From<OverrideError> for SuspendReason {
    fn from(error: OverrideError) -> Self {
        Self {
            is_error: true,
            message: error.to_string(),
            override_error: Some(Box::new(error)),
        }
    }
}
