//! `pennant diff`.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::Value;

use super::inputs::assign_local_namespaces;
use super::live::{HubReader, NamespaceScope, TemplateFilter, narrow_scope_for_tenant};
use super::{check_clusters, dry_run, print_diagnostics};
use crate::api;
use crate::api::application::is_application_key;
use crate::api::decode::get_decode_error;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::cli::app::bundles::resolve_bundle_paths;
use crate::cli::app::renderer::render_application;
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::cli::objects::apply::ApplyPruneArgs;
use crate::cli::{self, block_on, write_stdout};
use crate::manifest::{ManifestSources, assign_namespaces};
use crate::preview::diff::{self, DiffOptions};
use crate::preview::{InputMode, SecretVisibility, SourceLocations};
use crate::propagation::interpreter::is_propagatable_kind;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::propagation::plan::{PlanContext, PlanObjects};
use crate::runtime::stderr::print_stderr;

/// As in `kubectl diff`, 1 means that there are differences.
const EXIT_CODE_CHANGED: u8 = 1;
const EXIT_CODE_FAILED: u8 = 2;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("new").args(["files", "kustomization"]).required(true).multiple(true))]
pub(crate) struct DiffArgs {
    #[command(flatten)]
    input: ManifestArgs,
    /// Compare with these files or directories instead of the hub
    #[arg(long, value_name = "PATH", num_args = 1.., conflicts_with = "prune")]
    base: Vec<PathBuf>,
    /// Compare with this kustomization instead of the hub
    #[arg(long, value_name = "DIR", conflicts_with = "prune")]
    base_kustomize: Option<PathBuf>,
    #[command(flatten)]
    prune: ApplyPruneArgs,
    /// Show only this member
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: DiffOutputFormat,
    /// Print the values in Secrets
    #[arg(long)]
    show_secrets: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum DiffOutputFormat {
    Text,
    Markdown,
    Html,
}

pub(crate) fn run_diff(args: DiffArgs, connection_args: &ConnectionArgs) -> ExitCode {
    ExitCode::from(print_diff(&args, connection_args).unwrap_or_else(|error| {
        cli::print_error(&error);
        EXIT_CODE_FAILED
    }))
}

fn print_diff(args: &DiffArgs, connection_args: &ConnectionArgs) -> anyhow::Result<u8> {
    let input_mode = if args.base.is_empty() && args.base_kustomize.is_none() {
        InputMode::Live
    } else {
        InputMode::Offline
    };
    let (before, after, locations) = if input_mode.is_offline() {
        load_offline_inputs(args, connection_args)?
    } else {
        block_on(load_hub_inputs(args, connection_args))?
    };
    let cluster_filter = args.cluster.as_deref();
    let options = DiffOptions {
        cluster_filter,
        secret_visibility: SecretVisibility::from_flag(args.show_secrets),
        input_mode,
        locations: &locations,
        renderer: Some(render_application),
    };
    let (diff, plan_set) = diff::compute_diff(before, after, jiff::Timestamp::now(), options);
    // The process exits next, which frees the plans of a large fleet much sooner.
    std::mem::forget(plan_set);
    if diff.diagnostics.errors.is_empty() {
        check_clusters(
            &diff.clusters.iter().map(String::as_str).collect::<Vec<_>>(),
            cluster_filter,
            input_mode,
        )?;
    }
    write_stdout(match args.output {
        DiffOutputFormat::Text => diff::format_diff_text(&diff),
        DiffOutputFormat::Markdown => diff::format_diff_markdown(&diff),
        DiffOutputFormat::Html => cli::ui::format_diff_html(&diff)?,
    })?;
    Ok(if !print_diagnostics(&diff.diagnostics) {
        EXIT_CODE_FAILED
    } else if diff.changes.is_empty() {
        0
    } else {
        EXIT_CODE_CHANGED
    })
}

/// The base objects, the new objects, and the source locations of the new objects.
type DiffInputs = (PlanObjects, Vec<Value>, SourceLocations);

/// Loads both sides from files. Either may be empty, as in a project's first pull request.
fn load_offline_inputs(
    args: &DiffArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<DiffInputs> {
    let new = args.input.to_sources();
    let old = ManifestSources {
        files: args.base.clone(),
        kustomization: args.base_kustomize.clone(),
        ..new.clone()
    };
    let load_objects = |sources: &ManifestSources| {
        let mut documents = sources.load_documents()?;
        resolve_bundle_paths(&mut documents)?;
        assign_local_namespaces(documents, connection_args).map(SourceLocations::split_documents)
    };
    let (before, _) = load_objects(&old)?;
    let (mut after, locations) = load_objects(&new)?;

    // A Lazy policy depends on `metadata.generation`, which no API server increments offline.
    let policies = before
        .iter()
        .map(|object| (object.to_key(), object))
        .filter(|(key, _)| PlanContext::is_propagation_policy(key));
    let policies: HashMap<_, _> = policies.collect();
    for object in &mut after {
        if let Some(old) = policies
            .get(&object.to_key())
            .filter(|old| old["spec"] != object["spec"])
        {
            object["metadata"]["generation"] = old.generation().saturating_add(1).into();
        }
    }
    Ok((before.into(), after, locations))
}

async fn load_hub_inputs(
    args: &DiffArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<DiffInputs> {
    let mut documents = args.input.load_documents()?;
    let client = connection_args.build_client().await?;
    // All namespaces are read: a database can use a configuration template from any of them.
    let file_namespace = (documents.iter().map(|document| document.object.namespace()))
        .find(|name| !name.is_empty());
    let scope = narrow_scope_for_tenant(
        &client,
        NamespaceScope::All,
        file_namespace.unwrap_or(client.default_namespace()),
    )
    .await;
    let mut hub = HubReader::from_client(&client)
        .await?
        .with_renderer()
        .read_base_objects(scope)
        .await?;
    hub.read_federation_objects().await?;
    // A tenant's scope omits its own Namespace, which the dry runs need.
    let namespace_list = (
        api::NAMESPACE.api_version.into(),
        api::NAMESPACE.kind.into(),
        String::new(),
    );
    hub.list_objects([namespace_list].into()).await?;
    let is_namespaced = |kind: &GroupKind| {
        let mut resources = hub
            .discovery
            .resources
            .iter()
            .map(|served| &served.resource);
        resources
            .find(|resource| resource.group_kind() == *kind)
            .map(|resource| resource.namespaced)
    };
    assign_namespaces(&mut documents, client.default_namespace(), is_namespaced)?;
    let prune_plan = args
        .prune
        .plan_prune(
            &client,
            &hub.discovery,
            client.default_namespace(),
            &mut documents,
        )
        .await?;
    let input_keys = documents.iter().map(|document| document.object.to_key());
    hub.template_filter = Some(TemplateFilter::from_keys(input_keys));
    let changes = dry_run::simulate_apply(&mut hub, &documents).await?;
    let deleted_keys = prune_plan.iter().flat_map(|plan| plan.deletions.keys());
    read_affected_templates(&mut hub, &changes, deleted_keys.cloned()).await?;
    for (key, object) in &hub.objects {
        if let Some(error) = get_decode_error(object) {
            print_stderr!("note: {key}: {error}");
        }
    }
    let (before, mut after) = hub.into_diff_inputs(changes);
    if let Some(plan) = prune_plan {
        after.retain(|object| !plan.deletions.contains_key(&object.to_key()));
    }
    Ok((before, after, SourceLocations::split_documents(documents).1))
}

/// Returns the templates whose plans a change of `changed_keys` can affect, apart from their
/// dependencies and dependents. `None` if that can be any template.
fn build_template_filter(changed_keys: impl Iterator<Item = ObjectKey>) -> Option<TemplateFilter> {
    let mut filter = TemplateFilter::default();
    for key in changed_keys {
        if api::CRD.matches_key(&key) || CompiledRolloutPolicy::is_policy_key(&key) {
            return None;
        } else if is_propagatable_kind(key.group_kind()) {
            filter.insert_key(key);
        } else if key.namespace().is_empty() {
            return None;
        } else {
            filter.insert_namespace(key.namespace());
        }
    }
    Some(filter)
}

/// Reads the templates whose plans can differ after `changes` are stored and `deleted_keys` deleted.
pub(crate) async fn read_affected_templates(
    hub: &mut HubReader<'_>,
    changes: &[Value],
    deleted_keys: impl Iterator<Item = ObjectKey>,
) -> anyhow::Result<()> {
    let changed_keys = changes.iter().map(Value::to_key).chain(deleted_keys);
    // A rollout also involves unchanged templates.
    let has_rollout_policy = hub.objects.keys().any(CompiledRolloutPolicy::is_policy_key);
    let has_secret_references = hub.has_secret_references(changes);
    hub.template_filter = build_template_filter(changed_keys)
        .filter(|_| !has_rollout_policy && !has_secret_references);
    let has_application = changes
        .iter()
        .any(|object| is_application_key(&object.to_key()));
    if has_application
        || has_secret_references
        || (hub.template_filter.is_some() && !changes.is_empty())
    {
        // Reads the dependencies and the bundles that the changes remove.
        hub.read_templates(&[]).await?;
    }
    hub.read_templates(changes).await?;
    Ok(())
}
