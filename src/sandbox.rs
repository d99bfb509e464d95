//! Local control planes for `pennant up`, tests and benchmarks.

pub mod cluster;
mod daemon;
pub mod executables;
pub mod fleet;
pub mod node;

use std::io;
use std::path::{Path, PathBuf};

/// An error from installing, starting or stopping a local server.
#[derive(Debug, thiserror::Error)]
pub enum SandboxError {
    /// An I/O operation on `path` failed.
    #[error("cannot access {}", path.display())]
    File {
        /// The file, directory or executable.
        path: PathBuf,
        /// The I/O error.
        source: io::Error,
    },
    /// The cache or data directory cannot be determined.
    #[error("cannot determine the home directory: set HOME")]
    NoHomeDirectory,
    /// The executable is not on PATH, and no package is pinned for this platform.
    #[error("{0} is not on PATH, and automatic installation is supported only on Linux x86-64")]
    UnsupportedPlatform(&'static str),
    /// A package installation failed.
    #[error("cannot install {package}: {cause}")]
    Install {
        /// The package name and version.
        package: String,
        /// The error message.
        cause: String,
    },
    /// Generating a key or a certificate failed.
    #[error("cannot generate a certificate")]
    Certificate(#[from] rcgen::Error),
    /// The system's random number generator failed.
    #[error("cannot generate a token: {0}")]
    Random(getrandom::Error),
    /// Binding a loopback port failed.
    #[error("cannot reserve a loopback port")]
    Port(#[source] io::Error),
    /// The directory for a new fleet contains other files.
    #[error("{} is not empty and is not a local fleet: specify another directory", .0.display())]
    DirectoryNotEmpty(PathBuf),
    /// A process exited unexpectedly.
    #[error("a process exited unexpectedly; last lines of {}:\n{log_tail}", log.display())]
    ProcessExited {
        /// The path of the log file.
        log: PathBuf,
        /// The last lines of the log.
        log_tail: String,
    },
    /// A cluster's processes are running, but it did not become ready.
    #[error("the cluster did not become ready; see the logs in {}", directory.display())]
    NotReady {
        /// The cluster's directory.
        directory: PathBuf,
        /// The error of the last request.
        source: crate::runtime::client::Error,
    },
    /// The process in this PID file did not exit after SIGKILL.
    #[error("timed out stopping the process in the PID file {}", .0.display())]
    StopTimeout(PathBuf),
    /// A generated kubeconfig cannot be loaded.
    #[error("cannot load the kubeconfig {}", .0.display())]
    Kubeconfig(PathBuf, #[source] Box<dyn std::error::Error + Send + Sync>),
}

/// Returns a closure that adds `path` to an I/O error.
fn map_file_error(path: impl AsRef<Path>) -> impl FnOnce(io::Error) -> SandboxError {
    move |source| SandboxError::File {
        path: path.as_ref().to_owned(),
        source,
    }
}
