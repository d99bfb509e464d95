//! `pennant get`. Clusters are queried concurrently, so an unreachable one does not block the
//! others.

mod table;
mod watch;

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use futures::future::join_all;
use serde_json::{Value, json};

use self::table::{ResponseFormat, ServerTable, TableLayout, TableRow};
use super::lookup::build_name_selector;
use super::resource_args::ResourceArg;
use super::{ensure_no_errors, resource_args};
use crate::api::decode::get_decode_error;
use crate::api::object::{ObjectExt, ObjectKey, set_metadata_entry};
use crate::cli::clients::{connect_to_member, parse_access_scope, select_clusters};
use crate::cli::connection::ConnectionArgs;
use crate::cli::{format_table, write_stdout};
use crate::manifest::to_yaml;
use crate::preview::json::to_pretty_json;
use crate::runtime::client::{Client, ListQuery};
use crate::runtime::duration::parse_duration;
use crate::runtime::stderr::print_stderr;

/// Annotation on a printed object: the cluster that it was read from.
const SOURCE_CLUSTER_ANNOTATION: &str = "pennant.dev/cluster";
/// The hub's name in output. It is not a valid member name.
const HUB_DISPLAY_NAME: &str = "(hub)";

#[derive(clap::Args)]
pub(crate) struct GetArgs {
    /// KIND[,KIND...] [NAME...], or KIND/NAME...
    #[arg(value_name = "OBJECT", required = true)]
    objects: Vec<String>,
    /// The clusters to query [default: hub, or members with --clusters]
    #[arg(short = 's', long, value_name = "SCOPE")]
    operation_scope: Option<GetScope>,
    /// Query only these members
    #[arg(
        short = 'C',
        long,
        visible_alias = "cluster",
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    clusters: Vec<String>,
    /// List objects in all namespaces
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// A label selector, such as app=web
    #[arg(
        short = 'l',
        long,
        value_name = "SELECTOR",
        default_value = "",
        hide_default_value = true
    )]
    selector: String,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    output: GetOutputFormat,
    /// Watch for changes after listing
    #[arg(short, long)]
    watch: bool,
    /// The timeout of each request to a cluster
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    request_timeout: Duration,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum GetScope {
    #[value(alias = "karmada")]
    Hub,
    Members,
    All,
}

#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum GetOutputFormat {
    Table,
    Wide,
    Name,
    Json,
    Yaml,
}

/// The parsed command, shared by the queries to all clusters.
struct GetRequest {
    args: GetArgs,
    resource_args: Vec<ResourceArg>,
    hub: Client,
    scope: GetScope,
}

/// A cluster to query: a member's Cluster object, or `None` for the hub.
struct SourceCluster(Option<Value>);

impl SourceCluster {
    fn get_name(&self) -> &str {
        self.0.as_ref().map_or(HUB_DISPLAY_NAME, ObjectExt::name)
    }
}

pub(crate) async fn run_get(args: GetArgs, connection_args: &ConnectionArgs) -> anyhow::Result<()> {
    let scope = args.operation_scope.unwrap_or(if args.clusters.is_empty() {
        GetScope::Hub
    } else {
        GetScope::Members
    });
    ensure!(
        scope != GetScope::Hub || args.clusters.is_empty(),
        "--clusters cannot be combined with --operation-scope hub"
    );
    let request = GetRequest {
        resource_args: resource_args::parse_resource_args(&args.objects)?,
        hub: connection_args.build_client().await?,
        scope,
        args,
    };
    let mut sources = Vec::from_iter((scope != GetScope::Members).then_some(SourceCluster(None)));
    if scope != GetScope::Hub {
        sources.extend(
            select_clusters(&request.hub, &request.args.clusters)
                .await?
                .into_iter()
                .map(|cluster| SourceCluster(Some(cluster))),
        );
    }
    if request.args.watch {
        watch::watch_and_print_objects(&request, &sources).await
    } else {
        list_and_print_objects(&request, &sources).await
    }
}

impl GetRequest {
    /// Returns a client for `source`, and its queries, each with an index into `resource_args`.
    async fn build_list_queries(
        &self,
        source: &SourceCluster,
    ) -> anyhow::Result<(Client, Vec<(usize, ListQuery)>)> {
        let client = match &source.0 {
            Some(cluster) => connect_to_member(&self.hub, cluster).await?,
            None => self.hub.clone(),
        };
        let timeout = self.args.request_timeout;
        let discovery = tokio::time::timeout(timeout, client.discover_resources())
            .await
            .map_err(|_| anyhow!("API discovery timed out after {timeout:?}"))??;
        let namespace = if self.args.all_namespaces {
            ""
        } else {
            self.hub.default_namespace()
        };
        let access_scope = source
            .0
            .as_ref()
            .map(parse_access_scope)
            .unwrap_or_default();
        let mut queries = Vec::new();
        for (index, ResourceArg { kind, name }) in self.resource_args.iter().enumerate() {
            let field_selector = name.as_deref().map(build_name_selector).unwrap_or_default();
            for resource in resource_args::resolve_kind(&discovery, kind) {
                let query = ListQuery {
                    namespace: namespace.to_owned(),
                    label_selector: self.args.selector.clone(),
                    field_selector: field_selector.clone(),
                    ..ListQuery::new(resource)
                };
                queries.extend(
                    query
                        .split_by_namespace(&access_scope.namespaces)
                        .into_iter()
                        .map(|query| (index, query)),
                );
            }
        }
        Ok((client, queries))
    }

    fn get_response_format(&self) -> ResponseFormat {
        match self.args.output {
            GetOutputFormat::Table | GetOutputFormat::Wide => ResponseFormat::Table,
            _ => ResponseFormat::Objects,
        }
    }

    async fn fetch_table(&self, client: &Client, query: &ListQuery) -> anyhow::Result<ServerTable> {
        ServerTable::fetch_all_pages(
            client,
            query,
            self.get_response_format(),
            self.args.request_timeout,
        )
        .await
        .with_context(|| format!("cannot list {}", query.resource.plural))
    }

    fn build_layout(&self, kind_count: usize) -> TableLayout {
        TableLayout {
            show_namespace: self.args.all_namespaces,
            show_cluster: self.scope != GetScope::Hub,
            show_kind: kind_count > 1,
            is_wide: self.args.output == GetOutputFormat::Wide,
        }
    }

    /// Removes `managedFields`, as kubectl does, and annotates `object` with its source cluster.
    fn prepare_object_for_output(&self, source: &SourceCluster, mut object: Value) -> Value {
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
        }
        if self.scope != GetScope::Hub {
            set_metadata_entry(
                &mut object,
                "annotations",
                SOURCE_CLUSTER_ANNOTATION,
                source.get_name(),
            );
        }
        object
    }

    /// Warns if `object` is undecodable. Returns false if the output format needs the whole object.
    fn check_object(&self, source: &SourceCluster, query: &ListQuery, object: &Value) -> bool {
        let Some(error) = get_decode_error(object) else {
            return true;
        };
        let kind = query.resource.group_kind();
        let key = ObjectKey::from_group_kind(kind, object.namespace(), object.name());
        print_stderr!("warning: {}: {key}: {error}", source.get_name());
        !matches!(
            self.args.output,
            GetOutputFormat::Json | GetOutputFormat::Yaml
        )
    }

    fn serialize_object(&self, object: &Value) -> String {
        if self.args.output == GetOutputFormat::Json {
            to_pretty_json(object) + "\n"
        } else {
            to_yaml(object)
        }
    }

    fn format_name_line(
        &self,
        source: &SourceCluster,
        query: &ListQuery,
        object: &Value,
    ) -> String {
        let cluster = if self.scope == GetScope::Hub {
            String::new()
        } else {
            format!("{} ", source.get_name())
        };
        crate::api::object::escape_control_chars(
            &(cluster + &resource_args::format_qualified_name(&query.resource, object.name())),
        ) + "\n"
    }
}

struct ClusterResponse<'a> {
    source: &'a SourceCluster,
    argument_index: usize,
    query: ListQuery,
    table: ServerTable,
}

async fn list_and_print_objects(
    request: &GetRequest,
    sources: &[SourceCluster],
) -> anyhow::Result<()> {
    let query_cluster = async |source| {
        let (client, queries) = request.build_list_queries(source).await?;
        let fetch = async |(argument_index, query)| {
            request
                .fetch_table(&client, &query)
                .await
                .map(|table| ClusterResponse {
                    source,
                    argument_index,
                    query,
                    table,
                })
        };
        anyhow::Ok(join_all(queries.into_iter().map(fetch)).await)
    };
    let mut responses = Vec::new();
    let mut errors = Vec::new();
    for (source, results) in sources
        .iter()
        .zip(join_all(sources.iter().map(query_cluster)).await)
    {
        for result in results.unwrap_or_else(|error| vec![Err(error)]) {
            match result {
                Ok(response) => responses.push(response),
                Err(error) => errors.push(format!("{}: {error:#}", source.get_name())),
            }
        }
    }
    if errors.is_empty() && !sources.is_empty() {
        errors.extend(
            request
                .resource_args
                .iter()
                .enumerate()
                .filter_map(|(index, argument)| {
                    describe_missing_resource(argument, index, &responses)
                }),
        );
    }
    let is_empty = responses
        .iter()
        .all(|response| response.table.rows.is_empty());
    let mut omitted_count = 0;
    for ClusterResponse {
        source,
        query,
        table,
        ..
    } in &mut responses
    {
        let is_omitted = |row: &mut TableRow| !request.check_object(source, query, &row.object);
        omitted_count += table.rows.extract_if(.., is_omitted).count();
    }
    if is_empty && errors.is_empty() {
        let hint = if request.scope == GetScope::Hub {
            " on the hub; pass `-s members` to query the members"
        } else {
            ""
        };
        print_stderr!("No resources found{hint}.");
    }
    if !is_empty || errors.is_empty() {
        write_stdout(format_responses(request, responses))?;
    }
    if is_empty && let [message] = errors.as_slice() {
        return Err(anyhow!("{message}"));
    }
    ensure_no_errors(
        &errors,
        "the output is incomplete: at least one cluster could not be queried",
    )?;
    ensure!(
        omitted_count == 0,
        "the output is incomplete: it omits the undecodable objects named above"
    );
    Ok(())
}

/// Returns an error message if no cluster has the kind or object of the argument at `index`.
fn describe_missing_resource(
    ResourceArg { kind, name }: &ResourceArg,
    index: usize,
    responses: &[ClusterResponse<'_>],
) -> Option<String> {
    let mut matching_responses = responses
        .iter()
        .filter(|response| response.argument_index == index)
        .peekable();
    let Some(ClusterResponse { query, .. }) = matching_responses.peek() else {
        return Some(format!("the queried clusters serve no kind {kind:?}"));
    };
    let is_single_namespace = query.resource.namespaced && !query.namespace.is_empty();
    let namespace_suffix = if is_single_namespace {
        format!(" in namespace {}", query.namespace)
    } else {
        String::new()
    };
    let name = name
        .as_ref()
        .filter(|_| matching_responses.all(|response| response.table.rows.is_empty()))?;
    Some(format!("{kind} {name:?} not found{namespace_suffix}"))
}

fn format_responses(request: &GetRequest, responses: Vec<ClusterResponse<'_>>) -> String {
    match request.args.output {
        GetOutputFormat::Table | GetOutputFormat::Wide => format_tables(request, &responses),
        GetOutputFormat::Name => {
            let lines = |ClusterResponse {
                             source,
                             query,
                             table,
                             ..
                         }: &ClusterResponse<'_>|
             -> String {
                table
                    .rows
                    .iter()
                    .map(|row| request.format_name_line(source, query, &row.object))
                    .collect()
            };
            responses.iter().map(lines).collect()
        }
        GetOutputFormat::Json | GetOutputFormat::Yaml => {
            let objects = |response: ClusterResponse<'_>| -> Vec<_> {
                response
                    .table
                    .rows
                    .into_iter()
                    .map(|row| request.prepare_object_for_output(response.source, row.object))
                    .collect()
            };
            let items: Vec<Value> = responses.into_iter().flat_map(objects).collect();
            match (request.resource_args.as_slice(), items.as_slice()) {
                ([ResourceArg { name: Some(_), .. }], [object])
                    if request.scope == GetScope::Hub =>
                {
                    request.serialize_object(object)
                }
                _ => request
                    .serialize_object(&json!({"apiVersion": "v1", "kind": "List", "items": items})),
            }
        }
    }
}

/// Formats one table per kind and column set; columns can differ between Kubernetes versions.
fn format_tables(request: &GetRequest, responses: &[ClusterResponse<'_>]) -> String {
    let kinds: std::collections::HashSet<_> = responses
        .iter()
        .map(|response| response.query.resource.group_kind())
        .collect();
    let layout = request.build_layout(kinds.len());
    let mut tables = indexmap::IndexMap::<_, Vec<_>>::new();
    for ClusterResponse {
        source,
        query,
        table,
        ..
    } in responses
        .iter()
        .filter(|response| !response.table.rows.is_empty())
    {
        let rows = table
            .rows
            .iter()
            .map(|row| layout.build_cells(&query.resource, source.get_name(), table, row));
        tables
            .entry((
                query.resource.group_kind(),
                layout.build_header(&query.resource, table),
            ))
            .or_default()
            .extend(rows);
    }
    let formatted = tables.into_iter().map(|((_, header), rows)| {
        format_table(&Vec::from_iter(header.iter().map(String::as_str)), rows)
    });
    formatted.collect::<Vec<_>>().join("\n")
}
