//! Finds a database's members and pods.

use anyhow::{Context, ensure};
use serde_json::Value;

use crate::api;
use crate::api::object::ObjectExt;
use crate::cli::clients;
use crate::database::render::labels::{COMPONENT, INSTANCE};
use crate::runtime::client::{Client, ListQuery};

/// Returns `requested`, or the target clusters of `database` if it is empty.
pub(super) async fn select_members(
    hub: &Client,
    database: &Value,
    requested: &[String],
) -> anyhow::Result<Vec<String>> {
    if !requested.is_empty() {
        return Ok(requested.to_vec());
    }
    let name = database.name();
    let binding = hub
        .get_binding(&database.to_key())
        .await
        .with_context(|| format!("cannot read the binding of database {name}"))?;
    let clusters: Vec<_> = binding
        .iter()
        .flat_map(|binding| binding.spec.list_target_clusters())
        .map(str::to_owned)
        .collect();
    ensure!(
        !clusters.is_empty(),
        "database {name} is not scheduled to any member"
    );
    Ok(clusters)
}

pub(super) async fn connect_to_member(hub: &Client, name: &str) -> anyhow::Result<Client> {
    let clusters = clients::select_clusters(hub, &[name.to_owned()]).await?;
    let cluster = clusters
        .first()
        .with_context(|| format!("member {name} not found"))?;
    clients::connect_to_member(hub, cluster)
        .await
        .with_context(|| format!("cannot connect to member {name}"))
}

/// Lists the pods of the StatefulSets of `database`.
pub(super) async fn list_database_pods(
    member: &Client,
    database: &Value,
) -> anyhow::Result<Vec<Value>> {
    let query = ListQuery {
        namespace: database.namespace().to_owned(),
        label_selector: format!("{INSTANCE}={},{COMPONENT}", database.name()),
        ..ListQuery::new(api::POD)
    };
    let pods = member.list_objects(&query).await;
    pods.with_context(|| format!("cannot list the pods of database {}", database.name()))
}
