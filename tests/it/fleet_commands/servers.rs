//! Local servers and the simulated node.

use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use pennant::runtime::client::{ApiRequest, Client, Error};
use pennant::sandbox::node;
use serde_json::{Value, json};

use crate::harness::{TcpFaultProxy, TestServer, assert_stays_true, block_on, wait_until};

#[test]
fn local_server_requires_authentication_and_persists_data_across_faults() {
    let server = TestServer::start_member("eu");
    for path in [
        "",
        "kubeconfig",
        "token",
        "users.csv",
        "serving.key",
        "accounts.key",
    ] {
        let mode = server
            .cluster
            .directory
            .join(path)
            .metadata()
            .unwrap()
            .permissions()
            .mode();
        assert_eq!(mode & 0o077, 0, "{path}");
    }
    let request_version = |configure: &dyn Fn(&mut kube::Config)| {
        block_on(async {
            let mut config = server.cluster.load_config().await.unwrap();
            configure(&mut config);
            Client::new(config)
                .unwrap()
                .send_request(ApiRequest::get("/version").with_timeout(Duration::from_secs(2)))
                .await
        })
    };
    assert_eq!(
        wait_until("the server responds to an anonymous request", || {
            request_version(&|config| config.auth_info.token = None)
                .unwrap_err()
                .code()
        }),
        401
    );

    let watch = server.record_watch_events("ConfigMap", "default");
    let initial_write_count = server.count_resource_writes("configmaps");
    let config_map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "a"},
        "data": {"k": "v"},
    });
    assert_eq!(
        server.apply_objects_as("other", config_map)["metadata"]["managedFields"][0]["manager"],
        "other"
    );
    wait_until("the watch and the metrics report the write", || {
        watch.get_applied_objects().len() == 1
            && server.count_resource_writes("configmaps") == initial_write_count + 1
    });

    let proxy = TcpFaultProxy::from_server(&server);
    let request_through_proxy =
        || request_version(&|config| config.cluster_url = proxy.format_url().parse().unwrap());
    proxy.stall_connections();
    assert!(matches!(request_through_proxy(), Err(Error::TimedOut(_))));
    proxy.close_connections();
    assert!(matches!(
        request_through_proxy(),
        Err(Error::Unreachable(_))
    ));
    proxy.resume_forwarding();
    wait_until("the proxy forwards requests", request_through_proxy);

    server.suspend_api_server();
    wait_until("requests to the suspended server time out", || {
        matches!(request_version(&|_| ()), Err(Error::TimedOut(_)))
    });
    server.stop_api_server();
    assert!(matches!(
        request_version(&|_| ()),
        Err(Error::Unreachable(_))
    ));
    server.restart_api_server();
    assert_eq!(
        server
            .run_kubectl(&["get", "cm", "a", "-o", "jsonpath={.data.k}"])
            .expect_success(),
        "v"
    );
}

#[test]
fn simulated_node_completes_workload_lifecycles() {
    let member = TestServer::start_member_with_node("eu");
    let build_workload = |api_version: &str, kind: &str, name: &str, annotations: Value| {
        let containers = json!([{"name": "main", "image": "example/app:1"}]);
        let metadata = json!({"labels": {"app": name}, "annotations": annotations});
        let pod = json!({"metadata": metadata, "spec": {"containers": containers}});
        let spec =
            json!({"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": pod});
        json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
    };
    let mut stateful_set = build_workload("apps/v1", "StatefulSet", "store", json!({}));
    let pvc =
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    stateful_set["spec"]["volumeClaimTemplates"] =
        json!([{"metadata": {"name": "data"}, "spec": pvc}]);
    let mut job = build_workload("batch/v1", "Job", "job", json!({}));
    job["spec"] = json!({"completions": 2, "template": job["spec"]["template"]});
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
    let unready_deployment = build_workload(
        "apps/v1",
        "Deployment",
        "unready",
        json!({node::READY_ANNOTATION: "false"}),
    );
    member.apply_objects(vec![
        build_workload("apps/v1", "Deployment", "web", json!({})),
        stateful_set,
        job,
        unready_deployment,
    ]);

    member.wait_for_object("Deployment", "default", "web", |web| {
        web["status"]["availableReplicas"] == 2
    });
    member.wait_for_object("StatefulSet", "default", "store", |stateful_set| {
        stateful_set["status"]["readyReplicas"] == 2
    });
    member.wait_for_object("PersistentVolumeClaim", "default", "data-store-1", |pvc| {
        pvc["status"]["phase"] == "Bound"
    });
    member.wait_for_object("Job", "default", "job", |job| {
        job["status"]["completionTime"].is_string()
    });
    member
        .run_kubectl(&["set", "image", "deployment/web", "main=example/app:2"])
        .expect_success();
    member
        .run_kubectl(&["rollout", "status", "deployment/web", "--timeout=90s"])
        .expect_success();
    assert_stays_true("the pods of Deployment unready are not ready", || {
        let status = &member
            .get_object("Deployment", "default", "unready")
            .unwrap()["status"];
        status["replicas"] == 2 && status["readyReplicas"].is_null()
    });

    member
        .run_kubectl(&[
            "delete",
            "deployments,statefulsets,jobs,persistentvolumeclaims",
            "--all",
            "--wait=false",
        ])
        .expect_success();
    wait_until("all pods and PersistentVolumes are deleted", || {
        member.list_objects("Pod", "").len() + member.list_objects("PersistentVolume", "").len()
            == 0
    });
}
