//! `apply`, `delete` and `get`.

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::{assert_contains_all, assert_row, load_quickstart, write_file};
use crate::harness::{
    BackgroundProcess, CommandRunner, TcpFaultProxy, TestHub, assert_stays_true,
    create_temp_directory, generate_unique_name, get_ap_member, get_eu_member, get_shared_members,
    get_us_member, wait_until,
};

fn build_config_map(namespace: &str, name: &str) -> String {
    format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: {name}, namespace: {namespace}}}\n")
}

fn build_widget_crd(group: &str, fields: Value) -> Value {
    let spec = json!({"type": "object", "properties": fields});
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}});
    let versions = json!([{"name": "v1", "served": true, "storage": true, "schema": schema}]);
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("widgets.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": "Widget", "plural": "widgets"},
            "versions": versions,
        },
    })
}

#[test]
fn apply_validates_all_objects_before_storing_in_order() {
    let hub = TestHub::start_with_members();
    let namespace = generate_unique_name("shop");
    let directory = create_temp_directory("manifests");
    let apply = |text: &str, flags: &[&str]| {
        hub.run_pennant(
            &[
                &["apply", "-f", &write_file(&directory, "in.yaml", text)],
                flags,
            ]
            .concat(),
        )
    };
    let valid = load_quickstart(&namespace);
    let secret =
        format!("apiVersion: v1\nkind: Secret\nmetadata: {{name: s, namespace: {namespace}}}\n");
    for (invalid, causes) in [
        (
            valid.replace("replicas: 2", "replica: 2"),
            ["in.yaml:", "replica"],
        ),
        (
            valid.replace("containerPort: 8080", "containerPort: 80800"),
            ["Deployment", "containerPort"],
        ),
        (
            valid.replace("component: Registry", "component: Host"),
            ["in.yaml:", "component"],
        ),
        (
            valid.replace("apps/v1\nkind: Deployment", "v1\nkind: Deployment"),
            ["no kind v1 Deployment", "apps/v1"],
        ),
        (
            format!("{valid}---\n{}", build_config_map(&namespace, "settings")),
            ["also defined at", "settings"],
        ),
        (
            format!("{valid}---\n{}", build_config_map("nowhere", "a")),
            ["nowhere", "not found"],
        ),
        (
            format!("{valid}---\n{secret}data: {{key: hunter2!}}\n"),
            ["data.key", "base64"],
        ),
        (
            format!("{valid}---\n{secret}stringData: {{key: [hunter2]}}\n"),
            ["stringData.key", "string"],
        ),
    ] {
        let error = apply(&invalid, &[]).expect_failure();
        assert_contains_all(&error, &[causes[0], causes[1], "nothing was applied"]);
        assert!(!error.contains("hunter2"), "{error}");
    }
    assert_contains_all(
        &apply(&valid, &["--dry-run"]).expect_success(),
        &["deployment.apps/web created (dry run)"],
    );
    assert!(hub.get_object("Namespace", "", &namespace).is_none());

    let first_writes = get_eu_member().record_watch_events("Deployment", &namespace);
    let applied = apply(&valid, &[]).expect_success();
    let kinds: Vec<_> = applied
        .lines()
        .map(|line| line.split(['.', '/']).next().unwrap())
        .collect();
    let expected = "namespace overridepolicy overridepolicy overridepolicy propagationpolicy configmap deployment service";
    assert_eq!(kinds.join(" "), expected);
    assert_eq!(
        wait_until("the first write", || first_writes
            .get_applied_objects()
            .first()
            .cloned())["spec"]["replicas"],
        5
    );
    assert!(
        apply(&valid, &[])
            .expect_success()
            .lines()
            .all(|line| line.ends_with(" unchanged"))
    );
    assert_contains_all(
        &apply(&valid.replace("info", "debug"), &[]).expect_success(),
        &["configmap/settings configured"],
    );

    // A field that is removed from the manifest is deleted, even if kubectl applied it.
    for (name, mode) in [
        ("client", "--server-side=false"),
        ("server", "--server-side"),
    ] {
        let file = write_file(
            &directory,
            "earlier.yaml",
            &(build_config_map(&namespace, name) + "data: {kept: a, dropped: b}"),
        );
        hub.run_kubectl(&["apply", mode, "-f", &file])
            .expect_success();
        apply(
            &(build_config_map(&namespace, name) + "data: {kept: a}"),
            &[],
        )
        .expect_success();
        assert_eq!(
            hub.get_object("ConfigMap", &namespace, name).unwrap()["data"],
            json!({"kept": "a"})
        );
    }

    // The same applies to a policy's label, although the hub has since written the policy's status.
    let labelled = valid.replace(
        "  name: all-regions\n",
        "  name: all-regions\n  labels: {team: a}\n",
    );
    apply(
        &labelled.replacen("  placement:", "  priority: 1\n  placement:", 1),
        &[],
    )
    .expect_success();
    assert_eq!(
        hub.get_object("PropagationPolicy", &namespace, "all-regions")
            .unwrap()
            .get_label("team"),
        Some("a")
    );
    hub.wait_for_object("PropagationPolicy", &namespace, "all-regions", |policy| {
        policy["status"]["observedGeneration"] == 2
    });
    apply(&valid, &[]).expect_success();
    assert_eq!(
        hub.get_object("PropagationPolicy", &namespace, "all-regions")
            .unwrap()
            .get_label("team"),
        None
    );

    // One input contains a CRD and its object; the second adds a field to both.
    let group = generate_unique_name("apply") + ".example.com";
    let build_widget = |spec| {
        json!({
            "apiVersion": format!("{group}/v1"),
            "kind": "Widget",
            "metadata": {"name": "w"},
            "spec": spec,
        })
    };
    for field in ["size", "weight"] {
        let object_and_crd = format!(
            "{}{}",
            build_widget(json!({field: 1})),
            build_widget_crd(&group, json!({field: {"type": "integer"}}))
        );
        apply(&object_and_crd, &["-n", &namespace]).expect_success();
        assert_eq!(
            hub.get_object("Widget", &namespace, "w").unwrap()["spec"],
            json!({field: 1})
        );
    }

    let note = build_config_map(&namespace, "note");
    assert_contains_all(
        &apply(&note, &["-C", "mars"]).expect_failure(),
        &["no member \"mars\""],
    );
    apply(&note, &["-C", "us"]).expect_success();
    get_us_member().wait_for_object("ConfigMap", &namespace, "note", |_| true);
    assert_stays_true("the ConfigMap is absent from eu", || {
        get_eu_member()
            .get_object("ConfigMap", &namespace, "note")
            .is_none()
    });
    apply(&note, &["--all-clusters"]).expect_success();
    for member in get_shared_members() {
        member.wait_for_object("ConfigMap", &namespace, "note", |_| true);
    }
    assert_contains_all(
        &apply(
            &build_config_map(&namespace, "settings"),
            &["-C", "us", "--dry-run"],
        )
        .stderr,
        &["all-regions already claims"],
    );
    assert_contains_all(
        &hub.run_pennant(&["delete", "cm", "note", "-n", &namespace])
            .expect_success(),
        &["configmap/note deleted", "propagationpolicy"],
    );
    assert!(
        get_shared_members()
            .iter()
            .all(|member| member.get_object("ConfigMap", &namespace, "note").is_none())
    );
    assert_eq!(hub.list_objects("PropagationPolicy", &namespace).len(), 1);
}

#[test]
fn delete_removes_member_objects_before_policies_and_namespace() {
    let hub = TestHub::start_with_members();
    let namespace = generate_unique_name("shop");
    let file = write_file(
        &create_temp_directory("manifests"),
        "shop.yaml",
        &load_quickstart(&namespace),
    );
    hub.run_pennant(&["apply", "-f", &file]).expect_success();
    for member in get_shared_members() {
        member.wait_for_object("Deployment", &namespace, "web", |_| true);
    }

    let build_protection_patch = |value: Value| {
        json!({
            "metadata": {"labels": {"resourcetemplate.karmada.io/deletion-protected": value}},
        })
    };
    hub.patch_object(
        "Service",
        &namespace,
        "web",
        build_protection_patch("Always".into()),
    );
    for arguments in [["-f", &file], ["ns", &namespace]] {
        assert_contains_all(
            &hub.run_pennant(&["delete", arguments[0], arguments[1]])
                .expect_failure(),
            &["/web is protected", "nothing was deleted"],
        );
    }
    hub.patch_object(
        "Service",
        &namespace,
        "web",
        build_protection_patch(Value::Null),
    );
    hub.wait_for_object("ResourceBinding", &namespace, "web-service", |binding| {
        binding["spec"]["protected"] != true
    });
    assert_contains_all(
        &hub.run_pennant(&["delete", "-f", &file, "--dry-run"])
            .expect_success(),
        &["service/web deleted (dry run)"],
    );
    assert_contains_all(
        &hub.run_pennant(&["delete", "deploy", "-n", &namespace])
            .expect_failure(),
        &["specify the deploy to delete"],
    );
    assert_contains_all(
        &hub.run_pennant(&["delete", "deploy/typo", "-n", &namespace])
            .expect_failure(),
        &["typo does not exist"],
    );
    assert!(hub.get_object("Deployment", &namespace, "web").is_some());

    let changes = get_eu_member().record_watch_events("Deployment", &namespace);
    hub.kill_controller();
    assert_contains_all(
        &hub.run_pennant(&["delete", "-f", &file, "--timeout=1s"])
            .expect_failure(),
        &["is still on ap, eu, us"],
    );
    assert_eq!(hub.list_objects("OverridePolicy", &namespace).len(), 3);
    assert_eq!(
        hub.get_object("Namespace", "", &namespace)
            .unwrap()
            .get_metadata_field("deletionTimestamp"),
        ""
    );
    hub.restart_controller();
    assert_contains_all(
        &hub.run_pennant(&["delete", "-f", &file, "--ignore-not-found"])
            .expect_success(),
        &[&format!("namespace/{namespace} deleted")],
    );
    for member in get_shared_members() {
        assert!(
            ["Deployment", "Service", "ConfigMap"]
                .iter()
                .all(|kind| member.list_objects(kind, &namespace).is_empty())
        );
    }
    assert!(
        changes.get_applied_objects().is_empty(),
        "the member object must not be applied again without its overrides"
    );
}

#[test]
fn apply_batches_reads_and_skips_dry_run_for_unchanged_objects() {
    let hub = TestHub::start_with_members();
    let namespace = generate_unique_name("many");
    let directory = create_temp_directory("manifests");
    let build_indexed_config_map = |index: usize| {
        build_config_map(&namespace, &format!("map-{index}")) + "data: {a: '1', b: '2'}\n---\n"
    };
    let manifests = (0..40).map(build_indexed_config_map).collect::<String>()
        + &load_quickstart(&namespace).replacen("      name: settings\n", "", 1);
    let run_pennant =
        |verb, text: &str| hub.run_pennant(&[verb, "-f", &write_file(&directory, "in.yaml", text)]);
    let list_changes = |text: &str| {
        let applied = run_pennant("apply", text).expect_success();
        applied
            .lines()
            .filter(|line| !line.ends_with(" unchanged"))
            .collect::<Vec<_>>()
            .join(", ")
    };

    // An object with the same name in the fallback namespace does not affect the dry run.
    hub.apply_objects(build_config_map("kube-public", "map-0") + "immutable: true");
    run_pennant("apply", &manifests).expect_success();
    hub.run_pennant(&["wait", "-n", &namespace, "--for=applied"])
        .expect_success();
    hub.kill_controller();
    // The API server's metrics can count the hub's last writes late.
    wait_until("unchanged objects cause no dry run", || {
        let count_writes = || {
            ["configmaps", "services", "deployments"]
                .map(|plural| hub.count_resource_writes(plural))
        };
        let before = count_writes();
        assert_eq!(
            (
                list_changes(&manifests),
                run_pennant("diff", &manifests).expect_success()
            ),
            Default::default()
        );
        count_writes() == before
    });

    hub.patch_object(
        "ConfigMap",
        &namespace,
        "map-1",
        json!({"data": {"a": "edited"}}),
    );
    hub.patch_object(
        "ConfigMap",
        &namespace,
        "map-2",
        json!({"data": {"c": "another writer's"}}),
    );
    let without_key = manifests.replacen(", b: '2'", "", 1);
    assert_eq!(
        list_changes(&without_key),
        "configmap/map-0 configured, configmap/map-1 configured"
    );
    assert_eq!(
        hub.get_object("ConfigMap", &namespace, "map-0").unwrap()["data"],
        json!({"a": "1"})
    );
    // The list limit for eight objects truncates the list before the last ones.
    let last_manifests = [5, 6, 7, 8, 9, 37, 38, 39]
        .map(build_indexed_config_map)
        .concat();
    assert_eq!(list_changes(&last_manifests), "");

    // A database's configuration templates are in another namespace.
    let database_namespace = hub.create_namespace("database");
    let database = include_str!("../../../policies/databases/examples/postgresql.yaml");
    hub.apply_objects(include_str!("../../../policies/databases/postgresql.yaml"));
    hub.apply_objects(database.replace(
        "namespace: default",
        &format!("namespace: {database_namespace}"),
    ));
    assert_contains_all(
        &hub.run_pennant(&["render", "-n", &database_namespace])
            .expect_success(),
        &["kind: StatefulSet"],
    );

    hub.restart_controller();
    for member in get_shared_members() {
        assert_eq!(member.list_objects("ConfigMap", &namespace).len(), 41);
    }
    assert_eq!(
        run_pennant("delete", &manifests)
            .expect_success()
            .lines()
            .count(),
        48
    );
    assert!(
        get_shared_members()
            .iter()
            .all(|member| member.list_objects("ConfigMap", &namespace).is_empty())
    );
}

#[test]
fn get_lists_across_members_despite_member_timeout() {
    let hub = TestHub::start_without_members();
    let namespace = generate_unique_name("shop");
    let proxy = TcpFaultProxy::from_server(get_ap_member());
    hub.add_member(get_eu_member());
    hub.add_member(get_us_member());
    hub.add_member_at_url(get_ap_member(), &proxy.format_url());
    hub.build_pennant_command()
        .args(["apply", "-f", "-"])
        .run_with_input(load_quickstart(&namespace))
        .expect_success();
    for kind in ["Deployment", "Service"] {
        for member in get_shared_members() {
            member.wait_for_object(kind, &namespace, "web", |_| true);
        }
    }
    let get =
        |arguments: &[&str]| hub.run_pennant(&[&["get", "-n", &namespace], arguments].concat());

    assert_row(&get(&["clusters"]).expect_success(), "eu True");
    let wide_output = get(&["deploy", "--operation-scope=all", "-o", "wide"]).expect_success();
    for row in [
        "CLUSTER NAME READY IMAGES",
        "(hub) web 0/2",
        "eu web 0/5 eu.registry.example/shop/web:1.0",
        "ap web 0/2",
    ] {
        assert_row(&wide_output, row);
    }
    assert_row(
        &get(&["deployments.apps,svc", "web", "-A", "-C", "us"]).expect_success(),
        &format!("us {namespace} service/web ClusterIP"),
    );
    assert_eq!(
        get(&["all", "-C", "us", "-o", "name"]).expect_success(),
        "us service/web\nus deployment.apps/web\n"
    );
    let config_map: Value =
        serde_json::from_str(&get(&["cm/settings", "-o", "json"]).expect_success()).unwrap();
    assert_eq!(
        (config_map.kind(), &config_map["data"]["CURRENCY"]),
        ("ConfigMap", &json!("USD"))
    );
    let documents = pennant::manifest::parse_manifests(
        "get",
        &get(&["cm", "-C", "eu,us", "-o", "yaml"]).expect_success(),
    )
    .unwrap();
    let currencies = documents.iter().map(|document| {
        json!([
            document.object.get_annotation("pennant.dev/cluster"),
            document.object["data"]["CURRENCY"]
        ])
    });
    assert_eq!(
        currencies.collect::<Value>(),
        json!([["eu", "EUR"], ["us", "USD"]])
    );
    assert_eq!(get(&["deploy", "-l", "app=other"]).expect_success(), "");
    assert_contains_all(
        &get(&["deploy", "typo", "-s", "all"]).expect_failure(),
        &["\"typo\" not found"],
    );
    assert_contains_all(&get(&["gizmos"]).expect_failure(), &["no kind \"gizmos\""]);
    assert_contains_all(
        &get(&["deploy", "-C", "mars"]).expect_failure(),
        &["no member \"mars\""],
    );

    proxy.stall_connections();
    let partial = get(&["deploy", "-s", "members", "--request-timeout=5s"]);
    assert_row(&partial.stdout, "us web 0/2");
    assert_contains_all(
        &partial.expect_failure(),
        &["ap: API discovery timed out after 5s"],
    );

    let arguments = [
        "get", "deploy", "-n", &namespace, "-s", "members", "--watch",
    ];
    let watch = BackgroundProcess::spawn_command(
        hub.build_pennant_command().args(arguments),
        &create_temp_directory("watch").join("log"),
    );
    let has_row = |expected: [&str; 2]| {
        watch
            .read_log()
            .lines()
            .any(|line| line.starts_with(expected[0]) && line.contains(expected[1]))
    };
    wait_until("the watch prints the initial rows", || {
        has_row(["eu", "0/5"]) && has_row(["us", "0/2"])
    });
    hub.patch_object(
        "Deployment",
        &namespace,
        "web",
        json!({"spec": {"replicas": 3}}),
    );
    wait_until("the watch prints the update", || has_row(["us", "0/3"]));
    hub.delete_object("Deployment", &namespace, "web");
    wait_until("the watch prints the deletion", || {
        has_row(["eu", "(deleted)"])
    });
}
