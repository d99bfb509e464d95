//! Restores. An offline restore retains the previous data until the restored group has served
//! clients, and reverts to it on failure.
//!
//! ```text
//! from a PVC:     check placement, stage the backup -> swap directories -> start -> delete old data
//! from snapshots: snapshot the current PVCs         -> replace the PVCs -> start -> delete snapshots
//! ```

use jiff::SignedDuration;
use serde_json::{Value, json};

use super::backup::{
    BackupSource, PendingMutations, ReplicaGroupContext, create_snapshots, describe_running_action,
    ensure_backup_job, ensure_job, is_backup_complete, is_created_by_operation,
};
use super::group::{DatabaseInstance, ObservedReplicaGroup, parse_ordinal};
use super::job::{self, STAGING_DIRECTORY, VolumeJob};
use super::labels;
use super::objects::{
    ObservedBackup, ObservedJob, ObservedObject, ObservedPod, ObservedPvc, PodPhase,
};
use super::progress::OperationProgress;
use super::result::{Mutation, MutationAction, ReconcileResult};
use super::state::{
    OperationRequest, OperationState, ReplicaGroupState, RestoreRollback, StopReason,
};
use crate::api;
use crate::api::object::{compute_digest, set_metadata_entry};
use crate::api::operation::{BackupMethod, OperationType};
use crate::database::render::ActionKind;
use crate::database::render::backup::{VOLUME_SNAPSHOT, build_pvc};
use crate::database::render::labels::{BACKUP, INSTANCE};

/// The restore fails if its Job is unschedulable for this long, since the pods are stopped.
const SCHEDULING_TIMEOUT: SignedDuration = SignedDuration::from_secs(120);
/// The restore is rejected if a placement Job is unschedulable for this long.
const PLACEMENT_TIMEOUT: SignedDuration = SignedDuration::from_secs(20);
/// A container with this many restarts is assumed to be unable to start on the restored data.
const MAX_RESTART_COUNT: i32 = 3;

#[derive(Clone, Copy, PartialEq)]
enum RestoreMode {
    /// A Job loads the backup into the running server.
    Online,
    /// The pods are stopped and their data is replaced.
    Offline,
}
impl RestoreRollback {
    /// Returns the backup name for the snapshots of the previous data.
    fn get_backup_name(&self) -> String {
        format!("before-restore-{}", &compute_digest(&self.id)[..6])
    }

    /// Returns the operation ID for the Jobs and PVCs of the revert.
    fn get_revert_id(&self) -> String {
        format!("{}-revert", self.id)
    }
}

impl ObservedReplicaGroup {
    /// Returns the label selector of the snapshots of the previous data, if any can exist.
    pub(crate) fn get_rollback_selector(&self) -> Option<String> {
        let rollback = self
            .state
            .rollback
            .as_ref()
            .filter(|rollback| rollback.method == BackupMethod::Snapshot)?;
        Some(format!("{BACKUP}={}", rollback.get_backup_name()))
    }

    /// Returns the label selector of the database's Job pods while the group is stopped, or while
    /// an offline restore is requested.
    pub(crate) fn get_job_pod_selector(&self) -> Option<String> {
        let is_restore_requested = self
            .get_active_request()
            .is_some_and(|request| request.spec.type_ == OperationType::Restore);
        (self.state.stop_reason.is_some() || (is_restore_requested && self.spec.restore_offline))
            .then(|| format!("{INSTANCE}={},{}", self.spec.database, labels::JOB_TYPE))
    }
}

/// Returns this group's objects of the backup `name`, or why they cannot be restored.
fn find_backup_objects<'a>(
    group: &ObservedReplicaGroup,
    name: &str,
    context: &'a ReplicaGroupContext,
) -> Result<Vec<&'a ObservedBackup>, String> {
    let expected = BackupSource::new(group);
    let mut objects: Vec<_> = context
        .backups
        .iter()
        .map(|backup| Ok((BackupSource::from_backup(backup)?, backup)))
        .collect::<Result<_, String>>()?;
    if objects.is_empty() {
        return Err(format!(
            "backup {name} not found in the database's namespace on the member"
        ));
    }
    let is_readable = |source: &BackupSource| {
        let component_definition = &group.spec.component_definition;
        let mut definitions = group.spec.restores_backups_of.iter();
        definitions.any(|name| source.engine == format!("{name}/{component_definition}"))
    };
    // A snapshot bypasses the restore command, and may have another version's data files.
    objects.retain(|(source, object)| {
        source.engine == expected.engine || (is_readable(source) && !object.is_snapshot())
    });
    // Another database can use a different component name, so match it only if necessary.
    if objects.len() > 1 {
        objects.retain(|(source, _)| source.component == expected.component);
    }
    let Some((source, first)) = objects.first() else {
        return Err(format!(
            "backup {name} has no data for component {} ({})",
            expected.component, expected.engine
        ));
    };
    if !objects
        .iter()
        .all(|(_, object)| is_backup_complete(object) && !object.is_deleting())
    {
        return Err(format!("backup {name} is incomplete"));
    }
    if first.is_snapshot() {
        if source.database != expected.database {
            return Err(format!(
                "backup {name} consists of snapshots, which contain the identity and password of \
                 database {} and can be restored only into that database",
                source.database
            ));
        }
        let pvcs: Vec<_> = group
            .list_desired_pvcs()
            .map(|(volume, ordinal)| group.format_pvc_name(volume, ordinal))
            .collect();
        let is_usable = |(source, object): &(BackupSource, &ObservedBackup)| {
            pvcs.contains(&source.pvc) && object.is_snapshot_ready()
        };
        if objects.iter().filter(|object| is_usable(object)).count() != pvcs.len()
            || objects.len() != pvcs.len()
        {
            return Err(format!(
                "backup {name} does not have one ready snapshot for each of the {} PVCs",
                pvcs.len()
            ));
        }
    } else if !group.spec.has_action(ActionKind::Restore) {
        return Err("the definition has no restore command".into());
    }
    Ok(objects.into_iter().map(|(_, object)| object).collect())
}

/// Returns the error or the wait reason that prevents the restore from starting.
fn check_restore_preconditions(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    context: &ReplicaGroupContext,
    mode: RestoreMode,
) -> Option<OperationProgress> {
    let reject = |cause: &str| {
        Some(OperationProgress::from_error(format!(
            "{} {cause}: the restore requires spec.overwrite to replace the data",
            group.name()
        )))
    };
    if !request.spec.overwrite
        && (group.spec.has_data_command.is_empty() || group.state.stop_reason.is_some())
    {
        return reject("may contain data");
    }
    if context.has_data == Some(true) {
        return reject("contains data");
    }
    // An offline restore is the recovery path for a failed group, so it does not require health.
    let unconverged_reason = if mode == RestoreMode::Offline && request.spec.overwrite {
        None
    } else {
        group.find_unconverged_reason()
    };
    let data_check_reason = (!request.spec.overwrite && context.has_data.is_none())
        .then(|| "waiting for the result of the hasData command".into());
    describe_running_action(group)
        .or(unconverged_reason)
        .or(data_check_reason)
        .map(OperationProgress::Wait)
}

/// Verifies that a node can use the PVC `backup` together with the PVCs of each pod, which fails if
/// they are in different zones or on different nodes. The controller may not read PersistentVolumes,
/// so a Job for each pod asks the scheduler.
fn check_volume_placement(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    context: &ReplicaGroupContext,
    backup: &str,
) -> PendingMutations {
    for ordinal in 0..group.spec.replicas {
        let volumes = group.spec.volumes.iter();
        // An unbound PVC follows the backup, and an exclusive one is unavailable while its pod runs.
        let mut pvcs: Vec<_> = volumes
            .filter_map(|volume| group.find_pvc(&group.format_pvc_name(&volume.name, ordinal)))
            .filter(|pvc| pvc.is_bound() && !pvc.is_deleting() && !pvc.is_exclusive_to_pod())
            .map(ObservedObject::name)
            .collect();
        if pvcs.is_empty() {
            continue;
        }
        pvcs.push(backup);
        let name = job::format_placement_job_name(group, &request.id, ordinal);
        let unschedulable = context
            .get_job_pods(&name)
            .filter_map(ObservedPod::find_unschedulable_condition)
            .find(|condition| condition.is_older_than(PLACEMENT_TIMEOUT, group.now));
        let build_job = || Ok(job::build_placement_job(group, &request.id, ordinal, &pvcs));
        match unschedulable.map(|condition| &condition.message) {
            // Stopping the pods frees resources.
            Some(message)
                if message.contains("Insufficient") || message.contains("Too many pods") => {}
            Some(message) => {
                return Err(format!(
                    "no node can mount the PVCs {} together, so nothing was changed: {message}",
                    pvcs.join(" and ")
                ));
            }
            None => {
                if let Some(mutations) = ensure_job(group, &name, build_job)? {
                    return Ok(Some(mutations));
                }
            }
        }
    }
    Ok(None)
}

pub(crate) fn reconcile_restore(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    operation: &OperationState,
    context: &ReplicaGroupContext,
) -> OperationProgress {
    let name = &request.spec.backup;
    let rollback = group
        .state
        .rollback
        .as_ref()
        .filter(|rollback| rollback.id == request.id);
    if operation.is_restored {
        return wait_for_restored_group(group, name, rollback);
    }
    let objects = match find_backup_objects(group, name, context) {
        Ok(_) if group.spec.replicas == 0 => {
            return OperationProgress::from_error(format!("{} has no pods", group.name()));
        }
        Ok(objects) => objects,
        Err(cause) => return OperationProgress::from_error(cause),
    };
    let method = if objects[0].is_snapshot() {
        BackupMethod::Snapshot
    } else {
        BackupMethod::Job
    };
    let mode = if method == BackupMethod::Snapshot || group.spec.restore_offline {
        RestoreMode::Offline
    } else {
        RestoreMode::Online
    };
    let result = ReconcileResult::new_in_progress(group, format!("restoring backup {name}"));
    if !operation.is_started {
        let start_restore = |state: &mut ReplicaGroupState| {
            state.begin_operation();
            if mode == RestoreMode::Offline {
                let stop_reason = state.stop_reason.replace(StopReason::Restoring);
                let leader = state.leader.clone();
                let id = request.id.clone();
                state.rollback = Some(RestoreRollback {
                    id,
                    method,
                    changed_pod_count: 0,
                    member_count: state.member_count,
                    leader,
                    stop_reason,
                });
            }
        };
        if let Some(progress) = check_restore_preconditions(group, request, context, mode) {
            return progress;
        }
        let pending = if (mode, method) == (RestoreMode::Offline, BackupMethod::Job) {
            check_volume_placement(group, request, context, objects[0].name())
        } else {
            Ok(None)
        };
        return pending.map_or_else(OperationProgress::from_error, |pending| {
            OperationProgress::Execute(merge_pending_mutations(result, pending, |result| {
                ReconcileResult {
                    is_disruptive: true,
                    ..result
                }
                .with_state_change(start_restore)
            }))
        });
    }
    let next_result = match rollback {
        None if mode == RestoreMode::Offline => Err(
            "the restore started without retaining the previous data; run the restore again".into(),
        ),
        None => ensure_backup_job(group, request, ActionKind::Restore, objects[0].name(), None)
            .map(|pending| {
                merge_pending_mutations(result, pending, |result| {
                    result.with_state_change(|state| state.get_operation_mut().is_restored = true)
                })
            }),
        Some(rollback) => match (ReconcileResult::stop_pods(group), method) {
            (Some(stop_result), _) => Ok(stop_result),
            (None, BackupMethod::Job) if operation.completed_job_count < group.spec.replicas => {
                stage_backup(
                    group,
                    request,
                    context,
                    objects[0].name(),
                    operation.completed_job_count,
                )
                .map(|pending| {
                    merge_pending_mutations(result, pending, |result| {
                        result.with_state_change(|state| {
                            state.get_operation_mut().completed_job_count += 1
                        })
                    })
                })
            }
            (None, BackupMethod::Job) => install_staged_data(group, rollback, result),
            (None, BackupMethod::Snapshot) => {
                install_snapshots(group, request, context, rollback, &objects, result)
            }
        },
    };
    next_result.map_or_else(OperationProgress::from_error, OperationProgress::Execute)
}

/// Returns `result` with the `pending` mutations, or `on_complete(result)` if `pending` is `None`.
fn merge_pending_mutations(
    result: ReconcileResult,
    pending: Option<Vec<Mutation>>,
    on_complete: impl FnOnce(ReconcileResult) -> ReconcileResult,
) -> ReconcileResult {
    match pending {
        Some(mutations) => ReconcileResult {
            mutations,
            ..result
        },
        None => on_complete(result),
    }
}

fn set_changed_pod_count(result: ReconcileResult, pod_count: i32) -> ReconcileResult {
    result.with_state_change(|state| {
        if let Some(rollback) = &mut state.rollback {
            rollback.changed_pod_count = pod_count;
        }
    })
}

/// Runs the restore command for pod `ordinal`, with a staging directory instead of each volume.
fn stage_backup(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    context: &ReplicaGroupContext,
    backup: &str,
    ordinal: i32,
) -> PendingMutations {
    let pvcs = group
        .spec
        .volumes
        .iter()
        .map(|volume| (&volume.name, group.format_pvc_name(&volume.name, ordinal)));
    let missing = pvcs.filter(|(_, name)| group.find_pvc(name).is_none());
    let pvcs = missing
        .filter_map(|(volume, name)| build_pvc(&group.stateful_set_json, volume, &name, None));
    let mutations: Vec<_> = pvcs
        .map(|pvc| Mutation::create_object(api::PVC, pvc))
        .collect();
    if !mutations.is_empty() {
        return Ok(Some(mutations));
    }
    let name = job::format_operation_job_name(group, request, ActionKind::Restore, ordinal);
    let unschedulable = context
        .get_job_pods(&name)
        .filter_map(ObservedPod::find_unschedulable_condition)
        .find(|condition| condition.is_older_than(SCHEDULING_TIMEOUT, group.now));
    if let Some(condition) = unschedulable {
        return Err(format!(
            "Job {name} cannot be scheduled: {}",
            condition.message
        ));
    }
    ensure_backup_job(group, request, ActionKind::Restore, backup, Some(ordinal))
}

fn ensure_volume_job(
    group: &ObservedReplicaGroup,
    kind: VolumeJob,
    id: &str,
    ordinal: i32,
) -> PendingMutations {
    let volumes: Vec<_> = group
        .spec
        .volumes
        .iter()
        .map(|volume| volume.name.as_str())
        .collect();
    ensure_job(group, &kind.get_name(group, id, ordinal), || {
        Ok(kind.build_job(group, id, ordinal, &volumes))
    })
}

/// Installs the staged data one pod at a time. `changed_pod_count` is incremented before each Job
/// is created, so that a revert includes a pod whose Job was interrupted.
fn install_staged_data(
    group: &ObservedReplicaGroup,
    rollback: &RestoreRollback,
    result: ReconcileResult,
) -> Result<ReconcileResult, String> {
    let pod_count = rollback.changed_pod_count;
    let pending = if pod_count == 0 {
        None
    } else {
        ensure_volume_job(group, VolumeJob::Install, &rollback.id, pod_count - 1)?
    };
    Ok(merge_pending_mutations(result, pending, |result| {
        if pod_count < group.spec.replicas {
            return set_changed_pod_count(result, pod_count + 1);
        }
        start_restored_group(group, result, group.state.leader.clone())
    }))
}

fn install_snapshots(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    context: &ReplicaGroupContext,
    rollback: &RestoreRollback,
    snapshots: &[&ObservedBackup],
    result: ReconcileResult,
) -> Result<ReconcileResult, String> {
    if rollback.changed_pod_count == 0 {
        let mut backup = request.clone();
        backup.spec.backup = rollback.get_backup_name();
        let has_data = |(volume, ordinal): &(&str, i32)| {
            group
                .find_pvc(&group.format_pvc_name(volume, *ordinal))
                .is_some_and(ObservedPvc::may_contain_data)
        };
        let existing_snapshots: Vec<_> = context.rollback_snapshots.iter().collect();
        let pending = create_snapshots(
            group,
            &backup,
            &existing_snapshots,
            group.list_desired_pvcs().filter(has_data).collect(),
        )?;
        return Ok(merge_pending_mutations(result, pending, |result| {
            set_changed_pod_count(result, group.spec.replicas)
        }));
    }
    let pending = replace_pvcs(
        group,
        &request.id,
        snapshots,
        rollback.changed_pod_count,
        |pvc| is_created_by_operation(pvc, &request.id),
    )?;
    let leader = BackupSource::from_backup(snapshots[0])?.leader;
    Ok(merge_pending_mutations(result, pending, |mut result| {
        result.mutations = build_patroni_store_reset(group);
        start_restored_group(group, result, leader)
    }))
}

/// Patroni would elect no pod whose timeline is older than the one in its store. Without these
/// records, the pod in `KB_LEADER` starts first and is elected.
fn build_patroni_store_reset(group: &ObservedReplicaGroup) -> Vec<Mutation> {
    if !group.spec.is_labelled_by_engine() {
        return Vec::new();
    }
    let build_patch = |(key, annotations): (&str, Value)| Mutation {
        kind: api::CONFIG_MAP,
        name: format!("{}-patroni-{key}", group.name()),
        action: MutationAction::Patch(json!({"metadata": {"annotations": annotations}})),
    };
    [
        (
            "sync",
            json!({"leader": null, "sync_standby": null, "quorum": null}),
        ),
        ("config", json!({"history": null, "initialize": null})),
        (
            "leader",
            json!({"leader": null, "optime": null, "slots": null}),
        ),
    ]
    .map(build_patch)
    .into()
}

/// Recreates the PVCs of the first `pod_count` pods from `snapshots`, annotated with the operation
/// `id`. Skips each PVC for which `is_retained` returns true.
fn replace_pvcs(
    group: &ObservedReplicaGroup,
    id: &str,
    snapshots: &[&ObservedBackup],
    pod_count: i32,
    is_retained: impl Fn(&ObservedPvc) -> bool,
) -> PendingMutations {
    let sources: Vec<_> = snapshots
        .iter()
        .map(|snapshot| BackupSource::from_backup(snapshot))
        .collect::<Result<_, _>>()?;
    // A PVC cannot be deleted while a pod mounts it, even a terminated pod.
    let operation_jobs = group
        .jobs
        .iter()
        .filter(|job| job.get_annotation(labels::OPERATION).is_some());
    let deletions: Vec<_> = operation_jobs
        .map(|job| Mutation::delete_object(api::JOB, job))
        .collect();
    let mut pending = (!deletions.is_empty()).then_some(deletions);
    for (volume, ordinal) in group.list_pvcs_for_pods(pod_count) {
        let name = group.format_pvc_name(volume, ordinal);
        let mutation = match group.find_pvc(&name) {
            Some(pvc) if is_retained(pvc) && !pvc.is_deleting() => continue,
            Some(pvc) => (!pvc.is_deleting()).then(|| Mutation::delete_object(api::PVC, pvc)),
            None => {
                // A PVC that was empty before the restore has no snapshot.
                let snapshot_name = sources
                    .iter()
                    .position(|source| source.pvc == name)
                    .map(|index| snapshots[index].name());
                let mut pvc = build_pvc(&group.stateful_set_json, volume, &name, snapshot_name)
                    .ok_or_else(|| {
                        format!("cannot create PVC {name}: no volumeClaimTemplate {volume}")
                    })?;
                set_metadata_entry(&mut pvc, "annotations", labels::OPERATION, id);
                Some(Mutation::create_object(api::PVC, pvc))
            }
        };
        pending.get_or_insert_default().extend(mutation);
    }
    Ok(pending)
}

/// If the group has roles, scaling starts its pods after `KB_LEADER` has been written.
fn resume_group(
    group: &ObservedReplicaGroup,
    mut result: ReconcileResult,
    stop_reason: Option<StopReason>,
) -> ReconcileResult {
    result.state.stop_reason = stop_reason;
    result.replicas =
        (stop_reason.is_none() && !group.has_role_probe()).then_some(group.spec.replicas);
    result
}

/// The restored membership is `spec.replicas` pods. A `leader` outside it is replaced by pod 0.
fn start_restored_group(
    group: &ObservedReplicaGroup,
    mut result: ReconcileResult,
    leader: Option<String>,
) -> ReconcileResult {
    let member_count = group.spec.replicas;
    let is_member = |name: &str| {
        parse_ordinal(group.name(), name).is_some_and(|ordinal| ordinal < member_count)
    };
    let leader = leader.map(|name| {
        if is_member(&name) {
            name
        } else {
            group.format_pod_name(0)
        }
    });
    result.state = ReplicaGroupState {
        action_job: None,
        inspection: None,
        member_count,
        leader,
        ..result.state
    };
    result.state.get_operation_mut().is_restored = true;
    resume_group(group, result, None)
}

/// Whether clients can have written to the group. A revert would then lose acknowledged writes.
fn is_serving(group: &ObservedReplicaGroup) -> bool {
    group.instances.iter().any(|instance| {
        if group.has_leader_role() {
            instance.is_leader()
        } else {
            instance.is_ready
        }
    })
}

fn wait_for_restored_group(
    group: &ObservedReplicaGroup,
    backup: &str,
    rollback: Option<&RestoreRollback>,
) -> OperationProgress {
    if rollback.is_some_and(|rollback| rollback.changed_pod_count > 0) {
        if is_serving(group) {
            return OperationProgress::Execute(set_changed_pod_count(
                ReconcileResult::new_in_progress(group, format!("restoring backup {backup}")),
                0,
            ));
        }
        let is_crashing = |instance: &&DatabaseInstance| {
            let mut containers = instance.pod.status.container_statuses.iter();
            containers.any(|container| container.restart_count >= MAX_RESTART_COUNT)
        };
        if let Some(instance) = group.instances.iter().find(is_crashing) {
            return OperationProgress::from_error(format!(
                "{} fails to start after the restore of backup {backup}",
                instance.name()
            ));
        }
    }
    match group.find_unconverged_reason() {
        Some(reason) => OperationProgress::Wait(reason),
        None => OperationProgress::Complete(Ok(format!(
            "restored backup {backup} into {}",
            group.name()
        ))),
    }
}

/// Adds to the final `result` of an operation: an offline restore resumes or reverts the group.
pub(crate) fn complete_restore(
    group: &ObservedReplicaGroup,
    result: ReconcileResult,
) -> ReconcileResult {
    let Some(operation) = group.state.get_active_operation() else {
        return result;
    };
    let is_stopped = group.state.stop_reason == Some(StopReason::Restoring);
    match group
        .state
        .rollback
        .as_ref()
        .filter(|rollback| rollback.id == operation.id)
    {
        Some(rollback)
            if rollback.changed_pod_count > 0 && !(operation.is_restored && is_serving(group)) =>
        {
            result.with_state_change(|state| state.stop_reason = Some(StopReason::Reverting))
        }
        Some(rollback) if is_stopped => resume_group(group, result, rollback.stop_reason),
        Some(_) => set_changed_pod_count(result, 0),
        // A restore that release 0.1.0 started has no rollback, and its Job wrote to the volumes.
        None if is_stopped => {
            let has_job = group
                .jobs
                .iter()
                .any(|job| is_created_by_operation(job, &operation.id));
            resume_group(
                group,
                result,
                has_job.then_some(StopReason::PartiallyRestored),
            )
        }
        None => result,
    }
}

fn get_active_rollback(group: &ObservedReplicaGroup) -> Option<&RestoreRollback> {
    group
        .state
        .rollback
        .as_ref()
        .filter(|_| group.state.stop_reason == Some(StopReason::Reverting))
}

/// Returns the ID of the revert in progress, whose Jobs must not be deleted.
pub(crate) fn get_active_revert_id(group: &ObservedReplicaGroup) -> Option<String> {
    get_active_rollback(group).map(RestoreRollback::get_revert_id)
}

/// Reverts the volumes after a failed restore. A revert has no deadline and blocks operations.
pub(crate) fn revert_volumes(
    group: &ObservedReplicaGroup,
    context: &ReplicaGroupContext,
) -> Option<ReconcileResult> {
    let rollback = get_active_rollback(group)?;
    let mut result =
        ReconcileResult::new_in_progress(group, "reverting the volumes after a failed restore");
    let is_installing = |pod: &ObservedPod| {
        pod.get_label(labels::JOB_TYPE) == Some(VolumeJob::Install.get_type())
            && pod.status.phase == PodPhase::Active
    };
    if let Some(stop_result) = ReconcileResult::stop_pods(group) {
        return Some(stop_result);
    } else if context.job_pods.iter().any(is_installing)
        || group
            .jobs
            .iter()
            .any(|job| is_operation_job_running(job, &rollback.id))
    {
        return Some(result);
    } else if rollback.changed_pod_count == 0 {
        result.state.member_count = rollback.member_count;
        result.state.leader.clone_from(&rollback.leader);
        return Some(resume_group(group, result, rollback.stop_reason));
    }
    let id = rollback.get_revert_id();
    let snapshots: Vec<_> = context.rollback_snapshots.iter().collect();
    let last_ordinal = rollback.changed_pod_count - 1;
    let (pending, remaining_pod_count) = match rollback.method {
        BackupMethod::Job => (
            ensure_volume_job(group, VolumeJob::Revert, &id, last_ordinal),
            last_ordinal,
        ),
        BackupMethod::Snapshot => {
            let is_retained = |pvc: &ObservedPvc| !is_created_by_operation(pvc, &rollback.id);
            (
                replace_pvcs(
                    group,
                    &id,
                    &snapshots,
                    rollback.changed_pod_count,
                    is_retained,
                ),
                0,
            )
        }
    };
    Some(match pending {
        Ok(pending) => merge_pending_mutations(result, pending, |result| {
            set_changed_pod_count(result, remaining_pod_count)
        }),
        Err(cause) => ReconcileResult::new_blocked(
            group,
            format!(
                "cannot revert the volumes after a failed restore: {cause}; delete the Job to retry"
            ),
        ),
    })
}

fn is_operation_job_running(job: &ObservedJob, id: &str) -> bool {
    is_created_by_operation(job, id) && job.get_outcome().is_none()
}

/// Deletes the retained data of a completed offline restore once the group is healthy.
pub(crate) fn delete_rollback_data(
    group: &ObservedReplicaGroup,
    context: &ReplicaGroupContext,
) -> Option<ReconcileResult> {
    let is_converged = group.state.get_active_operation().is_none()
        && group.find_unconverged_reason().is_none()
        && !group.instances.is_empty();
    let rollback = group.state.rollback.as_ref().filter(|_| is_converged)?;
    let mut result =
        ReconcileResult::new_idle(group).with_state_change(|state| state.rollback = None);
    let own_snapshots = context.rollback_snapshots.iter().filter(|snapshot| {
        BackupSource::from_backup(snapshot)
            .is_ok_and(|source| source.component == group.spec.component)
    });
    result.mutations = own_snapshots
        .map(|snapshot| Mutation::delete_object(VOLUME_SNAPSHOT, snapshot))
        .collect();
    if rollback.method == BackupMethod::Job {
        let directories = group
            .stateful_set
            .get_main_container()
            .into_iter()
            .flat_map(|container| &container.volume_mounts)
            .filter(|mount| group.has_pvc_template(&mount.name))
            .map(|mount| format!("{}/{STAGING_DIRECTORY}", mount.mount_path));
        let exec = group.build_exec_command(
            ["rm", "-rf"]
                .map(String::from)
                .into_iter()
                .chain(directories)
                .collect(),
        );
        result.execs = group
            .instances
            .iter()
            .map(|instance| (instance.name().to_owned(), exec.clone()))
            .collect();
    }
    Some(result)
}
