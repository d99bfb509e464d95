//! Schedules 10,000 workloads on 1,000 synthetic clusters of 100 nodes, on one thread.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use pennant::api::cluster::Cluster;
use pennant::api::object::ObjectExt;
use pennant::propagation::interpreter::InterpreterRegistry;
use pennant::propagation::plan::plan_all_objects;
use pennant::propagation::scheduler::{
    CompiledPropagationPolicy, PropagationPolicyIndex, ScheduleRequest, ScheduleResult,
    schedule_template,
};
use serde_json::{Value, json};

const CLUSTER_COUNT: usize = 1_000;
const NODE_COUNT: usize = 100;
const WORKLOAD_COUNT: usize = 10_000;

fn build_cluster(index: usize, random: &mut fastrand::Rng) -> Value {
    let name = format!("member-{index:04}");
    let resources = ["DaemonSet", "Deployment"].map(|kind| json!({"name": "", "kind": kind}));
    let apis: Value = (0..20)
        .map(|group_index| {
            let group_version = if group_index == 3 {
                "apps/v1".into()
            } else {
                format!("group-{group_index}/v1")
            };
            json!({"groupVersion": group_version, "resources": resources})
        })
        .collect();
    let tier = if index.is_multiple_of(4) {
        "edge"
    } else {
        "core"
    };
    let taints = index
        .is_multiple_of(50)
        .then(|| json!([{"key": "maintenance", "effect": "NoSchedule"}]));
    let allocated = json!({
        "cpu": format!("{}m", random.u32(..200_000)),
        "memory": format!("{}Mi", random.u32(..900_000)),
        "pods": random.u32(..1500).to_string(),
    });
    let mut build_amounts = |capacity: f64| {
        (0..NODE_COUNT)
            .map(|_| random.f64() * capacity)
            .collect::<Vec<_>>()
    };
    let free = json!({"cpu": build_amounts(4.0), "memory": build_amounts(1e10), "pods": build_amounts(20.0)});
    json!({
        "apiVersion": "cluster.karmada.io/v1alpha1",
        "kind": "Cluster",
        "metadata": {"name": name, "labels": {"tier": tier}},
        "spec": {
            "provider": format!("provider-{}", index % 3),
            "region": format!("region-{}", index % 20),
            "zones": [format!("zone-{}", index % 60)],
            "taints": taints,
        },
        "status": {
            "conditions": [{"type": "Ready", "status": "True"}],
            "apiEnablements": apis,
            "resourceSummary": {
                "allocatable": {"cpu": "256", "memory": "1Ti", "pods": "2000"},
                "allocated": allocated,
                "nodePools": [{"nodeCounts": vec![1; NODE_COUNT], "free": free}],
            },
        },
    })
}

/// Builds placements that each evaluate every cluster.
fn build_placements() -> [(&'static str, Value); 6] {
    let tier = |name| json!({"labelSelector": {"matchLabels": {"tier": name}}});
    let weights = json!([
        {"targetCluster": tier("core"), "weight": 3},
        {"targetCluster": tier("edge"), "weight": 1},
    ]);
    let dynamic = json!({"weightPreference": {"dynamicWeight": "AvailableReplicas"}});
    let spread =
        json!([{"minGroups": 3, "maxGroups": 6}, {"spreadByField": "region", "minGroups": 3}]);
    [
        ("duplicated on every cluster", json!({})),
        (
            "duplicated, spread over regions",
            json!({"spreadConstraints": spread}),
        ),
        (
            "static weights",
            json!({"replicaScheduling": {"weightPreference": {"staticWeightList": weights}}}),
        ),
        ("dynamic weights", json!({"replicaScheduling": dynamic})),
        (
            "dynamic weights, spread over regions",
            json!({"replicaScheduling": dynamic, "spreadConstraints": spread}),
        ),
        (
            "aggregated",
            json!({"replicaScheduling": {"replicaDivisionPreference": "Aggregated"}}),
        ),
    ]
}

fn build_workload(index: usize, team_index: usize, replicas: usize) -> Value {
    let requests = json!({
        "cpu": format!("{}m", 50 + index % 900),
        "memory": format!("{}Mi", 64 + index % 2000),
    });
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"namespace": format!("team-{team_index}"), "name": format!("app-{index}")},
        "spec": {
            "replicas": replicas,
            "template": {"spec": {"containers": [{"resources": {"requests": requests}}]}},
        },
    })
}

/// Plans the workloads as a preview does, so each one also reserves its nodes and is rendered. They
/// have fewer replicas, since all must fit at once.
fn measure_planning(mut objects: Vec<Value>, placement: &Value) {
    let selectors = json!([{"apiVersion": "apps/v1", "kind": "Deployment"}]);
    objects.push(json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": "ClusterPropagationPolicy",
        "metadata": {"name": "all"},
        "spec": {"resourceSelectors": selectors, "placement": placement},
    }));
    objects.extend((0..WORKLOAD_COUNT).map(|index| build_workload(index, 0, 3 + index % 17)));
    let start_time = Instant::now();
    let plan_set = plan_all_objects(objects, jiff::Timestamp::UNIX_EPOCH);
    let seconds = start_time.elapsed().as_secs_f64();
    let scheduled_count = (plan_set.templates.iter())
        .filter(|planned| !planned.plan.groups.is_empty())
        .count();
    assert_eq!(scheduled_count, WORKLOAD_COUNT);
    println!("dynamic weights, with reservations and rendering, on all threads: {seconds:.2} s");
}

/// Matches and schedules the workloads with `placements` in round-robin order, and prints the time.
fn measure_scheduling(name: &str, placements: &[&Value], clusters: &[Arc<Cluster>]) {
    let mut policies = PropagationPolicyIndex::default();
    for (index, placement) in placements.iter().enumerate() {
        let selectors = json!([{
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "namespace": format!("team-{index}"),
        }]);
        let spec = json!({"resourceSelectors": selectors, "placement": placement});
        policies.insert(
            CompiledPropagationPolicy::from_object(
                &json!({"metadata": {"name": format!("p{index}")}, "spec": spec}),
            )
            .into(),
        );
    }
    let templates: Vec<Value> = (0..WORKLOAD_COUNT)
        .map(|index| build_workload(index, index % placements.len(), 3 + index % 97))
        .collect();
    let interpreters = InterpreterRegistry::default();

    let start_time = Instant::now();
    let mut object_count = 0;
    for template in &templates {
        let selector_target = template.as_selector_target();
        let workload = interpreters.get_workload(template).unwrap().unwrap();
        let request = ScheduleRequest {
            placement: &policies
                .match_policy(selector_target, None)
                .unwrap()
                .spec
                .placement,
            target: selector_target,
            workload: Some(&workload),
            previous: &ScheduleResult::default(),
            is_placement_changed: true,
            is_rebalance: false,
            evicted_clusters: &[],
            peers: &Default::default(),
        };
        let result = black_box(schedule_template(&request, clusters).unwrap());
        let assigned_replicas: Option<i64> =
            result.clusters.iter().map(|target| target.replicas).sum();
        assert!(assigned_replicas.is_none_or(|sum| sum == workload.replicas));
        object_count += result.clusters.len();
    }
    println!(
        "{name:<40} {:>6.2} s {object_count:>10} member objects",
        start_time.elapsed().as_secs_f64()
    );
}

pub fn run_benchmark() {
    let mut random = fastrand::Rng::with_seed(1);
    let objects: Vec<_> = (0..CLUSTER_COUNT)
        .map(|index| build_cluster(index, &mut random))
        .collect();
    let clusters: Vec<_> = (objects.iter())
        .map(|object| Arc::new(Cluster::from_object(object).unwrap()))
        .collect();
    let placements = build_placements();
    println!(
        "{WORKLOAD_COUNT} workloads over {CLUSTER_COUNT} synthetic clusters of {NODE_COUNT} nodes, on one thread"
    );
    for (name, placement) in &placements {
        measure_scheduling(name, &[placement], &clusters);
    }
    measure_scheduling(
        "an even mix of these",
        &placements.each_ref().map(|(_, placement)| placement),
        &clusters,
    );
    measure_planning(objects, &placements[3].1);
}
