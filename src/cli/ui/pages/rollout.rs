//! The Rollout pages, and the actions of `pennant rollout`.

use std::cell::RefCell;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::versions::REVISION_MAX_AGE;
use super::{DEFAULT_PAGE_SIZE, build_search_filter, select_page};
use crate::api;
use crate::api::object::{ObjectKey, format_truncated_list};
use crate::api::rollout::{Rollout, RolloutPhase, WaveState, WaveStatus};
use crate::api::rollout_policy::WaveSpec;
use crate::cli::rollout::actions::{self, PauseState};
use crate::cli::rollout::history::read_revision_diff;
use crate::cli::rollout::status::list_rollout_notes;
use crate::cli::ui::error::{PageError, to_section};
use crate::cli::ui::reader::{PageReader, SECTION_TIMEOUT};
use crate::cli::ui::route::build_link;
use crate::preview::SecretVisibility;
use crate::preview::diff::build_diff_view;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::runtime::client::build_object_path;

const SOAK_REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_TEMPLATE_COUNT: usize = 12;
pub(super) const MAX_CHANGE_COUNT: usize = 100;

pub(super) async fn load_rollouts(reader: &PageReader) -> anyhow::Result<Value> {
    let objects = reader.list_objects(api::ROLLOUT, &reader.namespace).await?;
    let matches_search = build_search_filter(reader);
    let mut rollouts: Vec<_> = objects
        .iter()
        .filter(|object| matches_search(&object.key))
        .map(|object| (&object.key, object.as_rollout()))
        .collect();
    rollouts.retain(|(_, rollout)| {
        rollout.is_none_or(|rollout| {
            rollout.status.revision > 0 || !rollout.status.write_error.is_empty()
        })
    });
    rollouts.sort_by_key(|(_, rollout)| {
        rollout.is_some_and(|rollout| rollout.status.phase == RolloutPhase::Complete)
    });
    let (rollouts, pager) = select_page(reader, "page", &rollouts, DEFAULT_PAGE_SIZE);
    let describe_rollout = |(key, rollout): &(&ObjectKey, Option<&Rollout>)| {
        let Some(rollout) = rollout else {
            return json!({"link": build_link(key), "root": build_link(key), "phase": "Invalid"});
        };
        let status = &rollout.status;
        json!({
            "link": build_link(key),
            "root": build_link(&rollout.get_root_key()),
            "phase": status.phase,
            "revision": status.revision,
            "change": status.find_revision(status.revision).map(|revision| &revision.change),
            "waves": Vec::from_iter(status.waves.iter().map(|wave| json!({"name": wave.name, "state": wave.state}))),
        })
    };
    Ok(json!({"rollouts": Vec::from_iter(rollouts.iter().map(describe_rollout)), "pager": pager}))
}

/// The hub stores the elapsed part of a soak only at checkpoints, so the time since then is added.
fn compute_soaked_seconds(
    wave: &WaveStatus,
    observed_at: Option<Timestamp>,
    now: Timestamp,
) -> u64 {
    let counted_until = wave
        .healthy_since
        .map(|since| observed_at.map_or(since, |time| time.max(since)));
    let uncounted_seconds = counted_until.map_or(0, |time| time.duration_until(now).as_secs());
    wave.soaked_seconds
        .saturating_add(uncounted_seconds.try_into().unwrap_or_default())
}

/// `None` if the caller cannot read the policy.
async fn list_wave_specs(reader: &PageReader, rollout: &Rollout) -> Option<Vec<WaveSpec>> {
    let key = rollout.get_policy_key()?;
    let resource = if key.namespace().is_empty() {
        api::CLUSTER_ROLLOUT_POLICY
    } else {
        api::ROLLOUT_POLICY
    };
    let policy = reader
        .require_object(resource, key.namespace(), key.name())
        .await
        .ok()?;
    Some(
        CompiledRolloutPolicy::from_object(&policy.parse_object())
            .spec
            .waves,
    )
}

fn parse_revision(reader: &PageReader, name: &str) -> anyhow::Result<Option<u64>> {
    let parse = |text: &str| {
        text.parse()
            .with_context(|| format!("{name} must be a revision number, not {text:?}"))
    };
    reader.get_param(name).map(parse).transpose()
}

pub(super) async fn load_rollout(reader: &PageReader, key: &ObjectKey) -> anyhow::Result<Value> {
    let object = reader
        .require_object(api::ROLLOUT, key.namespace(), key.name())
        .await?;
    let rollout = &Rollout::from_object(&object.parse_object())?;
    let status = &rollout.status;
    let wave_specs = list_wave_specs(reader, rollout).await.unwrap_or_default();
    let describe_wave = |wave: &WaveStatus| {
        let spec = wave_specs.iter().find(|spec| spec.name == wave.name);
        let soak_seconds = spec
            .and_then(|spec| spec.soak)
            .map(|soak| soak.as_secs().unsigned_abs());
        let soaked_seconds = (wave.state == WaveState::Soaking).then(|| {
            reader.request_refresh(SOAK_REFRESH_INTERVAL);
            compute_soaked_seconds(wave, status.observed_at, Timestamp::now())
                .min(soak_seconds.unwrap_or(u64::MAX))
        });
        let approvals = &rollout.spec.approved;
        let is_approved =
            approvals.revision == status.revision && approvals.waves.contains(&wave.name);
        json!({
            "name": wave.name,
            "state": wave.state,
            "groups": wave.clusters,
            "soakSeconds": soak_seconds,
            "soakedSeconds": soaked_seconds,
            "needsApproval": spec.is_some_and(|spec| spec.approval),
            "isApproved": is_approved,
        })
    };
    let describe_revision = |revision: &api::rollout::RolloutRevision| {
        let clusters = status
            .iter_cluster_statuses()
            .filter(|(_, cluster)| cluster.revision == revision.number);
        json!({
            "number": revision.number,
            "created": revision.created,
            "outcome": revision.outcome,
            "change": revision.change,
            "fields": revision.fields,
            "managers": revision.managers,
            "message": revision.message,
            "clusters": format_truncated_list(Vec::from_iter(clusters.map(|(name, _)| name)).iter(), 4),
        })
    };
    let to_revision = parse_revision(reader, "to")?.unwrap_or(status.revision);
    let from_revision = parse_revision(reader, "from")?
        .or_else(|| status.find_completed_revision_before(to_revision));
    let diff_key = format!(
        "diff/{}/{from_revision:?}/{to_revision}",
        rollout.metadata.uid
    );
    let (hub, stored_rollout) = (reader.get_hub().clone(), rollout.clone());
    let load_diff = move || async move {
        let diff = read_revision_diff(
            &hub,
            &stored_rollout,
            (from_revision, to_revision),
            None,
            SecretVisibility::Masked,
        )
        .await?;
        Ok(build_diff_view(&diff, MAX_CHANGE_COUNT))
    };
    let diff = reader
        .load_memoized(diff_key, REVISION_MAX_AGE, SECTION_TIMEOUT, load_diff)
        .await;
    Ok(json!({
        "link": build_link(key),
        "root": build_link(&rollout.get_root_key()),
        "policy": rollout.get_policy_key().as_ref().map(build_link),
        "templates": Vec::from_iter(rollout.iter_template_keys().take(MAX_TEMPLATE_COUNT).map(|key| build_link(&key))),
        "phase": status.phase,
        "revision": status.revision,
        "notes": list_rollout_notes(rollout),
        "isPaused": rollout.spec.paused,
        "isInProgress": status.phase.is_in_progress(),
        "hasStopped": status.phase.has_stopped(),
        "undoRevision": actions::find_undo_revision(rollout),
        "waves": Vec::from_iter(status.waves.iter().map(describe_wave)),
        "history": Vec::from_iter(status.history.iter().rev().map(describe_revision)),
        "fromRevision": from_revision,
        "toRevision": to_revision,
        "diff": to_section(diff.map(|diff| Value::clone(&diff))),
    }))
}

/// Fails unless the newest revision is the one that the user confirmed the action for.
fn check_confirmed_revision(
    rollout: &Rollout,
    confirmed_revision: Option<u64>,
) -> anyhow::Result<()> {
    let revision = rollout.status.revision;
    ensure!(
        confirmed_revision == Some(revision),
        "the newest revision is now {revision}, so nothing was changed; review it and try again"
    );
    Ok(())
}

pub(super) async fn run_rollout_action(
    reader: &PageReader,
    key: &ObjectKey,
) -> anyhow::Result<String> {
    let hub = reader.get_hub();
    let object = hub
        .get_object(build_object_path(api::ROLLOUT, key.namespace(), key.name()))
        .await?;
    let rollout = Rollout::from_object(&object.ok_or_else(|| PageError::new_not_found(key))?)?;
    let action = reader.get_param("action").unwrap_or_default();
    // A pause is safe for any revision.
    if action != "pause" {
        check_confirmed_revision(&rollout, parse_revision(reader, "revision")?)?;
    }
    let message = RefCell::new(String::new());
    let report = |rollout: &Rollout, outcome: &str| {
        message.replace(format!("{}: {outcome}", rollout.get_root_key()));
        Ok(())
    };
    match action {
        "pause" => actions::set_pause_state(hub, vec![rollout], PauseState::Paused, report).await?,
        "resume" => {
            actions::set_pause_state(hub, vec![rollout], PauseState::Resumed, report).await?
        }
        "approve" => {
            actions::approve_waves(hub, vec![rollout], reader.get_param("wave"), report).await?
        }
        "retry" => actions::retry_rollouts(hub, vec![rollout], report).await?,
        "undo" => {
            actions::undo_rollout(hub, rollout, parse_revision(reader, "to")?, report).await?
        }
        _ => bail!("action must be approve, pause, resume, retry or undo, not {action:?}"),
    }
    Ok(message.take())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn action_for_an_earlier_revision_is_rejected() {
        let mut rollout = Rollout::default();
        rollout.status.revision = 3;
        let results = [None, Some(2), Some(3)]
            .map(|revision| check_confirmed_revision(&rollout, revision).is_ok());
        assert_eq!(results, [false, false, true]);
    }

    #[test]
    fn soak_continues_from_the_last_checkpoint() {
        let to_time = |second| Timestamp::from_second(second).unwrap();
        let wave = WaveStatus {
            healthy_since: Some(to_time(100)),
            soaked_seconds: 20,
            ..WaveStatus::default()
        };
        assert_eq!(
            compute_soaked_seconds(&wave, Some(to_time(150)), to_time(155)),
            25
        );
        assert_eq!(
            compute_soaked_seconds(&wave, Some(to_time(150)), to_time(140)),
            20
        );
    }
}
