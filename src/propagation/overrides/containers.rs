//! The overriders that address a workload's containers: image, command, args and env.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::error::RuleError;
use super::recorder::{PatchRecorder, WriteEffect, WriteKind};
use super::{image, pointer};
use crate::api::budget;
use crate::api::object::ObjectExt;
use crate::api::overrides::{
    CommandArgsOperator, CommandArgsOverrider, EnvOverrider, ImageComponent, ImageOverrider,
    OverriderOperator,
};
use crate::manifest::ValueSize;
use crate::propagation::interpreter::get_pod_spec_path;

/// The containers that an overrider applies to.
#[derive(Clone, Copy, PartialEq)]
enum ContainerScope {
    /// Karmada's behavior: excludes init containers, and all containers of a CronJob.
    Karmada,
    /// Excludes init containers.
    Main,
    All,
}

/// Calls `visit` with each container in `scope` whose name satisfies `is_selected`, and its path.
fn visit_containers(
    object: &mut Value,
    scope: ContainerScope,
    is_selected: impl Fn(&str) -> bool,
    mut visit: impl FnMut(&mut Map<String, Value>, String) -> Result<(), RuleError>,
) -> Result<(), RuleError> {
    let Some(path) = get_pod_spec_path(object)
        .filter(|_| scope != ContainerScope::Karmada || object.kind() != "CronJob")
    else {
        return Ok(());
    };
    let Some(spec) = path
        .split('/')
        .skip(1)
        .try_fold(object, |node, key| node.get_mut(key))
    else {
        return Ok(());
    };
    let lists: &[&str] = if scope == ContainerScope::All {
        &["initContainers", "containers"]
    } else {
        &["containers"]
    };
    for list in lists {
        for (index, container) in spec
            .get_mut(list)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten()
            .enumerate()
        {
            budget::check_cpu_time()?;
            if is_selected(container["name"].as_str().unwrap_or_default())
                && let Value::Object(container) = container
            {
                visit(container, format!("{path}/{list}/{index}"))?;
            }
        }
    }
    Ok(())
}

/// The names of the containers that have no image.
pub(crate) fn list_containers_without_image(object: &Value) -> Vec<String> {
    let Some(path) = get_pod_spec_path(object) else {
        return Vec::new();
    };
    let spec = path.split('/').skip(1).fold(object, |node, key| &node[key]);
    let containers = ["initContainers", "containers"]
        .into_iter()
        .filter_map(|list| spec[list].as_array())
        .flatten();
    containers
        .filter(|container| container["image"].is_null())
        .filter_map(|container| container["name"].as_str())
        .map(str::to_owned)
        .collect()
}

pub(crate) fn apply_image_overrider(
    object: &mut Value,
    overrider: &ImageOverrider,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    if let Some(predicate) = &overrider.predicate {
        let path = &predicate.path;
        let (target, mut resolved) = pointer::resolve_pointer(object, path)
            .map_err(|error| RuleError::from_path_error("image at", path, &error))?;
        recorder.warn_if_addressed_by_index(&mut resolved);
        return rewrite_image(Some(target), resolved.path, overrider, recorder);
    }
    let names = &overrider.container_names;
    // A registry mirror must serve every image, but an application's tag must not be applied to its
    // init containers.
    let scope = if overrider.component == ImageComponent::Registry || !names.is_empty() {
        ContainerScope::All
    } else {
        ContainerScope::Karmada
    };
    let is_selected = |name: &str| names.is_empty() || names.iter().any(|listed| listed == name);
    visit_containers(object, scope, is_selected, |container, path| {
        rewrite_image(
            container.get_mut("image"),
            path + "/image",
            overrider,
            recorder,
        )
    })
}

fn rewrite_image(
    target: Option<&mut Value>,
    path: String,
    overrider: &ImageOverrider,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    let Some(Value::String(text)) = target else {
        return Err(format!("image at {path}: the value is missing or is not a string").into());
    };
    let new = image::rewrite_reference(text, overrider)
        .map_err(|error| format!("image at {path}: {error}"))?;
    let write_kind = match (overrider.operator, overrider.component) {
        (OverriderOperator::Add, _) => WriteKind::Additive,
        (_, ImageComponent::Registry) => WriteKind::Partial("registry".into()),
        (_, ImageComponent::Repository) => WriteKind::Partial("repository".into()),
        (_, ImageComponent::Tag) => WriteKind::Partial("tag".into()),
    };
    recorder.charge_size(&path, ValueSize::from_text(&new))?;
    recorder.record_write(path, write_kind, WriteEffect::from_values(&*text, &new))?;
    *text = new;
    Ok(())
}

/// Changes the list `field`, `command` or `args`. As in Karmada, even `remove` creates the list.
pub(crate) fn apply_command_args_overrider(
    object: &mut Value,
    field: &str,
    overrider: &CommandArgsOverrider,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    let is_selected = |name: &str| name == overrider.container_name;
    visit_containers(
        object,
        ContainerScope::Karmada,
        is_selected,
        |container, path| {
            let path = format!("{path}/{field}");
            let arguments = get_or_insert_list(container, field, &path)?;
            let old_length = arguments.len();
            match overrider.operator {
                CommandArgsOperator::Add => {
                    for argument in &overrider.value {
                        recorder.charge_size(&path, ValueSize::from_text(argument))?;
                        arguments.push(argument.as_str().into());
                    }
                }
                CommandArgsOperator::Remove => {
                    let removed: HashSet<_> = overrider.value.iter().map(String::as_str).collect();
                    arguments.retain(|argument| {
                        argument.as_str().is_none_or(|text| !removed.contains(text))
                    });
                }
            }
            recorder.record_write(
                path,
                WriteKind::Additive,
                WriteEffect::from_values(&old_length, &arguments.len()),
            )
        },
    )
}

pub(crate) fn apply_env_overrider(
    object: &mut Value,
    overrider: &EnvOverrider,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    let name = &overrider.container_name;
    let operator = overrider.operator;
    let scope = if name.is_empty() {
        ContainerScope::Main
    } else {
        ContainerScope::All
    };
    let is_selected = |container: &str| name.is_empty() || container == name;
    visit_containers(object, scope, is_selected, |container, path| {
        if operator != OverriderOperator::Add && !container.contains_key("env") {
            return Ok(());
        }
        let path = path + "/env";
        let env = get_or_insert_list(container, "env", &path)?;
        for variable in &overrider.value {
            budget::check_cpu_time().map_err(|error| format!("write {path}: {error}"))?;
            let new = json!(variable);
            let size = ValueSize::from_value(&new);
            let mut is_present = false;
            // A name can occur twice, and the last takes precedence, so all occurrences are
            // changed.
            for (index, old) in env
                .iter_mut()
                .enumerate()
                .filter(|(_, old)| old["name"] == variable.name)
            {
                let item_path = format!("{path}/{index}");
                recorder.charge_value(&item_path, size)?;
                recorder.record_write(
                    item_path,
                    WriteKind::Overwrite,
                    WriteEffect::from_operation(operator, Some(old), &new),
                )?;
                *old = new.clone();
                is_present = true;
            }
            match operator {
                OverriderOperator::Remove => env.retain(|old| old["name"] != variable.name),
                OverriderOperator::Add if !is_present => {
                    let item_path = format!("{path}/{}", env.len());
                    recorder.charge_value(&item_path, size)?;
                    recorder.record_write(item_path, WriteKind::Additive, WriteEffect::Changed)?;
                    env.push(new);
                }
                OverriderOperator::Add | OverriderOperator::Replace => {}
            }
        }
        Ok(())
    })
}

/// The list `field` of `container`, which is created if absent. `path` is used in the error.
fn get_or_insert_list<'a>(
    container: &'a mut Map<String, Value>,
    field: &str,
    path: &str,
) -> Result<&'a mut Vec<Value>, RuleError> {
    let value = container.entry(field).or_insert(Value::Null);
    if value.is_null() {
        *value = Value::Array(Vec::new());
    }
    value
        .as_array_mut()
        .ok_or_else(|| format!("{path} is not a list").into())
}
