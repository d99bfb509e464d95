//! `pennant join`.

mod cluster_api;
mod preflight;
mod undo;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Map, Value, json};

pub(super) use self::preflight::check_member_version;
pub(super) use self::undo::UndoLog;
use super::rbac;
use super::service_account::MemberServiceAccount;
use crate::api;
use crate::api::cluster::{AccessScope, Cluster};
use crate::api::labels::CLUSTER_NAMESPACE;
use crate::api::object::{ObjectExt, ObjectKey, escape_control_chars};
use crate::api::selector::is_valid_label_value;
use crate::cli::clients::{MemberKubeconfigArgs, list_clusters};
use crate::cli::connection::ConnectionArgs;
use crate::cli::{clients, write_stdout};
use crate::controller::member::token;
use crate::runtime::client::{
    self, ApiRequest, Client, DiscoveryResult, ServedResource, build_object_path,
};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::duration::parse_duration;
use crate::runtime::poll::poll_until_none;
use crate::runtime::stderr::print_stderr;

const DEFAULT_TOKEN_TTL: Duration = Duration::from_hours(30 * 24);
/// The shortest lifetime that the TokenRequest API grants.
const MIN_TOKEN_TTL: Duration = Duration::from_mins(10);
/// How long new RBAC bindings may take to become effective.
const RBAC_PROPAGATION_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(mut_group("member", |group| group.required(true)))]
pub(crate) struct JoinArgs {
    #[command(flatten)]
    registration: RegistrationArgs,
    #[command(flatten)]
    access: MemberKubeconfigArgs,
    /// Join this Cluster API cluster; --cluster-kubeconfig then selects its management cluster
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = cluster_api::parse_secret_key)]
    from_cluster_api: Option<ObjectKey>,
}

#[derive(clap::Args, Default)]
pub(crate) struct RegistrationArgs {
    /// The member's name on the hub
    pub(crate) name: String,
    /// The namespace of the hub's service account on the member
    #[arg(long, value_name = "NAME", default_value = CLUSTER_NAMESPACE)]
    pub(crate) cluster_namespace: String,
    /// The member's provider, for cluster affinities and spread constraints
    #[arg(long, value_name = "NAME")]
    pub(crate) cluster_provider: Option<String>,
    /// The member's region
    #[arg(long, value_name = "NAME")]
    pub(crate) cluster_region: Option<String>,
    /// The member's zones
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub(crate) cluster_zones: Vec<String>,
    /// Labels to set on the Cluster, for policies to select
    #[arg(short, long, visible_alias = "cluster-labels", value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = parse_label)]
    pub(crate) labels: Vec<(String, String)>,
    /// Restrict the hub's permissions to these namespaces [default: unchanged, or all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pub(crate) namespaces: Vec<String>,
    /// Restrict the hub's permissions to these kinds, such as deploy,svc,cm [default: unchanged, or
    /// all]
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    pub(crate) kinds: Vec<String>,
    /// Clear the --namespaces and --kinds restrictions of a previous join
    #[arg(long)]
    pub(crate) reset_limits: bool,
    /// The token lifetime; the hub renews the token after a third of it [default: unchanged, or
    /// 720h]
    #[arg(long, value_name = "DURATION", value_parser = parse_token_ttl)]
    pub(crate) token_ttl: Option<Duration>,
    /// The URL at which the hub reaches the member's API server [default: the kubeconfig's]
    #[arg(long, value_name = "URL")]
    pub(crate) cluster_api_endpoint: Option<String>,
    /// The PEM certificates of that endpoint's CA [default: the kubeconfig's]
    #[arg(long, value_name = "FILE")]
    pub(crate) cluster_ca_file: Option<PathBuf>,
    /// The name to verify in that endpoint's certificate [default: the kubeconfig's
    /// tls-server-name]
    #[arg(long, value_name = "NAME")]
    pub(crate) cluster_tls_server_name: Option<String>,
    /// Do not try that endpoint, because only the hub can reach it
    #[arg(long, requires = "cluster_api_endpoint")]
    pub(crate) skip_connection_check: bool,
    /// Validate the request and try the hub's connection, without changing anything
    #[arg(long)]
    pub(crate) dry_run: bool,
}

fn parse_token_ttl(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|lifetime| *lifetime >= MIN_TOKEN_TTL)
        .ok_or_else(|| "must be at least 10m".into())
}

pub(super) fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.trim().to_owned()))
}

pub(crate) async fn run_join(
    JoinArgs {
        registration,
        access,
        from_cluster_api,
    }: JoinArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let mut config = access
        .load_config(connection_args)
        .await?
        .context("pass --cluster-kubeconfig or --cluster-context")?;
    if let Some(secret_key) = &from_cluster_api {
        config = cluster_api::load_workload_config(config, secret_key).await?;
    }
    let outcome = join_member(
        &connection_args.build_client().await?,
        config,
        &registration,
    )
    .await?;
    write_stdout(format!("{}\n", escape_control_chars(&outcome)))
}

/// Registers the member that `config` selects, and returns a one-line summary.
pub(crate) async fn join_member(
    hub: &Client,
    config: kube::Config,
    registration: &RegistrationArgs,
) -> anyhow::Result<String> {
    let name = &registration.name;
    let mut cluster = build_cluster_manifest(registration, &config);
    let decoded = Cluster::from_object(&cluster)
        .with_context(|| format!("cannot register cluster {name:?}"))?;
    let registered = list_clusters(hub).await?;
    let ca_bundle = match &registration.cluster_ca_file {
        Some(file) => read_ca_bundle(file)
            .with_context(|| format!("invalid --cluster-ca-file {}", file.display()))?,
        None => encode_ca_bundle(config.root_cert.iter().flatten()),
    };
    let kubeconfig_url = config.cluster_url.to_string();
    let member = Client::new(config)
        .with_context(|| format!("cannot create a client from the kubeconfig of cluster {name}"))?;
    let cluster_uid = read_cluster_uid(&member).await.with_context(|| {
        format!(
            "cannot read the cluster UID from {}",
            kubeconfig_url.trim_end_matches('/')
        )
    })?;
    check_member_version(&member, name).await?;
    let hub_uid = read_cluster_uid(hub)
        .await
        .context("cannot read the hub's cluster UID")?;
    ensure!(
        cluster_uid != hub_uid,
        "the member's kubeconfig selects the hub itself; the hub cannot be its own member"
    );
    let existing_cluster = check_unique_registration(&registered, name, &cluster_uid)?;
    cluster["spec"]["id"] = cluster_uid.into();
    let discovery = member
        .discover_resources()
        .await
        .with_context(|| format!("API discovery failed on member {name}"))?;
    let access_scope = resolve_access_scope(registration, existing_cluster, &discovery)?;
    cluster["spec"]["rights"] =
        json!({"namespaces": access_scope.namespaces, "kinds": access_scope.kinds});
    let is_rotation = existing_cluster.is_some();
    if !registration.skip_connection_check {
        preflight::check_hub_connection(&member, &decoded, &ca_bundle).await?;
    }
    if let Some(previous) =
        existing_cluster.and_then(|cluster| cluster["spec"]["apiEndpoint"].as_str())
        && previous != decoded.spec.api_endpoint
    {
        print_stderr!(
            "note: the endpoint of {name} changes from {previous} to {}",
            decoded.spec.api_endpoint
        );
    }

    // A merge patch keeps the labels and topology of a previous join. Unlike server-side apply, it
    // also keeps a later `pennant apply` of this Cluster from removing the endpoint.
    let store_request = if is_rotation {
        ApiRequest::merge_patch(build_object_path(api::CLUSTER, "", name), &cluster)
    } else {
        ApiRequest::create(
            ServedResource::from(api::CLUSTER).build_collection_path(""),
            &cluster,
        )
    };
    hub.send_request(store_request.clone().with_param("dryRun", "All"))
        .await
        .with_context(|| format!("cannot store Cluster {name} on the hub"))?;
    let outcome = format!(
        "cluster {name} {}",
        if is_rotation {
            "has a new credential"
        } else {
            "joined"
        }
    );
    if registration.dry_run {
        return Ok(format!("{outcome} (dry run)"));
    }

    let account = MemberServiceAccount {
        member_client: &member,
        namespace: &registration.cluster_namespace,
        cluster_name: name,
        hub_uid: &hub_uid,
    };
    let previous_secret = hub
        .get_object(build_object_path(api::SECRET, CLUSTER_NAMESPACE, name))
        .await
        .with_context(|| format!("cannot read Secret {CLUSTER_NAMESPACE}/{name} on the hub"))?;
    let lifetime = previous_secret
        .as_ref()
        .and_then(token::TokenRequestConfig::from_credential)
        .map_or(DEFAULT_TOKEN_TTL.as_secs(), |requested| {
            requested.expiration_seconds
        });
    let lifetime_seconds = registration
        .token_ttl
        .map_or(lifetime, |requested| requested.as_secs());
    let bound_secret_name = format!("{}-{:08x}", account.format_name(), fastrand::u32(..));
    let mut rules = rbac::build_rbac_rules(
        &access_scope,
        &discovery,
        account.namespace,
        &account.format_name(),
    );
    allow_revocation(&mut rules, account.namespace, &bound_secret_name);

    let mut undo_log = UndoLog::default();
    let register = async {
        account
            .to_roles()
            .create_with_rules(&rules, &mut undo_log)
            .await?;
        let bound_secret = account
            .create_bound_secret(&bound_secret_name, &mut undo_log)
            .await?;
        let secret =
            issue_credential(&account, &bound_secret, lifetime_seconds, &ca_bundle).await?;
        if !registration.skip_connection_check {
            verify_credential(&decoded, &secret).await?;
        }
        // The Secret is stored first, so that the hub never observes a Cluster without a credential.
        undo_log
            .record_object(
                hub,
                &build_object_path(api::SECRET, CLUSTER_NAMESPACE, name),
            )
            .await?;
        store_credential(hub, name, &secret).await?;
        // A write whose response is lost may have been stored.
        undo_log
            .record_object(hub, &build_object_path(api::CLUSTER, "", name))
            .await?;
        let result = hub.request_json(store_request).await;
        if result.as_ref().is_err_and(client::Error::is_client_error) {
            undo_log.discard_last_entry();
        }
        let stored: Value =
            result.with_context(|| format!("cannot store Cluster {name} on the hub"))?;
        anyhow::Ok((secret, stored))
    };
    let (mut secret, stored) = match register.await {
        Ok(registered) => registered,
        Err(error) => match &undo_log.restore_objects().await[..] {
            [] => bail!("{error:#}; the changes of this join were undone"),
            failures => bail!(
                "{error:#}; these changes could not be undone:\n{}",
                failures.join("\n")
            ),
        },
    };
    secret["metadata"]["ownerReferences"] = json!([{
        "apiVersion": stored.api_version(),
        "kind": stored.kind(),
        "name": name,
        "uid": stored.get_metadata_field("uid"),
    }]);
    let clean_up = async {
        store_credential(hub, name, &secret).await?;
        account.to_roles().delete_unused_roles(&rules).await?;
        account
            .revoke_tokens(|secret| secret.name() != bound_secret_name)
            .await
    };
    clean_up.await.with_context(|| {
        format!("{outcome}, but its previous tokens and roles may remain; run `join` again")
    })?;
    let expires = token::get_expiration_time(&secret).unwrap_or_default();
    if let Some(warning) =
        describe_shortened_lifetime(lifetime_seconds, Timestamp::now().duration_until(expires))
    {
        print_stderr!("warning: member {name} {warning}");
    }
    Ok(format!(
        "{outcome}, with {}; its token expires at {expires} unless the hub renews it",
        format_access_scope(&access_scope)
    ))
}

/// Lets a restricted account delete the Secret that its token is bound to, as `unjoin` does.
fn allow_revocation(rules: &mut rbac::RbacRules, account_namespace: &str, secret_name: &str) {
    let account_rules =
        (rules.by_namespace.iter_mut()).find(|(namespace, _)| namespace == account_namespace);
    if let Some((_, rules)) = account_rules {
        rules.push(json!({
            "apiGroups": [""],
            "resources": ["secrets"],
            "resourceNames": [secret_name],
            "verbs": ["delete"],
        }));
    }
}

/// Requests a token that is bound to `bound_secret`, and returns the hub's Secret for it.
async fn issue_credential(
    account: &MemberServiceAccount<'_>,
    bound_secret: &Value,
    lifetime_seconds: u64,
    ca_bundle: &str,
) -> anyhow::Result<Value> {
    let request = token::TokenRequestConfig {
        namespace: account.namespace.to_owned(),
        service_account: account.format_name(),
        bound_secret_name: bound_secret.name().to_owned(),
        bound_secret_uid: bound_secret.get_metadata_field("uid").to_owned(),
        expiration_seconds: lifetime_seconds,
    };
    let mut secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {
            "namespace": CLUSTER_NAMESPACE,
            "name": account.cluster_name,
            "labels": {"karmada.io/system": "true"},
        },
        "data": {"caBundle": BASE64_STANDARD.encode(ca_bundle)},
    });
    (request
        .request_token(account.member_client, &mut secret)
        .await)
        .with_context(|| {
            format!(
                "TokenRequest for ServiceAccount {}/{} failed",
                request.namespace, request.service_account
            )
        })?;
    Ok(secret)
}

/// `None` unless `granted` is shorter than requested by more than clocks can plausibly differ.
fn describe_shortened_lifetime(requested_seconds: u64, granted: SignedDuration) -> Option<String> {
    const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(5);
    let requested = SignedDuration::from_secs(requested_seconds.try_into().ok()?);
    let granted_minutes = (granted.as_secs() + 30) / 60;
    (granted + MAX_CLOCK_SKEW < requested).then(|| {
        format!(
            "shortened the token's lifetime from {requested:#} to {:#}. If the hub cannot renew it \
             for {:#}, or is restored from an older backup, you must run `join` again. To avoid \
             that, raise the API server's --service-account-max-token-expiration, or use pull \
             mode (`pennant register`), which needs no token",
            SignedDuration::from_mins(granted_minutes),
            SignedDuration::from_mins(granted_minutes * 2 / 3),
        )
    })
}

async fn store_credential(hub: &Client, name: &str, secret: &Value) -> anyhow::Result<()> {
    let path = build_object_path(api::SECRET, CLUSTER_NAMESPACE, name);
    hub.send_request(ApiRequest::apply(path, secret.to_string()).with_force())
        .await
        .with_context(|| format!("cannot store Secret {CLUSTER_NAMESPACE}/{name} on the hub"))?;
    Ok(())
}

/// Keeps each restriction of `existing_cluster` that `registration` does not replace, so that
/// rotating a credential never widens its scope.
pub(super) fn resolve_access_scope(
    registration: &RegistrationArgs,
    existing_cluster: Option<&Value>,
    discovery: &DiscoveryResult,
) -> anyhow::Result<AccessScope> {
    let mut access_scope = existing_cluster
        .filter(|_| !registration.reset_limits)
        .map(clients::parse_access_scope)
        .unwrap_or_default();
    for namespace in &registration.namespaces {
        let is_valid_name = is_valid_label_value(namespace)
            && !namespace.contains(|c: char| c.is_ascii_uppercase() || "._".contains(c));
        ensure!(
            is_valid_name && !namespace.is_empty(),
            "--namespaces: {namespace:?} is not a valid namespace name"
        );
        ensure!(
            *namespace != registration.cluster_namespace,
            "--namespaces: {namespace} is not allowed, because it contains the hub's \
             ServiceAccount"
        );
    }
    if !registration.namespaces.is_empty() {
        access_scope.namespaces = BTreeSet::from_iter(registration.namespaces.clone())
            .into_iter()
            .collect();
    }
    if !registration.kinds.is_empty() {
        access_scope.kinds = rbac::resolve_qualified_plurals(&registration.kinds, discovery)?;
    }
    Ok(access_scope)
}

pub(super) fn format_access_scope(AccessScope { namespaces, kinds }: &AccessScope) -> String {
    let format_list = |names: &[String], default_text: &str| {
        if names.is_empty() {
            default_text.to_owned()
        } else {
            names.join(", ")
        }
    };
    format!(
        "permissions on {} in {}",
        format_list(kinds, "every kind"),
        format_list(namespaces, "every namespace")
    )
}

/// Builds the Cluster. It is also used as a merge patch, where null clears a previous setting.
fn build_cluster_manifest(registration: &RegistrationArgs, config: &kube::Config) -> Value {
    // A proxy from the local environment, or for another endpoint, does not apply to the hub.
    let environment_proxies = ["HTTPS_PROXY", "https_proxy"]
        .map(|name| std::env::var(name).ok().and_then(|url| url.parse().ok()));
    let proxy = config
        .proxy_url
        .as_ref()
        .filter(|_| !environment_proxies.contains(&config.proxy_url))
        .filter(|_| registration.cluster_api_endpoint.is_none());
    let endpoint = (registration.cluster_api_endpoint.clone())
        .unwrap_or_else(|| config.cluster_url.to_string());
    let is_insecure = config.accept_invalid_certs && registration.cluster_ca_file.is_none();
    let mut spec = json!({
        "syncMode": "Push",
        "apiEndpoint": endpoint.trim_end_matches('/'),
        "tlsServerName": registration.cluster_tls_server_name.as_ref().or(config.tls_server_name.as_ref()),
        "secretRef": {"namespace": CLUSTER_NAMESPACE, "name": registration.name},
        "insecureSkipTLSVerification": is_insecure.then_some(true),
        "proxyURL": proxy.map(ToString::to_string),
    });
    if proxy.is_none() {
        spec["proxyHeader"] = Value::Null;
    }
    let zones = Some(&registration.cluster_zones).filter(|zones| !zones.is_empty());
    let topology = [
        ("provider", json!(registration.cluster_provider)),
        ("region", json!(registration.cluster_region)),
        ("zones", json!(zones)),
    ];
    for (field, value) in topology.into_iter().filter(|(_, value)| !value.is_null()) {
        spec[field] = value;
    }
    let labels: Map<_, _> = registration
        .labels
        .iter()
        .map(|(key, value)| (key.clone(), json!(value)))
        .collect();
    let metadata = json!({"name": registration.name, "labels": labels});
    json!({
        "apiVersion": api::CLUSTER.api_version,
        "kind": api::CLUSTER.kind,
        "metadata": metadata,
        "spec": spec,
    })
}

/// Encodes DER `certificates` as PEM.
fn encode_ca_bundle(certificates: impl Iterator<Item = impl AsRef<[u8]>>) -> String {
    let encode_config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    certificates
        .map(|der| pem::encode_config(&pem::Pem::new("CERTIFICATE", der.as_ref()), encode_config))
        .collect()
}

/// Reads only the certificates of `file`, so that a key beside them is not stored.
fn read_ca_bundle(file: &std::path::Path) -> anyhow::Result<String> {
    let mut blocks = pem::parse_many(std::fs::read(file)?)?;
    blocks.retain(|block| block.tag() == "CERTIFICATE");
    ensure!(!blocks.is_empty(), "the file has no PEM certificate");
    Ok(encode_ca_bundle(blocks.iter().map(pem::Pem::contents)))
}

/// Checks that `name` and `cluster_uid` map one to one. Returns the existing Cluster, if any.
fn check_unique_registration<'a>(
    registered: &'a [Value],
    name: &str,
    cluster_uid: &str,
) -> anyhow::Result<Option<&'a Value>> {
    for cluster in registered {
        let recorded_uid = cluster["spec"]["id"].as_str().unwrap_or_default();
        if cluster.name() != name && recorded_uid == cluster_uid {
            bail!(
                "the cluster with UID {cluster_uid} has already joined as {}",
                cluster.name()
            );
        }
        if cluster.name() == name && !recorded_uid.is_empty() && recorded_uid != cluster_uid {
            bail!(
                "the name {name} is registered for another cluster; to replace it, run `pennant \
                 unjoin {name}` first"
            );
        }
    }
    Ok(registered.iter().find(|cluster| cluster.name() == name))
}

/// Tests `secret` the way the hub uses it, before it replaces a working credential.
async fn verify_credential(cluster: &Cluster, secret: &Value) -> anyhow::Result<()> {
    let client = crate::runtime::connect::build_member_client(cluster, secret)?;
    let failure = poll_until_none(RBAC_PROPAGATION_TIMEOUT, async || {
        anyhow::Ok(read_cluster_uid(&client).await.err())
    })
    .await?;
    failure.map_or(Ok(()), Err).with_context(|| {
        format!(
            "cannot connect to member {} with only its endpoint, CA bundle and token",
            cluster.name
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shortened_lifetime_is_reported_with_the_tolerated_outage() {
        let describe =
            |seconds| describe_shortened_lifetime(720 * 3600, SignedDuration::from_secs(seconds));
        assert_eq!(describe(720 * 3600 - 60), None);
        let warning = describe(24 * 3600 - 2).unwrap();
        assert!(
            warning.contains("from 720h to 24h. If the hub cannot renew it for 16h,"),
            "{warning}"
        );
    }
}
