//! The tenant's commands that plan its namespace.

use super::{AccessFixture, assert_contains};
use crate::harness::{get_eu_member, wait_until};

const SETTINGS: &str =
    "{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {level: info}}";

pub(super) fn assert_previews_match_the_administrators(
    fixture @ AccessFixture {
        hub,
        namespace,
        other_namespace,
        directory,
        ..
    }: &AccessFixture,
) {
    for (name, selected_namespace) in [("shared", namespace), ("private", other_namespace)] {
        hub.apply_objects(format!(
            "apiVersion: policy.karmada.io/v1alpha1\nkind: ClusterOverridePolicy\nmetadata: {{name: {name}}}\nspec:\n  \
             resourceSelectors: [{{apiVersion: v1, kind: ConfigMap, namespace: {selected_namespace}}}, \
             {{apiVersion: v1, kind: Secret, namespace: {other_namespace}, name: ledger}}]\n  \
             overrideRules: [{{overriders: {{labelsOverrider: [{{operator: add, value: {{origin: {name}}}}}]}}}}]"
        ));
    }
    std::fs::write(directory.join("old.yaml"), SETTINGS).unwrap();
    std::fs::write(
        directory.join("new.yaml"),
        SETTINGS.replace("info", "debug"),
    )
    .unwrap();
    assert_contains(
        &fixture
            .run_pennant("editor", "apply -f old.yaml --cluster absent")
            .expect_failure(),
        "no member",
    );
    fixture
        .run_pennant("editor", "apply -f old.yaml --cluster eu")
        .expect_success();
    for command in ["wait cm/settings", "wait -f old.yaml", "wait"] {
        let output = fixture.run_pennant("editor", &format!("{command} --timeout 60s"));
        assert_contains(&output.expect_success(), "1 object is healthy");
    }
    assert_contains(
        &fixture.run_pennant("viewer", "status").expect_success(),
        "settings",
    );
    let member_object = get_eu_member()
        .get_object("ConfigMap", namespace, "settings")
        .unwrap();
    assert_eq!(member_object["metadata"]["labels"]["origin"], "shared");

    for (command, exit_code, expected) in [
        ("explain cm/settings", 0, "shared"),
        ("diff -f new.yaml", 1, "level: debug"),
        ("diff -f old.yaml", 0, ""),
    ] {
        let output = fixture.run_pennant("editor", command);
        assert_eq!(output.exit_code, exit_code, "{command}: {}", output.stderr);
        assert_contains(&output.stdout, expected);
        let as_administrator = format!(
            "{command} -n {namespace} --kubeconfig {}",
            hub.get_kubeconfig_path()
        );
        assert_eq!(
            output.stdout,
            fixture.run_pennant("editor", &as_administrator).stdout
        );
    }
    assert_contains(
        &fixture
            .run_pennant("editor", "render --cluster eu")
            .expect_success(),
        "origin: shared",
    );
    assert_eq!(
        fixture
            .run_pennant("editor", "lint --strict")
            .expect_success(),
        ""
    );

    for command in [
        "explain secret/ledger",
        "wait",
        "diff -f new.yaml",
        "lint",
        "render",
        "apply -f old.yaml --cluster eu",
    ] {
        let output = fixture.run_pennant("editor", &format!("{command} -n {other_namespace}"));
        assert!(
            output.exit_code != 0 && output.stdout.is_empty(),
            "{command}: {}",
            output.stdout
        );
        assert_contains(&output.stderr, "forbidden");
    }
    assert_contains(
        &fixture.run_pennant("viewer", "render").expect_failure(),
        "cannot create propagationpolicies",
    );
}

pub(super) fn assert_plan_inputs_omit_other_namespaces(
    fixture @ AccessFixture {
        hub,
        namespace,
        other_namespace,
        ..
    }: &AccessFixture,
) {
    hub.apply_objects(format!("{{apiVersion: v1, kind: ConfigMap, metadata: {{name: private, namespace: {other_namespace}}}}}"));
    let read_input = |path: &str| {
        fixture.send_gateway_request(&format!("/plan-inputs/{namespace}{path}"), |_| {})
    };
    for (path, expected) in [
        (
            "/apis/cluster.karmada.io/v1alpha1/clusters",
            r#""region":"eu""#,
        ),
        (
            "/apis/policy.karmada.io/v1alpha1/clusteroverridepolicies",
            "shared",
        ),
        ("/api/v1/namespaces", namespace),
        ("/api/v1/namespaces/pennant-system/secrets", r#""items":[]"#),
        (
            &format!("/api/v1/namespaces/{other_namespace}/configmaps"),
            r#""items":[]"#,
        ),
    ] {
        let body = read_input(path).unwrap();
        assert_contains(&body, expected);
        for hidden in [
            "127.0.0.1",
            "secretRef",
            "private",
            "ledger",
            other_namespace,
        ] {
            assert!(!body.contains(hidden), "{path} contains {hidden:?}: {body}");
        }
    }
    for path in [
        "/api/v1/namespaces/karmada-cluster/secrets",
        "/api/v1/namespaces/pennant-system/secrets/hub",
    ] {
        assert_eq!(read_input(path).unwrap_err().code(), Some(403));
    }
}

const DEFINITION: &str = "
{apiVersion: v1, kind: ConfigMap, metadata: {name: store, namespace: default}, data: {conf: from-the-template}}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata: {name: store}
spec:
  connectionCredential: {username: root, password: $(RANDOM_PASSWD)}
  componentDefs:
    - name: app
      workloadType: Stateless
      service: {ports: [{name: sql, port: 5432, targetPort: 5432}]}
      configSpecs: [{name: conf, templateRef: store, namespace: default, volumeName: conf}]
      podSpec: {containers: [{name: app, image: example, volumeMounts: [{name: conf, mountPath: /conf}]}]}
";
const DATABASE: &str = "
apiVersion: apps.kubeblocks.io/v1alpha1
kind: Cluster
metadata: {name: orders}
spec:
  clusterDefinitionRef: store
  terminationPolicy: Delete
  componentSpecs: [{name: app, componentDefRef: app, replicas: 1}]
";

/// A database's plan reads a ConfigMap in `default`.
pub(super) fn assert_database_commands_work(
    fixture @ AccessFixture { hub, directory, .. }: &AccessFixture,
) {
    hub.apply_objects(DEFINITION);
    std::fs::write(directory.join("database.yaml"), DATABASE).unwrap();
    fixture
        .run_pennant("editor", "apply -f database.yaml --cluster eu")
        .expect_success();
    fixture
        .run_pennant("editor", "wait db/orders --for applied --timeout 60s")
        .expect_success();
    assert_contains(
        &fixture.run_pennant("editor", "render").expect_success(),
        "from-the-template",
    );
    wait_until("the credential is readable", || {
        fixture
            .run_pennant("editor", "db credentials orders --key username")
            .stdout
            == "root"
    });
    assert_contains(
        &fixture
            .run_pennant("viewer", "db credentials orders")
            .expect_failure(),
        "cannot get secrets",
    );
}
