//! Common hub reads, and member clients that use the hub's stored credentials or its gateway.

pub(crate) mod gateway;

use std::path::PathBuf;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::LeaseSpec;
use serde::Deserialize;
use serde_json::Value;

use self::gateway::GatewayConnection;
use super::connection;
use super::connection::ConnectionArgs;
use crate::api;
use crate::api::cluster::{AccessScope, Cluster};
use crate::api::labels;
use crate::api::object::ObjectExt;
use crate::api::secret::decode_secret_text;
use crate::runtime::client;
use crate::runtime::client::{Client, DiscoveryResult, ListQuery};

/// Label on the Clusters that `up` registers.
pub(crate) const SIMULATED_LABEL: &str = "pennant.dev/simulated";
/// The error for an API server that does not serve the hub's CRDs.
pub(crate) const NOT_A_HUB: &str =
    "this API server is not a hub: check the kubeconfig, or run `pennant hub` against it first";
/// The tolerated difference between the local clock and the Lease holder's.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(5);

/// Flags that select a member's kubeconfig, bypassing the credential stored on the hub.
#[derive(clap::Args)]
#[group(id = "member")]
pub(crate) struct MemberKubeconfigArgs {
    /// The member's kubeconfig [default with --cluster-context: the hub's]
    #[arg(long, value_name = "FILE")]
    cluster_kubeconfig: Option<PathBuf>,
    /// The member's context in that kubeconfig
    #[arg(long, value_name = "NAME")]
    cluster_context: Option<String>,
}

impl MemberKubeconfigArgs {
    /// Returns `None` if neither flag is set.
    pub(crate) async fn load_config(
        &self,
        connection_args: &ConnectionArgs,
    ) -> anyhow::Result<Option<kube::Config>> {
        if self.cluster_kubeconfig.is_none() && self.cluster_context.is_none() {
            return Ok(None);
        }
        let file = self
            .cluster_kubeconfig
            .as_ref()
            .or(connection_args.kubeconfig.as_ref());
        Ok(Some(
            connection::load_kube_config(
                file.map(PathBuf::as_path),
                self.cluster_context.as_deref(),
            )
            .await?,
        ))
    }
}

/// Reads the id that the hub writes to the ownership label of member objects.
pub(crate) async fn read_hub_id(hub: &Client) -> anyhow::Result<String> {
    let secret = hub
        .get_object(client::build_object_path(
            api::SECRET,
            labels::SYSTEM_NAMESPACE,
            labels::IDENTITY_SECRET,
        ))
        .await;
    let secret = secret
        .context("cannot read the hub's id from its identity Secret")?
        .unwrap_or_default();
    let id = decode_secret_text(&secret, "id");
    id.filter(|id| !id.is_empty()).context(
        "the hub's identity Secret has no id: run `pennant hub` against this API server first",
    )
}

/// Returns whether `lease` has a holder and has not expired at `now`.
pub(crate) fn is_lease_active(lease: &Value, now: Timestamp) -> bool {
    let Ok(spec) = LeaseSpec::deserialize(&lease["spec"]) else {
        return false;
    };
    let duration = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into());
    spec.holder_identity
        .is_some_and(|holder| !holder.is_empty())
        && spec
            .renew_time
            .is_some_and(|time| time.0.duration_until(now) < duration + MAX_CLOCK_SKEW)
}

/// Lists the leader election Leases of the hub controller.
pub(crate) async fn list_hub_leases(hub: &Client) -> anyhow::Result<Vec<Value>> {
    let query = ListQuery {
        namespace: labels::SYSTEM_NAMESPACE.into(),
        ..ListQuery::new(api::LEASE)
    };
    list_hub_objects(hub, &query).await
}

pub(crate) async fn discover_hub_resources(hub: &Client) -> anyhow::Result<DiscoveryResult> {
    hub.discover_resources()
        .await
        .with_context(|| format!("API discovery failed on the hub at {}", hub.address()))
}

/// Lists a kind that every hub serves. HTTP 404 is reported as [`NOT_A_HUB`].
pub(crate) async fn list_hub_objects(
    hub: &Client,
    query: &ListQuery,
) -> anyhow::Result<Vec<Value>> {
    let result = client::ignore_not_found(hub.list_objects(query).await);
    result
        .with_context(|| {
            format!(
                "cannot list the hub's {} at {}",
                query.resource.plural,
                hub.address()
            )
        })?
        .context(NOT_A_HUB)
}

pub(crate) async fn list_clusters(hub: &Client) -> anyhow::Result<Vec<Value>> {
    list_hub_objects(hub, &ListQuery::new(api::CLUSTER)).await
}

/// Reads the Clusters in `names`, or all if `names` is empty. Named Clusters are read individually,
/// since the caller may lack the `list` permission. A tenant gets them from the gateway, without
/// their connection settings.
pub(crate) async fn select_clusters(hub: &Client, names: &[String]) -> anyhow::Result<Vec<Value>> {
    match read_clusters(hub, names).await {
        Err(denial) if gateway::is_forbidden(&denial) => {
            gateway::discover_fallback(hub, &denial)
                .await?
                .select_clusters(names)
                .await
        }
        result => result,
    }
}

async fn read_clusters(hub: &Client, names: &[String]) -> anyhow::Result<Vec<Value>> {
    if names.is_empty() {
        return list_clusters(hub).await;
    }
    let mut clusters = Vec::new();
    for name in std::collections::BTreeSet::from_iter(names) {
        clusters.push(get_cluster(hub, name).await?);
    }
    Ok(clusters)
}

pub(crate) async fn get_cluster(hub: &Client, name: &str) -> anyhow::Result<Value> {
    anyhow::ensure!(!name.is_empty(), "the member name must not be empty");
    let cluster = hub
        .get_object(client::build_object_path(api::CLUSTER, "", name))
        .await
        .with_context(|| format!("cannot read the member Cluster {name}"))?;
    cluster.with_context(|| {
        format!("the hub has no member {name:?}; `pennant get members` lists them")
    })
}

/// Returns whether `spec.id` of `cluster` is unset or equals `cluster_uid`.
pub(crate) fn matches_cluster_uid(cluster: &Value, cluster_uid: &str) -> bool {
    cluster["spec"]["id"]
        .as_str()
        .is_none_or(|recorded_uid| recorded_uid == cluster_uid)
}

/// Rejects a member of a local fleet, whose API server reports only a missing node address.
pub(crate) fn check_runs_containers(cluster: &Value) -> anyhow::Result<()> {
    anyhow::ensure!(
        cluster.get_label(SIMULATED_LABEL).is_none(),
        "no containers run on {}: the nodes of a local fleet are simulated",
        cluster.name()
    );
    Ok(())
}

/// Decodes `cluster` and reads its credential Secret. The read uses the caller's identity, so the
/// hub's RBAC controls access to members.
pub(crate) async fn read_member_credential(
    hub: &Client,
    cluster: &Value,
) -> anyhow::Result<(Cluster, Value)> {
    let cluster = Cluster::from_object(cluster)?;
    let secret_ref = cluster
        .spec
        .secret_ref
        .as_ref()
        .with_context(|| format!("Cluster {} has no spec.secretRef", cluster.name))?;
    let key = api::SECRET.build_key(&secret_ref.namespace, &secret_ref.name);
    let secret = hub
        .get_object(client::build_object_path(
            api::SECRET,
            key.namespace(),
            key.name(),
        ))
        .await;
    let description = format!("{key}, the credential of cluster {}", cluster.name);
    let secret = secret
        .with_context(|| format!("cannot read {description}"))?
        .with_context(|| format!("{description}, does not exist on the hub"))?;
    Ok((cluster, secret))
}

/// How the caller reaches a member.
pub(crate) enum MemberRoute<'a> {
    /// With the credential Secret that the hub stores, which works while no hub controller runs.
    Direct(Box<Cluster>, Value),
    Gateway(GatewayConnection<'a>),
}

/// Selects the gateway unless `cluster` has a credential that the caller can read.
pub(crate) async fn find_member_route<'a>(
    hub: &'a Client,
    cluster: &Value,
) -> anyhow::Result<MemberRoute<'a>> {
    if cluster["spec"]["syncMode"] == "Pull" || cluster["spec"]["secretRef"].is_null() {
        return GatewayConnection::discover_endpoint(hub)
            .await
            .map(MemberRoute::Gateway);
    }
    match read_member_credential(hub, cluster).await {
        Err(denial) if gateway::is_forbidden(&denial) => gateway::discover_fallback(hub, &denial)
            .await
            .map(MemberRoute::Gateway),
        result => result.map(|(cluster, secret)| MemberRoute::Direct(cluster.into(), secret)),
    }
}

/// Builds a client for `cluster`, on the route of [`find_member_route`].
pub(crate) async fn connect_to_member(hub: &Client, cluster: &Value) -> anyhow::Result<Client> {
    match find_member_route(hub, cluster).await? {
        MemberRoute::Direct(cluster, secret) => Ok(crate::runtime::connect::build_member_client(
            &cluster, &secret,
        )?),
        MemberRoute::Gateway(gateway) => gateway.build_member_client(cluster.name()),
    }
}

/// Parses `spec.rights`: the namespaces and kinds that the member credential covers.
pub(crate) fn parse_access_scope(cluster: &Value) -> AccessScope {
    AccessScope::deserialize(&cluster["spec"]["rights"]).unwrap_or_default()
}
