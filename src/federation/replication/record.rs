//! What a topology means for one member: its Patroni configuration and its route to the primary.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::observation::{MemberObservation, MemberObservations, PatroniStore};
use crate::api::object::{ObjectExt, compute_digest};
use crate::api::replication::{PeerEndpoint, PromotionType, Topology};

/// A socket directory that does not exist. Patroni needs a host to keep a cluster in standby.
const DETACHED_HOST: &str = "/detached";
const RESTORE_COMMAND: &str = "/etc/pennant-replication/restore-wal %f %p";
/// The prefix of each slot name, which the members' scripts and the role probe match.
const SLOT_PREFIX: &str = "cluster_";

/// Where a cluster's leader gets its WAL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Upstream<'a> {
    /// It is the primary.
    None,
    /// It is a standby that connects to no cluster.
    Detached,
    Cluster(&'a str),
}

pub(super) fn select_upstream<'a>(topology: &'a Topology, cluster: &str) -> Upstream<'a> {
    let is_primary = cluster == topology.primary;
    match &topology.transition {
        Some(transition) if transition.type_ == PromotionType::Failover && !is_primary => {
            let is_target = transition.target.as_deref() == Some(cluster);
            match transition.source.as_deref() {
                Some(source) if is_target && source != cluster => Upstream::Cluster(source),
                _ => Upstream::Detached,
            }
        }
        Some(transition) if transition.type_ == PromotionType::Switchover && is_primary => {
            Upstream::Detached
        }
        _ if is_primary => Upstream::None,
        _ => Upstream::Cluster(&topology.primary),
    }
}

/// The name of the replication slot of `cluster`, which is also its `application_name`.
pub(super) fn format_slot_name(cluster: &str) -> String {
    let name = cluster.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    format!("{SLOT_PREFIX}{name:.40}_{:.8}", compute_digest(cluster))
}

/// The clusters whose acknowledgements the primary may count. `None` if it needs none.
pub(super) fn list_active_voters(topology: &Topology) -> Option<Vec<&String>> {
    let quorum = topology.quorum.as_ref()?;
    let voters = quorum.voters.keys();
    Some((voters.filter(|name| !quorum.retiring.contains(*name))).collect())
}

/// The clusters that the hub observes and writes to, including former ones that still matter.
pub(crate) fn list_managed_clusters(topology: &Topology) -> BTreeSet<&String> {
    let voters = topology
        .quorum
        .iter()
        .flat_map(|quorum| quorum.voters.keys());
    (topology.clusters.keys().chain(topology.fences.keys()))
        .chain(voters)
        .chain([&topology.primary])
        .collect()
}

/// The clusters that must receive nothing else of the database until they have stored their fence.
pub(crate) fn list_unfenced_clusters(
    topology: &Topology,
    members: &MemberObservations,
) -> BTreeSet<String> {
    let is_fenced = |member: &MemberObservation| {
        member
            .get_record()
            .is_none_or(|record| record.epoch >= topology.epoch)
    };
    (topology.fences.keys())
        .filter(|cluster| !members.get(*cluster).is_some_and(is_fenced))
        .cloned()
        .collect()
}

/// Whether storing `topology` promotes `cluster`.
pub(crate) fn is_promotion(topology: &Topology, cluster: &str, store: &PatroniStore) -> bool {
    select_upstream(topology, cluster) == Upstream::None
        && (store.record.as_ref())
            .is_some_and(|record| select_upstream(record, cluster) != Upstream::None)
}

/// Whether the hub must now write `topology` to `cluster`.
pub(crate) fn is_record_due(
    topology: &Topology,
    cluster: &str,
    member: &MemberObservation,
) -> bool {
    let Some(store) = &member.store else {
        return false;
    };
    let is_replacement =
        (topology.fences.get(cluster)).is_some_and(|fence| fence.position.is_none());
    if cluster != topology.primary && member.has_independent_data(topology) {
        return is_replacement;
    }
    let Some(record) = &store.record else {
        // A primary's cluster that was rebuilt must not initialize an empty database.
        return cluster != topology.primary
            || topology.system_id.is_empty()
            || topology.system_id == store.system_id;
    };
    if record.get_version() >= topology.get_version() {
        return false;
    }
    if !is_promotion(topology, cluster, store) {
        return true;
    }
    // A demoted cluster elects its leader without a quorum. Before it is promoted again,
    // `start_position` must exclude each pod that lacks some of its WAL.
    member.find_leader().is_some()
        && (record.epoch < topology.epoch
            || (member.is_detached_since(record.revision)
                && member.get_position() <= topology.start_position))
}

/// The endpoint that the leader Service of `cluster` leads to, other than its own pods.
pub(crate) fn select_route<'a>(topology: &'a Topology, cluster: &str) -> Option<&'a PeerEndpoint> {
    // A client that connected to the demoted primary would keep a read-only session.
    let is_demoted = select_upstream(topology, &topology.primary) != Upstream::None;
    (topology.clusters.get(&topology.primary))
        .filter(|endpoint| cluster != topology.primary && !is_demoted && !endpoint.hosts.is_empty())
}

/// Builds the annotations of a merge patch that stores `topology` in Patroni's `config_map`.
pub(crate) fn build_store_annotations(
    topology: &Topology,
    cluster: &str,
    config_map: &Value,
) -> Result<Value, serde_json::Error> {
    let mut config: Map<String, Value> =
        serde_json::from_str(config_map.get_annotation("config").unwrap_or("{}"))?;
    let upstream = select_upstream(topology, cluster);
    let endpoint = match upstream {
        Upstream::Cluster(name) => topology.clusters.get(name),
        Upstream::None | Upstream::Detached => None,
    }
    .filter(|endpoint| !endpoint.hosts.is_empty());
    let is_steady = topology.transition.is_none();
    let selects_primary = is_steady && endpoint.is_some_and(|endpoint| endpoint.lists_pods);
    config.remove("standby_cluster");
    if upstream != Upstream::None {
        let mut standby = json!({
            "host": DETACHED_HOST,
            "port": 5432,
            "primary_slot_name": format_slot_name(cluster),
        });
        if let Some(endpoint) = endpoint {
            let host_count = match endpoint.lists_pods && !selects_primary {
                true => 1,
                false => endpoint.hosts.len(),
            };
            standby["host"] = endpoint.hosts[..host_count].join(",").into();
            standby["port"] = endpoint.port.into();
            if is_steady {
                standby["restore_command"] = RESTORE_COMMAND.into();
            }
        }
        config.insert("standby_cluster".into(), standby);
    }
    config.insert("slots".into(), build_slots(topology, cluster, &config));
    let voter_slots: Option<Vec<_>> = list_active_voters(topology).map(|voters| {
        let voters = voters.into_iter().filter(|_| cluster == topology.primary);
        voters.map(|name| format_slot_name(name)).collect()
    });
    let record = json!({
        "cluster": cluster,
        "slot": format_slot_name(cluster),
        "voterSlots": voter_slots,
        "selectsPrimary": selects_primary,
        "topology": topology,
    });
    config.insert("pennant".into(), record);
    let mut annotations = json!({"config": Value::Object(config).to_string()});
    let system_id = config_map.get_annotation("initialize").unwrap_or_default();
    let is_replacement =
        (topology.fences.get(cluster)).is_some_and(|fence| fence.position.is_none());
    if is_replacement && system_id != topology.system_id {
        annotations["initialize"] = json!(topology.system_id);
        annotations["history"] = Value::Null;
    }
    Ok(annotations)
}

/// Only a cluster that others stream from has their slots, since an unused slot retains WAL.
fn build_slots(topology: &Topology, cluster: &str, config: &Map<String, Value>) -> Value {
    let existing = config.get("slots").and_then(Value::as_object);
    let mut slots = existing.cloned().unwrap_or_default();
    slots.retain(|name, _| !name.starts_with(SLOT_PREFIX));
    let is_upstream = cluster == topology.primary
        || topology.transition.as_ref().is_some_and(|transition| {
            transition.type_ == PromotionType::Failover
                || transition.target.as_deref() == Some(cluster)
        });
    let peers = topology
        .clusters
        .keys()
        .filter(|name| is_upstream && *name != cluster);
    slots.extend(peers.map(|name| (format_slot_name(name), json!({"type": "physical"}))));
    Value::Object(slots)
}
