//! Computes a template's status, in the event loop or as a job. It can call a Lua hook, whose cost
//! depends on the template.

use std::time::Duration;

use foldhash::HashMap;
use jiff::Timestamp;
use serde_json::Value;

use super::HubState;
use super::effect::HubEffect;
use super::event::{HubEvent, HubTime};
use super::jobs::{CostClass, Job, JobError, JobResult, JobScheduler, run_isolated};
use super::template_state::{ReconcilePhase, TemplateState};
use crate::api::object::ObjectKey;
use crate::propagation::plan::PlanContext;

/// The desired status, `None` if the stored one is current, or the message of a failure.
pub(crate) type TemplateStatusResult = Result<Option<Value>, String>;

const PANIC_MESSAGE: &str =
    "computing the template's status panicked, which is a bug in Pennant: see the hub's log";

#[derive(Default)]
pub(crate) struct StatusJobs {
    scheduler: JobScheduler,
    /// At most one per template, so that an older result never replaces a newer one.
    running_jobs: HashMap<ObjectKey, RunningStatusJob>,
    /// The template whose status was computed last in the event loop.
    inline_key: Option<ObjectKey>,
}

struct RunningStatusJob {
    /// The resource version of the template that the job reads.
    template_version: Option<u64>,
    /// Whether the status became due again while the job ran.
    needs_rerun: bool,
}

impl HubState {
    pub(super) fn write_next_template_status(&mut self, cpu_quota: Duration, now: HubTime) {
        let Some(key) = self.statuses.pop_due_template(&self.cache, now.instant) else {
            return;
        };
        let Some(state) = self.cache.templates.get(&key) else {
            return;
        };
        if let Some(job) = self.status_jobs.running_jobs.get_mut(&key) {
            job.needs_rerun = true;
        } else if state.status_cost() == CostClass::Inline {
            let context = &self.cache.context;
            let result = run_isolated(cpu_quota, || compute_status(state, context, now.timestamp));
            self.handle_status_result(&key, result, CostClass::Short, now);
            self.status_jobs.inline_key = Some(key);
        } else {
            let scheduler = &mut self.status_jobs.scheduler;
            scheduler.enqueue_job(key, state.status_cost(), state.priority());
        }
    }

    /// Charges `duration` to the namespace of the status that was computed last.
    pub(super) fn charge_last_status(&mut self, duration: Duration) {
        if let Some(key) = self.status_jobs.inline_key.take() {
            self.statuses.charge_namespace(key.namespace(), duration);
        }
    }

    pub(super) fn start_status_jobs(&mut self, core_count: usize, now: HubTime) {
        while self.statuses.has_capacity()
            && let Some((key, class)) = self.status_jobs.scheduler.dequeue_job(core_count)
        {
            let Some(state) = self.cache.templates.get(&key) else {
                continue;
            };
            if let Some(job) = self.status_jobs.running_jobs.get_mut(&key) {
                job.needs_rerun = true;
                continue;
            }
            let context = self.cache.context.clone();
            let running_job = RunningStatusJob {
                template_version: get_template_version(state, &context),
                needs_rerun: false,
            };
            self.status_jobs
                .running_jobs
                .insert(key.clone(), running_job);
            self.status_jobs.scheduler.record_start(&key, class);
            let state = state.clone_job_inputs();
            let compute = move || compute_status(&state, &context, now.timestamp);
            let job = Job::new(key, class, compute, HubEvent::StatusComputed);
            self.effects.push(HubEffect::RunJob(job));
        }
    }

    pub(super) fn handle_status_computed(
        &mut self,
        result: JobResult<TemplateStatusResult>,
        now: HubTime,
    ) {
        self.status_jobs.scheduler.record_result(&result);
        let next_class = result.compute_next_class();
        let JobResult { key, output, .. } = result;
        let job = self.status_jobs.running_jobs.remove(&key);
        let (Some(job), Some(state)) = (job, self.cache.templates.get_mut(&key)) else {
            return;
        };
        state.set_status_cost(next_class);
        let is_current = state.phase() == ReconcilePhase::UpToDate
            && get_template_version(state, &self.cache.context) == job.template_version;
        if job.needs_rerun || !is_current {
            self.statuses.schedule_write(&key, state, now.instant);
        }
        if is_current {
            self.handle_status_result(&key, output, next_class, now);
        }
    }

    /// A computation that exceeded its quota is repeated in `next_class`.
    fn handle_status_result(
        &mut self,
        key: &ObjectKey,
        result: Result<TemplateStatusResult, JobError>,
        next_class: CostClass,
        now: HubTime,
    ) {
        let status = match result {
            Ok(status) => status,
            Err(JobError::Panicked) => Err(PANIC_MESSAGE.into()),
            Err(JobError::QuotaExceeded) => {
                if let Some(state) = self.cache.templates.get_mut(key) {
                    state.set_status_cost(next_class);
                    let scheduler = &mut self.status_jobs.scheduler;
                    scheduler.enqueue_job(key.clone(), next_class, state.priority());
                }
                return;
            }
        };
        self.statuses
            .write_template_status(key, status, &mut self.cache, now, &mut self.effects);
    }
}

fn get_template_version(state: &TemplateState, context: &PlanContext) -> Option<u64> {
    Some(state.select_view(context)?.resource_version)
}

fn compute_status(
    state: &TemplateState,
    context: &PlanContext,
    now: Timestamp,
) -> TemplateStatusResult {
    let (Some(propagation), Some(binding), Some(template)) = (
        state.propagation(),
        state.binding(),
        state.select_view(context),
    ) else {
        return Ok(None);
    };
    propagation
        .compute_template_status(context, binding, template, now)
        .map_err(|error| error.to_string())
}
