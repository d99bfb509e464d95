//! Renewal of the ServiceAccount tokens in member credentials.
//!
//! A credential's annotations contain the parameters and the time of its next renewal, so the
//! renewer has no state to lose in a restart.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::api;
use crate::api::cluster::Cluster;
use crate::api::condition::truncate_timestamp_to_second;
use crate::api::labels;
use crate::api::object::{ObjectExt, escape_control_chars, set_metadata_entry};
use crate::runtime::client::{
    ApiRequest, Client, Error, WatcherEvent, build_object_path, compute_backoff,
};
use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// The credential's [`TokenRequestConfig`], as JSON.
const TOKEN_REQUEST_ANNOTATION: &str = "pennant.dev/token-request";
/// The expiration time of the credential's token.
const TOKEN_EXPIRES_ANNOTATION: &str = "pennant.dev/token-expires";
/// The time after which the hub renews the token.
const RENEW_AFTER_ANNOTATION: &str = "pennant.dev/renew-after";
/// The wall clock is polled because monotonic timers stop while the machine is suspended.
const CLOCK_POLL_INTERVAL: Duration = Duration::from_mins(1);
/// Makes the first retry wait about 1.6 s.
const INITIAL_BACKOFF_EXPONENT: u32 = 5;

/// The parameters of a TokenRequest.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TokenRequestConfig {
    /// The namespace of the ServiceAccount and of the bound Secret.
    pub(crate) namespace: String,
    /// The name of the ServiceAccount.
    #[serde(rename = "account")]
    pub(crate) service_account: String,
    /// The Secret on the member whose deletion revokes the token.
    #[serde(rename = "anchor")]
    pub bound_secret_name: String,
    /// The UID of that Secret.
    #[serde(rename = "anchorUid")]
    pub(crate) bound_secret_uid: String,
    /// The requested lifetime. The member can issue a shorter one.
    #[serde(rename = "seconds")]
    pub(crate) expiration_seconds: u64,
}

impl TokenRequestConfig {
    /// Reads the annotation of `credential`; `None` if `pennant join` did not create it.
    pub fn from_credential(credential: &Value) -> Option<Self> {
        serde_json::from_str(credential.get_annotation(TOKEN_REQUEST_ANNOTATION)?).ok()
    }

    /// Requests a token from `member`, and stores it in `credential` with its annotations.
    pub(crate) async fn request_token(
        &self,
        member: &Client,
        credential: &mut Value,
    ) -> Result<(), Error> {
        let bound_object = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "name": self.bound_secret_name,
            "uid": self.bound_secret_uid,
        });
        let spec =
            json!({"expirationSeconds": self.expiration_seconds, "boundObjectRef": bound_object});
        let request =
            json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec});
        let account_path =
            build_object_path(api::SERVICE_ACCOUNT, &self.namespace, &self.service_account);
        let TokenResponse { status } = member
            .request_json(ApiRequest::create(account_path + "/token", &request))
            .await?;

        credential["data"]["token"] = BASE64_STANDARD.encode(status.token).into();
        let renew_after = compute_renewal_time(Timestamp::now(), status.expiration_timestamp);
        set_metadata_entry(
            credential,
            "annotations",
            TOKEN_REQUEST_ANNOTATION,
            json!(self).to_string(),
        );
        set_metadata_entry(
            credential,
            "annotations",
            TOKEN_EXPIRES_ANNOTATION,
            status.expiration_timestamp.to_string(),
        );
        set_metadata_entry(
            credential,
            "annotations",
            RENEW_AFTER_ANNOTATION,
            renew_after.to_string(),
        );
        Ok(())
    }
}

#[derive(Deserialize)]
struct TokenResponse {
    status: TokenRequestStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TokenRequestStatus {
    token: String,
    expiration_timestamp: Timestamp,
}

/// After a third of the token's lifetime, which leaves two thirds for an outage. The minimum delay
/// of one minute prevents a renewal loop under clock skew.
fn compute_renewal_time(now: Timestamp, expiration_time: Timestamp) -> Timestamp {
    truncate_timestamp_to_second(
        now + (now.duration_until(expiration_time) / 3).max(SignedDuration::from_mins(1)),
    )
}

/// The expiration time in the annotations of `credential`.
pub fn get_expiration_time(credential: &Value) -> Option<Timestamp> {
    credential
        .get_annotation(TOKEN_EXPIRES_ANNOTATION)?
        .parse()
        .ok()
}

/// The renewal time in the annotations of `credential`.
pub fn get_renewal_time(credential: &Value) -> Option<Timestamp> {
    credential
        .get_annotation(RENEW_AFTER_ANNOTATION)?
        .parse()
        .ok()
}

/// Renews the tokens of the Secrets in `karmada-cluster`. Each Secret has its own task, so an
/// unreachable member delays no other. Dropping the renewer aborts the tasks.
pub(crate) struct TokenRenewer {
    hub: Client,
    /// By Secret name.
    tasks: HashMap<String, AbortOnDropHandle<()>>,
}

impl TokenRenewer {
    /// A renewer with no Secrets.
    pub(crate) fn new(hub: Client) -> Self {
        Self {
            hub,
            tasks: HashMap::new(),
        }
    }

    /// Starts, replaces or aborts the tasks of the Secrets in `event`.
    pub(crate) fn handle_secret_event(&mut self, event: &WatcherEvent<Value>) {
        match event {
            WatcherEvent::Listed(credentials) => {
                self.tasks.clear();
                for credential in credentials {
                    self.start_task(credential);
                }
            }
            WatcherEvent::Applied(credential) => self.start_task(credential),
            WatcherEvent::Deleted(credential) => drop(self.tasks.remove(credential.name())),
            WatcherEvent::Failed(_) => {}
        }
    }

    fn start_task(&mut self, credential: &Value) {
        let task = spawn_task(schedule_renewal(self.hub.clone(), credential.clone()));
        self.tasks.insert(credential.name().to_owned(), task);
    }
}

async fn schedule_renewal(hub: Client, credential: Value) {
    let cluster = credential.name();
    let Some(request) = TokenRequestConfig::from_credential(&credential) else {
        if credential
            .get_annotation(TOKEN_REQUEST_ANNOTATION)
            .is_some()
        {
            tracing::warn!(
                cluster,
                "cannot renew the token: the annotation {TOKEN_REQUEST_ANNOTATION} is invalid"
            );
        }
        return;
    };
    let renewal_time = get_renewal_time(&credential).unwrap_or_default();
    while let Ok(delay) = Duration::try_from(Timestamp::now().duration_until(renewal_time)) {
        tokio::time::sleep(delay.min(CLOCK_POLL_INTERVAL)).await;
    }
    let mut exponent = INITIAL_BACKOFF_EXPONENT;
    while let Err(error) = renew_token(&hub, &credential, &request).await {
        let error = escape_control_chars(&format!("{error:#}"));
        tracing::warn!(cluster, %error, "cannot renew the token");
        tokio::time::sleep(compute_backoff(exponent, CLOCK_POLL_INTERVAL)).await;
        exponent += 1;
    }
}

async fn renew_token(
    hub: &Client,
    credential: &Value,
    request: &TokenRequestConfig,
) -> anyhow::Result<()> {
    let name = credential.name();
    let cluster = hub
        .get_object(build_object_path(api::CLUSTER, "", name))
        .await?
        .with_context(|| format!("Cluster {name} does not exist"))?;
    let cluster = Cluster::from_object(&cluster)?;
    if cluster.spec.secret_ref.as_ref().is_none_or(|reference| {
        api::SECRET.build_key(&reference.namespace, &reference.name) != credential.to_key()
    }) {
        return Ok(());
    }
    // The precondition prevents overwriting the token of a concurrent `pennant join`.
    let mut patch =
        json!({"metadata": {"resourceVersion": credential.get_metadata_field("resourceVersion")}});
    request
        .request_token(
            &crate::runtime::connect::build_member_client(&cluster, credential)?,
            &mut patch,
        )
        .await?;
    hub.send_request(ApiRequest::merge_patch(
        build_object_path(api::SECRET, labels::CLUSTER_NAMESPACE, name),
        &patch,
    ))
    .await?;
    tracing::info!(cluster = name, "renewed the token");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_time_is_one_third_of_lifetime_with_minimum_delay() {
        let to_timestamp = |second| Timestamp::from_second(second).unwrap();
        assert_eq!(
            compute_renewal_time(to_timestamp(1000), to_timestamp(4000)),
            to_timestamp(2000)
        );
        assert_eq!(
            compute_renewal_time(to_timestamp(1000), to_timestamp(500)),
            to_timestamp(1060)
        );
    }
}
