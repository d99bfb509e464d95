//! `pennant db`: database status and operations.

pub(crate) mod backups;
mod connect;
mod members;
mod restore;
mod rotate;
mod topology;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::connection::ConnectionArgs;
use super::{block_on, clients, format_table, write_stdout};
use crate::api::condition::{self, Condition};
use crate::api::object::ObjectExt;
use crate::api::operation::{
    BackupMethod, OperationPhase, OperationSpec, OperationStatus, OperationType,
};
use crate::api::replication::PromotionType;
use crate::api::{self};
use crate::database::replication::{DatabaseMemberStatus, ReplicaGroupStatus};
use crate::runtime::client::{ApiRequest, Client, ListQuery, ServedResource, build_object_path};
use crate::runtime::poll::poll_until_none;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

/// How long to wait for the final status after the operation's own timeout has expired.
const STATUS_REPORT_TIMEOUT: Duration = Duration::from_secs(30);
/// The default timeout of a backup to object storage, and of a restore from it.
const DEFAULT_STORAGE_TIMEOUT: Duration = Duration::from_hours(1);

#[derive(clap::Subcommand)]
pub(crate) enum DatabaseCommand {
    /// Show each member's pods in role order, and the clusters of a replicated database
    Status {
        /// The database name [default: all in the namespace]
        database: Option<String>,
    },
    /// Transfer the leader role to another pod, or the primary role to another cluster
    Switchover {
        #[command(flatten)]
        args: OperationArgs,
        /// The pod to make leader [default: any healthy follower]
        #[arg(long, value_name = "POD")]
        candidate: Option<String>,
        /// The standby cluster to make the primary of a replicated database
        #[arg(long, value_name = "NAME", conflicts_with_all = ["candidate", "cluster", "component"])]
        to_cluster: Option<String>,
    },
    /// Promote a standby cluster of a replicated database whose primary cluster is lost
    Failover(topology::FailoverArgs),
    /// Replace every pod, followers first
    Restart(OperationArgs),
    /// Create a backup, stored on the member or in object storage
    Backup {
        #[command(flatten)]
        args: OperationArgs,
        /// The backup name [default: the database name and a timestamp]
        #[arg(long)]
        name: Option<String>,
        /// The backup method [default: job, if the definition has a backup command]
        #[arg(long)]
        method: Option<BackupMethod>,
        /// Store the backup in the database's object storage, as a scheduled backup is
        #[arg(long, conflicts_with_all = ["name", "method", "component", "no_wait"])]
        s3: bool,
    },
    /// List the backups in object storage, and the times that can be restored
    Backups(backups::BackupsArgs),
    /// Restore a backup on the same member, or create a database from object storage
    Restore {
        #[command(flatten)]
        args: OperationArgs,
        /// The name of a backup in the same namespace on the same member
        #[arg(long, value_name = "NAME", required_unless_present = "to_time")]
        backup: Option<String>,
        /// Overwrite existing data in the database
        #[arg(long)]
        overwrite: bool,
        #[command(flatten)]
        point_in_time: restore::PointInTimeArgs,
    },
    /// Replace the passwords of the application, the superuser and the declared roles
    RotateCredentials(rotate::RotateArgs),
    /// Print the user, password and address of the database on one member
    Credentials(connect::CredentialsArgs),
    /// Run the database engine's client in the leader pod
    Connect(connect::ConnectArgs),
}

#[derive(clap::Args)]
pub(crate) struct OperationArgs {
    /// The database name
    database: String,
    /// Run only on these members [default: all target clusters]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    cluster: Vec<String>,
    /// Run only on this component [default: all that support the operation]
    #[arg(long, value_name = "NAME")]
    component: Option<String>,
    /// The operation timeout [default: 10m for a switchover, otherwise 1h]
    #[arg(long, value_name = "DURATION", value_parser = crate::runtime::duration::parse_duration)]
    timeout: Option<Duration>,
    /// Exit after creating the DatabaseOperation
    #[arg(long)]
    no_wait: bool,
}

impl DatabaseCommand {
    pub(crate) fn run_command(
        mut self,
        connection_args: &ConnectionArgs,
    ) -> anyhow::Result<ExitCode> {
        block_on(async {
            let hub = &connection_args.build_client().await?;
            // The clusters of a replicated database have the same data.
            if let Self::Backup { args, .. }
            | Self::Restore {
                args,
                backup: Some(_),
                ..
            } = &mut self
                && args.cluster.is_empty()
            {
                args.cluster
                    .extend(topology::find_primary_cluster(hub, &args.database).await?);
            }
            let build_spec = |type_| OperationSpec {
                type_,
                ..OperationSpec::default()
            };
            let (args, spec) = match self {
                Self::Status { database } => {
                    print_database_status(hub, database).await?;
                    return Ok(ExitCode::SUCCESS);
                }
                Self::Credentials(args) => {
                    args.print_credentials(hub).await?;
                    return Ok(ExitCode::SUCCESS);
                }
                Self::Connect(args) => return args.run_database_client(hub).await,
                Self::Switchover {
                    args,
                    to_cluster: Some(to_cluster),
                    ..
                } => {
                    let args = topology::FailoverArgs {
                        database: args.database,
                        to_cluster,
                        accept_data_loss: false,
                        timeout: args.timeout,
                        no_wait: args.no_wait,
                    };
                    args.promote_cluster(hub, PromotionType::Switchover).await?;
                    return Ok(ExitCode::SUCCESS);
                }
                Self::Failover(args) => {
                    args.promote_cluster(hub, PromotionType::Failover).await?;
                    return Ok(ExitCode::SUCCESS);
                }
                Self::Switchover {
                    args, candidate, ..
                } => (
                    args,
                    OperationSpec {
                        candidate: candidate.unwrap_or_default(),
                        ..build_spec(OperationType::Switchover)
                    },
                ),
                Self::Restart(args) => (args, build_spec(OperationType::Restart)),
                Self::Backups(args) => {
                    args.print_backups(hub).await?;
                    return Ok(ExitCode::SUCCESS);
                }
                Self::RotateCredentials(args) => {
                    args.rotate_credentials(hub).await?;
                    return Ok(ExitCode::SUCCESS);
                }
                Self::Backup { args, s3: true, .. } => {
                    let timeout = args.timeout.unwrap_or(DEFAULT_STORAGE_TIMEOUT);
                    backups::back_up_to_storage(hub, &args.database, &args.cluster, timeout)
                        .await?;
                    return Ok(ExitCode::SUCCESS);
                }
                Self::Restore {
                    args,
                    backup: None,
                    point_in_time,
                    ..
                } => {
                    point_in_time.restore_database(hub, args).await?;
                    return Ok(ExitCode::SUCCESS);
                }
                Self::Backup {
                    args, name, method, ..
                } => {
                    let backup = name.unwrap_or_else(|| {
                        let timestamp = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S");
                        format!("{:.47}-{timestamp}", args.database)
                    });
                    (
                        args,
                        OperationSpec {
                            backup,
                            method,
                            ..build_spec(OperationType::Backup)
                        },
                    )
                }
                Self::Restore {
                    args,
                    backup: Some(backup),
                    overwrite,
                    ..
                } => (
                    args,
                    OperationSpec {
                        backup,
                        overwrite,
                        ..build_spec(OperationType::Restore)
                    },
                ),
            };
            run_operation(hub, args, spec)
                .await
                .map(|()| ExitCode::SUCCESS)
        })
    }
}

async fn get_database(hub: &Client, name: &str) -> anyhow::Result<Value> {
    let namespace = hub.default_namespace();
    hub.get_object(build_object_path(api::DATABASE, namespace, name))
        .await
        .with_context(|| format!("cannot read database {namespace}/{name}"))?
        .filter(|database| database.name() == name)
        .with_context(|| format!("database {name:?} not found in namespace {namespace}"))
}

/// Creates a DatabaseOperation that `database` owns, and returns it.
pub(crate) async fn create_operation(
    hub: &Client,
    database: &Value,
    spec: &OperationSpec,
) -> anyhow::Result<Value> {
    let kind = api::DATABASE_OPERATION;
    let owner = json!({
        "apiVersion": database.api_version(),
        "kind": database.kind(),
        "name": database.name(),
        "uid": database.get_metadata_field("uid"),
    });
    let prefix = format!("{}-{}-", spec.database, spec.type_).to_lowercase();
    let metadata = json!({"generateName": prefix, "ownerReferences": [owner]});
    let object = json!({
        "apiVersion": kind.api_version,
        "kind": kind.kind,
        "metadata": metadata,
        "spec": spec,
    });
    let created = hub
        .request_json(ApiRequest::create(
            ServedResource::from(kind).build_collection_path(database.namespace()),
            &object,
        ))
        .await;
    created.context("cannot create the DatabaseOperation")
}

async fn run_operation(
    hub: &Client,
    args: OperationArgs,
    spec: OperationSpec,
) -> anyhow::Result<()> {
    let database = get_database(hub, &args.database).await?;
    let to_seconds =
        |timeout: Duration| i32::try_from(timeout.as_secs().max(1)).unwrap_or(i32::MAX);
    let spec = OperationSpec {
        database: args.database,
        clusters: args.cluster,
        component: args.component.unwrap_or_default(),
        timeout_seconds: args.timeout.map(to_seconds),
        ..spec
    };
    let kind = api::DATABASE_OPERATION;
    let namespace = hub.default_namespace();
    let created = create_operation(hub, &database, &spec).await?;
    let name = created.name();
    if args.no_wait {
        return write_stdout(format!("databaseoperation/{name}\n"));
    }
    print_stderr!(
        "waiting for databaseoperation/{name}; interrupting this command does not cancel it"
    );

    let _progress = Progress::start_spinner("Waiting for the operation");
    let mut status = OperationStatus::default();
    let timeout = spec.get_timeout().unsigned_abs() + STATUS_REPORT_TIMEOUT;
    let pending = poll_until_none(timeout, async || {
        let operation = hub
            .get_object(build_object_path(kind, namespace, name))
            .await?
            .with_context(|| format!("databaseoperation/{name} was deleted before it finished"))?;
        status = OperationStatus::from_object(&operation)?;
        anyhow::Ok((!status.phase.is_terminal()).then_some(()))
    });
    ensure!(
        pending.await?.is_none(),
        "timed out after {timeout:?} waiting for the status of databaseoperation/{name}; check \
         that `pennant hub` is running"
    );
    if !status.members.is_empty() {
        let rows = status
            .members
            .into_iter()
            .map(|member| vec![member.cluster, member.phase.to_string(), member.message]);
        write_stdout(format_table(&["CLUSTER", "RESULT", "MESSAGE"], rows))?;
    }
    if status.phase == OperationPhase::Failed {
        bail!("{}", status.message);
    }
    Ok(())
}

async fn print_database_status(hub: &Client, name: Option<String>) -> anyhow::Result<()> {
    let databases = match name {
        Some(name) => vec![get_database(hub, &name).await?],
        None => {
            let query = ListQuery {
                namespace: hub.default_namespace().to_owned(),
                ..ListQuery::new(api::DATABASE)
            };
            clients::list_hub_objects(hub, &query).await?
        }
    };
    ensure!(
        !databases.is_empty(),
        "no databases found in namespace {}",
        hub.default_namespace()
    );
    let header = [
        "DATABASE",
        "CLUSTER",
        "COMPONENT",
        "PHASE",
        "READY",
        "ROLES",
        "MESSAGE",
    ];
    write_stdout(format_table(
        &header,
        databases.iter().flat_map(build_status_rows),
    ))?;
    topology::print_topologies(hub, &databases).await?;
    for database in &databases {
        let conditions =
            Vec::<Condition>::deserialize(&database["status"]["conditions"]).unwrap_or_default();
        // The table already shows health.
        for false_condition in conditions
            .iter()
            .filter(|candidate| !candidate.is_true() && candidate.type_ != condition::HEALTHY)
        {
            print_stderr!(
                "{} is not {}: {}",
                database.name(),
                false_condition.type_,
                false_condition.message
            );
        }
    }
    Ok(())
}

/// Builds one row per member and component, plus a total unless there is exactly one row.
fn build_status_rows(database: &Value) -> Vec<Vec<String>> {
    let status = &database["status"];
    let now = jiff::Timestamp::now();
    let build_row = |cells: [&str; 6]| {
        [database.name()]
            .into_iter()
            .chain(cells)
            .map(str::to_owned)
            .collect()
    };
    let mut rows: Vec<Vec<String>> = Vec::new();
    for DatabaseMemberStatus {
        cluster,
        phase,
        components,
    } in Vec::deserialize(&status["members"]).unwrap_or_default()
    {
        if components.is_empty() {
            rows.push(build_row([
                &cluster,
                "",
                &phase.to_string(),
                "",
                "",
                "the member has reported no component status",
            ]));
        }
        for ReplicaGroupStatus {
            name,
            phase,
            replicas,
            ready_replicas,
            pods,
            lag_unit,
            backup,
            retained_pvcs,
            message,
            ..
        } in components
        {
            let roles: Vec<_> = pods
                .iter()
                .map(|pod| match pod.lag.filter(|lag| *lag > 0) {
                    Some(lag) => format!("{}={}(lag {lag} {lag_unit})", pod.name, pod.role),
                    None => format!("{}={}", pod.name, pod.role),
                })
                .collect();
            let retained_pvcs_note = (!retained_pvcs.is_empty())
                .then(|| format!("retained PVCs: {}", retained_pvcs.join(", ")));
            let backup = backup.unwrap_or_default();
            let format_age = |description: &str, time: Option<jiff::Timestamp>| {
                let seconds = (now.as_second() - time?.as_second()).max(0);
                Some(format!(
                    "{description} {:#} ago",
                    jiff::SignedDuration::from_secs(seconds)
                ))
            };
            let backup_notes = [
                format_age("backed up", backup.last_backup_time),
                format_age("archived", backup.archived_until),
            ];
            let notes: Vec<_> = Some(message)
                .filter(|text| !text.is_empty())
                .into_iter()
                .chain(retained_pvcs_note)
                .chain(backup_notes.into_iter().flatten())
                .collect();
            let ready = format!("{ready_replicas}/{replicas}");
            rows.push(build_row([
                &cluster,
                &name,
                &phase.to_string(),
                &ready,
                &roles.join(" "),
                &notes.join("; "),
            ]));
        }
    }
    if rows.len() != 1 {
        let get_count = |field: &str| status[field].as_i64().unwrap_or(0);
        let ready = format!("{}/{}", get_count("readyReplicas"), get_count("replicas"));
        rows.push(build_row([
            "(all)",
            "",
            status["phase"].as_str().unwrap_or("Unknown"),
            &ready,
            "",
            "",
        ]));
    }
    rows
}
