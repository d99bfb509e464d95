//! Opens TCP and TLS connections to a server, directly, through a proxy or through a tunnel.

use std::sync::{Arc, Once, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use http::uri::Scheme;
use http::{HeaderValue, Uri};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::proxy::{SocksV5, Tunnel};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::rt::TokioIo;
use kube::client::ConfigExt;
use percent_encoding::percent_decode_str;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, NamedGroup};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;
use tower::{BoxError, Service, ServiceExt};

use super::io::ReadAheadStream;
use super::tunnel::TunnelSet;
use crate::runtime::client::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const HTTP1_ALPN: &[u8] = b"http/1.1";
const HTTP2_ALPN: &[u8] = b"h2";

pub(super) trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

pub(super) type BoxStream = Box<dyn ByteStream>;

impl Connection for BoxStream {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

pub(super) struct Connector {
    server_url: Uri,
    proxy_url: Option<Uri>,
    proxy_headers: http::HeaderMap,
    tunnels: Option<TunnelSet>,
    /// `None` for an `http` URL.
    server_name: Option<ServerName<'static>>,
    /// Offers HTTP/2 and HTTP/1.1.
    tls_config: Arc<ClientConfig>,
}

impl Connector {
    pub(super) fn new(
        config: &kube::Config,
        proxy_headers: http::HeaderMap,
        tunnels: Option<TunnelSet>,
    ) -> Result<Self, kube::Error> {
        if let Some(proxy_url) = &config.proxy_url
            && !matches!(
                proxy_url.scheme_str(),
                Some("http" | "https" | "socks5" | "socks5h")
            )
        {
            let message = "the proxy URL's scheme must be http, https, socks5 or socks5h";
            return Err(kube::Error::Service(message.into()));
        }
        let url = &config.cluster_url;
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = config.tls_server_name.as_deref().unwrap_or(host);
        let server_name = (url.scheme() != Some(&Scheme::HTTP))
            .then(|| ServerName::try_from(name.to_owned()))
            .transpose()
            .map_err(|_| {
                kube::Error::Service(format!("invalid TLS server name {name:?}").into())
            })?;
        Ok(Self {
            server_url: url.clone(),
            proxy_url: config.proxy_url.clone(),
            proxy_headers,
            tunnels,
            server_name,
            tls_config: get_or_build_tls_config(config)?,
        })
    }

    /// Opens a connection for HTTP/2. `None` if the server does not support it.
    pub(super) async fn connect_http2(
        &self,
        is_for_upload: bool,
    ) -> Result<Option<BoxStream>, BoxError> {
        if let Some(mut tunnels) = self.tunnels.clone() {
            if is_for_upload {
                tunnels = tunnels.prefer_bulk_tunnel();
            }
            // Every agent supports HTTP/2, and the tunnel is already encrypted.
            return Ok(Some(Box::new(tunnels.open_stream().await?)));
        }
        let Some(server_name) = self.server_name.clone() else {
            return Ok(None);
        };
        let stream = ReadAheadStream::new(self.connect_tcp().await?);
        let tls = TlsConnector::from(self.tls_config.clone());
        let stream = tls.connect(server_name, stream).await?;
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2_ALPN);
        Ok(is_http2.then(|| Box::new(stream) as BoxStream))
    }

    fn connect_tcp(&self) -> BoxFuture<'static, Result<BoxStream, BoxError>> {
        if let Some(tunnels) = self.tunnels.clone() {
            let stream = tunnels.open_stream();
            return stream
                .map_ok(|stream| Box::new(stream) as BoxStream)
                .boxed();
        }
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let server_url = self.server_url.clone();
        let Some(proxy_url) = self.proxy_url.clone() else {
            return call_connector(tcp, server_url);
        };
        let credentials = parse_credentials(&proxy_url);
        if matches!(proxy_url.scheme_str(), Some("socks5" | "socks5h")) {
            let mut socks = SocksV5::new(proxy_url, tcp);
            if let Some((user, password)) = credentials {
                socks = socks.with_auth(user, password);
            }
            return call_connector(socks, server_url);
        }
        let authority = proxy_url
            .authority()
            .map_or("", |authority| authority.as_str());
        // Without the credentials.
        let proxy_address = authority.rsplit('@').next().unwrap_or_default().to_owned();
        let proxy_connector = HttpsConnector::from((tcp, self.build_http1_tls_config()));
        let mut tunnel =
            Tunnel::new(proxy_url, proxy_connector).with_headers(self.proxy_headers.clone());
        if let Some((user, password)) = credentials
            && let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"))
            && let Ok(authorization) = HeaderValue::try_from(format!("Basic {encoded}"))
        {
            tunnel = tunnel.with_auth(authorization);
        }
        // hyper's message is only "tunnel error: unsuccessful".
        let describe_error = move |error: BoxError| match error.source() {
            Some(cause) => {
                format!("the CONNECT request to the proxy {proxy_address} failed: {cause}")
            }
            None => format!(
                "the proxy {proxy_address} refused the CONNECT request ({error}): check its \
                 credentials and allowed ports"
            ),
        };
        call_connector(tunnel, server_url)
            .map_err(move |error| describe_error(error).into())
            .boxed()
    }

    fn build_http1_tls_config(&self) -> ClientConfig {
        let mut config = ClientConfig::clone(&self.tls_config);
        config.alpn_protocols = vec![HTTP1_ALPN.to_vec()];
        config
    }
}

/// The connector of the HTTP/1.1 pool.
#[derive(Clone)]
pub(super) struct Http1Connector {
    connector: Arc<Connector>,
    tls: TlsConnector,
}

impl Http1Connector {
    pub(super) fn new(connector: Arc<Connector>) -> Self {
        let mut config = connector.build_http1_tls_config();
        // Each exec opens a connection.
        config.resumption = Resumption::default();
        Self {
            connector,
            tls: Arc::new(config).into(),
        }
    }

    async fn connect_http1(self) -> Result<TokioIo<BoxStream>, BoxError> {
        let stream = self.connector.connect_tcp().await?;
        let stream: BoxStream = match self.connector.server_name.clone() {
            Some(server_name) => Box::new(self.tls.connect(server_name, stream).await?),
            None => stream,
        };
        Ok(TokioIo::new(stream))
    }
}

impl Service<Uri> for Http1Connector {
    type Response = TokioIo<BoxStream>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        apply_connect_timeout(self.clone().connect_http1()).boxed()
    }
}

pub(super) async fn apply_connect_timeout<T>(
    connect: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, Error> {
    match tokio::time::timeout(CONNECT_TIMEOUT, connect).await {
        Ok(result) => result.map_err(|error| Error::from_transport_error(&*error)),
        Err(_) => Err(Error::Unreachable(format!(
            "connection timed out after {} s",
            CONNECT_TIMEOUT.as_secs()
        ))),
    }
}

fn call_connector<C>(connector: C, url: Uri) -> BoxFuture<'static, Result<BoxStream, BoxError>>
where
    C: Service<Uri> + Send + 'static,
    C::Response: hyper::rt::Read + hyper::rt::Write + Send + Unpin + 'static,
    C::Error: Into<BoxError>,
    C::Future: Send,
{
    connector
        .oneshot(url)
        .map_ok(|stream| Box::new(TokioIo::new(stream)) as BoxStream)
        .map_err(Into::into)
        .boxed()
}

/// The user name and password in `url`.
fn parse_credentials(url: &Uri) -> Option<(String, String)> {
    let (user_info, _) = url.authority()?.as_str().rsplit_once('@')?;
    let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some((decode(user), decode(password)))
}

/// Prefers X25519 for key exchange, as kubectl does. The provider's first choice, P-384, costs about
/// a millisecond of CPU time for each handshake.
pub(crate) fn build_crypto_provider() -> CryptoProvider {
    #[allow(deprecated, reason = "kube brings ring, and one provider is enough")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider
        .kx_groups
        .sort_by_key(|group| group.name() != NamedGroup::X25519);
    provider
}

/// kube can use only the process's default provider.
fn install_crypto_provider() {
    static INSTALLATION: Once = Once::new();
    INSTALLATION.call_once(|| {
        // A provider that is already installed is only slower.
        let _ = build_crypto_provider().install_default();
    });
}

/// Clients with no certificates of their own share one copy of the system's root certificates.
fn get_or_build_tls_config(config: &kube::Config) -> Result<Arc<ClientConfig>, kube::Error> {
    /// By `accept_invalid_certs`.
    static SHARED_CONFIGS: [OnceLock<Arc<ClientConfig>>; 2] = [const { OnceLock::new() }; 2];
    let user = &config.auth_info;
    let has_certificates = config.root_cert.is_some()
        || config.root_cert_file.is_some()
        || user.client_certificate.is_some()
        || user.client_certificate_data.is_some()
        || user.exec.is_some();
    let shared_config =
        (!has_certificates).then(|| &SHARED_CONFIGS[usize::from(config.accept_invalid_certs)]);
    if let Some(tls_config) = shared_config.and_then(OnceLock::get) {
        return Ok(tls_config.clone());
    }
    install_crypto_provider();
    let mut tls_config = config.rustls_client_config()?;
    tls_config.alpn_protocols = vec![HTTP2_ALPN.to_vec(), HTTP1_ALPN.to_vec()];
    // HTTP/2 connections are long-lived, so a session cache would only use memory.
    tls_config.resumption = Resumption::disabled();
    let tls_config = Arc::new(tls_config);
    Ok(match shared_config {
        Some(shared_config) => shared_config.get_or_init(|| tls_config).clone(),
        None => tls_config,
    })
}
