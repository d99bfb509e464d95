//! The `spec` of a ClusterDefinition, a ClusterVersion and a ConfigConstraint.

use k8s_openapi::api::apps::v1::StatefulSetUpdateStrategy;
use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::agent::AgentDriver;
use super::logins::LoginSpec;
use super::parameters::ConfigFileFormat;
use super::spec::StringMap;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClusterDefinitionSpec {
    pub(crate) r#type: String,
    pub(crate) connection_credential: StringMap,
    pub(crate) component_defs: Vec<ComponentDefinition>,
}

impl ClusterDefinitionSpec {
    pub(crate) fn find_component_definition(&self, name: &str) -> Option<&ComponentDefinition> {
        self.component_defs
            .iter()
            .find(|component_def| component_def.name == name)
    }
}

/// One of `componentDefs`.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ComponentDefinition {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) workload_type: Option<WorkloadType>,
    pub(crate) character_type: String,
    pub(crate) pod_spec: PodSpec,
    pub(crate) service: Option<ComponentServiceSpec>,
    pub(crate) volume_types: Vec<VolumeType>,
    pub(crate) log_configs: Vec<LogConfig>,
    pub(crate) script_specs: Vec<TemplateSpec>,
    pub(crate) config_specs: Vec<TemplateSpec>,
    pub(crate) monitor: Option<MonitorConfig>,
    pub(crate) probes: Option<ComponentProbes>,
    pub(crate) stateless_spec: Option<Value>,
    pub(crate) stateful_spec: Option<WorkloadSpec>,
    pub(crate) replication_spec: Option<WorkloadSpec>,
    pub(crate) consensus_spec: Option<WorkloadSpec>,
    pub(crate) rsm_spec: Option<RsmSpec>,
    pub(crate) switchover_spec: SwitchoverSpec,
    pub(crate) component_def_ref: Vec<ComponentReference>,
    pub(crate) custom_label_specs: Vec<CustomLabel>,
    pub(crate) horizontal_scale_policy: Option<Value>,
    pub(crate) volume_protection_spec: Option<Value>,
    pub(crate) system_accounts: Option<Value>,
    pub(crate) service_ref_declarations: Vec<ServiceRefDeclaration>,
    #[serde(skip_serializing)]
    pub(crate) pennant: PennantExtension,
}

/// Pennant's extension fields in a component definition, which KubeBlocks does not define.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PennantExtension {
    #[serde(rename = "setsStaleDataAside")]
    pub(crate) discards_stale_data: bool,
    pub(crate) reload: Vec<ReloadCommand>,
    pub(crate) backup: Option<ContainerAction>,
    pub(crate) restore: Option<ContainerAction>,
    pub(crate) restore_offline: bool,
    pub(crate) has_data: Vec<String>,
    /// If set, the replica group's controller runs on the member instead of the hub.
    pub(crate) controller: Option<MemberControllerSpec>,
    /// The ClusterDefinitions whose halted PVCs this one can start on.
    pub(crate) replaces: Vec<String>,
    /// The ClusterDefinitions, besides those of `replaces`, whose backups `restore` can read.
    pub(crate) restores_backups_of: Vec<String>,
    /// The names of the ports that only the database's own pods may reach.
    pub(crate) peer_ports: Vec<String>,
    /// The names of the containers that run only with `monitor: true`.
    pub(crate) monitor_containers: Vec<String>,
    pub(crate) publish_not_ready_addresses: bool,
    /// Whether containers without resources derive theirs from container 0, instead of zero limits.
    pub(crate) inherit_resources: bool,
    /// Whether `tls` applies to every port, so that pods with different values cannot replicate.
    pub(crate) immutable_tls: bool,
    pub(crate) agent: Option<AgentDriver>,
    pub(crate) logins: Vec<LoginSpec>,
    /// Whether the pods have a certificate regardless of `tls`, which then defaults to true.
    pub(crate) peer_tls: bool,
    /// Like `peer_tls`, but `tls` keeps its default of false.
    pub(crate) peer_certificate: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct MemberControllerSpec {
    pub(crate) image: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ReloadCommand {
    pub(crate) config_spec: String,
    pub(crate) command: Vec<String>,
}

/// A command that runs in a separate container.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct ContainerAction {
    /// The container's image.
    pub image: String,
    /// The executable and its arguments.
    pub(crate) command: Vec<String>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ComponentProbes {
    pub(crate) role_probe: Option<RoleProbeSpec>,
    pub(crate) status_probe: Option<Value>,
    pub(crate) running_probe: Option<Value>,
    pub(crate) role_probe_timeout_after_pods_ready: Option<i32>,
}

/// Both `probes.roleProbe` and `rsmSpec.roleProbe`.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RoleProbeSpec {
    pub(crate) builtin_handler_name: String,
    pub(crate) custom_handler: Vec<ContainerAction>,
    pub(crate) initial_delay_seconds: i32,
    pub(crate) timeout_seconds: Option<i32>,
    pub(crate) period_seconds: Option<i32>,
    pub(crate) success_threshold: Option<i32>,
    pub(crate) failure_threshold: Option<i32>,
    pub(crate) role_update_mechanism: String,
    pub(crate) commands: Option<Value>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct MembershipReconfiguration {
    pub(crate) switchover_action: Option<ContainerAction>,
    pub(crate) member_join_action: Option<ContainerAction>,
    pub(crate) member_leave_action: Option<ContainerAction>,
    pub(crate) log_sync_action: Option<ContainerAction>,
    pub(crate) promote_action: Option<ContainerAction>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SwitchoverSpec {
    pub(crate) with_candidate: Option<SwitchoverAction>,
    pub(crate) without_candidate: Option<SwitchoverAction>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SwitchoverAction {
    pub(crate) cmd_executor_config: CommandExecutorConfig,
    pub(crate) script_spec_selectors: Vec<ScriptSelector>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct CommandExecutorConfig {
    pub(crate) image: String,
    pub(crate) command: Vec<String>,
    pub(crate) args: Vec<String>,
    pub(crate) env: Vec<EnvVar>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ScriptSelector {
    pub(crate) name: String,
}

impl ComponentDefinition {
    /// Whether the pods have a certificate regardless of `tls`.
    pub(crate) fn has_peer_certificate(&self) -> bool {
        self.pennant.peer_tls || self.pennant.peer_certificate
    }

    pub(crate) fn has_workload_type(&self, workload_type: WorkloadType) -> bool {
        self.workload_type == Some(workload_type)
    }

    /// Returns `statefulSpec`, `replicationSpec` or `consensusSpec`, according to the workload
    /// type.
    pub(crate) fn get_workload_spec(&self) -> Option<&WorkloadSpec> {
        match self.workload_type? {
            WorkloadType::Stateless => None,
            WorkloadType::Stateful => self.stateful_spec.as_ref(),
            WorkloadType::Replication => self.replication_spec.as_ref(),
            WorkloadType::Consensus => self.consensus_spec.as_ref(),
        }
    }

    pub(crate) fn get_volume_kind(&self, volume: &str) -> Option<VolumeKind> {
        self.volume_types
            .iter()
            .find(|volume_type| volume_type.name == volume)?
            .r#type
    }

    pub(crate) fn resolve_roles(&self) -> Vec<ReplicaRole> {
        let build_follower = |name: &str, access_mode| ReplicaRole {
            name: name.to_owned(),
            access_mode,
            can_vote: true,
            is_leader: false,
        };
        let build_leader = |name: &str, access_mode| ReplicaRole {
            is_leader: true,
            ..build_follower(name, access_mode)
        };
        if let Some(spec) = &self.rsm_spec {
            return spec.roles.clone();
        }
        if self.has_workload_type(WorkloadType::Replication) {
            return vec![
                build_leader("primary", AccessMode::ReadWrite),
                build_follower("secondary", AccessMode::Readonly),
            ];
        }
        let Some(spec) = self
            .get_workload_spec()
            .filter(|_| self.has_workload_type(WorkloadType::Consensus))
        else {
            return Vec::new();
        };
        let leader = spec
            .leader
            .iter()
            .map(|member| build_leader(&member.name, member.access_mode));
        let followers = spec
            .followers
            .iter()
            .map(|member| build_follower(&member.name, member.access_mode));
        let learner = spec.learner.iter().map(|member| ReplicaRole {
            can_vote: false,
            ..build_follower(&member.name, member.access_mode)
        });
        leader.chain(followers).chain(learner).collect()
    }

    /// Returns a strategy if the operator, not the StatefulSet controller, replaces pods in role
    /// order.
    pub(crate) fn resolve_member_update_strategy(&self) -> Option<UpdateStrategy> {
        match (&self.rsm_spec, self.workload_type?) {
            (Some(spec), _) => spec.member_update_strategy,
            (None, WorkloadType::Replication) => Some(UpdateStrategy::Serial),
            (None, WorkloadType::Consensus) => {
                self.get_workload_spec().map(|spec| spec.update_strategy)
            }
            (None, _) => None,
        }
    }
}

/// The replication model of a component's pods.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum WorkloadType {
    #[default]
    Stateless,
    Stateful,
    Consensus,
    Replication,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ComponentServiceSpec {
    pub(crate) ports: Vec<ServicePort>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct VolumeType {
    pub(crate) name: String,
    pub(crate) r#type: Option<VolumeKind>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum VolumeKind {
    Data,
    Log,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LogConfig {
    pub(crate) name: String,
    pub(crate) file_path_pattern: String,
}

/// One of `configSpecs` or `scriptSpecs`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct TemplateSpec {
    pub(crate) name: String,
    pub(crate) template_ref: String,
    pub(crate) namespace: String,
    pub(crate) volume_name: String,
    pub(crate) default_mode: Option<i32>,
    pub(crate) constraint_ref: String,
    pub(crate) keys: Vec<String>,
    pub(crate) as_env_from: Vec<String>,
    pub(crate) legacy_rendered_config_spec: Option<Value>,
}

/// An empty `namespace` in a ConfigMap reference means `default`.
pub(crate) fn resolve_namespace(namespace: &str) -> &str {
    if namespace.is_empty() {
        "default"
    } else {
        namespace
    }
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct MonitorConfig {
    pub(crate) built_in: bool,
    pub(crate) exporter_config: Option<ExporterConfig>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ExporterConfig {
    pub(crate) scrape_port: Option<IntOrString>,
    pub(crate) scrape_path: Option<String>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct WorkloadSpec {
    pub(crate) update_strategy: UpdateStrategy,
    pub(crate) ll_pod_management_policy: Option<String>,
    pub(crate) ll_update_strategy: Option<StatefulSetUpdateStrategy>,
    pub(crate) leader: Option<ConsensusMember>,
    pub(crate) followers: Vec<ConsensusMember>,
    pub(crate) learner: Option<ConsensusMember>,
}

/// How many pods an update replaces at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum UpdateStrategy {
    #[default]
    Serial,
    BestEffortParallel,
    Parallel,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ConsensusMember {
    pub(crate) name: String,
    pub(crate) access_mode: AccessMode,
    pub(crate) replicas: i32,
}

impl Default for ConsensusMember {
    fn default() -> Self {
        Self {
            name: "leader".into(),
            access_mode: AccessMode::ReadWrite,
            replicas: 0,
        }
    }
}

/// The client operations that a role serves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum AccessMode {
    None,
    Readonly,
    ReadWrite,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RsmSpec {
    pub(crate) roles: Vec<ReplicaRole>,
    pub(crate) member_update_strategy: Option<UpdateStrategy>,
    pub(crate) membership_reconfiguration: MembershipReconfiguration,
    pub(crate) role_probe: Option<RoleProbeSpec>,
}

/// One of the roles in a replica group.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ReplicaRole {
    /// The value of a pod's role label.
    pub(crate) name: String,
    /// The client operations that the role serves.
    pub(crate) access_mode: AccessMode,
    /// Whether the role counts towards the quorum.
    pub(crate) can_vote: bool,
    /// Whether the leader Service selects the role.
    pub(crate) is_leader: bool,
}

impl Default for ReplicaRole {
    fn default() -> Self {
        Self {
            name: "leader".into(),
            access_mode: AccessMode::ReadWrite,
            can_vote: true,
            is_leader: false,
        }
    }
}

/// Environment variables that are resolved from the components of another component definition.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ComponentReference {
    pub(crate) component_def_name: String,
    pub(crate) failure_policy: String,
    pub(crate) component_ref_env: Vec<ComponentEnvVar>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ComponentEnvVar {
    pub(crate) name: String,
    pub(crate) value: String,
    pub(crate) value_from: Option<VariableSource>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct VariableSource {
    pub(crate) r#type: VariableKind,
    #[serde(default)]
    pub(crate) field_path: String,
    #[serde(default)]
    pub(crate) format: String,
    pub(crate) join_with: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) enum VariableKind {
    #[serde(rename = "FieldRef")]
    Field,
    #[serde(rename = "ServiceRef")]
    Service,
    #[serde(rename = "HeadlessServiceRef")]
    HeadlessService,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct CustomLabel {
    pub(crate) key: String,
    pub(crate) value: String,
    pub(crate) resources: Vec<LabelTarget>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct LabelTarget {
    pub(crate) gvk: String,
    pub(crate) selector: StringMap,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ServiceRefDeclaration {
    pub(crate) name: String,
    pub(crate) service_ref_declaration_specs: Vec<AcceptedService>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AcceptedService {
    pub(crate) service_kind: String,
    pub(crate) service_version: String,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClusterVersionSpec {
    pub(crate) cluster_definition_ref: String,
    pub(crate) component_versions: Vec<ComponentVersion>,
}

impl ClusterVersionSpec {
    pub(crate) fn find_component_version(&self, component_def: &str) -> Option<&ComponentVersion> {
        self.component_versions
            .iter()
            .find(|version| version.component_def_ref == component_def)
    }
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ComponentVersion {
    pub(crate) component_def_ref: String,
    pub(crate) versions_context: VersionContainers,
    pub(crate) config_specs: Vec<TemplateSpec>,
    pub(crate) switchover_spec: SwitchoverAction,
    pub(crate) system_account_spec: Option<Value>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct VersionContainers {
    pub(crate) containers: Vec<Container>,
    pub(crate) init_containers: Vec<Container>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ConfigConstraintSpec {
    pub(crate) formatter_config: FormatterConfig,
    pub(crate) static_parameters: Vec<String>,
    pub(crate) dynamic_parameters: Vec<String>,
    pub(crate) immutable_parameters: Vec<String>,
    pub(crate) reload_options: Value,
    pub(crate) tools_image_spec: Option<ToolsImageSpec>,
    pub(crate) script_configs: Vec<ScriptConfig>,
    pub(crate) cfg_schema_top_level_name: String,
    pub(crate) configuration_schema: Option<Value>,
    pub(crate) selector: Option<Value>,
    #[serde(rename = "downwardAPIOptions")]
    pub(crate) downward_api_options: Option<Value>,
}

impl ConfigConstraintSpec {
    /// Whether a reload applies `parameter`. `*` matches all but `staticParameters`.
    pub(crate) fn is_dynamic(&self, parameter: &str) -> bool {
        let contains = |names: &[String], name: &str| names.iter().any(|item| item == name);
        contains(&self.dynamic_parameters, parameter)
            || (contains(&self.dynamic_parameters, "*")
                && !contains(&self.static_parameters, parameter))
    }
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct FormatterConfig {
    pub(crate) format: Option<ConfigFileFormat>,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub(crate) ini_config: Value,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ToolsImageSpec {
    pub(crate) mount_point: String,
    pub(crate) tool_configs: Vec<ToolConfig>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct ToolConfig {
    pub(crate) name: String,
    pub(crate) image: String,
    pub(crate) command: Vec<String>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ScriptConfig {
    pub(crate) script_config_map_ref: String,
    pub(crate) namespace: String,
}
