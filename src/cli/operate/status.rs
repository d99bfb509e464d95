//! `pennant status`.

mod unbound;
pub(crate) mod view;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::time::Duration;

use anyhow::ensure;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::unbound::UnboundObjects;
use super::selection::{TemplateSelection, reject_unbound_objects};
use crate::api;
use crate::api::binding::compute_binding_names;
use crate::api::object::{ObjectExt, ObjectKey, escape_control_chars};
use crate::cli::connection::ConnectionArgs;
use crate::cli::objects::lookup::build_name_selector;
use crate::cli::preview::live::{NamespaceScope, narrow_scope_for_tenant};
use crate::cli::{ReportFormat, clients, write_stdout};
use crate::preview::json::to_pretty_json;
use crate::runtime::client;
use crate::runtime::client::{Client, ListQuery, WatcherEvent};

/// The minimum time between two redraws of `--watch`.
const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
/// How often `--watch` lists the objects without a binding, which it does not watch.
const UNBOUND_REFRESH_INTERVAL: Duration = Duration::from_secs(15);
/// Above this number of named objects, all bindings of the namespace are listed.
const MAX_PER_NAME_LISTS: usize = 8;

#[derive(clap::Args)]
pub(crate) struct StatusArgs {
    /// KIND to filter by kind; KIND NAME... or KIND/NAME... for per-cluster status [default: all
    /// objects]
    #[arg(value_name = "OBJECT")]
    objects: Vec<String>,
    /// Update the table on every change
    #[arg(short, long)]
    watch: bool,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: ReportFormat,
}

pub(crate) async fn run_status(
    args: StatusArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let is_json = args.output == ReportFormat::Json;
    ensure!(!(is_json && args.watch), "--watch does not support -o json");
    let hub = connection_args.build_client().await?;
    let mut selection =
        TemplateSelection::from_arguments(&args.objects, connection_args, &hub).await?;
    if selection.namespace.is_empty()
        && let NamespaceScope::Namespaces(_) =
            narrow_scope_for_tenant(&hub, NamespaceScope::All, hub.default_namespace()).await
    {
        hub.default_namespace().clone_into(&mut selection.namespace);
    }
    let mut objects = BTreeMap::new();
    let mut queries = Vec::new();
    for kind in [
        api::RESOURCE_BINDING,
        api::CLUSTER_RESOURCE_BINDING,
        api::CLUSTER,
    ] {
        let query = ListQuery {
            namespace: selection.namespace.clone(),
            ..ListQuery::new(kind)
        };
        let listed = match list_selected_objects(&hub, &query, &selection).await {
            // A tenant may lack permission to list cluster-scoped kinds.
            Err(error)
                if !kind.namespaced
                    && error
                        .downcast_ref()
                        .is_some_and(client::Error::is_forbidden) =>
            {
                continue;
            }
            listed => listed?,
        };
        objects.extend(listed.into_iter().map(|object| (object.to_key(), object)));
        queries.push(query);
    }
    if args.watch {
        return watch_status(&hub, &queries, objects, &selection).await;
    }
    let status_view = view::StatusView::new(objects.values(), &selection);
    if !is_json && !status_view.is_every_named_object_unbound() {
        write_stdout(status_view.format_tables())?;
    }
    let unbound = if selection.named_keys.is_empty() {
        UnboundObjects::read_from_hub(&hub, &selection, &status_view.bindings).await?
    } else {
        UnboundObjects::default()
    };
    write_stdout(if is_json {
        to_pretty_json(&status_view.to_json(unbound.iter_reasons())) + "\n"
    } else {
        unbound.format_report(&selection, &status_view)
    })?;
    reject_unbound_objects(
        &hub,
        selection
            .named_keys
            .iter()
            .filter(|key| !status_view.has_binding(key)),
    )
    .await?;
    ensure!(
        status_view.undecodable_bindings.is_empty(),
        "the status is incomplete: a binding cannot be decoded"
    );
    Ok(())
}

/// Lists `query`. The bindings of a few named templates are requested by name.
async fn list_selected_objects(
    hub: &Client,
    query: &ListQuery,
    selection: &TemplateSelection,
) -> anyhow::Result<Vec<Value>> {
    let is_binding_query = query.resource.kind != api::CLUSTER.kind;
    if !is_binding_query || !(1..=MAX_PER_NAME_LISTS).contains(&selection.named_keys.len()) {
        return clients::list_hub_objects(hub, query).await;
    }
    let templates = (selection.named_keys.iter())
        .filter(|key| key.namespace().is_empty() != query.resource.namespaced);
    let list_by_name = async |name: String| {
        let query = ListQuery {
            field_selector: build_name_selector(&name),
            ..query.clone()
        };
        clients::list_hub_objects(hub, &query).await
    };
    let lists = templates.flat_map(compute_binding_names).map(list_by_name);
    Ok(futures::future::try_join_all(lists).await?.concat())
}

async fn watch_status(
    hub: &Client,
    queries: &[ListQuery],
    mut objects: BTreeMap<ObjectKey, Value>,
    selection: &TemplateSelection,
) -> anyhow::Result<()> {
    let (sender, mut events) = mpsc::channel(4096);
    let watches = queries.iter().map(|query| {
        hub.list_and_watch(
            query,
            |json| query.decode_object(json),
            sender.clone(),
            |event| (query.resource.group_kind(), event),
        )
    });
    let draw_loop = async {
        let mut last_frame = String::new();
        let mut watch_errors = BTreeMap::new();
        let mut batch = Vec::new();
        let mut unbound = UnboundObjects::default();
        let mut refresh_at = Instant::now();
        loop {
            let status_view = view::StatusView::new(objects.values(), selection);
            if refresh_at <= Instant::now() {
                // Read errors are ignored, since the watches already report an unreachable hub.
                if selection.named_keys.is_empty()
                    && watch_errors.is_empty()
                    && let Ok(refreshed) =
                        UnboundObjects::read_from_hub(hub, selection, &status_view.bindings).await
                {
                    unbound = refreshed;
                }
                refresh_at = Instant::now() + UNBOUND_REFRESH_INTERVAL;
            }
            let stale_notice = watch_errors.values().next().map(|error| {
                format!("The status is stale: the watch on the hub failed: {error}\n\n")
            });
            let frame = stale_notice.unwrap_or_default()
                + &status_view.format_tables()
                + &unbound.format_report(selection, &status_view);
            if frame != last_frame {
                draw_frame(&frame)?;
                last_frame = frame;
            }
            tokio::time::sleep(REDRAW_INTERVAL).await;
            let _ =
                tokio::time::timeout_at(refresh_at, events.recv_many(&mut batch, usize::MAX)).await;
            for (kind, event) in batch.drain(..) {
                match event {
                    WatcherEvent::Listed(listed) => {
                        watch_errors.remove(&kind);
                        objects.retain(|key, _| *key.group_kind() != kind);
                        objects.extend(listed.into_iter().map(|object| (object.to_key(), object)));
                    }
                    WatcherEvent::Applied(object) => _ = objects.insert(object.to_key(), object),
                    WatcherEvent::Deleted(object) => _ = objects.remove(&object.to_key()),
                    WatcherEvent::Failed(error) => {
                        _ = watch_errors.insert(kind, escape_control_chars(&error.to_string()))
                    }
                }
            }
        }
    };
    tokio::select! {
        _ = futures::future::join_all(watches) => Ok(()),
        result = draw_loop => match result {
            Err::<(), std::io::Error>(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            other => Ok(other?),
        },
    }
}

/// Replaces the previous frame on a terminal; otherwise appends `frame`.
fn draw_frame(frame: &str) -> std::io::Result<()> {
    let terminal = console::Term::buffered_stdout();
    if terminal.is_term() {
        let (height, width) = terminal.size();
        let max_line_count = usize::from(height).saturating_sub(2);
        let line_count = frame.lines().count();
        terminal.clear_screen()?;
        for line in frame.lines().take(max_line_count) {
            terminal.write_line(&console::truncate_str(line, width.into(), "..."))?;
        }
        if line_count > max_line_count {
            terminal.write_line(&format!(
                "... and {} more lines",
                line_count - max_line_count
            ))?;
        }
    } else {
        terminal.write_line(frame)?;
    }
    terminal.flush()
}
