//! Collects the findings for a set of objects, with their source locations.

use serde::Serialize;

use super::{references, schema};
use crate::api::application::{ApplicationSpec, is_application_key};
use crate::api::object::ObjectKey;
use crate::api::policy_status::{FindingCode, FindingSeverity, LintFinding};
use crate::api::selector;
use crate::api::selector::ResourceSelector;
use crate::preview::{self, InputMode, SourceLocations};
use crate::propagation::plan::{
    PlanContext, PlanSet, PlannedTemplate, RenderOutcome, ResourceTemplate,
};
use crate::propagation::status::{PolicyView, UsageAggregator, build_validation_finding};
use crate::{api, database};

/// A finding, with its object and source location.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(crate) struct LocatedFinding {
    /// Empty for an object that was read from a hub.
    pub(crate) file: String,
    /// 1-based; 0 if unknown.
    pub(crate) line: usize,
    /// The kind, namespace and name. Empty for a parse error.
    pub(crate) object: String,
    #[serde(flatten)]
    pub(crate) finding: LintFinding,
}

/// Collects the findings of `subject`, or else of every object, sorted by file and line.
pub(crate) fn collect_findings(
    plan_set: &PlanSet,
    locations: &SourceLocations,
    input_mode: InputMode,
    subject: Option<&ObjectKey>,
) -> Vec<LocatedFinding> {
    let is_included = |key: &ObjectKey| subject.is_none_or(|subject| subject == key);
    let mut located_findings = Vec::new();
    let mut add_findings = |key: &ObjectKey, findings: Vec<LintFinding>| {
        for finding in findings.into_iter().filter(|_| is_included(key)) {
            let location = locations
                .get(key)
                .map(|location| location.locate_field(&finding.field));
            let (file, line) = location
                .map(|location| (location.file.to_string(), location.line))
                .unwrap_or_default();
            located_findings.push(LocatedFinding {
                file,
                line,
                object: key.to_string(),
                finding,
            });
        }
    };
    let mut aggregator = UsageAggregator::default();
    for planned in &plan_set.templates {
        aggregator.add_usage(&planned.template.key, &planned.plan.usage);
        if is_included(&planned.template.key) {
            let findings = check_planned_template(&plan_set.context, planned, input_mode);
            add_findings(&planned.template.key, findings);
        }
    }
    let PlanContext {
        propagation_policies,
        override_policies,
        clusters,
        ..
    } = &plan_set.context;
    let policies = propagation_policies
        .iter()
        .map(|policy| PolicyView::from(&**policy))
        .chain(override_policies.iter().map(|policy| (&**policy).into()));
    for policy in policies {
        let mut findings = aggregator.compute_findings(policy, input_mode);
        // `check_rendered_manifests` reports these, with their clusters.
        findings.retain(|finding| {
            (finding.code, finding.severity)
                != (FindingCode::UnknownField, FindingSeverity::Warning)
        });
        if clusters.is_empty() {
            findings.retain(|finding| is_cluster_independent(finding, policy, plan_set));
        }
        add_findings(policy.key, findings);
    }
    let is_aggregated = |key: &ObjectKey| {
        PlanContext::is_override_policy(key) || PlanContext::is_propagation_policy(key)
    };
    for (key, errors) in
        preview::list_invalid_objects(plan_set).filter(|(key, _)| !is_aggregated(key))
    {
        add_findings(key, errors.0.iter().map(build_validation_finding).collect());
    }
    for (key, finding) in schema::check_rendered_manifests(plan_set, subject) {
        add_findings(&key, vec![finding]);
    }
    for (key, finding) in references::check_references(plan_set, input_mode) {
        add_findings(&key, vec![finding]);
    }
    located_findings.sort();
    located_findings
}

/// Whether `finding` is valid for any set of clusters. With no clusters nothing is propagated, so
/// the other findings would be false positives.
fn is_cluster_independent(finding: &LintFinding, policy: PolicyView, plan_set: &PlanSet) -> bool {
    let matches_no_template = |selector: &[ResourceSelector]| {
        plan_set.templates.iter().all(|planned| {
            selector::compute_match_priority(selector, planned.template.as_selector_target())
                .is_none()
        })
    };
    let is_selector_field =
        |index: usize| finding.field == format!("spec.resourceSelectors[{index}]");
    finding.severity == FindingSeverity::Error
        || (finding.code == FindingCode::NotPlaced
            && finding.field.starts_with("spec.resourceSelectors"))
        || policy
            .selectors
            .chunks(1)
            .enumerate()
            .any(|(index, selector)| is_selector_field(index) && matches_no_template(selector))
}

/// Validates a database or a database definition. Also returns the combined error message, which
/// each render group of an invalid database repeats.
fn check_database_object(
    context: &PlanContext,
    template: &ResourceTemplate,
    input_mode: InputMode,
) -> (Vec<LintFinding>, Option<String>) {
    if !database::render::has_admission_rules(&template.key) {
        return (Vec::new(), None);
    }
    // ConfigMaps are read from a hub only for scheduled databases, so others cannot be rendered.
    let (warnings, validation_errors) =
        if input_mode.is_offline() && api::DATABASE.matches_key(&template.key) {
            let render_result =
                database::render::render_database(&template.parse_object(), &context.catalog);
            (render_result.warnings, render_result.rendered.err())
        } else {
            match database::render::validate_admission(
                &context.catalog,
                None,
                Some(&template.parse_object()),
            ) {
                Ok(warnings) => (warnings, None),
                Err(validation_errors) => (Vec::new(), Some(validation_errors)),
            }
        };
    // A database repeats the warnings of its ClusterDefinition, which is linted separately.
    let database_warnings = warnings
        .into_iter()
        .filter(|warning| warning.field.starts_with("spec"));
    let ignored = database_warnings
        .map(|warning| LintFinding::new(FindingCode::Ignored, warning.field, warning.message));
    let errors = validation_errors
        .iter()
        .flat_map(|validation_errors| &validation_errors.0)
        .map(build_validation_finding);
    (
        errors.chain(ignored).collect(),
        validation_errors.map(|validation_errors| validation_errors.to_string()),
    )
}

fn check_planned_template(
    context: &PlanContext,
    PlannedTemplate { template, plan, .. }: &PlannedTemplate,
    input_mode: InputMode,
) -> Vec<LintFinding> {
    let (mut findings, database_error) = check_database_object(context, template, input_mode);
    let mut spec_error = database_error;
    if is_application_key(&template.key) {
        let errors = ApplicationSpec::from_object(&template.parse_object()).err();
        findings.extend(
            errors
                .iter()
                .flat_map(|errors| &errors.0)
                .map(build_validation_finding),
        );
        findings.extend(
            plan.expansion
                .warnings
                .iter()
                .map(|warning| LintFinding::new(FindingCode::Ignored, "spec", warning.to_string())),
        );
        spec_error = errors.map(|errors| errors.to_string());
    }
    findings.extend(
        plan.has_interpreter_error()
            .then(|| LintFinding::new(FindingCode::RenderFails, "spec", &plan.scheduled.message)),
    );
    for group in &plan.groups {
        // An override error is reported on its policy.
        if let RenderOutcome::Suspended(suspension) = &group.outcome
            && suspension.is_error
            && suspension.override_error.is_none()
            && Some(&suspension.message) != spec_error.as_ref()
        {
            let clusters = preview::format_cluster_names(&preview::list_cluster_names(group, None));
            findings.push(LintFinding::new(
                FindingCode::RenderFails,
                "spec",
                format!("for {clusters}: {}", suspension.message),
            ));
        }
    }
    if input_mode.is_offline() {
        findings.extend(schema::check_template_schema(template));
    }
    findings
}
