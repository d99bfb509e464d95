//! Disables the karmada-agent of a pull member, by renaming the key of its kubeconfig for Karmada.
//! A restarted agent then cannot read the Works that it would apply.

use std::path::Path;

use anyhow::Context;
use serde_json::{Value, json};

use super::karmada::{DISABLED_KEY_SUFFIX, TokenState};
use crate::api::object::{ObjectExt, as_items};
use crate::api::{self, DEPLOYMENT};
use crate::runtime::client::{ApiRequest, Client, ListQuery, METADATA_ONLY, build_object_path};

/// The value of `--NAME=VALUE` or `--NAME VALUE` in the command line of `container`.
fn find_flag_value<'a>(container: &'a Value, flag: &str) -> Option<&'a str> {
    let mut words = (as_items(&container["command"]).iter())
        .chain(as_items(&container["args"]))
        .filter_map(Value::as_str);
    while let Some(word) = words.next() {
        match word.split_once('=') {
            Some((name, value)) if name == flag => return Some(value),
            None if word == flag => return words.next(),
            _ => {}
        }
    }
    None
}

/// The Secret's name and key from which `deployment` mounts `--karmada-kubeconfig`, if it runs the
/// agent of `cluster`.
fn find_kubeconfig_source<'a>(deployment: &'a Value, cluster: &str) -> Option<(&'a str, &'a str)> {
    let pod = &deployment["spec"]["template"]["spec"];
    let find_source = |container: &'a Value| {
        find_flag_value(container, "--cluster-name").filter(|name| *name == cluster)?;
        let file = Path::new(find_flag_value(container, "--karmada-kubeconfig")?);
        as_items(&container["volumeMounts"])
            .iter()
            .find_map(|mount| {
                let relative_path = file.strip_prefix(mount["mountPath"].as_str()?).ok()?;
                let path = mount["subPath"].as_str().or(relative_path.to_str())?;
                let volume = (as_items(&pod["volumes"]).iter())
                    .find(|volume| volume["name"] == mount["name"])?;
                let item =
                    (as_items(&volume["secret"]["items"]).iter()).find(|item| item["path"] == path);
                let key = item.and_then(|item| item["key"].as_str()).unwrap_or(path);
                Some((volume["secret"]["secretName"].as_str()?, key))
            })
    };
    as_items(&pod["containers"]).iter().find_map(find_source)
}

/// Returns false if `member` has no agent of `cluster` whose kubeconfig is in a Secret.
pub(super) async fn set_kubeconfig_state(
    member: &Client,
    cluster: &str,
    state: TokenState,
) -> anyhow::Result<bool> {
    let mut sources = Vec::new();
    let add_source = |json: &str| {
        let deployment: Value = serde_json::from_str(json).unwrap_or_default();
        if let Some((name, key)) = find_kubeconfig_source(&deployment, cluster) {
            sources.push((
                api::SECRET.build_key(deployment.namespace(), name),
                key.to_owned(),
            ));
        }
    };
    (member
        .visit_objects(&ListQuery::new(DEPLOYMENT), add_source)
        .await)
        .context("cannot list its Deployments")?;
    for (secret_key, enabled_key) in &sources {
        let path = build_object_path(api::SECRET, secret_key.namespace(), secret_key.name());
        let disabled_key = format!("{enabled_key}{DISABLED_KEY_SUFFIX}");
        let (old_key, new_key) = match state {
            TokenState::Enabled => (&disabled_key, enabled_key),
            TokenState::Disabled => (enabled_key, &disabled_key),
        };
        let rename_key = async {
            let secret = member.get_object(&path).await?.unwrap_or_default();
            let Some(kubeconfig) = secret["data"].get(old_key) else {
                return Ok(());
            };
            let patch = json!({"data": {old_key: null, new_key: kubeconfig}});
            let request = ApiRequest::merge_patch(&path, &patch).with_accept(METADATA_ONLY);
            member.send_request(request).await.map(drop)
        };
        (rename_key.await).with_context(|| format!("cannot patch its {secret_key}"))?;
    }
    Ok(!sources.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubeconfig_source_follows_flags_mounts_and_items() {
        let flag = "--karmada-kubeconfig=/etc/hub/config";
        let directory_mount = json!({"name": "hub", "mountPath": "/etc/hub"});
        let file_mount = json!({"name": "hub", "mountPath": "/etc/hub/config", "subPath": "file"});
        let items = json!([{"key": "renamed", "path": "config"}]);
        for (command, mount, items, expected_key) in [
            (
                json!([flag, "--cluster-name=us"]),
                &directory_mount,
                &Value::Null,
                Some("config"),
            ),
            (
                json!([flag, "--cluster-name", "us"]),
                &directory_mount,
                &items,
                Some("renamed"),
            ),
            (
                json!([flag, "--cluster-name=us"]),
                &file_mount,
                &Value::Null,
                Some("file"),
            ),
            (
                json!([flag, "--cluster-name=eu"]),
                &directory_mount,
                &Value::Null,
                None,
            ),
            (
                json!(["--cluster-name=us"]),
                &directory_mount,
                &Value::Null,
                None,
            ),
        ] {
            let other_mount = json!({"name": "other", "mountPath": "/etc/h"});
            let deployment = json!({"spec": {"template": {"spec": {
                "containers": [{"command": command, "volumeMounts": [other_mount, mount]}],
                "volumes": [
                    {"name": "other", "secret": {"secretName": "other"}},
                    {"name": "hub", "secret": {"secretName": "credential", "items": items}},
                ],
            }}}});
            assert_eq!(
                find_kubeconfig_source(&deployment, "us"),
                expected_key.map(|key| ("credential", key)),
                "{command}"
            );
        }
    }
}
