//! Server-side Tables: list responses whose columns the API server selects.

use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::api::object::ObjectExt;
use crate::cli::objects::resource_args::format_qualified_name;
use crate::runtime::client::{
    ApiRequest, Client, Error, ListQuery, ServedResource, parse_response,
};

const TABLE_MEDIA_TYPE: &str = "application/json;as=Table;g=meta.k8s.io;v=v1";

/// The representation to request for a list.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ResponseFormat {
    Table,
    Objects,
}
#[derive(Default)]
pub(crate) struct ServerTable {
    columns: Vec<TableColumn>,
    pub(crate) rows: Vec<TableRow>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TableColumn {
    name: String,
    format: String,
    priority: i64,
}

/// One row. With [`ResponseFormat::Table`], `object` has only metadata; otherwise `cells` is empty.
pub(crate) struct TableRow {
    cells: Vec<Value>,
    pub(crate) object: Value,
}

/// Objects are decoded one by one, so that an undecodable one does not fail its page.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TablePage<'a> {
    metadata: Value,
    column_definitions: Option<Vec<TableColumn>>,
    #[serde(borrow)]
    rows: Option<Vec<RawTableRow<'a>>>,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct RawTableRow<'a> {
    cells: Vec<Value>,
    #[serde(borrow)]
    object: Option<&'a RawValue>,
}

impl ServerTable {
    /// Reads every page of `query`. `timeout` applies to each page.
    pub(crate) async fn fetch_all_pages(
        client: &Client,
        query: &ListQuery,
        format: ResponseFormat,
        timeout: Duration,
    ) -> Result<Self, Error> {
        let ListQuery {
            resource,
            namespace,
            label_selector,
            field_selector,
            ..
        } = query;
        let request = ApiRequest::get(resource.build_collection_path(namespace))
            .with_param("labelSelector", label_selector)
            .with_param("fieldSelector", field_selector);
        let request = match format {
            ResponseFormat::Table => request.with_accept(TABLE_MEDIA_TYPE),
            ResponseFormat::Objects => request,
        };
        let request = request.with_param("limit", "500").with_timeout(timeout);
        let mut table = Self::default();
        let mut continue_token = String::new();
        loop {
            let body = client
                .send_request(request.clone().with_param("continue", &continue_token))
                .await?;
            let page: TablePage<'_> = parse_response(&body)?;
            table.columns = page
                .column_definitions
                .filter(|columns| !columns.is_empty())
                .unwrap_or(table.columns);
            let item_rows = page.items.into_iter().flatten().map(|item| RawTableRow {
                cells: Vec::new(),
                object: Some(item),
            });
            for RawTableRow { cells, object } in page.rows.into_iter().flatten().chain(item_rows) {
                let object = query.decode_object(object.map_or("{}", RawValue::get))?;
                table.rows.push(TableRow { cells, object });
            }
            match page.metadata["continue"].as_str() {
                None | Some("") => return Ok(table),
                Some(token) => token.clone_into(&mut continue_token),
            }
        }
    }
}

/// The columns to print in addition to the server's default columns.
pub(crate) struct TableLayout {
    pub(crate) show_namespace: bool,
    pub(crate) show_cluster: bool,
    /// Whether names are prefixed with their kinds.
    pub(crate) show_kind: bool,
    pub(crate) is_wide: bool,
}

impl TableLayout {
    pub(crate) fn build_header(
        &self,
        resource: &ServedResource,
        table: &ServerTable,
    ) -> Vec<String> {
        let visible = table
            .columns
            .iter()
            .filter(|column| self.is_column_visible(column))
            .map(|column| column.name.to_uppercase());
        self.build_leading_cells(resource, "CLUSTER", "NAMESPACE")
            .chain(visible)
            .collect()
    }

    pub(crate) fn build_cells(
        &self,
        resource: &ServedResource,
        cluster: &str,
        table: &ServerTable,
        row: &TableRow,
    ) -> Vec<String> {
        let text = |(column, cell): (&TableColumn, &Value)| match cell {
            Value::String(name) if self.show_kind && column.format == "name" => {
                format_qualified_name(resource, name)
            }
            Value::String(text) => text.clone(),
            Value::Null => String::new(),
            other => other.to_string(),
        };
        let visible = table
            .columns
            .iter()
            .zip(&row.cells)
            .filter(|(column, _)| self.is_column_visible(column));
        self.build_leading_cells(resource, cluster, row.object.namespace())
            .chain(visible.map(text))
            .collect()
    }

    fn is_column_visible(&self, column: &TableColumn) -> bool {
        self.is_wide || column.priority == 0
    }

    fn build_leading_cells(
        &self,
        resource: &ServedResource,
        cluster: &str,
        namespace: &str,
    ) -> impl Iterator<Item = String> {
        let namespace = (self.show_namespace && resource.namespaced).then(|| namespace.to_owned());
        self.show_cluster
            .then(|| cluster.to_owned())
            .into_iter()
            .chain(namespace)
    }
}
