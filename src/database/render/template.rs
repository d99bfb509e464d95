//! Go templates for config and script specs.

mod data;
#[cfg(test)]
mod fuzz;
mod kubeblocks;
mod limits;
mod sprig;
mod values;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use gtmpl_ng::{Context, FuncError, Limits, Template};

pub(crate) use self::data::TemplateInputs;
use self::limits::{CHECK_FUNCTION, ValueAccount};
use super::MAX_CONFIG_MAP_BYTES;
use super::generated_secrets::{GeneratedSecrets, SeededGenerator};
use super::spec::StringMap;
use crate::api::budget;

/// One parsed value of a template ConfigMap.
pub(crate) struct TemplateFile {
    /// The ConfigMap and key, for error messages.
    location: String,
    text: String,
    /// `None` if `text` contains no template action.
    parsed: Option<Result<Template, String>>,
    /// The result of [`limits::count_values`].
    value_count: usize,
}

pub(crate) struct TemplateOutput {
    pub(crate) text: String,
    /// Whether the template called a random function or read a Secret.
    pub(crate) is_secret: bool,
}

/// The state of the current render. It is thread-local, because the template engine accepts only
/// function pointers.
struct RenderScope {
    inputs: Arc<TemplateInputs>,
    connection: Option<StringMap>,
    /// `None` renders placeholders.
    generator: Option<SeededGenerator>,
    purpose: String,
    /// The number of calls so far for each kind of random value.
    random_call_counts: HashMap<String, usize>,
    depth: usize,
    is_secret: bool,
    values: ValueAccount,
}

thread_local! {
    static RENDER_SCOPE: RefCell<Option<RenderScope>> = const { RefCell::new(None) };
}

fn access_render_scope<T>(
    callback: impl FnOnce(&mut RenderScope) -> Result<T, FuncError>,
) -> Result<T, FuncError> {
    RENDER_SCOPE.with_borrow_mut(|scope| {
        callback(
            scope.as_mut().ok_or_else(|| {
                values::build_error("template function called outside of a render")
            })?,
        )
    })
}

/// Splits a template into pairs of literal text and the action after it, with its delimiters.
///
/// The template engine misparses `"\\"` as an unterminated string, and interprets escapes in raw
/// strings. So backslashes become `\x5c`, which is a backslash in both.
fn split_actions(mut remaining: &str) -> Vec<(&str, String)> {
    let mut parts = Vec::new();
    while let Some(start) = remaining.find("{{") {
        let is_comment = remaining[start + 2..]
            .trim_start_matches(['-', ' '])
            .starts_with("/*");
        let comment_length = if is_comment {
            let comment = &remaining[start..];
            comment.find("*/").unwrap_or(comment.len() - 2)
        } else {
            0
        };
        let mut text = remaining[start..start + 2 + comment_length].to_owned();
        let mut characters = remaining[start + 2 + comment_length..].chars();
        let mut quote = None;
        while let Some(character) = characters.next() {
            match (character, quote) {
                ('\\', Some('`')) => text += r"\x5c",
                ('\\', Some(delimiter)) => match characters.next() {
                    Some('\\') if delimiter == '"' => text += r"\x5c",
                    escaped => text.extend(['\\'].into_iter().chain(escaped)),
                },
                ('"' | '`' | '\'', _) if quote.is_none_or(|delimiter| delimiter == character) => {
                    quote = quote.xor(Some(character));
                    text.push(character);
                }
                _ => text.push(character),
            }
            if quote.is_none() && text.ends_with("}}") {
                break;
            }
        }
        parts.push((&remaining[..start], text));
        remaining = characters.as_str();
    }
    parts.push((remaining, String::new()));
    parts
}

/// Joins `parts`, with a budget check before each action. A nested template has its own variables,
/// so `value_count` more values exist while it runs. Lines and whitespace trimming are preserved.
fn insert_budget_checks(parts: &[(&str, String)], value_count: usize) -> String {
    let mut source = String::new();
    for (literal, action) in parts {
        source += literal;
        let Some(body) = action.strip_prefix("{{") else {
            continue;
        };
        let trimmed_body = body
            .strip_prefix('-')
            .filter(|body| body.starts_with(char::is_whitespace));
        let left_trim = if trimmed_body.is_some() { "- " } else { "" };
        let first_word = trimmed_body.unwrap_or(body).trim_start();
        if first_word.starts_with("template") {
            let right_trim = if action.ends_with("-}}") { " -" } else { "" };
            source += &format!("{{{{{left_trim}{CHECK_FUNCTION} {value_count}}}}}{action}");
            source += &format!("{{{{{CHECK_FUNCTION} -{value_count}{right_trim}}}}}");
        } else {
            source += &format!("{{{{{left_trim}{CHECK_FUNCTION}}}}}{action}");
        }
    }
    source
}

impl TemplateFile {
    pub(crate) fn from_source(location: String, text: String) -> Self {
        let parts = split_actions(&text);
        let value_count = limits::count_values(parts.iter().map(|(_, action)| action.as_str()));
        let parsed = text.contains("{{").then(|| {
            let mut template =
                Template::with_limits(Limits::default().with_output_bytes(MAX_CONFIG_MAP_BYTES));
            template.add_funcs(limits::FUNCTIONS);
            template.add_funcs(sprig::FUNCTIONS);
            template.add_funcs(kubeblocks::FUNCTIONS);
            match template.parse(insert_budget_checks(&parts, value_count)) {
                Ok(()) => Ok(template),
                Err(gtmpl_ng::ParseError::WithContext(position, cause)) => {
                    Err(format!("{location}, line {}: {cause}", position.line))
                }
                Err(error) => Err(format!("{location}: {error}")),
            }
        });
        Self {
            location,
            text,
            parsed,
            value_count,
        }
    }

    fn contains_identifier(&self, identifier: &str) -> bool {
        self.parsed.is_some() && self.text.contains(identifier)
    }

    /// Renders the file. Random functions are deterministic for the same `generated` and `purpose`.
    pub(crate) fn render_output(
        &self,
        inputs: &Arc<TemplateInputs>,
        purpose: &str,
        generated: &GeneratedSecrets,
        connection: Option<&StringMap>,
    ) -> Result<TemplateOutput, String> {
        if self.parsed.is_none() {
            return Ok(TemplateOutput {
                text: self.text.clone(),
                is_secret: false,
            });
        }
        let _budget = budget::enter_render();
        RENDER_SCOPE.set(Some(RenderScope {
            inputs: inputs.clone(),
            connection: connection.cloned(),
            generator: (!generated.is_placeholder()).then(|| SeededGenerator::new(&generated.seed)),
            purpose: purpose.to_owned(),
            random_call_counts: HashMap::new(),
            depth: 0,
            is_secret: inputs.has_secret_reference,
            values: ValueAccount::new(inputs.context_bytes),
        }));
        let text = self.execute_template(&inputs.context);
        let is_secret = RENDER_SCOPE.take().is_some_and(|scope| scope.is_secret);
        Ok(TemplateOutput {
            text: text?,
            is_secret,
        })
    }

    fn execute_template(&self, context: &Context) -> Result<String, String> {
        let Some(parsed) = &self.parsed else {
            return Ok(self.text.clone());
        };
        let template = parsed.as_ref().map_err(Clone::clone)?;
        let add_value_count = |change| {
            limits::add_value_count(change).map_err(|error| format!("{}: {error}", self.location))
        };
        add_value_count(self.value_count.cast_signed())?;
        let output = template.render(context);
        add_value_count(-self.value_count.cast_signed())?;
        output.map_err(|error| {
            let Some(error) = error.as_structured() else {
                return format!("{}: {error}", self.location);
            };
            // The engine's message quotes values, which may include any secret that the
            // template read.
            let missing_key = error
                .message
                .strip_prefix("no field `")
                .and_then(|rest| rest.split('`').next());
            let budget_error = access_render_scope(|scope| Ok(scope.values.error));
            let cause = match missing_key {
                _ if let Ok(Some(error)) = budget_error => error.to_string(),
                Some(key) => format!("missing key {key:?}"),
                None if access_render_scope(|scope| Ok(scope.is_secret)).unwrap_or(true) => {
                    "template failed after reading a secret; the cause is redacted".to_owned()
                }
                None => crate::api::object::truncate_text(&error.message, 200),
            };
            format!("{}, line {}: {cause}", self.location, error.context.line)
        })
    }
}
