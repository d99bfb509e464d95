//! Records on a member which objects the hub deleted, so that a restored hub does not recreate them.
//!
//! A deleted object has no [`WriteStamp`] of its own, and would otherwise look like drift.

use std::fmt::Write;
use std::sync::Arc;

use indexmap::IndexMap;
use jiff::Timestamp;

use super::action::NEWER_WRITE_MESSAGE;
use super::{ObjectSyncStatus, Work, WorkItem, WriteStamp};
use crate::api::binding::SyncState;
use crate::api::object::{ObjectKey, compute_digest};

/// Each write stores the whole log, so this bounds what a deletion adds to the member's etcd.
const MAX_LOG_BYTES: usize = 64 << 10;
const DIGEST_LENGTH: usize = 12;

/// The stamp of the last deletion of each object, by the digest of its key, oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DeletionLog(IndexMap<u64, Arc<WriteStamp>>);

fn compute_key_digest(key: &ObjectKey) -> u64 {
    let kind = key.group_kind();
    let (namespace, name) = (key.namespace(), key.name());
    let digest = compute_digest(format!("{}/{}/{namespace}/{name}", kind.group, kind.kind));
    u64::from_str_radix(&digest[..DIGEST_LENGTH], 16).unwrap_or_default()
}

impl DeletionLog {
    /// Parses the result of [`Self::to_text`]. Malformed entries are skipped.
    pub(crate) fn from_text(text: &str) -> Self {
        let mut log = Self::default();
        for line in text.lines().rev() {
            let mut words = line.split(' ');
            let Some(stamp) = words.next().and_then(WriteStamp::from_annotation) else {
                continue;
            };
            let stamp = Arc::new(stamp);
            let digests = words.rev().flat_map(|word| u64::from_str_radix(word, 16));
            log.0.extend(digests.map(|digest| (digest, stamp.clone())));
        }
        log
    }

    /// Formats the newest entries that fit in [`MAX_LOG_BYTES`]: a stamp and its digests per line.
    pub(crate) fn to_text(&self) -> String {
        let mut text = String::new();
        let mut previous_stamp = None;
        for (digest, stamp) in self.0.iter().rev() {
            let length = text.len();
            if previous_stamp.replace(stamp) != Some(stamp) {
                _ = write!(text, "{}{stamp}", if length == 0 { "" } else { "\n" });
            }
            _ = write!(text, " {digest:0DIGEST_LENGTH$x}");
            if text.len() > MAX_LOG_BYTES {
                text.truncate(length);
                break;
            }
        }
        text
    }

    /// Whether the deletion of `key` by `work` is recorded.
    pub(crate) fn contains_deletion(&self, key: &ObjectKey, work: &Work) -> bool {
        let own = &work.write_guard.stamp;
        self.0.get(&compute_key_digest(key)).is_some_and(|stamp| {
            (stamp.checkpoint, stamp.origin) == (own.checkpoint, own.origin)
                && stamp.applied_at_ms >= own.applied_at_ms
        })
    }

    /// Records that `work` deletes `key`.
    pub(crate) fn record_deletion(&mut self, key: &ObjectKey, work: &Work, now: Timestamp) {
        let own = &work.write_guard.stamp;
        let stamp = WriteStamp {
            applied_at_ms: now.as_millisecond().max(own.applied_at_ms),
            checkpoint: own.checkpoint,
            is_edit_checkpointed: true,
            origin: own.origin,
            ..WriteStamp::default()
        };
        let stamp = match self.0.last() {
            Some((_, last)) if **last == stamp => last.clone(),
            _ => Arc::new(stamp),
        };
        let digest = compute_key_digest(key);
        self.0.shift_remove(&digest);
        self.0.insert(digest, stamp);
    }

    /// The status to report if creating `item` would undo a deletion that a restore of the hub lost.
    pub(crate) fn check_creation(&self, item: &WorkItem, work: &Work) -> Option<ObjectSyncStatus> {
        // A hook is deleted and created as part of every release.
        if self.0.is_empty() || item.get_manifest()?.rendered.hook.is_some() {
            return None;
        }
        let guard = &work.write_guard;
        // Only the checkpoint identifies a deletion, and any template may create the object.
        let stamp = WriteStamp {
            template_digest: guard.stamp.template_digest,
            template_version: u64::MAX,
            ..**self.0.get(&compute_key_digest(&item.key))?
        };
        guard.is_newer_write(&stamp).then(|| {
            let message = format!("deleted after the backup: {NEWER_WRITE_MESSAGE}");
            ObjectSyncStatus::new(SyncState::Suspended, message).with_newer_write(&stamp)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use ring::hmac;
    use serde_json::json;

    use super::*;
    use crate::api::object::ObjectExt;
    use crate::propagation::plan::RenderedManifest;
    use crate::propagation::sync::{
        CheckpointLog, DesiredState, HashedManifest, HubHistory, WriteGuard,
    };

    const DELETED_AT_MS: i64 = 5000;

    /// A work that applies the ConfigMap `name`, on a hub whose checkpoints are `log`.
    fn build_work(name: &str, log: &str, applied_at_ms: i64) -> Work {
        let metadata = json!({"name": name, "namespace": "shop"});
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
        let rendered = RenderedManifest::new(&object, Default::default());
        let hash_key = hmac::Key::new(hmac::HMAC_SHA256, b"key");
        let log = CheckpointLog::from_annotation(log);
        let stamp = WriteStamp {
            applied_at_ms,
            template_digest: 7,
            template_version: 40,
            checkpoint: log.get_latest(),
            ..WriteStamp::default()
        };
        let history = HubHistory {
            log,
            term: 9,
            ..HubHistory::default()
        };
        Work {
            template: object.to_key(),
            serial: 1,
            created_at: Instant::now(),
            binding_version: Default::default(),
            replaced_at_generation: 0,
            is_high_priority: false,
            write_guard: WriteGuard {
                stamp,
                history: history.into(),
                ..WriteGuard::default()
            },
            items: vec![WorkItem {
                key: object.to_key(),
                api_version: "v1".into(),
                desired_state: DesiredState::Apply {
                    manifest: HashedManifest::new(rendered.into(), &hash_key).into(),
                    prerequisites: Vec::new(),
                    creation_blocker: None,
                },
            }],
        }
    }

    fn record_deletion(log: &mut DeletionLog, work: &Work) {
        let now = Timestamp::from_millisecond(DELETED_AT_MS).unwrap();
        log.record_deletion(&work.template, work, now);
    }

    #[test]
    fn creation_is_suspended_only_by_a_deletion_that_the_hub_lacks() {
        let mut log = DeletionLog::default();
        record_deletion(&mut log, &build_work("web", "1.5", 1000));
        let log = DeletionLog::from_text(&log.to_text());
        for (name, checkpoints, applied_at_ms, approved_until_ms, is_suspended) in [
            ("web", "1.4", 1000, None, true),
            ("web", "1.4,2.1", 1000, None, true),
            ("web", "1.4", 1000, Some(DELETED_AT_MS - 1), true),
            ("web", "1.5", 1000, None, false),
            ("web", "1.4", DELETED_AT_MS + 1, None, false),
            ("web", "1.4", 1000, Some(DELETED_AT_MS), false),
            ("api", "1.4", 1000, None, false),
        ] {
            let mut work = build_work(name, checkpoints, applied_at_ms);
            work.write_guard.approved_until_ms = approved_until_ms;
            let status = log.check_creation(&work.items[0], &work);
            assert_eq!(
                status.and_then(|status| status.newer_write_at),
                is_suspended.then(|| Timestamp::from_millisecond(DELETED_AT_MS).unwrap()),
                "{name} {checkpoints} {applied_at_ms} {approved_until_ms:?}"
            );
        }
    }

    #[test]
    fn text_keeps_the_newest_deletions_within_the_size_limit() {
        let mut log = DeletionLog::default();
        let works = Vec::from_iter(
            (0..6000)
                .map(|index| build_work(&format!("c{index}"), &format!("1.{}", index / 100), 0)),
        );
        for work in works.iter().chain([&works[0]]) {
            record_deletion(&mut log, work);
        }
        let text = log.to_text();
        assert!(text.len() <= MAX_LOG_BYTES);
        let stored = DeletionLog::from_text(&text);
        assert_eq!(stored.to_text(), text);
        let is_stored =
            |index: usize| stored.contains_deletion(&works[index].template, &works[index]);
        assert!(is_stored(0) && !is_stored(1) && (1200..6000).all(is_stored));
    }
}
