//! The limits of an Application, a repository outage, ClusterApplications and `dependsOn`.

use std::collections::{BTreeMap, BTreeSet};

use pennant::api::object::as_items;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::ApplicationFixture;
use crate::harness::{TestHub, TestServer, assert_stays_true, wait_until};

const RBAC_VERSION: &str = "rbac.authorization.k8s.io/v1";

fn build_role(name: &str, resource: &str) -> Value {
    let rule = json!({"apiGroups": [""], "resources": [resource], "verbs": ["get"]});
    json!({"apiVersion": RBAC_VERSION, "kind": "Role", "metadata": {"name": name}, "rules": [rule]})
}

fn build_role_binding(kind: &str, name: &str) -> Value {
    json!({
        "apiVersion": RBAC_VERSION,
        "kind": "RoleBinding",
        "metadata": {"name": "access"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": "default"}],
    })
}

fn build_config_map(metadata: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata})
}

fn build_cluster_application(fixture: &ApplicationFixture, name: &str, objects: Value) -> Value {
    let mut application = fixture.build_application(name, "1.0.0", json!({"objects": objects}));
    application["kind"] = "ClusterApplication".into();
    application["metadata"] = json!({"name": name});
    application["spec"]["targetNamespace"] = "addons".into();
    application
}

fn check_application_limits(fixture: &ApplicationFixture, member: &TestServer) {
    let ApplicationFixture { hub, namespace, .. } = fixture;
    let apply_objects = |objects: Value| {
        hub.apply_objects(fixture.build_application("tenant", "1.0.0", json!({"objects": objects})))
    };
    for (object, expected) in [
        (
            build_config_map(json!({"name": "a", "namespace": "default"})),
            "is outside the namespace",
        ),
        (
            build_role_binding("ClusterRole", "cluster-admin"),
            "instead of admin, edit or view",
        ),
        (
            build_role_binding("Role", "operators"),
            "which the Application does not render",
        ),
    ] {
        fixture.wait_for_state(&apply_objects(json!([object])), "eu", "Failed", expected);
        assert_eq!(fixture.get_tag(member, "tenant"), None);
    }
    let mut unlisted = fixture.build_application("unlisted", "1.0.0", json!({}));
    let url = fixture.repository.url.replace("127.0.0.1", "localhost");
    unlisted["spec"]["source"]["helm"]["repository"] = url.into();
    fixture.wait_for_state(
        &hub.apply_objects(unlisted),
        "eu",
        "Failed",
        "--allowed-chart-repository",
    );

    // The member's own Role of the same name is not bound.
    let mut existing_role = build_role("operators", "*");
    existing_role["metadata"]["namespace"] = namespace.as_str().into();
    member.apply_objects(existing_role);
    let objects = json!([
        build_role("operators", "pods"),
        build_role_binding("Role", "operators")
    ]);
    let application = apply_objects(objects);
    fixture.wait_for_state(&application, "eu", "Conflict", "operators already exists");
    let has_binding = || {
        member
            .get_object("RoleBinding", namespace, "access")
            .is_some()
    };
    assert_stays_true("the RoleBinding is not created", || !has_binding());
    apply_objects(json!([
        build_role("reader", "pods"),
        build_role_binding("Role", "reader")
    ]));
    fixture.wait_for_state(&application, "eu", "Applied", "");
    assert!(has_binding());
}

/// The renderer's table must equal the rules that a real API server aggregates into `admin`.
fn check_admin_role_table(member: &TestServer) {
    let mut verbs_by_resource: BTreeMap<_, BTreeSet<String>> = BTreeMap::new();
    for name in ["admin", "edit", "view"] {
        let role = member.get_object("ClusterRole", "", &format!("system:aggregate-to-{name}"));
        for rule in as_items(&role.unwrap()["rules"]) {
            let [groups, resources, verbs]: [Vec<String>; 3] = ["apiGroups", "resources", "verbs"]
                .map(|field| serde_json::from_value(rule[field].clone()).unwrap());
            for group in groups {
                for resource in &resources {
                    let entry = verbs_by_resource.entry((group.clone(), resource.clone()));
                    entry.or_default().extend(verbs.iter().cloned());
                }
            }
        }
    }
    let format_line = |((group, resource), verbs): ((String, String), BTreeSet<String>)| {
        let group = if group.is_empty() { "core" } else { &group };
        format!("{group} {resource} {}", Vec::from_iter(verbs).join(" "))
    };
    let table = include_str!("../../../src/propagation/plan/application/admin_role.txt");
    assert_eq!(
        Vec::from_iter(table.lines()),
        Vec::from_iter(verbs_by_resource.into_iter().map(format_line))
    );
}

fn build_crd(kind: &str, scope: &str) -> Value {
    let plural = kind.to_lowercase() + "s";
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.example.com")},
        "spec": {
            "group": "example.com",
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

/// A custom kind needs the member's `admin` role. Its CRD renders only the charts that can test for it.
fn check_custom_resources(fixture: &ApplicationFixture, member: &TestServer) {
    let ApplicationFixture { hub, namespace, .. } = fixture;
    let apply_values =
        |name, values| hub.apply_objects(fixture.build_application(name, "1.0.0", values));
    let build_values = |kind: &str| {
        let object =
            json!({"apiVersion": "example.com/v1", "kind": kind, "metadata": {"name": "a"}});
        json!({"objects": [object]})
    };
    let template = r#"{apiVersion: v1, kind: ConfigMap, metadata: {name: probe},
        data: {tag: "{{ .Capabilities.APIVersions.Has "example.com/v1/Monitor" }}"}}"#;
    apply_values("capabilities", json!({"template": template}));
    member.wait_for_object("ConfigMap", namespace, "probe", |probe| {
        probe["data"]["tag"] == "false"
    });
    let [monitor, tunnel] = [("monitor", "Monitor"), ("tunnel", "Tunnel")]
        .map(|(name, kind)| apply_values(name, build_values(kind)));
    fixture.wait_for_state(&monitor, "eu", "Failed", "does not serve");

    // The member has no controller that aggregates roles.
    let mut admin = member.get_object("ClusterRole", "", "admin").unwrap();
    admin["metadata"] = json!({"name": "admin"});
    admin["rules"] =
        json!([{"apiGroups": ["example.com"], "resources": ["monitors"], "verbs": ["*"]}]);
    member.apply_objects(admin);
    member.apply_objects(vec![
        build_crd("Monitor", "Namespaced"),
        build_crd("Tunnel", "Namespaced"),
    ]);
    fixture.wait_for_state(&monitor, "eu", "Applied", "");
    fixture.wait_for_state(
        &tunnel,
        "eu",
        "Failed",
        "the member's admin role cannot create",
    );
    assert_eq!(
        ["Monitor", "Tunnel"].map(|kind| member.list_objects(kind, namespace).len()),
        [1, 0]
    );
    member.wait_for_object("ConfigMap", namespace, "probe", |probe| {
        probe["data"]["tag"] == "true"
    });
    assert_eq!(fixture.count_stored_secrets("monitor"), 1);
    for name in ["capabilities", "monitor", "tunnel"] {
        hub.delete_object("Application", namespace, name);
    }
}

/// The hooks of an upgrade are rendered with `.Release.IsUpgrade`, and `propagateDeps` sends the
/// hub's ConfigMap that a rendered object references.
fn check_upgrade_hooks_and_dependencies(fixture: &ApplicationFixture, member: &TestServer) {
    let ApplicationFixture { hub, namespace, .. } = fixture;
    let template = r#"{apiVersion: batch/v1, kind: Job,
        metadata: {name: schema, annotations: {helm.sh/hook: "pre-install,pre-upgrade"}},
        spec: {template: {spec: {restartPolicy: Never, containers: [{name: hook,
          image: "hook:{{ .Release.IsUpgrade }}", envFrom: [{configMapRef: {name: connection}}]}]}}}}"#;
    hub.apply_objects(build_config_map(
        json!({"name": "connection", "namespace": namespace}),
    ));
    hub.apply_objects(format!(
        "{{apiVersion: policy.karmada.io/v1alpha1, kind: PropagationPolicy, metadata: {{name: schema, namespace: {namespace}}},
          spec: {{propagateDeps: true, placement: {{}},
            resourceSelectors: [{{apiVersion: pennant.dev/v1alpha1, kind: Application, name: schema}}]}}}}"
    ));
    for (tag, hook, is_upgrade) in [("1", "schema", "false"), ("2", "schema-upgrade", "true")] {
        let values = json!({"tag": tag, "template": template});
        let application = hub.apply_objects(fixture.build_application("schema", "1.0.0", values));
        fixture.complete_hook(member, hook, is_upgrade);
        assert!(
            member
                .get_object("ConfigMap", namespace, "connection")
                .is_some()
        );
        fixture.wait_for_state(&application, "eu", "Applied", "");
    }
    hub.delete_object("Application", namespace, "schema");
    member.wait_for_deletion("ConfigMap", namespace, "connection");
}

/// While the controller is stopped, the stored status is that of the previous values.
fn check_wait_for_referenced_values(fixture: &ApplicationFixture, member: &TestServer) {
    let ApplicationFixture { hub, namespace, .. } = fixture;
    let store_tag = |tag: &str| {
        let metadata = json!({"name": "values", "namespace": namespace});
        let data = json!({"values.yaml": format!("tag: {tag}")});
        hub.apply_objects(
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}),
        );
    };
    let run_wait = |timeout| {
        hub.run_pennant(&[
            "wait",
            "application/referenced",
            "-n",
            namespace,
            "--timeout",
            timeout,
        ])
    };
    let send_signal = |signal| hub.lock_controller().as_mut().unwrap().send_signal(signal);
    store_tag("first");
    let mut application = fixture.build_application("referenced", "1.0.0", json!({}));
    application["spec"]["valuesFrom"] = json!([{"secretRef": {"name": "values"}}]);
    hub.apply_objects(application);
    run_wait("60s").expect_success();
    send_signal(Signal::STOP);
    store_tag("second");
    let output = run_wait("2s");
    send_signal(Signal::CONT);
    assert!(output.stderr.contains("timed out"), "{}", output.stderr);
    run_wait("60s").expect_success();
    assert_eq!(fixture.get_tag(member, "referenced").unwrap(), "second");
}

fn check_cluster_applications(fixture: &ApplicationFixture, member: &TestServer) {
    let hub = &fixture.hub;
    let crd = build_crd("Issuer", "Cluster");
    let build_issuer = |name| json!({"apiVersion": "example.com/v1", "kind": "Issuer", "metadata": {"name": name}});
    let keep = json!({"helm.sh/resource-policy": "keep"});
    let operator_objects = json!([
        crd,
        build_issuer("built-in"),
        build_config_map(json!({"name": "shared", "namespace": "kube-system"})),
        build_config_map(json!({"name": "kept", "annotations": keep})),
    ]);
    let mut operator = build_cluster_application(fixture, "operator", operator_objects);
    let mut issuers =
        build_cluster_application(fixture, "issuers", json!([build_issuer("public")]));
    issuers["spec"]["dependsOn"] = json!([{"name": "operator"}]);
    hub.apply_objects(issuers.clone());
    fixture.wait_for_state(
        &issuers,
        "eu",
        "Pending",
        "ClusterApplication operator to be healthy",
    );

    operator["spec"]["dependsOn"] = json!([{"name": "issuers"}]);
    hub.apply_objects(operator.clone());
    for application in [&issuers, &operator] {
        fixture.wait_for_state(application, "eu", "Failed", "spec.dependsOn has a cycle");
    }
    assert!(member.get_object("Namespace", "", "addons").is_none());
    member.apply_objects("{apiVersion: v1, kind: Namespace, metadata: {name: addons}}");

    // Both use the existing Namespace, and the second takes the scope of Issuer from the member.
    operator["spec"]["dependsOn"] = json!([]);
    hub.apply_objects(operator.clone());
    for application in [&issuers, &operator] {
        fixture.wait_for_state(application, "eu", "Applied", "");
    }
    assert_eq!(member.list_objects("Issuer", "").len(), 2);
    assert!(
        member
            .get_object("ConfigMap", "kube-system", "shared")
            .is_some()
    );

    let mut standalone = build_cluster_application(fixture, "standalone", json!([]));
    standalone["spec"]["targetNamespace"] = "created".into();
    hub.apply_objects(standalone);
    member.wait_for_object("ConfigMap", "created", "standalone", |_| true);

    hub.delete_object("ClusterApplication", "", "operator");
    member.wait_for_deletion("ConfigMap", "kube-system", "shared");
    member.wait_for_deletion("Issuer", "", "built-in");
    assert_stays_true("the data-bearing and kept objects remain", || {
        [
            ("CustomResourceDefinition", "", "issuers.example.com"),
            ("Issuer", "", "public"),
            ("ConfigMap", "addons", "kept"),
        ]
        .iter()
        .all(|(kind, namespace, name)| member.get_object(kind, namespace, name).is_some())
    });
}

/// A Job that helm left has the result of an earlier run, so it is never adopted.
fn check_foreign_hook(fixture: &ApplicationFixture, member: &TestServer) {
    let ApplicationFixture { hub, namespace, .. } = fixture;
    member.apply_objects(format!(
        "{{apiVersion: batch/v1, kind: Job, metadata: {{name: migrate, namespace: {namespace}}},
          spec: {{template: {{spec: {{restartPolicy: Never, containers: [{{name: hook, image: 'hook:1'}}]}}}}}}}}"
    ));
    fixture.complete_hook(member, "migrate", "1");
    let values = json!({"hooks": {"migrate": {"events": "pre-install"}}});
    let mut application = fixture.build_application("adopted", "1.0.0", values);
    application["metadata"]["annotations"] =
        json!({"work.karmada.io/conflict-resolution": "overwrite"});
    fixture.wait_for_state(
        &hub.apply_objects(application),
        "eu",
        "Conflict",
        "delete it on the member",
    );
    assert_eq!(fixture.get_tag(member, "adopted"), None);
    hub.delete_object("Application", namespace, "adopted");
    hub.wait_for_deletion(
        "ResourceBinding",
        namespace,
        "adopted-application.pennant.dev",
    );
    assert!(member.get_object("Job", namespace, "migrate").is_some());
}

/// Neither a restart nor an edit changes the member while the repository is down.
fn check_repository_outage(fixture: &ApplicationFixture, member: &TestServer) {
    let apply_tag = |tag: &str| {
        let values = json!({"tag": tag, "generate": true});
        (fixture.hub).apply_objects(fixture.build_application("outage", "1.0.0", values))
    };
    fixture.wait_for_state(&apply_tag("1"), "eu", "Applied", "");
    let write_count = member.count_resource_writes("configmaps");
    fixture.repository.set_available(false);
    fixture.restart_controller(&[]);
    fixture.wait_for_state(&apply_tag("2"), "eu", "Failed", "cannot download chart");
    fixture.wait_for_state(&apply_tag("1"), "eu", "Applied", "");
    assert_eq!(member.count_resource_writes("configmaps"), write_count);
    fixture.wait_for_state(&apply_tag("2"), "eu", "Failed", "cannot download chart");
    fixture.repository.set_available(true);
    wait_until("the render is retried", || {
        fixture.get_tag(member, "outage").unwrap() == "2"
    });
}

#[test]
fn application_is_limited_to_its_namespace_and_cluster_application_is_not() {
    // A private member, since the test changes its CRDs and roles.
    let member = TestServer::start_member("eu");
    let hub = TestHub::start_without_members();
    hub.add_member(&member);
    let fixture = ApplicationFixture::from_hub(hub);
    fixture.apply_placement(&["eu"]);
    check_admin_role_table(&member);
    check_application_limits(&fixture, &member);
    check_upgrade_hooks_and_dependencies(&fixture, &member);
    check_custom_resources(&fixture, &member);
    check_wait_for_referenced_values(&fixture, &member);
    check_foreign_hook(&fixture, &member);
    check_repository_outage(&fixture, &member);
    check_cluster_applications(&fixture, &member);
}
