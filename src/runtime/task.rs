//! Supervised tasks. A task belongs to the [`TaskGroup`] of the code that spawned it, and a panic
//! in any task stops the whole group, whose owner then restarts it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
pub(crate) use tokio_util::task::AbortOnDropHandle;

use super::client::compute_backoff;

const NO_DEADLINE: u64 = u64::MAX;
const MAX_PANIC_BACKOFF: Duration = Duration::from_secs(30);
/// A panic this long after the previous one starts again at the shortest backoff.
const PANIC_HISTORY_TIMEOUT: Duration = Duration::from_mins(2);

tokio::task_local! {
    static CURRENT_GROUP: TaskGroup;
}

/// Why a [`TaskGroup`] stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StopCause {
    /// One of its tasks panicked.
    Panicked,
    /// The time given to [`TaskGroup::set_deadline`] has passed.
    DeadlinePassed,
    /// [`TaskGroup::stop_tasks`] was called.
    Requested,
}

/// Tasks that stop together. Clones refer to the same group.
///
/// Aborting a task takes effect later on another thread. A task of a stopped group, or of a child
/// of one, is never polled again.
#[derive(Clone)]
pub(crate) struct TaskGroup(Arc<GroupState>);

struct GroupState {
    parent: Option<TaskGroup>,
    created_at: Instant,
    /// Relative to `created_at`.
    deadline_nanos: AtomicU64,
    stop_cause: OnceLock<StopCause>,
    stop_signal: CancellationToken,
}

impl TaskGroup {
    /// The new group is a child of the current task's group, if there is one. A panic in a child
    /// does not stop its parent.
    pub(crate) fn new() -> Self {
        Self(Arc::new(GroupState {
            parent: CURRENT_GROUP.try_with(Self::clone).ok(),
            created_at: Instant::now(),
            deadline_nanos: AtomicU64::new(NO_DEADLINE),
            stop_cause: OnceLock::new(),
            stop_signal: CancellationToken::new(),
        }))
    }

    /// Calls `function`. The tasks that it spawns belong to this group.
    pub(crate) fn enter_scope<T>(&self, function: impl FnOnce() -> T) -> T {
        CURRENT_GROUP.sync_scope(self.clone(), function)
    }

    /// Runs `future` as a task of this group, until it completes or the group stops.
    pub(crate) async fn run_future<F: Future>(&self, future: F) -> Result<F::Output, StopCause> {
        let supervised = self.clone().supervise_future(Box::pin(future));
        tokio::select! {
            biased;
            cause = self.wait_until_stopped() => Err(cause),
            Some(output) = supervised => Ok(output),
        }
    }

    /// Stops the group at `deadline`, unless this is called again before then. Each task checks it
    /// before it runs, so it also holds for a process that was suspended.
    pub(crate) fn set_deadline(&self, deadline: Instant) {
        let nanos = (deadline - self.0.created_at).as_nanos();
        let nanos = u64::try_from(nanos).unwrap_or(NO_DEADLINE);
        self.0.deadline_nanos.store(nanos, Ordering::Relaxed);
    }

    /// Does nothing if the group has already stopped.
    pub(crate) fn stop_tasks(&self) {
        self.record_stop(StopCause::Requested);
    }

    /// Waits until this group itself stops. Cancel-safe.
    pub(crate) async fn wait_until_stopped(&self) -> StopCause {
        self.0.stop_signal.cancelled().await;
        *self.0.stop_cause.get_or_init(|| StopCause::Requested)
    }

    fn record_stop(&self, cause: StopCause) {
        self.0.stop_cause.get_or_init(|| cause);
        self.0.stop_signal.cancel();
    }

    fn is_stopped(&self) -> bool {
        let state = &*self.0;
        let deadline_nanos = state.deadline_nanos.load(Ordering::Relaxed);
        if deadline_nanos != NO_DEADLINE
            && state.created_at.elapsed().as_nanos() >= deadline_nanos.into()
        {
            self.record_stop(StopCause::DeadlinePassed);
        }
        state.stop_cause.get().is_some() || state.parent.as_ref().is_some_and(Self::is_stopped)
    }

    /// Resolves to `None` if the group stops first.
    fn supervise_future<F: Future>(
        self,
        mut future: Pin<Box<F>>,
    ) -> impl Future<Output = Option<F::Output>> {
        let group = self.clone();
        let supervised = std::future::poll_fn(move |context| {
            if group.is_stopped() {
                return Poll::Ready(None);
            }
            match catch_unwind(AssertUnwindSafe(|| future.as_mut().poll(context))) {
                Ok(poll) => poll.map(Some),
                Err(_) => {
                    group.record_stop(StopCause::Panicked);
                    Poll::Ready(None)
                }
            }
        });
        CURRENT_GROUP.scope(self, supervised)
    }
}

/// The delay before a [`TaskGroup`] is replaced after a panic.
#[derive(Default)]
pub(crate) struct PanicBackoff {
    panic_count: u32,
    last_panic_at: Option<Instant>,
}

impl PanicBackoff {
    /// Returns the delay before the restart.
    pub(crate) fn record_panic(&mut self, now: Instant) -> Duration {
        let previous = self.last_panic_at.replace(now);
        if previous.is_some_and(|time| now > time + PANIC_HISTORY_TIMEOUT) {
            self.panic_count = 0;
        }
        self.panic_count = self.panic_count.saturating_add(1);
        compute_backoff(self.panic_count, MAX_PANIC_BACKOFF)
    }
}

/// Spawns `future` on the current runtime, in the current [`TaskGroup`] if there is one. Dropping
/// the handle aborts the task.
pub(crate) fn spawn_task(
    future: impl Future<Output = ()> + Send + 'static,
) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(match CURRENT_GROUP.try_with(TaskGroup::clone) {
        Ok(group) => {
            let supervised = group.supervise_future(Box::pin(future));
            tokio::spawn(futures::FutureExt::map(supervised, drop))
        }
        Err(_) => tokio::spawn(future),
    })
}

/// Never completes if the current [`TaskGroup`] has stopped. A client awaits this before it sends a
/// request, since the group can stop while the calling task runs.
pub(crate) async fn suspend_if_stopped() {
    if CURRENT_GROUP.try_with(TaskGroup::is_stopped) == Ok(true) {
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{sleep, timeout};

    use super::*;

    const TICK_INTERVAL: Duration = Duration::from_secs(1);

    /// Spawns a task that increments the returned counter at each [`TICK_INTERVAL`].
    fn spawn_counter() -> (Arc<AtomicU64>, AbortOnDropHandle<()>) {
        let counter = Arc::<AtomicU64>::default();
        let task_counter = counter.clone();
        let task = spawn_task(async move {
            loop {
                sleep(TICK_INTERVAL).await;
                task_counter.fetch_add(1, Ordering::Relaxed);
            }
        });
        (counter, task)
    }

    #[tokio::test(start_paused = true)]
    async fn panic_in_nested_task_stops_its_group_and_not_the_parent() {
        let parent = TaskGroup::new();
        let child = parent.enter_scope(TaskGroup::new);
        let (parent_counter, _parent_task) = parent.enter_scope(spawn_counter);
        let (child_counter, _child_task) = child.enter_scope(spawn_counter);
        let result = child.run_future(async {
            let _task = spawn_task(async { panic!("injected") });
            std::future::pending::<()>().await;
        });
        assert_eq!(result.await, Err(StopCause::Panicked));
        sleep(TICK_INTERVAL * 5 / 2).await;
        assert_eq!(parent_counter.load(Ordering::Relaxed), 2);
        assert_eq!(child_counter.load(Ordering::Relaxed), 0);
    }

    #[tokio::test]
    async fn run_future_returns_output_or_reports_panic() {
        assert_eq!(TaskGroup::new().run_future(async { 1 }).await, Ok(1));
        let result: Result<(), _> = TaskGroup::new()
            .run_future(async { panic!("injected") })
            .await;
        assert_eq!(result, Err(StopCause::Panicked));
    }

    #[tokio::test(start_paused = true)]
    async fn task_does_not_run_after_deadline_of_parent_group() {
        let parent = TaskGroup::new();
        let (counter, _task) = parent
            .enter_scope(TaskGroup::new)
            .enter_scope(spawn_counter);
        parent.set_deadline(Instant::now() + TICK_INTERVAL * 5 / 2);
        let cause = timeout(TICK_INTERVAL * 10, parent.wait_until_stopped()).await;
        assert_eq!(cause, Ok(StopCause::DeadlinePassed));
        parent.set_deadline(Instant::now() + TICK_INTERVAL * 100);
        sleep(TICK_INTERVAL * 10).await;
        assert_eq!(counter.load(Ordering::Relaxed), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn running_task_is_suspended_once_its_group_stops() {
        let group = TaskGroup::new();
        let result = group.run_future(async {
            suspend_if_stopped().await;
            group.stop_tasks();
            suspend_if_stopped().await;
        });
        assert_eq!(
            timeout(TICK_INTERVAL, result).await,
            Ok(Err(StopCause::Requested))
        );
    }
}
