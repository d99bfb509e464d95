//! The embedded templates and static files, and the escaping of every value in a page.

use std::borrow::Cow;
use std::sync::LazyLock;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use include_dir::{Dir, include_dir};
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::preview::diff::{FleetDiff, build_diff_view};

static ASSETS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/src/cli/ui/assets");

/// Reads an embedded file. A debug build prefers the source tree, so that an edit needs no build.
pub(super) fn read_asset(path: &str) -> Option<Cow<'static, str>> {
    let embedded = ASSETS.get_file(path)?.contents_utf8()?;
    #[cfg(debug_assertions)]
    if let Ok(text) = std::fs::read_to_string(format!(
        "{}/src/cli/ui/assets/{path}",
        env!("CARGO_MANIFEST_DIR")
    )) {
        return Some(text.into());
    }
    Some(embedded.into())
}

/// Whether `character` is invisible or reorders the text around it.
fn needs_escape(character: char) -> bool {
    (character.is_control() && !matches!(character, '\n' | '\t'))
        || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_invisible_chars(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if needs_escape(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

fn build_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_loader(|name| Ok(read_asset(&format!("templates/{name}"))));
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    environment.set_undefined_behavior(minijinja::UndefinedBehavior::Chainable);
    environment.set_formatter(|output, state, value| match value.as_str() {
        Some(text) if !value.is_safe() && text.contains(needs_escape) => {
            minijinja::escape_formatter(
                output,
                state,
                &minijinja::Value::from(escape_invisible_chars(text)),
            )
        }
        _ if value.is_none() => Ok(()),
        _ => minijinja::escape_formatter(output, state, value),
    });
    environment
}

pub(super) fn render_template(name: &str, context: &Value) -> anyhow::Result<String> {
    static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(build_environment);
    let render =
        |environment: &Environment<'static>| environment.get_template(name)?.render(Serde(context));
    let result = if cfg!(debug_assertions) {
        render(&build_environment())
    } else {
        render(&ENVIRONMENT)
    };
    result.with_context(|| format!("cannot render the template {name}"))
}

/// Formats `diff` as one HTML file, which has no script and loads nothing.
pub(crate) fn format_diff_html(diff: &FleetDiff) -> anyhow::Result<String> {
    let stylesheet = read_asset("static/app.css").unwrap_or_default();
    let context = json!({
        "diff": build_diff_view(diff, usize::MAX),
        "stylesheetHash": BASE64_STANDARD.encode(Sha256::digest(stylesheet.as_bytes())),
        "stylesheet": stylesheet,
    });
    Ok(render_template("diff_file.html", &context)? + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_template_compiles() {
        let environment = build_environment();
        let files: Vec<_> = ASSETS.get_dir("templates").unwrap().files().collect();
        assert!(files.len() > 10);
        for file in files {
            environment
                .get_template(file.path().file_name().unwrap().to_str().unwrap())
                .unwrap();
        }
    }

    #[test]
    fn markup_and_control_characters_are_escaped() {
        let error = json!({"kind": "failed", "message": "<img src=x>\u{1b}[31m\u{202e}"});
        let context = json!({"section": "Fleet", "error": error, "query": {}});
        let html = render_template("error.html", &context).unwrap();
        assert!(
            html.contains(r"&lt;img src=x&gt;\u{1b}[31m\u{202e}"),
            "{html}"
        );
    }
}
