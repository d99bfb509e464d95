//! Writes a ServiceImport for each derived Service of one member.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::Value;

use super::endpoints::build_copy_query;
use super::{FederationContext, ReadyMember};
use crate::api::SERVICE;
use crate::api::multi_cluster_service::SERVICE_IMPORT;
use crate::api::object::ObjectExt;
use crate::federation::endpoints::{MemberEndpoints, get_shared_service};
use crate::federation::service_imports::{ImportWrite, plan_import_write};
use crate::runtime::client::{ApiRequest, Error, ListQuery, build_object_path};
use crate::runtime::reflector::Reflector;

/// ServiceImports are polled, since a member can start to serve the kind at any time.
const POLL_INTERVAL: Duration = Duration::from_secs(10);
/// Joins a series of changes.
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(500);
const FIELD_MANAGER: &str = "pennant-endpoints";

pub(super) async fn sync_service_imports(
    context: &FederationContext,
    member: &ReadyMember,
    mut derived_services: Reflector<MemberEndpoints>,
) {
    let mut sharing = context.endpoints.sharing.subscribe();
    loop {
        sharing.mark_unchanged();
        let has_derived_services = !derived_services.read_store().objects.is_empty();
        if has_derived_services
            && let Err(error) = write_imports(context, member).await
            && !error.is_not_found()
        {
            tracing::debug!(%error, "cannot list the ServiceImports");
        }
        tokio::time::sleep(MIN_SYNC_INTERVAL).await;
        tokio::select! {
            () = derived_services.wait_for_change() => {}
            _ = sharing.changed() => {}
            () = tokio::time::sleep(POLL_INTERVAL), if has_derived_services => {}
        }
    }
}

async fn list_member_objects(member: &ReadyMember, query: ListQuery) -> Result<Vec<Value>, Error> {
    let mut objects = Vec::new();
    for query in member.split_query(query) {
        objects.extend(member.client.list_objects(&query).await?);
    }
    Ok(objects)
}

async fn write_imports(context: &FederationContext, member: &ReadyMember) -> Result<(), Error> {
    let imports = list_member_objects(member, ListQuery::new(SERVICE_IMPORT)).await?;
    let imports: HashMap<_, _> = (imports.iter())
        .map(|import| ((import.namespace(), import.name()), import))
        .collect();
    let derived_services = list_member_objects(member, build_copy_query(context, SERVICE)).await?;
    let view = context.endpoints.sharing.borrow().clone();
    let view = view.unwrap_or_default();
    for derived in &derived_services {
        let service = get_shared_service(derived);
        let live = imports.get(&(service.namespace(), service.name())).copied();
        let path = build_object_path(SERVICE_IMPORT, service.namespace(), service.name());
        let request = match plan_import_write(&view, derived, live) {
            None => continue,
            Some(ImportWrite::Delete { uid }) => ApiRequest::delete(path, Some(&uid)),
            Some(ImportWrite::Apply(import)) => {
                ApiRequest::apply(path, import.to_string()).with_field_manager(FIELD_MANAGER)
            }
        };
        if let Err(error) = member.client.send_request(request).await {
            tracing::warn!(%error, %service, "cannot write the ServiceImport");
        }
    }
    Ok(())
}
