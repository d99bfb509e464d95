//! `pennant get --watch`: prints an object each time it changes on any selected cluster.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::time::Duration;

use anyhow::{bail, ensure};
use futures::future::try_join_all;
use serde_json::Value;
use tokio::sync::mpsc;

use super::table::{ResponseFormat, TableLayout};
use super::{GetOutputFormat, GetRequest, SourceCluster};
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::runtime::client::{Client, ListQuery, WatcherEvent};
use crate::runtime::stderr::print_stderr;

const RECONNECT_DELAY: Duration = Duration::from_secs(5);

struct WatchPrinter<'a> {
    request: &'a GetRequest,
    /// The last printed header, and the maximum width of each column so far.
    table: RefCell<(Vec<String>, Vec<usize>)>,
    /// Whether a write to standard output failed with a broken pipe.
    is_stdout_closed: Cell<bool>,
}

/// The last printed state of an object.
struct PrintedRow {
    object: Value,
    header: Vec<String>,
    cells: Vec<String>,
}

#[derive(Clone, Copy)]
enum RowState {
    Present,
    Deleted,
}
pub(crate) async fn watch_and_print_objects(
    request: &GetRequest,
    sources: &[SourceCluster],
) -> anyhow::Result<()> {
    let printer = WatchPrinter {
        request,
        table: RefCell::default(),
        is_stdout_closed: Cell::new(false),
    };
    match try_join_all(sources.iter().map(|source| printer.watch_cluster(source))).await {
        Err(_) if printer.is_stdout_closed.get() => Ok(()),
        Err(error) => Err(error),
        Ok(_) => bail!("no selected cluster serves the requested kind"),
    }
}

fn print_retry_warning(source: &SourceCluster, message: &str) {
    print_stderr!("warning: {}: {message}; retrying", source.get_name());
}

impl WatchPrinter<'_> {
    async fn watch_cluster(&self, source: &SourceCluster) -> anyhow::Result<()> {
        let mut has_warned = false;
        let (client, queries) = loop {
            match self.request.build_list_queries(source).await {
                Ok(prepared) => break prepared,
                Err(error) if source.0.is_none() => return Err(error),
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    print_retry_warning(source, &format!("{error:#}"))
                }
                Err(_) => {}
            }
            tokio::time::sleep(RECONNECT_DELAY).await;
        };
        let kinds: HashSet<_> = queries.iter().map(|(_, query)| &query.resource).collect();
        let layout = self.request.build_layout(kinds.len());
        try_join_all(
            queries
                .iter()
                .map(|(_, query)| self.watch_query(source, &client, query, &layout)),
        )
        .await
        .map(drop)
    }

    async fn watch_query(
        &self,
        source: &SourceCluster,
        client: &Client,
        query: &ListQuery,
        layout: &TableLayout,
    ) -> anyhow::Result<()> {
        let is_table = self.request.get_response_format() == ResponseFormat::Table;
        let watch_query = ListQuery {
            metadata_only: is_table,
            ..query.clone()
        };
        let (sender, mut events) = mpsc::channel(256);
        let print_events = async {
            let mut printed_rows = HashMap::<String, PrintedRow>::new();
            let mut has_failed = false;
            while let Some(event) = events.recv().await {
                let (objects, row_query, deleted_rows): (Vec<Value>, _, Vec<PrintedRow>) =
                    match event {
                        WatcherEvent::Listed(objects) => {
                            has_failed = false;
                            let listed_uids: HashSet<_> = objects
                                .iter()
                                .map(|object: &Value| object.get_metadata_field("uid"))
                                .collect();
                            let deleted_rows = printed_rows
                                .extract_if(|uid, _| !listed_uids.contains(uid.as_str()))
                                .map(|(_, previous)| previous)
                                .collect();
                            (objects, query.clone(), deleted_rows)
                        }
                        WatcherEvent::Applied(object) => {
                            let object_query = ListQuery {
                                namespace: object.namespace().to_owned(),
                                field_selector: super::build_name_selector(object.name()),
                                ..query.clone()
                            };
                            (vec![object], object_query, Vec::new())
                        }
                        WatcherEvent::Deleted(object) => (
                            Vec::new(),
                            query.clone(),
                            Vec::from_iter(printed_rows.remove(object.get_metadata_field("uid"))),
                        ),
                        WatcherEvent::Failed(error) => {
                            ensure!(!error.is_bad_request(), "{}: {error}", source.get_name());
                            if !std::mem::replace(&mut has_failed, true) {
                                print_retry_warning(source, &error.to_string());
                            }
                            continue;
                        }
                    };
                for row in &deleted_rows {
                    self.print_row(source, query, row, RowState::Deleted)?;
                }
                let current = if is_table && !objects.is_empty() {
                    self.fetch_rows(source, client, &row_query, layout).await
                } else {
                    objects
                        .into_iter()
                        .map(|object| PrintedRow {
                            object,
                            header: Vec::new(),
                            cells: Vec::new(),
                        })
                        .collect()
                };
                for row in &current {
                    self.update_column_widths(row);
                }
                for row in current {
                    let uid = row.object.get_metadata_field("uid");
                    let resource_version = row.object.get_metadata_field("resourceVersion");
                    if printed_rows.get(uid).is_none_or(|previous| {
                        previous.object.get_metadata_field("resourceVersion") != resource_version
                    }) {
                        self.print_row(source, query, &row, RowState::Present)?;
                        printed_rows.insert(uid.to_owned(), row);
                    }
                }
            }
            Ok(())
        };
        let watch = client.list_and_watch(
            &watch_query,
            |json| watch_query.decode_object(json),
            sender,
            |event| event,
        );
        tokio::select! {
            () = watch => Ok(()),
            result = print_events => result,
        }
    }

    /// Lists `query` as a Table, since watch events contain no cells.
    async fn fetch_rows(
        &self,
        source: &SourceCluster,
        client: &Client,
        query: &ListQuery,
        layout: &TableLayout,
    ) -> Vec<PrintedRow> {
        let fetched = self
            .request
            .fetch_table(client, query)
            .await
            .inspect_err(|error| print_retry_warning(source, &format!("{error:#}")));
        let table = fetched.unwrap_or_default();
        let header = layout.build_header(&query.resource, &table);
        let build_row = |row: &super::table::TableRow| {
            let cells = layout.build_cells(&query.resource, source.get_name(), &table, row);
            PrintedRow {
                object: row.object.clone(),
                header: header.clone(),
                cells: cells
                    .iter()
                    .map(|cell| escape_control_chars(cell))
                    .collect(),
            }
        };
        table.rows.iter().map(build_row).collect()
    }

    fn update_column_widths(&self, row: &PrintedRow) {
        let widths = &mut self.table.borrow_mut().1;
        widths.resize(widths.len().max(row.header.len()), 0);
        for (width, (title, cell)) in widths.iter_mut().zip(row.header.iter().zip(&row.cells)) {
            *width = title.len().max(cell.chars().count()).max(*width);
        }
    }

    fn print_row(
        &self,
        source: &SourceCluster,
        query: &ListQuery,
        row: &PrintedRow,
        state: RowState,
    ) -> anyhow::Result<()> {
        let request = self.request;
        if !request.check_object(source, query, &row.object) {
            return Ok(());
        }
        let serialize = || {
            request.serialize_object(&request.prepare_object_for_output(source, row.object.clone()))
        };
        let text = match request.args.output {
            GetOutputFormat::Table | GetOutputFormat::Wide => {
                let (header, widths) = &mut *self.table.borrow_mut();
                let format_line = |cells: &[String], suffix: &str| {
                    let padded = cells
                        .iter()
                        .zip(widths.iter())
                        .map(|(cell, width)| format!("{:width$}   ", escape_control_chars(cell)));
                    format!("{}\n", (padded.collect::<String>() + suffix).trim_end())
                };
                let title = if *header == row.header {
                    String::new()
                } else {
                    format_line(&row.header, "")
                };
                header.clone_from(&row.header);
                let marker = match state {
                    RowState::Present => "",
                    RowState::Deleted => "(deleted)",
                };
                title + &format_line(&row.cells, marker)
            }
            GetOutputFormat::Name => request.format_name_line(source, query, &row.object),
            GetOutputFormat::Json => serialize(),
            GetOutputFormat::Yaml => format!("---\n{}", serialize()),
        };
        let result = std::io::stdout().write_all(text.as_bytes());
        Ok(result.inspect_err(|error| {
            self.is_stdout_closed
                .set(error.kind() == std::io::ErrorKind::BrokenPipe)
        })?)
    }
}
