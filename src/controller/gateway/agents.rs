//! The gateway's endpoints for agents. An agent's certificate selects the only Cluster that a
//! request can affect, and no endpoint gives access to the hub's API.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::PeerInfo;
use super::authority::{AgentIdentity, CertificateAuthority, SigningRequest};
use super::registration::{
    Rejection, authenticate_token, authorize_registration, build_cluster_manifest,
};
use crate::api;
use crate::api::cluster::get_agent_id;
use crate::api::gateway::{
    AUTHORITY_PATH, BULK_TUNNEL_PATH, BootstrapToken, CERTIFICATE_PATH, REGISTRATION_PATH,
    RegistrationRequest, RegistrationResponse, STATUS_PATH, StoredToken, TUNNEL_PATH,
    TUNNEL_PROTOCOL,
};
use crate::api::labels::{CLUSTER_NAMESPACE, DELETION_PROTECTED, SYSTEM_NAMESPACE};
use crate::api::object::ObjectExt;
use crate::runtime::client::{
    self, ApiRequest, Client, ListQuery, ProxyBody, ServedResource, TunnelKind,
    build_json_response, build_object_path, build_status_response, ignore_not_found,
    insert_upgrade_headers,
};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::member_directory::MemberDirectory;

const MAX_BODY_BYTES: usize = 64 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a request waits for the hub's cache to contain the agent's Cluster.
const CACHE_TIMEOUT: Duration = Duration::from_secs(2);
const REGISTRATION_CACHE_TIMEOUT: Duration = Duration::from_secs(10);

/// Limits the requests to the hub's API server that unauthenticated callers cause.
static TOKEN_LOOKUP_PERMITS: Semaphore = Semaphore::const_new(4);

pub(super) struct AgentHandler {
    pub(super) hub: Client,
    pub(super) members: Arc<MemberDirectory>,
    pub(super) authority: CertificateAuthority,
    pub(super) agent_image: Option<String>,
    /// Closes the tunnels.
    pub(super) shutdown: CancellationToken,
}

impl From<client::Error> for Rejection {
    /// Only a validation error is about the caller's input, so no other is disclosed.
    fn from(error: client::Error) -> Self {
        if error.is_invalid() {
            return Self::new(StatusCode::UNPROCESSABLE_ENTITY, error.to_string());
        }
        tracing::warn!(%error, "a request of the gateway to the hub's API server failed");
        let message = "a request to the hub's API server failed: see the hub's log";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, message)
    }
}

fn reject_as_bad_request(message: impl Into<String>) -> Rejection {
    Rejection::new(StatusCode::BAD_REQUEST, message)
}

fn reject_as_revoked(identity: &AgentIdentity) -> Rejection {
    let message = format!(
        "the certificate is revoked: Cluster {} was deleted, registered again or joined in push mode",
        identity.cluster_name
    );
    Rejection::new(StatusCode::FORBIDDEN, message)
}

async fn read_json_body<T: DeserializeOwned>(request: Request<Incoming>) -> Result<T, Rejection> {
    let body = Limited::new(request.into_body(), MAX_BODY_BYTES).collect();
    let Ok(Ok(body)) = tokio::time::timeout(BODY_TIMEOUT, body).await else {
        return Err(reject_as_bad_request(format!(
            "the request body is incomplete or exceeds {} KiB",
            MAX_BODY_BYTES >> 10
        )));
    };
    serde_json::from_slice(&body.to_bytes()).map_err(|error| {
        reject_as_bad_request(format!(
            "the request body is invalid at byte {}",
            error.column()
        ))
    })
}

impl AgentHandler {
    pub(super) async fn handle_request(
        &self,
        request: Request<Incoming>,
        peer: &PeerInfo,
    ) -> Response<ProxyBody> {
        let result = self.route_request(request, peer).await;
        result.unwrap_or_else(|Rejection { code, message }| {
            tracing::debug!(peer = %peer.address, cause = message, "rejected an agent's request");
            build_status_response(code, &message)
        })
    }

    async fn route_request(
        &self,
        request: Request<Incoming>,
        peer: &PeerInfo,
    ) -> Result<Response<ProxyBody>, Rejection> {
        let (method, uri) = (request.method().clone(), request.uri().clone());
        let body = match (method, uri.path()) {
            (Method::GET, AUTHORITY_PATH) => json!({"certificate": self.authority.certificate_pem}),
            (Method::POST, REGISTRATION_PATH) => {
                json!(
                    self.register_cluster(read_json_body(request).await?, peer)
                        .await?
                )
            }
            (Method::DELETE, REGISTRATION_PATH) => {
                let is_dry_run = uri.query() == Some("dryRun=All");
                self.delete_cluster(&self.authenticate_agent(peer)?, is_dry_run)
                    .await?;
                json!({})
            }
            (Method::POST, CERTIFICATE_PATH) => {
                let identity = self.authorize_agent(peer).await?;
                let signing_request = SigningRequest::from_request(&read_json_body(request).await?)
                    .map_err(reject_as_bad_request)?;
                json!({"certificate": self.issue_certificate(&identity, &signing_request)?})
            }
            (Method::GET, STATUS_PATH) => {
                let identity = self.authorize_agent(peer).await?;
                json!({"connected": self.members.get_tunnels(&identity.cluster_name).is_connected()})
            }
            (Method::GET, TUNNEL_PATH | BULK_TUNNEL_PATH) => {
                return self.accept_tunnel(request, self.authorize_agent(peer).await?, peer);
            }
            _ => {
                return Err(Rejection::new(
                    StatusCode::NOT_FOUND,
                    "unknown method or path",
                ));
            }
        };
        Ok(build_json_response(StatusCode::OK, &body))
    }

    fn authenticate_agent(&self, peer: &PeerInfo) -> Result<AgentIdentity, Rejection> {
        let identity = (peer.certificates.first()).and_then(|leaf| {
            self.authority
                .verify_agent_certificate(leaf, Timestamp::now())
        });
        identity.ok_or_else(|| {
            let message = "the agent's certificate is missing, expired or from another CA: run \
                           `pennant register` again";
            Rejection::new(StatusCode::UNAUTHORIZED, message)
        })
    }

    async fn authorize_agent(&self, peer: &PeerInfo) -> Result<AgentIdentity, Rejection> {
        let identity = self.authenticate_agent(peer)?;
        let AgentIdentity {
            cluster_name,
            agent_id,
        } = &identity;
        if !self
            .members
            .wait_for_agent(cluster_name, agent_id, CACHE_TIMEOUT)
            .await
        {
            return Err(reject_as_revoked(&identity));
        }
        Ok(identity)
    }

    fn issue_certificate(
        &self,
        identity: &AgentIdentity,
        request: &SigningRequest,
    ) -> Result<String, Rejection> {
        (self
            .authority
            .issue_agent_certificate(identity, request, Timestamp::now()))
        .map_err(|error| Rejection::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
    }

    fn accept_tunnel(
        &self,
        mut request: Request<Incoming>,
        identity: AgentIdentity,
        peer: &PeerInfo,
    ) -> Result<Response<ProxyBody>, Rejection> {
        let protocol = HeaderValue::from_static(TUNNEL_PROTOCOL);
        if request.headers().get(header::UPGRADE) != Some(&protocol) {
            return Err(reject_as_bad_request(format!(
                "the Upgrade header must be {TUNNEL_PROTOCOL}"
            )));
        }
        let kind = match request.uri().path() {
            BULK_TUNNEL_PATH => TunnelKind::Bulk,
            _ => TunnelKind::Primary,
        };
        let reservation =
            (self
                .members
                .reserve_tunnel(&identity.cluster_name, &identity.agent_id, kind))
            .ok_or_else(|| reject_as_revoked(&identity))?;
        let upgrade = hyper::upgrade::on(&mut request);
        let (cluster, address) = (identity.cluster_name, peer.address);
        tokio::spawn(self.shutdown.clone().run_until_cancelled_owned(async move {
            if let Ok(socket) = upgrade.await {
                tracing::info!(cluster, ?kind, peer = %address, "an agent connected");
                let cause = reservation.run_tunnel(TokioIo::new(socket)).await;
                tracing::info!(cluster, ?kind, %cause, "an agent disconnected");
            }
        }));
        let mut response = Response::new(ProxyBody::default());
        *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        insert_upgrade_headers(response.headers_mut(), protocol);
        Ok(response)
    }

    async fn register_cluster(
        &self,
        request: RegistrationRequest,
        peer: &PeerInfo,
    ) -> Result<RegistrationResponse, Rejection> {
        let hub = &self.hub;
        let token = BootstrapToken::parse_token(&request.token).map_err(reject_as_bad_request)?;
        let token_name = StoredToken::format_secret_name(&token.id);
        let token_path = build_object_path(api::SECRET, SYSTEM_NAMESPACE, &token_name);
        let token_secret = {
            let _permit = TOKEN_LOOKUP_PERMITS.acquire().await;
            hub.get_object(&token_path).await?.unwrap_or_default()
        };
        let stored_token = authenticate_token(&token, &token_secret, Timestamp::now())?;

        let signing_request =
            SigningRequest::from_request(&request.certificate).map_err(reject_as_bad_request)?;
        let name = &request.cluster_name;
        let mut manifest =
            build_cluster_manifest(&request, &format!("{:016x}", fastrand::u64(..)))?;
        let hub_uid = read_cluster_uid(hub).await?;
        let clusters = self.read_related_clusters(&request).await?;
        let existing = authorize_registration(&request, &stored_token, &clusters, &hub_uid)?;
        let store_request = match existing {
            Some(existing) => {
                manifest["metadata"]["uid"] = existing["metadata"]["uid"].clone();
                ApiRequest::merge_patch(build_object_path(api::CLUSTER, "", name), &manifest)
            }
            None => {
                let path = ServedResource::from(api::CLUSTER).build_collection_path("");
                ApiRequest::create(path, &manifest)
            }
        };
        hub.send_request(store_request.clone().with_param("dryRun", "All"))
            .await?;
        let mut response = RegistrationResponse {
            certificate: String::new(),
            hub_uid,
            agent_image: self.agent_image.clone(),
            previous_scope: existing.map(|existing| {
                serde_json::from_value(existing["spec"]["rights"].clone()).unwrap_or_default()
            }),
            was_push_member: existing
                .is_some_and(|existing| existing["spec"]["secretRef"].is_object()),
        };
        if request.dry_run {
            return Ok(response);
        }

        // Only one of several concurrent deletions succeeds, so the token is used once.
        let deletion = ApiRequest::delete(token_path, Some(token_secret.get_metadata_field("uid")));
        match hub.send_request(deletion).await {
            Err(error) if error.is_not_found() || error.is_conflict() => {
                return Err(Rejection::for_invalid_token());
            }
            result => drop(result?),
        }
        let stored: Value = hub.request_json(store_request).await?;
        tracing::info!(cluster = name, token = token.id, peer = %peer.address, "registered a pull member");
        let identity = AgentIdentity {
            cluster_name: name.clone(),
            agent_id: get_agent_id(&stored).unwrap_or_default(),
        };
        response.certificate = self.issue_certificate(&identity, &signing_request)?;
        // If the hub saw the deletion of the Secret first, the member would become not ready.
        (self
            .members
            .wait_for_agent(name, &identity.agent_id, REGISTRATION_CACHE_TIMEOUT))
        .await;
        if let Some(existing) = existing {
            let result = self.delete_push_credential(existing).await;
            if let Err(error) = result {
                tracing::warn!(cluster = name, %error, "cannot delete the push credential");
            }
        }
        Ok(response)
    }

    /// Reads the Clusters that have the name or the id of `request`. A list of all would make the
    /// registration of a fleet take quadratic time, so only a new leader uses one.
    async fn read_related_clusters(
        &self,
        request: &RegistrationRequest,
    ) -> Result<Vec<Value>, client::Error> {
        let Some(names) = self.members.list_names_with_id(&request.cluster_id) else {
            return self.hub.list_objects(&ListQuery::new(api::CLUSTER)).await;
        };
        let mut names = BTreeSet::from_iter(names);
        names.insert(request.cluster_name.clone());
        let mut clusters = Vec::new();
        for name in names {
            let path = build_object_path(api::CLUSTER, "", &name);
            clusters.extend(self.hub.get_object(path).await?);
        }
        Ok(clusters)
    }

    /// Keeps a Secret that is outside [`CLUSTER_NAMESPACE`], or that another Cluster refers to.
    async fn delete_push_credential(&self, previous: &Value) -> Result<(), client::Error> {
        let secret_ref = &previous["spec"]["secretRef"];
        let Some(secret_name) =
            (secret_ref["name"].as_str()).filter(|_| secret_ref["namespace"] == CLUSTER_NAMESPACE)
        else {
            return Ok(());
        };
        let mut is_shared = false;
        let check_cluster = |json: &str| {
            let cluster: Value = serde_json::from_str(json).unwrap_or_default();
            is_shared |= cluster["spec"]["secretRef"] == *secret_ref;
        };
        (self.hub)
            .visit_objects(&ListQuery::new(api::CLUSTER), check_cluster)
            .await?;
        if !is_shared {
            let path = build_object_path(api::SECRET, CLUSTER_NAMESPACE, secret_name);
            ignore_not_found(self.hub.send_request(ApiRequest::delete(path, None)).await)?;
        }
        Ok(())
    }

    /// Does nothing if the Cluster no longer belongs to this agent.
    async fn delete_cluster(
        &self,
        identity: &AgentIdentity,
        is_dry_run: bool,
    ) -> Result<(), Rejection> {
        let name = &identity.cluster_name;
        let path = build_object_path(api::CLUSTER, "", name);
        let cluster = self.hub.get_object(&path).await?.unwrap_or_default();
        if get_agent_id(&cluster).as_ref() != Some(&identity.agent_id) {
            return Err(reject_as_revoked(identity));
        }
        if cluster.get_label(DELETION_PROTECTED) == Some("Always") {
            let message = format!(
                "Cluster {name} is protected from deletion by the label {DELETION_PROTECTED}"
            );
            return Err(Rejection::new(StatusCode::CONFLICT, message));
        }
        if is_dry_run {
            return Ok(());
        }
        let deletion = ApiRequest::delete(path, Some(cluster.get_metadata_field("uid")));
        ignore_not_found(self.hub.send_request(deletion).await)?;
        tracing::info!(
            cluster = name,
            "unregistered a pull member at its own request"
        );
        Ok(())
    }
}
