//! Deletions, renames and groups, with helm. The members run no controllers, so tests set each
//! status.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::{
    CommandOutput, TestHub, TestServer, assert_stays_true, create_temp_directory, get_ap_member,
    get_eu_member, get_shared_members, get_us_member, wait_until,
};

const CHART_TEMPLATE: &str = "
{apiVersion: v1, kind: ServiceAccount, metadata: {name: '{{ .Values.name }}'}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: '{{ .Values.name }}'}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: '{{ .Values.name }}'}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      serviceAccountName: '{{ .Values.name }}'
      containers: [{name: web, image: 'web:1', envFrom: [{configMapRef: {name: '{{ .Values.name }}'}}]}]
";
const KINDS: [&str; 3] = ["Deployment", "ConfigMap", "ServiceAccount"];

struct ReleaseFixture {
    hub: TestHub,
    namespace: String,
}

impl ReleaseFixture {
    fn start_hub() -> Self {
        let hub = TestHub::start_with_members();
        Self {
            namespace: hub.create_namespace("release"),
            hub,
        }
    }

    fn run_helm(&self, arguments: &[&str]) {
        self.hub
            .run_helm(&[arguments, &["-n", &self.namespace]].concat())
            .expect_success();
    }

    fn run_rollout_command(&self, arguments: &[&str]) -> CommandOutput {
        self.hub
            .run_pennant(&[&["rollout"], arguments, &["-n", &self.namespace]].concat())
    }

    /// Applies a rollout policy named `waves` with `fields`, and waits until the hub has read it.
    fn apply_rollout_policy(&self, kind: &str, fields: &str) {
        let namespace = if kind == "RolloutPolicy" {
            self.namespace.as_str()
        } else {
            ""
        };
        let policy = self.hub.apply_objects(format!(
            "{{apiVersion: pennant.dev/v1alpha1, kind: {kind}, metadata: {{name: waves, namespace: '{namespace}'}},
              spec: {{{fields}, waves: [{{name: canary, clusters: {{clusterNames: [eu]}}}}, {{name: fleet}}]}}}}"
        ));
        let generation = &policy["metadata"]["generation"];
        self.hub
            .wait_for_object(kind, namespace, "waves", |stored| {
                stored["status"]["observedGeneration"] == *generation
            });
    }

    /// Waits for the Deployment `name` on `member`, and reports it as available.
    #[track_caller]
    fn set_available_status(&self, member: &TestServer, name: &str) {
        let member_object = member.wait_for_object("Deployment", &self.namespace, name, |_| true);
        member.set_available_status(&member_object);
    }

    /// Whether `member` has the Deployment `name` with its dependencies.
    fn has_workload(&self, member: &TestServer, name: &str) -> bool {
        KINDS
            .iter()
            .all(|kind| member.get_object(kind, &self.namespace, name).is_some())
    }

    #[track_caller]
    fn wait_for_status(&self, name: &str, expected: &str) {
        wait_until(expected, || {
            let output = self.run_rollout_command(&["status", name]).stdout;
            if output.contains(expected) {
                Ok(())
            } else {
                Err(output)
            }
        });
    }
}

fn write_chart() -> PathBuf {
    let directory = create_temp_directory("rename-chart");
    std::fs::create_dir_all(directory.join("templates")).unwrap();
    std::fs::write(
        directory.join("Chart.yaml"),
        "{apiVersion: v2, name: web, version: 1.0.0}",
    )
    .unwrap();
    std::fs::write(directory.join("templates/all.yaml"), CHART_TEMPLATE).unwrap();
    directory
}

#[test]
fn rollout_retains_renamed_workload_until_replacement_is_healthy() {
    const SELECTORS: &str = "resourceSelectors: [{apiVersion: apps/v1, kind: Deployment}]";
    let release = ReleaseFixture::start_hub();
    let ReleaseFixture { hub, namespace } = &release;
    let chart = write_chart();
    let chart = chart.to_str().unwrap();
    hub.apply_objects(format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: PropagationPolicy, metadata: {{name: web, namespace: {namespace}}},
          spec: {{{SELECTORS}, propagateDeps: true, placement: {{}}}}}}"
    ));
    release.run_helm(&["install", "web", chart, "--set", "name=old"]);
    for member in get_shared_members().iter() {
        release.set_available_status(member, "old");
    }
    release.apply_rollout_policy("RolloutPolicy", SELECTORS);
    release.wait_for_status("old", "revision 1 Complete");

    // The canary keeps the old workload until the new one is healthy, even across a restart.
    let deletions = [get_us_member(), get_ap_member()]
        .map(|member| KINDS.map(|kind| member.record_watch_events(kind, namespace)));
    release.run_helm(&["upgrade", "web", chart, "--set", "name=new"]);
    release.wait_for_status("old", "wave canary waits for eu (Deployment");
    hub.wait_for_object("ResourceBinding", namespace, "new-deployment", |binding| {
        binding["status"]
            .to_string()
            .contains(r#"not created: wave \"fleet\" has not started"#)
    });
    hub.restart_controller();
    assert_stays_true("every member keeps the old workload", || {
        get_shared_members()
            .iter()
            .all(|member| release.has_workload(member, "old"))
    });
    release.set_available_status(get_eu_member(), "new");
    get_eu_member().wait_for_deletion("Deployment", namespace, "old");

    // An undo in the second wave restores the canary's old workload before it removes the new one.
    get_us_member().wait_for_object("Deployment", namespace, "new", |_| true);
    release
        .run_rollout_command(&["undo", "old"])
        .expect_success();
    wait_until("the canary has the old workload again", || {
        release.has_workload(get_eu_member(), "old")
    });
    get_us_member().wait_for_deletion("Deployment", namespace, "new");
    assert_stays_true("the canary keeps the new workload", || {
        release.has_workload(get_eu_member(), "new")
    });
    release.set_available_status(get_eu_member(), "old");
    get_eu_member().wait_for_deletion("Deployment", namespace, "new");

    // Deleting the policy does not release the failed revision, but a retry does.
    hub.delete_object("RolloutPolicy", namespace, "waves");
    release.wait_for_status("old", "the rollout policy was removed");
    hub.restart_controller();
    hub.wait_for_object("Rollout", namespace, "old-deployment", |rollout| {
        rollout["status"]["policyRemoved"] == true
    });
    release
        .run_rollout_command(&["undo", "old", "--to-revision", "1"])
        .expect_success();
    assert_stays_true("no member gets the new workload", || {
        get_shared_members()
            .iter()
            .all(|member| member.get_object("Deployment", namespace, "new").is_none())
    });
    let is_old = |object: &Value| object["metadata"]["name"] == "old";
    assert!(
        deletions
            .iter()
            .flatten()
            .all(|watch| !watch.get_deleted_objects().iter().any(is_old))
    );
    assert!(
        release
            .run_rollout_command(&["retry", "old"])
            .expect_success()
            .contains("is released to every cluster")
    );
    for member in get_shared_members() {
        release.set_available_status(member, "new");
        for kind in KINDS.iter() {
            member.wait_for_deletion(kind, namespace, "old");
        }
    }

    release.apply_rollout_policy("RolloutPolicy", SELECTORS);
    release.wait_for_status("new", "revision 1 Complete");
    release.run_helm(&["uninstall", "web"]);
    for member in get_shared_members() {
        for kind in KINDS.iter() {
            member.wait_for_deletion(kind, namespace, "new");
        }
    }
    wait_until("no Rollout or binding remains", || {
        ["Rollout", "ResourceBinding"]
            .iter()
            .all(|kind| hub.list_objects(kind, namespace).is_empty())
    });
}

#[test]
fn policy_group_spans_scopes_and_waits_for_job_completion() {
    let release = ReleaseFixture::start_hub();
    let ReleaseFixture { hub, namespace } = &release;
    let labels = format!("{{release: {namespace}}}");
    let selectors = [
        "v1, kind: ConfigMap",
        "batch/v1, kind: Job",
        "rbac.authorization.k8s.io/v1, kind: ClusterRole",
    ]
    .map(|kind| format!("{{apiVersion: {kind}, labelSelector: {{matchLabels: {labels}}}}}"));
    let selectors = format!("resourceSelectors: [{}]", selectors.join(", "));
    let apply_version = |version: &str| {
        let metadata =
            format!("name: {namespace}, labels: {labels}, annotations: {{version: {version}}}");
        hub.apply_objects(format!("{{apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {{{metadata}}}}}"));
        hub.apply_objects(format!(
            "{{apiVersion: v1, kind: ConfigMap, metadata: {{{metadata}, namespace: {namespace}}}}}"
        ));
    };
    let has_version = |member: &TestServer, version: &str| {
        let member_objects = [
            member.get_object("ClusterRole", "", namespace),
            member.get_object("ConfigMap", namespace, namespace),
        ];
        member_objects.into_iter().all(|member_object| {
            member_object.is_some_and(|member_object| {
                member_object["metadata"]["annotations"]["version"] == version
            })
        })
    };
    hub.apply_objects(format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: ClusterPropagationPolicy, metadata: {{name: all}},
          spec: {{{selectors}, placement: {{}}}}}}"
    ));
    apply_version("one");
    wait_until("every member has version one", || {
        get_shared_members()
            .iter()
            .all(|member| has_version(member, "one"))
    });
    release.apply_rollout_policy(
        "ClusterRolloutPolicy",
        &format!("{selectors}, grouping: Policy"),
    );
    release.wait_for_status("waves", "ClusterRolloutPolicy waves: revision 1 Complete");

    apply_version("two");
    hub.apply_objects(format!(
        "{{apiVersion: batch/v1, kind: Job, metadata: {{name: migration, namespace: {namespace}, labels: {labels}}},
          spec: {{template: {{spec: {{restartPolicy: Never, containers: [{{name: job, image: job}}]}}}}}}}}"
    ));
    let start_time = "2026-01-01T00:00:00Z";
    get_eu_member().wait_for_object("Job", namespace, "migration", |_| true);
    get_eu_member().patch_status(
        "Job",
        namespace,
        "migration",
        json!({"active": 1, "ready": 1, "startTime": start_time}),
    );
    release.wait_for_status("migration", "the Job has not completed");
    hub.restart_controller();
    wait_until("the canary has version two", || {
        has_version(get_eu_member(), "two")
    });
    hub.wait_for_object("Job", namespace, "migration", |job| {
        job["status"]["ready"] == 1
    });
    assert_stays_true("the next wave waits", || {
        has_version(get_us_member(), "one")
            && get_us_member()
                .get_object("Job", namespace, "migration")
                .is_none()
    });

    let conditions = ["SuccessCriteriaMet", "Complete"]
        .map(|condition_type| json!({"type": condition_type, "status": "True"}));
    let status = json!({"active": 0, "ready": 0, "succeeded": 1, "completionTime": start_time, "conditions": conditions});
    get_eu_member().patch_status("Job", namespace, "migration", status);
    wait_until("the next wave has version two", || {
        has_version(get_us_member(), "two")
            && get_us_member()
                .get_object("Job", namespace, "migration")
                .is_some()
    });
    release
        .run_rollout_command(&["undo", "waves"])
        .expect_success();
    wait_until("every member has version one again", || {
        get_shared_members()
            .iter()
            .all(|member| has_version(member, "one"))
    });
    assert_eq!(hub.list_objects("Rollout", "").len(), 1);
}
