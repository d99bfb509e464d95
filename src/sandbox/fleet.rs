//! A local hub and its member clusters, stored in one directory.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::cluster::{LocalCluster, LocalClusterRole, ReservedPort};
use super::daemon::DaemonProcess;
use super::executables::{Executable, locate_executable};
use super::{SandboxError, map_file_error};
use crate::api::gateway::{AGENT_NAME, CONFIG_MAP_NAME};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::{CONFIG_MAP, LEASE};
use crate::runtime::client::{self, ApiRequest, Client, ServedResource, build_object_path};
use crate::runtime::poll::{PollStatus, poll_until};
use crate::runtime::stderr::print_stderr;

/// The maximum number of members. Each uses several hundred MiB of memory.
pub(crate) const MAX_MEMBERS: u8 = 30;
const REGIONS: [&str; 3] = ["eu", "us", "ap"];
const START_TIMEOUT: Duration = Duration::from_mins(5);
const READY_POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Identifies a fleet directory, and serializes the commands that use it.
const LOCK_FILE_NAME: &str = "pennant-fleet.lock";
/// The processes of a cluster, in shutdown order.
const DAEMON_NAMES: [&str; 4] = [
    "pennant",
    "kube-controller-manager",
    "kube-apiserver",
    "etcd",
];

/// The additional process of a pull member.
const AGENT_DAEMON_NAME: &str = "agent";

/// A fleet directory, locked against other commands.
pub(crate) struct LocalFleet {
    directory: PathBuf,
    _lock: File,
}

/// A local cluster whose API server is ready.
pub(crate) struct RunningCluster {
    /// The cluster's name and files.
    pub(crate) cluster: LocalCluster,
    /// A client with administrator credentials.
    pub(crate) client: Client,
}

/// Returns the region of the member at `index`.
pub fn get_region(index: usize) -> &'static str {
    REGIONS[index % REGIONS.len()]
}

impl LocalFleet {
    /// Returns the fleet directory to use without `--dir`.
    pub(crate) fn get_default_directory() -> Result<PathBuf, SandboxError> {
        Ok(dirs::data_local_dir()
            .ok_or(SandboxError::NoHomeDirectory)?
            .join("pennant/fleet"))
    }

    /// Whether `directory` contains a fleet's lock file.
    pub(crate) fn is_fleet_directory(directory: &Path) -> bool {
        directory.join(LOCK_FILE_NAME).exists()
    }

    /// Opens the fleet in `directory`, or creates one if `directory` is missing or empty. Blocks
    /// while another command has the lock.
    pub(crate) fn open_directory(directory: &Path) -> Result<Self, SandboxError> {
        fs::create_dir_all(directory).map_err(map_file_error(directory))?;
        let directory = directory
            .canonicalize()
            .map_err(map_file_error(directory))?;
        if fs::read_dir(&directory)
            .map_err(map_file_error(&directory))?
            .next()
            .is_some()
            && !Self::is_fleet_directory(&directory)
        {
            return Err(SandboxError::DirectoryNotEmpty(directory));
        }
        let path = directory.join(LOCK_FILE_NAME);
        let lock = File::create(&path).map_err(map_file_error(&path))?;
        if lock.try_lock().is_err() {
            print_stderr!(
                "Waiting for another command to release the lock on {}",
                directory.display()
            );
            lock.lock().map_err(map_file_error(&path))?;
        }
        Ok(Self {
            directory,
            _lock: lock,
        })
    }

    fn iter_cluster_names(member_count: u8) -> impl Iterator<Item = String> {
        std::iter::once("hub".to_owned())
            .chain((1..=member_count).map(|number| format!("member{number}")))
    }

    /// Returns the highest member number that has a directory.
    pub(crate) fn count_members(&self) -> u8 {
        (1..=MAX_MEMBERS)
            .rfind(|number| self.directory.join(format!("member{number}")).exists())
            .unwrap_or(0)
    }

    fn iter_cluster_directories(&self) -> impl Iterator<Item = PathBuf> {
        Self::iter_cluster_names(self.count_members())
            .map(|name| self.directory.join(name))
            .filter(|directory| directory.exists())
    }

    /// Starts the processes of the hub and of `member_count` members that are not running yet.
    ///
    /// The hub's API server is restarted once if `needs_restart` returns true for it.
    pub(crate) async fn start_clusters(
        &self,
        member_count: u8,
        needs_restart: impl AsyncFn(&Client) -> Result<bool, client::Error>,
    ) -> Result<(RunningCluster, Vec<RunningCluster>), SandboxError> {
        let create_cluster =
            |name: &str, role| LocalCluster::new(name, self.directory.join(name), role);
        let member_clusters = Self::iter_cluster_names(member_count)
            .skip(1)
            .map(|name| create_cluster(&name, LocalClusterRole::SimulatedMember))
            .collect::<Result<Vec<_>, _>>()?;
        futures::try_join!(
            start_hub(create_cluster("hub", LocalClusterRole::Hub)?, needs_restart),
            futures::future::try_join_all(member_clusters.into_iter().map(start_cluster))
        )
    }

    /// Stops all processes of the fleet. Returns the number that were running.
    pub(crate) fn stop_processes(&self) -> Result<usize, SandboxError> {
        let daemons = self.iter_cluster_directories().flat_map(|directory| {
            let names = std::iter::once(AGENT_DAEMON_NAME).chain(DAEMON_NAMES);
            names.map(move |name| DaemonProcess::new(&directory, name))
        });
        // An error for one process must not prevent stopping the others.
        let results: Vec<_> = daemons
            .map(|daemon| daemon.stop_process().map(usize::from))
            .collect();
        results.into_iter().sum()
    }

    /// Deletes the data and credentials of all clusters, which must be stopped.
    pub(crate) fn delete_cluster_data(&self) -> Result<(), SandboxError> {
        self.iter_cluster_directories().try_for_each(|directory| {
            fs::remove_dir_all(&directory).map_err(map_file_error(&directory))
        })
    }
}

async fn start_hub(
    cluster: LocalCluster,
    needs_restart: impl AsyncFn(&Client) -> Result<bool, client::Error>,
) -> Result<RunningCluster, SandboxError> {
    let running = start_cluster(cluster).await?;
    let should_restart =
        needs_restart(&running.client)
            .await
            .map_err(|source| SandboxError::NotReady {
                directory: running.cluster.directory.clone(),
                source,
            })?;
    if !should_restart {
        return Ok(running);
    }
    DaemonProcess::new(&running.cluster.directory, "kube-apiserver").stop_process()?;
    start_cluster(running.cluster).await
}

async fn start_cluster(cluster: LocalCluster) -> Result<RunningCluster, SandboxError> {
    let [pennant, controller_manager, api_server, etcd] =
        DAEMON_NAMES.map(|name| DaemonProcess::new(&cluster.directory, name));
    if !etcd.is_running()? {
        etcd.start_process(&cluster.build_etcd_command()?)?;
    }
    let port = if api_server.is_running()? {
        None
    } else {
        Some(cluster.reserve_port()?)
    };
    if let Some(port) = &port {
        // These processes may still be configured with a previous port.
        pennant.stop_process()?;
        DaemonProcess::new(&cluster.directory, AGENT_DAEMON_NAME).stop_process()?;
        controller_manager.stop_process()?;
        api_server.start_process(&cluster.build_api_server_command(port)?)?;
    }
    let running = RunningCluster {
        client: cluster.create_client().await?,
        cluster,
    };
    running
        .wait_for_path("/readyz", &[&etcd, &api_server])
        .await?;

    let cluster = &running.cluster;
    controller_manager.start_process(&cluster.build_controller_manager_command()?)?;
    let mut pennant_command =
        Command::new(std::env::current_exe().map_err(map_file_error("pennant"))?);
    pennant_command
        .arg("--kubeconfig")
        .arg(cluster.get_kubeconfig_path());
    if cluster.role == LocalClusterRole::Hub {
        let gateway_path = build_object_path(CONFIG_MAP, SYSTEM_NAMESPACE, CONFIG_MAP_NAME);
        let gateway_port = (!pennant.is_running()?)
            .then(|| reserve_gateway_port(cluster))
            .transpose()?;
        if let Some(port) = &gateway_port {
            // It can have a previous port.
            let _ = running
                .client
                .send_request(ApiRequest::delete(&gateway_path, None))
                .await;
            // The Lease holder has exited. If this fails, the new controller waits for expiry.
            let _ = running
                .client
                .send_request(ApiRequest::delete(
                    ServedResource::from(LEASE).build_collection_path(SYSTEM_NAMESPACE),
                    None,
                ))
                .await;
            if std::env::var_os("PENNANT_HELM").is_none() {
                pennant_command.env("PENNANT_HELM", locate_executable(Executable::Helm)?);
            }
            let gateway_flag = format!("--gateway-listen=127.0.0.1:{}", port.number());
            pennant.start_process(pennant_command.args(["hub", &gateway_flag]))?;
        }
        running
            .wait_for_path(
                "/apis/cluster.karmada.io/v1alpha1/clusters",
                &[&pennant, &controller_manager],
            )
            .await?;
        // The hub acquires the Lease after it stores its identity and its admission policies.
        running
            .wait_for_path(
                &build_object_path(LEASE, SYSTEM_NAMESPACE, "pennant"),
                &[&pennant, &controller_manager],
            )
            .await?;
        if gateway_port.is_some() {
            running.wait_for_path(&gateway_path, &[&pennant]).await?;
        }
    } else {
        pennant.start_process(pennant_command.arg("simulate-node"))?;
        for path in [
            "/api/v1/nodes/simulated",
            "/api/v1/namespaces/default/serviceaccounts/default",
        ] {
            running
                .wait_for_path(path, &[&pennant, &controller_manager])
                .await?;
        }
    }
    Ok(running)
}

/// Reserves the gateway's previous port, or a new one if it is in use.
fn reserve_gateway_port(hub: &LocalCluster) -> Result<ReservedPort, SandboxError> {
    let path = hub.directory.join("gateway-port");
    let previous_port = fs::read_to_string(&path)
        .ok()
        .and_then(|text| text.parse().ok());
    let port = ReservedPort::new(previous_port.unwrap_or(0)).or_else(|_| ReservedPort::new(0))?;
    fs::write(&path, port.number().to_string()).map_err(map_file_error(&path))?;
    Ok(port)
}

impl RunningCluster {
    /// Starts `pennant agent` with the permissions of its ServiceAccount, unless it is running.
    pub(crate) fn start_agent(&self) -> Result<(), SandboxError> {
        let admin_path = self.cluster.get_kubeconfig_path();
        let text = fs::read(&admin_path).map_err(map_file_error(&admin_path))?;
        let mut kubeconfig: serde_json::Value = serde_json::from_slice(&text)
            .map_err(|error| SandboxError::Kubeconfig(admin_path, Box::new(error)))?;
        kubeconfig["users"][0]["user"]["as"] =
            format!("system:serviceaccount:{SYSTEM_NAMESPACE}:{AGENT_NAME}").into();
        let path = self.cluster.directory.join("agent.kubeconfig");
        self.cluster
            .write_file("agent.kubeconfig", &kubeconfig.to_string())?;
        let mut command = Command::new(std::env::current_exe().map_err(map_file_error("pennant"))?);
        command.arg("--kubeconfig").arg(path).arg("agent");
        DaemonProcess::new(&self.cluster.directory, AGENT_DAEMON_NAME).start_process(&command)
    }

    /// Returns whether the agent was running.
    pub(crate) fn stop_agent(&self) -> Result<bool, SandboxError> {
        DaemonProcess::new(&self.cluster.directory, AGENT_DAEMON_NAME).stop_process()
    }

    /// Waits until a GET of `path` succeeds. Fails if one of `daemons` exits.
    async fn wait_for_path(
        &self,
        path: &str,
        daemons: &[&DaemonProcess],
    ) -> Result<(), SandboxError> {
        let check_path = async || {
            let Err(error) = self.client.send_request(ApiRequest::get(path)).await else {
                return Ok::<_, SandboxError>(PollStatus::Ready(()));
            };
            for daemon in daemons {
                daemon.check_running()?;
            }
            Ok(PollStatus::Pending(error))
        };
        match poll_until(START_TIMEOUT, |_| READY_POLL_INTERVAL, check_path).await? {
            PollStatus::Ready(()) => Ok(()),
            PollStatus::Pending(source) => Err(SandboxError::NotReady {
                directory: self.cluster.directory.clone(),
                source,
            }),
        }
    }
}
