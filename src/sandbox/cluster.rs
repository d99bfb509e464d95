//! One local control plane: its directory, credentials and command lines.
//!
//! etcd has no authentication, so it listens only on Unix sockets in the directory, which has mode
//! 0700.

use std::fs;
use std::io::Write;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::{KubeConfigOptions, Kubeconfig};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose,
};
use serde_json::json;
use tokio::net::TcpSocket;

use super::executables::{Executable, locate_executable};
use super::{SandboxError, map_file_error};
use crate::runtime::client::Client;

/// etcd requires the `host:port` form for Unix sockets too. A relative path avoids the length limit
/// on socket paths.
const ETCD_SOCKET: &str = "unix://etcd.socket:0";
const PEER_SOCKET: &str = "unix://peer.socket:0";

/// Determines a cluster's controllers and admission plugins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalClusterRole {
    /// Stores resource templates without running or mutating them.
    Hub,
    /// A member with no controllers.
    BareMember,
    /// A member with the controller manager and a simulated node.
    SimulatedMember,
}

/// A reserved loopback port. Until this is dropped, the kernel does not assign the port to another
/// socket, but a server can bind it explicitly.
pub struct ReservedPort {
    number: u16,
    _socket: Option<TcpSocket>,
}

impl ReservedPort {
    /// Reserves the port `number`, or any free port if `number` is 0.
    pub fn new(number: u16) -> Result<Self, SandboxError> {
        let socket = TcpSocket::new_v4().map_err(SandboxError::Port)?;
        socket.set_reuseaddr(true).map_err(SandboxError::Port)?;
        socket
            .bind((Ipv4Addr::LOCALHOST, number).into())
            .map_err(SandboxError::Port)?;
        let number = socket.local_addr().map_err(SandboxError::Port)?.port();
        // Only Linux allows a second socket to bind the same address.
        Ok(Self {
            number,
            _socket: cfg!(target_os = "linux").then_some(socket),
        })
    }

    /// The port's number.
    pub fn number(&self) -> u16 {
        self.number
    }
}

/// The files of one local cluster.
#[derive(Clone, Debug)]
pub struct LocalCluster {
    /// The cluster name, which is also the name of the kubeconfig context.
    pub name: String,
    /// Contains the cluster's files, and is the working directory of its processes.
    pub directory: PathBuf,
    /// Selects the flags of the cluster's processes.
    pub role: LocalClusterRole,
}

impl LocalCluster {
    /// Creates `directory` and the credentials, unless they exist.
    pub fn new(
        name: &str,
        directory: PathBuf,
        role: LocalClusterRole,
    ) -> Result<Self, SandboxError> {
        fs::create_dir_all(&directory).map_err(map_file_error(&directory))?;
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o700))
            .map_err(map_file_error(&directory))?;
        let cluster = Self {
            name: name.to_owned(),
            directory,
            role,
        };
        if !cluster.directory.join("token").exists() {
            cluster.issue_credentials()?;
        }
        Ok(cluster)
    }

    fn issue_credentials(&self) -> Result<(), SandboxError> {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(
            DnType::CommonName,
            format!("pennant {} authority", self.name),
        );
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        // A handshake costs several times as much with rcgen's default, P-384.
        let generate_key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
        let authority = CertifiedIssuer::self_signed(authority, generate_key()?)?;
        let mut serving = CertificateParams::new(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
        serving
            .distinguished_name
            .push(DnType::CommonName, &self.name);
        serving.use_authority_key_identifier_extension = true;
        let serving_key = generate_key()?;
        let account_key = generate_key()?;
        let mut token = [0; 24];
        getrandom::fill(&mut token).map_err(SandboxError::Random)?;
        let token = hex::encode(token);

        self.write_file("ca.crt", &authority.pem())?;
        self.write_file(
            "serving.crt",
            &serving.signed_by(&serving_key, &authority)?.pem(),
        )?;
        self.write_file("serving.key", &serving_key.serialize_pem())?;
        self.write_file("accounts.key", &account_key.serialize_pem())?;
        self.write_file("accounts.pub", &account_key.public_key_pem())?;
        self.write_file(
            "users.csv",
            &format!("{token},admin,admin,system:masters\n"),
        )?;
        // Written last, since its existence indicates that all credentials are complete.
        self.write_file("token", &token)
    }

    /// Writes the file `name` atomically, with mode 0600.
    pub(super) fn write_file(&self, name: &str, text: &str) -> Result<(), SandboxError> {
        let path = self.directory.join(name);
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)
            .map_err(map_file_error(&self.directory))?;
        file.write_all(text.as_bytes())
            .map_err(map_file_error(&path))?;
        file.persist(&path)
            .map_err(|error| map_file_error(&path)(error.error))?;
        Ok(())
    }

    fn read_file(&self, name: &str) -> Result<String, SandboxError> {
        let path = self.directory.join(name);
        fs::read_to_string(&path).map_err(map_file_error(&path))
    }

    /// Reads the administrator's bearer token.
    pub fn read_token(&self) -> Result<String, SandboxError> {
        self.read_file("token")
    }

    /// Reads the PEM certificate of the CA that signed the serving certificate.
    pub fn read_ca_certificate(&self) -> Result<String, SandboxError> {
        self.read_file("ca.crt")
    }

    /// Returns the path of the administrator's kubeconfig.
    pub fn get_kubeconfig_path(&self) -> PathBuf {
        self.directory.join("kubeconfig")
    }

    /// Reserves the cluster's previous port, or a new one if it is in use, and writes the
    /// kubeconfig.
    pub fn reserve_port(&self) -> Result<ReservedPort, SandboxError> {
        let previous_port = self
            .read_file("port")
            .ok()
            .and_then(|number| number.parse().ok());
        let port =
            ReservedPort::new(previous_port.unwrap_or(0)).or_else(|_| ReservedPort::new(0))?;
        let server = json!({
            "server": format!("https://127.0.0.1:{}", port.number),
            "certificate-authority-data": BASE64_STANDARD.encode(self.read_ca_certificate()?),
        });
        let kubeconfig = crate::runtime::client::build_kubeconfig(
            &self.name,
            server,
            &self.read_token()?,
            "default",
        );
        self.write_file("port", &port.number.to_string())?;
        self.write_file("kubeconfig", &format!("{kubeconfig:#}\n"))?;
        Ok(port)
    }

    /// Loads the administrator's kubeconfig.
    pub async fn load_config(&self) -> Result<kube::Config, SandboxError> {
        let map_kubeconfig_error =
            |error| SandboxError::Kubeconfig(self.get_kubeconfig_path(), Box::new(error));
        let kubeconfig =
            Kubeconfig::read_from(self.get_kubeconfig_path()).map_err(map_kubeconfig_error)?;
        let options = KubeConfigOptions::default();
        let mut config = kube::Config::from_custom_kubeconfig(kubeconfig, &options)
            .await
            .map_err(map_kubeconfig_error)?;
        // A proxy from the environment cannot reach the loopback address.
        config.proxy_url = None;
        Ok(config)
    }

    /// Creates a client with administrator credentials.
    pub async fn create_client(&self) -> Result<Client, SandboxError> {
        Client::new(self.load_config().await?)
            .map_err(|error| SandboxError::Kubeconfig(self.get_kubeconfig_path(), Box::new(error)))
    }

    fn build_command(&self, executable: impl AsRef<Path>) -> Command {
        let mut command = Command::new(executable.as_ref());
        command.current_dir(&self.directory);
        command
    }

    /// Builds the etcd command. etcd must not be running, since its sockets are removed.
    pub fn build_etcd_command(&self) -> Result<Command, SandboxError> {
        // etcd does not start if the sockets of a crashed process exist.
        for socket in [ETCD_SOCKET, PEER_SOCKET] {
            let _ = fs::remove_file(self.directory.join(socket.trim_start_matches("unix://")));
        }
        let mut command = self.build_command(locate_executable(Executable::Etcd)?);
        // etcd also reads flags from ETCD_* variables, and exits if a flag is set both ways.
        for (name, _) in
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"ETCD_"))
        {
            command.env_remove(name);
        }
        command
            .args([
                "--data-dir=etcd",
                "--logger=zap",
                "--log-level=warn",
                "--enable-grpc-gateway=false",
            ])
            .args([
                format!("--listen-client-urls={ETCD_SOCKET}"),
                format!("--advertise-client-urls={ETCD_SOCKET}"),
                format!("--listen-peer-urls={PEER_SOCKET}"),
                format!("--initial-advertise-peer-urls={PEER_SOCKET}"),
                format!("--initial-cluster=default={PEER_SOCKET}"),
            ]);
        Ok(command)
    }

    /// Builds the kube-apiserver command.
    pub fn build_api_server_command(&self, port: &ReservedPort) -> Result<Command, SandboxError> {
        let disabled_admission = match self.role {
            // These plugins depend on controllers that a hub lacks, or mutate templates.
            LocalClusterRole::Hub => {
                "ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition,LimitRanger,\
                 Priority,RuntimeClass,DefaultTolerationSeconds,DefaultStorageClass,\
                 DefaultIngressClass,PersistentVolumeClaimResize"
            }
            LocalClusterRole::BareMember => {
                "ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition"
            }
            LocalClusterRole::SimulatedMember => "TaintNodesByCondition",
        };
        let executable = locate_executable(Executable::ApiServer)?;
        let mut command = self.build_command(&executable);
        if self.role == LocalClusterRole::Hub {
            let version = Command::new(&executable)
                .arg("--version")
                .output()
                .map_err(map_file_error(&executable))?;
            command.args(get_mutating_policy_flags(&String::from_utf8_lossy(
                &version.stdout,
            )));
            // Dual-stack, so that the hub accepts Services of either IP family.
            command.arg("--service-cluster-ip-range=10.96.0.0/16,fd00:10:96::/112");
        } else {
            command.arg("--service-cluster-ip-range=10.96.0.0/16");
        }
        command
            .arg(format!("--etcd-servers={ETCD_SOCKET}"))
            .arg(format!("--secure-port={}", port.number))
            .arg(format!("--disable-admission-plugins={disabled_admission}"))
            .args([
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
            ])
            .args([
                "--tls-cert-file=serving.crt",
                "--tls-private-key-file=serving.key",
            ])
            .args([
                "--token-auth-file=users.csv",
                "--anonymous-auth=false",
                "--authorization-mode=RBAC",
            ])
            .args([
                "--service-account-key-file=accounts.pub",
                "--service-account-signing-key-file=accounts.key",
            ])
            .arg("--service-account-issuer=https://kubernetes.default.svc")
            .args(["--allow-privileged", "--profiling=false"]);
        Ok(command)
    }

    /// Builds the kube-controller-manager command. On a hub, only the controllers for deletion,
    /// role aggregation and quota usage are enabled.
    pub fn build_controller_manager_command(&self) -> Result<Command, SandboxError> {
        let mut command = self.build_command(locate_executable(Executable::ControllerManager)?);
        command.args([
            "--kubeconfig=kubeconfig",
            "--leader-elect=false",
            "--secure-port=0",
        ]);
        command.args(["--kube-api-qps=200", "--kube-api-burst=400"]);
        if self.role == LocalClusterRole::Hub {
            command.arg(
                "--controllers=namespace,garbagecollector,ttl-after-finished,\
                 clusterrole-aggregation,resourcequota",
            );
        } else {
            // The simulated node sends no heartbeats, so nodelifecycle would mark it NotReady.
            command.args([
                "--controllers=*,-nodelifecycle",
                "--flex-volume-plugin-dir=volume-plugins",
            ]);
            command.args([
                "--root-ca-file=ca.crt",
                "--service-account-private-key-file=accounts.key",
            ]);
        }
        Ok(command)
    }
}

/// Returns the flags that enable MutatingAdmissionPolicy, for the output of `kube-apiserver
/// --version`. The feature is beta in 1.34 and 1.35, and always enabled from 1.36.
fn get_mutating_policy_flags(version: &str) -> &'static [&'static str] {
    match version.split('.').nth(1) {
        Some("34" | "35") => &[
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ],
        _ => &[],
    }
}
