//! `up` and `down`.

mod fixture;

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};

pub use self::fixture::LocalFleetFixture;
use super::{assert_contains_all, assert_row, load_quickstart, write_file};
use crate::harness::{BackgroundProcess, CommandRunner, create_temp_directory, wait_until};

#[test]
fn up_propagates_quickstart_and_restarts_only_stopped_processes() {
    let fleet = LocalFleetFixture::new();
    let first_output = fleet
        .run_pennant(&["up", "--pull-members", "1", "-f", "policies/quickstart"])
        .expect_success();
    for row in [
        "member1 eu Deployment shop/web 5 x eu.registry.example/shop/web:1.0 all-regions local-registry, eu-capacity",
        "member2 us Deployment shop/web 2 x us.registry.example/shop/web:1.0 all-regions local-registry",
        "member3 ap Service shop/web all-regions -",
        "member1 eu ConfigMap shop/settings all-regions eu-currency",
    ] {
        assert_row(&first_output, row);
    }
    assert_contains_all(
        &first_output,
        &["no containers run", "hub/kubeconfig", "member3/kubeconfig"],
    );
    let has_ready_count = |cluster, count| {
        fleet
            .run_pennant(&["get", "deploy", "-n", "shop", "-C", cluster])
            .stdout
            .contains(count)
    };
    wait_until("the pods are ready", || {
        has_ready_count("member1", "5/5") && has_ready_count("member3", "2/2")
    });
    wait_until("doctor reports no diagnostics", || {
        fleet
            .run_pennant(&["doctor"])
            .stdout
            .contains("errors: 0, warnings: 0")
    });
    for verb in ["logs", "attach", "exec"] {
        let stderr = fleet
            .run_pennant(&[verb, "deploy/web", "-n", "shop", "-C", "member1"])
            .expect_failure();
        assert_contains_all(&stderr, &["no containers run on member1"]);
    }

    let list_sync_modes = || {
        let clusters = fleet
            .run_pennant(&["get", "members", "-o", "json"])
            .expect_success();
        let clusters: serde_json::Value = serde_json::from_str(&clusters).unwrap();
        let items = clusters["items"].as_array().unwrap().iter();
        Vec::from_iter(items.map(|cluster| cluster["spec"]["syncMode"].clone()))
    };
    assert_eq!(list_sync_modes(), ["Push", "Push", "Pull"]);

    let read_pids = || {
        [
            "hub/pennant.pid",
            "hub/etcd.pid",
            "member3/agent.pid",
            "member1/kube-apiserver.pid",
        ]
        .map(|file| fleet.read_file(file))
    };
    let initial_pids = read_pids();
    let empty_directory = create_temp_directory("no-checkout");
    assert_eq!(
        fleet
            .build_command(&["up", "--example", "quickstart"])
            .current_dir(empty_directory)
            .run_to_completion()
            .expect_success(),
        first_output
    );
    assert_eq!(read_pids(), initial_pids);

    // A member's API server is killed, and another process binds its port.
    let api_server_pid = Pid::from_raw(
        fleet
            .read_file("member2/kube-apiserver.pid")
            .parse()
            .unwrap(),
    )
    .unwrap();
    kill_process(api_server_pid, Signal::KILL).unwrap();
    let _listener = wait_until("the member's port is free", || {
        TcpListener::bind(fleet.read_server_address("member2"))
    });
    assert_eq!(fleet.run_pennant(&["up"]).expect_success(), first_output);
    assert!(has_ready_count("member2", "2/2") && read_pids() == initial_pids);

    // An APIService that was active on the hub blocks namespace deletion until the server restarts.
    let apply_api_service = |labels: &str| {
        let manifest = format!(
            "{{apiVersion: apiregistration.k8s.io/v1, kind: APIService, metadata: {{name: v1.example.com, labels: {labels}}}, \
              spec: {{group: example.com, version: v1, groupPriorityMinimum: 1, versionPriority: 1, \
              service: {{namespace: default, name: absent}}}}}}"
        );
        fleet
            .build_command(&["apply", "-f", "-"])
            .run_with_input(manifest)
            .expect_success();
    };
    apply_api_service("{pennant.dev/hub-only: 'true'}");
    wait_until("the APIService is active on the hub", || {
        fleet
            .run_pennant(&["get", "apiservices"])
            .stdout
            .contains("ServiceNotFound")
    });
    apply_api_service("{a: b}");
    wait_until("doctor reports the stale APIService", || {
        fleet
            .run_pennant(&["doctor"])
            .stdout
            .contains("still in its discovery")
    });
    fleet.run_pennant(&["up"]).expect_success();

    // The hub's controller manager finalizes the namespace, and those of the members delete the
    // pods.
    fleet
        .run_pennant(&["delete", "-f", "policies/quickstart"])
        .expect_success();
    wait_until("the namespace is deleted", || {
        fleet
            .run_pennant(&["get", "ns", "shop"])
            .stderr
            .contains("not found")
    });
    wait_until("the pods are deleted", || {
        fleet
            .run_pennant(&["get", "pods", "-A", "-s", "members"])
            .expect_success()
            .is_empty()
    });
    assert_contains_all(
        &fleet.run_pennant(&["prune", "--yes"]).expect_success(),
        &["Namespace shop removed from member1"],
    );

    assert_eq!(list_sync_modes(), ["Push", "Push", "Pull"]);
    fleet
        .run_pennant(&["up", "--pull-members", "0"])
        .expect_success();
    assert_eq!(list_sync_modes(), ["Push"; 3]);

    assert_contains_all(
        &fleet.run_pennant(&["down"]).expect_success(),
        &["stopped 16 processes"],
    );
    assert_contains_all(
        &fleet.run_pennant(&["down"]).expect_success(),
        &["stopped 0 processes"],
    );
    assert!(fleet.directory.join("hub/etcd").exists());
}

#[test]
fn down_stops_only_fleet_processes_after_interrupted_up() {
    let fleet = LocalFleetFixture::new();
    let directory = create_temp_directory("manifests");
    assert_contains_all(
        &fleet.run_pennant(&["down"]).expect_success(),
        &["no local fleet"],
    );
    let broken = write_file(&directory, "broken.yaml", "kind: [\n");
    let invalid = write_file(
        &directory,
        "invalid.yaml",
        &load_quickstart("shop").replace("operator: Exists", "operator: Has"),
    );
    for (file, cause) in [
        (broken.as_str(), "broken.yaml:"),
        (&invalid, "invalid.yaml:"),
        ("absent", "absent"),
    ] {
        assert_contains_all(
            &fleet.run_pennant(&["up", "-f", file]).expect_failure(),
            &[cause],
        );
    }
    assert_eq!(fleet.run_pennant(&["up", "--members", "0"]).exit_code, 2);
    assert!(
        !fleet.directory.exists(),
        "invalid input must not create the fleet directory"
    );
    assert_contains_all(
        &fleet
            .run_pennant(&["up", "--dir", directory.to_str().unwrap()])
            .expect_failure(),
        &["is not empty"],
    );

    let up = BackgroundProcess::spawn_command(
        &mut fleet.build_command(&["up", "--members", "1"]),
        &directory.join("up.log"),
    );
    wait_until("the member's API server accepts connections", || {
        TcpStream::connect(fleet.read_server_address("member1"))
    });
    drop(up);
    let stopped = fleet.run_pennant(&["down"]).expect_success();
    assert!(
        stopped.starts_with("stopped") && !stopped.contains(" 0 processes"),
        "{stopped}"
    );
    assert!(TcpStream::connect(fleet.read_server_address("member1")).is_err());

    // The PID file now refers to an unrelated process.
    let mut unrelated_process = BackgroundProcess::spawn_command(
        Command::new("sleep").arg("600"),
        &directory.join("sleep.log"),
    );
    fs::write(
        fleet.directory.join("hub/etcd.pid"),
        format!("{}\n", unrelated_process.pid()),
    )
    .unwrap();
    assert_contains_all(
        &fleet.run_pennant(&["down"]).expect_success(),
        &["stopped 0 processes"],
    );
    unrelated_process.assert_running();

    fleet
        .build_command(&["up", "-f", "-"])
        .run_with_input(load_quickstart("kept"))
        .expect_success();
    fleet.run_pennant(&["down"]).expect_success();
    let restart_output = fleet.run_pennant(&["up"]).expect_success();
    assert_row(&restart_output, "member1 eu Deployment kept/web 5");
    assert!(!restart_output.contains("member2"), "{restart_output}");
    assert_contains_all(
        &fleet.run_pennant(&["down", "--purge"]).expect_success(),
        &["stopped 8 processes"],
    );
    assert!(!fleet.directory.join("hub").exists());
    unrelated_process.assert_running();
}
