//! Benchmarks. `cargo bench -- NAME...` runs the named ones, and `cargo bench` runs all.
//!
//! `PENNANT_BENCH_BINARIES` lists other `pennant` binaries to measure in turn, separated by colons.
#![allow(
    clippy::unwrap_used,
    clippy::panic,
    reason = "a failed step fails the benchmark"
)]

mod applications;
mod autoscaling;
mod commands;
mod databases;
#[path = "../../tests/it/harness.rs"]
mod harness;
mod isolation;
mod kinds;
mod leader_failover;
mod placement;
mod preview;
mod probing;
mod propagation;
mod pull_mode;
mod rollouts;
mod scale;
mod simulation;
mod ui;

// The same allocator as the `pennant` binary.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BENCHMARKS: [(&str, fn()); 18] = [
    ("propagation", propagation::run_benchmark),
    ("kinds", kinds::run_benchmark),
    ("scale", scale::run_benchmark),
    ("large-objects", isolation::measure_large_objects),
    ("policies", isolation::measure_first_write),
    ("tenant", isolation::measure_edit_beside_expensive_tenant),
    ("probing", probing::run_benchmark),
    ("commands", commands::run_benchmark),
    ("apply", commands::apply::run_benchmark),
    ("preview", preview::run_benchmark),
    ("placement", placement::run_benchmark),
    ("autoscaling", autoscaling::run_benchmark),
    ("databases", databases::run_benchmark),
    ("applications", applications::run_benchmark),
    ("rollouts", rollouts::run_benchmark),
    ("ui", ui::run_benchmark),
    ("pull-mode", pull_mode::run_benchmark),
    ("takeover", leader_failover::run_benchmark),
];

fn main() {
    let names: Vec<String> = std::env::args()
        .skip(1)
        .filter(|argument| !argument.starts_with('-'))
        .collect();
    if let Some(unknown) = names
        .iter()
        .find(|name| BENCHMARKS.iter().all(|(known, _)| known != name))
    {
        panic!(
            "unknown benchmark {unknown:?}; expected one of {:?}",
            BENCHMARKS.map(|(name, _)| name)
        );
    }
    for (name, run) in BENCHMARKS {
        if names.is_empty() || names.iter().any(|requested| requested == name) {
            let Some(binaries) = std::env::var_os("PENNANT_BENCH_BINARIES") else {
                println!("## {name}");
                run();
                continue;
            };
            for binary in std::env::split_paths(&binaries) {
                println!("## {name}: {}", binary.display());
                harness::set_pennant_binary(&binary);
                run();
            }
        }
    }
}

/// Reads a positive integer from `PENNANT_BENCH_{name}`, or returns `default` if it is unset.
fn read_size_variable(name: &str, default: usize) -> usize {
    let name = format!("PENNANT_BENCH_{name}");
    let parse = |text: String| text.parse().ok().filter(|number| *number > 0);
    std::env::var(&name)
        .map_or(Some(default), parse)
        .unwrap_or_else(|| panic!("{name} must be a positive number"))
}

fn compute_percentile(mut samples: Vec<f64>, quantile: f64) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples
        .get(((samples.len() as f64 * quantile).ceil() as usize).saturating_sub(1))
        .copied()
}
