use serde_json::{Value, json};

use crate::fleet_commands::docs_examples::parse_documented_arguments;
use crate::harness::{
    CommandRunner, TestHub, TestServer, assert_stays_true, get_ap_member, get_eu_member,
    get_shared_members, get_us_member, wait_until,
};

const OBJECT_COUNT: usize = 26;

#[test]
fn removal_guard_requires_approval_above_limit() {
    let hub = TestHub::start_with_members();
    let namespace = &hub.create_namespace("brake");
    let apply_placement = |affinity: Value| {
        hub.apply_objects(json!({
            "apiVersion": "policy.karmada.io/v1alpha1",
            "kind": "PropagationPolicy",
            "metadata": {"name": "all", "namespace": namespace},
            "spec": {
                "resourceSelectors": [{"apiVersion": "v1", "kind": "ConfigMap"}],
                "placement": {"clusterAffinity": affinity},
            },
        }))
    };
    let apply_config_map = |index: usize, value: &str| {
        let metadata = json!({"name": format!("c{index}"), "namespace": namespace});
        hub.apply_objects(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": value}}));
    };
    let count_objects = |member: &TestServer| member.list_objects("ConfigMap", namespace).len();
    let is_fully_propagated = || {
        get_shared_members()
            .iter()
            .all(|member| count_objects(member) == OBJECT_COUNT)
    };
    let get_rollout_status = || hub.run_pennant(&["rollout", "status"]).expect_success();
    for index in 0..OBJECT_COUNT {
        apply_config_map(index, "one");
    }
    apply_placement(json!({"clusterNames": ["eu", "us", "ap"]}));
    wait_until("every member has all ConfigMaps", is_fully_propagated);

    // Reverting the placement cancels the removals.
    apply_placement(json!({"clusterNames": ["eu"]}));
    wait_until("the removals await approval", || {
        get_rollout_status().starts_with("52 removals await")
    });
    apply_placement(json!({"clusterNames": ["eu", "us", "ap"]}));
    wait_until("no removal awaits approval", || {
        get_rollout_status().is_empty()
    });
    assert!(
        hub.run_pennant(&["rollout", "approve", "--removals"])
            .expect_failure()
            .contains("no removals await")
    );

    apply_placement(json!({"clusterNames": ["eu"]}));
    wait_until("the removals await approval", || {
        get_rollout_status().starts_with("52 removals await")
    });
    hub.restart_controller();
    apply_config_map(0, "two");
    get_eu_member().wait_for_object("ConfigMap", namespace, "c0", |member_object| {
        member_object["data"]["a"] == "two"
    });
    hub.wait_for_object("ResourceBinding", namespace, "c0-configmap", |binding| {
        binding["status"].to_string().contains("--removals")
    });
    assert_stays_true("no ConfigMap is deleted", is_fully_propagated);
    let approve_arguments =
        parse_documented_arguments("rollouts", "pennant rollout approve --removals");
    assert!(
        hub.build_pennant_command()
            .args(approve_arguments)
            .run_to_completion()
            .expect_success()
            .ends_with("52 removals approved\n")
    );
    wait_until("the approved removals complete", || {
        count_objects(get_us_member()) + count_objects(get_ap_member()) == 0
    });

    // A label change moves the objects, first within the limit and then above a lower limit.
    let set_label = |member, value: Option<&str>| {
        hub.patch_object(
            "Cluster",
            "",
            member,
            json!({"metadata": {"labels": {"shop": value}}}),
        )
    };
    set_label("us", Some("yes"));
    apply_placement(json!({"labelSelector": {"matchLabels": {"shop": "yes"}}}));
    wait_until("a smaller change needs no approval", || {
        (
            count_objects(get_eu_member()),
            count_objects(get_us_member()),
        ) == (0, OBJECT_COUNT)
    });
    hub.restart_controller_with_flags(&["--leader-elect=false", "--removal-limit", "25"]);
    set_label("eu", Some("yes"));
    set_label("us", None);
    wait_until("the removals await approval", || {
        get_rollout_status().starts_with("26 removals await")
    });
    wait_until("eu receives the ConfigMaps", || {
        (
            count_objects(get_eu_member()),
            count_objects(get_us_member()),
        ) == (OBJECT_COUNT, OBJECT_COUNT)
    });

    // Template deletions are exempt from the limit.
    hub.restart_controller_with_flags(&["--leader-elect=false", "--removal-limit", "0"]);
    hub.delete_object("ConfigMap", namespace, "c1");
    get_eu_member().wait_for_deletion("ConfigMap", namespace, "c1");

    // Disabling `propagateDeps` is subject to the limit, like any other policy change.
    let pod = json!({"containers": [{"name": "app", "image": "app", "envFrom": [{"configMapRef": {"name": "c2"}}]}]});
    let metadata = json!({"name": "web", "namespace": namespace});
    let labels = json!({"app": "web"});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    hub.apply_objects(
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}),
    );
    hub.apply_objects(format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: PropagationPolicy, metadata: {metadata},
          spec: {{propagateDeps: true, resourceSelectors: [{{apiVersion: apps/v1, kind: Deployment}}],
            placement: {{clusterAffinity: {{clusterNames: [ap]}}}}}}}}"
    ));
    get_ap_member().wait_for_object("ConfigMap", namespace, "c2", |_| true);
    hub.patch_object(
        "PropagationPolicy",
        namespace,
        "web",
        json!({"spec": {"propagateDeps": false}}),
    );
    wait_until("the dependency's removal awaits approval", || {
        get_rollout_status().contains("NoLongerRequired")
    });
    assert_eq!(count_objects(get_ap_member()), 1);
}

#[test]
fn approval_waits_until_every_removal_is_counted() {
    let hub = TestHub::start_with_members();
    let namespace = &hub.create_namespace("count");
    hub.restart_controller_with_flags(&["--leader-elect=false", "--removal-limit", "1"]);
    let apply_placement = |cluster: &str| {
        hub.apply_objects(format!(
            "{{apiVersion: policy.karmada.io/v1alpha1, kind: PropagationPolicy, metadata: {{name: all, namespace: {namespace}}},
              spec: {{resourceSelectors: [{{apiVersion: v1, kind: ConfigMap}}],
                placement: {{clusterAffinity: {{clusterNames: [{cluster}]}}}}}}}}"
        ))
    };
    let count_objects = || get_eu_member().list_objects("ConfigMap", namespace).len();
    apply_placement("eu");
    for name in ["first", "second"] {
        hub.apply_objects(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace}}));
    }
    wait_until("eu has the ConfigMaps", || count_objects() == 2);
    apply_placement("us");
    wait_until("the removals await approval", || {
        hub.run_pennant(&["rollout", "status"])
            .expect_success()
            .starts_with("2 removals await")
    });

    // This is the state while the hub has stored its decision in only one binding.
    hub.kill_controller();
    let binding = hub
        .get_object("ResourceBinding", namespace, "second-configmap")
        .unwrap();
    let mut removals = binding["spec"]["leaving"].clone();
    removals[0]["action"] = "Count".into();
    hub.patch_object(
        "ResourceBinding",
        namespace,
        "second-configmap",
        json!({"spec": {"leaving": removals}}),
    );
    let mut command = hub.build_pennant_command();
    let output = std::thread::scope(|scope| {
        let approval = scope.spawn(|| {
            command
                .args(["rollout", "approve", "--removals"])
                .run_to_completion()
        });
        assert_stays_true("the approval waits", || !approval.is_finished());
        hub.restart_controller_with_flags(&["--leader-elect=false", "--removal-limit", "1"]);
        approval.join().unwrap().expect_success()
    });
    assert!(output.ends_with("2 removals approved\n"), "{output}");
    wait_until("the removals complete", || count_objects() == 0);
}
