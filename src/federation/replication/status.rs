//! The status of a ReplicationPolicy.

use super::decision::{Decision, DecisionInput};
use super::observation::{MemberObservations, PodReport};
use super::quorum::find_failover_blocker;
use super::record::{format_slot_name, list_active_voters};
use crate::api::condition::Condition;
use crate::api::replication::{
    ClusterReplicationStatus, ClusterRole, ClusterState, FAILOVER_READY, READY, ReplicationMode,
    ReplicationStatus, Topology,
};

/// Builds the status that stores `decision`, without a generation and transition times.
pub(crate) fn build_status(input: &DecisionInput<'_>, decision: &Decision) -> ReplicationStatus {
    let topology = &decision.topology;
    let standbys = (input.placement.iter()).filter(|name| **name != topology.primary);
    let clusters: Vec<_> = ([&topology.primary].into_iter().chain(standbys))
        .map(|name| build_cluster_status(topology, name, input.members))
        .collect();
    let failure = clusters.iter().find(|cluster| !cluster.message.is_empty());
    let (reason, message) = match (&topology.transition, &decision.blocker, failure) {
        (Some(transition), blocker, _) => (transition.type_.to_string(), blocker.clone()),
        (None, Some(blocker), _) => ("Waiting".into(), Some(blocker.clone())),
        (None, None, Some(cluster)) => (
            cluster.state.to_string(),
            Some(format!("{}: {}", cluster.name, cluster.message)),
        ),
        (None, None, None) => (READY.into(), None),
    };
    let message = message.unwrap_or_default();
    let mut conditions = vec![Condition::new(READY, reason == READY, &reason, &message)];
    if input.spec.mode == ReplicationMode::Synchronous {
        conditions.push(match find_failover_blocker(topology, input.members) {
            Some(cause) => Condition::new(FAILOVER_READY, false, "NoQuorum", &cause),
            None => Condition::new(FAILOVER_READY, true, "Quorum", ""),
        });
    }
    ReplicationStatus {
        conditions,
        clusters,
        promotion: decision.promotion.clone(),
        topology: Some(topology.clone()),
        ..ReplicationStatus::default()
    }
}

fn build_cluster_status(
    topology: &Topology,
    name: &String,
    members: &MemberObservations,
) -> ClusterReplicationStatus {
    let is_primary = *name == topology.primary;
    let (state, message) = describe_cluster(topology, name, members);
    let member = members
        .get(name)
        .filter(|_| state != ClusterState::Conflict);
    let report = member.and_then(|member| member.get_leader_report());
    let primary = (members.get(&topology.primary)).and_then(|member| member.get_writable_report());
    let lag_bytes = primary.filter(|_| !is_primary).and_then(|primary| {
        let reported = primary.lag_by_slot.get(&format_slot_name(name)).copied();
        reported.or_else(|| Some(primary.position.lsn.saturating_sub(report?.position.lsn)))
    });
    ClusterReplicationStatus {
        name: name.clone(),
        role: match is_primary {
            true => ClusterRole::Primary,
            false => ClusterRole::Standby,
        },
        state,
        timeline: report.map(|report| report.position.timeline),
        lag_bytes,
        synchronous: list_active_voters(topology).is_some_and(|voters| voters.contains(&name)),
        message: message.into(),
    }
}

fn are_commits_blocked(topology: &Topology, primary: &PodReport) -> bool {
    let is_streaming = |name: &&String| primary.lag_by_slot.contains_key(&format_slot_name(name));
    list_active_voters(topology).is_some_and(|voters| !voters.iter().any(is_streaming))
}

fn describe_cluster(
    topology: &Topology,
    name: &str,
    members: &MemberObservations,
) -> (ClusterState, &'static str) {
    let fence = topology.fences.get(name);
    let Some(member) = members.get(name) else {
        let message = match fence {
            Some(_) => "the hub cannot read the member, and fences it when it returns",
            None => "the hub cannot read the member",
        };
        return (ClusterState::Unreachable, message);
    };
    if name == topology.primary {
        let has_lost_data = !topology.system_id.is_empty()
            && member.get_record().is_none()
            && member.get_system_id() != topology.system_id;
        return match member.get_writable_report() {
            Some(_) if member.endpoint.is_none() => (
                ClusterState::Writable,
                "its peer Service has no address yet",
            ),
            Some(report) if are_commits_blocked(topology, report) => (
                ClusterState::Writable,
                "commits wait until a synchronous standby streams, or spec.mode is Asynchronous",
            ),
            Some(_) => (ClusterState::Writable, ""),
            None if has_lost_data => (
                ClusterState::Conflict,
                "the member no longer has the database's data; fail over to a standby",
            ),
            None => (ClusterState::Pending, "no pod is writable"),
        };
    }
    match fence {
        Some(fence) if fence.position.is_none() => {
            (ClusterState::Pending, "its data is being replaced")
        }
        _ if member.has_independent_data(topology) => (
            ClusterState::Conflict,
            "it has independent data; to delete it, list the member in spec.replaceData",
        ),
        Some(_) => (
            ClusterState::Fenced,
            "its pods set aside their diverged WAL, and then rejoin",
        ),
        None if member.is_streaming() => (ClusterState::Streaming, ""),
        None if member.get_leader_report().is_some() => {
            (ClusterState::Disconnected, "it receives no WAL")
        }
        None => (ClusterState::Pending, "it has no running leader"),
    }
}
