//! Role probe and client commands for each database engine.
//!
//! A command refers to a password only by the name of the container's environment variable.

use serde_json::Value;

use super::group::ObservedReplicaGroup;
use super::state::BackupReport;
use crate::api::exec::ExecCommand;
use crate::api::object::truncate_text;
use crate::database::render::RoleProbeHandler;

/// The file in which a backup agent writes a [`BackupReport`].
const BACKUP_REPORT_PATH: &str = "/run/pennant/backup.json";
/// Precedes the content of that file in the output of a built-in probe.
const BACKUP_REPORT_PREFIX: &str = "pennant-backup:";
const MAX_BACKUP_ERROR_LENGTH: usize = 400;

/// What a built-in probe reports about its pod, besides the role.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct InstanceReport {
    /// The applied position in the replication log.
    pub(super) position: Option<u64>,
    /// Whether the pod is a follower that has no connection to a leader.
    pub(super) is_disconnected: bool,
    pub(super) backup: Option<BackupReport>,
}

impl InstanceReport {
    pub(super) fn get_backup_error(&self) -> Option<&str> {
        Some(self.backup.as_ref()?.error.as_str()).filter(|error| !error.is_empty())
    }
}

/// The role that a probe reported for one pod.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct RoleObservation {
    /// Set if the probe reports on the whole group. `None` means the probed pod.
    pub(crate) pod: Option<String>,
    /// Empty if the pod has no role.
    pub(crate) role: String,
    /// The election term, for engines that have one.
    pub(crate) term: Option<u64>,
    pub(crate) report: InstanceReport,
}

impl ObservedReplicaGroup {
    /// Returns the unit of [`InstanceReport::position`], if the role probe reports one.
    pub(super) fn get_lag_unit(&self) -> Option<&'static str> {
        match self.spec.probe.as_ref()?.handler {
            RoleProbeHandler::Postgres | RoleProbeHandler::Patroni | RoleProbeHandler::Redis => {
                Some("bytes")
            }
            RoleProbeHandler::Etcd => Some("entries"),
            _ => None,
        }
    }

    /// Targets the container that runs the database server.
    pub(crate) fn build_exec_command(&self, command: Vec<String>) -> ExecCommand {
        ExecCommand {
            container: self
                .stateful_set
                .get_main_container()
                .map(|container| container.name.clone())
                .unwrap_or_default(),
            command,
        }
    }
}

fn build_shell_command(script: String) -> Vec<String> {
    vec!["sh".into(), "-c".into(), script, "sh".into()]
}

/// Returns a command that runs `script` with `$user`, `$password` and `$port` set, and `$ca_file`
/// if the server requires TLS.
fn build_authenticated_command(
    group: &ObservedReplicaGroup,
    default_port: i32,
    script: &str,
) -> ExecCommand {
    let container = group.stateful_set.get_main_container();
    let find_variable = |key: &str| {
        let is_identifier =
            |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        container
            .into_iter()
            .flat_map(|container| &container.env)
            .find(|variable| {
                let source = &variable.value_from.secret_key_ref;
                source.key == key
                    && source.name == group.spec.credential
                    && is_identifier(&variable.name)
            })
            .map(|variable| format!("${}", variable.name))
            .unwrap_or_default()
    };
    // The Service port can belong to a pooler or proxy in another container, which may route to
    // another server.
    let ports: Vec<_> = container
        .into_iter()
        .flat_map(|container| &container.ports)
        .map(|port| port.container_port)
        .collect();
    let port = [group.spec.service_port, default_port]
        .into_iter()
        .find(|port| ports.contains(port))
        .or(ports.first().copied())
        .unwrap_or(default_port);
    let user = find_variable("username");
    let password = find_variable("password");
    let ca_file = if group.spec.tls_only {
        "$KB_TLS_CERT_PATH/$KB_TLS_CA_FILE"
    } else {
        ""
    };
    group.build_exec_command(build_shell_command(format!(
        "user=\"{user}\" password=\"{password}\" port={port} ca_file=\"{ca_file}\"; {script}"
    )))
}

/// Returns the engine's client command, which accepts more arguments. `None` for an unknown engine.
pub(crate) fn build_client_command(group: &ObservedReplicaGroup) -> Option<ExecCommand> {
    build_engine_command(group, &group.spec.engine, &[])
}

fn build_engine_command(
    group: &ObservedReplicaGroup,
    engine: &str,
    arguments: &[&str],
) -> Option<ExecCommand> {
    let (port, script) = match engine {
        // The container's variables select the superuser and the Unix socket.
        "postgres" | "postgresql" if group.spec.is_labelled_by_engine() => {
            (5432, r#"exec psql "$@""#)
        }
        "postgres" | "postgresql" => (
            5432,
            r#"PGUSER=${user:-postgres} PGPASSWORD=$password PGDATABASE=postgres exec psql -h 127.0.0.1 -p $port "$@""#,
        ),
        "mysql" => (
            3306,
            r#"MYSQL_PWD=$password exec mysql -h 127.0.0.1 -P $port -u "${user:-root}" "$@""#,
        ),
        "redis" | "valkey" => (
            6379,
            r#"[ -z "$password" ] || export REDISCLI_AUTH="$password"; exec "$(command -v redis-cli || echo valkey-cli)" -p $port ${ca_file:+--tls --cacert "$ca_file"} "$@""#,
        ),
        "mongodb" => (
            27017,
            r#"exec "$(command -v mongosh || echo mongo)" --port $port ${password:+-u "$user" -p "$password" --authenticationDatabase admin} "$@""#,
        ),
        "etcd" => (
            2379,
            r#"[ -z "$password" ] || export ETCDCTL_USER="$user:$password"; ETCDCTL_ENDPOINTS=${ca_file:+https://}127.0.0.1:$port exec etcdctl ${ca_file:+--cacert "$ca_file"} "$@""#,
        ),
        _ => return None,
    };
    let mut exec = build_authenticated_command(group, port, script);
    exec.command
        .extend(arguments.iter().map(|argument| (*argument).to_owned()));
    Some(exec)
}

/// Returns the probe's commands. The caller appends each command's output to the next as an argument.
pub(crate) fn build_probe_commands(group: &ObservedReplicaGroup) -> Vec<ExecCommand> {
    // These two try without authentication, since a learner or an arbiter cannot verify credentials.
    // etcd 3.5.28 and later require them for a status, but not for metrics.
    const MONGODB_ROLE_SCRIPT: &str = r#"exec "$(command -v mongosh || echo mongo)" --quiet --port $port --eval 'var m = db.isMaster();
        print(!m.setName ? "" : m.ismaster ? "primary" : m.secondary ? "secondary" : m.arbiterOnly ? "arbiter" : "")'"#;
    const ETCD_ROLE_SCRIPT: &str = r#"export ETCDCTL_ENDPOINTS=${ca_file:+https://}127.0.0.1:$port; set -- etcdctl ${ca_file:+--cacert "$ca_file"} endpoint status -w json --command-timeout 2s
        out=$("$@" 2>&1) && echo "$out" || case $out in
          *"user name"*) curl -sfm 5 ${ca_file:+--cacert "$ca_file"} "$ETCDCTL_ENDPOINTS/metrics" | grep '^etcd_server_[hip]' ||
            ETCDCTL_USER=$user:$password "$@" ;;
          *) exit 1 ;;
        esac"#;
    // The pod that streams from another cluster leads its own.
    const POSTGRES_ROLE_QUERY: &str = "select case when pg_is_in_recovery() then concat(case when exists (select from pg_settings \
         where name = 'primary_conninfo' and setting ~ 'application_name=cluster_') then 'primary|' else 'secondary|' end, pg_last_wal_replay_lsn() - '0/0', '|', \
         exists (select from pg_stat_wal_receiver where coalesce(status, 'streaming') = 'streaming')) \
         else concat('primary|', pg_current_wal_flush_lsn() - '0/0') end";
    const WESQL_ROLE_QUERY: &str = "select role from information_schema.wesql_cluster_local";
    const MYSQL_ROLE_QUERY: &str = "select if(@@read_only, 'secondary', 'primary')";
    let Some(probe) = &group.spec.probe else {
        return Vec::new();
    };
    let builtin = match &probe.handler {
        RoleProbeHandler::Postgres | RoleProbeHandler::Patroni => {
            build_engine_command(group, "postgres", &["-XAtqwc", POSTGRES_ROLE_QUERY])
        }
        RoleProbeHandler::Wesql => {
            build_engine_command(group, "mysql", &["-NBe", WESQL_ROLE_QUERY])
        }
        RoleProbeHandler::Mysql => {
            build_engine_command(group, "mysql", &["-NBe", MYSQL_ROLE_QUERY])
        }
        RoleProbeHandler::Redis => build_engine_command(group, "redis", &["info", "replication"]),
        RoleProbeHandler::Mongodb => Some(build_authenticated_command(
            group,
            27017,
            MONGODB_ROLE_SCRIPT,
        )),
        RoleProbeHandler::Etcd => Some(build_authenticated_command(group, 2379, ETCD_ROLE_SCRIPT)),
        RoleProbeHandler::Custom(steps) => {
            let script = |text| {
                build_shell_command(format!("export KB_RSM_LAST_STDOUT=\"${{1:-}}\"\n{text}"))
            };
            return steps
                .iter()
                .map(|step| ExecCommand {
                    container: step.container.clone(),
                    command: script(&step.script),
                })
                .collect();
        }
    };
    builtin.map(append_backup_report).into_iter().collect()
}

/// Makes `exec`, a result of [`build_shell_command`], also print the backup agent's report.
fn append_backup_report(mut exec: ExecCommand) -> ExecCommand {
    if let Some(script) = exec.command.get_mut(2) {
        *script = format!(
            "({script}) && if [ -s {BACKUP_REPORT_PATH} ]; then \
             printf '\\n{BACKUP_REPORT_PREFIX}'; cat {BACKUP_REPORT_PATH} || true; fi"
        );
    }
    exec
}

/// Parses the last command's `output`. Returns `None` if it has an unexpected format.
pub(crate) fn parse_probe_output(
    handler: &RoleProbeHandler,
    output: &str,
) -> Option<Vec<RoleObservation>> {
    let (output, backup) = output
        .split_once(&format!("\n{BACKUP_REPORT_PREFIX}"))
        .unwrap_or((output, ""));
    let mut report = parse_instance_report(handler, output.trim());
    report.backup = serde_json::from_str(backup)
        .ok()
        .map(|backup: BackupReport| BackupReport {
            error: truncate_text(&backup.error, MAX_BACKUP_ERROR_LENGTH),
            ..backup
        });
    let observe_own_role = |role: &str, term| {
        Some(vec![RoleObservation {
            pod: None,
            role: role.to_owned(),
            term,
            report: report.clone(),
        }])
    };
    let output = output.trim();
    match handler {
        RoleProbeHandler::Redis => match output
            .lines()
            .find_map(|line| line.trim().strip_prefix("role:"))?
        {
            "master" => observe_own_role("primary", None),
            "slave" => observe_own_role("secondary", None),
            other => observe_own_role(other, None),
        },
        RoleProbeHandler::Etcd if find_etcd_metric(output, "has_leader").is_some() => {
            let is_set = |name| find_etcd_metric(output, name) == Some(1);
            let role = match (
                is_set("has_leader"),
                is_set("is_leader"),
                is_set("is_learner"),
            ) {
                (false, ..) => "",
                (_, true, _) => "leader",
                (_, _, true) => "learner",
                _ => "follower",
            };
            observe_own_role(role, None)
        }
        RoleProbeHandler::Etcd => {
            let response: Value = output
                .lines()
                .find_map(|line| serde_json::from_str(line).ok())?;
            let status = &response[0]["Status"];
            let id = status["header"]["member_id"].as_u64()?;
            let term = status["raftTerm"].as_u64();
            match status["leader"].as_u64() {
                // Without a leader, the instance is not in a quorum and its term counts failed elections.
                None | Some(0) => observe_own_role("", None),
                Some(leader) if leader == id => observe_own_role("leader", term),
                Some(_) => observe_own_role(
                    if status["isLearner"] == true {
                        "learner"
                    } else {
                        "follower"
                    },
                    term,
                ),
            }
        }
        RoleProbeHandler::Custom(_) if output.contains(',') => {
            let parse_line = |line: &str| {
                let [term, pod, role] = line
                    .split(',')
                    .map(str::trim)
                    .collect::<Vec<_>>()
                    .try_into()
                    .ok()?;
                Some(RoleObservation {
                    pod: Some(pod.to_owned()),
                    role: role.to_owned(),
                    term: Some(term.parse().ok()?),
                    report: InstanceReport::default(),
                })
            };
            output
                .lines()
                .filter(|line| !line.trim().is_empty())
                .map(parse_line)
                .collect()
        }
        RoleProbeHandler::Custom(_) | RoleProbeHandler::Mongodb => {
            observe_own_role(output.lines().last().unwrap_or_default(), None)
        }
        RoleProbeHandler::Postgres
        | RoleProbeHandler::Patroni
        | RoleProbeHandler::Wesql
        | RoleProbeHandler::Mysql => {
            observe_own_role(output.lines().last()?.split('|').next()?, None)
        }
    }
}

/// Returns the value of `etcd_server_{name}` in `output`, which can have an exponent.
fn find_etcd_metric(output: &str, name: &str) -> Option<u64> {
    let prefix = format!("etcd_server_{name} ");
    let text = output.lines().find_map(|line| line.strip_prefix(&prefix))?;
    format!("{:.0}", text.parse::<f64>().ok()?).parse().ok()
}

/// Returns the replication state in a built-in probe's `output`. Missing fields have their defaults.
fn parse_instance_report(handler: &RoleProbeHandler, output: &str) -> InstanceReport {
    let (position, is_disconnected) = match handler {
        RoleProbeHandler::Redis => {
            let get_field = |name: &str| {
                let mut lines = output.lines();
                lines.find_map(|line| line.trim().strip_prefix(name)?.strip_prefix(':'))
            };
            let offset = get_field("slave_repl_offset").or(get_field("master_repl_offset"));
            (
                offset.and_then(|text| text.parse().ok()),
                get_field("master_link_status") == Some("down"),
            )
        }
        RoleProbeHandler::Etcd => {
            let response = output
                .lines()
                .find_map(|line| serde_json::from_str::<Value>(line).ok());
            (
                response
                    .and_then(|response| response[0]["Status"]["raftAppliedIndex"].as_u64())
                    .or_else(|| find_etcd_metric(output, "proposals_applied_total")),
                false,
            )
        }
        RoleProbeHandler::Postgres | RoleProbeHandler::Patroni => {
            let mut fields = output.lines().last().unwrap_or_default().split('|').skip(1);
            (
                fields.next().and_then(|text| text.parse().ok()),
                fields.next() == Some("f"),
            )
        }
        _ => (None, false),
    };
    InstanceReport {
        position,
        is_disconnected,
        backup: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_probe_output_returns_role_for_each_engine() {
        let etcd = |extra_fields: &str| {
            format!(
                r#"[{{"Status":{{"header":{{"member_id":18446744073709551615}},"raftTerm":7{extra_fields}}}}}]"#
            )
        };
        let custom = RoleProbeHandler::Custom(Vec::new());
        for (handler, output, expected) in [
            (
                &RoleProbeHandler::Redis,
                "# Replication\r\nrole:slave\r\n".into(),
                Some(("secondary", None)),
            ),
            (
                &RoleProbeHandler::Redis,
                "NOAUTH Authentication required.".into(),
                None,
            ),
            (
                &RoleProbeHandler::Etcd,
                etcd(r#","leader":18446744073709551615"#),
                Some(("leader", Some(7))),
            ),
            (
                &RoleProbeHandler::Etcd,
                etcd(r#","leader":18446744073709551614"#),
                Some(("follower", Some(7))),
            ),
            (
                &RoleProbeHandler::Etcd,
                etcd(r#","leader":1,"isLearner":true"#),
                Some(("learner", Some(7))),
            ),
            (&RoleProbeHandler::Etcd, etcd(""), Some(("", None))),
            (
                &RoleProbeHandler::Etcd,
                "etcd_server_has_leader 0\netcd_server_is_leader 1".into(),
                Some(("", None)),
            ),
            (
                &RoleProbeHandler::Etcd,
                "etcd_server_has_leader 1\netcd_server_is_leader 1".into(),
                Some(("leader", None)),
            ),
            (
                &RoleProbeHandler::Etcd,
                "etcd_server_has_leader 1\netcd_server_is_learner 1".into(),
                Some(("learner", None)),
            ),
            (
                &RoleProbeHandler::Wesql,
                "Leader\n".into(),
                Some(("Leader", None)),
            ),
            (&RoleProbeHandler::Wesql, String::new(), None),
            (&RoleProbeHandler::Mongodb, "\n".into(), Some(("", None))),
            (&custom, " leader\n".into(), Some(("leader", None))),
            (
                &custom,
                "10,a-0,leader\n10,a-1,follower".into(),
                Some(("leader", Some(10))),
            ),
            (&custom, "error: no route, sorry".into(), None),
        ] {
            let observations = parse_probe_output(handler, &output);
            assert_eq!(
                observations
                    .as_ref()
                    .map(|list| (list[0].role.as_str(), list[0].term)),
                expected,
                "{output}"
            );
        }
    }
}
