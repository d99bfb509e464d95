//! The parts of a diff that depend on a database's previous spec: deletion and update validation.

use std::collections::HashSet;

use jiff::Timestamp;
use serde_json::Value;

use super::DiffOptions;
use crate::api;
use crate::api::object::ObjectExt;
use crate::preview::{format_cluster_names, matches_cluster_filter};
use crate::propagation::plan::{PlanSet, PlannedTemplate};

/// Appends each database of `old` that is missing from `after`, with a `deletionTimestamp`, since
/// its finalizer would keep it on a hub.
pub(crate) fn append_deleted_databases(old: &PlanSet, after: &mut Vec<Value>, now: Timestamp) {
    let databases = old
        .templates
        .iter()
        .map(|planned| &planned.template)
        .filter(|template| api::DATABASE.matches_key(&template.key));
    let remaining_keys: HashSet<_> = after
        .iter()
        .filter(|object| object.kind() == api::DATABASE.kind)
        .map(Value::to_key)
        .collect();
    for template in databases.filter(|template| !remaining_keys.contains(&template.key)) {
        let mut database = template.parse_object();
        database["metadata"]["deletionTimestamp"] = now.to_string().into();
        after.push(database);
    }
}

/// Validates the update from `old` to `new` on each cluster, after overrides. Returns the errors.
pub(crate) fn find_forbidden_updates(
    old: &PlannedTemplate,
    new: &PlannedTemplate,
    options: DiffOptions<'_>,
) -> Vec<String> {
    let key = &new.template.key;
    let mut errors = Vec::new();
    for (new_spec, clusters) in &new.plan.expansion.database.storage_specs {
        for (old_spec, old_clusters) in &old.plan.expansion.database.storage_specs {
            let Err(update_errors) = new_spec.validate_update_from(old_spec) else {
                continue;
            };
            let names = clusters.iter().map(|cluster| cluster.name.as_str());
            let common_clusters =
                names.filter(|name| old_clusters.iter().any(|cluster| cluster.name == *name));
            let common_clusters: Vec<_> = common_clusters
                .filter(|name| matches_cluster_filter(name, options.cluster_filter))
                .collect();
            for error in update_errors
                .0
                .iter()
                .filter(|_| !common_clusters.is_empty())
            {
                let message = format!(
                    "{key} for {}: {error}",
                    format_cluster_names(&common_clusters)
                );
                errors.push(
                    options
                        .locations
                        .prefix_location(key, &error.field, message),
                );
            }
        }
    }
    errors
}
