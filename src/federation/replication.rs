//! Decides the roles of the clusters of one replicated PostgreSQL database.
//!
//! The hub stores a [`Topology`](crate::api::replication::Topology), and only then copies it to the
//! members, whose Patroni carries it out. These invariants hold across crashes and partitions:
//!
//! 1. A member's copy is never replaced by an earlier version, and the hub adopts a later one.
//! 2. A switchover promotes its target only after it has replayed all WAL of the demoted primary.
//! 3. A failover reads the standbys' positions only after they are detached. A commit needs one of
//!    the N voters (W = 1), so a failover without loss needs every pod of all of them (R = N).
//! 4. A cluster counts as a voter from before the primary lists it, until another voter has all
//!    that it could have acknowledged.
//! 5. A cluster that was not verified during a failover is fenced.

mod decision;
mod observation;
mod promotion;
mod quorum;
mod record;
mod status;
#[cfg(test)]
mod tests;

pub(crate) use decision::{Decision, DecisionInput, Timers, decide_next_step};
pub(crate) use observation::{
    MemberObservation, MemberObservations, PatroniStore, PodObservation, PodReport,
};
pub(crate) use record::{
    build_store_annotations, is_promotion, is_record_due, list_managed_clusters,
    list_unfenced_clusters, select_route,
};
pub(crate) use status::build_status;
