//! Runs helm in a private directory and an empty environment, with limits on time, memory and
//! output.

use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::api::object::{escape_control_chars, truncate_text};

const MAX_STDERR_BYTES: u64 = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 800;
/// The limit on a file that helm writes, the largest of which is a repository's index.
#[cfg(target_os = "linux")]
const MAX_FILE_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct ProcessLimits {
    pub(super) timeout: Duration,
    pub(super) max_memory_bytes: u64,
    pub(super) max_output_bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum ProcessError {
    #[error("could not be run: {0}")]
    Io(#[from] io::Error),
    #[error("timed out after {0:?}")]
    Timeout(Duration),
    #[error("exceeded the memory limit of {} MiB", .0 >> 20)]
    MemoryLimit(u64),
    #[error("exceeded the output limit of {} MiB", .0 >> 20)]
    OutputLimit(u64),
    #[error("was terminated by a signal")]
    Terminated,
    /// Holds helm's message, which can quote any of its input.
    #[error("failed: {0}")]
    Failed(String),
}

/// Builds a command that finds no kubeconfig, plugin, credential helper or repository of the user.
pub(super) fn build_command(executable: &Path, directory: &Path) -> Command {
    let mut command = Command::new(executable);
    command
        .current_dir(directory)
        .env_clear()
        .env("HOME", directory)
        .env("TMPDIR", directory)
        .env("KUBECONFIG", directory.join("kubeconfig"));
    command
}

/// Runs `command` with `input` on its standard input, and returns its standard output. The process
/// is killed at a limit, or when the future is dropped.
pub(super) async fn run_with_limits(
    mut command: Command,
    input: &[u8],
    limits: ProcessLimits,
) -> Result<Vec<u8>, ProcessError> {
    let mut child = command
        // Makes the garbage collector run before the hard limit is reached.
        .env("GOMEMLIMIT", (limits.max_memory_bytes / 2).to_string())
        // Thread stacks count towards the memory limit.
        .env("GOMAXPROCS", "2")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    // `helm template` reads its values to the end before it evaluates a template, so the limits are
    // in force by then.
    set_resource_limits(&child, limits)?;
    tokio::time::timeout(limits.timeout, collect_output(&mut child, input, limits))
        .await
        .unwrap_or(Err(ProcessError::Timeout(limits.timeout)))
}

#[cfg(target_os = "linux")]
fn set_resource_limits(child: &Child, limits: ProcessLimits) -> io::Result<()> {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    let pid = pid.ok_or_else(|| io::Error::other("the process has no id"))?;
    for (resource, limit) in [
        // Go reserves far more address space than it uses, so `Resource::As` is unusable.
        (Resource::Data, limits.max_memory_bytes),
        // Ends a process whose parent was killed.
        (Resource::Cpu, limits.timeout.as_secs() * 2 + 2),
        (Resource::Fsize, MAX_FILE_BYTES),
        (Resource::Core, 0),
    ] {
        let limit = Some(limit.min(getrlimit(resource).maximum.unwrap_or(u64::MAX)));
        let new_limit = Rlimit {
            current: limit,
            maximum: limit,
        };
        prlimit(Some(pid), resource, new_limit)?;
    }
    Ok(())
}

/// Only Linux can set the limits of another process.
#[cfg(not(target_os = "linux"))]
fn set_resource_limits(_child: &Child, _limits: ProcessLimits) -> io::Result<()> {
    Ok(())
}

async fn read_prefix(reader: impl AsyncRead + Unpin, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(max_bytes).read_to_end(&mut bytes).await?;
    Ok(bytes)
}

async fn collect_output(
    child: &mut Child,
    input: &[u8],
    limits: ProcessLimits,
) -> Result<Vec<u8>, ProcessError> {
    let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (Some(mut stdin), Some(stdout), Some(mut stderr)) = pipes else {
        return Err(io::Error::other("the process has no pipes").into());
    };
    let write_input = async move {
        // A process that exits early reports its own error.
        _ = stdin.write_all(input).await;
        Ok(())
    };
    let read_stdout = async {
        let bytes = read_prefix(stdout, limits.max_output_bytes + 1).await?;
        if bytes.len() as u64 > limits.max_output_bytes {
            return Err(ProcessError::OutputLimit(limits.max_output_bytes));
        }
        Ok(bytes)
    };
    let read_stderr = async {
        let bytes = read_prefix(&mut stderr, MAX_STDERR_BYTES).await?;
        tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await?;
        Ok(bytes)
    };
    let ((), stdout, stderr) = tokio::try_join!(write_input, read_stdout, read_stderr)?;
    let status = child.wait().await?;
    let stderr = String::from_utf8_lossy(&stderr);
    match status.code() {
        Some(0) => Ok(stdout),
        Some(1) => {
            // `helm repo update` prints its cause to standard output, on an indented line.
            let stdout = String::from_utf8_lossy(&stdout);
            let cause = stdout.lines().find(|line| line.starts_with('\t'));
            Err(ProcessError::Failed(format_helm_message(
                cause.unwrap_or(&stderr),
            )))
        }
        _ if is_out_of_memory(&stderr) => Err(ProcessError::MemoryLimit(limits.max_memory_bytes)),
        Some(_) => Err(ProcessError::Failed(format_helm_message(&stderr))),
        None => Err(ProcessError::Terminated),
    }
}

fn is_out_of_memory(stderr: &str) -> bool {
    [
        "out of memory",
        "cannot allocate memory",
        "pthread_create failed",
    ]
    .iter()
    .any(|message| stderr.contains(message))
}

/// Joins the lines of helm's error, without its warnings and its advice on flags.
fn format_helm_message(stderr: &str) -> String {
    let message = stderr
        .split_once("Error: ")
        .map_or(stderr, |(_, message)| message);
    let lines: Vec<_> = message
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with("Use --debug"))
        .collect();
    format_message_text(&lines.join(" "))
}

/// Escapes and truncates a message whose text a chart controls.
pub(super) fn format_message_text(message: &str) -> String {
    truncate_text(&escape_control_chars(message), MAX_MESSAGE_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn process_is_killed_at_the_output_limit() {
        let limits = ProcessLimits {
            timeout: Duration::from_secs(60),
            max_memory_bytes: 128 << 20,
            max_output_bytes: 1 << 20,
        };
        let error = run_with_limits(Command::new("yes"), &[], limits)
            .await
            .unwrap_err();
        assert_eq!(error.to_string(), "exceeded the output limit of 1 MiB");
    }
}
