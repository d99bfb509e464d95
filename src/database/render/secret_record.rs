//! The generated values that the hub stores for one member of one database, and their renewal.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::catalog::{DatabaseCatalog, extract_text_data};
use super::certificate::{CertificateBundle, KeyGenerator};
use super::generated_secrets::GeneratedSecrets;
use super::rendered_database::{RenderedDatabase, render_database};
use super::spec::build_string_map;
use super::storage_spec::StorageSpec;
use super::{credential, labels};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey, compute_digest};
use crate::api::{self, DecodeError, ValidationErrors};

const DATA_KEY: &str = "record";

/// One member's generated values and last accepted storage spec, stored in a Secret on the hub.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberSecretRecord {
    /// The database's UID. A recreated database with the same name must repeat the adoption.
    pub(crate) database_uid: String,
    /// The passwords, keys and identity.
    pub(crate) generated: GeneratedSecrets,
    #[serde(rename = "shape")]
    pub(super) storage_spec: StorageSpec,
}

/// The state of a record relative to a rendered database.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct RecordStatus {
    /// Whether the record has every value that rendering requires.
    pub(crate) is_complete: bool,
    /// Whether the record must be renewed and stored again.
    pub(crate) is_outdated: bool,
    /// The earliest renewal time of its certificates.
    pub(crate) renewal_time: Option<Timestamp>,
}

/// The time and randomness that new values are generated from.
pub struct GenerationInputs {
    /// The current time.
    pub now: Timestamp,
    /// Bytes from a cryptographically secure generator.
    pub seed: [u8; 32],
    /// Generates a private key.
    pub generate_key: KeyGenerator,
}

impl MemberSecretRecord {
    /// Builds the key of the hub Secret that stores the record of `database` on `member`.
    pub(crate) fn build_secret_key(database: &ObjectKey, member: &str) -> ObjectKey {
        let digest = compute_digest(format!(
            "{}/{}/{member}",
            database.namespace(),
            database.name()
        ));
        let name = format!(
            "db-{}-{}-{}-{digest}",
            database.namespace(),
            database.name(),
            member.replace('.', "-")
        );
        api::SECRET.build_key(SYSTEM_NAMESPACE, &name)
    }

    pub(super) fn from_secret(secret: &Value) -> Result<Self, DecodeError> {
        let field = || format!("key {DATA_KEY:?}");
        let json = extract_text_data(secret).remove(DATA_KEY).ok_or_else(|| {
            DecodeError::from_cause(secret.to_key(), field(), "the key is missing or not UTF-8")
        })?;
        serde_json::from_str(&json)
            .map_err(|error| DecodeError::new(secret.to_key(), field(), &error))
    }

    /// Encodes the record of `database` on `member` as a hub Secret.
    pub fn to_secret(&self, database: &ObjectKey, member: &str) -> Value {
        let key = Self::build_secret_key(database, member);
        let labels = json!({labels::GENERATED_FOR: self.database_uid});
        let metadata = json!({"name": key.name(), "namespace": key.namespace(), "labels": labels});
        let base_object = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata});
        credential::build_secret(
            &base_object,
            &build_string_map([(DATA_KEY, &json!(self).to_string())]),
        )
    }

    /// Formats the [`labels::LAST_APPLIED_CLUSTER`] annotation for the PVCs that `database`
    /// retains.
    pub(crate) fn format_last_applied(&self, database: &ObjectKey) -> String {
        format_last_applied_cluster(database, &json!(self.storage_spec))
    }

    /// Fails if the recorded storage spec cannot be updated to that of `rendered_database`.
    pub(crate) fn compute_status(
        &self,
        rendered_database: &RenderedDatabase,
        now: Timestamp,
    ) -> Result<RecordStatus, ValidationErrors> {
        let is_storage_changed = self.storage_spec != rendered_database.storage.spec;
        if is_storage_changed {
            ValidationErrors::ensure_empty(
                rendered_database
                    .storage
                    .collect_update_errors(&self.storage_spec),
            )?;
        }
        let mut status = RecordStatus {
            is_complete: true,
            is_outdated: is_storage_changed
                || self
                    .generated
                    .is_rotation_due(rendered_database.rotation_time),
            renewal_time: None,
        };
        for (name, hosts) in rendered_database.iter_certificate_hosts() {
            let certificate = self.generated.certificates.get(name);
            let renewal_time = certificate
                .and_then(|certificate| certificate.compute_renewal_time(hosts))
                .filter(|renewal_time| *renewal_time > now);
            status.is_complete &= certificate.is_some();
            status.is_outdated |= renewal_time.is_none();
            status.renewal_time = status.renewal_time.into_iter().chain(renewal_time).min();
        }
        Ok(status)
    }

    /// Updates the storage spec to that of `rendered_database` if the update is valid, and replaces
    /// the passwords and certificates that are due.
    pub(crate) fn into_renewed(
        mut self,
        rendered_database: &RenderedDatabase,
        inputs: &GenerationInputs,
    ) -> Result<Self, String> {
        if self.compute_status(rendered_database, inputs.now).is_ok() {
            self.storage_spec = rendered_database.storage.spec.clone();
        }
        self.generated
            .rotate_if_due(rendered_database.rotation_time, &inputs.seed);
        for (name, hosts) in rendered_database.iter_certificate_hosts() {
            let previous = self.generated.certificates.get(name);
            if previous
                .and_then(|certificate| certificate.compute_renewal_time(hosts))
                .is_none_or(|renewal_time| renewal_time <= inputs.now)
            {
                let issued = CertificateBundle::issue_for_hosts(
                    hosts,
                    previous,
                    inputs.now,
                    inputs.generate_key,
                )
                .map_err(|error| format!("cannot issue the certificate {name}: {error}"))?;
                self.generated.certificates.insert(name.to_owned(), issued);
            }
        }
        Ok(self)
    }
}

/// Replaces [`MemberSecretRecord::format_last_applied`] when the record is missing. `database` must
/// have the member's overrides applied.
pub(crate) fn compute_last_applied(database: &Value, catalog: &DatabaseCatalog) -> String {
    // Rendering fails if the ClusterDefinition was deleted together with the database.
    let resolved = render_database(database, catalog)
        .rendered
        .map(|rendered_database| json!(rendered_database.storage.spec));
    format_last_applied_cluster(
        &database.to_key(),
        resolved.as_ref().unwrap_or(&database["spec"]),
    )
}

fn format_last_applied_cluster(database: &ObjectKey, spec: &Value) -> String {
    let metadata = json!({"name": database.name(), "namespace": database.namespace()});
    json!({
        "apiVersion": api::DATABASE.api_version,
        "kind": api::DATABASE.kind,
        "metadata": metadata,
        "spec": spec,
    })
    .to_string()
}
