//! The reads of one render of a page, and the changes that outdate that render.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::FutureExt;
use futures::future::{BoxFuture, LocalBoxFuture};
use http::StatusCode;
use rayon::prelude::*;
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;

use super::cache::{ApiServer, CachedObject, FleetCache};
use super::error::{PageError, PageErrorKind};

use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{self, KnownResource};
use crate::cli::clients;
use crate::cli::clients::gateway::GatewayConnection;
use crate::cli::objects::lookup::build_name_selector;
use crate::cli::operate::status::view::ClusterIndex;
use crate::cli::preview::live::{HubReader, ListCache, ListedObject, TemplateFilter};
use crate::runtime::client::{Client, Error, ListQuery, ServedResource};

/// Covers what no watch reports, such as an expired Lease.
const DEFAULT_REFRESH_INTERVAL: Duration = Duration::from_secs(5);
/// How long a render waits for a member or a memoized read, before it shows that part as loading.
pub(super) const SECTION_TIMEOUT: Duration = Duration::from_millis(200);
/// How long a render waits for the first list of a large kind, before it shows a part of it.
const PARTIAL_LIST_TIMEOUT: Duration = Duration::from_millis(400);
/// The gateway serves a tenant only lists of Clusters, and no watch.
const TENANT_CLUSTERS_MAX_AGE: Duration = Duration::from_secs(2);
const MEMBER_CLIENT_MAX_AGE: Duration = Duration::from_mins(10);

pub(super) type QueryParams = BTreeMap<String, String>;
pub(super) type CachedObjects = Vec<Arc<CachedObject>>;

pub(super) struct PageReader {
    pub(super) cache: Arc<FleetCache>,
    pub(super) params: QueryParams,
    /// Empty for all namespaces.
    pub(super) namespace: String,
    /// Whether the caller cannot read the whole hub.
    pub(super) is_tenant: bool,
    /// The error of a failed watch whose last objects were read.
    pub(super) stale_cause: RefCell<Option<String>>,
    /// Until when [`Self::list_available_objects`] waits. `None` waits for complete lists.
    pub(super) partial_list_deadline: Option<Instant>,
    /// Whether a list lacks objects that the hub has not sent yet.
    pub(super) is_incomplete: Cell<bool>,
    changes: RefCell<Vec<BoxFuture<'static, ()>>>,
    refresh_interval: Cell<Duration>,
}

impl PageReader {
    pub(super) fn new(cache: Arc<FleetCache>, params: QueryParams) -> Self {
        let namespace = params.get("namespace").or(cache.default_namespace.as_ref());
        Self {
            namespace: namespace.map_or("", |name| name.trim()).to_owned(),
            cache,
            params,
            is_tenant: false,
            stale_cause: RefCell::default(),
            partial_list_deadline: Some(Instant::now() + PARTIAL_LIST_TIMEOUT),
            is_incomplete: Cell::new(false),
            changes: RefCell::default(),
            refresh_interval: Cell::new(DEFAULT_REFRESH_INTERVAL),
        }
    }

    /// Limits a tenant to one namespace, by default the kubeconfig's.
    pub(super) async fn narrow_scope_for_tenant(&mut self) {
        let result = self.list_objects(api::CLUSTER_RESOURCE_BINDING, "").await;
        self.is_tenant = result.is_err_and(|error| error.is_forbidden());
        if self.is_tenant && self.namespace.is_empty() {
            self.namespace = self.get_hub().default_namespace().to_owned();
        }
    }

    pub(super) fn get_hub(&self) -> &Client {
        &self.cache.hub.client
    }

    /// Returns the query parameter `name`, unless it is missing or empty.
    pub(super) fn get_param(&self, name: &str) -> Option<&str> {
        self.params
            .get(name)
            .map(String::as_str)
            .filter(|value| !value.is_empty())
    }

    /// Renders the page again after at most `interval`.
    pub(super) fn request_refresh(&self, interval: Duration) {
        self.refresh_interval
            .update(|current| current.min(interval));
    }

    /// Returns a future that completes when this render is outdated.
    pub(super) fn into_change_future(self) -> BoxFuture<'static, ()> {
        let mut changes = self.changes.into_inner();
        changes.push(tokio::time::sleep(self.refresh_interval.get()).boxed());
        futures::future::select_all(changes).map(drop).boxed()
    }

    fn subscribe_to_changes<T: Send + Sync + 'static>(&self, mut receiver: watch::Receiver<T>) {
        let change = async move { _ = receiver.changed().await };
        self.changes.borrow_mut().push(change.boxed());
    }

    /// Lists `query` from a watch. While that fails, returns its last objects and marks the page as
    /// stale, unless the caller's access was revoked.
    async fn list_from_watch(
        &self,
        server: &ApiServer,
        query: &ListQuery,
    ) -> Result<CachedObjects, Error> {
        let selected_name = (query.field_selector.strip_prefix("metadata.name="))
            .filter(|name| !name.contains(['\\', ',']));
        let watch = self.cache.get_or_start_watch(server, query, selected_name);
        let mut receiver = watch.subscribe_to_changes();
        if !receiver.borrow().was_listed {
            // The caller can time out while this waits.
            self.subscribe_to_changes(receiver.clone());
        }
        _ = receiver
            .wait_for(|store| store.is_current || store.error.is_some())
            .await
            .map(drop);
        self.subscribe_to_changes(watch.subscribe_to_changes());
        let store = watch.read_store();
        if let Some(message) = &store.error {
            let code = store
                .error_code
                .and_then(|code| StatusCode::from_u16(code).ok());
            let error = code.map_or_else(
                || Error::Unreachable(message.clone()),
                |code| Error::from_status(code, message),
            );
            let is_denied = error.is_forbidden() || error.is_unauthorized() || error.is_not_found();
            if is_denied || !store.was_listed {
                return Err(error);
            }
            let subject = format!(
                "the watch of {} on {} at {}",
                query.resource.plural,
                server.display_name,
                server.client.address()
            );
            self.stale_cause
                .borrow_mut()
                .get_or_insert(format!("{subject} failed: {message}"));
        }
        let is_selected = |key: &ObjectKey| {
            (query.namespace.is_empty()
                || !query.resource.namespaced
                || key.namespace() == query.namespace)
                && selected_name.is_none_or(|name| key.name() == name)
        };
        Ok(store
            .objects
            .values()
            .filter(|object| is_selected(&object.key))
            .cloned()
            .collect())
    }

    /// Lists `query` on the hub.
    pub(super) async fn list_query(&self, query: &ListQuery) -> Result<CachedObjects, Error> {
        self.list_from_watch(&self.cache.hub, query).await
    }

    /// Lists the hub's objects of `resource` in `namespace`, or in all if it is empty.
    pub(super) async fn list_objects(
        &self,
        resource: impl Into<ServedResource>,
        namespace: &str,
    ) -> Result<CachedObjects, Error> {
        self.list_query(&ListQuery {
            namespace: namespace.to_owned(),
            ..ListQuery::new(resource)
        })
        .await
    }

    /// Like [`Self::list_objects`], but returns a part of a first list that takes long, and then
    /// marks the page as incomplete.
    pub(super) async fn list_available_objects(
        &self,
        resource: KnownResource,
        namespace: &str,
    ) -> Result<CachedObjects, Error> {
        let query = ListQuery {
            namespace: namespace.to_owned(),
            ..ListQuery::new(resource)
        };
        let Some(deadline) = self.partial_list_deadline else {
            return self.list_query(&query).await;
        };
        if let Ok(result) = tokio::time::timeout_at(deadline, self.list_query(&query)).await {
            return result;
        }
        self.is_incomplete.set(true);
        self.request_refresh(PARTIAL_LIST_TIMEOUT);
        let watch = self.cache.get_or_start_watch(&self.cache.hub, &query, None);
        let store = watch.read_store();
        let objects = (store.objects.values()).chain(store.partial_list.values());
        let is_selected =
            |object: &&Arc<CachedObject>| ["", object.key.namespace()].contains(&namespace);
        Ok(objects.filter(is_selected).cloned().collect())
    }

    /// Lists each of `resources`, omitting those that are forbidden or not served.
    pub(super) async fn list_permitted_objects(
        &self,
        resources: &[KnownResource],
        namespace: &str,
    ) -> Result<CachedObjects, Error> {
        let lists = (resources.iter()).map(|resource| self.list_objects(*resource, namespace));
        concat_permitted_lists(futures::future::join_all(lists).await)
    }

    /// Reads one object of the hub, and fails if it does not exist.
    pub(super) async fn require_object(
        &self,
        resource: KnownResource,
        namespace: &str,
        name: &str,
    ) -> anyhow::Result<Arc<CachedObject>> {
        let key = resource.build_key(namespace, name);
        let objects = self
            .list_query(&build_name_query(resource.into(), &key))
            .await?;
        Ok(objects
            .into_iter()
            .find(|object| object.key == key)
            .ok_or_else(|| PageError::new_not_found(key))?)
    }

    /// Lists the bindings of the page's namespace, or all bindings.
    pub(super) async fn list_bindings(&self) -> Result<CachedObjects, Error> {
        let mut bindings = self
            .list_available_objects(api::RESOURCE_BINDING, &self.namespace)
            .await?;
        if self.namespace.is_empty() {
            bindings.extend(self.list_objects(api::CLUSTER_RESOURCE_BINDING, "").await?);
        }
        Ok(bindings)
    }

    /// Lists the Clusters. A tenant gets those that the gateway serves for `namespace`.
    pub(super) async fn list_clusters(&self, namespace: &str) -> anyhow::Result<Vec<Value>> {
        let denial = match self.list_objects(api::CLUSTER, "").await {
            Err(error) if error.is_forbidden() => error,
            result => {
                return Ok(result?
                    .iter()
                    .map(|cluster| cluster.parse_object())
                    .collect());
            }
        };
        self.request_refresh(TENANT_CLUSTERS_MAX_AGE);
        let (hub, namespace) = (self.get_hub().clone(), namespace.to_owned());
        let key = format!("clusters/{namespace}");
        let load = move || async move {
            let gateway = GatewayConnection::discover_endpoint(&hub).await?;
            let client = gateway.build_plan_input_client(&namespace)?;
            Ok(client.list_objects(&ListQuery::new(api::CLUSTER)).await?)
        };
        let clusters = self
            .load_memoized(key, TENANT_CLUSTERS_MAX_AGE, TENANT_CLUSTERS_MAX_AGE, load)
            .await;
        Ok(clusters.with_context(|| denial.to_string())?.to_vec())
    }

    /// Returns the last result of `load` for `key`, and runs it again after `max_age`. Fails as
    /// loading if there is no result after `timeout`.
    pub(super) async fn load_memoized<
        T: Send + Sync + 'static,
        F: Future<Output = anyhow::Result<T>> + 'static,
    >(
        &self,
        key: String,
        max_age: Duration,
        timeout: Duration,
        load: impl FnOnce() -> F + Send + 'static,
    ) -> anyhow::Result<Arc<T>> {
        let mut receiver = self.cache.get_or_start_load(key, max_age, load);
        if !timeout.is_zero() {
            _ = tokio::time::timeout(timeout, receiver.wait_for(|state| state.result.is_some()))
                .await
                .map(drop);
        }
        let result = receiver.borrow_and_update().result.clone();
        self.subscribe_to_changes(receiver);
        let value = result
            .ok_or_else(|| PageError::new(PageErrorKind::Loading, "waiting for the response"))??;
        value
            .downcast()
            .ok()
            .context("a memoized result has another type")
    }

    /// Connects to the member of `cluster` on the route that the commands use.
    pub(super) async fn connect_to_member(
        &self,
        cluster: &Value,
    ) -> anyhow::Result<Arc<ApiServer>> {
        let id = format!(
            "member/{}/{}/{}",
            cluster.name(),
            cluster.get_metadata_field("uid"),
            cluster.generation()
        );
        let (hub, cluster, key) = (self.get_hub().clone(), cluster.clone(), id.clone());
        let load = move || async move {
            Ok(ApiServer {
                id,
                display_name: cluster.name().to_owned(),
                client: clients::connect_to_member(&hub, &cluster).await?,
            })
        };
        self.load_memoized(key, MEMBER_CLIENT_MAX_AGE, SECTION_TIMEOUT, load)
            .await
    }

    /// Lists `query` on `member`. A slow member fails as loading, so that it delays no other section.
    pub(super) async fn list_member_objects(
        &self,
        member: &ApiServer,
        query: &ListQuery,
    ) -> anyhow::Result<CachedObjects> {
        let result =
            tokio::time::timeout(SECTION_TIMEOUT, self.list_from_watch(member, query)).await;
        Ok(result
            .map_err(|_| PageError::new(PageErrorKind::Loading, "waiting for the member"))??)
    }
}

/// Omits the lists that are forbidden or not served.
pub(super) fn concat_permitted_lists(
    results: Vec<Result<CachedObjects, Error>>,
) -> Result<CachedObjects, Error> {
    let mut objects = Vec::new();
    for result in results {
        match result {
            Err(error) if error.is_forbidden() || error.is_not_found() => {}
            result => objects.extend(result?),
        }
    }
    Ok(objects)
}

pub(super) fn build_name_query(resource: ServedResource, key: &ObjectKey) -> ListQuery {
    ListQuery {
        namespace: key.namespace().to_owned(),
        field_selector: build_name_selector(key.name()),
        ..ListQuery::new(resource)
    }
}

/// Omits the invalid Clusters, which the Fleet page reports.
pub(super) fn index_clusters(objects: &[Value]) -> ClusterIndex {
    let clusters = objects
        .iter()
        .filter_map(|object| Cluster::from_object(object).ok());
    ClusterIndex(
        clusters
            .map(|cluster| (cluster.name.clone(), cluster))
            .collect(),
    )
}

/// Serves a [`HubReader`] from the watches, with only the objects that `is_included` accepts.
pub(super) struct PlanInputCache<'a> {
    pub(super) reader: &'a PageReader,
    pub(super) is_included: &'a dyn Fn(&CachedObject) -> bool,
}

impl PlanInputCache<'_> {
    pub(super) async fn create_hub_reader(&self) -> anyhow::Result<HubReader<'_>> {
        HubReader::from_discovery(
            self.reader.get_hub(),
            self.reader.cache.discover_resources().await,
            Some(self),
        )
    }
}

impl ListCache for PlanInputCache<'_> {
    fn list_objects<'a>(
        &'a self,
        query: &'a ListQuery,
        filter: Option<&'a TemplateFilter>,
    ) -> LocalBoxFuture<'a, Result<Vec<ListedObject>, Error>> {
        Box::pin(async move {
            let mut objects = self.reader.list_query(query).await?;
            objects.retain(|object| {
                filter.is_none_or(|filter| filter.contains_key(&object.key))
                    && (self.is_included)(object)
            });
            let convert_object = |object: &Arc<CachedObject>| match object.as_binding() {
                Some((_, binding)) => ListedObject::Binding(binding.clone().into()),
                None => ListedObject::Object(object.parse_object()),
            };
            Ok(objects
                .par_iter()
                .with_min_len(64)
                .map(convert_object)
                .collect())
        })
    }
}
