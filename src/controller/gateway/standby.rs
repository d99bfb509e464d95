//! Passes a standby's connections through to the leader, without terminating TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use serde_json::Value;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::server::accept_connections;
use super::{Gateway, LEADER_ADDRESS_KEY, build_config_map_path};
use crate::runtime::client::{ApiRequest, Client};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) async fn forward_connections(gateway: &Gateway, hub: &Client) -> Infallible {
    let (address_sender, leader_address) = watch::channel(None);
    let poll_leader_address = async {
        loop {
            let request = ApiRequest::get(build_config_map_path()).with_timeout(REQUEST_TIMEOUT);
            if let Ok(config_map) = hub.request_json::<Value>(request).await {
                // A restarted leader reads its own address.
                let address = (config_map["data"][LEADER_ADDRESS_KEY].as_str())
                    .and_then(|address| address.parse().ok())
                    .filter(|address| Some(*address) != gateway.peer_address);
                address_sender
                    .send_if_modified(|current| std::mem::replace(current, address) != address);
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let handle_connection = |stream, _| forward_connection(stream, leader_address.clone());
    tokio::select! {
        never = poll_leader_address => never,
        never = accept_connections(&gateway.listener, handle_connection) => never,
    }
}

/// Ends with a change of leader, so that the client reconnects even if the previous one hangs.
async fn forward_connection(
    mut client: TcpStream,
    mut leader_address: watch::Receiver<Option<SocketAddr>>,
) -> Option<()> {
    let address = (*leader_address.borrow_and_update())?;
    let splice = async {
        let connection = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await;
        let mut leader = connection.ok()?.ok()?;
        leader.set_nodelay(true).ok()?;
        let result = tokio::io::copy_bidirectional(&mut client, &mut leader).await;
        result.ok().map(drop)
    };
    tokio::select! {
        result = splice => result,
        _ = leader_address.changed() => None,
    }
}
