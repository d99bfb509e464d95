//! The health of member objects as rollouts read it, and which members the hub can observe.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use tokio::time::Instant;

use crate::api::condition::find_status_condition;
use crate::api::object::ObjectKey;
use crate::controller::hub::state::cache::HubCache;
use crate::controller::hub::state::clusters::ClusterController;
use crate::propagation::plan::{PlanContext, ResourceTemplate};
use crate::propagation::rollout::{RevisionHealth, RolloutHealthSource};
use crate::propagation::sync::NEWER_WRITE_MESSAGE;

const CLUSTER_SCAN_INTERVAL: SignedDuration = SignedDuration::from_millis(500);

/// Why the reports of a member may be stale.
#[derive(PartialEq)]
struct ObservationGap {
    is_probe_failing: bool,
    unwatched_kinds: Vec<String>,
}

/// Detects when the hub starts or stops to observe a member, which changes no work status.
#[derive(Default)]
pub(super) struct ObservationTracker {
    /// By cluster name.
    gaps: BTreeMap<String, ObservationGap>,
    next_scan_at: Option<Timestamp>,
}

impl ObservationTracker {
    /// Returns the clusters whose [`ObservationGap`] has changed since the last scan.
    pub(super) fn scan_clusters(
        &mut self,
        context: &PlanContext,
        clusters: &ClusterController,
        now: Timestamp,
    ) -> Vec<String> {
        if self.next_scan_at > Some(now) {
            return Vec::new();
        }
        self.next_scan_at = Some(now + CLUSTER_SCAN_INTERVAL);
        let gaps = context.clusters.iter().filter_map(|cluster| {
            let gap = ObservationGap {
                is_probe_failing: clusters.is_probe_failing(&cluster.name),
                unwatched_kinds: cluster.status.unwatched_kinds.clone(),
            };
            (gap.is_probe_failing || !gap.unwatched_kinds.is_empty())
                .then(|| (cluster.name.clone(), gap))
        });
        let previous = std::mem::replace(&mut self.gaps, gaps.collect());
        let names = previous.keys().chain(self.gaps.keys());
        names
            .filter(|name| previous.get(*name) != self.gaps.get(*name))
            .cloned()
            .collect()
    }
}

pub(super) struct HubHealthSource<'a> {
    pub(super) cache: &'a HubCache,
    pub(super) clusters: &'a ClusterController,
    pub(super) now: Instant,
}

impl RolloutHealthSource for HubHealthSource<'_> {
    fn get_health(&self, template: &ObjectKey, cluster: &str) -> RevisionHealth {
        let Some(state) = self
            .cache
            .templates
            .get(template)
            .filter(|state| !state.phase().is_outdated())
        else {
            return RevisionHealth::Unknown;
        };
        // The hub's Job completes only after every member's has, and members can delete theirs at
        // any time.
        if state.views().iter().any(is_completed_job) {
            return RevisionHealth::Healthy;
        }
        let Some(propagation) = state.propagation() else {
            return RevisionHealth::Unknown;
        };
        let context = &self.cache.context;
        let is_unwatched = || {
            let mut kinds = context
                .get_cluster(cluster)
                .into_iter()
                .flat_map(|cluster| &cluster.status.unwatched_kinds);
            kinds.any(|kind| {
                let member_work = propagation.get_by_cluster(cluster);
                member_work.is_some_and(|member_work| {
                    member_work
                        .iter_manifests()
                        .any(|manifest| manifest.key.kind() == kind)
                })
            })
        };
        // An unhealthy work with manifests, on a ready member, has been reported on.
        let has_newer_write = || {
            context
                .get_cluster(cluster)
                .is_some_and(|cluster| !cluster.is_not_ready())
                && propagation
                    .get_by_cluster(cluster)
                    .is_some_and(|member_work| {
                        member_work.has_apply_items() && member_work.may_have_newer_write()
                    })
        };
        match propagation.compute_revision_health(context, cluster) {
            RevisionHealth::Healthy
                if self.clusters.is_probe_failing(cluster) || is_unwatched() =>
            {
                RevisionHealth::Unobserved
            }
            RevisionHealth::Unhealthy(_) if has_newer_write() => {
                RevisionHealth::Suspended(format!("{template}: {NEWER_WRITE_MESSAGE}"))
            }
            health => health,
        }
    }

    fn get_probe_age(&self, cluster: &str) -> Option<SignedDuration> {
        let started_at = self.clusters.get_last_successful_probe_time(cluster)?;
        self.now.duration_since(started_at).try_into().ok()
    }

    fn is_plan_outdated(&self, template: &ObjectKey) -> bool {
        self.cache
            .templates
            .get(template)
            .is_none_or(|state| state.phase().is_outdated())
    }

    fn is_template_deleted(&self, template: &ObjectKey) -> bool {
        self.cache
            .templates
            .get(template)
            .is_none_or(|state| state.views().iter().all(|view| view.is_deleting))
            && !self
                .cache
                .watches
                .has_unsynced_version(template.group_kind())
    }

    fn has_binding(&self, template: &ObjectKey) -> bool {
        self.cache.templates.get_binding(template).is_some()
    }
}

fn is_completed_job(template: &ResourceTemplate) -> bool {
    template.is_finished_job
        && find_status_condition(&template.parse_status(), "Complete")
            .is_some_and(|condition| condition["status"] == "True")
}
