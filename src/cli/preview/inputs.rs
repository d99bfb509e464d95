//! Loads the inputs of a preview from files or from a live hub.

use std::collections::HashSet;

use super::live::{self, HubReader, NamespaceScope, PLAN_INPUT_KINDS};
use crate::api::multi_cluster_service::{SERVICE_EXPORT, SERVICE_IMPORT};
use crate::api::object::{GroupKind, ObjectExt, ObjectKey, get_api_group};
use crate::api::{self, KnownResource};
use crate::cli::app::renderer::render_application;
use crate::cli::block_on;
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::manifest::{self, ManifestDocument, assign_namespaces};
use crate::preview::SourceLocations;
use crate::preview::federation::plan_with_autoscalers;
use crate::propagation::plan::{PlanContext, PlanSet};
use crate::runtime::stderr::print_stderr;

/// Plans the files in `input`, or the hub if there are none. `--namespace` filters hub objects.
pub(crate) fn plan_inputs(
    input: &ManifestArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<(PlanSet, SourceLocations)> {
    if !input.is_empty() {
        let (objects, locations) =
            SourceLocations::split_documents(load_local_documents(input, connection_args)?);
        let plan_set =
            plan_with_autoscalers(objects, jiff::Timestamp::now(), Some(render_application));
        return Ok((plan_set, locations));
    }
    let selected_namespace = connection_args.namespace.as_deref();
    let scope = selected_namespace.map_or(NamespaceScope::All, |namespace| {
        NamespaceScope::from_namespaces([namespace, ""])
    });
    let mut plan_set = block_on(async {
        let hub = connection_args.build_client().await?;
        let scope = live::narrow_scope_for_tenant(&hub, scope, hub.default_namespace()).await;
        let reader = HubReader::from_client(&hub).await?.with_renderer();
        let mut reader = reader.read_base_objects(scope).await?;
        reader.read_federation_objects().await?;
        reader.into_plans().await
    })?;
    let is_other_namespace = |key: &ObjectKey| {
        api::NAMESPACE.matches_key(key)
            && selected_namespace.is_some_and(|selected_namespace| selected_namespace != key.name())
    };
    plan_set
        .templates
        .retain(|entry| !is_other_namespace(&entry.template.key));
    Ok((plan_set, SourceLocations::default()))
}

/// Loads the files in `input`, and assigns each object its namespace without contacting a server.
pub(crate) fn load_local_documents(
    input: &ManifestArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<Vec<ManifestDocument>> {
    assign_local_namespaces(input.load_documents()?, connection_args)
}

pub(super) fn assign_local_namespaces(
    mut documents: Vec<ManifestDocument>,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<Vec<ManifestDocument>> {
    let namespace = connection_args.namespace.as_deref().unwrap_or("default");
    let scope = |kind: &GroupKind| {
        iter_hub_kinds()
            .chain([SERVICE_EXPORT, SERVICE_IMPORT])
            .find(|known| kind.is_group_kind(get_api_group(known.api_version), known.kind))
            .map(|known| known.namespaced)
    };
    let unserved: Vec<_> = documents
        .iter()
        .filter_map(|document| check_kind_is_served(document).err())
        .collect();
    anyhow::ensure!(unserved.is_empty(), UnservedKindsError(unserved));
    let mut reported_kinds = HashSet::new();
    for index in assign_namespaces(&mut documents, namespace, scope)? {
        let ManifestDocument { object, location } = &documents[index];
        if reported_kinds.insert(object.kind()) {
            let kind = object.kind();
            print_stderr!(
                "note: {location}: assuming that {kind} is namespaced; if it is not, add its \
                 CustomResourceDefinition"
            );
        }
    }
    Ok(documents)
}

/// One error for each object of a kind that a hub does not serve.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
pub(crate) struct UnservedKindsError(pub(crate) Vec<manifest::ManifestError>);

fn iter_hub_kinds() -> impl Iterator<Item = KnownResource> {
    let others = [
        api::APPLICATION,
        api::CLUSTER_APPLICATION,
        api::DATABASE,
        api::DATABASE_OPERATION,
        api::ROLLOUT,
    ];
    PlanContext::KINDS
        .into_iter()
        .chain(PLAN_INPUT_KINDS)
        .chain(api::federation_kinds::STANDALONE_KINDS)
        .chain(others)
}

/// Rejects unknown kinds in Pennant's API groups; a misspelled policy would pass as a template.
fn check_kind_is_served(
    ManifestDocument { object, location }: &ManifestDocument,
) -> Result<(), manifest::ManifestError> {
    if let Some(message) = api::federation_kinds::describe_unsupported_type(object) {
        return Err(location.create_error(message));
    }
    let api_version = object.api_version();
    let kind = object.kind();
    let group = get_api_group(api_version);
    // The Karmada operator's objects are ordinary templates.
    let is_hub_group = group == "pennant.dev"
        || (group.ends_with(".karmada.io") && group != "operator.karmada.io");
    if !is_hub_group
        || iter_hub_kinds().any(|known| (known.api_version, known.kind) == (api_version, kind))
    {
        return Ok(());
    }
    let distance = |known: &KnownResource| {
        strsim::osa_distance(&known.kind.to_lowercase(), &kind.to_lowercase())
    };
    let nearest = iter_hub_kinds()
        .min_by_key(distance)
        .filter(|known| distance(known) <= 3);
    let hint = nearest.map(|known| format!(", but has {} {}", known.api_version, known.kind));
    Err(location.create_error(format!(
        "a hub serves no kind {api_version} {kind}{}",
        hint.unwrap_or_default()
    )))
}
