use serde_json::json;

use super::get_fleet;

#[test]
fn replicas_go_to_matching_nodes_and_leave_where_they_are_unschedulable() {
    let (fixture, members) = get_fleet();
    for (member, name, disk, cpu) in [(0, "a", "ssd", 2), (0, "b", "hdd", 64), (1, "a", "ssd", 6)] {
        let metadata = json!({"name": name, "labels": {"disk": disk}});
        let member = &members[member];
        member.apply_objects(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata}));
        let status = json!({"allocatable": {"cpu": cpu, "pods": 110}, "conditions": [{"type": "Ready", "status": "True"}]});
        member.patch_status("Node", "", name, status);
        member.patch_object("Node", "", name, json!({"spec": {"taints": null}}));
    }
    let pod = "nodeSelector: {disk: ssd}, containers: [{name: app, image: a, resources: {requests: {cpu: 1}}}]";
    check_daemon_set_quota();
    let web = fixture.apply_deployment(
        "web",
        &format!("spec: {{replicas: 4, template: {{spec: {{{pod}}}}}}}"),
    );
    let placement =
        "placement: {replicaScheduling: {weightPreference: {dynamicWeight: AvailableReplicas}}}";
    fixture.apply_propagation_policy("web", &[&web], placement);
    fixture.wait_for_replicas(members, &web, [1, 3]);

    let unschedulable = "conditions: [{type: PodScheduled, status: 'False', reason: Unschedulable, lastTransitionTime: '2020-01-01T00:00:00Z'}]";
    fixture.create_pod(&members[0], ("web", "web-0"), "", unschedulable);
    fixture.wait_for_replicas(members, &web, [0, 4]);
    members[0].delete_object("Pod", &fixture.namespace, "web-0");

    let workloads = ["web", "absent"].map(|name| json!({"apiVersion": "apps/v1", "kind": "Deployment", "namespace": fixture.namespace, "name": name}));
    let spec = json!({"workloads": workloads});
    let metadata = json!({"name": "web"});
    fixture.hub.apply_objects(json!({"apiVersion": "apps.karmada.io/v1alpha1", "kind": "WorkloadRebalancer", "metadata": metadata, "spec": spec}));
    let rebalancer = fixture
        .hub
        .wait_for_object("WorkloadRebalancer", "", "web", |object| {
            object["status"]["finishTime"].is_string()
        });
    let results = &rebalancer["status"]["observedWorkloads"];
    assert_eq!(
        (&results[0]["result"], &results[1]["reason"]),
        (&json!("Successful"), &json!("ReferencedBindingNotFound"))
    );
    fixture.wait_for_replicas(members, &web, [1, 3]);
    fixture.hub.patch_object(
        "WorkloadRebalancer",
        "",
        "web",
        json!({"spec": {"ttlSecondsAfterFinished": 0}}),
    );
    fixture
        .hub
        .wait_for_deletion("WorkloadRebalancer", "", "web");
}

/// The members have three nodes, of which two have an SSD. No placement needs their capacity yet.
fn check_daemon_set_quota() {
    let (fixture, members) = get_fleet();
    let kind = "policy.karmada.io/v1alpha1/FederatedResourceQuota";
    let quota = fixture.apply_object(kind, "limits", "spec: {overall: {pods: 2}}");
    let apply_daemon_set = |pod_fields: &str| {
        let fields = format!("spec: {{template: {{spec: {{{pod_fields}}}}}}}");
        (fixture.hub).apply_objects(fixture.build_workload("DaemonSet", "agent", &fields))
    };
    let agent = apply_daemon_set("");
    fixture.apply_propagation_policy("agent", &[&agent], "");
    let binding = ("ResourceBinding", "agent-daemonset");
    fixture.wait_for_condition(binding, "limited to 2, this object needs 3");
    assert_eq!(
        members[0].get_object("DaemonSet", &fixture.namespace, "agent"),
        None
    );
    apply_daemon_set("nodeSelector: {disk: ssd}");
    members[0].wait_for_object("DaemonSet", &fixture.namespace, "agent", |_| true);
    fixture.wait_for_field(fixture.hub, &quota, "/status/overallUsed/pods", "2");

    for (name, taint) in [
        ("tolerated", "node.kubernetes.io/disk-pressure"),
        ("tainted", "gpu"),
    ] {
        let metadata = json!({"name": name, "labels": {"disk": "ssd"}});
        let spec = json!({"taints": [{"key": taint, "effect": "NoSchedule"}]});
        members[1].apply_objects(
            json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec}),
        );
        let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        members[1].patch_status("Node", "", name, status);
    }
    fixture
        .hub
        .wait_for_object("Cluster", "", "west", |cluster| {
            cluster["status"]["nodeSummary"]["readyNum"] == 3
        });
    fixture.wait_for_field(fixture.hub, &quota, "/status/overallUsed/pods", "3");
    for name in ["tolerated", "tainted"] {
        members[1].delete_object("Node", "", name);
    }
}
