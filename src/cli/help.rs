//! The top-level help, which groups the commands by task.

use std::fmt::Write;

use clap::Command;
use clap::builder::StyledStr;

const COMMAND_GROUPS: [(&str, &[&str]); 9] = [
    ("Get started", &["up", "down", "examples", "ui"]),
    (
        "Preview a change",
        &["render", "diff", "explain", "lint", "interpret"],
    ),
    (
        "Deploy",
        &[
            "apply", "app", "wait", "rollout", "db", "delete", "prune", "promote",
        ],
    ),
    (
        "Inspect and debug",
        &[
            "status",
            "doctor",
            "get",
            "describe",
            "logs",
            "exec",
            "attach",
            "top",
            "kubeconfig",
        ],
    ),
    (
        "Manage members",
        &[
            "join",
            "unjoin",
            "token",
            "register",
            "unregister",
            "cordon",
            "uncordon",
            "taint",
            "drain",
            "rebalance",
        ],
    ),
    ("Manage the hub", &["init", "deinit", "migrate", "revert"]),
    (
        "As in kubectl",
        &[
            "create",
            "edit",
            "patch",
            "label",
            "annotate",
            "api-resources",
            "api-versions",
        ],
    ),
    ("Run a controller", &["hub", "agent", "replica-group"]),
    ("Other commands", &["completion", "version"]),
];

/// Replaces the flat list of commands in the help of `root`. clap has only one heading for them,
/// so each group is rendered as the help of a command of its own.
pub(super) fn group_commands(root: Command) -> Command {
    let header = root.get_styles().get_header();
    let mut template = StyledStr::from("{about-with-newline}\n{usage-heading} {usage}\n");
    for (heading, names) in COMMAND_GROUPS {
        let commands = (names.iter().enumerate()).filter_map(|(index, name)| {
            Some(root.find_subcommand(name)?.clone().display_order(index))
        });
        let list = Command::new("pennant")
            .disable_help_subcommand(true)
            .subcommands(commands)
            // clap trims the start of its output, so the list cannot come first.
            .help_template(format!("{header}{heading}:{header:#}\n{{subcommands}}"))
            .render_help();
        _ = write!(template, "\n{}", list.ansi());
    }
    _ = write!(template, "\n{header}Options:{header:#}\n{{options}}");
    root.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::cli::CommandLine;

    #[test]
    fn help_lists_each_command_once_under_its_task() {
        let root = CommandLine::command();
        let help = group_commands(root.clone()).render_help().to_string();
        for command in root
            .get_subcommands()
            .filter(|command| !command.is_hide_set())
        {
            let entry = format!("\n  {} ", command.get_name());
            assert_eq!(help.matches(&entry).count(), 1, "{entry} in {help}");
        }
        for name in COMMAND_GROUPS.iter().flat_map(|(_, names)| *names) {
            assert!(
                root.find_subcommand(name).is_some(),
                "no command is named {name}"
            );
        }
        assert!(help.contains("Preview a change:\n  render "), "{help}");
        assert!(help.contains("--kubeconfig <FILE>"), "{help}");
    }
}
