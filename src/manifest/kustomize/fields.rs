//! Kustomize field paths: segments separated by `/`, which apply to every item of a list.

use serde_json::{Map, Value};

use crate::manifest::MAX_DEPTH;

/// Whether [`visit_fields`] creates the missing segments of a path.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MissingFields {
    /// Creates them as maps, except for segments that end in `[]`.
    Create,
    Skip,
}

/// Calls `visitor` on each value at `path`.
pub(crate) fn visit_fields(
    node: &mut Value,
    path: &str,
    missing_fields: MissingFields,
    visitor: &mut impl FnMut(&mut Value),
) {
    visit_fields_at_depth(node, path, missing_fields, 0, visitor);
}

fn visit_fields_at_depth(
    node: &mut Value,
    path: &str,
    missing_fields: MissingFields,
    depth: usize,
    visitor: &mut impl FnMut(&mut Value),
) {
    if path.is_empty() {
        return visitor(node);
    }
    match node {
        Value::Array(items) => {
            for item in items {
                visit_fields_at_depth(item, path, missing_fields, depth + 1, visitor);
            }
        }
        Value::Object(map) if depth < MAX_DEPTH => {
            let (segment, remaining) = split_first_segment(path.strip_prefix('/').unwrap_or(path));
            let (key, is_list) = segment
                .strip_suffix("[]")
                .map_or((&*segment, false), |key| (key, true));
            if missing_fields == MissingFields::Create
                && !is_list
                && map.get(key).is_none_or(Value::is_null)
            {
                map.insert(key.to_owned(), Value::Object(Map::new()));
            }
            if let Some(child) = map.get_mut(key) {
                if is_list && child.is_null() {
                    *child = Value::Array(Vec::new());
                }
                visit_fields_at_depth(child, remaining, missing_fields, depth + 1, visitor);
            }
        }
        _ => {}
    }
}

/// Splits `path` at its first unescaped slash. `\/` is a slash within a key.
fn split_first_segment(path: &str) -> (std::borrow::Cow<'_, str>, &str) {
    let end = path
        .match_indices('/')
        .map(|(index, _)| index)
        .find(|&index| !path[..index].ends_with('\\'));
    let (segment, remaining) = end.map_or((path, ""), |index| (&path[..index], &path[index + 1..]));
    (
        if segment.contains('\\') {
            segment.replace("\\/", "/").into()
        } else {
            segment.into()
        },
        remaining,
    )
}
