//! Validation of one database, independent of its previous version.

use k8s_openapi::api::core::v1::ResourceRequirements;
use serde_json::Value;

use super::{
    MAX_COMPONENT_NAME_LENGTH, build_unknown_field_warnings, definition, find_duplicate_names,
    format_annotation_path, prefix_errors_with_object, validate_dns_label,
};
use crate::api::object::ObjectExt;
use crate::api::{self, FieldError, ValidationErrors};
use crate::database::render::catalog::{CatalogEntry, ResolvedSpec, TrackingReader};
use crate::database::render::component::{
    MonitoringMode, ResolvedComponent, ResolvedDatabase, collect_component_specs,
};
use crate::database::render::definition::{ClusterVersionSpec, VolumeKind, WorkloadType};
use crate::database::render::spec::{
    ComponentSpec, DatabaseSpec, IssuerName, VolumeClaimTemplate, parse_quantity,
};
use crate::database::render::{agent, credential, labels, platform, pod, rotation};

/// The maximum length of a DNS label and of a label value.
const MAX_LABEL_LENGTH: usize = 63;
/// A pod's `controller-revision-hash` label is the StatefulSet's name plus 11 characters.
const MAX_WORKLOAD_NAME_LENGTH: usize = MAX_LABEL_LENGTH - 11;
/// Applies to `componentSpecs[].services[].name`.
const MAX_SERVICE_SUFFIX_LENGTH: usize = 15;
/// The host names of more replicas would exceed the size limit of the group's ConfigMap.
const MAX_REPLICAS: i32 = 1000;
/// Applies to `componentSpecs` and to each one's services and volumes, whose cost is not linear.
const MAX_ITEM_COUNT: usize = 256;

/// Resolves the database's ClusterDefinition and ClusterVersion, and validates the database against
/// them.
pub(crate) fn resolve_database<'a>(
    reader: &TrackingReader<'a>,
    object: &'a Value,
    warnings: &mut Vec<FieldError>,
) -> Result<ResolvedDatabase<'a>, ValidationErrors> {
    let (spec, unknown_fields) = api::decode_field::<DatabaseSpec>(object, "spec")?;
    validate_item_count("spec.componentSpecs", spec.component_specs.len())?;
    warnings.extend(build_unknown_field_warnings(&unknown_fields));
    let mut errors: Vec<_> = validate_dns_label(
        "metadata.name".into(),
        object.name(),
        MAX_WORKLOAD_NAME_LENGTH,
    )
    .into_iter()
    .collect();
    if spec.termination_policy.is_none() {
        errors.push(FieldError::new(
            "spec.terminationPolicy",
            "is required: DoNotTerminate, Halt, Delete or WipeOut",
        ));
    }
    errors.extend(
        pod::parse_extra_env(object)
            .err()
            .map(|cause| FieldError::new(format_annotation_path(labels::EXTRA_ENV), cause)),
    );
    errors.extend(platform::validate_platform_annotations(object));
    errors.extend(find_duplicate_names(
        spec.component_specs.iter().map(|component| &component.name),
        |i| format!("spec.componentSpecs[{i}].name"),
    ));

    let definition_name = &spec.cluster_definition_ref;
    let version = find_cluster_version(reader, &spec);
    let image_check = if version.is_ok() {
        ImageCheck::Enabled
    } else {
        ImageCheck::Skipped
    };
    let version = version.unwrap_or_else(|cause| {
        errors.push(FieldError::new("spec.clusterVersionRef", cause));
        None
    });
    let definition = match reader.resolve_spec(
        api::CLUSTER_DEFINITION,
        definition_name,
        CatalogEntry::get_cluster_definition,
    ) {
        Ok(definition) => definition,
        Err(cause) => {
            let cause = if definition_name.is_empty() {
                "is required".into()
            } else {
                cause
            };
            errors.push(FieldError::new("spec.clusterDefinitionRef", cause));
            return Err(ValidationErrors(errors));
        }
    };
    let mut definition_warnings = Vec::new();
    errors.extend(prefix_errors_with_object(
        definition.object,
        definition::validate_cluster_definition(&definition, &mut definition_warnings),
    ));
    warnings.extend(prefix_errors_with_object(
        definition.object,
        definition_warnings.clone(),
    ));
    if let Some(version) = &version {
        warnings.extend(prefix_errors_with_object(
            version.object,
            build_unknown_field_warnings(version.unknown_fields).collect(),
        ));
    }

    let component_specs = collect_component_specs(&spec, definition.spec);
    if component_specs.is_empty() {
        errors.push(FieldError::new(
            "spec.componentSpecs",
            "requires at least one component",
        ));
    }
    for (field, component) in &component_specs {
        validate_component_spec(field, component, &mut errors);
        if definition
            .spec
            .find_component_definition(&component.component_def_ref)
            .is_none()
        {
            let message = format!(
                "{} has no component {:?}",
                definition.object.to_key(),
                component.component_def_ref
            );
            errors.push(FieldError::new(format!("{field}.componentDefRef"), message));
        }
    }
    let database = ResolvedDatabase::new(object, spec, definition, version);
    for component in &database.components {
        validate_against_definition(&database, component, image_check, &mut errors);
        validate_volumes(&database, component, &mut errors, warnings);
        if component.spec.monitor && component.resolve_monitoring_mode() == MonitoringMode::Off {
            warnings.push(FieldError::new(
                format!("{}.monitor", component.field_path),
                "has no effect; the ClusterDefinition has no exporter",
            ));
        }
        if component.spec.class_def_ref.is_some() {
            warnings.push(FieldError::new(
                format!("{}.classDefRef", component.field_path),
                "has no effect; set resources",
            ));
        }
    }
    // A port placeholder may resolve for some component, but not for the one that the connection
    // Secret refers to.
    if let Some(component) = database.find_connection_component() {
        let unresolved = credential::find_unresolved_placeholders(
            database.definition.spec,
            &[component.definition],
        );
        for FieldError { field, message, .. } in unresolved
            .into_iter()
            .filter(|warning| !definition_warnings.contains(warning))
        {
            warnings.push(FieldError::new(
                &component.field_path,
                format!("for this component, the definition's {field}: {message}"),
            ));
        }
    }
    agent::validate_agent_fields(&database, &mut errors, warnings);
    errors.extend(rotation::parse_rotation_time(&database).err());
    ValidationErrors::ensure_empty(errors).map(|()| database)
}

/// Returns `Ok(None)` if `clusterVersionRef` is empty.
fn find_cluster_version<'a>(
    reader: &TrackingReader<'a>,
    spec: &DatabaseSpec,
) -> Result<Option<ResolvedSpec<'a, ClusterVersionSpec>>, String> {
    if spec.cluster_version_ref.is_empty() {
        return Ok(None);
    }
    let version = reader.resolve_spec(
        api::CLUSTER_VERSION,
        &spec.cluster_version_ref,
        CatalogEntry::get_cluster_version,
    )?;
    if version.spec.cluster_definition_ref != spec.cluster_definition_ref {
        return Err(format!(
            "{} is a version of {:?}",
            version.object.to_key(),
            version.spec.cluster_definition_ref
        ));
    }
    Ok(Some(version))
}

/// Resolves the old object of an update, which may not pass current validation.
pub(crate) fn resolve_database_unchecked<'a>(
    reader: &TrackingReader<'a>,
    object: &'a Value,
) -> Option<ResolvedDatabase<'a>> {
    let (spec, _) = api::decode_field::<DatabaseSpec>(object, "spec").ok()?;
    let definition = reader
        .resolve_spec(
            api::CLUSTER_DEFINITION,
            &spec.cluster_definition_ref,
            CatalogEntry::get_cluster_definition,
        )
        .ok()?;
    Some(ResolvedDatabase::new(object, spec, definition, None))
}

fn validate_item_count(field: &str, item_count: usize) -> Result<(), FieldError> {
    if item_count > MAX_ITEM_COUNT {
        let message = format!("has {item_count} items, and the limit is {MAX_ITEM_COUNT}");
        return Err(FieldError::new(field, message));
    }
    Ok(())
}

fn validate_component_spec(field: &str, component: &ComponentSpec, errors: &mut Vec<FieldError>) {
    errors.extend(validate_dns_label(
        format!("{field}.name"),
        &component.name,
        MAX_COMPONENT_NAME_LENGTH,
    ));
    if !(0..=MAX_REPLICAS).contains(&component.replicas) {
        errors.push(FieldError::new(
            format!("{field}.replicas"),
            format!("must be from 0 to {MAX_REPLICAS}"),
        ));
    }
    validate_resources(&format!("{field}.resources"), &component.resources, errors);
    match component.issuer.as_ref().filter(|_| component.tls) {
        None if component.tls => errors.push(FieldError::new(
            format!("{field}.issuer"),
            "is required when tls is true",
        )),
        Some(issuer) if issuer.name == IssuerName::UserProvided => {
            let required_values = issuer.secret_ref.as_ref().map(|secret_ref| {
                [
                    &secret_ref.name,
                    &secret_ref.ca,
                    &secret_ref.cert,
                    &secret_ref.key,
                ]
            });
            if required_values
                .is_none_or(|required_values| required_values.iter().any(|value| value.is_empty()))
            {
                let message = "requires name, ca, cert and key when the issuer is UserProvided";
                errors.push(FieldError::new(
                    format!("{field}.issuer.secretRef"),
                    message,
                ));
            }
        }
        _ => {}
    }
    for (list, item_count) in [
        ("services", component.services.len()),
        (
            "volumeClaimTemplates",
            component.volume_claim_templates.len(),
        ),
        ("userResourceRefs", component.iter_user_resources().count()),
    ] {
        errors.extend(validate_item_count(&format!("{field}.{list}"), item_count).err());
    }
    let format_service_path = |index: usize| format!("{field}.services[{index}].name");
    let names = || component.services.iter().map(|service| &service.name);
    errors.extend(names().enumerate().filter_map(|(index, name)| {
        validate_dns_label(format_service_path(index), name, MAX_SERVICE_SUFFIX_LENGTH)
    }));
    errors.extend(find_duplicate_names(names(), format_service_path));
    let format_template_path = |index: usize| format!("{field}.volumeClaimTemplates[{index}]");
    let templates = &component.volume_claim_templates;
    errors.extend(find_duplicate_names(
        templates.iter().map(|template| &template.name),
        |index| format!("{}.name", format_template_path(index)),
    ));
    for (index, template) in templates.iter().enumerate() {
        validate_pvc_template(&format_template_path(index), template, errors);
    }
    if component
        .iter_user_resources()
        .any(|resource| resource.config_map.is_some() == resource.secret.is_some())
    {
        errors.push(FieldError::new(
            format!("{field}.userResourceRefs"),
            "each item requires exactly one of configMap and secret",
        ));
    }
}

fn validate_pvc_template(
    field: &str,
    template: &VolumeClaimTemplate,
    errors: &mut Vec<FieldError>,
) {
    errors.extend(validate_dns_label(
        format!("{field}.name"),
        &template.name,
        MAX_LABEL_LENGTH,
    ));
    if template
        .get_requested_size()
        .is_none_or(|size| size.to_units() <= 0)
    {
        errors.push(FieldError::new(
            format!("{field}.spec.resources.requests.storage"),
            "must be a size greater than 0, such as 20Gi",
        ));
    }
    if template.spec.access_modes.is_empty() {
        errors.push(FieldError::new(
            format!("{field}.spec.accessModes"),
            "is required, such as [ReadWriteOnce]",
        ));
    }
}

fn validate_resources(field: &str, resources: &ResourceRequirements, errors: &mut Vec<FieldError>) {
    for (list, quantities) in [
        ("requests", &resources.requests),
        ("limits", &resources.limits),
    ] {
        for (name, quantity) in quantities.iter().flatten() {
            let limit = resources
                .limits
                .as_ref()
                .and_then(|limits| parse_quantity(limits.get(name)?));
            let message = match (parse_quantity(quantity), limit) {
                _ if !matches!(&**name, "cpu" | "memory") && !name.starts_with("hugepages-") => {
                    "only cpu, memory and hugepages-* can be set".to_owned()
                }
                (None, _) => format!("{:?} is not a quantity", quantity.0),
                (Some(amount), _) if amount.to_millis() < 0 => "must not be negative".to_owned(),
                (Some(amount), Some(limit)) if amount > limit => {
                    format!("{amount} exceeds the limit of {limit}")
                }
                _ => continue,
            };
            errors.push(FieldError::new(format!("{field}.{list}.{name}"), message));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ImageCheck {
    Enabled,
    /// The ClusterVersion did not resolve, so a missing image would be a redundant error.
    Skipped,
}
fn validate_against_definition(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    image_check: ImageCheck,
    errors: &mut Vec<FieldError>,
) {
    let field = &component.field_path;
    let spec = &component.spec;
    let component_def = component.definition;
    let workload_name = &component.workload_name;
    let mut add_error = |suffix: &str, message: String| {
        errors.push(FieldError::new(format!("{field}{suffix}"), message))
    };
    if workload_name.len() > MAX_WORKLOAD_NAME_LENGTH {
        add_error(
            ".name",
            format!(
                "workload name {workload_name:?} exceeds {MAX_WORKLOAD_NAME_LENGTH} characters"
            ),
        );
    }
    for (index, service) in spec.services.iter().enumerate() {
        if workload_name.len() + 1 + service.name.len() > MAX_LABEL_LENGTH {
            add_error(
                &format!(".services[{index}].name"),
                format!("results in a Service name longer than {MAX_LABEL_LENGTH} characters"),
            );
        }
    }
    for (index, log) in spec.enabled_logs.iter().enumerate() {
        if component_def
            .log_configs
            .iter()
            .all(|config| config.name != *log)
        {
            add_error(
                &format!(".enabledLogs[{index}]"),
                format!("the ClusterDefinition has no logConfigs item {log:?}"),
            );
        }
    }
    let container_without_image = pod::iter_containers(&component.pod)
        .find(|container| container.image.as_deref().unwrap_or_default().is_empty());
    if image_check == ImageCheck::Enabled
        && (container_without_image.is_some() || component.pod.containers.is_empty())
    {
        let name = container_without_image.map_or("", |container| &container.name);
        add_error(
            "",
            format!(
                "neither the ClusterDefinition nor spec.clusterVersionRef sets an image for \
                 container {name:?}"
            ),
        );
    }
    let is_mysql = ["mysql", "mariadb"]
        .iter()
        .any(|engine| component_def.character_type.eq_ignore_ascii_case(engine));
    let lacks_consensus = component_def.has_workload_type(WorkloadType::Replication)
        || component_def.has_workload_type(WorkloadType::Stateful);
    let is_self_replicating = database
        .definition
        .object
        .get_annotation(labels::SELF_REPLICATING)
        == Some("true");
    if is_mysql && lacks_consensus && spec.replicas > 1 && !is_self_replicating {
        let message = format!(
            "must be 1: replication is not configured, so each server would accept writes \
             independently (if the ClusterDefinition configures replication, set its annotation \
             {}: \"true\")",
            labels::SELF_REPLICATING
        );
        add_error(".replicas", message);
    }
}

fn validate_volumes(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
    errors: &mut Vec<FieldError>,
    warnings: &mut Vec<FieldError>,
) {
    if database.object.get_annotation(labels::EPHEMERAL) == Some("true") {
        return;
    }
    let component_def = component.definition;
    let field = format!("{}.volumeClaimTemplates", component.field_path);
    let has_pvc_template = |name: &str| {
        component
            .spec
            .volume_claim_templates
            .iter()
            .any(|template| template.name == name)
    };
    let build_error = |name: &str, description: &str| {
        let message = format!(
            "volume {name:?} {description} and has no PVC template, so its content is lost when a \
             pod is replaced; add a volumeClaimTemplate named {name:?}, or set the annotation {}: \
             \"true\"",
            labels::EPHEMERAL
        );
        FieldError::new(&field, message)
    };
    let data_volumes = component_def
        .volume_types
        .iter()
        .filter(|volume| volume.r#type == Some(VolumeKind::Data));
    errors.extend(
        data_volumes
            .filter(|volume| !has_pvc_template(&volume.name))
            .map(|volume| build_error(&volume.name, "is a data volume")),
    );

    let has_source = |name: &str| {
        let mut volumes = component.pod.volumes.iter().flatten();
        volumes.any(|volume| volume.name == name && volume.empty_dir.is_none())
            || component
                .configs
                .iter()
                .copied()
                .chain(&component_def.script_specs)
                .any(|spec| spec.volume_name == name)
    };
    let mounts = component
        .pod
        .containers
        .iter()
        .flat_map(pod::iter_volume_mounts);
    let data_mounts =
        mounts.filter(|mount| mount.name.contains("data") || mount.mount_path.ends_with("/data"));
    let names: std::collections::BTreeSet<_> =
        data_mounts.map(|mount| mount.name.as_str()).collect();
    let ephemeral_names = names.into_iter().filter(|name| {
        component_def.get_volume_kind(name).is_none()
            && !has_pvc_template(name)
            && !has_source(name)
    });
    warnings.extend(ephemeral_names.map(|name| build_error(name, "appears to be a data volume")));
}
