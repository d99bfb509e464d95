//! Strategic merge patches, with the semantics of `kubectl patch` or of kustomize.

use std::collections::{HashMap, HashSet};

use json_patch::jsonptr::PointerBuf;
use serde_json::{Map, Value};

use super::ManifestDialect;
use super::builtin::{self, MergeStrategy};
use crate::api::budget::{self, BudgetError};

const PATCH_DIRECTIVE: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const DELETE_FROM_LIST_PREFIX: &str = "$deleteFromPrimitiveList/";
const SET_ORDER_PREFIX: &str = "$setElementOrder/";

/// An invalid patch. The message contains no field value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}: {message}", if path.is_empty() { "/" } else { path })]
pub struct MergeError {
    /// A JSON Pointer into the patch.
    pub(crate) path: String,
    /// Starts in lower case.
    pub(crate) message: String,
}

impl MergeError {
    fn new(message: impl Into<String>) -> Self {
        Self {
            path: String::new(),
            message: message.into(),
        }
    }

    fn with_parent_segment(mut self, segment: impl ToString) -> Self {
        self.path = format!(
            "{}{}",
            PointerBuf::from_tokens([segment.to_string()]),
            self.path
        );
        self
    }
}

impl From<BudgetError> for MergeError {
    fn from(error: BudgetError) -> Self {
        Self::new(error.to_string())
    }
}

/// Merges `patch` into `object`. After an error, `object` may be partially patched.
///
/// Maps are merged, and null deletes a key. Lists of built-in kinds are merged by their declared
/// merge keys. A list of a custom kind is merged by `name` if the names are unique in both `object`
/// and `patch`. Other lists are replaced.
pub fn apply_strategic_merge(object: &mut Value, patch: &Value) -> Result<(), MergeError> {
    apply_merge_patch(object, patch, ManifestDialect::Kubectl)
}

/// Like [`apply_strategic_merge`], but moves patched items to the front, and always replaces the
/// lists of custom kinds.
pub(crate) fn apply_kustomize_merge(object: &mut Value, patch: &Value) -> Result<(), MergeError> {
    apply_merge_patch(object, patch, ManifestDialect::Kustomize)
}

fn apply_merge_patch(
    object: &mut Value,
    patch: &Value,
    dialect: ManifestDialect,
) -> Result<(), MergeError> {
    let patch = patch
        .as_object()
        .ok_or_else(|| MergeError::new("a merge patch must be a map"))?;
    if parse_directive(patch)? == PatchDirective::Delete {
        return Err(MergeError::new(
            "a merge patch cannot delete the whole object",
        ));
    }
    let type_name = builtin::find_type_name(object);
    StrategicMerger {
        dialect,
        is_custom_kind: type_name.is_none(),
    }
    .merge_map(object, patch, type_name.unwrap_or_default())
}

#[derive(PartialEq)]
enum PatchDirective {
    Merge,
    Replace,
    Delete,
}

fn parse_directive(patch: &Map<String, Value>) -> Result<PatchDirective, MergeError> {
    match patch.get(PATCH_DIRECTIVE).map(Value::as_str) {
        None | Some(Some("merge")) => Ok(PatchDirective::Merge),
        Some(Some("replace")) => Ok(PatchDirective::Replace),
        Some(Some("delete")) => Ok(PatchDirective::Delete),
        _ => Err(MergeError::new("must be merge, replace or delete")
            .with_parent_segment(PATCH_DIRECTIVE)),
    }
}

/// Returns the directive of an item such as `- $patch: replace`, which applies to its whole list.
fn get_list_directive(item: &Value) -> Option<&str> {
    item.as_object()
        .filter(|item| item.len() == 1)?
        .get(PATCH_DIRECTIVE)?
        .as_str()
}

struct StrategicMerger {
    dialect: ManifestDialect,
    is_custom_kind: bool,
}

impl StrategicMerger {
    fn merge_map(
        &self,
        target: &mut Value,
        patch: &Map<String, Value>,
        type_name: &str,
    ) -> Result<(), MergeError> {
        let mut map = match target.take() {
            Value::Object(map) if parse_directive(patch)? == PatchDirective::Merge => map,
            _ => Map::new(),
        };
        if let Some(Value::Array(retained)) = patch.get(RETAIN_KEYS) {
            let retained: HashSet<_> = retained.iter().filter_map(Value::as_str).collect();
            map.retain(|key, _| retained.contains(key.as_str()));
        }
        for (key, change) in patch {
            if key != PATCH_DIRECTIVE && key != RETAIN_KEYS && !key.starts_with(SET_ORDER_PREFIX) {
                self.merge_entry(&mut map, key, change, type_name)
                    .map_err(|error| error.with_parent_segment(key))?;
            }
        }
        for (key, order) in patch {
            if let (Some(key), Value::Array(order)) = (key.strip_prefix(SET_ORDER_PREFIX), order)
                && let Some(Value::Array(items)) = map.get_mut(key)
            {
                apply_element_order(items, order)?;
            }
        }
        *target = Value::Object(map);
        Ok(())
    }

    fn merge_entry(
        &self,
        map: &mut Map<String, Value>,
        key: &str,
        change: &Value,
        parent_type: &str,
    ) -> Result<(), MergeError> {
        budget::check_cpu_time()?;
        if let Some(key) = key.strip_prefix(DELETE_FROM_LIST_PREFIX) {
            let deleted_items = change
                .as_array()
                .ok_or_else(|| MergeError::new("must be a list"))?;
            if let Some(Value::Array(items)) = map.get_mut(key) {
                let deleted_items: HashSet<_> = deleted_items.iter().collect();
                items.retain(|item| !deleted_items.contains(item));
            }
            return Ok(());
        }
        let field = match (self.dialect, key) {
            // Kustomize's schema has no custom kinds, and predates these fields.
            (ManifestDialect::Kustomize, _) if self.is_custom_kind => {
                builtin::FieldSchema::default()
            }
            (
                ManifestDialect::Kustomize,
                "matchConditions" | "resourceClaims" | "schedulingGates" | "selector" | "variables",
            ) => builtin::FieldSchema::default(),
            _ => builtin::get_field_schema(parent_type, key),
        };
        match change {
            Value::Null => _ = map.remove(key),
            Value::Object(patch) if parse_directive(patch)? == PatchDirective::Delete => {
                _ = map.remove(key)
            }
            Value::Object(patch) => {
                let target = map.entry(key).or_insert(Value::Null);
                if matches!(
                    field.strategy,
                    MergeStrategy::MergeByKey(..) | MergeStrategy::SetUnion
                ) || target.is_array()
                {
                    return Err(MergeError::new(
                        "the field is a list, but the patch has a map",
                    ));
                }
                if field.strategy == MergeStrategy::Replace {
                    target.take();
                }
                self.merge_map(target, patch, field.get_type_name())?;
            }
            Value::Array(patch)
                if patch
                    .iter()
                    .any(|item| get_list_directive(item) == Some("delete")) =>
            {
                _ = map.remove(key)
            }
            Value::Array(patch) => {
                let items = match map.remove(key) {
                    Some(Value::Object(_)) => {
                        return Err(MergeError::new(
                            "the field is a map, but the patch has a list",
                        ));
                    }
                    Some(Value::Array(items))
                        if !patch
                            .iter()
                            .any(|item| get_list_directive(item) == Some("replace")) =>
                    {
                        items
                    }
                    _ => Vec::new(),
                };
                map.insert(
                    key.to_owned(),
                    Value::Array(self.merge_list(items, patch, field)?),
                );
            }
            _ => _ = map.insert(key.to_owned(), change.clone()),
        }
        Ok(())
    }

    fn merge_list(
        &self,
        items: Vec<Value>,
        patch: &[Value],
        field: builtin::FieldSchema,
    ) -> Result<Vec<Value>, MergeError> {
        let changes: Vec<_> = patch
            .iter()
            .enumerate()
            .filter(|(_, item)| get_list_directive(item).is_none())
            .collect();
        let values = || changes.iter().map(|(_, change)| *change);
        match field.strategy {
            MergeStrategy::MergeByKey(key, secondary_key) => {
                self.merge_keyed_list(items, &changes, key, secondary_key, field.get_type_name())
            }
            MergeStrategy::SetUnion => {
                let mut list = MergedList::new(items);
                for change in values() {
                    budget::check_cpu_time()?;
                    let existing_index = list
                        .items
                        .iter()
                        .position(|item| item.as_ref() == Some(change));
                    let item_index = list.record_patched_index(existing_index);
                    list.items[item_index] = Some(change.clone());
                }
                Ok(if self.dialect == ManifestDialect::Kustomize {
                    list.into_kustomize_order(ListReorderMode::Patched)
                } else {
                    list.into_kubectl_order()
                })
            }
            _ if self.is_custom_kind
                && self.dialect == ManifestDialect::Kubectl
                && !changes.is_empty()
                && index_items_by_name(values()).is_some()
                && index_items_by_name(&items).is_some() =>
            {
                self.merge_keyed_list(items, &changes, "name", None, "")
            }
            _ => match changes
                .iter()
                .find(|(_, change)| change.get(PATCH_DIRECTIVE).is_some())
            {
                Some((index, _)) => Err(MergeError::new(
                    "$patch is not allowed in an item of a list that has no merge key",
                )
                .with_parent_segment(index)),
                None => Ok(values().cloned().collect()),
            },
        }
    }

    fn merge_keyed_list(
        &self,
        items: Vec<Value>,
        changes: &[(usize, &Value)],
        key: &str,
        secondary_key: Option<&str>,
        type_name: &str,
    ) -> Result<Vec<Value>, MergeError> {
        let mut indexes_by_key: HashMap<Value, Vec<usize>> = HashMap::new();
        for (item_index, item) in items.iter().enumerate() {
            indexes_by_key
                .entry(item[key].clone())
                .or_default()
                .push(item_index);
        }
        let iter_all_items = || {
            items
                .iter()
                .chain(changes.iter().map(|(_, change)| *change))
        };
        let secondary_key = secondary_key
            .filter(|secondary_key| iter_all_items().any(|item| !item[secondary_key].is_null()));
        let mut list = MergedList::new(items);
        for &(patch_index, change) in changes {
            budget::check_cpu_time()?;
            let Some(patch) = change.as_object().filter(|_| !change[key].is_null()) else {
                return Err(MergeError::new(format!(
                    "the list item is missing the merge key `{key}`"
                ))
                .with_parent_segment(patch_index));
            };
            let candidate_indexes = indexes_by_key.entry(change[key].clone()).or_default();
            let compute_distance = |&item_index: &usize| {
                let distance =
                    compute_key_distance(list.items[item_index].as_ref()?, change, secondary_key)?;
                // An omitted protocol means TCP, but kubectl also matches any item not yet patched.
                let is_exact_only = secondary_key == Some("protocol")
                    && (self.dialect == ManifestDialect::Kustomize
                        || list.patched_indexes.contains(&item_index));
                (distance == 0 || !is_exact_only).then_some(distance)
            };
            // Kustomize ignores a change to an existing item if only one has the secondary key.
            if let (ManifestDialect::Kustomize, Some(secondary_key)) = (self.dialect, secondary_key)
                && candidate_indexes
                    .iter()
                    .filter(|&item_index| {
                        *item_index < list.original_length && compute_distance(item_index).is_some()
                    })
                    .filter_map(|&item_index| list.items[item_index].as_ref())
                    .any(|item| item[secondary_key].is_null() != change[secondary_key].is_null())
            {
                continue;
            }
            if parse_directive(patch).map_err(|error| error.with_parent_segment(patch_index))?
                == PatchDirective::Delete
            {
                let deleted_indexes: Vec<_> = candidate_indexes
                    .iter()
                    .copied()
                    .filter(|item_index| compute_distance(item_index).is_some())
                    .collect();
                for item_index in deleted_indexes {
                    list.items[item_index] = None;
                }
                continue;
            }
            let existing_index = candidate_indexes
                .iter()
                .filter_map(|item_index| Some((compute_distance(item_index)?, *item_index)))
                .min()
                .map(|(_, item_index)| item_index);
            let item_index = list.record_patched_index(existing_index);
            candidate_indexes.extend(existing_index.is_none().then_some(item_index));
            // Kustomize also ignores `$patch: replace` on an existing item.
            if self.dialect == ManifestDialect::Kustomize
                && existing_index.is_some()
                && secondary_key.is_none()
                && change[PATCH_DIRECTIVE] == "replace"
            {
                continue;
            }
            self.merge_map(
                list.items[item_index].get_or_insert_default(),
                patch,
                type_name,
            )
            .map_err(|error| error.with_parent_segment(patch_index))?;
        }
        Ok(match self.dialect {
            ManifestDialect::Kubectl => list.into_kubectl_order(),
            ManifestDialect::Kustomize if secondary_key.is_none() => {
                list.into_kustomize_order(ListReorderMode::Patched)
            }
            ManifestDialect::Kustomize => list.into_kustomize_order(ListReorderMode::Added),
        })
    }
}

/// Compares `secondary_key` in `item` and `change`: 0 if equal, 1 if only one has it, and `None` if
/// they differ. Unlike in kubectl, port 53/UDP therefore does not overwrite port 53/TCP.
fn compute_key_distance(item: &Value, change: &Value, secondary_key: Option<&str>) -> Option<u8> {
    let Some(secondary_key) = secondary_key else {
        return Some(0);
    };
    let default = (secondary_key == "protocol").then_some("TCP");
    let item_value = item[secondary_key].as_str().or(default);
    let patch_value = change[secondary_key].as_str();
    if item_value == patch_value.or(default) {
        Some(0)
    } else {
        (patch_value.is_none() || item_value.is_none()).then_some(1)
    }
}

/// Indexes `items` by `name`. Returns `None` unless every item has a unique name.
pub(crate) fn index_items_by_name<'a>(
    items: impl IntoIterator<Item = &'a Value>,
) -> Option<HashMap<&'a str, &'a Value>> {
    let mut items_by_name = HashMap::new();
    let mut items = items.into_iter();
    items
        .all(|item| {
            item["name"]
                .as_str()
                .is_some_and(|name| items_by_name.insert(name, item).is_none())
        })
        .then_some(items_by_name)
}

/// The items that kustomize moves to the front of a merged list.
#[derive(Clone, Copy, PartialEq)]
enum ListReorderMode {
    /// All items that the patch names.
    Patched,
    /// Only those that the patch adds.
    Added,
}

/// A list during a merge: the original items, then the added ones. Deleted items are `None`.
struct MergedList {
    items: Vec<Option<Value>>,
    original_length: usize,
    /// The indexes of the items that the patch names, in patch order.
    patched_indexes: indexmap::IndexSet<usize>,
}

impl MergedList {
    fn new(items: Vec<Value>) -> Self {
        Self {
            original_length: items.len(),
            items: items.into_iter().map(Some).collect(),
            patched_indexes: Default::default(),
        }
    }

    fn record_patched_index(&mut self, existing_index: Option<usize>) -> usize {
        let item_index = existing_index.unwrap_or_else(|| {
            self.items.push(None);
            self.items.len() - 1
        });
        self.patched_indexes.insert(item_index);
        item_index
    }

    /// Returns `moved_items` in patch order, followed by the other items in their original order.
    fn into_kustomize_order(mut self, moved_items: ListReorderMode) -> Vec<Value> {
        let take_moved_item = |&item_index: &usize| {
            self.items[item_index].take_if(|_| {
                moved_items == ListReorderMode::Patched || item_index >= self.original_length
            })
        };
        let mut items: Vec<_> = self
            .patched_indexes
            .iter()
            .filter_map(take_moved_item)
            .collect();
        items.extend(self.items.into_iter().flatten());
        items
    }

    /// Returns the patched items in patch order, each after the unpatched items that preceded it.
    fn into_kubectl_order(mut self) -> Vec<Value> {
        let mut unpatched_indexes = (0..self.original_length)
            .filter(|item_index| !self.patched_indexes.contains(item_index))
            .peekable();
        let mut order = Vec::with_capacity(self.items.len());
        for &item_index in &self.patched_indexes {
            order.extend(std::iter::from_fn(|| {
                unpatched_indexes
                    .next_if(|&other| other < item_index && item_index < self.original_length)
            }));
            order.push(item_index);
        }
        order
            .into_iter()
            .chain(unpatched_indexes)
            .filter_map(|item_index| self.items[item_index].take())
            .collect()
    }
}

/// Applies the `$setElementOrder` directive `order` to `items`.
fn apply_element_order(items: &mut Vec<Value>, order: &[Value]) -> Result<(), BudgetError> {
    let matches_entry = |entry: &Value, item: &Value| match entry {
        Value::Object(keys) => keys.iter().all(|(key, value)| item[key] == *value),
        _ => entry == item,
    };
    let mut patched_indexes = indexmap::IndexSet::new();
    for entry in order {
        budget::check_cpu_time()?;
        patched_indexes.extend(items.iter().position(|item| matches_entry(entry, item)));
    }
    *items = MergedList {
        patched_indexes,
        ..MergedList::new(std::mem::take(items))
    }
    .into_kubectl_order();
    Ok(())
}
