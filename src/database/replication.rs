//! Decides how the pods of a database on one member are labelled, updated, scaled and backed up.
//!
//! All persistent state is in annotations on the member's StatefulSet. An action and its Job's name
//! are stored before the Job is created, so a restarted hub neither skips nor repeats an action.
//!
//! ```text
//! StatefulSet, pods, Jobs, PVCs -> ObservedReplicaGroup -+
//!                                                        +-> assign_roles -> reconcile_replica_group
//!                           role probes -> ProbeResults -+                -> compute_group_status
//! ```

mod action_job;
mod availability;
mod backup;
mod commands;
mod configuration;
mod confirmation;
mod dispatch;
mod group;
mod job;
pub mod labels;
mod maintenance;
mod objects;
mod operation;
mod progress;
mod reconcile;
mod recovery;
mod repeated_keys;
mod restore;
mod result;
mod roles;
mod scale;
mod state;
mod status;
mod update;

pub(crate) use backup::{ReplicaGroupContext, build_backup_selector};
pub(crate) use commands::{
    RoleObservation, build_client_command, build_probe_commands, parse_probe_output,
};
pub(crate) use configuration::build_config_rejected_patch;
pub(crate) use confirmation::{ConfirmationDecision, RoleConfirmation};
pub(crate) use dispatch::{QueuedOperation, select_operation_groups, select_operation_members};
pub(crate) use group::{DatabaseInstance, ObservedReplicaGroup, RoleProbeError};
pub(crate) use maintenance::{
    build_config_loaded_patch, build_job_cleanup, build_leader_variables_patch,
    build_pvc_expansions, get_leader_variables,
};
pub(crate) use objects::{
    ObservedConfigMap, ObservedObject, decode_observed_object, decode_observed_objects,
};
pub(crate) use reconcile::reconcile_replica_group;
pub(crate) use recovery::needs_inspection;
pub(crate) use result::{GroupActivity, GroupEvent, Mutation, MutationAction, ReconcileResult};
pub(crate) use roles::{ProbeResults, assign_roles, compute_probe_interval};
pub(crate) use state::StoredAnnotations;
pub use state::{OperationRequest, ReplicaGroupState, ReplicaGroupStatus};
pub(crate) use status::{
    DatabaseMemberStatus, aggregate_database_status, compute_group_status, observe_replica_group,
};

#[cfg(test)]
mod tests;
