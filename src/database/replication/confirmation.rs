//! Defers a disruptive result until every running pod has been probed again.
//!
//! A stored role can be one probe period old, so a pod that is labelled follower may be the leader.

use super::group::ObservedReplicaGroup;
use super::result::ReconcileResult;
use super::roles::ProbeResults;

/// Tracks the round of probes that a disruptive result is waiting for.
#[derive(Debug, Default)]
pub(crate) struct RoleConfirmation {
    /// The logical time of [`ProbeResults`] at which the round started.
    started_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ConfirmationDecision {
    /// The result can be applied.
    Apply,
    /// The result is deferred, and the caller must probe every pod now.
    ProbeAllPods,
    /// The result is deferred until the probes complete.
    WaitForProbes,
}

impl RoleConfirmation {
    /// Call this once per reconcile. A `result` that is not disruptive cancels the round.
    pub(crate) fn check_result(
        &mut self,
        group: &ObservedReplicaGroup,
        result: &ReconcileResult,
        probe_results: &mut ProbeResults,
    ) -> ConfirmationDecision {
        let previous_start = self.started_at.take();
        if !result.is_disruptive {
            return ConfirmationDecision::Apply;
        }
        let started_at = previous_start.unwrap_or_else(|| probe_results.advance_clock());
        if probe_results.has_probed_all_pods_since(group, started_at) {
            return ConfirmationDecision::Apply;
        }
        self.started_at = Some(started_at);
        match previous_start {
            Some(_) => ConfirmationDecision::WaitForProbes,
            None => ConfirmationDecision::ProbeAllPods,
        }
    }

    /// Whether a round is in progress and all its probes have completed.
    pub(crate) fn is_round_complete(
        &self,
        group: &ObservedReplicaGroup,
        probe_results: &ProbeResults,
    ) -> bool {
        self.started_at
            .is_some_and(|time| probe_results.has_probed_all_pods_since(group, time))
    }
}
