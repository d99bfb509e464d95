//! The replica counts and resource requests of the built-in workload kinds.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{InterpreterError, NodeClaim, get_group_and_kind, list_operator_pod_sets};
use crate::api::object::ObjectExt;
use crate::api::quantity::Quantity;
use crate::api::{FieldError, decode_field};

/// Quantities by resource name.
pub(crate) type ResourceList = BTreeMap<String, Quantity>;

/// The scheduling requirements of an object whose replicas can be divided among clusters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WorkloadRequirements {
    /// The desired replica count.
    pub replicas: i64,
    /// The requests of one replica, by resource name.
    pub(crate) requests: BTreeMap<String, Quantity>,
    /// The nodes on which a replica may run.
    pub(crate) node_claim: NodeClaim,
    /// If not empty, a replica is a whole set of these, and `requests` is their sum.
    pub(crate) components: Vec<Self>,
}

impl WorkloadRequirements {
    fn from_pod(replicas: i64, pod: &Value, resources: &PodResources) -> Self {
        Self {
            replicas,
            requests: resources.compute_requests(),
            node_claim: NodeClaim::from_pod(pod),
            components: Vec::new(),
        }
    }

    /// One replica that consists of `components`.
    pub(crate) fn from_components(components: Vec<Self>) -> Self {
        let mut requests = ResourceList::new();
        for component in &components {
            let total = component
                .requests
                .iter()
                .map(|(name, request)| (name.clone(), request.multiply(component.replicas)));
            add_resources(&mut requests, &total.collect());
        }
        Self {
            replicas: 1,
            requests,
            node_claim: NodeClaim::default(),
            components,
        }
    }
}

/// The requests and the limits of one pod of `object`, if it has a pod spec where such kinds do.
pub(crate) fn compute_pod_resources(object: &Value) -> Option<[ResourceList; 2]> {
    let spec = object.pointer(get_pod_spec_path(object).unwrap_or("/spec/template/spec"))?;
    let mut pod = PodResources::deserialize(spec)
        .ok()
        .filter(|pod| !pod.containers.is_empty())?;
    let requests = pod.compute_requests();
    for container in pod.containers.iter_mut().chain(&mut pod.init_containers) {
        container.resources.requests.clear();
    }
    pod.resources.requests = std::mem::take(&mut pod.resources.limits);
    Some([requests, pod.compute_requests()])
}

pub(crate) fn add_resources(sum: &mut ResourceList, addend: &ResourceList) {
    combine_resources(sum, addend, |a, b| a + b);
}

fn combine_resources(
    accumulator: &mut ResourceList,
    other: &ResourceList,
    operation: fn(Quantity, Quantity) -> Quantity,
) {
    for (name, quantity) in other {
        let entry = accumulator.entry(name.clone()).or_default();
        *entry = operation(*entry, *quantity);
    }
}

/// The fields of a pod spec that determine its resource requests.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodResources {
    pub(crate) node_name: String,
    containers: Vec<ContainerResources>,
    init_containers: Vec<ContainerResources>,
    resources: ResourceRequirements,
    overhead: ResourceList,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerResources {
    resources: ResourceRequirements,
    restart_policy: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResourceRequirements {
    requests: ResourceList,
    limits: ResourceList,
}

impl ContainerResources {
    /// The container's requests. A missing request defaults to the limit.
    fn compute_requests(&self) -> ResourceList {
        let ResourceRequirements { requests, limits } = &self.resources;
        limits
            .iter()
            .chain(requests)
            .map(|(name, quantity)| (name.clone(), *quantity))
            .collect()
    }
}

impl PodResources {
    /// Decodes the `spec` of a pod or a pod template. `path` prefixes the field path in errors.
    pub(super) fn from_pod(pod: &Value, path: &str) -> Result<Self, InterpreterError> {
        let decoded = decode_field(pod, "spec").map(|(spec, _)| spec);
        decoded.map_err(|error| {
            FieldError::new(format!("{path}{}", error.field), error.message).into()
        })
    }

    /// The effective requests, as kube-scheduler computes them: the sum over containers and
    /// sidecars, or the peak of the init phase if that is larger.
    pub(crate) fn compute_requests(&self) -> ResourceList {
        let mut total = ResourceList::new();
        let mut peak = ResourceList::new();
        for container in &self.init_containers {
            let mut init_requests = container.compute_requests();
            // Only this container's resources can raise the peak, which keeps the loop linear.
            for (name, quantity) in &mut init_requests {
                if let Some(sidecar_quantity) = total.get(name) {
                    *quantity = *quantity + *sidecar_quantity;
                }
            }
            combine_resources(&mut peak, &init_requests, Quantity::max);
            if container.restart_policy == "Always" {
                total.extend(init_requests);
            }
        }
        for container in &self.containers {
            add_resources(&mut total, &container.compute_requests());
        }
        combine_resources(&mut total, &peak, Quantity::max);
        total.extend(self.resources.requests.clone());
        add_resources(&mut total, &self.overhead);
        total
    }
}

/// The field of `spec` that contains the number of concurrent pods.
pub(super) fn get_replica_field(object: &Value) -> Option<&'static str> {
    match get_group_and_kind(object) {
        ("apps", "Deployment" | "StatefulSet" | "ReplicaSet") | ("", "ReplicationController") => {
            Some("replicas")
        }
        ("batch", "Job") => Some("parallelism"),
        _ => None,
    }
}

/// Returns `value` if it is an integer from 0 to `i32::MAX`.
pub(super) fn parse_replica_count(value: &Value) -> Option<i64> {
    value
        .as_i64()
        .filter(|count| (0..=i64::from(i32::MAX)).contains(count))
}

/// Reads the replica count at `path`, a slash-separated path below `spec`.
fn read_replica_count(object: &Value, path: &str) -> Result<Option<i64>, InterpreterError> {
    let value = path
        .split('/')
        .fold(&object["spec"], |parent, name| &parent[name]);
    let build_error = || {
        FieldError::new(
            format!("spec.{}", path.replace('/', ".")),
            "must be a non-negative integer",
        )
        .into()
    };
    (!value.is_null())
        .then(|| parse_replica_count(value).ok_or_else(build_error))
        .transpose()
}

pub(super) fn get_builtin_workload(
    object: &Value,
) -> Result<Option<WorkloadRequirements>, InterpreterError> {
    if object.is_group_kind("", "Pod") {
        return Ok(Some(WorkloadRequirements::from_pod(
            1,
            object,
            &PodResources::from_pod(object, "")?,
        )));
    }
    let Some(field) = get_replica_field(object) else {
        return Ok(None);
    };
    let mut replicas = read_replica_count(object, field)?.unwrap_or(1);
    if object.is_group_kind("batch", "Job") {
        replicas = replicas.min(read_replica_count(object, "completions")?.unwrap_or(replicas));
    }
    let pod = &object["spec"]["template"];
    let resources = PodResources::from_pod(pod, "spec.template.")?;
    Ok(Some(WorkloadRequirements::from_pod(
        replicas, pod, &resources,
    )))
}

pub(super) fn revise_replicas(mut object: Value, replicas: i64) -> Result<Value, InterpreterError> {
    let Some(field) = get_replica_field(&object) else {
        return if object.is_group_kind("", "Pod") {
            Ok(object)
        } else {
            Err(InterpreterError::MissingReviseHook(
                object.kind().to_owned(),
            ))
        };
    };
    let spec = object.get_mut("spec").and_then(Value::as_object_mut);
    let spec = spec.ok_or_else(|| FieldError::new("spec", "must be a map"))?;
    spec.insert(field.to_owned(), replicas.into());
    Ok(object)
}

/// Whether `object` is a Job or a CronJob with `completionMode: Indexed`.
pub(crate) fn is_indexed_job(object: &Value) -> bool {
    let job = match get_group_and_kind(object) {
        ("batch", "Job") => object,
        ("batch", "CronJob") => &object["spec"]["jobTemplate"],
        _ => return false,
    };
    job["spec"]["completionMode"] == "Indexed"
}

/// The workload of a custom resource whose scale subresource has its replica count at `pointer`.
/// `None` if the count is absent.
pub(super) fn get_scaled_workload(
    object: &Value,
    pointer: &str,
) -> Result<Option<WorkloadRequirements>, InterpreterError> {
    let replicas = read_replica_count(object, pointer.trim_start_matches("/spec/"))?;
    // `spec.template` is a pod template only by convention, so decode errors are ignored.
    let operator_pod_sets = list_operator_pod_sets(object);
    let pod = (operator_pod_sets.first()).map_or(&object["spec"]["template"], |set| &set.pod);
    let resources = PodResources::from_pod(pod, "").unwrap_or_default();
    Ok(replicas.map(|replicas| WorkloadRequirements::from_pod(replicas, pod, &resources)))
}

/// Writes `count` at `pointer` in `object`, and creates missing parent maps.
pub(super) fn set_replica_count(
    object: &mut Value,
    pointer: &str,
    count: i64,
) -> Result<(), InterpreterError> {
    let field = pointer.split('/').skip(1).try_fold(object, |parent, name| {
        (parent.is_object() || parent.is_null()).then(|| &mut parent[name])
    });
    *field.ok_or_else(|| {
        FieldError::new(
            pointer.trim_start_matches('/').replace('/', "."),
            "has a parent field that is not a map",
        )
    })? = count.into();
    Ok(())
}

/// The JSON Pointer of the pod spec in `object`. As in Karmada, the API group is ignored.
pub(crate) fn get_pod_spec_path(object: &Value) -> Option<&'static str> {
    match object.kind() {
        "Pod" => Some("/spec"),
        "Deployment" | "ReplicaSet" | "DaemonSet" | "StatefulSet" | "Job" => {
            Some("/spec/template/spec")
        }
        "CronJob" => Some("/spec/jobTemplate/spec/template/spec"),
        _ => None,
    }
}
