//! Certificates that Pennant issues for a component.

use jiff::{SignedDuration, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use x509_parser::extensions::GeneralName;
use x509_parser::pem::{Pem, parse_x509_pem};

use super::catalog::extract_text_data;
use super::pod::TLS_FILES;
use super::spec::StringMap;

const fn convert_days_to_duration(count: i64) -> SignedDuration {
    SignedDuration::from_hours(24 * count)
}

const CERTIFICATE_LIFETIME: SignedDuration = convert_days_to_duration(365);
const CA_LIFETIME: SignedDuration = convert_days_to_duration(3650);
const RENEW_BEFORE: SignedDuration = convert_days_to_duration(120);
/// Backdates `notBefore`, in case a member's clock is behind the hub's.
const CLOCK_SKEW_MARGIN: SignedDuration = SignedDuration::from_hours(1);

/// Generates a private key. The hub uses `rcgen::KeyPair::generate`.
pub(crate) type KeyGenerator = fn() -> Result<KeyPair, rcgen::Error>;

/// A certificate with its key and CAs, all PEM-encoded.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CertificateBundle {
    /// The current CA certificate, followed by earlier ones that peers may still use.
    authorities: String,
    /// Stored only on the hub, so it is `None` after an adoption.
    authority_key: Option<String>,
    certificate: String,
    key: String,
}

/// Lists every DNS name of `services` and of the pods behind the `headless` Service.
pub(crate) fn list_host_names(
    services: &[&str],
    headless: &str,
    namespace: &str,
    domain: &str,
) -> Vec<String> {
    let pod_wildcard = format!("*.{headless}");
    let hosts = services
        .iter()
        .copied()
        .chain([pod_wildcard.as_str()])
        .flat_map(|host| {
            let qualified_name = format!("{host}.{namespace}");
            [
                host.to_owned(),
                format!("{qualified_name}.svc"),
                format!("{qualified_name}.svc.{domain}"),
                qualified_name,
            ]
        });
    hosts.chain(["localhost".to_owned()]).collect()
}

fn parse_expiry_time(pem: &Pem) -> Option<Timestamp> {
    Timestamp::from_second(pem.parse_x509().ok()?.validity().not_after.timestamp()).ok()
}

fn parse_first_pem(text: &str) -> Option<Pem> {
    parse_x509_pem(text.as_bytes()).ok().map(|(_, pem)| pem)
}

fn build_certificate_params(
    name: &str,
    hosts: Vec<String>,
    now: Timestamp,
    lifetime: SignedDuration,
) -> Result<CertificateParams, rcgen::Error> {
    let offset_from_now = |offset: SignedDuration| {
        time::OffsetDateTime::from_unix_timestamp(now.as_second() + offset.as_secs())
            .map_err(|_| rcgen::Error::Time)
    };
    let mut parameters = CertificateParams::new(hosts)?;
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.not_before = offset_from_now(-CLOCK_SKEW_MARGIN)?;
    parameters.not_after = offset_from_now(lifetime)?;
    Ok(parameters)
}

/// Returns the CA bundle, and the signing key of its first CA. The CA of `previous` is reused if it
/// outlives a new certificate, so that clients continue to trust the database.
fn reuse_or_create_ca(
    previous: Option<&CertificateBundle>,
    now: Timestamp,
    generate_key: KeyGenerator,
) -> Result<(String, String), rcgen::Error> {
    let remaining_lifetime = previous.and_then(|previous| {
        Some(parse_expiry_time(&parse_first_pem(&previous.authorities)?)?.duration_since(now))
    });
    if remaining_lifetime > Some(CERTIFICATE_LIFETIME)
        && let Some(CertificateBundle {
            authorities,
            authority_key: Some(key),
            ..
        }) = previous
    {
        return Ok((authorities.clone(), key.clone()));
    }
    let key = generate_key()?;
    let name = format!(
        "Pennant database authority {}",
        crate::api::object::compute_digest(key.public_key_raw())
    );
    let mut authority = build_certificate_params(&name, Vec::new(), now, CA_LIFETIME)?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    let unexpired = previous.filter(|_| remaining_lifetime > Some(SignedDuration::ZERO));
    let previous_authorities = unexpired.map_or("", |previous| &previous.authorities);
    Ok((
        authority.self_signed(&key)?.pem() + previous_authorities,
        key.serialize_pem(),
    ))
}

impl CertificateBundle {
    /// Issues a certificate for `hosts` that replaces `previous`.
    pub(crate) fn issue_for_hosts(
        hosts: &[String],
        previous: Option<&Self>,
        now: Timestamp,
        generate_key: KeyGenerator,
    ) -> Result<Self, rcgen::Error> {
        let name = hosts.first().map_or("", String::as_str);
        let (authorities, authority_key) = reuse_or_create_ca(previous, now, generate_key)?;
        let issuer = Issuer::from_ca_cert_pem(&authorities, KeyPair::from_pem(&authority_key)?)?;
        let mut leaf = build_certificate_params(
            name,
            [hosts, &["127.0.0.1".into(), "::1".into()]].concat(),
            now,
            CERTIFICATE_LIFETIME,
        )?;
        leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        leaf.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        leaf.use_authority_key_identifier_extension = true;
        let key = generate_key()?;
        let certificate = leaf.signed_by(&key, &issuer)?.pem();
        Ok(Self {
            authorities,
            authority_key: Some(authority_key),
            certificate,
            key: key.serialize_pem(),
        })
    }

    /// Returns `None` if the certificate must be replaced now, because it is invalid or does not
    /// cover all `hosts`.
    pub(crate) fn compute_renewal_time(&self, hosts: &[String]) -> Option<Timestamp> {
        let pem = parse_first_pem(&self.certificate)?;
        let parsed = pem.parse_x509().ok()?;
        let names = &parsed.subject_alternative_name().ok()??.value.general_names;
        let covers_all_hosts = hosts
            .iter()
            .all(|host| names.contains(&GeneralName::DNSName(host)));
        parse_expiry_time(&pem)
            .filter(|_| covers_all_hosts)?
            .checked_sub(RENEW_BEFORE)
            .ok()
    }

    pub(crate) fn to_secret_data(&self) -> StringMap {
        let contents = [&self.authorities, &self.certificate, &self.key];
        TLS_FILES
            .iter()
            .zip(contents)
            .map(|(file, content)| ((*file).to_owned(), content.clone()))
            .collect()
    }

    pub(crate) fn from_secret(secret: &Value) -> Option<Self> {
        let mut data = extract_text_data(secret);
        let [authorities, certificate, key] = TLS_FILES.map(|file| data.remove(file));
        Some(Self {
            authorities: authorities?,
            authority_key: None,
            certificate: certificate?,
            key: key?,
        })
    }
}
