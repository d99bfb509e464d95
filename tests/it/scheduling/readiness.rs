//! Tests of the aggregated status, as the real kubectl and Helm interpret it.

use std::fs;
use std::time::Instant;

use pennant::sandbox::node::READY_ANNOTATION;

use super::*;
use crate::harness::{
    BackgroundProcess, assert_stays_true, create_temp_directory, get_eu_member, get_us_member,
};

/// An override rule that keeps the pods on `cluster` from becoming ready.
fn format_unready_pods_rule(cluster: &str) -> String {
    let patch = format!(
        "merge: {{spec: {{template: {{metadata: {{annotations: {{{READY_ANNOTATION}: 'false'}}}}}}}}}}"
    );
    format!("{{targetCluster: {{clusterNames: [{cluster}]}}, overriders: {{{patch}}}}}")
}

#[test]
fn kubectl_and_helm_wait_for_controllers_on_all_members() {
    let hub = TestHub::start_without_members();
    let [east, west] = ["east", "west"].map(TestServer::start_member_with_node);
    hub.add_member(&east);
    hub.add_member(&west);

    let fixture = SchedulingFixture::new(&hub);
    let pod =
        "template: {spec: {restartPolicy: Never, containers: [{name: app, image: 'shop:1'}]}}";
    let job = fixture.apply_object("batch/v1/Job", "batch", &format!("spec: {{{pod}}}"));
    let other_workloads = ["StatefulSet", "DaemonSet"]
        .map(|kind| hub.apply_objects(fixture.build_workload(kind, &kind.to_lowercase(), "")));
    let deployment = fixture.apply_deployment("web", "spec: {replicas: 2}");
    fixture.apply_override_policy(&format_unready_pods_rule("west"));
    fixture.apply_propagation_policy(
        "p",
        &[&deployment, &job, &other_workloads[0], &other_workloads[1]],
        "",
    );
    fixture.wait_for_field(&hub, &deployment, "/status/readyReplicas", 2);
    assert!(
        fixture
            .run_kubectl("rollout status deploy/web --timeout=2s")
            .expect_failure()
            .contains("timed out")
    );
    assert!(
        fixture
            .run_kubectl("wait deploy/web --for=condition=Available --timeout=1s")
            .expect_failure()
            .contains("timed out")
    );
    fixture.apply_override_policy(&format_unready_pods_rule("nowhere"));
    for workload in [
        "deploy/web",
        "statefulset/statefulset",
        "daemonset/daemonset",
    ] {
        fixture
            .run_kubectl(&format!("rollout status {workload} --timeout=90s"))
            .expect_success();
    }
    fixture
        .run_kubectl("wait deploy/web --for=condition=Available --timeout=90s")
        .expect_success();
    fixture
        .run_kubectl("wait job/batch --for=condition=Complete --timeout=90s")
        .expect_success();
    fixture
        .run_kubectl("set image deploy/web app=shop:2")
        .expect_success();
    fixture
        .run_kubectl("rollout status deploy/web --timeout=90s")
        .expect_success();
    for member in [&east, &west] {
        let live = fixture.get_member_object(member, &deployment).unwrap();
        assert_eq!(
            live["spec"]["template"]["spec"]["containers"][0]["image"],
            "shop:2"
        );
        assert_eq!(
            [
                &live["status"]["observedGeneration"],
                &live["status"]["updatedReplicas"]
            ],
            [live.generation(), 2]
        );
    }

    let edge_fixture = SchedulingFixture::new(&hub);
    let unready_metadata = format!("metadata: {{annotations: {{{READY_ANNOTATION}: 'false'}}}}");
    let service = edge_fixture.apply_object(
        "v1/Service",
        "edge",
        "spec: {type: LoadBalancer, ports: [{port: 80}]}",
    );
    let backend = "spec: {defaultBackend: {service: {name: edge, port: {number: 80}}}}";
    let ingress = edge_fixture.apply_object("networking.k8s.io/v1/Ingress", "edge", backend);
    let edge_deployment = edge_fixture.apply_deployment(
        "edge",
        &format!("spec: {{template: {{{unready_metadata}}}}}"),
    );
    let rule = format!(
        "{{targetCluster: {{clusterNames: [west]}}, overriders: {{merge: {{{unready_metadata}}}}}}}"
    );
    edge_fixture.apply_object(
        "policy.karmada.io/v1alpha1/OverridePolicy",
        "patch",
        &format!("spec: {{overrideRules: [{rule}]}}"),
    );
    edge_fixture.apply_propagation_policy("p", &[&service, &ingress, &edge_deployment], "");
    let causes = [
        "Service {}/edge: west: the load balancer has no address",
        "Ingress {}/edge: west: the load balancer has no address",
        "Deployment {}/edge: east, west: not healthy",
    ];
    wait_until("wait reports each cause", || {
        let output = edge_fixture
            .run_pennant("wait svc/edge ingress/edge deploy/edge --timeout 1s")
            .expect_failure();
        let has_all_causes = causes
            .iter()
            .all(|cause| output.contains(&cause.replace("{}", &edge_fixture.namespace)));
        if has_all_causes { Ok(()) } else { Err(output) }
    });
    hub.delete_object("OverridePolicy", &edge_fixture.namespace, "patch");
    edge_fixture
        .run_pennant("wait svc/edge ingress/edge")
        .expect_success();

    let release_fixture = SchedulingFixture::new(&hub);
    let chart = create_temp_directory("chart");
    let objects = [
        release_fixture.build_workload("Deployment", "web", "spec: {replicas: 2}"),
        release_fixture.build_workload("StatefulSet", "store", "spec: {replicas: 2}"),
        release_fixture.build_object("v1/Service", "web", "spec: {ports: [{port: 80}]}"),
        release_fixture.build_object(
            "v1/PersistentVolumeClaim",
            "data",
            "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}",
        ),
    ];
    fs::create_dir(chart.join("templates")).unwrap();
    fs::write(
        chart.join("Chart.yaml"),
        "{apiVersion: v2, name: shop, version: 1.0.0}",
    )
    .unwrap();
    fs::write(
        chart.join("templates/all.yaml"),
        objects
            .each_ref()
            .map(pennant::manifest::to_yaml)
            .join("---\n"),
    )
    .unwrap();
    release_fixture.apply_override_policy(&format_unready_pods_rule("west"));
    release_fixture.apply_propagation_policy("p", &objects.each_ref(), "");
    let mut install = hub.build_tool_command(pennant::sandbox::executables::Executable::Helm);
    install
        .args([
            "install",
            "shop",
            "--wait",
            "--timeout=180s",
            "-n",
            &release_fixture.namespace,
        ])
        .arg(&chart);
    let mut install =
        BackgroundProcess::spawn_command(&mut install, &create_temp_directory("helm").join("log"));
    release_fixture.wait_for_field(&east, &objects[0], "/status/readyReplicas", 2);
    release_fixture
        .run_pennant("wait statefulset/store pvc/data")
        .expect_success();
    assert_stays_true("Helm waits for west", || {
        install.poll_exit_status().is_none()
    });
    release_fixture.apply_override_policy(&format_unready_pods_rule("nowhere"));
    assert!(
        wait_until("Helm exits", || install.poll_exit_status()).success(),
        "{}",
        install.read_log()
    );
    assert_eq!(
        release_fixture
            .get_member_object(&west, &objects[0])
            .unwrap()["status"]["readyReplicas"],
        2
    );

    // Each node has 64 CPUs, and a pod on east requests 48.
    let format_containers = |cpu: u32| {
        format!("containers: [{{name: app, image: a, resources: {{requests: {{cpu: {cpu}}}}}}}]")
    };
    east.apply_objects(fixture.build_object(
        "v1/Pod",
        "hog",
        &format!("spec: {{{}}}", format_containers(48)),
    ));
    let [spread, packed] = ["spread", "packed"].map(|name| {
        fixture.apply_deployment(
            name,
            &format!(
                "spec: {{replicas: 5, template: {{spec: {{{}}}}}}}",
                format_containers(4)
            ),
        )
    });
    fixture.apply_propagation_policy(
        "spread",
        &[&spread],
        "placement: {replicaScheduling: {weightPreference: {dynamicWeight: AvailableReplicas}}}",
    );
    fixture.wait_for_field(&east, &spread, "/spec/replicas", 1);
    fixture.wait_for_field(&west, &spread, "/spec/replicas", 4);
    fixture.apply_propagation_policy(
        "packed",
        &[&packed],
        "placement: {replicaScheduling: {replicaDivisionPreference: Aggregated}}",
    );
    fixture.wait_for_field(&west, &packed, "/spec/replicas", 5);
    fixture
        .run_kubectl("rollout status deploy/spread --timeout=90s")
        .expect_success();

    // A hub whose cluster has nodes and controllers logs warnings about them.
    let hub_with_nodes = TestHub::start_on_server(east, &["--leader-elect=false"]);
    let node_hub_fixture = SchedulingFixture::new(&hub_with_nodes);
    node_hub_fixture.apply_propagation_policy(
        "p",
        &[&node_hub_fixture.apply_deployment("web", "")],
        "",
    );
    wait_until("the hub logs both warnings", || {
        ["the hub has nodes", "own controllers run this template"]
            .iter()
            .all(|text| hub_with_nodes.read_log().contains(text))
    });
    let policy = hub_with_nodes.apply_objects(
        "{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, \
         metadata: {name: own}, spec: \
          {matchConstraints: {resourceRules: [{apiGroups: [''], apiVersions: [v1], \
          operations: [CREATE], resources: [pods]}]}, \
           validations: [{expression: 'true'}]}}",
    );
    assert_stays_true("the cluster's own admission policy stays enabled", || {
        hub_with_nodes
            .get_object("ValidatingAdmissionPolicy", "", "own")
            .unwrap()["spec"]
            == policy["spec"]
    });
}

#[test]
fn wait_blocks_on_override_only_change() {
    let fixture = SchedulingFixture::with_shared_hub();
    let format_tag_rule = |tag: u32| {
        format!(
            "{{targetCluster: {{clusterNames: [us]}}, overriders: {{imageOverrider: \
             [{{component: Tag, operator: replace, value: '{tag}'}}]}}}}"
        )
    };
    fixture.apply_override_policy(&format_tag_rule(2));
    fixture.apply_deployment("web", "spec: {replicas: 3}");
    let deployment = fixture.apply_deployment("web", "spec: {replicas: 2}");
    let secret = fixture.apply_object("v1/Secret", "key", "stringData: {a: b}");
    assert!(
        fixture
            .run_pennant("status deploy/web")
            .expect_failure()
            .contains("is not propagated")
    );
    fixture.apply_propagation_policy("p", &[&deployment, &secret], EU_US_PLACEMENT);
    fixture.write_deployment_status(get_eu_member(), &deployment, PodReadiness::Ready);
    fixture.write_deployment_status(get_us_member(), &deployment, PodReadiness::Ready);
    assert_eq!(
        fixture.run_pennant("wait").expect_success(),
        "2 objects are healthy on every target\n"
    );
    fixture.wait_for_field(fixture.hub, &deployment, "/status/observedGeneration", 2);

    // A second field manager changes only the Secret's resourceVersion and managedFields.
    fixture.hub.apply_objects_as(
        "another",
        fixture.build_object("v1/Secret", "key", "data: {a: Yg==}"),
    );
    fixture.apply_override_policy(&format_tag_rule(3));
    let directory = create_temp_directory("wait");
    fs::write(
        directory.join("web.json"),
        fixture.build_workload("Deployment", "web", "").to_string(),
    )
    .unwrap();
    let mut wait_process = BackgroundProcess::spawn_command(
        fixture
            .hub
            .build_pennant_command()
            .args(["wait", "-f"])
            .arg(directory.join("web.json")),
        &directory.join("log"),
    );
    wait_until("wait reports cluster us as pending", || {
        wait_process.read_log().contains("web: us")
    });
    assert_eq!(
        fixture
            .wait_for_field(fixture.hub, &deployment, "/status/observedGeneration", 1)
            .generation(),
        2
    );
    fixture.wait_for_field(
        get_us_member(),
        &deployment,
        "/spec/template/spec/containers/0/image",
        "shop:3",
    );
    wait_process.assert_running();
    fixture.write_deployment_status(get_us_member(), &deployment, PodReadiness::Ready);
    assert!(wait_until("wait exits", || wait_process.poll_exit_status()).success());
    fixture.wait_until_applied(&secret);
}

#[test]
fn status_writes_are_coalesced_under_frequent_member_updates() {
    let fixture = SchedulingFixture::with_shared_hub();
    let deployment = fixture.apply_deployment("web", "spec: {replicas: 1000}");
    fixture.apply_propagation_policy("p", &[&deployment], EU_US_PLACEMENT);
    fixture.wait_until_applied(&deployment);
    let templates = fixture
        .hub
        .record_watch_events("Deployment", &fixture.namespace);
    let bindings = fixture
        .hub
        .record_watch_events("ResourceBinding", &fixture.namespace);
    let start_time = Instant::now();
    for ready_replicas in 1..=150 {
        for member in [get_eu_member(), get_us_member()] {
            member.patch_status(
                "Deployment",
                &fixture.namespace,
                "web",
                json!({"observedGeneration": 1, "replicas": 1000, "readyReplicas": ready_replicas}),
            );
        }
    }
    fixture.wait_for_field(fixture.hub, &deployment, "/status/readyReplicas", 300);
    // The limit is one write per second, so the bound scales with the elapsed time.
    let write_count = templates.get_applied_objects().len() as u64;
    assert!(
        write_count <= start_time.elapsed().as_secs() + 2,
        "{write_count} writes in {:?}",
        start_time.elapsed()
    );
    assert!(
        bindings.get_applied_objects().len() <= 1,
        "replica counter changes must not update the binding"
    );
}
