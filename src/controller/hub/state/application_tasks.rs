//! What an application needs from the hub besides its manifests: renders, each member's generated
//! values, its deletion hooks, and the deletion of the Secrets that store those.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::cache::HubCache;
use super::effect::{EffectQueue, HubEffect};
use super::input_tracker::InputTracker;
use super::template_store::{ChangeScope, TemplateStore};
use super::watches::HubWatchKey;
use crate::api::SECRET;
use crate::api::application::is_application_key;
use crate::api::object::{ObjectKey, escape_control_chars};
use crate::propagation::plan::{
    ApplicationCatalog, ApplicationTask, PropagationPlan, application_storage as storage,
};
use crate::runtime::client::compute_backoff;
use crate::runtime::queue::{DelayingQueue, QueuePriority};

const MAX_TRANSIENT_BACKOFF: Duration = Duration::from_secs(15);
/// A failed render can succeed later, as when the chart version is published.
const MAX_PERSISTENT_BACKOFF: Duration = Duration::from_mins(5);
/// Makes the first retry of a persistent failure follow after seconds, not milliseconds.
const PERSISTENT_FAILURE_WEIGHT: u32 = 5;
/// How long a completed task waits for the watch to deliver its write.
const WATCH_EVENT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ApplicationTaskId {
    pub(crate) application: ObjectKey,
    /// The Secret that the task writes or deletes. Each has one task at a time.
    pub(crate) target: ObjectKey,
}

pub(crate) enum ApplicationRequest {
    RunTask(ApplicationTask),
    /// Writes this Secret, which has the deletion hooks.
    StoreHooks(Value),
    /// Deletes the target, which is a chunk of an unused output.
    DeleteSecret,
    /// Deletes every Secret of the target, which is the deleted application.
    DeleteAllSecrets,
}

#[derive(Debug)]
pub(crate) struct ApplicationTaskError {
    /// Shown in the application's status. `None` for a conflict, or a member without a client.
    pub(crate) message: Option<String>,
    pub(crate) is_transient: bool,
}

#[derive(Default)]
pub(crate) struct ApplicationTaskTracker {
    /// Targets whose task is running, is in backoff, or has succeeded without the watch delivering
    /// the write yet.
    locked_targets: HashSet<ObjectKey>,
    failure_counts: HashMap<ObjectKey, u32>,
    unlock_times: DelayingQueue<ApplicationTaskId>,
    /// The targets in `unlock_times` that failed, by application.
    failed_targets: HashMap<ObjectKey, HashSet<ObjectKey>>,
}

impl ApplicationTaskTracker {
    /// Updates the catalog after the template `key` was created, edited or deleted.
    pub(crate) fn handle_template_change(&mut self, key: &ObjectKey, cache: &mut HubCache) {
        if !ApplicationCatalog::accepts_key(key) {
            return;
        }
        let catalog = &mut cache.context.applications;
        match cache.templates.get_first_view(key) {
            Some(template) => catalog.insert(key, template.json(), template.resource_version),
            None => catalog.remove(key),
        }
        catalog.task_errors.remove(key);
        self.locked_targets.remove(key);
        self.failure_counts.remove(key);
        self.reset_backoffs(key);
    }

    /// Allows an immediate retry of the failed tasks of `application`, since one of its inputs
    /// changed. That may be a credential or a bundle, which is not part of a render's key.
    pub(crate) fn reset_backoffs(&mut self, application: &ObjectKey) {
        for target in self.failed_targets.remove(application).unwrap_or_default() {
            self.locked_targets.remove(&target);
            self.failure_counts.remove(&target);
        }
    }

    /// Starts the tasks of `plan`, whose binding is stored. Ignores templates of other kinds.
    pub(crate) fn start_plan_tasks(
        &mut self,
        key: &ObjectKey,
        plan: &mut PropagationPlan,
        inputs: &InputTracker,
        cache: &mut HubCache,
        effects: &mut EffectQueue,
    ) {
        if !is_application_key(key) {
            return;
        }
        self.sync_deletion_hooks(key, plan, cache, effects);
        if plan.groups.is_empty()
            && !plan
                .binding
                .as_ref()
                .is_some_and(storage::is_needed_by_removal)
        {
            self.delete_secrets_if_absent(key, cache, effects);
        }
        for task in std::mem::take(&mut plan.expansion.application.tasks) {
            // The application is planned again when the cluster becomes ready.
            let is_unreachable = task.member.as_ref().is_some_and(|member| {
                let cluster = cache.context.get_cluster(&member.cluster);
                cluster.is_none_or(|cluster| cluster.is_not_ready())
            });
            if !is_unreachable {
                let target = task.target.clone();
                self.start_request(key, target, ApplicationRequest::RunTask(task), effects);
            }
        }
        // A suspended cluster reads no output, but will need its own again.
        if let Some(used_keys) = inputs.get_inputs(key)
            && !plan
                .groups
                .iter()
                .any(|group| group.is_suspended() && group.get_error_message().is_none())
        {
            for secret in cache
                .context
                .applications
                .evict_unused_outputs(key, used_keys)
            {
                self.start_request(key, secret, ApplicationRequest::DeleteSecret, effects);
            }
        }
    }

    /// Gives `plan` the stored deletion hooks of `key`, and stores those that it dispatches.
    fn sync_deletion_hooks(
        &mut self,
        key: &ObjectKey,
        plan: &mut PropagationPlan,
        cache: &mut HubCache,
        effects: &mut EffectQueue,
    ) {
        // After a restart, only the binding of a deleted application may be left. It is planned
        // again when the Secrets are listed.
        if !cache.watches.is_kind_synced(&SECRET.to_group_kind()) {
            let watch = HubWatchKey::from_template_kind(SECRET.api_version, SECRET.kind);
            return cache.watches.ensure_watch(watch);
        }
        let hooks = cache.context.applications.get_deletion_hooks(key);
        if let Some(binding) = &plan.binding
            && let Some(updated) = hooks.compute_update(key, &plan.groups, binding)
        {
            let request =
                ApplicationRequest::StoreHooks(storage::encode_deletion_hooks(key, &updated));
            self.start_request(key, storage::build_hooks_key(key), request, effects);
        }
        plan.expansion.application.deletion_hooks = Some(hooks);
    }

    /// Deletes the Secrets of `key`, if it is an application that was deleted from this hub.
    pub(crate) fn delete_secrets_if_absent(
        &mut self,
        key: &ObjectKey,
        cache: &HubCache,
        effects: &mut EffectQueue,
    ) {
        // A backup tool can restore the binding and the Secrets before the application.
        let is_deleted = || {
            cache.templates.get_first_view(key).is_none()
                && (cache.templates.get_binding(key))
                    .is_none_or(|binding| cache.context.is_binding_trusted(&binding.spec))
        };
        if is_application_key(key) && is_deleted() {
            self.start_request(
                key,
                key.clone(),
                ApplicationRequest::DeleteAllSecrets,
                effects,
            );
        }
    }

    fn start_request(
        &mut self,
        application: &ObjectKey,
        target: ObjectKey,
        request: ApplicationRequest,
        effects: &mut EffectQueue,
    ) {
        if self.locked_targets.insert(target.clone()) {
            let id = ApplicationTaskId {
                application: application.clone(),
                target,
            };
            let request = Box::new(request);
            effects.push(HubEffect::RunApplicationTask { id, request });
        }
    }

    pub(crate) fn handle_task_completed(
        &mut self,
        id: ApplicationTaskId,
        result: Result<(), ApplicationTaskError>,
        inputs: &InputTracker,
        cache: &mut HubCache,
        now: Instant,
    ) {
        let error = match result {
            Ok(()) if !self.locked_targets.contains(&id.target) => return,
            Ok(()) => return self.unlock_times.insert(id, now + WATCH_EVENT_TIMEOUT),
            Err(error) => error,
        };
        let errors = &mut cache.context.applications.task_errors;
        if let Some(cause) = error.message
            && errors.get(&id.target) != Some(&cause)
        {
            tracing::warn!(
                application = %id.application,
                cause = escape_control_chars(&cause),
                "application task failed; retrying"
            );
            if inputs.has_readers(&id.target) {
                errors.insert(id.target.clone(), cause);
                enqueue_application(&id, &mut cache.templates);
            }
        }
        let failure_count = self.failure_counts.entry(id.target.clone()).or_default();
        *failure_count += 1;
        let backoff = if error.is_transient {
            compute_backoff(*failure_count, MAX_TRANSIENT_BACKOFF)
        } else {
            compute_backoff(
                *failure_count + PERSISTENT_FAILURE_WEIGHT,
                MAX_PERSISTENT_BACKOFF,
            )
        };
        let failed_targets = self.failed_targets.entry(id.application.clone());
        failed_targets.or_default().insert(id.target.clone());
        self.unlock_times.insert(id, now + backoff);
    }

    pub(crate) fn retry_due_tasks(
        &mut self,
        inputs: &InputTracker,
        cache: &mut HubCache,
        now: Instant,
    ) {
        while let Some(id) = self.unlock_times.pop(now) {
            if let Some(targets) = self.failed_targets.get_mut(&id.application) {
                targets.remove(&id.target);
                if targets.is_empty() {
                    self.failed_targets.remove(&id.application);
                }
            }
            let was_locked = self.locked_targets.remove(&id.target);
            if !inputs.has_readers(&id.target) {
                self.failure_counts.remove(&id.target);
            } else if was_locked {
                enqueue_application(&id, &mut cache.templates);
            }
        }
    }

    pub(crate) fn get_next_deadline(&self) -> Option<Instant> {
        self.unlock_times.get_next_deadline()
    }
}

fn enqueue_application(id: &ApplicationTaskId, templates: &mut TemplateStore) {
    templates.enqueue_template(&id.application, ChangeScope::Content, QueuePriority::Normal);
}
