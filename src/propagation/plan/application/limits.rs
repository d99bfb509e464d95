//! The limits of a namespaced Application: its own namespace, and the built-in `admin` role.

use serde_json::Value;

use crate::api::cluster::{ApiResource, Cluster};
use crate::api::object::{ObjectExt, ObjectKey, as_items, get_api_group};
use crate::manifest;

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const BINDABLE_CLUSTER_ROLES: [&str; 3] = ["admin", "edit", "view"];
/// Kubernetes' default `admin` role. Each line has an API group, a resource and its verbs.
/// `tests/it` compares it with the role of a real API server.
const BUILT_IN_RULES: &str = include_str!("admin_role.txt");
const AGGREGATION_HINT: &str = "or a ClusterRole for it on the member with the label rbac.authorization.k8s.io/aggregate-to-admin";

/// The permissions of `admin` on a member. Without a member, as in a preview that knows no APIs,
/// custom resources are not checked.
#[derive(Clone, Copy)]
pub(super) struct AdminRole<'a>(pub(super) Option<&'a Cluster>);

impl AdminRole<'_> {
    fn allows_verb(self, group: &str, resource: &str, verb: &str) -> bool {
        let is_built_in_rule = |line: &str| {
            let mut words = line.split(' ');
            words.next() == Some(if group.is_empty() { "core" } else { group })
                && words.next() == Some(resource)
                && words.any(|word| word == verb)
        };
        let is_custom_resource = |served: &ApiResource| served.name == resource;
        (group != "core" && BUILT_IN_RULES.lines().any(is_built_in_rule))
            || (!is_built_in_group(group)
                && self.allows_custom_verb(group, is_custom_resource, verb))
    }

    fn allows_custom_verb(
        self,
        group: &str,
        is_resource: impl Fn(&ApiResource) -> bool,
        verb: &str,
    ) -> bool {
        self.0.is_none_or(|cluster| {
            iter_served_resources(cluster, group).any(|resource| {
                is_resource(resource) && resource.admin_verbs.iter().any(|other| other == verb)
            })
        })
    }
}

/// An API group without a dot cannot be that of a CRD.
fn is_built_in_group(group: &str) -> bool {
    !group.contains('.')
        || (BUILT_IN_RULES.lines()).any(|line| line.split(' ').next() == Some(group))
}

/// The resources that `cluster` serves in any version of `group`.
pub(super) fn iter_served_resources<'a>(
    cluster: &'a Cluster,
    group: &'a str,
) -> impl Iterator<Item = &'a ApiResource> {
    (cluster.status.api_enablements.iter())
        .filter(move |api| get_api_group(&api.group_version) == group)
        .flat_map(|api| &api.resources)
}

/// The API groups in which [`check_object`] can read a member's permissions for `object`.
pub(super) fn list_checked_groups(object: &Value) -> impl Iterator<Item = &str> {
    let rules = as_items(&object["rules"]).iter();
    let rule_groups = rules.flat_map(|rule| as_items(&rule["apiGroups"]));
    (rule_groups.filter_map(Value::as_str)).chain([get_api_group(object.api_version())])
}

/// Fails if an Application in `namespace` must not render `object`.
pub(super) fn check_object(
    object: &Value,
    namespace: &str,
    admin: AdminRole<'_>,
) -> Result<(), String> {
    if let Some(violation) = find_violation(object, namespace, admin) {
        let key = object.to_key();
        return Err(format!(
            "{key} {violation}, which requires a ClusterApplication"
        ));
    }
    let group = get_api_group(object.api_version());
    let has_kind = |resource: &ApiResource| resource.kind == object.kind();
    if is_built_in_kind(object) || admin.allows_custom_verb(group, has_kind, "create") {
        return Ok(());
    }
    let key = object.to_key();
    let is_served = |cluster| iter_served_resources(cluster, group).any(has_kind);
    Err(if admin.0.is_some_and(is_served) {
        format!(
            "{key} is of a custom kind that the member's admin role cannot create, which requires \
             a ClusterApplication, {AGGREGATION_HINT}"
        )
    } else {
        format!("{key} is of a kind that the member does not serve")
    })
}

fn is_built_in_kind(object: &Value) -> bool {
    !get_api_group(object.api_version()).contains('.')
        || manifest::is_namespaced(object.api_version(), object.kind()).is_some()
}

/// The Role that `object` binds, if it is a RoleBinding. An Application may bind only its own
/// Roles, since any other can exceed `admin`.
pub(crate) fn get_bound_role(object: &Value) -> Option<&str> {
    let role = &object["roleRef"];
    (object.is_group_kind(RBAC_GROUP, "RoleBinding") && role.kind() == "Role")
        .then(|| role["name"].as_str().unwrap_or_default())
}

/// The key of the Role `name`.
pub(crate) fn build_role_key(namespace: &str, name: &str) -> ObjectKey {
    ObjectKey::new("rbac.authorization.k8s.io/v1", "Role", namespace, name)
}

fn find_violation(object: &Value, namespace: &str, admin: AdminRole<'_>) -> Option<String> {
    let group = get_api_group(object.api_version());
    match object.namespace() {
        "" => return Some("is cluster-scoped".into()),
        other if other != namespace => {
            return Some(format!("is outside the namespace {namespace}"));
        }
        _ => {}
    }
    let is_creatable = || {
        let names = manifest::get_resource_names(object.api_version(), object.kind());
        (names.iter())
            .any(|name| is_built_in_group(group) && admin.allows_verb(group, name, "create"))
    };
    if is_built_in_kind(object) && !is_creatable() {
        return Some("is of a kind that the admin role cannot create".into());
    }
    match (group, object.kind()) {
        (RBAC_GROUP, "Role") => as_items(&object["rules"])
            .iter()
            .find_map(|rule| find_excess_permission(rule, admin)),
        (RBAC_GROUP, "RoleBinding") if get_bound_role(object).is_none() => {
            let name = object["roleRef"]["name"].as_str().unwrap_or_default();
            (!BINDABLE_CLUSTER_ROLES.contains(&name))
                .then(|| format!("binds the ClusterRole {name:?} instead of admin, edit or view"))
        }
        _ => None,
    }
}

fn find_excess_permission(rule: &Value, admin: AdminRole<'_>) -> Option<String> {
    // Without duplicates, the loops end at the latest after every permission of `admin`.
    let [groups, resources, verbs] = ["apiGroups", "resources", "verbs"].map(|field| {
        let entries = as_items(&rule[field]).iter();
        let entries = entries.map(|entry| entry.as_str().unwrap_or_default());
        entries.collect::<std::collections::BTreeSet<_>>()
    });
    if verbs.is_empty() || resources.is_empty() {
        return None;
    }
    for group in groups {
        if admin.0.is_none() && !is_built_in_group(group) {
            continue;
        }
        for resource in &resources {
            if let Some(verb) =
                (verbs.iter()).find(|verb| !admin.allows_verb(group, resource, verb))
            {
                return Some(format!(
                    "exceeds the admin role with the verb {verb:?} on {resource:?} in the API \
                     group {group:?}"
                ));
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_object(api_version: &str, kind: &str, namespace: &str, mut fields: Value) -> Value {
        fields["apiVersion"] = api_version.into();
        fields["kind"] = kind.into();
        fields["metadata"] = json!({"name": "web", "namespace": namespace});
        fields
    }

    fn build_role(group: &str, resource: &str, verb: &str) -> Value {
        let rule = json!({"apiGroups": [group], "resources": [resource], "verbs": ["get", verb]});
        let fields = json!({"rules": [rule]});
        build_object("rbac.authorization.k8s.io/v1", "Role", "shop", fields)
    }

    fn build_role_binding(kind: &str, name: &str) -> Value {
        let fields = json!({"roleRef": {"kind": kind, "name": name}});
        build_object(
            "rbac.authorization.k8s.io/v1",
            "RoleBinding",
            "shop",
            fields,
        )
    }

    fn check_in_shop(object: &Value) -> Result<(), String> {
        let build_resource =
            |name, kind, verbs| json!({"name": name, "kind": kind, "adminVerbs": verbs});
        let resources = [
            build_resource(
                "servicemonitors",
                "ServiceMonitor",
                json!(["create", "get", "list"]),
            ),
            build_resource("prometheuses", "Prometheus", json!(["get"])),
        ];
        let apis = json!([{"groupVersion": "monitoring.coreos.com/v1", "resources": resources}]);
        let cluster = Cluster {
            status: serde_json::from_value(json!({"apiEnablements": apis})).unwrap(),
            ..Cluster::default()
        };
        check_object(object, "shop", AdminRole(Some(&cluster)))
    }

    #[test]
    fn objects_within_admin_role_are_accepted() {
        for object in [
            build_object("apps/v1", "Deployment", "shop", json!({})),
            build_object("v1", "ServiceAccount", "shop", json!({})),
            build_object(
                "monitoring.coreos.com/v1",
                "ServiceMonitor",
                "shop",
                json!({}),
            ),
            build_role("", "secrets", "delete"),
            build_role("", "endpoints", "watch"),
            build_role("monitoring.coreos.com", "servicemonitors", "list"),
            build_role_binding("Role", "own"),
            build_role_binding("ClusterRole", "edit"),
        ] {
            assert_eq!(check_in_shop(&object), Ok(()));
        }
    }

    #[test]
    fn objects_beyond_namespace_or_admin_role_are_rejected() {
        let build_empty =
            |api_version, kind, namespace| build_object(api_version, kind, namespace, json!({}));
        for (object, expected) in [
            (
                build_empty("v1", "Secret", "other"),
                "outside the namespace shop",
            ),
            (build_empty("v1", "Namespace", ""), "cluster-scoped"),
            (build_empty("v1", "ResourceQuota", "shop"), "cannot create"),
            (build_empty("v1", "Endpoints", "shop"), "cannot create"),
            (
                build_empty("discovery.k8s.io/v1", "EndpointSlice", "shop"),
                "cannot create",
            ),
            (
                build_empty("monitoring.coreos.com/v1", "Prometheus", "shop"),
                "the member's admin role cannot create",
            ),
            (
                build_empty("example.com/v1", "ServiceMonitor", "shop"),
                "does not serve",
            ),
            (
                build_role("monitoring.coreos.com", "prometheuses", "list"),
                r#"verb "list""#,
            ),
            (build_role("core", "pods", "list"), r#"group "core""#),
            (build_role("", "*", "list"), r#"on "*""#),
            (build_role("*", "pods", "list"), r#"group "*""#),
            (build_role("", "pods", "*"), r#"verb "*""#),
            (
                build_role("", "resourcequotas", "update"),
                r#"verb "update""#,
            ),
            (
                build_role(RBAC_GROUP, "roles", "escalate"),
                r#"verb "escalate""#,
            ),
            (build_role(RBAC_GROUP, "roles", "bind"), r#"verb "bind""#),
            (
                build_role_binding("ClusterRole", "cluster-admin"),
                "instead of admin",
            ),
        ] {
            let error = check_in_shop(&object).unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
