//! Runs Lua hooks on blocking threads, so that they delay no request, probe or other kind.

use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use foldhash::HashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api::object::{GroupKind, ObjectKey};

/// The total size of the objects that are retained until their status hooks run.
const MAX_INPUT_BYTES: usize = 32 << 20;

/// Shared by all members. The hooks of one kind use at most half of the cores, and its namespaces
/// are served in round-robin order.
pub(crate) struct HookRunner {
    kinds: SemaphoreMap<GroupKind>,
    namespaces: SemaphoreMap<(GroupKind, String)>,
    input_bytes: Arc<Semaphore>,
}

impl Default for HookRunner {
    fn default() -> Self {
        let core_count = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
        Self {
            kinds: SemaphoreMap::new(core_count.div_ceil(2)),
            namespaces: SemaphoreMap::new(1),
            input_bytes: Arc::new(Semaphore::new(MAX_INPUT_BYTES)),
        }
    }
}

impl HookRunner {
    /// Runs `function`, which calls hooks for objects with the kind and namespace of `key`. A panic
    /// continues in the caller.
    pub(crate) async fn run_hooks<T: Send + 'static>(
        &self,
        key: &ObjectKey,
        function: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let kind = key.group_kind();
        // Semaphores are FIFO, and each namespace has at most one waiter for the kind's.
        let namespace = (kind.clone(), key.namespace().to_owned());
        let namespace_permit = self.namespaces.acquire_permit(namespace).await;
        let kind_permit = self.kinds.acquire_permit(kind.clone()).await;
        let task = tokio::task::spawn_blocking(move || {
            let _permits = (kind_permit, namespace_permit);
            function()
        });
        match task.await.map_err(tokio::task::JoinError::try_into_panic) {
            Ok(output) => output,
            Err(Ok(payload)) => std::panic::resume_unwind(payload),
            // The runtime is shutting down.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    /// Reserves memory for the input of a status hook; `None` if the limit would be exceeded.
    pub(crate) fn reserve_input_bytes(&self, byte_count: usize) -> Option<OwnedSemaphorePermit> {
        let semaphore = self.input_bytes.clone();
        semaphore
            .try_acquire_many_owned(byte_count.try_into().ok()?)
            .ok()
    }
}

/// A semaphore for each key that is in use.
struct SemaphoreMap<K> {
    semaphores: Mutex<HashMap<K, Weak<Semaphore>>>,
    permit_count: usize,
}

impl<K: Eq + Hash> SemaphoreMap<K> {
    fn new(permit_count: usize) -> Self {
        Self {
            semaphores: Mutex::default(),
            permit_count,
        }
    }

    async fn acquire_permit(&self, key: K) -> Option<OwnedSemaphorePermit> {
        self.get_or_insert(key).acquire_owned().await.ok()
    }

    fn get_or_insert(&self, key: K) -> Arc<Semaphore> {
        let mut semaphores = (self.semaphores.lock()).unwrap_or_else(PoisonError::into_inner);
        if let Some(semaphore) = semaphores.get(&key).and_then(Weak::upgrade) {
            return semaphore;
        }
        if semaphores.len() == semaphores.capacity() {
            semaphores.retain(|_, semaphore| semaphore.strong_count() > 0);
        }
        let semaphore = Arc::new(Semaphore::new(self.permit_count));
        semaphores.insert(key, Arc::downgrade(&semaphore));
        semaphore
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::future::join_all;

    use super::*;
    use crate::api::{CONFIG_MAP, SECRET};

    #[tokio::test]
    async fn blocked_hook_does_not_delay_hook_of_other_kind() {
        let runner = HookRunner::default();
        let (sender, receiver) = mpsc::channel();
        let blocked_key = CONFIG_MAP.build_key("shop", "a");
        let other_key = SECRET.build_key("shop", "a");
        let (received, sent) = tokio::join!(
            runner.run_hooks(&blocked_key, move || receiver.recv()),
            runner.run_hooks(&other_key, move || sender.send(())),
        );
        assert!(received.is_ok() && sent.is_ok());
    }

    #[tokio::test]
    async fn backlog_of_one_namespace_does_not_precede_other_namespace() {
        let runner = HookRunner {
            kinds: SemaphoreMap::new(1),
            ..HookRunner::default()
        };
        let (sender, receiver) = mpsc::channel();
        let keys = ["tenant", "tenant", "tenant", "shop"]
            .map(|namespace| (namespace, CONFIG_MAP.build_key(namespace, "a")));
        // Holds every call back until all are queued.
        let permit = runner
            .kinds
            .acquire_permit(keys[0].1.group_kind().clone())
            .await;
        let calls = join_all(keys.iter().map(|(namespace, key)| {
            let namespace = *namespace;
            let sender = sender.clone();
            runner.run_hooks(key, move || sender.send(namespace).unwrap())
        }));
        tokio::join!(biased; calls, async { drop(permit) });
        let order: Vec<_> = receiver.try_iter().collect();
        assert_eq!(order, ["tenant", "shop", "tenant", "tenant"]);
    }

    #[tokio::test]
    #[should_panic(expected = "injected")]
    async fn panic_in_hook_thread_reaches_caller() {
        let key = CONFIG_MAP.build_key("shop", "a");
        HookRunner::default()
            .run_hooks(&key, || panic!("injected"))
            .await
    }
}
