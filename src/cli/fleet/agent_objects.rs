//! The agent's objects on a member: its ServiceAccount, roles, Secret and Deployment.

use anyhow::{Context, anyhow};
use serde_json::{Value, json};

use super::rbac::{self, RbacRules};
use super::service_account::AccountRoles;
use crate::api::cluster::AccessScope;
use crate::api::gateway::{AGENT_NAME, AgentCredential};
use crate::api::{self, DEPLOYMENT};
use crate::runtime::client::{Client, DiscoveryResult, build_object_path};

/// The roles have the namespace in their name, so that a member can have agents of several hubs.
pub(super) fn build_agent_account<'a>(
    member_client: &'a Client,
    namespace: &'a str,
) -> AccountRoles<'a> {
    AccountRoles {
        member_client,
        namespace,
        account_name: AGENT_NAME.to_owned(),
        role_name: format!("{AGENT_NAME}:{namespace}"),
    }
}

/// The rules of a push member, except that the agent renews its Secret instead of a token.
pub(super) fn build_agent_rules(
    scope: &AccessScope,
    discovery: &DiscoveryResult,
    namespace: &str,
) -> RbacRules {
    let mut rules = rbac::build_rbac_rules(scope, discovery, namespace, AGENT_NAME);
    for (_, own_rules) in (rules.by_namespace.iter_mut()).filter(|(name, _)| name == namespace) {
        *own_rules = vec![json!({
            "apiGroups": [""],
            "resources": ["secrets"],
            "resourceNames": [AGENT_NAME],
            "verbs": ["get", "patch"],
        })];
    }
    rules
}

/// Reads the agent's Secret. `None` if it does not exist.
pub(super) async fn read_agent_credential(
    member: &Client,
    namespace: &str,
) -> anyhow::Result<Option<AgentCredential>> {
    let key = api::SECRET.build_key(namespace, AGENT_NAME);
    let secret = (member
        .get_object(build_object_path(api::SECRET, namespace, AGENT_NAME))
        .await)
        .with_context(|| format!("cannot read {key} on the member"))?;
    (secret
        .as_ref()
        .map(AgentCredential::from_secret)
        .transpose())
    .map_err(|data_key| anyhow!("{key} has no valid data key {data_key:?}; delete it"))
}

/// Returns whether any of the objects existed. The Namespace stays, since it can have others.
pub(super) async fn delete_agent_objects(member: &Client, namespace: &str) -> anyhow::Result<bool> {
    let account = build_agent_account(member, namespace);
    let had_deployment = account
        .delete_object(DEPLOYMENT, namespace, AGENT_NAME)
        .await?;
    let had_account = account.delete_account_and_roles().await?;
    let had_secret = account
        .delete_object(api::SECRET, namespace, AGENT_NAME)
        .await?;
    Ok(had_deployment || had_account || had_secret)
}

/// Builds the Deployment's `spec`. It sets no user id, so that a platform can assign one.
pub(super) fn build_deployment_spec(namespace: &str, image: &str, replica_count: u8) -> Value {
    let labels = json!({"app.kubernetes.io/name": AGENT_NAME});
    json!({
        "replicas": replica_count,
        "selector": {"matchLabels": labels},
        "template": {
            "metadata": {"labels": labels},
            "spec": {
                "serviceAccountName": AGENT_NAME,
                "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
                "topologySpreadConstraints": [{
                    "topologyKey": "kubernetes.io/hostname",
                    "maxSkew": 1,
                    "whenUnsatisfiable": "ScheduleAnyway",
                    "labelSelector": {"matchLabels": labels},
                }],
                "containers": [{
                    "name": "agent",
                    "image": image,
                    "imagePullPolicy": "IfNotPresent",
                    "args": ["agent", format!("--namespace={namespace}")],
                    "resources": {
                        "requests": {"cpu": "10m", "memory": "32Mi"},
                        "limits": {"memory": "256Mi"},
                    },
                    "terminationMessagePolicy": "FallbackToLogsOnError",
                    "securityContext": {
                        "allowPrivilegeEscalation": false,
                        "readOnlyRootFilesystem": true,
                        "capabilities": {"drop": ["ALL"]},
                    },
                }],
            },
        },
    })
}
