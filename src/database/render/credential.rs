//! The connection Secret.

use std::cmp::Reverse;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use regex::Regex;
use ring::{aead, hkdf};
use serde_json::{Value, json};

use super::catalog::{TrackingReader, extract_text_data};
use super::component::ResolvedDatabase;
use super::definition::{ClusterDefinitionSpec, ComponentDefinition};
use super::generated_secrets::{GeneratedSecrets, RANDOM_TOKENS};
use super::spec::StringMap;
use super::{labels, services};
use crate::api;
use crate::api::FieldError;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, set_metadata_entry};

/// The name and key of the hub Secret with the passphrase that KubeBlocks used to encrypt backed-up
/// passwords.
const PASSPHRASE_SECRET_KEY: (&str, &str) = ("backup-encryption", "DP_ENCRYPTION_KEY");
const SELF_REFERENCE: &str = "$(CONN_CREDENTIAL).";
const NAME_PLACEHOLDERS: [&str; 3] = [
    "$(SVC_FQDN)",
    "$(HEADLESS_SVC_FQDN)",
    "$(KB_CLUSTER_COMP_NAME)",
];
const PORT_PREFIX: &str = "$(SVC_PORT_";

pub(crate) struct CredentialTemplate {
    base_object: Value,
    /// `connectionCredential`, with only random placeholders and self-references unresolved.
    patterns: StringMap,
    /// The name of the component that the credential connects to.
    component: String,
}

/// The name of a database's connection Secret.
pub(crate) fn format_credential_name(database: &str) -> String {
    format!("{database}-conn-credential")
}

/// Returns `base_object` with `data` base64-encoded as a Secret's data.
pub(crate) fn build_secret(base_object: &Value, data: &StringMap) -> Value {
    let mut secret = base_object.clone();
    if !data.is_empty() {
        secret["data"] = data
            .iter()
            .map(|(key, value)| (key, json!(BASE64_STANDARD.encode(value))))
            .collect();
    }
    secret
}

fn replace_placeholders<'a>(
    entries: &StringMap,
    replacements: impl Iterator<Item = (&'a String, &'a String)> + Clone,
) -> StringMap {
    let replace_one = |text: String, (from, to): (&String, &String)| {
        if text.contains(from) {
            text.replace(from, to)
        } else {
            text
        }
    };
    let replace = |text: &String| replacements.clone().fold(text.clone(), replace_one);
    entries
        .iter()
        .map(|(key, value)| (replace(key), replace(value)))
        .collect()
}

/// Maps the placeholder of each service port of `component_def` to its port number.
fn get_port_placeholders(component_def: &ComponentDefinition) -> StringMap {
    let mut ports = StringMap::new();
    let declared = component_def
        .service
        .iter()
        .flat_map(|service| service.ports.iter().cloned());
    for port in declared.chain(services::build_service_ports(component_def)) {
        ports
            .entry(format!("{PORT_PREFIX}{})", port.name.unwrap_or_default()))
            .or_insert(port.port.to_string());
    }
    ports
}

/// Returns a warning for each placeholder in `connectionCredential` that resolves for none of
/// `component_defs`.
pub(crate) fn find_unresolved_placeholders(
    definition: &ClusterDefinitionSpec,
    component_defs: &[&ComponentDefinition],
) -> Vec<FieldError> {
    let patterns = &definition.connection_credential;
    let ports: StringMap = component_defs
        .iter()
        .flat_map(|component_def| get_port_placeholders(component_def))
        .collect();
    let check_placeholder = |text: &str| {
        let placeholder = &text[..=text.find(')')?];
        let (is_resolved, cause) = match text.strip_prefix(SELF_REFERENCE) {
            Some(suffix) => (
                patterns.keys().any(|key| suffix.starts_with(key)),
                "references no key of connectionCredential",
            ),
            None if placeholder.starts_with(PORT_PREFIX) => (
                ports.contains_key(placeholder),
                "references no service port",
            ),
            None => (
                RANDOM_TOKENS
                    .iter()
                    .chain(&NAME_PLACEHOLDERS)
                    .any(|known| *known == placeholder),
                "is not a placeholder",
            ),
        };
        (!is_resolved)
            .then(|| format!("{placeholder} {cause}, so the Secret contains it as literal text"))
    };
    let mut warnings = Vec::new();
    for (key, pattern) in patterns {
        let messages = pattern
            .match_indices("$(")
            .filter_map(|(start, _)| check_placeholder(&pattern[start..]));
        warnings.extend(
            messages.map(|message| {
                FieldError::new(format!("spec.connectionCredential.{key}"), message)
            }),
        );
    }
    warnings
}

impl CredentialTemplate {
    /// Returns `None` if no component has a service.
    pub(crate) fn new(database: &ResolvedDatabase) -> Option<Self> {
        let component = database.find_connection_component()?;
        let qualify = |service: &str| format!("{service}.{}.svc", database.namespace);
        let names = [
            qualify(&component.workload_name),
            qualify(&component.format_headless_name()),
            component.workload_name.clone(),
        ];
        let mut replacements: StringMap = NAME_PLACEHOLDERS
            .map(String::from)
            .into_iter()
            .zip(names)
            .collect();
        replacements.extend(get_port_placeholders(component.definition));
        let definition = database.definition.spec;
        let mut base_object = database.build_base_object(
            "v1",
            "Secret",
            &database.format_credential_name(),
            database.build_base_labels(),
        );
        if !definition.r#type.is_empty() {
            set_metadata_entry(
                &mut base_object,
                "labels",
                "apps.kubeblocks.io/cluster-type",
                &definition.r#type,
            );
        }
        let patterns = replace_placeholders(&definition.connection_credential, replacements.iter());
        Some(Self {
            base_object,
            patterns,
            component: component.spec.name.clone(),
        })
    }

    pub(crate) fn get_secret_name(&self) -> &str {
        self.base_object.name()
    }

    /// Renders the Secret's data for one member.
    pub(crate) fn render_values(&self, generated: &GeneratedSecrets) -> StringMap {
        let mut values = replace_placeholders(&self.patterns, generated.tokens.iter());
        values.extend(generated.login.clone());
        if !values
            .iter()
            .any(|(key, value)| key.contains(SELF_REFERENCE) || value.contains(SELF_REFERENCE))
        {
            return values;
        }
        let mut self_references: Vec<_> = values
            .iter()
            .map(|(key, value)| (format!("{SELF_REFERENCE}{key}"), value))
            .collect();
        self_references.sort_by_key(|(reference, _)| Reverse(reference.len()));
        replace_placeholders(
            &values,
            self_references
                .iter()
                .map(|(reference, value)| (reference, *value)),
        )
    }

    pub(crate) fn build_secret(&self, values: &StringMap) -> Value {
        build_secret(&self.base_object, values)
    }

    /// Returns the value of `key` if it does not depend on the member's seed.
    pub(crate) fn get_constant_value(&self, key: &str) -> Option<String> {
        let [first_value, second_value] = ["a", "b"].map(|seed| {
            self.render_values(&GeneratedSecrets::from_seed(seed.into()))
                .remove(key)
        });
        if first_value == second_value {
            first_value
        } else {
            None
        }
    }

    pub(crate) fn has_random_placeholder(&self) -> bool {
        self.patterns
            .values()
            .any(|pattern| RANDOM_TOKENS.iter().any(|token| pattern.contains(token)))
    }

    /// Extracts the random token values from the member's `existing` Secret. The error is a key
    /// whose value does not match its pattern.
    pub(crate) fn recover_random_values(&self, existing: &Value) -> Result<StringMap, String> {
        let data = extract_text_data(existing);
        let mut patterns: Vec<_> = self.patterns.iter().collect();
        patterns.sort_by_key(|(_, pattern)| pattern.len());
        let mut tokens = StringMap::new();
        let mut unmatched = Vec::new();
        for (key, pattern) in patterns {
            let Some(value) = data.get(key) else { continue };
            for token in RANDOM_TOKENS
                .iter()
                .filter(|token| pattern.contains(**token))
            {
                let expression = regex::escape(pattern).replacen(&regex::escape(token), "(.*)", 1);
                let expression = RANDOM_TOKENS
                    .iter()
                    .fold(expression, |expression, other_token| {
                        expression.replace(&regex::escape(other_token), ".*")
                    });
                match Regex::new(&format!("(?s)^{expression}$"))
                    .ok()
                    .and_then(|expression| expression.captures(value))
                {
                    Some(captures) => drop(
                        tokens
                            .entry((*token).to_owned())
                            .or_insert_with(|| captures[1].to_owned()),
                    ),
                    None => unmatched.push((*token, key)),
                }
            }
        }
        match unmatched
            .into_iter()
            .find(|(token, _)| !tokens.contains_key(*token))
        {
            Some((_, key)) => Err(key.clone()),
            None => Ok(tokens),
        }
    }

    /// Decrypts the password in the [`labels::RESTORE_FROM_BACKUP`] annotation, if there is one.
    pub(crate) fn read_restored_password(
        &self,
        reader: &TrackingReader,
        database: &Value,
    ) -> Result<Option<String>, String> {
        let Some(text) = database.get_annotation(labels::RESTORE_FROM_BACKUP) else {
            return Ok(None);
        };
        let backups: serde_json::Map<_, _> = serde_json::from_str(text)
            .map_err(|_| "must be a JSON object of backups by component name")?;
        let mut passwords = backups
            .get(&self.component)
            .into_iter()
            .chain(backups.values());
        let Some(ciphertext) = passwords.find_map(|backup| {
            backup["connectionPassword"]
                .as_str()
                .filter(|password| !password.is_empty())
        }) else {
            return Ok(None);
        };
        let (name, key) = PASSPHRASE_SECRET_KEY;
        let passphrase = reader
            .find_entry(api::SECRET, SYSTEM_NAMESPACE, name)
            .and_then(|entry| extract_text_data(entry.get_object()).remove(key));
        let source = format!("key {key} of Secret {SYSTEM_NAMESPACE}/{name}");
        let passphrase = passphrase.ok_or_else(|| format!("connectionPassword needs {source}"))?;
        decrypt_password(ciphertext, &passphrase)
            .map(Some)
            .ok_or_else(|| format!("connectionPassword does not decrypt with {source}"))
    }
}

/// `ciphertext` is the base64 of a nonce followed by AES-256-GCM output. The key is derived from
/// `passphrase`, and is also the associated data.
fn decrypt_password(ciphertext: &str, passphrase: &str) -> Option<String> {
    let mut key = [0; 32];
    let secret = hkdf::Salt::new(hkdf::HKDF_SHA256, b"encryption").extract(passphrase.as_bytes());
    secret
        .expand(&[], &aead::AES_256_GCM)
        .ok()?
        .fill(&mut key)
        .ok()?;
    let mut bytes = BASE64_STANDARD.decode(ciphertext).ok()?;
    let (nonce, body) = bytes.split_at_mut_checked(aead::NONCE_LEN)?;
    let cipher = aead::LessSafeKey::new(aead::UnboundKey::new(&aead::AES_256_GCM, &key).ok()?);
    let plaintext = cipher.open_in_place(
        aead::Nonce::try_assume_unique_for_key(nonce).ok()?,
        aead::Aad::from(key),
        body,
    );
    String::from_utf8(plaintext.ok()?.to_vec()).ok()
}
