//! Limits the CPU time, memory and output size of a render, and of all renders of one template.
//!
//! The accounts are thread-local, so code at any depth can call [`check_cpu_time`] and
//! [`charge_memory`]. Both succeed on a thread that is not in a plan. Time is the thread's CPU time,
//! so the load of the machine causes no failure.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

/// Unoptimized code is this many times slower, or more.
const BUILD_SLOWDOWN: u32 = if cfg!(debug_assertions) { 5 } else { 1 };
const RENDER_CPU_LIMIT: Duration = Duration::from_secs(2).saturating_mul(BUILD_SLOWDOWN);
/// The CPU time limit of a plan, as a multiple of that of a render.
const PLAN_CPU_FACTOR: u32 = 5;
const RENDER_MEMORY_LIMIT_BYTES: usize = 128 << 20;
const PLAN_MEMORY_LIMIT_BYTES: usize = 256 << 20;
/// The size limit of a rendered object as JSON, which is an API server's limit for a request.
pub(crate) const MAX_OUTPUT_BYTES: usize = 3 << 20;
/// Reading the CPU time is a system call, so it is done at most once in this much wall time.
const SAMPLE_INTERVAL: Duration = Duration::from_micros(500);

/// The limit that a render or a plan exceeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BudgetError {
    #[error("the render exceeded its CPU time limit of {0:?}")]
    RenderCpuTime(Duration),
    #[error("the render exceeded its memory limit of {} MiB", RENDER_MEMORY_LIMIT_BYTES >> 20)]
    RenderMemory,
    #[error("the render exceeded its output size limit of {} MiB", MAX_OUTPUT_BYTES >> 20)]
    OutputSize,
    #[error("the renders for all clusters exceeded their total CPU time limit of {0:?}")]
    PlanCpuTime(Duration),
    #[error(
        "the renders for all clusters exceeded their total memory limit of {} MiB",
        PLAN_MEMORY_LIMIT_BYTES >> 20
    )]
    PlanMemory,
    /// Never reaches a user, since [`run_with_quota`] discards the result that contains it.
    #[error("the render was interrupted")]
    Interrupted,
}

impl From<BudgetError> for String {
    fn from(error: BudgetError) -> Self {
        error.to_string()
    }
}

/// The quota of [`run_with_quota`] ended before the work did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Interrupted;

#[derive(Clone, Copy, Default)]
struct RenderAccount {
    cpu_time: Duration,
    memory_bytes: usize,
}

#[derive(Default)]
struct PlanAccount {
    cpu_time: Duration,
    retained_bytes: usize,
    /// The first plan limit that was exceeded. Every later check fails with it.
    error: Option<BudgetError>,
}

struct QuotaAccount {
    remaining: Duration,
    is_interrupted: bool,
}

struct ThreadAccounts {
    /// The wall time and the thread's CPU time at the last sample. `None` if no account is open.
    last_sample: Option<(Instant, Duration)>,
    render_cpu_limit: Duration,
    quota: Option<QuotaAccount>,
    plan: Option<PlanAccount>,
    render: Option<RenderAccount>,
}

thread_local! {
    static ACCOUNTS: RefCell<ThreadAccounts> = const {
        RefCell::new(ThreadAccounts {
            last_sample: None,
            render_cpu_limit: RENDER_CPU_LIMIT,
            quota: None,
            plan: None,
            render: None,
        })
    };
}

/// The CPU time that the calling thread has used since it started.
pub(crate) fn get_thread_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

impl ThreadAccounts {
    /// Charges the CPU time since the last sample to the open accounts, if a sample is due.
    fn sample_cpu_time(&mut self) {
        let Some((sampled_at, sampled_cpu_time)) = self.last_sample else {
            return;
        };
        let now = Instant::now();
        if now - sampled_at < SAMPLE_INTERVAL {
            return;
        }
        let cpu_time = get_thread_cpu_time();
        self.last_sample = Some((now, cpu_time));
        let elapsed = cpu_time.saturating_sub(sampled_cpu_time);
        if let Some(quota) = &mut self.quota {
            quota.remaining = quota.remaining.saturating_sub(elapsed);
        }
        if let Some(plan) = &mut self.plan {
            plan.cpu_time += elapsed;
        }
        if let Some(render) = &mut self.render {
            render.cpu_time += elapsed;
        }
    }

    /// Must precede the opening of an account, which is then not charged for earlier work.
    fn start_sampling(&mut self) {
        self.sample_cpu_time();
        self.last_sample
            .get_or_insert_with(|| (Instant::now(), get_thread_cpu_time()));
    }

    fn stop_sampling_if_idle(&mut self) {
        if self.quota.is_none() && self.plan.is_none() {
            self.last_sample = None;
        }
    }

    fn check_cpu_time(&mut self) -> Result<(), BudgetError> {
        self.sample_cpu_time();
        if let Some(quota) = &mut self.quota
            && quota.remaining.is_zero()
        {
            quota.is_interrupted = true;
            return Err(BudgetError::Interrupted);
        }
        if let Some(plan) = &mut self.plan {
            let limit = self.render_cpu_limit * PLAN_CPU_FACTOR;
            if plan.cpu_time > limit {
                plan.error.get_or_insert(BudgetError::PlanCpuTime(limit));
            }
            plan.error.map_or(Ok(()), Err)?;
        }
        match self.render {
            Some(render) if render.cpu_time > self.render_cpu_limit => {
                Err(BudgetError::RenderCpuTime(self.render_cpu_limit))
            }
            _ => Ok(()),
        }
    }
}

/// Calls its function when it is dropped, which includes a panic. It cannot leave its thread.
struct ScopeGuard<F: FnMut(&mut ThreadAccounts)>(F, PhantomData<*const ()>);

impl<F: FnMut(&mut ThreadAccounts)> Drop for ScopeGuard<F> {
    fn drop(&mut self) {
        ACCOUNTS.with_borrow_mut(&mut self.0);
    }
}

fn defer_on_accounts(close: impl FnMut(&mut ThreadAccounts)) -> impl Sized {
    ScopeGuard(close, PhantomData)
}

/// Calls `work`, and makes every check in it fail once it has used `quota` of CPU time. Its result
/// is then incomplete, and is discarded. Work that ends without a failed check is never discarded.
pub(crate) fn run_with_quota<T>(
    quota: Duration,
    work: impl FnOnce() -> T,
) -> Result<T, Interrupted> {
    let mut outer_quota = ACCOUNTS.with_borrow_mut(|accounts| {
        accounts.start_sampling();
        accounts.quota.replace(QuotaAccount {
            remaining: quota,
            is_interrupted: false,
        })
    });
    let _scope = defer_on_accounts(|accounts| {
        accounts.quota = outer_quota.take();
        accounts.stop_sampling_if_idle();
    });
    let result = work();
    if is_interrupted() {
        Err(Interrupted)
    } else {
        Ok(result)
    }
}

/// Whether a check has failed because of the enclosing [`run_with_quota`].
pub(crate) fn is_interrupted() -> bool {
    ACCOUNTS.with_borrow(|accounts| {
        let quota = accounts.quota.as_ref();
        quota.is_some_and(|quota| quota.is_interrupted)
    })
}

/// Opens the account of one template's plan until the result is dropped. Within a plan it has no
/// effect.
#[must_use]
pub(crate) fn enter_plan() -> impl Sized {
    let is_outermost = ACCOUNTS.with_borrow_mut(|accounts| {
        let is_outermost = accounts.plan.is_none();
        if is_outermost {
            accounts.start_sampling();
            accounts.plan = Some(PlanAccount::default());
        }
        is_outermost
    });
    defer_on_accounts(move |accounts| {
        if is_outermost {
            accounts.plan = None;
            accounts.stop_sampling_if_idle();
        }
    })
}

/// Opens the account of one render until the result is dropped. Within a render it has no effect.
#[must_use]
pub(crate) fn enter_render() -> impl Sized {
    (!is_in_render()).then(fork_render)
}

/// Whether the account of a render is open.
pub(crate) fn is_in_render() -> bool {
    ACCOUNTS.with_borrow(|accounts| accounts.render.is_some())
}

/// Continues on a copy of the current render's account, for the clusters whose render diverges
/// here. Dropping the result restores the original, so no cluster pays for another's work.
#[must_use]
pub(crate) fn fork_render() -> impl Sized {
    let plan_scope = enter_plan();
    let parent = ACCOUNTS.with_borrow_mut(|accounts| {
        accounts.sample_cpu_time();
        accounts.render.replace(accounts.render.unwrap_or_default())
    });
    let render_scope = defer_on_accounts(move |accounts| {
        accounts.sample_cpu_time();
        accounts.render = parent;
    });
    (render_scope, plan_scope)
}

/// Dropping the result releases the render memory that was charged in the meantime.
#[must_use]
pub(crate) fn enter_temporary_memory() -> impl Sized {
    let memory_bytes = get_render_memory();
    defer_on_accounts(move |accounts| {
        if let Some(render) = &mut accounts.render {
            render.memory_bytes = memory_bytes;
        }
    })
}

/// The bytes that are charged to the current render.
pub(crate) fn get_render_memory() -> usize {
    ACCOUNTS.with_borrow(|accounts| accounts.render.map_or(0, |render| render.memory_bytes))
}

/// The CPU time of the current render, as of the last check.
pub(crate) fn get_render_cpu_time() -> Duration {
    ACCOUNTS.with_borrow(|accounts| accounts.render.unwrap_or_default().cpu_time)
}

/// The limit that the current plan has exceeded, if any.
pub(crate) fn get_plan_error() -> Option<BudgetError> {
    ACCOUNTS.with_borrow(|accounts| accounts.plan.as_ref()?.error)
}

/// Fails if the render or the plan is past its CPU time limit, or is interrupted. It costs tens of
/// nanoseconds, and every loop whose length depends on user input should call it.
pub(crate) fn check_cpu_time() -> Result<(), BudgetError> {
    ACCOUNTS.with_borrow_mut(ThreadAccounts::check_cpu_time)
}

/// Fails if any limit is exceeded. Code that cannot return an error may stop early after a failed
/// check, since its caller then fails here.
pub(crate) fn check_limits() -> Result<(), BudgetError> {
    check_cpu_time().and_then(|()| charge_memory(0))
}

/// Precedes a step that cannot be interrupted, and that takes up to `worst_case` in an optimized
/// build. Fails if the step might outlast the quota, or a whole render's limit.
pub(crate) fn check_worst_case(worst_case: Duration) -> Result<(), BudgetError> {
    let worst_case = worst_case.saturating_mul(BUILD_SLOWDOWN);
    ACCOUNTS.with_borrow_mut(|accounts| {
        if worst_case > RENDER_CPU_LIMIT {
            return Err(BudgetError::RenderCpuTime(RENDER_CPU_LIMIT));
        }
        if let Some(quota) = &mut accounts.quota
            && worst_case > quota.remaining
        {
            quota.remaining = Duration::ZERO;
        }
        accounts.check_cpu_time()
    })
}

/// Adds `bytes` to the memory of the current render.
pub(crate) fn charge_memory(bytes: usize) -> Result<(), BudgetError> {
    ACCOUNTS.with_borrow_mut(|accounts| {
        let Some(render) = &mut accounts.render else {
            return Ok(());
        };
        render.memory_bytes = render.memory_bytes.saturating_add(bytes);
        if render.memory_bytes > RENDER_MEMORY_LIMIT_BYTES {
            Err(BudgetError::RenderMemory)
        } else {
            Ok(())
        }
    })
}

/// Undoes a [`charge_memory`].
pub(crate) fn release_memory(bytes: usize) {
    ACCOUNTS.with_borrow_mut(|accounts| {
        if let Some(render) = &mut accounts.render {
            render.memory_bytes = render.memory_bytes.saturating_sub(bytes);
        }
    });
}

/// Adds `bytes` to the memory that the plan retains beside the current render.
pub(crate) fn charge_plan_memory(bytes: usize) -> Result<(), BudgetError> {
    ACCOUNTS.with_borrow_mut(|accounts| {
        let Some(plan) = &mut accounts.plan else {
            return Ok(());
        };
        plan.retained_bytes = plan.retained_bytes.saturating_add(bytes);
        if plan.retained_bytes > PLAN_MEMORY_LIMIT_BYTES {
            plan.error.get_or_insert(BudgetError::PlanMemory);
        }
        plan.error.map_or(Ok(()), Err)
    })
}

/// Undoes a [`charge_plan_memory`].
pub(crate) fn release_plan_memory(bytes: usize) {
    ACCOUNTS.with_borrow_mut(|accounts| {
        if let Some(plan) = &mut accounts.plan {
            plan.retained_bytes = plan.retained_bytes.saturating_sub(bytes);
        }
    });
}

/// Lowers this thread's CPU time limits, so that a test reaches them quickly.
#[cfg(test)]
pub(crate) fn set_render_cpu_limit(limit: Duration) {
    ACCOUNTS.with_borrow_mut(|accounts| accounts.render_cpu_limit = limit);
}
