//! Starts, advances and reverts switchovers and failovers.

use std::time::Duration;

use super::decision::{Planner, TimerKey};
use super::observation::MemberObservation;
use super::quorum::{find_failover_blocker, find_proof_gap};
use super::record::format_slot_name;
use crate::api::replication::{
    Fence, PromotionPhase, PromotionRequest, PromotionType, ReplicationMode, Transition,
    WalPosition,
};

/// Writes pause until the target has replayed its backlog.
const MAX_SWITCHOVER_LAG_BYTES: u64 = 16 << 20;
/// After this, a transition whose target is not promoted is reverted.
const TRANSITION_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a failover waits for standbys that it does not need. The others are fenced.
const DETACH_TIMEOUT: Duration = Duration::from_secs(10);
/// How long no standby must have streamed, while the primary's cluster is unreachable.
const UNREACHABLE_FAILOVER_DELAY: Duration = Duration::from_secs(8);
/// The same while it is reachable, which leaves time for a failover inside the cluster.
const REACHABLE_FAILOVER_DELAY: Duration = Duration::from_secs(90);
/// How long a reachable primary has to accept its standbys, once they all run again.
const RECONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// The delay before another switchover from an evicted primary, after one has failed.
const EVICTION_RETRY_DELAY: Duration = Duration::from_secs(300);

impl Planner<'_> {
    fn set_promotion(&mut self, phase: PromotionPhase, message: String) {
        let promotion = self.decision.promotion.get_or_insert_default();
        promotion.phase = phase;
        promotion.message = message;
    }

    fn start_transition(&mut self, transition: Transition, cause: &str) {
        let message = format!(
            "{} from {} to {}: {cause}",
            transition.type_.to_string().to_lowercase(),
            self.decision.topology.primary,
            transition.target.as_deref().unwrap_or("a standby"),
        );
        self.set_promotion(PromotionPhase::Running, message);
        self.decision.topology.transition = Some(Transition {
            revision: self.get_next_revision(),
            ..transition
        });
    }

    /// Returns whether there was a new request.
    pub(super) fn handle_request(&mut self) -> bool {
        let last_id = self
            .decision
            .promotion
            .as_ref()
            .map(|last| &last.request_id);
        let Some(request) = self
            .input
            .request
            .filter(|request| Some(&request.id) != last_id)
        else {
            return false;
        };
        let topology = &self.decision.topology;
        if topology.transition.is_some() && request.type_ == PromotionType::Switchover {
            return false;
        }
        let rejection = self.find_rejection(request);
        self.decision.promotion.get_or_insert_default().request_id = request.id.clone();
        if let Some(cause) = rejection {
            self.set_promotion(PromotionPhase::Failed, cause);
            return true;
        }
        let transition = Transition {
            type_: request.type_,
            target: Some(request.cluster.clone()),
            accept_data_loss: request.accept_data_loss,
            ..Transition::default()
        };
        self.start_transition(transition, "requested");
        true
    }

    fn find_rejection(&self, request: &PromotionRequest) -> Option<String> {
        let topology = &self.decision.topology;
        let (target, primary) = (&request.cluster, &topology.primary);
        if request.epoch != topology.epoch {
            return Some(format!(
                "the request is for epoch {}, and {primary} has become the primary of epoch {}",
                request.epoch, topology.epoch
            ));
        }
        if target == primary {
            return Some(format!("{target} is already the primary"));
        }
        if !self.input.placement.contains(target) {
            return Some(format!("the database is not scheduled to {target}"));
        }
        if request.type_ == PromotionType::Switchover {
            return self.find_switchover_blocker(target);
        }
        let standbys = self.list_standbys();
        if !(standbys.iter())
            .any(|(name, member)| *name == target && member.get_leader_report().is_some())
        {
            return Some(format!(
                "{target} has no running standby that the hub can reach"
            ));
        }
        if self.find_switchover_blocker(target).is_none() {
            return Some(format!(
                "{primary} is writable and {target} streams from it; use a switchover, which loses nothing"
            ));
        }
        let gap = find_proof_gap(topology, self.input.members)?;
        (!request.accept_data_loss).then(|| {
            format!(
                "{gap}, so {}; to fail over anyway, pass --accept-data-loss",
                describe_loss(primary, standbys.iter().map(|(_, member)| *member))
            )
        })
    }

    fn find_switchover_blocker(&self, target: &str) -> Option<String> {
        let primary = &self.decision.topology.primary;
        let Some(report) = self.get_writable_report() else {
            return Some(format!(
                "{primary} has no writable primary that the hub can reach"
            ));
        };
        if !self
            .get_primary()
            .is_some_and(MemberObservation::is_complete)
        {
            return Some(format!("a pod on {primary} does not respond"));
        }
        let is_streaming = (self.list_standbys().iter()).any(|(name, member)| {
            *name == target && member.is_streaming() && member.endpoint.is_some()
        });
        match report.lag_by_slot.get(&format_slot_name(target)) {
            Some(lag) if *lag > MAX_SWITCHOVER_LAG_BYTES => Some(format!(
                "{target} is {lag} bytes behind, and the limit is {MAX_SWITCHOVER_LAG_BYTES}"
            )),
            Some(_) if is_streaming => None,
            _ => Some(format!(
                "{target} is unreachable, has no peer address, or does not stream from {primary}"
            )),
        }
    }

    /// Whether a recent switchover for the current eviction has failed.
    pub(super) fn is_eviction_delayed(&mut self) -> bool {
        let key = TimerKey::Eviction(self.decision.topology.epoch);
        self.input.is_primary_evicted
            && (self.read_running_timer(key)).is_some_and(|elapsed| elapsed < EVICTION_RETRY_DELAY)
            && (self.decision.promotion.as_ref())
                .is_some_and(|promotion| promotion.phase == PromotionPhase::Failed)
    }

    /// Moves the primary out of a cluster that the placement no longer selects.
    pub(super) fn start_eviction_switchover(&mut self, is_delayed: bool) {
        if !self.input.is_primary_evicted {
            return;
        }
        let primary = self.decision.topology.primary.clone();
        let mut cause = "it has no standby".to_owned();
        for target in self.input.placement.iter().filter(|name| **name != primary) {
            match self.find_switchover_blocker(target) {
                Some(blocker) => cause = blocker,
                None if is_delayed => cause = "the last switchover failed".into(),
                None => {
                    self.restart_timer(TimerKey::Eviction(self.decision.topology.epoch));
                    let transition = Transition {
                        target: Some(target.clone()),
                        ..Transition::default()
                    };
                    return self.start_transition(transition, "the placement excludes the primary");
                }
            }
        }
        self.decision.blocker = Some(format!("the primary cannot leave {primary}: {cause}"));
    }

    /// Returns whether a failover has started. A standby that still streams proves that the primary
    /// runs, even if the hub cannot reach it.
    pub(super) fn start_automatic_failover(&mut self) -> bool {
        let topology = &self.decision.topology;
        let is_failing_over = (topology.transition.as_ref())
            .is_some_and(|transition| transition.type_ == PromotionType::Failover);
        let standbys = self.list_standbys();
        let has_connected_standby = standbys.iter().any(|(_, member)| member.is_streaming())
            || (self.get_writable_report()).is_some_and(|report| !report.lag_by_slot.is_empty());
        if self.input.spec.mode != ReplicationMode::Synchronous
            || topology.quorum.is_none()
            || is_failing_over
            || has_connected_standby
        {
            return false;
        }
        let delay = match self.get_primary() {
            Some(_) => REACHABLE_FAILOVER_DELAY,
            None => UNREACHABLE_FAILOVER_DELAY,
        };
        // A hub that reaches no standby has no evidence of an outage.
        if standbys.is_empty() {
            return false;
        }
        let epoch = topology.epoch;
        let is_due = self.read_timer(TimerKey::Outage(epoch)) >= delay;
        if let Some(cause) = find_failover_blocker(&self.decision.topology, self.input.members) {
            self.decision.blocker = is_due.then(|| format!("cannot fail over: {cause}"));
            return false;
        }
        // The outage may have been that of the standbys, or a stop of the whole database.
        let may_reconnect = self.read_timer(TimerKey::FailoverReady(epoch)) < RECONNECTION_TIMEOUT;
        if !is_due || (may_reconnect && self.get_primary().is_some()) {
            return false;
        }
        let transition = Transition {
            type_: PromotionType::Failover,
            ..Transition::default()
        };
        self.start_transition(transition, "no standby receives WAL from the primary");
        true
    }

    pub(super) fn advance_transition(&mut self) {
        let Some(mut transition) = self.decision.topology.transition.clone() else {
            return;
        };
        let elapsed = self.read_timer(TimerKey::Transition(transition.revision));
        let selection = match transition.type_ {
            _ if transition.position.is_some() => Ok(()),
            PromotionType::Switchover => self.read_demoted_primary(&mut transition),
            PromotionType::Failover => self.read_detached_standbys(&mut transition, elapsed),
        };
        let Err(cause) = selection.and_then(|()| self.promote_target(&transition)) else {
            return;
        };
        if elapsed < TRANSITION_TIMEOUT {
            self.decision.topology.transition = Some(transition);
            self.decision.blocker = Some(cause);
            return;
        }
        self.decision.topology.transition = None;
        let primary = &self.decision.topology.primary;
        let message = format!(
            "timed out after {TRANSITION_TIMEOUT:?} {cause}; {primary} remains the primary"
        );
        self.set_promotion(PromotionPhase::Failed, message);
    }

    fn read_demoted_primary(&self, transition: &mut Transition) -> Result<(), String> {
        let name = &self.decision.topology.primary;
        let primary = (self.get_primary())
            .filter(|primary| primary.is_detached_since(transition.revision))
            .ok_or_else(|| format!("waiting for every pod on {name} to become a standby"))?;
        transition.source = Some(name.clone());
        transition.position = primary.get_position();
        Ok(())
    }

    fn read_detached_standbys(
        &self,
        transition: &mut Transition,
        elapsed: Duration,
    ) -> Result<(), String> {
        let topology = &self.decision.topology;
        let is_overdue = elapsed >= DETACH_TIMEOUT;
        let gap = find_proof_gap(topology, self.input.members);
        if let Some(gap) = gap.as_ref().filter(|_| !transition.accept_data_loss) {
            return Err(format!("waiting because {gap}"));
        }
        let is_voter = |name: &String| {
            (topology.quorum.as_ref()).is_some_and(|quorum| quorum.voters.contains_key(name))
        };
        let mut candidates = Vec::new();
        for (name, member) in self.list_standbys() {
            let is_required = gap.is_none() && is_voter(name);
            if member.is_detached_since(transition.revision) {
                candidates.push((name, member));
            } else if is_required || (!is_overdue && member.get_leader_report().is_some()) {
                return Err(format!("waiting for every pod on {name} to detach"));
            } else if member.is_leader_detached_since(transition.revision) {
                candidates.push((name, member));
            }
        }
        let find_latest = |is_eligible: &dyn Fn(&String) -> bool| {
            let eligible = candidates.iter().filter(|(name, _)| is_eligible(name));
            eligible
                .max_by_key(|(_, member)| member.get_position())
                .copied()
        };
        let (target, target_member) = find_latest(&|name| match &transition.target {
            Some(target) => name == target,
            None => self.input.placement.contains(name),
        })
        .ok_or("waiting for the target to detach")?;
        let (source, source_member) = find_latest(&|_| true)
            .filter(|(_, member)| member.get_position() > target_member.get_position())
            .unwrap_or((target, target_member));
        transition.target = Some(target.clone());
        transition.source = Some(source.clone());
        transition.position = source_member.get_position();
        // From here on it records whether the failover lacks the proof.
        transition.accept_data_loss = gap.is_some();
        transition.verified = (candidates.iter())
            .filter(|(_, member)| member.is_detached_since(transition.revision))
            .map(|(name, _)| (*name).clone())
            .collect();
        Ok(())
    }

    /// Starts the next epoch, if the target has all the WAL of the source.
    fn promote_target(&mut self, transition: &Transition) -> Result<(), String> {
        let (Some(target), Some(position)) = (&transition.target, transition.position) else {
            return Err("waiting for a target".into());
        };
        let member = (self.input.members.get(target))
            .filter(|member| member.get_position() >= Some(position))
            .ok_or_else(|| {
                format!(
                    "waiting for {target} to replay {}",
                    format_position(position)
                )
            })?;
        let revision = self.get_next_revision();
        let source_digest = self
            .get_primary()
            .and_then(MemberObservation::compute_volume_digest);
        let topology = &mut self.decision.topology;
        let previous = std::mem::replace(&mut topology.primary, target.clone());
        topology.epoch += 1;
        topology.transition = None;
        topology.start_position = Some(position);
        if let Some(quorum) = &mut topology.quorum {
            quorum.voters.remove(target);
            quorum.retiring.remove(target);
            quorum.barrier = None;
            // The target may have had the only copy of a commit on a standby.
            quorum.is_proven = false;
            if transition.type_ == PromotionType::Switchover {
                quorum
                    .voters
                    .insert(previous.clone(), source_digest.unwrap_or_default());
            }
        }
        if transition.type_ == PromotionType::Failover {
            let unverified = (topology.clusters.keys())
                .filter(|name| *name != target && !transition.verified.contains(*name));
            for name in unverified {
                let earlier = topology.fences.get(name);
                let position =
                    earlier.map_or(Some(position), |fence| fence.position.min(Some(position)));
                topology
                    .fences
                    .insert(name.clone(), Fence { revision, position });
                if let Some(quorum) = &mut topology.quorum {
                    quorum.voters.remove(name);
                    quorum.retiring.remove(name);
                }
            }
        }
        let loss = match transition.accept_data_loss {
            true => describe_loss(&previous, [member].into_iter()),
            false => "no acknowledged write was lost".into(),
        };
        let message = format!(
            "{} from {previous} to {target} at {}; {loss}",
            transition.type_.to_string().to_lowercase(),
            format_position(position),
        );
        self.set_promotion(PromotionPhase::Running, message);
        Ok(())
    }
}

fn format_position(WalPosition { timeline, lsn }: WalPosition) -> String {
    format!(
        "{:X}/{:X} of timeline {timeline}",
        lsn >> 32,
        lsn & 0xFFFF_FFFF
    )
}

/// States the upper bound of the loss, if the most advanced of `standbys` is promoted.
fn describe_loss<'a>(
    primary: &str,
    standbys: impl Iterator<Item = &'a MemberObservation>,
) -> String {
    let latest = (standbys.filter_map(MemberObservation::find_latest_report))
        .max_by_key(|report| report.position);
    let start = match latest.map(|report| (report.last_commit_time, report.position)) {
        Some((Some(time), _)) => time.to_string(),
        Some((None, position)) => format_position(position),
        None => "an unknown time".into(),
    };
    format!("every commit on {primary} after {start} may be lost")
}
