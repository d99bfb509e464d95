//! Creates revisions from the latest snapshots, and bounds the revision history.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::backfill::SnapshotBackfill;
use super::change_summary::ChangeSummary;
use super::snapshot::{RenderSnapshot, SnapshotCache, UnrenderedClusters, sum_replicas};
use crate::api::binding::{ObjectRef, TargetCluster};
use crate::api::condition::truncate_timestamp_to_second;
use crate::api::object::{ObjectKey, format_truncated_list};
use crate::api::rollout::{
    ClusterRolloutState, ReplicaDistribution, RolloutPhase, RolloutRevision, RolloutStatus,
    SnapshotRef, TemplateList, WaveState,
};
use crate::propagation::plan::is_job;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;

/// The number of recent revisions to retain, in addition to those that a cluster references.
pub(crate) const MAX_HISTORY_REVISIONS: usize = 10;

/// Whether the debounce interval after the last template change has elapsed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DebounceState {
    Pending,
    Elapsed,
}

/// The state of one template of a rollout, as of its last plan.
#[derive(Clone)]
pub(crate) struct RolloutTemplate {
    pub(crate) object: ObjectRef,
    pub(crate) latest: Arc<RenderSnapshot>,
    /// The manifests that the clusters had before the template joined this rollout, if known.
    pub(crate) baseline: Option<Arc<RenderSnapshot>>,
    /// Additions to earlier revisions, for clusters that were selected later.
    pub(crate) backfills: Vec<SnapshotBackfill>,
    /// The target clusters with their replicas. Empty if replicas are not divided.
    pub(crate) replica_distribution: Arc<Vec<TargetCluster>>,
    /// The field manager that last wrote the template, and the time of that write.
    pub(crate) last_edit: Option<(Arc<str>, Timestamp)>,
    /// Whether the template was deleted. `latest` is then a tombstone.
    pub(crate) is_deleted: bool,
    /// Whether no member had the object before this rollout, and the stable revision lacks it.
    pub(crate) is_created: bool,
}

impl RolloutTemplate {
    /// The snapshots that the next Rollout write can reference.
    pub(crate) fn iter_snapshots(&self) -> impl Iterator<Item = &Arc<RenderSnapshot>> {
        let backfilled = self.backfills.iter().map(|backfill| &backfill.snapshot);
        [&self.latest]
            .into_iter()
            .chain(&self.baseline)
            .chain(backfilled)
    }

    /// Prefixes `object.name` with the template's namespace, if that differs from `scope`.
    pub(crate) fn qualify_name(&self, scope: &str) -> Cow<'_, Self> {
        let template = &self.latest.template;
        let mut qualified = Cow::Borrowed(self);
        if template.namespace() != scope {
            qualified.to_mut().object.name =
                format!("{}/{}", template.namespace(), template.name());
        }
        qualified
    }

    /// Whether `latest` differs from `earlier` in more than its target clusters, given `phase`.
    pub(crate) fn has_changed_since(
        &self,
        earlier: Option<&Arc<RenderSnapshot>>,
        phase: RolloutPhase,
    ) -> bool {
        // A database is rendered for a new member only after its secret record is stored. That must
        // not start a revision after a rollback.
        let unrendered_clusters = if phase == RolloutPhase::RolledBack {
            UnrenderedClusters::Ignore
        } else {
            UnrenderedClusters::Compare
        };
        match earlier {
            Some(earlier) if self.is_deleted => !earlier.is_tombstone(),
            Some(earlier) => {
                earlier.id != self.latest.id
                    && !self
                        .latest
                        .is_placement_only_change(earlier, unrendered_clusters)
            }
            None => self.latest.has_variants(),
        }
    }

    fn build_snapshot_ref(&self, snapshot: &RenderSnapshot) -> SnapshotRef {
        SnapshotRef {
            object: self.object.clone(),
            snapshot: snapshot.id.clone(),
        }
    }
}

/// Removes deleted and recreated Jobs from every revision, so that no rollback reruns one.
pub(crate) fn discard_old_jobs(
    status: &mut RolloutStatus,
    rollout_templates: &[&RolloutTemplate],
    snapshot_cache: &SnapshotCache,
) {
    let latest_snapshots = rollout_templates
        .iter()
        .map(|rollout_template| &rollout_template.latest);
    let latest_jobs: HashMap<_, _> = latest_snapshots
        .filter(|latest| is_job(&latest.template))
        .map(|latest| (&latest.template, latest))
        .collect();
    let is_old_job = |snapshot_ref: &SnapshotRef| {
        snapshot_ref.object.kind == "Job"
            && snapshot_cache
                .0
                .get(&snapshot_ref.snapshot)
                .is_some_and(|job| {
                    is_job(&job.template)
                        && latest_jobs
                            .get(&job.template)
                            .is_none_or(|latest| job.is_replaced_job(latest))
                })
    };
    for revision in &mut status.history {
        if revision.objects.iter().any(is_old_job) {
            let retained = revision
                .objects
                .entries()
                .iter()
                .filter(|entry| !is_old_job(entry));
            revision.objects = TemplateList::new(retained.cloned().collect());
        }
    }
}

/// Adds the baselines of new templates to the active revisions of the Rollout `root_key`.
pub(crate) fn record_baselines(
    status: &mut RolloutStatus,
    root_key: &ObjectKey,
    rollout_templates: &[&RolloutTemplate],
    now: Timestamp,
) {
    let mut root_templates = rollout_templates.iter().filter(|rollout_template| {
        CompiledRolloutPolicy::is_policy_key(root_key)
            || rollout_template.latest.template == *root_key
    });
    if status.history.is_empty()
        && root_templates.any(|rollout_template| rollout_template.baseline.is_some())
    {
        begin_revision(
            status,
            TemplateList::default(),
            "baseline of existing member objects".into(),
            ChangeSummary::default(),
            now,
        );
        status.stable = status.revision;
        set_phase(status, RolloutPhase::Complete, String::new());
    }
    let is_referenced: Vec<bool> = status
        .history
        .iter()
        .map(|revision| status.references_revision(revision.number))
        .collect();
    for (revision, _) in status
        .history
        .iter_mut()
        .zip(is_referenced)
        .filter(|(_, is_referenced)| *is_referenced)
    {
        let baselines = rollout_templates.iter().filter_map(|rollout_template| {
            let baseline = rollout_template.baseline.as_ref()?;
            let is_missing = revision
                .objects
                .iter_by_object(&rollout_template.object)
                .next()
                .is_none();
            is_missing.then(|| Arc::new(rollout_template.build_snapshot_ref(baseline)))
        });
        let baselines: Vec<_> = baselines.collect();
        if !baselines.is_empty() {
            revision.objects = TemplateList::new([revision.objects.entries(), &baselines].concat());
        }
    }
}

/// Replaces snapshots in earlier revisions by their backfilled versions.
pub(crate) fn apply_backfills(status: &mut RolloutStatus, rollout_templates: &[&RolloutTemplate]) {
    let mut ids_by_revision: HashMap<u64, HashMap<&String, &String>> = HashMap::new();
    for backfill in rollout_templates
        .iter()
        .flat_map(|rollout_template| &rollout_template.backfills)
    {
        ids_by_revision
            .entry(backfill.revision)
            .or_default()
            .insert(&backfill.replaced_snapshot_id, &backfill.snapshot.id);
    }
    for revision in &mut status.history {
        if let Some(ids) = ids_by_revision.get(&revision.number) {
            revision.objects =
                revision
                    .objects
                    .rebuild(revision.objects.iter().map(|snapshot_ref| {
                        SnapshotRef {
                            object: snapshot_ref.object.clone(),
                            snapshot: ids
                                .get(&snapshot_ref.snapshot)
                                .copied()
                                .unwrap_or(&snapshot_ref.snapshot)
                                .clone(),
                        }
                    }));
        }
    }
}

/// Records the latest snapshots. A placement change updates the newest revision in place, since it
/// must neither wait for waves nor retry a failed revision. Any other change begins a new revision,
/// once `debounce` has elapsed.
pub(crate) fn record_revision(
    status: &mut RolloutStatus,
    rollout_templates: &[&RolloutTemplate],
    snapshot_cache: &SnapshotCache,
    debounce: DebounceState,
    now: Timestamp,
) {
    let newest = status.find_revision(status.revision);
    let changes = rollout_templates.iter().filter(|candidate| {
        candidate.has_changed_since(
            snapshot_cache.get_by_revision(newest, &candidate.latest.template),
            status.phase,
        )
    });
    let describe_change = |RolloutTemplate {
                               object, is_deleted, ..
                           }: &RolloutTemplate| {
        format!(
            "{} {}{}",
            object.kind,
            object.name,
            if *is_deleted { " (deleted)" } else { "" }
        )
    };
    let changes: Vec<&RolloutTemplate> = changes.copied().collect();
    let base = newest
        .map(|newest| newest.objects.clone())
        .unwrap_or_default();
    status.superseded = !changes.is_empty() && debounce == DebounceState::Pending;
    if status.superseded {
        return;
    }
    let objects = base.rebuild(
        rollout_templates
            .iter()
            .map(|rollout_template| rollout_template.build_snapshot_ref(&rollout_template.latest)),
    );
    if changes.is_empty() {
        if let Some(newest) = status.history.last_mut() {
            newest.objects = objects;
        }
    } else {
        let newest = status.find_revision(status.revision);
        let mut summary = ChangeSummary::default();
        for changed in &changes {
            let earlier = snapshot_cache.get_by_revision(newest, &changed.latest.template);
            summary.add_template(
                changed,
                earlier.map(AsRef::as_ref),
                newest.map(|newest| newest.created),
            );
        }
        // A rollback must restore a deleted template even in the waves that completed its deletion.
        if !rollout_templates
            .iter()
            .any(|rollout_template| rollout_template.is_deleted)
        {
            promote_fallbacks(status);
        }
        begin_revision(
            status,
            objects,
            format_truncated_list(changes.into_iter().map(describe_change), 4),
            summary,
            now,
        );
    }
}

/// Makes the current revision the fallback of each healthy cluster in a completed wave.
fn promote_fallbacks(status: &mut RolloutStatus) {
    for wave in status
        .waves
        .iter_mut()
        .filter(|wave| wave.state == WaveState::Done)
    {
        let healthy_groups = wave
            .clusters
            .iter_mut()
            .filter(|group| group.status.state == ClusterRolloutState::Healthy);
        for group in healthy_groups {
            group.status.fallback = group.status.revision;
        }
    }
}

/// The templates that were created after the stable revision.
pub(crate) fn list_created_templates(
    status: &RolloutStatus,
    rollout_templates: &[&RolloutTemplate],
) -> TemplateList<ObjectRef> {
    let stable = status.find_revision(status.stable);
    let created = rollout_templates
        .iter()
        .filter(|rollout_template| rollout_template.is_created)
        .map(|created| &created.object)
        .filter(|object| {
            stable.is_none_or(|stable| stable.objects.iter_by_object(object).next().is_none())
        });
    status.created.rebuild(created.cloned())
}

fn begin_revision(
    status: &mut RolloutStatus,
    objects: TemplateList<SnapshotRef>,
    change: String,
    summary: ChangeSummary,
    now: Timestamp,
) {
    let (fields, managers) = summary.into_lists();
    if status.phase.is_in_progress() {
        set_phase(status, RolloutPhase::Superseded, String::new());
    }
    status.revision = status.revision.saturating_add(1);
    status.history.push(RolloutRevision {
        number: status.revision,
        created: truncate_timestamp_to_second(now),
        change,
        fields,
        managers,
        outcome: RolloutPhase::Progressing,
        message: String::new(),
        objects,
        page: String::new(),
    });
    restart_waves(status);
}

/// Resets every wave and cluster to `Waiting`, so the newest revision starts at the first wave.
pub(crate) fn restart_waves(status: &mut RolloutStatus) {
    set_phase(status, RolloutPhase::Progressing, String::new());
    for wave in &mut status.waves {
        wave.state = WaveState::Waiting;
        wave.healthy_since = None;
        wave.soaked_seconds = 0;
        for group in &mut wave.clusters {
            group.status.state = ClusterRolloutState::Waiting;
            group.status.deadline = None;
            group.status.message.clear();
        }
    }
}

/// Sets `phase` and `message` on `status` and on its newest revision.
pub(crate) fn set_phase(status: &mut RolloutStatus, phase: RolloutPhase, message: String) {
    if let Some(newest) = status.history.last_mut() {
        newest.outcome = phase;
        newest.message = if phase.is_in_progress() {
            String::new()
        } else {
            message.clone()
        };
    }
    status.phase = phase;
    status.message = message;
}

/// Removes unreferenced old revisions and replica distributions, and records the current
/// distributions.
pub(crate) fn compact_history(
    status: &mut RolloutStatus,
    rollout_templates: &[&RolloutTemplate],
    snapshot_cache: &SnapshotCache,
) {
    let first_recent_index = status.history.len().saturating_sub(MAX_HISTORY_REVISIONS);
    let retained = status.history.iter().enumerate();
    let retained = retained.filter(|(index, revision)| {
        *index >= first_recent_index || status.references_revision(revision.number)
    });
    status.history = retained.map(|(_, revision)| revision.clone()).collect();

    let mut distributions = Vec::new();
    for RolloutTemplate {
        object,
        latest,
        replica_distribution,
        ..
    } in rollout_templates
    {
        let snapshots = status.history.iter().filter_map(|revision| {
            snapshot_cache.get_by_revision(Some(revision), &latest.template)
        });
        let is_stored = |total_replicas| {
            snapshots.clone().any(|snapshot| {
                snapshot
                    .iter_variants()
                    .any(|variant| variant.total_replicas == total_replicas)
            })
        };
        let earlier = status
            .replica_distributions
            .iter_by_object(object)
            .filter(|distribution| {
                sum_replicas(&distribution.shares) != sum_replicas(replica_distribution)
                    && is_stored(sum_replicas(&distribution.shares))
            });
        distributions.extend(earlier.cloned());
        distributions.extend(
            sum_replicas(replica_distribution).map(|_| ReplicaDistribution {
                object: object.clone(),
                shares: replica_distribution.clone(),
            }),
        );
    }
    status.replica_distributions = status.replica_distributions.rebuild(distributions);
}
