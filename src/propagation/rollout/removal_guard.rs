//! Enforces `--removal-limit`: counts the removals of one change before any of them starts.
//!
//! A binding first records a removal as `Evaluating`. After the debounce interval all of them
//! become `Delete`, or `AwaitingApproval` if they exceed the limit. Every state is stored in the
//! bindings, so a restart releases no removal.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use super::waves::add_duration;
use crate::api::binding::{
    BindingSpec, RemovalAction, RemovalDecision, RemovalReason, includes_cluster,
};
use crate::api::object::ObjectKey;

/// The number of member objects that one change may remove without approval.
pub(crate) const DEFAULT_REMOVAL_LIMIT: usize = 50;
/// Removals within this interval of each other count as one change.
const REMOVAL_DEBOUNCE_INTERVAL: SignedDuration = SignedDuration::from_millis(500);
/// Keeps continuous removals in one namespace from delaying those of all others indefinitely.
const MAX_EVALUATION_DELAY: SignedDuration = SignedDuration::from_secs(30);

/// The objects to remove, by cluster name.
type RemovalsByCluster = BTreeMap<String, BTreeSet<ObjectKey>>;

/// Counts removals, and caches each decision until the binding stores it.
#[derive(Default)]
pub struct RemovalGuard {
    unevaluated_removals: HashMap<ObjectKey, RemovalsByCluster>,
    /// When the first and the last of `unevaluated_removals` were recorded.
    batch_time_range: Option<(Timestamp, Timestamp)>,
    decisions: HashMap<ObjectKey, (RemovalAction, BTreeSet<String>)>,
    /// The dependencies of workloads whose policy no longer has `propagateDeps`.
    detached_dependencies: HashSet<ObjectKey>,
    /// Dependencies that are not planned since startup. Any may have been detached before it.
    unplanned_dependencies: HashSet<ObjectKey>,
    /// The removals that awaited approval at startup. They count towards the first evaluation,
    /// since the previous hub may have stored only part of its decision.
    recovered_removal_count: usize,
    has_started: bool,
}

impl RemovalGuard {
    /// Records `spec`, the stored binding of `template`, or `None` if it has no binding.
    pub(crate) fn record_binding(
        &mut self,
        template: &ObjectKey,
        spec: Option<&BindingSpec>,
        now: impl FnOnce() -> Timestamp,
    ) {
        if !self.has_started && spec.is_some_and(|spec| !spec.required_by.is_empty()) {
            self.unplanned_dependencies.insert(template.clone());
        }
        let spec = spec.filter(|spec| !spec.pending_removals.is_empty());
        if spec.is_none() && self.unevaluated_removals.is_empty() && self.decisions.is_empty() {
            return;
        }
        let collect_by_action = |action| {
            spec.map(|spec| collect_removals(template, spec, |decision| decision.action == action))
                .unwrap_or_default()
        };
        if !self.has_started {
            self.recovered_removal_count += collect_by_action(RemovalAction::AwaitingApproval)
                .values()
                .map(BTreeSet::len)
                .sum::<usize>();
        }
        let mut evaluating = collect_by_action(RemovalAction::Evaluating);
        if let Some((action, mut clusters)) = self.decisions.remove(template) {
            clusters.retain(|cluster| evaluating.remove(cluster).is_some());
            self.decisions
                .extend((!clusters.is_empty()).then(|| (template.clone(), (action, clusters))));
        }
        if evaluating.is_empty() {
            self.unevaluated_removals.remove(template);
        } else if self.unevaluated_removals.get(template) != Some(&evaluating) {
            self.detached_dependencies.remove(template);
            let now = now();
            let open_batch = self
                .batch_time_range
                .filter(|_| !self.unevaluated_removals.is_empty());
            self.batch_time_range = Some((
                open_batch.map_or(now, |(first_recorded_at, _)| first_recorded_at),
                now,
            ));
            self.unevaluated_removals
                .insert(template.clone(), evaluating);
        }
    }

    /// Records that a plan of `template` is being applied.
    pub(crate) fn record_plan(&mut self, template: &ObjectKey) {
        self.unplanned_dependencies.remove(template);
    }

    /// Records that the policy of `template` no longer has `propagateDeps`. `prior` is its old
    /// binding.
    pub(crate) fn detach_dependencies(&mut self, template: &ObjectKey, prior: &BindingSpec) {
        self.detached_dependencies.extend(
            prior
                .dependencies
                .iter()
                .map(|dependency| dependency.object.to_key(template.namespace())),
        );
    }

    /// The action for a deletion that has not started. `recorded` is the action in the stored
    /// binding.
    pub(super) fn decide_removal_action(
        &self,
        template: &ObjectKey,
        cluster: &str,
        reason: RemovalReason,
        recorded: Option<RemovalAction>,
    ) -> RemovalAction {
        let decided = self
            .decisions
            .get(template)
            .filter(|(_, clusters)| clusters.contains(cluster));
        match (recorded, reason) {
            (Some(RemovalAction::Wait), _) => RemovalAction::Delete,
            (Some(RemovalAction::Evaluating), _) => {
                decided.map_or(RemovalAction::Evaluating, |(action, _)| *action)
            }
            _ if is_subject_to_removal_limit(reason) => RemovalAction::Evaluating,
            // Any other dependency was counted with its workload, or replaced by an edit of it.
            (_, RemovalReason::NoLongerRequired)
                if self.detached_dependencies.contains(template)
                    || self.unplanned_dependencies.contains(template) =>
            {
                RemovalAction::Evaluating
            }
            _ => RemovalAction::Delete,
        }
    }

    /// A guard that decides the removals of `template`, and of no other, as this one does.
    pub(super) fn copy_template_state(&self, template: &ObjectKey) -> Self {
        let copy_key =
            |keys: &HashSet<ObjectKey>| keys.get(template).into_iter().cloned().collect();
        let decision = self.decisions.get(template);
        Self {
            decisions: decision
                .map(|decision| (template.clone(), decision.clone()))
                .into_iter()
                .collect(),
            detached_dependencies: copy_key(&self.detached_dependencies),
            unplanned_dependencies: copy_key(&self.unplanned_dependencies),
            ..Self::default()
        }
    }

    /// When to call [`Self::evaluate_removals`]. `None` if no removal is unevaluated.
    pub(crate) fn get_next_deadline(&self) -> Option<Timestamp> {
        let (first_recorded_at, last_recorded_at) = self
            .batch_time_range
            .filter(|_| !self.unevaluated_removals.is_empty())?;
        Some(
            add_duration(last_recorded_at, REMOVAL_DEBOUNCE_INTERVAL)
                .min(add_duration(first_recorded_at, MAX_EVALUATION_DELAY)),
        )
    }

    /// The namespace of each template with unevaluated removals.
    pub(crate) fn iter_unevaluated_namespaces(&self) -> impl Iterator<Item = &str> {
        self.unevaluated_removals.keys().map(ObjectKey::namespace)
    }

    /// Decides all unevaluated removals. Call it when no template is queued for planning. Returns
    /// the templates to plan again, and the object count if it exceeds `limit`.
    pub(crate) fn evaluate_removals(&mut self, limit: usize) -> (Vec<ObjectKey>, Option<usize>) {
        let count = count_distinct_objects(self.unevaluated_removals.values())
            + std::mem::take(&mut self.recovered_removal_count);
        let excess_count = (count > limit).then_some(count);
        let action = if excess_count.is_some() {
            RemovalAction::AwaitingApproval
        } else {
            RemovalAction::Delete
        };
        let templates = self.unevaluated_removals.keys().cloned().collect();
        for (template, removals) in self.unevaluated_removals.drain() {
            let (decided, clusters) = self
                .decisions
                .entry(template)
                .or_insert((action, BTreeSet::new()));
            *decided = if *decided == action {
                action
            } else {
                RemovalAction::AwaitingApproval
            };
            clusters.extend(removals.into_keys());
        }
        (templates, excess_count)
    }

    /// Records that every binding of the initial list has been passed to [`Self::record_binding`].
    pub(crate) fn complete_initial_sync(&mut self) {
        if !std::mem::replace(&mut self.has_started, true) && self.unevaluated_removals.is_empty() {
            self.recovered_removal_count = 0;
        }
    }
}

/// Whether a policy or label edit can cause `reason`. Evictions and deleted templates are exempt.
fn is_subject_to_removal_limit(reason: RemovalReason) -> bool {
    matches!(
        reason,
        RemovalReason::Descheduled | RemovalReason::Omitted | RemovalReason::NoLongerRendered
    )
}

/// The number of removals that a hub would count for `bindings`, which were planned with no gate.
pub(crate) fn count_planned_removals<'a>(
    bindings: impl Iterator<Item = (&'a ObjectKey, &'a BindingSpec)>,
) -> usize {
    let is_counted = |decision: &RemovalDecision| {
        decision.action == RemovalAction::Delete && is_subject_to_removal_limit(decision.reason)
    };
    let pending_removals = bindings.filter(|(_, spec)| !spec.pending_removals.is_empty());
    let removal_sets: Vec<RemovalsByCluster> = pending_removals
        .map(|(template, spec)| collect_removals(template, spec, is_counted))
        .collect();
    count_distinct_objects(removal_sets.iter())
}

/// A dependency that several workloads share counts once.
fn count_distinct_objects<'a>(removal_sets: impl Iterator<Item = &'a RemovalsByCluster>) -> usize {
    let member_objects = removal_sets
        .flatten()
        .flat_map(|(cluster, objects)| objects.iter().map(move |object| (cluster, object)));
    member_objects.collect::<HashSet<_>>().len()
}

/// The objects of the removals that `is_included` accepts. Includes the dependencies on each
/// cluster that is no longer a target.
fn collect_removals(
    template: &ObjectKey,
    spec: &BindingSpec,
    is_included: impl Fn(&RemovalDecision) -> bool,
) -> RemovalsByCluster {
    let mut removals = RemovalsByCluster::new();
    let target_clusters = spec.list_target_clusters();
    for removal in spec
        .pending_removals
        .iter()
        .filter(|removal| is_included(&removal.decision))
    {
        for cluster in &removal.clusters {
            let dependencies = spec
                .dependencies
                .iter()
                .filter(|dependency| includes_cluster(&dependency.clusters, cluster));
            let dependencies =
                dependencies.filter(|_| target_clusters.binary_search(&cluster.as_str()).is_err());
            let objects = removal
                .objects
                .iter()
                .chain(dependencies.map(|dependency| &dependency.object));
            removals
                .entry(cluster.clone())
                .or_default()
                .extend(objects.map(|object| object.to_key(template.namespace())));
        }
    }
    removals
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::CONFIG_MAP;
    use crate::api::binding::{BindingDependency, ObjectRef, PendingRemoval};

    const NOW: fn() -> Timestamp = || Timestamp::UNIX_EPOCH;

    fn build_key(index: usize) -> ObjectKey {
        CONFIG_MAP.build_key("shop", &format!("c{index}"))
    }

    fn build_removal_spec(index: usize, action: RemovalAction) -> BindingSpec {
        let decision = RemovalDecision {
            action,
            reason: RemovalReason::Descheduled,
        };
        let objects = vec![ObjectRef::new("v1", &build_key(index))];
        let pending_removals = vec![PendingRemoval {
            decision,
            clusters: vec!["eu".into(), "us".into()],
            objects,
        }];
        BindingSpec {
            pending_removals,
            ..BindingSpec::default()
        }
    }

    fn get_decision(removal_guard: &RemovalGuard, index: usize, cluster: &str) -> RemovalAction {
        removal_guard.decide_removal_action(
            &build_key(index),
            cluster,
            RemovalReason::Descheduled,
            Some(RemovalAction::Evaluating),
        )
    }

    #[test]
    fn guard_defers_removals_above_limit_counting_dependencies_once() {
        for (limit, excess_count, action) in [
            (8, None, RemovalAction::Delete),
            (7, Some(8), RemovalAction::AwaitingApproval),
        ] {
            let mut removal_guard = RemovalGuard::default();
            for index in 0..3 {
                let shared_dependency = BindingDependency {
                    object: ObjectRef::new("v1", &build_key(9)),
                    ..BindingDependency::default()
                };
                let spec = BindingSpec {
                    dependencies: vec![shared_dependency],
                    ..build_removal_spec(index, RemovalAction::Evaluating)
                };
                removal_guard.record_binding(&build_key(index), Some(&spec), NOW);
            }
            assert_eq!(
                get_decision(&removal_guard, 0, "eu"),
                RemovalAction::Evaluating
            );
            assert_eq!(removal_guard.evaluate_removals(limit).1, excess_count);
            assert_eq!(
                (
                    get_decision(&removal_guard, 0, "eu"),
                    get_decision(&removal_guard, 0, "ap")
                ),
                (action, RemovalAction::Evaluating)
            );
        }
    }

    #[test]
    fn guard_caps_evaluation_delay_under_continuous_removals() {
        let mut removal_guard = RemovalGuard::default();
        for index in 0..100 {
            let now = || NOW() + REMOVAL_DEBOUNCE_INTERVAL * i32::try_from(index).unwrap();
            removal_guard.record_binding(
                &build_key(index),
                Some(&build_removal_spec(index, RemovalAction::Evaluating)),
                now,
            );
        }
        assert_eq!(
            removal_guard.get_next_deadline(),
            Some(NOW() + MAX_EVALUATION_DELAY)
        );
    }

    #[test]
    fn guard_counts_dependency_detached_before_restart() {
        let mut removal_guard = RemovalGuard::default();
        let spec = BindingSpec {
            required_by: vec![ObjectRef::default()],
            ..BindingSpec::default()
        };
        removal_guard.record_binding(&build_key(0), Some(&spec), NOW);
        removal_guard.complete_initial_sync();
        assert_eq!(
            removal_guard.decide_removal_action(
                &build_key(0),
                "eu",
                RemovalReason::NoLongerRequired,
                None
            ),
            RemovalAction::Evaluating
        );
        removal_guard.record_plan(&build_key(0));
        assert_eq!(
            removal_guard.decide_removal_action(
                &build_key(0),
                "eu",
                RemovalReason::NoLongerRequired,
                None
            ),
            RemovalAction::Delete
        );
    }

    #[test]
    fn guard_defers_removals_after_restart_with_partial_decision() {
        for (remaining_spec, expected) in [
            (
                Some(build_removal_spec(1, RemovalAction::Evaluating)),
                Some(4),
            ),
            (None, None),
        ] {
            let mut removal_guard = RemovalGuard::default();
            removal_guard.record_binding(
                &build_key(0),
                Some(&build_removal_spec(0, RemovalAction::AwaitingApproval)),
                NOW,
            );
            removal_guard.record_binding(&build_key(1), remaining_spec.as_ref(), NOW);
            removal_guard.complete_initial_sync();
            removal_guard.record_binding(
                &build_key(1),
                Some(&build_removal_spec(1, RemovalAction::Evaluating)),
                NOW,
            );
            assert_eq!(removal_guard.evaluate_removals(3).1, expected);
        }
    }
}
