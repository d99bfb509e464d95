//! Groups the clusters of each wave by status, so that a large fleet costs a Rollout little more
//! than the clusters' names.

use std::collections::{BTreeMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use super::ExpandedWave;
use crate::api::rollout::{ClusterRolloutGroup, ClusterRolloutStatus, WaveStatus};

/// With more groups than this, deadlines are rounded and messages are limited.
const MAX_EXACT_GROUP_COUNT: usize = 100;
const MAX_DISTINCT_MESSAGE_COUNT: usize = 50;
/// Deadlines are rounded up to a multiple of the progress deadline divided by this.
const DEADLINE_STEP_COUNT: i64 = 50;

pub(super) fn build_wave_statuses(
    mut waves: Vec<ExpandedWave<'_>>,
    progress_deadline: SignedDuration,
    now: Timestamp,
) -> Vec<WaveStatus> {
    let statuses: Vec<WaveStatus> = waves.iter().map(build_wave_status).collect();
    if statuses
        .iter()
        .map(|wave| wave.clusters.len())
        .sum::<usize>()
        <= MAX_EXACT_GROUP_COUNT
    {
        return statuses;
    }
    let step_seconds = (progress_deadline.as_secs() / DEADLINE_STEP_COUNT).max(1);
    let mut messages = HashSet::new();
    for (_, status) in waves.iter_mut().flat_map(|wave| &mut wave.clusters) {
        // An absent deadline counts as expired.
        let pending_deadline = status.deadline.filter(|deadline| *deadline > now);
        status.deadline =
            pending_deadline.map(|deadline| round_up_timestamp(deadline, step_seconds));
        if messages.len() < MAX_DISTINCT_MESSAGE_COUNT {
            messages.insert(status.message.clone());
        } else if !messages.contains(&status.message) {
            status.message.clear();
        }
    }
    waves.iter().map(build_wave_status).collect()
}

fn round_up_timestamp(time: Timestamp, step_seconds: i64) -> Timestamp {
    let seconds = time.as_second() + i64::from(time.subsec_nanosecond() > 0);
    Timestamp::from_second(seconds + (-seconds).rem_euclid(step_seconds)).unwrap_or(Timestamp::MAX)
}

fn build_wave_status(wave: &ExpandedWave<'_>) -> WaveStatus {
    let mut groups: BTreeMap<&ClusterRolloutStatus, Vec<String>> = BTreeMap::new();
    for (name, status) in &wave.clusters {
        groups.entry(status).or_default().push((*name).to_owned());
    }
    let build_group = |(status, names): (&ClusterRolloutStatus, _)| ClusterRolloutGroup {
        names,
        status: status.clone(),
    };
    WaveStatus {
        name: wave.wave.name.clone(),
        state: wave.state,
        healthy_since: wave.healthy_since,
        soaked_seconds: wave.soaked_seconds,
        clusters: groups.into_iter().map(build_group).collect(),
    }
}
