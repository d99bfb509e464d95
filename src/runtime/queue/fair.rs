//! A work queue that shares processing time equally between namespaces.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::{PriorityWorkQueue, QueuePriority};
use crate::api::object::ObjectKey;

/// How much more time than the others a namespace may use for high-priority keys. The limit keeps a
/// stream of edits from starving another namespace's normal-priority keys.
const HIGH_PRIORITY_CREDIT: Duration = Duration::from_millis(50);

#[derive(Default)]
struct NamespaceQueue {
    keys: PriorityWorkQueue<ObjectKey>,
    /// The time charged to the namespace, plus [`FairQueue::virtual_time`] when it was added.
    virtual_time: Duration,
}

impl NamespaceQueue {
    /// The namespace with the lowest rank is served next. `None` if no key is queued.
    fn compute_rank(&self) -> Option<Duration> {
        if self.keys.has_high_priority_key() {
            Some(self.virtual_time)
        } else {
            (!self.keys.is_empty()).then(|| self.virtual_time + HIGH_PRIORITY_CREDIT)
        }
    }
}

/// Start-time fair queuing: the next key is from the namespace that has been charged the least
/// time. Within a namespace the order is that of a [`PriorityWorkQueue`].
#[derive(Default)]
pub(crate) struct FairQueue {
    /// A namespace without keys is retained until the whole queue is empty, so that it cannot reset
    /// its charges by enqueuing one key at a time.
    namespaces: HashMap<Arc<str>, NamespaceQueue>,
    ranking: BTreeSet<(Duration, Arc<str>)>,
    /// The highest virtual time at which a key was popped. An idle namespace accumulates no credit.
    virtual_time: Duration,
}

impl FairQueue {
    /// Enqueues `key`, or raises its priority if it is already queued.
    pub(crate) fn push(&mut self, key: ObjectKey, priority: QueuePriority) {
        if self.ranking.is_empty() {
            *self = Self::default();
        }
        if !self.namespaces.contains_key(key.namespace()) {
            self.namespaces
                .insert(key.namespace().into(), NamespaceQueue::default());
        }
        let min_virtual_time = self.virtual_time;
        self.update_namespace(key.namespace(), |queue| {
            if queue.keys.is_empty() {
                queue.virtual_time = queue.virtual_time.max(min_virtual_time);
            }
            queue.keys.push(key.clone(), priority);
        });
    }

    /// Removes the next key. The caller passes the time that it took to [`Self::charge_namespace`].
    pub(crate) fn pop(&mut self) -> Option<(ObjectKey, QueuePriority)> {
        self.pop_eligible(|_| true)
    }

    /// Like [`Self::pop`], but skips the namespaces for which `is_eligible` is false.
    pub(crate) fn pop_eligible(
        &mut self,
        is_eligible: impl Fn(&str) -> bool,
    ) -> Option<(ObjectKey, QueuePriority)> {
        let (rank, namespace) = (self.ranking.iter())
            .find(|(_, namespace)| is_eligible(namespace))?
            .clone();
        self.virtual_time = (self.virtual_time).max(rank.saturating_sub(HIGH_PRIORITY_CREDIT));
        self.update_namespace(&namespace, |queue| queue.keys.pop())?
    }

    /// Records that a key of `namespace` took `duration` to process.
    pub(crate) fn charge_namespace(&mut self, namespace: &str, duration: Duration) {
        self.update_namespace(namespace, |queue| queue.virtual_time += duration);
    }

    /// Whether `key` is queued.
    pub(crate) fn contains(&self, key: &ObjectKey) -> bool {
        (self.namespaces.get(key.namespace())).is_some_and(|queue| queue.keys.contains(key))
    }

    /// Whether a key of `namespace` is queued.
    pub(crate) fn contains_namespace(&self, namespace: &str) -> bool {
        (self.namespaces.get(namespace)).is_some_and(|queue| !queue.keys.is_empty())
    }

    /// Whether the next key has [`QueuePriority::High`].
    pub(crate) fn has_high_priority_key(&self) -> bool {
        (self.ranking.first())
            .and_then(|(_, namespace)| self.namespaces.get(namespace))
            .is_some_and(|queue| queue.keys.has_high_priority_key())
    }

    /// Whether nothing is queued.
    pub(crate) fn is_empty(&self) -> bool {
        self.ranking.is_empty()
    }

    fn update_namespace<T>(
        &mut self,
        namespace: &str,
        update: impl FnOnce(&mut NamespaceQueue) -> T,
    ) -> Option<T> {
        let name = self.namespaces.get_key_value(namespace)?.0.clone();
        let queue = self.namespaces.get_mut(namespace)?;
        let previous_rank = queue.compute_rank();
        let output = update(queue);
        let rank = queue.compute_rank();
        if rank != previous_rank {
            if let Some(previous_rank) = previous_rank {
                self.ranking.remove(&(previous_rank, name.clone()));
            }
            self.ranking.extend(rank.map(|rank| (rank, name)));
        }
        Some(output)
    }
}

#[cfg(test)]
mod tests {
    use QueuePriority::{High, Normal};

    use super::*;
    use crate::api::CONFIG_MAP;

    fn push_keys(queue: &mut FairQueue, namespace: &str, count: usize, priority: QueuePriority) {
        for index in 0..count {
            queue.push(
                CONFIG_MAP.build_key(namespace, &index.to_string()),
                priority,
            );
        }
    }

    /// Pops `count` keys and returns their namespaces. A key of `slow` costs 10 ms, others 1 ms.
    fn pop_namespaces(queue: &mut FairQueue, count: usize) -> Vec<String> {
        let pop_namespace = |_| {
            let namespace = queue.pop().unwrap().0.namespace().to_owned();
            let milliseconds = if namespace == "slow" { 10 } else { 1 };
            queue.charge_namespace(&namespace, Duration::from_millis(milliseconds));
            namespace
        };
        (0..count).map(pop_namespace).collect()
    }

    fn count_slow_keys(namespaces: &[String]) -> usize {
        namespaces.iter().filter(|name| *name == "slow").count()
    }

    #[test]
    fn namespaces_get_equal_time_and_idle_namespace_has_no_credit() {
        let mut queue = FairQueue::default();
        push_keys(&mut queue, "slow", 200, Normal);
        pop_namespaces(&mut queue, 100);
        push_keys(&mut queue, "fast", 200, Normal);
        assert_eq!(count_slow_keys(&pop_namespaces(&mut queue, 120)), 10);
    }

    #[test]
    fn high_priority_key_precedes_other_namespaces_until_credit_is_used() {
        let mut queue = FairQueue::default();
        push_keys(&mut queue, "fast", 100, Normal);
        push_keys(&mut queue, "slow", 100, High);
        assert!(queue.has_high_priority_key());
        assert_eq!(count_slow_keys(&pop_namespaces(&mut queue, 5)), 5);
        assert_eq!(count_slow_keys(&pop_namespaces(&mut queue, 55)), 5);
    }

    #[test]
    fn namespace_keeps_its_charges_while_others_wait() {
        let mut queue = FairQueue::default();
        push_keys(&mut queue, "fast", 200, Normal);
        let mut namespaces = Vec::new();
        for _ in 0..115 {
            push_keys(&mut queue, "slow", 1, High);
            namespaces.extend(pop_namespaces(&mut queue, 1));
        }
        assert_eq!(count_slow_keys(&namespaces), 15);
    }
}
