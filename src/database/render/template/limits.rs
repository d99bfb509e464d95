//! Enforces a render's budget in the template engine, which has no hook for it.
//!
//! Every function is wrapped, and a call of [`CHECK_FUNCTION`] precedes every action. The engine
//! copies a value for each variable and argument, so its memory is at most the size of the largest
//! value times the number of those that can exist at once.

use std::time::Duration;

use gtmpl_ng::{Func, FuncError, Value, funcs};
use regex::Regex;

use super::access_render_scope;
use super::values::{FunctionResult, build_error, to_integer, to_text};
use crate::api::budget::{self, BudgetError};

/// Takes the change in the number of values that can exist at once, and prints nothing.
pub(super) const CHECK_FUNCTION: &str = "checkRenderBudget";
/// The engine's limit for a width or a precision in `printf`.
const MAX_FORMAT_WIDTH: usize = 1_000_000;
/// The longest time that the regex engine takes for one state and one byte.
const REGEX_STEP_TIME: Duration = Duration::from_nanos(10);

/// Builds a function table in which every call is checked against the budget.
macro_rules! checked_functions {
    ($(($name:expr, $function:expr $(,)?)),* $(,)?) => {
        &[$(($name, |arguments| $crate::database::render::template::limits::call_checked($function, arguments))),*]
    };
}
pub(super) use checked_functions;

/// The engine's functions that allocate, and `CHECK_FUNCTION`.
pub(super) const FUNCTIONS: &[(&str, Func)] = checked_functions![
    ("eq", funcs::eq),
    ("ne", funcs::ne),
    ("html", funcs::html),
    ("js", funcs::js),
    ("print", funcs::print),
    ("printf", format_values),
    ("println", funcs::println),
    ("slice", funcs::slice),
    ("urlquery", funcs::urlquery),
    (CHECK_FUNCTION, |a| {
        add_value_count(a.first().map_or(0, to_integer) as isize).map(|()| "".into())
    }),
];

/// The memory of the values of one template execution.
pub(super) struct ValueAccount {
    largest_value_bytes: usize,
    /// The number of values that can exist at once.
    value_count: usize,
    /// The limit that ended the execution. The engine's own error may have to be redacted.
    pub(super) error: Option<BudgetError>,
}

impl ValueAccount {
    pub(super) fn new(context_bytes: usize) -> Self {
        Self {
            largest_value_bytes: context_bytes,
            value_count: 0,
            error: None,
        }
    }
}

/// Converts the `result` of a budget check, and records its error.
pub(super) fn enforce_limit(result: Result<(), BudgetError>) -> Result<(), FuncError> {
    result.or_else(|error| {
        access_render_scope(|scope| {
            scope.values.error.get_or_insert(error);
            Err(build_error(error))
        })
    })
}

pub(super) fn check_cpu_time() -> Result<(), FuncError> {
    enforce_limit(budget::check_cpu_time())
}

/// Fails if the render cannot allocate `bytes` more for a moment.
fn check_available_memory(bytes: usize) -> Result<(), FuncError> {
    let _memory = budget::enter_temporary_memory();
    enforce_limit(budget::charge_memory(bytes))
}

pub(super) fn add_value_count(change: isize) -> Result<(), FuncError> {
    access_render_scope(|scope| {
        scope.values.value_count = scope.values.value_count.saturating_add_signed(change);
        Ok(())
    })
}

pub(super) fn call_checked(function: Func, arguments: &[Value]) -> FunctionResult {
    let _memory = budget::enter_temporary_memory();
    let result = function(arguments);
    // A parser reports an exceeded limit as a syntax error.
    enforce_limit(budget::check_limits())?;
    let result = result?;
    let result_bytes = estimate_bytes(&result);
    let total_bytes = access_render_scope(|scope| {
        let values = &mut scope.values;
        values.largest_value_bytes = values.largest_value_bytes.max(result_bytes);
        Ok(values
            .largest_value_bytes
            .saturating_mul(values.value_count))
    })?;
    check_available_memory(total_bytes).map(|()| result)
}

pub(super) fn estimate_bytes(value: &Value) -> usize {
    size_of::<Value>()
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(estimate_bytes).sum(),
            Value::Object(map) | Value::Map(map) => map
                .iter()
                .map(|(key, value)| size_of_val(key) + key.len() + estimate_bytes(value))
                .sum(),
            _ => 0,
        }
}

/// An upper bound for the number of values that one execution of `actions` holds at once: one for
/// each variable, and one for each operand of the longest action.
pub(super) fn count_values<'a>(actions: impl Iterator<Item = &'a str>) -> usize {
    let mut variable_count = 0;
    let mut max_operand_count = 0;
    for action in actions {
        variable_count += usize::from(action.contains(":="));
        let is_word = |character: char| character.is_alphanumeric() || "_$.".contains(character);
        let words = action.split(|character| !is_word(character));
        let operands = words.filter(|word| word.starts_with(['$', '.']));
        max_operand_count = max_operand_count.max(operands.count() + action.matches('(').count());
    }
    variable_count + max_operand_count + 1
}

/// `printf`, whose result the engine measures only after it has allocated every padding.
pub(super) fn format_values(arguments: &[Value]) -> FunctionResult {
    let format = arguments.first().map(to_text).unwrap_or_default();
    let largest_bytes = arguments.iter().skip(1).map(estimate_bytes).max();
    let mut total_bytes = 0_usize;
    for directive in format.split('%').skip(1) {
        let flags = directive
            .split(char::is_alphabetic)
            .next()
            .unwrap_or_default();
        let widths = flags
            .split(|character: char| !character.is_ascii_digit())
            .filter_map(|digits| digits.parse::<usize>().ok());
        total_bytes += widths.max().unwrap_or(0).min(MAX_FORMAT_WIDTH)
            + usize::from(flags.contains('*')) * MAX_FORMAT_WIDTH
            + usize::from(flags.contains('[')) * largest_bytes.unwrap_or(0);
    }
    check_available_memory(total_bytes)?;
    funcs::printf(arguments)
}

/// Compiles `pattern` for a search of `text`. A search cannot be interrupted, so it is refused if
/// its worst case exceeds the budget.
pub(super) fn compile_regex(pattern: &str, text: &str) -> Result<Regex, FuncError> {
    // Compiling a state takes about as long as this many steps.
    const COMPILE_STEP_COUNT: u32 = 200;
    let byte_count = u32::try_from(text.len()).unwrap_or(u32::MAX);
    let worst_case = REGEX_STEP_TIME
        .saturating_mul(count_regex_states(pattern))
        .saturating_mul(byte_count.saturating_add(COMPILE_STEP_COUNT));
    enforce_limit(budget::check_worst_case(worst_case))?;
    Regex::new(pattern).map_err(build_error)
}

/// The number of characters and classes in `pattern` after its counted repetitions are expanded.
fn count_regex_states(pattern: &str) -> u32 {
    let mut outer_totals = Vec::new();
    let mut total = 0_u32;
    let mut last_atom = 0_u32;
    let mut characters = pattern.chars();
    while let Some(character) = characters.next() {
        match character {
            '(' => outer_totals.push(std::mem::take(&mut total)),
            ')' => {
                last_atom = total.max(1);
                total = last_atom.saturating_add(outer_totals.pop().unwrap_or(0));
            }
            '{' => {
                let bounds: String = characters
                    .by_ref()
                    .take_while(|next| *next != '}')
                    .collect();
                let counts = bounds
                    .split(',')
                    .filter_map(|bound| bound.trim().parse().ok());
                last_atom = last_atom.saturating_mul(counts.max().unwrap_or(1));
                total = total.saturating_add(last_atom);
            }
            '*' | '+' | '?' | ' ' => total = total.saturating_add(1),
            _ => {
                if character == '\\' {
                    characters.next();
                } else if character == '[' {
                    skip_regex_class(&mut characters);
                }
                last_atom = 1;
                total = total.saturating_add(1);
            }
        }
    }
    outer_totals.into_iter().fold(total, u32::saturating_add)
}

/// Advances `characters` past the `]` that closes a class.
fn skip_regex_class(characters: &mut std::str::Chars) {
    while let Some(character) = characters.next().filter(|character| *character != ']') {
        if character == '\\' {
            characters.next();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::fuzz::render_template;
    use super::*;

    const LARGE_STRING: &str = r#"{{ $s := repeat 900000 "x" }}"#;

    fn get_render_error(text: &str) -> String {
        render_template(text).err().unwrap()
    }

    #[test]
    fn template_fails_past_cpu_time_limit() {
        budget::set_render_cpu_limit(Duration::from_millis(100));
        let build_loop = |body| {
            format!("{{{{ range 500 }}}}{{{{ range 1000 }}}}{body}{{{{ end }}}}{{{{ end }}}}")
        };
        for body in [
            build_loop("{{ $_ := sha256sum $s }}"),
            build_loop("{{ $s = $s }}"),
            format!("{{{{ $s {}}}}}", "| upper ".repeat(20_000)),
            r#"{{ $_ := randAlpha 1 }}{{ regexMatch "(x{1,1000}){9}y" $s }}"#.to_owned(),
            r#"{{ regexReplaceAll ".*y|x" (trunc 200000 $s) "" }}"#.to_owned(),
        ] {
            let message = get_render_error(&format!("{LARGE_STRING}\n{body}"));
            assert!(
                message.starts_with("fuzz, line 2: the render exceeded its CPU time limit"),
                "{message}"
            );
        }
    }

    #[test]
    fn template_fails_past_memory_limit() {
        let variables = |count| "{{ $v := . }}".repeat(count);
        for body in [
            "{{ $v := $s }}".repeat(200),
            format!("{{{{ eq {}}}}}", "$s ".repeat(200)),
            r#"{{ printf (repeat 200 "%1000000d") }}"#.to_owned(),
            format!(
                r#"{{{{ define "r" }}}}{}{{{{ template "r" . }}}}{{{{ end }}}}{{{{ template "r" $s }}}}"#,
                variables(20)
            ),
        ] {
            let message = get_render_error(&format!("{LARGE_STRING}{body}"));
            assert!(message.contains("memory limit of 128 MiB"), "{message}");
        }
    }

    #[test]
    fn budget_checks_preserve_output() {
        for text in [
            "a \n{{- 1 -}} \n b {{ 2 }} {{-3}} {{- /* }} { */ -}} c {{/* x */}} d",
            "{{ define \"t\" }} x {{ end }} a {{- template \"t\" -}} b {{ template \"t\" }} c",
            "{{ if false }} a {{- else if true -}} b {{ else }} c {{- end }} {{ \"}}\" }} {{\n1\n}}",
            "{{ range 3 }}{{ if eq . 1 }}{{ continue }}{{ end }} {{ . }}{{ else }}x{{ end }}}}",
            "a\n{{-\n1\n-}}\nb {{ block \"b\" 1 -}} {{ . }} {{- end }} {{ '}' }}",
        ] {
            let expected = gtmpl_ng::template(text, Value::Nil).map_err(drop);
            let actual = render_template(text).map(|output| output.text);
            assert_eq!(actual.map_err(drop), expected, "{text}");
        }
    }

    #[test]
    fn regex_state_count_multiplies_only_nested_repetitions() {
        assert!(count_regex_states(&"[0-9a-f]{1,4}:".repeat(8)) < 100);
        assert!(count_regex_states(r"([)]\)a{100}){100}") > 10_000);
    }
}
