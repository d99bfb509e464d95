//! The hub controller: a synchronous state machine, `state`, under an event loop that executes its
//! effects.
//!
//! ```text
//! watches -> caches -> queue -> plan -> cache-sync barrier -> write the binding -> work to members
//!                        ^                                                             |
//!     status writer <----+------------------------ work statuses ----------------------+
//! ```

mod application_requests;
mod checkpoint_requests;
mod cluster_profiles;
mod database_requests;
mod event_loop;
mod executor;
mod health;
mod install;
mod metrics;
mod requests;
mod rollout_requests;
mod state;
mod threads;
mod watch_tasks;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::Instant;

use self::event_loop::run_event_loop;
use self::health::HealthError;
use self::install::HubIdentity;
pub(crate) use self::install::find_mutating_policy_kinds;
use self::metrics::HubMetrics;
use self::state::RestartReason;
use self::threads::BackgroundRuntime;
use crate::api::KnownResource;
use crate::api::object::ObjectKey;
use crate::controller::database::OperatorConfig;
use crate::controller::federation::FederationConfig;
use crate::controller::gateway::{Gateway, GatewayConfig};
use crate::controller::member::MemberConfig;
use crate::helm::RendererConfig;
use crate::propagation::rollout::DEFAULT_REMOVAL_LIMIT;
use crate::runtime::client::{self, Client, compute_backoff};
use crate::runtime::leader_election::{LeaderElector, LeadershipLoss};
use crate::runtime::task::{AbortOnDropHandle, PanicBackoff, StopCause, TaskGroup, spawn_task};

const MAX_RESTART_BACKOFF: Duration = Duration::from_secs(5);
/// How long the first installation is retried, since the API server may be starting at the same
/// time.
const INITIAL_CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// The flags of the hub controller.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct HubConfig {
    /// Run the controllers only while holding a Lease, so that other hub processes can be standbys
    #[arg(
        long,
        default_value_t = true,
        default_missing_value = "true",
        num_args = 0..=1,
        require_equals = true,
        value_name = "BOOL"
    )]
    pub(crate) leader_elect: bool,
    /// Reuse the ID of a previous hub: the value of the label pennant.dev/hub on member objects
    #[arg(long, value_name = "ID", value_parser = install::parse_hub_id)]
    pub(crate) hub_id: Option<String>,
    /// Serve /metrics, /healthz and /readyz on this address, such as 127.0.0.1:8080 [default:
    /// disabled]
    #[arg(long, value_name = "IP:PORT")]
    pub(crate) metrics_bind_address: Option<SocketAddr>,
    /// The maximum number of member objects that one policy or label change removes without
    /// approval
    #[arg(long, default_value_t = DEFAULT_REMOVAL_LIMIT, value_name = "N")]
    pub(crate) removal_limit: usize,
    /// Publish a ClusterProfile for each member in this namespace; its CRD must be installed
    /// [default: disabled]
    #[arg(long, value_name = "NAMESPACE", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub(crate) cluster_profile_namespace: Option<String>,
    /// The flags of the member controllers.
    #[command(flatten)]
    pub(crate) members: MemberConfig,
    /// The flags of the gateway.
    #[command(flatten)]
    pub(crate) gateway: GatewayConfig,
    /// The flags of the chart renderer.
    #[command(flatten)]
    pub(crate) renderer: RendererConfig,
    /// The flags of the database operator.
    #[command(flatten)]
    pub(crate) databases: OperatorConfig,
    /// The flags of the autoscalers and the descheduler.
    #[command(flatten)]
    pub(crate) federation: FederationConfig,
}

/// An error that ends the hub process.
#[derive(Debug, thiserror::Error)]
pub(crate) enum HubError {
    /// A required request failed.
    #[error("cannot {operation}: {cause}")]
    Request {
        /// The operation, as a verb phrase.
        operation: String,
        /// The error of the request.
        cause: client::Error,
    },
    /// An object to install has a deletion timestamp.
    #[error("cannot install {0}: the existing object is being deleted")]
    ObjectDeleting(ObjectKey),
    /// A configuration error, which is not retried.
    #[error("{0}")]
    Configuration(String),
    /// The operating system refused a thread or a file descriptor.
    #[error("cannot start the hub's threads: {0}")]
    Runtime(#[from] std::io::Error),
    /// A task that outlives the controller panicked, so only a new process can recover.
    #[error("the metrics server or the hub installation panicked")]
    Panicked,
}

/// Why the controller stopped.
#[derive(Debug, thiserror::Error)]
enum ControllerExit {
    #[error(transparent)]
    InvalidState(RestartReason),
    #[error(transparent)]
    LeadershipLost(LeadershipLoss),
    #[error(transparent)]
    Unhealthy(HealthError),
    #[error("a task panicked")]
    Panicked,
}

impl HubError {
    /// `initial_wait` is the time spent on the first installation, or `None` once that has
    /// succeeded.
    fn is_retryable(&self, initial_wait: Option<Duration>) -> bool {
        let is_rejected = match self {
            Self::Configuration(_) | Self::Runtime(_) | Self::Panicked => return false,
            Self::Request { cause, .. } => {
                cause.is_unauthorized() || cause.is_forbidden() || cause.is_invalid()
            }
            Self::ObjectDeleting(_) => false,
        };
        initial_wait.is_none_or(|elapsed| !is_rejected && elapsed < INITIAL_CONNECT_TIMEOUT)
    }
}

/// What outlives a restart of the controller.
struct HubProcess {
    client: Client,
    config: HubConfig,
    metrics: Arc<HubMetrics>,
    elector: Option<Arc<LeaderElector>>,
    /// Renews the Lease and serves the health endpoints, so that neither waits for other work.
    control_runtime: BackgroundRuntime,
    member_runtime: BackgroundRuntime,
    gateway: Option<Arc<Gateway>>,
}

/// Runs the hub until `shutdown` completes. After the first installation, no failed request ends
/// it. `kube_config` is that of `client`.
pub(crate) async fn run_hub(
    client: Client,
    kube_config: kube::Config,
    config: HubConfig,
    shutdown: impl Future<Output = ()>,
) -> Result<(), HubError> {
    let metrics = Arc::new(HubMetrics::new());
    threads::install_panic_hook(metrics.panics.clone());
    let control_runtime = BackgroundRuntime::new("control", 1)?;
    // A shared connection would be driven by the event loop's thread.
    let build_elector = || {
        let client = control_runtime.enter_context(|| Client::new(kube_config));
        client.map(|client| Arc::new(LeaderElector::new(client)))
    };
    let elector = (config.leader_elect.then(build_elector).transpose())
        .map_err(|error| HubError::Configuration(format!("cannot create a client: {error}")))?;
    let member_runtime = BackgroundRuntime::new("member", threads::count_usable_cores())?;
    let gateway = member_runtime
        .enter_context(|| Gateway::bind_listener(&config.gateway, client.get_config()))
        .map_err(HubError::Configuration)?;
    let process = HubProcess {
        client,
        config,
        metrics,
        elector,
        control_runtime,
        member_runtime,
        gateway: gateway.map(Arc::new),
    };
    let tasks = TaskGroup::new();
    let result = tokio::select! {
        result = tasks.run_future(process.run_tasks()) => match result {
            Ok(Err(error)) => Err(error),
            Err(_) => Err(HubError::Panicked),
        },
        () = shutdown => Ok(()),
    };
    // A standby takes over as soon as the Lease is released.
    tasks.stop_tasks();
    if let Some(elector) = process.elector.clone() {
        let release = async move { elector.release_lease().await };
        let _ = process.control_runtime.handle().spawn(release).await;
    }
    result
}

impl HubProcess {
    async fn run_tasks(&self) -> Result<Infallible, HubError> {
        let _metrics_server = (self.config.metrics_bind_address)
            .map(|address| self.spawn_metrics_server(address))
            .transpose()?;
        let metrics = self.metrics.clone();
        let _heartbeat = spawn_task(async move { metrics.health.send_heartbeats().await });
        self.run_controller_with_restarts().await
    }

    fn spawn_metrics_server(&self, address: SocketAddr) -> Result<AbortOnDropHandle<()>, HubError> {
        let bind_and_serve = || {
            let listener = std::net::TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            tracing::info!(address = %listener.local_addr()?, "serving metrics");
            let listener = TcpListener::from_std(listener)?;
            std::io::Result::Ok(spawn_task(self.metrics.clone().serve_endpoints(listener)))
        };
        (self.control_runtime.enter_context(bind_and_serve)).map_err(|error| {
            HubError::Configuration(format!("cannot listen on {address}: {error}"))
        })
    }

    /// Installs the hub and runs it with empty caches, again whenever the Lease is lost, the state
    /// becomes invalid or a task panics.
    async fn run_controller_with_restarts(&self) -> Result<Infallible, HubError> {
        let started_at = Instant::now();
        let mut previous_identity: Option<HubIdentity> = None;
        let mut failure_count = 0;
        let mut panic_backoff = PanicBackoff::default();
        let hub_id = self.config.hub_id.as_deref();
        loop {
            match install::install_hub(&self.client, hub_id, previous_identity.as_ref()).await {
                Ok((identity, policy_resources)) => {
                    failure_count = 0;
                    previous_identity = Some(identity.clone());
                    tracing::info!(id = identity.id, "the hub is installed");
                    let exit = self.run_controller(identity, policy_resources).await;
                    self.metrics.reset_gauges();
                    tracing::warn!(
                        cause = exit.to_string(),
                        "restarting the controller and rebuilding its caches"
                    );
                    if let ControllerExit::Panicked = exit {
                        self.metrics.health.set_restarting_after_panic(true);
                        tokio::time::sleep(panic_backoff.record_panic(Instant::now())).await;
                        self.metrics.health.set_restarting_after_panic(false);
                    }
                }
                Err(error) => {
                    if !error
                        .is_retryable(previous_identity.is_none().then(|| started_at.elapsed()))
                    {
                        return Err(error);
                    }
                    tracing::warn!(%error, "hub installation failed; retrying");
                }
            }
            failure_count += 1;
            tokio::time::sleep(compute_backoff(failure_count, MAX_RESTART_BACKOFF)).await;
        }
    }

    /// No task of the controller starts a request after this returns.
    async fn run_controller(
        &self,
        identity: HubIdentity,
        policy_resources: Vec<KnownResource>,
    ) -> ControllerExit {
        let tasks = TaskGroup::new();
        let (leader_sender, is_leader) = watch::channel(self.elector.is_none());
        let election = self.spawn_election(leader_sender, tasks.clone());
        let controller = async {
            let _profile_publisher =
                self.config
                    .cluster_profile_namespace
                    .clone()
                    .map(|namespace| {
                        spawn_task(cluster_profiles::publish_profiles(
                            self.client.clone(),
                            namespace,
                            is_leader.clone(),
                        ))
                    });
            let _policy_watches: Vec<_> = policy_resources
                .into_iter()
                .map(|resource| spawn_task(install::watch_policies(self.client.clone(), resource)))
                .collect();
            run_event_loop(self, identity, is_leader).await
        };
        let election_exit = async {
            match election {
                Some(election) => election.await.unwrap_or(ControllerExit::Panicked),
                None => std::future::pending().await,
            }
        };
        let controller_exit = async {
            match tasks.run_future(controller).await {
                Ok(reason) => ControllerExit::InvalidState(reason),
                Err(StopCause::Panicked) => ControllerExit::Panicked,
                Err(StopCause::DeadlinePassed) => {
                    ControllerExit::LeadershipLost(LeadershipLoss::RenewalTimedOut)
                }
                // The election has stopped the tasks, and returns the cause.
                Err(StopCause::Requested) => std::future::pending().await,
            }
        };
        let exit = tokio::select! { exit = election_exit => exit, exit = controller_exit => exit };
        tasks.stop_tasks();
        exit
    }

    /// The task stops `leader_tasks` when the Lease is lost. It also ends if the event loop stalls,
    /// so that a standby can take over.
    fn spawn_election(
        &self,
        is_leader: watch::Sender<bool>,
        leader_tasks: TaskGroup,
    ) -> Option<AbortOnDropHandle<ControllerExit>> {
        let elector = self.elector.clone()?;
        let metrics = self.metrics.clone();
        let election = async move {
            let exit = tokio::select! {
                biased;
                loss = elector.run_election(is_leader, leader_tasks.clone()) => ControllerExit::LeadershipLost(loss),
                () = metrics.health.wait_for_stall() => ControllerExit::Unhealthy(HealthError::Stalled),
            };
            leader_tasks.stop_tasks();
            exit
        };
        Some(AbortOnDropHandle::new(
            self.control_runtime.handle().spawn(election),
        ))
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;

    use super::*;

    #[test]
    fn first_installation_is_retried_only_for_transient_errors_within_timeout() {
        let build_error = |code| HubError::Request {
            operation: String::new(),
            cause: client::Error::from_status(code, "injected"),
        };
        let initial_waits = [Some(Duration::ZERO), Some(INITIAL_CONNECT_TIMEOUT), None];
        for (error, expected) in [
            (
                build_error(StatusCode::SERVICE_UNAVAILABLE),
                [true, false, true],
            ),
            (build_error(StatusCode::FORBIDDEN), [false, false, true]),
            (
                HubError::Configuration(String::new()),
                [false, false, false],
            ),
        ] {
            assert_eq!(
                initial_waits.map(|wait| error.is_retryable(wait)),
                expected,
                "{error}"
            );
        }
    }
}
