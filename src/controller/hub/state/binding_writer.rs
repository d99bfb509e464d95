//! Writes and deletes bindings, with a concurrency limit and a backoff per template.

use std::time::Duration;

use tokio::time::Instant;

use super::cache::HubCache;
use super::effect::{EffectQueue, HubEffect};
use super::template_store::{ChangeScope, TemplateStore};
use crate::api::binding;
use crate::api::object::{ObjectKey, escape_control_chars};
use crate::propagation::plan::PropagationPlan;
use crate::propagation::status::WarningEvent;
use crate::runtime::client::Error;

/// High-priority templates may use as many again.
const MAX_CONCURRENT_BINDING_WRITES: usize = 16;
const MAX_BINDING_WRITE_BACKOFF: Duration = Duration::from_secs(10);
/// After this many failures, a conflict on creation means that a binding whose name does not match
/// its `spec.resource` has the name.
const MAX_DEFAULT_NAME_FAILURES: u8 = 5;

/// Stores `plan.binding`. The completion returns this value, so that the plan can be dispatched.
pub(crate) struct BindingWrite {
    pub(crate) template: ObjectKey,
    pub(crate) name: String,
    /// The version to replace; `None` creates the binding.
    pub(crate) resource_version: Option<String>,
    pub(crate) plan: PropagationPlan,
}

pub(crate) struct BindingDeletion {
    pub(crate) template: ObjectKey,
    pub(crate) name: String,
    /// The precondition of the deletion.
    pub(crate) uid: String,
}

#[derive(Default)]
pub(crate) struct BindingWriter {
    in_flight_count: usize,
}

impl BindingWriter {
    pub(crate) fn is_idle(&self) -> bool {
        self.in_flight_count == 0
    }

    /// Whether the next template of the queue may be reconciled, which can start a write.
    pub(crate) fn has_capacity(&self, templates: &TemplateStore) -> bool {
        let limit_factor = if templates.queue().has_high_priority_key() {
            2
        } else {
            1
        };
        self.in_flight_count < MAX_CONCURRENT_BINDING_WRITES * limit_factor
    }

    pub(crate) fn write_binding(
        &mut self,
        key: &ObjectKey,
        plan: PropagationPlan,
        templates: &mut TemplateStore,
        effects: &mut EffectQueue,
    ) {
        if plan.binding.is_none() {
            return self.delete_binding(key, templates, effects);
        }
        let Some(state) = templates.get_mut(key) else {
            return;
        };
        let stored = state.binding().map(|binding| &binding.metadata);
        effects.push(HubEffect::WriteBinding(Box::new(BindingWrite {
            template: key.clone(),
            name: stored.map_or_else(
                || state.get_binding_name(key),
                |metadata| metadata.name.clone(),
            ),
            resource_version: stored.map(|metadata| metadata.resource_version.clone()),
            plan,
        })));
        state.begin_binding_write();
        self.in_flight_count += 1;
    }

    pub(crate) fn delete_binding(
        &mut self,
        key: &ObjectKey,
        templates: &mut TemplateStore,
        effects: &mut EffectQueue,
    ) {
        let Some(state) = templates.get_mut(key) else {
            return;
        };
        let Some(binding) = state.binding() else {
            return;
        };
        effects.push(HubEffect::DeleteBinding(Box::new(BindingDeletion {
            template: key.clone(),
            name: binding.metadata.name.clone(),
            uid: binding.metadata.uid.clone(),
        })));
        state.begin_binding_write();
        self.in_flight_count += 1;
    }

    pub(crate) fn record_success(&mut self, key: &ObjectKey, templates: &mut TemplateStore) {
        self.in_flight_count -= 1;
        if let Some(state) = templates.get_mut(key) {
            state.finish_write();
            state.binding_failures_mut().reset_count();
        }
    }

    /// Requeues `key` after a backoff. The first error other than a conflict is logged and recorded
    /// as an Event.
    pub(crate) fn record_failure(
        &mut self,
        key: &ObjectKey,
        error: &Error,
        cache: &mut HubCache,
        now: Instant,
        effects: &mut EffectQueue,
    ) {
        self.in_flight_count -= 1;
        let is_create_conflict = error.is_conflict() && cache.templates.get_binding(key).is_none();
        let is_name_in_use = is_create_conflict && is_default_name_in_use(key, &cache.templates);
        let Some(state) = cache.templates.get_mut(key) else {
            return;
        };
        let failures = state.binding_failures_mut();
        let backoff = failures.record_failure(MAX_BINDING_WRITE_BACKOFF);
        let needs_report = !error.is_conflict() && failures.try_begin_report();
        if is_name_in_use || (is_create_conflict && failures.count() > MAX_DEFAULT_NAME_FAILURES) {
            state.record_binding_name_conflict();
        }
        state.begin_backoff(now + backoff);
        let priority = state.priority();
        cache
            .templates
            .enqueue_template(key, ChangeScope::Content, priority);
        if !error.is_conflict() {
            effects.push(HubEffect::CountWriteFailure);
        }
        if needs_report {
            let template = escape_control_chars(&key.to_string());
            tracing::warn!(template, %error, "cannot write the binding");
            let message = format!("cannot write the binding: {error}");
            effects.push_warning(
                cache.get_template(key),
                WarningEvent {
                    reason: "BindingFailed".into(),
                    message,
                },
                now,
            );
        }
    }
}

/// Whether the binding of another template has the default binding name of `key`.
fn is_default_name_in_use(key: &ObjectKey, templates: &TemplateStore) -> bool {
    let [default_name, _] = binding::compute_binding_names(key);
    templates
        .iter_namespace(key.namespace())
        .any(|(other_key, state)| {
            other_key != key
                && state
                    .binding()
                    .is_some_and(|binding| binding.metadata.name == default_name)
        })
}
