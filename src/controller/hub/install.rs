//! Installs the hub's CRDs, admission policies, roles, Namespaces and identity. If all are up to
//! date, it only reads.

mod inert;
mod roles;

use std::time::Duration;

use futures::future::try_join_all;
use serde_json::{Value, json};

pub(crate) use self::inert::{find_mutating_policy_kinds, watch_policies};
use super::HubError;
use crate::api::condition::find_status_condition;
use crate::api::object::{ObjectExt, as_items, compute_digest, set_metadata_entry};
use crate::api::secret::decode_secret_text;
use crate::api::selector::is_valid_label_value;
use crate::api::{self, KnownResource, crd, labels};
use crate::runtime::client::{
    self, ApiRequest, Client, METADATA_ONLY, ServedResource, build_object_path, ignore_not_found,
};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::poll::{PollStatus, poll_until};

const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
const CRD_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A starved API server can need more than 30 s, and a restart would only repeat the wait.
const CRD_ESTABLISHMENT_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub(crate) struct HubIdentity {
    /// The value of the ownership label.
    pub(crate) id: String,
    /// The HMAC key of the hashes on member objects.
    pub(crate) hash_key: String,
    /// The UID of the hub's `kube-system` Namespace.
    pub(crate) cluster_uid: String,
}

pub(crate) fn parse_hub_id(text: &str) -> Result<String, &'static str> {
    if text.is_empty() || !is_valid_label_value(text) {
        return Err("must be a label value");
    }
    Ok(text.to_owned())
}

fn wrap_request_error(operation: impl Into<String>) -> impl FnOnce(client::Error) -> HubError {
    |cause| HubError::Request {
        operation: operation.into(),
        cause,
    }
}

/// Stores `previous_identity` if the API server has none, as after its etcd data is replaced.
///
/// Also returns the resources to pass to [`watch_policies`].
pub(crate) async fn install_hub(
    client: &Client,
    requested_id: Option<&str>,
    previous_identity: Option<&HubIdentity>,
) -> Result<(HubIdentity, Vec<KnownResource>), HubError> {
    let cluster_uid = read_cluster_uid(client)
        .await
        .map_err(wrap_request_error("read the hub's kube-system Namespace"))?;
    let crds = crd::build_crds().into_iter().map(|crd| (api::CRD, crd));
    let admission_objects = crd::build_admission_policies()
        .into_iter()
        .filter_map(|object| {
            let resource = crd::ADMISSION_KINDS
                .into_iter()
                .find(|resource| resource.kind == object.kind())?;
            Some((resource, object))
        });
    // Every object is checked before any is written.
    let outdated_objects = filter_outdated_objects(client, crds.chain(admission_objects)).await?;
    // A workload cluster depends on its webhooks, APIServices and admission policies.
    let policy_resources = if is_workload_cluster(client).await? {
        tracing::warn!(
            "the hub has nodes or workload controllers, which run templates and overwrite their \
             status: use a dedicated API server for Pennant"
        );
        Vec::new()
    } else {
        inert::disable_templates(client).await?
    };
    try_join_all(
        outdated_objects
            .into_iter()
            .map(|(resource, object)| apply_object(client, resource, object)),
    )
    .await?;
    install_optional_objects(client, roles::build_roles()).await?;
    for name in [labels::SYSTEM_NAMESPACE, labels::CLUSTER_NAMESPACE] {
        get_or_create_object(client, api::NAMESPACE, json!({"metadata": {"name": name}})).await?;
    }
    install_optional_objects(client, roles::build_gateway_discovery_role()).await?;
    let identity = ensure_identity(client, requested_id, previous_identity, cluster_uid).await?;
    Ok((identity, policy_resources))
}

/// Installs `objects` in order, and returns how many were outdated.
///
/// Propagation works without them, and the RBAC rules of an earlier version do not cover them, so a
/// 403 or 422 is logged and returns `None`.
async fn install_optional_objects(
    client: &Client,
    objects: Vec<(KnownResource, Value)>,
) -> Result<Option<usize>, HubError> {
    let outdated_objects = filter_outdated_objects(client, objects.into_iter()).await?;
    let outdated_count = outdated_objects.len();
    for (resource, object) in outdated_objects {
        match apply_object(client, resource, object).await {
            Err(HubError::Request { operation, cause })
                if cause.is_forbidden() || cause.is_invalid() =>
            {
                tracing::warn!(%cause, "cannot {operation}");
                return Ok(None);
            }
            result => result?,
        }
    }
    Ok(Some(outdated_count))
}

/// Returns the `objects` that must be applied, each with its hash annotation.
async fn filter_outdated_objects(
    client: &Client,
    objects: impl Iterator<Item = (KnownResource, Value)>,
) -> Result<Vec<(KnownResource, Value)>, HubError> {
    let checks = objects.map(|(resource, mut object)| async move {
        let hash = compute_digest(object.to_string());
        if is_installed(client, resource, &object, &hash).await? {
            return Ok::<_, HubError>(None);
        }
        set_metadata_entry(&mut object, "annotations", labels::HASH, hash);
        Ok(Some((resource, object)))
    });
    Ok(try_join_all(checks).await?.into_iter().flatten().collect())
}

/// Whether `object` is stored with `hash`. Fails if an object exists that must not be overwritten.
async fn is_installed(
    client: &Client,
    resource: KnownResource,
    object: &Value,
    hash: &str,
) -> Result<bool, HubError> {
    let key = object.to_key();
    let request = ApiRequest::get(build_object_path(resource, key.namespace(), key.name()))
        .with_accept(METADATA_ONLY);
    let response = ignore_not_found(client.request_json::<Value>(request).await);
    let Some(existing) = response.map_err(wrap_request_error(format!("read {key}")))? else {
        return Ok(false);
    };
    if existing.get_label(MANAGED_BY_LABEL) != object.get_label(MANAGED_BY_LABEL) {
        return Err(HubError::Configuration(format!(
            "{key} was installed by another controller, such as Karmada or KubeBlocks, and is not \
             overwritten: use a dedicated API server for Pennant"
        )));
    }
    if existing.is_deleting() {
        return Err(HubError::ObjectDeleting(key));
    }
    Ok(existing.get_annotation(labels::HASH) == Some(hash))
}

/// Waits until a CRD is established.
async fn apply_object(
    client: &Client,
    resource: KnownResource,
    object: Value,
) -> Result<(), HubError> {
    let path = build_object_path(resource, object.namespace(), object.name());
    let operation = format!("install {}", object.to_key());
    let request = ApiRequest::apply(&path, object.to_string())
        .with_force()
        .with_accept(METADATA_ONLY);
    client
        .send_request(request)
        .await
        .map_err(wrap_request_error(&operation))?;
    if resource != api::CRD {
        return Ok(());
    }
    let check_established = async || {
        let crd: Value = client.request_json(ApiRequest::get(&path)).await?;
        let established = find_status_condition(&crd["status"], "Established");
        let is_established = established.is_some_and(|condition| condition["status"] == "True");
        Ok(if is_established {
            PollStatus::Ready(())
        } else {
            PollStatus::Pending(())
        })
    };
    let status = poll_until(
        CRD_ESTABLISHMENT_TIMEOUT,
        |_| CRD_POLL_INTERVAL,
        check_established,
    )
    .await;
    match status.map_err(wrap_request_error(&operation))? {
        PollStatus::Ready(()) => Ok(()),
        PollStatus::Pending(()) => Err(HubError::Configuration(format!(
            "cannot {operation}: the CRD was not established within {} s; another CRD may use one \
             of its names",
            CRD_ESTABLISHMENT_TIMEOUT.as_secs()
        ))),
    }
}

async fn get_or_create_object(
    client: &Client,
    resource: KnownResource,
    mut object: Value,
) -> Result<Value, HubError> {
    object["apiVersion"] = resource.api_version.into();
    object["kind"] = resource.kind.into();
    let operation = format!("create {}", object.to_key());
    let path = build_object_path(resource, object.namespace(), object.name());
    if let Some(existing) = client
        .get_object(&path)
        .await
        .map_err(wrap_request_error(&operation))?
    {
        return Ok(existing);
    }
    let collection = ServedResource::from(resource).build_collection_path(object.namespace());
    let result = match client
        .request_json(ApiRequest::create(collection, &object))
        .await
    {
        // Another hub process created the object concurrently.
        Err(error) if error.is_conflict() => client.request_json(ApiRequest::get(path)).await,
        result => result,
    };
    result.map_err(wrap_request_error(operation))
}

async fn ensure_identity(
    client: &Client,
    requested_id: Option<&str>,
    previous_identity: Option<&HubIdentity>,
    cluster_uid: String,
) -> Result<HubIdentity, HubError> {
    let mut random_bytes = [0; 40];
    getrandom::fill(&mut random_bytes).map_err(|error| {
        HubError::Configuration(format!(
            "cannot generate the hub's ID and hash key: {error}"
        ))
    })?;
    let id = requested_id
        .or(previous_identity.map(|identity| identity.id.as_str()))
        .map_or_else(|| hex::encode(&random_bytes[..8]), str::to_owned);
    let hash_key = previous_identity.map_or_else(
        || hex::encode(&random_bytes[8..]),
        |identity| identity.hash_key.clone(),
    );
    let new_secret = json!({
        "metadata": {"namespace": labels::SYSTEM_NAMESPACE, "name": labels::IDENTITY_SECRET},
        "stringData": {"id": id, "hashKey": hash_key},
    });
    let secret = get_or_create_object(client, api::SECRET, new_secret).await?;

    let key = api::SECRET.build_key(labels::SYSTEM_NAMESPACE, labels::IDENTITY_SECRET);
    let read_field = |field: &str| {
        decode_secret_text(&secret, field)
            .filter(|text| !text.is_empty())
            .ok_or_else(|| {
                HubError::Configuration(format!(
                    "data.{field} of {key} is missing, empty or not UTF-8"
                ))
            })
    };
    let id = parse_hub_id(&read_field("id")?)
        .map_err(|cause| HubError::Configuration(format!("data.id of {key} {cause}")))?;
    if let Some(requested_id) = requested_id.filter(|requested_id| *requested_id != id) {
        return Err(HubError::Configuration(format!(
            "--hub-id is {requested_id}, but this hub already has the id {id}: delete {key} if \
             the hub has not propagated any object"
        )));
    }
    Ok(HubIdentity {
        id,
        hash_key: read_field("hashKey")?,
        cluster_uid,
    })
}

/// Whether the hub has a Node, or the ServiceAccount of kube-controller-manager's Deployment
/// controller.
async fn is_workload_cluster(client: &Client) -> Result<bool, HubError> {
    let nodes: Value = client
        .request_json(ApiRequest::get("/api/v1/nodes").with_param("limit", "1"))
        .await
        .map_err(wrap_request_error("list the hub's Nodes"))?;
    let service_account = client
        .get_object(build_object_path(
            api::SERVICE_ACCOUNT,
            "kube-system",
            "deployment-controller",
        ))
        .await
        .map_err(wrap_request_error(
            "read ServiceAccount kube-system/deployment-controller",
        ))?;
    Ok(!as_items(&nodes["items"]).is_empty() || service_account.is_some())
}
