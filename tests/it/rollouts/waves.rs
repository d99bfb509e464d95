//! Rollout waves. The members run no controllers, so each test sets the Deployment statuses.

use serde_json::{Value, json};

use crate::harness::{
    TcpFaultProxy, TestHub, TestServer, assert_stays_true, get_ap_member, get_eu_member,
    get_shared_members, get_us_member, wait_until,
};

const PASSWORDS: [&str; 2] = ["first-hunter2", "second-hunter2"];

#[derive(Clone, Copy, PartialEq)]
enum PodReadiness {
    Ready,
    NotReady,
}

struct RolloutFixture {
    hub: TestHub,
    namespace: String,
}

impl RolloutFixture {
    /// Creates a namespace with a propagation policy for a Deployment, its ConfigMap and its
    /// Secret.
    fn new(hub: TestHub) -> Self {
        let fixture = Self {
            namespace: hub.create_namespace("shop"),
            hub,
        };
        let namespace = &fixture.namespace;
        fixture.hub.apply_objects(format!(
            "{{apiVersion: policy.karmada.io/v1alpha1, kind: PropagationPolicy, metadata: {{name: web, namespace: {namespace}}},
              spec: {{placement: {{}}, resourceSelectors: [{{apiVersion: apps/v1, kind: Deployment}},
                {{apiVersion: v1, kind: ConfigMap, name: web}}, {{apiVersion: v1, kind: Secret, name: web}}]}}}}"
        ));
        fixture
    }

    fn apply_release(&self, image: &str, setting: &str, password: &str) {
        let namespace = &self.namespace;
        self.hub.apply_objects(format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{name: web, namespace: {namespace}}}, data: {{a: {setting}}}}}\n---
{{apiVersion: v1, kind: Secret, metadata: {{name: web, namespace: {namespace}}}, stringData: {{password: {password}}}}}\n---
{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: web, namespace: {namespace}}}, spec: {{replicas: 1,
  selector: {{matchLabels: {{app: web}}}}, template: {{metadata: {{labels: {{app: web}}}}, spec: {{containers:
    [{{name: web, image: '{image}', envFrom: [{{configMapRef: {{name: web}}}}, {{secretRef: {{name: web}}}}]}}]}}}}}}}}"
        ));
    }

    fn build_rollout_policy(&self, deadline: &str, waves: Value) -> Value {
        let selectors = json!([{"apiVersion": "apps/v1", "kind": "Deployment"}]);
        json!({
            "apiVersion": "pennant.dev/v1alpha1",
            "kind": "RolloutPolicy",
            "metadata": {"name": "careful", "namespace": self.namespace},
            "spec": {"resourceSelectors": selectors, "waves": waves, "progressDeadline": deadline},
        })
    }

    fn apply_rollout_policy(&self, deadline: &str) {
        let canary = json!({"name": "canary", "clusters": {"clusterNames": ["eu"]}, "soak": "1s"});
        let second = json!({"name": "second", "clusters": {"clusterNames": ["us"]}, "approval": true, "maxConcurrent": "25%"});
        let generation = self
            .hub
            .apply_objects(self.build_rollout_policy(deadline, json!([canary, second])))["metadata"]
            ["generation"]
            .clone();
        let is_observed = |policy: &Value| policy["status"]["observedGeneration"] == generation;
        self.hub
            .wait_for_object("RolloutPolicy", &self.namespace, "careful", is_observed);
    }

    fn run_rollout_command(&self, arguments: &[&str]) -> crate::harness::CommandOutput {
        self.hub
            .run_pennant(&[&["rollout"], arguments, &["-n", &self.namespace]].concat())
    }

    #[track_caller]
    fn wait_for_phase(&self, revision: u64, phase: &str, message: &str) -> Value {
        self.hub
            .wait_for_object("Rollout", &self.namespace, "web-deployment", |rollout| {
                let status = &rollout["status"];
                status["revision"] == revision
                    && status["phase"] == phase
                    && status["message"].as_str().unwrap().contains(message)
            })
    }

    /// Waits until `member` has `image`, and then sets the status as its controllers would.
    #[track_caller]
    fn wait_for_image_and_set_status(
        &self,
        member: &TestServer,
        image: &str,
        readiness: PodReadiness,
    ) {
        let member_object =
            member.wait_for_object("Deployment", &self.namespace, "web", |member_object| {
                get_image(member_object) == image
            });
        let generation = &member_object["metadata"]["generation"];
        let ready_replicas = u8::from(readiness == PodReadiness::Ready);
        let status = json!({
            "observedGeneration": generation,
            "replicas": 1,
            "updatedReplicas": 1,
            "readyReplicas": ready_replicas,
            "availableReplicas": ready_replicas,
        });
        member.patch_status("Deployment", &self.namespace, "web", status);
    }

    /// The resourceVersions of the three objects on `member`.
    fn get_resource_versions(&self, member: &TestServer) -> [Option<Value>; 3] {
        let version = |kind| {
            Some(
                member.get_object(kind, &self.namespace, "web")?["metadata"]["resourceVersion"]
                    .clone(),
            )
        };
        ["Deployment", "ConfigMap", "Secret"].map(version)
    }

    #[track_caller]
    fn wait_for_setting(&self, member: &TestServer, setting: &str) {
        member.wait_for_object("ConfigMap", &self.namespace, "web", |member_object| {
            member_object["data"]["a"] == setting
        });
    }
}

fn get_image(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["containers"][0]["image"]
}

#[test]
fn rollout_proceeds_in_waves_and_rolls_back_failed_canary() {
    let fixture = RolloutFixture::new(TestHub::start_with_members());
    let hub = &fixture.hub;
    let namespace = &fixture.namespace;
    for (wave, cause) in [
        (json!({"soak": "soon"}), "soak"),
        (json!({"maxConcurrent": 0}), "maxConcurrent"),
    ] {
        let mut policy = fixture.build_rollout_policy("10m", json!([wave]));
        policy["spec"]["waves"][0]["name"] = "all".into();
        assert!(
            hub.try_apply_objects(policy)
                .unwrap_err()
                .to_string()
                .contains(cause)
        );
    }

    // The existing member objects become the first revision, with no write.
    fixture.apply_release("web:1", "one", PASSWORDS[0]);
    for member in get_shared_members() {
        fixture.wait_for_image_and_set_status(member, "web:1", PodReadiness::Ready);
        fixture.wait_for_setting(member, "one");
        member.wait_for_object("Secret", namespace, "web", |_| true);
    }
    let initial_versions =
        [get_us_member(), get_ap_member()].map(|member| fixture.get_resource_versions(member));
    let is_unchanged = || {
        [get_us_member(), get_ap_member()].map(|member| fixture.get_resource_versions(member))
            == initial_versions
    };
    fixture.apply_rollout_policy("10m");
    hub.wait_for_object("Rollout", namespace, "web-deployment", |object| {
        object["status"]["objects"]
            .as_array()
            .is_some_and(|objects| objects.len() == 3)
    });
    fixture.wait_for_phase(1, "Complete", "");

    // A pause survives a restart, and drift is corrected to the old revision.
    fixture
        .run_rollout_command(&["pause", "web"])
        .expect_success();
    hub.kill_controller();
    fixture.apply_release("web:2", "two", PASSWORDS[1]);
    get_eu_member().patch_object(
        "ConfigMap",
        namespace,
        "web",
        json!({"data": {"a": "tampered"}}),
    );
    hub.restart_controller();
    fixture.wait_for_phase(2, "Paused", "");
    fixture.wait_for_setting(get_eu_member(), "one");
    let diff_output = fixture
        .run_rollout_command(&["diff", "deploy/web"])
        .expect_success();
    assert!(
        diff_output.contains("update Deployment") && diff_output.contains("web:2"),
        "{diff_output}"
    );
    assert!(
        diff_output.contains("update Secret") && !diff_output.contains("c2Vjb25k"),
        "{diff_output}"
    );

    // The canary gets all three objects. The next wave requires its health and an approval.
    fixture
        .run_rollout_command(&["resume", "careful"])
        .expect_success();
    fixture.wait_for_image_and_set_status(get_eu_member(), "web:2", PodReadiness::NotReady);
    fixture.wait_for_setting(get_eu_member(), "two");
    fixture.wait_for_phase(2, "Progressing", "wave canary waits for eu (Deployment");
    assert!(
        fixture
            .run_rollout_command(&["approve", "web"])
            .expect_failure()
            .contains("no wave awaits approval")
    );
    fixture.wait_for_image_and_set_status(get_eu_member(), "web:2", PodReadiness::Ready);
    fixture.wait_for_phase(2, "Progressing", "wave second waits for approval");
    let status_table = fixture.run_rollout_command(&["status"]).expect_success();
    let rows: Vec<String> = status_table
        .lines()
        .skip(2)
        .map(|row| row.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    assert_eq!(
        rows,
        [
            "canary Done eu 2 Healthy",
            "second AwaitingApproval us 1 Waiting",
            "(rest) Waiting ap 1 Waiting"
        ]
    );
    hub.wait_for_object("ResourceBinding", namespace, "web-deployment", |binding| {
        binding["status"]["summary"] == "1 Applied, 2 Held"
    });
    let template = hub.get_object("Deployment", namespace, "web").unwrap();
    assert_ne!(
        template["status"]["observedGeneration"],
        template["metadata"]["generation"]
    );
    assert!(is_unchanged());

    fixture
        .run_rollout_command(&["approve", "web"])
        .expect_success();
    fixture.wait_for_image_and_set_status(get_us_member(), "web:2", PodReadiness::Ready);
    fixture.wait_for_image_and_set_status(get_ap_member(), "web:2", PodReadiness::Ready);
    fixture.wait_for_setting(get_ap_member(), "two");
    assert!(
        fixture
            .run_rollout_command(&["status", "web", "-w"])
            .expect_success()
            .contains("revision 2 Complete")
    );

    // A bad override is rolled back at the canary.
    let initial_versions =
        [get_us_member(), get_ap_member()].map(|member| fixture.get_resource_versions(member));
    let is_unchanged = || {
        [get_us_member(), get_ap_member()].map(|member| fixture.get_resource_versions(member))
            == initial_versions
    };
    let canary = get_eu_member().record_watch_events("Deployment", namespace);
    let count_bad_writes = || {
        canary
            .get_applied_objects()
            .iter()
            .filter(|member_object| get_image(member_object) == "web:bad")
            .count()
    };
    fixture.apply_rollout_policy("2s");
    hub.apply_objects(format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: OverridePolicy, metadata: {{name: tag, namespace: {namespace}}},
          spec: {{resourceSelectors: [{{apiVersion: apps/v1, kind: Deployment}}],
            overrideRules: [{{overriders: {{imageOverrider: [{{component: Tag, operator: replace, value: bad}}]}}}}]}}}}"
    ));
    fixture.wait_for_phase(
        3,
        "RolledBack",
        "wave canary failed: not healthy within 2s: eu",
    );
    wait_until("the canary received web:bad", || count_bad_writes() == 1);
    fixture.wait_for_image_and_set_status(get_eu_member(), "web:2", PodReadiness::Ready);
    assert!(
        fixture
            .run_rollout_command(&["status", "web", "-w"])
            .expect_failure()
            .contains("revision 3 of Deployment")
    );
    wait_until("a RolloutRolledBack event exists", || {
        hub.list_objects("Event", namespace)
            .iter()
            .any(|event| event["reason"] == "RolloutRolledBack")
    });

    // Only a retry dispatches the failed revision again, and an undo reverts that.
    fixture.apply_rollout_policy("10m");
    hub.delete_object("Rollout", namespace, "web-deployment");
    fixture.wait_for_phase(3, "RolledBack", "wave canary failed");
    fixture
        .run_rollout_command(&["retry", "web"])
        .expect_success();
    wait_until("the canary receives web:bad again", || {
        count_bad_writes() == 2
    });
    assert!(
        fixture
            .run_rollout_command(&["undo", "web"])
            .expect_success()
            .contains("rolling back to revision 2")
    );
    fixture.wait_for_image_and_set_status(get_eu_member(), "web:2", PodReadiness::Ready);
    assert!(is_unchanged());
    assert!(
        fixture
            .run_rollout_command(&["undo", "web", "--to-revision", "7"])
            .expect_failure()
            .contains("revision 7 is not")
    );
    fixture
        .run_rollout_command(&["undo", "web"])
        .expect_success();
    for member in get_shared_members() {
        fixture.wait_for_image_and_set_status(member, "web:1", PodReadiness::Ready);
        fixture.wait_for_setting(member, "one");
    }
    let history = fixture
        .run_rollout_command(&["history", "web"])
        .expect_success();
    assert!(
        history.lines().nth(1).unwrap().contains("ap, eu, us") && history.lines().count() == 4,
        "{history}"
    );

    // Three revisions of three templates, of which the third changed one.
    let count_snapshots = || {
        hub.list_objects("Secret", "pennant-system")
            .iter()
            .filter(|object| object["type"] == "pennant.dev/snapshot")
            .count()
    };
    wait_until("each snapshot is stored once", || count_snapshots() == 7);
    let kinds = [
        "Rollout",
        "RolloutPolicy",
        "ResourceBinding",
        "ConfigMap",
        "Event",
    ];
    let public_text = format!(
        "{:?}{}",
        kinds.map(|kind| hub.list_objects(kind, "")),
        hub.read_log()
    );
    assert!(
        ["hunter2", "Zmlyc3Qt", "c2Vjb25k"]
            .iter()
            .all(|secret| !public_text.contains(secret))
    );

    // A deletion proceeds in waves too.
    hub.delete_object("Deployment", namespace, "web");
    fixture.wait_for_phase(4, "Progressing", "wave second waits for approval");
    get_eu_member().wait_for_deletion("Deployment", namespace, "web");
    assert!(
        get_us_member()
            .get_object("Deployment", namespace, "web")
            .is_some()
    );
    fixture
        .run_rollout_command(&["approve", "web"])
        .expect_success();
    for member in get_shared_members().iter() {
        member.wait_for_deletion("Deployment", namespace, "web");
    }
    hub.wait_for_deletion("Rollout", namespace, "web-deployment");
    wait_until("the snapshots are deleted with their workload", || {
        count_snapshots() == 0
    });
}

#[test]
fn first_revision_waits_for_unreachable_canary() {
    let hub = TestHub::start_without_members();
    let proxy = TcpFaultProxy::from_server(get_eu_member());
    hub.add_member_at_url(get_eu_member(), &proxy.format_url());
    hub.add_member(get_ap_member());
    let fixture = RolloutFixture::new(hub);
    let hub = &fixture.hub;
    let namespace = &fixture.namespace;
    hub.apply_objects(fixture.build_rollout_policy(
        "10m",
        json!([{"name": "canary", "clusters": {"clusterNames": ["eu"]}, "soak": "1h"}]),
    ));
    hub.wait_for_object("RolloutPolicy", namespace, "careful", |policy| {
        policy["status"]["observedGeneration"] == 1
    });
    fixture.apply_release("web:1", "one", PASSWORDS[0]);
    fixture.wait_for_image_and_set_status(get_eu_member(), "web:1", PodReadiness::Ready);
    hub.wait_for_object("Rollout", namespace, "web-deployment", |object| {
        object["status"]["waves"][0]["state"] == "Soaking"
    });

    proxy.close_connections();
    hub.wait_until_not_ready("eu");
    hub.apply_objects(fixture.build_rollout_policy(
        "10m",
        json!([{"name": "canary", "clusters": {"clusterNames": ["eu"]}}]),
    ));
    hub.wait_for_object("Rollout", namespace, "web-deployment", |object| {
        object["status"]["message"]
            .to_string()
            .contains("not ready")
    });
    assert_stays_true("the next wave has no workload", || {
        get_ap_member()
            .get_object("Deployment", namespace, "web")
            .is_none()
    });
    proxy.resume_forwarding();
    fixture.wait_for_image_and_set_status(get_ap_member(), "web:1", PodReadiness::Ready);
    fixture
        .run_rollout_command(&["status", "web", "-w"])
        .expect_success();

    // The Rollout of a cluster-scoped template is stored in `pennant-system`.
    let selectors = format!(
        "resourceSelectors: [{{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, name: {namespace}}}]"
    );
    hub.apply_objects(format!(
        "{{apiVersion: pennant.dev/v1alpha1, kind: ClusterRolloutPolicy, metadata: {{name: roles}},
          spec: {{{selectors}, waves: [{{name: all, approval: true, windows: [{{start: '00:00', end: '24:00', timeZone: UTC}}]}}]}}}}"
    ));
    hub.wait_for_object("ClusterRolloutPolicy", "", "roles", |policy| {
        policy["status"]["observedGeneration"] == 1
    });
    hub.apply_objects(format!(
        "{{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {{name: {namespace}}}}}\n---
{{apiVersion: policy.karmada.io/v1alpha1, kind: ClusterPropagationPolicy, metadata: {{name: roles}},
  spec: {{{selectors}, placement: {{}}}}}}"
    ));
    wait_until("the rollout awaits approval", || {
        fixture
            .run_rollout_command(&["status", "roles"])
            .stdout
            .contains("AwaitingApproval")
    });
    assert!(
        get_ap_member()
            .get_object("ClusterRole", "", namespace)
            .is_none()
    );
    fixture
        .run_rollout_command(&["approve", "roles"])
        .expect_success();
    get_ap_member().wait_for_object("ClusterRole", "", namespace, |_| true);
}
