//! Delays work until the checkpoint in its write stamp is stored.
//!
//! One checkpoint covers every change that the hub had read when it was sent, so an override edit
//! that affects all templates costs one hub write.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::controller::hub::state::HubEffect;
use crate::propagation::sync::{CheckpointLog, HubHistory};

/// Reconciles pause at this many delayed effects, in case the checkpoint cannot be stored.
const MAX_DELAYED_EFFECTS: usize = 16_384;

/// The checkpoint log in the hub's identity Secret.
#[derive(Clone, Debug, Default)]
pub(crate) struct StoredCheckpoints {
    pub(crate) log: CheckpointLog,
    /// That of the Secret.
    pub(crate) resource_version: String,
}

/// Replaces `previous` by `log`.
pub(crate) struct CheckpointWrite {
    pub(crate) previous: StoredCheckpoints,
    pub(crate) log: CheckpointLog,
}

#[derive(Default)]
pub(crate) struct CheckpointGate {
    history: Arc<HubHistory>,
    /// `None` until the term begins, and while a write is in flight.
    stored: Option<StoredCheckpoints>,
    /// The log with every checkpoint that a stamp refers to.
    log: CheckpointLog,
    /// How many checkpoints of this term are in `log`, were sent, and are stored.
    required_count: u32,
    sent_count: u32,
    stored_count: u32,
    /// Whether the hub has read a change since the last checkpoint was sent.
    has_uncovered_change: bool,
    /// Each effect with the `stored_count` that releases it.
    delayed_effects: VecDeque<(u32, HubEffect)>,
}

impl CheckpointGate {
    pub(super) fn begin_term(&mut self, history: HubHistory, stored: StoredCheckpoints) {
        *self = Self {
            log: history.log.clone(),
            history: Arc::new(history),
            stored: Some(stored),
            has_uncovered_change: true,
            ..Self::default()
        };
    }

    pub(super) fn history(&self) -> &Arc<HubHistory> {
        &self.history
    }

    pub(super) fn log(&self) -> &CheckpointLog {
        &self.log
    }

    pub(super) fn has_checkpoint_in_term(&self) -> bool {
        self.required_count > 0
    }

    /// Whether more work may be dispatched.
    pub(crate) fn has_capacity(&self) -> bool {
        self.delayed_effects.len() < MAX_DELAYED_EFFECTS
    }

    /// Records that the hub read a stored object that plans may depend on.
    pub(crate) fn record_stored_change(&mut self) {
        self.has_uncovered_change = true;
    }

    /// Makes the latest checkpoint of the log cover every change that the hub has read.
    pub(super) fn require_checkpoint(&mut self) {
        let has_term = self.history.term != 0;
        if has_term && self.has_uncovered_change && self.required_count == self.sent_count {
            self.log.append_checkpoint(self.history.term);
            self.required_count += 1;
        }
    }

    /// Returns the write to start, if a checkpoint is required and no write is in flight.
    pub(crate) fn take_write(&mut self) -> Option<Box<CheckpointWrite>> {
        let is_required = self.sent_count < self.required_count;
        let previous = self.stored.take_if(|_| is_required)?;
        self.sent_count = self.required_count;
        self.has_uncovered_change = false;
        Some(Box::new(CheckpointWrite {
            previous,
            log: self.log.clone(),
        }))
    }

    pub(crate) fn finish_write(&mut self, stored: StoredCheckpoints) {
        self.stored = Some(stored);
        self.stored_count = self.sent_count;
    }

    /// Returns the `effects` that may be executed now, after those that a stored checkpoint has
    /// released. The effects for members keep their order.
    pub(crate) fn filter_effects(&mut self, effects: Vec<HubEffect>) -> Vec<HubEffect> {
        if self.stored_count == self.required_count && self.delayed_effects.is_empty() {
            return effects;
        }
        let released_count = (self.delayed_effects)
            .partition_point(|(required_count, _)| *required_count <= self.stored_count);
        let mut released: Vec<_> = (self.delayed_effects.drain(..released_count))
            .map(|(_, effect)| effect)
            .collect();
        for effect in effects {
            if let HubEffect::DisconnectMember(removed_cluster) = &effect {
                // A member that joins under the same name starts without work.
                self.delayed_effects.retain(|(_, delayed)| match delayed {
                    HubEffect::SetWork { cluster, .. } => **cluster != **removed_cluster,
                    _ => true,
                });
            }
            if let HubEffect::SetIdle(false) = effect {
                // A member that connects meanwhile must not take its lack of work as final.
                self.delayed_effects
                    .retain(|(_, delayed)| !matches!(delayed, HubEffect::SetIdle(_)));
            }
            let is_for_members =
                matches!(effect, HubEffect::SetWork { .. } | HubEffect::SetIdle(true));
            if is_for_members && self.stored_count < self.required_count {
                self.delayed_effects
                    .push_back((self.required_count, effect));
            } else {
                released.push(effect);
            }
        }
        if self.delayed_effects.is_empty() {
            self.delayed_effects.shrink_to_fit();
        }
        released
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::CONFIG_MAP;

    #[test]
    fn gate_has_no_capacity_until_checkpoint_of_delayed_work_is_stored() {
        let mut gate = CheckpointGate::default();
        let history = HubHistory {
            term: 1,
            ..HubHistory::default()
        };
        gate.begin_term(history, StoredCheckpoints::default());
        gate.require_checkpoint();
        assert!(gate.take_write().is_some());
        let effects = (0..MAX_DELAYED_EFFECTS).map(|_| HubEffect::SetWork {
            cluster: "eu".to_owned().into(),
            template: CONFIG_MAP.build_key("shop", "settings"),
            work: None,
        });
        assert!(gate.filter_effects(effects.collect()).is_empty());
        assert!(!gate.has_capacity());
        gate.finish_write(StoredCheckpoints::default());
        assert_eq!(gate.filter_effects(Vec::new()).len(), MAX_DELAYED_EFFECTS);
        assert!(gate.has_capacity());
    }
}
