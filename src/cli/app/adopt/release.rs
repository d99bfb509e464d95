//! Reads Helm's release records, and hides them from helm after an adoption.

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::api::SECRET;
use crate::api::object::{ObjectExt, as_items};
use crate::api::secret::decode_secret_bytes;
use crate::application::archive::{self, ArchiveFiles};
use crate::application::normalize_objects;
use crate::manifest::parse_manifests;
use crate::runtime::client::{self, ApiRequest, Client, ListQuery};

const MAX_RELEASE_BYTES: usize = 100 << 20;

/// The latest revision of a Helm release on one cluster.
pub(super) struct HelmRelease {
    /// The Secrets of all revisions, the latest last.
    records: Vec<Value>,
    chart: Value,
    /// The values that the user supplied.
    pub(super) values: Value,
    /// The objects, without hooks and without those in `crds/`.
    pub(super) objects: Vec<Value>,
    pub(super) hooks: Vec<Value>,
}

impl HelmRelease {
    /// `None` if the cluster has no such release.
    pub(super) async fn read_from_cluster(
        client: &Client,
        namespace: &str,
        name: &str,
    ) -> anyhow::Result<Option<Self>> {
        let query = ListQuery {
            namespace: namespace.to_owned(),
            label_selector: format!("owner=helm,name={name}"),
            ..ListQuery::new(SECRET)
        };
        let mut records = client
            .list_objects(&query)
            .await
            .context("cannot list Helm's Secrets")?;
        records.sort_by_key(|record| record.get_label("version")?.parse::<u64>().ok());
        let Some(record) = records.last() else {
            return Ok(None);
        };
        let status = record.get_label("status").unwrap_or_default();
        ensure!(
            status == "deployed",
            "the release's status is {status:?}; it must be \"deployed\", so finish or roll back \
             the last helm operation"
        );
        let mut release =
            decode_record(record).with_context(|| format!("cannot decode {}", record.to_key()))?;
        let parse_objects = |entry: &Value| {
            let manifest = entry["manifest"].as_str().unwrap_or_default();
            let documents = parse_manifests("the release's manifest", manifest)?.into_iter();
            let mut objects: Vec<_> = documents.map(|document| document.object).collect();
            normalize_objects(&mut objects, &[], namespace);
            anyhow::Ok(objects)
        };
        let objects = parse_objects(&release)?;
        let hooks = as_items(&release["hooks"]).iter().map(parse_objects);
        Ok(Some(Self {
            hooks: hooks.collect::<anyhow::Result<Vec<_>>>()?.concat(),
            chart: release["chart"].take(),
            values: Some(release["config"].take())
                .filter(Value::is_object)
                .unwrap_or(json!({})),
            objects,
            records,
        }))
    }

    /// Rebuilds the chart's archive from the record, which has no subcharts.
    pub(super) fn pack_chart(&self) -> anyhow::Result<Vec<u8>> {
        let chart = &self.chart;
        ensure!(
            as_items(&chart["metadata"]["dependencies"]).is_empty(),
            "the chart has dependencies, which Helm does not record; pass --chart"
        );
        let decode_content =
            |data: &Value| BASE64_STANDARD.decode(data.as_str().unwrap_or_default());
        let mut files = ArchiveFiles::new();
        let mut add_file = |name: &str, content| files.insert(format!("chart/{name}"), content);
        add_file("Chart.yaml", chart["metadata"].to_string().into());
        if chart["values"].is_object() {
            add_file(
                "values.yaml",
                client::escape_json_for_yaml(chart["values"].to_string()).into(),
            );
        }
        if chart["schema"].is_string() {
            add_file("values.schema.json", decode_content(&chart["schema"])?);
        }
        for file in as_items(&chart["templates"])
            .iter()
            .chain(as_items(&chart["files"]))
        {
            add_file(
                file["name"].as_str().unwrap_or_default(),
                decode_content(&file["data"])?,
            );
        }
        archive::pack_files(&files).map_err(|cause| anyhow!(cause))
    }

    /// Relabels the records, so that `helm upgrade` and `helm uninstall` no longer find the release.
    /// The latest is last, so that an interrupted call leaves a release that can be adopted again.
    pub(super) async fn hide_records(&self, client: &Client) -> anyhow::Result<()> {
        let patch = json!({"metadata": {"labels": {"owner": "pennant"}}});
        for record in &self.records {
            let path = client::build_object_path(SECRET, record.namespace(), record.name());
            let result = client
                .send_request(ApiRequest::merge_patch(path, &patch))
                .await;
            result.with_context(|| format!("cannot relabel {}", record.to_key()))?;
        }
        Ok(())
    }
}

/// A record is gzipped JSON, in base64 within the Secret's own encoding.
fn decode_record(record: &Value) -> Option<Value> {
    let compressed = BASE64_STANDARD
        .decode(decode_secret_bytes(record, "release")?)
        .ok()?;
    let json = archive::decompress(&compressed, MAX_RELEASE_BYTES).ok()?;
    serde_json::from_slice(&json).ok().filter(Value::is_object)
}
