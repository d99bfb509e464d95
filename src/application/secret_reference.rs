//! References to one key of a Secret. An override writes the reference in place of a value, so the
//! value is in no policy, binding or explanation. It is resolved in the object's own namespace.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::ObjectGetter;
use crate::api::SECRET;
use crate::api::object::ObjectExt;
use crate::api::secret::{decode_secret_bytes, merge_string_data};

const REFERENCE_KEY: &str = "$secretKeyRef";

/// Builds the reference to `key` of the Secret `name`.
pub(crate) fn build_secret_reference(name: &str, key: &str) -> Value {
    json!({REFERENCE_KEY: {"name": name, "key": key}})
}

/// Returns the Secret's name and the key, if `value` is a reference.
pub(crate) fn parse_secret_reference(value: &Value) -> Option<(&str, &str)> {
    let reference = value.get(REFERENCE_KEY)?;
    reference["name"].as_str().zip(reference["key"].as_str())
}

/// Reads `key` of the Secret `name`.
pub(crate) fn read_secret_key(
    namespace: &str,
    (name, key): (&str, &str),
    get_object: &mut ObjectGetter,
) -> Result<Vec<u8>, String> {
    let secret_key = SECRET.build_key(namespace, name);
    let mut secret =
        get_object(&secret_key).ok_or_else(|| format!("{secret_key} does not exist"))?;
    merge_string_data(&mut secret);
    decode_secret_bytes(&secret, key).ok_or_else(|| format!("{secret_key} has no key {key:?}"))
}

/// Replaces the references in the data of `object`, if it is a Secret. Returns whether it had any.
pub(crate) fn resolve_data_references(
    object: &mut Value,
    get_object: &mut ObjectGetter,
) -> Result<bool, String> {
    if !has_data_references(object) {
        return Ok(false);
    }
    let namespace = object.namespace().to_owned();
    for value in object["data"]
        .as_object_mut()
        .into_iter()
        .flat_map(|data| data.values_mut())
    {
        if let Some(reference) = parse_secret_reference(value) {
            let bytes = read_secret_key(&namespace, reference, get_object)
                .map_err(|cause| format!("an override's valueFrom: {cause}"))?;
            *value = BASE64_STANDARD.encode(bytes).into();
        }
    }
    Ok(true)
}

fn has_data_references(object: &Value) -> bool {
    let mut values = object["data"]
        .as_object()
        .into_iter()
        .flat_map(|data| data.values());
    object.is_group_kind("", "Secret")
        && values.any(|value| parse_secret_reference(value).is_some())
}

/// Fails if `object`, which a template renders, has a reference. Its plan does not track them.
pub(crate) fn reject_references(object: &Value) -> Result<(), String> {
    if has_data_references(object) {
        return Err(format!(
            "{}: an override's valueFrom cannot patch a rendered object; patch spec.values of the \
             Application instead",
            object.to_key()
        ));
    }
    Ok(())
}
