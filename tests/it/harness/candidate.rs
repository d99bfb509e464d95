//! A `pennant hub` process in leader election, observed through its HTTP endpoints.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

use super::{BackgroundProcess, build_pennant_command, create_temp_directory, wait_until};

pub struct LeaderCandidate {
    pub process: BackgroundProcess,
    address: String,
}

impl LeaderCandidate {
    /// Starts `pennant hub` with `kubeconfig` and waits until its caches are synced.
    pub fn start_process(kubeconfig: &str) -> Self {
        let flags = [
            "hub",
            "--metrics-bind-address=127.0.0.1:0",
            "--log-format=json",
            "--kubeconfig",
            kubeconfig,
        ];
        let mut process = BackgroundProcess::spawn_command(
            build_pennant_command().args(flags),
            &create_temp_directory("candidate").join("hub.log"),
        );
        let address = wait_until("the hub serves metrics", || {
            process.assert_running();
            // The last line may be incomplete.
            let log = process.read_log();
            let mut lines = log
                .split_inclusive('\n')
                .filter(|line| line.ends_with('\n'));
            lines.find_map(|line| {
                serde_json::from_str::<Value>(line).unwrap()["address"]
                    .as_str()
                    .map(str::to_owned)
            })
        });
        let candidate = Self { process, address };
        wait_until("the hub is ready", || {
            candidate.fetch_endpoint("/readyz").contains(" 200 ")
        });
        candidate
    }

    /// Returns the HTTP response for `path`, including the status line and headers.
    pub fn fetch_endpoint(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let mut response = String::new();
        stream
            .write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())
            .unwrap();
        stream.read_to_string(&mut response).unwrap();
        response
    }

    pub fn is_leader(&self) -> bool {
        self.fetch_endpoint("/metrics")
            .contains("\npennant_leader 1\n")
    }

    /// Waits until `/metrics` has a line that starts with `prefix`.
    #[track_caller]
    pub fn wait_for_metric(&self, prefix: &str) {
        wait_until(&format!("the hub serves {prefix}"), || {
            self.fetch_endpoint("/metrics")
                .contains(&format!("\n{prefix}"))
        });
    }
}
