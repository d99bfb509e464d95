//! Lists, in pages whose size is bounded in bytes.

use std::sync::atomic::{AtomicU64, Ordering};

use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::event::{decode_or_salvage, decode_utf8};
use super::{ListQuery, MAX_LIST_BACKOFF};
use crate::runtime::client::transport::StreamClass;
use crate::runtime::client::{Client, Error, MAX_RESPONSE_BYTES, compute_backoff, parse_response};

const METADATA_LIST: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const MAX_THROTTLED_RETRIES: u32 = 3;
/// The `limit` for full objects of unknown size.
const INITIAL_LIMIT: usize = 64;
/// The page size that each `limit` is computed for.
const TARGET_PAGE_BYTES: usize = 2 << 20;
/// The lower bound of the target, which decreases when a page is interrupted.
const MIN_TARGET_PAGE_BYTES: usize = 64 << 10;
/// A larger page is abandoned, and requested again with a lower `limit`.
const MAX_PAGE_BYTES: usize = 4 * TARGET_PAGE_BYTES;
/// The factor by which `limit` decreases after an abandoned page, and at most increases otherwise.
const LIMIT_FACTOR: usize = 16;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListMetadata {
    resource_version: String,
    r#continue: String,
}

#[derive(Deserialize)]
struct RawListPage<'a> {
    #[serde(default)]
    metadata: ListMetadata,
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

pub(super) struct ListPage<T> {
    pub(super) objects: Vec<T>,
    /// The list's resourceVersion, or 0 if that is not a number.
    pub(super) revision: u64,
    /// The size of the page's JSON.
    pub(super) byte_count: usize,
}

/// The state of one consistent list.
pub(super) struct ListPager<'a> {
    client: &'a Client,
    query: &'a ListQuery,
    limit: usize,
    target_bytes: usize,
    /// The metadata of the last page; `None` before the first.
    metadata: Option<ListMetadata>,
}

impl<'a> ListPager<'a> {
    pub(super) fn new(client: &'a Client, query: &'a ListQuery) -> Self {
        Self {
            client,
            query,
            limit: if query.metadata_only {
                query.page_size
            } else {
                query.page_size.min(INITIAL_LIMIT)
            },
            target_bytes: TARGET_PAGE_BYTES,
            metadata: None,
        }
    }

    /// Returns `None` after the last page.
    pub(super) async fn fetch_next_page<T>(
        &mut self,
        decode: &mut impl FnMut(&str) -> Result<T, Error>,
    ) -> Result<Option<ListPage<T>>, Error> {
        if self.is_complete() {
            return Ok(None);
        }
        let body = loop {
            match self.fetch_body().await? {
                Some(body) => break body,
                None => self.limit = self.limit.div_ceil(LIMIT_FACTOR),
            }
        };
        let text = decode_utf8(&body);
        let RawListPage { metadata, items } =
            serde_json::from_str(&text).map_err(|error| Error::Decode(error.column()))?;
        let items = items.unwrap_or_default();
        let mut objects = Vec::with_capacity(items.len());
        for item in items {
            objects.push(decode_or_salvage(item.get(), &mut *decode)?);
        }
        let item_bytes = body.len().div_ceil(objects.len().max(1));
        self.limit = (self.target_bytes / item_bytes)
            .min(self.limit.saturating_mul(LIMIT_FACTOR))
            .min(self.query.page_size)
            .max(1);
        let page = ListPage {
            objects,
            revision: metadata.resource_version.parse().unwrap_or_default(),
            byte_count: body.len(),
        };
        self.metadata = Some(metadata);
        Ok(Some(page))
    }

    pub(super) fn into_resource_version(self) -> String {
        self.metadata.unwrap_or_default().resource_version
    }

    fn is_complete(&self) -> bool {
        self.metadata
            .as_ref()
            .is_some_and(|metadata| metadata.r#continue.is_empty())
    }

    /// Returns `None` if the page must be requested again with a lower `limit`. Only a stall times
    /// out, so a slow link does not fail the list.
    async fn fetch_body(&mut self) -> Result<Option<Vec<u8>>, Error> {
        let continue_token = self
            .metadata
            .as_ref()
            .map_or("", |metadata| &metadata.r#continue);
        let request = self
            .query
            .build_request(METADATA_LIST)
            .with_param("limit", &self.limit.to_string())
            .with_param("continue", continue_token);
        let client = self.client;
        let can_shrink = self.limit > 1;
        let response_bytes = AtomicU64::new(0);
        let exchange = async {
            let mut stream = client
                .open_collection(&request, StreamClass::Request)
                .await?;
            let mut body = Vec::new();
            while let Some(frame) = stream.frame().await {
                match frame {
                    Ok(frame) => body.extend_from_slice(&frame.into_data().unwrap_or_default()),
                    // An API server ends a response after 60 s, however many bytes are flowing.
                    Err(_) if can_shrink => {
                        self.target_bytes =
                            (body.len() / 2).clamp(MIN_TARGET_PAGE_BYTES, self.target_bytes);
                        return Ok(None);
                    }
                    Err(error) => return Err(error),
                }
                response_bytes.store(body.len() as u64, Ordering::Relaxed);
                if can_shrink && body.len() > MAX_PAGE_BYTES {
                    return Ok(None);
                }
                if body.len() > MAX_RESPONSE_BYTES {
                    let cause = format!("the list exceeds {} MiB", MAX_RESPONSE_BYTES >> 20);
                    return Err(Error::Unreachable(cause));
                }
            }
            Ok(Some(body))
        };
        client
            .run_until_stalled(&request, &response_bytes, exchange)
            .await
    }
}

impl Client {
    /// Lists all objects with a consistent read, and retries on HTTP 429. An undecodable object is
    /// included; see [`ListQuery::decode_object`].
    pub async fn list_objects(&self, query: &ListQuery) -> Result<Vec<Value>, Error> {
        (self.list_and_map_objects(query, |json| query.decode_object(json))).await
    }

    /// Like [`Client::list_objects`], with the results of `decode`.
    pub(crate) async fn list_and_map_objects<T>(
        &self,
        query: &ListQuery,
        decode: impl Fn(&str) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        let list_all = || self.list_and_decode_objects(query, &decode);
        for failure_count in 1..=MAX_THROTTLED_RETRIES {
            match list_all().await {
                Err(error) if error.is_throttled() => {
                    tokio::time::sleep(
                        error.retry_after().min(MAX_LIST_BACKOFF)
                            + compute_backoff(failure_count, MAX_LIST_BACKOFF),
                    )
                    .await;
                }
                result => return Ok(result?.0),
            }
        }
        Ok(list_all().await?.0)
    }

    /// Calls `visit` with the JSON of each object, without retaining any.
    pub(crate) async fn visit_objects(
        &self,
        query: &ListQuery,
        mut visit: impl FnMut(&str),
    ) -> Result<(), Error> {
        let decode = |json: &str| {
            visit(json);
            Ok(())
        };
        self.list_and_decode_objects(query, decode).await.map(drop)
    }

    /// Lists page by page, and returns the results of `decode` with the list's resourceVersion. If
    /// `decode` rejects an object, it is called again with the readable fields.
    pub(crate) async fn list_and_decode_objects<T>(
        &self,
        query: &ListQuery,
        mut decode: impl FnMut(&str) -> Result<T, Error>,
    ) -> Result<(Vec<T>, String), Error> {
        let mut pager = ListPager::new(self, query);
        let mut objects = Vec::new();
        while let Some(page) = pager.fetch_next_page(&mut decode).await? {
            objects.extend(page.objects);
        }
        Ok((objects, pager.into_resource_version()))
    }

    /// Like [`Client::list_and_decode_objects`], but stops after the page that reaches `max_count`.
    /// Also returns whether the list is complete.
    pub(crate) async fn list_objects_up_to<T>(
        &self,
        query: &ListQuery,
        max_count: usize,
        mut decode: impl FnMut(&str) -> Result<T, Error>,
    ) -> Result<(Vec<T>, bool), Error> {
        let mut pager = ListPager::new(self, query);
        let mut objects = Vec::new();
        while objects.len() < max_count
            && let Some(page) = pager.fetch_next_page(&mut decode).await?
        {
            objects.extend(page.objects);
        }
        Ok((objects, pager.is_complete()))
    }

    /// Reads the current revision of the storage of `query`. For a selector with one name, the server
    /// reads a single key, and returns the revision whether or not the object exists.
    pub(super) async fn fetch_revision(&self, query: &ListQuery) -> Result<String, Error> {
        let single_key = ListQuery {
            namespace: match query.namespace.as_str() {
                "" => "default".to_owned(),
                namespace => namespace.to_owned(),
            },
            field_selector: "metadata.name=pennant-revision-check".to_owned(),
            metadata_only: true,
            ..ListQuery::new(query.resource.clone())
        };
        let request = single_key
            .build_request(METADATA_LIST)
            .with_param("limit", "1");
        let body = self.send_request(request).await?;
        let page: RawListPage<'_> = parse_response(&body)?;
        Ok(page.metadata.resource_version)
    }
}
