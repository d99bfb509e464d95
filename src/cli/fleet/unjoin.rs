//! `pennant unjoin`.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use super::service_account::MemberServiceAccount;
use crate::api;
use crate::api::cluster::Cluster;
use crate::api::labels::CLUSTER_NAMESPACE;
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::cli::clients::{
    MemberKubeconfigArgs, list_clusters, matches_cluster_uid, read_member_credential,
};
use crate::cli::connection::ConnectionArgs;
use crate::cli::objects::is_deletion_protected;
use crate::cli::write_stdout;
use crate::controller::member::token::TokenRequestConfig;
use crate::runtime::client::{ApiRequest, Client, build_object_path, ignore_not_found};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::connect::build_member_client;
use crate::runtime::duration::parse_duration;
use crate::runtime::poll::poll_until_none;
use crate::runtime::stderr::print_stderr;

const REVOCATION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct UnjoinArgs {
    /// The member's name on the hub
    name: String,
    #[command(flatten)]
    access: MemberKubeconfigArgs,
    /// The namespace of the hub's service account on the member
    #[arg(long, value_name = "NAME", default_value = CLUSTER_NAMESPACE)]
    cluster_namespace: String,
    /// Continue if the member is unreachable or its cleanup fails
    #[arg(long)]
    force: bool,
    /// The timeout for the deletion of the Cluster
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    wait: Duration,
    /// Validate the request without changing anything
    #[arg(long)]
    dry_run: bool,
}

pub(crate) async fn run_unjoin(
    args: UnjoinArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let name = &args.name;
    let registered = list_clusters(&hub).await?;
    let cluster = registered.iter().find(|cluster| cluster.name() == name);
    let mut member = args
        .access
        .load_config(connection_args)
        .await?
        .map(Client::new)
        .transpose()?;
    let ignore_if_forced = |error: anyhow::Error| {
        ensure!(args.force, "{error:#}; pass --force to ignore this error");
        print_stderr!("warning: {error:#}");
        Ok(())
    };
    if let Some(client) = &member {
        match read_cluster_uid(client)
            .await
            .with_context(|| format!("cannot connect to member {name}"))
        {
            Ok(cluster_uid) => ensure!(
                cluster.is_none_or(|object| matches_cluster_uid(object, &cluster_uid)),
                "the member's kubeconfig does not select {name}: its cluster UID {cluster_uid} \
                 differs from spec.id"
            ),
            Err(error) => member = ignore_if_forced(error).map(|()| None)?,
        }
    }
    ensure!(
        cluster.is_some() || member.is_some(),
        "the hub has no member {name}"
    );
    ensure!(
        !cluster.is_some_and(is_deletion_protected),
        "Cluster {name} is protected from deletion by the label {}",
        api::labels::DELETION_PROTECTED
    );
    let outcome = format!(
        "cluster {} {}",
        escape_control_chars(name),
        if cluster.is_some() {
            "unjoined"
        } else {
            "was not joined"
        }
    );
    if args.dry_run {
        return write_stdout(format!("{outcome} (dry run)\n"));
    }

    // The credential is deleted with the Cluster.
    let credential = match cluster {
        Some(cluster) if member.is_none() => Some(read_member_credential(&hub, cluster).await),
        _ => None,
    };
    if let Some(cluster) = cluster {
        delete_cluster_and_credential(&hub, cluster, &registered, args.wait).await?;
    }
    if let Some(member) = &member {
        let account = MemberServiceAccount {
            member_client: member,
            namespace: &args.cluster_namespace,
            cluster_name: name,
            hub_uid: &read_cluster_uid(&hub).await?,
        };
        account.delete_if_unused().await.or_else(ignore_if_forced)?;
    } else if cluster.is_some_and(|cluster| cluster["spec"]["syncMode"] == "Pull") {
        print_stderr!(
            "The agent is revoked. `pennant unregister {name}` removes it from the member."
        );
    } else if let Some(credential) = credential {
        match revoke_own_token(credential).await {
            Ok(()) => print_stderr!(
                "The hub's token is revoked. To delete its ServiceAccount and roles too, repeat \
                 this command with --cluster-kubeconfig."
            ),
            Err(error) => print_stderr!(
                "warning: the hub's token is still valid on the member: {error:#}. To revoke it, \
                 repeat this command with --cluster-kubeconfig."
            ),
        }
    }
    print_stderr!(
        "The member's workloads are unchanged. `pennant prune --cluster-kubeconfig FILE` lists \
         and deletes them."
    );
    write_stdout(format!("{outcome}\n"))
}

/// Uses the hub's token to delete the Secret that it is bound to.
async fn revoke_own_token(credential: anyhow::Result<(Cluster, Value)>) -> anyhow::Result<()> {
    let (cluster, secret) = credential?;
    let token =
        TokenRequestConfig::from_credential(&secret).context("`pennant join` did not issue it")?;
    let path = build_object_path(api::SECRET, &token.namespace, &token.bound_secret_name);
    let request =
        ApiRequest::delete(path, Some(&token.bound_secret_uid)).with_timeout(REVOCATION_TIMEOUT);
    ignore_not_found(
        build_member_client(&cluster, &secret)?
            .send_request(request)
            .await,
    )?;
    Ok(())
}

/// Deletes `cluster`, and its credential Secret if that is in [`CLUSTER_NAMESPACE`] and no other
/// Cluster refers to it.
async fn delete_cluster_and_credential(
    hub: &Client,
    cluster: &Value,
    registered: &[Value],
    timeout: Duration,
) -> anyhow::Result<()> {
    let name = cluster.name();
    let secret_ref = &cluster["spec"]["secretRef"];
    let cluster_path = build_object_path(api::CLUSTER, "", name);
    ignore_not_found(
        hub.send_request(ApiRequest::delete(
            &cluster_path,
            Some(cluster.get_metadata_field("uid")),
        ))
        .await,
    )
    .with_context(|| format!("cannot delete Cluster {name}"))?;
    if let Some(remaining) =
        poll_until_none(timeout, async || hub.get_object(&cluster_path).await).await?
    {
        bail!(
            "timed out after {timeout:?} deleting Cluster {name}: finalizers {} remain",
            remaining["metadata"]["finalizers"]
        );
    }
    let reference_count = registered
        .iter()
        .filter(|other| other["spec"]["secretRef"] == *secret_ref)
        .count();
    if let Some(secret_name) = secret_ref["name"].as_str()
        && secret_ref["namespace"] == CLUSTER_NAMESPACE
        && reference_count == 1
    {
        let request = ApiRequest::delete(
            build_object_path(api::SECRET, CLUSTER_NAMESPACE, secret_name),
            None,
        );
        ignore_not_found(hub.send_request(request).await)
            .with_context(|| format!("cannot delete Secret {CLUSTER_NAMESPACE}/{secret_name}"))?;
    }
    Ok(())
}
