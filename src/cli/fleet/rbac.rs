//! The RBAC rules of the hub's ServiceAccount on a member.

use anyhow::bail;
use serde_json::{Value, json};

use crate::api::cluster::AccessScope;
use crate::api::labels::DELETION_LOG;
use crate::cli::objects::resource_args;
use crate::database::render::backup::VOLUME_SNAPSHOT;
use crate::runtime::client::{DiscoveryResult, ServedResource};

/// Excludes `bind`, `escalate` and `impersonate`, which allow privilege escalation.
const MANAGE_VERBS: [&str; 7] = [
    "get", "list", "watch", "create", "update", "patch", "delete",
];
const READ_VERBS: [&str; 3] = ["get", "list", "watch"];

/// The rules of the ServiceAccount's ClusterRole and Roles.
pub(crate) struct RbacRules {
    pub(crate) cluster_wide: Vec<Value>,
    pub(crate) by_namespace: Vec<(String, Vec<Value>)>,
}

/// Resolves the values of `--kinds` to the `plural.group` form that [`AccessScope`] stores.
pub(crate) fn resolve_qualified_plurals(
    kind_arguments: &[String],
    discovery: &DiscoveryResult,
) -> anyhow::Result<Vec<String>> {
    let mut kinds = Vec::new();
    for kind in kind_arguments {
        match resource_args::resolve_kind(discovery, kind.trim()).as_slice() {
            [] => bail!("--kinds: the member serves no kind {kind:?}; install its CRD first"),
            resources => kinds.extend(
                resources
                    .iter()
                    .map(ServedResource::format_qualified_plural),
            ),
        }
    }
    kinds.sort();
    kinds.dedup();
    Ok(kinds)
}

fn build_policy_rule(group: &str, resources: &[&str], verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": resources, "verbs": verbs})
}

/// Builds the rules for `access_scope`. The ServiceAccount may always renew its own token.
pub(crate) fn build_rbac_rules(
    access_scope: &AccessScope,
    discovery: &DiscoveryResult,
    account_namespace: &str,
    account_name: &str,
) -> RbacRules {
    let mut cluster_wide = vec![json!({"nonResourceURLs": ["*"], "verbs": ["get"]})];
    if *access_scope == AccessScope::default() {
        cluster_wide.push(build_policy_rule("*", &["*"], &["*"]));
        return RbacRules {
            cluster_wide,
            by_namespace: Vec::new(),
        };
    }
    cluster_wide[0]["nonResourceURLs"] = json!(["/readyz", "/healthz", "/version"]);
    cluster_wide.push(build_policy_rule("", &["namespaces"], &READ_VERBS));
    // An apply names the object that it creates, so this `create` allows no other.
    let mut deletion_log_rule = build_policy_rule("", &["configmaps"], &["get", "create", "patch"]);
    deletion_log_rule["resourceNames"] = json!([DELETION_LOG]);
    cluster_wide.push(deletion_log_rule);

    // Resources are enumerated: `*` in a Role also covers the Namespace and its Pod Security
    // labels.
    let mut namespaced = vec![build_policy_rule(
        "autoscaling",
        &["horizontalpodautoscalers"],
        &READ_VERBS,
    )];
    // For FederatedHPAs.
    for group in [
        "metrics.k8s.io",
        "custom.metrics.k8s.io",
        "external.metrics.k8s.io",
    ] {
        namespaced.push(build_policy_rule(group, &["*"], &READ_VERBS));
    }
    for resource in discovery
        .resources
        .iter()
        .filter(|kind| kind.is_preferred)
        .map(|kind| &kind.resource)
    {
        if resource.is_in_access_scope(access_scope) {
            let rules = if resource.namespaced {
                &mut namespaced
            } else {
                &mut cluster_wide
            };
            rules.push(build_policy_rule(
                &resource.group_kind().group,
                &[&resource.plural],
                &MANAGE_VERBS,
            ));
            if resource.format_qualified_plural() == "pods" {
                rules.push(build_policy_rule(
                    "",
                    &[
                        "pods/log",
                        "pods/exec",
                        "pods/attach",
                        "pods/portforward",
                        "pods/eviction",
                    ],
                    &["get", "create"],
                ));
                rules.push(build_policy_rule("metrics.k8s.io", &["pods"], &READ_VERBS));
            }
        }
    }
    // The Role of a database's controller names this resource, and the hub can grant only what it has.
    let can_grant_roles = namespaced
        .iter()
        .any(|rule| rule["resources"][0] == "roles");
    let serves_snapshots = discovery
        .resources
        .iter()
        .any(|kind| kind.resource.plural == VOLUME_SNAPSHOT.plural);
    if can_grant_roles && !serves_snapshots {
        namespaced.push(build_policy_rule(
            &VOLUME_SNAPSHOT.to_group_kind().group,
            &[VOLUME_SNAPSHOT.plural],
            &MANAGE_VERBS,
        ));
    }
    let mut renewal_rule = build_policy_rule("", &["serviceaccounts/token"], &["create"]);
    renewal_rule["resourceNames"] = json!([account_name]);
    let mut by_namespace = vec![(account_namespace.to_owned(), vec![renewal_rule])];
    if access_scope.namespaces.is_empty() {
        cluster_wide.extend([
            build_policy_rule("", &["namespaces"], &["create", "patch"]),
            build_policy_rule("", &["nodes"], &READ_VERBS),
        ]);
        cluster_wide.extend(namespaced);
    } else {
        by_namespace.extend(
            access_scope
                .namespaces
                .iter()
                .map(|namespace| (namespace.clone(), namespaced.clone())),
        );
    }
    RbacRules {
        cluster_wide,
        by_namespace,
    }
}
