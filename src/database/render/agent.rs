//! The containers and objects for backups to object storage, restores from it, declared roles and
//! databases, and the connection pooler.
//!
//! The scripts are in the hub's ConfigMap [`SCRIPTS_CONFIG_MAP`]. They read the database's settings
//! from a mounted file, so a change of settings restarts no pod, and they need no hub.

mod schedule;
mod spec;

use k8s_openapi::api::core::v1::{
    Container, ContainerPort, PodSpec, Probe, TCPSocketAction, Volume,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::Deserialize;
use serde_json::{Value, json};

use self::spec::AgentSpec;
pub(crate) use self::spec::{RestoreSource, validate_agent_fields};
use super::catalog::{TrackingReader, extract_text_data};
use super::component::{ResolvedComponent, ResolvedDatabase};
use super::credential::build_secret;
use super::generated_secrets::{
    GeneratedSecrets, IDENTITY_SUFFIX_PLACEHOLDER, MEMBER_NAME_PLACEHOLDER,
};
use super::spec::{StringMap, build_string_map};
use super::{labels, platform, pod};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::{self, FieldError};

/// The sidecar that runs backups and applies declared roles and databases.
pub(crate) const AGENT_CONTAINER: &str = "agent";
/// The init container that restores `spec.restoreFrom`.
pub(crate) const RESTORE_CONTAINER: &str = "restore";
/// The executable of every container that this module adds.
pub(crate) const AGENT_EXECUTABLE: &str = "/etc/pennant/agent";

/// Follows the workload's name in those of the agent's ConfigMap and Secret. The Secret is rendered
/// if and only if the database has `spec.roles`.
pub(crate) const AGENT_NAME_SUFFIX: &str = "-agent";

const SCRIPTS_CONFIG_MAP: &str = "database-agent";
/// The script whose presence makes PostgreSQL archive its WAL.
const ARCHIVE_SCRIPT: &str = "archive-wal";
const METRICS_PORT: i32 = 9188;
const POOLER_PORT: i32 = 6432;

/// The value of `pennant.agent` in a component definition.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum AgentDriver {
    /// pgBackRest, declared roles and databases, and PgBouncer.
    Postgresql,
    /// Uploads the output of the definition's `backup` command.
    Snapshot,
}

/// What the agent adds to one component, apart from its containers.
#[derive(Default)]
pub(crate) struct RenderedAgent {
    pub(crate) config_map: Option<Value>,
    pub(crate) pooler_service: Option<Value>,
    /// The hub's Secret with the credentials of the object storage, which the members need too.
    pub(crate) storage_secret: Option<String>,
    pub(crate) role_secrets: Option<RoleSecretTemplates>,
}

/// The Secrets of the declared roles, without their passwords.
pub(crate) struct RoleSecretTemplates {
    /// The Secret that the agent mounts, with one key for each role.
    combined_secret: Value,
    /// Each role's name and its own Secret, for applications.
    roles: Vec<(String, Value)>,
    host: String,
}

impl RoleSecretTemplates {
    pub(crate) fn render_secrets(&self, generated: &GeneratedSecrets) -> Vec<Value> {
        let mut passwords = StringMap::new();
        let mut secrets = Vec::new();
        for (name, base_object) in &self.roles {
            let password = generated.generate_password(&format!("role/{name}"));
            let data = build_string_map([
                ("username", name),
                ("password", &password),
                ("host", &self.host),
                ("port", "5432"),
            ]);
            secrets.push(build_secret(base_object, &data));
            passwords.insert(name.clone(), password);
        }
        secrets.push(if passwords.is_empty() {
            self.combined_secret.clone()
        } else {
            build_secret(&self.combined_secret, &passwords)
        });
        secrets
    }
}

/// Adds the agent's containers and volumes to the final `pod`, if the database needs them.
pub(crate) fn add_agent(
    reader: &TrackingReader,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    pod: &mut PodSpec,
    warnings: &mut Vec<FieldError>,
) -> Result<RenderedAgent, String> {
    let Some(driver) = component.definition.pennant.agent else {
        return Ok(RenderedAgent::default());
    };
    // Admission has reported the errors.
    let mut spec = AgentSpec::from_database(database, &mut Vec::new());
    if driver != AgentDriver::Postgresql {
        spec = AgentSpec {
            backup: spec.backup,
            restore_from: spec.restore_from,
            ..AgentSpec::default()
        };
    }
    // An empty list still disables the roles that were in it.
    let declares_roles = driver == AgentDriver::Postgresql && database.spec.roles.is_some();
    let has_sidecar = spec.backup.is_some() || !spec.databases.is_empty() || declares_roles;
    if !has_sidecar && spec.pooler.is_none() {
        return Ok(RenderedAgent::default());
    }

    let name = format!("{}{AGENT_NAME_SUFFIX}", component.workload_name);
    let build_object = |kind, name: &str| {
        database.build_base_object("v1", kind, name, database.build_component_labels(component))
    };
    let scripts = reader.require_entry(api::CONFIG_MAP, SYSTEM_NAMESPACE, SCRIPTS_CONFIG_MAP)?;
    let mut files = extract_text_data(scripts.get_object());
    if driver != AgentDriver::Postgresql || !spec.is_backup_enabled() {
        files.remove(ARCHIVE_SCRIPT);
    }
    let settings = build_settings(database, component, driver, &spec)?;
    files.insert("settings.json".into(), format!("{settings:#}\n"));
    let mut config_map = build_object("ConfigMap", &name);
    config_map["data"] = json!(files);

    let secret_name = spec.backup.as_ref().map(|backup| &backup.s3.secret_name);
    let storage_secret = secret_name.filter(|secret_name| {
        let entry = reader.find_entry(api::SECRET, database.namespace, secret_name);
        if entry.is_none() {
            warnings.push(FieldError::new(
                "spec.backup.s3.secretName",
                format!("Secret {secret_name:?} is not on the hub, so each member needs its own"),
            ));
        }
        entry.is_some()
    });
    add_volumes(pod, &name, secret_name)?;
    add_containers(pod, component, &spec, has_sidecar)?;

    let login_roles = spec.roles.iter().filter(|role| role.login);
    let roles: Vec<_> = login_roles
        .map(|role| {
            let secret_name = format!("{}-role-{}", database.name, role.name.replace('_', "-"));
            (role.name.clone(), build_object("Secret", &secret_name))
        })
        .collect();
    let pooler_service = spec.pooler.is_some().then(|| {
        let mut service = build_object("Service", &format!("{}-pooler", component.workload_name));
        service["spec"] = json!({
            "type": "ClusterIP",
            "selector": database.build_selector_labels(component),
            "ports": [{"name": "pooler", "port": 5432, "targetPort": "pooler", "protocol": "TCP"}],
        });
        service
    });
    Ok(RenderedAgent {
        config_map: Some(config_map),
        pooler_service,
        storage_secret: storage_secret.cloned(),
        role_secrets: declares_roles.then(|| RoleSecretTemplates {
            combined_secret: build_object("Secret", &name),
            roles,
            host: format!("{}.{}.svc", component.workload_name, database.namespace),
        }),
    })
}

fn build_settings(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    driver: AgentDriver,
    spec: &AgentSpec,
) -> Result<Value, String> {
    let roles = component.definition.resolve_roles();
    let extension = &component.definition.pennant;
    let mut settings = json!({
        "driver": driver,
        "leaderRole": roles.iter().find(|role| role.is_leader).map(|role| &role.name),
        "backupCommand": extension.backup.as_ref().map(|action| &action.command),
        "restoreCommand": extension.restore.as_ref().map(|action| &action.command),
        "dataDirectory": find_data_directory(component),
        "restoreFrom": spec.restore_from,
        "roles": spec.roles,
        "databases": spec.databases,
        "pooler": spec.pooler,
        "requiresTls": database.requires_client_tls(component),
    });
    if let Some(backup) = &spec.backup {
        settings["s3"] = json!(backup.s3);
        settings["encrypted"] = json!(backup.encrypted);
        // The identity separates databases that had the same name on the same member.
        settings["repository"] = json!(format!(
            "{}/{}/{MEMBER_NAME_PLACEHOLDER}/{IDENTITY_SUFFIX_PLACEHOLDER}/{}",
            database.namespace, database.name, component.spec.name
        ));
        if backup.enabled {
            settings["backup"] = backup.build_policy().map_err(|error| error.to_string())?;
        }
    }
    Ok(settings)
}

/// Returns where the main container mounts its first PVC.
fn find_data_directory<'a>(component: &'a ResolvedComponent) -> Option<&'a str> {
    let template = component.spec.volume_claim_templates.first()?;
    pod::iter_volume_mounts(component.pod.containers.first()?)
        .find(|mount| mount.name == template.name)
        .map(|mount| mount.mount_path.as_str())
}

/// Adds the agent's volumes, and mounts them in the main container. `name` is that of the agent's
/// ConfigMap and Secret.
fn add_volumes(
    pod: &mut PodSpec,
    name: &str,
    storage_secret: Option<&String>,
) -> Result<(), String> {
    // A missing Secret must fail the backups, not the database's start.
    let build_secret_source = |name: &str| json!({"secretName": name, "optional": true});
    let role_field = json!({"fieldPath": format!("metadata.labels['{}']", labels::ROLE)});
    let mut volumes = vec![
        (
            "/etc/pennant",
            json!({"name": "agent", "configMap": {"name": name, "defaultMode": 0o555}}),
        ),
        (
            "/run/pennant",
            json!({"name": "agent-state", "emptyDir": {}}),
        ),
        (
            "/etc/pennant-pod",
            json!({"name": "agent-pod", "downwardAPI": {"items": [{"path": "role", "fieldRef": role_field}]}}),
        ),
        (
            "/etc/pennant-roles",
            json!({"name": "agent-roles", "secret": build_secret_source(name)}),
        ),
    ];
    volumes.extend(storage_secret.map(|name| {
        (
            "/etc/pennant-s3",
            json!({"name": "agent-s3", "secret": build_secret_source(name)}),
        )
    }));
    for (path, volume) in volumes {
        let volume = Volume::deserialize(volume).map_err(|error| error.to_string())?;
        let pod_volumes = pod.volumes.get_or_insert_default();
        if pod_volumes.iter().any(|other| other.name == volume.name) {
            return Err(format!("the volume name {:?} is reserved", volume.name));
        }
        let mount = pod::build_volume_mount(&volume.name, path);
        pod_volumes.push(volume);
        if let Some(main_container) = pod.containers.first_mut() {
            main_container
                .volume_mounts
                .get_or_insert_default()
                .push(mount);
        }
    }
    Ok(())
}

fn add_containers(
    pod: &mut PodSpec,
    component: &ResolvedComponent,
    spec: &AgentSpec,
    has_sidecar: bool,
) -> Result<(), String> {
    let Some(main_container) = pod.containers.first().cloned() else {
        return Ok(());
    };
    let resources = platform::derive_pod_auxiliary_resources(pod);
    let build_container = |name: &str, port: Option<(&str, i32)>| Container {
        name: name.to_owned(),
        image: main_container.image.clone(),
        image_pull_policy: main_container.image_pull_policy.clone(),
        command: Some(vec![AGENT_EXECUTABLE.into(), format!("run-{name}")]),
        env: main_container.env.clone(),
        env_from: main_container.env_from.clone(),
        volume_mounts: main_container.volume_mounts.clone(),
        security_context: main_container.security_context.clone(),
        resources: Some(resources.clone()),
        ports: port.map(|(name, container_port)| {
            vec![ContainerPort {
                name: Some(name.to_owned()),
                container_port,
                protocol: Some("TCP".into()),
                ..ContainerPort::default()
            }]
        }),
        ..Container::default()
    };
    if has_sidecar {
        let port = ("agent-metrics", METRICS_PORT);
        pod.containers
            .push(build_container(AGENT_CONTAINER, Some(port)));
    }
    if spec.pooler.is_some() {
        let tcp_socket = Some(TCPSocketAction {
            port: IntOrString::Int(POOLER_PORT),
            host: None,
        });
        pod.containers.push(Container {
            readiness_probe: Some(Probe {
                tcp_socket,
                period_seconds: Some(5),
                ..Probe::default()
            }),
            ..build_container("pooler", Some(("pooler", POOLER_PORT)))
        });
    }
    if spec.restore_from.is_some() {
        pod.init_containers.get_or_insert_default().push(Container {
            resources: main_container.resources.clone(),
            ..build_container(RESTORE_CONTAINER, None)
        });
    }
    let mut names = std::collections::HashSet::new();
    match pod::iter_containers(pod).find(|container| !names.insert(&container.name)) {
        Some(duplicate) => Err(format!(
            "the container name {:?} of component definition {:?} is reserved",
            duplicate.name, component.definition.name
        )),
        None => Ok(()),
    }
}
