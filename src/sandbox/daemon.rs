//! Background processes that outlive the command that started them.
//!
//! Each process writes its PID to a file, and has that file open and locked as its standard input
//! until it exits. A PID is trusted only while the file is locked, so a reused PID is never
//! signaled and every process has a PID file.

use std::fs::{self, File, TryLockError};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

use super::{SandboxError, map_file_error};

const STOP_TIMEOUT: Duration = Duration::from_secs(30);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A process of a local cluster, running or not. The fleet's lock serializes access to it.
pub(crate) struct DaemonProcess {
    pid_file: PathBuf,
}

impl DaemonProcess {
    /// Refers to the process with the files `<name>.pid` and `<name>.log` in `directory`.
    pub(crate) fn new(directory: &Path, name: &str) -> Self {
        Self {
            pid_file: directory.join(format!("{name}.pid")),
        }
    }

    pub(crate) fn get_log_path(&self) -> PathBuf {
        self.pid_file.with_extension("log")
    }

    /// Returns the locked PID file, or `None` if a running process has the lock.
    fn try_lock_pid_file(&self) -> Result<Option<File>, SandboxError> {
        let pid_file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(&self.pid_file);
        let pid_file = pid_file.map_err(map_file_error(&self.pid_file))?;
        match pid_file.try_lock() {
            Ok(()) => Ok(Some(pid_file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(map_file_error(&self.pid_file)(error)),
        }
    }

    pub(crate) fn is_running(&self) -> Result<bool, SandboxError> {
        Ok(self.try_lock_pid_file()?.is_none())
    }

    /// Returns an error with the last log lines if the process has exited.
    pub(crate) fn check_running(&self) -> Result<(), SandboxError> {
        if self.is_running()? {
            return Ok(());
        }
        let log = String::from_utf8_lossy(
            &fs::read(self.get_log_path()).map_err(map_file_error(self.get_log_path()))?,
        )
        .into_owned();
        let last_lines: Vec<_> = log
            .lines()
            .skip(log.lines().count().saturating_sub(5))
            .collect();
        Err(SandboxError::ProcessExited {
            log: self.get_log_path(),
            log_tail: last_lines.join("\n"),
        })
    }

    /// Starts `command`, unless the process is already running.
    pub(crate) fn start_process(&self, command: &Command) -> Result<(), SandboxError> {
        let Some(pid_file) = self.try_lock_pid_file()? else {
            return Ok(());
        };
        pid_file
            .set_len(0)
            .map_err(map_file_error(&self.pid_file))?;
        let log = File::create(self.get_log_path()).map_err(map_file_error(self.get_log_path()))?;
        let mut shell = Command::new("sh");
        shell.args(["-c", r#"trap '' HUP; echo $$ >&0 && exec "$@""#, "sh"]);
        shell
            .arg(command.get_program())
            .args(command.get_args())
            .process_group(0);
        shell.current_dir(command.get_current_dir().unwrap_or(Path::new("/")));
        shell.envs(
            command
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        // All servers listen on loopback, which a proxy cannot reach.
        let proxy_variables = ["HTTPS_PROXY", "https_proxy"].map(std::ffi::OsStr::new);
        let removed_variables = command
            .get_envs()
            .filter_map(|(name, value)| value.is_none().then_some(name));
        for name in removed_variables.chain(proxy_variables) {
            shell.env_remove(name);
        }
        shell
            .stdin(pid_file)
            .stdout(
                log.try_clone()
                    .map_err(map_file_error(self.get_log_path()))?,
            )
            .stderr(log);
        shell.spawn().map(drop).map_err(map_file_error("sh"))
    }

    /// Kills the process, and returns whether it was running. SIGKILL is safe: only etcd has state,
    /// and it is on disk.
    pub(crate) fn stop_process(&self) -> Result<bool, SandboxError> {
        let started = Instant::now();
        let mut is_signaled = false;
        while self.is_running()? {
            let content =
                fs::read_to_string(&self.pid_file).map_err(map_file_error(&self.pid_file))?;
            let pid = content
                .strip_suffix('\n')
                .and_then(|pid| pid.parse().ok())
                .filter(|pid| *pid > 1);
            if !is_signaled && let Some(pid) = pid.and_then(Pid::from_raw) {
                is_signaled = kill_process(pid, Signal::KILL).is_ok();
            }
            if started.elapsed() > STOP_TIMEOUT {
                return Err(SandboxError::StopTimeout(self.pid_file.clone()));
            }
            std::thread::sleep(STOP_POLL_INTERVAL);
        }
        Ok(is_signaled)
    }
}
