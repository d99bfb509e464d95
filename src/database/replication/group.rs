//! The observed state of one replica group.

use jiff::Timestamp;
use serde_json::Value;

use super::commands::InstanceReport;
use super::labels;
use super::objects::{
    ObservedJob, ObservedObject, ObservedPod, ObservedPodTemplate, ObservedPvc,
    ObservedStatefulSet, decode_observed_object, decode_observed_objects,
};
use super::state::{OperationRequest, ReplicaGroupState, StopReason, StoredAnnotations};
use crate::api::DecodeError;
use crate::api::object::compute_digest;
use crate::database::render::cross_cluster::PEER_ROLE_LABEL;
use crate::database::render::labels::{DEFINITION, ROLE};
use crate::database::render::{AccessMode, ReplicaGroupSpec, ReplicaRole};

/// A StatefulSet with its pods, Jobs and PVCs.
#[derive(Clone, Debug)]
pub(crate) struct ObservedReplicaGroup {
    pub(super) stateful_set: ObservedStatefulSet,
    /// The same object. Jobs and PVCs copy its templates, including fields that Pennant does not know.
    pub(super) stateful_set_json: Value,
    pub(crate) spec: ReplicaGroupSpec,
    pub(crate) state: ReplicaGroupState,
    /// The last request, whether or not it has completed.
    request: Option<OperationRequest>,
    /// Sorted by ordinal.
    pub(crate) instances: Vec<DatabaseInstance>,
    /// The Jobs that the StatefulSet owns.
    pub(super) jobs: Vec<ObservedJob>,
    /// The PVCs that the StatefulSet's selector matches.
    pub(super) pvcs: Vec<ObservedPvc>,
    /// The time of the observation.
    pub(super) now: Timestamp,
}

/// One pod of a replica group.
#[derive(Clone, Debug)]
pub(crate) struct DatabaseInstance {
    pub(super) pod: ObservedPod,
    pub(crate) ordinal: i32,
    /// Whether the pod is Ready and not terminating.
    pub(crate) is_ready: bool,
    /// The start time of the main container. `None` if it is not running or the pod is terminating.
    pub(crate) started_at: Option<Timestamp>,
    pub(crate) is_terminating: bool,
    /// Whether the pod has the StatefulSet's update revision.
    pub(crate) is_updated: bool,
    /// `POD_UID/RESTART_COUNT`, which identifies one run of the database server.
    pub(crate) run_id: String,
    /// The declared role in the pod's role label.
    pub(crate) role: Option<ReplicaRole>,
    /// Whether the last probe reported `role`.
    pub(crate) is_role_confirmed: bool,
    /// Why the role is not confirmed. `None` before the first probe.
    pub(crate) probe_error: Option<RoleProbeError>,
    /// The last probe's report, if the role is confirmed.
    pub(super) report: InstanceReport,
    /// See [`InstanceStatus::lag`](super::state::InstanceStatus::lag).
    pub(super) lag: Option<u64>,
}

/// Why a pod has no confirmed role. Each message follows the pod's name.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum RoleProbeError {
    /// The exec request failed.
    #[error("cannot be probed: {0}")]
    Unreachable(String),
    /// The command failed, or its output has an unexpected format.
    #[error("does not respond to the role probe")]
    NoResponse,
    /// The reported role is not declared in the definition.
    #[error("has no role")]
    NoRole,
    /// The pod reports the leader role, but another pod has the leader label.
    #[error("also reports the leader role (split brain)")]
    SplitBrain,
}

impl DatabaseInstance {
    /// Returns the pod's name.
    pub(crate) fn name(&self) -> &str {
        self.pod.name()
    }

    /// Whether `role` is the leader role.
    pub(crate) fn is_leader(&self) -> bool {
        self.role.as_ref().is_some_and(|role| role.is_leader)
    }

    pub(super) fn is_voter(&self) -> bool {
        self.role
            .as_ref()
            .is_some_and(|role| role.can_vote || role.is_leader)
    }

    /// Instances are updated in ascending order of this value, so the leader is last.
    pub(super) fn get_update_priority(&self) -> (u8, i32) {
        let priority = match &self.role {
            None => 0,
            Some(role) if role.is_leader => 5,
            Some(role) if !role.can_vote => 1,
            Some(role) => match role.access_mode {
                AccessMode::ReadWrite => 4,
                AccessMode::Readonly => 3,
                AccessMode::None => 2,
            },
        };
        (priority, self.ordinal)
    }
}

impl ObservedReplicaGroup {
    /// Returns `None` if `stateful_set_json` is not a database's. Ignores `jobs` that it does not own.
    ///
    /// Fails if an annotation cannot be decoded: a default state would omit an incomplete restore,
    /// and start the pods on inconsistent volumes.
    pub(crate) fn new(
        stateful_set_json: Value,
        pods: &[Value],
        jobs: &[Value],
        pvcs: &[Value],
        now: Timestamp,
    ) -> Result<Option<Self>, DecodeError> {
        let Some(annotations) = StoredAnnotations::from_stateful_set(&stateful_set_json)? else {
            return Ok(None);
        };
        let StoredAnnotations {
            spec,
            mut state,
            request,
            status,
        } = annotations;
        let stateful_set: ObservedStatefulSet = decode_observed_object(&stateful_set_json)?;
        let mut jobs: Vec<ObservedJob> = decode_observed_objects(jobs)?;
        jobs.retain(|job| {
            let mut owners = job.metadata.owner_references.iter();
            owners.any(|owner| owner.uid == stateful_set.metadata.uid)
        });
        let mut instances: Vec<_> = decode_observed_objects(pods)?
            .into_iter()
            .filter_map(|pod| build_instance(&stateful_set, &spec, pod))
            .collect();
        instances.sort_by_key(|instance| instance.ordinal);
        // If `needs_inspection`, the hub creates the StatefulSet with zero replicas and no state.
        if stateful_set.get_annotation(labels::STATE).is_none()
            && stateful_set.spec.replicas == 0
            && spec.is_scaled_by_operator()
        {
            state.stop_reason = Some(StopReason::Inspecting);
            state.member_count = spec.replicas;
        }
        if state.member_count == 0 {
            state.member_count = stateful_set.spec.replicas;
        }
        for pod in status.iter().flat_map(|status| &status.pods) {
            if let Some(instance) = (instances.iter_mut()).find(|known| known.name() == pod.name) {
                instance.lag = pod.lag;
            }
        }
        Ok(Some(Self {
            stateful_set,
            stateful_set_json,
            spec,
            state,
            request,
            instances,
            jobs,
            pvcs: decode_observed_objects(pvcs)?,
            now,
        }))
    }

    /// Returns only the fields needed to schedule probes and reloads and to record their results.
    /// The reconciler caches this, since whole groups would dominate a large hub's memory.
    pub(crate) fn to_probe_view(&self) -> Self {
        let mut view = Self {
            stateful_set: self.stateful_set.clone(),
            stateful_set_json: Value::Null,
            spec: self.spec.clone(),
            state: self.state.clone(),
            request: None,
            instances: self.instances.clone(),
            jobs: Vec::new(),
            pvcs: Vec::new(),
            now: self.now,
        };
        view.stateful_set.spec.template = ObservedPodTemplate::default();
        view.stateful_set.metadata.labels.clear();
        view.stateful_set.metadata.annotations.clear();
        for instance in &mut view.instances {
            instance.pod.metadata.labels.clear();
            instance.pod.status = Default::default();
        }
        view
    }

    /// Returns the label selector of the pods, Jobs and PVCs of `stateful_set`, which can be a manifest.
    pub(crate) fn build_label_selector(stateful_set: &Value) -> String {
        let match_labels = stateful_set["spec"]["selector"]["matchLabels"]
            .as_object()
            .into_iter()
            .flatten();
        // PVCs that were adopted through `pennant.replaces` keep the former definition's label.
        match_labels
            .filter(|(key, _)| *key != DEFINITION)
            .map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default()))
            .collect::<Vec<_>>()
            .join(",")
    }

    /// Returns the StatefulSet's name.
    pub(crate) fn name(&self) -> &str {
        self.stateful_set.name()
    }

    /// Returns the StatefulSet's `spec.replicas`, which differs from `self.spec.replicas` while scaling.
    pub(super) fn get_replicas(&self) -> i32 {
        self.stateful_set.spec.replicas
    }

    pub(super) fn is_generation_observed(&self) -> bool {
        self.stateful_set.status.observed_generation >= Some(self.stateful_set.metadata.generation)
    }

    pub(super) fn format_pod_name(&self, ordinal: i32) -> String {
        format!("{}-{ordinal}", self.name())
    }

    pub(super) fn find_instance(&self, ordinal: i32) -> Option<&DatabaseInstance> {
        self.instances
            .iter()
            .find(|instance| instance.ordinal == ordinal)
    }

    pub(super) fn find_job(&self, name: &str) -> Option<&ObservedJob> {
        self.jobs.iter().find(|job| job.name() == name)
    }

    pub(super) fn format_pvc_name(&self, volume: &str, ordinal: i32) -> String {
        format!("{volume}-{}", self.format_pod_name(ordinal))
    }

    /// Returns each PVC of a current or former pod, with its template name and ordinal.
    pub(super) fn list_instance_pvcs(&self) -> impl Iterator<Item = (&str, i32, &ObservedPvc)> {
        self.spec.volumes.iter().flat_map(move |volume| {
            let prefix = format!("{}-{}", volume.name, self.name());
            self.pvcs.iter().filter_map(move |pvc| {
                Some((
                    volume.name.as_str(),
                    parse_ordinal(&prefix, pvc.name())?,
                    pvc,
                ))
            })
        })
    }

    pub(super) fn has_pvc_template(&self, name: &str) -> bool {
        self.spec.volumes.iter().any(|volume| volume.name == name)
    }

    /// Returns the name of the current or last leader, or of pod 0 if there has been none.
    pub(super) fn get_last_leader(&self) -> String {
        self.state
            .leader
            .clone()
            .unwrap_or_else(|| self.format_pod_name(0))
    }

    pub(crate) fn has_role_probe(&self) -> bool {
        self.spec.is_scaled_by_operator()
    }

    pub(super) fn has_leader_role(&self) -> bool {
        self.has_role_probe() && self.spec.roles.iter().any(|role| role.is_leader)
    }

    /// Whether `instance` is ready and, if the group has a role probe, its role is confirmed.
    pub(crate) fn is_instance_healthy(&self, instance: &DatabaseInstance) -> bool {
        instance.is_ready && (instance.is_role_confirmed || !self.has_role_probe())
    }

    /// Returns `None` if the leader is unhealthy, or if another pod also reports the leader role.
    pub(crate) fn find_healthy_leader(&self) -> Option<&DatabaseInstance> {
        let has_split_brain = self
            .instances
            .iter()
            .any(|instance| instance.probe_error == Some(RoleProbeError::SplitBrain));
        self.instances.iter().find(|instance| {
            instance.is_leader() && self.is_instance_healthy(instance) && !has_split_brain
        })
    }

    /// Returns why the first `pod_count` pods are not a healthy group with a leader.
    pub(super) fn find_unhealthy_reason(&self, pod_count: i32) -> Option<String> {
        let reason = (0..pod_count).find_map(|ordinal| match self.find_instance(ordinal) {
            Some(instance) if self.is_instance_healthy(instance) => None,
            Some(instance) if instance.is_ready => Some(match &instance.probe_error {
                Some(error) => format!("{} {error}", instance.name()),
                None => format!("waiting for the role of {}", instance.name()),
            }),
            _ => Some(format!(
                "waiting for {} to be ready",
                self.format_pod_name(ordinal)
            )),
        });
        reason.or_else(|| {
            (pod_count > 0 && self.has_leader_role() && self.find_healthy_leader().is_none())
                .then(|| "waiting for a leader".into())
        })
    }

    /// Returns why the group does not have exactly the desired pods, all updated and healthy.
    pub(super) fn find_unconverged_reason(&self) -> Option<String> {
        let desired_replicas = self.spec.replicas;
        if !self.is_generation_observed() || self.get_replicas() != desired_replicas {
            return Some("waiting for the StatefulSet controller".into());
        }
        let obsolete_instance = self
            .instances
            .iter()
            .find(|instance| instance.ordinal >= desired_replicas || !instance.is_updated);
        self.find_unhealthy_reason(desired_replicas).or_else(|| {
            obsolete_instance
                .map(|instance| format!("waiting for {} to terminate", instance.name()))
        })
    }

    /// Returns the request, unless the state has its outcome.
    pub(crate) fn get_active_request(&self) -> Option<&OperationRequest> {
        self.request
            .as_ref()
            .filter(|request| self.state.get_outcome(&request.id).is_none())
    }

    /// Returns a digest of all reloadable configuration, or `None` if there is none.
    pub(super) fn compute_config_hash(&self) -> Option<String> {
        let hashes: String = self
            .spec
            .reloads
            .iter()
            .map(|reload| reload.hash.as_str())
            .collect();
        (!self.spec.reloads.is_empty()).then(|| compute_digest(hashes))
    }

    /// Whether `instance` must reload the configuration. An outdated pod is replaced instead.
    pub(crate) fn needs_reload(&self, instance: &DatabaseInstance) -> bool {
        let is_stale = self
            .compute_config_hash()
            .is_some_and(|hash| instance.pod.get_annotation(labels::CONFIG_LOADED) != Some(&hash));
        is_stale
            && self.get_config_rejection(instance).is_none()
            && instance.is_updated
            && self.is_generation_observed()
            && self.is_instance_healthy(instance)
    }

    /// Whether the role of `instance` is likely to change soon, so that it is probed more often.
    pub(crate) fn is_role_unstable(&self, instance: &DatabaseInstance) -> bool {
        let is_action_subject = self.state.action_job.as_ref().is_some_and(|action_job| {
            action_job.failure.is_none()
                && (action_job
                    .target_ordinal
                    .is_none_or(|target| target == instance.ordinal)
                    || action_job.leader == instance.name())
        });
        is_action_subject
            || (instance.is_ready && !instance.is_role_confirmed)
            || instance.report.is_disconnected
            || (self.has_leader_role() && self.find_healthy_leader().is_none())
    }
}

fn build_instance(
    stateful_set: &ObservedStatefulSet,
    spec: &ReplicaGroupSpec,
    pod: ObservedPod,
) -> Option<DatabaseInstance> {
    let is_terminating = pod.is_deleting();
    let main_status = stateful_set.get_main_container().and_then(|container| {
        let mut statuses = pod.status.container_statuses.iter();
        statuses.find(|status| status.name == container.name)
    });
    let restart_count = main_status.map_or(0, |status| status.restart_count);
    Some(DatabaseInstance {
        ordinal: parse_ordinal(stateful_set.name(), pod.name())?,
        is_ready: !is_terminating && pod.is_ready(),
        started_at: main_status
            .and_then(|status| status.state.running.started_at)
            .filter(|_| !is_terminating),
        is_terminating,
        is_updated: pod.get_label("controller-revision-hash")
            == stateful_set.status.update_revision.as_deref(),
        run_id: format!("{}/{restart_count}", pod.metadata.uid),
        // A standby cluster's leader is labelled as a replica, so that it serves only reads.
        role: (pod
            .get_label(PEER_ROLE_LABEL)
            .filter(|role| *role == "primary"))
        .or(pod.get_label(ROLE))
        .and_then(|name| find_declared_role(spec, name))
        .cloned(),
        is_role_confirmed: false,
        probe_error: None,
        report: InstanceReport::default(),
        lag: None,
        pod,
    })
}

pub(super) fn find_declared_role<'a>(
    spec: &'a ReplicaGroupSpec,
    name: &str,
) -> Option<&'a ReplicaRole> {
    spec.roles
        .iter()
        .find(|role| role.name.eq_ignore_ascii_case(name))
}

/// Returns `N` if `name` is `{prefix}-N`.
pub(super) fn parse_ordinal(prefix: &str, name: &str) -> Option<i32> {
    let digits = name.strip_prefix(prefix)?.strip_prefix('-')?;
    digits
        .parse()
        .ok()
        .filter(|ordinal: &i32| *ordinal >= 0 && ordinal.to_string() == digits)
}
