//! Builds the [`BindingSpec`] that records a plan.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::removal::RemovalContext;
use super::schedule::SchedulingOutcome;
use super::termination::DatabaseTermination;
use super::{
    ObservedState, PlanContext, PlanGate, PlanInput, RenderGroup, RenderOutcome, ResourceTemplate,
    TemplateUsage, is_deletion_reversible, removal,
};
use crate::api::binding::{
    BindingDependency, BindingSpec, ObjectRef, PendingRemoval, PolicyRef, RemovalAction,
    RemovalDecision, RemovalReason, RenderedObjectRef, ResourceBinding, SharedList, TemplateRef,
    includes_cluster,
};
use crate::api::labels;
use crate::api::propagation::PurgeMode;
use crate::propagation::scheduler::{ClusterEviction, CompiledPropagationPolicy};

/// Thousands of workloads can depend on one Secret, and their names would exceed etcd's limit.
const MAX_RECORDED_DEPENDENTS: usize = 200;
/// Allows one policy for each cluster of a large fleet.
const MAX_RECORDED_OVERRIDES: usize = 1024;

/// `None` if nothing claims or requires the template, and it has no member object.
pub(crate) fn build_binding_spec(
    gate: &dyn PlanGate,
    context: &PlanContext,
    input: &PlanInput<'_>,
    scheduling: &SchedulingOutcome,
    groups: &[RenderGroup],
    usage: &TemplateUsage,
) -> Option<BindingSpec> {
    let template = input.template;
    let dependent_demand = input.dependent_demand;
    let empty_spec = BindingSpec::default();
    let prior = input
        .prior_binding
        .map_or(&empty_spec, |binding| &binding.spec);
    let policy = scheduling.policy.as_ref();
    let replaced_binding = input
        .prior_binding
        .filter(|_| context.is_binding_trusted(prior) && prior.resource.uid != template.uid);
    let required_on: BTreeSet<&String> = dependent_demand
        .clusters
        .iter()
        .chain(&dependent_demand.retained_clusters)
        .collect();
    let mut spec = BindingSpec {
        resource: TemplateRef {
            object: ObjectRef::new(&template.api_version, &template.key),
            uid: template.uid.clone(),
            crd_uid: input.crd_uid.to_owned(),
            replaced_at: replaced_binding.map_or(prior.resource.replaced_at, |binding| {
                binding.metadata.generation + 1
            }),
            replacement_hash: match replaced_binding {
                None => prior.resource.replacement_hash.clone(),
                Some(_) if is_deletion_reversible(&template.key, prior) => {
                    template.compute_content_hash()
                }
                Some(_) => String::new(),
            },
        },
        hub_cluster_uid: context.hub_cluster_uid.clone().unwrap_or_default(),
        restored: prior.restored
            || (input.prior_binding.is_some() && !context.is_binding_trusted(prior)),
        revert_approved_until: prior.revert_approved_until,
        policy: policy.map(|policy| PolicyRef::from_key(&policy.key)),
        override_policies: list_override_policies(context, input, groups, usage).into(),
        clusters: scheduling.result.clusters.as_slice().into(),
        affinity_name: scheduling.result.affinity_name.clone(),
        placement_hash: scheduling.placement_fingerprint.clone(),
        reschedule_triggered_at: prior.reschedule_triggered_at.clone(),
        rescheduled_for: scheduling.rescheduled_for.clone(),
        is_placed_by_capacity: scheduling.is_placed_by_capacity,
        workload_groups: scheduling.workload_groups.clone(),
        pod_labels: scheduling.pod_labels.clone(),
        preserved_labels: scheduling.preserved_labels.clone(),
        activation: scheduling.activation.clone(),
        required_by: (dependent_demand.dependents.iter())
            .take(MAX_RECORDED_DEPENDENTS)
            .cloned()
            .collect(),
        required_on: required_on
            .into_iter()
            .filter(|name| context.get_cluster(name).is_some())
            .cloned()
            .collect(),
        omitted_on: list_omitted_clusters(prior, groups),
        overwrite: policy.is_some_and(|policy| {
            policy.spec.propagate_deps && policy.spec.overwrites_existing_objects()
        }),
        preserve_resources_on_deletion: match policy {
            Some(policy) if policy.validation_errors().is_none() => {
                policy.spec.preserve_resources_on_deletion
            }
            None if !dependent_demand.dependents.is_empty() => {
                dependent_demand.preserve_on_deletion
            }
            _ => prior.preserve_resources_on_deletion,
        },
        rendered_objects: list_rendered_objects(template, prior, groups),
        ..BindingSpec::default()
    };
    record_deletion_settings(&mut spec, template);

    if let Some(binding) = input.prior_binding {
        spec.pending_removals =
            compute_removals(gate, context, input, binding, &spec, scheduling, groups);
    }
    spec.inherits_dependencies = !prior.dependencies.is_empty()
        && policy.is_some_and(|policy| !policy.spec.propagate_deps)
        && (prior.inherits_dependencies
            || input
                .prior_binding
                .is_some_and(|binding| is_policy_deleted(context, binding)));
    let revision = LazyCell::new(|| super::compute_revision(groups));
    // A preview shows the state after every member has applied its manifests.
    let is_outdated = |cluster: &str| {
        !context.is_preview()
            && (input.get_observed_state)(cluster).revision.as_ref() != Some(&revision)
    };
    spec.dependencies = compute_dependencies(prior, &spec, groups, &|cluster| {
        spec.inherits_dependencies || is_outdated(cluster)
    });
    let is_propagated =
        policy.is_some() || template.is_auto_propagated() || !spec.required_by.is_empty();
    (is_propagated || !spec.clusters.is_empty() || !spec.pending_removals.is_empty())
        .then_some(spec)
}

/// The spec of a template that has never been scheduled, which `policy` claims.
pub(super) fn build_unscheduled_spec(
    context: &PlanContext,
    input: &PlanInput<'_>,
    policy: Option<&Arc<CompiledPropagationPolicy>>,
) -> BindingSpec {
    let template = input.template;
    BindingSpec {
        resource: TemplateRef {
            object: ObjectRef::new(&template.api_version, &template.key),
            uid: template.uid.clone(),
            crd_uid: input.crd_uid.to_owned(),
            ..TemplateRef::default()
        },
        hub_cluster_uid: context.hub_cluster_uid.clone().unwrap_or_default(),
        policy: policy.map(|policy| PolicyRef::from_key(&policy.key)),
        ..BindingSpec::default()
    }
}

/// The override policies that match the template. A suspended group is not rendered, so it retains
/// the recorded policies that still exist.
fn list_override_policies(
    context: &PlanContext,
    input: &PlanInput<'_>,
    groups: &[RenderGroup],
    usage: &TemplateUsage,
) -> Vec<PolicyRef> {
    let mut keys: BTreeSet<_> = (usage.iter_policies())
        .filter(|key| PlanContext::is_override_policy(key))
        .cloned()
        .collect();
    if let Some(ResourceBinding { spec, status, .. }) = input.prior_binding {
        // A new generation would invalidate the status that release 0.1.0 stored.
        let is_unchanged_legacy_binding = !keys.is_empty()
            && spec.override_policies.is_empty()
            && status.last_edit.is_none()
            && super::is_stored_revision(groups, status);
        if is_unchanged_legacy_binding {
            return Vec::new();
        }
        if groups.iter().any(RenderGroup::is_suspended) {
            let recorded_keys = (spec.override_policies.iter())
                .map(|policy| policy.to_override_key(input.template.key.namespace()));
            keys.extend(recorded_keys.filter(|key| context.override_policies.get(key).is_some()));
        }
    }
    let recorded_keys = keys.iter().take(MAX_RECORDED_OVERRIDES);
    recorded_keys.map(PolicyRef::from_key).collect()
}

/// The spec for the deleted template of `binding`, with no target and no pending removal.
pub(crate) fn build_removal_spec(
    binding: &ResourceBinding,
    deleted_template: Option<&ResourceTemplate>,
) -> BindingSpec {
    let prior = &binding.spec;
    let mut spec = BindingSpec {
        resource: prior.resource.clone(),
        hub_cluster_uid: prior.hub_cluster_uid.clone(),
        restored: prior.restored,
        revert_approved_until: prior.revert_approved_until,
        policy: prior.policy.clone(),
        preserve_resources_on_deletion: prior.preserve_resources_on_deletion,
        delete_data: prior.delete_data,
        protected: prior.protected,
        ..BindingSpec::default()
    };
    if let Some(template) = deleted_template {
        record_deletion_settings(&mut spec, template);
    }
    spec
}

/// Adds to `spec` a removal for each member object of `binding` that `spec` does not target.
pub(crate) fn add_pending_removals(
    gate: &dyn PlanGate,
    context: &PlanContext,
    binding: &ResourceBinding,
    mut spec: BindingSpec,
    reason: RemovalReason,
    deleted_template: Option<&ResourceTemplate>,
    get_observed_state: &dyn Fn(&str) -> ObservedState,
) -> BindingSpec {
    let prior = &binding.spec;
    let decide_removal = |_: &str| RemovalDecision {
        action: RemovalAction::Delete,
        reason,
    };
    let termination = deleted_template
        .filter(|_| reason == RemovalReason::Terminated)
        .map(|deleted_template| DatabaseTermination::new(context, deleted_template));
    let is_template_deleted = termination.is_none()
        || deleted_template
            .is_some_and(|deleted_template| deleted_template.uid != prior.resource.uid);
    spec.pending_removals = removal::compute_pending_removals(
        &RemovalContext {
            gate,
            context,
            prior_binding: binding,
            decide_removal: &decide_removal,
            get_observed_state,
            has_render_failure: false,
            termination,
            is_template_deleted,
        },
        &spec,
    );
    spec.dependencies = compute_dependencies(prior, &spec, &[], &|_| false);
    spec
}

/// Copies the deletion settings to `spec`, since they apply after `template` is deleted.
fn record_deletion_settings(spec: &mut BindingSpec, template: &ResourceTemplate) {
    spec.delete_data = template.allows_data_deletion;
    spec.protected = template.has_orphan_finalizer
        || template
            .as_selector_target()
            .labels
            .get(labels::DELETION_PROTECTED)
            .is_some_and(|value| value == "Always");
}

/// The removals of the member objects that `binding` has and `spec` does not target.
fn compute_removals(
    gate: &dyn PlanGate,
    context: &PlanContext,
    input: &PlanInput<'_>,
    binding: &ResourceBinding,
    spec: &BindingSpec,
    scheduling: &SchedulingOutcome,
    groups: &[RenderGroup],
) -> Vec<PendingRemoval> {
    let prior = &binding.spec;
    let iter_failed_groups = || {
        groups
            .iter()
            .filter(|group| group.get_error_message().is_some())
    };
    // Computed lazily, since most plans remove nothing.
    let target_clusters = LazyCell::new(|| spec.list_target_clusters());
    let prior_scheduled_clusters = LazyCell::new(|| {
        prior
            .clusters
            .iter()
            .map(|target| &*target.name)
            .collect::<HashSet<_>>()
    });
    let has_new_cluster_failed = LazyCell::new(|| {
        let prior_clusters = prior.list_target_clusters();
        iter_failed_groups()
            .flat_map(RenderGroup::iter_cluster_names)
            .any(|cluster| prior_clusters.binary_search(&cluster).is_err())
    });
    let decide_removal = |cluster: &str| {
        if let Some(eviction) = scheduling
            .evictions
            .iter()
            .find(|eviction| eviction.cluster == cluster)
        {
            return decide_eviction_removal(eviction);
        }
        let reason = if gate.is_creation_reverted(cluster) {
            RemovalReason::RolledBack
        } else if spec
            .omitted_on
            .binary_search_by(|name| name.as_str().cmp(cluster))
            .is_ok()
        {
            RemovalReason::Omitted
        } else if target_clusters.binary_search(&cluster).is_ok() {
            RemovalReason::NoLongerRendered
        } else if !prior_scheduled_clusters.contains(cluster) {
            RemovalReason::NoLongerRequired
        } else if is_policy_deleted(context, binding) && spec.policy.is_some() {
            RemovalReason::PolicyDeleted
        } else {
            RemovalReason::Descheduled
        };
        let awaits_replacement = reason == RemovalReason::Descheduled && *has_new_cluster_failed;
        RemovalDecision {
            action: if awaits_replacement {
                RemovalAction::Drain
            } else {
                RemovalAction::Delete
            },
            reason,
        }
    };
    let has_render_failure = iter_failed_groups().next().is_some();
    let is_template_deleted = prior.resource.uid != input.template.uid;
    let removal_context = RemovalContext {
        gate,
        context,
        prior_binding: binding,
        decide_removal: &decide_removal,
        get_observed_state: input.get_observed_state,
        has_render_failure,
        termination: None,
        is_template_deleted,
    };
    removal::compute_pending_removals(&removal_context, spec)
}

fn decide_eviction_removal(eviction: &ClusterEviction) -> RemovalDecision {
    let action = match eviction.purge_mode {
        PurgeMode::Directly => RemovalAction::Delete,
        PurgeMode::Gracefully => RemovalAction::Drain,
        PurgeMode::Never => RemovalAction::Keep,
    };
    RemovalDecision {
        action,
        reason: if eviction.is_application_failover {
            RemovalReason::Unhealthy
        } else {
            RemovalReason::Tainted
        },
    }
}

/// Whether the policy that `binding` records no longer exists.
fn is_policy_deleted(context: &PlanContext, binding: &ResourceBinding) -> bool {
    binding
        .get_policy_key()
        .is_none_or(|key| context.propagation_policies.get(&key).is_none())
}

fn iter_suspended_clusters(groups: &[RenderGroup]) -> impl Iterator<Item = &str> {
    groups
        .iter()
        .filter(|group| group.is_suspended())
        .flat_map(RenderGroup::iter_cluster_names)
}

/// The omitted clusters, sorted. A suspended cluster keeps its state from `prior`.
fn list_omitted_clusters(prior: &BindingSpec, groups: &[RenderGroup]) -> SharedList<String> {
    let omitted_clusters = groups
        .iter()
        .filter(|group| matches!(group.outcome, RenderOutcome::Omitted))
        .flat_map(RenderGroup::iter_cluster_names);
    let prior_clusters: HashSet<&str> = prior.omitted_on.iter().map(String::as_str).collect();
    let suspended_omitted =
        iter_suspended_clusters(groups).filter(|name| prior_clusters.contains(name));
    omitted_clusters
        .chain(suspended_omitted)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(str::to_owned)
        .collect()
}

/// Empty if `clusters` has all `cluster_count` clusters, which keeps bindings small in a large
/// fleet.
fn compact_cluster_list(clusters: BTreeSet<&str>, cluster_count: usize) -> Vec<String> {
    if clusters.len() == cluster_count {
        Vec::new()
    } else {
        clusters.into_iter().map(str::to_owned).collect()
    }
}

/// The objects that the template expands to. Empty if it renders only to itself.
fn list_rendered_objects(
    template: &ResourceTemplate,
    prior: &BindingSpec,
    groups: &[RenderGroup],
) -> Vec<RenderedObjectRef> {
    let is_expanded = groups
        .iter()
        .flat_map(RenderGroup::manifests)
        .any(|object| object.key != template.key);
    if !is_expanded && prior.rendered_objects.is_empty() {
        return Vec::new();
    }
    let mut clusters_by_object: BTreeMap<ObjectRef, BTreeSet<&str>> = BTreeMap::new();
    let mut kept_objects = BTreeSet::new();
    for group in groups {
        for manifest in group.manifests() {
            let object =
                ObjectRef::from_rendered(&template.key, &manifest.api_version, &manifest.key);
            if manifest.has_keep_policy {
                kept_objects.insert(object.clone());
            }
            clusters_by_object
                .entry(object)
                .or_default()
                .extend(group.iter_cluster_names());
        }
    }
    let prior_clusters = prior.list_target_clusters();
    for cluster in
        iter_suspended_clusters(groups).filter(|name| prior_clusters.binary_search(name).is_ok())
    {
        for object in prior.list_objects_on_cluster(cluster) {
            clusters_by_object
                .entry(object.clone())
                .or_default()
                .insert(cluster);
        }
    }
    if groups.iter().any(RenderGroup::is_suspended) {
        let kept = prior.rendered_objects.iter().filter(|object| object.keep);
        kept_objects.extend(kept.map(|rendered| rendered.object.clone()));
    }
    let cluster_count = groups.iter().map(|group| group.clusters.len()).sum();
    clusters_by_object
        .into_iter()
        .map(|(object, clusters)| RenderedObjectRef {
            keep: kept_objects.contains(&object),
            object,
            clusters: compact_cluster_list(clusters, cluster_count),
        })
        .collect()
}

/// The dependencies, each with its clusters. A cluster that is suspended, has a pending removal or
/// satisfies `is_outdated` also keeps its dependencies from `prior`.
fn compute_dependencies(
    prior: &BindingSpec,
    spec: &BindingSpec,
    groups: &[RenderGroup],
    is_outdated: &dyn Fn(&str) -> bool,
) -> Vec<BindingDependency> {
    let candidates = groups
        .iter()
        .flat_map(|group| &group.dependencies)
        .chain(&prior.dependencies);
    let mut scoped_dependencies: Vec<(&BindingDependency, BTreeSet<&str>)> = Vec::new();
    for dependency in candidates {
        if !scoped_dependencies
            .iter()
            .any(|(existing, _)| existing.has_same_selector(dependency))
        {
            let dependent_groups = groups.iter().filter(|group| {
                group
                    .dependencies
                    .iter()
                    .any(|candidate| candidate.has_same_selector(dependency))
            });
            scoped_dependencies.push((
                dependency,
                dependent_groups
                    .flat_map(RenderGroup::iter_cluster_names)
                    .collect(),
            ));
        }
    }
    if scoped_dependencies.is_empty() {
        return Vec::new();
    }
    let occupied_clusters = list_occupied_clusters(spec);
    let target_clusters = spec.list_target_clusters();
    let suspended_clusters: BTreeSet<_> = iter_suspended_clusters(groups).collect();
    let retained_clusters: Vec<&str> = list_occupied_clusters(prior)
        .into_iter()
        .filter_map(|name| occupied_clusters.get(name).copied())
        .collect();
    for (dependency, clusters) in &mut scoped_dependencies {
        let Some(prior_dependency) = prior
            .dependencies
            .iter()
            .find(|prior_dependency| prior_dependency.has_same_selector(dependency))
        else {
            continue;
        };
        for name in retained_clusters
            .iter()
            .filter(|name| includes_cluster(&prior_dependency.clusters, name))
        {
            if !clusters.contains(name)
                && (suspended_clusters.contains(name)
                    || target_clusters.binary_search(name).is_err()
                    || is_outdated(name))
            {
                clusters.insert(name);
            }
        }
    }
    scoped_dependencies.retain(|(_, clusters)| !clusters.is_empty());
    scoped_dependencies.sort_by(|(a, _), (b, _)| a.object.cmp(&b.object));
    let cluster_count = occupied_clusters.len();
    let build_dependency = |(dependency, clusters): (&BindingDependency, _)| BindingDependency {
        clusters: compact_cluster_list(clusters, cluster_count),
        ..dependency.clone()
    };
    scoped_dependencies
        .into_iter()
        .map(build_dependency)
        .collect()
}

/// The target clusters of `spec`, and those with a pending removal.
fn list_occupied_clusters(spec: &BindingSpec) -> BTreeSet<&str> {
    let removal_clusters = spec
        .pending_removals
        .iter()
        .flat_map(|pending_removal| &pending_removal.clusters)
        .map(String::as_str);
    spec.list_target_clusters()
        .into_iter()
        .chain(removal_clusters)
        .collect()
}
