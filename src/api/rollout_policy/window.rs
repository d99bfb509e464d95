//! Maintenance windows, in the local time of a time zone.

use jiff::civil::{Date, Time, Weekday};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::api::FieldError;

const TIME_PATTERN: &str = r"^(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)$";

/// A local time range that recurs daily, or on the given weekdays.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MaintenanceWindow {
    /// The weekdays on which the window starts, such as Sat or Saturday. The default is every day.
    #[serde(default)]
    pub(crate) days: Vec<String>,
    /// The start time, such as 22:00.
    #[schemars(regex(pattern = TIME_PATTERN))]
    pub(crate) start: String,
    /// The end time. A time that is not after `start` is on the next day.
    #[schemars(regex(pattern = TIME_PATTERN))]
    pub(crate) end: String,
    /// An IANA time zone, such as Europe/Berlin or UTC.
    pub(crate) time_zone: String,
}

/// Returns `now` if `windows` is empty or one of them is open, and otherwise the earliest next
/// start time.
pub(crate) fn find_next_window_start(windows: &[MaintenanceWindow], now: Timestamp) -> Timestamp {
    windows
        .iter()
        .filter_map(|window| window.find_next_start(now))
        .min()
        .unwrap_or(now)
}

impl MaintenanceWindow {
    pub(super) fn validate_fields(&self, path: &str) -> Vec<FieldError> {
        let build_error = |field: &str, text: &str, expected: &str| {
            FieldError::new(
                format!("{path}.{field}"),
                format!("{text:?} is not {expected}"),
            )
        };
        let invalid_days = self.days.iter().filter(|day| {
            !Weekday::Monday
                .cycle_forward()
                .take(7)
                .any(|weekday| matches_weekday(day, weekday))
        });
        let mut errors: Vec<_> = invalid_days
            .map(|day| build_error("days", day, "a day such as Sat"))
            .collect();
        if parse_time(&self.start).is_none() {
            errors.push(build_error(
                "start",
                &self.start,
                "a time from 00:00 to 23:59",
            ));
        }
        if self.parse_end_time().is_none() {
            errors.push(build_error("end", &self.end, "a time from 00:00 to 24:00"));
        }
        if TimeZone::get(&self.time_zone).is_err() {
            errors.push(build_error(
                "timeZone",
                &self.time_zone,
                "a known time zone, such as Europe/Berlin",
            ));
        }
        errors
    }

    fn parse_end_time(&self) -> Option<Time> {
        if self.end == "24:00" {
            Some(Time::midnight())
        } else {
            parse_time(&self.end)
        }
    }

    fn find_next_start(&self, now: Timestamp) -> Option<Timestamp> {
        let zone = TimeZone::get(&self.time_zone).ok()?;
        let start = parse_time(&self.start)?;
        let end = self.parse_end_time()?;
        let to_timestamp = |date: Date, time| zone.to_timestamp(date.to_datetime(time)).ok();
        let starts_on_date = |date: &Date| {
            self.days.is_empty()
                || self
                    .days
                    .iter()
                    .any(|day| matches_weekday(day, date.weekday()))
        };
        // Start at yesterday, whose window may still be open. Search two weeks, because a daylight
        // saving transition can skip one window.
        let mut dates = zone
            .to_datetime(now)
            .date()
            .yesterday()
            .ok()?
            .series(1.day())
            .take(16)
            .filter(starts_on_date);
        dates.find_map(|date| {
            let end_date = if end > start {
                date
            } else {
                date.tomorrow().ok()?
            };
            let end_time = to_timestamp(end_date, end)?;
            Some(to_timestamp(date, start)?.max(now)).filter(|start_time| *start_time < end_time)
        })
    }
}

fn parse_time(text: &str) -> Option<Time> {
    Time::strptime("%H:%M", text).ok()
}

fn matches_weekday(text: &str, day: Weekday) -> bool {
    let full_name = format!("{day:?}");
    text.eq_ignore_ascii_case(&full_name) || text.eq_ignore_ascii_case(&full_name[..3])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn window_spans_midnight_and_daylight_saving_transition() {
        let windows = [MaintenanceWindow {
            days: vec!["sat".into()],
            start: "22:00".into(),
            end: "4:00".into(),
            time_zone: "Europe/Berlin".into(),
        }];
        for (now, expected_start) in [
            ("2026-03-25T12:00:00Z", "2026-03-28T21:00:00Z"),
            ("2026-03-29T01:59:00Z", "2026-03-29T01:59:00Z"),
            // Daylight saving time starts during this window.
            ("2026-03-29T02:00:00Z", "2026-04-04T20:00:00Z"),
        ] {
            assert_eq!(
                find_next_window_start(&windows, now.parse().unwrap()).to_string(),
                expected_start,
                "at {now}"
            );
        }
    }
}
