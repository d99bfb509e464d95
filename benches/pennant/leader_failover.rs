//! Measures leader failover: the time from a signal to the leader until every member has an edit.
//!
//! The edit is made after the leader exits, so only the standby can propagate it.
//! `PENNANT_BENCH_TEMPLATES`, `PENNANT_BENCH_MEMBERS` and `PENNANT_BENCH_RUNS` set the sizes.

use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{LeaderCandidate, TestHub, wait_until};
use crate::propagation::fleet::{WatchedMembers, build_apply_closure};
use crate::propagation::{populate_hub, workload};
use crate::{compute_percentile, read_size_variable};

/// The Lease renewal interval. The runs are spread over it, because a crash immediately after a
/// renewal is the worst case.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(2);

pub fn run_benchmark() {
    let template_count = read_size_variable("TEMPLATES", 300);
    let run_count = read_size_variable("RUNS", 3);
    let hub = TestHub::start_without_members();
    let members = WatchedMembers::start_servers(read_size_variable("MEMBERS", 3));
    populate_hub(&hub, &members, template_count);
    members.measure_propagation(("round", "1"), template_count, || {
        _ = hub.apply_objects(workload::build_propagation_policy())
    });
    hub.kill_controller();
    let mut leader = LeaderCandidate::start_process(&hub.get_kubeconfig_path());
    wait_until("the first hub is the leader", || leader.is_leader());

    println!(
        "{template_count} templates on {} members; {run_count} runs",
        members.servers.len()
    );
    println!(
        "{:<16}{:>12}{:>12}{:>24}",
        "", "median, s", "worst, s", "member writes per run"
    );
    for (name, signal) in [("Clean stop", Signal::TERM), ("Crash", Signal::KILL)] {
        let mut samples = Vec::new();
        let initial_writes = members.count_writes();
        for run in 0..run_count {
            let standby = LeaderCandidate::start_process(&hub.get_kubeconfig_path());
            let edit_id = format!("s{}-{run}", signal.as_raw());
            let apply_edit = build_apply_closure(vec![(
                &hub,
                vec![workload::build_edited_template(&edit_id)],
            )]);
            let renewals = hub.record_watch_events("Lease", pennant::api::labels::SYSTEM_NAMESPACE);
            wait_until("the leader renews the Lease", || {
                !renewals.get_applied_objects().is_empty()
            });
            std::thread::sleep(RENEWAL_INTERVAL.mul_f64(run as f64 / run_count as f64));
            assert!(
                !standby.is_leader(),
                "the standby acquired the Lease too early"
            );
            let duration = members.measure_propagation(("edit", &edit_id), 1, || {
                leader.process.send_signal(signal);
                wait_until("the leader exits", || leader.process.poll_exit_status());
                apply_edit();
            });
            samples.push(duration.as_secs_f64());
            leader = standby;
        }
        let [median, worst] =
            [0.5, 1.0].map(|quantile| compute_percentile(samples.clone(), quantile).unwrap());
        let writes_per_run = (members.count_writes() - initial_writes) as f64 / run_count as f64;
        println!("{name:<16}{median:>12.2}{worst:>12.2}{writes_per_run:>24.1}");
    }
    members.verify_objects(template_count, "1");
}
