//! The objects that wait for a prerequisite.

use foldhash::{HashMap, HashSet};
use tokio::time::Instant;

use super::object_store::ObjectIndex;
use crate::api::object::ObjectKey;
use crate::runtime::queue::{DelayingQueue, QueuePriority};

#[derive(Default)]
struct WaitingObjects {
    indexes: HashSet<ObjectIndex>,
    /// The highest priority among them.
    priority: QueuePriority,
}

/// Every object of a namespace can wait for it, so deadlines are stored per prerequisite.
#[derive(Default)]
pub(crate) struct DependentObjects {
    by_prerequisite: HashMap<ObjectKey, WaitingObjects>,
    deadlines: DelayingQueue<ObjectKey>,
}

impl DependentObjects {
    /// Returns whether this raises the result of [`Self::get_priority`] for `prerequisite`.
    pub(crate) fn insert_dependent(
        &mut self,
        prerequisite: &ObjectKey,
        index: ObjectIndex,
        priority: QueuePriority,
        deadline: Option<Instant>,
    ) -> bool {
        if let Some(deadline) = deadline {
            self.deadlines.insert(prerequisite.clone(), deadline);
        }
        let previous_priority = self.get_priority(prerequisite);
        let waiting = self
            .by_prerequisite
            .entry(prerequisite.clone())
            .or_default();
        waiting.indexes.insert(index);
        waiting.priority = waiting.priority.max(priority);
        previous_priority < Some(priority)
    }

    /// The highest priority of the objects that wait for `prerequisite`, if there are any.
    pub(crate) fn get_priority(&self, prerequisite: &ObjectKey) -> Option<QueuePriority> {
        Some(self.by_prerequisite.get(prerequisite)?.priority)
    }

    pub(crate) fn take_dependents(
        &mut self,
        prerequisite: &ObjectKey,
    ) -> impl Iterator<Item = ObjectIndex> + use<> {
        let waiting = self.by_prerequisite.remove(prerequisite);
        waiting.into_iter().flat_map(|waiting| waiting.indexes)
    }

    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.deadlines.get_next_deadline()
    }

    /// Removes the deadline of a prerequisite whose dependents are due at `now`.
    pub(crate) fn pop_expired_prerequisite(&mut self, now: Instant) -> Option<ObjectKey> {
        self.deadlines.pop(now)
    }
}
