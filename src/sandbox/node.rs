//! A simulated node. It replaces the scheduler, the kubelet, a volume provisioner and a load
//! balancer controller, and runs no containers.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::api::condition::truncate_timestamp_to_second;
use crate::api::object::{ObjectExt, ObjectKey, as_items};
use crate::api::{KnownResource, NODE, PERSISTENT_VOLUME, POD, PVC, SERVICE};
use crate::runtime::client::{
    ApiRequest, Client, ListQuery, WatcherEvent, build_object_path, ignore_not_found,
};
use crate::runtime::stderr::print_stderr;

const NODE_NAME: &str = "simulated";
/// If this annotation is `false`, a pod runs but never becomes ready, a Job's pod never completes,
/// and a Service or an Ingress gets no load balancer address.
pub const READY_ANNOTATION: &str = "pennant.dev/simulate-ready";
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

const INGRESS: KnownResource = KnownResource {
    api_version: "networking.k8s.io/v1",
    kind: "Ingress",
    plural: "ingresses",
    namespaced: true,
};

/// Registers the node, then reconciles pods, volumes and load balancers. Never returns.
pub async fn run_simulated_node(client: Client) {
    while let Err(error) = register_node(&client).await {
        print_stderr!("cannot register Node {NODE_NAME}: {error}");
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
    let (sender, events) = mpsc::channel(1024);
    let queries = [POD, PVC, PERSISTENT_VOLUME, SERVICE, INGRESS].map(ListQuery::new);
    let watches = queries.iter().map(|query| {
        client.list_and_watch(
            query,
            |json| query.decode_object(json),
            sender.clone(),
            |event| event,
        )
    });
    tokio::join!(
        futures::future::join_all(watches),
        reconcile_objects(&client, events)
    );
}

async fn register_node(client: &Client) -> Result<(), crate::runtime::client::Error> {
    let labels = json!({"kubernetes.io/hostname": NODE_NAME, "kubernetes.io/os": "linux"});
    let capacity =
        json!({"cpu": "64", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "1000"});
    let ready = json!({
        "type": "Ready",
        "status": "True",
        "reason": "Simulated",
        "message": "this node runs no containers",
    });
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": NODE_NAME, "labels": labels},
        "status": {"capacity": capacity, "allocatable": capacity, "conditions": [ready]},
    });
    let path = build_object_path(NODE, "", NODE_NAME);
    client
        .send_request(ApiRequest::apply(&path, node.to_string()).with_force())
        .await?;
    client
        .send_request(ApiRequest::apply(path + "/status", node.to_string()).with_force())
        .await
        .map(drop)
}

/// Sends at most one request per changed object. The resulting watch event triggers the next.
async fn reconcile_objects(client: &Client, mut events: mpsc::Receiver<WatcherEvent<Value>>) {
    let mut pending_objects = BTreeMap::<ObjectKey, Value>::new();
    loop {
        let mut batch = Vec::new();
        let _ = tokio::time::timeout(RETRY_INTERVAL, events.recv_many(&mut batch, 1024)).await;
        for event in batch {
            match event {
                WatcherEvent::Listed(objects) => pending_objects
                    .extend(objects.into_iter().map(|object| (object.to_key(), object))),
                WatcherEvent::Applied(object) => {
                    _ = pending_objects.insert(object.to_key(), object)
                }
                WatcherEvent::Deleted(object) => _ = pending_objects.remove(&object.to_key()),
                WatcherEvent::Failed(_) => {}
            }
        }
        let reconcile_object = async |(key, object): (ObjectKey, Value)| {
            let request =
                build_next_request(&object, truncate_timestamp_to_second(Timestamp::now()))?;
            let error = ignore_not_found(client.send_request(request).await).err()?;
            // After a conflict, the watch delivers the newer version.
            if error.is_conflict() {
                return None;
            }
            print_stderr!("{key}: {error}");
            // Retrying an invalid request cannot succeed.
            (!error.is_invalid()).then_some((key, object))
        };
        let reconciles: Vec<_> = std::mem::take(&mut pending_objects)
            .into_iter()
            .map(reconcile_object)
            .collect();
        pending_objects = stream::iter(reconciles)
            .buffer_unordered(8)
            .filter_map(std::future::ready)
            .collect()
            .await;
    }
}

/// Builds the next request that a kubelet, scheduler or provisioner would send for `object`.
fn build_next_request(object: &Value, now: Timestamp) -> Option<ApiRequest> {
    let phase = object["status"]["phase"].as_str().unwrap_or_default();
    if object.kind() == POD.kind {
        build_pod_request(object, phase, now)
    } else if object.kind() == PVC.kind {
        (phase == "Pending" && object["spec"]["volumeName"].is_null())
            .then(|| build_volume_request(object))
    } else if object.kind() == SERVICE.kind {
        build_load_balancer_patch(SERVICE, object)
            .filter(|_| object["spec"]["type"] == "LoadBalancer")
    } else if object.kind() == INGRESS.kind {
        build_load_balancer_patch(INGRESS, object)
    } else {
        let is_released =
            phase == "Released" && object["spec"]["csi"]["driver"] == "simulated.pennant.dev";
        is_released.then(|| {
            ApiRequest::delete(
                build_object_path(PERSISTENT_VOLUME, "", object.name()),
                Some(object.get_metadata_field("uid")),
            )
        })
    }
}

fn build_pod_request(pod: &Value, phase: &str, now: Timestamp) -> Option<ApiRequest> {
    let path = build_object_path(POD, pod.namespace(), pod.name());
    let spec = &pod["spec"];
    let is_deleting = pod.is_deleting();
    if spec["nodeName"].is_null() {
        let metadata = json!({"name": pod.name(), "uid": pod.get_metadata_field("uid")});
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": metadata,
            "target": {"name": NODE_NAME},
        });
        return (!is_deleting && spec["schedulingGates"].is_null())
            .then(|| ApiRequest::create(path + "/binding", &binding));
    }
    if spec["nodeName"] != NODE_NAME {
        return None;
    }
    let is_terminated = matches!(phase, "Succeeded" | "Failed");
    if is_deleting && is_terminated {
        let has_grace_period = pod["metadata"]["deletionGracePeriodSeconds"] != 0;
        // A PodDisruptionBudget does not block the eviction of a terminated pod.
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name()},
            "deleteOptions": {
                "gracePeriodSeconds": 0,
                "preconditions": {"uid": pod.get_metadata_field("uid")},
            },
        });
        return has_grace_period.then(|| ApiRequest::create(path + "/eviction", &eviction));
    }
    let is_healthy = pod.get_annotation(READY_ANNOTATION) != Some("false");
    let next_state = match phase {
        _ if is_terminated => return None,
        _ if is_deleting => SimulatedPodState::Failed,
        "Running" if is_healthy && spec["restartPolicy"] != "Always" => {
            SimulatedPodState::Succeeded
        }
        _ if is_healthy => SimulatedPodState::Ready,
        _ => SimulatedPodState::NotReady,
    };
    let is_up_to_date = phase == next_state.get_phase()
        && pod["status"]["containerStatuses"][0]["ready"] == next_state.is_ready();
    let metadata = json!({"resourceVersion": pod.get_metadata_field("resourceVersion")});
    (!is_up_to_date).then(|| {
        ApiRequest::merge_patch(
            path + "/status",
            &json!({"metadata": metadata, "status": build_pod_status(pod, next_state, now)}),
        )
    })
}

#[derive(Clone, Copy, PartialEq)]
enum SimulatedPodState {
    Ready,
    NotReady,
    Succeeded,
    Failed,
}

impl SimulatedPodState {
    fn get_phase(self) -> &'static str {
        match self {
            Self::Ready | Self::NotReady => "Running",
            Self::Succeeded => "Succeeded",
            Self::Failed => "Failed",
        }
    }

    fn is_ready(self) -> bool {
        self == Self::Ready
    }
}

fn build_pod_status(pod: &Value, pod_state: SimulatedPodState, now: Timestamp) -> Value {
    let is_ready = pod_state.is_ready();
    let build_terminated_state = |exit_code: u8, reason: &str| {
        let details = json!({"exitCode": exit_code, "reason": reason, "finishedAt": now});
        json!({"terminated": details})
    };
    let completed_state = build_terminated_state(0, "Completed");
    let container_state = match pod_state {
        SimulatedPodState::Ready | SimulatedPodState::NotReady => {
            json!({"running": {"startedAt": now}})
        }
        SimulatedPodState::Succeeded => completed_state.clone(),
        SimulatedPodState::Failed => build_terminated_state(143, "Error"),
    };
    let build_container_statuses = |field: &str, state: &Value| -> Vec<Value> {
        let build_status = |container: &Value| {
            json!({
                "name": container["name"],
                "image": container["image"],
                "imageID": "",
                "ready": is_ready,
                "restartCount": 0,
                "state": state,
            })
        };
        as_items(&pod["spec"][field])
            .iter()
            .map(build_status)
            .collect()
    };
    let conditions = [
        ("PodScheduled", true),
        ("Initialized", true),
        ("ContainersReady", is_ready),
        ("Ready", is_ready),
    ]
    .map(|(name, is_true)| {
        let status = if is_true { "True" } else { "False" };
        json!({"type": name, "status": status, "lastTransitionTime": now})
    });
    json!({
        "phase": pod_state.get_phase(),
        "podIP": derive_address(pod),
        "startTime": pod["metadata"]["creationTimestamp"],
        "conditions": conditions,
        "initContainerStatuses": build_container_statuses("initContainers", &completed_state),
        "containerStatuses": build_container_statuses("containers", &container_state),
    })
}

/// Derives an address in TEST-NET-1 from the UID, so that no connection reaches a real host.
fn derive_address(object: &Value) -> String {
    let host = u8::from_str_radix(
        object
            .get_metadata_field("uid")
            .get(..2)
            .unwrap_or_default(),
        16,
    )
    .unwrap_or_default();
    format!("192.0.2.{}", host.clamp(1, 254))
}

/// Builds the status patch that assigns a load balancer address, if `object` needs one.
fn build_load_balancer_patch(kind: KnownResource, object: &Value) -> Option<ApiRequest> {
    let has_address = !as_items(&object["status"]["loadBalancer"]["ingress"]).is_empty();
    if has_address || object.get_annotation(READY_ANNOTATION) == Some("false") {
        return None;
    }
    let patch = json!({
        "metadata": {"resourceVersion": object.get_metadata_field("resourceVersion")},
        "status": {"loadBalancer": {"ingress": [{"ip": derive_address(object)}]}},
    });
    Some(ApiRequest::merge_patch(
        build_object_path(kind, object.namespace(), object.name()) + "/status",
        &patch,
    ))
}

/// Creates a PersistentVolume reserved for `pvc`, which kube-controller-manager then binds.
fn build_volume_request(pvc: &Value) -> ApiRequest {
    let name = format!("pvc-{}", pvc.get_metadata_field("uid"));
    let pvc_spec = &pvc["spec"];
    let spec = json!({
        "claimRef": {
            "namespace": pvc.namespace(),
            "name": pvc.name(),
            "uid": pvc.get_metadata_field("uid"),
        },
        "capacity": {"storage": pvc_spec["resources"]["requests"]["storage"]},
        "accessModes": pvc_spec["accessModes"],
        "volumeMode": pvc_spec["volumeMode"],
        "storageClassName": pvc_spec["storageClassName"],
        "csi": {"driver": "simulated.pennant.dev", "volumeHandle": name},
    });
    let volume = json!({
        "apiVersion": "v1",
        "kind": PERSISTENT_VOLUME.kind,
        "metadata": {"name": name},
        "spec": spec,
    });
    ApiRequest::create(
        crate::runtime::client::ServedResource::from(PERSISTENT_VOLUME).build_collection_path(""),
        &volume,
    )
}
