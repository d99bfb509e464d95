//! Members that stall, restart, rotate credentials or have an unexpected cluster ID.

use pennant::api::labels::CLUSTER_NAMESPACE;

use super::*;
use crate::harness::{
    FaultMode, HttpFaultProxy, TcpFaultProxy, assert_stays_true, get_eu_member, wait_until,
};

const SHORT_TIMEOUT_FLAGS: [&str; 3] = [
    "--leader-elect=false",
    "--cluster-status-update-frequency=300ms",
    "--cluster-failure-threshold=2s",
];

#[test]
fn pending_edit_applies_before_initial_list_after_restart() {
    let hub = TestHub::start_without_members();
    let member = TestServer::start_member("large");
    let proxy = HttpFaultProxy::from_server(&member);
    let namespace = hub.create_namespace("pending");
    hub.add_member_at_url(&member, &proxy.format_url());
    hub.apply_objects(vec![
        build_propagation_policy(&namespace, "all", &[build_kind_selector("ConfigMap")], &[]),
        build_config_map(&namespace, "a", "1"),
    ]);
    wait_for_sync_state(&hub, &namespace, "a-configmap", "large", "Applied");
    hub.kill_controller();
    let count_member_writes = || member.count_resource_writes("configmaps");
    let initial_count = wait_until("the hub's in-flight writes complete", || {
        let counts = (hub.count_writes(), count_member_writes());
        std::thread::sleep(std::time::Duration::from_secs(1));
        ((hub.count_writes(), count_member_writes()) == counts).then_some(counts.1)
    });

    hub.apply_objects(build_config_map(&namespace, "a", "2"));
    proxy.set_fault_mode(FaultMode::BlockLists);
    hub.restart_controller();
    wait_for_value(&member, &namespace, "a", "2");
    wait_until("the proxy blocks the list response", || {
        proxy.get_fault_count() > 0 && count_member_writes() > initial_count
    });
    proxy.set_fault_mode(FaultMode::PassThrough);
    assert_stays_true("the stale list causes no second write", || {
        count_member_writes() == initial_count + 1
    });
    member.delete_object("ConfigMap", &namespace, "a");
    wait_for_value(&member, &namespace, "a", "2");
}

#[test]
fn unreachable_member_is_isolated_and_converges_after_recovery() {
    let hub = TestHub::start_on_server(TestServer::start_hub(), &SHORT_TIMEOUT_FLAGS);
    let remote_member = TestServer::start_member("far");
    let proxy = TcpFaultProxy::from_server(&remote_member);
    hub.add_member(get_eu_member());
    hub.add_member_at_url(&remote_member, &proxy.format_url());
    let namespace = hub.create_namespace("apart");
    hub.apply_objects(vec![
        build_propagation_policy(&namespace, "all", &[build_kind_selector("ConfigMap")], &[]),
        build_config_map(&namespace, "kept", "1"),
        build_config_map(&namespace, "gone", "1"),
    ]);
    let original = wait_for_value(&remote_member, &namespace, "kept", "1");
    wait_for_value(&remote_member, &namespace, "gone", "1");

    // Create more objects than the limit of concurrent requests per member.
    proxy.stall_connections();
    for index in 0..100 {
        hub.apply_objects(build_config_map(&namespace, &format!("more-{index}"), "1"));
    }
    hub.apply_objects(build_config_map(&namespace, "kept", "2"));
    hub.delete_object("ConfigMap", &namespace, "gone");
    wait_for_value(get_eu_member(), &namespace, "kept", "2");
    get_eu_member().wait_for_deletion("ConfigMap", &namespace, "gone");
    assert_eq!(remote_member.list_objects("ConfigMap", &namespace).len(), 2);
    hub.wait_until_not_ready("far");
    assert!(hub.get_object("Cluster", "", "far").unwrap()["status"]["lastSeenTime"].is_string());
    wait_for_sync_state(&hub, &namespace, "kept-configmap", "far", "Pending");
    wait_for_sync_state(&hub, &namespace, "gone-configmap", "far", "Leaving");

    proxy.close_connections();
    hub.restart_controller_with_flags(&SHORT_TIMEOUT_FLAGS);
    proxy.resume_forwarding();
    assert_eq!(
        wait_for_value(&remote_member, &namespace, "kept", "2").get_metadata_field("uid"),
        original.get_metadata_field("uid")
    );
    hub.wait_for_deletion("ResourceBinding", &namespace, "gone-configmap");
    assert!(
        remote_member
            .get_object("ConfigMap", &namespace, "gone")
            .is_none()
    );

    // The hub detects a deletion that occurs between two watches.
    wait_for_sync_state(&hub, &namespace, "kept-configmap", "far", "Applied");
    proxy.close_connections();
    remote_member.restart_api_server();
    remote_member.delete_object("ConfigMap", &namespace, "kept");
    proxy.resume_forwarding();
    wait_for_value(&remote_member, &namespace, "kept", "2");
}

#[test]
fn member_client_rotates_credentials_and_verifies_cluster_id() {
    let hub = TestHub::start_on_server(TestServer::start_hub(), &SHORT_TIMEOUT_FLAGS);
    let member = TestServer::start_member("eu");
    hub.add_member(&member);
    let namespace = hub.create_namespace("rotate");
    hub.apply_objects(vec![
        build_config_map(&namespace, "a", "1"),
        build_deployment(&namespace, "web", "r.example/web:1"),
    ]);
    hub.apply_objects(build_propagation_policy(
        &namespace,
        "all",
        &[
            build_kind_selector("ConfigMap"),
            build_kind_selector("Deployment"),
        ],
        &[],
    ));
    wait_for_value(&member, &namespace, "a", "1");
    let rotate_token = |token: &str| {
        hub.patch_object(
            "Secret",
            CLUSTER_NAMESPACE,
            "eu",
            json!({"stringData": {"token": token}}),
        )
    };
    let wait_for_reason = |condition_type, reason: &str| {
        hub.wait_for_object("Cluster", "", "eu", |cluster| {
            find_condition(cluster, condition_type)["reason"] == reason
        })
    };

    rotate_token("revoked");
    wait_for_reason("Ready", "CredentialRefused");
    hub.apply_objects(build_config_map(&namespace, "a", "2"));

    // The new credential cannot watch Deployments, which must not affect other kinds.
    member
        .run_kubectl(&["create", "serviceaccount", "hub", "-n", "default"])
        .expect_success();
    member
        .run_kubectl(&[
            "create",
            "clusterrole",
            "hub",
            "--verb=*",
            "--resource=configmaps,namespaces",
        ])
        .expect_success();
    member
        .run_kubectl(&[
            "create",
            "clusterrolebinding",
            "hub",
            "--clusterrole=hub",
            "--serviceaccount=default:hub",
        ])
        .expect_success();
    rotate_token(
        &member
            .run_kubectl(&["create", "token", "hub", "-n", "default"])
            .expect_success(),
    );
    wait_for_value(&member, &namespace, "a", "2");
    wait_for_reason("Watching", "WatchFailed");
    assert!(
        wait_for_sync_state(&hub, &namespace, "web-deployment", "eu", "Failed")
            .contains("cannot watch Deployment")
    );
    member.delete_object("ConfigMap", &namespace, "a");
    wait_for_value(&member, &namespace, "a", "2");

    hub.patch_object(
        "Cluster",
        "",
        "eu",
        json!({"spec": {"id": "another-cluster"}}),
    );
    wait_for_reason("Ready", "WrongCluster");
    hub.apply_objects(build_config_map(&namespace, "a", "3"));
    assert_stays_true("the hub does not write to the wrong cluster", || {
        member.get_object("ConfigMap", &namespace, "a").unwrap()["data"]["value"] == "2"
    });
}

#[test]
fn member_converges_under_throttling() {
    let hub = TestHub::start_without_members();
    let member = TestServer::start_member("eu");
    member
        .run_kubectl(&["create", "serviceaccount", "hub", "-n", "default"])
        .expect_success();
    member
        .run_kubectl(&[
            "create",
            "clusterrolebinding",
            "hub",
            "--clusterrole=cluster-admin",
            "--serviceaccount=default:hub",
        ])
        .expect_success();
    member.apply_objects(
        "{apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: PriorityLevelConfiguration, metadata: {name: tight},
          spec: {type: Limited, limited: {nominalConcurrencyShares: 1, borrowingLimitPercent: 0, limitResponse: {type: Reject}}}}
---
         {apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: FlowSchema, metadata: {name: tight},
          spec: {matchingPrecedence: 2, priorityLevelConfiguration: {name: tight}, rules: [{
            subjects: [{kind: ServiceAccount, serviceAccount: {namespace: default, name: hub}}],
            resourceRules: [{verbs: [patch], apiGroups: [''], resources: [configmaps], namespaces: ['*']}]}]}}",
    );
    hub.add_member(&member);
    let token = member
        .run_kubectl(&["create", "token", "hub", "-n", "default"])
        .expect_success();
    hub.patch_object(
        "Secret",
        CLUSTER_NAMESPACE,
        "eu",
        json!({"stringData": {"token": token}}),
    );
    let namespace = hub.create_namespace("tight");
    for index in 0..80 {
        hub.apply_objects(build_config_map(&namespace, &format!("a-{index}"), "1"));
    }
    hub.apply_objects(build_propagation_policy(
        &namespace,
        "all",
        &[build_kind_selector("ConfigMap")],
        &[],
    ));
    wait_until("all ConfigMaps are propagated", || {
        member.list_objects("ConfigMap", &namespace).len() == 80
    });
    hub.apply_objects(build_replace_override(
        &namespace,
        "all",
        build_kind_selector("ConfigMap"),
        json!({}),
        "/data/value",
        "2".into(),
    ));
    wait_until("all ConfigMaps are updated", || {
        member
            .list_objects("ConfigMap", &namespace)
            .iter()
            .all(|object| object["data"]["value"] == "2")
    });
    let request_count = member.count_resource_writes("configmaps");
    assert!(
        (161..400).contains(&request_count),
        "{request_count} requests for 160 writes"
    );
}
