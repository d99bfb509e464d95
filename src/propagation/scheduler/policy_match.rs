//! Matches a propagation policy to a template.

use std::cmp::Reverse;
use std::sync::Arc;

use serde_json::Value;

use crate::api::object::{ObjectExt, ObjectKey, SelectorTarget};
use crate::api::propagation::{PreemptionBehavior, PropagationSpec};
use crate::api::selector::{MatchPriority, SelectorIndex};
use crate::api::{ValidationErrors, decode_field, selector};

/// A PropagationPolicy or a ClusterPropagationPolicy.
#[derive(Clone, Debug, PartialEq)]
pub struct CompiledPropagationPolicy {
    /// The policy's kind, namespace and name.
    pub(crate) key: ObjectKey,
    /// `metadata.uid`; empty offline.
    pub(crate) uid: String,
    /// `metadata.generation`; 0 offline.
    pub(crate) generation: i64,
    /// For an invalid policy, the fields that could be decoded. Use those only for reports.
    pub spec: PropagationSpec,
    validation_errors: Option<ValidationErrors>,
}

impl CompiledPropagationPolicy {
    /// Decodes and validates `object`. An invalid policy is returned too, since it retains its
    /// matches.
    pub fn from_object(object: &Value) -> Self {
        let (spec, validation_errors) = match PropagationSpec::from_object(object) {
            Ok(spec) => (spec, None),
            Err(validation_errors) => (decode_spec_leniently(object), Some(validation_errors)),
        };
        Self {
            key: object.to_key(),
            uid: object.get_metadata_field("uid").to_owned(),
            generation: object.generation(),
            spec,
            validation_errors,
        }
    }

    /// `None` if the policy is valid.
    pub(crate) fn validation_errors(&self) -> Option<&ValidationErrors> {
        self.validation_errors.as_ref()
    }

    /// Whether any resource selector matches `target`.
    pub(crate) fn matches_target(&self, target: SelectorTarget) -> bool {
        self.compute_match_priority(target).is_some()
    }

    fn compute_match_priority(&self, target: SelectorTarget) -> Option<MatchPriority> {
        let is_in_scope = !self.is_namespaced() || self.key.namespace() == target.namespace;
        is_in_scope
            .then(|| selector::compute_match_priority(&self.spec.resource_selectors, target))
            .flatten()
    }

    /// The sort key of the policies that match `target`. The greatest is selected; names break
    /// ties.
    pub(crate) fn get_precedence(
        &self,
        target: SelectorTarget,
    ) -> ((bool, i32), Option<MatchPriority>) {
        (
            self.get_preemption_priority(),
            self.compute_match_priority(target),
        )
    }

    /// Whether the policy would match `target` at every `apiVersion`.
    pub(crate) fn matches_all_api_versions(&self, target: SelectorTarget) -> bool {
        self.matches_target(SelectorTarget {
            api_version: selector::WILDCARD,
            ..target
        })
    }

    fn is_namespaced(&self) -> bool {
        !self.key.namespace().is_empty()
    }

    /// Any namespaced policy has a higher priority than any cluster-scoped policy.
    fn get_preemption_priority(&self) -> (bool, i32) {
        (self.is_namespaced(), self.spec.priority)
    }
}

fn decode_spec_leniently(object: &Value) -> PropagationSpec {
    decode_field(object, "spec")
        .map(|(spec, _)| spec)
        .unwrap_or_else(|_| PropagationSpec {
            resource_selectors: decode_field(&object["spec"], "resourceSelectors")
                .map(|(selectors, _)| selectors)
                .unwrap_or_default(),
            ..Default::default()
        })
}

/// All propagation policies, indexed by their resource selectors.
pub type PropagationPolicyIndex = SelectorIndex<Arc<CompiledPropagationPolicy>>;

impl PropagationPolicyIndex {
    /// Adds `policy`, or replaces the policy with the same key.
    pub fn insert(&mut self, policy: Arc<CompiledPropagationPolicy>) {
        self.insert_with_selectors(
            policy.key.clone(),
            &policy.spec.resource_selectors,
            policy.clone(),
        );
    }

    /// The policies that match `target`, including invalid ones, in descending precedence.
    pub(crate) fn list_matching_policies(
        &self,
        target: SelectorTarget,
    ) -> Vec<&Arc<CompiledPropagationPolicy>> {
        let mut policies = self.find_candidates_by_labels(target);
        policies.retain(|policy| policy.matches_target(target));
        policies.sort_by_key(|&policy| (Reverse(policy.get_precedence(target)), policy.key.name()));
        policies
    }

    /// Selects the policy for `target`, which is matched to the policy `current` so far.
    ///
    /// `current` is retained while it matches, unless a policy with a higher priority preempts it.
    /// An invalid policy retains its matches, so that a typo reschedules nothing, and gets no new
    /// ones.
    pub fn match_policy(
        &self,
        target: SelectorTarget,
        current: Option<&ObjectKey>,
    ) -> Option<&Arc<CompiledPropagationPolicy>> {
        self.match_policy_with_min_priority(target, current, MatchPriority::MIN)
    }

    /// Like [`Self::match_policy`], but considers only the selectors that have a `name`.
    pub(crate) fn match_policy_by_name(
        &self,
        target: SelectorTarget,
        current: Option<&ObjectKey>,
    ) -> Option<&Arc<CompiledPropagationPolicy>> {
        self.match_policy_with_min_priority(target, current, MatchPriority::MIN_BY_NAME)
    }

    fn match_policy_with_min_priority(
        &self,
        target: SelectorTarget,
        current: Option<&ObjectKey>,
        min_priority: MatchPriority,
    ) -> Option<&Arc<CompiledPropagationPolicy>> {
        let current = current.and_then(|key| self.get(key));
        if current.is_some_and(|policy| policy.validation_errors.is_some()) {
            return current;
        }
        let is_eligible = |policy: &&Arc<CompiledPropagationPolicy>| {
            policy.validation_errors.is_none()
                && policy.compute_match_priority(target) >= Some(min_priority)
        };
        let mut eligible = self
            .list_matching_policies(target)
            .into_iter()
            .filter(is_eligible);
        let Some(current_policy) = current.filter(is_eligible) else {
            return eligible.next();
        };
        eligible
            .find(|candidate| {
                candidate.spec.preemption == PreemptionBehavior::Always
                    && candidate.get_preemption_priority()
                        > current_policy.get_preemption_priority()
            })
            .or(Some(current_policy))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_policy(
        namespace: &str,
        name: &str,
        mut spec: Value,
    ) -> Arc<CompiledPropagationPolicy> {
        let kind = if namespace.is_empty() {
            "ClusterPropagationPolicy"
        } else {
            "PropagationPolicy"
        };
        if spec["resourceSelectors"].is_null() {
            spec["resourceSelectors"] = json!([{"apiVersion": "v1", "kind": "Pod", "name": "web"}]);
        }
        let metadata = json!({"namespace": namespace, "name": name});
        Arc::new(CompiledPropagationPolicy::from_object(
            &json!({"kind": kind, "metadata": metadata, "spec": spec}),
        ))
    }

    fn match_policy_name(
        test_policies: &[&Arc<CompiledPropagationPolicy>],
        current: Option<&Arc<CompiledPropagationPolicy>>,
    ) -> Option<String> {
        let mut policies = PropagationPolicyIndex::default();
        for &policy in test_policies {
            policies.insert(policy.clone());
        }
        let metadata = json!({"namespace": "shop", "name": "web"});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
        policies
            .match_policy(pod.as_selector_target(), current.map(|policy| &policy.key))
            .map(|policy| policy.key.name().to_owned())
    }

    #[test]
    fn match_orders_by_scope_priority_selector_and_name() {
        let any_pod = json!([{"apiVersion": "v1", "kind": "Pod"}]);
        let by_precedence = [
            build_policy(
                "shop",
                "z",
                json!({"priority": 1, "resourceSelectors": any_pod}),
            ),
            build_policy("shop", "m", json!({})),
            build_policy("shop", "n", json!({})),
            build_policy("shop", "a", json!({"resourceSelectors": any_pod})),
            build_policy("", "wide", json!({"priority": 99})),
        ];
        for start in 0..by_precedence.len() {
            let remaining: Vec<_> = by_precedence[start..].iter().rev().collect();
            assert_eq!(
                match_policy_name(&remaining, None).unwrap(),
                by_precedence[start].key.name()
            );
        }
        assert_eq!(
            match_policy_name(&[&build_policy("bank", "elsewhere", json!({}))], None),
            None
        );
    }

    #[test]
    fn match_changes_only_for_higher_priority_preempting_policy() {
        let build_preempting_spec =
            |priority: i32| json!({"priority": priority, "preemption": "Always"});
        let namespaced = build_policy("shop", "current", json!({"priority": 5}));
        let cluster_scoped = build_policy("", "current", json!({"priority": 5}));
        for (current_policy, candidate, expected) in [
            (
                &namespaced,
                build_policy("shop", "new", json!({"priority": 9})),
                "current",
            ),
            (
                &namespaced,
                build_policy("shop", "new", build_preempting_spec(5)),
                "current",
            ),
            (
                &namespaced,
                build_policy("shop", "new", build_preempting_spec(6)),
                "new",
            ),
            (
                &namespaced,
                build_policy("", "new", build_preempting_spec(99)),
                "current",
            ),
            (
                &cluster_scoped,
                build_policy("shop", "new", build_preempting_spec(-1)),
                "new",
            ),
            (
                &cluster_scoped,
                build_policy("", "new", build_preempting_spec(6)),
                "new",
            ),
        ] {
            assert_eq!(
                match_policy_name(&[current_policy, &candidate], Some(current_policy)).unwrap(),
                expected,
                "{candidate:?}"
            );
        }
    }

    #[test]
    fn invalid_policy_retains_existing_matches_only() {
        let invalid_policy = build_policy("shop", "a", json!({"resourceSelectors": 7}));
        let valid_policy = build_policy("shop", "b", json!({}));
        assert_eq!(
            match_policy_name(&[&invalid_policy, &valid_policy], Some(&invalid_policy)).unwrap(),
            "a"
        );
        assert_eq!(
            match_policy_name(
                &[
                    &build_policy("shop", "a", json!({"typo": 1})),
                    &valid_policy
                ],
                None
            )
            .unwrap(),
            "b"
        );
        assert_eq!(
            match_policy_name(&[&valid_policy], Some(&invalid_policy)).unwrap(),
            "b"
        );
    }
}
