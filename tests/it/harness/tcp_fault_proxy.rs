//! A TCP proxy on loopback that simulates network failures.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio::task::{JoinHandle, JoinSet};

use super::{RUNTIME, TestServer, block_on};

#[derive(Clone, Copy, PartialEq)]
enum ConnectionMode {
    Forward,
    /// Forwards this many bytes per second in each direction, over all connections.
    Throttle(u32),
    Disconnect,
    Stall,
}

/// A proxy for one server. Pass [`Self::format_url`] to `TestHub::add_member_at_url`.
pub struct TcpFaultProxy {
    address: SocketAddr,
    mode: watch::Sender<ConnectionMode>,
    task: JoinHandle<()>,
}

impl TcpFaultProxy {
    pub fn from_server(server: &TestServer) -> Self {
        Self::from_port(server.port())
    }

    pub fn from_port(port: u16) -> Self {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let (mode_sender, mode_receiver) = watch::channel(ConnectionMode::Forward);
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            let links = Arc::<[Mutex<()>; 2]>::default();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(forward_connection(
                    client,
                    port,
                    mode_receiver.clone(),
                    links.clone(),
                ));
            }
        });
        Self {
            address,
            mode: mode_sender,
            task,
        }
    }

    pub fn format_url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// Closes all open connections, and closes new connections immediately.
    pub fn close_connections(&self) {
        self.mode.send_replace(ConnectionMode::Disconnect);
    }

    /// Keeps existing and new connections open without forwarding data.
    pub fn stall_connections(&self) {
        self.mode.send_replace(ConnectionMode::Stall);
    }

    /// Limits each direction to `bytes_per_second`, which all connections share.
    pub fn limit_bandwidth(&self, bytes_per_second: u32) {
        self.mode
            .send_replace(ConnectionMode::Throttle(bytes_per_second));
    }

    /// Resumes forwarding, including the data that was buffered during a stall.
    pub fn resume_forwarding(&self) {
        self.mode.send_replace(ConnectionMode::Forward);
    }
}

impl Drop for TcpFaultProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn forward_connection(
    mut client: TcpStream,
    port: u16,
    mut mode_receiver: watch::Receiver<ConnectionMode>,
    links: Arc<[Mutex<()>; 2]>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (client_reader, client_writer) = client.split();
    let (server_reader, server_writer) = server.split();
    let mut transfer = std::pin::pin!(futures::future::try_join(
        forward_bytes(
            client_reader,
            server_writer,
            mode_receiver.clone(),
            &links[0]
        ),
        forward_bytes(
            server_reader,
            client_writer,
            mode_receiver.clone(),
            &links[1]
        ),
    ));
    loop {
        let mode = *mode_receiver.borrow_and_update();
        if mode == ConnectionMode::Disconnect {
            return Ok(());
        }
        tokio::select! {
            biased;
            changed = mode_receiver.changed() => changed.map_err(std::io::Error::other)?,
            result = &mut transfer, if mode != ConnectionMode::Stall => return result.map(drop),
        }
    }
}

/// Copies one direction of a connection. A throttled chunk occupies `link` for its transfer time.
async fn forward_bytes(
    mut reader: ReadHalf<'_>,
    mut writer: WriteHalf<'_>,
    mode_receiver: watch::Receiver<ConnectionMode>,
    link: &Mutex<()>,
) -> std::io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    while let length @ 1.. = reader.read(&mut buffer).await? {
        let mode = *mode_receiver.borrow();
        if let ConnectionMode::Throttle(bytes_per_second) = mode {
            let _link = link.lock().await;
            tokio::time::sleep(Duration::from_secs(length as u64) / bytes_per_second).await;
        }
        writer.write_all(&buffer[..length]).await?;
    }
    writer.shutdown().await
}
