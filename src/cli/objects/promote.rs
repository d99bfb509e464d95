//! `pennant promote`: creates a template from an unmanaged member object, which the hub then
//! adopts.

use anyhow::{Context, bail, ensure};
use indexmap::IndexMap;
use serde_json::{Value, json};

use super::apply::generated_policies;
use super::binding_index::BindingIndex;
use super::{apply, has_controller_owner, print_progress, resource_args};
use crate::api;
use crate::api::decode::get_decode_error;
use crate::api::labels;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::cli::clients::{MemberKubeconfigArgs, connect_to_member, matches_cluster_uid};
use crate::cli::connection::ConnectionArgs;
use crate::cli::objects::lookup::{ObjectDetail, read_object};
use crate::cli::{clients, write_stdout};
use crate::manifest::{ManifestDocument, SourceLocation, to_yaml};
use crate::preview::json::to_pretty_json;
use crate::propagation::interpreter;
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::plan::ResourceTemplate;
use crate::runtime::client::{
    Client, DiscoveryResult, ListQuery, ServedResource, WriteMode, build_object_path,
};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
pub(crate) struct PromoteArgs {
    /// KIND NAME, or KIND/NAME
    #[arg(value_name = "OBJECT", required = true, num_args = 1..=2)]
    object: Vec<String>,
    /// The member that has the object
    #[arg(short = 'C', long, value_name = "NAME")]
    cluster: String,
    #[command(flatten)]
    access: MemberKubeconfigArgs,
    /// Also promote the object's dependencies, such as ConfigMaps and Secrets
    #[arg(short, long)]
    dependencies: bool,
    /// Create a policy that propagates the object to that member
    #[arg(long, value_name = "BOOL", action = clap::ArgAction::Set, default_value_t = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    auto_create_policy: bool,
    /// The name of the created policy
    #[arg(long, value_name = "NAME")]
    policy_name: Option<String>,
    /// Print the objects instead of storing them
    #[arg(short, long, value_name = "FORMAT", value_parser = ["yaml", "json"])]
    output: Option<String>,
    /// Validate on the server without storing anything
    #[arg(long)]
    dry_run: bool,
}

pub(crate) async fn run_promote(
    args: PromoteArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let member = connect_to_source_member(&hub, &args, connection_args).await?;
    let discovery = member
        .discover_resources()
        .await
        .with_context(|| format!("API discovery failed on member {}", args.cluster))?;
    let arguments = resource_args::parse_resource_args(&args.object)?;
    let [
        resource_args::ResourceArg {
            kind,
            name: Some(name),
        },
    ] = arguments.as_slice()
    else {
        bail!("expected exactly one object, as KIND NAME or KIND/NAME")
    };
    let [resource] = &resource_args::resolve_kind(&discovery, kind)[..] else {
        bail!("{} serves no kind {kind:?}", args.cluster)
    };
    let key = ObjectKey::from_group_kind(resource.group_kind(), hub.default_namespace(), name);
    let member_object = read_object(&member, resource, &key, ObjectDetail::Full).await?;
    let member_object = member_object
        .with_context(|| format!("{} has no {} {name:?}", args.cluster, resource.kind))?;
    ensure!(
        member_object.get_label(labels::HUB).is_none(),
        "a hub already manages {}",
        member_object.to_key()
    );

    let mut member_objects =
        IndexMap::from([(member_object.to_key(), (resource.clone(), member_object))]);
    if args.dependencies {
        add_dependencies(&hub, &member, &discovery, &mut member_objects).await?;
    }
    let mut objects = Vec::new();
    for (key, (resource, member_object)) in &member_objects {
        if let Some(error) = get_decode_error(member_object) {
            bail!("cannot promote {key}: {error}");
        }
        objects.push(build_template(&hub, resource, member_object).await?);
    }
    if args.auto_create_policy {
        objects.push(build_adoption_policy(&hub, &objects[0], &args).await?);
    } else {
        print_stderr!(
            "The hub adopts the object once a policy with conflictResolution: Overwrite schedules \
             it to {}.",
            args.cluster
        );
    }
    let namespace = objects[0].namespace().to_owned();
    if !namespace.is_empty()
        && hub
            .get_object(build_object_path(api::NAMESPACE, "", &namespace))
            .await?
            .is_none()
    {
        objects.insert(
            0,
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
        );
    }

    match args.output.as_deref() {
        Some("json") => {
            let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
            return write_stdout(to_pretty_json(&list) + "\n");
        }
        Some(_) => {
            return write_stdout(
                objects
                    .iter()
                    .map(to_yaml)
                    .collect::<Vec<_>>()
                    .join("---\n"),
            );
        }
        None => {}
    }
    let location = SourceLocation::from_name(&args.cluster);
    let documents: Vec<_> = objects
        .into_iter()
        .map(|object| ManifestDocument {
            object,
            location: location.clone(),
        })
        .collect();
    let mode = if args.dry_run {
        WriteMode::DryRun
    } else {
        WriteMode::Persist
    };
    apply::validate_documents(&documents, &namespace)?;
    apply::apply_documents(
        &hub,
        &namespace,
        documents,
        &apply::ApplyFlags::from_write_mode(mode),
        print_progress,
    )
    .await
    .map(drop)
}

async fn connect_to_source_member(
    hub: &Client,
    args: &PromoteArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<Client> {
    let cluster = &clients::get_cluster(hub, &args.cluster).await?;
    let Some(config) = args.access.load_config(connection_args).await? else {
        return connect_to_member(hub, cluster).await;
    };
    let client = Client::new(config)
        .context("cannot create a client from --cluster-kubeconfig and --cluster-context")?;
    ensure!(
        matches_cluster_uid(cluster, &read_cluster_uid(&client).await?),
        "the member's kubeconfig does not select {}: its cluster UID differs from spec.id",
        args.cluster
    );
    Ok(client)
}

/// Adds the same-namespace dependencies of the first of `member_objects`, except those that a hub
/// or a controller manages.
async fn add_dependencies(
    hub: &Client,
    member: &Client,
    discovery: &DiscoveryResult,
    member_objects: &mut IndexMap<ObjectKey, (ServedResource, Value)>,
) -> anyhow::Result<()> {
    let mut interpreters = InterpreterRegistry::default();
    for customization in hub
        .list_objects(&ListQuery::new(api::INTERPRETER))
        .await
        .context("cannot list the hub's ResourceInterpreterCustomizations")?
    {
        // The hub controller also ignores an invalid customization.
        let _ = interpreters.insert_customization(&customization);
    }
    let namespace = member_objects[0].1.namespace().to_owned();
    for dependency in interpreters
        .get_dependencies(&member_objects[0].1)?
        .iter()
        .filter(|dependency| dependency.namespace == namespace)
    {
        let resource =
            resource_args::find_resource(discovery, &dependency.api_version, &dependency.kind);
        let resource = resource
            .with_context(|| format!("the member does not serve the kind {}", dependency.kind))?;
        let matching_objects = match &dependency.label_selector {
            None => Vec::from_iter(
                member
                    .get_object(resource.build_object_path(&namespace, &dependency.name))
                    .await?,
            ),
            Some(selector) => {
                let candidates = member
                    .list_objects(&ListQuery {
                        namespace: namespace.clone(),
                        ..ListQuery::new(resource.clone())
                    })
                    .await?;
                candidates
                    .into_iter()
                    .filter(|member_object| {
                        crate::api::selector::matches_labels(selector, member_object.labels())
                    })
                    .collect()
            }
        };
        for member_object in matching_objects {
            if has_controller_owner(&member_object) {
                print_stderr!(
                    "Skipping {}: it is managed by a controller on the member.",
                    member_object.to_key()
                );
            } else if member_object.get_label(labels::HUB).is_none() {
                member_objects.insert(member_object.to_key(), (resource.clone(), member_object));
            }
        }
    }
    Ok(())
}

/// Returns `member_object` without the fields that the member assigned.
async fn build_template(
    hub: &Client,
    resource: &ServedResource,
    member_object: &Value,
) -> anyhow::Result<Value> {
    let key = member_object.to_key();
    ensure!(
        !has_controller_owner(member_object),
        "{key} is managed by a controller on the member: promote its owner instead"
    );
    ensure!(
        !crate::preview::migration::karmada_labels::is_managed_by_karmada(member_object),
        "Karmada manages {key}, and would conflict with the hub's writes"
    );
    ensure!(
        ResourceTemplate::new(member_object.clone()).is_eligible(),
        "{key} is excluded from propagation"
    );
    let existing = hub
        .get_object(resource.build_object_path(key.namespace(), key.name()))
        .await?;
    ensure!(
        existing.is_none(),
        "the hub already has {key}, which would overwrite the member object; nothing was promoted"
    );
    let mut template = member_object.clone();
    interpreter::sanitize_manifest(&mut template, member_object);
    Ok(template)
}

async fn build_adoption_policy(
    hub: &Client,
    template: &Value,
    args: &PromoteArgs,
) -> anyhow::Result<Value> {
    let mut policy =
        generated_policies::build_policy(template, std::slice::from_ref(&args.cluster));
    policy["spec"]["conflictResolution"] = "Overwrite".into();
    policy["spec"]["propagateDeps"] = args.dependencies.into();
    if let Some(name) = &args.policy_name {
        policy["metadata"] = json!({"namespace": template.namespace(), "name": name});
        let existing = hub
            .get_object(build_object_path(
                generated_policies::derive_policy_name(&template.to_key()).0,
                template.namespace(),
                name,
            ))
            .await?;
        ensure!(
            existing.is_none(),
            "the hub already has {}",
            policy.to_key()
        );
    }
    if let Some(other_policy) = BindingIndex::read_from_hub(hub)
        .await?
        .predict_matching_policy(template, &policy)
        .filter(|key| *key != policy.to_key())
    {
        bail!(
            "{other_policy} would claim {} instead of the generated policy; pass \
             --auto-create-policy=false to use it",
            template.to_key()
        );
    }
    Ok(policy)
}
