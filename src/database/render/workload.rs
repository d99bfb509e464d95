//! A component's StatefulSet, disruption budget and environment ConfigMaps, and the database's RBAC.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};

use super::component::{ResolvedComponent, ResolvedDatabase, format_rbac_name};
use super::definition::{ComponentDefinition, UpdateStrategy, WorkloadType};
use super::generated_secrets::{IDENTITY_PLACEHOLDER, IDENTITY_SUFFIX_PLACEHOLDER};
use super::spec::{StringMap, VolumeClaimTemplate};
use super::{labels, patroni, replica_group_spec};
use crate::api::object::{ObjectExt, set_metadata_entry};

const RBAC_API_GROUP: &str = "rbac.authorization.k8s.io";

pub(crate) fn build_stateful_set(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    pod: &PodSpec,
) -> Value {
    let mut pod_labels = json!(database.build_component_labels(component));
    pod_labels[labels::WORKLOAD_TYPE] = json!(component.definition.workload_type);
    if !database.spec.cluster_version_ref.is_empty() {
        pod_labels["app.kubernetes.io/version"] = json!(database.spec.cluster_version_ref);
    }
    let mut spec = json!({
        "replicas": component.spec.replicas,
        "serviceName": component.format_headless_name(),
        "selector": {"matchLabels": database.build_selector_labels(component)},
        "template": {"metadata": {"labels": pod_labels}, "spec": pod},
    });
    add_custom_labels(&mut spec["template"], "Pod", database, component);
    let pvc_templates = component.spec.volume_claim_templates.iter().map(|pvc_template| {
        let labels = build_pvc_labels(component.definition, pvc_template);
        json!({"metadata": {"name": pvc_template.name, "labels": labels}, "spec": pvc_template.spec})
    });
    if pvc_templates.len() > 0 {
        spec["volumeClaimTemplates"] = pvc_templates.collect();
    }
    let (management_policy, strategy) = resolve_update_policy(component.definition);
    if let Some(management_policy) = management_policy {
        spec["podManagementPolicy"] = json!(management_policy);
    }
    if let Some(strategy) = strategy {
        spec["updateStrategy"] = strategy;
    }
    let mut object = database.build_base_object(
        "apps/v1",
        "StatefulSet",
        &component.workload_name,
        database.build_component_labels(component),
    );
    object["spec"] = spec;
    if component.definition.pennant.controller.is_some() {
        set_metadata_entry(
            &mut object,
            "labels",
            labels::CONTROLLER,
            &component.workload_name,
        );
    }
    object
}

fn build_pvc_labels(
    component_def: &ComponentDefinition,
    pvc_template: &VolumeClaimTemplate,
) -> Value {
    let mut labels = json!({labels::PVC_TEMPLATE: pvc_template.name});
    if let Some(kind) = component_def.get_volume_kind(&pvc_template.name) {
        labels["kubeblocks.io/volume-type"] = json!(kind);
    }
    labels
}

/// Returns the StatefulSet's `podManagementPolicy` and `updateStrategy`.
fn resolve_update_policy(component_def: &ComponentDefinition) -> (Option<&str>, Option<Value>) {
    let on_delete = || Some(json!({"type": "OnDelete"}));
    let build_rolling_update = |max_unavailable: Value| {
        let parameters = json!({"partition": 0, "maxUnavailable": max_unavailable});
        Some(json!({"type": "RollingUpdate", "rollingUpdate": parameters}))
    };
    let spec = component_def.get_workload_spec();
    let (management_policy, strategy) = match (
        spec.filter(|spec| spec.ll_update_strategy.is_some()),
        component_def.workload_type,
    ) {
        (Some(spec), _) => (
            spec.ll_pod_management_policy.as_deref(),
            Some(json!(spec.ll_update_strategy)),
        ),
        (_, Some(WorkloadType::Consensus | WorkloadType::Replication)) => {
            (Some("Parallel"), on_delete())
        }
        (_, Some(WorkloadType::Stateful)) => match spec
            .map(|spec| spec.update_strategy)
            .unwrap_or_default()
        {
            UpdateStrategy::Serial => (Some("OrderedReady"), build_rolling_update(json!(1))),
            UpdateStrategy::BestEffortParallel => {
                (Some("Parallel"), build_rolling_update(json!("49%")))
            }
            UpdateStrategy::Parallel => (Some("Parallel"), Some(json!({"type": "RollingUpdate"}))),
        },
        _ => (None, None),
    };
    (
        management_policy,
        if component_def.resolve_member_update_strategy().is_some() {
            on_delete()
        } else {
            strategy
        },
    )
}

/// Adds the `customLabelSpecs` that target `kind`. Existing labels are never replaced, because
/// selectors depend on them.
pub(crate) fn add_custom_labels(
    object: &mut Value,
    kind: &str,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) {
    let expand = |text: &str| {
        text.replace("$(KB_CLUSTER_NAME)", database.name)
            .replace("$(KB_COMP_NAME)", &component.spec.name)
            .replace("$(KB_CLUSTER_COMP_NAME)", &component.workload_name)
            .replace("$(KB_CLUSTER_UID_POSTFIX_8)", IDENTITY_SUFFIX_PLACEHOLDER)
            .replace("$(COMP_ENV_CM_NAME)", &component.format_env_name())
    };
    for custom in &component.definition.custom_label_specs {
        let is_targeted = custom.resources.iter().any(|target| {
            target
                .gvk
                .rsplit('/')
                .next()
                .is_some_and(|target_kind| target_kind.eq_ignore_ascii_case(kind))
                && target
                    .selector
                    .iter()
                    .all(|(key, value)| object.get_label(key) == Some(value))
        });
        let key = expand(&custom.key);
        if is_targeted && object.get_label(&key).is_none() {
            set_metadata_entry(object, "labels", &key, expand(&custom.value));
        }
    }
}

pub(crate) fn build_disruption_budget(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> Option<Value> {
    let labels = database.build_component_labels(component);
    let mut object = database.build_base_object(
        "policy/v1",
        "PodDisruptionBudget",
        &component.workload_name,
        labels,
    );
    object["spec"] = json!({
        "minAvailable": component.compute_min_available()?,
        "selector": {"matchLabels": database.build_selector_labels(component)},
    });
    Some(object)
}

pub(crate) fn build_env_config_map(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    name: &str,
    data: &StringMap,
) -> Value {
    let mut object = database.build_base_object(
        "v1",
        "ConfigMap",
        name,
        database.build_component_labels(component),
    );
    set_metadata_entry(
        &mut object,
        "labels",
        "apps.kubeblocks.io/config-type",
        "kubeblocks-env",
    );
    if !data.is_empty() {
        object["data"] = json!(data);
    }
    object
}

/// Builds the ConfigMap with the replica count, host names and identity of the replica group.
pub(crate) fn build_group_config_map(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> Value {
    let prefixes = replica_group_spec::build_env_prefixes(&component.definition.name);
    let component_prefix = &prefixes[2];
    let replicas = component.spec.replicas;
    let mut data = StringMap::new();
    for ordinal in 0..replicas {
        let host = format!(
            "{}-{ordinal}.{}",
            component.workload_name,
            component.format_headless_name()
        );
        data.extend(
            prefixes
                .iter()
                .map(|prefix| (format!("{prefix}{ordinal}_HOSTNAME"), host.clone())),
        );
    }
    let count_names = [
        "KB_RSM_N".into(),
        "KB_REPLICA_COUNT".into(),
        format!("{component_prefix}N"),
    ];
    data.extend(count_names.map(|name| (name, replicas.to_string())));
    let identity_names = [
        "KB_RSM_OWNER_UID".into(),
        "KB_CLUSTER_UID".into(),
        format!("{component_prefix}CLUSTER_UID"),
    ];
    data.extend(identity_names.map(|name| (name, IDENTITY_PLACEHOLDER.to_owned())));
    data.insert(
        "KB_RSM_OWNER_UID_SUFFIX8".into(),
        IDENTITY_SUFFIX_PLACEHOLDER.into(),
    );
    build_env_config_map(
        database,
        component,
        &component.format_group_env_name(),
        &data,
    )
}

/// Builds the ServiceAccounts, and a namespaced Role and RoleBinding with the permissions that
/// agents such as Patroni require. A ServiceAccount for which `is_supplied` returns true is bound
/// but not rendered.
pub(crate) fn build_rbac_objects(
    database: &ResolvedDatabase,
    mut is_supplied: impl FnMut(&str) -> bool,
) -> Vec<Value> {
    let name = format_rbac_name(database.name);
    let get_account_name = |component: &ResolvedComponent| {
        let default_account = component
            .definition
            .volume_protection_spec
            .as_ref()
            .map(|_| name.clone());
        component
            .pod
            .service_account_name
            .clone()
            .or(default_account)
    };
    let accounts: BTreeSet<String> = database
        .components
        .iter()
        .filter_map(get_account_name)
        .collect();
    if accounts.is_empty() {
        return Vec::new();
    }
    let build_object = |api_version: &str, kind, name: &str| {
        database.build_base_object(api_version, kind, name, database.build_base_labels())
    };
    // Every namespace has a `default` ServiceAccount, which the hub must not adopt or delete.
    let mut objects: Vec<_> = accounts
        .iter()
        .filter(|name| *name != "default" && !is_supplied(name))
        .map(|name| build_object("v1", "ServiceAccount", name))
        .collect();
    let mut role = build_object(&format!("{RBAC_API_GROUP}/v1"), "Role", &name);
    role["rules"] = json!([
        {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
        {
            "apiGroups": [""],
            "resources": ["configmaps", "endpoints"],
            "verbs": ["create", "get", "list", "watch", "patch", "update", "delete"],
        },
        {
            "apiGroups": [""],
            "resources": ["pods"],
            "verbs": ["get", "list", "watch", "patch", "update"],
        },
    ]);
    if let Some(rules) = patroni::build_role_rules(database) {
        role["rules"] = rules;
    }
    let mut binding = build_object(&format!("{RBAC_API_GROUP}/v1"), "RoleBinding", &name);
    binding["roleRef"] = json!({"apiGroup": RBAC_API_GROUP, "kind": "Role", "name": name});
    let subject =
        |name| json!({"kind": "ServiceAccount", "name": name, "namespace": database.namespace});
    binding["subjects"] = accounts.iter().map(subject).collect();
    objects.extend([role, binding]);
    objects
}
