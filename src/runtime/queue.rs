//! Queues that deduplicate keys, so their size is bounded by the number of objects.

mod fair;

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, VecDeque};
use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use tokio::sync::Notify;
use tokio::time::Instant;

pub(crate) use self::fair::FairQueue;

/// Passes the latest value of each key from one task to another. Sending never blocks, and wakes
/// the receiver once per batch.
pub(crate) struct CoalescingChannel<K, V> {
    latest_values: Mutex<HashMap<K, V>>,
    notifier: Notify,
}

impl<K, V> Default for CoalescingChannel<K, V> {
    fn default() -> Self {
        Self {
            latest_values: Mutex::default(),
            notifier: Notify::new(),
        }
    }
}

impl<K: Eq + Hash, V> CoalescingChannel<K, V> {
    /// Replaces the pending value of `key`.
    pub(crate) fn send_value(&self, key: K, value: V) {
        self.send_values([(key, value)]);
    }

    /// Like [`Self::send_value`] for each item. `values` is iterated while the channel is locked.
    pub(crate) fn send_values(&self, values: impl IntoIterator<Item = (K, V)>) {
        let mut latest_values = self.lock_values();
        let was_empty = latest_values.is_empty();
        latest_values.extend(values);
        let needs_wakeup = was_empty && !latest_values.is_empty();
        drop(latest_values);
        if needs_wakeup {
            self.notifier.notify_one();
        }
    }

    /// Waits until a value is pending. Cancel-safe.
    pub(crate) async fn wait_for_values(&self) {
        while self.lock_values().is_empty() {
            self.notifier.notified().await;
        }
    }

    /// Removes and returns all pending values, in arbitrary order. No capacity is retained.
    pub(crate) fn take_values(&self) -> Vec<(K, V)> {
        let values = std::mem::take(&mut *self.lock_values());
        values.into_iter().collect()
    }

    fn lock_values(&self) -> MutexGuard<'_, HashMap<K, V>> {
        // A panic in a sender leaves the map valid.
        self.latest_values
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// The priority of a queued key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum QueuePriority {
    /// Bulk work, such as a resync.
    #[default]
    Normal,
    /// Work that a user is waiting for.
    High,
}

/// A FIFO queue for each priority. A key is queued at most once.
pub(crate) struct PriorityWorkQueue<K> {
    priorities: HashMap<K, QueuePriority>,
    high_priority_queue: VecDeque<K>,
    normal_priority_queue: VecDeque<K>,
}

impl<K> Default for PriorityWorkQueue<K> {
    fn default() -> Self {
        Self {
            priorities: HashMap::default(),
            high_priority_queue: VecDeque::new(),
            normal_priority_queue: VecDeque::new(),
        }
    }
}

impl<K: Eq + Hash + Clone> PriorityWorkQueue<K> {
    /// Enqueues `key`, or raises its priority if it is already queued.
    pub(crate) fn push(&mut self, key: K, priority: QueuePriority) {
        match self.priorities.entry(key.clone()) {
            Entry::Occupied(entry) if *entry.get() >= priority => return,
            entry => _ = entry.insert_entry(priority),
        }
        match priority {
            QueuePriority::High => self.high_priority_queue.push_back(key),
            QueuePriority::Normal => self.normal_priority_queue.push_back(key),
        }
    }

    /// Removes the next key, and returns it with its priority. An empty queue retains no capacity.
    pub(crate) fn pop(&mut self) -> Option<(K, QueuePriority)> {
        loop {
            let key = self
                .high_priority_queue
                .pop_front()
                .or_else(|| self.normal_priority_queue.pop_front())?;
            // A key whose priority was raised has a stale entry in the normal queue.
            if let Some(priority) = self.priorities.remove(&key) {
                if self.priorities.is_empty() {
                    *self = Self::default();
                }
                return Some((key, priority));
            }
        }
    }

    /// Whether `key` is queued.
    pub(crate) fn contains(&self, key: &K) -> bool {
        self.priorities.contains_key(key)
    }

    /// Whether the next key has [`QueuePriority::High`].
    pub(crate) fn has_high_priority_key(&self) -> bool {
        !self.high_priority_queue.is_empty()
    }

    /// Whether nothing is queued.
    pub(crate) fn is_empty(&self) -> bool {
        self.priorities.is_empty()
    }
}

/// Keys with deadlines. A key keeps its earliest deadline.
pub(crate) struct DelayingQueue<K> {
    deadlines: HashMap<K, Instant>,
    sorted_keys: BTreeSet<(Instant, K)>,
}

impl<K> Default for DelayingQueue<K> {
    fn default() -> Self {
        Self {
            deadlines: HashMap::default(),
            sorted_keys: BTreeSet::new(),
        }
    }
}

impl<K: Ord + Hash + Clone> DelayingQueue<K> {
    /// Sets the deadline of `key`, unless it has an earlier one.
    pub(crate) fn insert(&mut self, key: K, deadline: Instant) {
        match self.deadlines.get(&key) {
            Some(previous) if *previous <= deadline => return,
            Some(previous) => _ = self.sorted_keys.remove(&(*previous, key.clone())),
            None => {}
        }
        self.deadlines.insert(key.clone(), deadline);
        self.sorted_keys.insert((deadline, key));
    }

    /// The earliest deadline.
    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.sorted_keys.first().map(|(deadline, _)| *deadline)
    }

    /// Removes a key whose deadline is at or before `now`.
    pub(crate) fn pop(&mut self, now: Instant) -> Option<K> {
        if self.get_next_deadline()? > now {
            return None;
        }
        let (_, key) = self.sorted_keys.pop_first()?;
        self.deadlines.remove(&key);
        if self.deadlines.is_empty() {
            *self = Self::default();
        }
        Some(key)
    }
}

/// Sleeps until `deadline`, or forever if it is `None`.
pub(crate) async fn sleep_until_deadline(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_queue_pops_high_priority_key_first_and_once() {
        use QueuePriority::{High, Normal};
        let mut queue = PriorityWorkQueue::default();
        for (key, priority) in [("a", Normal), ("b", Normal), ("b", High), ("a", Normal)] {
            queue.push(key, priority);
        }
        let popped: Vec<_> = std::iter::from_fn(|| queue.pop()).collect();
        assert_eq!(popped, [("b", High), ("a", Normal)]);
    }

    #[test]
    fn coalescing_channel_keeps_latest_value_per_key() {
        let channel = CoalescingChannel::default();
        channel.send_value("a", 1);
        channel.send_value("a", 2);
        assert_eq!(channel.take_values(), [("a", 2)]);
        assert_eq!(channel.take_values(), []);
    }

    #[test]
    fn coalescing_channel_is_ready_until_values_are_taken() {
        use futures::FutureExt;
        let channel = CoalescingChannel::default();
        channel.send_values([("a", 1), ("b", 2)]);
        for _ in 0..2 {
            assert_eq!(channel.wait_for_values().now_or_never(), Some(()));
        }
        assert_eq!(channel.take_values().len(), 2);
        assert_eq!(channel.wait_for_values().now_or_never(), None);
    }
}
