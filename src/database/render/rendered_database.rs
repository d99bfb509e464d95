//! Renders a database once for all members that have the same spec.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::agent::{self, RoleSecretTemplates};
use super::catalog::{DatabaseCatalog, TrackingReader};
use super::component::{ResolvedComponent, ResolvedDatabase};
use super::credential::{self, CredentialTemplate};
use super::generated_secrets::{
    GeneratedSecrets, SECRET_HASH_PLACEHOLDER, SECRET_PLACEHOLDER, substitute_identity,
};
use super::logins::{self, LoginTemplate};
use super::pod::{self, TLS_FILES};
use super::post_render::RenderedComponent;
use super::replica_group_spec::ReplicaGroupSpec;
use super::rotation::{self, ROTATION_KEY};
use super::spec::{IssuerName, build_string_map};
use super::storage_spec::LocatedStorageSpec;
use super::{
    admission, certificate, config, labels, member_controller, network_policy, patroni, platform,
    references, replica_group_spec, services, sidecar, workload,
};
use crate::api::object::{ObjectExt, ObjectKey, set_metadata_entry};
use crate::api::{FieldError, SERVICE_ACCOUNT, ValidationErrors, budget};
use crate::manifest::ValueSize;

pub(crate) const SEED_KEY: &str = "seed";

/// The result of rendering a database, and the objects that it depends on.
pub(crate) struct DatabaseRenderResult {
    /// The rendered database, or all validation errors.
    pub(crate) rendered: Result<RenderedDatabase, ValidationErrors>,
    /// Warnings about ignored fields and probable mistakes.
    pub(crate) warnings: Vec<FieldError>,
    /// The key of every catalog lookup, including misses. A change to any of these objects may
    /// change the result.
    pub(crate) read_keys: BTreeSet<ObjectKey>,
}

/// The objects of a database that all members share.
pub struct RenderedDatabase {
    /// The objects without secret content. Callers apply overrides, then
    /// [`Self::finalize_stateful_sets`], then [`Self::substitute_member_values`].
    pub(crate) objects: Vec<Value>,
    /// The pods' ServiceAccounts that already exist on the hub, and are therefore not rendered.
    pub(crate) supplied_accounts: Vec<String>,
    /// The hub's Secret with the credentials of the backup storage, which the members need too.
    pub(crate) storage_secret: Option<String>,
    pub(super) rotation_time: Option<Timestamp>,
    role_secrets: Vec<RoleSecretTemplates>,
    /// Whether a backup path depends on the identity, which the seed Secret then preserves.
    has_agent: bool,
    pub(super) database: Value,
    /// The fields that later updates are validated against.
    pub(crate) storage: LocatedStorageSpec,
    pub(super) credential: Option<CredentialTemplate>,
    pub(super) logins: Vec<LoginTemplate>,
    pub(super) restored_password: Option<String>,
    pub(super) workloads: Vec<RenderedComponent>,
    seed_secret: Value,
}

/// A TLS Secret without data, and the hosts that its certificate must cover.
pub(crate) struct TlsSecretTemplate {
    base_object: Value,
    hosts: Vec<String>,
}

/// Validates and renders `database`, whose overrides must already be applied.
pub(crate) fn render_database(database: &Value, catalog: &DatabaseCatalog) -> DatabaseRenderResult {
    let _budget = budget::enter_render();
    let reader = TrackingReader::new(catalog);
    let mut warnings = Vec::new();
    let resolved = admission::resolve_database(&reader, database, &mut warnings);
    let rendered =
        resolved.and_then(|database| RenderedDatabase::new(&reader, &database, &mut warnings));
    DatabaseRenderResult {
        rendered,
        warnings,
        read_keys: reader.into_read_keys(),
    }
}

impl RenderedDatabase {
    fn new(
        reader: &TrackingReader,
        database: &ResolvedDatabase,
        warnings: &mut Vec<FieldError>,
    ) -> Result<Self, ValidationErrors> {
        let mut errors = Vec::new();
        let credential = CredentialTemplate::new(database);
        let restored = credential
            .as_ref()
            .map(|credential| credential.read_restored_password(reader, database.object));
        let restored_password = restored.unwrap_or(Ok(None)).unwrap_or_else(|cause| {
            errors.push(FieldError::new(
                admission::format_annotation_path(labels::RESTORE_FROM_BACKUP),
                cause,
            ));
            None
        });
        let mut supplied_accounts = Vec::new();
        let objects = workload::build_rbac_objects(database, |name| {
            let is_supplied = reader
                .find_entry(SERVICE_ACCOUNT, database.namespace, name)
                .is_some();
            supplied_accounts.extend(is_supplied.then(|| name.to_owned()));
            is_supplied
        });
        let mut rendered = Self {
            objects,
            supplied_accounts,
            storage_secret: None,
            rotation_time: rotation::parse_rotation_time(database)?,
            role_secrets: Vec::new(),
            has_agent: false,
            database: json!({"metadata": database.object["metadata"]}),
            storage: LocatedStorageSpec::from_database(database),
            credential,
            logins: logins::build_login_templates(database),
            restored_password,
            workloads: Vec::new(),
            seed_secret: database.build_base_object(
                "v1",
                "Secret",
                &format!("{}-seed", database.name),
                database.build_base_labels(),
            ),
        };
        for component in &database.components {
            if let Err(cause) = rendered.render_component(reader, database, component, warnings) {
                errors.push(FieldError::new(&component.field_path, cause));
                if budget::check_limits().is_err() {
                    break;
                }
            }
        }
        let mut keys = BTreeSet::new();
        if let Some(duplicate_key) = rendered
            .objects
            .iter()
            .map(ObjectExt::to_key)
            .find(|key| !keys.insert(key.clone()))
        {
            errors.push(FieldError::new(
                "spec.componentSpecs",
                format!("multiple rendered objects have the key {duplicate_key}"),
            ));
        }
        ValidationErrors::ensure_empty(errors).map(|()| rendered)
    }

    fn render_component(
        &mut self,
        reader: &TrackingReader,
        database: &ResolvedDatabase,
        component: &ResolvedComponent,
        warnings: &mut Vec<FieldError>,
    ) -> Result<(), String> {
        budget::check_limits()?;
        let variables = references::resolve_component_variables(database, component)?;
        let mut pod = pod::build_base_pod_spec(database, component);
        budget::check_limits()?;
        let mut configs =
            config::load_config_templates(reader, database, component, &pod, &variables, warnings)?;
        let mut objects = vec![
            workload::build_env_config_map(
                database,
                component,
                &component.format_env_name(),
                &variables,
            ),
            workload::build_group_config_map(database, component),
        ];
        let placeholders = GeneratedSecrets::new_placeholder();
        let connection = self
            .credential
            .as_ref()
            .map(|credential| credential.render_values(&placeholders));
        for config in &mut configs {
            let rendered = config.render_config_maps(&placeholders, connection.as_ref())?;
            config.is_secret = rendered.is_secret;
            budget::check_cpu_time()?;
            if !rendered.is_secret {
                objects.extend(rendered.objects);
            }
            config.mount_config_map(&mut pod)?;
        }
        objects.extend(sidecar::add_config_manager(
            reader,
            &mut pod,
            database,
            component,
            &mut configs,
        )?);
        replica_group_spec::add_probe_containers(&mut pod, database, component);
        logins::mount_logins(&mut pod, database, component)?;
        pod::finalize_pod_spec(&mut pod, component)?;
        platform::assign_user(&mut pod, database.object);
        if component.definition.pennant.inherit_resources {
            platform::inherit_resources(&mut pod);
        }

        let agent = agent::add_agent(reader, database, component, &mut pod, warnings)?;
        self.has_agent |= agent.config_map.is_some();
        self.storage_secret = self.storage_secret.take().or(agent.storage_secret);
        self.role_secrets.extend(agent.role_secrets);
        objects.extend(agent.config_map);

        let mut services = services::render_services(database, component, &pod);
        services.extend(agent.pooler_service);
        let is_self_issued = component
            .spec
            .issuer
            .as_ref()
            .is_some_and(|issuer| issuer.name == IssuerName::KubeBlocks);
        let tls = (component.spec.tls && is_self_issued).then(|| {
            let names: Vec<_> = services.iter().rev().map(ObjectExt::name).collect();
            TlsSecretTemplate {
                base_object: database.build_base_object(
                    "v1",
                    "Secret",
                    &component.format_tls_secret_name(),
                    database.build_selector_labels(component),
                ),
                hosts: certificate::list_host_names(
                    &names,
                    &component.format_headless_name(),
                    database.namespace,
                    platform::get_cluster_domain(database.object),
                ),
            }
        });
        objects.extend(services);
        objects.extend(workload::build_disruption_budget(database, component));
        objects.extend(network_policy::build_network_policy(
            database, component, &pod,
        ));
        objects.extend(member_controller::build_controller_objects(
            database, component, &pod,
        ));
        let mut stateful_set = workload::build_stateful_set(database, component, &pod);
        objects.extend(patroni::add_store(&mut stateful_set, database, component));
        for config in &configs {
            let key = format!("config.kubeblocks.io/tpl-{}", config.spec.name);
            if crate::api::selector::is_valid_label_key(&key) {
                set_metadata_entry(
                    &mut stateful_set,
                    "annotations",
                    &key,
                    config.get_config_map_name(),
                );
            }
        }
        let reloads = configs
            .iter()
            .filter_map(|config| config.build_reload_spec(component, &pod))
            .collect();
        let group = ReplicaGroupSpec::new(database, component, reloads);
        let workload = RenderedComponent {
            name: component.workload_name.clone(),
            field_path: component.field_path.clone(),
            group,
            configs,
            tls,
        };
        if workload.has_secrets() {
            set_metadata_entry(
                &mut stateful_set["spec"]["template"],
                "annotations",
                labels::SECRET_HASH,
                SECRET_HASH_PLACEHOLDER,
            );
        }
        objects.push(stateful_set);
        for object in &mut objects {
            let kind = object.kind().to_owned();
            workload::add_custom_labels(object, &kind, database, component);
        }
        // Components that share a reload script share its ConfigMap.
        objects.retain(|object| !self.objects.contains(object));
        let sizes = objects.iter().map(ValueSize::from_value);
        budget::charge_memory(sizes.map(|size| size.bytes).sum())?;
        budget::check_cpu_time()?;
        self.objects.extend(objects);
        self.workloads.push(workload);
        Ok(())
    }

    /// Renders one member's Secrets, and its ConfigMaps that contain a password or a key.
    pub(crate) fn render_secrets(
        &self,
        generated: &GeneratedSecrets,
    ) -> Result<Vec<Value>, FieldError> {
        let connection = self
            .credential
            .as_ref()
            .map(|credential| credential.render_values(generated));
        let mut objects: Vec<_> = self
            .credential
            .iter()
            .zip(&connection)
            .map(|(credential, values)| credential.build_secret(values))
            .collect();
        let logins = self.logins.iter();
        objects.extend(logins.map(|login| login.render_secret(generated, connection.as_ref())));
        let role_secrets = self.role_secrets.iter();
        objects.extend(role_secrets.flat_map(|templates| templates.render_secrets(generated)));
        for workload in &self.workloads {
            if let Some(tls) = &workload.tls {
                let files = match generated.certificates.get(tls.base_object.name()) {
                    Some(certificate) => certificate.to_secret_data(),
                    None => build_string_map(TLS_FILES.map(|file| (file, SECRET_PLACEHOLDER))),
                };
                objects.push(credential::build_secret(&tls.base_object, &files));
            }
            for config in workload.configs.iter().filter(|config| config.is_secret) {
                let rendered = config.render_config_maps(generated, connection.as_ref());
                objects.extend(
                    rendered
                        .map_err(|cause| FieldError::new(&workload.field_path, cause))?
                        .objects,
                );
            }
        }
        // Keys and hashes are derived from the seed, so it is also stored on the member in case the
        // hub's record is lost.
        if self.has_agent
            || !self.logins.is_empty()
            || self.workloads.iter().any(RenderedComponent::has_secrets)
        {
            let seed = if generated.is_placeholder() {
                SECRET_PLACEHOLDER
            } else {
                &generated.seed
            };
            let mut data = build_string_map([(SEED_KEY, seed)]);
            if let Some(rotation) = &generated.rotation {
                data.insert(ROTATION_KEY.into(), json!(rotation).to_string());
            } else if generated.is_placeholder() && self.rotation_time.is_some() {
                data.insert(ROTATION_KEY.into(), SECRET_PLACEHOLDER.into());
            }
            objects.push(credential::build_secret(&self.seed_secret, &data));
        }
        Ok(objects)
    }

    /// Replaces the placeholders in `json`, the manifest of `key`, with one member's values.
    /// `secrets` is that member's [`Self::render_secrets`] after overrides.
    pub(crate) fn substitute_member_values(
        &self,
        key: &ObjectKey,
        json: &str,
        generated: &GeneratedSecrets,
        secrets: &[Value],
    ) -> String {
        let substituted = substitute_identity(json, &generated.identity);
        let matches_key = |workload: &&RenderedComponent| {
            key.kind() == "StatefulSet" && workload.name == key.name()
        };
        let Some(workload) = self
            .workloads
            .iter()
            .find(matches_key)
            .filter(|workload| workload.has_secrets())
        else {
            return substituted;
        };
        let tls = workload.tls.as_ref().map(|tls| tls.base_object.name());
        let is_mounted = |secret: &&Value| match secret.kind() {
            "Secret" => tls == Some(secret.name()),
            _ => workload
                .configs
                .iter()
                .any(|config| config.get_config_map_name() == secret.name()),
        };
        let contents: Value = secrets
            .iter()
            .filter(is_mounted)
            .map(|secret| secret["data"].clone())
            .collect();
        substituted.replace(
            SECRET_HASH_PLACEHOLDER,
            &generated.compute_keyed_hash(&contents.to_string()),
        )
    }

    /// Iterates over the name of each TLS Secret and the hosts that its certificate must cover.
    pub(super) fn iter_certificate_hosts(&self) -> impl Iterator<Item = (&str, &[String])> {
        self.workloads
            .iter()
            .filter_map(|workload| workload.tls.as_ref())
            .map(|tls| (tls.base_object.name(), &*tls.hosts))
    }

    pub(super) fn get_seed_secret_name(&self) -> String {
        self.seed_secret.name().to_owned()
    }
}
