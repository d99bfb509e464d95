//! ResourceInterpreterCustomization: Lua hooks that define how the hub interprets one kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{FieldError, ValidationErrors, decode_field_strictly, is_default};

/// A target kind and its Lua hooks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct InterpreterSpec {
    /// The kind that the hooks apply to.
    pub(crate) target: InterpreterTarget,
    /// The Lua hooks. Each replaces the corresponding built-in rule.
    pub(crate) customizations: CustomizationRules,
}

impl InterpreterSpec {
    /// Decodes and validates the spec of a customization. Does not compile its scripts.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let spec: Self = decode_field_strictly(object, "spec")?;
        let mut errors = Vec::new();
        for (field, value) in [
            ("apiVersion", &spec.target.api_version),
            ("kind", &spec.target.kind),
        ] {
            if value.is_empty() {
                errors.push(FieldError::new(
                    format!("spec.target.{field}"),
                    "is required",
                ));
            }
        }
        ValidationErrors::ensure_empty(errors)?;
        Ok(spec)
    }
}

/// An API version and kind.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct InterpreterTarget {
    /// The API group and version.
    #[schemars(length(min = 1))]
    pub(crate) api_version: String,
    /// The kind.
    #[schemars(length(min = 1))]
    pub(crate) kind: String,
}

/// The Lua hooks. Each script defines one global function.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CustomizationRules {
    /// `Retain(desired, observed)` returns the object to write.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) retention: Option<HookSource>,
    /// `GetReplicas(object)` returns the replica count, and the requirements of one replica or nil.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replica_resource: Option<HookSource>,
    /// `GetComponents(object)` returns a list of `{name, replicas, replicaRequirements}`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) component_resource: Option<HookSource>,
    /// `GetPodSelector(object)` returns the label selector of the object's pods, or nil.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) pod_selector: Option<HookSource>,
    /// `ReviseReplica(object, count)` returns the object with `count` replicas.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replica_revision: Option<HookSource>,
    /// `ReflectStatus(observed)` returns the status to aggregate.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) status_reflection: Option<HookSource>,
    /// `AggregateStatus(template, items)` returns the template with its status.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) status_aggregation: Option<HookSource>,
    /// `InterpretHealth(observed)` returns a boolean.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) health_interpretation: Option<HookSource>,
    /// `GetDependencies(object)` returns a list of references.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) dependency_interpretation: Option<HookSource>,
}

/// The source code of a hook.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HookSource {
    /// A Lua 5.1 script.
    pub(crate) lua_script: String,
}
