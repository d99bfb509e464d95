//! Applies override policies to a template, for each target cluster.
//!
//! All ClusterOverridePolicies run before all OverridePolicies. Within each scope, policies are
//! ordered by ascending selector specificity and then by name, and the last write takes precedence.

mod applied;
mod apply_rule;
pub(crate) mod changes;
mod coercion;
mod containers;
mod error;
mod image;
mod patch_target;
mod pointer;
mod policy;
mod protected_fields;
mod recorder;
mod validation;
mod variables;
mod walker;

use std::sync::Arc;

pub(crate) use applied::{
    AppliedRule, OverriderRef, PatchWarning, PatchWarningKind, remove_override_annotations,
    write_override_annotations,
};
pub(crate) use error::OverrideError;
pub use policy::CompiledOverridePolicy;
use serde_json::Value;

use self::walker::OverrideExtent;
use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, ObjectKey, SelectorTarget};
use crate::api::selector::SelectorIndex;

/// The result of overriding a template, for a group of clusters with the same result.
#[derive(Clone, Debug)]
pub(crate) struct OverrideOutcome {
    /// Indices into the `clusters` argument, in ascending order.
    pub(crate) cluster_indices: Vec<usize>,
    /// The overridden object for those clusters, or the first error.
    pub(crate) result: Result<OverriddenObject, OverrideError>,
}

/// A template with its overrides applied.
#[derive(Clone, Debug)]
pub(crate) struct OverriddenObject {
    /// The patched object, including the applied-overrides annotations.
    pub(crate) object: Value,
    /// Whether an `omit` rule matched. If so, `object` must not be applied to these clusters.
    pub(crate) is_omitted: bool,
    /// The matching rules, in the order applied.
    pub(crate) applied_rules: Vec<AppliedRule>,
}

/// All override policies, indexed by their resource selectors.
pub(crate) type OverridePolicyIndex = SelectorIndex<Arc<CompiledOverridePolicy>>;

impl OverridePolicyIndex {
    /// Adds `policy`, or replaces the policy with the same key.
    pub(crate) fn insert(&mut self, policy: Arc<CompiledOverridePolicy>) {
        self.insert_with_selectors(policy.key.clone(), policy.selectors(), Arc::clone(&policy));
    }

    /// The policies that [can match](CompiledOverridePolicy::can_match_target) `target`, sorted by
    /// key.
    pub(crate) fn list_candidates(
        &self,
        target: SelectorTarget,
    ) -> Vec<&Arc<CompiledOverridePolicy>> {
        let mut candidates = self.find_candidates_by_labels(target);
        candidates.retain(|policy| policy.can_match_target(target));
        // Only a ClusterOverridePolicy can change the labels that an OverridePolicy is matched with.
        if candidates
            .first()
            .is_some_and(|policy| !policy.is_namespaced())
        {
            candidates = self.find_candidates(target);
            candidates.retain(|policy| policy.can_match_target(target));
        }
        candidates
    }

    /// Applies the overrides for one cluster. `None` if a rule fails.
    pub(crate) fn apply_to_cluster(
        &self,
        template: &Value,
        cluster: &Cluster,
    ) -> Option<OverriddenObject> {
        self.apply_to_clusters(template, &[cluster])
            .pop()?
            .result
            .ok()
    }

    /// Collects the outcomes of [`Self::visit_outcomes`], sorted by their first cluster.
    pub(crate) fn apply_to_clusters(
        &self,
        template: &Value,
        clusters: &[&Cluster],
    ) -> Vec<OverrideOutcome> {
        let mut outcomes = Vec::new();
        self.visit_outcomes(template, clusters, |outcome| outcomes.push(outcome));
        outcomes.sort_by_key(|outcome| outcome.cluster_indices.first().copied());
        outcomes
    }

    /// Applies the overrides for all `clusters`, each of which is in exactly one outcome. Clusters
    /// share one object until a rule's `targetCluster` or a variable distinguishes them. `visit`
    /// runs within the budget of the outcome's render, and receives the outcomes in no fixed order.
    pub(crate) fn visit_outcomes(
        &self,
        template: &Value,
        clusters: &[&Cluster],
        mut visit: impl FnMut(OverrideOutcome),
    ) {
        let candidates = self.list_candidates(template.as_selector_target());
        let extent = OverrideExtent::AllRules;
        walker::walk_overrides(template, clusters, &candidates, extent, &mut visit);
    }

    /// The index of each of `clusters` on which a rule omits `template`, with that rule's policy.
    pub(crate) fn find_omissions(
        &self,
        template: &Value,
        clusters: &[&Cluster],
    ) -> Vec<(usize, ObjectKey)> {
        let mut omissions = Vec::new();
        let mut record_omissions = |outcome: OverrideOutcome| {
            let mut rules = outcome
                .result
                .iter()
                .flat_map(|result| &result.applied_rules);
            if let Some(rule) = rules.find(|rule| rule.is_omit_rule()) {
                let indices = outcome.cluster_indices.iter();
                omissions.extend(indices.map(|index| (*index, rule.policy.key.clone())));
            }
        };
        let candidates = self.list_candidates(template.as_selector_target());
        let extent = OverrideExtent::UntilOmissionIsKnown;
        walker::walk_overrides(
            template,
            clusters,
            &candidates,
            extent,
            &mut record_omissions,
        );
        omissions.sort_by_key(|(index, _)| *index);
        omissions
    }
}

#[cfg(test)]
mod tests;
