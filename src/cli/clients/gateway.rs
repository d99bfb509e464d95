//! Clients of the hub's gateway, which authenticate with the caller's credential for the hub.

use anyhow::{Context, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use crate::api;
use crate::api::gateway::{CONFIG_MAP_NAME, GatewayEndpoint, SERVER_NAME};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::ObjectExt;
use crate::runtime::client::{self, Client, ListQuery, build_object_path};

/// Replaces the published URL, for a caller that reaches the gateway through a port-forward.
const URL_VARIABLE: &str = "PENNANT_GATEWAY_URL";

pub(crate) struct GatewayConnection<'a> {
    hub: &'a Client,
    /// Has no trailing slash.
    url: String,
    ca_pem: String,
}

impl<'a> GatewayConnection<'a> {
    /// Reads the gateway's URL and CA from the hub.
    pub(crate) async fn discover_endpoint(hub: &'a Client) -> anyhow::Result<Self> {
        let path = build_object_path(api::CONFIG_MAP, SYSTEM_NAMESPACE, CONFIG_MAP_NAME);
        let config_map = hub
            .get_object(path)
            .await
            .context("cannot read the gateway's address")?;
        let endpoint = (config_map
            .as_ref()
            .and_then(GatewayEndpoint::from_config_map))
        .context("the hub has no gateway: run `pennant hub` with --gateway-listen")?;
        let url_override = std::env::var(URL_VARIABLE)
            .ok()
            .filter(|url| !url.is_empty());
        let url = url_override.unwrap_or(endpoint.url);
        // The caller's credential is sent there.
        ensure!(
            url.starts_with("https://"),
            "the gateway's URL {url:?} is not an https URL"
        );
        Ok(Self {
            hub,
            url: url.trim_end_matches('/').to_owned(),
            ca_pem: endpoint.ca_pem,
        })
    }

    /// Builds a client for the API of the member `name`.
    pub(crate) fn build_member_client(&self, name: &str) -> anyhow::Result<Client> {
        self.build_client(&self.format_url("clusters", name))
    }

    /// Builds a client that lists what the plans of `namespace` read from outside it.
    pub(crate) fn build_plan_input_client(&self, namespace: &str) -> anyhow::Result<Client> {
        self.build_client(&self.format_url("plan-inputs", namespace))
    }

    /// Builds a kubeconfig for the member `name`, whose user is the caller's entry for the hub.
    pub(crate) fn build_member_kubeconfig(&self, name: &str) -> anyhow::Result<Value> {
        let config = self.hub.get_config();
        let mut cluster = json!({
            "server": self.format_url("clusters", name),
            "tls-server-name": SERVER_NAME,
            "certificate-authority-data": BASE64_STANDARD.encode(&self.ca_pem),
        });
        if let Some(proxy_url) = &config.proxy_url {
            cluster["proxy-url"] = proxy_url.to_string().into();
        }
        let mut kubeconfig =
            client::build_kubeconfig(name, cluster, "", self.hub.default_namespace());
        kubeconfig["users"][0]["user"] = serde_json::to_value(&config.auth_info)?;
        Ok(kubeconfig)
    }

    /// Returns the Clusters in `names`, or all if it is empty, without their connection settings.
    pub(super) async fn select_clusters(&self, names: &[String]) -> anyhow::Result<Vec<Value>> {
        let client = self.build_plan_input_client(self.hub.default_namespace())?;
        let names = std::collections::BTreeSet::from_iter(names);
        let clusters = match client.list_objects(&ListQuery::new(api::CLUSTER)).await {
            // A request to a named member needs no permission but its own.
            Err(error) if error.is_forbidden() && !names.is_empty() => {
                return Ok(Vec::from_iter(
                    names.iter().map(|name| json!({"metadata": {"name": name}})),
                ));
            }
            result => result.with_context(|| format!("cannot list the members at {}", self.url))?,
        };
        if names.is_empty() {
            return Ok(clusters);
        }
        let find_cluster = |name: &String| {
            let cluster = clusters.iter().find(|cluster| cluster.name() == name);
            cluster
                .cloned()
                .with_context(|| format!("the hub has no member {name:?}"))
        };
        names.into_iter().map(find_cluster).collect()
    }

    fn format_url(&self, route: &str, name: &str) -> String {
        const ESCAPED_BYTES: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'-');
        format!(
            "{}/{route}/{}",
            self.url,
            utf8_percent_encode(name, ESCAPED_BYTES)
        )
    }

    fn build_client(&self, url: &str) -> anyhow::Result<Client> {
        let hub_config = self.hub.get_config();
        let mut config = kube::Config::new(
            url.parse()
                .with_context(|| format!("invalid gateway URL {url:?}"))?,
        );
        let roots = CertificateDer::pem_slice_iter(self.ca_pem.as_bytes()).flatten();
        config.root_cert = Some(roots.map(|root| root.to_vec()).collect());
        config.tls_server_name = Some(SERVER_NAME.to_owned());
        config.auth_info = hub_config.auth_info.clone();
        config.proxy_url = hub_config.proxy_url.clone();
        config.default_namespace = hub_config.default_namespace.clone();
        Client::new(config).context("cannot create a client for the gateway")
    }
}

/// Whether an API server's 403 caused `error`.
pub(super) fn is_forbidden(error: &anyhow::Error) -> bool {
    error
        .downcast_ref()
        .is_some_and(client::Error::is_forbidden)
}

/// Finds the gateway for a caller that got `denial` from the hub. A failure reports both causes.
pub(super) async fn discover_fallback<'a>(
    hub: &'a Client,
    denial: &anyhow::Error,
) -> anyhow::Result<GatewayConnection<'a>> {
    (GatewayConnection::discover_endpoint(hub).await)
        .map_err(|error| anyhow!("{denial:#}; {error:#}"))
}
