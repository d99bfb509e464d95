//! `pennant replica-group`.

use std::io::IsTerminal;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use super::connection::ConnectionArgs;
use crate::controller::database::{OperatorConfig, run_group_controller};
use crate::runtime::duration::parse_duration;

#[derive(clap::Args)]
pub(crate) struct ReplicaGroupArgs {
    /// The name of the group's StatefulSet, on the member that --kubeconfig selects
    stateful_set: String,
    /// Interval between role probes in steady state
    #[arg(long, default_value = "3s", value_name = "DURATION", value_parser = parse_duration)]
    role_probe_period: std::time::Duration,
    /// The log filter, such as "debug"
    #[arg(
        long,
        env = "PENNANT_LOG",
        default_value = "info",
        value_name = "FILTER"
    )]
    log_level: String,
}

pub(crate) async fn run_replica_group(
    args: ReplicaGroupArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let namespace = connection_args
        .namespace
        .as_deref()
        .context("--namespace is required: the namespace of the StatefulSet")?;
    let filter = EnvFilter::try_new(&args.log_level)
        .map_err(|error| anyhow::anyhow!("--log-level: {error}"))?;
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let shutdown = async {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    };
    let client = connection_args.build_client().await?;
    let config = OperatorConfig {
        role_probe_period: args.role_probe_period,
    };
    run_group_controller(client, namespace, &args.stateful_set, config, shutdown).await;
    Ok(())
}
