//! Computes the next stored state of one Rollout.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashSet;
use jiff::{SignedDuration, Timestamp};

use super::secrets::iter_snapshot_ids;
use super::{RolloutHealthSource, RolloutStore, RolloutWrite, UNPLANNED_POLL_INTERVAL};
use crate::api::binding::PolicyRef;
use crate::api::cluster::Cluster;
use crate::api::object::ObjectKey;
use crate::api::rollout::{Rollout, RolloutStatus};
use crate::propagation::plan::PlanContext;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::propagation::rollout::health::RevisionHealth;
use crate::propagation::rollout::history::{self, DebounceState, RolloutTemplate};
use crate::propagation::rollout::membership::TrackedTemplate;
use crate::propagation::rollout::pages::iter_page_ids;
use crate::propagation::rollout::schedule::RolloutRuntime;
use crate::propagation::rollout::snapshot::SnapshotCache;
use crate::propagation::rollout::timers::RolloutTime;
use crate::propagation::rollout::waves::{self, RolloutContext, add_duration};

/// Edits within `interval` of each other form one revision, which begins at most `limit` after the
/// first of them.
pub(super) struct Debounce {
    pub(super) interval: SignedDuration,
    limit: SignedDuration,
}

/// For the edits of one `kubectl apply`.
const EDIT_DEBOUNCE: Debounce = Debounce {
    interval: SignedDuration::from_secs(1),
    limit: SignedDuration::from_secs(10),
};
/// For `grouping: Policy`, where one release arrives as many writes.
const GROUP_DEBOUNCE: Debounce = Debounce {
    interval: SignedDuration::from_secs(5),
    limit: SignedDuration::from_mins(1),
};
/// For a deletion, which a replacement's creation can follow.
pub(super) const DELETION_DEBOUNCE: Debounce = Debounce {
    interval: SignedDuration::from_secs(10),
    limit: SignedDuration::from_mins(2),
};
/// After the hub starts, no cluster fails a wave until this timeout expires.
const STARTUP_REPORT_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);
/// The requeue interval of a write that references a Secret that is being deleted.
const SECRET_DELETION_POLL_INTERVAL: SignedDuration = SignedDuration::from_millis(200);
/// This many reads of a member object's health cost as much as one template.
const HEALTH_READS_PER_COST_UNIT: usize = 5;

/// The inputs of a reconcile that are not in the store.
#[derive(Clone, Copy)]
pub(super) struct ReconcileInput<'a> {
    pub(super) context: &'a PlanContext,
    pub(super) health_source: &'a dyn RolloutHealthSource,
    pub(super) time: RolloutTime,
}

/// What a reconcile produces in addition to a write.
#[derive(Default)]
pub(super) struct ReconcileReport {
    pub(super) requeue_at: Option<Timestamp>,
    /// In units of the work for one template.
    pub(super) cost: usize,
    pub(super) clusters_to_probe: Vec<String>,
}

impl ReconcileReport {
    fn requeue(&mut self, time: Option<Timestamp>) {
        self.requeue_at = self.requeue_at.into_iter().chain(time).min();
    }
}

impl RolloutStore {
    /// Returns the next state of the Rollout `root_key`, or `None` if it cannot be computed yet.
    pub(super) fn compute_next_rollout(
        &mut self,
        root_key: &ObjectKey,
        runtime: &mut RolloutRuntime,
        input: ReconcileInput<'_>,
        report: &mut ReconcileReport,
    ) -> Option<Rollout> {
        let time = input.time;
        let now = time.observed;
        let started_at = *self.first_reconcile_at.get_or_insert(now);
        let partition = self
            .partitions
            .get(self.get_partition_name(root_key.namespace()))?;
        let keys = partition.groups.get(root_key)?;
        report.cost += keys.len();
        let group: Vec<&TrackedTemplate> = keys
            .iter()
            .map(|key| partition.templates.get(key))
            .collect::<Option<_>>()?;
        let qualified: Vec<_> = group
            .iter()
            .map(|tracked| tracked.template.qualify_name(root_key.namespace()))
            .collect();
        let rollout_templates: Vec<&RolloutTemplate> =
            qualified.iter().map(AsRef::as_ref).collect();
        let policies = group.iter().filter_map(|tracked| tracked.policy.as_ref());
        let policies = policies.filter(|policy| {
            !CompiledRolloutPolicy::is_policy_key(root_key) || policy.key == *root_key
        });
        let policy = policies.min_by_key(|policy| policy.is_placeholder)?;
        let cached_rollout = partition.rollouts.get(root_key);
        let stored = cached_rollout
            .map(|cached_rollout| cached_rollout.rollout.status.clone())
            .unwrap_or_default();
        let is_dispatch_pending = group.iter().any(|tracked| tracked.is_dispatch_pending);
        // The pending plans backfill the undo target for clusters that were selected later.
        if is_dispatch_pending
            && cached_rollout
                .is_some_and(|cached_rollout| cached_rollout.get_undo_target().is_some())
        {
            report.requeue(Some(add_duration(now, UNPLANNED_POLL_INTERVAL)));
            return None;
        }
        // A restarted hub does not have the waves of a deleted policy, which may yet be recreated.
        let released_at = group.iter().filter_map(|tracked| tracked.released_at).max();
        if policy.is_placeholder && !stored.policy_removed && released_at > Some(now) {
            report.requeue(released_at);
            return None;
        }
        let mut rollout = cached_rollout.map_or_else(
            || partition.build_rollout(root_key, &rollout_templates),
            |cached_rollout| cached_rollout.rollout.clone(),
        );
        if cached_rollout.is_some() && stored.history.is_empty() {
            rollout.status = partition.build_rollout(root_key, &rollout_templates).status;
        }
        for snapshot in rollout_templates
            .iter()
            .flat_map(|rollout_template| rollout_template.iter_snapshots())
        {
            if !self.snapshot_cache.0.contains_key(&snapshot.id) {
                self.snapshot_cache
                    .0
                    .insert(snapshot.id.clone(), snapshot.clone());
            }
        }

        let snapshot_cache = &self.snapshot_cache;
        let status = &mut rollout.status;
        runtime.timers.shift_deadlines(status, &policy.spec, time);
        let debounce_start = runtime
            .debounce_start
            .filter(|(revision, _)| *revision == stored.revision)
            .map_or(now, |(_, time)| time);
        let debounce_end = group
            .iter()
            .map(|tracked| compute_debounce_end(tracked, policy, debounce_start))
            .max()?;
        let debounce = if debounce_end <= now {
            DebounceState::Elapsed
        } else {
            DebounceState::Pending
        };
        history::record_baselines(status, root_key, &rollout_templates, time.to_wall_clock());
        history::discard_old_jobs(status, &rollout_templates, snapshot_cache);
        history::apply_backfills(status, &rollout_templates);
        history::record_revision(
            status,
            &rollout_templates,
            snapshot_cache,
            debounce,
            time.to_wall_clock(),
        );
        let has_pending_change = status.superseded || status.revision != stored.revision;
        runtime.debounce_start = has_pending_change.then_some((stored.revision, debounce_start));
        report.requeue(status.superseded.then_some(debounce_end));
        if status.history.is_empty() {
            return None;
        }
        status.observed_generation = rollout.metadata.generation.max(1);
        status.policy = PolicyRef::from_key(&policy.key);
        status.policy_removed = policy.is_placeholder;
        status.write_error.clear();
        status.created = history::list_created_templates(status, &rollout_templates);
        status.objects = status.objects.rebuild(
            rollout_templates
                .iter()
                .map(|rollout_template| rollout_template.object.clone()),
        );

        let previous_status = status.clone();
        let health_source = input.health_source;
        let is_health_outdated =
            is_dispatch_pending || keys.iter().any(|key| health_source.is_plan_outdated(key));
        runtime
            .health
            .begin_reconcile(&status.objects, &stored.objects);
        let health_cache = RefCell::new(&mut runtime.health);
        let get_health = |cluster: &str, number: u64| {
            if is_health_outdated {
                return RevisionHealth::Unknown;
            }
            health_cache.borrow_mut().compute_health(
                cluster,
                keys.len(),
                |index| health_source.get_health(&keys[index], cluster),
                |index| {
                    is_dispatched(
                        &group[index].template,
                        (&previous_status, number),
                        snapshot_cache,
                        cluster,
                    )
                },
            )
        };
        let rollout_context = RolloutContext {
            policy,
            clusters: list_wave_clusters(&group, input.context),
            primary_clusters: (keys.iter())
                .filter_map(|key| input.context.find_primary_cluster(key))
                .collect(),
            snapshot_cache,
            get_health: &get_health,
            get_probe_age: &|cluster| health_source.get_probe_age(cluster),
            is_template_deleted: &|key| health_source.is_template_deleted(key),
            grace_period_end: RolloutTime {
                observed: add_duration(started_at, STARTUP_REPORT_TIMEOUT),
                ..time
            }
            .to_wall_clock(),
            now: time.to_wall_clock(),
            time,
        };
        let wait = waves::advance_rollout(&mut rollout, &mut runtime.timers, &rollout_context);
        report.requeue(
            wait.deadline
                .map(|deadline| time.convert_deadline(deadline)),
        );
        report.clusters_to_probe = wait.clusters_to_probe;
        report.cost += rollout_context.clusters.len();
        report.cost += runtime.health.finish_reconcile() / HEALTH_READS_PER_COST_UNIT;
        report.requeue(runtime.health.is_incomplete().then_some(now));

        let status = &mut rollout.status;
        status.created = history::list_created_templates(status, &rollout_templates);
        history::compact_history(status, &rollout_templates, snapshot_cache);
        report.requeue(
            runtime
                .timers
                .record_checkpoint(status, &stored, &policy.spec, time),
        );
        Some(rollout)
    }

    /// Returns the write that stores `rollout`, unless it and all that it references are stored.
    pub(super) fn build_write(
        &mut self,
        rollout: Rollout,
        runtime: &mut RolloutRuntime,
        now: Timestamp,
        report: &mut ReconcileReport,
    ) -> Option<RolloutWrite> {
        let root_key = rollout.get_root_key();
        let cached_rollout = self
            .partitions
            .get(self.get_partition_name(root_key.namespace()))?
            .rollouts
            .get(&root_key);
        let empty_status = RolloutStatus::default();
        let stored = cached_rollout.map_or(&empty_status, |cached_rollout| {
            &cached_rollout.rollout.status
        });
        let mut unverified = rollout.status.clone();
        if runtime.verified_deletion_count == Some(self.deletion_count) {
            unverified.history.retain(|revision| {
                revision.number == rollout.status.revision
                    || stored
                        .find_revision(revision.number)
                        .is_none_or(|stored| stored.objects != revision.objects)
            });
        }
        let unstored_ids: BTreeSet<&str> = iter_snapshot_ids(&unverified)
            .filter(|id| !self.stored_ids.contains(*id))
            .collect();
        let snapshots: Vec<_> = unstored_ids
            .into_iter()
            .filter_map(|id| self.snapshot_cache.0.get(id).cloned())
            .collect();
        if snapshots.is_empty() {
            runtime.verified_deletion_count = Some(self.deletion_count);
        }
        let is_stored = cached_rollout
            .is_some_and(|cached_rollout| !cached_rollout.is_status_unsaved)
            && snapshots.is_empty()
            && *stored == rollout.status
            && iter_page_ids(stored).all(|id| self.stored_ids.contains(id));
        if is_stored {
            return None;
        }
        let encoded = self
            .page_cache
            .encode_rollout(&self.hash_key, &rollout, stored);
        let page_ids: BTreeSet<&str> = iter_page_ids(&rollout.status)
            .filter(|id| !self.stored_ids.contains(*id))
            .collect();
        let pages: Vec<_> = page_ids
            .into_iter()
            .filter_map(|id| self.page_cache.0.get(id).cloned())
            .collect();
        // This also retains the new pages.
        runtime.unconfirmed_status = Some(rollout.status);
        let mut ids = snapshots
            .iter()
            .map(|snapshot| &snapshot.id)
            .chain(pages.iter().map(|page| &page.id));
        if ids.any(|id| self.deleting_ids.contains(id)) {
            report.requeue(Some(add_duration(now, SECRET_DELETION_POLL_INTERVAL)));
            return None;
        }
        Some(RolloutWrite {
            rollout: encoded,
            snapshots,
            pages,
            has_stored_error: !stored.write_error.is_empty(),
        })
    }
}

/// When the last change of `tracked` may become a revision, if changes have waited since `start`.
fn compute_debounce_end(
    tracked: &TrackedTemplate,
    policy: &CompiledRolloutPolicy,
    start: Timestamp,
) -> Timestamp {
    let Debounce { interval, limit } = if tracked.template.is_deleted {
        DELETION_DEBOUNCE
    } else if policy.is_grouped_by_policy() {
        GROUP_DEBOUNCE
    } else {
        EDIT_DEBOUNCE
    };
    add_duration(tracked.changed_at, interval).min(add_duration(start, limit))
}

/// The target clusters of the templates that a policy selects, sorted by name. A cluster with only
/// ConfigMaps and Secrets is in no wave, and gets each revision once it is stable.
fn list_wave_clusters<'a>(
    group: &[&TrackedTemplate],
    context: &'a PlanContext,
) -> Vec<&'a Cluster> {
    let mut cluster_sets = HashSet::default();
    let names: HashSet<&str> = group
        .iter()
        .filter(|tracked| {
            tracked.policy.is_some()
                && cluster_sets.insert(tracked.template.latest.cluster_set_hash)
        })
        .flat_map(|tracked| tracked.template.latest.iter_cluster_names())
        .collect();
    let mut clusters: Vec<&Cluster> = names
        .into_iter()
        .filter_map(|name| context.get_cluster(name))
        .map(Arc::as_ref)
        .collect();
    clusters.sort_unstable_by(|first, second| first.name.cmp(&second.name));
    clusters
}

/// Whether revision `number` of `status` dispatches `rollout_template` to `cluster`.
fn is_dispatched(
    rollout_template: &RolloutTemplate,
    (status, number): (&RolloutStatus, u64),
    snapshot_cache: &SnapshotCache,
    cluster: &str,
) -> bool {
    let latest = &rollout_template.latest;
    if !latest.variants_by_cluster.contains_key(cluster) {
        return false;
    }
    let snapshot = snapshot_cache.get_by_revision(status.find_revision(number), &latest.template);
    let awaits_next_revision = snapshot.is_none() && status.superseded;
    snapshot
        .and_then(|snapshot| snapshot.get_variant(cluster))
        .map_or(
            number == status.revision && !awaits_next_revision,
            |variant| !variant.manifests.is_empty(),
        )
}
