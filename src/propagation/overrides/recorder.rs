//! Records the paths that a rule writes and the lint warnings about its patches, and charges each
//! write to the render's budget.

use std::borrow::Cow;

use indexmap::IndexSet;
use serde_json::Value;

use super::error::RuleError;
use super::patch_target::{PatchRef, PatchTarget};
use super::pointer::ResolvedPath;
use super::{AppliedRule, OverriderRef, PatchWarning, PatchWarningKind};
use crate::api::budget;
use crate::api::object::ObjectExt;
use crate::api::overrides::OverriderOperator;
use crate::api::pointer::{is_within_path, iter_segments};
use crate::manifest::{self, MAX_DEPTH, ValueSize};
use crate::propagation::interpreter::get_pod_spec_path;

/// Further warnings about one rule are dropped. A policy's status could not hold them.
const MAX_WARNING_COUNT: usize = 200;

/// How a write relates to the old value at its path.
pub(crate) enum WriteKind {
    /// Adds a key, or adds or removes list items, without replacing a value.
    Additive,
    /// Replaces or removes the old value.
    Overwrite,
    /// Replaces part of a string: an image component, or a path in an embedded document.
    Partial(Cow<'static, str>),
}

impl WriteKind {
    pub(crate) fn from_old_value(old: Option<&Value>) -> Self {
        old.map_or(Self::Additive, |_| Self::Overwrite)
    }
}

/// Whether a write modified the object.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WriteEffect {
    Changed,
    Unchanged,
}

impl WriteEffect {
    pub(crate) fn from_values<T: PartialEq>(old: &T, new: &T) -> Self {
        if old == new {
            Self::Unchanged
        } else {
            Self::Changed
        }
    }

    /// The effect of a successful `operator` with the operand `value` on a field that was `old`.
    pub(crate) fn from_operation(
        operator: OverriderOperator,
        old: Option<&Value>,
        value: &Value,
    ) -> Self {
        match operator {
            OverriderOperator::Remove => Self::Changed,
            _ => Self::from_values(&old, &Some(value)),
        }
    }
}

/// Fails if a value of `size` at `path` makes the object too deep to be decoded again.
pub(super) fn check_depth(path: &str, size: ValueSize) -> Result<(), RuleError> {
    if path.matches('/').count() + size.depth > MAX_DEPTH {
        return Err(format!("write {path}: {}", manifest::describe_depth_limit()).into());
    }
    Ok(())
}

/// Builds the [`AppliedRule`] of one rule while its overriders run.
pub(crate) struct PatchRecorder<'a> {
    applied_rule: AppliedRule,
    /// Becomes `applied_rule.paths`.
    paths: IndexSet<String, foldhash::fast::RandomState>,
    /// The [`ValueSize::text_bytes`] that `current_overrider` has written.
    added_text_bytes: usize,
    /// The index in `paths` of the last write of `current_overrider`.
    last_path_index: Option<usize>,
    earlier_rules: &'a [AppliedRule],
    current_overrider: OverriderRef,
    /// Whether `current_overrider` has modified the object.
    has_changed: bool,
    /// Whether `merge` can address the list items of the object's kind by name.
    has_named_lists: bool,
}

impl<'a> PatchRecorder<'a> {
    pub(crate) fn new(
        applied_rule: AppliedRule,
        earlier_rules: &'a [AppliedRule],
        object: &Value,
    ) -> Self {
        // For a custom kind, whose scope is unknown, every list of named items is merged by name.
        let has_named_lists = get_pod_spec_path(object).is_some()
            || object.is_group_kind("", "Service")
            || manifest::is_namespaced(object.api_version(), object.kind()).is_none();
        Self {
            applied_rule,
            paths: IndexSet::default(),
            added_text_bytes: 0,
            last_path_index: None,
            earlier_rules,
            current_overrider: OverriderRef::MERGE,
            has_changed: false,
            has_named_lists,
        }
    }

    pub(crate) fn current_overrider(&self) -> OverriderRef {
        self.current_overrider
    }

    /// The current patch, if it has modified the object.
    pub(super) fn get_changing_patch(&self) -> Option<PatchRef> {
        self.has_changed.then(|| PatchRef {
            policy: self.applied_rule.policy.clone(),
            rule_index: self.applied_rule.rule_index,
            overrider: self.current_overrider,
        })
    }

    pub(crate) fn into_applied_rule(self) -> AppliedRule {
        AppliedRule {
            paths: self.paths.into_iter().collect(),
            ..self.applied_rule
        }
    }

    /// Calls `apply`, attributes its warnings to `overrider`, and warns if it changes nothing.
    pub(super) fn run_overrider(
        &mut self,
        target: &mut PatchTarget,
        overrider: OverriderRef,
        apply: impl FnOnce(&mut PatchTarget, &mut Self) -> Result<(), RuleError>,
    ) -> Result<(), RuleError> {
        self.current_overrider = overrider;
        self.has_changed = false;
        self.last_path_index = None;
        apply(target, self)?;
        if !self.has_changed {
            self.record_warning(PatchWarningKind::Unchanged);
        }
        target
            .add_text_bytes(std::mem::take(&mut self.added_text_bytes))
            .and_then(|()| budget::check_limits())
            .map_err(|error| match self.last_path_index {
                Some(index) => format!("write {}: {error}", self.paths[index]).into(),
                None => error.into(),
            })
    }

    /// Calls [`Self::run_overrider`] for each of `overriders`, the rule's list `field`.
    pub(super) fn run_overriders<T>(
        &mut self,
        target: &mut PatchTarget,
        field: &'static str,
        overriders: &[T],
        mut apply: impl FnMut(&mut PatchTarget, &T, &mut Self) -> Result<(), RuleError>,
    ) -> Result<(), RuleError> {
        for (index, overrider) in overriders.iter().enumerate() {
            let reference = OverriderRef {
                overrider: field,
                index: Some(index),
            };
            self.run_overrider(target, reference, |target, recorder| {
                apply(target, overrider, recorder)
            })?;
        }
        Ok(())
    }

    fn is_recording_warnings(&self) -> bool {
        self.applied_rule.warnings.len() < MAX_WARNING_COUNT
    }

    pub(crate) fn record_warning(&mut self, kind: PatchWarningKind) {
        if self.is_recording_warnings() {
            let warning = PatchWarning {
                overrider: self.current_overrider,
                kind,
            };
            // `run_overrider` reports the error.
            _ = budget::charge_memory(warning.estimate_bytes());
            self.applied_rule.warnings.push(warning);
        }
    }

    /// Charges for a value of `size` that is written at `path`, and checks the resulting depth.
    pub(super) fn charge_value(&mut self, path: &str, size: ValueSize) -> Result<(), RuleError> {
        check_depth(path, size)?;
        self.charge_size(path, size)
    }

    /// Like [`Self::charge_value`], without the check of the depth.
    pub(super) fn charge_size(&mut self, path: &str, size: ValueSize) -> Result<(), RuleError> {
        self.added_text_bytes += size.text_bytes;
        budget::charge_memory(size.bytes).map_err(|error| format!("write {path}: {error}").into())
    }

    /// Warns if `resolved` addresses a named list item by index.
    pub(crate) fn warn_if_addressed_by_index(&mut self, resolved: &mut ResolvedPath) {
        if let Some(name) = resolved.item_name.take().filter(|_| self.has_named_lists) {
            self.record_warning(PatchWarningKind::ByIndex {
                path: resolved.path.clone(),
                name,
            });
        }
    }

    /// Warns about each field at or below `path` that is not in the schema of `object`.
    pub(crate) fn warn_on_unknown_fields(&mut self, object: &Value, path: &str) {
        if !self.is_recording_warnings() {
            return;
        }
        let segments: Vec<_> = iter_segments(path).collect();
        for field in manifest::find_unknown_fields(object, &segments) {
            self.record_warning(PatchWarningKind::UnknownField(field));
        }
    }

    pub(crate) fn record_effect(&mut self, effect: WriteEffect) {
        self.has_changed |= effect == WriteEffect::Changed;
    }

    /// Records a write of `path`, and warns if it overwrites the write of an earlier rule.
    pub(super) fn record_write(
        &mut self,
        path: String,
        kind: WriteKind,
        effect: WriteEffect,
    ) -> Result<(), RuleError> {
        self.record_effect(effect);
        if self.is_recording_warnings()
            && let Some(warning) = self.find_overwritten_path(&path, &kind)
        {
            self.record_warning(warning);
        }
        let mut record_bytes = size_of::<AppliedRule>() + path.len();
        let (path_index, _) = self.paths.insert_full(path);
        self.last_path_index = Some(path_index);
        if let WriteKind::Partial(component) = kind {
            record_bytes += component.len();
            self.applied_rule
                .partial_writes
                .push((path_index, component));
        }
        budget::charge_memory(record_bytes)
            .and_then(|()| budget::check_cpu_time())
            .map_err(|error| format!("write {}: {error}", self.paths[path_index]).into())
    }

    /// The warning for the latest earlier rule whose write a write of `path` replaces.
    fn find_overwritten_path(&self, path: &str, kind: &WriteKind) -> Option<PatchWarningKind> {
        if matches!(kind, WriteKind::Additive) {
            return None;
        }
        self.earlier_rules.iter().rev().find_map(|rule| {
            let overwritten = match kind {
                WriteKind::Additive => None,
                WriteKind::Overwrite => rule
                    .paths
                    .iter()
                    .find(|written| is_within_path(written, path)),
                WriteKind::Partial(component) => rule
                    .partial_writes
                    .iter()
                    .filter(|(_, written)| is_within_path(written, component))
                    .map(|(path_index, _)| &rule.paths[*path_index])
                    .find(|written| *written == path),
            };
            Some(PatchWarningKind::Overwrites {
                path: overwritten?.clone(),
                policy: rule.policy.key.clone(),
                rule: rule.rule_index,
            })
        })
    }
}
