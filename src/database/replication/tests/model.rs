//! A simulated member: the StatefulSet controller, a kubelet, Jobs and an engine, advanced on request.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::super::state::OperationOutcome;
use super::super::{
    Mutation, MutationAction, ObservedReplicaGroup, OperationRequest, ProbeResults,
    ReconcileResult, ReplicaGroupContext, ReplicaGroupState, ReplicaGroupStatus, RoleObservation,
    RoleProbeError, assign_roles, build_job_cleanup, compute_group_status, decode_observed_objects,
    labels, needs_inspection, reconcile_replica_group,
};
use crate::api::object::{ObjectExt, as_items};
use crate::api::operation::OperationSpec;
use crate::api::{self, DecodeError};
use crate::database::render::labels::{COMPONENT_DEFINITION, GROUP, ROLE};

#[derive(Default)]
pub(crate) struct SimulatedGroup {
    pub(crate) stateful_set: Value,
    pub(crate) spec: Value,
    pub(crate) pods: BTreeMap<i32, Value>,
    pub(crate) jobs: Vec<Value>,
    pub(crate) pvcs: Vec<Value>,
    /// Backup PVCs and VolumeSnapshots, including those for a rollback.
    pub(crate) backups: Vec<Value>,
    pub(crate) job_pods: Vec<Value>,
    /// Supplies `supports_snapshots` and `has_data`.
    pub(crate) context: ReplicaGroupContext,
    /// The ordinal of the engine's actual leader.
    pub(crate) leader: i32,
    pub(crate) probe_results: ProbeResults,
    /// Each Job that ran and each deletion, such as `switchover db-1` and `delete db-1 db-2`.
    pub(crate) log: Vec<String>,
    /// A Job fails if its log entry starts with this prefix. Empty means that no Job fails.
    pub(crate) failing_job_prefix: &'static str,
    /// The inspection report by ordinal. The default is `data`.
    pub(crate) volume_reports: BTreeMap<i32, &'static str>,
    /// Whether switchover Jobs succeed without changing the leader.
    pub(crate) is_switchover_noop: bool,
    pub(crate) now: Timestamp,
    pub(crate) status: ReplicaGroupStatus,
    next_id: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PodState {
    Stopped,
    /// Running, but not Ready.
    Unready,
    Ready,
}

pub(crate) fn set_pod_status(pod: &mut Value, pod_state: PodState) {
    let state = match pod_state {
        PodState::Stopped => json!({}),
        _ => json!({"running": {"startedAt": Timestamp::UNIX_EPOCH}}),
    };
    let ready_status = if pod_state == PodState::Ready {
        "True"
    } else {
        "False"
    };
    pod["status"] = json!({
        "conditions": [{"type": "Ready", "status": ready_status}],
        "containerStatuses": [{"name": "main", "state": state}],
    });
}

pub(crate) fn build_probe_result(
    role: &str,
    term: Option<u64>,
) -> Result<Vec<RoleObservation>, RoleProbeError> {
    Ok(vec![RoleObservation {
        pod: None,
        role: role.into(),
        term,
        report: Default::default(),
    }])
}

impl SimulatedGroup {
    /// Returns a converged group whose leader is pod 0.
    pub(crate) fn new(replicas: i32, strategy: &str, actions: &[&str]) -> Self {
        let action = |name: &&str| {
            (
                (*name).to_owned(),
                json!({"image": "image", "command": [name]}),
            )
        };
        let spec = json!({
            "database": "a", "component": "db", "workloadType": "Consensus", "replicas": replicas,
            "roles": [
                {"name": "leader", "isLeader": true},
                {"name": "follower"},
                {"name": "learner", "canVote": false},
            ],
            "probe": {
                "handler": "etcd", "timeoutSeconds": 1, "initialDelaySeconds": 0,
                "roleTimeoutSeconds": 60,
            },
            "updateStrategy": strategy, "actions": actions.iter().map(action).collect::<Value>(),
            "volumes": [{"name": "data", "size": "1Gi", "data": true}],
            "setsStaleDataAside": true, "hasData": ["has-data"],
        });
        let stateful_set = json!({
            "apiVersion": "apps/v1", "kind": "StatefulSet",
            "metadata": {"name": "db", "uid": "set", "generation": 1},
            "spec": {
                "replicas": replicas, "selector": {"matchLabels": {}},
                "template": {
                    "metadata": {"labels": {COMPONENT_DEFINITION: "server"}},
                    "spec": {"containers": [{"name": "main"}]},
                },
                "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": {}}],
            },
            "status": {"observedGeneration": 1, "updateRevision": "1"},
        });
        let mut model = Self {
            stateful_set,
            spec,
            ..Self::default()
        };
        model.run_until_idle();
        assert!(model.status.ready, "{:?}", model.status);
        model
    }

    pub(crate) fn try_observe_group(
        &mut self,
    ) -> Result<Option<ObservedReplicaGroup>, DecodeError> {
        self.stateful_set["metadata"]["annotations"][GROUP] = self.spec.to_string().into();
        let pods: Vec<_> = self.pods.values().cloned().collect();
        ObservedReplicaGroup::new(
            self.stateful_set.clone(),
            &pods,
            &self.jobs,
            &self.pvcs,
            self.now,
        )
    }

    pub(crate) fn observe_group(&mut self) -> ObservedReplicaGroup {
        self.try_observe_group().unwrap().unwrap()
    }

    pub(crate) fn decode_state(&self) -> ReplicaGroupState {
        ReplicaGroupState::from_stateful_set(&self.stateful_set).unwrap()
    }

    /// Panics unless the operation `id` has completed.
    #[track_caller]
    pub(crate) fn get_outcome(&self, id: &str) -> OperationOutcome {
        let outcome = self.decode_state().get_outcome(id).cloned();
        outcome.unwrap_or_else(|| panic!("operation {id} has not completed: {:?}", self.status))
    }

    /// Deletes the StatefulSet and its pods, and recreates it with the existing PVCs as the hub does.
    pub(crate) fn recreate_stateful_set(&mut self) {
        self.pods.clear();
        self.stateful_set["metadata"]["annotations"] = json!({});
        let replicas = if needs_inspection(&[], &decode_observed_objects(&self.pvcs).unwrap()) {
            json!(0)
        } else {
            self.spec["replicas"].clone()
        };
        self.stateful_set["spec"]["replicas"] = replicas;
    }

    fn run_round(&mut self) {
        for ordinal in 0..9 {
            self.advance_pod(ordinal);
        }
        self.run_jobs();
        self.probe_all_pods();
        self.reconcile_group();
    }

    pub(crate) fn run_until(&mut self, is_reached: impl Fn(&Self) -> bool) {
        for _ in 0..100 {
            self.run_round();
            if is_reached(self) {
                return;
            }
        }
        panic!(
            "the condition is still false after 100 rounds: {:?}, {:?}",
            self.log, self.status
        );
    }

    pub(crate) fn increment_revision(&mut self) {
        self.next_id += 1;
        self.stateful_set["status"]["updateRevision"] = format!("r{}", self.next_id).into();
    }

    pub(crate) fn submit_request(&mut self, spec: Value) -> String {
        self.next_id += 1;
        let spec: OperationSpec = serde_json::from_value(spec).unwrap();
        let request = OperationRequest {
            id: format!("op{}", self.next_id),
            deadline: self.now + spec.get_timeout(),
            spec,
        };
        self.stateful_set["metadata"]["annotations"][labels::REQUEST] =
            json!(request).to_string().into();
        request.id
    }

    /// Runs the operation `spec` to completion.
    pub(crate) fn run_operation(&mut self, mut spec: Value) -> OperationOutcome {
        spec["database"] = "a".into();
        let id = self.submit_request(spec);
        self.run_until_idle();
        self.get_outcome(&id)
    }

    pub(crate) fn list_labelled_leaders(&self) -> Vec<i32> {
        self.pods
            .iter()
            .filter(|(_, pod)| pod.get_label(ROLE) == Some("leader"))
            .map(|(ordinal, _)| *ordinal)
            .collect()
    }

    pub(crate) fn record_probe_result(
        &mut self,
        ordinal: i32,
        result: Result<Vec<RoleObservation>, RoleProbeError>,
    ) {
        let group = self.observe_group().to_probe_view();
        let started_at = self.probe_results.advance_clock();
        if let Some(pod) = group
            .instances
            .iter()
            .find(|pod| pod.ordinal == ordinal && pod.started_at.is_some())
        {
            self.probe_results
                .record_result(&group, &pod.run_id, started_at, result);
        }
    }

    pub(crate) fn probe_all_pods(&mut self) {
        for ordinal in self.pods.keys().copied().collect::<Vec<_>>() {
            self.record_probe_result(
                ordinal,
                build_probe_result(
                    if ordinal == self.leader {
                        "leader"
                    } else {
                        "follower"
                    },
                    None,
                ),
            );
        }
    }

    /// Patches the pods' labels, and returns the group with its assigned roles.
    pub(crate) fn apply_role_labels(&mut self) -> ObservedReplicaGroup {
        let mut group = self.observe_group();
        let before = self.list_labelled_leaders().len();
        for mutation in assign_roles(&mut group, &self.probe_results) {
            self.apply_mutation(&mutation);
            assert!(
                self.list_labelled_leaders().len() <= before.max(1),
                "two pods have the leader label"
            );
        }
        assert!(self.list_labelled_leaders().len() <= 1);
        group
    }

    /// The first half of a reconcile. Calling it alone simulates a crash before the state is stored.
    pub(crate) fn send_mutations(&mut self) -> (ObservedReplicaGroup, ReconcileResult) {
        let group = self.apply_role_labels();
        let (rollback_snapshots, backups): (Vec<_>, Vec<_>) = self
            .backups
            .iter()
            .cloned()
            .partition(|backup| backup.name().starts_with("backup.before-restore-"));
        let context = ReplicaGroupContext {
            backups: decode_observed_objects(&backups).unwrap(),
            rollback_snapshots: decode_observed_objects(&rollback_snapshots).unwrap(),
            job_pods: decode_observed_objects(&self.job_pods).unwrap(),
            ..self.context.clone()
        };
        let result = reconcile_replica_group(&group, &context);
        for (pod, exec) in &result.execs {
            self.log.push(format!("{} {pod}", exec.command[0]));
        }
        let deleted_pods: Vec<_> = result
            .mutations
            .iter()
            .filter(|mutation| mutation.kind == api::POD)
            .map(|mutation| mutation.name.as_str())
            .collect();
        if !deleted_pods.is_empty() {
            self.log.push(format!("delete {}", deleted_pods.join(" ")));
        }
        for mutation in &result.mutations {
            self.apply_mutation(mutation);
        }
        self.status = compute_group_status(&group, &result, None);
        (group, result)
    }

    pub(crate) fn reconcile_group(&mut self) {
        let (group, result) = self.send_mutations();
        let state_patch = result.build_state_patch(&group, &self.status);
        for mutation in state_patch.iter().chain(&build_job_cleanup(&group)) {
            self.apply_mutation(mutation);
        }
        if result.restart_operation_id.is_some() {
            self.increment_revision();
        }
    }

    pub(crate) fn reconcile_repeatedly(&mut self, count: usize) {
        for _ in 0..count {
            self.reconcile_group();
        }
    }

    fn apply_mutation(&mut self, Mutation { kind, name, action }: &Mutation) {
        let existing = (self
            .pods
            .values_mut()
            .chain([&mut self.stateful_set])
            .chain(&mut self.jobs))
        .chain(&mut self.pvcs)
        .chain(&mut self.backups)
        .find(|object| object.name() == name);
        match (action, existing) {
            (MutationAction::Create(object), None) if *kind == api::JOB => {
                self.jobs.push(object.clone())
            }
            (MutationAction::Create(object), None) if name.starts_with("backup.") => {
                self.backups.push(object.clone())
            }
            (MutationAction::Create(object), None) => self.pvcs.push(object.clone()),
            (MutationAction::Patch(patch), Some(object)) => json_patch::merge(object, patch),
            (MutationAction::Patch(_), None) if *kind == api::CONFIG_MAP => {
                self.log.push(format!("patch {name}"))
            }
            (MutationAction::Delete(_), Some(pod)) if *kind == api::POD => {
                pod["metadata"]["deletionTimestamp"] = json!(self.now)
            }
            (MutationAction::Delete(_), _) => {
                for objects in [&mut self.jobs, &mut self.pvcs, &mut self.backups] {
                    objects.retain(|object| object.name() != name);
                }
            }
            other => panic!("unexpected mutation of {name}: {other:?}"),
        }
    }

    /// Applies the next lifecycle transition to the pod `ordinal`.
    pub(crate) fn advance_pod(&mut self, ordinal: i32) {
        let is_desired =
            i64::from(ordinal) < self.stateful_set["spec"]["replicas"].as_i64().unwrap();
        match self.pods.get_mut(&ordinal) {
            Some(pod) if pod.is_deleting() => _ = self.pods.remove(&ordinal),
            Some(pod) if !is_desired => pod["metadata"]["deletionTimestamp"] = json!(self.now),
            Some(pod) => set_pod_status(pod, PodState::Ready),
            None if is_desired => {
                self.next_id += 1;
                let revision = &self.stateful_set["status"]["updateRevision"];
                let metadata = json!({
                    "name": format!("db-{ordinal}"),
                    "uid": self.next_id.to_string(),
                    "labels": {"controller-revision-hash": revision},
                });
                self.pods.insert(ordinal, json!({"metadata": metadata}));
                let name = format!("data-db-{ordinal}");
                if self.pvcs.iter().all(|pvc| pvc.name() != name) {
                    self.pvcs.push(json!({"metadata": {"name": name}}));
                }
            }
            None => {}
        }
    }

    pub(crate) fn run_jobs(&mut self) {
        for job in self.jobs.iter_mut().filter(|job| job["status"].is_null()) {
            let action = job.get_label(labels::JOB_TYPE).unwrap().to_owned();
            let env = as_items(&job["spec"]["template"]["spec"]["containers"][0]["env"]);
            let is_target = |variable: &&Value| {
                variable["name"] == "KB_RSM_TARGET_HOST" || variable["name"] == "KB_POD_NAME"
            };
            let host = env.iter().find(is_target).unwrap()["value"]
                .as_str()
                .unwrap();
            let target = host.trim_end_matches(".db-headless");
            let log_entry = format!("{action} {target}");
            let is_failing = !self.failing_job_prefix.is_empty()
                && log_entry.starts_with(self.failing_job_prefix);
            self.log.push(log_entry);
            if action == "inspect" {
                let report = self
                    .volume_reports
                    .get(&target[3..].parse().unwrap())
                    .unwrap_or(&"data");
                let container = json!({"state": {"terminated": {"message": report}}});
                self.job_pods.push(json!({
                    "metadata": {"ownerReferences": [{"name": job.name()}]},
                    "status": {"phase": "Succeeded", "containerStatuses": [container]},
                }));
            }
            if action == "switchover" && !is_failing && !self.is_switchover_noop {
                self.leader = target[3..].parse().unwrap();
            }
            let type_ = if is_failing { "Failed" } else { "Complete" };
            let condition = json!({
                "type": type_, "status": "True", "reason": "Test", "lastTransitionTime": self.now,
            });
            job["status"] = json!({"conditions": [condition]});
        }
        for snapshot in self
            .backups
            .iter_mut()
            .filter(|backup| backup.kind() == "VolumeSnapshot")
        {
            snapshot["status"]["readyToUse"] = true.into();
        }
    }

    /// Runs rounds until nothing has changed for more than a minute of simulated time.
    pub(crate) fn run_until_idle(&mut self) {
        let mut idle_round_count = 0;
        for _ in 0..500 {
            let before = (
                self.stateful_set.clone(),
                self.pods.clone(),
                self.jobs.clone(),
                self.pvcs.len(),
                self.backups.clone(),
            );
            self.run_round();
            let is_unchanged = before
                == (
                    self.stateful_set.clone(),
                    self.pods.clone(),
                    self.jobs.clone(),
                    self.pvcs.len(),
                    self.backups.clone(),
                );
            idle_round_count = if is_unchanged {
                idle_round_count + 1
            } else {
                0
            };
            match idle_round_count {
                1 => self.now += SignedDuration::from_secs(61),
                2 => return,
                _ => {}
            }
        }
        panic!("the group is not idle after 500 rounds: {:?}", self.log);
    }
}
