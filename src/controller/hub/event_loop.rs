//! Feeds events to [`HubState`], and runs a pass of its controllers after each batch.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::executor::EffectExecutor;
use super::install::HubIdentity;
use super::state::{HubEnvironment, HubEvent, HubState, RestartReason, run_pass};
use super::{HubProcess, checkpoint_requests, threads};
use crate::controller::database::DatabaseOperator;
use crate::controller::federation::{FederationControllers, HubSignals};
use crate::controller::member::MemberContext;
use crate::helm::Renderer;
use crate::runtime::queue::sleep_until_deadline;
use crate::runtime::task::spawn_task;

const WATCH_CHANNEL_CAPACITY: usize = 256;
const WATCH_CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
const GAUGE_UPDATE_INTERVAL: Duration = Duration::from_secs(2);
/// Work statuses are received in batches, since a wake-up and a pass cost more than a status.
const WORK_STATUS_BATCH_INTERVAL: Duration = Duration::from_millis(5);

/// Fills the caches immediately, and runs the controllers once `is_leader` is true.
pub(super) async fn run_event_loop(
    process: &HubProcess,
    identity: HubIdentity,
    mut is_leader: watch::Receiver<bool>,
) -> RestartReason {
    let HubProcess {
        client,
        config,
        metrics,
        member_runtime,
        ..
    } = process;
    let (watch_sender, mut watch_messages) = mpsc::channel(WATCH_CHANNEL_CAPACITY);
    let members = Arc::new(MemberContext::new(
        identity.id.clone(),
        config.members.clone(),
        metrics.member_requests.clone(),
        threads::count_usable_cores(),
    ));
    let _gateway = process.gateway.clone().map(|gateway| {
        let serve = gateway.serve_connections(members.directory.clone(), is_leader.clone());
        member_runtime.enter_context(|| spawn_task(serve))
    });
    let operator = DatabaseOperator::new(
        client.clone(),
        &identity.id,
        &config.databases,
        is_leader.clone(),
    );
    let (mut state, effects) = HubState::new(
        &identity,
        config.removal_limit,
        config.members.cluster_failure_threshold,
    );
    // Declared after `state`, so that the members stop before the caches are freed.
    let mut executor = EffectExecutor::new(
        client.clone(),
        watch_sender,
        members.clone(),
        member_runtime.handle().clone(),
        operator,
        Renderer::new(config.renderer.clone()),
        metrics.clone(),
    );
    let signals = HubSignals {
        is_leader: is_leader.clone(),
        interpreters: members.interpreters.subscribe(),
        needs_capacity: members.needs_capacity.subscribe(),
        replication_metrics: metrics.replication.clone(),
    };
    executor.attach_federation(FederationControllers::new(
        client.clone(),
        &identity.id,
        &config.federation,
        signals,
        member_runtime.handle(),
    ));
    executor.execute_effects(effects);
    let mut watch_cleanup_timer = tokio::time::interval(WATCH_CLEANUP_INTERVAL);
    let mut gauge_timer = tokio::time::interval(GAUGE_UPDATE_INTERVAL);
    let mut next_status_batch_at = Instant::now();
    loop {
        if let Some(reason) = executor.restart_reason() {
            return reason;
        }
        if *is_leader.borrow_and_update() && !state.is_leader() {
            let checkpoints = checkpoint_requests::load_checkpoints(client).await;
            executor.process_event(&mut state, checkpoints);
            executor.process_event(&mut state, HubEvent::LeadershipAcquired);
        }
        metrics.leader.set(state.is_leader().into());
        metrics
            .health
            .record_state(state.is_synced(), state.count_restarting_members());
        run_pass(&mut state, &mut executor);

        let now = executor.read_clock();
        let deadline = state.get_next_deadline(now);
        let is_pass_due = deadline.is_some_and(|deadline| deadline <= now.instant);
        let status_batch = async {
            members.work_statuses.wait_for_values().await;
            if now.instant < next_status_batch_at {
                tokio::time::sleep_until(next_status_batch_at).await;
            }
        };
        let event = tokio::select! {
            Some(message) = watch_messages.recv() => {
                executor.process_event(&mut state, HubEvent::WatchMessageReceived(message));
                for _ in 0..watch_messages.len() {
                    let Ok(message) = watch_messages.try_recv() else { break };
                    executor.process_event(&mut state, HubEvent::WatchMessageReceived(message));
                }
                continue;
            }
            event = executor.wait_for_completion() => event,
            () = status_batch => {
                next_status_batch_at = Instant::now() + WORK_STATUS_BATCH_INTERVAL;
                HubEvent::WorkStatusesReceived(members.work_statuses.take_values())
            }
            () = members.cluster_statuses.wait_for_values() => {
                // A probe sends its outcome before its status, and taint policies read both.
                let outcomes = members.probe_outcomes.take_values();
                executor.process_event(&mut state, HubEvent::ProbeOutcomesReceived(outcomes));
                HubEvent::ClusterStatusesReceived(members.cluster_statuses.take_values())
            }
            () = members.probe_outcomes.wait_for_values() => {
                HubEvent::ProbeOutcomesReceived(members.probe_outcomes.take_values())
            }
            _ = watch_cleanup_timer.tick(), if state.can_stop_unused_watches() => {
                HubEvent::WatchCleanupDue
            }
            _ = gauge_timer.tick(), if config.metrics_bind_address.is_some() => {
                metrics.set_gauges(state.compute_gauges().unwrap_or_default());
                continue;
            }
            Ok(()) = is_leader.changed() => continue,
            // A timer would delay the next pass by up to a millisecond.
            () = tokio::task::yield_now(), if is_pass_due => continue,
            () = sleep_until_deadline(deadline), if !is_pass_due => continue,
        };
        executor.process_event(&mut state, event);
    }
}
