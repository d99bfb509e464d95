//! The view model of each page, as the JSON that its template receives.

mod database;
mod fleet;
mod member_objects;
mod object;
mod policy;
mod policy_editor;
mod rollout;
mod versions;
mod workloads;

use serde_json::{Value, json};

pub(super) use self::fleet::describe_inactive_controller;
pub(super) use self::versions::VersionCache;
use super::error::PageError;
use super::reader::PageReader;
use super::route::{Route, is_valid_segment};
use crate::api::object::ObjectKey;

const DEFAULT_PAGE_SIZE: usize = 50;

pub(super) async fn load_page(reader: &PageReader, route: &Route) -> anyhow::Result<Value> {
    anyhow::ensure!(
        reader.namespace.is_empty() || is_valid_segment(&reader.namespace),
        "{:?} is not a namespace",
        reader.namespace
    );
    match route {
        Route::Fleet => fleet::load_fleet(reader).await,
        Route::Workloads => workloads::load_workloads(reader).await,
        Route::Object(key) => object::load_object(reader, key).await,
        Route::Rollouts => rollout::load_rollouts(reader).await,
        Route::Rollout(key) => rollout::load_rollout(reader, key).await,
        Route::Databases => database::load_databases(reader).await,
        Route::Database(key) => database::load_database(reader, key).await,
        Route::Policies => policy::load_policies(reader).await,
        Route::Policy(resource, key) => policy::load_policy(reader, *resource, key).await,
        Route::Unknown => Err(PageError::new_not_found("this page").into()),
    }
}

/// Handles a form of the page `route`, whose fields are the parameters of `reader`.
pub(super) async fn run_action(reader: &PageReader, route: &Route) -> anyhow::Result<String> {
    match route {
        Route::Rollout(key) => rollout::run_rollout_action(reader, key).await,
        Route::Database(key) => database::start_switchover(reader, key).await,
        Route::Policy(resource, key) => policy_editor::preview_policy(reader, *resource, key).await,
        _ => Err(PageError::new_not_found("this action").into()),
    }
}

/// Returns the page of `items` that the parameter `param` selects, and the input of its pager.
fn select_page<'a, T>(
    reader: &PageReader,
    param: &str,
    items: &'a [T],
    page_size: usize,
) -> (&'a [T], Value) {
    let page_count = items.len().div_ceil(page_size).max(1);
    let number = reader
        .get_param(param)
        .and_then(|text| text.parse().ok())
        .unwrap_or(1_usize)
        .clamp(1, page_count);
    let range = (number - 1) * page_size..(number * page_size).min(items.len());
    let pager = json!({"param": param, "number": number, "pageCount": page_count, "first": range.start + 1, "last": range.end, "total": items.len()});
    (&items[range], pager)
}

/// Returns whether a key has every word of the parameter `q`, in any case.
fn build_search_filter(reader: &PageReader) -> impl Fn(&ObjectKey) -> bool + use<> {
    let search = reader.get_param("q").unwrap_or_default().to_lowercase();
    move |key| {
        search.is_empty() || {
            let text = key.to_string().to_lowercase();
            search.split_whitespace().all(|word| text.contains(word))
        }
    }
}
