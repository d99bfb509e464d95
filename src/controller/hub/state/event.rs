//! The inputs of [`HubState`](super::HubState).

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

use super::application_tasks::{ApplicationTaskError, ApplicationTaskId};
use super::binding_writer::BindingWrite;
use super::cache_sync::MetadataList;
use super::database_tasks::{DatabaseTaskId, DatabaseTaskResult};
use super::jobs::JobResult;
use super::reconcile::GatedPlan;
use super::rollouts::RolloutResponse;
use super::status_jobs::TemplateStatusResult;
use super::status_writer::StatusResponse;
use super::watches::HubWatchMessage;
use super::work_dispatcher::StoredCheckpoints;
use crate::api::binding::ResourceBinding;
use crate::api::cluster::ClusterStatus;
use crate::api::object::ObjectKey;
use crate::controller::member::ProbeOutcome;
use crate::propagation::sync::WorkStatus;
use crate::runtime::client::Error;

/// One reading of both clocks: timeouts use the monotonic clock, and stored times use the wall
/// clock.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HubTime {
    pub(crate) instant: Instant,
    pub(crate) timestamp: Timestamp,
}

impl HubTime {
    /// Converts a wall-clock `deadline` to the monotonic clock. A past deadline is due now.
    pub(crate) fn convert_deadline(self, deadline: Timestamp) -> Instant {
        let remaining = self.timestamp.duration_until(deadline);
        self.instant + Duration::try_from(remaining).unwrap_or_default()
    }
}

/// A cluster name and a template key.
pub(crate) type WorkKey = (Arc<str>, ObjectKey);

#[expect(
    clippy::large_enum_variant,
    reason = "most events are watch messages, and none is stored"
)]
pub(crate) enum HubEvent {
    /// This process became the leader. Losing leadership discards the state, so it has no event.
    LeadershipAcquired,
    /// Read after the Lease was acquired, and delivered before `LeadershipAcquired`.
    CheckpointsLoaded(StoredCheckpoints),
    WatchMessageReceived(HubWatchMessage),
    /// Watches of template kinds that nothing references may be stopped.
    WatchCleanupDue,

    // From the member controllers.
    WorkStatusesReceived(Vec<(WorkKey, Arc<WorkStatus>)>),
    ClusterStatusesReceived(Vec<(Arc<str>, ClusterStatus)>),
    ProbeOutcomesReceived(Vec<(Arc<str>, ProbeOutcome)>),
    /// A task of the named member panicked, and its other tasks have stopped.
    MemberPanicked(Arc<str>),

    // Each completes one `HubEffect::RunJob`.
    PlanComputed(Box<JobResult<Option<GatedPlan>>>),
    StatusComputed(Box<JobResult<TemplateStatusResult>>),
    /// No thread could be created for a job.
    JobLost,

    // Each completes one request of `HubEffect`.
    MetadataListed(Result<Vec<MetadataList>, Error>),
    /// Omits each binding that is absent or could not be read.
    BindingsRead(Vec<ResourceBinding>),
    BindingWritten {
        write: Box<BindingWrite>,
        result: Result<Box<ResourceBinding>, Error>,
    },
    BindingDeleted {
        template: ObjectKey,
        result: Result<(), Error>,
    },
    StatusesWritten(Box<StatusResponse>),
    PolicyStatusWritten {
        policy: ObjectKey,
        result: Result<(), Error>,
    },
    ClusterPatched {
        cluster: String,
        result: Result<(), Error>,
    },
    /// `None` if the stored log is not the one that this term last wrote.
    CheckpointsStored(Option<StoredCheckpoints>),
    RolloutRequestCompleted(Box<RolloutResponse>),
    ApplicationTaskCompleted {
        id: ApplicationTaskId,
        result: Result<(), ApplicationTaskError>,
    },
    DatabaseTaskCompleted {
        id: DatabaseTaskId,
        result: DatabaseTaskResult,
    },

    /// Replaces the other steps of `run_pass` while only the bindings are not listed.
    EarlyEditsDue {
        cpu_quota: Duration,
    },

    // The steps of `run_pass`, in order. They are separate events because the caller measures and
    // limits their time.
    /// Reconciles Clusters and Rollouts, and enqueues the templates whose delay has expired.
    PassStarted,
    DrainScanDue,
    DrainScanFinished {
        duration: Duration,
    },
    /// Reconciles the next queued template. A plan that exceeds `cpu_quota` becomes a job.
    ReconcileDue {
        cpu_quota: Duration,
    },
    /// Evaluates removals and writes policy statuses. `member_request_count` is cumulative over all
    /// members.
    ReconcilesFinished {
        member_request_count: usize,
    },
    /// Writes the statuses of the next queued template.
    StatusWriteDue {
        cpu_quota: Duration,
    },
    /// Starts queued jobs, as far as threads are free.
    JobsDue {
        core_count: usize,
    },
}
