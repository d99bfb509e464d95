//! Publishes one member's endpoints of shared Services, and writes those of the others to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use dashmap::{DashMap, DashSet};
use futures::StreamExt;
use tokio::sync::watch;

use super::service_imports::sync_service_imports;
use super::{FederationContext, RETRY_INTERVAL, ReadyMember};
use crate::api::multi_cluster_service::ENDPOINT_SLICE;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{KnownResource, SERVICE};
use crate::federation::endpoints::{
    ConsumerState, EndpointWrite, MemberEndpoints, OWNER_LABEL, ProviderSlices, SharingView,
    select_published_slices,
};
use crate::runtime::client::{ApiRequest, Client, ListQuery, ServedResource};
use crate::runtime::reflector::Reflector;

const MAX_CONCURRENT_WRITES: usize = 16;
/// Lets the watch deliver the last writes, and joins a series of changes.
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(100);
/// With no shared Service, a member is checked once, this long after it became ready, for copies
/// that were unshared while the hub could not reach it.
const CLEANUP_DELAY: Duration = Duration::from_mins(1);

/// What the members' tasks and `shared_services` exchange.
#[derive(Default)]
pub(super) struct EndpointExchange {
    /// `None` until the hub's objects have been listed.
    pub(super) sharing: watch::Sender<Option<Arc<SharingView>>>,
    /// Every Service that this process has seen shared.
    pub(super) observed_services: DashSet<ObjectKey>,
    pub(super) providers: watch::Sender<ProviderSlices>,
    /// By cluster name: the error of each Service that the member lacks, once it has been synced.
    pub(super) outcomes: DashMap<String, Result<BTreeMap<ObjectKey, String>, String>>,
}

pub(super) async fn exchange_endpoints(context: &FederationContext, member: &ReadyMember) {
    let mut services = context.endpoints.sharing.subscribe();
    let cleanup_delay = CLEANUP_DELAY.mul_f64(1.0 + fastrand::f64());
    let mut is_cleanup_pending = true;
    loop {
        let is_any_shared = |services: &Option<Arc<SharingView>>| {
            services
                .as_ref()
                .is_some_and(|services| !services.services.is_empty())
        };
        tokio::select! {
            _ = async { services.wait_for(is_any_shared).await.map(drop) } => {}
            () = tokio::time::sleep(cleanup_delay), if is_cleanup_pending => {
                if !Box::pin(has_copies(context, member)).await {
                    is_cleanup_pending = false;
                    continue;
                }
            }
        }
        // Boxed, so that an idle member does not reserve the memory of a sync.
        Box::pin(sync_until_unshared(context, member)).await;
        is_cleanup_pending = false;
    }
}

pub(super) fn build_copy_query(context: &FederationContext, resource: KnownResource) -> ListQuery {
    ListQuery {
        label_selector: format!("{OWNER_LABEL}={}", context.hub_id),
        ..ListQuery::new(resource)
    }
}

async fn has_copies(context: &FederationContext, member: &ReadyMember) -> bool {
    for resource in [ENDPOINT_SLICE, SERVICE] {
        for query in member.split_query(build_copy_query(context, resource)) {
            if member
                .client
                .list_objects(&query)
                .await
                .is_ok_and(|objects| !objects.is_empty())
            {
                return true;
            }
        }
    }
    false
}

/// Returns once no Service is shared and the member has no copy.
async fn sync_until_unshared(context: &FederationContext, member: &ReadyMember) {
    let exchange = &context.endpoints;
    let start_watch = |query| {
        let hub_id = context.hub_id.clone();
        Reflector::watch_projections(&member.client, member.split_query(query), move |object| {
            MemberEndpoints::from_object(&object, &hub_id)
        })
    };
    let slices = start_watch(ListQuery::new(ENDPOINT_SLICE));
    let derived_services = start_watch(build_copy_query(context, SERVICE));
    // Writes to this member must not delay the publication of its endpoints.
    tokio::select! {
        () = publish_slices(exchange, &member.cluster, slices.clone()) => {}
        () = sync_service_imports(context, member, derived_services.clone()) => {}
        () = write_copies(context, member, [slices, derived_services]) => {}
    }
    exchange.outcomes.remove(&member.cluster);
    exchange.providers.send_if_modified(|providers| {
        providers
            .get_mut(&member.cluster)
            .and_then(Option::take)
            .is_some()
    });
}

async fn publish_slices(
    exchange: &EndpointExchange,
    cluster: &str,
    mut slices: Reflector<MemberEndpoints>,
) {
    let mut services = exchange.sharing.subscribe();
    let mut providers = exchange.providers.subscribe();
    loop {
        slices.wait_until_listed().await;
        let shared = services.borrow_and_update().clone().unwrap_or_default();
        let published = Some(Arc::new(select_published_slices(
            &shared.services,
            slices.read_store().objects.values(),
        )));
        exchange.providers.send_if_modified(|providers| {
            providers
                .get_mut(cluster)
                .is_some_and(|entry| std::mem::replace(entry, published.clone()) != published)
        });
        tokio::time::sleep(MIN_SYNC_INTERVAL).await;
        tokio::select! {
            () = slices.wait_for_change() => {}
            _ = services.changed() => {}
            // The member has recovered, and has an empty entry.
            _ = async { providers.wait_for(|providers| providers.get(cluster) == Some(&None)).await.map(drop) } => {}
        }
    }
}

async fn write_copies(
    context: &FederationContext,
    member: &ReadyMember,
    [mut slices, mut derived]: [Reflector<MemberEndpoints>; 2],
) {
    let exchange = &context.endpoints;
    let mut services = exchange.sharing.subscribe();
    let mut providers = exchange.providers.subscribe();
    loop {
        let shared = services.borrow_and_update().clone();
        let provider_slices = providers.borrow_and_update().clone();
        let writes = {
            let stores = [slices.read_store(), derived.read_store()];
            if let Some(error) = stores.iter().find_map(|store| store.error.clone()) {
                exchange.outcomes.insert(member.cluster.clone(), Err(error));
            }
            shared
                .as_ref()
                .filter(|_| stores.iter().all(|store| store.is_current))
                .map(|view| {
                    let state = ConsumerState {
                        hub_id: &context.hub_id,
                        cluster: &member.cluster,
                        view,
                        providers: &provider_slices,
                    };
                    let mut writes =
                        state.plan_writes(stores.iter().flat_map(|store| &store.objects));
                    writes.retain(|(service, _)| {
                        member.access_scope.includes_namespace(service.namespace())
                    });
                    writes
                })
        };
        let mut has_errors = false;
        if let Some(writes) = writes {
            let writes = retain_justified_writes(context, writes).await;
            if writes.is_empty()
                && shared.is_some_and(|view| view.services.is_empty() && !view.has_unread_exports)
            {
                return;
            }
            let requests: Vec<_> = writes
                .into_iter()
                .map(|(service, write)| send_write(&member.client, service, write))
                .collect();
            let results: Vec<_> = futures::stream::iter(requests)
                .buffer_unordered(MAX_CONCURRENT_WRITES)
                .collect()
                .await;
            let errors: BTreeMap<_, _> = results.into_iter().flatten().collect();
            has_errors = !errors.is_empty();
            exchange.outcomes.insert(member.cluster.clone(), Ok(errors));
        }
        tokio::time::sleep(MIN_SYNC_INTERVAL).await;
        tokio::select! {
            () = slices.wait_for_change() => {}
            () = derived.wait_for_change() => {}
            _ = services.changed() => {}
            _ = providers.changed() => {}
            () = tokio::time::sleep(RETRY_INTERVAL), if has_errors => {}
        }
    }
}

/// A hub whose etcd was emptied or replaced must delete nothing. So the copies of a Service that this
/// process has never seen shared stay, unless the hub still has that Service.
async fn retain_justified_writes(
    context: &FederationContext,
    writes: Vec<(ObjectKey, EndpointWrite)>,
) -> Vec<(ObjectKey, EndpointWrite)> {
    let mut retained = Vec::new();
    for (service, write) in writes {
        if context.endpoints.observed_services.contains(&service)
            || context
                .read_hub_object(SERVICE.api_version, &service)
                .await
                .is_ok()
        {
            retained.push((service, write));
        }
    }
    retained
}

/// Returns `service` with the cause, if the write fails.
async fn send_write(
    client: &Client,
    service: ObjectKey,
    write: EndpointWrite,
) -> Option<(ObjectKey, String)> {
    let get_resource = |key: &ObjectKey| {
        ServedResource::from(if SERVICE.matches_key(key) {
            SERVICE
        } else {
            ENDPOINT_SLICE
        })
    };
    let build_path =
        |key: &ObjectKey| get_resource(key).build_object_path(key.namespace(), key.name());
    let is_deletion = matches!(write, EndpointWrite::Delete { .. });
    let request = match write {
        EndpointWrite::Delete { key, uid } => ApiRequest::delete(build_path(&key), Some(&uid)),
        EndpointWrite::Apply(object) => {
            ApiRequest::apply(build_path(&object.to_key()), object.to_string()).with_force()
        }
        EndpointWrite::Create(object) => {
            let path = get_resource(&object.to_key()).build_collection_path(object.namespace());
            ApiRequest::create(path, &object)
        }
    };
    let error = client.send_request(request).await.err()?;
    (!is_deletion || !error.is_not_found()).then(|| (service, error.to_string()))
}
