//! Resolves plain YAML scalars like the Kubernetes tools, which approximate YAML 1.1.

use std::sync::LazyLock;

use jiff::civil::DateTime;
use regex::Regex;
use serde_json::{Number, Value};

/// A scalar that is not a string.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScalarValue {
    Null,
    Bool(bool),
    Integer(i64),
    Float(f64),
}

impl ScalarValue {
    /// Returns `None` for infinity and NaN, which JSON cannot represent.
    pub(crate) fn to_json(self) -> Option<Value> {
        Some(match self {
            Self::Null => Value::Null,
            Self::Bool(value) => value.into(),
            Self::Integer(value) => value.into(),
            Self::Float(value) => Value::Number(convert_float(value)?),
        })
    }
}

/// Go encodes an integral float without a fraction, so `1.0` and `1e3` become integers.
pub(crate) fn convert_float(value: f64) -> Option<Number> {
    value
        .to_string()
        .parse::<i64>()
        .ok()
        .map(Number::from)
        .or_else(|| Number::from_f64(value))
}

/// Returns `None` if `text` is a string.
pub(crate) fn resolve_scalar(text: &str) -> Option<ScalarValue> {
    Some(match text {
        "" | "~" | "null" | "Null" | "NULL" => ScalarValue::Null,
        "true" | "True" | "TRUE" | "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => {
            ScalarValue::Bool(true)
        }
        "false" | "False" | "FALSE" | "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
            ScalarValue::Bool(false)
        }
        _ if text.starts_with(|first: char| {
            first.is_ascii_digit() || matches!(first, '+' | '-' | '.')
        }) =>
        {
            return parse_number(text);
        }
        _ => return None,
    })
}

fn parse_number(text: &str) -> Option<ScalarValue> {
    if matches!(
        text.strip_prefix(['+', '-']).unwrap_or(text),
        ".inf" | ".Inf" | ".INF"
    ) || matches!(text, ".nan" | ".NaN" | ".NAN")
    {
        return Some(ScalarValue::Float(f64::NAN));
    }
    // After a leading dot, Go's float syntax applies: an underscore must be between two digits.
    let is_digit = |character: char| character.is_ascii_digit();
    let is_between_digits =
        |(index, _)| text[..index].ends_with(is_digit) && text[index + 1..].starts_with(is_digit);
    let should_remove_underscores = text.contains('_')
        && (!text.starts_with('.') || text.match_indices('_').all(is_between_digits));
    if should_remove_underscores {
        parse_digits(&text.replace('_', ""))
    } else {
        parse_digits(text)
    }
}

fn parse_digits(text: &str) -> Option<ScalarValue> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', _, ..] => (8, &unsigned[1..]),
        _ => (10, unsigned),
    };
    if let Some(magnitude) = u64::from_str_radix(digits, radix)
        .ok()
        .filter(|_| !digits.starts_with('+'))
    {
        let value = if text.starts_with('-') {
            -i128::from(magnitude)
        } else {
            i128::from(magnitude)
        };
        return Some(
            i64::try_from(value).map_or(ScalarValue::Float(value as f64), ScalarValue::Integer),
        );
    }
    // Rust also parses `inf` and `nan`, and overflows to infinity. In Go these are strings.
    text.parse::<f64>()
        .ok()
        .filter(|value| value.is_finite())
        .map(ScalarValue::Float)
}

/// Converts a YAML date or timestamp to RFC 3339, as kustomize does.
pub(crate) fn normalize_timestamp(text: &str) -> Option<String> {
    static TIMESTAMP_PATTERN: LazyLock<Option<Regex>> = LazyLock::new(|| {
        Regex::new(r"(?-u)^(\d{4})-(\d\d?)-(\d\d?)(?:([Tt ])(\d\d?):(\d\d?):(\d\d?)(\.\d+)?(Z|[-+]\d\d:\d\d)?)?$").ok()
    });
    if !matches!(text.as_bytes(), [b'0'..=b'9', _, _, _, b'-', ..]) {
        return None;
    }
    let captures = TIMESTAMP_PATTERN.as_ref()?.captures(text)?;
    let get_group = |index| captures.get(index).map_or("", |group| group.as_str());
    let parse_group = |index| get_group(index).parse::<i8>().unwrap_or_default();
    // A time must have a zone if and only if its separator is `T`.
    if get_group(4).eq_ignore_ascii_case("t") == get_group(9).is_empty() {
        return None;
    }
    let time = DateTime::new(
        get_group(1).parse().ok()?,
        parse_group(2),
        parse_group(3),
        parse_group(5),
        parse_group(6),
        parse_group(7),
        0,
    )
    .ok()?;
    let zone = if matches!(get_group(9), "" | "+00:00" | "-00:00") {
        "Z"
    } else {
        get_group(9)
    };
    Some(format!(
        "{time}{}{zone}",
        get_group(8).trim_end_matches('0').trim_end_matches('.')
    ))
}
