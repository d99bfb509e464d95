//! Finds members whose pod networks overlap, which shared Services cannot tell apart.

use std::collections::BTreeMap;

use futures::future::join_all;
use ipnet::IpNet;
use serde_json::Value;

use super::diagnostics::Diagnostic;
use crate::api::NODE;
use crate::api::multi_cluster_service::{MULTI_CLUSTER_SERVICE, SERVICE_EXPORT};
use crate::api::object::{ObjectExt, as_items};
use crate::api::policy_status::FindingSeverity;
use crate::cli::clients::connect_to_member;
use crate::runtime::client::{Client, ListQuery};

/// Checks `clusters` if the hub shares any Service. A member whose nodes cannot be read, or have no
/// `podCIDRs`, is skipped.
pub(super) async fn check_pod_networks(hub: &Client, clusters: Vec<&Value>) -> Vec<Diagnostic> {
    let has_objects = async |kind| {
        hub.list_objects(&ListQuery::new(kind))
            .await
            .is_ok_and(|objects| !objects.is_empty())
    };
    if !has_objects(MULTI_CLUSTER_SERVICE).await && !has_objects(SERVICE_EXPORT).await {
        return Vec::new();
    }
    let read_networks = async |cluster: &Value| {
        let nodes = connect_to_member(hub, cluster)
            .await
            .ok()?
            .list_objects(&ListQuery::new(NODE))
            .await
            .ok()?;
        let cidrs = nodes
            .iter()
            .flat_map(|node| as_items(&node["spec"]["podCIDRs"]));
        Some(
            cidrs
                .filter_map(|cidr| Some((cidr.as_str()?.parse().ok()?, cluster.name().to_owned())))
                .collect::<Vec<_>>(),
        )
    };
    let networks = join_all(clusters.into_iter().map(read_networks)).await;
    find_overlaps(networks.into_iter().flatten().flatten().collect())
}

/// One diagnostic for each member that has a network inside another member's.
fn find_overlaps(mut networks: Vec<(IpNet, String)>) -> Vec<Diagnostic> {
    // A network then comes before all that it contains.
    networks.sort_by_key(|(network, _)| network.trunc());
    let mut diagnostics = BTreeMap::new();
    let mut enclosing: Option<&(IpNet, String)> = None;
    for entry @ (network, cluster) in &networks {
        match enclosing.filter(|(outer, _)| outer.contains(network)) {
            None => enclosing = Some(entry),
            Some((_, other)) if other == cluster => {}
            Some((outer, other)) => {
                let diagnostic = Diagnostic {
                    severity: FindingSeverity::Error,
                    subject: format!("member {cluster}"),
                    problem: format!("its pod network {network} overlaps {outer} of member {other}"),
                    remedy: "A shared Service would lead to the wrong pods. Give the members disjoint pod networks.".into(),
                };
                diagnostics.entry(cluster).or_insert(diagnostic);
            }
        }
    }
    diagnostics.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_networks_of_different_members_overlap() {
        let networks = [
            ("10.1.2.0/24", "us"),
            ("10.1.0.0/16", "eu"),
            ("10.1.3.0/24", "eu"),
            ("10.2.0.0/24", "ap"),
            ("fd00::/64", "ap"),
        ];
        let diagnostics = find_overlaps(
            networks
                .map(|(cidr, cluster)| (cidr.parse().unwrap(), cluster.to_owned()))
                .into(),
        );
        let problems: Vec<_> = diagnostics
            .iter()
            .map(|diagnostic| diagnostic.problem.as_str())
            .collect();
        assert_eq!(
            problems,
            ["its pod network 10.1.2.0/24 overlaps 10.1.0.0/16 of member eu"]
        );
    }
}
