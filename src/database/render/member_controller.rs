//! The Deployment and the RBAC objects that run a replica group's controller on its member.

use k8s_openapi::api::core::v1::{PodSecurityContext, PodSpec};
use serde_json::{Value, json};

use super::component::{ResolvedComponent, ResolvedDatabase};
use super::{labels, platform};

/// The controller has the hub's version, so an upgrade of the hub replaces only its pods.
const DEFAULT_IMAGE: &str = concat!("pennant:", env!("CARGO_PKG_VERSION"));
/// The `USER` of `deploy/Dockerfile`.
const IMAGE_USER_ID: i64 = 65532;
/// A standby takes over when the active controller's node fails together with the leader's pod.
const CONTROLLER_REPLICAS: i32 = 2;
const RBAC_API_GROUP: &str = "rbac.authorization.k8s.io";

/// Returns the name of the Deployment, the RBAC objects and the Lease of the group `stateful_set`.
pub(crate) fn format_controller_name(stateful_set: &str) -> String {
    format!("{stateful_set}-controller")
}

/// Returns no object unless the component definition has `pennant.controller`.
pub(super) fn build_controller_objects(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    database_pod: &PodSpec,
) -> Vec<Value> {
    let Some(controller) = &component.definition.pennant.controller else {
        return Vec::new();
    };
    let name = format_controller_name(&component.workload_name);
    let build_object = |api_version: &str, kind| {
        database.build_base_object(api_version, kind, &name, database.build_base_labels())
    };
    let rbac_version = format!("{RBAC_API_GROUP}/v1");
    let mut role = build_object(&rbac_version, "Role");
    role["rules"] = build_role_rules(component, &name);
    let mut binding = build_object(&rbac_version, "RoleBinding");
    binding["roleRef"] = json!({"apiGroup": RBAC_API_GROUP, "kind": "Role", "name": name});
    binding["subjects"] =
        json!([{"kind": "ServiceAccount", "name": name, "namespace": database.namespace}]);

    // With the database's labels, its Services and its NetworkPolicy would select these pods.
    let selector = json!({"matchLabels": {labels::CONTROLLER: component.workload_name}});
    let anti_affinity = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{
        "weight": 100,
        "podAffinityTerm": {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"},
    }]});
    let mut pod = PodSpec {
        service_account_name: Some(name.clone()),
        enable_service_links: Some(false),
        image_pull_secrets: database_pod.image_pull_secrets.clone(),
        node_selector: database_pod.node_selector.clone(),
        priority_class_name: database_pod.priority_class_name.clone(),
        tolerations: database_pod.tolerations.clone(),
        security_context: Some(PodSecurityContext {
            run_as_non_root: Some(true),
            run_as_user: Some(IMAGE_USER_ID),
            ..PodSecurityContext::default()
        }),
        ..PodSpec::default()
    };
    platform::assign_user(&mut pod, database.object);
    let mut pod = json!(pod);
    pod["securityContext"]["seccompProfile"] = json!({"type": "RuntimeDefault"});
    pod["affinity"] = json!({"podAntiAffinity": anti_affinity});
    let affinity = database_pod.affinity.as_ref();
    if let Some(node_affinity) = affinity.and_then(|affinity| affinity.node_affinity.as_ref()) {
        pod["affinity"]["nodeAffinity"] = json!(node_affinity);
    }
    pod["containers"] = json!([{
        "name": "controller",
        "image": controller.image.as_deref().unwrap_or(DEFAULT_IMAGE),
        "imagePullPolicy": "IfNotPresent",
        "command": ["/usr/local/bin/pennant"],
        "args": ["replica-group", component.workload_name, "--namespace", database.namespace],
        "resources": platform::derive_pod_auxiliary_resources(database_pod),
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
        },
    }]);
    let mut deployment = build_object("apps/v1", "Deployment");
    deployment["spec"] = json!({
        "replicas": CONTROLLER_REPLICAS,
        "selector": selector,
        // A replacement needs no additional quota, and one pod remains if the new image is missing.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "template": {"metadata": {"labels": selector["matchLabels"]}, "spec": pod},
    });
    vec![
        build_object("v1", "ServiceAccount"),
        role,
        binding,
        deployment,
    ]
}

/// The controller reads no Secret, and writes only its own StatefulSet, ConfigMap and Lease.
fn build_role_rules(component: &ResolvedComponent, controller_name: &str) -> Value {
    let build_rule = |group: &str, resource: &str, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    let build_named_rule = |group, resource, verbs: &[&str], name: &str| {
        let mut rule = build_rule(group, resource, verbs);
        rule["resourceNames"] = json!([name]);
        rule
    };
    let manage = ["get", "list", "watch", "create", "patch", "delete"];
    let group_env_name = component.format_group_env_name();
    json!([
        build_rule("apps", "statefulsets", &["get", "list", "watch"]),
        build_named_rule("apps", "statefulsets", &["patch"], &component.workload_name),
        build_named_rule("apps", "deployments", &["get"], controller_name),
        build_rule("", "pods", &["get", "list", "watch", "patch", "delete"]),
        build_rule("", "pods/exec", &["get", "create"]),
        build_rule("", "configmaps", &["get"]),
        build_named_rule("", "configmaps", &["patch"], &group_env_name),
        build_rule("", "events", &["create"]),
        build_rule("", "persistentvolumeclaims", &manage),
        build_rule("batch", "jobs", &manage),
        build_rule("snapshot.storage.k8s.io", "volumesnapshots", &manage),
        // RBAC cannot restrict `create` to a name.
        build_rule("coordination.k8s.io", "leases", &["create"]),
        build_named_rule(
            "coordination.k8s.io",
            "leases",
            &["get", "patch"],
            controller_name
        ),
    ])
}
