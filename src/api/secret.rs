//! Base64 encoding and decoding of Secret data.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use crate::api::object::ObjectExt;

/// Decodes `data[key]` of `secret`. `None` if the entry is missing or is not valid base64.
pub fn decode_secret_bytes(secret: &Value, key: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(secret["data"][key].as_str()?).ok()
}

/// Like [`decode_secret_bytes`], for an entry that must be UTF-8.
pub fn decode_secret_text(secret: &Value, key: &str) -> Option<String> {
    String::from_utf8(decode_secret_bytes(secret, key)?).ok()
}

/// Merges `stringData` into `data` if `object` is a Secret, as the API server does. An object that
/// the server would reject is unchanged.
pub(crate) fn merge_string_data(object: &mut Value) {
    let has_only_strings = object["stringData"]
        .as_object()
        .is_some_and(|entries| entries.values().all(Value::is_string));
    if !has_only_strings
        || !object.is_group_kind("", "Secret")
        || !(object["data"].is_null() || object["data"].is_object())
    {
        return;
    }
    if let Some(Value::Object(entries)) = object
        .as_object_mut()
        .and_then(|fields| fields.remove("stringData"))
    {
        for (key, text) in entries {
            object["data"][key] = BASE64_STANDARD
                .encode(text.as_str().unwrap_or_default())
                .into();
        }
    }
}
