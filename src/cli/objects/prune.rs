//! `pennant prune`: lists this hub's orphaned member objects, and deletes them after confirmation.

mod decision;
mod inventory;

use std::collections::{BTreeSet, HashSet};
use std::io::IsTerminal;

use anyhow::{Context, ensure};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};

use self::inventory::{PruneCandidate, PruneMember};
use super::apply_order::ApplyOrder;
use super::{MAX_CONCURRENT_REQUESTS, ensure_no_errors, print_progress, resource_args};
use crate::api::object::ObjectExt;
use crate::cli::clients::{
    MemberKubeconfigArgs, connect_to_member, list_clusters, parse_access_scope,
};
use crate::cli::connection::ConnectionArgs;
use crate::cli::{clients, format_table, write_stdout};
use crate::runtime::client::{ApiRequest, Client, ignore_not_found};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::stderr::print_stderr;

const NOTHING_REMOVED: &str =
    "nothing was removed, because some reads failed; use --clusters to exclude a member";

#[derive(clap::Args)]
pub(crate) struct PruneArgs {
    /// Prune only these objects: KIND[,KIND...] [NAME...], or KIND/NAME...
    #[arg(value_name = "OBJECT")]
    objects: Vec<String>,
    /// Prune only on these members
    #[arg(
        short = 'C',
        long,
        visible_alias = "cluster",
        value_name = "NAME,...",
        value_delimiter = ',',
        conflicts_with = "member"
    )]
    clusters: Vec<String>,
    #[command(flatten)]
    access: MemberKubeconfigArgs,
    /// Also prune objects whose template exists but is claimed by no policy
    #[arg(long)]
    unclaimed: bool,
    /// Also prune a Namespace or CRD that contains other objects, which are deleted with it
    #[arg(long)]
    with_contents: bool,
    /// Delete without confirmation
    #[arg(short, long)]
    yes: bool,
    /// List the objects without deleting them
    #[arg(long, conflicts_with = "yes")]
    dry_run: bool,
}

pub(crate) async fn run_prune(
    args: PruneArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let (members, mut errors) = connect_to_members(&hub, &args, connection_args).await?;
    let filter = inventory::PruneFilter {
        resource_args: resource_args::parse_resource_args(&args.objects)?,
        namespace: connection_args.namespace.as_deref(),
        args: &args,
    };
    let (candidates, read_errors) =
        inventory::find_prune_candidates(&hub, &members, &filter).await?;
    errors.extend(read_errors);
    if !candidates.is_empty() {
        write_stdout(format_table(
            &["CLUSTER", "OBJECT", "PRUNE", "WHY"],
            candidates.iter().map(build_candidate_row),
        ))?;
    }
    ensure_no_errors(&errors, NOTHING_REMOVED)?;
    let decode_errors: BTreeSet<String> = candidates
        .iter()
        .filter_map(|candidate| candidate.undecodable_input.as_ref())
        .map(|key| format!("{key} cannot be decoded"))
        .collect();
    prune_candidates(&hub, &members, &filter, candidates).await?;
    ensure_no_errors(
        &Vec::from_iter(decode_errors),
        "the objects that may depend on it were not pruned",
    )
}

/// Deletes the prunable `candidates`, after a confirmation unless `--yes` is set.
async fn prune_candidates<'a>(
    hub: &Client,
    members: &'a [PruneMember],
    filter: &inventory::PruneFilter<'_>,
    mut candidates: Vec<PruneCandidate<'a>>,
) -> anyhow::Result<()> {
    let args = filter.args;
    candidates.retain(|candidate| candidate.decision.is_prunable);
    if candidates.is_empty() {
        print_stderr!("Nothing to prune.");
        return Ok(());
    }
    if !args.yes {
        if args.dry_run || !prompt_for_confirmation(candidates.len())? {
            print_stderr!(
                "Nothing was removed. Pass --yes to delete the {} objects with PRUNE=yes.",
                candidates.len()
            );
            return Ok(());
        }
        // The state may have changed while the prompt was open.
        let confirmed_uids: HashSet<String> = candidates
            .iter()
            .map(|candidate| candidate.object.get_metadata_field("uid").to_owned())
            .collect();
        let (current_candidates, recheck_errors) =
            inventory::find_prune_candidates(hub, members, filter).await?;
        ensure_no_errors(&recheck_errors, NOTHING_REMOVED)?;
        candidates = current_candidates;
        candidates.retain(|candidate| {
            candidate.decision.is_prunable
                && confirmed_uids.contains(candidate.object.get_metadata_field("uid"))
        });
    }

    let deletion_order = |candidate: &PruneCandidate<'_>| {
        std::cmp::Reverse(ApplyOrder::from_key(&candidate.object.to_key()))
    };
    candidates.sort_by_key(deletion_order);
    for batch in candidates.chunk_by(|a, b| deletion_order(a) == deletion_order(b)) {
        stream::iter(batch)
            .map(delete_candidate)
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect::<()>()
            .await?;
    }
    Ok(())
}

/// Returns the selected members, and an error message for each that is unreachable.
async fn connect_to_members(
    hub: &Client,
    args: &PruneArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<(Vec<PruneMember>, Vec<String>)> {
    let connect = async |cluster: &serde_json::Value| {
        let client = connect_to_member(hub, cluster).await?;
        let cluster_uid = read_cluster_uid(&client).await?;
        ensure!(
            clients::matches_cluster_uid(cluster, &cluster_uid),
            "spec.apiEndpoint points to another cluster: its UID {cluster_uid} differs from spec.id"
        );
        Ok((
            cluster_uid,
            PruneMember {
                name: cluster.name().to_owned(),
                is_joined: true,
                access_scope: parse_access_scope(cluster),
                client,
            },
        ))
    };
    let Some(config) = args.access.load_config(connection_args).await? else {
        let clusters = clients::select_clusters(hub, &args.clusters).await?;
        let mut members = Vec::new();
        let mut errors = Vec::new();
        for (cluster, result) in clusters
            .iter()
            .zip(join_all(clusters.iter().map(connect)).await)
        {
            match result {
                Ok((_, member)) => members.push(member),
                Err(error) => errors.push(format!("{}: {error:#}", cluster.name())),
            }
        }
        return Ok((members, errors));
    };

    // The kubeconfig may select a cluster that is still joined, whose objects are not orphaned.
    let client = Client::new(config)
        .context("cannot create a client from --cluster-kubeconfig and --cluster-context")?;
    let cluster_uid = read_cluster_uid(&client)
        .await
        .context("cannot read the member's cluster UID")?;
    for cluster in list_clusters(hub).await? {
        let registered_uid = match cluster["spec"]["id"].as_str() {
            Some(recorded) => recorded.to_owned(),
            None => {
                connect(&cluster)
                    .await
                    .with_context(|| {
                        format!(
                            "cannot determine whether the kubeconfig selects member {}",
                            cluster.name()
                        )
                    })?
                    .0
            }
        };
        if registered_uid == cluster_uid {
            return Ok((
                vec![PruneMember {
                    name: cluster.name().to_owned(),
                    is_joined: true,
                    access_scope: Default::default(),
                    client,
                }],
                Vec::new(),
            ));
        }
    }
    Ok((
        vec![PruneMember {
            name: "(unjoined)".to_owned(),
            is_joined: false,
            access_scope: Default::default(),
            client,
        }],
        Vec::new(),
    ))
}

fn build_candidate_row(
    PruneCandidate {
        member,
        object,
        decision,
        ..
    }: &PruneCandidate<'_>,
) -> Vec<String> {
    let prune = if decision.is_prunable { "yes" } else { "no" };
    vec![
        member.name.clone(),
        object.to_key().to_string(),
        prune.to_owned(),
        decision.reason.clone(),
    ]
}

/// Prompts on the terminal. Returns false if there is no terminal.
fn prompt_for_confirmation(object_count: usize) -> anyhow::Result<bool> {
    if !std::io::stdin().is_terminal() || !std::io::stderr().is_terminal() {
        return Ok(false);
    }
    eprint!("Delete the {object_count} objects with PRUNE=yes, including their data? [y/N] ");
    let mut response = String::new();
    std::io::stdin().read_line(&mut response)?;
    Ok(["y", "yes"].contains(&response.trim().to_lowercase().as_str()))
}

async fn delete_candidate(
    PruneCandidate {
        member,
        resource,
        object,
        ..
    }: &PruneCandidate<'_>,
) -> anyhow::Result<()> {
    let request = ApiRequest::delete(
        resource.build_object_path(object.namespace(), object.name()),
        Some(object.get_metadata_field("uid")),
    );
    let result = ignore_not_found(member.client.send_request(request).await);
    result.with_context(|| format!("cannot delete {} from {}", object.to_key(), member.name))?;
    print_progress(&format!("{} removed from {}", object.to_key(), member.name));
    Ok(())
}
