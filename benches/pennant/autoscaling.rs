//! Measures the hub's cost of running FederatedHPAs whose pods are on every SIMULATED member.
//!
//! `PENNANT_BENCH_MEMBERS` and `PENNANT_BENCH_TEMPLATES` set the sizes. Linux only, because it reads
//! `/proc`.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::harness::TestHub;
use crate::propagation::fleet::build_apply_closure;
use crate::read_size_variable;
use crate::scale::measure_convergence_seconds;
use crate::simulation::SimulatedFleet;

const SYNC_PERIOD: Duration = Duration::from_secs(15);

fn build_object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({"name": name, "namespace": "default", "labels": {"app": name}});
    json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})
}

pub fn run_benchmark() {
    let member_count = read_size_variable("MEMBERS", 100);
    let names: Vec<_> = (0..read_size_variable("TEMPLATES", 1000))
        .map(|index| format!("web-{index}"))
        .collect();
    let hub = TestHub::start_without_members();
    let simulation = SimulatedFleet::join_hub(&hub, member_count);
    let pod_spec = json!({"containers": [{"name": "app", "image": "web", "resources": {"requests": {"cpu": "1"}}}]});
    let set_usage = |cpu: &str| {
        for (member, name) in
            (0..member_count).flat_map(|member| names.iter().map(move |name| (member, name)))
        {
            let mut metrics =
                build_object("metrics.k8s.io/v1beta1", "PodMetrics", name, Value::Null);
            metrics["containers"] =
                json!([{"name": "app", "usage": {"cpu": cpu, "memory": "104857600"}}]);
            simulation
                .lock_member(member)
                .put_object("podmetrics", metrics);
        }
    };
    set_usage("800m");
    let selectors = json!([{"apiVersion": "apps/v1", "kind": "Deployment"}]);
    let policy = build_object(
        "policy.karmada.io/v1alpha1",
        "PropagationPolicy",
        "all",
        json!({"resourceSelectors": selectors}),
    );
    let mut objects = vec![policy];
    for name in &names {
        let mut pod = build_object("v1", "Pod", name, pod_spec.clone());
        let started_at = "2020-01-01T00:00:00Z";
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": started_at});
        pod["status"] = json!({"phase": "Running", "startTime": started_at, "conditions": [ready]});
        (0..member_count).for_each(|member| {
            simulation
                .lock_member(member)
                .put_object("pods", pod.clone())
        });
        let labels = json!({"app": name});
        let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod_spec}});
        objects.push(build_object("apps/v1", "Deployment", name, spec));
        let spec = json!({"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}, "maxReplicas": 10});
        objects.push(build_object(
            "autoscaling.karmada.io/v1alpha1",
            "FederatedHPA",
            name,
            spec,
        ));
    }
    build_apply_closure(vec![(&hub, objects)])();

    let wait_for_all = |is_done: fn(&Value) -> bool| {
        measure_convergence_seconds(&hub, || {
            std::thread::sleep(Duration::from_secs(1));
            hub.list_objects("FederatedHPA", "default")
                .iter()
                .all(|autoscaler| is_done(&autoscaler["status"]))
        })
    };
    wait_for_all(|status| status["conditions"][1]["reason"] == "ValidMetricFound");
    let read_cpu_seconds = || {
        hub.lock_controller()
            .as_ref()
            .unwrap()
            .read_cpu_seconds()
            .unwrap()
    };
    let (start_time, initial_cpu_seconds) = (Instant::now(), read_cpu_seconds());
    // The values change in each period, so every autoscaler also writes its status.
    for cpu in ["820m", "840m", "860m"] {
        let period_start = Instant::now();
        set_usage(cpu);
        std::thread::sleep(SYNC_PERIOD.saturating_sub(period_start.elapsed()));
    }
    let core_share =
        (read_cpu_seconds() - initial_cpu_seconds) / start_time.elapsed().as_secs_f64();
    println!(
        "{} FederatedHPAs, each with a pod on {member_count} SIMULATED members: {core_share:.2} cores",
        names.len()
    );
    set_usage("870m");
    let seconds = wait_for_all(|status| {
        status["currentMetrics"][0]["resource"]["current"]["averageUtilization"] == 87
    });
    println!(
        "All report a new value {seconds:.1} s after it changed, with a period of {SYNC_PERIOD:?}"
    );
    set_usage("1500m");
    let seconds = wait_for_all(|status| status["desiredReplicas"] == 2);
    println!("All have scaled {seconds:.1} s after their load rose");
}
