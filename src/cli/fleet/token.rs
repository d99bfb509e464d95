//! `pennant token`: the bootstrap tokens that `pennant register` uses.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use jiff::Timestamp;

use crate::api;
use crate::api::gateway::{
    BootstrapToken, CONFIG_MAP_NAME, GatewayEndpoint, StoredToken, TOKEN_SECRET_TYPE,
};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::escape_control_chars;
use crate::cli::connection::ConnectionArgs;
use crate::cli::{format_table, write_stdout};
use crate::runtime::client::{
    ApiRequest, Client, ListQuery, ServedResource, build_object_path, ignore_not_found,
};
use crate::runtime::duration::parse_duration;

const MAX_TOKEN_TTL: Duration = Duration::from_hours(365 * 24);

#[derive(clap::Subcommand)]
pub(crate) enum TokenCommand {
    /// Create a token that registers one pull member
    Create(CreateArgs),
    /// List the unused tokens
    List,
    /// Delete unused tokens
    Delete {
        /// The tokens, or their ids
        #[arg(required = true, value_name = "TOKEN")]
        tokens: Vec<String>,
    },
}

#[derive(clap::Args)]
pub(crate) struct CreateArgs {
    /// The time after which the token expires
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_token_ttl)]
    ttl: Duration,
    /// Restrict the token to this name. Required to register an existing Cluster again
    #[arg(long, value_name = "NAME", value_parser = parse_cluster_name)]
    cluster_name: Option<String>,
    /// A note for `pennant token list`
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    description: String,
    /// Print the whole `pennant register` command instead of the token
    #[arg(long)]
    print_register_command: bool,
    /// karmadactl's flag, with only its default values
    #[arg(long, hide = true, value_delimiter = ',', value_parser = ["signing", "authentication"])]
    usages: Vec<String>,
    /// karmadactl's flag, with only its default value
    #[arg(long, hide = true, value_parser = ["system:bootstrappers:karmada:default-cluster-token"])]
    groups: Vec<String>,
}

fn parse_token_ttl(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|ttl| *ttl <= MAX_TOKEN_TTL)
        .ok_or_else(|| "must be at most 8760h".into())
}

pub(super) fn parse_cluster_name(text: &str) -> Result<String, String> {
    let cluster = serde_json::json!({"metadata": {"name": text}, "spec": {}});
    api::cluster::Cluster::from_object(&cluster)
        .map(|cluster| cluster.name)
        .map_err(|errors| errors.to_string())
}

pub(crate) async fn run_token(
    command: TokenCommand,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    match command {
        TokenCommand::Create(args) => run_create(&hub, args).await,
        TokenCommand::List => {
            let now = Timestamp::now();
            let build_row = |token: StoredToken| {
                let state = if token.expires_at <= now {
                    " (expired)"
                } else {
                    ""
                };
                let cluster_name = Some(token.cluster_name).filter(|name| !name.is_empty());
                vec![
                    token.id,
                    format!("{:.0}{state}", token.expires_at),
                    cluster_name.unwrap_or_else(|| "<any new>".into()),
                    token.description,
                ]
            };
            let rows = list_tokens(&hub).await?.into_iter().map(build_row);
            write_stdout(format_table(
                &["ID", "EXPIRES", "CLUSTER", "DESCRIPTION"],
                rows,
            ))
        }
        TokenCommand::Delete { tokens } => {
            let ids: Result<Vec<_>, _> = tokens
                .iter()
                .map(|text| BootstrapToken::parse_id(text))
                .collect();
            for id in ids.map_err(|cause| anyhow!("{cause}, and an id is its first part"))? {
                ensure!(delete_token(&hub, &id).await?, "the hub has no token {id}");
                write_stdout(format!("token {id} deleted\n"))?;
            }
            Ok(())
        }
    }
}

async fn run_create(hub: &Client, args: CreateArgs) -> anyhow::Result<()> {
    let endpoint = read_gateway_endpoint(hub).await?;
    let ca_hash = (endpoint.compute_ca_hash()).with_context(|| {
        format!("ConfigMap {SYSTEM_NAMESPACE}/{CONFIG_MAP_NAME} has no valid ca.crt")
    })?;
    let cluster_name = args.cluster_name.as_deref().unwrap_or_default();
    let token = create_token(hub, args.ttl, cluster_name, args.description).await?;
    let mut line = token.format_token();
    if args.print_register_command {
        let address = api::gateway::parse_gateway_url(&endpoint.url)
            .map_err(|cause| anyhow!("the gateway's URL is invalid: {cause}"))?;
        let mut address = address.trim_start_matches("https://").to_owned();
        if !address
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-:".contains(c))
        {
            address = format!("'{}'", address.replace('\'', r"'\''"));
        }
        line = format!(
            "pennant register {address} --token {line} --discovery-token-ca-cert-hash {ca_hash}"
        );
        if !cluster_name.is_empty() {
            line += &format!(" --cluster-name {cluster_name}");
        }
    }
    write_stdout(escape_control_chars(&line) + "\n")
}

pub(super) async fn read_gateway_endpoint(hub: &Client) -> anyhow::Result<GatewayEndpoint> {
    let path = build_object_path(api::CONFIG_MAP, SYSTEM_NAMESPACE, CONFIG_MAP_NAME);
    let config_map = hub
        .get_object(path)
        .await
        .context("cannot read the gateway's address")?;
    (config_map
        .as_ref()
        .and_then(GatewayEndpoint::from_config_map))
    .context("the hub has no gateway: run `pennant hub` with --gateway-listen")
}

/// Also deletes the tokens that have expired. An empty `cluster_name` allows any new Cluster.
pub(super) async fn create_token(
    hub: &Client,
    ttl: Duration,
    cluster_name: &str,
    description: String,
) -> anyhow::Result<BootstrapToken> {
    let now = Timestamp::now();
    for expired in list_tokens(hub)
        .await?
        .iter()
        .filter(|token| token.expires_at <= now)
    {
        delete_token(hub, &expired.id).await?;
    }
    let mut random_bytes = [0; _];
    getrandom::fill(&mut random_bytes)
        .map_err(|error| anyhow!("cannot generate a token: {error}"))?;
    let token = BootstrapToken::from_random_bytes(random_bytes);
    let stored = StoredToken {
        id: token.id.clone(),
        hash: token.compute_hash(),
        expires_at: now + ttl,
        cluster_name: cluster_name.to_owned(),
        description,
    };
    let path = ServedResource::from(api::SECRET).build_collection_path(SYSTEM_NAMESPACE);
    (hub.send_request(ApiRequest::create(path, &stored.to_secret()))
        .await)
        .with_context(|| format!("cannot store the token in namespace {SYSTEM_NAMESPACE}"))?;
    Ok(token)
}

async fn list_tokens(hub: &Client) -> anyhow::Result<Vec<StoredToken>> {
    let query = ListQuery {
        namespace: SYSTEM_NAMESPACE.into(),
        field_selector: format!("type={TOKEN_SECRET_TYPE}"),
        ..ListQuery::new(api::SECRET)
    };
    let secrets = hub
        .list_objects(&query)
        .await
        .context("cannot list the hub's tokens")?;
    Ok(secrets
        .iter()
        .filter_map(StoredToken::from_secret)
        .collect())
}

/// Returns whether the token existed.
async fn delete_token(hub: &Client, id: &str) -> anyhow::Result<bool> {
    let path = build_object_path(
        api::SECRET,
        SYSTEM_NAMESPACE,
        &StoredToken::format_secret_name(id),
    );
    let response = ignore_not_found(hub.send_request(ApiRequest::delete(path, None)).await);
    Ok(response
        .with_context(|| format!("cannot delete token {id}"))?
        .is_some())
}
