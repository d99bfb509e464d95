//! The renderer of commands: the hub's, with the user's helm.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use clap::{Args, FromArgMatches};

use crate::api::object::ObjectKey;
use crate::application::{ObjectLookup, RenderOutput, RenderRequest};
use crate::cli::block_on;
use crate::helm::{ObjectSource, Renderer, RendererConfig, find_installed_helm};
use crate::sandbox::executables::{Executable, locate_executable};

/// How long results are memoized. `pennant ui` outlives a repository's outage, and many edits.
const OUTPUT_TTL: Duration = Duration::from_mins(15);
const ERROR_TTL: Duration = Duration::from_mins(1);

/// Returns the process's renderer, whose limits are read from the same environment variables as the
/// hub's.
pub(crate) fn get_renderer() -> anyhow::Result<&'static Renderer> {
    static RENDERER: LazyLock<Result<Renderer, String>> = LazyLock::new(|| {
        let command = RendererConfig::augment_args(clap::Command::new("pennant"));
        let config = command
            .try_get_matches_from(["pennant"])
            .and_then(|matches| RendererConfig::from_arg_matches(&matches))
            .map_err(|_| "PENNANT_RENDER_TIMEOUT or PENNANT_RENDER_MEMORY_LIMIT is invalid")?;
        Ok(Renderer::new_local(config, locate_helm))
    });
    RENDERER.as_ref().map_err(|message| anyhow!("{message}"))
}

/// Unless `PENNANT_HELM` is set, prefers the pinned version that the hub's image has, since helm's
/// versions render some charts differently.
fn locate_helm() -> Result<std::path::PathBuf, String> {
    if std::env::var_os("PENNANT_HELM").is_some() {
        return find_installed_helm();
    }
    locate_executable(Executable::Helm)
        .or_else(|error| find_installed_helm().map_err(|_| format!("cannot install helm: {error}")))
}

/// Runs a future from synchronous code, which may itself be within a runtime.
pub(super) fn block_on_thread<T: Send>(
    future: impl Future<Output = anyhow::Result<T>> + Send,
) -> anyhow::Result<T> {
    std::thread::scope(|scope| scope.spawn(|| block_on(future)).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The [`ApplicationRenderer`](crate::application::ApplicationRenderer) of the previews. A preview
/// plans several times, so results are memoized.
pub(crate) fn render_application(
    application: &ObjectKey,
    request: &RenderRequest,
    get_object: &ObjectLookup,
) -> Result<RenderOutput, String> {
    type RenderResults = HashMap<(ObjectKey, String), (Result<RenderOutput, String>, Instant)>;
    static RESULTS: LazyLock<Mutex<RenderResults>> = LazyLock::new(Mutex::default);
    let lock_results = || RESULTS.lock().unwrap_or_else(PoisonError::into_inner);

    let request_json = serde_json::to_string(&(request, &request.api_versions)).unwrap_or_default();
    let cache_key = (application.clone(), request_json);
    if let Some((result, expires_at)) = lock_results().get(&cache_key)
        && Instant::now() < *expires_at
    {
        return result.clone();
    }
    // A later plan can have a Secret that this one lacks.
    let is_input_missing = AtomicBool::new(false);
    let get_object = |key: &ObjectKey| {
        let object = get_object(key);
        is_input_missing.fetch_or(object.is_none(), Ordering::Relaxed);
        object
    };
    let result = block_on_thread(async {
        let objects = ObjectSource::Lookup(&get_object);
        Ok(get_renderer()?
            .render(objects, application, request)
            .await?)
    });
    let result = result.map_err(|error| error.to_string());
    if !is_input_missing.load(Ordering::Relaxed) {
        let ttl = if result.is_ok() {
            OUTPUT_TTL
        } else {
            ERROR_TTL
        };
        let (now, mut results) = (Instant::now(), lock_results());
        results.retain(|_, (_, expires_at)| now < *expires_at);
        results.insert(cache_key, (result.clone(), now + ttl));
    }
    result
}
