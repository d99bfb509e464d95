//! A TCP proxy on loopback that adds a fixed round-trip delay.

use std::time::Duration;

use kube::config::Kubeconfig;
use pennant::runtime::client::Client;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::harness::{TestServer, block_on};

const ROUND_TRIP_DELAY: Duration = Duration::from_millis(100);

/// Returns a client that connects to `server` through a latency proxy.
pub fn connect_through_proxy(server: &TestServer) -> Client {
    let kubeconfig =
        Kubeconfig::read_from(server.write_kubeconfig_for_url(&start_latency_proxy(server)))
            .unwrap();
    block_on(async {
        Client::new(
            kube::Config::from_custom_kubeconfig(kubeconfig, &Default::default())
                .await
                .unwrap(),
        )
    })
    .unwrap()
}

/// Starts a latency proxy for `server` and returns its URL.
pub fn start_latency_proxy(server: &TestServer) -> String {
    let listener = block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = server.port();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let accept_loop = async move {
        while let Ok((client, _)) = listener.accept().await {
            let Ok(upstream) = TcpStream::connect(("127.0.0.1", port)).await else {
                return;
            };
            client
                .set_nodelay(true)
                .and(upstream.set_nodelay(true))
                .unwrap();
            let (client_reader, client_writer) = client.into_split();
            let (upstream_reader, upstream_writer) = upstream.into_split();
            tokio::spawn(forward_bytes_with_delay(client_reader, upstream_writer));
            tokio::spawn(forward_bytes_with_delay(upstream_reader, client_writer));
        }
    };
    block_on(async { drop(tokio::spawn(accept_loop)) });
    url
}

async fn forward_bytes_with_delay(mut reader: OwnedReadHalf, mut writer: OwnedWriteHalf) {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = reader.read(&mut buffer).await {
            let _ = sender.send((
                Instant::now() + ROUND_TRIP_DELAY / 2,
                buffer[..length].to_vec(),
            ));
        }
    };
    let write = async move {
        while let Some((send_time, bytes)) = receiver.recv().await {
            sleep_until(send_time).await;
            let _ = writer.write_all(&bytes).await;
        }
    };
    tokio::join!(read, write);
}
