//! `pennant db rotate-credentials`. The hub replaces the Secrets, and each primary applies them.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use ring::{digest, hmac, pbkdf2};
use serde_json::{Value, json};

use super::members::{connect_to_member, list_database_pods, select_members};
use crate::api::exec::ExecCommand;
use crate::api::object::{ObjectExt, as_items};
use crate::api::secret::decode_secret_text;
use crate::api::{self, condition};
use crate::cli::write_stdout;
use crate::database::render::{format_credential_name, labels};
use crate::runtime::client::{ApiRequest, Client, build_object_path};
use crate::runtime::poll::poll_until_none;
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

const EXEC_TIMEOUT: Duration = Duration::from_secs(30);
/// Limits the work that a server's response can cause.
const MAX_SCRAM_ITERATIONS: u32 = 1_000_000;
const VERIFIER_QUERY: &str = "SELECT json_object_agg(rolname, rolpassword) FROM pg_authid";
/// The user of Patroni's REST API, which is no role of the server.
const PATRONI_USER: &str = "patroni";
/// Prints the SHA-256 digest of the password in Patroni's configuration file.
const PATRONI_DIGEST_SCRIPT: &str =
    r#"jq -j .restapi.authentication.password "$PATRONICTL_CONFIG_FILE" | sha256sum"#;

#[derive(clap::Args)]
pub(crate) struct RotateArgs {
    /// The database name
    database: String,
    /// How long to wait for each member
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = crate::runtime::duration::parse_duration)]
    timeout: Duration,
    /// Exit after requesting the rotation
    #[arg(long)]
    no_wait: bool,
}

/// The username and password of a Secret.
#[derive(PartialEq)]
struct Login(String, String);

async fn read_login(member: &Client, namespace: &str, name: &str) -> anyhow::Result<Option<Login>> {
    let path = build_object_path(api::SECRET, namespace, name);
    let secret = member.get_object(path).await;
    let secret = secret.with_context(|| format!("cannot read Secret {name}"))?;
    Ok(secret.and_then(|secret| {
        let read_key = |key| decode_secret_text(&secret, key);
        Some(Login(read_key("username")?, read_key("password")?))
    }))
}

/// Lists the Secrets whose passwords a rotation replaces. The last is that of [`PATRONI_USER`].
fn list_login_secrets(database: &Value) -> Vec<String> {
    let name = database.name();
    let roles = as_items(&database["spec"]["roles"])
        .iter()
        .filter(|role| role["login"] != false)
        .filter_map(|role| role["name"].as_str());
    [
        format_credential_name(name),
        format!("{name}-superuser-credential"),
    ]
    .into_iter()
    .chain(roles.map(|role| format!("{name}-role-{}", role.replace('_', "-"))))
    .chain([format!("{name}-{PATRONI_USER}-credential")])
    .collect()
}

/// Whether PostgreSQL's `SCRAM-SHA-256$ITERATIONS:SALT$STORED_KEY:SERVER_KEY` accepts `password`.
/// Unlike a login attempt, this logs no failure on the server.
fn verify_scram_password(verifier: &str, password: &str) -> Option<bool> {
    let fields: Vec<_> = verifier.split(['$', ':']).collect();
    let ["SCRAM-SHA-256", iterations, salt, stored_key, _] = fields.as_slice() else {
        return None;
    };
    let iterations = iterations.parse::<NonZeroU32>().ok();
    let mut salted_password = [0; digest::SHA256_OUTPUT_LEN];
    pbkdf2::derive(
        pbkdf2::PBKDF2_HMAC_SHA256,
        iterations.filter(|count| count.get() <= MAX_SCRAM_ITERATIONS)?,
        &BASE64_STANDARD.decode(salt).ok()?,
        password.as_bytes(),
        &mut salted_password,
    );
    let key = hmac::Key::new(hmac::HMAC_SHA256, &salted_password);
    let client_key = hmac::sign(&key, b"Client Key");
    let actual_key = digest::digest(&digest::SHA256, client_key.as_ref());
    Some(BASE64_STANDARD.encode(actual_key) == *stored_key)
}

/// Returns the output of `command` in the first container of `pod`, or nothing if it fails.
async fn run_in_pod(member: &Client, pod: &Value, command: [&str; 3]) -> anyhow::Result<String> {
    let container = pod["spec"]["containers"][0]["name"].as_str();
    let exec = ExecCommand {
        container: container.unwrap_or_default().to_owned(),
        command: command.map(String::from).into(),
    };
    let output = member
        .exec_command(pod.namespace(), pod.name(), &exec, EXEC_TIMEOUT)
        .await
        .with_context(|| format!("cannot run {} in pod {}", command[0], pod.name()))?;
    Ok(output.unwrap_or_default())
}

/// Returns a ready pod whose Patroni does not have `password`. Others read it when they start.
async fn find_outdated_patroni<'a>(
    member: &Client,
    pods: &'a [Value],
    password: &str,
) -> anyhow::Result<Option<&'a Value>> {
    let expected = hex::encode(digest::digest(&digest::SHA256, password.as_bytes()));
    let is_ready = |pod: &&Value| {
        condition::find_status_condition(&pod["status"], "Ready")
            .is_some_and(|ready| ready["status"] == "True")
    };
    for pod in pods.iter().filter(is_ready) {
        let output = run_in_pod(member, pod, ["sh", "-c", PATRONI_DIGEST_SCRIPT]).await?;
        if !output.starts_with(&expected) {
            return Ok(Some(pod));
        }
    }
    Ok(None)
}

/// Returns what the rotation on `member` waits for. `previous_logins` are those of
/// [`list_login_secrets`] before it.
async fn find_pending_step(
    member: &Client,
    database: &Value,
    previous_logins: &[Option<Login>],
) -> anyhow::Result<Option<String>> {
    let mut logins = Vec::new();
    for (name, previous) in list_login_secrets(database).iter().zip(previous_logins) {
        match read_login(member, database.namespace(), name).await? {
            Some(login) if Some(&login) != previous.as_ref() => logins.push(login),
            _ => return Ok(Some(format!("the hub to replace Secret {name}"))),
        }
    }
    let pods = list_database_pods(member, database).await?;
    // A standby cluster's leader has only Patroni's own label, and gets its verifiers by replication.
    let is_primary = |pod: &&Value| {
        [labels::ROLE, "pennant.dev/patroni-role"]
            .iter()
            .any(|key| pod.get_label(key) == Some("primary"))
    };
    let Some(primary) = pods.iter().find(is_primary) else {
        return Ok(Some("a primary".into()));
    };
    if let Some(Login(_, password)) = logins.pop()
        && let Some(pod) = find_outdated_patroni(member, &pods, &password).await?
    {
        return Ok(Some(format!(
            "{} to apply the password of {PATRONI_USER:?}",
            pod.name()
        )));
    }
    let output = run_in_pod(member, primary, ["psql", "-XAtc", VERIFIER_QUERY]).await?;
    let verifiers: Value = serde_json::from_str(&output).unwrap_or_default();
    let is_pending = |Login(username, password): &&Login| {
        let verifier = verifiers[username].as_str().unwrap_or_default();
        verify_scram_password(verifier, password) != Some(true)
    };
    let pending = logins.iter().find(is_pending);
    Ok(pending.map(|Login(username, _)| {
        format!("{} to apply the password of {username:?}", primary.name())
    }))
}

impl RotateArgs {
    pub(super) async fn rotate_credentials(self, hub: &Client) -> anyhow::Result<()> {
        let name = &self.database;
        let database = super::get_database(hub, name).await?;
        let namespace = database.namespace();
        let definition = database["spec"]["clusterDefinitionRef"].as_str();
        let path = build_object_path(api::CLUSTER_DEFINITION, "", definition.unwrap_or_default());
        // A tenant may not read definitions. The hub then reports the same error in the status.
        if let Ok(Some(definition)) = hub.get_object(path).await {
            let mut components = as_items(&definition["spec"]["componentDefs"]).iter();
            ensure!(
                components.any(|component| component["pennant"]["agent"] == "postgresql"),
                "{} does not support the rotation of credentials",
                definition.to_key()
            );
        }
        let mut members = Vec::new();
        if !self.no_wait {
            for cluster in select_members(hub, &database, &[]).await? {
                let read_member = async {
                    let member = connect_to_member(hub, &cluster).await?;
                    let mut logins = Vec::new();
                    for secret_name in list_login_secrets(&database) {
                        logins.push(read_login(&member, namespace, &secret_name).await?);
                    }
                    anyhow::Ok((member, logins))
                };
                let (member, logins) = read_member.await.with_context(|| {
                    format!("cannot observe {cluster}; pass --no-wait to rotate regardless")
                })?;
                members.push((cluster, member, logins));
            }
        }

        // The hub ignores a time that is not later than the last one, which a fast clock may have set.
        let last_time = database.get_annotation(labels::ROTATE_CREDENTIALS);
        let last_time = last_time.and_then(|text| text.parse::<Timestamp>().ok());
        let min_time = last_time.and_then(|time| time.checked_add(Duration::from_secs(1)).ok());
        let time = Timestamp::now().max(min_time.unwrap_or(Timestamp::MIN));
        let patch = json!({"metadata": {"annotations": {labels::ROTATE_CREDENTIALS: time}}});
        let path = build_object_path(api::DATABASE, namespace, name);
        let response = hub
            .request_json(ApiRequest::merge_patch(path, &patch))
            .await;
        let _: Value = response.with_context(|| format!("cannot annotate database {name}"))?;
        print_stderr!(
            "requested new passwords for {name}; interrupting this command does not cancel that"
        );

        for (cluster, member, logins) in &members {
            let _progress =
                Progress::start_spinner(&format!("Rotating the passwords on {cluster}"));
            let find_pending = async || find_pending_step(member, &database, logins).await;
            let pending = poll_until_none(self.timeout, find_pending).await?;
            if let Some(step) = pending {
                anyhow::bail!(
                    "{cluster}: timed out after {:?} waiting for {step}",
                    self.timeout
                );
            }
            write_stdout(format!("{cluster}: rotated {} passwords\n", logins.len()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verify_scram_password_accepts_only_the_verifiers_password() {
        // The example of RFC 7677.
        let verifier = "SCRAM-SHA-256$4096:W22ZaJ0SNY7soEsUEjb6gQ==$\
                        WG5d8oPm3OtcPnkdi4Uo7BkeZkBFzpcXkuLmtbsT4qY=:\
                        wfPLwcE6nTWhTAmQ7tl2KeoiWGPlZqQxSrmfPwDl2dU=";
        assert_eq!(verify_scram_password(verifier, "pencil"), Some(true));
        assert_eq!(verify_scram_password(verifier, "pencils"), Some(false));
        assert_eq!(verify_scram_password("md5abc", "pencil"), None);
    }
}
