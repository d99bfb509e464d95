//! Installs the admission policies that keep templates inert on the hub, and disables objects
//! stored before them.

use std::time::Duration;

use serde_json::{Value, json};

use super::{HubError, install_optional_objects, wrap_request_error};
use crate::api::KnownResource;
use crate::api::object::ObjectExt;
use crate::propagation::interpreter::inert;
use crate::propagation::interpreter::inert::{
    REWRITTEN_KINDS, VALIDATING_BINDING, VALIDATING_POLICY, VALIDATING_WEBHOOKS,
};
use crate::runtime::client;
use crate::runtime::client::{ApiRequest, Client, ListQuery, ServedResource, ignore_not_found};
use crate::runtime::poll::{PollStatus, poll_until};
use crate::runtime::reflector::Reflector;

/// How long an API server may take to enforce a stored admission policy.
const ENFORCEMENT_TIMEOUT: Duration = Duration::from_secs(30);
/// An API server reloads its admission policies once a second.
const POLICY_RELOAD_DELAY: Duration = Duration::from_secs(2);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);
const PATCH_RETRY_DELAY: Duration = Duration::from_secs(5);

/// Returns the kinds of admission policy that the server serves, for [`watch_policies`].
pub(crate) async fn disable_templates(client: &Client) -> Result<Vec<KnownResource>, HubError> {
    let mutating_kinds = find_mutating_policy_kinds(client)
        .await
        .map_err(wrap_request_error("discover MutatingAdmissionPolicy"))?;
    let policy_kinds: Vec<_> = [VALIDATING_POLICY]
        .into_iter()
        .chain(mutating_kinds.map(|[policy, _]| policy))
        .collect();
    // Stored policies are disabled first, since one may deny any later write.
    let mut has_changed = false;
    for &kind in &policy_kinds {
        let bindings = if kind == VALIDATING_POLICY {
            list_objects(client, VALIDATING_BINDING, |_| true).await?
        } else {
            Vec::new()
        };
        let needs_patch = |policy: &Value| inert::build_policy_patch(policy, &bindings).is_some();
        for policy in list_objects(client, kind, needs_patch).await? {
            has_changed = true;
            if let Err(error) = patch_policy(client, kind, &policy, &bindings).await {
                tracing::warn!(%error, "cannot disable {}", policy.to_key());
            }
        }
    }
    if has_changed {
        tokio::time::sleep(POLICY_RELOAD_DELAY).await;
    }

    let Some(mutating_kinds) = mutating_kinds else {
        tracing::warn!("{}", inert::POLICIES_UNAVAILABLE_MESSAGE);
        return Ok(policy_kinds);
    };
    match install_optional_objects(client, inert::build_mutating_policies(mutating_kinds)).await? {
        None => return Ok(policy_kinds),
        Some(0) => {}
        Some(_) => wait_for_enforcement(client).await,
    }
    for kind in REWRITTEN_KINDS {
        let is_active = |object: &Value| inert::describe_hub_effect(object).is_some();
        for object in list_objects(client, kind, is_active).await? {
            // An empty patch passes through admission like any other write.
            let patch = ApiRequest::merge_patch(
                client::build_object_path(kind, "", object.name()),
                &json!({}),
            );
            match retry_until_disabled(client, patch).await {
                Ok(()) => log_disabled_object(&object),
                Err(cause) => tracing::warn!(cause, "cannot disable {}", object.to_key()),
            }
        }
    }
    Ok(policy_kinds)
}

/// The kinds of a MutatingAdmissionPolicy and its binding, at the newest version that the server
/// serves.
pub(crate) async fn find_mutating_policy_kinds(
    client: &Client,
) -> Result<Option<[KnownResource; 2]>, client::Error> {
    for kinds @ [policy, _] in inert::MUTATING_POLICY_VERSIONS {
        if client
            .discover_resource(policy.api_version, policy.kind)
            .await?
            .is_some()
        {
            return Ok(Some(kinds));
        }
    }
    Ok(None)
}

fn log_disabled_object(object: &Value) {
    tracing::info!(
        "disabled {} on the hub; set the label {}=true to keep it active",
        object.to_key(),
        inert::HUB_ONLY_LABEL
    );
}

/// Keeps only the objects that pass `filter`, since CRDs are large.
async fn list_objects(
    client: &Client,
    kind: KnownResource,
    filter: impl Fn(&Value) -> bool,
) -> Result<Vec<Value>, HubError> {
    let query = ListQuery {
        page_size: 50,
        ..ListQuery::new(kind)
    };
    let response = client
        .list_and_decode_objects(&query, |json| {
            Ok(Some(query.decode_object(json)?).filter(&filter))
        })
        .await;
    let (objects, _) = ignore_not_found(response)
        .map_err(wrap_request_error(format!("list {}", kind.plural)))?
        .unwrap_or_default();
    Ok(objects.into_iter().flatten().collect())
}

/// The policy for webhooks is installed last, so the others are enforced once it is.
async fn wait_for_enforcement(client: &Client) {
    let webhook = json!({
        "name": "probe.pennant.dev",
        "clientConfig": {"service": {"namespace": "default", "name": "probe"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    });
    let KnownResource {
        api_version, kind, ..
    } = VALIDATING_WEBHOOKS;
    let probe = json!({
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"generateName": "probe-"},
        "webhooks": [webhook],
    });
    let dry_run = ApiRequest::create(
        ServedResource::from(VALIDATING_WEBHOOKS).build_collection_path(""),
        &probe,
    )
    .with_param("dryRun", "All");
    if let Err(cause) = retry_until_disabled(client, dry_run).await {
        tracing::warn!(
            cause,
            "the hub's MutatingAdmissionPolicies are not enforced"
        );
    }
}

/// Sends `request` until the server returns an object that has no effect on the hub. The error is
/// the last cause.
async fn retry_until_disabled(client: &Client, request: ApiRequest) -> Result<(), String> {
    let send_request =
        async || match ignore_not_found(client.request_json::<Value>(request.clone()).await) {
            Ok(object)
                if object
                    .as_ref()
                    .and_then(inert::describe_hub_effect)
                    .is_none() =>
            {
                Ok(PollStatus::Ready(()))
            }
            Ok(_) => Ok(PollStatus::Pending(
                "the API server did not mutate the object; check that its admission plugin \
             MutatingAdmissionPolicy is enabled"
                    .to_owned(),
            )),
            Err(error) if error.is_forbidden() => Err(error.to_string()),
            Err(error) => Ok(PollStatus::Pending(error.to_string())),
        };
    let compute_interval = |elapsed: Duration| elapsed.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
    match poll_until(ENFORCEMENT_TIMEOUT, compute_interval, send_request).await? {
        PollStatus::Ready(()) => Ok(()),
        PollStatus::Pending(cause) => Err(cause),
    }
}

async fn patch_policy(
    client: &Client,
    kind: KnownResource,
    stored: &Value,
    bindings: &[Value],
) -> Result<(), client::Error> {
    let Some(patch) = inert::build_policy_patch(stored, bindings) else {
        return Ok(());
    };
    match client
        .request_json::<Value>(ApiRequest::merge_patch(
            client::build_object_path(kind, "", stored.name()),
            &patch,
        ))
        .await
    {
        Ok(patched)
            if inert::is_disabled_admission(&patched) && !inert::is_disabled_admission(stored) =>
        {
            log_disabled_object(stored);
            Ok(())
        }
        // After a conflict, the watch delivers the newer version.
        Err(error) if !error.is_not_found() && !error.is_conflict() => Err(error),
        _ => Ok(()),
    }
}

/// Disables each admission policy when it is stored. A standby does so too, since a policy may deny
/// Lease writes.
pub(crate) async fn watch_policies(client: Client, kind: KnownResource) {
    let mut policies = Reflector::watch_objects(&client, ListQuery::new(kind));
    let mut bindings = Reflector::watch_objects(&client, ListQuery::new(VALIDATING_BINDING));
    bindings.wait_until_listed().await;
    loop {
        // Only a validating policy can be advisory.
        let mut current_bindings = bindings.list_values();
        current_bindings.retain(|_| kind == VALIDATING_POLICY);
        let mut has_failed = false;
        for policy in policies.list_values() {
            if let Err(error) = patch_policy(&client, kind, &policy, &current_bindings).await {
                tracing::warn!(%error, "cannot disable {}", policy.to_key());
                has_failed = true;
            }
        }
        tokio::select! {
            () = policies.wait_for_change() => {}
            () = bindings.wait_for_change() => {}
            () = tokio::time::sleep(PATCH_RETRY_DELAY), if has_failed => {}
        }
    }
}
