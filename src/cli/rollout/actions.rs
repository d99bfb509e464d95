//! `pause`, `resume`, `approve`, `retry` and `undo`. Each patches the Rollout's spec, and passes
//! the outcome to its `report` parameter.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::api::ROLLOUT;
use crate::api::object::{escape_control_chars, format_truncated_list};
use crate::api::rollout::{
    Rollout, RolloutAction, RolloutPhase, RolloutRequest, WaveApprovals, WaveState, WaveStatus,
};
use crate::cli::{MAX_CONCURRENT_REQUESTS, write_stdout};
use crate::runtime::client::{ApiRequest, Client, build_path_from_metadata};
use crate::runtime::poll::poll_until_none;

const REQUEST_PROCESSING_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PauseState {
    Paused,
    Resumed,
}

pub(crate) async fn set_pause_state(
    hub: &Client,
    rollouts: Vec<Rollout>,
    state: PauseState,
    report: impl Fn(&Rollout, &str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let is_paused = state == PauseState::Paused;
    let patch_rollout = async |rollout| {
        patch_rollout_spec(hub, rollout, json!({"paused": is_paused}))
            .await
            .map(|()| rollout)
    };
    let mut changed = stream::iter(&rollouts)
        .map(patch_rollout)
        .buffered(MAX_CONCURRENT_REQUESTS);
    while let Some(rollout) = changed.try_next().await? {
        report(rollout, if is_paused { "paused" } else { "resumed" })?;
    }
    Ok(())
}

pub(crate) async fn approve_waves(
    hub: &Client,
    rollouts: Vec<Rollout>,
    wave_name: Option<&str>,
    report: impl Fn(&Rollout, &str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let is_selected = |wave: &&WaveStatus| {
        wave_name.map_or(wave.state == WaveState::AwaitingApproval, |name| {
            wave.name == name
        })
    };
    let in_progress = rollouts
        .iter()
        .filter(|rollout| rollout.status.phase.is_in_progress());
    let selected_waves: Vec<_> = in_progress
        .filter_map(|candidate| Some((candidate, candidate.status.waves.iter().find(is_selected)?)))
        .collect();
    if selected_waves.is_empty() {
        let message = wave_name.map_or("no wave awaits approval".into(), |name| {
            format!("no rollout in progress has a wave {name}")
        });
        bail!("{message}: {}", format_phases(&rollouts));
    }
    for (rollout, wave) in selected_waves {
        let approvals = &rollout.spec.approved;
        let revision = rollout.status.revision;
        let other_waves = approvals
            .waves
            .iter()
            .filter(|name| approvals.revision == revision && **name != wave.name);
        let waves = other_waves.chain([&wave.name]).cloned().collect();
        patch_rollout_spec(
            hub,
            rollout,
            json!({"approved": WaveApprovals { revision, waves }}),
        )
        .await?;
        report(
            rollout,
            &format!("wave {} of revision {revision} approved", wave.name),
        )?;
    }
    Ok(())
}

pub(crate) async fn retry_rollouts(
    hub: &Client,
    rollouts: Vec<Rollout>,
    report: impl Fn(&Rollout, &str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let has_stopped = |rollout: &&Rollout| rollout.status.phase.has_stopped();
    ensure!(
        rollouts.iter().any(|candidate| has_stopped(&candidate)),
        "no revision is rolled back or halted: {}",
        format_phases(&rollouts)
    );
    for rollout in rollouts.iter().filter(has_stopped) {
        submit_request(hub, rollout, RolloutAction::Retry, rollout.status.revision).await?;
        let outcome = if rollout.status.policy_removed {
            "is released to every cluster"
        } else {
            "is restarted"
        };
        report(
            rollout,
            &format!("revision {} {outcome}", rollout.status.revision),
        )?;
    }
    Ok(())
}

/// The revision that `undo` restores by default.
pub(crate) fn find_undo_revision(rollout: &Rollout) -> Option<u64> {
    let status = &rollout.status;
    let all_stable = status
        .iter_cluster_statuses()
        .all(|(_, cluster_status)| cluster_status.revision == status.stable);
    match status.phase {
        RolloutPhase::Complete | RolloutPhase::RolledBack if all_stable => {
            status.find_completed_revision_before(status.stable)
        }
        _ => Some(status.stable).filter(|stable| *stable > 0),
    }
}

pub(crate) async fn undo_rollout(
    hub: &Client,
    rollout: Rollout,
    to_revision: Option<u64>,
    report: impl Fn(&Rollout, &str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let default_revision = find_undo_revision(&rollout);
    let revision = to_revision.or(default_revision).with_context(|| {
        format!(
            "{} has no earlier completed revision",
            rollout.get_root_key()
        )
    })?;
    submit_request(hub, &rollout, RolloutAction::Undo, revision).await?;
    report(
        &rollout,
        &format!(
            "rolling back to revision {revision}, until the next template update or `pennant \
             rollout retry`"
        ),
    )
}

/// Writes `spec.request`, and waits until the hub controller has processed it.
async fn submit_request(
    hub: &Client,
    rollout: &Rollout,
    action: RolloutAction,
    revision: u64,
) -> anyhow::Result<()> {
    let id = rollout
        .status
        .last_request
        .max(rollout.spec.request.map_or(0, |request| request.id))
        + 1;
    patch_rollout_spec(
        hub,
        rollout,
        json!({"request": RolloutRequest { id, action, revision }}),
    )
    .await?;
    let path = build_path_from_metadata(ROLLOUT, &rollout.metadata);
    let pending = poll_until_none(REQUEST_PROCESSING_TIMEOUT, async || {
        let status = match hub.request_json::<Rollout>(ApiRequest::get(&path)).await {
            // The hub deletes a Rollout without a policy after it releases the revision.
            Err(error) if error.is_not_found() && action == RolloutAction::Retry => {
                return Ok(None);
            }
            result => {
                result
                    .with_context(|| format!("cannot read Rollout {}", rollout.metadata.name))?
                    .status
            }
        };
        ensure!(
            status.last_request != id || status.request_error.is_empty(),
            "{}: the request was rejected: {}",
            rollout.get_root_key(),
            status.request_error
        );
        anyhow::Ok((status.last_request < id).then_some(()))
    });
    ensure!(
        pending.await?.is_none(),
        "timed out after {REQUEST_PROCESSING_TIMEOUT:?} waiting for the controller to process \
         Rollout {}; the request is stored",
        rollout.metadata.name
    );
    Ok(())
}

async fn patch_rollout_spec(hub: &Client, rollout: &Rollout, spec: Value) -> anyhow::Result<()> {
    let result = hub
        .send_request(ApiRequest::merge_patch(
            build_path_from_metadata(ROLLOUT, &rollout.metadata),
            &json!({"spec": spec}),
        ))
        .await;
    result
        .map(drop)
        .with_context(|| format!("cannot patch the rollout of {}", rollout.get_root_key()))
}

pub(super) fn print_outcome(rollout: &Rollout, outcome: &str) -> anyhow::Result<()> {
    write_stdout(escape_control_chars(&format!("{}: {outcome}", rollout.get_root_key())) + "\n")
}

fn format_phases(rollouts: &[Rollout]) -> String {
    let format_phase =
        |rollout: &Rollout| format!("{} is {}", rollout.get_root_key(), rollout.status.phase);
    format_truncated_list(rollouts.iter().map(format_phase), 5)
}
