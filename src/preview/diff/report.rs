//! Formats a diff as terminal text, as Markdown for a pull request, or as the input of an HTML
//! template.

use std::collections::BTreeSet;

use console::Style;
use serde_json::{Value, json};

use super::{ChangeAction, ChangeGroup, FleetDiff};
use crate::api::object::escape_control_chars;

const ACTION_NAMES: [(ChangeAction, &str); 5] = [
    (ChangeAction::Create, "create"),
    (ChangeAction::Update, "update"),
    (ChangeAction::Delete, "delete"),
    (ChangeAction::Orphan, "orphan"),
    (ChangeAction::Suspend, "suspend"),
];
/// Above this count, a list of all clusters is printed as "all N clusters".
const MAX_CLUSTERS_WITHOUT_SUMMARY: usize = 8;

/// Uses color if standard output is a terminal. Returns an empty string if nothing changes.
pub(crate) fn format_diff_text(diff: &FleetDiff) -> String {
    let mut text = String::new();
    for group in &diff.changes {
        text += &format!(
            "{}\n",
            Style::new().bold().apply_to(format_heading(diff, group))
        );
        for line in group.change.lines.lines() {
            let style = match line.as_bytes().first() {
                Some(b'+') => Style::new().green(),
                Some(b'-') => Style::new().red(),
                _ => Style::new(),
            };
            text += &format!("{}\n", style.apply_to(line));
        }
        text.push('\n');
    }
    for plan in &diff.waves {
        text += &format!(
            "{}\n",
            Style::new()
                .bold()
                .apply_to(escape_control_chars(&plan.heading))
        );
        for (number, wave) in (1..).zip(&plan.waves) {
            text += &format!("  {number}. {}\n", escape_control_chars(wave));
        }
        text.push('\n');
    }
    if diff.changes.is_empty() {
        text
    } else {
        text + &format_summary(diff) + "\n"
    }
}

/// Formats a table of the changes, followed by each YAML diff in a collapsed section.
pub(crate) fn format_diff_markdown(diff: &FleetDiff) -> String {
    let mut text = format!("**{}**\n", format_summary(diff));
    for (label, messages) in [
        ("Error", &diff.diagnostics.errors),
        ("Note", &diff.diagnostics.notes),
    ] {
        for message in messages {
            text += &format!("\n> **{label}:** {}\n", escape_markdown(message));
        }
    }
    if diff.changes.is_empty() {
        return text;
    }
    text += "\n| Change | Object | Clusters | Why |\n|---|---|---|---|\n";
    for group in &diff.changes {
        let cells = [
            group.key.to_string(),
            format_clusters(diff, group),
            group.change.reason.clone(),
        ]
        .map(|cell| escape_markdown(&cell));
        text += &format!(
            "| {} | {} |\n",
            get_action_name(group.change.action),
            cells.join(" | ")
        );
    }
    for plan in &diff.waves {
        text += &format!("\n{}:\n\n", escape_markdown(&plan.heading));
        for (number, wave) in (1..).zip(&plan.waves) {
            text += &format!("{number}. {}\n", escape_markdown(wave));
        }
    }
    for group in diff
        .changes
        .iter()
        .filter(|group| !group.change.lines.is_empty())
    {
        let lines = &group.change.lines;
        let max_backtick_count = lines
            .split(|character| character != '`')
            .map(str::len)
            .max()
            .unwrap_or_default();
        let fence = "`".repeat(max_backtick_count.max(2) + 1);
        let heading = escape_markdown(&format_heading(diff, group));
        text += &format!(
            "\n<details><summary>{heading}</summary>\n\n{fence}diff\n{lines}{fence}\n\n</details>\n"
        );
    }
    text
}

/// Builds the input of the HTML diff template, with the first `max_change_count` changes.
pub(crate) fn build_diff_view(diff: &FleetDiff, max_change_count: usize) -> Value {
    let describe_change = |group: &ChangeGroup| {
        json!({
            "action": get_action_name(group.change.action),
            "object": group.key.to_string(),
            "clusters": format_clusters(diff, group),
            "reason": group.change.reason,
            "lines": Vec::from_iter(group.change.lines.lines()),
        })
    };
    let describe_plan =
        |plan: &super::WavePlan| json!({"heading": plan.heading, "waves": plan.waves});
    json!({
        "summary": format_summary(diff),
        "errors": diff.diagnostics.errors,
        "notes": diff.diagnostics.notes,
        "changes": Vec::from_iter(diff.changes.iter().take(max_change_count).map(describe_change)),
        "omittedCount": diff.changes.len().saturating_sub(max_change_count),
        "wavePlans": Vec::from_iter(diff.waves.iter().map(describe_plan)),
    })
}

fn get_action_name(action: ChangeAction) -> &'static str {
    ACTION_NAMES
        .iter()
        .find(|(candidate, _)| *candidate == action)
        .map_or("", |(_, name)| name)
}

fn format_clusters(diff: &FleetDiff, group: &ChangeGroup) -> String {
    match group.clusters.len() {
        count if count == diff.clusters.len() && count > MAX_CLUSTERS_WITHOUT_SUMMARY => {
            format!("all {count} clusters")
        }
        _ => group.clusters.join(", "),
    }
}

fn format_heading(diff: &FleetDiff, group: &ChangeGroup) -> String {
    let heading = format!(
        "{} {} on {}",
        get_action_name(group.change.action),
        group.key,
        format_clusters(diff, group)
    );
    escape_control_chars(&if group.change.reason.is_empty() {
        heading
    } else {
        format!("{heading}: {}", group.change.reason)
    })
}

/// Counts each object once per cluster.
fn format_summary(diff: &FleetDiff) -> String {
    let counts = ACTION_NAMES.iter().filter_map(|&(action, name)| {
        let groups = diff
            .changes
            .iter()
            .filter(|group| group.change.action == action);
        let count: usize = groups.map(|group| group.clusters.len()).sum();
        (count > 0).then(|| format!("{count} to {name}"))
    });
    let changed_clusters: BTreeSet<_> = diff
        .changes
        .iter()
        .flat_map(|group| &group.clusters)
        .collect();
    match (changed_clusters.len(), diff.clusters.len()) {
        (0, _) => "No changes on any cluster.".to_owned(),
        (changed_count, cluster_count) => format!(
            "{}, on {changed_count} of {cluster_count} clusters.",
            counts.collect::<Vec<_>>().join(", ")
        ),
    }
}

/// Uses numeric character references, which are valid in both Markdown and HTML.
fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for character in escape_control_chars(text).chars() {
        if "\\`*_[]<>&|~@#!$".contains(character) {
            escaped += &format!("&#{};", u32::from(character));
        } else {
            escaped.push(character);
        }
    }
    escaped
}
