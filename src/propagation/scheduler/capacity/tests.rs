use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::*;
use crate::api::object::ObjectExt;
use crate::manifest::parse_yaml;
use crate::propagation::interpreter::InterpreterRegistry;

fn build_node(name: &str, labels: Value, spec: Value) -> NodeRecord {
    let status = json!({"allocatable": {"cpu": "4", "pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]});
    NodeRecord::from_json(
        &json!({"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status})
            .to_string(),
    )
    .unwrap()
}

fn add_pod(
    inventory: &mut CapacityInventory,
    interner: &mut RequestInterner,
    (name, node): (&str, &str),
    cpu: &str,
) {
    let spec = json!({"nodeName": node, "containers": [{"resources": {"requests": {"cpu": cpu}}}]});
    inventory.insert_pod(
        interner
            .decode_pod(&json!({"metadata": {"name": name}, "spec": spec}).to_string())
            .unwrap(),
    );
}

fn build_cluster(inventory: &CapacityInventory) -> Cluster {
    let status = json!({"resourceSummary": inventory.compute_summaries().1});
    Cluster::from_object(&json!({"metadata": {"name": "eu"}, "status": status})).unwrap()
}

fn parse_workload(cpu: &str, pod_fields: &str) -> WorkloadRequirements {
    let pod = format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{labels: {{app: a}}}}, \
         spec: {{containers: [{{resources: {{requests: {{cpu: {cpu}}}}}}}], {pod_fields}}}}}"
    );
    InterpreterRegistry::default()
        .get_workload(&parse_yaml(&pod).unwrap())
        .unwrap()
        .unwrap()
}

#[test]
fn estimate_counts_selectors_taints_fragmentation_and_reservations() {
    let (mut inventory, mut interner) = (CapacityInventory::default(), RequestInterner::default());
    inventory.replace_nodes(vec![
        build_node("a", json!({"disk": "ssd", "cores": "4"}), json!({})),
        build_node("b", json!({}), json!({})),
        build_node(
            "gpu",
            json!({}),
            json!({"taints": [{"key": "gpu", "effect": "NoSchedule"}]}),
        ),
        build_node("cordoned", json!({}), json!({"unschedulable": true})),
    ]);
    for node in ["a", "b", "cordoned"] {
        add_pod(&mut inventory, &mut interner, (node, node), "2500m");
    }
    let cluster = build_cluster(&inventory);
    let estimate = |workload: &WorkloadRequirements, current, ledger: &ReservationLedger| {
        CapacityEstimator::new(workload)
            .estimate_replicas(&cluster, current, ledger)
            .unwrap()
    };
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let affinity = format!(
        "affinity: {{nodeAffinity: {{{required}: {{nodeSelectorTerms: [{{matchExpressions: [{{key: cores, operator: Gt, values: ['2']}}]}}]}}}}}}"
    );
    let spread = format!(
        "affinity: {{podAntiAffinity: {{{required}: [{{topologyKey: kubernetes.io/hostname, labelSelector: {{matchLabels: {{app: a}}}}}}]}}}}"
    );
    let mut ledger = ReservationLedger::default();
    for (cpu, pod_fields, current, expected) in [
        ("100m", "", 0, 30),
        ("1", "", 0, 2),
        ("2", "", 0, 0),
        ("2", "tolerations: [{key: gpu, operator: Exists}]", 0, 2),
        ("500m", "nodeSelector: {disk: ssd}", 0, 3),
        ("500m", "nodeSelector: {disk: nvme}", 0, 0),
        ("500m", &affinity, 0, 3),
        ("100m", &spread, 1, 1),
    ] {
        assert_eq!(
            estimate(&parse_workload(cpu, pod_fields), current, &ledger),
            expected,
            "{cpu} {pod_fields}"
        );
    }

    let workload = parse_workload("500m", "nodeSelector: {disk: ssd}");
    let scheduled_at = Timestamp::UNIX_EPOCH;
    let added_replicas = vec![("eu".to_owned(), 2)];
    let template = json!({}).to_key();
    ledger.add_reservation(Arc::new(CapacityReservation {
        template,
        workload: workload.clone(),
        added_replicas,
        scheduled_at,
    }));
    assert_eq!(estimate(&workload, 0, &ledger), 1);
    ledger.remove_expired(scheduled_at + SignedDuration::from_mins(1));
    assert_eq!(estimate(&workload, 0, &ledger), 3);
}

fn build_reservation(workload: &WorkloadRequirements, replicas: i64) -> Arc<CapacityReservation> {
    Arc::new(CapacityReservation {
        template: json!({}).to_key(),
        workload: workload.clone(),
        added_replicas: vec![("eu".to_owned(), replicas)],
        scheduled_at: Timestamp::UNIX_EPOCH,
    })
}

#[test]
fn reservations_fragment_nodes_as_pods_do() {
    let mut random = fastrand::Rng::with_seed(19);
    for _ in 0..50 {
        let mut inventory = CapacityInventory::default();
        let mut free_cores = vec![4; random.usize(1..200)];
        for index in 0..free_cores.len() {
            inventory.insert_node(build_node(&index.to_string(), json!({}), json!({})));
        }
        let cluster = build_cluster(&inventory);
        let mut ledger = ReservationLedger::default();
        let estimate = |cores: i64, ledger: &ReservationLedger| {
            let workload = parse_workload(&cores.to_string(), "");
            CapacityEstimator::new(&workload).estimate_replicas(&cluster, 0, ledger)
        };
        // Requests of 1 core come last, so that ties between nodes have one outcome.
        for cores in [random.i64(2..=4), 1, 1] {
            let replicas = random.i64(0..=estimate(cores, &ledger).unwrap());
            let workload = parse_workload(&cores.to_string(), "");
            ledger.add_reservation(build_reservation(&workload, replicas));
            for _ in 0..replicas {
                *free_cores.iter_mut().max().unwrap() -= cores;
            }
            for request in 1..=4 {
                let expected = free_cores.iter().map(|free| free / request).sum();
                assert_eq!(estimate(request, &ledger), Some(expected), "{free_cores:?}");
            }
        }
        ledger.cancel_reservation(&build_reservation(&parse_workload("1", ""), 0));
        ledger.remove_expired(Timestamp::UNIX_EPOCH + SignedDuration::from_secs(15));
        assert_eq!(estimate(4, &ledger), Some(free_cores.len() as i64));
    }
}

#[test]
fn large_member_has_bounded_summary_and_small_pod_records() {
    let (mut inventory, mut interner) = (CapacityInventory::default(), RequestInterner::default());
    for index in 0..1000 {
        let name = index.to_string();
        inventory.insert_node(build_node(
            &name,
            json!({"instance": name, "zone": (index % 3).to_string()}),
            json!({}),
        ));
        add_pod(
            &mut inventory,
            &mut interner,
            (&name, &name),
            &format!("{index}m"),
        );
    }
    assert!(inventory.count_pod_bytes() / 1000 < 64);
    let cluster = build_cluster(&inventory);
    assert!(json!(cluster.status).to_string().len() < 10_000);
    let workload = parse_workload("1", "nodeSelector: {zone: '0', instance: '3'}");
    let estimate = CapacityEstimator::new(&workload).estimate_replicas(
        &cluster,
        0,
        &ReservationLedger::default(),
    );
    assert_eq!(estimate, Some(334 * 3 + 1));
}
