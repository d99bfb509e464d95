//! `pennant delete`.
//!
//! Templates are deleted first, and all else only after their member objects are deleted. The hub
//! orphans templates that are deleted with their Namespace or CRD, and deleting an override policy
//! early would render the member objects again without it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::apply::{generated_policies, normalize_namespace};
use super::apply_order::ApplyOrder;
use super::binding_index::{read_binding, read_bindings};
use super::lookup::{BatchReader, ObjectDetail};
use super::{
    MAX_CONCURRENT_REQUESTS, ensure_no_errors, is_deletion_protected, print_progress, resource_args,
};
use crate::api;
use crate::api::binding::ResourceBinding;
use crate::api::labels;
use crate::api::object::{GroupKind, ObjectExt, ObjectKey};
use crate::cli::clients;
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::manifest::ManifestDocument;
use crate::propagation::interpreter::is_propagatable_kind;
use crate::propagation::plan::rollout_policy::CompiledRolloutPolicy;
use crate::runtime::client;
use crate::runtime::client::{
    ApiRequest, Client, DiscoveryResult, ListQuery, METADATA_ONLY, ServedResource, ignore_not_found,
};
use crate::runtime::duration::parse_duration;
use crate::runtime::poll::poll_until_none;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

const NOTHING_DELETED: &str = "nothing was deleted";

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("targets").args(["objects", "files", "kustomization"]).multiple(true).required(true)))]
pub(crate) struct DeleteArgs {
    /// KIND NAME..., or KIND/NAME...
    #[arg(value_name = "OBJECT", conflicts_with_all = ["files", "kustomization"])]
    objects: Vec<String>,
    #[command(flatten)]
    input: ManifestArgs,
    /// Do not fail for an object that does not exist
    #[arg(long)]
    ignore_not_found: bool,
    /// How long to wait for member objects to be deleted, before deleting policies, CRDs and
    /// namespaces
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,
    /// List the objects without deleting them
    #[arg(long)]
    dry_run: bool,
}

impl DeleteArgs {
    /// The arguments that delete one object, named as `KIND/NAME`.
    pub(crate) fn from_object_name(object_name: String, timeout: Duration) -> Self {
        Self {
            objects: vec![object_name],
            input: ManifestArgs::default(),
            ignore_not_found: false,
            timeout,
            dry_run: false,
        }
    }
}

/// The objects to delete, as read from the hub.
pub(crate) type DeletionTargets = BTreeMap<ObjectKey, (ServedResource, Value)>;

pub(crate) async fn run_delete(
    args: DeleteArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let documents = args.input.load_documents()?;
    let hub = connection_args.build_client().await?;
    let discovery = clients::discover_hub_resources(&hub).await?;
    let (targets, mut missing) = resolve_targets(
        &args.objects,
        documents,
        &discovery,
        hub.default_namespace(),
    )?;
    let add_consequence = |error: anyhow::Error| anyhow!("{error:#}; {NOTHING_DELETED}");
    let policies = list_generated_policies(&targets);
    let reader = prefetch_metadata(&hub, targets.iter().chain(&policies)).await;
    let mut deletions = read_objects(&reader, &targets, |result| result)
        .await
        .map_err(add_consequence)?;
    missing.extend(
        targets
            .keys()
            .filter(|key| !deletions.contains_key(key))
            .map(|key| format!("{key} does not exist")),
    );
    deletions.extend(
        read_generated_policies(&reader, &policies)
            .await
            .map_err(add_consequence)?,
    );
    check_deletion_protection(&reader, &discovery, &deletions, NOTHING_DELETED).await?;

    if args.dry_run {
        for name in list_names_in_deletion_order(&deletions) {
            print_progress(&format!("{name} deleted (dry run)"));
        }
    } else {
        // Missing templates are awaited too: a previous run may have deleted them and timed out.
        delete_objects_in_stages(&hub, &deletions, targets.keys(), args.timeout, |name| {
            print_progress(&format!("{name} deleted"))
        })
        .await?;
    }
    ensure_no_errors(
        if args.ignore_not_found { &[] } else { &missing },
        "pass --ignore-not-found to ignore missing objects",
    )
}

/// The groups in which objects are deleted, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum DeletionStage {
    Templates(Reverse<ApplyOrder>),
    /// Precedes the wait, since these policies delay member deletions by soak times and approvals.
    RolloutPolicies,
    /// All other objects, after the templates' member objects are deleted.
    AfterMemberCleanup(Reverse<ApplyOrder>),
}

impl DeletionStage {
    fn from_key(key: &ObjectKey) -> Self {
        match ApplyOrder::from_key(key) {
            stage if stage.is_workload() => Self::Templates(Reverse(stage)),
            _ if CompiledRolloutPolicy::is_policy_key(key) => Self::RolloutPolicies,
            stage => Self::AfterMemberCleanup(Reverse(stage)),
        }
    }
}

fn sort_objects_by_stage(
    deletions: &DeletionTargets,
) -> Vec<(DeletionStage, &ServedResource, &Value)> {
    let mut sorted: Vec<_> = deletions
        .iter()
        .map(|(key, (resource, object))| (DeletionStage::from_key(key), resource, object))
        .collect();
    sorted.sort_by_key(|(stage, ..)| *stage);
    sorted
}

/// Lists the names of `deletions` in the order of [`delete_in_stages`].
pub(super) fn list_names_in_deletion_order(
    deletions: &DeletionTargets,
) -> impl Iterator<Item = String> {
    sort_objects_by_stage(deletions)
        .into_iter()
        .map(|(_, resource, object)| resource_args::format_qualified_name(resource, object.name()))
}

/// Deletes `deletions` by [`DeletionStage`]. Before the last stage, waits until the templates in
/// `awaited` have no member objects.
pub(super) async fn delete_objects_in_stages<'a>(
    hub: &Client,
    deletions: &DeletionTargets,
    awaited: impl Iterator<Item = &'a ObjectKey>,
    timeout: Duration,
    report: impl Fn(&str),
) -> anyhow::Result<()> {
    let mut templates = Some(
        awaited
            .filter(|key| ApplyOrder::from_key(key).is_workload())
            .collect(),
    );
    for stage in sort_objects_by_stage(deletions).chunk_by(|a, b| a.0 == b.0) {
        if let Some(templates) =
            templates.take_if(|_| matches!(stage[0].0, DeletionStage::AfterMemberCleanup(_)))
        {
            wait_for_member_cleanup(hub, templates, timeout).await?;
            warn_of_orphaned_objects(hub, deletions).await;
        }
        let requests =
            stream::iter(stage).map(|(_, resource, object)| delete_object(hub, resource, object));
        requests
            .buffered(MAX_CONCURRENT_REQUESTS)
            .map_ok(|name| report(&name))
            .try_collect::<()>()
            .await?;
    }
    Ok(())
}

/// Resolves `arguments` and `documents` to keys. Also returns an error for each unserved kind.
fn resolve_targets(
    arguments: &[String],
    documents: Vec<ManifestDocument>,
    discovery: &DiscoveryResult,
    namespace: &str,
) -> anyhow::Result<(BTreeMap<ObjectKey, ServedResource>, Vec<String>)> {
    let mut targets = BTreeMap::new();
    let mut unserved_errors = Vec::new();
    for resource_args::ResourceArg { kind, name } in resource_args::parse_resource_args(arguments)?
    {
        let name =
            name.with_context(|| format!("a name is required: specify the {kind} to delete"))?;
        let resolved = resource_args::resolve_kind(discovery, &kind);
        let resource = match resolved.as_slice() {
            [resource] => resource,
            [] => bail!("the hub serves no kind {kind:?}"),
            _ => bail!("{kind:?} is a category of several kinds: specify one kind to delete"),
        };
        let key = ObjectKey::from_group_kind(
            resource.group_kind(),
            if resource.namespaced { namespace } else { "" },
            &name,
        );
        targets.insert(key, resource.clone());
    }
    for ManifestDocument {
        mut object,
        location,
    } in documents
    {
        let kind = object.to_key().group_kind().clone();
        match discovery
            .resources
            .iter()
            .map(|served| &served.resource)
            .find(|resource| resource.group_kind() == kind)
        {
            Some(resource) => {
                normalize_namespace(&mut object, resource, namespace);
                targets.insert(object.to_key(), resource.clone());
            }
            None => unserved_errors.push(format!(
                "{location}: the hub serves no kind {} {}",
                object.api_version(),
                object.kind()
            )),
        }
    }
    Ok((targets, unserved_errors))
}

type ObjectReadResult = Result<Option<Value>, client::Error>;

/// Builds a reader for the metadata of `resources`.
pub(super) async fn prefetch_metadata<'a, 'b>(
    hub: &'a Client,
    resources: impl IntoIterator<Item = (&'b ObjectKey, &'b ServedResource)>,
) -> BatchReader<'a> {
    let list_keys = resources
        .into_iter()
        .map(|(key, resource)| (resource.clone(), key.namespace()));
    BatchReader::new(hub, list_keys, ObjectDetail::MetadataOnly).await
}

/// Reads those of `resources` that exist, and passes each result through `filter_result`.
pub(super) async fn read_objects(
    reader: &BatchReader<'_>,
    resources: &BTreeMap<ObjectKey, ServedResource>,
    filter_result: fn(ObjectReadResult) -> ObjectReadResult,
) -> anyhow::Result<DeletionTargets> {
    let read_object = async |(key, resource): (&ObjectKey, &ServedResource)| {
        let object = filter_result(reader.get_object(resource, key).await);
        let object = object.with_context(|| format!("cannot read {key}"))?;
        anyhow::Ok(object.map(|object| (key.clone(), (resource.clone(), object))))
    };
    let objects: Vec<_> = stream::iter(resources)
        .map(read_object)
        .buffered(MAX_CONCURRENT_REQUESTS)
        .try_collect()
        .await?;
    Ok(objects.into_iter().flatten().collect())
}

/// Lists the policies that `apply` can have generated for the templates among `resources`.
pub(super) fn list_generated_policies(
    resources: &BTreeMap<ObjectKey, ServedResource>,
) -> BTreeMap<ObjectKey, ServedResource> {
    let templates = resources
        .keys()
        .filter(|key| is_propagatable_kind(key.group_kind()));
    let policies = templates.map(|template| {
        let (kind, name) = generated_policies::derive_policy_name(template);
        (kind.build_key(template.namespace(), &name), kind.into())
    });
    policies.collect()
}

/// Reads those of `policies` that `apply` generated.
pub(super) async fn read_generated_policies(
    reader: &BatchReader<'_>,
    policies: &BTreeMap<ObjectKey, ServedResource>,
) -> anyhow::Result<DeletionTargets> {
    let keep_generated = |result: ObjectReadResult| match result {
        // A caller without permission to read policies cannot have generated one.
        Err(error) if error.is_forbidden() => Ok(None),
        result => result.map(|policy| {
            policy.filter(|policy| {
                policy
                    .get_label(generated_policies::GENERATED_BY_LABEL)
                    .is_some()
            })
        }),
    };
    read_objects(reader, policies, keep_generated).await
}

/// Fails if a deletion-protected object is in `deletions`, or in one of its Namespaces or CRDs.
/// The message ends with `consequence`.
pub(super) async fn check_deletion_protection(
    reader: &BatchReader<'_>,
    discovery: &DiscoveryResult,
    deletions: &DeletionTargets,
    consequence: &str,
) -> anyhow::Result<()> {
    let protected = deletions
        .iter()
        .filter(|(_, (_, object))| is_deletion_protected(object));
    let mut errors: Vec<_> = protected
        .map(|(key, _)| format!("{key} is protected from deletion"))
        .collect();
    let labels = format!("{}=Always", labels::DELETION_PROTECTED);
    for container in deletions.keys() {
        if ApplyOrder::from_key(container) > ApplyOrder::Crd {
            continue;
        }
        // A list with a label selector would make the server read these objects a second time.
        let is_prefetched = |kind: &GroupKind| {
            api::NAMESPACE.matches_key(container)
                && reader.has_complete_list(kind, container.name())
        };
        let mut protected_keys: BTreeSet<ObjectKey> = reader
            .iter_objects()
            .filter(|(key, object)| {
                key.namespace() == container.name()
                    && is_deletion_protected(object)
                    && is_prefetched(key.group_kind())
            })
            .map(|(key, _)| key.clone())
            .collect();
        let resources = resource_args::iter_deletable_resources(discovery)
            .filter(|resource| !is_prefetched(&resource.group_kind()));
        let listed = list_contained_objects(reader.client, resources, container, &labels)
            .await
            .map_err(|error| anyhow!("{error:#}; {consequence}"))?;
        protected_keys.extend(listed.iter().map(Value::to_key));
        errors.extend(protected_keys.iter().map(|key| {
            format!("{key} is protected from deletion, and would be deleted with {container}")
        }));
    }
    ensure_no_errors(
        &errors,
        &format!(
            "{consequence}; remove the label {} first",
            labels::DELETION_PROTECTED
        ),
    )
}

/// Lists the metadata of the objects of `resources` that match `label_selector` and are deleted
/// with `container`, a Namespace or a CRD.
pub(super) async fn list_contained_objects(
    hub: &Client,
    resources: impl Iterator<Item = &ServedResource>,
    container: &ObjectKey,
    label_selector: &str,
) -> anyhow::Result<Vec<Value>> {
    let namespace = if api::NAMESPACE.matches_key(container) {
        container.name()
    } else {
        ""
    };
    let list_objects = async |resource: &ServedResource| {
        let query = ListQuery {
            namespace: namespace.into(),
            label_selector: label_selector.into(),
            metadata_only: true,
            ..ListQuery::new(resource.clone())
        };
        hub.list_objects(&query)
            .await
            .with_context(|| format!("cannot list the {} of {container}", resource.plural))
    };
    stream::iter(resources.filter(|resource| contains_resource(container, resource)))
        .map(list_objects)
        .buffered(MAX_CONCURRENT_REQUESTS)
        .try_concat()
        .await
}

/// Returns whether deleting `container` deletes objects of `resource`.
pub(crate) fn contains_resource(container: &ObjectKey, resource: &ServedResource) -> bool {
    let is_defined_by_crd = || {
        container.name().split_once('.') == Some((&resource.plural, &resource.group_kind().group))
    };
    (api::NAMESPACE.matches_key(container) && resource.namespaced)
        || (api::CRD.matches_key(container) && is_defined_by_crd())
}

/// Returns the name of the deleted object.
async fn delete_object(
    hub: &Client,
    resource: &ServedResource,
    object: &Value,
) -> anyhow::Result<String> {
    let request = ApiRequest::delete(
        resource.build_object_path(object.namespace(), object.name()),
        Some(object.get_metadata_field("uid")),
    );
    ignore_not_found(hub.send_request(request.with_accept(METADATA_ONLY)).await)
        .with_context(|| format!("cannot delete {}", object.to_key()))?;
    Ok(resource_args::format_qualified_name(
        resource,
        object.name(),
    ))
}

/// Describes the members on which `binding` has objects of `template`, if there are any.
fn describe_remaining_objects(
    template: &ObjectKey,
    binding: Option<ResourceBinding>,
) -> Option<String> {
    let binding = binding?;
    let members = binding.spec.list_clusters_with_objects();
    (!members.is_empty()).then(|| format!("{template} is still on {}", members.join(", ")))
}

async fn wait_for_member_cleanup(
    hub: &Client,
    mut templates: Vec<&ObjectKey>,
    timeout: Duration,
) -> anyhow::Result<()> {
    const NOT_DELETED: &str = "policies, CRDs and namespaces were not deleted";
    let _progress = Progress::start_spinner("Waiting for the deletion of member objects");
    let remaining = poll_until_none(timeout, async || {
        // The last template was deleted last, so the others are read only once it is removed.
        let Some(&last_template) = templates.last() else {
            return Ok(None);
        };
        let binding = read_binding(hub, last_template).await?;
        let mut description = describe_remaining_objects(last_template, binding);
        if description.is_none() {
            templates.pop();
            for (template, result) in read_bindings(hub, &std::mem::take(&mut templates)).await {
                let binding =
                    result.with_context(|| format!("cannot read the binding of {template}"))?;
                if let Some(remaining) = describe_remaining_objects(template, binding) {
                    templates.push(template);
                    description = Some(remaining);
                }
            }
        }
        anyhow::Ok(description)
    });
    match remaining
        .await
        .map_err(|error| anyhow!("{error:#}; {NOT_DELETED}"))?
    {
        Some(description) => bail!(
            "{description} after {} s, so {NOT_DELETED}\nrepeat \
             the command once the hub can delete the member objects (`delete` then requires \
             --ignore-not-found)",
            timeout.as_secs()
        ),
        None => Ok(()),
    }
}

async fn warn_of_orphaned_objects(hub: &Client, deletions: &DeletionTargets) {
    for namespace in deletions
        .keys()
        .filter(|key| api::NAMESPACE.matches_key(key))
    {
        let query = ListQuery {
            namespace: namespace.name().to_owned(),
            ..ListQuery::new(api::RESOURCE_BINDING)
        };
        let bindings = hub.list_objects(&query).await.unwrap_or_default();
        for object in &bindings {
            let binding = match ResourceBinding::decode_object(object) {
                Ok(binding) if binding.spec.list_clusters_with_objects().is_empty() => continue,
                Ok(binding) => binding,
                Err(error) => {
                    print_stderr!("warning: {error}; its member objects may be orphaned");
                    continue;
                }
            };
            let template = binding.get_template_key();
            print_stderr!(
                "warning: {template} is deleted with its namespace, so its member objects are \
                 orphaned; see `pennant prune`"
            );
        }
    }
}
