//! The member controller. Each member has its own connection, queue and watches, so a slow or
//! unreachable member delays no other.
//!
//! ```text
//! hub ---Work---> worker ---requests---> member API server
//!  ^               | ^ ^-----watches-------|
//!  +---statuses----+ +-------prober--------+
//! ```

mod apply_body;
mod apply_response;
mod burst;
mod capacity_watch;
mod cluster_status;
mod concurrency;
mod database_creation;
mod decide;
mod deletion_store;
mod dependents;
mod fleet_limiter;
mod hook_runner;
mod interner;
mod object_state;
mod object_store;
mod orphans;
mod request_metrics;
mod request_queue;
mod status_hooks;
pub mod token;
mod watches;
mod worker;
mod write;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::Instant;
use tracing::Instrument;

use self::apply_body::ApplyBodyCache;
use self::cluster_status::ClusterProber;
use self::fleet_limiter::FleetLimiter;
use self::hook_runner::HookRunner;
use self::interner::Interners;
pub(crate) use self::request_metrics::{SyncRequestCounter, remove_cluster_series};
use self::worker::MemberWorker;
use crate::api;
use crate::api::cluster::{Cluster, ClusterStatus};
use crate::api::object::ObjectKey;
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::sync::{Work, WorkStatus};
use crate::runtime::client::Client;
use crate::runtime::duration::parse_duration;
use crate::runtime::member_directory::MemberDirectory;
use crate::runtime::queue::CoalescingChannel;
use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// After a restart, all members of a large fleet would otherwise list at once.
const MAX_CONCURRENT_LISTS: usize = 32;
const CONCURRENT_BURSTS_PER_CORE: usize = 48;

/// The flags of the member controllers.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub(crate) struct MemberConfig {
    /// Maximum concurrent requests to one member; reduced in a fleet of more than 102
    #[arg(long, default_value_t = 40, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) member_concurrency: u16,
    /// Interval between health probes of a member
    #[arg(long, default_value = "5s", value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) cluster_status_update_frequency: Duration,
    /// Duration for which health probes must fail before a member's Ready condition is False
    #[arg(long, default_value = "15s", value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) cluster_failure_threshold: Duration,
}

/// The latest `Work` of each template. `None` withdraws it.
type WorkChannel = CoalescingChannel<ObjectKey, Option<Arc<Work>>>;

/// The result of one health probe, before the failure threshold is applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeOutcome {
    /// The member is healthy, and has the expected cluster UID.
    Succeeded { started_at: Instant },
    /// Any other result.
    Failed,
}

/// State shared by the hub and all member controllers.
pub(crate) struct MemberContext {
    /// The value of the ownership label.
    pub(crate) hub_id: String,
    /// The command-line flags.
    pub(crate) config: MemberConfig,
    /// Health rules and Lua hooks.
    pub(crate) interpreters: watch::Sender<Arc<InterpreterRegistry>>,
    /// Whether any placement depends on available capacity.
    pub(crate) needs_capacity: watch::Sender<bool>,
    /// Whether the hub has dispatched every `Work`. Only then is an object without one an orphan.
    pub(crate) is_hub_idle: AtomicBool,
    /// Completed sync actions on all members. The hub defers status writes while it increases.
    pub(crate) completed_request_count: AtomicUsize,
    /// The metric for the same actions.
    pub(crate) request_counter: SyncRequestCounter,
    /// The number of member controllers.
    pub(crate) member_count: AtomicUsize,
    /// By cluster name and template.
    pub(crate) work_statuses: CoalescingChannel<(Arc<str>, ObjectKey), Arc<WorkStatus>>,
    /// By cluster name. The conditions have no transition times.
    pub(crate) cluster_statuses: CoalescingChannel<Arc<str>, ClusterStatus>,
    /// By cluster name. Sent for the first probe, a requested one, and each change.
    pub(crate) probe_outcomes: CoalescingChannel<Arc<str>, ProbeOutcome>,
    /// The members' tunnels, which the gateway adds.
    pub(crate) directory: Arc<MemberDirectory>,
    started_at: Instant,
    interners: Interners,
    apply_bodies: ApplyBodyCache,
    hook_runner: HookRunner,
    list_limiter: FleetLimiter,
    burst_limiter: FleetLimiter,
}

impl MemberContext {
    /// The context of a hub whose caches are empty.
    pub(crate) fn new(
        hub_id: String,
        config: MemberConfig,
        request_counter: SyncRequestCounter,
        core_count: usize,
    ) -> Self {
        Self {
            hub_id,
            config,
            request_counter,
            interpreters: watch::Sender::default(),
            needs_capacity: watch::Sender::default(),
            is_hub_idle: AtomicBool::default(),
            completed_request_count: AtomicUsize::default(),
            member_count: AtomicUsize::default(),
            work_statuses: CoalescingChannel::default(),
            cluster_statuses: CoalescingChannel::default(),
            probe_outcomes: CoalescingChannel::default(),
            directory: Arc::default(),
            started_at: Instant::now(),
            interners: Interners::default(),
            apply_bodies: ApplyBodyCache::default(),
            hook_runner: HookRunner::default(),
            list_limiter: FleetLimiter::new(MAX_CONCURRENT_LISTS),
            burst_limiter: FleetLimiter::new(CONCURRENT_BURSTS_PER_CORE * core_count),
        }
    }
}

/// The endpoint and credential of a member.
#[derive(Clone, PartialEq)]
pub(crate) struct MemberConnection {
    /// The member's Cluster object.
    pub(crate) cluster: Arc<Cluster>,
    /// The Secret that `spec.secretRef` names, if it exists.
    pub(crate) secret: Option<Arc<Value>>,
}

/// A running member controller. Dropping the handle stops it, and changes nothing on the member.
pub(crate) struct MemberHandle {
    work_channel: Arc<WorkChannel>,
    connection: watch::Sender<MemberConnection>,
    client: watch::Receiver<Option<Client>>,
    has_databases: watch::Sender<bool>,
    probe_request: Arc<Notify>,
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl MemberHandle {
    /// Spawns the prober and the worker of a member.
    pub(crate) fn spawn_controller(
        context: Arc<MemberContext>,
        connection: MemberConnection,
    ) -> Self {
        let span = tracing::info_span!("member", cluster = connection.cluster.name);
        let work_channel = Arc::<WorkChannel>::default();
        let probe_trigger = Arc::<Notify>::default();
        let probe_request = Arc::<Notify>::default();
        let (connection, connection_receiver) = watch::channel(connection);
        let (client_sender, client) = watch::channel(None);
        let (status_sender, status_receiver) = mpsc::channel(1);
        let prober = ClusterProber::new(
            context.clone(),
            connection_receiver.clone(),
            client_sender,
            status_sender,
            probe_trigger.clone(),
        );
        let worker = MemberWorker::new(
            context,
            connection_receiver,
            work_channel.clone(),
            probe_trigger,
        );
        let tasks = [
            spawn_task(
                prober
                    .run_probe_loop(probe_request.clone())
                    .instrument(span.clone()),
            ),
            spawn_task(
                worker
                    .run_event_loop(client.clone(), status_receiver)
                    .instrument(span),
            ),
        ];
        Self {
            work_channel,
            connection,
            client,
            has_databases: watch::Sender::default(),
            probe_request,
            _tasks: tasks,
        }
    }

    /// Replaces the `Work` of `template`. `None` withdraws it without changing its member objects.
    pub(crate) fn set_work(&self, template: ObjectKey, work: Option<Arc<Work>>) {
        if api::DATABASE.matches_key(&template) {
            self.has_databases
                .send_if_modified(|has_databases| !std::mem::replace(has_databases, true));
        }
        self.work_channel.send_value(template, work);
    }

    /// Starts a probe once any running one has ended, and has its outcome published.
    pub(crate) fn request_probe(&self) {
        self.probe_request.notify_one();
    }

    /// Replaces the connection. Subscribers are notified only if the spec or the Secret changed.
    pub(crate) fn set_connection(&self, connection: MemberConnection) {
        self.connection.send_if_modified(|current| {
            let is_changed = current.cluster.spec != connection.cluster.spec
                || current.secret != connection.secret;
            *current = connection;
            is_changed
        });
    }

    /// The value becomes true with the first `Work` of a database.
    pub(crate) fn subscribe_has_databases(&self) -> watch::Receiver<bool> {
        self.has_databases.subscribe()
    }

    /// The connection changes before the client that is built from it.
    pub(crate) fn subscribe_connection(&self) -> watch::Receiver<MemberConnection> {
        self.connection.subscribe()
    }

    /// The value is `Some` while the member is ready and its UID matches `spec.id`.
    pub(crate) fn subscribe_client(&self) -> watch::Receiver<Option<Client>> {
        self.client.clone()
    }
}
