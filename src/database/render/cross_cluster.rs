//! What a ReplicationPolicy adds to a rendered database, and what the hub stores for it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::catalog::{DatabaseCatalog, extract_text_data};
use super::definition::{ClusterDefinitionSpec, ComponentDefinition};
use super::rendered_database::RenderedDatabase;
use super::replica_group_spec::RoleProbeHandler;
use super::secret_record::{MemberSecretRecord, RecordStatus};
use super::spec::build_string_map;
use super::{credential, labels};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey, as_items, compute_digest, set_metadata_entry};
use crate::api::replication::Exposure;
use crate::api::{self, FieldError, ValidationErrors};

/// Pod label: `primary` on the holder of Patroni's leader lock, also in a standby cluster.
pub(crate) const PEER_ROLE_LABEL: &str = "pennant.dev/patroni-role";
/// Annotation on the primary's StatefulSet: the revision that may replace its healthy pods.
pub(crate) const APPROVED_REVISION: &str = "pennant.dev/approved-revision";
/// Annotation on the pod template: the digest of the replication scripts.
pub(crate) const SCRIPTS_HASH: &str = "pennant.dev/replication-hash";
/// Where pods mount the replication scripts.
pub(crate) const SCRIPTS_DIRECTORY: &str = "/etc/pennant-replication";
/// Takes the place of a member's name in the key of the record that all members share.
pub(crate) const SHARED_RECORD: &str = ".shared";

const SCRIPTS_CONFIG_MAP: &str = "postgresql-replication";
const STATE_KEY: &str = "state";
/// Any cluster can become the primary, and a standby stops if it has less than the primary of the
/// first five. The others determine the WAL's content, or what a commit waits for.
const SHARED_PARAMETERS: [&str; 8] = [
    "max_connections",
    "max_locks_per_transaction",
    "max_prepared_transactions",
    "max_wal_senders",
    "max_worker_processes",
    "synchronous_commit",
    "track_commit_timestamp",
    "wal_level",
];
/// The fields of `spec` that describe the data, which all clusters share.
const SHARED_FIELDS: [&str; 5] = [
    "backup",
    "clusterDefinitionRef",
    "clusterVersionRef",
    "databases",
    "roles",
];
const OVERRIDE_REJECTION: &str =
    "cannot be overridden, since the clusters of a ReplicationPolicy must agree on it";
const DEFINITION_REJECTION: &str = "a ReplicationPolicy requires one component of the definition in \
                                    policies/databases/postgresql.yaml";

/// What plans need to know of a replicated database. It outlives the policy, so that deleting the
/// policy changes no password and stops no replication.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReplicationState {
    pub(crate) namespace: String,
    pub(crate) database: String,
    pub(crate) database_uid: String,
    pub(crate) expose: Exposure,
    /// The member's name in the path of the backups.
    pub(crate) origin: String,
    pub(crate) primary: String,
    /// The cluster that is about to become the primary.
    pub(crate) successor: Option<String>,
    /// The clusters that receive nothing until they are fenced.
    pub(crate) unfenced: BTreeSet<String>,
}

impl ReplicationState {
    /// Builds the key of the hub Secret that stores the state of `database`.
    pub(crate) fn build_secret_key(database: &ObjectKey) -> ObjectKey {
        MemberSecretRecord::build_secret_key(database, ".replication")
    }

    pub(crate) fn get_database_key(&self) -> ObjectKey {
        api::DATABASE.build_key(&self.namespace, &self.database)
    }

    pub(crate) fn from_secret(secret: &Value) -> Option<Self> {
        serde_json::from_str(extract_text_data(secret).get(STATE_KEY)?).ok()
    }

    /// Its label has it deleted together with the database's secret records.
    pub(crate) fn to_secret(&self) -> Value {
        let key = Self::build_secret_key(&self.get_database_key());
        let labels = json!({labels::GENERATED_FOR: self.database_uid});
        let metadata = json!({"name": key.name(), "namespace": key.namespace(), "labels": labels});
        credential::build_secret(
            &json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}),
            &build_string_map([(STATE_KEY, &json!(self).to_string())]),
        )
    }
}

impl MemberSecretRecord {
    /// Like [`Self::compute_status`] for the shared record. Each member's own has its storage spec.
    pub(crate) fn compute_shared_status(
        &self,
        rendered_database: &RenderedDatabase,
        now: Timestamp,
    ) -> Result<RecordStatus, ValidationErrors> {
        let storage_spec = rendered_database.storage.spec.clone();
        let record = Self {
            storage_spec,
            ..self.clone()
        };
        record.compute_status(rendered_database, now)
    }
}

/// The hub's ConfigMap that [`RenderedDatabase::add_replication`] reads.
pub(crate) fn build_scripts_key() -> ObjectKey {
    api::CONFIG_MAP.build_key(SYSTEM_NAMESPACE, SCRIPTS_CONFIG_MAP)
}

/// The name of the Service through which other clusters reach the leader of `stateful_set`.
pub(crate) fn format_peer_service_name(stateful_set: &str) -> String {
    format!("{stateful_set}-peer")
}

/// Validates what no edit of `database` can correct. The hub must not store a [`ReplicationState`]
/// otherwise, since that would suspend the database even after the policy's deletion.
pub(crate) fn validate_replicated_definition(
    database: &Value,
    definition: &Value,
) -> Result<(), FieldError> {
    let spec = ClusterDefinitionSpec::deserialize(&definition["spec"]).unwrap_or_default();
    let uses_patroni = |component: &Value| {
        (component["componentDefRef"].as_str())
            .and_then(|name| spec.find_component_definition(name))
            .is_some_and(ComponentDefinition::uses_patroni)
    };
    let is_supported = match as_items(&database["spec"]["componentSpecs"]) {
        [] => matches!(&*spec.component_defs, [component] if component.uses_patroni()),
        [component] => uses_patroni(component),
        _ => false,
    };
    (is_supported.then_some(()))
        .ok_or_else(|| FieldError::new("spec.clusterDefinitionRef", DEFINITION_REJECTION))
}

/// Validates `database`, which is `template` with one member's overrides.
pub(crate) fn validate_replicated_spec(
    template: &Value,
    database: &Value,
) -> Result<(), FieldError> {
    if !database["spec"]["restoreFrom"].is_null() {
        let message = "must be removed before a ReplicationPolicy names the database, since each \
                       cluster would restore a copy of its own";
        return Err(FieldError::new("spec.restoreFrom", message));
    }
    let has_own_issuer =
        |object: &Value| object["spec"]["componentSpecs"][0]["issuer"]["name"] == "UserProvided";
    if has_own_issuer(template) != has_own_issuer(database) {
        let field = "spec.componentSpecs[0].issuer.name";
        return Err(FieldError::new(field, OVERRIDE_REJECTION));
    }
    let is_overridden = |field: &&str| template["spec"][field] != database["spec"][field];
    match SHARED_FIELDS.into_iter().find(is_overridden) {
        Some(field) => Err(FieldError::new(format!("spec.{field}"), OVERRIDE_REJECTION)),
        None => Ok(()),
    }
}

/// Returns the last value of each of [`SHARED_PARAMETERS`] that `objects` set.
fn extract_shared_parameters(objects: &[Value]) -> BTreeMap<&'static str, &str> {
    let files = (objects.iter()).filter_map(|object| object["data"]["postgresql.conf"].as_str());
    let parse_line = |line| {
        let (name, value) = str::trim(line).split_once(['=', ' ', '\t'])?;
        let name =
            (SHARED_PARAMETERS.into_iter()).find(|known| known.eq_ignore_ascii_case(name))?;
        Some((name, value.trim_matches(['=', ' ', '\t', '\''])))
    };
    files.flat_map(str::lines).filter_map(parse_line).collect()
}

impl RenderedDatabase {
    /// Validates one member's `objects`. `self` is the database with no override.
    pub(crate) fn validate_replicated_objects(&self, objects: &[Value]) -> Result<(), FieldError> {
        let get_name = |objects: &'_ [Value]| {
            let stateful_set = objects.iter().find(|object| object.kind() == "StatefulSet");
            stateful_set.map(|object| object.name().to_owned())
        };
        if get_name(objects) != get_name(&self.objects) {
            let message =
                "an override cannot rename or omit the StatefulSet of a replicated database";
            return Err(FieldError::new("spec.componentSpecs", message));
        }
        let [expected, actual] = [&*self.objects, objects].map(extract_shared_parameters);
        match (SHARED_PARAMETERS.into_iter()).find(|name| expected.get(name) != actual.get(name)) {
            Some(name) => Err(FieldError::new(
                format!("parameter {name}"),
                OVERRIDE_REJECTION,
            )),
            None => Ok(()),
        }
    }

    /// Adds the replication scripts and the peer Service.
    pub(crate) fn add_replication(
        &mut self,
        expose: Exposure,
        catalog: &DatabaseCatalog,
    ) -> Result<(), FieldError> {
        let build_error = |message: String| FieldError::new("spec.clusterDefinitionRef", message);
        let runs_scripts = self.objects.iter().any(|object| {
            let script = object["data"]["start.sh"].as_str();
            script.is_some_and(|script| script.contains(SCRIPTS_DIRECTORY))
        });
        let name = match self.workloads.as_slice() {
            [workload]
                if runs_scripts
                    && (workload.group.probe.as_ref())
                        .is_some_and(|probe| probe.handler == RoleProbeHandler::Patroni) =>
            {
                workload.name.clone()
            }
            _ => return Err(build_error(DEFINITION_REJECTION.into())),
        };
        let key = build_scripts_key();
        let scripts = catalog
            .get_json(&key)
            .and_then(|json| serde_json::from_str(json).ok());
        let scripts = json!(extract_text_data(&scripts.ok_or_else(|| {
            build_error(format!(
                "{key} not found; apply policies/databases/replication.yaml"
            ))
        })?));
        let find_index = |kind: &str, name: &str| {
            (self.objects.iter()).position(|object| object.kind() == kind && object.name() == name)
        };
        let peer_name = format_peer_service_name(&name);
        let (Some(service_index), Some(stateful_set_index), None) = (
            find_index("Service", &name),
            find_index("StatefulSet", &name),
            find_index("Service", &peer_name),
        ) else {
            let message =
                format!("a ReplicationPolicy needs Service {name}, and reserves {peer_name}");
            return Err(FieldError::new("spec.componentSpecs[0].services", message));
        };

        let config_map_name = format!("{name}-replication");
        let template = &mut self.objects[stateful_set_index]["spec"]["template"];
        let digest = compute_digest(scripts.to_string());
        set_metadata_entry(template, "annotations", SCRIPTS_HASH, digest);
        let source = json!({"name": config_map_name, "defaultMode": 0o555});
        let volume = json!({"name": "replication", "configMap": source});
        let mount = json!({"name": "replication", "mountPath": SCRIPTS_DIRECTORY});
        for (pointer, item) in [
            ("/spec/volumes", volume),
            ("/spec/containers/0/volumeMounts", mount),
        ] {
            if let Some(items) = template.pointer_mut(pointer).and_then(Value::as_array_mut) {
                items.push(item);
            }
        }

        let mut service = self.objects[service_index].clone();
        let mut metadata = service["metadata"].clone();
        metadata["name"] = config_map_name.into();
        let config_map =
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": scripts});
        self.objects.insert(stateful_set_index, config_map);
        if expose != Exposure::MultiClusterService {
            service["metadata"]["name"] = peer_name.into();
            service["spec"]["type"] = json!(expose);
            if let Some(selector) = service["spec"]["selector"].as_object_mut() {
                selector.remove(labels::ROLE);
                selector.insert(PEER_ROLE_LABEL.into(), "primary".into());
            }
            self.objects.insert(stateful_set_index, service);
        }
        Ok(())
    }
}
