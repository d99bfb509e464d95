//! Finds orphaned objects by reading the members and then the hub.
//!
//! The order matters: a binding is stored before its member objects, so the later read of the hub
//! includes the binding of every object that was listed.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, ensure};
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::PruneArgs;
use super::decision::{PruneContext, PruneDecision, decide_prune, is_desired_on_cluster};
use crate::api::PERSISTENT_VOLUME;
use crate::api::binding::ResourceBinding;
use crate::api::cluster::AccessScope;
use crate::api::labels;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::cli::clients;
use crate::cli::clients::read_hub_id;
use crate::cli::objects::binding_index::BindingIndex;
use crate::cli::objects::delete::contains_resource;
use crate::cli::objects::resource_args::ResourceArg;
use crate::cli::objects::{
    MAX_CONCURRENT_REQUESTS, has_controller_owner, is_deletion_protected, resource_args,
};
use crate::database::render::backup::DATA_KINDS;
use crate::runtime::client::{Client, DiscoveryResult, ListQuery, ServedResource};
use crate::{api, database};

pub(crate) struct PruneMember {
    pub(crate) name: String,
    pub(crate) is_joined: bool,
    /// The namespaces and kinds that `client` can access.
    pub(crate) access_scope: AccessScope,
    pub(crate) client: Client,
}

/// The kind, name and namespace filters from the command line.
pub(crate) struct PruneFilter<'a> {
    pub(crate) resource_args: Vec<ResourceArg>,
    pub(crate) namespace: Option<&'a str>,
    pub(crate) args: &'a PruneArgs,
}

pub(crate) struct PruneCandidate<'a> {
    pub(crate) member: &'a PruneMember,
    pub(crate) resource: ServedResource,
    /// Contains only metadata.
    pub(crate) object: Value,
    pub(crate) decision: PruneDecision,
    /// The binding or policy that prevents a decision, because it cannot be decoded.
    pub(crate) undecodable_input: Option<ObjectKey>,
}

/// The resources that one member serves, and this hub's objects on it.
struct MemberInventory {
    discovery: DiscoveryResult,
    managed_objects: Vec<(ServedResource, Value)>,
}

/// Returns the orphaned objects, and an error message for each read that failed.
pub(crate) async fn find_prune_candidates<'a>(
    hub: &Client,
    members: &'a [PruneMember],
    filter: &PruneFilter<'_>,
) -> anyhow::Result<(Vec<PruneCandidate<'a>>, Vec<String>)> {
    let hub_id = read_hub_id(hub).await?;
    let inventories = join_all(members.iter().map(|member| read_inventory(member, &hub_id))).await;
    let index = BindingIndex::read_from_hub(hub).await?;
    ensure!(
        !index.has_unserved_kinds,
        "cannot identify orphaned objects: {} does not serve ResourceBinding or PropagationPolicy",
        hub.address()
    );
    let mut errors = Vec::new();
    let discovery = clients::discover_hub_resources(hub).await?;
    let mut templates = HubTemplateCache {
        hub,
        discovery,
        by_kind: HashMap::new(),
    };
    let bindings_by_object = index_bindings_by_object(&index);

    for ResourceArg { kind, .. } in &filter.resource_args {
        let served = inventories
            .iter()
            .flatten()
            .map(|inventory| &inventory.discovery)
            .chain([&templates.discovery]);
        ensure!(
            served
                .flat_map(|served| resource_args::resolve_kind(served, kind))
                .next()
                .is_some(),
            "the hub and the selected members serve no kind {kind:?}"
        );
    }
    let mut candidates = Vec::new();
    for (member, inventory) in members.iter().zip(inventories) {
        let evaluate_member = async {
            let MemberInventory {
                discovery,
                managed_objects,
            } = inventory?;
            let mut member_candidates = Vec::new();
            let mut desired_keys = HashSet::new();
            for (resource, object) in managed_objects {
                let cluster = member.is_joined.then_some(member.name.as_str());
                let key = object.to_key();
                let bindings = bindings_by_object.get(&key).map_or(&[][..], Vec::as_slice);
                if cluster.is_some_and(|cluster| {
                    bindings
                        .iter()
                        .any(|binding| is_desired_on_cluster(&object, cluster, binding))
                }) {
                    desired_keys.insert(key);
                    continue;
                }
                let template = templates.find_source_template(&object, bindings).await?;
                let binding = template
                    .as_ref()
                    .and_then(|template| index.bindings.get(&template.to_key()));
                let is_selected = template
                    .as_ref()
                    .is_some_and(|template| index.is_selected(template));
                let context = PruneContext {
                    member_object: &object,
                    cluster,
                    binding,
                    template: template.as_ref(),
                    is_selected,
                    prune_unclaimed: filter.args.unclaimed,
                };
                let undecodable_input = index.find_undecodable_input(key.namespace()).cloned();
                let decision = match &undecodable_input {
                    Some(input) => PruneDecision::deny_prune(format!("{input} cannot be decoded")),
                    None => decide_prune(&context),
                };
                member_candidates.push(PruneCandidate {
                    decision,
                    undecodable_input,
                    member,
                    resource,
                    object,
                });
            }
            protect_database_secrets(member, &discovery, &mut member_candidates).await?;
            protect_namespaces_and_crds(
                member,
                &discovery,
                &mut member_candidates,
                &desired_keys,
                filter,
            )
            .await?;
            anyhow::Ok(member_candidates)
        };
        match evaluate_member.await {
            Ok(member_candidates) => candidates.extend(member_candidates),
            Err(error) => errors.push(format!("{}: {error:#}", member.name)),
        }
    }
    Ok((candidates, errors))
}

/// Maps each template and member object key to the bindings that reference it.
fn index_bindings_by_object(index: &BindingIndex) -> HashMap<ObjectKey, Vec<&ResourceBinding>> {
    let mut bindings_by_object = HashMap::<_, Vec<_>>::new();
    for binding in index.bindings.values() {
        let spec = &binding.spec;
        let rendered_objects = spec
            .rendered_objects
            .iter()
            .map(|rendered| &rendered.object);
        let removed_objects = spec
            .pending_removals
            .iter()
            .flat_map(|removal| &removal.objects);
        for object in rendered_objects
            .chain(removed_objects)
            .chain([&spec.resource.object])
        {
            bindings_by_object
                .entry(object.to_key(&binding.metadata.namespace))
                .or_default()
                .push(binding);
        }
    }
    bindings_by_object
}

async fn list_metadata(
    client: &Client,
    queries: impl Iterator<Item = ListQuery>,
) -> anyhow::Result<Vec<(ServedResource, Value)>> {
    let list = async |query: ListQuery| {
        let objects = client
            .list_objects(&ListQuery {
                metadata_only: true,
                ..query.clone()
            })
            .await;
        let objects = objects.with_context(|| format!("cannot list {}", query.resource.plural))?;
        anyhow::Ok(
            objects
                .into_iter()
                .map(move |object| (query.resource.clone(), object)),
        )
    };
    let lists: Vec<_> = stream::iter(queries)
        .map(list)
        .buffered(MAX_CONCURRENT_REQUESTS)
        .try_collect()
        .await?;
    Ok(lists.into_iter().flatten().collect())
}

/// Excludes controller-owned objects, which can inherit a managed object's labels and annotations.
fn is_managed_object(object: &Value) -> bool {
    object.get_annotation(labels::HASH).is_some() && !has_controller_owner(object)
}

async fn read_inventory(member: &PruneMember, hub_id: &str) -> anyhow::Result<MemberInventory> {
    let discovery = member.client.discover_resources().await?;
    ensure!(
        discovery.stale_api_versions.is_empty(),
        "API discovery fails for {}",
        discovery.stale_api_versions.join(", ")
    );
    let labelled = |resource: &ServedResource| ListQuery {
        label_selector: format!("{}={hub_id}", labels::HUB),
        ..ListQuery::new(resource.clone())
    };
    let allowed = resource_args::iter_deletable_resources(&discovery)
        .filter(|resource| resource.is_in_access_scope(&member.access_scope));
    let queries = allowed.flat_map(|resource| {
        labelled(resource).split_by_namespace(&member.access_scope.namespaces)
    });
    let mut managed_objects = list_metadata(&member.client, queries).await?;
    managed_objects.retain(|(_, object)| is_managed_object(object) && !object.is_deleting());
    Ok(MemberInventory {
        discovery,
        managed_objects,
    })
}

impl PruneFilter<'_> {
    /// Removes the candidates that do not match the filter.
    fn filter_candidates(
        &self,
        discovery: &DiscoveryResult,
        candidates: &mut Vec<PruneCandidate<'_>>,
    ) {
        let resolved = self.resource_args.iter().map(|argument| {
            (
                resource_args::resolve_kind(discovery, &argument.kind),
                argument.name.as_deref(),
            )
        });
        let resolved: Vec<_> = resolved.collect();
        candidates.retain(
            |PruneCandidate {
                 resource, object, ..
             }| {
                let is_named = |(kinds, name): &(Vec<ServedResource>, Option<&str>)| {
                    kinds
                        .iter()
                        .any(|kind| kind.group_kind() == resource.group_kind())
                        && name.is_none_or(|name| name == object.name())
                };
                let object_namespace = if api::NAMESPACE.matches_key(&object.to_key()) {
                    object.name()
                } else {
                    object.namespace()
                };
                self.namespace
                    .is_none_or(|namespace| namespace == object_namespace)
                    && (resolved.is_empty() || resolved.iter().any(is_named))
            },
        );
    }
}

/// Denies pruning of a database's Secrets while the member still has that database's data.
async fn protect_database_secrets(
    member: &PruneMember,
    discovery: &DiscoveryResult,
    candidates: &mut [PruneCandidate<'_>],
) -> anyhow::Result<()> {
    for PruneCandidate {
        object, decision, ..
    } in candidates
        .iter_mut()
        .filter(|candidate| candidate.decision.is_prunable)
    {
        let is_database_secret = api::SECRET.matches_key(&object.to_key())
            && object.get_label(database::render::labels::MANAGED_BY) == Some("kubeblocks");
        let Some(name) = object
            .get_label(database::render::labels::INSTANCE)
            .filter(|_| is_database_secret)
        else {
            continue;
        };
        let is_data_kind = |resource: &&ServedResource| {
            DATA_KINDS
                .iter()
                .any(|kind| kind.to_group_kind() == resource.group_kind())
        };
        let query = |resource: &ServedResource| ListQuery {
            namespace: object.namespace().to_owned(),
            label_selector: format!("{}={name}", database::render::labels::INSTANCE),
            ..ListQuery::new(resource.clone())
        };
        let kinds = resource_args::iter_deletable_resources(discovery)
            .filter(is_data_kind)
            .filter(|resource| resource.is_in_access_scope(&member.access_scope));
        let labelled = list_metadata(&member.client, kinds.map(query)).await?;
        let volumes =
            if ServedResource::from(PERSISTENT_VOLUME).is_in_access_scope(&member.access_scope) {
                member
                    .client
                    .list_objects(&ListQuery::new(PERSISTENT_VOLUME))
                    .await?
            } else {
                Vec::new()
            };
        let retained_volumes = volumes.iter().filter(|volume| {
            database::render::is_retained_volume(volume, object.namespace(), name)
        });
        if let Some(data) = labelled
            .iter()
            .map(|(_, labelled)| labelled)
            .filter(|labelled| database::render::contains_database_data(labelled))
            .chain(retained_volumes)
            .next()
        {
            *decision = PruneDecision::deny_prune(format!(
                "required by the data in {}; delete that object first",
                data.to_key()
            ));
        }
    }
    Ok(())
}

/// Applies `filter` to `candidates`, then denies pruning of each Namespace and CRD that contains an
/// object that is not being pruned.
async fn protect_namespaces_and_crds(
    member: &PruneMember,
    discovery: &DiscoveryResult,
    candidates: &mut Vec<PruneCandidate<'_>>,
    desired_keys: &HashSet<ObjectKey>,
    filter: &PruneFilter<'_>,
) -> anyhow::Result<()> {
    let protected_keys: HashSet<_> = candidates
        .iter()
        .filter(|candidate| !candidate.decision.is_prunable)
        .map(|candidate| candidate.object.to_key())
        .collect();
    filter.filter_candidates(discovery, candidates);
    let pruned_keys: HashSet<_> = candidates
        .iter()
        .filter(|candidate| candidate.decision.is_prunable)
        .map(|candidate| candidate.object.to_key())
        .collect();
    for candidate in candidates
        .iter_mut()
        .filter(|candidate| candidate.decision.is_prunable)
    {
        let container = candidate.object.to_key();
        let query = |resource: &ServedResource| {
            let namespace = if api::NAMESPACE.matches_key(&container) {
                container.name()
            } else {
                ""
            };
            ListQuery {
                namespace: namespace.to_owned(),
                ..ListQuery::new(resource.clone())
            }
        };
        let contained_resources = resource_args::iter_deletable_resources(discovery)
            .filter(|resource| contains_resource(&container, resource));
        let contents = list_metadata(&member.client, contained_resources.map(query)).await?;
        let contained_uids: HashSet<&str> = contents
            .iter()
            .map(|(_, object)| object.get_metadata_field("uid"))
            .collect();
        let iter_remaining = || {
            contents
                .iter()
                .map(|(_, object)| object)
                .filter(|object| !pruned_keys.contains(&object.to_key()))
        };
        let is_retained = |object: &&Value| {
            desired_keys.contains(&object.to_key())
                || protected_keys.contains(&object.to_key())
                || is_deletion_protected(object)
        };
        if let Some(retained) = iter_remaining().find(is_retained) {
            candidate.decision = PruneDecision::deny_prune(format!(
                "contains {}, which must be retained",
                retained.to_key()
            ));
        } else if let Some(other) = iter_remaining()
            .find(|object| !is_derived_object(object, &contained_uids, &pruned_keys))
        {
            let key = other.to_key();
            candidate.decision = if filter.args.with_contents {
                PruneDecision::allow_prune(format!(
                    "its contents are also deleted, including {key}"
                ))
            } else {
                PruneDecision::deny_prune(format!("contains {key}; see --with-contents"))
            };
        }
    }
    Ok(())
}

/// Returns whether `object` is generated for its namespace or for a separately evaluated owner.
fn is_derived_object(
    object: &Value,
    contained_uids: &HashSet<&str>,
    pruned_keys: &HashSet<ObjectKey>,
) -> bool {
    let owners = object["metadata"]["ownerReferences"]
        .as_array()
        .filter(|owners| !owners.is_empty());
    let is_present = |owner: &Value| {
        owner["uid"]
            .as_str()
            .is_some_and(|uid| contained_uids.contains(uid))
    };
    match (object.api_version(), object.kind(), object.name()) {
        ("v1", "ServiceAccount", "default") | ("v1", "ConfigMap", "kube-root-ca.crt") => true,
        ("v1", "Endpoints", name) => {
            pruned_keys.contains(&ObjectKey::new("v1", "Service", object.namespace(), name))
        }
        _ => owners.is_some_and(|owners| owners.iter().all(is_present)) || object.is_deleting(),
    }
}

/// Metadata of the hub's templates, listed per kind on first use.
struct HubTemplateCache<'a> {
    hub: &'a Client,
    discovery: DiscoveryResult,
    by_kind: HashMap<GroupKind, HashMap<ObjectKey, Value>>,
}

impl HubTemplateCache<'_> {
    /// Finds the template of `member_object`: the one with the same key, the template of one of
    /// `bindings`, or its database.
    async fn find_source_template(
        &mut self,
        member_object: &Value,
        bindings: &[&ResourceBinding],
    ) -> anyhow::Result<Option<Value>> {
        let database = member_object
            .get_label("app.kubernetes.io/instance")
            .map(|name| api::DATABASE.build_key(member_object.namespace(), name));
        for key in [member_object.to_key()]
            .into_iter()
            .chain(bindings.iter().map(|binding| binding.get_template_key()))
            .chain(database)
        {
            let kind = key.group_kind();
            if !self.by_kind.contains_key(kind) {
                let stale = self
                    .discovery
                    .stale_api_versions
                    .iter()
                    .find(|stale| crate::api::object::get_api_group(stale) == kind.group);
                ensure!(
                    stale.is_none(),
                    "API discovery fails for {} on the hub",
                    kind.kind
                );
                let served = resource_args::iter_deletable_resources(&self.discovery)
                    .filter(|resource| resource.group_kind() == *kind);
                let listed = list_metadata(self.hub, served.cloned().map(ListQuery::new))
                    .await
                    .with_context(|| format!("cannot list {} templates on the hub", kind.kind))?;
                self.by_kind.insert(
                    kind.clone(),
                    listed
                        .into_iter()
                        .map(|(_, object)| (object.to_key(), object))
                        .collect(),
                );
            }
            if let Some(template) = self.by_kind.get(kind).and_then(|listed| listed.get(&key)) {
                return Ok(Some(template.clone()));
            }
        }
        Ok(None)
    }
}
