//! The record of each applied rule, and the annotations that summarize it on a member object.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use super::patch_target::PatchTarget;
use super::{CompiledOverridePolicy, OverrideError, apply_rule};
use crate::api::budget;
use crate::api::cluster::Cluster;
use crate::api::labels::{APPLIED_CLUSTER_OVERRIDES, APPLIED_OVERRIDES, OVERRIDE_RECORDS};
use crate::api::object::{ObjectKey, as_items, set_metadata_entry};
use crate::manifest::UnknownField;
use crate::propagation::interpreter::AppliedOverrides;

/// The size limit of one applied-overrides annotation.
pub(super) const MAX_ANNOTATION_BYTES: usize = 8 * 1024;

/// An override rule that matched, with the paths that it wrote.
#[derive(Clone, Debug)]
pub(crate) struct AppliedRule {
    /// The rule's policy.
    pub(crate) policy: Arc<CompiledOverridePolicy>,
    /// The index of the rule in `policy`.
    pub(crate) rule_index: usize,
    /// The JSON Pointers that the rule wrote, without duplicates.
    pub(crate) paths: Vec<String>,
    /// The lint warnings about the rule's patches.
    pub(crate) warnings: Vec<PatchWarning>,
    /// For each partial write: its index in `paths`, and the image component or embedded path.
    pub(super) partial_writes: Vec<(usize, Cow<'static, str>)>,
}

impl AppliedRule {
    /// Whether the rule excludes the object from the cluster.
    pub(crate) fn is_omit_rule(&self) -> bool {
        self.policy.rules()[self.rule_index].omit
    }

    /// Applies the rule to `object` again, so that a preview can show the state after each rule.
    pub(crate) fn replay_rule(
        &self,
        object: &mut Value,
        cluster: &Cluster,
    ) -> Result<(), OverrideError> {
        let _budget = budget::fork_render();
        let mut target = PatchTarget::new(object.take());
        let result =
            apply_rule::apply_rule(&self.policy, self.rule_index, &mut target, cluster, &[])
                .and_then(|_| target.close_all_documents());
        *object = target.object;
        result
    }

    /// The approximate memory usage.
    pub(crate) fn estimate_bytes(&self) -> usize {
        let paths = self.paths.iter();
        let partial_writes = self.partial_writes.iter();
        let warnings = self.warnings.iter();
        size_of::<Self>()
            + paths
                .map(|path| size_of_val(path) + path.len())
                .sum::<usize>()
            + partial_writes
                .map(|write| size_of_val(write) + write.1.len())
                .sum::<usize>()
            + warnings.map(PatchWarning::estimate_bytes).sum::<usize>()
    }
}

impl AppliedOverrides for Vec<AppliedRule> {
    fn is_empty(&self) -> bool {
        self.as_slice().is_empty()
    }

    fn has_written_field(&self, name: &str) -> bool {
        self.iter().any(|applied| {
            let overriders = &applied.policy.rules()[applied.rule_index].overriders;
            let plaintext_values = overriders.plaintext.iter().map(|patch| &patch.value);
            let mut patches = overriders.merge.iter().chain(plaintext_values);
            applied
                .paths
                .iter()
                .any(|path| path.rsplit('/').next() == Some(name))
                || patches.any(|patch| has_key(patch, name))
        })
    }
}

/// Whether a map at any depth in `value` has the key `name`.
fn has_key(value: &Value, name: &str) -> bool {
    match value {
        Value::Object(fields) => {
            fields.contains_key(name) || fields.values().any(|field| has_key(field, name))
        }
        _ => as_items(value).iter().any(|item| has_key(item, name)),
    }
}

/// Identifies one patch in a rule's `overriders`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OverriderRef {
    /// The field of `overriders`, such as `plaintext`.
    pub(crate) overrider: &'static str,
    /// The index in that list; `None` for `merge`.
    pub(crate) index: Option<usize>,
}

impl OverriderRef {
    pub(super) const MERGE: Self = Self {
        overrider: "merge",
        index: None,
    };
}

impl fmt::Display for OverriderRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.overrider)?;
        self.index.map_or(Ok(()), |index| write!(f, "[{index}]"))
    }
}

/// A probably unintended effect of one patch.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct PatchWarning {
    /// The patch that caused the warning.
    pub(crate) overrider: OverriderRef,
    /// The effect of the patch.
    pub(crate) kind: PatchWarningKind,
}

impl PatchWarning {
    /// The approximate memory usage.
    pub(super) fn estimate_bytes(&self) -> usize {
        size_of::<Self>()
            + match &self.kind {
                PatchWarningKind::Unchanged => 0,
                PatchWarningKind::Discards { path, discarded } => path.len() + discarded.len(),
                PatchWarningKind::ByIndex { path, name } => path.len() + name.len(),
                PatchWarningKind::UnknownField(UnknownField { path, .. })
                | PatchWarningKind::Overwrites { path, .. } => path.len(),
            }
    }
}

/// The kind of a [`PatchWarning`]. It contains paths, keys and names, but never values.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum PatchWarningKind {
    /// The patch changed nothing.
    Unchanged,
    /// An `add` replaced the map or list at `path`, and removed the entries in `discarded`.
    Discards { path: String, discarded: String },
    /// `path` addresses the list item called `name` by index.
    ByIndex { path: String, name: String },
    /// The patch wrote a field that the built-in kind does not have.
    UnknownField(UnknownField),
    /// The patch overwrote `path`, which the earlier `rule` of `policy` had written.
    Overwrites {
        path: String,
        policy: ObjectKey,
        rule: usize,
    },
}

/// Removes the applied-overrides annotations, which a template copied from a member can have.
pub(crate) fn remove_override_annotations(object: &mut Value) {
    let Some(Value::Object(metadata)) = object.get_mut("metadata") else {
        return;
    };
    let Some(Value::Object(annotations)) = metadata.get_mut("annotations") else {
        return;
    };
    let removed = OVERRIDE_RECORDS.map(|key| annotations.remove(key).is_some());
    if removed.contains(&true) && annotations.is_empty() {
        metadata.remove("annotations");
    }
}

/// Writes the applied-overrides annotations, replacing any values that a patch set.
pub(crate) fn write_override_annotations(object: &mut Value, applied: &[AppliedRule]) {
    remove_override_annotations(object);
    let (cluster_scoped, namespaced) =
        applied.split_at(applied.partition_point(|rule| !rule.policy.is_namespaced()));
    for (key, rules) in [
        (APPLIED_CLUSTER_OVERRIDES, cluster_scoped),
        (APPLIED_OVERRIDES, namespaced),
    ] {
        if !rules.is_empty() {
            set_metadata_entry(object, "annotations", key, serialize_applied_rules(rules));
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AppliedRuleSummary<'a> {
    policy_name: &'a str,
    rule: usize,
    paths: &'a [String],
}

/// Serializes `rules` within `MAX_ANNOTATION_BYTES`. Paths are truncated first, and then the
/// earliest rules are dropped, since later rules take precedence.
fn serialize_applied_rules(mut rules: &[AppliedRule]) -> String {
    let mut max_path_count = 64;
    loop {
        let summaries = rules.iter().map(|applied| AppliedRuleSummary {
            policy_name: applied.policy.key.name(),
            rule: applied.rule_index,
            paths: &applied.paths[..applied.paths.len().min(max_path_count)],
        });
        let text = serde_json::to_string(&summaries.collect::<Vec<_>>()).unwrap_or_default();
        match max_path_count {
            _ if text.len() <= MAX_ANNOTATION_BYTES => return text,
            0 => rules = &rules[rules.len().div_ceil(8)..],
            _ => max_path_count /= 4,
        }
    }
}
