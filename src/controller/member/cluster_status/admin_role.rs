//! Reads which custom resources a member has aggregated into its `admin` role.

use serde_json::Value;

use crate::api::cluster::ApiEnablement;
use crate::api::object::{as_items, get_api_group};
use crate::manifest::is_namespaced;
use crate::runtime::client::{Client, Error};

const ADMIN_ROLE_PATH: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles/admin";
const VERBS: [&str; 8] = [
    "create",
    "delete",
    "deletecollection",
    "get",
    "list",
    "patch",
    "update",
    "watch",
];

/// Sets the `admin_verbs` of each namespaced custom resource. Sends no request if there is none.
pub(super) async fn read_admin_verbs(
    client: &Client,
    enablements: &mut [ApiEnablement],
) -> Result<(), Error> {
    let mut custom_resources = Vec::new();
    for ApiEnablement {
        group_version,
        resources,
    } in enablements
    {
        let group_version = group_version.as_str();
        let resources = resources.iter_mut().filter(|resource| {
            !resource.cluster_scoped && is_namespaced(group_version, &resource.kind).is_none()
        });
        custom_resources.extend(resources.map(|resource| (get_api_group(group_version), resource)));
    }
    custom_resources.retain(|(group, _)| group.contains('.'));
    if custom_resources.is_empty() {
        return Ok(());
    }
    let role = match client.get_object(ADMIN_ROLE_PATH).await {
        Err(error) if error.is_forbidden() => Value::Null,
        result => result?.unwrap_or_default(),
    };
    for (group, resource) in custom_resources {
        resource.admin_verbs = list_allowed_verbs(&role, group, &resource.name);
    }
    Ok(())
}

fn list_allowed_verbs(role: &Value, group: &str, resource: &str) -> Vec<String> {
    let includes = |entries: &Value, name: &str| {
        (as_items(entries).iter()).any(|entry| entry == name || entry == "*")
    };
    let is_allowed = |verb: &&str| {
        as_items(&role["rules"]).iter().any(|rule| {
            includes(&rule["apiGroups"], group)
                && includes(&rule["resources"], resource)
                && includes(&rule["verbs"], verb)
                && as_items(&rule["resourceNames"]).is_empty()
        })
    };
    VERBS
        .into_iter()
        .filter(is_allowed)
        .map(str::to_owned)
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn verbs_follow_wildcards_and_ignore_rules_for_single_names() {
        let role = json!({"rules": [
            {"apiGroups": ["a.io"], "resources": ["*"], "verbs": ["list", "get"]},
            {"apiGroups": ["a.io"], "resources": ["issuers"], "verbs": ["*"], "resourceNames": ["x"]},
            {"apiGroups": ["a.io", "b.io"], "resources": ["orders"], "verbs": ["create"]},
        ]});
        assert_eq!(
            list_allowed_verbs(&role, "a.io", "issuers"),
            ["get", "list"]
        );
        assert_eq!(list_allowed_verbs(&role, "b.io", "orders"), ["create"]);
        assert!(list_allowed_verbs(&role, "b.io", "issuers").is_empty());
    }
}
