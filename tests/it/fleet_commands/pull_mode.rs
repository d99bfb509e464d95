//! Pull members: tokens, registration, renewal, revocation, and changes of mode and of leader.

mod connect_proxy;

use std::path::PathBuf;
use std::time::Duration;

use pennant::api::gateway::{
    AGENT_NAME, AgentCredential, CONFIG_MAP_NAME, GatewayEndpoint, REGISTRATION_PATH, STATUS_PATH,
};
use pennant::api::labels::{CLUSTER_NAMESPACE, DELETION_PROTECTED, SYSTEM_NAMESPACE};
use pennant::api::object::ObjectExt;
use pennant::runtime::client::{self, ApiRequest};
use pennant::runtime::gateway_client::{build_agent_client, generate_certificate_request};
use pennant::sandbox::cluster::ReservedPort;
use rustix::process::Signal;
use serde_json::{Value, json};

use self::connect_proxy::ConnectProxy;
use crate::fleet_commands::docs_examples::parse_documented_arguments;
use crate::harness::{
    BackgroundProcess, CommandOutput, CommandRunner, TestAgent, TestHub, TestServer,
    assert_stays_true, assert_stays_true_for, block_on, build_pennant_command,
    create_temp_directory, wait_until,
};
use crate::preview::assert_contains_all;

const NAMESPACE: &str = "shop";

struct PullFixture {
    hub: TestHub,
    member: TestServer,
    /// Contains `edge.kubeconfig`.
    directory: PathBuf,
}

impl PullFixture {
    fn new() -> Self {
        let flags = [
            "--cluster-status-update-frequency=300ms",
            "--agent-image=registry.example/pennant:1",
        ];
        let hub = TestHub::start_with_gateway(TestServer::start_hub(), &flags);
        let member = TestServer::start_member("edge");
        let directory = create_temp_directory("pull");
        std::fs::copy(
            member.get_kubeconfig_path(),
            directory.join("edge.kubeconfig"),
        )
        .unwrap();
        hub.wait_for_object("ConfigMap", SYSTEM_NAMESPACE, CONFIG_MAP_NAME, |_| true);
        hub.apply_objects(format!(
            "{{apiVersion: v1, kind: Namespace, metadata: {{name: {NAMESPACE}}}}}\n---\n\
             {{apiVersion: policy.karmada.io/v1alpha1, kind: PropagationPolicy, \
             metadata: {{name: all, namespace: {NAMESPACE}}}, \
             spec: {{resourceSelectors: [{{apiVersion: v1, kind: ConfigMap}}], placement: {{}}}}}}"
        ));
        Self {
            hub,
            member,
            directory,
        }
    }

    fn run_documented_command(&self, line: &str) -> CommandOutput {
        (self.hub.build_pennant_command())
            .current_dir(&self.directory)
            .args(parse_documented_arguments("pull-mode", line))
            .run_to_completion()
    }

    /// Runs a line from `token create --print-register-command`, with no credential for the hub.
    fn run_register(&self, line: &str, flags: &[&str]) -> CommandOutput {
        let arguments: Vec<_> = line
            .split_whitespace()
            .skip(1)
            .chain(flags.iter().copied())
            .collect();
        self.member.run_pennant(&arguments)
    }

    fn create_named_token(&self) -> String {
        self.run_documented_command(
            "pennant token create --cluster-name edge --print-register-command",
        )
        .expect_success()
    }

    fn start_agent(&self) -> TestAgent {
        TestAgent::start_process(&self.member, SYSTEM_NAMESPACE, &self.member.format_url())
    }

    fn read_credential(&self) -> AgentCredential {
        let secret = self
            .member
            .get_object("Secret", SYSTEM_NAMESPACE, AGENT_NAME);
        AgentCredential::from_secret(&secret.unwrap()).unwrap()
    }

    fn apply_config_map(&self, name: &str, value: &str) {
        let metadata = json!({"namespace": NAMESPACE, "name": name});
        self.hub.apply_objects(
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"value": value}}),
        );
    }

    #[track_caller]
    fn wait_for_value(&self, name: &str, value: &str) -> Value {
        (self.member).wait_for_object("ConfigMap", NAMESPACE, name, |object| {
            object["data"]["value"] == value
        })
    }

    #[track_caller]
    fn assert_propagation(&self, value: &str) {
        self.apply_config_map("probe", value);
        self.wait_for_value("probe", value);
    }
}

fn send_agent_request(credential: &AgentCredential, path: &str) -> Result<String, client::Error> {
    let response = block_on(async {
        build_agent_client(credential)
            .unwrap()
            .send_request(ApiRequest::get(path))
            .await
    })?;
    Ok(String::from_utf8(response.into()).unwrap())
}

#[track_caller]
fn assert_revoked(credential: &AgentCredential) {
    wait_until("the certificate is revoked", || {
        send_agent_request(credential, STATUS_PATH).is_err_and(|error| error.code() == Some(403))
    });
}

/// Leaves the member unregistered, and returns a line with an unused token.
fn check_rejected_registrations(fixture: &PullFixture) -> String {
    let PullFixture { hub, member, .. } = fixture;
    let create_line = |flags: &[&str]| {
        hub.run_pennant(&[&["token", "create", "--print-register-command"], flags].concat())
            .expect_success()
    };
    let get_word = |line: &str, index| line.split_whitespace().nth(index).unwrap().to_owned();
    let line = fixture
        .run_documented_command("pennant token create --print-register-command")
        .expect_success();
    let (token, ca_hash) = (get_word(&line, 4), get_word(&line, 6));
    let deleted_line = create_line(&[]);
    hub.run_pennant(&["token", "delete", &get_word(&deleted_line, 4)])
        .expect_success();
    let other_line = create_line(&["--cluster-name=other"]);
    let expired_line = create_line(&["--ttl=1ms"]);
    let tokens = fixture
        .run_documented_command("pennant token list")
        .expect_success();
    assert_contains_all(&tokens, &[&token[..6], "other", "(expired)"]);
    assert!(
        !tokens.contains(&token[7..]) && tokens.lines().count() == 4,
        "{tokens}"
    );

    let wrong_hash_line = line.replace(&ca_hash, &format!("sha256:{}", "0".repeat(64)));
    let wrong_secret_line = line.replace(&token[7..], "0123456789abcdef");
    for (line, flags, expected) in [
        (&*wrong_hash_line, &[][..], "the token was not sent"),
        (&wrong_secret_line, &[], "unknown, expired or already used"),
        (&deleted_line, &[], "unknown, expired or already used"),
        (&expired_line, &[], "unknown, expired or already used"),
        (
            other_line.trim_end().trim_end_matches("other"),
            &["edge"],
            "registers only cluster other",
        ),
        (&line, &["--labels=a b=c"], "metadata.labels"),
        (&line, &["--kinds=absent"], "serves no kind"),
        (
            &line,
            &["--kubeconfig", &hub.get_kubeconfig_path()],
            "selects the hub itself",
        ),
        (&line, &["--wait=10ms"], "has no available pod"),
    ] {
        assert_contains_all(
            &fixture.run_register(line, flags).expect_failure(),
            &[expected],
        );
    }
    assert_contains_all(
        &fixture.run_register(&line, &["--dry-run"]).expect_success(),
        &["(dry run)"],
    );
    assert!(hub.list_objects("Cluster", "").is_empty());
    for kind in ["ServiceAccount", "Deployment", "Secret"] {
        assert!(
            member
                .get_object(kind, SYSTEM_NAMESPACE, AGENT_NAME)
                .is_none(),
            "{kind}"
        );
    }
    line
}

/// The agent keeps dialing the first process's address, which then belongs to a standby.
fn check_leader_change(fixture: &PullFixture) {
    let hub = &fixture.hub;
    let port = ReservedPort::new(0).unwrap();
    let successor = BackgroundProcess::spawn_command(
        hub.build_pennant_command()
            .args(["hub", "--gateway-url", &hub.format_gateway_url()])
            .arg(format!("--gateway-listen=127.0.0.1:{}", port.number())),
        &fixture.directory.join("successor.log"),
    );
    wait_until("the successor is a standby", || {
        successor.read_log().contains("waiting for the Lease")
    });
    hub.lock_controller()
        .as_mut()
        .unwrap()
        .send_signal(Signal::TERM);
    wait_until("the successor leads", || {
        successor.read_log().contains("serving the gateway")
    });
    hub.restart_controller_with_flags(&[]);
    fixture.assert_propagation("through the standby");
    assert!(successor.read_log().contains("an agent connected"));
    drop(successor);
    hub.restart_controller();
    fixture.assert_propagation("after the successor");
}

/// The procedure in the manual.
fn check_authority_replacement(fixture: &PullFixture, agent: &TestAgent) {
    let hub = &fixture.hub;
    let old_credential = fixture.read_credential();
    let line = "kubectl delete secret -n pennant-system pennant-gateway-ca";
    let arguments = parse_documented_arguments("pull-mode", line);
    hub.run_kubectl(&Vec::from_iter(arguments.iter().map(String::as_str)))
        .expect_success();
    hub.restart_controller();
    let config_map =
        hub.wait_for_object("ConfigMap", SYSTEM_NAMESPACE, CONFIG_MAP_NAME, |object| {
            object["data"]["ca.crt"] != old_credential.gateway.ca_pem
        });
    wait_until("the agent rejects the new CA", || {
        agent
            .process
            .read_log()
            .contains("invalid peer certificate")
    });
    let old_certificate = AgentCredential {
        gateway: GatewayEndpoint::from_config_map(&config_map).unwrap(),
        ..old_credential
    };
    let error = send_agent_request(&old_certificate, STATUS_PATH).unwrap_err();
    assert!(error.is_unauthorized(), "{error}");
    fixture
        .run_register(&fixture.create_named_token(), &[])
        .expect_success();
    fixture.assert_propagation("with the new CA");
}

#[test]
fn token_registers_only_one_of_concurrent_requests() {
    let hub = TestHub::start_with_gateway(TestServer::start_hub(), &["--leader-elect=false"]);
    let config_map = hub.wait_for_object("ConfigMap", SYSTEM_NAMESPACE, CONFIG_MAP_NAME, |_| true);
    let token = hub.run_pennant(&["token", "create"]).expect_success();
    let (key_pem, certificate_request) = generate_certificate_request(600).unwrap();
    let credential = AgentCredential {
        gateway: GatewayEndpoint::from_config_map(&config_map).unwrap(),
        proxy_url: String::new(),
        cluster_name: String::new(),
        certificate_pem: String::new(),
        key_pem,
        lifetime_seconds: 600,
    };
    let register = async |index: usize| {
        let request = json!({
            "token": token.trim(),
            "clusterName": format!("member{index}"),
            "clusterId": index.to_string(),
            "certificate": certificate_request,
        });
        let client = build_agent_client(&credential).unwrap();
        let result = client
            .send_request(ApiRequest::create(REGISTRATION_PATH, &request))
            .await;
        result.map_or_else(|error| error.code(), |_| Some(200))
    };
    let mut codes = block_on(futures::future::join_all((0..4).map(register)));
    codes.sort_unstable();
    assert_eq!(codes, [200, 401, 401, 401].map(Some));
    assert_eq!(hub.list_objects("Cluster", "").len(), 1);
}

#[test]
fn pull_member_registers_renews_changes_mode_and_is_revoked() {
    let fixture = PullFixture::new();
    let PullFixture { hub, member, .. } = &fixture;
    let line = check_rejected_registrations(&fixture);

    // A restricted agent behind an HTTP proxy, with a certificate that is renewed every 4 s.
    let proxy = ConnectProxy::from_port(hub.get_gateway_port());
    let wrong_proxy_flag = format!(
        "--proxy-url={}",
        proxy.format_url().replace("secret", "hunter2")
    );
    let error = fixture
        .run_register(&line, &[&wrong_proxy_flag, "--discovery-timeout=1ms"])
        .expect_failure();
    assert!(
        error.contains("refused the CONNECT request") && !error.contains("hunter2"),
        "{error}"
    );
    let flags = [
        "--namespaces",
        NAMESPACE,
        "--kinds=cm",
        "--cert-expiration-seconds=12",
        "--proxy-url",
        &proxy.format_url(),
    ];
    assert_contains_all(
        &fixture.run_register(&line, &flags).expect_success(),
        &["cluster edge registered in pull mode, with permissions on configmaps in shop"],
    );
    let first_credential = fixture.read_credential();
    let initial_connection_count = proxy.get_connection_count();
    let agent = fixture.start_agent();
    assert_contains_all(
        &fixture.run_register(&line, &[]).expect_failure(),
        &["already used"],
    );
    fixture.assert_propagation("1");
    assert!(proxy.get_connection_count() > initial_connection_count);
    assert!(hub.list_objects("Secret", CLUSTER_NAMESPACE).is_empty());
    let deployment = member
        .get_object("Deployment", SYSTEM_NAMESPACE, AGENT_NAME)
        .unwrap();
    assert_eq!(
        deployment["spec"]["template"]["spec"]["containers"][0]["image"],
        "registry.example/pennant:1"
    );
    let account_flag = format!("--as=system:serviceaccount:{SYSTEM_NAMESPACE}:{AGENT_NAME}");
    for (kind, namespace) in [
        ("secrets", NAMESPACE),
        ("configmaps", "default"),
        ("secrets", SYSTEM_NAMESPACE),
    ] {
        let answer = member.run_kubectl(&[
            "auth",
            "can-i",
            "list",
            kind,
            "-n",
            namespace,
            &account_flag,
        ]);
        assert_eq!(answer.stdout.trim(), "no", "{kind} in {namespace}");
    }

    // An upload uses a second tunnel, and drift is seen through a watch.
    let large_value = "x".repeat(900_000);
    fixture.apply_config_map("large", &large_value);
    fixture.wait_for_value("large", &large_value);
    assert!(hub.read_log().contains("kind=Bulk"));
    member.delete_object("ConfigMap", NAMESPACE, "probe");
    fixture.wait_for_value("probe", "1");
    wait_until("doctor reports no diagnostics", || {
        let report = hub.run_pennant(&["doctor"]).stdout;
        report
            .contains("errors: 0, warnings: 0")
            .then_some(())
            .ok_or(report)
    });

    wait_until("the first certificate expires", || {
        send_agent_request(&first_credential, STATUS_PATH)
            .is_err_and(|error| error.is_unauthorized())
    });
    let renewed = fixture.read_credential();
    assert!(renewed.key_pem != first_credential.key_pem);
    assert_eq!(
        send_agent_request(&renewed, STATUS_PATH).unwrap(),
        r#"{"connected":true}"#
    );
    // An agent's certificate is not a user's credential.
    let error = send_agent_request(&renewed, "/clusters/edge/api/v1/namespaces/shop/configmaps")
        .unwrap_err();
    assert!(error.is_unauthorized(), "{error}");

    // Only a token that names the Cluster registers it again, which keeps its restrictions.
    let unnamed_line = hub
        .run_pennant(&["token", "create", "--print-register-command"])
        .expect_success();
    assert_contains_all(
        &fixture.run_register(&unnamed_line, &[]).expect_failure(),
        &["Cluster edge exists"],
    );
    assert_contains_all(
        &fixture
            .run_register(&fixture.create_named_token(), &[])
            .expect_success(),
        &["configmaps in shop"],
    );
    fixture.assert_propagation("2");
    check_leader_change(&fixture);
    check_authority_replacement(&fixture, &agent);

    // A change of mode writes none of the member's objects, and revokes the previous credential.
    let pull_credential = fixture.read_credential();
    let write_count = wait_until("the last write is counted", || {
        let count = member.count_resource_writes("configmaps");
        std::thread::sleep(Duration::from_millis(500));
        (member.count_resource_writes("configmaps") == count).then_some(count)
    });
    fixture
        .run_documented_command("pennant join edge --cluster-kubeconfig edge.kubeconfig")
        .expect_success();
    assert_revoked(&pull_credential);
    assert_eq!(member.count_resource_writes("configmaps"), write_count);
    fixture.assert_propagation("push");
    fixture
        .run_register(&fixture.create_named_token(), &[])
        .expect_success();
    assert!(hub.list_objects("Secret", CLUSTER_NAMESPACE).is_empty());
    assert!(
        member
            .get_object("ServiceAccount", CLUSTER_NAMESPACE, "karmada-edge")
            .is_none()
    );
    fixture.assert_propagation("pull");
    assert_stays_true_for(
        Duration::from_secs(1),
        "only the two edits are written",
        || member.count_resource_writes("configmaps") <= write_count + 2,
    );

    // A Cluster that is re-created from the same manifest does not accept the agent again.
    let credential = fixture.read_credential();
    let cluster = hub.get_object("Cluster", "", "edge").unwrap();
    hub.delete_object("Cluster", "", "edge");
    assert_revoked(&credential);
    hub.apply_objects(json!({
        "apiVersion": cluster.api_version(),
        "kind": "Cluster",
        "metadata": {"name": "edge", "annotations": cluster["metadata"]["annotations"]},
        "spec": cluster["spec"],
    }));
    fixture.apply_config_map("probe", "revoked");
    assert_stays_true("the member receives no edit", || {
        member.get_object("ConfigMap", NAMESPACE, "probe").unwrap()["data"]["value"] == "pull"
    });
    assert_contains_all(&agent.process.read_log(), &["the certificate is revoked"]);

    // `unregister` needs no credential for the hub.
    fixture
        .run_register(&fixture.create_named_token(), &[])
        .expect_success();
    let run_unregister = || {
        let line = "pennant unregister edge --cluster-kubeconfig edge.kubeconfig";
        (build_pennant_command().current_dir(&fixture.directory))
            .args(parse_documented_arguments("pull-mode", line))
            .run_to_completion()
    };
    let set_protection = |value: Value| {
        hub.patch_object(
            "Cluster",
            "",
            "edge",
            json!({"metadata": {"labels": {DELETION_PROTECTED: value}}}),
        )
    };
    set_protection("Always".into());
    assert_contains_all(
        &run_unregister().expect_failure(),
        &["protected from deletion"],
    );
    set_protection(Value::Null);
    let dry_run = [
        "unregister",
        "edge",
        "--dry-run",
        "--cluster-kubeconfig",
        &member.get_kubeconfig_path(),
    ];
    for hub_flags in [&[][..], &["--karmada-config", &hub.get_kubeconfig_path()]] {
        let output = build_pennant_command()
            .args(dry_run)
            .args(hub_flags)
            .run_to_completion();
        assert_eq!(
            output.expect_success(),
            "cluster edge unregistered (dry run)\n"
        );
    }
    assert_eq!(
        run_unregister().expect_success(),
        "cluster edge unregistered\n"
    );
    assert!(hub.list_objects("Cluster", "").is_empty());
    assert!(
        member
            .get_object("Secret", SYSTEM_NAMESPACE, AGENT_NAME)
            .is_none()
    );
    assert!(
        member
            .get_object("ClusterRoleBinding", "", "pennant-agent:pennant-system")
            .is_none()
    );
    assert_eq!(member.list_objects("ConfigMap", NAMESPACE).len(), 2);

    // An interrupted `register` has created the ServiceAccount, and no Secret.
    let metadata = json!({"name": AGENT_NAME, "namespace": SYSTEM_NAMESPACE});
    member
        .apply_objects(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
    assert_contains_all(&run_unregister().expect_failure(), &["pass --force"]);
    let arguments = [
        "unregister",
        "edge",
        "--force",
        "--cluster-kubeconfig",
        &member.get_kubeconfig_path(),
    ];
    member.run_pennant(&arguments).expect_success();
    assert!(
        member
            .get_object("ServiceAccount", SYSTEM_NAMESPACE, AGENT_NAME)
            .is_none()
    );
}
