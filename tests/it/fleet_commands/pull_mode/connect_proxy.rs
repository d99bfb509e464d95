//! An HTTP/1.1 proxy on loopback that serves CONNECT for one port.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::block_on;

/// `Basic` and the base64 of the credentials in [`ConnectProxy::format_url`].
const AUTHORIZATION: &str = "Basic dXNlcjpzZWNyZXQ=";

pub struct ConnectProxy {
    address: SocketAddr,
    connection_count: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl ConnectProxy {
    pub fn from_port(port: u16) -> Self {
        block_on(async {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            let connection_count = Arc::<AtomicUsize>::default();
            let counter = connection_count.clone();
            let task = tokio::spawn(async move {
                while let Ok((client, _)) = listener.accept().await {
                    counter.fetch_add(1, Ordering::Relaxed);
                    tokio::spawn(serve_connection(client, port));
                }
            });
            Self {
                address,
                connection_count,
                _task: AbortOnDropHandle::new(task),
            }
        })
    }

    pub fn format_url(&self) -> String {
        format!("http://user:secret@{}", self.address)
    }

    pub fn get_connection_count(&self) -> usize {
        self.connection_count.load(Ordering::Relaxed)
    }
}

async fn serve_connection(client: TcpStream, port: u16) -> std::io::Result<()> {
    let mut client = BufReader::new(client);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && client.read_line(&mut head).await? > 0 {}
    if !head.starts_with(&format!("CONNECT 127.0.0.1:{port} HTTP/1.1"))
        || !head.contains(AUTHORIZATION)
    {
        return client.write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n").await;
    }
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    tokio::io::copy_bidirectional(&mut client, &mut server)
        .await
        .map(drop)
}
