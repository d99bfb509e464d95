//! A chart repository on loopback that speaks HTTP and OCI, with and without TLS, and requires basic
//! authentication.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use pennant::sandbox::executables::Executable;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::CHART_PATH;
use crate::harness::{CommandRunner, build_tool_command, create_temp_directory};

pub const USERNAME: &str = "reader";
pub const PASSWORD: &str = "repository-password";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// Serves the test chart as `web` under `/charts`.
#[derive(Default)]
pub struct ChartRepository {
    pub address: String,
    pub tls_address: String,
    /// The self-signed certificate of `tls_address`, as PEM.
    pub certificate: String,
    pub is_down: AtomicBool,
    pub request_count: AtomicUsize,
    files: HashMap<String, Vec<u8>>,
}

fn compute_digest(content: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(content)))
}

impl ChartRepository {
    pub fn start_with_versions(versions: &[&str]) -> Arc<Self> {
        let [listener, tls_listener] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let key = identity.signing_key.serialize_der().try_into().unwrap();
        #[allow(
            deprecated,
            reason = "kube enables ring, so no second provider is needed"
        )]
        let builder = rustls::ServerConfig::builder().with_no_client_auth();
        let tls_config = builder.with_single_cert(vec![identity.cert.der().clone()], key);
        let tls_config = Arc::new(tls_config.unwrap());
        let mut repository = Self {
            address: listener.local_addr().unwrap().to_string(),
            tls_address: tls_listener.local_addr().unwrap().to_string(),
            certificate: identity.cert.pem(),
            ..Self::default()
        };
        let entries: Vec<_> = versions
            .iter()
            .map(|version| repository.add_version(version))
            .collect();
        let index = json!({"apiVersion": "v1", "entries": {"web": entries}});
        repository
            .files
            .insert("/charts/index.yaml".into(), index.to_string().into());
        let repository = Arc::new(repository);
        let server = repository.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                _ = server.answer_request(stream);
            }
        });
        let server = repository.clone();
        std::thread::spawn(move || {
            for stream in tls_listener.incoming().flatten() {
                let connection = rustls::ServerConnection::new(tls_config.clone()).unwrap();
                _ = server.answer_request(rustls::StreamOwned::new(connection, stream));
            }
        });
        repository
    }

    /// Returns the version's entry in the index.
    fn add_version(&mut self, version: &str) -> Value {
        let directory = create_temp_directory("package");
        build_tool_command(Executable::Helm)
            .args(["package", CHART_PATH, "--version", version, "--destination"])
            .arg(&directory)
            .run_to_completion()
            .expect_success();
        let file_name = format!("web-{version}.tgz");
        let archive = fs::read(directory.join(&file_name)).unwrap();
        self.files
            .insert(format!("/charts/{file_name}"), archive.clone());
        let entry =
            json!({"apiVersion": "v2", "name": "web", "version": version, "urls": [file_name]});
        let mut add_blob = |media_type: &str, content: Vec<u8>| {
            let digest = compute_digest(&content);
            let descriptor =
                json!({"mediaType": media_type, "digest": digest, "size": content.len()});
            self.files
                .insert(format!("/v2/charts/web/blobs/{digest}"), content);
            descriptor
        };
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": add_blob("application/vnd.cncf.helm.config.v1+json", entry.to_string().into()),
            "layers": [add_blob("application/vnd.cncf.helm.chart.content.v1.tar+gzip", archive)],
        });
        let manifest = manifest.to_string().into_bytes();
        for reference in [version, &compute_digest(&manifest)] {
            self.files.insert(
                format!("/v2/charts/web/manifests/{reference}"),
                manifest.clone(),
            );
        }
        entry
    }

    fn answer_request(&self, mut stream: impl Read + Write) -> std::io::Result<()> {
        let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let mut request_line = head.first().map_or("", String::as_str).split(' ');
        let (method, path) = (request_line.next(), request_line.next().unwrap_or_default());
        self.request_count.fetch_add(1, Ordering::Relaxed);
        let credentials = BASE64_STANDARD.encode(format!("{USERNAME}:{PASSWORD}"));
        let (status, body) = match self.files.get(path) {
            _ if self.is_down.load(Ordering::Relaxed) => ("503 Service Unavailable", &[][..]),
            _ if !head.contains(&format!("Authorization: Basic {credentials}")) => {
                ("401 Unauthorized", &[][..])
            }
            Some(content) => ("200 OK", &content[..]),
            None => ("404 Not Found", &[][..]),
        };
        write!(
            stream,
            "HTTP/1.1 {status}\r\nConnection: close\r\nWWW-Authenticate: Basic realm=\"charts\"\r\n\
             Content-Type: {MANIFEST_TYPE}\r\nDocker-Content-Digest: {}\r\nContent-Length: {}\r\n\r\n",
            compute_digest(body),
            body.len()
        )?;
        stream.write_all(if method == Some("HEAD") { &[] } else { body })?;
        stream.flush()
    }
}
