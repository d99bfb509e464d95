//! Computes the successive values of each field by replaying the override rules on the template.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use super::{SourceRef, fields};
use crate::api::cluster::Cluster;
use crate::api::object::ObjectExt;
use crate::api::pointer::is_within_path;
use crate::application::sensitive::SENSITIVE_FIELDS;
use crate::preview::{SecretVisibility, SourceLocations, is_sensitive};
use crate::propagation::overrides::AppliedRule;
use crate::propagation::plan::{PlanContext, PlannedTemplate, RenderGroup};

/// The successive values of one field.
#[derive(PartialEq, Serialize)]
pub(crate) struct FieldHistory {
    /// Such as `spec.template.spec.containers[app].image`.
    pub(crate) field: String,

    /// The value in the template, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) template: Option<Value>,
    /// In order of application.
    #[serde(rename = "steps")]
    pub(crate) writes: Vec<FieldWrite>,
}

/// One write of a field.
#[derive(PartialEq, Serialize)]
pub(crate) struct FieldWrite {
    /// An override rule, `placement` or `pruning`.
    #[serde(flatten)]
    pub(crate) source: SourceRef,
    /// `None` if the write removes the field.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) value: Option<Value>,
    /// Whether this write determines the value on the member cluster.
    #[serde(rename = "wins")]
    pub(crate) is_effective: bool,
}

/// A template, and its version after each render stage.
pub(crate) struct RenderTrace {
    template: Value,
    stages: Vec<TraceStage>,
    manifest: Option<Value>,
}

struct TraceStage {
    source: SourceRef,
    object: Value,
    /// The named paths that the stage writes, including writes of an equal value.
    written_paths: Vec<String>,
}

fn build_stage_ref(name: &str) -> SourceRef {
    SourceRef {
        name: name.to_owned(),
        location: None,
        reason: String::new(),
        target: None,
    }
}

impl RenderTrace {
    /// Traces replica assignment and the override rules of `group` on `cluster`.
    pub(crate) fn from_template(
        context: &PlanContext,
        planned: &PlannedTemplate,
        group: &RenderGroup,
        cluster: &Cluster,
        locations: &SourceLocations,
    ) -> Self {
        let mut trace = Self::new(planned.template.parse_object(), group);
        if let Some(object) = crate::propagation::plan::apply_replica_share(
            context,
            &planned.plan,
            &trace.template,
            &cluster.name,
        ) {
            trace.stages.push(TraceStage {
                source: build_stage_ref("placement"),
                object,
                written_paths: Vec::new(),
            });
        }
        trace.replay_rules(&group.applied_rules, cluster, locations)
    }

    /// Creates a trace with no stages.
    pub(crate) fn new(template: Value, group: &RenderGroup) -> Self {
        let manifest = group
            .manifests()
            .iter()
            .find(|object| object.key == template.to_key())
            .map(|object| object.parse_object());
        Self {
            template,
            stages: Vec::new(),
            manifest,
        }
    }

    pub(crate) fn replay_rules(
        mut self,
        rules: &[AppliedRule],
        cluster: &Cluster,
        locations: &SourceLocations,
    ) -> Self {
        for applied in rules {
            let before = self.get_final_object();
            let mut object = before.clone();
            if applied.replay_rule(&mut object, cluster).is_ok() {
                // Skips paths whose index refers to another item after the rule, as after a
                // removal.
                let resolve_stable_path = |path: &String| {
                    fields::resolve_field_path(&object, path).filter(|resolved| {
                        fields::resolve_field_path(before, path).as_ref() == Some(resolved)
                    })
                };
                let written_paths = applied
                    .paths
                    .iter()
                    .filter_map(resolve_stable_path)
                    .collect();
                self.stages.push(TraceStage {
                    source: locations.build_rule_ref(applied),
                    object,
                    written_paths,
                });
            }
        }
        self
    }

    /// Appends a stage that is not an override rule.
    pub(crate) fn push_stage(&mut self, name: &str, object: Value) {
        self.stages.push(TraceStage {
            source: build_stage_ref(name),
            object,
            written_paths: Vec::new(),
        });
    }

    /// Returns the object after the last stage.
    pub(crate) fn get_final_object(&self) -> &Value {
        self.stages
            .last()
            .map_or(&self.template, |stage| &stage.object)
    }

    fn iter_versions(&self) -> impl DoubleEndedIterator<Item = &Value> {
        [&self.template]
            .into_iter()
            .chain(self.stages.iter().map(|stage| &stage.object))
    }

    /// Resolves `input` to a named path in the last version that has the field.
    pub(crate) fn resolve_path(&self, input: &str) -> Option<String> {
        self.iter_versions()
            .rev()
            .find_map(|object| fields::resolve_field_path(object, input))
    }

    /// Lists the changed fields under `path_filter`, or that field itself if none of them changed.
    pub(crate) fn list_field_histories(
        &self,
        path_filter: Option<&str>,
        secret_visibility: SecretVisibility,
    ) -> Vec<FieldHistory> {
        let changed = self
            .iter_versions()
            .zip(&self.stages)
            .flat_map(|(before, stage)| fields::list_changed_paths(before, &stage.object));
        let mut paths: BTreeSet<_> = changed
            .filter(|path| path_filter.is_none_or(|field| is_within_path(path, field)))
            .collect();
        if paths.is_empty() {
            paths.extend(path_filter.map(str::to_owned));
        }
        let has_masked_values =
            secret_visibility == SecretVisibility::Masked && self.iter_versions().any(is_sensitive);
        // A chart can write a value from a Secret to any field.
        let has_sensitive_fields = self.template.get_annotation(SENSITIVE_FIELDS).is_some();
        paths
            .iter()
            .map(|path| {
                let visibility =
                    if has_masked_values && (has_sensitive_fields || !is_non_secret_path(path)) {
                        SecretVisibility::Masked
                    } else {
                        SecretVisibility::Shown
                    };
                self.build_field_history(path, visibility)
            })
            .collect()
    }

    fn build_field_history(&self, path: &str, visibility: SecretVisibility) -> FieldHistory {
        let apply_mask = |value: Option<&Value>| {
            value.map(|value| match visibility {
                SecretVisibility::Masked => "***".into(),
                SecretVisibility::Shown => value.clone(),
            })
        };
        let template = fields::get_field(&self.template, path);
        let mut writes = Vec::new();
        let mut last_value = template;
        for stage in &self.stages {
            let value = fields::get_field(&stage.object, path);
            if value != last_value || stage.written_paths.iter().any(|written| written == path) {
                writes.push(FieldWrite {
                    source: stage.source.clone(),
                    value: apply_mask(value),
                    is_effective: false,
                });
            }
            last_value = value;
        }
        let is_sanitized = |manifest: &Value| {
            fields::get_field(manifest, path).is_none() && !is_within_path(path, "/stringData")
        };
        if last_value.is_some() && self.manifest.as_ref().is_some_and(is_sanitized) {
            writes.push(FieldWrite {
                source: build_stage_ref("pruning"),
                value: None,
                is_effective: false,
            });
        }
        if let Some(write) = writes.last_mut() {
            write.is_effective = true;
        }
        FieldHistory {
            field: fields::format_dotted_path(path),

            template: apply_mask(template),
            writes,
        }
    }
}

/// Whether the field `path` of a Secret cannot contain its data. kubectl's last-applied annotation
/// contains all of it.
fn is_non_secret_path(path: &str) -> bool {
    let is_annotation =
        path.starts_with("/metadata/annotations/") && !path.ends_with("last-applied-configuration");
    is_annotation
        || ["/metadata/labels", "/type", "/immutable"]
            .iter()
            .any(|field| is_within_path(path, field))
}
