//! Named paths: JSON Pointers in which a list item with a unique name is the segment `[name]`. They
//! stay valid when lists are reordered.

use serde_json::Value;

use crate::api::pointer::{iter_segments, push_segment};
use crate::propagation::overrides::changes;
use crate::propagation::overrides::changes::{format_item_segment, has_unique_names};

/// Returns the value at the named path `path`.
pub(crate) fn get_field<'a>(object: &'a Value, path: &str) -> Option<&'a Value> {
    iter_segments(path).try_fold(object, |node, segment| get_child(node, &segment))
}

fn get_child<'a>(node: &'a Value, segment: &str) -> Option<&'a Value> {
    match node {
        Value::Array(items) if has_unique_names(items) => items
            .iter()
            .find(|item| format_item_segment(item) == segment),
        Value::Array(items) => items.get(segment.parse::<usize>().ok()?),
        _ => node.get(segment),
    }
}

/// Resolves `input`, a JSON Pointer or a dotted path such as `spec.containers[app].image`, to a
/// named path. Returns `None` if `object` has no such field.
pub(crate) fn resolve_field_path(object: &Value, input: &str) -> Option<String> {
    let mut cursor = PathCursor {
        node: object,
        path: String::new(),
    };
    if input.starts_with('/') {
        iter_segments(input).try_for_each(|segment| cursor.enter_segment(&segment))?;
        return Some(cursor.path);
    }
    let mut remaining = input.strip_prefix('.').unwrap_or(input);
    while !remaining.is_empty() {
        let (segment, suffix) = match (remaining.strip_prefix('['), cursor.node) {
            (Some(bracketed), _) => bracketed
                .split_once(']')
                .map(|(segment, suffix)| (segment.trim_matches(['"', '\'']), suffix))?,
            // Keys may contain dots.
            (None, Value::Object(map)) => {
                let is_segment_end =
                    |suffix: &&str| suffix.is_empty() || suffix.starts_with(['.', '[']);
                map.keys().rev().find_map(|key| {
                    Some((
                        key.as_str(),
                        remaining.strip_prefix(key).filter(is_segment_end)?,
                    ))
                })?
            }
            (None, _) => remaining.split_at(remaining.find(['.', '[']).unwrap_or(remaining.len())),
        };
        cursor.enter_segment(segment)?;
        remaining = suffix.strip_prefix('.').unwrap_or(suffix);
    }
    Some(cursor.path)
}

struct PathCursor<'a> {
    node: &'a Value,
    path: String,
}

impl PathCursor<'_> {
    /// Descends to the child `input`: a map key, or the name or index of a list item.
    fn enter_segment(&mut self, input: &str) -> Option<()> {
        let segment = match self.node {
            Value::Array(items) if has_unique_names(items) => {
                let item_at_index = input
                    .parse::<usize>()
                    .ok()
                    .and_then(|index| items.get(index));
                format_item_segment(
                    item_at_index.or_else(|| items.iter().find(|item| item["name"] == input))?,
                )
            }
            _ => input.to_owned(),
        };
        self.node = get_child(self.node, &segment)?;
        push_segment(&mut self.path, &segment);
        Some(())
    }
}

/// Formats a named path in the dotted syntax that [`resolve_field_path`] accepts.
pub(crate) fn format_dotted_path(path: &str) -> String {
    let mut text = String::new();
    for segment in iter_segments(path) {
        let is_identifier =
            segment.starts_with(char::is_alphabetic) && !segment.contains(['.', '[', ']', ' ']);
        text += &match segment.starts_with('[') && segment.ends_with(']') {
            true => segment.into_owned(),
            false if is_identifier => {
                format!("{}{segment}", if text.is_empty() { "" } else { "." })
            }
            false if segment.parse::<usize>().is_ok() => format!("[{segment}]"),
            false => format!("[\"{segment}\"]"),
        };
    }
    text
}

/// Lists the named paths at which `old` and `new` differ. An added map yields its leaf entries, and
/// an added list item yields one path.
pub(crate) fn list_changed_paths(old: &Value, new: &Value) -> Vec<String> {
    let mut paths = Vec::new();
    for change in changes::diff_values("", Some(old), Some(new)) {
        let added = change
            .new
            .filter(|_| change.old.is_none() && !change.named_path.ends_with(']'));
        collect_leaf_paths(change.named_path, added, &mut paths);
    }
    paths
}

fn collect_leaf_paths(path: String, value: Option<&Value>, paths: &mut Vec<String>) {
    let Some(map) = value
        .and_then(Value::as_object)
        .filter(|map| !map.is_empty())
    else {
        return paths.push(path);
    };
    for (key, child) in map {
        let mut path = path.clone();
        push_segment(&mut path, key);
        collect_leaf_paths(path, Some(child), paths);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn resolve_field_path_accepts_pointer_and_dotted_syntax() {
        let object = json!({
            "labels": {"a": 1, "a.b/c": 2},
            "items": [{"name": "x"}, {"name": "y", "args": [3, 4]}],
        });
        for (inputs, value) in [
            (&["labels.a", ".labels.a", "/labels/a"][..], 1),
            (
                &[
                    "labels.a.b/c",
                    "labels[\"a.b/c\"]",
                    "labels['a.b/c']",
                    "/labels/a.b~1c",
                ],
                2,
            ),
            (
                &[
                    "items[y].args[1]",
                    "items[1].args[1]",
                    "items.y.args.1",
                    "/items/1/args/1",
                    "/items/y/args/1",
                ],
                4,
            ),
        ] {
            for input in inputs {
                let path = resolve_field_path(&object, input).unwrap();
                assert_eq!(get_field(&object, &path), Some(&json!(value)), "{input}");
                assert_eq!(
                    resolve_field_path(&object, &format_dotted_path(&path)),
                    Some(path)
                );
            }
        }
        for input in [
            "label",
            "labels.b",
            "items[z]",
            "items[2]",
            "items[y",
            "labels.a.c",
            "items..",
            "/items/-",
        ] {
            assert_eq!(resolve_field_path(&object, input), None, "{input}");
        }
    }
}
