//! Incrementally aggregates the usage of each policy over all templates.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::build_validation_finding;
use crate::api::ValidationErrors;
use crate::api::condition::{Condition, MAX_MESSAGE_BYTES};
use crate::api::object::{GroupKind, ObjectKey, format_truncated_list, truncate_text};
use crate::api::policy_status::{FindingCode, FindingSeverity, LintFinding, PolicyStatus};
use crate::api::selector::{ResourceSelector, WILDCARD};
use crate::propagation::overrides::{OverriderRef, PatchWarningKind};
use crate::propagation::plan::cluster_set::ClusterSet;
use crate::propagation::plan::usage::{InputMode, PolicyUsage, TemplateUsage, UsageEvent};
use crate::propagation::plan::{ExclusionReason, PolicySkipReason};
use crate::propagation::{interpreter, overrides, scheduler};

const MAX_STATUS_FINDINGS: usize = 20;

/// The fields of a propagation or override policy that its findings depend on.
#[derive(Clone, Copy)]
pub(crate) struct PolicyView<'a> {
    pub(crate) key: &'a ObjectKey,
    generation: i64,
    validation_errors: Option<&'a ValidationErrors>,
    pub(crate) selectors: &'a [ResourceSelector],
    override_policy: Option<&'a overrides::CompiledOverridePolicy>,
}

impl<'a> From<&'a overrides::CompiledOverridePolicy> for PolicyView<'a> {
    fn from(policy: &'a overrides::CompiledOverridePolicy) -> Self {
        Self {
            key: &policy.key,
            generation: policy.generation,
            validation_errors: policy.validation_errors(),
            selectors: policy.selectors(),
            override_policy: Some(policy),
        }
    }
}

impl<'a> From<&'a scheduler::CompiledPropagationPolicy> for PolicyView<'a> {
    fn from(policy: &'a scheduler::CompiledPropagationPolicy) -> Self {
        Self {
            key: &policy.key,
            generation: policy.generation,
            validation_errors: policy.validation_errors(),
            selectors: &policy.spec.resource_selectors,
            override_policy: None,
        }
    }
}

/// The usage totals by policy key. Results do not depend on the order in which usages are added.
#[derive(Debug, Default)]
pub(crate) struct UsageAggregator(HashMap<ObjectKey, UsageTotals>);

/// The usage of one policy over all templates.
#[derive(Debug, Default)]
struct UsageTotals {
    /// The number of matched templates per set of clusters.
    template_counts: HashMap<ClusterSet, usize>,
    templates_by_event: BTreeMap<UsageEvent, BTreeSet<ObjectKey>>,
}

impl PolicyUsage {
    /// Whether the template is counted in the policy's `status.matchedObjects`.
    fn is_match(&self) -> bool {
        !self
            .events
            .iter()
            .any(|event| matches!(event, UsageEvent::Skipped(..)))
    }
}

impl UsageAggregator {
    /// Adds the `usage` of `template`. Its previous usage, if any, must have been removed.
    pub(crate) fn add_usage(&mut self, template: &ObjectKey, usage: &TemplateUsage) {
        for policy_usage in &usage.0 {
            let totals = self.0.entry(policy_usage.policy.clone()).or_default();
            if policy_usage.is_match() {
                *totals
                    .template_counts
                    .entry(policy_usage.clusters.clone())
                    .or_default() += 1;
            }
            for event in &policy_usage.events {
                totals
                    .templates_by_event
                    .entry(event.clone())
                    .or_default()
                    .insert(template.clone());
            }
        }
    }

    /// Reverses [`Self::add_usage`].
    pub(crate) fn remove_usage(&mut self, template: &ObjectKey, usage: &TemplateUsage) {
        for policy_usage in &usage.0 {
            let Some(totals) = self.0.get_mut(&policy_usage.policy) else {
                continue;
            };
            match totals.template_counts.get_mut(&policy_usage.clusters) {
                _ if !policy_usage.is_match() => {}
                Some(count) if *count > 1 => *count -= 1,
                _ => _ = totals.template_counts.remove(&policy_usage.clusters),
            }
            for event in &policy_usage.events {
                if totals
                    .templates_by_event
                    .get_mut(event)
                    .is_some_and(|keys| keys.remove(template) && keys.is_empty())
                {
                    totals.templates_by_event.remove(event);
                }
            }
            if totals.template_counts.is_empty() && totals.templates_by_event.is_empty() {
                self.0.remove(&policy_usage.policy);
            }
        }
    }

    /// Computes the status of `policy`, without condition timestamps or `spec_version`.
    pub(crate) fn compute_status(&self, policy: PolicyView) -> PolicyStatus {
        let mut matched_objects = 0;
        let mut clusters = ClusterSet::default();
        for (set, templates) in self
            .0
            .get(policy.key)
            .iter()
            .flat_map(|totals| &totals.template_counts)
        {
            matched_objects += templates;
            clusters.insert_all(set);
        }
        let mut findings = self.compute_findings(policy, InputMode::Live);
        let build_condition = |type_, reason, error_message: Option<String>| match error_message {
            None => Condition::new(type_, true, type_, ""),
            Some(message) => Condition::new(type_, false, reason, &message),
        };
        let unmatched = match (matched_objects, clusters.count_clusters()) {
            (0, _) => Some("the policy matches no object"),
            (_, 0) => Some("the policy matches no cluster"),
            _ => None,
        };
        let mut conditions = vec![
            build_condition(
                "Valid",
                "Invalid",
                policy.validation_errors.map(ValidationErrors::to_string),
            ),
            build_condition("Matched", "NoMatch", unmatched.map(str::to_owned)),
        ];
        if policy.override_policy.is_some() {
            let error = findings
                .iter()
                .find(|finding| finding.severity == FindingSeverity::Error);
            let error = error.map(|finding| format!("{}: {}", finding.field, finding.message));
            conditions.push(build_condition(
                "Applied",
                if policy.validation_errors.is_some() {
                    "Invalid"
                } else {
                    "PatchFails"
                },
                error,
            ));
        }
        findings.truncate(MAX_STATUS_FINDINGS);
        for finding in &mut findings {
            finding.field = truncate_text(&finding.field, MAX_MESSAGE_BYTES);
            finding.message = truncate_text(&finding.message, MAX_MESSAGE_BYTES);
        }
        PolicyStatus {
            observed_generation: policy.generation,
            conditions,
            matched_objects,
            matched_clusters: clusters.count_clusters(),
            findings,
            ..PolicyStatus::default()
        }
    }

    /// Computes all findings of `policy`, errors first.
    pub(crate) fn compute_findings(
        &self,
        policy: PolicyView,
        input_mode: InputMode,
    ) -> Vec<LintFinding> {
        let empty_totals = UsageTotals::default();
        let totals = self.0.get(policy.key).unwrap_or(&empty_totals);
        let mut findings: Vec<_> = match policy.validation_errors {
            Some(errors) => errors.0.iter().map(build_validation_finding).collect(),
            None => [
                totals.find_unused_entries(policy),
                totals.summarize_events(policy, input_mode),
            ]
            .concat(),
        };
        findings.sort();
        findings
    }
}

impl UsageTotals {
    fn count_templates(&self, event: &UsageEvent) -> usize {
        self.templates_by_event.get(event).map_or(0, BTreeSet::len)
    }

    /// Reports the selectors and rules that match nothing.
    fn find_unused_entries(&self, policy: PolicyView) -> Vec<LintFinding> {
        let mut findings = Vec::new();
        for (index, selector) in policy.selectors.iter().enumerate() {
            if self.count_templates(&UsageEvent::Selected(index)) == 0 {
                let message = self.describe_unused_selector(policy, index, selector);
                findings.push(LintFinding::new(
                    FindingCode::UnusedSelector,
                    format_selector_field(index),
                    message,
                ));
            }
        }
        let Some(overrides) = policy.override_policy else {
            return findings;
        };
        if self.template_counts.is_empty() {
            if policy.selectors.is_empty() {
                let message =
                    "matches nothing: no object in the policy's scope is propagated to any cluster";
                findings.push(LintFinding::new(
                    FindingCode::UnusedSelector,
                    "spec",
                    message,
                ));
            }
            return findings;
        }
        for (index, rule) in overrides.rules().iter().enumerate() {
            let rule_path = overrides.format_rule_path(index);
            if self.count_templates(&UsageEvent::RuleApplied(index))
                + self.count_templates(&UsageEvent::RuleNotReached(index))
                == 0
            {
                let message = "matches none of the target clusters of the selected objects";
                findings.push(LintFinding::new(
                    FindingCode::UnusedRule,
                    format!("{rule_path}.targetCluster"),
                    message,
                ));
            } else if !rule.omit && rule.overriders == Default::default() {
                findings.push(LintFinding::new(
                    FindingCode::NoChange,
                    rule_path,
                    "the rule has no overriders",
                ));
            }
        }
        findings
    }

    /// Explains why `selector`, at `index` in the policy, selects no template.
    fn describe_unused_selector(
        &self,
        policy: PolicyView,
        index: usize,
        selector: &ResourceSelector,
    ) -> String {
        let skip_reasons: Vec<String> = (self.templates_by_event.iter())
            .filter_map(|(event, templates)| match event {
                UsageEvent::Skipped(skipped, skip_reason) if *skipped == index => Some(format!(
                    "{}: {skip_reason}",
                    format_truncated_list(templates.iter(), 1)
                )),
                _ => None,
            })
            .collect();
        let selected = describe_selector(selector, policy.key);
        if !skip_reasons.is_empty() {
            format!(
                "claims none of the matching objects: {}",
                skip_reasons.join("; ")
            )
        } else if !interpreter::is_propagatable_kind(&GroupKind::new(
            &selector.api_version,
            &selector.kind,
        )) {
            format!(
                "matches nothing: the kind {} is never propagated",
                selector.kind
            )
        } else if policy.override_policy.is_some() {
            format!("matches nothing: no {selected} is propagated to any cluster")
        } else {
            format!("matches nothing: no {selected} exists")
        }
    }

    /// Converts events to findings. Equivalent events for one field become one finding, which names
    /// the first template.
    fn summarize_events(&self, policy: PolicyView, input_mode: InputMode) -> Vec<LintFinding> {
        let format_rule_path = |rule: usize| {
            policy
                .override_policy
                .map(|policy| policy.format_rule_path(rule))
                .unwrap_or_default()
        };
        let format_overrider_path = |rule: usize, overrider: &OverriderRef| {
            format!("{}.overriders.{overrider}", format_rule_path(rule))
        };
        let mut grouped: BTreeMap<(FindingCode, String, String), (String, BTreeSet<&ObjectKey>)> =
            BTreeMap::new();
        for (event, templates) in &self.templates_by_event {
            let Some(example) = templates.first() else {
                continue;
            };
            let (code, field, deduplication_key, message) = match event {
                UsageEvent::Unschedulable(reason) => (
                    FindingCode::NotPlaced,
                    "spec.placement".into(),
                    reason.to_string(),
                    format!("{example}: {reason}"),
                ),
                UsageEvent::Skipped(
                    index,
                    skip_reason @ PolicySkipReason::Excluded(ExclusionReason::ReservedNamespace),
                ) if self.count_templates(&UsageEvent::Selected(*index)) > 0
                    && (input_mode.is_offline()
                        || policy.selectors.get(*index).is_some_and(has_object_filter)) =>
                {
                    (
                        FindingCode::NotPlaced,
                        format_selector_field(*index),
                        String::new(),
                        format!("{example}: {skip_reason}"),
                    )
                }
                UsageEvent::FieldIgnored(rule, message) => {
                    let field = rule.map_or_else(|| "spec".into(), format_rule_path);
                    (
                        FindingCode::Ignored,
                        field,
                        message.to_string(),
                        format!("{example}: {message}"),
                    )
                }
                UsageEvent::DropsReplicas(rule) => {
                    let message = format!(
                        "omits {example} from clusters that have assigned replicas, so those \
                         replicas do not run: exclude the clusters in the placement"
                    );
                    (
                        FindingCode::NotPlaced,
                        format_rule_path(*rule) + ".omit",
                        String::new(),
                        message,
                    )
                }
                UsageEvent::PatchFailed(error_and_clusters) => {
                    let (error, clusters) = &**error_and_clusters;
                    let hint = input_mode.get_error_hint(error);
                    let message =
                        format!("fails for {example} on {clusters}: {}{hint}", error.cause);
                    (
                        FindingCode::PatchFails,
                        error.field.clone(),
                        error.cause.clone(),
                        message,
                    )
                }
                UsageEvent::NoopPatch(rule, overrider)
                    if templates.len() == self.count_templates(&UsageEvent::RuleApplied(*rule)) =>
                {
                    (
                        FindingCode::NoChange,
                        format_overrider_path(*rule, overrider),
                        String::new(),
                        format!("changes nothing in {example}"),
                    )
                }
                UsageEvent::PatchWarning(rule, warning) => {
                    let Some((code, deduplication_key, message)) =
                        describe_patch_warning(&warning.kind, example)
                    else {
                        continue;
                    };
                    (
                        code,
                        format_overrider_path(*rule, &warning.overrider),
                        deduplication_key,
                        message,
                    )
                }
                _ => continue,
            };
            grouped
                .entry((code, field, deduplication_key))
                .or_insert((message, BTreeSet::new()))
                .1
                .extend(templates);
        }
        let build_finding = |((code, field, _), (message, templates)): (
            (FindingCode, String, String),
            (String, BTreeSet<&ObjectKey>),
        )| {
            let others = match templates.len() {
                1 => String::new(),
                2 => " (and 1 other object)".to_owned(),
                count => format!(" (and {} other objects)", count - 1),
            };
            let result = LintFinding::new(code, field, message + &others);
            if code == FindingCode::UnknownField {
                result.into_warning()
            } else {
                result
            }
        };
        grouped.into_iter().map(build_finding).collect()
    }
}

/// Returns the finding code, the deduplication key and the message for `kind`.
fn describe_patch_warning(
    kind: &PatchWarningKind,
    example: &ObjectKey,
) -> Option<(FindingCode, String, String)> {
    Some(match kind {
        PatchWarningKind::Unchanged => return None,
        PatchWarningKind::Discards { path, discarded } => {
            let message = format!(
                "add replaces all of {path} in {example} and discards {discarded}: add each key, \
                 or use merge"
            );
            (FindingCode::DiscardsKeys, String::new(), message)
        }
        PatchWarningKind::ByIndex { path, name } => {
            let advice = "merge, envOverrider and containerNames select the item by name";
            (
                FindingCode::IndexPath,
                String::new(),
                format!("{path} selects {name:?} in {example} by list index: {advice}"),
            )
        }
        PatchWarningKind::UnknownField(unknown) => {
            let message = format!(
                "writes the unknown {} field {}{}",
                example.kind(),
                unknown.path,
                unknown.format_hint()
            );
            (FindingCode::UnknownField, message.clone(), message)
        }
        PatchWarningKind::Overwrites { path, policy, rule } => {
            let overwritten_rule = format!("rule {rule} of {policy}");
            let message =
                format!("overwrites {path} in {example}, which {overwritten_rule} also writes");
            (FindingCode::Conflict, overwritten_rule, message)
        }
    })
}

fn format_selector_field(index: usize) -> String {
    format!("spec.resourceSelectors[{index}]")
}

/// Whether `selector` specifies more than a type. On a hub, a selector with only a type is expected
/// to match objects in reserved namespaces too.
fn has_object_filter(selector: &ResourceSelector) -> bool {
    !selector.namespace.is_empty() || !selector.name.is_empty() || selector.label_selector.is_some()
}

fn describe_selector(selector: &ResourceSelector, policy: &ObjectKey) -> String {
    let kind = if selector.kind == WILDCARD {
        "object"
    } else {
        &selector.kind
    };
    let mut text = if selector.api_version == WILDCARD {
        kind.to_owned()
    } else {
        format!("{} {kind}", selector.api_version)
    };
    if !selector.name.is_empty() {
        text += &format!(" named {}", selector.name);
    } else if selector.label_selector.is_some() {
        text += " that matches labelSelector";
    }
    match [selector.namespace.as_str(), policy.namespace()]
        .iter()
        .find(|namespace| !namespace.is_empty())
    {
        Some(namespace) => format!("{text} in {namespace}"),
        None => text,
    }
}
