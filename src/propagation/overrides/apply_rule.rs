//! Applies one rule to one object. This defines the order of the overriders, and implements those
//! that are independent of the kind.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::error::RuleError;
use super::patch_target::{DocumentFormat, PatchTarget};
use super::protected_fields::ProtectedFields;
use super::recorder::{PatchRecorder, WriteEffect, WriteKind, check_depth};
use super::{
    AppliedRule, CompiledOverridePolicy, OverrideError, OverriderRef, PatchWarningKind, changes,
    coercion, containers, pointer, variables,
};
use crate::api::budget::{self, BudgetError};
use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, as_items, truncate_text};
use crate::api::overrides::{
    FieldOverrider, MetadataOverrider, OverrideValueSource, OverriderOperator, OverriderSet,
    PlaintextOverrider, SecretKeyRef,
};
use crate::api::pointer::push_segment;
use crate::api::{self, selector};
use crate::application::secret_reference::build_secret_reference;
use crate::manifest::{self, ValueSize};
use crate::propagation::interpreter::get_pod_spec_path;

/// Applies the rule `rule_index` of `policy` to `target`. `earlier_rules` were already applied to
/// it. After an error, `target` is partially patched.
pub(super) fn apply_rule(
    policy: &Arc<CompiledOverridePolicy>,
    rule_index: usize,
    target: &mut PatchTarget,
    cluster: &Cluster,
    earlier_rules: &[AppliedRule],
) -> Result<AppliedRule, OverrideError> {
    let applied_rule = AppliedRule {
        policy: Arc::clone(policy),
        rule_index,
        paths: Vec::new(),
        warnings: Vec::new(),
        partial_writes: Vec::new(),
    };
    let rule = &policy.rules()[rule_index];
    if rule.omit {
        return Ok(applied_rule);
    }
    let build_error =
        |overrider, error| OverrideError::from_rule(policy, rule_index, overrider, error);
    let overriders = if rule.variables {
        let mut expanded = variables::expand_variables(&rule.overriders, cluster)
            .map_err(|cause| build_error(None, cause.into()))?;
        coercion::coerce_values(&rule.overriders, &mut expanded, &mut target.object)
            .map_err(|cause| build_error(None, cause.into()))?;
        Cow::Owned(expanded)
    } else {
        Cow::Borrowed(&rule.overriders)
    };
    let protected_fields = ProtectedFields::new(&target.object, policy);
    let mut recorder = PatchRecorder::new(applied_rule, earlier_rules, &target.object);
    apply_overriders(target, &overriders, &mut recorder)
        .map_err(|error| build_error(Some(recorder.current_overrider()), error))?;
    target
        .prepare_metadata()
        .and_then(|object| Ok(protected_fields.verify_unchanged(object)?))
        .map_err(|error| build_error(None, error))?;
    Ok(recorder.into_applied_rule())
}

fn apply_overriders(
    target: &mut PatchTarget,
    overriders: &OverriderSet,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    if let Some(patch) = &overriders.merge {
        recorder.run_overrider(target, OverriderRef::MERGE, |target, recorder| {
            apply_merge_patch(target.prepare_merge(patch)?, patch, recorder)
        })?;
    }
    recorder.run_overriders(
        target,
        "imageOverrider",
        &overriders.image_overrider,
        |target, overrider, recorder| {
            let object = match &overrider.predicate {
                Some(predicate) => target.prepare_path(&predicate.path)?,
                None => prepare_pod_spec(target)?,
            };
            containers::apply_image_overrider(object, overrider, recorder)
        },
    )?;
    for (overrider_field, container_field, overriders) in [
        ("commandOverrider", "command", &overriders.command_overrider),
        ("argsOverrider", "args", &overriders.args_overrider),
    ] {
        recorder.run_overriders(
            target,
            overrider_field,
            overriders,
            |target, overrider, recorder| {
                let object = prepare_pod_spec(target)?;
                containers::apply_command_args_overrider(
                    object,
                    container_field,
                    overrider,
                    recorder,
                )
            },
        )?;
    }
    recorder.run_overriders(
        target,
        "envOverrider",
        &overriders.env_overrider,
        |target, overrider, recorder| {
            containers::apply_env_overrider(prepare_pod_spec(target)?, overrider, recorder)
        },
    )?;
    for (overrider_field, map, overriders) in [
        ("labelsOverrider", "labels", &overriders.labels_overrider),
        (
            "annotationsOverrider",
            "annotations",
            &overriders.annotations_overrider,
        ),
    ] {
        recorder.run_overriders(
            target,
            overrider_field,
            overriders,
            |target, overrider, recorder| {
                apply_metadata_overrider(
                    target.prepare_path("/metadata")?,
                    map,
                    overrider,
                    recorder,
                )
            },
        )?;
    }
    recorder.run_overriders(
        target,
        "fieldOverrider",
        &overriders.field_overrider,
        apply_field_overrider,
    )?;
    recorder.run_overriders(
        target,
        "plaintext",
        &overriders.plaintext,
        |target, overrider, recorder| {
            apply_plaintext_overrider(target.prepare_path(&overrider.path)?, overrider, recorder)
        },
    )
}

fn prepare_pod_spec(target: &mut PatchTarget) -> Result<&mut Value, RuleError> {
    match get_pod_spec_path(&target.object) {
        Some(path) => target.prepare_path(path),
        None => Ok(&mut target.object),
    }
}

fn apply_plaintext_overrider(
    object: &mut Value,
    overrider: &PlaintextOverrider,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    let PlaintextOverrider {
        path,
        operator,
        value,
        value_from,
    } = overrider;
    let reference = value_from
        .as_ref()
        .map(|source| build_value_reference(object, path, source));
    let reference = reference.transpose()?;
    let value = reference.as_ref().unwrap_or(value);
    let (old, mut resolved) = pointer::apply_patch_operation(object, *operator, path, value)
        .map_err(|error| RuleError::from_path_error(operator, path, &error))?;
    recorder.warn_if_addressed_by_index(&mut resolved);
    if *operator != OverriderOperator::Remove {
        recorder.charge_value(&resolved.path, resolved.measure_write(value))?;
        recorder.warn_on_unknown_fields(object, &resolved.path);
    }
    if let Some(discarded) = old
        .as_ref()
        .filter(|_| *operator == OverriderOperator::Add)
        .and_then(|old| describe_discarded_entries(old, value))
    {
        recorder.record_warning(PatchWarningKind::Discards {
            path: resolved.path.clone(),
            discarded,
        });
    }
    let effect = WriteEffect::from_operation(*operator, old.as_ref(), value);
    recorder.record_write(
        resolved.path,
        WriteKind::from_old_value(old.as_ref()),
        effect,
    )
}

/// Only a Secret and an application's values keep a value out of statuses, errors and diffs.
fn build_value_reference(
    object: &Value,
    path: &str,
    source: &OverrideValueSource,
) -> Result<Value, String> {
    let key = object.to_key();
    let is_secret_key = path
        .strip_prefix("/data/")
        .is_some_and(|name| !name.contains('/'));
    if (api::SECRET.matches_key(&key) && is_secret_key)
        || (api::APPLICATION.matches_key(&key) && path.starts_with("/spec/values/"))
    {
        let SecretKeyRef { name, key } = &source.secret_key_ref;
        return Ok(build_secret_reference(name, key));
    }
    Err(format!(
        "valueFrom cannot write {path} of a {}: it requires /data/KEY of a Secret, or a path under \
         /spec/values of an Application",
        key.kind()
    ))
}

/// Formats the keys or items of `old` that are missing from `new`.
fn describe_discarded_entries(old: &Value, new: &Value) -> Option<String> {
    let new_items = as_items(new);
    let discarded: Vec<Cow<str>> = match old {
        Value::Object(map) => map
            .keys()
            .filter(|key| new.get(key).is_none())
            .map(Cow::from)
            .collect(),
        Value::Array(items) => {
            let new_names: HashSet<_> = new_items.iter().map(|item| &item["name"]).collect();
            let new_items: HashSet<_> = new_items.iter().collect();
            (items.iter().enumerate())
                .filter_map(|(index, item)| match item["name"].as_str() {
                    Some(name) => (!new_names.contains(&item["name"])).then(|| name.into()),
                    None => (!new_items.contains(item)).then(|| format!("item {index}").into()),
                })
                .collect()
        }
        _ => return None,
    };
    (!discarded.is_empty()).then(|| truncate_text(&discarded.join(", "), 200))
}

fn apply_metadata_overrider(
    object: &mut Value,
    map: &str,
    overrider: &MetadataOverrider,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    for (key, value) in &overrider.value {
        if overrider.operator != OverriderOperator::Add
            && object["metadata"][map].get(key).is_none()
        {
            continue;
        }
        let mut path = ["/metadata/", map].concat();
        push_segment(&mut path, key);
        if map == "labels" && !selector::is_valid_label_value(value) {
            return Err(format!(
                "{} {path}: the variables do not expand to a valid label value",
                overrider.operator
            )
            .into());
        }
        apply_plaintext_overrider(
            object,
            &PlaintextOverrider {
                path,
                operator: overrider.operator,
                value: value.as_str().into(),
                value_from: None,
            },
            recorder,
        )?;
    }
    Ok(())
}

fn apply_field_overrider(
    target: &mut PatchTarget,
    overrider: &FieldOverrider,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    let path = &overrider.field_path;
    let (format, operations) = if overrider.yaml.is_empty() {
        (DocumentFormat::Json, &overrider.json)
    } else {
        (DocumentFormat::Yaml, &overrider.yaml)
    };
    let document = target.open_document(path, format)?;
    for operation in operations {
        let operator = operation.operator;
        let sub_path = &operation.sub_path;
        let (old, resolved_sub_path) = pointer::apply_patch_operation(
            &mut document.root,
            operator,
            sub_path,
            &operation.value,
        )
        .map_err(|error| format!("{operator} {sub_path} in the document at {path}: {error}"))?;
        recorder.charge_size(path, resolved_sub_path.measure_write(&operation.value))?;
        recorder.record_write(
            document.path.clone(),
            WriteKind::Partial(resolved_sub_path.path.into()),
            WriteEffect::from_operation(operator, old.as_ref(), &operation.value),
        )?;
    }
    if let Some(patch) = recorder.get_changing_patch() {
        document.last_change = Some(patch);
    }
    Ok(())
}

fn apply_merge_patch(
    object: &mut Value,
    patch: &Value,
    recorder: &mut PatchRecorder,
) -> Result<(), RuleError> {
    let mut old_values = Vec::new();
    collect_patch_targets(patch, Some(object), String::new(), &mut old_values)
        .map_err(|error| format!("merge: {error}"))?;
    let is_secret = object.is_group_kind("", "Secret");
    let imageless_containers = containers::list_containers_without_image(object);
    let imageless_containers: HashSet<_> = imageless_containers.iter().collect();
    manifest::apply_strategic_merge(object, patch).map_err(
        |error| match budget::check_cpu_time() {
            Err(budget_error) => format!("merge: {budget_error}"),
            Ok(()) if is_secret => {
                "merge: the patch is invalid for a Secret; the error is redacted".to_owned()
            }
            Ok(()) => format!("merge: {error}"),
        },
    )?;
    if let Some(name) = containers::list_containers_without_image(object)
        .iter()
        .find(|name| !imageless_containers.contains(name))
    {
        return Err(format!(
            "merge: container {name} does not exist, and the patch has no image to create it"
        )
        .into());
    }
    // A merge adds at most its patch.
    recorder.charge_size("/", ValueSize::from_value(patch))?;
    for (path, old) in old_values {
        let new = object.pointer(&path);
        if let Some(new) = new {
            check_depth(&path, ValueSize::from_value(new))?;
        }
        if old.as_ref() == new && new.is_some_and(|value| !value.is_array()) {
            recorder.record_write(path, WriteKind::Overwrite, WriteEffect::Unchanged)?;
            continue;
        }
        let changes = changes::diff_values(&path, old.as_ref(), new);
        // A reordered list has changed, although `diff_values` reports no field.
        recorder.record_effect(WriteEffect::from_values(&old.as_ref(), &new));
        for change in changes {
            if change.new.is_some() {
                recorder.warn_on_unknown_fields(object, &change.path);
            }
            recorder.record_write(
                change.path,
                WriteKind::from_old_value(change.old),
                WriteEffect::Changed,
            )?;
        }
    }
    Ok(())
}

/// Appends to `targets` the current value of each path that `patch` can change: its scalars, its
/// lists, and its maps with directives.
fn collect_patch_targets(
    patch: &Value,
    target: Option<&Value>,
    path: String,
    targets: &mut Vec<(String, Option<Value>)>,
) -> Result<(), BudgetError> {
    budget::charge_memory(path.len())?;
    let has_no_directives =
        |map: &&Map<String, Value>| !map.is_empty() && !map.keys().any(|key| key.starts_with('$'));
    let Some(map) = patch.as_object().filter(has_no_directives) else {
        targets.push((path, target.cloned()));
        return budget::check_cpu_time();
    };
    for (key, child) in map {
        let mut path = path.clone();
        push_segment(&mut path, key);
        collect_patch_targets(
            child,
            target.and_then(|target| target.get(key)),
            path,
            targets,
        )?;
    }
    Ok(())
}
