//! Builds each member's work items from a plan and its stored binding.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ring::hmac;

use super::action::{JOB_MISSING_MESSAGE, JOB_REMOVED_MESSAGE};
use super::work::{DesiredState, HashedManifest, WorkItem};
use crate::api;
use crate::api::application::is_application_key;
use crate::api::binding::{ObjectRef, RemovalAction, ResourceBinding, SyncState};
use crate::api::object::ObjectKey;
use crate::propagation::plan::{
    CreationBlocker, PropagationPlan, ReleaseRecord, RenderGroup, RenderOutcome, RenderedManifest,
    SuspendReason, is_job,
};

/// The content of a [`Work`](super::Work), before the hub assigns it a serial number.
#[derive(Clone, Debug, Default)]
pub(crate) struct WorkSpec {
    /// One per object. Clusters with equal manifests share the list.
    pub(crate) items: Arc<Vec<WorkItem>>,
    /// Why the objects are suspended, pinned to an earlier revision, or orphaned.
    pub(crate) suspension: Option<Arc<SuspendReason>>,
}

/// Builds the spec of each cluster that has or should have a member object, sorted by cluster.
/// `get_prerequisites` returns the objects that must be applied before those of a render group.
pub(crate) fn build_work_specs<'a>(
    plan: &'a PropagationPlan,
    binding: &'a ResourceBinding,
    hash_key: &hmac::Key,
    mut get_prerequisites: impl FnMut(&RenderGroup) -> Vec<ObjectKey>,
) -> Vec<(&'a str, WorkSpec)> {
    let build_item = |object: &ObjectRef, desired_state| WorkItem {
        key: object.to_key(&binding.metadata.namespace),
        api_version: object.api_version.clone(),
        desired_state,
    };
    let omitted_clusters: HashSet<&str> =
        binding.spec.omitted_on.iter().map(String::as_str).collect();
    let template = binding.get_template_key();
    let is_job_template = is_job(&template);
    let mut specs = Vec::new();
    for group in &plan.groups {
        match &group.outcome {
            RenderOutcome::Omitted => {}
            RenderOutcome::Suspended(reason) => {
                let suspension = Some(Arc::new(reason.clone()));
                let mut items_by_objects = BTreeMap::new();
                for cluster in group
                    .iter_cluster_names()
                    .filter(|name| !omitted_clusters.contains(name))
                {
                    let items = items_by_objects
                        .entry(binding.spec.list_objects_on_cluster(cluster))
                        .or_insert_with_key(|objects| {
                            let build_item = |object| build_item(object, DesiredState::Suspend);
                            Arc::new(objects.iter().copied().map(build_item).collect())
                        });
                    let spec = WorkSpec {
                        items: Arc::clone(items),
                        suspension: suspension.clone(),
                    };
                    specs.push((cluster, spec));
                }
            }
            RenderOutcome::Manifests(manifests) => {
                let hashed_manifests: Vec<_> = manifests
                    .iter()
                    .map(|manifest| Arc::new(HashedManifest::new(manifest.clone(), hash_key)))
                    .collect();
                let prerequisites = get_prerequisites(group);
                let mut items_by_blocker = BTreeMap::new();
                for cluster in group.iter_cluster_names() {
                    let creation_blocker = if is_job_template {
                        find_job_creation_blocker(plan, binding, cluster)
                    } else {
                        let blocker = plan.creation_blocker;
                        blocker.map(|blocker| (SyncState::Pending, blocker.as_str()))
                    };
                    let build_apply_item = |manifest: &Arc<HashedManifest>| WorkItem {
                        key: manifest.rendered.key.clone(),
                        api_version: manifest.rendered.api_version.clone(),
                        desired_state: DesiredState::Apply {
                            manifest: manifest.clone(),
                            prerequisites: collect_prerequisites(
                                &prerequisites,
                                &manifest.rendered,
                                manifests,
                                is_application_key(&template).then_some((&template, plan)),
                            ),
                            creation_blocker,
                        },
                    };
                    let items = items_by_blocker.entry(creation_blocker).or_insert_with(|| {
                        Arc::new(hashed_manifests.iter().map(build_apply_item).collect())
                    });
                    let spec = WorkSpec {
                        items: Arc::clone(items),
                        suspension: group.outdated_reason.clone(),
                    };
                    specs.push((cluster, spec));
                }
            }
        }
    }
    specs.sort_by_key(|(cluster, _)| *cluster);
    if binding.spec.pending_removals.is_empty() {
        return specs;
    }

    let mut specs = BTreeMap::from_iter(specs);
    let empty_spec = WorkSpec::default();
    for removal in &binding.spec.pending_removals {
        // Clusters with the same items before this removal have the same items after it. Each entry
        // keeps the earlier items alive, so that their address is not reused.
        let mut extended_items = HashMap::new();
        let mut suspensions = HashMap::new();
        for cluster in &removal.clusters {
            let (desired_state, cause) = resolve_removal(removal.decision.action, plan, cluster);
            let spec = specs.entry(cluster).or_insert_with(|| empty_spec.clone());
            if spec.items.is_empty()
                && spec.suspension.is_none()
                && let Some(cause) = cause
            {
                let suspension = suspensions.entry(cause).or_insert_with(|| {
                    let message = format!("{}: {cause}", removal.decision.reason);
                    Arc::new(SuspendReason::new(message))
                });
                spec.suspension = Some(suspension.clone());
            }
            let (_, items) = extended_items
                .entry((Arc::as_ptr(&spec.items), cause))
                .or_insert_with(|| {
                    let removal_items = (removal.objects.iter())
                        .map(|object| build_item(object, desired_state.clone()));
                    let items = spec.items.iter().cloned().chain(removal_items);
                    (spec.items.clone(), Arc::new(items.collect::<Vec<_>>()))
                });
            spec.items = items.clone();
        }
    }
    if is_application_key(&template) {
        let hooks = plan.expansion.application.deletion_hooks.as_deref();
        for (cluster, spec) in &mut specs {
            let manifests = hooks.map(|hooks| hooks.get_manifests(cluster));
            attach_deletion_hooks(spec, &template, manifests, hash_key);
        }
    }
    specs.into_iter().collect()
}

/// If `spec` deletes the release of `application`, gives each of its deletion hooks a manifest. The
/// deletion waits while the `manifests` are unknown.
fn attach_deletion_hooks(
    spec: &mut WorkSpec,
    application: &ObjectKey,
    manifests: Option<&[Arc<RenderedManifest>]>,
    hash_key: &hmac::Key,
) {
    let is_deleted = |item: &WorkItem| item.desired_state == DesiredState::Delete;
    let is_active =
        |item: &WorkItem| item.is_apply() || item.desired_state == DesiredState::Suspend;
    let is_record_deleted = (spec.items.iter())
        .any(|item| is_deleted(item) && ReleaseRecord::is_record_key(application, &item.key));
    if !is_record_deleted
        || spec.items.iter().any(is_active)
        || manifests.is_some_and(<[_]>::is_empty)
    {
        return;
    }
    let items = Arc::make_mut(&mut spec.items);
    for item in items.iter_mut().filter(|item| is_deleted(item)) {
        let Some(manifests) = manifests else {
            item.desired_state = DesiredState::Suspend;
            continue;
        };
        if let Some(manifest) = manifests.iter().find(|manifest| manifest.key == item.key) {
            let manifest = HashedManifest::new(manifest.clone(), hash_key);
            item.desired_state = DesiredState::DeleteAfterHooks(Arc::new(manifest));
        }
    }
    // Hooks with one weight and name run in Helm's order of kinds.
    let manifests = manifests.unwrap_or_default();
    items.sort_by_cached_key(|item| {
        manifests
            .iter()
            .position(|manifest| manifest.key == item.key)
    });
}

/// The desired state for `action` on `cluster`, and why the object is not removed, if it is not.
fn resolve_removal(
    action: RemovalAction,
    plan: &PropagationPlan,
    cluster: &str,
) -> (DesiredState, Option<&'static str>) {
    let cause = match action {
        RemovalAction::Keep => {
            let cause = "the object is orphaned; `pennant prune` deletes it";
            return (DesiredState::Orphan, Some(cause));
        }
        _ if plan.is_suspended_on(cluster) => "removal is suspended",
        RemovalAction::Drain => "deletion pending until the replacement is healthy",
        RemovalAction::Wait => {
            "deletion pending until no rollout or workload references the object"
        }
        RemovalAction::Evaluating => "deletion pending until the removal limit is evaluated",
        RemovalAction::AwaitingApproval => {
            "the change exceeds the removal limit and requires `pennant rollout approve --removals`"
        }
        RemovalAction::Delete => return (DesiredState::Delete, None),
        RemovalAction::Release => return (DesiredState::Release, None),
    };
    (DesiredState::Suspend, Some(cause))
}

/// Adds the `siblings` that `manifest` needs. `application` is set if the template is one.
fn collect_prerequisites(
    group_prerequisites: &[ObjectKey],
    manifest: &RenderedManifest,
    siblings: &[Arc<RenderedManifest>],
    application: Option<(&ObjectKey, &PropagationPlan)>,
) -> Vec<ObjectKey> {
    let mut prerequisites = group_prerequisites.to_vec();
    let mut add_siblings = |is_needed: &dyn Fn(&RenderedManifest) -> bool| {
        let needed = siblings.iter().filter(|sibling| is_needed(sibling));
        prerequisites.extend(needed.map(|sibling| sibling.key.clone()));
    };
    let Some((application, plan)) = application else {
        if manifest.is_replica_group() {
            add_siblings(&|sibling| matches!(sibling.key.kind(), "ConfigMap" | "Secret"));
        }
        return prerequisites;
    };
    let is_record = |key| ReleaseRecord::is_record_key(application, key);
    match manifest.key.group_kind().group.as_str() {
        _ if is_record(&manifest.key) => {
            prerequisites.extend_from_slice(&plan.expansion.application.dependencies);
        }
        // A pod that started earlier would read the previous revision's configuration.
        "apps" | "batch" if manifest.hook.is_none() => add_siblings(&|sibling| {
            matches!(
                sibling.key.kind(),
                "ConfigMap" | "Secret" | "ServiceAccount"
            ) && sibling.hook.is_none()
                && !ReleaseRecord::is_record_key(application, &sibling.key)
        }),
        group => add_siblings(&|sibling| {
            api::CRD.matches_key(&sibling.key)
                && (sibling.key.name().split_once('.')).is_some_and(|(_, suffix)| suffix == group)
        }),
    }
    prerequisites
}

/// The state and message to report if the Job is missing on `cluster` and must not be created.
fn find_job_creation_blocker(
    plan: &PropagationPlan,
    binding: &ResourceBinding,
    cluster: &str,
) -> Option<(SyncState, &'static str)> {
    let stored_group = (binding.status.get_by_cluster(cluster))
        .filter(|_| binding.status.observed_generation >= binding.spec.resource.replaced_at);
    let stored_state = stored_group.map(|group| group.state);
    // An applied Job that is missing may have finished and expired while the hub was not running.
    let was_applied = stored_group.is_some_and(|group| {
        group.state.is_applied() || group.message.ends_with(JOB_MISSING_MESSAGE)
    });
    match plan.creation_blocker {
        _ if stored_state == Some(SyncState::Finished) => {
            Some((SyncState::Finished, JOB_REMOVED_MESSAGE))
        }
        Some(blocker @ CreationBlocker::JobFinished) => {
            Some((SyncState::Finished, blocker.as_str()))
        }
        _ if was_applied => Some((SyncState::Suspended, JOB_MISSING_MESSAGE)),
        blocker => blocker.map(|blocker| (SyncState::Pending, blocker.as_str())),
    }
}
