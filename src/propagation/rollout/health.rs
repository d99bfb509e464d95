//! The health of a group of templates on each cluster, computed in proportion to what has changed.

use foldhash::HashMap;

use crate::api::binding::ObjectRef;
use crate::api::object::ObjectKey;
use crate::api::rollout::TemplateList;

/// The number of member objects whose health one reconcile reads. The rest wait for the next.
const MAX_LOOKUP_COUNT: usize = 50_000;
/// A rollout with fewer member objects reads the health of all of them in each reconcile.
const MIN_RETAINED_ENTRY_COUNT: usize = 1000;

/// The health of a cluster on its dispatched revision, ordered from best to worst.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RevisionHealth {
    /// The revision is applied and healthy.
    Healthy,
    /// The member has not reported since the last dispatch.
    Unknown,
    /// The member's probe or watch is failing, so its last report may be stale.
    Unobserved,
    /// The revision is not applied or not healthy, or the member is unreachable. Holds the cause.
    Unhealthy(String),
    /// A hook of the revision has failed, so the revision cannot become healthy. Holds the cause.
    Failed(String),
    /// A member object is newer than the restored hub, and waits for the user. Holds the cause.
    Suspended(String),
}

/// [`RevisionHealth`] without its message.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum HealthRank {
    Healthy,
    Unknown,
    Unobserved,
    Unhealthy,
    Failed,
    Suspended,
}

impl From<&RevisionHealth> for HealthRank {
    fn from(health: &RevisionHealth) -> Self {
        match health {
            RevisionHealth::Healthy => Self::Healthy,
            RevisionHealth::Unknown => Self::Unknown,
            RevisionHealth::Unobserved => Self::Unobserved,
            RevisionHealth::Unhealthy(_) => Self::Unhealthy,
            RevisionHealth::Failed(_) => Self::Failed,
            RevisionHealth::Suspended(_) => Self::Suspended,
        }
    }
}

/// The last known health of each template of one Rollout.
#[derive(Default)]
pub(super) struct HealthCache {
    objects: TemplateList<ObjectRef>,
    /// For each cluster, in the order of `objects`. `None` if it must be read again.
    ranks_by_cluster: HashMap<String, Vec<Option<HealthRank>>>,
    /// The number of reads in the current reconcile.
    lookup_count: usize,
}

impl HealthCache {
    /// Begins a reconcile of `objects`. Its results are retained only if those are the
    /// `stored_objects`, since no invalidation arrives for any other template.
    pub(super) fn begin_reconcile(
        &mut self,
        objects: &TemplateList<ObjectRef>,
        stored_objects: &TemplateList<ObjectRef>,
    ) {
        if *objects != self.objects {
            self.ranks_by_cluster.clear();
        }
        self.objects = if objects == stored_objects {
            objects.clone()
        } else {
            TemplateList::default()
        };
        self.lookup_count = 0;
    }

    /// Ends a reconcile, and returns its number of reads.
    pub(super) fn finish_reconcile(&mut self) -> usize {
        if self.ranks_by_cluster.len() * self.objects.len() < MIN_RETAINED_ENTRY_COUNT {
            self.ranks_by_cluster = HashMap::default();
        }
        self.lookup_count
    }

    /// Whether the last reconcile reported health as unknown because it reached its limit of reads.
    pub(super) fn is_incomplete(&self) -> bool {
        self.lookup_count >= MAX_LOOKUP_COUNT
    }

    /// Invalidates `template` on `cluster`, or on all clusters if that is `None`.
    pub(super) fn invalidate_template(&mut self, template: &ObjectKey, cluster: Option<&str>) {
        if self.ranks_by_cluster.is_empty() {
            return;
        }
        let Some(index) = self.objects.find_index(template) else {
            return;
        };
        let invalidate =
            |ranks: &mut Vec<Option<HealthRank>>| _ = ranks.get_mut(index).map(Option::take);
        match cluster {
            Some(cluster) => self
                .ranks_by_cluster
                .get_mut(cluster)
                .into_iter()
                .for_each(invalidate),
            None => self.ranks_by_cluster.values_mut().for_each(invalidate),
        }
    }

    pub(super) fn invalidate_cluster(&mut self, cluster: &str) {
        self.ranks_by_cluster.remove(cluster);
    }

    /// The worst health on `cluster` among the `template_count` templates for which `is_dispatched`
    /// is true. Both functions take a template's index.
    pub(super) fn compute_health(
        &mut self,
        cluster: &str,
        template_count: usize,
        read_health: impl Fn(usize) -> RevisionHealth,
        is_dispatched: impl Fn(usize) -> bool,
    ) -> RevisionHealth {
        let ranks = self.ranks_by_cluster.entry(cluster.to_owned()).or_default();
        ranks.resize(template_count, None);
        let mut worst = HealthRank::Healthy;
        let mut worst_index = 0;
        for (index, cached_rank) in ranks.iter_mut().enumerate() {
            if cached_rank.is_none() && self.lookup_count < MAX_LOOKUP_COUNT {
                self.lookup_count += 1;
                *cached_rank = Some(HealthRank::from(&read_health(index)));
            }
            let rank = cached_rank.unwrap_or(HealthRank::Unknown);
            if rank > worst && is_dispatched(index) {
                worst_index = index;
                worst = rank;
            }
        }
        match worst {
            HealthRank::Healthy => RevisionHealth::Healthy,
            HealthRank::Unobserved => RevisionHealth::Unobserved,
            HealthRank::Unknown => RevisionHealth::Unknown,
            // The message is not cached.
            HealthRank::Unhealthy | HealthRank::Failed | HealthRank::Suspended => {
                read_health(worst_index).max(RevisionHealth::Unknown)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::api::CONFIG_MAP;

    #[test]
    fn cache_reads_only_invalidated_objects_up_to_limit() {
        let keys: Vec<_> = (0..1000)
            .map(|index| CONFIG_MAP.build_key("shop", &format!("c{index}")))
            .collect();
        let objects =
            TemplateList::default().rebuild(keys.iter().map(|key| ObjectRef::new("v1", key)));
        let unhealthy_index = Cell::new(None);
        let reconcile = |cache: &mut HealthCache| {
            cache.begin_reconcile(&objects, &objects);
            let read_health = |index| match unhealthy_index.get() {
                Some(unhealthy) if unhealthy == index => RevisionHealth::Unhealthy("crash".into()),
                _ => RevisionHealth::Healthy,
            };
            let worst = (0..60)
                .map(|cluster| {
                    cache.compute_health(&cluster.to_string(), keys.len(), read_health, |_| true)
                })
                .max();
            (worst.unwrap(), cache.finish_reconcile())
        };
        let cache = &mut HealthCache::default();
        assert_eq!(
            reconcile(cache),
            (RevisionHealth::Unknown, MAX_LOOKUP_COUNT)
        );
        assert_eq!(reconcile(cache), (RevisionHealth::Healthy, 10_000));
        assert_eq!(reconcile(cache), (RevisionHealth::Healthy, 0));
        cache.invalidate_cluster("3");
        cache.invalidate_template(&keys[1], None);
        assert_eq!(reconcile(cache), (RevisionHealth::Healthy, 1059));
        unhealthy_index.set(Some(7));
        cache.invalidate_template(&keys[7], Some("5"));
        assert_eq!(
            reconcile(cache),
            (RevisionHealth::Unhealthy("crash".into()), 1)
        );
    }
}
