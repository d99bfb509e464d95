//! Applies the rules of all policies in order, and splits the clusters where their renders diverge.
//!
//! The traversal is depth-first and continues with the largest group in place, so the recursion
//! depth and the number of live copies of the object are logarithmic in the number of clusters.

use std::sync::Arc;

use indexmap::IndexMap;
use serde_json::Value;

use super::patch_target::PatchTarget;
use super::{
    AppliedRule, CompiledOverridePolicy, OverriddenObject, OverrideError, OverrideOutcome, applied,
    apply_rule, variables,
};
use crate::api::budget::{self, BudgetError};
use crate::api::cluster::Cluster;
use crate::api::object::ObjectExt;
use crate::api::selector;

/// Reading the clock takes longer than matching a typical cluster.
const CLUSTERS_PER_CPU_CHECK: usize = 16;

type PolicyRef<'a> = &'a Arc<CompiledOverridePolicy>;

/// The rules that a traversal applies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OverrideExtent {
    AllRules,
    /// Skips the patches of OverridePolicies, which no `omit` rule depends on.
    UntilOmissionIsKnown,
}

#[derive(Clone, Copy)]
enum OverrideStep<'a> {
    ApplyRule(PolicyRef<'a>, usize),
    FailIfInvalid(PolicyRef<'a>),
}

/// The state of a render that some clusters have shared so far.
struct PartialRender {
    cluster_indices: Vec<usize>,
    target: PatchTarget,
    is_omitted: bool,
    applied_rules: Vec<AppliedRule>,
}

/// Clusters that one rule treats alike.
struct ClusterGroup {
    cluster_indices: Vec<usize>,
    is_targeted: bool,
}

struct OverrideWalker<'a> {
    clusters: &'a [&'a Cluster],
    extent: OverrideExtent,
    visit: &'a mut dyn FnMut(OverrideOutcome),
}

/// Applies `candidates`, which are in key order, and calls `visit` with each distinct outcome.
pub(super) fn walk_overrides(
    template: &Value,
    clusters: &[&Cluster],
    candidates: &[PolicyRef],
    extent: OverrideExtent,
    visit: &mut dyn FnMut(OverrideOutcome),
) {
    if clusters.is_empty() {
        return;
    }
    let _budget = budget::enter_render();
    let mut object = template.clone();
    applied::remove_override_annotations(&mut object);
    let cluster_indices = (0..clusters.len()).collect();
    if candidates.is_empty() {
        let result = Ok(OverriddenObject {
            object,
            is_omitted: false,
            applied_rules: Vec::new(),
        });
        return visit(OverrideOutcome {
            cluster_indices,
            result,
        });
    }
    let render = PartialRender {
        cluster_indices,
        target: PatchTarget::new(object),
        is_omitted: false,
        applied_rules: Vec::new(),
    };
    // In key order, the cluster-scoped policies are first.
    let scopes = candidates.split_at(candidates.partition_point(|policy| !policy.is_namespaced()));
    let mut walker = OverrideWalker {
        clusters,
        extent,
        visit,
    };
    walker.complete_render(render, &[], &[scopes.0, scopes.1]);
}

impl OverrideWalker<'_> {
    /// Runs `steps` and then the policies of each of `scopes`, and visits the outcomes.
    fn complete_render(
        &mut self,
        mut render: PartialRender,
        steps: &[OverrideStep],
        scopes: &[&[PolicyRef]],
    ) {
        for (index, step) in steps.iter().enumerate() {
            let result = match *step {
                OverrideStep::ApplyRule(policy, rule_index)
                    if !render.is_omitted || policy.rules()[rule_index].omit =>
                {
                    let later_steps = &steps[index + 1..];
                    self.split_and_apply_rule(&mut render, policy, rule_index, later_steps, scopes)
                }
                OverrideStep::FailIfInvalid(policy) if !render.is_omitted => {
                    OverrideError::from_invalid_policy(policy).map_or(Ok(()), Err)
                }
                _ => break,
            };
            if let Err(error) = result {
                return self.visit_error(render.cluster_indices, error);
            }
        }
        if let Some((candidates, later_scopes)) = scopes.split_first()
            && !render.is_omitted
        {
            let steps = self.list_steps(&render.target.object, candidates);
            return self.complete_render(render, &steps, later_scopes);
        }
        if !render.is_omitted
            && let Err(error) = render.target.close_all_documents()
        {
            return self.visit_error(render.cluster_indices, error);
        }
        let mut object = render.target.object;
        applied::write_override_annotations(&mut object, &render.applied_rules);
        (self.visit)(OverrideOutcome {
            cluster_indices: render.cluster_indices,
            result: Ok(OverriddenObject {
                object,
                is_omitted: render.is_omitted,
                applied_rules: render.applied_rules,
            }),
        });
    }

    fn visit_error(&mut self, cluster_indices: Vec<usize>, error: OverrideError) {
        (self.visit)(OverrideOutcome {
            cluster_indices,
            result: Err(error),
        });
    }

    /// The steps of one scope. `candidates` are matched once, against the object before any of them
    /// is applied.
    fn list_steps<'p>(
        &self,
        object: &Value,
        candidates: &[PolicyRef<'p>],
    ) -> Vec<OverrideStep<'p>> {
        let target = object.as_selector_target();
        let mut matched: Vec<_> = candidates
            .iter()
            .filter_map(|&policy| Some((policy.compute_match_priority(target)?, policy)))
            .collect();
        matched.sort_by_key(|(priority, _)| *priority);
        // `omit` rules run first, so that a failing patch cannot retain an object on an excluded
        // cluster.
        let mut steps = Vec::new();
        let mut invalid_steps = Vec::new();
        let mut patch_steps = Vec::new();
        for (_, policy) in matched {
            if policy.validation_errors().is_some() {
                invalid_steps.push(OverrideStep::FailIfInvalid(policy));
            }
            let has_patches = self.extent == OverrideExtent::AllRules || !policy.is_namespaced();
            for (rule_index, rule) in policy.rules().iter().enumerate() {
                let step = OverrideStep::ApplyRule(policy, rule_index);
                if rule.omit {
                    steps.push(step);
                } else if has_patches {
                    patch_steps.push(step);
                }
            }
        }
        steps.extend(invalid_steps.into_iter().chain(patch_steps));
        steps
    }

    /// Applies one rule. Of the groups that it treats differently, the largest stays in `render`,
    /// and each other one is completed on a copy.
    fn split_and_apply_rule(
        &mut self,
        render: &mut PartialRender,
        policy: PolicyRef,
        rule_index: usize,
        later_steps: &[OverrideStep],
        scopes: &[&[PolicyRef]],
    ) -> Result<(), OverrideError> {
        let build_error =
            |error: BudgetError| OverrideError::from_rule(policy, rule_index, None, error.into());
        let mut groups = self
            .group_clusters(&render.cluster_indices, policy, rule_index)
            .map_err(build_error)?;
        if groups.len() > 1 {
            render.target.close_all_documents()?;
        }
        groups.sort_by_key(|group| group.cluster_indices.len());
        let Some(largest_group) = groups.pop() else {
            return Ok(());
        };
        for group in groups {
            let _budget = budget::fork_render();
            let copy_bytes = budget::get_render_memory();
            match budget::charge_plan_memory(copy_bytes).and(budget::check_cpu_time()) {
                Ok(()) => {
                    let mut copy = PartialRender {
                        cluster_indices: Vec::new(),
                        target: render.target.clone(),
                        is_omitted: render.is_omitted,
                        applied_rules: render.applied_rules.clone(),
                    };
                    match self.apply_rule_to_group(&mut copy, group, policy, rule_index) {
                        Ok(()) => self.complete_render(copy, later_steps, scopes),
                        Err(error) => self.visit_error(copy.cluster_indices, error),
                    }
                }
                Err(error) => self.visit_error(group.cluster_indices, build_error(error)),
            }
            budget::release_plan_memory(copy_bytes);
        }
        self.apply_rule_to_group(render, largest_group, policy, rule_index)
    }

    fn group_clusters(
        &self,
        cluster_indices: &[usize],
        policy: PolicyRef,
        rule_index: usize,
    ) -> Result<Vec<ClusterGroup>, BudgetError> {
        let affinity = policy.rules()[rule_index].target_cluster.as_ref();
        let names = policy.get_variable_names(rule_index);
        if affinity.is_none() && names.is_empty() {
            budget::check_cpu_time()?;
            return Ok(vec![ClusterGroup {
                cluster_indices: cluster_indices.to_vec(),
                is_targeted: true,
            }]);
        }
        // `None` for clusters that are not targeted, or else the variables that are set.
        let mut groups: IndexMap<_, Vec<usize>, foldhash::fast::RandomState> = IndexMap::default();
        for (position, &index) in cluster_indices.iter().enumerate() {
            if position % CLUSTERS_PER_CPU_CHECK == 0 {
                budget::check_cpu_time()?;
            }
            let cluster = self.clusters[index];
            let is_targeted =
                affinity.is_none_or(|affinity| selector::matches_affinity(affinity, cluster));
            let values = is_targeted.then(|| {
                let values = names
                    .iter()
                    .map(|name| variables::resolve_variable(name, cluster));
                let set_values = values.enumerate().filter(|(_, value)| value.is_some());
                set_values.collect::<Vec<_>>()
            });
            groups.entry(values).or_default().push(index);
        }
        let groups = groups
            .into_iter()
            .map(|(values, cluster_indices)| ClusterGroup {
                cluster_indices,
                is_targeted: values.is_some(),
            });
        Ok(groups.collect())
    }

    /// Restricts `render` to `group`, and applies the rule if it targets that group.
    fn apply_rule_to_group(
        &self,
        render: &mut PartialRender,
        group: ClusterGroup,
        policy: PolicyRef,
        rule_index: usize,
    ) -> Result<(), OverrideError> {
        render.cluster_indices = group.cluster_indices;
        let Some(&first_index) = render.cluster_indices.first().filter(|_| group.is_targeted)
        else {
            return Ok(());
        };
        let applied = apply_rule::apply_rule(
            policy,
            rule_index,
            &mut render.target,
            self.clusters[first_index],
            &render.applied_rules,
        )?;
        render.is_omitted |= applied.is_omit_rule();
        render.applied_rules.push(applied);
        Ok(())
    }
}
