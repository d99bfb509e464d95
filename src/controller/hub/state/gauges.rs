//! The gauge values of the metrics endpoint. They count stored state, so a standby reports the same
//! as the leader.

use std::collections::{BTreeMap, HashMap};

use super::cache::HubCache;
use crate::api::binding::SyncState;
use crate::api::condition;
use crate::api::health::ResourceHealth;
use crate::api::rollout::{Rollout, RolloutPhase, WaveState};

/// The maximum number of series of a metric that has a namespace label, apart from its remainder.
const MAX_SERIES_COUNT: usize = 200;
/// The label value of the remainder. It is not a valid name.
const REMAINDER_LABEL: &str = "_other";

/// Counts by namespace and one more label. Only nonzero counts have a series.
#[derive(Default)]
pub(crate) struct NamespacedCounts(BTreeMap<(String, String), usize>);

impl NamespacedCounts {
    fn increment_count(&mut self, namespace: &str, label: &str) {
        *self
            .0
            .entry((namespace.to_owned(), label.to_owned()))
            .or_default() += 1;
    }

    /// Merges the namespaces of the series beyond the limit. Every namespace gets one series before
    /// any gets two, so that one tenant cannot hide another's alerts.
    pub(crate) fn into_bounded_series(self) -> BTreeMap<(String, String), usize> {
        let mut ranked: Vec<(usize, (String, String), usize)> = Vec::new();
        for (labels, count) in self.0 {
            let previous = ranked
                .last()
                .filter(|(_, previous, _)| previous.0 == labels.0);
            ranked.push((previous.map_or(0, |(rank, ..)| rank + 1), labels, count));
        }
        ranked.sort();
        let mut series = BTreeMap::new();
        for (index, (_, (namespace, label), count)) in ranked.into_iter().enumerate() {
            let namespace = if index < MAX_SERIES_COUNT {
                namespace
            } else {
                REMAINDER_LABEL.to_owned()
            };
            *series.entry((namespace, label)).or_default() += count;
        }
        series
    }
}

pub(crate) struct ClusterGauges {
    pub(crate) name: String,
    pub(crate) is_ready: bool,
    pub(crate) orphaned_object_count: usize,
}

#[derive(Default)]
pub(crate) struct HubGauges {
    pub(crate) clusters: Vec<ClusterGauges>,
    pub(crate) member_object_counts: HashMap<(SyncState, ResourceHealth), usize>,
    /// By namespace and cluster.
    pub(crate) unhealthy_object_counts: NamespacedCounts,
    /// By namespace and state: the rollouts that need an operator.
    pub(crate) stopped_rollout_counts: NamespacedCounts,
    pub(crate) unscheduled_template_count: usize,
    pub(crate) queued_template_count: usize,
}

impl HubGauges {
    pub(crate) fn count_rollouts<'a>(&mut self, rollouts: impl Iterator<Item = &'a Rollout>) {
        for rollout @ Rollout { status, .. } in rollouts {
            let needs_approval =
                (status.waves.iter()).any(|wave| wave.state == WaveState::AwaitingApproval);
            let state = match status.phase {
                RolloutPhase::RolledBack | RolloutPhase::Halted => status.phase.to_string(),
                RolloutPhase::Progressing if needs_approval => {
                    WaveState::AwaitingApproval.to_string()
                }
                _ => continue,
            };
            self.stopped_rollout_counts
                .increment_count(&rollout.metadata.namespace, &state);
        }
    }

    pub(crate) fn from_cache(cache: &HubCache) -> Self {
        let mut gauges = Self::default();
        gauges
            .clusters
            .extend(cache.context.clusters.iter().map(|cluster| {
                ClusterGauges {
                    name: cluster.name.clone(),
                    is_ready: cluster.is_ready(),
                    orphaned_object_count: cluster
                        .status
                        .orphaned_resources
                        .iter()
                        .map(|orphans| orphans.count)
                        .sum(),
                }
            }));
        for (_, state) in cache.templates.iter() {
            gauges.queued_template_count += usize::from(state.phase().is_outdated());
            let Some(binding) = state.binding() else {
                continue;
            };
            for group in &binding.status.clusters {
                *gauges
                    .member_object_counts
                    .entry((group.state, group.health))
                    .or_default() += group.names.len();
                if group.health == ResourceHealth::Unhealthy {
                    for cluster in group.names.iter() {
                        gauges
                            .unhealthy_object_counts
                            .increment_count(&binding.metadata.namespace, cluster);
                    }
                }
            }
            let scheduled =
                condition::find_condition(&binding.status.conditions, condition::SCHEDULED);
            if binding.spec.policy.is_some()
                && scheduled.is_some_and(|scheduled| !scheduled.is_true())
            {
                gauges.unscheduled_template_count += 1;
            }
        }
        gauges
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn series_beyond_the_limit_are_summed_and_hide_no_namespace() {
        let mut counts = NamespacedCounts::default();
        for index in 0..10 * MAX_SERIES_COUNT {
            counts.increment_count(
                &format!("a-{}", index % 100),
                &format!("cluster-{}", index / 100),
            );
        }
        counts.increment_count("z", "cluster-19");
        let series = counts.into_bounded_series();
        assert!(series.len() <= MAX_SERIES_COUNT + 20);
        assert_eq!(series.values().sum::<usize>(), 10 * MAX_SERIES_COUNT + 1);
        assert_eq!(series[&("z".into(), "cluster-19".into())], 1);
    }

    #[test]
    fn only_rollouts_that_need_an_operator_are_counted() {
        let rollouts = [
            ("RolledBack", "Failed"),
            ("Halted", "Failed"),
            ("Progressing", "AwaitingApproval"),
            ("Progressing", "Updating"),
            ("Paused", "AwaitingApproval"),
            ("Complete", "Done"),
        ]
        .map(|(phase, state)| {
            let status = json!({"phase": phase, "waves": [{"name": "canary", "state": state}]});
            Rollout {
                status: serde_json::from_value(status).unwrap(),
                ..Rollout::default()
            }
        });
        let mut gauges = HubGauges::default();
        gauges.count_rollouts(rollouts.iter());
        let series = gauges.stopped_rollout_counts.into_bounded_series();
        let actual: Vec<_> = series
            .iter()
            .map(|((_, state), count)| (state.as_str(), *count))
            .collect();
        assert_eq!(
            actual,
            [("AwaitingApproval", 1), ("Halted", 1), ("RolledBack", 1)]
        );
    }
}
