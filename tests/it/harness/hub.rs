//! A test hub: a new API server and a `pennant hub` process.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::{Mutex, MutexGuard};

use pennant::api::labels::{CLUSTER_NAMESPACE, IDENTITY_SECRET, SYSTEM_NAMESPACE};
use pennant::sandbox::cluster::ReservedPort;
use pennant::sandbox::executables::{Executable, locate_executable};
use serde_json::{Value, json};

use super::process::{get_last_lines, read_text_file};
use super::{
    BackgroundProcess, TestAgent, TestServer, get_shared_members, is_forced_pull_member, wait_until,
};

/// Dereferences to its API server. The controller's log is printed when the test fails.
pub struct TestHub {
    pub server: TestServer,
    controller: Mutex<Option<BackgroundProcess>>,
    gateway_port: Option<ReservedPort>,
    /// By member name.
    pub agents: Mutex<HashMap<String, TestAgent>>,
}

impl TestHub {
    /// Starts a hub and waits until the shared members eu, us and ap are ready.
    pub fn start_with_members() -> Self {
        let hub = Self::start_without_members();
        for member in get_shared_members() {
            hub.register_member(member, &member.format_url());
        }
        for member in get_shared_members() {
            hub.wait_until_ready(member.name());
        }
        hub
    }

    /// Like [`Self::start_with_members`], with ap in pull mode.
    pub fn start_with_pull_member() -> Self {
        let hub = Self::start_with_gateway(TestServer::start_hub(), &["--leader-elect=false"]);
        let [push_members @ .., pull_member] = get_shared_members();
        for member in push_members {
            hub.register_member(member, &member.format_url());
        }
        hub.add_pull_member(pull_member);
        for member in push_members {
            hub.wait_until_ready(member.name());
        }
        hub
    }

    pub fn start_without_members() -> Self {
        Self::start_on_server(TestServer::start_hub(), &["--leader-elect=false"])
    }

    /// Runs `pennant hub` with exactly `flags` and waits until its CRDs are served.
    pub fn start_on_server(server: TestServer, flags: &[&str]) -> Self {
        Self::start_controller(
            server,
            flags,
            std::env::var_os("PENNANT_PULL_MEMBERS").is_some(),
        )
    }

    /// Like [`Self::start_on_server`]. This and every later run of `pennant hub` has a gateway.
    pub fn start_with_gateway(server: TestServer, flags: &[&str]) -> Self {
        Self::start_controller(server, flags, true)
    }

    pub fn get_gateway_port(&self) -> u16 {
        self.gateway_port
            .as_ref()
            .expect("the hub has no gateway")
            .number()
    }

    pub fn format_gateway_url(&self) -> String {
        format!("https://127.0.0.1:{}", self.get_gateway_port())
    }

    fn start_controller(server: TestServer, flags: &[&str], has_gateway: bool) -> Self {
        let hub = Self {
            server,
            gateway_port: has_gateway.then(|| ReservedPort::new(0).unwrap()),
            agents: Mutex::default(),
            controller: Mutex::default(),
        };
        hub.restart_controller_with_flags(flags);
        wait_until("the hub's identity Secret and namespace exist", || {
            hub.lock_controller().as_mut().unwrap().assert_running();
            hub.get_object("Secret", SYSTEM_NAMESPACE, IDENTITY_SECRET)
                .and(hub.get_object("Namespace", "", CLUSTER_NAMESPACE))
        });
        hub.wait_for_resource("Cluster");
        hub
    }

    /// Locks the `pennant hub` process handle, which is `None` while the process is stopped.
    pub fn lock_controller(&self) -> MutexGuard<'_, Option<BackgroundProcess>> {
        self.controller.lock().unwrap()
    }

    /// Terminates `pennant hub` with SIGKILL.
    pub fn kill_controller(&self) {
        *self.lock_controller() = None;
    }

    /// Kills `pennant hub` if it is running and restarts it without waiting for readiness.
    pub fn restart_controller(&self) {
        self.restart_controller_with_flags(&["--leader-elect=false"]);
    }

    /// Like [`Self::restart_controller`], with exactly `flags`.
    pub fn restart_controller_with_flags(&self, flags: &[&str]) {
        self.kill_controller();
        let log_path = self.cluster.directory.join("hub.log");
        let gateway_flag = (self.gateway_port.as_ref())
            .map(|port| format!("--gateway-listen=127.0.0.1:{}", port.number()));
        *self.lock_controller() = Some(BackgroundProcess::spawn_command(
            self.build_pennant_command()
                .env("PENNANT_HELM", locate_executable(Executable::Helm).unwrap())
                .arg("hub")
                .args(flags)
                .args(gateway_flag),
            &log_path,
        ));
    }

    /// Returns the log of all `pennant hub` runs.
    pub fn read_log(&self) -> String {
        read_text_file(&self.cluster.directory.join("hub.log"))
    }

    /// Registers `member` and waits until it is ready. The member's name is also its
    /// `spec.region` and the value of its `region` label.
    pub fn add_member(&self, member: &TestServer) {
        self.add_member_at_url(member, &member.format_url());
    }

    /// Like [`Self::add_member`], with `url` as the API endpoint, such as a proxy's.
    pub fn add_member_at_url(&self, member: &TestServer, url: &str) {
        self.register_member(member, url);
        self.wait_until_ready(member.name());
    }

    /// Like [`Self::add_member_at_url`], without waiting for readiness.
    pub fn register_member(&self, member: &TestServer, url: &str) {
        let name = member.name();
        if is_forced_pull_member(name) {
            return self.register_pull_member(member, url, &self.format_gateway_url());
        }
        let secret = json!({"namespace": CLUSTER_NAMESPACE, "name": name});
        self.apply_objects(json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": secret,
            "stringData": {
                "token": member.cluster.read_token().unwrap(),
                "caBundle": member.cluster.read_ca_certificate().unwrap(),
            },
        }));
        self.apply_objects(json!({
            "apiVersion": "cluster.karmada.io/v1alpha1",
            "kind": "Cluster",
            "metadata": {"name": name, "labels": {"region": name}},
            "spec": {"syncMode": "Push", "apiEndpoint": url, "secretRef": secret, "region": name},
        }));
    }

    /// Waits until the Ready condition of `member` is True.
    #[track_caller]
    pub fn wait_until_ready(&self, member: &str) {
        self.wait_for_ready_status(member, "True");
    }

    /// Waits until the Ready condition of `member` is False.
    #[track_caller]
    pub fn wait_until_not_ready(&self, member: &str) {
        self.wait_for_ready_status(member, "False");
    }

    #[track_caller]
    fn wait_for_ready_status(&self, member: &str, status: &str) {
        let is_expected =
            |condition: &Value| condition["type"] == "Ready" && condition["status"] == status;
        self.wait_for_object("Cluster", "", member, |cluster| {
            cluster["status"]["conditions"]
                .as_array()
                .is_some_and(|conditions| conditions.iter().any(is_expected))
        });
    }
}

impl Deref for TestHub {
    type Target = TestServer;

    fn deref(&self) -> &TestServer {
        &self.server
    }
}

impl Drop for TestHub {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "---- last lines of the hub's log ----\n{}",
                get_last_lines(&self.read_log(), 80)
            );
        }
    }
}
