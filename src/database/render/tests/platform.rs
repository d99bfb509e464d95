//! The member's controller, NetworkPolicies, resources, user IDs and the cluster domain.

use super::*;

fn annotate_database(fixture: RenderFixture, annotations: &str) -> RenderFixture {
    fixture.patch_database("/metadata", &format!("annotations: {annotations}"))
}

/// Loads a shipped definition with its example.
fn load_shipped_fixture(engine: &str) -> RenderFixture {
    let load_objects = |file: &str| {
        let path = format!("{}/policies/databases/{file}", env!("CARGO_MANIFEST_DIR"));
        let text = std::fs::read_to_string(&path).unwrap();
        let documents = manifest::parse_manifests(&path, &text).unwrap();
        documents.into_iter().map(|document| document.object)
    };
    RenderFixture {
        objects: load_objects(&format!("{engine}.yaml"))
            .chain(load_objects("sentinel.yaml"))
            .collect(),
        database: load_objects(&format!("examples/{engine}.yaml"))
            .next()
            .unwrap(),
    }
}

#[test]
fn shipped_definitions_render_without_warnings_with_tls_and_monitor() {
    for engine in ["redis", "valkey", "etcd"] {
        for patch in [
            "{}",
            "{tls: true, issuer: {name: KubeBlocks}, monitor: true}",
        ] {
            let result = load_shipped_fixture(engine)
                .patch_component(patch)
                .try_render_database();
            assert_eq!(format_errors(&result.warnings), [""; 0], "{engine}");
            assert!(result.rendered.is_ok(), "{engine}");
        }
    }
}

#[test]
fn controller_pods_have_no_label_that_the_database_selects() {
    let objects = load_shipped_fixture("redis").render_objects();
    let deployment = objects.get("Deployment", "sessions-redis-controller");
    assert_eq!(
        deployment["spec"]["template"]["metadata"]["labels"],
        json!({labels::CONTROLLER: "sessions-redis"})
    );
    let stateful_set = objects.get("StatefulSet", "sessions-redis");
    assert_eq!(
        stateful_set.get_label(labels::CONTROLLER),
        Some("sessions-redis")
    );
    // The controller's image changes with the hub's version, and must not restart these pods.
    let template = stateful_set["spec"]["template"].to_string();
    assert!(!template.contains("controller"), "{template}");
}

#[test]
fn network_policy_restricts_peer_ports() {
    let objects = load_shipped_fixture("etcd").render_objects();
    assert_equals_yaml(
        &objects.get("NetworkPolicy", "locks-etcd")["spec"]["ingress"],
        "
        - from: [{podSelector: {matchLabels: {app.kubernetes.io/name: etcd-raft, app.kubernetes.io/instance: locks}}}]
        - ports: [{port: 2379, protocol: TCP}, {port: 2381, protocol: TCP}]",
    );
    let errors = RenderFixture::new()
        .patch_component_definition("pennant: {peerPorts: [pear]}")
        .collect_errors();
    assert!(
        errors[0].ends_with("pennant.peerPorts[0]: no container has a port named \"pear\""),
        "{errors:?}"
    );
}

#[test]
fn sidecars_inherit_limits_and_exporter_requires_monitor() {
    let render_containers = |patch| {
        let objects = load_shipped_fixture("redis")
            .patch_component(patch)
            .render_objects();
        objects.get("StatefulSet", "sessions-redis")["spec"]["template"]["spec"]["containers"]
            .as_array()
            .unwrap()
            .clone()
    };
    assert_eq!(render_containers("{}").len(), 2);
    let containers = render_containers("{monitor: true, resources: {limits: {cpu: '2'}}}");
    assert_eq!(containers.len(), 3);
    for sidecar in &containers[1..] {
        assert_equals_yaml(
            &sidecar["resources"],
            "{requests: {cpu: 50m, memory: 128Mi}, limits: {cpu: '2', memory: 256Mi}}",
        );
    }
    let containers = render_containers("{resources: {requests: null}}");
    assert_equals_yaml(&containers[0]["resources"], "limits: {memory: 256Mi}");
}

#[test]
fn monitor_without_exporter_is_a_warning() {
    let result = RenderFixture::new()
        .patch_component_definition("monitor: null")
        .patch_component("monitor: true")
        .try_render_database();
    let warnings = format_errors(&result.warnings);
    assert!(
        warnings
            .iter()
            .any(|warning| warning.starts_with("spec.componentSpecs[0].monitor: has no effect")),
        "{warnings:?}"
    );
}

#[test]
fn run_as_user_applies_to_database_and_controller() {
    for (value, expected) in [("'1234'", json!(1234)), ("platform", Value::Null)] {
        let objects = annotate_database(
            load_shipped_fixture("etcd"),
            &format!("{{pennant.dev/run-as-user: {value}}}"),
        )
        .render_objects();
        for (kind, name) in [
            ("StatefulSet", "locks-etcd"),
            ("Deployment", "locks-etcd-controller"),
        ] {
            let context = &objects.get(kind, name)["spec"]["template"]["spec"]["securityContext"];
            for field in ["runAsUser", "runAsGroup", "fsGroup"] {
                assert_eq!(context[field], expected, "{kind} {field}");
            }
            assert_eq!(context["runAsNonRoot"], true);
        }
    }
}

#[test]
fn cluster_domain_reaches_scripts_and_certificate() {
    let fixture = annotate_database(
        load_shipped_fixture("etcd"),
        "{pennant.dev/cluster-domain: corp.example}",
    )
    .patch_component("{tls: true, issuer: {name: KubeBlocks}}");
    let objects = fixture.render_objects();
    let scripts = objects.get("ConfigMap", "locks-etcd-scripts").to_string();
    assert!(scripts.contains(".svc.corp.example") && !scripts.contains("cluster.local"));
    let rendered = fixture.render_database();
    let (_, hosts) = rendered.iter_certificate_hosts().next().unwrap();
    assert!(hosts.contains(&"*.locks-etcd-headless.default.svc.corp.example".to_owned()));
}

#[test]
fn invalid_platform_annotations_are_rejected() {
    for (key, value) in [
        ("cluster-domain", "a;reboot"),
        ("cluster-domain", "a..b"),
        ("cluster-domain", ""),
        ("run-as-user", "0"),
        ("run-as-user", "root"),
    ] {
        let annotations = format!("{{pennant.dev/{key}: '{value}'}}");
        assert_line_prefixes(
            &annotate_database(RenderFixture::new(), &annotations).collect_errors(),
            &[&format!("metadata.annotations[pennant.dev/{key}]: must be")],
        );
    }
}

#[test]
fn disruption_budget_keeps_a_majority_of_three_or_more_pods() {
    for (replicas, expected) in [(1, json!(0)), (2, json!(1)), (3, json!("51%"))] {
        let objects = load_shipped_fixture("redis")
            .patch_component(&format!("replicas: {replicas}"))
            .render_objects();
        let budget = objects.get("PodDisruptionBudget", "sessions-redis");
        assert_eq!(budget["spec"]["minAvailable"], expected);
    }
}

#[test]
fn immutable_tls_rejects_an_edit() {
    for engine in ["redis", "etcd"] {
        let plain = load_shipped_fixture(engine);
        let encrypted = plain
            .clone()
            .patch_component("{tls: true, issuer: {name: KubeBlocks}}");
        let errors = encrypted
            .render_database()
            .storage
            .validate_update_from(&plain.render_database().storage)
            .unwrap_err();
        assert_line_prefixes(
            &format_errors(&errors.0),
            &["spec.componentSpecs[0].tls: cannot change from false"],
        );
    }
}

#[test]
fn shipped_versions_reject_another_major_version_in_place() {
    for (engine, major_version) in [("redis", "8"), ("valkey", "8"), ("etcd", "3.5")] {
        let old = load_shipped_fixture(engine);
        let annotations = "annotations: {pennant.dev/major-version: '9'}";
        let errors = (old.clone())
            .patch_object("ClusterVersion", "/metadata", annotations)
            .render_database()
            .storage
            .validate_update_from(&old.render_database().storage)
            .unwrap_err();
        let expected = format!(
            "spec.clusterVersionRef: cannot change the major version from {major_version} to 9"
        );
        assert_line_prefixes(&format_errors(&errors.0), &[&expected]);
    }
}

#[test]
fn only_a_replaced_definition_can_leave_pvcs_to_another() {
    let fixture = load_shipped_fixture("redis");
    let storage = fixture.render_database().storage;
    for (definition, error_count) in [("redis", 0), ("etcd", 1)] {
        let mut halted = json!(storage.spec);
        halted["clusterDefinitionRef"] = definition.into();
        halted["clusterVersionRef"] = "redis-7.0".into();
        halted["componentSpecs"][0]["tls"] = Value::Null;
        let halted = serde_json::from_value(halted).unwrap();
        let errors = storage.collect_recovery_errors(&halted, &fixture.database);
        assert_eq!(errors.len(), error_count, "{errors:?}");
    }
}

#[test]
fn earlier_occurrence_of_a_static_key_changes_only_the_repeated_keys_hash() {
    let render_hashes = |text: &str| {
        let objects = load_shipped_fixture("redis")
            .with_object(
                "{apiVersion: apps.kubeblocks.io/v1alpha1, kind: ConfigConstraint, metadata: \
                 {name: c}, spec: {formatterConfig: {format: ini}, dynamicParameters: [dynamic]}}",
            )
            .patch_component_definition(
                "{pennant: {reload: [{configSpec: config, command: [reload]}]}, configSpecs: \
                 [{name: config, volumeName: config, templateRef: sentinel-config, namespace: \
                 pennant-system, constraintRef: c}]}",
            )
            .patch_object(
                "ConfigMap",
                "/data",
                &json!({"server.conf": text}).to_string(),
            )
            .render_objects();
        let stateful_set = objects.get("StatefulSet", "sessions-redis");
        let group = ReplicaGroupSpec::from_stateful_set(stateful_set);
        (
            stateful_set["spec"]["template"].clone(),
            group.unwrap().unwrap().repeated_keys_hash,
        )
    };
    let (template, no_hash) = render_hashes("dynamic=1\ndynamic=2\nplugin=b");
    assert_eq!(no_hash, None);
    let (first_template, first_hash) = render_hashes("plugin=a\nplugin=b");
    let (second_template, second_hash) = render_hashes("plugin=x\nplugin=b");
    assert_eq!([&first_template, &second_template], [&template; 2]);
    assert!(first_hash.is_some() && second_hash.is_some() && first_hash != second_hash);
}

#[test]
fn file_that_only_a_sidecar_reloads_has_a_repeated_keys_hash_before_any_repetition() {
    let objects = annotate_database(
        RenderFixture::new(),
        "{pennant.dev/config-manager-image: tools:1}",
    )
    .patch_component_definition("pennant: {reload: null}")
    .render_objects();
    let group = ReplicaGroupSpec::from_stateful_set(objects.get("StatefulSet", "books-main"));
    let group = group.unwrap().unwrap();
    assert!(group.reloads.is_empty() && group.repeated_keys_hash.is_some());
}

#[test]
fn parameter_annotations_follow_the_defaults_with_one_directive_for_each_line() {
    for (engine, config_map) in [
        ("redis", "sessions-redis-config"),
        ("valkey", "carts-valkey-config"),
    ] {
        let annotations = format!(
            r#"{{{engine}.pennant.dev/Save: "900 1\n 300 10\n", {engine}.pennant.dev/maxmemory: 1mb,
            {engine}.pennant.dev/notify-keyspace-events: "", other.pennant.dev/hz: "1"}}"#
        );
        let objects =
            annotate_database(load_shipped_fixture(engine), &annotations).render_objects();
        let text = objects.get("ConfigMap", config_map)["data"]["server.conf"]
            .as_str()
            .unwrap();
        let expected = "0 0\nsave 900 1\nsave 300 10\nmaxmemory 1mb\nnotify-keyspace-events \"\"\n";
        assert!(text.ends_with(expected), "{text}");
    }
}

#[test]
fn parameters_that_failover_depends_on_are_rejected() {
    for name in [
        "appendonly",
        "include",
        "min-slaves-to-write",
        "ReplicaOf",
        "replica-announce-ip",
        "requirepass",
        "tls-port",
    ] {
        let key = format!("redis.pennant.dev/{name}");
        let errors = annotate_database(load_shipped_fixture("redis"), &format!("{{{key}: 'no'}}"))
            .collect_errors();
        let expected = format!("annotation {key}: the parameter is reserved");
        assert!(errors[0].contains(&expected), "{errors:?}");
    }
}

#[test]
fn retained_volume_is_matched_by_policy_namespace_and_pvc_name() {
    for (policy, namespace, pvc, expected) in [
        ("Retain", "shop", "data-books-main-0", true),
        ("Delete", "shop", "data-books-main-0", false),
        ("Retain", "other", "data-books-main-0", false),
        ("Retain", "shop", "data-notebooks-main-0", false),
        ("Retain", "shop", "old-books-export", false),
    ] {
        let volume = json!({"spec": {
            "persistentVolumeReclaimPolicy": policy,
            "claimRef": {"namespace": namespace, "name": pvc},
        }});
        assert_eq!(
            is_retained_volume(&volume, "shop", "books"),
            expected,
            "{volume}"
        );
    }
}
