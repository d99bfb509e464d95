//! Paginated lists, and watches that recover from expiry and disconnection.
//!
//! kube's watcher is not used: it has no list timeout, decodes every object in full, and resumes
//! without a check that the server was not restored to an earlier revision.

mod event;
mod list;
mod stream;
#[cfg(test)]
mod tests;

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use http::Response;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::list::ListPager;
use super::request::JSON_MEDIA_TYPE;
use super::timeout::Progress;
use super::transport::{ResponseBody, StreamClass};
use super::{ApiRequest, Client, Error, REQUEST_TIMEOUT, ServedResource, compute_backoff};
use crate::api::decode;

const MAX_LIST_BACKOFF: Duration = Duration::from_secs(5);
/// The watch cache of a new custom resource is ready long before its `Retry-After` of 1 s.
const MAX_INITIALIZATION_RETRIES: u32 = 5;
/// A message waits until the channel's backlog, at this message's size each, is within this limit.
const MAX_BACKLOG_BYTES: usize = 2 << 20;

/// The parameters of a list or watch.
#[derive(Clone, Debug)]
pub struct ListQuery {
    /// The resource to list.
    pub resource: ServedResource,
    /// Empty for all namespaces.
    pub namespace: String,
    /// A label selector, or empty.
    pub label_selector: String,
    /// A field selector, or empty.
    pub field_selector: String,
    /// Requests only the `metadata` of each object.
    pub metadata_only: bool,
    /// The maximum `limit` of a list request. Pages of large objects have fewer items.
    pub page_size: usize,
}

impl ListQuery {
    /// The default for `page_size`.
    pub(crate) const DEFAULT_PAGE_SIZE: usize = 250;

    /// Selects all objects of `resource`.
    pub fn new(resource: impl Into<ServedResource>) -> Self {
        Self {
            resource: resource.into(),
            namespace: String::new(),
            label_selector: String::new(),
            field_selector: String::new(),
            metadata_only: false,
            page_size: Self::DEFAULT_PAGE_SIZE,
        }
    }

    /// Decodes one object, and sets `apiVersion` and `kind`, which list items omit. An undecodable
    /// object is returned with its readable fields; see [`decode::get_decode_error`].
    pub fn decode_object(&self, json: &str) -> Result<Value, Error> {
        let mut object =
            decode::parse_object_leniently(json).map_err(|error| Error::Decode(error.column()))?;
        object["apiVersion"] = self.resource.api_version.as_str().into();
        object["kind"] = self.resource.kind.as_str().into();
        Ok(object)
    }

    /// One query per element of `namespaces`, if there are any and this query spans namespaces.
    pub(crate) fn split_by_namespace(self, namespaces: &[String]) -> Vec<Self> {
        if namespaces.is_empty() || !self.resource.namespaced || !self.namespace.is_empty() {
            return vec![self];
        }
        namespaces
            .iter()
            .map(|namespace| Self {
                namespace: namespace.clone(),
                ..self.clone()
            })
            .collect()
    }

    fn build_request(&self, metadata_media_type: &'static str) -> ApiRequest {
        let request = ApiRequest::get(self.resource.build_collection_path(&self.namespace));
        let selectors = [
            ("labelSelector", &self.label_selector),
            ("fieldSelector", &self.field_selector),
        ];
        let selectors_in_use = selectors
            .into_iter()
            .filter(|(_, selector)| !selector.is_empty());
        let request = selectors_in_use.fold(request, |request, (name, selector)| {
            request.with_param(name, selector)
        });
        request.with_accept(if self.metadata_only {
            metadata_media_type
        } else {
            JSON_MEDIA_TYPE
        })
    }
}

/// An event of a list-and-watch loop.
#[derive(Debug)]
pub enum WatcherEvent<T> {
    /// A complete, consistent list, which replaces the cache.
    Listed(Vec<T>),
    /// An object was created or changed.
    Applied(T),
    /// An object was deleted, or no longer matches the selectors.
    Deleted(T),
    /// The cache is stale until the next `Listed`.
    Failed(Error),
}

/// Wraps the objects of one page, and the revision at which their list was read.
type ToPageMessage<'a, T, M> = &'a (dyn Fn(Vec<T>, u64) -> M + Sync);

/// The destination of the events of a list-and-watch loop.
struct WatchOutput<'a, T, M> {
    sender: mpsc::Sender<M>,
    to_message: &'a (dyn Fn(WatcherEvent<T>) -> M + Sync),
    to_page_message: Option<ToPageMessage<'a, T, M>>,
}

impl<T, M> WatchOutput<'_, T, M> {
    async fn send_event(&self, event: WatcherEvent<T>, byte_count: usize) {
        self.send_message((self.to_message)(event), byte_count)
            .await;
    }

    /// `byte_count` is the size of the JSON that `message` was decoded from. A large message needs
    /// more free slots, which bounds the channel by bytes.
    async fn send_message(&self, message: M, byte_count: usize) {
        let max_backlog = MAX_BACKLOG_BYTES / byte_count.max(1);
        let slot_count = self.sender.max_capacity().saturating_sub(max_backlog);
        let permits = self.sender.reserve_many(slot_count.max(1)).await;
        if let Some(permit) = permits.ok().and_then(|mut permits| permits.next()) {
            permit.send(message);
        }
    }
}

impl Client {
    /// Lists and watches until `sender` closes. A watch that is closed early is resumed. After an
    /// error it sends [`WatcherEvent::Failed`], backs off, and lists again.
    ///
    /// If `decode` rejects an object, it is called again with the readable fields and a
    /// [decode error](decode::get_decode_error).
    pub async fn list_and_watch<T, M>(
        &self,
        query: &ListQuery,
        decode: impl Fn(&str) -> Result<T, Error>,
        sender: mpsc::Sender<M>,
        to_message: impl Fn(WatcherEvent<T>) -> M + Sync,
    ) {
        self.list_and_watch_all(std::slice::from_ref(query), decode, sender, to_message)
            .await;
    }

    /// Like [`Client::list_and_watch`], for the union of `queries`. Events of different queries
    /// are not ordered.
    pub(crate) async fn list_and_watch_all<T, M>(
        &self,
        queries: &[ListQuery],
        decode: impl Fn(&str) -> Result<T, Error>,
        sender: mpsc::Sender<M>,
        to_message: impl Fn(WatcherEvent<T>) -> M + Sync,
    ) {
        let acquire_no_permit = || std::future::ready(());
        self.run_watch_loop(queries, decode, sender, to_message, None, acquire_no_permit)
            .await;
    }

    /// Like [`Client::list_and_watch_all`]. Each list holds the result of `acquire_list_permit`
    /// until it is sent or fails.
    ///
    /// With `to_page_message`, each list is sent page by page. It is complete at the next
    /// [`WatcherEvent::Listed`], which is empty, and abandoned at the next
    /// [`WatcherEvent::Failed`].
    pub(crate) async fn run_watch_loop<T, M, P: Future>(
        &self,
        queries: &[ListQuery],
        decode: impl Fn(&str) -> Result<T, Error>,
        sender: mpsc::Sender<M>,
        to_message: impl Fn(WatcherEvent<T>) -> M + Sync,
        to_page_message: Option<ToPageMessage<'_, T, M>>,
        acquire_list_permit: impl Fn() -> P,
    ) {
        let output = WatchOutput {
            sender,
            to_message: &to_message,
            to_page_message,
        };
        let mut failure_count = 0;
        while !output.sender.is_closed() {
            let started_at = Instant::now();
            let cycle = async {
                // Boxed, so that an idle watch does not reserve the memory of a list.
                let list = Box::pin(async {
                    let _permit = acquire_list_permit().await;
                    self.send_lists(queries, &decode, &output).await
                });
                let watches = std::iter::zip(queries, list.await?)
                    .map(|(query, version)| self.stream_events(query, version, &decode, &output));
                futures::future::try_join_all(watches).await
            };
            let Err(error) = cycle.await else { return };
            failure_count = if started_at.elapsed() > REQUEST_TIMEOUT * 2 {
                1
            } else {
                failure_count + 1
            };
            let delay = error.retry_after() + compute_backoff(failure_count, MAX_LIST_BACKOFF);
            output.send_event(WatcherEvent::Failed(error), 0).await;
            tokio::time::sleep(delay).await;
        }
    }

    /// Sends the objects of `queries` as one list, and returns the resourceVersion of each query.
    async fn send_lists<T, M>(
        &self,
        queries: &[ListQuery],
        mut decode: &impl Fn(&str) -> Result<T, Error>,
        output: &WatchOutput<'_, T, M>,
    ) -> Result<Vec<String>, Error> {
        let mut objects = Vec::new();
        let mut versions = Vec::new();
        for query in queries {
            let mut pager = ListPager::new(self, query);
            while let Some(page) = pager.fetch_next_page(&mut decode).await? {
                match output.to_page_message {
                    Some(to_message) => {
                        let message = to_message(page.objects, page.revision);
                        output.send_message(message, page.byte_count).await;
                    }
                    None => objects.extend(page.objects),
                }
            }
            versions.push(pager.into_resource_version());
        }
        output.send_event(WatcherEvent::Listed(objects), 0).await;
        Ok(versions)
    }

    /// Returns the unread body of a list or watch. The caller enforces the timeout.
    async fn open_collection(
        &self,
        request: &ApiRequest,
        class: StreamClass,
    ) -> Result<ResponseBody, Error> {
        for failure_count in 0..MAX_INITIALIZATION_RETRIES {
            match self.open_stream(request, class).await {
                Err(error) if is_cache_initializing(&error) => {}
                result => return result.map(Response::into_body),
            }
            tokio::time::sleep(compute_backoff(failure_count, MAX_LIST_BACKOFF)).await;
        }
        Ok(self.open_stream(request, class).await?.into_body())
    }

    /// Runs `exchange` until it makes no progress within the timeout of `request`.
    async fn run_until_stalled<T>(
        &self,
        request: &ApiRequest,
        response_bytes: &AtomicU64,
        exchange: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let get_progress = || Progress {
            response_bytes: response_bytes.load(Ordering::Relaxed),
            link_bytes: self.transport.get_received_bytes(),
        };
        let timeout = request.timeout();
        timeout.run_exchange(0, get_progress, pin!(exchange)).await
    }
}

/// The first request for a custom resource starts the server's watch cache, which responds with a
/// 429 until it is ready. Only the message distinguishes that from overload.
fn is_cache_initializing(error: &Error) -> bool {
    error.is_throttled() && error.to_string().contains("initializing")
}
