//! Selects the rollout policy of a template, and assigns clusters to waves.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use crate::api::cluster::Cluster;
use crate::api::decode::get_decode_error;
use crate::api::object::{ObjectExt, ObjectKey, SelectorTarget};
use crate::api::rollout::Rollout;
use crate::api::rollout_policy::{RolloutGrouping, RolloutPolicySpec, WaveSpec};
use crate::api::selector::{ResourceSelector, SelectorIndex};
use crate::api::{
    CLUSTER_ROLLOUT_POLICY, ROLLOUT_POLICY, ValidationErrors, decode_field, selector,
};

/// The implicit last wave, for clusters that match no other. Validation rejects this name.
const DEFAULT_WAVE_NAME: &str = "(rest)";

/// A RolloutPolicy or a ClusterRolloutPolicy.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CompiledRolloutPolicy {
    /// The policy's kind, namespace and name.
    pub(crate) key: ObjectKey,
    /// `metadata.generation`; 0 offline.
    pub(crate) generation: i64,
    /// Includes the default wave. An invalid policy has only that wave, its selectors and grouping.
    pub(crate) spec: RolloutPolicySpec,
    /// If set, the policy blocks its rollouts, so that an invalid edit releases no revision.
    pub(crate) validation_errors: Option<ValidationErrors>,
    /// Whether this replaces a deleted policy, to keep a failed revision blocked.
    pub(crate) is_placeholder: bool,
}

impl CompiledRolloutPolicy {
    /// Whether `key` names a RolloutPolicy or a ClusterRolloutPolicy.
    pub(crate) fn is_policy_key(key: &ObjectKey) -> bool {
        ROLLOUT_POLICY.matches_key(key) || CLUSTER_ROLLOUT_POLICY.matches_key(key)
    }

    /// Decodes and validates `object`.
    pub(crate) fn from_object(object: &Value) -> Self {
        let (mut spec, validation_errors) = match RolloutPolicySpec::from_object(object) {
            Ok(spec) => (spec, None),
            Err(validation_errors) => {
                let resource_selectors = decode_selectors_leniently(object);
                let grouping = RolloutGrouping::deserialize(&object["spec"]["grouping"]).ok();
                (
                    RolloutPolicySpec {
                        resource_selectors,
                        grouping,
                        ..Default::default()
                    },
                    Some(validation_errors),
                )
            }
        };
        spec.waves.push(WaveSpec {
            name: DEFAULT_WAVE_NAME.into(),
            ..WaveSpec::default()
        });
        Self {
            key: object.to_key(),
            generation: object.generation(),
            spec,
            validation_errors,
            is_placeholder: false,
        }
    }

    /// The placeholder for the removed policy of `rollout`.
    pub(crate) fn build_placeholder(rollout: &Rollout) -> Option<Arc<Self>> {
        let spec = RolloutPolicySpec {
            waves: vec![WaveSpec {
                name: DEFAULT_WAVE_NAME.into(),
                ..WaveSpec::default()
            }],
            grouping: Self::is_policy_key(&rollout.get_root_key())
                .then_some(RolloutGrouping::Policy),
            ..RolloutPolicySpec::default()
        };
        Some(Arc::new(Self {
            key: rollout.get_policy_key()?,
            generation: 0,
            spec,
            validation_errors: None,
            is_placeholder: true,
        }))
    }

    /// Whether all selected templates share one Rollout.
    pub(crate) fn is_grouped_by_policy(&self) -> bool {
        self.spec.grouping == Some(RolloutGrouping::Policy)
    }

    /// Whether the policy's scope and selectors match `selector_target`.
    pub(crate) fn matches_target(&self, selector_target: SelectorTarget<'_>) -> bool {
        ["", selector_target.namespace].contains(&self.key.namespace())
            && selector::compute_match_priority(&self.spec.resource_selectors, selector_target)
                .is_some()
    }

    /// Moves each of `primaries` to the last wave that has a cluster, since a standby cannot replay
    /// all that an updated primary writes.
    pub(crate) fn defer_clusters<W>(waves: &mut [(W, Vec<&str>)], primaries: &[String]) {
        let last_index = waves.iter().rposition(|(_, names)| !names.is_empty());
        let Some(((_, last), earlier)) =
            last_index.and_then(|index| waves[..=index].split_last_mut())
        else {
            return;
        };
        for primary in primaries {
            for (_, names) in &mut *earlier {
                last.extend(names.extract_if(.., |name| *name == primary.as_str()));
            }
            last.sort_unstable();
        }
    }

    /// Assigns each of `clusters` to the first matching wave. An empty default wave is omitted.
    pub(crate) fn assign_waves<'c>(
        &self,
        clusters: impl IntoIterator<Item = &'c Cluster>,
    ) -> Vec<(&WaveSpec, Vec<&'c str>)> {
        let mut waves: Vec<_> = self
            .spec
            .waves
            .iter()
            .map(|wave| (wave, Vec::new()))
            .collect();
        for cluster in clusters {
            let matches_cluster = |wave: &WaveSpec| {
                wave.clusters
                    .as_ref()
                    .is_none_or(|affinity| selector::matches_affinity(affinity, cluster))
            };
            if let Some((_, names)) = waves.iter_mut().find(|(wave, _)| matches_cluster(wave)) {
                names.push(cluster.name.as_str());
            }
        }
        waves.pop_if(|(_, names)| names.is_empty());
        waves
    }
}

/// The selectors of an invalid policy. If they are unreadable, any template in its scope can depend
/// on the policy, which must not count as deleted.
fn decode_selectors_leniently(object: &Value) -> Vec<ResourceSelector> {
    match decode_field(&object["spec"], "resourceSelectors") {
        Ok((selectors, _)) => selectors,
        Err(_) if get_decode_error(object).is_some() => vec![ResourceSelector {
            api_version: "*".into(),
            kind: "*".into(),
            ..ResourceSelector::default()
        }],
        Err(_) => Vec::new(),
    }
}

/// All rollout policies, indexed by resource selector.
pub(crate) type RolloutPolicyIndex = SelectorIndex<Arc<CompiledRolloutPolicy>>;

impl RolloutPolicyIndex {
    /// Adds a policy or replaces its earlier version.
    pub(crate) fn insert(&mut self, policy: Arc<CompiledRolloutPolicy>) {
        self.insert_with_selectors(
            policy.key.clone(),
            &policy.spec.resource_selectors,
            policy.clone(),
        );
    }

    /// The policy that gates a template. Precedence: namespaced, then selector priority, then name.
    pub(crate) fn find_gating_policy(
        &self,
        selector_target: SelectorTarget<'_>,
    ) -> Option<&Arc<CompiledRolloutPolicy>> {
        let ranked_policies = self
            .find_candidates_by_labels(selector_target)
            .into_iter()
            .filter_map(|policy| {
                let priority = selector::compute_match_priority(
                    &policy.spec.resource_selectors,
                    selector_target,
                )?;
                Some((
                    (
                        policy.key.namespace().is_empty(),
                        Reverse(priority),
                        policy.key.name(),
                    ),
                    policy,
                ))
            });
        ranked_policies
            .min_by_key(|(precedence, _)| *precedence)
            .map(|(_, policy)| policy)
    }
}
