//! Runs the FederatedHPAs. Those of one namespace decide together, so that they share each member's
//! pod watch and resource metrics.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use futures::StreamExt;
use futures::future::join_all;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

use super::FederationContext;
use super::metrics_reader::{MemberSnapshot, PodWatch};
use crate::api::ValidationErrors;
use crate::api::autoscaling::{AutoscalerSpec, AutoscalerStatus, FEDERATED_HPA, MetricSource};
use crate::api::binding::TargetCluster;
use crate::api::condition::{Condition, set_transition_times, truncate_timestamp_to_second};
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::selector::LabelSelector;
use crate::federation::autoscaler::{
    ABLE_TO_SCALE, MemberObservation, SCALING_ACTIVE, ScalingHistory, decide_replicas,
};
use crate::runtime::client::ListQuery;
use crate::runtime::reflector::Reflector;
use crate::runtime::task::spawn_task;

/// The autoscalers of one namespace that send requests at the same time.
const MAX_CONCURRENT_AUTOSCALERS: usize = 32;

/// A stored FederatedHPA. A change of its status alone leaves it equal.
struct Autoscaler {
    key: ObjectKey,
    uid: String,
    generation: i64,
    spec: Result<AutoscalerSpec, ValidationErrors>,
    initial_status: AutoscalerStatus,
}

impl PartialEq for Autoscaler {
    fn eq(&self, other: &Self) -> bool {
        (&self.uid, self.generation) == (&other.uid, other.generation)
    }
}

/// What an autoscaler keeps between decisions.
struct AutoscalerState {
    history: ScalingHistory,
    stored_status: AutoscalerStatus,
}

/// The template that an autoscaler scales.
struct ScaleTarget {
    replicas: i64,
    pod_selector: LabelSelector,
    clusters: Vec<TargetCluster>,
}

/// By cluster name. The error is the cause.
type Snapshots = HashMap<String, Result<MemberSnapshot, String>>;

pub(super) async fn run_autoscalers(context: &Arc<FederationContext>) {
    let decode = |object: Value| {
        Arc::new(Autoscaler {
            key: object.to_key(),
            uid: object.get_metadata_field("uid").to_owned(),
            generation: object.generation(),
            spec: AutoscalerSpec::from_object(&object),
            initial_status: AutoscalerStatus::deserialize(&object["status"]).unwrap_or_default(),
        })
    };
    let mut autoscalers =
        Reflector::watch_projections(&context.hub, vec![ListQuery::new(FEDERATED_HPA)], decode);
    let mut tasks = HashMap::new();
    loop {
        autoscalers.wait_for_change().await;
        let mut by_namespace: BTreeMap<String, Vec<_>> = BTreeMap::new();
        for autoscaler in autoscalers.list_values() {
            by_namespace
                .entry(autoscaler.key.namespace().to_owned())
                .or_default()
                .push(autoscaler);
        }
        tasks.retain(|namespace, _| by_namespace.contains_key(namespace));
        for (namespace, current) in by_namespace {
            let (sender, _) = tasks.entry(namespace.clone()).or_insert_with(|| {
                let (sender, receiver) = watch::channel(current.clone());
                (
                    sender,
                    spawn_task(run_namespace(context.clone(), namespace, receiver)),
                )
            });
            sender.send_if_modified(|previous| {
                std::mem::replace(previous, current.clone()) != current
            });
        }
    }
}

async fn run_namespace(
    context: Arc<FederationContext>,
    namespace: String,
    mut updates: watch::Receiver<Vec<Arc<Autoscaler>>>,
) {
    let mut states: HashMap<String, AutoscalerState> = HashMap::new();
    let mut pod_watches: HashMap<String, PodWatch> = HashMap::new();
    loop {
        let period = context.config.horizontal_pod_autoscaler_sync_period;
        let next_round = tokio::time::sleep(period);
        // A series of edits causes one early round.
        let earliest_round = tokio::time::sleep(period / 15);
        let autoscalers = updates.borrow_and_update().clone();
        let mut counts_by_target: HashMap<ObjectKey, usize> = HashMap::new();
        for spec in autoscalers.iter().flat_map(|autoscaler| &autoscaler.spec) {
            *counts_by_target
                .entry(spec.scale_target_ref.to_key(&namespace))
                .or_default() += 1;
        }
        let reads: Vec<_> = autoscalers
            .iter()
            .map(|autoscaler| read_target(&context, autoscaler, &counts_by_target))
            .collect();
        let targets: Vec<_> = futures::stream::iter(reads)
            .buffered(MAX_CONCURRENT_AUTOSCALERS)
            .collect()
            .await;

        let clusters: BTreeSet<&String> = targets
            .iter()
            .flatten()
            .flat_map(|target| &target.clusters)
            .map(|cluster| &cluster.name)
            .collect();
        let mut previous_watches = std::mem::take(&mut pod_watches);
        for (cluster, client) in clusters
            .into_iter()
            .filter_map(|name| Some((name, context.get_member_client(name)?)))
        {
            let previous = previous_watches
                .remove(cluster)
                .filter(|watch| watch.client_id == client.0);
            pod_watches.insert(
                cluster.clone(),
                previous.unwrap_or_else(|| PodWatch::new(client, &namespace)),
            );
        }
        drop(previous_watches);
        let needs_resource_metrics = (autoscalers
            .iter()
            .flat_map(|autoscaler| &autoscaler.spec)
            .flat_map(|spec| &spec.metrics))
        .any(|metric| matches!(metric.get_source(), Some(MetricSource::Resource(_))));
        let reads = pod_watches
            .values()
            .map(|watch| watch.clone().take_snapshot(needs_resource_metrics));
        let results = join_all(reads).await;
        let snapshots: Snapshots = pod_watches.keys().cloned().zip(results).collect();

        let mut decisions = Vec::new();
        for (autoscaler, target) in std::iter::zip(&autoscalers, targets) {
            let state = states
                .remove(&autoscaler.uid)
                .unwrap_or_else(|| AutoscalerState {
                    history: ScalingHistory::default(),
                    stored_status: autoscaler.initial_status.clone(),
                });
            decisions.push(reconcile_autoscaler(
                &context, autoscaler, target, &snapshots, state,
            ));
        }
        states = futures::stream::iter(decisions)
            .buffer_unordered(MAX_CONCURRENT_AUTOSCALERS)
            .collect()
            .await;
        drop(snapshots);
        earliest_round.await;
        tokio::select! {
            () = next_round => {}
            Ok(()) = updates.changed() => {}
        }
    }
}

/// The error is the condition that explains why nothing is scaled.
async fn read_target(
    context: &FederationContext,
    autoscaler: &Autoscaler,
    counts_by_target: &HashMap<ObjectKey, usize>,
) -> Result<ScaleTarget, Condition> {
    let build_inactive =
        |reason, message: &str| Condition::new(SCALING_ACTIVE, false, reason, message);
    let build_unreadable = |message: String| build_inactive("FailedGetScale", &message);
    let spec = autoscaler
        .spec
        .as_ref()
        .map_err(|errors| build_inactive("InvalidSpec", &errors.to_string()))?;
    let key = spec.scale_target_ref.to_key(autoscaler.key.namespace());
    if counts_by_target.get(&key) > Some(&1) {
        return Err(build_inactive(
            "AmbiguousTarget",
            &format!("another FederatedHPA also scales {key}"),
        ));
    }
    let (template, binding) = tokio::join!(
        context.read_hub_object(&spec.scale_target_ref.api_version, &key),
        context.hub.get_binding(&key)
    );
    let template = template.map_err(build_unreadable)?;
    let interpreters = context.get_interpreters();
    let workload = (interpreters
        .get_workload(&template)
        .map_err(|error| build_unreadable(error.to_string()))?)
    .ok_or_else(|| build_unreadable(format!("{key} has no replica count")))?;
    let pod_selector = (interpreters
        .get_pod_selector(&template)
        .map_err(|error| build_unreadable(error.to_string()))?)
    .ok_or_else(|| {
        build_inactive(
            "InvalidSelector",
            &format!("{key} has no spec.selector: add a podSelector hook"),
        )
    })?;
    let binding = (binding.map_err(|error| build_unreadable(error.to_string()))?)
        .filter(|binding| !binding.spec.clusters.is_empty())
        .ok_or_else(|| {
            build_inactive(
                "NotScheduled",
                &format!("{key} is not scheduled to any cluster"),
            )
        })?;
    Ok(ScaleTarget {
        replicas: workload.replicas,
        pod_selector,
        clusters: binding.spec.clusters.to_vec(),
    })
}

async fn observe_member<'a>(
    spec: &AutoscalerSpec,
    pod_selector: &LabelSelector,
    cluster: &'a TargetCluster,
    snapshots: &'a Snapshots,
) -> MemberObservation<'a> {
    let mut observation = MemberObservation {
        cluster: &cluster.name,
        assigned_replicas: cluster.replicas,
        pods: Vec::new(),
        samples: Vec::new(),
    };
    let snapshot = match snapshots.get(&cluster.name) {
        Some(snapshot) => snapshot.as_ref().map_err(String::as_str),
        None => Err("the cluster is not ready"),
    };
    observation.pods = snapshot
        .map(|snapshot| snapshot.select_pods(pod_selector))
        .unwrap_or_default();
    for (metric, source) in spec
        .metrics
        .iter()
        .filter_map(|metric| Some((metric, metric.get_source()?)))
    {
        let samples = match (snapshot, source) {
            (Err(cause), _) => Err(cause.to_owned()),
            (Ok(snapshot), MetricSource::Resource(source)) => {
                snapshot.read_resource_samples(source, &observation.pods)
            }
            (Ok(snapshot), MetricSource::Custom(source)) => {
                Box::pin(snapshot.read_custom_samples(metric.type_, source, pod_selector)).await
            }
        };
        observation.samples.push(samples);
    }
    observation
}

/// Returns the autoscaler's UID and its next state.
async fn reconcile_autoscaler(
    context: &FederationContext,
    autoscaler: &Autoscaler,
    target: Result<ScaleTarget, Condition>,
    snapshots: &Snapshots,
    mut state: AutoscalerState,
) -> (String, AutoscalerState) {
    let mut status = AutoscalerStatus {
        observed_generation: autoscaler.generation,
        current_metrics: Vec::new(),
        conditions: target.as_ref().err().cloned().into_iter().collect(),
        ..state.stored_status
    };
    if let (Ok(spec), Ok(target)) = (&autoscaler.spec, &target) {
        let reads = target
            .clusters
            .iter()
            .map(|cluster| observe_member(spec, &target.pod_selector, cluster, snapshots));
        let members = join_all(reads).await;
        let now = Timestamp::now();
        let decision = decide_replicas(spec, target.replicas, &members, &mut state.history, now);
        status.current_replicas = target.replicas;
        status.desired_replicas = decision.desired_replicas;
        status.current_metrics = decision.current_metrics;
        status.conditions = decision.conditions;
        let difference = decision.desired_replicas - target.replicas;
        if difference != 0 {
            let result = context
                .scale_template(
                    autoscaler.key.namespace(),
                    &spec.scale_target_ref,
                    Some(target.replicas),
                    decision.desired_replicas,
                )
                .await;
            status
                .conditions
                .retain(|condition| condition.type_ != ABLE_TO_SCALE);
            let condition = match result {
                Ok(()) => {
                    tracing::info!(autoscaler = %autoscaler.key, from = target.replicas, to = decision.desired_replicas, "scaled");
                    state.history.record_change(difference, now);
                    status.last_scale_time = Some(truncate_timestamp_to_second(now));
                    Condition::new(ABLE_TO_SCALE, true, "SucceededRescale", "")
                }
                Err(cause) => Condition::new(ABLE_TO_SCALE, false, "FailedUpdateScale", &cause),
            };
            status.conditions.insert(0, condition);
        }
    }
    set_transition_times(
        &mut status.conditions,
        &state.stored_status.conditions,
        Timestamp::now(),
    );
    if status != state.stored_status
        && context
            .write_status(FEDERATED_HPA, &autoscaler.key, &autoscaler.uid, &status)
            .await
            .is_ok()
    {
        state.stored_status = status;
    }
    (autoscaler.uid.clone(), state)
}
