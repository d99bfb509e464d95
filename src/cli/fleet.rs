//! Commands that start a local fleet and register members.

mod agent_objects;
mod chart_task;
pub(crate) mod doctor;
mod join;
mod kubeconfig;
mod rbac;
mod register;
mod service_account;
mod summary;
mod token;
mod unjoin;
mod unregister;
mod up;

use std::process::ExitCode;

use anyhow::Context;

use super::block_on;
use super::connection::ConnectionArgs;

#[derive(clap::Subcommand)]
pub(crate) enum FleetCommand {
    /// Start a hub and members on this machine, and apply manifests to them
    Up(up::UpArgs),
    /// Stop the processes that `up` started
    Down(up::DownArgs),
    /// Register a member with the hub, or rotate its credential
    Join(join::JoinArgs),
    /// Unregister a member from the hub; its workloads keep running
    Unjoin(unjoin::UnjoinArgs),
    /// Print a kubeconfig for a member, with your permissions on the hub, through the gateway
    Kubeconfig(kubeconfig::KubeconfigArgs),
    /// Manage the tokens that register pull members
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Register a member in pull mode; --kubeconfig and --namespace refer to the member
    Register(register::RegisterArgs),
    /// Remove a pull member's Cluster and its agent; its workloads keep running
    Unregister(unregister::UnregisterArgs),
    /// Diagnose the hub and its members, and suggest a fix for each finding
    Doctor(doctor::DoctorArgs),
    /// Run the simulated node of a local member
    #[command(hide = true)]
    SimulateNode,
    /// Run a step of one of the chart's Jobs
    #[command(hide = true, subcommand)]
    ChartTask(chart_task::ChartTaskCommand),
}

impl FleetCommand {
    pub(crate) fn run_command(self, connection_args: &ConnectionArgs) -> anyhow::Result<ExitCode> {
        match self {
            Self::Up(args) => block_on(up::run_up(args, connection_args))?,
            Self::Down(args) => up::run_down(args)?,
            Self::Join(args) => block_on(join::run_join(args, connection_args))?,
            Self::Unjoin(args) => block_on(unjoin::run_unjoin(args, connection_args))?,
            Self::Kubeconfig(args) => block_on(kubeconfig::run_kubeconfig(args, connection_args))?,
            Self::ChartTask(command) => command.run_command(connection_args)?,
            Self::Token(command) => block_on(token::run_token(command, connection_args))?,
            Self::Register(args) => block_on(register::run_register(args, connection_args))?,
            Self::Unregister(args) => block_on(unregister::run_unregister(args, connection_args))?,
            Self::Doctor(args) => block_on(doctor::run_doctor(args, connection_args))?,
            Self::SimulateNode => block_on(async {
                // The default kubeconfig could select a real cluster, where this would fake pod
                // statuses.
                connection_args
                    .kubeconfig
                    .as_ref()
                    .context("simulate-node requires the --kubeconfig of a local member")?;
                crate::sandbox::node::run_simulated_node(connection_args.build_client().await?)
                    .await;
                Ok(())
            })?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
