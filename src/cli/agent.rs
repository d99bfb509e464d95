//! `pennant agent`.

use anyhow::Context;

use super::connection::{ConnectionArgs, load_kube_config};
use super::hub::{LogArgs, configure_allocator, listen_for_shutdown};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::controller::agent;
use crate::runtime::client::Client;

#[derive(clap::Args)]
pub(crate) struct AgentArgs {
    #[command(flatten)]
    log: LogArgs,
}

pub(crate) async fn run_agent(
    args: AgentArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    configure_allocator();
    args.log.install_subscriber()?;
    let shutdown_signal = listen_for_shutdown()?;
    let config = load_kube_config(
        connection_args.kubeconfig.as_deref(),
        connection_args.context.as_deref(),
    )
    .await?;
    let member =
        Client::new(config).context("cannot create a client from the member's kubeconfig")?;
    let namespace = connection_args
        .namespace
        .as_deref()
        .unwrap_or(SYSTEM_NAMESPACE);
    tokio::select! {
        never = agent::run_agent(member, namespace) => match never {},
        () = shutdown_signal => Ok(()),
    }
}
