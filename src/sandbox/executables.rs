//! Locates the executables of a local fleet, and installs pinned conda-forge builds if missing.

#[cfg(feature = "download")]
mod download;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{SandboxError, map_file_error};
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

/// The environment variable with the URL of a conda-forge mirror.
pub(crate) const MIRROR_VARIABLE: &str = "PENNANT_CONDA_MIRROR";
const DEFAULT_CHANNEL: &str = "conda-forge";

/// An executable that Pennant, its tests or its benchmarks run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Executable {
    /// `etcd`.
    Etcd,
    /// `etcdctl`.
    Etcdctl,
    /// `kube-apiserver`.
    ApiServer,
    /// `kube-controller-manager`.
    ControllerManager,
    /// `kubectl`.
    Kubectl,
    /// `kustomize`.
    Kustomize,
    /// `helm`.
    Helm,
}

/// A pinned linux-64 package of statically linked executables.
#[derive(Clone, Copy)]
struct CondaPackage<'a> {
    name: &'a str,
    version: &'a str,
    build: &'a str,
    #[cfg_attr(
        not(feature = "download"),
        expect(dead_code, reason = "micromamba finds the archive itself")
    )]
    extension: &'a str,
    sha256: &'a str,
    executables: &'a [&'a str],
}

const ETCD_PACKAGE: CondaPackage = CondaPackage {
    name: "etcd",
    version: "3.4.16",
    build: "ha8f183a_0",
    extension: "tar.bz2",
    sha256: "0ecaf7feef2caa0eb0d9f7fb5054c40a54d269167020ec870f8697617361e8a4",
    executables: &["etcd", "etcdctl"],
};
const SERVER_PACKAGE: CondaPackage = CondaPackage {
    name: "kubernetes-server",
    version: "1.34.3",
    build: "h6950dcc_0",
    extension: "conda",
    sha256: "631a0431adb3dde7c9599b4dc0f8b8b2c53d2c7bb3b1dc558f66adef0024c907",
    executables: &["kube-apiserver", "kube-controller-manager"],
};
const KUBECTL_PACKAGE: CondaPackage = CondaPackage {
    name: "kubernetes-client",
    sha256: "1d64241b9bc5bd6513094543b98e19ce80918b9df392cee6e001aebaafadcc8e",
    executables: &["kubectl"],
    ..SERVER_PACKAGE
};
const KUSTOMIZE_PACKAGE: CondaPackage = CondaPackage {
    name: "kustomize",
    version: "5.8.1",
    build: "ha8f183a_0",
    extension: "conda",
    sha256: "be2209a7226f840c39efa6a794706dbabcea5638fa4c31c658b513a95d3c8856",
    executables: &["kustomize"],
};
const HELM_PACKAGE: CondaPackage = CondaPackage {
    name: "kubernetes-helm",
    version: "4.2.0",
    build: "h519d9b9_0",
    extension: "conda",
    sha256: "3ffe57d53a8e727ac8c896efad0c2cd334bda2aa9d79332a0b63beccbbff693b",
    executables: &["helm"],
};

impl Executable {
    fn get_name_and_package(self) -> (&'static str, CondaPackage<'static>) {
        match self {
            Self::Etcd => ("etcd", ETCD_PACKAGE),
            Self::Etcdctl => ("etcdctl", ETCD_PACKAGE),
            Self::ApiServer => ("kube-apiserver", SERVER_PACKAGE),
            Self::ControllerManager => ("kube-controller-manager", SERVER_PACKAGE),
            Self::Kubectl => ("kubectl", KUBECTL_PACKAGE),
            Self::Kustomize => ("kustomize", KUSTOMIZE_PACKAGE),
            Self::Helm => ("helm", HELM_PACKAGE),
        }
    }
}

/// Returns the path of `executable`, after installing it into the user's cache directory if needed.
///
/// A server on PATH is preferred. Tests compare their output with the clients', so for those PATH
/// is searched only on a platform without pinned builds.
pub fn locate_executable(executable: Executable) -> Result<PathBuf, SandboxError> {
    let (name, package) = executable.get_name_and_package();
    let has_pinned_builds = cfg!(all(target_os = "linux", target_arch = "x86_64"));
    let is_server = matches!(
        executable,
        Executable::Etcd | Executable::ApiServer | Executable::ControllerManager
    );
    if (is_server || !has_pinned_builds)
        && let Ok(path) = which::which(name)
    {
        return std::path::absolute(&path).map_err(map_file_error(&path));
    }
    if !has_pinned_builds {
        return Err(SandboxError::UnsupportedPlatform(name));
    }
    let installer = PackageInstaller {
        cache_directory: dirs::cache_dir()
            .ok_or(SandboxError::NoHomeDirectory)?
            .join("pennant/programs"),
        channel: std::env::var(MIRROR_VARIABLE)
            .ok()
            .filter(|url| !url.is_empty())
            .unwrap_or_else(|| DEFAULT_CHANNEL.into()),
        micromamba: which::which("micromamba").ok(),
    };
    Ok(installer.install_package(package)?.join(name))
}

/// Like [`locate_executable`], but always prefers PATH. For clients run on the user's behalf.
pub(crate) fn locate_user_executable(executable: Executable) -> Result<PathBuf, SandboxError> {
    which::which(executable.get_name_and_package().0).or_else(|_| locate_executable(executable))
}

/// Locates or installs kustomize. This is a `KustomizeLocator` for the manifest loader.
pub fn locate_kustomize() -> Result<PathBuf, String> {
    locate_user_executable(Executable::Kustomize).map_err(|error| error.to_string())
}

struct PackageInstaller {
    cache_directory: PathBuf,
    channel: String,
    micromamba: Option<PathBuf>,
}

impl PackageInstaller {
    /// Returns the directory with the package's executables, which is created by an atomic rename.
    fn install_package(&self, package: CondaPackage) -> Result<PathBuf, SandboxError> {
        let package_id = format!("{}-{}", package.name, package.version);
        let directory = self.cache_directory.join(&package_id);
        if directory.exists() {
            return Ok(directory);
        }
        fs::create_dir_all(&self.cache_directory).map_err(map_file_error(&self.cache_directory))?;
        let lock_path = self.cache_directory.join(format!("{package_id}.lock"));
        let lock = File::create(&lock_path)
            .and_then(|lock| lock.lock().map(|()| lock))
            .map_err(map_file_error(&lock_path))?;
        if directory.exists() {
            return Ok(directory);
        }

        let staging_directory = self.cache_directory.join(format!("{package_id}.partial"));
        if staging_directory.exists() {
            fs::remove_dir_all(&staging_directory).map_err(map_file_error(&staging_directory))?;
        }
        let unpack_directory = staging_directory.join("unpacked");
        let output_directory = staging_directory.join("kept");
        fs::create_dir_all(&output_directory).map_err(map_file_error(&output_directory))?;
        print_stderr!(
            "Installing {} {} from {DEFAULT_CHANNEL} into {}",
            package.name,
            package.version,
            self.cache_directory.display()
        );
        self.fetch_package(package, &unpack_directory, &lock)
            .map_err(|cause| SandboxError::Install {
                package: package_id,
                cause,
            })?;
        for executable in package.executables {
            let path = unpack_directory.join("bin").join(executable);
            fs::rename(&path, output_directory.join(executable)).map_err(map_file_error(&path))?;
        }
        fs::rename(&output_directory, &directory).map_err(map_file_error(&directory))?;
        fs::remove_dir_all(&staging_directory).map_err(map_file_error(&staging_directory))?;
        Ok(directory)
    }

    fn fetch_package(
        &self,
        package: CondaPackage,
        destination: &Path,
        lock: &File,
    ) -> Result<(), String> {
        match &self.micromamba {
            Some(micromamba) => self.run_micromamba(micromamba, package, destination, lock),
            #[cfg(feature = "download")]
            None => download::download_package(&self.channel, package, destination),
            #[cfg(not(feature = "download"))]
            None => Err(
                "the `download` feature is disabled: put the executable or micromamba on PATH"
                    .into(),
            ),
        }
    }

    fn run_micromamba(
        &self,
        micromamba: &Path,
        package: CondaPackage,
        destination: &Path,
        lock: &File,
    ) -> Result<(), String> {
        let CondaPackage {
            name,
            version,
            build,
            ..
        } = package;
        let describe_spawn_error = |error| format!("cannot run {}: {error}", micromamba.display());
        let spinner = Progress::start_spinner(&format!("Downloading {name} with micromamba"));
        let output = Command::new(micromamba)
            .args([
                "create",
                "--yes",
                "--quiet",
                "--no-deps",
                "--override-channels",
                "--channel",
                &self.channel,
            ])
            .arg("--prefix")
            .arg(destination)
            .arg(format!("{name}={version}={build}"))
            .env("MAMBA_REGISTER_ENVS", "false")
            // If this process is killed, micromamba keeps the lock until it exits.
            .stdin(lock.try_clone().map_err(describe_spawn_error)?)
            .output();
        drop(spinner);
        let output = output.map_err(describe_spawn_error)?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            return Err(format!(
                "micromamba failed (set {MIRROR_VARIABLE} to use a mirror):\n{}",
                stderr.trim()
            ));
        }
        // micromamba has verified the archive against the checksum in this record.
        let record =
            fs::read(destination.join(format!("conda-meta/{name}-{version}-{build}.json")))
                .unwrap_or_default();
        let record: serde_json::Value = serde_json::from_slice(&record).unwrap_or_default();
        package.verify_checksum(record["sha256"].as_str().unwrap_or("unknown"))
    }
}

impl CondaPackage<'_> {
    fn verify_checksum(&self, sha256: &str) -> Result<(), String> {
        if sha256 == self.sha256 {
            return Ok(());
        }
        Err(format!(
            "SHA-256 mismatch: the archive has {sha256}, expected {}",
            self.sha256
        ))
    }
}
