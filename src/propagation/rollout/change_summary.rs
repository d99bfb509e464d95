//! Describes a new revision for `rollout history`: the fields that changed, and who changed them.
//!
//! Whoever can read Rollouts reads the result, so it has paths and no values.

use std::collections::{BTreeSet, HashSet};

use jiff::Timestamp;
use serde_json::Value;

use super::history::RolloutTemplate;
use super::snapshot::{RenderSnapshot, RenderVariant};
use crate::api::SECRET;
use crate::api::labels::HUB_ANNOTATIONS;
use crate::api::object::truncate_text;

/// Bounds the size of a Rollout, which stores ten revisions or more.
const MAX_LISTED_COUNT: usize = 6;
const MAX_PATH_BYTES: usize = 120;
/// Bounds the JSON that the event loop parses for one revision.
const MAX_COMPARED_BYTES: usize = 256 << 10;
/// Ends an incomplete list.
const ELLIPSIS: &str = "...";

#[derive(Default)]
pub(super) struct ChangeSummary {
    fields: BTreeSet<String>,
    managers: BTreeSet<String>,
    compared_bytes: usize,
}

impl ChangeSummary {
    /// Adds the change from `earlier`, which is in the revision created at `earlier_time`.
    pub(super) fn add_template(
        &mut self,
        template: &RolloutTemplate,
        earlier: Option<&RenderSnapshot>,
        earlier_time: Option<Timestamp>,
    ) {
        if template.is_deleted {
            return;
        }
        let latest = &template.latest;
        // Otherwise an override or a cluster changed the render, or an update only removed fields,
        // which `managedFields` does not record.
        let is_edited = earlier
            .is_none_or(|earlier| earlier.source.is_none() || earlier.source != latest.source);
        if let Some((manager, time)) = &template.last_edit
            && is_edited
            && (earlier.is_none() || Some(*time) > earlier_time)
        {
            self.managers.insert(manager.to_string());
        }
        let Some(earlier) = earlier else { return };
        let mut visited = HashSet::new();
        for (cluster, variant) in &latest.variants_by_cluster {
            if let (Some(new), Some(old)) = (variant, earlier.get_variant(cluster))
                && new.hash != old.hash
                && visited.insert((&old.hash, &new.hash))
            {
                self.compare_variants(old, new);
            }
        }
    }

    fn compare_variants(&mut self, old: &RenderVariant, new: &RenderVariant) {
        for manifest in &new.manifests {
            let Some(previous) = old.manifests.iter().find(|other| other.key == manifest.key)
            else {
                continue;
            };
            self.compared_bytes += manifest.json_len() + previous.json_len();
            if self.compared_bytes > MAX_COMPARED_BYTES {
                self.fields.insert(ELLIPSIS.to_owned());
                return;
            }
            // The names of a Secret's keys are hidden from those who cannot read it, too.
            let max_depth = if SECRET.matches_key(&manifest.key) {
                1
            } else {
                usize::MAX
            };
            let objects = (&previous.parse_object(), &manifest.parse_object());
            collect_changed_paths(objects, String::new(), max_depth, &mut self.fields);
        }
    }

    /// Returns the paths of the changed fields, and the field managers.
    pub(super) fn into_lists(mut self) -> (Vec<String>, Vec<String>) {
        let truncate_list = |names: BTreeSet<String>, is_incomplete: bool| {
            let ellipsis =
                (is_incomplete || names.len() > MAX_LISTED_COUNT).then(|| ELLIPSIS.to_owned());
            let names = names.iter().take(MAX_LISTED_COUNT);
            names
                .map(|name| truncate_text(name, MAX_PATH_BYTES))
                .chain(ellipsis)
                .collect()
        };
        let is_incomplete = self.fields.remove(ELLIPSIS);
        (
            truncate_list(self.fields, is_incomplete),
            truncate_list(self.managers, false),
        )
    }
}

/// Descends into objects, and into lists whose items have the same names on both sides.
fn collect_changed_paths(
    (old, new): (&Value, &Value),
    path: String,
    max_depth: usize,
    paths: &mut BTreeSet<String>,
) {
    if old == new || paths.len() > MAX_LISTED_COUNT + 1 {
        return;
    }
    let is_map = |value: &Value| value.is_object() || value.is_null();
    match (old, new) {
        _ if max_depth > 0 && is_map(old) && is_map(new) => {
            let maps = [old, new].into_iter().filter_map(Value::as_object);
            let keys: BTreeSet<_> = maps.flat_map(|map| map.keys()).collect();
            for key in keys
                .into_iter()
                .filter(|key| !HUB_ANNOTATIONS.contains(&key.as_str()))
            {
                let child_path = if path.is_empty() {
                    key.clone()
                } else {
                    format!("{path}.{key}")
                };
                collect_changed_paths((&old[key], &new[key]), child_path, max_depth - 1, paths);
            }
        }
        (Value::Array(old_items), Value::Array(new_items))
            if max_depth > 0
                && old_items.len() == new_items.len()
                && std::iter::zip(old_items, new_items)
                    .all(|(old, new)| old["name"].is_string() && old["name"] == new["name"]) =>
        {
            for items in std::iter::zip(old_items, new_items) {
                let name = items.0["name"].as_str().unwrap_or_default();
                collect_changed_paths(items, format!("{path}[{name}]"), max_depth - 1, paths);
            }
        }
        _ => _ = paths.insert(path),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn changed_paths_name_list_items_and_stop_at_max_depth() {
        let old = json!({"spec": {"args": ["a"], "containers": [{"name": "web", "image": "1"}], "paused": true}});
        let new = json!({"spec": {"args": ["b"], "containers": [{"name": "web", "image": "2"}]}, "data": {"key": "x"}});
        for (max_depth, expected) in [
            (
                usize::MAX,
                "data.key spec.args spec.containers[web].image spec.paused",
            ),
            (1, "data spec"),
        ] {
            let mut paths = BTreeSet::new();
            collect_changed_paths((&old, &new), String::new(), max_depth, &mut paths);
            assert_eq!(Vec::from_iter(paths).join(" "), expected);
        }
    }

    #[test]
    fn long_list_ends_with_ellipsis() {
        let summary = ChangeSummary {
            fields: (0..9).map(|index| index.to_string()).collect(),
            ..ChangeSummary::default()
        };
        assert_eq!(summary.into_lists().0.join(" "), "0 1 2 3 4 5 ...");
    }
}
