//! `pennant app`, and the sources, values and previews of applications.

mod adoption;
mod generated;
mod previews;
mod repository;
mod sources;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::harness::{CommandRunner, create_temp_directory};

const CHART_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/app_commands/chart");

fn write_file(directory: &Path, name: &str, content: impl AsRef<[u8]>) -> String {
    let path = directory.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    path.display().to_string()
}

/// Creates a directory with a copy of the test chart in `chart`.
fn create_chart_copy(name: &str) -> PathBuf {
    let directory = create_temp_directory(name);
    let mut command = std::process::Command::new("cp");
    command
        .args(["-R", CHART_PATH])
        .arg(&directory)
        .run_to_completion()
        .expect_success();
    directory
}

#[track_caller]
fn assert_contains_all(text: &str, expected_substrings: &[&str]) {
    for expected in expected_substrings {
        assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
    }
}

fn build_secret(namespace: &str, name: &str, data: Value) -> Value {
    let metadata = json!({"name": name, "namespace": namespace});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})
}

/// Builds a policy of `kind` that selects every object of `selected_kind` in `namespace`.
fn build_policy(kind: &str, namespace: &str, selected_kind: &str, mut spec: Value) -> Value {
    let api_version = match selected_kind {
        "Application" => "pennant.dev/v1alpha1",
        "Deployment" => "apps/v1",
        _ => "v1",
    };
    spec["resourceSelectors"] = json!([{"apiVersion": api_version, "kind": selected_kind}]);
    json!({
        "apiVersion": "policy.karmada.io/v1alpha1",
        "kind": kind,
        "metadata": {"name": selected_kind.to_lowercase(), "namespace": namespace},
        "spec": spec,
    })
}

/// Builds a rule that sets `path` to the key `token` of each region's Secret.
fn build_secret_rule(path: &str) -> Value {
    let source = json!({"secretKeyRef": {"name": "token-${cluster.region}", "key": "token"}});
    json!({
        "variables": true,
        "overriders": {"plaintext": [{"path": path, "operator": "add", "valueFrom": source}]},
    })
}
