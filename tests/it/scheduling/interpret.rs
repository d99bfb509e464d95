//! Tests of `pennant interpret`, which needs no API server.

use std::fs;

use pennant::manifest::parse_yaml;
use serde_json::json;

use super::WORKER_POOL_PATH;
use crate::harness::{CommandOutput, CommandRunner, build_pennant_command, create_temp_directory};

const WORKER_POOL_HEADER: &str =
    "apiVersion: example.com/v1\nkind: WorkerPool\nmetadata: {name: crew, namespace: shop}\n";

fn run_interpret(arguments: &str) -> CommandOutput {
    let directory = create_temp_directory("interpret");
    let hooks = fs::read_to_string(WORKER_POOL_PATH).unwrap();
    let template = "spec: {workers: 5, settings: tuning}";
    let live = "spec: {workers: 2, paused: true}\nstatus: {readyWorkers: 1}";
    let items = "clusterName: eu\nstatus: {readyWorkers: 2}\n---\n\
                 - status: {readyWorkers: 3}\n- clusterName: ap";
    for (name, text) in [
        ("template", format!("{WORKER_POOL_HEADER}{template}")),
        ("live", format!("{WORKER_POOL_HEADER}{live}")),
        ("items", items.into()),
        ("misspelled", "clusterName: eu\n---\nstatos: {}".into()),
        (
            "broken",
            hooks.replace("pool.spec.workers = share", "pool.spec.workers = = share"),
        ),
        (
            "failing",
            hooks.replace("live.status ~= nil and", "live.stats.up and"),
        ),
        ("hooks", hooks),
    ] {
        fs::write(directory.join(name), text).unwrap();
    }
    build_pennant_command()
        .current_dir(directory)
        .arg("interpret")
        .args(arguments.split(' '))
        .run_to_completion()
}

#[test]
fn interpret_runs_each_hook_on_files() {
    for (arguments, pointer, expected) in [
        (
            "interpretReplica --desired-file template",
            "",
            json!({"replica": 5, "requires": {"resourceRequest": {"cpu": "250m"}}}),
        ),
        (
            "reviseReplica --observed-file template --desired-replica 2",
            "/revised/spec/workers",
            json!(2),
        ),
        (
            "retain --desired-file template --observed-file live",
            "/retained/spec/paused",
            json!(true),
        ),
        (
            "InterpretHealth --observed-file live",
            "/healthy",
            json!(false),
        ),
        (
            "interpretStatus --observed-file live",
            "/status",
            json!({"readyWorkers": 1}),
        ),
        (
            "interpretDependency --desired-file template",
            "/dependencies/0/name",
            json!("tuning"),
        ),
        (
            "aggregateStatus --desired-file template --status-file items",
            "/aggregatedStatus/status/readyWorkers",
            json!(5),
        ),
    ] {
        let result = parse_yaml(
            &run_interpret(&format!("-f hooks --operation {arguments}")).expect_success(),
        )
        .unwrap();
        assert_eq!(result.pointer(pointer), Some(&expected), "{arguments}");
    }
    assert!(
        run_interpret("-f hooks --check")
            .expect_success()
            .contains("example.com/v1 WorkerPool   Retain, GetReplicas")
    );
    let built_in = run_interpret("--operation interpretHealth --observed-file live");
    assert!(
        built_in.stderr.contains("no InterpretHealth hook")
            && built_in.expect_success().contains("healthy: true")
    );
}

#[test]
fn interpret_reports_errors_with_source_location() {
    for (arguments, expected) in [
        (
            "-f broken --check",
            "broken:43: spec.customizations.replicaRevision.luaScript: line 2: unexpected symbol",
        ),
        (
            "-f live --check",
            "-f contain no ResourceInterpreterCustomization",
        ),
        (
            "-f failing --operation interpretHealth --observed-file live",
            "line 2: attempt to index field 'stats'",
        ),
        (
            "-f hooks --operation interpretHealth",
            "requires --desired-file or --observed-file",
        ),
        (
            "-f hooks --operation interpretHealth --observed-file hooks",
            "hooks: expected one object, but found 2",
        ),
        (
            "-f hooks --operation aggregateStatus --desired-file template --status-file misspelled",
            "misspelled:3: item.statos",
        ),
    ] {
        let message = run_interpret(arguments).expect_failure();
        assert!(message.contains(expected), "{arguments}: {message}");
    }
    assert_eq!(
        run_interpret("-f hooks --operation retain --desired-file template").exit_code,
        2
    );
}
