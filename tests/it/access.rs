//! A tenant with the built-in role `edit` in one namespace, on a hub with the chart's RBAC and a
//! gateway. `tests/lab/run deploy` covers logs, exec and port forwarding into real pods.

mod previews;
mod rollouts;
mod waiting;

use std::path::PathBuf;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use pennant::api::gateway::CONFIG_MAP_NAME;
use pennant::api::labels::SYSTEM_NAMESPACE;
use pennant::api::object::ObjectExt;
use pennant::runtime::client::{ApiRequest, Client, Error};
use pennant::sandbox::cluster::ReservedPort;
use pennant::sandbox::executables::{Executable, locate_executable};
use serde_json::{Value, json};

use crate::fleet_commands::docs_examples::parse_documented_arguments;
use crate::fleet_commands::kubectl::FAKE_METRICS_MANIFEST;
use crate::harness::{
    BackgroundProcess, CommandOutput, CommandRunner, TestHub, TestServer, block_on,
    create_temp_directory, get_eu_member, wait_until,
};

/// Has the fields of SIG Multicluster's CRD that the hub depends on.
const CLUSTER_PROFILE_CRD: &str = "
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: clusterprofiles.multicluster.x-k8s.io}
spec:
  group: multicluster.x-k8s.io
  scope: Namespaced
  names: {kind: ClusterProfile, plural: clusterprofiles}
  versions:
    - name: v1alpha2
      served: true
      storage: true
      subresources: {status: {}}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
";

struct AccessFixture {
    hub: TestHub,
    directory: PathBuf,
    metrics_port: ReservedPort,
    /// The tenant's namespace, which is the default of its kubeconfig.
    namespace: String,
    /// Has the Secret `ledger` on the hub and on the member.
    other_namespace: String,
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

impl AccessFixture {
    fn new() -> Self {
        let server = TestServer::start_hub();
        server.start_controller_manager();
        server.apply_objects(include_str!("../../deploy/chart/files/rbac.yaml"));
        server.apply_objects(CLUSTER_PROFILE_CRD);
        let directory = create_temp_directory("access");
        std::os::unix::fs::symlink(
            locate_executable(Executable::Kubectl).unwrap(),
            directory.join("kubectl"),
        )
        .unwrap();
        let admin: Value =
            serde_json::from_slice(&std::fs::read(server.get_kubeconfig_path()).unwrap()).unwrap();
        let mut controller = admin.clone();
        controller["users"][0]["user"]["as"] = "pennant-hub".into();
        let controller_path = directory.join("controller");
        std::fs::write(&controller_path, controller.to_string()).unwrap();
        wait_until("the controller's RBAC is effective", || {
            let arguments = "auth can-i --as=pennant-hub patch secrets -n karmada-cluster";
            server
                .run_kubectl(&Vec::from_iter(arguments.split(' ')))
                .exit_code
                == 0
        });
        let metrics_port = ReservedPort::new(0).unwrap();
        let hub = TestHub::start_on_server(
            server,
            &[
                "--kubeconfig",
                controller_path.to_str().unwrap(),
                "--leader-elect=false",
                &format!("--metrics-bind-address=127.0.0.1:{}", metrics_port.number()),
                "--gateway-listen=127.0.0.1:0",
                "--cluster-profile-namespace=default",
            ],
        );
        hub.add_member(get_eu_member());
        let fixture = Self {
            namespace: hub.create_namespace("tenant"),
            other_namespace: hub.create_namespace("other"),
            hub,
            directory,
            metrics_port,
        };
        let Self {
            hub,
            namespace,
            other_namespace,
            ..
        } = &fixture;
        for (user, role) in [("editor", "edit"), ("viewer", "view"), ("owner", "admin")] {
            hub.apply_objects(format!(
                "{{apiVersion: v1, kind: ServiceAccount, metadata: {{name: {user}, namespace: {namespace}}}}}\n---\n\
                 {{apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {{name: {user}, namespace: {namespace}}}, \
                 roleRef: {{kind: ClusterRole, name: {role}}}, subjects: [{{kind: ServiceAccount, name: {user}}}, {{kind: Group, name: {user}s}}]}}"
            ));
            let path = hub.build_object_path("ServiceAccount", namespace, user) + "/token";
            let response = hub
                .send_request(ApiRequest::create(path, &json!({"spec": {}})))
                .unwrap();
            let mut kubeconfig = admin.clone();
            kubeconfig["users"][0]["user"]["token"] = response["status"]["token"].clone();
            kubeconfig["contexts"][0]["context"]["namespace"] = namespace.as_str().into();
            std::fs::write(fixture.directory.join(user), kubeconfig.to_string()).unwrap();
        }
        for server in [&hub.server, get_eu_member()] {
            server.wait_for_object("Namespace", "", other_namespace, |_| true);
            server.apply_objects(format!(
                "{{apiVersion: v1, kind: Secret, metadata: {{name: ledger, namespace: {other_namespace}}}, stringData: {{password: hunter2}}}}"
            ));
        }
        get_eu_member().wait_for_object("Namespace", "", namespace, |_| true);
        wait_until("the roles are aggregated and the gateway serves", || {
            ["editor", "viewer", "owner"]
                .iter()
                .all(|user| fixture.run_pennant(user, "get cm -s members").exit_code == 0)
                && fixture
                    .run_kubectl("editor", "auth can-i create propagationpolicies")
                    .exit_code
                    == 0
        });
        fixture
    }

    /// `kubeconfig` is a file in the fixture's directory.
    fn configure_command(&self, mut command: Command, kubeconfig: &str) -> Command {
        command
            .current_dir(&self.directory)
            .env("PATH", &self.directory)
            .env("KUBECONFIG", self.directory.join(kubeconfig));
        command
    }

    fn build_kubectl_command(&self, kubeconfig: &str, arguments: &str) -> Command {
        let mut command =
            self.configure_command(self.hub.build_tool_command(Executable::Kubectl), kubeconfig);
        command.args(arguments.split(' '));
        command
    }

    fn run_kubectl(&self, kubeconfig: &str, arguments: &str) -> CommandOutput {
        self.build_kubectl_command(kubeconfig, arguments)
            .run_to_completion()
    }

    fn run_pennant(&self, user: &str, arguments: &str) -> CommandOutput {
        self.configure_command(self.hub.build_pennant_command(), user)
            .args(arguments.split(' '))
            .run_to_completion()
    }

    /// Writes the file `USER-MEMBER` for each user.
    fn write_member_kubeconfigs(&self, member: &str) {
        let line = "pennant kubeconfig --cluster lisbon > lisbon.kubeconfig";
        let command = parse_documented_arguments("access", line)[..3].join(" ");
        for user in ["editor", "viewer", "owner"] {
            let kubeconfig = self.run_pennant(user, &command.replace("lisbon", member));
            let path = self.directory.join(format!("{user}-{member}"));
            std::fs::write(path, kubeconfig.expect_success()).unwrap();
        }
    }

    fn start_pull_member(&self) -> TestServer {
        let member = TestServer::start_member("edge");
        let config_map = self
            .hub
            .get_object("ConfigMap", SYSTEM_NAMESPACE, CONFIG_MAP_NAME)
            .unwrap();
        let gateway_url = config_map["data"]["url"].as_str().unwrap();
        self.hub
            .register_pull_member(&member, &member.format_url(), gateway_url);
        self.hub.wait_until_ready("edge");
        member.wait_for_object("Namespace", "", &self.namespace, |_| true);
        wait_until("the gateway reaches edge", || {
            self.run_pennant("viewer", "get cm -C edge").exit_code == 0
        });
        self.write_member_kubeconfigs("edge");
        member
    }

    /// Sends a GET to the gateway with the editor's token, after `modify_config`.
    fn send_gateway_request(
        &self,
        path: &str,
        modify_config: impl FnOnce(&mut kube::Config),
    ) -> Result<String, Error> {
        block_on(async {
            let kubeconfig =
                kube::config::Kubeconfig::read_from(self.directory.join("editor-eu")).unwrap();
            let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default())
                .await
                .unwrap();
            config.cluster_url = config
                .cluster_url
                .to_string()
                .replace("/clusters/eu", "")
                .parse()
                .unwrap();
            config.proxy_url = None;
            modify_config(&mut config);
            let body = Client::new(config)
                .unwrap()
                .send_request(ApiRequest::get(path))
                .await?;
            Ok(String::from_utf8_lossy(&body).into_owned())
        })
    }
}

#[test]
fn tenant_reaches_only_its_namespace_through_the_gateway() {
    let fixture = AccessFixture::new();
    fixture.write_member_kubeconfigs("eu");
    previews::assert_previews_match_the_administrators(&fixture);
    previews::assert_plan_inputs_omit_other_namespaces(&fixture);
    previews::assert_database_commands_work(&fixture);
    waiting::assert_wait_follows_inputs(&fixture);
    rollouts::assert_history_and_metrics_describe_a_rollout(&fixture);
    let pull_member = fixture.start_pull_member();
    for member in [get_eu_member(), &pull_member] {
        assert_member_commands_follow_hub_rbac(&fixture, member);
        assert_kubectl_follows_hub_rbac(&fixture, member);
        assert_malformed_requests_are_rejected(&fixture, member.name());
    }
    assert_top_reads_only_own_namespace(&fixture, &pull_member);
    assert_relative_credential_plugin_works(&fixture);
    assert_client_certificate_authenticates(&fixture);
    assert_cluster_profiles_follow_clusters(&fixture);

    let AccessFixture { hub, namespace, .. } = &fixture;
    hub.delete_object("RoleBinding", namespace, "editor");
    wait_until("the revocation applies", || {
        fixture
            .run_kubectl("editor-eu", "get cm")
            .stderr
            .contains("forbidden")
    });
    let log = hub.read_log();
    let expected_fields = [
        format!("user=\"system:serviceaccount:{namespace}:viewer\""),
        format!("cluster=\"eu\" action=\"create pods/exec web in namespace {namespace}\" code=403"),
    ];
    assert!(
        log.lines()
            .any(|line| expected_fields.iter().all(|field| line.contains(field))),
        "{log}"
    );
    assert!(
        !log.contains("hunter2") && !log.contains("pennant-hub\\\" cannot"),
        "{log}"
    );
}

fn assert_member_commands_follow_hub_rbac(
    fixture @ AccessFixture {
        namespace,
        other_namespace,
        ..
    }: &AccessFixture,
    member: &TestServer,
) {
    let name = member.name();
    let run_on_member =
        |user, arguments: &str| fixture.run_pennant(user, &arguments.replace("MEMBER", name));
    member.apply_objects(format!(
        "{{apiVersion: v1, kind: Pod, metadata: {{name: web, namespace: {namespace}}}, spec: {{containers: [{{name: main, image: only-on-{name}}}]}}}}"
    ));
    assert_contains(
        &run_on_member("viewer", "get pods -C MEMBER").expect_success(),
        "Pending",
    );
    assert_contains(
        &run_on_member("viewer", "describe pod web -C MEMBER").expect_success(),
        &format!("only-on-{name}"),
    );
    run_on_member("viewer", "logs web -C MEMBER").expect_success();
    // The pod has no node and the member no metrics server, so these errors are the member's.
    let exec = "exec web -C MEMBER -- echo hunter2";
    assert_contains(
        &run_on_member("editor", exec).expect_failure(),
        "does not have a host",
    );
    let metrics =
        format!("/clusters/{name}/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods");
    assert_eq!(
        fixture
            .send_gateway_request(&metrics, |_| {})
            .unwrap_err()
            .code(),
        Some(404)
    );
    assert_contains(
        &run_on_member("viewer", exec).expect_failure(),
        "cannot create pods/exec",
    );
    assert_contains(
        &run_on_member("editor", "get pods -C absent").expect_failure(),
        "no member \"absent\"",
    );
    for command in [
        format!("get secrets -C MEMBER -n {other_namespace}"),
        format!("describe secret ledger -C MEMBER -n {other_namespace}"),
        format!("logs web -C MEMBER -n {other_namespace}"),
        "get secrets -A -C MEMBER".into(),
        "get nodes -C MEMBER".into(),
    ] {
        assert_contains(
            &run_on_member("editor", &command).expect_failure(),
            "forbidden",
        );
    }
}

fn assert_kubectl_follows_hub_rbac(
    fixture @ AccessFixture {
        namespace,
        directory,
        ..
    }: &AccessFixture,
    member: &TestServer,
) {
    let [viewer, editor, owner] =
        ["viewer", "editor", "owner"].map(|user| format!("{user}-{}", member.name()));
    fixture
        .run_kubectl(&editor, "create cm listed")
        .expect_success();
    let mut command = fixture.build_kubectl_command(&viewer, "get cm --watch -o name");
    let watch =
        BackgroundProcess::spawn_command(&mut command, &directory.join(format!("{viewer}.log")));
    wait_until("the watch has listed", || {
        watch.read_log().contains("configmap/listed")
    });
    fixture
        .run_kubectl(&editor, "create cm direct")
        .expect_success();
    assert!(
        member
            .get_object("ConfigMap", namespace, "direct")
            .is_some()
    );
    wait_until("the watch reports the creation", || {
        watch.read_log().contains("configmap/direct")
    });
    assert_contains(
        &fixture
            .run_kubectl(&viewer, "delete cm direct")
            .expect_failure(),
        "forbidden",
    );

    // The member would answer both with yes, for the hub's credential.
    assert_eq!(
        fixture.run_kubectl(&viewer, "auth can-i list pods").stdout,
        "yes\n"
    );
    assert_eq!(
        fixture
            .run_kubectl(&viewer, "auth can-i list secrets")
            .stdout,
        "no\n"
    );
    let escalation = "create rolebinding all --clusterrole cluster-admin --group owners";
    assert_contains(
        &fixture.run_kubectl(&owner, escalation).expect_failure(),
        "cannot bind clusterroles",
    );
}

fn assert_malformed_requests_are_rejected(
    fixture @ AccessFixture {
        namespace,
        other_namespace,
        ..
    }: &AccessFixture,
    member: &str,
) {
    let own = format!("/clusters/{member}/api/v1/namespaces/{namespace}");
    let get_code = |path: &str, modify_config: fn(&mut kube::Config)| {
        fixture
            .send_gateway_request(path, modify_config)
            .map_or_else(|error| error.code(), |_| Some(200))
    };
    for (path, expected_code) in [
        (format!("{own}/secrets"), 200),
        (
            format!("{own}/secrets/../../{other_namespace}/secrets/ledger"),
            400,
        ),
        (
            format!("{own}/secrets/%2e%2e/%2e%2e/{other_namespace}/secrets/ledger"),
            400,
        ),
        (
            format!("{own}/secrets/..%2F..%2F{other_namespace}%2Fsecrets%2Fledger"),
            400,
        ),
        (format!("/clusters/{member}/api/v1/watch/secrets"), 400),
        (
            format!("/clusters/{member}/api/v1/secrets?namespace={namespace}"),
            403,
        ),
        (format!("/clusters/{member}/metrics"), 403),
        (
            format!("/clusters/absent/api/v1/namespaces/{namespace}/pods"),
            404,
        ),
        ("/api/v1/secrets".into(), 404),
    ] {
        assert_eq!(get_code(&path, |_| {}), Some(expected_code), "{path}");
    }
    let path = format!("{own}/pods");
    assert_eq!(
        get_code(&path, |config| config.auth_info.token = None),
        Some(401)
    );
    assert_eq!(
        get_code(&path, |config| config.auth_info.token =
            Some("wrong".into())),
        Some(401)
    );
    for header in [
        "impersonate-user",
        "impersonate-group",
        "impersonate-uid",
        "impersonate-extra-a",
    ] {
        let result = fixture.send_gateway_request(&path, |config| {
            config
                .headers
                .push((header.parse().unwrap(), "system:masters".parse().unwrap()));
        });
        assert_contains(
            &result.unwrap_err().to_string(),
            "does not support impersonation",
        );
    }
}

/// `member` is not shared, since it gets a metrics API.
fn assert_top_reads_only_own_namespace(
    fixture @ AccessFixture { namespace, .. }: &AccessFixture,
    member: &TestServer,
) {
    member.apply_objects(
        FAKE_METRICS_MANIFEST.replace("namespace: default", &format!("namespace: {namespace}")),
    );
    wait_until("top prints the pod's metrics", || {
        let output = fixture.run_pennant("viewer", "top pod -C edge");
        output
            .stdout
            .contains("250m")
            .then_some(())
            .ok_or(output.stderr)
    });
    assert_contains(
        &fixture
            .run_pennant("viewer", "top pod -C edge -A")
            .expect_failure(),
        "forbidden",
    );
}

/// The kubeconfig that kubectl gets is in another directory than the plugin.
fn assert_relative_credential_plugin_works(
    fixture @ AccessFixture { directory, .. }: &AccessFixture,
) {
    let mut kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(directory.join("viewer")).unwrap()).unwrap();
    let api_version = "client.authentication.k8s.io/v1beta1";
    let user = &mut kubeconfig["users"][0]["user"];
    let credential = json!({"apiVersion": api_version, "kind": "ExecCredential", "status": user});
    *user = json!({"exec": {"apiVersion": api_version, "command": "./echo", "args": [credential.to_string()]}});
    std::fs::create_dir(directory.join("provider")).unwrap();
    std::os::unix::fs::symlink("/bin/echo", directory.join("provider/echo")).unwrap();
    std::fs::write(directory.join("provider/config"), kubeconfig.to_string()).unwrap();
    let output = fixture.run_pennant(
        "absent",
        "describe pod web -C eu --kubeconfig provider/config",
    );
    assert_contains(&output.expect_success(), "only-on-eu");
}

fn assert_client_certificate_authenticates(
    fixture @ AccessFixture { hub, namespace, .. }: &AccessFixture,
) {
    let generate_key = || rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let mut params = rcgen::CertificateParams::default();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    let authority = rcgen::CertifiedIssuer::self_signed(params, generate_key()).unwrap();
    let mut params = rcgen::CertificateParams::default();
    params
        .distinguished_name
        .push(rcgen::DnType::OrganizationName, "viewers");
    let key = generate_key();
    let certificate = params.signed_by(&key, &authority).unwrap();
    let get_code = |plural: &str| {
        let path = format!("/clusters/eu/api/v1/namespaces/{namespace}/{plural}");
        let result = fixture.send_gateway_request(&path, |config| {
            config.auth_info.token = None;
            config.auth_info.client_certificate_data =
                Some(BASE64_STANDARD.encode(certificate.pem()));
            config.auth_info.client_key_data =
                Some(BASE64_STANDARD.encode(key.serialize_pem()).into());
        });
        result.map_or_else(|error| error.code(), |_| Some(200))
    };
    assert_eq!(get_code("pods"), Some(401));
    // An API server with --client-ca-file publishes it here.
    hub.apply_objects(json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "extension-apiserver-authentication", "namespace": "kube-system"},
        "data": {"client-ca-file": authority.pem()},
    }));
    assert_eq!(
        [get_code("pods"), get_code("secrets")],
        [Some(200), Some(403)]
    );
}

fn assert_cluster_profiles_follow_clusters(AccessFixture { hub, .. }: &AccessFixture) {
    let profile = hub.wait_for_object("ClusterProfile", "default", "eu", |profile| {
        profile["status"]["conditions"][0]["status"] == "True"
            && profile["status"]["accessProviders"][0].is_object()
    });
    let status = &profile["status"];
    assert_eq!(profile.get_label("region"), Some("eu"));
    assert_eq!(
        status["version"]["kubernetes"],
        hub.get_object("Cluster", "", "eu").unwrap()["status"]["kubernetesVersion"]
    );
    assert_contains(
        status["accessProviders"][0]["cluster"]["server"]
            .as_str()
            .unwrap(),
        "/clusters/eu",
    );
    hub.apply_objects("
{apiVersion: multicluster.x-k8s.io/v1alpha2, kind: ClusterProfile, metadata: {name: foreign, namespace: default}, spec: {clusterManager: {name: other}}}
---
{apiVersion: cluster.karmada.io/v1alpha1, kind: Cluster, metadata: {name: spare}, spec: {syncMode: Pull}}");
    hub.wait_for_object("ClusterProfile", "default", "spare", |_| true);
    hub.delete_object("Cluster", "", "spare");
    hub.wait_for_deletion("ClusterProfile", "default", "spare");
    assert!(
        hub.get_object("ClusterProfile", "default", "foreign")
            .is_some()
    );
    assert_eq!(
        hub.get_object("ClusterProfile", "default", "eu").unwrap(),
        profile
    );
}
