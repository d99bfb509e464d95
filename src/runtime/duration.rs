//! Parses duration flags.

use std::time::Duration;

/// Parses a positive duration such as `90s` or `1h30m`.
pub(crate) fn parse_duration(input: &str) -> Result<Duration, String> {
    let signed_duration: jiff::SignedDuration = input
        .parse()
        .map_err(|_| "expected a duration such as 30s or 5m")?;
    signed_duration
        .is_positive()
        .then(|| signed_duration.unsigned_abs())
        .ok_or_else(|| "must be greater than zero".into())
}
