//! Maintains the voters of Synchronous mode, and proves that they have every acknowledged commit.

use std::collections::BTreeMap;
use std::time::Duration;

use super::decision::{Planner, TimerKey};
use super::observation::{MemberObservations, PodReport};
use super::record::{format_slot_name, list_active_voters};
use crate::api::replication::{ReplicationMode, Topology};

/// How long a voter may fail before it is retired, so that a failover no longer needs it.
const VOTER_FAILURE_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns why the hub cannot read a copy of every acknowledged commit, if it cannot.
pub(super) fn find_proof_gap(topology: &Topology, members: &MemberObservations) -> Option<String> {
    let Some(quorum) = &topology.quorum else {
        return Some("commits do not wait for another cluster".into());
    };
    if !quorum.is_proven {
        return Some("no standby is known to have every acknowledged commit".into());
    }
    quorum.voters.iter().find_map(|(name, digest)| {
        let cause = match members
            .get(name)
            .map(|member| member.compute_volume_digest())
        {
            None => "is unreachable",
            Some(None) => "has a pod that does not respond",
            Some(Some(observed)) if observed != *digest => "has lost or replaced a volume",
            Some(Some(_)) => return None,
        };
        Some(format!(
            "{name} {cause}, and may have had the only copy of a commit"
        ))
    })
}

/// Returns why the hub would not fail over by itself, if it would not.
pub(super) fn find_failover_blocker(
    topology: &Topology,
    members: &MemberObservations,
) -> Option<String> {
    let voter_count = topology
        .quorum
        .as_ref()
        .map_or(0, |quorum| quorum.voters.len());
    find_proof_gap(topology, members).or_else(|| {
        (voter_count < 2).then(|| "a new primary would have no standby to commit with".into())
    })
}

impl Planner<'_> {
    pub(super) fn update_quorum(&mut self) {
        if self.input.spec.mode == ReplicationMode::Asynchronous {
            self.decision.topology.quorum = None;
            return;
        }
        // During an outage, a change could only discard the proof that a failover needs.
        let Some(primary) = self.get_writable_report() else {
            return;
        };
        let previous = self.decision.topology.quorum.clone();
        self.update_voters(primary);
        if self.decision.topology.quorum == previous {
            self.advance_barrier(primary);
        }
    }

    fn update_voters(&mut self, primary: &PodReport) {
        let healthy: BTreeMap<&String, String> = (self.list_standbys().into_iter())
            .filter(|(name, _)| {
                self.input.placement.contains(*name)
                    && primary.lag_by_slot.contains_key(&format_slot_name(name))
            })
            .filter_map(|(name, member)| Some((name, member.compute_volume_digest()?)))
            .collect();
        // Commits start to wait only when a standby can acknowledge them, and never stop.
        if healthy.is_empty() {
            return;
        }
        let mut quorum = self.decision.topology.quorum.take().unwrap_or_default();
        for (name, digest) in &healthy {
            quorum.retiring.remove(*name);
            let previous = quorum.voters.insert((*name).clone(), digest.clone());
            if previous.is_some_and(|previous| previous != *digest) {
                quorum.is_proven = false;
                quorum.barrier = None;
            }
        }
        for name in quorum
            .voters
            .keys()
            .filter(|name| !healthy.contains_key(name))
        {
            let has_failed =
                self.read_timer(TimerKey::VoterFailure(name.clone())) >= VOTER_FAILURE_TIMEOUT;
            if (has_failed || !self.input.placement.contains(name))
                && quorum.retiring.insert(name.clone())
            {
                quorum.barrier = None;
            }
        }
        self.decision.topology.quorum = Some(quorum);
    }

    /// Each commit after the barrier waits for an active voter, and one of them has all before it.
    fn advance_barrier(&mut self, primary: &PodReport) {
        let topology = &self.decision.topology;
        let (Some(mut quorum), Some(voters)) =
            (topology.quorum.clone(), list_active_voters(topology))
        else {
            return;
        };
        if quorum.is_proven && quorum.retiring.is_empty() {
            quorum.barrier = None;
        } else if let Some(barrier) = quorum.barrier {
            let has_passed_barrier = |name: &&String| {
                self.input.members.get(*name).is_some_and(|member| {
                    member.compute_volume_digest().as_ref() == quorum.voters.get(*name)
                        && member.get_position() >= Some(barrier)
                })
            };
            if voters.iter().any(has_passed_barrier) {
                quorum.voters.retain(|name, _| voters.contains(&name));
                quorum.retiring.clear();
                quorum.is_proven = true;
                quorum.barrier = None;
            }
        } else {
            let is_voter =
                |slot: &String| voters.iter().any(|name| format_slot_name(name) == *slot);
            let is_enforced = primary.revision == topology.revision
                && !primary.synchronous_slots.is_empty()
                && primary.synchronous_slots.iter().all(is_voter);
            quorum.barrier = is_enforced.then_some(primary.position);
        }
        self.decision.topology.quorum = Some(quorum);
    }
}
