//! Compares the process run time of `pennant render` and `kustomize build`, and checks that their
//! outputs are equal.
//!
//! `PENNANT_BENCH_OBJECTS`, `PENNANT_BENCH_CLUSTERS` and `PENNANT_BENCH_RUNS` set the sizes. Linux
//! only, because memory usage is read from `/proc`.

mod inputs;

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use pennant::api::labels::APPLIED_OVERRIDES;
use pennant::api::object::ObjectExt;
use pennant::sandbox::executables::Executable;
use rayon::prelude::*;
use serde_json::Value;

use crate::harness::{build_pennant_command, build_tool_command, create_temp_directory};
use crate::{compute_percentile, read_size_variable};

pub fn run_benchmark() {
    let object_count = read_size_variable("OBJECTS", 1000);
    let cluster_count = read_size_variable("CLUSTERS", 100);
    let run_count = read_size_variable("RUNS", 3);
    println!(
        "Seconds, on {} cores; medians of {run_count} runs, but kustomize builds the overlays once",
        rayon::current_num_threads()
    );
    println!(
        "{:<44}{:>12}{:>12}{:>10}",
        "", "kustomize", "Pennant", "ratio"
    );
    let print_row = |name: String, [kustomize_seconds, pennant_seconds]: [f64; 2]| {
        println!(
            "{name:<44}{kustomize_seconds:>12.3}{pennant_seconds:>12.3}{:>10.1}",
            kustomize_seconds / pennant_seconds
        )
    };
    print_row(
        format!("{object_count} objects for {cluster_count} clusters"),
        measure_fleet_render(object_count, cluster_count, run_count),
    );
    print_row(
        format!("One kustomization of {object_count} objects"),
        measure_kustomization(object_count, run_count),
    );

    let small_directory = create_temp_directory("small");
    inputs::write_fleet(&small_directory, 10, 3);
    let seconds = measure_median(run_count * 20, || {
        time_command_to_file(
            build_render_command(&small_directory),
            &small_directory.join("out"),
        )
    });
    println!("\n10 objects for 3 clusters: {:.1} ms\n", seconds * 1000.0);

    println!("{:<44}{:>12}{:>12}", "", "seconds", "MiB");
    // With a tenth of the clusters, the largest case renders as many objects as the first row.
    let cluster_count = cluster_count.div_ceil(10);
    let baseline = measure_time_and_memory(object_count, cluster_count, run_count);
    println!(
        "{:<44}{:>12.3}{:>12.1}",
        format!("{object_count} objects for {cluster_count} clusters"),
        baseline[0],
        baseline[1]
    );
    for (name, scaled) in [
        (
            "objects",
            measure_time_and_memory(object_count * 10, cluster_count, run_count),
        ),
        (
            "clusters",
            measure_time_and_memory(object_count, cluster_count * 10, run_count),
        ),
    ] {
        println!(
            "{:<44}{:>11.1}x{:>11.1}x",
            format!("Ten times the {name}"),
            scaled[0] / baseline[0],
            scaled[1] / baseline[1]
        );
    }
}

fn measure_median(run_count: usize, mut measure: impl FnMut() -> f64) -> f64 {
    compute_percentile((0..run_count).map(|_| measure()).collect(), 0.5).unwrap()
}

fn measure_seconds(operation: impl FnOnce()) -> f64 {
    let start_time = Instant::now();
    operation();
    start_time.elapsed().as_secs_f64()
}

fn time_command_to_file(mut command: Command, file: &Path) -> f64 {
    command.stdout(File::create(file).unwrap());
    measure_seconds(|| assert!(command.status().unwrap().success(), "{command:?} failed"))
}

fn build_render_command(directory: &Path) -> Command {
    let mut command = build_pennant_command();
    command
        .current_dir(directory)
        .args(["render", "-f", "base/objects.yaml", "fleet.yaml"]);
    command
}

fn build_kustomize_command(directory: &Path) -> Command {
    let mut command = build_tool_command(Executable::Kustomize);
    command.arg("build").arg(directory);
    command
}

/// Returns the seconds for kustomize and for Pennant. Kustomize builds one overlay per core.
fn measure_fleet_render(object_count: usize, cluster_count: usize, run_count: usize) -> [f64; 2] {
    let directory = create_temp_directory("fleet");
    let names = inputs::write_fleet(&directory, object_count, cluster_count);
    let pennant_seconds = measure_median(run_count, || {
        let mut command = build_render_command(&directory);
        command.args(["--output-dir", "out"]);
        time_command_to_file(command, &directory.join("log"))
    });
    let get_output_path = |name: &String| directory.join(name).join("built.yaml");
    let kustomize_seconds = measure_seconds(|| {
        names.par_iter().for_each(|name| {
            _ = time_command_to_file(
                build_kustomize_command(&directory.join(name)),
                &get_output_path(name),
            )
        })
    });
    names.par_iter().for_each(|name| {
        assert_same_objects(
            &directory.join("out").join(name).join("manifests.yaml"),
            &get_output_path(name),
        )
    });
    [kustomize_seconds, pennant_seconds]
}

fn measure_kustomization(object_count: usize, run_count: usize) -> [f64; 2] {
    let directory = create_temp_directory("kustomization");
    inputs::write_kustomization(&directory, object_count);
    let kustomize_output = directory.join("kustomize.yaml");
    let pennant_output = directory.join("pennant.yaml");
    let render = || {
        let mut command = build_pennant_command();
        command.current_dir(&directory).args([
            "render",
            "-k",
            "overlay",
            "-f",
            "fleet.yaml",
            "--cluster",
            "one",
        ]);
        time_command_to_file(command, &pennant_output)
    };
    let seconds = [
        measure_median(run_count, || {
            time_command_to_file(
                build_kustomize_command(&directory.join("overlay")),
                &kustomize_output,
            )
        }),
        measure_median(run_count, render),
    ];
    assert_same_objects(&pennant_output, &kustomize_output);
    seconds
}

/// Asserts that both files have equal objects, ignoring order and the applied-overrides annotation.
fn assert_same_objects(actual: &Path, expected: &Path) {
    let [actual, expected] = [actual, expected].map(|file| {
        let documents =
            pennant::manifest::parse_manifests("", &fs::read_to_string(file).unwrap()).unwrap();
        let mut objects: Vec<Value> = documents
            .into_iter()
            .map(|document| document.object)
            .collect();
        for annotations in objects
            .iter_mut()
            .filter_map(|object| object.pointer_mut("/metadata/annotations"))
        {
            annotations
                .as_object_mut()
                .unwrap()
                .remove(APPLIED_OVERRIDES);
        }
        objects.sort_by_cached_key(Value::to_key);
        objects
    });
    assert!(!actual.is_empty() && actual.len() == expected.len());
    for (actual_object, expected_object) in actual.iter().zip(&expected) {
        assert!(
            actual_object == expected_object,
            "{actual_object}\n{expected_object}"
        );
    }
}

/// Returns the duration in seconds and the peak memory in MiB of a render into a pipe.
fn measure_time_and_memory(
    object_count: usize,
    cluster_count: usize,
    run_count: usize,
) -> [f64; 2] {
    let directory = create_temp_directory("cost");
    inputs::write_fleet(&directory, object_count, cluster_count);
    let mut peak_mib = 0.0_f64;
    let mut run_render = || {
        let mut child = build_render_command(&directory)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = child.stdout.take().unwrap();
        let status_path = format!("/proc/{}/status", child.id());
        // The peak is readable only while the process runs, which is until its output is consumed.
        while std::io::copy(&mut output.by_ref().take(1 << 20), &mut std::io::sink()).unwrap() > 0 {
            let status = fs::read_to_string(&status_path).unwrap();
            let kib = status.lines().find_map(|line| {
                line.strip_prefix("VmHWM:")?
                    .split_whitespace()
                    .next()?
                    .parse()
                    .ok()
            });
            peak_mib = peak_mib.max(kib.unwrap_or(0.0) / 1024.0);
        }
        assert!(child.wait().unwrap().success());
    };
    let seconds = measure_median(run_count, || measure_seconds(&mut run_render));
    [seconds, peak_mib]
}
