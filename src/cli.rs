//! The command line. Results go to standard output and everything else to standard error.

mod agent;
mod app;
mod clients;
mod connection;
#[cfg(test)]
mod crd_tests;
mod db;
#[cfg(test)]
mod docs_tests;
mod examples;
mod fleet;
mod help;
mod hub;
mod input;
mod install;
mod kubectl;
mod migrate;
mod objects;
mod operate;
mod preview;
mod replica_group;
mod rollout;
mod ui;

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::api::object::escape_control_chars;
use crate::runtime::progress::suspend_progress;
use crate::runtime::stderr::print_stderr;

/// The maximum number of in-flight requests to one API server.
const MAX_CONCURRENT_REQUESTS: usize = 16;

/// Propagates Kubernetes workloads and databases from a hub to many clusters.
#[derive(Parser)]
#[command(name = "pennant", version)]
struct CommandLine {
    #[command(flatten)]
    connection_args: connection::ConnectionArgs,
    #[command(subcommand)]
    command: RootCommand,
}

#[derive(Subcommand)]
enum RootCommand {
    #[command(flatten)]
    Fleet(fleet::FleetCommand),
    #[command(flatten)]
    Objects(objects::ObjectsCommand),
    #[command(flatten)]
    Preview(preview::PreviewCommand),
    #[command(flatten)]
    Operate(operate::OperateCommand),
    #[command(flatten)]
    Kubectl(kubectl::KubectlCommand),
    /// Install or upgrade a hub in the cluster that --kubeconfig selects
    Init(install::InitArgs),
    /// Uninstall the hub; workloads on members keep running
    Deinit(install::DeinitArgs),
    /// List or print the built-in examples
    Examples(examples::ExamplesArgs),
    /// Deploy, inspect and adopt applications: Helm charts, kustomizations and manifests
    #[command(subcommand)]
    App(app::AppCommand),
    /// Inspect and operate databases
    #[command(subcommand)]
    Db(db::DatabaseCommand),
    /// Inspect and control staged rollouts
    #[command(subcommand)]
    Rollout(rollout::RolloutCommand),
    /// Show the fleet in a browser, with your permissions on the hub
    Ui(ui::UiArgs),
    /// Preview or perform a migration from Karmada
    Migrate(migrate::MigrateArgs),
    /// Run the hub controller
    Hub(hub::HubArgs),
    /// Run the controller of one database component on its member; the hub deploys it
    ReplicaGroup(replica_group::ReplicaGroupArgs),
    /// Run the agent of a pull member; --kubeconfig and --namespace refer to the member
    Agent(agent::AgentArgs),
    /// Print a completion script for a shell
    Completion {
        /// The shell to generate the script for
        shell: clap_complete::Shell,
    },
    /// Print the version
    Version,
}

/// Parses the process arguments and runs the selected command.
pub fn main() -> ExitCode {
    // kubectl runs the plugin as `kubectl-pennant`, but usage text should show `kubectl pennant`.
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if let Some(executable_name) = arguments
        .first_mut()
        .filter(|executable_name| Path::new(executable_name).ends_with("kubectl-pennant"))
    {
        *executable_name = "kubectl pennant".into();
    }
    let command_line = CommandLine::try_parse_from(&arguments).unwrap_or_else(|error| {
        // Rendering the groups takes time, so only a command line that prints help or fails does it.
        let command = help::group_commands(CommandLine::command());
        command
            .try_get_matches_from(&arguments)
            .err()
            .unwrap_or(error)
            .exit()
    });
    match run_command(command_line) {
        Ok(exit_code) => exit_code,
        Err(error) => {
            print_error(&error);
            ExitCode::FAILURE
        }
    }
}

fn run_command(command_line: CommandLine) -> anyhow::Result<ExitCode> {
    let connection_args = command_line.connection_args;
    match command_line.command {
        RootCommand::Fleet(command) => return command.run_command(&connection_args),
        RootCommand::Objects(command) => return command.run_command(&connection_args),
        RootCommand::Preview(command) => return command.run_command(&connection_args),
        RootCommand::Operate(command) => return command.run_command(&connection_args),
        RootCommand::Kubectl(command) => return command.run_command(&connection_args),
        RootCommand::Init(args) => block_on(install::run_init(args, &connection_args))?,
        RootCommand::Deinit(args) => block_on(install::run_deinit(args, &connection_args))?,
        RootCommand::Examples(args) => examples::run_examples(args)?,
        RootCommand::Ui(args) => ui::run_ui(args, &connection_args)?,
        RootCommand::App(command) => command.run_command(&connection_args)?,
        RootCommand::Db(command) => return command.run_command(&connection_args),
        RootCommand::Rollout(command) => return block_on(command.run_command(&connection_args)),
        RootCommand::Migrate(args) => {
            return block_on(migrate::run_migrate(args, &connection_args));
        }
        RootCommand::Hub(args) => block_on(hub::run_hub(args, &connection_args))?,
        RootCommand::ReplicaGroup(args) => {
            block_on(replica_group::run_replica_group(args, &connection_args))?
        }
        RootCommand::Agent(args) => block_on(agent::run_agent(args, &connection_args))?,
        RootCommand::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), "pennant", &mut script);
            write_stdout(script)?;
        }
        RootCommand::Version => write_stdout(concat!("pennant ", env!("CARGO_PKG_VERSION"), "\n"))?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Prints `error` and its causes to standard error.
fn print_error(error: &anyhow::Error) {
    for line in format!("error: {error:#}").lines() {
        print_stderr!("{line}");
    }
}

/// Writes `text` to standard output. A broken pipe, as with `| head`, is not an error.
fn write_stdout(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let write = || {
        let mut output = std::io::stdout().lock();
        output.write_all(text.as_ref())?;
        output.flush()
    };
    match suspend_progress(write) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        other => Ok(other?),
    }
}

/// The `--output` of a command that prints tables.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ReportFormat {
    Table,
    Json,
}

/// Formats a table in kubectl's layout, with control characters escaped.
fn format_table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table
        .load_style(comfy_table::presets::NOTHING)
        .set_header(header);
    table.add_rows(rows.into_iter().map(|row| {
        row.iter()
            .map(|cell| escape_control_chars(cell))
            .collect::<Vec<_>>()
    }));
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt() + "\n"
}

/// Runs `future` on a new single-threaded runtime. Offline commands do not call this, which keeps
/// their startup fast.
fn block_on<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(future)
}
