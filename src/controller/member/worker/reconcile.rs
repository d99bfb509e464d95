//! Decides for each dirty object, and starts the requests that the limits allow.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::FutureExt;
use tokio::time::Instant;

use super::MemberWorker;
use super::responses::CompletedRequest;
use crate::api::object::ObjectKey;
use crate::controller::member::apply_response::RequestTarget;
use crate::controller::member::burst::BurstAdmission;
use crate::controller::member::concurrency::RequestSize;
use crate::controller::member::decide::{
    Requeue, SyncContext, SyncDecision, decide_sync, record_finished_job,
};
use crate::controller::member::object_state::{DependencyState, DesiredObject, ObjectState};
use crate::controller::member::object_store::ObjectIndex;
use crate::controller::member::request_queue::RequestClass;
use crate::controller::member::write::SyncRequest;
use crate::propagation::interpreter::InterpreterRegistry;
use crate::propagation::sync::{RetainHook, SyncAction, WorkItem};
use crate::runtime::client::ServedResource;
use crate::runtime::queue::QueuePriority;

/// What a reconcile does when the object needs a request.
#[derive(Clone, Copy, PartialEq)]
enum RequestMode {
    Enqueue,
    /// The object was dequeued, and its class has capacity.
    Start,
}

/// The inputs that are read once for a batch of reconciles.
struct ReconcileInputs {
    interpreters: Arc<InterpreterRegistry>,
    now: Instant,
}

impl MemberWorker {
    pub(super) fn reconcile_objects(&mut self) {
        let inputs = self.read_inputs();
        let member_count = self.context.member_count.load(Ordering::Relaxed);
        let mut request_limit = self.limiter.compute_limit(member_count, inputs.now);
        let needs_burst = self.limiter.is_limited_by_fleet();
        let admission = match self
            .burst
            .begin_dispatch(self.in_flight_requests.len(), inputs.now)
        {
            admission if needs_burst => admission,
            _ => BurstAdmission::Share,
        };
        if admission == BurstAdmission::Batch {
            request_limit = self.limiter.raise_limit_to_batch();
        }
        loop {
            while self.objects.has_dirty_objects() {
                for index in self.objects.take_dirty_indexes() {
                    self.reconcile_object(index, RequestMode::Enqueue, &inputs);
                }
            }
            // Requests that wait for a slow Retain hook must leave capacity for others.
            let has_hook_capacity = self.retain_request_count < (request_limit / 2).max(1);
            let has_capacity = |priority, class: RequestClass| {
                (priority == QueuePriority::High || admission != BurstAdmission::HighPriority)
                    && self.limiter.has_capacity(class.size)
                    && (class.retain_hook == RetainHook::Absent || has_hook_capacity)
            };
            let Some(index) = self.request_queue.pop_object(has_capacity) else {
                break;
            };
            // An object whose priority was raised has a stale entry with normal priority.
            let state = self.objects.get_mut(index);
            if state.is_some_and(|state| state.queue_priority.take().is_some()) {
                self.reconcile_object(index, RequestMode::Start, &inputs);
            }
        }
        if let Some(client) = &self.client {
            let hub_id = &self.context.hub_id;
            (self.deletions).start_request(client, hub_id, self.request_queue.len());
        }
        let waiting_count = if needs_burst {
            self.request_queue.len()
        } else {
            0
        };
        self.burst.finish_dispatch(
            self.in_flight_requests.len(),
            waiting_count,
            &self.context.burst_limiter,
        );
    }

    /// Records the cached object at `index` in its history, which a reconcile may not have done
    /// yet: the object can be dirty, or have a request in flight.
    pub(super) fn update_history(&mut self, index: ObjectIndex) {
        let Some(state) = self.objects.get_mut(index) else {
            return;
        };
        if state.is_in_flight {
            record_finished_job(state);
        } else if state.is_dirty {
            self.reconcile_object(index, RequestMode::Enqueue, &self.read_inputs());
        }
    }

    fn read_inputs(&self) -> ReconcileInputs {
        ReconcileInputs {
            interpreters: self.context.interpreters.borrow().clone(),
            now: Instant::now(),
        }
    }

    pub(super) fn enqueue_dependents(&mut self, prerequisite: &ObjectKey) {
        for index in self.dependents.take_dependents(prerequisite) {
            self.objects.mark_dirty(index);
        }
    }

    /// Decides for each template of the object. At most one request per object is in flight.
    fn reconcile_object(
        &mut self,
        index: ObjectIndex,
        mode: RequestMode,
        inputs: &ReconcileInputs,
    ) {
        let Some(mut state) = self.objects.take_state(index) else {
            return;
        };
        let dependent_priority = self.dependents.get_priority(&state.key);
        for desired_index in 0..state.desired_objects.len() {
            if state.is_in_flight {
                break;
            }
            let Some(watch) = self.watches.get(state.key.group_kind()) else {
                break;
            };
            let item = state.desired_objects[desired_index].get_item();
            let retain_hook = RetainHook::from_item(item, &inputs.interpreters);
            let context = SyncContext {
                watch,
                retain_hook,
                get_dependency_state: &|key| {
                    let state = self.objects.get(key);
                    state.map_or(DependencyState::Unknown, ObjectState::get_dependency_state)
                },
                has_high_priority_dependent: dependent_priority == Some(QueuePriority::High),
                crd_changed_at: self.crd_changed_at,
                now: inputs.now,
            };
            let decision = decide_sync(&mut state, desired_index, &context);
            let decision = (self.deletions).filter_decision(index, &state, desired_index, decision);
            let desired = &mut state.desired_objects[desired_index];
            match decision {
                SyncDecision::Requeue(requeue) => self.requeue_object(index, desired, requeue),
                SyncDecision::Request(action, resource) if mode == RequestMode::Start => {
                    if let Some(request) = self.build_request(desired, resource) {
                        let target = RequestTarget {
                            index,
                            work: desired.work.clone(),
                            item_index: desired.item_index(),
                        };
                        self.start_request(request, action, target, retain_hook, inputs.now);
                        state.is_in_flight = true;
                    }
                }
                SyncDecision::Request(..) => {
                    let priority = if desired.work.is_high_priority || dependent_priority.is_some()
                    {
                        QueuePriority::High
                    } else {
                        QueuePriority::Normal
                    };
                    if state.queue_priority < Some(priority) {
                        state.queue_priority = Some(priority);
                        let size =
                            RequestSize::from_byte_count(get_manifest_size(desired.get_item()));
                        let class = RequestClass { size, retain_hook };
                        self.request_queue.push_object(index, priority, class);
                    }
                }
            }
        }
        self.objects.restore_state(index, state);
    }

    fn requeue_object(
        &mut self,
        index: ObjectIndex,
        desired: &mut DesiredObject,
        requeue: Requeue,
    ) {
        if let Some(prerequisite) = &requeue.prerequisite {
            let priority = if desired.work.is_high_priority {
                QueuePriority::High
            } else {
                QueuePriority::Normal
            };
            let deadline = requeue.requeue_at;
            // The prerequisite's next reconcile raises its own priority.
            if self
                .dependents
                .insert_dependent(prerequisite, index, priority, deadline)
                && let Some(prerequisite_index) = self.objects.find_index(prerequisite)
            {
                self.objects.mark_dirty(prerequisite_index);
            }
        } else if let Some(deadline) = requeue.requeue_at {
            self.delayed_objects.insert(index, deadline);
        }
        if let Some(status) = requeue.status
            && desired.status.as_deref() != Some(&status)
        {
            let interner = &self.context.interners.sync_statuses;
            desired.status = Some(interner.intern_value(Arc::new(status)));
            self.unreported_templates
                .insert(desired.get_template_key().clone());
            self.enqueue_dependents(&desired.get_item().key);
        }
    }

    /// `None` while the member is not ready.
    fn build_request(
        &self,
        desired: &DesiredObject,
        mut resource: Arc<ServedResource>,
    ) -> Option<SyncRequest> {
        let item = desired.get_item();
        if item.is_apply() && resource.api_version != item.api_version {
            Arc::make_mut(&mut resource)
                .api_version
                .clone_from(&item.api_version);
        }
        Some(SyncRequest {
            client: self.client.clone()?,
            context: self.context.clone(),
            resource,
            key: item.key.clone(),
            work: desired.work.clone(),
            manifest: item.get_manifest().cloned(),
            history: desired.history.clone(),
        })
    }

    fn start_request(
        &mut self,
        request: SyncRequest,
        action: SyncAction,
        target: RequestTarget,
        retain_hook: RetainHook,
        now: Instant,
    ) {
        let permit = (self.limiter).start_request(get_manifest_size(target.get_item()), now);
        self.retain_request_count += usize::from(retain_hook == RetainHook::Present);
        let completion = async move {
            CompletedRequest {
                is_read: action == SyncAction::Get,
                result: request.execute_action(action).await,
                target,
                permit,
                retain_hook,
            }
        };
        self.in_flight_requests.push(completion.boxed());
    }
}

fn get_manifest_size(item: &WorkItem) -> usize {
    item.get_manifest()
        .map_or(0, |manifest| manifest.rendered.json_len())
}
