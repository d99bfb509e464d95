//! Resolves a component's references: variables from other components, and services outside the
//! database.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value, json};

use super::MAX_CONFIG_MAP_BYTES;
use super::catalog::{CatalogEntry, TrackingReader, extract_text_data};
use super::component::{ResolvedComponent, ResolvedDatabase};
use super::credential::CredentialTemplate;
use super::definition::{ServiceRefDeclaration, VariableKind, VariableSource};
use super::spec::{DatabaseSpec, ServiceRef, StringMap};
use crate::api::object::ObjectExt;
use crate::api::{self, budget};

/// Resolves the `componentDefRef` variables of `component`.
pub(crate) fn resolve_component_variables(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> Result<StringMap, String> {
    let mut variables = StringMap::new();
    for reference in &component.definition.component_def_ref {
        let definition_name = &reference.component_def_name;
        let targets: Vec<_> = database
            .components
            .iter()
            .filter(|target| target.definition.name == *definition_name)
            .collect();
        if targets.is_empty() {
            if reference.failure_policy == "Fail" {
                return Err(format!(
                    "requires a component with componentDefRef {definition_name:?}"
                ));
            }
            continue;
        }
        let mut reference_variables = Vec::new();
        for variable in &reference.component_ref_env {
            let value = match variable
                .value_from
                .as_ref()
                .filter(|_| variable.value.is_empty())
            {
                Some(source) => {
                    resolve_variable_source(database, source, &targets).map_err(|cause| {
                        format!(
                            "variable {} from {definition_name:?}: {cause}",
                            variable.name
                        )
                    })?
                }
                None => variable.value.clone(),
            };
            budget::check_cpu_time()?;
            budget::charge_memory(value.len())?;
            reference_variables.push((variable.name.clone(), value));
        }
        variables.extend(reference_variables.iter().cloned());
        for (name, replacement) in &reference_variables {
            let reference = format!("$({name})");
            for value in variables.values_mut() {
                budget::check_cpu_time()?;
                if value.matches(&reference).count() * replacement.len() > MAX_CONFIG_MAP_BYTES {
                    return Err(format!("variable {name} expands to more than 1 MiB"));
                }
                *value = value.replace(&reference, replacement);
            }
        }
    }
    Ok(variables)
}

fn resolve_variable_source(
    database: &ResolvedDatabase,
    source: &VariableSource,
    targets: &[&ResolvedComponent],
) -> Result<String, String> {
    match (source.r#type, targets) {
        (VariableKind::Service, [sole_target]) if sole_target.definition.service.is_some() => {
            Ok(sole_target.workload_name.clone())
        }
        (VariableKind::Service, _) => Err("ServiceRef requires exactly one target component, \
                                           which must define a service"
            .into()),
        (VariableKind::Field, _) => {
            let specs: Vec<_> = targets.iter().map(|target| &target.spec).collect();
            let component_def = targets.first().map(|target| target.definition);
            let data = json!({"componentDef": component_def, "components": specs});
            evaluate_json_path(&data, &source.field_path)
        }
        (VariableKind::HeadlessService, _) => {
            // A ClusterDefinition exported from KubeBlocks contains this malformed schema default.
            let format = if matches!(&*source.format, "" | "=\"$POD_FQDN\"") {
                "$(POD_FQDN)"
            } else {
                &source.format
            };
            let hosts = targets.iter().flat_map(|target| {
                (0..target.spec.replicas).map(|ordinal| {
                    let pod = format!("{}-{ordinal}", target.workload_name);
                    format
                        .replace(
                            "$(POD_FQDN)",
                            &format!(
                                "{pod}.{}.{}.svc",
                                target.format_headless_name(),
                                database.namespace
                            ),
                        )
                        .replace("$(POD_NAME)", &pod)
                        .replace("$(POD_ORDINAL)", &ordinal.to_string())
                })
            });
            let separator = source.join_with.as_deref().unwrap_or(",");
            let mut joined = String::new();
            for (index, host) in hosts.enumerate() {
                joined.extend([if index == 0 { "" } else { separator }, &host]);
                if joined.len() > MAX_CONFIG_MAP_BYTES {
                    return Err("the host names exceed the size limit of 1 MiB".into());
                }
            }
            Ok(joined)
        }
    }
}

static JSON_PATH_SEGMENT: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    Regex::new(
        r#"(?x)^(?: \.(?<key>[\w-]+) | \[['"](?<quoted>[^'"]+)['"]\] | \[(?<index>-?\d+)\] | \[\*\]
            | \[\?\(\s*@\.(?<field>[\w.-]+)\s*(?<operator>==|!=)\s*['"]?(?<expected>[^'")]*?)['"]?\s*\)\] )"#,
    )
});

/// Supports keys, indexes, `[*]` and equality filters. Joins multiple results with spaces, as
/// kubectl does.
fn evaluate_json_path(data: &Value, path: &str) -> Result<String, String> {
    let format_value = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), str::to_owned)
    };
    let pattern = JSON_PATH_SEGMENT.as_ref().map_err(ToString::to_string)?;
    let mut remaining_path = path
        .trim()
        .trim_start_matches(['{', '$'])
        .trim_end_matches('}');
    let mut nodes = vec![data];
    while !remaining_path.is_empty() {
        let segment = pattern.captures(remaining_path).ok_or_else(|| {
            format!("fieldPath {path:?} has unsupported syntax at {remaining_path:?}")
        })?;
        let items = nodes.iter().copied().filter_map(Value::as_array);
        nodes = if let Some(key) = segment.name("key").or(segment.name("quoted")) {
            nodes
                .iter()
                .filter_map(|value| value.get(key.as_str()))
                .collect()
        } else if let Some(index) = segment.name("index") {
            let index: isize = index.as_str().parse().unwrap_or(isize::MAX);
            let get_base_index = |items: &[Value]| if index < 0 { items.len() } else { 0 };
            items
                .filter_map(|items| items.get(get_base_index(items).checked_add_signed(index)?))
                .collect()
        } else if let Some(field) = segment.name("field") {
            let get_field_value = |item: &Value| {
                format_value(
                    field
                        .as_str()
                        .split('.')
                        .fold(item, |value, key| &value[key]),
                )
            };
            let is_equality = &segment["operator"] == "==";
            items
                .flatten()
                .filter(|item| (get_field_value(item) == segment["expected"]) == is_equality)
                .collect()
        } else {
            items.flatten().collect()
        };
        remaining_path = &remaining_path[segment[0].len()..];
    }
    nodes.retain(|value| !value.is_null());
    if nodes.is_empty() {
        return Err(format!("fieldPath {path:?} matches nothing"));
    }
    Ok(nodes
        .into_iter()
        .map(format_value)
        .collect::<Vec<_>>()
        .join(" "))
}

/// The descriptors that templates read as `.component.serviceReferences`.
#[derive(Default)]
pub(crate) struct ServiceReferences {
    pub(crate) descriptors: Map<String, Value>,
    /// Whether a descriptor contains credentials or a value from a Secret.
    pub(crate) is_sensitive: bool,
}

pub(crate) fn resolve_service_references(
    reader: &TrackingReader,
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> Result<ServiceReferences, String> {
    let mut services = ServiceReferences::default();
    for declaration in &component.definition.service_ref_declarations {
        let Some(reference) = component
            .spec
            .service_refs
            .iter()
            .find(|service_ref| service_ref.name == declaration.name)
        else {
            continue;
        };
        let namespace = if reference.namespace.is_empty() {
            database.namespace
        } else {
            &reference.namespace
        };
        let (name, spec) = if reference.cluster.is_empty() {
            let spec = resolve_descriptor_reference(
                reader,
                declaration,
                reference,
                namespace,
                database,
                &mut services.is_sensitive,
            );
            (&reference.service_descriptor, spec)
        } else {
            (
                &reference.cluster,
                resolve_database_reference(reader, namespace, &reference.cluster),
            )
        };
        let spec =
            spec.map_err(|cause| format!("service reference {:?}: {cause}", reference.name))?;
        let descriptor = json!({"metadata": {"name": name, "namespace": namespace}, "spec": spec});
        services
            .descriptors
            .insert(reference.name.clone(), descriptor);
    }
    Ok(services)
}

/// Derives another database's endpoint from its ClusterDefinition, without reading its Secrets.
fn resolve_database_reference(
    reader: &TrackingReader,
    namespace: &str,
    name: &str,
) -> Result<Value, String> {
    let object = reader
        .require_entry(api::DATABASE, namespace, name)?
        .get_object();
    let (spec, _) = api::decode_field::<DatabaseSpec>(object, "spec")
        .map_err(|_| format!("{} is invalid", object.to_key()))?;
    let definition = reader.resolve_spec(
        api::CLUSTER_DEFINITION,
        &spec.cluster_definition_ref,
        CatalogEntry::get_cluster_definition,
    )?;
    let referenced = ResolvedDatabase::new(object, spec, definition, None);
    let credential = CredentialTemplate::new(&referenced)
        .ok_or_else(|| format!("{} has no service", object.to_key()))?;
    let mut spec = json!({"serviceKind": referenced.definition.spec.r#type});
    for key in ["endpoint", "port"] {
        if let Some(value) = credential.get_constant_value(key) {
            spec[key] = json!({"value": value});
        }
    }
    for key in ["username", "password"] {
        if referenced.has_credential_key(key) {
            let key_ref = json!({"name": referenced.format_credential_name(), "key": key});
            spec["auth"][key] = json!({"valueFrom": {"secretKeyRef": key_ref}});
        }
    }
    Ok(spec)
}

/// A descriptor in another namespace provides only a literal endpoint and port: no credentials, and
/// no Secret or ConfigMap values.
fn resolve_descriptor_reference(
    reader: &TrackingReader,
    declaration: &ServiceRefDeclaration,
    reference: &ServiceRef,
    namespace: &str,
    database: &ResolvedDatabase,
    is_sensitive: &mut bool,
) -> Result<Value, String> {
    let descriptor = reader
        .require_entry(
            api::SERVICE_DESCRIPTOR,
            namespace,
            &reference.service_descriptor,
        )?
        .get_object();
    let descriptor_spec = &descriptor["spec"];
    let [kind, version] = ["serviceKind", "serviceVersion"]
        .map(|key| descriptor_spec[key].as_str().unwrap_or_default());
    let is_accepted = declaration
        .service_ref_declaration_specs
        .iter()
        .any(|service| {
            normalize_engine_name(&service.service_kind) == normalize_engine_name(kind)
                && (service.service_version == version
                    || Regex::new(&service.service_version)
                        .is_ok_and(|pattern| pattern.is_match(version)))
        });
    if !is_accepted {
        return Err(format!(
            "the ClusterDefinition does not accept kind {kind:?} at version {version:?}"
        ));
    }
    let is_same_namespace = namespace == database.namespace;
    let mut spec = json!({"serviceKind": kind, "serviceVersion": version});
    if is_same_namespace && descriptor_spec["auth"].is_object() {
        spec["auth"] = descriptor_spec["auth"].clone();
        *is_sensitive = true;
    }
    for field in ["endpoint", "port"] {
        let source = &descriptor_spec[field]["valueFrom"];
        let mut value = descriptor_spec[field]["value"].clone();
        for (kind, selector) in [
            (api::SECRET, &source["secretKeyRef"]),
            (api::CONFIG_MAP, &source["configMapKeyRef"]),
        ] {
            let (Some(name), Some(key)) = (selector["name"].as_str(), selector["key"].as_str())
            else {
                continue;
            };
            if !is_same_namespace {
                return Err(format!(
                    "spec.{field} references a {} of another namespace, which is not allowed",
                    kind.kind
                ));
            }
            let source_object = reader.require_entry(kind, namespace, name)?.get_object();
            value = json!(
                extract_text_data(source_object)
                    .get(key)
                    .ok_or_else(|| format!("{} has no key {key:?}", source_object.to_key()))?
            );
            *is_sensitive |= kind == api::SECRET;
        }
        if !value.is_null() {
            spec[field] = json!({"value": value});
        }
    }
    Ok(spec)
}

/// Maps the aliases of an engine to one canonical name.
fn normalize_engine_name(kind: &str) -> String {
    match kind.to_lowercase().as_str() {
        "zk" => "zookeeper",
        "es" => "elasticsearch",
        "mongo" => "mongodb",
        "pg" | "pgsql" | "postgres" => "postgresql",
        other => other,
    }
    .to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_path_supports_filters_indexes_and_wildcards() {
        let data = json!({"ports": [{"name": "a", "port": 1}, {"name": "b", "port": 2}]});
        for (path, expected) in [
            (r#"$.ports[?(@.name == "b")].port"#, "2"),
            ("{.ports[?(@.port!=2)].name}", "a"),
            ("$.ports[-1]['name']", "b"),
            ("$.ports[*].port", "1 2"),
        ] {
            assert_eq!(evaluate_json_path(&data, path).unwrap(), expected, "{path}");
        }
        assert!(
            evaluate_json_path(&data, "$.ports[5]")
                .unwrap_err()
                .contains("matches nothing")
        );
        assert!(
            evaluate_json_path(&data, "$..port")
                .unwrap_err()
                .contains("unsupported syntax")
        );
    }
}
