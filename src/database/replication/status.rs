//! Computes a group's status, and aggregates statuses over components and members.

use std::collections::BTreeMap;

use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::group::{DatabaseInstance, ObservedReplicaGroup, RoleProbeError};
use super::objects::{ObservedObject, ObservedPvc, ObservedStatefulSet, decode_observed_object};
use super::result::{GroupActivity, ReconcileResult};
use super::state::{ComponentPhase, InstanceStatus, ReplicaGroupStatus, StoredAnnotations};
use super::{availability, maintenance};
use crate::api::DecodeError;
use crate::api::health::{AggregatedStatusItem, ObservedStatus, ResourceHealth};
use crate::api::object::{ObjectExt, compute_digest, truncate_text};
use crate::api::operation::OperationType;
use crate::database::render::cross_cluster::PEER_ROLE_LABEL;
use crate::database::render::labels::ROLE;
use crate::database::render::labels::{COMPONENT, GROUP};

const MAX_MESSAGE_LENGTH: usize = 400;
/// The limit on `status.members` of a database. Members that are not Running take priority.
const MAX_MEMBER_STATUSES: usize = 100;
/// How long a pod can be unschedulable before that is reported as a failure.
const UNSCHEDULABLE_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);
/// How long a container can be waiting with an error before that is reported as a failure.
const CONTAINER_START_TIMEOUT: SignedDuration = SignedDuration::from_secs(10);

/// The status of a database on one member.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct DatabaseMemberStatus {
    /// The member's name.
    pub(crate) cluster: String,
    /// The aggregate of the components' phases.
    pub(crate) phase: ComponentPhase,
    /// Empty while the member's status is not available.
    pub(crate) components: Vec<ReplicaGroupStatus>,
}

/// A stored status is stale if its `observed_version` differs from this value.
fn compute_spec_version(stateful_set: &ObservedStatefulSet) -> String {
    format!(
        "{}/{}",
        stateful_set.metadata.generation,
        compute_digest(stateful_set.get_annotation(GROUP).unwrap_or_default())
    )
}

/// Returns the status of `group` under `result`. `rejection` describes a write that the member rejected.
pub(crate) fn compute_group_status(
    group: &ObservedReplicaGroup,
    result: &ReconcileResult,
    rejection: Option<&str>,
) -> ReplicaGroupStatus {
    let (activity, blocked_reason) = match &result.activity {
        Some(GroupActivity::InProgress(message)) => (Some(message.clone()), None),
        Some(GroupActivity::Blocked(message)) => (None, Some(message.clone())),
        None => (None, None),
    };
    let reloading_instance = group
        .instances
        .iter()
        .find(|instance| group.needs_reload(instance));
    let replication_failure = availability::find_replication_failure(group);
    let unready_reason = group
        .find_unconverged_reason()
        .or(replication_failure.clone())
        .or(reloading_instance
            .map(|instance| format!("reloading the configuration of {}", instance.name())));
    // A backup does not disrupt the database, so it does not affect readiness.
    let is_backing_up = group
        .get_active_request()
        .is_some_and(|request| request.spec.type_ == OperationType::Backup);
    let ready = unready_reason.is_none()
        && blocked_reason.is_none()
        && (activity.is_none() || is_backing_up);
    let expansion = maintenance::list_undersized_pvcs(group, ObservedPvc::get_capacity).next();
    let expansion =
        expansion.map(|(pvc, size)| format!("waiting for PVC {} to expand to {size}", pvc.name()));
    // These need manual intervention, which a phase of a degraded group would not indicate.
    let permanent_failure = blocked_reason.or(rejection.map(str::to_owned)).or_else(|| {
        group
            .instances
            .iter()
            .find_map(availability::find_data_loss)
    });
    let degraded_phase = availability::find_degraded_phase(group, result)
        .filter(|_| permanent_failure.is_none() && !ready);
    let leader = group.instances.iter().find(|instance| instance.is_leader());
    let backup_error = leader.and_then(|leader| leader.report.get_backup_error());
    let failure = permanent_failure
        .or_else(|| {
            let mut instances = group.instances.iter();
            instances.find_map(|instance| find_instance_failure(group, instance))
        })
        .or(replication_failure.filter(|_| group.state.has_been_ready && activity.is_none()))
        .or(backup_error.filter(|_| ready).map(str::to_owned));
    let is_serving = group
        .instances
        .iter()
        .any(|instance| instance.is_ready && (instance.is_leader() || !group.has_leader_role()));
    let phase = match (&failure, group.spec.replicas) {
        (None, 0) if group.instances.is_empty() => ComponentPhase::Stopped,
        (None, 0) => ComponentPhase::Stopping,
        (None, _) if ready && expansion.is_none() => ComponentPhase::Running,
        (None, _) if group.state.has_been_ready => ComponentPhase::Updating,
        (None, _) => ComponentPhase::Creating,
        (Some(_), _) if is_serving => ComponentPhase::Abnormal,
        (Some(_), _) => ComponentPhase::Failed,
    };
    let mut instances: Vec<_> = group
        .instances
        .iter()
        .filter(|instance| instance.is_ready)
        .collect();
    instances.sort_by_key(|instance| std::cmp::Reverse(instance.get_update_priority()));
    let build_instance_status = |instance: &&DatabaseInstance| {
        let role = instance.role.as_ref()?;
        let is_standby_leader = instance.pod.get_label(PEER_ROLE_LABEL) == Some("primary")
            && instance.pod.get_label(ROLE) != Some("primary");
        Some(InstanceStatus {
            name: instance.name().to_owned(),
            role: match is_standby_leader {
                true => "standby-leader".into(),
                false => role.name.clone(),
            },
            access_mode: role.access_mode,
            lag: instance.lag,
        })
    };
    let retained_pvcs = group
        .list_instance_pvcs()
        .filter(|(_, ordinal, _)| *ordinal >= group.spec.replicas.max(group.get_replicas()));
    ReplicaGroupStatus {
        observed_version: compute_spec_version(&group.stateful_set),
        name: group.spec.component.clone(),
        phase: degraded_phase.unwrap_or(phase),
        ready,
        replicas: group.spec.replicas,
        ready_replicas: instances.len().try_into().unwrap_or(i32::MAX),
        pods: instances.iter().filter_map(build_instance_status).collect(),
        lag_unit: group
            .get_lag_unit()
            .filter(|_| instances.iter().any(|instance| instance.lag.is_some()))
            .unwrap_or_default()
            .to_owned(),
        backup: leader.and_then(|leader| leader.report.backup.clone()),
        retained_pvcs: retained_pvcs
            .map(|(_, _, pvc)| pvc.name().to_owned())
            .collect(),
        message: truncate_text(
            &failure
                .or(activity)
                .or(unready_reason)
                .or(expansion)
                .unwrap_or_default(),
            MAX_MESSAGE_LENGTH,
        ),
    }
}

/// Returns a failure of `instance` that is not transient. It includes a container's reason but not
/// its message, which can contain a password.
fn find_instance_failure(
    group: &ObservedReplicaGroup,
    instance: &DatabaseInstance,
) -> Option<String> {
    let name = instance.name();
    let pod = &instance.pod;
    if let Some(condition) = pod.find_unschedulable_condition()
        && condition.is_older_than(UNSCHEDULABLE_TIMEOUT, group.now)
    {
        return Some(format!("{name} cannot be scheduled: {}", condition.message));
    }
    let is_readiness_older_than = |duration| {
        pod.find_ready_condition()
            .is_some_and(|condition| condition.is_older_than(duration, group.now))
    };
    let mut containers = pod
        .status
        .init_container_statuses
        .iter()
        .chain(&pod.status.container_statuses);
    if let Some(container) = containers.find(|container| container.state.waiting.message.is_some())
        && !instance.is_terminating
        && is_readiness_older_than(CONTAINER_START_TIMEOUT)
    {
        let reason = container
            .state
            .waiting
            .reason
            .as_deref()
            .unwrap_or_default();
        return Some(format!("container {} of {name}: {reason}", container.name));
    }
    let role_timeout =
        SignedDuration::from_secs(group.spec.probe.as_ref()?.role_timeout_seconds.into());
    let is_joining = instance.ordinal >= group.state.member_count.min(group.spec.replicas);
    let error = instance
        .probe_error
        .as_ref()
        .filter(|_| instance.is_ready && !is_joining && is_readiness_older_than(role_timeout))?;
    // Patroni removes the label during each role change, and the readiness probe reports a failure.
    if group.spec.is_labelled_by_engine() && *error != RoleProbeError::SplitBrain {
        return None;
    }
    // A failed probe does not remove the role label, and does not prove that the pod has failed.
    instance.role.is_none().then(|| format!("{name} {error}"))
}

/// Returns the health of `live`, if it is a database's StatefulSet. It is healthy only if its
/// update is complete and it has exactly one leader. A decode error is reported as phase `Failed`.
pub(crate) fn observe_replica_group(live: &Value) -> Option<ObservedStatus> {
    if !live.is_group_kind("apps", "StatefulSet") {
        return None;
    }
    decode_observed_status(live).unwrap_or_else(|error| {
        let status = ReplicaGroupStatus {
            name: live.get_label(COMPONENT).unwrap_or_default().to_owned(),
            phase: ComponentPhase::Failed,
            message: error.to_string(),
            ..ReplicaGroupStatus::default()
        };
        Some(ObservedStatus {
            health: ResourceHealth::Unhealthy,
            is_generation_observed: true,
            is_finished: false,
            status: Some(json!(status)),
            health_error: None,
        })
    })
}

fn decode_observed_status(live: &Value) -> Result<Option<ObservedStatus>, DecodeError> {
    let Some(StoredAnnotations { spec, status, .. }) = StoredAnnotations::from_stateful_set(live)?
    else {
        return Ok(None);
    };
    let stateful_set: ObservedStatefulSet = decode_observed_object(live)?;
    let mut status = status.unwrap_or_else(|| ReplicaGroupStatus {
        name: spec.component,
        phase: ComponentPhase::Creating,
        ..ReplicaGroupStatus::default()
    });
    let is_generation_observed =
        std::mem::take(&mut status.observed_version) == compute_spec_version(&stateful_set);
    // The StatefulSet controller can report a lost pod before the operator does.
    status.ready &=
        is_generation_observed && stateful_set.status.available_replicas == spec.replicas;
    status.replicas = spec.replicas;
    if !status.ready
        && matches!(
            status.phase,
            ComponentPhase::Running | ComponentPhase::Stopped
        )
    {
        status.phase = ComponentPhase::Updating;
    }
    Ok(Some(ObservedStatus {
        health: status.ready.into(),
        is_generation_observed,
        is_finished: false,
        status: Some(json!(status)),
        health_error: None,
    }))
}

fn aggregate_phases(phases: impl IntoIterator<Item = ComponentPhase>) -> ComponentPhase {
    use ComponentPhase::*;
    let phases: Vec<_> = phases.into_iter().collect();
    let are_all_in =
        |allowed: &[ComponentPhase]| phases.iter().all(|phase| allowed.contains(phase));
    match phases.first() {
        None => Unknown,
        Some(first) if are_all_in(&[*first]) => *first,
        _ if phases.contains(&NoLeader) => NoLeader,
        _ if are_all_in(&[Running, Stopped]) => Running,
        _ if are_all_in(&[Creating, Running, Updating, Stopped]) => Updating,
        _ if are_all_in(&[Creating, Running, Updating, Stopped, NoRedundancy]) => NoRedundancy,
        _ if phases.contains(&Stopping) => Stopping,
        _ if are_all_in(&[Creating, Running, Updating, Stopped, Unknown]) => Unknown,
        _ => Abnormal,
    }
}

/// Returns `phase`, `replicas`, `readyReplicas`, `components` and `members` of a database's status.
/// `items` has one entry per StatefulSet and member.
pub(crate) fn aggregate_database_status(items: &[AggregatedStatusItem]) -> Value {
    let mut members = BTreeMap::<&str, Vec<ReplicaGroupStatus>>::new();
    for item in items {
        let mut status = item
            .observed_status
            .and_then(|observed| ReplicaGroupStatus::deserialize(observed.status.as_ref()?).ok())
            .unwrap_or_default();
        if !item.is_current
            && matches!(
                status.phase,
                ComponentPhase::Running | ComponentPhase::Stopped
            )
        {
            status.phase = ComponentPhase::Updating;
            status.ready = false;
        }
        members.entry(item.cluster).or_default().push(status);
    }
    let aggregate_groups = |groups: &[&ReplicaGroupStatus]| {
        let sum_field = |get_field: fn(&ReplicaGroupStatus) -> i32| {
            groups
                .iter()
                .map(|group| i64::from(get_field(group)))
                .sum::<i64>()
        };
        let phase = aggregate_phases(groups.iter().map(|group| group.phase));
        let replicas = sum_field(|group| group.replicas);
        let ready_replicas = sum_field(|group| group.ready_replicas);
        json!({"phase": phase, "replicas": replicas, "readyReplicas": ready_replicas})
    };
    let all_groups: Vec<_> = members.values().flatten().collect();
    let mut by_name = BTreeMap::<&str, Vec<&ReplicaGroupStatus>>::new();
    for group in all_groups.iter().filter(|group| !group.name.is_empty()) {
        by_name.entry(&group.name).or_default().push(group);
    }
    let mut summary = aggregate_groups(&all_groups);
    summary["components"] = by_name
        .iter()
        .map(|(name, groups)| (*name, aggregate_groups(groups)))
        .collect();

    let member = |(cluster, mut components): (&str, Vec<ReplicaGroupStatus>)| {
        let phase = aggregate_phases(components.iter().map(|group| group.phase));
        components.retain(|group| !group.name.is_empty());
        DatabaseMemberStatus {
            cluster: cluster.to_owned(),
            phase,
            components,
        }
    };
    let mut members: Vec<_> = members.into_iter().map(member).collect();
    members.sort_by_key(|member| member.phase == ComponentPhase::Running);
    members.truncate(MAX_MEMBER_STATUSES);
    members.sort_by(|a, b| a.cluster.cmp(&b.cluster));
    summary["members"] = json!(members);
    summary
}
