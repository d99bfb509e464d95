//! The Workloads page: a matrix of templates by cluster, paged in both directions.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use serde::Serialize;
use serde_json::{Value, json};

use super::versions::{
    TemplateVersions, index_pinned_rollouts, is_revision_skewed, load_pinned_versions,
    load_versions,
};
use super::{DEFAULT_PAGE_SIZE, build_search_filter, select_page};
use crate::api::binding::{ResourceBinding, SyncState};
use crate::api::health::ResourceHealth;
use crate::api::object::ObjectKey;
use crate::api::{self, KnownResource};
use crate::cli::objects::binding_index::{find_reconcile_failure, find_unscheduled_status};
use crate::cli::operate::status::view::summarize_binding;
use crate::cli::ui::cache::CachedObject;
use crate::cli::ui::error::PageError;
use crate::cli::ui::reader::{PageReader, concat_permitted_lists, index_clusters};
use crate::cli::ui::route::{build_link, format_object_path, format_qualified_kind};

const COLUMN_PAGE_SIZE: usize = 20;
/// The value of the parameter `kind` that selects every propagated kind.
const ALL_KINDS: &str = "all";

/// The built-in kinds that run containers.
pub(super) const POD_OWNER_KINDS: [KnownResource; 7] = [
    api::DEPLOYMENT,
    api::STATEFUL_SET,
    KnownResource::new_namespaced("apps/v1", "DaemonSet", "daemonsets"),
    KnownResource::new_namespaced("apps/v1", "ReplicaSet", "replicasets"),
    api::JOB,
    KnownResource::new_namespaced("batch/v1", "CronJob", "cronjobs"),
    api::POD,
];
const EXPANDED_KINDS: [KnownResource; 3] =
    [api::APPLICATION, api::CLUSTER_APPLICATION, api::DATABASE];

pub(super) struct WorkloadRow<'a> {
    pub(super) key: &'a ObjectKey,
    pub(super) binding: Option<&'a ResourceBinding>,
    /// Set for a workload kind.
    pub(super) template: Option<&'a CachedObject>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum RowHealth {
    Unscheduled,
    Healthy,
    Pending,
    Problem,
}

api::impl_display_as_serialized!(RowHealth);

/// A member object whose update failed can report the health of its previous version.
pub(super) fn is_counted_as_healthy(state: SyncState, health: ResourceHealth) -> bool {
    health == ResourceHealth::Healthy && !state.is_error()
}

/// The worst state of `binding` on the clusters that `is_selected` accepts.
pub(super) fn classify_binding(
    binding: &ResourceBinding,
    not_ready_clusters: &HashSet<&str>,
    is_selected: impl Fn(&str) -> bool,
) -> RowHealth {
    if find_reconcile_failure(binding).is_some()
        || find_unscheduled_status(binding).is_some_and(|status| status.is_failure)
    {
        return RowHealth::Problem;
    }
    let groups = binding.status.clusters.iter().filter(|group| {
        group.state != SyncState::Orphaned && group.names.iter().any(|name| is_selected(name))
    });
    let states = groups.map(|group| {
        let is_unreachable = not_ready_clusters.iter().any(|name| {
            is_selected(name)
                && group
                    .names
                    .binary_search_by(|other| other.as_str().cmp(name))
                    .is_ok()
        });
        match group.health {
            _ if is_unreachable || group.state.is_error() => RowHealth::Problem,
            ResourceHealth::Unhealthy => RowHealth::Problem,
            ResourceHealth::Healthy if group.state.is_applied() => RowHealth::Healthy,
            _ => RowHealth::Pending,
        }
    });
    states.max().unwrap_or(if binding.spec.clusters.is_empty() {
        RowHealth::Unscheduled
    } else {
        RowHealth::Pending
    })
}

pub(super) async fn load_workloads(reader: &PageReader) -> anyhow::Result<Value> {
    let namespace = &reader.namespace;
    let workload_kinds = [&POD_OWNER_KINDS[..], &EXPANDED_KINDS].concat();
    let list_templates = |kind: &KnownResource| reader.list_available_objects(*kind, namespace);
    let (bindings, clusters, templates, rollouts) = tokio::join!(
        reader.list_bindings(),
        reader.list_clusters(namespace),
        futures::future::join_all(workload_kinds.iter().map(list_templates)),
        reader.list_permitted_objects(&[api::ROLLOUT], namespace),
    );
    let (bindings, templates, rollouts) =
        (bindings?, concat_permitted_lists(templates)?, rollouts?);
    let clusters = index_clusters(&clusters.unwrap_or_default());

    let mut rows_by_key = HashMap::with_capacity(bindings.len());
    for template in templates
        .iter()
        .filter(|template| namespace.is_empty() || template.key.namespace() == namespace)
    {
        rows_by_key.insert(
            &template.key,
            WorkloadRow {
                key: &template.key,
                binding: None,
                template: Some(&**template),
            },
        );
    }
    for (key, binding) in bindings.iter().filter_map(|object| object.as_binding()) {
        rows_by_key
            .entry(key)
            .or_insert(WorkloadRow {
                key,
                binding: None,
                template: None,
            })
            .binding = Some(binding);
    }
    let mut rows: Vec<WorkloadRow> = rows_by_key.into_values().collect();
    // Such a template would be shown as not scheduled.
    rows.retain(|row| row.binding.is_some() || !reader.is_incomplete.get());
    let kinds: HashSet<_> = rows.iter().map(|row| row.key.group_kind()).collect();
    let kinds: BTreeMap<String, _> = kinds
        .into_iter()
        .map(|kind| (format_qualified_kind(kind), kind))
        .collect();

    // Without a gateway a tenant knows only the clusters in its bindings.
    let mut columns: Vec<(&str, &str)> = if clusters.0.is_empty() {
        let names = rows
            .iter()
            .filter_map(|row| row.binding)
            .flat_map(|binding| binding.spec.list_target_clusters());
        names
            .collect::<BTreeSet<_>>()
            .into_iter()
            .map(|name| ("", name))
            .collect()
    } else {
        clusters
            .0
            .values()
            .map(|cluster| (&*cluster.spec.region, &*cluster.name))
            .collect()
    };
    columns.sort_unstable();
    let regions: BTreeSet<&str> = columns
        .iter()
        .map(|(region, _)| *region)
        .filter(|region| !region.is_empty())
        .collect();
    let cluster_names: BTreeSet<&str> = columns.iter().map(|(_, name)| *name).collect();
    let (region_param, cluster_param) = (reader.get_param("region"), reader.get_param("cluster"));
    columns.retain(|(region, name)| {
        region_param.is_none_or(|selected| selected == *region)
            && cluster_param.is_none_or(|selected| selected == *name)
    });
    let selected_clusters: Option<HashSet<&str>> = region_param
        .or(cluster_param)
        .map(|_| columns.iter().map(|(_, name)| *name).collect());
    let is_selected = |name: &str| {
        selected_clusters
            .as_ref()
            .is_none_or(|names| names.contains(name))
    };

    let matches_search = build_search_filter(reader);
    rows.retain(|row| {
        let has_kind = match reader.get_param("kind") {
            None => workload_kinds
                .iter()
                .any(|resource| resource.matches_key(row.key)),
            Some(ALL_KINDS) => true,
            Some(kind) => kinds
                .get(kind)
                .is_some_and(|kind| *kind == row.key.group_kind()),
        };
        let is_on_selected_cluster = || {
            row.binding.is_some_and(|binding| {
                binding
                    .spec
                    .list_target_clusters()
                    .into_iter()
                    .any(is_selected)
            })
        };
        has_kind
            && matches_search(row.key)
            && (selected_clusters.is_none() || is_on_selected_cluster())
    });
    let not_ready_clusters: HashSet<&str> = clusters
        .0
        .values()
        .filter(|cluster| cluster.is_not_ready())
        .map(|cluster| &*cluster.name)
        .collect();
    let classify_row = |row: &WorkloadRow| {
        row.binding.map_or(RowHealth::Unscheduled, |binding| {
            classify_binding(binding, &not_ready_clusters, is_selected)
        })
    };
    let mut health_counts = BTreeMap::<String, usize>::new();
    rows.retain(|row| {
        let health = classify_row(row).to_string();
        let is_retained = reader
            .get_param("health")
            .is_none_or(|selected| selected == health);
        *health_counts.entry(health).or_default() += 1;
        is_retained
    });
    rows.sort_unstable_by_key(|row| (row.key.namespace(), row.key.name(), row.key));

    let pinned_rollouts = index_pinned_rollouts(reader, &rollouts).await;
    let has_skew = |row: &WorkloadRow, versions: Option<&TemplateVersions>| {
        pinned_rollouts
            .get(row.key)
            .is_some_and(|rollout| is_revision_skewed(rollout))
            || versions.is_some_and(TemplateVersions::has_skew)
    };
    if reader.get_param("skew").is_some() {
        let (versions, _) = load_versions(reader, &rows).await;
        rows.retain(|row| has_skew(row, versions.get(row.key).map(|versions| &**versions)));
    }
    let (visible_rows, pager) = select_page(reader, "page", &rows, DEFAULT_PAGE_SIZE);
    let (visible_columns, column_pager) =
        select_page(reader, "columns", &columns, COLUMN_PAGE_SIZE);
    let (versions, versions_error) = load_versions(reader, visible_rows).await;
    let mut described_rows = Vec::new();
    for row in visible_rows {
        let versions = versions.get(row.key).map(|versions| &**versions);
        let rollout = pinned_rollouts.get(row.key).copied();
        let pinned_versions = match rollout
            .filter(|_| POD_OWNER_KINDS.iter().any(|kind| kind.matches_key(row.key)))
        {
            Some(rollout) => load_pinned_versions(reader, rollout, row.key).await,
            None => HashMap::new(),
        };
        let statuses = row
            .binding
            .map(|binding| clusters.list_member_statuses(binding))
            .unwrap_or_default();
        let describe_cell = |(_, name): &(&str, &str)| {
            let index = statuses
                .binary_search_by(|status| status.cluster.cmp(name))
                .ok()?;
            let mut cell = json!(statuses[index]);
            cell["version"] = json!(
                pinned_versions
                    .get(*name)
                    .or_else(|| versions?.find_version(name))
            );
            Some(cell)
        };
        let mut link = build_link(row.key);
        link["url"] = format_object_path(row.key).into();
        described_rows.push(json!({
            "link": link,
            "health": classify_row(row),
            "message": row.binding.map(summarize_binding),
            "clusterCount": statuses.len(),
            "healthyCount": statuses.iter().filter(|status| is_counted_as_healthy(status.state, status.health)).count(),
            "hasSkew": has_skew(row, versions),
            "rollout": rollout.map(|rollout| build_link(&api::ROLLOUT.build_key(&rollout.metadata.namespace, &rollout.metadata.name))),
            "cells": Vec::from_iter(visible_columns.iter().map(describe_cell)),
        }));
    }
    let describe_column = |(region, name): &(&str, &str)| json!({"name": name, "region": region, "isReady": !not_ready_clusters.contains(name)});
    Ok(json!({
        "rows": described_rows,
        "pager": pager,
        "columns": Vec::from_iter(visible_columns.iter().map(describe_column)),
        "columnPager": column_pager,
        "healthCounts": health_counts,
        "kinds": Vec::from_iter(kinds.keys()),
        "regions": regions,
        "clusters": cluster_names,
        "versionsError": versions_error.as_ref().map(PageError::from_error),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_update_is_not_counted_as_healthy() {
        for (state, health, expected) in [
            (SyncState::Applied, ResourceHealth::Healthy, true),
            (SyncState::Applied, ResourceHealth::Unhealthy, false),
            (SyncState::Failed, ResourceHealth::Healthy, false),
            (SyncState::DriftLoop, ResourceHealth::Healthy, false),
        ] {
            assert_eq!(is_counted_as_healthy(state, health), expected, "{state:?}");
        }
    }
}
