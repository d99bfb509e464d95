//! Backups: a PVC that a Job writes to, or a VolumeSnapshot of each PVC of the group.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::group::ObservedReplicaGroup;
use super::objects::{
    JobOutcome, ObservedBackup, ObservedJob, ObservedObject, ObservedPod, ObservedPvc, PodPhase,
};
use super::progress::OperationProgress;
use super::result::{Mutation, MutationAction, ReconcileResult};
use super::state::{OperationRequest, OperationState, ReplicaGroupState};
use super::{job, labels};
use crate::api::condition::truncate_timestamp_to_second;
use crate::api::operation::{BackupMethod, OperationType};
use crate::api::{self, DecodeError, KnownResource};
use crate::database::render::ActionKind;
use crate::database::render::backup::{VOLUME_SNAPSHOT, build_pvc};
use crate::database::render::labels::{BACKUP, DEFINITION, INSTANCE};

/// The inputs that only backups, restores and inspections need.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReplicaGroupContext {
    /// The PVCs and VolumeSnapshots that match [`build_backup_selector`].
    pub(crate) backups: Vec<ObservedBackup>,
    /// Whether the member serves VolumeSnapshots.
    pub(crate) supports_snapshots: bool,
    /// The output of the `hasData` command, if [`ObservedReplicaGroup::needs_data_check`].
    pub(crate) has_data: Option<bool>,
    /// The VolumeSnapshots that match [`ObservedReplicaGroup::get_rollback_selector`].
    pub(crate) rollback_snapshots: Vec<ObservedBackup>,
    /// The pods that match [`ObservedReplicaGroup::get_job_pod_selector`].
    pub(crate) job_pods: Vec<ObservedPod>,
}

impl ReplicaGroupContext {
    pub(super) fn get_job_pods<'a>(
        &'a self,
        job_name: &str,
    ) -> impl Iterator<Item = &'a ObservedPod> {
        self.job_pods.iter().filter(move |pod| {
            let mut owners = pod.metadata.owner_references.iter();
            owners.any(|owner| owner.name == job_name)
        })
    }

    /// Returns the termination message of the last pod that completed the Job `job_name`.
    pub(super) fn get_termination_message(&self, job_name: &str) -> Option<&str> {
        let pod = self
            .get_job_pods(job_name)
            .filter(|pod| pod.status.phase == PodPhase::Succeeded)
            .max_by_key(|pod| pod.metadata.creation_timestamp)?;
        let container = pod.status.container_statuses.first()?;
        container.state.terminated.message.as_deref()
    }
}

/// The origin of a backup, stored in [`labels::BACKUP_SOURCE`].
#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct BackupSource {
    pub(crate) database: String,
    pub(crate) component: String,
    /// `CLUSTER_DEFINITION/COMPONENT_DEFINITION`.
    pub(crate) engine: String,
    pub(crate) leader: Option<String>,
    /// The source PVC of a VolumeSnapshot.
    #[serde(rename = "claim")]
    pub(crate) pvc: String,
}

impl BackupSource {
    pub(crate) fn new(group: &ObservedReplicaGroup) -> Self {
        Self {
            database: group.spec.database.clone(),
            component: group.spec.component.clone(),
            engine: format!(
                "{}/{}",
                group.stateful_set.get_label(DEFINITION).unwrap_or_default(),
                group.spec.component_definition
            ),
            leader: group.state.leader.clone(),
            pvc: String::new(),
        }
    }

    /// The error is the message with which the operation fails.
    pub(crate) fn from_backup(backup: &ObservedBackup) -> Result<Self, String> {
        let Some(json) = backup.get_annotation(labels::BACKUP_SOURCE) else {
            return Ok(Self::default());
        };
        serde_json::from_str(json).map_err(|error| {
            let key = backup
                .get_resource()
                .build_key(&backup.metadata.namespace, backup.name());
            let field = format!("annotation {}", labels::BACKUP_SOURCE);
            DecodeError::new(key, field, &error).to_string()
        })
    }
}

/// Returns the label selector of the backup that `request` names, if it names one.
pub(crate) fn build_backup_selector(request: &OperationRequest) -> Option<String> {
    (!request.spec.backup.is_empty()).then(|| format!("{BACKUP}={}", request.spec.backup))
}

impl ObservedReplicaGroup {
    /// Whether `request` is a restore that cannot start without the output of `hasData`.
    pub(crate) fn needs_data_check(&self, request: &OperationRequest) -> bool {
        let is_started = self
            .state
            .operation
            .as_ref()
            .is_some_and(|operation| operation.id == request.id && operation.is_started);
        request.spec.type_ == OperationType::Restore
            && !request.spec.overwrite
            && !is_started
            && !self.spec.has_data_command.is_empty()
    }

    /// Returns the template name and the ordinal of each PVC of the desired pods.
    pub(super) fn list_desired_pvcs(&self) -> impl Iterator<Item = (&str, i32)> {
        self.list_pvcs_for_pods(self.spec.replicas)
    }

    /// Like [`Self::list_desired_pvcs`], for the first `pod_count` pods.
    pub(super) fn list_pvcs_for_pods(&self, pod_count: i32) -> impl Iterator<Item = (&str, i32)> {
        (0..pod_count).flat_map(|ordinal| {
            self.spec
                .volumes
                .iter()
                .map(move |volume| (&*volume.name, ordinal))
        })
    }

    pub(super) fn find_pvc(&self, name: &str) -> Option<&ObservedPvc> {
        self.pvcs.iter().find(|pvc| pvc.name() == name)
    }
}

pub(crate) fn is_backup_complete(backup: &ObservedBackup) -> bool {
    backup.get_annotation(labels::BACKUP_FINISHED).is_some()
}

pub(crate) fn is_created_by_operation(object: &impl ObservedObject, operation_id: &str) -> bool {
    object.get_annotation(labels::OPERATION) == Some(operation_id)
}

/// Whether `result` only records the work of a completed Job or VolumeSnapshot.
pub(crate) fn is_progress_record_only(result: &ReconcileResult, previous: &OperationState) -> bool {
    let only_patches_backup = !result.mutations.is_empty()
        && result
            .mutations
            .iter()
            .all(|mutation| matches!(mutation.action, MutationAction::Patch(_)));
    let has_progress = |current: &OperationState| {
        current.completed_job_count > previous.completed_job_count
            || current.is_restored != previous.is_restored
            || current.outcome.is_some()
    };
    only_patches_backup || result.state.operation.as_ref().is_some_and(has_progress)
}

fn add_backup_metadata(
    mut object: Value,
    request: &OperationRequest,
    source: &BackupSource,
) -> Value {
    // Without the component's labels, the group's selector does not match a backup PVC.
    object["metadata"]["labels"] = json!({INSTANCE: source.database, BACKUP: request.spec.backup});
    object["metadata"]["annotations"] =
        json!({labels::OPERATION: request.id, labels::BACKUP_SOURCE: json!(source).to_string()});
    object
}

/// Returns the objects that `request` has created for this component. Fails if another operation
/// has used the backup name.
fn list_own_backup_objects<'a>(
    request: &OperationRequest,
    source: &BackupSource,
    context: &'a ReplicaGroupContext,
) -> Result<Vec<&'a ObservedBackup>, String> {
    let name = &request.spec.backup;
    let mut objects = Vec::new();
    for backup in &context.backups {
        let other_source = BackupSource::from_backup(backup)?;
        if other_source.database != source.database {
            return Err(format!(
                "database {:?} already has a backup named {name}",
                other_source.database
            ));
        }
        if other_source.component == source.component {
            objects.push(backup);
        }
    }
    let (own_objects, other_objects): (Vec<_>, Vec<_>) = objects
        .into_iter()
        .partition(|backup| is_created_by_operation(*backup, &request.id));
    if other_objects.is_empty() {
        return Ok(own_objects);
    }
    let qualifier = if other_objects.into_iter().all(is_backup_complete) {
        "a"
    } else {
        "an incomplete"
    };
    Err(format!(
        "there is already {qualifier} backup named {name}: use another name, or delete that backup"
    ))
}

pub(crate) fn reconcile_backup(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    operation: &OperationState,
    context: &ReplicaGroupContext,
) -> OperationProgress {
    let name = &request.spec.backup;
    let source = BackupSource::new(group);
    let has_command = group.spec.has_action(ActionKind::Backup);
    let uses_job = request
        .spec
        .method
        .map_or(has_command, |method| method == BackupMethod::Job);
    if group.spec.volumes.is_empty() || group.spec.replicas == 0 {
        return OperationProgress::from_error(format!(
            "StatefulSet {} has no running pods with PVCs",
            group.name()
        ));
    } else if uses_job && !has_command {
        return OperationProgress::from_error(format!(
            "the definition has no backup command for component {}",
            source.component
        ));
    } else if !uses_job && !context.supports_snapshots {
        return OperationProgress::from_error("the member does not serve VolumeSnapshots");
    }
    let own_objects = match list_own_backup_objects(request, &source, context) {
        Ok(objects) => objects,
        Err(message) => return OperationProgress::from_error(message),
    };
    let in_progress = || ReconcileResult::new_in_progress(group, format!("creating backup {name}"));
    if !operation.is_started {
        // A backup Job reads only from the leader.
        let required_pod_count = if uses_job && group.has_leader_role() {
            0
        } else {
            group.spec.replicas
        };
        let no_leader = (group.has_leader_role() && group.find_healthy_leader().is_none())
            .then(|| "waiting for a leader".into());
        return match describe_running_action(group)
            .or_else(|| group.find_unhealthy_reason(required_pod_count))
            .or(no_leader)
        {
            Some(reason) => OperationProgress::Wait(reason),
            None => OperationProgress::Execute(
                ReconcileResult {
                    is_disruptive: true,
                    ..in_progress()
                }
                .with_state_change(ReplicaGroupState::begin_operation),
            ),
        };
    }
    let pending = if uses_job {
        back_up_to_pvc(group, request, &own_objects, &source)
    } else {
        create_snapshots(
            group,
            request,
            &own_objects,
            group.list_desired_pvcs().collect(),
        )
    };
    match pending {
        Err(message) => return OperationProgress::from_error(message),
        Ok(Some(mutations)) => {
            return OperationProgress::Execute(ReconcileResult {
                mutations,
                ..in_progress()
            });
        }
        Ok(None) => {}
    }
    let annotations = json!({labels::BACKUP_FINISHED: truncate_timestamp_to_second(group.now)});
    let patch = json!({"metadata": {"annotations": annotations}});
    let mutations: Vec<_> = own_objects
        .iter()
        .filter(|backup| !is_backup_complete(backup))
        .map(|backup| Mutation::patch_object(backup.get_resource(), *backup, patch.clone()))
        .collect();
    match own_objects.as_slice() {
        _ if !mutations.is_empty() => OperationProgress::Execute(ReconcileResult {
            mutations,
            ..in_progress()
        }),
        [pvc] if uses_job => {
            OperationProgress::Complete(Ok(format!("backup {name} is in PVC {}", pvc.name())))
        }
        _ => OperationProgress::Complete(Ok(format!(
            "backup {name} is in {} VolumeSnapshots",
            own_objects.len()
        ))),
    }
}

pub(crate) fn describe_running_action(group: &ObservedReplicaGroup) -> Option<String> {
    group
        .state
        .action_job
        .as_ref()
        .filter(|action_job| action_job.failure.is_none())
        .map(|action_job| format!("waiting for Job {}", action_job.job_name))
}

/// `Some` with the next mutations, which can be empty, while in progress; `None` when complete.
pub(crate) type PendingMutations = Result<Option<Vec<Mutation>>, String>;

/// Creates the Job `name` with `build_job` unless it exists, and waits for its outcome.
pub(crate) fn ensure_job(
    group: &ObservedReplicaGroup,
    name: &str,
    build_job: impl FnOnce() -> Result<Value, String>,
) -> PendingMutations {
    match group.find_job(name).map(ObservedJob::get_outcome) {
        Some(Some(JobOutcome::Succeeded(_))) => Ok(None),
        // The Job and the operation have the same deadline, so either can be observed to expire first.
        Some(Some(JobOutcome::Failed(reason))) if reason == "DeadlineExceeded" => {
            Err(format!("timed out: Job {name} did not complete"))
        }
        Some(Some(JobOutcome::Failed(reason))) => Err(format!("Job {name} failed ({reason})")),
        Some(None) => Ok(Some(Vec::new())),
        None => Ok(Some(vec![Mutation::create_object(api::JOB, build_job()?)])),
    }
}

pub(crate) fn ensure_backup_job(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    action: ActionKind,
    pvc: &str,
    offline_ordinal: Option<i32>,
) -> PendingMutations {
    ensure_job(
        group,
        &job::format_operation_job_name(group, request, action, offline_ordinal.unwrap_or(0)),
        || {
            job::build_backup_job(group, request, action, pvc, offline_ordinal).ok_or_else(|| {
                format!(
                    "the definition has no {} command",
                    job::format_job_type(action)
                )
            })
        },
    )
}

fn back_up_to_pvc(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    own_objects: &[&ObservedBackup],
    source: &BackupSource,
) -> PendingMutations {
    if let Some(pvc) = own_objects.first() {
        return if is_backup_complete(pvc) {
            Ok(None)
        } else {
            ensure_backup_job(group, request, ActionKind::Backup, pvc.name(), None)
        };
    }
    let name = format!("backup.{}.{}", request.spec.backup, source.component);
    let data_volume = group
        .spec
        .volumes
        .iter()
        .find(|volume| volume.is_data)
        .or(group.spec.volumes.first());
    let pvc = data_volume
        .and_then(|data_volume| build_pvc(&group.stateful_set_json, &data_volume.name, &name, None))
        .ok_or_else(|| format!("StatefulSet {} has no data volume", group.name()))?;
    Ok(Some(vec![Mutation::create_object(
        api::PVC,
        add_backup_metadata(pvc, request, source),
    )]))
}

/// Creates one snapshot at a time and the leader's last, so that no follower's data is newer.
pub(crate) fn create_snapshots(
    group: &ObservedReplicaGroup,
    request: &OperationRequest,
    own_objects: &[&ObservedBackup],
    mut pvcs: Vec<(&str, i32)>,
) -> PendingMutations {
    pvcs.sort_by_key(|(_, ordinal)| group.state.leader == Some(group.format_pod_name(*ordinal)));
    for pvc in pvcs
        .into_iter()
        .map(|(volume, ordinal)| group.format_pvc_name(volume, ordinal))
    {
        let name = format!("backup.{}.{pvc}", request.spec.backup);
        let Some(snapshot) = own_objects.iter().find(|snapshot| snapshot.name() == name) else {
            let KnownResource {
                api_version, kind, ..
            } = VOLUME_SNAPSHOT;
            let spec = json!({"source": {"persistentVolumeClaimName": pvc}});
            let snapshot = json!({
                "apiVersion": api_version,
                "kind": kind,
                "metadata": {"name": name},
                "spec": spec,
            });
            let snapshot = add_backup_metadata(
                snapshot,
                request,
                &BackupSource {
                    pvc,
                    ..BackupSource::new(group)
                },
            );
            return Ok(Some(vec![Mutation::create_object(
                VOLUME_SNAPSHOT,
                snapshot,
            )]));
        };
        match (snapshot.is_snapshot_ready(), snapshot.get_snapshot_error()) {
            (true, _) => {}
            (false, Some(error)) => return Err(format!("VolumeSnapshot {name} failed: {error}")),
            (false, None) => return Ok(Some(Vec::new())),
        }
    }
    Ok(None)
}
