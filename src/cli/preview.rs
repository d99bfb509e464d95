//! Commands that preview propagation without changing anything.

pub(crate) mod diff;
mod dry_run;
mod explain;
pub(crate) mod inputs;
mod lint;
pub(crate) mod live;
mod render;

use std::process::ExitCode;

use anyhow::{bail, ensure};

use super::connection::ConnectionArgs;
use super::input::ManifestArgs;
use crate::api::object::format_truncated_list;
use crate::preview::{InputMode, PreviewDiagnostics};
use crate::runtime::stderr::print_stderr;

#[derive(clap::Subcommand)]
pub(crate) enum PreviewCommand {
    /// Print the rendered manifests for each member, from files or from the hub
    Render(render::RenderArgs),
    /// Show what would change on each member if these files were applied
    Diff(diff::DiffArgs),
    /// Show which policy claimed an object, its target clusters, and which rule set each field
    Explain(explain::ExplainArgs),
    /// Find invalid, unused or ineffective policies and rules
    Lint(lint::LintArgs),
}

impl PreviewCommand {
    pub(crate) fn run_command(self, target: &ConnectionArgs) -> anyhow::Result<ExitCode> {
        match self {
            Self::Render(args) => render::run_render(args, target),
            Self::Diff(args) => Ok(diff::run_diff(args, target)),
            Self::Explain(args) => explain::run_explain(args, target),
            Self::Lint(args) => lint::run_lint(args, target),
        }
    }
}

fn get_input_mode(input: &ManifestArgs) -> InputMode {
    if input.is_empty() {
        InputMode::Live
    } else {
        InputMode::Offline
    }
}
/// Fails if `names` is empty or lacks `cluster_filter`, since the preview would be empty.
fn check_clusters(
    names: &[&str],
    cluster_filter: Option<&str>,
    input_mode: InputMode,
) -> anyhow::Result<()> {
    let remedy = if input_mode.is_offline() {
        "add the members' Cluster objects to the files, as `pennant get members -o yaml` prints \
         them"
    } else {
        "register a member with `pennant join`"
    };
    ensure!(!names.is_empty(), "no clusters found: {remedy}");
    match cluster_filter {
        Some(name) if !names.contains(&name) => {
            bail!(
                "cluster {name} not found; the clusters are {}",
                format_truncated_list(names.iter(), 20)
            )
        }
        _ => Ok(()),
    }
}

/// Prints `diagnostics` to standard error, and returns whether they contain no error.
fn print_diagnostics(diagnostics: &PreviewDiagnostics) -> bool {
    for (label, messages) in [("note", &diagnostics.notes), ("error", &diagnostics.errors)] {
        for message in messages {
            print_stderr!("{label}: {message}");
        }
    }
    diagnostics.errors.is_empty()
}
