//! `pennant unregister`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::agent_objects::{delete_agent_objects, read_agent_credential};
use crate::api;
use crate::api::gateway::{AgentCredential, REGISTRATION_PATH};
use crate::api::labels::{DELETION_PROTECTED, SYSTEM_NAMESPACE};
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::cli::clients::{MemberKubeconfigArgs, matches_cluster_uid};
use crate::cli::connection::ConnectionArgs;
use crate::cli::objects::is_deletion_protected;
use crate::cli::write_stdout;
use crate::runtime::client::{ApiRequest, Client, build_object_path, ignore_not_found};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::duration::parse_duration;
use crate::runtime::gateway_client::build_agent_client;
use crate::runtime::poll::poll_until_none;
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
#[command(mut_group("member", |group| group.required(true)))]
pub(crate) struct UnregisterArgs {
    /// The member's name on the hub
    name: String,
    #[command(flatten)]
    access: MemberKubeconfigArgs,
    /// The hub's kubeconfig [default: --kubeconfig, or else the agent's certificate]
    #[arg(long, value_name = "FILE")]
    karmada_config: Option<PathBuf>,
    /// Remove the agent even if the Cluster cannot be deleted
    #[arg(long)]
    force: bool,
    /// The timeout for the deletion of the Cluster, with the hub's kubeconfig
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    wait: Duration,
    /// Validate the request without changing anything
    #[arg(long)]
    dry_run: bool,
}

pub(crate) async fn run_unregister(
    args: UnregisterArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let name = &args.name;
    let namespace = connection_args
        .namespace
        .as_deref()
        .unwrap_or(SYSTEM_NAMESPACE);
    let config = (args.access.load_config(connection_args).await?)
        .context("pass --cluster-kubeconfig or --cluster-context")?;
    let member =
        Client::new(config).context("cannot create a client from the member's kubeconfig")?;
    let Some(credential) = read_agent_credential(&member, namespace).await? else {
        // An interrupted `register` leaves the agent's roles and Deployment, and no Secret.
        ensure!(
            args.force && !args.dry_run && delete_agent_objects(&member, namespace).await?,
            "the member has no registered agent in namespace {namespace}: check --namespace, pass \
             --force to remove the objects of an interrupted `register`, or run `pennant unjoin \
             {name}` to delete only the Cluster"
        );
        return write_stdout("the unregistered agent is removed; the hub is unchanged\n");
    };
    ensure!(
        credential.cluster_name == *name,
        "the member's kubeconfig does not select {name}: its agent is registered as {}",
        credential.cluster_name
    );
    let hub_args = ConnectionArgs {
        kubeconfig: args
            .karmada_config
            .clone()
            .or(connection_args.kubeconfig.clone()),
        ..connection_args.clone()
    };
    let result = if hub_args.kubeconfig.is_some() || hub_args.context.is_some() {
        delete_cluster_on_hub(&hub_args.build_client().await?, &member, &args).await
    } else {
        delete_cluster_through_gateway(&credential, args.dry_run).await
    };
    let is_deleted = result.or_else(|error| {
        ensure!(
            args.force,
            "{error:#}; pass --force to remove only the agent"
        );
        print_stderr!("warning: {error:#}");
        Ok(false)
    })?;
    let name = escape_control_chars(name);
    let outcome = if is_deleted {
        format!("cluster {name} unregistered")
    } else {
        format!("agent of cluster {name} removed; the hub is unchanged")
    };
    if args.dry_run {
        return write_stdout(format!("{outcome} (dry run)\n"));
    }
    delete_agent_objects(&member, namespace).await?;
    if is_deleted {
        print_stderr!(
            "The member's workloads are unchanged. `pennant prune --cluster-kubeconfig FILE` lists \
             and deletes them."
        );
    }
    write_stdout(format!("{outcome}\n"))
}

/// Returns false if the Cluster does not exist, or no longer belongs to this agent.
async fn delete_cluster_through_gateway(
    credential: &AgentCredential,
    is_dry_run: bool,
) -> anyhow::Result<bool> {
    let mut request = ApiRequest::delete(REGISTRATION_PATH, None);
    if is_dry_run {
        request = request.with_param("dryRun", "All");
    }
    match build_agent_client(credential)?.send_request(request).await {
        Err(error) if error.is_forbidden() => Ok(false),
        result => result.map(|_| true).with_context(|| {
            format!(
                "cannot delete the Cluster through the gateway at {}",
                credential.gateway.url
            )
        }),
    }
}

/// Returns false if the Cluster does not exist, or is in push mode.
async fn delete_cluster_on_hub(
    hub: &Client,
    member: &Client,
    args: &UnregisterArgs,
) -> anyhow::Result<bool> {
    let name = &args.name;
    let cluster_uid = read_cluster_uid(member).await?;
    ensure!(
        read_cluster_uid(hub)
            .await
            .context("cannot read the hub's cluster UID")?
            != cluster_uid,
        "the hub's kubeconfig selects the member"
    );
    let path = build_object_path(api::CLUSTER, "", name);
    let cluster = hub
        .get_object(&path)
        .await
        .with_context(|| format!("cannot read Cluster {name}"))?;
    let Some(cluster) = cluster.filter(|cluster: &Value| cluster["spec"]["syncMode"] == "Pull")
    else {
        return Ok(false);
    };
    ensure!(
        matches_cluster_uid(&cluster, &cluster_uid),
        "the member's kubeconfig does not select {name}: its cluster UID {cluster_uid} differs from spec.id"
    );
    ensure!(
        !is_deletion_protected(&cluster),
        "Cluster {name} is protected from deletion by the label {DELETION_PROTECTED}"
    );
    if args.dry_run {
        return Ok(true);
    }
    let deletion = ApiRequest::delete(&path, Some(cluster.get_metadata_field("uid")));
    ignore_not_found(hub.send_request(deletion).await)
        .with_context(|| format!("cannot delete Cluster {name}"))?;
    if let Some(remaining) =
        poll_until_none(args.wait, async || hub.get_object(&path).await).await?
    {
        bail!(
            "timed out after {:?} deleting Cluster {name}: finalizers {} remain",
            args.wait,
            remaining["metadata"]["finalizers"]
        );
    }
    Ok(true)
}
