//! `pennant db credentials` and `pennant db connect`. Both access one member, through the gateway
//! unless the caller can read the hub's credential for it.

use std::io::{IsTerminal, Read, Write};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use futures::SinkExt;
use kube::api::{AttachParams, AttachedProcess, TerminalSize};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use crate::api::object::{ObjectExt, escape_control_chars};
use crate::api::secret::decode_secret_bytes;
use crate::cli::{clients, write_stdout};
use crate::database::replication::build_client_command;
use crate::runtime::client::{Client, build_object_path, wait_for_exit_code};
use crate::{api, controller, database};

#[derive(clap::Args)]
struct DatabaseTargetArgs {
    /// The database name
    database: String,
    /// The member [default: the database's only target cluster]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
}

impl DatabaseTargetArgs {
    /// Returns the selected member's Cluster object and a client for it.
    async fn connect_to_member(&self, hub: &Client) -> anyhow::Result<(serde_json::Value, Client)> {
        let database = super::get_database(hub, &self.database).await?;
        let binding = hub
            .get_binding(&database.to_key())
            .await
            .with_context(|| format!("cannot read the binding of database {}", self.database))?;
        let target_clusters = binding
            .as_ref()
            .map(|binding| binding.spec.list_target_clusters())
            .unwrap_or_default();
        let cluster = match &self.cluster {
            None if target_clusters.len() > 1 => {
                super::topology::find_primary_cluster(hub, &self.database).await?
            }
            cluster => cluster.clone(),
        };
        let name = match (&cluster, target_clusters.as_slice()) {
            // An orphaned database is still accessible with an explicit `--cluster`.
            (Some(name), _) => name.as_str(),
            (None, [single_cluster]) => single_cluster,
            (None, []) => bail!("database {} is not scheduled to any member", self.database),
            (None, _) => bail!(
                "database {} runs on several members: pass --cluster with one of {}",
                self.database,
                target_clusters.join(", ")
            ),
        };
        let cluster = clients::select_clusters(hub, &[name.to_owned()])
            .await?
            .remove(0);
        let client = clients::connect_to_member(hub, &cluster)
            .await
            .with_context(|| format!("cannot connect to member {name}"))?;
        Ok((cluster, client))
    }
}

#[derive(clap::Args)]
pub(crate) struct CredentialsArgs {
    #[command(flatten)]
    target: DatabaseTargetArgs,
    /// Print only the raw value of this Secret key
    #[arg(long)]
    key: Option<String>,
}

impl CredentialsArgs {
    pub(crate) async fn print_credentials(self, hub: &Client) -> anyhow::Result<()> {
        let name = database::render::format_credential_name(&self.target.database);
        let (cluster, member) = self.target.connect_to_member(hub).await?;
        let secret = member
            .get_object(build_object_path(
                api::SECRET,
                hub.default_namespace(),
                &name,
            ))
            .await?;
        let secret = secret.with_context(|| {
            format!(
                "{} has no Secret {name}: see `pennant db status`",
                cluster.name()
            )
        })?;
        let decode_value = |key: &str| {
            decode_secret_bytes(&secret, key)
                .with_context(|| format!("Secret {name} has no key {key:?}"))
        };
        if let Some(key) = &self.key {
            return write_stdout(decode_value(key)?);
        }
        for (key, _) in secret["data"].as_object().into_iter().flatten() {
            write_stdout(
                escape_control_chars(&format!(
                    "{key}: {}",
                    String::from_utf8_lossy(&decode_value(key)?)
                )) + "\n",
            )?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub(crate) struct ConnectArgs {
    #[command(flatten)]
    target: DatabaseTargetArgs,
    /// The component [default: the first with a supported engine]
    #[arg(long, value_name = "NAME")]
    component: Option<String>,
    /// The pod [default: the leader]
    #[arg(long, value_name = "NAME")]
    pod: Option<String>,
    /// Arguments for the database client
    #[arg(last = true)]
    arguments: Vec<String>,
}

impl ConnectArgs {
    pub(crate) async fn run_database_client(self, hub: &Client) -> anyhow::Result<ExitCode> {
        let (cluster, member) = self.target.connect_to_member(hub).await?;
        let namespace = hub.default_namespace();
        clients::check_runs_containers(&cluster)?;
        let mut groups = Vec::new();
        for stateful_set in
            controller::database::list_stateful_sets(&member, namespace, &self.target.database)
                .await?
        {
            groups.extend(controller::database::read_replica_group(&member, stateful_set).await?);
        }
        let cluster_name = cluster.name();
        let database = &self.target.database;
        ensure!(
            !groups.is_empty(),
            "database {database} has no replica group on {cluster_name}: see `pennant db status`"
        );
        groups.retain(|group| {
            self.component
                .as_ref()
                .is_none_or(|name_filter| *name_filter == group.spec.component)
        });
        groups.retain(|group| {
            self.pod.as_ref().is_none_or(|name_filter| {
                group.instances.iter().any(|pod| pod.name() == name_filter)
            })
        });
        ensure!(
            !groups.is_empty(),
            "no pod of database {database} on {cluster_name} matches --component and --pod: see \
             `pennant db status`"
        );
        let supported_group = groups
            .iter()
            .find_map(|group| Some((group, build_client_command(group)?)));
        let (group, mut exec) = supported_group.with_context(|| {
            format!(
                "database {database} has no supported engine: expected PostgreSQL, MySQL, Redis, \
                 MongoDB or etcd"
            )
        })?;
        let pod = group.instances.iter().find(|pod| match &self.pod {
            Some(name_filter) => pod.name() == name_filter,
            None => pod.is_ready && (pod.is_leader() || !group.has_role_probe()),
        });
        let pod = pod.with_context(|| match &self.pod {
            Some(name) => format!(
                "--pod {name:?} is not a pod of StatefulSet {}",
                group.name()
            ),
            None => format!(
                "StatefulSet {} has no ready leader: select a pod with --pod",
                group.name()
            ),
        })?;
        exec.command.extend(self.arguments);

        let is_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        let params = AttachParams::default()
            .stdin(true)
            .stderr(!is_terminal)
            .tty(is_terminal);
        let attached = member
            .attach_command(namespace, pod.name(), &exec, params)
            .await;
        let mut process = attached
            .with_context(|| format!("cannot run the database client in pod {}", pod.name()))?;
        let _raw_mode = is_terminal
            .then(RawModeGuard::enable_raw_mode)
            .transpose()?;
        tokio::spawn(forward_stdin(process.stdin()));
        if is_terminal {
            forward_terminal_size(&mut process)?;
        }
        tokio::try_join!(
            forward_output(process.stdout(), std::io::stdout()),
            forward_output(process.stderr(), std::io::stderr())
        )?;
        Ok(wait_for_exit_code(&mut process).await?.into())
    }
}

async fn forward_output(
    reader: Option<impl AsyncRead + Unpin>,
    mut writer: impl Write,
) -> std::io::Result<()> {
    let Some(mut reader) = reader else {
        return Ok(());
    };
    let mut buffer = vec![0; 16 << 10];
    while let length @ 1.. = reader.read(&mut buffer).await? {
        writer.write_all(&buffer[..length])?;
        writer.flush()?;
    }
    Ok(())
}

/// Reads standard input on its own thread, since a pending Tokio read blocks runtime shutdown.
async fn forward_stdin(writer: Option<impl AsyncWrite + Unpin>) -> Option<()> {
    let mut writer = writer?;
    let (sender, mut receiver) = mpsc::channel(1);
    std::thread::spawn(move || {
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = std::io::stdin().read(&mut buffer)
            && sender.blocking_send(buffer[..length].to_vec()).is_ok()
        {}
    });
    while let Some(bytes) = receiver.recv().await {
        writer.write_all(&bytes).await.ok()?;
    }
    writer.shutdown().await.ok()
}

fn forward_terminal_size(process: &mut AttachedProcess) -> std::io::Result<()> {
    let mut resize_signals = signal(SignalKind::window_change())?;
    let size_sender = process.terminal_size();
    tokio::spawn(async move {
        let mut size_sender = size_sender?;
        loop {
            let size = tcgetwinsize(std::io::stdout()).ok()?;
            size_sender
                .send(TerminalSize {
                    width: size.ws_col,
                    height: size.ws_row,
                })
                .await
                .ok()?;
            if resize_signals.recv().await.is_none() {
                return Some(());
            }
        }
    });
    Ok(())
}

/// Keeps the terminal in raw mode, and restores the original settings on drop.
struct RawModeGuard(Termios);

impl RawModeGuard {
    fn enable_raw_mode() -> std::io::Result<Self> {
        let original = tcgetattr(std::io::stdin())?;
        let mut raw = original.clone();
        raw.make_raw();
        tcsetattr(std::io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(original))
    }
}

impl Drop for RawModeGuard {
    fn drop(&mut self) {
        _ = tcsetattr(std::io::stdin(), OptionalActions::Now, &self.0);
    }
}
