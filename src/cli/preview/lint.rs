//! `pennant lint`.

use std::process::ExitCode;

use super::{get_input_mode, inputs};
use crate::api::object::escape_control_chars;
use crate::api::policy_status::{FindingCode, FindingSeverity, LintFinding};
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::cli::write_stdout;
use crate::manifest;
use crate::preview::json::to_pretty_json;
use crate::preview::lint::{LocatedFinding, collect_findings};
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args)]
pub(crate) struct LintArgs {
    #[command(flatten)]
    input: ManifestArgs,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    /// Suppress warnings with these codes
    #[arg(long, value_name = "CODE", value_delimiter = ',')]
    allow: Vec<FindingCode>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: LintOutputFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LintOutputFormat {
    Text,
    Json,
}

pub(crate) fn run_lint(
    args: LintArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<ExitCode> {
    let mut findings = load_findings(&args.input, connection_args)?;
    findings.retain(|LocatedFinding { finding, .. }| {
        finding.severity == FindingSeverity::Error || !args.allow.contains(&finding.code)
    });
    write_stdout(match args.output {
        LintOutputFormat::Text => findings.iter().map(format_finding).collect(),
        LintOutputFormat::Json => to_pretty_json(&findings) + "\n",
    })?;
    let error_count = findings
        .iter()
        .filter(|located| located.finding.severity == FindingSeverity::Error)
        .count();
    let format_count =
        |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    print_stderr!(
        "{}, {}",
        format_count(error_count, "error"),
        format_count(findings.len() - error_count, "warning")
    );
    let is_success = error_count == 0 && (findings.is_empty() || !args.strict);
    Ok(if is_success {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn load_findings(
    input: &ManifestArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<Vec<LocatedFinding>> {
    let (plan_set, locations) = match inputs::plan_inputs(input, connection_args) {
        Ok(planned) => planned,
        Err(error) => {
            let errors = match error.downcast() {
                Ok(inputs::UnservedKindsError(errors)) => errors,
                Err(other) => vec![other.downcast()?],
            };
            let to_finding = |manifest::ManifestError {
                                  file,
                                  line,
                                  message,
                              }| LocatedFinding {
                file,
                line,
                object: String::new(),
                finding: LintFinding::new(FindingCode::Invalid, "", message),
            };
            return Ok(errors.into_iter().map(to_finding).collect());
        }
    };
    if plan_set.context.clusters.is_empty() {
        print_stderr!(
            "note: no clusters found, so placements and override rules were not evaluated"
        );
    }
    for note in plan_set.list_exclusions(|_| true) {
        print_stderr!("note: {note}");
    }
    Ok(collect_findings(
        &plan_set,
        &locations,
        get_input_mode(input),
        None,
    ))
}

fn format_finding(
    LocatedFinding {
        file,
        line,
        object,
        finding,
    }: &LocatedFinding,
) -> String {
    let location = if *line == 0 {
        file.clone()
    } else {
        format!("{file}:{line}")
    };
    let kind = format!("{}[{}]", finding.severity, finding.code);
    let parts = [&location, &kind, object, &finding.field, &finding.message];
    escape_control_chars(
        &parts
            .into_iter()
            .filter(|part| !part.is_empty())
            .cloned()
            .collect::<Vec<_>>()
            .join(": "),
    ) + "\n"
}
