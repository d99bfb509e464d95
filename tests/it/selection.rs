//! Which objects policies select, and the reason reported for those that are not propagated.

use std::collections::BTreeSet;

use pennant::api::binding::ResourceBinding;
use pennant::api::object::ObjectExt;
use pennant::manifest::parse_yaml;
use serde_json::{Value, json};

use crate::harness::{
    CommandRunner, TestHub, TestServer, assert_stays_true, build_pennant_command,
    create_temp_directory, get_eu_member, wait_until,
};

const POLICY_API_VERSION: &str = "policy.karmada.io/v1alpha1";
const RBAC_API_VERSION: &str = "rbac.authorization.k8s.io/v1";
const WILDCARD_SELECTOR: &str = "{apiVersion: '*', kind: '*'}";
const RELEASE_NAME: &str = "sh.helm.release.v1.shop.v1";
const RELEASE_FIELDS: &str = "type: helm.sh/release.v1, metadata: {labels: {owner: helm}}";
const HUB_ONLY_FIELDS: &str = "metadata: {labels: {pennant.dev/hub-only: 'true'}}";

/// Builds an object and merges in `fields` (flow-style YAML). `namespace` is empty for cluster
/// scope.
fn build_object(api_version: &str, kind: &str, namespace: &str, name: &str, fields: &str) -> Value {
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}});
    if !namespace.is_empty() {
        object["metadata"]["namespace"] = namespace.into();
    }
    json_patch::merge(&mut object, &parse_yaml(&format!("{{{fields}}}")).unwrap());
    object
}

fn build_policy(namespace: &str, name: &str, selectors: &str, fields: &str) -> Value {
    let kind = if namespace.is_empty() {
        "ClusterPropagationPolicy"
    } else {
        "PropagationPolicy"
    };
    let spec = format!("spec: {{resourceSelectors: [{selectors}], placement: {{}}, {fields}}}");
    build_object(POLICY_API_VERSION, kind, namespace, name, &spec)
}

fn list_bound_templates(hub: &TestHub) -> BTreeSet<String> {
    let bindings = ["ResourceBinding", "ClusterResourceBinding"]
        .into_iter()
        .flat_map(|kind| hub.list_objects(kind, ""));
    bindings
        .map(|binding| {
            ResourceBinding::from_object(&binding)
                .unwrap()
                .get_template_key()
                .to_string()
        })
        .collect()
}

/// Asserts that one line of `text` has all of `parts`.
#[track_caller]
fn assert_has_line(text: &str, parts: &[&str]) {
    assert!(
        text.lines()
            .any(|line| parts.iter().all(|part| line.contains(part))),
        "no line has {parts:?}:\n{text}"
    );
}

#[test]
fn wildcard_selects_user_objects_and_excludes_hub_owned_objects() {
    let hub = TestHub::start_without_members();
    hub.start_controller_manager();
    let member = TestServer::start_member("edge");
    hub.add_member(&member);
    hub.run_pennant(&[
        "apply",
        "-f",
        concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart/files/rbac.yaml"),
    ])
    .expect_success();
    let bootstrapping =
        "metadata: {labels: {kubernetes.io/bootstrapping: rbac-defaults}}, rules: []";
    let templates = [
        build_object("v1", "Namespace", "", "kube-flannel", ""),
        build_object("v1", "ConfigMap", "kube-flannel", "network", ""),
        build_object("v1", "ConfigMap", "kube-system", "addon", ""),
        build_object(
            "v1",
            "Service",
            "kube-system",
            "metrics",
            "spec: {ports: [{port: 80}]}",
        ),
        build_object(
            RBAC_API_VERSION,
            "ClusterRole",
            "",
            "system:coredns",
            bootstrapping,
        ),
    ];
    let excluded = [
        build_object("v1", "Secret", "kube-system", RELEASE_NAME, RELEASE_FIELDS),
        build_object(
            "v1",
            "Secret",
            "kube-system",
            "bootstrap-token-abcdef",
            "type: bootstrap.kubernetes.io/token",
        ),
        build_object(
            "v1",
            "Secret",
            "kube-system",
            "set",
            "metadata: {labels: {applyset.kubernetes.io/id: a}}",
        ),
        build_object("v1", "ConfigMap", "kube-system", "local", HUB_ONLY_FIELDS),
    ];
    for object in templates.iter().chain(&excluded) {
        _ = hub.apply_objects(object.clone());
    }
    let rule = "{overriders: {annotationsOverrider: [{operator: add, value: {patched: 'yes'}}]}}";
    let spec =
        format!("spec: {{resourceSelectors: [{WILDCARD_SELECTOR}], overrideRules: [{rule}]}}");
    hub.apply_objects(build_object(
        POLICY_API_VERSION,
        "OverridePolicy",
        "kube-flannel",
        "all",
        &spec,
    ));
    hub.apply_objects(build_policy(
        "",
        "all",
        WILDCARD_SELECTOR,
        "conflictResolution: Overwrite",
    ));

    let wait_until_applied = || hub.run_pennant(&["wait", "--for", "applied", "--timeout", "90s"]);
    let wait_output = wait_until_applied();
    assert_has_line(
        &wait_output.stderr,
        &[
            "note: ClusterPropagationPolicy all selects",
            "the object belongs to the hub's control plane",
        ],
    );
    assert_eq!(
        wait_output.expect_success(),
        "5 objects are applied on every target\n"
    );
    let expected: BTreeSet<_> = templates
        .iter()
        .map(|template| template.to_key().to_string())
        .collect();
    assert_stays_true(
        "only the users' objects have bindings",
        || match list_bound_templates(&hub) {
            bound_templates if bound_templates == expected => Ok(()),
            bound_templates => Err(format!("{bound_templates:#?}")),
        },
    );
    for template in &templates {
        let member_object = member
            .get_object(template.kind(), template.namespace(), template.name())
            .unwrap();
        assert_eq!(
            member_object.get_annotation("patched").is_some(),
            template.namespace() == "kube-flannel",
            "{member_object}"
        );
    }
    assert_eq!(hub.run_pennant(&["lint", "--strict"]).expect_success(), "");

    // A kind that is installed later is applied once, in the version in which it was written.
    let schema =
        "schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}";
    let crd_spec = format!(
        "spec: {{group: example.com, scope: Namespaced, names: {{kind: Widget, plural: widgets}}, versions: [\
         {{name: v1, served: true, storage: true, {schema}}}, {{name: v2, served: true, storage: false, {schema}}}]}}"
    );
    hub.apply_objects(build_object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "",
        "widgets.example.com",
        &crd_spec,
    ));
    let versions = [("old", "example.com/v1"), ("new", "example.com/v2")];
    for (name, api_version) in versions {
        hub.apply_objects(build_object(
            api_version,
            "Widget",
            "kube-flannel",
            name,
            "spec: {size: 1}",
        ));
    }
    assert_eq!(
        wait_until_applied().expect_success(),
        "8 objects are applied on every target\n"
    );
    for (name, api_version) in versions {
        let member_object = member.get_object("Widget", "kube-flannel", name).unwrap();
        assert_eq!(
            member_object["metadata"]["managedFields"][0]["apiVersion"],
            api_version
        );
    }
    let write_count = member.count_writes();
    hub.restart_controller();
    hub.patch_object(
        "ConfigMap",
        "kube-flannel",
        "network",
        json!({"data": {"after": "restart"}}),
    );
    wait_until_applied().expect_success();
    assert_stays_true("a restart writes only the edit", || {
        member.count_writes() == write_count + 1
    });

    hub.delete_object("Widget", "kube-flannel", "old");
    member.wait_for_deletion("Widget", "kube-flannel", "old");
    hub.delete_object("CustomResourceDefinition", "", "widgets.example.com");
    hub.wait_for_object(
        "ResourceBinding",
        "kube-flannel",
        "new-widget.example.com",
        |binding| binding["spec"]["leaving"][0]["reason"] == "DefinitionDeleted",
    );
    hub.patch_object(
        "ConfigMap",
        "kube-system",
        "addon",
        json!({"metadata": {"labels": {"pennant.dev/hub-only": "true"}}}),
    );
    member.wait_for_deletion("ConfigMap", "kube-system", "addon");
    assert!(
        member.get_object("Widget", "kube-flannel", "new").is_some(),
        "a deleted CRD leaves its member objects"
    );
}

#[test]
fn commands_report_reason_for_unpropagated_object() {
    let hub = TestHub::start_without_members();
    hub.add_member(get_eu_member());
    let namespace = &hub.create_namespace("shop");
    let unselected_namespace = &hub.create_namespace("idle");
    let run_command =
        |line: &str| hub.run_pennant(&[line.split(' ').collect(), vec!["-n", namespace]].concat());
    let build_release_role = |name: &str, namespace: &str| {
        let fields =
            format!("metadata: {{annotations: {{meta.helm.sh/release-namespace: {namespace}}}}}");
        build_object(RBAC_API_VERSION, "ClusterRole", "", name, &fields)
    };
    for object in [
        build_release_role("unlabelled", namespace),
        build_release_role("ignored", unselected_namespace),
        build_object("v1", "ConfigMap", namespace, "settings", ""),
        build_object("v1", "ConfigMap", namespace, "local", HUB_ONLY_FIELDS),
        build_object("v1", "ConfigMap", namespace, "kube-root-ca.crt", ""),
        build_object("v1", "Secret", namespace, RELEASE_NAME, RELEASE_FIELDS),
        build_object("v1", "ServiceAccount", namespace, "tenant", ""),
        build_object("v1", "ServiceAccount", unselected_namespace, "ignored", ""),
        build_object(
            RBAC_API_VERSION,
            "Role",
            namespace,
            "tenant",
            "rules: [{apiGroups: ['', work.karmada.io, policy.karmada.io], resources: [serviceaccounts, resourcebindings, propagationpolicies], verbs: [get, list]}]",
        ),
        build_policy(
            namespace,
            "first",
            "{apiVersion: v1, kind: ConfigMap}, {apiVersion: v1, kind: Secret}",
            "",
        ),
    ] {
        hub.apply_objects(object);
    }
    run_command("wait cm/settings --for applied --timeout 90s").expect_success();
    hub.apply_objects(build_policy(
        namespace,
        "second",
        "{apiVersion: '*', kind: '*', name: settings}",
        "",
    ));

    let release = format!("secret/{RELEASE_NAME}");
    for (object, reason) in [
        ("cm/absent", "the object does not exist on the hub"),
        ("sa/tenant", "no propagation policy selects the object"),
        (
            "cm/local",
            "the object has the label pennant.dev/hub-only=true",
        ),
        (
            "cm/kube-root-ca.crt",
            "the object belongs to the hub's control plane",
        ),
        (
            &release,
            "the object is a Helm release record that no policy selects by name",
        ),
    ] {
        assert_has_line(
            &run_command(&format!("status {object}")).expect_failure(),
            &[&format!("is not propagated: {reason}")],
        );
        assert_has_line(
            &run_command(&format!("wait {object} --timeout 3s")).expect_failure(),
            &[reason],
        );
        if object != "cm/absent" {
            assert_has_line(
                &run_command(&format!("explain {object}")).expect_success(),
                &[&format!("Not propagated: {reason}")],
            );
        }
    }
    let reserved_status = hub
        .run_pennant(&["status", "secret/hub", "-n", "pennant-system"])
        .expect_failure();
    assert_has_line(&reserved_status, &["the namespace is reserved"]);

    let status = hub.run_pennant(&["status"]).expect_success();
    assert_has_line(
        &status,
        &[
            namespace,
            "serviceaccount/tenant",
            "no propagation policy selects the object",
        ],
    );
    assert_has_line(
        &status,
        &[
            "clusterrole/unlabelled",
            "no propagation policy selects the object",
        ],
    );
    assert_has_line(&status, &[namespace, "configmap/local", "hub-only"]);
    assert_has_line(
        &status,
        &["first selects and does not propagate", RELEASE_NAME],
    );
    assert!(
        !status.contains("ignored") && !status.contains("system:"),
        "{status}"
    );

    let findings = run_command("lint").expect_success();
    assert_has_line(
        &findings,
        &[
            "first",
            "resourceSelectors[1]",
            "the object is a Helm release record",
        ],
    );
    let claim_message = format!(
        "ConfigMap {namespace}/settings: PropagationPolicy {namespace}/first claims the object"
    );
    assert_has_line(&findings, &["second", &claim_message]);
    hub.wait_for_object("PropagationPolicy", namespace, "first", |policy| {
        let message = policy["status"]["findings"][0]["message"]
            .as_str()
            .unwrap_or_default();
        message.contains("Helm release record") && policy["status"]["matchedObjects"] == 1
    });
    hub.wait_for_object("PropagationPolicy", namespace, "second", |policy| {
        let message = policy["status"]["findings"][0]["message"]
            .as_str()
            .unwrap_or_default();
        message.contains(&claim_message) && policy["status"]["matchedObjects"] == 0
    });

    // A tenant sees only the kinds that it may list.
    let account = format!("{namespace}:tenant");
    hub.run_kubectl(&[
        "create",
        "rolebinding",
        "tenant",
        "--role",
        "tenant",
        "--serviceaccount",
        &account,
        "-n",
        namespace,
    ])
    .expect_success();
    let mut config: Value =
        serde_json::from_str(&std::fs::read_to_string(hub.get_kubeconfig_path()).unwrap()).unwrap();
    config["users"][0]["user"]["token"] = hub
        .run_kubectl(&["create", "token", "tenant", "-n", namespace])
        .expect_success()
        .trim()
        .into();
    let kubeconfig = create_temp_directory("tenant").join("kubeconfig");
    std::fs::write(&kubeconfig, config.to_string()).unwrap();
    let status = wait_until("the tenant has its role", || {
        let output = run_command(&format!("status --kubeconfig {}", kubeconfig.display()));
        if output.exit_code == 0 {
            Ok(output.stdout)
        } else {
            Err(output.stderr)
        }
    });
    assert_has_line(
        &status,
        &[
            "serviceaccount/tenant",
            "no propagation policy selects the object",
        ],
    );
    assert!(
        !status.contains("configmap/local") && !status.contains(RELEASE_NAME),
        "{status}"
    );

    // A release record that is no longer selected by name keeps its member object.
    hub.apply_objects(build_policy(
        namespace,
        "named",
        &format!("{{apiVersion: v1, kind: Secret, name: {RELEASE_NAME}}}"),
        "",
    ));
    run_command(&format!("wait {release} --for applied --timeout 90s")).expect_success();
    hub.delete_object("PropagationPolicy", namespace, "named");
    wait_until("the Secret is suspended", || {
        run_command(&format!("status {release}"))
            .expect_success()
            .contains("Held")
    });
    run_command("wait --for applied --timeout 90s").expect_success();
    assert!(
        get_eu_member()
            .get_object("Secret", namespace, RELEASE_NAME)
            .is_some()
    );
}

#[test]
fn offline_previews_accept_wildcards_and_report_reserved_namespace() {
    let taint = "spec: {syncMode: Push, taints: [{key: pennant.dev/drained, effect: NoExecute, timeAdded: '2020-01-01T00:00:00Z'}]}";
    let labels = "metadata: {labels: {release: addon}}";
    let objects = [
        build_object(
            "cluster.karmada.io/v1alpha1",
            "Cluster",
            "",
            "eu",
            "spec: {syncMode: Push}",
        ),
        build_object("cluster.karmada.io/v1alpha1", "Cluster", "", "us", taint),
        build_object("v1", "ConfigMap", "kube-system", "leader", labels),
        build_object("v1", "ConfigMap", "pennant-system", "misplaced", labels),
        build_object("v1", "ConfigMap", "kube-system", "unlabelled", ""),
        build_object(RBAC_API_VERSION, "ClusterRole", "", "addon", labels),
        build_policy(
            "",
            "addon",
            "{apiVersion: '*', kind: '*', labelSelector: {matchLabels: {release: addon}}}",
            "",
        ),
    ];
    let input = json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string();
    let run_command = |line: &str| {
        build_pennant_command()
            .args(line.split(' '))
            .args(["-f", "-"])
            .run_with_input(&input)
    };

    let render_output = run_command("render --cluster eu -o json");
    assert!(
        !render_output.stderr.contains("neither a built-in kind"),
        "{}",
        render_output.stderr
    );
    let list: Value = serde_json::from_str(&render_output.expect_success()).unwrap();
    let names: Vec<_> = list["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(ObjectExt::name)
        .collect();
    assert_eq!(names, ["leader", "addon"]);
    let lint_output = run_command("lint --strict");
    assert_eq!(lint_output.exit_code, 1);
    assert_has_line(
        &lint_output.stdout,
        &[
            "not-placed",
            "pennant-system/misplaced: the namespace is reserved",
        ],
    );
    assert_has_line(
        &run_command("explain cm/leader").expect_success(),
        &[
            "us",
            "the cluster has the taint pennant.dev/drained:NoExecute",
        ],
    );
}
