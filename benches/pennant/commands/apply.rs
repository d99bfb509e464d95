//! Times a first `apply` and a `delete` on a hub API server without a controller, and their
//! baselines: one request for each object.

use futures::{StreamExt, stream};
use pennant::api::object::ObjectExt;
use pennant::runtime::client::ApiRequest;
use serde_json::Value;

use super::{CommandTimer, bundle};
use crate::harness::{TestHub, block_on};
use crate::{compute_percentile, read_size_variable};

/// Equal to the request concurrency of the commands.
const CONCURRENT_REQUESTS: usize = 16;

/// `PENNANT_BENCH_CHARTS` sets the chart count, and `PENNANT_BENCH_ROUNDS` the number of runs.
pub fn run_benchmark() {
    let objects = bundle::build_bundle(read_size_variable("CHARTS", 200));
    let round_count = read_size_variable("ROUNDS", 3);
    let measure_round = |_| {
        let mut timer = CommandTimer::default();
        timer.write_manifests("BUNDLE", &objects);
        measure_commands(&mut timer, &objects);
        timer.measurements
    };
    let rounds: Vec<_> = (0..round_count).map(measure_round).collect();
    let compute_median_seconds = |name: &str| {
        let samples = rounds.iter().map(|round| round[name] / 1000.0).collect();
        compute_percentile(samples, 0.5).unwrap()
    };
    println!("{} objects; medians of {round_count} runs", objects.len());
    for verb in ["apply", "delete"] {
        let seconds = compute_median_seconds(&format_command_name(verb));
        let baseline_seconds = compute_median_seconds(&format_baseline_name(verb));
        println!(
            "{verb}: {seconds:.2} s, {:.2} times the baseline of {baseline_seconds:.2} s",
            seconds / baseline_seconds
        );
    }
}

const COMMAND_NOTE: &str = "(without a controller)";

fn format_command_name(verb: &str) -> String {
    format!("{verb} -f BUNDLE {COMMAND_NOTE}")
}

fn format_baseline_name(verb: &str) -> String {
    format!("Baseline for {verb}: one request per object, without a controller")
}

fn start_hub_without_controller() -> TestHub {
    let hub = TestHub::start_without_members();
    hub.kill_controller();
    hub
}

/// `objects` must be in the file BUNDLE of `timer`. Each side gets a new API server.
pub fn measure_commands(timer: &mut CommandTimer, objects: &[Value]) {
    measure_baselines(timer, objects);
    let hub = start_hub_without_controller();
    timer.time_commands(
        || hub.build_pennant_command(),
        COMMAND_NOTE,
        &["apply -f BUNDLE", "delete -f BUNDLE"],
    );
}

fn measure_baselines(timer: &mut CommandTimer, objects: &[Value]) {
    let hub = start_hub_without_controller();
    let (namespace, other_objects) = objects.split_first().unwrap();
    hub.apply_objects(namespace);
    let build_path =
        |object: &Value| hub.build_object_path(object.kind(), object.namespace(), object.name());
    let build_apply =
        |object: &Value| ApiRequest::apply(build_path(object), object.to_string()).with_force();
    let build_dry_run = |object: &Value| build_apply(object).with_param("dryRun", "All");
    let build_delete = |object: &Value| ApiRequest::delete(build_path(object), None);
    let baselines: [(_, Vec<_>); 3] = [
        ("apply", other_objects.iter().map(build_apply).collect()),
        ("dry run", other_objects.iter().map(build_dry_run).collect()),
        ("delete", other_objects.iter().map(build_delete).collect()),
    ];
    for (verb, requests) in baselines {
        let send = async |request| _ = hub.client.send_request(request).await.unwrap();
        timer.time_closure(&format_baseline_name(verb), || {
            block_on(stream::iter(requests).for_each_concurrent(CONCURRENT_REQUESTS, send))
        });
    }
}
