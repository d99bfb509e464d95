//! The outputs of [`HubState`](super::HubState).

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::application_tasks::{ApplicationRequest, ApplicationTaskId};
use super::binding_writer::{BindingDeletion, BindingWrite};
use super::cache_sync::SyncRequest;
use super::clusters::ClusterPatch;
use super::database_tasks::{DatabaseRequest, DatabaseTaskId};
use super::jobs::Job;
use super::rollouts::RolloutApiRequest;
use super::status_writer::{PolicyStatusWrite, StatusWrite};
use super::watch_events::StaleStatusWrite;
use super::watches::HubWatchKey;
use super::work_dispatcher::CheckpointWrite;
use crate::api::KnownResource;
use crate::api::object::ObjectKey;
use crate::controller::member::MemberConnection;
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::plan::ResourceTemplate;
use crate::propagation::status::{ClusterName, WarningEvent};
use crate::propagation::sync::Work;
use crate::runtime::client::WatcherEvent;
use crate::runtime::watch_registry::WatchCommand;

/// One invalid policy can fail thousands of templates. Their bindings report that, so Events may be
/// dropped.
const MAX_WARNINGS_PER_INTERVAL: usize = 200;
const WARNING_LIMIT_INTERVAL: Duration = Duration::from_secs(60);

/// An action for the event loop. Effects must be executed in order.
pub(crate) enum HubEffect {
    /// The state is no longer valid, and must be rebuilt from new lists.
    Restart(RestartReason),
    ControlWatch(WatchCommand<HubWatchKey>),
    /// A CRD changed, so the discovery poller resets its backoff.
    RefreshDiscovery,
    /// Increments `pennant_hub_write_failures`.
    CountWriteFailure,
    /// Runs a computation on another thread. It returns the event that completes it.
    RunJob(Job),

    // For the member controllers.
    /// Starts the controller of a member, or updates the connection of a running one.
    ConnectMember(MemberConnection),
    DisconnectMember(Arc<str>),
    /// Probes the named member now, and reports the outcome even if it is unchanged.
    ProbeMember(String),
    /// Removes the metric series of a deleted Cluster.
    RemoveMemberMetrics(Arc<str>),
    /// Replaces a template's work on `cluster`. `None` stops managing its objects, and does not
    /// delete them.
    SetWork {
        cluster: ClusterName,
        template: ObjectKey,
        work: Option<Arc<Work>>,
    },
    /// Replaces the members' interpreters, and restarts their watches.
    ReloadInterpreters(Arc<InterpreterRegistry>),
    /// Replaces the members' interpreters without restarting a watch.
    UpdateInterpreters(Arc<InterpreterRegistry>),
    /// Whether a placement or a quota needs the members' nodes.
    SetNeedsCapacity(bool),
    /// Whether every template's work is dispatched, so that a member object without work is an
    /// orphan.
    SetIdle(bool),
    /// Reschedules token renewal for the Secrets of the cluster namespace.
    UpdateTokenRenewals(Box<WatcherEvent<Value>>),

    // Requests to an API server. Each but the first two is completed by one `HubEvent`.
    RecordWarning(Box<TemplateWarning>),
    MarkBindingsStale(Vec<StaleStatusWrite>),
    ListMetadata(Vec<SyncRequest>),
    /// Reads the bindings of these templates.
    ReadBindings(Vec<ObjectKey>),
    WriteBinding(Box<BindingWrite>),
    DeleteBinding(Box<BindingDeletion>),
    WriteStatuses(Box<StatusWrite>),
    WritePolicyStatus(Box<PolicyStatusWrite>),
    PatchCluster(Box<ClusterPatch>),
    StoreCheckpoints(Box<CheckpointWrite>),
    SendRolloutRequest(Box<RolloutApiRequest>),
    RunApplicationTask {
        id: ApplicationTaskId,
        request: Box<ApplicationRequest>,
    },
    RunDatabaseTask {
        id: DatabaseTaskId,
        request: Box<DatabaseRequest>,
    },
}

/// Why the hub's state must be rebuilt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum RestartReason {
    #[error("the CRD of {} is no longer served", .0.kind)]
    CrdDeleted(KnownResource),
    #[error("the UID of the kube-system Namespace changed, so the hub's etcd data was replaced")]
    ClusterUidChanged,
    #[error("the checkpoint log changed, so the hub's etcd was restored or another process leads")]
    CheckpointsChanged,
    #[error("a planner thread could not be created")]
    JobLost,
}

/// A Kubernetes warning Event, and the template that it is recorded on.
pub(crate) struct TemplateWarning {
    pub(crate) template: ObjectKey,
    pub(crate) api_version: String,
    pub(crate) uid: String,
    pub(crate) event: WarningEvent,
}

/// Collects the effects of the event that is being handled, and rate-limits warnings.
#[derive(Default)]
pub(crate) struct EffectQueue {
    effects: Vec<HubEffect>,
    warning_interval_end: Option<Instant>,
    warning_count: usize,
}

impl EffectQueue {
    pub(crate) fn push(&mut self, effect: HubEffect) {
        self.effects.push(effect);
    }

    /// Does nothing if `template` is `None`, or the rate limit is reached.
    pub(crate) fn push_warning(
        &mut self,
        template: Option<&ResourceTemplate>,
        event: WarningEvent,
        now: Instant,
    ) {
        let Some(template) = template else { return };
        let warning = TemplateWarning {
            template: template.key.clone(),
            api_version: template.api_version.clone(),
            uid: template.uid.clone(),
            event,
        };
        self.push_object_warning(warning, now);
    }

    /// Like [`Self::push_warning`], for an object of any kind.
    pub(crate) fn push_object_warning(&mut self, warning: TemplateWarning, now: Instant) {
        if self.warning_interval_end.is_none_or(|end| end <= now) {
            self.warning_interval_end = Some(now + WARNING_LIMIT_INTERVAL);
            self.warning_count = 0;
        }
        if self.warning_count == MAX_WARNINGS_PER_INTERVAL {
            return;
        }
        self.warning_count += 1;
        self.push(HubEffect::RecordWarning(Box::new(warning)));
    }

    pub(crate) fn take_effects(&mut self) -> Vec<HubEffect> {
        std::mem::take(&mut self.effects)
    }
}
