//! Rewrites a script's table constructors so that `pairs` and `next` iterate in insertion order, as
//! in Karmada.
//!
//! Lua 5.1 observes a new key only through a metatable, so `{a = 1}` becomes
//! `(__track({a = 1},{"a",}))`. Line numbers are preserved.

/// The local variable that is bound to the chunk's argument, the function that `order.lua` returns.
const TRACK_FUNCTION: &str = "__track";

/// Wraps each table constructor in `source`, which must be valid Lua, in a call of `__track`.
pub(super) fn wrap_constructors(source: &str) -> String {
    let tokens = split_tokens(source);
    let get_text = |index: usize| tokens.get(index).map_or("", |token| token.text);
    let mut output = format!("local {TRACK_FUNCTION} = ...; ");
    let mut open_constructors: Vec<TableConstructor> = Vec::new();
    for (
        index,
        &LuaToken {
            leading_trivia,
            text,
        },
    ) in tokens.iter().enumerate()
    {
        let previous = index.checked_sub(1).map_or("", get_text);
        let next = get_text(index + 1);
        if let Some(TableConstructor { keys, .. }) = open_constructors
            .last_mut()
            .filter(|_| matches!(previous, "{" | "," | ";"))
        {
            if next == "=" {
                *keys += &format!("\"{text}\",");
            } else if text == "[" && next.starts_with(['"', '\'']) && !next.contains(['\n', '\r']) {
                *keys += &format!("{next},");
            }
        }
        match text {
            "{" => {
                let is_operand = matches!(previous, "=" | "==" | "," | "#" | "and" | "or" | "not");
                open_constructors.push(TableConstructor {
                    keys: String::new(),
                    is_operand,
                });
                // In the call `f {}`, the parenthesis must be on the line of `f`.
                output.extend(["(", leading_trivia, TRACK_FUNCTION, "({"]);
            }
            "}" => {
                let TableConstructor { keys, is_operand } =
                    open_constructors.pop().unwrap_or_default();
                // After `t = {}`, a parenthesis starts a new statement. Without `;` it would be
                // parsed as a call of the wrapped table.
                let separator = if is_operand && next == "(" { ";" } else { "" };
                output.extend([leading_trivia, "},{", &keys, "}))", separator]);
            }
            _ => output.extend([leading_trivia, text]),
        }
    }
    output
}

#[derive(Default)]
struct TableConstructor {
    /// The constructor's literal keys, formatted as the items of a Lua list.
    keys: String,
    /// False for the argument of a call such as `f {}`.
    is_operand: bool,
}

#[derive(Clone, Copy)]
struct LuaToken<'a> {
    /// The whitespace and comments before the token.
    leading_trivia: &'a str,
    text: &'a str,
}

fn split_tokens(source: &str) -> Vec<LuaToken<'_>> {
    let mut tokens = Vec::new();
    let mut previous_end = 0;
    let mut start = 0;
    while start < source.len() {
        let end = start + measure_lexeme(&source[start..]);
        let text = &source[start..end];
        if !text.starts_with("--") && !text.starts_with(char::is_whitespace) {
            tokens.push(LuaToken {
                leading_trivia: &source[previous_end..start],
                text,
            });
            previous_end = end;
        }
        start = end;
    }
    tokens
}

/// The length in bytes of the comment, string, word or symbol at the start of `text`.
fn measure_lexeme(text: &str) -> usize {
    let is_word = |character: char| character.is_ascii_alphanumeric() || character == '_';
    if let Some(comment) = text.strip_prefix("--") {
        return 2 + measure_long_bracket(comment)
            .or_else(|| comment.find(['\n', '\r']))
            .unwrap_or(comment.len());
    }
    match text.chars().next() {
        Some(quote @ ('"' | '\'')) => {
            let mut is_escaped = false;
            let closing = text[1..].find(|character| {
                let is_closing = character == quote && !is_escaped;
                is_escaped = character == '\\' && !is_escaped;
                is_closing
            });
            closing.map_or(text.len(), |index| index + 2)
        }
        Some('[') => measure_long_bracket(text).unwrap_or(1),
        Some('=') if text.starts_with("==") => 2,
        Some(first) if is_word(first) => text
            .find(|character| !is_word(character))
            .unwrap_or(text.len()),
        first => first.map_or(0, char::len_utf8),
    }
}

/// The length in bytes of the `[[...]]` or `[==[...]==]` at the start of `text`, if there is one.
fn measure_long_bracket(text: &str) -> Option<usize> {
    let after_bracket = text.strip_prefix('[')?;
    let level = after_bracket
        .bytes()
        .take_while(|byte| *byte == b'=')
        .count();
    let body = after_bracket[level..].strip_prefix('[')?;
    let closing = format!("]{}]", "=".repeat(level));
    Some(
        body.find(&closing)
            .map_or(text.len(), |index| index + 2 * closing.len()),
    )
}
