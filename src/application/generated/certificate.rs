//! Generated certificates, as from `genCA`. A member's certificates and their keys are replaced
//! together, since each render signs with a new CA.

use std::collections::{BTreeSet, HashSet};
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::{SignedDuration, Timestamp};
use regex::Regex;
use rustls::pki_types::PrivateKeyDer;
use serde::{Deserialize, Serialize};
use x509_parser::certificate::X509Certificate;
use x509_parser::oid_registry::{
    OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER, OID_X509_EXT_SUBJECT_ALT_NAME,
};

use super::pattern::PEM_BLOCK_PATTERN;
use crate::api::object::compute_digest;

/// A certificate that is due when it is issued would otherwise be renewed in a loop.
const MIN_RENEWAL_DELAY: SignedDuration = SignedDuration::from_hours(1);
const SECONDS_PER_DAY: i64 = 86_400;

/// What a member's certificates were issued for.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct CertificateRecord {
    /// The result of [`list_certificate_ids`].
    pub(super) ids: BTreeSet<String>,
    /// `None` if the member has no generated certificate.
    pub(super) renew_at: Option<Timestamp>,
}

/// A certificate or a key in the text of a field.
pub(super) struct PemBlock {
    /// As it is in that text, which can be indented, escaped or in base64.
    pub(super) text: String,
    der: Vec<u8>,
}

impl PemBlock {
    fn parse_certificate(&self) -> Option<X509Certificate<'_>> {
        Some(x509_parser::parse_x509_certificate(&self.der).ok()?.1)
    }

    /// The public key of a private key, as a `SubjectPublicKeyInfo`.
    fn derive_public_key(&self) -> Option<Vec<u8>> {
        let der = PrivateKeyDer::try_from(&*self.der).ok()?;
        let key = rustls::crypto::ring::sign::any_supported_type(&der).ok()?;
        Some(key.public_key()?.to_vec())
    }
}

/// The blocks of `text` that `other_text`, the same field of another render, lacks.
pub(super) fn list_generated_blocks(text: &str, other_text: &str) -> Vec<PemBlock> {
    static BLOCK: LazyLock<Option<Regex>> = LazyLock::new(|| {
        // The second alternative starts with `-----BEGIN` in base64.
        Regex::new(&format!(
            "{PEM_BLOCK_PATTERN}|LS0tLS1CRUdJT[A-Za-z0-9+/]+=*"
        ))
        .ok()
    });
    let matches = BLOCK.iter().flat_map(|regex| regex.find_iter(text));
    let parse_blocks = |text: &str| {
        let bytes = (BASE64_STANDARD.decode(text))
            .unwrap_or_else(|_| text.replace("\\n", "\n").into_bytes());
        let blocks = pem::parse_many(bytes).unwrap_or_default().into_iter();
        Vec::from_iter(blocks.map(|block| PemBlock {
            text: text.to_owned(),
            der: block.into_contents(),
        }))
    };
    (matches.map(|block| block.as_str()))
        .filter(|text| !other_text.contains(text))
        .flat_map(parse_blocks)
        .collect()
}

/// Identifies each certificate among `blocks` by its names, its lifetime and its issuer. Whatever
/// differs in `other_blocks`, another render, is omitted, since every upgrade would change it: the
/// key of a generated CA, or a whole certificate with a random name.
pub(super) fn list_certificate_ids(
    blocks: &[PemBlock],
    other_blocks: &[PemBlock],
) -> BTreeSet<String> {
    let compute_ids = |block: &PemBlock| {
        let certificate = block.parse_certificate()?;
        let [names, issuer_key] = [
            OID_X509_EXT_SUBJECT_ALT_NAME,
            OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER,
        ]
        .map(|oid| Some(certificate.get_extension_unique(&oid).ok()??.value));
        let validity = certificate.validity();
        let lifetime = validity.not_after.timestamp() - validity.not_before.timestamp();
        let day_count = (lifetime + SECONDS_PER_DAY / 2) / SECONDS_PER_DAY;
        let (subject, issuer) = (certificate.subject(), certificate.issuer());
        let text = format!("{subject} {issuer} {names:?} {day_count}");
        Some([format!("{text} {issuer_key:?}"), text].map(compute_digest))
    };
    let other_ids: HashSet<String> =
        (other_blocks.iter().filter_map(compute_ids).flatten()).collect();
    (blocks.iter().filter_map(compute_ids))
        .filter_map(|ids| ids.into_iter().find(|id| other_ids.contains(id)))
        .collect()
}

/// When the first certificate among `blocks` enters the last tenth of its lifetime.
pub(super) fn compute_renewal_time(blocks: &[PemBlock], now: Timestamp) -> Option<Timestamp> {
    let compute_time = |certificate: X509Certificate<'_>| {
        let validity = certificate.validity();
        let (start, end) = (validity.not_before, validity.not_after);
        Timestamp::from_second(end.timestamp() - (end.timestamp() - start.timestamp()) / 10).ok()
    };
    let certificates = blocks.iter().filter_map(PemBlock::parse_certificate);
    let earliest = certificates.filter_map(compute_time).min()?;
    Some(earliest.max(now + MIN_RENEWAL_DELAY))
}

/// The texts of the certificates among `blocks`, and of their keys. Any other key is omitted, since
/// it may encrypt or sign stored data.
pub(super) fn select_renewable_texts(blocks: &[PemBlock]) -> Vec<&str> {
    let public_keys: HashSet<Vec<u8>> = (blocks.iter())
        .filter_map(|block| Some(block.parse_certificate()?.public_key().raw.to_vec()))
        .collect();
    let is_renewable = |block: &&PemBlock| {
        block.parse_certificate().is_some()
            || (block.derive_public_key()).is_some_and(|key| public_keys.contains(&key))
    };
    let renewable = blocks.iter().filter(is_renewable);
    renewable.map(|block| block.text.as_str()).collect()
}
