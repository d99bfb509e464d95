//! Previews of member state, computed by the same planner that the hub controller runs.

pub(crate) mod adoption;
pub(crate) mod application;
pub(crate) mod defaults;
pub(crate) mod diff;
pub(crate) mod explain;
pub(crate) mod federation;
pub(crate) mod json;
pub(crate) mod lint;
pub(crate) mod migration;
pub(crate) mod render;

use std::collections::HashMap;

use serde_json::Value;

use crate::api::binding::{compute_binding_names, is_binding_key};
use crate::api::decode::get_decode_error;
use crate::api::federation_kinds::{STANDALONE_KINDS, validate_standalone_object};
use crate::api::object::{ObjectExt, ObjectKey, format_truncated_list};
use crate::api::{FieldError, ValidationErrors};
use crate::manifest::{ManifestDocument, SourceLocation};
pub(crate) use crate::propagation::plan::usage::InputMode;
use crate::propagation::plan::{
    PlanSet, PlannedTemplate, RenderGroup, RenderOutcome, ResourceTemplate, SuspendReason,
};

/// The maximum number of names in a list within a message.
const MAX_LISTED_NAMES: usize = 8;

/// Whether the values of Secrets and other sensitive objects are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SecretVisibility {
    /// Values are replaced by `***`.
    Masked,
    /// Values are printed.
    Shown,
}

impl SecretVisibility {
    /// Converts the value of `--show-secrets`.
    pub(crate) fn from_flag(show_secrets: bool) -> Self {
        if show_secrets {
            Self::Shown
        } else {
            Self::Masked
        }
    }
}

/// The source location of each object that was read from a file.
#[derive(Default)]
pub(crate) struct SourceLocations(HashMap<ObjectKey, SourceLocation>);

impl SourceLocations {
    /// Splits `documents` into their objects and an index of their source locations.
    pub(crate) fn split_documents(documents: Vec<ManifestDocument>) -> (Vec<Value>, Self) {
        let locations = documents
            .iter()
            .filter(|document| document.location.line > 0)
            .map(|document| (document.object.to_key(), document.location.clone()))
            .collect();
        let objects = documents
            .into_iter()
            .map(|document| document.object)
            .collect();
        (objects, Self(locations))
    }

    /// Returns `None` for an object that was read from a hub.
    pub(crate) fn get(&self, key: &ObjectKey) -> Option<&SourceLocation> {
        self.0.get(key)
    }

    /// Prefixes `message` with the file and line of `field` in the object `key`, if known.
    fn prefix_location(&self, key: &ObjectKey, field: &str, message: String) -> String {
        match self.get(key) {
            Some(location) => location
                .locate_field(field)
                .create_error(message)
                .to_string(),
            None => message,
        }
    }

    /// Formats one message per validation error of the object `key`.
    fn format_validation_errors(&self, key: &ObjectKey, errors: &ValidationErrors) -> Vec<String> {
        errors
            .0
            .iter()
            .map(|error| self.prefix_location(key, &error.field, format!("{key}: {error}")))
            .collect()
    }

    /// Formats the render error of `group`, if any. `clusters` is the subset of its clusters to
    /// name.
    fn format_render_error(
        &self,
        template: &ObjectKey,
        group: &RenderGroup,
        clusters: &[&str],
        input_mode: InputMode,
    ) -> Option<String> {
        let message = format!(
            "{template} for {}: {}",
            format_cluster_names(clusters),
            group.get_error_message()?
        );
        Some(match &group.outcome {
            RenderOutcome::Suspended(SuspendReason {
                override_error: Some(cause),
                ..
            }) => self.prefix_location(
                &cause.policy,
                &cause.field,
                message + input_mode.get_error_hint(cause),
            ),
            _ => self.prefix_location(template, "", message),
        })
    }
}

/// The errors and notes that a preview prints besides its result.
#[derive(Debug, Default)]
pub(crate) struct PreviewDiagnostics {
    /// Errors that prevent an object from being propagated.
    pub(crate) errors: Vec<String>,
    /// Non-fatal diagnostics.
    pub(crate) notes: Vec<String>,
}

/// Lists the invalid Clusters, policies, interpreter hooks and bindings, and the undecodable
/// templates. The planner does not read [`STANDALONE_KINDS`], so they are validated here.
pub(crate) fn list_invalid_objects(
    plan_set: &PlanSet,
) -> impl Iterator<Item = (&ObjectKey, ValidationErrors)> {
    let templates = plan_set.templates.iter().map(|planned| &planned.template);
    let undecodable_templates = templates
        .clone()
        .filter_map(|template| Some((&template.key, get_template_decode_error(template)?.into())));
    let standalone_objects = templates.filter(|template| {
        STANDALONE_KINDS
            .iter()
            .any(|kind| kind.matches_key(&template.key))
    });
    let invalid_standalone_objects = standalone_objects.filter_map(|template| {
        Some((
            &template.key,
            validate_standalone_object(&template.parse_object()).err()?,
        ))
    });
    plan_set
        .validation_errors
        .iter()
        .map(|(key, errors)| (key, errors.clone()))
        .chain(invalid_standalone_objects)
        .chain(undecodable_templates)
}

/// Formats an error for each binding that cannot be decoded and that `is_included` accepts. The
/// plan of its template lacks the stored placement, and its member objects are unknown.
pub(crate) fn list_undecodable_bindings(
    plan_set: &PlanSet,
    is_included: impl Fn(&ObjectKey) -> bool,
) -> impl Iterator<Item = (ObjectKey, String)> {
    plan_set
        .validation_errors
        .iter()
        .filter(move |(key, _)| is_binding_key(key) && is_included(key))
        .flat_map(|(key, errors)| {
            errors
                .0
                .iter()
                .map(|error| (key.clone(), error.message.clone()))
        })
}

/// Whether the binding `key` has one of the names that the binding of `template` can have.
pub(crate) fn is_binding_name_of(key: &ObjectKey, template: &ObjectKey) -> bool {
    key.namespace() == template.namespace()
        && compute_binding_names(template)
            .iter()
            .any(|name| name == key.name())
}

/// Formats the decode errors that make the plan of `planned` unreliable: those of its template and
/// of its binding.
pub(crate) fn list_decode_errors(plan_set: &PlanSet, planned: &PlannedTemplate) -> Vec<String> {
    let key = &planned.template.key;
    let is_own_binding =
        |binding: &ObjectKey| planned.prior_binding.is_none() && is_binding_name_of(binding, key);
    let binding_errors = list_undecodable_bindings(plan_set, is_own_binding);
    get_template_decode_error(&planned.template)
        .map(|error| error.to_string())
        .into_iter()
        .chain(binding_errors.map(|(_, message)| message))
        .collect()
}

/// Whether `planned` has a decode error, and is or would be propagated.
pub(crate) fn is_selected_and_undecodable(plan_set: &PlanSet, planned: &PlannedTemplate) -> bool {
    let is_selected = || {
        let claiming_policy = plan_set
            .context
            .find_claiming_policy(&planned.template, None);
        planned.plan.binding.is_some()
            || claiming_policy.is_ok()
            || !planned.dependent_demand.dependents.is_empty()
    };
    !list_decode_errors(plan_set, planned).is_empty() && is_selected()
}

fn get_template_decode_error(template: &ResourceTemplate) -> Option<FieldError> {
    // Only a stored object can be undecodable, since loading a file rejects such input.
    let is_stored = template.resource_version != 0;
    is_stored.then(|| get_decode_error(&template.parse_object()))?
}

pub(crate) fn format_cluster_names(clusters: &[&str]) -> String {
    format!(
        "cluster{} {}",
        if clusters.len() == 1 { "" } else { "s" },
        format_truncated_list(clusters.iter(), MAX_LISTED_NAMES)
    )
}

/// Lists the names of the clusters in `group` that match `cluster_filter`.
pub(crate) fn list_cluster_names<'a>(
    group: &'a RenderGroup,
    cluster_filter: Option<&str>,
) -> Vec<&'a str> {
    group
        .iter_cluster_names()
        .filter(|name| matches_cluster_filter(name, cluster_filter))
        .collect()
}

fn matches_cluster_filter(cluster: &str, cluster_filter: Option<&str>) -> bool {
    cluster_filter.is_none_or(|cluster_filter| cluster_filter == cluster)
}

/// Whether the values of `object` are masked by default.
fn is_sensitive(object: &Value) -> bool {
    object.is_group_kind("", "Secret")
        || object.get_annotation(crate::database::render::labels::SENSITIVE) == Some("true")
}
