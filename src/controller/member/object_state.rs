//! The observed state, desired state and backoff of one member object.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::write::{self, SyncOutcome};
use crate::api::NAMESPACE;
use crate::api::binding::SyncState;
use crate::api::object::ObjectKey;
use crate::propagation::sync::{LiveObject, ObjectSyncStatus, SyncHistory, Work, WorkItem};
use crate::runtime::client::{Error, compute_backoff};
use crate::runtime::queue::QueuePriority;

/// After this many consecutive drift corrections, the other writer is assumed to be a controller.
const CORRECTIONS_BEFORE_BACKOFF: u32 = 5;
/// A longer interval between two drift corrections resets their count.
const DRIFT_RESET_INTERVAL: Duration = Duration::from_mins(1);
const INITIAL_DRIFT_BACKOFF: Duration = Duration::from_secs(10);
const MAX_DRIFT_BACKOFF: Duration = Duration::from_mins(5);
/// Objects without this hub's label are not watched, so they are polled.
const MAX_FOREIGN_POLL_INTERVAL: Duration = Duration::from_secs(15);
const MAX_PERSISTENT_ERROR_BACKOFF: Duration = Duration::from_mins(1);
const MAX_TRANSIENT_ERROR_BACKOFF: Duration = Duration::from_secs(5);

/// A large fleet has a million of these, so a converged object has no allocation of its own: each
/// pointer is to a value that all members share.
pub(crate) struct ObjectState {
    pub(crate) key: ObjectKey,
    pub(crate) live: Option<LiveObject>,
    pub(crate) desired_objects: DesiredObjects,
    /// Whether the object is in the worker's list of objects to reconcile.
    pub(crate) is_dirty: bool,
    /// Set while the object is in the request queue.
    pub(crate) queue_priority: Option<QueuePriority>,
    pub(crate) is_in_flight: bool,
}

/// A slice that stores a single element inline.
#[derive(Default)]
pub(crate) enum DesiredObjects {
    #[default]
    Empty,
    Single(DesiredObject),
    /// Several templates render the same object.
    Multiple(Box<[DesiredObject]>),
}

impl DesiredObjects {
    fn take_elements(&mut self) -> Vec<DesiredObject> {
        match std::mem::take(self) {
            Self::Empty => Vec::new(),
            Self::Single(desired) => vec![desired],
            Self::Multiple(elements) => elements.into_vec(),
        }
    }
}

impl From<Vec<DesiredObject>> for DesiredObjects {
    fn from(mut elements: Vec<DesiredObject>) -> Self {
        if elements.len() > 1 {
            return Self::Multiple(elements.into());
        }
        elements.pop().map_or(Self::Empty, Self::Single)
    }
}

impl Deref for DesiredObjects {
    type Target = [DesiredObject];

    fn deref(&self) -> &[DesiredObject] {
        match self {
            Self::Empty => &[],
            Self::Single(desired) => std::slice::from_ref(desired),
            Self::Multiple(elements) => elements,
        }
    }
}

impl DerefMut for DesiredObjects {
    fn deref_mut(&mut self) -> &mut [DesiredObject] {
        match self {
            Self::Empty => &mut [],
            Self::Single(desired) => std::slice::from_mut(desired),
            Self::Multiple(elements) => elements,
        }
    }
}

/// One template's desired state for an object.
pub(crate) struct DesiredObject {
    pub(crate) work: Arc<Work>,
    /// An index into `work.items`.
    item_index: u32,
    /// How long before `work.created_at` an equal item was first requested. Smaller than `Instant`.
    pending_duration_ms: u32,
    pub(crate) history: SyncHistory,
    /// `None` until the first attempt completes.
    pub(crate) status: Option<Arc<ObjectSyncStatus>>,
    retry_state: Option<Box<RetryState>>,
}

/// The state of an object as a prerequisite of others.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DependencyState {
    Applied,
    Failed,
    /// Its request is queued or in flight.
    InProgress,
    /// It has no `Work` yet, or waits for a prerequisite of its own.
    Unknown,
}

#[derive(Default)]
struct RetryState {
    retry_at: Option<Instant>,
    failure_count: u32,
    drift_loop: Option<DriftLoop>,
}

struct DriftLoop {
    correction_count: u32,
    last_correction_at: Instant,
    description: String,
}

impl DesiredObject {
    fn new(work: Arc<Work>, item_index: usize) -> Self {
        Self {
            work,
            item_index: item_index as u32,
            pending_duration_ms: 0,
            history: SyncHistory::default(),
            status: None,
            retry_state: None,
        }
    }

    pub(crate) fn get_template_key(&self) -> &ObjectKey {
        &self.work.template
    }

    pub(crate) fn item_index(&self) -> usize {
        self.item_index as usize
    }

    pub(crate) fn get_item(&self) -> &WorkItem {
        &self.work.items[self.item_index()]
    }

    /// When the current item was first requested.
    pub(crate) fn get_request_time(&self) -> Instant {
        Instant::from(self.work.created_at) - Duration::from_millis(self.pending_duration_ms.into())
    }

    /// Resets the status and the backoff if the item changed or the template was recreated.
    fn replace_work(&mut self, work: Arc<Work>, item_index: usize) {
        let item = &work.items[item_index];
        let is_template_recreated = self.work.replaced_at_generation != work.replaced_at_generation;
        // A comparison of the hashes avoids reading both manifests.
        let [previous_hash, hash] =
            [self.get_item(), item].map(|item| item.get_manifest().map(|manifest| &*manifest.hash));
        if previous_hash != hash || self.get_item() != item || is_template_recreated {
            self.status = None;
            self.pending_duration_ms = 0;
            self.history.is_absent = false;
            self.retry_state = None;
        } else {
            let pending_duration = Instant::from(work.created_at) - self.get_request_time();
            self.pending_duration_ms = pending_duration.as_millis().try_into().unwrap_or(u32::MAX);
        }
        if is_template_recreated {
            self.history.is_finished = false;
            self.history.uid = None;
        }
        if !item.is_apply() && self.history.is_foreign {
            self.history = SyncHistory::default();
        }
        self.work = work;
        self.item_index = item_index as u32;
    }

    /// Resets the error backoff. The drift backoff is unaffected.
    pub(crate) fn reset_backoff(&mut self) {
        match &mut self.retry_state {
            Some(retry_state) if retry_state.drift_loop.is_some() => {
                retry_state.retry_at = None;
                retry_state.failure_count = 0;
            }
            _ => self.retry_state = None,
        }
    }

    pub(crate) fn retry_at(&self) -> Option<Instant> {
        self.retry_state.as_ref()?.retry_at
    }

    /// After [`CORRECTIONS_BEFORE_BACKOFF`] drift corrections, returns the deadline of the backoff
    /// and a [`SyncState::DriftLoop`] status.
    pub(crate) fn check_drift_backoff(
        &mut self,
        now: Instant,
    ) -> Option<(Instant, ObjectSyncStatus)> {
        let retry_state = self.retry_state.as_mut()?;
        let drift_loop = retry_state.drift_loop.as_ref()?;
        let is_in_backoff = self
            .status
            .as_ref()
            .is_some_and(|status| status.state == SyncState::DriftLoop);
        if !is_in_backoff && now > drift_loop.last_correction_at + DRIFT_RESET_INTERVAL {
            retry_state.drift_loop = None;
            return None;
        }
        let exponent = drift_loop
            .correction_count
            .checked_sub(CORRECTIONS_BEFORE_BACKOFF)?;
        let backoff = (INITIAL_DRIFT_BACKOFF * (1 << exponent.min(8))).min(MAX_DRIFT_BACKOFF);
        let deadline = drift_loop.last_correction_at + backoff;
        let message = format!(
            "drift correction is rate-limited because another writer reverts it: {}",
            drift_loop.description
        );
        (deadline > now).then(|| {
            (
                deadline,
                ObjectSyncStatus::new(SyncState::DriftLoop, message),
            )
        })
    }

    /// Updates the history, status and backoff from a completed request.
    pub(crate) fn record_result(&mut self, result: &Result<SyncOutcome, Error>) {
        match result {
            Ok(SyncOutcome::Applied { live, drift }) => {
                if let Some(description) = drift {
                    self.record_drift_correction(description);
                }
                self.record_synced_object(live);
            }
            Ok(SyncOutcome::InSync(live)) => self.record_synced_object(live),
            Ok(SyncOutcome::Found(_)) => self.schedule_retry(MAX_TRANSIENT_ERROR_BACKOFF),
            Ok(SyncOutcome::Absent) => self.history.is_absent = true,
            Ok(SyncOutcome::Removed) => {
                self.history = SyncHistory {
                    is_absent: true,
                    ..SyncHistory::default()
                };
                self.schedule_retry(MAX_TRANSIENT_ERROR_BACKOFF);
            }
            Ok(SyncOutcome::Skipped(status)) => {
                self.history = SyncHistory {
                    is_foreign: true,
                    ..SyncHistory::default()
                };
                self.status = Some(Arc::new(status.clone()));
                self.schedule_retry(MAX_FOREIGN_POLL_INTERVAL);
            }
            Err(error) => {
                self.status = Some(Arc::new(write::build_error_status(error)));
                self.schedule_retry(if error.is_persistent() {
                    MAX_PERSISTENT_ERROR_BACKOFF
                } else {
                    MAX_TRANSIENT_ERROR_BACKOFF
                });
            }
        }
    }

    fn record_synced_object(&mut self, live: &LiveObject) {
        self.history.field_set_digest = Some(live.ownership.field_set_digest);
        self.history.uid = Some(live.uid.compute_digest());
        // The next decision normally resets this. It prevents a hot loop when a webhook removes
        // the ownership metadata.
        self.schedule_retry(MAX_PERSISTENT_ERROR_BACKOFF);
    }

    fn record_drift_correction(&mut self, description: &str) {
        let drift_loop = &mut self.retry_state.get_or_insert_default().drift_loop;
        *drift_loop = Some(DriftLoop {
            correction_count: drift_loop
                .as_ref()
                .map_or(1, |previous| previous.correction_count + 1),
            last_correction_at: Instant::now(),
            description: description.to_owned(),
        });
    }

    fn schedule_retry(&mut self, max_backoff: Duration) {
        let retry_state = self.retry_state.get_or_insert_default();
        retry_state.failure_count += 1;
        let backoff = compute_backoff(retry_state.failure_count, max_backoff);
        retry_state.retry_at = Some(Instant::now() + backoff);
    }
}

impl ObjectState {
    pub(crate) fn new(key: ObjectKey) -> Self {
        Self {
            key,
            live: None,
            desired_objects: DesiredObjects::Empty,
            is_dirty: false,
            queue_priority: None,
            is_in_flight: false,
        }
    }

    /// Whether the state has no information, and no queue or request refers to it.
    pub(crate) fn is_unused(&self) -> bool {
        self.live.is_none()
            && self.desired_objects.is_empty()
            && self.queue_priority.is_none()
            && !(self.is_dirty || self.is_in_flight)
    }

    /// Replaces the cached object, and frees its duplicate of the key.
    pub(crate) fn set_live_object(&mut self, live: LiveObject) {
        self.live = Some(LiveObject {
            key: self.key.clone(),
            ..live
        });
    }

    pub(crate) fn iter_templates(&self) -> impl Iterator<Item = &ObjectKey> {
        self.desired_objects
            .iter()
            .map(DesiredObject::get_template_key)
    }

    pub(crate) fn find_desired_object(&self, template: &ObjectKey) -> Option<&DesiredObject> {
        self.desired_objects
            .iter()
            .find(|desired| desired.get_template_key() == template)
    }

    /// Makes `work.items[item_index]` the desired state for `work.template`.
    pub(crate) fn set_desired_object(&mut self, work: Arc<Work>, item_index: usize) {
        // All members then share the allocation of the current `Work`.
        self.key.clone_from(&work.items[item_index].key);
        if let Some(live) = &mut self.live {
            live.key.clone_from(&self.key);
        }
        let has_same_template =
            |desired: &&mut DesiredObject| *desired.get_template_key() == work.template;
        if let Some(desired) = self.desired_objects.iter_mut().find(has_same_template) {
            desired.replace_work(work, item_index);
        } else {
            let mut elements = self.desired_objects.take_elements();
            elements.push(DesiredObject::new(work, item_index));
            self.desired_objects = elements.into();
        }
    }

    pub(crate) fn remove_desired_object(&mut self, template: &ObjectKey) {
        let mut elements = self.desired_objects.take_elements();
        elements.retain(|desired| desired.get_template_key() != template);
        self.desired_objects = elements.into();
    }

    pub(crate) fn reset_backoffs(&mut self) {
        for desired in self.desired_objects.iter_mut() {
            desired.reset_backoff();
        }
    }

    /// Whether `live` is at least as recent as the cached object, if there is one.
    pub(crate) fn is_superseded_by(&self, live: &LiveObject) -> bool {
        self.live
            .as_ref()
            .is_none_or(|cached| cached.resource_version <= live.resource_version)
    }

    /// The template that takes precedence over `desired_objects[index]`: a Namespace's own
    /// template, or else the one that last wrote the object, or else the first that applies it.
    pub(crate) fn find_conflicting_template(&self, index: usize) -> Option<&ObjectKey> {
        let candidates = &self.desired_objects;
        if candidates.len() == 1 {
            return None;
        }
        let writer_uid = self
            .live
            .as_ref()
            .and_then(|live| live.ownership.binding_version.as_ref())
            .map(|version| &version.uid);
        let is_namespace_template = |desired: &DesiredObject| {
            NAMESPACE.matches_key(desired.get_template_key()) && desired.get_item().is_apply()
        };
        let is_writer =
            |desired: &DesiredObject| writer_uid == Some(&desired.work.binding_version.uid);
        let owner_index = (candidates.iter().position(is_namespace_template))
            .or_else(|| candidates.iter().position(is_writer))
            .or_else(|| {
                candidates
                    .iter()
                    .position(|desired| desired.get_item().is_apply())
            })?;
        (owner_index != index).then(|| candidates[owner_index].get_template_key())
    }

    pub(crate) fn get_dependency_state(&self) -> DependencyState {
        let status = match self.desired_objects.first() {
            Some(desired) => desired.status.as_ref(),
            None if self.live.is_some() => return DependencyState::Applied,
            None => None,
        };
        match status.map(|status| status.state) {
            None | Some(SyncState::Pending)
                if self.is_in_flight || self.queue_priority.is_some() =>
            {
                DependencyState::InProgress
            }
            None | Some(SyncState::Pending) => DependencyState::Unknown,
            Some(SyncState::Failed) if self.live.is_none() => DependencyState::Failed,
            Some(_) => DependencyState::Applied,
        }
    }
}

#[cfg(test)]
mod tests {
    use http::StatusCode;
    use tokio::time::advance;

    use super::*;
    use crate::api::CONFIG_MAP;
    use crate::propagation::sync::{BindingVersion, DesiredState};

    fn build_work(desired_state: DesiredState) -> Arc<Work> {
        let key = CONFIG_MAP.build_key("shop", "settings");
        Arc::new(Work {
            template: key.clone(),
            serial: 1,
            created_at: Instant::now().into(),
            binding_version: BindingVersion::default(),
            replaced_at_generation: 0,
            is_high_priority: false,
            write_guard: Default::default(),
            items: vec![WorkItem {
                key,
                api_version: "v1".into(),
                desired_state,
            }],
        })
    }

    fn build_desired_object() -> DesiredObject {
        DesiredObject::new(build_work(DesiredState::Suspend), 0)
    }

    /// Records a drift correction, and returns the backoff that follows it, in seconds.
    fn correct_drift(desired: &mut DesiredObject) -> u64 {
        desired.status = None;
        desired.record_drift_correction(".data changed by other");
        desired.reset_backoff();
        let Some((deadline, status)) = desired.check_drift_backoff(Instant::now()) else {
            return 0;
        };
        desired.status = Some(status.into());
        (deadline - Instant::now()).as_secs()
    }

    #[test]
    fn object_state_size_is_at_most_120_bytes() {
        let size = size_of::<Option<ObjectState>>();
        assert!(size <= 120, "{size}");
    }

    #[tokio::test(start_paused = true)]
    async fn error_backoff_doubles_up_to_limit_of_error_class() {
        for (code, limit) in [
            (
                StatusCode::UNPROCESSABLE_ENTITY,
                MAX_PERSISTENT_ERROR_BACKOFF,
            ),
            (StatusCode::SERVICE_UNAVAILABLE, MAX_TRANSIENT_ERROR_BACKOFF),
        ] {
            let mut desired = build_desired_object();
            for exponent in 0..12 {
                desired.record_result(&Err(Error::from_status(code, "")));
                let backoff = desired.retry_at().unwrap() - Instant::now();
                let expected = Duration::from_millis(100 << exponent).min(limit);
                assert!(
                    (expected * 3 / 4..=expected).contains(&backoff),
                    "{code}: {backoff:?}"
                );
                advance(backoff).await;
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn error_backoff_resets_only_when_item_changes() {
        let mut desired = build_desired_object();
        desired.record_result(&Err(Error::from_status(StatusCode::FORBIDDEN, "")));
        desired.replace_work(build_work(DesiredState::Suspend), 0);
        assert!(desired.retry_at().is_some() && desired.status.is_some());
        desired.replace_work(build_work(DesiredState::Delete), 0);
        assert!(desired.retry_at().is_none() && desired.status.is_none());
    }

    #[tokio::test(start_paused = true)]
    async fn drift_backoff_starts_after_five_corrections_and_doubles() {
        let mut desired = build_desired_object();
        for expected_seconds in [0, 0, 0, 0, 10, 20, 40, 80, 160, 300, 300] {
            assert_eq!(correct_drift(&mut desired), expected_seconds);
            advance(Duration::from_secs(expected_seconds)).await;
            assert!(desired.check_drift_backoff(Instant::now()).is_none());
        }
    }

    #[tokio::test(start_paused = true)]
    async fn drift_backoff_resets_after_interval_without_drift() {
        let mut desired = build_desired_object();
        for _ in 1..CORRECTIONS_BEFORE_BACKOFF {
            correct_drift(&mut desired);
        }
        advance(DRIFT_RESET_INTERVAL + Duration::from_secs(1)).await;
        assert!(desired.check_drift_backoff(Instant::now()).is_none());
        assert_eq!(correct_drift(&mut desired), 0);
    }
}
