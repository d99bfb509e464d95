//! The identity of a cluster.

use serde_json::Value;

use super::client::{ApiRequest, Client, Error, build_object_path};
use crate::api::NAMESPACE;
use crate::api::object::ObjectExt;

/// Reads the UID of the `kube-system` namespace, which changes only when etcd is recreated.
pub(crate) async fn read_cluster_uid(client: &Client) -> Result<String, Error> {
    let request = ApiRequest::get(build_object_path(NAMESPACE, "", "kube-system"));
    let namespace: Value = client.request_json(request).await?;
    Ok(namespace.get_metadata_field("uid").to_owned())
}
