//! Compares an installed Helm release with the application that is to take it over.

use std::collections::BTreeMap;

use serde_json::Value;

use super::application::find_render_output;
use super::diff::{
    ChangeAction, ChangeGroup, FleetDiff, ObjectChange, format_diff_text, format_object_diff,
};
use super::{PreviewDiagnostics, SecretVisibility};
use crate::api::NAMESPACE;
use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, ObjectKey, set_metadata_entry};
use crate::application::ApplicationRenderer;
use crate::application::sensitive::{SENSITIVE, SENSITIVE_FIELDS};
use crate::manifest::get_defined_kind;
use crate::propagation::interpreter::sanitize_manifest;
use crate::propagation::overrides::remove_override_annotations;
use crate::propagation::plan::{PlanSet, PlannedTemplate, ReleaseRecord, RenderOutcome};

/// Where helm installed a release.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ReleaseOrigin {
    Member,
    /// The members then have the release's objects with their overrides applied.
    Hub,
}

/// The inputs of [`diff_release`] besides the plans.
#[derive(Clone, Copy)]
pub(crate) struct ReleaseDiffOptions {
    pub(crate) origin: ReleaseOrigin,
    pub(crate) secret_visibility: SecretVisibility,
    pub(crate) renderer: ApplicationRenderer,
}

/// The effect of an adoption.
pub(crate) struct ReleaseDiff {
    pub(crate) text: String,
    pub(crate) change_count: usize,
    /// The objects that the application renders for any of the members.
    pub(crate) rendered_keys: Vec<ObjectKey>,
}

/// Compares the plan of `application` with `release_objects`, which are by member name.
pub(crate) fn diff_release(
    plan_set: &PlanSet,
    application: &ObjectKey,
    release_objects: &BTreeMap<&str, &[Value]>,
    options: ReleaseDiffOptions,
) -> Result<ReleaseDiff, String> {
    let planned = plan_set
        .templates
        .iter()
        .find(|planned| planned.template.key == *application);
    let planned = planned.ok_or_else(|| format!("{application} has no plan"))?;
    let mut clusters_by_change: BTreeMap<_, Vec<String>> = BTreeMap::new();
    let mut rendered_keys = Vec::new();
    for (&name, &objects) in release_objects {
        let group = planned
            .plan
            .find_group(name)
            .zip(plan_set.context.get_cluster(name));
        let (group, cluster) = group.ok_or_else(|| {
            format!("{application} would not be scheduled to {name}, which has the release")
        })?;
        if let RenderOutcome::Suspended(reason) = &group.outcome {
            return Err(format!("{application} for {name}: {}", reason.message));
        }
        let mut old_objects =
            normalize_release_objects(plan_set, planned, cluster, objects, options);
        let mut add_change = |key: ObjectKey, change| {
            clusters_by_change
                .entry((key, change))
                .or_default()
                .push(name.to_owned())
        };
        for manifest in group.manifests() {
            let old = take_release_object(&mut old_objects, &manifest.key);
            if old.is_none()
                && (ReleaseRecord::is_record_key(application, &manifest.key)
                    || NAMESPACE.matches_key(&manifest.key))
            {
                continue;
            }
            rendered_keys.push(manifest.key.clone());
            let change = compare_objects(old, manifest.parse_object(), options.secret_visibility);
            if let Some(change) = change {
                add_change(manifest.key.clone(), change);
            }
        }
        for key in old_objects.into_keys() {
            add_change(
                key,
                ObjectChange::new(ChangeAction::Orphan, "the application does not render it"),
            );
        }
    }
    let build_group = |((key, change), clusters)| ChangeGroup {
        key,
        change,
        clusters,
    };
    let diff = FleetDiff {
        changes: clusters_by_change.into_iter().map(build_group).collect(),
        clusters: release_objects
            .keys()
            .map(|name| name.to_string())
            .collect(),
        waves: Vec::new(),
        diagnostics: PreviewDiagnostics::default(),
    };
    let text = if diff.changes.is_empty() {
        format!(
            "The application renders the release's objects unchanged on {}.\n",
            diff.clusters.join(", ")
        )
    } else {
        format_diff_text(&diff)
    };
    Ok(ReleaseDiff {
        text,
        change_count: diff.changes.len(),
        rendered_keys,
    })
}

/// A custom object in a release has a namespace even if its kind is cluster-scoped.
fn take_release_object(objects: &mut BTreeMap<ObjectKey, Value>, key: &ObjectKey) -> Option<Value> {
    objects.remove(key).or_else(|| {
        let is_same_object = |other: &ObjectKey| {
            key.namespace().is_empty()
                && (other.group_kind(), other.name()) == (key.group_kind(), key.name())
        };
        let other_key = objects.keys().find(|other| is_same_object(other))?.clone();
        let mut object = objects.remove(&other_key)?;
        object["metadata"].as_object_mut()?.remove("namespace");
        Some(object)
    })
}

/// Brings a release's objects into the form of a preview, with placeholders for the generated
/// values that the adoption retains.
fn normalize_release_objects(
    plan_set: &PlanSet,
    planned: &PlannedTemplate,
    cluster: &Cluster,
    objects: &[Value],
    options: ReleaseDiffOptions,
) -> BTreeMap<ObjectKey, Value> {
    let policies = &plan_set.context.override_policies;
    let mut objects = objects.to_vec();
    let application = policies.apply_to_cluster(&planned.template.parse_object(), cluster);
    let output = application.and_then(|application| {
        find_render_output(
            &plan_set.context,
            &application.object,
            cluster,
            options.renderer,
        )
    });
    if let Some(output) = output {
        output.mask_retained_values(&mut objects);
    }
    let normalize_object = |template: Value| {
        let mut object = match options.origin {
            ReleaseOrigin::Member => template.clone(),
            ReleaseOrigin::Hub => {
                policies
                    .apply_to_cluster(&template, cluster)
                    .filter(|result| !result.is_omitted)?
                    .object
            }
        };
        sanitize_manifest(&mut object, &template);
        Some((object.to_key(), object))
    };
    objects.into_iter().filter_map(normalize_object).collect()
}

fn compare_objects(
    old: Option<Value>,
    mut new: Value,
    secret_visibility: SecretVisibility,
) -> Option<ObjectChange> {
    let Some(mut old) = old else {
        // A release's manifest lacks its hooks and its `crds/`.
        let is_expected =
            new.get_annotation("helm.sh/hook").is_some() || get_defined_kind(&new).is_some();
        return (!is_expected).then(|| ObjectChange {
            lines: format_object_diff(None, new, secret_visibility),
            ..ObjectChange::new(ChangeAction::Create, "")
        });
    };
    for key in [SENSITIVE, SENSITIVE_FIELDS] {
        if let Some(value) = new.get_annotation(key) {
            set_metadata_entry(&mut old, "annotations", key, value);
        }
    }
    // The plan retains a chart's finalizers, which sanitizing removed from `old`.
    if let Some(Value::Object(metadata)) = new.get_mut("metadata") {
        metadata.remove("finalizers");
    }
    for object in [&mut old, &mut new] {
        remove_override_annotations(object);
    }
    (old != new).then(|| ObjectChange {
        lines: format_object_diff(Some(old), new, secret_visibility),
        ..ObjectChange::new(ChangeAction::Update, "")
    })
}
