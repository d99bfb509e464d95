//! Mutations that are independent of the reconcile result, and whose failure does not block it.

use serde_json::{Map, Value, json};

use super::group::{DatabaseInstance, ObservedReplicaGroup};
use super::objects::{JobOutcome, ObservedConfigMap, ObservedJob, ObservedObject, ObservedPvc};
use super::result::Mutation;
use super::state::ReplicaGroupState;
use super::{labels, recovery, restore};
use crate::api::quantity::Quantity;
use crate::api::{self, DecodeError};
use crate::database::render::ReplicaGroupSpec;

/// The number of finished Jobs, with their logs, that are retained per group.
const JOB_HISTORY_LIMIT: usize = 10;

/// Returns each bound PVC of a desired pod whose `get_size` is less than its desired size, with
/// that desired size.
pub(super) fn list_undersized_pvcs(
    group: &ObservedReplicaGroup,
    get_size: fn(&ObservedPvc) -> Option<&str>,
) -> impl Iterator<Item = (&ObservedPvc, &str)> {
    let parse_bytes = |size: &str| size.parse().ok().map(Quantity::to_units);
    group
        .list_instance_pvcs()
        .filter_map(move |(template, ordinal, pvc)| {
            let volume = group
                .spec
                .volumes
                .iter()
                .find(|volume| volume.name == template)?;
            let is_in_use = ordinal < group.spec.replicas && pvc.is_bound();
            (is_in_use && parse_bytes(get_size(pvc)?)? < parse_bytes(&volume.size)?)
                .then_some((pvc, volume.size.as_str()))
        })
}

/// Patches the PVCs directly, since a StatefulSet's `volumeClaimTemplates` are immutable.
pub(crate) fn build_pvc_expansions(group: &ObservedReplicaGroup) -> Vec<Mutation> {
    let build_patch = |(pvc, size)| {
        Mutation::patch_object(
            api::PVC,
            pvc,
            json!({"spec": {"resources": {"requests": {"storage": size}}}}),
        )
    };
    list_undersized_pvcs(group, ObservedPvc::get_requested_size)
        .map(build_patch)
        .collect()
}

/// Updates `KB_LEADER` and `KB_FOLLOWERS` in `config_map`. The last leader remains while there is
/// none, because start scripts initialize an empty database if `KB_LEADER` is unset.
pub(crate) fn build_leader_variables_patch(
    group: &ObservedReplicaGroup,
    config_map: &ObservedConfigMap,
) -> Option<Mutation> {
    let leader = group.state.leader.as_ref()?;
    let mut followers: Vec<_> = group
        .instances
        .iter()
        .filter(|instance| instance.is_ready && instance.is_voter() && !instance.is_leader())
        .collect();
    followers.sort_by_key(|instance| std::cmp::Reverse(instance.get_update_priority()));
    let followers = followers
        .iter()
        .map(|instance| instance.name())
        .collect::<Vec<_>>()
        .join(",");
    let values = [
        ("LEADER", Some(leader)),
        (
            "FOLLOWERS",
            Some(&followers).filter(|names| !names.is_empty()),
        ),
    ];
    let prefixes = group.spec.get_env_prefixes();
    let desired = prefixes.iter().flat_map(|prefix| {
        values
            .iter()
            .map(move |(key, value)| (format!("{prefix}{key}"), *value))
    });
    let data: Map<_, _> = desired
        .filter(|(key, value)| config_map.data.get(key) != *value)
        .map(|(key, value)| (key, json!(value)))
        .collect();
    (!data.is_empty())
        .then(|| Mutation::patch_object(api::CONFIG_MAP, config_map, json!({"data": data})))
}

/// Returns the variables that name the last leader of `stateful_set`, or `None` if it has had none.
pub(crate) fn get_leader_variables(stateful_set: &Value) -> Result<Option<Value>, DecodeError> {
    let leader = ReplicaGroupState::from_stateful_set(stateful_set)?.leader;
    let spec = ReplicaGroupSpec::from_stateful_set(stateful_set)?;
    Ok(leader.zip(spec).map(|(leader, spec)| {
        spec.get_env_prefixes()
            .iter()
            .map(|prefix| (format!("{prefix}LEADER"), leader.as_str()))
            .collect()
    }))
}

/// Returns the patch that records that `instance` has loaded the current configuration.
pub(crate) fn build_config_loaded_patch(
    group: &ObservedReplicaGroup,
    instance: &DatabaseInstance,
) -> Mutation {
    Mutation::patch_object(
        api::POD,
        &instance.pod,
        json!({"metadata": {"annotations": {labels::CONFIG_LOADED: group.compute_config_hash()}}}),
    )
}

/// Labels finished Jobs as handled. Deletes abandoned Jobs and those beyond [`JOB_HISTORY_LIMIT`].
pub(crate) fn build_job_cleanup(group: &ObservedReplicaGroup) -> Vec<Mutation> {
    let active_ids = [
        group
            .state
            .get_active_operation()
            .map(|operation| operation.id.clone()),
        recovery::get_active_inspection_id(group),
        restore::get_active_revert_id(group),
    ];
    let is_active = |job: &ObservedJob| {
        group
            .state
            .action_job
            .as_ref()
            .is_some_and(|action_job| action_job.job_name == job.name())
            || active_ids
                .iter()
                .flatten()
                .any(|id| job.get_annotation(labels::OPERATION) == Some(id))
    };
    let mut inactive_jobs: Vec<_> = group.jobs.iter().filter(|job| !is_active(job)).collect();
    inactive_jobs.sort_by_key(|job| std::cmp::Reverse(job.metadata.creation_timestamp));
    let build_mutation = |(index, job): (usize, &ObservedJob)| {
        let outcome = job.get_outcome();
        // A PVC cannot be deleted while a pod mounts it, even a terminated pod.
        let blocks_pvc_deletion = job.get_annotation(labels::OPERATION).is_some()
            && matches!(outcome, Some(JobOutcome::Succeeded(_)));
        if index >= JOB_HISTORY_LIMIT || outcome.is_none() || blocks_pvc_deletion {
            return Some(Mutation::delete_object(api::JOB, job));
        }
        let patch = json!({"metadata": {"labels": {labels::JOB_HANDLED: "true"}}});
        (job.get_label(labels::JOB_HANDLED) != Some("true"))
            .then(|| Mutation::patch_object(api::JOB, job, patch))
    };
    inactive_jobs
        .into_iter()
        .enumerate()
        .filter_map(build_mutation)
        .collect()
}
