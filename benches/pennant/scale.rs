//! Measures a real hub and hub API server with a large fleet of SIMULATED members.
//!
//! `PENNANT_BENCH_MEMBERS` and `PENNANT_BENCH_TEMPLATES` set the sizes. Linux only, because it
//! reads `/proc`.

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use pennant::api::object::ObjectExt;

use crate::harness::{TestHub, contains_fields, wait_until};
use crate::propagation::fleet::{PROPAGATION_TIMEOUT, build_apply_closure};
use crate::propagation::{
    read_cpu_seconds, read_peak_memory_mib, wait_until_writes_stop, workload,
};
use crate::read_size_variable;
use crate::simulation::SimulatedFleet;

/// Long enough for a round of discovery. `PENNANT_BENCH_IDLE_SECONDS` replaces it.
const IDLE_SAMPLE_SECONDS: usize = 30;

pub fn run_benchmark() {
    let member_count = read_size_variable("MEMBERS", 1000);
    let template_count = read_size_variable("TEMPLATES", 1000);
    let hub = TestHub::start_without_members();
    let count_open_files = || {
        hub.lock_controller()
            .as_ref()
            .unwrap()
            .count_open_files()
            .unwrap()
    };
    let initial_file_count = count_open_files();
    let max_file_count = Cell::new(initial_file_count);
    let simulation = SimulatedFleet::join_hub(&hub, member_count);
    hub.apply_objects(workload::build_namespaces());
    hub.apply_objects(workload::build_override_policies());
    build_apply_closure(vec![(
        &hub,
        (0..template_count).map(workload::build_template).collect(),
    )])();
    let count_applies = || simulation.apply_count.load(Ordering::Relaxed);
    let wait_for_applies = |count: usize| {
        measure_convergence_seconds(&hub, || {
            max_file_count.set(max_file_count.get().max(count_open_files()));
            count_applies() >= count
        })
    };
    wait_for_applies(member_count * workload::build_namespaces().len());

    println!("{template_count} templates on {member_count} SIMULATED members");
    let read_cpu = || read_cpu_seconds(&hub).unwrap();
    let read_peak_memory = || read_peak_memory_mib(&hub).unwrap();
    println!("Joined: peak {:.0} MiB", read_peak_memory());
    for (phase, round, change) in [
        ("First rollout", "1", workload::build_propagation_policy()),
        (
            "Override edit",
            "2",
            workload::build_label_override_policy("2"),
        ),
    ] {
        let initial_applies = count_applies();
        let initial_cpu_seconds = read_cpu();
        let initial_writes = hub.count_writes();
        hub.apply_objects(change);
        let seconds = wait_for_applies(initial_applies + member_count * template_count);
        let count = count_applies() - initial_applies;
        let cpu_seconds = read_cpu() - initial_cpu_seconds;
        let writes = hub.count_writes() - initial_writes;
        println!(
            "{phase}: {count} applies in {seconds:.1} s and {cpu_seconds:.1} s of hub CPU, \
             {:.0} per CPU second; {:.2} hub writes per template; peak {:.0} MiB",
            count as f64 / cpu_seconds,
            writes as f64 / template_count as f64,
            read_peak_memory(),
        );
        for member in 0..member_count {
            let expected = workload::build_expected_object(member % template_count, member, round);
            let plural = expected.kind().to_lowercase() + "s";
            let actual = simulation
                .lock_member(member)
                .get_object(&plural, expected.namespace(), expected.name())
                .unwrap();
            assert!(
                contains_fields(&actual, &expected),
                "{} differs from the expected object on member{member}",
                expected.to_key()
            );
        }
    }
    println!("Idle: {:.1}% of a core", measure_cpu_percent(&hub));

    let first_peak_mib = read_peak_memory();
    hub.kill_controller();
    hub.apply_objects(workload::build_edited_template("restart"));
    let initial_applies = count_applies();
    hub.restart_controller();
    let seconds = wait_for_applies(initial_applies + member_count);
    // The edit can arrive before the hub has listed the members, which needs the most memory.
    wait_until_cpu_is_idle(&hub);
    println!(
        "Restart: a pending edit arrives in {seconds:.1} s; {} applies; {:.1} s of hub CPU; \
         peak {:.0} MiB",
        count_applies() - initial_applies,
        read_cpu(),
        read_peak_memory()
    );
    println!(
        "Overall: peak {:.0} MiB; at most {:.1} open files per member",
        first_peak_mib.max(read_peak_memory()),
        (max_file_count.get() - initial_file_count) as f64 / member_count as f64
    );
}

/// Returns the seconds until `is_converged` is true. Also waits until the hub's writes stop.
pub fn measure_convergence_seconds(hub: &TestHub, is_converged: impl Fn() -> bool) -> f64 {
    let start_time = Instant::now();
    while !is_converged() {
        assert!(
            start_time.elapsed() < PROPAGATION_TIMEOUT,
            "timed out waiting for the members to converge"
        );
        std::thread::sleep(Duration::from_millis(50));
    }
    let duration = start_time.elapsed();
    wait_until_writes_stop(|| hub.count_writes());
    duration.as_secs_f64()
}

/// Waits until the hub uses less than a tenth of a core for two seconds.
pub fn wait_until_cpu_is_idle(hub: &TestHub) {
    wait_until("the hub is idle", || {
        let initial_cpu_seconds = read_cpu_seconds(hub).unwrap();
        std::thread::sleep(Duration::from_secs(2));
        read_cpu_seconds(hub).unwrap() - initial_cpu_seconds < 0.2
    });
}

/// Returns the hub's CPU usage over [`IDLE_SAMPLE_SECONDS`], in percent of one core.
pub fn measure_cpu_percent(hub: &TestHub) -> f64 {
    let initial_cpu_seconds = read_cpu_seconds(hub).unwrap();
    let sample_seconds = read_size_variable("IDLE_SECONDS", IDLE_SAMPLE_SECONDS);
    std::thread::sleep(Duration::from_secs(sample_seconds as u64));
    (read_cpu_seconds(hub).unwrap() - initial_cpu_seconds) / sample_seconds as f64 * 100.0
}
