//! The threads of the hub process, apart from the main thread, which runs the event loop.

use std::io;
use std::num::NonZero;

use prometheus_client::metrics::counter::Counter;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::oneshot;

use super::state::{CostClass, HubEvent, Job};

/// The one event loop cannot supply more workers than this with work.
const MAX_CORE_COUNT: usize = 16;
/// The same as the main thread's, so that a plan can recurse as deeply on either.
const JOB_STACK_BYTES: usize = 8 << 20;

/// The number of cores that the hub uses. It respects a container's CPU limit.
pub(crate) fn count_usable_cores() -> usize {
    let available_count = std::thread::available_parallelism().map_or(1, NonZero::get);
    available_count.min(MAX_CORE_COUNT)
}

/// A Tokio runtime with its own worker threads, which asynchronous code can drop.
pub(crate) struct BackgroundRuntime {
    runtime: Option<Runtime>,
    handle: Handle,
}

impl BackgroundRuntime {
    pub(crate) fn new(thread_name: &str, worker_count: usize) -> io::Result<Self> {
        let runtime = Builder::new_multi_thread()
            .thread_name(thread_name)
            .worker_threads(worker_count)
            .enable_all()
            .build()?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })
    }

    pub(crate) fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Calls `function`. The tasks that it spawns run on this runtime.
    pub(crate) fn enter_context<T>(&self, function: impl FnOnce() -> T) -> T {
        let _context = self.handle.enter();
        function()
    }
}

impl Drop for BackgroundRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Runs `job` on a new thread, which costs far less than any job. The sender is dropped without an
/// event if no thread can be created.
pub(crate) fn spawn_job(job: Job) -> oneshot::Receiver<HubEvent> {
    let (sender, receiver) = oneshot::channel();
    let result = std::thread::Builder::new()
        .name("planner".into())
        .stack_size(JOB_STACK_BYTES)
        .spawn(move || {
            if job.class == CostClass::Long {
                lower_thread_priority();
            }
            let _ = sender.send((job.run)());
        });
    if let Err(error) = result {
        tracing::error!(%error, "cannot create a planner thread");
    }
    receiver
}

/// Only on Linux does the nice value belong to the thread, not to the process.
fn lower_thread_priority() {
    if cfg!(target_os = "linux") {
        let _ = rustix::process::nice(5);
    }
}

/// Logs each panic and increments `counter`. A formatted panic message is omitted, because it can
/// quote a Secret's value.
pub(crate) fn install_panic_hook(counter: Counter) {
    std::panic::set_hook(Box::new(move |info| {
        counter.inc();
        let location = info.location().map(tracing::field::display);
        let cause = info.payload().downcast_ref::<&str>().copied();
        tracing::error!(location, cause, "a task panicked; this is a bug in Pennant");
    }));
}
