//! Records role probe results, selects the leader and builds the role label patches.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use serde_json::{Map, Value, json};

use super::commands::{InstanceReport, RoleObservation};
use super::group::{
    DatabaseInstance, ObservedReplicaGroup, RoleProbeError, find_declared_role, parse_ordinal,
};
use super::labels;
use super::objects::ObservedObject;
use super::result::Mutation;
use crate::api;
use crate::database::render::labels::{ACCESS_MODE, ROLE};
use crate::database::render::{ReplicaRole, WorkloadType};

const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(250);

/// A group's probe results since the hub started. All times are logical: see [`Self::advance_clock`].
#[derive(Debug, Default)]
pub(crate) struct ProbeResults {
    clock: u64,
    /// A restart changes the key, so a result never applies to a later server process.
    by_run_id: HashMap<String, PodProbeResult>,
}

#[derive(Debug, Default)]
struct PodProbeResult {
    /// The start time of the last probe.
    started_at: u64,
    error: Option<RoleProbeError>,
    reported_role: Option<ReportedRole>,
    report: InstanceReport,
    lag: Option<u64>,
    /// The leader's last known position when this pod's last probe completed.
    leader_position: Option<u64>,
}

#[derive(Debug)]
struct ReportedRole {
    role: Option<ReplicaRole>,
    term: Option<u64>,
    /// The start time of the last probe that reported this role.
    probed_at: u64,
    first_reported_at: u64,
    /// Whether the same server process reported a different role earlier.
    is_role_change: bool,
}

impl ReportedRole {
    fn is_leader(&self) -> bool {
        self.role.as_ref().is_some_and(|role| role.is_leader)
    }
}

impl ProbeResults {
    /// Increments the logical clock and returns its value.
    pub(crate) fn advance_clock(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Whether every running pod has the result of a probe that started after `time`.
    pub(crate) fn has_probed_all_pods_since(
        &self,
        group: &ObservedReplicaGroup,
        time: u64,
    ) -> bool {
        let is_probed = |instance: &DatabaseInstance| {
            self.by_run_id
                .get(&instance.run_id)
                .is_some_and(|pod_result| pod_result.started_at > time)
        };
        !group.has_role_probe()
            || group
                .instances
                .iter()
                .all(|instance| instance.started_at.is_none() || is_probed(instance))
    }

    /// Records the `result` of a probe that started at `started_at`. Returns whether a role or the
    /// probe's success changed.
    pub(crate) fn record_result(
        &mut self,
        group: &ObservedReplicaGroup,
        run_id: &str,
        started_at: u64,
        result: Result<Vec<RoleObservation>, RoleProbeError>,
    ) -> bool {
        self.by_run_id.retain(|known, _| {
            group
                .instances
                .iter()
                .any(|instance| instance.run_id == *known)
        });
        let Some(probed) = group
            .instances
            .iter()
            .find(|instance| instance.run_id == run_id)
        else {
            return false;
        };
        let pod_result = self.by_run_id.entry(run_id.to_owned()).or_default();
        if started_at < pod_result.started_at {
            return false;
        }
        let error = result.as_ref().err().cloned();
        let mut has_changed =
            pod_result.error.is_some() != error.is_some() || pod_result.started_at == 0;
        pod_result.started_at = started_at;
        pod_result.error = error;
        let observations = result.unwrap_or_default();
        if let [observation] = observations.as_slice()
            && observation.pod.is_none()
        {
            has_changed |= self.record_report(group, run_id, &observation.report);
        }
        for observation in observations {
            let subject = observation.pod.as_ref().map_or(Some(probed), |name| {
                group
                    .instances
                    .iter()
                    .find(|instance| instance.name() == name)
            });
            let Some(subject) = subject else { continue };
            let role = find_declared_role(&group.spec, &observation.role).cloned();
            let now = self.advance_clock();
            let known_term = self.get_term(subject);
            let reported_role = &mut self
                .by_run_id
                .entry(subject.run_id.clone())
                .or_default()
                .reported_role;
            // A peer's view can be stale. Within one term, only the pod itself can change its role.
            let is_peer_reported = subject.ordinal != probed.ordinal && reported_role.is_some();
            if observation.pod.is_some()
                && (observation.term < known_term
                    || (observation.term == known_term && is_peer_reported))
            {
                continue;
            }
            match reported_role {
                Some(unchanged_role) if unchanged_role.role == role => {
                    unchanged_role.term = observation.term;
                    unchanged_role.probed_at = started_at;
                }
                _ => {
                    *reported_role = Some(ReportedRole {
                        role,
                        term: observation.term,
                        probed_at: started_at,
                        first_reported_at: now,
                        is_role_change: reported_role.is_some(),
                    });
                    has_changed = true;
                }
            }
        }
        has_changed
    }

    /// Returns whether the pod's replication or backups started or stopped failing.
    ///
    /// Pods are probed at different times. A follower's position is therefore compared with an
    /// earlier one of the leader, so that the lag is never overstated.
    fn record_report(
        &mut self,
        group: &ObservedReplicaGroup,
        run_id: &str,
        report: &InstanceReport,
    ) -> bool {
        let leader = group.instances.iter().find(|instance| instance.is_leader());
        let leader_position = leader
            .filter(|leader| leader.run_id != run_id)
            .and_then(|leader| self.by_run_id.get(&leader.run_id)?.report.position);
        let pod_result = self.by_run_id.entry(run_id.to_owned()).or_default();
        let expected_position = std::mem::replace(&mut pod_result.leader_position, leader_position);
        pod_result.lag = expected_position
            .zip(report.position)
            .map(|(expected, actual)| expected.saturating_sub(actual));
        let previous = std::mem::replace(&mut pod_result.report, report.clone());
        previous.is_disconnected != report.is_disconnected
            || previous.get_backup_error() != report.get_backup_error()
    }

    fn get_reported_role(&self, instance: &DatabaseInstance) -> Option<&ReportedRole> {
        self.by_run_id.get(&instance.run_id)?.reported_role.as_ref()
    }

    fn get_probe_error(&self, instance: &DatabaseInstance) -> Option<&RoleProbeError> {
        self.by_run_id.get(&instance.run_id)?.error.as_ref()
    }

    fn get_term(&self, instance: &DatabaseInstance) -> Option<u64> {
        self.get_reported_role(instance).map_or_else(
            || instance.pod.get_annotation(labels::TERM)?.parse().ok(),
            |reported_role| reported_role.term,
        )
    }

    /// Returns the reported role if `instance` is running and its last probe succeeded.
    fn get_current_role(&self, instance: &DatabaseInstance) -> Option<&ReportedRole> {
        self.get_reported_role(instance)
            .filter(|_| instance.started_at.is_some() && self.get_probe_error(instance).is_none())
    }

    /// Returns the ordinal of the leader. The current leader is replaced only if it reports another
    /// role or another pod reports the leader role.
    fn select_leader(&self, group: &ObservedReplicaGroup) -> Option<i32> {
        let latest_term = group
            .instances
            .iter()
            .filter_map(|instance| self.get_term(instance))
            .max();
        let get_leader_report = |instance: &DatabaseInstance| {
            self.get_current_role(instance).filter(|reported_role| {
                reported_role.is_leader()
                    && (reported_role.term.is_none() || reported_role.term >= latest_term)
            })
        };
        let challenged_at = group
            .instances
            .iter()
            .filter(|instance| !instance.is_leader())
            .filter_map(|instance| Some(get_leader_report(instance)?.first_reported_at))
            .max();
        let is_incumbent = |instance: &DatabaseInstance| {
            instance.is_leader()
                && self
                    .get_reported_role(instance)
                    .is_none_or(ReportedRole::is_leader)
        };
        let candidates = group
            .instances
            .iter()
            .filter(|instance| is_incumbent(instance) || get_leader_report(instance).is_some());
        let leader = candidates.max_by_key(|instance| {
            let reported_role = self.get_reported_role(instance);
            // One failed probe does not demote a pod that has responded since the challenge.
            let is_responsive = instance.started_at.is_some()
                && (self.get_probe_error(instance).is_none()
                    || reported_role.map(|last| last.probed_at) > challenged_at);
            // Prefer the latest promotion, which the engine decided, to a pod that started as leader.
            let promoted_at = reported_role
                .filter(|reported_role| reported_role.is_role_change)
                .map(|reported_role| reported_role.first_reported_at);
            let is_last_leader = group.state.leader.as_deref() == Some(instance.name());
            (
                is_responsive,
                self.get_term(instance),
                promoted_at,
                instance.is_leader(),
                is_last_leader,
                Reverse(instance.ordinal),
            )
        });
        leader.map(|instance| instance.ordinal)
    }
}

/// Sets each instance's role and returns the pod patches, demotions first. The caller must send them
/// in order and stop at the first failure, so that two pods never have the leader label.
pub(crate) fn assign_roles(
    group: &mut ObservedReplicaGroup,
    probe_results: &ProbeResults,
) -> Vec<Mutation> {
    let was_leader: Vec<bool> = group
        .instances
        .iter()
        .map(DatabaseInstance::is_leader)
        .collect();
    if group.has_role_probe() {
        let leader = probe_results.select_leader(group);
        let is_labelled_by_engine = group.spec.is_labelled_by_engine();
        for instance in &mut group.instances {
            if is_labelled_by_engine {
                verify_role_label(instance, probe_results, leader);
                continue;
            }
            let role_before_election = probe_results
                .get_reported_role(instance)
                .map_or(&instance.role, |reported_role| &reported_role.role)
                .clone();
            instance.role = role_before_election
                .filter(|role| !role.is_leader || leader == Some(instance.ordinal));
            let current_role = probe_results.get_current_role(instance);
            instance.is_role_confirmed = current_role.is_some() && instance.role.is_some();
            instance.probe_error = match current_role {
                None => probe_results.get_probe_error(instance).cloned(),
                Some(_) if instance.is_role_confirmed => None,
                Some(reported_role) if reported_role.is_leader() => {
                    Some(RoleProbeError::SplitBrain)
                }
                Some(_) => Some(RoleProbeError::NoRole),
            };
        }
    }
    let has_leader = group.instances.iter().any(DatabaseInstance::is_leader);
    for instance in &mut group.instances {
        // A lag takes two probes. Until then a restarted controller retains the stored one.
        let stored_lag = instance.lag.take().filter(|_| has_leader);
        if instance.is_role_confirmed
            && let Some(pod_result) = probe_results.by_run_id.get(&instance.run_id)
        {
            instance.report = pod_result.report.clone();
            instance.lag = (pod_result.lag.or(stored_lag)).filter(|_| !instance.is_leader());
        }
    }
    if let Some(leader) = group.instances.iter().find(|instance| instance.is_leader()) {
        group.state.leader = Some(leader.name().to_owned());
    }
    let mut instances: Vec<_> = group.instances.iter().zip(was_leader).collect();
    instances.sort_by_key(
        |(instance, was_leader)| match (*was_leader, instance.is_leader()) {
            (true, false) => 0,
            (_, true) => 1,
            (false, false) => 2,
        },
    );
    instances
        .into_iter()
        .filter_map(|(instance, was_leader)| {
            build_role_patch(
                group,
                instance,
                probe_results,
                if instance.is_leader() && !was_leader {
                    RolePatchKind::Promotion
                } else {
                    RolePatchKind::Other
                },
            )
        })
        .collect()
}

/// Confirms the role in the label that the engine wrote, if the last probe reported the same role.
fn verify_role_label(
    instance: &mut DatabaseInstance,
    probe_results: &ProbeResults,
    leader: Option<i32>,
) {
    let is_elected = leader == Some(instance.ordinal);
    // The pod of an unreachable former leader can still have the label.
    instance.role.take_if(|role| role.is_leader && !is_elected);
    let current_role = probe_results.get_current_role(instance);
    instance.is_role_confirmed = instance.role.is_some()
        && current_role.is_some_and(|reported_role| reported_role.role == instance.role);
    instance.probe_error = match current_role {
        None => probe_results.get_probe_error(instance).cloned(),
        Some(_) if instance.is_role_confirmed => None,
        Some(reported_role) if reported_role.is_leader() && !is_elected => {
            Some(RoleProbeError::SplitBrain)
        }
        Some(_) => Some(RoleProbeError::NoRole),
    };
}

#[derive(PartialEq)]
enum RolePatchKind {
    /// The patch adds the leader label.
    Promotion,
    Other,
}
fn build_role_patch(
    group: &ObservedReplicaGroup,
    instance: &DatabaseInstance,
    probe_results: &ProbeResults,
    kind: RolePatchKind,
) -> Option<Mutation> {
    let mut labels = json!({});
    if group.has_role_probe() && !group.spec.is_labelled_by_engine() {
        let role = instance.role.as_ref();
        labels = json!({
            ROLE: role.map(|role| &role.name),
            ACCESS_MODE: role.map(|role| role.access_mode),
        });
    }
    let annotations = [
        (labels::REPLICAS, Some(group.spec.replicas.to_string())),
        (labels::PRIMARY, select_primary(group)),
        (
            labels::TERM,
            probe_results
                .get_term(instance)
                .map(|term| term.to_string()),
        ),
        (labels::CONFIG_DESIRED, group.compute_config_hash()),
    ];
    let annotations: Value = annotations
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
        .collect();
    let select_changes = |live: &BTreeMap<String, String>, desired: Value| -> Map<String, Value> {
        let Value::Object(mut desired) = desired else {
            return Map::new();
        };
        desired.retain(|key, value| live.get(key).map(String::as_str) != value.as_str());
        desired
    };
    let metadata = &instance.pod.metadata;
    let labels = select_changes(&metadata.labels, labels);
    let annotations = select_changes(&metadata.annotations, annotations);
    if labels.is_empty() && annotations.is_empty() {
        return None;
    }
    let mut patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
    if kind == RolePatchKind::Promotion {
        // A request that timed out can still be applied after another pod has become the leader.
        patch["metadata"]["resourceVersion"] = metadata.resource_version.as_str().into();
    }
    Some(Mutation::patch_object(api::POD, &instance.pod, patch))
}

/// Returns the primary's name for start scripts. A restarted group resumes with its last primary.
fn select_primary(group: &ObservedReplicaGroup) -> Option<String> {
    if group.spec.workload_type != WorkloadType::Replication {
        return None;
    }
    if let Some(leader) = group.instances.iter().find(|instance| instance.is_leader()) {
        return Some(leader.name().to_owned());
    }
    let last_ordinal = group
        .state
        .leader
        .as_ref()
        .and_then(|name| parse_ordinal(group.name(), name));
    let ordinal = last_ordinal
        .filter(|last_ordinal| *last_ordinal < group.get_replicas())
        .unwrap_or(0);
    group
        .instances
        .iter()
        .all(|instance| instance.role.is_none())
        .then(|| group.format_pod_name(ordinal))
}

/// Returns the probe interval for an unstable role, which grows with `time_since_change`.
pub(crate) fn compute_probe_interval(time_since_change: Duration, period: Duration) -> Duration {
    (time_since_change / 60).max(MIN_PROBE_INTERVAL).min(period)
}
