//! The hub objects that each template's last plan read, such as a database's definitions or an
//! application's values.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::HubState;
use super::template_store::{ChangeScope, TemplateRange, TemplateStore};
use super::watches::HubWatchKey;
use crate::api::object::{GroupKind, ObjectKey};
use crate::propagation::plan::{
    ApplicationCatalog, EXPANDED_KINDS, get_input_kinds, record_observed_inputs,
};
use crate::runtime::queue::QueuePriority;

#[derive(Default)]
pub(crate) struct InputTracker {
    inputs_by_template: HashMap<ObjectKey, BTreeSet<ObjectKey>>,
    readers_by_input: HashMap<ObjectKey, HashSet<ObjectKey>>,
}

impl InputTracker {
    /// `None` if the last plan of `template` read no object.
    pub(crate) fn get_inputs(&self, template: &ObjectKey) -> Option<&BTreeSet<ObjectKey>> {
        self.inputs_by_template.get(template)
    }

    /// The templates whose last plan read `input`.
    fn iter_readers(&self, input: &ObjectKey) -> impl Iterator<Item = &ObjectKey> {
        self.readers_by_input.get(input).into_iter().flatten()
    }

    pub(crate) fn has_readers(&self, input: &ObjectKey) -> bool {
        self.readers_by_input.contains_key(input)
    }

    /// Whether a change of each of `inputs` already enqueues `template`.
    pub(crate) fn is_tracking_inputs(
        &self,
        template: &ObjectKey,
        inputs: &BTreeSet<ObjectKey>,
    ) -> bool {
        (self.get_inputs(template)).map_or(inputs.is_empty(), |tracked| inputs.is_subset(tracked))
    }

    /// Records the `inputs` of `template`, and returns the keys that no plan reads any longer.
    fn update_inputs(
        &mut self,
        template: &ObjectKey,
        inputs: BTreeSet<ObjectKey>,
    ) -> Vec<ObjectKey> {
        let previous_inputs = self.inputs_by_template.remove(template).unwrap_or_default();
        let mut unread_keys = Vec::new();
        for key in previous_inputs.difference(&inputs) {
            if let Some(readers) = self.readers_by_input.get_mut(key)
                && readers.remove(template)
                && readers.is_empty()
            {
                self.readers_by_input.remove(key);
                unread_keys.push(key.clone());
            }
        }
        for key in inputs.difference(&previous_inputs) {
            let readers = self.readers_by_input.entry(key.clone()).or_default();
            readers.insert(template.clone());
        }
        if !inputs.is_empty() {
            self.inputs_by_template.insert(template.clone(), inputs);
        }
        unread_keys
    }

    /// Enqueues the templates that read `input`, which has changed.
    fn enqueue_readers(&self, input: &ObjectKey, templates: &mut TemplateStore) {
        let Some(readers) = self.readers_by_input.get(input) else {
            return;
        };
        let priority = if readers.len() == 1 {
            QueuePriority::High
        } else {
            QueuePriority::Normal
        };
        for reader in readers {
            templates.enqueue_template(reader, ChangeScope::Content, priority);
        }
    }
}

impl HubState {
    /// Records the keys that the plan of `template` read.
    pub(super) fn update_inputs(&mut self, template: &ObjectKey, inputs: BTreeSet<ObjectKey>) {
        let context = &mut self.cache.context;
        for key in self.inputs.update_inputs(template, inputs) {
            self.databases.remove_results(&key, context);
            context.applications.task_errors.remove(&key);
        }
    }

    /// Adds the versions of its inputs to the plan of `key` that was just dispatched. A change of
    /// one since the plan would have invalidated it.
    pub(super) fn record_observed_inputs(&mut self, key: &ObjectKey) {
        let cache = &self.cache;
        let Some((template, binding)) = cache
            .get_template(key)
            .zip(cache.templates.get_binding(key))
        else {
            return;
        };
        let observed_inputs = record_observed_inputs(
            &cache.context,
            template,
            &binding.spec,
            self.inputs.get_inputs(key).unwrap_or(&BTreeSet::new()),
            |input| cache.templates.get_first_view(input),
        );
        if observed_inputs.is_some()
            && let Some(state) = self.cache.templates.get_mut(key)
            && let Some(propagation) = state.propagation_mut()
        {
            propagation.observed_inputs = observed_inputs;
        }
    }

    /// Updates the catalogs after the template `key` was created, edited or deleted, and enqueues
    /// the templates that read it.
    pub(super) fn handle_input_change(&mut self, key: &ObjectKey) {
        self.databases.handle_template_change(key, &mut self.cache);
        self.applications
            .handle_template_change(key, &mut self.cache);
        if self.cache.templates.get_first_view(key).is_none() {
            self.update_inputs(key, BTreeSet::new());
        }
        // A hub without databases and applications does not watch every Secret.
        for resource in get_input_kinds(key.group_kind()) {
            let watch = HubWatchKey::from_template_kind(resource.api_version, resource.kind);
            self.cache.watches.ensure_watch(watch);
        }
        if !ApplicationCatalog::accepts_key(key) {
            for reader in self.inputs.iter_readers(key) {
                self.applications.reset_backoffs(reader);
            }
        }
        self.inputs.enqueue_readers(key, &mut self.cache.templates);
    }

    /// Enqueues the templates that wait for the first list of `listed_kind`.
    pub(super) fn enqueue_kind_readers(&mut self, listed_kind: &GroupKind) {
        for kind in EXPANDED_KINDS.map(|resource| resource.to_group_kind()) {
            if (get_input_kinds(&kind).iter()).any(|input| input.to_group_kind() == *listed_kind) {
                let range = TemplateRange::Kind(kind, None);
                (self.cache.templates).enqueue_template_ranges(
                    [range],
                    ChangeScope::Content,
                    |_, _| true,
                );
            }
        }
    }
}
