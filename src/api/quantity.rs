//! Exact Kubernetes resource quantities, such as `250m` and `1.5Gi`.

use std::cmp::Ordering;
use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use crate::api::object::truncate_text;

const NANOS_PER_UNIT: i128 = 1_000_000_000;
/// Powers of 1000, starting at nano, the precision of Kubernetes quantities.
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// Powers of 1024.
const BINARY_SUFFIXES: [&str; 7] = ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// A resource quantity. It compares by value and displays in its original notation. Arithmetic
/// saturates.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quantity {
    nanos: i128,
    notation: QuantityNotation,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum QuantityNotation {
    #[default]
    Decimal,
    Binary,
    Exponent,
}

/// An error in parsing a quantity.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum QuantityError {
    /// The text is not a number with a known suffix.
    #[error("{0:?} is not a quantity such as 250m, 2 or 1.5Gi")]
    Malformed(String),
    /// The value exceeds 10^29.
    #[error("the quantity {0:?} is too large")]
    TooLarge(String),
}

impl Quantity {
    /// Parses a JSON string or number.
    pub(crate) fn from_json(value: &Value) -> Result<Self, QuantityError> {
        match value {
            Value::String(text) => text.trim().parse(),
            other => other.to_string().parse(),
        }
    }

    /// A decimal quantity of `millis` thousandths.
    pub(crate) fn from_millis(millis: i128) -> Self {
        Self {
            nanos: millis.saturating_mul(NANOS_PER_UNIT / 1000),
            notation: QuantityNotation::Decimal,
        }
    }

    /// Multiplies by `factor`.
    pub(crate) fn multiply(self, factor: i64) -> Self {
        Self {
            nanos: self.nanos.saturating_mul(factor.into()),
            ..self
        }
    }

    /// Returns the value in whole units, rounded away from zero.
    pub(crate) fn to_units(self) -> i128 {
        self.divide_rounding_up(NANOS_PER_UNIT)
    }

    /// Returns the value in thousandths, rounded away from zero.
    pub(crate) fn to_millis(self) -> i128 {
        self.divide_rounding_up(NANOS_PER_UNIT / 1000)
    }

    /// Returns the nearest `f64`, in whole units.
    pub(crate) fn to_f64(self) -> f64 {
        (self.nanos / NANOS_PER_UNIT) as f64
            + (self.nanos % NANOS_PER_UNIT) as f64 / NANOS_PER_UNIT as f64
    }

    fn divide_rounding_up(self, divisor: i128) -> i128 {
        self.nanos / divisor + (self.nanos % divisor).signum()
    }

    /// As in Kubernetes, a result has the notation of the first operand that is not zero.
    fn build_result(self, other: Self, nanos: i128) -> Self {
        Self {
            nanos,
            notation: if self.nanos == 0 {
                other.notation
            } else {
                self.notation
            },
        }
    }
}

impl From<i64> for Quantity {
    fn from(units: i64) -> Self {
        Self {
            nanos: i128::from(units) * NANOS_PER_UNIT,
            notation: QuantityNotation::Decimal,
        }
    }
}

impl Serialize for Quantity {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_json(&Value::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

impl schemars::JsonSchema for Quantity {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        schemars::json_schema!({"x-kubernetes-int-or-string": true})
    }
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let build_malformed_error = || QuantityError::Malformed(truncate_text(text, 64));
        let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
        let end = unsigned
            .find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(end);
        let (integer_part, fraction) = number.split_once('.').unwrap_or((number, ""));
        if fraction.contains('.') || integer_part.len() + fraction.len() == 0 {
            return Err(build_malformed_error());
        }
        let find_suffix = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
        let (notation, decimal_exponent, binary_exponent) = match (
            find_suffix(&DECIMAL_SUFFIXES),
            find_suffix(&BINARY_SUFFIXES),
        ) {
            (Some(index), _) => (QuantityNotation::Decimal, 3 * index as i64, 0),
            (None, Some(binary_exponent)) => (QuantityNotation::Binary, 9, binary_exponent),
            (None, None) => {
                let exponent = suffix
                    .strip_prefix(['e', 'E'])
                    .and_then(|digits| digits.parse::<i32>().ok());
                (
                    QuantityNotation::Exponent,
                    9 + i64::from(exponent.ok_or_else(build_malformed_error)?),
                    0,
                )
            }
        };
        let digits = integer_part
            .bytes()
            .chain(fraction.bytes())
            .rev()
            .map(|digit| digit - b'0')
            .collect();
        let nanos = scale_digits(
            digits,
            binary_exponent,
            decimal_exponent - fraction.len() as i64,
        )
        .ok_or_else(|| QuantityError::TooLarge(truncate_text(text, 64)))?;
        Ok(Self {
            nanos: if text.starts_with('-') { -nanos } else { nanos },
            notation,
        })
    }
}

/// Computes `digits * 1024^binary_exponent * 10^decimal_exponent`, rounded up. `digits` are
/// decimal, least significant first.
fn scale_digits(
    mut digits: Vec<u8>,
    binary_exponent: usize,
    decimal_exponent: i64,
) -> Option<i128> {
    let mut carry = 0_u128;
    for digit in &mut digits {
        carry += u128::from(*digit) << (10 * binary_exponent);
        *digit = (carry % 10) as u8;
        carry /= 10;
    }
    while carry > 0 {
        digits.push((carry % 10) as u8);
        carry /= 10;
    }
    let fraction_length = usize::try_from(-decimal_exponent)
        .unwrap_or(0)
        .min(digits.len());
    let (fraction_digits, integer_digits) = digits.split_at(fraction_length);
    let integer = integer_digits.iter().rev().try_fold(0_i128, |sum, digit| {
        sum.checked_mul(10)?.checked_add(i128::from(*digit))
    })?;
    if integer != 0 && decimal_exponent > 0 {
        return integer.checked_mul(10_i128.checked_pow(u32::try_from(decimal_exponent).ok()?)?);
    }
    integer.checked_add(i128::from(fraction_digits.iter().any(|digit| *digit != 0)))
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nanos == 0 {
            return f.write_str("0");
        }
        let factor_out = |mut number: i128, base: i128, max_exponent: usize| {
            let mut exponent = 0;
            while exponent < max_exponent && number % base == 0 {
                number /= base;
                exponent += 1;
            }
            (number, exponent)
        };
        if self.notation == QuantityNotation::Binary
            && self.nanos % NANOS_PER_UNIT == 0
            && (self.nanos / NANOS_PER_UNIT).abs() >= 1024
        {
            let (number, exponent) =
                factor_out(self.nanos / NANOS_PER_UNIT, 1024, BINARY_SUFFIXES.len() - 1);
            return write!(f, "{number}{}", BINARY_SUFFIXES[exponent]);
        }
        if self.notation == QuantityNotation::Exponent {
            return match factor_out(self.nanos, 1000, usize::MAX) {
                (number, 3) => write!(f, "{number}"),
                (number, exponent) => write!(f, "{number}e{}", 3 * exponent as i64 - 9),
            };
        }
        let (number, exponent) = factor_out(self.nanos, 1000, DECIMAL_SUFFIXES.len() - 1);
        write!(f, "{number}{}", DECIMAL_SUFFIXES[exponent])
    }
}

impl Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.build_result(other, self.nanos.saturating_add(other.nanos))
    }
}

impl Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.build_result(other, self.nanos.saturating_sub(other.nanos))
    }
}

impl Ord for Quantity {
    fn cmp(&self, other: &Self) -> Ordering {
        self.nanos.cmp(&other.nanos)
    }
}

impl PartialOrd for Quantity {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Quantity {
    fn eq(&self, other: &Self) -> bool {
        self.nanos == other.nanos
    }
}

impl Eq for Quantity {}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse_quantity(text: &str) -> Quantity {
        text.parse().unwrap()
    }

    #[test]
    fn quantity_displays_canonical_form() {
        for (text, canonical) in [
            ("0Gi", "0"),
            ("0.5", "500m"),
            (".5", "500m"),
            ("5.", "5"),
            ("1000m", "1"),
            ("2000", "2k"),
            ("1.5Gi", "1536Mi"),
            ("1024Mi", "1Gi"),
            ("0.5Ki", "512"),
            ("1.1Ki", "1126400m"),
            ("-1.5", "-1500m"),
            ("1e3", "1e3"),
            ("12E2", "1200"),
            ("1e-1", "100e-3"),
            ("1E", "1E"),
            ("0.0000000001", "1n"),
            ("1e-2000000000", "1e-9"),
            ("0e2000000000", "0"),
            ("9007199254740993", "9007199254740993"),
            ("1.00000000000000000000000000000000000000000000Ei", "1Ei"),
        ] {
            assert_eq!(parse_quantity(text).to_string(), canonical, "{text}");
        }
    }

    #[test]
    fn quantity_parser_rejects_malformed_input() {
        for text in [
            "", "Gi", "1GB", "1K", "1.2.3", "--1", "1 Gi", "1e", "1e1.5", "é",
        ] {
            assert_eq!(
                text.parse::<Quantity>(),
                Err(QuantityError::Malformed(text.to_owned()))
            );
        }
        assert!(matches!(
            "1e30".parse::<Quantity>(),
            Err(QuantityError::TooLarge(_))
        ));
        assert!(Quantity::from_json(&json!(null)).is_err());
    }

    #[test]
    fn quantity_arithmetic_is_exact() {
        assert_eq!(
            parse_quantity("0.1") + parse_quantity("0.2"),
            parse_quantity("300m")
        );
        assert_eq!(
            (Quantity::default() + parse_quantity("1Gi") - parse_quantity("512Mi")).to_string(),
            "512Mi"
        );
        assert_eq!(
            (
                parse_quantity("1001m").to_units(),
                parse_quantity("1001u").to_millis(),
                parse_quantity("-1m").to_units()
            ),
            (2, 2, -1)
        );
        assert!(parse_quantity("1Gi") > parse_quantity("1G"));
        assert_eq!(
            Quantity::from_json(&json!(0.25)),
            Ok(parse_quantity("250m"))
        );
    }
}
