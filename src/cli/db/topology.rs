//! The commands for a database that a ReplicationPolicy replicates between clusters.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde_json::Value;

use crate::api::condition::find_condition;
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::api::replication::{
    ClusterState, PromotionPhase, PromotionRequest, PromotionType, READY, REPLICATION_POLICY,
    ReplicationStatus,
};
use crate::cli::{format_table, write_stdout};
use crate::runtime::client::{ApiRequest, Client, ListQuery, build_object_path, ignore_not_found};
use crate::runtime::poll::{PollStatus, poll_until};
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(10);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(crate) struct FailoverArgs {
    /// The database name
    pub(super) database: String,
    /// The standby cluster to promote
    #[arg(long, value_name = "NAME")]
    pub(super) to_cluster: String,
    /// Proceed although acknowledged writes may be lost
    #[arg(long)]
    pub(super) accept_data_loss: bool,
    /// How long to wait for the new primary [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = crate::runtime::duration::parse_duration)]
    pub(super) timeout: Option<Duration>,
    /// Exit after submitting the request
    #[arg(long)]
    pub(super) no_wait: bool,
}

/// Lists the policies of the namespace, those that the hub has accepted first.
async fn list_policies(hub: &Client) -> anyhow::Result<Vec<Value>> {
    let query = ListQuery {
        namespace: hub.default_namespace().to_owned(),
        ..ListQuery::new(REPLICATION_POLICY)
    };
    // An older hub lacks the kind, and a role that predates it lacks the permission.
    let policies = match hub.list_objects(&query).await {
        Err(error) if error.is_forbidden() => Ok(None),
        result => ignore_not_found(result),
    };
    let mut policies =
        (policies.context("cannot list the ReplicationPolicies")?).unwrap_or_default();
    policies.sort_by_key(|policy| policy["status"]["topology"].is_null());
    Ok(policies)
}

async fn find_policy(hub: &Client, database: &str) -> anyhow::Result<Option<Value>> {
    let mut policies = list_policies(hub).await?.into_iter();
    Ok(policies.find(|policy| policy["spec"]["database"] == database))
}

/// Returns the primary cluster of `database`, if it is replicated.
pub(super) async fn find_primary_cluster(
    hub: &Client,
    database: &str,
) -> anyhow::Result<Option<String>> {
    let policy = find_policy(hub, database).await?.unwrap_or_default();
    Ok(policy["status"]["topology"]["primary"]
        .as_str()
        .map(str::to_owned))
}

impl FailoverArgs {
    /// Asks the hub to promote a cluster, and waits until it is writable.
    pub(super) async fn promote_cluster(
        self,
        hub: &Client,
        type_: PromotionType,
    ) -> anyhow::Result<()> {
        let database = &self.database;
        let policy = find_policy(hub, database).await?.with_context(|| {
            format!(
                "no ReplicationPolicy in namespace {} names database {database:?}",
                hub.default_namespace()
            )
        })?;
        let key = policy.to_key();
        let status = ReplicationStatus::from_object(&policy)?;
        let epoch = get_request_epoch(&status, type_)
            .with_context(|| format!("cannot submit the request to {key}"))?;
        let request = PromotionRequest {
            id: format!("{:016x}", fastrand::u64(..)),
            type_,
            cluster: self.to_cluster,
            epoch,
            accept_data_loss: self.accept_data_loss,
        };
        let path = build_object_path(REPLICATION_POLICY, key.namespace(), key.name());
        let submission = hub.send_request(ApiRequest::merge_patch(&*path, &request.to_patch()));
        submission
            .await
            .with_context(|| format!("cannot annotate {key}"))?;
        if self.no_wait {
            return write_stdout(format!("replicationpolicy/{}\n", key.name()));
        }

        let progress = Progress::start_spinner(
            "waiting for the hub; interrupting this command does not cancel the request",
        );
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let compute_interval = |_| POLL_INTERVAL;
        let outcome = poll_until(timeout, compute_interval, async || {
            let policy =
                (hub.get_object(&*path).await?).with_context(|| format!("{key} was deleted"))?;
            let is_latest = PromotionRequest::from_policy(&policy).as_ref() == Some(&request);
            evaluate_request(
                &request,
                is_latest,
                &ReplicationStatus::from_object(&policy)?,
            )
        });
        let outcome = outcome.await?;
        drop(progress);
        match outcome {
            PollStatus::Ready(report) => write_stdout(format!("{report}\n")),
            PollStatus::Pending(cause) => {
                bail!("timed out after {timeout:?}, which does not cancel the request: {cause}")
            }
        }
    }
}

/// Returns the epoch for a new request. Fails if the hub would not read that request now.
fn get_request_epoch(status: &ReplicationStatus, type_: PromotionType) -> anyhow::Result<u64> {
    // A policy that has become invalid keeps its topology, and lists no clusters.
    let topology = (status.topology.as_ref())
        .filter(|_| !status.clusters.is_empty())
        .with_context(|| format!("the hub has not accepted it: {}", get_ready_message(status)))?;
    let is_running = topology.transition.is_some()
        || (status.promotion.as_ref())
            .is_some_and(|promotion| promotion.phase == PromotionPhase::Running);
    ensure!(
        type_ == PromotionType::Failover || !is_running,
        "another switchover or failover is running; `pennant db status` shows its progress"
    );
    Ok(topology.epoch)
}

/// Returns the report of `request`, or what it waits for. `status.promotion` alone does not decide,
/// since a later request or an automatic failover overwrites it.
fn evaluate_request(
    request: &PromotionRequest,
    is_latest: bool,
    status: &ReplicationStatus,
) -> anyhow::Result<PollStatus<String, String>> {
    let (topology, promotion) = (
        status.topology.clone().unwrap_or_default(),
        status.promotion.clone().unwrap_or_default(),
    );
    let (target, message) = (&request.cluster, escape_control_chars(&promotion.message));
    if promotion.request_id == request.id {
        ensure!(promotion.phase != PromotionPhase::Failed, "{message}");
    } else if is_latest {
        let cause = "the hub has not read the request; check that `pennant hub` is running";
        return Ok(PollStatus::Pending(cause.into()));
    }
    if topology.epoch == request.epoch {
        let is_target = (topology.transition.as_ref())
            .is_some_and(|transition| transition.target.as_ref().is_none_or(|name| name == target));
        ensure!(
            is_target,
            "another switchover or failover has replaced this one: {message}"
        );
        return Ok(PollStatus::Pending(get_ready_message(status)));
    }
    ensure!(
        topology.primary == *target,
        "{} has become the primary instead of {target}: {message}",
        escape_control_chars(&topology.primary)
    );
    let is_writable =
        (status.clusters.first()).is_some_and(|primary| primary.state == ClusterState::Writable);
    let mut report = match promotion.phase {
        PromotionPhase::Succeeded => message,
        PromotionPhase::Failed if is_writable => format!("{target} is the primary"),
        _ => return Ok(PollStatus::Pending(get_ready_message(status))),
    };
    if (topology.quorum).is_some_and(|quorum| quorum.voters.len() == quorum.retiring.len()) {
        report += "\nno synchronous standby remains, so commits wait until a standby streams, or \
                   you set spec.mode to Asynchronous";
    }
    Ok(PollStatus::Ready(report))
}

fn get_ready_message(status: &ReplicationStatus) -> String {
    let condition = find_condition(&status.conditions, READY);
    escape_control_chars(condition.map_or("it has no status", |condition| &condition.message))
}

/// Prints the clusters of each replicated one of `databases`.
pub(super) async fn print_topologies(hub: &Client, databases: &[Value]) -> anyhow::Result<()> {
    let header = [
        "DATABASE", "CLUSTER", "ROLE", "STATE", "TIMELINE", "LAG", "MESSAGE",
    ];
    let (mut rows, mut warnings) = (Vec::new(), Vec::new());
    for policy in list_policies(hub).await? {
        let name = policy["spec"]["database"].as_str().unwrap_or_default();
        if databases.iter().all(|database| database.name() != name) {
            continue;
        }
        let status = ReplicationStatus::from_object(&policy)?;
        for condition in status
            .conditions
            .iter()
            .filter(|condition| !condition.is_true())
        {
            warnings.push(format!(
                "{} is not {}: {}",
                policy.to_key(),
                condition.type_,
                condition.message
            ));
        }
        rows.extend(status.clusters.into_iter().map(|cluster| {
            let qualifier = if cluster.synchronous {
                " (synchronous)"
            } else {
                ""
            };
            vec![
                name.to_owned(),
                cluster.name,
                format!("{}{qualifier}", cluster.role),
                cluster.state.to_string(),
                cluster
                    .timeline
                    .map(|id| id.to_string())
                    .unwrap_or_default(),
                cluster
                    .lag_bytes
                    .map(|lag| format!("{lag} bytes"))
                    .unwrap_or_default(),
                cluster.message,
            ]
        }));
    }
    if !rows.is_empty() {
        write_stdout(format!("\n{}", format_table(&header, rows)))?;
    }
    for warning in warnings {
        print_stderr!("{}", escape_control_chars(&warning));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_status(request_id: &str, phase: &str, topology: &Value) -> ReplicationStatus {
        let status = json!({
            "clusters": [{"state": "Writable"}],
            "promotion": {"requestId": request_id, "phase": phase, "message": "report"},
            "topology": topology,
        });
        serde_json::from_value(status).unwrap()
    }

    #[test]
    fn request_succeeds_only_if_its_target_becomes_the_primary() {
        let request = PromotionRequest {
            id: "own".into(),
            type_: PromotionType::Switchover,
            cluster: "us".into(),
            epoch: 1,
            accept_data_loss: false,
        };
        let build_transition =
            |target| json!({"epoch": 1, "primary": "eu", "transition": {"target": target}});
        let build_promoted = |primary| json!({"epoch": 2, "primary": primary});
        let without_voters = json!({"epoch": 2, "primary": "us", "quorum": {}});
        for (request_id, phase, topology, expected) in [
            ("own", "Running", build_transition("us"), "Pending"),
            ("own", "Running", build_promoted("us"), "Pending"),
            (
                "own",
                "Succeeded",
                build_promoted("us"),
                r#"Ready("report")"#,
            ),
            ("own", "Succeeded", without_voters, "commits wait"),
            ("own", "Succeeded", build_promoted("ap"), "ap has become"),
            ("own", "Failed", build_transition("ap"), "error: report"),
            ("later", "Failed", build_transition("us"), "Pending"),
            ("later", "Failed", build_promoted("us"), "us is the primary"),
            ("later", "Running", build_transition("ap"), "has replaced"),
        ] {
            let status = build_status(request_id, phase, &topology);
            let actual = match evaluate_request(&request, request_id == "own", &status) {
                Ok(outcome) => format!("{outcome:?}"),
                Err(error) => format!("error: {error}"),
            };
            assert!(actual.contains(expected), "{status:?}: {actual}");
        }
    }

    #[test]
    fn request_is_not_submitted_while_the_hub_would_not_read_it() {
        let mut status = build_status("earlier", "Running", &json!({"epoch": 2}));
        let error = get_request_epoch(&status, PromotionType::Switchover).unwrap_err();
        assert!(error.to_string().contains("is running"), "{error}");
        assert_eq!(
            get_request_epoch(&status, PromotionType::Failover).unwrap(),
            2
        );
        status.clusters.clear();
        let error = get_request_epoch(&status, PromotionType::Failover).unwrap_err();
        assert!(error.to_string().contains("has not accepted"), "{error}");
    }
}
