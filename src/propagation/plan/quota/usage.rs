//! What one member object counts toward a quota.

use std::sync::Arc;

use serde_json::Value;

use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, as_items, get_api_group};
use crate::api::quantity::Quantity;
use crate::manifest::get_resource_names;
use crate::propagation::interpreter::{
    InterpreterError, InterpreterHook, InterpreterRegistry, NodeClaim, ResourceList,
    compute_pod_resources, list_operator_pod_sets,
};

/// As in a ResourceQuota, a limit on one of these keys requires each pod to set it.
pub(super) const REQUIRED_KEYS: [&str; 4] = [
    "requests.cpu",
    "requests.memory",
    "limits.cpu",
    "limits.memory",
];
/// Starts the usage key that counts the pods without one of `REQUIRED_KEYS`.
pub(super) const UNSET_PREFIX: &str = "unset.";

/// Adds a copy of `object` on each of `clusters` to `total`, under normalized quota keys.
pub(super) fn add_object_usage(
    total: &mut ResourceList,
    interpreters: &InterpreterRegistry,
    object: &Value,
    clusters: &[Arc<Cluster>],
) -> Result<(), InterpreterError> {
    let has_hook = |hook| {
        (interpreters.find_customization_name(object.api_version(), object.kind(), hook)).is_some()
    };
    let copy_count = clusters.len() as i64;
    let pod_sets = list_operator_pod_sets(object);
    let mut add_copies = |object: &Value, count: i64| {
        let key = format_count_key(interpreters, object, clusters);
        let entry = total.entry(key).or_default();
        *entry = *entry + Quantity::from(count);
    };
    if !object.is_group_kind("", "Pod") {
        add_copies(object, copy_count);
    }
    if pod_sets.is_empty()
        || has_hook(InterpreterHook::GetReplicas)
        || has_hook(InterpreterHook::GetComponents)
    {
        let copy_count = match object.is_group_kind("apps", "DaemonSet") {
            true => count_daemon_pods(object, clusters),
            false => copy_count,
        };
        return add_resource_usage(total, interpreters, object, copy_count);
    }
    for set in &pod_sets {
        for claim in &set.claims {
            add_copies(claim, copy_count * set.pod_count);
        }
    }
    for set in &pod_sets {
        for object in set.claims.iter().chain([&set.pod]) {
            add_resource_usage(total, interpreters, object, copy_count * set.pod_count)?;
        }
    }
    Ok(())
}

/// The nodes of `clusters` on which `daemon_set` can run. A node that is in no pool, such as a
/// cordoned one, counts. A cluster that reports no nodes counts as one.
fn count_daemon_pods(daemon_set: &Value, clusters: &[Arc<Cluster>]) -> i64 {
    let claim = NodeClaim::from_daemon_pod(&daemon_set["spec"]["template"]);
    let count_nodes = |cluster: &Arc<Cluster>| {
        let status = &cluster.status;
        let pools = (status.resource_summary.iter()).flat_map(|summary| &summary.node_pools);
        let excluded_count: i32 = (pools.flat_map(|pools| pools.iter()))
            .filter(|pool| !claim.matches_pool(pool))
            .flat_map(|pool| &pool.node_counts)
            .sum();
        (status.node_summary.as_ref()).map_or(1, |nodes| nodes.total_num - excluded_count)
    };
    clusters.iter().map(count_nodes).map(i64::from).sum()
}

/// Adds the pods, storage and ports of `copy_count` copies of `object` to `total`.
fn add_resource_usage(
    total: &mut ResourceList,
    interpreters: &InterpreterRegistry,
    object: &Value,
    copy_count: i64,
) -> Result<(), InterpreterError> {
    let mut add_usage = |key: String, amount: Quantity, count: i64| {
        let entry = total.entry(key).or_default();
        *entry = *entry + amount.multiply(count).multiply(copy_count);
    };
    let one = Quantity::from(1);
    let spec = &object["spec"];
    let pod_resources = compute_pod_resources(object);
    let components = interpreters.get_components(object)?;
    let pod_sets: Vec<(i64, ResourceList)> = match interpreters.get_workload(object)? {
        _ if !components.is_empty() => components
            .into_iter()
            .map(|component| (component.replicas, component.requests))
            .collect(),
        Some(workload) => vec![(workload.replicas, workload.requests)],
        // One node of a DaemonSet, or one Job of a CronJob.
        None => {
            let parallelism = spec["jobTemplate"]["spec"]["parallelism"]
                .as_i64()
                .unwrap_or(1)
                .max(0);
            pod_resources
                .iter()
                .map(|[requests, _]| (parallelism, requests.clone()))
                .collect()
        }
    };
    let pod_count = pod_sets.iter().map(|(replicas, _)| replicas).sum();
    add_usage("count/pods".into(), one, pod_count);
    let requests = pod_sets.into_iter().map(|set| ("requests.", set));
    let limits = pod_resources.map(|[_, limits]| ("limits.", (pod_count, limits)));
    for (prefix, (replicas, amounts)) in requests.chain(limits) {
        for key in REQUIRED_KEYS {
            if key
                .strip_prefix(prefix)
                .is_some_and(|name| !amounts.contains_key(name))
            {
                add_usage(format!("{UNSET_PREFIX}{key}"), one, replicas);
            }
        }
        for (name, amount) in amounts {
            add_usage(format!("{prefix}{name}"), amount, replicas);
        }
    }

    let own_claim = object
        .is_group_kind("", "PersistentVolumeClaim")
        .then_some((object, 1));
    let pod_specs = [
        spec,
        &spec["template"]["spec"],
        &spec["jobTemplate"]["spec"]["template"]["spec"],
    ];
    let ephemeral_claims = pod_specs
        .into_iter()
        .flat_map(|pod_spec| as_items(&pod_spec["volumes"]))
        .filter_map(|volume| volume["ephemeral"].get("volumeClaimTemplate"));
    let pod_claims: Vec<_> = as_items(&spec["volumeClaimTemplates"])
        .iter()
        .chain(ephemeral_claims)
        .map(|claim| (claim, pod_count))
        .collect();
    if own_claim.is_none() {
        add_usage(
            "count/persistentvolumeclaims".into(),
            one,
            pod_count * pod_claims.len() as i64,
        );
    }
    for (claim, count) in pod_claims.into_iter().chain(own_claim) {
        let size = Quantity::from_json(&claim["spec"]["resources"]["requests"]["storage"])
            .unwrap_or_default()
            .max(Quantity::default());
        add_usage("requests.storage".into(), size, count);
        if let Some(class) = claim["spec"]["storageClassName"].as_str() {
            add_usage(
                format!("{class}.storageclass.storage.k8s.io/requests.storage"),
                size,
                count,
            );
            add_usage(
                format!("{class}.storageclass.storage.k8s.io/persistentvolumeclaims"),
                one,
                count,
            );
        }
    }

    if object.is_group_kind("", "Service") {
        let is_load_balancer = spec["type"] == "LoadBalancer";
        add_usage(
            "services.loadbalancers".into(),
            one,
            is_load_balancer.into(),
        );
        if spec["type"] == "NodePort"
            || (is_load_balancer && spec["allocateLoadBalancerNodePorts"] != false)
        {
            add_usage(
                "services.nodeports".into(),
                one,
                as_items(&spec["ports"]).len() as i64,
            );
        }
    }
    Ok(())
}

/// The plural comes from the hub's CRD, the built-in kinds or a member's discovery. Only a kind that
/// none of them has gets the plural that Kubernetes' code generators would derive.
fn format_count_key(
    interpreters: &InterpreterRegistry,
    object: &Value,
    clusters: &[Arc<Cluster>],
) -> String {
    let (api_version, kind) = (object.api_version(), object.kind());
    let find_served_plural = || {
        (clusters.iter())
            .flat_map(|cluster| cluster.status.api_enablements.iter())
            .filter(|api| api.group_version == api_version)
            .flat_map(|api| &api.resources)
            .find(|resource| resource.kind == kind)
            .map(|resource| resource.name.as_str())
    };
    let plural = (interpreters.get_crd_plural(object))
        .or_else(|| get_resource_names(api_version, kind).first().copied())
        .or_else(find_served_plural)
        .map_or_else(|| derive_plural(kind), str::to_owned);
    match get_api_group(api_version) {
        "" => format!("count/{plural}"),
        group => format!("count/{plural}.{group}"),
    }
}

fn derive_plural(kind: &str) -> String {
    let singular = kind.to_lowercase();
    let has_suffix = |suffix: &&str| singular.ends_with(suffix);
    match singular.strip_suffix('y') {
        Some(stem) if !stem.ends_with(['a', 'e', 'o', 'u']) => format!("{stem}ies"),
        _ if ["s", "x", "ch", "sh"].iter().any(has_suffix) => format!("{singular}es"),
        _ => format!("{singular}s"),
    }
}
