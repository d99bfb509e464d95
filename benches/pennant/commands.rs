//! Times one process run of each command, with one chart and with many charts.
//!
//! `PENNANT_BENCH_CHARTS` sets the chart count. Linux only, because it reads `/proc`.

mod applications;
pub mod apply;
mod bundle;
#[path = "../../tests/it/fleet_commands/local_fleet/fixture.rs"]
#[allow(dead_code, reason = "only the tests use the remaining items")]
mod fixture;
#[path = "../../tests/it/migration/karmada.rs"]
mod karmada;
mod migration;
mod real;
mod simulated;

use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use indexmap::IndexMap;
use serde_json::{Value, json};

use self::fixture::LocalFleetFixture;
use crate::harness::{CommandRunner, create_temp_directory, run_pennant};
use crate::read_size_variable;

/// Other benchmarks measure the servers among these, and the rest need real pods.
const EXEMPT_COMMANDS: [&str; 7] = [
    "ui ",
    "hub ",
    "agent ",
    "replica-group ",
    "db failover ",
    "db backups ",
    "db rotate-credentials ",
];

pub fn run_benchmark() {
    let chart_count = read_size_variable("CHARTS", 200);
    let [single_chart, many_charts] = [1, chart_count].map(|chart_count| {
        let mut timer = CommandTimer::default();
        real::measure_commands(&mut timer, chart_count);
        applications::measure_commands(&mut timer, chart_count);
        simulated::measure_commands(&mut timer, chart_count);
        migration::measure_commands(&mut timer, chart_count);
        timer.measurements
    });
    println!(
        "{:<72}{:>10}{:>14}",
        "Milliseconds",
        "1 chart",
        format!("{chart_count} charts")
    );
    for (name, value) in &single_chart {
        println!("{name:<72}{value:>10.1}{:>14.1}", many_charts[name]);
    }
    let local_fleet = measure_local_fleet();
    for (name, value) in &local_fleet {
        println!("{name:<72}{value:>10.1}");
    }

    let is_timed = |command: &String| {
        single_chart
            .keys()
            .chain(local_fleet.keys())
            .any(|name| format!("{name} ").starts_with(command))
    };
    let mut untimed = [&[][..], &["app"], &["db"], &["rollout"], &["token"]]
        .map(list_subcommands)
        .concat();
    untimed.retain(|command| !is_timed(command));
    assert_eq!(
        untimed, EXEMPT_COMMANDS,
        "every other command must be timed"
    );
}

/// Returns the subcommands of `parent`, each with a trailing space.
fn list_subcommands(parent: &[&str]) -> Vec<String> {
    let help = run_pennant(&[parent, &["--help"]].concat()).expect_success();
    let names = (help.lines())
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| name.starts_with(char::is_alphabetic) && *name != "help");
    names
        .map(|name| [parent, &[name, ""]].concat().join(" "))
        .collect()
}

fn measure_local_fleet() -> IndexMap<String, f64> {
    let mut timer = CommandTimer::default();
    let fleet = LocalFleetFixture::new();
    let command = || fleet.build_command(&[]);
    timer.time_commands(
        command,
        "(a hub and 3 members)",
        &["up --example quickstart"],
    );
    timer.time_commands(command, "(while they run)", &["up", "down"]);
    timer.time_commands(command, "(after down)", &["up", "down --purge"]);
    timer.measurements
}

/// Times command lines. An uppercase argument is a placeholder for a value in `placeholders`.
pub struct CommandTimer {
    directory: PathBuf,
    placeholders: IndexMap<&'static str, String>,
    measurements: IndexMap<String, f64>,
}

impl Default for CommandTimer {
    fn default() -> Self {
        Self {
            directory: create_temp_directory("commands"),
            placeholders: IndexMap::new(),
            measurements: IndexMap::new(),
        }
    }
}

impl CommandTimer {
    fn write_manifests(&mut self, placeholder: &'static str, objects: &[Value]) {
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        let file = self.directory.join(placeholder);
        std::fs::write(&file, serde_saphyr::to_string(&list).unwrap()).unwrap();
        self.placeholders
            .insert(placeholder, file.to_str().unwrap().to_owned());
    }

    /// Times each of `lines`, which must succeed. `note` is appended to each measurement's name.
    fn time_commands(&mut self, build_command: impl Fn() -> Command, note: &str, lines: &[&str]) {
        for line in lines {
            let mut command = build_command();
            command.args(line.split(' ').map(|argument| {
                self.placeholders
                    .get(argument)
                    .map_or(argument, String::as_str)
            }));
            command.current_dir(&self.directory);
            let output = self.time_closure(format!("{line} {note}").trim_end(), || {
                command.run_to_completion()
            });
            // `diff` exits with 1 if there are changes.
            if !(line.starts_with("diff ") && output.exit_code == 1) {
                output.expect_success();
            }
        }
    }

    fn time_closure<T>(&mut self, name: &str, operation: impl FnOnce() -> T) -> T {
        let start_time = Instant::now();
        let result = operation();
        self.record_measurement(name, start_time.elapsed().as_secs_f64() * 1000.0);
        result
    }

    fn record_measurement(&mut self, name: &str, value: f64) {
        eprintln!("{name}: {value:.1}");
        assert!(
            self.measurements.insert(name.to_owned(), value).is_none(),
            "{name} is measured twice"
        );
    }
}
