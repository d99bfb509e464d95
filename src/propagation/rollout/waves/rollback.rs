//! The transitions that return all clusters to an earlier revision: a failed wave, and an undo.

use std::sync::Arc;

use foldhash::HashSet;

use super::{MAX_CLUSTER_MESSAGE_LENGTH, RevisionHealth, RolloutTransition, suspend_cluster};
use crate::api::object::{ObjectKey, truncate_text};
use crate::api::rollout::{
    ClusterRolloutState, ClusterRolloutStatus, RolloutPhase, SnapshotRef, WaveState,
    resolve_template_key,
};
use crate::api::rollout_policy::WaveFailureAction;
use crate::propagation::plan::is_job;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::propagation::rollout::rollback_checks::{can_block_rollback, find_rollback_blocker};
use crate::propagation::rollout::snapshot::{
    RenderSnapshot, RenderVariant, is_config_map_or_secret,
};

impl RolloutTransition<'_, '_> {
    pub(super) fn handle_wave_failure(&mut self, message: &str) {
        let result = match self.context.policy.spec.on_failure {
            Some(WaveFailureAction::Halt) => Err("onFailure is Halt".to_owned()),
            _ => self.roll_back_clusters(None),
        };
        match result {
            Ok(()) => self.set_phase(RolloutPhase::RolledBack, message),
            Err(blocker) => self.set_phase(
                RolloutPhase::Halted,
                &format!("not rolled back, since {blocker}; {message}"),
            ),
        }
    }

    pub(super) fn undo_to_revision(&mut self, number: u64) -> Result<(), String> {
        let is_valid_target = |outcome| {
            number != self.status.revision
                && (outcome == RolloutPhase::Complete || number == self.status.stable)
        };
        let revision = self
            .status
            .find_revision(number)
            .filter(|revision| is_valid_target(revision.outcome));
        let revision = revision
            .ok_or_else(|| format!("revision {number} is not an earlier completed revision"))?;
        // A deleted template's member objects are retained only while the revision is referenced.
        let is_needed = |snapshot_ref: &&SnapshotRef| {
            self.context
                .snapshot_cache
                .get_by_ref(snapshot_ref, &self.namespace)
                .is_none_or(|snapshot| !snapshot.is_tombstone())
        };
        let required_refs = revision.objects.iter().filter(is_needed);
        let templates = required_refs
            .map(|snapshot_ref| resolve_template_key(&snapshot_ref.object, &self.namespace));
        let is_referenced = self.status.references_revision(number);
        let deleted_template = templates
            .filter(|_| !is_referenced)
            .find(self.context.is_template_deleted);
        if let Some(deleted_template) = deleted_template {
            return Err(format!(
                "revision {number} requires {deleted_template}, which was deleted"
            ));
        }
        let result = self.roll_back_clusters(Some(number));
        match &result {
            Ok(()) => {
                self.status.stable = number;
                self.set_phase(
                    RolloutPhase::RolledBack,
                    &format!("the user requested revision {number}"),
                );
            }
            Err(message) if self.status.phase.is_in_progress() => {
                self.set_phase(
                    RolloutPhase::Halted,
                    &format!("not rolled back, since {message}"),
                );
            }
            Err(_) => {}
        }
        result
    }

    /// Whether revision `number` has a snapshot of the root template, or of any under a policy
    /// root.
    fn is_revision_stored(&self, number: u64) -> bool {
        if CompiledRolloutPolicy::is_policy_key(&self.root_key) {
            return self.iter_snapshots(number).next().is_some();
        }
        self.context
            .snapshot_cache
            .get_by_revision(self.status.find_revision(number), &self.root_key)
            .is_some()
    }

    fn iter_snapshots(&self, number: u64) -> impl Iterator<Item = &Arc<RenderSnapshot>> {
        let snapshot_refs = self
            .status
            .find_revision(number)
            .into_iter()
            .flat_map(|revision| &revision.objects);
        snapshot_refs.filter_map(|snapshot_ref| {
            self.context
                .snapshot_cache
                .get_by_ref(snapshot_ref, &self.namespace)
        })
    }

    /// Checks that [`Self::roll_back_clusters`] can take every cluster to `target_revision`.
    fn check_rollback_preconditions(&self, target_revision: Option<u64>) -> Result<(), String> {
        let mut checked_pairs = HashSet::default();
        for (name, cluster_status) in self
            .waves
            .iter()
            .flat_map(|expanded_wave| &expanded_wave.clusters)
        {
            let number = target_revision.unwrap_or(cluster_status.fallback);
            if number != cluster_status.revision && !self.is_revision_stored(number) {
                return Err("no earlier revision is stored".into());
            }
            let diff = self.get_diff(cluster_status.revision, number);
            let pairs = diff
                .pairs
                .iter()
                .filter(|pair| can_block_rollback(&pair.snapshot.template));
            for (current, earlier) in pairs.filter_map(|pair| pair.get_variants(name)) {
                let Some(earlier) =
                    earlier.filter(|earlier| checked_pairs.insert((&current.hash, &earlier.hash)))
                else {
                    continue;
                };
                for object in &current.manifests {
                    let changed_manifest = earlier.manifests.iter().find(|earlier_manifest| {
                        earlier_manifest.key == object.key && earlier_manifest.json != object.json
                    });
                    if let Some(message) = changed_manifest.and_then(|earlier_manifest| {
                        find_rollback_blocker(
                            &object.parse_object(),
                            &earlier_manifest.parse_object(),
                        )
                    }) {
                        return Err(format!("on cluster {name} {message}"));
                    }
                }
            }
        }
        Ok(())
    }

    /// Rolls every cluster back to `target_revision`, or by default to its fallback. All or
    /// nothing.
    fn roll_back_clusters(&mut self, target_revision: Option<u64>) -> Result<(), String> {
        self.check_rollback_preconditions(target_revision)?;
        let mut expanded_waves = std::mem::take(&mut self.waves);
        for expanded_wave in &mut expanded_waves {
            for (name, cluster_status) in &mut expanded_wave.clusters {
                *cluster_status = self.compute_rollback_status(
                    name,
                    cluster_status.revision,
                    target_revision.unwrap_or(cluster_status.fallback),
                );
            }
            if expanded_wave
                .iter_clusters_in_state(ClusterRolloutState::Failed)
                .next()
                .is_some()
            {
                expanded_wave.state = WaveState::Failed;
            }
            if expanded_wave.state != WaveState::Failed {
                let has_rollback = expanded_wave
                    .iter_clusters_in_state(ClusterRolloutState::RollingBack)
                    .next()
                    .is_some();
                expanded_wave.state = if has_rollback {
                    WaveState::RolledBack
                } else {
                    WaveState::Waiting
                };
            }
            expanded_wave.clear_soak();
        }
        self.waves = expanded_waves;
        Ok(())
    }

    /// The status of `cluster` after a rollback from `source_revision` to `target_revision`. A
    /// workload that the target lacks is suspended, unless it was created after the stable
    /// revision.
    fn compute_rollback_status(
        &self,
        cluster: &str,
        source_revision: u64,
        target_revision: u64,
    ) -> ClusterRolloutStatus {
        let is_workload = |key: &ObjectKey| {
            *key == self.root_key
                || !(is_config_map_or_secret(key)
                    || is_job(key)
                    || self.created_templates.contains(key))
        };
        let has_workload = |variant: &RenderVariant| {
            variant.manifests.is_empty()
                || variant
                    .manifests
                    .iter()
                    .any(|object| is_workload(&object.key))
        };
        let diff = self.get_diff(source_revision, target_revision);
        let mut variant_pairs = diff
            .pairs
            .iter()
            .filter_map(|pair| pair.get_variants(cluster));
        let has_missing_workload =
            variant_pairs.any(|(current, earlier)| earlier.is_none() && has_workload(current));
        let has_present_workload = || {
            let target = self.status.find_revision(target_revision);
            self.iter_snapshots(source_revision).any(|snapshot| {
                let earlier = self
                    .context
                    .snapshot_cache
                    .get_by_revision(target, &snapshot.template);
                snapshot
                    .get_variant(cluster)
                    .is_some_and(|current| has_workload(current))
                    && earlier.is_some_and(|earlier| earlier.get_variant(cluster).is_some())
            })
        };
        let rolled_back_status = ClusterRolloutStatus {
            revision: target_revision,
            fallback: target_revision,
            ..ClusterRolloutStatus::default()
        };
        if !has_missing_workload {
            ClusterRolloutStatus {
                state: if diff.is_cluster_changed(cluster) {
                    ClusterRolloutState::RollingBack
                } else {
                    ClusterRolloutState::Waiting
                },
                ..rolled_back_status
            }
        } else if !has_present_workload() {
            let message = format!(
                "revision {target_revision} has no manifest for this cluster, which stays on \
                 revision {source_revision}"
            );
            ClusterRolloutStatus {
                state: ClusterRolloutState::Failed,
                revision: source_revision,
                message,
                ..rolled_back_status
            }
        } else {
            let message = format!(
                "revision {target_revision} lacks some of this cluster's workloads, which stay on \
                 revision {source_revision}"
            );
            ClusterRolloutStatus {
                state: ClusterRolloutState::Failed,
                message,
                ..rolled_back_status
            }
        }
    }

    /// Updates the clusters of a rollout that has ended.
    pub(super) fn update_recovery_status(&mut self) {
        use ClusterRolloutState::{Failed, Healthy, RolledBack, RollingBack, Suspended, Updating};
        let is_complete = self.status.phase == RolloutPhase::Complete;
        for (name, cluster_status) in self
            .waves
            .iter_mut()
            .flat_map(|expanded_wave| &mut expanded_wave.clusters)
        {
            let state = cluster_status.state;
            let recovered_state = match state {
                RollingBack => Some(RolledBack),
                Suspended => Some(Healthy),
                // A tolerated failure retains its deleted workloads until the cluster recovers.
                Failed | Updating if is_complete => Some(Healthy),
                RolledBack => None,
                _ if is_complete => None,
                _ => continue,
            };
            match (
                (self.context.get_health)(name, cluster_status.revision),
                recovered_state,
            ) {
                // The state of a rollback decides which member objects it removes, so it stays.
                (RevisionHealth::Suspended(message), _)
                    if matches!(state, RollingBack | RolledBack) =>
                {
                    suspend_cluster(cluster_status, &message);
                    cluster_status.state = RollingBack;
                }
                (RevisionHealth::Suspended(message), _) => {
                    suspend_cluster(cluster_status, &message)
                }
                (RevisionHealth::Healthy, Some(recovered_state)) => {
                    cluster_status.state = recovered_state;
                    cluster_status.message.clear();
                }
                (RevisionHealth::Unhealthy(message) | RevisionHealth::Failed(message), Some(_)) => {
                    if state == Suspended {
                        cluster_status.state = Updating;
                    }
                    cluster_status.message = truncate_text(&message, MAX_CLUSTER_MESSAGE_LENGTH)
                }
                _ => {}
            }
        }
    }
}
