//! A set of keys, ordered by the time at which each is due.

use std::collections::BTreeMap;
use std::hash::Hash;

use foldhash::HashMap;
use jiff::Timestamp;

/// Keys with the same deadline leave in the order of their insertion.
pub(super) struct DeadlineQueue<K> {
    /// By deadline and insertion number.
    keys: BTreeMap<(Timestamp, u64), K>,
    positions: HashMap<K, (Timestamp, u64)>,
    insertion_count: u64,
}

impl<K> Default for DeadlineQueue<K> {
    fn default() -> Self {
        Self {
            keys: BTreeMap::new(),
            positions: HashMap::default(),
            insertion_count: 0,
        }
    }
}

impl<K: Clone + Eq + Hash> DeadlineQueue<K> {
    /// A key that is queued already keeps the earlier of its two deadlines.
    pub(super) fn insert(&mut self, key: K, deadline: Timestamp) {
        if let Some(position) = self.positions.get(&key) {
            if position.0 <= deadline {
                return;
            }
            self.keys.remove(position);
        }
        self.insertion_count += 1;
        let position = (deadline, self.insertion_count);
        self.positions.insert(key.clone(), position);
        self.keys.insert(position, key);
    }

    pub(super) fn get_next_deadline(&self) -> Option<Timestamp> {
        Some(self.keys.first_key_value()?.0.0)
    }

    /// Removes the first key, if it is due at `now`.
    pub(super) fn pop_due(&mut self, now: Timestamp) -> Option<K> {
        let key = self
            .keys
            .first_entry()
            .filter(|entry| entry.key().0 <= now)?
            .remove();
        self.positions.remove(&key);
        Some(key)
    }

    pub(super) fn merge_queue(&mut self, other: Self) {
        for ((deadline, _), key) in other.keys {
            self.insert(key, deadline);
        }
    }
}
