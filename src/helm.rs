//! Fetches and renders applications with the helm executable, for the hub and the previews.

pub(crate) mod local;
mod process;
mod repository;
mod source;
mod template;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;
use std::{fs, io};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use self::process::ProcessLimits;
pub(crate) use self::source::ObjectSource;
use self::source::{ChartCache, SourceContent};
use self::template::TemplateRunner;
use crate::api::object::ObjectKey;
use crate::application::archive::MAX_ARCHIVE_BYTES;
use crate::application::{RenderOutput, RenderRequest};
use crate::runtime::duration::parse_duration;

/// The limit on the manifests of one render.
const MAX_OUTPUT_BYTES: u64 = 32 << 20;
const DEFAULT_TIMEOUT_SECONDS: u64 = 60;
const DEFAULT_MEMORY_MIB: u32 = 512;
/// The limits on concurrent helm processes. Each is below the next, so that a chart that hangs leaves
/// capacity for the other applications, and a namespace for the other namespaces.
const MAX_RENDERS_PER_APPLICATION: usize = 2;
const MAX_RENDERS_PER_NAMESPACE: usize = 3;
const MAX_RENDERS: usize = 8;

/// The hub's flags for rendering applications.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct RendererConfig {
    /// A URL under which Applications may fetch charts. A ClusterApplication may use any repository
    #[arg(
        long = "allowed-chart-repository",
        env = "PENNANT_ALLOWED_CHART_REPOSITORIES",
        value_delimiter = ',',
        value_name = "URL"
    )]
    pub(crate) allowed_repositories: Vec<String>,
    /// The timeout of one helm process
    #[arg(
        long,
        env = "PENNANT_RENDER_TIMEOUT",
        default_value = "60s",
        value_parser = parse_duration,
        value_name = "DURATION"
    )]
    pub(crate) render_timeout: Duration,
    /// The memory limit of one helm process, in MiB
    #[arg(
        long,
        env = "PENNANT_RENDER_MEMORY_LIMIT",
        default_value_t = DEFAULT_MEMORY_MIB,
        value_parser = clap::value_parser!(u32).range(128..),
        value_name = "MIB"
    )]
    pub(crate) render_memory_limit: u32,
}

impl Default for RendererConfig {
    fn default() -> Self {
        Self {
            allowed_repositories: Vec::new(),
            render_timeout: Duration::from_secs(DEFAULT_TIMEOUT_SECONDS),
            render_memory_limit: DEFAULT_MEMORY_MIB,
        }
    }
}

/// A failed download or render. It contains no value from a Secret.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub(crate) struct RenderError {
    message: String,
    is_transient: bool,
}

impl RenderError {
    fn new_transient(message: impl ToString) -> Self {
        Self {
            message: message.to_string(),
            is_transient: true,
        }
    }

    /// Whether the same request can succeed later, as when a repository is down.
    pub(crate) fn is_transient(&self) -> bool {
        self.is_transient
    }
}

impl From<String> for RenderError {
    fn from(message: String) -> Self {
        Self {
            message,
            is_transient: false,
        }
    }
}

impl From<io::Error> for RenderError {
    fn from(error: io::Error) -> Self {
        Self::new_transient(format!("cannot use helm's temporary directory: {error}"))
    }
}

/// Returns the path of the helm executable, or the reason why it is unavailable. May block.
pub(crate) type HelmLocator = fn() -> Result<PathBuf, String>;

/// Finds the executable that `PENNANT_HELM` names, or else `helm` on `PATH`.
pub(crate) fn find_installed_helm() -> Result<PathBuf, String> {
    let name = std::env::var_os("PENNANT_HELM").unwrap_or_else(|| "helm".into());
    let path = which::which(&name).map_err(|error| {
        format!(
            "cannot find {}: {error}; install helm on PATH or set PENNANT_HELM",
            name.display()
        )
    })?;
    std::path::absolute(path).map_err(|error| error.to_string())
}

/// Renders applications. A clone shares the chart cache and the concurrency limits.
#[derive(Clone)]
pub(crate) struct Renderer {
    /// `None` allows every repository.
    allowed_repositories: Option<Arc<[String]>>,
    limits: ProcessLimits,
    locate_helm: HelmLocator,
    charts: Arc<ChartCache>,
    semaphores: Arc<Mutex<HashMap<String, Weak<Semaphore>>>>,
}

impl Renderer {
    /// Creates the hub's renderer.
    pub(crate) fn new(config: RendererConfig) -> Self {
        Self {
            allowed_repositories: Some(config.allowed_repositories.into()),
            limits: ProcessLimits {
                timeout: config.render_timeout,
                max_memory_bytes: u64::from(config.render_memory_limit) << 20,
                max_output_bytes: MAX_OUTPUT_BYTES,
            },
            locate_helm: find_installed_helm,
            charts: Arc::default(),
            semaphores: Arc::default(),
        }
    }

    /// Creates a renderer for a command that a user runs, which may use any repository.
    pub(crate) fn new_local(config: RendererConfig, locate_helm: HelmLocator) -> Self {
        Self {
            allowed_repositories: None,
            locate_helm,
            ..Self::new(config)
        }
    }

    /// Renders `request` of `application`, and detects its generated and sensitive fields.
    /// `objects` has the bundle or the repository's credentials.
    pub(crate) async fn render(
        &self,
        objects: impl Into<ObjectSource<'_>>,
        application: &ObjectKey,
        request: &RenderRequest,
    ) -> Result<RenderOutput, RenderError> {
        let objects = objects.into();
        let _permits = self.acquire_permits(application).await;
        match self.load_source(objects, application, request).await? {
            SourceContent::Manifests(json) => template::render_manifests(json, request).await,
            SourceContent::Chart(chart) => {
                let executable = self.locate_executable().await?;
                let runner = TemplateRunner::new(executable, &chart, request, self.limits).await?;
                // A second process counts towards the same limits.
                let spare_permits: Option<Vec<_>> = (self.list_semaphores(application).into_iter())
                    .map(|semaphore| semaphore.try_acquire_owned().ok())
                    .collect();
                runner.render_output(spare_permits.is_some()).await
            }
        }
    }

    /// Renders `request` once more, for the `fresh` argument of [`RenderOutput::collect_values`].
    /// `output` is the result of [`Self::render`] for the same request.
    pub(crate) async fn render_sample(
        &self,
        objects: impl Into<ObjectSource<'_>>,
        application: &ObjectKey,
        request: &RenderRequest,
        output: &RenderOutput,
    ) -> Result<RenderOutput, RenderError> {
        let objects = objects.into();
        let _permits = self.acquire_permits(application).await;
        match self.load_source(objects, application, request).await? {
            SourceContent::Manifests(_) => Ok(RenderOutput::default()),
            SourceContent::Chart(chart) => {
                let executable = self.locate_executable().await?;
                let runner = TemplateRunner::new(executable, &chart, request, self.limits).await?;
                runner.render_sample(output).await
            }
        }
    }

    async fn locate_executable(&self) -> Result<PathBuf, RenderError> {
        run_blocking(self.locate_helm)
            .await?
            .map_err(RenderError::new_transient)
    }

    async fn acquire_permits(&self, application: &ObjectKey) -> Vec<OwnedSemaphorePermit> {
        let mut permits = Vec::new();
        for semaphore in self.list_semaphores(application) {
            permits.extend(semaphore.acquire_owned().await);
        }
        permits
    }

    fn list_semaphores(&self, application: &ObjectKey) -> [Arc<Semaphore>; 3] {
        let namespace = application.namespace();
        [
            (
                format!("{namespace}/{}", application.name()),
                MAX_RENDERS_PER_APPLICATION,
            ),
            (format!("{namespace}/"), MAX_RENDERS_PER_NAMESPACE),
            (String::new(), MAX_RENDERS),
        ]
        .map(|(scope, limit)| self.get_semaphore(scope, limit))
    }

    fn get_semaphore(&self, scope: String, limit: usize) -> Arc<Semaphore> {
        let mut semaphores = self
            .semaphores
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        semaphores
            .get(&scope)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let semaphore = Arc::new(Semaphore::new(limit));
                semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
                semaphores.insert(scope, Arc::downgrade(&semaphore));
                semaphore
            })
    }
}

/// Runs CPU-bound or blocking work off the runtime's threads.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, RenderError> {
    let result = tokio::task::spawn_blocking(work).await;
    result.map_err(|_| RenderError::from("the render task panicked or was cancelled".to_owned()))
}

/// Creates a directory that only this user can read, and that is deleted when dropped.
fn create_work_directory() -> io::Result<tempfile::TempDir> {
    use std::os::unix::fs::PermissionsExt;

    tempfile::Builder::new()
        .prefix("pennant-helm-")
        .permissions(fs::Permissions::from_mode(0o700))
        .tempdir()
}

/// Reads the one archive that helm wrote to `directory`.
fn read_packaged_chart(directory: &Path) -> Result<Vec<u8>, RenderError> {
    let entry = fs::read_dir(directory)?.next();
    let entry = entry.ok_or_else(|| "helm wrote no chart archive".to_owned())??;
    if entry.metadata()?.len() > MAX_ARCHIVE_BYTES as u64 {
        let limit = MAX_ARCHIVE_BYTES >> 20;
        return Err(format!("the chart's archive exceeds the size limit of {limit} MiB").into());
    }
    Ok(fs::read(entry.path())?)
}
