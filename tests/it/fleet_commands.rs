//! The commands that run a local fleet, register members, and read and write objects.

mod apply_sets;
pub mod docs_examples;
mod installing;
mod joining;
pub mod kubectl;
mod local_fleet;
mod normalization;
mod objects;
mod promoting;
mod pruning;
mod pull_mode;
mod servers;
mod tenancy;
mod undecodable;

use std::path::Path;

/// Writes `text` to `directory/name`, and returns the path.
fn write_file(directory: &Path, name: &str, text: &str) -> String {
    std::fs::write(directory.join(name), text).unwrap();
    directory.join(name).to_str().unwrap().to_owned()
}

/// Returns the quickstart manifests as one YAML stream, moved to `namespace`.
fn load_quickstart(namespace: &str) -> String {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("policies/quickstart");
    let files = ["propagation.yaml", "shop.yaml", "overrides.yaml"]
        .map(|name| std::fs::read_to_string(directory.join(name)).unwrap());
    files
        .join("---\n")
        .replace(": shop\n", &format!(": {namespace}\n"))
}

#[track_caller]
fn assert_contains_all(text: &str, expected_substrings: &[&str]) {
    for expected in expected_substrings {
        assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
    }
}

/// Asserts that a line of `table` contains the space-separated `expected_cells` in order.
#[track_caller]
fn assert_row(table: &str, expected_cells: &str) {
    let matches = |line: &str| {
        let mut cells = line.split_whitespace();
        expected_cells
            .split(' ')
            .all(|expected| cells.any(|cell| cell == expected))
    };
    assert!(
        table.lines().any(matches),
        "expected a row {expected_cells:?} in:\n{table}"
    );
}
