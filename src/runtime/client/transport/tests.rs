use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, stream};
use http::{HeaderMap, Request, Response, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;

use super::{ResponseBody, StreamClass};
use crate::runtime::client::{ApiRequest, Client};

const PROTOCOLS: [&str; 2] = ["h2", "http/1.1"];

/// An HTTPS server with kube-apiserver's limit of 100 streams. It echoes request bodies.
#[derive(Default)]
struct MockServer {
    connection_count: AtomicUsize,
    request_count: AtomicUsize,
    last_request: Mutex<(String, HeaderMap)>,
    /// Makes all open connections send GOAWAY.
    shutdown: Notify,
    /// Makes all open connections stop reading and writing.
    stall: Notify,
}

impl MockServer {
    async fn start_server(protocol: &str) -> (Arc<Self>, kube::Config) {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let certificate = identity.cert.der().clone();
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        #[allow(deprecated, reason = "kube brings ring, and one provider is enough")]
        let builder = rustls::ServerConfig::builder().with_no_client_auth();
        let mut tls_config = builder
            .with_single_cert(vec![certificate.clone()], key)
            .unwrap();
        tls_config.alpn_protocols = vec![protocol.into()];
        let acceptor = TlsAcceptor::from(Arc::new(tls_config));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/prefix/", listener.local_addr().unwrap());
        let mut config = kube::Config::new(url.parse().unwrap());
        config.root_cert = Some(vec![certificate.to_vec()]);
        let server = Arc::<Self>::default();
        let task_server = server.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(
                    task_server
                        .clone()
                        .serve_connection(stream, acceptor.clone()),
                );
            }
        });
        (server, config)
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream, acceptor: TlsAcceptor) {
        self.connection_count.fetch_add(1, Ordering::Relaxed);
        stream.set_nodelay(true).unwrap();
        let Ok(stream) = acceptor.accept(stream).await else {
            return;
        };
        let mut builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        builder.http2().max_concurrent_streams(100);
        let server = self.clone();
        let service = service_fn(move |request| server.clone().handle_request(request));
        let mut connection = Box::pin(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            _ = &mut connection => return,
            () = self.shutdown.notified() => connection.as_mut().graceful_shutdown(),
            () = self.stall.notified() => std::future::pending().await,
        }
        let _ = connection.await;
    }

    async fn handle_request(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<UnsyncBoxBody<Bytes, Infallible>>, hyper::Error> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        self.request_count.fetch_add(1, Ordering::Relaxed);
        *self.last_request.lock().unwrap() = (head.uri.path().to_owned(), head.headers);
        let mut response = Response::builder();
        let body = match head.uri.path() {
            "/prefix/idle" => {
                StreamBody::new(stream::pending::<Result<Frame<Bytes>, _>>()).boxed_unsync()
            }
            "/prefix/endless" => {
                let chunks = stream::repeat(Bytes::from(vec![0; 1 << 16]));
                StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync()
            }
            path => {
                for index in (0..300).filter(|_| path == "/prefix/warnings") {
                    let warning = format!("299 - \"{index} {}\"", "設定".repeat(10));
                    response = response.header(header::WARNING, warning.as_bytes());
                }
                Full::new(body).boxed_unsync()
            }
        };
        Ok(response.body(body).unwrap())
    }
}

async fn open_watch(client: &Client, path: &str) -> ResponseBody {
    let response = client
        .open_stream(&ApiRequest::get(path), StreamClass::Watch)
        .await;
    response.unwrap().into_body()
}

async fn assert_echo(client: &Client, byte_count: usize) {
    let chunks = [
        Bytes::from("a"),
        Bytes::new(),
        vec![b'b'; byte_count].into(),
    ];
    let response = client.send_request(ApiRequest::apply_chunks("/echo", chunks.clone()));
    assert!(response.await.unwrap() == chunks.concat());
}

#[tokio::test]
async fn client_uses_three_connections_for_many_watches_and_requests() {
    let (server, config) = MockServer::start_server("h2").await;
    let client = Client::new(config).unwrap();
    let watches = join_all((0..250).map(|_| open_watch(&client, "/idle")));
    let requests = || join_all((0..500).map(|index| assert_echo(&client, index * 100)));
    let (_watches, _) = tokio::join!(watches, requests());
    requests().await;
    assert_eq!(server.connection_count.load(Ordering::Relaxed), 3);
}

#[tokio::test]
async fn watches_beyond_three_connections_do_not_starve_requests() {
    let (_, config) = MockServer::start_server("h2").await;
    let client = Client::new(config).unwrap();
    let watches = join_all((0..700).map(|_| open_watch(&client, "/idle")));
    let _watches = watches.await;
    assert_echo(&client, 10).await;
}

#[tokio::test]
async fn unread_watches_block_no_other_response() {
    let (server, config) = MockServer::start_server("h2").await;
    let client = Client::new(config).unwrap();
    let watches = join_all((0..4).map(|_| open_watch(&client, "/endless")));
    let _watches = watches.await;
    while client.transport.get_received_bytes() < 8 << 20 {
        assert_echo(&client, 10).await;
    }
    assert_echo(&client, 10_000).await;
    assert_eq!(server.connection_count.load(Ordering::Relaxed), 1);
    assert_echo(&client, 3 << 20).await;
}

#[tokio::test]
async fn requests_are_processed_once_across_goaway() {
    let (server, config) = MockServer::start_server("h2").await;
    let client = Client::new(config).unwrap();
    let mut watches = Vec::new();
    for _ in 0..10 {
        watches.push(open_watch(&client, "/idle").await);
        server.shutdown.notify_waiters();
        for _ in 0..3 {
            join_all((0..10).map(|_| assert_echo(&client, 10))).await;
        }
    }
    assert_eq!(server.request_count.load(Ordering::Relaxed), 310);
    assert!(server.connection_count.load(Ordering::Relaxed) >= 10);
}

#[tokio::test]
async fn client_replaces_unresponsive_connection() {
    let (server, config) = MockServer::start_server("h2").await;
    let client = Client::new(config).unwrap();
    assert_echo(&client, 10).await;
    server.stall.notify_waiters();
    let request = ApiRequest::get("/echo").with_timeout(Duration::from_secs(1));
    let mut failure_count = 0;
    while client.send_request(request.clone()).await.is_err() {
        failure_count += 1;
        assert!(failure_count < 15);
    }
    assert_eq!(server.connection_count.load(Ordering::Relaxed), 2);
}

#[tokio::test]
async fn client_accepts_large_warning_headers() {
    for protocol in PROTOCOLS {
        let client = Client::new(MockServer::start_server(protocol).await.1).unwrap();
        client
            .send_request(ApiRequest::get("/warnings"))
            .await
            .unwrap();
        assert_echo(&client, 1 << 20).await;
    }
}

#[tokio::test]
async fn client_sends_kubeconfig_credentials() {
    let token_file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&token_file, "from-file").unwrap();
    let credential = serde_json::json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": {"token": "from-plugin", "expirationTimestamp": "2999-01-01T00:00:00Z"},
    });
    let plugin = serde_json::json!({
        "apiVersion": credential["apiVersion"],
        "command": "echo",
        "args": [credential.to_string()],
        "interactiveMode": "Never",
    });
    for protocol in PROTOCOLS {
        let (server, mut config) = MockServer::start_server(protocol).await;
        for (key, value, expected_authorization) in [
            ("token", "static".into(), "Bearer static"),
            (
                "tokenFile",
                token_file.path().to_str().into(),
                "Bearer from-file",
            ),
            ("exec", plugin.clone(), "Bearer from-plugin"),
        ] {
            let user = serde_json::json!({key: value, "as": "alice", "as-groups": ["a", "b"]});
            config.auth_info = serde_json::from_value(user).unwrap();
            assert_echo(&Client::new(config.clone()).unwrap(), 10).await;
            let (path, headers) = server.last_request.lock().unwrap().clone();
            assert_eq!(path, "/prefix/echo");
            assert_eq!(headers[header::AUTHORIZATION], expected_authorization);
            assert_eq!(headers["impersonate-user"], "alice");
            assert_eq!(headers.get_all("impersonate-group").iter().count(), 2);
        }
    }
}

#[tokio::test]
async fn client_rejects_untrusted_certificate() {
    for protocol in PROTOCOLS {
        let (server, mut config) = MockServer::start_server(protocol).await;
        config.root_cert = MockServer::start_server(protocol).await.1.root_cert;
        let client = Client::new(config).unwrap();
        let error = client
            .send_request(ApiRequest::get("/echo"))
            .await
            .unwrap_err();
        assert!(error.to_string().contains("certificate"), "{error}");
        assert_eq!(server.request_count.load(Ordering::Relaxed), 0);
    }
}

/// Performs the proxy's side of a handshake, with the credentials `user` and `p@ss`.
async fn accept_proxy_handshake(scheme: &str, client: &mut BufReader<TcpStream>) {
    if scheme == "http" {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(client.read_line(&mut head).await.unwrap(), 0);
        }
        assert!(head.starts_with("CONNECT 127.0.0.1:") && head.contains("Basic dXNlcjpwQHNz"));
        return client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    }
    let exchanges: [(&[u8], usize, &[u8]); 3] = [
        (&[5, 1, 2], 3, &[5, 2]),
        (b"\x01\x04user\x04p@ss", 11, &[1, 0]),
        (
            &[5, 1, 0, 1, 127, 0, 0, 1],
            10,
            &[5, 0, 0, 1, 127, 0, 0, 1, 0, 0],
        ),
    ];
    for (expected_prefix, request_bytes, reply) in exchanges {
        let mut request = vec![0; request_bytes];
        client.read_exact(&mut request).await.unwrap();
        assert!(request.starts_with(expected_prefix), "{request:?}");
        client.write_all(reply).await.unwrap();
    }
}

#[tokio::test]
async fn client_connects_through_proxy() {
    for (scheme, protocol) in [("http", "h2"), ("http", "http/1.1"), ("socks5", "h2")] {
        let (server, mut config) = MockServer::start_server(protocol).await;
        let server_address = config.cluster_url.authority().unwrap().to_string();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy_url = format!("{scheme}://user:p%40ss@{}", listener.local_addr().unwrap());
        config.proxy_url = Some(proxy_url.parse().unwrap());
        let tunnel_count = Arc::<AtomicUsize>::default();
        let task_count = tunnel_count.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let mut client = BufReader::new(client);
                accept_proxy_handshake(scheme, &mut client).await;
                task_count.fetch_add(1, Ordering::Relaxed);
                let mut upstream = TcpStream::connect(&server_address).await.unwrap();
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(&mut client, &mut upstream).await
                });
            }
        });
        assert_echo(&Client::new(config).unwrap(), 10).await;
        assert_eq!(
            tunnel_count.load(Ordering::Relaxed),
            server.connection_count.load(Ordering::Relaxed)
        );
    }
}
