//! The execs of one replica group, which run concurrently with its reconciles.

use tokio::sync::mpsc;

use crate::runtime::task::{AbortOnDropHandle, spawn_task};

/// Supervised tasks with an output of type `T`. Dropping it aborts them.
pub(crate) struct ExecTasks<T> {
    handles: Vec<AbortOnDropHandle<()>>,
    /// Each task sends once, so the channel is bounded by the number of tasks.
    sender: mpsc::UnboundedSender<T>,
    receiver: mpsc::UnboundedReceiver<T>,
}

impl<T> Default for ExecTasks<T> {
    fn default() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        Self {
            handles: Vec::new(),
            sender,
            receiver,
        }
    }
}

impl<T: Send + 'static> ExecTasks<T> {
    pub(crate) fn spawn_exec(&mut self, exec: impl Future<Output = T> + Send + 'static) {
        let sender = self.sender.clone();
        self.handles.retain(|handle| !handle.is_finished());
        // An async block would store the large `exec` future twice.
        let task = futures::FutureExt::map(exec, move |output| _ = sender.send(output));
        self.handles.push(spawn_task(task));
    }

    /// Waits for at least one task, and returns the outputs of all completed ones. Cancel-safe.
    pub(crate) async fn wait_for_outputs(&mut self) -> Vec<T> {
        let mut outputs = Vec::new();
        self.receiver.recv_many(&mut outputs, usize::MAX).await;
        outputs
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::task::{StopCause, TaskGroup};

    #[tokio::test]
    async fn panic_in_exec_stops_the_task_group() {
        let group = TaskGroup::new();
        let result = group.run_future(async {
            let mut tasks = ExecTasks::default();
            tasks.spawn_exec(async { 1 });
            assert_eq!(tasks.wait_for_outputs().await, [1]);
            tasks.spawn_exec(async { panic!("injected") });
            tasks.wait_for_outputs().await
        });
        assert_eq!(result.await, Err(StopCause::Panicked));
    }
}
