//! The filter phase: whether a cluster is feasible for a template.

use std::sync::{Arc, LazyLock};

use super::ScheduleRequest;
use super::taints::{format_taint, get_toleration_seconds};
use crate::api::binding::TargetCluster;
use crate::api::cluster::{Cluster, Taint, TaintEffect};
use crate::api::labels::NOT_READY_TAINT;
use crate::api::propagation::{Placement, ReplicaStrategy};
use crate::api::selector;
use crate::api::selector::ClusterAffinity;
use crate::propagation::interpreter::WorkloadRequirements;

static IMPLICIT_NOT_READY_TAINT: LazyLock<Taint> =
    LazyLock::new(|| Taint::new(NOT_READY_TAINT, TaintEffect::NoSchedule));

/// One affinity term of a placement. The scheduler tries the terms in order.
pub(super) struct ResolvedAffinityTerm<'a> {
    /// Empty when the placement has no `clusterAffinities`.
    pub(crate) name: &'a str,
    /// The primary affinity, followed by its overflow tiers. Never empty.
    tiers: Vec<ClusterAffinity>,
}

/// The reason that a cluster is infeasible.
#[derive(Clone, Copy)]
pub(super) enum FilterRejection<'a> {
    AffinityMismatch,
    Evicted,
    /// The index of the spread constraint.
    MissingSpreadGroup(usize),
    OutsideAffinityGroup,
    InAntiAffinityGroup,
    UntoleratedTaint(&'a Taint),
    NotReady,
    NotServed,
}

impl<'a> ScheduleRequest<'a> {
    /// The workload, if its replicas are to be divided.
    pub(super) fn get_divided_workload(&self) -> Option<&'a WorkloadRequirements> {
        self.workload
            .filter(|_| self.placement.resolve_replica_strategy() != ReplicaStrategy::Duplicated)
    }

    /// The affinity terms, rotated to start at the current one, so that there is no failback
    /// without a rebalance.
    pub(super) fn list_affinity_terms(&self) -> Vec<ResolvedAffinityTerm<'a>> {
        let Placement {
            cluster_affinity,
            cluster_affinities,
            ..
        } = self.placement;
        if cluster_affinities.is_empty() {
            return vec![ResolvedAffinityTerm {
                name: "",
                tiers: vec![cluster_affinity.clone().unwrap_or_default()],
            }];
        }
        let mut terms: Vec<ResolvedAffinityTerm> = (cluster_affinities.iter())
            .map(|term| {
                let overflow = term
                    .overflow_affinities
                    .iter()
                    .filter(|_| self.get_divided_workload().is_some());
                let tiers = [term.to_cluster_affinity()]
                    .into_iter()
                    .chain(overflow.map(|tier| tier.to_cluster_affinity()))
                    .collect();
                ResolvedAffinityTerm {
                    name: &term.affinity_name,
                    tiers,
                }
            })
            .collect();
        let current_index = terms
            .iter()
            .position(|term| !self.is_rebalance && term.name == self.previous.affinity_name);
        terms.rotate_left(current_index.unwrap_or(0));
        terms
    }

    /// Returns the index of the tier of `term` that matches `cluster`. A cluster with a
    /// `previous_target` is not rejected for a taint: only an eviction removes it.
    pub(super) fn filter_cluster<'c>(
        &self,
        term: &ResolvedAffinityTerm,
        cluster: &'c Cluster,
        previous_target: Option<&TargetCluster>,
    ) -> Result<usize, FilterRejection<'c>> {
        let tier = term
            .tiers
            .iter()
            .position(|tier| selector::matches_affinity(tier, cluster))
            .ok_or(FilterRejection::AffinityMismatch)?;
        // A NoExecute taint with `tolerationSeconds` also rejects the cluster, or an evicted
        // template would be scheduled to it again immediately.
        let is_untolerated = |taint: &Taint| {
            taint.effect != TaintEffect::PreferNoSchedule
                && get_toleration_seconds(&self.placement.cluster_tolerations, taint).is_some()
        };
        if self.evicted_clusters.contains(&cluster.name) {
            // The taint is the better reason, since it also applies to a cluster that was no
            // target.
            let causes_eviction =
                |taint: &&Taint| taint.effect == TaintEffect::NoExecute && is_untolerated(taint);
            return Err(cluster
                .spec
                .taints
                .iter()
                .find(causes_eviction)
                .map_or(FilterRejection::Evicted, FilterRejection::UntoleratedTaint));
        }
        let mut constraints = self.placement.spread_constraints.iter();
        if let Some(index) = constraints
            .position(|constraint| selector::get_spread_groups(cluster, constraint).is_empty())
        {
            return Err(FilterRejection::MissingSpreadGroup(index));
        }
        // A change of another template never evicts this one.
        if previous_target.is_none() || self.is_rebalance {
            let required_clusters = &self.peers.required_clusters;
            if !required_clusters.is_empty() && !required_clusters.contains(&cluster.name) {
                return Err(FilterRejection::OutsideAffinityGroup);
            }
            if self.peers.avoided_clusters.contains(&cluster.name) {
                return Err(FilterRejection::InAntiAffinityGroup);
            }
        }
        if previous_target.is_some() {
            return Ok(tier);
        }
        if let Some(taint) = cluster
            .spec
            .taints
            .iter()
            .find(|taint| is_untolerated(taint))
        {
            return Err(FilterRejection::UntoleratedTaint(taint));
        }
        if cluster.is_not_ready() && is_untolerated(&IMPLICIT_NOT_READY_TAINT) {
            return Err(FilterRejection::NotReady);
        }
        // A member receives the objects that an application renders to, and not the application.
        if self.has_alternative_clusters()
            && self.target.api_version != crate::api::APPLICATION.api_version
            && cluster.serves_kind(self.target.api_version, self.target.kind) == Some(false)
        {
            return Err(FilterRejection::NotServed);
        }
        Ok(tier)
    }

    /// The first of `clusters` that is rejected only because it does not serve the template's kind.
    pub(crate) fn find_cluster_without_kind<'c>(
        &self,
        clusters: &'c [Arc<Cluster>],
    ) -> Option<&'c str> {
        let terms = self.list_affinity_terms();
        let is_kind_missing = |cluster: &&Arc<Cluster>| {
            terms.iter().any(|term| {
                matches!(
                    self.filter_cluster(term, cluster, None),
                    Err(FilterRejection::NotServed)
                )
            })
        };
        clusters
            .iter()
            .find(is_kind_missing)
            .map(|cluster| cluster.name.as_str())
    }

    /// Whether the placement can substitute one cluster for another. If not, a cluster that does
    /// not serve the kind remains a target, and reports an error.
    fn has_alternative_clusters(&self) -> bool {
        let placement = self.placement;
        !placement.spread_constraints.is_empty()
            || placement.cluster_affinities.len() > 1
            || self.get_divided_workload().is_some()
    }

    /// Formats `rejection` for status messages and `pennant explain`.
    pub(super) fn describe_rejection(
        &self,
        rejection: FilterRejection,
        term: &ResolvedAffinityTerm,
        cluster: &Cluster,
    ) -> String {
        match rejection {
            FilterRejection::AffinityMismatch => {
                selector::describe_affinity_mismatch(&term.tiers[0], cluster).unwrap_or_default()
            }
            FilterRejection::Evicted => "the object was evicted from the cluster".to_owned(),
            FilterRejection::MissingSpreadGroup(index) => {
                let constraint = &self.placement.spread_constraints[index];
                let name = match constraint.spread_by_label.as_str() {
                    "" => constraint.spread_by_field.as_str().to_owned(),
                    key => format!("label {key}"),
                };
                format!("the cluster has no {name}, which spreadConstraints require")
            }
            FilterRejection::OutsideAffinityGroup => {
                "the cluster has no template of the same workloadAffinity group".to_owned()
            }
            FilterRejection::InAntiAffinityGroup => {
                "the cluster has a template of the same antiAffinity group".to_owned()
            }
            FilterRejection::UntoleratedTaint(taint) => {
                format!("the cluster has the taint {}", format_taint(taint))
            }
            FilterRejection::NotReady => "the cluster is not ready".to_owned(),
            FilterRejection::NotServed => format!(
                "the cluster does not serve {} {}",
                self.target.api_version, self.target.kind
            ),
        }
    }
}
