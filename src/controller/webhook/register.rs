//! Renews the serving certificate, and keeps the ValidatingWebhookConfiguration up to date.

use std::convert::Infallible;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Uri;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::certificate::ServingCertificate;
use super::{REQUEST_TIMEOUT, WebhookError, review};
use crate::api;
use crate::api::object::{ObjectExt, compute_digest, get_api_group};
use crate::api::{KnownResource, labels};
use crate::propagation::interpreter::inert::VALIDATING_WEBHOOKS;
use crate::runtime::client;
use crate::runtime::client::{ApiRequest, Client, ServedResource, compute_backoff};

const WEBHOOK_NAME: &str = "admission.pennant.dev";
const CERTIFICATE_SECRET_NAME: &str = "webhook";
const RECONCILE_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) async fn maintain_registration(
    client: &Client,
    url: &Uri,
    acceptor_sender: watch::Sender<Option<TlsAcceptor>>,
) -> Infallible {
    let mut failure_count = 0;
    loop {
        match reconcile_registration(client, url, &acceptor_sender).await {
            Ok(true) => {
                failure_count = 0;
                tokio::time::sleep(RECONCILE_INTERVAL).await;
            }
            result => {
                // A new hub has no system Namespace yet, and another process may renew
                // concurrently.
                match result {
                    Ok(_) => {}
                    Err(WebhookError::Request(error))
                        if error.is_not_found() || error.is_conflict() => {}
                    Err(error) => tracing::warn!(%error, "cannot register the webhook"),
                }
                failure_count += 1;
                tokio::time::sleep(compute_backoff(failure_count, RECONCILE_INTERVAL)).await;
            }
        }
    }
}

/// Makes at most one write, and returns true if none was needed.
async fn reconcile_registration(
    client: &Client,
    url: &Uri,
    acceptor_sender: &watch::Sender<Option<TlsAcceptor>>,
) -> Result<bool, WebhookError> {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let now = Timestamp::now();
    let path = client::build_object_path(
        api::SECRET,
        labels::SYSTEM_NAMESPACE,
        CERTIFICATE_SECRET_NAME,
    );
    let stored = client.get_object(&path).await?.unwrap_or_default();
    let certificate = ServingCertificate::from_secret(&stored);
    let Some(acceptor) = certificate.build_acceptor(host, now) else {
        let secret = json!({
            "metadata": {
                "name": CERTIFICATE_SECRET_NAME,
                "resourceVersion": stored["metadata"]["resourceVersion"],
            },
            "stringData": certificate.issue_successor(host, now)?.to_string_data(),
        });
        let secrets =
            ServedResource::from(api::SECRET).build_collection_path(labels::SYSTEM_NAMESPACE);
        client
            .send_request(if stored.is_null() {
                ApiRequest::create(secrets, &secret)
            } else {
                ApiRequest::replace(path, &secret)
            })
            .await?;
        tracing::info!(host, "issued the webhook's certificate");
        return Ok(false);
    };

    let desired = build_webhook_configuration(url, &certificate.ca_bundle_pem);
    let path = client::build_object_path(VALIDATING_WEBHOOKS, "", WEBHOOK_NAME);
    let registered = client.get_object(&path).await?.unwrap_or_default();
    let is_current =
        registered.get_annotation(labels::HASH) == desired.get_annotation(labels::HASH);
    // The previous certificate is served until the registered CA bundle contains the new one.
    if is_current || acceptor_sender.borrow().is_none() {
        acceptor_sender.send_replace(Some(acceptor));
    }
    if !is_current {
        client
            .send_request(ApiRequest::apply(path, desired.to_string()).with_force())
            .await?;
    }
    Ok(is_current)
}

fn build_webhook_configuration(url: &Uri, ca_bundle: &str) -> Value {
    let build_rule = |kind: KnownResource| {
        let groups = [get_api_group(kind.api_version)];
        let operations = if kind == api::DATABASE {
            &["CREATE", "UPDATE", "DELETE"][..]
        } else {
            &["CREATE", "UPDATE"]
        };
        json!({
            "apiGroups": groups,
            "apiVersions": ["*"],
            "resources": [kind.plural],
            "operations": operations,
        })
    };
    let webhooks = json!([{
        "name": WEBHOOK_NAME,
        "clientConfig": {"url": url.to_string(), "caBundle": BASE64_STANDARD.encode(ca_bundle)},
        "rules": review::iter_reviewed_kinds().map(build_rule).collect::<Vec<_>>(),
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Ignore",
        "timeoutSeconds": REQUEST_TIMEOUT.as_secs(),
    }]);
    let hash = compute_digest(webhooks.to_string());
    json!({
        "apiVersion": VALIDATING_WEBHOOKS.api_version,
        "kind": VALIDATING_WEBHOOKS.kind,
        "metadata": {"name": WEBHOOK_NAME, "annotations": {labels::HASH: hash}},
        "webhooks": webhooks,
    })
}

/// A stale registration only delays writes, so a failure is logged and not retried.
pub(crate) async fn delete_registration(client: &Client) {
    let path = client::build_object_path(VALIDATING_WEBHOOKS, "", WEBHOOK_NAME);
    if let Ok(Some(_)) = client.get_object(&path).await
        && let Err(error) = client.send_request(ApiRequest::delete(path, None)).await
    {
        tracing::warn!(%error, "cannot delete ValidatingWebhookConfiguration {WEBHOOK_NAME}");
    }
}
