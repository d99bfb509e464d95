//! The pure subset of Sprig. No function reads the clock or the environment, or mutates a map.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use gtmpl_ng::{Func, FuncError, Value};
use sha2::{Digest, Sha256};

use super::access_render_scope;
use super::limits::{self, checked_functions, compile_regex};
use super::values::{
    FunctionResult, as_list, as_map, build_error, expect_arguments, expect_strings, from_json,
    is_empty, is_nil, to_float, to_integer, to_json, to_text,
};
use crate::api::budget::{self, BudgetError, MAX_OUTPUT_BYTES};
use crate::database::render::MAX_CONFIG_MAP_BYTES;
use crate::database::render::generated_secrets::{SECRET_PLACEHOLDER, SeededGenerator};
use crate::manifest;

const MAX_LIST_LENGTH: usize = 10_000;
/// The longest time that generating one random character takes.
const RANDOM_CHARACTER_TIME: Duration = Duration::from_nanos(100);
const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const DIGITS: &str = "0123456789";

pub(crate) const FUNCTIONS: &[(&str, Func)] = checked_functions![
    // Numbers
    ("add", |a| fold_integers(a, i64::checked_add)),
    ("add1", |a| {
        Ok(to_integer(expect_single_argument(a)?)
            .saturating_add(1)
            .into())
    }),
    ("sub", |a| fold_integers(a, i64::checked_sub)),
    ("mul", |a| fold_integers(a, i64::checked_mul)),
    ("div", |a| fold_integers(a, i64::checked_div)),
    ("mod", |a| fold_integers(a, i64::checked_rem)),
    ("max", |a| fold_integers(a, |x, y| Some(x.max(y)))),
    ("min", |a| fold_integers(a, |x, y| Some(x.min(y)))),
    ("addf", |a| fold_floats(a, |x, y| x + y)),
    ("subf", |a| fold_floats(a, |x, y| x - y)),
    ("mulf", |a| fold_floats(a, |x, y| x * y)),
    ("divf", |a| fold_floats(a, |x, y| x / y)),
    ("maxf", |a| fold_floats(a, f64::max)),
    ("minf", |a| fold_floats(a, f64::min)),
    ("floor", |a| {
        Ok(to_float(expect_single_argument(a)?).floor().into())
    }),
    ("ceil", |a| {
        Ok(to_float(expect_single_argument(a)?).ceil().into())
    }),
    ("round", |a| {
        let [number, places] = expect_arguments(a)?;
        let scale = 10f64.powf(to_float(places));
        Ok(((to_float(number) * scale).round() / scale).into())
    }),
    ("int", |a| Ok(to_integer(expect_single_argument(a)?).into())),
    ("int64", |a| {
        Ok(to_integer(expect_single_argument(a)?).into())
    }),
    (
        "atoi",
        |a| Ok(to_integer(expect_single_argument(a)?).into()),
    ),
    ("float64", |a| {
        Ok(to_float(expect_single_argument(a)?).into())
    }),
    ("until", |a| {
        to_integer(expect_single_argument(a)?)
            .pipe_into(|end| build_range(0, end, if end < 0 { -1 } else { 1 }))
    }),
    ("untilStep", |a| {
        expect_arguments(a)?
            .each_ref()
            .map(to_integer)
            .pipe_into(|[start, end, step]| build_range(start, end, step))
    }),
    // Text
    ("toString", |a| apply_function_to_strings(a, |[s]| s)),
    ("upper", |a| {
        apply_function_to_strings(a, |[s]| s.to_uppercase())
    }),
    ("lower", |a| {
        apply_function_to_strings(a, |[s]| s.to_lowercase())
    }),
    ("title", |a| {
        apply_function_to_strings(a, |[s]| {
            s.split_inclusive(|c: char| !c.is_alphanumeric())
                .map(capitalize_word)
                .collect::<String>()
        })
    }),
    ("trim", |a| {
        apply_function_to_strings(a, |[s]| s.trim().to_owned())
    }),
    ("trimAll", |a| {
        apply_function_to_strings(a, |[cutset, s]| {
            let cutset: HashSet<char> = cutset.chars().collect();
            s.trim_matches(|c| cutset.contains(&c)).to_owned()
        })
    }),
    ("trimPrefix", |a| {
        apply_function_to_strings(a, |[prefix, s]| {
            s.strip_prefix(&prefix).unwrap_or(&s).to_owned()
        })
    }),
    ("trimSuffix", |a| {
        apply_function_to_strings(a, |[suffix, s]| {
            s.strip_suffix(&suffix).unwrap_or(&s).to_owned()
        })
    }),
    ("nospace", |a| {
        apply_function_to_strings(a, |[s]| s.replace(char::is_whitespace, ""))
    }),
    ("contains", |a| {
        apply_function_to_strings(a, |[part, s]| s.contains(&part))
    }),
    ("hasPrefix", |a| {
        apply_function_to_strings(a, |[prefix, s]| s.starts_with(&prefix))
    }),
    ("hasSuffix", |a| {
        apply_function_to_strings(a, |[suffix, s]| s.ends_with(&suffix))
    }),
    ("replace", |a| {
        expect_strings(a)?.pipe_into(|[old, new, s]| replace_substring(&s, &old, &new))
    }),
    ("repeat", |a| {
        expect_arguments(a)?
            .pipe_into(|[count, s]| repeat_string(&to_text(s), count).map(Value::from))
    }),
    ("indent", |a| indent_lines(a, "")),
    ("nindent", |a| indent_lines(a, "\n")),
    ("trunc", |a| {
        let [count, s] = expect_arguments(a)?;
        let count = to_integer(count);
        let length = to_text(s).chars().count() as i64;
        Ok(if count < 0 {
            slice_string(s, length + count, length)
        } else {
            slice_string(s, 0, count)
        })
    }),
    ("substr", |a| {
        expect_arguments(a)?
            .pipe_into(|[start, end, s]| Ok(slice_string(s, to_integer(start), to_integer(end))))
    }),
    ("cat", |a| Ok(join_arguments(a, to_text))),
    ("quote", |a| {
        Ok(join_arguments(a, |word| {
            serde_json::Value::from(to_text(word)).to_string()
        }))
    }),
    ("squote", |a| {
        Ok(join_arguments(a, |word| format!("'{}'", to_text(word))))
    }),
    ("splitList", |a| {
        apply_function_to_strings(a, |[separator, s]| {
            s.split(&separator)
                .collect::<Vec<_>>()
                .pipe_into(Value::from)
        })
    }),
    ("split", |a| {
        let [separator, s] = expect_strings(a)?;
        Ok(Value::Object(
            s.split(&separator)
                .enumerate()
                .map(|(i, part)| (format!("_{i}"), part.into()))
                .collect(),
        ))
    }),
    ("join", join_list),
    ("base", |a| {
        apply_function_to_strings(a, |[s]| {
            s.trim_end_matches('/')
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .to_owned()
        })
    }),
    ("dir", |a| {
        apply_function_to_strings(a, |[s]| {
            s.rsplit_once('/')
                .map_or(".", |(dir, _)| if dir.is_empty() { "/" } else { dir })
                .to_owned()
        })
    }),
    ("regexMatch", |a| {
        expect_strings(a)?
            .pipe_into(|[pattern, s]| Ok(compile_regex(&pattern, &s)?.is_match(&s).into()))
    }),
    ("regexFind", |a| {
        expect_strings(a)?.pipe_into(|[pattern, s]| {
            Ok(compile_regex(&pattern, &s)?
                .find(&s)
                .map_or("", |matched| matched.as_str())
                .into())
        })
    }),
    ("regexReplaceAll", replace_regex_matches),
    ("semverCompare", |a| {
        expect_strings(a)?.pipe_into(|[range, version]| compare_semver(&range, &version))
    }),
    // Encodings
    ("b64enc", |a| {
        apply_function_to_strings(a, |[s]| BASE64_STANDARD.encode(s))
    }),
    ("b64dec", |a| {
        Ok(String::from_utf8_lossy(
            &BASE64_STANDARD
                .decode(to_text(expect_single_argument(a)?))
                .map_err(build_error)?,
        )
        .into())
    }),
    ("sha256sum", |a| {
        apply_function_to_strings(a, |[s]| hex::encode(Sha256::digest(s)))
    }),
    ("toJson", |a| {
        Ok(to_json(expect_single_argument(a)?).to_string().into())
    }),
    ("mustToJson", |a| {
        Ok(to_json(expect_single_argument(a)?).to_string().into())
    }),
    ("toPrettyJson", |a| {
        Ok(format!("{:#}", to_json(expect_single_argument(a)?)).into())
    }),
    ("toYaml", |a| {
        let document = to_json(expect_single_argument(a)?);
        let text = manifest::to_yaml_with_limit(&document, MAX_OUTPUT_BYTES);
        Ok(text
            .ok_or_else(|| build_error(BudgetError::OutputSize))?
            .trim_end()
            .into())
    }),
    ("fromJson", |a| Ok(from_json(
        &parse_json_argument(a)?.unwrap_or_default()
    ))),
    ("mustFromJson", |a| Ok(from_json(
        &parse_json_argument(a)?.map_err(build_error)?
    ))),
    // Defaults and conditionals
    ("default", |a| {
        Ok(a.iter()
            .take(2)
            .rfind(|value| !is_empty(value))
            .or(a.first())
            .cloned()
            .into())
    }),
    ("empty", |a| Ok(is_empty(expect_single_argument(a)?).into())),
    ("coalesce", |a| {
        Ok(a.iter()
            .find(|value| !is_empty(value))
            .cloned()
            .unwrap_or(Value::Nil))
    }),
    ("ternary", |a| {
        expect_arguments(a)?
            .pipe_into(|[yes, no, test]| Ok(if is_empty(test) { no } else { yes }.clone()))
    }),
    ("fail", |a| {
        Err(build_error(to_text(expect_single_argument(a)?)))
    }),
    // Lists
    ("list", |a| Ok(Value::Array(a.to_vec()))),
    ("first", |a| {
        Ok(as_list(expect_single_argument(a)?)?
            .first()
            .cloned()
            .unwrap_or(Value::Nil))
    }),
    ("last", |a| {
        Ok(as_list(expect_single_argument(a)?)?
            .last()
            .cloned()
            .unwrap_or(Value::Nil))
    }),
    ("rest", |a| {
        collect_list(as_list(expect_single_argument(a)?)?.iter().skip(1))
    }),
    ("initial", |a| {
        collect_list(
            as_list(expect_single_argument(a)?)?
                .iter()
                .rev()
                .skip(1)
                .rev(),
        )
    }),
    ("reverse", |a| {
        collect_list(as_list(expect_single_argument(a)?)?.iter().rev())
    }),
    ("compact", |a| {
        collect_list(
            as_list(expect_single_argument(a)?)?
                .iter()
                .filter(|item| !is_empty(item)),
        )
    }),
    ("uniq", deduplicate_list),
    ("append", append_item),
    ("mustAppend", append_item),
    ("prepend", |a| {
        expect_arguments(a)?
            .pipe_into(|[list, item]| collect_list([item].into_iter().chain(as_list(list)?)))
    }),
    ("concat", |a| {
        collect_list(
            a.iter()
                .map(as_list)
                .collect::<Result<Vec<_>, _>>()?
                .into_iter()
                .flatten(),
        )
    }),
    ("without", |a| {
        collect_list(
            as_list(a.first().unwrap_or(&Value::Nil))?
                .iter()
                .take_while(is_within_budget)
                .filter(|item| !a[1..].contains(item)),
        )
    }),
    ("has", contains_item),
    ("mustHas", contains_item),
    ("sortAlpha", |a| {
        Ok(sort_strings(
            as_list(expect_single_argument(a)?)?.iter().map(to_text),
        ))
    }),
    ("toStrings", |a| {
        Ok(as_list(expect_single_argument(a)?)?
            .iter()
            .map(to_text)
            .collect::<Vec<_>>()
            .into())
    }),
    // Maps
    ("dict", |a| {
        Ok(Value::Object(
            a.chunks(2)
                .map(|pair| (to_text(&pair[0]), pair.get(1).cloned().unwrap_or("".into())))
                .collect(),
        ))
    }),
    ("hasKey", |a| {
        expect_arguments(a)?.pipe_into(|[all, key]| {
            Ok((!is_nil(all) && as_map(all)?.contains_key(&to_text(key))).into())
        })
    }),
    ("get", |a| {
        expect_arguments(a)?.pipe_into(|[all, key]| {
            Ok(as_map(all)?
                .get(&to_text(key))
                .cloned()
                .unwrap_or("".into()))
        })
    }),
    ("keys", |a| {
        Ok(sort_strings(
            a.iter()
                .map(as_map)
                .collect::<Result<Vec<_>, _>>()?
                .into_iter()
                .flat_map(HashMap::keys)
                .cloned(),
        ))
    }),
    ("pick", |a| filter_keys(a, KeyFilter::Include)),
    ("omit", |a| filter_keys(a, KeyFilter::Exclude)),
    // Random values, which are deterministic for each member
    ("randAlphaNum", |a| {
        generate_random_string(a, &[LETTERS, DIGITS].concat())
    }),
    ("randAlpha", |a| generate_random_string(a, LETTERS)),
    ("randNumeric", |a| generate_random_string(a, DIGITS)),
    ("randAscii", |a| {
        generate_random_string(a, &(' '..='~').collect::<String>())
    }),
    ("uuidv4", |_| {
        generate_random_value("uuid", |random, purpose| {
            random.generate_uuid(purpose).to_string()
        })
    }),
];

/// Allows a `FUNCTIONS` entry to destructure its arguments in one expression.
trait PipeExt: Sized {
    fn pipe_into<T>(self, next: impl FnOnce(Self) -> T) -> T {
        next(self)
    }
}

impl<T> PipeExt for T {}

fn expect_single_argument(arguments: &[Value]) -> Result<&Value, FuncError> {
    expect_arguments(arguments).map(|[argument]| argument)
}

fn parse_json_argument(
    arguments: &[Value],
) -> Result<serde_json::Result<serde_json::Value>, FuncError> {
    let text = to_text(expect_single_argument(arguments)?);
    limits::enforce_limit(manifest::charge_json_parse(&text))?;
    Ok(serde_json::from_str(&text))
}

fn apply_function_to_strings<const N: usize, T: Into<Value>>(
    arguments: &[Value],
    apply: fn([String; N]) -> T,
) -> FunctionResult {
    Ok(apply(expect_strings(arguments)?).into())
}

fn fold_integers(arguments: &[Value], combine: fn(i64, i64) -> Option<i64>) -> FunctionResult {
    let (first, rest) = arguments
        .split_first()
        .ok_or_else(|| build_error("expected at least one numeric argument"))?;
    let result = rest
        .iter()
        .map(to_integer)
        .try_fold(to_integer(first), combine);
    result
        .map(Value::from)
        .ok_or_else(|| build_error("division by zero, or 64-bit integer overflow"))
}

/// Sprig uses decimal arithmetic. Rounding to 15 significant digits reproduces its results, such as
/// 29 for 0.29 * 100.
fn fold_floats(arguments: &[Value], combine: fn(f64, f64) -> f64) -> FunctionResult {
    let result = arguments
        .iter()
        .map(to_float)
        .reduce(combine)
        .filter(|result| result.is_finite());
    let result =
        result.ok_or_else(|| build_error("missing numeric argument, or division by zero"))?;
    Ok(format!("{result:.14e}").parse().unwrap_or(result).into())
}

fn build_range(start: i64, end: i64, step: i64) -> FunctionResult {
    let is_in_range = |value: &i64| (step > 0 && *value < end) || (step < 0 && *value > end);
    let items =
        std::iter::successors(Some(start), |value| value.checked_add(step)).take_while(is_in_range);
    collect_list(
        items
            .take(MAX_LIST_LENGTH + 1)
            .map(Value::from)
            .collect::<Vec<_>>()
            .iter(),
    )
}

fn collect_list<'a>(items: impl Iterator<Item = &'a Value>) -> FunctionResult {
    let items: Vec<_> = items.take(MAX_LIST_LENGTH + 1).cloned().collect();
    if items.len() > MAX_LIST_LENGTH {
        Err(build_error(format!(
            "list exceeds the limit of {MAX_LIST_LENGTH} items"
        )))
    } else {
        Ok(Value::Array(items))
    }
}

/// Ends a quadratic loop early. The check after the function call then fails.
fn is_within_budget<T>(_: &T) -> bool {
    budget::check_cpu_time().is_ok()
}

fn append_item(arguments: &[Value]) -> FunctionResult {
    let [items, item] = expect_arguments(arguments)?;
    collect_list(as_list(items)?.iter().chain([item]))
}

fn deduplicate_list(arguments: &[Value]) -> FunctionResult {
    let items = as_list(expect_single_argument(arguments)?)?;
    collect_list(
        items
            .iter()
            .enumerate()
            .take_while(is_within_budget)
            .filter(|(index, item)| !items[..*index].contains(item))
            .map(|(_, item)| item),
    )
}

fn contains_item(arguments: &[Value]) -> FunctionResult {
    let [item, items] = expect_arguments(arguments)?;
    Ok(as_list(items)?.contains(item).into())
}

fn sort_strings(strings: impl Iterator<Item = String>) -> Value {
    let mut strings: Vec<_> = strings.collect();
    strings.sort();
    strings.into()
}

#[derive(Clone, Copy, PartialEq)]
enum KeyFilter {
    Include,
    Exclude,
}

fn filter_keys(arguments: &[Value], filter: KeyFilter) -> FunctionResult {
    let mut map = as_map(arguments.first().unwrap_or(&Value::Nil))?.clone();
    map.retain(|key, _| {
        is_within_budget(key)
            && arguments[1..].contains(&key.into()) == (filter == KeyFilter::Include)
    });
    Ok(Value::Object(map))
}

fn capitalize_word(word: &str) -> String {
    word.chars()
        .take(1)
        .flat_map(char::to_uppercase)
        .chain(word.chars().skip(1))
        .collect()
}

fn join_arguments(arguments: &[Value], format_value: fn(&Value) -> String) -> Value {
    arguments
        .iter()
        .filter(|word| !is_nil(word))
        .map(format_value)
        .collect::<Vec<_>>()
        .join(" ")
        .into()
}

/// A negative `end` means the end of the string.
fn slice_string(text: &Value, start: i64, end: i64) -> Value {
    let start = usize::try_from(start).unwrap_or(0);
    let end = usize::try_from(end).unwrap_or(usize::MAX);
    to_text(text)
        .chars()
        .take(end)
        .skip(start)
        .collect::<String>()
        .into()
}

/// Returns `count` if `count * size` bytes fit in a ConfigMap. The engine checks a result's size
/// only after it is allocated.
fn check_output_size(count: i64, size: usize) -> Result<usize, FuncError> {
    let count = usize::try_from(count).map_err(|_| build_error("count must not be negative"))?;
    if count.saturating_mul(size) > MAX_CONFIG_MAP_BYTES {
        return Err(build_error("the result exceeds the size limit of 1 MiB"));
    }
    Ok(count)
}

fn repeat_string(text: &str, count: &Value) -> Result<String, FuncError> {
    Ok(text.repeat(check_output_size(to_integer(count), text.len())?))
}

fn replace_substring(text: &str, old: &str, new: &str) -> FunctionResult {
    check_output_size(text.matches(old).count() as i64, new.len())?;
    Ok(text.replace(old, new).into())
}

fn join_list(arguments: &[Value]) -> FunctionResult {
    let [separator, items] = expect_arguments(arguments)?;
    let Ok(items) = as_list(items) else {
        return Ok(to_text(items).into());
    };
    let separator = to_text(separator);
    check_output_size(items.len().saturating_sub(1) as i64, separator.len())?;
    Ok(items
        .iter()
        .map(to_text)
        .collect::<Vec<_>>()
        .join(&separator)
        .into())
}

fn replace_regex_matches(arguments: &[Value]) -> FunctionResult {
    let [pattern, text, new] = expect_strings(arguments)?;
    let pattern = compile_regex(&pattern, &text)?;
    let reference_count = new.matches('$').count();
    let mut replaced = String::new();
    let mut copied_end = 0;
    for captures in pattern.captures_iter(&text) {
        // Each search can scan the whole remaining text.
        limits::check_cpu_time()?;
        let matched = captures.get_match();
        // Each `$` in the replacement may expand to the entire match.
        let max_bytes = matched.len().saturating_mul(reference_count);
        check_output_size(1, max_bytes.saturating_add(replaced.len() + new.len()))?;
        replaced += &text[copied_end..matched.start()];
        captures.expand(&new, &mut replaced);
        copied_end = matched.end();
    }
    Ok((replaced + &text[copied_end..]).into())
}

fn indent_lines(arguments: &[Value], prefix: &str) -> FunctionResult {
    let [width, text] = expect_arguments(arguments)?;
    let indentation = repeat_string(" ", width)?;
    Ok(format!(
        "{prefix}{indentation}{}",
        replace_substring(&to_text(text), "\n", &format!("\n{indentation}"))?
    )
    .into())
}

fn compare_semver(range: &str, version: &str) -> FunctionResult {
    let version = version.trim_start_matches('v');
    let padding = ".0".repeat(2usize.saturating_sub(version.matches('.').count()));
    let version = semver::Version::parse(&format!("{version}{padding}")).map_err(build_error)?;
    let separator = compile_regex(r"([\dx*])\s+([<>=~^])", range)?;
    let mut matches = false;
    for alternative in range.split("||").map(str::trim) {
        limits::check_cpu_time()?;
        // A bare version means equality in Go's semver, but caret compatibility in the `semver`
        // crate.
        let operator = if alternative.starts_with(|c: char| c.is_ascii_digit()) {
            "="
        } else {
            ""
        };
        let requirement = separator.replace_all(alternative, "$1, $2");
        matches |= semver::VersionReq::parse(&format!("{operator}{requirement}"))
            .map_err(build_error)?
            .matches(&version);
    }
    Ok(matches.into())
}

fn generate_random_string(arguments: &[Value], alphabet: &str) -> FunctionResult {
    let length = check_output_size(to_integer(expect_single_argument(arguments)?), 1)?;
    limits::enforce_limit(budget::check_worst_case(
        RANDOM_CHARACTER_TIME * length as u32,
    ))?;
    let kind = format!("{}x{length}", alphabet.len());
    generate_random_value(&kind, |generator, purpose| {
        generator.generate_string(purpose, alphabet.as_bytes(), length)
    })
}

/// Counts calls per `kind`, so that adding a call of another kind to a template does not change
/// existing values.
fn generate_random_value(
    kind: &str,
    generate: impl FnOnce(&SeededGenerator, &str) -> String,
) -> FunctionResult {
    access_render_scope(|scope| {
        scope.is_secret = true;
        let count = scope.random_call_counts.entry(kind.to_owned()).or_default();
        *count += 1;
        let purpose = format!("{}/{kind}/{count}", scope.purpose);
        Ok(scope
            .generator
            .as_ref()
            .map_or(SECRET_PLACEHOLDER.to_owned(), |generator| {
                generate(generator, &purpose)
            })
            .into())
    })
}
