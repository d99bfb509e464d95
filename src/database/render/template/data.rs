//! The input data of a component's templates.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gtmpl_ng::Context;
use k8s_openapi::api::core::v1::{Container, PodSpec};
use serde_json::{Value, json};

use super::values::from_json;
use super::{TemplateFile, limits};
use crate::api::labels::LAST_APPLIED;
use crate::api::object::{ObjectExt, ObjectKey};
use crate::api::{self, budget, labels};
use crate::database::render::catalog::{CatalogEntry, TrackingReader, extract_text_data};
use crate::database::render::component::{MonitoringMode, ResolvedComponent, ResolvedDatabase};
use crate::database::render::generated_secrets::IDENTITY_PLACEHOLDER;
use crate::database::render::spec::{StringMap, parse_quantity};
use crate::database::render::{platform, pod, references, services};

/// Shared by all members, so templates read per-member secrets only through functions.
pub(crate) struct TemplateInputs {
    pub(super) context: Context,
    /// The memory usage of `context`.
    pub(super) context_bytes: usize,
    /// Whether `.component.serviceReferences` contains a secret.
    pub(super) has_secret_reference: bool,
    pub(super) namespace: String,
    pub(super) credential_key: ObjectKey,
    /// The data of the ConfigMaps and Secrets that the pod's environment references.
    pub(super) env_sources: HashMap<ObjectKey, StringMap>,
    /// The files of imported ConfigMaps, which `call` executes.
    pub(super) functions: BTreeMap<String, Arc<TemplateFile>>,
}

impl TemplateInputs {
    /// Reads only the objects that `templates` can use, because a change to any object that is read
    /// re-renders the database.
    pub(crate) fn from_component(
        reader: &TrackingReader,
        database: &ResolvedDatabase,
        component: &ResolvedComponent,
        pod: &PodSpec,
        variables: &StringMap,
        templates: &[&Arc<CatalogEntry>],
    ) -> Result<Self, String> {
        let services = references::resolve_service_references(reader, database, component)?;
        let mut functions = BTreeMap::new();
        for template in templates {
            for name in template
                .get_template_files()
                .values()
                .flat_map(|file| iter_imports(file))
            {
                let template_namespace = template.get_object().namespace();
                let config_map_name = name
                    .strip_prefix(template_namespace)
                    .and_then(|suffix| suffix.strip_prefix('.'));
                let config_map_name = config_map_name.ok_or_else(|| {
                    format!("import {name:?}: only {template_namespace}.NAME can be imported")
                })?;
                functions.extend(
                    reader
                        .require_entry(api::CONFIG_MAP, template_namespace, config_map_name)?
                        .get_template_files()
                        .clone(),
                );
            }
        }
        let files = || {
            templates
                .iter()
                .flat_map(|template| template.get_template_files().values())
                .chain(functions.values())
        };
        let namespace = database.namespace;
        let mut env_sources = HashMap::new();
        if files().any(|file| file.contains_identifier("getEnvByName")) {
            for (kind, name) in pod::iter_containers(pod).flat_map(iter_env_sources) {
                if env_sources.contains_key(&kind.build_key(namespace, name)) {
                    continue;
                }
                let lookup = reader.find_entry(kind, namespace, name);
                env_sources.extend(lookup.map(|entry| {
                    (
                        kind.build_key(namespace, name),
                        extract_text_data(entry.get_object()),
                    )
                }));
            }
            env_sources.insert(
                api::CONFIG_MAP.build_key(namespace, &component.format_env_name()),
                variables.clone(),
            );
        }
        let context = if files().any(|file| file.parsed.is_some()) {
            let references = services.descriptors.into();
            from_json(&build_template_data(database, component, pod, references))
        } else {
            gtmpl_ng::Value::Nil
        };
        let context_bytes = limits::estimate_bytes(&context);
        let env_entries = env_sources.values().flatten();
        let env_bytes: usize = env_entries
            .map(|(key, value)| key.len() + value.len())
            .sum();
        budget::charge_memory(context_bytes + env_bytes)?;
        Ok(Self {
            context: Context::from(context),
            context_bytes,
            has_secret_reference: services.is_sensitive,
            namespace: namespace.to_owned(),
            credential_key: api::SECRET.build_key(namespace, &database.format_credential_name()),
            env_sources,
            functions,
        })
    }
}

fn iter_imports(file: &TemplateFile) -> impl Iterator<Item = &str> {
    let actions = file
        .text
        .split("{{")
        .skip(1)
        .filter(|_| file.contains_identifier("import"));
    actions.filter_map(|action| {
        action
            .trim_start_matches('-')
            .trim_start()
            .strip_prefix("import ")?
            .split('"')
            .nth(1)
    })
}

fn iter_env_sources(container: &Container) -> impl Iterator<Item = (api::KnownResource, &str)> {
    let key_sources = container
        .env
        .iter()
        .flatten()
        .filter_map(|variable| variable.value_from.as_ref())
        .flat_map(|source| {
            [
                source
                    .secret_key_ref
                    .as_ref()
                    .map(|reference| (api::SECRET, &*reference.name)),
                source
                    .config_map_key_ref
                    .as_ref()
                    .map(|reference| (api::CONFIG_MAP, &*reference.name)),
            ]
        });
    let object_sources = container.env_from.iter().flatten().flat_map(|source| {
        [
            source
                .secret_ref
                .as_ref()
                .map(|reference| (api::SECRET, &*reference.name)),
            source
                .config_map_ref
                .as_ref()
                .map(|reference| (api::CONFIG_MAP, &*reference.name)),
        ]
    });
    key_sources.chain(object_sources).flatten()
}

fn build_template_data(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    pod: &PodSpec,
    references: Value,
) -> Value {
    let mut data = json!({
        "cluster": {
            "apiVersion": database.object["apiVersion"],
            "kind": database.object["kind"],
            "spec": database.spec,
        },
        "podSpec": pod,
        "clusterDomain": platform::get_cluster_domain(database.object),
        "component": build_component_data(database, component, pod),
    });
    if references
        .as_object()
        .is_some_and(|references| !references.is_empty())
    {
        data["component"]["serviceReferences"] = references;
    }
    let version = database.version.as_ref();
    data["version"] =
        json!(version.map(
            |version| json!({"metadata": {"name": version.object.name()}, "spec": version.spec})
        ));
    remove_empty_fields(&mut data);
    data["cluster"]["metadata"] = build_metadata(database.object);
    // `version` and `componentResource` are null when absent, not missing.
    if version.is_none() {
        data["version"] = Value::Null;
    }
    data["componentResource"] = json!(build_resource_data(component, pod));
    data
}

/// Includes only user-written metadata. Other fields would differ between a preview and the hub, or
/// change without an update.
fn build_metadata(database: &Value) -> Value {
    let mut metadata = json!({
        "name": database.name(),
        "namespace": database.namespace(),
        "uid": IDENTITY_PLACEHOLDER,
    });
    let is_generated_key =
        |key: &str| key == LAST_APPLIED || labels::OVERRIDE_RECORDS.contains(&key);
    for map in ["labels", "annotations"] {
        let entries = database["metadata"][map].as_object().into_iter().flatten();
        for (key, value) in entries.filter(|(key, _)| !is_generated_key(key)) {
            metadata[map][key] = value.clone();
        }
    }
    metadata
}

fn build_component_data(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    pod: &PodSpec,
) -> Value {
    let spec = &component.spec;
    let component_def = component.definition;
    let monitor = match component.resolve_monitoring_mode() {
        MonitoringMode::Off => json!({"enable": false, "builtIn": false}),
        MonitoringMode::BuiltIn => json!({"enable": true, "builtIn": true}),
        MonitoringMode::Exporter { port, path } => {
            json!({"enable": true, "builtIn": false, "scrapePort": port, "scrapePath": path})
        }
    };
    let ports = services::build_service_ports(component.definition);
    let service = |name: &str, kind| {
        let spec = json!({"type": kind, "ports": ports});
        json!({"metadata": {"name": name}, "spec": spec})
    };
    let extra = spec
        .services
        .iter()
        .map(|extra| service(&extra.name, extra.service_type));
    let services = [service("", Default::default())]
        .into_iter()
        .chain(extra)
        .filter(|_| component_def.service.is_some());
    let pvc_templates = spec.volume_claim_templates.iter().map(
        |pvc_template| json!({"metadata": {"name": pvc_template.name}, "spec": pvc_template.spec}),
    );
    json!({
        "name": spec.name,
        "clusterName": database.name,
        "clusterUID": IDENTITY_PLACEHOLDER,
        "clusterDefName": database.spec.cluster_definition_ref,
        "compDefName": component_def.name,
        "componentDef": component_def.name,
        "characterType": component_def.character_type,
        "workloadType": component_def.workload_type,
        "replicas": spec.replicas,
        "minAvailable": component.compute_min_available(),
        "podSpec": pod,
        "services": services.collect::<Value>(),
        "volumeClaimTemplates": pvc_templates.collect::<Value>(),
        "volumeTypes": component_def.volume_types,
        "monitor": monitor,
        "enabledLogs": spec.enabled_logs,
        "logConfigs": component_def.log_configs,
        "tls": database.requires_client_tls(component),
        "issuer": spec.issuer,
        "probes": component_def.probes,
        "configTemplates": component.configs,
        "scriptTemplates": component_def.script_specs,
        "serviceAccountName": pod.service_account_name,
        "statelessSpec": component_def.stateless_spec,
        "statefulSpec": component_def.stateful_spec,
        "consensusSpec": component_def.consensus_spec,
        "replicationSpec": component_def.replication_spec,
        "rsmSpec": component_def.rsm_spec,
    })
}

/// Returns the limits of the first container that mounts every config volume.
fn build_resource_data(component: &ResolvedComponent, pod: &PodSpec) -> Option<Value> {
    let mounts_all_configs = |container: &&Container| {
        component.configs.iter().all(|config| {
            pod::iter_volume_mounts(container).any(|mount| mount.name == config.volume_name)
        })
    };
    let limits = pod
        .containers
        .iter()
        .find(mounts_all_configs)?
        .resources
        .as_ref()?
        .limits
        .as_ref()?;
    let limit = |name| {
        limits
            .get(name)
            .and_then(parse_quantity)
            .and_then(|limit| i64::try_from(limit.to_units()).ok())
            .unwrap_or(0)
    };
    Some(json!({"memorySize": limit("memory"), "coreNum": limit("cpu")}))
}

/// Emulates Go's `omitempty`, because templates test for fields with `hasKey`.
fn remove_empty_fields(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, child| {
                !(child.is_null() || child == "" || child.as_array().is_some_and(Vec::is_empty))
            });
            for child in map.values_mut() {
                remove_empty_fields(child);
            }
        }
        Value::Array(items) => {
            for item in items {
                remove_empty_fields(item);
            }
        }
        _ => {}
    }
}
