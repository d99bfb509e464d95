//! Salted hashes, as from `htpasswd`. They differ between renders like generated values, but must
//! be replaced when the password that a user supplies changes.

use std::sync::LazyLock;

use indexmap::IndexSet;
use regex::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{GeneratedField, MemberValues};
use crate::api::object::ObjectExt;
use crate::api::secret::decode_secret_text;
use crate::application::{RenderOutput, RenderRequest};

/// For one render. Each takes about 60 ms.
const MAX_VERIFICATION_COUNT: usize = 100;
/// bcrypt rejects a longer password.
const MAX_PASSWORD_BYTES: usize = 72;

/// Helm's hashes have cost 10, and each further step would double the time of a verification.
static BCRYPT_HASH: LazyLock<Option<Regex>> =
    LazyLock::new(|| Regex::new(r"\$2a\$(0[4-9]|10)\$[./A-Za-z0-9]{53}").ok());

/// For each hash in a field, the digest of what determines its password. `None` if the password
/// is generated, so that the hash is retained with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct PasswordDigests(Vec<Option<String>>);

fn list_hashes(text: &str) -> Vec<&str> {
    let matches = BCRYPT_HASH.iter().flat_map(|regex| regex.find_iter(text));
    matches.map(|hash| hash.as_str()).collect()
}

fn is_password_key(key: &str) -> bool {
    key.to_ascii_lowercase().contains("pass")
}

fn collect_passwords(key: &str, value: &Value, passwords: &mut IndexSet<String>) {
    match value {
        Value::Object(fields) => {
            for (key, value) in fields {
                collect_passwords(key, value, passwords);
            }
        }
        Value::Array(items) => {
            for item in items {
                collect_passwords(key, item, passwords);
            }
        }
        Value::String(text) if is_password_key(key) => _ = passwords.insert(text.clone()),
        _ => {}
    }
}

impl RenderOutput {
    /// Records which password each hash in a generated field is of. If that is not found, any
    /// change of `request` replaces the hash.
    pub(crate) fn identify_hashed_passwords(&mut self, request: &RenderRequest) {
        let get_text = |field: &GeneratedField| {
            let sample = self.get_sample(field)?;
            field.encoding.decode_value(sample)
        };
        let texts: Vec<_> = self.generated_fields.iter().map(get_text).collect();
        let hash_lists: Vec<_> = (texts.iter())
            .map(|text| list_hashes(text.as_deref().unwrap_or_default()))
            .collect();
        if hash_lists.iter().all(Vec::is_empty) {
            return;
        }
        let mut passwords: IndexSet<String> = (self.generated_fields.iter())
            .filter(|field| !field.is_checksum)
            .filter_map(|field| Some(field.list_tokens(self.get_sample(field)?)))
            .flatten()
            .filter(|token| token.len() <= MAX_PASSWORD_BYTES)
            .collect();
        let generated_count = passwords.len();
        collect_passwords("", &request.values, &mut passwords);
        for secret in (self.objects.iter()).filter(|object| object.is_group_kind("", "Secret")) {
            let keys = secret["data"].as_object().into_iter().flatten();
            passwords.extend(
                keys.filter(|(key, _)| is_password_key(key))
                    .filter_map(|(key, _)| decode_secret_text(secret, key)),
            );
        }

        let mut remaining_count = MAX_VERIFICATION_COUNT;
        let mut compute_digest = |hash: &&str| {
            let mut candidates = passwords.iter().take(remaining_count);
            let are_generated_verified = remaining_count >= generated_count;
            let index = candidates.position(|password| {
                remaining_count -= 1;
                bcrypt::verify(password, hash).unwrap_or(false)
            });
            let input = match index {
                Some(index) if index >= generated_count => passwords[index].clone(),
                None if are_generated_verified => serde_json::to_string(request).ok()?,
                _ => return None,
            };
            Some(hex::encode(Sha256::digest(input)))
        };
        for (field, hashes) in self.generated_fields.iter_mut().zip(hash_lists) {
            field.password_digests =
                PasswordDigests(hashes.iter().map(&mut compute_digest).collect());
        }
    }
}

impl GeneratedField {
    /// Whether `values` has a hash of another password than this field's.
    pub(super) fn has_outdated_hash(&self, values: &MemberValues) -> bool {
        values.get_value(self).is_some_and(|stored| {
            self.password_digests.0.iter().any(Option::is_some)
                && stored.password_digests != self.password_digests
        })
    }

    /// Returns `value` with the hashes of `fresh`, except for those of generated passwords.
    pub(super) fn replace_hashes(&self, value: &Value, fresh: &Value) -> Option<Value> {
        let [text, fresh] = [value, fresh].map(|value| self.encoding.decode_value(value));
        let (text, fresh) = (text?, fresh?);
        let mut replacements = (self.password_digests.0.iter()).zip(list_hashes(&fresh));
        let replace_hash = |hash: &Captures<'_>| match replacements.next() {
            Some((Some(_), fresh_hash)) => fresh_hash.to_owned(),
            _ => hash[0].to_owned(),
        };
        let text = BCRYPT_HASH.as_ref()?.replace_all(&text, replace_hash);
        Some(self.encoding.encode_text(&text))
    }
}
