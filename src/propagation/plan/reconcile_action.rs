//! Chooses how to reconcile a template, from the state of the hub's caches.

use super::ResourceTemplate;
use crate::api;
use crate::api::binding::RemovalReason;

/// How to reconcile one template.
#[derive(Clone, Copy)]
pub(crate) enum ReconcileAction {
    /// The template exists: [`super::plan_template_with_gate`].
    Plan,
    /// The template was deleted: [`plan_removal`](super::plan_removal).
    Remove(RemovalReason),
    /// The template's version is not served:
    /// [`plan_unserved_template`](super::plan_unserved_template).
    Suspend,
    /// Stop managing the member objects, without deleting them.
    Orphan,
    /// As `Orphan`, and also delete the binding.
    DeleteBinding,
    /// A required cache is not synced. The dispatched work stays in effect.
    Requeue,
}

/// The cached state of a template, its namespace and its CRD.
#[derive(Clone, Copy)]
pub(crate) struct ReconcileContext<'a> {
    /// Whether the template and its binding exist.
    pub(crate) presence: TemplatePresence<'a>,
    /// Whether the template's namespace is being deleted.
    pub(crate) is_namespace_deleting: bool,
    /// Whether the CustomResourceDefinition of the template's kind is being deleted.
    pub(crate) is_crd_deleting: bool,
}

/// Whether the hub's caches have a template or its binding.
#[derive(Clone, Copy)]
pub(crate) enum TemplatePresence<'a> {
    /// The template is cached.
    Present {
        /// The cached template.
        template: &'a ResourceTemplate,
        /// Whether the watch of the template's kind is synced.
        is_watch_synced: bool,
        /// Whether the watch of an object that the plan reads is not synced, or a deleted override
        /// policy that is not cached must stay in effect.
        has_unsynced_inputs: bool,
    },
    /// Only the binding is cached.
    Absent {
        /// Whether the binding records this hub's cluster UID.
        is_trusted: bool,
        /// Whether the CustomResourceDefinition that the binding records is or is being deleted.
        is_crd_deleted: bool,
        /// The state of the cache of the template's kind.
        list_completeness: ListCompleteness,
    },
    /// Neither the template nor a binding is cached.
    NotFound,
}

/// Whether the cache of a kind has all its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ListCompleteness {
    /// The cache has every object.
    Complete,
    /// None of the watched versions is served.
    NotServed,
    /// A watch is not synced, so objects may be missing.
    Partial,
}

impl ReconcileContext<'_> {
    /// Chooses the action. It is `Remove` only if the template's deletion is confirmed.
    pub(crate) fn decide_action(self) -> ReconcileAction {
        match self.presence {
            TemplatePresence::NotFound => ReconcileAction::Orphan,
            // The namespace's override policies are being deleted too, so a render would be wrong.
            TemplatePresence::Present { .. } if self.is_namespace_deleting => {
                ReconcileAction::Orphan
            }
            TemplatePresence::Absent { .. } if self.is_namespace_deleting => {
                ReconcileAction::DeleteBinding
            }

            // A restored hub may lack the template, and a new binding would then delete its member
            // objects.
            TemplatePresence::Present {
                is_watch_synced: false,
                ..
            } => ReconcileAction::Requeue,
            // Deleting the CRD is not a request to apply the termination policy.
            TemplatePresence::Present { template, .. }
                if self.is_crd_deleting
                    && template.is_deleting
                    && api::DATABASE.matches_key(&template.key) =>
            {
                ReconcileAction::Orphan
            }
            TemplatePresence::Present {
                has_unsynced_inputs: true,
                ..
            } => ReconcileAction::Requeue,
            TemplatePresence::Present { .. } => ReconcileAction::Plan,

            TemplatePresence::Absent {
                is_trusted: false, ..
            } => ReconcileAction::Orphan,
            TemplatePresence::Absent { is_crd_deleted, .. }
                if is_crd_deleted || self.is_crd_deleting =>
            {
                ReconcileAction::Remove(RemovalReason::CrdDeleted)
            }
            TemplatePresence::Absent {
                list_completeness, ..
            } => match list_completeness {
                ListCompleteness::Complete => {
                    ReconcileAction::Remove(RemovalReason::TemplateDeleted)
                }
                ListCompleteness::NotServed => ReconcileAction::Suspend,
                ListCompleteness::Partial => ReconcileAction::Requeue,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::ListCompleteness::{Complete, NotServed, Partial};
    use super::*;

    fn build_template(kind: api::KnownResource, deleted_at: &str) -> ResourceTemplate {
        let metadata =
            json!({"name": "books", "namespace": "shop", "deletionTimestamp": deleted_at});
        ResourceTemplate::new(
            json!({"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata}),
        )
    }

    #[test]
    fn decide_action_removes_only_after_confirmed_template_deletion() {
        let database = build_template(api::DATABASE, "");
        let [deleting_database, deleting_secret] =
            [api::DATABASE, api::SECRET].map(|kind| build_template(kind, "2026-01-01T00:00:00Z"));
        let present = |template, is_watch_synced, has_unsynced_inputs| TemplatePresence::Present {
            template,
            is_watch_synced,
            has_unsynced_inputs,
        };
        let absent = |is_trusted, is_crd_deleted, list_completeness| TemplatePresence::Absent {
            is_trusted,
            is_crd_deleted,
            list_completeness,
        };
        // The actions by default, while the CRD is being deleted, and while the namespace is.
        let cases = [
            (TemplatePresence::NotFound, ["Orphan", "Orphan", "Orphan"]),
            (present(&database, true, false), ["Plan", "Plan", "Orphan"]),
            (
                present(&database, false, false),
                ["Requeue", "Requeue", "Orphan"],
            ),
            (
                present(&database, true, true),
                ["Requeue", "Requeue", "Orphan"],
            ),
            (
                present(&deleting_secret, true, false),
                ["Plan", "Plan", "Orphan"],
            ),
            (
                present(&deleting_database, true, false),
                ["Plan", "Orphan", "Orphan"],
            ),
            (
                present(&deleting_database, true, true),
                ["Requeue", "Orphan", "Orphan"],
            ),
            (
                present(&deleting_database, false, false),
                ["Requeue", "Requeue", "Orphan"],
            ),
            (
                absent(false, false, Complete),
                ["Orphan", "Orphan", "DeleteBinding"],
            ),
            (
                absent(false, true, Complete),
                ["Orphan", "Orphan", "DeleteBinding"],
            ),
            (
                absent(true, false, Complete),
                ["TemplateDeleted", "DefinitionDeleted", "DeleteBinding"],
            ),
            (
                absent(true, false, NotServed),
                ["Suspend", "DefinitionDeleted", "DeleteBinding"],
            ),
            (
                absent(true, false, Partial),
                ["Requeue", "DefinitionDeleted", "DeleteBinding"],
            ),
            (
                absent(true, true, Complete),
                ["DefinitionDeleted", "DefinitionDeleted", "DeleteBinding"],
            ),
            (
                absent(true, true, Partial),
                ["DefinitionDeleted", "DefinitionDeleted", "DeleteBinding"],
            ),
        ];
        for (case_index, (presence, expected)) in cases.into_iter().enumerate() {
            let reconcile_context = |(is_crd_deleting, is_namespace_deleting)| ReconcileContext {
                presence,
                is_namespace_deleting,
                is_crd_deleting,
            };
            let format_action =
                |reconcile_context: ReconcileContext| match reconcile_context.decide_action() {
                    ReconcileAction::Plan => "Plan".to_owned(),
                    ReconcileAction::Remove(reason) => reason.to_string(),
                    ReconcileAction::Suspend => "Suspend".to_owned(),
                    ReconcileAction::Orphan => "Orphan".to_owned(),
                    ReconcileAction::DeleteBinding => "DeleteBinding".to_owned(),
                    ReconcileAction::Requeue => "Requeue".to_owned(),
                };
            assert_eq!(
                [(false, false), (true, false), (false, true)]
                    .map(reconcile_context)
                    .map(format_action),
                expected,
                "row {case_index}"
            );
        }
    }
}
