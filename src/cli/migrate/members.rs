//! Reads and patches member objects during a migration, using Karmada's credentials, or for a
//! pull member a kubeconfig or the hub's gateway.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::karmada::{KarmadaControlPlane, TokenState};
use super::karmada_agent::set_kubeconfig_state;
use super::pull_members::PullMemberAccess;
use crate::api::cluster::{Cluster, SyncMode};
use crate::api::labels::HUB;
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::cli::MAX_CONCURRENT_REQUESTS;
use crate::cli::objects::resource_args;
use crate::preview::PreviewDiagnostics;
use crate::preview::diff::{ChangeGroup, FleetDiff};
use crate::preview::migration::{MigratedObject, MigrationPlan, ObjectOwnership, karmada_labels};
use crate::runtime::client::{ApiRequest, Client, DiscoveryResult, METADATA_ONLY};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::stderr::print_stderr;

const MAX_CONCURRENT_MEMBERS: usize = 16;
/// The maximum number of attempts for a patch that fails with a conflict.
const MAX_PATCH_ATTEMPTS: usize = 8;

pub(crate) struct MigrationMember {
    pub(crate) name: String,
    /// Karmada's credential Secret for this member. `None` for a pull member.
    pub(crate) secret: Option<Value>,
    pub(crate) cluster_uid: String,
    client: Client,
    discovery: DiscoveryResult,
}

/// Returns the reachable members, and an error message for each of the others.
pub(crate) async fn connect_to_members(
    karmada: &KarmadaControlPlane,
    pull_access: &PullMemberAccess<'_>,
    migration: &MigrationPlan,
) -> (Vec<MigrationMember>, Vec<String>) {
    let connect = async |cluster: &Cluster| {
        let (client, secret) = match cluster.spec.sync_mode {
            SyncMode::Pull => (pull_access.connect_to_member(&cluster.name).await?, None),
            SyncMode::Push => {
                let secret = karmada.read_member_credential(&cluster.name).await?;
                (
                    crate::runtime::connect::build_member_client(cluster, &secret)?,
                    Some(secret),
                )
            }
        };
        let cluster_uid = read_cluster_uid(&client).await?;
        ensure!(
            cluster.spec.id.is_empty() || cluster.spec.id == cluster_uid,
            "another cluster responded: its UID {cluster_uid} differs from spec.id"
        );
        anyhow::Ok(MigrationMember {
            name: cluster.name.clone(),
            secret,
            cluster_uid,
            discovery: client.discover_resources().await?,
            client,
        })
    };
    let clusters = &migration.plan_set.context.clusters;
    let results: Vec<_> = stream::iter(clusters)
        .map(|cluster| connect(cluster))
        .buffered(MAX_CONCURRENT_MEMBERS)
        .collect()
        .await;
    let mut members = Vec::new();
    let mut errors = Vec::new();
    for (cluster, result) in clusters.iter().zip(results) {
        match result {
            Ok(member) => members.push(member),
            Err(error) => errors.push(format!(
                "cannot connect to Cluster {}: {error:#}",
                cluster.name
            )),
        }
    }
    (members, errors)
}

/// Enables or disables the karmada-agent of each pull member, and warns where that is impossible,
/// as with restricted permissions.
pub(crate) async fn set_agent_states(members: &[MigrationMember], state: TokenState) {
    for MigrationMember { name, client, .. } in
        members.iter().filter(|member| member.secret.is_none())
    {
        let message = match (set_kubeconfig_state(client, name, state).await, state) {
            (Ok(true), _) | (Ok(false), TokenState::Enabled) => continue,
            (Ok(false), TokenState::Disabled) => format!(
                "keep the karmada-agent of {name} stopped: no Deployment there has \
                 --cluster-name={name} and a Secret for --karmada-kubeconfig"
            ),
            (Err(error), TokenState::Disabled) => {
                format!(
                    "keep the karmada-agent of {name} stopped, since it is not disabled: {error:#}"
                )
            }
            (Err(error), TokenState::Enabled) => format!(
                "the kubeconfig of the karmada-agent of {name} may still be disabled: {error:#}"
            ),
        };
        print_stderr!("warning: {}", escape_control_chars(&message));
    }
}

impl MigrationMember {
    pub(crate) fn get_objects<'a>(&self, migration: &'a MigrationPlan) -> &'a [MigratedObject] {
        migration.members.get(&self.name).map_or(&[], Vec::as_slice)
    }

    /// Returns the request path and the live object, or `None` if the object does not exist.
    async fn read_live_object(
        &self,
        MigratedObject {
            key, api_version, ..
        }: &MigratedObject,
    ) -> anyhow::Result<Option<(String, Value)>> {
        ensure!(
            !self.discovery.stale_api_versions.contains(api_version),
            "API discovery fails for {api_version}"
        );
        let Some(resource) = resource_args::find_resource(&self.discovery, api_version, key.kind())
        else {
            return Ok(None);
        };
        let path = resource.build_object_path(key.namespace(), key.name());
        Ok(self
            .client
            .get_object(&path)
            .await?
            .map(|live| (path, live)))
    }

    /// Sends the merge patch that `build_patch` returns for the live object, retrying on conflict.
    async fn patch_live_object(
        &self,
        object: &MigratedObject,
        build_patch: impl Fn(&Value) -> Option<Value>,
    ) -> anyhow::Result<()> {
        for attempt in 1.. {
            let Some((path, patch)) = self
                .read_live_object(object)
                .await?
                .and_then(|(path, live)| Some((path, build_patch(&live)?)))
            else {
                break;
            };
            match self
                .client
                .send_request(ApiRequest::merge_patch(path, &patch).with_accept(METADATA_ONLY))
                .await
            {
                Err(error) if error.is_conflict() && attempt < MAX_PATCH_ATTEMPTS => {}
                result => return Ok(result.map(drop)?),
            }
        }
        Ok(())
    }
}

/// Runs `operation` for each object of each member, and returns the results in the same order.
async fn map_member_objects<'a, T>(
    members: &'a [MigrationMember],
    migration: &'a MigrationPlan,
    operation: impl AsyncFn(&'a MigrationMember, &'a MigratedObject) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<Vec<T>>> {
    let process_member = async |member: &'a MigrationMember| {
        let process_object = async |object: &'a MigratedObject| {
            operation(member, object)
                .await
                .with_context(|| format!("{} on {}", object.key, member.name))
        };
        stream::iter(member.get_objects(migration))
            .map(process_object)
            .buffered(MAX_CONCURRENT_REQUESTS)
            .try_collect()
            .await
    };
    stream::iter(members)
        .map(process_member)
        .buffered(MAX_CONCURRENT_MEMBERS)
        .try_collect()
        .await
}

/// Predicts the changes that the migration causes on members, using reads and dry runs.
pub(crate) async fn diff_member_objects(
    members: &[MigrationMember],
    migration: &MigrationPlan,
    hub_id: Option<&str>,
) -> anyhow::Result<FleetDiff> {
    let object_changes = map_member_objects(members, migration, async |member, object| {
        let Some((path, live)) = member.read_live_object(object).await? else {
            return Ok(object.compute_change(None, ObjectOwnership::Unmanaged, None));
        };
        let is_managed = karmada_labels::is_managed_by_karmada(&live)
            || (hub_id.is_some() && live.get_label(HUB) == hub_id);
        let ownership = if is_managed {
            ObjectOwnership::Managed
        } else {
            ObjectOwnership::Unmanaged
        };
        let dry_run_result = match object.build_dry_run_manifest(
            &live,
            ownership,
            &migration.plan_set.context.interpreters,
        ) {
            Some(body) => {
                match member
                    .client
                    .request_json(
                        ApiRequest::apply(path, body.to_string())
                            .with_force()
                            .with_param("dryRun", "All"),
                    )
                    .await
                {
                    Err(error) if !error.has_response() || error.is_throttled() => {
                        return Err(error.into());
                    }
                    result => Some(result.map_err(|error| error.to_string())),
                }
            }
            None => None,
        };
        Ok(object.compute_change(Some(live), ownership, dry_run_result))
    });
    let mut grouped: BTreeMap<_, Vec<String>> = BTreeMap::new();
    for (member, object_changes) in members.iter().zip(object_changes.await?) {
        for (object, change) in member.get_objects(migration).iter().zip(object_changes) {
            if let Some(change) = change {
                grouped
                    .entry((object.key.clone(), change))
                    .or_default()
                    .push(member.name.clone());
            }
        }
    }
    let changes = grouped
        .into_iter()
        .map(|((key, change), clusters)| ChangeGroup {
            key,
            change,
            clusters,
        })
        .collect();
    Ok(FleetDiff {
        waves: Default::default(),
        changes,
        clusters: members.iter().map(|member| member.name.clone()).collect(),
        diagnostics: PreviewDiagnostics::default(),
    })
}

/// Replaces Karmada's ownership metadata with the hub's, on the objects that the hub will manage.
pub(crate) async fn adopt_member_objects(
    members: &[MigrationMember],
    migration: &MigrationPlan,
    hub_id: &str,
) -> anyhow::Result<()> {
    let build_patch = |object: &MigratedObject, live: &Value| {
        (object.is_desired() && karmada_labels::is_managed_by_karmada(live)).then(|| {
            karmada_labels::build_adoption_patch(live, hub_id, object.decide_field_ownership())
        })
    };
    map_member_objects(members, migration, async |member, object| {
        member
            .patch_live_object(object, |live| build_patch(object, live))
            .await
    })
    .await
    .map(drop)
}

/// Reverts [`adopt_member_objects`].
pub(crate) async fn restore_karmada_ownership(
    members: &[MigrationMember],
    migration: &MigrationPlan,
    hub_id: &str,
) -> anyhow::Result<()> {
    let build_patch = |live: &Value| {
        (live.get_label(HUB) == Some(hub_id)).then(|| karmada_labels::build_revert_patch(live))
    };
    map_member_objects(members, migration, async |member, object| {
        member.patch_live_object(object, build_patch).await
    })
    .await
    .map(drop)
}
