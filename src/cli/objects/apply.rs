//! `pennant apply`. Every object is validated locally, and every change by a server-side dry run,
//! before the first write.

mod apply_set;
pub(crate) mod dry_run;
pub(crate) mod generated_policies;
mod normalize;
mod ownership;
mod prune;
mod validation;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::bail;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use self::dry_run::WriteStrategy;
pub(crate) use self::normalize::normalize_manifest;
pub(crate) use self::ownership::is_manifest_applied;
pub(crate) use self::prune::ApplyPruneArgs;
pub(crate) use self::validation::validate_documents;
use super::apply_order::ApplyOrder;
use super::binding_index::read_bindings;
use super::lookup::{BatchReader, ObjectDetail};
use super::{MAX_CONCURRENT_REQUESTS, delete, ensure_no_errors, print_progress, resource_args};
use crate::api;
use crate::api::application::is_application_key;
use crate::api::decode::get_decode_error;
use crate::api::labels;
use crate::api::object::{GroupKind, ObjectExt};
use crate::application::bundle::BUNDLE_LABEL;
use crate::cli::app::bundles::delete_unused_bundles;
use crate::cli::clients;
use crate::cli::connection::ConnectionArgs;
use crate::cli::input::ManifestArgs;
use crate::cli::operate::revert::approve_revert;
use crate::manifest::{self, ManifestDocument, SourceLocation};
use crate::propagation::interpreter::{inert, is_propagatable_kind};
use crate::runtime::client;
use crate::runtime::client::{ApiRequest, Client, DiscoveryResult, ServedResource, WriteMode};
use crate::runtime::duration::parse_duration;
use crate::runtime::poll::poll_until_none;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

const NOTHING_APPLIED: &str = "nothing was applied";
const CRD_DISCOVERY_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_CONFLICT_RETRIES: usize = 5;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("manifests").args(["files", "kustomization"]).multiple(true).required(true)))]
pub(crate) struct ApplyArgs {
    #[command(flatten)]
    input: ManifestArgs,
    #[command(flatten)]
    options: ApplyFlags,
}

#[derive(clap::Args, Default)]
pub(crate) struct ApplyFlags {
    /// Also generate a policy for each template that propagates it to every member
    #[arg(long, conflicts_with = "clusters")]
    all_clusters: bool,
    /// Also generate a policy for each template that propagates it to these members
    #[arg(
        short = 'C',
        long = "cluster",
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    clusters: Vec<String>,
    /// Validate on the server without storing anything
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "server")]
    dry_run: Option<DryRunMode>,
    #[command(flatten)]
    prune: ApplyPruneArgs,
    /// How long --prune waits for member objects to be deleted, before deleting policies, CRDs and
    /// namespaces
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,
}

impl ApplyFlags {
    /// Returns the default flags, with `--dry-run` set according to `mode`.
    pub(crate) fn from_write_mode(mode: WriteMode) -> Self {
        Self {
            dry_run: (mode == WriteMode::DryRun).then_some(DryRunMode::Server),
            ..Self::default()
        }
    }

    /// Sets `--all-clusters` and `--cluster`.
    pub(crate) fn with_placement(self, all_clusters: bool, clusters: Vec<String>) -> Self {
        Self {
            all_clusters,
            clusters,
            ..self
        }
    }
}

/// The values of `--dry-run`, as in kubectl. `client` also runs on the server.
#[derive(clap::ValueEnum, Clone, Copy, PartialEq)]
enum DryRunMode {
    None,
    #[value(alias = "client")]
    Server,
}

/// A manifest with its resolved resource and apply order.
struct ApplyItem {
    document: ManifestDocument,
    resource: ServedResource,
    order: ApplyOrder,
}

/// An item that passed its dry run.
struct ValidatedApplyItem<'a> {
    item: &'a ApplyItem,
    /// The normalized manifest that was checked.
    manifest: Cow<'a, Value>,
    outcome: ApplyOutcome,
    strategy: WriteStrategy,
}

#[derive(Clone, Copy, PartialEq)]
enum ApplyOutcome {
    Created,
    Configured,
    /// Field values are unchanged, but the set of fields that `pennant apply` owns changes.
    OwnershipChanged,
    /// `kubectl apply` owns fields, which are transferred to `pennant apply` before the apply.
    MigratedFromKubectl,
    Unchanged,
}

pub(crate) async fn run_apply(
    ApplyArgs { input, options }: ApplyArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let documents = input
        .load_documents()
        .map_err(|error| anyhow::anyhow!("{error}\n{NOTHING_APPLIED}"))?;
    let hub = connection_args.build_client().await?;
    validate_documents(&documents, hub.default_namespace())?;
    apply_documents(
        &hub,
        hub.default_namespace(),
        documents,
        &options,
        print_progress,
    )
    .await
    .map(drop)
}

/// Applies `documents`, which must have passed [`validate_documents`]. Returns the objects with
/// their namespaces set.
pub(crate) async fn apply_documents(
    hub: &Client,
    namespace: &str,
    mut documents: Vec<ManifestDocument>,
    options: &ApplyFlags,
    report: impl Fn(&str),
) -> anyhow::Result<Vec<Value>> {
    let discovery = clients::discover_hub_resources(hub).await?;
    let resources = resolve_resources(&mut documents, &discovery, namespace)?;
    let prune_plan = options
        .prune
        .plan_prune(hub, &discovery, namespace, &mut documents)
        .await?;
    let mut items = build_items(documents, resources);
    let mut generated_documents = Vec::new();
    if options.all_clusters || !options.clusters.is_empty() {
        let documents = items.iter().map(|item| &item.document);
        let documents: Vec<_> = documents
            .filter(|document| document.object["type"] != BUNDLE_LABEL)
            .collect();
        generated_documents =
            generated_policies::generate_policies(hub, &documents, &options.clusters).await?;
    }
    if let Some(plan) = &prune_plan {
        generated_documents.push(ManifestDocument {
            object: plan.build_initial_parent(),
            location: SourceLocation::from_name("--applyset"),
        });
    }
    let resources = resolve_resources(&mut generated_documents, &discovery, namespace)?;
    items.extend(build_items(generated_documents, resources));
    items.sort_by_key(|item| item.order);

    let (mut validated, deferred_items) = dry_run_all_items(hub, &items).await?;

    if options.dry_run == Some(DryRunMode::Server) {
        for validated_item in &validated {
            report(&format!(
                "{} (dry run)",
                validated_item.item.format_outcome(validated_item.outcome)
            ));
        }
        for item in deferred_items {
            report(&format!(
                "{} not validated: its CRD is new or changed (dry run)",
                item.format_name()
            ));
        }
        for name in prune_plan
            .iter()
            .flat_map(|plan| delete::list_names_in_deletion_order(&plan.deletions))
        {
            report(&format!("{name} pruned (dry run)"));
        }
    } else {
        let mut validated_others =
            validated
                .split_off(validated.partition_point(|validated_item| {
                    validated_item.item.order <= ApplyOrder::Crd
                }));
        store_items(hub, &mut validated, &report).await?;
        let crds = stream::iter(items.iter().filter(|item| item.order == ApplyOrder::Crd));
        let waits = crds.map(|item| wait_for_crd(hub, &item.document.object));
        waits
            .buffer_unordered(MAX_CONCURRENT_REQUESTS)
            .try_collect::<()>()
            .await?;
        validated_others.extend(
            dry_run_items(
                hub,
                deferred_items,
                &items,
                &HashSet::new(),
                "only namespaces and CRDs were applied",
            )
            .await?,
        );
        store_items(hub, &mut validated_others, &report).await?;
        approve_unchanged_templates(hub, validated.iter().chain(&validated_others)).await?;
        if let Some(plan) = &prune_plan {
            plan.execute_deletions(hub, &discovery, options.timeout, &report)
                .await?;
        }
        let objects = items.iter().map(|item| &item.document.object);
        let bundle_users: Vec<_> = objects
            .filter(|object| object["spec"]["source"]["bundle"].is_object())
            .map(Value::to_key)
            .filter(is_application_key)
            .collect();
        delete_unused_bundles(hub, &bundle_users).await;
    }
    Ok(items.into_iter().map(|item| item.document.object).collect())
}

/// Dry-runs the sorted `items`. Returns them in that order, and separately those whose CRD this
/// input changes, for which a dry run is possible only after that CRD is stored.
async fn dry_run_all_items<'a>(
    hub: &Client,
    items: &'a [ApplyItem],
) -> anyhow::Result<(Vec<ValidatedApplyItem<'a>>, Vec<&'a ApplyItem>)> {
    let (namespaces, other_items) =
        items.split_at(items.partition_point(|item| item.order == ApplyOrder::Namespace));
    let mut validated = dry_run_items(
        hub,
        namespaces.iter().collect(),
        items,
        &HashSet::new(),
        NOTHING_APPLIED,
    )
    .await?;
    let new_namespaces: HashSet<&str> = validated
        .iter()
        .filter(|validated_item| validated_item.outcome == ApplyOutcome::Created)
        .map(|validated_item| validated_item.item.document.object.name())
        .collect();

    // Only the objects of the input's CRDs wait for those, whose dry runs are slow.
    let defined_kinds = collect_defined_kinds(other_items.iter());
    let (custom_items, independent_items): (Vec<_>, Vec<_>) = other_items
        .iter()
        .partition(|item| defined_kinds.contains(&item.resource.group_kind()));
    validated.extend(
        dry_run_items(
            hub,
            independent_items,
            items,
            &new_namespaces,
            NOTHING_APPLIED,
        )
        .await?,
    );
    let redefined_kinds = collect_defined_kinds(
        validated
            .iter()
            .filter(|validated_item| validated_item.outcome != ApplyOutcome::Unchanged)
            .map(|validated_item| validated_item.item),
    );
    let (deferred_items, testable_items) = custom_items
        .into_iter()
        .partition(|item| redefined_kinds.contains(&item.resource.group_kind()));
    validated
        .extend(dry_run_items(hub, testable_items, items, &new_namespaces, NOTHING_APPLIED).await?);
    validated.sort_by_key(|validated_item| items.element_offset(validated_item.item));
    Ok((validated, deferred_items))
}

/// Returns the kinds that the CRDs among `items` define.
fn collect_defined_kinds<'a>(items: impl Iterator<Item = &'a ApplyItem>) -> HashSet<GroupKind> {
    items
        .filter(|item| item.order == ApplyOrder::Crd)
        .flat_map(|item| list_crd_resources(&item.document.object))
        .map(|resource| resource.group_kind())
        .collect()
}

/// A restored hub suspends a template that is newer on a member, until the template is applied
/// again. The hub cannot observe an apply that changes nothing, so this approves the revert.
async fn approve_unchanged_templates<'a>(
    hub: &Client,
    validated: impl Iterator<Item = &'a ValidatedApplyItem<'a>>,
) -> anyhow::Result<()> {
    let templates: Vec<_> = validated
        .filter(|validated_item| {
            matches!(
                validated_item.outcome,
                ApplyOutcome::Unchanged | ApplyOutcome::OwnershipChanged
            )
        })
        .map(|validated_item| validated_item.item.document.object.to_key())
        .filter(|key| is_propagatable_kind(key.group_kind()))
        .collect();
    let approve = async |(template, result)| {
        let binding = match result {
            Ok(Some(binding)) => binding,
            Ok(None) => return Ok(()),
            Err(error) if client::Error::is_forbidden(&error) => return Ok(()),
            Err(client::Error::StoredState(error)) => {
                print_stderr!("warning: {template} is suspended: {error}");
                return Ok(());
            }
            Err(error) => bail!(
                "all objects were applied, but the binding of {template} cannot be read: {error}"
            ),
        };
        match client::ignore_not_found(approve_revert(hub, &binding).await) {
            Err(error) if error.is_forbidden() => print_stderr!(
                "warning: {template} is newer on a member, and stays suspended until `pennant \
                 revert`: {error}"
            ),
            Err(error) => {
                bail!("all objects were applied, but {template} stays suspended: {error}")
            }
            Ok(_) => {}
        }
        Ok(())
    };
    stream::iter(read_bindings(hub, &Vec::from_iter(&templates)).await)
        .map(approve)
        .buffer_unordered(MAX_CONCURRENT_REQUESTS)
        .try_collect()
        .await
}

/// Returns a resource for each served version of the CRD `object`; empty for other kinds.
fn list_crd_resources(object: &Value) -> Vec<ServedResource> {
    let spec = &object["spec"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let versions = spec["versions"]
        .as_array()
        .filter(|_| api::CRD.matches_key(&object.to_key()))
        .into_iter()
        .flatten();
    let resource = |version: &Value| ServedResource {
        api_version: format!("{}/{}", text(&spec["group"]), text(&version["name"])),
        kind: text(&spec["names"]["kind"]),
        plural: text(&spec["names"]["plural"]),
        namespaced: spec["scope"] == "Namespaced",
    };
    versions
        .filter(|version| version["served"] == true)
        .map(resource)
        .collect()
}

/// Sets the namespace of `object` to `default` if unset, or removes it for a cluster-scoped kind.
pub(crate) fn normalize_namespace(object: &mut Value, resource: &ServedResource, default: &str) {
    let has_namespace = !object.namespace().is_empty();
    let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) else {
        return;
    };
    if !resource.namespaced {
        metadata.remove("namespace");
    } else if !has_namespace {
        metadata.insert("namespace".into(), default.into());
    }
}

/// Resolves the resource of each document, and normalizes its namespace.
fn resolve_resources(
    documents: &mut [ManifestDocument],
    discovery: &DiscoveryResult,
    namespace: &str,
) -> anyhow::Result<Vec<ServedResource>> {
    let input_resources: Vec<ServedResource> = documents
        .iter()
        .flat_map(|document| list_crd_resources(&document.object))
        .collect();
    let known = || {
        input_resources
            .iter()
            .chain(discovery.resources.iter().map(|served| &served.resource))
    };
    let mut resources = Vec::new();
    let mut errors = Vec::new();
    for ManifestDocument { object, location } in &mut *documents {
        let api_version = object.api_version();
        let kind = object.kind();
        let Some(resource) =
            known().find(|known| known.kind == kind && known.api_version == api_version)
        else {
            let similar = known().find(|known| known.kind.eq_ignore_ascii_case(kind));
            let hint =
                similar.map(|known| format!(", but has {} {}", known.api_version, known.kind));
            errors.push(format!(
                "{location}: the hub serves no kind {api_version} {kind}{}",
                hint.unwrap_or_default()
            ));
            continue;
        };
        normalize_namespace(object, resource, namespace);
        // Exported objects contain `managedFields`, which server-side apply rejects.
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
        }
        resources.push(resource.clone());
    }
    ensure_no_errors(&errors, NOTHING_APPLIED)?;
    manifest::check_unique_keys(documents)
        .or_else(|error| ensure_no_errors(&[error.to_string()], NOTHING_APPLIED))?;
    Ok(resources)
}

fn build_items(documents: Vec<ManifestDocument>, resources: Vec<ServedResource>) -> Vec<ApplyItem> {
    let item = |(document, resource): (ManifestDocument, _)| ApplyItem {
        order: ApplyOrder::from_object(&document.object),
        document,
        resource,
    };
    documents.into_iter().zip(resources).map(item).collect()
}

/// Dry-runs `items`, and fails with all rejections. `all_items` is the complete input.
async fn dry_run_items<'a>(
    hub: &Client,
    items: Vec<&'a ApplyItem>,
    all_items: &[ApplyItem],
    new_namespaces: &HashSet<&str>,
    consequence: &str,
) -> anyhow::Result<Vec<ValidatedApplyItem<'a>>> {
    let progress = Progress::start_counter("Validating objects", items.len());
    let list_keys = items
        .iter()
        .map(|item| (item.resource.clone(), item.document.object.namespace()));
    let reader = BatchReader::new(
        hub,
        list_keys.filter(|(_, namespace)| !new_namespaces.contains(namespace)),
        ObjectDetail::Full,
    )
    .await;
    let dry_runs = stream::iter(items).enumerate().map(async |(index, item)| {
        let result = item
            .predict_outcome(hub, &reader, all_items, new_namespaces)
            .await;
        (index, item, result)
    });
    // Unordered, so that one large object does not leave the other request slots idle.
    let mut dry_runs = dry_runs.buffer_unordered(MAX_CONCURRENT_REQUESTS);
    let mut validated = BTreeMap::new();
    let mut errors = BTreeMap::new();
    while let Some((index, item, result)) = dry_runs.next().await {
        progress.increment_count();
        match result {
            Ok(checked) => _ = validated.insert(index, checked),
            Err(error) if error.has_response() => {
                _ = errors.insert(index, item.format_error(&error))
            }
            Err(error) => bail!("cannot connect to the hub: {error}\n{consequence}"),
        }
    }
    ensure_no_errors(&Vec::from_iter(errors.into_values()), consequence)?;
    Ok(validated.into_values().collect())
}

/// Stores the items in [`ApplyOrder`]. A failure skips all later stages, so that no template is
/// propagated without its policies.
async fn store_items(
    hub: &Client,
    validated: &mut [ValidatedApplyItem<'_>],
    report: &impl Fn(&str),
) -> anyhow::Result<()> {
    validated.sort_by_key(|validated_item| validated_item.item.order);
    for stage in validated.chunk_by(|a, b| a.item.order == b.item.order) {
        let write = async |&ValidatedApplyItem {
                               item,
                               ref manifest,
                               outcome,
                               strategy,
                           }: &ValidatedApplyItem<'_>| {
            if outcome == ApplyOutcome::MigratedFromKubectl {
                item.migrate_field_ownership(hub)
                    .await
                    .map_err(|error| item.format_error(&error))?;
            }
            if outcome != ApplyOutcome::Unchanged {
                dry_run::store_object(hub, &item.resource, manifest, strategy)
                    .await
                    .map_err(|error| item.format_error(&error))?;
            }
            Ok(item.format_outcome(outcome))
        };
        let mut writes = stream::iter(stage)
            .map(write)
            .buffered(MAX_CONCURRENT_REQUESTS);
        let mut errors = Vec::new();
        while let Some(result) = writes.next().await {
            match result {
                Ok(line) => report(&line),
                Err(problem) => errors.push(problem),
            }
        }
        ensure_no_errors(&errors, "only the objects listed above were applied")?;
    }
    Ok(())
}

/// Waits until the hub serves every version of the stored `crd`.
pub(crate) async fn wait_for_crd(hub: &Client, crd: &Value) -> anyhow::Result<()> {
    // The stored CRD can differ: the hub does not serve versions that need a conversion webhook.
    let reader = hub
        .request_json(ApiRequest::get(client::build_object_path(
            api::CRD,
            "",
            crd.name(),
        )))
        .await?;
    for ServedResource {
        api_version, kind, ..
    } in list_crd_resources(&reader)
    {
        let check_unserved = async || {
            anyhow::Ok(
                hub.discover_resource(&api_version, &kind)
                    .await?
                    .is_none()
                    .then_some(()),
            )
        };
        if poll_until_none(CRD_DISCOVERY_TIMEOUT, check_unserved)
            .await?
            .is_some()
        {
            bail!(
                "the hub does not serve {api_version} {kind} after {CRD_DISCOVERY_TIMEOUT:?}: see \
                 the status of {}",
                crd.to_key()
            );
        }
    }
    Ok(())
}

impl ApplyItem {
    async fn migrate_field_ownership(&self, hub: &Client) -> Result<(), client::Error> {
        let object = &self.document.object;
        let path = self
            .resource
            .build_object_path(object.namespace(), object.name());
        let mut retry_count = 0;
        while let Some(patch) = hub
            .get_object(&path)
            .await?
            .as_ref()
            .and_then(ownership::build_ownership_migration_patch)
        {
            match hub
                .send_request(ApiRequest::merge_patch(&path, &patch))
                .await
            {
                // The hub controller writes statuses concurrently.
                Err(error) if error.is_conflict() && retry_count < MAX_CONFLICT_RETRIES => {
                    retry_count += 1
                }
                other => return other.map(drop),
            }
        }
        Ok(())
    }

    async fn predict_outcome(
        &self,
        hub: &Client,
        reader: &BatchReader<'_>,
        all_items: &[ApplyItem],
        new_namespaces: &HashSet<&str>,
    ) -> Result<ValidatedApplyItem<'_>, client::Error> {
        let resource = &self.resource;
        let key = self.document.object.to_key();
        let is_in_new_namespace = new_namespaces.contains(key.namespace());
        let before = if is_in_new_namespace {
            None
        } else {
            reader.get_object(resource, &key).await?
        };
        let manifest = normalize_manifest(&self.document.object, before.as_ref());
        let object = manifest.as_ref();
        let previous_set = before
            .as_ref()
            .and_then(|live| live.get_label(labels::APPLY_SET_PART_OF));
        if previous_set.is_some() && previous_set != object.get_label(labels::APPLY_SET_PART_OF) {
            print_stderr!("warning: {key} is transferred from another ApplySet");
        }
        let detail = if before.is_some() || inert::can_have_hub_effect(object) {
            ObjectDetail::Full
        } else {
            ObjectDetail::MetadataOnly
        };
        let dry_run_result = if is_in_new_namespace {
            match dry_run::dry_run_in_fallback_namespace(hub, resource, object, detail)
                .await
                .transpose()
            {
                // RBAC and admission in a fallback namespace do not apply to the real one.
                Some(dry_run_result)
                    if !dry_run_result
                        .as_ref()
                        .is_err_and(client::Error::is_forbidden) =>
                {
                    dry_run_result.map(|stored| (stored, WriteStrategy::Apply))
                }
                _ => dry_run::dry_run_write(hub, resource, object, detail).await,
            }
        } else {
            if let Some(live) = &before
                && is_manifest_applied(object, live)
                && ownership::build_ownership_migration_patch(live).is_none()
            {
                warn_of_hub_effect(live);
                return Ok(ValidatedApplyItem {
                    item: self,
                    manifest,
                    outcome: ApplyOutcome::Unchanged,
                    strategy: WriteStrategy::Apply,
                });
            }
            dry_run::dry_run_write(hub, resource, object, detail).await
        };
        let mut strategy = WriteStrategy::Apply;
        if let Ok((after, required_strategy)) = &dry_run_result {
            // Another field manager owns the undecodable field, so the apply would not remove it.
            if let Some(error) = get_decode_error(after) {
                let message =
                    format!("{error}; remove that field with kubectl, or delete the object");
                return Err(client::Error::from_invalid_field(&error.field, message));
            }
            warn_of_hub_effect(after);
            strategy = *required_strategy;
        }
        let outcome = match (before, dry_run_result) {
            (Some(before), Ok((after, _))) => classify_change(before, after),
            (None, Ok(_)) => ApplyOutcome::Created,
            (before, Err(error)) if find_missing_dependency(&error, all_items).is_some() => {
                before.map_or(ApplyOutcome::Created, |_| ApplyOutcome::Configured)
            }
            (_, Err(error)) => return Err(error),
        };
        Ok(ValidatedApplyItem {
            item: self,
            manifest,
            outcome,
            strategy,
        })
    }

    fn format_name(&self) -> String {
        resource_args::format_qualified_name(&self.resource, self.document.object.name())
    }

    fn format_outcome(&self, outcome: ApplyOutcome) -> String {
        let verb = match outcome {
            ApplyOutcome::Created => "created",
            ApplyOutcome::Configured | ApplyOutcome::MigratedFromKubectl => "configured",
            ApplyOutcome::OwnershipChanged | ApplyOutcome::Unchanged => "unchanged",
        };
        format!("{} {verb}", self.format_name())
    }

    fn format_error(&self, error: &client::Error) -> String {
        let ManifestDocument { object, location } = &self.document;
        format!("{location}: {}: {error}", object.to_key())
    }
}

/// Warns if `stored` is active on the hub, which happens without MutatingAdmissionPolicy support.
fn warn_of_hub_effect(stored: &Value) {
    if let Some(outcome) = inert::describe_hub_effect(stored) {
        print_stderr!(
            "warning: {}: {outcome}; see `pennant doctor`",
            stored.to_key()
        );
    }
}

/// Returns the item of `all_items` that `error` reports as not found. This parses the API server's
/// message, since admission plugins name the missing object only there.
fn find_missing_dependency<'a>(
    error: &client::Error,
    all_items: &'a [ApplyItem],
) -> Option<&'a ApplyItem> {
    let message = error.to_string();
    let (subject, _) = message
        .rsplit_once("\" not found")
        .filter(|_| error.is_forbidden() || error.is_not_found())?;
    let (kind, name) = subject.rsplit_once(" \"")?;
    let kind = kind.rsplit(' ').next()?.split('.').next()?;
    let is_missing_item = |item: &&ApplyItem| {
        item.document.object.name() == name
            && (item.resource.plural == kind || item.resource.kind.eq_ignore_ascii_case(kind))
    };
    all_items.iter().find(is_missing_item)
}

fn classify_change(before: Value, after: Value) -> ApplyOutcome {
    if get_decode_error(&before).is_some() {
        return ApplyOutcome::Configured;
    }
    if ownership::build_ownership_migration_patch(&before).is_some() {
        return ApplyOutcome::MigratedFromKubectl;
    }
    let has_same_ownership =
        ownership::find_owned_fields(&before) == ownership::find_owned_fields(&after);
    // Controllers can write these fields between the read and the dry run.
    let [before, after] = [before, after].map(|mut object| {
        inert::restore_original_object(&mut object);
        let volatile_fields = serde_json::json!({
            "status": null,
            "metadata": {"managedFields": null, "resourceVersion": null},
        });
        json_patch::merge(&mut object, &volatile_fields);
        object
    });
    match (before == after, has_same_ownership) {
        (false, _) => ApplyOutcome::Configured,
        (true, false) => ApplyOutcome::OwnershipChanged,
        (true, true) => ApplyOutcome::Unchanged,
    }
}
