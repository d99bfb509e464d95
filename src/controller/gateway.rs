//! The gateway: the hub's TLS server for agents and for users of members' APIs.
//!
//! Only the leader serves it, because the tunnels must end where the member controllers run. A
//! standby passes its connections through to the leader.

mod access;
mod agents;
mod authority;
mod registration;
mod server;
mod standby;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use serde_json::json;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use self::access::AccessHandler;
use self::agents::AgentHandler;
use self::authority::{AuthorityError, CertificateAuthority};
use self::server::RequestRouter;
use crate::api;
use crate::api::gateway::{CONFIG_MAP_NAME, parse_gateway_url};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::runtime::client::{ApiRequest, Client, build_object_path, compute_backoff};
use crate::runtime::member_directory::MemberDirectory;

/// All agents reconnect at once after a change of leader.
const LISTEN_BACKLOG: u32 = 4096;
const MAX_SETUP_BACKOFF: Duration = Duration::from_secs(5);
/// The key of the ConfigMap that standbys read.
const LEADER_ADDRESS_KEY: &str = "leaderAddress";

/// The gateway's flags.
#[derive(Clone, Debug, clap::Args)]
#[group(skip)]
pub(crate) struct GatewayConfig {
    /// Serve the gateway for agents and users on this address, such as 0.0.0.0:8443 [default:
    /// disabled]
    #[arg(long, value_name = "IP:PORT")]
    gateway_listen: Option<SocketAddr>,
    /// The https URL at which agents and users reach the gateway [default: the --gateway-listen
    /// address]
    #[arg(long, value_name = "URL", requires = "gateway_listen", value_parser = parse_gateway_url)]
    gateway_url: Option<String>,
    /// The address at which other hub processes reach this one's gateway [default: the
    /// --gateway-listen address]
    #[arg(long, value_name = "IP:PORT", requires = "gateway_listen", value_parser = parse_peer_address)]
    gateway_peer_address: Option<SocketAddr>,
    /// The default image of the agents that `pennant register` deploys
    #[arg(long, value_name = "IMAGE", requires = "gateway_listen")]
    agent_image: Option<String>,
}

/// Also accepts an IPv6 address without brackets, which `$(POD_IP):PORT` yields.
fn parse_peer_address(text: &str) -> Result<SocketAddr, &'static str> {
    let (host, port) = text.rsplit_once(':').unwrap_or_default();
    let parts = (host.trim_matches(['[', ']']).parse().ok()).zip(port.parse().ok());
    (parts.map(|(ip, port)| SocketAddr::new(ip, port))).ok_or("expected IP:PORT")
}

/// The client of a connection.
pub(crate) struct PeerInfo {
    /// A standby's address, if the client connected through one.
    pub(crate) address: SocketAddr,
    /// The client has the key of the first certificate. The chain is not verified.
    pub(crate) certificates: Vec<CertificateDer<'static>>,
}

/// The gateway's socket, which outlives a restart of the controller.
pub(crate) struct Gateway {
    listener: TcpListener,
    /// Shares no connection with the controller.
    hub: Client,
    url: String,
    peer_address: Option<SocketAddr>,
    agent_image: Option<String>,
}

impl Gateway {
    /// Listens on the current runtime. `None` if `config` disables the gateway.
    pub(crate) fn bind_listener(
        config: &GatewayConfig,
        hub_config: &kube::Config,
    ) -> Result<Option<Self>, String> {
        let Some(address) = config.gateway_listen else {
            return Ok(None);
        };
        if address.ip().is_unspecified() && config.gateway_url.is_none() {
            return Err(format!(
                "--gateway-listen={address} requires --gateway-url, since clients cannot connect \
                 to that address"
            ));
        }
        let bind = || {
            let socket = match address {
                SocketAddr::V4(_) => TcpSocket::new_v4()?,
                SocketAddr::V6(_) => TcpSocket::new_v6()?,
            };
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            std::io::Result::Ok((socket.local_addr()?, socket.listen(LISTEN_BACKLOG)?))
        };
        let (address, listener) =
            bind().map_err(|error| format!("the gateway cannot listen on {address}: {error}"))?;
        Ok(Some(Self {
            listener,
            agent_image: config.agent_image.clone(),
            hub: Client::new(hub_config.clone())
                .map_err(|error| format!("cannot create a client: {error}"))?,
            url: (config.gateway_url.clone()).unwrap_or_else(|| format!("https://{address}")),
            peer_address: (config.gateway_peer_address)
                .or((!address.ip().is_unspecified()).then_some(address)),
        }))
    }

    /// Runs as a standby until `is_leader` is true, and then as the leader. Dropping the future
    /// closes all connections and tunnels.
    pub(crate) async fn serve_connections(
        self: Arc<Self>,
        members: Arc<MemberDirectory>,
        mut is_leader: watch::Receiver<bool>,
    ) {
        let hub = self.hub.clone();
        let wait_for_leadership =
            async { is_leader.wait_for(|is_leader| *is_leader).await.is_ok() };
        let has_become_leader = tokio::select! {
            biased;
            has_become_leader = wait_for_leadership => has_become_leader,
            never = standby::forward_connections(&self, &hub) => match never {},
        };
        if !has_become_leader {
            return;
        }
        let mut failure_count = 0_u32;
        let (authority, acceptor) = loop {
            match self.publish_endpoint(&hub).await {
                Ok(setup) => break setup,
                Err(error) => tracing::warn!(%error, "cannot start the gateway; retrying"),
            }
            failure_count = failure_count.saturating_add(1);
            tokio::time::sleep(compute_backoff(failure_count, MAX_SETUP_BACKOFF)).await;
        };
        tracing::info!(url = self.url, "serving the gateway");
        let shutdown = CancellationToken::new();
        let _close_tunnels_on_drop = shutdown.clone().drop_guard();
        let router = RequestRouter {
            access: AccessHandler::new(hub.clone(), members.clone()),
            agents: AgentHandler {
                hub,
                members,
                authority,
                agent_image: self.agent_image.clone(),
                shutdown,
            },
        };
        match server::serve_requests(&self.listener, acceptor, Arc::new(router)).await {}
    }

    /// Loads or creates the CA, and writes the ConfigMap that clients and standbys read.
    async fn publish_endpoint(
        &self,
        hub: &Client,
    ) -> Result<(CertificateAuthority, TlsAcceptor), AuthorityError> {
        let authority = CertificateAuthority::load_or_create(hub).await?;
        let acceptor = authority.build_acceptor(&self.url, jiff::Timestamp::now())?;
        let leader_address = self.peer_address.map(|address| address.to_string());
        let config_map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": CONFIG_MAP_NAME},
            "data": {
                "url": self.url,
                "ca.crt": authority.certificate_pem,
                LEADER_ADDRESS_KEY: leader_address.unwrap_or_default(),
            },
        });
        let path = build_config_map_path();
        // A restart of a converged hub costs no write.
        if (hub.get_object(&path).await?).is_none_or(|stored| stored["data"] != config_map["data"])
        {
            hub.send_request(ApiRequest::apply(path, config_map.to_string()).with_force())
                .await?;
        }
        Ok((authority, acceptor))
    }
}

fn build_config_map_path() -> String {
    build_object_path(api::CONFIG_MAP, SYSTEM_NAMESPACE, CONFIG_MAP_NAME)
}
