//! Karmada's pull members. Each is registered with the hub before the migration.

use std::path::PathBuf;

use anyhow::Context;
use serde_json::{Value, json};

use crate::api::gateway::REGISTRATION_ANNOTATION;
use crate::api::object::ObjectExt;
use crate::cli::clients::{connect_to_member, get_cluster};
use crate::cli::connection::{ConnectionArgs, load_kube_config};
use crate::runtime::client::Client;

/// The fields of a Cluster's spec that scheduling and overrides read.
const PLACEMENT_FIELDS: [&str; 5] = ["provider", "region", "zone", "zones", "taints"];

pub(crate) struct PullMemberAccess<'a> {
    /// By cluster name.
    pub(crate) kubeconfigs: &'a [(String, PathBuf)],
    /// The hub whose gateway reaches the other pull members.
    pub(crate) hub_args: Option<&'a ConnectionArgs>,
}

pub(crate) fn parse_member_kubeconfig(text: &str) -> Result<(String, PathBuf), &'static str> {
    let (name, file) = text.split_once('=').ok_or("expected NAME=FILE")?;
    Ok((name.to_owned(), file.into()))
}

pub(crate) fn format_registration_hint(name: &str) -> String {
    format!(
        "run the command that `pennant token create --cluster-name {name} --print-register-command` prints"
    )
}

impl PullMemberAccess<'_> {
    pub(crate) async fn connect_to_member(&self, name: &str) -> anyhow::Result<Client> {
        if let Some((_, file)) = self.kubeconfigs.iter().find(|(member, _)| member == name) {
            return Ok(Client::new(load_kube_config(Some(file), None).await?)?);
        }
        let flag_hint = format!("it is a pull member: pass --member-kubeconfig {name}=FILE");
        let hub_args = self.hub_args.context(flag_hint.clone())?;
        let connect = async {
            let hub = hub_args.build_client().await?;
            connect_to_member(&hub, &get_cluster(&hub, name).await?).await
        };
        (connect.await)
            .with_context(|| format!("{flag_hint}, or {}", format_registration_hint(name)))
    }
}

/// The merge patch that gives `registered` the labels, annotations, topology and taints of
/// Karmada's Cluster, from which the report was computed.
pub(crate) fn build_cluster_patch(registered: &Value, karmada_cluster: &Value) -> Value {
    let mut patch = json!({"metadata": {"labels": {}, "annotations": {}}, "spec": {}});
    for key in registered.labels().keys() {
        patch["metadata"]["labels"][key] = Value::Null;
    }
    for map in ["labels", "annotations"] {
        let entries = karmada_cluster["metadata"][map]
            .as_object()
            .into_iter()
            .flatten();
        for (key, value) in entries.filter(|(key, _)| *key != REGISTRATION_ANNOTATION) {
            patch["metadata"][map][key] = value.clone();
        }
    }
    for field in PLACEMENT_FIELDS {
        patch["spec"][field] = karmada_cluster["spec"][field].clone();
    }
    patch
}
