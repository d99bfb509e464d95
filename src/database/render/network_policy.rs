//! The NetworkPolicy that restricts a component's peer ports.

use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};

use super::component::{ResolvedComponent, ResolvedDatabase};
use super::definition::ComponentDefinition;
use super::{labels, pod};
use crate::api::FieldError;

/// A misspelled name would leave its port open to every pod.
pub(super) fn validate_restricted_ports(
    field: &str,
    component_def: &ComponentDefinition,
) -> Vec<FieldError> {
    let is_declared = |name: &String| {
        pod::iter_container_ports(&component_def.pod_spec)
            .any(|port| port.name.as_ref() == Some(name))
    };
    let names = component_def.pennant.peer_ports.iter().enumerate();
    names
        .filter(|(_, name)| !is_declared(name))
        .map(|(index, name)| {
            FieldError::new(
                format!("{field}.pennant.peerPorts[{index}]"),
                format!("no container has a port named {name:?}"),
            )
        })
        .collect()
}

/// Returns `None` if the component definition restricts no port.
pub(super) fn build_network_policy(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    pod: &PodSpec,
) -> Option<Value> {
    let peer_ports = &component.definition.pennant.peer_ports;
    if peer_ports.is_empty() {
        return None;
    }
    let open_ports: Vec<_> = pod::iter_container_ports(pod)
        .filter(|port| {
            port.name
                .as_ref()
                .is_none_or(|name| !peer_ports.contains(name))
        })
        .map(|port| {
            let protocol = port.protocol.as_deref().unwrap_or("TCP");
            json!({"port": port.container_port, "protocol": protocol})
        })
        .collect();
    // The pods of Jobs have these labels too.
    let peer_labels = json!({
        labels::DEFINITION: database.spec.cluster_definition_ref,
        labels::INSTANCE: database.name,
    });
    let mut ingress = vec![json!({"from": [{"podSelector": {"matchLabels": peer_labels}}]})];
    // A rule with an empty list of ports would admit every port.
    if !open_ports.is_empty() {
        ingress.push(json!({"ports": open_ports}));
    }
    let mut policy = database.build_base_object(
        "networking.k8s.io/v1",
        "NetworkPolicy",
        &component.workload_name,
        database.build_component_labels(component),
    );
    policy["spec"] = json!({
        "podSelector": {"matchLabels": database.build_selector_labels(component)},
        "policyTypes": ["Ingress"],
        "ingress": ingress,
    });
    Some(policy)
}
