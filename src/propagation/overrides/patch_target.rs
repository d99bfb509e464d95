//! The object that rules patch, with its size and the documents that are embedded in its strings.
//!
//! An embedded document stays parsed, and its string stale, until a patch can observe or move that
//! string. So it is parsed and serialized once for all entries of all rules.

use std::sync::Arc;

use serde_json::Value;

use super::error::RuleError;
use super::{CompiledOverridePolicy, OverrideError, OverriderRef, pointer};
use crate::api::budget::{self, BudgetError, MAX_OUTPUT_BYTES};
use crate::api::object::ObjectExt;
use crate::api::pointer::iter_segments;
use crate::manifest::{self, ValueSize};

/// Every patch searches the open documents, so their number is limited.
const MAX_OPEN_DOCUMENTS: usize = 32;
/// No selector and no protected field is below these paths.
const CONTENT_PREFIXES: [&str; 3] = ["/data/", "/stringData/", "/spec/"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DocumentFormat {
    Json,
    Yaml,
}

/// A patch of an override policy.
#[derive(Clone)]
pub(super) struct PatchRef {
    pub(super) policy: Arc<CompiledOverridePolicy>,
    pub(super) rule_index: usize,
    pub(super) overrider: OverriderRef,
}

#[derive(Clone)]
pub(super) struct EmbeddedDocument {
    /// The resolved JSON Pointer of the string.
    pub(super) path: String,
    pub(super) root: Value,
    /// The last patch that changed `root`. Serializing drops comments, so without one the string is
    /// not rewritten.
    pub(super) last_change: Option<PatchRef>,
    format: DocumentFormat,
    memory_bytes: usize,
}

impl EmbeddedDocument {
    /// The segments of `path` before its first list index, which a patch of that list can change.
    fn iter_stable_segments(&self) -> impl Iterator<Item = std::borrow::Cow<'_, str>> {
        iter_segments(&self.path).take_while(|segment| segment.parse::<usize>().is_err())
    }
}

#[derive(Clone)]
pub(super) struct PatchTarget {
    /// Patches must call a `prepare_` method, since the strings of `documents` are stale.
    pub(super) object: Value,
    documents: Vec<EmbeddedDocument>,
    /// The [`ValueSize::text_bytes`] of `object` when last measured, plus all that was added since.
    text_bytes: usize,
}

impl PatchTarget {
    pub(super) fn new(object: Value) -> Self {
        let size = ValueSize::from_value(&object);
        // The first patch reports the error, and an `omit` rule must succeed.
        _ = budget::charge_memory(size.bytes);
        Self {
            object,
            documents: Vec::new(),
            text_bytes: size.text_bytes,
        }
    }

    /// The object, in which the value at `path` can be read and patched.
    pub(super) fn prepare_path(&mut self, path: &str) -> Result<&mut Value, RuleError> {
        self.close_documents(|document| {
            let mut pairs = document.iter_stable_segments().zip(iter_segments(path));
            pairs.all(|(stable, patched)| stable == patched)
        })?;
        Ok(&mut self.object)
    }

    /// The object, to which the strategic merge `patch` can be applied.
    pub(super) fn prepare_merge(&mut self, patch: &Value) -> Result<&mut Value, RuleError> {
        self.close_documents(|document| {
            let mut node = patch;
            for segment in document.iter_stable_segments() {
                match node.as_object() {
                    Some(map) if !map.keys().any(|key| key.starts_with('$')) => {
                        let Some(child) = map.get(&*segment) else {
                            return false;
                        };
                        node = child;
                    }
                    _ => break,
                }
            }
            true
        })?;
        Ok(&mut self.object)
    }

    /// The object, in which selectors can be matched and protected fields compared.
    pub(super) fn prepare_metadata(&mut self) -> Result<&Value, RuleError> {
        self.close_documents(|document| {
            !CONTENT_PREFIXES
                .iter()
                .any(|prefix| document.path.starts_with(prefix))
        })?;
        Ok(&self.object)
    }

    /// Counts `added_bytes` of text, and fails if the object has outgrown the output size limit.
    pub(super) fn add_text_bytes(&mut self, added_bytes: usize) -> Result<(), BudgetError> {
        self.text_bytes += added_bytes;
        if self.text_bytes > MAX_OUTPUT_BYTES {
            for document in std::mem::take(&mut self.documents) {
                self.replace_text(&document)?;
            }
        }
        self.check_output_size()
    }

    fn check_output_size(&mut self) -> Result<(), BudgetError> {
        if self.text_bytes > MAX_OUTPUT_BYTES {
            self.text_bytes = ValueSize::from_value(&self.object).text_bytes;
        }
        if self.text_bytes > MAX_OUTPUT_BYTES {
            return Err(BudgetError::OutputSize);
        }
        Ok(())
    }

    /// The parsed document in the string at `path`.
    pub(super) fn open_document(
        &mut self,
        path: &str,
        format: DocumentFormat,
    ) -> Result<&mut EmbeddedDocument, RuleError> {
        let (_, resolved) = pointer::resolve_pointer(&mut self.object, path)
            .map_err(|error| RuleError::from_path_error("read", path, &error))?;
        let is_open = |document: &EmbeddedDocument| {
            document.path == resolved.path && document.format == format
        };
        if let Some(index) = self.documents.iter().position(is_open) {
            return Ok(&mut self.documents[index]);
        }
        let is_full = self.documents.len() >= MAX_OPEN_DOCUMENTS;
        self.close_documents(|document| is_full || document.path == resolved.path)?;
        let Some(Value::String(text)) = self.object.pointer(&resolved.path) else {
            return Err(format!("read {path}: the value is not a string").into());
        };
        let parsed =
            parse_document(text, format).map_err(|error| format!("read {path}: {error}"))?;
        let root = parsed.map_err(|error| {
            let detail = if self.object.is_group_kind("", "Secret") {
                "a Secret's data is not decoded from base64"
            } else {
                &error
            };
            let format = match format {
                DocumentFormat::Json => "JSON",
                DocumentFormat::Yaml => "YAML",
            };
            format!("read {path}: the value is not a single {format} document: {detail}")
        })?;
        let size = ValueSize::from_value(&root);
        budget::charge_memory(size.bytes).map_err(|error| format!("read {path}: {error}"))?;
        // Aliases are expanded in the output.
        self.text_bytes += size.text_bytes.saturating_sub(text.len());
        Ok(self.documents.push_mut(EmbeddedDocument {
            path: resolved.path,
            root,
            last_change: None,
            format,
            memory_bytes: size.bytes,
        }))
    }

    /// Updates every string. An error names the patch that last changed the document.
    pub(super) fn close_all_documents(&mut self) -> Result<(), OverrideError> {
        for document in std::mem::take(&mut self.documents) {
            if let (Err(error), Some(patch)) =
                (self.write_document(&document), document.last_change)
            {
                return Err(OverrideError::from_rule(
                    &patch.policy,
                    patch.rule_index,
                    Some(patch.overrider),
                    error,
                ));
            }
        }
        Ok(())
    }

    fn close_documents(
        &mut self,
        mut is_affected: impl FnMut(&EmbeddedDocument) -> bool,
    ) -> Result<(), RuleError> {
        let affected: Vec<_> = self
            .documents
            .extract_if(.., |document| is_affected(document))
            .collect();
        affected
            .iter()
            .try_for_each(|document| self.write_document(document))
    }

    fn write_document(&mut self, document: &EmbeddedDocument) -> Result<(), RuleError> {
        self.replace_text(document)
            .map_err(|error| format!("write {}: {error}", document.path).into())
    }

    fn replace_text(&mut self, document: &EmbeddedDocument) -> Result<(), BudgetError> {
        budget::release_memory(document.memory_bytes);
        if document.last_change.is_none() {
            return Ok(());
        }
        budget::check_cpu_time()?;
        let new_text = match document.format {
            DocumentFormat::Json => document.root.to_string(),
            DocumentFormat::Yaml => manifest::to_yaml_with_limit(&document.root, MAX_OUTPUT_BYTES)
                .ok_or(BudgetError::OutputSize)?,
        };
        if let Some(Value::String(text)) = self.object.pointer_mut(&document.path) {
            let added_bytes = new_text.len().saturating_sub(text.len());
            *text = new_text;
            self.text_bytes += added_bytes;
            budget::charge_memory(added_bytes)?;
        }
        self.check_output_size()
    }
}

/// The inner error is a syntax error, which can quote `text`.
fn parse_document(
    text: &str,
    format: DocumentFormat,
) -> Result<Result<Value, String>, BudgetError> {
    let _memory = budget::enter_temporary_memory();
    let parsed = match format {
        DocumentFormat::Json => {
            manifest::charge_json_parse(text)?;
            serde_json::from_str(text).map_err(|error| error.to_string())
        }
        DocumentFormat::Yaml => manifest::parse_yaml(text).map_err(|error| error.to_string()),
    };
    budget::check_limits().map(|()| parsed)
}
