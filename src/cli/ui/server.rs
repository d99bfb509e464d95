//! The HTTP handlers: pages, their event streams, actions and static files.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{DefaultBodyLimit, Extension, Form, Path, Query, State};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, stream};
use http::{HeaderMap, StatusCode, Uri, header};
use serde_json::{Value, json};

use super::cache::{FleetCache, run_on_blocking_pool};
use super::error::{PageError, PageErrorKind};
use super::pages;
use super::reader::{PageReader, QueryParams};
use super::route::Route;
use super::security::{BasePath, RequestGuard, guard_request};
use super::templates::{read_asset, render_template};

/// After this, a page is served in its loading state, and its event stream completes it.
const FIRST_RENDER_TIMEOUT: Duration = Duration::from_secs(2);
/// The minimum delay between two renders of a stream. A slow render is followed by a longer one.
const MIN_RENDER_INTERVAL: Duration = Duration::from_millis(50);
const MAX_RENDER_INTERVAL: Duration = Duration::from_millis(400);
const MAX_BODY_BYTES: usize = 2 << 20;

pub(super) fn build_router(cache: Arc<FleetCache>, guard: Arc<RequestGuard>) -> Router {
    Router::new()
        .route("/static/{name}", get(get_static_file))
        .route("/", get(get_page))
        .route("/{*path}", get(get_page).post(post_action))
        .with_state(cache)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(guard, guard_request))
}

/// Starts the watches of the overview pages while the browser opens.
pub(super) fn prefetch_pages(cache: &Arc<FleetCache>) {
    // The filter for skew plans every template.
    let filter = [("skew".to_owned(), "1".to_owned())];
    for (route, params) in [(Route::Fleet, [].into()), (Route::Workloads, filter.into())] {
        let cache = cache.clone();
        tokio::spawn(run_on_blocking_pool(move || async move {
            let mut reader = PageReader::new(cache, params);
            reader.partial_list_deadline = None;
            reader.narrow_scope_for_tenant().await;
            pages::load_page(&reader, &route).await
        }));
    }
}

async fn get_static_file(Path(name): Path<String>) -> Response {
    let content_type = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        _ => "image/svg+xml",
    };
    match read_asset(&format!("static/{name}")) {
        Some(text) => ([(header::CONTENT_TYPE, content_type)], text).into_response(),
        None => StatusCode::NOT_FOUND.into_response(),
    }
}

#[derive(Clone)]
struct PageRequest {
    cache: Arc<FleetCache>,
    base_path: BasePath,
    path: String,
    params: QueryParams,
}

struct RenderedPage {
    code: StatusCode,
    html: String,
    /// Completes when `html` can be outdated.
    change: BoxFuture<'static, ()>,
}

impl PageRequest {
    async fn render_page(self) -> anyhow::Result<RenderedPage> {
        run_on_blocking_pool(move || async move {
            let mut reader = PageReader::new(self.cache.clone(), self.params.clone());
            reader.narrow_scope_for_tenant().await;
            let result = pages::load_page(&reader, &Route::from_path(&self.path)).await;
            let controller_warning = pages::describe_inactive_controller(&reader).await;
            let result = result.map_err(|error| PageError::from_error(&error));
            let (code, html) = self.format_page(&reader, result, controller_warning)?;
            Ok(RenderedPage {
                code,
                html,
                change: reader.into_change_future(),
            })
        })
        .await
    }

    fn format_page(
        &self,
        reader: &PageReader,
        result: Result<Value, PageError>,
        controller_warning: Option<String>,
    ) -> anyhow::Result<(StatusCode, String)> {
        let (template, section) = Route::from_path(&self.path).get_names();
        let mut context = json!({
            "section": section,
            "basePath": self.base_path.0,
            "path": self.path,
            "query": self.params,
            "hub": reader.get_hub().address(),
            "namespace": reader.namespace,
            "isTenant": reader.is_tenant,
            "isIncomplete": reader.is_incomplete.get(),
            "staleCause": reader.stale_cause.take().or(controller_warning),
        });
        let (code, template) = match result {
            Ok(page) => {
                context["page"] = page;
                (StatusCode::OK, template)
            }
            Err(error) => {
                context["error"] = json!(error);
                (error.get_status_code(), "error.html")
            }
        };
        Ok((code, render_template(template, &context)?))
    }

    fn format_loading_page(&self) -> anyhow::Result<(StatusCode, String)> {
        let reader = PageReader::new(self.cache.clone(), self.params.clone());
        self.format_page(
            &reader,
            Err(PageError::new(
                PageErrorKind::Loading,
                "reading from the hub",
            )),
            None,
        )
    }

    /// Yields the page, and then each version of it that differs from the previous one.
    fn stream_versions(self) -> impl Stream<Item = Result<Event, Infallible>> {
        let initial = (String::new(), std::future::ready(()).boxed());
        stream::unfold(initial, move |(previous_html, mut change)| {
            let request = self.clone();
            async move {
                loop {
                    change.await;
                    let started_at = Instant::now();
                    let page = request.clone().render_page().await.ok()?;
                    let delay = tokio::time::sleep(
                        started_at
                            .elapsed()
                            .clamp(MIN_RENDER_INTERVAL, MAX_RENDER_INTERVAL),
                    );
                    change = delay.then(|()| page.change).boxed();
                    if page.html != previous_html {
                        // As JSON the page is one line of the event.
                        let event =
                            Event::default().data(Value::from(page.html.as_str()).to_string());
                        return Some((Ok(event), (page.html, change)));
                    }
                }
            }
        })
    }
}

async fn get_page(
    State(cache): State<Arc<FleetCache>>,
    Extension(base_path): Extension<BasePath>,
    Query(params): Query<QueryParams>,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    let request = PageRequest {
        cache,
        base_path,
        path: uri.path().to_owned(),
        params,
    };
    if headers
        .get(header::ACCEPT)
        .is_some_and(|accept| accept == "text/event-stream")
    {
        return Sse::new(request.stream_versions())
            .keep_alive(KeepAlive::default())
            .into_response();
    }
    let result =
        match tokio::time::timeout(FIRST_RENDER_TIMEOUT, request.clone().render_page()).await {
            Ok(result) => result.map(|page| (page.code, page.html)),
            Err(_) => request.format_loading_page(),
        };
    match result {
        Ok((code, html)) => (code, Html(html)).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")).into_response(),
    }
}

/// Responds with the outcome as plain text, or with HTML for a policy preview.
async fn post_action(
    State(cache): State<Arc<FleetCache>>,
    uri: Uri,
    Form(params): Form<QueryParams>,
) -> Response {
    let route = Route::from_path(uri.path());
    let is_html = matches!(route, Route::Policy(..));
    let result = run_on_blocking_pool(move || async move {
        pages::run_action(&PageReader::new(cache, params), &route).await
    })
    .await;
    match result.map_err(|error| PageError::from_error(&error)) {
        Ok(html) if is_html => Html(html).into_response(),
        Ok(message) => message.into_response(),
        Err(error) => (error.get_status_code(), error.message).into_response(),
    }
}
