//! Executes the effects of [`HubState`](super::state::HubState). It owns every task and in-flight
//! request of the hub.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use foldhash::HashMap;
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};
use tokio::time::Instant;

use super::application_requests::ApplicationClient;
use super::database_requests::DatabaseTaskRunner;
use super::metrics::HubMetrics;
use super::rollout_requests::RolloutWriter;
use super::state::{
    ApplicationRequest, HubEffect, HubEnvironment, HubEvent, HubTime, HubWatchEvent, HubWatchKey,
    INLINE_CPU_QUOTA, RestartReason,
};
use super::{checkpoint_requests, requests, threads, watch_tasks};
use crate::controller::database::DatabaseOperator;
use crate::controller::federation::FederationControllers;
use crate::controller::member::token::TokenRenewer;
use crate::controller::member::{
    MemberConnection, MemberContext, MemberHandle, remove_cluster_series,
};
use crate::helm::Renderer;
use crate::runtime::client::Client;
use crate::runtime::task::{StopCause, TaskGroup};
use crate::runtime::watch_registry::{WatchMessage, WatchRunner};

/// A member's controller and database operator. Dropping it stops them at once, on every thread.
struct RunningMember {
    handle: MemberHandle,
    tasks: TaskGroup,
}

impl Drop for RunningMember {
    fn drop(&mut self) {
        self.tasks.stop_tasks();
    }
}

pub(crate) struct EffectExecutor {
    client: Client,
    metrics: Arc<HubMetrics>,
    watch_runner: WatchRunner<HubWatchKey, HubWatchEvent>,
    crd_changed: Arc<Notify>,
    member_context: Arc<MemberContext>,
    members: HashMap<Arc<str>, RunningMember>,
    member_runtime: Handle,
    core_count: usize,
    token_renewer: TokenRenewer,
    operator: DatabaseOperator,
    federation: Option<FederationControllers>,
    database_task_runner: DatabaseTaskRunner,
    renderer: Renderer,
    rollout_writer: RolloutWriter,
    /// A request that the state does not track completes with `None`.
    in_flight_requests: FuturesUnordered<BoxFuture<'static, Option<HubEvent>>>,
    restart_reason: Option<RestartReason>,
}

impl EffectExecutor {
    pub(crate) fn new(
        client: Client,
        watch_sender: mpsc::Sender<WatchMessage<HubWatchKey, HubWatchEvent>>,
        member_context: Arc<MemberContext>,
        member_runtime: Handle,
        operator: DatabaseOperator,
        renderer: Renderer,
        metrics: Arc<HubMetrics>,
    ) -> Self {
        Self {
            metrics,
            watch_runner: WatchRunner::new(watch_sender),
            crd_changed: Arc::default(),
            members: HashMap::default(),
            member_runtime,
            core_count: threads::count_usable_cores(),
            token_renewer: TokenRenewer::new(client.clone()),
            operator,
            federation: None,
            database_task_runner: DatabaseTaskRunner::new(
                client.clone(),
                member_context.hub_id.clone(),
            ),
            renderer,
            rollout_writer: RolloutWriter::new(client.clone()),
            in_flight_requests: FuturesUnordered::new(),
            restart_reason: None,
            member_context,
            client,
        }
    }

    /// Gives `federation` each member that connects from now on.
    pub(crate) fn attach_federation(&mut self, federation: FederationControllers) {
        self.federation = Some(federation);
    }

    pub(crate) fn restart_reason(&self) -> Option<RestartReason> {
        self.restart_reason
    }

    /// Drives the in-flight requests until one completes. Cancel-safe.
    pub(crate) async fn wait_for_completion(&mut self) -> HubEvent {
        while let Some(completion) = self.in_flight_requests.next().await {
            if let Some(event) = completion {
                return event;
            }
        }
        std::future::pending().await
    }

    fn start_request(&self, request: impl Future<Output = HubEvent> + Send + 'static) {
        self.in_flight_requests.push(request.map(Some).boxed());
    }

    fn execute_effect(&mut self, effect: HubEffect) {
        let clone_client = || self.client.clone();
        let context = &self.member_context;
        match effect {
            HubEffect::Restart(reason) => self.restart_reason = Some(reason),
            HubEffect::ControlWatch(command) => {
                self.watch_runner.execute_command(command, |sender| {
                    watch_tasks::run_watch(clone_client(), sender, self.crd_changed.clone())
                })
            }
            HubEffect::RefreshDiscovery => {
                self.crd_changed.notify_one();
                self.watch_runner.refresh_discovery();
            }
            HubEffect::CountWriteFailure => _ = self.metrics.hub_write_failures.inc(),

            HubEffect::ConnectMember(connection) => self.connect_member(connection),
            HubEffect::DisconnectMember(cluster) => {
                self.members.remove(&cluster);
                context.directory.remove_member(&cluster);
                context
                    .member_count
                    .store(self.members.len(), Ordering::Relaxed);
            }
            HubEffect::ProbeMember(cluster) => {
                if let Some(member) = self.members.get(cluster.as_str()) {
                    member.handle.request_probe();
                }
            }
            HubEffect::RemoveMemberMetrics(cluster) => {
                remove_cluster_series(&self.metrics.member_requests, &cluster)
            }
            HubEffect::SetWork {
                cluster,
                template,
                work,
            } => {
                if let Some(member) = self.members.get(cluster.as_str()) {
                    member.handle.set_work(template, work);
                }
            }
            HubEffect::ReloadInterpreters(interpreters) => {
                _ = context.interpreters.send_replace(interpreters)
            }
            HubEffect::UpdateInterpreters(interpreters) => {
                // Returning false notifies no receiver.
                context.interpreters.send_if_modified(|current| {
                    *current = interpreters;
                    false
                });
            }
            HubEffect::SetNeedsCapacity(is_needed) => {
                context
                    .needs_capacity
                    .send_if_modified(|current| std::mem::replace(current, is_needed) != is_needed);
            }
            HubEffect::SetIdle(is_idle) => {
                context.is_hub_idle.store(is_idle, Ordering::Release);
                if is_idle {
                    context.directory.mark_complete();
                }
            }
            HubEffect::UpdateTokenRenewals(event) => self.token_renewer.handle_secret_event(&event),

            HubEffect::RunJob(job) => self.start_request(
                threads::spawn_job(job).map(|event| event.unwrap_or(HubEvent::JobLost)),
            ),

            HubEffect::RecordWarning(warning) => {
                self.in_flight_requests.push(
                    requests::record_warning(clone_client(), warning)
                        .map(|()| None)
                        .boxed(),
                );
            }
            HubEffect::MarkBindingsStale(writes) => {
                let request = requests::mark_bindings_stale(clone_client(), writes);
                self.in_flight_requests.push(request.map(|()| None).boxed());
            }
            HubEffect::ListMetadata(resources) => {
                self.start_request(requests::list_metadata(clone_client(), resources))
            }
            HubEffect::ReadBindings(templates) => {
                self.start_request(requests::read_bindings(clone_client(), templates))
            }
            HubEffect::WriteBinding(write) => {
                self.start_request(requests::write_binding(clone_client(), write))
            }
            HubEffect::DeleteBinding(deletion) => {
                self.start_request(requests::delete_binding(clone_client(), deletion))
            }
            HubEffect::WriteStatuses(write) => {
                self.start_request(requests::write_statuses(clone_client(), write))
            }
            HubEffect::WritePolicyStatus(write) => {
                self.start_request(requests::write_policy_status(clone_client(), write))
            }
            HubEffect::StoreCheckpoints(write) => self.start_request(
                checkpoint_requests::store_checkpoints(clone_client(), write),
            ),
            HubEffect::PatchCluster(patch) => {
                self.start_request(requests::patch_cluster(clone_client(), patch))
            }
            HubEffect::SendRolloutRequest(request) => {
                self.start_request(self.rollout_writer.clone().send_request(request))
            }
            HubEffect::RunApplicationTask { id, request } => {
                let member = match &*request {
                    ApplicationRequest::RunTask(task) => task.member.as_ref(),
                    _ => None,
                };
                let client = ApplicationClient {
                    hub_client: clone_client(),
                    member_client: member
                        .and_then(|member| self.get_member_client(&member.cluster)),
                    renderer: self.renderer.clone(),
                    id,
                };
                self.start_request(client.run_request(request));
            }
            HubEffect::RunDatabaseTask { id, request } => {
                let get_member_client = |cluster: &str| {
                    self.members
                        .get(cluster)?
                        .handle
                        .subscribe_client()
                        .borrow()
                        .clone()
                };
                let task = self
                    .database_task_runner
                    .build_task(id, request, &get_member_client);
                self.start_request(task);
            }
        }
    }

    fn get_member_client(&self, cluster: &str) -> Option<Client> {
        self.members
            .get(cluster)?
            .handle
            .subscribe_client()
            .borrow()
            .clone()
    }

    fn connect_member(&mut self, connection: MemberConnection) {
        (self.member_context.directory).set_member(&connection.cluster, connection.secret.as_ref());
        if let Some(member) = self.members.get(connection.cluster.name.as_str()) {
            return member.handle.set_connection(connection);
        }
        let name: Arc<str> = connection.cluster.name.as_str().into();
        let tasks = TaskGroup::new();
        let handle = tasks.enter_scope(|| {
            let _context = self.member_runtime.enter();
            let member = MemberHandle::spawn_controller(self.member_context.clone(), connection);
            let connection = member.subscribe_connection();
            let get_access_scope = move || connection.borrow().cluster.spec.access_scope.clone();
            if let Some(federation) = &self.federation {
                federation.start_member(&name, member.subscribe_client(), get_access_scope.clone());
            }
            self.operator.start_member(
                &name,
                member.subscribe_client(),
                get_access_scope,
                member.subscribe_has_databases(),
            );
            member
        });
        self.in_flight_requests
            .push(wait_for_member_panic(name.clone(), tasks.clone()).boxed());
        self.members.insert(name, RunningMember { handle, tasks });
        self.member_context
            .member_count
            .store(self.members.len(), Ordering::Relaxed);
    }
}

async fn wait_for_member_panic(cluster: Arc<str>, tasks: TaskGroup) -> Option<HubEvent> {
    let cause = tasks.wait_until_stopped().await;
    (cause == StopCause::Panicked).then_some(HubEvent::MemberPanicked(cluster))
}

impl HubEnvironment for EffectExecutor {
    fn read_clock(&self) -> HubTime {
        HubTime {
            instant: Instant::now(),
            timestamp: Timestamp::now(),
        }
    }

    fn read_member_request_count(&self) -> usize {
        self.member_context
            .completed_request_count
            .load(Ordering::Relaxed)
    }

    fn get_core_count(&self) -> usize {
        self.core_count
    }

    fn get_inline_cpu_quota(&self) -> Duration {
        INLINE_CPU_QUOTA
    }

    fn record_reconcile_duration(&self, duration: Duration) {
        self.metrics.plan_seconds.observe(duration.as_secs_f64());
    }

    fn execute_effects(&mut self, effects: Vec<HubEffect>) {
        for effect in effects {
            self.execute_effect(effect);
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use tokio::sync::watch;

    use super::*;
    use crate::api::cluster::Cluster;
    use crate::controller::hub::HubConfig;
    use crate::runtime::task::spawn_task;

    #[derive(Parser)]
    struct HubCommand {
        #[command(flatten)]
        config: HubConfig,
    }

    /// An executor that sends no request: it is a standby, and its members have no credential.
    fn build_executor(clusters: [&str; 2]) -> EffectExecutor {
        let config = HubCommand::parse_from(["hub"]).config;
        let client = Client::new(kube::Config::new("http://127.0.0.1:0".parse().unwrap())).unwrap();
        let metrics = Arc::new(HubMetrics::new());
        let members = MemberContext::new(
            "hub".into(),
            config.members,
            metrics.member_requests.clone(),
            1,
        );
        let (_, is_leader) = watch::channel(false);
        let operator = DatabaseOperator::new(client.clone(), "hub", &config.databases, is_leader);
        let (watch_sender, _) = mpsc::channel(1);
        let mut executor = EffectExecutor::new(
            client,
            watch_sender,
            Arc::new(members),
            Handle::current(),
            operator,
            Renderer::new(config.renderer),
            metrics,
        );
        for name in clusters {
            let cluster = Cluster::from_object(&serde_json::json!({
                "metadata": {"name": name},
                "spec": {"syncMode": "Push", "apiEndpoint": "https://127.0.0.1:1"},
            }));
            executor.connect_member(MemberConnection {
                cluster: Arc::new(cluster.unwrap()),
                secret: None,
            });
        }
        executor
    }

    #[tokio::test(start_paused = true)]
    async fn panic_in_member_task_stops_and_reports_only_that_member() {
        let mut executor = build_executor(["eu", "us"]);
        let mut client = executor.members["eu"].handle.subscribe_client();
        let tasks = &executor.members["eu"].tasks;
        let _task = tasks.enter_scope(|| spawn_task(async { panic!("injected") }));
        let event = executor.wait_for_completion().await;
        assert!(matches!(event, HubEvent::MemberPanicked(cluster) if &*cluster == "eu"));
        // The prober is dropped when it is next woken, which closes its channel.
        let closure = async { while client.changed().await.is_ok() {} };
        assert!(
            tokio::time::timeout(Duration::from_mins(1), closure)
                .await
                .is_ok()
        );
        assert!(
            executor.members["us"]
                .tasks
                .run_future(async {})
                .await
                .is_ok()
        );
    }
}
