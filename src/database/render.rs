//! Renders KubeBlocks databases into built-in Kubernetes objects.
//!
//! A database, its ClusterDefinition and its ClusterVersion resolve to components, which render to
//! a [`RenderedDatabase`] that all members with the same spec share. Only passwords, keys and the
//! identity differ between members; they come from each member's [`MemberSecretRecord`].

mod admission;
mod adoption;
mod agent;
pub mod backup;
mod catalog;
mod certificate;
mod component;
mod config;
mod credential;
pub(crate) mod cross_cluster;
mod definition;
mod generated_secrets;
pub mod labels;
mod logins;
mod major_version;
mod member_controller;
mod network_policy;
mod parameters;
mod patroni;
mod platform;
mod pod;
mod post_render;
mod references;
mod rendered_database;
mod replica_group_spec;
mod rotation;
mod scheduling;
mod secret_record;
mod services;
mod sidecar;
mod spec;
mod storage_spec;
mod template;
mod termination;
mod workload;

/// The API server's size limit for one ConfigMap.
const MAX_CONFIG_MAP_BYTES: usize = 1 << 20;

pub(crate) use admission::{has_admission_rules, validate_admission};
pub(crate) use agent::{
    AGENT_CONTAINER, AGENT_EXECUTABLE, AGENT_NAME_SUFFIX, RESTORE_CONTAINER, RestoreSource,
};
pub use catalog::DatabaseCatalog;
pub(crate) use credential::format_credential_name;
pub use definition::ContainerAction;
pub(crate) use definition::{AccessMode, ReplicaRole, UpdateStrategy, WorkloadType};
pub(crate) use generated_secrets::{GeneratedSecrets, contains_placeholder};
pub(crate) use member_controller::format_controller_name;
pub(crate) use platform::{DEFAULT_CLUSTER_DOMAIN, derive_auxiliary_resources};
pub(crate) use post_render::retain_pvc_templates;
pub use rendered_database::RenderedDatabase;
pub(crate) use rendered_database::render_database;
pub use replica_group_spec::{ActionKind, GroupVolume, ReplicaGroupSpec};
pub(crate) use replica_group_spec::{
    ConfigReloadSpec, RoleProbeConfig, RoleProbeHandler, SwitchoverCommand,
};
pub(crate) use secret_record::compute_last_applied;
pub use secret_record::{GenerationInputs, MemberSecretRecord};
pub(crate) use storage_spec::LocatedStorageSpec;
pub use termination::TerminationPolicy;
pub(crate) use termination::{RetentionAction, contains_database_data, is_retained_volume};

#[cfg(test)]
pub(crate) mod tests;
