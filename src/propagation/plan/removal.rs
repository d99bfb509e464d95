//! Decides whether and when to delete the member objects that a binding no longer targets.

use std::collections::{BTreeMap, BTreeSet};

use super::termination::DatabaseTermination;
use super::{ObservedState, PlanContext, PlanGate};
use crate::api::binding::{
    BindingSpec, ObjectRef, PendingRemoval, RemovalAction, RemovalDecision, RemovalReason,
    ResourceBinding,
};
use crate::api::object::{GroupKind, get_api_group};
use crate::propagation::interpreter;

/// The inputs of [`compute_pending_removals`], other than the new binding spec.
pub(crate) struct RemovalContext<'a> {
    pub(crate) gate: &'a dyn PlanGate,
    pub(crate) context: &'a PlanContext,
    /// The stored binding.
    pub(crate) prior_binding: &'a ResourceBinding,
    /// Returns the decision for a new removal from the named cluster, before safeguards.
    pub(crate) decide_removal: &'a dyn Fn(&str) -> RemovalDecision,
    pub(crate) get_observed_state: &'a dyn Fn(&str) -> ObservedState,
    /// Whether rendering failed for any cluster.
    pub(crate) has_render_failure: bool,
    pub(crate) termination: Option<DatabaseTermination<'a>>,
    /// Whether the template that `prior_binding` records was deleted or recreated.
    pub(crate) is_template_deleted: bool,
}

/// The removals for `spec`: those still pending, and one for each object that it no longer targets.
pub(crate) fn compute_pending_removals(
    removal_context: &RemovalContext<'_>,
    spec: &BindingSpec,
) -> Vec<PendingRemoval> {
    let RemovalContext {
        context,
        prior_binding: binding,
        get_observed_state,
        ..
    } = removal_context;
    let prior = &binding.spec;
    let target_clusters = spec.list_target_clusters();
    let prior_clusters = prior.list_target_clusters();
    if prior.pending_removals.is_empty()
        && prior_clusters == target_clusters
        && prior.rendered_objects == spec.rendered_objects
    {
        return Vec::new();
    }
    // The objects on an unjoined cluster are no longer tracked.
    let is_obsolete = |cluster: &str, object: &ObjectRef| {
        let is_desired = target_clusters.binary_search(&cluster).is_ok()
            && spec
                .list_objects_on_cluster(cluster)
                .into_iter()
                .any(|desired| is_same_object(desired, object));
        !is_desired && context.get_cluster(cluster).is_some()
    };
    let is_replacement_ready = |reason: RemovalReason| {
        if reason.is_eviction() {
            prior.clusters == spec.clusters
                && target_clusters
                    .iter()
                    .all(|cluster| get_observed_state(cluster).is_healthy)
        } else {
            !removal_context.has_render_failure
        }
    };

    let kept_objects: BTreeSet<&ObjectRef> = (prior.rendered_objects.iter())
        .filter(|rendered| rendered.keep && prior.is_application())
        .map(|rendered| &rendered.object)
        .collect();

    let mut objects_by_decision: BTreeMap<(RemovalDecision, &str), BTreeSet<&ObjectRef>> =
        BTreeMap::new();
    let mut add_removal = |decision: RemovalDecision, cluster, object, recorded| {
        let decision = if context.is_binding_trusted(prior) {
            decision
        } else {
            RemovalDecision {
                action: RemovalAction::Keep,
                reason: RemovalReason::ForeignBinding,
            }
        };
        let mut decision = if spec.is_database() {
            decide_database_removal(decision, removal_context, spec, cluster, object)
        } else {
            apply_deletion_safeguards(decision, spec, object)
        };
        let is_kept = kept_objects.contains(object);
        if is_kept && decision.action != RemovalAction::Release && !spec.delete_data {
            decision.action = RemovalAction::Keep;
        }
        let is_removal = matches!(
            decision.action,
            RemovalAction::Delete | RemovalAction::Wait | RemovalAction::Evaluating
        );
        // An approval lifts the removal limit, and does not end the wait for the replacement.
        let recorded = match (recorded, decision.reason) {
            (Some(RemovalAction::Delete), RemovalReason::NoLongerRendered)
                if spec.is_application() =>
            {
                Some(RemovalAction::Wait)
            }
            _ => recorded,
        };
        if is_removal
            && recorded != Some(RemovalAction::Delete)
            && decision.reason != RemovalReason::Terminated
        {
            decision.action =
                removal_context
                    .gate
                    .decide_removal_action(cluster, decision.reason, recorded);
        }
        objects_by_decision
            .entry((decision, cluster))
            .or_default()
            .insert(object);
    };
    for PendingRemoval {
        decision: recorded_decision,
        clusters,
        objects,
    } in &prior.pending_removals
    {
        let recorded = Some(recorded_decision.action);
        let is_replaced = recorded_decision.action == RemovalAction::Drain
            && is_replacement_ready(recorded_decision.reason);
        for cluster in clusters {
            let ObservedState {
                deleted_objects,
                is_drain_released,
                ..
            } = get_observed_state(cluster);
            let decision = match recorded_decision.action {
                // No replacement is scheduled, so the removal is decided again.
                RemovalAction::Drain if target_clusters.is_empty() => None,
                RemovalAction::Drain
                    if is_replaced
                        && (is_drain_released
                            || recorded_decision.reason != RemovalReason::Tainted) =>
                {
                    Some(RemovalDecision {
                        action: RemovalAction::Delete,
                        reason: recorded_decision.reason,
                    })
                }
                _ => Some(recorded_decision.clone()),
            };
            let is_present = |object: &&ObjectRef| {
                !deleted_objects.contains(&object.to_key(&binding.metadata.namespace))
            };
            for object in objects
                .iter()
                .filter(is_present)
                .filter(|object| is_obsolete(cluster, object))
            {
                add_removal(
                    decision
                        .clone()
                        .unwrap_or_else(|| (removal_context.decide_removal)(cluster)),
                    cluster.as_str(),
                    object,
                    recorded,
                );
            }
        }
    }
    for cluster in prior_clusters {
        for object in prior
            .list_objects_on_cluster(cluster)
            .into_iter()
            .filter(|object| is_obsolete(cluster, object))
        {
            add_removal(
                (removal_context.decide_removal)(cluster),
                cluster,
                object,
                None,
            );
        }
    }

    let mut removals: BTreeMap<(RemovalDecision, BTreeSet<&ObjectRef>), Vec<String>> =
        BTreeMap::new();
    for ((decision, cluster), objects) in objects_by_decision {
        removals
            .entry((decision, objects))
            .or_default()
            .push(cluster.to_owned());
    }
    let build_removal =
        |((decision, objects), clusters): ((RemovalDecision, BTreeSet<&ObjectRef>), _)| {
            PendingRemoval {
                decision,
                clusters,
                objects: objects.into_iter().cloned().collect(),
            }
        };
    removals.into_iter().map(build_removal).collect()
}

fn is_same_object(a: &ObjectRef, b: &ObjectRef) -> bool {
    a.name == b.name
        && a.namespace == b.namespace
        && a.kind == b.kind
        && get_api_group(&a.api_version) == get_api_group(&b.api_version)
}

/// Only the termination policy deletes a database, including objects orphaned by a placement
/// change.
fn decide_database_removal(
    decision: RemovalDecision,
    removal_context: &RemovalContext<'_>,
    spec: &BindingSpec,
    cluster: &str,
    object: &ObjectRef,
) -> RemovalDecision {
    let RemovalDecision { action, reason } = decision;
    let is_final = matches!(
        reason,
        RemovalReason::Terminated | RemovalReason::CrdDeleted | RemovalReason::ForeignBinding
    );
    if removal_context.is_template_deleted && !(is_final && action == RemovalAction::Keep) {
        let reason = if reason == RemovalReason::CrdDeleted {
            reason
        } else {
            RemovalReason::TemplateDeleted
        };
        return RemovalDecision {
            action: RemovalAction::Keep,
            reason,
        };
    }
    let Some(termination) = &removal_context.termination else {
        let action = match reason {
            RemovalReason::NoLongerRendered
                if !matches!(&*object.kind, "StatefulSet" | "Secret") =>
            {
                action
            }
            _ => RemovalAction::Keep,
        };
        return RemovalDecision { action, reason };
    };
    let action = match reason {
        // These objects belong to an earlier database with the same name.
        RemovalReason::TemplateDeleted
        | RemovalReason::CrdDeleted
        | RemovalReason::ForeignBinding => return decision,
        RemovalReason::Terminated if action == RemovalAction::Keep => return decision,
        _ if spec.preserve_resources_on_deletion => RemovalAction::Release,
        _ if spec.protected => RemovalAction::Keep,
        _ => termination.decide_removal_action(cluster, object),
    };
    RemovalDecision {
        action,
        reason: RemovalReason::Terminated,
    }
}

/// Downgrades `action` to `Keep` or `Release` according to `reason`, `preserveResourcesOnDeletion`,
/// deletion protection and whether the kind stores data.
fn apply_deletion_safeguards(
    RemovalDecision { action, reason }: RemovalDecision,
    spec: &BindingSpec,
    object: &ObjectRef,
) -> RemovalDecision {
    let is_data_bearing =
        interpreter::is_data_bearing_kind(&GroupKind::new(&object.api_version, &object.kind));
    let action = match reason {
        RemovalReason::CrdDeleted
        | RemovalReason::PolicyDeleted
        | RemovalReason::ForeignBinding => RemovalAction::Keep,
        RemovalReason::TemplateDeleted | RemovalReason::NoLongerRequired
            if spec.preserve_resources_on_deletion =>
        {
            RemovalAction::Release
        }
        RemovalReason::TemplateDeleted if spec.protected => RemovalAction::Keep,
        _ if spec.preserve_resources_on_deletion => RemovalAction::Keep,
        _ if is_data_bearing && !spec.delete_data => RemovalAction::Keep,
        // Setting `delete_data` later also deletes the objects that were kept without it.
        _ if is_data_bearing && action == RemovalAction::Keep && !reason.is_eviction() => {
            RemovalAction::Delete
        }
        _ => action,
    };
    RemovalDecision { action, reason }
}
