//! The gateway's CA, which signs its serving certificate and the agents' certificates.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKey, SerialNumber,
};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, RootCertStore, SignatureScheme};
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use crate::api;
use crate::api::gateway::{CERTIFICATE_LIFETIME_SECONDS, CertificateRequest, SERVER_NAME};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::secret::decode_secret_text;
use crate::runtime::client::{
    self, ApiRequest, Client, ServedResource, build_crypto_provider, build_object_path,
};

const SECRET_NAME: &str = "pennant-gateway-ca";
/// Also the lifetime of the serving certificate, whose key exists only in the leader's memory.
const AUTHORITY_LIFETIME: SignedDuration = SignedDuration::from_hours(20 * 365 * 24);
/// How far a verifier's clock may be behind this process's.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_hours(24);

#[derive(Debug, thiserror::Error)]
pub(super) enum AuthorityError {
    #[error(transparent)]
    Request(#[from] client::Error),
    #[error("Secret {SYSTEM_NAMESPACE}/{SECRET_NAME} has no valid tls.crt and tls.key")]
    InvalidSecret,
    #[error("cannot issue a certificate: {0}")]
    Issuance(#[from] rcgen::Error),
    #[error("cannot configure TLS: {0}")]
    Tls(#[from] rustls::Error),
}

/// The subject of an agent's certificate.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct AgentIdentity {
    pub(super) cluster_name: String,
    /// Must equal the Cluster's `agent_id`.
    pub(super) agent_id: String,
}

/// A validated [`CertificateRequest`].
pub(super) struct SigningRequest {
    public_key: PublicKey,
    lifetime: SignedDuration,
}

impl SigningRequest {
    /// Discards the requested subject and extensions.
    pub(super) fn from_request(request: &CertificateRequest) -> Result<Self, String> {
        if !CERTIFICATE_LIFETIME_SECONDS.contains(&request.expiration_seconds) {
            return Err(format!(
                "expirationSeconds must be in {CERTIFICATE_LIFETIME_SECONDS:?}"
            ));
        }
        let csr = CertificateSigningRequestParams::from_pem(&request.csr)
            .map_err(|error| format!("csr is invalid: {error}"))?;
        Ok(Self {
            public_key: csr.public_key,
            lifetime: SignedDuration::from_secs(request.expiration_seconds),
        })
    }
}

pub(super) struct CertificateAuthority {
    pub(super) certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
    agent_verifier: Arc<dyn ClientCertVerifier>,
    provider: Arc<CryptoProvider>,
}

fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn build_params(
    common_name: &str,
    host_names: Vec<String>,
    now: Timestamp,
    lifetime: SignedDuration,
) -> Result<CertificateParams, rcgen::Error> {
    let convert_time = |time: Timestamp| {
        time::OffsetDateTime::UNIX_EPOCH + time::Duration::seconds(time.as_second())
    };
    let mut params = CertificateParams::new(host_names)?;
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params.serial_number = Some(SerialNumber::from(fastrand::u64(1..)));
    params.not_before = convert_time(now - MAX_CLOCK_SKEW);
    params.not_after = convert_time(now + lifetime);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

/// Returns the certificate and the key of a new CA, in PEM.
fn generate_authority(now: Timestamp) -> Result<(String, String), rcgen::Error> {
    let mut params = build_params("pennant gateway CA", Vec::new(), now, AUTHORITY_LIFETIME)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let key = generate_key()?;
    Ok((params.self_signed(&key)?.pem(), key.serialize_pem()))
}

impl CertificateAuthority {
    /// Never replaces an invalid Secret, since a new CA locks out every agent.
    pub(super) async fn load_or_create(hub: &Client) -> Result<Self, AuthorityError> {
        let path = build_object_path(api::SECRET, SYSTEM_NAMESPACE, SECRET_NAME);
        let secret: Value = match hub.get_object(path).await? {
            Some(secret) => secret,
            None => {
                let (certificate_pem, key_pem) = generate_authority(Timestamp::now())?;
                let secret = json!({
                    "metadata": {"name": SECRET_NAME},
                    "stringData": {"tls.crt": certificate_pem, "tls.key": key_pem},
                });
                let path =
                    ServedResource::from(api::SECRET).build_collection_path(SYSTEM_NAMESPACE);
                hub.request_json(ApiRequest::create(path, &secret)).await?
            }
        };
        let read_key = |key| decode_secret_text(&secret, key).unwrap_or_default();
        Self::from_pem(read_key("tls.crt"), &read_key("tls.key"))
            .ok_or(AuthorityError::InvalidSecret)
    }

    fn from_pem(certificate_pem: String, key_pem: &str) -> Option<Self> {
        let provider = Arc::new(build_crypto_provider());
        let der = CertificateDer::from_pem_slice(certificate_pem.as_bytes()).ok()?;
        let issuer = Issuer::from_ca_cert_der(&der, KeyPair::from_pem(key_pem).ok()?).ok()?;
        let mut roots = RootCertStore::empty();
        roots.add(der).ok()?;
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        Some(Self {
            certificate_pem,
            issuer,
            agent_verifier: verifier.build().ok()?,
            provider,
        })
    }

    /// Issues a serving certificate for [`SERVER_NAME`] and the host of `url`.
    pub(super) fn build_acceptor(
        &self,
        url: &str,
        now: Timestamp,
    ) -> Result<TlsAcceptor, AuthorityError> {
        let url = url.parse::<http::Uri>().unwrap_or_default();
        let host = url.host().map(|host| host.trim_matches(['[', ']']));
        let names = host.into_iter().chain([SERVER_NAME]).map(str::to_owned);
        let mut params = build_params(SERVER_NAME, names.collect(), now, AUTHORITY_LIFETIME)?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let key = generate_key()?;
        let certificate = params.signed_by(&key, &self.issuer)?;
        let verifier = KeyPossessionVerifier(self.provider.signature_verification_algorithms);
        let mut config = rustls::ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])?
            .with_client_cert_verifier(Arc::new(verifier))
            .with_single_cert(
                vec![certificate.der().clone()],
                PrivateKeyDer::Pkcs8(key.serialize_der().into()),
            )?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Arc::new(config).into())
    }

    /// Returns the certificate in PEM. It is valid only for client authentication.
    pub(super) fn issue_agent_certificate(
        &self,
        identity: &AgentIdentity,
        request: &SigningRequest,
        now: Timestamp,
    ) -> Result<String, rcgen::Error> {
        let mut params = build_params(&identity.cluster_name, Vec::new(), now, request.lifetime)?;
        (params.distinguished_name).push(DnType::OrganizationalUnitName, &identity.agent_id);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        Ok(params.signed_by(&request.public_key, &self.issuer)?.pem())
    }

    /// `None` unless this CA issued `certificate` to an agent, and it is valid at `now`.
    pub(super) fn verify_agent_certificate(
        &self,
        certificate: &CertificateDer<'_>,
        now: Timestamp,
    ) -> Option<AgentIdentity> {
        let now = UnixTime::since_unix_epoch(Duration::try_from(now.as_duration()).ok()?);
        self.agent_verifier
            .verify_client_cert(certificate, &[], now)
            .ok()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        let subject = parsed.subject();
        Some(AgentIdentity {
            cluster_name: subject.iter_common_name().next()?.as_str().ok()?.to_owned(),
            agent_id: subject
                .iter_organizational_unit()
                .next()?
                .as_str()
                .ok()?
                .to_owned(),
        })
    }
}

/// Accepts any client that has the key of its certificate, or has no certificate. Agents and users
/// have different CAs, so each request handler verifies the chain.
#[derive(Debug)]
struct KeyPossessionVerifier(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for KeyPossessionVerifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_authority(now: Timestamp) -> CertificateAuthority {
        let (certificate_pem, key_pem) = generate_authority(now).unwrap();
        CertificateAuthority::from_pem(certificate_pem, &key_pem).unwrap()
    }

    #[test]
    fn agent_certificate_ignores_requested_subject_and_verifies_only_until_expiry() {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let authority = create_authority(now);
        let mut requested = CertificateParams::new([SERVER_NAME.to_owned()]).unwrap();
        requested
            .distinguished_name
            .push(DnType::CommonName, "other");
        requested.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let csr = requested
            .serialize_request(&generate_key().unwrap())
            .unwrap();
        let mut request = CertificateRequest {
            csr: csr.pem().unwrap(),
            expiration_seconds: 600,
        };
        let identity = AgentIdentity {
            cluster_name: "edge".into(),
            agent_id: "u1/r1".into(),
        };
        let signing_request = SigningRequest::from_request(&request).unwrap();
        let pem = (authority.issue_agent_certificate(&identity, &signing_request, now)).unwrap();
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).unwrap();
        assert!(!parsed.is_ca() && parsed.subject_alternative_name().unwrap().is_none());

        let verify_after = |seconds| {
            authority.verify_agent_certificate(&der, now + SignedDuration::from_secs(seconds))
        };
        assert_eq!(
            [verify_after(600), verify_after(601)],
            [Some(identity), None]
        );
        assert_eq!(
            create_authority(now).verify_agent_certificate(&der, now),
            None
        );
        request.expiration_seconds = CERTIFICATE_LIFETIME_SECONDS.end() + 1;
        assert!(SigningRequest::from_request(&request).is_err());
    }
}
