//! The EndpointSlices that lead a standby cluster's leader Services to the primary.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::{Value, json};
use tokio::time::timeout;

use super::observer::{REQUEST_TIMEOUT, limit_duration};
use crate::api::multi_cluster_service::ENDPOINT_SLICE;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::replication::{PeerEndpoint, Topology};
use crate::database::render::labels::{INSTANCE, ROLE};
use crate::federation::replication::select_route;
use crate::runtime::client::{ApiRequest, Client, Error, build_object_path, ignore_not_found};

/// Keeps Kubernetes' own controller from changing the slices.
const MANAGER: &str = "replication.pennant.dev";

pub(super) struct RouteWriter<'a> {
    cluster: &'a str,
    database: &'a ObjectKey,
    /// The last error, which is logged once.
    last_error: Option<String>,
}

impl<'a> RouteWriter<'a> {
    pub(super) fn new(cluster: &'a str, database: &'a ObjectKey) -> Self {
        Self {
            cluster,
            database,
            last_error: None,
        }
    }

    /// Gives each of `services` that selects the primary the route of `topology`.
    pub(super) async fn write_routes(
        &mut self,
        client: &Client,
        topology: &Topology,
        services: &[Value],
    ) {
        let write_all = async {
            let route = match select_route(topology, self.cluster) {
                Some(endpoint) => Some((resolve_addresses(endpoint).await?, endpoint.port)),
                None => None,
            };
            for service in services
                .iter()
                .filter(|service| service["spec"]["selector"][ROLE] == "primary")
            {
                let slice = (route.as_ref())
                    .map(|(addresses, port)| self.build_slice(service, addresses, *port));
                (limit_duration(write_slice(client, service, slice)).await)
                    .map_err(|error| error.to_string())?;
            }
            Ok::<_, String>(())
        };
        let error = write_all.await.err();
        if let Some(error) = error.as_ref().filter(|_| error != self.last_error) {
            tracing::warn!(%error, cluster = self.cluster, "cannot route the leader Service to the primary");
        }
        self.last_error = error;
    }

    fn build_slice(&self, service: &Value, addresses: &BTreeSet<IpAddr>, port: u32) -> Value {
        let is_ipv6 = service["spec"]["ipFamilies"][0] == "IPv6";
        let endpoints: Vec<_> = (addresses
            .iter()
            .filter(|address| address.is_ipv6() == is_ipv6))
        .map(|address| json!({"addresses": [address], "conditions": {"ready": true}}))
        .collect();
        let port_name = service["spec"]["ports"][0]["name"]
            .as_str()
            .unwrap_or_default();
        let owner = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "name": service.name(),
            "uid": service.get_metadata_field("uid"),
        });
        json!({
            "apiVersion": ENDPOINT_SLICE.api_version,
            "kind": ENDPOINT_SLICE.kind,
            "metadata": {
                "name": format_slice_name(service),
                "labels": {
                    "kubernetes.io/service-name": service.name(),
                    "endpointslice.kubernetes.io/managed-by": MANAGER,
                    INSTANCE: self.database.name(),
                },
                "ownerReferences": [owner],
            },
            "addressType": if is_ipv6 { "IPv6" } else { "IPv4" },
            "endpoints": endpoints,
            "ports": [{"name": port_name, "port": port, "protocol": "TCP"}],
        })
    }
}

fn format_slice_name(service: &Value) -> String {
    format!("{}-remote-primary", service.name())
}

/// kube-proxy needs addresses, and some load balancers have only a host name.
async fn resolve_addresses(endpoint: &PeerEndpoint) -> Result<BTreeSet<IpAddr>, String> {
    let host_count = if endpoint.lists_pods {
        1
    } else {
        endpoint.hosts.len()
    };
    let mut addresses = BTreeSet::new();
    for host in endpoint.hosts.iter().take(host_count) {
        let lookup = timeout(REQUEST_TIMEOUT, tokio::net::lookup_host((host.as_str(), 0))).await;
        let resolved = (lookup.map_err(std::io::Error::from).flatten())
            .map_err(|error| format!("cannot resolve {host}: {error}"))?;
        addresses.extend(resolved.map(|address| address.ip()));
    }
    Ok(addresses)
}

async fn write_slice(client: &Client, service: &Value, slice: Option<Value>) -> Result<(), Error> {
    let path = build_object_path(
        ENDPOINT_SLICE,
        service.namespace(),
        &format_slice_name(service),
    );
    let request = match (client.get_object(&*path).await?, slice) {
        (None, None) => return Ok(()),
        (Some(live), Some(slice))
            if ["endpoints", "ports"]
                .iter()
                .all(|field| live[field] == slice[field]) =>
        {
            return Ok(());
        }
        (_, Some(slice)) => ApiRequest::apply(path, slice.to_string()).with_force(),
        (Some(_), None) => ApiRequest::delete(path, None),
    };
    ignore_not_found(client.send_request(request).await).map(drop)
}
