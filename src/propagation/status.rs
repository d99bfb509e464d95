//! Aggregates the work statuses of one template into its binding's status and its own.

mod application;
mod cause;
mod database;
mod size_limit;
mod summary;
mod usage_aggregator;
mod validity;

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;
pub(crate) use summary::{WarningEvent, compute_warning_events};
pub(crate) use usage_aggregator::{PolicyView, UsageAggregator};
pub(crate) use validity::{build_validation_finding, build_validation_status};

use crate::api::application::is_application_key;
use crate::api::binding::{
    BindingStatus, ClusterStatusGroup, DriftRecord, ResourceBinding, SyncState, TemplateEdit,
    includes_cluster,
};
use crate::api::condition::{Condition, MAX_MESSAGE_BYTES};
use crate::api::health::{AggregatedStatusItem, ObservedStatus, ResourceHealth};
use crate::api::object::{ObjectKey, truncate_text};
use crate::api::{self, FieldError};
use crate::propagation::plan::{
    DrainBlocker, ObservedState, PlanContext, RenderedManifest, ResourceTemplate, SuspendReason,
};
use crate::propagation::rollout::RevisionHealth;
use crate::propagation::sync::{
    BindingVersion, DesiredState, DriftCorrection, ObjectSyncStatus, Work, WorkItem, WorkStatus,
    is_hook_failure,
};
use crate::propagation::{interpreter, plan};

/// The dispatched work of a template's last plan, with the statuses that members have reported.
#[derive(Clone, Debug, Default)]
pub(crate) struct PropagationStatus {
    /// The version of the binding under which the work was dispatched.
    pub(crate) binding_version: BindingVersion,
    /// The plan's revision.
    pub(crate) revision: String,
    /// The stored revision, if it identifies the same plan in the legacy format.
    pub(crate) legacy_revision: Option<Box<str>>,
    /// The plan's `Scheduled` condition.
    pub(crate) scheduled: Condition,
    /// The template's last edit.
    pub(crate) last_edit: Option<TemplateEdit>,
    /// The inputs of the plan, if a client cannot compute its revision.
    pub(crate) observed_inputs: Option<Box<api::binding::ObservedInputs>>,
    /// Sorted by cluster name.
    pub(crate) member_works: Vec<MemberWork>,
    /// Set if `member_works` had every member of the fleet when it was built.
    pub(crate) fleet_index: Option<Arc<FleetIndex>>,
    /// For a database or an application, the fields that have no effect.
    pub(crate) warnings: Vec<FieldError>,
    /// Set if a graceful eviction is pending.
    pub(crate) drain: Option<Box<DrainStatus>>,
}

/// The index of each cluster in `member_works`, shared by the templates that target every member.
/// A binary search of `member_works` misses the CPU cache at each step, once for each work status.
#[derive(Debug, Default)]
pub(crate) struct FleetIndex {
    clusters: Vec<ClusterName>,
    index_by_cluster: foldhash::HashMap<String, usize>,
}

impl FleetIndex {
    /// Replaces `index` unless it describes `member_works`.
    pub(crate) fn update_shared(index: &mut Arc<Self>, member_works: &[MemberWork]) {
        let clusters = member_works.iter().map(|member_work| &member_work.cluster);
        if !index.clusters.iter().eq(clusters.clone()) {
            *index = Arc::new(Self {
                clusters: clusters.clone().cloned().collect(),
                index_by_cluster: clusters.map(|name| name.to_string()).zip(0..).collect(),
            });
        }
    }
}

/// Which graceful evictions of a template are blocked by another workload of the same policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct DrainStatus {
    /// The clusters on which no workload blocks the eviction.
    pub(crate) released_clusters: Vec<String>,
    /// A workload that blocks one of the other clusters.
    pub(crate) blocker: Option<DrainBlocker>,
}

/// A member's name, which all its work shares. The pointer has half the size of an `Arc<str>`.
pub(crate) type ClusterName = Arc<String>;

/// The work dispatched to one member, and the last status that the member reported.
#[derive(Clone, Debug)]
pub(crate) struct MemberWork {
    /// The member cluster's name.
    pub(crate) cluster: ClusterName,
    /// The dispatched work.
    pub(crate) work: Arc<Work>,
    /// Why the member object is suspended, on an earlier revision, or orphaned.
    pub(crate) suspension: Option<Arc<SuspendReason>>,
    /// The last reported status, which can be that of earlier work.
    pub(crate) status: Option<Arc<WorkStatus>>,
    /// When the applied manifest became unhealthy. Boxed to save memory, since it is rarely set.
    pub(crate) unhealthy_since: Option<Box<Timestamp>>,
}

/// The status of a template on one cluster.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClusterSyncStatus {
    /// The worst sync state among the member objects.
    pub(crate) state: SyncState,
    /// The worst health among the member objects.
    pub(crate) health: ResourceHealth,
    /// The cause of a state other than `Applied`, or of bad health.
    pub(crate) message: String,
}

impl MemberWork {
    /// Records `work_status`. A finished Job's result is retained after the member deletes the Job,
    /// and is restored from `binding` after a hub restart.
    pub(crate) fn record_status(
        &mut self,
        mut work_status: Arc<WorkStatus>,
        context: &PlanContext,
        binding: Option<&ResourceBinding>,
        now: Timestamp,
    ) {
        let previous_status = self.status.take();
        let is_finished = |(_, object_status): &(ObjectKey, ObjectSyncStatus)| {
            object_status.state == SyncState::Finished
        };
        // Other members can share `work_status`, so it is cloned only if it must be modified.
        let objects = if work_status.objects.iter().any(is_finished) {
            &mut *Arc::make_mut(&mut work_status).objects
        } else {
            &mut []
        };
        for (key, object_status) in objects.iter_mut().filter(|object| is_finished(object)) {
            let previous_object = previous_status
                .iter()
                .flat_map(|work_status| &work_status.objects)
                .find(|(previous_key, _)| previous_key == key);
            let result = previous_object
                .and_then(|(_, object_status)| object_status.observed_status.clone())
                .filter(|observed| observed.is_finished);
            object_status.observed_status = object_status
                .observed_status
                .take()
                .or(result)
                .or_else(|| self.get_stored_job_result(binding?));
        }
        let has_unhealthy_object = (work_status.objects.iter())
            .filter_map(|(_, object_status)| object_status.observed_status.as_ref())
            .any(|observed| observed.health == ResourceHealth::Unhealthy);
        self.status = Some(work_status);
        if (has_unhealthy_object || self.unhealthy_since.is_some())
            && let Some(sync_status) = self.compute_applied_status(context)
        {
            let is_unhealthy =
                sync_status.state.is_applied() && sync_status.health == ResourceHealth::Unhealthy;
            self.unhealthy_since =
                is_unhealthy.then(|| self.unhealthy_since.take().unwrap_or_else(|| now.into()));
        }
    }

    fn get_stored_job_result(&self, binding: &ResourceBinding) -> Option<Arc<ObservedStatus>> {
        let stored_group = binding
            .status
            .get_by_cluster(&self.cluster)
            .filter(|group| group.state == SyncState::Finished)?;
        let manifest = self.work.items.first()?.get_manifest()?;
        ObservedStatus::from_finished_job(&manifest.rendered.parse_object(), stored_group.health)
            .map(Arc::new)
    }

    /// Whether the work applies a manifest, as opposed to only suspending or removing objects.
    pub(crate) fn has_apply_items(&self) -> bool {
        self.work.items.iter().any(WorkItem::is_apply)
    }

    /// Whether the member has not reported on the work, or has an object that is newer than it.
    pub(crate) fn may_have_newer_write(&self) -> bool {
        self.iter_item_statuses().is_none_or(|mut item_statuses| {
            item_statuses.any(|(_, object_status)| object_status.newer_write_at.is_some())
        })
    }

    /// The manifests that the work applies.
    pub(crate) fn iter_manifests(&self) -> impl Iterator<Item = &Arc<RenderedManifest>> {
        self.work
            .items
            .iter()
            .filter_map(|item| Some(&item.get_manifest()?.rendered))
    }

    /// The cluster's status. `None` until the member reports on this work, or if no object remains.
    pub(crate) fn compute_sync_status(&self, context: &PlanContext) -> Option<ClusterSyncStatus> {
        match self.compute_reported_status(context) {
            Some(sync_status) => self
                .compute_suspended_status(sync_status.health, &sync_status.message)
                .or(Some(sync_status)),
            // A database that is suspended before its first render has no work items.
            None => self
                .compute_suspended_status(ResourceHealth::Unknown, "")
                .filter(|_| self.iter_item_statuses().is_none() || self.work.items.is_empty()),
        }
    }

    /// As [`Self::compute_sync_status`], but an applied earlier revision is not reported as
    /// suspended.
    fn compute_applied_status(&self, context: &PlanContext) -> Option<ClusterSyncStatus> {
        if self.has_apply_items() {
            self.compute_reported_status(context)
        } else {
            self.compute_sync_status(context)
        }
    }

    fn compute_reported_status(&self, context: &PlanContext) -> Option<ClusterSyncStatus> {
        let existing_items: Vec<_> = self
            .iter_item_statuses()?
            .filter(|(_, object_status)| !object_status.is_absent)
            .collect();
        let (_, worst_status) = existing_items
            .iter()
            .rev()
            .max_by_key(|(_, object_status)| object_status.state)?;
        let desired_items = existing_items.iter().filter(|(item, _)| {
            matches!(
                item.desired_state,
                DesiredState::Apply { .. } | DesiredState::Suspend
            )
        });
        let health_values = desired_items.map(|(item, object_status)| {
            get_observed_status(context, item, object_status)
                .map_or(ResourceHealth::Unknown, |observed| observed.health)
        });
        let health = health_values
            .max()
            .filter(|_| self.is_cluster_reachable(context))
            .unwrap_or_default();
        let health_cause = existing_items.iter().find_map(|(_, object_status)| {
            cause::find_stable_cause(object_status.observed_status.as_ref()?)
        });
        let message = health_cause
            .filter(|_| worst_status.message.is_empty())
            .unwrap_or(&worst_status.message);
        Some(ClusterSyncStatus {
            state: worst_status.state,
            health,
            message: truncate_text(message, MAX_MESSAGE_BYTES),
        })
    }

    fn compute_suspended_status(
        &self,
        health: ResourceHealth,
        detail: &str,
    ) -> Option<ClusterSyncStatus> {
        let suspension = self.suspension.as_ref()?;
        let is_orphaned = self
            .work
            .items
            .iter()
            .all(|item| item.desired_state == DesiredState::Orphan)
            && !self.work.items.is_empty();
        let state = match (suspension.is_error, is_orphaned) {
            (true, _) => SyncState::Failed,
            (_, true) => SyncState::Orphaned,
            _ => SyncState::Suspended,
        };
        let message = if detail.is_empty() {
            suspension.message.clone()
        } else {
            format!("{}; {detail}", suspension.message)
        };
        Some(ClusterSyncStatus {
            state,
            health,
            message: truncate_text(&message, MAX_MESSAGE_BYTES),
        })
    }

    /// The cluster's status from the stored `group`, for a member that has not reported yet.
    fn restore_sync_status(
        &self,
        context: &PlanContext,
        binding: &ResourceBinding,
        group: &ClusterStatusGroup,
    ) -> ClusterSyncStatus {
        let health = if self.is_cluster_reachable(context) {
            group.health
        } else {
            ResourceHealth::Unknown
        };
        let has_pending_removal = || {
            let mut removals = binding.spec.pending_removals.iter();
            removals.any(|removal| includes_cluster(&removal.clusters, &self.cluster))
        };
        // The revision does not cover a suspension's message, so the stored message can be
        // outdated. One that is still current is retained for the member's detail at its end.
        self.compute_suspended_status(health, "")
            .filter(|current| {
                !group.message.starts_with(&current.message) && !has_pending_removal()
            })
            .unwrap_or_else(|| ClusterSyncStatus {
                state: group.state,
                health,
                message: group.message.clone(),
            })
    }
    fn iter_item_statuses(&self) -> Option<impl Iterator<Item = (&WorkItem, &ObjectSyncStatus)>> {
        let work_status = self
            .status
            .as_ref()
            .filter(|work_status| work_status.serial == self.work.serial)?;
        Some(
            self.work.items.iter().zip(
                work_status
                    .objects
                    .iter()
                    .map(|(_, object_status)| object_status),
            ),
        )
    }

    fn is_cluster_reachable(&self, context: &PlanContext) -> bool {
        context
            .get_cluster(&self.cluster)
            .is_some_and(|cluster| !cluster.is_not_ready())
    }

    /// Whether `other` shares the work, the suspension and the status, as most members do.
    fn is_shared_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.work, &other.work)
            && self.status.as_ref().map(Arc::as_ptr) == other.status.as_ref().map(Arc::as_ptr)
            && self.suspension.as_ref().map(Arc::as_ptr)
                == other.suspension.as_ref().map(Arc::as_ptr)
    }

    /// Whether the member has not yet reported on the work, or on an applied object.
    fn is_status_missing(&self, context: &PlanContext) -> bool {
        let is_unobserved = |(item, object_status): (&WorkItem, &ObjectSyncStatus)| {
            object_status.state == SyncState::Applied
                && get_observed_status(context, item, object_status).is_none()
        };
        self.iter_item_statuses()
            .is_none_or(|mut item_statuses| item_statuses.any(is_unobserved))
    }
}

/// The observed status of `item`. An applied object of a kind with no status counts as healthy.
fn get_observed_status<'a>(
    context: &PlanContext,
    item: &WorkItem,
    object_status: &'a ObjectSyncStatus,
) -> Option<&'a ObservedStatus> {
    static PRESENT: std::sync::LazyLock<ObservedStatus> =
        std::sync::LazyLock::new(ObservedStatus::new_without_status);
    let has_no_status = || {
        object_status.state.is_applied()
            && !context
                .interpreters
                .has_status(&item.api_version, item.key.kind())
    };
    object_status
        .observed_status
        .as_deref()
        .or_else(|| has_no_status().then(|| &*PRESENT))
}

impl PropagationStatus {
    /// The work of the member named `cluster`.
    pub(crate) fn get_by_cluster(&self, cluster: &str) -> Option<&MemberWork> {
        self.find_cluster_index(cluster)
            .map(|index| &self.member_works[index])
    }

    /// The mutable form of [`Self::get_by_cluster`].
    pub(crate) fn get_by_cluster_mut(&mut self, cluster: &str) -> Option<&mut MemberWork> {
        self.find_cluster_index(cluster)
            .map(|index| &mut self.member_works[index])
    }

    fn find_cluster_index(&self, cluster: &str) -> Option<usize> {
        // The index is outdated once a cluster has been removed.
        if let Some(fleet_index) = &self.fleet_index
            && let Some(&index) = fleet_index.index_by_cluster.get(cluster)
            && (self.member_works.get(index)).is_some_and(|work| *work.cluster == *cluster)
        {
            return Some(index);
        }
        self.member_works
            .binary_search_by(|member_work| member_work.cluster.as_str().cmp(cluster))
            .ok()
    }

    /// The state of `cluster` for the next plan. Health and deletions count only if the work was
    /// dispatched under the current version of `binding`.
    pub(crate) fn compute_observed_state(
        &self,
        context: &PlanContext,
        binding: Option<&ResourceBinding>,
        cluster: &str,
    ) -> ObservedState {
        let Some(member_work) = self.get_by_cluster(cluster) else {
            return ObservedState::default();
        };
        let is_current = binding
            .is_some_and(|binding| self.binding_version == BindingVersion::from_binding(binding));
        let item_statuses = member_work
            .iter_item_statuses()
            .filter(|_| is_current)
            .into_iter()
            .flatten();
        let applied_status = member_work
            .compute_applied_status(context)
            .filter(|sync_status| sync_status.state.is_applied());
        ObservedState {
            revision: applied_status.as_ref().map(|_| self.revision.clone()),
            last_status: (member_work.iter_item_statuses().into_iter().flatten())
                .find_map(|(_, object_status)| object_status.observed_status.clone()),
            is_healthy: is_current
                && applied_status
                    .is_some_and(|sync_status| sync_status.health == ResourceHealth::Healthy),
            unhealthy_since: member_work
                .unhealthy_since
                .as_deref()
                .copied()
                .filter(|_| member_work.is_cluster_reachable(context)),
            deleted_objects: item_statuses
                .filter(|(_, object_status)| object_status.is_absent)
                .map(|(item, _)| item.key.clone())
                .collect(),
            is_drain_released: self
                .drain
                .iter()
                .flat_map(|drain| &drain.released_clusters)
                .any(|name| name == cluster),
        }
    }

    /// The health of `cluster` on its dispatched work, for a rollout.
    pub(crate) fn compute_revision_health(
        &self,
        context: &PlanContext,
        cluster: &str,
    ) -> RevisionHealth {
        if context
            .get_cluster(cluster)
            .is_none_or(|cluster| cluster.is_not_ready())
        {
            return RevisionHealth::Unhealthy("the member is not ready".into());
        }
        let Some(member_work) = self.get_by_cluster(cluster) else {
            return RevisionHealth::Healthy;
        };
        let active_suspension = member_work
            .suspension
            .as_ref()
            .filter(|_| !member_work.has_apply_items());
        let Some(item_statuses) = member_work
            .iter_item_statuses()
            .filter(|_| active_suspension.is_none())
        else {
            return active_suspension.map_or(RevisionHealth::Unknown, |suspension| {
                RevisionHealth::Unhealthy(suspension.message.clone())
            });
        };
        let compute_item_health =
            |(item, object_status): (&WorkItem, &ObjectSyncStatus)| match get_observed_status(
                context,
                item,
                object_status,
            ) {
                _ if is_hook_failure(item, object_status) => {
                    RevisionHealth::Failed(object_status.message.clone())
                }
                _ if !object_status.state.is_applied() => {
                    RevisionHealth::Unhealthy(format!("{}: {}", item.key, object_status.message))
                }
                Some(observed)
                    if plan::is_job(&item.key)
                        && !(observed.is_finished
                            && observed.health == ResourceHealth::Healthy) =>
                {
                    let cause = if observed.is_finished {
                        "the Job failed"
                    } else {
                        "the Job has not completed"
                    };
                    RevisionHealth::Unhealthy(format!("{}: {cause}", item.key))
                }
                Some(observed)
                    if observed.is_generation_observed
                        && observed.health == ResourceHealth::Healthy =>
                {
                    RevisionHealth::Healthy
                }
                Some(observed) => RevisionHealth::Unhealthy(format!(
                    "{}: {}",
                    item.key,
                    cause::describe_unhealthy_status(observed)
                )),
                None if object_status.state == SyncState::Applied => RevisionHealth::Unknown,
                None if plan::is_job(&item.key) => RevisionHealth::Unhealthy(format!(
                    "{}: the Job does not exist on the member, and no completion was observed",
                    item.key
                )),
                None => RevisionHealth::Healthy,
            };
        let applied_items = item_statuses.filter(|(item, _)| item.is_apply());
        applied_items
            .map(compute_item_health)
            .max()
            .unwrap_or(RevisionHealth::Healthy)
    }

    /// Whether a status from a reachable member is pending.
    pub(crate) fn is_status_pending(&self, context: &PlanContext) -> bool {
        self.member_works
            .chunk_by(MemberWork::is_shared_with)
            .filter(|run| run[0].is_status_missing(context))
            .flatten()
            .any(|member_work| member_work.is_cluster_reachable(context))
    }

    /// Whether the stored status of `binding` is that of this plan, as it is after a restart.
    fn is_stored_status_current(&self, binding: &ResourceBinding) -> bool {
        let stored_revision = binding.status.revision.as_str();
        binding.status.observed_generation == binding.metadata.generation
            && (self.revision == stored_revision
                || self.legacy_revision.as_deref() == Some(stored_revision))
    }

    /// The greatest time of a member object that is not overwritten because it is newer. A member
    /// that has not reported keeps its stored state, and with it the stored time.
    pub(crate) fn find_newer_write_time(&self, binding: &ResourceBinding) -> Option<Timestamp> {
        let stored_time =
            (binding.status.newer_write_at).filter(|_| self.is_stored_status_current(binding));
        let find_time = |member_work: &MemberWork| match member_work.iter_item_statuses() {
            Some(item_statuses) => item_statuses
                .filter_map(|(_, object_status)| object_status.newer_write_at)
                .max(),
            None => stored_time.filter(|_| {
                let stored_group = binding.status.get_by_cluster(&member_work.cluster);
                stored_group.is_some_and(|group| group.state >= SyncState::Suspended)
            }),
        };
        self.member_works.iter().filter_map(find_time).max()
    }

    /// Computes the desired status of `binding`.
    pub(crate) fn compute_binding_status(
        &self,
        context: &PlanContext,
        binding: &ResourceBinding,
        now: Timestamp,
    ) -> BindingStatus {
        let is_stored_status_current = self.is_stored_status_current(binding);
        let compute_cluster_status = |member_work: &MemberWork| {
            let has_reported = member_work.iter_item_statuses().is_some();
            let stored_group = (!has_reported && is_stored_status_current)
                .then(|| binding.status.get_by_cluster(&member_work.cluster));
            match (has_reported, stored_group.flatten()) {
                (true, _) => member_work.compute_sync_status(context),
                (false, Some(group)) => {
                    Some(member_work.restore_sync_status(context, binding, group))
                }
                (false, None) => member_work.compute_sync_status(context).or_else(|| {
                    let state = if member_work.has_apply_items() {
                        SyncState::Pending
                    } else {
                        SyncState::Deleting
                    };
                    let message = if member_work.is_cluster_reachable(context) {
                        ""
                    } else {
                        "the member is not ready"
                    };
                    Some(ClusterSyncStatus {
                        state,
                        health: ResourceHealth::Unknown,
                        message: message.into(),
                    })
                }),
            }
        };
        let mut cluster_statuses = Vec::with_capacity(self.member_works.len());
        for run in self.member_works.chunk_by(MemberWork::is_shared_with) {
            // A reported status depends on the cluster only through its reachability.
            let has_reported = run[0].iter_item_statuses().is_some();
            let mut reachable_status = None;
            for member_work in run {
                let compute_status = || compute_cluster_status(member_work);
                let sync_status = if has_reported && member_work.is_cluster_reachable(context) {
                    reachable_status.get_or_insert_with(compute_status).clone()
                } else {
                    compute_status()
                };
                cluster_statuses
                    .extend(sync_status.map(|status| (member_work.cluster.as_str(), status)));
            }
        }
        self.describe_evictions(context, binding, &mut cluster_statuses);
        let drifts = self.member_works.iter().filter_map(|member_work| {
            let DriftCorrection { time, message } =
                member_work.status.as_ref()?.drift.as_deref()?;
            Some(DriftRecord {
                cluster: member_work.cluster.to_string(),
                message: truncate_text(message, MAX_MESSAGE_BYTES),
                time: *time,
            })
        });
        let last_drift = binding
            .status
            .last_drift
            .clone()
            .into_iter()
            .chain(drifts)
            .max_by_key(|drift| drift.time);
        BindingStatus {
            revision: self.revision.clone(),
            last_drift,
            last_edit: self.last_edit.clone(),
            observed_inputs: self.observed_inputs.clone(),
            newer_write_at: self.find_newer_write_time(binding),
            ..summary::summarize_cluster_statuses(binding, &self.scheduled, &cluster_statuses, now)
        }
    }

    /// Computes the desired status of `template`. `None` if the stored status must not change.
    pub(crate) fn compute_template_status(
        &self,
        context: &PlanContext,
        binding: &ResourceBinding,
        template: &ResourceTemplate,
        now: Timestamp,
    ) -> Result<Option<Value>, interpreter::InterpreterError> {
        let status = self.aggregate_template_status(context, binding, template, now)?;
        Ok(status.and_then(|mut status| {
            let is_truncated = size_limit::limit_status_size(&mut status);
            (!is_truncated || status != template.parse_status()).then_some(status)
        }))
    }

    fn aggregate_template_status(
        &self,
        context: &PlanContext,
        binding: &ResourceBinding,
        template: &ResourceTemplate,
        now: Timestamp,
    ) -> Result<Option<Value>, interpreter::InterpreterError> {
        let is_awaiting_first_status =
            self.is_stored_status_current(binding) && self.is_status_pending(context);
        if api::DATABASE.matches_key(&template.key) && !is_awaiting_first_status {
            return Ok(self.compute_database_status(context, binding, template, now));
        }
        if is_application_key(&template.key) && !is_awaiting_first_status {
            return Ok(self.compute_application_status(context, binding, template, now));
        }
        if is_awaiting_first_status
            || template.is_run_by_hub
            || !context
                .interpreters
                .has_status(&template.api_version, template.key.kind())
        {
            return Ok(None);
        }
        let build_status_item = |cluster| {
            let member_work = self
                .get_by_cluster(cluster)
                .filter(|member_work| member_work.is_cluster_reachable(context));
            let objects = member_work
                .and_then(|member_work| member_work.status.as_ref())
                .into_iter()
                .flat_map(|work_status| &work_status.objects);
            let object_status = objects
                .filter(|(key, _)| *key == template.key)
                .map(|(_, object_status)| object_status)
                .next();
            let is_applied = member_work
                .and_then(|member_work| member_work.compute_sync_status(context))
                .is_some_and(|sync_status| sync_status.state.is_applied());
            let observed_status =
                object_status.and_then(|object_status| object_status.observed_status.as_deref());
            AggregatedStatusItem {
                cluster,
                is_current: is_applied && self.scheduled.is_true(),
                observed_status,
            }
        };
        let status_items: Vec<_> = binding
            .spec
            .list_target_clusters()
            .into_iter()
            .map(build_status_item)
            .collect();
        let mut object = template.parse_object();
        object["status"] = template.parse_status();
        context
            .interpreters
            .aggregate_status(&object, &status_items, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn member_work_fits_memory_budget() {
        assert!(size_of::<MemberWork>() <= 48);
    }
}
