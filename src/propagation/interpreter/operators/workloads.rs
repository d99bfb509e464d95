//! The pods and PVCs that an operator creates for an object that has no pod template.

use serde_json::{Value, json};

use super::{CLOUD_NATIVE_PG, KUBEBLOCKS, PROMETHEUS};
use crate::api::object::as_items;
use crate::propagation::interpreter::get_group_and_kind;

/// Pods with equal resources.
pub(crate) struct OperatorPodSet {
    pub(crate) pod_count: i64,
    /// A Pod with the resources and the node constraints of each.
    pub(crate) pod: Value,
    /// The PVCs of each pod.
    pub(crate) claims: Vec<Value>,
}

impl OperatorPodSet {
    fn new(pod_count: i64, pod_spec: Value, claim_specs: impl Iterator<Item = Value>) -> Self {
        let build_object =
            |kind: &str, spec| json!({"apiVersion": "v1", "kind": kind, "spec": spec});
        Self {
            pod_count: pod_count.clamp(0, i32::MAX.into()),
            pod: build_object("Pod", remove_nulls(pod_spec)),
            claims: (claim_specs.filter(Value::is_object))
                .map(|spec| build_object("PersistentVolumeClaim", spec))
                .collect(),
        }
    }
}

fn remove_nulls(mut map: Value) -> Value {
    if let Value::Object(fields) = &mut map {
        fields.retain(|_, value| !value.is_null());
    }
    map
}

fn read_count(value: &Value) -> i64 {
    value.as_i64().unwrap_or(1).clamp(0, i32::MAX.into())
}

fn build_container(resources: &Value) -> Value {
    remove_nulls(json!({"resources": resources}))
}

/// Empty unless `object` has a kind with a built-in rule. Sidecars that the operator adds by its
/// own settings are not included.
pub(crate) fn list_operator_pod_sets(object: &Value) -> Vec<OperatorPodSet> {
    let spec = &object["spec"];
    match get_group_and_kind(object) {
        (CLOUD_NATIVE_PG, "Cluster") => vec![read_postgresql_pods(spec)],
        (PROMETHEUS, "Prometheus" | "PrometheusAgent" | "Alertmanager" | "ThanosRuler") => {
            vec![read_prometheus_pods(spec)]
        }
        (KUBEBLOCKS, "Cluster") => {
            let components = as_items(&spec["componentSpecs"]).iter();
            let shardings = as_items(&spec["shardings"]).iter();
            (components.map(|component| (component, 1)))
                .chain(shardings.map(|item| (&item["template"], read_count(&item["shards"]))))
                .flat_map(|(component, shard_count)| read_component_pods(component, shard_count))
                .collect()
        }
        _ => Vec::new(),
    }
}

fn read_postgresql_pods(spec: &Value) -> OperatorPodSet {
    let build_claim_spec = |storage: &Value| {
        let template = &storage["pvcTemplate"];
        let size = (storage.get("size")).unwrap_or(&template["resources"]["requests"]["storage"]);
        let class = (storage.get("storageClass")).unwrap_or(&template["storageClassName"]);
        json!({"storageClassName": class, "resources": {"requests": {"storage": size}}})
    };
    let tablespaces = as_items(&spec["tablespaces"]).iter();
    let storages = (tablespaces.map(|tablespace| &tablespace["storage"]))
        .chain([&spec["storage"], &spec["walStorage"]])
        .filter(|storage| storage.is_object());
    let affinity = &spec["affinity"];
    let pod_spec = json!({
        "containers": [build_container(&spec["resources"])],
        "nodeSelector": affinity["nodeSelector"],
        "tolerations": affinity["tolerations"],
        "affinity": {"nodeAffinity": affinity["nodeAffinity"]},
    });
    let pod_count = read_count(&spec["instances"]);
    OperatorPodSet::new(pod_count, pod_spec, storages.map(build_claim_spec))
}

fn read_prometheus_pods(spec: &Value) -> OperatorPodSet {
    let containers: Vec<_> = (as_items(&spec["containers"]).iter().chain([spec]))
        .map(|container| build_container(&container["resources"]))
        .collect();
    let pod_spec = json!({
        "containers": containers,
        "nodeSelector": spec["nodeSelector"],
        "tolerations": spec["tolerations"],
        "affinity": spec["affinity"],
    });
    let pod_count = read_count(&spec["replicas"]) * read_count(&spec["shards"]);
    let claim_spec = spec["storage"]["volumeClaimTemplate"]["spec"].clone();
    OperatorPodSet::new(pod_count, pod_spec, std::iter::once(claim_spec))
}

/// An item of `instances` takes some of the component's replicas, and can replace its resources.
fn read_component_pods(component: &Value, shard_count: i64) -> Vec<OperatorPodSet> {
    let build_pod_set = |source: &Value, replicas: i64| {
        let get_field = |name: &str| source.get(name).unwrap_or(&component[name]);
        let pod_spec = json!({"containers": [build_container(get_field("resources"))]});
        let claim_specs = as_items(get_field("volumeClaimTemplates")).iter();
        let claim_specs = claim_specs.map(|template| template["spec"].clone());
        OperatorPodSet::new(replicas * shard_count, pod_spec, claim_specs)
    };
    let mut remaining_replicas = read_count(&component["replicas"]);
    let mut pod_sets = Vec::new();
    for instance in as_items(&component["instances"]) {
        let replicas = read_count(&instance["replicas"]).min(remaining_replicas);
        remaining_replicas -= replicas;
        pod_sets.push(build_pod_set(instance, replicas));
    }
    pod_sets.push(build_pod_set(component, remaining_replicas));
    pod_sets
}
