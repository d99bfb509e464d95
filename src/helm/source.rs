//! Loads an application's bundle from the hub, or its chart from a repository.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use serde_json::Value;
use tokio::sync::OnceCell;

use super::repository::{self, RepositoryCredentials};
use super::{RenderError, Renderer, run_blocking};
use crate::api::SECRET;
use crate::api::application::{HelmSource, get_reference_namespace};
use crate::api::object::{ObjectKey, escape_control_chars, truncate_text};
use crate::application::bundle::{BundleAssembler, get_manifests};
use crate::application::{ObjectLookup, RenderRequest, archive};
use crate::runtime::client::{Client, build_object_path};

const MAX_CACHE_BYTES: usize = 32 << 20;
const MAX_CACHE_ENTRY_COUNT: usize = 256;

/// Where a render reads Secrets.
#[derive(Clone, Copy)]
pub(crate) enum ObjectSource<'a> {
    Hub(&'a Client),
    /// The inputs of a preview.
    Lookup(&'a ObjectLookup<'a>),
}

impl<'a> From<&'a Client> for ObjectSource<'a> {
    fn from(client: &'a Client) -> Self {
        Self::Hub(client)
    }
}

impl ObjectSource<'_> {
    async fn get_secret(self, key: &ObjectKey) -> Result<Option<Value>, RenderError> {
        match self {
            Self::Hub(client) => client
                .get_object(build_object_path(SECRET, key.namespace(), key.name()))
                .await
                .map_err(|error| RenderError::new_transient(format!("cannot read {key}: {error}"))),
            Self::Lookup(get_object) => Ok(get_object(key)),
        }
    }
}

/// A chart's archive, and what rendering needs to know about it.
pub(super) struct PackagedChart {
    pub(super) archive: Vec<u8>,
    /// The content of `Chart.yaml`.
    pub(super) metadata: Value,
    pub(super) scan: archive::ChartScan,
}

#[derive(Clone)]
pub(super) enum SourceContent {
    Chart(Arc<PackagedChart>),
    /// A List, as JSON.
    Manifests(Arc<[u8]>),
}

impl SourceContent {
    pub(super) async fn from_archive(archive: Vec<u8>) -> Result<Self, RenderError> {
        let inspect_archive = move || -> Result<Self, String> {
            let files = archive::unpack_files(&archive)?;
            Ok(match get_manifests(&files) {
                Some(json) => Self::Manifests(json.into()),
                None => Self::Chart(Arc::new(PackagedChart {
                    metadata: archive::parse_chart_metadata(&files)?,
                    scan: archive::ChartScan::from_files(&files)?,
                    archive,
                })),
            })
        };
        Ok(run_blocking(inspect_archive).await??)
    }

    fn count_bytes(&self) -> usize {
        match self {
            Self::Chart(chart) => chart.archive.len(),
            Self::Manifests(json) => json.len(),
        }
    }
}

/// The credentials are part of the key, so that a private chart is served only to their holders.
type CacheKey = (HelmSource, RepositoryCredentials);
type CacheEntry = Arc<OnceCell<SourceContent>>;

/// Downloaded charts, the least recently used first.
#[derive(Default)]
pub(super) struct ChartCache(Mutex<VecDeque<(CacheKey, CacheEntry)>>);

impl ChartCache {
    fn get_entry(&self, key: CacheKey) -> CacheEntry {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let index = entries.iter().position(|(entry_key, _)| *entry_key == key);
        let existing = index.and_then(|index| entries.remove(index));
        let entry = existing.map(|(_, entry)| entry).unwrap_or_default();
        let count_bytes =
            |(_, entry): &(_, CacheEntry)| entry.get().map_or(0, SourceContent::count_bytes);
        while entries.len() >= MAX_CACHE_ENTRY_COUNT
            || entries.iter().map(count_bytes).sum::<usize>() > MAX_CACHE_BYTES
        {
            entries.pop_front();
        }
        entries.push_back((key, entry.clone()));
        entry
    }
}

impl Renderer {
    pub(super) async fn load_source(
        &self,
        objects: ObjectSource<'_>,
        application: &ObjectKey,
        request: &RenderRequest,
    ) -> Result<SourceContent, RenderError> {
        let namespace = get_reference_namespace(application);
        match (&request.source.helm, &request.source.bundle) {
            (Some(source), _) => {
                if let Some(allowed_urls) = &self.allowed_repositories
                    && !application.namespace().is_empty()
                    && !repository::is_repository_allowed(&source.repository, allowed_urls)
                {
                    return Err(RenderError::from(format!(
                        "spec.source.helm.repository: {} is not allowed for an Application; the \
                         hub's administrator can add it with --allowed-chart-repository",
                        source.repository
                    )));
                }
                self.load_chart(objects, namespace, source).await
            }
            (_, Some(bundle)) => {
                let mut assembler = BundleAssembler::new(namespace, &bundle.digest);
                while let Some(key) = assembler.get_next_key() {
                    let secret = objects.get_secret(&key).await?;
                    assembler
                        .add_chunk(secret.as_ref())
                        .map_err(RenderError::new_transient)?;
                }
                let archive = assembler
                    .into_archive()
                    .map_err(RenderError::new_transient)?;
                SourceContent::from_archive(archive).await
            }
            _ => Err("spec.source: requires exactly one of helm and bundle"
                .to_owned()
                .into()),
        }
    }

    async fn load_chart(
        &self,
        objects: ObjectSource<'_>,
        namespace: &str,
        source: &HelmSource,
    ) -> Result<SourceContent, RenderError> {
        let credentials = read_credentials(objects, namespace, source).await?;
        let entry = self.charts.get_entry((source.clone(), credentials.clone()));
        let download_chart = || async {
            let executable = self.locate_executable().await?;
            let archive = repository::pull_chart(&executable, source, &credentials, self.limits);
            SourceContent::from_archive(archive.await?).await
        };
        entry.get_or_try_init(download_chart).await.cloned()
    }

    /// Returns the latest version of the chart in `source`, whose `version` is empty. `namespace`
    /// is that of its `secretRef`.
    pub(crate) async fn find_latest_version(
        &self,
        objects: ObjectSource<'_>,
        namespace: &str,
        source: &HelmSource,
    ) -> Result<String, RenderError> {
        match self.load_chart(objects, namespace, source).await? {
            SourceContent::Chart(chart) => Ok(chart.get_metadata_field("version")),
            SourceContent::Manifests(_) => Err("the archive is not a chart".to_owned().into()),
        }
    }
}

impl PackagedChart {
    /// A scalar of `Chart.yaml` as text, since `appVersion` is often an unquoted number.
    pub(super) fn get_metadata_field(&self, field: &str) -> String {
        let text = match &self.metadata[field] {
            Value::String(text) => text.clone(),
            Value::Number(number) => number.to_string(),
            _ => String::new(),
        };
        truncate_text(&escape_control_chars(&text), 128)
    }
}

async fn read_credentials(
    objects: ObjectSource<'_>,
    namespace: &str,
    source: &HelmSource,
) -> Result<RepositoryCredentials, RenderError> {
    let Some(reference) = &source.secret_ref else {
        return Ok(RepositoryCredentials::default());
    };
    let key = SECRET.build_key(namespace, &reference.name);
    let secret = objects.get_secret(&key).await?;
    secret
        .ok_or_else(|| format!("{key} does not exist"))
        .and_then(RepositoryCredentials::from_secret)
        .map_err(|cause| RenderError::new_transient(format!("spec.source.helm.secretRef: {cause}")))
}
