//! The objects of a component whose pods run Patroni with the Kubernetes API as its store.

use serde_json::{Value, json};

use super::component::{ResolvedComponent, ResolvedDatabase};
use super::definition::ComponentDefinition;
use super::replica_group_spec::{RoleProbeHandler, resolve_role_probe};
use crate::api::object::set_metadata_entry;

/// Patroni's `scope_label`, on its pods and ConfigMaps.
const SCOPE_LABEL: &str = "pennant.dev/patroni-scope";
/// Patroni stores each key in the annotations of the ConfigMap `SCOPE-KEY`.
const STORE_KEYS: [&str; 4] = ["config", "failover", "leader", "sync"];
/// The Role names at least this many pods, so that those which a scale-in removes keep their access
/// until they have stopped.
const MIN_AUTHORIZED_POD_COUNT: i32 = 16;

impl ComponentDefinition {
    /// Whether Patroni elects the leader and writes the role labels.
    pub(crate) fn uses_patroni(&self) -> bool {
        resolve_role_probe(self).is_some_and(|probe| probe.handler == RoleProbeHandler::Patroni)
    }
}

fn format_scope(component: &ResolvedComponent) -> String {
    format!("{}-patroni", component.workload_name)
}

fn list_store_names(component: &ResolvedComponent) -> [String; 4] {
    STORE_KEYS.map(|key| format!("{}-{key}", format_scope(component)))
}

/// Labels the pods of `stateful_set` with their scope, and returns the empty ConfigMaps of the store.
///
/// Rendering them subjects them to the termination policy. `Halt` retains the record of which
/// replicas may be promoted, and `Delete` lets a new database of the same name initialize.
pub(crate) fn add_store(
    stateful_set: &mut Value,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> Vec<Value> {
    if !component.definition.uses_patroni() {
        return Vec::new();
    }
    let scope = format_scope(component);
    let pod_template = &mut stateful_set["spec"]["template"];
    set_metadata_entry(pod_template, "labels", SCOPE_LABEL, &scope);
    let mut labels = database.build_component_labels(component);
    labels.insert(SCOPE_LABEL.into(), scope);
    list_store_names(component)
        .map(|name| database.build_base_object("v1", "ConfigMap", &name, labels.clone()))
        .into()
}

/// Returns Role rules that permit writes only to the database's own pods and store, or `None`
/// unless every component uses Patroni.
pub(crate) fn build_role_rules(database: &ResolvedDatabase) -> Option<Value> {
    let components = || database.components.iter();
    if !components().all(|component| component.definition.uses_patroni()) {
        return None;
    }
    let config_maps: Vec<_> = components().flat_map(list_store_names).collect();
    let pods: Vec<_> = components()
        .flat_map(|component| {
            (0..component.spec.replicas.max(MIN_AUTHORIZED_POD_COUNT))
                .map(|ordinal| format!("{}-{ordinal}", component.workload_name))
        })
        .collect();
    let build_patch_rule = |resource: &str, names: Vec<String>| {
        json!({
            "apiGroups": [""],
            "resources": [resource],
            "resourceNames": names,
            "verbs": ["patch"],
        })
    };
    Some(json!([
        {"apiGroups": [""], "resources": ["configmaps", "pods"], "verbs": ["get", "list", "watch"]},
        build_patch_rule("configmaps", config_maps),
        build_patch_rule("pods", pods),
    ]))
}
