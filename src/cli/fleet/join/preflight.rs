//! The checks of `join` that change nothing: the member's version, and the hub's connection to it.

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::MIN_TOKEN_TTL;
use crate::api;
use crate::api::cluster::Cluster;
use crate::runtime::client::{ApiRequest, Client, build_object_path};
use crate::runtime::connect::build_member_client;

/// The first version with aggregated discovery v2.
const MIN_KUBERNETES_VERSION: (u64, u64) = (1, 30);

pub(crate) async fn check_member_version(member: &Client, name: &str) -> anyhow::Result<()> {
    let version: Value = (member.request_json(ApiRequest::get("/version")).await)
        .with_context(|| format!("cannot read the version of member {name}"))?;
    check_version(version["gitVersion"].as_str().unwrap_or_default())
        .with_context(|| format!("member {name} is not supported"))
}

fn check_version(git_version: &str) -> anyhow::Result<()> {
    // Providers append suffixes that are not always valid in a semantic version.
    let mut numbers = git_version
        .trim_start_matches('v')
        .split('.')
        .map(str::parse::<u64>);
    let (Some(Ok(major)), Some(Ok(minor))) = (numbers.next(), numbers.next()) else {
        anyhow::bail!("its gitVersion {git_version:?} is not a Kubernetes version");
    };
    let (min_major, min_minor) = MIN_KUBERNETES_VERSION;
    ensure!(
        (major, minor) >= MIN_KUBERNETES_VERSION,
        "it runs Kubernetes {major}.{minor}, and the hub requires {min_major}.{min_minor} or later"
    );
    Ok(())
}

/// Connects as the hub will. The token is that of the ServiceAccount `default/default`, which the
/// member does not store; without that account, only the endpoint and its certificate are checked.
pub(super) async fn check_hub_connection(
    member: &Client,
    cluster: &Cluster,
    ca_bundle: &str,
) -> anyhow::Result<()> {
    let path = build_object_path(api::SERVICE_ACCOUNT, "default", "default") + "/token";
    let request = json!({"spec": {"expirationSeconds": MIN_TOKEN_TTL.as_secs()}});
    let response: Value = member
        .request_json(ApiRequest::create(path, &request))
        .await
        .unwrap_or_default();
    let token = response["status"]["token"].as_str();
    let secret = json!({"data": {
        "token": BASE64_STANDARD.encode(token.unwrap_or("none")),
        "caBundle": BASE64_STANDARD.encode(ca_bundle),
    }});
    let client = build_member_client(cluster, &secret)?;
    let endpoint = &cluster.spec.api_endpoint;
    match client.send_request(ApiRequest::get("/version")).await {
        Ok(_) => Ok(()),
        Err(error) if error.is_forbidden() || (error.is_unauthorized() && token.is_none()) => {
            Ok(())
        }
        Err(error) if error.is_unauthorized() => anyhow::bail!(
            "{endpoint} rejects the ServiceAccount tokens of member {}, as an authenticating proxy \
             does: pass the API server's own URL as --cluster-api-endpoint",
            cluster.name
        ),
        Err(error) => anyhow::bail!(
            "cannot connect to {endpoint} as the hub would: {error}; check --cluster-api-endpoint, \
             --cluster-ca-file and --cluster-tls-server-name, or pass --skip-connection-check if \
             only the hub can reach it"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_check_accepts_provider_suffixes_from_1_30() {
        for (git_version, is_supported) in [
            ("v1.30.0", true),
            ("v1.34.1-eks-113cf36", true),
            ("v1.100.2+k3s1", true),
            ("v1.29.15-gke.1000", false),
            ("v1.4.0", false),
            ("", false),
        ] {
            assert_eq!(
                check_version(git_version).is_ok(),
                is_supported,
                "{git_version}"
            );
        }
    }
}
