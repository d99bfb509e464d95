//! The webhook's self-signed certificate, which all of a hub's processes share through a Secret.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use serde_json::{Value, json};
use tokio_rustls::TlsAcceptor;

use crate::api::secret::decode_secret_text;

const CERTIFICATE_LIFETIME: SignedDuration = SignedDuration::from_hours(90 * 24);
/// A certificate is renewed when it expires within this duration.
const RENEWAL_WINDOW: SignedDuration = SignedDuration::from_hours(30 * 24);
/// How far an API server's clock may be behind this process's.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Default)]
pub(crate) struct ServingCertificate {
    certificate_pem: String,
    private_key_pem: String,
    /// This certificate and its predecessor, which another hub process may still be serving.
    pub(crate) ca_bundle_pem: String,
}

impl ServingCertificate {
    /// A missing or undecodable field is empty, which causes a renewal.
    pub(crate) fn from_secret(secret: &Value) -> Self {
        let read_field = |field| decode_secret_text(secret, field).unwrap_or_default();
        Self {
            certificate_pem: read_field("tls.crt"),
            private_key_pem: read_field("tls.key"),
            ca_bundle_pem: read_field("ca.crt"),
        }
    }

    /// A Secret's `stringData`.
    pub(crate) fn to_string_data(&self) -> Value {
        json!({
            "tls.crt": self.certificate_pem,
            "tls.key": self.private_key_pem,
            "ca.crt": self.ca_bundle_pem,
        })
    }

    /// Issues a certificate for `host`, whose CA bundle also contains this certificate.
    pub(crate) fn issue_successor(&self, host: &str, now: Timestamp) -> Result<Self, rcgen::Error> {
        let convert_time = |time: Timestamp| {
            time::OffsetDateTime::UNIX_EPOCH + time::Duration::seconds(time.as_second())
        };
        let mut params = rcgen::CertificateParams::new([host.to_owned()])?;
        params
            .distinguished_name
            .push(rcgen::DnType::CommonName, "pennant webhook");
        params.not_before = convert_time(now - MAX_CLOCK_SKEW);
        params.not_after = convert_time(now + CERTIFICATE_LIFETIME);
        let key = rcgen::KeyPair::generate()?;
        let certificate_pem = params.self_signed(&key)?.pem();
        Ok(Self {
            ca_bundle_pem: format!("{certificate_pem}{}", self.certificate_pem),
            certificate_pem,
            private_key_pem: key.serialize_pem(),
        })
    }

    /// Returns `None` if the certificate is invalid, does not name `host`, or is due for renewal.
    pub(crate) fn build_acceptor(&self, host: &str, now: Timestamp) -> Option<TlsAcceptor> {
        let der = CertificateDer::from_pem_slice(self.certificate_pem.as_bytes()).ok()?;
        rustls::client::verify_server_name(
            &(&der).try_into().ok()?,
            &ServerName::try_from(host).ok()?,
        )
        .ok()?;
        let expiry = x509_parser::parse_x509_certificate(&der)
            .ok()?
            .1
            .validity()
            .not_after
            .timestamp();
        if expiry < (now + RENEWAL_WINDOW).as_second()
            || !self.ca_bundle_pem.contains(&self.certificate_pem)
        {
            return None;
        }
        let key = PrivateKeyDer::from_pem_slice(self.private_key_pem.as_bytes()).ok()?;
        #[allow(
            deprecated,
            reason = "kube enables ring, so no second provider is needed"
        )]
        let config = rustls::ServerConfig::builder().with_no_client_auth();
        Some(Arc::new(config.with_single_cert(vec![der], key).ok()?).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn certificate_renews_before_expiry_and_keeps_predecessor_in_ca_bundle() {
        let get_day_timestamp =
            |day_index: i64| Timestamp::from_second(1_800_000_000 + day_index * 86_400).unwrap();
        let first = ServingCertificate::default()
            .issue_successor("hub.example", get_day_timestamp(0))
            .unwrap();
        let is_usable = |host, day_index| {
            first
                .build_acceptor(host, get_day_timestamp(day_index))
                .is_some()
        };
        assert_eq!(
            [
                is_usable("hub.example", 59),
                is_usable("hub.example", 61),
                is_usable("other", 0)
            ],
            [true, false, false]
        );
        let second = first
            .issue_successor("hub.example", get_day_timestamp(61))
            .unwrap();
        assert!(
            second.ca_bundle_pem.contains(&first.certificate_pem)
                && second
                    .build_acceptor("hub.example", get_day_timestamp(61))
                    .is_some()
        );
        assert!(
            ServingCertificate {
                private_key_pem: first.private_key_pem,
                ..second
            }
            .build_acceptor("hub.example", get_day_timestamp(61))
            .is_none()
        );
    }
}
