//! Applies a change of a policy, interpreter or CRD to the plan context, and enqueues the templates
//! that it affects.
//!
//! In each function `object` is `None` if the object named by `key` was deleted.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::Value;

use super::cache::HubCache;
use super::effect::{EffectQueue, HubEffect};
use super::template_state::TemplateState;
use super::template_store::{ChangeScope, TemplateRange};
use crate::api::decode::get_decode_error;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey, escape_control_chars};
use crate::api::selector::{ResourceSelector, WILDCARD};
use crate::propagation::plan::{EXPANDED_KINDS, PlanContext};
use crate::propagation::scheduler::CompiledPropagationPolicy;

pub(super) fn update_context(context: &mut PlanContext, key: &ObjectKey, object: Option<&Value>) {
    let Some(object) = object else {
        return context.remove_object(key);
    };
    // A decode error is already logged.
    if let Err(errors) = context.insert_object(object)
        && get_decode_error(object).is_none()
    {
        let cause = escape_control_chars(&errors.to_string());
        tracing::warn!(object = %key, cause, "object failed validation");
    }
}

/// The templates that `policy` could select with any selector.
pub(super) fn get_scope_range(policy: &ObjectKey) -> TemplateRange<'_> {
    match policy.namespace() {
        "" => TemplateRange::All,
        namespace => TemplateRange::Namespace(namespace),
    }
}

/// Ranges that contain every template that `selectors` of `policy` can match. No selector matches
/// the whole scope.
fn list_selector_ranges<'a>(
    policy: &'a ObjectKey,
    selectors: &'a [ResourceSelector],
) -> Vec<TemplateRange<'a>> {
    let build_range = |selector: &'a ResourceSelector| {
        if [WILDCARD, ""].contains(&selector.api_version.as_str()) || selector.kind == WILDCARD {
            return None;
        }
        let kind = GroupKind::new(&selector.api_version, &selector.kind);
        let namespace = [policy.namespace(), &selector.namespace]
            .into_iter()
            .find(|namespace| !namespace.is_empty());
        Some(match namespace {
            Some(namespace) if !selector.name.is_empty() => {
                TemplateRange::Key(ObjectKey::from_group_kind(kind, namespace, &selector.name))
            }
            _ => TemplateRange::Kind(kind, namespace),
        })
    };
    let ranges: Option<Vec<_>> = selectors.iter().map(build_range).collect();
    ranges
        .filter(|ranges| !ranges.is_empty())
        .unwrap_or_else(|| vec![get_scope_range(policy)])
}

pub(crate) fn update_override_policy(
    cache: &mut HubCache,
    key: &ObjectKey,
    object: Option<&Value>,
) {
    let previous = cache.context.override_policies.get(key).cloned();
    update_context(&mut cache.context, key, object);
    let versions = [previous.as_ref(), cache.context.override_policies.get(key)];
    let may_be_selected = |state: &TemplateState| {
        let mut targets = state.views().iter().map(|view| view.as_selector_target());
        state.has_rendered_objects()
            || targets.any(|target| {
                versions
                    .iter()
                    .flatten()
                    .any(|policy| policy.can_match_target(target))
            })
    };
    // A propagation policy waits for the policies in its `dependentOverrides`, whatever those
    // select.
    let dependent_policies: HashSet<&ObjectKey> = (cache.context.propagation_policies)
        .iter_scope(key.namespace())
        .filter(|policy| {
            policy
                .spec
                .dependent_overrides
                .iter()
                .any(|name| name == key.name())
        })
        .map(|policy| &policy.key)
        .collect();
    let has_dependent_policy = |state: &TemplateState| {
        !dependent_policies.is_empty()
            && (state.binding().and_then(|binding| binding.get_policy_key()))
                .is_some_and(|policy| dependent_policies.contains(&policy))
    };
    let ranges = if dependent_policies.is_empty() {
        let namespace = Some(key.namespace()).filter(|namespace| !namespace.is_empty());
        // A policy can select the objects that a template renders to. Those of a ClusterApplication
        // can be in the policy's namespace.
        let expanded = EXPANDED_KINDS.map(|kind| {
            TemplateRange::Kind(kind.to_group_kind(), namespace.filter(|_| kind.namespaced))
        });
        (versions.iter().flatten())
            .flat_map(|policy| list_selector_ranges(key, policy.selectors()))
            .chain(expanded)
            .collect()
    } else {
        vec![get_scope_range(key)]
    };
    cache
        .templates
        .enqueue_template_ranges(ranges, ChangeScope::Content, |_, state| {
            state.is_bound() && (may_be_selected(state) || has_dependent_policy(state))
        });
}

pub(crate) fn update_rollout_policy(cache: &mut HubCache, key: &ObjectKey, object: Option<&Value>) {
    let previous = cache.context.rollout_policies.get(key).cloned();
    update_context(&mut cache.context, key, object);
    let versions = [previous.as_ref(), cache.context.rollout_policies.get(key)];
    cache.templates.enqueue_template_ranges(
        [get_scope_range(key)],
        ChangeScope::Content,
        |_, state| {
            let mut targets = state.views().iter().map(|view| view.as_selector_target());
            // A deleted template has no view to match against the selectors.
            !state.has_template()
                || targets.any(|target| {
                    versions
                        .iter()
                        .flatten()
                        .any(|policy| policy.matches_target(target))
                })
        },
    );
}

pub(crate) fn update_replication_policy(
    cache: &mut HubCache,
    key: &ObjectKey,
    object: Option<&Value>,
) {
    let previous = cache.context.replication_policies.get_database_key(key);
    update_context(&mut cache.context, key, object);
    let current = cache.context.replication_policies.get_database_key(key);
    let ranges = previous.into_iter().chain(current).map(TemplateRange::Key);
    (cache.templates).enqueue_template_ranges(ranges, ChangeScope::Content, |_, _| true);
}

pub(crate) fn update_propagation_policy(
    cache: &mut HubCache,
    key: &ObjectKey,
    object: Option<&Value>,
    effects: &mut EffectQueue,
) {
    let previous = cache.context.propagation_policies.get(key).cloned();
    update_context(&mut cache.context, key, object);
    let policies = &cache.context.propagation_policies;
    let current = policies.get(key);
    if let Some(policy) = current {
        cache.watches.ensure_policy_watches(policy);
    }
    let versions = [previous.as_ref(), current];
    let is_bound_to_policy = |state: &TemplateState| {
        let policy = state
            .binding()
            .and_then(|binding| binding.spec.policy.as_ref());
        policy.is_some_and(|policy| policy.name == key.name())
    };
    let is_selected = |state: &TemplateState| {
        let mut targets = state.views().iter().map(|view| view.as_selector_target());
        targets.any(|target| {
            versions
                .iter()
                .flatten()
                .any(|policy| policy.matches_target(target))
        })
    };
    // An earlier or an invalid version can retain templates that its selectors do not match.
    let ranges = match versions {
        [None, Some(policy)] if policy.validation_errors().is_none() => {
            list_selector_ranges(key, &policy.spec.resource_selectors)
        }
        _ => vec![get_scope_range(key)],
    };
    cache
        .templates
        .enqueue_template_ranges(ranges, ChangeScope::Placement, |_, state| {
            is_bound_to_policy(state) || is_selected(state)
        });
    let requires_capacity =
        |policy: &Arc<CompiledPropagationPolicy>| policy.spec.placement.requires_capacity();
    if versions.into_iter().flatten().any(requires_capacity) {
        cache.update_capacity_demand(effects);
    }
}

pub(crate) fn update_interpreter(
    cache: &mut HubCache,
    key: &ObjectKey,
    object: Option<&Value>,
    effects: &mut EffectQueue,
) {
    update_context(&mut cache.context, key, object);
    effects.push(HubEffect::ReloadInterpreters(
        cache.context.interpreters.clone(),
    ));
    cache.templates.enqueue_template_ranges(
        [TemplateRange::All],
        ChangeScope::Placement,
        |_, state| state.is_bound(),
    );
}

pub(crate) fn update_crd(
    cache: &mut HubCache,
    key: &ObjectKey,
    object: Option<&Value>,
    effects: &mut EffectQueue,
) {
    let group = key.name().split_once('.').map_or("", |(_, group)| group);
    cache.context.record_crd_validity(key, object);
    let mut range = TemplateRange::Group(group);
    if let Some(crd) = object {
        let kind = GroupKind {
            group: group.to_owned(),
            kind: crd["spec"]["names"].kind().to_owned(),
        };
        range = TemplateRange::Kind(kind, None);
        if let Some(kind) = Arc::make_mut(&mut cache.context.interpreters).insert_crd(crd) {
            let interpreters = cache.context.interpreters.clone();
            // A reload restarts every member's watches, which only a kind with dispatched work
            // needs.
            let has_work = cache
                .templates
                .iter_kind(&kind, None)
                .any(|(_, state)| state.propagation().is_some());
            effects.push(if has_work {
                HubEffect::ReloadInterpreters(interpreters)
            } else {
                HubEffect::UpdateInterpreters(interpreters)
            });
        }
        if let Ok(created_at) = crd.get_metadata_field("creationTimestamp").parse() {
            let newest = cache
                .context
                .crd_created_at
                .entry(group.to_owned())
                .or_insert(created_at);
            *newest = created_at.max(*newest);
        }
    }
    cache
        .templates
        .enqueue_template_ranges([range], ChangeScope::Placement, |_, _| true);
}
