//! Reads a workload cluster's kubeconfig from the Secret that Cluster API keeps for it.

use anyhow::{Context, anyhow, bail};
use kube::config::{KubeConfigOptions, Kubeconfig};

use crate::api;
use crate::api::object::ObjectKey;
use crate::api::secret::decode_secret_text;
use crate::cli::install::find_local_reference;
use crate::runtime::client::{Client, build_object_path};

/// Parses `NAMESPACE/CLUSTER` into the key of that cluster's kubeconfig Secret.
pub(super) fn parse_secret_key(text: &str) -> Result<ObjectKey, &'static str> {
    match text.split_once('/') {
        Some((namespace, name)) if !namespace.is_empty() && !name.is_empty() => {
            Ok(api::SECRET.build_key(namespace, &format!("{name}-kubeconfig")))
        }
        _ => Err("expected NAMESPACE/NAME"),
    }
}

pub(super) async fn load_workload_config(
    management_config: kube::Config,
    key: &ObjectKey,
) -> anyhow::Result<kube::Config> {
    let path = build_object_path(api::SECRET, key.namespace(), key.name());
    let secret = Client::new(management_config)?.get_object(path).await;
    let secret = secret
        .with_context(|| format!("cannot read {key} on the management cluster"))?
        .with_context(|| {
            format!("the management cluster has no {key}: is the control plane provisioned?")
        })?;
    // A parse error can quote the credential.
    let build_error = || anyhow!("the key \"value\" of {key} is not a valid kubeconfig");
    let text = decode_secret_text(&secret, "value").ok_or_else(build_error)?;
    let kubeconfig = Kubeconfig::from_yaml(&text).map_err(|_| build_error())?;
    // Whoever can write the Secret must not run commands or read files on this machine.
    if let Some(field) = find_local_reference(&serde_json::to_value(&kubeconfig)?) {
        bail!("the kubeconfig in {key} has the field {field}; only inline credentials are used");
    }
    (kube::Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await)
        .map_err(|_| build_error())
}
