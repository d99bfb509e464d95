//! Runs the kustomize executable, for kustomizations that cannot be built in process.

use std::io::{self, Read};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use super::directory::read_kustomization;
use super::preflight::{self, SecretPresence};
use crate::api::object::{escape_control_chars, truncate_text};
use crate::manifest::sources::{KustomizeLocator, decode_text};
use crate::manifest::{MAX_FILE_BYTES, ManifestDocument, ManifestError, parse_manifests};

const KUSTOMIZE_LIMITS: ProcessLimits = ProcessLimits {
    timeout: Duration::from_mins(2),
    max_output_bytes: MAX_FILE_BYTES,
};
const MAX_STDERR_BYTES: u64 = 64 << 10;
const MAX_MESSAGE_BYTES: usize = 2000;
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Builds the kustomization in `directory`. `unsupported` locates the field that requires the
/// executable.
pub(crate) fn run_kustomize_build(
    directory: &Path,
    unsupported: &ManifestError,
    locate_kustomize: KustomizeLocator,
) -> Result<Vec<ManifestDocument>, ManifestError> {
    let secret_presence = preflight::check_tree(directory)?;
    let (_, location) = read_kustomization(directory)?;
    let executable = locate_kustomize().map_err(|cause| ManifestError {
        message: format!(
            "{}, which is not on PATH and cannot be installed: {cause}",
            unsupported.message
        ),
        ..unsupported.clone()
    })?;
    let create_error = |message: String| ManifestError::new(directory.display(), 0, message);
    let mut command = Command::new(executable);
    // An absolute path cannot be parsed as a flag or a Git URL. Plugins and Helm are off by
    // default.
    command
        .arg("build")
        .arg(std::path::absolute(directory).map_err(|cause| create_error(cause.to_string()))?);
    command
        .env("GIT_ALLOW_PROTOCOL", "")
        .env_remove("KUSTOMIZE_ENABLE_MANAGEDBY_LABEL");
    let output = run_command_with_limits(&mut command, KUSTOMIZE_LIMITS)
        .map_err(|cause| create_error(format!("kustomize build {cause}")))?;
    if !output.status.success() {
        return Err(create_error(describe_failure(&output, secret_presence)));
    }
    let name = format!("output of kustomize build {}", directory.display());
    let documents = parse_manifests(&name, &decode_text(&name, &output.stdout)?)?;
    Ok(documents
        .into_iter()
        .map(|document| ManifestDocument {
            location: location.clone(),
            ..document
        })
        .collect())
}

fn describe_failure(output: &CapturedOutput, secret_presence: SecretPresence) -> String {
    let cause = match secret_presence {
        SecretPresence::HasSecrets => {
            "stderr is omitted because it may contain Secret data; run kustomize directly to see it"
                .to_owned()
        }
        SecretPresence::NoSecrets => {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let lines: Vec<_> = stderr
                .lines()
                .filter(|line| !line.starts_with("# Warning"))
                .map(str::trim)
                .collect();
            escape_control_chars(&truncate_text(&lines.join(" "), MAX_MESSAGE_BYTES))
        }
    };
    format!("kustomize build failed ({}): {cause}", output.status)
}

#[derive(Clone, Copy)]
struct ProcessLimits {
    timeout: Duration,
    max_output_bytes: u64,
}

#[derive(Debug)]
struct CapturedOutput {
    status: ExitStatus,
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
enum SubprocessError {
    #[error("could not be started: {0}")]
    Io(#[from] io::Error),
    #[error("timed out after {0:?}")]
    Timeout(Duration),
    #[error("output exceeds the size limit of {} MiB", .0 >> 20)]
    OutputTooLarge(u64),
}

fn run_command_with_limits(
    command: &mut Command,
    limits: ProcessLimits,
) -> Result<CapturedOutput, SubprocessError> {
    let deadline = Instant::now() + limits.timeout;
    let (stdout_pipe, stdout_writer) = io::pipe()?;
    let (stderr_pipe, stderr_writer) = io::pipe()?;
    let spawned = command
        .stdin(Stdio::null())
        .stdout(stdout_writer)
        .stderr(stderr_writer)
        .spawn();
    // The readers get EOF only after `command` has dropped its write ends.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = spawned?;
    // Closing the pipe at the limit terminates the child with SIGPIPE.
    let stdout_reader =
        thread::spawn(move || read_prefix(&stdout_pipe, limits.max_output_bytes + 1));
    let stderr_reader = thread::spawn(move || {
        let prefix = read_prefix(&stderr_pipe, MAX_STDERR_BYTES)?;
        io::copy(&mut &stderr_pipe, &mut io::sink()).map(|_| prefix)
    });
    let status = loop {
        if let Some(status) = child
            .try_wait()?
            .filter(|_| stdout_reader.is_finished() && stderr_reader.is_finished())
        {
            break status;
        }
        if Instant::now() >= deadline {
            child.kill()?;
            child.wait()?;
            return Err(SubprocessError::Timeout(limits.timeout));
        }
        thread::sleep(POLL_INTERVAL);
    };
    let [stdout, stderr] = [stdout_reader, stderr_reader].map(|reader| {
        reader
            .join()
            .unwrap_or_else(|_| Err(io::Error::other("a reader thread panicked")))
    });
    let output = CapturedOutput {
        status,
        stdout: stdout?,
        stderr: stderr?,
    };
    if output.stdout.len() as u64 > limits.max_output_bytes {
        return Err(SubprocessError::OutputTooLarge(limits.max_output_bytes));
    }
    Ok(output)
}

fn read_prefix(reader: impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader
        .take(max_bytes)
        .read_to_end(&mut bytes)
        .map(|_| bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subprocess_is_killed_at_timeout_or_output_limit() {
        let limits = ProcessLimits {
            timeout: Duration::from_millis(50),
            max_output_bytes: 1 << 20,
        };
        let error = run_command_with_limits(Command::new("sleep").arg("60"), limits).unwrap_err();
        assert_eq!(error.to_string(), "timed out after 50ms");
        let error = run_command_with_limits(
            &mut Command::new("yes"),
            ProcessLimits {
                timeout: KUSTOMIZE_LIMITS.timeout,
                ..limits
            },
        )
        .unwrap_err();
        assert_eq!(error.to_string(), "output exceeds the size limit of 1 MiB");
    }
}
