//! Cluster add-ons installed with helm: members get their objects unchanged, and the hub is
//! unaffected.

mod inert;
mod services;

use std::sync::LazyLock;

use pennant::api::object::ObjectExt;
use pennant::propagation::interpreter::strip_server_fields;
use serde_json::{Value, json};

use crate::harness::{TestHub, TestServer, assert_stays_true, wait_until};

const CHART_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/addons/chart");
const NAMESPACE: &str = "addon";
/// The kind, namespace and name of each object of the chart, except the CRD in `crds/` and the
/// hook.
const RELEASE_OBJECTS: [(&str, &str, &str); 17] = [
    ("ValidatingWebhookConfiguration", "", "addon"),
    ("MutatingWebhookConfiguration", "", "addon"),
    ("APIService", "", "v1beta1.metrics.addon.example.com"),
    ("ValidatingAdmissionPolicy", "", "addon"),
    ("ValidatingAdmissionPolicyBinding", "", "addon"),
    ("ServiceAccount", NAMESPACE, "addon"),
    ("ClusterRole", "", "addon-edit"),
    ("Role", "kube-system", "addon"),
    ("RoleBinding", "kube-system", "addon"),
    ("Deployment", NAMESPACE, "addon"),
    ("DaemonSet", "kube-system", "addon"),
    ("Service", NAMESPACE, "addon"),
    ("Service", "kube-system", "addon-scheduler"),
    ("CSIDriver", "", "addon.example.com"),
    ("IngressClass", "", "addon"),
    ("Monitor", NAMESPACE, "addon"),
    ("CustomResourceDefinition", "", "issuers.addon.example.com"),
];

/// An API server that is not a member, and so stores the result of a direct write.
fn get_reference_server() -> &'static TestServer {
    static SERVER: LazyLock<TestServer> = LazyLock::new(|| TestServer::start_member("reference"));
    &SERVER
}

/// Removes the fields that the API server, its controllers and Pennant add to `object`.
fn strip_added_fields(mut object: Value) -> Value {
    strip_server_fields(&mut object);
    let prefixes = [
        "pennant.dev/",
        "deployment.kubernetes.io/",
        "deprecated.daemonset.",
        "kubectl.kubernetes.io/",
    ];
    for field in ["labels", "annotations"] {
        let mut entries = object["metadata"][field]
            .as_object()
            .cloned()
            .unwrap_or_default();
        entries.retain(|key, _| !prefixes.iter().any(|prefix| key.starts_with(prefix)));
        object["metadata"][field] = entries.into();
    }
    object
}

fn build_ingress(namespace: &str) -> String {
    format!(
        "{{apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {{name: web, namespace: {namespace}}}, \
          spec: {{defaultBackend: {{service: {{name: web, port: {{number: 80}}}}}}}}}}"
    )
}

#[test]
fn helm_installs_upgrades_rolls_back_and_uninstalls_addon() {
    let hub = TestHub::start_without_members();
    hub.start_controller_manager();
    let member = TestServer::start_member_with_node("eu");
    hub.add_member(&member);
    let reference = get_reference_server();
    let documentation = include_str!("../../docs/helm.md");
    let policy = documentation
        .split("```yaml\n")
        .nth(1)
        .and_then(|block| block.split("```").next())
        .unwrap();
    assert!(policy.lines().count() <= 15);
    hub.apply_objects(policy.replace("cert-manager", "addon"));
    let jobs = member.record_watch_events("Job", "");

    let run_helm = |command: String| {
        let arguments: Vec<_> = command
            .split(' ')
            .chain(["--namespace", NAMESPACE])
            .collect();
        hub.run_helm(&[&arguments[..], &["--wait", "--timeout=90s"]].concat())
            .expect_success();
        reference
            .run_helm(&[&arguments[..], &["--no-hooks"]].concat())
            .expect_success();
    };
    let assert_matches_direct_install = || {
        let unlabelled_crd = ("CustomResourceDefinition", "", "monitors.addon.example.com");
        for (kind, namespace, name) in RELEASE_OBJECTS.into_iter().chain([unlabelled_crd]) {
            let expected = strip_added_fields(reference.get_object(kind, namespace, name).unwrap());
            member.wait_for_object(kind, namespace, name, |actual| {
                strip_added_fields(actual.clone()) == expected
            });
        }
    };
    run_helm(format!(
        "install addon {CHART_DIRECTORY} --create-namespace"
    ));
    assert_matches_direct_install();
    assert!(
        jobs.get_applied_objects()
            .iter()
            .any(|job| job["status"]["succeeded"] == 1),
        "the hook ran on the member"
    );
    assert!(
        member.list_objects("Secret", NAMESPACE).is_empty(),
        "release Secrets stay on the hub"
    );

    let test_namespace = hub.create_namespace("scratch");
    hub.apply_objects(build_ingress(&test_namespace));
    assert!(member.try_apply_objects(build_ingress("default")).is_err());
    check_roles_and_quotas(&hub, &test_namespace);
    hub.delete_object("Namespace", "", &test_namespace);
    hub.wait_for_deletion("Namespace", "", &test_namespace);

    run_helm(format!(
        "upgrade addon {CHART_DIRECTORY} --set=tag=2,webhookPort=9443,nodePort=30444,conversion=false"
    ));
    assert_matches_direct_install();
    run_helm("rollback addon 1".into());
    assert_matches_direct_install();
    wait_until("the hub accepts an Ingress", || {
        hub.try_apply_objects(build_ingress("default"))
    });

    run_helm("uninstall addon".into());
    for (kind, namespace, name) in RELEASE_OBJECTS
        .into_iter()
        .filter(|(kind, ..)| *kind != "CustomResourceDefinition")
    {
        member.wait_for_deletion(kind, namespace, name);
    }
}

fn check_roles_and_quotas(hub: &TestHub, namespace: &str) {
    for role in ["view", "edit", "admin"] {
        hub.run_kubectl(&[
            "create",
            "rolebinding",
            role,
            "--clusterrole",
            role,
            "--user",
            role,
            "-n",
            namespace,
        ])
        .expect_success();
    }
    let is_allowed = |user: &str, request: &str| {
        let request_fields: Vec<_> = request.split(' ').collect();
        let attributes = json!({"namespace": namespace, "verb": request_fields[0], "group": request_fields[1], "resource": request_fields[2], "subresource": request_fields.get(3)});
        let review = json!({"spec": {"user": user, "resourceAttributes": attributes}});
        let api_request = pennant::runtime::client::ApiRequest::create(
            "/apis/authorization.k8s.io/v1/subjectaccessreviews",
            &review,
        );
        hub.send_request(api_request).unwrap()["status"]["allowed"] == true
    };
    for (user, request) in [
        ("admin", "create apps deployments"),
        ("admin", "create policy.karmada.io propagationpolicies"),
        ("edit", "create addon.example.com issuers"),
        ("edit", "delete apps.kubeblocks.io clusters"),
        ("edit", "patch pennant.dev rollouts"),
        ("edit", "list policy.karmada.io overridepolicies"),
        ("view", "watch work.karmada.io resourcebindings"),
    ] {
        wait_until(&format!("{user} can {request}"), || {
            is_allowed(user, request)
        });
    }
    for (user, request) in [
        ("view", "create policy.karmada.io propagationpolicies"),
        ("view", "patch pennant.dev rollouts"),
        ("admin", "patch work.karmada.io resourcebindings"),
        ("admin", "create pennant.dev rollouts"),
        ("admin", "patch pennant.dev rollouts status"),
        ("admin", "patch apps.kubeblocks.io clusters status"),
        (
            "admin",
            "create policy.karmada.io clusterpropagationpolicies",
        ),
    ] {
        assert!(!is_allowed(user, request), "{user} can {request}");
    }

    hub.run_kubectl(&[
        "create",
        "quota",
        "objects",
        "--hard=count/configmaps=1",
        "-n",
        namespace,
    ])
    .expect_success();
    hub.wait_for_object("ResourceQuota", namespace, "objects", |quota| {
        quota["status"]["used"]["count/configmaps"] == "0"
    });
    let create_config_map = |name: &str| {
        hub.try_apply_objects(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": namespace}}),
        )
    };
    let first_config_map = wait_until("the quota admits one ConfigMap", || {
        create_config_map("first")
    });
    assert_stays_true("the quota rejects a second ConfigMap", || {
        create_config_map("second").is_err_and(|error| error.to_string().contains("exceeded quota"))
    });
    hub.delete_object("ConfigMap", namespace, first_config_map.name());
    wait_until("the quota is released", || create_config_map("second"));
}
