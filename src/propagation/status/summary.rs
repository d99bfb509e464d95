//! Summarizes per-cluster statuses as a binding status that stays small in a large fleet.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::ClusterSyncStatus;
use crate::api::binding::{BindingStatus, ClusterStatusGroup, ResourceBinding, SyncState};
use crate::api::condition::{
    self, Condition, ConditionStatus, FULLY_APPLIED, HEALTHY, SCHEDULED, ScheduledReason,
};
use crate::api::health::ResourceHealth;
use crate::api::object::format_truncated_list;
use crate::propagation::sync::NEWER_WRITE_MESSAGE;

/// Above this many groups, further clusters are grouped by state and health only.
const MAX_DISTINCT_MESSAGES: usize = 12;
const MAX_CLUSTER_NAMES: usize = 5;

/// Groups `cluster_statuses`, which must be sorted by cluster, and computes the conditions.
pub(crate) fn summarize_cluster_statuses(
    binding: &ResourceBinding,
    scheduled: &Condition,
    cluster_statuses: &[(&str, ClusterSyncStatus)],
    now: Timestamp,
) -> BindingStatus {
    let mut groups: BTreeMap<ClusterSyncStatus, Vec<String>> = BTreeMap::new();
    let mut counts: BTreeMap<SyncState, usize> = BTreeMap::new();
    for (cluster, sync_status) in cluster_statuses {
        let mut sync_status = sync_status.clone();
        if groups.len() >= MAX_DISTINCT_MESSAGES
            && !groups.contains_key(&sync_status)
            && !sync_status.message.is_empty()
        {
            sync_status.message =
                "distinct messages exceed the status limit and are omitted".into();
        }
        *counts.entry(sync_status.state).or_default() += 1;
        groups
            .entry(sync_status)
            .or_default()
            .push((*cluster).to_owned());
    }

    let target_clusters = binding.spec.list_target_clusters();
    let is_scheduled = !target_clusters.is_empty() || !binding.spec.omitted_on.is_empty();
    let compute_condition = |condition_type, is_satisfied: &dyn Fn(&ClusterSyncStatus) -> bool| {
        let target_statuses = cluster_statuses
            .iter()
            .filter(|(cluster, _)| target_clusters.binary_search(cluster).is_ok());
        let unsatisfied: Vec<_> = target_statuses
            .filter(|(_, sync_status)| !is_satisfied(sync_status))
            .collect();
        match unsatisfied
            .iter()
            .rev()
            .map(|(_, sync_status)| sync_status)
            .max_by_key(|sync_status| sync_status.state)
        {
            None if is_scheduled => {
                Condition::new(condition_type, ConditionStatus::True, condition_type, "")
            }
            None => Condition::new(
                condition_type,
                ConditionStatus::False,
                "NotPlaced",
                "the template is not scheduled to any cluster",
            ),
            Some(worst_status) => {
                let names = format_truncated_list(
                    unsatisfied.iter().map(|(cluster, _)| cluster),
                    MAX_CLUSTER_NAMES,
                );
                let reason = if worst_status.state.is_applied() {
                    worst_status.health.to_string()
                } else {
                    worst_status.state.to_string()
                };
                let cause = match (worst_status.message.as_str(), worst_status.health) {
                    ("", ResourceHealth::Unhealthy) if worst_status.state.is_applied() => {
                        "not healthy"
                    }
                    ("", ResourceHealth::Unknown) if worst_status.state.is_applied() => {
                        "health is unknown"
                    }
                    ("", _) if !worst_status.state.is_applied() => "not applied yet",
                    (message, _) => message,
                };
                Condition::new(
                    condition_type,
                    ConditionStatus::False,
                    &reason,
                    format!("{names}: {cause}").trim_end_matches(": "),
                )
            }
        }
    };
    let mut conditions = vec![
        scheduled.clone(),
        compute_condition(FULLY_APPLIED, &|sync_status| sync_status.state.is_applied()),
        compute_condition(HEALTHY, &|sync_status| {
            sync_status.state.is_applied() && sync_status.health == ResourceHealth::Healthy
        }),
    ];
    condition::set_transition_times(&mut conditions, &binding.status.conditions, now);
    let build_group = |(
        ClusterSyncStatus {
            state,
            health,
            message,
        },
        names,
    ): (_, Vec<_>)| ClusterStatusGroup {
        names: names.into(),
        state,
        health,
        message,
    };
    BindingStatus {
        observed_generation: binding.metadata.generation,
        summary: counts
            .iter()
            .map(|(state, count)| format!("{count} {state}"))
            .collect::<Vec<_>>()
            .join(", "),
        conditions,
        clusters: groups.into_iter().map(build_group).collect(),
        ..BindingStatus::default()
    }
}

/// A Kubernetes Event of type Warning.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct WarningEvent {
    /// The Event's `reason`.
    pub(crate) reason: String,
    /// The Event's `message`.
    pub(crate) message: String,
}

/// The events for the errors that are new in `current` compared with `previous`.
pub(crate) fn compute_warning_events(
    previous: &BindingStatus,
    current: &BindingStatus,
) -> Vec<WarningEvent> {
    let is_known = |group: &&ClusterStatusGroup| {
        previous.clusters.iter().any(|previous_group| {
            (previous_group.state, &previous_group.message) == (group.state, &group.message)
        })
    };
    let has_newer_write = |group: &ClusterStatusGroup| group.message.ends_with(NEWER_WRITE_MESSAGE);
    let error_events = current
        .clusters
        .iter()
        .filter(|group| (group.state.is_error() || has_newer_write(group)) && !is_known(group));
    let error_events = error_events.map(|group| WarningEvent {
        reason: if has_newer_write(group) {
            "NewerOnMember".into()
        } else {
            group.state.to_string()
        },
        message: format!(
            "on {}: {}",
            format_truncated_list(group.names.iter(), MAX_CLUSTER_NAMES),
            group.message
        ),
    });
    let scheduled = |status| {
        condition::find_condition(status, SCHEDULED).filter(|scheduled| !scheduled.is_true())
    };
    let schedule_failure = scheduled(&current.conditions).filter(|current_condition| {
        let is_error = matches!(
            current_condition.parse_reason(),
            Some(
                ScheduledReason::NoClusterFit
                    | ScheduledReason::Unschedulable
                    | ScheduledReason::InvalidPolicy
                    | ScheduledReason::InvalidTemplate
                    | ScheduledReason::InterpreterFailed
            )
        );
        is_error
            && scheduled(&previous.conditions).is_none_or(|previous_condition| {
                previous_condition.reason != current_condition.reason
            })
    });
    let schedule_failure = schedule_failure.map(|current_condition| WarningEvent {
        reason: current_condition.reason.clone(),
        message: current_condition.message.clone(),
    });
    let drift = current
        .last_drift
        .as_ref()
        .filter(|_| current.last_drift != previous.last_drift);
    let drift = drift.map(|drift| WarningEvent {
        reason: "DriftRepaired".into(),
        message: format!("on {}: {}", drift.cluster, drift.message),
    });
    error_events.chain(schedule_failure).chain(drift).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::binding::TargetCluster;
    use crate::api::condition::MAX_MESSAGE_BYTES;

    #[test]
    fn status_and_events_are_bounded_when_each_member_has_its_own_error() {
        let names: Vec<_> = (0..5000).map(|index| format!("{index:0>48}")).collect();
        let build_status = |name: &String| ClusterSyncStatus {
            state: SyncState::Failed,
            health: ResourceHealth::Unknown,
            message: format!("{name:x>MAX_MESSAGE_BYTES$}"),
        };
        let cluster_statuses: Vec<_> = (names.iter())
            .map(|name| (name.as_str(), build_status(name)))
            .collect();
        let mut binding = ResourceBinding::default();
        binding.spec.clusters = (names.iter().cloned())
            .map(|name| TargetCluster {
                name,
                replicas: None,
            })
            .collect();
        let status = summarize_cluster_statuses(
            &binding,
            &Condition::default(),
            &cluster_statuses,
            Timestamp::UNIX_EPOCH,
        );
        assert!(serde_json::to_string(&status).unwrap().len() < 300_000);
        assert!(
            names
                .iter()
                .all(|name| status.get_by_cluster(name).is_some())
        );
        let events = compute_warning_events(&binding.status, &status);
        assert_eq!(events.len(), MAX_DISTINCT_MESSAGES + 1);
    }
}
