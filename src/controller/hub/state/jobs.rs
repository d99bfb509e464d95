//! Runs expensive computations outside the event loop, and shares their threads between namespaces.
//!
//! A computation is first tried in the event loop under a CPU quota. Each time that it exceeds a
//! quota, it starts again in the next [`CostClass`].

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use foldhash::HashMap;

use super::event::HubEvent;
use crate::api::budget::{self, Interrupted};
use crate::api::object::ObjectKey;
use crate::propagation::plan::ResourceTemplate;
use crate::runtime::queue::{FairQueue, QueuePriority};

/// The longest that one computation delays the event loop.
pub(crate) const INLINE_CPU_QUOTA: Duration = Duration::from_millis(10);
/// Parsing and cloning a template cannot be interrupted, so a larger one is never handled inline.
const MAX_INLINE_TEMPLATE_BYTES: usize = 128 << 10;
const SHORT_JOB_CPU_QUOTA: Duration = Duration::from_millis(200);
/// On a small machine, several namespaces must still be able to run jobs at the same time.
const MIN_THREADS_PER_CLASS: usize = 4;

/// Where a template's computation runs. Each class has its own threads, so a short job never waits
/// for a long one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CostClass {
    #[default]
    Inline,
    Short,
    /// Limited only by the render budget.
    Long,
}

impl CostClass {
    /// The class of a computation that parses `templates`, and was in this class before.
    pub(crate) fn adjust_for_size<'a>(
        self,
        mut templates: impl Iterator<Item = &'a ResourceTemplate>,
    ) -> Self {
        if self == Self::Inline
            && templates.any(|template| template.json().len() > MAX_INLINE_TEMPLATE_BYTES)
        {
            Self::Short
        } else {
            self
        }
    }

    /// The class for the next run of a computation that took `cpu_time`. The margin keeps one that
    /// is close to a quota from being interrupted repeatedly.
    fn from_cpu_time(cpu_time: Duration) -> Self {
        if cpu_time < INLINE_CPU_QUOTA / 2 {
            Self::Inline
        } else if cpu_time < SHORT_JOB_CPU_QUOTA / 2 {
            Self::Short
        } else {
            Self::Long
        }
    }
}

/// Why a computation has no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JobError {
    QuotaExceeded,
    Panicked,
}

/// Calls `compute`, which must have no side effect, under `cpu_quota`.
pub(crate) fn run_isolated<T>(
    cpu_quota: Duration,
    compute: impl FnOnce() -> T,
) -> Result<T, JobError> {
    catch_unwind(AssertUnwindSafe(|| {
        budget::run_with_quota(cpu_quota, compute)
    }))
    .map_err(|_| JobError::Panicked)?
    .map_err(|Interrupted| JobError::QuotaExceeded)
}

/// A computation that owns its inputs, and runs on a thread of its own.
pub(crate) struct Job {
    pub(crate) class: CostClass,
    pub(crate) run: Box<dyn FnOnce() -> HubEvent + Send>,
}

impl Job {
    /// `build_event` wraps the result of `compute`, the computation for `key`.
    pub(crate) fn new<T: 'static>(
        key: ObjectKey,
        class: CostClass,
        compute: impl FnOnce() -> T + Send + 'static,
        build_event: fn(Box<JobResult<T>>) -> HubEvent,
    ) -> Self {
        let cpu_quota = match class {
            CostClass::Inline | CostClass::Short => SHORT_JOB_CPU_QUOTA,
            CostClass::Long => Duration::MAX,
        };
        let run = Box::new(move || {
            let started_at = budget::get_thread_cpu_time();
            let output = run_isolated(cpu_quota, compute);
            build_event(Box::new(JobResult {
                key,
                class,
                cpu_time: budget::get_thread_cpu_time().saturating_sub(started_at),
                output,
            }))
        });
        Self { class, run }
    }
}

pub(crate) struct JobResult<T> {
    pub(crate) key: ObjectKey,
    class: CostClass,
    pub(crate) cpu_time: Duration,
    pub(crate) output: Result<T, JobError>,
}

impl<T> JobResult<T> {
    /// The class for the next run of the same computation.
    pub(crate) fn compute_next_class(&self) -> CostClass {
        match self.output {
            Err(JobError::QuotaExceeded) => CostClass::Long,
            _ => CostClass::from_cpu_time(self.cpu_time),
        }
    }
}

#[derive(Default)]
struct ClassQueue {
    waiting_keys: FairQueue,
    /// By namespace. A namespace with no running job has no entry.
    running_counts: HashMap<Box<str>, usize>,
}

/// The templates that wait for a thread, and the jobs that have one.
#[derive(Default)]
pub(crate) struct JobScheduler {
    short_jobs: ClassQueue,
    long_jobs: ClassQueue,
}

impl JobScheduler {
    pub(crate) fn enqueue_job(
        &mut self,
        key: ObjectKey,
        class: CostClass,
        priority: QueuePriority,
    ) {
        self.get_queue_mut(class).waiting_keys.push(key, priority);
    }

    /// Removes a template for which a thread is free. One namespace gets at most half of
    /// `core_count` threads per class. The caller then calls [`Self::record_start`], or drops it.
    pub(crate) fn dequeue_job(&mut self, core_count: usize) -> Option<(ObjectKey, CostClass)> {
        [CostClass::Short, CostClass::Long]
            .into_iter()
            .find_map(|class| {
                let ClassQueue {
                    waiting_keys,
                    running_counts,
                } = self.get_queue_mut(class);
                if running_counts.values().sum::<usize>() >= core_count.max(MIN_THREADS_PER_CLASS) {
                    return None;
                }
                let (key, _) = waiting_keys.pop_eligible(|namespace| {
                    (running_counts.get(namespace)).is_none_or(|count| *count < core_count / 2)
                })?;
                Some((key, class))
            })
    }

    pub(crate) fn record_start(&mut self, key: &ObjectKey, class: CostClass) {
        let running_counts = &mut self.get_queue_mut(class).running_counts;
        *running_counts.entry(key.namespace().into()).or_default() += 1;
    }

    pub(crate) fn record_result<T>(&mut self, result: &JobResult<T>) {
        let namespace = result.key.namespace();
        let queue = self.get_queue_mut(result.class);
        queue
            .waiting_keys
            .charge_namespace(namespace, result.cpu_time);
        if let Some(count) = queue.running_counts.get_mut(namespace) {
            *count -= 1;
        }
        queue.running_counts.retain(|_, count| *count > 0);
    }

    /// Whether a job of `namespace` waits or runs. The empty namespace stands for all.
    pub(crate) fn has_jobs(&self, namespace: &str) -> bool {
        [&self.short_jobs, &self.long_jobs].iter().any(|queue| {
            if namespace.is_empty() {
                !queue.waiting_keys.is_empty() || !queue.running_counts.is_empty()
            } else {
                queue.waiting_keys.contains_namespace(namespace)
                    || queue.running_counts.contains_key(namespace)
            }
        })
    }

    fn get_queue_mut(&mut self, class: CostClass) -> &mut ClassQueue {
        match class {
            CostClass::Inline | CostClass::Short => &mut self.short_jobs,
            CostClass::Long => &mut self.long_jobs,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::CONFIG_MAP;

    fn enqueue_jobs(scheduler: &mut JobScheduler, namespace: &str, class: CostClass) {
        for index in 0..10 {
            let key = CONFIG_MAP.build_key(namespace, &index.to_string());
            scheduler.enqueue_job(key, class, QueuePriority::High);
        }
    }

    fn start_jobs(scheduler: &mut JobScheduler) -> Vec<ObjectKey> {
        let start_job = || {
            let (key, class) = scheduler.dequeue_job(2)?;
            scheduler.record_start(&key, class);
            Some(key)
        };
        std::iter::from_fn(start_job).collect()
    }

    #[test]
    fn long_jobs_block_neither_short_jobs_nor_a_new_namespace() {
        let mut scheduler = JobScheduler::default();
        for namespace in ["a", "b", "c", "d"] {
            enqueue_jobs(&mut scheduler, namespace, CostClass::Long);
        }
        let running_keys = start_jobs(&mut scheduler);
        let namespaces: Vec<_> = running_keys.iter().map(ObjectKey::namespace).collect();
        assert_eq!(namespaces, ["a", "b", "c", "d"]);

        enqueue_jobs(&mut scheduler, "shop", CostClass::Short);
        assert_eq!(start_jobs(&mut scheduler).len(), 1);
        enqueue_jobs(&mut scheduler, "web", CostClass::Long);
        assert_eq!(start_jobs(&mut scheduler), []);

        scheduler.record_result(&JobResult {
            key: running_keys[0].clone(),
            class: CostClass::Long,
            cpu_time: Duration::from_secs(1),
            output: Ok(()),
        });
        assert_eq!(
            start_jobs(&mut scheduler),
            [CONFIG_MAP.build_key("web", "0")]
        );
    }

    #[test]
    fn run_isolated_reports_panic_and_exceeded_quota() {
        let result: Result<(), _> = run_isolated(Duration::MAX, || panic!("injected"));
        assert_eq!(result, Err(JobError::Panicked));
        let result = run_isolated(
            INLINE_CPU_QUOTA,
            || while budget::check_cpu_time().is_ok() {},
        );
        assert_eq!(result, Err(JobError::QuotaExceeded));
    }
}
