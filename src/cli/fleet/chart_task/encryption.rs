//! Encrypts the Secrets that were stored before the API server had an encryption key.
//!
//! An update that changes nothing makes the API server store a Secret again. Its plain text then
//! remains in etcd's earlier revisions and free pages, which a snapshot copies, so those are
//! discarded too. Requests to etcd use its JSON gateway.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::api;
use crate::cli::connection::ConnectionArgs;
use crate::cli::write_stdout;
use crate::runtime::client::{ApiRequest, Client, build_object_path, ignore_not_found};
use crate::runtime::poll::{PollStatus, poll_until};
use crate::runtime::stderr::print_stderr;

const SECRET_KEY_PREFIX: &str = "/registry/secrets/";
/// The first key after those with [`SECRET_KEY_PREFIX`].
const SECRET_RANGE_END: &str = "/registry/secrets0";
const ENCRYPTED_VALUE_PREFIX: &[u8] = b"k8s:enc:";
/// Exists from the first update until the defragmentation, so that an interrupted run is resumed.
const PENDING_MARKER_KEY: &str = "/pennant/defragmentation-pending";
/// A Secret has up to 1 MiB.
const PAGE_SIZE: usize = 32;
const MAINTENANCE_TIMEOUT: Duration = Duration::from_mins(5);
const RETRY_TIMEOUT: Duration = Duration::from_mins(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub(crate) struct EncryptSecretsArgs {
    /// The client URL of each etcd member
    #[arg(long, value_name = "URL", required = true)]
    etcd_url: Vec<http::Uri>,
    /// The directory that contains ca.crt, etcd.crt and etcd.key
    #[arg(long, value_name = "DIR")]
    etcd_tls_directory: PathBuf,
}

struct EtcdMember(Client);

impl EtcdMember {
    fn new(url: &http::Uri, args: &EncryptSecretsArgs) -> anyhow::Result<Self> {
        let read_file = |name| {
            let path = args.etcd_tls_directory.join(name);
            std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let mut config = kube::Config::new(url.clone());
        config.root_cert = Some(vec![pem::parse(read_file("ca.crt")?)?.into_contents()]);
        let user = &mut config.auth_info;
        user.client_certificate_data = Some(BASE64_STANDARD.encode(read_file("etcd.crt")?));
        user.client_key_data = Some(BASE64_STANDARD.encode(read_file("etcd.key")?).into());
        Ok(Self(Client::new(config)?))
    }

    async fn send_request(&self, method: &str, body: Value) -> anyhow::Result<Value> {
        let request = ApiRequest::create(format!("/v3/{method}"), &body);
        (self
            .0
            .request_json(request.with_timeout(MAINTENANCE_TIMEOUT))
            .await)
            .with_context(|| format!("{method} failed on the etcd member {}", self.0.address()))
    }

    /// Returns `NAMESPACE/NAME` of each Secret that is stored in plain text.
    async fn list_plaintext_secrets(&self) -> anyhow::Result<Vec<String>> {
        let mut names = Vec::new();
        let mut start_key = SECRET_KEY_PREFIX.as_bytes().to_vec();
        loop {
            let range = json!({
                "key": BASE64_STANDARD.encode(&start_key),
                "range_end": BASE64_STANDARD.encode(SECRET_RANGE_END),
                "limit": PAGE_SIZE,
            });
            let page = self.send_request("kv/range", range).await?;
            for entry in api::object::as_items(&page["kvs"]) {
                let decode_field =
                    |field: &str| BASE64_STANDARD.decode(entry[field].as_str().unwrap_or_default());
                start_key = decode_field("key")?;
                if !decode_field("value")?.starts_with(ENCRYPTED_VALUE_PREFIX) {
                    let key = String::from_utf8_lossy(&start_key);
                    names.extend(key.strip_prefix(SECRET_KEY_PREFIX).map(str::to_owned));
                }
                start_key.push(0);
            }
            if page["more"] != true {
                return Ok(names);
            }
        }
    }
}

/// Retries while the API pods start or are replaced.
pub(super) async fn encrypt_secrets(
    args: EncryptSecretsArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let hub = connection_args.build_client().await?;
    let members: Vec<_> = (args.etcd_url.iter())
        .map(|url| EtcdMember::new(url, &args))
        .collect::<Result<_, _>>()?;
    let mut last_message = String::new();
    let try_encryption = async || {
        let Err(error) = rewrite_plaintext_secrets(&hub, &members).await else {
            return anyhow::Ok(PollStatus::Ready(()));
        };
        let message = format!("{error:#}");
        if message != last_message {
            print_stderr!("retrying: {message}");
            last_message = message;
        }
        Ok(PollStatus::Pending(error))
    };
    match poll_until(RETRY_TIMEOUT, |_| RETRY_INTERVAL, try_encryption).await? {
        PollStatus::Ready(()) => write_stdout("every Secret is encrypted\n"),
        PollStatus::Pending(error) => Err(error),
    }
}

async fn rewrite_plaintext_secrets(hub: &Client, members: &[EtcdMember]) -> anyhow::Result<()> {
    let etcd = members.first().context("pass --etcd-url")?;
    let marker = json!({"key": BASE64_STANDARD.encode(PENDING_MARKER_KEY)});
    let names = etcd.list_plaintext_secrets().await?;
    if names.is_empty() && etcd.send_request("kv/range", marker.clone()).await?["kvs"].is_null() {
        return Ok(());
    }
    etcd.send_request("kv/put", marker.clone()).await?;
    for (namespace, name) in names.iter().filter_map(|key| key.split_once('/')) {
        let path = build_object_path(api::SECRET, namespace, name);
        let rewrite = async {
            let secret: Value = hub.request_json(ApiRequest::get(&path)).await?;
            hub.send_request(ApiRequest::replace(&path, &secret)).await
        };
        ignore_not_found(rewrite.await)
            .with_context(|| format!("cannot update Secret {namespace}/{name}"))?;
    }
    let remaining_count = etcd.list_plaintext_secrets().await?.len();
    ensure!(
        remaining_count == 0,
        "{remaining_count} Secrets are still in plain text, since an API server does not encrypt"
    );
    // This revision is after every update, and has not been compacted.
    let response = etcd.send_request("kv/put", marker.clone()).await?;
    let compaction = json!({"revision": response["header"]["revision"], "physical": true});
    etcd.send_request("kv/compaction", compaction).await?;
    for member in members {
        member
            .send_request("maintenance/defragment", json!({}))
            .await?;
    }
    etcd.send_request("kv/deleterange", marker).await.map(drop)
}
