//! `pennant rollout history` and `pennant rollout diff`.

use std::collections::HashSet;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::select::RolloutNameArgs;
use crate::api::SECRET;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::format_truncated_list;
use crate::api::rollout::{Rollout, RolloutRevision, SnapshotRef, resolve_template_key};
use crate::cli::{MAX_CONCURRENT_REQUESTS, format_table, write_stdout};
use crate::preview::SecretVisibility;
use crate::preview::diff::{FleetDiff, diff_revisions, format_diff_text};
use crate::propagation::rollout::{
    RenderSnapshot, SnapshotDecodeError, decode_page, decode_snapshot, format_chunk_name,
};
use crate::runtime::client::{ApiRequest, Client, build_object_path};
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
pub(crate) struct RolloutDiffArgs {
    #[command(flatten)]
    rollout: RolloutNameArgs,
    /// The base revision [default: the last completed one before `--to`]
    #[arg(long, value_name = "N")]
    from: Option<u64>,
    /// The new revision [default: the newest]
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    /// Show only this member
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// Print the values in Secrets
    #[arg(long)]
    show_secrets: bool,
}

pub(crate) fn print_history(Rollout { status, .. }: &Rollout) -> anyhow::Result<()> {
    let build_row = |revision: &RolloutRevision| {
        let matching_clusters = status
            .iter_cluster_statuses()
            .filter(|(_, cluster_status)| cluster_status.revision == revision.number);
        let mut names: Vec<_> = matching_clusters.map(|(name, _)| name).collect();
        names.sort();
        let RolloutRevision {
            number,
            created,
            change,
            fields,
            managers,
            outcome,
            message,
            ..
        } = revision;
        let clusters = format_truncated_list(names.iter(), 4);
        vec![
            number.to_string(),
            created.to_string(),
            outcome.to_string(),
            clusters,
            change.clone(),
            fields.join(", "),
            managers.join(", "),
            message.clone(),
        ]
    };
    write_stdout(format_table(
        &[
            "REVISION", "CREATED", "OUTCOME", "CLUSTERS", "CHANGE", "FIELDS", "MANAGER", "MESSAGE",
        ],
        status.history.iter().map(build_row),
    ))
}

pub(crate) async fn print_revision_diff(
    hub: &Client,
    args: &RolloutDiffArgs,
) -> anyhow::Result<()> {
    let rollout = args.rollout.to_filter().require_single_rollout(hub).await?;
    let to_revision = args.to.unwrap_or(rollout.status.revision);
    let from_revision = args
        .from
        .or_else(|| rollout.status.find_completed_revision_before(to_revision));
    let diff = read_revision_diff(
        hub,
        &rollout,
        (from_revision, to_revision),
        args.cluster.as_deref(),
        SecretVisibility::from_flag(args.show_secrets),
    )
    .await?;
    if let Some(name) = &args.cluster {
        ensure!(
            diff.clusters.contains(name)
                || rollout
                    .status
                    .iter_cluster_statuses()
                    .any(|(cluster, _)| cluster == name),
            "cluster {name} is in neither revision"
        );
    }
    print_stderr!(
        "from {} to revision {to_revision}",
        from_revision.map_or("an empty state".into(), |number| format!(
            "revision {number}"
        ))
    );
    write_stdout(format_diff_text(&diff))
}

/// Compares two stored revisions. Without `from_revision`, every object is new.
pub(crate) async fn read_revision_diff(
    hub: &Client,
    rollout: &Rollout,
    (from_revision, to_revision): (Option<u64>, u64),
    cluster_filter: Option<&str>,
    secret_visibility: SecretVisibility,
) -> anyhow::Result<FleetDiff> {
    let new_refs = read_snapshot_refs(hub, rollout, Some(to_revision)).await?;
    let old_refs = read_snapshot_refs(hub, rollout, from_revision).await?;
    let new = read_changed_snapshots(hub, rollout, &new_refs, &old_refs)
        .await
        .with_context(|| format!("cannot load revision {to_revision} from the hub"))?;
    let old = read_changed_snapshots(hub, rollout, &old_refs, &new_refs)
        .await
        .with_context(|| {
            format!(
                "cannot load revision {} from the hub",
                from_revision.unwrap_or_default()
            )
        })?;
    Ok(diff_revisions(
        &old,
        &new,
        cluster_filter,
        secret_visibility,
    ))
}

pub(crate) async fn read_snapshot_refs(
    hub: &Client,
    rollout: &Rollout,
    number: Option<u64>,
) -> anyhow::Result<Vec<SnapshotRef>> {
    let Some(number) = number else {
        return Ok(Vec::new());
    };
    let revision = rollout
        .status
        .find_revision(number)
        .with_context(|| format!("revision {number} is not stored"))?;
    if revision.page.is_empty() {
        return Ok(revision.objects.iter().cloned().collect());
    }
    let read_entries = async {
        let index = read_archive(hub, &revision.page, |secrets| decode_page(secrets)).await?;
        stream::iter(&index.leaf_ids)
            .map(|id| read_archive(hub, id, |secrets| decode_page(secrets)?.decode_entries()))
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_concat()
            .await
    };
    read_entries
        .await
        .with_context(|| format!("cannot load revision {number} from the hub"))
}

/// Reads the snapshots of `snapshot_refs` that are not among `other_refs`.
pub(crate) async fn read_changed_snapshots(
    hub: &Client,
    rollout: &Rollout,
    snapshot_refs: &[SnapshotRef],
    other_refs: &[SnapshotRef],
) -> anyhow::Result<Vec<RenderSnapshot>> {
    let other_ids: HashSet<&String> = other_refs.iter().map(|other| &other.snapshot).collect();
    let read_snapshot = async |snapshot_ref: &SnapshotRef| {
        let template = resolve_template_key(&snapshot_ref.object, rollout.get_template_namespace());
        let snapshot = read_archive(hub, &snapshot_ref.snapshot, |secrets| {
            decode_snapshot(secrets)
        })
        .await
        .with_context(|| format!("cannot read the snapshot of {template}"))?;
        ensure!(
            snapshot.template == template,
            "snapshot {} belongs to {}, not {template}",
            snapshot_ref.snapshot,
            snapshot.template
        );
        Ok(snapshot)
    };
    stream::iter(
        snapshot_refs
            .iter()
            .filter(|snapshot_ref| !other_ids.contains(&snapshot_ref.snapshot)),
    )
    .map(read_snapshot)
    .buffered(MAX_CONCURRENT_REQUESTS)
    .try_collect()
    .await
}

/// Reads the Secrets of the snapshot or page `id`, until `decode` has all that it needs.
async fn read_archive<T>(
    hub: &Client,
    id: &str,
    decode: impl Fn(&[Value]) -> Result<T, SnapshotDecodeError>,
) -> anyhow::Result<T> {
    let mut secrets = Vec::new();
    loop {
        let name = format_chunk_name(id, secrets.len());
        let request = ApiRequest::get(build_object_path(SECRET, SYSTEM_NAMESPACE, &name));
        let describe_secret = || format!("cannot read Secret {SYSTEM_NAMESPACE}/{name}");
        secrets.push(
            hub.request_json(request)
                .await
                .with_context(describe_secret)?,
        );
        match decode(&secrets) {
            Err(error) if error.is_incomplete() => {}
            result => return result.with_context(describe_secret),
        }
    }
}
