//! Field paths that address list items by name, so that they stay valid when a list changes.
//!
//! A path is a JSON Pointer in which the segment of a list item is its index or `=NAME`.

use std::collections::HashSet;

use serde_json::Value;

use crate::api::pointer::{iter_segments, push_segment};

fn find_item_index(items: &[Value], segment: &str) -> Option<usize> {
    match segment.strip_prefix('=') {
        Some(name) => items.iter().position(|item| item["name"] == name),
        None => segment.parse().ok(),
    }
}

pub(super) fn get_field<'a>(object: &'a Value, path: &str) -> Option<&'a Value> {
    iter_segments(path).try_fold(object, |node, segment| match node {
        Value::Array(items) => items.get(find_item_index(items, &segment)?),
        _ => node.get(&*segment),
    })
}

pub(super) fn get_field_mut<'a>(object: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    iter_segments(path).try_fold(object, |node, segment| match node {
        Value::Array(items) => {
            let index = find_item_index(items, &segment)?;
            items.get_mut(index)
        }
        _ => node.get_mut(&*segment),
    })
}

/// A field whose value differs between two objects.
pub(super) struct FieldDifference<'a> {
    pub(super) path: String,
    pub(super) first: &'a Value,
    pub(super) second: &'a Value,
}

/// Lists the innermost fields that differ. A path has only the keys and names that both objects
/// have: a map with different keys, or a list with a different length, differs as a whole. A list
/// that is only reordered does not differ.
pub(super) fn list_differences<'a>(
    first: &'a Value,
    second: &'a Value,
) -> Vec<FieldDifference<'a>> {
    let mut differences = Vec::new();
    collect_differences(first, second, String::new(), &mut differences);
    differences
}

fn collect_differences<'a>(
    first: &'a Value,
    second: &'a Value,
    path: String,
    differences: &mut Vec<FieldDifference<'a>>,
) {
    let mut visit_child = |segment: &str, first, second| {
        let mut path = path.clone();
        push_segment(&mut path, segment);
        collect_differences(first, second, path, differences);
    };
    match (first, second) {
        _ if first == second => {}
        (Value::Object(fields), Value::Object(others))
            if path.is_empty() || fields.keys().eq(others.keys()) =>
        {
            for (key, value) in fields {
                visit_child(key, value, &second[key]);
            }
        }
        (Value::Array(items), Value::Array(others)) if items.len() == others.len() => {
            if is_permutation(items, others) {
                return;
            }
            let mut seen_names = HashSet::new();
            for (index, (item, other)) in items.iter().zip(others).enumerate() {
                let segment = match item["name"].as_str() {
                    Some(name) if seen_names.insert(name) && other["name"] == name => {
                        format!("={name}")
                    }
                    _ => index.to_string(),
                };
                visit_child(&segment, item, other);
            }
        }
        _ => differences.push(FieldDifference {
            path,
            first,
            second,
        }),
    }
}

fn is_permutation(first: &[Value], second: &[Value]) -> bool {
    let sort_items = |items: &[Value]| {
        let mut texts: Vec<_> = items.iter().map(Value::to_string).collect();
        texts.sort_unstable();
        texts
    };
    sort_items(first) == sort_items(second)
}
