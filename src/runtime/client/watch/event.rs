//! Decodes watch events and list items, each independently of the others.

use std::borrow::Cow;
use std::fmt;

use http::StatusCode;
use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use super::WatcherEvent;
use crate::api::decode::salvage_object;
use crate::runtime::client::{Error, parse_response};

/// Replaces each invalid UTF-8 sequence with a lone surrogate, so that only the field that contains
/// it is undecodable.
pub(super) fn decode_utf8(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        if !chunk.invalid().is_empty() {
            text.push_str("\\ud800");
        }
    }
    text.into()
}

/// Calls `decode` with `json`, and with its readable fields if that fails.
pub(super) fn decode_or_salvage<T>(
    json: &str,
    mut decode: impl FnMut(&str) -> Result<T, Error>,
) -> Result<T, Error> {
    decode(json).or_else(|error| decode(&salvage_object(json).map_err(|_| error)?.to_string()))
}

/// Decodes one `line` of a watch, and advances `resource_version`. `None` for a bookmark.
pub(super) fn decode_event<T>(
    line: &[u8],
    resource_version: &mut String,
    decode: impl FnMut(&str) -> Result<T, Error>,
) -> Result<Option<WatcherEvent<T>>, Error> {
    let line = decode_utf8(line.trim_ascii());
    if line.is_empty() {
        return Ok(None);
    }
    let (event_type, json) = split_event(&line)?;
    let event = match event_type {
        "ERROR" => return Err(decode_error_event(json)),
        "BOOKMARK" => None,
        "DELETED" => Some(WatcherEvent::Deleted(decode_or_salvage(json, decode)?)),
        _ => Some(WatcherEvent::Applied(decode_or_salvage(json, decode)?)),
    };
    if let Some(version) = find_resource_version(json) {
        version.clone_into(resource_version);
    }
    Ok(event)
}

/// Returns the `type` and the `object` of an event. An API server's field order needs no scan.
fn split_event(line: &str) -> Result<(&str, &str), Error> {
    #[derive(Deserialize)]
    struct RawEvent<'a> {
        r#type: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    if let Some(fields) = line.strip_prefix(r#"{"type":""#)
        && let Some((event_type, rest)) = fields.split_once('"')
        && let Some(rest) = rest.strip_prefix(r#","object":"#)
        && let Some(json) = rest.strip_suffix('}')
    {
        return Ok((event_type, json));
    }
    let event: RawEvent<'_> = parse_response(line.as_bytes())?;
    Ok((event.r#type, event.object.get()))
}

fn decode_error_event(json: &str) -> Error {
    let status: Value = serde_json::from_str(json).unwrap_or_default();
    let code = status["code"]
        .as_u64()
        .and_then(|code| StatusCode::from_u16(code.try_into().ok()?).ok())
        .unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    Error::from_response(code, json.as_bytes())
}

/// Scans `json` only as far as `metadata.resourceVersion`.
fn find_resource_version(json: &str) -> Option<&str> {
    let mut value = None;
    let finder = FieldFinder {
        path: &[r#""metadata""#, r#""resourceVersion""#],
        value: &mut value,
    };
    // The deserializer reports the unread rest of the object as an error.
    let _ = finder.deserialize(&mut serde_json::Deserializer::from_str(json));
    value
}

/// Stores the string at `path`, whose keys are quoted, in `value`.
struct FieldFinder<'a, 'de> {
    path: &'static [&'static str],
    value: &'a mut Option<&'de str>,
}

impl<'de> DeserializeSeed<'de> for FieldFinder<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        if self.path.is_empty() {
            *self.value = Some(Deserialize::deserialize(deserializer)?);
            return Ok(());
        }
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for FieldFinder<'_, 'de> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<&RawValue>()? {
            if let [first, path @ ..] = self.path
                && *first == key.get()
            {
                return map.next_value_seed(Self { path, ..self });
            }
            map.next_value::<IgnoredAny>()?;
        }
        Ok(())
    }
}
