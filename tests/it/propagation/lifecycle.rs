//! Templates, policies and kinds that are replaced while their member objects are in use.

use super::*;
use crate::harness::{
    assert_stays_true, generate_unique_name, get_eu_member, get_us_member, wait_until,
};

fn build_deployment_with_config(namespace: &str, config: &str) -> Value {
    let mut deployment = build_deployment(namespace, "web", "r.example/web:1");
    deployment["spec"]["template"]["spec"]["containers"][0]["envFrom"] =
        json!([{"configMapRef": {"name": config}}]);
    deployment
}

#[test]
fn dependencies_persist_after_rejected_update_and_policy_deletion() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("needed");
    let mut policy = build_propagation_policy(
        &namespace,
        "first",
        &[build_kind_selector("Deployment")],
        &["eu", "us"],
    );
    policy["spec"]["propagateDeps"] = true.into();
    hub.apply_objects(vec![
        build_config_map(&namespace, "old", "1"),
        build_config_map(&namespace, "new", "2"),
        build_deployment_with_config(&namespace, "old"),
        policy,
    ]);
    wait_for_sync_state(&hub, &namespace, "web-deployment", "us", "Applied");
    get_eu_member().wait_for_object("Deployment", &namespace, "web", |_| true);

    hub.apply_objects(build_replace_override(
        &namespace,
        "refused",
        build_kind_selector("Deployment"),
        build_region_affinity("eu"),
        "/spec/replicas",
        (-1).into(),
    ));
    wait_for_sync_state(&hub, &namespace, "web-deployment", "eu", "Failed");
    hub.apply_objects(build_deployment_with_config(&namespace, "new"));
    get_us_member().wait_for_deletion("ConfigMap", &namespace, "old");
    assert_stays_true("the outdated Deployment keeps its dependency", || {
        get_eu_member()
            .get_object("ConfigMap", &namespace, "old")
            .is_some()
    });
    hub.apply_objects(build_replace_override(
        &namespace,
        "refused",
        build_kind_selector("Deployment"),
        build_region_affinity("eu"),
        "/spec/replicas",
        1.into(),
    ));
    get_eu_member().wait_for_deletion("ConfigMap", &namespace, "old");

    hub.delete_object("PropagationPolicy", &namespace, "first");
    wait_for_sync_state(&hub, &namespace, "web-deployment", "eu", "Held");
    hub.apply_objects(build_propagation_policy(
        &namespace,
        "second",
        &[build_kind_selector("Deployment")],
        &["eu"],
    ));
    wait_for_sync_state(&hub, &namespace, "web-deployment", "us", "LeftBehind");
    hub.restart_controller();
    hub.apply_objects(build_config_map(&namespace, "new", "3"));
    wait_for_value(get_eu_member(), &namespace, "new", "3");
    assert!(
        get_us_member()
            .get_object("ConfigMap", &namespace, "new")
            .is_some()
            && get_us_member()
                .get_object("Deployment", &namespace, "web")
                .is_some()
    );
}

#[test]
fn member_objects_reflect_orphaned_terminating_and_recreated_templates() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("ending");
    let build_immutable = |value: &str| {
        let mut config_map = build_config_map(&namespace, "frozen", value);
        config_map["immutable"] = true.into();
        config_map
    };
    let mut finalized_template = build_config_map(&namespace, "stuck", "bare");
    finalized_template["metadata"]["finalizers"] = json!(["example.com/hold"]);
    hub.apply_objects(build_replace_override(
        &namespace,
        "patched",
        build_name_selector(&finalized_template),
        json!({}),
        "/data/value",
        "patched".into(),
    ));
    hub.apply_objects(vec![
        finalized_template,
        build_immutable("1"),
        build_deployment(&namespace, "web", "r.example/web:1"),
    ]);
    hub.apply_objects(build_propagation_policy(
        &namespace,
        "all",
        &[
            build_kind_selector("ConfigMap"),
            build_kind_selector("Deployment"),
        ],
        &["eu"],
    ));
    for binding in ["stuck-configmap", "frozen-configmap", "web-deployment"] {
        wait_for_sync_state(&hub, &namespace, binding, "eu", "Applied");
    }

    hub.run_kubectl(&[
        "delete",
        "deployment/web",
        "-n",
        &namespace,
        "--cascade=orphan",
        "--wait=false",
    ])
    .expect_success();
    hub.patch_object(
        "Deployment",
        &namespace,
        "web",
        json!({"metadata": {"finalizers": null}}),
    );
    wait_for_sync_state(&hub, &namespace, "web-deployment", "eu", "LeftBehind");

    hub.kill_controller();
    hub.delete_object("OverridePolicy", &namespace, "patched");
    hub.delete_object("ConfigMap", &namespace, "stuck");
    hub.delete_object("ConfigMap", &namespace, "frozen");
    hub.apply_objects(build_immutable("2"));
    hub.restart_controller();
    wait_for_value(get_eu_member(), &namespace, "frozen", "2");
    assert!(
        wait_for_sync_state(&hub, &namespace, "stuck-configmap", "eu", "Held")
            .contains("example.com/hold")
    );
    assert_eq!(
        get_eu_member()
            .get_object("ConfigMap", &namespace, "stuck")
            .unwrap()["data"]["value"],
        "patched"
    );
    hub.patch_object(
        "ConfigMap",
        &namespace,
        "stuck",
        json!({"metadata": {"finalizers": null}}),
    );
    get_eu_member().wait_for_deletion("ConfigMap", &namespace, "stuck");
}

#[test]
fn propagation_handles_api_version_change_and_unwatchable_kind() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("versions");
    let group = generate_unique_name("moving") + ".example";
    let build_crd = |is_old_version_served: bool| {
        let mut crd = build_widget_crd(&group, "");
        let mut old_version = crd["spec"]["versions"][0].clone();
        old_version["name"] = "v1alpha1".into();
        old_version["served"] = is_old_version_served.into();
        old_version["storage"] = false.into();
        crd["spec"]["versions"]
            .as_array_mut()
            .unwrap()
            .push(old_version);
        crd
    };
    let build_widget_policy = |version: &str| {
        let selectors = [
            json!({"apiVersion": "v1", "kind": "Binding"}),
            json!({"apiVersion": format!("{group}/{version}"), "kind": "Widget"}),
        ];
        build_propagation_policy(&namespace, "widgets", &selectors, &["eu"])
    };
    get_eu_member().apply_objects(build_crd(true));
    hub.apply_objects(vec![
        build_crd(true),
        build_widget(&group, &namespace),
        build_widget_policy("v1alpha1"),
    ]);
    let binding = format!("w-widget.{group}");
    let kind = format!("Widget.{group}");
    wait_for_sync_state(&hub, &namespace, &binding, "eu", "Applied");
    hub.wait_for_object("PropagationPolicy", &namespace, "widgets", |policy| {
        policy["status"]["matchedObjects"] == 1
    });

    hub.apply_objects(build_crd(false));
    assert!(
        wait_for_sync_state(&hub, &namespace, &binding, "eu", "Failed")
            .contains("the hub no longer serves")
    );
    hub.apply_objects(build_widget_policy("v1"));
    wait_for_sync_state(&hub, &namespace, &binding, "eu", "Applied");
    get_eu_member().apply_objects(build_crd(false));
    // The second change comes after the member has closed the watch of the old version.
    for _ in 0..2 {
        std::thread::sleep(std::time::Duration::from_secs(3));
        get_eu_member().patch_object(&kind, &namespace, "w", json!({"spec": {"size": 4}}));
        get_eu_member()
            .wait_for_object(&kind, &namespace, "w", |object| object["spec"]["size"] == 3);
    }
}

#[test]
fn hub_reacquires_fields_from_previous_managers() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("retake");
    let mut deployment = build_deployment(&namespace, "web", "r.example/web:1");
    deployment["metadata"]["annotations"] = json!({"pennant.dev/recreate": "true"});
    deployment["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]);
    hub.send_request(pennant::runtime::client::ApiRequest::create(
        hub.wait_for_resource("Deployment")
            .build_collection_path(&namespace),
        &deployment,
    ))
    .unwrap();
    hub.apply_objects(vec![
        build_config_map(&namespace, "a", "1"),
        build_propagation_policy(
            &namespace,
            "all",
            &[
                build_kind_selector("ConfigMap"),
                build_kind_selector("Deployment"),
            ],
            &["eu"],
        ),
    ]);
    let member_object = get_eu_member().wait_for_object("Deployment", &namespace, "web", |_| true);
    assert_eq!(
        member_object["spec"]["template"]["spec"]["containers"][0]["env"],
        json!([{"name": "A", "value": "2"}])
    );
    wait_for_value(get_eu_member(), &namespace, "a", "1");

    hub.kill_controller();
    for value in ["2", "1"] {
        get_eu_member().patch_object(
            "ConfigMap",
            &namespace,
            "a",
            json!({"data": {"value": value}}),
        );
    }
    let scale_path = get_eu_member().build_object_path("Deployment", &namespace, "web")
        + "/scale?fieldManager=gone-scaler";
    get_eu_member()
        .send_request(pennant::runtime::client::ApiRequest::merge_patch(
            scale_path,
            &json!({"spec": {"replicas": 9}}),
        ))
        .unwrap();
    hub.patch_object(
        "Deployment",
        &namespace,
        "web",
        json!({"spec": {"replicas": 0}}),
    );
    let original = get_eu_member()
        .get_object("ConfigMap", &namespace, "a")
        .unwrap();
    hub.restart_controller();
    get_eu_member().wait_for_object("Deployment", &namespace, "web", |member_object| {
        member_object["spec"]["replicas"] == 0
    });
    wait_until("the hub reacquires the field", || {
        get_eu_member()
            .get_object("ConfigMap", &namespace, "a")
            .unwrap()
            != original
    });
    get_eu_member().patch_object(
        "ConfigMap",
        &namespace,
        "a",
        json!({"data": {"value": "3"}}),
    );
    wait_for_value(get_eu_member(), &namespace, "a", "1");

    // The member object must not be deleted if its replacement would be rejected.
    hub.apply_objects(build_replace_override(
        &namespace,
        "broken",
        build_kind_selector("Deployment"),
        json!({}),
        "/spec/selector/matchLabels/app",
        "other".into(),
    ));
    assert!(
        wait_for_sync_state(&hub, &namespace, "web-deployment", "eu", "Failed")
            .contains("does not match")
    );
    assert_eq!(
        get_eu_member()
            .get_object("Deployment", &namespace, "web")
            .unwrap()
            .get_metadata_field("uid"),
        member_object.get_metadata_field("uid")
    );
}
