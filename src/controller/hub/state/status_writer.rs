//! Writes the statuses of bindings, templates and policies, debounced and with lower priority than
//! member writes.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;

use super::cache::HubCache;
use super::effect::{EffectQueue, HubEffect};
use super::event::HubTime;
use super::policy_tracker::PolicyTracker;
use super::template_state::TemplateState;
use super::template_store::TemplateStore;
use crate::api::binding::{BindingStatus, ResourceBinding};
use crate::api::condition::{self, Condition, ConditionStatus};
use crate::api::object::{ObjectKey, escape_control_chars};
use crate::api::policy_status::PolicyStatus;
use crate::api::{self, KnownResource};
use crate::propagation::plan::{PlanContext, ResourceTemplate};
use crate::propagation::status::{self, WarningEvent};
use crate::propagation::sync::BindingVersion;
use crate::runtime::client::Error;
use crate::runtime::queue::{DelayingQueue, FairQueue, QueuePriority};

const STATUS_DEBOUNCE_INTERVAL: Duration = Duration::from_millis(100);
const POLICY_STATUS_DEBOUNCE_INTERVAL: Duration = Duration::from_millis(300);
/// The minimum time between two writes for one template.
const MIN_STATUS_WRITE_INTERVAL: Duration = Duration::from_secs(1);
/// How long after a dispatch a status waits for members that have not reported.
const WORK_STATUS_TIMEOUT: Duration = Duration::from_secs(2);
const LOAD_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// Members are busy if they complete this many requests per [`LOAD_SAMPLE_INTERVAL`].
const BUSY_REQUEST_COUNT: usize = 8;
/// Members that were busy stay so for this long without requests, as while they wait for a CRD.
const BUSY_HOLD_INTERVAL: Duration = Duration::from_millis(400);
/// How long busy members suspend all status writes. After that, one may be in flight.
const MAX_BUSY_DELAY: Duration = Duration::from_secs(10);
const MAX_CONCURRENT_STATUS_WRITES: usize = 8;
const MAX_STATUS_WRITE_BACKOFF: Duration = Duration::from_secs(30);

pub(crate) struct BindingStatusWrite {
    pub(crate) name: String,
    pub(crate) resource_version: String,
    pub(crate) status: BindingStatus,
}

pub(crate) struct TemplateStatusWrite {
    pub(crate) path: String,
    /// The precondition keeps the status off a template that was edited or recreated since.
    pub(crate) resource_version: u64,
    pub(crate) status: Value,
}

/// The concurrent status writes of one template and its binding. At least one is set.
pub(crate) struct StatusWrite {
    pub(crate) key: ObjectKey,
    pub(crate) binding: Option<BindingStatusWrite>,
    pub(crate) template: Option<TemplateStatusWrite>,
    /// The Events to record once the binding's status is stored.
    pub(crate) warnings: Vec<WarningEvent>,
}

/// The result of each part of a [`StatusWrite`].
pub(crate) struct StatusResponse {
    pub(crate) key: ObjectKey,
    pub(crate) binding: Option<Result<Box<ResourceBinding>, Error>>,
    pub(crate) template: Option<Result<ResourceTemplate, Error>>,
    pub(crate) warnings: Vec<WarningEvent>,
}

pub(crate) struct PolicyStatusWrite {
    pub(crate) resource: KnownResource,
    pub(crate) key: ObjectKey,
    pub(crate) resource_version: u64,
    pub(crate) status: PolicyStatus,
}

/// Measures the members' request rate.
#[derive(Default)]
struct MemberLoad {
    /// The time of the last sample, and the cumulative request count then.
    last_sample: Option<(Instant, usize)>,
    busy_since: Option<Instant>,
    /// The time of the last sample at which the members were busy.
    last_busy_at: Option<Instant>,
}

impl MemberLoad {
    fn record_sample(&mut self, request_count: usize, now: Instant) {
        let (sampled_at, previous_count) = *self.last_sample.get_or_insert((now, request_count));
        if now >= sampled_at + LOAD_SAMPLE_INTERVAL {
            let interval_count = (now - sampled_at).div_duration_f32(LOAD_SAMPLE_INTERVAL);
            let is_busy = (request_count - previous_count) as f32
                >= BUSY_REQUEST_COUNT as f32 * interval_count;
            if is_busy {
                self.busy_since.get_or_insert(now);
                self.last_busy_at = Some(now);
            } else if let Some((since, last_busy_at)) = self.busy_since.zip(self.last_busy_at)
                // A short burst is not prolonged.
                && now - last_busy_at > BUSY_HOLD_INTERVAL.min(last_busy_at - since)
            {
                self.busy_since = None;
            }
            self.last_sample = Some((now, request_count));
        }
    }

    fn compute_concurrency_limit(&self, now: Instant) -> usize {
        match self.busy_since {
            None => MAX_CONCURRENT_STATUS_WRITES,
            Some(since) if now >= since + MAX_BUSY_DELAY => 1,
            Some(_) => 0,
        }
    }
}

#[derive(Default)]
pub(crate) struct StatusWriter {
    delayed_templates: DelayingQueue<ObjectKey>,
    due_templates: FairQueue,
    /// The end of the debounce interval of policy statuses.
    policies_due_at: Option<Instant>,
    failed_policies: DelayingQueue<ObjectKey>,
    member_load: MemberLoad,
    concurrency_limit: usize,
    in_flight_count: usize,
}

/// Scheduling.
impl StatusWriter {
    /// Records that the statuses of `key` may be outdated.
    pub(crate) fn schedule_write(&mut self, key: &ObjectKey, state: &TemplateState, now: Instant) {
        if state.propagation().is_some() && !self.due_templates.contains(key) {
            let debounced_at = now + STATUS_DEBOUNCE_INTERVAL;
            let allowed_at = state
                .status_written_at()
                .map_or(now, |time| time + MIN_STATUS_WRITE_INTERVAL);
            self.delayed_templates
                .insert(key.clone(), debounced_at.max(allowed_at));
        }
    }

    /// Enqueues the writes that are due, and adapts the concurrency limit to
    /// `member_request_count`.
    pub(crate) fn update_queues(
        &mut self,
        member_request_count: usize,
        templates: &TemplateStore,
        policies: &mut PolicyTracker,
        now: Instant,
    ) {
        while let Some(key) = self.delayed_templates.pop(now) {
            let priority = templates
                .get(&key)
                .map_or(QueuePriority::Normal, TemplateState::priority);
            self.due_templates.push(key, priority);
        }
        policies.invalidate_statuses(std::iter::from_fn(|| self.failed_policies.pop(now)));
        if policies.has_outdated_statuses() {
            self.policies_due_at
                .get_or_insert(now + POLICY_STATUS_DEBOUNCE_INTERVAL);
        } else {
            self.policies_due_at = None;
        }
        self.member_load.record_sample(member_request_count, now);
        self.concurrency_limit = self.member_load.compute_concurrency_limit(now);
    }

    pub(crate) fn get_next_deadline(&self, policies: &PolicyTracker) -> Option<Instant> {
        let is_waiting = !self.due_templates.is_empty() || policies.has_outdated_statuses();
        let last_sample = self.member_load.last_sample.filter(|_| is_waiting);
        let next_sample_at = last_sample.map(|(sampled_at, _)| sampled_at + LOAD_SAMPLE_INTERVAL);
        let deadlines = [
            self.delayed_templates.get_next_deadline(),
            self.failed_policies.get_next_deadline(),
            next_sample_at,
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Whether another status write may start.
    pub(crate) fn has_capacity(&self) -> bool {
        self.in_flight_count < self.concurrency_limit
    }
}

/// Statuses of templates and bindings.
impl StatusWriter {
    pub(crate) fn can_write_template_status(&self) -> bool {
        self.has_capacity() && !self.due_templates.is_empty()
    }

    /// Charges `namespace` for `duration` of status computation.
    pub(crate) fn charge_namespace(&mut self, namespace: &str, duration: Duration) {
        self.due_templates.charge_namespace(namespace, duration);
    }

    /// Dequeues one template, and returns it if its statuses are to be computed now.
    pub(crate) fn pop_due_template(&mut self, cache: &HubCache, now: Instant) -> Option<ObjectKey> {
        let (key, _) = self.due_templates.pop()?;
        // The next dispatch schedules an outdated template again.
        let state = (cache.templates.get(&key)).filter(|state| !state.phase().is_outdated())?;
        let propagation = state.propagation().filter(|_| state.binding().is_some())?;
        let can_wait = self.member_load.busy_since.is_some()
            || state
                .dispatched_at()
                .is_some_and(|time| now < time + WORK_STATUS_TIMEOUT);
        if state.phase().is_writing() || (can_wait && propagation.is_status_pending(&cache.context))
        {
            self.delayed_templates
                .insert(key, now + MIN_STATUS_WRITE_INTERVAL);
            return None;
        }
        Some(key)
    }

    /// Writes the statuses of `key` if they changed. `template_status` is the result of
    /// `compute_template_status`, with the message of its error.
    pub(crate) fn write_template_status(
        &mut self,
        key: &ObjectKey,
        template_status: Result<Option<Value>, String>,
        cache: &mut HubCache,
        now: HubTime,
        effects: &mut EffectQueue,
    ) {
        let write = build_status_write(key, template_status, cache, now.timestamp);
        let Some(state) = cache.templates.get_mut(key) else {
            return;
        };
        let Some(write) = write else {
            return state.status_failures_mut().reset_count();
        };
        if write.binding.is_some() {
            state.begin_binding_status_write();
        }
        state.record_status_write(now.instant);
        self.in_flight_count += 1;
        effects.push(HubEffect::WriteStatuses(Box::new(write)));
    }

    /// Completes a [`StatusWrite`] of `key`, after its responses are cached. Retries it with a
    /// backoff after an `error`.
    pub(crate) fn record_template_result(
        &mut self,
        key: &ObjectKey,
        error: Option<Error>,
        templates: &mut TemplateStore,
        now: Instant,
        effects: &mut EffectQueue,
    ) {
        self.in_flight_count -= 1;
        let Some(state) = templates.get_mut(key) else {
            return;
        };
        let failures = state.status_failures_mut();
        if let Some(error) = error {
            self.delayed_templates.insert(
                key.clone(),
                now + failures.record_failure(MAX_STATUS_WRITE_BACKOFF),
            );
            if !error.is_not_found() && !error.is_conflict() {
                effects.push(HubEffect::CountWriteFailure);
                if failures.try_begin_report() {
                    let template = escape_control_chars(&key.to_string());
                    tracing::warn!(template, %error, "cannot write the status");
                }
            }
        } else {
            failures.reset_count();
        }
        // Another client may have changed the binding during the write.
        let dispatched_version = state
            .propagation()
            .map(|propagation| &propagation.binding_version);
        let stored_version = state.binding().map(BindingVersion::from_binding);
        if state.phase().is_outdated() || dispatched_version != stored_version.as_ref() {
            let priority = state.priority();
            templates.requeue_template(key.clone(), priority);
        }
    }
}

/// Statuses of policies.
impl StatusWriter {
    pub(crate) fn can_write_policy_status(&self, now: Instant) -> bool {
        self.has_capacity() && self.policies_due_at.is_some_and(|time| time <= now)
    }

    /// Does nothing if `status` equals `stored`, apart from transition times.
    pub(crate) fn write_policy_status(
        &mut self,
        key: ObjectKey,
        resource_version: u64,
        mut status: PolicyStatus,
        stored: &PolicyStatus,
        now: Timestamp,
        effects: &mut EffectQueue,
    ) {
        condition::set_transition_times(&mut status.conditions, &stored.conditions, now);
        let mut resources = PlanContext::KINDS
            .into_iter()
            .chain([api::CLUSTER_TAINT_POLICY]);
        if status != *stored
            && let Some(resource) = resources.find(|resource| resource.matches_key(&key))
        {
            self.in_flight_count += 1;
            let write = PolicyStatusWrite {
                resource,
                key,
                resource_version,
                status,
            };
            effects.push(HubEffect::WritePolicyStatus(Box::new(write)));
        }
    }

    pub(crate) fn record_policy_result(
        &mut self,
        key: ObjectKey,
        result: Result<(), Error>,
        now: Instant,
    ) {
        self.in_flight_count -= 1;
        // After a conflict, the watch delivers the newer version, which invalidates the status
        // again.
        if let Err(error) = result
            && !error.is_not_found()
            && !error.is_conflict()
        {
            tracing::warn!(policy = %key, %error, "cannot write the status");
            self.failed_policies
                .insert(key, now + MAX_STATUS_WRITE_BACKOFF);
        }
    }
}

/// Returns `None` if the stored statuses are up to date.
fn build_status_write(
    key: &ObjectKey,
    template_status: Result<Option<Value>, String>,
    cache: &HubCache,
    now: Timestamp,
) -> Option<StatusWrite> {
    let context = &cache.context;
    let state = cache.templates.get(key)?;
    let propagation = state.propagation()?;
    let binding = state.binding()?;
    let mut binding_status = propagation.compute_binding_status(context, binding, now);
    let mut template_write = None;
    if let Some(template) = state.select_view(context) {
        match template_status {
            Ok(status) => {
                template_write =
                    status.and_then(|status| build_template_write(template, status, cache))
            }
            Err(error) => {
                let conditions = &mut binding_status.conditions;
                conditions.push(Condition::new(
                    "StatusSummed",
                    ConditionStatus::False,
                    "InterpreterFailed",
                    &error,
                ));
                condition::set_transition_times(conditions, &binding.status.conditions, now);
            }
        }
    }
    // `lastEdit` alone is worth no write until a status write changes the template's version.
    if binding.status.last_edit.is_none() && template_write.is_none() {
        let last_edit = binding_status.last_edit.take();
        binding_status.last_edit = last_edit.filter(|_| binding_status != binding.status);
    }
    let warnings = status::compute_warning_events(&binding.status, &binding_status);
    let binding_write = (binding_status != binding.status).then(|| BindingStatusWrite {
        name: binding.metadata.name.clone(),
        resource_version: binding.metadata.resource_version.clone(),
        status: binding_status,
    });
    (binding_write.is_some() || template_write.is_some()).then(|| StatusWrite {
        key: key.clone(),
        binding: binding_write,
        template: template_write,
        warnings,
    })
}

fn build_template_write(
    template: &ResourceTemplate,
    status: Value,
    cache: &HubCache,
) -> Option<TemplateStatusWrite> {
    let resource = cache.watches.get_template_watch(template)?.resource()?;
    Some(TemplateStatusWrite {
        path: resource.build_object_path(template.key.namespace(), template.key.name()),
        resource_version: template.resource_version,
        status,
    })
}
