//! The hub modifies only the objects and fields that it manages.

use super::*;
use crate::harness::{assert_stays_true, create_temp_directory, get_eu_member, wait_until};

#[test]
fn adoption_requires_overwrite_conflict_resolution() {
    let hub = TestHub::start_with_pull_member();
    let namespace = hub.create_namespace("adopt");
    get_eu_member().wait_for_object("Namespace", "", &namespace, |_| true);
    let mut unmanaged = build_config_map(&namespace, "a", "theirs");
    unmanaged["data"]["extra"] = "1".into();
    let file = create_temp_directory("adopt").join("a.json");
    std::fs::write(&file, unmanaged.to_string()).unwrap();
    get_eu_member()
        .run_kubectl(&["apply", "-f", file.to_str().unwrap()])
        .expect_success();
    // An existing object that equals the render causes no field manager conflict.
    let identical = get_eu_member().apply_objects(build_config_map(&namespace, "twin", "same"));
    let baseline = get_eu_member()
        .get_object("ConfigMap", &namespace, "a")
        .unwrap();

    let mut policy = build_propagation_policy(
        &namespace,
        "all",
        &[build_kind_selector("ConfigMap")],
        &["eu"],
    );
    let mut template = unmanaged;
    template["data"]["value"] = "ours".into();
    hub.apply_objects(vec![
        template,
        build_config_map(&namespace, "twin", "same"),
        policy.clone(),
    ]);
    assert!(
        wait_for_sync_state(&hub, &namespace, "a-configmap", "eu", "Conflict")
            .contains("already exists")
    );
    wait_for_sync_state(&hub, &namespace, "twin-configmap", "eu", "Conflict");
    hub.delete_object("ConfigMap", &namespace, "twin");
    hub.wait_for_deletion("ResourceBinding", &namespace, "twin-configmap");
    assert_eq!(
        (
            get_eu_member()
                .get_object("ConfigMap", &namespace, "a")
                .unwrap(),
            get_eu_member()
                .get_object("ConfigMap", &namespace, "twin")
                .unwrap()
        ),
        (baseline.clone(), identical)
    );

    policy["spec"]["conflictResolution"] = "Overwrite".into();
    policy["spec"]["preserveResourcesOnDeletion"] = true.into();
    hub.apply_objects(policy);
    assert_eq!(
        wait_for_value(get_eu_member(), &namespace, "a", "ours").get_metadata_field("uid"),
        baseline.get_metadata_field("uid")
    );
    wait_for_sync_state(&hub, &namespace, "a-configmap", "eu", "Applied");
    hub.apply_objects(build_config_map(&namespace, "a", "changed"));
    assert_eq!(
        wait_for_value(get_eu_member(), &namespace, "a", "changed")["data"],
        json!({"value": "changed"})
    );

    hub.delete_object("ConfigMap", &namespace, "a");
    let released = get_eu_member().wait_for_object("ConfigMap", &namespace, "a", |object| {
        object.get_label("pennant.dev/hub").is_none()
    });
    assert_eq!(released["data"]["value"], "changed");
    assert!(
        !released["metadata"]["annotations"]
            .to_string()
            .contains("pennant.dev")
    );
}

#[test]
fn hub_corrects_drift_and_sends_no_writes_in_steady_state() {
    let hub = TestHub::start_with_gateway(TestServer::start_hub(), &["--leader-elect=false"]);
    let member = TestServer::start_member("eu");
    hub.add_pull_member(&member);
    let namespace = hub.create_namespace("drift");
    hub.apply_objects(vec![
        build_deployment(&namespace, "web", "r.example/web:1"),
        build_config_map(&namespace, "a", "1"),
    ]);
    hub.apply_objects(build_propagation_policy(
        &namespace,
        "all",
        &[
            build_kind_selector("Deployment"),
            build_kind_selector("ConfigMap"),
        ],
        &[],
    ));
    let original = wait_for_value(&member, &namespace, "a", "1");
    member.wait_for_object("Deployment", &namespace, "web", |_| true);

    let mut injected = build_deployment(&namespace, "web", "");
    let sidecar = json!({"name": "sidecar", "image": "r.example/mesh:1"});
    injected["spec"] = json!({"template": {"spec": {"containers": [sidecar]}}});
    member.apply_objects_as("mesh", injected);
    member
        .run_kubectl(&[
            "set",
            "image",
            "deployment/web",
            "app=r.example/web:drift",
            "-n",
            &namespace,
        ])
        .expect_success();
    let repaired = member.wait_for_object("Deployment", &namespace, "web", |object| {
        get_image(object) == "r.example/web:1"
    });
    assert_eq!(
        repaired["spec"]["template"]["spec"]["containers"][1]["name"],
        "sidecar"
    );
    let binding = hub.wait_for_object("ResourceBinding", &namespace, "web-deployment", |binding| {
        binding["status"]["lastDrift"]["cluster"] == "eu"
    });
    let drift = binding["status"]["lastDrift"]["message"].as_str().unwrap();
    assert!(
        drift.contains("image") && drift.contains("kubectl-set"),
        "{drift}"
    );

    member.patch_object(
        "ConfigMap",
        &namespace,
        "a",
        json!({"data": {"value": null}}),
    );
    wait_for_value(&member, &namespace, "a", "1");
    member.patch_object(
        "ConfigMap",
        &namespace,
        "a",
        json!({"metadata": {"labels": null}}),
    );
    member.wait_for_object("ConfigMap", &namespace, "a", |object| {
        object.get_label("pennant.dev/hub").is_some()
    });
    member.delete_object("ConfigMap", &namespace, "a");
    assert_ne!(
        wait_for_value(&member, &namespace, "a", "1").get_metadata_field("uid"),
        original.get_metadata_field("uid")
    );

    hub.kill_controller();
    member.patch_object(
        "ConfigMap",
        &namespace,
        "a",
        json!({"data": {"value": "while the hub was down"}}),
    );
    hub.restart_controller();
    wait_for_value(&member, &namespace, "a", "1");

    let count_writes = || (hub.count_writes(), member.count_writes());
    let steady_counts = wait_until("the writes stop", || {
        let baseline = count_writes();
        std::thread::sleep(std::time::Duration::from_secs(6));
        (count_writes() == baseline).then_some(baseline)
    });
    let start_count = hub.read_log().matches("installed").count();
    hub.restart_controller_with_flags(&[
        "--leader-elect=false",
        "--cluster-status-update-frequency=200ms",
    ]);
    wait_until("the hub has restarted", || {
        hub.read_log().matches("installed").count() > start_count
    });
    crate::harness::assert_stays_true_for(
        std::time::Duration::from_secs(4),
        "the hub sends no writes",
        || count_writes() == steady_counts,
    );
    hub.apply_objects(build_config_map(&namespace, "a", "2"));
    wait_for_value(&member, &namespace, "a", "2");
    wait_until("the write is counted", || {
        member.count_writes() > steady_counts.1
    });
    assert_stays_true("the edit causes one write", || {
        member.count_writes() == steady_counts.1 + 1
    });
}

#[test]
fn pvc_expansion_succeeds_despite_rejected_update_of_other_pvc() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("claims");
    let build_class = |name: &str, allows_expansion: bool| {
        json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": format!("{namespace}-{name}")},
            "provisioner": "example.com/none",
            "allowVolumeExpansion": allows_expansion,
        })
    };
    let build_claim = |name: &str, size: &str| {
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"namespace": namespace, "name": name},
            "spec": {
                "storageClassName": format!("{namespace}-{name}"),
                "accessModes": ["ReadWriteOnce"],
                "resources": {"requests": {"storage": size}},
            },
        })
    };
    get_eu_member().apply_objects(vec![
        build_class("growing", true),
        build_class("fixed", false),
    ]);
    hub.apply_objects(vec![
        build_claim("growing", "1Gi"),
        build_claim("fixed", "1Gi"),
        build_propagation_policy(
            &namespace,
            "all",
            &[build_kind_selector("PersistentVolumeClaim")],
            &["eu"],
        ),
    ]);
    for name in ["fixed", "growing"] {
        get_eu_member().wait_for_object("PersistentVolumeClaim", &namespace, name, |_| true);
        get_eu_member().patch_object(
            "PersistentVolumeClaim",
            &namespace,
            name,
            json!({"spec": {"volumeName": name}}),
        );
        get_eu_member().patch_status(
            "PersistentVolumeClaim",
            &namespace,
            name,
            json!({"phase": "Bound"}),
        );
        // Only a bound PVC can be expanded, so the template needs the aggregated status.
        hub.wait_for_object("PersistentVolumeClaim", &namespace, name, |template| {
            template["status"]["phase"] == "Bound"
        });
        hub.apply_objects(build_claim(name, "2Gi"));
    }
    let expanded =
        get_eu_member().wait_for_object("PersistentVolumeClaim", &namespace, "growing", |object| {
            object["spec"]["resources"]["requests"]["storage"] == "2Gi"
        });
    assert_eq!(expanded["spec"]["volumeName"], "growing");
    assert!(
        wait_for_sync_state(
            &hub,
            &namespace,
            "fixed-persistentvolumeclaim",
            "eu",
            "Failed"
        )
        .contains("resize")
    );
    assert_eq!(
        get_eu_member()
            .get_object("PersistentVolumeClaim", &namespace, "fixed")
            .unwrap()["spec"]["volumeName"],
        "fixed"
    );
}
