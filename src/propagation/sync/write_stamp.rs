//! Detects a member object that was written from hub state which a restore has since discarded.
//!
//! Each write carries a [`WriteStamp`], which names the hub state that it was planned from:
//!
//! - A template edit is identified by the template's resourceVersion, so it needs no hub write.
//!   The exception is an edit that keeps the generation of a template with a status.
//! - Any other change may leave no stored object behind, as a deleted override does. It is
//!   identified by a [`Checkpoint`], which the hub stores before it writes to a member.
//!
//! Both are in the hub's etcd before the member is written, so only a restore can lose them. Times
//! are compared only to end a suspension, so a clock step cannot cause one.

#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use ring::hmac;

use crate::api::object::{GroupKind, ObjectKey, compute_digest};

/// The number of leader terms whose checkpoints are stored. Earlier terms are assumed to be known.
const MAX_LOGGED_TERMS: usize = 256;

/// A stored point in the hub's history.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Checkpoint {
    /// Identifies a leader term: its start in Unix milliseconds. 0 precedes the first checkpoint.
    term: i64,
    /// Counts the checkpoints of `term`, from 1.
    index: u32,
}

impl Checkpoint {
    fn parse_text(text: &str) -> Option<Self> {
        let (term, index) = text.split_once('.')?;
        Some(Self {
            term: term.parse().ok()?,
            index: index.parse().ok()?,
        })
    }
}

impl fmt::Display for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.term, self.index)
    }
}

/// The last checkpoint of each recent term, in ascending order.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct CheckpointLog(Vec<Checkpoint>);

impl CheckpointLog {
    /// Parses the `Display` form. Malformed entries are skipped.
    pub(crate) fn from_annotation(annotation: &str) -> Self {
        let entries = annotation.split(',').filter_map(Checkpoint::parse_text);
        Self(entries.collect())
    }

    /// The newest checkpoint, or the default if there is none.
    pub(crate) fn get_latest(&self) -> Checkpoint {
        self.0.last().copied().unwrap_or_default()
    }

    /// Adds the next checkpoint of `term`, which must not precede any logged term.
    pub(crate) fn append_checkpoint(&mut self, term: i64) {
        match self.0.last_mut() {
            Some(latest) if latest.term == term => latest.index += 1,
            _ => self.0.push(Checkpoint { term, index: 1 }),
        }
        self.0
            .drain(..self.0.len().saturating_sub(MAX_LOGGED_TERMS));
    }

    fn contains_checkpoint(&self, checkpoint: Checkpoint) -> bool {
        match (self.0).binary_search_by_key(&checkpoint.term, |entry| entry.term) {
            Ok(index) => checkpoint.index <= self.0[index].index,
            Err(0) if self.0.len() >= MAX_LOGGED_TERMS => true,
            Err(_) => checkpoint == Checkpoint::default(),
        }
    }
}

impl fmt::Display for CheckpointLog {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().map(Checkpoint::to_string).collect();
        formatter.write_str(&entries.join(","))
    }
}

/// Identifies the stored state of a hub. A hub id alone does not, since `--hub-id` can reuse one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct HubOrigin {
    /// A digest of the hash key, which every backup contains.
    key_digest: u32,
    /// A digest of the `kube-system` UID, which only an etcd snapshot preserves.
    etcd_digest: u32,
}

impl HubOrigin {
    /// Digests the hub's `hash_key` and the `cluster_uid` of its API server.
    pub(crate) fn new(hash_key: &hmac::Key, cluster_uid: &str) -> Self {
        let sign_text = |text: &str| {
            let signature = hmac::sign(hash_key, text.as_bytes());
            let bytes = signature.as_ref().first_chunk().copied();
            u32::from_be_bytes(bytes.unwrap_or_default())
        };
        Self {
            key_digest: sign_text("origin"),
            etcd_digest: sign_text(&format!("origin/{cluster_uid}")),
        }
    }
}

/// What the hub's etcd contained when a leader term began.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct HubHistory {
    /// The origin of this term's writes.
    pub(crate) origin: HubOrigin,
    /// The checkpoints of earlier terms.
    pub(crate) log: CheckpointLog,
    /// The id of this term.
    pub(crate) term: i64,
}

impl HubHistory {
    /// Begins a term after those in `log`. Its id is taken from `now` so that it differs from the
    /// ids of terms that a restore discarded.
    pub(crate) fn new(origin: HubOrigin, log: CheckpointLog, now: Timestamp) -> Self {
        let term = now
            .as_millisecond()
            .max(log.get_latest().term.saturating_add(1));
        Self { origin, log, term }
    }
}

/// The hub state from which a member object was written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct WriteStamp {
    /// When the template was last applied or approved, in Unix milliseconds.
    pub(crate) applied_at_ms: i64,
    /// Identifies the template, since a database can render an object that another template did.
    pub(crate) template_digest: u32,
    /// The resourceVersion of the template's last edit.
    pub(crate) template_version: u64,
    /// The newest checkpoint.
    pub(crate) checkpoint: Checkpoint,
    /// Whether `checkpoint` was stored after that edit, and so identifies it too.
    pub(crate) is_edit_checkpointed: bool,
    /// The hub state that `template_version` and `checkpoint` refer to.
    pub(crate) origin: HubOrigin,
}

impl WriteStamp {
    /// Parses the `Display` form. `None` for an object that was written without a stamp.
    pub(crate) fn from_annotation(annotation: &str) -> Option<Self> {
        let mut fields = annotation.split('/');
        Some(Self {
            applied_at_ms: fields.next()?.parse().ok()?,
            template_digest: u32::from_str_radix(fields.next()?, 16).ok()?,
            template_version: fields.next()?.parse().ok()?,
            checkpoint: Checkpoint::parse_text(fields.next()?)?,
            is_edit_checkpointed: fields.next()? == "1",
            origin: HubOrigin {
                key_digest: u32::from_str_radix(fields.next()?, 16).ok()?,
                etcd_digest: u32::from_str_radix(fields.next()?, 16).ok()?,
            },
        })
        .filter(|stamp| Timestamp::from_millisecond(stamp.applied_at_ms).is_ok())
    }

    /// The `template_digest` of `template`. The object's own key determines the namespace.
    pub(crate) fn compute_template_digest(template: &ObjectKey) -> u32 {
        let GroupKind { group, kind } = template.group_kind();
        let digest = compute_digest(format!("{group}/{kind}/{}", template.name()));
        u32::from_str_radix(&digest[..8], 16).unwrap_or_default()
    }

    /// `applied_at_ms` as a timestamp.
    pub(crate) fn get_applied_time(&self) -> Timestamp {
        Timestamp::from_millisecond(self.applied_at_ms).unwrap_or(Timestamp::MAX)
    }
}

impl fmt::Display for WriteStamp {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}/{:x}/{}/{}/{}/{:x}/{:x}",
            self.applied_at_ms,
            self.template_digest,
            self.template_version,
            self.checkpoint,
            u8::from(self.is_edit_checkpointed),
            self.origin.key_digest,
            self.origin.etcd_digest
        )
    }
}

/// Where the manifests of a work come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum ManifestSource {
    /// The template as it was created, which a backup tool may have done.
    #[default]
    CreatedTemplate,
    /// The template after an edit.
    EditedTemplate,
    /// An earlier revision, to which a rollout pins the cluster.
    PinnedRevision,
    /// A stored revision of a deleted template.
    DeletedTemplate,
}

/// Decides which member objects a work may overwrite.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct WriteGuard {
    /// The stamp of the work's own writes.
    pub(crate) stamp: WriteStamp,
    /// The history that stamps are compared with.
    pub(crate) history: Arc<HubHistory>,
    /// The greatest `applied_at_ms` that the user allowed the hub to overwrite.
    pub(crate) approved_until_ms: Option<i64>,
    /// Where the work's manifests come from.
    pub(crate) source: ManifestSource,
    /// Whether the binding was copied from another etcd.
    pub(crate) is_binding_restored: bool,
    /// Whether the template is unchanged since it replaced one whose deletion would have deleted
    /// the member objects.
    pub(crate) allows_replacement: bool,
}

impl WriteGuard {
    /// Whether `live`, the stamp of an object with this hub's id, is from a discarded history, and
    /// the template has been neither applied nor approved since.
    pub(crate) fn is_newer_write(&self, live: &WriteStamp) -> bool {
        let own = &self.stamp;
        if self.is_approved(live) {
            return false;
        }
        let is_applied_later = own.applied_at_ms > live.applied_at_ms;
        if live.origin != own.origin {
            // Without a backup there is no earlier state to revert to.
            let is_from_backup =
                live.origin.key_digest == own.origin.key_digest || self.is_binding_restored;
            return is_from_backup
                && !(is_applied_later && self.source == ManifestSource::EditedTemplate);
        }
        let has_checkpoint = live.checkpoint.term == self.history.term
            || self.history.log.contains_checkpoint(live.checkpoint);
        let has_template_version =
            live.is_edit_checkpointed || own.template_version >= live.template_version;
        let is_known = match self.source {
            _ if own.template_digest != live.template_digest => has_checkpoint,
            ManifestSource::CreatedTemplate | ManifestSource::EditedTemplate => {
                // Without a revision bump, resource versions repeat after a restore.
                is_applied_later
                    || own.template_version > live.template_version
                    || (has_checkpoint && has_template_version)
            }
            ManifestSource::PinnedRevision => has_checkpoint && has_template_version,
            ManifestSource::DeletedTemplate => has_checkpoint,
        };
        !is_known
    }

    /// Whether the template was applied or approved after that of `live`, another hub's write. At
    /// most one of two hubs can satisfy this, so they never take an object from each other in turn.
    pub(crate) fn has_precedence_over(&self, live: &WriteStamp) -> bool {
        self.stamp.applied_at_ms > live.applied_at_ms
    }

    /// Whether `other`, with `source`, decides as this guard does. Its checkpoint may be later.
    pub(crate) fn is_equivalent_to(&self, other: &Self, source: ManifestSource) -> bool {
        let get_inputs = |guard: &Self| {
            (
                guard.stamp.applied_at_ms,
                guard.stamp.template_version,
                guard.approved_until_ms,
                guard.allows_replacement,
            )
        };
        self.source == source && get_inputs(self) == get_inputs(other)
    }

    fn is_approved(&self, live: &WriteStamp) -> bool {
        self.approved_until_ms >= Some(live.applied_at_ms)
    }
}
