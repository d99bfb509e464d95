use pennant::api::object::{ObjectExt, as_items};
use serde_json::json;

use super::{HUB_FLAGS, build_crd, get_fleet};
use crate::harness::{TestHub, TestServer, assert_stays_true, wait_until};
use crate::scheduling::SchedulingFixture;

#[test]
fn ready_endpoints_reach_consumers_until_their_member_is_lost() {
    // This test restarts its hub and changes a Cluster, so it shares only the members.
    let (_, [east, west]) = get_fleet();
    let hub = TestHub::start_on_server(TestServer::start_hub(), &HUB_FLAGS);
    hub.add_member(east);
    hub.add_member(west);
    let fixture = SchedulingFixture::new(&hub);
    let namespace = &fixture.namespace;
    let service = fixture.apply_object(
        "v1/Service",
        "db",
        "spec: {clusterIP: None, ports: [{name: sql, port: 5432}]}",
    );
    let sharing = "spec: {types: [CrossCluster], providerClusters: [{name: east}], consumerClusters: [{name: west}]}";
    fixture.apply_object(
        "networking.karmada.io/v1alpha1/MultiClusterService",
        "db",
        sharing,
    );
    fixture.wait_for_field(east, &service, "/spec/clusterIP", "None");
    fixture.wait_for_field(west, &service, "/spec/clusterIP", "None");

    let set_readiness = |is_second_ready: bool| {
        let fields = format!(
            "metadata: {{labels: {{kubernetes.io/service-name: db}}}}, addressType: IPv4, ports: [{{name: sql, port: 5432}}], endpoints: [\
             {{addresses: [10.1.0.1], hostname: db-0}}, {{addresses: [10.1.0.2], hostname: db-1, conditions: {{ready: {is_second_ready}}}}}]"
        );
        east.apply_objects(fixture.build_object(
            "discovery.k8s.io/v1/EndpointSlice",
            "db-1",
            &fields,
        ));
    };
    let wait_for_hosts = |service: &str, expected: &[&str]| {
        wait_until(&format!("{service} has the hosts {expected:?}"), || {
            let slices = west.list_objects("EndpointSlice", namespace);
            let endpoints = (slices.iter())
                .filter(|slice| slice.get_label("kubernetes.io/service-name") == Some(service))
                .flat_map(|slice| as_items(&slice["endpoints"]));
            endpoints
                .map(|endpoint| endpoint["hostname"].as_str().unwrap())
                .eq(expected.iter().copied())
        });
    };
    set_readiness(false);
    wait_for_hosts("db", &["db-0"]);
    set_readiness(true);
    wait_for_hosts("db", &["db-0", "db-1"]);
    fixture.wait_for_condition(("MultiClusterService", "db"), r#""reason":"Dispatched""#);

    let slices = west.list_objects("EndpointSlice", namespace);
    hub.restart_controller_with_flags(&HUB_FLAGS);
    assert_stays_true("a restart writes no slice", || {
        west.list_objects("EndpointSlice", namespace) == slices
    });

    hub.apply_objects(build_crd(
        "multicluster.x-k8s.io/v1alpha1",
        "ServiceExport",
        "serviceexports",
    ));
    fixture.apply_object("multicluster.x-k8s.io/v1alpha1/ServiceExport", "db", "");
    wait_for_hosts("derived-db", &["db-0", "db-1"]);
    let rendered = fixture.run_pennant("render --cluster west").stdout;
    assert!(rendered.contains("name: derived-db"), "{rendered}");
    let explained = fixture.run_pennant("explain serviceexport/db").stdout;
    assert!(
        explained.contains("derived-db on clusters east, west"),
        "{explained}"
    );

    // The member serves the kind only after it has the derived Service.
    let import_crd = build_crd(
        "multicluster.x-k8s.io/v1alpha1",
        "ServiceImport",
        "serviceimports",
    );
    west.apply_objects(import_crd.clone());
    hub.apply_objects(import_crd);
    west.wait_for_resource("ServiceImport");
    west.wait_for_object("ServiceImport", namespace, "db", |import| {
        import["spec"]["type"] == "Headless"
    });
    let import = fixture.apply_object(
        "multicluster.x-k8s.io/v1alpha1/ServiceImport",
        "db",
        "spec: {type: Headless}",
    );
    let placement = "placement: {clusterAffinity: {clusterNames: [west]}}";
    fixture.apply_propagation_policy("import", &[&import], placement);
    fixture.wait_until_applied(&import);
    east.wait_for_deletion("Service", namespace, "derived-db");

    hub.delete_object("ServiceExport", namespace, "db");
    west.wait_for_deletion("Service", namespace, "derived-db");
    wait_for_hosts("derived-db", &[]);

    hub.patch_object(
        "Cluster",
        "",
        "east",
        json!({"spec": {"id": "another-cluster"}}),
    );
    wait_for_hosts("db", &[]);
}
