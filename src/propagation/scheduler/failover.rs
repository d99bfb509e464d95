//! Decides when a template is evicted from a cluster.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::taints::{format_taint, get_toleration_seconds};
use crate::api::cluster::{Cluster, TaintEffect};
use crate::api::propagation::{PropagationSpec, PurgeMode};

const DEFAULT_TOLERATION_SECONDS: i32 = 300;

/// A current target cluster of a template.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EvictionCandidate<'a> {
    /// The target cluster.
    pub(crate) cluster: &'a Cluster,
    /// The start of the member object's current unhealthy period. Unknown health does not count.
    pub(crate) unhealthy_since: Option<Timestamp>,
}

/// An eviction that is due.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ClusterEviction {
    /// The name of the cluster to evict from.
    pub(crate) cluster: String,
    /// The human-readable reason.
    pub(crate) reason: String,
    /// When the evicted member object is deleted.
    pub(crate) purge_mode: PurgeMode,
    /// Whether the cause is the member object's health and not a taint.
    pub(crate) is_application_failover: bool,
}

/// The evictions that are due, and the time of the next check.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct EvictionSchedule {
    /// At most one eviction per candidate.
    pub(crate) due: Vec<ClusterEviction>,
    /// The earliest time at which a toleration expires.
    pub(crate) next_deadline: Option<Timestamp>,
}

/// Computes the evictions that NoExecute taints and application failover require at `now`.
pub(crate) fn compute_evictions(
    spec: &PropagationSpec,
    candidates: &[EvictionCandidate],
    now: Timestamp,
) -> EvictionSchedule {
    let failover = spec.failover.as_ref();
    let mut next_deadline: Option<Timestamp> = None;
    let mut is_toleration_expired = |since: Timestamp, seconds: i64| {
        let Ok(deadline) = since.checked_add(SignedDuration::from_secs(seconds.max(0))) else {
            return false;
        };
        // Without a toleration period the eviction is immediate, even if `since` is in the future.
        let is_expired = seconds <= 0 || deadline <= now;
        if !is_expired {
            next_deadline =
                Some(next_deadline.map_or(deadline, |next_deadline| next_deadline.min(deadline)));
        }
        is_expired
    };
    let mut due = Vec::new();
    for EvictionCandidate {
        cluster,
        unhealthy_since,
    } in candidates
    {
        let taint = cluster
            .spec
            .taints
            .iter()
            .filter(|taint| taint.effect == TaintEffect::NoExecute)
            .find(|taint| {
                get_toleration_seconds(&spec.placement.cluster_tolerations, taint).is_some_and(
                    |seconds| is_toleration_expired(taint.time_added.unwrap_or(now), seconds),
                )
            });
        if let Some(taint) = taint {
            let purge_mode = failover
                .and_then(|failover| failover.cluster.as_ref())
                .map(|cluster_failover| cluster_failover.purge_mode)
                .unwrap_or_default();
            due.push(ClusterEviction {
                cluster: cluster.name.clone(),
                reason: format!("the cluster has the taint {}", format_taint(taint)),
                purge_mode,
                is_application_failover: false,
            });
        } else if let Some(application_failover) =
            failover.and_then(|failover| failover.application.as_ref())
            && let Some(since) = unhealthy_since
        {
            let seconds = application_failover
                .decision_conditions
                .toleration_seconds
                .unwrap_or(DEFAULT_TOLERATION_SECONDS);
            if is_toleration_expired(*since, seconds.into()) {
                due.push(ClusterEviction {
                    cluster: cluster.name.clone(),
                    reason: format!("the member object was unhealthy for {seconds}s"),
                    purge_mode: application_failover.purge_mode,
                    is_application_failover: true,
                });
            }
        }
    }
    EvictionSchedule { due, next_deadline }
}

/// False if more than half of the probed `clusters` are not ready. The cause is then probably the
/// hub's own connectivity, so evictions and taint policies must be suspended.
pub(crate) fn is_majority_ready(clusters: &[Arc<Cluster>]) -> bool {
    let ready_count = clusters.iter().filter(|cluster| cluster.is_ready()).count();
    let not_ready_count = clusters
        .iter()
        .filter(|cluster| cluster.is_not_ready())
        .count();
    not_ready_count <= ready_count
}
