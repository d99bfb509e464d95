//! The Database pages, and the switchover.

use std::time::Duration;

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{DEFAULT_PAGE_SIZE, build_search_filter, select_page};
use crate::api;
use crate::api::object::{ObjectExt, ObjectKey, as_items};
use crate::api::operation::{OperationSpec, OperationType};
use crate::api::replication::{
    PromotionRequest, PromotionType, REPLICATION_POLICY, ReplicationStatus,
};
use crate::cli::clients::SIMULATED_LABEL;
use crate::cli::db::backups::list_repositories_in_running_pod;
use crate::cli::db::create_operation;
use crate::cli::ui::error::{PageError, to_section};
use crate::cli::ui::reader::{PageReader, index_clusters};
use crate::cli::ui::route::{build_link, format_object_path, is_valid_segment};
use crate::database::replication::DatabaseMemberStatus;
use crate::runtime::client::{ApiRequest, build_object_path};

const MEMBER_PAGE_SIZE: usize = 12;
const MAX_OPERATION_COUNT: usize = 10;
/// Each read runs a command in a pod, which lists the object storage.
const BACKUPS_MAX_AGE: Duration = Duration::from_mins(1);

fn describe_database(database: &Value) -> Value {
    let status = &database["status"];
    json!({
        "link": build_link(&database.to_key()),
        "definition": database["spec"]["clusterDefinitionRef"],
        "version": database["spec"]["clusterVersionRef"],
        "phase": status["phase"],
        "replicas": status["replicas"],
        "readyReplicas": status["readyReplicas"],
        "memberCount": as_items(&status["members"]).len(),
    })
}

pub(super) async fn load_databases(reader: &PageReader) -> anyhow::Result<Value> {
    let mut objects = reader
        .list_objects(api::DATABASE, &reader.namespace)
        .await?;
    let matches_search = build_search_filter(reader);
    objects.retain(|object| matches_search(&object.key));
    let (objects, pager) = select_page(reader, "page", &objects, DEFAULT_PAGE_SIZE);
    let databases = objects
        .iter()
        .map(|object| describe_database(&object.parse_object()));
    Ok(json!({"databases": Vec::from_iter(databases), "pager": pager}))
}

pub(super) async fn load_database(reader: &PageReader, key: &ObjectKey) -> anyhow::Result<Value> {
    let database = reader
        .require_object(api::DATABASE, key.namespace(), key.name())
        .await?
        .parse_object();
    let clusters = index_clusters(
        &reader
            .list_clusters(key.namespace())
            .await
            .unwrap_or_default(),
    );
    let members = Vec::<DatabaseMemberStatus>::deserialize(&database["status"]["members"])
        .unwrap_or_default();
    let (members, pager) = select_page(reader, "page", &members, MEMBER_PAGE_SIZE);
    let mut described_members = Vec::new();
    for member in members {
        let cluster = clusters.0.get(&member.cluster);
        described_members.push(json!({
            "name": member.cluster,
            "region": cluster.map(|cluster| &cluster.spec.region),
            "isReady": cluster.and_then(|cluster| cluster.get_readiness()),
            "isSimulated": cluster.is_some_and(|cluster| cluster.labels.contains_key(SIMULATED_LABEL)),
"phase": member.phase,
            "components": member.components,
            "backups": load_backups(reader, &database, &member.cluster).await,
        }));
    }
    let list_related = async |resource| {
        let objects = reader
            .list_permitted_objects(&[resource], key.namespace())
            .await?;
        let objects = objects.iter().map(|object| object.parse_object());
        anyhow::Ok(Vec::from_iter(
            objects.filter(|object| object["spec"]["database"] == key.name()),
        ))
    };
    let mut operations = list_related(api::DATABASE_OPERATION).await?;
    operations.sort_by(|a, b| {
        b.get_metadata_field("creationTimestamp")
            .cmp(a.get_metadata_field("creationTimestamp"))
    });
    let describe_related = |object: &Value| json!({"name": object.name(), "created": object["metadata"]["creationTimestamp"], "spec": object["spec"], "status": object["status"]});
    let describe_component =
        |component: &Value| json!({"name": component["name"], "replicas": component["replicas"]});
    let mut view = describe_database(&database);
    view["objectUrl"] = format_object_path(key).into();
    view["conditions"] = database["status"]["conditions"].clone();
    view["components"] = as_items(&database["spec"]["componentSpecs"])
        .iter()
        .map(describe_component)
        .collect();
    view["members"] = described_members.into();
    view["pager"] = pager;
    view["operations"] = operations
        .iter()
        .take(MAX_OPERATION_COUNT)
        .map(describe_related)
        .collect();
    if let Some(policy) = list_related(REPLICATION_POLICY).await?.first() {
        let status = ReplicationStatus::from_object(policy)?;
        view["replication"] = json!({
            "name": policy.name(),
            "mode": policy["spec"]["mode"],
            "epoch": status.topology.map(|topology| topology.epoch),
            "clusters": status.clusters,
            "promotion": status.promotion,
            "conditions": status.conditions,
        });
    }
    Ok(view)
}

/// Lists the backups and the recoverable ranges of `cluster`. `None` without object storage.
async fn load_backups(reader: &PageReader, database: &Value, cluster: &str) -> Option<Value> {
    database["spec"]["backup"]["s3"].as_object()?;
    let key = format!("backups/{}/{cluster}", database.get_metadata_field("uid"));
    let (hub, database, cluster) = (
        reader.get_hub().clone(),
        database.clone(),
        cluster.to_owned(),
    );
    let load = move || async move {
        let repositories =
            json!(list_repositories_in_running_pod(&hub, &cluster, &database).await?);
        let own_repositories = as_items(&repositories)
            .iter()
            .filter(|repository| repository["cluster"] == cluster);
        Ok(json!({"repositories": Vec::from_iter(own_repositories)}))
    };
    let result = reader
        .load_memoized(key, BACKUPS_MAX_AGE, Duration::ZERO, load)
        .await;
    Some(to_section(result.map(|backups| Value::clone(&backups))))
}

/// Moves the primary to another cluster if the parameter `policy` is set, and otherwise the leader
/// to another pod.
pub(super) async fn start_switchover(
    reader: &PageReader,
    key: &ObjectKey,
) -> anyhow::Result<String> {
    let hub = reader.get_hub();
    let cluster = reader
        .get_param("cluster")
        .context("cluster is required")?
        .to_owned();
    if let Some(policy) = reader
        .get_param("policy")
        .filter(|name| is_valid_segment(name))
    {
        // The hub rejects the request if the primary has changed since the page showed this epoch.
        let epoch = reader
            .get_param("epoch")
            .and_then(|text| text.parse().ok())
            .context("epoch must be a number")?;
        let message = format!("Requested a switchover to {cluster}");
        let request = PromotionRequest {
            id: format!("{:016x}", fastrand::u64(..)),
            type_: PromotionType::Switchover,
            cluster,
            epoch,
            accept_data_loss: false,
        };
        let path = build_object_path(REPLICATION_POLICY, key.namespace(), policy);
        hub.send_request(ApiRequest::merge_patch(path, &request.to_patch()))
            .await?;
        return Ok(message);
    }
    let database = hub
        .get_object(build_object_path(
            api::DATABASE,
            key.namespace(),
            key.name(),
        ))
        .await?;
    let database = database.ok_or_else(|| PageError::new_not_found(key))?;
    let spec = OperationSpec {
        database: key.name().to_owned(),
        type_: OperationType::Switchover,
        clusters: vec![cluster],
        component: reader.get_param("component").unwrap_or_default().to_owned(),
        candidate: reader.get_param("candidate").unwrap_or_default().to_owned(),
        ..OperationSpec::default()
    };
    let operation = create_operation(hub, &database, &spec).await?;
    Ok(format!("Started DatabaseOperation {}", operation.name()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::db::backups::Repository;
    use crate::cli::ui::templates::render_template;

    #[test]
    fn page_shows_the_recoverable_range_that_an_agent_reports() {
        let repository = Repository::deserialize(json!({
            "cluster": "eu-1",
            "backups": [{"name": "b", "type": "full", "time": "2027-01-02T03:00:00Z", "bytes": 1}],
            "ranges": [{"start": "2027-01-02T03:00:00Z", "end": "2027-01-03T09:30:00Z"}],
        }))
        .unwrap();
        let member =
            json!({"name": "eu-1", "components": [], "backups": {"repositories": [repository]}});
        let page = json!({"link": build_link(&api::DATABASE.build_key("shop", "orders")), "members": [member], "pager": {"pageCount": 1}});
        let html = render_template("database.html", &json!({"page": page, "query": {}})).unwrap();
        assert!(
            html.contains("2027-01-02 03:00:00 UTC</time> to <time"),
            "{html}"
        );
        assert!(html.contains("2027-01-03 09:30:00 UTC") && html.contains("1 backup, the last"));
    }
}
