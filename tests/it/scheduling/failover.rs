//! Tests of eviction and rescheduling: by command, by taint and by application health.

use std::time::Duration;

use super::*;
use crate::harness::{
    BackgroundProcess, TcpFaultProxy, assert_stays_true, assert_stays_true_for,
    create_temp_directory, get_ap_member, get_eu_member, get_us_member,
};

const FAILOVER_PLACEMENT: &str = "placement: {clusterAffinities: [\
    {affinityName: a, clusterNames: [eu]}, {affinityName: b, clusterNames: [us]}]}";

#[test]
fn cordon_drain_and_rebalance_update_target_clusters() {
    let hub = TestHub::start_with_members();
    let fixture = SchedulingFixture::new(&hub);
    assert_eq!(
        fixture.run_pennant("cordon ap").expect_success(),
        "cluster/ap cordoned\n"
    );
    assert!(
        fixture
            .run_pennant("cordon eu mars")
            .expect_failure()
            .contains(r#"no member "mars""#)
    );
    assert_eq!(
        fixture
            .run_pennant("cordon eu ap --dry-run")
            .expect_success(),
        "cluster/eu cordoned (dry run)\ncluster/ap already cordoned (dry run)\n"
    );
    let config_map = fixture.apply_object("v1/ConfigMap", "settings", "");
    let web = fixture.apply_deployment(
        "web",
        "spec: {replicas: 6, \
         template: {spec: {volumes: [{name: v, configMap: {name: settings}}]}}}",
    );
    fixture.apply_propagation_policy(
        "web",
        &[&web],
        "propagateDeps: true, placement: {replicaScheduling: {}}",
    );
    fixture.wait_for_distribution(&web, "eu=3 us=3");
    fixture.run_pennant("uncordon ap").expect_success();
    assert!(
        fixture
            .run_pennant("rebalance deploy/web --dry-run")
            .expect_success()
            .contains("eu=3, us=3   ap=2, eu=2, us=2")
    );
    assert_stays_true("replicas are not reassigned without a rebalance", || {
        fixture.format_distribution(&web) == "eu=3 us=3"
    });
    fixture.run_pennant("rebalance --all").expect_success();
    fixture.wait_for_distribution(&web, "eu=2 us=2 ap=2");
    let rendered = fixture
        .run_pennant("render --cluster ap -o json")
        .expect_success();
    assert!(rendered.contains(r#""replicas": 2"#), "{rendered}");

    let pinned = fixture.apply_object("v1/ConfigMap", "pinned", "");
    let agent = fixture.apply_object("v1/ConfigMap", "agent", "");
    let pvc = fixture.apply_object(
        "v1/PersistentVolumeClaim",
        "data",
        "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}",
    );
    fixture.apply_propagation_policy("pinned", &[&pinned], EU_PLACEMENT);
    fixture.apply_propagation_policy(
        "agent",
        &[&agent],
        "placement: {clusterTolerations: [{operator: Exists}]}",
    );
    fixture.apply_propagation_policy("data", &[&pvc], EU_US_PLACEMENT);
    fixture.run_pennant("wait --for applied").expect_success();
    let preview = fixture.run_pennant("drain eu --dry-run").expect_success();
    for (object, expected) in [
        (
            "/web",
            "ap=3, us=3   evicted once the object is healthy on the other clusters",
        ),
        ("/settings", "evicted after its dependents"),
        ("/pinned", "cannot be evicted: no other cluster is feasible"),
        ("/agent", "retained: the policy tolerates the taint"),
        ("/data", "retained: orphaned until `pennant prune`"),
    ] {
        assert!(
            preview
                .lines()
                .any(|line| line.contains(object) && line.contains(expected)),
            "{object}\n{preview}"
        );
    }
    assert!(
        fixture
            .run_pennant("drain eu")
            .expect_failure()
            .contains("pinned cannot be evicted from eu, so nothing was changed")
    );
    assert_eq!(
        hub.get_object("Cluster", "", "eu").unwrap()["spec"]["taints"],
        Value::Null
    );

    let mut drain = BackgroundProcess::spawn_command(
        hub.build_pennant_command().args(["drain", "eu", "--force"]),
        &create_temp_directory("drain").join("log"),
    );
    fixture.wait_for_distribution(&web, "eu=2 us=3 ap=3");
    fixture.write_deployment_status(get_us_member(), &web, PodReadiness::Ready);
    assert_stays_true("eu retains its objects until ap is healthy", || {
        fixture
            .get_member_object(get_eu_member(), &web)
            .and(fixture.get_member_object(get_eu_member(), &config_map))
    });
    drain.assert_running();
    fixture.write_deployment_status(get_ap_member(), &web, PodReadiness::Ready);
    assert!(
        wait_until("drain exits", || drain.poll_exit_status()).success(),
        "{}",
        drain.read_log()
    );
    let is_on_eu = [&web, &config_map, &pinned, &agent, &pvc].map(|template| {
        fixture
            .get_member_object(get_eu_member(), template)
            .is_some()
    });
    assert_eq!(is_on_eu, [false, false, true, true, true]);
    assert!(
        fixture
            .run_pennant("status")
            .expect_success()
            .contains("pennant.dev/drained:NoExecute")
    );
    fixture.run_pennant("uncordon eu").expect_success();
    assert_stays_true("replicas do not fail back without a rebalance", || {
        fixture.format_distribution(&web) == "us=3 ap=3"
    });
}

#[test]
fn drain_retains_policy_objects_until_workloads_are_evicted() {
    let hub = TestHub::start_with_members();
    let fixture = SchedulingFixture::new(&hub);
    let [web, api] =
        ["web", "api"].map(|name| fixture.apply_deployment(name, "spec: {replicas: 1}"));
    let service = fixture.apply_object(
        "v1/Service",
        "web",
        "spec: {selector: {app: web}, ports: [{port: 80}]}",
    );
    let unrelated = fixture.apply_object("v1/ConfigMap", "unrelated", "");
    fixture.apply_propagation_policy("app", &[&web, &api, &service], FAILOVER_PLACEMENT);
    fixture.apply_propagation_policy("unrelated", &[&unrelated], FAILOVER_PLACEMENT);
    fixture.run_pennant("wait --for applied").expect_success();
    let count_eu_objects = || {
        [&web, &api, &service]
            .iter()
            .filter_map(|template| fixture.get_member_object(get_eu_member(), template))
            .count()
    };

    let output = fixture.run_pennant("drain eu --timeout 1s");
    assert!(
        output
            .stdout
            .contains("evicted after the workloads of its policy"),
        "{output:?}"
    );
    fixture.wait_for_distribution(&unrelated, "us");
    fixture.wait_for_distribution(&service, "eu us");
    fixture.write_deployment_status(get_us_member(), &api, PodReadiness::Ready);
    fixture.write_deployment_status(get_us_member(), &web, PodReadiness::NotReady);
    let blocked_message = format!(
        "eviction pending: Deployment {}/web has no healthy replacement",
        fixture.namespace
    );
    for (template, expected) in [
        (
            &web,
            "eviction pending: the replacement on us is not healthy",
        ),
        (&service, &blocked_message),
        (&api, &blocked_message),
    ] {
        wait_until(expected, || {
            fixture.wait_for_sync_state(template, "eu", SyncState::Suspended) == expected
        });
    }
    hub.restart_controller();
    assert_stays_true_for(
        Duration::from_secs(5),
        "eu retains all three objects",
        || count_eu_objects() == 3,
    );
    let preview = fixture.run_pennant("drain eu --dry-run").expect_success();
    let rows: Vec<Vec<&str>> = preview
        .lines()
        .map(|line| line.split_whitespace().collect())
        .collect();
    assert!(
        rows.iter()
            .any(|row| row.starts_with(&["Service"]) && row[2..4] == ["eu", "us"]),
        "{preview}"
    );

    fixture.write_deployment_status(get_us_member(), &web, PodReadiness::Ready);
    fixture
        .run_pennant("drain eu --timeout 90s")
        .expect_success();
    assert_eq!(count_eu_objects(), 0);
}

#[test]
fn taint_and_application_failover_evict_according_to_policy() {
    let hub = TestHub::start_with_members();
    let fixture = SchedulingFixture::new(&hub);
    let config_map = fixture.apply_object("v1/ConfigMap", "settings", "");
    let volume = "spec: {template: {spec: {volumes: [{name: v, configMap: {name: settings}}]}}}";
    let [unhealthy, healthy] =
        ["unhealthy", "healthy"].map(|name| fixture.apply_deployment(name, volume));
    let application_failover = "propagateDeps: true, \
        failover: {application: {decisionConditions: {tolerationSeconds: 3600}}}";
    fixture.apply_propagation_policy(
        "health",
        &[&unhealthy, &healthy],
        &format!("{FAILOVER_PLACEMENT}, {application_failover}"),
    );
    fixture.write_deployment_status(get_eu_member(), &healthy, PodReadiness::Ready);
    fixture.write_deployment_status(get_eu_member(), &unhealthy, PodReadiness::NotReady);
    fixture.run_pennant("wait deploy/healthy").expect_success();
    fixture.apply_propagation_policy(
        "health",
        &[&unhealthy],
        &format!(
            "{FAILOVER_PLACEMENT}, {}",
            application_failover.replace("3600", "2")
        ),
    );
    fixture.wait_for_distribution(&unhealthy, "eu=1 us=1");
    assert_stays_true_for(
        Duration::from_secs(4),
        "both member objects exist while neither is healthy",
        || fixture.format_distribution(&unhealthy) == "eu=1 us=1",
    );
    fixture.write_deployment_status(get_us_member(), &unhealthy, PodReadiness::Ready);
    fixture.wait_for_distribution(&unhealthy, "us=1");
    assert_eq!(
        [
            fixture.format_distribution(&healthy),
            fixture.format_distribution(&config_map)
        ],
        ["eu=1", "eu us"]
    );

    let [direct, tolerant] =
        ["direct", "tolerant"].map(|name| fixture.apply_object("v1/ConfigMap", name, ""));
    fixture.apply_propagation_policy(
        "direct",
        &[&direct],
        &format!("{FAILOVER_PLACEMENT}, failover: {{cluster: {{purgeMode: Directly}}}}"),
    );
    let set_toleration_seconds = |seconds: u32| {
        let toleration = format!(
            "placement: {{clusterTolerations: [{{key: fire, operator: Exists, effect: NoExecute, \
             tolerationSeconds: {seconds}}}], "
        );
        fixture.apply_propagation_policy(
            "tolerant",
            &[&tolerant],
            &FAILOVER_PLACEMENT.replace("placement: {", &toleration),
        );
    };
    set_toleration_seconds(3600);
    fixture.wait_for_distribution(&tolerant, "eu");
    fixture.wait_for_distribution(&direct, "eu");
    get_eu_member().patch_object(
        "ConfigMap",
        &fixture.namespace,
        "direct",
        json!({"metadata": {"finalizers": ["example.com/slow"]}}),
    );
    assert_eq!(
        fixture
            .run_pennant("taint clusters eu fire=yes:NoExecute")
            .expect_success(),
        "cluster/eu tainted\n"
    );
    fixture.wait_for_sync_state(&direct, "eu", SyncState::Deleting);
    assert_stays_true("us has neither ConfigMap while eu has both", || {
        fixture.format_distribution(&direct) == "eu"
            && fixture.format_distribution(&tolerant) == "eu"
    });
    get_eu_member().patch_object(
        "ConfigMap",
        &fixture.namespace,
        "direct",
        json!({"metadata": {"finalizers": null}}),
    );
    fixture.wait_for_distribution(&direct, "us");
    let time_added: jiff::Timestamp = serde_json::from_value(
        hub.get_object("Cluster", "", "eu").unwrap()["spec"]["taints"][0]["timeAdded"].take(),
    )
    .unwrap();
    set_toleration_seconds(time_added.duration_until(jiff::Timestamp::now()).as_secs() as u32 + 3);
    fixture.wait_for_distribution(&tolerant, "us");
}

#[test]
fn failover_runs_for_single_outage_but_not_majority_outage() {
    let flags = [
        "--leader-elect=false",
        "--cluster-status-update-frequency=500ms",
        "--cluster-failure-threshold=8s",
    ];
    let hub = TestHub::start_on_server(TestServer::start_hub(), &flags);
    let proxies = get_shared_members()
        .each_ref()
        .map(TcpFaultProxy::from_server);
    for (member, proxy) in get_shared_members().iter().zip(&proxies) {
        hub.add_member_at_url(member, &proxy.format_url());
    }
    let fixture = SchedulingFixture::new(&hub);
    let web = fixture.apply_deployment("web", "spec: {replicas: 2}");
    fixture.apply_propagation_policy("p", &[&web], FAILOVER_PLACEMENT);
    fixture.write_deployment_status(get_eu_member(), &web, PodReadiness::Ready);
    fixture.wait_for_field(&hub, &web, "/status/readyReplicas", 2);
    let original = fixture.get_member_object(get_eu_member(), &web).unwrap();
    let mut watcher = BackgroundProcess::spawn_command(
        hub.build_pennant_command().args(["status", "-w"]),
        &create_temp_directory("status").join("log"),
    );
    wait_until("status -w shows the Deployment as healthy", || {
        watcher.read_log().contains("eu         1/1       1/1")
    });

    // Without a taint policy an unreachable member remains a target, and only the status changes.
    proxies[0].close_connections();
    let template = fixture.wait_for_field(&hub, &web, "/status/readyReplicas", Value::Null);
    assert_eq!(template["status"]["conditions"][0]["status"], "False");
    wait_until("status -w shows that eu is unreachable", || {
        watcher.read_log().contains("eu         1/1       0/1")
            && watcher.read_log().contains("last observed at 20")
    });
    watcher.assert_running();
    assert_eq!(fixture.format_distribution(&web), "eu=2");
    proxies[0].resume_forwarding();
    hub.wait_until_ready("eu");

    let format_condition_match = |status: &str| {
        format!("[{{conditionType: Ready, operator: In, statusValues: ['{status}']}}]")
    };
    hub.apply_objects(parse_flow_map(&format!(
        "apiVersion: policy.karmada.io/v1alpha1, kind: ClusterTaintPolicy, metadata: {{name: down}}, \
         spec: {{addOnConditions: {}, removeOnConditions: {}, taints: [{{key: down, effect: NoExecute}}]}}",
        format_condition_match("False"),
        format_condition_match("True")
    )));
    // In a real outage the members disconnect and reconnect at slightly different times.
    let clusters = hub.record_watch_events("Cluster", "");
    let bindings = hub.record_watch_events("ResourceBinding", &fixture.namespace);
    let assert_stays_untainted = || {
        assert_stays_true_for(Duration::from_millis(700), "no Cluster is tainted", || {
            clusters
                .get_applied_objects()
                .iter()
                .all(|cluster| cluster["spec"]["taints"].is_null())
        })
    };
    for proxy in &proxies {
        proxy.close_connections();
        assert_stays_untainted();
    }
    for member in get_shared_members() {
        hub.wait_until_not_ready(member.name());
    }
    for proxy in proxies.iter().rev() {
        proxy.resume_forwarding();
        assert_stays_untainted();
    }
    for member in get_shared_members() {
        hub.wait_until_ready(member.name());
    }
    assert_stays_untainted();
    assert!(
        bindings
            .get_applied_objects()
            .iter()
            .all(|binding| binding["spec"]["leaving"].is_null())
    );

    proxies[0].close_connections();
    fixture.wait_for_distribution(&web, "eu=2 us=2");
    assert_eq!(
        fixture
            .get_member_object(get_eu_member(), &web)
            .unwrap()
            .get_metadata_field("uid"),
        original.get_metadata_field("uid")
    );
    fixture.write_deployment_status(get_us_member(), &web, PodReadiness::Ready);
    fixture.run_pennant("wait deploy/web").expect_success();
    proxies[0].resume_forwarding();
    fixture.wait_for_distribution(&web, "us=2");
    hub.wait_for_object("Cluster", "", "eu", |cluster| {
        cluster["spec"]["taints"]
            .as_array()
            .is_none_or(Vec::is_empty)
    });
}
