//! Parses a stream of JSON documents, with the same number conversion and limits as YAML.

use std::fmt;
use std::time::Duration;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::map::Entry;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::size::{self, LIST_BYTES, MAP_NODE_BYTES, VALUE_BYTES};
use super::yaml::{describe_depth_limit, describe_duplicate_key};
use super::{MAX_DEPTH, ManifestError, SourceLocation, scalar};
use crate::api::budget::{self, BudgetError};

/// The longest time that parsing takes for each byte of the result, which is mostly allocation.
const PARSE_TIME_PER_MEMORY_BYTE: Duration = Duration::from_nanos(1);

pub(crate) enum JsonError {
    /// The text is not JSON, but may be YAML.
    Syntax(ManifestError),
    /// The text is JSON with a duplicate key, or exceeds a limit.
    Invalid(ManifestError),
}

pub(crate) fn parse_json_stream(
    file: &SourceLocation,
) -> Result<Vec<(Value, SourceLocation)>, JsonError> {
    let text = file.text();
    charge_json_parse(text).map_err(|error| JsonError::Invalid(file.create_error(error)))?;
    let mut memory_bytes = 0;
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let mut documents = Vec::new();
    let mut counted_offset = 0;
    let mut line_offset = 0;
    while let Some(raw) = stream.next() {
        let raw = raw
            .map_err(|error| JsonError::Syntax(locate_json_error(file, &error)))?
            .get();
        let start = stream.byte_offset() - raw.len();
        line_offset += text[counted_offset..start].matches('\n').count();
        counted_offset = start;
        let location = file.slice_range(start..stream.byte_offset(), line_offset);
        let excess_offset = iter_allocations(raw).find_map(|(offset, bytes)| {
            memory_bytes += bytes;
            (!size::is_memory_proportionate(memory_bytes, start + offset)).then_some(offset)
        });
        if let Some(offset) = excess_offset {
            let line_count = raw[..offset].matches('\n').count();
            let location = location.slice_range(0..0, line_count);
            return Err(JsonError::Invalid(
                location.create_error(size::describe_memory_limit()),
            ));
        }
        let value =
            JsonValueSeed { depth: 0 }.deserialize(&mut serde_json::Deserializer::from_str(raw));
        documents.push((
            value.map_err(|error| JsonError::Invalid(locate_json_error(&location, &error)))?,
            location,
        ));
    }
    Ok(documents)
}

/// The offset and the size of each map node, key and value that parsing `json` allocates. The text
/// of strings is not included.
fn iter_allocations(json: &str) -> impl Iterator<Item = (usize, usize)> {
    let bytes = json.as_bytes();
    let mut next_offset = 0;
    let mut is_map_empty = false;
    std::iter::from_fn(move || {
        loop {
            let offset = next_offset;
            next_offset += 1;
            match bytes.get(offset)? {
                b'"' => loop {
                    next_offset += memchr::memchr2(b'"', b'\\', bytes.get(next_offset..)?)? + 1;
                    if bytes[next_offset - 1] == b'"' {
                        break;
                    }
                    next_offset += 1;
                },
                b':' if std::mem::take(&mut is_map_empty) => {
                    return Some((offset, MAP_NODE_BYTES + 2 * VALUE_BYTES));
                }
                b':' | b',' => return Some((offset, VALUE_BYTES)),
                b'[' => return Some((offset, LIST_BYTES)),
                b'{' => is_map_empty = true,
                b'}' => is_map_empty = false,
                _ => {}
            }
        }
    })
}

/// Charges the current render, if any, for parsing `json`, which cannot be interrupted.
pub(crate) fn charge_json_parse(json: &str) -> Result<(), BudgetError> {
    if !budget::is_in_render() {
        return Ok(());
    }
    let bytes = json.len()
        + iter_allocations(json)
            .map(|(_, bytes)| bytes)
            .sum::<usize>();
    budget::charge_memory(bytes)?;
    let byte_count = u32::try_from(bytes).unwrap_or(u32::MAX);
    budget::check_worst_case(PARSE_TIME_PER_MEMORY_BYTE * byte_count)
}

/// The line of a `//` or `/*` comment, if that is the first thing in `text` that is not JSON.
pub(super) fn find_comment_line(text: &str) -> Option<usize> {
    let error = serde_json::Deserializer::from_str(text)
        .into_iter::<IgnoredAny>()
        .find_map(Result::err)?;
    let line = text.split('\n').nth(error.line().checked_sub(1)?)?;
    let remainder = line.get(error.column().checked_sub(1)?..)?;
    (remainder.starts_with("//") || remainder.starts_with("/*")).then_some(error.line())
}

fn locate_json_error(location: &SourceLocation, error: &serde_json::Error) -> ManifestError {
    let message = error.to_string();
    let cause = message
        .rsplit_once(" at line ")
        .map_or(message.as_str(), |(cause, _)| cause);
    location
        .slice_range(0..0, error.line().saturating_sub(1))
        .create_error(cause)
}

#[derive(Clone, Copy)]
struct JsonValueSeed {
    depth: usize,
}

impl JsonValueSeed {
    fn create_child_seed<E: de::Error>(self) -> Result<Self, E> {
        if self.depth < MAX_DEPTH {
            Ok(Self {
                depth: self.depth + 1,
            })
        } else {
            Err(E::custom(describe_depth_limit()))
        }
    }
}

impl<'de> DeserializeSeed<'de> for JsonValueSeed {
    type Value = Value;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for JsonValueSeed {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(i64::try_from(value).map_or_else(|_| Value::from(value as f64), Value::from))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(scalar::convert_float(value).into())
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let child_seed = self.create_child_seed()?;
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(child_seed)? {
            items.push(item);
        }
        Ok(Value::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Value, A::Error> {
        let child_seed = self.create_child_seed()?;
        let mut map = Map::new();
        while let Some(key) = access.next_key::<String>()? {
            match map.entry(key) {
                Entry::Vacant(entry) => entry.insert(access.next_value_seed(child_seed)?),
                Entry::Occupied(entry) => {
                    return Err(de::Error::custom(describe_duplicate_key(entry.key())));
                }
            };
        }
        Ok(Value::Object(map))
    }
}
