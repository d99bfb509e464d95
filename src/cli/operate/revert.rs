//! `pennant revert`: lets a hub that was restored from a backup overwrite newer member objects.

use futures::{StreamExt, stream};

use super::selection::{TemplateSelection, reject_unbound_objects};
use crate::api;
use crate::api::binding::{self, ResourceBinding};
use crate::api::object::{ObjectKey, escape_control_chars};
use crate::cli::connection::ConnectionArgs;
use crate::cli::objects::binding_index::read_bindings;
use crate::cli::objects::ensure_no_errors;
use crate::cli::{MAX_CONCURRENT_REQUESTS, clients, write_stdout};
use crate::runtime::client::{
    self, ApiRequest, Client, ListQuery, METADATA_ONLY, build_path_from_metadata,
};
use crate::runtime::stderr::print_stderr;

/// What to do about a template that a restored hub has suspended.
pub(crate) const NEWER_WRITE_REMEDY: &str = "The hub was restored from a backup: apply the current \
    templates again, or run `pennant revert` to overwrite the members with the hub's versions.";

#[derive(clap::Args)]
pub(crate) struct RevertArgs {
    /// KIND, KIND NAME... or KIND/NAME...
    #[arg(value_name = "OBJECT", required_unless_present = "all")]
    objects: Vec<String>,
    /// Revert all objects, in --namespace if set or else in all namespaces
    #[arg(long, conflicts_with = "objects")]
    all: bool,
    /// List the objects without changing anything
    #[arg(long)]
    dry_run: bool,
}

pub(crate) async fn run_revert(
    args: RevertArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let selection = TemplateSelection::from_arguments(&args.objects, connection_args, &hub).await?;
    let mut errors = Vec::new();
    let mut bindings = if selection.named_keys.is_empty() {
        list_selected_bindings(&hub, &selection, &mut errors).await?
    } else {
        read_named_bindings(&hub, &selection, &mut errors).await?
    };
    bindings.retain(|binding| binding.status.newer_write_at.is_some());
    if bindings.is_empty() && errors.is_empty() {
        print_stderr!("no selected object is newer on a member than on the hub");
    }
    let approve = async |binding: &ResourceBinding| {
        let result = if args.dry_run {
            Ok(())
        } else {
            approve_revert(&hub, binding).await
        };
        (binding.get_template_key(), result)
    };
    let suffix = if args.dry_run { " (dry run)" } else { "" };
    let mut results = stream::iter(&bindings)
        .map(approve)
        .buffered(MAX_CONCURRENT_REQUESTS);
    while let Some((template, result)) = results.next().await {
        match result {
            Ok(()) => {
                let line = format!("{template} approved for revert{suffix}");
                write_stdout(escape_control_chars(&line) + "\n")?;
            }
            Err(error) => errors.push(format!("cannot approve {template}: {error}")),
        }
    }
    ensure_no_errors(&errors, "only the objects listed above were approved")
}

/// Lets the hub overwrite the newer member objects that the status of `binding` reports, if any.
pub(crate) async fn approve_revert(
    hub: &Client,
    binding: &ResourceBinding,
) -> Result<(), client::Error> {
    let Some(patch) = binding.build_revert_approval(jiff::Timestamp::now()) else {
        return Ok(());
    };
    let resource = binding::get_binding_resource(&binding.metadata.namespace);
    let path = build_path_from_metadata(resource, &binding.metadata);
    let request = ApiRequest::merge_patch(path, &patch).with_accept(METADATA_ONLY);
    hub.send_request(request).await.map(drop)
}

async fn list_selected_bindings(
    hub: &Client,
    selection: &TemplateSelection,
    errors: &mut Vec<String>,
) -> anyhow::Result<Vec<ResourceBinding>> {
    let mut bindings = Vec::new();
    let kinds = [api::RESOURCE_BINDING, api::CLUSTER_RESOURCE_BINDING];
    for kind in kinds
        .into_iter()
        .filter(|kind| kind.namespaced || selection.namespace.is_empty())
    {
        let query = ListQuery {
            namespace: selection.namespace.clone(),
            ..ListQuery::new(kind)
        };
        for object in clients::list_hub_objects(hub, &query).await? {
            match ResourceBinding::decode_object(&object) {
                Ok(binding) => bindings.push(binding),
                Err(error) => errors.push(error.to_string()),
            }
        }
    }
    bindings.retain(|binding| selection.contains_template(&binding.get_template_key()));
    Ok(bindings)
}

async fn read_named_bindings(
    hub: &Client,
    selection: &TemplateSelection,
    errors: &mut Vec<String>,
) -> anyhow::Result<Vec<ResourceBinding>> {
    let templates: Vec<&ObjectKey> = selection.named_keys.iter().collect();
    let mut bindings = Vec::new();
    let mut unbound = Vec::new();
    for (template, result) in read_bindings(hub, &templates).await {
        match result {
            Ok(Some(binding)) => bindings.push(binding),
            Ok(None) => unbound.push(template),
            Err(error) => errors.push(format!("cannot read the binding of {template}: {error}")),
        }
    }
    reject_unbound_objects(hub, unbound).await?;
    Ok(bindings)
}
