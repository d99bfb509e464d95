//! An HTTP/1.1 server whose responses a test scripts, including incomplete ones.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use crate::runtime::client::Client;

/// What follows the chunks of a response.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ResponseEnd {
    Complete,
    /// The connection closes within the body.
    Interrupted,
    /// The connection stays open.
    Pending,
}

pub(crate) struct MockResponse {
    pub(crate) code: u16,
    pub(crate) chunks: Vec<Vec<u8>>,
    pub(crate) end: ResponseEnd,
}

impl MockResponse {
    pub(crate) fn new(code: u16, body: impl Into<Vec<u8>>) -> Self {
        Self {
            code,
            chunks: vec![body.into()],
            end: ResponseEnd::Complete,
        }
    }
}

pub(crate) struct MockServer {
    pub(crate) client: Client,
    targets: Arc<Mutex<Vec<String>>>,
    task: JoinHandle<()>,
}

impl MockServer {
    /// `respond` receives the path and query of each request.
    pub(crate) async fn start_server(
        respond: impl FnMut(&str) -> MockResponse + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let targets = Arc::<Mutex<Vec<String>>>::default();
        let recorded_targets = targets.clone();
        let respond = Mutex::new(respond);
        let handle_request = Arc::new(move |target: &str| {
            recorded_targets.lock().unwrap().push(target.to_owned());
            respond.lock().unwrap()(target)
        });
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(serve_connection(stream, handle_request.clone()));
            }
        });
        Self {
            client: Client::new(kube::Config::new(url.parse().unwrap())).unwrap(),
            targets,
            task,
        }
    }

    /// The path and query of each request so far.
    pub(crate) fn list_targets(&self) -> Vec<String> {
        self.targets.lock().unwrap().clone()
    }
}

impl Drop for MockServer {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn serve_connection(
    mut stream: TcpStream,
    handle_request: Arc<impl Fn(&str) -> MockResponse>,
) -> std::io::Result<()> {
    let mut head = String::new();
    let mut reader = BufReader::new(&mut stream);
    while !head.ends_with("\r\n\r\n") {
        if reader.read_line(&mut head).await? == 0 {
            return Ok(());
        }
    }
    let MockResponse { code, chunks, end } = handle_request(head.split(' ').nth(1).unwrap());
    let head =
        format!("HTTP/1.1 {code} X\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n");
    stream.write_all(head.as_bytes()).await?;
    for chunk in chunks.iter().filter(|chunk| !chunk.is_empty()) {
        let size = format!("{:x}\r\n", chunk.len());
        let frame = [size.as_bytes(), chunk, b"\r\n"].concat();
        stream.write_all(&frame).await?;
    }
    match end {
        ResponseEnd::Complete => stream.write_all(b"0\r\n\r\n").await,
        ResponseEnd::Interrupted => Ok(()),
        ResponseEnd::Pending => std::future::pending().await,
    }
}
