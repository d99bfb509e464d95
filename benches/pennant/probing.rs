//! Measures the hub's cost of probing the roles of running databases on SIMULATED members.
//!
//! `PENNANT_BENCH_MEMBERS` and `PENNANT_BENCH_DATABASES` set the sizes. Linux only, because it
//! reads `/proc`.

use std::sync::atomic::Ordering;
use std::time::Duration;

use pennant::api::object::ObjectExt;
use pennant::database::render::labels::ROLE;
use serde_json::{Value, json};

use crate::harness::{IntoManifests, TestHub};
use crate::propagation::read_peak_memory_mib;
use crate::read_size_variable;
use crate::scale::{measure_convergence_seconds, measure_cpu_percent};
use crate::simulation::SimulatedFleet;

const ROLES: [&str; 3] = ["primary", "secondary", "secondary"];

pub fn run_benchmark() {
    let member_count = read_size_variable("MEMBERS", 100);
    let database_count = read_size_variable("DATABASES", 10);
    let hub = TestHub::start_without_members();
    let simulation = SimulatedFleet::join_hub(&hub, member_count);
    // The hub labels the pods of this definition. A simulated member has no Patroni to do so.
    hub.apply_objects(include_str!(
        "../../tests/lab/fixtures/0.1.0/postgresql.yaml"
    ));
    let example =
        include_str!("../../tests/lab/fixtures/0.1.0/postgresql-example.yaml").into_objects();
    let mut database = example[0].clone();
    let mut policy = example[1].clone();
    database["spec"]["componentSpecs"][0]["replicas"] = ROLES.len().into();
    for index in 0..database_count {
        database["metadata"]["name"] = format!("db{index}").into();
        hub.apply_objects(&database);
    }
    let selectors = json!([{"apiVersion": database.api_version(), "kind": database.kind()}]);
    policy["spec"] = json!({"resourceSelectors": selectors, "placement": {"clusterAffinity": {}}});
    hub.apply_objects(policy);

    let is_running = |database: &Value| database["status"]["phase"] == "Running";
    let seconds = measure_convergence_seconds(&hub, || {
        std::thread::sleep(Duration::from_secs(1));
        hub.list_objects("Cluster.apps.kubeblocks.io", "default")
            .iter()
            .all(is_running)
    });
    for member in 0..member_count {
        for (ordinal, role) in ROLES.into_iter().enumerate() {
            let name = format!("db{}-postgresql-{ordinal}", member % database_count);
            assert_eq!(
                simulation
                    .lock_member(member)
                    .get_object("pods", "default", &name)
                    .unwrap()
                    .get_label(ROLE),
                Some(role)
            );
        }
    }
    println!(
        "{database_count} databases of {} pods on each of {member_count} SIMULATED members",
        ROLES.len()
    );
    println!("All are running after {seconds:.1} s");

    let count_execs = || simulation.exec_count.load(Ordering::Relaxed);
    let initial_exec_count = count_execs();
    let cpu_percent = measure_cpu_percent(&hub);
    println!(
        "Steady state: {} probes per minute use {cpu_percent:.1}% of a core",
        count_execs() - initial_exec_count
    );
    println!(
        "Peak memory: {:.0} MiB",
        read_peak_memory_mib(&hub).unwrap()
    );
}
