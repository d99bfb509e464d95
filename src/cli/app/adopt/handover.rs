//! Ends Helm's and the hub templates' ownership of a release's member objects.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

use crate::api;
use crate::api::binding::ResourceBinding;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::application::upgrade_hooks::HOOK_ANNOTATION;
use crate::cli::MAX_CONCURRENT_REQUESTS;
use crate::cli::objects::binding_index::read_bindings;
use crate::cli::objects::print_progress;
use crate::propagation::interpreter::is_finished_job;
use crate::propagation::plan::HookSettings;
use crate::runtime::client::{self, ApiRequest, Client, DiscoveryResult, METADATA_ONLY};
use crate::runtime::poll::poll_until_none;

const MAX_CONFLICT_RETRIES: usize = 5;

fn build_path(discovery: &DiscoveryResult, key: &ObjectKey) -> Option<String> {
    let resource = discovery.find_preferred(key.group_kind())?;
    Some(resource.build_object_path(key.namespace(), key.name()))
}

/// Removes helm from the field managers of `objects` on `member`. A field that helm also owned
/// would otherwise stay after the chart stops rendering it.
pub(super) async fn remove_helm_field_manager(
    member: &Client,
    objects: &[Value],
) -> anyhow::Result<()> {
    let discovery = member.discover_resources().await?;
    let remove_manager = async |key: ObjectKey| {
        let Some(path) = build_path(&discovery, &key) else {
            return Ok(());
        };
        let mut retry_count = 0;
        while let Some(live) = member.get_object(&path).await? {
            let (helm_entries, entries): (Vec<_>, Vec<_>) = live
                .iter_managed_fields()
                .partition(|entry| entry["manager"] == "helm");
            // An object that the application does not render stays helm's.
            if helm_entries.is_empty() || live.get_label(api::labels::HUB).is_none() {
                break;
            }
            let version = live.get_metadata_field("resourceVersion");
            let patch = json!({"metadata": {"resourceVersion": version, "managedFields": entries}});
            match member
                .send_request(ApiRequest::merge_patch(&path, &patch).with_accept(METADATA_ONLY))
                .await
            {
                Err(error) if error.is_conflict() && retry_count < MAX_CONFLICT_RETRIES => {
                    retry_count += 1
                }
                result => {
                    result.with_context(|| format!("cannot update the field managers of {key}"))?;
                    break;
                }
            }
        }
        Ok(())
    };
    stream::iter(objects.iter().map(Value::to_key))
        .map(remove_manager)
        .buffer_unordered(MAX_CONCURRENT_REQUESTS)
        .try_collect()
        .await
}

/// Makes the objects of `hooks` that helm left on `member` the hub's, so that the next revision can
/// replace them. A finished Job or Pod is deleted instead, since its result would count as new.
pub(super) async fn adopt_hook_objects(
    member: &Client,
    hooks: &[Value],
    hub_id: &str,
) -> anyhow::Result<()> {
    let discovery = member.discover_resources().await?;
    for hook in hooks {
        let key = hook.to_key();
        let Some(path) = build_path(&discovery, &key) else {
            continue;
        };
        let Some(live) = member.get_object(&path).await?.filter(|live| {
            live.get_annotation(HOOK_ANNOTATION).is_some()
                && live.get_label(api::labels::HUB).is_none()
        }) else {
            continue;
        };
        let uid = live.get_metadata_field("uid");
        let phase = live["status"]["phase"].as_str().unwrap_or_default();
        let is_pod = api::POD.matches_key(&key);
        if is_finished_job(&live) || (is_pod && matches!(phase, "Succeeded" | "Failed")) {
            client::ignore_not_found(
                member
                    .send_request(ApiRequest::delete(path, Some(uid)))
                    .await,
            )
            .with_context(|| format!("cannot delete the finished hook {key}"))?;
            print_progress(&format!("{key}, a finished hook, deleted"));
        } else if !is_pod
            && !api::JOB.matches_key(&key)
            && HookSettings::from_object(hook).is_some_and(HookSettings::can_run)
        {
            let patch = json!({"metadata": {"uid": uid, "labels": {api::labels::HUB: hub_id}}});
            (member
                .send_request(ApiRequest::merge_patch(path, &patch))
                .await)
                .with_context(|| format!("cannot label the hook {key}"))?;
        }
    }
    Ok(())
}

async fn read_existing_bindings(
    hub: &Client,
    keys: &[ObjectKey],
) -> anyhow::Result<Vec<ResourceBinding>> {
    let mut bindings = Vec::new();
    for (key, result) in read_bindings(hub, &Vec::from_iter(keys)).await {
        bindings.extend(result.with_context(|| format!("cannot read the binding of {key}"))?);
    }
    Ok(bindings)
}

/// The templates of a release that was installed on the hub.
pub(super) struct HubTemplates {
    keys: Vec<ObjectKey>,
    /// The propagation policies whose `preserveResourcesOnDeletion` must be set for the deletion.
    policy_keys: BTreeSet<ObjectKey>,
    /// The members that have the release.
    pub(super) clusters: Vec<String>,
}

impl HubTemplates {
    pub(super) async fn read_from_hub(hub: &Client, objects: &[Value]) -> anyhow::Result<Self> {
        let keys: Vec<_> = objects.iter().map(Value::to_key).collect();
        let mut policy_keys = BTreeSet::new();
        let mut placements = BTreeSet::new();
        for binding in read_existing_bindings(hub, &keys).await? {
            let key = binding.get_template_key();
            ensure!(
                binding
                    .spec
                    .clusters
                    .iter()
                    .all(|target| target.replicas.is_none()),
                "the replicas of {key} are divided among members, which an application does not support"
            );
            let policy_key = binding.get_policy_key().with_context(|| {
                format!("{key} is propagated without a policy of its own; select it with one first")
            })?;
            policy_keys
                .extend((!binding.spec.preserve_resources_on_deletion).then_some(policy_key));
            let clusters = binding.spec.list_target_clusters().into_iter();
            placements.insert(clusters.map(str::to_owned).collect::<Vec<_>>());
        }
        ensure!(
            placements.len() <= 1,
            "the release's objects have different target clusters, but an application has one placement"
        );
        Ok(Self {
            keys,
            policy_keys,
            clusters: placements.pop_first().unwrap_or_default(),
        })
    }

    /// Fails if the hub stores a CRD or a Namespace among the application's `rendered_keys`.
    /// Deleting it would delete other templates, and retaining it would give it two owners.
    pub(super) async fn check_shared_objects(
        hub: &Client,
        rendered_keys: impl Iterator<Item = ObjectKey>,
    ) -> anyhow::Result<()> {
        for key in rendered_keys {
            let resources = [api::CRD, api::NAMESPACE];
            if let Some(resource) = resources.into_iter().find(|kind| kind.matches_key(&key))
                && hub
                    .get_object(client::build_object_path(resource, "", key.name()))
                    .await?
                    .is_some()
            {
                bail!("cannot adopt a release on the hub that includes {key}");
            }
        }
        Ok(())
    }

    /// Deletes the templates from the hub, and leaves their member objects running.
    pub(super) async fn delete_preserving_members(
        &self,
        hub: &Client,
        timeout: Duration,
    ) -> anyhow::Result<()> {
        let discovery = hub.discover_resources().await?;
        let result = async {
            self.set_preservation(hub, &discovery, true.into()).await?;
            self.delete_templates(hub, &discovery, timeout).await
        }
        .await;
        result.and(self.set_preservation(hub, &discovery, Value::Null).await)
    }

    async fn set_preservation(
        &self,
        hub: &Client,
        discovery: &DiscoveryResult,
        value: Value,
    ) -> anyhow::Result<()> {
        let patch = json!({"spec": {"preserveResourcesOnDeletion": value}});
        for key in &self.policy_keys {
            let path =
                build_path(discovery, key).context("the hub serves no propagation policies")?;
            let result = hub
                .send_request(ApiRequest::merge_patch(path, &patch))
                .await;
            result.with_context(|| format!("cannot set preserveResourcesOnDeletion of {key}"))?;
        }
        Ok(())
    }

    async fn delete_templates(
        &self,
        hub: &Client,
        discovery: &DiscoveryResult,
        timeout: Duration,
    ) -> anyhow::Result<()> {
        let find_binding = async |is_pending: fn(&ResourceBinding) -> bool| {
            let bindings = read_existing_bindings(hub, &self.keys).await?;
            let pending = bindings.iter().find(|binding| is_pending(binding));
            anyhow::Ok(pending.map(ResourceBinding::get_template_key))
        };
        let find_unpreserved =
            async || find_binding(|binding| !binding.spec.preserve_resources_on_deletion).await;
        if let Some(key) = poll_until_none(timeout, find_unpreserved).await? {
            bail!(
                "the binding of {key} lacks preserveResourcesOnDeletion after {timeout:?}; nothing \
                 was deleted"
            );
        }
        for key in &self.keys {
            let Some(path) = build_path(discovery, key) else {
                continue;
            };
            let result = hub.send_request(ApiRequest::delete(path, None)).await;
            client::ignore_not_found(result).with_context(|| format!("cannot delete {key}"))?;
            print_progress(&format!(
                "{key} deleted from the hub; its member objects stay"
            ));
        }
        if let Some(key) = poll_until_none(timeout, async || find_binding(|_| true).await).await? {
            bail!(
                "the member objects of {key} are not released after {timeout:?}; repeat the command \
                 with --cluster once every member is ready"
            );
        }
        Ok(())
    }
}
