//! Measures propagation on real API servers against a baseline that applies the rendered objects
//! directly to the members.
//!
//! Baseline and Pennant runs alternate, each with new servers. `PENNANT_BENCH_TEMPLATES`,
//! `PENNANT_BENCH_MEMBERS`, `PENNANT_BENCH_EDITS` and `PENNANT_BENCH_RUNS` set the sizes. Linux
//! only, because CPU and memory usage are read from `/proc`.

pub mod fleet;
mod latency_proxy;
pub mod workload;

use std::time::{Duration, Instant};

use indexmap::IndexMap;
use serde_json::Value;

use self::fleet::{WatchedMembers, build_apply_closure, build_apply_closure_with_client};
use crate::harness::{TestHub, TestServer};
use crate::{compute_percentile, read_size_variable};

/// Measured values by name, in measurement order.
type BenchmarkMeasurements = IndexMap<String, f64>;

#[derive(Clone, Copy)]
struct BenchmarkSizes {
    template_count: usize,
    member_count: usize,
    edit_count: usize,
}

pub fn run_benchmark() {
    let sizes = BenchmarkSizes {
        template_count: read_size_variable("TEMPLATES", 1000),
        member_count: read_size_variable("MEMBERS", 3),
        edit_count: read_size_variable("EDITS", 100),
    };
    let run_count = read_size_variable("RUNS", 3);
    let mut baseline_runs = Vec::new();
    let mut pennant_runs = Vec::new();
    for run in 1..=run_count {
        eprintln!("run {run} of {run_count}: baseline");
        baseline_runs.push(measure_baseline(sizes));
        eprintln!("run {run} of {run_count}: Pennant");
        pennant_runs.push(measure_pennant(sizes));
    }
    println!(
        "{} templates on {} members; medians of {run_count} alternating runs",
        sizes.template_count, sizes.member_count
    );
    println!(
        "{:<44}{:>10}{:>10}{:>10}",
        "", "baseline", "Pennant", "ratio"
    );
    for name in pennant_runs[0].keys() {
        let compute_median = |run_results: &[BenchmarkMeasurements]| {
            compute_percentile(
                run_results
                    .iter()
                    .filter_map(|measurements| measurements.get(name).copied())
                    .collect(),
                0.5,
            )
        };
        let baseline_value = compute_median(&baseline_runs);
        let pennant_value = compute_median(&pennant_runs);
        let cells = [
            baseline_value,
            pennant_value,
            baseline_value
                .zip(pennant_value)
                .map(|(baseline_value, pennant_value)| pennant_value / baseline_value),
        ];
        println!(
            "{name:<44}{}",
            cells
                .map(|cell| cell.map_or(format!("{:>10}", "-"), |cell| format!("{cell:>10.2}")))
                .concat()
        );
    }
}

const HIGH_LATENCY_MEASUREMENT: &str = "Override edit at 100 ms round trip, s";
/// Equal to the hub's request concurrency. With eight, the delay would dominate the measurement.
const HIGH_LATENCY_CONCURRENCY: usize = 40;
const PHASES: [(&str, &str); 2] = [("First rollout", "1"), ("Override edit", "2")];

fn measure_baseline(sizes: BenchmarkSizes) -> BenchmarkMeasurements {
    let hub = TestServer::start_hub();
    let members = WatchedMembers::start_servers(sizes.member_count);
    let mut measurements = BenchmarkMeasurements::new();
    for server in members.servers.iter().chain([&hub]) {
        server.apply_objects(workload::build_namespaces());
    }
    let build_batches = |round| {
        let build_objects = |member| {
            (0..sizes.template_count)
                .map(|index| workload::build_expected_object(index, member, round))
                .collect()
        };
        members
            .servers
            .iter()
            .enumerate()
            .map(|(member, server)| (server, build_objects(member)))
            .collect()
    };
    for (phase, round) in PHASES {
        let send_requests = build_apply_closure(build_batches(round));
        let initial_writes = members.count_writes();
        let initial_member_cpu = members.read_cpu_seconds();
        let duration =
            members.measure_propagation(("round", round), sizes.template_count, send_requests);
        measurements.extend(compute_member_cpu(
            &members,
            initial_member_cpu,
            sizes,
            phase,
        ));
        measurements.insert(format!("{phase}, s"), duration.as_secs_f64());
        measurements.insert(
            format!("{phase}: member writes"),
            (members.count_writes() - initial_writes) as f64,
        );
        members.verify_objects(sizes.template_count, round);
    }
    measure_single_edits(&members, sizes, &mut measurements, |edited| {
        let write_to_hub = build_apply_closure(vec![(&hub, vec![edited.clone()])]);
        let write_to_members = build_apply_closure(
            members
                .servers
                .iter()
                .map(|server| (server, vec![edited.clone()]))
                .collect(),
        );
        move || {
            write_to_hub();
            write_to_members();
        }
    });
    let send_requests = build_apply_closure_with_client(
        build_batches("4"),
        latency_proxy::connect_through_proxy,
        HIGH_LATENCY_CONCURRENCY,
    );
    measurements.insert(
        HIGH_LATENCY_MEASUREMENT.into(),
        members
            .measure_propagation(("round", "4"), sizes.template_count, send_requests)
            .as_secs_f64(),
    );
    measurements
}

/// The CPU time of the members' API servers and etcd since `initial_seconds`, for each object.
fn compute_member_cpu(
    members: &WatchedMembers,
    initial_seconds: Option<f64>,
    sizes: BenchmarkSizes,
    phase: &str,
) -> Option<(String, f64)> {
    let seconds = members.read_cpu_seconds()? - initial_seconds?;
    let object_count = sizes.template_count * sizes.member_count;
    Some((
        format!("{phase}: member CPU per object, ms"),
        seconds * 1000.0 / object_count as f64,
    ))
}

/// Joins `members` and applies all objects except the propagation policy.
pub fn populate_hub(hub: &TestHub, members: &WatchedMembers, template_count: usize) {
    for (index, server) in members.servers.iter().enumerate() {
        hub.add_member(server);
        let region = pennant::sandbox::fleet::get_region(index);
        let labels = serde_json::json!({"metadata": {"labels": {"region": region}}});
        hub.patch_object("Cluster", "", server.name(), labels);
    }
    hub.apply_objects(workload::build_namespaces());
    hub.apply_objects(workload::build_override_policies());
    build_apply_closure(vec![(
        hub,
        (0..template_count).map(workload::build_template).collect(),
    )])();
}

fn measure_pennant(sizes: BenchmarkSizes) -> BenchmarkMeasurements {
    let hub = TestHub::start_without_members();
    let members = WatchedMembers::start_servers(sizes.member_count);
    let mut measurements = BenchmarkMeasurements::new();
    populate_hub(&hub, &members, sizes.template_count);
    wait_until_idle(&hub, &members);

    for ((phase, round), change) in PHASES.into_iter().zip([
        workload::build_propagation_policy(),
        workload::build_label_override_policy("2"),
    ]) {
        let hub_writes = hub.count_writes();
        let member_writes = members.count_writes();
        let initial_cpu_seconds = read_cpu_seconds(&hub);
        let initial_member_cpu = members.read_cpu_seconds();
        let duration = members.measure_propagation(
            ("round", round),
            sizes.template_count,
            build_apply_closure(vec![(&hub, vec![change])]),
        );
        measurements.extend(compute_member_cpu(
            &members,
            initial_member_cpu,
            sizes,
            phase,
        ));
        wait_until_idle(&hub, &members);
        measurements.insert(format!("{phase}, s"), duration.as_secs_f64());
        measurements.insert(
            format!("{phase}: member writes"),
            (members.count_writes() - member_writes) as f64,
        );
        measurements.insert(
            format!("{phase}: hub writes per template"),
            (hub.count_writes() - hub_writes) as f64 / sizes.template_count as f64,
        );
        measurements.extend(
            read_cpu_seconds(&hub)
                .zip(initial_cpu_seconds)
                .map(|(now, before)| (format!("{phase}: controller CPU, s"), now - before)),
        );
        members.verify_objects(sizes.template_count, round);
    }
    measure_single_edits(&members, sizes, &mut measurements, |edited| {
        build_apply_closure(vec![(&hub, vec![edited])])
    });
    wait_until_idle(&hub, &members);
    measurements.extend(
        read_peak_memory_mib(&hub).map(|peak| ("Peak controller memory, MiB".to_owned(), peak)),
    );

    hub.kill_controller();
    hub.apply_objects(workload::build_edited_template("restart"));
    let hub_writes = hub.count_writes();
    let member_writes = members.count_writes();
    let duration = members.measure_propagation(("edit", "restart"), 1, || hub.restart_controller());
    wait_until_idle(&hub, &members);
    measurements.insert(
        "Restart until a pending edit arrives, s".into(),
        duration.as_secs_f64(),
    );
    measurements.insert(
        "Restart: member writes".into(),
        (members.count_writes() - member_writes) as f64,
    );
    measurements.insert(
        "Restart: hub writes".into(),
        (hub.count_writes() - hub_writes) as f64,
    );
    members.verify_objects(sizes.template_count, "2");

    measure_latency_under_load(&hub, &members, sizes, &mut measurements);
    measurements
}

/// Measures a single edit during an override edit, and then an override edit with high latency.
fn measure_latency_under_load(
    hub: &TestHub,
    members: &WatchedMembers,
    sizes: BenchmarkSizes,
    measurements: &mut BenchmarkMeasurements,
) {
    hub.apply_objects(workload::build_label_override_policy("3"));
    members.measure_propagation(("round", "3"), sizes.template_count.div_ceil(10), || ());
    let duration = members.measure_propagation(
        ("edit", "amid"),
        1,
        build_apply_closure(vec![(hub, vec![workload::build_edited_template("amid")])]),
    );
    measurements.insert(
        "Single edit amid an override edit, ms".into(),
        duration.as_secs_f64() * 1000.0,
    );
    wait_until_idle(hub, members);

    for server in &members.servers {
        let endpoint = latency_proxy::start_latency_proxy(server);
        hub.patch_object(
            "Cluster",
            "",
            server.name(),
            serde_json::json!({"spec": {"apiEndpoint": endpoint}}),
        );
    }
    wait_until_idle(hub, members);
    let duration = members.measure_propagation(
        ("round", "4"),
        sizes.template_count,
        build_apply_closure(vec![(
            hub,
            vec![workload::build_label_override_policy("4")],
        )]),
    );
    measurements.insert(HIGH_LATENCY_MEASUREMENT.into(), duration.as_secs_f64());
    members.verify_objects(sizes.template_count, "4");
}

/// Measures the latency of sequential ConfigMap edits, from the request until every member has it.
fn measure_single_edits<Act: FnOnce()>(
    members: &WatchedMembers,
    sizes: BenchmarkSizes,
    measurements: &mut BenchmarkMeasurements,
    prepare: impl Fn(Value) -> Act,
) {
    let measure_sample = |number| {
        std::thread::sleep(Duration::from_millis(200));
        let edit_id = format!("n{number}");
        members
            .measure_propagation(
                ("edit", &edit_id),
                1,
                prepare(workload::build_edited_template(&edit_id)),
            )
            .as_secs_f64()
            * 1000.0
    };
    let samples: Vec<f64> = (0..sizes.edit_count).map(measure_sample).collect();
    for (name, quantile) in [("p50", 0.5), ("p99", 0.99)] {
        measurements.extend(
            compute_percentile(samples.clone(), quantile)
                .map(|time| (format!("Single edit {name}, ms"), time)),
        );
    }
}

/// Waits until writes stop, so that the measurements include the status writes after a change.
fn wait_until_idle(hub: &TestHub, members: &WatchedMembers) {
    wait_until_writes_stop(|| hub.count_writes() + members.count_writes());
}

/// Waits until `count_writes` returns the same value twice, four seconds apart.
pub fn wait_until_writes_stop(count_writes: impl Fn() -> u64) {
    let start_time = Instant::now();
    let mut previous_count = count_writes();
    loop {
        assert!(
            start_time.elapsed() < fleet::PROPAGATION_TIMEOUT,
            "timed out waiting for writes to stop"
        );
        std::thread::sleep(Duration::from_secs(4));
        let count = count_writes();
        if count == previous_count {
            return;
        }
        previous_count = count;
    }
}

fn read_proc_file(hub: &TestHub, name: &str) -> Option<String> {
    std::fs::read_to_string(format!(
        "/proc/{}/{name}",
        hub.lock_controller().as_ref()?.pid()
    ))
    .ok()
}

pub fn read_cpu_seconds(hub: &TestHub) -> Option<f64> {
    hub.lock_controller().as_ref()?.read_cpu_seconds()
}

pub fn read_peak_memory_mib(hub: &TestHub) -> Option<f64> {
    let status = read_proc_file(hub, "status")?;
    let (_, remainder) = status.split_once("VmHWM:")?;
    let peak_kib: f64 = remainder.split_whitespace().next()?.parse().ok()?;
    Some(peak_kib / 1024.0)
}
