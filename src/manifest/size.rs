//! Estimates the size of parsed values, and limits their memory in proportion to their text.

use serde_json::Value;

/// The smallest B-tree node has capacity for 11 entries. An empty map has no node.
pub(crate) const MAP_NODE_BYTES: usize = 640;
/// The size of a value, or of a map key, without the text that it owns.
pub(super) const VALUE_BYTES: usize = size_of::<Value>();
/// A list that is not empty has capacity for at least 4 items.
pub(super) const LIST_BYTES: usize = 4 * VALUE_BYTES;
/// The values of one file may use this much memory, plus `MEMORY_FACTOR` times their text.
const BASE_MEMORY_BYTES: usize = 64 << 20;
/// Typical manifests need 10 to 20, and the smallest valid objects about 35.
const MEMORY_FACTOR: usize = 40;

/// The approximate size of a value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ValueSize {
    /// The memory usage.
    pub(crate) bytes: usize,
    /// A lower bound for the length as JSON or YAML.
    pub(crate) text_bytes: usize,
    /// The number of nested maps and lists.
    pub(crate) depth: usize,
}

impl ValueSize {
    pub(crate) fn from_value(value: &Value) -> Self {
        match value {
            Value::String(text) => Self::from_text(text),
            Value::Array(items) => items
                .iter()
                .fold(Self::new_container(0), |total, item| total.add_child(item)),
            Value::Object(map) if map.is_empty() => Self::new_container(0),
            Value::Object(map) => map.iter().fold(
                Self::new_container(MAP_NODE_BYTES),
                |mut total, (key, child)| {
                    total.bytes += VALUE_BYTES + key.len();
                    total.text_bytes += key.len() + 1;
                    total.add_child(child)
                },
            ),
            _ => Self::from_text(""),
        }
    }

    /// The size of `text` as a string value.
    pub(crate) fn from_text(text: &str) -> Self {
        Self {
            bytes: VALUE_BYTES + text.len(),
            text_bytes: text.len() + 1,
            depth: 0,
        }
    }

    fn new_container(node_bytes: usize) -> Self {
        Self {
            bytes: VALUE_BYTES + node_bytes,
            text_bytes: 1,
            depth: 1,
        }
    }

    fn add_child(self, child: &Value) -> Self {
        let child = Self::from_value(child);
        Self {
            bytes: self.bytes + child.bytes,
            text_bytes: self.text_bytes + child.text_bytes,
            depth: self.depth.max(child.depth + 1),
        }
    }
}

/// Whether `memory_bytes` of values are within the limit for `text_bytes` of input. The limit
/// applies to every prefix of a file, so that parsing stops early.
pub(super) fn is_memory_proportionate(memory_bytes: usize, text_bytes: usize) -> bool {
    memory_bytes <= BASE_MEMORY_BYTES + MEMORY_FACTOR * text_bytes
}

pub(super) fn describe_memory_limit() -> String {
    format!(
        "too many small maps or lists: the parsed values exceed the memory limit of {} MiB plus \
         {MEMORY_FACTOR} times the size of their text",
        BASE_MEMORY_BYTES >> 20
    )
}
