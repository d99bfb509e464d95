//! The gateway's protocol for agents, and the objects in which it is configured.
//!
//! An agent and a hub are upgraded separately, so paths, fields and stored keys must not change.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::cluster::AccessScope;
use super::labels::SYSTEM_NAMESPACE;
use super::object::ObjectExt;
use super::secret::decode_secret_text;

/// The ConfigMap in [`SYSTEM_NAMESPACE`] on the hub that describes the gateway.
pub const CONFIG_MAP_NAME: &str = "pennant-gateway";
/// The name that the gateway's certificate has, whatever address a client uses.
pub const SERVER_NAME: &str = "pennant-gateway";
/// The name of the agent's Secret, ServiceAccount and Deployment on a member.
pub const AGENT_NAME: &str = "pennant-agent";
/// Annotation on a Cluster: a random id that each registration replaces.
pub const REGISTRATION_ANNOTATION: &str = "pennant.dev/registration";
/// The type of a bootstrap token's Secret in [`SYSTEM_NAMESPACE`].
pub(crate) const TOKEN_SECRET_TYPE: &str = "pennant.dev/bootstrap-token";
/// The valid lifetimes of an agent's certificate.
pub(crate) const CERTIFICATE_LIFETIME_SECONDS: RangeInclusive<i64> = 10..=365 * 24 * 3600;

/// The prefix of all paths for agents.
pub(crate) const AGENT_PATH_PREFIX: &str = "/agent/";
/// GET, with no credential: `{"certificate": PEM}` of the gateway's CA.
pub(crate) const AUTHORITY_PATH: &str = "/agent/v1/authority";
/// POST a [`RegistrationRequest`], or DELETE with an agent's certificate.
pub const REGISTRATION_PATH: &str = "/agent/v1/registration";
/// POST a [`CertificateRequest`] with an agent's certificate: `{"certificate": PEM}`.
pub const CERTIFICATE_PATH: &str = "/agent/v1/certificate";
/// GET with an agent's certificate: `{"connected": BOOL}`.
pub const STATUS_PATH: &str = "/agent/v1/status";
/// GET with an agent's certificate, as an upgrade to [`TUNNEL_PROTOCOL`].
pub(crate) const TUNNEL_PATH: &str = "/agent/v1/tunnel";
/// The same, for the tunnel of large transfers.
pub(crate) const BULK_TUNNEL_PATH: &str = "/agent/v1/bulk-tunnel";
pub(crate) const TUNNEL_PROTOCOL: &str = "pennant-tunnel/1";

/// How a client reaches and authenticates the gateway.
#[derive(Clone, Debug, PartialEq)]
pub struct GatewayEndpoint {
    /// An https URL with no path.
    pub url: String,
    /// The certificate of the gateway's CA.
    pub ca_pem: String,
}

impl GatewayEndpoint {
    /// Reads the ConfigMap [`CONFIG_MAP_NAME`]. `None` if it lacks a key.
    pub fn from_config_map(config_map: &Value) -> Option<Self> {
        let read_key = |key| Some(config_map["data"][key].as_str()?.to_owned());
        Some(Self {
            url: read_key("url")?,
            ca_pem: read_key("ca.crt")?,
        })
    }

    /// The DER of the first certificate in `ca_pem`. No other is trusted.
    pub(crate) fn decode_ca_certificate(&self) -> Option<Vec<u8>> {
        Some(pem::parse(&self.ca_pem).ok()?.into_contents())
    }

    /// `sha256:HEX` of the CA's public key, in kubeadm's format.
    pub(crate) fn compute_ca_hash(&self) -> Option<String> {
        let der = self.decode_ca_certificate()?;
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
        let digest = Sha256::digest(certificate.public_key().raw);
        Some(format!("sha256:{}", hex::encode(digest)))
    }
}

/// Parses `HOST:PORT` or `https://HOST[:PORT]`, and returns the URL.
pub(crate) fn parse_gateway_url(text: &str) -> Result<String, &'static str> {
    let authority = text.strip_prefix("https://").unwrap_or(text);
    let authority = authority.strip_suffix('/').unwrap_or(authority);
    let is_valid = authority
        .parse::<http::uri::Authority>()
        .is_ok_and(|parsed| {
            !parsed.host().is_empty() && (parsed.port_u16().is_some() || parsed.host() == authority)
        });
    (is_valid && !authority.contains('@'))
        .then(|| format!("https://{authority}"))
        .ok_or("expected HOST:PORT or https://HOST:PORT")
}

/// A bootstrap token, `ID.SECRET`. It has no `Debug`, so that it cannot be logged.
#[derive(Clone)]
pub(crate) struct BootstrapToken {
    pub(crate) id: String,
    secret: String,
}

/// Whether `text` is `length` lowercase letters and digits.
fn is_token_part(text: &str, length: usize) -> bool {
    text.len() == length && (text.bytes()).all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
}

impl BootstrapToken {
    const ID_LENGTH: usize = 6;
    const SECRET_LENGTH: usize = 16;

    /// Encodes five bits of each byte, so the secret has 80.
    pub(crate) fn from_random_bytes(bytes: [u8; Self::ID_LENGTH + Self::SECRET_LENGTH]) -> Self {
        const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
        let characters = bytes.map(|byte| char::from(ALPHABET[usize::from(byte % 32)]));
        Self {
            id: characters[..Self::ID_LENGTH].iter().collect(),
            secret: characters[Self::ID_LENGTH..].iter().collect(),
        }
    }

    /// The error does not quote `text`.
    pub(crate) fn parse_token(text: &str) -> Result<Self, &'static str> {
        let parts = text.split_once('.').filter(|(id, secret)| {
            is_token_part(id, Self::ID_LENGTH) && is_token_part(secret, Self::SECRET_LENGTH)
        });
        let (id, secret) = parts.ok_or("a token must match [a-z0-9]{6}.[a-z0-9]{16}")?;
        Ok(Self {
            id: id.to_owned(),
            secret: secret.to_owned(),
        })
    }

    /// Returns the id in `text`, which is a token or only its id.
    pub(crate) fn parse_id(text: &str) -> Result<String, &'static str> {
        if is_token_part(text, Self::ID_LENGTH) {
            return Ok(text.to_owned());
        }
        Self::parse_token(text).map(|token| token.id)
    }

    pub(crate) fn format_token(&self) -> String {
        format!("{}.{}", self.id, self.secret)
    }

    pub(crate) fn compute_hash(&self) -> String {
        hex::encode(Sha256::digest(self.format_token()))
    }
}

/// What the hub stores of a bootstrap token.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StoredToken {
    pub(crate) id: String,
    /// The result of [`BootstrapToken::compute_hash`].
    pub(crate) hash: String,
    pub(crate) expires_at: Timestamp,
    /// The only Cluster that the token registers. If empty, it registers any new Cluster.
    pub(crate) cluster_name: String,
    pub(crate) description: String,
}

impl StoredToken {
    const SECRET_NAME_PREFIX: &str = "bootstrap-token-";

    pub(crate) fn format_secret_name(id: &str) -> String {
        format!("{}{id}", Self::SECRET_NAME_PREFIX)
    }

    /// `None` if `secret` is not a valid token, or is being deleted.
    pub(crate) fn from_secret(secret: &Value) -> Option<Self> {
        if secret["type"] != TOKEN_SECRET_TYPE || secret.is_deleting() {
            return None;
        }
        let read_key = |key| decode_secret_text(secret, key);
        Some(Self {
            id: secret.name().strip_prefix(Self::SECRET_NAME_PREFIX)?.into(),
            hash: read_key("sha256")?,
            expires_at: read_key("expiration")?.parse().ok()?,
            cluster_name: read_key("cluster").unwrap_or_default(),
            description: read_key("description").unwrap_or_default(),
        })
    }

    pub(crate) fn to_secret(&self) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "type": TOKEN_SECRET_TYPE,
            "metadata": {"namespace": SYSTEM_NAMESPACE, "name": Self::format_secret_name(&self.id)},
            "data": {
                "sha256": BASE64_STANDARD.encode(&self.hash),
                "expiration": BASE64_STANDARD.encode(self.expires_at.to_string()),
                "cluster": BASE64_STANDARD.encode(&self.cluster_name),
                "description": BASE64_STANDARD.encode(&self.description),
            },
        })
    }
}

/// A request for an agent's certificate.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateRequest {
    /// A PKCS #10 request in PEM. Only its public key is used.
    pub(crate) csr: String,
    pub(crate) expiration_seconds: i64,
}

/// Exchanges a bootstrap token for a Cluster and a certificate.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct RegistrationRequest {
    pub(crate) token: String,
    pub(crate) cluster_name: String,
    /// The UID of the member's `kube-system` Namespace.
    pub(crate) cluster_id: String,
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) provider: Option<String>,
    pub(crate) region: Option<String>,
    pub(crate) zones: Vec<String>,
    pub(crate) access_scope: AccessScope,
    pub(crate) certificate: CertificateRequest,
    /// Validates the request, and does not use up the token.
    pub(crate) dry_run: bool,
}

/// The response to a [`RegistrationRequest`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct RegistrationResponse {
    /// In PEM. Empty for a dry run.
    pub(crate) certificate: String,
    /// The UID of the hub's `kube-system` Namespace.
    pub(crate) hub_uid: String,
    /// `spec.rights` of the Cluster, if it already existed.
    pub(crate) previous_scope: Option<AccessScope>,
    /// Whether the Cluster existed in push mode.
    pub(crate) was_push_member: bool,
    /// The hub's `--agent-image`.
    pub(crate) agent_image: Option<String>,
}

/// The content of the Secret [`AGENT_NAME`] on a member.
#[derive(Clone, PartialEq)]
pub struct AgentCredential {
    /// The gateway that issued the certificate.
    pub gateway: GatewayEndpoint,
    /// An http or socks5 proxy for connections to the gateway, or empty.
    pub proxy_url: String,
    /// The name of the member's Cluster.
    pub cluster_name: String,
    /// The agent's certificate.
    pub certificate_pem: String,
    /// The agent's private key.
    pub key_pem: String,
    /// The lifetime to request for each certificate.
    pub lifetime_seconds: i64,
}

impl AgentCredential {
    /// The error is the key that is missing or invalid.
    pub fn from_secret(secret: &Value) -> Result<Self, &'static str> {
        let read_key = |key: &'static str| decode_secret_text(secret, key).ok_or(key);
        let lifetime_seconds = (read_key("expirationSeconds")?.parse().ok())
            .filter(|seconds| CERTIFICATE_LIFETIME_SECONDS.contains(seconds));
        Ok(Self {
            gateway: GatewayEndpoint {
                url: parse_gateway_url(&read_key("url")?).map_err(|_| "url")?,
                ca_pem: read_key("ca.crt")?,
            },
            proxy_url: read_key("proxyURL").unwrap_or_default(),
            cluster_name: read_key("cluster")?,
            certificate_pem: read_key("tls.crt")?,
            key_pem: read_key("tls.key")?,
            lifetime_seconds: lifetime_seconds.ok_or("expirationSeconds")?,
        })
    }

    /// The Secret's `data`.
    pub fn to_secret_data(&self) -> Value {
        let entries = [
            ("url", &self.gateway.url),
            ("ca.crt", &self.gateway.ca_pem),
            ("proxyURL", &self.proxy_url),
            ("cluster", &self.cluster_name),
            ("tls.crt", &self.certificate_pem),
            ("tls.key", &self.key_pem),
            ("expirationSeconds", &self.lifetime_seconds.to_string()),
        ];
        let encoded = entries.map(|(key, text)| (key, BASE64_STANDARD.encode(text)));
        json!(BTreeMap::from(encoded))
    }

    /// The time at which a third of the certificate's lifetime has passed.
    pub(crate) fn compute_renewal_time(&self) -> Option<Timestamp> {
        let der = pem::parse(&self.certificate_pem).ok()?.into_contents();
        let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
        let expiry_second = certificate.validity().not_after.timestamp();
        Timestamp::from_second(expiry_second - self.lifetime_seconds * 2 / 3).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gateway_url_is_https_with_only_an_authority() {
        for (text, expected) in [
            ("hub.example:8443", Some("https://hub.example:8443")),
            ("https://hub.example/", Some("https://hub.example")),
            ("[::1]:8443", Some("https://[::1]:8443")),
            ("http://hub.example:8443", None),
            ("hub.example:8443/path", None),
            ("user@hub.example:8443", None),
            ("hub.example:99999", None),
            (":8443", None),
            ("", None),
        ] {
            assert_eq!(parse_gateway_url(text).ok().as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn stored_token_round_trips_without_the_secret() {
        let token = BootstrapToken::from_random_bytes(std::array::from_fn(|index| index as u8));
        assert_eq!(token.format_token(), "abcdef.ghijklmnopqrstuv");
        let stored = StoredToken {
            id: BootstrapToken::parse_id(&token.format_token()).unwrap(),
            hash: token.compute_hash(),
            expires_at: Timestamp::UNIX_EPOCH,
            cluster_name: "edge".into(),
            description: String::new(),
        };
        let mut secret = stored.to_secret();
        for key in secret["data"].as_object().unwrap().keys() {
            assert!(
                !decode_secret_text(&secret, key)
                    .unwrap()
                    .contains(&token.secret)
            );
        }
        assert_eq!(StoredToken::from_secret(&secret), Some(stored));
        secret["type"] = "Opaque".into();
        assert_eq!(StoredToken::from_secret(&secret), None);
        for invalid in [
            "",
            "abcdef.",
            "../../.ghijklmnopqrstuv",
            "ABCDEF.ghijklmnopqrstuv",
        ] {
            assert!(BootstrapToken::parse_id(invalid).is_err(), "{invalid}");
        }
    }
}
