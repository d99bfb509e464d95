//! `pennant register`. It needs the member's kubeconfig and a token, and no credential for the hub.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::agent_objects::{
    build_agent_account, build_agent_rules, build_deployment_spec, read_agent_credential,
};
use super::join::{
    RegistrationArgs, UndoLog, check_member_version, format_access_scope, parse_label,
    resolve_access_scope,
};
use super::service_account::MemberServiceAccount;
use super::token::parse_cluster_name;
use crate::api;
use crate::api::gateway::{
    AGENT_NAME, AgentCredential, BootstrapToken, CERTIFICATE_LIFETIME_SECONDS, GatewayEndpoint,
    REGISTRATION_PATH, RegistrationRequest, RegistrationResponse, STATUS_PATH, parse_gateway_url,
};
use crate::api::labels::{CLUSTER_NAMESPACE, SYSTEM_NAMESPACE};
use crate::api::object::{ObjectExt, escape_control_chars};
use crate::cli::connection::{ConnectionArgs, read_kubeconfig};
use crate::cli::write_stdout;
use crate::runtime::client::{ApiRequest, Client, MAX_TUNNELS, build_object_path};
use crate::runtime::cluster_uid::read_cluster_uid;
use crate::runtime::duration::parse_duration;
use crate::runtime::gateway_client::{
    GatewayError, build_agent_client, fetch_unverified_endpoint, generate_certificate_request,
};
use crate::runtime::poll::{PollStatus, poll_until, poll_until_none};
use crate::runtime::progress::Progress;
use crate::runtime::stderr::print_stderr;

const DISCOVERY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("trust").required(true))]
pub(crate) struct RegisterArgs {
    /// The gateway's address, as HOST:PORT
    #[arg(value_parser = parse_gateway_url)]
    address: String,
    /// A token from `pennant token create`
    #[arg(long, env = "PENNANT_TOKEN", hide_env_values = true)]
    token: String,
    /// The hash of the public key of the gateway's CA, as sha256:HEX
    #[arg(long, value_name = "HASH", group = "trust", value_delimiter = ',', value_parser = parse_ca_hash)]
    discovery_token_ca_cert_hash: Vec<String>,
    /// Trust whichever server is at the address. An impostor would control the member
    #[arg(long, group = "trust")]
    discovery_token_unsafe_skip_ca_verification: bool,
    /// The timeout for reaching the gateway
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = parse_duration)]
    discovery_timeout: Duration,
    /// The member's name on the hub [default: the cluster of the kubeconfig's context]
    #[arg(long, value_name = "NAME", value_parser = parse_cluster_name)]
    cluster_name: Option<String>,
    /// The namespace of the service account that a previous `join` created on the member
    #[arg(long, value_name = "NAME", default_value = CLUSTER_NAMESPACE)]
    cluster_namespace: String,
    /// The member's provider, for cluster affinities and spread constraints
    #[arg(long, value_name = "NAME")]
    cluster_provider: Option<String>,
    /// The member's region
    #[arg(long, value_name = "NAME")]
    cluster_region: Option<String>,
    /// The member's zones
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    cluster_zones: Vec<String>,
    /// Labels to set on the Cluster, for policies to select
    #[arg(short, long, visible_alias = "cluster-labels", value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = parse_label)]
    labels: Vec<(String, String)>,
    /// Restrict the agent's permissions to these namespaces [default: unchanged, or all]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    namespaces: Vec<String>,
    /// Restrict the agent's permissions to these kinds, such as deploy,svc,cm [default: unchanged,
    /// or all]
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    kinds: Vec<String>,
    /// Clear the --namespaces and --kinds restrictions of a previous registration or join
    #[arg(long)]
    reset_limits: bool,
    /// The agent's image [default: unchanged, or the hub's --agent-image]
    #[arg(long, visible_alias = "karmada-agent-image", value_name = "IMAGE")]
    image: Option<String>,
    /// The number of agent pods [default: unchanged, or 1]
    #[arg(long, visible_alias = "karmada-agent-replicas", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..MAX_TUNNELS as i64))]
    replicas: Option<u8>,
    /// The lifetime of the agent's certificate; the agent renews it after a third of it
    #[arg(long, value_name = "N", default_value_t = *CERTIFICATE_LIFETIME_SECONDS.end())]
    #[arg(value_parser = clap::value_parser!(i64).range(CERTIFICATE_LIFETIME_SECONDS))]
    cert_expiration_seconds: i64,
    /// karmadactl's flag. Renewal cannot be disabled
    #[arg(long, hide = true, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_parser = ["true"])]
    enable_cert_rotation: Option<String>,
    /// An http or socks5 proxy, through which this command and the agent reach the gateway
    #[arg(long, value_name = "URL")]
    proxy_url: Option<String>,
    /// Wait up to this long for the agent's pod before registering, and then for its tunnel
    /// [default: do not wait]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// Validate the request without changing anything or using up the token
    #[arg(long)]
    dry_run: bool,
}

fn parse_ca_hash(text: &str) -> Result<String, &'static str> {
    (text.strip_prefix("sha256:"))
        .filter(|digest| hex::decode(digest).is_ok_and(|bytes| bytes.len() == 32))
        .map(|_| text.to_ascii_lowercase())
        .ok_or("expected sha256: and 64 hexadecimal digits")
}

/// The inputs of a registration at a verified gateway.
pub(super) struct PullRegistration {
    pub(super) gateway: GatewayEndpoint,
    pub(super) token: BootstrapToken,
    /// Its `cluster_namespace` is the agent's.
    pub(super) cluster: RegistrationArgs,
    /// The namespace of the ServiceAccount of push mode.
    pub(super) push_namespace: String,
    pub(super) options: AgentOptions,
}

pub(super) struct AgentOptions {
    image: Option<String>,
    replica_count: Option<u8>,
    lifetime_seconds: i64,
    proxy_url: String,
    wait_timeout: Option<Duration>,
}

impl Default for AgentOptions {
    fn default() -> Self {
        Self {
            image: None,
            replica_count: None,
            lifetime_seconds: *CERTIFICATE_LIFETIME_SECONDS.end(),
            proxy_url: String::new(),
            wait_timeout: None,
        }
    }
}

pub(super) struct RegistrationOutcome {
    summary: String,
    needs_external_agent: bool,
}

pub(crate) async fn run_register(
    args: RegisterArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    // These two are not validated by clap, whose errors quote the value.
    let token =
        BootstrapToken::parse_token(&args.token).map_err(|cause| anyhow!("--token: {cause}"))?;
    let proxy_url = args.proxy_url.clone().unwrap_or_default();
    let is_supported =
        |url: http::Uri| matches!(url.scheme_str(), Some("http" | "socks5" | "socks5h"));
    ensure!(
        proxy_url.is_empty() || proxy_url.parse().is_ok_and(is_supported),
        "--proxy-url must be an http or socks5 URL"
    );
    let name = match args.cluster_name.clone() {
        Some(name) => name,
        None => get_context_cluster_name(connection_args).context("pass --cluster-name")?,
    };
    let member = connection_args.build_client().await?;
    let namespace = connection_args
        .namespace
        .as_deref()
        .unwrap_or(SYSTEM_NAMESPACE);
    let registration = PullRegistration {
        gateway: discover_gateway(&args, &proxy_url).await?,
        token,
        cluster: RegistrationArgs {
            name,
            cluster_namespace: namespace.to_owned(),
            cluster_provider: args.cluster_provider,
            cluster_region: args.cluster_region,
            cluster_zones: args.cluster_zones,
            labels: args.labels,
            namespaces: args.namespaces,
            kinds: args.kinds,
            reset_limits: args.reset_limits,
            dry_run: args.dry_run,
            ..RegistrationArgs::default()
        },
        push_namespace: args.cluster_namespace,
        options: AgentOptions {
            image: args.image,
            replica_count: args.replicas,
            lifetime_seconds: args.cert_expiration_seconds,
            proxy_url,
            wait_timeout: args.wait,
        },
    };
    let outcome = registration.register_member(&member).await?;
    if outcome.needs_external_agent {
        print_stderr!(
            "No agent was deployed, since neither --image nor the hub's --agent-image is set. Run \
             `pennant agent --namespace {namespace}` with the member's kubeconfig."
        );
    }
    write_stdout(escape_control_chars(&outcome.summary) + "\n")
}

/// The cluster name of the selected context, as in karmadactl.
fn get_context_cluster_name(connection_args: &ConnectionArgs) -> anyhow::Result<String> {
    let kubeconfig = match &connection_args.kubeconfig {
        Some(file) => read_kubeconfig(file)?,
        None => kube::config::Kubeconfig::read()
            .ok()
            .context("cannot load the kubeconfig")?,
    };
    let context_name = connection_args
        .context
        .as_ref()
        .or(kubeconfig.current_context.as_ref());
    let context = (kubeconfig.contexts.iter())
        .find(|context| Some(&context.name) == context_name)
        .and_then(|named| named.context.as_ref())
        .context("the kubeconfig selects no context")?;
    parse_cluster_name(&context.cluster).map_err(|cause| {
        anyhow!(
            "the context's cluster {:?} is invalid: {cause}",
            context.cluster
        )
    })
}

/// Reads the gateway's CA and verifies its hash. No token has been sent at this point.
async fn discover_gateway(args: &RegisterArgs, proxy_url: &str) -> anyhow::Result<GatewayEndpoint> {
    let url = &args.address;
    let mut is_first_failure = true;
    let fetch_endpoint = async || match fetch_unverified_endpoint(url, proxy_url).await {
        Err(GatewayError::Request(error)) if !error.is_client_error() => {
            if std::mem::take(&mut is_first_failure) {
                print_stderr!("Waiting for the gateway at {url}: {error}");
            }
            Ok(PollStatus::Pending(error))
        }
        result => result.map(PollStatus::Ready),
    };
    let status = poll_until(
        args.discovery_timeout,
        |_| DISCOVERY_INTERVAL,
        fetch_endpoint,
    )
    .await;
    let endpoint = match status.with_context(|| format!("{url} is not the gateway of a hub"))? {
        PollStatus::Ready(endpoint) => endpoint,
        PollStatus::Pending(error) => bail!("cannot reach the gateway at {url}: {error}"),
    };
    let hash = (endpoint.compute_ca_hash())
        .with_context(|| format!("{url} sent an invalid CA certificate"))?;
    if args.discovery_token_unsafe_skip_ca_verification {
        print_stderr!("warning: trusting the unverified CA {hash}");
    } else {
        ensure!(
            args.discovery_token_ca_cert_hash.contains(&hash),
            "the CA of the server at {url} does not match --discovery-token-ca-cert-hash; the token was not sent"
        );
    }
    Ok(endpoint)
}

async fn send_registration(
    gateway: &Client,
    request: &RegistrationRequest,
) -> anyhow::Result<RegistrationResponse> {
    let name = &request.cluster_name;
    match (gateway.request_json(ApiRequest::create(REGISTRATION_PATH, &json!(request)))).await {
        Err(error) if !request.dry_run && !error.is_client_error() => bail!(
            "cannot register cluster {name}: {error}; the hub may have used the token and stored \
             the Cluster, so retry with a token from `pennant token create --cluster-name {name}`"
        ),
        result => result.with_context(|| format!("cannot register cluster {name}")),
    }
}

impl PullRegistration {
    /// Restores the member's objects if the gateway does not accept the registration.
    pub(super) async fn register_member(
        &self,
        member: &Client,
    ) -> anyhow::Result<RegistrationOutcome> {
        let (name, namespace) = (&self.cluster.name, &self.cluster.cluster_namespace);
        let (key_pem, certificate) = generate_certificate_request(self.options.lifetime_seconds)?;
        let mut credential = AgentCredential {
            gateway: self.gateway.clone(),
            proxy_url: self.options.proxy_url.clone(),
            cluster_name: name.clone(),
            certificate_pem: String::new(),
            key_pem,
            lifetime_seconds: self.options.lifetime_seconds,
        };
        let gateway = build_agent_client(&credential)?;
        let mut request = RegistrationRequest {
            token: self.token.format_token(),
            cluster_name: name.clone(),
            cluster_id: (read_cluster_uid(member).await).with_context(|| {
                format!("cannot read the cluster UID from {}", member.address())
            })?,
            labels: self.cluster.labels.iter().cloned().collect(),
            provider: self.cluster.cluster_provider.clone(),
            region: self.cluster.cluster_region.clone(),
            zones: self.cluster.cluster_zones.clone(),
            access_scope: Default::default(),
            certificate,
            dry_run: true,
        };
        check_member_version(member, name).await?;
        let preview = send_registration(&gateway, &request).await?;
        self.check_existing_agent(member).await?;
        let discovery = (member.discover_resources().await)
            .with_context(|| format!("API discovery failed on member {name}"))?;
        let existing_cluster = json!({"spec": {"rights": preview.previous_scope}});
        request.access_scope =
            resolve_access_scope(&self.cluster, Some(&existing_cluster), &discovery)?;
        let summary = format!(
            "cluster {name} registered in pull mode, with {}",
            format_access_scope(&request.access_scope)
        );
        if self.cluster.dry_run {
            return Ok(RegistrationOutcome {
                summary: summary + " (dry run)",
                needs_external_agent: false,
            });
        }

        request.dry_run = false;
        let account = build_agent_account(member, namespace);
        let rules = build_agent_rules(&request.access_scope, &discovery, namespace);
        let mut undo_log = UndoLog::default();
        let registration = async {
            account.create_with_rules(&rules, &mut undo_log).await?;
            let is_deployed = self
                .deploy_agent(member, preview.agent_image, &mut undo_log)
                .await?;
            anyhow::Ok((is_deployed, send_registration(&gateway, &request).await?))
        };
        let (is_deployed, response) = match registration.await {
            Ok(result) => result,
            Err(error) => {
                for failure in undo_log.restore_objects().await {
                    print_stderr!("warning: cannot restore {failure}");
                }
                return Err(error);
            }
        };
        credential.certificate_pem = response.certificate;
        let secret = json!({"data": credential.to_secret_data()});
        (account.apply_object(api::SECRET, namespace, AGENT_NAME, secret, None).await).with_context(|| {
            format!(
                "Cluster {name} is registered, but its agent has no certificate; register it again \
                 with a token from `pennant token create --cluster-name {name}`"
            )
        })?;
        account.delete_unused_roles(&rules).await?;
        if response.was_push_member {
            let push_account = MemberServiceAccount {
                member_client: member,
                namespace: &self.push_namespace,
                cluster_name: name,
                hub_uid: &response.hub_uid,
            };
            (push_account.delete_if_unused().await).with_context(|| {
                format!("cluster {name} is registered, but its push token is not revoked")
            })?;
        }
        if let Some(timeout) = self.options.wait_timeout {
            wait_for_tunnel(&credential, namespace, timeout).await?;
        }
        Ok(RegistrationOutcome {
            summary,
            needs_external_agent: !is_deployed && self.options.wait_timeout.is_none(),
        })
    }

    /// Fails if the agent in this namespace still belongs to another hub.
    async fn check_existing_agent(&self, member: &Client) -> anyhow::Result<()> {
        let namespace = &self.cluster.cluster_namespace;
        if let Some(existing) = read_agent_credential(member, namespace).await?
            && existing.gateway.ca_pem != self.gateway.ca_pem
            && existing.gateway.url != self.gateway.url
        {
            bail!(
                "the agent in namespace {namespace} is registered at {}: run `pennant unregister {}` \
                 first, or pass another --namespace",
                existing.gateway.url,
                existing.cluster_name
            );
        }
        Ok(())
    }

    /// Returns false if no image is known.
    async fn deploy_agent(
        &self,
        member: &Client,
        default_image: Option<String>,
        undo_log: &mut UndoLog,
    ) -> anyhow::Result<bool> {
        let namespace = &self.cluster.cluster_namespace;
        let key = api::DEPLOYMENT.build_key(namespace, AGENT_NAME);
        let read_deployment = async || {
            let deployment = member
                .get_object(build_object_path(api::DEPLOYMENT, namespace, AGENT_NAME))
                .await;
            (deployment.map(Option::unwrap_or_default))
                .with_context(|| format!("cannot read {key} on the member"))
        };
        let existing = &read_deployment().await?["spec"];
        let existing_image = existing["template"]["spec"]["containers"][0]["image"].as_str();
        let image = (self.options.image.as_deref())
            .or(existing_image)
            .or(default_image.as_deref());
        let Some(image) = image else {
            return Ok(false);
        };
        let existing_count = existing["replicas"]
            .as_u64()
            .and_then(|count| u8::try_from(count).ok());
        let replica_count = self
            .options
            .replica_count
            .or(existing_count)
            .unwrap_or(1)
            .max(1);
        let deployment = json!({"spec": build_deployment_spec(namespace, image, replica_count)});
        (build_agent_account(member, namespace))
            .apply_object(
                api::DEPLOYMENT,
                namespace,
                AGENT_NAME,
                deployment,
                Some(undo_log),
            )
            .await?;
        if let Some(timeout) = self.options.wait_timeout {
            let find_unavailable = async || {
                let deployment = read_deployment().await?;
                let status = &deployment["status"];
                let is_available = status["observedGeneration"] == deployment.generation()
                    && status["availableReplicas"].as_u64() > Some(0);
                anyhow::Ok((!is_available).then_some(()))
            };
            let _progress = Progress::start_spinner("Waiting for the agent's pod");
            ensure!(
                poll_until_none(timeout, find_unavailable).await?.is_none(),
                "{key} has no available pod after {timeout:?}: check that the member can run the image {image}"
            );
        }
        Ok(true)
    }
}

async fn wait_for_tunnel(
    credential: &AgentCredential,
    namespace: &str,
    timeout: Duration,
) -> anyhow::Result<()> {
    let _progress = Progress::start_spinner("Waiting for the agent to connect");
    let gateway = build_agent_client(credential)?;
    let find_disconnected = async || {
        let status = gateway
            .request_json::<Value>(ApiRequest::get(STATUS_PATH))
            .await;
        anyhow::Ok((!status.is_ok_and(|status| status["connected"] == true)).then_some(()))
    };
    ensure!(
        poll_until_none(timeout, find_disconnected).await?.is_none(),
        "cluster {} is registered, but its agent has not connected after {timeout:?}: see `kubectl \
         logs -n {namespace} deployment/{AGENT_NAME}`",
        credential.cluster_name
    );
    Ok(())
}
