//! The summary table of `pennant up`: each member's objects and the policies that produced them.

use std::time::Duration;

use anyhow::{Context, anyhow};
use serde_json::Value;

use crate::api::binding::{ResourceBinding, SyncState};
use crate::api::labels;
use crate::api::object::{ObjectExt, ObjectKey, as_items, truncate_text};
use crate::cli::clients::list_clusters;
use crate::cli::format_table;
use crate::cli::objects::binding_index::{BindingIndex, find_unscheduled_status};
use crate::cli::objects::lookup::{BatchReader, ObjectDetail};
use crate::cli::objects::resource_args;
use crate::runtime::client::Client;
use crate::runtime::poll::poll_until_none;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;
use crate::sandbox::fleet::RunningCluster;

const CONVERGENCE_TIMEOUT: Duration = Duration::from_secs(90);
/// How long the bindings must stay unchanged before the hub is assumed to have observed all input.
const BINDING_STABILITY_INTERVAL: Duration = Duration::from_secs(1);

/// Waits until the hub has propagated `applied`. Returns the table, and an error that lists the
/// objects that failed or timed out.
pub(crate) async fn summarize_propagation(
    hub: &Client,
    members: &[RunningCluster],
    applied: &[Value],
) -> anyhow::Result<(String, anyhow::Result<()>)> {
    let _progress = Progress::start_spinner("Waiting for the objects to reach the members");
    let mut index = BindingIndex::read_from_hub(hub).await?;
    let timed_out_key = poll_until_none(CONVERGENCE_TIMEOUT, async || {
        tokio::time::sleep(BINDING_STABILITY_INTERVAL).await;
        let previous = std::mem::replace(&mut index, BindingIndex::read_from_hub(hub).await?);
        let unbound = applied.iter().find(|object| {
            index.is_selected(object) && !index.bindings.contains_key(&object.to_key())
        });
        let unconverged = index.bindings.iter().find(|(key, binding)| {
            previous
                .bindings
                .get(key)
                .is_none_or(|previous| previous.spec != binding.spec)
                || !is_binding_converged(binding)
        });
        anyhow::Ok(
            unbound
                .map(ObjectExt::to_key)
                .or(unconverged.map(|(key, _)| key.clone())),
        )
    })
    .await?;

    let clusters = list_clusters(hub).await?;
    let mut rows = Vec::new();
    for member in members {
        let name = &member.cluster.name;
        let cluster = clusters.iter().find(|cluster| cluster.name() == name);
        let region = cluster
            .and_then(|cluster| cluster["spec"]["region"].as_str())
            .unwrap_or_default();
        let discovery = member
            .client
            .discover_resources()
            .await
            .with_context(|| format!("API discovery failed on member {name}"))?;
        let target_bindings = index
            .bindings
            .values()
            .filter(|binding| binding.spec.is_target_cluster(name));
        let member_objects: Vec<_> = target_bindings
            .flat_map(|binding| {
                binding
                    .spec
                    .list_objects_on_cluster(name)
                    .into_iter()
                    .map(move |object| (binding, object))
            })
            .map(|(binding, object)| {
                (
                    binding,
                    object.to_key(&binding.metadata.namespace),
                    resource_args::find_resource(&discovery, &object.api_version, &object.kind),
                )
            })
            .collect();
        let list_keys = member_objects
            .iter()
            .filter_map(|(_, key, resource)| Some((resource.cloned()?, key.namespace())));
        let reader = BatchReader::new(&member.client, list_keys, ObjectDetail::Full).await;
        for (binding, key, resource) in member_objects {
            let state = binding
                .status
                .get_by_cluster(name)
                .map_or(SyncState::Pending, |group| group.state);
            let member_object = match resource {
                Some(resource) => reader.get_object(resource, &key).await,
                None => Ok(None),
            };
            let member_object = member_object
                .with_context(|| format!("cannot read {key} on {name}"))?
                .unwrap_or_default();
            let summary = if state.is_applied() {
                summarize_member_object(&member_object)
            } else {
                format!("({state})")
            };
            rows.push(vec![
                name.clone(),
                region.to_owned(),
                key.to_string(),
                summary,
                describe_propagation_source(binding),
                format_applied_overrides(&member_object),
            ]);
        }
    }
    for object in applied
        .iter()
        .filter(|object| BindingIndex::requires_policy(object))
    {
        if !index.bindings.contains_key(&object.to_key()) && !index.is_selected(object) {
            print_stderr!(
                "{} is not propagated: no propagation policy selects it.",
                object.to_key()
            );
        }
    }
    let header = [
        "MEMBER",
        "REGION",
        "OBJECT",
        "RECEIVED",
        "PLACED BY",
        "OVERRIDDEN BY",
    ];
    let text = if rows.is_empty() {
        String::new()
    } else {
        format_table(&header, rows) + "\n"
    };

    let mut errors: Vec<_> = index
        .bindings
        .iter()
        .flat_map(|(key, binding)| list_binding_errors(key, binding))
        .collect();
    errors.extend(timed_out_key.map(|key| {
        format!(
            "timed out after {} s waiting for {key} to be propagated",
            CONVERGENCE_TIMEOUT.as_secs()
        )
    }));
    Ok((
        text,
        if errors.is_empty() {
            Ok(())
        } else {
            Err(anyhow!("{}", errors.join("\n")))
        },
    ))
}

fn is_binding_converged(binding: &ResourceBinding) -> bool {
    let is_pending = binding.status.clusters.iter().any(|group| {
        let is_rendering = binding.spec.is_application()
            && group.state == SyncState::Suspended
            && group.message.starts_with("waiting for the");
        group.state == SyncState::Pending || is_rendering
    });
    binding.status.observed_generation == binding.metadata.generation && !is_pending
}

fn list_binding_errors(key: &ObjectKey, binding: &ResourceBinding) -> Vec<String> {
    let failed = binding
        .status
        .clusters
        .iter()
        .filter(|group| group.state.is_error());
    let failed =
        failed.map(|group| format!("{key} on {}: {}", group.names.join(", "), group.message));
    failed
        .chain(
            find_unscheduled_status(binding)
                .filter(|status| status.is_failure)
                .map(|status| format!("{key}: {}", status.message)),
        )
        .collect()
}

/// Summarizes the replicas and images of a workload, or the key count of a ConfigMap or Secret.
fn summarize_member_object(member_object: &Value) -> String {
    let containers = as_items(&member_object["spec"]["template"]["spec"]["containers"]).iter();
    let images = containers
        .filter_map(|container| container["image"].as_str())
        .collect::<Vec<_>>()
        .join(", ");
    match (
        member_object["spec"]["replicas"].as_i64(),
        member_object["data"].as_object(),
    ) {
        (Some(replicas), _) if !images.is_empty() => {
            truncate_text(&format!("{replicas} x {images}"), 60)
        }
        (_, Some(data)) if data.len() == 1 => "1 key".to_owned(),
        (_, Some(data)) => format!("{} keys", data.len()),
        _ if images.is_empty() => "applied".to_owned(),
        _ => truncate_text(&images, 60),
    }
}

fn describe_propagation_source(binding: &ResourceBinding) -> String {
    match (&binding.spec.policy, binding.spec.required_by.first()) {
        (Some(policy), _) => policy.name.clone(),
        (None, Some(dependent)) => format!("(dependency of {} {})", dependent.kind, dependent.name),
        (None, None) if crate::api::NAMESPACE.matches_key(&binding.get_template_key()) => {
            "(automatic)".to_owned()
        }
        (None, None) => "(no matching policy)".to_owned(),
    }
}

/// Lists the policies in the applied-overrides annotations of `member_object`.
fn format_applied_overrides(member_object: &Value) -> String {
    let records = labels::OVERRIDE_RECORDS.map(|name| member_object.get_annotation(name));
    let rules: Vec<Value> = records
        .into_iter()
        .flatten()
        .flat_map(|json| serde_json::from_str::<Vec<_>>(json).unwrap_or_default())
        .collect();
    let mut names: Vec<_> = rules
        .iter()
        .filter_map(|rule| rule["policyName"].as_str())
        .collect();
    names.dedup();
    if names.is_empty() {
        "-".to_owned()
    } else {
        names.join(", ")
    }
}
