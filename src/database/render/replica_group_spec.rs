//! The operator's description of a replica group. It is stored on the StatefulSet, so that the
//! operator needs only the member's API server, and a suspended member keeps the spec that matches
//! its pods.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::component::{ResolvedComponent, ResolvedDatabase};
use super::definition::{
    ComponentDefinition, ContainerAction, ReplicaRole, SwitchoverAction, UpdateStrategy,
    VolumeKind, WorkloadType,
};
use super::{labels, pod};
use crate::api::object::ObjectExt;
use crate::api::{DecodeError, is_default};

const DEFAULT_IMAGE: &str = "busybox:latest";

/// One component on one member. This is stored data: fields may be added, but serialized names must
/// never change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ReplicaGroupSpec {
    /// The database's name.
    pub(crate) database: String,
    /// The component's name.
    pub(crate) component: String,
    /// The component definition's name.
    #[serde(rename = "entry")]
    pub(crate) component_definition: String,
    /// The component definition's workload type.
    pub(crate) workload_type: WorkloadType,
    /// The component definition's `characterType`, in lower case.
    pub(crate) engine: String,
    /// The desired number of pods. See [`Self::is_scaled_by_operator`].
    pub(crate) replicas: i32,
    /// The roles that a pod may have.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) roles: Vec<ReplicaRole>,
    /// The probe that determines a pod's role.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) probe: Option<RoleProbeConfig>,
    /// Set when the StatefulSet's strategy is OnDelete, and the operator replaces outdated pods.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) update_strategy: Option<UpdateStrategy>,
    /// The defined actions, with fallback images resolved.
    #[serde(skip_serializing_if = "is_default")]
    pub actions: BTreeMap<ActionKind, ContainerAction>,
    /// `switchoverSpec.withCandidate`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) switchover_with_candidate: Option<SwitchoverCommand>,
    /// `switchoverSpec.withoutCandidate`.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) switchover_without_candidate: Option<SwitchoverCommand>,
    /// The container port that the first service port targets, or 0.
    pub(crate) service_port: i32,
    /// The name of the connection Secret, if the database has one.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) credential: Option<String>,
    /// The names of the pod's script volumes.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) script_volumes: Vec<String>,
    /// The currently desired PVC sizes. The StatefulSet's `volumeClaimTemplates` keep their
    /// original sizes.
    #[serde(skip_serializing_if = "is_default")]
    pub volumes: Vec<GroupVolume>,
    /// Configuration that can change without a restart.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) reloads: Vec<ConfigReloadSpec>,
    /// A command for container 0 that prints `true` if the database contains user data.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "hasData")]
    pub(crate) has_data_command: Vec<String>,
    /// The other ClusterDefinitions whose backups the restore command can read.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) restores_backups_of: Vec<String>,
    /// Whether a restore requires all pods to be stopped.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) restore_offline: bool,
    /// Whether a pod that starts on a retained PVC discards its stale membership data itself.
    #[serde(skip_serializing_if = "is_default")]
    #[serde(rename = "setsStaleDataAside")]
    pub(crate) discards_stale_data: bool,
    /// Whether the server accepts only TLS connections.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) tls_only: bool,
    /// The member's DNS domain, if the database specifies one.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) cluster_domain: Option<String>,
    /// The hash of the static parameters that a later occurrence of their key hides from the pod
    /// template's hash. `None` if no key is repeated and no sidecar reloads a file.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) repeated_keys_hash: Option<String>,
}

/// The resolved configuration of a role probe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RoleProbeConfig {
    /// The built-in or custom command that reports the role.
    pub(crate) handler: RoleProbeHandler,
    /// The definition's timeout. It was intended for a sidecar, and is often too short for an exec.
    pub(crate) timeout_seconds: i32,
    /// The delay before a new pod's first probe.
    pub(crate) initial_delay_seconds: i32,
    /// The timeout after which a ready pod without a role is considered failed.
    pub(crate) role_timeout_seconds: i32,
}

/// The implementation of a role probe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum RoleProbeHandler {
    Postgres,
    /// PostgreSQL under Patroni, which writes the role labels itself.
    Patroni,
    Wesql,
    Mysql,
    Redis,
    Mongodb,
    Etcd,
    /// The steps of the definition's `customHandler`, in order.
    Custom(Vec<ProbeStep>),
}

/// One step of a custom probe.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProbeStep {
    /// The container to exec in. It has the step's image, `KB_RSM_USERNAME` and `KB_RSM_PASSWORD`.
    pub(crate) container: String,
    /// The argument of `sh -c`.
    pub(crate) script: String,
}

/// An action that runs as a Job. Up to `Promote`, an action without an image inherits that of the
/// nearest preceding action.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "KubeBlocks' own names")]
pub enum ActionKind {
    Switchover,
    MemberJoin,
    MemberLeave,
    LogSync,
    Promote,
    /// The definition's `pennant.backup`. Its image defaults to that of container 0.
    Backup,
    /// The definition's `pennant.restore`. Its image defaults to that of container 0.
    Restore,
}

/// One form of `switchoverSpec`, merged with the ClusterVersion's image and environment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SwitchoverCommand {
    pub(crate) image: String,
    pub(crate) command: Vec<String>,
    pub(crate) args: Vec<String>,
    pub(crate) env: Vec<EnvVar>,
    /// The names of the volumes that contain the selected scripts.
    pub(crate) script_volumes: Vec<String>,
}

/// The desired state of one volumeClaimTemplate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupVolume {
    /// The template's name.
    pub(crate) name: String,
    /// The requested storage.
    pub size: String,
    /// Whether `volumeTypes` declares it as a data volume.
    #[serde(rename = "data")]
    pub(crate) is_data: bool,
}

/// A config spec whose dynamic parameters are excluded from the pod template's hash.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ConfigReloadSpec {
    /// The rendered ConfigMap.
    pub(crate) config_map: String,
    /// The container that mounts the ConfigMap without `subPath`, and runs `command`.
    pub(crate) container: String,
    /// The ConfigMap's mount path in that container.
    pub(crate) mount_path: String,
    /// The command that makes the server reload the files.
    pub(crate) command: Vec<String>,
    /// The hash of all files, equal to the ConfigMap's [`labels::CONFIG_HASH`] annotation.
    pub(crate) hash: String,
}

impl ReplicaGroupSpec {
    /// Decodes the [`labels::GROUP`] annotation. Returns `Ok(None)` if `stateful_set` has none.
    pub fn from_stateful_set(stateful_set: &Value) -> Result<Option<Self>, DecodeError> {
        let Some(json) = stateful_set.get_annotation(labels::GROUP) else {
            return Ok(None);
        };
        serde_json::from_str(json).map(Some).map_err(|error| {
            let field = format!("annotation {}", labels::GROUP);
            DecodeError::new(stateful_set.to_key(), field, &error)
        })
    }

    /// Whether the hub sets `spec.replicas` only at creation. The operator makes all later changes,
    /// because it must first switch over the leader and remove instances from the group.
    pub(crate) fn is_scaled_by_operator(&self) -> bool {
        !self.roles.is_empty() && self.probe.is_some()
    }

    /// Whether the pods write their own role labels, so that the operator only verifies them.
    pub(crate) fn is_labelled_by_engine(&self) -> bool {
        self.probe
            .as_ref()
            .is_some_and(|probe| probe.handler == RoleProbeHandler::Patroni)
    }

    /// Whether the component definition defines `action`.
    pub(crate) fn has_action(&self, action: ActionKind) -> bool {
        self.actions.contains_key(&action)
    }

    /// Whether a switchover can specify the next leader.
    pub(crate) fn can_switch_over_to_candidate(&self) -> bool {
        self.has_action(ActionKind::Switchover) || self.switchover_with_candidate.is_some()
    }

    /// Whether any form of switchover is defined.
    pub(crate) fn can_switch_over(&self) -> bool {
        self.can_switch_over_to_candidate() || self.switchover_without_candidate.is_some()
    }

    /// Returns the prefixes of variables such as `LEADER` and `FOLLOWERS` in the ConfigMap
    /// `<StatefulSet>-rsm-env`.
    pub(crate) fn get_env_prefixes(&self) -> [String; 3] {
        build_env_prefixes(&self.component_definition)
    }

    pub(super) fn new(
        database: &ResolvedDatabase,
        component: &ResolvedComponent,
        reloads: Vec<ConfigReloadSpec>,
    ) -> Self {
        let component_def = component.definition;
        let resolve_switchover = |action: &Option<SwitchoverAction>| {
            Some(resolve_switchover_command(
                database,
                component,
                action.as_ref()?,
            ))
        };
        let volumes = component
            .spec
            .volume_claim_templates
            .iter()
            .map(|template| GroupVolume {
                name: template.name.clone(),
                size: template
                    .get_requested_size()
                    .map(|size| size.to_string())
                    .unwrap_or_default(),
                is_data: component_def.get_volume_kind(&template.name) == Some(VolumeKind::Data),
            });
        Self {
            database: database.name.to_owned(),
            component: component.spec.name.clone(),
            component_definition: component_def.name.clone(),
            workload_type: component_def.workload_type.unwrap_or_default(),
            engine: component_def.character_type.to_lowercase(),
            replicas: component.spec.replicas,
            roles: component_def.resolve_roles(),
            probe: resolve_role_probe(component_def),
            update_strategy: component_def.resolve_member_update_strategy(),
            actions: resolve_actions(component),
            switchover_with_candidate: resolve_switchover(
                &component_def.switchover_spec.with_candidate,
            ),
            switchover_without_candidate: resolve_switchover(
                &component_def.switchover_spec.without_candidate,
            ),
            service_port: find_service_container_port(component).unwrap_or(0),
            credential: database
                .find_connection_component()
                .map(|_| database.format_credential_name()),
            script_volumes: component_def
                .script_specs
                .iter()
                .map(|script| script.volume_name.clone())
                .collect(),
            volumes: volumes.collect(),
            reloads,
            has_data_command: component_def.pennant.has_data.clone(),
            restores_backups_of: [
                &component_def.pennant.replaces[..],
                &component_def.pennant.restores_backups_of,
            ]
            .concat(),
            restore_offline: component_def.pennant.restore_offline,
            discards_stale_data: component_def.pennant.discards_stale_data,
            tls_only: component_def.pennant.immutable_tls
                && database.requires_client_tls(component),
            cluster_domain: database
                .object
                .get_annotation(labels::CLUSTER_DOMAIN)
                .map(str::to_owned),
            repeated_keys_hash: None,
        }
    }
}

pub(super) fn build_env_prefixes(component_def: &str) -> [String; 3] {
    [
        "KB_RSM_".into(),
        "KB_".into(),
        format!("KB_{}_", component_def.to_uppercase()),
    ]
}

fn format_step_container_name(index: usize) -> String {
    format!("action-{index}")
}

pub(super) fn resolve_role_probe(component_def: &ComponentDefinition) -> Option<RoleProbeConfig> {
    let (probe, name) = match &component_def.rsm_spec {
        Some(spec) => spec
            .role_probe
            .as_ref()
            .map(|probe| (probe, &probe.builtin_handler_name))?,
        None => (
            component_def.probes.as_ref()?.role_probe.as_ref()?,
            &component_def.character_type,
        ),
    };
    let step = |(index, step): (usize, &ContainerAction)| ProbeStep {
        container: format_step_container_name(index),
        script: step.command.join(" "),
    };
    let handler = match name.to_lowercase().as_str() {
        _ if !probe.custom_handler.is_empty() => {
            RoleProbeHandler::Custom(probe.custom_handler.iter().enumerate().map(step).collect())
        }
        "mysql" if component_def.has_workload_type(WorkloadType::Consensus) => {
            RoleProbeHandler::Wesql
        }
        "wesql" => RoleProbeHandler::Wesql,
        "mysql" => RoleProbeHandler::Mysql,
        "postgres" | "postgresql" => RoleProbeHandler::Postgres,
        "patroni" => RoleProbeHandler::Patroni,
        "mongodb" => RoleProbeHandler::Mongodb,
        "etcd" => RoleProbeHandler::Etcd,
        "redis" => RoleProbeHandler::Redis,
        _ => return None,
    };
    let role_timeout = component_def
        .probes
        .as_ref()
        .and_then(|probes| probes.role_probe_timeout_after_pods_ready);
    Some(RoleProbeConfig {
        handler,
        timeout_seconds: probe.timeout_seconds.unwrap_or(1),
        initial_delay_seconds: probe.initial_delay_seconds,
        role_timeout_seconds: role_timeout.unwrap_or(60),
    })
}

/// Adds an idle container for each step of a custom probe, in which the operator execs the step.
pub(super) fn add_probe_containers(
    pod: &mut PodSpec,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) {
    let probe = component
        .definition
        .rsm_spec
        .as_ref()
        .and_then(|spec| spec.role_probe.as_ref());
    for (index, step) in probe
        .iter()
        .flat_map(|probe| &probe.custom_handler)
        .enumerate()
    {
        let login = [
            ("KB_RSM_USERNAME", "username"),
            ("KB_RSM_PASSWORD", "password"),
        ];
        let login = login
            .into_iter()
            .filter(|(_, key)| database.has_credential_key(key));
        let mut container = Container {
            name: format_step_container_name(index),
            image: Some(
                if step.image.is_empty() {
                    DEFAULT_IMAGE
                } else {
                    &step.image
                }
                .to_owned(),
            ),
            image_pull_policy: Some("IfNotPresent".into()),
            command: Some(
                [
                    "sh",
                    "-c",
                    "trap exit TERM; while :; do sleep 3600 & wait; done",
                ]
                .map(String::from)
                .into(),
            ),
            env: Some(
                login
                    .map(|(name, key)| {
                        pod::build_secret_ref_env(name, &database.format_credential_name(), key)
                    })
                    .collect(),
            ),
            ..Default::default()
        };
        pod::inject_component_env(&mut container, database, component);
        pod.containers.push(container);
    }
}

fn resolve_actions(component: &ResolvedComponent) -> BTreeMap<ActionKind, ContainerAction> {
    let mut actions = BTreeMap::new();
    let mut add_action = |kind, action: &ContainerAction, fallback: &str| {
        let image = if action.image.is_empty() {
            fallback
        } else {
            &action.image
        }
        .to_owned();
        actions.insert(
            kind,
            ContainerAction {
                image: image.clone(),
                ..action.clone()
            },
        );
        image
    };
    if let Some(membership) = component
        .definition
        .rsm_spec
        .as_ref()
        .map(|spec| &spec.membership_reconfiguration)
    {
        let chain = [
            (ActionKind::Switchover, &membership.switchover_action),
            (ActionKind::MemberJoin, &membership.member_join_action),
            (ActionKind::MemberLeave, &membership.member_leave_action),
            (ActionKind::LogSync, &membership.log_sync_action),
            (ActionKind::Promote, &membership.promote_action),
        ];
        let mut image = DEFAULT_IMAGE.to_owned();
        for (kind, action) in chain
            .into_iter()
            .filter_map(|(kind, action)| Some((kind, action.as_ref()?)))
        {
            image = add_action(kind, action, &image);
        }
    }
    let main_image = component
        .pod
        .containers
        .first()
        .and_then(|container| container.image.as_deref())
        .unwrap_or_default();
    let extension = &component.definition.pennant;
    for (kind, action) in [
        (ActionKind::Backup, &extension.backup),
        (ActionKind::Restore, &extension.restore),
    ] {
        if let Some(action) = action {
            add_action(kind, action, main_image);
        }
    }
    actions
}

fn resolve_switchover_command(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    action: &SwitchoverAction,
) -> SwitchoverCommand {
    let default_executor = &action.cmd_executor_config;
    let version = database.version.as_ref().and_then(|version| {
        version
            .spec
            .find_component_version(&component.definition.name)
    });
    let version = version.map(|version| &version.switchover_spec.cmd_executor_config);
    let mut env = version
        .filter(|version| !version.env.is_empty())
        .unwrap_or(default_executor)
        .env
        .clone();
    pod::substitute_credential_name(&mut env, &database.format_credential_name());
    let is_selected = |name: &str| {
        action
            .script_spec_selectors
            .iter()
            .any(|selector| selector.name == name)
    };
    let scripts = component
        .definition
        .script_specs
        .iter()
        .filter(|script| is_selected(&script.name));
    SwitchoverCommand {
        image: version
            .filter(|version| !version.image.is_empty())
            .unwrap_or(default_executor)
            .image
            .clone(),
        command: default_executor.command.clone(),
        args: default_executor.args.clone(),
        env,
        script_volumes: scripts.map(|script| script.volume_name.clone()).collect(),
    }
}

fn find_service_container_port(component: &ResolvedComponent) -> Option<i32> {
    let service_port = component.definition.service.as_ref()?.ports.first()?;
    let target = service_port
        .target_port
        .clone()
        .unwrap_or(IntOrString::Int(service_port.port));
    let port = pod::iter_container_ports(&component.pod).find(|port| match &target {
        IntOrString::Int(number) => port.container_port == *number,
        IntOrString::String(name) => port.name.as_ref() == Some(name),
    });
    port.map(|port| port.container_port)
}
