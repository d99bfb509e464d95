//! Starts a group on existing volumes, such as those of a halted database.
//!
//! The pods remain stopped while one Job per pod inspects the volumes. If any contains data, the last
//! leader is stored before the pods start, so that their start scripts do not initialize a new group.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::backup::ReplicaGroupContext;
use super::group::{DatabaseInstance, ObservedReplicaGroup, parse_ordinal};
use super::job::VolumeJob;
use super::objects::{JobOutcome, ObservedJob, ObservedObject, ObservedPod, ObservedPvc};
use super::result::{Mutation, ReconcileResult};
use super::state::{StopReason, VolumeInspection};
use crate::api;
use crate::api::object::compute_digest;
use crate::database::render::WorkloadType;

/// The inspection result for a pod whose volumes contain data.
#[derive(Debug, Default, PartialEq)]
struct VolumeInspectionResult {
    /// PostgreSQL's timeline or Sentinel's epoch. `None` for an unknown directory layout.
    term: Option<u64>,
    /// The leader in `term`.
    leader: Option<String>,
}

/// Returns `None` if `text` is malformed, and `Some(None)` if the volumes are empty.
fn parse_volume_report(text: &str) -> Option<Option<VolumeInspectionResult>> {
    let mut fields = text.split_whitespace();
    match fields.next()? {
        "empty" => Some(None),
        "data" => {
            let term = fields.next().and_then(|term| term.parse().ok());
            Some(Some(VolumeInspectionResult {
                term,
                leader: fields.next().map(str::to_owned),
            }))
        }
        _ => None,
    }
}

/// Whether a StatefulSet must be created with zero replicas, given the `pods` and `pvcs` that its
/// selector matches. False if there are orphaned pods, which zero replicas would delete.
pub(crate) fn needs_inspection(pods: &[ObservedPod], pvcs: &[ObservedPvc]) -> bool {
    let is_orphan =
        |pod: &ObservedPod| !pod.is_deleting() && pod.metadata.owner_references.is_empty();
    pvcs.iter().any(ObservedPvc::may_contain_data) && !pods.iter().any(is_orphan)
}

/// Returns the PVCs to inspect by ordinal, each with its template name.
fn list_data_pvcs(group: &ObservedReplicaGroup) -> BTreeMap<i32, Vec<(&str, &ObservedPvc)>> {
    let volumes = &group.spec.volumes;
    let is_data = |name: &str| {
        volumes.iter().all(|volume| !volume.is_data)
            || volumes
                .iter()
                .any(|volume| volume.is_data && volume.name == name)
    };
    let mut pvcs = BTreeMap::<_, Vec<_>>::new();
    for (volume, ordinal, pvc) in group.list_instance_pvcs() {
        if is_data(volume) && pvc.may_contain_data() {
            pvcs.entry(ordinal).or_default().push((volume, pvc));
        }
    }
    pvcs
}

/// Depends on the PVCs and the pod template, so that a corrected image replaces a Job that cannot start.
fn get_inspection_id(group: &ObservedReplicaGroup) -> String {
    let uids: String = list_data_pvcs(group)
        .into_values()
        .flatten()
        .map(|(_, pvc)| pvc.metadata.uid.as_str())
        .collect();
    // The revision is formatted as JSON. Another format would rename the running Jobs.
    let revision = serde_json::json!(group.stateful_set.status.update_revision);
    compute_digest(format!("{revision}/{uids}"))
}

/// Returns the ID of the inspection in progress, whose Jobs must not be deleted.
pub(crate) fn get_active_inspection_id(group: &ObservedReplicaGroup) -> Option<String> {
    (group.state.stop_reason == Some(StopReason::Inspecting)).then(|| get_inspection_id(group))
}

/// Stops a leaderless group whose only desired pod may be empty while another PVC contains data.
/// With one replica, start scripts initialize an empty volume regardless of `KB_LEADER`.
pub(crate) fn stop_single_instance_for_inspection(
    group: &ObservedReplicaGroup,
) -> Option<ReconcileResult> {
    let state = &group.state;
    let is_inspected = state
        .inspection
        .as_ref()
        .is_some_and(|inspection| inspection.replicas == 1);
    let is_busy = state.stop_reason.is_some()
        || state.action_job.is_some()
        || state.get_active_operation().is_some();
    if group.spec.replicas != 1 || state.leader.is_none() || is_inspected || is_busy {
        return None;
    }
    let pvcs = list_data_pvcs(group);
    let has_role = |instance: &DatabaseInstance| {
        instance.is_leader() || (instance.ordinal == 0 && instance.role.is_some())
    };
    let is_serving = group
        .instances
        .iter()
        .any(|instance| !instance.is_terminating && has_role(instance));
    let may_be_empty =
        state.member_count > 1 || group.get_replicas() == 0 || !pvcs.contains_key(&0);
    (!is_serving && may_be_empty && pvcs.keys().any(|ordinal| *ordinal > 0)).then(|| {
        let result = ReconcileResult {
            replicas: Some(0),
            ..ReconcileResult::new_in_progress(group, "stopping the pods to inspect their volumes")
        };
        result.with_state_change(|state| state.stop_reason = Some(StopReason::Inspecting))
    })
}

/// Reconciles a group that is stopped for inspection.
pub(crate) fn inspect_volumes(
    group: &ObservedReplicaGroup,
    context: &ReplicaGroupContext,
) -> ReconcileResult {
    if let Some(result) = ReconcileResult::stop_pods(group) {
        return result;
    }
    if group.spec.replicas == 0 {
        return ReconcileResult::new_idle(group);
    }
    let id = get_inspection_id(group);
    let mut reports = BTreeMap::new();
    let mut mutations = Vec::new();
    let mut activity = None;
    for (ordinal, pvcs) in list_data_pvcs(group) {
        if pvcs.iter().any(|(_, pvc)| pvc.is_block_device()) {
            reports.insert(ordinal, VolumeInspectionResult::default());
            continue;
        }
        let name = VolumeJob::Inspect.get_name(group, &id, ordinal);
        let subject = format!("PVC {}", pvcs[0].1.name());
        let block_group = |cause: &str| {
            ReconcileResult::new_blocked(
                group,
                format!("cannot inspect {subject}: Job {name} {cause}; delete the Job to retry"),
            )
        };
        match group.find_job(&name).map(ObservedJob::get_outcome) {
            Some(Some(JobOutcome::Failed(reason))) => {
                return block_group(&format!("failed ({reason})"));
            }
            Some(Some(JobOutcome::Succeeded(_))) => match context
                .get_termination_message(&name)
                .and_then(parse_volume_report)
            {
                Some(report) => reports.extend(report.map(|report| (ordinal, report))),
                None => return block_group("wrote no report"),
            },
            Some(None) => {
                _ = activity.get_or_insert(format!("waiting for Job {name} to inspect {subject}"))
            }
            None => {
                let volumes: Vec<_> = pvcs.iter().map(|(volume, _)| *volume).collect();
                mutations.push(Mutation::create_object(
                    api::JOB,
                    VolumeJob::Inspect.build_job(group, &id, ordinal, &volumes),
                ));
                activity.get_or_insert(format!("inspecting {subject}"));
            }
        }
    }
    match activity {
        Some(activity) => ReconcileResult {
            mutations,
            ..ReconcileResult::new_in_progress(group, activity)
        },
        None => start_group(group, &reports),
    }
}

/// `reports` has an entry for each ordinal whose volumes contain data. Scaling starts the pods after
/// `KB_LEADER` has been written.
fn start_group(
    group: &ObservedReplicaGroup,
    reports: &BTreeMap<i32, VolumeInspectionResult>,
) -> ReconcileResult {
    let replicas = group.spec.replicas;
    let mut result = ReconcileResult::new_in_progress(group, "starting the pods")
        .with_state_change(|state| state.stop_reason = None);
    let mut inspection = VolumeInspection {
        replicas,
        empty_pods: Vec::new(),
    };
    let Some(first_with_data) = reports.keys().next().copied() else {
        result.state.member_count = replicas;
        return result.with_state_change(|state| state.inspection = Some(inspection));
    };
    let member_count = if group.state.member_count == 0 {
        replicas
    } else {
        group.state.member_count
    };
    let member_count = member_count.max(first_with_data + 1);
    // PVCs retained after a scale-in can predate a restore, so their terms are ignored.
    let term = reports
        .range(..member_count)
        .filter_map(|(_, report)| report.term)
        .max();
    let current_reports = reports
        .iter()
        .filter(|(_, report)| report.term >= term && report.leader.is_some());
    let leader = current_reports
        .min_by_key(|(ordinal, report)| (**ordinal >= member_count, Reverse(report.term)));
    let leader =
        leader.and_then(|(_, report)| parse_ordinal(group.name(), report.leader.as_ref()?));
    let leader_with_data = leader.filter(|leader| reports.contains_key(leader));
    let member_count = member_count.max(leader_with_data.map_or(0, |leader| leader + 1));

    let empty_ordinals = (0..member_count).filter(|ordinal| !reports.contains_key(ordinal));
    let empty_pods: Vec<_> = empty_ordinals
        .map(|ordinal| group.format_pod_name(ordinal))
        .collect();
    if let Some(empty_pod) = empty_pods.first().filter(|_| replicas == 1) {
        let message = format!(
            "the volume of {empty_pod} is empty and that of {} contains data, so replicas: 1 \
             would start an empty database; increase replicas, or delete the PVCs that contain \
             data",
            group.format_pod_name(first_with_data)
        );
        return ReconcileResult::new_blocked(group, message);
    }
    // With an unknown layout and data in every pod, the engine elects the leader.
    if term.is_some() || !empty_pods.is_empty() {
        result.state.leader = Some(group.format_pod_name(leader.unwrap_or(first_with_data)));
    }
    let can_elect_leader = match group.spec.workload_type {
        WorkloadType::Consensus => reports.range(..member_count).count() > empty_pods.len(),
        _ => term.is_none() || leader_with_data.is_some(),
    };
    if !can_elect_leader {
        inspection.empty_pods = empty_pods;
    }
    result.state.member_count = member_count;
    result.state.has_been_ready = true;
    result.with_state_change(|state| state.inspection = Some(inspection))
}

/// Reports why an inspected group has no leader, and clears the inspection once it has one.
pub(crate) fn wait_for_leader(group: &ObservedReplicaGroup) -> Option<ReconcileResult> {
    let inspection = group.state.inspection.as_ref()?;
    if group.find_healthy_leader().is_some() {
        return Some(
            ReconcileResult::new_idle(group).with_state_change(|state| state.inspection = None),
        );
    }
    let remedy = match group.spec.workload_type {
        WorkloadType::Consensus => "the pods with data are not a majority; restore a backup",
        _ => "none of the pods with data was the leader; promote one of them",
    };
    let empty_pods = inspection.empty_pods.join(", ");
    (!empty_pods.is_empty() && group.spec.replicas > 0).then(|| {
        ReconcileResult::new_blocked(
            group,
            format!("no leader: the data of {empty_pods} is lost, and {remedy}"),
        )
    })
}
