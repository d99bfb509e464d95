//! A member's event loop: it receives `Work`s, watch events and responses, and publishes statuses.

mod reconcile;
mod releases;
mod responses;
#[cfg(test)]
mod tests;
mod watch_events;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::Instant;

use self::releases::ReleaseState;
use self::responses::CompletedRequest;
use super::apply_response::DeferredResponses;
use super::burst::BurstState;
use super::concurrency::ConcurrencyLimiter;
use super::deletion_store::DeletionStore;
use super::dependents::DependentObjects;
use super::object_store::{ObjectIndex, ObjectStore};
use super::request_metrics::RequestMetrics;
use super::request_queue::RequestQueue;
use super::status_hooks::StatusHookQueue;
use super::watches::{MemberWatchMessage, MemberWatches, WatchConfig};
use super::{MemberConnection, MemberContext, WorkChannel, orphans};
use crate::api::application::is_application_key;
use crate::api::cluster::{ClusterStatus, OrphanedResources};
use crate::api::condition::READY;
use crate::api::object::{GroupKind, ObjectKey};
use crate::propagation::sync::{DriftCorrection, WorkStatus};
use crate::runtime::client::Client;
use crate::runtime::queue::DelayingQueue;

const WATCH_CHANNEL_CAPACITY: usize = 64;

pub(crate) struct MemberWorker {
    context: Arc<MemberContext>,
    cluster_name: Arc<str>,
    connection: watch::Receiver<MemberConnection>,
    work_channel: Arc<WorkChannel>,
    probe_trigger: Arc<Notify>,
    crd_changed_at: Option<Instant>,
    client: Option<Client>,
    watches: MemberWatches,
    watch_receiver: mpsc::Receiver<MemberWatchMessage>,
    status_hooks: StatusHookQueue,
    objects: ObjectStore,
    /// By application.
    releases: HashMap<ObjectKey, ReleaseState>,
    /// The last correction, by template.
    drift_corrections: HashMap<ObjectKey, Arc<DriftCorrection>>,
    request_queue: RequestQueue,
    delayed_objects: DelayingQueue<ObjectIndex>,
    dependents: DependentObjects,
    deletions: DeletionStore,
    in_flight_requests: FuturesUnordered<BoxFuture<'static, CompletedRequest>>,
    /// The requests in flight whose kind has a Retain hook.
    retain_request_count: usize,
    deferred_responses: DeferredResponses,
    limiter: ConcurrencyLimiter,
    burst: BurstState,
    request_metrics: RequestMetrics,
    unreported_templates: HashSet<ObjectKey>,
    orphaned_resources: Vec<OrphanedResources>,
    /// Whether no event has arrived since `orphaned_resources` was computed.
    is_orphan_list_current: bool,
}

impl MemberWorker {
    pub(crate) fn new(
        context: Arc<MemberContext>,
        connection: watch::Receiver<MemberConnection>,
        work_channel: Arc<WorkChannel>,
        probe_trigger: Arc<Notify>,
    ) -> Self {
        let cluster = connection.borrow().cluster.clone();
        let cluster_name: Arc<str> = cluster.name.as_str().into();
        let (watch_sender, watch_receiver) = mpsc::channel(WATCH_CHANNEL_CAPACITY);
        let mut watches = MemberWatches::new(context.clone(), watch_sender);
        let orphaned_resources = cluster.status.orphaned_resources.clone();
        for entry in &orphaned_resources {
            let kind = GroupKind::new(&entry.api_version, &entry.kind);
            watches.ensure_watch(&kind, &entry.api_version);
        }
        Self {
            limiter: ConcurrencyLimiter::new(context.config.member_concurrency.into()),
            burst: BurstState::default(),
            request_metrics: RequestMetrics::new(
                context.request_counter.clone(),
                cluster_name.clone(),
            ),
            status_hooks: StatusHookQueue::new(context.clone()),
            context,
            cluster_name,
            connection,
            work_channel,
            probe_trigger,
            crd_changed_at: None,
            client: None,
            watches,
            watch_receiver,
            objects: ObjectStore::default(),
            releases: HashMap::default(),
            drift_corrections: HashMap::default(),
            request_queue: RequestQueue::default(),
            delayed_objects: DelayingQueue::default(),
            dependents: DependentObjects::default(),
            deletions: DeletionStore::default(),
            in_flight_requests: FuturesUnordered::new(),
            retain_request_count: 0,
            deferred_responses: DeferredResponses::default(),
            unreported_templates: HashSet::default(),
            orphaned_resources,
            is_orphan_list_current: false,
        }
    }

    pub(crate) async fn run_event_loop(
        mut self,
        mut client_receiver: watch::Receiver<Option<Client>>,
        mut status_receiver: mpsc::Receiver<Box<ClusterStatus>>,
    ) {
        // These futures outlive an iteration. Each new one would lock a list of waiters, or the
        // timer wheel, which all members share.
        let mut interpreters = self.context.interpreters.subscribe();
        let interpreter_changes = futures::stream::unfold(&mut interpreters, async |receiver| {
            Some((receiver.changed().await.ok()?, receiver))
        });
        let mut interpreter_changes = pin!(interpreter_changes.fuse());
        let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
        let mut timer_deadline = None;
        loop {
            if let Some(deadline) = self.get_next_deadline()
                && timer_deadline.is_none_or(|current| deadline < current)
            {
                timer_deadline = Some(deadline);
                timer.as_mut().reset(deadline);
            }
            tokio::select! {
                () = self.work_channel.wait_for_values() => self.receive_works(),
                Some(message) = self.watch_receiver.recv() => self.handle_watch_message(message),
                Some(request) = self.in_flight_requests.next() => {
                    self.receive_ready_events(Some(request));
                }
                () = self.burst.wait_for_permit() => {}
                Some(indexes) = self.deletions.wait_for_log() => {
                    indexes.into_iter().for_each(|index| self.objects.mark_dirty(index));
                }
                Some(objects) = self.status_hooks.wait_for_statuses() => {
                    self.handle_observed_statuses(objects);
                }
                Ok(()) = client_receiver.changed() => {
                    self.handle_client_change(client_receiver.borrow_and_update().clone());
                }
                Some(()) = interpreter_changes.next() => self.restart_watches(),
                Some(status) = status_receiver.recv() => {
                    // A published Ready=False guarantees that this worker sends no more writes.
                    if client_receiver.has_changed().unwrap_or(false) {
                        self.handle_client_change(client_receiver.borrow_and_update().clone());
                        self.is_orphan_list_current = false;
                    }
                    self.publish_cluster_status(*status);
                    self.reconcile_releases_and_objects();
                    self.publish_work_statuses();
                    continue;
                }
                () = &mut timer, if timer_deadline.is_some() => {
                    timer_deadline = None;
                    self.handle_expired_deadlines();
                }
            }
            self.receive_ready_events(None);
            self.is_orphan_list_current = false;
            self.reconcile_releases_and_objects();
            self.publish_work_statuses();
        }
    }

    /// Handles `request` and the events that need no wait as one batch. Watch events are first, so
    /// that fewer responses are deferred.
    fn receive_ready_events(&mut self, mut request: Option<CompletedRequest>) {
        for _ in 0..self.watch_receiver.len() {
            if let Ok(message) = self.watch_receiver.try_recv() {
                self.handle_watch_message(message);
            }
        }
        let mut request_count = 0;
        while let Some(completed) = request {
            self.handle_completed_request(completed);
            request_count += 1;
            request = self.in_flight_requests.next().now_or_never().flatten();
        }
        if request_count > 0 {
            self.context
                .completed_request_count
                .fetch_add(request_count, Ordering::Relaxed);
        }
    }

    fn get_next_deadline(&self) -> Option<Instant> {
        let deadlines = [
            self.delayed_objects.get_next_deadline(),
            self.dependents.get_next_deadline(),
            self.deferred_responses.get_next_deadline(),
            self.burst.get_deadline(),
            self.limiter.paused_until(),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn handle_expired_deadlines(&mut self) {
        let now = Instant::now();
        while let Some(index) = self.delayed_objects.pop(now) {
            self.objects.mark_dirty(index);
        }
        while let Some(prerequisite) = self.dependents.pop_expired_prerequisite(now) {
            self.enqueue_dependents(&prerequisite);
        }
        while let Some(response) = self.deferred_responses.pop_expired_response(now) {
            self.decode_response(response.target, &response.body);
        }
    }

    fn receive_works(&mut self) {
        for (template, work) in self.work_channel.take_values() {
            if let Some(work) = &work {
                for item in &work.items {
                    self.watches
                        .ensure_watch(item.key.group_kind(), &item.api_version);
                }
                self.unreported_templates.insert(template.clone());
            } else {
                self.drift_corrections.remove(&template);
            }
            if is_application_key(&template) {
                self.replace_release(&template, work);
            } else {
                self.objects.replace_work(&template, work);
            }
        }
    }

    fn handle_client_change(&mut self, client: Option<Client>) {
        while let Some(response) = self.deferred_responses.pop_response() {
            self.decode_response(response.target, &response.body);
        }
        self.in_flight_requests.clear();
        for index in self.deletions.reset_log() {
            self.objects.mark_dirty(index);
        }
        self.retain_request_count = 0;
        self.limiter = ConcurrencyLimiter::new(self.context.config.member_concurrency.into());
        for state in self.objects.iter_mut() {
            state.is_in_flight = false;
            state.reset_backoffs();
            if client.is_none()
                && let Some(live) = &mut state.live
            {
                live.observed_status = None;
            }
        }
        if client.is_none() {
            self.unreported_templates
                .extend(self.objects.iter_templates().cloned());
        }
        self.client = client;
        self.restart_watches();
    }

    fn restart_watches(&mut self) {
        // If its hook was removed, a queued input would overwrite the status from a newer event.
        self.status_hooks = StatusHookQueue::new(self.context.clone());
        let cluster = self.connection.borrow().cluster.clone();
        let config = self.client.clone().map(|client| WatchConfig {
            client,
            namespaces: cluster.spec.access_scope.namespaces.clone(),
        });
        self.watches.restart_watches(config);
    }

    fn publish_work_statuses(&mut self) {
        let interner = &self.context.interners.work_statuses;
        let statuses: Vec<_> = std::mem::take(&mut self.unreported_templates)
            .into_iter()
            .filter_map(|template| {
                let status = interner.intern_value(Arc::new(self.build_work_status(&template)?));
                Some(((self.cluster_name.clone(), template), status))
            })
            .collect();
        if !statuses.is_empty() {
            self.context.work_statuses.send_values(statuses);
        }
    }

    /// `None` until every item of the template's `Work` has a status.
    fn build_work_status(&self, template: &ObjectKey) -> Option<WorkStatus> {
        let work = self.objects.get_work(template)?;
        let mut objects = self.objects.collect_statuses(work)?;
        self.convert_release_statuses(template, &mut objects);
        Some(WorkStatus {
            serial: work.serial,
            objects,
            drift: self.drift_corrections.get(template).cloned(),
        })
    }

    fn publish_cluster_status(&mut self, mut status: ClusterStatus) {
        // The scan reads every object, and a bulk change would repeat it after each probe.
        let is_sending_bursts = !matches!(self.burst, BurstState::Idle | BurstState::Slow { .. });
        if !self.is_orphan_list_current
            && !is_sending_bursts
            && self.context.is_hub_idle.load(Ordering::Acquire)
        {
            self.is_orphan_list_current = true;
            self.receive_works();
            self.orphaned_resources = orphans::find_orphaned_resources(
                &self.objects,
                &self.watches,
                &self.orphaned_resources,
            );
        }
        status
            .orphaned_resources
            .clone_from(&self.orphaned_resources);
        status.unwatched_kinds = self.watches.list_unwatched_kinds();
        status
            .conditions
            .retain(|condition| condition.type_ == READY);
        status
            .conditions
            .push(self.watches.build_watching_condition());
        self.context
            .cluster_statuses
            .send_value(self.cluster_name.clone(), status);
    }
}
