//! `pennant ui`: serves the fleet's pages on loopback, with the caller's kubeconfig.
//!
//! A page is a template and a function of a [`reader::PageReader`], which records the watches that
//! the function reads. A change in one of them renders the page again, as a server-sent event.

mod cache;
mod error;
mod pages;
mod reader;
mod route;
mod security;
mod server;
mod templates;
mod yaml_view;

use std::net::Ipv4Addr;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, ensure};
use tokio::net::TcpListener;

pub(super) use self::templates::format_diff_html;
use super::connection::ConnectionArgs;
use super::{clients, write_stdout};
use crate::api;
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
pub(crate) struct UiArgs {
    /// The port on 127.0.0.1 [default: any free port]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Do not open a browser
    #[arg(long)]
    no_open: bool,
}

pub(crate) fn run_ui(args: UiArgs, connection_args: &ConnectionArgs) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(serve_ui(args, connection_args));
    runtime.shutdown_background();
    result
}

async fn serve_ui(args: UiArgs, connection_args: &ConnectionArgs) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let discovery = clients::discover_hub_resources(&hub).await?;
    ensure!(
        discovery
            .find_preferred(&api::CLUSTER.to_group_kind())
            .is_some(),
        clients::NOT_A_HUB
    );
    let requested_port = args.port.unwrap_or(0);
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, requested_port))
        .await
        .with_context(|| format!("cannot listen on 127.0.0.1:{requested_port}"))?;
    let guard = Arc::new(security::RequestGuard::new(listener.local_addr()?.port())?);
    let url = guard.format_sign_in_url();
    write_stdout(format!("{url}\n"))?;
    print_stderr!(
        "Serving the hub at {} with your permissions. Press Ctrl-C to stop.",
        hub.address()
    );
    if !args.no_open {
        tokio::spawn(open_browser(url));
    }
    let cache = Arc::new(cache::FleetCache::new(
        hub,
        discovery,
        connection_args.namespace.clone(),
    ));
    tokio::spawn(cache.clone().evict_idle_entries());
    server::prefetch_pages(&cache);
    Ok(axum::serve(listener, server::build_router(cache, guard)).await?)
}

async fn open_browser(url: String) {
    let default_program = if cfg!(target_os = "macos") {
        "open"
    } else {
        "xdg-open"
    };
    let program = std::env::var_os("BROWSER")
        .filter(|program| !program.is_empty())
        .unwrap_or_else(|| default_program.into());
    let status = tokio::process::Command::new(&program)
        .arg(url)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .status()
        .await;
    if !status.is_ok_and(|status| status.success()) {
        print_stderr!(
            "note: {} did not open a browser; open the URL above",
            program.display()
        );
    }
}
