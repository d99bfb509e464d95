//! A model of three clusters with two pods each, which follow the configuration that the hub writes.
//! Every read, write and WAL transfer is a step of its own, so a seed can interleave them freely.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde_json::{Value, json};

use crate::api::replication::{
    Exposure, PeerEndpoint, PromotionRequest, PromotionType, ReplicationMode, ReplicationSpec,
    ReplicationStatus, Topology, WalPosition,
};
use crate::federation::replication::record::format_slot_name;
use crate::federation::replication::{
    DecisionInput, MemberObservation, MemberObservations, PatroniStore, PodObservation, PodReport,
    Timers, build_status, build_store_annotations, decide_next_step, is_record_due,
};

pub(super) const NAMES: [&str; 3] = ["eu", "us", "ap"];
pub(super) const EU: usize = 0;
pub(super) const US: usize = 1;
pub(super) const AP: usize = 2;
const SYSTEM_ID: &str = "7000000000";

/// A WAL record: its timeline, and an id that no other record has.
type WalRecord = (u64, u64);

/// Patroni's configuration, as the pods' scripts interpret it.
#[derive(Clone)]
struct PatroniConfig {
    topology: Topology,
    is_standby: bool,
    upstream: Option<usize>,
    /// Applies to every pod of the cluster.
    has_restore_command: bool,
    voter_slots: Option<Vec<String>>,
}

#[derive(Clone, Default)]
pub(super) struct Pod {
    wal: Vec<WalRecord>,
    volume_id: u64,
    applied_fence: u64,
    config: Option<PatroniConfig>,
    pub(super) is_down: bool,
    pub(super) is_primary: bool,
    is_streaming: bool,
    /// The length of the WAL that each standby cluster has confirmed.
    confirmed_lengths: BTreeMap<String, usize>,
}

#[derive(Clone, Default)]
pub(super) struct Cluster {
    pub(super) pods: [Pod; 2],
    leader: usize,
    last_timeline: u64,
    config: Option<PatroniConfig>,
    pub(super) system_id: String,
    pub(super) is_cut_from_hub: bool,
    pub(super) is_cut_from_peers: bool,
    pub(super) is_destroyed: bool,
}

pub(super) struct World {
    pub(super) clusters: [Cluster; 3],
    pub(super) spec: ReplicationSpec,
    pub(super) status: ReplicationStatus,
    pub(super) placement: BTreeSet<String>,
    pub(super) is_primary_evicted: bool,
    /// Why the last decision did not accept the policy.
    pub(super) rejection: Option<String>,
    pub(super) acknowledged: BTreeSet<WalRecord>,
    pub(super) request: Option<PromotionRequest>,
    observations: MemberObservations,
    timers: Timers,
    pub(super) now: Duration,
    next_id: u64,
}

impl Pod {
    fn get_position(&self) -> WalPosition {
        WalPosition {
            timeline: self.wal.last().map_or(0, |record| record.0),
            lsn: self.wal.len() as u64,
        }
    }
}

impl World {
    pub(super) fn new(mode: ReplicationMode) -> Self {
        let mut clusters: [Cluster; 3] = Default::default();
        clusters[EU].system_id = SYSTEM_ID.into();
        Self {
            clusters,
            spec: ReplicationSpec {
                database: "orders".into(),
                initial_primary: NAMES[EU].into(),
                mode,
                expose: Exposure::LoadBalancer,
                replace_data: Vec::new(),
            },
            status: ReplicationStatus::default(),
            placement: NAMES.map(str::to_owned).into(),
            is_primary_evicted: false,
            rejection: None,
            acknowledged: BTreeSet::new(),
            request: None,
            observations: MemberObservations::new(),
            timers: Timers::default(),
            now: Duration::ZERO,
            next_id: 0,
        }
    }

    pub(super) fn new_converged(mode: ReplicationMode) -> Self {
        let mut world = Self::new(mode);
        world.run_rounds(20);
        assert!(world.is_ready(), "{:?}", world.status);
        world
    }

    pub(super) fn is_ready(&self) -> bool {
        let conditions = &self.status.conditions;
        !conditions.is_empty() && conditions.iter().all(|condition| condition.is_true())
    }

    pub(super) fn get_topology(&self) -> &Topology {
        self.status.topology.as_ref().unwrap()
    }

    pub(super) fn get_primary_index(&self) -> usize {
        find_index(&self.get_topology().primary).unwrap()
    }

    fn allocate_id(&mut self) -> u64 {
        self.next_id += 1;
        self.next_id
    }

    pub(super) fn submit_request(
        &mut self,
        type_: PromotionType,
        target: usize,
        accept_data_loss: bool,
    ) {
        self.request = Some(PromotionRequest {
            id: self.allocate_id().to_string(),
            type_,
            cluster: NAMES[target].into(),
            epoch: self.get_topology().epoch,
            accept_data_loss,
        });
    }

    /// The leader of cluster `source`, if the leader of cluster `index` can reach it.
    fn find_remote_leader(&self, index: usize, source: usize) -> Option<&Pod> {
        let is_connected = |cluster: &Cluster| !cluster.is_cut_from_peers && !cluster.is_destroyed;
        let [own, remote] = [index, source].map(|index| &self.clusters[index]);
        Some(&remote.pods[remote.leader]).filter(|pod| {
            is_connected(own) && is_connected(remote) && !pod.is_down && !pod.wal.is_empty()
        })
    }

    /// The cluster from which the leader of cluster `index` receives WAL.
    fn find_streaming_source(&self, index: usize) -> Option<usize> {
        let cluster = &self.clusters[index];
        let leader = &cluster.pods[cluster.leader];
        (leader.config.as_ref()?.upstream).filter(|source| {
            leader.is_streaming
                && !leader.is_down
                && self.find_remote_leader(index, *source).is_some()
        })
    }

    fn build_report(&self, index: usize, ordinal: usize) -> Option<PodReport> {
        let cluster = &self.clusters[index];
        let pod = &cluster.pods[ordinal];
        let config = pod
            .config
            .as_ref()
            .filter(|_| !pod.is_down && !pod.wal.is_empty())?;
        let is_leader = cluster.leader == ordinal;
        let standbys =
            (0..3).filter(|other| is_leader && self.find_streaming_source(*other) == Some(index));
        Some(PodReport {
            revision: config.topology.revision,
            is_in_recovery: !pod.is_primary,
            position: pod.get_position(),
            is_streaming: pod.is_streaming
                && (!is_leader || self.find_streaming_source(index).is_some()),
            has_remote_upstream: config.has_restore_command
                || (is_leader && config.upstream.is_some()),
            is_fully_replayed: true,
            volume_id: format!("{ordinal}/{}", pod.volume_id),
            last_commit_time: None,
            synchronous_slots: config.voter_slots.clone().unwrap_or_default(),
            lag_by_slot: standbys
                .map(|other| (format_slot_name(NAMES[other]), 0))
                .collect(),
        })
    }

    fn read_store(&self, index: usize) -> Option<PatroniStore> {
        let cluster = &self.clusters[index];
        (!cluster.is_cut_from_hub && !cluster.is_destroyed).then(|| PatroniStore {
            system_id: cluster.system_id.clone(),
            record: cluster
                .config
                .as_ref()
                .map(|config| config.topology.clone()),
        })
    }

    pub(super) fn observe_member(&mut self, index: usize) {
        let Some(store) = self.read_store(index) else {
            self.observations.remove(NAMES[index]);
            return;
        };
        let build_pod = |ordinal: usize| PodObservation {
            name: ordinal.to_string(),
            is_leader: self.clusters[index].leader == ordinal,
            report: self.build_report(index, ordinal),
        };
        let observation = MemberObservation {
            store: Some(store),
            has_replicated_template: true,
            replicas: 2,
            is_updated: true,
            pods: (0..2).map(build_pod).collect(),
            endpoint: Some(PeerEndpoint {
                hosts: vec![NAMES[index].into()],
                port: 5432,
                lists_pods: false,
            }),
        };
        self.observations.insert(NAMES[index].into(), observation);
    }

    pub(super) fn store_decision(&mut self) {
        let input = DecisionInput {
            spec: &self.spec,
            status: &self.status,
            request: self.request.as_ref(),
            placement: &self.placement,
            is_primary_evicted: self.is_primary_evicted,
            pending_update: None,
            members: &self.observations,
            now: self.now,
        };
        let status = decide_next_step(input, &mut self.timers)
            .map(|decision| build_status(&input, &decision));
        self.rejection = status.map(|status| self.status = status).err();
    }

    pub(super) fn write_record(&mut self, index: usize) {
        let name = NAMES[index];
        let (Some(topology), Some(observed), Some(store)) = (
            &self.status.topology,
            self.observations.get(name),
            self.read_store(index),
        ) else {
            return;
        };
        let config_map = json!({"metadata": {"annotations": {"initialize": store.system_id}}});
        let member = MemberObservation {
            store: Some(store),
            ..observed.clone()
        };
        if !is_record_due(topology, name, &member) {
            return;
        }
        let annotations = build_store_annotations(topology, name, &config_map).unwrap();
        let config: Value = serde_json::from_str(annotations["config"].as_str().unwrap()).unwrap();
        let cluster = &mut self.clusters[index];
        if let Some(system_id) = annotations["initialize"].as_str() {
            cluster.system_id = system_id.into();
        }
        cluster.config = Some(PatroniConfig {
            topology: serde_json::from_value(config["pennant"]["topology"].clone()).unwrap(),
            is_standby: config["standby_cluster"].is_object(),
            upstream: config["standby_cluster"]["host"]
                .as_str()
                .and_then(find_index),
            has_restore_command: config["standby_cluster"]["restore_command"].is_string(),
            voter_slots: serde_json::from_value(config["pennant"]["voterSlots"].clone()).unwrap(),
        });
    }

    pub(super) fn restart_hub(&mut self) {
        self.timers = Timers::default();
        (0..3).for_each(|index| self.observe_member(index));
    }

    pub(super) fn replace_volume(&mut self, index: usize, ordinal: usize) {
        let volume_id = self.allocate_id();
        let pod = &mut self.clusters[index].pods[ordinal];
        (pod.wal, pod.volume_id, pod.is_streaming) = (Vec::new(), volume_id, false);
    }

    /// One iteration of Patroni's loop.
    pub(super) fn run_patroni(&mut self, index: usize, ordinal: usize) {
        let id = self.allocate_id();
        let cluster = &mut self.clusters[index];
        let pod = &mut cluster.pods[ordinal];
        let Some(config) = cluster.config.clone().filter(|_| !pod.is_down) else {
            return;
        };
        if pod.config.as_ref().map(|last| last.upstream) != Some(config.upstream) {
            pod.is_streaming = false;
        }
        pod.config = Some(config.clone());
        if config.is_standby {
            pod.is_primary = false;
        } else if cluster.leader == ordinal && !pod.is_primary {
            if Some(pod.get_position()) < config.topology.start_position {
                cluster.leader = 1 - ordinal;
                return;
            }
            cluster.last_timeline = cluster.last_timeline.max(pod.get_position().timeline) + 1;
            pod.wal.push((cluster.last_timeline, id));
            pod.confirmed_lengths.clear();
            (pod.is_primary, pod.is_streaming) = (true, false);
        }
        if let Some(fence) = config.topology.fences.get(NAMES[index])
            && std::mem::replace(&mut pod.applied_fence, fence.revision) != fence.revision
            && fence
                .position
                .is_none_or(|position| pod.get_position().timeline > position.timeline)
        {
            self.replace_volume(index, ordinal);
        }
    }

    /// Copies WAL from the pod's upstream. A diverged pod is rewound only from a primary.
    pub(super) fn stream_wal(&mut self, index: usize, ordinal: usize) {
        let cluster = &self.clusters[index];
        let pod = &cluster.pods[ordinal];
        let Some(config) = pod
            .config
            .as_ref()
            .filter(|_| !pod.is_down && !pod.is_primary)
        else {
            return;
        };
        let remote = config
            .upstream
            .and_then(|source| self.find_remote_leader(index, source));
        let is_leader = cluster.leader == ordinal;
        let local =
            Some(&cluster.pods[cluster.leader]).filter(|pod| !pod.is_down && !pod.wal.is_empty());
        let source = if is_leader { remote } else { local };
        let is_in_primary = |wal: &[WalRecord]| {
            remote.is_some_and(|remote| remote.is_primary && remote.wal.starts_with(wal))
        };
        let wal = source
            .filter(|source| {
                source.wal.starts_with(&pod.wal)
                    || source.is_primary
                    || (is_in_primary(&source.wal) && !is_in_primary(&pod.wal))
            })
            .map(|source| source.wal.clone());
        let upstream = config.upstream.filter(|_| is_leader);
        self.clusters[index].pods[ordinal].is_streaming = wal.is_some();
        let Some(wal) = wal else { return };
        if let Some(source) = upstream {
            let source = &mut self.clusters[source];
            (source.pods[source.leader].confirmed_lengths)
                .insert(format_slot_name(NAMES[index]), wal.len());
        }
        self.clusters[index].system_id = SYSTEM_ID.into();
        self.clusters[index].pods[ordinal].wal = wal;
    }

    pub(super) fn append_write(&mut self, index: usize) {
        let id = self.allocate_id();
        let cluster = &mut self.clusters[index];
        let pod = &mut cluster.pods[cluster.leader];
        if pod.is_primary && !pod.is_down && !cluster.is_destroyed {
            pod.wal.push((pod.get_position().timeline, id));
        }
    }

    /// Acknowledges the writes that the local replica and a voter have. Returns false if their
    /// primary lacks a write that was acknowledged earlier.
    #[must_use]
    pub(super) fn acknowledge_writes(&mut self, index: usize) -> bool {
        let cluster = &self.clusters[index];
        let (pod, replica) = (
            &cluster.pods[cluster.leader],
            &cluster.pods[1 - cluster.leader],
        );
        let Some(config) = (pod.config.as_ref())
            .filter(|_| pod.is_primary && !pod.is_down && !cluster.is_destroyed)
        else {
            return true;
        };
        let remote_length = config.voter_slots.as_ref().map_or(usize::MAX, |slots| {
            let lengths = slots
                .iter()
                .filter_map(|slot| pod.confirmed_lengths.get(slot));
            lengths.copied().max().unwrap_or(0)
        });
        let replicated = pod
            .wal
            .iter()
            .zip(&replica.wal)
            .take_while(|(own, other)| own == other);
        let confirmed: Vec<_> = replicated
            .take(remote_length)
            .map(|(record, _)| *record)
            .collect();
        let previous_count = self.acknowledged.len();
        self.acknowledged.extend(confirmed);
        self.acknowledged.len() == previous_count || self.has_acknowledged_writes(index)
    }

    pub(super) fn has_acknowledged_writes(&self, index: usize) -> bool {
        let cluster = &self.clusters[index];
        let wal = &cluster.pods[cluster.leader].wal;
        wal.iter()
            .filter(|record| self.acknowledged.contains(record))
            .count()
            == self.acknowledged.len()
    }

    /// Moves the leader lock. In a primary's cluster, Patroni's quorum requires the acknowledged WAL.
    pub(super) fn fail_over_locally(&mut self, index: usize) {
        let cluster = &mut self.clusters[index];
        let (leader, replica) = (
            &cluster.pods[cluster.leader],
            &cluster.pods[1 - cluster.leader],
        );
        let last_acknowledged = leader
            .wal
            .iter()
            .rfind(|record| self.acknowledged.contains(record));
        let is_standby = cluster
            .config
            .as_ref()
            .is_some_and(|config| config.is_standby);
        if !replica.is_down
            && !replica.wal.is_empty()
            && (is_standby || last_acknowledged.is_none_or(|record| replica.wal.contains(record)))
        {
            cluster.pods[cluster.leader].is_primary = false;
            cluster
                .pods
                .iter_mut()
                .for_each(|pod| pod.is_streaming = false);
            cluster.leader = 1 - cluster.leader;
            // Patroni reads its configuration together with the lock.
            let ordinal = cluster.leader;
            self.run_patroni(index, ordinal);
        }
    }

    /// Lets every cluster take one write and replicate it.
    pub(super) fn run_members(&mut self) {
        for index in 0..3 {
            (0..2).for_each(|ordinal| self.run_patroni(index, ordinal));
            self.append_write(index);
        }
        for index in 0..3 {
            let leader = self.clusters[index].leader;
            self.stream_wal(index, leader);
            self.stream_wal(index, 1 - leader);
        }
        for (index, name) in NAMES.iter().enumerate() {
            assert!(
                self.acknowledge_writes(index),
                "{name} lacks an acknowledged write"
            );
        }
    }

    /// Lets the hub observe and decide, two seconds later.
    pub(super) fn run_hub(&mut self) {
        self.now += Duration::from_secs(2);
        (0..3).for_each(|index| self.observe_member(index));
        self.store_decision();
    }

    pub(super) fn run_rounds(&mut self, round_count: usize) {
        for _ in 0..round_count {
            self.run_hub();
            (0..3).for_each(|index| self.write_record(index));
            self.run_members();
        }
    }
}

fn find_index(name: &str) -> Option<usize> {
    NAMES.iter().position(|known| *known == name)
}
