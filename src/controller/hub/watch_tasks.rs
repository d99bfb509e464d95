//! The task behind each [`HubWatchKey`].

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Notify;

use super::requests::SYNC_MARKER_FIELD;
use super::rollout_requests::build_snapshot_query;
use super::state::{BINDING_RESOURCES, HubWatchEvent, HubWatchKey};
use crate::api;
use crate::api::binding::ResourceBinding;
use crate::api::decode::get_decode_error;
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::propagation::interpreter;
use crate::propagation::plan::ResourceTemplate;
use crate::runtime::client::{Client, Error, ListQuery, compute_backoff, parse_response};
use crate::runtime::watch_registry::WatchSender;

/// An unchanged hub responds to each discovery request with 304 Not Modified.
const MAX_DISCOVERY_INTERVAL: Duration = Duration::from_secs(60);
/// Limits the backoff after a failed discovery request to about three seconds.
const MAX_FAILURE_EXPONENT: u32 = 6;

type HubWatchSender = WatchSender<HubWatchKey, HubWatchEvent>;

pub(crate) async fn run_watch(client: Client, sender: HubWatchSender, crd_changed: Arc<Notify>) {
    let query = match sender.key() {
        HubWatchKey::Discovery => return poll_discovery(&client, &sender, &crd_changed).await,
        HubWatchKey::Templates(kind) => {
            let resource = sender
                .wait_until_served(
                    &client,
                    &kind.api_version,
                    &kind.kind,
                    HubWatchEvent::ResourceResolved,
                )
                .await;
            let query = ListQuery::new(resource);
            let decode = |json: &str| decode_template(json, &query);
            return sender
                .list_and_watch_by_page(
                    &client,
                    &query,
                    decode,
                    HubWatchEvent::Templates,
                    HubWatchEvent::TemplatePage,
                )
                .await;
        }
        HubWatchKey::Resource(resource) if BINDING_RESOURCES.contains(resource) => {
            let queries = [ListQuery::new(*resource)];
            let decode = |json: &str| Ok(decode_binding(json, &queries[0]));
            return sender
                .list_and_watch(&client, &queries, decode, HubWatchEvent::Bindings)
                .await;
        }
        HubWatchKey::Resource(api::ROLLOUT) => ListQuery::new(api::ROLLOUT),
        HubWatchKey::Resource(resource) => {
            let query = ListQuery::new(*resource);
            let decode = |json: &str| decode_configuration(json, &query);
            return sender
                .list_and_watch_by_page(
                    &client,
                    &query,
                    decode,
                    HubWatchEvent::Objects,
                    HubWatchEvent::ObjectPage,
                )
                .await;
        }
        HubWatchKey::Snapshots => build_snapshot_query(),
        HubWatchKey::Credentials(namespace) => ListQuery {
            namespace: namespace.to_string(),
            ..ListQuery::new(api::SECRET)
        },
    };
    let decode = |json: &str| query.decode_object(json);
    sender
        .list_and_watch(
            &client,
            std::slice::from_ref(&query),
            decode,
            HubWatchEvent::Objects,
        )
        .await;
}

fn decode_template(json: &str, query: &ListQuery) -> Result<ResourceTemplate, Error> {
    let object = query.decode_object(json)?;
    if let Some(error) = get_decode_error(&object) {
        let template = escape_control_chars(&object.to_key().to_string());
        let cause = escape_control_chars(&error.to_string());
        tracing::warn!(
            template,
            cause,
            "the template is invalid, and is not propagated"
        );
    }
    Ok(ResourceTemplate::new(object))
}

/// Decodes a Cluster, policy, interpreter or CRD, without the fields that the hub does not read.
fn decode_configuration(json: &str, query: &ListQuery) -> Result<Value, Error> {
    let mut object = query.decode_object(json)?;
    if let Some(Value::Object(status)) = object.get_mut("status") {
        status.remove(SYNC_MARKER_FIELD);
    }
    Ok(if query.resource.kind == api::CRD.kind {
        interpreter::reduce_crd(object)
    } else {
        object
    })
}

/// Logs and skips an undecodable binding, which would otherwise fail the watch of all bindings.
fn decode_binding(json: &str, query: &ListQuery) -> Option<Box<ResourceBinding>> {
    let binding = parse_response(json.as_bytes())
        .ok()
        .filter(ResourceBinding::has_valid_name);
    // Only a failure pays for the untyped decoding that names the object.
    if binding.is_none()
        && let Ok(object) = query.decode_object(json)
        && let Err(error) = ResourceBinding::from_object(&object)
    {
        tracing::warn!(%error, "the binding is undecodable or has an invalid name");
    }
    binding.map(Box::new)
}

/// Sends the kinds that can be templates whenever they change.
///
/// Discovery cannot be watched and lags behind the CRDs, so each notification of `crd_changed`
/// resets the backoff.
async fn poll_discovery(client: &Client, sender: &HubWatchSender, crd_changed: &Notify) {
    let mut etag = None;
    let mut exponent: u32 = 0;
    while !sender.is_closed() {
        exponent = exponent.saturating_add(1);
        match client.discover_resources_if_changed(etag.clone()).await {
            Ok(None) => {}
            Ok(Some(discovery)) => {
                let resources = discovery
                    .iter_template_kinds(interpreter::is_propagatable_kind)
                    .map(|served| served.resource.clone())
                    .collect();
                etag = discovery.etag;
                sender
                    .send_event(HubWatchEvent::ResourcesDiscovered(Ok(resources)))
                    .await;
            }
            Err(error) => {
                etag = None;
                exponent = exponent.min(MAX_FAILURE_EXPONENT);
                sender
                    .send_event(HubWatchEvent::ResourcesDiscovered(Err(error)))
                    .await;
            }
        }
        let interval = compute_backoff(exponent, MAX_DISCOVERY_INTERVAL);
        if tokio::time::timeout(interval, crd_changed.notified())
            .await
            .is_ok()
        {
            exponent = 0;
        }
    }
}
