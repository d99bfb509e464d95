//! Child processes that are killed when this process exits, including on a crash.

use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use pennant::sandbox::executables::{Executable, locate_executable};
use rustix::process::{Pid, Signal, kill_process};

use super::{WAIT_TIMEOUT, generate_unique_name};

/// Two shell processes that clean up when this process exits. The first leads the process group of
/// all child processes and kills the group when its standard input closes. Its exit closes the
/// standard input of the second, which removes `root_directory`.
struct ProcessReaper {
    group_leader: Child,
    _cleanup_shell: Child,
    root_directory: PathBuf,
}

static REAPER: LazyLock<ProcessReaper> = LazyLock::new(|| {
    let root_directory = tempfile::Builder::new()
        .prefix("pennant-test-")
        .tempdir()
        .unwrap()
        .keep();
    let spawn_shell = |script: &str, input: Stdio| {
        // An orphaned process group receives SIGHUP if it contains a stopped process.
        Command::new("sh")
            .args(["-c", &format!("trap '' HUP; read -r _; {script}"), "sh"])
            .arg(&root_directory)
            .process_group(0)
            .stdin(input)
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap()
    };
    let mut group_leader = spawn_shell("kill -s KILL 0", Stdio::piped());
    let cleanup_shell = spawn_shell(
        r#"rm -rf "$1" || { sleep 1; rm -rf "$1"; }"#,
        group_leader.stdout.take().unwrap().into(),
    );
    ProcessReaper {
        group_leader,
        _cleanup_shell: cleanup_shell,
        root_directory,
    }
});

/// Creates an empty directory that is removed when this process exits.
pub fn create_temp_directory(name: &str) -> PathBuf {
    let directory = REAPER.root_directory.join(generate_unique_name(name));
    fs::create_dir(&directory).unwrap();
    directory
}

fn spawn_child(command: &mut Command) -> Child {
    let group_id = REAPER.group_leader.id().try_into().unwrap();
    command
        .process_group(group_id)
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"))
}

/// A child process that is killed when this value is dropped.
pub struct BackgroundProcess {
    child: Child,
    log_path: PathBuf,
}

impl BackgroundProcess {
    /// Spawns `command` with its standard output and standard error appended to `log_path`.
    pub fn spawn_command(command: &mut Command, log_path: &Path) -> Self {
        let file = File::options()
            .create(true)
            .append(true)
            .open(log_path)
            .unwrap();
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file);
        Self {
            child: spawn_child(command),
            log_path: log_path.to_owned(),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Returns the user and system CPU time so far. Linux only.
    pub fn read_cpu_seconds(&self) -> Option<f64> {
        const TICKS_PER_SECOND: f64 = 100.0;
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid())).ok()?;
        let user_and_system = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
        user_and_system
            .map(|ticks| Some(ticks.parse::<f64>().ok()? / TICKS_PER_SECOND))
            .sum()
    }

    /// Returns the number of open file descriptors. Linux only.
    pub fn count_open_files(&self) -> Option<usize> {
        Some(
            fs::read_dir(format!("/proc/{}/fd", self.pid()))
                .ok()?
                .count(),
        )
    }

    /// Returns the output that the process has written so far.
    pub fn read_log(&self) -> String {
        read_text_file(&self.log_path)
    }

    /// Returns the exit status, or `None` while the process is running.
    pub fn poll_exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    #[track_caller]
    pub fn assert_running(&mut self) {
        if let Some(status) = self.poll_exit_status() {
            panic!(
                "the process that logs to {} exited with {status}:\n{}",
                self.log_path.display(),
                get_last_lines(&self.read_log(), 30)
            );
        }
    }

    pub fn send_signal(&mut self, signal: Signal) {
        self.assert_running();
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for BackgroundProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn read_text_file(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

pub fn get_last_lines(text: &str, line_count: usize) -> String {
    text.lines()
        .skip(text.lines().count().saturating_sub(line_count))
        .collect::<Vec<_>>()
        .join("\n")
}

/// The exit code and output of a finished command.
#[derive(Debug)]
pub struct CommandOutput {
    /// The exit code, or -1 if a signal terminated the process.
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Asserts success, and returns standard output.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(
            self.exit_code, 0,
            "the command failed:\n{}{}",
            self.stdout, self.stderr
        );
        self.stdout
    }

    /// Asserts exit code 1, and returns standard error.
    #[track_caller]
    pub fn expect_failure(self) -> String {
        assert_eq!(
            self.exit_code, 1,
            "expected exit code 1:\n{}{}",
            self.stdout, self.stderr
        );
        self.stderr
    }
}

/// Runs a command to completion, with a timeout.
pub trait CommandRunner {
    /// Runs the command with `input` as its standard input.
    fn run_with_input(&mut self, input: impl AsRef<[u8]>) -> CommandOutput;

    fn run_to_completion(&mut self) -> CommandOutput {
        self.run_with_input("")
    }
}

impl CommandRunner for Command {
    fn run_with_input(&mut self, input: impl AsRef<[u8]>) -> CommandOutput {
        let mut stdin_file = tempfile::tempfile().unwrap();
        stdin_file
            .write_all(input.as_ref())
            .and_then(|()| stdin_file.rewind())
            .unwrap();
        let [stdout_file, stderr_file] =
            [(); 2].map(|()| tempfile::NamedTempFile::new_in(&REAPER.root_directory).unwrap());
        let child = spawn_child(
            self.stdin(stdin_file)
                .stdout(stdout_file.reopen().unwrap())
                .stderr(stderr_file.reopen().unwrap()),
        );
        let mut process = BackgroundProcess {
            child,
            log_path: stderr_file.path().to_owned(),
        };
        let start_time = Instant::now();
        loop {
            if let Some(status) = process.poll_exit_status() {
                return CommandOutput {
                    exit_code: status.code().unwrap_or(-1),
                    stdout: read_text_file(stdout_file.path()),
                    stderr: process.read_log(),
                };
            }
            assert!(
                start_time.elapsed() < WAIT_TIMEOUT * 3,
                "{self:?} timed out:\n{}{}",
                read_text_file(stdout_file.path()),
                process.read_log()
            );
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Builds a command that cannot access the user's kubeconfig, caches or local fleet.
fn build_isolated_command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    let missing_kubeconfig = REAPER.root_directory.join("no-kubeconfig");
    let home = REAPER.root_directory.join("home");
    command
        .env("KUBECONFIG", missing_kubeconfig)
        .env("KUBECACHEDIR", &home)
        .env("PENNANT_FLEET_DIR", REAPER.root_directory.join("no-fleet"));
    command
        .envs(["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"].map(|name| (name, &home)));
    for name in [
        "KUBERNETES_SERVICE_HOST",
        "HTTPS_PROXY",
        "https_proxy",
        "HELM_KUBEAPISERVER",
        "HELM_KUBECONTEXT",
    ] {
        command.env_remove(name);
    }
    command
}

static PENNANT_BINARY: LazyLock<Mutex<PathBuf>> =
    LazyLock::new(|| Mutex::new(env!("CARGO_BIN_EXE_pennant").into()));

/// Makes all later commands run `path` instead of the binary of this build.
pub fn set_pennant_binary(path: &Path) {
    *PENNANT_BINARY.lock().unwrap() = path.to_owned();
}

/// Builds a command for the `pennant` binary, without a kubeconfig.
pub fn build_pennant_command() -> Command {
    build_isolated_command(&*PENNANT_BINARY.lock().unwrap())
}

/// Runs `pennant` without a kubeconfig.
pub fn run_pennant(arguments: &[&str]) -> CommandOutput {
    build_pennant_command().args(arguments).run_to_completion()
}

/// Builds a command for the pinned kubectl, kustomize or helm, without a kubeconfig.
pub fn build_tool_command(program: Executable) -> Command {
    build_isolated_command(locate_executable(program).unwrap())
}
