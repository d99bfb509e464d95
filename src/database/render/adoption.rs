//! Creates a member's first record, preserving the passwords, keys and identity that exist on the
//! member.

use serde_json::Value;

use super::catalog::extract_text_data;
use super::certificate::CertificateBundle;
use super::credential::CredentialTemplate;
use super::generated_secrets::{GeneratedSecrets, PASSWORD_TOKEN};
use super::labels;
use super::rendered_database::{RenderedDatabase, SEED_KEY};
use super::rotation::ROTATION_KEY;
use super::secret_record::{GenerationInputs, MemberSecretRecord};
use super::storage_spec::StorageSpec;
use super::termination::{is_component_stateful_set, is_data_pvc};
use crate::api;
use crate::api::ValidationErrors;
use crate::api::labels::HUB;
use crate::api::object::{ObjectExt, as_items};

impl MemberSecretRecord {
    /// Creates a member's first record. `existing` is every Secret, ConfigMap, StatefulSet and PVC
    /// on the member with the database's instance label; their values are preserved. If
    /// `required_hub_id` is set, objects that another owner manages are an error.
    pub fn from_member_objects(
        rendered_database: &RenderedDatabase,
        existing: &[Value],
        required_hub_id: Option<&str>,
        inputs: &GenerationInputs,
    ) -> Result<Self, String> {
        let existing = ExistingObjects::new(existing);
        if let Some(required_hub_id) = required_hub_id {
            existing.verify_ownership(rendered_database, required_hub_id)?;
        }
        if existing.stateful_sets.is_empty() {
            existing
                .pvcs
                .iter()
                .try_for_each(|pvc| verify_halted_pvc(rendered_database, pvc))?;
        }

        let seed_secret = existing.find_secret(&rendered_database.get_seed_secret_name());
        let seed = seed_secret
            .and_then(|secret| extract_text_data(secret).remove(SEED_KEY))
            .filter(|seed| !seed.is_empty());
        let mut generated =
            GeneratedSecrets::from_seed(seed.unwrap_or_else(|| hex::encode(inputs.seed)));
        generated.rotation = seed_secret
            .and_then(|secret| extract_text_data(secret).remove(ROTATION_KEY))
            .map(|text| serde_json::from_str(&text))
            .transpose()
            .map_err(|_| {
                let name = rendered_database.get_seed_secret_name();
                format!("key {ROTATION_KEY:?} of Secret {name} is malformed")
            })?;
        generated.tokens.extend(
            rendered_database
                .restored_password
                .clone()
                .map(|password| (PASSWORD_TOKEN.to_owned(), password)),
        );
        if let Some(credential) = &rendered_database.credential {
            existing.recover_login(rendered_database, credential, &mut generated)?;
        }
        if seed_secret.is_none()
            && existing
                .stateful_sets
                .iter()
                .any(|stateful_set| stateful_set.get_label(HUB).is_none())
        {
            verify_no_seeded_config(rendered_database, &generated)?;
        }
        existing.recover_identity(&mut generated.identity);
        for (name, _) in rendered_database.iter_certificate_hosts() {
            if let Some(certificate) = existing
                .find_secret(name)
                .and_then(CertificateBundle::from_secret)
            {
                generated.certificates.insert(name.to_owned(), certificate);
            }
        }
        let database_uid = rendered_database
            .database
            .get_metadata_field("uid")
            .to_owned();
        let storage_spec = rendered_database
            .storage
            .spec
            .merge_stateful_sets(&existing.stateful_sets)
            .map_err(|error| error.to_string())?;
        Self {
            database_uid,
            generated,
            storage_spec,
        }
        .into_renewed(rendered_database, inputs)
    }
}

/// The objects of a database on a member, excluding those that are being deleted.
struct ExistingObjects<'a> {
    objects: Vec<&'a Value>,
    stateful_sets: Vec<&'a Value>,
    pvcs: Vec<&'a Value>,
}

impl<'a> ExistingObjects<'a> {
    fn new(objects: &'a [Value]) -> Self {
        let objects: Vec<_> = objects
            .iter()
            .filter(|object| !object.is_deleting())
            .collect();
        let select_objects = |predicate: fn(&Value) -> bool| {
            objects
                .iter()
                .copied()
                .filter(|object| predicate(object))
                .collect()
        };
        Self {
            stateful_sets: select_objects(is_component_stateful_set),
            pvcs: select_objects(is_data_pvc),
            objects,
        }
    }

    fn find_secret(&self, name: &str) -> Option<&'a Value> {
        self.objects
            .iter()
            .copied()
            .find(|object| object.kind() == "Secret" && object.name() == name)
    }

    fn verify_ownership(
        &self,
        rendered_database: &RenderedDatabase,
        hub_id: &str,
    ) -> Result<(), String> {
        let connection = rendered_database
            .credential
            .as_ref()
            .and_then(|credential| self.find_secret(credential.get_secret_name()));
        match self
            .stateful_sets
            .iter()
            .copied()
            .chain(connection)
            .find(|object| object.get_label(HUB) != Some(hub_id))
        {
            None => Ok(()),
            Some(foreign) => Err(format!(
                "{} is not owned by this hub; set conflictResolution: Overwrite to adopt it",
                foreign.to_key()
            )),
        }
    }

    /// Recovers the random values, username and password from the connection Secret.
    fn recover_login(
        &self,
        rendered_database: &RenderedDatabase,
        credential: &CredentialTemplate,
        generated: &mut GeneratedSecrets,
    ) -> Result<(), String> {
        let connection = self.find_secret(credential.get_secret_name());
        if let Some(secret) = connection {
            let format_mismatch = |key| {
                format!(
                    "key {key:?} of {} does not match its connectionCredential pattern",
                    secret.to_key()
                )
            };
            generated.tokens.extend(
                credential
                    .recover_random_values(secret)
                    .map_err(format_mismatch)?,
            );
        } else if credential.has_random_placeholder()
            && !self.pvcs.is_empty()
            && rendered_database.restored_password.is_none()
        {
            return Err(format!(
                "the database has data in PVCs, but its password is missing; create Secret {} \
                 on the member with the label {}={}",
                credential.get_secret_name(),
                labels::INSTANCE,
                rendered_database.database.name()
            ));
        }
        let mut login = credential.render_values(generated);
        login.extend(connection.map(extract_text_data).unwrap_or_default());
        login.retain(|key, _| ["username", "password"].contains(&key.as_str()));
        generated.login = login;
        Ok(())
    }

    fn recover_identity(&self, identity: &mut String) {
        let config_maps = self
            .objects
            .iter()
            .filter(|object| object.kind() == "ConfigMap");
        let mut uid_values =
            config_maps.filter_map(|config_map| config_map["data"]["KB_CLUSTER_UID"].as_str());
        // The identity is substituted into JSON text, so only a valid UUID is accepted.
        if let Some(uuid) = uid_values.find_map(|text| uuid::Uuid::try_parse(text).ok()) {
            *identity = uuid.to_string();
        }
        // KubeBlocks derives this suffix from a different UID, and peers use it for discovery.
        let env = self.stateful_sets.iter().flat_map(|stateful_set| {
            as_items(&stateful_set["spec"]["template"]["spec"]["containers"][0]["env"])
        });
        let mut suffixes = env.filter(|variable| variable["name"] == "KB_CLUSTER_UID_POSTFIX_8");
        let suffix = suffixes.find_map(|variable| variable["value"].as_str());
        if let Some(suffix) =
            suffix.filter(|suffix| suffix.len() == 8 && hex::decode(suffix).is_ok())
        {
            identity.replace_range(identity.len() - 8.., suffix);
        }
    }
}

/// Pods that another controller created use random keys that no seed reproduces, and cannot
/// communicate with pods that have new keys.
fn verify_no_seeded_config(
    rendered_database: &RenderedDatabase,
    generated: &GeneratedSecrets,
) -> Result<(), String> {
    let reseeded = GeneratedSecrets {
        seed: format!("{}+", generated.seed),
        ..generated.clone()
    };
    let [original_objects, reseeded_objects] = [generated, &reseeded].map(|generated| {
        rendered_database
            .render_secrets(generated)
            .unwrap_or_default()
    });
    match original_objects
        .iter()
        .find(|object| object.kind() == "ConfigMap" && !reseeded_objects.contains(object))
    {
        None => Ok(()),
        Some(config_map) => Err(format!(
            "adoption would replace the random keys in {}; preserve them with an override of that \
             ConfigMap, then create an empty Secret {} on the member with the label {}={}",
            config_map.to_key(),
            rendered_database.get_seed_secret_name(),
            labels::INSTANCE,
            rendered_database.database.name()
        )),
    }
}

fn verify_halted_pvc(rendered_database: &RenderedDatabase, pvc: &Value) -> Result<(), String> {
    let halted = pvc
        .get_annotation(labels::LAST_APPLIED_CLUSTER)
        .and_then(|text| serde_json::from_str(text).ok());
    let Some((halted, _)) =
        halted.and_then(|database: Value| api::decode_field::<StorageSpec>(&database, "spec").ok())
    else {
        return Err(format!(
            "{} exists and does not belong to a halted database; delete it or use another \
             database name",
            pvc.to_key()
        ));
    };
    ValidationErrors::ensure_empty(
        rendered_database
            .storage
            .collect_recovery_errors(&halted, &rendered_database.database),
    )
    .map_err(|errors| {
        format!(
            "{} belongs to a halted database with a different spec: {errors}",
            pvc.to_key()
        )
    })
}
