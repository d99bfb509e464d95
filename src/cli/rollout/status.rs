//! `pennant rollout status`.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use console::Term;

use super::removals;
use super::select::RolloutFilterArgs;
use crate::api::object::{escape_control_chars, format_truncated_list};
use crate::api::rollout::{ClusterRolloutState, Rollout, RolloutPhase, WaveState, WaveStatus};
use crate::cli::connection::ConnectionArgs;
use crate::cli::{format_table, write_stdout};
use crate::runtime::client::Client;
use crate::runtime::stderr::print_stderr;

const POLL_INTERVAL: Duration = Duration::from_millis(300);
/// How long `--watch` waits for a just-applied edit to start a revision.
const ROLLOUT_START_TIMEOUT: Duration = Duration::from_millis(1500);
/// How long `--watch` waits for the Rollout of a new workload to be created.
const ROLLOUT_CREATION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct RolloutStatusArgs {
    #[command(flatten)]
    filter: RolloutFilterArgs,
    /// Update the output until the rollouts end, and fail unless they complete
    #[arg(short, long)]
    watch: bool,
    /// The timeout for --watch [default: none]
    #[arg(long, value_name = "DURATION", value_parser = crate::runtime::duration::parse_duration, requires = "watch")]
    timeout: Option<Duration>,
}

pub(crate) async fn run_rollout_status(
    hub: &Client,
    args: &RolloutStatusArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<ExitCode> {
    let RolloutStatusArgs {
        filter,
        watch,
        timeout,
    } = args;
    let pending_removals = if filter.name.is_none() {
        removals::format_pending_removals(hub, connection_args).await?
    } else {
        String::new()
    };
    let started_at = Instant::now();
    let terminal = Term::stdout();
    let mut last_output = String::new();
    let mut was_in_progress = false;
    loop {
        let selection = filter.find_rollouts(hub).await?;
        let rollouts = &selection.rollouts;
        let text = rollouts
            .iter()
            .map(format_rollout)
            .chain((!pending_removals.is_empty()).then(|| pending_removals.clone()));
        let text = text.collect::<Vec<_>>().join("\n");
        if text != last_output {
            if terminal.is_term() {
                let width = usize::from(terminal.size().1).max(1);
                let rows = last_output
                    .lines()
                    .map(|line| console::measure_text_width(line).div_ceil(width).max(1));
                terminal.clear_last_lines(rows.sum())?;
            } else if !last_output.is_empty() {
                write_stdout("\n")?;
            }
            write_stdout(&text)?;
            last_output = text;
        }

        selection.ensure_decoded()?;
        let is_in_progress = rollouts.iter().any(is_rollout_in_progress);
        was_in_progress |= is_in_progress;
        let start_timeout = if rollouts.is_empty() && filter.name.is_some() {
            ROLLOUT_CREATION_TIMEOUT
        } else {
            ROLLOUT_START_TIMEOUT
        };
        let is_timed_out = timeout.is_some_and(|limit| started_at.elapsed() >= limit);
        if !watch
            || (!is_in_progress
                && (was_in_progress || is_timed_out || started_at.elapsed() >= start_timeout))
        {
            ensure!(
                !rollouts.is_empty() || filter.name.is_none(),
                filter.format_not_found(hub)
            );
            if last_output.is_empty() {
                print_stderr!("{}", filter.format_not_found(hub));
            }
            let incomplete = rollouts.iter().find(|rollout| {
                *watch
                    && (rollout.status.phase != RolloutPhase::Complete
                        || has_suspended_cluster(rollout))
            });
            return match incomplete {
                Some(rollout) => bail!(
                    "revision {} of {} did not complete",
                    rollout.status.revision,
                    rollout.get_root_key()
                ),
                None => Ok(ExitCode::SUCCESS),
            };
        }
        ensure!(
            !is_timed_out,
            "timed out after {:?} waiting for the rollout to end",
            timeout.unwrap_or_default()
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn is_rollout_in_progress(
    Rollout {
        metadata, status, ..
    }: &Rollout,
) -> bool {
    status.phase.is_in_progress()
        || status.superseded
        || !status.write_error.is_empty()
        || status.observed_generation < metadata.generation
}

fn has_suspended_cluster(rollout: &Rollout) -> bool {
    let mut statuses = rollout.status.iter_cluster_statuses();
    statuses.any(|(_, status)| status.state == ClusterRolloutState::Suspended)
}

/// What `rollout` waits for, or why it stopped.
pub(crate) fn list_rollout_notes(rollout: &Rollout) -> Vec<String> {
    let status = &rollout.status;
    let write_error = format!(
        "the hub cannot store this Rollout, so no cluster advances: {}",
        status.write_error
    );
    let notes = [
        Some(status.message.as_str())
            .filter(|message| !message.is_empty() && status.phase != RolloutPhase::Paused),
        (rollout.spec.paused && status.phase != RolloutPhase::Paused)
            .then_some("spec.paused is true, so the next revision is not rolled out"),
        status.policy_removed.then_some(
            "the rollout policy was removed; `pennant rollout retry` or the next template update \
             releases the revision",
        ),
        status.superseded.then_some("a newer revision is pending"),
        (!status.phase.is_in_progress() && has_suspended_cluster(rollout))
            .then_some("some clusters are suspended, and do not run this revision"),
        (!status.write_error.is_empty()).then_some(write_error.as_str()),
    ];
    notes.into_iter().flatten().map(str::to_owned).collect()
}

fn format_rollout(rollout: &Rollout) -> String {
    let status = &rollout.status;
    let mut heading = format!(
        "{}: revision {} {}",
        rollout.get_root_key(),
        status.revision,
        status.phase
    );
    for note in list_rollout_notes(rollout) {
        heading += &format!(": {note}");
    }
    let awaits_approval = |wave: &WaveStatus| wave.state == WaveState::AwaitingApproval;
    if status.waves.iter().any(awaits_approval) {
        let (name, namespace) = (&rollout.metadata.name, &rollout.metadata.namespace);
        heading += &format!("; run `pennant rollout approve {name} -n {namespace}`");
    }
    let header = ["WAVE", "STATE", "CLUSTERS", "REVISION", "STATUS", "MESSAGE"];
    format!(
        "{}\n{}",
        escape_control_chars(&heading),
        format_table(&header, status.waves.iter().flat_map(build_wave_rows))
    )
}

fn build_wave_rows(wave: &WaveStatus) -> Vec<Vec<String>> {
    // Clusters that differ only in their deadlines share a row.
    let mut groups: BTreeMap<(ClusterRolloutState, u64, &str), Vec<&String>> = BTreeMap::new();
    for group in &wave.clusters {
        let cluster_status = &group.status;
        groups
            .entry((
                cluster_status.state,
                cluster_status.revision,
                &cluster_status.message,
            ))
            .or_default()
            .extend(&group.names);
    }
    let mut wave_cells = vec![wave.name.clone(), wave.state.to_string()];
    if groups.is_empty() {
        return vec![[wave_cells, vec!["<none>".into()]].concat()];
    }
    let build_row = |((state, revision, message), mut names): (
        (ClusterRolloutState, u64, &str),
        Vec<&String>,
    )| {
        names.sort();
        let revision = if revision == 0 {
            "<none>".into()
        } else {
            revision.to_string()
        };
        let cells = vec![
            format_truncated_list(names.iter(), 6),
            revision,
            state.to_string(),
            message.to_owned(),
        ];
        [
            std::mem::replace(&mut wave_cells, vec![String::new(); 2]),
            cells,
        ]
        .concat()
    };
    groups.into_iter().map(build_row).collect()
}
