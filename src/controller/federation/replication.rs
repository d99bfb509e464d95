//! Carries out each ReplicationPolicy: stores every decision in its status, and then writes it to
//! the members.

mod hub_state;
mod member;
mod metrics;
mod observer;
mod routes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tracing::Instrument;

use self::member::MemberClient;
use self::metrics::PolicyMetrics;
pub(crate) use self::metrics::ReplicationMetrics;
use self::observer::{MemberSnapshot, ObserverInput, observe_member};
use super::FederationContext;
use crate::api::binding::ResourceBinding;
use crate::api::condition::{
    Condition, SCHEDULED, ScheduledReason, find_condition, set_transition_times,
};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::replication::{
    PromotionPhase, PromotionRequest, PromotionType, READY, REPLICATION_POLICY, ReplicationSpec,
    ReplicationStatus, Topology,
};
use crate::api::{CLUSTER_DEFINITION, DATABASE};
use crate::database::render::cross_cluster::{ReplicationState, validate_replicated_definition};
use crate::federation::replication::{
    Decision, DecisionInput, MemberObservations, Timers, build_status, decide_next_step,
    is_record_due, list_managed_clusters, list_unfenced_clusters,
};
use crate::runtime::client::{ApiRequest, Error, ListQuery, METADATA_ONLY, build_object_path};
use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// How often the policy and the binding are read while no member reports.
const HUB_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum interval between writes of a status in which only a lag has changed.
const LAG_WRITE_INTERVAL: Duration = Duration::from_secs(10);
/// The observation intervals: for a member that a promotion waits for, while the policy is not
/// ready, and otherwise.
const PROMOTION_INTERVAL: Duration = Duration::from_secs(1);
const DEGRADED_INTERVAL: Duration = Duration::from_secs(2);
const STEADY_INTERVAL: Duration = Duration::from_secs(4);

pub(super) async fn run_replication_policies(context: &Arc<FederationContext>) {
    tokio::join!(
        context.run_for_each_object(REPLICATION_POLICY, run_policy),
        hub_state::release_unmanaged_databases(context),
    );
}

async fn run_policy(context: Arc<FederationContext>, object: Value) {
    let key = object.to_key();
    let spec = match ReplicationSpec::from_object(&object) {
        Ok(spec) => spec,
        Err(errors) => return report_invalid_policy(&context, &key, &errors.to_string()).await,
    };
    let (snapshot_sender, mut snapshots) = mpsc::channel(16);
    let span = tracing::info_span!("replication", policy = %key);
    let mut controller = PolicyController {
        database: DATABASE.build_key(key.namespace(), &spec.database),
        metrics: PolicyMetrics::new(context.signals.replication_metrics.clone(), &key),
        generation: (
            object.get_metadata_field("uid").to_owned(),
            object.generation(),
        ),
        observers: BTreeMap::new(),
        snapshots: BTreeMap::new(),
        last_request_id: String::new(),
        timers: Timers::default(),
        stored_state: None,
        started_at: Instant::now(),
        status_written_at: Instant::now(),
        snapshot_sender,
        context,
        key,
        spec,
    };
    let control_loop = async {
        loop {
            if let Err(error) = controller.reconcile_policy().await {
                tracing::debug!(%error, "cannot reconcile the policy");
            }
            let mut received = Vec::new();
            let interval = match controller.observers.is_empty() {
                true => STEADY_INTERVAL,
                false => HUB_POLL_INTERVAL,
            };
            _ = tokio::time::timeout(interval, snapshots.recv_many(&mut received, 64)).await;
            controller.snapshots.extend(received);
        }
    };
    control_loop.instrument(span).await;
}

/// Keeps the stored topology, which a corrected policy continues with.
async fn report_invalid_policy(context: &FederationContext, key: &ObjectKey, cause: &str) {
    let path = build_object_path(REPLICATION_POLICY, key.namespace(), key.name());
    let write_condition = async || {
        let Some(policy) = context.hub.get_object(&*path).await? else {
            return Ok(());
        };
        let stored = ReplicationStatus::from_object(&policy).map_err(Box::new)?;
        let status = build_rejection(&stored, "Invalid", cause);
        write_status(context, &policy, &stored, status)
            .await
            .map(drop)
    };
    while let Err(error) = write_condition().await {
        tracing::debug!(%error, policy = %key, "cannot write the status");
        tokio::time::sleep(super::RETRY_INTERVAL).await;
    }
}

fn build_rejection(stored: &ReplicationStatus, reason: &str, cause: &str) -> ReplicationStatus {
    ReplicationStatus {
        conditions: vec![Condition::new(READY, false, reason, cause)],
        clusters: Vec::new(),
        ..stored.clone()
    }
}

/// Replaces the `stored` status of `policy`, unless the policy has changed since it was read.
async fn write_status(
    context: &FederationContext,
    policy: &Value,
    stored: &ReplicationStatus,
    mut status: ReplicationStatus,
) -> Result<(), Error> {
    status.observed_generation = policy.generation();
    set_transition_times(&mut status.conditions, &stored.conditions, Timestamp::now());
    if status != *stored {
        let path = build_object_path(REPLICATION_POLICY, policy.namespace(), policy.name());
        let request = ApiRequest::set_status(path, policy.resource_version(), &status);
        context
            .hub
            .send_request(request.with_accept(METADATA_ONLY))
            .await?;
    }
    Ok(())
}

struct PolicyController {
    context: Arc<FederationContext>,
    key: ObjectKey,
    /// The UID and the generation that `spec` belongs to.
    generation: (String, i64),
    spec: ReplicationSpec,
    database: ObjectKey,
    /// One task for each member, so that a dead one delays no other.
    observers: BTreeMap<String, (watch::Sender<ObserverInput>, AbortOnDropHandle<()>)>,
    snapshot_sender: mpsc::Sender<(String, Option<MemberSnapshot>)>,
    /// `None` for an unreachable member.
    snapshots: BTreeMap<String, Option<MemberSnapshot>>,
    last_request_id: String,
    timers: Timers,
    stored_state: Option<ReplicationState>,
    metrics: PolicyMetrics,
    started_at: Instant,
    status_written_at: Instant,
}

impl PolicyController {
    async fn reconcile_policy(&mut self) -> Result<(), Error> {
        let context = self.context.clone();
        let path = build_object_path(REPLICATION_POLICY, self.key.namespace(), self.key.name());
        let (policy, binding) = tokio::try_join!(
            context.hub.get_object(path),
            context.hub.get_binding(&self.database)
        )?;
        let Some(policy) = policy.filter(|policy| {
            (policy.get_metadata_field("uid"), policy.generation())
                == (&*self.generation.0, self.generation.1)
        }) else {
            return Ok(());
        };
        let stored = ReplicationStatus::from_object(&policy).map_err(Box::new)?;
        let placement = binding.as_ref().map(list_placement).unwrap_or_default();
        let Some(binding) = binding.filter(|_| !placement.is_empty()) else {
            self.metrics.clear_series();
            self.observers.clear();
            let cause = format!("{} does not exist, or is not scheduled", self.database);
            let status = build_rejection(&stored, "NoDatabase", &cause);
            return write_status(&context, &policy, &stored, status).await;
        };
        let database_uid = &binding.spec.resource.uid;
        // The topology of an earlier database of this name says nothing about this one.
        let current = Some(stored.clone()).filter(|stored| stored.database_uid == *database_uid);
        let current = current.unwrap_or_default();
        if current.topology.is_none()
            && let Some(other) = self.find_prior_policy(&policy).await?
        {
            let cause = format!("ReplicationPolicy {other} already names the database");
            let status = build_rejection(&stored, "Duplicate", &cause);
            return write_status(&context, &policy, &stored, status).await;
        }
        if current.topology.is_none()
            && let Some(cause) = self.find_definition_error().await?
        {
            let status = build_rejection(&current, "NotAccepted", &cause);
            return write_status(&context, &policy, &stored, status).await;
        }
        let request = PromotionRequest::from_policy(&policy);
        if let Some(request) = &request {
            self.refresh_snapshots(&request.id);
        }
        let managed = current.topology.iter().flat_map(list_managed_clusters);
        let Some(members) = self.collect_observations(managed.chain(&placement).collect()) else {
            return Ok(());
        };

        let primary = (current.topology.as_ref())
            .and_then(|topology| self.snapshots.get(&topology.primary)?.as_ref());
        let input = DecisionInput {
            spec: &self.spec,
            status: &current,
            request: request.as_ref(),
            placement: &placement,
            is_primary_evicted: (current.topology.as_ref())
                .is_some_and(|topology| is_retained_primary(&binding, &topology.primary)),
            pending_update: primary.and_then(MemberSnapshot::get_pending_update),
            members: &members,
            now: self.started_at.elapsed(),
        };
        let decision = match decide_next_step(input, &mut self.timers) {
            Ok(decision) => decision,
            Err(cause) => {
                let status = build_rejection(&current, "NotAccepted", &cause);
                return write_status(&context, &policy, &stored, status).await;
            }
        };
        let status = ReplicationStatus {
            database_uid: database_uid.clone(),
            ..build_status(&input, &decision)
        };
        self.metrics.set_series(&status);
        let is_ready = status.conditions.iter().all(Condition::is_true);
        if is_switchover_start(&decision.topology)
            && decision.topology != current.topology.clone().unwrap_or_default()
        {
            self.run_checkpoint(&decision.topology, &members).await;
        }
        if self.status_written_at.elapsed() >= LAG_WRITE_INTERVAL
            || differs_beyond_lag(&status, &stored)
            || stored.observed_generation != policy.generation()
        {
            write_status(&context, &policy, &stored, status).await?;
            self.status_written_at = Instant::now();
        }
        if let Some(promotion) = &decision.promotion
            && decision.promotion != current.promotion
        {
            tracing::info!(phase = %promotion.phase, "{}", promotion.message);
        }
        self.execute_decision(&decision, database_uid, &members, is_ready)
            .await
    }

    /// Returns why the database's definition cannot be replicated, if it cannot.
    async fn find_definition_error(&self) -> Result<Option<String>, Error> {
        let (hub, key) = (&self.context.hub, &self.database);
        let path = build_object_path(DATABASE, key.namespace(), key.name());
        let database = hub.get_object(path).await?.unwrap_or_default();
        let name = (database["spec"]["clusterDefinitionRef"].as_str()).unwrap_or_default();
        let path = build_object_path(CLUSTER_DEFINITION, "", name);
        let Some(definition) = hub.get_object(path).await? else {
            return Ok(Some(format!("{key}: ClusterDefinition {name:?} not found")));
        };
        let result = validate_replicated_definition(&database, &definition);
        Ok(result.err().map(|error| format!("{key}: {error}")))
    }

    /// Returns the name of another policy of the same database that takes precedence.
    async fn find_prior_policy(&self, policy: &Value) -> Result<Option<String>, Error> {
        let query = ListQuery {
            namespace: self.key.namespace().to_owned(),
            ..ListQuery::new(REPLICATION_POLICY)
        };
        let policies = self.context.hub.list_objects(&query).await?;
        let first = (policies.iter())
            .filter(|other| other["spec"]["database"] == policy["spec"]["database"])
            .min_by_key(|other| {
                let is_new = other["status"]["topology"].is_null();
                (
                    is_new,
                    other.get_metadata_field("creationTimestamp"),
                    other.name(),
                )
            });
        Ok((first.map(|first| first.name().to_owned())).filter(|name| name != policy.name()))
    }

    /// Reads the reachable members again before a new request is decided. Their snapshots can be
    /// seconds apart, so that a standby streams in its own and not in the primary's.
    fn refresh_snapshots(&mut self, request_id: &str) {
        if self.last_request_id != request_id {
            request_id.clone_into(&mut self.last_request_id);
            self.snapshots.retain(|_, snapshot| snapshot.is_none());
            for (sender, _) in self.observers.values() {
                sender.send_modify(|_| {});
            }
        }
    }

    /// Observes exactly `clusters`. Returns `None` until each has a first result.
    fn collect_observations(&mut self, clusters: BTreeSet<&String>) -> Option<MemberObservations> {
        self.observers.retain(|name, _| clusters.contains(name));
        self.snapshots
            .retain(|name, _| self.observers.contains_key(name));
        for name in clusters {
            self.observers.entry(name.clone()).or_insert_with(|| {
                let (input, inputs) = watch::channel(ObserverInput {
                    topology: None,
                    interval: DEGRADED_INTERVAL,
                    polls_leader: false,
                });
                let task = observe_member(
                    self.context.clone(),
                    (name.clone(), self.database.clone(), self.spec.expose),
                    inputs,
                    self.snapshot_sender.clone(),
                );
                (input, spawn_task(task.in_current_span()))
            });
        }
        let observations = self.snapshots.iter().filter_map(|(name, snapshot)| {
            Some((name.clone(), snapshot.as_ref()?.observation.clone()))
        });
        (self.snapshots.len() == self.observers.len()).then(|| observations.collect())
    }

    fn build_member_client(&self, cluster: &str) -> Option<MemberClient<'_>> {
        Some(MemberClient {
            client: self.context.get_member_client(cluster)?.1,
            namespace: self.key.namespace(),
            snapshot: self.snapshots.get(cluster)?.as_ref()?,
        })
    }

    /// Patroni demotes a primary without a checkpoint, and writes pause until it has recovered.
    async fn run_checkpoint(&self, topology: &Topology, members: &MemberObservations) {
        let leader = (members.get(&topology.primary)).and_then(|member| member.find_leader());
        if let Some((client, leader)) = self.build_member_client(&topology.primary).zip(leader) {
            client.run_checkpoint(&leader.name).await;
        }
    }

    /// `decision` must be stored.
    async fn execute_decision(
        &mut self,
        decision: &Decision,
        database_uid: &str,
        members: &MemberObservations,
        is_ready: bool,
    ) -> Result<(), Error> {
        let topology = &decision.topology;
        let state = ReplicationState {
            namespace: self.database.namespace().to_owned(),
            database: self.database.name().to_owned(),
            database_uid: database_uid.to_owned(),
            expose: self.spec.expose,
            origin: topology.origin.clone(),
            primary: topology.primary.clone(),
            successor: (topology.transition.as_ref()).and_then(|step| step.target.clone()),
            unfenced: list_unfenced_clusters(topology, members),
        };
        if self.stored_state.as_ref() != Some(&state) {
            if !hub_state::store_state(&self.context.hub, &state, members).await? {
                return Ok(());
            }
            self.stored_state = Some(state);
        }
        for (cluster, (sender, _)) in &self.observers {
            let polls_leader = is_awaited_by_promotion(decision, cluster);
            let interval = if polls_leader {
                PROMOTION_INTERVAL
            } else if is_ready && topology.transition.is_none() {
                STEADY_INTERVAL
            } else {
                DEGRADED_INTERVAL
            };
            let input = ObserverInput {
                topology: Some(topology.clone()),
                interval,
                polls_leader,
            };
            sender.send_if_modified(|last| std::mem::replace(last, input.clone()) != input);
        }

        // The primary goes last, so that a reachable former primary is fenced before the promotion.
        let (primary, standbys): (Vec<_>, Vec<_>) = (list_managed_clusters(topology).into_iter())
            .partition(|name| **name == topology.primary);
        for clusters in [standbys, primary] {
            let writes = clusters.into_iter().map(async |name| {
                if self.write_member(decision, name).await
                    && let Some((sender, _)) = self.observers.get(name)
                {
                    sender.send_modify(|_| {});
                }
            });
            join_all(writes).await;
        }
        Ok(())
    }

    /// Returns whether the member was changed.
    async fn write_member(&self, decision: &Decision, cluster: &str) -> bool {
        let Some(client) = self.build_member_client(cluster) else {
            return false;
        };
        let topology = &decision.topology;
        let result = if is_record_due(topology, cluster, &client.snapshot.observation) {
            client.write_record(topology, cluster).await
        } else {
            let is_primary = cluster == topology.primary;
            client
                .write_update_approval(is_primary, decision.approves_update)
                .await
        };
        result.unwrap_or_else(|error| {
            if !error.is_conflict() {
                tracing::warn!(%error, cluster, "cannot write to the member");
            }
            false
        })
    }
}

fn list_placement(binding: &ResourceBinding) -> BTreeSet<String> {
    let names = binding.spec.list_target_clusters().into_iter();
    names.map(str::to_owned).collect()
}

/// The condition can still name the previous primary.
fn is_retained_primary(binding: &ResourceBinding, primary: &str) -> bool {
    find_condition(&binding.status.conditions, SCHEDULED).is_some_and(|condition| {
        condition.has_reason(ScheduledReason::PrimaryRetained)
            && condition.message.split(' ').next() == Some(primary)
    })
}

fn is_switchover_start(topology: &Topology) -> bool {
    topology.transition.as_ref().is_some_and(|transition| {
        transition.type_ == PromotionType::Switchover && transition.revision == topology.revision
    })
}

/// Whether a switchover or a failover waits for a change in `cluster`.
fn is_awaited_by_promotion(decision: &Decision, cluster: &str) -> bool {
    let is_primary = cluster == decision.topology.primary;
    match &decision.topology.transition {
        Some(transition) if transition.type_ == PromotionType::Failover => !is_primary,
        Some(transition) if transition.position.is_some() => {
            transition.target.as_deref() == Some(cluster)
        }
        Some(_) => is_primary,
        None => {
            is_primary
                && (decision.promotion.iter())
                    .any(|promotion| promotion.phase == PromotionPhase::Running)
        }
    }
}

fn differs_beyond_lag(first: &ReplicationStatus, second: &ReplicationStatus) -> bool {
    let [first, second] = [first, second].map(|status| {
        let mut status = status.clone();
        status.observed_generation = 0;
        (status.clusters.iter_mut()).for_each(|cluster| cluster.lag_bytes = None);
        (status.conditions.iter_mut()).for_each(|condition| condition.last_transition_time = None);
        status
    });
    first != second
}
