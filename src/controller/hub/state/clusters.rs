//! The Cluster controller: connects a member for each Cluster, and writes the Cluster's status and
//! taints.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::cache::HubCache;
use super::effect::{EffectQueue, HubEffect};
use super::event::HubTime;
use super::metadata_cache::UpdateKind;
use super::template_store::TemplateRange;
use super::watches::HubWatchKey;
use crate::api::cluster::{Cluster, ClusterStatus};
use crate::api::condition::{self, Condition, ReadyReason};
use crate::api::labels::CLUSTER_NAMESPACE;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey, escape_control_chars};
use crate::api::taint_policy::TaintPolicy;
use crate::api::{self, ValidationErrors};
use crate::controller::member::{MemberConnection, ProbeOutcome};
use crate::propagation::plan::{EXPANDED_KINDS, PlanContext};
use crate::propagation::scheduler::{compute_desired_taints, is_majority_ready};
use crate::propagation::status::ClusterName;
use crate::runtime::client::{Error, WatcherEvent};
use crate::runtime::queue::{PriorityWorkQueue, QueuePriority};
use crate::runtime::task::PanicBackoff;

/// All Clusters can change at once, and each status lists every served kind.
const MAX_CONCURRENT_CLUSTER_WRITES: usize = 4;

/// A merge patch of a Cluster's `status` or `spec`.
#[derive(Debug, PartialEq)]
pub(crate) enum ClusterChange {
    Status(Value),
    Spec(Value),
}

pub(crate) struct ClusterPatch {
    pub(crate) cluster: String,
    /// The precondition of the patch.
    pub(crate) resource_version: u64,
    pub(crate) change: ClusterChange,
}

/// A member whose controller is running or restarting.
#[derive(Default)]
struct RegisteredMember {
    name: ClusterName,
    reported_status: Option<ClusterStatus>,
    is_probe_failing: bool,
    /// The start of the last successful probe that was reported.
    last_successful_probe_time: Option<Instant>,
    /// The resource version of the last patch, so that each version is patched once.
    patched_version: Option<u64>,
    panic_backoff: PanicBackoff,
}

pub(crate) struct ClusterController {
    failure_threshold: Duration,
    members: BTreeMap<Arc<str>, RegisteredMember>,
    /// The members that have not reported since their controller panicked, each with the time of
    /// its restart unless that has happened.
    restarting_members: BTreeMap<Arc<str>, Option<Instant>>,
    /// Whether most Clusters were ready at the last reconcile.
    was_majority_ready: bool,
    has_readiness_change: bool,
    credentials: HashMap<ObjectKey, Arc<Value>>,
    /// Set by the first reconcile, so that a standby renews no token.
    is_renewing_tokens: bool,
    taint_policies: BTreeMap<ObjectKey, Result<TaintPolicy, ValidationErrors>>,
    last_majority_failure_at: Option<Instant>,
    /// The Clusters that fail validation, each with its Ready condition unless that is stored.
    invalid_clusters: HashMap<String, Option<Condition>>,
    /// Clusters whose connection, status or taints may be outdated.
    dirty_clusters: BTreeSet<String>,
    write_queue: PriorityWorkQueue<String>,
    /// The Clusters with a patch in flight, and whether each must be requeued after it.
    in_flight_writes: HashMap<String, bool>,
}

/// Lookups.
impl ClusterController {
    pub(crate) fn new(failure_threshold: Duration) -> Self {
        Self {
            failure_threshold,
            members: BTreeMap::new(),
            restarting_members: BTreeMap::new(),
            was_majority_ready: false,
            has_readiness_change: false,
            credentials: HashMap::new(),
            is_renewing_tokens: false,
            taint_policies: BTreeMap::new(),
            last_majority_failure_at: None,
            invalid_clusters: HashMap::new(),
            dirty_clusters: BTreeSet::new(),
            write_queue: PriorityWorkQueue::default(),
            in_flight_writes: HashMap::new(),
        }
    }

    /// The name of a connected member, as the one allocation that all its work shares.
    pub(crate) fn get_member_name(&self, cluster: &str) -> Option<ClusterName> {
        Some(self.members.get(cluster)?.name.clone())
    }

    /// True from the first failed probe, which is before the Cluster is not ready.
    pub(crate) fn is_probe_failing(&self, cluster: &str) -> bool {
        self.members
            .get(cluster)
            .is_some_and(|member| member.is_probe_failing)
    }

    pub(crate) fn get_last_successful_probe_time(&self, cluster: &str) -> Option<Instant> {
        self.members.get(cluster)?.last_successful_probe_time
    }

    pub(crate) fn count_restarting_members(&self) -> usize {
        self.restarting_members.len()
    }

    /// When the next member's controller restarts.
    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.restarting_members.values().flatten().min().copied()
    }

    /// Whether the next reconcile may start a member's controller.
    pub(crate) fn is_member_start_due(&self, now: Instant) -> bool {
        self.get_next_deadline()
            .is_some_and(|deadline| deadline <= now)
            || (self.dirty_clusters.iter()).any(|name| !self.members.contains_key(name.as_str()))
    }

    fn is_member_stopped(&self, cluster: &str) -> bool {
        self.restarting_members
            .get(cluster)
            .is_some_and(Option::is_some)
    }

    pub(crate) fn get_taint_policy(
        &self,
        key: &ObjectKey,
    ) -> Option<&Result<TaintPolicy, ValidationErrors>> {
        self.taint_policies.get(key)
    }
}

/// Event handlers.
impl ClusterController {
    pub(crate) fn handle_cluster_applied(
        &mut self,
        object: &Value,
        update: UpdateKind,
        cache: &mut HubCache,
    ) {
        let name = object.name();
        let previous = cache.context.get_cluster(name).cloned();
        self.dirty_clusters.insert(name.to_owned());
        self.invalid_clusters.remove(name);
        if let Err(errors) = cache.context.insert_object(object) {
            let message = errors.to_string();
            if update == UpdateKind::Edit {
                tracing::warn!(
                    cluster = name,
                    cause = escape_control_chars(&message),
                    "Cluster failed validation"
                );
            }
            let ready = Condition::from_ready_reason(ReadyReason::InvalidCluster, &message);
            let is_stored = object["status"]["conditions"][0]["message"] == ready.message.as_str();
            self.invalid_clusters
                .insert(name.to_owned(), (!is_stored).then_some(ready));
        }
        let Some(current) = cache.context.get_cluster(name) else {
            return;
        };
        if let Some(secret) = &current.spec.secret_ref {
            cache
                .watches
                .ensure_watch(HubWatchKey::Credentials(secret.namespace.as_str().into()));
        }
        let has_readiness_change = (previous.as_ref())
            .is_none_or(|previous| previous.get_readiness() != current.get_readiness());
        self.has_readiness_change |= has_readiness_change;
        let templates = &mut cache.templates;
        let Some(previous) = previous.filter(|_| update == UpdateKind::StatusOnly) else {
            return templates.enqueue_all_templates();
        };
        if has_readiness_change
            || previous.status.kubernetes_version != current.status.kubernetes_version
        {
            templates.enqueue_bound_templates([TemplateRange::All]);
        } else if previous.status.api_enablements != current.status.api_enablements {
            templates
                .enqueue_bound_templates(list_discovery_ranges(&previous.status, &current.status));
        }
        if previous.status.resource_summary != current.status.resource_summary {
            templates.enqueue_unscheduled_templates();
        }
        if previous.status.node_summary != current.status.node_summary
            || previous.free_resources.is_some() != current.free_resources.is_some()
        {
            let readers = cache.node_count_readers.iter().cloned();
            templates.enqueue_bound_templates(readers.map(TemplateRange::Key));
        }
    }

    pub(crate) fn handle_cluster_deleted(
        &mut self,
        key: &ObjectKey,
        cache: &mut HubCache,
        effects: &mut EffectQueue,
    ) {
        cache.context.remove_object(key);
        self.invalid_clusters.remove(key.name());
        if let Some((name, _)) = self.members.remove_entry(key.name()) {
            effects.push(HubEffect::DisconnectMember(name.clone()));
            effects.push(HubEffect::RemoveMemberMetrics(name));
        }
        self.restarting_members.remove(key.name());
        self.has_readiness_change = true;
        cache.templates.remove_cluster_work(key.name());
        cache.templates.enqueue_all_templates();
    }

    /// `object` is `None` for a deleted policy.
    pub(crate) fn handle_taint_policy_change(
        &mut self,
        key: &ObjectKey,
        object: Option<&Value>,
        context: &PlanContext,
    ) {
        match object {
            Some(object) => self
                .taint_policies
                .insert(key.clone(), TaintPolicy::from_object(object)),
            None => self.taint_policies.remove(key),
        };
        self.enqueue_all_clusters(context);
    }

    pub(crate) fn handle_secret_event(
        &mut self,
        namespace: &str,
        event: WatcherEvent<Value>,
        context: &PlanContext,
        effects: &mut EffectQueue,
    ) {
        match &event {
            WatcherEvent::Listed(secrets) => {
                self.credentials
                    .retain(|key, _| key.namespace() != namespace);
                self.credentials.extend(
                    secrets
                        .iter()
                        .map(|secret| (secret.to_key(), Arc::new(secret.clone()))),
                );
                self.enqueue_all_clusters(context);
            }
            WatcherEvent::Applied(secret) => {
                self.credentials
                    .insert(secret.to_key(), Arc::new(secret.clone()));
                self.enqueue_credential_users(&secret.to_key(), context);
            }
            WatcherEvent::Deleted(secret) => {
                self.credentials.remove(&secret.to_key());
                self.enqueue_credential_users(&secret.to_key(), context);
            }
            WatcherEvent::Failed(_) => return,
        }
        if self.is_renewing_tokens && namespace == CLUSTER_NAMESPACE {
            effects.push(HubEffect::UpdateTokenRenewals(Box::new(event)));
        }
    }

    pub(crate) fn handle_cluster_status(&mut self, cluster: &str, status: ClusterStatus) {
        if !self.is_member_stopped(cluster)
            && let Some(member) = self.members.get_mut(cluster)
        {
            self.restarting_members.remove(cluster);
            member.reported_status = Some(status);
            // Each probe also retries a failed patch.
            member.patched_version = None;
            self.dirty_clusters.insert(cluster.to_owned());
        }
    }

    pub(crate) fn handle_probe_outcome(&mut self, cluster: &str, outcome: ProbeOutcome) {
        if !self.is_member_stopped(cluster)
            && let Some(member) = self.members.get_mut(cluster)
        {
            member.is_probe_failing = outcome == ProbeOutcome::Failed;
            if let ProbeOutcome::Succeeded { started_at } = outcome {
                member.last_successful_probe_time = Some(started_at);
            }
        }
    }

    /// Reports `cluster` as not ready, since nothing probes or writes to it until the restart.
    pub(crate) fn handle_member_panic(
        &mut self,
        cluster: Arc<str>,
        context: &PlanContext,
        now: Instant,
        effects: &mut EffectQueue,
    ) {
        let Some(member) = self.members.get_mut(&cluster) else {
            return;
        };
        let backoff = member.panic_backoff.record_panic(now);
        tracing::error!(
            cluster = &*cluster,
            ?backoff,
            "restarting the member's controller after a panic"
        );
        let mut status = (member.reported_status.take())
            .or_else(|| Some(context.get_cluster(&cluster)?.status.clone()))
            .unwrap_or_default();
        status.conditions = vec![Condition::from_ready_reason(
            ReadyReason::ControllerRestarting,
            "the hub's controller of this member panicked and is restarting: see the hub's log",
        )];
        member.reported_status = Some(status);
        member.patched_version = None;
        member.is_probe_failing = true;
        self.dirty_clusters.insert(cluster.to_string());
        self.restarting_members
            .insert(cluster.clone(), Some(now + backoff));
        effects.push(HubEffect::DisconnectMember(cluster));
    }

    pub(crate) fn handle_cluster_patched(&mut self, cluster: String, result: Result<(), Error>) {
        if let Err(error) = result
            && !error.is_not_found()
            && !error.is_conflict()
        {
            tracing::warn!(cluster, %error, "cannot patch the Cluster");
        }
        if self.in_flight_writes.remove(&cluster) == Some(true) {
            self.write_queue.push(cluster, QueuePriority::Normal);
        }
    }

    fn enqueue_all_clusters(&mut self, context: &PlanContext) {
        self.dirty_clusters
            .extend(context.clusters.iter().map(|cluster| cluster.name.clone()));
    }

    fn enqueue_credential_users(&mut self, secret: &ObjectKey, context: &PlanContext) {
        let users = context.clusters.iter().filter(|cluster| {
            cluster.spec.secret_ref.as_ref().is_some_and(|reference| {
                reference.name == secret.name() && reference.namespace == secret.namespace()
            })
        });
        self.dirty_clusters
            .extend(users.map(|cluster| cluster.name.clone()));
    }
}

/// Reconciliation.
impl ClusterController {
    pub(crate) fn reconcile_clusters(
        &mut self,
        cache: &HubCache,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        if !self.is_renewing_tokens {
            self.start_token_renewal(effects);
        }
        if std::mem::take(&mut self.has_readiness_change)
            && self.was_majority_ready != is_majority_ready(&cache.context.clusters)
        {
            self.was_majority_ready = !self.was_majority_ready;
            self.enqueue_all_clusters(&cache.context);
        }
        for name in std::mem::take(&mut self.dirty_clusters) {
            if !self.is_member_stopped(&name)
                && let Some(cluster) = cache.context.get_cluster(&name)
            {
                self.connect_member(cluster, effects);
            }
            self.write_queue.push(name, QueuePriority::Normal);
        }
        if !self.write_queue.is_empty() {
            self.write_queued_clusters(cache, now, effects);
        }
    }

    /// A new controller has no work and no history. As after a start of the hub, its work is planned
    /// again, so that a Job that has run is not recreated.
    pub(crate) fn restart_due_members(
        &mut self,
        cache: &mut HubCache,
        now: Instant,
        effects: &mut EffectQueue,
    ) {
        let due_names: Vec<_> = (self.restarting_members.iter_mut())
            .filter_map(|(name, restart_at)| {
                restart_at
                    .take_if(|time| *time <= now)
                    .map(|_| name.clone())
            })
            .collect();
        for name in due_names {
            if let Some(cluster) = cache.context.get_cluster(&name) {
                self.connect_member(cluster, effects);
                cache.templates.remove_cluster_work(&name);
                cache
                    .templates
                    .enqueue_bound_templates([TemplateRange::All]);
            }
        }
    }

    fn start_token_renewal(&mut self, effects: &mut EffectQueue) {
        self.is_renewing_tokens = true;
        let renewable = self
            .credentials
            .iter()
            .filter(|(key, _)| key.namespace() == CLUSTER_NAMESPACE);
        let secrets = renewable.map(|(_, secret)| Value::clone(secret)).collect();
        effects.push(HubEffect::UpdateTokenRenewals(Box::new(
            WatcherEvent::Listed(secrets),
        )));
    }

    fn connect_member(&mut self, cluster: &Arc<Cluster>, effects: &mut EffectQueue) {
        self.members
            .entry(cluster.name.as_str().into())
            .or_insert_with(|| RegisteredMember {
                name: cluster.name.clone().into(),
                ..RegisteredMember::default()
            });
        let secret =
            get_credential_key(cluster).and_then(|key| self.credentials.get(&key).cloned());
        effects.push(HubEffect::ConnectMember(MemberConnection {
            cluster: cluster.clone(),
            secret,
        }));
    }

    fn write_queued_clusters(&mut self, cache: &HubCache, now: HubTime, effects: &mut EffectQueue) {
        if !self.taint_policies.is_empty() && self.is_majority_failing(&cache.context) {
            self.last_majority_failure_at = Some(now.instant);
        }
        while self.in_flight_writes.len() < MAX_CONCURRENT_CLUSTER_WRITES
            && let Some((name, _)) = self.write_queue.pop()
        {
            if let Some(needs_requeue) = self.in_flight_writes.get_mut(&name) {
                *needs_requeue = true;
                continue;
            }
            let Some(metadata) = cache.metadata.get(&api::CLUSTER.build_key("", &name)) else {
                continue;
            };
            let resource_version = metadata.resource_version;
            let change = match (
                self.invalid_clusters.get(&name),
                cache.context.get_cluster(&name),
            ) {
                (Some(ready), _) => ready
                    .as_ref()
                    .map(|ready| ClusterChange::Status(json!({"conditions": [ready]}))),
                (None, Some(cluster)) => {
                    self.compute_next_cluster_patch(cluster, resource_version, now)
                }
                (None, None) => None,
            };
            if let Some(change) = change {
                self.in_flight_writes.insert(name.clone(), false);
                effects.push(HubEffect::PatchCluster(Box::new(ClusterPatch {
                    cluster: name,
                    resource_version,
                    change,
                })));
            }
        }
    }

    fn is_majority_failing(&self, context: &PlanContext) -> bool {
        let failing_count = self
            .members
            .values()
            .filter(|member| member.is_probe_failing)
            .count();
        failing_count * 2 > self.members.len() || !is_majority_ready(&context.clusters)
    }

    /// Whether taint policies may act. A partitioned hub loses and regains its members one by one,
    /// so the first to fail and the last to recover would appear to have failed alone.
    fn is_cluster_health_reliable(&self, now: Instant) -> bool {
        self.last_majority_failure_at
            .is_none_or(|time| now.duration_since(time) > self.failure_threshold)
    }

    /// Returns the patch of the status if that is outdated, or else of the taints, once per
    /// `resource_version`.
    fn compute_next_cluster_patch(
        &mut self,
        cluster: &Cluster,
        resource_version: u64,
        now: HubTime,
    ) -> Option<ClusterChange> {
        let is_health_reliable = self.is_cluster_health_reliable(now.instant);
        let member = self.members.get_mut(cluster.name.as_str())?;
        if member.patched_version == Some(resource_version) {
            return None;
        }
        let stored = &cluster.status;
        let status = member
            .reported_status
            .clone()
            .map(|status| merge_cluster_status(status, stored, now.timestamp));
        let change = if let Some(status) = status.filter(|status| status != stored) {
            ClusterChange::Status(compute_merge_patch(&json!(stored), json!(status)))
        } else {
            let policies: Vec<_> = self
                .taint_policies
                .values()
                .flatten()
                .filter(|_| is_health_reliable)
                .collect();
            let taints = compute_desired_taints(cluster, &policies, now.timestamp);
            if taints == cluster.spec.taints {
                return None;
            }
            ClusterChange::Spec(json!({"taints": taints}))
        };
        member.patched_version = Some(resource_version);
        Some(change)
    }
}

/// The templates whose plans can depend on a difference in the APIs that a cluster serves.
fn list_discovery_ranges(
    previous: &ClusterStatus,
    current: &ClusterStatus,
) -> Vec<TemplateRange<'static>> {
    let [previous, current] = [previous, current].map(|status| {
        let kinds = status.api_enablements.iter().flat_map(|enablement| {
            (enablement.resources.iter())
                .map(|resource| (&enablement.group_version, &resource.kind))
        });
        kinds.collect::<BTreeSet<_>>()
    });
    // A cluster whose APIs are unknown counts as serving every kind.
    if previous.is_empty() || current.is_empty() {
        return vec![TemplateRange::All];
    }
    (previous.symmetric_difference(&current))
        .map(|(api_version, kind)| GroupKind::new(api_version, kind))
        // These render to objects of other kinds.
        .chain(EXPANDED_KINDS.map(|kind| kind.to_group_kind()))
        .map(|kind| TemplateRange::Kind(kind, None))
        .collect()
}

/// Sets the transition times of `reported`, and keeps the conditions that other controllers write
/// for taint policies.
fn merge_cluster_status(
    mut reported: ClusterStatus,
    stored: &ClusterStatus,
    now: Timestamp,
) -> ClusterStatus {
    condition::set_transition_times(&mut reported.conditions, &stored.conditions, now);
    let is_foreign = |other: &&Condition| {
        condition::find_condition(&reported.conditions, &other.type_).is_none()
    };
    let foreign_conditions: Vec<_> = stored
        .conditions
        .iter()
        .filter(is_foreign)
        .cloned()
        .collect();
    reported.conditions.extend(foreign_conditions);
    reported
}

fn get_credential_key(cluster: &Cluster) -> Option<ObjectKey> {
    cluster
        .spec
        .secret_ref
        .as_ref()
        .map(|secret| api::SECRET.build_key(&secret.namespace, &secret.name))
}

/// The JSON merge patch that turns `stored` into `desired`.
fn compute_merge_patch(stored: &Value, mut desired: Value) -> Value {
    if let (Some(stored_fields), Some(patch)) = (stored.as_object(), desired.as_object_mut()) {
        for (name, stored_value) in stored_fields {
            let field_patch = match patch.remove(name) {
                Some(desired_value) if desired_value == *stored_value => continue,
                Some(desired_value) => compute_merge_patch(stored_value, desired_value),
                None => Value::Null,
            };
            patch.insert(name.clone(), field_patch);
        }
    }
    desired
}
