//! Predicts the objects that applying manifests would store, using only reads and dry runs.

use std::collections::HashMap;

use anyhow::{Context, bail};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::live::HubReader;
use crate::api;
use crate::api::decode::get_decode_error;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::cli::MAX_CONCURRENT_REQUESTS;
use crate::cli::objects::apply::{dry_run, is_manifest_applied, normalize_manifest};
use crate::cli::objects::lookup::ObjectDetail;
use crate::manifest::{ManifestDocument, get_defined_kind};
use crate::preview::defaults;
use crate::propagation::plan::PlanContext;

/// Returns the new and changed objects, with server defaults and the fields of other managers.
pub(crate) async fn simulate_apply(
    hub: &mut HubReader<'_>,
    documents: &[ManifestDocument],
) -> anyhow::Result<Vec<Value>> {
    for ManifestDocument { object, location } in documents {
        if let Some(message) = api::federation_kinds::describe_unsupported_type(object) {
            bail!("{location}: {message}");
        }
    }
    let objects = || documents.iter().map(|document| &document.object);
    let kinds = objects().map(|object| {
        (
            object.api_version().into(),
            object.kind().into(),
            object.namespace().into(),
        )
    });
    hub.list_objects(kinds.collect()).await?;

    let (crds, others): (Vec<_>, Vec<_>) = documents
        .iter()
        .partition(|document| get_defined_kind(&document.object).is_some());
    let new_namespaces: Vec<_> = objects()
        .map(Value::to_key)
        .filter(|key| api::NAMESPACE.matches_key(key))
        .collect();
    let mut context = DryRunContext {
        hub,
        new_namespaces: &new_namespaces,
        changed_crds: HashMap::new(),
    };
    let mut changes = context.simulate_documents(crds).await?;
    context.changed_crds = changes
        .iter()
        .filter_map(|object| Some((get_defined_kind(object)?, object.clone())))
        .collect();
    changes.extend(context.simulate_documents(others).await?);
    Ok(changes)
}

struct DryRunContext<'a> {
    hub: &'a HubReader<'a>,
    /// The Namespaces in the files.
    new_namespaces: &'a [ObjectKey],
    /// The CustomResourceDefinitions that the files add or change.
    changed_crds: HashMap<GroupKind, Value>,
}

impl DryRunContext<'_> {
    async fn simulate_documents(
        &self,
        documents: Vec<&ManifestDocument>,
    ) -> anyhow::Result<Vec<Value>> {
        let simulate_document = async |ManifestDocument { object, location }: &ManifestDocument| {
            let key = object.to_key();
            let is_redefined = self.changed_crds.contains_key(key.group_kind());
            let live = self.hub.objects.get(&key);
            let object = &normalize_manifest(object, live);
            if !is_redefined && live.is_some_and(|live| is_manifest_applied(object, live)) {
                return Ok(None);
            }
            let stored = self
                .predict_stored_object(object)
                .await
                .with_context(|| format!("{location}: {key}"))?;
            if let Some(error) = get_decode_error(&stored) {
                bail!("{location}: {key}: {error}");
            }
            anyhow::Ok(self.filter_changed_object(stored))
        };
        let results: Vec<_> = stream::iter(documents)
            .map(simulate_document)
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;
        Ok(results.into_iter().flatten().collect())
    }

    async fn predict_stored_object(&self, object: &Value) -> anyhow::Result<Value> {
        let key = object.to_key();
        let hub = self.hub;
        let namespace = api::NAMESPACE.build_key("", key.namespace());
        let has_namespace = key.namespace().is_empty() || hub.objects.contains_key(&namespace);
        if !has_namespace && !self.new_namespaces.contains(&namespace) {
            bail!(
                "namespace {} is neither on the hub nor in the files",
                key.namespace()
            );
        }
        let resource = hub.find_resource(object.api_version(), object.kind());
        if let Some(crd) = self.changed_crds.get(key.group_kind()) {
            // The hub validates against the old schema, so it may reject a valid object.
            let merged = match resource.filter(|_| hub.objects.contains_key(&key)) {
                Some(resource) => {
                    dry_run::dry_run_apply(hub.client, resource, &strip_server_metadata(object))
                        .await
                        .ok()
                }
                None => None,
            };
            let mut object = merged.unwrap_or_else(|| object.clone());
            let api_version = object.api_version().to_owned();
            return defaults::apply_crd_defaults(&mut object, crd)
                .then_some(object)
                .with_context(|| format!("the CRD in the files does not serve {}", api_version));
        }
        let resource = resource.with_context(|| {
            format!(
                "the hub does not serve {} {}",
                object.api_version(),
                object.kind()
            )
        })?;
        if has_namespace {
            let result =
                dry_run::dry_run_apply(hub.client, resource, &strip_server_metadata(object)).await;
            return result.context("the dry run failed");
        }
        // A policy can reference its own namespace, so it is validated by planning instead.
        if PlanContext::is_context_kind(&key) {
            return Ok(object.clone());
        }
        let result = dry_run::dry_run_in_fallback_namespace(
            hub.client,
            resource,
            &strip_server_metadata(object),
            ObjectDetail::Full,
        )
        .await;
        result.context("the dry run failed")?.with_context(|| {
            format!(
                "cannot dry-run: namespace {} does not exist yet, and the name is in \
                 use in each of {}",
                key.namespace(),
                dry_run::FALLBACK_NAMESPACES.join(", ")
            )
        })
    }

    /// Returns `stored` if it differs from the live object. A dry run does not advance
    /// resourceVersion, by which Lazy policies order changes, so this sets one: policies first,
    /// then templates.
    fn filter_changed_object(&self, mut stored: Value) -> Option<Value> {
        let key = stored.to_key();
        if self
            .hub
            .objects
            .get(&key)
            .is_some_and(|live| is_equal_ignoring_server_fields(live, &stored))
        {
            return None;
        }
        if let Some(Value::Object(metadata)) = stored.get_mut("metadata") {
            metadata.insert(
                "resourceVersion".into(),
                (u64::MAX - u64::from(PlanContext::is_context_kind(&key)))
                    .to_string()
                    .into(),
            );
        }
        Some(stored)
    }
}

/// Removes the metadata that ties an exported object to one stored version.
fn strip_server_metadata(object: &Value) -> Value {
    let mut object = object.clone();
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.retain(|field, _| {
            !["managedFields", "resourceVersion", "uid"].contains(&field.as_str())
        });
    }
    object
}

fn is_equal_ignoring_server_fields(live: &Value, stored: &Value) -> bool {
    let has_equal_fields = |left: &Value, right: &Value, ignored: [&str; 2]| {
        let is_compared = |(key, _): &(&String, &Value)| !ignored.contains(&key.as_str());
        let left_fields = left.as_object().into_iter().flatten().filter(is_compared);
        let right_fields = right.as_object().into_iter().flatten().filter(is_compared);
        left_fields.eq(right_fields)
    };
    has_equal_fields(live, stored, ["metadata", "status"])
        && has_equal_fields(
            &live["metadata"],
            &stored["metadata"],
            ["managedFields", "resourceVersion"],
        )
}
