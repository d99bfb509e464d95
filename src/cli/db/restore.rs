//! `pennant db restore --to-time`: creates a database whose `spec.restoreFrom` names a repository.
//! It needs only the source's manifest and the storage, and changes no existing object.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::members::{connect_to_member, list_database_pods};
use super::{DEFAULT_STORAGE_TIMEOUT, OperationArgs};
use crate::api::condition::{self, truncate_timestamp_to_second};
use crate::api::object::{ObjectExt, as_items, escape_control_chars};
use crate::api::{self, KnownResource};
use crate::cli::write_stdout;
use crate::database::render::{RESTORE_CONTAINER, RestoreSource, labels};
use crate::manifest;
use crate::runtime::client::{ApiRequest, Client, ListQuery, ServedResource, build_object_path};
use crate::runtime::poll::poll_until_none;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

#[derive(Clone, Copy)]
enum RecoveryTarget {
    Time(Timestamp),
    Latest,
}

fn parse_recovery_target(text: &str) -> Result<RecoveryTarget, &'static str> {
    if text == "latest" {
        return Ok(RecoveryTarget::Latest);
    }
    text.parse()
        .map(RecoveryTarget::Time)
        .map_err(|_| "expected `latest`, or a time with an offset, such as 2027-01-08T12:00:00Z")
}

#[derive(clap::Args)]
pub(crate) struct PointInTimeArgs {
    /// Create the database from object storage, as the source was at this time, or `latest`
    #[arg(
        long,
        value_name = "TIME",
        value_parser = parse_recovery_target,
        conflicts_with_all = ["backup", "overwrite", "component"],
        requires = "cluster"
    )]
    to_time: Option<RecoveryTarget>,
    /// The source database, whose spec is copied [default: the only one in --filename]
    #[arg(
        long,
        value_name = "DATABASE",
        requires = "to_time",
        conflicts_with = "backup"
    )]
    from: Option<String>,
    /// Read the source's manifest from this file instead of the hub
    #[arg(
        short,
        long,
        value_name = "FILE",
        requires = "to_time",
        conflicts_with = "backup"
    )]
    filename: Option<PathBuf>,
    /// The member whose backups to restore [default: the only one that has any]
    #[arg(
        long,
        value_name = "NAME",
        requires = "to_time",
        conflicts_with = "backup"
    )]
    from_cluster: Option<String>,
    /// The ID that `pennant db backups` prints [default: the member's only one]
    #[arg(
        long,
        value_name = "ID",
        requires = "to_time",
        conflicts_with = "backup"
    )]
    from_id: Option<String>,
}

impl PointInTimeArgs {
    async fn read_source(&self, hub: &Client) -> anyhow::Result<Value> {
        let Some(path) = &self.filename else {
            let name = self.from.as_ref();
            let name = name.context("--to-time requires --from or --filename")?;
            return super::get_database(hub, name).await.context(
                "cannot read the source; if the hub does not have it, pass its manifest with \
                 --filename",
            );
        };
        let is_source = |object: &Value| {
            api::DATABASE.matches_key(&object.to_key())
                && self.from.as_ref().is_none_or(|name| object.name() == name)
        };
        let objects = manifest::read_values(path)?.into_iter();
        let databases: Vec<_> = objects
            .map(|(object, _)| object)
            .filter(is_source)
            .collect();
        match <[Value; 1]>::try_from(databases) {
            Ok([database]) => Ok(database),
            Err(databases) => bail!(
                "{} has {} matching databases; expected one, which --from can select",
                path.display(),
                databases.len()
            ),
        }
    }

    pub(super) async fn restore_database(
        self,
        hub: &Client,
        args: OperationArgs,
    ) -> anyhow::Result<()> {
        let [cluster] = args.cluster.as_slice() else {
            bail!("--to-time requires exactly one --cluster");
        };
        let now = Timestamp::now();
        let (time, allow_earlier) = match self.to_time {
            Some(RecoveryTarget::Time(time)) => (time, false),
            _ => (truncate_timestamp_to_second(now), true),
        };
        ensure!(time <= now, "--to-time {time} is in the future");
        let source = self.read_source(hub).await?;
        let (namespace, name) = (hub.default_namespace(), &args.database);
        let restore_source = RestoreSource {
            namespace: Some(source.namespace())
                .filter(|source_namespace| *source_namespace != namespace)
                .unwrap_or_default()
                .to_owned(),
            database: source.name().to_owned(),
            cluster: self.from_cluster.unwrap_or_default(),
            id: self.from_id.unwrap_or_default(),
            time: Some(time),
            allow_earlier,
        };
        let database = build_database(&source, namespace, name, &restore_source)?;
        let member = connect_to_member(hub, cluster).await?;
        ensure!(
            list_database_pods(&member, &database).await?.is_empty(),
            "{cluster} already runs a database named {name}: --to-time restores into a new one"
        );
        let pvc_query = ListQuery {
            namespace: namespace.to_owned(),
            label_selector: format!("{}={name},{}", labels::INSTANCE, labels::PVC_TEMPLATE),
            ..ListQuery::new(api::PVC)
        };
        let pvcs = member.list_objects(&pvc_query).await;
        // The new database would adopt them, and start on their data instead of the backup.
        ensure!(
            pvcs.context("cannot list PVCs")?.is_empty(),
            "{cluster} has PVCs of a database named {name}: --to-time restores into a new one"
        );

        let policy = build_placement(&database, cluster);
        let objects = [
            (api::PROPAGATION_POLICY, &policy),
            (api::DATABASE, &database),
        ];
        // Both are validated before either is created.
        for (kind, object) in objects.into_iter().rev() {
            let request = build_create_request(kind, object).with_param("dryRun", "All");
            send_create_request(hub, request, object).await?;
        }
        for (kind, object) in objects {
            send_create_request(hub, build_create_request(kind, object), object).await?;
        }
        if !args.no_wait {
            print_stderr!(
                "restoring {name} on {cluster}; interrupting this command does not cancel it"
            );
            let timeout = args.timeout.unwrap_or(DEFAULT_STORAGE_TIMEOUT);
            wait_for_restore(hub, &member, &database, timeout).await?;
        }
        write_stdout(format!("db/{name}\n"))
    }
}

fn build_create_request(kind: KnownResource, object: &Value) -> ApiRequest {
    let path = ServedResource::from(kind).build_collection_path(object.namespace());
    ApiRequest::create(path, object)
}

async fn send_create_request(
    hub: &Client,
    request: ApiRequest,
    object: &Value,
) -> anyhow::Result<Value> {
    let response = hub.request_json(request).await;
    response.with_context(|| format!("cannot create {}", object.to_key()))
}

/// Copies the spec of `source`, and the annotations that configure its pods. Labels and other
/// annotations could tie the copy to the source's policies or deployment tools.
fn build_database(
    source: &Value,
    namespace: &str,
    name: &str,
    restore_source: &RestoreSource,
) -> anyhow::Result<Value> {
    ensure!(
        source["spec"]["backup"]["s3"].is_object(),
        "database {} has no spec.backup.s3 to restore from",
        source.name()
    );
    let is_copied = |key: &str| {
        key.contains(".pennant.dev/")
            || [
                labels::EXTRA_ENV,
                labels::CLUSTER_DOMAIN,
                labels::RUN_AS_USER,
            ]
            .contains(&key)
    };
    let annotations = source["metadata"]["annotations"].as_object().into_iter();
    let annotations: Map<_, _> = annotations
        .flatten()
        .filter(|(key, _)| is_copied(key))
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    let mut spec = source["spec"].clone();
    spec["restoreFrom"] = json!(restore_source);
    Ok(json!({
        "apiVersion": api::DATABASE.api_version,
        "kind": api::DATABASE.kind,
        "metadata": {"name": name, "namespace": namespace, "annotations": annotations},
        "spec": spec,
    }))
}

fn build_placement(database: &Value, cluster: &str) -> Value {
    let selector = json!({
        "apiVersion": database.api_version(),
        "kind": database.kind(),
        "name": database.name(),
    });
    json!({
        "apiVersion": api::PROPAGATION_POLICY.api_version,
        "kind": api::PROPAGATION_POLICY.kind,
        "metadata": {"name": database.name(), "namespace": database.namespace()},
        "spec": {
            "resourceSelectors": [selector],
            "placement": {"clusterAffinity": {"clusterNames": [cluster]}},
        },
    })
}

/// Returns the termination message of a restore container of `pod` that has failed.
fn find_restore_error(pod: &Value) -> Option<&str> {
    let status = as_items(&pod["status"]["initContainerStatuses"])
        .iter()
        .find(|status| status["name"] == RESTORE_CONTAINER)?;
    let termination = [&status["state"], &status["lastState"]]
        .into_iter()
        .find_map(|state| state.get("terminated"))?;
    let cause = [&termination["message"], &termination["reason"]];
    (termination["exitCode"] != 0).then(|| cause.into_iter().find_map(Value::as_str))?
}

async fn wait_for_restore(
    hub: &Client,
    member: &Client,
    database: &Value,
    timeout: Duration,
) -> anyhow::Result<()> {
    let name = database.name();
    let _progress = Progress::start_spinner("Waiting for the restore");
    let mut last_message = String::new();
    let pending = poll_until_none(timeout, async || {
        let pods = list_database_pods(member, database).await?;
        if let Some(error) = pods.iter().find_map(find_restore_error) {
            bail!(
                "the restore failed: {}. Database {name} retries it: correct its spec.restoreFrom \
                 or spec.backup, or delete it and its PropagationPolicy",
                escape_control_chars(error.trim())
            );
        }
        let path = build_object_path(api::DATABASE, database.namespace(), name);
        let live = hub.get_object(path).await?;
        let live = live.with_context(|| format!("database {name} was deleted"))?;
        let status = &live["status"];
        if status["phase"] == "Running" {
            return Ok(None);
        }
        let applied = condition::find_status_condition(status, condition::FULLY_APPLIED);
        let message = [
            &status["members"][0]["components"][0]["message"],
            applied.map_or(&Value::Null, |applied| &applied["message"]),
        ];
        let message = message.into_iter().find_map(Value::as_str);
        let message = escape_control_chars(message.unwrap_or_default());
        if message != last_message && !message.is_empty() {
            print_stderr!("{message}");
            last_message = message;
        }
        Ok(Some(()))
    });
    ensure!(
        pending.await?.is_none(),
        "timed out after {timeout:?} waiting for database {name} to be Running: see `pennant db \
         status {name}`"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn build_database_copies_settings_and_omits_ownership() {
        let source = json!({
            "metadata": {
                "name": "orders",
                "labels": {"team": "shop"},
                "annotations": {
                    "postgresql.pennant.dev/work_mem": "8MB",
                    "propagationpolicy.karmada.io/name": "orders",
                    labels::ROTATE_CREDENTIALS: "2027-01-08T12:00:00Z",
                },
            },
            "spec": {"backup": {"s3": {}}, "restoreFrom": {"database": "older", "id": "1"}},
        });
        let restore_source = RestoreSource {
            database: "orders".into(),
            time: Some(Timestamp::UNIX_EPOCH),
            ..RestoreSource::default()
        };
        let database = build_database(&source, "shop", "copy", &restore_source).unwrap();
        let annotations = json!({"postgresql.pennant.dev/work_mem": "8MB"});
        assert_eq!(
            database["metadata"],
            json!({"name": "copy", "namespace": "shop", "annotations": annotations})
        );
        assert_eq!(
            database["spec"]["restoreFrom"],
            json!({"database": "orders", "time": "1970-01-01T00:00:00Z"})
        );
    }

    #[test]
    fn find_restore_error_ignores_a_failure_before_a_success() {
        let build_pod = |state: Value| {
            let last_state = json!({"terminated": {"exitCode": 1, "message": "no backups"}});
            let status = json!({"name": "restore", "state": state, "lastState": last_state});
            json!({"status": {"initContainerStatuses": [status]}})
        };
        let waiting = build_pod(json!({"waiting": {}}));
        assert_eq!(find_restore_error(&waiting), Some("no backups"));
        let succeeded = build_pod(json!({"terminated": {"exitCode": 0, "reason": "Completed"}}));
        assert_eq!(find_restore_error(&succeeded), None);
    }
}
