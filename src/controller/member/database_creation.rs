//! The steps that precede the creation of a database's StatefulSet or `-rsm-env` ConfigMap.
//!
//! Start scripts initialize an empty volume when `KB_LEADER` is unset, so no container may start
//! without that variable while another volume of the replica group contains data.

use serde_json::{Value, json};

use crate::api;
use crate::api::object::ObjectExt;
use crate::database::render::ReplicaGroupSpec;
use crate::database::render::labels::COMPONENT;
use crate::database::replication::{self, ObservedReplicaGroup};
use crate::runtime::client::{
    ApiRequest, Client, Error, ListQuery, METADATA_ONLY, ServedResource, build_object_path,
};

/// Adjusts the `body` that is about to be created on `member`. Sends no request for other objects.
///
/// It may create the object with its initial fields, so the caller's creation can get a conflict.
pub(crate) async fn prepare_database_object_creation(
    member: &Client,
    body: &mut Value,
) -> Result<(), Error> {
    if body.get_label(COMPONENT).is_none() {
        return Ok(());
    }
    if body.is_group_kind("", "ConfigMap") {
        return restore_leader_variables(member, body).await;
    }
    if body.is_group_kind("apps", "StatefulSet")
        && let Some(spec) = ReplicaGroupSpec::from_stateful_set(body).map_err(Box::new)?
        && spec.is_scaled_by_operator()
    {
        let [pod_query, pvc_query] = [api::POD, api::PVC].map(|resource| ListQuery {
            namespace: body.namespace().to_owned(),
            label_selector: ObservedReplicaGroup::build_label_selector(body),
            ..ListQuery::new(resource)
        });
        let (pods, pvcs) = tokio::try_join!(
            member.list_objects(&pod_query),
            member.list_objects(&pvc_query)
        )?;
        let pods = replication::decode_observed_objects(&pods).map_err(Box::new)?;
        let pvcs = replication::decode_observed_objects(&pvcs).map_err(Box::new)?;
        if replication::needs_inspection(&pods, &pvcs) {
            body["spec"]["replicas"] = 0.into();
        }
    }
    Ok(())
}

/// Creates `config_map` with only the leader variables. If the hub applied them instead, its next
/// apply would remove them.
async fn restore_leader_variables(member: &Client, config_map: &Value) -> Result<(), Error> {
    let Some(name) = config_map.name().strip_suffix("-rsm-env") else {
        return Ok(());
    };
    let namespace = config_map.namespace();
    let path = build_object_path(api::STATEFUL_SET, namespace, name);
    let Some(stateful_set) = member.get_object(path).await? else {
        return Ok(());
    };
    let Some(data) = replication::get_leader_variables(&stateful_set).map_err(Box::new)? else {
        return Ok(());
    };
    let object = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": config_map.name(), "labels": config_map["metadata"]["labels"]},
        "data": data,
    });
    let path = ServedResource::from(api::CONFIG_MAP).build_collection_path(namespace);
    let request = ApiRequest::create(path, &object).with_accept(METADATA_ONLY);
    match member.send_request(request).await {
        Err(error) if !error.is_conflict() => Err(error),
        _ => Ok(()),
    }
}
