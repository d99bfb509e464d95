//! The in-memory state of all rollouts: stored Rollouts, planned templates and pending writes.

mod gate_inputs;
mod loading;
mod reconcile;
mod scheduler;
mod secrets;
mod undecodable;

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::{SignedDuration, Timestamp};
use ring::hmac;

pub(crate) use self::gate_inputs::GateInputs;
use self::reconcile::DELETION_DEBOUNCE;
use self::undecodable::UndecodableRollout;
use super::deadline_queue::DeadlineQueue;
use super::health::RevisionHealth;
use super::membership::{RolloutPartition, TrackedTemplate};
use super::pages::{ListPage, PageCache};
use super::revision_gate::GateOutput;
use super::snapshot::{RenderSnapshot, SnapshotCache, is_config_map_or_secret};
use super::waves::add_duration;
use crate::api::object::ObjectKey;
use crate::api::rollout::Rollout;

/// A deleted policy stays active this long, so `kubectl delete -f DIR` releases no failed revision.
/// A restart begins the delay again.
const POLICY_RELEASE_DELAY: SignedDuration = SignedDuration::from_secs(5);
/// The requeue interval of a rollout that waits for a template's plan.
const UNPLANNED_POLL_INTERVAL: SignedDuration = SignedDuration::from_secs(2);

/// The hub state that rollouts read.
pub(crate) trait RolloutHealthSource {
    /// The health of the work that was last dispatched to `cluster` for `template`.
    fn get_health(&self, template: &ObjectKey, cluster: &str) -> RevisionHealth;
    /// The time since the start of the last probe that `cluster` is known to have answered.
    fn get_probe_age(&self, cluster: &str) -> Option<SignedDuration>;
    /// Whether an input of the last plan of `template` has changed, so that its health is unknown.
    fn is_plan_outdated(&self, template: &ObjectKey) -> bool;
    /// Whether `template` is confirmed not to exist, or is being deleted.
    fn is_template_deleted(&self, template: &ObjectKey) -> bool;
    /// Whether `template` has a binding, in which case it is planned even after its deletion.
    fn has_binding(&self, template: &ObjectKey) -> bool;
}

/// A Rollout to store. Its snapshots and pages must be stored first.
pub(crate) struct RolloutWrite {
    /// In its stored form. Has an empty resourceVersion if the Rollout must be created.
    pub(crate) rollout: Rollout,
    /// The snapshots that `rollout` references and that are not stored yet.
    pub(crate) snapshots: Vec<Arc<RenderSnapshot>>,
    /// The pages that `rollout` references and that are not stored yet.
    pub(crate) pages: Vec<Arc<ListPage>>,
    /// Whether the stored Rollout has a `status.writeError` already.
    pub(crate) has_stored_error: bool,
}

/// The requests of one reconcile. Report the end of each to [`RolloutStore::record_request_success`]
/// or [`RolloutStore::record_request_failure`]: its partition is not reconciled until then.
#[derive(Default)]
pub(crate) struct RolloutChanges {
    /// Pass each stored result to [`RolloutStore::load_rollout`].
    pub(crate) writes: Vec<RolloutWrite>,
    /// Report each completed deletion to [`RolloutStore::handle_rollout_deleted`].
    pub(crate) deletions: Vec<Rollout>,
    /// Report a probe that succeeds to [`RolloutStore::enqueue_soaking_rollouts`].
    pub(crate) clusters_to_probe: HashSet<String>,
    /// Whether a partition was regrouped, as it is whenever a snapshot can have lost a reference.
    pub(crate) has_regrouped: bool,
}

/// All Rollouts, snapshots and gated templates of a hub.
///
/// Its times are on the observed clock, which is monotonic and stops while the hub does.
pub struct RolloutStore {
    pub(super) hash_key: hmac::Key,
    pub(super) snapshot_cache: SnapshotCache,
    page_cache: PageCache,
    /// By [`Self::get_partition_name`].
    partitions: HashMap<String, RolloutPartition>,
    /// The namespaces of cluster-wide rollouts. They share the partition of the cluster scope.
    merged_namespaces: HashSet<String>,
    /// The ids of the snapshots and pages that are stored in Secrets.
    stored_ids: HashSet<String>,
    /// The ids whose Secrets the hub is deleting. No write may store them meanwhile.
    deleting_ids: HashSet<String>,
    /// The number of `stored_ids` that something other than this hub has deleted.
    deletion_count: u64,
    /// The decode error of each stored snapshot that has one, by id.
    snapshot_errors: HashMap<String, String>,
    /// By the key of the Rollout object.
    undecodable_rollouts: HashMap<ObjectKey, UndecodableRollout>,
    /// The names of the partitions that have work.
    partition_queue: DeadlineQueue<String>,
    /// The wall clock minus the observed clock.
    wall_offset: SignedDuration,
    first_reconcile_at: Option<Timestamp>,
    /// The deadline of work that is due at once.
    last_pass_at: Timestamp,
    /// Templates that need a new plan. The hub drains this list.
    pub(crate) dirty_templates: Vec<ObjectKey>,
}

impl RolloutStore {
    /// An empty store that computes snapshot ids with `hash_key`.
    pub fn new(hash_key: hmac::Key) -> Self {
        Self {
            hash_key,
            snapshot_cache: SnapshotCache::default(),
            page_cache: PageCache::default(),
            partitions: HashMap::default(),
            merged_namespaces: HashSet::default(),
            stored_ids: HashSet::default(),
            deleting_ids: HashSet::default(),
            deletion_count: 0,
            snapshot_errors: HashMap::default(),
            undecodable_rollouts: HashMap::default(),
            partition_queue: DeadlineQueue::default(),
            wall_offset: SignedDuration::ZERO,
            first_reconcile_at: None,
            last_pass_at: Timestamp::MIN,
            dirty_templates: Vec::new(),
        }
    }

    fn get_partition_name<'a>(&self, namespace: &'a str) -> &'a str {
        if self.merged_namespaces.contains(namespace) {
            ""
        } else {
            namespace
        }
    }

    /// The partition of `key`, which is a template's key or a root key.
    pub(super) fn get_partition(&self, key: &ObjectKey) -> Option<&RolloutPartition> {
        self.partitions
            .get(self.get_partition_name(key.namespace()))
    }

    fn get_partition_mut(&mut self, key: &ObjectKey) -> Option<&mut RolloutPartition> {
        let name = self.get_partition_name(key.namespace());
        self.partitions.get_mut(name)
    }

    fn merge_namespace(&mut self, namespace: &str) {
        if !self.get_partition_name(namespace).is_empty() {
            self.merged_namespaces.insert(namespace.to_owned());
            let partition = self.partitions.remove(namespace).unwrap_or_default();
            self.partitions
                .entry(String::new())
                .or_default()
                .merge_partition(partition);
            self.enqueue_regroup("");
        }
    }

    /// Iterates over all cached Rollouts.
    pub(crate) fn iter_rollouts(&self) -> impl Iterator<Item = &Rollout> {
        self.iter_rollouts_in_scope("")
    }

    /// Iterates over the Rollouts of `namespace` and possibly others. An empty one means all.
    pub(crate) fn iter_rollouts_in_scope(&self, namespace: &str) -> impl Iterator<Item = &Rollout> {
        let partition = self
            .partitions
            .get(self.get_partition_name(namespace))
            .filter(|_| !namespace.is_empty());
        let all_partitions = namespace
            .is_empty()
            .then(|| self.partitions.values())
            .into_iter()
            .flatten();
        partition
            .into_iter()
            .chain(all_partitions)
            .flat_map(|partition| partition.rollouts.values())
            .map(|cached_rollout| &cached_rollout.rollout)
    }

    /// The Rollout whose root template or policy is `root_key`.
    pub(crate) fn get_rollout(&self, root_key: &ObjectKey) -> Option<&Rollout> {
        Some(
            &self
                .get_partition(root_key)?
                .rollouts
                .get(root_key)?
                .rollout,
        )
    }

    /// Records the `output` of the template's [`RevisionGate`](super::RevisionGate). `None` means
    /// that `template` is not gated or no longer exists.
    pub(crate) fn record_gate_output(
        &mut self,
        template: &ObjectKey,
        output: Option<GateOutput>,
        now: impl FnOnce() -> Timestamp,
    ) {
        let namespace = template.namespace();
        let Some(GateOutput::Gated {
            policy,
            rollout_template,
            has_removals,
        }) = output
        else {
            self.record_suspended_template(template);
            return self.untrack_template(
                template,
                output.map(|_| add_duration(now(), DELETION_DEBOUNCE.interval)),
            );
        };
        if policy.as_ref().is_some_and(|policy| {
            policy.is_grouped_by_policy() && policy.key.namespace().is_empty()
        }) {
            self.merge_namespace(namespace);
        }
        let partition_name = self.get_partition_name(namespace);
        let partition = self
            .partitions
            .entry(partition_name.to_owned())
            .or_default();
        partition.deleted_dependencies.remove(template);
        let previous = partition.templates.remove(template);
        let now = now();
        let unchanged = previous
            .as_ref()
            .filter(|previous| previous.template.latest.id == rollout_template.latest.id);
        let changed_at = unchanged.map_or(now, |previous| previous.changed_at);
        let deselected = previous
            .as_ref()
            .filter(|previous| policy.is_none() && previous.policy.is_some());
        let released_at = deselected.map(|previous| {
            previous
                .released_at
                .unwrap_or(add_duration(now, POLICY_RELEASE_DELAY))
        });
        let placeholder = (policy.is_none() && previous.is_none())
            .then(|| partition.restore_placeholder_policy(template))
            .flatten();
        partition.ungated_templates.remove(template);
        let released_at = released_at.or(placeholder
            .as_ref()
            .map(|_| add_duration(now, POLICY_RELEASE_DELAY)));
        let policy = policy
            .or_else(|| deselected?.policy.clone())
            .or(placeholder);
        let needs_regroup = unchanged.is_none_or(|unchanged_template| {
            (&unchanged_template.policy, unchanged_template.released_at) != (&policy, released_at)
        });
        // Indexed before the regroup, since the binding that is stored next can require these.
        let dependencies = rollout_template
            .latest
            .list_dependencies()
            .filter(|_| needs_regroup && policy.is_some());
        for configuration in dependencies.filter(is_config_map_or_secret) {
            if partition.dependencies.insert(configuration.clone(), true) != Some(true) {
                self.dirty_templates.push(configuration);
            }
        }
        let has_changed = needs_regroup || previous.is_some_and(|previous| previous.has_changed);
        let tracked = TrackedTemplate {
            template: rollout_template,
            policy,
            released_at,
            changed_at,
            has_changed,
            is_dispatch_pending: true,
            has_removals,
        };
        partition.templates.insert(template.clone(), tracked);
        if needs_regroup {
            self.enqueue_regroup(namespace);
        }
    }

    /// Records that `template` was planned with no gate. For a deleted dependency, `deadline` is
    /// when its member objects may be removed.
    fn untrack_template(&mut self, template: &ObjectKey, deadline: Option<Timestamp>) {
        // Such a template counts as unplanned, so that its Rollout is neither advanced nor deleted.
        let has_snapshot_error = self.find_snapshot_error(template).is_some();
        let Some(partition) = self.get_partition_mut(template) else {
            return;
        };
        let mut needs_regroup =
            partition.templates.remove(template).is_some() || partition.is_template_gated(template);
        if partition.roots_by_template.contains_key(template) && !has_snapshot_error {
            partition.ungated_templates.insert(template.clone());
        }
        if deadline.is_none() {
            partition.deleted_dependencies.remove(template);
        } else if !partition.deleted_dependencies.contains_key(template) {
            partition
                .deleted_dependencies
                .insert(template.clone(), deadline);
            needs_regroup = true;
        }
        if needs_regroup {
            self.enqueue_regroup(template.namespace());
        }
    }

    /// Records that the last plan of `template` was dispatched to the members.
    pub(crate) fn record_dispatch(&mut self, template: &ObjectKey) {
        if let Some(tracked) = self
            .get_partition_mut(template)
            .and_then(|partition| partition.templates.get_mut(template))
        {
            tracked.is_dispatch_pending = false;
            self.enqueue_rollout(template);
        }
    }

    /// Whether the rollout of `template` is in progress and `cluster` is not on its fallback
    /// revision. Health-based failover is then suppressed in favor of a rollback.
    pub(crate) fn is_on_canary_revision(&self, template: &ObjectKey, cluster: &str) -> bool {
        let cached_rollout = self
            .get_partition(template)
            .and_then(|partition| partition.get_rollout_by_template(template));
        let pin = cached_rollout
            .filter(|cached_rollout| cached_rollout.rollout.status.phase.is_in_progress())
            .map(|cached_rollout| cached_rollout.get_pin(cluster));
        pin.is_some_and(|pin| pin.revision != pin.fallback)
    }

    fn get_root_key(&self, template: &ObjectKey) -> Option<&ObjectKey> {
        self.get_partition(template)?
            .roots_by_template
            .get(template)
    }
}
