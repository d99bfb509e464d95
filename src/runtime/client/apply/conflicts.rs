//! Finds the fields outside a manifest that make the merged object invalid.
//!
//! A Status cause names one side of a conflict, which can be the manifest's. Causes therefore only
//! rank the candidates: [`ConflictSearch`] proposes objects, and its caller dry-runs each.

use serde_json::Value;

use super::merge::{FieldPath, ManifestMergeResult};
use crate::api::pointer::escape_segment;

/// A field or list item that is not in the manifest.
struct RemovalCandidate {
    path: FieldPath,
    /// The path length of the enclosing foreign subtree. Parents within it are removed once empty.
    subtree_depth: usize,
    /// The length of the longest prefix that `path` shares with a cause.
    rank: usize,
}

enum SearchPhase {
    /// Removes the candidates of this rank or higher, until the object is valid.
    Removing {
        rank: usize,
    },
    /// Restores these groups of candidates, last first, and bisects one that fails validation.
    Restoring {
        groups: Vec<Vec<usize>>,
    },
    Failed,
}

/// A search for a valid object that lacks as few foreign fields as possible.
pub(crate) struct ConflictSearch {
    merged: Value,
    causes: Vec<FieldPath>,
    /// In document order.
    candidates: Vec<RemovalCandidate>,
    /// Indexes into `candidates`, ascending.
    removed: Vec<usize>,
    phase: SearchPhase,
}

impl ConflictSearch {
    /// `invalid_fields` are the causes with which the server rejected `merged.object`.
    pub(crate) fn new(merged: ManifestMergeResult, invalid_fields: &[String]) -> Self {
        let causes: Vec<_> = invalid_fields
            .iter()
            .map(|field| parse_field_path(field))
            .collect();
        let mut candidates = Vec::new();
        for path in merged
            .foreign_paths
            .iter()
            .filter(|path| !["metadata", "status"].contains(&path[0].as_str()))
        {
            let subtree = merged
                .object
                .pointer(&format_pointer(path))
                .unwrap_or(&Value::Null);
            collect_candidates(subtree, path.clone(), path.len(), &causes, &mut candidates);
        }
        let mut search = Self {
            merged: merged.object,
            causes,
            candidates,
            removed: Vec::new(),
            phase: SearchPhase::Failed,
        };
        search.start_rank_below(usize::MAX);
        search
    }

    /// The next object to validate by a dry run; `None` when the search is complete.
    pub(crate) fn build_next_trial(&self) -> Option<Value> {
        match &self.phase {
            SearchPhase::Removing { .. } => Some(self.build_object(&[])),
            SearchPhase::Restoring { groups } => {
                groups.last().map(|group| self.build_object(group))
            }
            SearchPhase::Failed => None,
        }
    }

    /// Records the `result` of the last dry run. `Err` contains the invalid fields, if any.
    pub(crate) fn record_trial_result(&mut self, result: Result<(), &[String]>) {
        match (&mut self.phase, result) {
            (SearchPhase::Removing { .. }, Ok(())) => {
                self.phase = SearchPhase::Restoring {
                    groups: split_group(&self.removed),
                }
            }
            (SearchPhase::Removing { rank }, Err(invalid_fields)) => {
                let rank = *rank;
                // A new cause on a removed field means that the field is required or immutable.
                let mut new_causes: Vec<_> = invalid_fields
                    .iter()
                    .map(|field| parse_field_path(field))
                    .collect();
                new_causes.retain(|cause| !self.causes.contains(cause));
                let removed_count = self.removed.len();
                self.removed.retain(|index| {
                    !new_causes
                        .iter()
                        .any(|cause| self.candidates[*index].path.starts_with(cause))
                });
                if self.removed.is_empty() || self.removed.len() == removed_count {
                    self.start_rank_below(rank);
                }
            }
            (SearchPhase::Restoring { groups }, result) => {
                let group = groups.pop().unwrap_or_default();
                match result {
                    Ok(()) => self.removed.retain(|index| !group.contains(index)),
                    Err(_) => groups.extend(split_group(&group)),
                }
            }
            (SearchPhase::Failed, _) => {}
        }
    }

    /// The valid object after a complete search; `None` if no foreign field is the cause.
    pub(crate) fn into_valid_object(self) -> Option<Value> {
        matches!(self.phase, SearchPhase::Restoring { .. }).then(|| self.build_object(&[]))
    }

    fn start_rank_below(&mut self, limit: usize) {
        let next_rank = self
            .candidates
            .iter()
            .map(|candidate| candidate.rank)
            .filter(|rank| *rank < limit)
            .max();
        self.phase = next_rank.map_or(SearchPhase::Failed, |rank| SearchPhase::Removing { rank });
        let is_included =
            |index: &usize| next_rank.is_some_and(|rank| self.candidates[*index].rank >= rank);
        self.removed = (0..self.candidates.len()).filter(is_included).collect();
    }

    fn build_object(&self, restored: &[usize]) -> Value {
        let mut object = self.merged.clone();
        // In reverse, so that a removal changes no list index that is still to be used.
        for index in self
            .removed
            .iter()
            .rev()
            .filter(|index| !restored.contains(index))
        {
            let RemovalCandidate {
                path,
                subtree_depth,
                ..
            } = &self.candidates[*index];
            for length in (*subtree_depth..=path.len()).rev() {
                if remove_path(&mut object, &path[..length]) != Some(0) {
                    break;
                }
            }
        }
        object
    }
}

/// The halves of `group`; none for a single candidate, whose removal is then required.
fn split_group(group: &[usize]) -> Vec<Vec<usize>> {
    if group.len() < 2 {
        Vec::new()
    } else {
        group
            .chunks(group.len().div_ceil(2))
            .map(<[_]>::to_vec)
            .collect()
    }
}

/// Removes the value at `path`, and returns how many values its parent still has.
fn remove_path(object: &mut Value, path: &[String]) -> Option<usize> {
    let (last, parent) = path.split_last()?;
    match object.pointer_mut(&format_pointer(parent))? {
        Value::Object(fields) => fields.remove(last).map(|_| fields.len()),
        Value::Array(items) => {
            items.remove(last.parse().ok().filter(|index| *index < items.len())?);
            Some(items.len())
        }
        _ => None,
    }
}

/// Splits maps into fields and lists into items. An item is split only if a cause is in a list
/// within it, so a conflicting port is removed whole, and a sidecar loses only an invalid mount.
fn collect_candidates(
    value: &Value,
    path: FieldPath,
    subtree_depth: usize,
    causes: &[FieldPath],
    candidates: &mut Vec<RemovalCandidate>,
) {
    let is_index = |segment: &String| segment.parse::<usize>().is_ok();
    let has_nested_cause = causes
        .iter()
        .filter_map(|cause| cause.strip_prefix(path.as_slice()))
        .any(|suffix| suffix.iter().any(is_index));
    let children: Vec<(String, &Value)> = match value {
        _ if path.last().is_some_and(is_index) && !has_nested_cause => Vec::new(),
        Value::Object(fields) => fields
            .iter()
            .map(|(name, field)| (name.clone(), field))
            .collect(),
        Value::Array(items) if items.iter().all(Value::is_object) => items
            .iter()
            .enumerate()
            .map(|(index, item)| (index.to_string(), item))
            .collect(),
        _ => Vec::new(),
    };
    if children.is_empty() {
        let count_shared = |cause: &FieldPath| {
            cause
                .iter()
                .zip(&path)
                .take_while(|(left, right)| left == right)
                .count()
        };
        let rank = causes.iter().map(count_shared).max().unwrap_or_default();
        return candidates.push(RemovalCandidate {
            path,
            subtree_depth,
            rank,
        });
    }
    for (segment, child) in children {
        collect_candidates(
            child,
            [path.as_slice(), &[segment]].concat(),
            subtree_depth,
            causes,
            candidates,
        );
    }
}

/// Parses a path such as `spec.ports[1].name`.
fn parse_field_path(field: &str) -> FieldPath {
    field
        .split(['.', '[', ']'])
        .filter(|segment| !segment.is_empty())
        .map(str::to_owned)
        .collect()
}

fn format_pointer(path: &[String]) -> String {
    path.iter()
        .map(|segment| format!("/{}", escape_segment(segment)))
        .collect()
}
