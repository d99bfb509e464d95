//! The content of the objects that members receive.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::*;
use crate::harness::{
    assert_stays_true, generate_unique_name, get_ap_member, get_eu_member, get_us_member,
    wait_until,
};

#[test]
fn overrides_update_after_policy_and_cluster_label_changes() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("regions");
    let mut deployment = build_deployment(&namespace, "web", "r.example/web:1");
    deployment["metadata"]["labels"] = json!({"tier": "front"});
    let build_scale_override = |replicas: i64| {
        build_replace_override(
            &namespace,
            "bigger",
            build_kind_selector("Deployment"),
            build_region_affinity("eu"),
            "/spec/replicas",
            replicas.into(),
        )
    };
    hub.apply_objects(vec![
        build_scale_override(5),
        deployment.clone(),
        build_propagation_policy(&namespace, "all", &[build_kind_selector("Deployment")], &[]),
    ]);
    let member_objects = wait_for_all_members("Deployment", &namespace, "web");
    assert_eq!(
        member_objects
            .iter()
            .map(|member_object| &member_object["spec"]["replicas"])
            .collect::<Vec<_>>(),
        [5, 2, 2]
    );
    let parse_applied_overrides = |member_object: &Value| {
        member_object
            .get_annotation("policy.karmada.io/applied-overrides")
            .map(|text| serde_json::from_str(text).unwrap())
    };
    assert_eq!(
        parse_applied_overrides(&member_objects[0]),
        Some(json!([{"policyName": "bigger", "rule": 0, "paths": ["/spec/replicas"]}]))
    );
    assert_eq!(parse_applied_overrides(&member_objects[1]), None);
    hub.wait_for_object("OverridePolicy", &namespace, "bigger", |policy| {
        policy["status"]["matchedClusters"] == 1
    });
    wait_until("kubectl shows the binding", || {
        hub.run_kubectl(&["get", "rb", "-n", &namespace])
            .expect_success()
            .contains("3 Applied")
    });

    let wait_for_replicas = |member: &TestServer, expected: i64| {
        member.wait_for_object("Deployment", &namespace, "web", |member_object| {
            member_object["spec"]["replicas"] == expected
        })
    };
    hub.apply_objects(build_scale_override(7));
    wait_for_replicas(get_eu_member(), 7);
    hub.patch_object(
        "Cluster",
        "",
        "us",
        json!({"metadata": {"labels": {"region": "eu"}}}),
    );
    wait_for_replicas(get_us_member(), 7);

    // An object that the override no longer selects reverts to its template.
    hub.patch_object(
        "OverridePolicy",
        &namespace,
        "bigger",
        json!({"spec": {"resourceSelectors": [build_kind_selector("ConfigMap")]}}),
    );
    assert_eq!(
        parse_applied_overrides(&wait_for_replicas(get_eu_member(), 2)),
        None
    );

    get_ap_member().patch_object(
        "Deployment",
        &namespace,
        "web",
        json!({"metadata": {"labels": {"local": "yes"}}}),
    );
    deployment["metadata"]["labels"] = json!({});
    hub.apply_objects(deployment);
    let member_object =
        get_ap_member().wait_for_object("Deployment", &namespace, "web", |member_object| {
            member_object.get_label("tier").is_none()
        });
    assert_eq!(member_object.get_label("local"), Some("yes"));
}

#[test]
fn members_never_receive_template_without_overrides() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("bare");
    wait_for_all_members("Namespace", "", &namespace);
    let recorder = get_eu_member().record_watch_events("Deployment", &namespace);
    let build_zero_override = |name: &str, path| {
        build_replace_override(
            &namespace,
            name,
            build_name_selector(&build_deployment(&namespace, name, "")),
            json!({}),
            path,
            0.into(),
        )
    };
    let build_manifests = |name: &str| {
        let deployment = build_deployment(&namespace, name, "r.example/web:1");
        vec![
            build_zero_override(name, "/spec/replicas"),
            build_propagation_policy(
                &namespace,
                name,
                &[build_name_selector(&deployment)],
                &["eu"],
            ),
            deployment,
        ]
    };
    for round in 0..30 {
        if round == 20 {
            hub.kill_controller();
        }
        hub.apply_objects(build_manifests(&format!("web-{round}")));
    }
    hub.restart_controller();
    wait_until("all Deployments are propagated", || {
        get_eu_member().list_objects("Deployment", &namespace).len() == 30
    });

    hub.apply_objects(build_zero_override("web-0", "/spec/missing/replicas"));
    let message = wait_for_sync_state(&hub, &namespace, "web-0-deployment", "eu", "Failed");
    hub.apply_objects(build_deployment(&namespace, "web-0", "r.example/web:2"));
    let policy = hub.wait_for_object("OverridePolicy", &namespace, "web-0", |policy| {
        find_condition(policy, "Applied")["status"] == "False"
    });
    let event = wait_until("a Failed Event exists", || {
        hub.list_objects("Event", &namespace)
            .into_iter()
            .find(|event| event["reason"] == "Failed")
    });
    assert!(
        message.starts_with(&format!(
            "OverridePolicy {namespace}/web-0, rule 0: replace /spec/missing/replicas"
        )),
        "{message}"
    );
    assert_eq!(event["message"], format!("on eu: {message}"));
    let condition_message = find_condition(&policy, "Applied")["message"]
        .as_str()
        .unwrap();
    assert!(
        ["overrideRules[0]", "/spec/missing/replicas", "eu"]
            .iter()
            .all(|part| condition_message.contains(part)),
        "{condition_message}"
    );
    assert_stays_true("the template edit is not propagated", || {
        get_image(
            &get_eu_member()
                .get_object("Deployment", &namespace, "web-0")
                .unwrap(),
        ) == "r.example/web:1"
    });
    hub.apply_objects(build_zero_override("web-0", "/spec/replicas"));
    get_eu_member().wait_for_object("Deployment", &namespace, "web-0", |member_object| {
        get_image(member_object) == "r.example/web:2"
    });

    // Delete in the order of `kubectl delete -f DIR`, with the override first.
    for object in build_manifests("web-1") {
        hub.delete_object(object.kind(), &namespace, "web-1");
    }
    get_eu_member().wait_for_deletion("Deployment", &namespace, "web-1");
    assert!(
        recorder.get_applied_objects().len() > 30
            && recorder
                .get_applied_objects()
                .iter()
                .all(|version| version["spec"]["replicas"] == 0)
    );

    hub.delete_object("OverridePolicy", &namespace, "web-2");
    get_eu_member().wait_for_object("Deployment", &namespace, "web-2", |member_object| {
        member_object["spec"]["replicas"] == 2
    });
}

#[test]
fn policy_match_persists_and_waits_for_dependent_overrides() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("claims");
    let first = build_config_map(&namespace, "first", "1");
    let second = build_config_map(&namespace, "second", "2");
    hub.apply_objects(vec![
        build_propagation_policy(
            &namespace,
            "low",
            &[build_kind_selector("ConfigMap")],
            &["eu"],
        ),
        first,
    ]);
    wait_for_value(get_eu_member(), &namespace, "first", "1");
    let mut high_priority_policy = build_propagation_policy(
        &namespace,
        "high",
        &[build_kind_selector("ConfigMap")],
        &["us"],
    );
    high_priority_policy["spec"]["priority"] = 9.into();
    high_priority_policy["spec"]["dependentOverrides"] = json!(["late"]);
    hub.apply_objects(vec![high_priority_policy, second]);
    hub.wait_for_object(
        "ResourceBinding",
        &namespace,
        "second-configmap",
        |binding| find_condition(binding, "Scheduled")["reason"] == "WaitingForOverrides",
    );
    assert!(
        get_us_member()
            .get_object("ConfigMap", &namespace, "second")
            .is_none()
    );
    hub.apply_objects(build_replace_override(
        &namespace,
        "late",
        build_kind_selector("Secret"),
        json!({}),
        "/data/value",
        "".into(),
    ));
    wait_for_value(get_us_member(), &namespace, "second", "2");
    assert!(
        get_us_member()
            .get_object("ConfigMap", &namespace, "first")
            .is_none()
            && get_eu_member()
                .get_object("ConfigMap", &namespace, "second")
                .is_none()
    );

    // Deleting a policy deletes no member object, even on clusters that the next policy omits.
    hub.delete_object("PropagationPolicy", &namespace, "low");
    wait_for_value(get_us_member(), &namespace, "first", "1");
    wait_for_sync_state(&hub, &namespace, "first-configmap", "eu", "LeftBehind");
    assert!(
        get_eu_member()
            .get_object("ConfigMap", &namespace, "first")
            .is_some()
    );
}

#[test]
fn custom_resource_propagates_after_its_crd() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("kinds");
    let group = generate_unique_name("later") + ".example";
    let definition = build_widget_crd(&group, &"large ".repeat(50_000));
    let widget = build_widget(&group, &namespace);
    hub.apply_objects(vec![
        build_propagation_policy(&namespace, "widgets", &[build_name_selector(&widget)], &[]),
        definition.clone(),
        widget,
    ]);
    let binding = format!("w-widget.{group}");
    assert_eq!(
        wait_for_sync_state(&hub, &namespace, &binding, "eu", "Failed"),
        format!("the member does not serve Widget in {group}/v1")
    );

    hub.apply_objects(build_propagation_policy(
        "",
        &generate_unique_name("definition"),
        &[build_name_selector(&definition)],
        &[],
    ));
    let kind = format!("Widget.{group}");
    assert!(
        wait_for_all_members(&kind, &namespace, "w")
            .iter()
            .all(|member_object| member_object["spec"]["size"] == 3)
    );

    hub.delete_object("CustomResourceDefinition", "", definition.name());
    wait_for_sync_state(&hub, &namespace, &binding, "eu", "LeftBehind");
    wait_for_sync_state(
        &hub,
        "",
        &format!("{}-customresourcedefinition", definition.name()),
        "eu",
        "LeftBehind",
    );
    hub.restart_controller();
    assert_stays_true("the member objects are retained", || {
        get_shared_members()
            .iter()
            .all(|member| member.get_object(&kind, &namespace, "w").is_some())
    });
}

#[test]
fn propagation_preserves_edge_case_objects_and_redacts_secret_values() {
    let hub = TestHub::start_with_members();
    let namespace = hub.create_namespace("awkward");
    let long_name = "n".repeat(253);
    let text = "on\u{85}\u{2028}\u{7f}\ttab: {{ x }} ${cluster.name} é";
    let build_service = |name: &str, spec: Value| {
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"namespace": namespace, "name": name},
            "spec": spec,
        })
    };
    let mut job = build_deployment(&namespace, "once", "r.example/job:1");
    job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
    job["apiVersion"] = "batch/v1".into();
    job["kind"] = "Job".into();
    job["spec"] = json!({"template": job["spec"]["template"]});
    let build_role = |name: &str| {
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "Role",
            "metadata": {"namespace": namespace, "name": name},
        })
    };
    let objects = vec![
        build_config_map(&namespace, &long_name, text),
        build_service(
            "picked",
            json!({"type": "NodePort", "ports": [{"port": 80}]}),
        ),
        build_service(
            "headless",
            json!({"clusterIP": "None", "ports": [{"port": 80}]}),
        ),
        job,
        // The binding names of these two Roles would collide.
        build_role("team:view"),
        build_role("team.view"),
    ];
    let selectors: Vec<_> = objects
        .iter()
        .map(build_name_selector)
        .chain([build_kind_selector("Secret")])
        .collect();
    hub.apply_objects(objects);
    hub.apply_objects(build_propagation_policy(
        &namespace,
        "all",
        &selectors,
        &["eu"],
    ));
    wait_for_value(get_eu_member(), &namespace, &long_name, text);
    assert_eq!(
        get_eu_member().wait_for_object("Service", &namespace, "headless", |_| true)["spec"]["clusterIP"],
        "None"
    );
    let node_port_service =
        get_eu_member().wait_for_object("Service", &namespace, "picked", |_| true);
    let managed_fields = node_port_service["metadata"]["managedFields"].to_string();
    assert!(
        !managed_fields.contains("f:clusterIP") && !managed_fields.contains("f:nodePort"),
        "{managed_fields}"
    );
    let job = get_eu_member().wait_for_object("Job", &namespace, "once", |_| true);
    assert!(
        !job.to_string().contains(
            hub.get_object("Job", &namespace, "once")
                .unwrap()
                .get_metadata_field("uid")
        )
    );
    wait_until("both Roles are propagated", || {
        get_eu_member().list_objects("Role", &namespace).len() == 2
    });

    let marker = "marker-0451-plain";
    let file = crate::harness::create_temp_directory("secret").join("secret.json");
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"namespace": namespace, "name": "s"},
        "stringData": {"key": marker},
    });
    std::fs::write(&file, secret.to_string()).unwrap();
    hub.run_kubectl(&["apply", "-f", file.to_str().unwrap()])
        .expect_success();
    let member_object =
        get_eu_member().wait_for_object("Secret", &namespace, "s", |member_object| {
            member_object["data"]["key"] == STANDARD.encode(marker)
        });
    hub.apply_objects(build_replace_override(
        &namespace,
        "typed",
        build_kind_selector("Secret"),
        json!({}),
        "/type",
        "kubernetes.io/tls".into(),
    ));
    wait_for_sync_state(&hub, &namespace, "s-secret", "eu", "Failed");
    wait_until("an Event exists", || {
        !hub.list_objects("Event", &namespace).is_empty()
    });
    let stored = [
        "ResourceBinding",
        "Event",
        "OverridePolicy",
        "PropagationPolicy",
        "Cluster",
    ]
    .map(|kind| hub.list_objects(kind, ""));
    let public_text = format!(
        "{} {} {}",
        json!(stored),
        member_object["metadata"],
        hub.read_log()
    );
    assert!(!public_text.contains(marker) && !public_text.contains(&STANDARD.encode(marker)));
}
