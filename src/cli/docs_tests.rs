//! Generates the reference pages in docs/, and checks the commands, examples and links of all
//! pages.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use clap::{CommandFactory, Parser};
use regex::Regex;
use serde_json::Value;

use super::CommandLine;
use crate::api::crd;
use crate::api::object::ObjectExt;
use crate::propagation::plan::PlanContext;

const UPDATE_COMMAND: &str = "UPDATE_DOCS=1 cargo test --lib docs_tests";
/// The tests that run documented commands. Each quotes the command, and fails if the page lacks it.
const EXAMPLE_TEST_FILES: &[&str] = &[
    "browser/ui.test.js",
    "it/app_commands/adoption.rs",
    "it/app_commands/previews.rs",
    "it/app_commands/sources.rs",
    "it/fleet_commands/docs_examples.rs",
    "it/fleet_commands/docs_examples/tutorial.rs",
    "it/migration.rs",
    "it/fleet_commands/pull_mode.rs",
    "it/rollouts/removal_guard.rs",
    "lab/suites/backups.py",
    "lab/suites/databases.py",
    "lab/suites/deploy.py",
    "lab/suites/engines.py",
    "lab/suites/multi_region.py",
    "lab/suites/rollout.py",
];
/// Prefixes of the documented commands that no test runs, each with the reason.
const UNTESTED_COMMAND_PREFIXES: [(&str, &str); 7] = [
    ("cargo install", "makes a release build"),
    ("cargo test", "runs the tests"),
    ("PENNANT_SEED=", "runs a test for longer"),
    ("sudo ", "starts the lab that runs the suites"),
    ("docker build", "needs Docker and a registry"),
    (
        "kubectl -n karmada-system scale",
        "needs a cluster that hosts Karmada",
    ),
    (
        "pennant hub --webhook-listen",
        "needs a public address; it/scheduling/webhook.rs tests these flags on loopback",
    ),
];

fn get_repository_root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn read_pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(get_repository_root().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let pages = docs
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([get_repository_root().join("README.md")]);
    pages
        .map(|path| {
            let to_text = fs::read_to_string(&path).unwrap();
            (path, to_text)
        })
        .collect()
}

/// Returns the content of each fenced code block tagged with `language`.
fn extract_code_blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .collect()
}

fn escape_table_cell(to_text: impl ToString) -> String {
    to_text
        .to_string()
        .replace('\n', " ")
        .replace('|', "\\|")
        .replace('<', "&lt;")
}

#[derive(Clone, Copy, PartialEq)]
enum FlagScope {
    Global,
    Subcommand,
}

fn write_flag_table(command: &clap::Command, scope: FlagScope, page: &mut String) {
    let is_documented = |argument: &&clap::Arg| {
        argument.is_global_set() == (scope == FlagScope::Global)
            && !argument.is_hide_set()
            && !["help", "version"].contains(&argument.get_id().as_str())
    };
    for (index, argument) in command.get_arguments().filter(is_documented).enumerate() {
        if index == 0 {
            page.push_str("\n| Argument | Meaning |\n|---|---|\n");
        }
        let short = argument
            .get_short()
            .filter(|_| argument.get_long().is_some())
            .map(|short| format!("-{short}, "));
        let mut description = argument
            .get_help()
            .map(escape_table_cell)
            .unwrap_or_default();
        if argument.get_action().takes_values() {
            let choices: Vec<_> = argument
                .get_possible_values()
                .iter()
                .map(|value| value.get_name().to_owned())
                .collect();
            let defaults: Vec<_> = argument
                .get_default_values()
                .iter()
                .map(|value| value.to_string_lossy().into_owned())
                .collect();
            for (label, values) in [("one of", choices), ("default", defaults)]
                .iter()
                .filter(|(_, values)| !values.is_empty())
            {
                write!(description, " [{label}: {}]", values.join(", ")).unwrap();
            }
        }
        writeln!(
            page,
            "| `{}{}` | {description} |",
            short.unwrap_or_default(),
            argument.to_string().replace('|', "\\|")
        )
        .unwrap();
    }
}

fn write_subcommand_sections(parent: &clap::Command, page: &mut String) {
    for command in parent
        .get_subcommands()
        .filter(|command| !command.is_hide_set() && command.get_name() != "help")
    {
        let about = command
            .get_about()
            .map(escape_table_cell)
            .unwrap_or_default();
        writeln!(page, "\n## {}\n\n{about}.", command.get_bin_name().unwrap()).unwrap();
        write_flag_table(command, FlagScope::Subcommand, page);
        write_subcommand_sections(command, page);
    }
}

fn generate_command_reference() -> String {
    let mut cli = CommandLine::command();
    let mut page = String::from("\nEvery command accepts these global flags:\n");
    cli.build();
    write_flag_table(&cli, FlagScope::Global, &mut page);
    write_subcommand_sections(&cli, &mut page);
    page
}

/// Writes one row per field of `schema`. A schema already in `seen` is referenced, not repeated.
fn write_field_rows<'a>(
    schema: &'a Value,
    path: &str,
    seen: &mut Vec<(&'a Value, String)>,
    kind: &str,
    page: &mut String,
) {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let (item, suffix) = field.get("items").map_or((field, ""), |item| (item, "[]"));
        let path = format!("{path}.{name}{suffix}");
        let choices = item["enum"].as_array().map(|variants| {
            variants
                .iter()
                .filter_map(Value::as_str)
                .collect::<Vec<_>>()
                .join(", ")
        });
        let reference = seen
            .iter()
            .find(|(properties, _)| *properties == &item["properties"])
            .map(|(_, first_location)| format!("as {first_location}"));
        let type_ = reference
            .clone()
            .or(choices)
            .unwrap_or_else(|| item["type"].as_str().unwrap_or("any").to_owned());
        writeln!(
            page,
            "| `{path}` | {type_} | {} |",
            escape_table_cell(field["description"].as_str().unwrap_or_default())
        )
        .unwrap();
        if reference.is_none() && item["properties"].is_object() {
            seen.push((&item["properties"], format!("`{path}` of {kind}")));
            write_field_rows(item, &path, seen, kind, page);
        }
    }
}

fn generate_api_reference() -> String {
    let crds = crd::build_crds();
    let mut seen = Vec::new();
    let mut page = String::new();
    for spec in crds.iter().map(|crd_object| &crd_object["spec"]) {
        let names = &spec["names"];
        let version = &spec["versions"][0];
        let to_text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let kind = to_text(&names["kind"]);
        let group = to_text(&spec["group"]);
        let short = names["shortNames"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|name| format!(", `{}`", to_text(name)));
        let scope = if spec["scope"] == "Cluster" {
            "cluster-wide"
        } else {
            "namespaced"
        };
        let short: String = short.collect();
        writeln!(
            page,
            "\n## {kind}\n\n`{group}/{}`, {scope}: `{}`{short}.",
            to_text(&version["name"]),
            to_text(&names["plural"])
        )
        .unwrap();
        for section in ["spec", "status"] {
            let schema = &version["schema"]["openAPIV3Schema"]["properties"][section];
            if let Some((_, first_location)) = seen
                .iter()
                .find(|(properties, _)| *properties == &schema["properties"])
            {
                writeln!(
                    page,
                    "\nIts `{section}` has the same fields as {first_location}."
                )
                .unwrap();
            } else if schema["properties"].is_object() {
                seen.push((&schema["properties"], format!("that of {kind}")));
                page.push_str("\n| Field | Type | Meaning |\n|---|---|---|\n");
                write_field_rows(schema, section, &mut seen, &kind, &mut page);
            }
        }
    }
    page
}

#[test]
fn reference_pages_match_generated_output() {
    for (name, title, body) in [
        ("cli", "Command reference", generate_command_reference()),
        ("api", "API reference", generate_api_reference()),
    ] {
        let path = get_repository_root().join(format!("docs/{name}.md"));
        let page = format!("# {title}\n\nGenerated by `{UPDATE_COMMAND}`.\n{body}");
        if std::env::var_os("UPDATE_DOCS").is_some() {
            fs::write(&path, &page).unwrap();
        }
        assert!(
            fs::read_to_string(&path).is_ok_and(|stored| stored == page),
            "{} is stale: run `{UPDATE_COMMAND}`",
            path.display()
        );
    }
}

/// Returns each documented command line and its page, without the prompt and trailing comment.
fn collect_command_lines() -> Vec<(PathBuf, String)> {
    let mut commands = Vec::new();
    for (path, page) in read_pages() {
        let console_commands = extract_code_blocks(&page, "console")
            .into_iter()
            .flat_map(str::lines)
            .filter_map(|line| line.strip_prefix("$ "));
        for line in extract_code_blocks(&page, "sh")
            .into_iter()
            .flat_map(str::lines)
            .chain(console_commands)
        {
            let command = line
                .split_once(" # ")
                .map_or(line, |(command, _)| command)
                .trim();
            commands.extend((!command.is_empty()).then(|| (path.clone(), command.to_owned())));
        }
    }
    assert!(
        commands.len() > 60,
        "expected over 60 documented commands, got {}",
        commands.len()
    );
    commands
}

#[test]
fn documented_commands_parse() {
    let command = Regex::new(r"(?:(?:^|\| )pennant|cargo run --release --)( .*)").unwrap();
    for (path, line) in collect_command_lines() {
        if let Some(captures) = command.captures(&line) {
            let arguments = ["pennant".to_owned()]
                .into_iter()
                .chain(shlex::split(&captures[1]).unwrap())
                .take_while(|word| word != ">");
            assert_eq!(
                CommandLine::try_parse_from(arguments)
                    .err()
                    .map(|error| error.to_string()),
                None,
                "{}: {line}",
                path.display()
            );
        }
    }
}

#[test]
fn documented_commands_are_tested_or_exempt() {
    let tests = EXAMPLE_TEST_FILES
        .iter()
        .map(|file| fs::read_to_string(get_repository_root().join("tests").join(file)).unwrap())
        .collect::<String>();
    let mut untested = collect_command_lines();
    untested.retain(|(_, line)| !tests.contains(&format!("\"{line}\"")));
    for (prefix, _) in UNTESTED_COMMAND_PREFIXES {
        let previous_count = untested.len();
        untested.retain(|(_, line)| !line.starts_with(prefix));
        assert!(
            untested.len() < previous_count,
            "the exempt prefix `{prefix}` matches no untested command"
        );
    }
    assert!(
        untested.is_empty(),
        "no test runs these documented commands: {untested:#?}"
    );
}

#[test]
fn docs_contain_no_indented_code_blocks() {
    for (path, page) in read_pages() {
        let mut prose = page.split("```").step_by(2);
        assert!(
            !prose.any(|text| text.contains("\n\n    ")),
            "{} has an indented code block; use a fenced one",
            path.display()
        );
    }
}

#[test]
fn documented_policies_pass_validation() {
    let mut policy_count = 0;
    for (path, page) in read_pages() {
        for block in extract_code_blocks(&page, "yaml")
            .into_iter()
            .filter(|block| block.starts_with("apiVersion:"))
        {
            let documents = crate::manifest::parse_manifests("example", block)
                .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
            for object in documents
                .iter()
                .map(|document| &document.object)
                .filter(|object| PlanContext::is_context_kind(&object.to_key()))
            {
                policy_count += 1;
                assert_eq!(
                    PlanContext::default().insert_object(object),
                    Ok(()),
                    "{} in {}",
                    object.to_key(),
                    path.display()
                );
            }
        }
    }
    assert!(
        policy_count > 2,
        "expected over 2 policy examples, got {policy_count}"
    );
}

#[test]
fn docs_links_resolve_to_existing_targets() {
    let link = Regex::new(r"\]\(([^):#]*)(?:#([^)]+))?\)").unwrap();
    let mut broken_links = Vec::new();
    let to_anchor = |line: &str| {
        let title = line
            .strip_prefix('#')?
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-");
        Some(title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""))
    };
    for (path, page) in read_pages() {
        for captures in link.captures_iter(&page) {
            let target = if captures[1].is_empty() {
                path.clone()
            } else {
                path.with_file_name(&captures[1])
            };
            let headings = fs::read_to_string(&target).unwrap_or_default();
            if !target.exists()
                || captures.get(2).is_some_and(|name| {
                    headings
                        .lines()
                        .filter_map(to_anchor)
                        .all(|heading_anchor| heading_anchor != name.as_str())
                })
            {
                broken_links.push(format!("{}: {}", path.display(), &captures[0]));
            }
        }
    }
    assert!(broken_links.is_empty(), "{}", broken_links.join("\n"));
}
