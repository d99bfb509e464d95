//! What the hub has read from each member of a replicated database.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use crate::api::object::{ObjectExt, compute_digest};
use crate::api::replication::{PeerEndpoint, Topology, WalPosition};

/// By cluster. An unreachable member has no entry.
pub(crate) type MemberObservations = BTreeMap<String, MemberObservation>;

/// One reachable member.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct MemberObservation {
    /// `None` until the database's objects exist on the member.
    pub(crate) store: Option<PatroniStore>,
    /// Whether new pods have the replication scripts.
    pub(crate) has_replicated_template: bool,
    /// The StatefulSet's replica count.
    pub(crate) replicas: usize,
    /// Whether every pod is ready and has the StatefulSet's current template.
    pub(crate) is_updated: bool,
    pub(crate) pods: Vec<PodObservation>,
    /// `None` while the member has no address for its peers.
    pub(crate) endpoint: Option<PeerEndpoint>,
}

/// The annotations of Patroni's `config` ConfigMap.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PatroniStore {
    /// Empty until a pod has started with data.
    pub(crate) system_id: String,
    /// The member's copy of the topology.
    pub(crate) record: Option<Topology>,
}

impl PatroniStore {
    /// Fails if the configuration or its record is malformed, which must not be overwritten.
    pub(crate) fn from_config_map(config_map: &Value) -> Result<Self, serde_json::Error> {
        let config: Value =
            serde_json::from_str(config_map.get_annotation("config").unwrap_or("{}"))?;
        Ok(Self {
            system_id: (config_map.get_annotation("initialize").unwrap_or_default()).to_owned(),
            record: Option::deserialize(&config["pennant"]["topology"])?,
        })
    }
}

/// One pod of the database.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PodObservation {
    pub(crate) name: String,
    /// Whether it holds Patroni's leader lock.
    pub(crate) is_leader: bool,
    /// `None` if its server did not respond.
    pub(crate) report: Option<PodReport>,
}

/// The output of `report.sh` in one pod.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PodReport {
    /// The revision of the topology that the pod's Patroni has read.
    pub(crate) revision: u64,
    pub(crate) is_in_recovery: bool,
    /// What a standby has replayed, or a primary has flushed.
    pub(crate) position: WalPosition,
    pub(crate) is_streaming: bool,
    /// Whether it is connected to another cluster, or configured to read from one or the archive.
    pub(crate) has_remote_upstream: bool,
    /// Whether it has replayed all WAL on its volume.
    pub(crate) is_fully_replayed: bool,
    /// Changes when the data directory is replaced.
    pub(crate) volume_id: String,
    /// The time of the last commit that a standby has replayed since it started.
    pub(crate) last_commit_time: Option<Timestamp>,
    /// The clusters in `synchronous_standby_names`, by slot name.
    pub(crate) synchronous_slots: Vec<String>,
    /// The bytes that each streaming cluster has not replayed, by slot name.
    pub(crate) lag_by_slot: BTreeMap<String, u64>,
}

impl PodReport {
    /// Whether the pod has read `revision`, and its position can advance only to a local peer's.
    fn is_detached_since(&self, revision: u64) -> bool {
        self.revision >= revision
            && self.is_in_recovery
            && !self.has_remote_upstream
            && self.is_fully_replayed
    }
}

impl MemberObservation {
    pub(super) fn get_record(&self) -> Option<&Topology> {
        self.store.as_ref()?.record.as_ref()
    }

    pub(super) fn get_system_id(&self) -> &str {
        self.store.as_ref().map_or("", |store| &store.system_id)
    }

    pub(crate) fn find_leader(&self) -> Option<&PodObservation> {
        self.pods.iter().find(|pod| pod.is_leader)
    }

    pub(super) fn get_leader_report(&self) -> Option<&PodReport> {
        self.find_leader()?.report.as_ref()
    }

    /// The leader's report, if it accepts writes.
    pub(super) fn get_writable_report(&self) -> Option<&PodReport> {
        self.get_leader_report()
            .filter(|report| !report.is_in_recovery)
    }

    pub(super) fn iter_reports(&self) -> impl Iterator<Item = &PodReport> {
        self.pods.iter().filter_map(|pod| pod.report.as_ref())
    }

    /// Whether the leader receives WAL from another cluster. Its replicas are no evidence: they
    /// stream from it, and Patroni gives them its `restore_command`.
    pub(super) fn is_streaming(&self) -> bool {
        self.get_leader_report()
            .is_some_and(|report| report.is_streaming && report.has_remote_upstream)
    }

    /// Whether every pod has reported. Any pod can have been the leader, and hold WAL alone.
    pub(super) fn is_complete(&self) -> bool {
        self.pods.len() >= self.replicas.max(1) && self.pods.iter().all(|pod| pod.report.is_some())
    }

    /// Whether no pod can receive or write more WAL, under `revision` or a later one.
    pub(super) fn is_detached_since(&self, revision: u64) -> bool {
        self.is_complete() && (self.iter_reports()).all(|report| report.is_detached_since(revision))
    }

    pub(super) fn is_leader_detached_since(&self, revision: u64) -> bool {
        self.get_leader_report()
            .is_some_and(|report| report.is_detached_since(revision))
    }

    /// The report of the most advanced pod.
    pub(super) fn find_latest_report(&self) -> Option<&PodReport> {
        self.iter_reports().max_by_key(|report| report.position)
    }

    pub(super) fn get_position(&self) -> Option<WalPosition> {
        self.find_latest_report().map(|report| report.position)
    }

    /// Identifies the set of data directories. `None` unless every pod has reported.
    pub(super) fn compute_volume_digest(&self) -> Option<String> {
        let mut ids: Vec<_> = (self.iter_reports().map(|report| &*report.volume_id)).collect();
        ids.sort_unstable();
        self.is_complete().then(|| compute_digest(ids.join(",")))
    }

    /// Whether the member has data that was not copied from the database of `topology`.
    pub(super) fn has_independent_data(&self, topology: &Topology) -> bool {
        let system_id = self.get_system_id();
        !system_id.is_empty() && (self.get_record().is_none() || system_id != topology.system_id)
    }
}
