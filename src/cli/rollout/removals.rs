//! Lists and approves the removals that exceed the hub's `--removal-limit`.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::json;

use crate::api::binding::{self, PendingRemoval, RemovalAction, ResourceBinding};
use crate::api::object::{escape_control_chars, format_truncated_list};
use crate::api::{CLUSTER_RESOURCE_BINDING, DecodeError, RESOURCE_BINDING};
use crate::cli::connection::ConnectionArgs;
use crate::cli::{MAX_CONCURRENT_REQUESTS, clients, format_table, write_stdout};
use crate::runtime::client;
use crate::runtime::client::{ApiRequest, Client, ListQuery, METADATA_ONLY};
use crate::runtime::poll::poll_until_none;
use crate::runtime::stderr::print_stderr;

/// Longer than the hub can take to evaluate the removals of one change.
const EVALUATION_TIMEOUT: Duration = Duration::from_mins(2);

#[derive(Default)]
struct RemovalList {
    /// The bindings that have pending removals.
    bindings: Vec<ResourceBinding>,
    decode_errors: Vec<DecodeError>,
}

impl RemovalList {
    /// Prints the decode errors, and returns the bindings with removals that await approval.
    fn into_unapproved_bindings(mut self) -> Vec<ResourceBinding> {
        for error in &self.decode_errors {
            print_stderr!("warning: {}", escape_control_chars(&error.to_string()));
        }
        self.bindings
            .retain(|binding| has_action(binding, RemovalAction::AwaitingApproval));
        self.bindings
    }
}

/// Returns an empty string if no removal awaits approval.
pub(crate) async fn format_pending_removals(
    hub: &Client,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<String> {
    let bindings = list_bindings_with_removals(hub, connection_args)
        .await?
        .into_unapproved_bindings();
    let heading = format!(
        "{} removals await approval with `pennant rollout approve --removals`",
        count_removals(&bindings)
    );
    Ok(if bindings.is_empty() {
        String::new()
    } else {
        format!("{heading}\n{}", format_removal_table(&bindings))
    })
}

pub(crate) async fn approve_removals(
    hub: &Client,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let list = wait_for_evaluation(hub, connection_args).await?;
    let undecodable_count = list.decode_errors.len();
    let bindings = list.into_unapproved_bindings();
    ensure!(!bindings.is_empty(), "no removals await approval");
    let approve_binding = async |binding: &ResourceBinding| {
        // The `test` operation restricts the approval to the removal that was listed.
        let operations = iter_unapproved_removals(binding).flat_map(|(index, removal)| {
            let path = format!("/spec/leaving/{index}");
            let action_path = format!("{path}/action");
            [
                json!({"op": "test", "path": path, "value": removal}),
                json!({"op": "replace", "path": action_path, "value": RemovalAction::Delete}),
            ]
        });
        let namespace = &binding.metadata.namespace;
        let name = &binding.metadata.name;
        let request = ApiRequest::json_patch(
            client::build_object_path(binding::get_binding_resource(namespace), namespace, name),
            &operations.collect(),
        );
        let result = hub.send_request(request.with_accept(METADATA_ONLY)).await;
        result.map(drop).with_context(|| {
            format!(
                "cannot approve the removals of {}",
                binding.get_template_key()
            )
        })
    };
    stream::iter(&bindings)
        .map(approve_binding)
        .buffered(MAX_CONCURRENT_REQUESTS)
        .try_collect::<()>()
        .await?;
    write_stdout(format!(
        "{}{} removals approved\n",
        format_removal_table(&bindings),
        count_removals(&bindings)
    ))?;
    ensure!(
        undecodable_count == 0,
        "{undecodable_count} bindings cannot be decoded, so their removals were not approved"
    );
    Ok(())
}

/// Lists the bindings with removals, once the hub has stored its decision in those that it was
/// evaluating. It writes them one by one, so an earlier approval would cover only part of a change.
async fn wait_for_evaluation(
    hub: &Client,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<RemovalList> {
    let mut list = list_bindings_with_removals(hub, connection_args).await?;
    let collect_evaluating = |bindings: &[ResourceBinding]| -> HashSet<_> {
        let evaluating = bindings
            .iter()
            .filter(|binding| has_action(binding, RemovalAction::Evaluating));
        evaluating.map(ResourceBinding::get_template_key).collect()
    };
    let mut pending = collect_evaluating(&list.bindings);
    if pending.is_empty() {
        return Ok(list);
    }
    print_stderr!("waiting for the hub to count the removals");
    let pending_count = poll_until_none(EVALUATION_TIMEOUT, async || {
        list = list_bindings_with_removals(hub, connection_args).await?;
        let evaluating = collect_evaluating(&list.bindings);
        // The change is still growing if none of its bindings has a decision yet.
        if evaluating.is_superset(&pending) {
            pending = evaluating;
        } else {
            pending.retain(|template| evaluating.contains(template));
        }
        anyhow::Ok((!pending.is_empty()).then_some(pending.len()))
    });
    if let Some(count) = pending_count.await? {
        bail!(
            "timed out after {EVALUATION_TIMEOUT:?} waiting for the hub to count the removals of {count} templates; nothing was approved"
        );
    }
    Ok(list)
}

fn has_action(binding: &ResourceBinding, action: RemovalAction) -> bool {
    binding
        .spec
        .pending_removals
        .iter()
        .any(|removal| removal.decision.action == action)
}

/// Reads all namespaces unless `--namespace` is set, since a Cluster label change affects all.
async fn list_bindings_with_removals(
    hub: &Client,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<RemovalList> {
    let namespace = connection_args.namespace.clone().unwrap_or_default();
    let cluster_wide = namespace.is_empty().then_some(CLUSTER_RESOURCE_BINDING);
    let mut list = RemovalList::default();
    for kind in [RESOURCE_BINDING].into_iter().chain(cluster_wide) {
        let objects = clients::list_hub_objects(
            hub,
            &ListQuery {
                namespace: namespace.clone(),
                ..ListQuery::new(kind)
            },
        )
        .await?;
        for object in &objects {
            match ResourceBinding::decode_object(object) {
                Ok(binding)
                    if binding.spec.pending_removals.is_empty() || !binding.has_valid_name() => {}
                Ok(binding) => list.bindings.push(binding),
                Err(error) => list.decode_errors.push(error),
            }
        }
    }
    Ok(list)
}

fn iter_unapproved_removals(
    binding: &ResourceBinding,
) -> impl Iterator<Item = (usize, &PendingRemoval)> {
    binding
        .spec
        .pending_removals
        .iter()
        .enumerate()
        .filter(|(_, removal)| removal.decision.action == RemovalAction::AwaitingApproval)
}

fn count_removals(bindings: &[ResourceBinding]) -> usize {
    bindings
        .iter()
        .flat_map(iter_unapproved_removals)
        .map(|(_, removal)| removal.clusters.len() * removal.objects.len())
        .sum()
}

fn format_removal_table(bindings: &[ResourceBinding]) -> String {
    let mut rows = Vec::new();
    for binding in bindings {
        for (
            _,
            PendingRemoval {
                decision,
                clusters,
                objects,
            },
        ) in iter_unapproved_removals(binding)
        {
            let clusters = format_truncated_list(clusters.iter(), 6);
            let reason = decision.reason.to_string();
            let keys = objects
                .iter()
                .map(|object| object.to_key(&binding.metadata.namespace));
            rows.extend(keys.map(|key| vec![key.to_string(), clusters.clone(), reason.clone()]));
        }
    }
    format_table(&["OBJECT", "CLUSTERS", "REASON"], rows)
}
