//! Converts YAML parser events to JSON values, with limits on depth and alias expansion.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, Span, StrInput, Tag, options};

use super::scalar::{self, ScalarValue};
use super::size::{self, LIST_BYTES, MAP_NODE_BYTES, VALUE_BYTES, ValueSize};
use super::{FinalLineBreak, MAX_DEPTH, ManifestDialect, ManifestError, SourceLocation};
use crate::api::budget;

/// Anchors and aliases may use this much memory, plus [`ALIAS_EXPANSION_FACTOR`] times the file
/// size.
const ALIAS_BASE_LIMIT_BYTES: usize = 64 << 20;
const ALIAS_EXPANSION_FACTOR: usize = 32;

/// Parses the non-empty documents of `file`.
pub(crate) fn parse_yaml_stream(
    file: &SourceLocation,
    dialect: ManifestDialect,
    final_line_break: FinalLineBreak,
) -> Result<Vec<(Value, SourceLocation)>, ManifestError> {
    let mut remaining_alias_bytes =
        ALIAS_BASE_LIMIT_BYTES + ALIAS_EXPANSION_FACTOR * file.text().len();
    let mut memory_bytes = 0;
    let mut documents = Vec::new();
    for (range, line_offset) in split_documents(file.text()) {
        let start_offset = range.start;
        let location = file.slice_range(range, line_offset);
        let parser =
            Parser::new_from_str_with_options(location.text(), options! { emit_comments: false });
        YamlReader {
            location: &location,
            parser,
            dialect,
            final_line_break,
            parent_field: ParentField::Other,
            anchors: HashMap::new(),
            remaining_alias_bytes: &mut remaining_alias_bytes,
            start_offset,
            memory_bytes: &mut memory_bytes,
        }
        .read_documents(&mut documents)?;
    }
    Ok(documents)
}

/// Splits `text` at document separators, as kubectl does. Returns the byte range and line offset of
/// each document.
fn split_documents(text: &str) -> Vec<(Range<usize>, usize)> {
    let mut ranges = Vec::new();
    let mut start = 0;
    let mut first_line = 0;
    let mut offset = 0;
    let mut is_after_directive = false;
    for (line_index, line) in text.split_inclusive('\n').enumerate() {
        let is_separator = line
            .strip_prefix("---")
            .is_some_and(|rest| rest.bytes().next().is_none_or(|byte| byte <= b' '));
        let is_directive = line.starts_with("%YAML") || line.starts_with("%TAG");
        if is_separator || is_directive {
            if !is_after_directive {
                ranges.push((start..offset, first_line));
                start = offset;
                first_line = line_index;
            }
            is_after_directive = is_directive;
        }
        offset += line.len();
    }
    ranges.push((start..offset, first_line));
    ranges
}

struct YamlReader<'a> {
    location: &'a SourceLocation,
    parser: Parser<'a, StrInput<'a>>,
    dialect: ManifestDialect,
    final_line_break: FinalLineBreak,
    parent_field: ParentField,
    anchors: HashMap<usize, (Value, ValueSize)>,
    remaining_alias_bytes: &'a mut usize,
    /// The offset of `location` in its file.
    start_offset: usize,
    /// The memory of the file's values so far, without anchors and aliases.
    memory_bytes: &'a mut usize,
}

/// The field whose value is being read. Kustomize reads annotation values as strings.
#[derive(Clone, Copy, PartialEq)]
enum ParentField {
    Metadata,
    Annotations,
    Annotation,
    Other,
}

impl<'a> YamlReader<'a> {
    fn read_documents(
        mut self,
        documents: &mut Vec<(Value, SourceLocation)>,
    ) -> Result<(), ManifestError> {
        loop {
            let (event, span) = self.read_event()?;
            if matches!(event, Event::StreamEnd { .. }) {
                return Ok(());
            }
            if event.is_node() {
                let value = self.read_node(event, &span, 0)?;
                if !value.is_null() {
                    let range =
                        span.start.byte_offset().unwrap_or_default()..self.location.text().len();
                    documents.push((
                        value,
                        self.location.slice_range(range, span.start.line() - 1),
                    ));
                }
            }
        }
    }

    fn create_error(&self, line: usize, message: impl ToString) -> ManifestError {
        self.location
            .slice_range(0..0, line.saturating_sub(1))
            .create_error(message)
    }

    fn read_event(&mut self) -> Result<(Event<'a>, Span), ManifestError> {
        match self.parser.next() {
            Some(Ok((event, span))) => {
                let bytes = VALUE_BYTES + event.scalar().map_or(0, |(text, _)| text.len());
                self.reserve_memory(if event.is_node() { bytes } else { 0 }, &span)?;
                Ok((event, span))
            }
            Some(Err(error)) => {
                let line = error.marker().line();
                // A no-break space, common in text pasted from web pages, causes an error on its
                // own line or on the next.
                let nearby_lines = self
                    .location
                    .text()
                    .lines()
                    .take(line)
                    .enumerate()
                    .skip(line.saturating_sub(2));
                Err(
                    match nearby_lines
                        .filter(|(_, text)| text.contains('\u{a0}'))
                        .last()
                    {
                        Some((index, _)) => self.create_error(
                            index + 1,
                            format!("{}; this line has a no-break space", error.info()),
                        ),
                        None => self.create_error(line, error.info()),
                    },
                )
            }
            None => Err(self.location.create_error("unexpected end of document")),
        }
    }

    /// Counts `bytes` for the node at `span` against the file's limit and a render's budget.
    fn reserve_memory(&mut self, bytes: usize, span: &Span) -> Result<(), ManifestError> {
        let line = span.start.line();
        *self.memory_bytes += bytes;
        let text_bytes = self.start_offset + span.end.byte_offset().unwrap_or_default();
        if !size::is_memory_proportionate(*self.memory_bytes, text_bytes) {
            return Err(self.create_error(line, size::describe_memory_limit()));
        }
        self.charge_budget(bytes, line)
    }

    fn charge_budget(&self, bytes: usize, line: usize) -> Result<(), ManifestError> {
        budget::check_cpu_time()
            .and_then(|()| budget::charge_memory(bytes))
            .map_err(|error| self.create_error(line, error))
    }

    fn read_node(
        &mut self,
        event: Event<'a>,
        span: &Span,
        depth: usize,
    ) -> Result<Value, ManifestError> {
        let line = span.start.line();
        let (value, anchor) = match event {
            Event::Scalar {
                value,
                style,
                anchor_id,
                tag,
                ..
            } => {
                let text = self.trim_implied_line_break(&value, style, span);
                (
                    self.read_scalar(text, style, tag.as_deref())
                        .map_err(|cause| self.create_error(line, cause))?,
                    anchor_id,
                )
            }
            Event::Alias { anchor_id, .. } => return self.resolve_alias(anchor_id, line, depth),
            _ if depth >= MAX_DEPTH => return Err(self.create_error(line, describe_depth_limit())),
            Event::MappingStart { anchor_id, .. } => (self.read_mapping(depth + 1)?, anchor_id),
            Event::SequenceStart { anchor_id, .. } => (self.read_sequence(depth + 1)?, anchor_id),
            _ => return Err(self.create_error(line, "expected a value")),
        };
        if anchor != 0 {
            let size = ValueSize::from_value(&value);
            self.reserve_alias_bytes(size, line)?;
            self.anchors.insert(anchor, (value.clone(), size));
        }
        Ok(value)
    }

    /// Removes the line break that the parser adds to a block scalar at the end of the input.
    fn trim_implied_line_break<'t>(
        &self,
        text: &'t str,
        style: ScalarStyle,
        span: &Span,
    ) -> &'t str {
        let source = self.location.text();
        let ends_on_last_line = self.final_line_break == FinalLineBreak::Absent
            && matches!(
                style,
                ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. }
            )
            && span.end.byte_offset() == Some(source.len());
        if !ends_on_last_line {
            return text;
        }
        let last_line = source
            .rsplit('\n')
            .next()
            .unwrap_or_default()
            .trim_start_matches(' ');
        text.strip_suffix('\n')
            .filter(|rest| !last_line.is_empty() && rest.ends_with(last_line))
            .unwrap_or(text)
    }

    fn read_scalar(
        &self,
        text: &str,
        style: ScalarStyle,
        tag: Option<&Tag>,
    ) -> Result<Value, String> {
        let value = convert_scalar(text, style, tag)?;
        if self.dialect == ManifestDialect::Kubectl
            || tag.is_some()
            || !matches!(style, ScalarStyle::Plain { .. })
        {
            return Ok(value);
        }
        Ok(match value {
            Value::Null => value,
            _ if self.parent_field == ParentField::Annotation => text.into(),
            Value::Bool(_) if !text.starts_with(['t', 'T', 'f', 'F']) => text.into(),
            _ => scalar::normalize_timestamp(text).map_or(value, Value::String),
        })
    }

    fn resolve_alias(
        &mut self,
        anchor: usize,
        line: usize,
        depth: usize,
    ) -> Result<Value, ManifestError> {
        let Some(&(_, size)) = self.anchors.get(&anchor) else {
            return Err(self.create_error(
                line,
                "recursive alias: the anchored value contains an alias to itself",
            ));
        };
        if depth + size.depth > MAX_DEPTH {
            return Err(self.create_error(line, describe_depth_limit()));
        }
        self.reserve_alias_bytes(size, line)?;
        Ok(self.anchors[&anchor].0.clone())
    }

    fn reserve_alias_bytes(&mut self, size: ValueSize, line: usize) -> Result<(), ManifestError> {
        *self.remaining_alias_bytes = self
            .remaining_alias_bytes
            .checked_sub(size.bytes)
            .ok_or_else(|| {
                let limit = format!(
                    "{} MiB plus {ALIAS_EXPANSION_FACTOR} times the file size",
                    ALIAS_BASE_LIMIT_BYTES >> 20
                );
                self.create_error(
                    line,
                    format!("alias expansion exceeds the limit of {limit}"),
                )
            })?;
        self.charge_budget(size.bytes, line)
    }

    fn read_sequence(&mut self, depth: usize) -> Result<Value, ManifestError> {
        let mut items = Vec::new();
        loop {
            match self.read_event()? {
                (Event::SequenceEnd { .. }, _) => return Ok(Value::Array(items)),
                (event, span) => {
                    if items.is_empty() {
                        self.reserve_memory(LIST_BYTES - VALUE_BYTES, &span)?;
                    }
                    items.push(self.read_node(event, &span, depth)?);
                }
            }
        }
    }

    fn read_mapping(&mut self, depth: usize) -> Result<Value, ManifestError> {
        let mut map = Map::new();
        let mut merged_keys = HashSet::new();
        let parent_field = std::mem::replace(&mut self.parent_field, ParentField::Other);
        loop {
            let (event, span) = self.read_event()?;
            if matches!(event, Event::MappingEnd { .. }) {
                return Ok(Value::Object(map));
            }
            if map.is_empty() {
                self.reserve_memory(MAP_NODE_BYTES, &span)?;
            }
            let line = span.start.line();
            let is_merge = matches!(event.scalar(), Some(("<<", ScalarStyle::Plain { .. })));
            let key = match self.read_node(event, &span, depth)? {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                Value::Null => {
                    return Err(
                        self.create_error(line, "a map key is empty or null; quote the key")
                    );
                }
                _ => {
                    return Err(self.create_error(
                        line,
                        "a map or list cannot be a key; is this an unexpanded {{ template }}?",
                    ));
                }
            };
            let (event, span) = self.read_event()?;
            self.parent_field = match (parent_field, key.as_str()) {
                (_, "metadata") if depth == 1 => ParentField::Metadata,
                (ParentField::Metadata, "annotations") => ParentField::Annotations,
                (ParentField::Annotations, _) => ParentField::Annotation,
                _ => ParentField::Other,
            };
            let value = self.read_node(event, &span, depth)?;
            self.parent_field = ParentField::Other;
            if is_merge {
                // Earlier merge sources take precedence. In kubectl they also override the keys
                // that precede `<<`.
                let sources = if let Value::Array(sources) = value {
                    sources
                } else {
                    vec![value]
                };
                for source in sources.into_iter().rev() {
                    let Value::Object(mut source) = source else {
                        return Err(self.create_error(
                            line,
                            "the value of << must be a map or a list of maps",
                        ));
                    };
                    if self.dialect == ManifestDialect::Kustomize {
                        source.retain(|key, _| !map.contains_key(key) || merged_keys.contains(key));
                    }
                    merged_keys
                        .extend(source.keys().filter(|key| !map.contains_key(*key)).cloned());
                    map.extend(source);
                }
                continue;
            }
            match map.entry(key) {
                serde_json::map::Entry::Vacant(entry) => _ = entry.insert(value),
                serde_json::map::Entry::Occupied(mut entry) if merged_keys.remove(entry.key()) => {
                    _ = entry.insert(value)
                }
                serde_json::map::Entry::Occupied(entry) => {
                    return Err(self.create_error(line, describe_duplicate_key(entry.key())));
                }
            }
        }
    }
}

pub(crate) fn describe_depth_limit() -> String {
    format!("nesting exceeds the depth limit of {MAX_DEPTH}")
}

pub(crate) fn describe_duplicate_key(key: &str) -> String {
    format!("duplicate key {key:?}")
}

fn convert_scalar(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, String> {
    let resolved = match tag
        .map(|tag| {
            tag.suffix_in_namespace("tag:yaml.org,2002:")
                .unwrap_or_default()
        })
        .as_deref()
    {
        None if matches!(style, ScalarStyle::Plain { .. }) => scalar::resolve_scalar(text),
        Some("binary") => {
            let bytes = BASE64_STANDARD.decode(text.split_ascii_whitespace().collect::<String>());
            let text = bytes.ok().and_then(|bytes| String::from_utf8(bytes).ok());
            return text
                .map(Value::String)
                .ok_or_else(|| "the !!binary value is not base64-encoded UTF-8".into());
        }
        Some(tag @ ("null" | "bool" | "int" | "float")) => {
            match (tag, scalar::resolve_scalar(text)) {
                ("null", resolved @ Some(ScalarValue::Null))
                | ("bool", resolved @ Some(ScalarValue::Bool(_)))
                | ("int" | "float", resolved @ Some(ScalarValue::Integer(_)))
                | ("float", resolved @ Some(ScalarValue::Float(_))) => resolved,
                _ => return Err(format!("the value is not a valid !!{tag}")),
            }
        }
        _ => None,
    };
    match resolved {
        Some(resolved) => resolved
            .to_json()
            .ok_or_else(|| "JSON cannot represent infinity or NaN; quote the value".into()),
        None => Ok(Value::String(text.to_owned())),
    }
}
