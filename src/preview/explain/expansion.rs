//! Explains the overrides of the objects that a database or an application renders.

use serde::Serialize;
use serde_json::Value;

use super::history::RenderTrace;
use super::{ExplainOptions, FieldHistory, SourceRef, list_unapplied_rules};
use crate::api::cluster::Cluster;
use crate::api::object::ObjectExt;
use crate::database::render::GeneratedSecrets;
use crate::preview::application::find_render_output;
use crate::propagation::plan::{PlanContext, RenderGroup};
use crate::{api, database};

/// The overrides of one rendered object.
#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ExplainedObject {
    /// The kind, namespace and name.
    pub(crate) name: String,
    /// The `omit` rules that match the object.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) omitted_by: Vec<SourceRef>,
    /// The fields that overrides change.
    pub(crate) fields: Vec<FieldHistory>,
    /// The rules that select the object but not the cluster. Empty without a cluster filter.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) not_applied: Vec<SourceRef>,
}

/// An [`ExplainedObject`] before its `fields` are selected from `trace`.
pub(crate) struct TracedObject {
    explanation: ExplainedObject,
    trace: RenderTrace,
}

/// The objects that `template` renders for `cluster`, with placeholders for generated values. `None`
/// unless it is a valid database or application.
fn list_rendered_objects(
    context: &PlanContext,
    template: &Value,
    cluster: &Cluster,
    options: ExplainOptions,
) -> Option<Vec<Value>> {
    if api::DATABASE.matches_key(&template.to_key()) {
        let rendered = database::render::render_database(template, &context.catalog)
            .rendered
            .ok()?;
        let secrets = rendered.render_secrets(&GeneratedSecrets::new_placeholder());
        return Some([secrets.unwrap_or_default(), rendered.objects].concat());
    }
    let output = find_render_output(context, template, cluster, options.renderer)?;
    Some(
        (0..output.objects.len())
            .map(|index| output.substitute_placeholders(index))
            .collect(),
    )
}

/// Traces the rendered objects of `template`, to which its own overrides are already applied.
pub(crate) fn trace_rendered_objects(
    context: &PlanContext,
    template: &Value,
    group: &RenderGroup,
    cluster: &Cluster,
    options: ExplainOptions,
) -> Vec<TracedObject> {
    let trace_object = |object: Value| {
        let applied = context
            .override_policies
            .apply_to_cluster(&object, cluster)
            .map(|overridden| overridden.applied_rules)
            .unwrap_or_default();
        let explanation = ExplainedObject {
            name: object.to_key().to_string(),
            omitted_by: applied
                .iter()
                .filter(|rule| rule.is_omit_rule())
                .map(|rule| options.locations.build_rule_ref(rule))
                .collect(),
            fields: Vec::new(),
            not_applied: list_unapplied_rules(context, object.as_selector_target(), options),
        };
        TracedObject {
            explanation,
            trace: RenderTrace::new(object, group).replay_rules(
                &applied,
                cluster,
                options.locations,
            ),
        }
    };
    list_rendered_objects(context, template, cluster, options)
        .into_iter()
        .flatten()
        .map(trace_object)
        .collect()
}

impl TracedObject {
    pub(crate) fn has_field(&self, requested_path: &str) -> bool {
        self.trace.resolve_path(requested_path).is_some()
    }

    /// Returns `None` if the object lacks `options.field`.
    pub(crate) fn explain_fields(self, options: ExplainOptions) -> Option<ExplainedObject> {
        let field = match options.field {
            Some(requested_path) => Some(self.trace.resolve_path(requested_path)?),
            None => None,
        };
        Some(ExplainedObject {
            fields: self
                .trace
                .list_field_histories(field.as_deref(), options.secret_visibility),
            ..self.explanation
        })
    }
}
