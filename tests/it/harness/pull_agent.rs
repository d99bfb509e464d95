//! Pull members: registration with the real commands, and a `pennant agent` process for each.

use std::process::Command;

use pennant::api::gateway::{AGENT_NAME, CONFIG_MAP_NAME};
use pennant::api::labels::SYSTEM_NAMESPACE;
use pennant::runtime::client::ApiRequest;
use serde_json::json;

use super::process::get_last_lines;
use super::{
    BackgroundProcess, CommandRunner, TestHub, TestServer, build_pennant_command,
    create_temp_directory, generate_unique_name,
};

/// A `pennant agent` process with a token of its ServiceAccount.
pub struct TestAgent {
    pub process: BackgroundProcess,
}

impl TestAgent {
    /// Starts the agent that is registered in `namespace`. It reaches its API server at `api_url`.
    pub fn start_process(member: &TestServer, namespace: &str, api_url: &str) -> Self {
        let path = member.build_object_path("ServiceAccount", namespace, AGENT_NAME) + "/token";
        let request = ApiRequest::create(path, &json!({"spec": {"expirationSeconds": 86_400}}));
        let response = member.send_request(request).unwrap();
        let kubeconfig = member.write_kubeconfig_for_url(api_url);
        let text = std::fs::read_to_string(&kubeconfig).unwrap().replace(
            &member.cluster.read_token().unwrap(),
            response["status"]["token"].as_str().unwrap(),
        );
        std::fs::write(&kubeconfig, text).unwrap();
        Self {
            process: BackgroundProcess::spawn_command(
                build_pennant_command().args([
                    "agent",
                    "-n",
                    namespace,
                    "--kubeconfig",
                    &kubeconfig,
                ]),
                &create_temp_directory("agent").join("agent.log"),
            ),
        }
    }
}

impl Drop for TestAgent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = get_last_lines(&self.process.read_log(), 20);
            eprintln!("---- last lines of an agent's log ----\n{log}");
        }
    }
}

/// Whether `PENNANT_PULL_MEMBERS` makes [`TestHub::add_member`] register `name` in pull mode. It is
/// a list of names, separated by commas.
pub fn is_forced_pull_member(name: &str) -> bool {
    std::env::var("PENNANT_PULL_MEMBERS")
        .is_ok_and(|names| names.split(',').any(|item| item == name))
}

impl TestHub {
    /// Creates a token for the member's name, and builds the `pennant register` command for it.
    /// `gateway_url` can be a proxy's.
    pub fn build_register_command(&self, member: &TestServer, gateway_url: &str) -> Command {
        self.wait_for_object("ConfigMap", SYSTEM_NAMESPACE, CONFIG_MAP_NAME, |_| true);
        let arguments = [
            "token",
            "create",
            "--print-register-command",
            "--cluster-name",
            member.name(),
        ];
        let line = self.run_pennant(&arguments).expect_success();
        let mut command = member.build_pennant_command();
        command
            .args(["register", gateway_url])
            .args(line.split_whitespace().skip(3));
        command
    }

    /// Like [`Self::add_member`], in pull mode. The hub must have a gateway.
    pub fn add_pull_member(&self, member: &TestServer) {
        self.register_pull_member(member, &member.format_url(), &self.format_gateway_url());
        self.wait_until_ready(member.name());
    }

    /// Registers `member` and starts its agent, which uses these URLs. Does not wait for readiness.
    pub fn register_pull_member(&self, member: &TestServer, api_url: &str, gateway_url: &str) {
        let name = member.name();
        // Other hubs have agents on a shared member.
        let namespace = generate_unique_name("agent");
        self.build_register_command(member, gateway_url)
            .args(["-n", &namespace, "--cluster-region", name])
            .arg(format!("--labels=region={name}"))
            .run_to_completion()
            .expect_success();
        let agent = TestAgent::start_process(member, &namespace, api_url);
        self.agents.lock().unwrap().insert(name.to_owned(), agent);
    }
}
