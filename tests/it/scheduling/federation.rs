//! Autoscaling, quotas, shared Services and node-aware scheduling. The members have no controllers,
//! so each test writes the nodes, pods, metrics and endpoints that it needs.

mod autoscaling;
mod capacity;
mod services;

use std::sync::LazyLock;

use pennant::api::object::as_items;
use serde_json::{Value, json};

use super::{SchedulingFixture, parse_flow_map};
use crate::harness::{TestHub, TestServer, create_temp_directory, wait_until};

const HUB_FLAGS: [&str; 5] = [
    "--leader-elect=false",
    "--horizontal-pod-autoscaler-sync-period=500ms",
    "--unschedulable-threshold=1s",
    "--cluster-status-update-frequency=500ms",
    "--cluster-failure-threshold=5s",
];

/// A hub with the members `east` and `west`.
fn get_fleet() -> (SchedulingFixture<'static>, &'static [TestServer; 2]) {
    static MEMBERS: LazyLock<[TestServer; 2]> =
        LazyLock::new(|| ["east", "west"].map(TestServer::start_member));
    static HUB: LazyLock<TestHub> = LazyLock::new(|| {
        let hub = TestHub::start_on_server(TestServer::start_hub(), &HUB_FLAGS);
        MEMBERS.iter().for_each(|member| hub.add_member(member));
        hub
    });
    let fixture = SchedulingFixture::new(&HUB);
    for member in &*MEMBERS {
        member.wait_for_object("Namespace", "", &fixture.namespace, |_| true);
    }
    (fixture, &MEMBERS)
}

/// A CRD that accepts any content.
fn build_crd(api_version: &str, kind: &str, plural: &str) -> Value {
    let (group, version) = api_version.split_once('/').unwrap();
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    })
}

impl SchedulingFixture<'_> {
    /// Creates a pod with the label `app` that requests one CPU.
    fn create_pod(&self, member: &TestServer, (app, name): (&str, &str), spec: &str, status: &str) {
        let containers = "containers: [{name: app, image: a, resources: {requests: {cpu: 1}}}]";
        let fields =
            format!("metadata: {{labels: {{app: {app}}}}}, spec: {{{containers}, {spec}}}");
        member.apply_objects(self.build_object("v1/Pod", name, &fields));
        member.patch_status("Pod", &self.namespace, name, parse_flow_map(status));
    }

    /// Waits until `object` on the hub has a condition whose reason or message contains `text`.
    #[track_caller]
    fn wait_for_condition(&self, (kind, name): (&str, &str), text: &str) {
        self.hub
            .wait_for_object(kind, &self.namespace, name, |object| {
                object["status"]["conditions"].to_string().contains(text)
            });
    }

    /// Waits until `members` have these replica counts of `template`; 0 stands for no object.
    #[track_caller]
    fn wait_for_replicas(&self, members: &[TestServer; 2], template: &Value, expected: [i64; 2]) {
        wait_until(&format!("the replicas are {expected:?}"), || {
            let get_replicas =
                |member| self.get_member_object(member, template)?["spec"]["replicas"].as_i64();
            match members
                .each_ref()
                .map(|member| get_replicas(member).unwrap_or_default())
            {
                actual if actual == expected => Ok(()),
                actual => Err(format!(
                    "they are {actual:?}, and the binding is {:#?}",
                    self.get_binding(template)
                )),
            }
        });
    }
}

#[test]
fn quota_blocks_growth_until_another_template_releases_it() {
    let (fixture, members) = get_fleet();
    let quota = fixture.apply_object(
        "policy.karmada.io/v1alpha1/FederatedResourceQuota",
        "limits",
        "spec: {overall: {limits.cpu: 6}, staticAssignments: [{clusterName: west, hard: {limits.cpu: 4}}]}",
    );
    let apply_deployment = |name: &str, replicas: i64| {
        let containers = "containers: [{name: app, image: a, resources: {limits: {cpu: 1}}}]";
        fixture.apply_deployment(
            name,
            &format!("spec: {{replicas: {replicas}, template: {{spec: {{{containers}}}}}}}"),
        )
    };
    let [web, api] =
        [("web", 2), ("api", 1)].map(|(name, replicas)| apply_deployment(name, replicas));
    fixture.apply_propagation_policy("all", &[&web, &api], "");
    fixture.wait_for_replicas(members, &web, [2, 2]);
    fixture.wait_for_field(fixture.hub, &quota, "/status/overallUsed/limits.cpu", "6");
    let member_quota =
        members[1].wait_for_object("ResourceQuota", &fixture.namespace, "limits", |_| true);
    assert_eq!(member_quota["spec"]["hard"], json!({"limits.cpu": "4"}));
    assert_eq!(
        members[0].get_object("ResourceQuota", &fixture.namespace, "limits"),
        None
    );

    apply_deployment("web", 3);
    fixture.wait_for_condition(
        ("ResourceBinding", "web-deployment"),
        "/limits: limits.cpu is limited to 6",
    );
    fixture.wait_for_replicas(members, &web, [2, 2]);
    let explained = fixture.run_pennant("explain deployment/web");
    assert!((explained.stdout + &explained.stderr).contains("others use 2"));
    fixture
        .hub
        .delete_object("Deployment", &fixture.namespace, "api");
    fixture.wait_for_replicas(members, &web, [3, 3]);

    fixture
        .hub
        .delete_object("FederatedResourceQuota", &fixture.namespace, "limits");
    members[1].wait_for_deletion("ResourceQuota", &fixture.namespace, "limits");
}

#[test]
fn failover_copies_status_fields_to_labels() {
    let (fixture, members) = get_fleet();
    let web = fixture.apply_deployment("web", "spec: {replicas: 2}");
    fixture.apply_propagation_policy(
        "web",
        &[&web],
        "propagateDeps: true, placement: {spreadConstraints: [{maxGroups: 1}]}, failover: {application: {\
         decisionConditions: {tolerationSeconds: 4}, purgeMode: Never, \
         statePreservation: {rules: [{aliasLabelName: example.com/replicas, jsonPath: '{.replicas}'}]}}}",
    );
    members[0].wait_for_object("Deployment", &fixture.namespace, "web", |_| true);
    members[0].patch_status(
        "Deployment",
        &fixture.namespace,
        "web",
        json!({"observedGeneration": 1, "replicas": 7}),
    );
    fixture.wait_for_field(
        &members[1],
        &web,
        "/metadata/labels/example.com~1replicas",
        "7",
    );
}

#[test]
fn disruption_budget_is_divided_again_when_replicas_move() {
    let (fixture, members) = get_fleet();
    let budget = fixture.apply_object(
        "policy/v1/PodDisruptionBudget",
        "web",
        "spec: {minAvailable: 4, selector: {matchLabels: {app: web}}}",
    );
    let web = fixture.apply_deployment("web", "spec: {replicas: 8}");
    for (clusters, expected) in [("east, west", 2), ("west", 4)] {
        let placement = format!(
            "placement: {{clusterAffinity: {{clusterNames: [{clusters}]}}, replicaScheduling: {{}}}}"
        );
        fixture.apply_propagation_policy("all", &[&budget, &web], &placement);
        fixture.wait_for_field(&members[1], &budget, "/spec/minAvailable", expected);
        fixture.wait_until_applied(&budget);
    }
}

#[test]
fn application_sends_a_kubeblocks_v1_cluster_unexpanded() {
    const DATABASE_KIND: &str = "Cluster.apps.kubeblocks.io";
    let (fixture, [east, _]) = get_fleet();
    let namespace = &fixture.namespace;
    east.apply_objects(build_crd("apps.kubeblocks.io/v1", "Cluster", "clusters"));
    let spec = "spec: {clusterDef: postgresql, componentSpecs: [{name: main, replicas: 2}]}";
    let database = fixture.build_object("apps.kubeblocks.io/v1/Cluster", "orders", spec);
    let path = create_temp_directory("kubeblocks").join("orders.json");
    std::fs::write(&path, database.to_string()).unwrap();
    let path = path.display();
    let rejection = fixture
        .run_pennant(&format!("apply -f {path}"))
        .expect_failure();
    assert!(rejection.contains("in an Application"), "{rejection}");

    fixture
        .run_pennant(&format!(
            "app apply orders --cluster-scoped --cluster east -f {path}"
        ))
        .expect_success();
    let live = east.wait_for_object(DATABASE_KIND, namespace, "orders", |_| true);
    assert_eq!(live["spec"], database["spec"]);
    assert_eq!(
        east.list_objects("StatefulSet", namespace),
        [Value::Null; 0]
    );
    for (phase, expected_health) in [("Creating", "False"), ("Running", "True")] {
        east.patch_object(
            DATABASE_KIND,
            namespace,
            "orders",
            json!({"status": {"phase": phase}}),
        );
        fixture
            .hub
            .wait_for_object("ClusterApplication", "", "orders", |application| {
                let mut conditions = as_items(&application["status"]["conditions"]).iter();
                conditions.any(|condition| {
                    condition["type"] == "Healthy" && condition["status"] == expected_health
                })
            });
    }

    let record = "pennant-cluster-release-orders";
    east.wait_for_object("ConfigMap", namespace, record, |_| true);
    fixture
        .hub
        .delete_object("ClusterApplication", "", "orders");
    east.wait_for_deletion("ConfigMap", namespace, record);
    assert!(
        east.get_object(DATABASE_KIND, namespace, "orders")
            .is_some()
    );
}
