//! Findings for templates and rendered objects that do not match the schemas of built-in kinds.

use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;
use serde_json::Value;

use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::policy_status::{FindingCode, LintFinding};
use crate::database;
use crate::manifest::{
    FieldPathSegment, SchemaViolation, ViolationKind, find_violations, is_built_in,
};
use crate::preview::format_cluster_names;
use crate::propagation::overrides::{AppliedRule, PatchWarningKind};
use crate::propagation::plan::{
    PlanContext, PlanSet, PlannedTemplate, RenderGroup, ResourceTemplate, apply_replica_share,
};

/// Validates `template` before overrides.
pub(crate) fn check_template_schema(template: &ResourceTemplate) -> Vec<LintFinding> {
    if !is_built_in(&template.api_version, template.key.kind()) {
        return Vec::new();
    }
    let to_finding = |violation: &SchemaViolation| {
        let message = match violation.kind {
            ViolationKind::Unknown { .. } => format!("unknown field{}", format_hint(violation)),
            ViolationKind::Missing => "required field is missing".to_owned(),
            ViolationKind::WrongType { expected, actual } => {
                format!("must be {expected}, but is {actual}")
            }
        };
        create_finding(violation, violation.format_path(), message)
    };
    find_violations(&template.parse_object())
        .iter()
        .map(to_finding)
        .collect()
}

/// Reports the violations that rendering introduces, each keyed by the override policy that causes
/// it, or else by the template. The violations of one field by one rule become one finding, which
/// names the first object. With a `subject`, the templates that it cannot affect are skipped.
pub(crate) fn check_rendered_manifests(
    PlanSet {
        context, templates, ..
    }: &PlanSet,
    subject: Option<&ObjectKey>,
) -> Vec<(ObjectKey, LintFinding)> {
    let can_concern_subject = |planned: &&PlannedTemplate| {
        subject.is_none_or(|subject| {
            *subject == planned.template.key
                || (PlanContext::is_override_policy(subject)
                    && planned.plan.usage.iter_policies().any(|key| key == subject))
        })
    };
    let occurrences: Vec<_> = templates
        .par_iter()
        .with_min_len(16)
        .filter(can_concern_subject)
        .flat_map_iter(|planned| find_occurrences(context, planned))
        .collect();
    let mut grouped: BTreeMap<_, Vec<&ViolationOccurrence>> = BTreeMap::new();
    for occurrence in &occurrences {
        let ViolationOccurrence {
            source,
            field,
            violation,
            ..
        } = occurrence;
        grouped
            .entry((source, field, violation.normalize_indexes()))
            .or_default()
            .push(occurrence);
    }
    grouped
        .values()
        .filter_map(|occurrences| summarize_occurrences(occurrences))
        .collect()
}

/// One violation in one rendered object.
struct ViolationOccurrence<'a> {
    /// The override policy that causes the violation, or else the template.
    source: ObjectKey,
    /// The path of the rule in `source`. Empty for a template.
    field: String,
    object: &'a ObjectKey,
    clusters: Vec<&'a str>,
    violation: SchemaViolation,
}

fn find_occurrences<'a>(
    context: &PlanContext,
    planned: &'a PlannedTemplate,
) -> Vec<ViolationOccurrence<'a>> {
    let mut occurrences = Vec::new();
    for group in &planned.plan.groups {
        for rendered in group
            .manifests()
            .iter()
            .filter(|manifest| is_built_in(&manifest.api_version, manifest.key.kind()))
        {
            let object = rendered.parse_object();
            let violations = find_violations(&object);
            let Some(cluster) = group.clusters.first().filter(|_| !violations.is_empty()) else {
                continue;
            };
            let causes = trace_causes(context, planned, group, cluster, &rendered.key);
            for violation in violations {
                let (source, field) = match causes.get(&identify_violation(&object, &violation)) {
                    Some(ViolationCause::Rule(applied)) => (
                        applied.policy.key.clone(),
                        format_rule_field(applied, &violation),
                    ),
                    // `check_template_schema` reports this violation.
                    Some(ViolationCause::Input) if rendered.key == planned.template.key => continue,
                    Some(ViolationCause::Input) | None => {
                        (planned.template.key.clone(), String::new())
                    }
                };
                let clusters = group.iter_cluster_names().collect();
                occurrences.push(ViolationOccurrence {
                    source,
                    field,
                    object: &rendered.key,
                    clusters,
                    violation,
                });
            }
        }
    }
    occurrences
}

enum ViolationCause {
    /// The violation exists before any override is applied.
    Input,
    Rule(AppliedRule),
}

/// Finds the cause of each violation in the object `key`, indexed by [`identify_violation`].
fn trace_causes(
    context: &PlanContext,
    planned: &PlannedTemplate,
    group: &RenderGroup,
    cluster: &Cluster,
    key: &ObjectKey,
) -> ViolationCauses {
    let template = planned.template.parse_object();
    let mut object =
        apply_replica_share(context, &planned.plan, &template, &cluster.name).unwrap_or(template);
    let causes = replay_rules(&mut object, &group.applied_rules, cluster);
    if *key == planned.template.key {
        return causes;
    }
    // Overrides are applied separately to each rendered object of a database.
    let mut database_objects = database::render::render_database(&object, &context.catalog)
        .rendered
        .into_iter()
        .flat_map(|rendered| rendered.objects);
    let Some(mut object) = database_objects.find(|object| object.to_key() == *key) else {
        return ViolationCauses::new();
    };
    let rules = context
        .override_policies
        .apply_to_cluster(&object, cluster)
        .map(|overridden| overridden.applied_rules)
        .unwrap_or_default();
    replay_rules(&mut object, &rules, cluster)
}

type ViolationCauses = BTreeMap<SchemaViolation, ViolationCause>;

/// Applies `rules` to `object`. The cause of a remaining violation is the last rule that
/// introduced it.
fn replay_rules(object: &mut Value, rules: &[AppliedRule], cluster: &Cluster) -> ViolationCauses {
    let list_identities = |object: &Value| -> BTreeSet<_> {
        find_violations(object)
            .iter()
            .map(|violation| identify_violation(object, violation))
            .collect()
    };
    let mut causes: ViolationCauses = list_identities(object)
        .into_iter()
        .map(|identity| (identity, ViolationCause::Input))
        .collect();
    for applied in rules {
        if applied.replay_rule(object, cluster).is_err() {
            break;
        }
        let identities = list_identities(object);
        causes.retain(|identity, _| identities.contains(identity));
        for identity in identities {
            causes
                .entry(identity)
                .or_insert_with(|| ViolationCause::Rule(applied.clone()));
        }
    }
    causes
}

/// Replaces each list index in `violation` by the item's name, or by an empty key, since a rule may
/// change the indexes.
fn identify_violation(object: &Value, violation: &SchemaViolation) -> SchemaViolation {
    let path = violation.path.iter().scan(object, |node, segment| {
        let parent = *node;
        let (child, key) = match segment {
            FieldPathSegment::Key(key) => (&parent[key], key.as_str()),
            FieldPathSegment::Index(index) => (
                &parent[index],
                parent[index]["name"].as_str().unwrap_or_default(),
            ),
        };
        *node = child;
        Some(FieldPathSegment::Key(key.to_owned()))
    });
    SchemaViolation {
        path: path.collect(),
        kind: violation.kind,
    }
}

/// Formats the path of the overrider that causes `violation`, or else of the rule's `overriders`.
fn format_rule_field(applied: &AppliedRule, violation: &SchemaViolation) -> String {
    let warning_kind = violation
        .to_unknown_field()
        .map(PatchWarningKind::UnknownField);
    let warning = applied
        .warnings
        .iter()
        .find(|warning| Some(&warning.kind) == warning_kind.as_ref());
    let suffix = warning
        .map(|warning| format!(".{}", warning.overrider))
        .unwrap_or_default();
    format!(
        "{}.overriders{suffix}",
        applied.policy.format_rule_path(applied.rule_index)
    )
}

fn summarize_occurrences(occurrences: &[&ViolationOccurrence]) -> Option<(ObjectKey, LintFinding)> {
    let ViolationOccurrence {
        source,
        field,
        object,
        violation,
        ..
    } = occurrences.first()?;
    let same_object = occurrences
        .iter()
        .filter(|occurrence| occurrence.object == *object);
    let clusters: BTreeSet<_> = same_object
        .flat_map(|occurrence| occurrence.clusters.iter().copied())
        .collect();
    let objects: BTreeSet<_> = occurrences
        .iter()
        .map(|occurrence| occurrence.object)
        .collect();
    let others_suffix = match objects.len() - 1 {
        0 => String::new(),
        1 => " (and 1 other object)".to_owned(),
        count => format!(" (and {count} other objects)"),
    };
    let path = violation.format_path();
    let cause = match violation.kind {
        ViolationKind::Unknown { .. } => {
            format!(
                "writes the unknown {} field {path}{}",
                object.kind(),
                format_hint(violation)
            )
        }
        ViolationKind::Missing => format!("leaves the required field {path} unset"),
        ViolationKind::WrongType { expected, actual } => {
            format!("sets {path} to {actual}, expected {expected}")
        }
    };
    let message = format!(
        "for {object} on {}{others_suffix}: {cause}",
        format_cluster_names(&Vec::from_iter(clusters))
    );
    Some((
        source.clone(),
        create_finding(violation, field.clone(), message),
    ))
}

fn format_hint(violation: &SchemaViolation) -> String {
    violation
        .to_unknown_field()
        .map(|unknown| unknown.format_hint())
        .unwrap_or_default()
}

fn create_finding(violation: &SchemaViolation, field: String, message: String) -> LintFinding {
    match violation.kind {
        ViolationKind::Unknown { .. } => {
            LintFinding::new(FindingCode::UnknownField, field, message).into_warning()
        }
        ViolationKind::Missing | ViolationKind::WrongType { .. } => {
            LintFinding::new(FindingCode::Invalid, field, message)
        }
    }
}
