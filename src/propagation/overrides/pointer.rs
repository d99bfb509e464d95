//! JSON Patch with Karmada's negative indices, and an `add` that creates missing parent maps.
//! Errors contain path segments but never values.

use std::borrow::Cow;
use std::fmt::{self, Write};

use serde_json::{Map, Value};

use crate::api::overrides::OverriderOperator;
use crate::api::pointer::{iter_segments, push_segment};
use crate::manifest::{MAP_NODE_BYTES, ValueSize};

/// The segment limit of a path. Since `add` creates parents, it also limits the nesting depth.
pub(crate) const MAX_SEGMENT_COUNT: usize = 100;

/// The fields that are string maps, in which a numeric segment is a key and not an index.
const STRING_MAP_FIELDS: [&str; 7] = [
    "labels",
    "annotations",
    "matchLabels",
    "nodeSelector",
    "data",
    "stringData",
    "binaryData",
];

/// A JSON Pointer that cannot be resolved or patched.
#[derive(Debug, thiserror::Error)]
pub(crate) enum PathError {
    /// `path` ends at the first missing segment.
    #[error("{path} does not exist{hint}")]
    Missing { path: String, hint: PathHint },
    #[error("index {token} is invalid for the list {path} of length {length}")]
    InvalidIndex {
        path: String,
        token: String,
        length: usize,
    },
    #[error("{} is neither a map nor a list{}", if .0.is_empty() { "the document" } else { .0 }, .1)]
    NotContainer(String, PathHint),
    #[error("the document root cannot be removed")]
    RootRemoval,
}

/// The probable cause of a [`PathError`], displayed as a suffix of its message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PathHint {
    None,
    /// A key with a slash, such as `example.com/tier`, was split into two segments.
    UnescapedSlash,
    /// The missing field is a list, which `add` does not create.
    MissingList,
}

impl fmt::Display for PathHint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "",
            Self::UnescapedSlash => " (in a key, write / as ~1 and ~ as ~0)",
            Self::MissingList => {
                " (add creates missing maps but not lists: add the whole list, or use merge)"
            }
        })
    }
}

/// Whether a traversal creates the missing maps on its path.
#[derive(Clone, Copy, PartialEq)]
enum MissingParents {
    Create,
    Fail,
}

/// A JSON Pointer that was resolved against a document.
#[derive(Debug, Default)]
pub(crate) struct ResolvedPath {
    /// The path, with `-` and negative indexes resolved.
    pub(crate) path: String,
    /// The name of the first named list item on the path.
    pub(crate) item_name: Option<String>,
    /// The number of missing maps that were created on the path.
    created_map_count: usize,
}

impl ResolvedPath {
    /// The size that writing `value` at this path adds, with its key and the created maps.
    pub(crate) fn measure_write(&self, value: &Value) -> ValueSize {
        let size = ValueSize::from_value(value);
        ValueSize {
            bytes: size.bytes + self.created_map_count * MAP_NODE_BYTES,
            text_bytes: size.text_bytes + self.path.len(),
            ..size
        }
    }

    fn push_key(&mut self, key: &str) {
        push_segment(&mut self.path, key);
    }

    fn push_index(&mut self, index: usize, item: Option<&Value>) {
        _ = write!(self.path, "/{index}");
        if self.item_name.is_none() {
            self.item_name = item
                .and_then(|item| item["name"].as_str())
                .map(str::to_owned);
        }
    }

    /// Parses `token` as an index below `index_limit`. A negative index counts from the end.
    fn resolve_index(
        &self,
        token: &str,
        length: usize,
        index_limit: usize,
    ) -> Result<usize, PathError> {
        let index = token.parse::<isize>().ok();
        let index = index.and_then(|index| {
            usize::try_from(index)
                .ok()
                .or(index_limit.checked_add_signed(index))
        });
        index
            .filter(|index| *index < index_limit)
            .ok_or_else(|| PathError::InvalidIndex {
                path: self.path.clone(),
                token: token.to_owned(),
                length,
            })
    }
}

/// The value at `path`, which must exist.
pub(crate) fn resolve_pointer<'a>(
    root: &'a mut Value,
    path: &str,
) -> Result<(&'a mut Value, ResolvedPath), PathError> {
    let segments: Vec<_> = iter_segments(path).collect();
    traverse_segments(root, &segments, segments.len(), MissingParents::Fail)
}

/// Applies one patch operation to `root`, and returns the value that it replaced or removed.
pub(crate) fn apply_patch_operation(
    root: &mut Value,
    operation: OverriderOperator,
    path: &str,
    value: &Value,
) -> Result<(Option<Value>, ResolvedPath), PathError> {
    let segments: Vec<_> = iter_segments(path).collect();
    let (last, parents) = match (segments.split_last(), operation) {
        (None, OverriderOperator::Remove) => return Err(PathError::RootRemoval),
        (None, _) | (_, OverriderOperator::Replace) => {
            let (target, resolved) =
                traverse_segments(root, &segments, segments.len(), MissingParents::Fail)?;
            return Ok((Some(std::mem::replace(target, value.clone())), resolved));
        }
        (Some(split), _) => split,
    };
    let is_add = operation == OverriderOperator::Add;
    let missing_parents = if is_add {
        MissingParents::Create
    } else {
        MissingParents::Fail
    };
    let (parent, mut resolved) =
        traverse_segments(root, &segments, parents.len(), missing_parents)?;
    let old = match parent {
        Value::Object(map) => {
            resolved.push_key(last);
            if is_add {
                map.insert(last.to_string(), value.clone())
            } else {
                Some(map.remove(&**last).ok_or_else(|| PathError::Missing {
                    path: resolved.path.clone(),
                    hint: PathHint::None,
                })?)
            }
        }
        Value::Array(items) if is_add => {
            let index = resolved.resolve_index(
                if last == "-" { "-1" } else { last },
                items.len(),
                items.len() + 1,
            )?;
            resolved.push_index(index, None);
            items.insert(index, value.clone());
            None
        }
        Value::Array(items) => {
            let index = resolved.resolve_index(last, items.len(), items.len())?;
            resolved.push_index(index, items.get(index));
            Some(items.remove(index))
        }
        _ => return Err(build_not_container_error(resolved, parents.last())),
    };
    Ok((old, resolved))
}

/// Traverses the first `depth` of `segments` from `root`.
fn traverse_segments<'a>(
    root: &'a mut Value,
    segments: &[Cow<str>],
    depth: usize,
    missing_parents: MissingParents,
) -> Result<(&'a mut Value, ResolvedPath), PathError> {
    let can_create = missing_parents == MissingParents::Create;
    let mut resolved = ResolvedPath {
        path: String::with_capacity(64),
        ..ResolvedPath::default()
    };
    let mut node = root;
    if can_create && node.is_null() {
        *node = Value::Object(Map::new());
    }
    for (segment_index, segment) in segments[..depth].iter().enumerate() {
        node = match node {
            Value::Object(map) => {
                resolved.push_key(segment);
                let find_hint = || find_missing_segment_hint(segments, segment_index);
                if can_create
                    && map.get(&**segment).is_none_or(Value::is_null)
                    && find_hint().is_none()
                {
                    map.insert(segment.to_string(), Value::Object(Map::new()));
                    resolved.created_map_count += 1;
                }
                match map.get_mut(&**segment) {
                    Some(child) => child,
                    None => {
                        let hint = find_hint()
                            .filter(|hint| can_create || *hint == PathHint::UnescapedSlash)
                            .unwrap_or(PathHint::None);
                        return Err(PathError::Missing {
                            path: resolved.path,
                            hint,
                        });
                    }
                }
            }
            Value::Array(items) => {
                let index = resolved.resolve_index(segment, items.len(), items.len())?;
                resolved.push_index(index, items.get(index));
                &mut items[index]
            }
            _ => {
                return Err(build_not_container_error(
                    resolved,
                    segments[..segment_index].last(),
                ));
            }
        };
    }
    Ok((node, resolved))
}

/// The reason, if any, that the missing segment at `segment_index` is probably not a map.
fn find_missing_segment_hint(segments: &[Cow<str>], segment_index: usize) -> Option<PathHint> {
    let segment = &*segments[segment_index];
    let next = segments.get(segment_index + 1)?;
    let is_metadata_key = matches!(
        &segments[..segment_index],
        [.., parent, map] if parent == "metadata" && STRING_MAP_FIELDS.contains(&&**map)
    );
    if segment.contains('.') || is_metadata_key {
        return Some(PathHint::UnescapedSlash);
    }
    let is_index = next == "-" || next.parse::<isize>().is_ok();
    let is_key =
        STRING_MAP_FIELDS.contains(&segment) && next != "-" && segment_index + 2 == segments.len();
    (is_index && !is_key).then_some(PathHint::MissingList)
}

fn build_not_container_error(resolved: ResolvedPath, key: Option<&Cow<str>>) -> PathError {
    PathError::NotContainer(
        resolved.path,
        if key.is_some_and(|key| key.contains('.')) {
            PathHint::UnescapedSlash
        } else {
            PathHint::None
        },
    )
}
