//! The pods, events and logs of a template on one member.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

use super::workloads::POD_OWNER_KINDS;
use crate::api;
use crate::api::binding::ResourceBinding;
use crate::api::object::{ObjectExt, ObjectKey, as_items};
use crate::api::selector::{LabelSelector, matches_labels};
use crate::cli::clients::check_runs_containers;
use crate::cli::ui::cache::ApiServer;
use crate::cli::ui::error::to_section;
use crate::cli::ui::reader::{PageReader, SECTION_TIMEOUT, build_name_query};
use crate::runtime::client::{ApiRequest, ListQuery, build_object_path};

const JOB_NAME_LABEL: &str = "batch.kubernetes.io/job-name";
const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";
/// The Deployment controller truncates the prefix of a ReplicaSet's name to this length.
const MAX_REPLICA_SET_PREFIX_LENGTH: usize = 242;
const MAX_WORKLOAD_COUNT: usize = 32;
const MAX_POD_COUNT: usize = 100;
const MAX_EVENT_COUNT: usize = 30;
const LOG_LINE_COUNT: &str = "200";
const MAX_LOG_BYTES: &str = "1048576";
const LOG_POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(super) async fn load_member_objects(
    reader: &PageReader,
    cluster: &Value,
    binding: &ResourceBinding,
) -> anyhow::Result<Value> {
    let member = reader.connect_to_member(cluster).await?;
    let mut keys = binding.list_managed_objects(cluster.name());
    let namespace = keys
        .iter()
        .map(ObjectKey::namespace)
        .find(|name| !name.is_empty())
        .unwrap_or("default");
    let event_query = ListQuery {
        namespace: namespace.to_owned(),
        ..ListQuery::new(api::EVENT)
    };
    let (pods, events) = tokio::join!(
        list_pods(reader, &member, &keys),
        reader.list_member_objects(&member, &event_query)
    );
    let has_workloads = keys
        .iter()
        .any(|key| POD_OWNER_KINDS.iter().any(|kind| kind.matches_key(key)));
    let pod_objects = pods.as_deref().unwrap_or_default();
    for pod in pod_objects {
        keys.push(pod.to_key());
        // A Deployment's ReplicaSets have the events about creating pods.
        let owners = as_items(&pod["metadata"]["ownerReferences"]).iter();
        keys.extend(owners.map(|owner| {
            ObjectKey::new(
                owner.api_version(),
                owner.kind(),
                pod.namespace(),
                owner["name"].as_str().unwrap_or_default(),
            )
        }));
    }
    let events = events
        .map(|events| describe_events(events.iter().map(|event| event.parse_object()), &keys));
    let logs = match pod_objects
        .iter()
        .find(|pod| reader.get_param("pod") == Some(pod.name()))
    {
        Some(pod) => Some(to_section(load_logs(reader, &member, cluster, pod).await)),
        None => None,
    };
    let pods = pods.map(|pods| json!({"items": Vec::from_iter(pods.iter().take(MAX_POD_COUNT).map(describe_pod)), "total": pods.len()}));
    let pods = has_workloads.then(|| to_section(pods));
    Ok(json!({"pods": pods, "events": to_section(events), "logs": logs}))
}

/// Lists the pods of the workloads among `keys`, by the selectors of their member objects.
async fn list_pods(
    reader: &PageReader,
    member: &ApiServer,
    keys: &[ObjectKey],
) -> anyhow::Result<Vec<Value>> {
    let workloads = keys.iter().filter_map(|key| {
        Some((
            key,
            POD_OWNER_KINDS
                .into_iter()
                .find(|kind| kind.matches_key(key))?,
        ))
    });
    let lists = workloads
        .take(MAX_WORKLOAD_COUNT)
        .map(async |(key, resource)| {
            let objects = reader
                .list_member_objects(member, &build_name_query(resource.into(), key))
                .await?;
            let Some(workload) = objects.first().map(|object| object.parse_object()) else {
                return anyhow::Ok(Vec::new());
            };
            if resource == api::POD {
                return Ok(vec![workload]);
            }
            // A CronJob has no selector. Its Jobs are named after it.
            let selector = LabelSelector::deserialize(&workload["spec"]["selector"]).ok();
            let label_selector = match &selector {
                Some(selector) => Vec::from_iter(
                    selector
                        .match_labels
                        .iter()
                        .map(|(name, value)| format!("{name}={value}")),
                )
                .join(","),
                None => JOB_NAME_LABEL.to_owned(),
            };
            let query = ListQuery {
                namespace: key.namespace().to_owned(),
                label_selector,
                ..ListQuery::new(api::POD)
            };
            let pods = reader.list_member_objects(member, &query).await?;
            let is_owned = |pod: &Value| match &selector {
                Some(selector) => {
                    matches_labels(selector, pod.labels()) && !has_other_controller(pod, key)
                }
                None => pod
                    .get_label(JOB_NAME_LABEL)
                    .and_then(|job| job.rsplit_once('-'))
                    .is_some_and(|(prefix, _)| prefix == key.name()),
            };
            Ok(pods
                .iter()
                .map(|pod| pod.parse_object())
                .filter(is_owned)
                .collect())
        });
    let mut pods = BTreeMap::new();
    for result in futures::future::join_all(lists).await {
        pods.extend(result?.into_iter().map(|pod| (pod.to_key(), pod)));
    }
    Ok(pods.into_values().collect())
}

/// Whether `pod` belongs to another workload than `workload`, since selectors can overlap.
fn has_other_controller(pod: &Value, workload: &ObjectKey) -> bool {
    let (kind, name) = if api::DEPLOYMENT.matches_key(workload) {
        let hash = pod.get_label(TEMPLATE_HASH_LABEL).unwrap_or_default();
        let name = format!("{:.MAX_REPLICA_SET_PREFIX_LENGTH$}-{hash}", workload.name());
        ("ReplicaSet", name)
    } else {
        (workload.kind(), workload.name().to_owned())
    };
    as_items(&pod["metadata"]["ownerReferences"])
        .iter()
        .any(|owner| owner["controller"] == true && (owner.kind() != kind || owner["name"] != name))
}

fn list_container_names(pod: &Value) -> Vec<&str> {
    let containers = as_items(&pod["spec"]["containers"])
        .iter()
        .chain(as_items(&pod["spec"]["initContainers"]));
    containers
        .filter_map(|container| container["name"].as_str())
        .collect()
}

/// Omits the spec, in which a chart can have written a Secret's value.
fn describe_pod(pod: &Value) -> Value {
    let statuses = as_items(&pod["status"]["containerStatuses"]);
    let waiting_reason = statuses
        .iter()
        .find_map(|status| status["state"]["waiting"]["reason"].as_str());
    json!({
        "name": pod.name(),
        "phase": if pod.is_deleting() { Some("Terminating") } else { waiting_reason.or(pod["status"]["phase"].as_str()) },
        "readyCount": statuses.iter().filter(|status| status["ready"] == true).count(),
        "containerCount": as_items(&pod["spec"]["containers"]).len(),
        "restartCount": statuses.iter().filter_map(|status| status["restartCount"].as_u64()).sum::<u64>(),
        "node": pod["spec"]["nodeName"],
        "created": pod["metadata"]["creationTimestamp"],
    })
}

async fn load_logs(
    reader: &PageReader,
    member: &ApiServer,
    cluster: &Value,
    pod: &Value,
) -> anyhow::Result<Value> {
    check_runs_containers(cluster)?;
    let containers = list_container_names(pod);
    let container = reader
        .get_param("container")
        .filter(|name| containers.contains(name))
        .or(containers.first().copied())
        .unwrap_or_default();
    let path = build_object_path(api::POD, pod.namespace(), pod.name()) + "/log";
    let key = format!("log/{}{path}/{container}", member.id);
    let request = ApiRequest::get(path)
        .with_accept("*/*")
        .with_param("container", container)
        .with_param("tailLines", LOG_LINE_COUNT)
        .with_param("limitBytes", MAX_LOG_BYTES);
    let client = member.client.clone();
    let load = move || async move {
        Ok(String::from_utf8_lossy(&client.send_request(request).await?).replace("\r\n", "\n"))
    };
    reader.request_refresh(LOG_POLL_INTERVAL);
    let text = reader
        .load_memoized(key, LOG_POLL_INTERVAL, SECTION_TIMEOUT, load)
        .await;
    Ok(
        json!({"container": container, "containers": containers, "output": to_section(text.map(|text| json!({"text": *text})))}),
    )
}

/// Describes the newest of `events` that are about one of `keys`.
fn describe_events(events: impl Iterator<Item = Value>, keys: &[ObjectKey]) -> Value {
    let subjects: HashSet<_> = keys.iter().map(|key| (key.kind(), key.name())).collect();
    let describe_event = |event: Value| {
        let subject = &event["involvedObject"];
        let name = subject["name"].as_str()?;
        let times = [
            &event["lastTimestamp"],
            &event["eventTime"],
            &event["metadata"]["creationTimestamp"],
        ];
        subjects.contains(&(subject.kind(), name)).then(|| {
            json!({
                "time": times.into_iter().find(|time| time.is_string()),
                "type": event["type"],
                "reason": event["reason"],
                "subject": format!("{} {name}", subject.kind()),
                "message": event["message"],
                "count": event["count"],
            })
        })
    };
    let mut items: Vec<Value> = events.filter_map(describe_event).collect();
    items.sort_by(|a, b| b["time"].as_str().cmp(&a["time"].as_str()));
    items.truncate(MAX_EVENT_COUNT);
    json!({"items": items})
}

/// Describes the hub's events about the template `key` and its binding.
pub(super) async fn load_hub_events(
    reader: &PageReader,
    key: &ObjectKey,
    binding: Option<&ResourceBinding>,
) -> anyhow::Result<Value> {
    let binding_key = binding.map(|binding| {
        api::binding::get_binding_resource(key.namespace())
            .build_key(key.namespace(), &binding.metadata.name)
    });
    let keys = Vec::from_iter([key.clone()].into_iter().chain(binding_key));
    let mut events = Vec::new();
    for subject in &keys {
        let mut query = build_name_query(api::EVENT.into(), subject);
        query.field_selector = query
            .field_selector
            .replacen("metadata.", "involvedObject.", 1);
        events.extend(reader.list_query(&query).await?);
    }
    Ok(describe_events(
        events.iter().map(|event| event.parse_object()),
        &keys,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pod_of_another_workload_is_detected() {
        for (resource, owner_kind, owner_name, expected) in [
            (api::DEPLOYMENT, "ReplicaSet", "web-6b8b", false),
            (api::DEPLOYMENT, "ReplicaSet", "web-canary-6b8b", true),
            (api::DEPLOYMENT, "Job", "web-6b8b", true),
            (api::STATEFUL_SET, "StatefulSet", "web", false),
            (api::STATEFUL_SET, "StatefulSet", "web-read", true),
        ] {
            let owner = json!({"kind": owner_kind, "name": owner_name, "controller": true});
            let labels = json!({TEMPLATE_HASH_LABEL: "6b8b"});
            let pod = json!({"metadata": {"labels": labels, "ownerReferences": [owner]}});
            let workload = resource.build_key("shop", "web");
            assert_eq!(has_other_controller(&pod, &workload), expected, "{owner}");
            assert!(!has_other_controller(&json!({"metadata": {}}), &workload));
        }
    }
}
