//! Requests of an agent, or of `pennant register`, to the gateway.

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, KeyPair};
use serde_json::{Value, json};

use super::client::{self, ApiRequest, Client};
use crate::api::gateway::{
    AUTHORITY_PATH, AgentCredential, CERTIFICATE_PATH, CertificateRequest, GatewayEndpoint,
    SERVER_NAME,
};

/// A failure to reach the gateway or to obtain a certificate.
#[derive(Debug, thiserror::Error)]
pub enum GatewayError {
    /// The named setting is malformed.
    #[error("the {0} is invalid")]
    InvalidSetting(&'static str),
    /// The TLS or proxy settings are invalid.
    #[error("cannot build a client: {0}")]
    Client(Box<kube::Error>),
    /// Generating a key failed.
    #[error("cannot generate a key: {0}")]
    Key(#[from] rcgen::Error),
    /// A request failed.
    #[error(transparent)]
    Request(#[from] client::Error),
}

fn build_config(url: &str, proxy_url: &str) -> Result<kube::Config, GatewayError> {
    let url = url.parse();
    let mut config =
        kube::Config::new(url.map_err(|_| GatewayError::InvalidSetting("gateway URL"))?);
    config.tls_server_name = Some(SERVER_NAME.to_owned());
    config.root_cert = Some(Vec::new());
    config.proxy_url = ((!proxy_url.is_empty())
        .then(|| proxy_url.parse())
        .transpose())
    .map_err(|_| GatewayError::InvalidSetting("proxy URL"))?;
    Ok(config)
}

fn build_client(config: kube::Config) -> Result<Client, GatewayError> {
    Client::new(config).map_err(|error| GatewayError::Client(Box::new(error)))
}

/// Builds a client that trusts only the gateway's CA, with the agent's certificate if it has one.
pub fn build_agent_client(credential: &AgentCredential) -> Result<Client, GatewayError> {
    let mut config = build_config(&credential.gateway.url, &credential.proxy_url)?;
    let authority = credential.gateway.decode_ca_certificate();
    config.root_cert = Some(vec![
        authority.ok_or(GatewayError::InvalidSetting("CA certificate"))?,
    ]);
    if !credential.certificate_pem.is_empty() {
        let user = &mut config.auth_info;
        user.client_certificate_data = Some(BASE64_STANDARD.encode(&credential.certificate_pem));
        user.client_key_data = Some(BASE64_STANDARD.encode(&credential.key_pem).into());
    }
    build_client(config)
}

async fn request_certificate(client: &Client, request: ApiRequest) -> Result<String, GatewayError> {
    let response: Value = client.request_json(request).await?;
    let certificate = response["certificate"].as_str().map(str::to_owned);
    certificate.ok_or(GatewayError::InvalidSetting("gateway's response"))
}

/// Reads the CA certificate from an unauthenticated server. The caller must verify its hash.
pub(crate) async fn fetch_unverified_endpoint(
    url: &str,
    proxy_url: &str,
) -> Result<GatewayEndpoint, GatewayError> {
    let mut config = build_config(url, proxy_url)?;
    config.accept_invalid_certs = true;
    let request = ApiRequest::get(AUTHORITY_PATH);
    Ok(GatewayEndpoint {
        url: url.to_owned(),
        ca_pem: request_certificate(&build_client(config)?, request).await?,
    })
}

/// Generates a private key, in PEM, and the request for its certificate.
pub fn generate_certificate_request(
    lifetime_seconds: i64,
) -> Result<(String, CertificateRequest), GatewayError> {
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let request = CertificateRequest {
        csr: CertificateParams::default()
            .serialize_request(&key)?
            .pem()?,
        expiration_seconds: lifetime_seconds,
    };
    Ok((key.serialize_pem(), request))
}

/// Returns `credential` with a new key and certificate.
pub(crate) async fn renew_credential(
    credential: &AgentCredential,
) -> Result<AgentCredential, GatewayError> {
    let (key_pem, request) = generate_certificate_request(credential.lifetime_seconds)?;
    let request = ApiRequest::create(CERTIFICATE_PATH, &json!(request));
    Ok(AgentCredential {
        certificate_pem: request_certificate(&build_agent_client(credential)?, request).await?,
        key_pem,
        ..credential.clone()
    })
}
