//! Measures the latency from a gate opening to the next wave's write on real API servers, and the
//! gate's overhead for a template that no rollout policy selects. `PENNANT_BENCH_ROLLOUTS` sets the
//! number of samples.

use std::hint::black_box;
use std::time::{Duration, Instant};

use pennant::propagation::plan;
use pennant::propagation::plan::{
    DependentDemand, NoopGate, ObservedState, PlanContext, PlanGate, PlanInput, ResourceTemplate,
};
use pennant::propagation::rollout::{RemovalGuard, RevisionGate, RolloutStore};
use serde_json::{Value, json};

use crate::harness::{TestHub, TestServer};
use crate::propagation::fleet::WatchedMembers;
use crate::{compute_percentile, read_size_variable};

const NAMESPACE: &str = "default";
const SOAK_DELAY: Duration = Duration::from_millis(500);
const GATE_DESCRIPTIONS: [&str; 3] = [
    "The canary becomes healthy",
    "The soak ends",
    "A wave is approved",
];

pub fn run_benchmark() {
    measure_gate_overhead();
    let hub = TestHub::start_without_members();
    let canary = TestServer::start_member("canary");
    let next_wave = WatchedMembers::start_servers(1);
    hub.add_member(&canary);
    hub.add_member(&next_wave.servers[0]);
    hub.apply_objects(build_propagation_policy());
    let sample_count = read_size_variable("ROLLOUTS", 30);
    println!(
        "{:<44}{:>10}{:>10}",
        format!("Gate open to next wave written ({sample_count}), ms"),
        "p50",
        "max"
    );
    for (index, gate) in GATE_DESCRIPTIONS.into_iter().enumerate() {
        let soak = if index == 1 {
            SOAK_DELAY
        } else {
            Duration::ZERO
        };
        let requires_approval = index == 2;
        let canary_wave = json!({
            "name": "canary",
            "clusters": {"clusterNames": ["canary"]},
            "soak": format!("{}ms", soak.as_millis()),
        });
        hub.apply_objects(build_rollout_policy(
            "web",
            json!([canary_wave, {"name": "next", "approval": requires_approval}]),
        ));
        let measure_sample = |number| {
            let image_tag = format!("e{index}-{number}");
            let wait_for_wave = |wave: usize, state: &str| {
                let has_state =
                    |rollout: &Value| rollout["status"]["waves"][wave]["state"] == state;
                let rollout =
                    hub.wait_for_object("Rollout", NAMESPACE, "web-deployment", has_state);
                rollout["status"]["revision"].clone()
            };
            hub.apply_objects(build_deployment(&image_tag));
            let make_healthy = build_healthy_status_writer(&canary, &image_tag);
            let revision = wait_for_wave(0, "Updating");
            let duration = if requires_approval {
                make_healthy();
                wait_for_wave(1, "AwaitingApproval");
                let approved =
                    json!({"spec": {"approved": {"revision": revision, "waves": ["next"]}}});
                next_wave.measure_propagation(("tag", &image_tag), 1, || {
                    _ = hub.patch_object("Rollout", NAMESPACE, "web-deployment", approved)
                })
            } else {
                next_wave.measure_propagation(("tag", &image_tag), 1, make_healthy)
            };
            build_healthy_status_writer(&next_wave.servers[0], &image_tag)();
            wait_for_wave(1, "Done");
            (duration - soak).as_secs_f64() * 1000.0
        };
        let times: Vec<f64> = (0..sample_count).map(measure_sample).collect();
        let cells = [0.5, 1.0].map(|quantile| {
            format!(
                "{:>10.1}",
                compute_percentile(times.clone(), quantile).unwrap()
            )
        });
        println!("{gate:<44}{}", cells.concat());
    }
}

/// Waits until `member` has `image_tag`, and returns a closure that writes a healthy status.
fn build_healthy_status_writer<'a>(
    member: &'a TestServer,
    image_tag: &str,
) -> impl FnOnce() + use<'a> {
    let deployment = member.wait_for_object("Deployment", NAMESPACE, "web", |deployment| {
        deployment["metadata"]["labels"]["tag"] == image_tag
    });
    let mut status =
        json!({"replicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1});
    status["observedGeneration"] = deployment["metadata"]["generation"].clone();
    move || _ = member.patch_status("Deployment", NAMESPACE, "web", status)
}

/// Times planning one Deployment for three clusters, with [`NoopGate`] and [`RevisionGate`].
fn measure_gate_overhead() {
    const ROUND_COUNT: usize = 21;
    const PLANS_PER_ROUND: u32 = 1000;
    let mut context = PlanContext::default();
    let build_cluster = |name| {
        json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": name},
        })
    };
    let unrelated_policies = (0..100)
        .map(|index| build_rollout_policy(&format!("other-{index}"), json!([{"name": "all"}])));
    for object in ["eu", "us", "ap"]
        .map(build_cluster)
        .into_iter()
        .chain([build_propagation_policy()])
        .chain(unrelated_policies)
    {
        context.insert_object(&object).unwrap();
    }
    let template = &ResourceTemplate::new(build_deployment("1"));
    let input = PlanInput {
        template,
        prior_binding: None,
        dependent_demand: &DependentDemand::default(),
        crd_uid: "",
        get_observed_state: &|_: &str| ObservedState::default(),
        now: jiff::Timestamp::now(),
    };
    let rollouts = RolloutStore::new(ring::hmac::Key::new(ring::hmac::HMAC_SHA256, b""));
    let removal_guard = RemovalGuard::default();
    let measure_microseconds = |gate: &mut dyn PlanGate| {
        let start_time = Instant::now();
        for _ in 0..PLANS_PER_ROUND {
            black_box(plan::plan_template_with_gate(gate, &context, &input));
        }
        (start_time.elapsed() / PLANS_PER_ROUND).as_secs_f64() * 1e6
    };
    let measure_round = |_| {
        (
            measure_microseconds(&mut NoopGate),
            measure_microseconds(&mut RevisionGate::new(
                &rollouts,
                &removal_guard,
                &template.key,
                &|| None,
            )),
        )
    };
    let (ungated_times, gated_times): (Vec<f64>, Vec<f64>) =
        (0..ROUND_COUNT).map(measure_round).unzip();
    for (name, times) in [
        ("Plan with no gate, µs", ungated_times),
        ("Plan with 100 rollout policies, µs", gated_times),
    ] {
        println!(
            "{name:<44}{:>10.2}",
            compute_percentile(times, 0.5).unwrap()
        );
    }
}

fn build_policy(api_version: &str, kind: &str, name: &str, mut spec: Value) -> Value {
    spec["resourceSelectors"] =
        json!([{"apiVersion": "apps/v1", "kind": "Deployment", "name": name}]);
    json!({
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, "namespace": NAMESPACE},
        "spec": spec,
    })
}

fn build_propagation_policy() -> Value {
    build_policy(
        "policy.karmada.io/v1alpha1",
        "PropagationPolicy",
        "web",
        json!({"placement": {}}),
    )
}

fn build_rollout_policy(name: &str, waves: Value) -> Value {
    build_policy(
        "pennant.dev/v1alpha1",
        "RolloutPolicy",
        name,
        json!({"waves": waves}),
    )
}

fn build_deployment(image_tag: &str) -> Value {
    let labels = json!({"app": "web"});
    let container = json!({"name": "web", "image": format!("web:{image_tag}")});
    let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "web", "namespace": NAMESPACE, "labels": {"tag": image_tag}},
        "spec": {"replicas": 1, "selector": {"matchLabels": labels}, "template": pod},
    })
}
