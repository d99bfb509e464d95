//! The next version of a database's topology.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::observation::{MemberObservation, MemberObservations, PodReport};
use super::record::is_promotion;
use crate::api::replication::{
    Fence, PromotionPhase, PromotionRequest, PromotionStatus, ReplicationSpec, ReplicationStatus,
    Topology,
};

/// How long the standbys must stay updated before the primary's pods are replaced. The hub applies
/// a change to all members at once, so this covers the skew between their observations.
const UPDATE_APPROVAL_DELAY: Duration = Duration::from_secs(10);

/// The inputs of [`decide_next_step`].
#[derive(Clone, Copy)]
pub(crate) struct DecisionInput<'a> {
    pub(crate) spec: &'a ReplicationSpec,
    /// The stored status.
    pub(crate) status: &'a ReplicationStatus,
    pub(crate) request: Option<&'a PromotionRequest>,
    /// The database's target clusters.
    pub(crate) placement: &'a BTreeSet<String>,
    /// Whether `placement` has the primary only because it is the primary.
    pub(crate) is_primary_evicted: bool,
    /// The revision of the primary's StatefulSet, if it waits for the standbys' update.
    pub(crate) pending_update: Option<&'a str>,
    pub(crate) members: &'a MemberObservations,
    /// The time since the hub started.
    pub(crate) now: Duration,
}

/// What the hub stores before it writes to any member.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Decision {
    pub(crate) topology: Topology,
    pub(crate) promotion: Option<PromotionStatus>,
    /// Why a switchover or a failover that is due cannot proceed.
    pub(crate) blocker: Option<String>,
    /// Whether the primary's pods may be replaced with [`DecisionInput::pending_update`].
    pub(crate) approves_update: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TimerKey {
    /// The transition that started at this revision.
    Transition(u64),
    /// No standby receives WAL in this epoch.
    Outage(u64),
    /// During that outage, every voter responds.
    FailoverReady(u64),
    /// The voter cannot acknowledge commits, or cannot take part in a failover.
    VoterFailure(String),
    /// The primary of this epoch must leave, and the hub has tried a switchover.
    Eviction(u64),
    /// The standbys are updated, and the primary waits with this revision.
    Update(String),
}

/// Since when each condition has held. No safety property depends on them, so they are not stored.
#[derive(Clone, Debug, Default)]
pub(crate) struct Timers(BTreeMap<TimerKey, Duration>);

/// One evaluation. A timer that it does not read is reset.
pub(super) struct Planner<'a> {
    pub(super) input: DecisionInput<'a>,
    pub(super) decision: Decision,
    previous_timers: Timers,
    timers: &'a mut Timers,
}

/// Computes the topology to store. The error is the reason for which a new policy is not accepted.
pub(crate) fn decide_next_step(
    input: DecisionInput<'_>,
    timers: &mut Timers,
) -> Result<Decision, String> {
    let stored = input.status.topology.as_ref();
    // A request needs a topology, so this one was for a database that has been deleted since.
    let stale_request = input.request.filter(|_| stored.is_none());
    let rejection = stale_request.map(|request| PromotionStatus {
        request_id: request.id.clone(),
        phase: PromotionPhase::Failed,
        message: "the request was made before the hub accepted this database".into(),
    });
    let build_decision = |topology| Decision {
        topology,
        promotion: rejection.clone().or_else(|| input.status.promotion.clone()),
        blocker: None,
        approves_update: false,
    };
    if let Some(record) = find_later_record(stored, input.members) {
        return Ok(build_decision(record.clone()));
    }
    let Some(stored) = stored else {
        return create_topology(&input).map(build_decision);
    };
    let mut planner = Planner {
        input,
        decision: build_decision(stored.clone()),
        previous_timers: std::mem::take(timers),
        timers,
    };
    planner.plan_step();
    let mut decision = planner.decision;
    if decision.topology != *stored {
        decision.topology.revision = stored.revision + 1;
    }
    Ok(decision)
}

/// The latest copy on a member, if the hub was restored to before it or has lost its own.
fn find_later_record<'a>(
    stored: Option<&Topology>,
    members: &'a MemberObservations,
) -> Option<&'a Topology> {
    let is_same_database = |record: &&Topology| {
        stored.is_none_or(|stored| {
            stored.system_id.is_empty() || stored.system_id == record.system_id
        })
    };
    (members.values().filter_map(MemberObservation::get_record))
        .filter(is_same_database)
        .max_by_key(|record| record.get_version())
        .filter(|record| Some(record.get_version()) > stored.map(Topology::get_version))
}

fn create_topology(input: &DecisionInput<'_>) -> Result<Topology, String> {
    let primary = &input.spec.initial_primary;
    if !input.placement.contains(primary) {
        return Err(format!(
            "spec.initialPrimary: the database is not scheduled to {primary}"
        ));
    }
    let mut initialized = Vec::new();
    for cluster in input.placement {
        // It may store a topology with another primary.
        let member = (input.members.get(cluster))
            .ok_or_else(|| format!("waiting for {cluster}, which is unreachable"))?;
        if !member.get_system_id().is_empty() {
            initialized.push(cluster);
        }
    }
    if let Some(cluster) = initialized
        .first()
        .filter(|_| !initialized.contains(&primary))
    {
        return Err(format!(
            "spec.initialPrimary: {primary} has no data, and {cluster} has; name a member that \
             has the data, and switch over afterwards"
        ));
    }
    let conflicts: Vec<_> = (initialized.into_iter())
        .filter(|cluster| *cluster != primary && !input.spec.replace_data.contains(cluster))
        .map(String::as_str)
        .collect();
    if !conflicts.is_empty() {
        return Err(format!(
            "the database has independent data on {}; to delete it and copy that of {primary}, \
             list each in spec.replaceData",
            conflicts.join(", ")
        ));
    }
    Ok(Topology {
        epoch: 1,
        revision: 1,
        primary: primary.clone(),
        origin: primary.clone(),
        ..Topology::default()
    })
}

impl<'a> Planner<'a> {
    /// Returns for how long every evaluation has read the timer `key`.
    pub(super) fn read_timer(&mut self, key: TimerKey) -> Duration {
        let started_at = self.previous_timers.0.get(&key).copied();
        let started_at = started_at.unwrap_or(self.input.now);
        self.timers.0.insert(key, started_at);
        self.input.now.saturating_sub(started_at)
    }

    /// Like [`Self::read_timer`], but starts no timer.
    pub(super) fn read_running_timer(&mut self, key: TimerKey) -> Option<Duration> {
        (self.previous_timers.0.contains_key(&key)).then(|| self.read_timer(key))
    }

    pub(super) fn restart_timer(&mut self, key: TimerKey) {
        self.timers.0.insert(key, self.input.now);
    }

    /// The revision that a change will have.
    pub(super) fn get_next_revision(&self) -> u64 {
        self.decision.topology.revision + 1
    }

    pub(super) fn get_primary(&self) -> Option<&'a MemberObservation> {
        self.input.members.get(&self.decision.topology.primary)
    }

    /// The primary's report, if it is writable under this epoch.
    pub(super) fn get_writable_report(&self) -> Option<&'a PodReport> {
        let primary = self.get_primary()?;
        let is_current = primary.get_record()?.epoch == self.decision.topology.epoch;
        primary.get_writable_report().filter(|_| is_current)
    }

    /// The reachable standbys whose data is known to be the primary's.
    pub(super) fn list_standbys(&self) -> Vec<(&'a String, &'a MemberObservation)> {
        let topology = &self.decision.topology;
        let is_standby = |(name, member): &(&String, &MemberObservation)| {
            **name != topology.primary
                && !topology.fences.contains_key(*name)
                && member.get_record().is_some()
                && !member.has_independent_data(topology)
        };
        self.input.members.iter().filter(is_standby).collect()
    }

    fn plan_step(&mut self) {
        self.update_endpoints();
        let is_eviction_delayed = self.is_eviction_delayed();
        if self.handle_request() || self.start_automatic_failover() {
            return;
        }
        if self.decision.topology.transition.is_some() {
            return self.advance_transition();
        }
        self.raise_start_position();
        if self.get_writable_report().is_some()
            && let Some(promotion) = &mut self.decision.promotion
            && promotion.phase == PromotionPhase::Running
        {
            promotion.phase = PromotionPhase::Succeeded;
        }
        self.update_fences();
        self.update_quorum();
        self.decision.approves_update = self.should_approve_update();
        self.start_eviction_switchover(is_eviction_delayed);
    }

    fn update_endpoints(&mut self) {
        let DecisionInput {
            placement, members, ..
        } = self.input;
        let system_id = self.get_primary().map(MemberObservation::get_system_id);
        let topology = &mut self.decision.topology;
        if topology.system_id.is_empty() {
            system_id
                .unwrap_or_default()
                .clone_into(&mut topology.system_id);
        }
        if topology.transition.is_none() {
            (topology.clusters)
                .retain(|name, _| placement.contains(name) || *name == topology.primary);
            for name in placement {
                topology.clusters.entry(name.clone()).or_default();
            }
        }
        for (name, endpoint) in &mut topology.clusters {
            if let Some(observed) = members
                .get(name)
                .and_then(|member| member.endpoint.as_ref())
            {
                endpoint.clone_from(observed);
            }
        }
    }

    /// After a reverted switchover, requires all of the demoted primary's WAL for its promotion.
    fn raise_start_position(&mut self) {
        let Some(primary) = self.get_primary() else {
            return;
        };
        let topology = &mut self.decision.topology;
        if let Some((store, record)) = primary.store.as_ref().zip(primary.get_record())
            && is_promotion(topology, &topology.primary, store)
            && record.epoch == topology.epoch
            && primary.is_detached_since(record.revision)
        {
            topology.start_position = topology.start_position.max(primary.get_position());
        }
    }

    /// Removes the fences of the clusters that have rejoined, and adds those of `spec.replaceData`.
    fn update_fences(&mut self) {
        let revision = self.get_next_revision();
        let is_writable = self.get_writable_report().is_some();
        let topology = &mut self.decision.topology;
        for (name, member) in self.input.members {
            let fence = topology.fences.get(name).copied();
            let has_rejoined = |fence: Fence| {
                member.is_complete()
                    && member.is_streaming()
                    && (member.iter_reports())
                        .all(|report| report.revision >= fence.revision && report.is_streaming)
            };
            if fence.is_some_and(has_rejoined) {
                topology.fences.remove(name);
            } else if is_writable
                && *name != topology.primary
                && !topology.system_id.is_empty()
                && member.has_independent_data(topology)
                && member.has_replicated_template
                && self.input.spec.replace_data.contains(name)
                && fence.is_none_or(|fence| fence.position.is_some())
            {
                let position = None;
                (topology.fences).insert(name.clone(), Fence { revision, position });
            }
        }
    }

    /// A standby that is unreachable or has no data yet does not delay the primary.
    fn should_approve_update(&mut self) -> bool {
        let Some(revision) = self.input.pending_update else {
            return false;
        };
        let are_standbys_updated = self.list_standbys().into_iter().all(|(name, member)| {
            member.is_updated
                || member.get_system_id().is_empty()
                || !self.input.placement.contains(name)
        });
        are_standbys_updated
            && self.read_timer(TimerKey::Update(revision.to_owned())) >= UPDATE_APPROVAL_DELAY
    }
}
