//! The interpreter registry, which dispatches each operation to a Lua hook or the built-in rule.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::definition::{self, CrdVersion};
use super::lua::{LuaCallError, LuaScript};
use super::provenance::TemplateNode;
use super::workload::{ResourceList, parse_replica_count};
use super::{
    DependentObjectRef, FieldProvenance, InterpreterError, WorkloadRequirements, dependencies,
    sanitize, status, workload,
};
use crate::api::health::{AggregatedStatusItem, ObservedStatus, ResourceHealth};
use crate::api::interpreter::InterpreterSpec;
use crate::api::object::{GroupKind, ObjectExt, get_api_group};
use crate::api::selector::LabelSelector;
use crate::api::{FieldError, ValidationErrors};
use crate::database::render::labels::SENSITIVE;

/// The field of a reflected status from which Karmada's scripts determine whether a member object
/// is up to date.
pub(crate) const TEMPLATE_GENERATION_FIELD: &str = "resourceTemplateGeneration";

/// An interpreter operation that a Lua script can implement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "named after their functions")]
pub enum InterpreterHook {
    Retain,
    GetReplicas,
    ReviseReplica,
    ReflectStatus,
    AggregateStatus,
    InterpretHealth,
    GetDependencies,
    GetComponents,
    GetPodSelector,
}

impl InterpreterHook {
    /// Every hook, with its key under `spec.customizations`.
    pub(crate) const ALL: [(Self, &str); 9] = [
        (Self::Retain, "retention"),
        (Self::GetReplicas, "replicaResource"),
        (Self::ReviseReplica, "replicaRevision"),
        (Self::ReflectStatus, "statusReflection"),
        (Self::AggregateStatus, "statusAggregation"),
        (Self::InterpretHealth, "healthInterpretation"),
        (Self::GetDependencies, "dependencyInterpretation"),
        (Self::GetComponents, "componentResource"),
        (Self::GetPodSelector, "podSelector"),
    ];

    /// The name of the global Lua function that implements the hook.
    pub(crate) fn get_function_name(self) -> &'static str {
        match self {
            Self::Retain => "Retain",
            Self::GetReplicas => "GetReplicas",
            Self::ReviseReplica => "ReviseReplica",
            Self::ReflectStatus => "ReflectStatus",
            Self::AggregateStatus => "AggregateStatus",
            Self::InterpretHealth => "InterpretHealth",
            Self::GetDependencies => "GetDependencies",
            Self::GetComponents => "GetComponents",
            Self::GetPodSelector => "GetPodSelector",
        }
    }
}

#[derive(Debug)]
struct CompiledCustomization {
    api_version: String,
    kind: String,
    scripts: BTreeMap<InterpreterHook, LuaScript>,
    errors: Vec<FieldError>,
}

/// A hook that applies to a specific object.
struct ResolvedHook<'a> {
    customization_name: &'a str,
    customization: &'a CompiledCustomization,
    hook: InterpreterHook,
    script: &'a LuaScript,
    /// Whether the object contains secret values, so that errors must be redacted.
    is_sensitive: bool,
}

impl ResolvedHook<'_> {
    fn build_error(&self, message: impl Into<String>) -> InterpreterError {
        InterpreterError::Hook {
            customization: self.customization_name.to_owned(),
            hook: self.hook,
            message: message.into(),
        }
    }

    /// Calls the hook and returns its first two results.
    fn call_function(&self, arguments: &[&Value]) -> Result<[Value; 2], InterpreterError> {
        // A fallback to the built-in rule could overwrite retained fields, or give every cluster
        // the full replica count.
        if let Some(error) = self.customization.errors.first() {
            return Err(self.build_error(error.to_string()));
        }
        self.script
            .call_function(arguments)
            .map_err(|error| match error {
                LuaCallError::Limit(message) => self.build_error(message),
                LuaCallError::Script(message) => self.build_error(self.redact_message(message)),
            })
    }

    /// Returns `message`, or a generic message if it could contain Secret values.
    fn redact_message(&self, message: String) -> String {
        if self.is_sensitive {
            return "the hook failed; the error is redacted because it could contain Secret values"
                .to_owned();
        }
        message
    }

    /// Calls a hook that returns a modified `object`, and verifies that its identity is unchanged.
    fn transform_object(
        &self,
        object: &Value,
        argument: &Value,
    ) -> Result<Value, InterpreterError> {
        let [result, _] = self.call_function(&[object, argument])?;
        if result.api_version() != object.api_version() || result.to_key() != object.to_key() {
            return Err(self.build_error(
                "must return the object with the same apiVersion, kind, namespace and name",
            ));
        }
        Ok(result)
    }

    /// Decodes a replica count, and the requirements of one replica.
    fn decode_workload(
        &self,
        replicas: &Value,
        requirements: &Value,
    ) -> Result<WorkloadRequirements, InterpreterError> {
        let replicas = parse_replica_count(replicas)
            .ok_or_else(|| self.build_error("must return a non-negative integer replica count"))?;
        let requests: Option<ResourceList> = self.decode_result(
            &requirements["resourceRequest"],
            "quantities in resourceRequest",
        )?;
        let node_claim: Option<_> =
            self.decode_result(&requirements["nodeClaim"], "a valid nodeClaim")?;
        Ok(WorkloadRequirements {
            replicas,
            requests: requests.unwrap_or_default(),
            node_claim: node_claim.unwrap_or_default(),
            components: Vec::new(),
        })
    }

    fn decode_result<T: for<'de> Deserialize<'de>>(
        &self,
        result: &Value,
        expected_type: &str,
    ) -> Result<T, InterpreterError> {
        T::deserialize(result).map_err(|cause| {
            self.build_error(self.redact_message(format!("must return {expected_type}: {cause}")))
        })
    }
}

/// The built-in rules for every kind, the known CRDs, and the Lua hooks that replace the rules.
#[derive(Clone, Debug, Default)]
pub struct InterpreterRegistry {
    customizations: BTreeMap<String, Arc<CompiledCustomization>>,
    /// Each version of each custom kind, with its `apiVersion`.
    crd_versions: HashMap<GroupKind, Arc<[(String, CrdVersion)]>>,
}

impl InterpreterRegistry {
    /// Adds or replaces a CustomResourceDefinition. Returns its kind if the interpretation of that
    /// kind changed.
    ///
    /// CRDs are never removed: the objects of a deleted CRD must not be planned as if it had no
    /// subresources.
    pub(crate) fn insert_crd(&mut self, crd: &Value) -> Option<GroupKind> {
        let versions = definition::parse_crd_versions(crd);
        let kind = GroupKind::new(&versions.first()?.0, crd["spec"]["names"]["kind"].as_str()?);
        if self
            .crd_versions
            .get(&kind)
            .is_some_and(|previous| **previous == *versions)
        {
            return None;
        }
        self.crd_versions.insert(kind.clone(), versions.into());
        Some(kind)
    }

    /// The plural of the kind of `object`, if it is a custom resource whose CRD is known.
    pub(crate) fn get_crd_plural(&self, object: &Value) -> Option<&str> {
        Some(self.get_crd_version(object)?.plural.as_str()).filter(|plural| !plural.is_empty())
    }

    /// The CRD version of `object`, if it is a custom resource whose CRD is known.
    pub(super) fn get_crd_version(&self, object: &Value) -> Option<&CrdVersion> {
        if self.crd_versions.is_empty() || !get_api_group(object.api_version()).contains('.') {
            return None;
        }
        let versions = self
            .crd_versions
            .get(&GroupKind::new(object.api_version(), object.kind()))?;
        versions
            .iter()
            .find(|(api_version, _)| api_version == object.api_version())
            .map(|(_, crd_version)| crd_version)
    }

    /// Adds or replaces a ResourceInterpreterCustomization, and returns its validation errors.
    ///
    /// An invalid customization is still registered, and its hooks fail. If two customizations
    /// define the same hook, the one whose name sorts first is used.
    pub(crate) fn insert_customization(&mut self, object: &Value) -> Result<(), ValidationErrors> {
        let spec = &object["spec"];
        let mut errors = InterpreterSpec::from_object(object)
            .err()
            .map_or_else(Vec::new, |errors| errors.0);
        let mut scripts = BTreeMap::new();
        for (hook, key) in InterpreterHook::ALL
            .into_iter()
            .filter(|(_, key)| !spec["customizations"][key].is_null())
        {
            let script = LuaScript::new(
                spec["customizations"][key]["luaScript"]
                    .as_str()
                    .unwrap_or_default(),
                hook.get_function_name(),
            );
            if let Err(message) = script.validate_source() {
                errors.push(FieldError::new(
                    format!("spec.customizations.{key}.luaScript"),
                    message,
                ));
            }
            scripts.insert(hook, script);
        }
        let customization = CompiledCustomization {
            api_version: spec["target"].api_version().to_owned(),
            kind: spec["target"].kind().to_owned(),
            scripts,
            errors,
        };
        self.customizations
            .insert(object.name().to_owned(), Arc::new(customization));
        self.validate_customization(object.name())
    }

    /// Unregisters the customization `name`.
    pub(crate) fn remove_customization(&mut self, name: &str) {
        self.customizations.remove(name);
    }

    /// Validates the customization `name`, including conflicts with the hooks of the others.
    pub(crate) fn validate_customization(&self, name: &str) -> Result<(), ValidationErrors> {
        let Some(customization) = self.customizations.get(name) else {
            return Ok(());
        };
        let mut errors = customization.errors.clone();
        for (hook, key) in InterpreterHook::ALL
            .into_iter()
            .filter(|(hook, _)| customization.scripts.contains_key(hook))
        {
            if let Some(duplicate) = self
                .iter_matching_hooks(&customization.api_version, &customization.kind, hook)
                .find(|resolved| resolved.customization_name != name)
            {
                let message = format!(
                    "is also defined by ResourceInterpreterCustomization {}; the hook in {} is \
                     used",
                    duplicate.customization_name,
                    duplicate.customization_name.min(name)
                );
                errors.push(FieldError::new(
                    format!("spec.customizations.{key}"),
                    message,
                ));
            }
        }
        ValidationErrors::ensure_empty(errors)
    }

    fn iter_matching_hooks<'a>(
        &'a self,
        api_version: &str,
        kind: &str,
        hook: InterpreterHook,
    ) -> impl Iterator<Item = ResolvedHook<'a>> {
        self.customizations
            .iter()
            .filter_map(move |(name, customization)| {
                let is_target =
                    customization.kind == kind && customization.api_version == api_version;
                let script = customization.scripts.get(&hook).filter(|_| is_target)?;
                Some(ResolvedHook {
                    customization_name: name,
                    customization,
                    hook,
                    script,
                    is_sensitive: false,
                })
            })
    }

    fn resolve_hook(&self, object: &Value, hook: InterpreterHook) -> Option<ResolvedHook<'_>> {
        if self.customizations.is_empty() {
            return None;
        }
        let resolved = self
            .iter_matching_hooks(object.api_version(), object.kind(), hook)
            .next()?;
        Some(ResolvedHook {
            is_sensitive: object.is_group_kind("", "Secret")
                || object.get_annotation(SENSITIVE).is_some(),
            ..resolved
        })
    }

    /// The name of the customization that implements `hook` for a kind, if any.
    pub(crate) fn find_customization_name(
        &self,
        api_version: &str,
        kind: &str,
        hook: InterpreterHook,
    ) -> Option<&str> {
        self.iter_matching_hooks(api_version, kind, hook)
            .next()
            .map(|resolved| resolved.customization_name)
    }

    /// The JSON Pointer to the desired replica count, from the CRD's scale subresource.
    fn get_replicas_pointer(&self, object: &Value) -> Option<&str> {
        Some(&self.get_crd_version(object)?.scale.as_ref()?.spec_pointer)
    }

    /// `None` for a custom resource whose CRD is not known.
    pub(crate) fn has_scale_subresource(&self, object: &Value) -> Option<bool> {
        if crate::manifest::is_built_in(object.api_version(), object.kind()) {
            return Some(workload::get_replica_field(object) == Some("replicas"));
        }
        Some(self.get_crd_version(object)?.scale.is_some())
    }

    /// Whether the replicas of `object` come from a scale subresource and not from a hook.
    pub(crate) fn is_scaled_by_subresource(&self, object: &Value) -> bool {
        self.get_replicas_pointer(object).is_some()
            && self
                .resolve_hook(object, InterpreterHook::GetReplicas)
                .is_none()
    }

    /// Whether `object` is a workload whose replica count is omitted, according to `provenance`.
    pub(crate) fn is_replica_count_omitted(
        &self,
        object: &Value,
        provenance: &FieldProvenance,
    ) -> bool {
        match self.get_replicas_pointer(object) {
            _ if self
                .resolve_hook(object, InterpreterHook::GetReplicas)
                .is_some() =>
            {
                false
            }
            Some(pointer) => {
                provenance.is_omitted(TemplateNode::new(object).get_descendant(pointer))
            }
            None => {
                workload::get_replica_field(object) == Some("replicas")
                    && object["spec"]["replicas"].is_null()
            }
        }
    }

    /// The replica count and per-replica requests of `object`; `None` for a kind without replicas.
    pub fn get_workload(
        &self,
        object: &Value,
    ) -> Result<Option<WorkloadRequirements>, InterpreterError> {
        let Some(hook) = self.resolve_hook(object, InterpreterHook::GetReplicas) else {
            return match self.get_replicas_pointer(object) {
                Some(pointer) => workload::get_scaled_workload(object, pointer),
                None => workload::get_builtin_workload(object),
            };
        };
        let [replicas, requirements] = hook.call_function(&[object])?;
        hook.decode_workload(&replicas, &requirements).map(Some)
    }

    /// The sets of pods that `object` consists of. Empty unless its kind has a GetComponents hook.
    pub(crate) fn get_components(
        &self,
        object: &Value,
    ) -> Result<Vec<WorkloadRequirements>, InterpreterError> {
        let Some(hook) = self.resolve_hook(object, InterpreterHook::GetComponents) else {
            return Ok(Vec::new());
        };
        let [result, _] = hook.call_function(&[object])?;
        let components: Option<Vec<Value>> = hook.decode_result(&result, "a list of components")?;
        (components.iter().flatten())
            .map(|component| {
                hook.decode_workload(&component["replicas"], &component["replicaRequirements"])
            })
            .collect()
    }

    /// The selector of the pods of `object`, from a hook or else from `spec.selector`. `None` if it
    /// would select every pod.
    pub(crate) fn get_pod_selector(
        &self,
        object: &Value,
    ) -> Result<Option<LabelSelector>, InterpreterError> {
        let selector = match self.resolve_hook(object, InterpreterHook::GetPodSelector) {
            Some(hook) => {
                hook.decode_result(&hook.call_function(&[object])?[0], "a label selector")?
            }
            None if object.is_group_kind("", "ReplicationController") => {
                LabelSelector::deserialize(json!({"matchLabels": object["spec"]["selector"]})).ok()
            }
            None => LabelSelector::deserialize(&object["spec"]["selector"]).ok(),
        };
        Ok(selector.filter(|selector| *selector != LabelSelector::default()))
    }

    /// Returns `object` with its replica count set to `replicas`.
    pub(crate) fn revise_replicas(
        &self,
        mut object: Value,
        replicas: i64,
    ) -> Result<Value, InterpreterError> {
        match self.resolve_hook(&object, InterpreterHook::ReviseReplica) {
            Some(hook) => hook.transform_object(&object, &replicas.into()),
            // No ReviseReplica hook is needed if the count is unchanged.
            None if self
                .resolve_hook(&object, InterpreterHook::GetReplicas)
                .is_some()
                && self
                    .get_workload(&object)?
                    .is_some_and(|workload| workload.replicas == replicas) =>
            {
                Ok(object)
            }
            None => match self.get_replicas_pointer(&object) {
                Some(pointer) => {
                    workload::set_replica_count(&mut object, pointer, replicas).map(|()| object)
                }
                None => workload::revise_replicas(object, replicas),
            },
        }
    }

    /// Whether [`Self::get_dependencies`] can return any for an object of this kind.
    pub(crate) fn can_have_dependencies(&self, api_version: &str, kind: &str) -> bool {
        dependencies::has_references(get_api_group(api_version), kind)
            || self
                .find_customization_name(api_version, kind, InterpreterHook::GetDependencies)
                .is_some()
    }

    /// The objects that `object` depends on, without duplicates.
    pub(crate) fn get_dependencies(
        &self,
        object: &Value,
    ) -> Result<Vec<DependentObjectRef>, InterpreterError> {
        let Some(hook) = self.resolve_hook(object, InterpreterHook::GetDependencies) else {
            return Ok(dependencies::list_dependencies(object));
        };
        let [result, _] = hook.call_function(&[object])?;
        let mut dependencies = hook
            .decode_result::<Option<Vec<DependentObjectRef>>>(
                &result,
                "a list of object references",
            )?
            .unwrap_or_default();
        for dependency in &mut dependencies {
            if !dependency.name.is_empty() {
                dependency.label_selector = None;
            } else if dependency.label_selector.is_none() {
                return Err(
                    hook.build_error("must return a name or a labelSelector for each dependency")
                );
            }
        }
        let mut unique_keys = HashSet::new();
        dependencies.retain(|dependency| unique_keys.insert(json!(dependency).to_string()));
        Ok(dependencies)
    }

    /// Whether a kind has a Retain hook, so that an apply needs the live object. Server-side apply
    /// makes built-in retention rules unnecessary.
    pub(crate) fn has_retain_hook(&self, api_version: &str, kind: &str) -> bool {
        self.find_customization_name(api_version, kind, InterpreterHook::Retain)
            .is_some()
    }

    /// Returns `desired` with the fields that the Retain hook copies from `observed`.
    pub(crate) fn retain_fields(
        &self,
        desired: Value,
        observed: &Value,
    ) -> Result<Value, InterpreterError> {
        let Some(hook) = self.resolve_hook(&desired, InterpreterHook::Retain) else {
            return Ok(desired);
        };
        let mut retained = hook.transform_object(&desired, observed)?;
        sanitize::strip_server_fields(&mut retained);
        Ok(retained)
    }

    /// False if every object of a kind is [`ObservedStatus::new_without_status`], so that watches
    /// need not parse them.
    pub(crate) fn has_status(&self, api_version: &str, kind: &str) -> bool {
        status::has_status(api_version, kind)
            || [
                InterpreterHook::InterpretHealth,
                InterpreterHook::AggregateStatus,
            ]
            .iter()
            .any(|hook| {
                self.find_customization_name(api_version, kind, *hook)
                    .is_some()
            })
    }

    /// Whether [`Self::observe_status`] can run a Lua hook for a kind.
    pub(crate) fn has_status_hook(&self, api_version: &str, kind: &str) -> bool {
        let has_hook = |hook| {
            self.find_customization_name(api_version, kind, hook)
                .is_some()
        };
        has_hook(InterpreterHook::InterpretHealth)
            || (has_hook(InterpreterHook::ReflectStatus)
                && has_hook(InterpreterHook::AggregateStatus))
    }

    /// The result of the InterpretHealth hook for `live`; `None` if its kind has no such hook.
    fn interpret_health(&self, live: &Value) -> Option<Result<ResourceHealth, InterpreterError>> {
        let hook = self.resolve_hook(live, InterpreterHook::InterpretHealth)?;
        Some(
            hook.call_function(&[live])
                .and_then(|[result, _]| hook.decode_result::<bool>(&result, "true or false"))
                .map(ResourceHealth::from),
        )
    }

    /// The status of `live` that is passed to an AggregateStatus hook: the result of the
    /// ReflectStatus hook, or else the full status.
    pub(crate) fn reflect_status(&self, live: &Value) -> Result<Value, InterpreterError> {
        match self.resolve_hook(live, InterpreterHook::ReflectStatus) {
            Some(hook) => hook.call_function(&[live]).map(|[status, _]| status),
            None => Ok(live["status"].clone()),
        }
    }

    /// Computes the health and reflected status of `live`. If a hook fails, the health is unknown.
    pub(crate) fn observe_status(&self, live: &Value) -> ObservedStatus {
        let mut observed = status::observe_builtin_status(live, self.get_crd_version(live));
        if let Err(error) = self.apply_status_hooks(live, &mut observed) {
            observed.health = ResourceHealth::Unknown;
            observed.health_error = Some(error.to_string());
        }
        observed
    }

    fn apply_status_hooks(
        &self,
        live: &Value,
        observed: &mut ObservedStatus,
    ) -> Result<(), InterpreterError> {
        if self
            .resolve_hook(live, InterpreterHook::AggregateStatus)
            .is_some()
        {
            // The hook must not receive the built-in summary, even if `reflect_status` fails.
            observed.status = None;
            observed.status = Some(self.reflect_status(live)?).filter(|status| !status.is_null());
        }
        if let Some(health) = self.interpret_health(live).transpose()? {
            observed.health = health;
            observed.health_error = None;
        }
        Ok(())
    }

    /// The complete new status of `template`, or `None` if it needs no update. `items` has one
    /// entry per target cluster, sorted by name.
    pub(crate) fn aggregate_status(
        &self,
        template: &Value,
        items: &[AggregatedStatusItem],
        now: Timestamp,
    ) -> Result<Option<Value>, InterpreterError> {
        let status = match self.resolve_hook(template, InterpreterHook::AggregateStatus) {
            Some(hook) => aggregate_status_with_hook(&hook, template, items)?,
            None => status::aggregate_builtin_status(
                template,
                self.get_crd_version(template),
                items,
                now,
            ),
        };
        Ok(status.filter(|status| !status::is_status_equivalent(status, &template["status"])))
    }
}

fn aggregate_status_with_hook(
    hook: &ResolvedHook,
    template: &Value,
    items: &[AggregatedStatusItem],
) -> Result<Option<Value>, InterpreterError> {
    let encode_item = |item: &AggregatedStatusItem| {
        let mut status = item
            .observed_status
            .and_then(|observed| observed.status.clone());
        // Karmada reads this from an annotation that it updates on every member object. Deriving it
        // from `is_current` avoids those writes.
        if let Some(Value::Object(status)) = &mut status
            && hook.script.contains_text(TEMPLATE_GENERATION_FIELD)
        {
            status.insert(
                TEMPLATE_GENERATION_FIELD.into(),
                (template.generation() - i64::from(!item.is_current)).into(),
            );
        }
        let health = item
            .observed_status
            .filter(|_| item.is_current)
            .map_or(ResourceHealth::Unknown, |observed| observed.health);
        json!({
            "clusterName": item.cluster,
            "applied": item.is_current,
            "health": health,
            "status": status,
        })
    };
    let mut result = hook.transform_object(template, &items.iter().map(encode_item).collect())?;
    let Some(mut status) = result
        .get_mut("status")
        .map(Value::take)
        .filter(Value::is_object)
    else {
        return Ok(None);
    };
    let has_unobserved_target = items.is_empty()
        || !items
            .iter()
            .all(AggregatedStatusItem::is_generation_observed);
    if has_unobserved_target
        && status["observedGeneration"]
            .as_i64()
            .is_some_and(|generation| generation >= template.generation())
    {
        status["observedGeneration"] = status::compute_lagging_generation(template).into();
    }
    Ok(Some(status))
}
