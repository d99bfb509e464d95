//! A tenant with permissions in one namespace, on a hub whose controller has only the chart's RBAC.

use pennant::api::object::ObjectExt;
use serde_json::{Value, json};

use super::{assert_contains_all, load_quickstart, write_file};
use crate::harness::{
    CommandOutput, CommandRunner, TestHub, TestServer, assert_stays_true, create_temp_directory,
    generate_unique_name, get_eu_member, get_shared_members, get_us_member, wait_until,
};

/// Writes a kubeconfig that impersonates `user`, and returns its path.
fn write_impersonating_kubeconfig(server: &TestServer, user: &str) -> String {
    let mut kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(server.get_kubeconfig_path()).unwrap()).unwrap();
    kubeconfig["users"][0]["user"]["as"] = user.into();
    write_file(
        &create_temp_directory(user),
        "kubeconfig",
        &kubeconfig.to_string(),
    )
}

struct TenantFixture {
    hub: TestHub,
    kubeconfig: String,
    tenant_namespace: String,
    /// Another tenant's namespace, with the quickstart and the Secret `vault`.
    other_namespace: String,
}

impl TenantFixture {
    fn new() -> Self {
        let server = TestServer::start_hub();
        server
            .run_pennant(&[
                "apply",
                "-f",
                concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart/files/rbac.yaml"),
            ])
            .expect_success();
        let controller_kubeconfig = write_impersonating_kubeconfig(&server, "pennant-hub");
        let kubeconfig = write_impersonating_kubeconfig(&server, "tenant");
        for permission in [
            "get namespaces",
            "create secrets -n pennant-system",
            "patch secrets -n karmada-cluster",
        ] {
            let arguments: Vec<_> = ["auth", "can-i", "--as=pennant-hub"]
                .into_iter()
                .chain(permission.split(' '))
                .collect();
            wait_until("the controller's RBAC bindings are effective", || {
                server.run_kubectl(&arguments).exit_code == 0
            });
        }
        let hub = TestHub::start_on_server(server, &["--kubeconfig", &controller_kubeconfig]);
        for member in get_shared_members() {
            hub.add_member(member);
        }
        let fixture = Self {
            tenant_namespace: hub.create_namespace("tenant"),
            other_namespace: generate_unique_name("other"),
            hub,
            kubeconfig,
        };
        let Self {
            hub,
            tenant_namespace,
            other_namespace,
            ..
        } = &fixture;
        hub.build_pennant_command()
            .args(["apply", "-f", "-"])
            .run_with_input(load_quickstart(other_namespace))
            .expect_success();
        let metadata = json!({"name": "vault", "namespace": other_namespace});
        hub.apply_objects(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": metadata,
            "stringData": {"password": "hunter2"},
        }));
        let verbs = ["get", "list", "create", "patch", "update", "delete"];
        fixture.grant_rule(
            tenant_namespace,
            json!({"apiGroups": ["*"], "resources": ["*"], "verbs": verbs}),
        );
        get_eu_member().wait_for_object("Deployment", other_namespace, "web", |_| true);
        fixture
    }

    /// Grants `rule` to the tenant in `namespace`, or cluster-wide if that is empty.
    fn grant_rule(&self, namespace: &str, rule: Value) {
        let kind = if namespace.is_empty() {
            "ClusterRole"
        } else {
            "Role"
        };
        let name = generate_unique_name("tenant");
        let api_version = "rbac.authorization.k8s.io/v1";
        let metadata = json!({"name": name});
        let mut role =
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "rules": [rule]});
        let mut binding = json!({
            "apiVersion": api_version,
            "kind": format!("{kind}Binding"),
            "metadata": metadata,
            "roleRef": {"kind": kind, "name": name},
            "subjects": [{"kind": "User", "name": "tenant"}],
        });
        for object in [&mut role, &mut binding] {
            object["metadata"]["namespace"] = namespace.into();
            self.hub.apply_objects(&*object);
        }
    }

    fn run_pennant(&self, arguments: &str, input: &str) -> CommandOutput {
        let mut command = self.hub.build_pennant_command();
        command
            .args([
                "--kubeconfig",
                &self.kubeconfig,
                "-n",
                &self.tenant_namespace,
            ])
            .args(arguments.split(' '))
            .run_with_input(input)
    }

    /// Applies `manifests` as the tenant, bypassing Pennant's client-side validation.
    fn apply_manifest_with_kubectl(&self, manifests: &str) -> CommandOutput {
        let mut kubectl = self
            .hub
            .build_tool_command(pennant::sandbox::executables::Executable::Kubectl);
        kubectl
            .args([
                "apply",
                "--kubeconfig",
                &self.kubeconfig,
                "-n",
                &self.tenant_namespace,
                "-f",
                "-",
            ])
            .run_with_input(manifests)
    }
}

fn build_policy(kind: &str, name: &str, spec: &str) -> String {
    format!(
        "---\napiVersion: policy.karmada.io/v1alpha1\nkind: {kind}\nmetadata: {{name: {name}}}\nspec: {spec}\n"
    )
}

#[test]
fn tenant_access_is_restricted_to_own_namespace() {
    let fixture = TenantFixture::new();
    assert_own_namespace_propagates(&fixture);
    assert_policies_are_isolated(&fixture);
    assert_dependencies_are_isolated(&fixture);
    assert_databases_are_isolated(&fixture);
    store_forged_bindings(&fixture);
    assert_member_access_requires_rbac(&fixture);

    let TenantFixture {
        hub,
        other_namespace,
        ..
    } = &fixture;
    assert_stays_true("the other tenant's member objects are unchanged", || {
        let is_unchanged = |member: &TestServer| {
            member
                .list_objects("Secret", "")
                .iter()
                .all(|secret| secret.name() != "vault")
                && member
                    .get_object("ClusterRole", "", other_namespace)
                    .is_none()
                && member
                    .get_object("Namespace", "", other_namespace)
                    .unwrap()
                    .get_metadata_field("deletionTimestamp")
                    .is_empty()
                && member
                    .get_object("ConfigMap", other_namespace, "settings")
                    .unwrap()["data"]["LOG_LEVEL"]
                    == "info"
        };
        get_shared_members().iter().all(is_unchanged)
    });
    assert!(
        !hub.read_log().contains("pennant-hub\\\" cannot")
            && !hub.read_log().contains("pennant-hub\" cannot"),
        "the hub logged an RBAC denial: the chart lacks a permission"
    );
}

fn assert_own_namespace_propagates(
    fixture @ TenantFixture {
        hub,
        tenant_namespace,
        ..
    }: &TenantFixture,
) {
    let without_namespace = load_quickstart(tenant_namespace).replace(
        "kind: Namespace\nmetadata:\n  name:",
        "kind: ConfigMap\nmetadata:\n  name:",
    );
    wait_until("the tenant's RBAC bindings are effective", || {
        fixture.run_pennant("get cm", "").exit_code == 0
    });
    fixture
        .run_pennant("apply -f -", &without_namespace)
        .expect_success();
    get_eu_member().wait_for_object("Deployment", tenant_namespace, "web", |web| {
        web["spec"]["replicas"] == 5
    });
    hub.wait_for_object(
        "ResourceBinding",
        tenant_namespace,
        "web-service",
        |binding| binding["status"]["clusters"][0]["state"] == "Applied",
    );
    hub.wait_for_object(
        "OverridePolicy",
        tenant_namespace,
        "eu-capacity",
        |policy| policy["status"]["matchedObjects"] == 1,
    );
    fixture.run_pennant("delete svc web", "").expect_success();
    get_eu_member().wait_for_deletion("Service", tenant_namespace, "web");
}

fn assert_policies_are_isolated(
    fixture @ TenantFixture {
        hub,
        tenant_namespace,
        other_namespace,
        ..
    }: &TenantFixture,
) {
    let rbac = "rbac.authorization.k8s.io/v1";
    hub.apply_objects(
        json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": {"name": other_namespace}}),
    );
    let build_spec =
        |selector: &str| format!("{{resourceSelectors: [{selector}], placement: {{}}}}");
    let foreign = build_spec(&format!(
        "{{apiVersion: v1, kind: Secret, namespace: {other_namespace}}}"
    ));
    wait_until("admission rejects a cross-namespace selector", || {
        fixture
            .apply_manifest_with_kubectl(&build_policy("PropagationPolicy", "foreign", &foreign))
            .exit_code
            == 1
    });
    let cluster_wide = build_spec(&format!(
        "{{apiVersion: {rbac}, kind: ClusterRole}}, {{apiVersion: {rbac}, kind: RoleBinding}}"
    ));
    fixture
        .apply_manifest_with_kubectl(&build_policy("PropagationPolicy", "wide", &cluster_wide))
        .expect_success();
    let grant = format!(
        "{{apiVersion: {rbac}, kind: Role, metadata: {{name: little}}}}\n---\n\
         {{apiVersion: {rbac}, kind: RoleBinding, metadata: {{name: little}}, roleRef: {{kind: Role, name: little}}}}"
    );
    fixture
        .apply_manifest_with_kubectl(&format!("---\n{grant}"))
        .expect_success();
    get_eu_member().wait_for_object("RoleBinding", tenant_namespace, "little", |_| true);

    // If admission does not reject these overrides, the hub must fail to render them.
    let admin = "{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}";
    for (api_version, kind, name, overriders) in [
        (
            "v1",
            "ConfigMap",
            "settings",
            format!(
                "{{merge: {{metadata: {{namespace: {other_namespace}}}, data: {{LOG_LEVEL: mine}}}}}}"
            ),
        ),
        (
            rbac,
            "RoleBinding",
            "little",
            format!("{{plaintext: [{{path: /roleRef, operator: replace, value: {admin}}}]}}"),
        ),
    ] {
        let spec = format!(
            "{{resourceSelectors: [{{apiVersion: {api_version}, kind: {kind}, name: {name}}}], overrideRules: [{{overriders: {overriders}}}]}}"
        );
        let stored =
            fixture.apply_manifest_with_kubectl(&build_policy("OverridePolicy", name, &spec));
        if stored.exit_code == 0 {
            let binding = format!("{name}-{}", kind.to_lowercase());
            hub.wait_for_object("ResourceBinding", tenant_namespace, &binding, |binding| {
                binding["status"]["clusters"][0]["state"] == "Failed"
            });
        } else {
            assert_contains_all(&stored.stderr, &["invalid"]);
        }
    }
    assert_eq!(
        get_eu_member()
            .get_object("RoleBinding", tenant_namespace, "little")
            .unwrap()["roleRef"]["name"],
        "little"
    );
}

/// Uses an administrator's hook that reads the dependency's namespace from the tenant's object.
fn assert_dependencies_are_isolated(
    fixture @ TenantFixture {
        hub,
        tenant_namespace,
        other_namespace,
        ..
    }: &TenantFixture,
) {
    let script = "function GetDependencies(o)
        local note = o.metadata.annotations
        return {{apiVersion = 'v1', kind = 'Secret', namespace = note.namespace, name = 'vault'},
                {apiVersion = 'rbac.authorization.k8s.io/v1', kind = 'ClusterRole', name = note.namespace}}
    end";
    let target = json!({"apiVersion": "v1", "kind": "PodTemplate"});
    hub.apply_objects(json!({
        "apiVersion": "config.karmada.io/v1alpha1",
        "kind": "ResourceInterpreterCustomization",
        "metadata": {"name": "trusting"},
        "spec": {
            "target": target,
            "customizations": {"dependencyInterpretation": {"luaScript": script}},
        },
    }));
    let template = format!(
        "apiVersion: v1\nkind: PodTemplate\nmetadata: {{name: bait, annotations: {{namespace: {other_namespace}}}}}\n\
         template: {{spec: {{containers: [{{name: main, image: example}}]}}}}\n"
    );
    let spec = format!("{{resourceSelectors: [{target}], propagateDeps: true, placement: {{}}}}");
    fixture
        .apply_manifest_with_kubectl(
            &(template + &build_policy("PropagationPolicy", "bait", &spec)),
        )
        .expect_success();
    let is_final = |state: &Value| state == "Applied" || state == "Failed";
    hub.wait_for_object(
        "ResourceBinding",
        tenant_namespace,
        "bait-podtemplate",
        |binding| is_final(&binding["status"]["clusters"][0]["state"]),
    );
}

/// An administrator's ClusterDefinition that renders every field of a service reference.
const SERVICE_REFERENCE_DUMP_DEFINITION: &str = "
apiVersion: v1
kind: ConfigMap
metadata: {name: talkative, namespace: default}
data: {services: '{{ toJson $.component.serviceReferences }}'}
---
apiVersion: apps.kubeblocks.io/v1alpha1
kind: ClusterDefinition
metadata: {name: talkative}
spec:
  componentDefs:
    - name: app
      workloadType: Stateless
      serviceRefDeclarations: [{name: store, serviceRefDeclarationSpecs: [{serviceKind: redis, serviceVersion: '7'}]}]
      configSpecs: [{name: conf, templateRef: talkative, namespace: default, volumeName: conf}]
      podSpec: {containers: [{name: app, image: example, volumeMounts: [{name: conf, mountPath: /conf}]}]}
";

fn assert_databases_are_isolated(
    fixture @ TenantFixture {
        hub,
        tenant_namespace,
        other_namespace,
        ..
    }: &TenantFixture,
) {
    const KUBEBLOCKS_API_VERSION: &str = "apps.kubeblocks.io/v1alpha1";
    hub.apply_objects(SERVICE_REFERENCE_DUMP_DEFINITION);
    let from_vault = json!({"valueFrom": {"secretKeyRef": {"name": "vault", "key": "password"}}});
    for (name, endpoint) in [
        ("literal", json!({"value": "store.example"})),
        ("hidden", from_vault),
    ] {
        let auth = json!({"password": {"value": "hunter2"}});
        let spec = json!({
            "serviceKind": "redis",
            "serviceVersion": "7",
            "endpoint": endpoint,
            "auth": auth,
        });
        let metadata = json!({"name": name, "namespace": other_namespace});
        hub.apply_objects(json!({
            "apiVersion": KUBEBLOCKS_API_VERSION,
            "kind": "ServiceDescriptor",
            "metadata": metadata,
            "spec": spec,
        }));
        let reference =
            json!({"name": "store", "namespace": other_namespace, "serviceDescriptor": name});
        let component = json!({
            "name": "app",
            "componentDefRef": "app",
            "replicas": 1,
            "serviceRefs": [reference],
        });
        let spec = json!({
            "clusterDefinitionRef": "talkative",
            "terminationPolicy": "Delete",
            "componentSpecs": [component],
        });
        let database = json!({
            "apiVersion": KUBEBLOCKS_API_VERSION,
            "kind": "Cluster",
            "metadata": {"name": name},
            "spec": spec,
        });
        fixture
            .apply_manifest_with_kubectl(&database.to_string())
            .expect_success();
    }
    let spec = format!(
        "{{resourceSelectors: [{{apiVersion: {KUBEBLOCKS_API_VERSION}, kind: Cluster}}], placement: {{}}}}"
    );
    fixture
        .apply_manifest_with_kubectl(&build_policy("PropagationPolicy", "databases", &spec))
        .expect_success();

    let dump_objects = |server: &TestServer, kinds: &[&str]| {
        Value::from_iter(
            kinds
                .iter()
                .map(|kind| server.list_objects(kind, tenant_namespace)),
        )
        .to_string()
    };
    let dump_member_objects =
        || dump_objects(get_eu_member(), &["ConfigMap", "Secret", "Deployment"]);
    let dump_hub_objects = || {
        dump_objects(
            hub,
            &[
                "ResourceBinding",
                "Cluster.apps.kubeblocks.io",
                "Event",
                "Secret",
            ],
        )
    };
    wait_until("the literal endpoint is propagated", || {
        dump_member_objects().contains("store.example")
    });
    wait_until("the cross-namespace Secret reference is rejected", || {
        dump_hub_objects().contains("Secret of another namespace")
    });
    let visible_objects = dump_member_objects() + &dump_hub_objects();
    assert!(
        !visible_objects.contains("hunter2") && !visible_objects.contains("aHVudGVyMg"),
        "{visible_objects}"
    );
    fixture
        .run_pennant("delete db literal", "")
        .expect_success();
    hub.wait_for_deletion("Cluster.apps.kubeblocks.io", tenant_namespace, "literal");
}

fn store_forged_bindings(
    fixture @ TenantFixture {
        hub,
        tenant_namespace,
        other_namespace,
        ..
    }: &TenantFixture,
) {
    let original = hub
        .get_object("ResourceBinding", tenant_namespace, "web-deployment")
        .unwrap();
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "name": other_namespace});
    let role = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "name": other_namespace,
    });
    let path_traversal = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "name": format!("../../{other_namespace}/configmaps/settings"),
    });
    let placeholder = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "decoy"});
    let forge_binding = |name: &str, resource: &Value| {
        let removal = json!({
            "action": "Delete",
            "reason": "TemplateDeleted",
            "clusters": ["eu"],
            "objects": [namespace, path_traversal],
        });
        let mut spec = original["spec"].clone();
        spec["resource"] = resource.clone();
        spec["leaving"] = json!([removal]);
        spec["deleteData"] = true.into();
        spec["parts"] = json!([namespace]);
        spec["dependencies"] = json!([role]);
        json!({
            "apiVersion": original["apiVersion"],
            "kind": original["kind"],
            "metadata": {"name": name},
            "spec": spec,
        })
    };
    for (name, resource) in [
        (format!("{other_namespace}-namespace"), &namespace),
        (format!("{other_namespace}-clusterrole"), &role),
        ("decoy-configmap".into(), &placeholder),
    ] {
        fixture
            .apply_manifest_with_kubectl(&forge_binding(&name, resource).to_string())
            .expect_success();
    }
    // A restart reads every binding, and propagating this edit shows that they are processed.
    hub.lock_controller()
        .as_mut()
        .unwrap()
        .send_signal(rustix::process::Signal::TERM);
    wait_until("the hub process exits", || {
        hub.lock_controller().as_mut().unwrap().poll_exit_status()
    });
    hub.restart_controller_with_flags(&[
        "--kubeconfig",
        &write_impersonating_kubeconfig(hub, "pennant-hub"),
    ]);
    hub.patch_object(
        "Deployment",
        tenant_namespace,
        "web",
        json!({"spec": {"replicas": 3}}),
    );
    get_us_member().wait_for_object("Deployment", tenant_namespace, "web", |web| {
        web["spec"]["replicas"] == 3
    });
}

fn assert_member_access_requires_rbac(fixture: &TenantFixture) {
    let commands = [
        "get deploy",
        "describe deploy",
        "logs web",
        "exec web",
        "top pod",
        "promote cm/x",
    ];
    let assert_forbidden = |member: &str, cause: &str| {
        for command in commands
            .iter()
            .chain(&["db connect hidden", "db credentials hidden"])
        {
            assert_contains_all(
                &fixture
                    .run_pennant(&format!("{command} --cluster {member}"), "")
                    .expect_failure(),
                &[cause, "forbidden"],
            );
        }
    };
    assert_forbidden("eu", "cannot read the member");
    fixture.grant_rule(
        "",
        json!({
            "apiGroups": ["cluster.karmada.io"],
            "resources": ["clusters"],
            "verbs": ["get", "list"],
        }),
    );
    fixture.grant_rule(
        "karmada-cluster",
        json!({
            "apiGroups": [""],
            "resources": ["secrets"],
            "resourceNames": ["eu"],
            "verbs": ["get"],
        }),
    );
    wait_until("the RBAC grant is effective", || {
        fixture
            .run_pennant("get deploy -C eu", "")
            .stdout
            .contains("0/5")
    });
    assert_forbidden("us", "cannot read Secret karmada-cluster/us");
    assert_contains_all(
        &fixture
            .run_pennant("prune -C eu --yes", "")
            .expect_failure(),
        &["cannot read the hub's id", "forbidden"],
    );
}
