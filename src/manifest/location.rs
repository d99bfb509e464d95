//! Source locations. The lines of fields are found by reparsing once, so that loading records none.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use serde_saphyr::granit_parser::{Event, Parser, Span, StrInput, options};

use super::ManifestError;

/// A range of a file, displayed as `file:line`.
#[derive(Clone)]
pub(crate) struct SourceLocation {
    /// The path as the user specified it.
    pub(crate) file: Arc<str>,
    /// 1-based; 0 for an object that was not read from a file.
    pub(crate) line: usize,
    source: Arc<str>,
    range: Range<usize>,
    field_lines: Arc<OnceLock<Vec<FieldLine>>>,
}

impl SourceLocation {
    /// Creates the location of an object that was not read from a file. `name` is displayed.
    pub(crate) fn from_name(name: &str) -> Self {
        Self {
            line: 0,
            ..Self::from_source(name, Arc::default())
        }
    }

    pub(super) fn from_source(name: &str, source: Arc<str>) -> Self {
        Self {
            file: name.into(),
            line: 1,
            range: 0..source.len(),
            source,
            field_lines: Arc::default(),
        }
    }

    /// Returns the byte `range` of this text, which starts `line_offset` lines after `self.line`.
    pub(super) fn slice_range(&self, range: Range<usize>, line_offset: usize) -> Self {
        let range = self.range.start + range.start..self.range.start + range.end;
        Self {
            file: self.file.clone(),
            line: self.line + line_offset,
            source: self.source.clone(),
            range,
            field_lines: Arc::default(),
        }
    }

    pub(super) fn text(&self) -> &str {
        self.source.get(self.range.clone()).unwrap_or_default()
    }

    /// Returns the size in bytes of the whole file.
    pub(super) fn get_file_size(&self) -> usize {
        self.source.len()
    }

    /// Creates an error at this location.
    pub(crate) fn create_error(&self, message: impl ToString) -> ManifestError {
        ManifestError::new(&self.file, self.line, message)
    }

    /// Locates a `field` such as `spec.overrideRules[0].overriders`, or else its nearest parent.
    pub(crate) fn locate_field(&self, field: &str) -> Self {
        if field.is_empty() {
            return self.slice_range(0..0, 0);
        }
        let mut children = self.field_lines.get_or_init(|| {
            let (text, _) = self.restore_indentation();
            let mut children = Vec::new();
            let mut locator = FieldLocator::new(&text);
            if let Some((event, _)) = locator.read_event() {
                locator.read_children(&event, &mut children);
            }
            children
        });
        let mut line = 1;
        let mut field = field;
        while let Some((child, remaining)) = find_child(children, field) {
            line = child.line;
            children = &child.children;
            field = remaining;
        }
        self.slice_range(0..0, line - 1)
    }

    /// Locates each of the `items` of a List.
    pub(super) fn locate_items(&self) -> Vec<Self> {
        let (text, indent) = self.restore_indentation();
        let mut locator = FieldLocator::new(&text);
        let mut starts = Vec::new();
        if locator.seek_top_level_key("items").is_some()
            && matches!(locator.read_event(), Some((Event::SequenceStart { .. }, _)))
        {
            while let Some((event, span)) =
                locator.read_event().filter(|(event, _)| event.is_node())
            {
                starts.push((
                    span.start
                        .byte_offset()
                        .unwrap_or_default()
                        .saturating_sub(indent),
                    span.start.line(),
                ));
                locator.finish_node(&event);
            }
        }
        let ends = starts
            .iter()
            .skip(1)
            .map(|(start, _)| *start)
            .chain([self.range.len()]);
        starts
            .iter()
            .zip(ends)
            .map(|(&(start, line), end)| self.slice_range(start..end, line - 1))
            .collect()
    }

    /// Returns the text with its first line indented to its original column, and that column.
    fn restore_indentation(&self) -> (String, usize) {
        let preceding_text = self.source.get(..self.range.start).unwrap_or_default();
        let column = if self.text().starts_with('{') {
            0
        } else {
            preceding_text
                .bytes()
                .rev()
                .take_while(|&byte| byte != b'\n')
                .count()
        };
        (" ".repeat(column) + self.text(), column)
    }
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 {
            f.write_str(&self.file)
        } else {
            write!(f, "{}:{}", self.file, self.line)
        }
    }
}

// Omits `source`, which may contain Secrets.
impl fmt::Debug for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The line of a map's entry or of a list's item.
struct FieldLine {
    /// `None` for an item.
    key: Option<Box<str>>,
    line: usize,
    children: Vec<FieldLine>,
}

/// The one of `children` that the first segment of `field` names, and the rest of `field`.
fn find_child<'a, 'f>(
    children: &'a [FieldLine],
    field: &'f str,
) -> Option<(&'a FieldLine, &'f str)> {
    if field.is_empty() {
        return None;
    }
    if children.first()?.key.is_none() {
        let (index, remaining) = field.strip_prefix('[')?.split_once(']')?;
        return Some((children.get(index.parse::<usize>().ok()?)?, remaining));
    }
    // Keys may contain dots, so each key is tested as a prefix of `field`.
    let field = field.strip_prefix('.').unwrap_or(field);
    children.iter().find_map(|child| {
        let remaining = field.strip_prefix(child.key.as_deref()?)?;
        (remaining.is_empty() || remaining.starts_with(['.', '['])).then_some((child, remaining))
    })
}

struct FieldLocator<'a> {
    parser: Parser<'a, StrInput<'a>>,
}

impl<'a> FieldLocator<'a> {
    fn new(text: &'a str) -> Self {
        // A List item may refer to an anchor in a previous item.
        let options = options! { emit_comments: false, emit_unresolved_aliases: true };
        Self {
            parser: Parser::new_from_str_with_options(text, options),
        }
    }

    fn read_event(&mut self) -> Option<(Event<'a>, Span)> {
        loop {
            match self.parser.next()?.ok()? {
                (Event::StreamStart { .. } | Event::DocumentStart { .. }, _) => {}
                other => return Some(other),
            }
        }
    }

    /// Consumes the remaining events of the node that starts with `first_event`.
    fn finish_node(&mut self, first_event: &Event<'_>) -> Option<()> {
        let get_depth_change = |event: &Event<'_>| match event {
            Event::MappingStart { .. } | Event::SequenceStart { .. } => 1,
            Event::MappingEnd { .. } | Event::SequenceEnd { .. } => -1,
            _ => 0,
        };
        let mut depth: isize = get_depth_change(first_event);
        while depth > 0 {
            depth += get_depth_change(&self.read_event()?.0);
        }
        (depth == 0).then_some(())
    }

    fn skip_node(&mut self) -> Option<()> {
        let (event, _) = self.read_event()?;
        self.finish_node(&event)
    }

    /// Advances the parser to the value of `key` in the root map.
    fn seek_top_level_key(&mut self, key: &str) -> Option<()> {
        matches!(self.read_event()?.0, Event::MappingStart { .. }).then_some(())?;
        while self.read_event()?.0.scalar()?.0 != key {
            self.skip_node()?;
        }
        Some(())
    }

    /// Reads the rest of the node that starts with `first_event`. After a syntax error, `children`
    /// has what preceded it.
    fn read_children(
        &mut self,
        first_event: &Event<'_>,
        children: &mut Vec<FieldLine>,
    ) -> Option<()> {
        let is_map = matches!(first_event, Event::MappingStart { .. });
        if !is_map && !matches!(first_event, Event::SequenceStart { .. }) {
            return Some(());
        }
        loop {
            let (mut event, span) = self.read_event()?;
            if !event.is_node() {
                return Some(());
            }
            let mut key = None;
            if is_map {
                key = Some(event.scalar().map_or("", |(text, _)| text).into());
                self.finish_node(&event)?;
                event = self.read_event()?.0;
            }
            let child = children.push_mut(FieldLine {
                key,
                line: span.start.line(),
                children: Vec::new(),
            });
            self.read_children(&event, &mut child.children)?;
        }
    }
}
