//! Releases gracefully evicted member objects in the order that [`DrainBlockerIndex`] defines.
//!
//! One periodic scan serves every waiting template, and runs only during a drain. It reads stored
//! bindings, and an object is blocked until a scan releases it, so a restart releases nothing
//! early.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::cache::HubCache;
use crate::api::binding::BindingSpec;
use crate::api::object::ObjectKey;
use crate::propagation::plan::{DrainBlockerIndex, list_draining_clusters};
use crate::propagation::status::DrainStatus;

const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(200);
/// The interval is at least this multiple of the last scan's duration.
const SCAN_INTERVAL_FACTOR: u32 = 50;

#[derive(Default)]
pub(crate) struct DrainScanner {
    /// The templates that have a graceful eviction pending.
    draining_templates: BTreeSet<ObjectKey>,
    next_scan_at: Option<Instant>,
}

impl DrainScanner {
    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.next_scan_at
    }

    /// Includes `key` in the scans if `spec`, its stored binding, has a graceful eviction pending.
    pub(crate) fn track_template(&mut self, key: &ObjectKey, spec: &BindingSpec, now: Instant) {
        if list_draining_clusters(spec).next().is_some() {
            self.draining_templates.insert(key.clone());
            self.next_scan_at.get_or_insert(now);
        }
    }

    /// Updates the drain status of each tracked template, and requeues those whose status changed.
    pub(crate) fn scan_templates(&mut self, cache: &mut HubCache) {
        for (key, drain) in self.compute_drain_statuses(cache) {
            if drain.is_none() {
                self.draining_templates.remove(&key);
            }
            let Some(state) = cache.templates.get_mut(&key) else {
                continue;
            };
            let priority = state.priority();
            if let Some(propagation) = state
                .propagation_mut()
                .filter(|propagation| propagation.drain != drain)
            {
                propagation.drain = drain;
                cache.templates.requeue_template(key, priority);
            }
        }
    }

    pub(crate) fn schedule_next_scan(&mut self, scan_duration: Duration, now: Instant) {
        let interval = MIN_SCAN_INTERVAL.max(scan_duration * SCAN_INTERVAL_FACTOR);
        self.next_scan_at = (!self.draining_templates.is_empty()).then(|| now + interval);
    }

    /// The status is `None` for a template that no longer has an eviction pending.
    fn compute_drain_statuses(
        &self,
        cache: &HubCache,
    ) -> Vec<(ObjectKey, Option<Box<DrainStatus>>)> {
        let mut blockers_by_cluster = BTreeMap::new();
        let mut statuses = Vec::new();
        for key in &self.draining_templates {
            let mut drain: Option<Box<DrainStatus>> = None;
            if let Some(binding) = cache.templates.get_binding(key) {
                for cluster in list_draining_clusters(&binding.spec) {
                    let blockers = blockers_by_cluster
                        .entry(cluster)
                        .or_insert_with(|| index_blockers(cluster, cache));
                    let drain = drain.get_or_insert_default();
                    match blockers
                        .as_ref()
                        .and_then(|blockers| blockers.find_blocker(key, &binding.spec))
                    {
                        Some(blocker) => drain.blocker = Some(blocker.clone()),
                        None => drain.released_clusters.push(cluster.clone()),
                    }
                }
            }
            statuses.push((key.clone(), drain));
        }
        statuses
    }
}

fn index_blockers<'a>(cluster: &str, cache: &'a HubCache) -> Option<DrainBlockerIndex<'a>> {
    let mut blockers = DrainBlockerIndex::new(cache.context.get_cluster(cluster)?);
    for (key, state) in cache.templates.iter() {
        let Some(binding) = state.binding() else {
            continue;
        };
        if state.views().iter().any(|view| view.is_finished_job) {
            continue;
        }
        let is_healthy = |target: &&str| {
            state.propagation().is_some_and(|propagation| {
                propagation
                    .compute_observed_state(&cache.context, Some(binding), target)
                    .is_healthy
            })
        };
        blockers.add_workload(key, &binding.spec, || {
            binding.spec.list_target_clusters().iter().all(is_healthy)
        });
    }
    Some(blockers)
}
