//! `pennant rollout`.

pub(crate) mod actions;
pub(crate) mod history;
mod removals;
mod select;
pub(crate) mod status;

use std::process::ExitCode;

use self::actions::{PauseState, print_outcome};
use self::select::{RolloutFilterArgs, RolloutNameArgs};
use super::connection::ConnectionArgs;

#[derive(clap::Subcommand)]
pub(crate) enum RolloutCommand {
    /// Show the progress of each wave, and the removals that await approval
    Status(status::RolloutStatusArgs),
    /// List a workload's stored revisions
    History(RolloutNameArgs),
    /// Show the differences between two stored revisions
    Diff(history::RolloutDiffArgs),
    /// Pause a rollout, keeping every cluster on its current revision
    Pause(RolloutNameArgs),
    /// Resume a paused rollout
    Resume(RolloutNameArgs),
    /// Approve a wave, or the removals that await approval
    #[command(group = clap::ArgGroup::new("subject").args(["name", "removals"]).required(true))]
    Approve {
        #[command(flatten)]
        filter: RolloutFilterArgs,
        /// Approve this wave of the newest revision, even before earlier waves complete
        #[arg(long, value_name = "NAME", conflicts_with = "removals")]
        wave: Option<String>,
        /// Approve the removals that exceed --removal-limit, in all namespaces unless --namespace
        /// is set
        #[arg(long)]
        removals: bool,
    },
    /// Restart the waves of a revision that was rolled back or halted
    Retry(RolloutNameArgs),
    /// Roll every cluster back to an earlier revision immediately
    Undo {
        #[command(flatten)]
        rollout: RolloutNameArgs,
        /// The target revision [default: the last completed one before the active revision]
        #[arg(long, value_name = "N")]
        to_revision: Option<u64>,
    },
}

impl RolloutCommand {
    pub(crate) async fn run_command(
        self,
        connection_args: &ConnectionArgs,
    ) -> anyhow::Result<ExitCode> {
        let hub = &connection_args.build_client().await?;
        match self {
            Self::Status(args) => {
                return status::run_rollout_status(hub, &args, connection_args).await;
            }
            Self::History(name_args) => {
                history::print_history(&name_args.to_filter().require_single_rollout(hub).await?)?
            }
            Self::Diff(args) => history::print_revision_diff(hub, &args).await?,
            Self::Pause(name_args) => {
                actions::set_pause_state(
                    hub,
                    name_args.to_filter().require_rollouts(hub).await?,
                    PauseState::Paused,
                    print_outcome,
                )
                .await?
            }
            Self::Resume(name_args) => {
                actions::set_pause_state(
                    hub,
                    name_args.to_filter().require_rollouts(hub).await?,
                    PauseState::Resumed,
                    print_outcome,
                )
                .await?
            }
            Self::Approve { removals: true, .. } => {
                removals::approve_removals(hub, connection_args).await?
            }
            Self::Approve { filter, wave, .. } => {
                actions::approve_waves(
                    hub,
                    filter.require_rollouts(hub).await?,
                    wave.as_deref(),
                    print_outcome,
                )
                .await?
            }
            Self::Retry(name_args) => {
                actions::retry_rollouts(
                    hub,
                    name_args.to_filter().require_rollouts(hub).await?,
                    print_outcome,
                )
                .await?
            }
            Self::Undo {
                rollout,
                to_revision,
            } => {
                actions::undo_rollout(
                    hub,
                    rollout.to_filter().require_single_rollout(hub).await?,
                    to_revision,
                    print_outcome,
                )
                .await?
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}
