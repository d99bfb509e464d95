//! Compares the inputs that a binding's status describes with those that the hub stores now.

use std::collections::{HashMap, HashSet};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};

use crate::api;
use crate::api::binding::InputVersion;
use crate::api::object::ObjectKey;
use crate::cli::MAX_CONCURRENT_REQUESTS;
use crate::cli::objects::lookup::{ObjectDetail, read_object};
use crate::database::render::DatabaseCatalog;
use crate::propagation::plan::{
    PlanContext, PlanSet, PlannedTemplate, ResourceTemplate, compute_input_hash,
};
use crate::runtime::client::{Client, ListQuery};

/// The current [`InputVersion::version`] of each recorded object that the caller can read.
#[derive(Default)]
pub(super) struct CurrentVersions(HashMap<ObjectKey, String>);

fn resolve_input(input: &InputVersion) -> Option<(api::KnownResource, ObjectKey)> {
    let resource = (DatabaseCatalog::KINDS.into_iter()).find(|kind| kind.kind == input.kind)?;
    Some((resource, resource.build_key(&input.namespace, &input.name)))
}

impl CurrentVersions {
    /// Reads the recorded objects of the templates that `is_selected` accepts, and adds to
    /// `plan_set` the override policies that their hashes cover.
    pub(super) async fn read_from_hub(
        hub: &Client,
        plan_set: &mut PlanSet,
        is_selected: impl Fn(&ObjectKey) -> bool,
    ) -> anyhow::Result<Self> {
        let (mut inputs, mut namespaces) = (HashMap::new(), HashSet::new());
        for entry in (plan_set.templates.iter()).filter(|entry| is_selected(&entry.template.key)) {
            let Some(binding) = &entry.prior_binding else {
                continue;
            };
            let recorded =
                (binding.status.observed_inputs.iter()).flat_map(|inputs| &inputs.objects);
            inputs.extend(
                (recorded.filter_map(resolve_input)).map(|(resource, key)| (key, resource)),
            );
            // Only a ClusterApplication's objects have a namespace here. It can be outside the scope.
            let rendered = binding.spec.rendered_objects.iter();
            namespaces.extend(rendered.map(|rendered| rendered.object.namespace.clone()));
        }
        namespaces.remove("");
        for namespace in namespaces {
            let query = ListQuery {
                namespace,
                ..ListQuery::new(api::OVERRIDE_POLICY)
            };
            let policies = (hub.list_objects(&query).await)
                .context("cannot list the hub's overridepolicies")?;
            for policy in policies {
                // The binding reports an invalid policy.
                _ = plan_set.context.insert_object(&policy);
            }
        }
        let read_version = async |(key, resource): (ObjectKey, api::KnownResource)| {
            // The version of a Secret does not depend on its data.
            let detail = if api::SECRET.matches_key(&key) {
                ObjectDetail::MetadataOnly
            } else {
                ObjectDetail::Full
            };
            match read_object(hub, &resource.into(), &key, detail).await {
                Err(error) if error.is_forbidden() => Ok(None),
                result => {
                    let object = result.with_context(|| format!("cannot read the hub's {key}"))?;
                    let hash =
                        object.map(|object| ResourceTemplate::new(object).compute_content_hash());
                    anyhow::Ok(Some((key, hash.unwrap_or_default())))
                }
            }
        };
        let versions: Vec<_> = (stream::iter(inputs).map(read_version))
            .buffer_unordered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;
        Ok(Self(versions.into_iter().flatten().collect()))
    }

    /// Whether the stored status of `planned` describes its current inputs.
    pub(super) fn are_observed(&self, context: &PlanContext, planned: &PlannedTemplate) -> bool {
        let is_current = |input: &InputVersion| {
            (resolve_input(input).and_then(|(_, key)| self.0.get(&key)))
                .is_none_or(|version| *version == input.version)
        };
        planned.prior_binding.as_ref().is_some_and(|binding| {
            binding
                .status
                .observed_inputs
                .as_ref()
                .is_some_and(|inputs| {
                    inputs.hash == compute_input_hash(context, &planned.template, &binding.spec)
                        && inputs.objects.iter().all(is_current)
                })
        })
    }
}
