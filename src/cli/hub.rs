//! `pennant hub`.

use std::io::IsTerminal;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use super::connection::{ConnectionArgs, load_kube_config};
use crate::controller::{hub, webhook};
use crate::runtime::client::Client;

#[derive(clap::Args)]
pub(crate) struct HubArgs {
    #[command(flatten)]
    config: hub::HubConfig,
    #[command(flatten)]
    webhook: webhook::WebhookConfig,
    #[command(flatten)]
    log: LogArgs,
}

#[derive(clap::Args)]
pub(super) struct LogArgs {
    /// The log filter, such as "debug" or "warn,pennant::controller::member=debug"
    #[arg(
        long,
        env = "PENNANT_LOG",
        default_value = "info",
        value_name = "FILTER"
    )]
    log_level: String,
    /// The log format
    #[arg(long, value_enum, default_value_t, value_name = "FORMAT")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

impl LogArgs {
    pub(super) fn install_subscriber(&self) -> anyhow::Result<()> {
        let filter = EnvFilter::try_new(&self.log_level)
            .map_err(|error| anyhow::anyhow!("--log-level: {error}"))?;
        let subscriber = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_writer(std::io::stderr)
            .with_target(false);
        match self.log_format {
            LogFormat::Text => subscriber.with_ansi(std::io::stderr().is_terminal()).init(),
            LogFormat::Json => subscriber.json().flatten_event(true).init(),
        }
        Ok(())
    }
}

/// The future completes on SIGINT or SIGTERM.
pub(super) fn listen_for_shutdown() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

/// Trades a little CPU time for a lower peak of resident memory.
pub(super) fn configure_allocator() {
    // Rendering a large object frees several copies of it, which would stay resident for seconds.
    const IMMEDIATE_PURGE_KIB: std::ffi::c_long = 768;
    mimalloc::option_set(
        mimalloc::sys::mi_option_arena_purge_immediate_size,
        IMMEDIATE_PURGE_KIB,
    );
    // Tasks move between threads, so any thread must be able to reuse a page that was full.
    mimalloc::option_set(mimalloc::sys::mi_option_page_full_retain, 0);
}

pub(crate) async fn run_hub(args: HubArgs, connection_args: &ConnectionArgs) -> anyhow::Result<()> {
    configure_allocator();
    args.log.install_subscriber()?;
    // A few members' connections can exceed the common soft limit of 1,024 file descriptors.
    let file_limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: file_limit.maximum,
            ..file_limit
        },
    ) {
        tracing::warn!(%error, "cannot raise RLIMIT_NOFILE to the hard limit");
    }
    let shutdown_signal = listen_for_shutdown()?;
    let kube_config = load_kube_config(
        connection_args.kubeconfig.as_deref(),
        connection_args.context.as_deref(),
    )
    .await?;
    let client = Client::new(kube_config.clone())
        .context("cannot create a client from the hub's kubeconfig")?;
    tokio::select! {
        Err(error) = webhook::run_webhook(client.clone(), args.webhook) => Err(error.into()),
        result = hub::run_hub(client, kube_config, args.config, shutdown_signal) => Ok(result?),
    }
}
