//! Builds a member's client from its Cluster and Secret.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;

use crate::api::cluster::Cluster;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::secret::{decode_secret_bytes, decode_secret_text};
use crate::runtime::client::Client;

/// An invalid endpoint or credential.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// A URL in the spec is missing or malformed.
    #[error("spec.{0} is not a valid URL")]
    Url(&'static str),
    /// A key of the Secret is missing or malformed.
    #[error("{secret} has no valid data key {key:?}")]
    Key {
        /// The Secret.
        secret: ObjectKey,
        /// The key in its data.
        key: &'static str,
    },
    /// The TLS or proxy settings are invalid.
    #[error("cannot build a client: {0}")]
    Client(#[from] Box<kube::Error>),
}

/// Builds the client of `cluster`. Only a token and CA certificates are read from `secret`, so a
/// credential cannot execute a command or read a file.
pub fn build_member_client(cluster: &Cluster, secret: &Value) -> Result<Client, ConnectError> {
    let spec = &cluster.spec;
    let build_key_error = |key| ConnectError::Key {
        secret: secret.to_key(),
        key,
    };

    let mut config = kube::Config::new(
        spec.api_endpoint
            .parse()
            .map_err(|_| ConnectError::Url("apiEndpoint"))?,
    );
    config.auth_info.token = Some(read_token(secret)?.into());
    config.accept_invalid_certs = spec.insecure_skip_tls_verification;
    config.tls_server_name = Some(spec.tls_server_name.clone()).filter(|name| !name.is_empty());
    // Without a bundle, the system's root certificates are used.
    if let Some(bundle) = decode_secret_bytes(secret, "caBundle")
        && !bundle.is_empty()
    {
        let roots: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&bundle)
            .map(|root| root.map(|der| der.to_vec()))
            .collect();
        config.root_cert = Some(
            roots
                .ok()
                .filter(|roots| !roots.is_empty())
                .ok_or_else(|| build_key_error("caBundle"))?,
        );
    }
    if !spec.proxy_url.is_empty() {
        config.proxy_url = Some(
            spec.proxy_url
                .parse()
                .map_err(|_| ConnectError::Url("proxyURL"))?,
        );
    }
    let proxy_headers = spec.build_proxy_headers().unwrap_or_default();
    Ok(Client::with_proxy_headers(config, proxy_headers).map_err(Box::new)?)
}

/// Builds a kubeconfig for kubectl with the same settings as [`build_member_client`].
pub(crate) fn build_member_kubeconfig(
    cluster: &Cluster,
    secret: &Value,
    namespace: &str,
) -> Result<Value, ConnectError> {
    let spec = &cluster.spec;
    let is_insecure = spec.insecure_skip_tls_verification;
    let ca_bundle = secret["data"]["caBundle"].as_str().filter(|_| !is_insecure);
    let server = serde_json::json!({
        "server": spec.api_endpoint,
        "tls-server-name": spec.tls_server_name,
        "proxy-url": spec.proxy_url,
        "insecure-skip-tls-verify": is_insecure,
        "certificate-authority-data": ca_bundle,
    });
    Ok(crate::runtime::client::build_kubeconfig(
        &cluster.name,
        server,
        &read_token(secret)?,
        namespace,
    ))
}

fn read_token(secret: &Value) -> Result<String, ConnectError> {
    let text = decode_secret_text(secret, "token");
    text.map(|text| text.trim().to_owned())
        .ok_or_else(|| ConnectError::Key {
            secret: secret.to_key(),
            key: "token",
        })
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::io::AsyncReadExt;

    use super::*;
    use crate::runtime::client::ApiRequest;

    #[tokio::test]
    async fn proxy_receives_each_value_of_proxy_header() {
        let proxy = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let spec = json!({
            "apiEndpoint": "https://127.0.0.1:1",
            "insecureSkipTLSVerification": true,
            "proxyURL": format!("http://{}", proxy.local_addr().unwrap()),
            "proxyHeader": {"X-Route": "a, b"},
        });
        let cluster =
            Cluster::from_object(&json!({"metadata": {"name": "eu"}, "spec": spec})).unwrap();
        let client = build_member_client(&cluster, &json!({"data": {"token": "dA=="}})).unwrap();
        let read_head = async {
            let (mut stream, _) = proxy.accept().await.unwrap();
            drop(proxy);
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                head.push(stream.read_u8().await.unwrap());
            }
            String::from_utf8(head).unwrap()
        };
        let (head, _) = tokio::join!(read_head, client.send_request(ApiRequest::get("/readyz")));
        assert!(head.contains("x-route: a\r\nx-route: b\r\n"), "{head}");
    }
}
