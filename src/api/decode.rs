//! Decodes user-written objects, and reports errors and unknown fields by path.

mod salvage;

use serde::de::DeserializeOwned;
use serde_ignored::Path;
use serde_json::{Map, Value};

pub(crate) use self::salvage::{get_decode_error, parse_object_leniently, salvage_object};
use super::error::{FieldError, ValidationErrors};

/// Decodes the top-level `field` of `object`, and returns the paths of the keys that `T` does not
/// declare. A null is treated as absent, as an API server treats it. Fails for an object
/// that has a [decode error](get_decode_error).
pub(crate) fn decode_field<T: DeserializeOwned>(
    object: &Value,
    field: &str,
) -> Result<(T, Vec<String>), FieldError> {
    if let Some(error) = get_decode_error(object) {
        return Err(error);
    }
    let mut input = match &object[field] {
        Value::Null => Value::Object(Map::new()),
        value => value.clone(),
    };
    remove_nulls(&mut input);
    let mut unknown_fields = Vec::new();
    let mut record_unknown_field =
        |path: Path<'_>| unknown_fields.push(format!("{field}{}", format_field_path(&path)));
    let deserializer = serde_ignored::Deserializer::new(input, &mut record_unknown_field);
    let decoded = serde_path_to_error::deserialize(deserializer).map_err(|error| {
        let field_path = match error.path().to_string().as_str() {
            "." => field.to_owned(),
            path => format!("{field}.{path}"),
        };
        FieldError::new(field_path, error.into_inner().to_string())
    })?;
    Ok((decoded, unknown_fields))
}

/// Like [`decode_field`], but rejects unknown fields, so that none is silently ignored.
pub(crate) fn decode_field_strictly<T: DeserializeOwned>(
    object: &Value,
    field: &str,
) -> Result<T, ValidationErrors> {
    let (decoded, unknown_fields) = decode_field(object, field)?;
    let errors = unknown_fields
        .into_iter()
        .map(FieldError::new_unknown_field);
    ValidationErrors::ensure_empty(errors.collect())?;
    Ok(decoded)
}

/// Skips patch bodies (`value` and `merge`), in which a null is a value or a deletion.
fn remove_nulls(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, child| !child.is_null());
            for (key, child) in map {
                if !matches!(key.as_str(), "value" | "merge") {
                    remove_nulls(child);
                }
            }
        }
        Value::Array(items) => {
            for item in items {
                remove_nulls(item);
            }
        }
        _ => {}
    }
}

fn format_field_path(path: &Path<'_>) -> String {
    match path {
        Path::Root => String::new(),
        Path::Seq { parent, index } => format!("{}[{index}]", format_field_path(parent)),
        Path::Map { parent, key } => format!("{}.{key}", format_field_path(parent)),
        Path::Some { parent }
        | Path::NewtypeStruct { parent }
        | Path::NewtypeVariant { parent } => format_field_path(parent),
    }
}
