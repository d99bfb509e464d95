//! The objects whose request waits for the concurrency limit.

use std::collections::VecDeque;

use super::concurrency::RequestSize;
use super::object_store::ObjectIndex;
use crate::propagation::sync::RetainHook;
use crate::runtime::queue::QueuePriority;

/// Requests of one class share a limit, so each class has its own queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RequestClass {
    pub(crate) size: RequestSize,
    pub(crate) retain_hook: RetainHook,
}

struct Lane {
    priority: QueuePriority,
    class: RequestClass,
    indexes: VecDeque<ObjectIndex>,
}

/// Does not deduplicate: `ObjectState::queue_priority` records whether an object is queued.
#[derive(Default)]
pub(crate) struct RequestQueue {
    /// No lane is empty, so a drained queue retains no capacity.
    lanes: Vec<Lane>,
}

impl RequestQueue {
    pub(crate) fn len(&self) -> usize {
        self.lanes.iter().map(|lane| lane.indexes.len()).sum()
    }

    pub(crate) fn push_object(
        &mut self,
        index: ObjectIndex,
        priority: QueuePriority,
        class: RequestClass,
    ) {
        let is_matching = |lane: &&mut Lane| lane.priority == priority && lane.class == class;
        match self.lanes.iter_mut().find(is_matching) {
            Some(lane) => lane.indexes.push_back(index),
            None => self.lanes.push(Lane {
                priority,
                class,
                indexes: [index].into(),
            }),
        }
    }

    /// Removes the first object with the highest priority among the classes that have capacity.
    /// Classes with equal priority are served in round-robin order.
    pub(crate) fn pop_object(
        &mut self,
        has_capacity: impl Fn(QueuePriority, RequestClass) -> bool,
    ) -> Option<ObjectIndex> {
        let (position, _) = (self.lanes.iter().enumerate())
            .filter(|(_, lane)| has_capacity(lane.priority, lane.class))
            .min_by_key(|(_, lane)| std::cmp::Reverse(lane.priority))?;
        let mut lane = self.lanes.remove(position);
        let index = lane.indexes.pop_front();
        if !lane.indexes.is_empty() {
            self.lanes.push(lane);
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use super::super::object_store::ObjectStore;
    use super::*;
    use crate::api::CONFIG_MAP;

    #[test]
    fn pop_prefers_high_priority_and_skips_classes_without_capacity() {
        let mut store = ObjectStore::default();
        let [first, second, urgent, hooked] =
            ["a", "b", "c", "d"].map(|name| store.insert_state(CONFIG_MAP.build_key("shop", name)));
        let mut queue = RequestQueue::default();
        for (index, priority, retain_hook) in [
            (hooked, QueuePriority::High, RetainHook::Present),
            (first, QueuePriority::Normal, RetainHook::Absent),
            (second, QueuePriority::Normal, RetainHook::Absent),
            (urgent, QueuePriority::High, RetainHook::Absent),
        ] {
            let size = RequestSize::Small;
            queue.push_object(index, priority, RequestClass { size, retain_hook });
        }
        let has_capacity = |_, class: RequestClass| class.retain_hook == RetainHook::Absent;
        let popped: Vec<_> = std::iter::from_fn(|| queue.pop_object(has_capacity)).collect();
        assert_eq!(popped, [urgent, first, second]);
        assert_eq!(queue.pop_object(|_, _| true), Some(hooked));
        assert!(queue.lanes.is_empty());
    }
}
