//! Formats the YAML diff of one object.
//!
//! Unchanged fields are omitted, so clusters whose manifests differ only in those fields get the
//! same diff.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Map, Value};
use similar::{ChangeTag, TextDiff};

use crate::application::sensitive::mask_sensitive_fields;
use crate::manifest::to_yaml;
use crate::preview::{SecretVisibility, is_sensitive};
use crate::propagation::overrides;

/// The number of lines printed at the start and at the end of a long unchanged range. The start
/// contains the parent keys.
const LEADING_CONTEXT_LINES: usize = 8;
const TRAILING_CONTEXT_LINES: usize = 3;
/// After this timeout the diff is still correct, but may not be minimal.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

/// Formats the YAML diff from `old` to `new`. Each line starts with `+`, `-` or a space.
pub(crate) fn format_object_diff(
    old: Option<Value>,
    mut new: Value,
    secret_visibility: SecretVisibility,
) -> String {
    let is_new = old.is_none();
    let mut old = old.unwrap_or_default();
    if secret_visibility == SecretVisibility::Masked && (is_sensitive(&old) || is_sensitive(&new)) {
        mask_secret_values(&mut old, &mut new);
        mask_sensitive_fields(&mut old, &mut new);
    }
    // The applied-overrides annotations are derived from the other changes, so they are printed
    // only if nothing else changes.
    let mut stripped_old = strip_override_records(&old);
    let mut stripped_new = strip_override_records(&new);
    if is_new {
        return format_line_diff("", &to_yaml(&stripped_new));
    }
    let (old, new) = if stripped_old == stripped_new {
        (&mut old, &mut new)
    } else {
        (&mut stripped_old, &mut stripped_new)
    };
    remove_common_fields(old, new);
    format_line_diff(&format_changed_fields(old), &format_changed_fields(new))
}

/// Masks what a diff would mask in `object`, and also every annotation of a sensitive object, in
/// which tools such as kubectl keep a copy of it.
pub(crate) fn mask_object(object: &mut Value) {
    if !is_sensitive(object) {
        return;
    }
    mask_secret_values(&mut Value::Null, object);
    mask_sensitive_fields(&mut Value::Null, object);
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        for value in annotations.values_mut() {
            *value = "***".into();
        }
    }
}

/// Omits [`EMPTY_PLACEHOLDER`], so that the key of a map that only loses or gains entries is an
/// unchanged line.
fn format_changed_fields(value: &Value) -> String {
    to_yaml(value)
        .replace(&format!(" {EMPTY_PLACEHOLDER}\n"), "\n")
        .replace(&format!("{EMPTY_PLACEHOLDER}\n"), "")
}

/// Replaces a map or list that is empty after the common fields are removed.
const EMPTY_PLACEHOLDER: &str = "__pennant_vacant__";

/// Masks the data values, with distinct masks for those that differ between `old` and `new`.
fn mask_secret_values(old: &mut Value, new: &mut Value) {
    let mask_field = |object: &mut Value, field: &str, other: &Value, side: &str| {
        let mask_value = |value: &Value, other: Option<&Value>| match other {
            Some(other) if other != value => Value::from(format!("*** ({side})")),
            _ => Value::from("***"),
        };
        match object.get_mut(field) {
            Some(Value::Object(map)) => {
                for (key, value) in map {
                    *value = mask_value(value, other.get(key));
                }
            }
            Some(value) => *value = mask_value(value, Some(other)),
            None => {}
        }
    };
    for field in ["data", "stringData", "binaryData"] {
        let before = old[field].clone();
        let after = new[field].clone();
        mask_field(old, field, &after, "before");
        mask_field(new, field, &before, "after");
    }
}

fn strip_override_records(object: &Value) -> Value {
    let mut object = object.clone();
    overrides::remove_override_annotations(&mut object);
    // Removing the last annotation removes the map, so an already empty map must be removed too.
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|key, value| {
            key != "annotations" || !value.as_object().is_some_and(Map::is_empty)
        });
    }
    object
}

/// Removes the fields that are equal in `old` and `new`, except the parents of changed fields.
fn remove_common_fields(old: &mut Value, new: &mut Value) {
    match (&mut *old, &mut *new) {
        (Value::Object(old), Value::Object(new)) => remove_common_entries(old, new, None),
        (Value::Array(old), Value::Array(new)) => remove_common_items(old, new),
        _ => return,
    }
    for side in [old, new] {
        if side.as_object().is_some_and(Map::is_empty) || side.as_array().is_some_and(Vec::is_empty)
        {
            *side = EMPTY_PLACEHOLDER.into();
        }
    }
}

fn remove_common_entries(
    old: &mut Map<String, Value>,
    new: &mut Map<String, Value>,
    retained_key: Option<&str>,
) {
    old.retain(|key, value| match new.get_mut(key) {
        _ if retained_key == Some(key) => true,
        Some(other) if other == value => {
            new.remove(key);
            false
        }
        Some(other) => {
            remove_common_fields(value, other);
            true
        }
        None => true,
    });
}

/// Pairs items by `name`. Lists without unique names, and reordered lists, are left unchanged.
fn remove_common_items(old: &mut Vec<Value>, new: &mut Vec<Value>) {
    let index_by_name = |items: &[Value]| {
        let entries = items
            .iter()
            .enumerate()
            .map(|(index, item)| Some((item["name"].as_str()?.to_owned(), index)));
        entries
            .collect::<Option<HashMap<_, _>>>()
            .filter(|indexes| indexes.len() == items.len())
    };
    let (Some(_), Some(new_indexes)) = (index_by_name(old), index_by_name(new)) else {
        return;
    };
    let pair_indexes =
        |(index, item): (usize, &Value)| Some((index, *new_indexes.get(item["name"].as_str()?)?));
    let pairs: Vec<_> = old.iter().enumerate().filter_map(pair_indexes).collect();
    if !pairs.is_sorted_by_key(|(_, index)| index) {
        return;
    }
    for (old_index, new_index) in pairs {
        match (&mut old[old_index], &mut new[new_index]) {
            (old_item, new_item) if old_item == new_item => {
                *old_item = Value::Null;
                *new_item = Value::Null;
            }
            (Value::Object(old_item), Value::Object(new_item)) => {
                remove_common_entries(old_item, new_item, Some("name"))
            }
            _ => {}
        }
    }
    old.retain(|item| !item.is_null());
    new.retain(|item| !item.is_null());
}

fn format_line_diff(old: &str, new: &str) -> String {
    let diff = TextDiff::configure()
        .timeout(DIFF_TIMEOUT)
        .diff_lines(old, new);
    let mut text = String::new();
    for operation in diff.ops() {
        let line_count = operation.old_range().len();
        for (index, change) in diff.iter_changes(operation).enumerate() {
            let is_hidden = |index| {
                line_count > LEADING_CONTEXT_LINES + TRAILING_CONTEXT_LINES + 1
                    && (LEADING_CONTEXT_LINES..line_count - TRAILING_CONTEXT_LINES).contains(&index)
            };
            match change.tag() {
                ChangeTag::Equal if is_hidden(index) => {
                    text += if index == LEADING_CONTEXT_LINES {
                        "  ...\n"
                    } else {
                        ""
                    }
                }
                tag => text += &format!("{tag} {}", change.value()),
            }
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::labels::APPLIED_OVERRIDES;

    #[test]
    fn object_diff_ignores_override_record_added_to_empty_annotations() {
        let build_object =
            |annotations, size| json!({"metadata": {"annotations": annotations}, "size": size});
        let diff = format_object_diff(
            Some(build_object(json!({}), 1)),
            build_object(json!({APPLIED_OVERRIDES: "[]"}), 2),
            SecretVisibility::Masked,
        );
        assert_eq!(diff, "- size: 1\n+ size: 2\n");
    }
}
