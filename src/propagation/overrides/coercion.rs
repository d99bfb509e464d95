//! Converts expanded variables from strings to the numbers and Booleans that their fields require.

use serde_json::Value;

use super::{pointer, variables};
use crate::api::budget;
use crate::api::object::as_items;
use crate::api::overrides::{OverriderOperator, OverriderSet};
use crate::api::pointer::{escape_segment, iter_segments};
use crate::manifest::{FieldType, matches_scalar_type};

/// Converts the values in `expanded`, which is `original` with its variables expanded. This must
/// run before any patch is applied, since a converted value can be a list's merge key.
pub(crate) fn coerce_values(
    original: &OverriderSet,
    expanded: &mut OverriderSet,
    object: &mut Value,
) -> Result<(), String> {
    let object_type = FieldType::from_object(object);
    if let (Some(original), Some(expanded)) = (&original.merge, &mut expanded.merge) {
        coerce_value(
            original,
            expanded,
            object_type.map_or(CoercionTarget::Custom(object), CoercionTarget::BuiltIn),
            "",
        )?;
    }
    for (original, expanded) in original.plaintext.iter().zip(&mut expanded.plaintext) {
        if original.value == expanded.value || expanded.operator == OverriderOperator::Remove {
            continue;
        }
        let path = &expanded.path;
        let target = match object_type {
            Some(object_type) => CoercionTarget::BuiltIn(resolve_type(object_type, path)),
            None => CoercionTarget::Custom(
                pointer::resolve_pointer(object, path)
                    .map_or(&Value::Null, |(current, _)| &*current),
            ),
        };
        coerce_value(&original.value, &mut expanded.value, target, path)?;
    }
    let original_variables = original
        .env_overrider
        .iter()
        .flat_map(|overrider| &overrider.value);
    let expanded_variables = expanded
        .env_overrider
        .iter_mut()
        .flat_map(|overrider| &mut overrider.value);
    for (original, expanded) in original_variables.zip(expanded_variables) {
        if let (Some(original), Some(expanded)) = (&original.value_from, &mut expanded.value_from) {
            coerce_value(
                original,
                expanded,
                CoercionTarget::BuiltIn(FieldType::Struct("EnvVarSource")),
                "valueFrom",
            )?;
        }
    }
    Ok(())
}

/// The field that a value is written to.
#[derive(Clone, Copy)]
enum CoercionTarget<'a> {
    /// A field of a built-in kind, with its type.
    BuiltIn(FieldType),
    /// A field of a custom kind, with its current value.
    Custom(&'a Value),
}

impl CoercionTarget<'_> {
    fn get_child(self, key: &str) -> Self {
        match self {
            Self::BuiltIn(field_type) => {
                Self::BuiltIn(field_type.get_child_type(key).unwrap_or(FieldType::Any))
            }
            Self::Custom(current) => Self::Custom(&current[key]),
        }
    }

    /// The items of a list have the same type, so a new item takes the type of the first.
    fn get_item(self, index: usize, item: &Value) -> Self {
        match self {
            Self::BuiltIn(field_type) => Self::BuiltIn(field_type.get_item_type()),
            Self::Custom(list) => {
                let same_name = as_items(list).iter().find(|candidate| {
                    candidate["name"].is_string() && candidate["name"] == item["name"]
                });
                Self::Custom(same_name.or(list.get(index)).unwrap_or(&list[0]))
            }
        }
    }

    fn infer_type(self, path: &str) -> FieldType {
        match self {
            Self::BuiltIn(field_type) => field_type,
            Self::Custom(Value::Bool(_)) => FieldType::Boolean,
            Self::Custom(Value::Null | Value::Number(_)) if path == "/spec/replicas" => {
                FieldType::Int32
            }
            Self::Custom(Value::Number(_)) => FieldType::Number,
            Self::Custom(_) => FieldType::Any,
        }
    }
}

fn resolve_type(object_type: FieldType, path: &str) -> FieldType {
    iter_segments(path).fold(object_type, |parent, segment| match parent {
        FieldType::List(_) => parent.get_item_type(),
        _ => parent.get_child_type(&segment).unwrap_or(FieldType::Any),
    })
}

fn coerce_value(
    original: &Value,
    expanded: &mut Value,
    target: CoercionTarget,
    path: &str,
) -> Result<(), String> {
    budget::check_cpu_time()?;
    if original == expanded {
        return Ok(());
    }
    match expanded {
        Value::Object(map) => map.iter_mut().try_for_each(|(key, child)| {
            coerce_value(
                &original[key],
                child,
                target.get_child(key),
                &format!("{path}/{}", escape_segment(key)),
            )
        }),
        Value::Array(list) => list.iter_mut().enumerate().try_for_each(|(index, item)| {
            let item_target = target.get_item(index, item);
            coerce_value(
                &original[index],
                item,
                item_target,
                &format!("{path}/{index}"),
            )
        }),
        Value::String(text) => {
            let field_type = target.infer_type(path);
            // JSON's syntax rejects `0644`, which could be octal or decimal.
            let is_container = text.trim_start().starts_with(['{', '[']);
            let parsed = (!is_container)
                .then(|| serde_json::from_str::<Value>(text).ok())
                .flatten();
            let parsed =
                parsed.filter(|value| !value.is_string() && matches_scalar_type(value, field_type));
            match (field_type, parsed) {
                (FieldType::Quantity, _) => {}
                (_, Some(value)) => *expanded = value,
                // A custom field that currently is a number may also accept a string such as `25%`.
                (FieldType::Number, None) if matches!(target, CoercionTarget::Custom(_)) => {}
                (
                    FieldType::Int32 | FieldType::Int64 | FieldType::Number | FieldType::Boolean,
                    None,
                ) => {
                    let names =
                        variables::list_variable_names(original.as_str().unwrap_or_default())
                            .join(" and ");
                    let expected = field_type.describe_type();
                    return Err(format!(
                        "{path} must be {expected}, but the value of {names} cannot be parsed as \
                         that type"
                    ));
                }
                (_, None) => {}
            }
            Ok(())
        }
        _ => Ok(()),
    }
}
