//! Formats the placement of templates before and after a change, using the hub's planner.

use crate::api::binding::BindingSpec;
use crate::api::object::format_truncated_list;
use crate::cli::format_table;
use crate::propagation::plan::PlannedTemplate;

const MAX_CLUSTERS_PER_CELL: usize = 6;

/// Formats the target clusters of `spec` with their replica counts.
pub(crate) fn format_placement(spec: &BindingSpec) -> String {
    let target_clusters = spec.list_target_clusters();
    let format_target = |name: &&str| {
        spec.clusters
            .iter()
            .find(|target| target.name == *name)
            .map_or((*name).to_owned(), ToString::to_string)
    };
    if target_clusters.is_empty() {
        "<none>".to_owned()
    } else {
        format_truncated_list(
            target_clusters.iter().map(format_target),
            MAX_CLUSTERS_PER_CELL,
        )
    }
}

/// Formats the previous target clusters, or the evicted clusters if an eviction is in progress.
fn format_source_clusters(prior: &BindingSpec, next: &BindingSpec) -> String {
    let evictions = prior
        .pending_removals
        .iter()
        .filter(|removal| removal.decision.reason.is_eviction());
    let evicted: Vec<&String> = evictions.flat_map(|removal| &removal.clusters).collect();
    let is_evicting = prior.clusters == next.clusters && !evicted.is_empty();
    if is_evicting {
        format_truncated_list(evicted.iter(), MAX_CLUSTERS_PER_CELL)
    } else {
        format_placement(prior)
    }
}

/// Formats a table with the current and planned placement of each template, and its note.
pub(crate) fn format_placement_diff<'a>(
    entries: impl IntoIterator<Item = (&'a PlannedTemplate, String)>,
) -> String {
    let build_row = |(
        PlannedTemplate {
            template,
            prior_binding: prior,
            plan,
            ..
        },
        note,
    ): (&PlannedTemplate, String)| {
        let empty_spec = BindingSpec::default();
        let prior = prior.as_ref().map_or(&empty_spec, |binding| &binding.spec);
        let next = plan.binding.as_ref().unwrap_or(&empty_spec);
        vec![
            template.key.to_string(),
            format_source_clusters(prior, next),
            format_placement(next),
            note,
        ]
    };
    format_table(
        &["OBJECT", "FROM", "TO", "NOTE"],
        entries.into_iter().map(build_row),
    )
}
