//! Resolves a database, its ClusterDefinition and its ClusterVersion to a list of components.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};

use super::catalog::ResolvedSpec;
use super::definition::{
    ClusterDefinitionSpec, ClusterVersionSpec, ComponentDefinition, TemplateSpec, VolumeKind,
    WorkloadType,
};
use super::spec::{
    ComponentSpec, DatabaseSpec, ExtraService, IssuerName, QuantityMap, ServiceType, StringMap,
    TlsIssuer, VolumeClaimTemplate, build_string_map, canonicalize_quantities,
};
use super::{labels, pod};
use crate::api::object::{ObjectExt, as_items};

/// Covers every cloud provider, since each ignores the annotations of the others.
const INTERNAL_LOAD_BALANCER_ANNOTATIONS: [(&str, &str); 7] = [
    ("networking.gke.io/load-balancer-type", "Internal"),
    (
        "service.beta.kubernetes.io/alibaba-cloud-loadbalancer-address-type",
        "intranet",
    ),
    (
        "service.beta.kubernetes.io/aws-load-balancer-internal",
        "true",
    ),
    (
        "service.beta.kubernetes.io/aws-load-balancer-scheme",
        "internal",
    ),
    (
        "service.beta.kubernetes.io/azure-load-balancer-internal",
        "true",
    ),
    (
        "service.beta.kubernetes.io/oci-load-balancer-internal",
        "true",
    ),
    (
        "service.beta.kubernetes.io/openstack-internal-load-balancer",
        "true",
    ),
];

/// A database with its ClusterDefinition and ClusterVersion resolved.
pub(crate) struct ResolvedDatabase<'a> {
    pub(crate) object: &'a Value,
    pub(crate) name: &'a str,
    pub(crate) namespace: &'a str,
    pub(crate) spec: DatabaseSpec,
    pub(crate) definition: ResolvedSpec<'a, ClusterDefinitionSpec>,
    pub(crate) version: Option<ResolvedSpec<'a, ClusterVersionSpec>>,
    /// In the order of the ClusterDefinition's `componentDefs`.
    pub(crate) components: Vec<ResolvedComponent<'a>>,
}

pub(crate) struct ResolvedComponent<'a> {
    /// `spec.componentSpecs[i]`, or `spec` for the shorthand.
    pub(crate) field_path: String,
    pub(crate) spec: ComponentSpec,
    /// `spec.tls` is also true if only the peers use the certificate.
    has_client_tls: bool,
    pub(crate) definition: &'a ComponentDefinition,
    /// The StatefulSet's name, from which the other names derive.
    pub(crate) workload_name: String,
    /// The component definition's pod spec, merged with the ClusterVersion's containers and the
    /// component's resources.
    pub(crate) pod: PodSpec,
    pub(crate) configs: Vec<&'a TemplateSpec>,
}

/// The name of a database's Role, RoleBinding and default ServiceAccount.
pub(crate) fn format_rbac_name(database: &str) -> String {
    format!("kb-{database}")
}

impl<'a> ResolvedDatabase<'a> {
    /// Omits components whose `componentDefRef` does not resolve.
    pub(crate) fn new(
        object: &'a Value,
        spec: DatabaseSpec,
        definition: ResolvedSpec<'a, ClusterDefinitionSpec>,
        version: Option<ResolvedSpec<'a, ClusterVersionSpec>>,
    ) -> Self {
        let component_specs = collect_component_specs(&spec, definition.spec);
        let mut components = Vec::new();
        for component_def in &definition.spec.component_defs {
            for (field_path, component) in component_specs
                .iter()
                .filter(|(_, spec)| spec.component_def_ref == component_def.name)
            {
                let version = version.as_ref().map(|version| version.spec);
                components.push(ResolvedComponent::new(
                    object.name(),
                    field_path.clone(),
                    component.clone(),
                    component_def,
                    version,
                ));
            }
        }
        Self {
            object,
            name: object.name(),
            namespace: object.namespace(),
            spec,
            definition,
            version,
            components,
        }
    }

    /// Finds the component that the connection Secret refers to.
    pub(crate) fn find_connection_component(&self) -> Option<&ResolvedComponent<'a>> {
        self.components
            .iter()
            .find(|component| component.definition.service.is_some())
    }

    /// Whether clients of `component` must use TLS. With `pennant.peerTls`, only an explicit
    /// `tls: false` admits other clients.
    pub(crate) fn requires_client_tls(&self, component: &ResolvedComponent) -> bool {
        let mut written_specs = as_items(&self.object["spec"]["componentSpecs"]).iter();
        component.has_client_tls
            && !written_specs
                .any(|spec| spec["name"] == *component.spec.name && spec["tls"] == false)
    }

    pub(crate) fn has_credential_key(&self, key: &str) -> bool {
        self.find_connection_component().is_some()
            && self.definition.spec.connection_credential.contains_key(key)
    }

    pub(crate) fn format_credential_name(&self) -> String {
        super::credential::format_credential_name(self.name)
    }

    pub(crate) fn build_base_labels(&self) -> StringMap {
        build_string_map([
            (labels::MANAGED_BY, "kubeblocks"),
            (labels::DEFINITION, &self.spec.cluster_definition_ref),
            (labels::INSTANCE, self.name),
        ])
    }

    /// Builds the selector labels of the StatefulSet and the PodDisruptionBudget.
    pub(crate) fn build_selector_labels(&self, component: &ResolvedComponent) -> StringMap {
        let mut labels = self.build_base_labels();
        labels.insert(labels::COMPONENT.into(), component.spec.name.clone());
        labels
    }

    pub(crate) fn build_component_labels(&self, component: &ResolvedComponent) -> StringMap {
        let mut labels = self.build_selector_labels(component);
        labels.insert(
            labels::COMPONENT_DEFINITION.into(),
            component.definition.name.clone(),
        );
        labels
    }

    /// Builds an object in the database's namespace with only its type and metadata.
    pub(crate) fn build_base_object(
        &self,
        api_version: &str,
        kind: &str,
        name: &str,
        labels: StringMap,
    ) -> Value {
        json!({
            "apiVersion": api_version,
            "kind": kind,
            "metadata": {"name": name, "namespace": self.namespace, "labels": labels},
        })
    }
}

impl<'a> ResolvedComponent<'a> {
    fn new(
        database: &str,
        field_path: String,
        mut spec: ComponentSpec,
        definition: &'a ComponentDefinition,
        version: Option<&'a ClusterVersionSpec>,
    ) -> Self {
        let has_client_tls = spec.tls || definition.pennant.peer_tls;
        if definition.has_peer_certificate() {
            spec.tls = true;
            spec.issuer.get_or_insert(TlsIssuer {
                name: IssuerName::KubeBlocks,
                secret_ref: None,
            });
        }
        let mut pod = definition.pod_spec.clone();
        let mut configs = Vec::new();
        if let Some(version) =
            version.and_then(|version| version.find_component_version(&definition.name))
        {
            merge_containers(&mut pod.containers, &version.versions_context.containers);
            merge_containers(
                pod.init_containers.get_or_insert_default(),
                &version.versions_context.init_containers,
            );
            configs.extend(&version.config_specs);
        }
        if !spec.monitor {
            let monitor_containers = &definition.pennant.monitor_containers;
            pod.containers
                .retain(|container| !monitor_containers.contains(&container.name));
        }
        pod.init_containers
            .take_if(|containers| containers.is_empty());
        for config in &definition.config_specs {
            if configs
                .iter()
                .all(|existing: &&TemplateSpec| existing.name != config.name)
            {
                configs.push(config);
            }
        }
        if let Some(main_container) = pod.containers.first_mut()
            && (spec.resources.limits.is_some() || spec.resources.requests.is_some())
        {
            main_container.resources = Some(spec.resources.clone());
        }
        pod.service_account = None;
        pod.service_account_name = match spec.service_account_name.as_str() {
            "" => (definition.probes.is_some() || definition.uses_patroni())
                .then(|| format_rbac_name(database)),
            name => Some(name.to_owned()),
        };
        Self {
            has_client_tls,
            field_path,
            workload_name: format!("{database}-{}", spec.name),
            spec,
            definition,
            pod,
            configs,
        }
    }

    pub(crate) fn format_headless_name(&self) -> String {
        format!("{}-headless", self.workload_name)
    }

    /// The name of the ConfigMap of cross-component variables.
    pub(crate) fn format_env_name(&self) -> String {
        format!("{}-env", self.workload_name)
    }

    /// The name of the ConfigMap that lists the replica group's pods.
    pub(crate) fn format_group_env_name(&self) -> String {
        format!("{}-rsm-env", self.workload_name)
    }

    pub(crate) fn format_tls_secret_name(&self) -> String {
        format!("{}-tls-certs", self.workload_name)
    }

    pub(crate) fn compute_min_available(&self) -> Option<Value> {
        // Sentinel's elections and Patroni's synchronous commits need a majority too.
        let needs_majority = self.definition.has_workload_type(WorkloadType::Consensus)
            || self.definition.pennant.controller.is_some()
            || self.definition.uses_patroni();
        (!self.spec.no_create_pdb).then(|| match self.spec.replicas {
            ..=1 => json!(0),
            3.. if needs_majority => json!("51%"),
            _ => json!(1),
        })
    }

    pub(crate) fn resolve_monitoring_mode(&self) -> MonitoringMode {
        let Some(monitor) = self
            .definition
            .monitor
            .as_ref()
            .filter(|_| self.spec.monitor)
        else {
            return MonitoringMode::Off;
        };
        if monitor.built_in {
            return MonitoringMode::BuiltIn;
        }
        let Some(exporter) = &monitor.exporter_config else {
            return MonitoringMode::Off;
        };
        let port = match &exporter.scrape_port {
            Some(IntOrString::Int(number)) => Some(*number),
            Some(IntOrString::String(name)) => name.parse().ok().or_else(|| {
                pod::iter_container_ports(&self.pod)
                    .find(|port| port.name.as_ref() == Some(name))
                    .map(|port| port.container_port)
            }),
            None => None,
        };
        let path = exporter
            .scrape_path
            .clone()
            .unwrap_or_else(|| "/metrics".into());
        port.map_or(MonitoringMode::Off, |port| MonitoringMode::Exporter {
            port,
            path,
        })
    }
}

#[derive(PartialEq)]
pub(crate) enum MonitoringMode {
    Off,
    BuiltIn,
    Exporter { port: i32, path: String },
}

/// Returns the explicit and shorthand components with their field paths, and canonicalizes their
/// quantities.
pub(crate) fn collect_component_specs(
    spec: &DatabaseSpec,
    definition: &ClusterDefinitionSpec,
) -> Vec<(String, ComponentSpec)> {
    let explicit_specs = spec.component_specs.iter().enumerate();
    let mut components: Vec<_> = explicit_specs
        .map(|(i, component)| (format!("spec.componentSpecs[{i}]"), component.clone()))
        .collect();
    components.extend(
        build_shorthand_component(spec, definition).map(|component| ("spec".to_owned(), component)),
    );
    for (_, component) in &mut components {
        canonicalize_quantities(&mut component.resources.limits);
        canonicalize_quantities(&mut component.resources.requests);
        for pvc_template in &mut component.volume_claim_templates {
            canonicalize_quantities(&mut pvc_template.spec.resources.limits);
            canonicalize_quantities(&mut pvc_template.spec.resources.requests);
        }
    }
    components
}

/// Builds the component that the top-level shorthand fields (`replicas`, `resources`, `storage` and
/// others) define, if any is set.
fn build_shorthand_component(
    spec: &DatabaseSpec,
    definition: &ClusterDefinitionSpec,
) -> Option<ComponentSpec> {
    let component_def = definition.component_defs.first()?;
    if spec
        .component_specs
        .iter()
        .any(|component| component.component_def_ref == component_def.name)
    {
        return None;
    }
    let resources = spec.resources.clone().unwrap_or_default();
    let limits: QuantityMap = [("cpu", resources.cpu), ("memory", resources.memory)]
        .into_iter()
        .filter_map(|(name, quantity)| Some((name.to_owned(), quantity?)))
        .collect();
    let size = spec
        .storage
        .as_ref()
        .and_then(|storage| storage.size.clone());
    let interval = spec
        .monitor
        .as_ref()
        .and_then(|monitor| monitor.monitoring_interval.as_ref());
    let network = spec.network.clone().unwrap_or_default();
    let balancers = [
        (
            "vpc",
            network.host_network_accessible,
            build_string_map(INTERNAL_LOAD_BALANCER_ANNOTATIONS),
        ),
        ("public", network.publicly_accessible, StringMap::new()),
    ];
    let service_type = ServiceType::LoadBalancer;
    let services: Vec<_> = (balancers
        .into_iter()
        .filter(|(_, is_enabled, _)| *is_enabled))
    .map(|(name, _, annotations)| ExtraService {
        name: name.into(),
        service_type,
        annotations,
    })
    .collect();
    let has_scheduling = spec.tenancy.is_some() || spec.availability_policy.is_some();
    let has_sizing = spec.replicas.is_some() || !limits.is_empty() || size.is_some();
    if !(has_sizing || has_scheduling || interval.is_some() || !services.is_empty()) {
        return None;
    }
    let mut component = ComponentSpec {
        name: component_def.name.clone(),
        component_def_ref: component_def.name.clone(),
        replicas: spec.replicas.unwrap_or(0),
        monitor: interval.is_some_and(|interval| *interval != 0 && *interval != "0"),
        services,
        ..Default::default()
    };
    component.resources.limits = Some(limits);
    if let Some(size) = size {
        let data = component_def
            .volume_types
            .iter()
            .find(|volume| volume.r#type == Some(VolumeKind::Data));
        let mut pvc_template = VolumeClaimTemplate {
            name: data.map_or("data", |volume| &volume.name).to_owned(),
            ..Default::default()
        };
        pvc_template.spec.access_modes = vec!["ReadWriteOnce".into()];
        pvc_template.spec.resources.requests = Some([("storage".to_owned(), size)].into());
        component.volume_claim_templates.push(pvc_template);
    }
    Some(component)
}

/// A field that is set in `versions` replaces the entire field in `containers`; lists are not
/// merged.
fn merge_containers(containers: &mut Vec<Container>, versions: &[Container]) {
    fn replace_value_if_set<T: Clone + Default + PartialEq>(
        field: &mut Option<T>,
        replacement: &Option<T>,
    ) {
        if replacement
            .as_ref()
            .is_some_and(|value| *value != T::default())
        {
            field.clone_from(replacement);
        }
    }
    for version in versions {
        let Some(container) = containers
            .iter_mut()
            .find(|container| container.name == version.name)
        else {
            containers.push(version.clone());
            continue;
        };
        macro_rules! replace_fields {
            ($($field:ident)*) => { $(replace_value_if_set(&mut container.$field, &version.$field);)* };
        }
        replace_fields!(
            image command args working_dir ports env_from env resources volume_mounts
            volume_devices liveness_probe readiness_probe startup_probe lifecycle
            termination_message_path termination_message_policy image_pull_policy security_context
        );
    }
}
