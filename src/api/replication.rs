//! ReplicationPolicy: makes a PostgreSQL database on several members one database.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::condition::Condition;
use super::object::ObjectExt;
use super::{
    DecodeError, FieldError, KnownResource, ValidationErrors, decode_field_strictly,
    impl_display_as_serialized, is_default,
};

/// Joins the members of one database.
pub(crate) const REPLICATION_POLICY: KnownResource = KnownResource::new_namespaced(
    "pennant.dev/v1alpha1",
    "ReplicationPolicy",
    "replicationpolicies",
);
/// Annotation on a policy: a [`PromotionRequest`] as JSON.
const REQUEST_ANNOTATION: &str = "pennant.dev/promotion-request";
/// The condition that is true while the primary is writable and every standby streams from it.
pub(crate) const READY: &str = "Ready";
/// The condition that is true while the hub could replace the primary's cluster without data loss.
pub(crate) const FAILOVER_READY: &str = "FailoverReady";

/// Which database is replicated, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReplicationSpec {
    /// The database's name. Immutable.
    pub(crate) database: String,
    /// The member that takes writes first, and whose data and passwords are kept. The current
    /// primary is in the status.
    pub(crate) initial_primary: String,
    /// When a commit is acknowledged.
    #[serde(default)]
    pub(crate) mode: ReplicationMode,
    /// How the members reach each other's servers.
    pub(crate) expose: Exposure,
    /// The members whose existing, independent data is deleted and replaced with the primary's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) replace_data: Vec<String>,
}

/// When a commit is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ReplicationMode {
    /// Without waiting for another cluster.
    #[default]
    Asynchronous,
    /// Once another cluster has it. The hub fails over by itself.
    Synchronous,
}

/// How the members reach each other's servers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum Exposure {
    /// Through a Service of type LoadBalancer on each member.
    LoadBalancer,
    /// Through a Service of type NodePort, at the addresses of the pods' nodes.
    NodePort,
    /// At the pods' own addresses, which requires the network of a MultiClusterService.
    MultiClusterService,
}

impl ReplicationSpec {
    /// Decodes and validates the spec of a ReplicationPolicy.
    pub(crate) fn from_object(object: &Value) -> Result<Self, ValidationErrors> {
        let spec: Self = decode_field_strictly(object, "spec")?;
        let mut errors = Vec::new();
        for (field, value) in [
            ("spec.database", &spec.database),
            ("spec.initialPrimary", &spec.initial_primary),
        ] {
            if value.is_empty() {
                errors.push(FieldError::new(field, "must not be empty"));
            }
        }
        if spec.replace_data.contains(&spec.initial_primary) {
            let message = "must not contain spec.initialPrimary, whose data is kept";
            errors.push(FieldError::new("spec.replaceData", message));
        }
        ValidationErrors::ensure_empty(errors).map(|()| spec)
    }
}

/// The clusters of the database, and their roles.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ReplicationStatus {
    /// The generation that this status describes.
    pub(crate) observed_generation: i64,
    /// The UID of the database that `topology` describes.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) database_uid: String,
    /// Ready, and in Synchronous mode FailoverReady.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) conditions: Vec<Condition>,
    /// The last observation of each cluster, the primary first.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) clusters: Vec<ClusterReplicationStatus>,
    /// The last switchover or failover.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) promotion: Option<PromotionStatus>,
    /// The hub's decisions. Each member stores a copy, and the latest version wins.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) topology: Option<Topology>,
}

impl ReplicationStatus {
    /// Decodes the status of a ReplicationPolicy, which is empty until the hub has written one.
    pub(crate) fn from_object(object: &Value) -> Result<Self, DecodeError> {
        Option::<Self>::deserialize(&object["status"])
            .map(Option::unwrap_or_default)
            .map_err(|error| DecodeError::new(object.to_key(), "status", &error))
    }
}

/// The observed state of one cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ClusterReplicationStatus {
    /// The member's name.
    pub(crate) name: String,
    /// The role that the hub has assigned.
    pub(crate) role: ClusterRole,
    /// What the cluster's leader was last observed to do.
    pub(crate) state: ClusterState,
    /// PostgreSQL's timeline id, which each promotion increases.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) timeline: Option<u64>,
    /// The bytes of the primary's WAL that a standby has not replayed.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) lag_bytes: Option<u64>,
    /// Whether this standby can acknowledge commits.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) synchronous: bool,
    /// Why the cluster is neither Writable nor Streaming.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) message: String,
}

/// The role of a cluster.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ClusterRole {
    /// It takes writes.
    Primary,
    /// It replays the primary's WAL.
    #[default]
    Standby,
}

/// What a cluster's leader does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum ClusterState {
    /// It accepts writes.
    Writable,
    /// It receives WAL from another cluster.
    Streaming,
    /// It runs as a standby, and receives no WAL.
    Disconnected,
    /// It may have WAL that the primary lacks, and has not rejoined yet.
    Fenced,
    /// It holds the data of an independent database.
    Conflict,
    /// The cluster has no running leader.
    #[default]
    Pending,
    /// The hub cannot read the member.
    Unreachable,
}

/// A user's request to make another cluster the primary.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PromotionRequest {
    /// Identifies the request in [`PromotionStatus`].
    pub(crate) id: String,
    #[serde(rename = "type")]
    pub(crate) type_: PromotionType,
    /// The cluster to promote.
    pub(crate) cluster: String,
    /// The epoch that the user saw, so that a restored hub does not repeat the request.
    pub(crate) epoch: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) accept_data_loss: bool,
}

impl PromotionRequest {
    /// The request on `policy`. `None` if it has none, or a malformed one.
    pub(crate) fn from_policy(policy: &Value) -> Option<Self> {
        serde_json::from_str(policy.get_annotation(REQUEST_ANNOTATION)?).ok()
    }

    /// Builds the merge patch of a policy that submits this request.
    pub(crate) fn to_patch(&self) -> Value {
        json!({"metadata": {"annotations": {REQUEST_ANNOTATION: json!(self).to_string()}}})
    }
}

/// How the primary is replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum PromotionType {
    /// The primary stops first, so no write is lost.
    #[default]
    Switchover,
    /// The primary takes no part.
    Failover,
}

/// The progress of a switchover or a failover.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PromotionStatus {
    /// The id of the last request that the hub has read.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) request_id: String,
    /// Running, Succeeded or Failed.
    pub(crate) phase: PromotionPhase,
    /// What happened, and what may have been lost.
    pub(crate) message: String,
}

/// The phase of a switchover or a failover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub(crate) enum PromotionPhase {
    /// The new primary is not writable yet.
    #[default]
    Running,
    /// The new primary is writable.
    Succeeded,
    /// It was rejected or reverted, and the primary is unchanged.
    Failed,
}

impl_display_as_serialized!(
    ReplicationMode,
    ClusterRole,
    ClusterState,
    PromotionType,
    PromotionPhase
);

/// What each cluster must do. This is stored data, and the members' scripts read it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Topology {
    /// Increases when `primary` changes.
    pub(crate) epoch: u64,
    /// Increases with every change.
    pub(crate) revision: u64,
    /// The cluster that takes writes.
    pub(crate) primary: String,
    /// The first primary, whose name is in the path of the backups.
    pub(crate) origin: String,
    /// PostgreSQL's system identifier. Empty until the first primary has initialized.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) system_id: String,
    /// The address of each cluster.
    pub(crate) clusters: BTreeMap<String, PeerEndpoint>,
    /// The position that a pod must have replayed before its promotion.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) start_position: Option<WalPosition>,
    /// Set while a commit waits for another cluster.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) quorum: Option<Quorum>,
    /// The clusters whose data may not be a prefix of the primary's.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) fences: BTreeMap<String, Fence>,
    /// Set from the start of a switchover or failover until the new primary is selected.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) transition: Option<Transition>,
}

impl Topology {
    /// Orders the copies on the hub and the members.
    pub(crate) fn get_version(&self) -> (u64, u64) {
        (self.epoch, self.revision)
    }
}

/// Where other clusters reach a cluster's leader.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PeerEndpoint {
    /// Addresses or host names. Empty until the member has reported one.
    pub(crate) hosts: Vec<String>,
    /// The TCP port.
    pub(crate) port: u32,
    /// Whether each host is one pod, the leader first.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) lists_pods: bool,
}

/// A position in the WAL. A later timeline has every commit that an earlier one acknowledged.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub(crate) struct WalPosition {
    /// The timeline id.
    pub(crate) timeline: u64,
    /// The log sequence number, in bytes.
    pub(crate) lsn: u64,
}

/// The standby clusters of which one must have each commit before it is acknowledged.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Quorum {
    /// Each cluster that may hold the only copy of a commit, with a digest of its volumes.
    pub(crate) voters: BTreeMap<String, String>,
    /// The voters whose acknowledgements the primary must no longer count.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub(crate) retiring: BTreeSet<String>,
    /// Whether every acknowledged commit is known to be on those volumes.
    pub(crate) is_proven: bool,
    /// Once a voter that is not retiring has replayed this position, the quorum is proven without
    /// the retiring ones.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) barrier: Option<WalPosition>,
}

/// Makes a cluster's pods set aside what they have after a position, before they follow the primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Fence {
    /// The revision that created the fence. A volume records the last one that it has applied.
    pub(crate) revision: u64,
    /// Where the primary's history branched off. Absent if all the data is replaced.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) position: Option<WalPosition>,
}

/// A switchover or failover whose new primary is not promoted yet.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Transition {
    /// A switchover demotes the primary, and a failover detaches the standbys.
    #[serde(rename = "type")]
    pub(crate) type_: PromotionType,
    /// The revision at which it started.
    pub(crate) revision: u64,
    /// The cluster to promote. Absent until an automatic failover has selected one.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) target: Option<String>,
    /// Whether the failover may proceed without proof that no commit is lost.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) accept_data_loss: bool,
    /// The most advanced cluster, which the target streams from.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) source: Option<String>,
    /// The end of the source's WAL.
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) position: Option<WalPosition>,
    /// The clusters that are known to have no WAL after `position`.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub(crate) verified: BTreeSet<String>,
}
