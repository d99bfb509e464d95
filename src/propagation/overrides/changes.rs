//! Computes the field-level difference of two values. Named list items are matched by name.

use serde_json::Value;

use crate::api::budget;
use crate::api::pointer::push_segment;
use crate::manifest::index_items_by_name;

/// One changed field.
#[derive(Debug, PartialEq)]
pub(crate) struct FieldChange<'a> {
    /// A JSON Pointer: into the new value, or into the old one for a removal.
    pub(crate) path: String,
    /// `path` with the index of each named item replaced by `[name]`, so that it is
    /// order-independent.
    pub(crate) named_path: String,
    /// The old value; `None` if the field was added.
    pub(crate) old: Option<&'a Value>,
    /// The new value; `None` if the field was removed.
    pub(crate) new: Option<&'a Value>,
}

/// The changes from `old` to `new`, which are both located at `path`. Within a render they are
/// incomplete if its memory limit is exceeded.
pub(crate) fn diff_values<'a>(
    path: &str,
    old: Option<&'a Value>,
    new: Option<&'a Value>,
) -> Vec<FieldChange<'a>> {
    let mut changes = Vec::new();
    collect_changes(
        FieldChange {
            path: path.to_owned(),
            named_path: path.to_owned(),
            old,
            new,
        },
        &mut changes,
    );
    changes
}

fn collect_changes<'a>(current: FieldChange<'a>, changes: &mut Vec<FieldChange<'a>>) {
    let mut visit_child =
        |segment: &str, named_segment: &str, old: Option<&'a Value>, new: Option<&'a Value>| {
            let path_bytes = current.path.len() + current.named_path.len();
            if old != new && budget::charge_memory(path_bytes).is_ok() {
                let mut path = current.path.clone();
                let mut named_path = current.named_path.clone();
                push_segment(&mut path, segment);
                push_segment(&mut named_path, named_segment);
                collect_changes(
                    FieldChange {
                        path,
                        named_path,
                        old,
                        new,
                    },
                    changes,
                );
            }
        };
    match (current.old, current.new) {
        (Some(Value::Object(old)), Some(Value::Object(new))) => {
            for (key, value) in old {
                visit_child(key, key, Some(value), new.get(key));
            }
            for (key, value) in new.iter().filter(|(key, _)| !old.contains_key(*key)) {
                visit_child(key, key, None, Some(value));
            }
        }
        (Some(Value::Array(old)), Some(Value::Array(new)))
            if let Some((old_by_name, new_by_name)) =
                index_items_by_name(old).zip(index_items_by_name(new)) =>
        {
            for (index, item) in new.iter().enumerate() {
                visit_child(
                    &index.to_string(),
                    &format_item_segment(item),
                    old_by_name.get(get_item_name(item)).copied(),
                    Some(item),
                );
            }
            for (index, item) in old
                .iter()
                .enumerate()
                .filter(|(_, item)| !new_by_name.contains_key(get_item_name(item)))
            {
                visit_child(
                    &index.to_string(),
                    &format_item_segment(item),
                    Some(item),
                    None,
                );
            }
        }
        (old, new) if old != new => changes.push(current),
        _ => {}
    }
}

/// Whether every item has a unique `name`.
pub(crate) fn has_unique_names(items: &[Value]) -> bool {
    index_items_by_name(items).is_some()
}

/// The segment of `item` in a `named_path`.
pub(crate) fn format_item_segment(item: &Value) -> String {
    format!("[{}]", get_item_name(item))
}

fn get_item_name(item: &Value) -> &str {
    item["name"].as_str().unwrap_or_default()
}
