//! Records the effect of each policy on one template, for lint findings and policy statuses.

use super::cluster_set::ClusterSet;
use crate::api::cluster::Cluster;
use crate::api::condition::{Condition, ScheduledReason};
use crate::api::object::{ObjectExt, ObjectKey, SelectorTarget, format_truncated_list};
use crate::api::selector::ResourceSelector;
use crate::api::{budget, selector};
use crate::propagation::overrides::{
    AppliedRule, CompiledOverridePolicy, OverrideError, OverrideOutcome, OverridePolicyIndex,
    OverriderRef, PatchWarning, PatchWarningKind,
};
use crate::propagation::plan::{PlanContext, PolicySkipReason, ResourceTemplate};
use crate::propagation::scheduler::ScheduleResult;

/// Where the planned objects were read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputMode {
    /// Files. No API server has validated or defaulted the objects.
    Offline,
    /// A hub's API server.
    Live,
}

impl InputMode {
    pub(crate) fn is_offline(self) -> bool {
        self == Self::Offline
    }

    /// Returns the text to append to `error` if missing server defaults may have caused it.
    pub(crate) fn get_error_hint(self, error: &OverrideError) -> &'static str {
        match self {
            Self::Offline => error.get_offline_hint(),
            Self::Live => "",
        }
    }
}

/// One effect of a policy on a template. Rare, large payloads are boxed.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum UsageEvent {
    /// The resource selector at this index selects the template.
    Selected(usize),
    /// The resource selector at this index matches, but the policy does not claim the template.
    Skipped(usize, PolicySkipReason),
    /// Scheduling or replica division failed with this message.
    Unschedulable(Box<str>),
    /// The rule at this index was applied.
    RuleApplied(usize),
    /// The rule at this index matches a cluster on which an error or an `omit` ended rendering.
    RuleNotReached(usize),
    /// The rule at this index omits the template from a cluster that has assigned replicas.
    DropsReplicas(usize),
    /// The rule at this index, or else the template, sets a field that is not propagated.
    FieldIgnored(Option<usize>, Box<str>),
    /// This overrider of the rule at this index changed nothing on any cluster.
    NoopPatch(usize, Box<OverriderRef>),
    /// The rule at this index caused this warning.
    PatchWarning(usize, Box<PatchWarning>),
    /// A patch failed on the clusters in this formatted list.
    PatchFailed(Box<(OverrideError, String)>),
}

/// The effects of one policy on a template.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PolicyUsage {
    pub(crate) policy: ObjectKey,
    pub(crate) clusters: ClusterSet,
    /// Sorted.
    pub(crate) events: Vec<UsageEvent>,
}

/// One template's contribution to the policy statuses. It contains only what the statuses depend
/// on, so an equal value requires no status update.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TemplateUsage(pub(crate) Vec<PolicyUsage>);

impl TemplateUsage {
    /// Records the scheduling result. `claim` is the key and the selectors of the claiming policy,
    /// and `scheduled` is the `Scheduled` condition.
    pub(crate) fn new(
        template: SelectorTarget,
        claim: Option<(&ObjectKey, &[ResourceSelector])>,
        schedule_result: &ScheduleResult,
        scheduled: &Condition,
    ) -> Self {
        let mut usage = Self::default();
        if let Some((policy, selectors)) = claim {
            let policy_usage = usage.get_or_insert_policy(policy);
            policy_usage.clusters = ClusterSet::from_names(
                schedule_result
                    .clusters
                    .iter()
                    .map(|target| target.name.as_str()),
            );
            policy_usage.record_selectors(selectors, template);
            let is_unschedulable = !scheduled.is_true()
                && !scheduled.has_reason(ScheduledReason::Lazy)
                && !scheduled.has_reason(ScheduledReason::InvalidPolicy);
            if is_unschedulable || scheduled.has_reason(ScheduledReason::NotDivided) {
                usage.record_unschedulable(policy, &scheduled.message);
            }
        }
        usage
    }

    /// Records that the template that `policy` claims is not propagated because of `message`.
    pub(crate) fn record_unschedulable(&mut self, policy: &ObjectKey, message: &str) {
        self.get_or_insert_policy(policy)
            .record_event(UsageEvent::Unschedulable(message.into()));
    }

    /// Records the propagation policies other than `claiming_policy` that select `template`.
    pub(crate) fn record_skips(
        &mut self,
        context: &PlanContext,
        template: &ResourceTemplate,
        claiming_policy: Option<&ObjectKey>,
    ) {
        for (policy, reason) in context.find_skipped_policies(template, claiming_policy) {
            for index in selector::iter_matching_indices(
                &policy.spec.resource_selectors,
                template.as_selector_target(),
            ) {
                self.get_or_insert_policy(&policy.key)
                    .record_event(UsageEvent::Skipped(index, reason.clone()));
            }
        }
    }

    /// Records the `outcomes` of applying `policies` to `object` for `clusters`.
    pub(crate) fn record_overrides(
        &mut self,
        policies: &OverridePolicyIndex,
        object: SelectorTarget,
        clusters: &[&Cluster],
        outcomes: &[OverrideOutcome],
    ) {
        let candidates = policies.list_candidates(object);
        if candidates.is_empty() {
            return;
        }
        for outcome in outcomes {
            let iter_clusters = || outcome.cluster_indices.iter().map(|index| clusters[*index]);
            let cluster_set =
                ClusterSet::from_names(iter_clusters().map(|cluster| cluster.name.as_str()));
            let overridden = outcome.result.as_ref().ok();
            // A namespaced policy may match a label that a cluster-scoped policy added.
            let patched = overridden
                .map(|overridden| overridden.object.as_selector_target())
                .filter(|patched| patched.labels != object.labels);
            for policy in &candidates {
                if budget::check_cpu_time().is_err() {
                    return;
                }
                let targets = [Some(object), patched.filter(|_| policy.is_namespaced())];
                for target in targets
                    .into_iter()
                    .flatten()
                    .filter(|target| policy.compute_match_priority(*target).is_some())
                {
                    let policy_usage = self.get_or_insert_policy(&policy.key);
                    policy_usage.record_selectors(policy.selectors(), target);
                    if overridden.is_none_or(|overridden| overridden.is_omitted) {
                        policy_usage
                            .record_unreached_rules(policy, &iter_clusters().collect::<Vec<_>>());
                    }
                }
            }
            for applied in overridden
                .iter()
                .flat_map(|overridden| &overridden.applied_rules)
            {
                if budget::check_cpu_time().is_err() {
                    return;
                }
                self.get_or_insert_policy(&applied.policy.key)
                    .record_applied_rule(applied, &cluster_set);
            }
            if let Err(error @ OverrideError { rule: Some(_), .. }) = &outcome.result {
                let names = format_truncated_list(iter_clusters().map(|cluster| &cluster.name), 5);
                self.get_or_insert_policy(&error.policy)
                    .record_event(UsageEvent::PatchFailed(Box::new((error.clone(), names))));
            }
        }
    }

    /// Records the `omit` rules in `outcomes`, whose clusters have assigned replicas.
    pub(crate) fn record_dropped_replicas(&mut self, outcomes: &[OverrideOutcome]) {
        let applied = outcomes
            .iter()
            .filter_map(|outcome| outcome.result.as_ref().ok())
            .flat_map(|overridden| &overridden.applied_rules);
        for applied in applied.filter(|applied| applied.is_omit_rule()) {
            self.get_or_insert_policy(&applied.policy.key)
                .record_event(UsageEvent::DropsReplicas(applied.rule_index));
        }
    }

    /// Records that the template's `field` is not propagated. `policy` claims the template.
    pub(crate) fn record_ignored_field(&mut self, policy: &ObjectKey, field: &str) {
        let message =
            format!("{field} is not propagated: a controller on each member sets this field");
        self.get_or_insert_policy(policy)
            .record_event(UsageEvent::FieldIgnored(None, message.into()));
    }

    /// Records that the JSON Pointer `path`, which the rule `applied` writes, is not propagated.
    pub(crate) fn record_sanitized_path(&mut self, applied: &AppliedRule, path: &str) {
        let message = format!("{path} is not propagated: this field is specific to each cluster");
        self.get_or_insert_policy(&applied.policy.key)
            .record_event(UsageEvent::FieldIgnored(
                Some(applied.rule_index),
                message.into(),
            ));
    }

    /// Iterates over the policies whose statuses depend on this usage.
    pub(crate) fn iter_policies(&self) -> impl Iterator<Item = &ObjectKey> {
        self.0.iter().map(|policy_usage| &policy_usage.policy)
    }

    fn get_or_insert_policy(&mut self, policy: &ObjectKey) -> &mut PolicyUsage {
        let index = self
            .0
            .binary_search_by(|policy_usage| policy_usage.policy.cmp(policy))
            .unwrap_or_else(|index| {
                self.0.insert(
                    index,
                    PolicyUsage {
                        policy: policy.clone(),
                        clusters: ClusterSet::default(),
                        events: Vec::new(),
                    },
                );
                index
            });
        &mut self.0[index]
    }
}

impl PolicyUsage {
    /// Returns whether `event` is new.
    fn record_event(&mut self, event: UsageEvent) -> bool {
        let Err(index) = self.events.binary_search(&event) else {
            return false;
        };
        self.events.insert(index, event);
        true
    }

    fn record_selectors(&mut self, selectors: &[ResourceSelector], object: SelectorTarget) {
        for index in selector::iter_matching_indices(selectors, object) {
            self.record_event(UsageEvent::Selected(index));
        }
    }

    fn record_unreached_rules(&mut self, policy: &CompiledOverridePolicy, clusters: &[&Cluster]) {
        for (index, rule) in policy.rules().iter().enumerate() {
            let matches_cluster = |cluster: &Cluster| {
                rule.target_cluster
                    .as_ref()
                    .is_none_or(|affinity| selector::matches_affinity(affinity, cluster))
            };
            let matching: Vec<_> = clusters
                .iter()
                .filter(|cluster| matches_cluster(cluster))
                .map(|cluster| cluster.name.as_str())
                .collect();
            if !matching.is_empty() {
                self.clusters.insert_all(&ClusterSet::from_names(matching));
                self.record_event(UsageEvent::RuleNotReached(index));
            }
        }
    }

    /// Records an applied rule. An overrider is a no-op only if it is one on every cluster.
    fn record_applied_rule(&mut self, applied: &AppliedRule, clusters: &ClusterSet) {
        self.clusters.insert_all(clusters);
        let is_first_application = self.record_event(UsageEvent::RuleApplied(applied.rule_index));
        let is_noop = |overrider: &OverriderRef| {
            applied.warnings.contains(&PatchWarning {
                overrider: *overrider,
                kind: PatchWarningKind::Unchanged,
            })
        };
        if !is_first_application {
            // The events are sorted, so those of one rule are adjacent.
            let find_boundary = |rule_index: usize| {
                self.events.partition_point(|event| match event {
                    UsageEvent::NoopPatch(index, _) => *index < rule_index,
                    UsageEvent::PatchWarning(..) | UsageEvent::PatchFailed(_) => false,
                    _ => true,
                })
            };
            let range = find_boundary(applied.rule_index)..find_boundary(applied.rule_index + 1);
            let has_effect = |event: &mut UsageEvent| matches!(event, UsageEvent::NoopPatch(_, overrider) if !is_noop(overrider));
            self.events.extract_if(range, has_effect).for_each(drop);
        }
        for warning in &applied.warnings {
            match warning.kind {
                PatchWarningKind::Unchanged if is_first_application => self.record_event(
                    UsageEvent::NoopPatch(applied.rule_index, Box::new(warning.overrider)),
                ),
                PatchWarningKind::Unchanged => continue,
                _ => self.record_event(UsageEvent::PatchWarning(
                    applied.rule_index,
                    Box::new(warning.clone()),
                )),
            };
        }
    }
}
