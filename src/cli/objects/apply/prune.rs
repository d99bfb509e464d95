//! `--prune`: finds and deletes the ApplySet members that are not in the input. Shared with `diff`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::apply_set::{ApplySet, ApplySetScope, ParentReference};
use super::dry_run::WriteStrategy;
use super::{NOTHING_APPLIED, dry_run, generated_policies};
use crate::api;
use crate::api::binding::ResourceBinding;
use crate::api::labels::APPLY_SET_PART_OF;
use crate::api::object::{ObjectExt, ObjectKey, get_api_group, set_metadata_entry};
use crate::cli::objects::apply_order::ApplyOrder;
use crate::cli::objects::delete::{self, DeletionTargets};
use crate::cli::objects::{MAX_CONCURRENT_REQUESTS, has_controller_owner, resource_args};
use crate::manifest::ManifestDocument;
use crate::propagation::plan::ExclusionReason;
use crate::runtime::client;
use crate::runtime::client::{Client, DiscoveryResult, ListQuery};
use crate::runtime::stderr::print_stderr;

#[derive(clap::Args, Default)]
pub(crate) struct ApplyPruneArgs {
    /// Delete the objects that were applied with this --applyset and are no longer in the input
    #[arg(long, requires = "applyset")]
    prune: bool,
    /// The ApplySet of these manifests. Its parent is a Secret, or with `configmap/` a ConfigMap,
    /// in --namespace
    #[arg(long, value_name = "[KIND/]NAME", requires = "prune")]
    applyset: Option<ParentReference>,
}

/// The deletions and scope changes for one ApplySet.
pub(crate) struct PrunePlan {
    apply_set: ApplySet,
    /// Covers the stored members and the input.
    scope_before: ApplySetScope,
    /// Covers the members that remain after pruning.
    scope_after: ApplySetScope,
    pub(crate) deletions: DeletionTargets,
}

impl ApplyPruneArgs {
    /// Labels `documents` as ApplySet members, and plans the deletions. `None` without `--prune`.
    pub(crate) async fn plan_prune(
        &self,
        hub: &Client,
        discovery: &DiscoveryResult,
        namespace: &str,
        documents: &mut [ManifestDocument],
    ) -> anyhow::Result<Option<PrunePlan>> {
        let Some(reference) = &self.applyset else {
            return Ok(None);
        };
        let apply_set = ApplySet::new(reference, namespace);
        let parent_key = &apply_set.parent;
        let mut retained = BTreeSet::new();
        for ManifestDocument { object, location } in documents {
            ensure!(
                object.to_key() != *parent_key,
                "{location}: {parent_key} cannot be both a member and the parent of an ApplySet"
            );
            set_metadata_entry(object, "labels", APPLY_SET_PART_OF, &apply_set.id);
            retained.insert(object.to_key());
        }

        let parent = hub
            .get_object(client::build_object_path(
                apply_set.parent_kind,
                namespace,
                parent_key.name(),
            ))
            .await;
        let parent =
            parent.with_context(|| format!("cannot read the ApplySet's parent, {parent_key}"))?;
        let stored_scope = parent
            .map(|parent| apply_set.parse_scope(&parent))
            .transpose()?
            .unwrap_or_default();
        let mut deletions =
            list_apply_set_members(hub, discovery, &apply_set, &stored_scope).await?;
        deletions.retain(|key, (_, object)| {
            !retained.contains(key) && !has_controller_owner(object) && !object.is_deleting()
        });
        let resources = deletions
            .iter()
            .map(|(key, (resource, _))| (key.clone(), resource.clone()))
            .collect();
        let policies = delete::list_generated_policies(&resources);
        let reader = delete::prefetch_metadata(hub, &policies).await;
        let mut generated_policies = delete::read_generated_policies(&reader, &policies)
            .await
            .map_err(|error| anyhow!("{error:#}; {NOTHING_APPLIED}"))?;
        generated_policies.retain(|key, _| !retained.contains(key));
        deletions.extend(generated_policies);

        let containers: Vec<ObjectKey> = deletions
            .keys()
            .filter(|key| ApplyOrder::from_key(key) <= ApplyOrder::Crd)
            .cloned()
            .collect();
        for container in containers {
            let contained_key = match find_contained_key(
                &container,
                retained.iter().chain([parent_key]),
                discovery,
            ) {
                Some(contained_key) => Some(contained_key.clone()),
                None => find_contained_user_object(hub, discovery, &container, &deletions).await?,
            };
            let Some(contained_key) = contained_key else {
                continue;
            };
            print_stderr!(
                "warning: {container} is not pruned, since {contained_key} depends on it"
            );
            let (policy_kind, policy_name) = generated_policies::derive_policy_name(&container);
            deletions.remove(&policy_kind.build_key("", &policy_name));
            deletions.remove(&container);
            retained.insert(container);
        }
        delete::check_deletion_protection(&reader, discovery, &deletions, NOTHING_APPLIED).await?;
        Ok(Some(PrunePlan {
            scope_before: stored_scope.with_members(&retained),
            scope_after: ApplySetScope::default().with_members(&retained),
            apply_set,
            deletions,
        }))
    }
}

impl PrunePlan {
    /// Builds the parent to store first, so that an interrupted apply leaves no member out of
    /// scope.
    pub(crate) fn build_initial_parent(&self) -> Value {
        self.apply_set.build_parent(&self.scope_before)
    }

    /// Deletes the objects in the order of `pennant delete`, and then narrows the parent's scope.
    pub(crate) async fn execute_deletions(
        &self,
        hub: &Client,
        discovery: &DiscoveryResult,
        timeout: Duration,
        report: &impl Fn(&str),
    ) -> anyhow::Result<()> {
        let mut templates: BTreeSet<ObjectKey> = self.deletions.keys().cloned().collect();
        if templates
            .iter()
            .any(|key| !ApplyOrder::from_key(key).is_workload())
        {
            templates.extend(self.list_deleted_templates(hub, discovery).await?);
        }
        let report_deletion = |name: &str| report(&format!("{name} pruned"));
        delete::delete_objects_in_stages(
            hub,
            &self.deletions,
            templates.iter(),
            timeout,
            report_deletion,
        )
        .await?;

        let parent = self.apply_set.build_parent(&self.scope_after);
        if parent != self.build_initial_parent() {
            let resource = self.apply_set.parent_kind.into();
            let result = dry_run::store_object(hub, &resource, &parent, WriteStrategy::Apply).await;
            result.with_context(|| format!("cannot update {}", self.apply_set.parent))?;
        }
        Ok(())
    }

    /// Lists the deleted templates in scope that still have a binding, as after a timed-out prune.
    async fn list_deleted_templates(
        &self,
        hub: &Client,
        discovery: &DiscoveryResult,
    ) -> anyhow::Result<Vec<ObjectKey>> {
        let resources = resource_args::iter_deletable_resources(discovery)
            .map(|resource| (resource.group_kind(), resource));
        let resources: BTreeMap<_, _> = resources
            .filter(|(kind, _)| self.scope_before.kinds.contains(kind))
            .collect();
        let mut templates = BTreeMap::new();
        for namespace in self
            .scope_before
            .namespaces
            .iter()
            .map(String::as_str)
            .chain([""])
        {
            let query = ListQuery {
                namespace: namespace.to_owned(),
                ..ListQuery::new(api::binding::get_binding_resource(namespace))
            };
            let bindings = match hub.list_objects(&query).await {
                // A tenant cannot list cluster-scoped bindings, and has no cluster-scoped
                // templates.
                Err(error) if error.is_forbidden() && namespace.is_empty() => continue,
                result => result.context("cannot list the hub's bindings")?,
            };
            for object in &bindings {
                let template = match ResourceBinding::decode_object(object) {
                    Ok(binding) => binding.get_template_key(),
                    Err(error) => bail!("{error}; nothing was pruned"),
                };
                if let Some(&resource) = resources.get(template.group_kind()) {
                    templates.insert(template, resource.clone());
                }
            }
        }
        let reader = delete::prefetch_metadata(hub, &templates).await;
        let stored = delete::read_objects(&reader, &templates, |result| result).await?;
        let is_deleted = |key: &ObjectKey| {
            stored
                .get(key)
                .is_none_or(|(_, object)| object.is_deleting())
        };
        Ok(templates.into_keys().filter(is_deleted).collect())
    }
}

/// Lists the objects in `scope` that have the label of `apply_set`.
async fn list_apply_set_members(
    hub: &Client,
    discovery: &DiscoveryResult,
    apply_set: &ApplySet,
    scope: &ApplySetScope,
) -> anyhow::Result<DeletionTargets> {
    for api_version in &discovery.stale_api_versions {
        let is_in_scope = scope
            .kinds
            .iter()
            .any(|kind| kind.group == get_api_group(api_version));
        ensure!(
            !is_in_scope,
            "cannot list the ApplySet's members: API discovery fails for {api_version} on the hub"
        );
    }
    let namespaces: Vec<String> = scope.namespaces.iter().cloned().collect();
    let labels = format!("{APPLY_SET_PART_OF}={}", apply_set.id);
    let resources = resource_args::iter_deletable_resources(discovery)
        .filter(|resource| scope.kinds.contains(&resource.group_kind()));
    let queries = resources.flat_map(|resource| {
        ListQuery {
            label_selector: labels.clone(),
            metadata_only: true,
            ..ListQuery::new(resource.clone())
        }
        .split_by_namespace(&namespaces)
    });
    let list_objects = async |query: ListQuery| {
        let objects = hub.list_objects(&query).await;
        let objects = objects
            .with_context(|| format!("cannot list the ApplySet's {}", query.resource.plural))?;
        let to_entry = |object: Value| (object.to_key(), (query.resource.clone(), object));
        anyhow::Ok(objects.into_iter().map(to_entry).collect::<Vec<_>>())
    };
    let members = stream::iter(queries)
        .map(list_objects)
        .buffered(MAX_CONCURRENT_REQUESTS)
        .try_concat()
        .await?;
    Ok(members.into_iter().collect())
}

/// Finds one of `keys` that deleting `container`, a Namespace or a CRD, would also delete.
fn find_contained_key<'a>(
    container: &ObjectKey,
    mut keys: impl Iterator<Item = &'a ObjectKey>,
    discovery: &DiscoveryResult,
) -> Option<&'a ObjectKey> {
    if api::NAMESPACE.matches_key(container) {
        return keys.find(|key| key.namespace() == container.name());
    }
    let defined_kind = resource_args::iter_deletable_resources(discovery)
        .find(|resource| delete::contains_resource(container, resource))?
        .group_kind();
    keys.find(|key| *key.group_kind() == defined_kind)
}

/// Finds a user-created object outside `deletions` that deleting `container` would also delete.
async fn find_contained_user_object(
    hub: &Client,
    discovery: &DiscoveryResult,
    container: &ObjectKey,
    deletions: &DeletionTargets,
) -> anyhow::Result<Option<ObjectKey>> {
    let is_user_object = |object: &Value| {
        let key = object.to_key();
        let is_hub_record =
            api::RESOURCE_BINDING.matches_key(&key) || api::ROLLOUT.matches_key(&key);
        !is_hub_record
            && !has_controller_owner(object)
            && ExclusionReason::from_object(object) != Some(ExclusionReason::HubOwned)
    };
    let resources = resource_args::iter_deletable_resources(discovery);
    let contained_objects = delete::list_contained_objects(hub, resources, container, "").await?;
    let remaining = contained_objects
        .iter()
        .filter(|object| is_user_object(object) && !object.is_deleting());
    Ok(remaining
        .map(Value::to_key)
        .find(|key| !deletions.contains_key(key)))
}
