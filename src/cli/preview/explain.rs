//! `pennant explain`.

use std::collections::BTreeSet;
use std::process::{Command, ExitCode};

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::Value;

use super::live::{HubReader, NamespaceScope};
use super::{check_clusters, get_input_mode, inputs, print_diagnostics};
use crate::api;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey, as_items, format_truncated_list};
use crate::cli::app::renderer::render_application;
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::cli::objects::resource_args;
use crate::cli::{block_on, format_table, write_stdout};
use crate::manifest::{get_defined_kind, get_resource_names};
use crate::preview::explain::{self, ExplainOptions};
use crate::preview::federation::references::{
    ObjectReference, SOURCE_KINDS, list_object_references, list_references,
    resolve_explained_targets,
};
use crate::preview::federation::relations::list_relations;
use crate::preview::federation::{find_template, plan_with_autoscalers};
use crate::preview::json::to_pretty_json;
use crate::preview::{SecretVisibility, SourceLocations, list_decode_errors, render};
use crate::propagation::interpreter::is_propagatable_kind;
use crate::propagation::plan::{PlanSet, PlannedTemplate};
use crate::runtime::client::{DiscoveredResource, DiscoveryResult, ListQuery, ServedResource};
use crate::sandbox::executables::{Executable, locate_user_executable};

#[derive(clap::Args)]
pub(crate) struct ExplainArgs {
    /// An object, such as deploy/web; or a resource type, such as pp.spec.placement, to describe as
    /// kubectl does
    #[arg(value_name = "KIND/NAME")]
    object: String,
    /// The object name, if the first argument is only a kind
    name: Option<String>,
    #[command(flatten)]
    input: ManifestArgs,
    /// Explain only this member, including the rules that do not match it
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Explain only this field, such as `spec.template.spec.containers[app].image`, or a JSON
    /// Pointer
    #[arg(long, value_name = "PATH")]
    field: Option<String>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "plaintext")]
    #[arg(value_parser = ["plaintext", "plaintext-openapiv2", "json"])]
    output: String,
    /// Print the values in Secrets
    #[arg(long)]
    show_secrets: bool,
    /// The group and version of a resource type
    #[arg(long, value_name = "GROUP/VERSION")]
    api_version: Option<String>,
}

pub(crate) fn run_explain(
    args: ExplainArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<ExitCode> {
    let arguments: Vec<_> = [args.object.clone()]
        .into_iter()
        .chain(args.name.clone())
        .collect();
    let parsed_arguments = resource_args::parse_resource_args(&arguments)?;
    let (kind, name) = match &parsed_arguments[..] {
        [
            resource_args::ResourceArg {
                kind,
                name: Some(name),
            },
        ] => (kind, name),
        [_] => return explain_resource_type(&args, connection_args),
        _ => bail!("expected exactly one object, as KIND/NAME"),
    };
    let input_mode = get_input_mode(&args.input);
    let now = jiff::Timestamp::now();
    let (plan_set, locations, kind, namespace) = if input_mode.is_offline() {
        let (objects, locations) = SourceLocations::split_documents(inputs::load_local_documents(
            &args.input,
            connection_args,
        )?);
        let kind = resolve_single_kind(&infer_discovery(&objects), kind)
            .with_context(|| format!("the files contain no object of kind {kind}"))?
            .group_kind();
        (
            plan_with_autoscalers(objects, now, Some(render_application)),
            locations,
            kind,
            connection_args.namespace.clone(),
        )
    } else {
        let (plan_set, key) = block_on(plan_object_from_hub(kind, name, connection_args))?;
        (
            plan_set,
            SourceLocations::default(),
            key.group_kind().clone(),
            Some(key.namespace().to_owned()),
        )
    };
    let all_valid = print_diagnostics(&render::collect_validation_diagnostics(
        &plan_set, &locations, input_mode,
    ));
    let references = list_references(&plan_set);
    let entry = find_explained_template(&plan_set, &references, &kind, namespace.as_deref(), name)?;
    let decode_errors = list_decode_errors(&plan_set, entry);
    ensure!(
        decode_errors.is_empty(),
        "cannot explain {}: {}",
        entry.template.key,
        decode_errors.join("; ")
    );
    let cluster_filter = args.cluster.as_deref();
    check_clusters(
        &plan_set
            .context
            .clusters
            .iter()
            .map(|cluster| cluster.name.as_str())
            .collect::<Vec<_>>(),
        cluster_filter,
        input_mode,
    )?;

    let options = ExplainOptions {
        cluster_filter,
        field: args.field.as_deref(),
        secret_visibility: SecretVisibility::from_flag(args.show_secrets),
        locations: &locations,
        renderer: render_application,
    };
    let mut explanation = explain::explain_template(&plan_set.context, entry, now, options)?;
    explanation.related_objects = (list_relations(&plan_set, &references, entry).into_iter())
        .map(|(key, effect)| locations.build_effect_ref(&key, effect))
        .collect();
    write_stdout(match args.output.as_str() {
        "json" => to_pretty_json(&explanation) + "\n",
        _ => explain::format_explanation(&explanation, format_table),
    })?;
    Ok(if all_valid {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn explain_resource_type(
    args: &ExplainArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<ExitCode> {
    let has_object_flags = !args.input.is_empty() || args.cluster.is_some() || args.field.is_some();
    ensure!(
        !has_object_flags,
        "-f, -k, --cluster and --field require an object name, as in {}/NAME",
        args.object
    );
    let mut kubectl = Command::new(locate_user_executable(Executable::Kubectl)?);
    kubectl.args(connection_args.to_tool_flags("--context"));
    kubectl
        .args(["explain", "--output", &args.output])
        .args(args.input.recursive.then_some("--recursive"));
    kubectl.args(
        args.api_version
            .iter()
            .map(|version| format!("--api-version={version}")),
    );
    let status = kubectl
        .args(["--", &args.object])
        .status()
        .context("cannot run kubectl")?;
    ensure!(
        status.success(),
        "kubectl cannot explain the type {}; to explain an object, use KIND/NAME, such as \
         deploy/web",
        args.object
    );
    Ok(ExitCode::SUCCESS)
}

fn resolve_single_kind(kinds: &DiscoveryResult, kind_argument: &str) -> Option<ServedResource> {
    <[_; 1]>::try_from(resource_args::resolve_kind(kinds, kind_argument))
        .ok()
        .map(|[resource]| resource)
}

/// Plans the named object, even if no policy selects it.
async fn plan_object_from_hub(
    kind: &str,
    name: &str,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<(PlanSet, ObjectKey)> {
    let client = connection_args.build_client().await?;
    let hub = HubReader::from_client(&client).await?.with_renderer();
    let resource = resolve_single_kind(&hub.discovery, kind)
        .with_context(|| format!("the hub serves no kind {kind}"))?;
    let namespace = if resource.namespaced {
        client.default_namespace()
    } else {
        ""
    };
    let mut hub = hub
        .read_base_objects(NamespaceScope::from_namespaces([namespace]))
        .await?;
    hub.read_federation_objects().await?;
    let key = ObjectKey::from_group_kind(resource.group_kind(), namespace, name);
    hub.read_named_objects(std::slice::from_ref(&key)).await?;
    if key.namespace().is_empty()
        && let Some(object) = hub.objects.get(&key)
    {
        let references = list_object_references(object);
        let targets = Vec::from_iter(references.iter().map(|reference| &reference.target));
        ensure!(targets.is_empty(), describe_several_targets(&key, &targets));
    }
    if !hub.objects.contains_key(&key) && is_explainable_kind(key.group_kind()) {
        let query = ListQuery {
            namespace: namespace.to_owned(),
            metadata_only: true,
            ..ListQuery::new(resource)
        };
        let objects = client.list_objects(&query).await.unwrap_or_default();
        let candidates: Vec<_> = objects.iter().map(Value::to_key).collect();
        return Err(build_not_found_error(&key, candidates.iter()));
    }
    Ok((hub.into_plans().await?, key))
}

fn build_not_found_error<'a>(
    key: &ObjectKey,
    candidates: impl ExactSizeIterator<Item = &'a ObjectKey>,
) -> anyhow::Error {
    match format_truncated_list(candidates, 8).as_str() {
        "" => anyhow!("{key} not found"),
        candidates => anyhow!("{key} not found; candidates: {candidates}"),
    }
}

/// Builds discovery data for the kinds of `objects`, to resolve kind names offline.
fn infer_discovery(objects: &[Value]) -> DiscoveryResult {
    let kinds: BTreeSet<_> = objects
        .iter()
        .map(|object| (object.api_version(), object.kind()))
        .collect();
    let hub_crds = api::crd::build_crds();
    let served = |(api_version, kind): (&str, &str)| {
        let group_kind = GroupKind::new(api_version, kind);
        let mut aliases: Vec<String> = get_resource_names(api_version, kind)
            .iter()
            .map(|name| name.to_string())
            .collect();
        for crd in objects
            .iter()
            .chain(&hub_crds)
            .filter(|object| get_defined_kind(object).as_ref() == Some(&group_kind))
        {
            let names = &crd["spec"]["names"];
            let crd_names = as_items(&names["shortNames"])
                .iter()
                .chain([&names["plural"]]);
            aliases.extend(crd_names.filter_map(Value::as_str).map(str::to_owned));
        }
        aliases.extend((group_kind == api::DATABASE.to_group_kind()).then(|| "db".to_owned()));
        let plural = format!("{}s", kind.to_lowercase());
        let resource = ServedResource {
            api_version: api_version.into(),
            kind: kind.into(),
            plural,
            namespaced: true,
        };
        DiscoveredResource {
            resource,
            aliases,
            categories: Vec::new(),
            verbs: Vec::new(),
            is_preferred: true,
        }
    };
    DiscoveryResult {
        resources: kinds.into_iter().map(served).collect(),
        ..DiscoveryResult::default()
    }
}

fn is_explainable_kind(kind: &GroupKind) -> bool {
    is_propagatable_kind(kind)
        || SOURCE_KINDS
            .iter()
            .any(|source| source.to_group_kind() == *kind)
}

fn describe_several_targets(key: &ObjectKey, targets: &[&ObjectKey]) -> String {
    let targets = format_truncated_list(targets.iter(), 8);
    format!("explain one of the templates that {key} lists: {targets}")
}

/// Finds the named template, or the one that the named autoscaler or shared Service acts on.
fn find_explained_template<'a>(
    plan_set: &'a PlanSet,
    references: &[ObjectReference],
    kind: &GroupKind,
    namespace: Option<&str>,
    name: &str,
) -> anyhow::Result<&'a PlannedTemplate> {
    let sources: BTreeSet<_> = (references.iter().map(|reference| &reference.source))
        .filter(|key| key.group_kind() == kind && key.name() == name)
        .filter(|key| {
            key.namespace().is_empty() || namespace.is_none_or(|name| name == key.namespace())
        })
        .collect();
    ensure!(
        sources.len() <= 1,
        "the name is ambiguous; select a namespace with -n: {}",
        format_truncated_list(sources.iter(), 8)
    );
    if let Some(source) = sources.first() {
        match resolve_explained_targets(plan_set, references, source)[..] {
            [] => {}
            [target] => {
                return find_template(plan_set, target)
                    .with_context(|| format!("{source} acts on {target}, which does not exist"));
            }
            ref targets => bail!(describe_several_targets(source, targets)),
        }
    }
    find_planned_template(plan_set, kind, namespace, name)
}

/// Finds the named template. Without `namespace`, the name must be unique across namespaces.
fn find_planned_template<'a>(
    plan_set: &'a PlanSet,
    kind: &GroupKind,
    namespace: Option<&str>,
    name: &str,
) -> anyhow::Result<&'a PlannedTemplate> {
    ensure!(
        is_explainable_kind(kind),
        "kind {} is not propagated; use `pennant lint` to check policies",
        kind.kind
    );
    let in_scope = |key: &ObjectKey| {
        key.namespace().is_empty() || namespace.is_none_or(|selected| selected == key.namespace())
    };
    let iter_templates = || {
        plan_set
            .templates
            .iter()
            .filter(|entry| entry.template.key.group_kind() == kind)
    };
    let format_keys = |entries: Vec<&PlannedTemplate>| {
        format_truncated_list(entries.iter().map(|entry| &entry.template.key), 8)
    };
    let matching: Vec<_> = iter_templates()
        .filter(|entry| entry.template.key.name() == name && in_scope(&entry.template.key))
        .collect();
    match matching[..] {
        [entry] => Ok(entry),
        [] => {
            let key = ObjectKey::from_group_kind(kind.clone(), namespace.unwrap_or_default(), name);
            let candidates: Vec<_> = iter_templates().map(|entry| &entry.template.key).collect();
            Err(build_not_found_error(&key, candidates.into_iter()))
        }
        _ => bail!(
            "the name is ambiguous; select a namespace with -n: {}",
            format_keys(matching)
        ),
    }
}
