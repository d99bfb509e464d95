//! The reconcile loop of one replica group.
//!
//! Watches only trigger a reconcile, which reads from the API server: a cache that still contained
//! the last deleted pod would allow the next deletion. Every exec runs in a separate
//! task, so that an unresponsive pod does not delay role labels.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::ReconcilerContext;
use super::client::{MIN_EXEC_TIMEOUT, NamespacedClient, OperatorError, read_replica_group};
use super::exec_schedule::{
    DataCheck, DataCheckResult, DataCheckTarget, ExecState, PodExecSchedule,
};
use super::exec_tasks::ExecTasks;
use crate::api::exec::ExecCommand;
use crate::api::object::ObjectExt;
use crate::api::{self, DecodeError};
use crate::database::render::backup::VOLUME_SNAPSHOT;
use crate::database::replication::{
    self, ConfirmationDecision, GroupActivity, GroupEvent, ObservedReplicaGroup, ProbeResults,
    ReconcileResult, ReplicaGroupContext, RoleConfirmation, RoleObservation, RoleProbeError,
    compute_probe_interval, decode_observed_objects,
};
use crate::runtime::client::{Error, compute_backoff, ignore_not_found};

/// The number of consecutive failed reconciles at which a warning is logged.
const FAILURE_LOG_THRESHOLD: u32 = 5;
const BLOCKED_REASON: &str = "BLOCKED";

pub(crate) struct ReplicaGroupReconciler {
    client: NamespacedClient,
    name: String,
    context: Arc<ReconcilerContext>,
    /// The StatefulSet's UID, which Events refer to.
    uid: String,
    /// The probe view of the last reconcile.
    group: Option<ObservedReplicaGroup>,
    probe_commands: Vec<ExecCommand>,
    probe_results: ProbeResults,
    /// Whether all running pods have had a probe result at some time since this reconciler started.
    has_initial_probe_results: bool,
    /// By run ID.
    exec_schedules: HashMap<String, PodExecSchedule>,
    exec_tasks: ExecTasks<ExecCompletion>,
    data_check: DataCheck,
    /// The state of the execs of a [`ReconcileResult`], which remove a restore's staged data.
    cleanup: ExecState,
    /// When a pod, a role, the spec or the state last changed.
    changed_at: Instant,
    confirmation: RoleConfirmation,
    /// The time and the message of the last PVC expansion, if the member rejected it.
    rejected_expansion: Option<(Instant, String)>,
    is_blocked: bool,
    /// The error that was last reported, to report each only once.
    decode_error: Option<DecodeError>,
}

enum ExecCompletion {
    Probe {
        run_id: String,
        started_at: u64,
        duration: Duration,
        result: Result<Vec<RoleObservation>, RoleProbeError>,
    },
    Reload {
        run_id: String,
    },
    DataCheck(DataCheckResult),
    Cleanup,
}

impl ReplicaGroupReconciler {
    pub(crate) fn new(
        client: NamespacedClient,
        name: String,
        context: Arc<ReconcilerContext>,
    ) -> Self {
        Self {
            client,
            name,
            context,
            uid: String::new(),
            group: None,
            probe_commands: Vec::new(),
            probe_results: ProbeResults::default(),
            has_initial_probe_results: false,
            exec_schedules: HashMap::new(),
            exec_tasks: ExecTasks::default(),
            data_check: DataCheck::default(),
            cleanup: ExecState::NotStarted,
            changed_at: Instant::now(),
            confirmation: RoleConfirmation::default(),
            rejected_expansion: None,
            is_blocked: false,
            decode_error: None,
        }
    }

    fn get_probe_period(&self) -> Duration {
        self.context.config.role_probe_period
    }

    /// Reconciles periodically, and whenever `trigger` is notified or a probe reports a change.
    pub(crate) async fn run_loop(mut self, trigger: Arc<Notify>) {
        let mut reconcile_at = Instant::now();
        let mut failure_count = 0;
        loop {
            if reconcile_at <= Instant::now() {
                let delay = match self.reconcile_group().await {
                    Ok(delay) => {
                        failure_count = 0;
                        self.decode_error = None;
                        delay
                    }
                    Err(OperatorError::Decode(error)) => {
                        self.handle_decode_error(error).await;
                        self.get_probe_period()
                    }
                    Err(OperatorError::Request(error)) => {
                        failure_count += 1;
                        if failure_count == FAILURE_LOG_THRESHOLD {
                            tracing::warn!(%error, "cannot reconcile the replica group; retrying");
                        }
                        compute_backoff(failure_count, self.get_probe_period())
                    }
                };
                reconcile_at = Instant::now() + delay;
            }
            let wake_at = self.start_due_execs(reconcile_at);
            tokio::select! {
                () = trigger.notified() => reconcile_at = Instant::now(),
                completions = self.exec_tasks.wait_for_outputs() => {
                    for completion in completions {
                        if self.handle_exec_completion(completion) {
                            reconcile_at = Instant::now();
                        }
                    }
                }
                () = tokio::time::sleep_until(wake_at) => {}
            }
        }
    }

    /// Stops all execs, and reports `error` unless it has been reported already.
    async fn handle_decode_error(&mut self, error: DecodeError) {
        self.group = None;
        self.exec_tasks = ExecTasks::default();
        self.data_check = DataCheck::default();
        self.cleanup = ExecState::NotStarted;
        self.exec_schedules.clear();
        self.probe_results = ProbeResults::default();
        self.confirmation = RoleConfirmation::default();
        if self.decode_error.as_ref() == Some(&error) {
            return;
        }
        tracing::warn!(%error, "suspending all actions on the replica group");
        let event = GroupEvent {
            reason: BLOCKED_REASON.into(),
            message: format!("{error}; all actions are suspended until it is corrected"),
            is_warning: true,
        };
        self.client
            .record_event(&self.name, &self.uid, &event)
            .await;
        self.decode_error = Some(error);
    }

    /// Starts the execs that are due. Returns the earlier of `wake_at` and the time
    /// when the next one is due.
    fn start_due_execs(&mut self, mut wake_at: Instant) -> Instant {
        let Some(group) = &self.group else {
            return wake_at;
        };
        let period = self.get_probe_period();
        let unstable_interval = compute_probe_interval(self.changed_at.elapsed(), period);
        if let Some(target) = self
            .data_check
            .start_if_due(unstable_interval, &mut wake_at)
        {
            let client = self.client.clone();
            self.exec_tasks.spawn_exec(async move {
                let stdout = client
                    .run_command(&target.pod, &target.exec, MIN_EXEC_TIMEOUT)
                    .await;
                ExecCompletion::DataCheck(DataCheckResult {
                    target,
                    has_data: stdout.ok().and_then(|stdout| stdout.trim().parse().ok()),
                    finished_at: Instant::now(),
                })
            });
        }
        for instance in &group.instances {
            let Some(container_started_at) = instance.started_at else {
                continue;
            };
            let Some(schedule) = self.exec_schedules.get_mut(&instance.run_id) else {
                continue;
            };
            if group.needs_reload(instance)
                && schedule
                    .reload
                    .start_if_due(unstable_interval * 4, &mut wake_at)
            {
                let client = self
                    .client
                    .with_responsiveness(schedule.get_responsiveness());
                let pod = instance.name().to_owned();
                let run_id = instance.run_id.clone();
                let reloads = group.spec.reloads.clone();
                let loaded_patch = replication::build_config_loaded_patch(group, instance);
                self.exec_tasks.spawn_exec(async move {
                    client.reload_config(&pod, &reloads, &loaded_patch).await;
                    ExecCompletion::Reload { run_id }
                });
            }
            let Some(probe) = group.spec.probe.as_ref().filter(|_| group.has_role_probe()) else {
                continue;
            };
            let uptime = Timestamp::now()
                .duration_since(container_started_at)
                .max(SignedDuration::ZERO);
            let remaining_delay =
                SignedDuration::from_secs(probe.initial_delay_seconds.into()) - uptime;
            let interval = if schedule.is_probe_due {
                Duration::ZERO
            } else if group.is_role_unstable(instance) {
                schedule.apply_backoff(unstable_interval, period)
            } else {
                period
            };
            if remaining_delay.is_positive() {
                wake_at = wake_at.min(Instant::now() + remaining_delay.unsigned_abs());
            } else if schedule.probe.start_if_due(interval, &mut wake_at) {
                schedule.is_probe_due = false;
                let client = self
                    .client
                    .with_responsiveness(schedule.get_responsiveness());
                let pod = instance.name().to_owned();
                let run_id = instance.run_id.clone();
                let started_at = self.probe_results.advance_clock();
                let probe = probe.clone();
                let commands = self.probe_commands.clone();
                self.exec_tasks.spawn_exec(async move {
                    let start_time = Instant::now();
                    let result = client.probe_role(&pod, &probe, commands).await;
                    ExecCompletion::Probe {
                        run_id,
                        started_at,
                        duration: start_time.elapsed(),
                        result,
                    }
                });
            }
        }
        wake_at
    }

    /// Returns whether `completion` requires a reconcile.
    fn handle_exec_completion(&mut self, completion: ExecCompletion) -> bool {
        match completion {
            ExecCompletion::Probe {
                run_id,
                started_at,
                duration,
                result,
            } => {
                let Some(schedule) = self.exec_schedules.get_mut(&run_id) else {
                    return false;
                };
                schedule.record_probe(duration, result.as_ref().err());
                self.record_probe_result(&run_id, started_at, result)
            }
            ExecCompletion::Reload { run_id } => {
                if let Some(schedule) = self.exec_schedules.get_mut(&run_id) {
                    schedule.reload = ExecState::Finished(Instant::now());
                }
                false
            }
            ExecCompletion::DataCheck(result) => {
                self.data_check.record_result(result);
                true
            }
            ExecCompletion::Cleanup => {
                self.cleanup = ExecState::Finished(Instant::now());
                true
            }
        }
    }

    /// Returns whether `result` requires a reconcile.
    fn record_probe_result(
        &mut self,
        run_id: &str,
        started_at: u64,
        result: Result<Vec<RoleObservation>, RoleProbeError>,
    ) -> bool {
        let Some(group) = &self.group else {
            return false;
        };
        let has_changed = self
            .probe_results
            .record_result(group, run_id, started_at, result);
        if has_changed {
            self.changed_at = Instant::now();
        }
        has_changed
            || self
                .confirmation
                .is_round_complete(group, &self.probe_results)
    }

    /// Call this before `assign_roles` modifies `group`.
    fn record_observations(&mut self, group: &ObservedReplicaGroup) {
        self.exec_schedules.retain(|run_id, _| {
            group
                .instances
                .iter()
                .any(|instance| instance.run_id == *run_id)
        });
        let mut has_changed = self
            .group
            .as_ref()
            .is_none_or(|previous| previous.state != group.state || previous.spec != group.spec);
        for instance in &group.instances {
            let schedule = self
                .exec_schedules
                .entry(instance.run_id.clone())
                .or_default();
            has_changed |= schedule.record_observation(instance);
        }
        if has_changed {
            self.changed_at = Instant::now();
        }
    }

    /// Returns `None` unless `stateful_set` is a replica group in this process's scope.
    async fn read_group(
        &mut self,
        stateful_set: Option<Value>,
    ) -> Result<Option<ObservedReplicaGroup>, OperatorError> {
        let is_managed = |stateful_set: &Value| {
            self.context.scope.contains_group(stateful_set) && !stateful_set.is_deleting()
        };
        let Some(stateful_set) = stateful_set.filter(is_managed) else {
            return Ok(None);
        };
        stateful_set
            .get_metadata_field("uid")
            .clone_into(&mut self.uid);
        read_replica_group(&self.client.member, stateful_set).await
    }

    /// Applies one reconcile result. Returns the delay until the next reconcile if no event arrives.
    async fn reconcile_group(&mut self) -> Result<Duration, OperatorError> {
        let data_check_result = self.data_check.begin_reconcile();
        let config_map_name = format!("{}-rsm-env", self.name);
        let (stateful_set, config_map) = tokio::join!(
            self.client.get_object(api::STATEFUL_SET, &self.name),
            self.client.get_config_map(&config_map_name)
        );
        let config_map = config_map?;
        let Some(mut group) = self.read_group(stateful_set?).await? else {
            self.group = None;
            return Ok(self.get_probe_period());
        };
        self.record_observations(&group);
        let mut role_mutations = replication::assign_roles(&mut group, &self.probe_results);
        if let Some(config_map) = &config_map {
            role_mutations.extend(replication::build_leader_variables_patch(
                &group, config_map,
            ));
        }
        self.group = Some(group.to_probe_view());
        self.probe_commands = replication::build_probe_commands(&group);
        let mut rejection = self.client.send_mutations(&role_mutations).await?;

        // The next restore must not stage its data while the cleanup removes the previous one's.
        if matches!(self.cleanup, ExecState::Running) {
            return Ok(self.get_probe_period());
        }
        let is_cleanup_finished = matches!(mem::take(&mut self.cleanup), ExecState::Finished(_));

        let mut group_context = self.read_context(&group).await?;
        self.data_check.target = find_data_check_target(&group);
        let data_check_result =
            data_check_result.filter(|result| result.is_valid_for(self.data_check.target.as_ref()));
        group_context.has_data = data_check_result
            .as_ref()
            .and_then(|result| result.has_data);
        let mut result = replication::reconcile_replica_group(&group, &group_context);
        // A reconcile between two data checks must not cancel the restore's round of probes.
        let is_data_check_pending = self.data_check.target.is_some() && data_check_result.is_none();
        let decision = if is_data_check_pending && !result.is_disruptive {
            ConfirmationDecision::Apply
        } else {
            self.confirmation
                .check_result(&group, &result, &mut self.probe_results)
        };
        if decision == ConfirmationDecision::ProbeAllPods {
            for schedule in self.exec_schedules.values_mut() {
                schedule.is_probe_due = true;
            }
        }
        let is_confirmed = decision == ConfirmationDecision::Apply;
        if is_confirmed && rejection.is_none() {
            rejection = self.client.send_mutations(&result.mutations).await?;
        }
        if !is_confirmed || rejection.is_some() {
            result = result.into_deferred(&group);
        }
        if !result.execs.is_empty() && !is_cleanup_finished {
            self.start_cleanup(result.execs);
            return Ok(self.get_probe_period());
        }
        let rejection = rejection.or(self.expand_pvcs(&group).await?);
        let status = replication::compute_group_status(&group, &result, rejection.as_deref());
        self.has_initial_probe_results |= self.probe_results.has_probed_all_pods_since(&group, 0);
        // Without probe results, every hub restart would report a healthy group as `Updating`.
        let is_status_premature = !self.has_initial_probe_results && result.is_status_only(&group);
        if !is_status_premature && let Some(patch) = result.build_state_patch(&group, &status) {
            self.client.send_mutation(&patch).await?;
        }
        self.record_events(&result).await;
        self.client
            .send_mutations(&replication::build_job_cleanup(&group))
            .await?;

        let period = self.get_probe_period();
        Ok(
            if result.activity.is_some() || group.get_active_request().is_some() {
                // No watch reports a deadline or a VolumeSnapshot's status, so poll.
                compute_probe_interval(self.changed_at.elapsed(), period) * 4
            } else if status.ready && rejection.is_none() {
                period * 6
            } else {
                period
            },
        )
    }

    /// Runs each command of `execs` in its pod. Failures are ignored.
    fn start_cleanup(&mut self, execs: Vec<(String, ExecCommand)>) {
        self.cleanup = ExecState::Running;
        let client = self.client.clone();
        self.exec_tasks.spawn_exec(async move {
            let mut commands = Vec::new();
            for (pod, exec) in &execs {
                commands.push(client.run_command(pod, exec, MIN_EXEC_TIMEOUT));
            }
            futures::future::join_all(commands).await;
            ExecCompletion::Cleanup
        });
    }

    async fn read_context(
        &self,
        group: &ObservedReplicaGroup,
    ) -> Result<ReplicaGroupContext, OperatorError> {
        let mut context = ReplicaGroupContext::default();
        if let Some(selector) = group.get_job_pod_selector() {
            let pods = self.client.list_objects(api::POD, &selector).await?;
            context.job_pods = decode_observed_objects(&pods)?;
        }
        if let Some(selector) = group.get_rollback_selector() {
            let snapshots = self.list_snapshots(&selector).await?.unwrap_or_default();
            context.rollback_snapshots = decode_observed_objects(&snapshots)?;
        }
        let Some(request) = group.get_active_request() else {
            return Ok(context);
        };
        let Some(selector) = replication::build_backup_selector(request) else {
            return Ok(context);
        };
        let mut backups = self.client.list_objects(api::PVC, &selector).await?;
        let snapshots = self.list_snapshots(&selector).await?;
        context.supports_snapshots = snapshots.is_some();
        backups.extend(snapshots.unwrap_or_default());
        context.backups = decode_observed_objects(&backups)?;
        Ok(context)
    }

    /// Returns `None` if the member does not serve VolumeSnapshots.
    async fn list_snapshots(&self, selector: &str) -> Result<Option<Vec<Value>>, Error> {
        ignore_not_found(self.client.list_objects(VOLUME_SNAPSHOT, selector).await)
    }

    /// Returns the message of the first rejected expansion, which is retried after one probe period.
    async fn expand_pvcs(&mut self, group: &ObservedReplicaGroup) -> Result<Option<String>, Error> {
        let mutations = replication::build_pvc_expansions(group);
        if let Some((rejected_at, message)) = &self.rejected_expansion
            && !mutations.is_empty()
            && rejected_at.elapsed() < self.get_probe_period()
        {
            return Ok(Some(message.clone()));
        }
        let mut rejection = None;
        for mutation in mutations {
            rejection = rejection.or(self.client.send_mutations(&[mutation]).await?);
        }
        self.rejected_expansion = rejection.clone().map(|message| (Instant::now(), message));
        Ok(rejection)
    }

    /// Records the Event of `result`, or else a warning if the group has just become blocked.
    async fn record_events(&mut self, result: &ReconcileResult) {
        let blocked_event = match &result.activity {
            Some(GroupActivity::Blocked(message)) if !self.is_blocked => Some(GroupEvent {
                reason: BLOCKED_REASON.into(),
                message: message.clone(),
                is_warning: true,
            }),
            _ => None,
        };
        self.is_blocked = matches!(result.activity, Some(GroupActivity::Blocked(_)));
        if let Some(event) = result.event.as_ref().or(blocked_event.as_ref()) {
            self.client.record_event(&self.name, &self.uid, event).await;
        }
    }
}

/// Returns where to run the `hasData` command, if the group's request waits for its result.
fn find_data_check_target(group: &ObservedReplicaGroup) -> Option<DataCheckTarget> {
    let request = group
        .get_active_request()
        .filter(|request| group.needs_data_check(request))?;
    let instance = group
        .find_healthy_leader()
        .or(group.instances.first().filter(|_| !group.has_role_probe()))?;
    Some(DataCheckTarget {
        request_id: request.id.clone(),
        pod: instance.name().to_owned(),
        run_id: instance.run_id.clone(),
        exec: group.build_exec_command(group.spec.has_data_command.clone()),
    })
}
