//! OverridePolicy and ClusterOverridePolicy. [`crate::propagation::overrides`] validates and
//! applies them.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::is_default;
use super::selector::{ClusterAffinity, ResourceSelector};

/// Patches the manifests of the selected templates for specific clusters.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OverrideSpec {
    /// The templates to patch. Empty means every template in the policy's scope.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) resource_selectors: Vec<ResourceSelector>,
    /// The override rules. Every rule that matches a cluster is applied, in list order.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) override_rules: Vec<OverrideRule>,
    /// The clusters of the legacy single-rule form. Mutually exclusive with `overrideRules`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) target_cluster: Option<ClusterAffinity>,
    /// The patches of the legacy single-rule form. Mutually exclusive with `overrideRules`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) overriders: OverriderSet,
}

/// Patches for the clusters that `targetCluster` selects.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OverrideRule {
    /// The clusters that the rule applies to. The default is all clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) target_cluster: Option<ClusterAffinity>,
    /// The patches to apply.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) overriders: OverriderSet,
    /// Expands `${cluster.name}`, `${cluster.region}`, `${cluster.provider}`,
    /// `${cluster.labels.KEY}` and `${cluster.annotations.KEY}` in the overriders' strings. An
    /// unset variable is an error.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) variables: bool,
    /// Excludes the object from the matching clusters.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) omit: bool,
}

/// Patches, applied in a fixed order: merge, image, command, args, env, labels, annotations, field,
/// plaintext.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OverriderSet {
    /// A strategic merge patch, which addresses containers, env and ports by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) merge: Option<Value>,
    /// Changes one component of container image references.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) image_overrider: Vec<ImageOverrider>,
    /// Changes a container's command.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) command_overrider: Vec<CommandArgsOverrider>,
    /// Changes a container's arguments.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) args_overrider: Vec<CommandArgsOverrider>,
    /// Changes environment variables by name.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) env_overrider: Vec<EnvOverrider>,
    /// Changes the object's own labels.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) labels_overrider: Vec<MetadataOverrider>,
    /// Changes the object's own annotations.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) annotations_overrider: Vec<MetadataOverrider>,
    /// Patches a JSON or YAML document that is embedded in a string field.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) field_overrider: Vec<FieldOverrider>,
    /// JSON Patch operations.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) plaintext: Vec<PlaintextOverrider>,
}

/// The operation that an overrider performs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OverriderOperator {
    Add,
    Remove,
    Replace,
}

super::impl_display_as_serialized!(OverriderOperator);

/// One JSON Patch operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PlaintextOverrider {
    /// A JSON Pointer. In a key, write `/` as `~1` and `~` as `~0`.
    pub(crate) path: String,
    /// `add` creates missing parent maps; `remove` and `replace` fail when the target is absent.
    pub(crate) operator: OverriderOperator,
    /// The value to write. The default is null.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value: Value,
    /// The source of the value, in place of `value`. `path` must be under `/spec/values` of an
    /// Application, or `/data/KEY` of a Secret. A ClusterOverridePolicy cannot use it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value_from: Option<OverrideValueSource>,
}

/// A value that is stored outside the policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OverrideValueSource {
    /// One key of a Secret on the hub, in the policy's namespace.
    pub(crate) secret_key_ref: SecretKeyRef,
}

/// One key of a Secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct SecretKeyRef {
    /// The Secret's name.
    #[schemars(length(min = 1))]
    pub(crate) name: String,
    /// The key in the Secret's data.
    #[schemars(length(min = 1))]
    pub(crate) key: String,
}

/// Changes one component of container image references.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ImageOverrider {
    /// Selects the single string field to change, in an object of any kind.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) predicate: Option<ImagePredicate>,
    /// Restricts the change to these containers or init containers. Mutually exclusive with
    /// `predicate`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) container_names: Vec<String>,
    /// The component of the image reference to change.
    pub(crate) component: ImageComponent,
    /// `add` appends to the component, `replace` sets it, and `remove` clears it.
    pub(crate) operator: OverriderOperator,
    /// The new value. For Tag it may be a digest.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value: String,
}

/// The location of an image reference in an object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct ImagePredicate {
    /// A JSON Pointer to the image.
    pub(crate) path: String,
}

/// A component of `[registry/]repository[:tag][@digest]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ImageComponent {
    Registry,
    Repository,
    Tag,
}

/// Changes a container's command or arguments.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CommandArgsOverrider {
    /// The container's name. An object without this container is not changed.
    pub(crate) container_name: String,
    /// `add` appends the values; `remove` deletes every element that equals one.
    pub(crate) operator: CommandArgsOperator,
    /// The elements to append or remove.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value: Vec<String>,
}

/// The operation on a container's command or arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum CommandArgsOperator {
    Add,
    Remove,
}

/// Changes environment variables by name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct EnvOverrider {
    /// The name of a container or init container. The default is all containers except init
    /// containers.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) container_name: String,
    /// `add` sets or appends, `replace` sets only those that exist, `remove` deletes by name.
    pub(crate) operator: OverriderOperator,
    /// The environment variables.
    pub(crate) value: Vec<OverriderEnvVar>,
}

/// An environment variable, as in a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct OverriderEnvVar {
    /// The variable's name.
    pub(crate) name: String,
    /// The variable's literal value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value: Option<String>,
    /// The source of the variable's value. Mutually exclusive with `value`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value_from: Option<Value>,
}

/// Changes the object's own labels or annotations, never its pod template's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct MetadataOverrider {
    /// `add` sets keys, `replace` sets only those that exist, `remove` deletes by key.
    pub(crate) operator: OverriderOperator,
    /// The keys and their values.
    pub(crate) value: BTreeMap<String, String>,
}

/// Patches a document that is embedded in a string field. Exactly one of `json` and `yaml` is
/// required.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FieldOverrider {
    /// A JSON Pointer to the string.
    pub(crate) field_path: String,
    /// Operations on the string as JSON.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) json: Vec<FieldOperation>,
    /// Operations on the string as YAML. Comments and key order are lost.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) yaml: Vec<FieldOperation>,
}

/// One JSON Patch operation inside a document.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct FieldOperation {
    /// A JSON Pointer into the document.
    pub(crate) sub_path: String,
    /// The operation, with the same semantics as in `plaintext`.
    pub(crate) operator: OverriderOperator,
    /// Required for `add` and `replace`, and not allowed for `remove`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) value: Value,
}
