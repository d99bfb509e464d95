//! Creates the Secrets that the chart renders itself when it can read the host cluster. The formats
//! are those of `deploy/chart/templates/_helpers.tpl`.

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose,
};
use serde_json::{Value, json};

use crate::api;
use crate::api::secret::decode_secret_text;
use crate::cli::connection::ConnectionArgs;
use crate::cli::write_stdout;
use crate::runtime::client::{
    ApiRequest, Client, ServedResource, build_kubeconfig, build_object_path,
};

const CERTIFICATE_LIFETIME: time::Duration = time::Duration::days(3650);

#[derive(clap::Args)]
pub(crate) struct GenerateKeysArgs {
    /// The Helm release's name
    #[arg(long, value_name = "NAME")]
    release: String,
    /// The chart's apiServer.replicas
    #[arg(long, value_name = "N")]
    etcd_members: u8,
}

pub(super) async fn generate_keys(
    GenerateKeysArgs {
        release,
        etcd_members,
    }: GenerateKeysArgs,
    connection_args: &ConnectionArgs,
) -> anyhow::Result<()> {
    let client = connection_args.build_client().await?;
    let namespace = client.default_namespace();
    let api_host = format!("{release}-api.{namespace}.svc");
    let keys_name = format!("{release}-keys");
    // Keys without storage keys are those of a chart that had only one etcd member.
    let has_keys = client
        .get_object(build_object_path(api::SECRET, namespace, &keys_name))
        .await?
        .is_some();
    let etcd_hosts = (0..3).map(|index| format!("{release}-api-{index}-etcd.{namespace}.svc"));
    let storage_data = build_storage_data(
        etcd_hosts.collect(),
        if has_keys { 1 } else { etcd_members },
    )?;
    let storage =
        get_or_create_secret(&client, &format!("{release}-storage"), storage_data).await?;
    ensure!(
        !storage["data"][format!("members-{etcd_members}")].is_null(),
        "apiServer.replicas cannot change to {etcd_members}: it is fixed at the first install"
    );
    let keys = get_or_create_secret(&client, &keys_name, build_keys_data(&api_host)?).await?;
    for user in ["admin", "controller"] {
        let token = decode_secret_text(&keys, &format!("{user}.token"))
            .with_context(|| format!("Secret {keys_name} has no key {user}.token"))?;
        let format_kubeconfig = |host: &str| {
            let cluster = json!({
                "server": format!("https://{host}:6443"),
                "tls-server-name": api_host,
                "certificate-authority-data": keys["data"]["ca.crt"],
            });
            BASE64_STANDARD.encode(build_kubeconfig("hub", cluster, &token, "default").to_string())
        };
        let mut data = json!({"kubeconfig": format_kubeconfig(&api_host)});
        if user == "admin" {
            data["loopback"] = format_kubeconfig("127.0.0.1").into();
        }
        let name = format!("{release}-{user}");
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data});
        let request = ApiRequest::apply(
            build_object_path(api::SECRET, namespace, &name),
            secret.to_string(),
        );
        (client.send_request(request.with_force()).await)
            .with_context(|| format!("cannot store Secret {name}"))?;
    }
    write_stdout(format!("the Secrets of release {release} exist\n"))
}

async fn get_or_create_secret(
    client: &Client,
    name: &str,
    string_data: Value,
) -> anyhow::Result<Value> {
    let namespace = client.default_namespace();
    let secret = json!({"metadata": {"name": name}, "stringData": string_data});
    let collection_path = ServedResource::from(api::SECRET).build_collection_path(namespace);
    let result = match client
        .request_json(ApiRequest::create(collection_path, &secret))
        .await
    {
        Err(error) if error.is_conflict() => {
            client
                .request_json(ApiRequest::get(build_object_path(
                    api::SECRET,
                    namespace,
                    name,
                )))
                .await
        }
        result => result,
    };
    result.with_context(|| format!("cannot create Secret {name}"))
}

fn generate_random_bytes() -> anyhow::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)?;
    Ok(bytes)
}

fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// Returns the PEM of a new CA, and of a certificate for `hosts` and its key. The CA's key is
/// discarded.
fn issue_certificate(common_name: &str, hosts: Vec<String>) -> anyhow::Result<[String; 3]> {
    let build_params = |common_name: String, hosts: Vec<String>| {
        let mut params = CertificateParams::new(hosts)?;
        params
            .distinguished_name
            .push(DnType::CommonName, common_name);
        params.not_after = time::OffsetDateTime::now_utc() + CERTIFICATE_LIFETIME;
        anyhow::Ok(params)
    };
    let mut authority = build_params(format!("{common_name} authority"), Vec::new())?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, generate_key()?)?;
    let mut leaf = build_params(common_name.to_owned(), hosts)?;
    leaf.extended_key_usages = vec![
        ExtendedKeyUsagePurpose::ServerAuth,
        ExtendedKeyUsagePurpose::ClientAuth,
    ];
    leaf.use_authority_key_identifier_extension = true;
    let key = generate_key()?;
    Ok([
        authority.pem(),
        leaf.signed_by(&key, &authority)?.pem(),
        key.serialize_pem(),
    ])
}

fn build_keys_data(api_host: &str) -> anyhow::Result<Value> {
    let [ca, certificate, key] = issue_certificate("pennant hub", vec![api_host.to_owned()])?;
    let admin = hex::encode(generate_random_bytes()?);
    let controller = hex::encode(generate_random_bytes()?);
    // kube-apiserver reads both halves from this file, and derives no public key from PKCS #8.
    let account_key = generate_key()?;
    Ok(json!({
        "ca.crt": ca,
        "serving.crt": certificate,
        "serving.key": key,
        "accounts.key": account_key.serialize_pem() + &account_key.public_key_pem(),
        "users.csv": format!("{admin},admin,admin,system:masters\n{controller},pennant-hub,pennant-hub\n"),
        "admin.token": admin,
        "controller.token": controller,
    }))
}

fn build_storage_data(etcd_hosts: Vec<String>, member_count: u8) -> anyhow::Result<Value> {
    let [ca, certificate, key] = issue_certificate("pennant etcd", etcd_hosts)?;
    let secret = BASE64_STANDARD.encode(generate_random_bytes()?);
    let secretbox = json!({"secretbox": {"keys": [{"name": "key1", "secret": secret}]}});
    let identity = json!({"identity": {}});
    let format_config = |providers: [&Value; 2]| {
        let config = json!({
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": providers}],
        });
        config.to_string()
    };
    Ok(json!({
        "ca.crt": ca,
        "etcd.crt": certificate,
        "etcd.key": key,
        format!("members-{member_count}"): "true",
        "encrypted.json": format_config([&secretbox, &identity]),
        "plaintext.json": format_config([&identity, &secretbox]),
    }))
}
