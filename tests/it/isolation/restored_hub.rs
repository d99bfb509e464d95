//! A hub that is older than its members, and members that lost their objects.

use std::time::Duration;

use pennant::api::labels::{IDENTITY_SECRET, SYSTEM_NAMESPACE};
use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use crate::harness::{
    TestHub, TestServer, assert_stays_true, create_temp_directory, get_eu_member, wait_until,
};

/// A hub that propagates one namespace to `eu`.
struct NamespaceFixture {
    hub: TestHub,
    namespace: String,
}

impl NamespaceFixture {
    fn start() -> Self {
        let hub = TestHub::start_without_members();
        hub.add_member(get_eu_member());
        let namespace = hub.create_namespace("restored");
        let fixture = Self { hub, namespace };
        fixture.apply_policy("Abort");
        fixture
    }

    fn apply_policy(&self, conflict_resolution: &str) {
        self.hub.apply_objects(json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "PropagationPolicy",
            "metadata": {"namespace": self.namespace, "name": "all"},
            "spec": {
                "resourceSelectors": [
                    {"apiVersion": "v1", "kind": "ConfigMap"},
                    {"apiVersion": "apps/v1", "kind": "Deployment"},
                    {"apiVersion": "batch/v1", "kind": "Job"},
                ],
                "placement": {},
                "conflictResolution": conflict_resolution,
            },
        }));
    }

    fn apply_namespace(&self) {
        let metadata = json!({"name": self.namespace});
        self.hub
            .apply_objects(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
    }

    /// Builds a template with the label `value`. A Deployment also selects its pods by `name`.
    fn build_template(&self, kind: &str, name: &str, value: &str) -> Value {
        let mut object = json!({
            "apiVersion": "v1",
            "kind": kind,
            "metadata": {"namespace": self.namespace, "name": name, "labels": {"value": value}},
        });
        let mut pod = json!({"spec": {"containers": [{"name": "app", "image": "app:1"}]}});
        if kind == "Deployment" {
            pod["metadata"] = json!({"labels": {"app": name}});
            object["apiVersion"] = "apps/v1".into();
            object["spec"] = json!({"selector": {"matchLabels": {"app": name}}, "template": pod});
        } else if kind == "Job" {
            pod["spec"]["restartPolicy"] = "Never".into();
            object["apiVersion"] = "batch/v1".into();
            object["spec"] = json!({"template": pod});
        }
        object
    }

    fn apply_template(&self, kind: &str, name: &str, value: &str) {
        self.hub
            .apply_objects(self.build_template(kind, name, value));
    }

    /// Overrides the label `value` of the ConfigMap `name`.
    fn apply_override(&self, name: &str, value: &str) {
        let overrider = json!({"operator": "replace", "value": {"value": value}});
        self.hub.apply_objects(json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "OverridePolicy",
            "metadata": {"namespace": self.namespace, "name": name},
            "spec": {
                "resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap", "name": name}],
                "overrideRules": [{"overriders": {"labelsOverrider": [overrider]}}],
            },
        }));
    }

    fn get_member_value(&self, kind: &str, name: &str) -> Option<String> {
        let object = get_eu_member().get_object(kind, &self.namespace, name)?;
        object.get_label("value").map(str::to_owned)
    }

    #[track_caller]
    fn wait_for_value(&self, kind: &str, name: &str, value: &str) -> Value {
        get_eu_member().wait_for_object(kind, &self.namespace, name, |object| {
            object.get_label("value") == Some(value)
        })
    }

    /// Returns the binding's status.
    #[track_caller]
    fn wait_for_state(&self, kind: &str, name: &str, state: &str) -> Value {
        let name = format!("{name}-{}", kind.to_lowercase());
        self.hub
            .wait_for_object("ResourceBinding", &self.namespace, &name, |binding| {
                binding["status"]["clusters"][0]["state"] == state
            })["status"]
            .take()
    }

    fn count_newer_write_events(&self) -> usize {
        let events = self.hub.list_objects("Event", &self.namespace);
        let is_newer_write = |event: &&Value| event["reason"] == "NewerOnMember";
        events.iter().filter(is_newer_write).count()
    }
}

#[test]
fn restored_hub_suspends_newer_objects_until_applied_again_or_approved() {
    let fixture = NamespaceFixture::start();
    let NamespaceFixture { hub, namespace } = &fixture;
    let templates = [
        ("Deployment", "edited"),
        ("ConfigMap", "reapplied"),
        ("ConfigMap", "override-edited"),
        ("ConfigMap", "override-created"),
    ];
    fixture.apply_override("override-edited", "old");
    fixture.apply_template("ConfigMap", "unchanged", "old");
    for (kind, name) in templates {
        fixture.apply_template(kind, name, "old");
    }
    for (kind, name) in templates {
        fixture.wait_for_state(kind, name, "Applied");
    }

    // A write whose status is lost, followed by a change while the hub is down, is no restore.
    fixture.apply_template("Deployment", "edited", "unreported");
    fixture.apply_override("override-edited", "unreported");
    fixture.wait_for_value("Deployment", "edited", "unreported");
    fixture.wait_for_value("ConfigMap", "override-edited", "unreported");
    hub.kill_controller();
    fixture.apply_template("Deployment", "edited", "old");
    fixture.apply_override("override-edited", "old");
    hub.restart_controller();
    for (kind, name) in templates {
        fixture.wait_for_value(kind, name, "old");
    }
    assert_eq!(fixture.count_newer_write_events(), 0);

    let snapshot = hub.save_snapshot();
    fixture.apply_template("Deployment", "edited", "new");
    fixture.apply_template("ConfigMap", "reapplied", "new");
    fixture.apply_override("override-edited", "new");
    fixture.apply_override("override-created", "new");
    for (kind, name) in templates {
        fixture.wait_for_value(kind, name, "new");
    }
    hub.kill_controller();
    hub.restore_snapshot(Some(&snapshot));
    // The restored revision passes every lost one.
    for index in 0..100 {
        let patch = json!({"metadata": {"labels": {"write": index.to_string()}}});
        hub.patch_object("Namespace", "", "default", patch);
    }
    hub.restart_controller();
    for (kind, name) in templates {
        let status = fixture.wait_for_state(kind, name, "Held");
        assert!(status["newerWriteAt"].is_string(), "{status}");
    }
    fixture.wait_for_state("ConfigMap", "unchanged", "Applied");
    wait_until("each suspension has an Event", || {
        fixture.count_newer_write_events() == templates.len()
    });
    for command in [&["status", "-n", namespace][..], &["doctor"]] {
        let output = hub.run_pennant(command);
        assert!(
            output.stdout.contains("pennant revert"),
            "{}",
            output.stdout
        );
    }

    let patch = json!({"metadata": {"finalizers": ["example.com/hold"]}});
    hub.patch_object("ConfigMap", namespace, "override-created", patch);
    hub.restart_controller();
    fixture.apply_template("ConfigMap", "unchanged", "new");
    fixture.wait_for_value("ConfigMap", "unchanged", "new");
    assert_stays_true("no object is reverted", || {
        (templates.iter())
            .all(|(kind, name)| fixture.get_member_value(kind, name).unwrap() == "new")
    });

    fixture.apply_template("Deployment", "edited", "third");
    fixture.wait_for_value("Deployment", "edited", "third");
    let file = create_temp_directory("manifests").join("reapplied.json");
    let manifest = fixture.build_template("ConfigMap", "reapplied", "old");
    std::fs::write(&file, manifest.to_string()).unwrap();
    hub.run_pennant(&["apply", "-f", file.to_str().unwrap()])
        .expect_success();
    fixture.wait_for_value("ConfigMap", "reapplied", "old");
    hub.run_pennant(&["revert", "configmap/override-edited", "-n", namespace])
        .expect_success();
    fixture.wait_for_value("ConfigMap", "override-edited", "old");
    fixture.wait_for_state("ConfigMap", "override-created", "Held");
    hub.run_pennant(&["revert", "--all"]).expect_success();
    fixture.wait_for_value("ConfigMap", "override-created", "old");
    let status = fixture.wait_for_state("ConfigMap", "override-created", "Applied");
    assert!(status["newerWriteAt"].is_null(), "{status}");
}

#[test]
fn restored_hub_does_not_recreate_objects_deleted_after_the_backup() {
    let fixture = NamespaceFixture::start();
    let NamespaceFixture { hub, namespace } = &fixture;
    let deleted_names = ["reverted", "reapplied"];
    for name in ["reverted", "reapplied", "drifted", "recreated"] {
        fixture.apply_template("ConfigMap", name, "old");
        fixture.wait_for_state("ConfigMap", name, "Applied");
    }
    let delete_template = |name: &str| {
        hub.delete_object("ConfigMap", namespace, name);
        hub.wait_for_deletion("ResourceBinding", namespace, &format!("{name}-configmap"));
    };
    // The backup has this deletion, so it forbids nothing.
    delete_template("recreated");
    fixture.apply_template("ConfigMap", "recreated", "old");
    fixture.wait_for_state("ConfigMap", "recreated", "Applied");
    let snapshot = hub.save_snapshot();
    deleted_names.into_iter().for_each(delete_template);

    // The first restore happens under the running controller.
    for is_controller_stopped in [false, true] {
        if is_controller_stopped {
            hub.kill_controller();
            for name in ["drifted", "recreated"] {
                get_eu_member().delete_object("ConfigMap", namespace, name);
            }
        }
        hub.restore_snapshot(Some(&snapshot));
        if is_controller_stopped {
            hub.restart_controller();
        }
        for name in deleted_names {
            let status = fixture.wait_for_state("ConfigMap", name, "Held");
            let message = status["clusters"][0]["message"].as_str().unwrap();
            assert!(message.contains("deleted after the backup"), "{message}");
            assert_eq!(fixture.get_member_value("ConfigMap", name), None);
        }
    }
    for name in ["drifted", "recreated"] {
        fixture.wait_for_value("ConfigMap", name, "old");
    }
    hub.run_pennant(&["revert", "configmap/reverted", "-n", namespace])
        .expect_success();
    fixture.wait_for_value("ConfigMap", "reverted", "old");
    assert_eq!(fixture.get_member_value("ConfigMap", "reapplied"), None);
    fixture.apply_template("ConfigMap", "reapplied", "new");
    fixture.wait_for_value("ConfigMap", "reapplied", "new");
}

#[test]
fn deletion_completes_on_a_member_that_rejects_its_record() {
    let member = TestServer::start_member("strict");
    let metadata = json!({"namespace": "kube-system", "name": "pennant-deletions"});
    member.apply_objects(
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "immutable": true}),
    );
    let fixture = NamespaceFixture::start();
    let NamespaceFixture { hub, namespace } = &fixture;
    hub.add_member(&member);
    fixture.apply_template("ConfigMap", "settings", "one");
    member.wait_for_object("ConfigMap", namespace, "settings", |_| true);
    hub.delete_object("ConfigMap", namespace, "settings");
    member.wait_for_deletion("ConfigMap", namespace, "settings");
    assert!(hub.read_log().contains("cannot record deletions"));
}

#[test]
fn one_revert_restores_an_application_whose_lost_upgrade_deleted_an_object() {
    let fixture = NamespaceFixture::start();
    let NamespaceFixture { hub, namespace } = &fixture;
    let file = create_temp_directory("manifests").join("application.json");
    let apply_application = |names: &[&str]| {
        let build_object = |name: &&str| fixture.build_template("ConfigMap", name, "old");
        let items: Vec<_> = names.iter().map(build_object).collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        std::fs::write(&file, list.to_string()).unwrap();
        let path = file.to_str().unwrap();
        hub.run_pennant(&[
            "app",
            "apply",
            "web",
            "-n",
            namespace,
            "-f",
            path,
            "--all-clusters",
        ])
        .expect_success();
        hub.run_pennant(&["wait", "application/web", "-n", namespace])
            .expect_success();
    };
    apply_application(&["kept", "removed"]);
    let snapshot = hub.save_snapshot();
    apply_application(&["kept"]);
    get_eu_member().wait_for_deletion("ConfigMap", namespace, "removed");
    hub.kill_controller();
    hub.restore_snapshot(Some(&snapshot));
    hub.restart_controller();
    wait_until("the application is suspended", || {
        let bindings = hub.list_objects("ResourceBinding", namespace);
        (bindings.iter()).any(|binding| binding["status"]["newerWriteAt"].is_string())
    });
    assert_eq!(fixture.get_member_value("ConfigMap", "removed"), None);
    hub.run_pennant(&["revert", "--all"]).expect_success();
    fixture.wait_for_value("ConfigMap", "removed", "old");
}

#[test]
fn objects_copied_to_new_etcd_do_not_revert_members() {
    let fixture = NamespaceFixture::start();
    let hub = &fixture.hub;
    for (name, value) in [("unchanged", "old"), ("edited", "new")] {
        fixture.apply_template("ConfigMap", name, value);
        fixture.wait_for_value("ConfigMap", name, value);
    }
    let mut identity = hub
        .get_object("Secret", SYSTEM_NAMESPACE, IDENTITY_SECRET)
        .unwrap();
    identity["metadata"] = json!({"namespace": SYSTEM_NAMESPACE, "name": IDENTITY_SECRET});
    hub.kill_controller();
    hub.restore_snapshot(None);
    let metadata = json!({"name": SYSTEM_NAMESPACE});
    hub.apply_objects(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}));
    hub.apply_objects(identity);
    fixture.apply_namespace();
    for name in ["unchanged", "edited"] {
        fixture.apply_template("ConfigMap", name, "old");
    }
    hub.restart_controller();
    hub.wait_for_object("Namespace", "", "karmada-cluster", |_| true);
    hub.add_member(get_eu_member());
    fixture.apply_policy("Abort");

    fixture.wait_for_state("ConfigMap", "edited", "Held");
    fixture.wait_for_state("ConfigMap", "unchanged", "Applied");
    assert_eq!(
        fixture.get_member_value("ConfigMap", "edited").unwrap(),
        "new"
    );
    fixture.apply_template("ConfigMap", "edited", "third");
    fixture.wait_for_value("ConfigMap", "edited", "third");
}

#[test]
fn two_hubs_that_overwrite_leave_object_to_latest_template() {
    let first = NamespaceFixture::start();
    let second = NamespaceFixture {
        hub: TestHub::start_without_members(),
        namespace: first.namespace.clone(),
    };
    first.apply_policy("Overwrite");
    first.apply_template("ConfigMap", "shared", "first");
    first.wait_for_state("ConfigMap", "shared", "Applied");
    // The API server records the time of an edit in seconds.
    std::thread::sleep(Duration::from_secs(1));
    second.hub.add_member(get_eu_member());
    second.apply_namespace();
    second.apply_policy("Overwrite");
    second.apply_template("ConfigMap", "shared", "second");
    second.wait_for_value("ConfigMap", "shared", "second");
    let status = first.wait_for_state("ConfigMap", "shared", "Conflict");
    assert!(status["newerWriteAt"].is_null(), "{status}");
    let recorder = get_eu_member().record_watch_events("ConfigMap", &first.namespace);
    first.hub.restart_controller();
    assert_stays_true("the second hub keeps the object", || {
        let objects = recorder.get_applied_objects();
        (objects.iter()).all(|object| object.get_label("value") == Some("second"))
    });

    first.apply_template("ConfigMap", "shared", "third");
    first.wait_for_value("ConfigMap", "shared", "third");
    second.wait_for_state("ConfigMap", "shared", "Conflict");
}

#[test]
fn recreated_template_replaces_object_and_missing_job_is_not_finished() {
    let fixture = NamespaceFixture::start();
    let NamespaceFixture { hub, namespace } = &fixture;
    let build_deployment = |name: &str, selector: &str| {
        let mut deployment = fixture.build_template("Deployment", selector, selector);
        deployment["metadata"]["name"] = name.into();
        deployment
    };
    let mut protected = build_deployment("protected", "one");
    protected["metadata"]["finalizers"] = json!(["orphan"]);
    hub.apply_objects(vec![build_deployment("replaced", "one"), protected]);
    fixture.apply_template("Job", "migrate", "one");
    fixture.wait_for_state("Deployment", "replaced", "Applied");
    fixture.wait_for_state("Deployment", "protected", "Applied");
    fixture.wait_for_state("Job", "migrate", "Applied");

    hub.kill_controller();
    get_eu_member().delete_object("Job", namespace, "migrate");
    for name in ["replaced", "protected"] {
        let patch = json!({"metadata": {"finalizers": null}});
        hub.patch_object("Deployment", namespace, name, patch);
        hub.delete_object("Deployment", namespace, name);
        hub.wait_for_deletion("Deployment", namespace, name);
        hub.apply_objects(build_deployment(name, "two"));
    }
    hub.restart_controller();
    fixture.wait_for_value("Deployment", "replaced", "two");
    fixture.wait_for_state("Deployment", "protected", "Failed");
    assert_eq!(
        fixture.get_member_value("Deployment", "protected").unwrap(),
        "one"
    );
    fixture.wait_for_state("Job", "migrate", "Held");

    hub.restart_controller();
    fixture.apply_template("ConfigMap", "marker", "one");
    fixture.wait_for_state("ConfigMap", "marker", "Applied");
    assert_stays_true("the Job is not run again", || {
        fixture.get_member_value("Job", "migrate").is_none()
    });
}
