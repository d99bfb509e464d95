//! Reads one member of a replicated database, and keeps its route to the primary current.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde_json::Value;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::routes::RouteWriter;
use crate::api::exec::ExecCommand;
use crate::api::object::{ObjectExt, ObjectKey, as_items};
use crate::api::replication::{Exposure, PeerEndpoint, Topology};
use crate::api::{self, DecodeError, KnownResource};
use crate::controller::federation::FederationContext;
use crate::database::render::cross_cluster::{
    APPROVED_REVISION, SCRIPTS_DIRECTORY, SCRIPTS_HASH, format_peer_service_name,
};
use crate::database::render::labels::{GROUP, INSTANCE};
use crate::federation::replication::{MemberObservation, PatroniStore, PodObservation, PodReport};
use crate::runtime::client::{Client, Error, ListQuery, build_object_path};

/// A member that takes longer to answer is unreachable.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const REPORT_TIMEOUT: Duration = Duration::from_secs(8);
/// How long a new observer waits for the hub's first probe of its member.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);
const LEADER_POLL_INTERVAL: Duration = Duration::from_millis(200);
const POSTGRESQL_PORT: u32 = 5432;

/// What the controller tells an observer. A notification starts an observation at once.
#[derive(Clone, PartialEq)]
pub(super) struct ObserverInput {
    pub(super) topology: Option<Topology>,
    pub(super) interval: Duration,
    /// Whether a change of the leader's replication state also starts one. A command in every pod at
    /// that rate would slow down the servers that a promotion waits for.
    pub(super) polls_leader: bool,
}

/// One observation, with the objects that a write needs.
#[derive(Default)]
pub(super) struct MemberSnapshot {
    pub(super) observation: MemberObservation,
    /// Null until it exists.
    pub(super) stateful_set: Value,
}

impl MemberSnapshot {
    pub(super) fn get_update_revision(&self) -> Option<&str> {
        self.stateful_set["status"]["updateRevision"].as_str()
    }

    /// The StatefulSet's revision, if its pods wait for an approval.
    pub(super) fn get_pending_update(&self) -> Option<&str> {
        let approved = self.stateful_set.get_annotation(APPROVED_REVISION)?;
        self.get_update_revision()
            .filter(|revision| *revision != approved)
    }

    /// The path of the ConfigMap in which Patroni stores `key`.
    pub(super) fn build_store_path(&self, key: &str) -> String {
        let name = format!("{}-patroni-{key}", self.stateful_set.name());
        build_object_path(api::CONFIG_MAP, self.stateful_set.namespace(), &name)
    }

    fn build_report_command(&self) -> ExecCommand {
        self.build_exec_command(&[&format!("{SCRIPTS_DIRECTORY}/report.sh")])
    }

    pub(super) fn build_exec_command(&self, command: &[&str]) -> ExecCommand {
        let container = &self.stateful_set["spec"]["template"]["spec"]["containers"][0];
        ExecCommand {
            container: container["name"].as_str().unwrap_or_default().to_owned(),
            command: command.iter().map(|word| (*word).to_owned()).collect(),
        }
    }
}

/// Runs `request`, which fails after [`REQUEST_TIMEOUT`].
pub(super) async fn limit_duration<T>(
    request: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    (timeout(REQUEST_TIMEOUT, request).await).unwrap_or(Err(Error::TimedOut(REQUEST_TIMEOUT)))
}

pub(super) fn decode_store(config_map: &Value) -> Result<PatroniStore, Error> {
    PatroniStore::from_config_map(config_map).map_err(|error| {
        Box::new(DecodeError::new(
            config_map.to_key(),
            "annotation config",
            &error,
        ))
        .into()
    })
}

/// Lists the objects of `resource` that belong to `database`.
pub(super) async fn list_database_objects(
    client: &Client,
    resource: KnownResource,
    database: &ObjectKey,
) -> Result<Vec<Value>, Error> {
    let query = ListQuery {
        namespace: database.namespace().to_owned(),
        label_selector: format!("{INSTANCE}={}", database.name()),
        ..ListQuery::new(resource)
    };
    limit_duration(client.list_objects(&query)).await
}

pub(super) async fn observe_member(
    context: Arc<FederationContext>,
    (cluster, database, expose): (String, ObjectKey, Exposure),
    mut inputs: watch::Receiver<ObserverInput>,
    snapshots: mpsc::Sender<(String, Option<MemberSnapshot>)>,
) {
    let deadline = Instant::now() + CONNECTION_TIMEOUT;
    while context.get_member_client(&cluster).is_none() && Instant::now() < deadline {
        sleep(Duration::from_millis(100)).await;
    }
    let mut routes = RouteWriter::new(&cluster, &database);
    loop {
        let input = inputs.borrow_and_update().clone();
        let (mut snapshot, mut probe) = (None, None);
        if let Some((_, client)) = context.get_member_client(&cluster) {
            let read = async {
                let (mut snapshot, pods, services) = read_objects(&client, &database).await?;
                let route = async {
                    let store = snapshot.observation.store.as_ref();
                    // A restored hub has yet to adopt a later record.
                    if let Some(record) = store.and_then(|store| store.record.as_ref())
                        && let Some(topology) = &input.topology
                        && topology.get_version() >= record.get_version()
                    {
                        routes.write_routes(&client, topology, &services).await;
                    }
                };
                let command = snapshot.build_report_command();
                let reports = join_all(pods.iter().map(|pod| read_report(&client, &command, pod)));
                let ((), reports) = tokio::join!(route, reports);
                for (pod, report) in snapshot.observation.pods.iter_mut().zip(reports) {
                    pod.report = report;
                }
                if input.polls_leader {
                    probe = LeaderProbe::new(&client, &snapshot, &pods);
                }
                snapshot.observation.endpoint = find_endpoint(expose, &snapshot, &pods, &services);
                Ok::<_, Error>(snapshot)
            };
            let log_error =
                |error: &Error| tracing::debug!(%error, cluster, "cannot read the member");
            snapshot = read.await.inspect_err(log_error).ok();
        }
        if snapshots.send((cluster.clone(), snapshot)).await.is_err() {
            return;
        }
        let wait_for_leader = async {
            match &probe {
                Some(probe) => probe.wait_for_change().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            _ = timeout(input.interval, inputs.changed()) => {}
            () = wait_for_leader => {}
        }
    }
}

/// Detects that the leader pod has stopped, started, detached or been promoted.
struct LeaderProbe {
    client: Client,
    pod: Value,
    command: ExecCommand,
    state: Option<[bool; 4]>,
}

impl LeaderProbe {
    fn new(client: &Client, snapshot: &MemberSnapshot, pods: &[Value]) -> Option<Self> {
        let leader = snapshot.observation.find_leader()?;
        Some(Self {
            client: client.clone(),
            pod: pods.iter().find(|pod| pod.name() == leader.name)?.clone(),
            command: snapshot.build_report_command(),
            state: leader.report.as_ref().map(Self::extract_state),
        })
    }

    fn extract_state(report: &PodReport) -> [bool; 4] {
        [
            report.is_in_recovery,
            report.is_streaming,
            report.has_remote_upstream,
            report.is_fully_replayed && !report.is_streaming,
        ]
    }

    async fn wait_for_change(&self) {
        loop {
            sleep(LEADER_POLL_INTERVAL).await;
            let report = read_report(&self.client, &self.command, &self.pod).await;
            if report.as_ref().map(Self::extract_state) != self.state {
                return;
            }
        }
    }
}

/// Returns a snapshot without reports and endpoint, its pods, and the database's Services.
async fn read_objects(
    client: &Client,
    database: &ObjectKey,
) -> Result<(MemberSnapshot, Vec<Value>, Vec<Value>), Error> {
    let list_objects = |resource| list_database_objects(client, resource, database);
    let (stateful_sets, mut pods, services) = tokio::try_join!(
        list_objects(api::STATEFUL_SET),
        list_objects(api::POD),
        list_objects(api::SERVICE)
    )?;
    let mut snapshot = MemberSnapshot::default();
    let Some(stateful_set) =
        (stateful_sets.into_iter()).find(|set| set.get_annotation(GROUP).is_some())
    else {
        return Ok((snapshot, Vec::new(), services));
    };
    // The pods of Jobs have the instance label too.
    pods.retain(|pod| {
        let owners = as_items(&pod["metadata"]["ownerReferences"]);
        owners
            .iter()
            .any(|owner| owner["uid"] == stateful_set["metadata"]["uid"])
    });
    snapshot.stateful_set = stateful_set;
    let read_store = |key| limit_duration(client.get_object(snapshot.build_store_path(key)));
    let (config, leader) = tokio::try_join!(read_store("config"), read_store("leader"))?;
    let leader = leader
        .as_ref()
        .and_then(|leader| leader.get_annotation("leader"));
    let (spec, status) = (
        &snapshot.stateful_set["spec"],
        &snapshot.stateful_set["status"],
    );
    let build_pod = |pod: &Value| PodObservation {
        name: pod.name().to_owned(),
        is_leader: leader == Some(pod.name()),
        report: None,
    };
    snapshot.observation = MemberObservation {
        store: config.as_ref().map(decode_store).transpose()?,
        has_replicated_template: spec["template"].get_annotation(SCRIPTS_HASH).is_some(),
        replicas: (spec["replicas"]
            .as_u64()
            .and_then(|count| count.try_into().ok()))
        .unwrap_or(1),
        is_updated: status["observedGeneration"] == snapshot.stateful_set.generation()
            && status["updatedReplicas"] == spec["replicas"]
            && status["readyReplicas"] == spec["replicas"],
        pods: pods.iter().map(build_pod).collect(),
        endpoint: None,
    };
    Ok((snapshot, pods, services))
}

async fn read_report(client: &Client, command: &ExecCommand, pod: &Value) -> Option<PodReport> {
    if pod["status"]["phase"] != "Running" || has_lost_node(pod) {
        return None;
    }
    let output = client.exec_command(pod.namespace(), pod.name(), command, REPORT_TIMEOUT);
    serde_json::from_str(&output.await.ok()??).ok()
}

/// Only the node controller makes a pod unready while all its containers are reported as ready.
fn has_lost_node(pod: &Value) -> bool {
    let has_status = |type_: &str, status: &str| {
        let conditions = as_items(&pod["status"]["conditions"]);
        (conditions.iter())
            .any(|condition| condition["type"] == type_ && condition["status"] == status)
    };
    has_status("Ready", "False") && has_status("ContainersReady", "True")
}

fn find_endpoint(
    expose: Exposure,
    snapshot: &MemberSnapshot,
    pods: &[Value],
    services: &[Value],
) -> Option<PeerEndpoint> {
    let name = format_peer_service_name(snapshot.stateful_set.name());
    let service = services.iter().find(|service| service.name() == name);
    let read_port = |field: &str| {
        service?["spec"]["ports"][0][field]
            .as_u64()?
            .try_into()
            .ok()
    };
    let list_pod_addresses = |field: &str| -> Vec<&str> {
        let pods = pods.iter().filter(|pod| !has_lost_node(pod));
        pods.filter_map(|pod| pod["status"][field].as_str())
            .collect()
    };
    let (mut hosts, port) = match expose {
        Exposure::LoadBalancer => {
            let ingresses = as_items(&service?["status"]["loadBalancer"]["ingress"]).iter();
            let hosts =
                ingresses.filter_map(|item| item["ip"].as_str().or(item["hostname"].as_str()));
            (hosts.collect(), read_port("port")?)
        }
        Exposure::NodePort => (list_pod_addresses("hostIP"), read_port("nodePort")?),
        Exposure::MultiClusterService => (list_pod_addresses("podIP"), POSTGRESQL_PORT),
    };
    hosts.sort_unstable();
    hosts.dedup();
    let lists_pods = expose == Exposure::MultiClusterService;
    if lists_pods {
        let leader = &snapshot.observation.find_leader()?.name;
        let address = &pods.iter().find(|pod| pod.name() == leader)?["status"]["podIP"];
        hosts.sort_by_key(|host| address != host);
    }
    (!hosts.is_empty()).then(|| PeerEndpoint {
        hosts: hosts.into_iter().map(str::to_owned).collect(),
        port,
        lists_pods,
    })
}
