//! Conversions between JSON, template engine values and Go's dynamic types.

use std::collections::HashMap;

use gtmpl_ng::{FuncError, Value};
use serde_json::Value as Json;

pub(crate) type FunctionResult = Result<Value, FuncError>;

pub(crate) fn build_error(message: impl ToString) -> FuncError {
    FuncError::Generic(message.to_string())
}

/// Converts objects to the engine's structs, in which a missing key is an error.
pub(crate) fn from_json(json: &Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => (*flag).into(),
        Json::Number(number) => number
            .as_i64()
            .map_or_else(|| number.as_f64().into(), Value::from),
        Json::String(text) => text.into(),
        Json::Array(items) => Value::Array(items.iter().map(from_json).collect()),
        Json::Object(map) => Value::Object(
            map.iter()
                .map(|(key, value)| (key.clone(), from_json(value)))
                .collect(),
        ),
    }
}

pub(crate) fn to_json(value: &Value) -> Json {
    match value {
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => number
            .as_i64()
            .map_or_else(|| number.as_f64().into(), Json::from),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => items.iter().map(to_json).collect(),
        Value::Object(map) | Value::Map(map) => map
            .iter()
            .map(|(key, value)| (key, to_json(value)))
            .collect(),
        _ => Json::Null,
    }
}

pub(crate) fn expect_arguments<const N: usize>(
    arguments: &[Value],
) -> Result<&[Value; N], FuncError> {
    arguments
        .try_into()
        .map_err(|_| build_error(format!("expected {N} arguments, got {}", arguments.len())))
}

pub(crate) fn expect_strings<const N: usize>(
    arguments: &[Value],
) -> Result<[String; N], FuncError> {
    Ok(expect_arguments::<N>(arguments)?.each_ref().map(to_text))
}

pub(crate) fn is_nil(value: &Value) -> bool {
    matches!(value, Value::Nil | Value::NoValue)
}

pub(crate) fn to_text(value: &Value) -> String {
    if is_nil(value) {
        String::new()
    } else {
        value.to_string()
    }
}

/// Converts a non-numeric value to 0, as Sprig does.
pub(crate) fn to_float(value: &Value) -> f64 {
    match value {
        // The engine's `as_f64` returns `None` for an integer.
        Value::Number(number) => number
            .as_f64()
            .or(number.as_i64().map(|integer| integer as f64))
            .unwrap_or_default(),
        Value::String(text) => text.parse().unwrap_or_default(),
        Value::Bool(flag) => f64::from(*flag),
        _ => 0.0,
    }
}

pub(crate) fn to_integer(value: &Value) -> i64 {
    match value {
        Value::Number(number) => number.as_i64().unwrap_or(to_float(value) as i64),
        Value::String(text) => text
            .strip_suffix(".0")
            .unwrap_or(text)
            .parse()
            .unwrap_or_default(),
        _ => to_float(value) as i64,
    }
}

pub(crate) fn as_list(value: &Value) -> Result<&[Value], FuncError> {
    match value {
        Value::Array(items) => Ok(items),
        _ if is_nil(value) => Ok(&[]),
        _ => Err(build_error("expected a list argument")),
    }
}

pub(crate) fn as_map(value: &Value) -> Result<&HashMap<String, Value>, FuncError> {
    match value {
        Value::Object(map) | Value::Map(map) => Ok(map),
        _ => Err(build_error("expected a map argument")),
    }
}

/// Returns nil if `path` does not exist.
pub(crate) fn get_by_path<'a>(value: &'a Value, path: &[&str]) -> &'a Value {
    path.iter()
        .try_fold(value, |value, key| as_map(value).ok()?.get(*key))
        .unwrap_or(&Value::Nil)
}

pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Bool(flag) => !flag,
        Value::Number(_) => to_float(value) == 0.0,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(map) | Value::Map(map) => map.is_empty(),
        _ => true,
    }
}
