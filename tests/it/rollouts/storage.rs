//! Rollouts whose lists are stored in Secrets, and Rollouts that cannot be stored or decoded.

use serde_json::{Value, json};

use crate::harness::{TestHub, get_eu_member, wait_until};

/// More than a Rollout lists inline.
const TEMPLATE_COUNT: usize = 60;

struct GroupFixture {
    hub: TestHub,
    namespace: String,
}

impl GroupFixture {
    /// Propagates `template_count` ConfigMaps to one member, and then makes them one Rollout.
    fn new(template_count: usize) -> Self {
        let hub = TestHub::start_with_members();
        let fixture = Self {
            namespace: hub.create_namespace("group"),
            hub,
        };
        let apply_policy = |api_version: &str, kind: &str, mut spec: Value| {
            spec["resourceSelectors"] = json!([{"apiVersion": "v1", "kind": "ConfigMap"}]);
            let metadata = json!({"name": "all", "namespace": fixture.namespace});
            fixture.hub.apply_objects(json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}));
        };
        apply_policy(
            "policy.karmada.io/v1alpha1",
            "PropagationPolicy",
            json!({"placement": {"clusterAffinity": {"clusterNames": ["eu"]}}}),
        );
        for index in 0..template_count {
            fixture.apply_config_map(index, "one");
        }
        wait_until("the member has all ConfigMaps", || {
            get_eu_member()
                .list_objects("ConfigMap", &fixture.namespace)
                .len()
                == template_count
        });
        apply_policy(
            "pennant.dev/v1alpha1",
            "RolloutPolicy",
            json!({"grouping": "Policy", "waves": [{"name": "all"}]}),
        );
        fixture
            .hub
            .wait_for_object("RolloutPolicy", &fixture.namespace, "all", |policy| {
                policy["status"]["matchedObjects"] == template_count
            });
        fixture
    }

    fn apply_config_map(&self, index: usize, value: &str) {
        let metadata = json!({"name": format!("c{index}"), "namespace": self.namespace});
        self.hub.apply_objects(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": value}}));
    }

    #[track_caller]
    fn wait_for_value(&self, name: &str, value: &str) {
        get_eu_member().wait_for_object("ConfigMap", &self.namespace, name, |object| {
            object["data"]["a"] == value
        });
    }

    fn run_rollout_command(&self, arguments: &[&str]) -> crate::harness::CommandOutput {
        self.hub
            .run_pennant(&[&["rollout"], arguments, &["-n", &self.namespace]].concat())
    }
}

#[test]
fn paged_rollout_supports_commands_by_template_name_after_restart() {
    let fixture = GroupFixture::new(TEMPLATE_COUNT);
    fixture.apply_config_map(7, "two");
    fixture.wait_for_value("c7", "two");
    fixture
        .run_rollout_command(&["status", "c7", "-w"])
        .expect_success();
    let rollout = &fixture.hub.list_objects("Rollout", &fixture.namespace)[0];
    assert!(rollout["status"].to_string().len() < 2000, "{rollout}");
    let diff = fixture
        .run_rollout_command(&["diff", "configmap/c9"])
        .expect_success();
    assert!(diff.contains("c7") && diff.contains("two"), "{diff}");
    fixture
        .run_rollout_command(&["pause", "c60"])
        .expect_failure();

    fixture.hub.restart_controller();
    fixture
        .run_rollout_command(&["undo", "c7"])
        .expect_success();
    fixture.wait_for_value("c7", "one");

    // The API server accepts this time, which is past the range of `jiff::Timestamp`.
    let name = rollout["metadata"]["name"].as_str().unwrap();
    fixture.hub.kill_controller();
    fixture.hub.patch_status(
        "Rollout",
        &fixture.namespace,
        name,
        json!({"observedAt": "9999-12-31T23:59:59Z"}),
    );
    for arguments in [&["status"][..], &["history", "c7"]] {
        let error = fixture.run_rollout_command(arguments).expect_failure();
        assert!(
            error.contains(&format!("Rollout {}/{name}", fixture.namespace)),
            "{error}"
        );
    }
}

#[test]
fn rejected_rollout_write_is_reported_until_it_succeeds() {
    const POLICY_NAME: &str = "one-revision";
    let fixture = GroupFixture::new(1);
    let hub = &fixture.hub;
    let metadata = json!({"name": POLICY_NAME, "labels": {"pennant.dev/hub-only": "true"}});
    hub.apply_objects(format!(
        "{{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicy, metadata: {metadata},
          spec: {{validations: [{{expression: 'object.status.revision < 2', message: the revision is rejected}}],
            matchConstraints: {{resourceRules: [{{apiGroups: [pennant.dev], apiVersions: ['*'], operations: [UPDATE],
              resources: [rollouts/status]}}]}}}}}}\n---
{{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingAdmissionPolicyBinding, metadata: {metadata},
  spec: {{policyName: {POLICY_NAME}, validationActions: [Deny]}}}}"
    ));
    // The admission policy takes effect within the five seconds before the revision.
    fixture.apply_config_map(0, "two");
    wait_until("the status has the error", || {
        fixture
            .run_rollout_command(&["status", "c0"])
            .stdout
            .contains("the revision is rejected")
    });
    hub.wait_for_object(
        "ResourceBinding",
        &fixture.namespace,
        "c0-configmap",
        |binding| {
            binding["status"]
                .to_string()
                .contains("the hub cannot store the Rollout")
        },
    );

    hub.delete_object("ValidatingAdmissionPolicyBinding", "", POLICY_NAME);
    fixture.wait_for_value("c0", "two");
    let status = fixture
        .run_rollout_command(&["status", "c0"])
        .expect_success();
    assert!(!status.contains("cannot store"), "{status}");
}
