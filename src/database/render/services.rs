//! A component's Services.

use std::collections::HashSet;

use k8s_openapi::api::core::v1::{PodSpec, ServicePort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::component::{MonitoringMode, ResolvedComponent, ResolvedDatabase};
use super::definition::{AccessMode, ComponentDefinition};
use super::spec::{ServiceType, StringMap};
use super::{labels, pod};
use crate::api::object::set_metadata_entry;

const READ_ONLY_SUFFIX: &str = "readonly";

pub(crate) fn render_services(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    pod: &PodSpec,
) -> Vec<Value> {
    let mut pod_selector = database.build_selector_labels(component);
    pod_selector.remove(labels::DEFINITION);
    let build_service =
        |name: &str, kind: ServiceType, selector: &StringMap, ports: &[ServicePort]| {
            let mut object = database.build_base_object(
                "v1",
                "Service",
                name,
                database.build_component_labels(component),
            );
            object["spec"] = json!({"type": kind, "selector": selector});
            if !ports.is_empty() {
                object["spec"]["ports"] = json!(ports);
            }
            if kind == ServiceType::LoadBalancer {
                object["spec"]["externalTrafficPolicy"] = json!("Local");
            }
            object
        };

    let mut headless = build_service(
        &component.format_headless_name(),
        ServiceType::ClusterIP,
        &pod_selector,
        &build_headless_ports(pod),
    );
    headless["spec"]["clusterIP"] = json!("None");
    if component.definition.pennant.publish_not_ready_addresses {
        headless["spec"]["publishNotReadyAddresses"] = json!(true);
    }
    annotate_monitoring(&mut headless, &component.resolve_monitoring_mode());
    let mut services = vec![headless];
    let ports = build_service_ports(component.definition);
    if ports.is_empty() {
        return services;
    }

    let roles = component.definition.resolve_roles();
    let mut leader_selector = pod_selector.clone();
    leader_selector.extend(
        roles
            .iter()
            .find(|role| role.is_leader)
            .map(|role| (labels::ROLE.into(), role.name.clone())),
    );
    services.push(build_service(
        &component.workload_name,
        ServiceType::ClusterIP,
        &leader_selector,
        &ports,
    ));
    for extra in &component.spec.services {
        let mut service = build_service(
            &format!("{}-{}", component.workload_name, extra.name),
            extra.service_type,
            &leader_selector,
            &ports,
        );
        for (key, value) in &extra.annotations {
            set_metadata_entry(&mut service, "annotations", key, value);
        }
        services.push(service);
    }
    if let Some(read_only_role) = roles
        .iter()
        .find(|role| role.access_mode == AccessMode::Readonly)
        && component
            .spec
            .services
            .iter()
            .all(|extra| extra.name != READ_ONLY_SUFFIX)
    {
        if component.definition.uses_patroni() {
            // Patroni writes only the role label.
            pod_selector.insert(labels::ROLE.into(), read_only_role.name.clone());
        } else {
            pod_selector.insert(labels::ACCESS_MODE.into(), "Readonly".into());
        }
        services.push(build_service(
            &format!("{}-{READ_ONLY_SUFFIX}", component.workload_name),
            ServiceType::ClusterIP,
            &pod_selector,
            &ports,
        ));
    }
    services
}

pub(crate) fn build_service_ports(component_def: &ComponentDefinition) -> Vec<ServicePort> {
    deduplicate_ports(
        component_def
            .service
            .iter()
            .flat_map(|service| service.ports.iter().cloned()),
        PortSource::ServiceSpec,
    )
}

fn build_headless_ports(pod: &PodSpec) -> Vec<ServicePort> {
    let ports = pod::iter_container_ports(pod).map(|port| {
        let name = port.name.clone().filter(|name| !name.is_empty());
        ServicePort {
            target_port: Some(
                name.clone()
                    .map_or(IntOrString::Int(port.container_port), IntOrString::String),
            ),
            name,
            port: port.container_port,
            protocol: port.protocol.clone(),
            ..Default::default()
        }
    });
    deduplicate_ports(ports, PortSource::Containers)
}

#[derive(Clone, Copy, PartialEq)]
enum PortSource {
    ServiceSpec,
    /// Every port gets a name, and one with a duplicate name is targeted by number.
    Containers,
}
/// A Service requires unique port numbers and names, and a name for each port if it has several.
fn deduplicate_ports(
    ports: impl Iterator<Item = ServicePort>,
    source: PortSource,
) -> Vec<ServicePort> {
    let mut ports: Vec<_> = ports.collect();
    let needs_names = source == PortSource::Containers || ports.len() > 1;
    let mut numbers = HashSet::new();
    let mut names = HashSet::new();
    ports.retain_mut(|port| {
        let protocol = port
            .protocol
            .get_or_insert_with(|| "TCP".into())
            .to_lowercase();
        let generated_name = format!("{protocol}-{}", port.port);
        if !numbers.insert(generated_name.clone()) {
            return false;
        }
        let is_duplicate_name = port.name.clone().is_some_and(|name| !names.insert(name));
        if is_duplicate_name && source == PortSource::Containers {
            port.target_port = Some(IntOrString::Int(port.port));
        }
        if is_duplicate_name || (needs_names && port.name.is_none()) {
            port.name = Some(generated_name);
        }
        true
    });
    ports
}

fn annotate_monitoring(service: &mut Value, monitoring: &MonitoringMode) {
    let mut set_annotation = |key: &str, value: String| {
        set_metadata_entry(
            service,
            "annotations",
            &format!("monitor.kubeblocks.io/{key}"),
            value,
        );
    };
    set_annotation(
        "agamotto",
        (*monitoring == MonitoringMode::BuiltIn).to_string(),
    );
    set_annotation(
        "scrape",
        matches!(monitoring, MonitoringMode::Exporter { .. }).to_string(),
    );
    if let MonitoringMode::Exporter { port, path } = monitoring {
        set_annotation("path", path.clone());
        set_annotation("port", port.to_string());
        set_annotation("scheme", "http".into());
    }
}
