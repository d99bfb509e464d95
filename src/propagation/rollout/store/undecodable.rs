//! Stored Rollouts that cannot be decoded, for example because a later release wrote them or a
//! page is missing.
//!
//! Treating such a Rollout as absent would release a failed revision and delete its snapshots.
//! Its templates are suspended instead, and its snapshots retained, until it is fixed or deleted.

use foldhash::{HashMap, HashSet};
use serde::Deserialize;
use serde_json::Value;

use super::RolloutStore;
use crate::api::DecodeError;
use crate::api::binding::ObjectRef;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey, as_items};
use crate::api::rollout::{KindSummary, Rollout, resolve_template_key};
use crate::propagation::rollout::archive::format_chunk_name;
use crate::propagation::rollout::pages::UnavailablePage;

/// The references that can still be read from an undecodable Rollout.
#[derive(Default)]
pub(super) struct UndecodableRollout {
    /// The templates that it lists, and those that were suspended according to `kinds`.
    templates: HashSet<ObjectKey>,
    /// The namespace of its templates. Empty for any namespace.
    scope: String,
    kinds: Vec<KindSummary>,
    /// The ids of its snapshots and index pages.
    secret_ids: Vec<String>,
    /// The id of the page that it lacks, and the object to decode again once that page is stored.
    missing_page: Option<(String, Value)>,
    message: String,
}

impl UndecodableRollout {
    fn new(object: &Value, error: &DecodeError) -> Self {
        let status = &object["status"];
        let scope = Rollout::get_scope(object.namespace());
        let templates = as_items(&status["objects"])
            .iter()
            .chain([&object["spec"]["resource"]])
            .filter_map(|reference| ObjectRef::deserialize(reference).ok())
            .map(|reference| resolve_template_key(&reference, scope));
        let history = as_items(&status["history"]);
        let snapshot_ids = history
            .iter()
            .flat_map(|revision| as_items(&revision["objects"]))
            .map(|snapshot_ref| &snapshot_ref["snapshot"]);
        let page_ids = history
            .iter()
            .map(|revision| &revision["page"])
            .chain(["objects", "created", "divisions"].map(|list| &status["pages"][list]));
        Self {
            templates: templates.collect(),
            scope: scope.to_owned(),
            kinds: Vec::deserialize(&status["pages"]["kinds"]).unwrap_or_default(),
            secret_ids: snapshot_ids
                .chain(page_ids)
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect(),
            missing_page: None,
            message: error.to_string(),
        }
    }

    fn can_list_template(&self, template: &ObjectKey) -> bool {
        let is_summarized = |summary: &KindSummary| {
            summary.to_group_kind() == *template.group_kind()
                && summary
                    .contains_name(template.namespace(), template.name())
                    .unwrap_or(true)
        };
        self.templates.contains(template)
            || (["", template.namespace()].contains(&self.scope.as_str())
                && self.kinds.iter().any(is_summarized))
    }
}

/// The key of the Rollout object itself, as opposed to that of its root template.
pub(super) fn build_rollout_key(namespace: &str, name: &str) -> ObjectKey {
    crate::api::ROLLOUT.build_key(namespace, name)
}

impl RolloutStore {
    /// Decodes a Rollout from a watch event, and resolves its pages. An error suspends the templates
    /// that `object` lists, until a later version of it is decoded or it is deleted.
    pub(crate) fn decode_rollout(&mut self, object: &Value) -> Result<Rollout, DecodeError> {
        self.remove_undecodable_rollout(object);
        let key = build_rollout_key(object.namespace(), object.name());
        let mut missing_page = None;
        let error = match Rollout::from_object(object).map(|rollout| self.resolve_pages(rollout)) {
            Ok(Ok(rollout)) => return Ok(rollout),
            Ok(Err(UnavailablePage(id))) => {
                let cause = format!(
                    "Secret {SYSTEM_NAMESPACE}/{} is missing or invalid; restore it, or delete the Rollout",
                    format_chunk_name(&id, 0)
                );
                missing_page =
                    Some((id, object.clone())).filter(|(id, _)| !self.stored_ids.contains(id));
                DecodeError::from_cause(key.clone(), "status", cause)
            }
            Err(error) => error,
        };
        let mut undecodable = UndecodableRollout {
            missing_page,
            ..UndecodableRollout::new(object, &error)
        };
        undecodable.templates.extend(self.evict_rollout(&key));
        for template in &undecodable.templates {
            self.untrack_template(template, None);
            self.dirty_templates.push(template.clone());
        }
        self.undecodable_rollouts.insert(key, undecodable);
        Err(error)
    }

    /// The Rollouts whose missing page has arrived. Pass them to [`Self::decode_rollout`].
    pub(crate) fn take_completed_rollouts(&mut self) -> Vec<Value> {
        let take_object = |undecodable: &mut UndecodableRollout| {
            Some(
                undecodable
                    .missing_page
                    .take_if(|(id, _)| self.stored_ids.contains(id))?
                    .1,
            )
        };
        self.undecodable_rollouts
            .values_mut()
            .filter_map(take_object)
            .collect()
    }

    /// The decode error of each Rollout that cannot be decoded.
    pub(crate) fn iter_decode_errors(&self) -> impl Iterator<Item = &str> {
        self.undecodable_rollouts
            .values()
            .map(|undecodable| undecodable.message.as_str())
    }

    /// Ends the suspension for the deleted Rollout `object`, if it was undecodable.
    pub(crate) fn remove_undecodable_rollout(&mut self, object: &Value) {
        let key = build_rollout_key(object.namespace(), object.name());
        if let Some(undecodable) = self.undecodable_rollouts.remove(&key) {
            self.dirty_templates.extend(undecodable.templates);
        }
    }

    /// Ends every suspension. Call it before decoding a complete list of Rollouts.
    pub(crate) fn clear_undecodable_rollouts(&mut self) {
        for (_, undecodable) in self.undecodable_rollouts.drain() {
            self.dirty_templates.extend(undecodable.templates);
        }
    }

    /// The decode error of a Rollout that lists `template`.
    pub(in crate::propagation::rollout) fn find_decode_error(
        &self,
        template: &ObjectKey,
    ) -> Option<&str> {
        self.undecodable_rollouts
            .values()
            .filter(|undecodable| undecodable.can_list_template(template))
            .map(|undecodable| undecodable.message.as_str())
            .min()
    }

    /// Records that `template` was planned, so that it is planned again when its suspension ends.
    pub(super) fn record_suspended_template(&mut self, template: &ObjectKey) {
        for undecodable in self.undecodable_rollouts.values_mut() {
            if undecodable.can_list_template(template) {
                undecodable.templates.insert(template.clone());
            }
        }
    }

    /// The ids of the snapshots and index pages of the undecodable Rollouts.
    pub(super) fn iter_undecodable_ids(&self) -> impl Iterator<Item = &str> {
        self.undecodable_rollouts
            .values()
            .flat_map(|undecodable| &undecodable.secret_ids)
            .map(String::as_str)
    }

    /// A value of `undecodable_rollouts` with the same [`Self::find_decode_error`] for `template`.
    pub(super) fn copy_undecodable_rollouts(
        &self,
        template: &ObjectKey,
    ) -> HashMap<ObjectKey, UndecodableRollout> {
        let build_entry = |message: &str| {
            let undecodable = UndecodableRollout {
                templates: HashSet::from_iter([template.clone()]),
                message: message.to_owned(),
                ..UndecodableRollout::default()
            };
            (template.clone(), undecodable)
        };
        self.find_decode_error(template)
            .map(build_entry)
            .into_iter()
            .collect()
    }

    /// Removes the cached version of the Rollout `key`, so that it is neither written nor deleted.
    /// Returns its templates.
    fn evict_rollout(&mut self, key: &ObjectKey) -> Vec<ObjectKey> {
        let scope = Rollout::get_scope(key.namespace());
        let root_key = self
            .iter_rollouts_in_scope(scope)
            .find(|rollout| {
                rollout.metadata.namespace == key.namespace() && rollout.metadata.name == key.name()
            })
            .map(Rollout::get_root_key);
        let evicted = root_key
            .and_then(|root_key| self.get_partition_mut(&root_key)?.remove_rollout(&root_key));
        evicted
            .map(|evicted| evicted.template_keys.to_vec())
            .unwrap_or_default()
    }
}
