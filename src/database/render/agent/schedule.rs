//! Five-field cron expressions.

use std::collections::BTreeSet;
use std::str::FromStr;

use serde::Serialize;

/// The name, minimum and maximum of each field, and the names of its values from the minimum on.
const FIELDS: [(&str, u32, u32, &str); 5] = [
    ("minute", 0, 59, ""),
    ("hour", 0, 23, ""),
    ("day of month", 1, 31, ""),
    (
        "month",
        1,
        12,
        "jan feb mar apr may jun jul aug sep oct nov dec",
    ),
    ("day of week", 0, 7, "sun mon tue wed thu fri sat"),
];

/// Expands the macros that a CronJob's schedule accepts.
fn expand_macro(expression: &str) -> &str {
    match expression.trim() {
        "@yearly" | "@annually" => "0 0 1 1 *",
        "@monthly" => "0 0 1 * *",
        "@weekly" => "0 0 * * 0",
        "@daily" | "@midnight" => "0 0 * * *",
        "@hourly" => "0 * * * *",
        expression => expression,
    }
}

/// The values that each field matches, so that the agent needs no parser.
#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct CronSchedule {
    minutes: BTreeSet<u32>,
    hours: BTreeSet<u32>,
    days: BTreeSet<u32>,
    months: BTreeSet<u32>,
    /// Sunday is 0.
    weekdays: BTreeSet<u32>,
    /// As in cron: if both `days` and `weekdays` are restricted, a date needs to match only one.
    matches_either_day: bool,
}

impl FromStr for CronSchedule {
    type Err = String;

    fn from_str(expression: &str) -> Result<Self, String> {
        let fields: Vec<_> = expand_macro(expression).split_whitespace().collect();
        if fields.len() != FIELDS.len() {
            return Err(format!(
                "has {} fields; expected 5, such as \"0 3 * * *\"",
                fields.len()
            ));
        }
        let parse_index = |index: usize| {
            let (name, minimum, maximum, value_names) = FIELDS[index];
            parse_field(fields[index], minimum, maximum, value_names).ok_or_else(|| {
                format!(
                    "the {name} {:?} must consist of *, numbers from {minimum} to {maximum}, \
                     ranges and steps",
                    fields[index]
                )
            })
        };
        let schedule = Self {
            minutes: parse_index(0)?,
            hours: parse_index(1)?,
            days: parse_index(2)?,
            months: parse_index(3)?,
            weekdays: parse_index(4)?.iter().map(|day| day % 7).collect(),
            matches_either_day: !fields[2].starts_with('*') && !fields[4].starts_with('*'),
        };
        let has_matching_day = |month: &u32| {
            let day_count = match month {
                2 => 29,
                4 | 6 | 9 | 11 => 30,
                _ => 31,
            };
            schedule.days.iter().any(|day| *day <= day_count)
        };
        if schedule.matches_either_day || schedule.months.iter().any(has_matching_day) {
            Ok(schedule)
        } else {
            Err("matches no date".into())
        }
    }
}

fn parse_field(
    field: &str,
    minimum: u32,
    maximum: u32,
    value_names: &str,
) -> Option<BTreeSet<u32>> {
    let parse_value = |text: &str| {
        let mut named_values = value_names.split_whitespace().zip(minimum..);
        let named_value = named_values.find(|(name, _)| name.eq_ignore_ascii_case(text));
        named_value.map(|(_, value)| value).or(text.parse().ok())
    };
    let mut values = BTreeSet::new();
    for item in field.split(',') {
        let (range, step) = match item.split_once('/') {
            Some((range, step)) => (range, Some(step.parse().ok().filter(|step| *step > 0)?)),
            None => (item, None),
        };
        let (first, last) = match range.split_once('-') {
            _ if range == "*" => (minimum, maximum),
            Some((first, last)) => (parse_value(first)?, parse_value(last)?),
            None if step.is_some() => (parse_value(range)?, maximum),
            None => (parse_value(range)?, parse_value(range)?),
        };
        if first < minimum || first > last || last > maximum {
            return None;
        }
        values.extend((first..=last).step_by(step.unwrap_or(1)));
    }
    Some(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cron_schedule_expands_lists_ranges_and_steps() {
        let schedule: CronSchedule = "*/20 1,22-23 15 2/5 5-7".parse().unwrap();
        let expected = CronSchedule {
            minutes: [0, 20, 40].into(),
            hours: [1, 22, 23].into(),
            days: [15].into(),
            months: [2, 7, 12].into(),
            weekdays: [0, 5, 6].into(),
            matches_either_day: true,
        };
        assert_eq!(schedule, expected);
    }

    #[test]
    fn cron_schedule_accepts_names_and_macros() {
        for (expression, numeric) in [
            ("30 2 * * MON-fri,Sun", "30 2 * * 0-5"),
            ("0 0 1 jan,Jul-DEC/5 *", "0 0 1 1,7,12 *"),
            ("@daily", "0 0 * * *"),
            ("@weekly", "0 0 * * 7"),
        ] {
            let schedule = expression.parse::<CronSchedule>();
            assert_eq!(schedule, Ok(numeric.parse().unwrap()), "{expression}");
        }
    }

    #[test]
    fn cron_schedule_rejects_invalid_expressions() {
        for (expression, expected) in [
            ("0 0 3 * * *", "has 6 fields"),
            ("60 * * * *", "the minute \"60\""),
            ("*/0 * * * *", "the minute \"*/0\""),
            ("0 5-3 * * *", "the hour \"5-3\""),
            ("0 0 0 * *", "the day of month \"0\""),
            ("0 0 * * JAN", "the day of week \"JAN\""),
            ("0 0 30 2 *", "matches no date"),
        ] {
            let error = expression.parse::<CronSchedule>().unwrap_err();
            assert!(error.starts_with(expected), "{expression}: {error}");
        }
    }
}
