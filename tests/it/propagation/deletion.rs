//! The conditions under which member objects are deleted or retained.

use super::*;
use crate::harness::{assert_stays_true, get_ap_member, get_eu_member, get_us_member, wait_until};

fn build_pvc(namespace: &str, size: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"namespace": namespace, "name": "data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}},
    })
}

#[test]
fn removal_deletes_member_objects_and_orphans_pvcs() {
    let hub = TestHub::start_with_pull_member();
    let namespace = hub.create_namespace("going");
    let build_placement = |clusters| {
        build_propagation_policy(
            &namespace,
            "all",
            &[
                build_kind_selector("ConfigMap"),
                build_kind_selector("PersistentVolumeClaim"),
            ],
            clusters,
        )
    };
    hub.apply_objects(vec![
        build_placement(&[]),
        build_config_map(&namespace, "a", "1"),
        build_config_map(&namespace, "b", "1"),
        build_pvc(&namespace, "1Gi"),
    ]);
    let original_objects = wait_for_all_members("ConfigMap", &namespace, "a");
    wait_for_all_members("PersistentVolumeClaim", &namespace, "data");

    hub.apply_objects(build_placement(&["nowhere"]));
    wait_for_sync_state(&hub, &namespace, "a-configmap", "eu", "Held");
    hub.apply_objects(build_placement(&["eu", "us"]));
    get_ap_member().wait_for_deletion("ConfigMap", &namespace, "a");
    wait_for_sync_state(
        &hub,
        &namespace,
        "data-persistentvolumeclaim",
        "ap",
        "LeftBehind",
    );
    assert_eq!(
        get_eu_member()
            .get_object("ConfigMap", &namespace, "a")
            .unwrap()
            .get_metadata_field("uid"),
        original_objects[0].get_metadata_field("uid")
    );

    // One member object is deleted externally while the hub is down.
    hub.kill_controller();
    get_us_member().delete_object("ConfigMap", &namespace, "a");
    hub.delete_object("ConfigMap", &namespace, "a");
    hub.delete_object("PersistentVolumeClaim", &namespace, "data");
    hub.restart_controller();
    hub.wait_for_deletion("ResourceBinding", &namespace, "a-configmap");
    assert!(
        get_eu_member()
            .get_object("ConfigMap", &namespace, "a")
            .is_none()
    );
    wait_for_sync_state(
        &hub,
        &namespace,
        "data-persistentvolumeclaim",
        "eu",
        "LeftBehind",
    );
    hub.wait_for_object("Cluster", "", "eu", |cluster| {
        cluster["status"]["leftBehind"][0]["names"] == json!([format!("{namespace}/data")])
    });

    let mut deletable_pvc = build_pvc(&namespace, "1Gi");
    deletable_pvc["metadata"]["annotations"] = json!({"pennant.dev/delete": "always"});
    hub.apply_objects(deletable_pvc);
    get_eu_member().wait_for_object("PersistentVolumeClaim", &namespace, "data", |object| {
        object.get_annotation("pennant.dev/delete").is_some()
    });
    hub.delete_object("PersistentVolumeClaim", &namespace, "data");
    get_eu_member().wait_for_deletion("PersistentVolumeClaim", &namespace, "data");

    get_us_member().patch_object(
        "ConfigMap",
        &namespace,
        "b",
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    hub.delete_object("ConfigMap", &namespace, "b");
    wait_until("the status names the blocking finalizer", || {
        wait_for_sync_state(&hub, &namespace, "b-configmap", "us", "Leaving")
            .contains("example.com/hold")
    });
    get_us_member().patch_object(
        "ConfigMap",
        &namespace,
        "b",
        json!({"metadata": {"finalizers": null}}),
    );
    hub.wait_for_deletion("ResourceBinding", &namespace, "b-configmap");
}

#[test]
fn removal_is_complete_for_short_lived_templates() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("brief");
    hub.apply_objects(vec![
        build_propagation_policy(&namespace, "all", &[build_kind_selector("ConfigMap")], &[]),
        build_config_map(&namespace, "first", "1"),
    ]);
    wait_for_all_members("ConfigMap", &namespace, "first");
    let mut random = fastrand::Rng::with_seed(9);
    for round in 0..60 {
        let name = format!("brief-{round}");
        hub.apply_objects(build_config_map(&namespace, &name, "1"));
        std::thread::sleep(std::time::Duration::from_millis(random.u64(0..40)));
        if round % 20 == 19 {
            hub.restart_controller();
        }
        hub.delete_object("ConfigMap", &namespace, &name);
    }
    hub.apply_objects(build_config_map(&namespace, "first", "2"));
    wait_for_value(get_eu_member(), &namespace, "first", "2");
    wait_until("one binding remains", || {
        hub.list_objects("ResourceBinding", &namespace).len() == 1
    });
    assert_stays_true("each member has one ConfigMap", || {
        get_shared_members()
            .iter()
            .all(|member| member.list_objects("ConfigMap", &namespace).len() == 1)
    });
}

#[test]
fn member_objects_persist_after_namespace_policy_cluster_or_binding_deletion() {
    let hub = TestHub::start_with_pull_member();
    hub.start_controller_manager();
    let deleted_namespace = hub.create_namespace("deleted");
    let namespace = hub.create_namespace("kept");
    for namespace in [&deleted_namespace, &namespace] {
        let override_policy = build_replace_override(
            namespace,
            "patched",
            build_kind_selector("ConfigMap"),
            json!({}),
            "/data/value",
            "patched".into(),
        );
        hub.apply_objects(vec![
            override_policy,
            build_propagation_policy(namespace, "all", &[build_kind_selector("ConfigMap")], &[]),
            build_config_map(namespace, "a", "bare"),
        ]);
        wait_for_sync_state(&hub, namespace, "a-configmap", "ap", "Applied");
        wait_for_all_members("ConfigMap", namespace, "a");
    }
    // In a terminating namespace, a template whose override is deleted first must not be
    // propagated without that override.
    hub.patch_object(
        "ConfigMap",
        &deleted_namespace,
        "a",
        json!({"metadata": {"finalizers": ["example.com/hold"]}}),
    );
    hub.apply_objects(build_config_map(&deleted_namespace, "b", "bare"));
    wait_for_all_members("ConfigMap", &deleted_namespace, "b");
    let recorders = [
        get_eu_member().record_watch_events("ConfigMap", &deleted_namespace),
        get_ap_member().record_watch_events("ConfigMap", &namespace),
    ];
    hub.delete_object("Namespace", "", &deleted_namespace);
    hub.wait_for_deletion("OverridePolicy", &deleted_namespace, "patched");

    hub.delete_object("ResourceBinding", &namespace, "a-configmap");
    wait_for_sync_state(&hub, &namespace, "a-configmap", "ap", "Applied");
    hub.delete_object("PropagationPolicy", &namespace, "all");
    wait_for_sync_state(&hub, &namespace, "a-configmap", "ap", "Held");
    hub.delete_object("Cluster", "", "ap");
    hub.wait_for_object("ResourceBinding", &namespace, "a-configmap", |binding| {
        binding["spec"]["clusters"].as_array().unwrap().len() == 2
    });

    // Simulate a binding that was restored from another hub database without its template.
    let mut foreign_binding = hub
        .get_object("ResourceBinding", &namespace, "a-configmap")
        .unwrap();
    hub.kill_controller();
    hub.delete_object("ConfigMap", &namespace, "a");
    foreign_binding["spec"]["hubDatabase"] = "another".into();
    hub.patch_object(
        "ResourceBinding",
        &namespace,
        "a-configmap",
        json!({"spec": foreign_binding["spec"]}),
    );
    hub.restart_controller();
    hub.wait_for_object("Cluster", "", "eu", |cluster| {
        cluster["status"]["leftBehind"]
            .to_string()
            .contains(&format!("{deleted_namespace}/b"))
    });
    hub.patch_object(
        "ConfigMap",
        &deleted_namespace,
        "a",
        json!({"metadata": {"finalizers": null}}),
    );
    hub.wait_for_deletion("Namespace", "", &deleted_namespace);
    wait_for_sync_state(
        &hub,
        "",
        &format!("{deleted_namespace}-namespace"),
        "eu",
        "LeftBehind",
    );

    assert!(
        get_eu_member()
            .get_object("ConfigMap", &namespace, "a")
            .is_some()
    );
    assert!(
        get_eu_member()
            .get_object("Namespace", "", &deleted_namespace)
            .unwrap()
            .get_metadata_field("deletionTimestamp")
            .is_empty()
    );
    for recorder in recorders {
        assert!(recorder.get_deleted_objects().is_empty());
        assert!(
            recorder
                .get_applied_objects()
                .iter()
                .all(|version| version["data"]["value"] == "patched")
        );
    }
}
