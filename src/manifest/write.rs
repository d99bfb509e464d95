//! Serializes JSON values as block YAML in kubectl's layout. The output has the same meaning in
//! YAML 1.1 and 1.2.

use std::fmt::Write;

use serde_json::{Map, Value};

use super::scalar;

/// A longer key must be written as an explicit key, after `?`.
const MAX_IMPLICIT_KEY_BYTES: usize = 1000;

/// Serializes `value` as one document, with a final newline and no separator.
pub fn to_yaml(value: &Value) -> String {
    to_yaml_with_limit(value, usize::MAX).unwrap_or_default()
}

/// Like [`to_yaml`], but `None` if the text is longer than `max_bytes`. Indentation can make it a
/// hundred times larger than `value`.
pub(crate) fn to_yaml_with_limit(value: &Value, max_bytes: usize) -> Option<String> {
    let mut writer = YamlWriter {
        output: String::with_capacity(1024),
        max_bytes,
    };
    writer.write_node(value, 0)?;
    Some(writer.output)
}

/// Each method returns `None` once `output` is longer than `max_bytes`.
struct YamlWriter {
    output: String,
    max_bytes: usize,
}

impl YamlWriter {
    /// Writes `value`. The current line must already be at column `indent`.
    fn write_node(&mut self, value: &Value, indent: usize) -> Option<()> {
        match value {
            Value::Object(map) if !map.is_empty() => self.write_mapping(map, indent),
            Value::Array(items) if !items.is_empty() => self.write_sequence(items, indent),
            _ => self.write_scalar(value, indent.max(2)),
        }
    }

    fn write_sequence(&mut self, items: &[Value], indent: usize) -> Option<()> {
        for (index, value) in items.iter().enumerate() {
            self.write_indent(if index == 0 { 0 } else { indent });
            self.output.push_str("- ");
            self.write_node(value, indent + 2)?;
        }
        Some(())
    }

    fn write_mapping(&mut self, map: &Map<String, Value>, indent: usize) -> Option<()> {
        for (index, (key, value)) in map.iter().enumerate() {
            self.write_indent(if index == 0 { 0 } else { indent });
            let start = self.output.len();
            write_inline_string(&mut self.output, key);
            if self.output.len() - start > MAX_IMPLICIT_KEY_BYTES {
                self.output.insert_str(start, "? ");
                self.end_line()?;
                self.write_indent(indent);
            }
            match value {
                Value::Object(map) if !map.is_empty() => {
                    self.output.push_str(":\n");
                    self.write_indent(indent + 2);
                    self.write_mapping(map, indent + 2)?;
                }
                Value::Array(items) if !items.is_empty() => {
                    self.output.push_str(":\n");
                    self.write_indent(indent);
                    self.write_sequence(items, indent)?;
                }
                _ => {
                    self.output.push_str(": ");
                    self.write_scalar(value, indent + 2)?;
                }
            }
        }
        Some(())
    }

    fn write_indent(&mut self, width: usize) {
        self.output.extend(std::iter::repeat_n(' ', width));
    }

    fn end_line(&mut self) -> Option<()> {
        self.output.push('\n');
        (self.output.len() <= self.max_bytes).then_some(())
    }

    fn write_scalar(&mut self, value: &Value, indent: usize) -> Option<()> {
        match value {
            Value::String(text) if can_use_literal_block(text) => {
                self.output
                    .push_str(if text.ends_with('\n') { "|" } else { "|-" });
                for line in text.lines() {
                    self.end_line()?;
                    self.write_indent(if line.is_empty() { 0 } else { indent });
                    self.output.push_str(line);
                }
            }
            Value::String(text) => write_inline_string(&mut self.output, text),
            other => _ = write!(self.output, "{other}"),
        }
        self.end_line()
    }
}

/// Whether a literal block represents `text` without an indentation or keep (`+`) indicator.
fn can_use_literal_block(text: &str) -> bool {
    text.contains('\n')
        && text
            .trim_start_matches('\n')
            .starts_with(|first| first != ' ' && first != '\t')
        && !text
            .strip_suffix('\n')
            .unwrap_or(text)
            .ends_with(['\n', ' ', '\t'])
        && !text
            .chars()
            .any(|character| needs_escape(character) && character != '\n' && character != '\t')
}

/// True for control characters, and those that YAML 1.1 treats as line breaks or rejects.
fn needs_escape(character: char) -> bool {
    character.is_control()
        || matches!(
            character,
            '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        )
}

fn write_inline_string(output: &mut String, text: &str) {
    if is_plain_scalar(text) {
        return output.push_str(text);
    }
    // Single quotes keep embedded JSON readable.
    if text.contains('"')
        && !text.contains(|character| character == '\'' || needs_escape(character))
    {
        return output.extend(["'", text, "'"]);
    }
    output.push('"');
    for character in text.chars() {
        match character {
            '"' | '\\' | '\n' | '\r' | '\t' => output.extend(character.escape_default()),
            _ if needs_escape(character) => _ = write!(output, "\\u{:04X}", u32::from(character)),
            _ => output.push(character),
        }
    }
    output.push('"');
}

fn is_plain_scalar(text: &str) -> bool {
    let bytes = text.as_bytes();
    let has_valid_start = match bytes {
        [b'-', b'-', b'-', ..] | [b'.', b'.', b'.', ..] | [b'-'] | [b'-', b' ', ..] | [] => false,
        [first, ..] => {
            first.is_ascii_alphanumeric()
                || matches!(first, b'/' | b'_' | b'.' | b'-' | b'$' | b'(' | 0x80..)
        }
    };
    let is_simple = |byte: &u8| byte.is_ascii_graphic() && *byte != b':';
    has_valid_start
        && (bytes.iter().all(is_simple)
            || !(text.ends_with([':', ' '])
                || text.contains(": ")
                || text.contains(" #")
                || text.contains(needs_escape)))
        && scalar::resolve_scalar(text).is_none()
        && !is_ambiguous_scalar(text)
}

/// Whether other parsers would resolve `text` as a date, a base-60 number, a Boolean or null.
fn is_ambiguous_scalar(text: &str) -> bool {
    match text.as_bytes() {
        [
            b'0'..=b'9',
            b'0'..=b'9',
            b'0'..=b'9',
            b'0'..=b'9',
            b'-',
            b'0'..=b'9',
            ..,
        ] => true,
        bytes @ [b'0'..=b'9' | b'-', ..] => {
            bytes.contains(&b':')
                && bytes
                    .iter()
                    .all(|byte| matches!(byte, b'0'..=b'9' | b':' | b'.' | b'_' | b'-'))
        }
        _ => ["yes", "no", "on", "off", "true", "false", "null"]
            .iter()
            .any(|word| word.eq_ignore_ascii_case(text)),
    }
}
