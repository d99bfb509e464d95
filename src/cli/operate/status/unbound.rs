//! Lists the hub objects that have no binding, with the reason for each.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};

use super::view::StatusView;
use crate::api::binding::ResourceBinding;
use crate::api::object::{ObjectExt, ObjectKey, escape_control_chars};
use crate::api::selector::matches_pattern;
use crate::cli::operate::selection::{TemplateSelection, read_policy_match_inputs};
use crate::cli::{MAX_CONCURRENT_REQUESTS, clients, format_table};
use crate::propagation::interpreter::is_propagatable_kind;
use crate::propagation::plan::{ExclusionReason, PlanContext, ResourceTemplate, UnclaimedReason};
use crate::runtime::client::{Client, ListQuery, ServedResource};

/// The row limit when no kind is selected.
const MAX_ROW_COUNT: usize = 50;
/// Helm sets this on each object of a release, including those that the chart does not label.
const RELEASE_NAMESPACE_ANNOTATION: &str = "meta.helm.sh/release-namespace";

/// Objects without a binding that a policy selects, or whose namespace, or Helm release namespace,
/// has a policy.
#[derive(Default)]
pub(crate) struct UnboundObjects {
    reasons: BTreeMap<ObjectKey, String>,
    /// Summaries of the selected objects that are excluded from propagation by design.
    notes: Vec<String>,
}

impl UnboundObjects {
    /// Reads the objects of `selection`, skipping forbidden lists. `bindings` covers `selection`.
    pub(crate) async fn read_from_hub(
        hub: &Client,
        selection: &TemplateSelection,
        bindings: &BTreeMap<ObjectKey, ResourceBinding>,
    ) -> anyhow::Result<Self> {
        let context = read_policy_match_inputs(hub, &selection.namespace).await?;
        let namespaces = find_policy_namespaces(&context, bindings);
        let discovery = clients::discover_hub_resources(hub).await?;
        let is_relevant = |resource: &&ServedResource| {
            let mut selectors = context
                .propagation_policies
                .iter()
                .flat_map(|policy| &policy.spec.resource_selectors);
            selection.has_kind(resource)
                && (!namespaces.is_empty()
                    || selectors.any(|selector| matches_pattern(&selector.kind, &resource.kind)))
        };
        let preferred = discovery
            .iter_template_kinds(is_propagatable_kind)
            .filter(|served| served.is_preferred);
        let resources = preferred.map(|served| &served.resource).filter(is_relevant);
        let list = async |resource: &ServedResource| {
            let query = ListQuery {
                namespace: selection.namespace.clone(),
                metadata_only: true,
                ..ListQuery::new(resource.clone())
            };
            let decode_template = |json: &str| {
                let template = ResourceTemplate::new(query.decode_object(json)?);
                Ok((!bindings.contains_key(&template.key)).then(|| Box::new(template)))
            };
            match hub.list_and_decode_objects(&query, decode_template).await {
                // RBAC forbids the list, or the kind's CRD was just deleted.
                Err(error) if error.is_forbidden() || error.is_not_found() => Ok(Vec::new()),
                result => result
                    .map(|(templates, _)| templates)
                    .with_context(|| format!("cannot list the hub's {}", resource.plural)),
            }
        };
        let lists: Vec<_> = stream::iter(resources)
            .map(list)
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;
        Ok(Self::new(
            &context,
            &namespaces,
            lists.iter().flatten().flatten().map(Box::as_ref),
        ))
    }

    fn new<'a>(
        context: &PlanContext,
        namespaces: &BTreeSet<String>,
        templates: impl Iterator<Item = &'a ResourceTemplate>,
    ) -> Self {
        let mut reasons = BTreeMap::new();
        let mut excluded = Vec::new();
        for template in templates {
            let is_itemized = match context.find_claiming_policy(template, None) {
                Err(UnclaimedReason::Excluded(exclusion)) => {
                    matches!(
                        exclusion,
                        ExclusionReason::HubOnly | ExclusionReason::ExternallyClaimed
                    )
                }
                _ => true,
            };
            if !is_itemized {
                excluded.push(template);
            } else if namespaces.contains(template.key.namespace())
                || !context
                    .propagation_policies
                    .list_matching_policies(template.as_selector_target())
                    .is_empty()
                || template
                    .parse_object()
                    .get_annotation(RELEASE_NAMESPACE_ANNOTATION)
                    .is_some_and(|name| namespaces.contains(name))
            {
                reasons.insert(
                    template.key.clone(),
                    context.describe_missing_binding(Some(template)),
                );
            }
        }
        Self {
            reasons,
            notes: context.summarize_exclusions(excluded),
        }
    }

    /// Each object, with the reason why it has no binding.
    pub(crate) fn iter_reasons(&self) -> impl Iterator<Item = (&ObjectKey, &String)> {
        self.reasons.iter()
    }

    /// Formats the table and notes, each after an empty line. Omits objects that have a binding.
    pub(crate) fn format_report(
        &self,
        selection: &TemplateSelection,
        status_view: &StatusView<'_>,
    ) -> String {
        let unbound = self
            .reasons
            .iter()
            .filter(|(key, _)| !status_view.has_binding(key));
        let mut rows: Vec<_> = unbound
            .map(|(key, reason)| {
                vec![
                    key.namespace().to_owned(),
                    super::view::format_object_name(key),
                    reason.clone(),
                ]
            })
            .collect();
        rows.sort();
        let mut report = String::new();
        if !rows.is_empty() {
            let row_limit = if selection.has_every_kind() {
                MAX_ROW_COUNT
            } else {
                usize::MAX
            };
            let omitted_count = rows.len().saturating_sub(row_limit);
            rows.truncate(row_limit);
            report += &format!(
                "\n{}",
                format_table(&["NAMESPACE", "NOT PROPAGATED", "REASON"], rows)
            );
            if omitted_count > 0 {
                report += &format!(
                    "... and {omitted_count} more: `pennant status KIND` lists all of one kind\n"
                );
            }
        }
        if !self.notes.is_empty() {
            report.push('\n');
            report.extend(
                self.notes
                    .iter()
                    .map(|note| escape_control_chars(note) + "\n"),
            );
        }
        report
    }
}

/// Returns the namespaces that contain a policy, appear in a selector, or have a claimed object.
fn find_policy_namespaces(
    context: &PlanContext,
    bindings: &BTreeMap<ObjectKey, ResourceBinding>,
) -> BTreeSet<String> {
    let policy_namespaces = context.propagation_policies.iter().flat_map(|policy| {
        let selected = policy
            .spec
            .resource_selectors
            .iter()
            .map(|selector| selector.namespace.as_str());
        selected.chain([policy.key.namespace()])
    });
    let claimed = bindings
        .iter()
        .filter(|(_, binding)| binding.spec.policy.is_some())
        .map(|(key, _)| key.namespace());
    let namespaces: BTreeSet<&str> = policy_namespaces
        .chain(claimed)
        .filter(|namespace| !namespace.is_empty())
        .collect();
    namespaces.into_iter().map(str::to_owned).collect()
}
