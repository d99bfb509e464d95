//! `pennant db backups` and `pennant db backup --s3`. Both run a command in a pod's agent, which
//! has the credentials of the storage and a route to it.

mod agent_pod;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::members::{connect_to_member, list_database_pods, select_members};
use crate::api::exec::ExecCommand;
use crate::api::object::{ObjectExt, as_items, escape_control_chars};
use crate::cli::{format_table, write_stdout};
use crate::database::render::{AGENT_CONTAINER, AGENT_EXECUTABLE, labels};
use crate::runtime::client::Client;
use crate::runtime::stderr::print_stderr;

const LIST_TIMEOUT: Duration = Duration::from_mins(3);

#[derive(clap::Args)]
pub(crate) struct BackupsArgs {
    /// The database name
    database: String,
    /// Read the storage through these members [default: all target clusters]
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    cluster: Vec<String>,
    /// List the backups of this other database in the same storage, which need not exist any more
    #[arg(long, value_name = "DATABASE")]
    from: Option<String>,
}

#[derive(Deserialize)]
struct RepositoryList {
    repositories: Vec<Repository>,
}

/// The backups of one database on one member.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub(crate) struct Repository {
    cluster: String,
    id: String,
    backups: Vec<StoredBackup>,
    /// The times that a restore can reach. Snapshots have none.
    ranges: Vec<RecoverableRange>,
    error: String,
}

#[derive(Deserialize, Serialize)]
struct StoredBackup {
    name: String,
    #[serde(rename = "type")]
    type_: String,
    time: Timestamp,
    bytes: u64,
}

#[derive(Deserialize, Serialize)]
struct RecoverableRange {
    start: Timestamp,
    end: Timestamp,
}

fn has_running_agent(pod: &Value) -> bool {
    as_items(&pod["status"]["containerStatuses"])
        .iter()
        .any(|status| status["name"] == AGENT_CONTAINER && status["state"]["running"].is_object())
}

/// Runs the agent with `arguments` in `pod`, and decodes its output.
async fn run_agent_command<T: DeserializeOwned>(
    member: &Client,
    pod: &Value,
    arguments: &[&str],
    timeout: Duration,
) -> anyhow::Result<T> {
    let command = [&[AGENT_EXECUTABLE], arguments].concat();
    let exec = ExecCommand {
        container: AGENT_CONTAINER.into(),
        command: command.into_iter().map(str::to_owned).collect(),
    };
    let describe_failure = || format!("the agent of pod {} failed", pod.name());
    let output = member
        .exec_command(pod.namespace(), pod.name(), &exec, timeout)
        .await
        .with_context(describe_failure)?
        .with_context(describe_failure)?;
    // A command that fails may have printed a partial result before its error.
    let last_line = output.lines().last().unwrap_or_default();
    let response: Value = serde_json::from_str(last_line).with_context(describe_failure)?;
    if let Some(error) = response["error"].as_str() {
        bail!("{}", escape_control_chars(error));
    }
    T::deserialize(response).with_context(describe_failure)
}

async fn get_database_with_storage(hub: &Client, name: &str) -> anyhow::Result<Value> {
    let database = super::get_database(hub, name).await?;
    ensure!(
        database["spec"]["backup"]["s3"].is_object(),
        "database {name} has no spec.backup.s3; list the backups on its members with `pennant get \
         pvc -l pennant.dev/backup -s members`"
    );
    Ok(database)
}

impl BackupsArgs {
    pub(super) async fn print_backups(self, hub: &Client) -> anyhow::Result<()> {
        let database = get_database_with_storage(hub, &self.database).await?;
        let source = self.from.as_ref().unwrap_or(&self.database);
        ensure!(
            crate::api::selector::is_valid_label_value(source) && !source.is_empty(),
            "--from {source:?} is not a database name"
        );
        let mut repositories = BTreeMap::<(String, String), Repository>::new();
        let mut errors = Vec::new();
        let mut clusters = select_members(hub, &database, &self.cluster).await?;
        // A replicated database has one repository, which any member that responds can list.
        let primary = match self.cluster.is_empty() && self.from.is_none() {
            true => super::topology::find_primary_cluster(hub, &self.database).await?,
            false => None,
        };
        clusters.sort_by_key(|cluster| Some(cluster) != primary.as_ref());
        for cluster in clusters {
            // Members usually share a storage, so an earlier one has listed this one's backups.
            if repositories.keys().any(|(listed, _)| *listed == cluster) {
                continue;
            }
            match list_repositories(hub, &cluster, &database, source).await {
                Ok(list) => repositories.extend(
                    list.into_iter()
                        .map(|item| ((item.cluster.clone(), item.id.clone()), item)),
                ),
                Err(error) => errors.push((cluster, error)),
            }
            if primary.is_some() && !repositories.is_empty() {
                errors.clear();
                break;
            }
        }
        errors.retain(|(cluster, _)| repositories.keys().all(|(listed, _)| listed != cluster));
        let mut messages: Vec<_> = errors
            .iter()
            .map(|(cluster, error)| format!("{cluster}: {error:#}"))
            .collect();
        for repository in repositories.values().filter(|item| !item.error.is_empty()) {
            let Repository {
                cluster, id, error, ..
            } = repository;
            messages.push(escape_control_chars(&format!("{cluster}/{id}: {error}")));
        }
        let repositories: Vec<_> = repositories.into_values().collect();
        if repositories.iter().any(|item| !item.backups.is_empty()) {
            write_stdout(format_repositories(&repositories))?;
        } else if messages.is_empty() {
            print_stderr!("the storage has no backup of {source}");
        }
        ensure!(
            messages.is_empty(),
            "cannot list the backups of {}",
            messages.join("; ")
        );
        Ok(())
    }
}

/// Lists the repositories of `database` through `cluster`, and creates nothing there.
pub(crate) async fn list_repositories_in_running_pod(
    hub: &Client,
    cluster: &str,
    database: &Value,
) -> anyhow::Result<Vec<Repository>> {
    let member = connect_to_member(hub, cluster).await?;
    let pods = list_database_pods(&member, database).await?;
    let pod = pods.iter().find(|pod| has_running_agent(pod));
    let pod = pod.context("no pod has a running agent")?;
    let arguments = ["list", database.namespace(), database.name()];
    let list: RepositoryList = run_agent_command(&member, pod, &arguments, LIST_TIMEOUT).await?;
    Ok(list.repositories)
}

/// Lists the repositories of the database `source` in the storage of `database`. If `cluster` has
/// no running agent, this creates a temporary pod there.
async fn list_repositories(
    hub: &Client,
    cluster: &str,
    database: &Value,
    source: &str,
) -> anyhow::Result<Vec<Repository>> {
    let member = connect_to_member(hub, cluster).await?;
    let pods = list_database_pods(&member, database).await?;
    let arguments = ["list", database.namespace(), source];
    let list_in_pod = async |pod: &Value| {
        run_agent_command::<RepositoryList>(&member, pod, &arguments, LIST_TIMEOUT).await
    };
    let list = match pods.iter().find(|pod| has_running_agent(pod)) {
        Some(pod) => list_in_pod(pod).await?,
        None => agent_pod::run_in_temporary_pod(&member, database, list_in_pod).await?,
    };
    Ok(list.repositories)
}

fn format_size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{}Ki", bytes.div_ceil(1 << 10)),
        0x10_0000..0x2_8000_0000 => format!("{}Mi", bytes.div_ceil(1 << 20)),
        _ => format!("{}Gi", bytes.div_ceil(1 << 30)),
    }
}

/// Formats a table of backups, and a table of recoverable ranges if there are any.
fn format_repositories(repositories: &[Repository]) -> String {
    let (mut backup_rows, mut range_rows) = (Vec::new(), Vec::new());
    for repository in repositories {
        let build_row = |cells: &[String]| {
            let source = [&repository.cluster, &repository.id].into_iter();
            source.chain(cells).cloned().collect::<Vec<_>>()
        };
        backup_rows.extend(repository.backups.iter().map(|backup| {
            build_row(&[
                backup.name.clone(),
                backup.type_.clone(),
                backup.time.to_string(),
                format_size(backup.bytes),
            ])
        }));
        let ranges = repository.ranges.iter();
        range_rows.extend(
            ranges.map(|range| build_row(&[range.start.to_string(), range.end.to_string()])),
        );
    }
    let header = ["CLUSTER", "ID", "BACKUP", "TYPE", "COMPLETED", "SIZE"];
    let mut text = format_table(&header, backup_rows);
    if !range_rows.is_empty() {
        text += "\n";
        text += &format_table(&["CLUSTER", "ID", "RECOVERABLE-FROM", "UNTIL"], range_rows);
    }
    text
}

/// Creates a backup in the object storage on each of `clusters`, outside of the schedule.
pub(super) async fn back_up_to_storage(
    hub: &Client,
    name: &str,
    clusters: &[String],
    timeout: Duration,
) -> anyhow::Result<()> {
    let database = get_database_with_storage(hub, name).await?;
    let back_up_member = async |cluster: &str| {
        let member = connect_to_member(hub, cluster).await?;
        let pods = list_database_pods(&member, &database).await?;
        let is_leader =
            |pod: &&Value| matches!(pod.get_label(labels::ROLE), Some("primary" | "leader"));
        let leader = pods
            .iter()
            .filter(is_leader)
            .find(|pod| has_running_agent(pod))
            .context("no leader has a running agent: see `pennant db status`")?;
        run_agent_command::<StoredBackup>(&member, leader, &["backup"], timeout).await
    };
    let mut rows = Vec::new();
    let mut failure_count = 0;
    for cluster in select_members(hub, &database, clusters).await? {
        let (result, message) = match back_up_member(&cluster).await {
            Ok(backup) => ("Succeeded", format!("created {}", backup.name)),
            Err(error) => {
                failure_count += 1;
                ("Failed", format!("{error:#}"))
            }
        };
        rows.push(vec![cluster, result.into(), message]);
    }
    write_stdout(format_table(&["CLUSTER", "RESULT", "MESSAGE"], rows))?;
    ensure!(
        failure_count == 0,
        "the backup failed on {failure_count} of the members"
    );
    Ok(())
}
