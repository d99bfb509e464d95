//! The ClusterRoles that add Pennant's namespaced kinds to the built-in roles `view`, `edit` and
//! `admin`, and the Role with which any user finds the gateway.

use serde_json::{Value, json};

use crate::api::gateway::CONFIG_MAP_NAME;
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{get_api_group, set_metadata_entry};
use crate::api::{self, CLUSTER_ROLE, KnownResource};
use crate::propagation::interpreter::inert::build_hub_only_metadata;

const USER_KINDS: [KnownResource; 11] = [
    api::autoscaling::FEDERATED_HPA,
    api::autoscaling::CRON_FEDERATED_HPA,
    api::multi_cluster_service::MULTI_CLUSTER_SERVICE,
    api::APPLICATION,
    api::PROPAGATION_POLICY,
    api::OVERRIDE_POLICY,
    api::ROLLOUT_POLICY,
    api::DATABASE,
    api::DATABASE_OPERATION,
    api::replication::REPLICATION_POLICY,
    api::SERVICE_DESCRIPTOR,
];

fn build_rules(kinds: &[KnownResource], verbs: &[&str]) -> Vec<Value> {
    let build_rule = |kind: &KnownResource| {
        json!({
            "apiGroups": [get_api_group(kind.api_version)],
            "resources": [kind.plural],
            "verbs": verbs,
        })
    };
    kinds.iter().map(build_rule).collect()
}

/// `view` aggregates into `edit`, and `edit` into `admin`. None grants writes of a binding or a
/// status, since those determine what the hub deletes and which revision it trusts.
pub(crate) fn build_roles() -> Vec<(KnownResource, Value)> {
    let readable_kinds = [
        &USER_KINDS[..],
        &[
            api::RESOURCE_BINDING,
            api::ROLLOUT,
            api::quota::FEDERATED_QUOTA,
        ],
    ]
    .concat();
    let mut view_rules = build_rules(&readable_kinds, &["get", "list", "watch"]);
    // For `top` through the gateway. A member's metrics server grants the same to `view` there.
    view_rules.push(json!({"apiGroups": ["metrics.k8s.io"], "resources": ["pods"], "verbs": ["get", "list", "watch"]}));
    let mut edit_rules = build_rules(
        &USER_KINDS,
        &["create", "update", "patch", "delete", "deletecollection"],
    );
    // `pennant rollout` pauses, approves, retries and undoes by patching the spec.
    edit_rules.extend(build_rules(&[api::ROLLOUT], &["patch"]));
    let build_role = |(name, rules): (&str, Vec<Value>)| {
        let metadata = build_hub_only_metadata(&format!("pennant-{name}"));
        let mut role = json!({
            "apiVersion": CLUSTER_ROLE.api_version,
            "kind": CLUSTER_ROLE.kind,
            "metadata": metadata,
            "rules": rules,
        });
        set_metadata_entry(
            &mut role,
            "labels",
            &format!("rbac.authorization.k8s.io/aggregate-to-{name}"),
            "true",
        );
        (CLUSTER_ROLE, role)
    };
    [("view", view_rules), ("edit", edit_rules)]
        .map(build_role)
        .into()
}

/// Lets every authenticated user read the gateway's URL and CA certificate.
pub(crate) fn build_gateway_discovery_role() -> Vec<(KnownResource, Value)> {
    const NAME: &str = "pennant-gateway-discovery";
    let group = get_api_group(CLUSTER_ROLE.api_version);
    let role = json!({"rules": [{
        "apiGroups": [""],
        "resources": [api::CONFIG_MAP.plural],
        "resourceNames": [CONFIG_MAP_NAME],
        "verbs": ["get"],
    }]});
    let binding = json!({
        "roleRef": {"apiGroup": group, "kind": "Role", "name": NAME},
        "subjects": [{"apiGroup": group, "kind": "Group", "name": "system:authenticated"}],
    });
    let complete_object = |(kind, plural, mut object): (&'static str, &'static str, Value)| {
        object["apiVersion"] = CLUSTER_ROLE.api_version.into();
        object["kind"] = kind.into();
        object["metadata"] = build_hub_only_metadata(NAME);
        object["metadata"]["namespace"] = SYSTEM_NAMESPACE.into();
        (
            KnownResource {
                kind,
                plural,
                namespaced: true,
                ..CLUSTER_ROLE
            },
            object,
        )
    };
    [
        ("Role", "roles", role),
        ("RoleBinding", "rolebindings", binding),
    ]
    .map(complete_object)
    .into()
}
