//! The requests for bindings, statuses, Clusters and Events. Each returns the event that completes
//! its effect.

use futures::future::{OptionFuture, join_all, try_join_all};
use serde::Deserialize;
use serde_json::json;

use super::state::{
    BindingDeletion, BindingStatusWrite, BindingWrite, ClusterChange, ClusterPatch, HubEvent,
    MetadataList, PolicyStatusWrite, StaleStatusWrite, StatusResponse, StatusWrite, SyncRequest,
    TemplateWarning,
};
use crate::api::binding::{BindingSpec, ObjectMetadata, ResourceBinding, get_binding_resource};
use crate::api::object::ObjectKey;
use crate::api::{self, KnownResource};
use crate::propagation::plan::ResourceTemplate;
use crate::runtime::client::{
    ApiRequest, Client, Error, EventType, ListQuery, METADATA_ONLY, ServedResource,
    build_object_path, ignore_not_found, parse_response,
};

/// The status field that the cache-sync barrier writes.
pub(super) const SYNC_MARKER_FIELD: &str = "syncMarker";

/// Field validation would only cost the API server time, since the hub serializes these objects
/// itself.
fn skip_field_validation(request: ApiRequest) -> ApiRequest {
    request.with_param("fieldValidation", "Ignore")
}

pub(crate) async fn record_warning(client: Client, warning: Box<TemplateWarning>) {
    let TemplateWarning {
        template,
        api_version,
        uid,
        event,
    } = *warning;
    let request = ApiRequest::create_event(
        (&api_version, &template, &uid),
        EventType::Warning,
        &event.reason,
        &event.message,
    );
    if let Err(error) = client.send_request(request).await {
        tracing::debug!(%template, %error, "cannot create an Event");
    }
}

pub(crate) async fn read_bindings(client: Client, templates: Vec<ObjectKey>) -> HubEvent {
    let results = join_all(templates.iter().map(|key| client.get_binding(key))).await;
    HubEvent::BindingsRead(results.into_iter().flatten().flatten().collect())
}

pub(crate) async fn list_metadata(client: Client, requests: Vec<SyncRequest>) -> HubEvent {
    let responses = requests
        .into_iter()
        .map(|request| send_sync_request(&client, request));
    HubEvent::MetadataListed(try_join_all(responses).await)
}

async fn send_sync_request(client: &Client, request: SyncRequest) -> Result<MetadataList, Error> {
    let SyncRequest::WriteMarker(resource, key) = &request else {
        return list_resource_versions(client, request).await;
    };
    match write_sync_marker(client, *resource, key).await {
        Ok(resource_version) => Ok(MetadataList {
            objects: vec![(key.clone(), resource_version)],
            request,
            resource_version,
        }),
        Err(error) => {
            tracing::debug!(object = %key, %error, "cannot write the marker; listing its kind");
            list_resource_versions(client, SyncRequest::List(*resource)).await
        }
    }
}

/// Returns the resource version of the write.
async fn write_sync_marker(
    client: &Client,
    resource: KnownResource,
    key: &ObjectKey,
) -> Result<u64, Error> {
    let path = build_object_path(resource, key.namespace(), key.name()) + "/status";
    let patch = json!({"status": {SYNC_MARKER_FIELD: format!("{:016x}", fastrand::u64(..))}});
    // A CRD without the field would prune it, and return an earlier version with no write.
    let request = ApiRequest::merge_patch(path, &patch)
        .with_param("fieldValidation", "Strict")
        .with_accept(METADATA_ONLY);
    let response: PartialObject = client.request_json(request).await?;
    let version = response.metadata.resource_version;
    version.parse().map_err(|_| Error::Decode(0))
}

#[derive(Deserialize)]
struct PartialObject {
    metadata: ObjectMetadata,
}

async fn list_resource_versions(
    client: &Client,
    request: SyncRequest,
) -> Result<MetadataList, Error> {
    let resource = request.get_resource();
    let mut query = ListQuery {
        metadata_only: true,
        ..ListQuery::new(resource)
    };
    match &request {
        SyncRequest::ListNamespace(_, namespace) => query.namespace = namespace.to_string(),
        // The server reads a single key for this selector.
        SyncRequest::Get(_, key) => query.field_selector = format!("metadata.name={}", key.name()),
        SyncRequest::List(_) | SyncRequest::WriteMarker(..) => {}
    }
    let decode = |json: &str| {
        let PartialObject { metadata } = parse_response(json.as_bytes())?;
        let key = resource.build_key(&metadata.namespace, &metadata.name);
        Ok((key, metadata.resource_version.parse().unwrap_or_default()))
    };
    let (objects, resource_version) = client.list_and_decode_objects(&query, decode).await?;
    Ok(MetadataList {
        request,
        objects,
        resource_version: resource_version.parse().unwrap_or_default(),
    })
}

/// Writes one status at a time, and stops if the server is unavailable.
pub(crate) async fn mark_bindings_stale(client: Client, writes: Vec<StaleStatusWrite>) {
    for StaleStatusWrite { template, write } in writes {
        let request = build_binding_status_request(&template, write).with_accept(METADATA_ONLY);
        if let Err(error) = client.send_request(request).await {
            tracing::debug!(%template, %error, "cannot withdraw the status");
            if error.is_server_unavailable() {
                return;
            }
        }
    }
}

pub(crate) async fn write_binding(client: Client, write: Box<BindingWrite>) -> HubEvent {
    let mut result = client.request_json(build_binding_request(&write)).await;
    if write.resource_version.is_none() && result.as_ref().is_err_and(Error::is_conflict) {
        result = ensure_stored_binding_is_decodable(&client, &write)
            .await
            .and(result);
    }
    HubEvent::BindingWritten { write, result }
}

/// Fails if the binding that has `write.name` cannot be decoded. A mere conflict would make the hub
/// create a second binding, and plan without the stored placement and pending removals.
async fn ensure_stored_binding_is_decodable(
    client: &Client,
    write: &BindingWrite,
) -> Result<(), Error> {
    let namespace = write.template.namespace();
    let path = build_object_path(get_binding_resource(namespace), namespace, &write.name);
    if let Some(object) = client.get_object(path).await? {
        ResourceBinding::decode_object(&object).map_err(Box::new)?;
    }
    Ok(())
}

fn build_binding_request(write: &BindingWrite) -> ApiRequest {
    let namespace = write.template.namespace();
    let resource = ServedResource::from(get_binding_resource(namespace));
    let body = json!({
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "metadata": {"name": write.name, "resourceVersion": write.resource_version},
        "spec": write.plan.binding.as_ref().map(BindingSpec::pack_cluster_lists),
    });
    skip_field_validation(match write.resource_version {
        Some(_) => ApiRequest::replace(resource.build_object_path(namespace, &write.name), &body),
        None => ApiRequest::create(resource.build_collection_path(namespace), &body),
    })
}

pub(crate) async fn delete_binding(client: Client, deletion: Box<BindingDeletion>) -> HubEvent {
    let BindingDeletion {
        template,
        name,
        uid,
    } = *deletion;
    let path = build_object_path(
        get_binding_resource(template.namespace()),
        template.namespace(),
        &name,
    );
    let result = ignore_not_found(
        client
            .send_request(ApiRequest::delete(path, Some(&uid)))
            .await,
    );
    HubEvent::BindingDeleted {
        template,
        result: result.map(drop),
    }
}

pub(crate) async fn write_statuses(client: Client, write: Box<StatusWrite>) -> HubEvent {
    let StatusWrite {
        key,
        binding,
        template,
        warnings,
    } = *write;
    let binding_response =
        binding.map(|write| client.request_json(build_binding_status_request(&key, write)));
    let template_response = template.map(|write| {
        let request = ApiRequest::set_status(write.path, write.resource_version, write.status);
        client.request_json(skip_field_validation(request))
    });
    let (binding, template) = tokio::join!(
        OptionFuture::from(binding_response),
        OptionFuture::from(template_response)
    );
    let template = template.map(|result| result.map(ResourceTemplate::new));
    HubEvent::StatusesWritten(Box::new(StatusResponse {
        key,
        binding,
        template,
        warnings,
    }))
}

fn build_binding_status_request(template: &ObjectKey, write: BindingStatusWrite) -> ApiRequest {
    let resource = get_binding_resource(template.namespace());
    let body = json!({
        "apiVersion": resource.api_version,
        "kind": resource.kind,
        "metadata": {"name": write.name, "resourceVersion": write.resource_version},
        "status": write.status,
    });
    let path = build_object_path(resource, template.namespace(), &write.name) + "/status";
    skip_field_validation(ApiRequest::replace(path, &body))
}

pub(crate) async fn write_policy_status(client: Client, write: Box<PolicyStatusWrite>) -> HubEvent {
    let PolicyStatusWrite {
        resource,
        key,
        resource_version,
        status,
    } = *write;
    let path = build_object_path(resource, key.namespace(), key.name());
    let request = ApiRequest::set_status(path, resource_version, status).with_accept(METADATA_ONLY);
    HubEvent::PolicyStatusWritten {
        policy: key,
        result: client.send_request(request).await.map(drop),
    }
}

pub(crate) async fn patch_cluster(client: Client, patch: Box<ClusterPatch>) -> HubEvent {
    let ClusterPatch {
        cluster,
        resource_version,
        change,
    } = *patch;
    let path = build_object_path(api::CLUSTER, "", &cluster);
    let metadata = json!({"resourceVersion": resource_version.to_string()});
    let request = match change {
        ClusterChange::Status(status) => ApiRequest::merge_patch(
            path + "/status",
            &json!({"metadata": metadata, "status": status}),
        ),
        ClusterChange::Spec(spec) => {
            ApiRequest::merge_patch(path, &json!({"metadata": metadata, "spec": spec}))
        }
    };
    let result = client
        .send_request(request.with_accept(METADATA_ONLY))
        .await
        .map(drop);
    HubEvent::ClusterPatched { cluster, result }
}
