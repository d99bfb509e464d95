//! Tracks which Services the hub shares and which members are lost, and reports the status of each
//! MultiClusterService.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{FederationContext, RETRY_INTERVAL};
use crate::api::condition::{
    Condition, FULLY_APPLIED, READY, find_condition, find_status_condition, set_transition_times,
};
use crate::api::multi_cluster_service::{
    MULTI_CLUSTER_SERVICE, MultiClusterServiceStatus, SERVICE_EXPORT, SERVICE_IMPORT, ServiceScope,
};
use crate::api::object::{ObjectExt, ObjectKey, format_truncated_list, get_api_group};
use crate::api::{CLUSTER, CRD, KnownResource, SERVICE};
use crate::federation::endpoints::{ServiceSharing, SharedServices, SharingView};
use crate::runtime::client::{Error, ListQuery, build_object_path};
use crate::runtime::reflector::Reflector;

/// How often the bindings and the Service of each ServiceExport are read.
const EXPORT_POLL_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_READS: usize = 32;
const MAX_STATUS_INTERVAL: Duration = Duration::from_secs(10);

pub(super) async fn track_shared_services(context: &Arc<FederationContext>) {
    tokio::join!(
        publish_services(context),
        context.run_for_each_object(MULTI_CLUSTER_SERVICE, report_status)
    );
}

async fn publish_services(context: &Arc<FederationContext>) {
    let hub = &context.hub;
    let mut scopes =
        Reflector::watch_projections(hub, vec![ListQuery::new(MULTI_CLUSTER_SERVICE)], |object| {
            ServiceScope::from_object(&object).ok()
        });
    let crd_name = format!(
        "{}.{}",
        SERVICE_EXPORT.plural,
        get_api_group(SERVICE_EXPORT.api_version)
    );
    let crd_query = ListQuery {
        field_selector: format!("metadata.name={crd_name}"),
        metadata_only: true,
        ..ListQuery::new(CRD)
    };
    let mut export_crds = Reflector::watch_projections(hub, vec![crd_query], drop);
    let mut exports: Option<Reflector<()>> = None;
    let mut readiness: Option<Reflector<bool>> = None;
    let mut imports: BTreeMap<ObjectKey, Option<(ServiceScope, Value)>> = BTreeMap::new();
    let mut next_poll_at = Instant::now();
    loop {
        scopes.wait_until_listed().await;
        export_crds.wait_until_listed().await;
        let is_export_served = !export_crds.read_store().objects.is_empty();
        let watch_exports =
            || Reflector::watch_projections(hub, vec![ListQuery::new(SERVICE_EXPORT)], drop);
        exports = is_export_served.then(|| exports.take().unwrap_or_else(watch_exports));
        let to_service_key = |key: &ObjectKey| SERVICE.build_key(key.namespace(), key.name());
        if let Some(exports) = &mut exports {
            // A CRD that does not serve this version must not block the other Services.
            _ = tokio::time::timeout(RETRY_INTERVAL, exports.wait_until_listed()).await;
        }
        let exported_services: Vec<_> = exports
            .iter()
            .flat_map(|exports| {
                exports
                    .read_store()
                    .objects
                    .keys()
                    .map(to_service_key)
                    .collect::<Vec<_>>()
            })
            .collect();
        let has_unread_exports = exports
            .as_ref()
            .is_some_and(|exports| !exports.read_store().is_current);
        // Between polls only new exports are read, so that they delay no other change.
        let is_poll_due = next_poll_at <= Instant::now();
        let reads: Vec<_> = (exported_services.iter())
            .filter(|service| is_poll_due || !imports.contains_key(*service))
            .map(|service| async move {
                Some((service.clone(), read_import(context, service).await.ok()?))
            })
            .collect();
        let results: Vec<_> = futures::stream::iter(reads)
            .buffer_unordered(MAX_CONCURRENT_READS)
            .collect()
            .await;
        imports.extend(results.into_iter().flatten());
        imports.retain(|service, _| exported_services.binary_search(service).is_ok());
        if is_poll_due {
            next_poll_at = Instant::now() + EXPORT_POLL_INTERVAL;
        }
        let mut services = SharedServices::new();
        for service in exported_services {
            let import = imports.get(&service);
            let sharing = ServiceSharing {
                merged: None,
                imported: import.cloned().flatten(),
                is_suspended: import.is_none(),
            };
            services.insert(service, sharing);
        }
        for (key, scope) in &scopes.read_store().objects {
            let sharing = services.entry(to_service_key(key)).or_default();
            sharing.merged = scope.clone();
            sharing.is_suspended |= scope.is_none();
        }

        let watch_readiness = || {
            Reflector::watch_projections(hub, vec![ListQuery::new(CLUSTER)], |cluster| {
                find_status_condition(&cluster["status"], READY)
                    .is_none_or(|ready| ready["status"] != "False")
            })
        };
        readiness =
            (!services.is_empty()).then(|| readiness.take().unwrap_or_else(watch_readiness));
        if let Some(readiness) = &mut readiness {
            readiness.wait_until_listed().await;
            update_providers(context, &readiness.read_store().objects);
        }
        for service in services.keys() {
            context.endpoints.observed_services.insert(service.clone());
        }
        let view = Some(Arc::new(SharingView {
            services,
            has_unread_exports,
        }));
        context
            .endpoints
            .sharing
            .send_if_modified(|previous| std::mem::replace(previous, view.clone()) != view);

        let has_exports = exports
            .as_ref()
            .is_some_and(|exports| !exports.read_store().objects.is_empty());
        tokio::select! {
            () = scopes.wait_for_change() => {}
            () = export_crds.wait_for_change() => {}
            () = wait_for_optional_change(&mut exports) => {}
            () = wait_for_optional_change(&mut readiness) => {}
            () = tokio::time::sleep_until(next_poll_at), if has_exports => {}
        }
    }
}

async fn wait_for_optional_change<T: PartialEq + Send + Sync + 'static>(
    reflector: &mut Option<Reflector<T>>,
) {
    match reflector {
        Some(reflector) => reflector.wait_for_change().await,
        None => std::future::pending().await,
    }
}

/// Removing a lost member withdraws its endpoints from the others. If most members are not ready,
/// the hub is the likelier cause, and none is removed.
fn update_providers(context: &FederationContext, readiness: &BTreeMap<ObjectKey, bool>) {
    let is_majority_lost =
        readiness.values().filter(|is_ready| !**is_ready).count() * 2 > readiness.len();
    context.endpoints.providers.send_if_modified(|providers| {
        let names = readiness
            .iter()
            .filter(|(_, is_ready)| **is_ready || is_majority_lost)
            .map(|(key, _)| key.name());
        let current = names
            .map(|name| (name.to_owned(), providers.get(name).cloned().flatten()))
            .collect();
        let previous = std::mem::replace(providers, current);
        !previous.keys().eq(providers.keys())
    });
}

/// The scope and spec of an exported Service. `None` if the hub has no such Service.
async fn read_import(
    context: &FederationContext,
    service: &ObjectKey,
) -> Result<Option<(ServiceScope, Value)>, Error> {
    let (namespace, name) = (service.namespace(), service.name());
    let build_key = |resource: KnownResource| resource.build_key(namespace, name);
    let (export_key, import_key) = (build_key(SERVICE_EXPORT), build_key(SERVICE_IMPORT));
    let (object, export, import) = tokio::try_join!(
        context
            .hub
            .get_object(build_object_path(SERVICE, namespace, name)),
        context.hub.get_binding(&export_key),
        context.hub.get_binding(&import_key),
    )?;
    let [providers, consumers] = [export, import].map(|binding| {
        Some(
            binding?
                .spec
                .list_target_clusters()
                .into_iter()
                .map(str::to_owned)
                .collect(),
        )
    });
    Ok(object.map(|mut object| {
        (
            ServiceScope {
                providers,
                consumers,
            },
            object["spec"].take(),
        )
    }))
}

async fn report_status(context: Arc<FederationContext>, object: Value) {
    let service = SERVICE.build_key(object.namespace(), object.name());
    let scope = ServiceScope::from_object(&object);
    let mut stored = MultiClusterServiceStatus::deserialize(&object["status"]).unwrap_or_default();
    let mut interval = RETRY_INTERVAL / 4;
    loop {
        tokio::time::sleep(interval).await;
        interval = MAX_STATUS_INTERVAL.min(interval * 2);
        let Ok(binding) = context.hub.get_binding(&service).await else {
            continue;
        };
        let applied = binding
            .as_ref()
            .and_then(|binding| find_condition(&binding.status.conditions, FULLY_APPLIED));
        let applied = match applied {
            Some(applied) => Condition {
                type_: "ServiceApplied".into(),
                ..applied.clone()
            },
            None => Condition::new(
                "ServiceApplied",
                false,
                "NotPropagated",
                &format!("{service} has no binding"),
            ),
        };
        let (reason, message) = match &scope {
            Err(errors) => ("Invalid", errors.to_string()),
            Ok(scope) => match list_dispatch_errors(&context, &service, scope) {
                errors if errors.is_empty() => ("Dispatched", String::new()),
                errors => ("DispatchFailed", format_truncated_list(errors.iter(), 3)),
            },
        };
        let dispatched = Condition::new(
            "EndpointSliceDispatched",
            message.is_empty(),
            reason,
            &message,
        );
        let mut status = MultiClusterServiceStatus {
            conditions: vec![applied, dispatched],
        };
        set_transition_times(&mut status.conditions, &stored.conditions, Timestamp::now());
        let uid = object.get_metadata_field("uid");
        if status != stored
            && context
                .write_status(MULTI_CLUSTER_SERVICE, &object.to_key(), uid, &status)
                .await
                .is_ok()
        {
            stored = status;
        }
    }
}

fn list_dispatch_errors(
    context: &FederationContext,
    service: &ObjectKey,
    scope: &ServiceScope,
) -> Vec<String> {
    let exchange = &context.endpoints;
    let providers = exchange.providers.borrow();
    let named_clusters = scope.providers.iter().chain(&scope.consumers).flatten();
    let mut errors: Vec<_> = (named_clusters.filter(|cluster| !providers.contains_key(*cluster)))
        .map(|cluster| format!("{cluster}: the cluster is not joined, or not ready"))
        .collect();
    for cluster in providers
        .keys()
        .filter(|cluster| scope.is_provider(cluster) || scope.is_consumer(cluster))
    {
        let cause = match exchange.outcomes.get(cluster).as_deref() {
            None => Some("the endpoints have not been read yet".to_owned()),
            Some(Err(cause)) => Some(cause.clone()),
            Some(Ok(errors)) => errors.get(service).cloned(),
        };
        errors.extend(cause.map(|cause| format!("{cluster}: {cause}")));
    }
    errors
}
