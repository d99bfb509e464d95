//! Startup errors, leader election and recovery from etcd data loss.

use pennant::api::labels::{IDENTITY_SECRET, SYSTEM_NAMESPACE};
use rustix::process::Signal;

use super::*;
use crate::harness::{
    LeaderCandidate, TcpFaultProxy, assert_stays_true, create_temp_directory, get_eu_member,
    run_pennant, wait_until,
};

#[test]
fn hub_reports_startup_configuration_errors() {
    let directory = create_temp_directory("kubeconfigs");
    let invalid_kubeconfig = directory.join("broken");
    std::fs::write(&invalid_kubeconfig, "clusters: [").unwrap();
    for file in [invalid_kubeconfig, directory.join("missing")] {
        assert!(
            run_pennant(&["hub", "--kubeconfig", file.to_str().unwrap()])
                .expect_failure()
                .contains(file.to_str().unwrap())
        );
    }

    let server = TestServer::start_hub();
    let mut foreign_crd = build_widget_crd("policy.karmada.io", "");
    foreign_crd["metadata"]["name"] = "overridepolicies.policy.karmada.io".into();
    foreign_crd["spec"]["names"] = json!({"kind": "OverridePolicy", "plural": "overridepolicies"});
    server.apply_objects(&foreign_crd);
    let error = server.run_pennant(&["hub"]).expect_failure();
    assert!(
        error.contains("overridepolicies.policy.karmada.io was installed by another controller"),
        "{error}"
    );
    assert_eq!(server.list_objects("CustomResourceDefinition", "").len(), 1);

    server.delete_object("CustomResourceDefinition", "", foreign_crd.name());
    server.wait_for_deletion("CustomResourceDefinition", "", foreign_crd.name());
    let hub = TestHub::start_on_server(server, &["--hub-id=first"]);
    assert!(
        hub.run_pennant(&["hub", "--hub-id=second"])
            .expect_failure()
            .contains("already has the id first")
    );
}

#[test]
fn leader_election_fails_over_to_standby() {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    hub.kill_controller();
    let namespace = hub.create_namespace("standby");
    let proxy = TcpFaultProxy::from_server(&hub);
    let propagate_value = |value: &str| {
        hub.apply_objects(build_config_map(&namespace, "a", value));
        wait_for_value(get_eu_member(), &namespace, "a", value);
    };
    let mut first = LeaderCandidate::start_process(&hub.get_kubeconfig_path());
    wait_until("the first candidate is the leader", || first.is_leader());
    let second = LeaderCandidate::start_process(&hub.write_kubeconfig_for_url(&proxy.format_url()));
    hub.apply_objects(build_propagation_policy(
        &namespace,
        "all",
        &[build_kind_selector("ConfigMap")],
        &[],
    ));
    propagate_value("1");
    // Request counters are updated after the response, and gauges are updated periodically.
    first.wait_for_metric(r#"pennant_member_requests_total{cluster="eu",outcome="applied"}"#);
    for candidate in [&first, &second] {
        candidate.wait_for_metric(r#"pennant_copies{state="Applied",health="Healthy"} 2"#);
    }
    assert!(!second.is_leader() && !second.fetch_endpoint("/metrics").contains("outcome="));

    let monitoring = [
        include_str!("../../../deploy/monitoring/alerts.yaml"),
        include_str!("../../../deploy/monitoring/dashboard.json"),
    ];
    for name in regex::Regex::new(r"pennant_\w+")
        .unwrap()
        .find_iter(&monitoring.concat())
        // A healthy fleet has no series of these. `tests/it/access.rs` reads them.
        .filter(|name| {
            !["pennant_stopped_rollouts", "pennant_unhealthy_copies"].contains(&name.as_str())
        })
    {
        first.wait_for_metric(name.as_str());
    }

    let lease_recorder = hub.record_watch_events("Lease", SYSTEM_NAMESPACE);
    first.process.send_signal(Signal::TERM);
    assert!(
        wait_until("the first candidate exits", || first
            .process
            .poll_exit_status())
        .success()
    );
    let is_released = |lease: &Value| lease["spec"]["holderIdentity"].is_null();
    wait_until("the Lease is released before it expires", || {
        lease_recorder.get_applied_objects().iter().any(is_released)
    });
    propagate_value("2");

    // A leader that can reach its members but not the hub's API server stops leading before the
    // next leader starts.
    let third = LeaderCandidate::start_process(&hub.get_kubeconfig_path());
    proxy.stall_connections();
    wait_until("the third candidate is the leader", || third.is_leader());
    assert!(
        !second.is_leader()
            && second.fetch_endpoint("/readyz").contains(" 503 ")
            && second.fetch_endpoint("/healthz").contains(" 200 ")
    );
    assert!(
        !second
            .fetch_endpoint("/metrics")
            .contains("\npennant_member_ready"),
        "the former leader exports stale member metrics"
    );
    propagate_value("3");
    proxy.resume_forwarding();
    drop(third);
    propagate_value("4");
}

#[test]
fn hub_deletes_nothing_after_etcd_restore_or_reset() {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    let namespace = hub.create_namespace("restore");
    let build_placement = |name: &str, clusters| {
        build_propagation_policy(
            &namespace,
            name,
            &[build_name_selector(&build_config_map(&namespace, name, ""))],
            clusters,
        )
    };
    for name in ["old", "revived"] {
        hub.apply_objects(vec![
            build_placement(name, &["eu"]),
            build_config_map(&namespace, name, "1"),
        ]);
        wait_for_sync_state(
            &hub,
            &namespace,
            &format!("{name}-configmap"),
            "eu",
            "Applied",
        );
    }
    // The snapshot contains a pending deletion, after which the user recreates the template.
    get_eu_member().patch_object(
        "ConfigMap",
        &namespace,
        "revived",
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    hub.delete_object("ConfigMap", &namespace, "revived");
    wait_for_sync_state(&hub, &namespace, "revived-configmap", "eu", "Leaving");
    let snapshot = hub.save_snapshot();
    get_eu_member().patch_object(
        "ConfigMap",
        &namespace,
        "revived",
        json!({"metadata": {"finalizers": null}}),
    );
    get_eu_member().wait_for_deletion("ConfigMap", &namespace, "revived");
    hub.apply_objects(vec![
        build_config_map(&namespace, "revived", "2"),
        build_config_map(&namespace, "old", "2"),
        build_placement("new", &["eu"]),
        build_config_map(&namespace, "new", "2"),
    ]);
    let uids = ["old", "revived", "new"].map(|name| {
        wait_for_value(get_eu_member(), &namespace, name, "2")
            .get_metadata_field("uid")
            .to_owned()
    });
    let recorder = get_eu_member().record_watch_events("ConfigMap", &namespace);

    hub.restore_snapshot(Some(&snapshot));
    wait_for_sync_state(&hub, &namespace, "old-configmap", "eu", "Held");
    wait_for_value(get_eu_member(), &namespace, "old", "2");
    hub.run_pennant(&["revert", "--all"]).expect_success();
    wait_for_value(get_eu_member(), &namespace, "old", "1");
    hub.wait_for_deletion("ResourceBinding", &namespace, "revived-configmap");
    hub.wait_for_object("Cluster", "", "eu", |cluster| {
        cluster["status"]["leftBehind"][0]["count"] == 2
    });

    let hub_id = get_eu_member()
        .get_object("ConfigMap", &namespace, "old")
        .unwrap()
        .get_label("pennant.dev/hub")
        .unwrap()
        .to_owned();
    hub.restore_snapshot(None);
    hub.wait_for_object("Secret", SYSTEM_NAMESPACE, IDENTITY_SECRET, |_| true);
    hub.kill_controller();
    hub.delete_object("Secret", SYSTEM_NAMESPACE, IDENTITY_SECRET);
    hub.restart_controller_with_flags(&["--leader-elect=false", "--hub-id", &hub_id]);
    hub.add_member(get_eu_member());
    hub.apply_objects(
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}),
    );
    hub.apply_objects(vec![
        build_placement("old", &["eu"]),
        build_config_map(&namespace, "old", "3"),
    ]);
    assert_eq!(
        wait_for_value(get_eu_member(), &namespace, "old", "3").get_metadata_field("uid"),
        uids[0]
    );
    assert_stays_true("no member object is deleted", || {
        recorder.get_deleted_objects().is_empty()
    });
}
