//! The values of a database that differ between members: passwords, keys, certificates and the
//! identity.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use ring::hmac;
use serde::{Deserialize, Serialize};

use super::certificate::CertificateBundle;
use super::rotation::PasswordRotation;
use super::spec::StringMap;

/// Replaces a member's identity in a shared render and in a preview. It is valid in every field
/// that accepts the real value.
pub(crate) const IDENTITY_PLACEHOLDER: &str = "00000000-0000-0000-0000-00000uid0uid";
/// The last eight characters of [`IDENTITY_PLACEHOLDER`].
pub(crate) const IDENTITY_SUFFIX_PLACEHOLDER: &str = "0uid0uid";
/// Replaces a member's name. It occurs only in text that also has the identity.
pub(crate) const MEMBER_NAME_PLACEHOLDER: &str = "0member0name0";
/// Replaces the hash of a member's certificate and secret config files.
pub(crate) const SECRET_HASH_PLACEHOLDER: &str = "0hash0hash0hash0hash";
/// Replaces a password or a key in a preview.
pub(crate) const SECRET_PLACEHOLDER: &str = "<generated>";

pub(crate) const PASSWORD_TOKEN: &str = "$(RANDOM_PASSWD)";
/// The placeholders of `connectionCredential` that are random.
pub(crate) const RANDOM_TOKENS: [&str; 5] = [
    PASSWORD_TOKEN,
    "$(UUID)",
    "$(UUID_HEX)",
    "$(UUID_B64)",
    "$(UUID_STR_B64)",
];

/// One member's generated values. All random values are derived from `seed`, so rendering is
/// repeatable.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct GeneratedSecrets {
    /// Hex-encoded; empty in a placeholder.
    pub(super) seed: String,
    pub(super) identity: String,
    /// Keyed by [`RANDOM_TOKENS`].
    pub(super) tokens: StringMap,
    /// The username and password that the server was initialized with. They override later changes
    /// to the ClusterDefinition.
    #[serde(default)]
    pub(super) login: StringMap,
    /// Keyed by the name of the TLS Secret.
    #[serde(default)]
    pub(super) certificates: BTreeMap<String, CertificateBundle>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) rotation: Option<PasswordRotation>,
}

impl fmt::Debug for GeneratedSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GeneratedSecrets")
            .field("identity", &self.identity)
            .finish_non_exhaustive()
    }
}

impl GeneratedSecrets {
    /// Creates the placeholder values that a preview prints.
    pub(crate) fn new_placeholder() -> Self {
        let tokens = RANDOM_TOKENS
            .iter()
            .map(|token| ((*token).to_owned(), SECRET_PLACEHOLDER.to_owned()))
            .collect();
        Self {
            seed: String::new(),
            identity: IDENTITY_PLACEHOLDER.into(),
            tokens,
            login: StringMap::new(),
            certificates: BTreeMap::new(),
            rotation: None,
        }
    }

    pub(super) fn from_seed(seed: String) -> Self {
        let generator = SeededGenerator::new(&seed);
        let uuid = generator.generate_uuid("uuid");
        let digits = uuid.simple().to_string();
        let values = [
            generator.generate_string("password", b"bcdfghjklmnpqrstvwxz2456789", 24),
            uuid.to_string(),
            digits.clone(),
            BASE64_STANDARD_NO_PAD.encode(uuid.as_bytes()),
            BASE64_STANDARD_NO_PAD.encode(digits),
        ];
        let tokens = RANDOM_TOKENS
            .iter()
            .map(|token| (*token).to_owned())
            .zip(values)
            .collect();
        Self {
            seed,
            identity: generator.generate_uuid("identity").to_string(),
            tokens,
            login: StringMap::new(),
            certificates: BTreeMap::new(),
            rotation: None,
        }
    }

    /// Computes a truncated HMAC of `content` keyed by the seed, which is safe to store for secret
    /// content.
    pub(crate) fn compute_keyed_hash(&self, content: &str) -> String {
        hex::encode(
            &hmac::sign(&SeededGenerator::new(&self.seed).0, content.as_bytes()).as_ref()[..10],
        )
    }

    /// A preview keeps the placeholder, because its members share one render.
    pub(crate) fn substitute_member_name(&self, json: String, member: &str) -> String {
        if self.is_placeholder() || !json.contains(MEMBER_NAME_PLACEHOLDER) {
            return json;
        }
        json.replace(MEMBER_NAME_PLACEHOLDER, member)
    }

    pub(super) fn is_placeholder(&self) -> bool {
        self.seed.is_empty()
    }
}

/// A deterministic generator whose output depends only on a seed and a `purpose` string. Changing
/// the derivation or any purpose string changes the keys of running databases.
#[derive(Clone)]
pub(crate) struct SeededGenerator(hmac::Key);

impl SeededGenerator {
    pub(crate) fn new(seed: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, seed.as_bytes()))
    }

    pub(crate) fn generate_bytes(&self, purpose: &str) -> impl Iterator<Item = u8> {
        (0u64..).flat_map(move |block| {
            let mut bytes = [0; 32];
            bytes.copy_from_slice(
                hmac::sign(&self.0, format!("{block}/{purpose}").as_bytes()).as_ref(),
            );
            bytes
        })
    }

    pub(crate) fn generate_string(&self, purpose: &str, alphabet: &[u8], length: usize) -> String {
        let rejection_threshold = 256 - 256 % alphabet.len();
        let samples = self
            .generate_bytes(purpose)
            .map(usize::from)
            .filter(|sample| *sample < rejection_threshold);
        samples
            .take(length)
            .map(|sample| char::from(alphabet[sample % alphabet.len()]))
            .collect()
    }

    pub(crate) fn generate_uuid(&self, purpose: &str) -> uuid::Uuid {
        let mut bytes = self.generate_bytes(purpose);
        uuid::Builder::from_random_bytes(std::array::from_fn(|_| bytes.next().unwrap_or_default()))
            .into_uuid()
    }
}

pub(crate) fn substitute_identity(text: &str, identity: &str) -> String {
    let suffix = identity
        .get(identity.len().saturating_sub(8)..)
        .unwrap_or(identity);
    text.replace(IDENTITY_PLACEHOLDER, identity)
        .replace(IDENTITY_SUFFIX_PLACEHOLDER, suffix)
}

/// Whether `text`, from a preview, contains a placeholder for a per-member value.
pub(crate) fn contains_placeholder(text: &str) -> bool {
    [
        IDENTITY_SUFFIX_PLACEHOLDER,
        SECRET_HASH_PLACEHOLDER,
        SECRET_PLACEHOLDER,
    ]
    .iter()
    .any(|placeholder| text.contains(placeholder))
}
