//! A local fleet that cannot outlive this process.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use crate::harness::{CommandOutput, CommandRunner, build_pennant_command};

/// A fleet directory. The fleet's processes detach, so a shell stops them when its stdin closes.
pub struct LocalFleetFixture {
    pub directory: PathBuf,
    cleanup_process: Child,
}

impl LocalFleetFixture {
    pub fn new() -> Self {
        let parent = tempfile::Builder::new()
            .prefix("pennant-test-")
            .tempdir()
            .unwrap()
            .keep();
        let mut cleanup_command = Command::new("sh");
        cleanup_command.args([
            "-c",
            r#"read -r _; "$0" down --dir "$1/my fleet" && rm -rf "$1""#,
            env!("CARGO_BIN_EXE_pennant"),
        ]);
        cleanup_command
            .arg(&parent)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Self {
            directory: parent.join("my fleet"),
            cleanup_process: cleanup_command.spawn().unwrap(),
        }
    }

    pub fn get_kubeconfig_path(&self) -> PathBuf {
        self.directory.join("hub/kubeconfig")
    }

    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = build_pennant_command();
        command
            .env("PENNANT_FLEET_DIR", &self.directory)
            .env("KUBECONFIG", self.get_kubeconfig_path());
        command
            .current_dir(env!("CARGO_MANIFEST_DIR"))
            .args(arguments);
        command
    }

    pub fn run_pennant(&self, arguments: &[&str]) -> CommandOutput {
        self.build_command(arguments).run_to_completion()
    }

    pub fn read_file(&self, file: &str) -> String {
        fs::read_to_string(self.directory.join(file))
            .unwrap_or_default()
            .trim()
            .to_owned()
    }

    pub fn read_server_address(&self, cluster: &str) -> String {
        format!("127.0.0.1:{}", self.read_file(&format!("{cluster}/port")))
    }
}

impl Drop for LocalFleetFixture {
    fn drop(&mut self) {
        // `wait` closes the child's standard input.
        self.cleanup_process.wait().unwrap();
    }
}
