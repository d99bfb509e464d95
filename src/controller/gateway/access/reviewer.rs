//! Delegates authentication and authorization to the hub's API server. Nothing is cached, so a
//! revoked permission applies to the next request.

use std::sync::Arc;

use http::{HeaderMap, StatusCode, header};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;

use super::AccessError;
use super::attributes::RequestAttributes;
use crate::api;
use crate::runtime::client::{ApiRequest, Client, build_object_path};

/// Bounds the load that callers, authenticated or not, put on the hub under the hub's identity.
const MAX_CONCURRENT_REVIEWS: usize = 8;
/// The ConfigMap in `kube-system` in which an API server publishes its `--client-ca-file`.
const AUTHENTICATION_CONFIG_MAP: &str = "extension-apiserver-authentication";

/// An authenticated caller.
#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct UserInfo {
    pub(super) username: String,
    uid: String,
    groups: Vec<String>,
    extra: Map<String, Value>,
}

pub(super) struct AccessReviewer {
    hub: Client,
    /// Separate, so that invalid credentials do not delay the authorization of valid ones.
    authentication_permits: Semaphore,
    authorization_permits: Semaphore,
}

impl AccessReviewer {
    pub(super) fn new(hub: Client) -> Self {
        Self {
            hub,
            authentication_permits: Semaphore::new(MAX_CONCURRENT_REVIEWS),
            authorization_permits: Semaphore::new(MAX_CONCURRENT_REVIEWS),
        }
    }

    /// Tries the client certificate, then the bearer token, as an API server does.
    pub(super) async fn authenticate_caller(
        &self,
        headers: &HeaderMap,
        certificates: &[CertificateDer<'_>],
    ) -> Result<UserInfo, AccessError> {
        let _permit = self.authentication_permits.acquire().await;
        if !certificates.is_empty() {
            let path = build_object_path(api::CONFIG_MAP, "kube-system", AUTHENTICATION_CONFIG_MAP);
            let config_map = self.hub.get_object(path).await?.unwrap_or_default();
            let ca_bundle = config_map["data"]["client-ca-file"].as_str();
            if let Some(user) =
                verify_client_certificate(certificates, ca_bundle.unwrap_or_default())
            {
                return Ok(user);
            }
        }
        if let Some(token) = get_bearer_token(headers) {
            let path = "/apis/authentication.k8s.io/v1/tokenreviews";
            let request = ApiRequest::create(path, &json!({"spec": {"token": token}}));
            let review: Value = self.hub.request_json(request).await?;
            if review["status"]["authenticated"] == true
                && let Ok(user) = UserInfo::deserialize(&review["status"]["user"])
            {
                return Ok(user);
            }
        }
        Err(AccessError::new(
            StatusCode::UNAUTHORIZED,
            "the gateway requires a bearer token or client certificate that the hub accepts",
        ))
    }

    /// Fails with 403 unless the hub grants `permission` to `user`.
    pub(super) async fn require_permission(
        &self,
        user: &UserInfo,
        permission: &RequestAttributes,
    ) -> Result<(), AccessError> {
        let mut spec = permission.to_review_spec();
        spec["user"] = user.username.as_str().into();
        spec["uid"] = user.uid.as_str().into();
        spec["groups"] = json!(user.groups);
        spec["extra"] = json!(user.extra);
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        let request = ApiRequest::create(path, &json!({"spec": spec}));
        let _permit = self.authorization_permits.acquire().await;
        let review: Value = self.hub.request_json(request).await?;
        if review["status"]["allowed"] == true {
            return Ok(());
        }
        Err(AccessError::new(
            StatusCode::FORBIDDEN,
            format!(
                "forbidden: user {:?} cannot {permission} on the hub",
                user.username
            ),
        ))
    }
}

fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    Some(token.trim()).filter(|token| scheme.eq_ignore_ascii_case("bearer") && !token.is_empty())
}

/// Returns the subject of `chain` if a CA of the PEM `ca_bundle` issued it for a client.
fn verify_client_certificate(chain: &[CertificateDer<'_>], ca_bundle: &str) -> Option<UserInfo> {
    let (leaf, intermediates) = chain.split_first()?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca_bundle.as_bytes()).flatten());
    #[allow(deprecated, reason = "kube brings ring, and one provider is enough")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider)
        .build()
        .ok()?;
    verifier
        .verify_client_cert(leaf, intermediates, UnixTime::now())
        .ok()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(leaf).ok()?;
    let subject = certificate.subject();
    // Go, and so the API server, uses the last of several common names.
    let username = subject.iter_common_name().last()?.as_str().ok()?;
    let groups = subject
        .iter_organization()
        .filter_map(|name| name.as_str().ok());
    (!username.is_empty()).then(|| UserInfo {
        username: username.to_owned(),
        groups: groups
            .chain(["system:authenticated"])
            .map(str::to_owned)
            .collect(),
        ..UserInfo::default()
    })
}

#[cfg(test)]
mod tests {
    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose,
        IsCa, KeyPair,
    };

    use super::*;

    #[test]
    fn client_certificate_must_be_current_and_issued_by_the_hubs_ca() {
        let generate_key = || KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let [hub_ca, other_ca] = [(); 2].map(|()| {
            let mut params = CertificateParams::default();
            params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            CertifiedIssuer::self_signed(params, generate_key()).unwrap()
        });
        let issue_chain = |modify_params: fn(&mut CertificateParams)| {
            let mut params = CertificateParams::default();
            params.distinguished_name.push(DnType::CommonName, "tenant");
            params
                .distinguished_name
                .push(DnType::OrganizationName, "shop");
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
            modify_params(&mut params);
            [params
                .signed_by(&generate_key(), &hub_ca)
                .unwrap()
                .der()
                .clone()]
        };
        let chain = issue_chain(|_| {});
        let user = verify_client_certificate(&chain, &hub_ca.pem()).unwrap();
        assert_eq!(user.username, "tenant");
        assert_eq!(user.groups, ["shop", "system:authenticated"]);
        assert_eq!(verify_client_certificate(&chain, &other_ca.pem()), None);
        assert_eq!(verify_client_certificate(&chain, ""), None);
        for chain in [
            issue_chain(|params| params.not_after = rcgen::date_time_ymd(2000, 1, 1)),
            issue_chain(|params| {
                params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]
            }),
        ] {
            assert_eq!(verify_client_certificate(&chain, &hub_ca.pem()), None);
        }
    }
}
