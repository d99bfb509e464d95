//! Serializes each member's rendered manifests. A manifest that members share is serialized once.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};

use rayon::prelude::*;

use super::federation::render_derived_services;
use super::json::to_pretty_json;
use super::{
    InputMode, PreviewDiagnostics, SourceLocations, format_cluster_names,
    is_selected_and_undecodable, list_cluster_names, list_decode_errors, list_invalid_objects,
    matches_cluster_filter,
};
use crate::api;
use crate::api::multi_cluster_service::SERVICE_EXPORT;
use crate::api::selector::{ResourceSelector, WildcardFields};
use crate::manifest::{is_built_in, to_yaml};
use crate::propagation::plan::{PlanSet, PlannedTemplate, RenderOutcome, RenderedManifest};

/// The output format of `pennant render`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum ManifestFormat {
    /// A stream of documents
    Yaml,
    /// A v1 List
    Json,
}

/// The serialized manifests of one or all member clusters.
pub(crate) struct RenderOutput<'a> {
    format: ManifestFormat,
    texts: Vec<String>,
    /// Sorted by name.
    pub(crate) members: Vec<MemberOutput<'a>>,
}

/// The manifests of one cluster in a [`RenderOutput`].
pub(crate) struct MemberOutput<'a> {
    pub(crate) name: &'a str,
    /// Indexes into `RenderOutput::texts`, in apply order.
    text_indexes: Vec<u32>,
}

impl<'a> RenderOutput<'a> {
    /// Serializes the manifests of the clusters that match `cluster_filter`.
    pub(crate) fn new(
        plan_set: &'a PlanSet,
        cluster_filter: Option<&str>,
        format: ManifestFormat,
    ) -> Self {
        let clusters = plan_set
            .context
            .clusters
            .iter()
            .filter(|cluster| matches_cluster_filter(&cluster.name, cluster_filter));
        let mut members: Vec<_> = clusters
            .map(|cluster| MemberOutput {
                name: &cluster.name,
                text_indexes: Vec::new(),
            })
            .collect();
        let member_indexes: HashMap<_, _> = members
            .iter()
            .enumerate()
            .map(|(index, member)| (member.name, index))
            .collect();

        let derived_services = render_derived_services(plan_set);
        let groups = plan_set
            .templates
            .iter()
            .flat_map(|planned| &planned.plan.groups)
            .chain(&derived_services);
        let selected_groups = groups.filter(|group| {
            cluster_filter.is_none_or(|cluster_filter| group.contains_cluster(cluster_filter))
        });
        let mut manifests: Vec<_> = selected_groups
            .flat_map(|group| {
                group
                    .manifests()
                    .iter()
                    .map(move |manifest| (manifest, group))
            })
            .collect();
        // Namespaces and CRDs must be applied before the objects that depend on them.
        manifests.sort_by_cached_key(|(manifest, _)| {
            (
                !api::NAMESPACE.matches_key(&manifest.key),
                !api::CRD.matches_key(&manifest.key),
            )
        });
        for (text_index, (_, group)) in (0..).zip(&manifests) {
            for index in group
                .clusters
                .iter()
                .filter_map(|cluster| member_indexes.get(cluster.name.as_str()))
            {
                members[*index].text_indexes.push(text_index);
            }
        }
        let texts = manifests
            .par_iter()
            .with_min_len(64)
            .map(|(manifest, _)| serialize_manifest(manifest, format))
            .collect();
        Self {
            format,
            texts,
            members,
        }
    }

    /// Writes the manifests of `member` to `writer`.
    pub(crate) fn write_member(
        &self,
        member: &MemberOutput<'_>,
        writer: &mut impl Write,
    ) -> io::Result<()> {
        let (start, separator, end) = match self.format {
            ManifestFormat::Yaml => ("", "---\n", ""),
            ManifestFormat::Json => (
                "{\n  \"apiVersion\": \"v1\",\n  \"kind\": \"List\",\n  \"items\": [",
                ",",
                "\n  ]\n}\n",
            ),
        };
        writer.write_all(start.as_bytes())?;
        for (index, &text_index) in member.text_indexes.iter().enumerate() {
            writer.write_all(if index == 0 {
                b""
            } else {
                separator.as_bytes()
            })?;
            writer.write_all(self.texts[text_index as usize].as_bytes())?;
        }
        writer.write_all(end.as_bytes())
    }

    /// Writes the manifests of all members. In YAML a comment names each document's cluster; JSON
    /// output is a map from cluster name to List.
    pub(crate) fn write_all_members(&self, writer: &mut impl Write) -> io::Result<()> {
        if self.format == ManifestFormat::Json {
            for (index, member) in self.members.iter().enumerate() {
                write!(
                    writer,
                    "{}{}: ",
                    if index == 0 { "{" } else { "," },
                    serde_json::Value::from(member.name)
                )?;
                self.write_member(member, writer)?;
            }
            return writer.write_all(b"}\n");
        }
        for member in &self.members {
            let header = format!(
                "---\n# cluster: {}\n",
                crate::api::object::escape_control_chars(member.name)
            );
            for &text_index in &member.text_indexes {
                writer.write_all(header.as_bytes())?;
                writer.write_all(self.texts[text_index as usize].as_bytes())?;
            }
        }
        Ok(())
    }
}

fn serialize_manifest(object: &RenderedManifest, format: ManifestFormat) -> String {
    match format {
        ManifestFormat::Yaml => to_yaml(&object.parse_object()),
        ManifestFormat::Json => {
            format!("\n{}", to_pretty_json(&object.parse_object())).replace('\n', "\n    ")
        }
    }
}

/// Collects the validation errors of clusters, policies and hooks. On a live hub they are only
/// notes, so that one tenant's invalid policy does not fail the previews of others.
pub(crate) fn collect_validation_diagnostics(
    plan_set: &PlanSet,
    locations: &SourceLocations,
    input_mode: InputMode,
) -> PreviewDiagnostics {
    let messages = list_invalid_objects(plan_set)
        .flat_map(|(key, errors)| locations.format_validation_errors(key, &errors))
        .collect();
    if input_mode.is_offline() {
        PreviewDiagnostics {
            errors: messages,
            notes: Vec::new(),
        }
    } else {
        PreviewDiagnostics {
            errors: Vec::new(),
            notes: messages,
        }
    }
}

/// Collects the render errors, and notes for templates that are suspended or unscheduled. On a
/// live hub, objects that no policy claims get no note.
pub(crate) fn collect_render_diagnostics(
    plan_set: &PlanSet,
    locations: &SourceLocations,
    cluster_filter: Option<&str>,
    input_mode: InputMode,
) -> PreviewDiagnostics {
    let mut diagnostics = collect_validation_diagnostics(plan_set, locations, input_mode);
    if !diagnostics.errors.is_empty() {
        return diagnostics;
    }
    let database_input_keys: HashSet<_> = plan_set
        .templates
        .iter()
        .flat_map(|planned| &planned.plan.expansion.input_keys)
        .collect();
    for planned @ PlannedTemplate { template, plan, .. } in &plan_set.templates {
        let key = &template.key;
        if is_selected_and_undecodable(plan_set, planned) {
            let cause = list_decode_errors(plan_set, planned).join("; ");
            diagnostics
                .errors
                .push(format!("cannot render {key}: {cause}"));
            continue;
        }
        let format_warning = |warning: &api::FieldError| {
            locations.prefix_location(key, &warning.field, format!("{key}: {warning}"))
        };
        diagnostics
            .notes
            .extend(plan.expansion.warnings.iter().map(format_warning));
        for group in plan.groups.iter().filter(|group| {
            cluster_filter.is_none_or(|cluster_filter| group.contains_cluster(cluster_filter))
        }) {
            let RenderOutcome::Suspended(suspension) = &group.outcome else {
                continue;
            };
            let clusters = list_cluster_names(group, cluster_filter);
            match locations.format_render_error(key, group, &clusters, input_mode) {
                Some(error) => diagnostics.errors.push(error),
                None => diagnostics.notes.push(format!(
                    "updates of {key} are suspended on {}: {}",
                    format_cluster_names(&clusters),
                    suspension.message
                )),
            }
        }
        match explain_unscheduled_template(planned)
            .map(|reason| locations.prefix_location(key, "", reason))
        {
            Some(reason) if plan.has_interpreter_error() => diagnostics.errors.push(reason),
            Some(reason)
                if (input_mode.is_offline() && !database_input_keys.contains(key))
                    || plan.policy.is_some() =>
            {
                diagnostics.notes.push(reason)
            }
            _ => {}
        }
    }
    if input_mode.is_offline() {
        diagnostics
            .notes
            .extend(find_unknown_selector_kinds(plan_set, locations));
    }
    diagnostics
}

/// Reports the selectors whose kind is neither built in nor present in the input. `pennant lint`
/// reports all selectors that match no object.
fn find_unknown_selector_kinds(
    PlanSet {
        context, templates, ..
    }: &PlanSet,
    locations: &SourceLocations,
) -> Vec<String> {
    let input_types: HashSet<_> = templates
        .iter()
        .map(|planned| (&*planned.template.api_version, planned.template.key.kind()))
        .collect();
    let propagation = context
        .propagation_policies
        .iter()
        .map(|policy| (&policy.key, &policy.spec.resource_selectors[..]));
    let mut notes = Vec::new();
    for (key, selectors) in propagation.chain(
        context
            .override_policies
            .iter()
            .map(|policy| (&policy.key, policy.selectors())),
    ) {
        for (
            index,
            ResourceSelector {
                api_version, kind, ..
            },
        ) in selectors.iter().enumerate()
        {
            let is_wildcard = WildcardFields::from_type(api_version, kind).is_some();
            if !is_wildcard
                && !is_built_in(api_version, kind)
                && !input_types.contains(&(api_version, kind))
            {
                let note = format!(
                    "{key} selects {api_version} {kind}, which is neither a built-in kind nor in \
                     the input"
                );
                notes.push(locations.prefix_location(
                    key,
                    &format!("spec.resourceSelectors[{index}]"),
                    note,
                ));
            }
        }
    }
    notes
}

/// Explains why a template of a propagatable kind has no target cluster, if that is the case.
pub(super) fn explain_unscheduled_template(
    PlannedTemplate { template, plan, .. }: &PlannedTemplate,
) -> Option<String> {
    let key = &template.key;
    let is_terminating = plan.expansion.database.termination_policy.is_some();
    if !plan.groups.is_empty()
        || is_terminating
        || api::NAMESPACE.matches_key(key)
        // It takes effect without being propagated.
        || (plan.policy.is_none() && SERVICE_EXPORT.matches_key(key))
        || !crate::propagation::interpreter::is_propagatable_kind(key.group_kind())
    {
        return None;
    }
    let reason = &plan.scheduled.message;
    (!reason.is_empty()).then(|| format!("{key} is not scheduled to any cluster: {reason}"))
}
