//! Serves the hub's users. Each request is authenticated and authorized on the hub, and logged.
//!
//! | Path | Response |
//! |---|---|
//! | `/clusters/NAME/PATH` | That of the member's API server for `PATH` |
//! | `/plan-inputs/NAMESPACE/PATH` | The part of the hub's list at `PATH` that the namespace's plans read |

mod attributes;
mod plan_inputs;
mod request_limit;
mod reviewer;

use std::sync::Arc;

use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use self::attributes::{RequestAttributes, RequestError, RequestTarget};
use self::plan_inputs::PlanInput;
use self::request_limit::{MAX_REQUESTS_PER_USER, RequestLimiter};
use self::reviewer::{AccessReviewer, UserInfo};
use super::PeerInfo;
use crate::runtime::client::{
    self, CallerAuthorization, Client, ProxyBody, build_json_response, build_status_response,
};
use crate::runtime::member_directory::MemberDirectory;

/// A response that the gateway sends instead of the requested one.
#[derive(Debug)]
struct AccessError {
    code: StatusCode,
    message: String,
}

impl AccessError {
    fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }

    /// `cause` is only logged, since it can name addresses that the caller must not learn.
    fn from_unavailable_server(server: &str, cause: &dyn std::fmt::Display) -> Self {
        tracing::warn!(
            server,
            cause = cause.to_string(),
            "the gateway cannot serve a request"
        );
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("{server} is unavailable to the gateway; the hub's log has the cause"),
        )
    }
}

impl From<RequestError> for AccessError {
    fn from(error: RequestError) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error.to_string())
    }
}

impl From<client::Error> for AccessError {
    fn from(error: client::Error) -> Self {
        Self::from_unavailable_server("the hub's API server", &error)
    }
}

/// What a request addresses.
enum Route {
    /// The API of the named member.
    Member(String),
    /// The plan inputs of the named namespace.
    PlanInputs(String),
}

impl Route {
    /// Removes the route's prefix from `target`.
    fn pop_prefix(target: &mut RequestTarget) -> Result<Self, AccessError> {
        match (
            target.pop_first_segment().as_deref(),
            target.pop_first_segment(),
        ) {
            (Some("clusters"), Some(name)) => Ok(Self::Member(name)),
            (Some("plan-inputs"), Some(namespace)) => Ok(Self::PlanInputs(namespace)),
            _ => Err(AccessError::new(
                StatusCode::NOT_FOUND,
                "unknown path: expected /clusters/NAME/ and a path of that member's API",
            )),
        }
    }
}

/// The fields of a request's log line. It has no query or body, which can contain Secret values.
#[derive(Default)]
struct AuditRecord {
    user: Option<String>,
    cluster: Option<String>,
    action: Option<String>,
}

pub(super) struct AccessHandler {
    hub: Client,
    /// Has no credential of its own, since a client certificate would take precedence over the
    /// caller's token.
    anonymous_hub: Option<Client>,
    members: Arc<MemberDirectory>,
    reviewer: AccessReviewer,
    limiter: RequestLimiter,
}

impl AccessHandler {
    pub(super) fn new(hub: Client, members: Arc<MemberDirectory>) -> Self {
        let mut anonymous_config = hub.get_config().clone();
        anonymous_config.auth_info = kube::config::AuthInfo::default();
        Self {
            anonymous_hub: Client::new(anonymous_config).ok(),
            reviewer: AccessReviewer::new(hub.clone()),
            limiter: RequestLimiter::default(),
            hub,
            members,
        }
    }

    pub(super) async fn handle_request(
        &self,
        request: Request<Incoming>,
        peer: &PeerInfo,
    ) -> Response<ProxyBody> {
        let mut log_guard = AuditLogGuard {
            record: AuditRecord::default(),
            peer,
            code: None,
        };
        let result = self
            .serve_request(request, peer, &mut log_guard.record)
            .await;
        let response =
            result.unwrap_or_else(|error| build_status_response(error.code, &error.message));
        log_guard.code = Some(response.status().as_u16());
        response
    }

    async fn serve_request(
        &self,
        request: Request<Incoming>,
        peer: &PeerInfo,
        record: &mut AuditRecord,
    ) -> Result<Response<ProxyBody>, AccessError> {
        let user = (self.reviewer)
            .authenticate_caller(request.headers(), &peer.certificates)
            .await?;
        record.user = Some(user.username.clone());
        let permit = self
            .limiter
            .try_acquire_permit(&user.username)
            .ok_or_else(|| {
                AccessError::new(
                    StatusCode::TOO_MANY_REQUESTS,
                    format!("a user can have at most {MAX_REQUESTS_PER_USER} open requests"),
                )
            })?;
        let mut target = RequestTarget::from_uri(request.uri())?;
        let route = Route::pop_prefix(&mut target)?;
        let attributes = RequestAttributes::from_request(request.method(), &target)?;
        record.action = Some(attributes.to_string());
        reject_impersonation(request.headers())?;
        let cluster = match route {
            Route::PlanInputs(namespace) => {
                return self.serve_plan_input(&user, &attributes, &namespace).await;
            }
            Route::Member(name) => record.cluster.insert(name),
        };
        for permission in attributes.list_required_permissions(request.headers()) {
            self.reviewer.require_permission(&user, &permission).await?;
        }

        let mut request = request;
        *request.uri_mut() = (target.encode_path_and_query().parse())
            .map_err(|_| AccessError::from(RequestError::TooLong))?;
        if attributes.is_self_review() {
            return self.forward_self_review(request).await;
        }
        // An upgraded connection outlives the response body, and holds the request's extensions.
        let permit = Arc::new(permit);
        request.extensions_mut().insert(permit.clone());
        let response = self.forward_to_member(cluster, request).await?;
        Ok(response.map(|body| {
            let body = body.map_frame(move |frame| {
                let _held_permit = &permit;
                frame
            });
            body.boxed_unsync()
        }))
    }

    async fn forward_to_member(
        &self,
        name: &str,
        request: Request<Incoming>,
    ) -> Result<Response<ProxyBody>, AccessError> {
        let member = self.members.get_member(name).ok_or_else(|| {
            AccessError::new(
                StatusCode::NOT_FOUND,
                format!("the hub has no member {name:?}"),
            )
        })?;
        let server = format!("member {name}");
        let client = (member.client)
            .map_err(|cause| AccessError::from_unavailable_server(&server, &cause))?;
        match client.forward_request(request).await {
            // A 401 would tell the caller that its own credential is invalid.
            Ok(response) if response.status() == StatusCode::UNAUTHORIZED => Err(
                AccessError::from_unavailable_server(&server, &"the hub's credential was rejected"),
            ),
            result => result.map_err(|cause| AccessError::from_unavailable_server(&server, &cause)),
        }
    }

    /// The hub's RBAC decides what the caller may do on a member, so the hub answers `auth can-i`.
    async fn forward_self_review(
        &self,
        mut request: Request<Incoming>,
    ) -> Result<Response<ProxyBody>, AccessError> {
        let authorization = request.headers().get(header::AUTHORIZATION).cloned();
        let (authorization, hub) = authorization.zip(self.anonymous_hub.as_ref()).ok_or_else(
            || {
                AccessError::new(
                    StatusCode::NOT_IMPLEMENTED,
                    "a self review through the gateway requires a bearer token; send it to the hub",
                )
            },
        )?;
        request
            .extensions_mut()
            .insert(CallerAuthorization(authorization));
        Ok(hub.forward_request(request).await?)
    }

    async fn serve_plan_input(
        &self,
        user: &UserInfo,
        attributes: &RequestAttributes,
        namespace: &str,
    ) -> Result<Response<ProxyBody>, AccessError> {
        if let RequestAttributes::Resource(request) = attributes
            && let Some(input) = PlanInput::from_request(request)
        {
            let permission = input.get_required_permission(namespace);
            self.reviewer.require_permission(user, &permission).await?;
            let list = input.read_list(&self.hub, request, namespace).await?;
            return Ok(build_json_response(StatusCode::OK, &list));
        }
        Err(AccessError::new(
            StatusCode::FORBIDDEN,
            format!(
                "forbidden: the plan inputs of namespace {namespace} do not allow {attributes}"
            ),
        ))
    }
}

/// Logs on drop, so that a caller that disconnects after its request was forwarded is logged too.
struct AuditLogGuard<'a> {
    record: AuditRecord,
    peer: &'a PeerInfo,
    /// The response's status; `None` if there was none.
    code: Option<u16>,
}

impl Drop for AuditLogGuard<'_> {
    fn drop(&mut self) {
        tracing::info!(
            user = self.record.user.as_deref(),
            peer = %self.peer.address,
            cluster = self.record.cluster.as_deref(),
            action = self.record.action.as_deref(),
            code = self.code,
            "gateway request"
        );
    }
}

/// Dropping the headers instead would run the request with more permissions than the caller meant.
fn reject_impersonation(headers: &HeaderMap) -> Result<(), AccessError> {
    match headers
        .keys()
        .find(|name| name.as_str().starts_with("impersonate-"))
    {
        None => Ok(()),
        Some(name) => Err(AccessError::new(
            StatusCode::FORBIDDEN,
            format!("forbidden: the gateway does not support impersonation (header {name})"),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_impersonation_header_is_rejected() {
        for (name, expected_code) in [
            ("Impersonate-User", Some(StatusCode::FORBIDDEN)),
            ("impersonate-GROUP", Some(StatusCode::FORBIDDEN)),
            ("Impersonate-Extra-scopes", Some(StatusCode::FORBIDDEN)),
            ("Accept", None),
        ] {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), "x".parse().unwrap())]);
            let code = reject_impersonation(&headers).err().map(|error| error.code);
            assert_eq!(code, expected_code, "{name}");
        }
    }
}
