//! Formats an explanation as terminal text.

use std::fmt;

use serde_json::Value;

use super::{ExplainedObject, FieldHistory, OverrideExplanation, SourceRef, TemplateExplanation};
use crate::api::object::{escape_control_chars, truncate_text};

/// Longer values are truncated, except in JSON output.
const MAX_VALUE_LENGTH: usize = 160;

impl fmt::Display for SourceRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if let Some(location) = &self.location {
            write!(f, " ({location})")?;
        }
        if self.reason.is_empty() {
            Ok(())
        } else {
            write!(f, ": {}", self.reason)
        }
    }
}

/// `format_table` formats a header and rows as aligned columns.
pub(crate) fn format_explanation(
    explanation: &TemplateExplanation,
    format_table: impl Fn(&[&str], Vec<Vec<String>>) -> String,
) -> String {
    let TemplateExplanation {
        template,
        claimed_by,
        not_propagated_reason,
        skipped_policies,
        related_objects,
        clusters,
        overrides,
    } = explanation;
    let mut summary_lines = vec![template.to_string()];
    summary_lines.push(claimed_by.as_ref().map_or(
        "No propagation policy claims the template.".into(),
        |policy| format!("Claimed by {policy}"),
    ));
    summary_lines.extend(
        not_propagated_reason
            .iter()
            .map(|reason| format!("Not propagated: {reason}")),
    );
    summary_lines.extend(
        skipped_policies
            .iter()
            .map(|policy| format!("Not claimed by {policy}")),
    );
    summary_lines.extend(related_objects.iter().map(SourceRef::to_string));

    let is_divided = clusters.iter().any(|cluster| cluster.replicas.is_some());
    let rows = clusters.iter().map(|cluster| {
        let replicas = is_divided.then(|| {
            cluster
                .replicas
                .map_or("-".into(), |count| count.to_string())
        });
        [cluster.name.clone(), cluster.state.to_string()]
            .into_iter()
            .chain(replicas)
            .chain([cluster.reason.clone()])
            .collect()
    });
    let header: &[&str] = if is_divided {
        &["CLUSTER", "STATE", "REPLICAS", "WHY"]
    } else {
        &["CLUSTER", "STATE", "WHY"]
    };
    let mut sections = vec![
        join_lines(summary_lines),
        format_table(header, rows.collect()),
    ];
    sections.extend(overrides.iter().map(format_overrides));
    sections.join("\n")
}

fn join_lines(lines: Vec<String>) -> String {
    lines
        .iter()
        .map(|line| escape_control_chars(line) + "\n")
        .collect()
}

fn format_overrides(
    OverrideExplanation {
        clusters,
        fields,
        objects,
        not_applied,
    }: &OverrideExplanation,
) -> String {
    let is_unchanged = fields.is_empty()
        && objects
            .iter()
            .all(|object| object.fields.is_empty() && object.omitted_by.is_empty());
    let mut lines = vec![format!(
        "On {}:{}",
        clusters.join(", "),
        if is_unchanged {
            " no field is changed"
        } else {
            ""
        }
    )];
    lines.extend(format_field_histories(fields, not_applied, "template"));
    for ExplainedObject {
        name,
        omitted_by,
        fields,
        not_applied,
    } in objects
    {
        lines.push(format!("  Renders {name}"));
        lines.extend(
            omitted_by
                .iter()
                .map(|rule| format!("    Omitted by {rule}")),
        );
        lines.extend(
            format_field_histories(fields, not_applied, "rendered")
                .iter()
                .map(|line| format!("  {line}")),
        );
    }
    join_lines(lines)
}

/// `initial_label` labels the initial value of each field.
fn format_field_histories(
    fields: &[FieldHistory],
    not_applied: &[SourceRef],
    initial_label: &str,
) -> Vec<String> {
    let format_value = |value: &Option<Value>, placeholder: &str| {
        value.as_ref().map_or(placeholder.into(), |value| {
            truncate_text(&value.to_string(), MAX_VALUE_LENGTH)
        })
    };
    let mut lines = Vec::new();
    for FieldHistory {
        field,
        template,
        writes,
    } in fields
    {
        lines.push(format!("  {field}"));
        lines.push(format!(
            "    {initial_label}: {}",
            format_value(template, "(unset)")
        ));
        for write in writes {
            let effective_marker = if write.is_effective { "  <- wins" } else { "" };
            lines.push(format!(
                "    {}: {}{effective_marker}",
                write.source,
                format_value(&write.value, "(removed)")
            ));
        }
    }
    lines.extend(
        not_applied
            .iter()
            .map(|rule| format!("  Not applied: {rule}")),
    );
    lines
}
