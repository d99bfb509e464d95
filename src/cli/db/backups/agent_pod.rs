//! A temporary pod with a database's agent, which reads the storage while no database pod runs.

use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::{Value, json};

use super::has_running_agent;
use crate::api;
use crate::api::object::{ObjectExt, as_items, escape_control_chars};
use crate::database::render::AGENT_CONTAINER;
use crate::database::render::labels::{COMPONENT, INSTANCE};
use crate::runtime::client::{ApiRequest, Client, ListQuery, ServedResource, build_object_path};
use crate::runtime::poll::poll_until_none;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

const START_TIMEOUT: Duration = Duration::from_mins(3);
/// The pod exits after this long if the command is interrupted before it deletes the pod.
const POD_LIFETIME: Duration = Duration::from_mins(10);

/// Returns a pod with only the agent container of `stateful_set`, or `None` if it has none. The pod
/// mounts no PVC, and lacks the labels that Services select.
fn build_agent_pod(stateful_set: &Value) -> Option<Value> {
    let mut spec = stateful_set["spec"]["template"]["spec"].clone();
    let mut containers = as_items(&spec["containers"]).iter();
    let mut container = containers
        .find(|container| container["name"] == AGENT_CONTAINER)?
        .clone();
    container["command"] = json!(["sleep", POD_LIFETIME.as_secs().to_string()]);
    let claim_templates = as_items(&stateful_set["spec"]["volumeClaimTemplates"]);
    let volumes: Vec<_> = as_items(&spec["volumes"])
        .iter()
        .filter(|volume| volume["persistentVolumeClaim"].is_null())
        .filter(|volume| {
            claim_templates
                .iter()
                .all(|claim| volume["name"] != claim.name())
        })
        .cloned()
        .collect();
    container["volumeMounts"] = as_items(&container["volumeMounts"])
        .iter()
        .filter(|mount| volumes.iter().any(|volume| volume["name"] == mount["name"]))
        .cloned()
        .collect();
    // A `resourceFieldRef` would name a container that this pod lacks.
    container["env"] = as_items(&container["env"])
        .iter()
        .filter(|variable| variable["valueFrom"]["resourceFieldRef"].is_null())
        .cloned()
        .collect();
    let overrides = json!({
        "containers": [container],
        "volumes": volumes,
        "initContainers": null,
        "affinity": {"podAffinity": null, "podAntiAffinity": null},
        "topologySpreadConstraints": null,
        "automountServiceAccountToken": false,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
    });
    json_patch::merge(&mut spec, &overrides);
    let owner = json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "name": stateful_set.name(),
        "uid": stateful_set["metadata"]["uid"],
    });
    let metadata = json!({
        "generateName": format!("{}-agent-", stateful_set.name()),
        "labels": {INSTANCE: stateful_set.get_label(INSTANCE)},
        "ownerReferences": [owner],
    });
    Some(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

/// Returns the reason why `pod` has not started.
fn describe_pending_pod(pod: &Value) -> &str {
    let status = &pod["status"];
    let conditions = as_items(&status["conditions"]).iter();
    std::iter::once(&status["containerStatuses"][0]["state"]["waiting"]["reason"])
        .chain(conditions.map(|condition| &condition["message"]))
        .find_map(Value::as_str)
        .unwrap_or("it is pending")
}

async fn wait_for_agent(member: &Client, path: &str) -> anyhow::Result<()> {
    let _progress = Progress::start_spinner("Starting a pod that reads the storage");
    let pending = poll_until_none(START_TIMEOUT, async || {
        let pod = member.get_object(path).await?;
        let pod = pod.context("the temporary agent pod was deleted")?;
        anyhow::Ok((!has_running_agent(&pod)).then_some(pod))
    });
    match pending.await? {
        None => Ok(()),
        Some(pod) => bail!(
            "pod {} did not start within {START_TIMEOUT:?}: {}",
            pod.name(),
            escape_control_chars(describe_pending_pod(&pod))
        ),
    }
}

/// Calls `action` with a new pod that has the agent of `database`, and then deletes the pod.
pub(super) async fn run_in_temporary_pod<T>(
    member: &Client,
    database: &Value,
    action: impl AsyncFnOnce(&Value) -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let namespace = database.namespace();
    let query = ListQuery {
        namespace: namespace.to_owned(),
        label_selector: format!("{INSTANCE}={},{COMPONENT}", database.name()),
        ..ListQuery::new(api::STATEFUL_SET)
    };
    let stateful_sets = member.list_objects(&query).await;
    let pod = stateful_sets
        .context("cannot list StatefulSets")?
        .iter()
        .find_map(build_agent_pod)
        .context("the member has no StatefulSet with an agent: see `pennant db status`")?;
    let path = ServedResource::from(api::POD).build_collection_path(namespace);
    let pod: Value = member
        .request_json(ApiRequest::create(path, &pod))
        .await
        .context("no pod has a running agent, and a temporary one cannot be created")?;
    let path = build_object_path(api::POD, namespace, pod.name());
    let result = match wait_for_agent(member, &path).await {
        Ok(()) => action(&pod).await,
        Err(error) => Err(error),
    };
    if let Err(error) = member
        .request_json::<Value>(ApiRequest::delete(path, None))
        .await
    {
        print_stderr!("cannot delete pod {}: {error}", pod.name());
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn build_agent_pod_omits_pvcs_other_containers_and_service_labels() {
        let labels = json!({INSTANCE: "orders", COMPONENT: "postgresql"});
        let agent = json!({"name": "agent", "volumeMounts": [{"name": "data"}, {"name": "s3"}]});
        let pod_spec = json!({
            "initContainers": [{"name": "restore"}],
            "containers": [{"name": "postgresql"}, agent],
            "volumes": [{"name": "data", "emptyDir": {}}, {"name": "s3", "secret": {}}],
            "affinity": {"nodeAffinity": {}, "podAntiAffinity": {}},
        });
        let mut stateful_set = json!({
            "metadata": {"name": "orders-postgresql", "labels": labels},
            "spec": {
                "template": {"metadata": {"labels": labels}, "spec": pod_spec},
                "volumeClaimTemplates": [{"metadata": {"name": "data"}}],
            },
        });
        let pod = build_agent_pod(&stateful_set).unwrap();
        assert_eq!(pod["metadata"]["labels"], json!({INSTANCE: "orders"}));
        let container = json!({
            "name": "agent", "command": ["sleep", "600"], "env": [],
            "volumeMounts": [{"name": "s3"}],
        });
        assert_eq!(pod["spec"]["containers"], json!([container]));
        assert_eq!(
            pod["spec"]["volumes"],
            json!([{"name": "s3", "secret": {}}])
        );
        assert_eq!(pod["spec"]["affinity"], json!({"nodeAffinity": {}}));
        assert!(pod["spec"]["initContainers"].is_null());

        stateful_set["spec"]["template"]["spec"]["containers"] = json!([{"name": "postgresql"}]);
        assert_eq!(build_agent_pod(&stateful_set), None);
    }
}
