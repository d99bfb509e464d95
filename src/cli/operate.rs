//! Commands that monitor and control scheduling on a running fleet.

mod drain;
mod interpret;
mod placement_diff;
mod rebalance;
pub(crate) mod revert;
mod selection;
pub(crate) mod status;
mod taint;
pub(crate) mod wait;

use std::process::ExitCode;

use super::block_on;
use super::connection::ConnectionArgs;

#[derive(clap::Subcommand)]
pub(crate) enum OperateCommand {
    /// Show the members, and the propagation status of each object
    Status(status::StatusArgs),
    /// Wait until the hub's current objects are applied and healthy on members
    Wait(wait::WaitArgs),
    /// Mark members as unschedulable
    Cordon(taint::MemberArgs),
    /// Undo cordon and drain
    Uncordon(taint::MemberArgs),
    /// Add taints to members, or remove them
    Taint(taint::TaintArgs),
    /// Preview, then evict the objects on a member
    Drain(drain::DrainArgs),
    /// Reschedule objects, ignoring their current placement
    Rebalance(rebalance::RebalanceArgs),
    /// Let a hub that was restored from a backup overwrite newer member objects
    Revert(revert::RevertArgs),
    /// Validate Lua hooks, or run one on local files
    Interpret(interpret::InterpretArgs),
}

impl OperateCommand {
    pub(crate) fn run_command(self, connection_args: &ConnectionArgs) -> anyhow::Result<ExitCode> {
        match self {
            Self::Status(args) => block_on(status::run_status(args, connection_args)),
            Self::Wait(args) => block_on(wait::run_wait(args, connection_args)),
            Self::Cordon(members) => block_on(taint::run_cordon(members, connection_args)),
            Self::Uncordon(members) => block_on(taint::run_uncordon(members, connection_args)),
            Self::Taint(args) => block_on(taint::run_taint(args, connection_args)),
            Self::Drain(args) => block_on(drain::run_drain(args, connection_args)),
            Self::Rebalance(args) => block_on(rebalance::run_rebalance(args, connection_args)),
            Self::Revert(args) => block_on(revert::run_revert(args, connection_args)),
            Self::Interpret(args) => interpret::run_interpret(&args),
        }?;
        Ok(ExitCode::SUCCESS)
    }
}
