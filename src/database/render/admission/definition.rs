//! Validation of ClusterDefinitions, ClusterVersions and ConfigConstraints.

use std::sync::Arc;

use super::{
    MAX_COMPONENT_NAME_LENGTH, build_unknown_field_warnings, find_duplicate_names,
    validate_dns_label,
};
use crate::api::object::ObjectExt;
use crate::api::{self, FieldError};
use crate::database::render::catalog::{CatalogEntry, ResolvedSpec, TrackingReader};
use crate::database::render::definition::{
    ClusterDefinitionSpec, ClusterVersionSpec, ComponentDefinition, ConfigConstraintSpec,
    TemplateSpec, VariableKind, WorkloadType,
};
use crate::database::render::{credential, network_policy, pod, replica_group_spec};

pub(crate) fn validate_cluster_definition(
    resolved: &ResolvedSpec<'_, ClusterDefinitionSpec>,
    warnings: &mut Vec<FieldError>,
) -> Vec<FieldError> {
    let component_defs = &resolved.spec.component_defs;
    warnings.extend(build_unknown_field_warnings(resolved.unknown_fields));
    warnings.extend(credential::find_unresolved_placeholders(
        resolved.spec,
        &component_defs.iter().collect::<Vec<_>>(),
    ));
    let mut errors = find_duplicate_names(
        component_defs
            .iter()
            .map(|component_def| &component_def.name),
        |i| format!("spec.componentDefs[{i}].name"),
    );
    if component_defs.is_empty() {
        errors.push(FieldError::new(
            "spec.componentDefs",
            "requires at least one component",
        ));
    }
    for (index, component_def) in component_defs.iter().enumerate() {
        let field = format!("spec.componentDefs[{index}]");
        errors.extend(validate_dns_label(
            format!("{field}.name"),
            &component_def.name,
            MAX_COMPONENT_NAME_LENGTH,
        ));
        if component_def.workload_type.is_none() {
            let message = "is required: Stateless, Stateful, Consensus or Replication";
            errors.push(FieldError::new(format!("{field}.workloadType"), message));
        }
        validate_roles(&field, component_def, &mut errors);
        errors.extend(network_policy::validate_restricted_ports(
            &field,
            component_def,
        ));
        validate_template_specs(
            &format!("{field}.configSpecs"),
            &component_def.config_specs,
            &mut errors,
        );
        validate_component_references(&field, component_def, resolved.spec, &mut errors);
        warnings.extend(collect_component_warnings(&field, component_def));
    }
    errors
}

fn validate_roles(field: &str, component_def: &ComponentDefinition, errors: &mut Vec<FieldError>) {
    let mut add_error =
        |suffix: &str, message| errors.push(FieldError::new(format!("{field}.{suffix}"), message));
    if let Some(spec) = &component_def.rsm_spec
        && !spec.roles.is_empty()
        && !spec
            .roles
            .iter()
            .any(|role| role.is_leader && !role.name.is_empty())
    {
        add_error("rsmSpec.roles", "requires a named role with isLeader");
    }
    if !component_def.has_workload_type(WorkloadType::Consensus) {
        return;
    }
    let Some(spec) = &component_def.consensus_spec else {
        if component_def.rsm_spec.is_none() {
            add_error(
                "consensusSpec",
                "is required for Consensus, unless there is an rsmSpec",
            );
        }
        return;
    };
    match &spec.leader {
        Some(leader) if leader.name.is_empty() => {
            add_error("consensusSpec.leader.name", "is required")
        }
        Some(leader) if !(0..=1).contains(&leader.replicas) => {
            add_error("consensusSpec.leader.replicas", "must be 0 or 1")
        }
        Some(_) => {}
        None => add_error("consensusSpec.leader", "is required"),
    }
    let follower_count: i64 = spec
        .followers
        .iter()
        .map(|follower| i64::from(follower.replicas))
        .sum();
    if follower_count % 2 != 0 {
        add_error(
            "consensusSpec.followers",
            "the total number of leader and follower replicas must be odd",
        );
    }
}

fn validate_template_specs(field: &str, specs: &[TemplateSpec], errors: &mut Vec<FieldError>) {
    errors.extend(find_duplicate_names(
        specs.iter().map(|spec| &spec.name),
        |i| format!("{field}[{i}].name"),
    ));
    errors.extend(find_duplicate_names(
        specs.iter().map(|spec| &spec.volume_name),
        |i| format!("{field}[{i}].volumeName"),
    ));
    errors.extend(find_duplicate_names(
        specs.iter().map(|spec| &spec.template_ref),
        |i| format!("{field}[{i}].templateRef"),
    ));
    for (index, spec) in specs.iter().enumerate() {
        if spec.name.is_empty() {
            errors.push(FieldError::new(
                format!("{field}[{index}].name"),
                "is required",
            ));
        }
    }
}

fn validate_component_references(
    field: &str,
    component_def: &ComponentDefinition,
    definition: &ClusterDefinitionSpec,
    errors: &mut Vec<FieldError>,
) {
    for (reference_index, reference) in component_def.component_def_ref.iter().enumerate() {
        let target = definition.find_component_definition(&reference.component_def_name);
        for (variable_index, variable) in reference.component_ref_env.iter().enumerate() {
            let source = variable
                .value_from
                .as_ref()
                .map(|source| (source.r#type, source.field_path.as_str()));
            let (suffix, message) = match source {
                _ if variable.value.is_empty() == source.is_none() => {
                    ("", "requires exactly one of value and valueFrom")
                }
                Some((VariableKind::Field, "")) => {
                    (".valueFrom.fieldPath", "is required for FieldRef")
                }
                Some((VariableKind::HeadlessService, path)) if !path.is_empty() => {
                    (".valueFrom.fieldPath", "is valid only with type FieldRef")
                }
                Some((VariableKind::HeadlessService, _))
                    if target.is_some_and(|target_def| {
                        target_def.has_workload_type(WorkloadType::Stateless)
                    }) =>
                {
                    (
                        ".valueFrom.type",
                        "HeadlessServiceRef cannot refer to a Stateless component",
                    )
                }
                _ => continue,
            };
            errors.push(FieldError::new(
                format!(
                    "{field}.componentDefRef[{reference_index}].\
                     componentRefEnv[{variable_index}]{suffix}"
                ),
                message,
            ));
        }
    }
}

fn collect_component_warnings(field: &str, component_def: &ComponentDefinition) -> Vec<FieldError> {
    let probes = component_def.probes.as_ref();
    let scaling = component_def
        .horizontal_scale_policy
        .as_ref()
        .and_then(|policy| policy["type"].as_str());
    let has_roles = !component_def.resolve_roles().is_empty();
    let checks = [
        (
            component_def.system_accounts.is_some(),
            "systemAccounts",
            "has no effect; these accounts are not created",
        ),
        (
            component_def.volume_protection_spec.is_some(),
            "volumeProtectionSpec",
            "has no effect; a full disk does not lock the database",
        ),
        (
            scaling.is_some_and(|kind| kind != "None"),
            "horizontalScalePolicy",
            "has no effect; a new replica starts with an empty volume",
        ),
        (
            probes.is_some_and(|probe_specs| probe_specs.status_probe.is_some()),
            "probes.statusProbe",
            "has no effect",
        ),
        (
            probes.is_some_and(|probe_specs| probe_specs.running_probe.is_some()),
            "probes.runningProbe",
            "has no effect",
        ),
        (
            has_roles && replica_group_spec::resolve_role_probe(component_def).is_none(),
            "probes.roleProbe",
            "no supported role probe is defined, so the leader Service selects no pod",
        ),
        (
            component_def
                .config_specs
                .iter()
                .any(|spec| spec.legacy_rendered_config_spec.is_some()),
            "configSpecs",
            "legacyRenderedConfigSpec has no effect",
        ),
    ];
    let checks = checks.into_iter().filter(|(applies, ..)| *applies);
    let mut warnings: Vec<_> = checks
        .map(|(_, suffix, message)| FieldError::new(format!("{field}.{suffix}"), message))
        .collect();
    let mounts = || {
        component_def
            .pod_spec
            .containers
            .first()
            .into_iter()
            .flat_map(pod::iter_volume_mounts)
    };
    for (index, log) in component_def.log_configs.iter().enumerate() {
        if !mounts().any(|mount| log.file_path_pattern.starts_with(&mount.mount_path)) {
            let field = format!("{field}.logConfigs[{index}].filePathPattern");
            warnings.push(FieldError::new(
                field,
                "is not on a volume of the first container",
            ));
        }
    }
    warnings
}

pub(crate) fn validate_cluster_version(
    reader: &TrackingReader,
    resolved: &ResolvedSpec<'_, ClusterVersionSpec>,
    warnings: &mut Vec<FieldError>,
) -> Vec<FieldError> {
    warnings.extend(build_unknown_field_warnings(resolved.unknown_fields));
    let definition = match reader.resolve_spec(
        api::CLUSTER_DEFINITION,
        &resolved.spec.cluster_definition_ref,
        CatalogEntry::get_cluster_definition,
    ) {
        Ok(definition) => definition,
        Err(cause) => return vec![FieldError::new("spec.clusterDefinitionRef", cause)],
    };
    let versions = &resolved.spec.component_versions;
    let format_reference_path =
        |index: usize| format!("spec.componentVersions[{index}].componentDefRef");
    let mut errors = find_duplicate_names(
        versions.iter().map(|version| &version.component_def_ref),
        format_reference_path,
    );
    for (index, version) in versions.iter().enumerate() {
        if definition
            .spec
            .find_component_definition(&version.component_def_ref)
            .is_none()
        {
            let message = format!(
                "{} has no component {:?}",
                definition.object.to_key(),
                version.component_def_ref
            );
            errors.push(FieldError::new(format_reference_path(index), message));
        }
        validate_template_specs(
            &format!("spec.componentVersions[{index}].configSpecs"),
            &version.config_specs,
            &mut errors,
        );
    }
    for component_def in definition
        .spec
        .component_defs
        .iter()
        .filter(|component_def| component_def.pod_spec.containers.is_empty())
    {
        if resolved
            .spec
            .find_component_version(&component_def.name)
            .is_none_or(|version| version.versions_context.containers.is_empty())
        {
            let message = format!(
                "requires containers for {:?}, which has none in the ClusterDefinition",
                component_def.name
            );
            errors.push(FieldError::new("spec.componentVersions", message));
        }
    }
    errors
}

pub(crate) fn collect_constraint_warnings(
    resolved: &ResolvedSpec<'_, Arc<ConfigConstraintSpec>>,
) -> Vec<FieldError> {
    let schema = resolved
        .spec
        .configuration_schema
        .as_ref()
        .filter(|schema| schema.as_object().is_some_and(|keys| !keys.is_empty()));
    let ignored_fields = [
        ("configurationSchema", schema.is_some()),
        (
            "immutableParameters",
            !resolved.spec.immutable_parameters.is_empty(),
        ),
    ];
    let ignored_fields = ignored_fields.into_iter().filter(|(_, is_set)| *is_set);
    let ignored_fields = ignored_fields.map(|(field, _)| {
        FieldError::new(
            format!("spec.{field}"),
            "has no effect; configuration files are not validated against this schema",
        )
    });
    build_unknown_field_warnings(resolved.unknown_fields)
        .chain(ignored_fields)
        .collect()
}
