//! The destination hub of a migration. Apart from the Clusters of pull members, objects are created
//! but never updated, so repeating the command does not revert edits.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::members::MigrationMember;
use super::pull_members::{build_cluster_patch, format_registration_hint};
use crate::api;
use crate::api::binding::SyncState;
use crate::api::cluster::{Cluster, get_agent_id};
use crate::api::gateway::REGISTRATION_ANNOTATION;
use crate::api::labels::{CLUSTER_NAMESPACE, SYSTEM_NAMESPACE};
use crate::api::object::ObjectExt;
use crate::cli::MAX_CONCURRENT_REQUESTS;
use crate::cli::clients::{is_lease_active, list_clusters, list_hub_leases, read_hub_id};
use crate::cli::objects::apply::wait_for_crd;
use crate::cli::objects::apply_order::MigrationOrder;
use crate::cli::objects::resource_args;
use crate::cli::operate::wait;
use crate::cli::preview::live::NamespaceScope;
use crate::preview::migration;
use crate::preview::migration::{MigrationPlan, karmada_labels};
use crate::propagation::plan::{PlanContext, PlannedTemplate};
use crate::runtime::client::{
    ApiRequest, Client, DiscoveryResult, ListQuery, METADATA_ONLY, build_object_path,
    ignore_not_found,
};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::poll::poll_until_none;

/// The ConfigMap that stores the [`MigrationPhase`].
const PHASE_CONFIG_MAP: &str = "migration";
/// The field manager of a new object until its original `managedFields` are restored.
const MIGRATION_FIELD_MANAGER: &str = "pennant-migrate";
/// How long to wait for a disconnect while no controller holds the Lease. A hub that runs with
/// `--leader-elect=false` has no Lease, and cannot otherwise be distinguished from a stopped one.
const UNELECTED_HUB_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MigrationPhase {
    NotStarted,
    InProgress,
    Complete,
}

pub(crate) struct MigrationTarget {
    client: Client,
    pub(crate) hub_id: String,
    karmada_uid: String,
    timeout: Duration,
}

impl MigrationTarget {
    /// `karmada_uid` is the cluster UID of the Karmada control plane to migrate from.
    pub(crate) async fn from_client(
        client: Client,
        karmada_uid: &str,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let cluster_uid = read_cluster_uid(&client)
            .await
            .context("cannot read the hub's cluster UID")?;
        ensure!(
            cluster_uid != karmada_uid,
            "the hub's kubeconfig selects Karmada itself: the hub requires a separate API server"
        );
        Ok(Self {
            hub_id: read_hub_id(&client).await?,
            client,
            karmada_uid: karmada_uid.to_owned(),
            timeout,
        })
    }

    pub(crate) async fn read_phase(&self) -> anyhow::Result<MigrationPhase> {
        let Some(config_map) = self
            .client
            .get_object(build_object_path(
                api::CONFIG_MAP,
                SYSTEM_NAMESPACE,
                PHASE_CONFIG_MAP,
            ))
            .await?
        else {
            return Ok(MigrationPhase::NotStarted);
        };
        ensure!(
            config_map["data"]["karmada"] == self.karmada_uid,
            "ConfigMap {SYSTEM_NAMESPACE}/{PHASE_CONFIG_MAP} records a migration from another \
             Karmada"
        );
        Ok(if config_map["data"]["done"] == "true" {
            MigrationPhase::Complete
        } else {
            MigrationPhase::InProgress
        })
    }

    pub(crate) async fn write_phase(&self, phase: MigrationPhase) -> anyhow::Result<()> {
        let is_complete = phase == MigrationPhase::Complete;
        let config_map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": PHASE_CONFIG_MAP},
            "data": {"karmada": self.karmada_uid, "done": is_complete.to_string()},
        });
        let path = build_object_path(api::CONFIG_MAP, SYSTEM_NAMESPACE, PHASE_CONFIG_MAP);
        let request = if phase == MigrationPhase::NotStarted {
            ApiRequest::delete(path, None)
        } else {
            ApiRequest::apply(path, config_map.to_string()).with_force()
        };
        self.client
            .send_request(request)
            .await
            .map(drop)
            .with_context(|| {
                format!(
                    "cannot write the migration phase to ConfigMap \
                     {SYSTEM_NAMESPACE}/{PHASE_CONFIG_MAP}"
                )
            })
    }

    /// Fails unless the hub has `member` as a pull member, under the same name.
    pub(crate) async fn check_pull_registration(
        &self,
        member: &MigrationMember,
    ) -> anyhow::Result<()> {
        let name = &member.name;
        let cluster = self
            .client
            .get_object(build_object_path(api::CLUSTER, "", name))
            .await?;
        ensure!(
            cluster.is_some_and(|cluster| {
                get_agent_id(&cluster).is_some() && cluster["spec"]["id"] == member.cluster_uid
            }),
            "the pull member {name} is not registered with the hub: {}",
            format_registration_hint(name)
        );
        Ok(())
    }

    /// Lists the existing hub objects and missing kinds that would invalidate the report.
    pub(crate) async fn find_conflicts(
        &self,
        migration: &MigrationPlan,
        members: &[MigrationMember],
    ) -> anyhow::Result<Vec<String>> {
        let mut conflicts = Vec::new();
        for kind in PlanContext::KINDS {
            let existing = self.client.list_objects(&ListQuery::new(kind)).await?;
            conflicts.extend(
                existing
                    .iter()
                    .find(|object| !is_pull_member(object, members))
                    .map(|object| {
                        format!(
                            "the hub must be unused, but it contains {}",
                            object.to_key()
                        )
                    }),
            );
        }
        let discovery = self.client.discover_resources().await?;
        let propagated = migration
            .plan_set
            .templates
            .iter()
            .filter(|entry| !entry.plan.groups.is_empty());
        let check = async |PlannedTemplate { template, .. }: &PlannedTemplate| {
            let key = &template.key;
            let normalize = |object: &Value| {
                karmada_labels::strip_controller_metadata(migration::prepare_object_for_creation(
                    object,
                ))
            };
            let Some(resource) =
                resource_args::find_resource(&discovery, &template.api_version, key.kind())
            else {
                let is_defined = |object: &Value| {
                    crate::manifest::get_defined_kind(object).as_ref() == Some(key.group_kind())
                };
                let is_missing = !migration.objects.iter().any(is_defined);
                return Ok(is_missing.then(|| {
                    format!(
                        "the hub serves no kind {} {}",
                        template.api_version,
                        key.kind()
                    )
                }));
            };
            let existing_object = self
                .client
                .get_object(resource.build_object_path(key.namespace(), key.name()))
                .await?;
            let differs = existing_object.is_some_and(|existing_object| {
                normalize(&existing_object) != normalize(&template.parse_object())
            });
            anyhow::Ok(differs.then(|| format!("the hub already has {key} with different content")))
        };
        let checked: Vec<_> = stream::iter(propagated)
            .map(check)
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await?;
        conflicts.extend(checked.into_iter().flatten());
        conflicts.dedup();
        Ok(conflicts)
    }

    pub(crate) async fn store_objects(
        &self,
        migration: &MigrationPlan,
        members: &[MigrationMember],
    ) -> anyhow::Result<()> {
        let build_credential = |MigrationMember { name, secret, .. }: &MigrationMember| {
            Some(json!({
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"namespace": CLUSTER_NAMESPACE, "name": name},
                "data": secret.as_ref()?["data"],
            }))
        };
        let credentials: Vec<_> = members.iter().filter_map(build_credential).collect();
        let mut discovery = self.client.discover_resources().await?;
        self.create_objects(&discovery, credentials.iter()).await?;

        for cluster in (migration.objects.iter()).filter(|object| is_pull_member(object, members)) {
            let path = build_object_path(api::CLUSTER, "", cluster.name());
            let update = async {
                let registered = self.client.request_json(ApiRequest::get(&path)).await?;
                let patch = build_cluster_patch(&registered, cluster);
                self.client
                    .send_request(ApiRequest::merge_patch(&path, &patch))
                    .await
            };
            update
                .await
                .with_context(|| format!("cannot update {}", cluster.to_key()))?;
        }

        let mut objects: Vec<_> = migration
            .objects
            .iter()
            .map(|object| (MigrationOrder::from_key(&object.to_key()), object))
            .collect();
        objects.sort_by_key(|(order, _)| *order);
        for batch in objects.chunk_by(|a, b| a.0 == b.0) {
            self.create_objects(&discovery, batch.iter().map(|(_, object)| *object))
                .await?;
            match batch[0].0 {
                MigrationOrder::Cluster => self.wait_for_ready_clusters().await?,
                MigrationOrder::Crd => {
                    for (_, crd) in batch {
                        wait_for_crd(&self.client, crd).await?;
                    }
                    discovery = self.client.discover_resources().await?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn create_objects(
        &self,
        discovery: &DiscoveryResult,
        objects: impl Iterator<Item = &Value>,
    ) -> anyhow::Result<()> {
        let create = async |object: &Value| {
            let stored = self.create_object(discovery, object).await;
            stored.with_context(|| format!("cannot store {}", object.to_key()))
        };
        stream::iter(objects)
            .map(create)
            .buffer_unordered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await
    }

    async fn create_object(
        &self,
        discovery: &DiscoveryResult,
        object: &Value,
    ) -> anyhow::Result<()> {
        let resource =
            match resource_args::find_resource(discovery, object.api_version(), object.kind()) {
                Some(resource) => resource.clone(),
                // Aggregated discovery can lag behind a new CRD.
                None => self
                    .client
                    .discover_resource(object.api_version(), object.kind())
                    .await?
                    .with_context(|| {
                        format!(
                            "the hub serves no kind {} {}",
                            object.api_version(),
                            object.kind()
                        )
                    })?,
            };
        let path = resource.build_object_path(object.namespace(), object.name());
        // The client appends its own `fieldManager`; the API server uses the first value.
        let collection = format!(
            "{}?fieldManager={MIGRATION_FIELD_MANAGER}",
            resource.build_collection_path(object.namespace())
        );
        let stored = match self.client.get_object(&path).await? {
            Some(stored) => stored,
            None => {
                self.client
                    .request_json(ApiRequest::create(
                        collection,
                        &migration::prepare_object_for_creation(object),
                    ))
                    .await?
            }
        };
        let has_migration_manager = stored
            .iter_managed_fields()
            .any(|entry| entry["manager"] == MIGRATION_FIELD_MANAGER);
        let managed_fields = migration::build_managed_fields(object);
        if has_migration_manager && !managed_fields.is_empty() {
            self.client
                .send_request(
                    ApiRequest::merge_patch(
                        path,
                        &json!({"metadata": {"managedFields": managed_fields}}),
                    )
                    .with_accept(METADATA_ONLY),
                )
                .await?;
        }
        Ok(())
    }

    /// Waits for every Cluster to be ready, so that the first plans keep Karmada's placements.
    async fn wait_for_ready_clusters(&self) -> anyhow::Result<()> {
        let find_not_ready = async || {
            anyhow::Ok(
                list_clusters(&self.client)
                    .await?
                    .into_iter()
                    .find(|cluster| !is_cluster_ready(cluster)),
            )
        };
        match poll_until_none(self.timeout, find_not_ready).await? {
            Some(cluster) => bail!(
                "{} is not ready after {:?}: check that `pennant hub` is running and can connect \
                 to it",
                cluster.to_key(),
                self.timeout
            ),
            None => Ok(()),
        }
    }

    /// Waits until no member object is pending, and returns the sync errors.
    pub(crate) async fn wait_for_sync(&self) -> anyhow::Result<Vec<String>> {
        let mut errors = Vec::new();
        wait::wait_until_unblocked(
            &self.client,
            &NamespaceScope::All,
            self.timeout,
            |plan_set| {
                errors.clear();
                let mut pending = Vec::new();
                for PlannedTemplate {
                    template,
                    prior_binding,
                    plan,
                    ..
                } in plan_set
                    .templates
                    .iter()
                    .filter(|entry| entry.plan.binding.is_some())
                {
                    let status = prior_binding
                        .as_ref()
                        .map(|binding| &binding.status)
                        .filter(|status| plan.matches_stored_revision(status));
                    let groups = || status.into_iter().flat_map(|status| &status.clusters);
                    if status.is_none() || groups().any(|group| group.state == SyncState::Pending) {
                        pending.push((
                            template.key.clone(),
                            "the hub has not applied the current revision".to_owned(),
                        ));
                    }
                    let failed = groups().filter(|group| group.state.is_error());
                    errors.extend(failed.map(|group| {
                        format!(
                            "{} on {}: {}",
                            template.key,
                            group.names.join(", "),
                            group.message
                        )
                    }));
                }
                pending
            },
        )
        .await?;
        Ok(errors)
    }

    /// Deletes the credentials of `members` and revokes their agents, then deletes their Clusters.
    ///
    /// Deleting a Cluster reschedules its replicas to the remaining members, so no Cluster is
    /// deleted while the hub can still write to any of them.
    pub(crate) async fn unjoin_members(&self, members: &[MigrationMember]) -> anyhow::Result<()> {
        for MigrationMember { name, secret, .. } in members {
            if secret.is_some() {
                self.delete_object_and_wait(api::SECRET, CLUSTER_NAMESPACE, name)
                    .await?;
                continue;
            }
            let patch = json!({"metadata": {"annotations": {REGISTRATION_ANNOTATION: null}}});
            let request =
                ApiRequest::merge_patch(build_object_path(api::CLUSTER, "", name), &patch);
            ignore_not_found(self.client.send_request(request).await)
                .with_context(|| format!("cannot revoke the agent of {name}"))?;
        }
        self.wait_for_disconnect(members).await?;
        for MigrationMember { name, .. } in members {
            self.delete_object_and_wait(api::CLUSTER, "", name).await?;
        }
        Ok(())
    }

    /// Waits until the hub can no longer write to `members`, whose credentials are deleted.
    ///
    /// A running controller drops the connection and then sets Ready=False. A stopped controller
    /// reports nothing, and finds no credential when it starts.
    async fn wait_for_disconnect(&self, members: &[MigrationMember]) -> anyhow::Result<()> {
        let is_connected = |cluster: &Value| {
            is_cluster_ready(cluster) && members.iter().any(|member| member.name == cluster.name())
        };
        let started_at = Instant::now();
        let connected = poll_until_none(self.timeout, async || {
            let connected = list_clusters(&self.client)
                .await?
                .into_iter()
                .find(is_connected);
            if connected.is_some()
                && started_at.elapsed() >= UNELECTED_HUB_TIMEOUT.min(self.timeout)
            {
                let leases = list_hub_leases(&self.client).await?;
                if !leases
                    .iter()
                    .any(|lease| is_lease_active(lease, Timestamp::now()))
                {
                    return Ok(None);
                }
            }
            anyhow::Ok(connected)
        });
        match connected.await? {
            Some(cluster) => bail!(
                "timed out after {:?} waiting for the hub to disconnect from {}; check the hub's \
                 log and repeat the command",
                self.timeout,
                cluster.to_key()
            ),
            None => Ok(()),
        }
    }

    async fn delete_object_and_wait(
        &self,
        kind: api::KnownResource,
        namespace: &str,
        name: &str,
    ) -> anyhow::Result<()> {
        let key = kind.build_key(namespace, name);
        let path = build_object_path(kind, namespace, name);
        ignore_not_found(
            self.client
                .send_request(ApiRequest::delete(&path, None))
                .await,
        )
        .with_context(|| format!("cannot delete {key}"))?;
        match poll_until_none(self.timeout, async || self.client.get_object(&path).await).await? {
            Some(object) => bail!(
                "timed out after {:?} deleting {key}: finalizers {} remain",
                self.timeout,
                object["metadata"]["finalizers"]
            ),
            None => Ok(()),
        }
    }
}

fn is_pull_member(object: &Value, members: &[MigrationMember]) -> bool {
    api::CLUSTER.matches_key(&object.to_key())
        && (members.iter()).any(|member| member.secret.is_none() && member.name == object.name())
}

fn is_cluster_ready(cluster: &Value) -> bool {
    Cluster::from_object(cluster).is_ok_and(|cluster| cluster.is_ready())
}
